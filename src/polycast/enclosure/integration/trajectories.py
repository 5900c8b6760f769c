"""Proved enclosures of a loop's trajectories, from a batch of cells of initial states.

The state is a Taylor model in the initial state. At each control instant it passes through the
controller, and then through the integrator, or through the plant if time is discrete.
"""

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.base.progress import report_progress
from polycast.base.rounding import compute_center_radius
from polycast.enclosure.integration import integrator
from polycast.enclosure.integration.integrator import FAILED, RUNNING, TICK_COUNT, UNDECIDED
from polycast.enclosure.integration.zonotopes import absorb_radii
from polycast.enclosure.loops import LoopSystem, Margin, find_control_instants
from polycast.enclosure.polynomial_range import bound_model_range
from polycast.enclosure.propagation import Enclosure, enclose_graph
from polycast.enclosure.taylor_models import TaylorModels, add_interval, join_models, pad_last_axis
from polycast.enclosure.term_table import pad_count
from polycast.graph.model import Model
from polycast.graph.nodes import Graph
from polycast.tracing.tensor import create_input_tensors, finish_graph

STIFF, TIMED_OUT = FAILED + 1, FAILED + 2  # further values of a cell's status
STEPS_PER_CALL = 64  # between checks of the clock and of Ctrl-C
MAX_STEP_COUNT = 10_000_000  # a cell is STIFF once its steps are too small to finish within this
MIN_STIFF_STEP_COUNT = 4096  # but only after this many, so that a fast transient can pass


@dataclass(frozen=True, eq=False)
class LoopProblem:
    """A loop whose controls are all held, with one graph of the margins that apply on spans of
    continuous time, and one of those that apply at single times. See `prepare_problem`."""

    system: LoopSystem
    times: Floats
    variables: Indices  # the states whose initial value varies
    span_margins: Graph | None
    active_on_spans: np.ndarray  # (spans, outputs)
    point_margins: Graph | None
    active_at_times: np.ndarray  # (times, outputs)


class Settings(NamedTuple):
    """Choices that affect only tightness and speed."""

    order: int
    tolerance: float  # see `open_integrator`
    refinement_limit: int = 1  # see PROGRESS_DTYPE
    is_probe: bool = False  # whether to go on past an undecided margin, to prove a violation
    tight_ranges: bool = False  # whether to search the polynomials for their ranges
    reports_progress: bool = False
    expiry: float = math.inf  # as time.time()


class Trajectories(NamedTuple):
    """Bounds are infinite from where a cell stopped."""

    bounds: Floats  # (cells, times, 2, states)
    span_bounds: Floats  # (cells, spans, 2, states)
    progress: np.ndarray  # (cells,) of PROGRESS_DTYPE
    time_reached: Floats  # (cells,): the margins are proved positive before this time
    scores: Floats  # (cells, variables): how much a bisection of each should help


def prepare_problem(
    system: LoopSystem, times: Floats, variables: Indices, margins: Sequence[Margin] = ()
) -> LoopProblem:
    """Return the problem on `times`, which must hold the control instants and the margins' ends."""
    if system.sample_period is None and system.control_count:
        system = _close_loop(system)
    on_spans = [m for m in margins if system.continuous and m.covers(times).sum() > 1]
    span_margins, active = _join_margins(on_spans, times)
    point_margins = _join_margins([m for m in margins if m not in on_spans], times)
    return LoopProblem(
        system, times, variables, span_margins, active[:-1] & active[1:], *point_margins
    )


def _close_loop(system: LoopSystem) -> LoopSystem:
    """Move a continuous controller into the plant. Its errors become the last disturbances."""
    if system.controller is None:
        return system
    errors = np.zeros(0) if system.control_error is None else system.control_error
    counts = [system.state_count, system.disturbance_count, len(errors)]
    (inputs,) = create_input_tensors([(sum(counts),)])
    states, disturbances, offsets = np.split(inputs, np.cumsum(counts[:2]))
    controls = states.apply_graph(system.controller)
    controls = controls + offsets if len(errors) else controls
    rates = Model(system.plant)(np.concatenate([states, controls, disturbances]))
    disturbance = np.hstack([_get_disturbance(system), [-errors, errors]])
    return LoopSystem(finish_graph(inputs.builder, [rates]), counts[0], disturbance=disturbance)


def _get_disturbance(system: LoopSystem) -> Floats:
    return np.zeros((2, 0)) if system.disturbance is None else system.disturbance


def _join_margins(margins: Sequence[Margin], times: Floats) -> tuple[Graph | None, np.ndarray]:
    """Return one graph of all margins, and (times, outputs) flags of when each applies."""
    flags = [margin.covers(times) for margin in margins for _ in range(margin.graph.n_outputs)]
    active = np.array(flags, np.int64).reshape(len(flags), len(times)).T.copy()
    if len(margins) < 2:
        return (margins[0].graph if margins else None), active
    (states,) = create_input_tensors([(margins[0].graph.n_inputs,)])
    return finish_graph(states.builder, [states.apply_graph(m.graph) for m in margins]), active


def enclose_trajectories(
    problem: LoopProblem,
    lower: Floats,
    upper: Floats,
    settings: Settings,
    signals: Floats | None = None,
) -> Trajectories:
    """Enclose the trajectories from (cells, states) boxes, each until a margin is undecided.

    `signals` is (spans, disturbances + controls): the disturbances and control errors, if they are
    to have these values and not range over their intervals.
    """
    with np.errstate(all="ignore"), ExitStack() as stack:
        return _Propagation(problem, lower, upper, settings, signals, stack).run()


class _Propagation:
    """`models` holds the states and then the controls of the running cells, whose rows in `result`
    are `rows`."""

    models: TaylorModels

    def __init__(
        self,
        problem: LoopProblem,
        lower: Floats,
        upper: Floats,
        settings: Settings,
        signals: Floats | None,
        stack: ExitStack,
    ) -> None:
        self.problem, self.system, self.settings = problem, problem.system, settings
        self.signals, self.state_count = signals, problem.system.state_count
        cell_count, times = len(lower), problem.times
        sides = np.array([[-np.inf], [np.inf]])
        bounds = np.tile(sides, (cell_count, len(times), 1, self.state_count))
        progress = np.zeros(cell_count, integrator.PROGRESS_DTYPE)
        progress["step"], progress["margin"] = times[-1] * settings.tolerance, np.inf
        progress["refinement_limit"] = settings.refinement_limit
        progress["is_probe"] = settings.is_probe
        scores = np.zeros((cell_count, len(problem.variables)))
        self.result = Trajectories(
            bounds, bounds[:, 1:].copy(), progress, np.zeros(cell_count), scores
        )
        self.rows = np.arange(cell_count)
        held_count = self.state_count + self.system.control_count
        self.symbol_count = pad_count(8 * held_count + 48)
        if self.system.continuous:  # smaller steps make more symbols
            self.symbol_count *= int(np.clip(0.005 / settings.tolerance, 1, 4))
        lower, upper = pad_last_axis(lower, held_count), pad_last_axis(upper, held_count)
        self._set_models(TaylorModels.from_cells(lower, upper, problem.variables, settings.order))
        if self.system.continuous and len(times) > 1:
            graphs = self.system.plant, problem.span_margins
            self.flow = stack.enter_context(
                integrator.open_integrator(*graphs, self.models, settings.tolerance, times[-1])
            )

    @property
    def states(self) -> TaylorModels:
        return self.models.select(np.s_[:, : self.state_count])

    def run(self) -> Trajectories:
        times, result = self.problem.times, self.result
        is_instant = find_control_instants(self.system, times)
        period_indices = np.cumsum(is_instant) - 1
        for k in range(len(times)):
            self._record_time(k)
            if k == len(times) - 1:
                break
            if self.settings.reports_progress:
                report_progress("Enclosing", times[k] / times[-1])
            if time.time() > self.settings.expiry:
                self._stop(np.ones(len(self.rows), np.bool_), TIMED_OUT)
            if is_instant[k] and self.system.control_count and len(self.rows):
                self._set_controls(k, period_indices[k])
            if len(self.rows) and self.system.continuous:
                self._integrate_span(k)
            elif len(self.rows):
                self._apply_step_map(k)
            if not len(self.rows):
                break
        if not self.system.continuous:
            result.span_bounds[:, :, 0] = np.minimum(
                result.bounds[:, :-1, 0], result.bounds[:, 1:, 0]
            )
            result.span_bounds[:, :, 1] = np.maximum(
                result.bounds[:, :-1, 1], result.bounds[:, 1:, 1]
            )
        return result

    def _stop(self, is_stopped: np.ndarray, status: int | np.ndarray) -> None:
        if is_stopped.any():
            self.result.progress["status"][self.rows[is_stopped]] = status
            self.rows, self.models = self.rows[~is_stopped], self.models.select(~is_stopped)

    def _set_models(self, models: TaylorModels) -> None:
        """Continue with `models`, in the cells where they are bounded."""
        self.models = models
        self._stop(~(models.radius < np.inf).all(axis=1), FAILED)
        coefficients = pad_last_axis(self.models.coefficients, len(models.table.keys))
        self.models = absorb_radii(
            replace(self.models, coefficients=coefficients), self.symbol_count
        )

    def _enclose(self, graph: Graph, inputs: TaylorModels) -> Enclosure:
        enclosure = enclose_graph(graph, inputs, keep_symbols=True)
        scores = enclosure.split_scores
        self.result.scores[self.rows] += scores / (scores.sum(axis=1, keepdims=True) + 1e-300)
        return enclosure

    def _record_time(self, k: int) -> None:
        """Record the bounds at times[k], and check the margins that apply only there."""
        states, result, active = self.states, self.result, self.problem.active_at_times[k] > 0
        sides = bound_model_range(states) if self.settings.tight_ranges else states.arrays[3:]
        result.bounds[self.rows, k, 0], result.bounds[self.rows, k, 1] = sides
        result.time_reached[self.rows] = self.problem.times[k]
        if self.problem.point_margins is not None and active.any():
            margins = enclose_graph(self.problem.point_margins, states).outputs
            margins = margins.select(np.s_[:, active])
            lower = margins.lower if (margins.lower > 0).all() else bound_model_range(margins)[0]
            progress, margin = result.progress, lower.min(axis=1)
            progress["margin"][self.rows] = np.minimum(progress["margin"][self.rows], margin)
            progress["is_violated"][self.rows] |= (margins.upper < 0).any(axis=1)
            if not self.settings.is_probe:
                self._stop(~(margin > 0), UNDECIDED)
        self._stop(result.progress["is_violated"][self.rows] > 0, UNDECIDED)

    def _set_controls(self, k: int, period_index: int) -> None:
        states, system = self.states, self.system
        if system.controller is not None:
            controls = self._enclose(system.controller, states).outputs
        else:
            assert system.schedule is not None
            controls = self._build_intervals(*np.tile(system.schedule[period_index], (2, 1)))
        if system.control_error is not None:
            error, offset = system.control_error, np.zeros(system.control_count)
            if self.signals is not None:
                error, offset = 0 * error, self.signals[k, system.disturbance_count :]
            controls = add_interval(controls, offset, error)
        self._set_models(join_models([states, controls]))

    def _build_intervals(self, lower: Floats, upper: Floats) -> TaylorModels:
        """Return the same plain intervals in every running cell."""
        lower, upper = (np.tile(side, (len(self.rows), 1)) for side in (lower, upper))
        center, radius = compute_center_radius(lower, upper)
        constants = center[..., None]
        sizes = self.models.n_variables, self.models.order
        return TaylorModels(*sizes, constants, constants[..., :0], radius, lower, upper)

    def _get_disturbance(self, k: int) -> Floats:
        if self.signals is None:
            return _get_disturbance(self.system)
        return np.tile(self.signals[k, : self.system.disturbance_count], (2, 1))

    def _apply_step_map(self, k: int) -> None:
        inputs = join_models([self.models, self._build_intervals(*self._get_disturbance(k))])
        enclosure = self._enclose(self.system.plant, inputs)
        self.result.progress["failed_node"][self.rows] = enclosure.failed_node
        self._set_models(enclosure.outputs)

    def _integrate_span(self, k: int) -> None:
        result, rows, times = self.result, self.rows, self.problem.times
        progress, scores = result.progress[rows], result.scores[rows]
        progress["tick"] = 0
        bounds = np.tile([[np.inf], [-np.inf]], (len(rows), 1, self.state_count))
        lower, upper = self.models.lower.copy(), self.models.upper.copy()
        self.models = replace(self.models, lower=lower, upper=upper)
        arguments = times[k : k + 2], self._get_disturbance(k), self.problem.active_on_spans[k]
        reached = result.time_reached[rows]
        is_running = np.ones(len(rows), np.bool_)
        while is_running.any():
            integrator.advance_cells(
                self.flow, *arguments, self.models, progress, bounds, scores, STEPS_PER_CALL
            )
            previous = reached
            reached = times[k] + (times[k + 1] - times[k]) * (progress["tick"] / TICK_COUNT)
            is_running &= (progress["status"] == RUNNING) & (progress["tick"] < TICK_COUNT)
            if is_running.any():
                status = self._check_progress(
                    progress, reached, (reached - previous) / STEPS_PER_CALL
                )
                progress["status"][is_running] = status[is_running]
                is_running &= status == RUNNING
        result.progress[rows], result.scores[rows] = progress, scores
        result.time_reached[rows] = reached
        is_stopped = progress["status"] != RUNNING
        result.span_bounds[rows[~is_stopped], k] = bounds[~is_stopped]
        self._stop(is_stopped, progress["status"][is_stopped])

    def _check_progress(self, progress: np.ndarray, reached: Floats, step: Floats) -> Indices:
        """Return the status of cells that are at the times `reached`, with a recent mean `step`."""
        if time.time() > self.settings.expiry:
            return np.full(len(step), TIMED_OUT)
        is_stiff = step * MAX_STEP_COUNT < self.problem.times[-1] - reached
        is_stiff &= progress["step_count"] > MIN_STIFF_STEP_COUNT
        # A remainder that has outgrown its polynomial and slows the steps is about to blow up.
        states = self.states
        variation = np.abs(states.coefficients[..., 1:]).sum(axis=2)
        is_diverging = (states.remainder > variation).mean(axis=1) > 0.5
        slowdown = reached / progress["step_count"] / step
        is_diverging &= slowdown > 4.0**self.settings.refinement_limit
        return np.select(
            [is_stiff, is_diverging & (states.n_variables > 0)], [STIFF, FAILED], RUNNING
        )
