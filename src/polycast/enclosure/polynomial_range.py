"""Proved upper bounds on polynomials over [-1, 1]^v, by bisection in the Chebyshev basis.

A polynomial is at most its constant plus the magnitudes of its other Chebyshev coefficients.
Bisecting a variable tightens that, and costs far less than enclosing the model on the halves.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev
from numpy.typing import ArrayLike

from polycast.base.arrays import Floats
from polycast.base.rounding import ROUNDING_ERROR, inflate_bound, round_up
from polycast.enclosure.taylor_models import TaylorModels
from polycast.native.jit import kernel, subroutine
from polycast.polynomial.basis import get_chains, to_chebyshev, transform_variable
from polycast.polynomial.terms import count_terms, get_parents

MAX_STACK_DEPTH = 64  # parts on the stack, so also the most bisections

_inflate = subroutine(inflate_bound, _nrt=False)


class MaximumBounds(NamedTuple):
    bounds: Floats  # proved
    attained: Floats  # about the value at `points`
    points: Floats


def bound_polynomial_maximum(
    rows: Floats, n_variables: int, order: int, goals: ArrayLike, gaps: ArrayLike, effort: float
) -> MaximumBounds:
    """Bound the maxima of (polynomials, terms) in monomials. Work on one stops when its bound is
    below its goal, or within its gap of an attained value, or after visiting `effort` coefficients.
    """
    count, size = rows.shape
    # The change of basis, and the final addition of a part's constant.
    rounding = (n_variables * (order + 2) + 2) * ROUNDING_ERROR  # allowance: chebyshev_basis
    errors = inflate_bound(rounding * np.abs(rows).sum(axis=1))
    result = MaximumBounds(np.empty(count), np.empty(count), np.zeros((count, n_variables)))
    ends = np.array([count_terms(n_variables, degree) for degree in range(order + 1)])
    depth = MAX_STACK_DEPTH if order > 1 else 1
    limits = np.stack(np.broadcast_arrays(errors, goals, gaps), axis=1)
    _search_maxima(
        to_chebyshev(rows, n_variables, order), limits, float(effort), ends,
        *_build_bisection_matrices(order), *get_parents(n_variables, order),
        *get_chains(n_variables, order), np.empty((depth + 2, size)),
        np.empty((depth + 1, 2, n_variables + 1)), *result,
    )  # fmt: skip
    return result


@np.errstate(all="ignore")
def bound_model_range(models: TaylorModels, rtol: float = 0.01) -> tuple[Floats, Floats]:
    """Return (lower, upper), tighter than the models' own, by searching their polynomials."""
    rows, remainder = models.coefficients.reshape(-1, len(models.terms)), models.remainder
    gaps = np.tile(rtol * np.abs(rows[:, 1:]).sum(axis=1) / 2 + remainder.ravel() / 8, 2)
    sizes = models.n_variables, models.degree
    maxima = bound_polynomial_maximum(np.concatenate([-rows, rows]), *sizes, -np.inf, gaps, 1e5)
    negated_lower, upper = round_up(maxima.bounds.reshape(2, *models.shape) + remainder)
    return np.fmax(-negated_lower, models.lower), np.fmin(upper, models.upper)


@lru_cache(maxsize=32)
def _build_bisection_matrices(order: int) -> tuple[Floats, float]:
    """matrices[side][:, k] is T_k((t ∓ 1) / 2) in the Chebyshev basis, which is exact in float64 up
    to order 24; and the relative rounding of applying one."""
    matrices = np.zeros((2, order + 1, order + 1))
    for matrix, shift in zip(matrices, (-1.0, 1.0), strict=True):
        previous: np.ndarray = np.array([shift / 2, 0.5])
        current: np.ndarray = np.ones(1)
        for k in range(order + 1):
            matrix[: len(current), k] = current
            doubled = chebyshev.chebmul([shift, 1.0], current)
            previous, current = current, chebyshev.chebsub(doubled, previous)
    rounding = (order + 2) * ROUNDING_ERROR  # allowance: bisection
    return matrices, rounding * np.abs(matrices).sum(axis=1).max()


@kernel(_nrt=False)
def _search_maxima(
    rows, limits, effort, ends, halves, rounding, parent, variable, powers, raised, stack, parts,
    bounds, attained, points,
):  # fmt: skip
    """Search depth first, repeatedly with a lower target. The last complete pass gives the bound.

    Part k has the coefficients stack[k]; parts[k, 0] holds its centre and then its error, and
    parts[k, 1] its radii and then its degree.
    """
    v, signs, masses, scores = len(powers), stack[-1], stack[-2], parts[-1, 0]
    for row in range(len(rows)):
        error, goal, gap = limits[row, 0], limits[row, 1], limits[row, 2]
        best, proved, target, cost = -np.inf, np.inf, np.inf, 0.0
        while True:
            _copy_values(rows[row], stack[0], rows.shape[1])
            for i in range(v):
                parts[0, 0, i], parts[0, 1, i] = 0.0, 1.0
            parts[0, 0, v], parts[0, 1, v] = error, len(ends) - 1
            depth, worst = 1, -np.inf
            while depth > 0 and cost <= effort:
                depth -= 1
                c, center, radii = stack[depth], parts[depth, 0], parts[depth, 1]
                degree = int(radii[v])
                count, norm, value = ends[degree], 0.0, c[0] - center[v]
                cost += count + 16
                signs[0] = 1.0  # of each term, at the corner that the linear terms point to
                for term in range(1, count):
                    sign = signs[parent[term]]
                    signs[term] = sign if c[1 + variable[term]] >= 0 else -sign
                    norm += abs(c[term])
                    value += signs[term] * c[term]
                bound = c[0] + _inflate(norm + center[v])
                if value > best:
                    best = value
                    for i in range(v if degree else 0):
                        points[row, i] = center[i] + signs[1 + i] * radii[i]
                sufficient = max(target, goal, best + gap, best + 3 * center[v])
                if not sufficient < bound < np.inf or degree < 2 or depth + 4 > len(stack):
                    worst = max(worst, bound) if bound == bound else np.inf
                    continue

                while degree > 2:  # move a negligible top degree into the error
                    tail = 0.0
                    for term in range(ends[degree - 1], ends[degree]):
                        tail += abs(c[term])
                    if center[v] + tail > 0.25 * (sufficient - best):
                        break
                    center[v], degree = _inflate(center[v] + tail), degree - 1
                count, radii[v] = ends[degree], degree
                # Bisect the variable most involved in the terms that are not maximal at the corner.
                for term in range(count):
                    masses[term] = abs(c[term]) - signs[term] * c[term]
                for i in range(v):
                    scores[i] = 0.0
                for term in range(count - 1, 0, -1):
                    scores[variable[term]] += masses[term]
                    masses[parent[term]] += masses[term]
                axis = 0
                for i in range(v):
                    axis = i if scores[i] > scores[axis] else axis
                center[v] = _inflate(center[v] + rounding * (norm + abs(c[0])))
                radii[axis] /= 2
                _copy_values(c, stack[depth + 1], count)
                _copy_values(center, parts[depth + 1, 0], v + 1)
                _copy_values(radii, parts[depth + 1, 1], v + 1)
                for direction in -signs[1 + axis], signs[1 + axis]:
                    parts[depth, 0, axis] += direction * radii[axis]
                    matrix = halves[int(direction > 0)]
                    transform_variable(stack[depth], count, matrix, powers[axis], raised[axis])
                    depth += 1
            if depth > 0:
                break
            is_stalled, proved = worst >= proved, min(proved, worst)
            if is_stalled or proved <= max(goal, best + gap) or len(ends) < 3:
                break
            target = best + 0.3 * (proved - best)
        bounds[row], attained[row] = proved, best


@subroutine(_nrt=False)
def _copy_values(source, target, count):
    for k in range(count):
        target[k] = source[k]
