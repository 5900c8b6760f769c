"""For one element, which fit of an elementwise function to use, and the error of using it.

In the fit's variable the element is t0 + s + e: a number, a polynomial s without a constant, and
the remainder e. A fit of higher degree is nearer the function, but loses more when g(t0 + s) is
truncated, and has a less even slope for e to pass through.
"""

import math
from typing import NamedTuple

import numpy as np

from polycast.base.rounding import ROUNDING_ERROR, UNDERFLOW_ERROR
from polycast.enclosure.compiled_functions import inflate
from polycast.enclosure.kernels.univariate import MAX_NODE_COUNT, fit_function
from polycast.enclosure.kernels.workspace import get_element, get_terms, sum_magnitudes
from polycast.enclosure.term_table import MAX_ORDER
from polycast.native.jit import subroutine
from polycast.native.structs import allocate_floats

# The entries of a relaxation. With s = SCALE · (P - P(0)) and |s| <= REACH, the function's value is
# within ERROR of Σ_{j <= degree} relaxation[POWERS + j] · s^j plus SLOPE times the symbols.
SLOPE, ERROR, SCALE, REACH, POWERS = range(5)
RELAXATION_SIZE = POWERS + MAX_ORDER + 1
MAX_ARGUMENT = 2.0**16  # for |t0 + s|; then an underflow times any power of s is still covered


class Argument(NamedTuple):
    """An element in the fit's variable. All but `t0` are upper bounds."""

    t0: float
    norm: float  # the sum of the magnitudes of the terms of s
    reach: float  # |s|
    remainder: float  # |e|
    radius: float  # the part of |e| that no symbol carries
    extent: float  # |ζ|, for any ζ between t0 + s and t0 + s + e


@subroutine(_nrt=False)
def choose_relaxation(work, f, slot, interval_error, relaxation):
    """Fill in `relaxation` and return its degree, or return 0 if the function's range, whose radius
    is `interval_error`, is as good an enclosure."""
    element, terms = get_element(work, slot), get_terms(work, slot)
    center = element.lower / 2 + element.upper / 2
    radius = inflate(max(element.upper - center, center - element.lower))
    series, constants = allocate_floats(MAX_NODE_COUNT), allocate_floats(MAX_NODE_COUNT)
    errors, norms = allocate_floats(MAX_NODE_COUNT), allocate_floats(MAX_NODE_COUNT)
    max_degree = work.order if element.degree else 1
    fits = series, constants, errors
    max_degree = fit_function(f, element.lower, element.upper, center, radius, max_degree, fits)

    scale, norm = 1 / radius, 0.0
    for d in range(1, element.degree + 1):
        norms[d] = scale * sum_magnitudes(terms, work.degree_ends[d - 1], work.degree_ends[d])
        norm += norms[d]
    u = _scale_argument(element, (terms[0] - center) * scale, scale, norm)
    degree, cost = np.int64(1), errors[1] + abs(series[0]) * u.radius
    relaxation[SLOPE], relaxation[ERROR] = series[0], cost
    relaxation[POWERS], relaxation[POWERS + 1] = series[0] * u.t0, series[0]
    if max_degree > 1 and errors[2] < math.inf and abs(u.t0) + u.reach < MAX_ARGUMENT:
        degree, cost = _try_higher_degrees(u, fits, max_degree, norms, element.degree, relaxation)
    shared_error = abs(relaxation[SLOPE]) * (u.remainder - u.radius)
    if not (cost < math.inf and cost + shared_error / 4 < interval_error):
        return np.int64(0)
    relaxation[SLOPE] *= scale
    relaxation[SCALE], relaxation[REACH] = scale, u.reach
    relaxation[POWERS] += constants[degree]
    # A scaled slope that underflows is off by up to 2⁻¹⁰⁷⁴, times the size of the element.
    size = (u.norm + u.remainder) * radius
    relaxation[ERROR] += size * UNDERFLOW_ERROR * UNDERFLOW_ERROR  # allowance: slope_underflow
    relaxation[ERROR] += ROUNDING_ERROR * abs(relaxation[POWERS])  # allowance: fit_constant
    return degree


@subroutine(_nrt=False)
def _scale_argument(element, t0, scale, norm):
    # Scaling t0, a term or a symbol, and multiplying it by a slope, rounds at most four times.
    magnitude = abs(t0) + norm + element.noise * scale
    displacement = 4 * ROUNDING_ERROR * magnitude + UNDERFLOW_ERROR  # allowance: scaling
    radius = element.radius * scale + displacement
    fall, rise = element.fall * scale, element.rise * scale
    reach = inflate(max(fall, rise) + displacement)
    extent = inflate(max(1.0, fall - t0, rise + t0) + 3 * displacement)
    return Argument(t0, norm, reach, element.noise * scale + radius, radius, extent)


@subroutine(_nrt=False)
def _try_higher_degrees(u, fits, max_degree, norms, argument_degree, relaxation):
    """Build g = Σ series[m] · T_m one degree at a time, and keep each that is clearly better.
    Return the degree kept, and its error with an estimate of what truncation will add."""
    series, _, errors = fits
    previous, current = allocate_floats(MAX_NODE_COUNT), allocate_floats(MAX_NODE_COUNT)
    powers, slopes = allocate_floats(MAX_NODE_COUNT), allocate_floats(MAX_NODE_COUNT)
    extremes, tails = allocate_floats(MAX_NODE_COUNT), allocate_floats(MAX_NODE_COUNT)
    power_norms = allocate_floats(MAX_NODE_COUNT)
    for j in range(max_degree + 1):
        previous[j] = current[j] = powers[j] = slopes[j] = 0.0
        power_norms[j] = norms[j] if 0 < j <= argument_degree else 0.0
    first = series[1]
    previous[0], current[0], current[1] = 1.0, u.t0, 1.0  # T_0 and T_1 of t0 + s, in powers of s
    powers[0], powers[1], slopes[0] = first * u.t0, first, first  # g so far, and g' in the T_k
    extremes[0], extremes[1] = 1.0, u.extent  # T_k(extent) >= |T_k(ζ)|
    # The same recurrences on magnitudes bound the rounding in `powers` and in `slopes`.
    x = abs(u.t0) + u.reach
    previous_majorant, majorant, magnitude, slope_bound = 1.0, x, abs(first) * x, abs(first)
    degree, best_cost, power_norm = np.int64(1), relaxation[ERROR], u.norm
    for m in range(2, max_degree + 1):
        a = series[m]
        for j in range(m, -1, -1):  # T_m = 2 (t0 + s) T_{m-1} - T_{m-2}
            following = 2 * (u.t0 * current[j] + (current[j - 1] if j else 0.0)) - previous[j]
            previous[j], current[j] = current[j], following
            powers[j] += a * following
        previous_majorant, majorant = majorant, 2 * x * majorant + previous_majorant
        extremes[m] = 2 * u.extent * extremes[m - 1] - extremes[m - 2]
        magnitude += abs(a) * majorant
        slope_bound += abs(a) * m * m * extremes[m]
        for k in range(m - 1, -1, -2):  # T_m' = 2m (T_{m-1} + T_{m-3} + ...), with T_0 halved
            slopes[k] += a * (2 * m if k else m)
        slope_variation = 0.0  # at least |g'(ζ) - slopes[0]|
        for k in range(1, m):
            slope_variation += abs(slopes[k]) * extremes[k]
        error = errors[m] + slope_variation * u.remainder + abs(slopes[0]) * u.radius
        weighted_count = 5 * m * magnitude + (m + 4) * slope_bound * u.remainder
        error += weighted_count * ROUNDING_ERROR  # allowance: change_of_basis

        power_norm *= u.norm
        retained = _advance_power_norms(power_norms, norms, argument_degree, m, max_degree)
        tails[m], cost = max(power_norm - retained, 0.0), error
        for j in range(2, m + 1):
            cost += abs(powers[j]) * tails[j]
        if cost < 0.95 * best_cost or not best_cost < math.inf:
            degree, best_cost, relaxation[SLOPE], relaxation[ERROR] = m, cost, slopes[0], error
            for j in range(m + 1):
                relaxation[POWERS + j] = powers[j]
    return degree, best_cost


@subroutine(_nrt=False)
def _advance_power_norms(power_norms, norms, argument_degree, m, order):
    """Turn the norms by degree of s^(m-1) into those of s^m, and return their sum up to `order`.
    This only steers the choice of degree: dropped terms are bounded where they are dropped."""
    retained = 0.0
    for j in range(order, -1, -1):
        norm = 0.0
        for d in range(1, min(argument_degree, j - m + 1) + 1):
            norm += norms[d] * power_norms[j - d]
        power_norms[j] = norm
        retained += norm
    return retained
