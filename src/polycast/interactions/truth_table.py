"""A table of a function's values on the cube, as its multilinear polynomial."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from polycast.base.arrays import (
    Floats,
    as_floats,
    as_indices,
    as_names,
    format_list,
    require_finite,
)
from polycast.base.errors import InputError
from polycast.base.names import get_labels
from polycast.interactions.polynomials import as_binary, build_multilinear, transform_corner_values
from polycast.polynomial import subsets
from polycast.polynomial.representation import Representation
from polycast.polynomial.terms import check_subset_count

BATCH_CORNERS = 2**16


def is_table(source: object) -> bool:
    return isinstance(source, list | tuple | Mapping) or hasattr(source, "__array__")


def transform_truth_table(
    table: Any, max_order: int | None, names: Sequence[str] | None, outputs: Any
) -> Representation:
    """Compute the coefficients up to `max_order`. See `multilinear` for the kinds of table."""
    if hasattr(table, "columns") or isinstance(table, Mapping):
        points, values, names, output_names = _split_columns(table, names, outputs)
    else:
        points = None
        if isinstance(table, tuple) and len(table) == 2 and np.ndim(table[0]) == 2:
            names = get_labels(table[0]) if names is None else names
            points, table = as_floats(table[0], "The features"), table[1]
        values, output_names = _read_values(table, outputs)
    width = _count_features(values) if points is None else points.shape[1]
    names, order = (
        as_names(names, width, "x"),
        width if max_order is None else min(max_order, width),
    )
    count, baseline = check_subset_count(width, order, values.shape[1]), np.zeros(width)
    if points is None:
        ordered = _sort_truth_table(values, width, order, count)
    else:
        baseline[_find_signed_columns(points)] = -1.0
        ordered = _sort_rows(np.where(points == baseline, 0.0, points), values, names, order, count)
    terms, coefficients = transform_corner_values(ordered, width, order)
    p = build_multilinear(terms, coefficients, names, output_names, complete=order == width)
    return replace(p, corners=np.stack([baseline, np.ones(width)]))


def _find_signed_columns(points: Floats) -> np.typing.NDArray[np.bool_]:
    """Find the columns of -1 and 1, as in a factorial design. In those, -1 is absent."""
    return np.asarray((np.abs(points) == 1).all(axis=0) & (points == -1).any(axis=0))


def _read_values(table: Any, outputs: Any) -> tuple[Floats, tuple[str, ...]]:
    values = as_floats(table, "The table")
    if values.ndim > 2 and set(values.shape) == {2}:  # table[x0, x1, ...]
        values = values.ravel()
    if values.ndim not in (1, 2) or values.size == 0:
        raise InputError(f"The values must be (rows,) or (rows, outputs), not {values.shape}.")
    values = values.reshape(len(values), -1)
    require_finite(values, "The table")
    titles = [table.name] if getattr(table, "name", None) else getattr(table, "columns", None)
    names = as_names(titles, values.shape[1], "y")
    selected = list(range(len(names)) if outputs is None else as_indices(outputs, names, "outputs"))
    return values if outputs is None else values[:, selected], tuple(names[j] for j in selected)


def _split_columns(
    table: Any, features: Sequence[str] | None, outputs: Any
) -> tuple[Floats, Floats, tuple[str, ...], tuple[str, ...]]:
    """Return the points, the values and their names. By default the last column holds the values.

    By default the features are all the others; but where the two-level columns already tell every
    row apart, what is left can only be other measurements, and is dropped.
    """
    columns = {str(name): table[name] for name in getattr(table, "columns", table)}
    shapes = {np.shape(column) for column in columns.values()}
    if len(shapes) != 1 or len(shapes.pop()) != 1:
        raise InputError("Give the table's columns distinct names and the same length.")
    titles = list(columns)
    selected = as_indices(-1 if outputs is None else outputs, titles, "The value column")
    output_names = tuple(titles[j] for j in selected)
    if features is not None:
        names = [titles[j] for j in as_indices(features, titles, "The features")]
    else:
        names = [title for title in titles if title not in output_names]
        binary = [name for name in names if _has_two_levels(np.asarray(columns[name]))]
        if 0 < len(binary) < len(names):
            packed = np.packbits(np.column_stack([columns[name] for name in binary]) == 1, axis=1)
            if len(np.unique(packed, axis=0)) == len(packed):
                names = binary
    if not names or not output_names:
        raise InputError("The table needs columns of zeros and ones, then a column of values.")
    if text := [name for name in (*names, *output_names) if _is_text(np.asarray(columns[name]))]:
        raise InputError(
            f"The table has text in {format_list(text, 4)}, so it is not a list of 0/1 "
            "combinations and their values. Train a machine on its rows (`polycast train`), and "
            "take the interactions of that."
        )
    points, values = (
        np.column_stack([as_floats(columns[name], f"Column {name!r}") for name in group])
        for group in (names, output_names)
    )
    require_finite(values, "The values")
    return points, values, tuple(names), output_names


def _has_two_levels(column: np.ndarray) -> bool:
    return not _is_text(column) and any(np.isin(column, (low, 1)).all() for low in (0, -1))


def _is_text(column: np.ndarray) -> bool:
    return column.size > 0 and isinstance(column.flat[0], str)


def _count_features(values: Floats) -> int:
    width = len(values).bit_length() - 1
    if width < 1 or len(values) != 2**width:
        raise InputError(
            f"A full table has 2^d values, not {len(values):,}. For rows with their features, "
            "give the pair (X, y)."
        )
    return width


def _sort_rows(
    points: Floats, values: Floats, names: Sequence[str], order: int, count: int
) -> Floats:
    """Put rows in the order of subsets. Each corner up to `order` must be there exactly once."""
    if len(points) != len(values):
        raise InputError(f"There are {len(points)} rows but {len(values)} values. Give one each.")
    present = as_binary(points, names, "Recode it, or leave that column out.")
    rows = np.flatnonzero(present.sum(axis=1) <= order)
    if len(rows) < count:
        raise InputError(
            f"The table has {len(rows):,} of the {count:,} corners of {format_list(names)} that "
            f"order {order} needs. Add the rest, lower max_order (--max-order), or train a machine "
            "on the rows (`polycast train`) and take the interactions of that."
        )
    ranks = subsets.rank_masks(present[rows])
    if (repeats := np.bincount(ranks)).max() > 1:
        first, second = rows[ranks == repeats.argmax()][:2]
        raise InputError(
            f"Rows {first} and {second} have the same features. Keep one row for each corner, "
            "with the mean value; or train a machine on the rows."
        )
    ordered = np.empty((count, values.shape[1]))
    ordered[ranks] = values[rows]
    return ordered


def _sort_truth_table(values: Floats, width: int, order: int, count: int) -> Floats:
    """In truth-table order, row t has the binary digits of t, with the last feature the lowest."""
    ordered, digits = np.empty((count, values.shape[1])), np.exp2(np.arange(width - 1, -1, -1))
    for start in range(0, count, BATCH_CORNERS):
        stop = min(count, start + BATCH_CORNERS)
        rows = subsets.build_corners(np.ones(width), np.zeros(width), order, start, stop) @ digits
        ordered[start:stop] = values[rows.astype(np.int64)]
    return ordered
