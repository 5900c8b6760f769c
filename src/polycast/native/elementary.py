"""exp, tanh and log1p with no branch and no library call, so that a loop over lanes vectorises.

All are within 4 ulps, and several times faster than the C library. Proofs do not use them.
"""

import math
import struct
from types import ModuleType
from typing import Any

from numba import types
from numba.extending import intrinsic

from polycast.native.jit import subroutine

_LN2_HIGH = math.floor(math.log(2) * 2**32) / 2**32  # short, so that k times it is exact
_LN2_LOW = 1.9082149292705877e-10  # ln 2 - _LN2_HIGH
_ROUNDER = 1.5 * 2**52  # adding this leaves the nearest integer in the low bits
_ONE_BITS, _ROOT_HALF_BITS = struct.unpack("2q", struct.pack("2d", 1.0, math.sqrt(0.5)))
_EXP_SERIES = tuple(1 / math.factorial(k) for k in range(2, 14))
_ATANH_SERIES = tuple(2 / (2 * k + 3) for k in range(12))

_inlined = subroutine(_nrt=False, forceinline=True, fastmath={"contract"})


@intrinsic
def _make_power_of_two(typing: Any, rounded: Any) -> Any:
    """2^k, from k + _ROUNDER."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(args[0], context.get_value_type(types.int64))
        exponent = builder.shl(builder.add(bits, bits.type(1023)), bits.type(52))
        return builder.bitcast(exponent, args[0].type)

    return types.float64(types.float64), emit


@intrinsic
def _split_float(typing: Any, value: Any) -> Any:
    """(k, m) with value = 2^k · m and √½ <= m < √2, for a positive normal number."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(args[0], context.get_value_type(types.int64))
        shifted = builder.add(bits, bits.type(_ONE_BITS - _ROOT_HALF_BITS))
        biased = builder.lshr(shifted, bits.type(52))
        fraction = builder.and_(shifted, bits.type(2**52 - 1))
        mantissa = builder.bitcast(builder.add(fraction, bits.type(_ROOT_HALF_BITS)), args[0].type)
        # AVX2 converts no 64-bit integer, so put the exponent in the low bits of 2^52.
        large = builder.bitcast(builder.or_(biased, bits.type((1023 + 52) << 52)), args[0].type)
        exponent = builder.fsub(large, args[0].type(2.0**52 + 1023))
        return context.make_tuple(builder, signature.return_type, [exponent, mantissa])

    return types.UniTuple(types.float64, 2)(types.float64), emit


@_inlined
def _evaluate_series(c: tuple[float, ...], r: float) -> float:
    """Σ c[k] · r^k for k < 12, by Estrin's scheme, whose chain is a third as long as Horner's."""
    r2 = r * r
    r4 = r2 * r2
    low = (c[0] + c[1] * r) + (c[2] + c[3] * r) * r2
    middle = (c[4] + c[5] * r) + (c[6] + c[7] * r) * r2
    high = (c[8] + c[9] * r) + (c[10] + c[11] * r) * r2
    return low + (middle + high * r4) * r4


@_inlined
def _split_exp(x: float) -> tuple[float, float, float]:
    """(p, s, t) with e^x = (1 + p) · s · t. Two powers of two reach the subnormal numbers."""
    x = -750.0 if x < -750.0 else 750.0 if x > 750.0 else x
    k = (x * (1 / math.log(2)) + _ROUNDER) - _ROUNDER
    r = (x - k * _LN2_HIGH) - k * _LN2_LOW  # |r| <= 0.347, so the series errs by under 2^-56 |r|
    tail = _evaluate_series(_EXP_SERIES, r)
    half = k * 0.5 + _ROUNDER
    return (
        r + r * r * tail,
        _make_power_of_two(half),
        _make_power_of_two(k - (half - _ROUNDER) + _ROUNDER),
    )


@_inlined
def exp(x: float) -> float:
    p, s, t = _split_exp(x)
    return (1 + p) * s * t


@_inlined
def tanh(x: float) -> float:
    p, s, t = _split_exp(-2 * abs(x))
    m = s * t * p + (s * t - 1)  # e^(-2|x|) - 1, with no cancellation near 0
    return math.copysign(m / (m + 2), x)


@_inlined
def log1p(x: float) -> float:
    """With 1 + x = 2^k · (1 + f) and s = f / (2 + f), this is k ln 2 + 2 atanh(s)."""
    w = 1 + x
    k, mantissa = _split_float(w)
    f = mantissa - 1
    s = f / (2 + f)  # |s| <= 0.172, so the series errs by under 2^-60 |s|
    lost = (x - (w - 1)) / w  # the rounding of 1 + x, times the slope
    y = k * _LN2_HIGH + (
        f + (s * (s * s * _evaluate_series(_ATANH_SERIES, s * s) - f) + lost + k * _LN2_LOW)
    )
    special = x if x > 0 else -math.inf if x == -1 else math.nan
    return y if -1 < x < math.inf else special


# The `math` module, with these in place of its own.
vector_math = ModuleType("vector_math")
vars(vector_math).update(
    {k: v for k, v in vars(math).items() if k[0] != "_"}, exp=exp, tanh=tanh, log1p=log1p
)
