"""Linear relaxations of single elements.

Each routine writes element j's entries in `sums`, for the claim

    value = center + slope · (argument - its center) [+ the same for a second factor] + residual · s

with s in [-1, 1], and the lines that bound s in `symbol`; see SYMBOL_DTYPE.
"""

import math

import numpy as np

from polycast.base.rounding import INFLATION, OVERFLOW_THRESHOLD, ROUNDING_ERROR, UNDERFLOW_ERROR
from polycast.enclosure.compiled_functions import (
    MAX_KNOT_COUNT,
    SEGMENT_COUNT,
    SMOOTH,
    bound_chord_gaps,
    bound_monotone_range,
    bound_residual,
    sample_function,
)
from polycast.enclosure.linear_bounds.workspace import (
    CENTER,
    LOWER,
    MAGNITUDE,
    RADIUS,
    UPPER,
    get_sums,
    inline,
    routine,
)
from polycast.native.simd import offset_pointer

SLOPE, SECOND_SLOPE, RESIDUAL = 4, 5, 6  # further rows of `sums`
COARSE_SEGMENT_COUNT = 6  # enough where the function is nearly linear


@inline
def _write_form(w, j, slope, center, radius, residual, lower, upper):
    get_sums(w, SLOPE)[j], get_sums(w, RESIDUAL)[j] = slope, residual
    get_sums(w, CENTER)[j], get_sums(w, RADIUS)[j] = center, radius
    get_sums(w, LOWER)[j], get_sums(w, UPPER)[j] = lower, upper


@inline
def _widen_product(lower, upper):
    """Return ends that cover one rounding, and an underflow, in each."""
    error = 2 * ROUNDING_ERROR  # allowance: product_interval
    return lower - (error * abs(lower) + UNDERFLOW_ERROR), upper + (
        error * abs(upper) + UNDERFLOW_ERROR
    )


@inline
def scale_element(w, j, argument, slope, lower, upper):
    """A rectifier whose argument, in [lower, upper], has a known sign."""
    low, high = min(slope * lower, slope * upper), max(slope * lower, slope * upper)
    radius = abs(slope) * argument[RADIUS]
    if slope != 0 and abs(slope) != 1:
        radius += ROUNDING_ERROR * abs(slope) * argument[MAGNITUDE]  # allowance: stable_rectifier
        low, high = _widen_product(low, high)
    _write_form(w, j, slope, slope * argument[CENTER], radius, 0.0, low, high)


@inline
def relax_rectifier(w, j, argument, left_slope, symbol):
    """With any slope between the two, f(z) - slope · z lies between 0 and its value at an end."""
    lower, upper = argument[LOWER], argument[UPPER]
    slope = min(max((upper - left_slope * lower) / (upper - lower), left_slope), 1.0)
    half = max((1 - slope) * upper, (left_slope - slope) * lower) / 2 * INFLATION + UNDERFLOW_ERROR
    radius = (
        3 * ROUNDING_ERROR * (abs(slope) * argument[MAGNITUDE] + half)
    )  # allowance: unstable_rectifier
    radius += abs(slope) * argument[RADIUS]
    low, high = 0.0, upper
    if left_slope != 0:
        low, high = _widen_product(left_slope * lower, left_slope * lower)
        low, high = (low, upper) if left_slope > 0 else (0.0, max(high, upper))
    _write_form(w, j, slope, slope * argument[CENTER] + half, radius, half, low, high)
    for end in range(2):  # -s = 1 - (f(z) - slope · z) / half, and f is above both its lines
        scaled = (slope - (1.0 if end else left_slope)) / half
        symbol.slopes[2 + end] = scaled
        symbol.offsets[2 + end] = scaled * argument[CENTER] + abs(scaled) * argument[RADIUS]
    symbol.size = 2 + (1 - left_slope) / half * argument[MAGNITUDE]
    symbol.initial_mix = 1.0 if upper > -lower else -1.0


@routine
def relax_product(w, j, a, b, is_square, symbol):
    """a · b = n · a + m · b - m · n + (a - m)(b - n), for the intervals' midpoints m and n."""
    m, n = a[LOWER] / 2 + a[UPPER] / 2, b[LOWER] / 2 + b[UPPER] / 2
    residual = max(a[UPPER] - m, m - a[LOWER]) * max(b[UPPER] - n, n - b[LOWER])
    residual = (residual / 2 if is_square else residual) * INFLATION + UNDERFLOW_ERROR
    shift = 1.0 if is_square else 0.0  # a square's last term is never negative
    size = abs(n) * a[MAGNITUDE] + abs(m) * b[MAGNITUDE] + abs(m * n) + shift * residual
    radius = 4 * ROUNDING_ERROR * size  # allowance: product_form
    radius += abs(n) * a[RADIUS] + abs(m) * b[RADIUS]
    p, q, r, s = a[LOWER] * b[LOWER], a[LOWER] * b[UPPER], a[UPPER] * b[LOWER], a[UPPER] * b[UPPER]
    lower, upper = min(min(p, q), min(r, s)), max(max(p, q), max(r, s))
    lower, upper = _widen_product(lower, upper)
    if is_square or (a[LOWER] >= 0 and b[LOWER] >= 0):
        lower = max(lower, 0.0)
    center = n * a[CENTER] + m * b[CENTER] - m * n + shift * residual
    _write_form(w, j, n, center, radius, residual, lower, upper)
    get_sums(w, SECOND_SLOPE)[j] = m
    symbol.scale, symbol.shift = 1 / residual, shift
    symbol.constants[0], symbol.constants[1] = a[CENTER] - m, b[CENTER] - n
    symbol.radii[0], symbol.radii[1] = a[RADIUS], b[RADIUS]


@routine
def relax_function(w, j, argument, f, symbol):
    """Any function record, from its values at knots. Return False if it may be undefined."""
    lower, upper, center = argument[LOWER], argument[UPPER], argument[CENTER]
    low, high = bound_monotone_range(f, lower, upper)
    if math.isnan(low):
        return False
    knots, values = w.knots, offset_pointer(w.knots, MAX_KNOT_COUNT)
    count = _sample_knots(w, f, lower, upper)
    if not f.is_monotone:
        sampled_low, sampled_high = _bound_deviation(w, f, count, 0.0, center)
        low, high = max(low, sampled_low), min(high, sampled_high)
    slope = (values[count - 1] - values[0]) / (upper - lower)
    slope = slope if abs(slope) < OVERFLOW_THRESHOLD else 0.0
    below, above = _bound_deviation(w, f, count, slope, center)
    middle = below / 2 + above / 2
    half = max(above - middle, middle - below) * INFLATION + UNDERFLOW_ERROR
    radius = ROUNDING_ERROR * abs(slope) * argument[MAGNITUDE]  # allowance: function_slope
    _write_form(w, j, slope, middle, radius + abs(slope) * argument[RADIUS], half, low, high)

    for line in range(4):  # the steepest lines through the first and through the last knot
        sign, end = 1.0 if line < 2 else -1.0, (count - 1) * (line % 2)
        tangent = slope
        for k in range(1, count - 1):
            run = knots[k] - knots[end]
            if abs(run) > 1e-6 * (upper - lower):
                secant = (values[k] - values[end]) / run
                tangent = secant if sign * run * (secant - tangent) > 0 else tangent
        if abs(tangent - slope) * (upper - lower) > 1e-3 * half:
            below, above = _bound_deviation(w, f, count, tangent, center)
            scaled = sign * (tangent - slope) / half
            offset = (above - middle if sign > 0 else middle - below) / half
            symbol.slopes[line] = scaled
            symbol.offsets[line] = offset + abs(scaled) * argument[RADIUS] - 1
            spread = (argument[MAGNITUDE] - abs(center)) + 2 * ROUNDING_ERROR * abs(center)
            symbol.size = max(symbol.size, 3 + abs(offset) + abs(scaled) * spread)
    return True


@inline
def _sample_knots(w, f, lower, upper):
    """Fill in the knots, the values there, and the gaps from the chords. Return their count."""
    values = offset_pointer(w.knots, MAX_KNOT_COUNT)
    gaps = offset_pointer(w.knots, 2 * MAX_KNOT_COUNT)
    segment_count = np.int64(COARSE_SEGMENT_COUNT if f.piecewise_degree == SMOOTH else 1)
    while True:
        count = sample_function(f, lower, upper, segment_count, w.knots, values)
        bound_chord_gaps(f, count, w.knots, gaps)
        largest_gap = 0.0
        for k in range(1, count):
            largest_gap = max(largest_gap, gaps[k])
        scale = abs(values[count - 1] - values[0]) + 1e-4 * abs(values[0])
        if segment_count != COARSE_SEGMENT_COUNT or largest_gap <= 0.01 * scale:
            return count
        segment_count = np.int64(SEGMENT_COUNT)


@routine
def _bound_deviation(w, f, count, slope, center):
    """Return bounds on f(z) - slope · (z - center) between the knots."""
    values = offset_pointer(w.knots, MAX_KNOT_COUNT)
    gaps, line = offset_pointer(values, MAX_KNOT_COUNT), offset_pointer(values, 2 * MAX_KNOT_COUNT)
    for k in range(count):
        line[k] = slope * (w.knots[k] - center)
    error = 2 * ROUNDING_ERROR * max(abs(line[0]), abs(line[count - 1]))  # allowance: knot_line
    return bound_residual(f, count, values, gaps, line, 0.0, error)
