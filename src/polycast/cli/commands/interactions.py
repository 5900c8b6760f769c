"""polycast interactions"""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from polycast.base.errors import InputError
from polycast.cli.describe import MULTILINEAR_KINDS
from polycast.cli.execution import Device, ExecutionOptions
from polycast.cli.options import Json, ModelOptions, Output, Wrt, check_output, make_vector_option

if TYPE_CHECKING:
    from polycast import Multilinear

EXAMPLES = """
polycast interactions model.onnx --at sample.csv --baseline 0 -o effects.npz
polycast interactions booster.json --at rows.csv --baseline train.csv --report page.html
polycast interactions wide.onnx --at sample.csv --baseline 0 --budget 1000
polycast interactions landscape.csv --target brightness --top 20
polycast interactions votes.npz --at y --baseline n
"""

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".tab", ".dat", ".npy")


def command(
    source: ModelOptions,
    execution: ExecutionOptions,
    at: Annotated[
        str | None, make_vector_option("--at", "Inputs when present (1), or rows to explain")
    ] = None,
    baseline: Annotated[
        str | None, make_vector_option("--baseline", "Inputs when absent (0), or a background")
    ] = None,
    wrt: Wrt = None,
    max_order: Annotated[
        int | None, Option(metavar="N", help="Compute only the combinations up to this size.")
    ] = None,
    budget: Annotated[
        int | None, Option(metavar="N", help="Fit a sparse polynomial to N calls of the model.")
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="Chooses those calls.")] = 0,
    scale: Annotated[
        str | None,
        Option(metavar="margin|probability|prediction", help="What to explain of a booster."),
    ] = None,
    target: Annotated[
        str | None,
        Option(
            metavar="A,B,...", help="A table's value columns (its last), or the outputs to keep."
        ),
    ] = None,
    top: Annotated[int, Option(metavar="N", help="How many combinations to list.")] = 10,
    report: Annotated[Path | None, Option(metavar="FILE", help="Write an HTML page.")] = None,
    output: Output = None,
    json: Json = False,
    device: Device = "cpu",
) -> None:
    """Find which combinations of present-or-absent features drive a model.

    MODEL may also be a file of XGBoost or LightGBM, a trained machine, a saved result, or a table
    (.csv, .tsv, .txt or -) with two-level columns and a row for each combination. For one row, -o
    saves the polynomial; for several, it writes their Shapley values as CSV.
    """
    from polycast.api.multilinear_batch import MultilinearBatch
    from polycast.base.arrays import as_count
    from polycast.cli import attributions
    from polycast.importers.trees.load import find_tree_library

    as_count(top, "--top")
    for flag, value in (("--max-order", max_order), ("--budget", budget)):
        if value is not None:
            as_count(value, flag)
    if report is not None:
        check_output(report, [source.model, at, baseline, output])
    options = {"at": at, "baseline": baseline, "wrt": wrt, "budget": budget, "scale": scale}
    options = {name: value for name, value in options.items() if value is not None}
    library = find_tree_library(source.model)
    if not library and (str(source.model) == "-" or source.model.suffix.lower() in _TABLE_SUFFIXES):
        if source.get_keywords() or options:
            raise InputError("A table holds its own features. Leave out the options for models.")
        result = _analyze_table(source.model, target, max_order)
    else:
        with execution.start_executor(output) as keywords:
            result = _analyze_model(
                source, library, target, max_order, options, keywords | {"seed": seed}
            )
    if isinstance(result, MultilinearBatch):
        if output is not None and output.suffix.lower() == ".npz":
            raise InputError(f"Several rows are written as CSV, not as {output}. Give -o FILE.csv.")
        attributions.write_batch(result, top, output, json)
    else:
        if output is not None:
            result.save(output)
        attributions.write_polynomial(result, top, output, json)
    if report is not None:
        result.report(report)


def _analyze_table(path: Path, target: str | None, max_order: int | None) -> Multilinear:
    from polycast.api.interactions import multilinear
    from polycast.cli.values import split_list
    from polycast.files.table import read_table

    table = read_table(path)
    if table.n_columns == 1:
        return multilinear(table.read_numbers(), max_order=max_order).rename(outputs=table.header)
    _, targets = table.split_columns(None if target is None else split_list(target))
    columns = {name: table.read_column(name) for name in table.names}
    for name in [name for name, column in columns.items() if column.dtype.kind == "O"]:
        with suppress(InputError):  # True and False are numbers here
            columns[name] = table.read_numbers([name])[:, 0]
    return multilinear(columns, max_order=max_order, outputs=targets)


def _analyze_model(
    source: ModelOptions,
    library: str | None,
    target: str | None,
    max_order: int | None,
    options: dict[str, Any],
    keywords: dict[str, Any],
) -> Any:
    """`options` holds the texts of the options that were given, and `keywords` the rest."""
    from polycast.api.interactions import multilinear
    from polycast.api.load import load
    from polycast.cli import attributions
    from polycast.cli.values import read_indices, split_list
    from polycast.importers import load_model
    from polycast.importers.trees.load import load_ensemble

    model: Any
    labels: dict[int, Any] = {}  # the known labels of each text column
    model_keywords = source.get_keywords()
    if library is not None:
        if model_keywords.keys() - {"names"}:
            raise InputError(
                "Of the options that load a model, a tree ensemble takes only --names."
            )
        model, keywords = load_ensemble(source.model, library), keywords | model_keywords
        names, labels = (
            model_keywords.get("names") or model.list_input_names(),
            model.rules.categories,
        )
    else:
        model = load(source.model) if source.model.suffix.lower() == ".npz" else source.load()
        if getattr(model, "kind", None) in MULTILINEAR_KINDS:
            if model_keywords or options or (target, max_order) != (None, None):
                raise InputError(f"{source.model} is already computed. Use only --top and --json.")
            return model
        if hasattr(model, "kind") and model_keywords:
            model = load_model(model, **model_keywords)
        names = getattr(model, "form_", model).input_names
        encoding = getattr(model, "encoding_", None)
        if encoding is not None and options.keys() & {"at", "baseline"}:
            names, labels = encoding.names, dict(enumerate(encoding.levels))
    for flag in options.keys() & {"at", "baseline"}:
        options[flag] = attributions.read_rows(options[flag], names, labels, f"--{flag}")
    options["wrt"] = read_indices(options.get("wrt"), names, "--wrt")
    outputs = None
    if target is not None:  # a class's label goes before an index
        known = set(map(str, getattr(model, "classes_", getattr(model, "classes", None) or ())))
        outputs = [x if x in known or not x.isdecimal() else int(x) for x in split_list(target)]
    return multilinear(model, max_order=max_order, outputs=outputs, **options, **keywords)
