import numpy as np
import pytest

import polycast as pc
from polycast.polynomial import products, terms


def random_polynomial(inputs, order, outputs):
    rng = np.random.default_rng(order)
    return pc.Polynomial(
        rng.normal(size=(terms.count_terms(inputs, order), outputs)), rng.normal(size=inputs)
    )


@pytest.mark.parametrize("outputs", [1, 2, 3, 7])
@pytest.mark.parametrize(("inputs", "order"), [(1, 9), (3, 0), (3, 1), (40, 2), (4, 5), (5, 4)])
def test_call_equals_sum_of_terms(inputs, order, outputs):
    p = random_polynomial(inputs, order, outputs)
    points = p.center + np.random.default_rng(1).uniform(-1, 1, (71, inputs))
    expected = np.prod((points - p.center)[:, None] ** p.exponents, axis=2) @ p.coefficients
    for count in 0, 1, 17, 71:
        np.testing.assert_allclose(p(points[:count]), expected[:count], rtol=1e-12, atol=1e-12)


def test_call_is_independent_of_threads_and_batch():
    p, points = random_polynomial(4, 5, 2), np.random.default_rng(0).normal(size=(30_001, 4))
    points[5] = np.nan
    values = p(points)
    assert np.isnan(values).any(axis=1).nonzero()[0].tolist() == [5]
    assert all((values[i] == p(points[i])).all() for i in range(0, len(points), 500))


@pytest.mark.parametrize("degrees", [(0, 3), (3, 1), (2, 2), (4, 3)])
def test_multiply_series_truncates(degrees):
    a, b = (random_polynomial(3, degree, 2) for degree in degrees)
    powers = (a.exponents[:, None] + b.exponents).reshape(-1, 3)
    full = pc.Polynomial.from_terms(
        powers, (a.coefficients[:, None] * b.coefficients).reshape(-1, 2)
    )
    found = products.multiply_series(a.coefficients, b.coefficients, 3, degrees, 3)
    np.testing.assert_allclose(found, full.coefficients[:20], atol=1e-14)
