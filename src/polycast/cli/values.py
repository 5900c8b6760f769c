"""Arrays from the text of options and from tables. Commands import this inside their functions."""

import math
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from polycast.base.arrays import Floats, as_indices, as_points, format_list, require_finite
from polycast.base.errors import InputError
from polycast.base.names import match_names
from polycast.files.access import PathLike
from polycast.files.array_file import is_array_file, read_array
from polycast.files.table import Table, read_table


def split_list(text: str) -> list[str]:
    """Return the items of a comma-separated list."""
    return [item.strip() for item in text.split(",")]


def read_indices(text: str | None, names: Sequence[str], flag: str) -> tuple[int, ...] | None:
    """Return the indices of the `names` that a list such as `angle,2` selects, or None."""
    if text is None:
        return None
    items = [x if x in names else _parse_name_or_index(x) for x in split_list(text)]
    return as_indices(items, names, flag)


def read_points(path: PathLike, names: Sequence[str]) -> Floats:
    """Return (rows, inputs) finite values from a table or a .npy file, in the order of `names`."""
    if is_array_file(path):
        return as_points(read_array(path), names, f"The points in {path}")[0]
    return read_table(path, names).read_points(names)


def read_vectors(text: str, names: Sequence[str], flag: str) -> Floats:
    """Return (rows, inputs) from a list, from one number for all inputs, or from a file."""
    values = _parse_number_list(text, flag)
    if values is None and is_array_file(text):
        return read_points(text, names)
    if values is None:
        table = read_table(text, names)
        if (values := _read_column_vector(table, names)) is None:
            return table.read_points(names)
    if len(values) not in (1, len(names)):
        hint = " Write decimals with a point, not a comma." if len(values) > len(names) else ""
        raise InputError(
            f"{flag} has {len(values)} values, but needs {len(names)} ({format_list(names, 6)}). "
            f"Give one for each, or one number for all.{hint}"
        )
    return np.full((1, len(names)), values)


def _read_column_vector(table: Table, names: Sequence[str]) -> Floats | None:
    """Return one vector that is written downwards, or None if the table has one in each row."""
    if table.has_any_column(names) or table.n_columns > 2:
        return None
    if table.n_columns == 2 and table.is_numeric(0):
        return None
    labels = table.row_labels if table.n_columns == 1 else table.read_labels(0).tolist()
    if labels is None or all(map(str.isdecimal, labels)):
        return table.read_numbers()[:, 0] if table.n_rows in (1, len(names)) else None
    return table.read_numbers([-1])[match_names(labels, names, table.source, allow_extra=True), 0]


def read_vector(text: str, names: Sequence[str], flag: str) -> Floats:
    """Return (inputs,) as `read_vectors` does, for an option that takes a single vector."""
    vectors = read_vectors(text, names, flag)
    if len(vectors) != 1:
        raise InputError(f"{flag} takes one point, but {text} has {len(vectors):,}. Keep one row.")
    return vectors.ravel()


def read_optional_vector(text: str | None, names: Sequence[str], flag: str) -> Floats | None:
    """As `read_vector`, for an option that may be omitted."""
    return None if text is None else read_vector(text, names, flag)


def read_numbers(text: str, flag: str) -> Floats:
    """Return a list as (n,), a table as (rows, columns), or a .npy file in its own shape."""
    values = _parse_number_list(text, flag)
    if values is not None:
        return values
    return read_array(text) if is_array_file(text) else read_table(text).read_numbers()


def read_fixed(items: Sequence[str]) -> dict[str | int, Any]:
    """Return `load_model`'s `fixed`, from NAME=VECTOR items."""
    fixed: dict[str | int, Any] = {}
    for item in items:
        name, _, text = item.partition("=")
        key = _parse_name_or_index(name)
        if not name or not text or key in fixed:
            raise InputError(f"--fix takes NAME=VECTOR, once for each name; got {item!r}.")
        values = read_numbers(text, f"--fix {name}")
        fixed[key] = values.item() if values.size == 1 else values
    return fixed


def read_example(shapes: Sequence[str], files: Sequence[str]) -> Any:
    """Return `load_model`'s `example`, from [NAME=]SHAPE and [NAME=]FILE items, or None."""
    examples = []
    for item in shapes:
        name, _, text = item.rpartition("=")
        sizes = [int(s) if re.fullmatch(r" *\d{1,9} *", s) else 0 for s in re.split("[,x]", text)]
        if not 0 < math.prod(sizes) < 2**40 or len(sizes) > 32:
            raise InputError(f"--shape takes an input's sizes, such as 1,20,3; got {item!r}.")
        examples.append((name, np.broadcast_to(0.0, sizes)))
    for item in files:
        name, _, text = ("", "", item) if os.path.exists(item) else item.rpartition("=")
        examples.append((name, read_numbers(text, "--example")))
    named = dict(examples)
    if len(named) < len(examples) or ("" in named and len(named) > 1):
        raise InputError("Give each input one --shape or --example, starting with NAME=.")
    return named.get("", named or None)


def _parse_name_or_index(text: str) -> str | int:
    return int(text) if re.fullmatch(r"-?\d{1,18}", text) else text


def _parse_number_list(text: str, flag: str) -> Floats | None:
    """Return the numbers that `text` lists, or None if it names a file."""
    items = re.split(r"\s*,\s*|\s+", text.replace("−", "-").strip("[]() "))
    try:
        values = np.array([float(item) for item in items])
    except ValueError:
        if text == "-" or os.path.exists(text):
            return None
        raise InputError(
            f"{flag} is {text!r}, which is neither numbers nor a file. Give a list (0.1,-2) "
            "or the name of a file."
        ) from None
    require_finite(values, flag)
    return values
