"""Constrained prediction and predictive control as CasADi problems that users can extend."""

import math
from typing import Any

from numpy.typing import ArrayLike

from polycast.api.derivatives import build_jacobian
from polycast.base.errors import import_extra
from polycast.dynamics.casadi_problem import Problem
from polycast.dynamics.constraints import Constraint, ConstraintSources, read_constraints
from polycast.graph.model import Model
from polycast.importers import ModelSource


def prediction_problem(
    step: ModelSource,
    horizon: int = 1,
    *,
    equalities: ConstraintSources = None,
    inequalities: ConstraintSources = None,
    conserve: ConstraintSources = None,
    weights: ArrayLike | None = None,
) -> Problem:
    """Build the problem of minimising Σ ‖x[k+1] - step(x[k], u[k])‖² under constraints.

    With a horizon of 1 this is one step of `rollout`. A longer one spreads the corrections over
    all its steps. The controls are given to `solve`.

    Parameters
    ----------
    step, horizon
        As for `control_problem`.
    equalities, inequalities, conserve, weights
        As for `rollout`.

    Returns
    -------
    Problem

    Raises
    ------
    MissingExtraError
        If CasADi is not installed.

    Examples
    --------
    >>> import polycast as pc
    >>> identity = pc.stack(pc.variables(2))
    >>> problem = pc.dynamics.prediction_problem(identity, equalities="x0^2 + x1^2 = 1")
    >>> problem.solve([3, 4]).states[1].round(6).tolist()
    [0.6, 0.8]
    """
    problem = Problem(step, horizon, weights, choose_controls=False)
    constraints = read_constraints(equalities, inequalities, conserve, problem.namings)
    problem.projected_constraints = _impose_constraints(problem, constraints)
    moves = problem.states[1:, :] - problem.predictions
    problem.add_cost(import_extra("casadi", "casadi").dot(moves, moves @ problem.metric))
    return problem


def control_problem(
    step: ModelSource,
    horizon: int,
    *,
    equalities: ConstraintSources = None,
    inequalities: ConstraintSources = None,
    conserve: ConstraintSources = None,
    weights: ArrayLike | None = None,
) -> Problem:
    """Build the problem of choosing the controls that minimise the costs that you add.

    Each state is the prediction, moved onto the equalities as `rollout` moves it. The inequalities
    move nothing: the controls must keep them.

    Parameters
    ----------
    step
        The next state from the state and the controls: a polynomial, or any model that states its
        size (load a function with `load_model` first). A model is expanded again along the
        trajectory at each iteration, so the plan is exact for it.
    horizon
        The number of steps.
    equalities, inequalities, conserve, weights
        As for `rollout`. A constraint holds from the second state on. If it names a control, as in
        "-8 <= torque <= 8", it holds for each control and the state that it acts on.

    Returns
    -------
    Problem

    Raises
    ------
    MissingExtraError
        If CasADi is not installed.

    Examples
    --------
    >>> import casadi
    >>> import polycast as pc
    >>> x, u = pc.variables(["x", "u"])
    >>> problem = pc.dynamics.control_problem(x + u, 3, inequalities="-1 <= u <= 1")
    >>> problem.add_cost(casadi.sumsqr(problem.states))
    >>> problem.solve([4]).states.ravel().round(6).tolist()
    [4.0, 3.0, 2.0, 1.0]
    """
    problem, casadi = Problem(step, horizon, weights, True), import_extra("casadi", "casadi")
    controls = problem.step.input_names[problem.step.n_outputs :]
    constraints = read_constraints(
        equalities, inequalities, conserve, problem.namings, controls=controls
    )
    on_states = _impose_constraints(problem, constraints)
    problem.projected_constraints = [c for c in on_states if c.is_equality]
    # The nearest point on h = 0 has x - prediction = W⁻¹ ∇h(x)ᵀ λ.
    states = problem.states[1:, :]
    residuals, inverse_metric = states - problem.predictions, casadi.inv(casadi.DM(problem.metric))
    for constraint in problem.projected_constraints:
        gradients = _evaluate_constraint(problem, constraint, states, is_gradient=True)
        multipliers = problem.opti.variable(problem.horizon)
        residuals -= casadi.diag(multipliers) @ gradients @ inverse_metric
    problem.require_zero(residuals)
    return problem


def _impose_constraints(problem: Problem, constraints: list[Constraint]) -> list[Constraint]:
    """Add the constraints to the problem, and return those that name no control."""
    casadi, n, on_states = import_extra("casadi", "casadi"), problem.step.n_outputs, []
    for constraint in constraints:
        last_variables = [form[-1][0] for term in constraint.terms for form, _ in term]
        if constraint.graph is not None:
            last_variables = [constraint.graph.n_inputs - 1]
        if max(last_variables, default=0) >= n:
            rows = casadi.horzcat(problem.states[:-1, :], problem.controls)
        else:
            rows = problem.states[1:, :]
            on_states.append(constraint)
        values = _evaluate_constraint(problem, constraint, rows)
        if constraint.is_conserved:
            values -= _evaluate_constraint(problem, constraint, problem.start.T)
        values /= _estimate_size(constraint, problem.units)
        problem.opti.subject_to(values == 0 if constraint.is_equality else values >= 0)
    return on_states


def _estimate_size(constraint: Constraint, units: Any) -> Any:
    """The sum of the sizes of a polynomial's terms, where each variable is one unit; or else 1."""
    sizes = [
        math.prod((sum(abs(a) * units[i] for i, a in form) for form, _ in factors), start=abs(c))
        for factors, c in constraint.terms.items()
        if c
    ]
    return sum(sizes) if sizes else 1.0


def _evaluate_constraint(
    problem: Problem, constraint: Constraint, rows: Any, is_gradient: bool = False
) -> Any:
    """The constraint's value, or its gradient, at each row of a CasADi matrix."""
    if (graph := constraint.graph) is not None:
        return problem.apply_graph(
            build_jacobian(Model(graph)).graph if is_gradient else graph, rows
        )
    casadi = import_extra("casadi", "casadi")
    x = casadi.SX.sym("x", rows.shape[1])
    products = (
        math.prod((sum(a * x[i] for i, a in form) - c for form, c in factors), start=coefficient)
        for factors, coefficient in constraint.terms.items()
    )
    value = sum(products, casadi.SX(0))
    function = casadi.Function("c", [x], [casadi.gradient(value, x) if is_gradient else value])
    return function.map(rows.shape[0])(rows.T).T
