"""fit(order="auto"), and Sobol indices under SciPy's distributions."""

import numpy as np
import pytest
from scipy import optimize, stats

import polycast as pc
from polycast.fitting import sparse
from polycast.fitting.product_basis import ProductBasis
from polycast.fitting.relevance import _MarginalLikelihood

UNIT = np.random.default_rng(0).uniform(-1, 1, (1200, 6))


def test_fit_recovers_sparse_polynomial_in_any_units():
    X = UNIT * [1, 1e3, 1e-4, 1, 0, 1] + [0, 5e3, 1, -7, 2, 0]
    Y = np.c_[UNIT[:, 0] * UNIT[:, 1] ** 3 - UNIT[:, 2], np.full(1200, 4.0)]
    p = pc.fit(X[:80], Y[:80], "auto")
    np.testing.assert_allclose(p(X), Y, atol=1e-9)
    assert p.order == 4 and p.n_terms < 20 and p.held_out.r2[0] == pytest.approx(1)


def test_fit_gives_sobol_indices_of_ishigami_function():
    x = np.pi * UNIT[:250, :3]
    y = np.sin(x[:, 0]) * (1 + 0.1 * x[:, 2] ** 4) + 7 * np.sin(x[:, 1]) ** 2
    statistics = pc.fit(x, y, "auto", holdout=0).statistics(stats.uniform(-np.pi, 2 * np.pi))
    np.testing.assert_allclose(statistics.first_order[:, 0], [0.3139, 0.4424, 0], atol=2e-3)


def test_fit_does_not_fit_noise():
    noise = np.random.default_rng(1).normal(size=1200)
    p = pc.fit(UNIT[:150], noise[:150] + UNIT[:150, 0], "auto")
    assert np.mean((p(UNIT)[:, 0] - UNIT[:, 0]) ** 2) < 0.1


def test_fit_refines_selected_terms_on_all_rows(monkeypatch):
    monkeypatch.setattr(sparse, "MAX_SELECTION_ROWS", 100)
    signal = UNIT[:, 0] * UNIT[:, 1]
    p = pc.fit(UNIT, signal + 0.1 * np.random.default_rng(1).normal(size=1200), "auto")
    assert np.std(p(UNIT)[:, 0] - signal) < 0.012


def test_marginal_likelihood_gradient_matches_finite_differences():
    basis = ProductBasis.from_legendre(UNIT[:20, :3], np.array([3, 1, 2]))
    loss = _MarginalLikelihood(basis, UNIT[:20, 4].copy()).compute_loss
    parameters = -np.random.default_rng(0).uniform(0.5, 2, 8)
    expected = optimize.approx_fprime(parameters, lambda x: loss(x)[0], 1e-7)
    np.testing.assert_allclose(loss(parameters)[1], expected, atol=1e-4)


@pytest.mark.parametrize(
    "distribution",
    [
        stats.gamma(2, scale=3), stats.lognorm(0.5), stats.beta(0.5, 2), stats.t(9),
        stats.triang(0.3), stats.poisson(4), stats.bernoulli(0.2), stats.Normal(mu=1, sigma=2),
    ],
)  # fmt: skip
def test_statistics_match_moments_of_scipy_distribution(distribution):
    m1, m2, m3, m4 = (distribution.moment(k) for k in range(1, 5))
    x, y = pc.variables(2)
    statistics = (x * x + x * y).statistics([distribution, pc.Normal(1, 1)])
    alone = m4 + 2 * m3 + m2 - (m2 + m1) ** 2  # the variance of x² + x
    np.testing.assert_allclose(statistics.mean, m2 + m1, rtol=1e-6)
    expected = np.array([alone, m1**2]) / (alone + m2)
    np.testing.assert_allclose(statistics.first_order[:, 0], expected, rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize(
    "distribution", [stats.cauchy(), stats.t(4), stats.norm(0, -1), stats.gamma, stats.norm([0, 1])]
)
def test_statistics_rejects_distribution_without_moments(distribution):
    (x,) = pc.variables(1)
    with pytest.raises(pc.InputError, match="distribution"):
        (x * x).statistics(distribution)
