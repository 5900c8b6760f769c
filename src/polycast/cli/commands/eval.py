"""polycast eval"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from polycast.base.errors import InputError
from polycast.cli.commands.predict import predict_table
from polycast.cli.describe import MACHINE_KINDS, MULTILINEAR_KINDS
from polycast.cli.execution import Device
from polycast.cli.options import Extrapolate, Json, Output, SavedFile, TableFile
from polycast.cli.output import write_csv, write_json

if TYPE_CHECKING:
    from polycast.files.table import Table

EXAMPLES = """
polycast eval model.npz points.csv
polycast eval model.npz points.csv -o values.csv
echo 0.1,-2 | polycast eval model.npz - --json
"""


def command(
    saved: SavedFile,
    table: TableFile,
    extrapolate: Extrapolate = False,
    output: Output = None,
    json: Json = False,
    device: Device = "cpu",
) -> None:
    """Evaluate a saved result at a table of points, and write CSV.

    Columns are matched to inputs by name, in any order. Without names, they go by position.
    """
    from polycast.api.load import load
    from polycast.cli.values import read_points
    from polycast.files.array_file import is_array_file
    from polycast.files.table import read_table
    from polycast.polynomial.representation import as_representation

    result = load(saved)
    if result.kind in MACHINE_KINDS:
        predict_table(result, table, output, json)
        return
    as_representation(result, partial=True)  # refuses a tube
    if is_array_file(table):
        points = read_points(table, result.input_names)
    else:
        sheet = read_table(table, result.input_names)
        points = sheet.read_points(result.input_names)
        if not extrapolate:
            _require_fixed_values(sheet, result.representation.fixed_inputs)
    values = result(points) if result.kind in MULTILINEAR_KINDS else result(points, extrapolate)
    if json:
        write_json({"output_names": result.output_names, "values": values}, output)
    else:
        write_csv(result.output_names, values, path=output)


def _require_fixed_values(table: Table, fixed: Mapping[str, float]) -> None:
    """Refuse points that move an input which the polynomial does not follow."""
    for name, value in fixed.items():
        if table.has_any_column([name]) and (table.read_numbers([name]) != value).any():
            raise InputError(
                f"This polynomial holds {name} at {value}, but {table.source} gives it other "
                "values. Expand in that input too, or pass --extrapolate to ignore the column."
            )
