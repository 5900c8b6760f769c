"""Proving a region of attraction."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from polycast.api.polynomial import Polynomial
from polycast.base.arrays import Floats, as_floats, as_points, require_finite
from polycast.base.errors import InputError
from polycast.base.rounding import require_default_arithmetic
from polycast.dynamics.attraction.candidates import Samples, prove_candidate
from polycast.dynamics.attraction.region import RegionOfAttraction
from polycast.dynamics.attraction.synthesis import find_lyapunov_function
from polycast.dynamics.attraction.system import build_stable_system, format_point
from polycast.dynamics.loop import ClosedLoop, load_loop
from polycast.dynamics.systems import check_sizes, match_state_inputs
from polycast.graph.model import Model
from polycast.importers import ModelSource, check_source, load_model, load_model_at
from polycast.polynomial.box import Box, BoxLike, as_box
from polycast.regions.budget import (
    Deadline,
    limit_blas_and_ignore_overflow,
    require_positive,
)
from polycast.regions.problem import enclose_intervals, resolve_box

_ARITHMETIC = "The system is the loaded model in exact real arithmetic, with no disturbance."


def prove_region_of_attraction(
    f: ModelSource | ClosedLoop,
    at: ArrayLike,
    box: BoxLike,
    *,
    continuous: bool,
    lyapunov: ModelSource | None = None,
    rtol: float = 0.005,
    time_limit: float | None = 60.0,
) -> RegionOfAttraction:
    """Prove that a set of states converges to an equilibrium without leaving a box.

    The set is a level set of a Lyapunov function V. The proof covers the equilibrium's own
    neighbourhood, where the system is shown to contract, so no state is excluded.

    Parameters
    ----------
    f : ModelSource or ClosedLoop
        dx/dt or the next state, as a model of the state; or a plant with its controller.
    at : array_like of shape (states,), or float
        The equilibrium. A point within 1% of the box's half-widths of one stands for it.
    box : BoxLike
        The states that trajectories may visit.
    continuous : bool
        True if `f` gives dx/dt, and False if it gives the next state.
    lyapunov : ModelSource, optional
        V, as any model with one output. By default a polynomial is found.
    rtol : float
        How far the level may be below the best for V, relative to V's rise from the equilibrium.
    time_limit : float or None
        In seconds. When it expires, the region that is proved so far is returned.

    Returns
    -------
    RegionOfAttraction

    Raises
    ------
    InputError
        If `at` is no equilibrium, if it is not exponentially stable, if `lyapunov` does not
        decrease near it, or if the loop has a disturbance, or samples a continuous plant.
    SingularityError
        If no neighbourhood of the equilibrium is proved to contract, as at a jump.
    BudgetError
        If time runs out before any level is proved.

    Examples
    --------
    >>> import numpy as np, polycast as pc
    >>> region = pc.dynamics.prove_region_of_attraction(
    ...     lambda x: x**2, at=0, box=pc.Box([-2], [2]), continuous=False, lyapunov=np.abs
    ... )
    >>> 0.99 < region.level < 1
    True
    """
    if not isinstance(continuous, bool | np.bool_):
        raise InputError(f"continuous must be True or False; got {continuous!r:.60}.")
    rtol, deadline = require_positive(rtol, "rtol"), Deadline(time_limit)
    model = _load_system(f, as_box(box), bool(continuous))
    box, names = resolve_box(model, box), model.input_names
    if not isinstance(at, Mapping | list | tuple) and np.ndim(at) == 0:
        at = np.full(len(box), as_floats(at, "at"))
    points, _ = as_points(at, names, "at")
    require_finite(points, "at")
    if len(points) != 1:
        raise InputError(f"at must be one point; got {len(points)}.")
    provided = None if lyapunov is None else _load_lyapunov(lyapunov, names, box)
    function: Polynomial | Model
    require_default_arithmetic()
    with limit_blas_and_ignore_overflow():
        system = build_stable_system(model.graph, bool(continuous), box, points[0])
        enclose_intervals(model.graph, points, points)  # compile before the clock starts
        deadline.restart()
        samples = Samples(system)
        if provided is None:
            function, proof = find_lyapunov_function(samples, names, rtol, deadline)
        else:
            function = provided
            proof = prove_candidate(samples, samples.assess(provided.graph), rtol, deadline)
            check_source(provided, box.lower, box.upper, proof.level.obstacle)
    level, neighborhood, volume = proof
    check_source(model, box.lower, box.upper, [system.equilibrium, level.obstacle])
    assumptions = [_ARITHMETIC]
    if (system.equilibrium != points[0]).any():
        assumptions.append(
            f"at = ({format_point(points[0])}) is only near an equilibrium. Trajectories converge "
            f"to the one at ({format_point(system.equilibrium)})."
        )
    return RegionOfAttraction(
        function, level.proved, box, system.equilibrium.copy(), neighborhood.equilibrium_error,
        names, bool(continuous), volume, level.is_tight, tuple(assumptions),
    )  # fmt: skip


def _load_system(f: ModelSource | ClosedLoop, box: Box, continuous: bool) -> Model:
    if not isinstance(f, ClosedLoop):
        model = load_model_at(f, box.center)
        check_sizes(model, len(box), 0)
        return model
    if f.continuous != continuous:
        raise InputError(f"continuous is {continuous}, but the loop has continuous={f.continuous}.")
    loop = load_loop(f, box)
    if loop.system.disturbance is not None or loop.system.control_error is not None:
        raise InputError(
            "A loop with a disturbance or a control_error converges to no single state. Remove "
            "them, or bound its states with reach."
        )
    if continuous and f.period is not None and loop.controller is not None:
        raise InputError(
            f"The loop samples its controller with period={f.period}, which this proof does not "
            "model. Remove the period, for a controller that acts continuously, or give the plant "
            "as a step map with continuous=False."
        )

    def close_loop(x: Floats) -> Floats:
        if loop.controller is not None:
            x = np.concatenate([x, loop.controller(x[loop.state_indices])[loop.control_indices]])
        return loop.plant(x)

    return load_model(close_loop, example=loop.initial_box.center, names=loop.state_names)


def _load_lyapunov(source: ModelSource, names: Sequence[str], box: Box) -> Model:
    """Return V as a model of all the states, in their order."""
    model = load_model_at(source, box.center)
    if model.n_outputs != 1:
        raise InputError(f"lyapunov must have one output; got {model.n_outputs}.")
    indices = match_state_inputs(model, names, "lyapunov")
    return load_model(lambda x: model(x[indices]), example=box.center, names=names)
