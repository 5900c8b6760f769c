"""Rows that may hold text, categories and missing cells, as a matrix of numbers.

A column of labels holds indices into its list of labels, and a missing cell is NaN. Rows are mixed
in this form, and turned back into a table only to call a model.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from polycast.base.arrays import Floats, as_floats
from polycast.base.errors import InputError
from polycast.base.names import get_labels, match_names


@dataclass
class RowCodec:
    """Converts between a user's rows and matrices. It learns the labels of the rows it encodes."""

    names: tuple[str, ...]
    frame_columns: Sequence[str] | None = None  # if the model takes a data frame in any case
    labels: dict[int, dict[Hashable, int]] = field(default_factory=dict)
    dtypes: dict[int, Any] = field(default_factory=dict)  # pandas' categorical and date types
    has_named_rows: bool = False

    def encode_tables(self, tables: Mapping[str, object]) -> list[Floats]:
        """Encode each {parameter: value} as (rows, columns).

        A value is one cell for every column, one row or a table, by position or by name.
        """
        columns = {name: self._split_columns(table, name) for name, table in tables.items()}
        for index in range(len(self.names)):
            parts = [table[index] for table in columns.values() if isinstance(table, list)]
            if any(map(_has_labels, parts)):
                self.labels.setdefault(index, {})
            for part in parts:
                if hasattr(part.dtype, "categories") or part.dtype.kind in "Mm":
                    self.dtypes.setdefault(index, part.dtype)
        return [self._encode_columns(table, name) for name, table in columns.items()]

    def decode_rows(self, values: Floats) -> Any:
        """Rebuild what a model takes: an array, or a data frame if it has names or labels."""
        if self.frame_columns is None and not self.labels:
            return values
        import pandas as pd

        columns = {
            name: self.decode_column(index, values[:, index])
            for index, name in enumerate(self.frame_columns or self.names)
        }
        return pd.DataFrame(columns, copy=False)

    def decode_column(self, index: int, values: Floats) -> Any:
        dtype: Any = self.dtypes.get(index)
        if index not in self.labels and dtype is None:
            return values
        import pandas as pd

        if index not in self.labels:  # dates or durations, as seconds
            is_date = dtype.kind == "M"
            times = pd.to_datetime(values, unit="s") if is_date else pd.to_timedelta(values, "s")
            is_zoned = getattr(dtype, "tz", None) is not None
            return (times.tz_localize("UTC") if is_zoned else times).astype(dtype)
        labels, codes = list(self.labels[index]), np.nan_to_num(values, nan=-1).astype(np.int64)
        if not hasattr(dtype, "categories"):
            return np.array([*labels, np.nan], object)[codes]
        if labels != dtype.categories.tolist():
            known = dtype.categories.tolist()
            dtype = pd.CategoricalDtype(list(dict.fromkeys(known + labels)), dtype.ordered)
            codes = np.append(dtype.categories.get_indexer(labels), -1)[codes]
        return pd.Categorical.from_codes(codes, dtype=dtype, validate=False)

    def _split_columns(self, table: Any, parameter: str) -> list[Any] | Floats:
        """List the columns in the order of `names`, or return a matrix of numbers."""
        count = len(self.names)
        if (labels := get_labels(table)) is not None:
            self.has_named_rows = True
            indices = match_names(labels, self.names, parameter, allow_extra=True)
            if hasattr(table, "iloc") and table.ndim == 2:
                columns = [column.array for _, column in table.items()]
            elif hasattr(table, "iloc") or isinstance(table, Mapping):
                columns = [cells for _, cells in table.items()]
            else:
                columns = [table[label] for label in labels]
            return [_as_column(columns[index]) for index in indices]
        if hasattr(table, "toarray"):
            table = table.toarray()
        is_numeric = (
            hasattr(table, "detach") or getattr(table, "dtype", np.dtype("O")).kind in "biuf"
        )
        cells = as_floats(table, parameter) if is_numeric else np.asarray(table, object)
        if cells.ndim == 0:
            cells = np.full(count, cells)
        if cells.size != count and (cells.ndim < 2 or cells.size != len(cells) * count):
            raise InputError(
                f"{parameter} has the shape {cells.shape}; expected one value, one row of {count} "
                f"real numbers or labels, or a table of shape (rows, {count})."
            )
        cells = cells.reshape(-1, count)
        return cells if is_numeric else list(cells.T)

    def _encode_columns(self, columns: list[Any] | Floats, parameter: str) -> Floats:
        if isinstance(columns, np.ndarray) and not self.labels:
            matrix = columns
        else:
            columns = list(columns.T) if isinstance(columns, np.ndarray) else columns
            lengths = set(map(len, columns))
            if len(lengths - {1}) > 1:
                raise InputError(f"{parameter} has columns of the lengths {lengths}; expected one.")
            matrix = np.empty((min(lengths) and max(lengths), len(columns)))
            for index, column in enumerate(columns):
                matrix[:, index] = self._encode_column(index, column, parameter)
        if not len(matrix):
            raise InputError(f"{parameter} has no rows. Give at least one.")
        return matrix

    def _encode_column(self, index: int, column: Any, parameter: str) -> Floats:
        if index not in self.labels:
            return as_numbers(column, f"{parameter}[{self.names[index]!r}]")
        if hasattr(column, "codes"):
            codes, labels = column.codes, column.categories
        else:
            import pandas as pd

            codes, labels = pd.factorize(np.asarray(column, object))
        known = self.labels[index]
        lookup = [known.setdefault(label, len(known)) for label in labels.tolist()]
        return np.asarray(np.array([*lookup, np.nan])[codes])


def as_numbers(column: Any, parameter: str) -> Floats:
    """Convert a column to floats. None, pandas' NA and masked cells become NaN."""
    if isinstance(column, np.ma.MaskedArray):
        column = np.ma.filled(column.astype(object), np.nan)
    cells = np.asarray(column)
    if cells.dtype.kind == "O":
        cells = np.where(list(map(is_missing, cells)), np.nan, cells)
    return as_floats(cells, parameter)


def is_missing(cell: object) -> bool:
    return type(cell).__name__ in ("NoneType", "NAType", "NaTType") or cell != cell


def _as_column(cells: Any) -> Any:
    if hasattr(cells, "iloc"):
        return cells.array
    return cells if getattr(cells, "ndim", 0) == 1 else np.asarray(cells, object).reshape(-1)


def _has_labels(column: Any) -> bool:
    if hasattr(column.dtype, "categories"):
        return True
    cells: Sequence[object] = np.asarray(column).tolist() if column.dtype.kind in "OUT" else []
    return any(isinstance(cell, str) for cell in cells)
