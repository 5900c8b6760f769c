"""A CasADi problem over the next steps of a system, and how it is solved."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from polycast.api.piecewise import Piecewise
from polycast.base.arrays import Floats, as_count, as_floats, as_points, require_finite
from polycast.base.errors import InputError, PolycastError, TooLargeError, import_extra
from polycast.dynamics.constraints import Constraint, read_weights
from polycast.dynamics.problem_scaling import ProblemScaling
from polycast.dynamics.rollouts import rollout
from polycast.dynamics.systems import SYSTEM_TYPES, evaluate_system, get_state_names
from polycast.dynamics.trajectory import RolloutError
from polycast.graph.model import Model
from polycast.graph.nodes import Graph
from polycast.importers import ModelSource, load_model
from polycast.polynomial.terms import count_terms

MAX_SIZE = 50_000_000  # horizon × (coefficients + 1000)
MAX_RESCALINGS = 3
# IPOPT relaxes every bound a little unless it is told not to.
IPOPT_OPTIONS = {
    "print_level": 0,
    "sb": "yes",
    "tol": 1e-10,
    "constr_viol_tol": 1e-10,
    "bound_relax_factor": 0,
}


class SolverError(PolycastError):
    """The solver found no solution to a `Problem`.

    Examples
    --------
    >>> import polycast as pc
    >>> x, u = pc.variables(["x", "u"])
    >>> problem = pc.dynamics.control_problem(x + u, 1, inequalities=["u <= 1", "x >= 5"])
    >>> try:
    ...     problem.solve([0])
    ... except pc.dynamics.SolverError:
    ...     print("infeasible")
    infeasible
    """


class Solution(NamedTuple):
    """What `Problem.solve` found: a local optimum.

    Attributes
    ----------
    states
        (horizon + 1, states).
    controls
        (horizon, controls).
    cost
        The sum of the costs.

    Examples
    --------
    >>> import polycast as pc
    >>> (x,) = pc.variables(1)
    >>> pc.dynamics.prediction_problem(2 * x).solve([3]).states.round(6).tolist()
    [[3.0], [6.0]]
    """

    states: Floats
    controls: Floats
    cost: float


class Problem:
    """A `casadi.Opti` over a system's next steps, solved by IPOPT.

    `prediction_problem` and `control_problem` make one. Add constraints with `opti.subject_to`,
    and costs with `add_cost`. A piecewise polynomial's inputs are kept inside its box.

    Parameters
    ----------
    step, horizon, weights
        As for `control_problem`.
    choose_controls
        Whether the controls are variables, or else are given to `solve`.

    Attributes
    ----------
    opti : casadi.Opti
    states, controls : casadi.MX
        (horizon + 1, states) and (horizon, controls).
    predictions : casadi.MX
        (horizon, states): `step` at each row of both.

    Examples
    --------
    >>> import polycast as pc
    >>> x, u = pc.variables(2)
    >>> problem = pc.dynamics.control_problem(x + u, horizon=1)
    >>> problem.add_cost((problem.states[1, 0] - 3) ** 2)
    >>> problem.solve([1]).controls.round(6).tolist()
    [[2.0]]
    """

    def __init__(
        self, step: ModelSource, horizon: int, weights: ArrayLike | None, choose_controls: bool
    ) -> None:
        self.step = step = step if isinstance(step, SYSTEM_TYPES) else load_model(step)
        self.horizon = as_count(horizon, "horizon", 1)
        n, control_count = step.n_outputs, max(0, step.n_inputs - step.n_outputs)
        size = (
            n * count_terms(step.n_inputs, 2) if isinstance(step, Model) else step.coefficients.size
        )
        if self.horizon * (size + 1000) > MAX_SIZE:
            raise TooLargeError(
                f"{self.horizon:,} steps of {size:,} coefficients are too many for one problem. "
                "Shorten the horizon, or lower the order."
            )
        self.namings = get_state_names(step, 0, control_count)
        metric = read_weights(weights, self.namings[0])
        self.metric = np.diag(metric) if metric.ndim == 1 else metric
        self.projected_constraints: list[Constraint] = []  # what each prediction is moved onto
        self._is_plan, self._chooses = choose_controls, choose_controls and control_count > 0
        self._callbacks: list[object] = []  # CasADi does not keep them alive
        casadi = import_extra("casadi", "casadi")
        self.opti = opti = casadi.Opti()
        self.start, self.states = opti.parameter(n), opti.variable(self.horizon + 1, n)
        self.controls = (opti.variable if self._chooses else opti.parameter)(horizon, control_count)
        variables = self.states, self.controls if self._chooses else None
        self._scaling = ProblemScaling(opti, step, *variables)
        self.units = self._scaling.unit_parameter  # the present size of each state and control
        inputs = casadi.horzcat(self.states[:-1, :], self.controls)
        if isinstance(step, Model):
            self.predictions = self.apply_graph(step.graph, inputs)
        else:
            self.predictions = step.to_casadi(extrapolate=True).map(self.horizon)(inputs.T).T
        opti.subject_to(self.start == self.states[0, :].T)
        if isinstance(step, Piecewise):
            step.representation.reject_stages("A CasADi problem", ("rotation", "blend", "clip"))
            lower, upper = (np.tile(s, self.horizon)[n:] for s in (step.box.lower, step.box.upper))
            if self.horizon > 1 or self._chooses:  # `solve` checks the initial state
                opti.subject_to(opti.bounded(lower, casadi.vec(inputs.T)[n:], upper))
        self.cost: Any = 0
        self._objective: Any = None
        self._last: Any = None
        opti.solver("ipopt", {"print_time": False, "detect_simple_bounds": True}, IPOPT_OPTIONS)

    def apply_graph(self, graph: Graph, rows: Any) -> Any:
        """Return a model's graph at each row of a CasADi matrix, with exact derivatives."""
        from polycast.dynamics.casadi_callbacks import build_casadi_function, casadi

        self._callbacks.append(function := build_casadi_function(graph, rows.shape[0]))
        return casadi.reshape(function(casadi.vec(rows.T)), graph.n_outputs, rows.shape[0]).T

    def require_zero(self, residuals: Any) -> None:
        """Constrain a (horizon, states) expression, in the units of the states, to be 0."""
        casadi, units = import_extra("casadi", "casadi"), self.units[: residuals.shape[1]]
        self.opti.subject_to(casadi.vec(casadi.diag(1 / units) @ residuals.T) == 0)

    def add_cost(self, cost: Any) -> None:
        """Add a scalar CasADi expression to what is minimised."""
        try:
            cost = import_extra("casadi", "casadi").MX(cost)
        except NotImplementedError as error:
            raise InputError("A cost must be an expression in `states` and `controls`.") from error
        if cost.shape != (1, 1):
            raise InputError(f"A cost must be one number, not {cost.shape}. Use casadi.sumsqr.")
        self.cost = self.cost + cost
        self.opti.minimize(self._scaling.cost_factor * self.cost)
        self._objective = self.opti.f

    def solve(self, x0: ArrayLike, controls: ArrayLike | None = None) -> Solution:
        """Solve from one initial state.

        Parameters
        ----------
        x0
            The initial state.
        controls
            The controls that are applied. Where the problem chooses them, a first guess, which is
            by default its last solution.

        Raises
        ------
        SolverError
            If IPOPT finds no solution.
        """
        opti, step = self.opti, self.step
        start = as_points(x0, self.namings[0], "x0")[0]
        require_finite(start, "x0")
        if len(start) != 1:
            raise InputError("x0 must be a single state. Solve once for each start.")
        applied = self._read_controls(controls)
        if isinstance(step, Piecewise):  # raises if what is fixed lies outside the box
            fixed = self._read_controls(None) if self._chooses else applied
            step.piece_of(np.hstack([np.repeat(start, self.horizon, axis=0), fixed]))
        opti.set_value(self.start, start[0])
        if applied.size:
            (opti.set_initial if self._chooses else opti.set_value)(self.controls, applied)
        scaling, guess = self._scaling, np.repeat(start, self.horizon + 1, axis=0)
        # Only a solution can show that the units are too large: the cost may lead far from x0.
        scaling.set_units(np.maximum(scaling.units, scaling.estimate_units(guess, applied)))
        if self._chooses and self._last is not None and controls is None:
            for variable, value in self._last:  # the user may have added variables since
                opti.set_initial(variable, value)
        else:
            opti.set_initial(
                self.states, self._build_initial_guess(start, applied, not self._chooses)
            )
        solution = self._run_solver(applied)
        if self._has_non_nearest_state(solution):
            opti.set_initial(self.states, self._build_initial_guess(start, applied, True))
            if self._has_non_nearest_state(solution := self._run_solver(applied)):
                self._last = None
                raise SolverError(
                    "The solver's plan has a state that meets the equalities, but is not the "
                    "nearest to its prediction. Guess other controls."
                )
        return solution

    def _run_solver(self, applied: Floats) -> Solution:
        """Solve, and again in other units for as long as the solution shows that they are wrong."""
        casadi, opti, scaling = import_extra("casadi", "casadi"), self.opti, self._scaling
        if not (self._objective is not None and casadi.is_equal(opti.f, self._objective)):
            self.cost, cost = 0, opti.f  # none, or set through opti.minimize
            self.add_cost(cost)
        solution = None
        for _ in range(1 + MAX_RESCALINGS):
            try:
                solved = opti.solve()
            except RuntimeError as error:
                if solution is not None:  # rounding can rule out a solve in very small units
                    scaling.reset_units()
                    break
                if scaling.reset_units():
                    continue
                self._last = None
                raise SolverError(
                    f"The solver found no solution: {str(error).strip().splitlines()[-1]}. Check "
                    "that the constraints can all hold from this state, or guess other controls."
                ) from error
            self._last = [(variable, solved.value(variable)) for variable in casadi.symvar(opti.x)]
            states = np.reshape(solved.value(self.states), self.states.shape)
            if self._chooses:
                applied = np.reshape(solved.value(self.controls), applied.shape)
            solution = Solution(states, applied, float(solved.value(opti.f)) * scaling.cost_unit)
            if not scaling.adapt_units(states, applied, self.cost, solved):
                break
        assert solution is not None
        return solution

    def _read_controls(self, controls: ArrayLike | None) -> Floats:
        shape, step = self.controls.shape, self.step
        if controls is None and (self._chooses or not shape[1]):
            center = np.zeros(step.n_inputs)
            if not isinstance(step, Model):
                center = step.box.center if isinstance(step, Piecewise) else step.center
            return np.tile(center[step.n_outputs :], (self.horizon, 1))
        if hasattr(controls, "axes") and (getattr(controls, "ndim", 1) == 2 or shape[1] > 1):
            controls = as_points(controls, step.input_names[step.n_outputs :], "controls")[0]
        array = as_floats(np.empty(0) if controls is None else controls, "controls")
        require_finite(array, "controls")
        allowed = [shape, shape[1:], (1, shape[1]), *([(), shape[:1]] if shape[1] == 1 else [])]
        if not array.size or array.shape not in allowed:
            raise InputError(f"Give controls of shape {shape}, or one row to hold.")
        return np.broadcast_to(array.reshape(-1, shape[1]), shape).copy()

    def _simulate_states(self, starts: Floats, controls: Floats) -> Floats:
        """(starts, steps + 1, states), for controls of shape (starts, steps, controls)."""
        return rollout(
            self.step,
            starts,
            controls.shape[1],
            controls=controls,
            equalities=self.projected_constraints,
            weights=self.metric,
            extrapolate=True,
        ).states

    def _build_initial_guess(self, start: Floats, controls: Floats, follow: bool) -> Floats:
        """The solver is local, so to `follow` the system it starts from the roll-out's nearest
        points. A plan starts from staying put, as its first controls may let the state run away."""
        guess: Floats = np.repeat(start, self.horizon + 1, axis=0)
        if follow and self.projected_constraints:
            with suppress(RolloutError):
                return np.array(self._simulate_states(start, controls[None])[0])
        if follow:
            guess[1:] = evaluate_system(self.step, np.hstack([start, controls[:1]]))
            require_finite(guess, "The prediction from x0")
        return guess

    def _has_non_nearest_state(self, plan: Solution) -> bool:
        """Whether a plan has a state that is stationary but not nearest, as a sphere's far side."""
        if not (self._is_plan and self.projected_constraints):
            return False
        before, after = plan.states[:-1], plan.states[1:]
        predicted = evaluate_system(self.step, np.hstack([before, plan.controls]))
        nearest = self._simulate_states(before, plan.controls[:, None])[:, 1]
        planned, least, size = (
            np.sqrt((v @ self.metric * v).sum(axis=1))
            for v in (
                after - predicted,
                nearest - predicted,
                self._scaling.units[: before.shape[1]] + np.abs(predicted),
            )
        )
        return bool((planned > least + 1e-6 * size).any())
