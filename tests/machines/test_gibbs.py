"""The sampler's steps, against direct formulas."""

import numpy as np
import pytest
from scipy import sparse, stats

from polycast import machines
from polycast.machines import gibbs
from polycast.native.threads import limit_threads

N, D, RANK = 300, 6, 2
VIEWS = np.array([0, 1, 2, 0, 1, 2])


def prediction(X, thetas, views):
    if views is not None:
        return machines.MultiViewMachine(views, thetas[:D], thetas[D:])(X)[:, 0]
    vectors = thetas[:, 1:].reshape(D, -1, RANK).transpose(1, 0, 2)
    return machines.FactorizationMachine(vectors, thetas[:, 0])(X)[:, 0]


class FixedNormals:
    """A generator whose normal arrays are all ones."""

    def standard_normal(self, shape):
        return np.ones(shape)


@pytest.mark.parametrize(("views", "degree"), [(None, 2), (None, 4), (VIEWS, 0)])
def test_sweep_features_draws_from_conditional_distribution(views, degree):
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((N, D)) * (rng.random((N, D)) < 0.7), rng.standard_normal(N)
    chain = gibbs.Chain(gibbs.ColumnMatrix(X, views), y, degree, RANK, rng)
    chain.draw_parameters(3.0)
    thetas, target, block = chain.thetas.copy(), y - chain.bias, chain.thetas.shape[1]
    chain.groups[0].sweep_features(chain.state, 3.0, FixedNormals())
    for j in range(len(thetas)):
        mean, precision = chain.groups[0].prior if j < D else (np.zeros(block), np.ones(block))
        values = []
        for theta in np.vstack([np.zeros(block), np.eye(block)]):
            thetas[j] = theta
            values.append(prediction(X, thetas, views))
        design = np.transpose(values[1:] - values[0])
        matrix = 3 * design.T @ design + np.diag(precision)
        center = np.linalg.solve(matrix, 3 * design.T @ (target - values[0]) + precision * mean)
        thetas[j] = center + np.linalg.solve(np.linalg.cholesky(matrix).T, np.ones(block))
    np.testing.assert_allclose(chain.thetas, thetas, atol=1e-9)
    np.testing.assert_allclose(chain.residual, target - prediction(X, thetas, views), atol=1e-9)


def test_sample_posterior_is_independent_of_threads(monkeypatch):
    rng = np.random.default_rng(0)
    X = sparse.hstack(
        [sparse.eye_array(k, format="csr")[rng.integers(k, size=5000)] for k in (40, 30)]
    )
    y = rng.standard_normal(5000)
    with limit_threads(1):
        alone = gibbs.sample_posterior(X, y, 0, None, 2, 3, 4, np.random.default_rng(1))
    monkeypatch.setattr(gibbs, "TASK_ENTRIES", 500)
    assert max(map(len, gibbs.ColumnMatrix(X, None).stages)) == 10
    shared = gibbs.sample_posterior(X, y, 0, None, 2, 3, 4, np.random.default_rng(1))
    np.testing.assert_array_equal(alone.thetas, shared.thetas)


@pytest.mark.parametrize("mean", [-40.0, 0.3, 40.0])
def test_draw_latent_follows_truncated_normal(mean):
    latent, ones = np.zeros((1, 2000)), np.ones(2000, int)
    gibbs.draw_latent(latent, np.full((1, 2000), mean), ones, np.random.default_rng(0))
    assert stats.kstest(latent[0], stats.truncnorm(-mean, np.inf, mean).cdf).pvalue > 0.01
