"""Every form equals ψ·κ, its explicit polynomial, its graph and its textbook formula."""

from itertools import combinations, product

import numpy as np
import pytest
from scipy import sparse
from scipy.special import expit

import polycast as pc
from polycast import machines

D, K = 5, 3
rng = np.random.default_rng(0)
w, V, U, A = (rng.standard_normal(shape) for shape in (D, (D, K), (D, K), (2, K)))
b, u, C = rng.standard_normal((3, K))
CUBE = np.array(list(product((0.0, 1.0), repeat=D)))
REAL = rng.standard_normal((20, D)) * (rng.random((20, D)) < 0.7)


def sets(x, vectors, size):
    chosen = map(list, combinations(range(D), size))
    return sum(vectors[s].prod(axis=0).sum() * x[s].prod() for s in chosen)


def deep(x):
    return np.tanh(np.tanh(x @ V + b) @ V.T + w) @ w + 0.5


# form, formula, parameters, dimension
CASES = {
    "linear": (machines.LinearModel(w, 2.0), lambda x: 2 + w @ x, D + 1, D + 1),
    "full": (
        machines.FullPolynomial([[0, -1], [1, 1], [1, 4]], u, np.ones(D), 2.0),
        lambda x: 2 + u @ [x[0] - 1, (x[1] - 1) ** 2, (x[1] - 1) * (x[4] - 1)],
        4,
        4,
    ),
    "fm": (
        machines.FactorizationMachine(V, w, 2.0),
        lambda x: 2 + w @ x + sets(x, V, 2),
        1 + D + D * K,
        1 + D + D * (D - 1) // 2,
    ),
    "fm of order 4": (
        machines.FactorizationMachine([V, U, V], w, center=w),
        lambda x: w @ (x - w) + sets(x - w, V, 2) + sets(x - w, U, 3) + sets(x - w, V, 4),
        1 + D + 3 * D * K,
        2**D - 1,
    ),
    "mvm": (
        machines.MultiViewMachine([1, 0, 1, 0, 1], V, A),
        lambda x: (A[0] + x[1::2] @ V[1::2]) @ (A[1] + x[::2] @ V[::2]),
        K * (D + 2),
        3 * 4,
    ),
    "perceptron": (machines.Perceptron(w, 0.3), lambda x: expit(w @ x + 0.3), D + 1, 2**D),
    "network": (
        machines.HiddenLayerNetwork(V, b, u),
        lambda x: expit(x @ V + b) @ u,
        (D + 2) * K,
        2**D,
    ),
    "deep": (machines.DeepNetwork(deep, example=w), deep, 2 * D * K + K + 2 * D + 1, 2**D),
}


@pytest.mark.parametrize("name", CASES)
def test_kappa_times_psi_equals_prediction(name):
    form, formula, n_parameters, dimension = CASES[name]
    X = CUBE if dimension == 2**D else REAL
    expected = np.array([[formula(x)] for x in X])
    factors = form.factors()
    assert factors[:2] == (n_parameters, dimension) and factors.psi().shape == (dimension, 1)
    for actual in (
        form(X),
        form(sparse.csr_matrix(X)),
        factors.kappa(X) @ factors.psi(),
        factors.kappa(sparse.csr_array(X)) @ factors.psi(),
        form.to_polynomial()(X),
        pc.load_model(form)(X),
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-11)
    on_cube = form.to_multilinear()
    assert on_cube.complete
    np.testing.assert_allclose(on_cube(CUBE)[:, 0], list(map(formula, CUBE)), atol=1e-11)


def test_psi_of_network_sums_its_units():
    units = np.hstack([machines.Perceptron(V[:, e], b[e]).psi() for e in range(K)])
    np.testing.assert_allclose(CASES["network"][0].psi()[:, 0], units @ u, atol=1e-14)


def test_psi_averages_polynomials_of_opposite_draws():
    mean = machines.FactorizationMachine(np.hstack([V, -V]), mixing=np.full(2 * K, 0.5), draws=2)
    assert mean.to_multilinear()[1, 3][0] == pytest.approx(V[1] @ V[3])
    assert mean.n_parameters == 1 + D + D * K


def test_shapley_is_exact_for_wide_factorization_machine():
    vectors = np.random.default_rng(1).standard_normal((200, 2))
    pairs = vectors @ vectors.T
    actual = pc.multilinear(machines.FactorizationMachine(vectors)).shapley()[:, 0]
    np.testing.assert_allclose(actual, (pairs.sum(axis=1) - pairs.diagonal()) / 2, atol=1e-10)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: CASES["perceptron"][0].kappa(REAL), "0 or 1"),
        (lambda: machines.Perceptron(np.ones(80)).psi(), "max_order"),
        (lambda: machines.FactorizationMachine(np.ones((50_000, 1))).psi(), "limit"),
        (lambda: machines.FactorizationMachine(V, w[:-1]), "shape"),
        (lambda: machines.MultiViewMachine([0, 0, 0, 0, 2], V, A), "view"),
        (lambda: machines.FullPolynomial([[1, 0]], [1.0], w), "ascending"),
        (lambda: CASES["fm"][0](np.full(D, np.nan)), "finite"),
    ],
)
def test_invalid_arguments_raise_polycast_error(call, message):
    with pytest.raises(pc.PolycastError, match=message):
        call()
