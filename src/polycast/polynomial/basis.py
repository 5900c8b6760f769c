"""Changes of variable and of basis on [-1, 1]^v. Each acts on one variable at a time.

In the Chebyshev basis, the term with exponents α stands for the product of the T_αi(t_i).
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats, Indices
from polycast.native.jit import kernel, subroutine
from polycast.polynomial import terms
from polycast.polynomial.term_set import DenseTermSet, TermSet

BLOCK_ROWS = 32  # polynomials that are transformed together


class Chains(NamedTuple):
    """How the terms that differ only in the power of one variable follow each other."""

    powers: Any  # (variables, terms)
    raised: Indices  # (variables, terms below the top degree): the term times the variable


@lru_cache(maxsize=16)
def get_chains(n_variables: int, order: int) -> Chains:
    powers = terms.build_exponents(n_variables, order).T.astype(np.int16, order="C")
    steps = [terms.rank_products(n_variables, 1, degree) for degree in range(order)]
    return Chains(powers, np.concatenate([np.empty((n_variables, 0), np.int64), *steps], axis=1))


@lru_cache(maxsize=32)
def _get_chebyshev_matrix(order: int) -> Floats:
    """Column k is t^k in the Chebyshev basis: exact, not negative, and summing to 1."""
    matrix = np.zeros((order + 1, order + 1))
    for k in range(order + 1):
        for j in range(k % 2, k + 1, 2):
            matrix[j, k] = math.comb(k, (k - j) // 2) / 2 ** (k - (j > 0))
    return matrix


def to_chebyshev(rows: Floats, n_variables: int, order: int) -> Floats:
    """(polynomials, terms) from monomials. In all, a row's coefficients are off by at most
    n_variables · (order + 2) · UNIT times the sum of their magnitudes."""
    if order < 2:
        return rows.copy()
    matrix = _get_chebyshev_matrix(order)
    return np.asarray(transform_basis(rows[None], np.tile(matrix, (1, n_variables, 1, 1)))[0])


def from_chebyshev(coefficients: Floats, radii: Floats, order: int) -> Floats:
    """(pieces, terms, outputs): from the Chebyshev basis in offsets / radii, to powers of the
    offsets. Nothing is proved of this; a coefficient that overflows is left out."""
    matrix = np.zeros((order + 1, order + 1))
    for k in range(order + 1):
        matrix[: k + 1, k] = np.polynomial.chebyshev.cheb2poly(np.eye(k + 1)[k])
    with np.errstate(all="ignore"):
        rows = transform_basis(coefficients.swapaxes(1, 2), np.tile(matrix, (*radii.shape, 1, 1)))
        result = rows.swapaxes(1, 2) / terms.evaluate_monomials(radii, order)[..., None]
    return np.where(np.isfinite(result), result, 0.0)


def substitute_affine(coefficients: Floats, shifts: Floats, radii: Floats, order: int) -> Floats:
    """(cells, outputs, terms): (cells, terms, outputs) polynomials at shifts + radii · t.

    A contribution to a coefficient meets at most n_variables · (order + 2) + 2 · order roundings.
    """
    matrices = np.zeros((*shifts.shape, order + 1, order + 1))
    matrices[..., 0, 0] = 1.0
    for k in range(order):  # column k holds (shift + radius · t)^k
        matrices[..., : k + 1, k + 1] = shifts[..., None] * matrices[..., : k + 1, k]
        matrices[..., 1 : k + 2, k + 1] += radii[..., None] * matrices[..., : k + 1, k]
    return transform_basis(coefficients.swapaxes(1, 2), matrices)


def transform_basis(rows: Floats, matrices: Floats) -> Floats:
    """Apply (groups, variables) upper triangular matrices to (groups, polynomials, terms)."""
    result, (n_variables, size) = np.array(rows, order="C"), matrices.shape[1:3]
    count = min(BLOCK_ROWS, len(rows) * rows.shape[1])
    blocks = np.empty((rows.shape[2], count)), np.empty((n_variables, size, size, count))
    _transform(result, np.ascontiguousarray(matrices), *get_chains(n_variables, size - 1), *blocks)
    return result


@kernel(_nrt=False)
def _transform(
    rows: Floats, matrices: Floats, powers: NDArray[np.int16], raised: Indices,
    block: Floats, factors: Floats,
) -> None:  # fmt: skip
    """As `transform_variable` for each variable, on blocks whose last axis is the polynomial."""
    per_group, size, total = rows.shape[1], matrices.shape[2], len(rows) * rows.shape[1]
    for first in range(0, total, max(1, block.shape[1])):
        count = min(block.shape[1], total - first)
        for n in range(count):
            group, row = divmod(first + n, per_group)
            for term in range(len(block)):
                block[term, n] = rows[group, row, term]
            for i in range(len(powers) if first == 0 or len(rows) > 1 else 0):
                for power in range(size):
                    for k in range(power, size):
                        factors[i, power, k, n] = matrices[group, i, power, k]
        for i in range(len(powers)):
            for term in range(len(block)):
                power = powers[i, term]
                target, factor, higher = block[term], factors[i, power, power], term
                for n in range(count):
                    target[n] *= factor[n]
                for k in range(power + 1, size):
                    if higher >= raised.shape[1]:
                        break
                    higher = raised[i, higher]
                    source, factor = block[higher], factors[i, power, k]
                    for n in range(count):
                        target[n] += factor[n] * source[n]
        for n in range(count):
            group, row = divmod(first + n, per_group)
            for term in range(len(block)):
                rows[group, row, term] = block[term, n]


@subroutine(_nrt=False)
def transform_variable(c: Any, count: int, matrix: Any, powers: Any, raised: Any) -> None:
    """Apply a matrix to the powers of one variable, in the first `count` terms and in place."""
    for term in range(count):
        power = powers[term]
        total, higher, k = matrix[power, power] * c[term], term, power + 1
        while higher < len(raised) and raised[higher] < count:
            higher = raised[higher]
            total += matrix[power, k] * c[higher]
            k += 1
        c[term] = total


def evaluate_chebyshev(points: Floats, order: int | TermSet, out: Floats | None = None) -> Floats:
    """Map (n, variables) points to the (terms, n) basis: up to an order, or of a set of terms."""
    variables = tuple(range(points.shape[1]))
    term_set = order if isinstance(order, TermSet) else DenseTermSet(variables, order)
    parent, variable = term_set.get_parents()
    values = np.empty((len(parent), len(points))) if out is None else out
    _fill_chebyshev(np.ascontiguousarray(points.T), parent, variable, values)
    return values


@kernel(_nrt=False)
def _fill_chebyshev(columns: Any, parent: Any, variable: Any, values: Any) -> None:
    for n in range(values.shape[1]):
        values[0, n] = 1.0
    for term in range(1, len(values)):
        lower = parent[term]
        t, old, older, new = (
            columns[variable[term]],
            values[lower],
            values[parent[lower]],
            values[term],
        )
        repeated = 1.0 if lower > 0 and variable[lower] == variable[term] else 0.0
        for n in range(len(new)):  # T_1 = t, and T_k = 2t T_{k-1} - T_{k-2}
            new[n] = (1 + repeated) * t[n] * old[n] - repeated * older[n]
