"""Proved upper bounds on the size of terms over a box, from round-to-nearest arithmetic.

Every quantity here is a sum of products of non-negative numbers. After n roundings, the exact value
is at most the computed one times 1 + γ(n), in any order of summation (Higham, Accuracy and
Stability of Numerical Algorithms, lemma 3.1). Products are kept from underflowing by a floor.
"""

import numpy as np

from polycast.base.arrays import Floats
from polycast.base.rounding import (
    SMALLEST_NORMAL,
    UNIT_ROUNDOFF,
    compute_gamma,
    require_default_arithmetic,
)
from polycast.polynomial.term_set import TermSet


def upward(values: Floats, roundings: int = 1) -> Floats:
    """Return at least the exact value of a non-negative expression with this many roundings."""
    return values * (1 + 2 * (roundings + 2) * UNIT_ROUNDOFF) + SMALLEST_NORMAL


def bound_radii(centers: Floats, lower: Floats, upper: Floats) -> Floats:
    """Bound the largest |x - centre| between `lower` and `upper`. Every bound starts here."""
    require_default_arithmetic()
    return upward(np.maximum(np.abs(upper - centers), np.abs(lower - centers)))


def bound_monomials(terms: TermSet, reach: Floats) -> Floats:
    """(pieces, terms): at least each |monomial|, where |offsets| <= `reach`, (pieces, inputs)."""
    (parent, variable), sizes = terms.get_parents(), np.ones((terms.count_terms(), len(reach)))
    with np.errstate(over="ignore", under="ignore"):
        for degree in range(1, terms.order + 1):
            rows = terms.get_degree_slice(degree)
            sizes[rows] = upward(sizes[parent[rows]] * reach.T[variable[rows]])
    return sizes.T


def bound_terms(terms: TermSet, coefficients: Floats, reach: Floats) -> Floats:
    """(pieces, terms, outputs): at least each |term|."""
    with np.errstate(all="ignore"):
        sizes = upward(np.abs(coefficients) * bound_monomials(terms, reach)[..., None])
    return np.where(coefficients == 0, 0.0, sizes)


def bound_sum(sizes: Floats) -> Floats:
    """(pieces, outputs): at least the sum over the terms."""
    with np.errstate(over="ignore", under="ignore"):
        return upward(sizes.sum(axis=1), sizes.shape[1])


def bound_evaluation_error(terms: TermSet, coefficients: Floats, reach: Floats) -> Floats:
    """(pieces, outputs): the most that any float64 Horner scheme or sum of terms can be off.
    A term meets one rounding per offset, product and sum."""
    return bound_rounding_error(
        terms, coefficients, reach, terms.count_terms() + 2 * terms.order + 2
    )


def bound_rounding_error(terms: TermSet, coefficients: Floats, reach: Floats, steps: int) -> Floats:
    """(pieces, outputs): the error of a computation in which no term meets over `steps` roundings.

    An underflow loses under SMALLEST_NORMAL (2⁵³ times less, unless an export runs with flushing
    to zero), which the term's later factors then multiply.
    """
    sizes, count = np.abs(coefficients), terms.count_terms()
    with np.errstate(all="ignore"):
        total = upward((bound_monomials(terms, reach)[:, None] @ sizes)[:, 0], count + 1)
        later = bound_monomials(terms, np.maximum(reach, 1))[:, None] @ np.maximum(sizes, 1)
        rounding = compute_gamma(steps) * total  # allowance: term_rounding
        # One more SMALLEST_NORMAL per term covers the underflows in `total`.
        underflow = (terms.order + 3) * SMALLEST_NORMAL * later[:, 0]  # allowance: term_underflow
        bound: Floats = upward(rounding + underflow, count + 4)
    bound[np.isnan(bound)] = np.inf
    return bound


def estimate_rounding_noise(mean: Floats) -> Floats:
    """Return the standard deviation up to which an output with this mean counts as constant."""
    return np.asarray(1e-13 * np.abs(mean) + np.sqrt(SMALLEST_NORMAL))
