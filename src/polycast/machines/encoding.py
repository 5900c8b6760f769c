"""Columns with categories or missing cells, as numeric features."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from polycast.base.arrays import Floats, Indices, as_floats, as_indices, as_names, format_list
from polycast.base.errors import InputError
from polycast.base.names import get_labels, match_names
from polycast.files.cells import MISSING_LABEL
from polycast.importers.rows import as_numbers, is_missing

type Column = NDArray[Any]  # floats with NaN, or objects that are str or None

MISSING, UNKNOWN = -1, -2  # in place of a level's index


class Encoding:
    """`levels[j]` lists the sorted values of column j, or is None if the column is a number.

    Each value has a feature named "column=value"; of just two values, only the second has. A
    column that `has_missing` cells in training has one more feature, "column=(missing)". Where a
    cell is missing, a column's single feature takes its mean in training, `means[j]`.
    """

    def __init__(
        self,
        names: Sequence[str] | None,
        levels: Sequence[Any],
        has_missing: ArrayLike = False,
        means: ArrayLike = np.nan,
    ) -> None:
        self.names = as_names(names, len(levels), "x")
        self.levels = [None if values is None else _sort_levels(values) for values in levels]
        self.has_missing = np.broadcast_to(np.asarray(has_missing, np.bool_), len(levels))
        self.means = np.broadcast_to(as_floats(means, "means"), len(levels))

    @classmethod
    def from_columns(cls, table: Mapping[str, Any], categorical: Any) -> Self:
        """Text and pandas' categoricals are categories, and so is what `categorical` lists."""
        listed = () if categorical is None else as_indices(categorical, [*table], "categorical")
        levels, has_missing, means = list[Any](), [], []
        for j, (name, column) in enumerate(table.items()):
            cells = _as_cells(name, column)
            is_text = cells.dtype.kind == "O"
            known = cells[np.not_equal(cells, None) if is_text else ~np.isnan(cells)]  # type: ignore[call-overload]
            if len(known) and (is_text or j in listed or _is_categorical(column)):
                if not is_text and np.abs(known).max() >= 2**53:
                    raise InputError(
                        f"Column {name!r} has categories past 2^53, where distinct integers round "
                        "to one float. Give them as text."
                    )
                levels.append(_sort_levels(set(known.tolist())))
                known = known == levels[-1][-1]
            else:
                levels.append(None)
            has_missing.append(len(known) < len(cells))
            means.append(known.mean() if len(known) else 0.0)
        return cls([*table], levels, has_missing, means)

    @property
    def is_text(self) -> list[bool]:
        return [values is not None and isinstance(values[0], str) for values in self.levels]

    @property
    def widths(self) -> list[int]:
        """How many features each column has."""
        counts = [
            1 if values is None or len(values) == 2 else len(values) for values in self.levels
        ]
        return list(map(int, counts + self.has_missing))

    @property
    def feature_names(self) -> list[str]:
        features = []
        for name, values, has_missing in zip(
            self.names, self.levels, self.has_missing, strict=True
        ):
            if values is None:
                features.append(name)
            else:
                shown = values[len(values) == 2 :]
                texts = (v if isinstance(v, str) else repr(v).removesuffix(".0") for v in shown)
                features += [f"{name}={text}" for text in texts]
            features += [f"{name}=(missing)"] * int(has_missing)
        return features

    def transform(self, table: Mapping[str, Any], refuse_unknown: bool) -> Any:
        """Build the (rows, features) array; sparse if most of it is 0. `table` has `names`."""
        indices, data, start = [], [], 0
        for j, (name, width) in enumerate(zip(self.names, self.widths, strict=True)):
            cells, levels = _as_cells(name, table[name]), self.levels[j]
            offsets = np.zeros(len(cells), np.int64)
            if levels is None:
                values = as_floats(cells, f"Column {name!r}")
                missing = np.isnan(values)
            else:
                codes = _find_levels(name, cells, levels, refuse_unknown)
                missing, skipped = codes == MISSING, int(len(levels) == 2)
                offsets, values = (
                    np.maximum(codes - skipped, 0),
                    (codes >= skipped).astype(np.float64),
                )
            if missing.any() and (levels is None or len(levels) <= 2):
                if np.isnan(self.means[j]):
                    raise InputError(
                        f"Column {name!r} has no value in row {missing.argmax()}, and this machine "
                        "was saved without the means to fill it. Fill it in, or train again."
                    )
                values = np.where(missing, self.means[j], values)
            indices.append(start + offsets)
            data.append(values)
            if self.has_missing[j]:
                indices.append(np.full(len(cells), start + width - 1))
                data.append(1.0 * missing)
            start += width
        if len({len(column) for column in data}) != 1:
            raise InputError("X needs at least one column, and the same length in each.")
        if start == len(data):
            return np.column_stack(data)
        row_starts = np.arange(len(data[0]) + 1) * len(data)
        entries = np.column_stack(data).ravel(), np.column_stack(indices).ravel(), row_starts
        matrix = sparse.csr_array(entries, shape=(len(data[0]), start))
        matrix.eliminate_zeros()
        return matrix


def needs_encoding(table: Any) -> bool:
    """Return whether dense training data have labels or missing cells."""
    if hasattr(table, "iloc") and table.ndim == 2:
        has_labels = any(dtype.kind not in "biuf" for dtype in table.dtypes)
        return has_labels or bool(np.asarray(table.isna()).any())
    if isinstance(table, np.ma.MaskedArray):
        return True
    with suppress(TypeError, ValueError):
        return np.ndim(table) == 2 and bool(np.isnan(np.asarray(table, np.float64)).any())
    return False


def as_columns(table: Any, names: Sequence[str] | None = None) -> dict[str, Any]:
    """Split a table or one labelled row into its columns: those for `names`, if they are given."""
    if (labels := get_labels(table)) is None:
        array = table.toarray() if hasattr(table, "toarray") else np.asanyarray(table)
        if array.ndim != 2:
            raise InputError(f"X must be a table of rows; got the shape {array.shape}.")
        columns = list(array.T)
    elif isinstance(table, Mapping) or hasattr(table, "iloc"):
        columns = [column for _, column in table.items()]
    else:
        columns = [table[label] for label in labels]
    if names is None:
        is_named = labels is not None and not all(map(str.isdigit, labels))
        return dict(
            zip(as_names(labels if is_named else None, len(columns), "x"), columns, strict=True)
        )
    indices = match_names(labels, names, "X", count=len(columns), allow_extra=True)
    return {name: columns[index] for name, index in zip(names, indices, strict=True)}


def as_labels(values: ArrayLike, min_count: int = 1) -> NDArray[Any]:
    """Return class labels as a flat array of text or of numbers."""
    labels = np.asarray(values)
    if labels.ndim != 1 or len(labels) < min_count or labels.dtype.kind not in "Ubiuf":
        raise InputError(f"Give at least {min_count} labels, as a list of text or of numbers.")
    return labels


def _is_categorical(column: object) -> bool:
    return hasattr(getattr(column, "dtype", None), "categories")


def _sort_levels(values: Any) -> list[Any]:
    if not len(values):
        raise InputError("A categorical column has no values. Give it at least one.")
    is_text = all(isinstance(value, str) for value in values)
    return sorted(set(values if is_text else map(float, values)))


def _as_cells(name: str, column: Any) -> Column:
    """Return a column as floats, or as Python strings: one long cell then widens no other."""
    is_list = isinstance(column, list | tuple)
    cells = np.atleast_1d(np.asarray(column, object) if is_list else np.asanyarray(column))
    if cells.ndim != 1:
        raise InputError(f"Column {name!r} must be a list of values, not of shape {cells.shape}.")
    if cells.dtype.kind in "OUT":
        cells = np.ma.filled(cells.astype(object), np.nan)
        is_text = np.fromiter((isinstance(cell, str) for cell in cells), np.bool_, len(cells))
        if is_text.any():
            for row in np.flatnonzero(~is_text).tolist():
                if not is_missing(cells[row]):
                    raise InputError(
                        f"Column {name!r} holds text, but {cells[row]!r} in row {row}. Give every "
                        "cell a value of one type."
                    )
            cells[~is_text] = None
            return cells
    numbers: Floats = as_numbers(cells, f"Column {name!r}")
    if np.isinf(numbers).any():
        row = int(np.isinf(numbers).argmax())
        raise InputError(
            f"Column {name!r} is {numbers[row]} in row {row}; expected a finite value."
        )
    return numbers


def _find_levels(name: str, cells: Column, levels: list[Any], refuse_unknown: bool) -> Indices:
    """Find each cell's index in `levels`. A number matches the one label that spells it."""
    index_of: dict[object, int] = {level: index for index, level in enumerate(levels)}
    if cells.dtype.kind == "f":
        spelled = {}
        for level, index in index_of.items():
            with suppress(ValueError):
                spelled[index] = float(level)  # type: ignore[arg-type]
        counts = Counter(spelled.values())
        index_of = {number: index for index, number in spelled.items() if counts[number] == 1}
    elif not isinstance(levels[0], str):
        return _find_levels(name, as_numbers(cells, f"Column {name!r}"), levels, refuse_unknown)
    codes = np.fromiter(
        (index_of.get(cell, UNKNOWN) for cell in cells.tolist()), np.int64, len(cells)
    )
    for row in np.flatnonzero(codes == UNKNOWN).tolist():
        cell = cells[row : row + 1].tolist()[0]
        if is_missing(cell) or (isinstance(cell, str) and MISSING_LABEL.fullmatch(cell)):
            codes[row] = MISSING
        elif refuse_unknown:
            raise InputError(
                f"Column {name!r} has {cell!r} in row {row}, but training saw only "
                f"{format_list(levels)}. Correct it, or allow new values with "
                'handle_unknown="ignore" (--allow-unknown).'
            )
    return codes
