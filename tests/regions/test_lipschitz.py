import numpy as np
import pytest
from command import get_error_message, run_command
from networks import make_dense_model, make_random_layers

import polycast as pc

SQUARE, INTERVAL = pc.Box([-1, -1], [1, 1]), pc.Box([-1], [1])


def relu(x):
    return np.maximum(x, 0.0)


def bound(function, box, norm=np.inf, rtol=0.01):
    return pc.bound_lipschitz_constant(function, box, norm, rtol, time_limit=120)


@pytest.mark.parametrize(("norm", "expected"), [(1, 6), (2, np.sqrt(15 + 221**0.5)), (np.inf, 7)])
def test_bound_lipschitz_constant_of_matrix(norm, expected):
    result = bound(lambda x: np.array([[1.0, 2], [3, 4]]) @ x, SQUARE, norm)
    assert result.lower == pytest.approx(expected, rel=1e-14)
    assert expected <= result.upper < expected * (1 + 1e-7) and result.tight


@pytest.mark.parametrize("norm", [1, 2, np.inf])
@pytest.mark.parametrize("activation", ["tanh", "relu", "leaky_relu", "elu"])
def test_bound_lipschitz_constant_covers_difference_quotients(activation, norm):
    model = make_dense_model(make_random_layers([2, 8, 8, 3], seed=3), activation)
    result = bound(model, SQUARE, norm, rtol=0.02)
    a = SQUARE.sample(50_000)
    b = np.clip(a + 1e-5 * np.random.default_rng(1).choice([-1, 0, 1], a.shape), -1, 1)
    a, b = a[(a != b).any(axis=1)], b[(a != b).any(axis=1)]
    quotients = np.linalg.norm(model(a) - model(b), norm, 1) / np.linalg.norm(a - b, norm, 1)
    assert 0.85 * result.upper < quotients.max() <= result.upper <= 1.0201 * result.lower
    jacobian = pc.taylor(model, result.point, 1).jacobian(result.point)
    assert np.linalg.norm(jacobian, norm) == pytest.approx(result.lower)


def test_bound_lipschitz_constant_never_adds_both_sides_of_kink():
    result = bound(lambda x: relu(x) - relu(-x), INTERVAL)
    assert result.lower == 1 <= result.upper < 2.001


def test_bound_lipschitz_constant_attains_no_slope_outside_box():
    assert bound(lambda x: relu(x - 1), INTERVAL).lower == 0


def test_bound_lipschitz_constant_of_constant():
    result = bound(lambda x: 0 * x + 1, INTERVAL)
    assert result.lower == 0 and result.upper < 1e-50 and result.tight


def test_bound_lipschitz_constant_fixes_inputs_without_width():
    result = bound(lambda x: x[0] * x[1] + np.sign(x[1]), pc.Box([-1, 3], [1, 3]))
    assert result.lower == 3 and result.tight


@pytest.mark.parametrize("function", [np.sqrt, np.log, lambda x: np.log(x - 2), lambda x: 1 / x])
def test_bound_lipschitz_constant_rejects_singularity(function):
    with pytest.raises(pc.SingularityError):
        bound(function, pc.Box([0], [1]))


def test_bound_lipschitz_constant_rejects_only_jumps_inside_box():
    def function(x):
        return np.where(x[0] > 0.3, 2 * x[1], 5.0)

    with pytest.raises(pc.UnsupportedError, match="may jump at step"):
        bound(function, SQUARE)
    assert bound(function, pc.Box([0.4, 0], [1, 1])).upper == pytest.approx(2)


def test_lipschitz_command_matches_library():
    path, box = "examples/pendulum_controller.onnx", ["--lower", -1, "--upper", 1]
    document = run_command("lipschitz", path, *box, "--norm", 2, "--time-limit", 600, "--json").json
    assert document["upper"] == bound(path, SQUARE, 2).upper
    assert "norm must be 1, 2 or inf" in get_error_message("lipschitz", path, *box, "--norm", 3)
