"""The paper's analysis."""

import math
from itertools import product

import mpmath
import numpy as np
import pytest

import polycast as pc
from polycast import machines
from polycast.graph.nodes import Elementwise, Product

CUBE = np.array(list(product((0.0, 1.0), repeat=4)))
LINE = machines.LinearModel([0.5, -1, 0.25, 0], 0.1)


def truth(X):
    return X[:, 0] * X[:, 1] * X[:, 2] - X[:, 1] * X[:, 3]


def test_cube_losses_match_enumeration():
    probabilities = np.array([0.1, 0.5, 0.7, 0.9])
    parts = np.where(CUBE, probabilities, 1 - probabilities).prod(1) * abs(
        LINE(CUBE)[:, 0] - truth(CUBE)
    )
    losses = machines.cube_losses(LINE, truth, CUBE[[3, 9, 9, 14]], probabilities)
    seen = parts[[3, 9, 14]].sum()
    assert losses == pytest.approx((seen, parts.sum() - seen, parts.sum()))


def test_error_by_order_equals_remainder_above_model_order():
    error = machines.error_by_order(LINE, truth, n_inputs=4)[:, 0]
    assert error.sum() == pytest.approx(np.mean((LINE(CUBE)[:, 0] - truth(CUBE)) ** 2))
    assert error[2:] == pytest.approx([3 / 64 + 1 / 16, 1 / 64, 0])


@pytest.mark.parametrize("z", [-40, -1.3, 0.2, 40])
def test_sigmoid_derivative_matches_reference(z):
    with mpmath.workdps(60):
        expected = [float(d) for d in mpmath.diffs(lambda t: 1 / (1 + mpmath.exp(-t)), z, 8)]
    actual = [machines.sigmoid_derivative(z, n) for n in range(9)]
    np.testing.assert_allclose(actual, expected, rtol=1e-11)


def test_perceptron_derivative_matches_taylor():
    expected = mpmath.diff(lambda a, b: 1 / (1 + mpmath.exp(3 * b - 2 * a - 0.5)), (1, 0.7), (2, 1))
    actual = machines.perceptron_derivative(machines.Perceptron([2, -3], 0.5), [1, 0.7], [0, 1, 0])
    assert actual[0] == pytest.approx(float(expected), rel=1e-10)


def test_shallow_copy_improves_with_units():
    first, second, third = np.random.default_rng(0).standard_normal((3, 4, 4))

    def deep(X):
        return np.tanh(np.tanh(np.tanh(X @ first) @ second) @ third)[:, :2]

    narrow, wide = (machines.shallow_copy(deep, e, steps=500, n_inputs=4) for e in (1, 12))
    errors = np.linalg.norm(narrow.network(CUBE) - deep(CUBE), axis=1)
    assert narrow[1:] == pytest.approx((errors.max(), np.mean(errors**2)))
    assert wide.max_error < 1e-3 < narrow.max_error


def test_xor_fits_needs_hidden_layer():
    perceptron, network = machines.xor_fits()
    assert perceptron.max_error >= 0.5 and perceptron.mean_squared_error == pytest.approx(0.25)
    np.testing.assert_allclose(network.network(CUBE[:4, 2:])[:, 0], [0, 1, 1, 0], atol=1e-3)


@pytest.mark.parametrize(
    ("n", "group", "units", "layers", "error"),
    [(2, 2, 4, 1, 1e-6), (4, 4, 16, 1, 1e-3), (7, 2, 24, 3, 1e-6), (9, 3, 32, 2, 1e-4)],
)
def test_product_network_has_stated_size_and_error(n, group, units, layers, error):
    built = machines.product_network(n, group)
    nodes = built.model.graph.nodes
    assert sum(node.size for node in nodes if isinstance(node, Elementwise)) == built.units == units
    assert built.layers == layers and not any(isinstance(node, Product) for node in nodes)
    X = np.random.default_rng(5).uniform(-1, 1, (200, n))
    assert abs(built.model(X)[:, 0] - X.prod(axis=1)).max() <= built.observed_error < error


def test_hoeffding_radius_inverts_probability():
    assert machines.hoeffding_probability(0.2, 500, 2.0, 3) == pytest.approx(6 * math.exp(-10))
    assert machines.hoeffding_radius(6 * math.exp(-10), 500, 2.0, 3) == pytest.approx(0.2)
    assert machines.hoeffding_probability(0.01, 5, 1.0, 10**400) == 1
    with pytest.raises(pc.InputError):
        machines.hoeffding_radius(1.5, 10, 1.0)


def test_hoeffding_coverage_requires_fixed_loss_bound():
    needle = np.eye(64)[-1]  # wrong on one corner, which a small sample often misses
    coverage = machines.hoeffding_coverage([np.zeros(64)], needle, 30, trials=2000)
    assert coverage.observed <= coverage.allowed
    assert coverage.observed_with_sample_maximum == pytest.approx((63 / 64) ** 30, abs=0.04)
    coin = machines.hoeffding_coverage([np.zeros(2)], [0, 1], 10, probability=0.9, trials=2000)
    assert coin.observed == pytest.approx(2 * 176 / 1024, abs=0.04)  # 3 heads or fewer, or tails
