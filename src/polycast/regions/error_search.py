"""Branch and bound on the difference between a model and a piecewise polynomial, the reference."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from polycast.base.arrays import Floats, Indices
from polycast.base.errors import InputError
from polycast.enclosure.propagation import enclose_graph
from polycast.enclosure.reference import Reference
from polycast.enclosure.taylor_models import TaylorModels
from polycast.enclosure.term_table import MAX_ORDER
from polycast.polynomial.terms import count_terms
from polycast.regions.branch_and_bound import BranchAndBound
from polycast.regions.budget import BudgetError, Deadline
from polycast.regions.error_bounder import MAX_WITNESS_COUNT, Constraints, ErrorBounder
from polycast.regions.problem import BoundingProblem, raise_singular, sample_boxes

# From the (pieces, 2, outputs) values observed so far, the bounds that suffice; see GoalFunction.
type ErrorGoals = Callable[[Floats], ArrayLike]


class ErrorSearch:
    """A search over (roots, inputs) boxes. Root k belongs to piece `pieces[k]`, by default k.

    `bounds` (proved) and `observed` are (pieces, 2, outputs): reference - model, then its negative.
    """

    def __init__(
        self,
        problem: BoundingProblem,
        reference: Reference,
        lower: Floats,
        upper: Floats,
        pieces: Indices | None = None,
        constraints: Constraints | None = None,
    ) -> None:
        if not np.isfinite(reference.slack).all():
            raise InputError("The polynomial overflows on this box. Give a smaller box.")
        self.problem, self.pieces = problem, np.arange(len(lower)) if pieces is None else pieces
        self._shape = len(reference.coefficients), 2, problem.graph.n_outputs
        self._search = BranchAndBound(
            lower, upper, 2 * problem.graph.n_outputs, problem.workers,
            half_widths=problem.half_widths,
            neuron_count=problem.linear_program.neuron_count if problem.has_kinks else 0,
        )  # fmt: skip
        self._bounder = self._build_bounder(
            reference, constraints, problem.choose_order(reference.order)
        )
        values_per_point = len(lower) * (reference.coefficients.shape[1] + lower.shape[1])
        sample_count = max(2, min(256, 4096 // len(lower), 2**22 // values_per_point))
        self.record_points(np.arange(len(lower)), sample_boxes(sample_count, lower, upper))

    @property
    def bounds(self) -> Floats:
        return self._reduce(self._search.bounds)

    @property
    def observed(self) -> Floats:
        return self._reduce(self._search.observed)

    @property
    def witnesses(self) -> Floats:
        """(pieces, 2, outputs, inputs): where each observed value is attained."""
        search = self._search
        roots, objectives = np.nonzero(search.observed == self._expand(self.observed))
        witnesses = np.zeros((self._shape[0], *search.witnesses.shape[1:]))
        witnesses[self.pieces[roots], objectives] = search.witnesses[roots, objectives]
        return witnesses.reshape(*self._shape, -1)

    @property
    def is_complete(self) -> bool:
        return self._search.is_complete

    @property
    def cell_count(self) -> int:
        return self._search.cell_count

    @property
    def undecided_fraction(self) -> float:
        return self._search.undecided_fraction

    def get_finite_bounds(self) -> Floats:
        if not ((bounds := self.bounds) < np.inf).all():
            raise BudgetError(
                f"No finite bound was proved in {self.cell_count:,} cells. Raise time_limit "
                "(--time-limit), or give a smaller box."
            )
        return bounds

    def record_points(self, roots: Indices, points: Floats) -> None:
        """Observe the error at (rows, samples, inputs) points of these root boxes."""
        self._search.record_points(roots, points, self._bounder.evaluate_points(roots, points))

    def run(self, get_goals: ErrorGoals, deadline: Deadline, activity: str) -> None:
        """Work until every bound meets its goal, or `deadline` expires."""

        def get_root_goals(observed: Floats) -> Floats:
            return self._expand(get_goals(self._reduce(observed)))

        search, bounder = self._search, self._bounder
        if len(self.pieces) == 1 and self.problem.curved_element_count:
            order = self._raise_order(search.compute_goals(get_root_goals)[1])
            bounder = self._build_bounder(bounder.reference, bounder.constraints, order)
        search.run(bounder, get_root_goals, deadline, activity)
        if (cell := search.singular_cell) is not None:
            raise_singular(self.problem.graph, cell.lower[0], cell.upper[0])

    def _reduce(self, values: Floats) -> Floats:
        """From (roots, objectives) to the maximum over each piece."""
        maxima = np.full((self._shape[0], values.shape[1]), -np.inf)
        np.maximum.at(maxima, self.pieces, values)
        return maxima.reshape(self._shape)

    def _expand(self, values: ArrayLike) -> Floats:
        rows = np.broadcast_to(np.asarray(values, float), self._shape)[self.pieces]
        return rows.reshape(len(rows), -1)

    def _build_bounder(
        self, reference: Reference, constraints: Constraints | None, order: int
    ) -> ErrorBounder:
        problem, n, output_count = self.problem, self.problem.n_variables, self._shape[2]
        term_count = count_terms(n, max(order, reference.order))
        cell_bytes = 8 * n * (reference.order + 1) ** 2  # for rescaling the reference
        cell_bytes += 16 * output_count * (5 * term_count + 3 * n + MAX_WITNESS_COUNT)
        cell_bytes += 8 * MAX_WITNESS_COUNT * problem.graph.n_inputs
        used_order = order if problem.curved_element_count or not problem.has_kinks else 0
        batching = problem.plan_batches(used_order, problem.has_kinks, cell_bytes)
        root_effort = 1e8 / (2 * output_count * len(self.pieces))
        cell_effort = 2e8 * problem.estimate_cell_seconds(order) / output_count
        efforts = root_effort, min(root_effort, cell_effort)
        return ErrorBounder(
            problem.graph, problem.variables, reference, self.pieces, constraints,
            problem.has_kinks, order, efforts, batching,
        )  # fmt: skip

    def _raise_order(self, tolerances: Floats) -> int:
        """Small cells are cheapest at a modest order, but one large cell may do at a higher one."""
        problem, root = self.problem, self._search.open
        tolerances = tolerances.reshape(2, -1).min(axis=0)
        order = trial = self._bounder.order
        max_order, previous = min(MAX_ORDER, self._bounder.reference.order + 5), np.inf
        while trial <= max_order and order < max_order and problem.is_within_budget(trial, 0.15):
            inputs = TaylorModels.from_cells(root.lower, root.upper, problem.variables, trial)
            shortfall = (enclose_graph(problem.graph, inputs).outputs.remainder / tolerances).max()
            # If the cell must be split anyway, a higher order has to gain much more.
            if not shortfall < previous / (3 ** (trial - order) if shortfall > 1 else 1.1):
                break
            order, previous = trial, shortfall
            if shortfall < 0.3:
                break
            trial += 2 if shortfall > 30 and trial + 2 <= max_order else 1
        return order


def build_relative_goals(rtol: float, floor: Floats, reference: Reference) -> ErrorGoals:
    """Return goals within `rtol`, or within rounding, of the largest error observed anywhere."""
    rounding = 3 * floor + 4 * reference.slack.max(axis=0)

    def get_goals(observed: Floats) -> Floats:
        worst: Floats = observed.max(axis=(0, 1), initial=0.0)
        return worst + np.maximum(np.nan_to_num(rtol * worst), rounding)

    return get_goals
