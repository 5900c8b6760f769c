"""Decide a property: prove that no input is unsafe, or find one that is."""

from typing import NamedTuple

import numpy as np

from polycast.base.arrays import Floats
from polycast.base.rounding import UNDERFLOW_ERROR, compute_midpoint
from polycast.files.properties import Property
from polycast.graph.nodes import Graph
from polycast.parallel.batches import BatchRunner
from polycast.polynomial.box import Box
from polycast.polynomial.terms import count_terms
from polycast.regions.branch_and_bound import BranchAndBound
from polycast.regions.budget import Batching, Deadline, map_batches
from polycast.regions.candidates import build_candidates, is_proved_unsafe, solve_equations
from polycast.regions.margins import build_margins
from polycast.regions.problem import (
    BATCH_BYTES,
    BATCH_SECONDS,
    BoundingProblem,
    raise_singular,
)
from polycast.regions.property_bounder import ASCENT_STEP_COUNT, PropertyBounder, ascend_margins

MAX_BISECTED_VARIABLES = 16  # with more, gradient ascent starts at once
FIRST_ASCENT_CELL_COUNT = 200
ASCENT_GROWTH = 3  # the next ascent comes when the cell count has grown by this factor
FIRST_SAMPLE_COUNT, SAMPLES_PER_CELL = 256, 12
MAX_CONFIRMATIONS = 4  # per round


class Progress(NamedTuple):
    """What an undecided verification reached. A margin of 0 or more is unsafe.

    Attributes
    ----------
    bound : float
        A proved upper bound on the margin.
    observed : float
        The highest margin that was observed.
    undecided_fraction : float
        The fraction of the input boxes on which the property is not proved.
    cell_count : int
    is_timeout : bool
        False if the search ended because the margin is within rounding of 0.
    """

    bound: float
    observed: float
    undecided_fraction: float
    cell_count: int
    is_timeout: bool


class PropertySearch:
    """After `run`: `counterexample` is a point that is proved unsafe, or None."""

    def __init__(
        self,
        graph: Graph,
        specification: Property,
        dtype: np.dtype[np.floating],
        runner: BatchRunner,
    ) -> None:
        self.graph, self.cases = graph, specification.cases
        self.substitutions, equations = solve_equations(self.cases)
        margins = build_margins(graph, self.cases, equations)
        self.lower = np.array([case.lower for case in self.cases])
        self.upper = np.array([case.upper for case in self.cases])
        self.problem = problem = BoundingProblem(
            margins.graph, Box(self.lower.min(axis=0), self.upper.max(axis=0))
        )
        _, condition_count, width = margins.forms.shape
        order = problem.choose_order(0)
        column_count = (
            problem.n_variables + 16 + count_terms(problem.n_variables, order) * (order > 1)
        )
        cell_bytes = 8 * (condition_count * (width + 1) + margins.graph.n_outputs) * column_count
        batching = problem.plan_batches(
            order if problem.curved_element_count else 0, True, cell_bytes
        )
        candidates = build_candidates(specification, dtype, self.substitutions)
        self.bounder = PropertyBounder(margins, candidates, problem.variables, order, batching)
        self.search = BranchAndBound(
            self.lower, self.upper, condition_count, runner, half_widths=problem.half_widths,
            neuron_count=problem.linear_program.neuron_count, seeks_violation=True,
        )  # fmt: skip
        self.counterexample: Floats | None = None
        self._is_used = margins.forms["output"][..., 0] >= 0
        self._rejected = np.full(self._is_used.shape, -UNDERFLOW_ERROR)  # margins not confirmed
        is_wide = problem.n_variables > MAX_BISECTED_VARIABLES
        self._next_ascent = 0 if is_wide else len(self.cases) + FIRST_ASCENT_CELL_COUNT

    @property
    def holds(self) -> bool:
        return self.counterexample is None and self.search.is_complete

    def run(self, deadline: Deadline) -> None:
        self._sample_cases(FIRST_SAMPLE_COUNT)
        self._confirm_witnesses()
        if self.counterexample is not None:
            return

        def get_goals(observed: Floats) -> Floats:
            return np.where(self._is_used & (self.counterexample is None), -UNDERFLOW_ERROR, np.inf)

        def after_round() -> None:
            self._confirm_witnesses()
            if self.counterexample is None and self.search.cell_count >= self._next_ascent:
                self._next_ascent = ASCENT_GROWTH * self.search.cell_count
                self._sample_cases(SAMPLES_PER_CELL * self.search.cell_count)
                self._confirm_witnesses()
                self._ascend_in_open_cells(deadline)
                self._confirm_witnesses()

        self.search.run(self.bounder, get_goals, deadline, "Verifying", after_round=after_round)
        if self.counterexample is None and (cell := self.search.singular_cell) is not None:
            raise_singular(self.graph, cell.lower[0], cell.upper[0])

    def get_progress(self, deadline: Deadline) -> Progress:
        search = self.search
        bound, observed = (float(x[self._is_used].max()) for x in (search.bounds, search.observed))
        return Progress(
            bound, observed, search.undecided_fraction, search.cell_count, deadline.is_expired()
        )

    def get_worst_points(self, count: int) -> Floats:
        """Return the points at which the highest margins were observed."""
        order = np.argsort(-self.search.observed, axis=None, kind="stable")[:count]
        return self.search.witnesses.reshape(-1, self.lower.shape[1])[order]

    def _sample_cases(self, count: int) -> None:
        """Evaluate up to `count` points. Violations often lie on faces, so half of the points have
        each input at an end of its interval with probability 1/2."""
        case_count, input_count = self.lower.shape
        point_bytes = 8 * input_count + 64 * self.bounder.margins.forms[0].size
        count = int(
            min(count, BATCH_BYTES / point_bytes, BATCH_SECONDS / self.problem.point_seconds)
        )
        cases = np.arange(max(count, 1)) % case_count
        t = np.random.default_rng(self.search.cell_count).uniform(-1, 1, (len(cases), input_count))
        t[::2] *= 2
        lower, upper = self.lower[cases], self.upper[cases]
        points = compute_midpoint(lower, upper) + np.clip(t, -1, 1) * (upper / 2 - lower / 2)
        points, margins = self.bounder.evaluate_points(cases, points)
        self.search.record_points(cases, points[:, None], margins[:, None])

    def _ascend_in_open_cells(self, deadline: Deadline) -> None:
        """Start from the cells with the highest bounds, and from those with the highest values."""
        search, problem = self.search, self.problem
        excess = np.where(self._is_used[search.open.roots], search.open.bounds, -np.inf)
        rows = np.flatnonzero(excess.max(axis=1) >= 0)
        if not len(rows) or self.counterexample is not None:
            return
        half_count = int(np.clip(search.cell_count // 32, 16, 4096))
        rankings = (
            np.argsort(-key[rows], kind="stable")
            for key in (excess.max(axis=1), search.open.attained)
        )
        rows = rows[np.concatenate([np.resize(ranking, half_count) for ranking in rankings])]
        cells, generator = search.open.select(rows), np.random.default_rng(search.cell_count)
        conditions = np.where(excess[rows] >= 0, generator.random(cells.bounds.shape), -1).argmax(
            axis=1
        )
        offsets = generator.uniform(-1, 1, cells.lower.shape) * (cells.upper / 2 - cells.lower / 2)
        points = compute_midpoint(cells.lower, cells.upper) + offsets
        seconds = 4 * ASCENT_STEP_COUNT * problem.point_seconds
        point_bytes = 16 * problem.element_count + 64 * self.bounder.margins.forms[0].size
        size = int(np.clip(min(BATCH_SECONDS / seconds, BATCH_BYTES / point_bytes), 1, 512))
        arguments = cells.roots, conditions, points, cells.lower, cells.upper
        batching = Batching(size, size * seconds)
        points, margins = map_batches(
            search.runner, ascend_margins, self.bounder, arguments, batching, deadline
        )
        search.record_points(cells.roots[: len(points)], points[:, None], margins[:, None])

    def _confirm_witnesses(self) -> None:
        """Try to prove that the best new witnesses are unsafe."""
        observed = self.search.observed
        cases, conditions = np.nonzero(observed > self._rejected)
        for k in np.argsort(-observed[cases, conditions], kind="stable")[:MAX_CONFIRMATIONS]:
            index = cases[k], conditions[k]
            point = self.search.witnesses[index].copy()
            # Let an equal margin replace it: on a plateau, another point may be confirmed.
            self._rejected[index] = observed[index] = np.nextafter(observed[index], -np.inf)
            if is_proved_unsafe(
                self.graph, self.cases[cases[k]], point, self.bounder.candidates, self.substitutions
            ):
                self.counterexample = point
                return
