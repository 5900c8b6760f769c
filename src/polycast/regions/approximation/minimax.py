"""Fits with few terms and a small maximum error, at given points. Nothing here is proved.

Least squares comes first. Conjugate gradients on the p-norm of the residual, for growing p, then
move the fit towards the minimax one. The Cholesky factor of the Gram matrix is the preconditioner,
and its leading rows serve every prefix of the terms, so terms are ordered once, greedily, and the
shortest prefix that meets the target is found by bisection.
"""

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats, Indices
from polycast.base.rounding import UNIT_ROUNDOFF
from polycast.native.jit import kernel, subroutine

MAX_GAIN = 2.5  # minimax seldom divides the error of least squares by more
PEAK_RATIOS = 1.3, 2.6  # of the maximum error to the rms: the least (a cosine has 1.41), and usual
SELECTION_RESOLUTION = 10  # the number of terms is found to within one in this many
# Rows of (level, steps), where p = 2 + 2^level, except that level 0 is least squares.
QUICK_SCHEDULE = np.array([[0, 1], [2, 4], [3, 4], [4, 5]])
FULL_SCHEDULE = np.array([[0, 2], *([level, 16] for level in range(2, 7))])
MAX_FULL_WORK = 6e6  # multiply-adds per level

_OPTIONS = {"_nrt": False, "fastmath": True}


class SeriesFit:
    """The fit of one output, with the terms order[:count] of a basis.

    `factor` is the upper Cholesky factor of the Gram matrix of the terms in that `order`. A
    `target` of 0 asks for the least error.
    """

    def __init__(self, basis: Floats, factor: Floats, values: Floats, target: float) -> None:
        self.factor, self.order, self.count = factor, np.arange(len(basis)), len(basis)
        self.scale = float(np.ldexp(1.0, np.frexp(np.abs(values).max())[1] - 1))
        self.target, self.schedule = target, (QUICK_SCHEDULE if target else FULL_SCHEDULE).copy()
        if target == 0:
            self.schedule[1:, 1] = np.clip(MAX_FULL_WORK // basis.size, 3, self.schedule[1:, 1])
        elif target < 1e-6 * self.scale:  # a second pass recovers the digits that the first loses
            self.schedule[0, 1] = 2
        self.error, self._series = self._minimize(basis, values, self.count)

    def get_series(self) -> Floats:
        """Return the coefficient of every term of the basis."""
        series = np.zeros(len(self.order))
        series[self.order] = np.where(np.abs(self._series) > UNIT_ROUNDOFF, self._series, 0.0)
        return self.scale * series

    def select_terms(
        self, basis: Floats, gram: Floats, divides: NDArray[np.uint8], values: Floats
    ) -> None:
        """Keep few terms that still meet the target. divides[i, j] is 1 if term i divides j."""
        size, series = len(basis), self.get_series() / self.scale
        self.factor, gains = np.empty(gram.shape), np.empty(size)
        scratch = np.empty(size, np.int64), np.empty(size)
        products = basis @ (values / self.scale)
        _order_terms(gram, divides, products, self.factor, self.order, gains, *scratch)
        self._series = series[self.order]
        tails = np.sqrt(gains[::-1].cumsum()[::-1] / len(values)) * self.scale  # rms, by count
        low, guess = (int((ratio * tails > self.target).sum()) for ratio in PEAK_RATIOS)
        low -= 1  # from here on, `low` terms fail and `self.count` terms suffice
        while self.count - low > max(1, self.count // SELECTION_RESOLUTION):
            count = guess if low < guess < self.count else (low + self.count + 1) // 2
            error, series = self._minimize(basis, values, count)
            if error <= self.target:
                self.count, self.error, self._series = count, error, series
            else:
                low = count

    def extend(self, basis: Floats, values: Floats) -> None:
        """Meet the target on more samples than before, with more terms if necessary."""
        while True:
            self.error, self._series = self._minimize(basis, values, self.count, self._series)
            if self.error <= self.target or self.count == len(basis):
                return
            self.count = min(len(basis), self.count + 1 + self.count // 6)

    def _minimize(
        self, basis: Floats, values: Floats, count: int, start: Floats | None = None
    ) -> tuple[float, Floats]:
        series = np.zeros(len(basis)) if start is None else start
        schedule = self.schedule if start is None else self.schedule[len(self.schedule) // 2 :]
        work = np.empty((8, sum(basis.shape)))
        arguments = self.order[:count], values / self.scale, self.target / self.scale, schedule
        return self.scale * _minimize_error(basis, self.factor, *arguments, series, work), series


@kernel(**_OPTIONS)
def _order_terms(
    gram: Floats, divides: NDArray[np.uint8], products: Floats, factor: Floats, order: Indices,
    gains: Floats, missing: Indices, pivots: Floats,
) -> None:  # fmt: skip
    """Pivoted Cholesky. Write the order of the terms, its `factor` and each term's squared gain.

    The next term is a divisor of the one that lowers the squared error most per missing divisor.
    """
    size = len(gram)
    for j in range(size):
        pivots[j], missing[j] = gram[j, j], 0
    for i in range(size):
        for j in range(size):
            missing[j] += divides[i, j]
    for k in range(size):
        best, best_score = 0, -1.0
        for j in range(size):
            if missing[j] > 0 and products[j] ** 2 > best_score * pivots[j] * missing[j]:
                best, best_score = j, products[j] ** 2 / (pivots[j] * missing[j])
        term = 0
        while missing[term] == 0 or divides[term, best] == 0:
            term += 1
        row, scale = factor[k], 1 / np.sqrt(pivots[term])
        for j in range(size):
            row[j] = gram[term, j]
        for m in range(k):
            _add_multiple(row, factor[m], -factor[m, term], size)
        order[k], gain = term, products[term] * scale
        gains[k] = gain * gain
        for j in range(size):
            row[j] *= scale
            products[j] -= gain * row[j]
            pivots[j] = max(pivots[j] - row[j] * row[j], 1e-13 * gram[0, 0] + 1e-13)
            missing[j] -= divides[term, j]
    for k in range(size):  # permute the columns, which makes the factor triangular
        for j in range(size):
            products[j] = factor[k, order[j]]
        for j in range(size):
            factor[k, j] = products[j]


@kernel(**_OPTIONS)
def _minimize_error(
    basis: Floats, factor: Floats, order: Indices, values: Floats, target: float,
    schedule: Indices, best: Floats, work: Floats,
) -> float:  # fmt: skip
    """Improve the series `best` of the terms `order` until `target` is met or out of reach."""
    n, count = len(values), len(order)
    series, gradient, solved, direction = work[0], work[1], work[2], work[3]
    residual, change, weights, weighted = work[4], work[5], work[6], work[7]
    for i in range(n):
        residual[i] = values[i]
    for k in range(count):
        series[k] = best[k]
        if best[k] != 0:
            _add_multiple(residual, basis[order[k]], -best[k], n)
    min_error, limit = _find_peak(residual, n), target if target > 0 else np.inf
    for stage in range(len(schedule)):
        level, peak = schedule[stage, 0], _find_peak(residual, n)
        is_infeasible = stage > 0 and min_error > MAX_GAIN * limit
        if peak == 0 or is_infeasible or (level > 0 and min_error <= target):
            break
        power = 2.0 + 2.0**level if level else 2.0
        total, last = _weigh(residual, 1 / peak, level, weights, n), 0.0
        for _ in range(schedule[stage, 1]):
            for i in range(n):
                weighted[i] = weights[i] * residual[i]
            overlap = 0.0
            for k in range(count):
                gradient[k] = _dot(basis[order[k]], weighted, n)
                overlap += gradient[k] * solved[k] if last > 0 else 0.0
            _solve(factor, gradient, solved, count)
            norm = _dot(gradient, solved, count)
            beta = max(0.0, (norm - overlap) / last) if last > 0 and level else 0.0  # Polak-Ribière
            for i in range(n):
                change[i] = 0.0
            for k in range(count):
                direction[k] = solved[k] + (beta * direction[k] if beta > 0 else 0.0)
                _add_multiple(change, basis[order[k]], direction[k], n)
            slope = curvature = 0.0
            for i in range(n):
                slope += weighted[i] * change[i]
                curvature += weights[i] * change[i] * change[i]
            # A Newton step on the squared p-norm, which is nearly quadratic.
            curvature = (power - 1) * curvature - (power - 2) * (slope / peak) ** 2 / total
            if not curvature > 0:
                break
            length, step, last, after = 0.0, slope / curvature, norm, total
            for _ in range(8):
                _add_multiple(residual, change, -step, n)
                length += step
                after = _weigh(residual, 1 / peak, level, weights, n)
                if after <= total or level == 0:
                    break
                step = -0.5 * length
            total = after
            _add_multiple(series, direction, length, count)
            error = _find_peak(residual, n)
            if error < min_error or level == 0:
                min_error = error
                for k in range(count):
                    best[k] = series[k]
            if level > 0 and min_error <= target:
                break
        if level > 0 and peak * (total / n) ** (1 / power) > limit:
            break  # no maximum is below the p-mean
    return min_error


@subroutine(**_OPTIONS)
def _weigh(residual: Floats, scale: float, level: int, weights: Floats, n: int) -> float:
    """Write |x|^(p - 2) for x = scale · residual, and return Σ |x|^p; clamped to normal numbers."""
    smallest = 2.0 ** (-600.0 / 2.0**level)
    for i in range(n):
        weights[i] = min(max(abs(residual[i] * scale), smallest), 100.0) if level else 1.0
    for _ in range(level):
        for i in range(n):
            weights[i] *= weights[i]
    total = 0.0
    for i in range(n):
        total += weights[i] * (residual[i] * scale) ** 2
    return total


@subroutine(**_OPTIONS)
def _solve(factor: Floats, right: Floats, out: Floats, count: int) -> None:
    """Solve factorᵀ · factor · out = right in the leading `count` rows and columns."""
    for k in range(count):
        out[k] = right[k]
    for k in range(count):
        out[k] /= factor[k, k]
        _add_multiple(out[k + 1 :], factor[k, k + 1 :], -out[k], count - k - 1)
    for k in range(count - 1, -1, -1):
        out[k] = (out[k] - _dot(factor[k, k + 1 :], out[k + 1 :], count - k - 1)) / factor[k, k]


@subroutine(**_OPTIONS)
def _find_peak(values: Floats, n: int) -> float:
    peak = 0.0
    for i in range(n):
        peak = max(peak, abs(values[i]))
    return peak


@subroutine(**_OPTIONS)
def _dot(a: Floats, b: Floats, n: int) -> float:
    total = 0.0
    for i in range(n):
        total += a[i] * b[i]
    return total


@subroutine(**_OPTIONS)
def _add_multiple(out: Floats, row: Floats, factor: float, n: int) -> None:
    for i in range(n):
        out[i] += factor * row[i]
