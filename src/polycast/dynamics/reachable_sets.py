"""Proved enclosures of every state that a system can reach from a box of initial states."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from polycast.base.arrays import as_count
from polycast.base.errors import InputError, SingularityError
from polycast.dynamics.controls import count_steps, is_controller, read_schedule, sample_controls
from polycast.dynamics.falsification import Falsifier
from polycast.dynamics.loop import ClosedLoop, LoadedLoop
from polycast.dynamics.loop_problem import (
    MIN_SPAN_COUNT,
    LoopProblem,
    build_tube,
    check_sources,
    load_problem,
)
from polycast.dynamics.loop_result import LoopBudgetError
from polycast.dynamics.reachability import compute_tube
from polycast.dynamics.systems import as_finite_number, check_sizes, load_system
from polycast.dynamics.tube import Tube
from polycast.enclosure.loops import LoopSystem, build_time_grid
from polycast.enclosure.term_table import MAX_ORDER
from polycast.files.access import PathLike
from polycast.importers import ModelSource, load_model
from polycast.parallel.protocols import Executor
from polycast.polynomial.box import BoxLike, as_box

SAMPLE_COUNT = 512


def reach(
    step: ClosedLoop | ModelSource,
    box: BoxLike,
    steps: int | None = None,
    *,
    time: float | None = None,
    controls: ModelSource | ArrayLike | None = None,
    order: int | None = None,
    rtol: float = 0.05,
    max_cells: int = 256,
    time_limit: float | None = 120.0,
    executor: Executor | None = None,
    checkpoint: PathLike | None = None,
) -> Tube:
    """Compute boxes that are proved to hold the state over time, from every state in `box`.

    Parameters
    ----------
    step
        A `ClosedLoop`, or a model of the state and the controls. A model gives dx/dt if `time` is
        given, and otherwise the next state. A proof about a polynomial is not about its source.
    box
        The initial states.
    steps
        The number of steps of a step map, by default one for each row of `controls`.
    time
        The horizon of a `ClosedLoop` or of a differential equation.
    controls
        For a model: a controller, one row of values to hold, or for a step map one row per step.
    order
        The order of the Taylor models, which is chosen by default.
    rtol, max_cells
        The box is split, into at most `max_cells` parts, until each width is within `rtol` of
        that of 512 simulations. Otherwise the bounds are wider but still proved, and not `tight`.
    time_limit
        In seconds, or None for no limit.
    executor, checkpoint
        Where the cells are computed, and a file from which an interrupted job resumes.

    Returns
    -------
    Tube

    Raises
    ------
    SingularityError
        If a trajectory blows up or leaves the model's domain, with the time reached.
    LoopBudgetError
        A `BudgetError`, if the time limit passes before the tube reaches the horizon.

    Examples
    --------
    >>> import polycast as pc
    >>> tube = pc.dynamics.reach(lambda x: -x, pc.Box([1], [2]), time=1)
    >>> tube.lower[-1].round(4).tolist(), tube.upper[-1].round(4).tolist()
    ([0.3679], [0.7358])
    """
    max_cells, rtol = as_count(max_cells, "max_cells", 1), as_finite_number(rtol, "rtol")
    order = None if order is None else as_count(order, "order", 1, MAX_ORDER)
    if rtol < 0:
        raise InputError(f"rtol must be 0 or more; got {rtol:g}.")
    problem = _load_arguments(step, box, steps, time, controls)
    system, box, times = problem.loop.system, problem.loop.initial_box, problem.times
    simulation = Falsifier(system, box, times, count=SAMPLE_COUNT, rtol=1e-7).simulation
    if simulation.time_reached < times[-1] and not system.continuous:
        raise SingularityError(
            f"At step {np.searchsorted(times, simulation.time_reached) + 1}, a path overflows or "
            "leaves the model's domain. Take fewer steps or a smaller box."
        )
    # Past the end of a simulation that stopped early, any finite bound will do.
    observed = np.stack([simulation.states.min(axis=1), simulation.states.max(axis=1)])
    observed = np.where(np.isnan(observed), [[[-1e300]], [[1e300]]], observed)
    bounds = compute_tube(
        system,
        box,
        times,
        observed,
        rtol=rtol,
        max_cells=max_cells,
        order=order,
        time_limit=time_limit,
        executor=executor,
        checkpoint=checkpoint,
    )
    tube = build_tube(problem, bounds, simulation)
    if len(tube) < len(times):
        raise LoopBudgetError(
            f"Finite bounds are proved only until t = {tube.times[-1]:g} of {times[-1]:g}, with "
            f"{tube.cells:,} cells. Raise time_limit or max_cells, or shrink the box or the time.",
            tube,
            float(tube.times[-1]),
            np.nan,
        )
    check_sources(problem, tube)
    return tube


def _load_arguments(
    step: ClosedLoop | ModelSource,
    box: BoxLike,
    steps: int | None,
    time: float | None,
    controls: ModelSource | ArrayLike | None,
) -> LoopProblem:
    if time is not None and steps is not None:
        raise InputError("Give steps= for a step map or time= for dx/dt, not both.")
    if isinstance(step, ClosedLoop):
        if time is None or controls is not None:
            raise InputError("A ClosedLoop needs time=, and takes no steps= or controls=.")
        return load_problem(step, box, time, None)
    state, is_continuous = as_box(box).center, time is not None
    if is_controller(controls):
        horizon = count_steps(steps, None, 1, 4 * len(state)) if time is None else time
        return load_problem(
            ClosedLoop(step, controls, continuous=is_continuous), box, horizon, None
        )
    plant = load_model(load_system(step, state, sample_controls(controls, step)))
    schedule = read_schedule(controls, plant)
    check_sizes(plant, len(state), schedule.shape[2])
    system = LoopSystem(plant.graph, len(state), continuous=is_continuous)
    if time is None:
        horizon = row_count = count_steps(steps, schedule, 1, 4 * len(state))
    else:
        horizon, row_count = as_finite_number(time, "time"), 1
        if horizon < 0 or schedule.shape[:2] != (1, 1):
            raise InputError(
                f"Expected a time of 0 or more and at most one row of controls; got {horizon:g} "
                f"and {schedule.shape[1]} rows."
            )
    if schedule.size:
        rows = np.broadcast_to(schedule[0, :row_count], (row_count, schedule.shape[2])).copy()
        system = replace(system, schedule=rows, period=(horizon or 1.0) if is_continuous else None)
    names = plant.input_names[: len(state)]
    loop = LoadedLoop(plant, None, system, names, as_box(box, names), [], [])
    return LoopProblem(loop, build_time_grid(system, horizon, (), MIN_SPAN_COUNT), [])
