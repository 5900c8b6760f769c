"""The search behind `reach` and `verify_loop`: which cells of initial states to enclose, and how.

Every bound comes from `enclosure.integration`. This module chooses the order, runs the branch and
bound over the initial box, and probes single trajectories for violations.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter
from typing import NamedTuple, NoReturn

import numpy as np

from polycast.base.arrays import Floats
from polycast.base.errors import SingularityError, format_list
from polycast.base.rounding import compute_midpoint
from polycast.enclosure.integration.flow import MAX_FLOW_ORDER
from polycast.enclosure.integration.integrator import FAILED, RUNNING, UNDECIDED
from polycast.enclosure.integration.trajectories import (
    MAX_STEP_COUNT,
    STIFF,
    LoopProblem,
    Settings,
    Trajectories,
    enclose_trajectories,
    prepare_problem,
)
from polycast.enclosure.loops import LoopSystem, Margin, insert_time
from polycast.files.access import PathLike
from polycast.parallel.batches import BatchRunner
from polycast.parallel.protocols import Executor
from polycast.polynomial.box import Box
from polycast.polynomial.terms import count_terms
from polycast.regions.branch_and_bound import BranchAndBound
from polycast.regions.budget import Batching, BudgetError, Deadline, limit_blas_and_ignore_overflow
from polycast.regions.cells import CellBounds, Cells

MAX_REFINEMENT_COUNT = 12
PROBE = Settings(order=3, tolerance=1e-2, refinement_limit=6, is_probe=True)

# The first objectives of the search. The bounds of the tube follow, as -lower and upper.
UNPROVED_TIME, NEGATED_MARGIN, TUBE = range(3)


class TubeBounds(NamedTuple):
    """Proved bounds on the state, at `times` and on the spans between them."""

    times: Floats
    lower: Floats  # (times, states)
    upper: Floats
    span_lower: Floats  # (spans, states)
    span_upper: Floats
    cell_count: int
    is_tight: bool


class LoopVerdict(NamedTuple):
    holds: bool | None  # None if undecided
    counterexample: Floats | None  # an initial state
    tube: TubeBounds  # of the whole box, up to `time_reached`, or of the counterexample
    margin: float  # the least proved lower bound on the margins, where the proof got to
    time_reached: float  # the requirements are proved before this time


class _LoopBounder(NamedTuple):
    problem: LoopProblem
    settings: Settings
    batching: Batching

    def bound_cells(self, cells: Cells, goals: Floats, tolerances: Floats) -> CellBounds:
        problem, depth = self.problem, int(cells.depths.max())
        settings = self.settings._replace(
            tolerance=self.settings.tolerance / (2 + depth / 4),
            refinement_limit=min(1 + depth // 4, MAX_REFINEMENT_COUNT),
            reports_progress=depth == 0,
        )
        result = enclose_trajectories(problem, cells.lower, cells.upper, settings)
        bounds = _pack_objectives(problem, result)
        scores = np.zeros(cells.lower.shape)
        scores[:, problem.variables] = result.scores
        # A cell stops at its first undecided margin, so only a probe can prove a violation.
        points = compute_midpoint(cells.lower, cells.upper)[:, None]
        values = np.full((len(bounds), 1, bounds.shape[1]), -np.inf)
        worst = int(bounds[:, UNPROVED_TIME].argmax())
        if bounds[worst, UNPROVED_TIME] > 0 and cells.depths[worst] % 4 == 3:
            probe = _probe(problem, points[worst], settings.expiry).progress[0]
            if probe["is_violated"] or probe["status"] in (FAILED, STIFF):
                values[worst, 0, UNPROVED_TIME] = 1.0
        return CellBounds(bounds, scores, points, values)


def _pack_objectives(problem: LoopProblem, result: Trajectories) -> Floats:
    """Return the (cells, objectives) upper bounds."""
    unproved = 2 - result.time_reached / (problem.times[-1] or 1.0)
    unproved[result.progress["status"] == RUNNING] = -1.0
    tube = np.concatenate([result.bounds, result.span_bounds], axis=1) * [[-1.0], [1.0]]
    # Subcells inherit this bound, so a cell that stopped early must not claim a positive margin.
    is_checked = np.isin(result.progress["status"], (RUNNING, UNDECIDED))
    margin = np.where(is_checked, result.progress["margin"], -np.inf)
    return np.column_stack([unproved, -margin, tube.reshape(len(tube), -1)])


def _unpack_tube(times: Floats, objectives: Floats, cell_count: int) -> TubeBounds:
    """Return the tube of `_pack_objectives`, as far as it is finite."""
    tube = objectives[TUBE:].reshape(2 * len(times) - 1, 2, -1) * [[-1.0], [1.0]]
    is_finite = np.isfinite(tube).all(axis=(1, 2))
    count = 1 + int(np.cumprod(is_finite[1 : len(times)] & is_finite[len(times) :]).sum())
    points, spans = tube[:count], tube[len(times) :][: count - 1]
    sides = points[:, 0], points[:, 1], spans[:, 0], spans[:, 1]
    return TubeBounds(times[:count], *sides, cell_count, False)


def _probe(
    problem: LoopProblem, states: Floats, expiry: float = math.inf, signals: Floats | None = None
) -> Trajectories:
    """Enclose the trajectories from single `states`, by default with the nominal signals."""
    system = problem.system
    if signals is None:
        nominal = np.zeros(system.disturbance_count + system.control_count)
        if system.disturbance is not None:
            nominal[: system.disturbance_count] = compute_midpoint(*system.disturbance)
        signals = np.tile(nominal, (len(problem.times), 1))
    problem = replace(problem, variables=problem.variables[:0])
    return enclose_trajectories(problem, states, states, PROBE._replace(expiry=expiry), signals)


def _raise_failure(problem: LoopProblem, state: Floats, probe: Trajectories) -> NoReturn:
    """Explain why the one trajectory in `probe` could not be continued."""
    progress, time_reached = probe.progress[0], float(probe.time_reached[0])
    origin = f"the initial state ({format_list([f'{x:.6g}' for x in state])})"
    if progress["status"] == STIFF:
        raise BudgetError(
            f"The plant is too stiff: from {origin}, validated steps shrank to "
            f"{progress['step']:.3g} at time {time_reached:.6g}, so over {MAX_STEP_COUNT:,} would "
            "be needed. Replace the fastest dynamics by their steady state, or shorten the time."
        )
    node = problem.system.plant.nodes[progress["failed_node"]]
    cause = "the state blows up, meets a singularity, or is too sensitive to its initial value"
    if hasattr(node, "title"):
        cause = f"{node.title} meets a pole, the edge of its domain or an overflow"
    time_reached = math.floor(time_reached * 1e6) / 1e6 or time_reached
    raise SingularityError(
        f"The trajectory from {origin} has no bound after time {time_reached:.12g}: {cause}. "
        "Shorten the time, or choose an initial box that stays away from that point."
    )


class _LoopSearch:
    """A loop from a box of initial states, with a time limit."""

    def __init__(
        self,
        system: LoopSystem,
        box: Box,
        times: Floats,
        margins: Sequence[Margin],
        time_limit: float | None,
    ) -> None:
        self.box, self.deadline = box, Deadline(time_limit)
        is_variable = box.upper / 2 - box.lower / 2 > 2 * np.spacing(abs(box.center)) + 1e-140
        self.half_widths = np.where(is_variable, box.upper / 2 - box.lower / 2, 0.0)
        self.problem = prepare_problem(system, times, np.flatnonzero(is_variable), margins)
        self.description = {"task": "loop", "system": system, "margins": tuple(margins)}
        self.description |= {"box": (box.lower, box.upper), "times": times}
        # Compile the kernels before the clock starts.
        _probe(replace(self.problem, times=times[:2] * 1e-9), box.center[None])
        self.deadline.restart()
        self.expiry = time.time() + self.deadline.limit

    def enclose_box(self, settings: Settings) -> Floats:
        """Return the bounds on the objectives from the undivided box."""
        sides = self.box.lower[None], self.box.upper[None]
        settings = settings._replace(expiry=self.expiry, reports_progress=True)
        result = enclose_trajectories(self.problem, *sides, settings)
        return _pack_objectives(self.problem, result).ravel()

    def find_order(self, max_order: int, max_term_count: int) -> int:
        """Return the highest order within both limits, or 1."""
        count = len(self.problem.variables)
        orders = range(2, max_order + 1)
        return max((d for d in orders if count_terms(count, d) <= max_term_count), default=1)

    def check_probes(self, states: Floats) -> tuple[Floats, Trajectories] | None:
        """Return one of `states` that violates a margin, with its trajectory, if there is one.
        Otherwise raise if the trajectory from one cannot be continued."""
        probes = _probe(self.problem, states, self.expiry)
        for row in np.flatnonzero(probes.progress["is_violated"]):
            return states[row], Trajectories._make(field[row : row + 1] for field in probes)
        # A margin that is 0 or undefined also shrinks the steps, so try the plant without any.
        unchecked = replace(
            self.problem,
            active_on_spans=np.zeros_like(self.problem.active_on_spans),
            active_at_times=np.zeros_like(self.problem.active_at_times),
        )
        for state in states[np.isin(probes.progress["status"], (FAILED, STIFF))]:
            probe = _probe(unchecked, state[None], self.expiry)
            if probe.progress["status"][0] in (FAILED, STIFF):
                _raise_failure(self.problem, state, probe)
        return None

    def run(
        self,
        settings: Settings,
        goals: Floats,
        executor: Executor | None,
        checkpoint: PathLike | None,
        max_cells: int | None = None,
    ) -> BranchAndBound:
        """Split the box until every objective meets its goal, or a probe ends the search."""
        job = self.description | {"settings": tuple(settings), "goals": goals}
        runner = BatchRunner(executor, checkpoint, lambda: job)
        sides = self.box.lower[None], self.box.upper[None]
        search = BranchAndBound(*sides, len(goals), runner, half_widths=self.half_widths)
        controller = self.problem.system.controller
        cost = len(self.problem.times) * (1 + (controller.max_width if controller else 0) / 20)
        batching = Batching(int(np.clip(1200 / cost, 1, 8)), 0.2)
        # A checkpoint stores only whole results, and its key must not depend on the clock.
        expiry = self.expiry if checkpoint is None else math.inf
        bounder = _LoopBounder(self.problem, settings._replace(expiry=expiry), batching)

        def get_goals(observed: Floats) -> Floats:
            return goals + np.inf if observed[0, UNPROVED_TIME] > 0 else goals

        with limit_blas_and_ignore_overflow():
            search.run(bounder, get_goals, self.deadline, "Enclosing", max_cells=max_cells)
        return search


def compute_tube(
    system: LoopSystem,
    box: Box,
    times: Floats,
    observed: Floats,
    *,
    rtol: float = 0.05,
    max_cells: int = 256,
    order: int | None = None,
    time_limit: float | None = None,
    executor: Executor | None = None,
    checkpoint: PathLike | None = None,
) -> TubeBounds:
    """Return a tube whose widths are within `rtol` of the (2, times, states) `observed` extremes,
    or the best from `max_cells` cells. If time runs out, the tube may end early.

    Raises SingularityError if no finite bound exists or is found, and BudgetError if the plant is
    too stiff.
    """
    loop = _LoopSearch(system, box, times, (), time_limit)
    if order is None:
        order = loop.find_order(6, 130 if system.continuous else 500)
    order = min(order, MAX_FLOW_ORDER) if system.continuous else order
    settings = Settings(order, tolerance=min(max(rtol / 10, 1e-9), 0.02), tight_ranges=True)
    # Rounding alone keeps a bound from following a width that shrinks without end.
    slack = rtol / 2 * (observed[1] - observed[0]) + 1e-9 * np.abs(observed).max(axis=(0, 1))
    slack += 1e-100
    limits = np.stack([slack - observed[0], observed[1] + slack], axis=1)
    goals = np.full(TUBE + (2 * len(times) - 1) * 2 * len(box), np.inf)
    goals[UNPROVED_TIME], goals[TUBE : TUBE + limits.size] = 0.0, limits.ravel()
    search = loop.run(settings, goals, executor, checkpoint, max_cells)
    tube = _unpack_tube(times, search.bounds[0], 1 + search.split_count)
    if len(tube.times) < len(times) and not loop.deadline.is_expired():
        loop.check_probes(np.stack([search.witnesses[0, UNPROVED_TIME], box.lower, box.upper]))
        moment = f"At step {len(tube.times)}"
        if system.continuous:
            moment = f"After time {tube.times[-1]:.6g}"
        raise SingularityError(
            f"{moment}, no finite bound could be proved with "
            f"max_cells={max_cells}. The plant may be singular, or the set too wide. Choose a "
            "shorter time or a smaller box, or raise max_cells or the order."
        )
    return tube._replace(is_tight=bool((search.bounds[0] <= goals).all()))


def decide_loop(
    system: LoopSystem,
    box: Box,
    times: Floats,
    margins: Sequence[Margin],
    *,
    time_limit: float | None = None,
    executor: Executor | None = None,
    checkpoint: PathLike | None = None,
) -> LoopVerdict:
    """Prove that every margin is positive from every state in `box`, or that one is negative from
    some state. Raises as `compute_tube` does if a single trajectory cannot be continued."""
    loop = _LoopSearch(system, box, times, margins, time_limit)
    order = max(loop.find_order(3, 130), loop.find_order(5, 21))
    settings = Settings(order, tolerance=0.1)
    objectives, cell_count, violation = loop.enclose_box(settings), 1, None
    if objectives[UNPROVED_TIME] > 0:
        violation = loop.check_probes(np.stack([box.center, box.lower, box.upper]))
    if objectives[UNPROVED_TIME] > 0 and violation is None:
        objectives, settings = _raise_accuracy(loop, objectives, settings)
    if objectives[UNPROVED_TIME] > 0 and violation is None and not loop.deadline.is_expired():
        goals = np.full(len(objectives), np.inf)
        goals[UNPROVED_TIME] = 0.0
        search = loop.run(settings, goals, executor, checkpoint)
        if search.bounds[0, UNPROVED_TIME] <= objectives[UNPROVED_TIME]:
            objectives, cell_count = search.bounds[0], 1 + search.split_count
        if search.observed[0, UNPROVED_TIME] > 0:
            violation = loop.check_probes(search.witnesses[:, UNPROVED_TIME])
    state = None
    holds = True if objectives[UNPROVED_TIME] < 0 else None
    time_reached = float(times[-1] * min(2 - objectives[UNPROVED_TIME], 1.0))
    if violation is not None:
        holds, state, cell_count = False, violation[0], 1
        objectives = _pack_objectives(loop.problem, violation[1])[0]
    tube = _unpack_tube(times, objectives, cell_count)
    return LoopVerdict(holds, state, tube, -float(objectives[NEGATED_MARGIN]), time_reached)


def _raise_accuracy(
    loop: _LoopSearch, objectives: Floats, settings: Settings
) -> tuple[Floats, Settings]:
    """Enclose the undivided box at a higher order, and in ever smaller steps while that helps.
    Splits cannot reduce the error of a step. Return the best result, and settings for cells."""
    order, is_point = loop.find_order(settings.order + 1, 500), not len(loop.problem.variables)
    trial = Settings(order, settings.tolerance)
    for attempt in range(1, 7):
        trial = trial._replace(tolerance=trial.tolerance / 5, refinement_limit=2 * attempt)
        result, previous = loop.enclose_box(trial), objectives
        objectives = min(result, previous, key=itemgetter(UNPROVED_TIME, NEGATED_MARGIN))
        time_gain = previous[UNPROVED_TIME] - result[UNPROVED_TIME]
        # Margins are comparable only at the same time: where a bound crosses 0, they all tend to 0.
        is_closer = time_gain == 0 and result[NEGATED_MARGIN] < 0.7 * previous[NEGATED_MARGIN]
        if objectives[UNPROVED_TIME] < 0 or not (time_gain > 0.05 or is_closer or is_point):
            break
        if attempt > 1:  # the first gain may come from the order
            settings = settings._replace(tolerance=trial.tolerance)
    return objectives, settings


def confirm_violation(
    system: LoopSystem,
    state: Floats,
    times: Floats,
    margins: Sequence[Margin],
    violation_time: float,
    disturbances: Floats | None = None,
    control_errors: Floats | None = None,
) -> TubeBounds | None:
    """Return the validated trajectory from `state`, if it proves a margin negative by
    `violation_time`. The signals have one row per span of `times`, and default to the nominal."""
    if disturbances is None:
        disturbances = np.zeros((len(times) - 1, system.disturbance_count))
        if system.disturbance is not None:
            disturbances += compute_midpoint(*system.disturbance)
    if control_errors is None or system.control_error is None:
        control_errors = np.zeros((len(times) - 1, system.control_count))
    grid = insert_time(times, violation_time) if system.continuous else times
    grid = grid[: np.searchsorted(grid, violation_time) + 2]
    signals = np.hstack([disturbances, control_errors])[
        np.searchsorted(times, grid[:-1], "right") - 1
    ]
    problem = prepare_problem(system, grid, np.arange(0), margins)
    signals = signals[:, : problem.system.disturbance_count + problem.system.control_count]
    probe = _probe(problem, state[None], signals=signals)
    if not probe.progress["is_violated"][0]:
        return None
    return _unpack_tube(grid, _pack_objectives(problem, probe)[0], 1)
