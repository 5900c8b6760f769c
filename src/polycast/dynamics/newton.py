"""The nearest point that meets polynomial constraints, by Newton's method with an active set.

It minimises f(x) = ½ (x - y)ᵀ W (x - y) under c_j(x) = 0 or >= 0. Each iteration solves a quadratic
program with the exact Jacobian, and the exact Hessian of the Lagrangian L = f - Σ λ_j c_j.

Newton's method only finds a stationary point x. But a nearer feasible z would lie in the ball
about y through x, and have L(z) <= f(z) < f(x) = L(x), which cannot be if L is convex on that
ball. So x is accepted only when that convexity is shown.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats, Indices
from polycast.dynamics.factored import MAX_DEGREE
from polycast.dynamics.quadratic import (
    EPSILON,
    add_scaled,
    copy_into,
    dot,
    factor_cholesky,
    fill_zeros,
    project_onto_polyhedron,
    routine,
    solve_transposed,
    solve_upper,
)
from polycast.native.jit import kernel

FREE, NEAREST, FEASIBLE, FAILED = range(4)  # FEASIBLE: constraints met, but not shown nearest
MAX_ITERATIONS = 200

# numba compiles a callee alone and then again inside each caller. This compiles it only inside.
inlined_kernel = kernel(_nrt=False, inline="always")


class ConstraintTables(NamedTuple):
    """c_j(x) = Σ over the terms t that j owns of coefficients[t] · Π (z_f - shifts[f]), for
    starts[t] <= f < starts[t + 1], where z_f = Σ slopes[e] · x[variables[e]] for entries[f] <= e <
    entries[f + 1]. x holds only the `columns` of the state that can move."""

    n_equalities: int
    columns: Indices
    owners: Indices
    coefficients: Floats
    starts: Indices
    entries: Indices
    variables: Indices
    slopes: Floats
    shifts: Floats
    bounds: Floats  # (2, variables): those constraints that are plain bounds, to meet exactly
    metric: Floats  # W
    spread: Floats  # how far each x_i reaches on the unit ball: the root of the diagonal of W⁻¹


class Workspace(NamedTuple):
    """One thread's scratch space."""

    x: Floats
    y: Floats
    step: Floats
    gradient: Floats  # of f
    values: Floats
    rounding: Floats  # how near zero each value can be expected to come
    multipliers: Floats
    duals: Floats
    monitored: Floats  # 1 for the equalities, and the inequalities that some iterate has violated
    normals: Floats
    hessian: Floats
    variation: Floats
    offsets: Floats
    suffix: Floats
    active: Indices
    rates: Floats
    basis: Floats
    triangle: Floats


def allocate_workspace(n: int, m: int) -> Workspace:
    """For n variables and m constraints."""
    rank = min(n, m) + 1
    shapes = [n] * 4 + [m] * 5 + [(m, n), (n, n), (n, n)] + [MAX_DEGREE + 1] * 2
    arrays: list[Any] = [np.zeros(shape) for shape in shapes]
    arrays += np.zeros(rank, np.int64), np.zeros(rank), np.zeros((rank, n)), np.zeros((rank, rank))
    return Workspace(*arrays)


@inlined_kernel
def project_rows(
    tables: ConstraintTables,
    work: Workspace,
    states: Floats,
    residuals: Floats,
    status: NDArray[np.int8],
) -> bool:
    """Move each state to the nearest that meets the constraints; False if any is left as it was,
    with the status FEASIBLE or FAILED."""
    done = True
    for row in range(len(states)):
        _load_state(tables, work, states[row])
        outcome = FREE if _is_feasible(tables, work, 0.0) else run_newton(tables, work, True)
        status[row], residuals[row] = outcome, _compute_max_violation(tables, work)
        if outcome <= NEAREST:
            for i, column in enumerate(tables.columns):
                states[row, column] = min(max(work.x[i], tables.bounds[0, i]), tables.bounds[1, i])
        done &= outcome <= NEAREST
    return done


@kernel(_nrt=False)
def compute_row_residuals(
    tables: ConstraintTables, work: Workspace, states: Floats, residuals: Floats
) -> None:
    for row in range(len(states)):
        _load_state(tables, work, states[row])
        residuals[row] = _compute_max_violation(tables, work)


@inlined_kernel
def run_newton(tables: ConstraintTables, work: Workspace, optimize: bool) -> int:
    """Iterate from work.x, where the constraints are linearized, to the point nearest work.y.

    Once the steps have died down, or at once without `optimize`, they only restore feasibility.
    """
    x, step, hessian, spread = work.x, work.step, work.hessian, tables.spread
    fill_zeros(work.multipliers)
    fill_zeros(work.monitored)
    moving = optimize
    for _ in range(MAX_ITERATIONS):
        distance = _compute_distance(tables, work)
        if not moving and _is_feasible(tables, work, 1e-30 * distance):
            return NEAREST if optimize and _is_convex(tables, work, distance) else FEASIBLE
        _compute_lagrangian_hessian(tables, work, x, 1.0 if moving else 0.0)
        if not factor_cholesky(hessian):  # fall back on a Gauss-Newton step
            _compute_lagrangian_hessian(tables, work, x, 0.0)
            factor_cholesky(hessian)
        # In the variables U·step, where UᵀU is the Hessian, the program is a plain projection.
        fill_zeros(step)
        add_scaled(step, -1.0 if moving else 0.0, work.gradient)
        solve_transposed(hessian, step)
        pull = dot(step, step)
        for j in range(len(work.normals)):
            if j < tables.n_equalities or work.values[j] < 0 or work.monitored[j]:
                work.monitored[j] = 1.0
                solve_transposed(hessian, work.normals[j])
        if not project_onto_polyhedron(tables.n_equalities, work):
            return FAILED
        balanced = dot(step, step) <= 1e-22 * pull  # the constraints cancel the pull towards y
        solve_upper(hessian, step, len(x))
        add_scaled(x, 1.0, step)
        if moving:
            copy_into(work.multipliers, work.duals)
            length = size = 0.0
            for i in range(len(x)):
                length += abs(step[i]) / spread[i]
                size += abs(x[i]) / spread[i]
            if not size < math.inf:
                return FAILED
            moving = not balanced and length > 16 * EPSILON * size
        linearize_constraints(tables, work)
    return FAILED


@kernel(_nrt=False)
def linearize_constraints(tables: ConstraintTables, work: Workspace) -> None:
    """Fill work.values, work.normals (the Jacobian) and work.rounding, at work.x."""
    fill_zeros(work.values)
    fill_zeros(work.rounding)
    for j in range(len(work.normals)):
        fill_zeros(work.normals[j])
    for term, j in enumerate(tables.owners):
        first, degree = _load_term(tables, work, term, work.x, -1.0)
        prefix = tables.coefficients[term]
        for a in range(degree):
            for e in range(tables.entries[first + a], tables.entries[first + a + 1]):
                i, slope = tables.variables[e], tables.slopes[e] * prefix * work.suffix[a + 1]
                work.normals[j, i] += slope
                work.rounding[j] += 2 * EPSILON * abs(slope * work.x[i])  # x itself is rounded
            prefix *= work.offsets[a]
        work.values[j] += prefix
        work.rounding[j] += 4 * EPSILON * abs(prefix)


@routine
def _load_state(tables: ConstraintTables, work: Workspace, state: Floats) -> None:
    for i, column in enumerate(tables.columns):
        work.x[i] = work.y[i] = state[column]
    linearize_constraints(tables, work)


@routine
def _compute_max_violation(tables: ConstraintTables, work: Workspace) -> float:
    worst = 0.0
    for j, value in enumerate(work.values):
        worst = max(worst, abs(value) if j < tables.n_equalities else -value)
    return worst


@routine
def _is_feasible(tables: ConstraintTables, work: Workspace, allowance: float) -> bool:
    """Whether each constraint holds to rounding, or would after a move as long as `allowance`."""
    for j, value in enumerate(work.values):
        excess = (abs(value) if j < tables.n_equalities else -value) - work.rounding[j]
        if not excess <= 0:
            for i in range(len(work.x)):
                excess -= allowance * tables.spread[i] * abs(work.normals[j, i])
        if not (excess <= 0 and work.rounding[j] < math.inf):
            return False
    return True


@routine
def _compute_distance(tables: ConstraintTables, work: Workspace) -> float:
    """The distance from y to x. Leaves W (x - y) in work.gradient."""
    copy_into(work.step, work.x)
    add_scaled(work.step, -1.0, work.y)
    for i in range(len(work.x)):
        work.gradient[i] = dot(tables.metric[i], work.step)
    return math.sqrt(abs(dot(work.step, work.gradient)))


@routine
def _load_term(
    tables: ConstraintTables, work: Workspace, term: int, point: Floats, radius: float
) -> tuple[int, int]:
    """Put a term's factors in work.offsets, and the product of those from a on in work.suffix[a].

    With a radius of 0 or more, each factor is its largest size on that ball about the point.
    """
    first = tables.starts[term]
    degree = tables.starts[term + 1] - first
    work.suffix[degree] = 1.0
    for a in range(degree - 1, -1, -1):
        offset = reach = 0.0
        for e in range(tables.entries[first + a], tables.entries[first + a + 1]):
            offset += tables.slopes[e] * point[tables.variables[e]]
            reach += abs(tables.slopes[e]) * tables.spread[tables.variables[e]]
        offset -= tables.shifts[first + a]
        work.offsets[a] = offset if radius < 0 else abs(offset) + radius * reach
        work.suffix[a] = work.suffix[a + 1] * work.offsets[a]
    return first, degree


@routine
def _add_curvature(
    tables: ConstraintTables,
    work: Workspace,
    out: Floats,
    scale: float,
    point: Floats,
    radius: float,
) -> None:
    """out += scale · Σ λ_j ∇²c_j, at the point; with a radius, every term counts by its size."""
    for term, j in enumerate(tables.owners):
        prefix = work.multipliers[j] * tables.coefficients[term]
        if prefix == 0:
            continue
        first, degree = _load_term(tables, work, term, point, radius)
        for a in range(degree - 1):
            others = prefix
            for b in range(a + 1, degree):
                for e in range(tables.entries[first + a], tables.entries[first + a + 1]):
                    for g in range(tables.entries[first + b], tables.entries[first + b + 1]):
                        part = others * work.suffix[b + 1] * tables.slopes[e] * tables.slopes[g]
                        part = scale * (part if radius < 0 else abs(part))
                        out[tables.variables[e], tables.variables[g]] += part
                        out[tables.variables[g], tables.variables[e]] += part
                others *= work.offsets[b]
            prefix *= work.offsets[a]


@routine
def _compute_lagrangian_hessian(
    tables: ConstraintTables, work: Workspace, point: Floats, curvature: float
) -> None:
    for i in range(len(point)):
        copy_into(work.hessian[i], tables.metric[i])
    if curvature:
        _add_curvature(tables, work, work.hessian, -curvature, point, -1.0)


@routine
def _is_convex(tables: ConstraintTables, work: Workspace, radius: float) -> bool:
    """Whether the Lagrangian is convex on the ball about y.

    There each entry of its Hessian differs from that at y by at most `variation`, which is zero
    for quadratics, and Gershgorin's theorem turns that into a loss on the diagonal.
    """
    n, variation = len(work.y), work.variation
    for i in range(n):
        fill_zeros(variation[i])
    _add_curvature(tables, work, variation, 1.0, work.y, radius)
    _add_curvature(tables, work, variation, -1.0, work.y, 0.0)
    _compute_lagrangian_hessian(tables, work, work.y, 1.0)
    for i in range(n):
        work.hessian[i, i] -= dot(variation[i], tables.spread) / tables.spread[i]
    return factor_cholesky(work.hessian)
