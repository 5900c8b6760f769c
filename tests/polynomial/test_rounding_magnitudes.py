"""The bound on evaluating a polynomial in float64, against rational arithmetic."""

from fractions import Fraction

import numpy as np
import pytest

import polycast as pc
from polycast.polynomial import magnitudes
from polycast.polynomial.magnitudes import bound_evaluation_error
from polycast.polynomial.term_set import DenseTermSet


@pytest.mark.parametrize(
    ("coefficients", "x"),
    [([0.1, 0.3, 0.7], 0.9), ([0, 0, 1e300], 1e-170)],
    ids=["term_rounding", "term_underflow"],
)
def test_evaluation_error_covers_sum_of_terms(coefficients, x):
    p = pc.Polynomial(coefficients, [0]).representation
    computed = sum(c * x**k for k, c in enumerate(coefficients))
    exact = sum(Fraction(c) * Fraction(x) ** k for k, c in enumerate(coefficients))
    bound = bound_evaluation_error(p.terms, p.coefficients, np.array([[x]]))[0, 0]
    assert 0 < abs(Fraction(computed) - exact) <= Fraction(bound)


def test_term_underflow_covers_flush_to_zero():
    """With flushing, offset² is 0 although a large coefficient multiplies it later."""
    offset, coefficient = 1e-154, 1e300
    assert offset * offset < np.finfo(float).smallest_normal
    coefficients = np.array([0, 0, coefficient]).reshape(1, 3, 1)
    bound = magnitudes.bound_rounding_error(
        DenseTermSet((0,), 2), coefficients, np.array([[offset]]), 4
    )
    assert Fraction(coefficient) * Fraction(offset) ** 2 <= bound.item()
