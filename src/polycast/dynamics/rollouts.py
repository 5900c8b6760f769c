"""Roll a system forward, moving each prediction to the nearest state that meets the constraints."""

from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from polycast.base import progress
from polycast.base.arrays import Floats, as_floats, as_points, require_finite
from polycast.base.errors import InputError, SingularityError
from polycast.dynamics.constraints import ConstraintSources, read_weights
from polycast.dynamics.controls import count_steps, is_controller, read_schedule, sample_controls
from polycast.dynamics.model_projection import ModelProjection
from polycast.dynamics.predictors import Predictor, Reexpander, advance_steps
from polycast.dynamics.projection import Projection, prepare_constraints
from polycast.dynamics.systems import (
    System,
    evaluate_system,
    get_input_limits,
    get_state_names,
    load_system,
    match_controller_ports,
)
from polycast.dynamics.trajectory import RolloutError, Trajectory
from polycast.graph.model import Model
from polycast.importers import ModelSource
from polycast.polynomial import dense_evaluation
from polycast.polynomial.text import escape_name

MAX_SERIAL_STARTS = 2048  # with more, each step runs from Python, which divides it among threads
OPERATIONS_PER_CALL = 20_000_000  # of compiled code, so that Ctrl-C and the progress bar respond


class Feedback(NamedTuple):
    """A controller, the state for each of its inputs, and its output for each control."""

    controller: System
    state_indices: list[int]
    control_indices: list[int]


def rollout(
    step: ModelSource,
    x0: ArrayLike,
    steps: int | None = None,
    *,
    controls: ArrayLike | ModelSource | None = None,
    equalities: ConstraintSources = None,
    inequalities: ConstraintSources = None,
    conserve: ConstraintSources = None,
    weights: ArrayLike | None = None,
    hidden: ArrayLike | None = None,
    order: int | None = None,
    reexpand: ArrayLike | None = None,
    extrapolate: bool = False,
) -> Trajectory:
    """Apply a step repeatedly, and move each prediction to the nearest state that is allowed.

    Parameters
    ----------
    step
        A polynomial or any model, from [hidden; state; controls] to [hidden; state].
    x0
        One initial state (states,), or many (starts, states).
    steps
        The number of steps, by default one for each row of `controls`.
    controls
        (steps, controls), (starts, steps, controls), one row to hold (as ``[[1, 2]]`` if `step`
        is a function), or a controller: any model from the state to the controls.
    equalities, inequalities
        Polynomials or other models h and g of the state, for h = 0 and g >= 0; or texts such as
        "x0^2 + x1^2 = 1", which state their own relation.
    conserve
        Models of the state, or formulas as text, that keep the value that they have at `x0`.
    weights
        W in the distance (x - y)ᵀ W (x - y) from the prediction y: a diagonal or a positive
        definite matrix.
    hidden
        The first recurrent state, by default the model's own. With a polynomial, it marks that
        many leading inputs and outputs as recurrent.
    order, reexpand
        Step with the model's Taylor polynomial of this order (by default 3), and expand again
        when an input is further than `reexpand` from the centre (by default never).
    extrapolate
        Continue outside a piecewise polynomial's region or a fit's data, where no bound holds.

    Returns
    -------
    Trajectory

    Raises
    ------
    RolloutError
        If a step cannot be taken. It holds the states so far.

    Examples
    --------
    >>> import polycast as pc
    >>> x, y = pc.variables(2)
    >>> spiral = pc.stack([x - 0.1 * y, y + 0.1 * x])
    >>> run = pc.dynamics.rollout(spiral, [3, 4], 100, conserve="sqrt(x0^2 + x1^2)")
    >>> round(float((run.states[-1] ** 2).sum()), 9)
    25.0
    """
    states = as_floats(x0, "x0")
    require_finite(states, "x0")
    if not states.size:
        raise InputError("x0 is empty. Give at least one initial state.")
    first = states.ravel()[: states.shape[-1] if states.ndim else 1]
    controller = load_system(controls, first) if is_controller(controls) else None
    sample = sample_controls(controls, step) if controller is None else [0] * controller.n_outputs
    memory = None if hidden is None else np.atleast_1d(as_floats(hidden, "hidden"))
    n_hidden = 0 if memory is None else memory.shape[-1]
    system = load_system(step, np.append(np.zeros(n_hidden), first), sample)
    n_hidden = getattr(system, "n_states", 0) or n_hidden
    schedule = read_schedule(controls if controller is None else None, system, n_hidden)
    control_count = schedule.shape[2] if controller is None else controller.n_outputs
    namings = get_state_names(system, n_hidden, control_count)
    law: Floats | Feedback = schedule
    if controller is not None:
        ports = match_controller_ports(
            controller, system, namings[0], system.n_inputs - control_count
        )
        law = Feedback(controller, *ports)
    starts, single = as_points(x0, namings[0], "x0")
    steps = count_steps(steps, schedule, len(starts), starts.size + len(starts))
    metric = read_weights(weights, namings[0])
    sources = equalities, inequalities, conserve
    constraints, tables = prepare_constraints(sources, namings, metric, n_hidden, starts[0])
    if all(constraint.graph is None for constraint in constraints):
        projection = Projection(constraints, tables)
    else:
        projection = ModelProjection(constraints, metric, n_hidden, starts)
    if order is None and reexpand is None:
        predictor = Predictor(system, extrapolate)
    else:
        predictor = Reexpander(system, order, reexpand, len(starts))
    current = np.hstack([_get_initial_hidden_state(memory, system, n_hidden, len(starts)), starts])
    run = _RolloutState(predictor, projection, current, steps, namings[0], single, extrapolate)
    with np.errstate(all="ignore"):
        run.run_all_steps(law)
    return run.build_trajectory(steps + 1)


def _get_initial_hidden_state(
    memory: Floats | None, system: System, n_hidden: int, n_starts: int
) -> Floats:
    if memory is None:
        memory = np.asarray(getattr(system, "initial_state", ()))
        if np.isnan(memory).any():
            raise InputError("The model stores no first recurrent state. Give hidden= (--hidden).")
    require_finite(memory, "hidden")
    if memory.shape not in ((n_hidden,), (1, n_hidden), (n_starts, n_hidden)):
        raise InputError(f"hidden must have {n_hidden} values per start, not shape {memory.shape}.")
    return np.broadcast_to(memory, (n_starts, n_hidden))


class _RolloutState:
    """A roll-out in progress. `current` is [hidden; state], one row per start."""

    def __init__(
        self,
        predictor: Predictor,
        projection: Projection,
        current: Floats,
        steps: int,
        names: tuple[str, ...],
        single: bool,
        extrapolate: bool,
    ) -> None:
        self.predictor, self.projection, self.current = predictor, projection, current
        self.steps, self.names, self.single = steps, names, single
        self.extrapolate = extrapolate
        self.n_hidden = current.shape[1] - len(names)
        self.states = np.empty((steps + 1, len(current), len(names)))
        self.residuals = np.zeros((steps + 1, len(current)))
        self.status = np.zeros((steps + 1, len(current)), np.int8)
        self.states[0] = current[:, self.n_hidden :]
        projection.compute_residuals(current, self.residuals[0])

    def build_trajectory(self, length: int) -> Trajectory:
        arrays: list[Any] = [self.states, self.residuals, self.status]
        arrays = [array[:length].swapaxes(0, 1) for array in arrays]
        arrays.append(self.current[:, : self.n_hidden].copy())
        states, residuals, status, hidden = (a[0] if self.single else a for a in arrays)
        return Trajectory(states, residuals, status, hidden, self.names, self.predictor.expansions)

    def run_all_steps(self, controls: Floats | Feedback) -> None:
        step = 1
        while step <= self.steps:
            reached = (
                self.run_compiled_steps(step, controls)
                if isinstance(controls, np.ndarray)
                else step
            )
            if reached == step:
                self.run_step(step, controls)
                reached += 1
            step = reached
            progress.report_progress("Rolling out", (step - 1) / self.steps)

    def run_compiled_steps(self, first: int, schedule: Floats) -> int:
        """Take the steps that the compiled loop can, and return the number of the next."""
        if isinstance(self.predictor, Reexpander) and len(self.current) == 1:
            with suppress(SingularityError):  # `run_step` reports it
                self.predictor.refresh_expansions(self.build_inputs(first, schedule))
        pieces, tables, n_starts = self.predictor.pieces, self.projection.tables, len(self.current)
        if pieces is None or n_starts > MAX_SERIAL_STARTS or not self.projection.is_compiled:
            return first
        size = pieces.coefficients[0].size + 20 * (len(tables.shifts) + tables.metric.size)
        last = min(self.steps, first + OPERATIONS_PER_CALL // (n_starts * (size + 20)))
        plan = dense_evaluation.get_schedule(len(pieces.variables), pieces.order)
        arrays = self.current, schedule, self.states, self.residuals, self.status
        tree = self.predictor.tree
        return advance_steps(tree, pieces, plan, tables, self.projection.work, *arrays, first, last)

    def build_inputs(self, step: int, controls: Floats | Feedback) -> Floats:
        """What the system is given at this step."""
        if isinstance(controls, np.ndarray):
            applied = controls[:, min(step, controls.shape[1]) - 1]
        else:
            controller, state_indices, control_indices = controls
            measured = self.states[step - 1].take(state_indices, axis=1)
            self.check_inside(step, controller, measured, "controller")
            applied = evaluate_system(controller, measured).take(control_indices, axis=1)
        system = self.predictor.system
        inputs = self.current
        if applied.size:
            fed_back_count = system.n_inputs - applied.shape[1]
            inputs = np.empty((len(self.current), system.n_inputs))
            inputs[:, :fed_back_count], inputs[:, fed_back_count:] = (
                self.current[:, :fed_back_count],
                applied,
            )
        return inputs

    def run_step(self, step: int, controls: Floats | Feedback) -> None:
        """One step for all the starts, with every check and the solver to fall back on."""
        inputs = self.build_inputs(step, controls)
        self.check_inside(step, self.predictor.system, inputs, "polynomial")
        try:
            predicted = self.predictor(inputs)
        except SingularityError as error:
            self.raise_error(step, 0, "singular", f"the model cannot be expanded. {error}")
        if not np.isfinite(predicted).all():
            row = int(np.argmin(np.isfinite(predicted).all(axis=1)))
            self.raise_overflow(step, row, inputs[row])
        if self.projection.constraints:
            self.project_states(step, predicted)
        self.current = predicted
        self.states[step] = predicted[:, self.n_hidden :]

    def project_states(self, step: int, predicted: Floats) -> None:
        projection = self.projection
        row = projection.apply(predicted, self.residuals[step], self.status[step], self.current)
        if row is not None:
            violations = projection.compute_violations(predicted[row])
            if not violations.max() < 1e100:
                self.raise_overflow(step, row, self.current[row])
            worst = int(np.argmax(violations))
            problem = (
                "no state was found that meets the constraints; the prediction misses "
                f"{projection.constraints[worst].label} by {violations[worst]:.3g}. "
                "Check that they can all hold at once."
            )
            self.raise_error(step, row, "infeasible", problem)

    def check_inside(self, step: int, system: System, inputs: Floats, role: str) -> None:
        if self.extrapolate or isinstance(system, Model) or system.box is None:
            return
        lower, upper = get_input_limits(system)
        union = system.representation.union
        if not (is_inside := (inputs >= lower) & (inputs <= upper)).all():
            row, i = map(int, np.argwhere(~is_inside)[0])
            name, limits = escape_name(system.input_names[i]), f"[{lower[i]}, {upper[i]}]"
            problem = f"{name} is {inputs[row, i]}, outside the {role}'s box {limits}"
        elif union is not None and not (is_inside := union.contains(inputs)).all():
            row = int(is_inside.argmin())
            problem = f"{inputs[row].tolist()} is outside the {role}'s region"
        else:
            return
        remedy = (
            "Approximate on a larger box, or pass extrapolate=True (--extrapolate) and give up "
            "the error bound."
        )
        self.raise_error(step, row, "outside", f"{problem}. {remedy}")

    def raise_overflow(self, step: int, row: int, inputs: Floats) -> NoReturn:
        problem = (
            "the prediction overflows or is not a number, from inputs as large as "
            f"{np.abs(inputs).max():.3g}. Take fewer steps or bound the state; a Taylor "
            "polynomial holds only near its centre, and a model only in its domain."
        )
        self.raise_error(step, row, "overflow", problem)

    def raise_error(self, step: int, row: int, reason: str, problem: str) -> NoReturn:
        start = "" if self.single or reason == "singular" else f" from start {row}"
        message = f"At step {step}{start}, {problem}"
        raise RolloutError(message, reason, row, self.build_trajectory(step)) from None
