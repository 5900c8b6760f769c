"""Pooling over sliding windows; see `windows` for the layout."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
from numpy.typing import ArrayLike

from polycast.base.arrays import Indices
from polycast.tracing.builder import check_size
from polycast.tracing.layers.windows import broadcast_per_axis, build_tap_table, build_window_axes
from polycast.tracing.tensor import Operand


def max_pool(
    x: Operand,
    kernel: ArrayLike,
    *,
    strides: ArrayLike = 1,
    pads: ArrayLike = 0,
    dilations: ArrayLike = 1,
    ceil_mode: bool = False,
) -> Operand:
    axes = build_window_axes(x.shape[2:], kernel, strides, dilations, pads)
    return _reduce_windows(x, [axis.compute_positions(ceil_mode) for axis in axes], np.max)


def average_pool(
    x: Operand,
    kernel: ArrayLike,
    *,
    strides: ArrayLike = 1,
    pads: ArrayLike = 0,
    dilations: ArrayLike = 1,
    ceil_mode: bool = False,
    count_pads: bool = False,
    divisor: float | None = None,
) -> Operand:
    """Each window's sum, over `divisor` or else over its size (with padding, if `count_pads`)."""
    axes = build_window_axes(x.shape[2:], kernel, strides, dilations, pads)
    positions = [axis.compute_positions(ceil_mode) for axis in axes]
    if divisor is None and not count_pads:
        return _reduce_windows(x, positions, np.mean)
    sums = _reduce_windows(x, positions, np.sum)
    # The overhang of ceil_mode is past the padding, and is never counted.
    counts = [(p < a.length + a.after).sum(axis=1) for a, p in zip(axes, positions, strict=True)]
    return sums / (divisor or reduce(np.multiply.outer, counts))


def adaptive_pool(
    x: Operand, output_size: ArrayLike, reduction: Callable[..., Operand] = np.mean
) -> Operand:
    """Window i of m covers floor(i · length / m) up to ceil((i + 1) · length / m)."""
    positions = []
    for length, count in zip(x.shape[2:], broadcast_per_axis(output_size, x.ndim - 2), strict=True):
        check_size(count)
        edges = np.arange(count + 1) * length
        starts, stops = edges[:-1] // count, -(-edges[1:] // count)
        taps = starts[:, None] + np.arange((stops - starts).max())
        positions.append(np.where(taps < stops[:, None], taps, -1))
    return _reduce_windows(x, positions, reduction)


def _reduce_windows(
    x: Operand, positions: Sequence[Indices], reduction: Callable[..., Operand]
) -> Operand:
    """Reduce the taps inside the image. Windows go by their number of such taps, so that a
    maximum meets neither an infinite pad nor a false tie."""
    table = build_tap_table(x.shape, positions)
    windows, table = table.shape[:-1], table.reshape(-1, table.shape[-1])
    flat, counts = x.reshape(*x.shape[:2], math.prod(x.shape[2:])), (table >= 0).sum(axis=1)
    parts = []
    for count in np.unique(counts):
        taps = table[counts == count]
        parts.append(reduction(flat[..., taps[taps >= 0].reshape(len(taps), count)], -1))
    order = np.argsort(np.argsort(counts, kind="stable"))
    return np.concatenate(parts, -1)[..., order].reshape(*x.shape[:2], *windows)
