"""The product kernel K[a, b] = Π_i (1 + Σ_{j in variable i} λ_j φ_j(a) φ_j(b)), and its gradient.

Both loops cover the lower triangle. `starts[i]` is the first function of variable i.
"""

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.native.jit import kernel, subroutine


@subroutine(fastmath=True)
def _compute_factor(
    factor: Floats, values: Floats, variances: Floats, start: int, stop: int, row: int
) -> None:
    for b in range(row + 1):
        factor[b] = 1.0
    for j in range(start, stop):
        weight, function = variances[j] * values[j, row], values[j]
        for b in range(row + 1):
            factor[b] += weight * function[b]


@kernel(fastmath=True)
def fill_covariance(covariance: Floats, values: Floats, variances: Floats, starts: Indices) -> None:
    factor = np.empty(len(covariance))
    for a in range(len(covariance)):
        product = covariance[a]
        for b in range(a + 1):
            product[b] = 1.0
        for i in range(len(starts) - 1):
            _compute_factor(factor, values, variances, starts[i], starts[i + 1], a)
            for b in range(a + 1):
                product[b] *= factor[b]


@kernel(fastmath=True)
def add_gradient(
    gradient: Floats, weighted: Floats, values: Floats, variances: Floats, starts: Indices
) -> None:
    """Add Σ_{a, b} W[a, b] ∂K[a, b]/∂log λ_j to gradient[j], where `weighted` is W ∘ K."""
    factor = np.empty(len(weighted))
    for a in range(len(weighted)):
        row = weighted[a]
        for i in range(len(starts) - 1):
            _compute_factor(factor, values, variances, starts[i], starts[i + 1], a)
            for b in range(a + 1):
                factor[b] = row[b] / (factor[b] if factor[b] != 0 else 1.0)
            for j in range(starts[i], starts[i + 1]):
                total, function = 0.0, values[j]
                for b in range(a + 1):
                    total += factor[b] * function[b]
                gradient[j] += variances[j] * function[a] * total
