"""Linear least squares on rows that come in blocks, so that memory does not grow with them.

The normal equations take a third of the time of a QR factorisation, but err by κ²u where that errs
by κu (κ is the condition number, and u the unit roundoff). One correction from the residual squares
their error, and (κ²u)² is below κu while κ < 2e5. Past that, QR is used.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from polycast.base.arrays import Floats
from polycast.base.errors import InputError

# Each call passes over some rows anew, in Fortran-ordered blocks (basis, y).
type RowBlocks = Callable[[], Iterator[tuple[Floats, Floats]]]

MAX_CONDITION = 1e5
MAX_UNREFINED_CONDITION = 30.0  # κ²u is 1e-13, with no correction


class RankDeficiencyError(InputError):
    """The rows do not determine the solution."""

    def __init__(self, rank: int) -> None:
        super().__init__(f"The data determine only {rank} coefficients. Use fewer terms.")
        self.rank = rank


def solve_least_squares(groups: Sequence[RowBlocks], outputs: int, penalty: Floats) -> list[Floats]:
    """Compute (terms, outputs) solutions for the first group of rows, the first two, and so on.

    `penalty` weighs the square of each coefficient. Only the last solution is corrected, and only
    it must be unique; the error of the others moves their values by about κu.
    """
    with np.errstate(all="ignore"):
        return _solve_by_cholesky(groups, outputs, penalty) or _solve_by_qr(
            groups, outputs, penalty
        )


def _solve_by_cholesky(
    groups: Sequence[RowBlocks], outputs: int, penalty: Floats
) -> list[Floats] | None:
    from scipy.linalg import blas, lapack

    gram, moments, solutions = np.diag(penalty).T, np.zeros((outputs, len(penalty))).T, []
    for rows in groups:
        for basis, y in rows():
            gram = blas.dsyrk(1.0, basis, 1.0, gram, trans=1, overwrite_c=1)
            moments = blas.dgemm(1.0, basis, y, 1.0, moments, trans_a=1, overwrite_c=1)
        factor, failed = lapack.dpotrf(gram)
        condition = math.inf if failed else _estimate_condition_number(factor)
        if not condition < MAX_CONDITION:
            return None
        solutions.append(lapack.dpotrs(factor, moments)[0])
    if condition > MAX_UNREFINED_CONDITION:
        last = solutions[-1]
        slope = -penalty[:, None] * last
        for basis, y in (block for rows in groups for block in rows()):
            residual = blas.dgemm(-1.0, basis, last, 1.0, y)
            slope = blas.dgemm(1.0, basis, residual, 1.0, slope, trans_a=1, overwrite_c=1)
        last += lapack.dpotrs(factor, slope)[0]
    return solutions if np.isfinite(solutions).all() else None


def _estimate_condition_number(factor: Floats) -> float:
    """Estimate κ for unit columns, from that of the normal equations in the 1-norm."""
    from scipy.linalg import lapack

    scaled = factor / np.linalg.norm(factor, axis=0)
    norm = (np.abs(scaled).sum(axis=1) @ np.abs(scaled)).max()  # at least the Gram matrix's
    return float(np.float64(lapack.dpocon(scaled, norm)[0]) ** -0.5)


def _solve_by_qr(groups: Sequence[RowBlocks], outputs: int, penalty: Floats) -> list[Floats]:
    """Where a solution is not unique, the shortest is taken."""
    from scipy.linalg import lapack, lstsq, solve_triangular

    triangle, targets, solutions = (
        np.diag(np.sqrt(penalty)).T,
        np.zeros((outputs, len(penalty))).T,
        [],
    )
    panel = min(len(penalty), 32 if len(penalty) > 200 else 8)
    for rows in groups:
        for basis, y in rows():
            triangle, v, t, _ = lapack.dtpqrt(0, panel, triangle, basis, overwrite_a=1)
            targets = lapack.dtpmqrt(0, v, t, targets, y, trans="T", overwrite_a=1)[0]
        if lapack.dtrcon(triangle)[0] > 1e-11:
            solutions.append(solve_triangular(triangle, targets, check_finite=False))
        else:
            solution, _, rank, _ = lstsq(triangle, targets, cond=1e-13, lapack_driver="gelsy")
            if rows is groups[-1] and rank < len(penalty):
                raise RankDeficiencyError(rank)
            solutions.append(solution)
    return solutions
