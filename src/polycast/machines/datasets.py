"""Rows to train on or to predict, from a table or a libsvm file."""

import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats, require_finite
from polycast.base.errors import InputError
from polycast.files.access import read_text
from polycast.files.sheet import MAX_TABLE_BYTES
from polycast.files.table import Table, read_table
from polycast.machines.form import Matrix

LIBSVM_SUFFIXES = (".svm", ".libsvm", ".libfm", ".svmlight")


def is_libsvm(path: Path, format: str | None) -> bool:
    if format not in (None, "csv", "libsvm"):
        raise InputError(f"There is no format {format!r}. Use csv or libsvm.")
    return path.suffix.lower() in LIBSVM_SUFFIXES if format is None else format == "libsvm"


def read_libsvm(path: Path) -> tuple[Matrix, Floats]:
    """Read sparse rows and labels. Index i is always column i, so that two files agree."""
    from sklearn.datasets import load_svmlight_file

    source = io.BytesIO(read_text(path, MAX_TABLE_BYTES).encode())
    try:
        rows, labels = load_svmlight_file(source, zero_based=True)
    except (ValueError, OverflowError, IndexError) as error:
        raise InputError(
            f"{path} is not a libsvm file ({str(error)[:120]}). Write each line as a label, then "
            "index:value pairs with ascending indices."
        ) from error
    if not len(labels):
        raise InputError(f"{path} has no rows of data. Give one line for each.")
    require_finite(rows.data, f"The values in {path}")
    require_finite(labels, f"The labels in {path}")
    return rows, labels


def read_columns(path: Path, format: str | None, expected: Sequence[str] = ()) -> Table:
    """Read a table, unless it is a libsvm file whose pairs would be taken for categories."""
    table = read_table(path, expected)
    last = table.n_columns - 1
    if format is None and table.n_columns > 1 and not table.is_numeric(last):
        cells = [str(table.read_labels(column)[0]) for column in range(1, table.n_columns)]
        if all(re.fullmatch(r"\d+:\S+", cell) for cell in cells):
            raise InputError(f"{path} looks like libsvm. Say --format libsvm, or --format csv.")
    return table


def read_classes(table: Table, column: int) -> NDArray[Any]:
    """Read class labels: as integers if that loses nothing, and else as they are spelled."""
    labels = table.read_labels(column, allow_missing=False)
    if table.is_numeric(column) and not any(re.match(r"0\d", label) for label in set(labels)):
        numbers = cast_integral_labels(table.read_numbers([column])[:, 0])
        if numbers.dtype.kind == "i":
            return numbers
    return labels


def cast_integral_labels(labels: Floats) -> NDArray[Any]:
    """Convert class labels that were read as floats to integers, if they are."""
    is_integral = (labels == np.round(labels)).all() and abs(labels).max() < 2**53
    return labels.astype(np.int64) if is_integral else labels
