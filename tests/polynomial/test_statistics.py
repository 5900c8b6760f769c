import math
from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_allclose
from results import make_random_piecewise, make_random_polynomial, make_random_result

import polycast as pc


def ishigami(x):
    return np.sin(x[0]) + 7 * np.sin(x[1]) ** 2 + 0.1 * x[2] ** 4 * np.sin(x[0])


def test_statistics_match_ishigami_indices():
    p = pc.taylor(pc.load_model(ishigami, example=np.zeros(3)), at=np.zeros(3), order=36)
    s = p.statistics(pc.Uniform(-math.pi, math.pi))
    first, second = (1 + 0.1 * math.pi**4 / 5) ** 2 / 2, 49 / 8
    joint = 0.01 * math.pi**8 * 8 / 225
    variance = first + second + joint
    assert_allclose([s.mean[0], s.variance[0]], [3.5, variance], rtol=1e-11)
    assert_allclose(s.first_order[:, 0] * variance, [first, second, 0], atol=1e-10)
    assert_allclose(s.total[:, 0] * variance, [first + joint, second, joint], atol=1e-10)
    assert_allclose(s.second_order[0, :, 0] * variance, [0, 0, joint], atol=1e-10)


def gauss(*edges):
    """Nodes and weights of the uniform distribution, exact for polynomials between the edges."""
    edges, (nodes, weights) = np.unique(edges), np.polynomial.legendre.leggauss(4)
    if len(edges) == 1:
        return edges, np.ones(1)
    radii = np.diff(edges)[:, None] / 2
    return (edges[:-1, None] + radii * (1 + nodes)).ravel(), (radii * weights).ravel()


def check_against_quadrature(result, statistics, rules):
    """The analysis of variance, by its definition, on a grid of exact rules for three inputs."""
    grid = np.stack(np.meshgrid(*(nodes for nodes, _ in rules), indexing="ij"), axis=-1)
    values = result(grid.reshape(-1, 3)).reshape(*grid.shape[:3], -1)

    def mean(y, axes=(0, 1, 2)):
        y = np.broadcast_to(y, values.shape)
        for i in axes:
            y = np.average(y, i, rules[i][1], keepdims=True)
        return y

    effects = {}
    for subset in (s for k in range(4) for s in combinations(range(3), k)):
        lower = sum(effect for part, effect in effects.items() if set(part) < set(subset))
        effects[subset] = mean(values, set(range(3)) - set(subset)) - lower
    deviation = values - effects[()]
    covariance = np.array([mean(deviation * deviation[..., [j]]).ravel() for j in range(2)])
    shares = {s: mean(e**2).ravel() / np.diag(covariance) for s, e in effects.items() if s}
    assert_allclose(statistics.mean, effects[()].ravel(), rtol=1e-11)
    assert_allclose(statistics.covariance, covariance, rtol=1e-11)
    for subset, share in shares.items():
        assert_allclose(statistics.interaction(subset), share, atol=1e-12)
        if len(subset) == 2:
            assert_allclose(statistics.second_order[subset[::-1]], share, atol=1e-12)
    for i in range(3):
        assert_allclose(statistics.first_order[i], shares[i,], atol=1e-12)
        total = sum(share for subset, share in shares.items() if i in subset)
        assert_allclose(statistics.total[i], total, atol=1e-12)


@pytest.mark.parametrize("seed", range(3))
def test_statistics_accept_mixed_distributions(seed):
    p, (nodes, weights) = make_random_polynomial(seed), np.polynomial.hermite_e.hermegauss(4)
    inputs = [pc.Uniform(-1, 3), pc.Normal(2, 0.5), pc.Bernoulli(0.3)]
    rules = [gauss(-1, 3), (2 + 0.5 * nodes, weights), ([0, 1], [0.7, 0.3])]
    check_against_quadrature(p, p.statistics(inputs), rules)


def test_multilinear_statistics_default_to_corners():
    b = make_random_result("multilinear")
    check_against_quadrature(b, b.statistics(), [([0.0, 1.0], [1, 1])] * 3)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("part", ["whole", "inner", "on a cut"])
def test_piecewise_statistics_match_reference(seed, part):
    q = make_random_piecewise(seed, pc.Box([4, -1, 0], [5, 1, 3]), pieces=9)
    box = pc.Box([4.2, -1, 1], [4.9, 0.1, 2.5]) if part == "inner" else q.box
    if part == "on a cut":
        on_axis, cut = np.arange(3) == q.tree.axes[0], q.tree.thresholds[0]
        box = pc.Box(np.where(on_axis, cut, box.lower), np.where(on_axis, cut, box.upper))
    edges = np.clip(np.vstack([q.lowers, q.uppers]), box.lower, box.upper)
    statistics = q.statistics() if part == "whole" else q.statistics(box)
    check_against_quadrature(q, statistics, [gauss(*column) for column in edges.T])


def test_variance_is_accurate_with_large_mean():
    (x,) = pc.variables(1, center=1e6)
    assert (x - 1e6 + 1e9).statistics(pc.Normal(1e6, 0.01)).std == pytest.approx(0.01, rel=1e-14)


def test_sobol_indices_of_constant_are_undefined():
    def function(x):
        return np.stack(
            [np.sin(x[0] + x[1]) ** 2 + np.cos(x[0] + x[1]) ** 2, 1e-20 * x[0], 0 * x[0]]
        )

    p = pc.taylor(pc.load_model(function, example=np.zeros(2)), at=[0.3, 0.4], order=5)
    s = p.statistics(pc.Box([0, 0], [1, 1]))
    assert s.defined.tolist() == [False, True, False] and "undefined" in repr(s)
    assert_allclose(s.total, [[np.nan, 1, np.nan], [np.nan, 0, np.nan]])


@pytest.mark.parametrize(
    ("kind", "inputs", "words"),
    [
        ("polynomial", None, "Say how"),
        ("polynomial", pc.Box([0, 0], [1, 1]), "2 sides, for 3"),
        ("polynomial", pc.Normal(0, -1), "0 or more"),
        ("polynomial", pc.Normal([0, 1], 1), "one number or 3"),
        ("polynomial", pc.Uniform(1, 0), "Swap"),
        ("multilinear", pc.Bernoulli(2), "probability"),
        ("piecewise", pc.Normal(), "only in its box"),
        ("piecewise", pc.Uniform(-9, 9), "only in its box"),
    ],
)
def test_invalid_arguments_raise(kind, inputs, words):
    with pytest.raises(pc.InputError, match=words):
        make_random_result(kind).statistics(inputs)


def subtract_one_from_softmax(x):
    return (np.exp(x) / np.exp(x).sum()).sum() - 1


@pytest.mark.parametrize(
    "function",
    [
        subtract_one_from_softmax,
        lambda x: 1e12 * subtract_one_from_softmax(x),
        lambda x: np.sin(x.sum()) ** 2 + np.cos(x.sum()) ** 2 - 1,
        lambda x: np.log(np.exp(x[0]) * np.exp(x[1])) - x[0] - x[1],
    ],
)
def test_sobol_indices_of_rounding_noise_are_undefined(function, tmp_path):
    center = np.array([0.3, -0.7, 1.1])
    p, box = pc.taylor(function, at=center, order=3), pc.Box(center - 0.5, center + 0.5)
    p.save(tmp_path / "p.npz")
    for result in (
        p,
        pc.load(tmp_path / "p.npz"),
        1e6 * p.truncate(2) + 0,
        pc.stack([p, p]).output(1),
    ):
        statistics = result.statistics(box)
        assert not statistics.defined.any() and np.isnan(statistics.total).all()


def test_sobol_indices_of_a_model_in_tiny_units_are_defined():
    p = pc.taylor(lambda x: 1e-30 * np.tanh(x[0] + 2 * x[1]), at=[0.1, 0.1], order=1)
    assert p.statistics(pc.Normal()).total.ravel() == pytest.approx([0.2, 0.8])
