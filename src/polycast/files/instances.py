"""The files of VNN-COMP: a list of instances, and the result of one."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from polycast.base.errors import InputError
from polycast.base.names import NameIndex

# The names that each column may have in a header.
_COLUMN_NAMES = {
    "model": ("model", "onnx", "network", "onnx_path"),
    "property": ("property", "vnnlib", "vnnlib_path"),
    "timeout": ("timeout", "time_limit"),
    "expected": ("expected",),
}


class Instance(NamedTuple):
    model: Path
    property: Path
    timeout: float | None
    expected: str | None  # "sat" or "unsat"


def read_instances(path: Path) -> list[Instance]:
    """Read rows of model, property and timeout, or columns that a header names.

    The paths in it are relative to its directory.
    """
    from polycast.files.table import read_table  # slow to import, and one instance needs none

    table = read_table(path, [name for names in _COLUMN_NAMES.values() for name in names])
    columns = [table.read_labels(j).tolist() for j in range(table.n_columns)]
    records = [*([table.header] if table.header else []), *zip(*columns, strict=True)]
    rows = [[cell.strip() for cell in row] for row in records]
    indices: dict[str, int | None] = dict(zip(_COLUMN_NAMES, (0, 1, 2, None), strict=True))
    if rows and not Path(rows[0][0]).suffix:  # a header, since it names no file
        header = NameIndex(rows.pop(0))
        for key, names in _COLUMN_NAMES.items():
            indices[key] = next((j for j in map(header.find, names) if j is not None), None)
    if not rows or table.n_columns < 2 or None in (indices["model"], indices["property"]):
        raise InputError(
            f"{path} is not a list of instances. Give rows of model, property and timeout, or a "
            "header with the columns model and property."
        )
    instances = []
    for number, row in enumerate(rows, 1):
        model, specification, timeout, expected = (
            "" if j is None or j >= len(row) else row[j] for j in indices.values()
        )
        files = (_find_file(path.parent / name) for name in (model, specification))
        instances.append(Instance(
            next(files), next(files), _read_timeout(timeout, f"{path}, instance {number}"),
            expected.lower() if expected.lower() in ("sat", "unsat") else None,
        ))  # fmt: skip
    return instances


def _find_file(path: Path) -> Path:
    """The competition's lists name x.onnx where its repositories hold x.onnx.gz."""
    return Path(f"{path}.gz") if not os.path.exists(path) and os.path.exists(f"{path}.gz") else path


def _read_timeout(text: str, location: str) -> float | None:
    try:
        timeout = float(text) if text else None
    except ValueError:
        timeout = math.nan
    if timeout is not None and not timeout > 0:
        raise InputError(
            f"{location} has the timeout {text!r:.40}. Give a number of seconds above 0."
        )
    return timeout


def format_result(verdict: str, inputs: Sequence[float] = (), outputs: Sequence[float] = ()) -> str:
    """Return the verdict's line, followed for "sat" by the counterexample's assignments."""
    assignments = [
        f"({letter}_{index} {value!r})"
        for letter, values in (("X", inputs), ("Y", outputs))
        for index, value in enumerate(values)
    ]
    return f"{verdict}\n({'\n '.join(assignments)})\n" if assignments else f"{verdict}\n"
