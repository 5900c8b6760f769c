"""Array types, and the checks that turn users' arguments into arrays.

`parameter` is how an error message refers to the argument.
"""

import operator
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, SupportsIndex, cast

import numpy as np
from numpy.typing import NDArray

from polycast.base.errors import InputError, TooLargeError
from polycast.base.errors import format_list as format_list
from polycast.base.names import NameIndex, get_labels, match_names

type Floats = NDArray[np.float64]
type Indices = NDArray[np.int64]


def as_floats(values: object, parameter: str) -> Floats:
    """Return `values` as a C-ordered float64 array, copied only if necessary.

    Dates become seconds since 1970 and durations seconds, whatever their resolution.
    """
    if type(values) is np.ndarray and values.dtype == np.float64 and values.flags.c_contiguous:
        return values
    if np.any(getattr(values, "_mask", False)) and isinstance(values, np.ma.MaskedArray):
        raise InputError(
            f"{parameter} has {np.ma.count_masked(values)} masked entries. Remove their rows, or "
            "fill them."
        )
    try:
        array = np.asarray(values.detach() if hasattr(values, "detach") else values)
        if array.dtype.kind == "c":
            raise TypeError("the values are complex")
        if array.dtype.kind == "O":
            return _convert_objects(array)
        return np.asarray(_convert_times(array), dtype=np.float64, order="C")
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{parameter} must be an array of real numbers: {error}.") from error


def _convert_times(array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.kind == "M":
        array = array - np.datetime64(0, "s")
    return array / np.timedelta64(1, "s") if array.dtype.kind == "m" else array


def _convert_objects(array: NDArray[Any]) -> Floats:
    """Convert a mixed array, such as that of a data frame with a column of dates."""

    def convert(item: Any) -> Any:
        if hasattr(item, "timestamp") and item.tzinfo is not None:
            return item.timestamp()
        if hasattr(item, "toordinal"):
            item = np.datetime64(item)
        if isinstance(item, np.datetime64 | np.timedelta64):
            return _convert_times(np.asarray(item))
        return item.total_seconds() if hasattr(item, "total_seconds") else item

    items = array.ravel().tolist()
    if not set(map(type, items)) <= {float, int, bool}:
        items = list(map(convert, items))
    return np.array(items, np.float64).reshape(array.shape)


def require_finite(values: Floats, parameter: str) -> None:
    """Raise an InputError that gives the index of the first NaN or infinity."""
    if not np.isfinite(values).all():
        values = np.atleast_1d(values)
        index = np.argwhere(~np.isfinite(values))[0]
        raise InputError(
            f"{parameter} must be finite, but entry {format_list(index.tolist())} is "
            f"{values[tuple(index)]}. Give it a number."
        )


def as_count(value: object, parameter: str, least: int = 0, most: float = 2**63 - 1) -> int:
    """Return `value` as an integer from `least` to `most`."""
    count = least - 1
    if isinstance(value, SupportsIndex) and not isinstance(value, bool):
        with suppress(TypeError):
            count = operator.index(value)
    if count < least:
        raise InputError(f"{parameter} must be a whole number, {least} or more; got {value!r:.60}.")
    if count > most:
        raise TooLargeError(f"{parameter} is past the limit of {most:,}. Lower it.")
    return count


def as_number(value: object, parameter: str) -> float:
    """Return `value` as one real number, which may be infinite."""
    number = as_floats(value, parameter)
    if number.ndim or np.isnan(number):
        raise InputError(f"{parameter} must be a number; got {value!r:.60}.")
    return float(number)


def as_generator(seed: int | np.random.Generator | None) -> np.random.Generator:
    """Return a random generator for `seed`."""
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError) as error:
        raise InputError(f"seed must be a whole number, 0 or more; got {seed!r:.60}.") from error


def as_list[T](items: Iterable[T], parameter: str) -> list[T]:
    """Return the entries of a list or other collection."""
    if not np.iterable(items):
        raise InputError(f"{parameter} must be a list; got {items!r:.60}.")
    return list(items)


def as_points(
    points: object,
    names: Sequence[str],
    parameter: str = "points",
    *,
    fixed: Mapping[str, float] | None = None,
) -> tuple[Floats, bool]:
    """Return `points` as an (n, inputs) array, and whether a single point was given.

    A data frame, a series or a mapping is matched to `names`, and its other columns are ignored,
    unless one gives another value to an input in `fixed`. Tensors are flattened in C order.
    """
    if (type(points) is not np.ndarray or points.dtype.names) and (labels := get_labels(points)):
        if fixed:
            _require_fixed_values(points, labels, fixed, parameter)
        indices = match_names(labels, names, parameter, allow_extra=True)
        points = _take_columns(points, indices, parameter)
    elif len(names) == 1 and isinstance(label := getattr(points, "name", None), str):
        match_names([label], names, parameter)  # one column of a frame
    array, width = as_floats(points, parameter), len(names)
    if array.ndim == 2 and array.shape[1] == width:
        return array, False
    if array.ndim <= 1 and array.size == width:
        return array.reshape(1, width), True
    if array.ndim >= 1 and array.size == len(array) * width:
        return array.reshape(len(array), width), False
    if array.ndim > 2 and array.size == width:
        return array.reshape(1, width), True
    raise InputError(
        f"{parameter} must have {width} values each, one per input, but the shape is "
        f"{array.shape}. Give one point of length {width}, or an array of shape (n, {width})."
    )


def _take_columns(table: Any, indices: list[int], parameter: str) -> Floats:
    """Return some columns of a value that has labels, along the last axis."""
    if hasattr(table, "iloc"):
        return as_floats(table.iloc(axis=table.ndim - 1)[indices], parameter)
    keys = list(table) if isinstance(table, Mapping) else get_labels(table) or ()
    columns = [as_floats(table[keys[i]], f"{parameter}[{keys[i]!r}]") for i in indices]
    if len(shapes := {column.shape for column in columns if column.ndim}) > 1:
        raise InputError(f"{parameter} has columns of the shapes {shapes}; expected one length.")
    return np.stack(np.broadcast_arrays(*columns), axis=-1)


def _require_fixed_values(
    table: object, labels: Sequence[str], fixed: Mapping[str, float], parameter: str
) -> None:
    index = NameIndex(labels, parameter)
    for name, value in fixed.items():
        if (column := index.find(name)) is not None:
            values = _take_columns(table, [column], parameter)
            if (values != value).any():
                raise InputError(
                    f"{parameter} gives {name} = {values[values != value][0]}, but the polynomial "
                    f"holds {name} at {value}. Expand in that input too, or remove the column."
                )


def as_names(names: Iterable[object] | None, count: int, prefix: str) -> tuple[str, ...]:
    """Return `count` distinct names: those provided, or prefix0, prefix1 and so on."""
    if names is None:
        return tuple(f"{prefix}{i}" for i in range(count))
    provided = (names,) if isinstance(names, str) else tuple(map(str, as_list(names, "names")))
    if len(provided) != count or len(set(provided)) != count:
        raise InputError(
            f"Give {count} distinct names; got {len(provided)}: {format_list(provided)}."
        )
    return provided


def as_indices(selection: object, names: Sequence[str], parameter: str) -> tuple[int, ...]:
    """Return the indices in `names` of distinct entries that are selected by name or number."""
    is_single = isinstance(selection, str) or not np.iterable(selection)
    indices, name_index = [], None
    for item in [selection] if is_single else as_list(cast(Iterable[object], selection), parameter):
        index = None
        if isinstance(item, str):
            name_index = name_index or NameIndex(names, parameter)
            index = name_index.find(item)
        elif isinstance(item, int | np.integer) and not isinstance(item, bool):
            index = int(item) % len(names) if -len(names) <= item < len(names) else None
        if index is None:
            raise InputError(
                f"{parameter} has no match for {item!r}. Use a number from 0 to {len(names) - 1}, "
                f"or one of: {format_list(names)}."
            )
        indices.append(index)
    if len(set(indices)) != len(indices):
        raise InputError(f"{parameter} lists an entry twice: {selection!r:.80}. List each once.")
    return tuple(indices)
