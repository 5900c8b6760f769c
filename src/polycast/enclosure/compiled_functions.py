"""Function records for kernels: values, ranges, and errors of approximations between knots.

A kernel receives a function as one entry `f` of a FUNCTION_DTYPE array. The entry holds the
addresses of the record's compiled `seed` and `bound`, so only the records in use are compiled.
"""

import math
from collections.abc import Sequence
from functools import cache
from inspect import getmembers, isfunction

import numpy as np
from numba import types
from numba.extending import register_jitable

from polycast.base.rounding import ROUNDING_ERROR, UNDERFLOW_ERROR, VALUE_ERROR, inflate_bound
from polycast.graph import derivative_bounds
from polycast.graph.functions import Function, get_function
from polycast.native.jit import Callback, callback, subroutine
from polycast.native.simd import make_caller
from polycast.native.structs import FLOAT, FLOATS, INTEGER, allocate_floats

SEGMENT_COUNT = 32  # of the uniform grid of knots
MAX_KNOT_COUNT = SEGMENT_COUNT + 5  # each of two kinks adds two knots
SMOOTH = -1  # the `piecewise_degree` of a function that is not constant or linear between kinks

# Missing kinks and poles are NaN. `before_kinks` holds the float just below each kink.
FUNCTION_DTYPE = np.dtype([
    ("address", "i8"), ("parameters", "f8", 2), ("kinks", "f8", 2), ("before_kinks", "f8", 2),
    ("pole", "f8"), ("domain", "f8", 2), ("limits", "f8", 2), ("piecewise_degree", "i8"),
    ("is_monotone", "i8"), ("is_relu", "i8"),
])  # fmt: skip

_SIGNATURE = types.void(FLOATS, INTEGER, FLOAT, FLOAT, FLOAT, FLOAT)
_call_record = make_caller(_SIGNATURE)
inflate = subroutine(inflate_bound, _nrt=False)

for _, _helper in getmembers(derivative_bounds, isfunction):
    register_jitable(error_model="numpy", _nrt=False)(_helper)


@cache
def _compile_record(name: str) -> Callback:
    """Compile (out, k, lo, hi, a, b): the value at `lo` if k is 0, else the derivative bound."""
    record = get_function(name)
    seed, bound = subroutine(record.seed, _nrt=False), subroutine(record.bound, _nrt=False)

    def call_record(out, k, lo, hi, a, b):
        out[0] = bound(k, lo, hi, a, b) if k else seed(lo, a, b)[0]

    call_record.__qualname__ = f"call_{name}"
    return callback(call_record, _SIGNATURE, record.seed, derivative_bounds.bound_exp)


def pack_functions(functions: Sequence[Function]) -> np.ndarray:
    """Return the FUNCTION_DTYPE array of `functions`. It is valid in this process only."""
    entries = []
    for function in functions:
        first, second, *_ = *sorted(function.kinks), math.nan, math.nan
        pole, *_ = *function.poles, math.nan
        if len(function.kinks) > 2 or len(function.poles) > 1:
            raise ValueError(f"{function!r} has more than two kinks or more than one pole")
        degree = function.piecewise_degree
        entries.append((
            _compile_record(function.name).address, (*function.parameters, 0.0, 0.0)[:2],
            (first, second), (math.nextafter(first, -math.inf), math.nextafter(second, -math.inf)),
            pole, function.domain, function.limits, SMOOTH if degree is None else degree,
            function.monotone, function.name == "relu",
        ))  # fmt: skip
    return np.array(entries, FUNCTION_DTYPE)


@subroutine(_nrt=False)
def _call_function(f, k, lo, hi):
    out = allocate_floats(1)
    _call_record(f.address, (out, k, lo, hi, f.parameters[0], f.parameters[1]))
    return out[0]


@subroutine(_nrt=False)
def evaluate_function(f, u):
    """Return f(u), within a relative VALUE_ERROR."""
    return _call_function(f, np.int64(0), u, u)


@subroutine(_nrt=False)
def bound_derivative(f, k, lo, hi):
    """Return at least |f⁽ᵏ⁾| / k! on [lo, hi]. No kink may lie in (lo, hi]."""
    return inflate(_call_function(f, k, lo, hi))


@subroutine(_nrt=False)
def has_kink(f, lo, hi):
    return lo < f.kinks[0] <= hi or lo < f.kinks[1] <= hi


@subroutine(_nrt=False)
def is_defined(f, lo, hi):
    """Return whether [lo, hi] is a finite interval in the closed domain, with no pole."""
    is_finite = -math.inf < lo <= hi < math.inf
    return is_finite and f.domain[0] <= lo and hi <= f.domain[1] and not lo <= f.pole <= hi


@subroutine(_nrt=False)
def sample_function(f, lo, hi, segment_count, knots, values):
    """Fill in a uniform grid on [lo, hi], plus both sides of each kink. Return the knot count."""
    knots[0], count = lo, 1
    for segment in range(1, segment_count + 1):
        fraction = segment / segment_count
        end = min(max(lo * (1 - fraction) + hi * fraction, knots[count - 1]), hi)
        for k in range(2):
            if knots[count - 1] < f.kinks[k] <= end:
                knots[count], knots[count + 1] = f.before_kinks[k], f.kinks[k]
                count += 2
        knots[count] = end
        count += 1
    for i in range(count):
        values[i] = evaluate_function(f, knots[i])
    return count


@subroutine(_nrt=False)
def bound_monotone_range(f, lo, hi):
    """Return bounds on f over [lo, hi]: `limits`, unless f is monotone; NaN if f may be undefined
    or overflows at an end."""
    if not is_defined(f, lo, hi):
        return math.nan, math.nan
    knots, values = allocate_floats(MAX_KNOT_COUNT), allocate_floats(MAX_KNOT_COUNT)
    low, high = math.inf, -math.inf
    for i in range(sample_function(f, lo, hi, np.int64(1), knots, values)):
        if not abs(values[i]) < math.inf:
            return math.nan, math.nan
        error = (VALUE_ERROR + 2 * ROUNDING_ERROR) * abs(values[i])  # allowance: function_range
        error += UNDERFLOW_ERROR
        low, high = min(low, values[i] - error), max(high, values[i] + error)
    if not f.is_monotone:
        return f.limits[0], f.limits[1]
    return max(low, f.limits[0]), min(high, f.limits[1])


@subroutine(_nrt=False)
def bound_chord_gaps(f, count, knots, gaps):
    """Set gaps[i] to at least the distance of f from its chord between knots i - 1 and i, which is
    h² · sup|f''| / 8. It is infinite across a kink."""
    for i in range(1, count):
        left, right = knots[i - 1], knots[i]
        gaps[i] = math.inf
        if not has_kink(f, left, right):
            half = (right - left) / 2
            gaps[i] = bound_derivative(f, np.int64(2), left, right) * inflate(half * half)


@subroutine(_nrt=False)
def bound_residual(f, count, values, gaps, approximation, sag, approximation_error):
    """Return (low, high) with low <= f - g <= high between the knots.

    g is within `approximation_error` of `approximation` at the knots, and within `sag` of its
    chords. Per segment, the better of two proofs is taken: chords, or monotonicity.
    """
    low, high, magnitude = math.inf, -math.inf, 0.0
    for i in range(1, count):
        f0, f1, g0, g1 = values[i - 1], values[i], approximation[i - 1], approximation[i]
        if not abs(f0) + abs(f1) + abs(g0) + abs(g1) < 1e300:
            return -math.inf, math.inf
        segment_low, segment_high = -math.inf, math.inf
        if gaps[i] < math.inf:
            segment_low = min(f0 - g0, f1 - g1) - gaps[i]
            segment_high = max(f0 - g0, f1 - g1) + gaps[i]
        if f.is_monotone:
            segment_low = max(segment_low, min(f0, f1) - max(g0, g1))
            segment_high = min(segment_high, max(f0, f1) - min(g0, g1))
        low, high = min(low, segment_low), max(high, segment_high)
        magnitude = max(magnitude, abs(f0), abs(f1))
    # A residual meets three roundings: the difference, the gap, and the widening below.
    error = VALUE_ERROR * magnitude + 4 * ROUNDING_ERROR * max(-low, high)  # allowance: residual
    error = inflate(error + approximation_error + sag)
    return low - error, high + error


@subroutine(_nrt=False)
def bound_linear_residual(f, lo, hi, slope):
    """Return (low, high) with low <= f(u) - slope · u <= high on [lo, hi]; NaN if f may be
    undefined there."""
    if not is_defined(f, lo, hi):
        return math.nan, math.nan
    knots, values = allocate_floats(MAX_KNOT_COUNT), allocate_floats(MAX_KNOT_COUNT)
    gaps, line = allocate_floats(MAX_KNOT_COUNT), allocate_floats(MAX_KNOT_COUNT)
    segment_count = SEGMENT_COUNT if f.piecewise_degree == SMOOTH else 1
    count = sample_function(f, lo, hi, segment_count, knots, values)
    bound_chord_gaps(f, count, knots, gaps)
    for i in range(count):
        line[i] = slope * knots[i]
    error = ROUNDING_ERROR * abs(slope) * max(-lo, hi)  # allowance: linear_residual
    return bound_residual(f, count, values, gaps, line, 0.0, error)


@subroutine(_nrt=False)
def bound_function_range(f, lo, hi):
    """Return bounds on f over [lo, hi]; NaN if f may be undefined there."""
    low, high = bound_monotone_range(f, lo, hi)
    if f.is_monotone or math.isnan(low):
        return low, high
    sampled_low, sampled_high = bound_linear_residual(f, lo, hi, 0.0)
    return max(low, sampled_low), min(high, sampled_high)
