"""Where a sliding window falls: the geometry that convolution and pooling share.

Images are (batch, channels, *spatial). Strides and dilations are one number or one per spatial
axis. Pads are one number, one per axis, or one (before, after) pair per axis.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from polycast.base.arrays import Indices
from polycast.tracing.builder import check_size
from polycast.tracing.tensor import Operand


class WindowAxis(NamedTuple):
    """A window's path along one spatial axis."""

    length: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def extent(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    def compute_positions(self, ceil_mode: bool = False) -> Indices:
        """(windows, kernel): the position of each tap. Those off the axis are padding."""
        free_size = self.before + self.length + self.after - self.extent
        count = (free_size + (self.stride - 1 if ceil_mode else 0)) // self.stride + 1
        if ceil_mode and (count - 1) * self.stride >= self.before + self.length:
            count -= 1  # no window starts in the padding at the end
        if count < 1:
            raise ValueError(f"a window of {self.extent} does not fit an axis of {self.length}")
        check_size(count * self.kernel)
        starts = np.arange(count) * self.stride - self.before
        return starts[:, None] + np.arange(self.kernel) * self.dilation


def broadcast_per_axis(value: Operand, rank: int) -> list[int]:
    return list(np.broadcast_to(np.asarray(value, dtype=np.int64), rank).tolist())


def build_window_axes(
    lengths: Sequence[int], kernel: ArrayLike, strides: ArrayLike, dilations: ArrayLike, pads: Any
) -> list[WindowAxis]:
    rank, pads = len(lengths), np.asarray(pads, dtype=np.int64)
    before, after = np.broadcast_to(pads[:, None] if pads.ndim == 1 else pads, (rank, 2)).T.tolist()
    steps = [broadcast_per_axis(value, rank) for value in (kernel, strides, dilations)]
    if rank < 1 or min(map(min, steps)) < 1:
        raise ValueError("a window needs a spatial axis, and positive sizes, strides and dilations")
    return [WindowAxis(*row) for row in zip(lengths, *steps, before, after, strict=True)]


def compute_same_padding(
    lengths: Sequence[int], kernel: ArrayLike, strides: ArrayLike = 1, dilations: Any = 1
) -> list[tuple[int, int]]:
    """The pads that give ceil(length / stride) windows. An odd one goes at the end."""
    totals = (
        max(0, (axis.length - 1) // axis.stride * axis.stride + axis.extent - axis.length)
        for axis in build_window_axes(lengths, kernel, strides, dilations, 0)
    )
    return [(total // 2, total - total // 2) for total in totals]


def build_tap_table(shape: Sequence[int], positions: Sequence[Indices]) -> Indices:
    """(*windows, taps): each tap's place in a flattened image, or -1 if it is padding."""
    check_size(max(1, math.prod(shape[:2])) * math.prod(p.size for p in positions))
    rank, index, inside = len(positions), np.zeros((), np.int64), np.ones((), bool)
    for i, (length, along) in enumerate(zip(shape[2:], positions, strict=True)):
        spread = np.expand_dims(along, tuple(j for j in range(2 * rank) if j % rank != i))
        index, inside = index * length + spread, inside & (spread >= 0) & (spread < length)
    return np.where(inside, index, -1).reshape(*index.shape[:rank], -1)


def take_padded(x: Operand, table: Indices) -> Operand:
    """x[..., table], with zero where the table holds -1."""
    check_size(math.prod(x.shape[:-1]) * table.size)
    taken = x[..., table]
    return np.where(table >= 0, taken, 0.0) if (table < 0).any() else taken
