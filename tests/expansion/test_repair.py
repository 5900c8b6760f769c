"""Kinks and removable singularities, against the series of the smooth function in mpmath."""

import mpmath as mp
import numpy as np
import pytest
from networks import make_dense_model, make_random_layers

import polycast as pc
from polycast.expansion import repair
from polycast.expansion.plan import get_composition_plan


def relu(x):
    return np.maximum(x, 0)


def compute_reference(function, at, order):
    """The series by Cauchy's integral, which never evaluates at the centre."""
    with mp.workdps(30):
        circle = [mp.expjpi(mp.mpf(2 * k + 1) / 64) / 2 for k in range(64)]
        values = [function(mp.mpf(at) + z) for z in circle]
        means = (mp.fdot(values, [z**-k for z in circle]) / 64 for k in range(order + 1))
        return np.array([float(mean.real) for mean in means])


def assert_series(model, function, at, order):
    actual = pc.taylor(model, at, order).coefficients[:, 0]
    np.testing.assert_allclose(actual, compute_reference(function, at, order), 1e-10, 1e-14)


@pytest.mark.parametrize("order", [1, 2, 5])
@pytest.mark.parametrize(
    ("model", "function", "at"),
    [
        (
            lambda x: -relu(-x) - np.log1p(np.exp(-abs(x))),
            lambda z: -mp.log(1 + mp.exp(-z)),
            0.0,
        ),
        (lambda x: np.sign(x) * np.minimum(abs(x), 1), lambda z: z, 0.0),
        (lambda x: relu(x) - relu(-x), lambda z: z, 0.0),
        (lambda x: abs(x - 3) * abs(3 - x), lambda z: (z - 3) ** 2, 3.0),
        (lambda x: np.maximum(x, -x) * np.sign(x), lambda z: z, 0.0),
        (
            lambda x: np.maximum(np.sin(x), x * x) + np.minimum(x * x, np.sin(x)),
            lambda z: mp.sin(z) + z * z,
            0.0,
        ),
        (lambda x: np.clip(x, 1, 2) + np.clip(x, 0, 1), lambda z: z + 1, 1.0),
        (lambda x: np.sign(x**3) * np.tanh(abs(x)), mp.tanh, 0.0),
        (lambda x: np.where(x == 0, 0, np.expm1(x)), mp.expm1, 0.0),
        (lambda x: abs(relu(x) - relu(-x)) * np.sign(x), lambda z: z, 0.0),
    ],
)
def test_taylor_smooth_function_written_with_kinks(model, function, at, order):
    assert_series(model, function, at, order)


@pytest.mark.parametrize("seed", range(5))
def test_taylor_relu_network_at_origin_matches_adjacent_piece(seed):
    layers = [(weights, 0 * bias) for weights, bias in make_random_layers([3, 20, 20, 2], seed)]
    model = make_dense_model(layers, "relu")
    p = pc.taylor(model, 0, 1)
    points = np.random.default_rng(seed).normal(size=(100_000, 3))
    assert (np.abs(p(points) - model(points)).max(axis=1) < 1e-12).any()
    assert [len(kink.units) for kink in p.kinks] == [20, 20]


def test_taylor_single_kink_takes_side_above_kink():
    assert pc.taylor(lambda x: relu(-x), 0, 1).coefficients[:, 0].tolist() == [0, -1]
    assert pc.taylor(lambda x: 1.0 * (x > 0), 0, 1).coefficients[:, 0].tolist() == [0, 0]


def test_compose_takes_consistent_sides():
    model = pc.load_model(lambda x: np.sign(x) * np.tanh(abs(x)), example=np.zeros(1))
    series = np.array([0.0, -1, 2, 0, 0, 0]).reshape(1, 6, 1)
    actual = get_composition_plan(model.graph, 2, 2).compose(series)
    np.testing.assert_allclose(actual, series, atol=1e-15)


@pytest.mark.parametrize("model", [np.sign, lambda x: np.where(x == 0, 5, x)])
def test_taylor_rejects_isolated_value(model):
    with pytest.raises(pc.SingularityError, match="jumps there, in step"):
        pc.taylor(model, 0, 2)


@pytest.mark.parametrize("at", [0.0, 0.1 + 0.2 - 0.3, -1e-200, 1e-8, 1e-3, 0.05])
@pytest.mark.parametrize(
    ("model", "function"),
    [
        (np.sinc, mp.sincpi),
        (lambda x: np.sin(x) / x - 1, lambda z: mp.sin(z) / z - 1),
        (lambda x: (1 - np.cos(x)) / x**2, lambda z: (1 - mp.cos(z)) / z**2),
        (lambda x: x / (1 - np.exp(-x)), lambda z: z / (1 - mp.exp(-z))),
        (lambda x: 1 / np.tanh(x) - 1 / x, lambda z: mp.coth(z) - 1 / z),
        (lambda x: np.cos(np.sqrt(x * x)), mp.cos),
    ],
)
def test_taylor_at_and_near_removable_singularity(model, function, at):
    assert_series(model, function, at, 4)


def test_taylor_removes_singularity_of_norm_in_several_inputs():
    def rotation_factor(x):
        angle = np.linalg.norm(x)
        return np.sin(angle) / angle

    for at in [0, 0], [1e-12, -3e-12]:
        actual = pc.taylor(rotation_factor, at, 2).coefficients[:, 0]
        np.testing.assert_allclose(actual, [1, 0, 0, -1 / 6, 0, -1 / 6], atol=1e-11)


@pytest.mark.parametrize("at", [-0.17, 0.0100009, 1e-7, 3e-13])
def test_taylor_near_pole_keeps_exact_zeros(at):
    actual = pc.taylor(lambda x: x / np.sqrt(x * x), at, 3).coefficients[:, 0]
    np.testing.assert_allclose(actual, [np.sign(at), 0, 0, 0], atol=1e-14)


def test_taylor_xlogy_at_zero():
    from scipy.special import xlogy

    p = pc.taylor(lambda x: xlogy(x[0], x[1]), [0, 2], 2)
    np.testing.assert_allclose(p.coefficients[:, 0], [0, np.log(2), 0, 0, 0.5, 0], atol=1e-15)
    with pytest.raises(pc.SingularityError, match="log"):
        pc.taylor(lambda x: xlogy(x, x), 0, 1)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x[0] * x[1] / (x @ x),
        lambda x: x[0] / abs(x[0]),
        lambda x: np.where(x[0] == 0, 0, np.sin(x[0]) / x[0]),
        lambda x: 1e-40 * np.linalg.norm(x),
    ],
)
def test_taylor_rejects_singularity_that_is_not_removable(model):
    with pytest.raises(pc.SingularityError):
        pc.taylor(model, [0, 0], 1)


def test_taylor_near_true_pole_needs_no_multiprecision(monkeypatch):
    monkeypatch.setattr(repair, "MAX_MULTIPRECISION_OPERATIONS", 0)
    actual = pc.taylor(lambda x: np.exp(x) / x, 1e-3, 3).coefficients[:, 0]
    assert actual[3] == pytest.approx(-1e12, rel=1e-6)
    unit_vector = pc.taylor(lambda x: x / np.linalg.norm(x), 0.03, 2).coefficients[:, 0]
    np.testing.assert_allclose(unit_vector, [1, 0, 0], atol=1e-11)
    with pytest.raises(pc.SingularityError, match="centre 1 lose their digits"):
        pc.taylor(lambda x: np.sin(x) / x, [[1.0], [1e-9]], 3)


def test_taylor_exists_up_to_order_of_differentiability():
    def cubed_magnitude(x):
        return np.sqrt(x**6)

    assert not pc.taylor(cubed_magnitude, [0, 0], 2).coefficients.any()
    for order in 3, 5:
        with pytest.raises(pc.SingularityError, match="sqrt"):
            pc.taylor(cubed_magnitude, [0, 0], order)
