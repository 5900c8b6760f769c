"""Bounding the error of pieces in a frame, by branch and bound. A proof trusts this module."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats, Indices
from polycast.enclosure.reference import build_reference
from polycast.regions.approximation.frame import Frame
from polycast.regions.budget import Deadline
from polycast.regions.error_bounder import Constraints
from polycast.regions.error_search import ErrorSearch
from polycast.regions.problem import BoundingProblem

# From the (pieces, outputs) errors observed so far, the bounds that suffice. They may only rise.
type GoalFunction = Callable[[Floats], Floats]


class Parts(NamedTuple):
    """Cells that cover the region: one for each piece and each box of the region that it meets."""

    lower: Floats  # (parts, inputs)
    upper: Floats
    boxes: Indices
    pieces: Indices

    def select(self, rows: NDArray[np.bool_] | Indices) -> Parts:
        return Parts._make(field[rows] for field in self)

    def contract(self, frame: Frame) -> Parts:
        """Shrink the parts around the region, and drop those that hold no point of it."""
        parts = self.select((self.lower <= self.upper).all(axis=1))
        lower, upper = frame.contract_cells(*parts[:3])
        return parts._replace(lower=lower, upper=upper).select((lower <= upper).all(axis=1))


class Polynomials(NamedTuple):
    """One dense polynomial per piece, in the inputs `variables`."""

    coefficients: Floats  # (pieces, terms, outputs)
    centers: Floats  # (pieces, variables)
    order: int
    variables: Indices
    is_saturated: NDArray[np.bool_]  # (pieces, outputs): compared with the clipped output


class PieceBounds(NamedTuple):
    bounds: Floats  # (pieces, outputs), proved
    errors: Floats  # observed
    witnesses: Floats  # (pieces, outputs, inputs): the z of each error


def prove_pieces(
    frame: Frame,
    problem: BoundingProblem,
    polynomials: Polynomials,
    parts: Parts,
    get_goals: GoalFunction,
    deadline: Deadline,
    is_constrained: bool = False,
) -> PieceBounds:
    """Bound each piece's error on its `parts`; if `is_constrained`, only within the region.

    With a final clip, |clip(p) - clip(g)| is at most |p - g|, and also at most |p - clip(g)|.
    """
    coefficients, centers, order, variables, is_saturated = polynomials
    count, n_outputs = is_saturated.shape
    is_compared = np.ones((count, 1, n_outputs), np.bool_)
    if frame.clip is not None:
        coefficients = np.concatenate([coefficients, coefficients], axis=2)
        is_compared = np.hstack([~is_saturated, is_saturated])[:, None]
    lower, upper = np.full((2, count, parts.lower.shape[1]), [[[np.inf]], [[-np.inf]]])
    np.minimum.at(lower, parts.pieces, parts.lower)
    np.maximum.at(upper, parts.pieces, parts.upper)
    reference = build_reference(
        coefficients, centers, order, variables, lower, upper, problem.variables
    )
    constraints = None
    if is_constrained and frame.constraints is not None:
        matrix, lowers, uppers = frame.constraints
        constraints = Constraints(matrix, lowers[parts.boxes], uppers[parts.boxes])
    search = ErrorSearch(problem, reference, parts.lower, parts.upper, parts.pieces, constraints)

    def stack_sides(values: Floats) -> Floats:
        """Map (pieces, sides, the graph's outputs) to (pieces, candidates, outputs)."""
        return np.where(is_compared, values, -np.inf).reshape(count, -1, n_outputs)

    rounding = 4 * stack_sides(reference.slack[:, None]).max(axis=1)

    def get_side_goals(observed: Floats) -> Floats:
        errors = stack_sides(observed).max(axis=1, initial=0.0)
        goals = np.maximum(get_goals(errors), errors + rounding)
        copies = is_compared.shape[2] // n_outputs
        return np.where(is_compared, np.tile(goals, copies)[:, None], np.inf)

    search.run(get_side_goals, deadline, "Proving")
    observed = stack_sides(search.observed)
    worst = np.arange(count)[:, None], observed.argmax(axis=1), np.arange(n_outputs)
    return PieceBounds(
        stack_sides(search.bounds).max(axis=1, initial=0.0),
        observed.max(axis=1, initial=0.0),
        search.witnesses.reshape(*observed.shape, -1)[worst],
    )
