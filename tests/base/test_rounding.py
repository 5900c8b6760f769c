"""The outward rounding of `base.rounding` covers the exact results."""

from fractions import Fraction

import numpy as np

from polycast.base.rounding import compute_center_radius, compute_gamma, inflate_bound


def test_inflate_bound_inflation_covers_rounded_sum():
    assert inflate_bound(1.0 + 2.0**-54) >= 1 + Fraction(1, 2**54)


def test_inflate_bound_covers_underflow():
    assert inflate_bound(1e-200 * 1e-200) >= Fraction(1e-200) ** 2


def test_compute_center_radius_covers_interval():
    lower, upper = np.sort(np.random.default_rng(0).normal(size=(2, 100)), axis=0)
    columns = lower, upper, *compute_center_radius(lower, upper)
    for low, high, center, radius in zip(*(map(Fraction, x) for x in columns), strict=True):
        assert center - radius <= low and high <= center + radius


def test_compute_gamma_exceeds_exact_formula():
    for count in 1, 1000, 2**50:
        assert float(compute_gamma(count)) >= Fraction(count, 2**53 - count)
    assert compute_gamma(2**53) == np.inf
