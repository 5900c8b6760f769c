"""A loop with its horizon and requirements: the input of every analysis of a loop."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from polycast.base.arrays import Floats
from polycast.base.errors import InputError
from polycast.dynamics.loop import ClosedLoop, LoadedLoop, load_loop
from polycast.dynamics.loop_simulation import Simulation
from polycast.dynamics.reachability import TubeBounds
from polycast.dynamics.requirements import LoadedRequirement, Requirement, load_requirements
from polycast.dynamics.systems import as_finite_number
from polycast.dynamics.tube import Tube
from polycast.enclosure.loops import TIME_TOLERANCE, Margin, build_time_grid
from polycast.graph.evaluate import evaluate_graph
from polycast.importers import check_source
from polycast.polynomial.box import BoxLike

MIN_SPAN_COUNT = 50  # so that a tube shows the motion between few control instants
PLOTTED_SIMULATIONS = 24


class LoopProblem(NamedTuple):
    """`times` holds every control instant and both ends of each requirement's span."""

    loop: LoadedLoop
    times: Floats
    requirements: list[LoadedRequirement]

    @property
    def margins(self) -> list[Margin]:
        return [requirement.margin for requirement in self.requirements]


def load_problem(
    loop: ClosedLoop,
    initial_box: BoxLike,
    time: float,
    requirements: Requirement | Sequence[Requirement] | None,
) -> LoopProblem:
    """Check the arguments and load the models. `requirements` is None for `reach` alone."""
    time = as_finite_number(time, "time")
    loaded = load_loop(loop, initial_box)
    system = loaded.system
    if time < 0:
        raise InputError(f"time must be 0 or more; got {time:g}.")
    step_count = time / (system.period or 1)
    if not system.continuous and abs(step_count - round(step_count)) > TIME_TOLERANCE * step_count:
        raise InputError(
            f"With continuous=False, time must be a whole number of steps of "
            f"{system.period or 1:g}; got {time:g}."
        )
    items = []
    if requirements is not None:
        items = load_requirements(requirements, loaded.state_names, loaded.initial_box.center, time)
    margins = [item.margin for item in items]
    needs_spans = requirements is None or system.period is None or system.disturbance is not None
    times = build_time_grid(system, time, margins, MIN_SPAN_COUNT if needs_spans else 1)
    for index, margin in enumerate(margins):
        if not margin.covers(times).any():
            raise InputError(
                f"requirements[{index}] applies from t = {margin.start!r} to {margin.stop!r}, "
                f"which contains no step of the loop. Use multiples of {system.period or 1:g}."
            )
    return LoopProblem(loaded, times, items)


def check_sources(problem: LoopProblem, tube: Tube) -> None:
    """Compare each model's graph with its source, on the tube and at simulated states."""
    loop, system = problem.loop, problem.loop.system
    states = tube.simulations.reshape(-1, system.state_count)
    states = np.random.default_rng(0).permutation(states[np.isfinite(states).all(axis=1)])[:256]
    states = np.vstack([states, loop.initial_box.center])
    box = tube.get_bounds()
    inputs = [states]
    if loop.controller is not None and system.controller is not None:
        indices = loop.state_indices
        check_source(loop.controller, box.lower[indices], box.upper[indices], states[:, indices])
        inputs.append(evaluate_graph(system.controller, states))
    elif system.schedule is not None and len(system.schedule):
        inputs.append(np.resize(system.schedule, (len(states), system.schedule.shape[1])))
    if system.disturbance is not None:
        inputs.append(np.resize(system.disturbance, (len(states), system.disturbance.shape[1])))
    points = np.hstack(inputs)[:, : loop.plant.n_inputs]
    if points.shape[1] == loop.plant.n_inputs:
        lower, upper = points.min(axis=0), points.max(axis=0)
        lower[: len(box)], upper[: len(box)] = box.lower, box.upper
        check_source(loop.plant, lower, upper, points)
    for _, _, model, indices in problem.requirements:
        if model is not None:
            check_source(model, box.lower[indices], box.upper[indices], states[:, indices])


def build_tube(problem: LoopProblem, bounds: TubeBounds, simulation: Simulation) -> Tube:
    """The engine's bounds, which may end early, with names and the simulated trajectories."""
    states = simulation.states[: len(bounds.times)]
    observed = np.stack([states.min(axis=1), states.max(axis=1)])
    # The simulation's own error may put an observed extreme just outside an exact bound.
    inside = observed.clip(bounds.lower, bounds.upper)
    observed = np.where(np.abs(observed - inside) <= 1e-5 * np.abs(inside).max(), inside, observed)
    rows = np.unique(np.linspace(0, states.shape[1] - 1, PLOTTED_SIMULATIONS).astype(int))
    return Tube(
        bounds.lower,
        bounds.upper,
        observed[0],
        observed[1],
        int(bounds.cell_count),
        bool(bounds.is_tight),
        times=bounds.times,
        span_lower=bounds.span_lower,
        span_upper=bounds.span_upper,
        names=problem.loop.state_names,
        simulations=states[:, rows].swapaxes(0, 1),
        requirements=tuple(requirement.summary for requirement in problem.requirements),
    )
