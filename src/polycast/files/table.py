"""Tables as people save them: numbers and labels, in columns that are found by name."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats, format_list
from polycast.base.errors import InputError
from polycast.base.names import NameIndex, match_names
from polycast.files.access import PathLike
from polycast.files.array_file import ArraySheet, is_array_file
from polycast.files.cells import MISSING_LABEL, TRUTH_VALUES, explain_invalid_cell
from polycast.files.sheet import Labels, Sheet

type Column = int | str


def read_table(path: PathLike, expected_names: Sequence[str] = ()) -> Table:
    """Read a text table or a .npy file, or standard input for "-".

    `expected_names` help to tell a header from a title.
    """
    return Table(ArraySheet(path) if is_array_file(path) else Sheet(path, expected_names))


class Table:
    """Columns of cells. A column is selected by its index or its name.

    `header` is None if the file has none; `names` then holds x0, x1 and so on. Columns with
    neither name nor content are left out, and so are the unnamed row labels that pandas and R
    write, which `row_labels` holds.
    """

    def __init__(self, sheet: Sheet | ArraySheet) -> None:
        self._sheet, self.source, self.n_rows = sheet, sheet.source, sheet.row_count
        header = sheet.header
        titles = [unicodedata.normalize("NFC", name) for name in header or [""] * sheet.width]
        self._columns = [j for j, title in enumerate(titles) if title or not sheet.is_empty(j)]
        self._has_row_labels = header is not None and [
            j for j in self._columns if not titles[j]
        ] == [0]
        del self._columns[: self._has_row_labels]
        self.n_columns = len(self._columns)
        self.names = tuple(titles[j] or f"x{i}" for i, j in enumerate(self._columns))
        self.header = None if header is None else self.names
        self._index = NameIndex(self.names, self.source)

    @property
    def row_labels(self) -> list[str] | None:
        """The cells of an unnamed first column under a header, if there is one."""
        return self._sheet.read_labels(0).tolist() if self._has_row_labels else None

    def find_column(self, column: Column) -> int:
        """Return the index of a column. Text that is no column's name may be its index."""
        if isinstance(column, str) and (index := self._index.find(column)) is not None:
            return index
        text = str(column).strip()
        if re.fullmatch(r"-?\d{1,9}", text) and -self.n_columns <= int(text) < self.n_columns:
            return int(text) % self.n_columns
        raise InputError(
            f"{self.source} has no column {column!r}. Use a number from 0 to "
            f"{self.n_columns - 1}, or one of: {format_list(self.names)}."
        )

    def has_any_column(self, names: Sequence[str]) -> bool:
        """Return whether the header has any of `names`."""
        return self.header is not None and any(name in self._index for name in names)

    def match_columns(self, names: Sequence[str]) -> list[int]:
        """Return the column for each of `names`, as `match_names` finds it."""
        if self.n_columns != len(names) and not self.has_any_column(names):
            hint = self._sheet.decimal_comma_hint if self.n_columns > len(names) else ""
            raise InputError(
                f"{self.source} has {self.n_columns} columns, but needs {len(names)}: "
                f"{format_list(names)}. Give one column for each, or name them in a header.{hint}"
            )
        return match_names(self.header, names, self.source, allow_extra=True)

    def split_columns(
        self, targets: Column | Sequence[Column] | None = None, ignored: Sequence[Column] = ()
    ) -> tuple[list[int], list[int]]:
        """Return the feature and target columns. The default target is the last not ignored."""
        excluded = set(map(self.find_column, ignored))
        remaining = [i for i in range(self.n_columns) if i not in excluded]
        requested = [targets] if isinstance(targets, int | str) else targets or remaining[-1:]
        target_columns = list(map(self.find_column, requested))
        if conflicts := [self.names[i] for i in target_columns if i in excluded]:
            raise InputError(f"{self.source}: column {conflicts[0]!r} is a target and is ignored.")
        features = [i for i in remaining if i not in target_columns]
        if not features:
            raise InputError(f"{self.source} has no column beside the target. Add the inputs.")
        return features, target_columns

    def is_numeric(self, column: Column) -> bool:
        """Return whether a column is meant as numbers; `read_numbers` reports any other cell."""
        values = self._sheet.read_values(self._columns[self.find_column(column)])
        text_count = np.isnan(values).sum()
        if not text_count:
            return True
        is_numeral = [label[:1].isdecimal() for label in self.read_labels(column)[values == np.inf]]
        return bool(np.isfinite(values).sum() + sum(is_numeral) >= text_count)

    def read_points(self, names: Sequence[str]) -> Floats:
        """Return (rows, names): the numbers in the columns that `match_columns` finds."""
        return self.read_numbers(self.match_columns(names))

    def read_numbers(
        self, columns: Sequence[Column] | None = None, allow_missing: bool = False
    ) -> Floats:
        """Return (rows, columns) finite numbers, or raise at the first cell that is not one.

        With `allow_missing`, a cell such as "", NA or ? is NaN.
        """
        indices = range(self.n_columns) if columns is None else [*map(self.find_column, columns)]
        numbers = np.empty((len(indices), self.n_rows))
        for values, index in zip(numbers, indices, strict=True):
            values[:] = self._sheet.read_values(self._columns[index])
            if np.isnan(values[0]):
                values[:] = [TRUTH_VALUES.get(x.lower(), np.nan) for x in self.read_labels(index)]
        is_valid = np.isfinite(numbers.T)
        for position in np.flatnonzero(~is_valid.all(axis=0) & allow_missing):
            rows = np.flatnonzero(~is_valid[:, position])
            labels = self.read_labels(indices[position])[rows]
            is_valid[rows, position] = [
                bool(MISSING_LABEL.fullmatch(x)) or x == "?" for x in labels
            ]
            numbers[position, rows] = np.nan
        if not is_valid.all():
            row, offset = divmod(int(is_valid.argmin()), len(indices))
            cell = self.read_labels(indices[offset])[row]
            raise self._make_cell_error(row, indices[offset], explain_invalid_cell(cell))
        return np.ascontiguousarray(numbers.T)

    def read_labels(self, column: Column, allow_missing: bool = True) -> Labels:
        """Return a column's cells as spelled, as an object array of str."""
        index = self.find_column(column)
        labels = self._sheet.read_labels(self._columns[index])
        if not allow_missing and (missing := set(filter(MISSING_LABEL.fullmatch, set(labels)))):
            row = next(i for i, label in enumerate(labels.tolist()) if label in missing)
            problem = f"the label is missing ({labels[row]!r}). Fill it in, or remove the row"
            raise self._make_cell_error(row, index, problem)
        return labels

    def read_column(self, column: Column, allow_missing: bool = False) -> NDArray[Any]:
        """Return a column as numbers if it is numeric, and else as labels."""
        if self.is_numeric(column):
            return self.read_numbers([column], allow_missing)[:, 0]
        return self.read_labels(column)

    def _make_cell_error(self, row: int, column: int, problem: str) -> InputError:
        name = repr(self.names[column]) if self.header else column + 1
        line = self._sheet.find_line(row)
        return InputError(f"{self.source}, line {line}, column {name}: {problem}.")
