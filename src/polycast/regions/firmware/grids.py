"""Uniform grids of cells. In int32 the cells are powers of two, so that shifts find them."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Self

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.ir.integer_region import convert_region
from polycast.polynomial.box import Box
from polycast.polynomial.tree import Tree


@dataclass(frozen=True, eq=False)
class Grid:
    """Cell k of input i starts at (origins[i] + k · steps[i]) · scale[i]. The first and the last
    cells end at the sides of `box`. For int32, origins are counts and steps are powers of two."""

    box: Box
    scale: Floats
    origins: Floats
    steps: Floats
    spans: Floats | None  # for int32, the last count minus the first

    @classmethod
    def from_box(cls, box: Box, input_scale: Floats | None) -> Self:
        """Return the coarsest grid: in counts if `input_scale` is given."""
        if input_scale is None:
            return cls(
                box, np.ones(len(box)), box.lower, np.where(box.width > 0, box.width, 1), None
            )
        (first,), (last,) = convert_region(box, input_scale)
        steps = [2.0 ** min(max(int(span) - 1, 0).bit_length(), 30) for span in last - first]
        return cls(box, input_scale, 1.0 * first, np.array(steps), 1.0 * (last - first))

    @cached_property
    def variables(self) -> Indices:
        return np.flatnonzero(self.box.width if self.spans is None else self.spans)

    @cached_property
    def counts(self) -> tuple[int, ...]:
        """The number of cells along each of `variables`."""
        if self.spans is None:
            counts = np.rint(self.box.width / self.steps)
        else:
            counts = self.spans // self.steps + 1
        return tuple(map(int, counts[self.variables]))

    @cached_property
    def edges(self) -> list[Floats]:
        """The sides of the cells along each variable. An inner one is never above the exact
        product, so that the count on it belongs to the upper cell."""
        edges = []
        for i, count in zip(self.variables, self.counts, strict=True):
            nodes = self.origins[i] + self.steps[i] * np.arange(1, count)
            products, scale = nodes * self.scale[i], Fraction(self.scale[i])
            is_above = scale.numerator > 1 and [
                Fraction(a) > Fraction(b) * scale for a, b in zip(products, nodes, strict=True)
            ]
            inner = np.where(is_above, np.nextafter(products, -np.inf), products)
            lower, upper = self.box.lower[i], self.box.upper[i]
            edges.append(np.r_[lower, inner.clip(lower, upper), upper])
        return edges

    @cached_property
    def cell_indices(self) -> Indices:
        """(cells, inputs), with the cells in C order."""
        indices = np.zeros((math.prod(self.counts), len(self.box)), np.int64)
        indices[:, self.variables] = np.indices(self.counts).reshape(len(self.counts), -1).T
        return indices

    @cached_property
    def cell_bounds(self) -> tuple[Floats, Floats]:
        """(lower, upper), each (cells, inputs)."""
        cells = self.cell_indices[:, self.variables].T
        lower, upper = (
            np.tile(side, (cells.shape[1], 1)) for side in (self.box.lower, self.box.upper)
        )
        for i, edges, indices in zip(self.variables, self.edges, cells, strict=True):
            lower[:, i], upper[:, i] = edges[indices], edges[indices + 1]
        return lower, upper

    def list_refinements(self) -> list[Self]:
        """Return the grids with the cells halved along one variable."""
        inputs = [i for i in self.variables if self.spans is None or self.steps[i] > 1]
        halves = [1 + (np.arange(len(self.box)) == i) for i in inputs]
        return [replace(self, steps=self.steps / divisors) for divisors in halves]

    def build_tree(self) -> Tree:
        """Return a balanced tree whose pieces are the cells."""
        axes, thresholds, children = list[int](), list[float](), list[list[int]]()

        def add_node(first: list[int], last: list[int]) -> int:
            sizes = [b - a for a, b in zip(first, last, strict=True)]
            if max(sizes) == 1:
                return -1 - int(np.ravel_multi_index(first, self.counts))
            node, k = len(axes), sizes.index(max(sizes))
            middle = first[k] + sizes[k] // 2
            axes.append(self.variables[k])
            thresholds.append(self.edges[k][middle])
            children.append([])
            children[node] += [
                add_node(first, [*last[:k], middle, *last[k + 1 :]]),
                add_node([*first[:k], middle, *first[k + 1 :]], last),
            ]
            return node

        add_node([0] * len(self.counts), list(self.counts))
        pairs = np.array(children, np.int64).reshape(-1, 2)
        return Tree(np.array(axes, np.int64), np.array(thresholds), pairs)
