"""Sparse term sets, against the same polynomials with dense terms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import polycast as pc
from polycast.api.result import wrap_result
from polycast.polynomial.representation import Representation
from polycast.polynomial.sparse_terms import SparseTermSet
from polycast.polynomial.terms import count_terms


def build_pair(seed, multilinear):
    """Return one random polynomial of order 3 in 5 inputs, dense and then sparse."""
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(count_terms(5, 3, multilinear), 2))
    values[rng.random(len(values)) < 0.75] = 0
    if multilinear:
        dense = pc.Multilinear(values, list("abcde"))
    else:
        dense = pc.Polynomial(values, np.linspace(-1, 1, 5), list("abcde"))
    return dense, wrap_result(dense.representation.compact())


OPERATIONS = {
    "sum": lambda p, q: p - 2 * q + 1,
    "product": lambda p, q: p * q,
    "truncated product": lambda p, q: p.multiply(q, order=3),
    "power": lambda p, q: p**2 / 3,
    "stack": lambda p, q: pc.stack([p.output(1), q.output(0)]),
    "derivative": lambda p, q: p.derivative("b", "d"),
    "gradient": lambda p, q: p.gradient(),
    "integral": lambda p, q: p.integral("a"),
    "recenter": lambda p, q: p.recenter(0.3),
    "truncate": lambda p, q: p.truncate(2),
    "fix": lambda p, q: p.fix({"b": 1.0}),
    "drop_small": lambda p, q: p.drop_small(0.5, pc.Box([0] * 5, 1)),
}


@pytest.mark.parametrize("multilinear", [False, True])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_operation_on_sparse_terms_equals_dense(operation, multilinear):
    (p, sparse_p), (q, sparse_q) = build_pair(0, multilinear), build_pair(1, multilinear)
    expected = OPERATIONS[operation](p, q)
    points = np.random.default_rng(2).integers(0, 2, (40, expected.n_inputs))
    for other in sparse_q, q:
        assert_allclose(
            OPERATIONS[operation](sparse_p, other)(points), expected(points), atol=1e-11
        )


@pytest.mark.parametrize("multilinear", [False, True])
def test_sparse_result_has_the_same_text_statistics_and_file(multilinear, tmp_path):
    dense, sparse = build_pair(3, multilinear)
    sparse.save(tmp_path / "p.npz")
    loaded = pc.load(tmp_path / "p.npz")
    assert loaded.n_terms == sparse.n_terms < dense.n_terms
    assert loaded.to_text(None) == dense.to_text(None)
    assert_allclose(*(p.statistics(pc.Normal(0.2, 1)).total for p in (loaded, dense)), atol=1e-12)
    assert_allclose(loaded.hessian(np.full(5, 0.3)), dense.hessian(np.full(5, 0.3)), atol=1e-12)


def test_sparse_polynomial_in_many_inputs_stays_sparse():
    count = 100_000
    terms, rows = SparseTermSet.from_factors([[7, 7, 99_999], [3, -1, -1]], range(count))
    coefficients = np.zeros((1, terms.count_terms(), 1))
    coefficients[0, rows, 0] = 2, 5
    names = tuple(f"x{i}" for i in range(count))
    p = wrap_result(Representation(terms, coefficients, np.zeros((1, count)), names, ("y",)))
    assert str(p * p + 1) == "y = 1 + 25*x3^2 + 20*x3*x7^2*x99999 + 4*x7^4*x99999^2"
    assert p(np.full(count, 2.0)) == 26
