"""The cells of a branch and bound, and the interface of the code that bounds them."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats, Indices
from polycast.regions.budget import Batching
from polycast.regions.splitting import bisect_cells

type Signs = NDArray[np.int8]

SPLIT_SIGN = (
    2  # in `Cells.signs`: ±2 restricts the cell to where that neuron's argument has the sign
)


class Cells(NamedTuple):
    """Parts of the root boxes, one per row."""

    lower: Floats  # (cells, inputs)
    upper: Floats
    roots: Indices  # the root box that each cell is part of
    bounds: Floats  # (cells, objectives): proved upper bounds, at first those of the parent
    signs: Signs  # (cells, neurons): what is known of each neuron's argument; subcells inherit it
    depths: Indices  # the number of splits since the root
    volumes: Floats  # as fractions of the root's; a split on a neuron counts as a bisection
    attained: Floats  # how near the cell's own points came to a goal, in units of the tolerance
    splits: Indices  # the input to bisect next, or the number of inputs plus a neuron; -1 if none

    @classmethod
    def join(cls, parts: Iterable[Self]) -> Self:
        return cls._make(map(np.concatenate, zip(*parts, strict=True)))

    def select(self, rows: Indices | NDArray[np.bool_] | slice) -> Cells:
        return Cells._make(field[rows] for field in self)

    def split(self) -> Cells:
        """Return the two children of every cell."""
        children = Cells._make(np.repeat(field, 2, axis=0) for field in self)
        neurons = self.splits - self.lower.shape[1]
        lower, upper, _ = bisect_cells(
            self.lower, self.upper, np.where(neurons < 0, self.splits, -1)
        )
        rows = np.flatnonzero(neurons >= 0)
        children.signs[2 * rows, neurons[rows]] = -SPLIT_SIGN
        children.signs[2 * rows + 1, neurons[rows]] = SPLIT_SIGN
        return children._replace(
            lower=lower, upper=upper, depths=children.depths + 1, volumes=children.volumes / 2
        )


class CellBounds(NamedTuple):
    """What a bounder found on a batch of cells. Only `bounds`, the box and `signs` are trusted."""

    bounds: Floats  # (cells, objectives): proved upper bounds; NaN counts as infinite
    scores: Floats  # (cells, inputs): how much a bisection of each input should help
    points: Floats  # (cells, samples, inputs): points of the region
    values: Floats  # (cells, samples, objectives): the objectives there, or -inf if unknown
    lower: Floats | None = None  # a smaller box, outside which no objective exceeds its goal
    upper: Floats | None = None
    signs: Signs | None = None  # with the signs that were proved on the cell
    neurons: Indices | None = None  # a neuron to split on instead of an input, or -1


class Bounder(Protocol):
    """A named tuple whose fields never change, so that it can be sent to workers."""

    @property
    def batching(self) -> Batching: ...

    def bound_cells(self, cells: Cells, goals: Floats, tolerances: Floats) -> CellBounds:
        """Bound the objectives on each cell, as a pure function.

        No bound need be lower than `goals`, and `tolerances` is the scale on which a bound's
        excess matters. Both are (cells, objectives).
        """
