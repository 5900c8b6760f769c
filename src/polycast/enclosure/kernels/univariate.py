"""Polynomials fitted to an elementwise function on an interval, with proved errors.

In t = (u - center) / radius there is one fit of each degree m, and on the interval

    |f(u) - constants[m] - Σ_{k=1..m} series[k] · T_k(t)| <= errors[m],

except that the fit of degree 1 has the slope series[0]. An infinite error marks a missing fit.
On a narrow interval where f is smooth, the proof is the error formula of Chebyshev interpolation.
On a wide one, or across a kink, the fit is compared with f at knots.
"""

import math

import numpy as np

from polycast.base.rounding import ROUNDING_ERROR, UNDERFLOW_ERROR, VALUE_ERROR
from polycast.enclosure.compiled_functions import (
    MAX_KNOT_COUNT,
    SEGMENT_COUNT,
    SMOOTH,
    bound_chord_gaps,
    bound_derivative,
    bound_residual,
    evaluate_function,
    has_kink,
    inflate,
    sample_function,
)
from polycast.enclosure.term_table import MAX_ORDER
from polycast.native.jit import subroutine
from polycast.native.structs import allocate_floats

SPARE_NODES = 4  # coefficients past the degree, which measure most of the error directly
MAX_NODE_COUNT = MAX_ORDER + 1 + SPARE_NODES

# _COSINES[n, r] is cos(π r / 2n). Its argument is under 2π and is rounded three times, and the
# cosine adds VALUE_ERROR, so the absolute error is under COSINE_ERROR.
_COSINES = np.array([
    [math.cos(math.pi * r / (2 * n)) if r < 4 * n else 0.0 for r in range(4 * MAX_NODE_COUNT)]
    for n in range(MAX_NODE_COUNT + 1)
])  # fmt: skip
COSINE_ERROR = 28 * ROUNDING_ERROR


@subroutine(_nrt=False)
def fit_function(f, lo, hi, center, radius, degree, fits):
    """Fill in `fits`, which is (series, constants, errors), for degrees 1 to at most `degree`.
    Return the highest degree that was fitted. center ± radius covers [lo, hi]."""
    series, _, errors = fits
    for m in range(1, degree + 1):
        series[m], errors[m] = 0.0, math.inf
    series[0] = 0.0
    if f.piecewise_degree == 0:
        return np.int64(1)
    segment_count = SEGMENT_COUNT
    if f.piecewise_degree != SMOOTH and (degree == 1 or not has_kink(f, lo, hi)):
        degree, segment_count = 1, 1
    elif _interpolate(f, center, radius, degree, fits):
        return degree
    _compare_at_knots(f, lo, hi, center, radius, degree, segment_count, fits)
    return degree


@subroutine(_nrt=False)
def _interpolate(f, center, radius, degree, fits):
    """Fit by interpolation at Chebyshev nodes. Return whether the errors are proved tightly."""
    series, constants, errors = fits
    count, values = degree + 1 + SPARE_NODES, allocate_floats(MAX_NODE_COUNT)
    for j in range(count):
        node = center + radius * _COSINES[count, 2 * j + 1]
        values[j] = evaluate_function(f, min(max(node, f.domain[0]), f.domain[1]))
    base, variation = values[count // 2], 0.0
    for j in range(count):  # so that rounding scales with the variation, not with the value
        values[j] -= base
        variation = max(variation, abs(values[j]))
    for k in range(count):
        total, angle = 0.0, k
        for j in range(count):
            total += _COSINES[count, angle] * values[j]
            angle += 2 * k - 4 * count if angle + 2 * k >= 4 * count else 2 * k
        series[k] = total * (2 if k else 1) / count
    constant, series[0] = base + series[0], series[1]

    # A computed node is within `displacement` of the true one, so all lie in [lo, hi].
    displacement = ROUNDING_ERROR * abs(center) + (COSINE_ERROR + 2 * ROUNDING_ERROR) * radius
    lo, hi = center - (radius + 4 * displacement), center + (radius + 4 * displacement)
    if not (f.domain[0] < lo and hi < f.domain[1]) or lo <= f.pole <= hi or has_kink(f, lo, hi):
        return False
    noise = VALUE_ERROR * (abs(base) + variation)  # allowance: interpolation_values
    noise += bound_derivative(f, np.int64(1), lo, hi) * displacement  # allowance: displacement
    rounding = (1 + 2 / math.pi * math.log(count)) * noise  # by the Lebesgue constant
    transform_error = 2 * (COSINE_ERROR + (count + 4) * ROUNDING_ERROR) * variation
    rounding += count * transform_error + ROUNDING_ERROR * abs(constant)  # allowance: transform
    remainder = 2 * bound_derivative(f, count, lo, hi) * inflate((radius / 2) ** count)
    error = remainder + rounding
    for m in range(count - 2, 0, -1):
        error += abs(series[m + 1])
        if m <= degree:
            constants[m], errors[m] = constant, inflate(error)
    return remainder <= 3e-3 * variation + rounding + UNDERFLOW_ERROR


@subroutine(_nrt=False)
def _compare_at_knots(f, lo, hi, center, radius, degree, segment_count, fits):
    """Take the chord's slope for degree 1, and keep each error that the knots improve."""
    series, constants, errors = fits
    knots, values = allocate_floats(MAX_KNOT_COUNT), allocate_floats(MAX_KNOT_COUNT)
    gaps, fit = allocate_floats(MAX_KNOT_COUNT), allocate_floats(MAX_KNOT_COUNT)
    previous, current = allocate_floats(MAX_KNOT_COUNT), allocate_floats(MAX_KNOT_COUNT)
    count = sample_function(f, lo, hi, segment_count, knots, values)
    bound_chord_gaps(f, count, knots, gaps)
    series[0], errors[1], spacing = 0.0, math.inf, 0.0
    if hi / 2 > lo / 2:
        series[0] = (values[count - 1] / 2 - values[0] / 2) / (hi / 2 - lo / 2) * radius
    for i in range(count):
        knots[i] = (knots[i] - center) / radius
        previous[i], current[i], fit[i] = 1.0, knots[i], series[0] * knots[i]
        spacing = max(spacing, knots[i] - knots[max(i - 1, 0)] + 8 * ROUNDING_ERROR)
    slope_bound, curvature = abs(series[0]), 0.0
    for m in range(1, degree + 1):
        if m == 2:
            slope_bound = abs(series[1])
            for i in range(count):
                fit[i] = series[1] * knots[i]
        if m >= 2:  # |T_m'| <= m² and |T_m''| <= m² (m² - 1) / 3
            slope_bound += abs(series[m]) * m * m
            curvature += abs(series[m]) * (m * m * (m * m - 1) // 3)
            for i in range(count):
                previous[i], current[i] = current[i], 2 * knots[i] * current[i] - previous[i]
                fit[i] += series[m] * current[i]
        fit_error = (m + 8) * ROUNDING_ERROR * slope_bound  # allowance: knot_values
        sag = curvature * spacing * spacing / 8
        low, high = bound_residual(f, count, values, gaps, fit, sag, fit_error)
        constant = low / 2 + high / 2
        error = inflate(max(high - constant, constant - low))
        if error < 1e300 and not errors[m] <= error:
            constants[m], errors[m] = constant, error
