from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from networks import make_dense_model, make_random_layers

import polycast as pc
from polycast.dynamics import closed_loop, reach, rollout

CONTROLLER = Path(__file__).parents[2] / "examples" / "pendulum_controller.onnx"


def pendulum_step(x, u):
    rate = x[1] + 0.05 * (9.81 * np.sin(x[0]) - 0.1 * x[1] + u[0])
    return np.stack([x[0] + 0.05 * rate, rate])


def sample_extremes(step, box, steps, **options):
    grid = np.stack(np.meshgrid(*np.linspace(box.lower, box.upper, 21).T), -1).reshape(-1, len(box))
    states = rollout(step, grid, steps, **options).states
    return states.min(axis=0), states.max(axis=0)


def test_reach_is_tight_for_network_controller():
    box = pc.Box([0.4, -0.2], [0.6, 0.2])
    tube = reach(pendulum_step, box, 50, controls=CONTROLLER)
    lower, upper = sample_extremes(closed_loop(pendulum_step, CONTROLLER), box, 50)
    assert (tube.lower <= lower).all() and (upper <= tube.upper).all()
    assert ((tube.upper - tube.lower) / (upper - lower)).max() < 1.1
    assert len(tube) == 51 and tube[0] == box and tube.tight


def test_reach_encloses_rotation_without_wrapping():
    c, s = 0.8, 0.6
    tube = reach(lambda x: np.array([[c, -s], [s, c]]) @ x, pc.Box([1, -1], [2, 1]), 200)
    assert (tube.upper - tube.lower).max() < np.sqrt(5) + 1e-9
    corners = np.array([[Fraction(a), Fraction(b)] for a in (1, 2) for b in (-1, 1)])
    for k in range(1, 201):
        corners = corners @ np.array([[Fraction(c), Fraction(s)], [-Fraction(s), Fraction(c)]])
        assert (tube.lower[k] <= corners).all() and (corners <= tube.upper[k]).all()


@pytest.mark.parametrize(("seed", "activation"), [(0, "tanh"), (1, "relu"), (2, "sin")])
def test_reach_is_sound_with_few_cells(seed, activation):
    model, box = (
        make_dense_model(make_random_layers([3, 8, 2], seed), activation),
        pc.Box([-1, 0], [1, 0.5]),
    )
    controls = np.linspace(-1, 1, 6)
    tube = reach(model, box, controls=controls, order=2, max_cells=4)
    lower, upper = sample_extremes(model, box, 6, controls=controls)
    assert (tube.lower <= lower).all() and (upper <= tube.upper).all() and tube.cells <= 4
    assert not tube.tight and "not tight" in repr(tube)


def test_reach_encloses_single_state():
    (x,) = pc.variables(1)
    tube, state = reach(3.5 * x * (1 - x), pc.Box([0.25], [0.25]), 8), Fraction(1, 4)
    for box in list(tube)[1:]:
        state = Fraction(7, 2) * state * (1 - state)
        assert box.lower[0] <= state <= box.upper[0] < box.lower[0] + 1e-10


def test_reach_reports_step_without_bound():
    with pytest.raises(pc.SingularityError, match="At step 2, a path overflows or leaves"):
        reach(np.log, pc.Box([0.5], [2]), 5)
    with pytest.raises(pc.SingularityError, match="At step 1, no finite bound"):
        reach(lambda x: 1 / x, pc.Box([-1], [2]), 2, max_cells=4)
