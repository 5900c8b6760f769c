"""Determinants and linear systems of the small matrices in equations of motion.

A graph cannot pivot, and a fixed elimination order divides by zero at some regular matrices.
The methods here divide only by quantities that vanish where the matrix is singular.
"""

from itertools import combinations

import numpy as np

from polycast.base.errors import TooLargeError
from polycast.base.symbolic import find_symbolic
from polycast.tracing.numpy_rules.registry import register_rule
from polycast.tracing.tensor import Operand, sum_weighted

MAX_DETERMINANT = 12  # rows; the expansion has 2^n minors
MAX_CRAMER = 3  # rows; one division gives the tightest proofs, but larger minors lose digits


def _get_square_size(matrix: Operand) -> int:
    if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2]:
        raise ValueError(f"a square matrix is needed, not shape {matrix.shape}")
    return int(matrix.shape[-1])


@register_rule(np.linalg.det)
def _determinant(matrix: Operand) -> Operand:
    """Laplace's expansion, row by row, with one minor for each set of columns."""
    n = _get_square_size(matrix)
    if n > MAX_DETERMINANT:
        raise TooLargeError(
            f"The model takes the determinant of {n} rows, past the limit of {MAX_DETERMINANT}. "
            "Use np.linalg.solve, or split the matrix into blocks."
        )
    minors = matrix[..., 0, :].astype(float) if n else matrix.lift(np.ones((*matrix.shape[:-2], 1)))
    for row in range(1, n):
        minor_index = {columns: i for i, columns in enumerate(combinations(range(n), row))}
        sets = list(combinations(range(n), row + 1))
        without = [[minor_index[s[:k] + s[k + 1 :]] for k in range(row + 1)] for s in sets]
        products = matrix[..., row, :][..., np.array(sets)] * minors[..., np.array(without)]
        minors = sum_weighted(products, (-1.0) ** (row + np.arange(row + 1)))
    return minors[..., 0]


@register_rule(np.linalg.solve)
def _solve(matrix: Operand, right: Operand) -> Operand:
    # A constant matrix is lifted too: its inverse, folded here, would be rounded unseen.
    tensor = find_symbolic([matrix, right])
    matrix, right = tensor.lift(matrix), tensor.lift(right)
    if right.ndim == 1:
        return _solve(matrix, right[:, None])[..., 0]
    n = _get_square_size(matrix)
    if right.ndim < 2 or right.shape[-2] != n:
        raise ValueError(f"cannot solve with shapes {matrix.shape} and {right.shape}")
    return (_solve_cramer if n <= MAX_CRAMER else _solve_gram_schmidt)(matrix, right)


def _solve_cramer(matrix: Operand, right: Operand) -> Operand:
    # replaced[..., i, j] is the matrix with column j of `right` for its column i.
    is_replaced = np.eye(matrix.shape[-1], dtype=bool)[:, None, None, :]
    replaced = np.where(is_replaced, right.mT[..., None, :, :, None], matrix[..., None, None, :, :])
    return _determinant(replaced) / _determinant(matrix)[..., None, None]


def _solve_gram_schmidt(matrix: Operand, right: Operand) -> Operand:
    """Modified Gram-Schmidt on [matrix, right], which is stable, then back substitution."""
    batch = np.broadcast_shapes(matrix.shape[:-2], right.shape[:-2])
    rest = np.concatenate([np.broadcast_to(x, batch + x.shape[-2:]) for x in (matrix, right)], -1)
    n, triangle = matrix.shape[-1], []  # the rows right of the triangle's unit diagonal
    for _ in range(n):
        column, overlaps = rest[..., :1], rest[..., :1].mT @ rest
        triangle.append(overlaps[..., 1:] / overlaps[..., :1])
        rest = rest[..., 1:] - column * triangle[-1]
    solution = triangle.pop()
    for known, row in enumerate(reversed(triangle), start=1):
        solution = np.concatenate([row[..., known:] - row[..., :known] @ solution, solution], -2)
    return solution


@register_rule(np.linalg.inv)
def _inverse(matrix: Operand) -> Operand:
    return _solve(matrix, np.eye(_get_square_size(matrix)))


@register_rule(np.linalg.matrix_power)
def _matrix_power(matrix: Operand, n: int) -> Operand:
    if n == 0:
        return np.zeros_like(matrix) + np.eye(_get_square_size(matrix))
    base = matrix if n > 0 else _inverse(matrix)
    result = base.copy()
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result
