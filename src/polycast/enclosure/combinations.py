"""Sums of polynomials in a cell's scaled variables t, with the rounding that they add."""

import numpy as np

from polycast.base.arrays import Floats
from polycast.base.rounding import ROUNDING_ERROR, inflate_bound


def add_polynomials(first: Floats, second: Floats, size: int) -> tuple[Floats, Floats]:
    """Return the leading `size` terms of the sum of two (..., terms) arrays, and how far that is
    from the exact sum on [-1, 1]^n. `first` has at most `size` terms."""
    total = np.zeros((*first.shape[:-1], size))
    total[..., : first.shape[-1]] = first
    total[..., : second.shape[-1]] += second[..., :size]
    error = ROUNDING_ERROR * np.abs(total).sum(axis=-1)  # allowance: polynomial_sum
    return total, inflate_bound(error + np.abs(second[..., size:]).sum(axis=-1))


def mix_polynomials(
    polynomials: Floats, weights: Floats, constants: Floats
) -> tuple[Floats, Floats]:
    """Return Σ_k weights[k] · (polynomials[k] + constants[k]) for (rows, k, terms) polynomials, and
    how far that is from the exact sum on [-1, 1]^n."""
    terms, constants = polynomials * weights[..., None], constants * weights
    magnitudes = np.abs(terms).sum(axis=(1, 2)) + np.abs(constants).sum(axis=1)
    error = (weights.shape[1] + 1) * ROUNDING_ERROR * magnitudes  # allowance: polynomial_mix
    total = terms.sum(axis=1)
    total[:, 0] += constants.sum(axis=1)
    return total, inflate_bound(error)


def bound_line_constants(lines: Floats, deductions: Floats) -> Floats:
    """Return at least the value at t = 0, minus `deductions`, of (rows, n + 1) lines."""
    drops = np.abs(lines[:, :-1]).sum(axis=1) + deductions
    magnitudes = drops + np.abs(lines[:, -1])
    error = (lines.shape[1] + 3) * ROUNDING_ERROR * magnitudes  # allowance: line_constant
    constants: Floats = lines[:, -1] - drops + error
    return constants
