"""polycast predict"""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from polycast.base.errors import InputError
from polycast.cli.commands.train import Format
from polycast.cli.options import Json, Output, SavedFile, TableFile
from polycast.cli.output import write_csv, write_json

EXAMPLES = """
polycast predict votes.npz new_votes.csv
polycast predict ratings.npz pairs.csv --allow-unknown -o predicted.csv
polycast predict prices.npz houses.csv --interval 0.9
polycast predict clicks.npz test.libsvm --json
"""


def command(
    saved: SavedFile,
    table: TableFile,
    allow_unknown: Annotated[
        bool, Option("--allow-unknown", help="Let a category unseen in training set no feature.")
    ] = False,
    interval: Annotated[
        float | None,
        Option(
            metavar="COVERAGE", help="Also give prediction intervals, such as 0.9 (fm and mvm)."
        ),
    ] = None,
    format: Format = None,
    output: Output = None,
    json: Json = False,
) -> None:
    """Predict each row of a table or a libsvm file with a trained machine.

    Columns are matched by name. A classifier also gives the probability of each class.
    """
    from polycast.api.load import load

    machine = load(saved)
    if machine.kind not in ("regressor", "classifier"):
        raise InputError(f"{saved} holds a {machine.kind} result, not a machine. Use eval.")
    if allow_unknown:
        machine.set_params(handle_unknown="ignore")
    predict_table(machine, table, output, json, format, interval)


def predict_table(
    machine: Any,
    table: Path,
    output: Path | None,
    json: bool,
    format: str | None = None,
    coverage: float | None = None,
) -> None:
    """Write the machine's predictions for the rows of a file."""
    from polycast.machines.datasets import is_libsvm

    if is_libsvm(table, format):
        rows = _read_sparse_rows(machine, table)
    else:
        rows = _read_feature_columns(machine, table, format)
    if machine.kind == "regressor":
        document = {"predictions": machine.predict(rows)}
        header, columns = [machine.target_name_], [document["predictions"]]
        if coverage is not None:
            document["intervals"] = machine.predict_interval(rows, coverage)
            header, columns = [*header, "lower", "upper"], [*columns, document["intervals"]]
    elif coverage is not None:
        raise InputError("--interval is for regressors. A classifier gives probabilities.")
    else:
        probabilities = machine.predict_proba(rows)
        columns = [machine.classes_[probabilities.argmax(axis=1)], probabilities]
        header = [machine.target_name_, *(f"P({label})" for label in machine.classes_)]
        document = {
            "predictions": columns[0],
            "classes": machine.classes_,
            "probabilities": probabilities,
        }
    if json:
        write_json(document, output)
    else:
        write_csv(header, *columns, path=output)


def _read_sparse_rows(machine: Any, path: Path) -> Any:
    from polycast.machines.datasets import read_libsvm

    if hasattr(machine, "feature_names_in_") or machine.encoding_ is not None:
        raise InputError("This machine was trained on named columns. Give it a table of them.")
    rows, _ = read_libsvm(path)
    if rows.shape[1] > machine.n_features_in_ and machine.handle_unknown != "ignore":
        raise InputError(
            f"{path} has index {rows.shape[1] - 1}, but training saw none above "
            f"{machine.n_features_in_ - 1}. Check the file, or skip those with --allow-unknown."
        )
    rows.resize(rows.shape[0], machine.n_features_in_)
    return rows


def _read_feature_columns(machine: Any, path: Path, format: str | None) -> dict[str, Any]:
    from polycast.machines.datasets import read_columns

    encoding = machine.encoding_
    names = machine.form_.input_names if encoding is None else encoding.names
    table = read_columns(path, format, names)
    if table.header is None and set(table.names) == {*names, machine.target_name_}:
        indices = [table.find_column(name) for name in names]  # laid out as in training
    else:
        indices = table.match_columns(names)
    texts = [False] * len(names) if encoding is None else encoding.is_text
    return {
        name: table.read_labels(j) if is_text else table.read_numbers([j], allow_missing=True)[:, 0]
        for name, j, is_text in zip(names, indices, texts, strict=True)
    }
