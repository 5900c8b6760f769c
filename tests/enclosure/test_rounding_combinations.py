"""The rounding in sums of polynomials, against rational arithmetic."""

from fractions import Fraction

import numpy as np

from polycast.enclosure.combinations import add_polynomials, bound_line_constants, mix_polynomials

exact = np.vectorize(Fraction, otypes=[object])
VALUES = np.random.default_rng(0).normal(size=(50, 3, 4)) / 3


def test_polynomial_sum_covers_rounding():
    total, errors = add_polynomials(VALUES[:, 0], VALUES[:, 1], 4)
    assert (
        abs(exact(total) - exact(VALUES[:, 0]) - exact(VALUES[:, 1])).sum(axis=1) <= errors
    ).all()
    assert (add_polynomials(VALUES[:, 0, :2], VALUES[:, 1], 3)[1] >= abs(VALUES[:, 1, 3])).all()


def test_polynomial_mix_covers_rounding():
    weights, constants = abs(VALUES[::-1, :, 0]), VALUES[::-1, :, 1]
    total, errors = mix_polynomials(VALUES, weights, constants)
    expected = (exact(VALUES) * exact(weights)[..., None]).sum(axis=1)
    expected[:, 0] += (exact(weights) * exact(constants)).sum(axis=1)
    assert (abs(exact(total) - expected).sum(axis=1) <= errors).all()


def test_line_constant_rounds_upward():
    lines, deductions = VALUES[:, 0], abs(VALUES[:, 1, 0])
    expected = exact(lines[:, -1]) - abs(exact(lines[:, :-1])).sum(axis=1) - exact(deductions)
    assert (expected <= bound_line_constants(lines, deductions)).all()
