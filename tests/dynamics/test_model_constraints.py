"""Constraints that are not polynomials, and conserved quantities, against closed forms."""

import numpy as np
import pytest

import polycast as pc
from polycast.dynamics import RolloutError, Status, rollout

ENERGY = "(x2^2 + x3^2)/2 - 1/sqrt(x0^2 + x1^2)"


def step_orbit(x):
    return x + 0.02 * np.concatenate([x[2:], -x[:2] * (x[0] ** 2 + x[1] ** 2) ** -1.5])


def compute_energy(x):
    return (x[..., 2] ** 2 + x[..., 3] ** 2) / 2 - 1 / np.sqrt(x[..., 0] ** 2 + x[..., 1] ** 2)


def project_points(points, **constraints):
    return rollout(pc.stack(pc.variables(2)), points, 1, **constraints)


@pytest.mark.parametrize("energy", [ENERGY, compute_energy])
def test_rollout_conserves_each_initial_state_own_value(energy):
    x, y, vx, vy = pc.variables(4)
    starts = np.array([[1, 0, 0, 1.1], [0.8, 0.1, 0, 1.0]])
    states = rollout(step_orbit, starts, 200, conserve=[energy, x * vy - y * vx]).states
    momentum = states[..., 0] * states[..., 3] - states[..., 1] * states[..., 2]
    for values in (compute_energy(states), momentum):
        np.testing.assert_allclose(values - values[:, :1], 0, atol=1e-13)
    assert np.ptp(compute_energy(rollout(step_orbit, starts[0], 200).states)) > 0.01


def test_rollout_projects_onto_nearest_point_of_model_constraint():
    points = 2 * np.random.default_rng(0).normal(size=(20, 2))
    run = project_points(points, equalities="log(x0^2 + x1^2) = 0")
    expected = points / np.linalg.norm(points, axis=1, keepdims=True)
    np.testing.assert_allclose(run.states[:, 1], expected, atol=1e-10)
    assert (run.status[:, 1] == Status.SEARCHED).all() and run.residuals[:, 1].max() < 1e-14


def test_rollout_combines_model_and_polynomial_inequalities():
    run = project_points([[3, 4], [0, 0]], inequalities=[lambda x: 2 - np.exp(x[0]), "x1 <= 1"])
    np.testing.assert_allclose(run.states[:, 1], [[np.log(2), 1], [0, 0]], atol=1e-14)
    assert run.status[:, 1].tolist() == [Status.SEARCHED, Status.FREE]


def test_rollout_reports_infeasible_or_undefined_model_constraint():
    with pytest.raises(RolloutError, match="no state was found"):
        project_points([0, 0], equalities="exp(x0) = -1")
    with pytest.raises(pc.InputError, match="undefined at x0"):
        project_points([0, 0], conserve="1/x0")


def test_rollout_stops_outside_data_of_fit():
    x = np.linspace(1, 2, 20)[:, None]
    doubling = pc.fit(x, 2 * x, 1)
    with pytest.raises(RolloutError, match=r"At step 3.*outside"):
        rollout(doubling, [1], 5)
    assert rollout(doubling, [1], 5, extrapolate=True).states[-1] == pytest.approx([32])
