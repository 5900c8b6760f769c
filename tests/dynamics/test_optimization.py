import runpy
from pathlib import Path

import numpy as np
import pytest

import polycast as pc
from polycast.dynamics import SolverError, control_problem, prediction_problem, rollout
from polycast.polynomial.tree import Tree

casadi = pytest.importorskip("casadi")
x, y, u = pc.variables(3)
TURN = pc.stack([1.05 * x - u * y, y + u * x + 0.1 * x * y])
CONSTRAINTS = {"equalities": "x0^2 + x1^2 = 1", "inequalities": "x1 <= 0.5", "weights": [1, 3]}


@pytest.mark.parametrize("control", [0.2, 0.9])
def test_prediction_problem_matches_rollout(control):
    solution = prediction_problem(TURN, **CONSTRAINTS).solve([1, 0], controls=[control])
    expected = rollout(TURN, [1, 0], 1, controls=control, **CONSTRAINTS).states
    np.testing.assert_allclose(solution.states, expected, atol=1e-8)
    assert solution.cost == pytest.approx((expected[1] - TURN([1, 0, control])) ** 2 @ [1, 3])


def test_problem_accepts_user_constraints_and_costs():
    problem = prediction_problem(pc.stack(pc.variables(2)))
    problem.opti.subject_to(casadi.exp(problem.states[1, 0]) <= 2)
    problem.add_cost(problem.states[1, 1] ** 2)
    assert problem.solve([3, 4]).states[1] == pytest.approx([np.log(2), 2])


def test_control_problem_matches_rollout():
    problem = control_problem(TURN, 6, **CONSTRAINTS)
    problem.add_cost(casadi.sumsqr(problem.states[:, 1] - 1) + casadi.sumsqr(problem.controls))
    plan = problem.solve([1, 0])
    assert 0.499 < plan.states[:, 1].max() <= 0.5 + 1e-10
    free = rollout(TURN, [1, 0], controls=plan.controls, **CONSTRAINTS | {"inequalities": None})
    np.testing.assert_allclose(free.states, plan.states, atol=1e-8)


def test_control_problem_stays_in_piecewise_box():
    step = pc.Piecewise(pc.Box([-2, -1], [2, 1]), Tree.single_piece(), [[[0.0], [1.0], [1.0]]])
    problem = control_problem(step, 4)
    problem.add_cost(-casadi.sum1(problem.states))
    assert problem.solve([0.0]).states.ravel() == pytest.approx([0, 1, 2, 2, 3], abs=1e-6)
    with pytest.raises(pc.InputError, match="outside the box"):
        problem.solve([2.5])
    assert prediction_problem(step).solve([2.0], controls=1.0).states[1] == pytest.approx([3])


def test_problem_reports_cause_of_failure():
    with pytest.raises(SolverError, match="Infeasible"):
        prediction_problem(TURN, equalities="x0^2 = -1").solve([1, 0], controls=[0])
    with pytest.raises(pc.InputError, match="controls of shape"):
        prediction_problem(TURN).solve([1, 0])
    with pytest.raises(pc.PolycastError, match="example"):
        control_problem(lambda x: x, 3)


def test_mpc_example_balances_pendulum():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "pendulum_mpc.py"))
    states, torques = example["simulate"]()
    assert np.abs(states[-1]).max() < 0.01
    assert np.abs(torques).max() == pytest.approx(example["MAX_TORQUE"], abs=1e-8)
    assert np.abs(states[:, 1]).max() == pytest.approx(example["MAX_RATE"], abs=1e-4)


def test_problem_accepts_additions_between_solves():
    z, push = pc.variables(2)
    problem = control_problem(z + push, 1, inequalities="(x0 - x1)^2 <= 100")
    problem.add_cost(casadi.sumsqr(problem.states[1, :] - 4))
    assert problem.solve([0]).controls.item() == pytest.approx(4)
    slack = problem.opti.variable()
    problem.opti.subject_to(problem.controls <= slack)
    problem.add_cost(slack**2)
    assert problem.solve([0]).controls.item() == pytest.approx(2)


def test_control_problem_projects_onto_nearest_state():
    step, circle = pc.stack([u - 0.5 * x - 0.8 * y, 0.8 * x - 0.5 * y]), "x0^2 + x1^2 = 1"
    problem = control_problem(step, 3, equalities=circle, inequalities="-0.1 <= x2 <= 0.1")
    problem.add_cost(casadi.sumsqr(problem.states[:, 0] - 1) + casadi.sumsqr(problem.controls))
    plan = problem.solve([1, 0])
    predicted = step(np.hstack([plan.states[:-1], plan.controls]))
    expected = predicted / np.linalg.norm(predicted, axis=1)[:, None]
    np.testing.assert_allclose(plan.states[1:], expected, atol=1e-8)


@pytest.mark.parametrize(
    ("text", "start", "nearest"),
    [
        ("x0^2/9 + x1^2 = 1", [1, 0], [9 / 8, 55**0.5 / 8]),
        ("x1 = x0^2", [0, 2], [1.5**0.5, 1.5]),
        ("1e-12*(x0^2 + x1^2) = 1e-12", [3, 4], [0.6, 0.8]),
    ],
)
def test_prediction_problem_finds_global_minimum(text, start, nearest):
    solution = prediction_problem(pc.stack(pc.variables(2)), equalities=text).solve(start)
    assert np.abs(solution.states[1]) == pytest.approx(nearest)


@pytest.mark.parametrize(
    ("size", "gain", "weight"),
    [(1e-6, 1, 1), (1e-12, 1, 1), (1e9, 1, 1), (1, 1, 1e-14), (1e-3, 1e6, 1), (1, 1e-8, 1e12)],
)
def test_control_problem_does_not_depend_on_units(size, gain, weight):
    z, push = pc.variables(2)
    limit = 0.1 * size / gain
    problem = control_problem(z + gain * push, 3, inequalities=f"{-limit} <= x1 <= {limit}")
    problem.add_cost(weight * casadi.sumsqr(problem.states))
    plan = problem.solve([size])
    assert plan.controls.ravel() / limit == pytest.approx([-1] * 3, rel=1e-6)
    assert plan.cost / (weight * size**2) == pytest.approx(1 + 0.81 + 0.64 + 0.49, rel=1e-6)


def test_control_problem_is_exact_for_network():
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(3, 8)), rng.normal(size=(8, 2)) / 10
    model = pc.load_model(lambda z: z[:2] + np.tanh(z @ first) @ second, example=np.zeros(3))
    problem, opti = control_problem(model, 5), casadi.Opti()
    problem.add_cost(casadi.sumsqr(problem.states) + casadi.sumsqr(problem.controls))
    plan = problem.solve([0.5, 0.4])
    expected = rollout(model, [0.5, 0.4], controls=plan.controls).states
    np.testing.assert_allclose(plan.states, expected, atol=1e-9)
    controls, states = opti.variable(5), [casadi.DM([[0.5, 0.4]])]
    for k in range(5):
        states.append(
            states[-1] + casadi.tanh(casadi.horzcat(states[-1], controls[k]) @ first) @ second
        )
    opti.minimize(casadi.sumsqr(casadi.vertcat(*states)) + casadi.sumsqr(controls))
    opti.solver("ipopt", {"print_time": False}, {"print_level": 0, "sb": "yes"})
    np.testing.assert_allclose(plan.controls.ravel(), opti.solve().value(controls), atol=1e-7)


@pytest.mark.parametrize("build", [prediction_problem, control_problem])
def test_problems_conserve_quantity_that_is_no_polynomial(build):
    options = {"conserve": "sqrt(x0^2 + x1^2)", "inequalities": "exp(x1) <= 9"}
    problem = build(TURN, 1, **options)
    if build is control_problem:
        problem.add_cost((problem.controls - 0.2) ** 2)
    expected = TURN([2, 0, 0.2])
    states = problem.solve([2, 0], controls=[0.2]).states
    np.testing.assert_allclose(states[1], 2 * expected / np.linalg.norm(expected), atol=1e-7)
