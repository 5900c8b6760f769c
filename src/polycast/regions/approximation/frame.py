"""The problem that pieces are fitted to: the model and its region, after the optional stages.

A proof trusts this module: it rewrites the graph, and says which cells hold no point of the region.
"""

from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import combinations
from typing import NamedTuple, Self

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.base.rounding import ROUNDING_ERROR, UNDERFLOW_ERROR, inflate_bound
from polycast.graph.maps import Dense
from polycast.graph.nodes import Graph, Input, Linear
from polycast.polynomial.box import Box, Region, get_box_bounds
from polycast.polynomial.representation import Rotation
from polycast.regions.approximation.clipping import FinalClip
from polycast.regions.problem import BoundingProblem

# Of the size of the terms of z: an overlap that covers computing z in float32.
ROTATION_OVERLAP = 2.0**-16
CONTRACTION_PASSES = 2


class Constraints(NamedTuple):
    """Box b of the region lies in {z: lowers[b] <= matrix @ z <= uppers[b]}."""

    matrix: Floats  # (constraints, inputs)
    lowers: Floats  # (boxes, constraints)
    uppers: Floats


@dataclass(frozen=True, eq=False)
class Frame:
    """`graph` takes z, and the region lies in the boxes from `lowers` to `uppers`, in z.

    With a `clip`, the graph gives the outputs before the clip, and then the model's own.
    """

    graph: Graph
    lowers: Floats  # (boxes, inputs)
    uppers: Floats
    overlap: Floats  # (inputs,): the least that the pieces need
    clip: FinalClip | None = None
    rotation: Rotation | None = None
    constraints: Constraints | None = None
    rounding: Floats | None = None  # (inputs,): the error of z in float64
    linear_inputs: tuple[int, ...] = ()  # along which the model hardly bends

    @classmethod
    def from_region(cls, graph: Graph, region: Region) -> Self:
        return cls(graph, *get_box_bounds(region), np.zeros(graph.n_inputs))

    @property
    def hull(self) -> Box:
        return Box(self.lowers.min(axis=0), self.uppers.max(axis=0))

    def add_clip(self, clip: FinalClip) -> Self:
        return replace(self, graph=clip.graph, clip=clip)

    def add_rotation(self, rotation: Rotation, linear_inputs: tuple[int, ...] = ()) -> Self:
        """Return the same problem in z = matrix @ (x - origin)."""
        matrix, origin = rotation.matrix, rotation.origin
        # The inverse is correctly rounded, and a proof allows every weight 16 ulps of error.
        inverse = invert_exactly(matrix)
        size = len(origin)
        to_inputs = Linear(size, ((0, Dense(inverse.T.copy())),), origin.copy())
        nodes = [n.with_sources([s + 1 for s in n.sources]) for n in self.graph.nodes[1:]]
        lower, upper = self.lowers - origin, self.uppers - origin
        mixed = _find_mixed_rows(matrix)
        unit = np.eye(size)
        diagonals = [unit[a] + s * unit[b] for a, b in combinations(mixed, 2) for s in (-1, 1)]
        rows = np.vstack([inverse[mixed], *diagonals])
        radii = np.maximum(np.abs(lower), np.abs(upper)).max(axis=0)
        rounding = (size + 1) * ROUNDING_ERROR * np.abs(matrix) @ radii  # allowance: rotated_point
        lowers, uppers = _bound_image(unit, matrix, lower, upper)
        return replace(
            self,
            graph=Graph((Input(size), to_inputs, *nodes)),
            lowers=lowers,
            uppers=uppers,
            overlap=ROTATION_OVERLAP * np.abs(matrix) @ (radii + np.abs(origin)),
            rotation=rotation,
            constraints=Constraints(rows, *_bound_image(rows, matrix, lower, upper)),
            rounding=inflate_bound(rounding),
            linear_inputs=linear_inputs,
        )

    def to_inputs(self, z: Floats) -> Floats:
        """Return about the x of (n, inputs) points z."""
        if self.rotation is None:
            return z
        points: Floats = self.rotation.origin + np.linalg.solve(self.rotation.matrix, z.T).T
        return points

    def contract_cells(self, lower: Floats, upper: Floats, boxes: Indices) -> tuple[Floats, Floats]:
        """Shrink each cell around its points in one of the region's `boxes`, by interval
        propagation. If it has none, some lower bound may end above its upper bound."""
        if self.constraints is None:
            return lower, upper
        matrix, lowers, uppers = self.constraints
        divisors = np.where(matrix == 0, np.nan, matrix)
        for _ in range(CONTRACTION_PASSES):
            ends = matrix * lower[:, None], matrix * upper[:, None]
            low, high = np.minimum(*ends), np.maximum(*ends)  # (cells, constraints, inputs)
            size = np.maximum(-low, high).sum(axis=2) + np.maximum(-lowers, uppers)[boxes]
            rounding = 2 * (matrix.shape[1] + 6) * ROUNDING_ERROR * size  # allowance: contraction
            margin = inflate_bound(rounding)
            term_lower = (lowers[boxes] - high.sum(axis=2) - margin)[..., None] + high
            term_upper = (uppers[boxes] - low.sum(axis=2) + margin)[..., None] + low
            ends = term_lower / divisors, term_upper / divisors
            lower = np.fmax(lower, np.fmax.reduce(np.where(matrix > 0, *ends), axis=1))
            upper = np.fmin(upper, np.fmin.reduce(np.where(matrix < 0, *ends), axis=1))
        return lower, upper


def estimate_floor(graph: Graph, region: Region) -> Floats:
    """Return the (outputs,) rounding of a proof, from a few of the boxes: not from between them."""
    lowers, uppers = get_box_bounds(region)
    boxes = (Box(lowers[k], uppers[k]) for k in sorted({0, len(lowers) // 2, len(lowers) - 1}))
    floors = [BoundingProblem(graph, box).estimate_rounding_floor() for box in boxes]
    return np.asarray(np.max(floors, axis=0))


def invert_exactly(matrix: Floats) -> Floats:
    """Return the correctly rounded inverse, by Gauss-Jordan elimination in rational numbers."""
    size = len(matrix)
    rows = [
        {j: Fraction(value) for j, value in enumerate(row) if value} | {size + i: Fraction(1)}
        for i, row in enumerate(matrix.tolist())
    ]
    for k in range(size):
        best = max(range(k, size), key=lambda i: abs(rows[i].get(k, Fraction(0))))
        pivot = {j: value / rows[best][k] for j, value in rows[best].items()}
        rows[best], rows[k] = rows[k], pivot
        for row in rows:
            if row is not pivot and (factor := row.get(k, 0)):
                for j, value in pivot.items():
                    row[j] = row.get(j, 0) - factor * value
    return np.array([[float(row.get(size + j, 0)) for j in range(size)] for row in rows])


def _find_mixed_rows(matrix: Floats) -> list[int]:
    rows: list[int] = np.flatnonzero(np.count_nonzero(matrix, axis=1) > 1).tolist()
    return rows


def _bound_image(
    rows: Floats, matrix: Floats, lower: Floats, upper: Floats
) -> tuple[Floats, Floats]:
    """Bound rows @ matrix @ d for d in each box, whose sides may have been rounded once."""
    product = rows @ matrix
    positive, negative = np.maximum(product, 0).T, np.minimum(product, 0).T
    size = np.maximum(np.abs(lower), np.abs(upper)) @ (np.abs(rows) @ np.abs(matrix)).T
    rounding = (2 * len(matrix) + 8) * ROUNDING_ERROR * size  # allowance: rotated_image
    margin = rounding + UNDERFLOW_ERROR
    return (
        lower @ positive + upper @ negative - margin,
        upper @ positive + lower @ negative + margin,
    )
