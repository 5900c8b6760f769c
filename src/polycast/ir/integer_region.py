"""The region and the pieces of a representation, in the integers X for which x = X · scale."""

import math
from fractions import Fraction

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.base.errors import InputError
from polycast.ir.instructions import CheckRegion, FindCell, FindPiece, number_nodes
from polycast.polynomial.box import Region, get_box_bounds
from polycast.polynomial.representation import Representation
from polycast.polynomial.tree import Tree

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1
# In counts. With a scale of 3.3 / 4095, the count 4095 must belong to [0, 3.3] however both round.
BOUND_TOLERANCE = 2.0**-20


def convert_region(region: Region, scale: Floats, outward: bool = False) -> tuple[Indices, Indices]:
    """Return the (boxes, inputs) first and last counts in `region`, or around it if `outward`.
    A side that holds no count takes the nearest."""
    with np.errstate(over="ignore"):
        lowers, uppers = (side / scale for side in get_box_bounds(region))
    if outward:
        first, last = np.floor(lowers), np.ceil(uppers)
    else:
        first, last = np.ceil(lowers - BOUND_TOLERANCE), np.floor(uppers + BOUND_TOLERANCE)
        nearest, is_empty = np.rint(lowers / 2 + uppers / 2), first > last
        first, last = np.where(is_empty, nearest, first), np.where(is_empty, nearest, last)
    last[last == INT32_MAX + 1] = INT32_MAX  # as for [-1, 1] in Q31
    if (overflows := ((first < INT32_MIN) | (last > INT32_MAX)).any(axis=0)).any():
        i = int(overflows.argmax())
        raise InputError(
            f"input_scale[{i}] is {scale[i]:g}, so input {i} spans the counts "
            f"{first[:, i].min():.4g} to {last[:, i].max():.4g}, which overflow int32. "
            "Give a larger input_scale (--input-scale)."
        )
    return first.astype(np.int64), last.astype(np.int64)


def convert_tree(p: Representation, scale: Floats) -> FindPiece:
    """X · scale >= threshold exactly when X >= the integer threshold."""
    axes, thresholds, children = p.tree or Tree.single_piece()
    pairs = list(zip(thresholds.tolist(), scale[axes].tolist(), strict=True))
    counts = {pair: math.ceil(Fraction(pair[0]) / Fraction(pair[1])) for pair in set(pairs)}
    integers = np.clip([counts[pair] for pair in pairs], INT32_MIN, INT32_MAX).astype(np.int32)
    return FindPiece(axes, integers, number_nodes(children))


def find_pieces(tree: FindPiece, points: Indices) -> Indices:
    """Run `tree` on (n, inputs) integers."""
    nodes, split_count = np.zeros(len(points), np.int64), len(tree.axes)
    while len(rows := np.flatnonzero(nodes < split_count)):
        splits = nodes[rows]
        is_right = points[rows, tree.axes[splits]] >= tree.thresholds[splits]
        nodes[rows] = tree.children[splits, is_right.astype(np.int64)]
    return nodes - split_count


def detect_grid(tree: FindPiece, region: CheckRegion, has_nodes: bool) -> FindCell | None:
    """Return the grid of power-of-two cells that `tree` divides the only box into, if it does.
    If `has_nodes`, the strides count the cells' corners in place of the cells."""
    if len(region.lowers) > 1:
        return None
    origin = region.lowers[0].astype(np.int64)
    spans = region.uppers[0] - origin
    shifts = np.array([int(span).bit_length() for span in spans])
    for axis in np.unique(tree.axes).tolist():
        thresholds = np.unique(tree.thresholds[tree.axes == axis]) - origin[axis]
        shifts[axis] = max(int(thresholds[0]).bit_length() - 1, 0)
        expected = np.arange(1, len(thresholds) + 1) << shifts[axis]
        if len(thresholds) != spans[axis] >> shifts[axis] or (thresholds != expected).any():
            return None
    counts = (spans >> shifts) + 1
    if math.prod(counts.tolist()) != len(tree.axes) + 1 or shifts.max() > 30:
        return None
    # The shortest axis varies fastest, which keeps the offsets between corners small.
    lengths, order = counts + (has_nodes & (spans > 0)), np.argsort(counts, kind="stable")
    strides = np.empty_like(counts)
    strides[order] = np.cumprod(lengths[order]) // lengths[order]
    return FindCell(origin, shifts, counts, strides)


def bound_piece_counts(
    p: Representation, region: CheckRegion, scale: Floats, grid: FindCell | None
) -> tuple[Indices, Indices]:
    """Return (lower, upper), each (pieces, inputs): a box around the accepted counts that reach
    each piece of `p`, or each cell of `grid`."""
    first, last = region.lowers.min(axis=0), region.uppers.max(axis=0)
    if grid is not None:
        lower = grid.origin + (grid.list_cells() << grid.shifts)
        return lower, np.minimum(lower + (1 << grid.shifts) - 1, last)
    lower_bounds, upper_bounds = p.get_piece_bounds()
    sides = np.floor(lower_bounds / scale) - 1, np.ceil(upper_bounds / scale) + 1
    lower, upper = (np.clip(side, first, last).astype(np.int64) for side in sides)
    return lower, upper
