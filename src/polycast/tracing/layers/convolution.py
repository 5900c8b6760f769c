"""Convolution as one small matrix repeated over gathered patches; see `windows` for the layout."""

import math

import numpy as np
from numpy.typing import ArrayLike

from polycast.base.arrays import Indices
from polycast.tracing.builder import check_size
from polycast.tracing.layers.windows import (
    WindowAxis,
    broadcast_per_axis,
    build_tap_table,
    build_window_axes,
    take_padded,
)
from polycast.tracing.tensor import Operand

MIN_GROUP_OUTPUTS = 4  # narrower groups, as in a depthwise layer, are faster as one sparse sum


def convolve(
    x: Operand,
    weights: Operand,
    bias: Operand = None,
    *,
    strides: ArrayLike = 1,
    pads: ArrayLike = 0,
    dilations: ArrayLike = 1,
    groups: int = 1,
) -> Operand:
    """x (batch, in, *spatial) with weights (out, in / groups, *kernel), not flipped."""
    _check_shapes(x, weights, weights.shape[1] * groups)
    axes = build_window_axes(x.shape[2:], weights.shape[2:], strides, dilations, pads)
    table = build_tap_table(x.shape, [axis.compute_positions() for axis in axes])
    patches = take_padded(x.reshape(*x.shape[:2], -1), table)  # (batch, in, *windows, taps)
    rows = np.moveaxis(patches, 1, -2).reshape(-1, groups, math.prod(weights.shape[1:]))
    matrices = np.swapaxes(weights.reshape(groups, -1, rows.shape[-1]), 1, 2)
    y = _multiply_groups(rows, matrices).reshape(len(x), *table.shape[:-1], len(weights))
    return np.moveaxis(y if bias is None else y + bias, -1, 1)


def convolve_transposed(
    x: Operand,
    weights: Operand,
    bias: Operand = None,
    *,
    strides: ArrayLike = 1,
    pads: ArrayLike = 0,
    dilations: ArrayLike = 1,
    groups: int = 1,
    output_padding: ArrayLike = 0,
) -> Operand:
    """x (batch, in, *spatial) with weights (in, out / groups, *kernel). `pads` crop the result.

    Each input position gives one patch, and patches are added where they overlap.
    """
    _check_shapes(x, weights, len(weights))
    axes = build_window_axes(x.shape[2:], weights.shape[2:], strides, dilations, pads)
    rank, width = len(axes), len(weights) // groups
    rows = np.moveaxis(x, 1, -1).reshape(-1, groups, width)
    y = _multiply_groups(rows, weights.reshape(groups, width, -1))
    y = y.reshape(len(x), *x.shape[2:], -1, *weights.shape[2:])
    for i, (axis, extra) in enumerate(
        zip(axes, broadcast_per_axis(output_padding, rank), strict=True)
    ):
        y = np.moveaxis(y, (1 + i, rank + 2), (-2, -1))  # this axis, and its taps
        overlaps = take_padded(y.reshape(*y.shape[:-2], -1), _build_overlap_table(axis, extra))
        y = np.moveaxis(np.sum(overlaps, -1), -1, 1 + i)
    return np.moveaxis(y if bias is None else y + bias, -1, 1)


def _check_shapes(x: Operand, weights: Operand, channels: int) -> None:
    if x.ndim != weights.ndim or x.ndim < 3 or x.shape[1] != channels:
        raise ValueError(f"an image of shape {x.shape} does not fit weights of {weights.shape}")


def _multiply_groups(rows: Operand, matrices: Operand) -> Operand:
    """(n, groups, k) times (groups, k, m), giving (n, groups, m)."""
    groups, _, width = matrices.shape
    check_size(len(rows) * groups * width)
    if groups > 1 and width < MIN_GROUP_OUTPUTS:
        return (rows[:, :, None, :] @ matrices)[:, :, 0]
    return np.stack([rows[:, g] @ matrices[g] for g in range(groups)], axis=1)


def _build_overlap_table(axis: WindowAxis, extra: int) -> Indices:
    """For each output position, the (input position, tap) pairs that land on it, then -1."""
    length = (axis.length - 1) * axis.stride + axis.extent + extra - axis.before - axis.after
    if length < 1:
        raise ValueError("the padding leaves no output")
    check_size(length * axis.kernel)
    taps = np.arange(axis.kernel)
    source, left = np.divmod(
        np.arange(length)[:, None] + axis.before - taps * axis.dilation, axis.stride
    )
    lands = (left == 0) & (source >= 0) & (source < axis.length)
    table = np.sort(np.where(lands, source * axis.kernel + taps, -1), axis=1)
    return table[:, -max(1, lands.sum(axis=1).max()) :]
