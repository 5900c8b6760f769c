"""The small dense algebra inside one Newton step: Cholesky factors and a quadratic program."""

import math
from typing import Any

from polycast.base.arrays import Floats
from polycast.native.jit import subroutine

EPSILON = 2.0**-52
DEPENDENCE_THRESHOLD = (
    1e-16  # a normal is in the span of others if this fraction of its square is outside it
)

# These routines work in arrays that they are given, so they need no reference counts; and they are
# inlined, as a call would copy the header of every one of those arrays.
routine = subroutine(_nrt=False, forceinline=True)


@subroutine(_nrt=False, forceinline=True, fastmath={"reassoc", "contract"})
def dot(a: Floats, b: Floats) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@routine
def add_scaled(out: Floats, scale: float, values: Floats) -> None:
    for i in range(len(out)):
        out[i] += scale * values[i]


@routine
def copy_into(out: Floats, values: Floats) -> None:
    for i in range(len(out)):
        out[i] = values[i]


@routine
def fill_zeros(out: Floats) -> None:
    for i in range(len(out)):
        out[i] = 0.0


@routine
def factor_cholesky(matrix: Floats) -> bool:
    """Replace the upper triangle by U, where UᵀU = matrix. False if not positive definite."""
    n = len(matrix)
    for k in range(n):
        if not matrix[k, k] > 0:
            return False
        root = math.sqrt(matrix[k, k])
        for j in range(k, n):
            matrix[k, j] /= root
        for i in range(k + 1, n):
            if matrix[k, i] != 0:
                for j in range(i, n):
                    matrix[i, j] -= matrix[k, i] * matrix[k, j]
    return True


@routine
def solve_transposed(upper: Floats, vector: Floats) -> None:
    """vector <- U⁻ᵀ vector."""
    for k in range(len(vector)):
        if vector[k] != 0:
            vector[k] /= upper[k, k]
            for j in range(k + 1, len(vector)):
                vector[j] -= upper[k, j] * vector[k]


@routine
def solve_upper(upper: Floats, vector: Floats, size: int) -> None:
    """vector <- U⁻¹ vector, in the first `size` rows and columns."""
    for k in range(size - 1, -1, -1):
        total = vector[k]
        for j in range(k + 1, size):
            total -= upper[k, j] * vector[j]
        vector[k] = total / upper[k, k]


@routine
def project_onto_polyhedron(n_equalities: int, work: Any) -> bool:
    """Move p = work.step to the nearest point where a_j·p + c_j = 0 (the equalities) or >= 0.

    The a_j are work.normals and the c_j work.values. The move is Σ u_j a_j, and u is left in
    work.duals. False if there is no such point. This is Goldfarb and Idnani's dual active-set
    method: take in one violated constraint at a time, letting go of any whose u falls to zero.
    """
    p, normals, duals, active = work.step, work.normals, work.duals, work.active
    fill_zeros(duals)
    count = 0
    for turn in range(n_equalities + 10 * (len(normals) - n_equalities) + 1):
        new = turn if turn < n_equalities else _find_most_violated(n_equalities, work)
        if new < 0:
            return True
        while True:
            # Moving along `direction` changes no active constraint; their u fall at `rates`.
            square = _extend_qr_factors(new, count, work)
            direction, rates = work.basis[count], work.rates
            independent = count < len(p) and square > DEPENDENCE_THRESHOLD * dot(
                normals[new], normals[new]
            )
            if not independent and new < n_equalities:
                break  # implied by the others, or else the caller finds it unmet
            for k in range(count):
                rates[k] = work.triangle[k, count]
            solve_upper(work.triangle, rates, count)
            length, blocking = math.inf, -1
            if independent:
                length = -(dot(normals[new], p) + work.values[new]) / square
            for k in range(count):
                if active[k] >= n_equalities and rates[k] > 0:
                    limit = duals[active[k]] / rates[k]
                    if limit < length:
                        length, blocking = limit, k
            if not abs(length) < math.inf:
                return False
            if independent:
                add_scaled(p, length * math.sqrt(square), direction)
            for k in range(count):
                duals[active[k]] -= length * rates[k]
            duals[new] += length
            if blocking < 0:
                active[count] = new
                count += 1
                break
            duals[active[blocking]] = 0.0
            count -= 1
            for k in range(blocking, count):
                active[k] = active[k + 1]
                _extend_qr_factors(active[k], k, work)
    return False


@routine
def _find_most_violated(n_equalities: int, work: Any) -> int:
    """The monitored inequality that work.step is furthest outside, beyond rounding; or -1."""
    worst, furthest = -1, 0.0
    for j in range(n_equalities, len(work.normals)):
        if not work.monitored[j] or work.duals[j] != 0:
            continue
        normal = work.normals[j]
        slack = dot(normal, work.step) + work.values[j]
        if slack < -work.rounding[j] / 2:
            size = math.sqrt(dot(normal, normal))
            noise = 8 * EPSILON * size * math.sqrt(dot(work.step, work.step))
            if -slack > noise and -slack / size > furthest:
                worst, furthest = j, -slack / size
    return worst


@routine
def _extend_qr_factors(constraint: int, count: int, work: Any) -> float:
    """Extend the QR factors of `count` normals by one; return its square outside their span."""
    rest = work.basis[count]
    copy_into(rest, work.normals[constraint])
    for k in range(count):
        work.triangle[k, count] = 0.0
    for _ in range(2):  # the second pass removes what rounding left
        for k in range(count):
            component = dot(work.basis[k], rest)
            work.triangle[k, count] += component
            add_scaled(rest, -component, work.basis[k])
    square = dot(rest, rest)
    length = work.triangle[count, count] = math.sqrt(square)
    for i in range(len(rest)):
        rest[i] /= length
    return square
