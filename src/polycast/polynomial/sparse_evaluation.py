"""The values of a polynomial with a sparse term set: one product per term, on blocks of points."""

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.native.jit import kernel
from polycast.native.threads import run_ranges

MAX_BLOCK_VALUES = 2**16  # monomials × points held at once
TASK_OPERATIONS = 2**24


def evaluate_sparse(
    coefficients: Floats, center: Floats, parent: Indices, variable: Indices, points: Floats
) -> Floats:
    """Map (n, inputs) points to (n, outputs), for (terms, outputs) `coefficients`."""
    out = np.empty((len(points), coefficients.shape[1]))
    block = max(1, min(32, len(points), MAX_BLOCK_VALUES // len(parent)))

    def evaluate_range(start: int, stop: int) -> None:
        work = np.empty((len(parent) + len(center) + out.shape[1], block))
        rows = slice(start, stop)
        _evaluate_blocks(coefficients, center, parent, variable, points[rows], out[rows], work)

    run_ranges(evaluate_range, len(points), block + TASK_OPERATIONS // coefficients.size)
    return out


@kernel(_nrt=False)
def _evaluate_blocks(
    coefficients: Floats, center: Floats, parent: Indices, variable: Indices,
    points: Floats, out: Floats, work: Floats,
) -> None:  # fmt: skip
    """The rows of `work` are the monomials, then the offsets, then the sums."""
    offsets, sums = len(parent), len(parent) + len(center)
    for first in range(0, len(points), work.shape[1]):
        count = min(work.shape[1], len(points) - first)
        for k in range(count):
            work[0, k] = 1.0
            for i in range(len(center)):
                work[offsets + i, k] = points[first + k, i] - center[i]
            for j in range(out.shape[1]):
                work[sums + j, k] = coefficients[0, j]
        for term in range(1, len(parent)):
            monomial, lower, factor = work[term], work[parent[term]], work[offsets + variable[term]]
            for k in range(count):
                monomial[k] = lower[k] * factor[k]
            for j in range(out.shape[1]):
                total, coefficient = work[sums + j], coefficients[term, j]
                for k in range(count):
                    total[k] += coefficient * monomial[k]
        for k in range(count):
            for j in range(out.shape[1]):
                out[first + k, j] = work[sums + j, k]
