"""Arrays in NumPy's .npy files."""

from pathlib import Path

import numpy as np

from polycast.base.arrays import Floats, as_floats, require_finite
from polycast.base.errors import InputError
from polycast.files.access import PathLike
from polycast.files.sheet import Labels


def is_array_file(path: PathLike) -> bool:
    """Return whether `path` names a .npy file."""
    return Path(path).suffix.lower() == ".npy"


def read_array(path: PathLike) -> Floats:
    """Return the finite values in a .npy file."""
    try:  # mapping checks the declared shape against the file's size before anything is allocated
        array = np.lib.format.open_memmap(path, mode="r")
    except Exception as error:  # NumPy's header parser raises many kinds
        raise InputError(f"Cannot read {path}: {error}. Give a file from numpy.save.") from error
    values = as_floats(np.array(array), f"The array in {path}")
    require_finite(values, f"The array in {path}")
    return values


class ArraySheet:
    """A .npy file as a table with no header; see `Sheet`."""

    header, decimal_comma_hint = None, ""

    def __init__(self, path: PathLike) -> None:
        array = read_array(path)
        if array.ndim not in (1, 2) or not array.size:
            raise InputError(f"{path} has the shape {array.shape}; expected (rows, columns).")
        self.source, self._array = str(path), array.reshape(len(array), -1)
        self.row_count, self.width = self._array.shape

    def is_empty(self, column: int) -> bool:
        return False

    def read_values(self, column: int) -> Floats:
        return self._array[:, column]

    def read_labels(self, column: int) -> Labels:
        return np.array(
            [repr(x).removesuffix(".0") for x in self._array[:, column].tolist()], object
        )

    def find_line(self, row: int) -> int:
        return row + 1
