"""polycast train"""

from typing import Annotated, Any
from unicodedata import normalize

from typer import Option

from polycast.base.errors import InputError
from polycast.cli.describe import describe_machine
from polycast.cli.options import Ignore, Json, Output, TableFile, Target
from polycast.cli.output import write_json
from polycast.cli.terminal import print_diagnostic, print_text

EXAMPLES = """
polycast train votes.csv --target party --cv 5 -o votes.npz
polycast train ratings.csv --categorical user,item --rank 16 -o ratings.npz
polycast train data.csv --kind auto --ignore id -o machine.npz
polycast train clicks.libsvm --kind fm --degree 3 -o clicks.npz
"""

Format = Annotated[
    str | None, Option(metavar="csv|libsvm", help="By default libsvm for .libsvm, .libfm and .svm.")
]
_KINDS = "linear, polynomial, fm, mvm, perceptron, network, or auto to cross-validate them."


def command(
    table: TableFile,
    target: Target = None,
    kind: Annotated[str, Option("--kind", "--reconciliation", metavar="KIND", help=_KINDS)] = "fm",
    degree: Annotated[int, Option(metavar="N", help="The order of polynomial and fm.")] = 2,
    rank: Annotated[int, Option(metavar="K", help="The factors' length in fm and mvm.")] = 8,
    units: Annotated[int, Option(metavar="N", help="Hidden units in each network.")] = 16,
    view: Annotated[
        list[str] | None, Option(metavar="COLUMNS", help="One view of an mvm. Repeatable.")
    ] = None,
    classify: Annotated[
        bool | None,
        Option("--classify/--regress", help="By default, classify text, 0/1 and -1/1 targets."),
    ] = None,
    categorical: Annotated[
        str | None, Option(metavar="COLUMNS", help="Columns of numbers that are categories.")
    ] = None,
    ignore: Ignore = None,
    iterations: Annotated[
        int | None, Option(metavar="N", help="Gibbs sweeps or L-BFGS steps.")
    ] = None,
    cv: Annotated[int | None, Option(metavar="FOLDS", help="Also score on held-out rows.")] = None,
    seed: Annotated[int, Option(metavar="N", help="The same seed gives the same machine.")] = 0,
    format: Format = None,
    output: Output = None,
    json: Json = False,
) -> None:
    """Train a polynomial machine on a table or a libsvm file.

    Text columns are categories, and cells may be missing. No penalty needs tuning.
    """
    import numpy as np

    from polycast.machines import datasets
    from polycast.machines.estimators import PolynomialMachineClassifier, PolynomialMachineRegressor

    views = None
    if datasets.is_libsvm(table, format):
        if (target, categorical, ignore) != (None, None, None) or view:
            raise InputError("A libsvm file has no named columns. Leave out the options for them.")
        (rows, labels), title = datasets.read_libsvm(table), "y"
    else:
        sheet = datasets.read_columns(table, format)
        features, (column,) = sheet.split_columns(target, ignore.split(",") if ignore else ())

        def find_names(text: str | None) -> list[str]:
            return [sheet.names[sheet.find_column(c)] for c in text.split(",")] if text else []

        categories, views = find_names(categorical), [*map(find_names, view or [])] or None
        title = sheet.names[column]
        if classify or title in categories or not sheet.is_numeric(column):
            labels, classify = datasets.read_classes(sheet, column), classify is not False
        else:
            labels = sheet.read_numbers([column])[:, 0]
        rows = {
            name: sheet.read_labels(name)
            if name in categories
            else sheet.read_column(name, allow_missing=True)
            for name in (sheet.names[j] for j in features)
        }
        for name, cells in (rows | {title: labels}).items():
            _report_similar_labels(name, cells)
    if classify is None:
        classify = set(np.unique(labels)[:3]) in ({0, 1}, {-1, 1})
    if classify and labels.dtype.kind == "f":
        labels = datasets.cast_integral_labels(labels)

    machine = (PolynomialMachineClassifier if classify else PolynomialMachineRegressor)(
        kind, degree=degree, rank=rank, units=units, views=views, n_iter=iterations,
        random_state=seed,
    )  # fmt: skip
    held_out = None if cv is None else _compute_held_out_score(machine, rows, labels, cv, seed)
    machine.fit(rows, labels).target_name_ = title
    if output is not None:
        machine.save(output)
    summary = describe_machine(machine) | {
        "rows": len(labels),
        "metric": "accuracy" if classify else "R2",
        "training_score": machine.score(rows, labels),
        "held_out_score": held_out,
        "losses": getattr(machine, "losses_", None),
        "file": output,
    }
    if json:
        write_json(summary)
    else:
        _print_summary(summary)


def _report_similar_labels(name: str, column: Any) -> None:
    """Report labels such as "Yes" and "yes.", which may be meant as one category."""
    first: dict[str, str] = {}
    for value in sorted(set(column.tolist())) if column.dtype.kind == "O" else ():
        other = first.setdefault(normalize("NFKC", value).casefold().strip("."), value)
        if other != value:
            print_diagnostic(f"In {name!r}, {other!r} and {value!r} count as two categories.")
            return


def _compute_held_out_score(machine: Any, rows: Any, labels: Any, folds: int, seed: int) -> float:
    """Score all the predictions, each made by a machine that did not see that row."""
    import numpy as np
    from sklearn.base import clone
    from sklearn.metrics import accuracy_score, r2_score

    def select_rows(mask: Any) -> Any:
        return {k: v[mask] for k, v in rows.items()} if isinstance(rows, dict) else rows[mask]

    if not 2 <= folds <= len(labels):
        raise InputError(f"--cv must be between 2 and the number of rows, {len(labels):,}.")
    fold = np.random.default_rng(abs(seed)).permutation(len(labels)) % folds
    trial, predicted = clone(machine).set_params(handle_unknown="ignore"), np.empty_like(labels)
    for is_held_out in (fold == k for k in range(folds)):
        predicted[is_held_out] = trial.fit(select_rows(~is_held_out), labels[~is_held_out]).predict(
            select_rows(is_held_out)
        )
    return float((accuracy_score if machine.kind == "classifier" else r2_score)(labels, predicted))


def _print_summary(summary: dict[str, Any]) -> None:
    from polycast.base.arrays import format_list

    classes = f" ({format_list(summary['classes'])})" if summary["classes"] else ""
    print_text("Trained a {kind} of kind {reconciliation} for {target}".format(**summary) + classes)
    print_text("{rows:,} rows, {features:,} features, {parameters:,} parameters".format(**summary))
    if summary["losses"]:
        print_text(
            "Held-out loss: " + ", ".join(f"{k} {v:.4g}" for k, v in summary["losses"].items())
        )
    print_text("{metric} on the training rows: {training_score:.4f}".format(**summary))
    if summary["held_out_score"] is None:
        print_text("That score is optimistic. Add --cv 5 for the score on held-out rows.")
    else:
        print_text("{metric} on held-out rows: {held_out_score:.4f}".format(**summary))
    print_text(
        f"Saved {summary['file']}" if summary["file"] else "Not saved: give -o FILE to keep it."
    )
