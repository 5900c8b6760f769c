"""Decides whether a loop meets its requirements: by simulation first, and then by proof."""

import math
from collections.abc import Sequence

import numpy as np

from polycast.base.arrays import Floats
from polycast.base.errors import SingularityError
from polycast.dynamics.falsification import Candidate, Falsifier
from polycast.dynamics.loop import ClosedLoop
from polycast.dynamics.loop_problem import LoopProblem, build_tube, check_sources, load_problem
from polycast.dynamics.loop_result import LoopBudgetError, LoopVerification
from polycast.dynamics.loop_simulation import Scenarios, simulate_loop
from polycast.dynamics.reachability import TubeBounds, confirm_violation, decide_loop
from polycast.dynamics.requirements import Requirement
from polycast.files.access import PathLike
from polycast.parallel.protocols import Executor
from polycast.polynomial.box import BoxLike
from polycast.regions.budget import Deadline

SUSPECT_MARGIN = 0.1  # of the sampled spread; below it, descent may well reach a violation
QUICK_ROUNDS, THOROUGH_ROUNDS = 3, 20


def verify_loop(
    loop: ClosedLoop,
    initial_box: BoxLike,
    time: float,
    requirements: Requirement | Sequence[Requirement],
    *,
    time_limit: float | None = 120.0,
    executor: Executor | None = None,
    checkpoint: PathLike | None = None,
) -> LoopVerification:
    """Prove that a loop meets its requirements at every instant, or find a counterexample.

    Parameters
    ----------
    loop
        The plant and its controller.
    initial_box
        The initial states.
    time
        The horizon.
    requirements
        `Always`, `AtEnd` and `Avoid` objects, which must all hold.
    time_limit
        In seconds, or None for no limit.
    executor, checkpoint
        Where the cells are computed, and a file from which an interrupted proof resumes.

    Returns
    -------
    LoopVerification
        Both verdicts are proved, rounding included.

    Raises
    ------
    LoopBudgetError
        A `BudgetError`, if the time limit passes with neither verdict.
    SingularityError
        If a trajectory blows up or leaves the plant's domain, with the time reached.
    InputError
        If sizes or names disagree, or a condition cannot be parsed.

    Examples
    --------
    >>> import polycast as pc
    >>> from polycast.dynamics import Always, AtEnd, ClosedLoop, verify_loop
    >>> loop = ClosedLoop(lambda x, u: x + u, lambda x: -2 * x, period=0.1)
    >>> verify_loop(loop, pc.Box([1], [2]), 3, [AtEnd("0 <= x0 <= 0.1")]).holds
    True
    >>> verify_loop(loop, pc.Box([1], [2]), 3, [Always("x0 >= 0.05")]).counterexample.tolist()
    [1.0]
    """
    deadline = Deadline(time_limit)
    problem = load_problem(loop, initial_box, time, [] if requirements is None else requirements)
    system, box = problem.loop.system, problem.loop.initial_box
    falsifier = Falsifier(system, box, problem.times, problem.margins)
    result = find_violation(problem, falsifier, is_thorough=False)
    if result is None:
        result = _prove_requirements(problem, falsifier, deadline, executor, checkpoint)
    check_sources(problem, result.tube)
    return result


def _prove_requirements(
    problem: LoopProblem,
    falsifier: Falsifier,
    deadline: Deadline,
    executor: Executor | None = None,
    checkpoint: PathLike | None = None,
) -> LoopVerification:
    """Run the proof engine. If it does not decide, search once more for a violation."""
    system, box = problem.loop.system, problem.loop.initial_box
    verdict = decide_loop(
        system,
        box,
        problem.times,
        problem.margins,
        time_limit=deadline.remaining_seconds,
        executor=executor,
        checkpoint=checkpoint,
    )
    if verdict.counterexample is not None:
        return _describe_violation(problem, verdict.tube, Scenarios(verdict.counterexample[None]))
    tube = build_tube(problem, verdict.tube, falsifier.simulation)
    observed_margin = float(falsifier.simulation.margins.min())
    if verdict.holds:
        return LoopVerification(True, tube, verdict.margin)
    if (result := find_violation(problem, falsifier, is_thorough=True)) is not None:
        return result
    margin = verdict.margin if verdict.margin <= 0 else -math.inf  # if no margin was left open
    raise LoopBudgetError(
        f"The requirements are undecided after {deadline.elapsed_seconds:.3g} s "
        f"and {tube.cells:,} cells. They are proved until t = {verdict.time_reached:g} of "
        f"{problem.times[-1]:g}. The proof stopped at a margin bound of {margin:.3g}; the least "
        f"margin in simulation was {observed_margin:.3g}. Raise time_limit, shrink the initial "
        "box, or relax the requirements.",
        tube,
        verdict.time_reached,
        margin,
    )


def find_violation(
    problem: LoopProblem, falsifier: Falsifier, is_thorough: bool
) -> LoopVerification | None:
    """A violation that simulation finds and a validated trajectory confirms."""
    for relative_margin, candidate in falsifier.rank_candidates():
        if candidate.margin < 0 and (result := _confirm(problem, falsifier, candidate)) is not None:
            return result
        # The engine splits initial states only, so it cannot find a worse signal itself.
        if is_thorough or falsifier.has_signals or relative_margin < SUSPECT_MARGIN:
            rounds = THOROUGH_ROUNDS if is_thorough or falsifier.has_signals else QUICK_ROUNDS
            worst = falsifier.descend(candidate, rounds)
            is_new = worst.margin < min(0, candidate.margin)
            if is_new and (result := _confirm(problem, falsifier, worst)) is not None:
                return result
    return None


def _confirm(
    problem: LoopProblem, falsifier: Falsifier, candidate: Candidate
) -> LoopVerification | None:
    scenario = falsifier.build_scenarios(candidate.point[None])
    try:
        bounds = confirm_violation(
            problem.loop.system,
            scenario.states[0],
            problem.times,
            problem.margins,
            candidate.time,
            _get_signal(scenario.disturbances),
            _get_signal(scenario.control_errors),
        )
    except SingularityError:  # the proof reports it, unless it finds an earlier violation
        return None
    return None if bounds is None else _describe_violation(problem, bounds, scenario)


def _describe_violation(
    problem: LoopProblem, bounds: TubeBounds, scenario: Scenarios
) -> LoopVerification:
    simulation = simulate_loop(
        problem.loop.system, scenario, problem.times, problem.margins, rtol=1e-9
    )
    index = int(simulation.margins[0].argmin())
    return LoopVerification(
        False,
        build_tube(problem, bounds, simulation),
        float(simulation.margins[0, index]),
        counterexample=scenario.states[0],
        violated_requirement=index,
        violation_time=float(simulation.margin_times[0, index]),
        disturbances=_get_signal(scenario.disturbances),
        control_errors=_get_signal(scenario.control_errors),
    )


def _get_signal(signals: Floats | None) -> Floats | None:
    return None if signals is None else np.ascontiguousarray(signals[:, 0])
