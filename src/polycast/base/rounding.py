"""The rounding constants of every proof, and outward rounding. See docs/theory/proof.md."""

import math

import numpy as np
from numpy.typing import ArrayLike

from polycast.base.arrays import Floats
from polycast.base.errors import PolycastError

UNIT_ROUNDOFF = 2.0**-53
SMALLEST_NORMAL = 2.0**-1022

# n roundings change a sum of products by at most n · ROUNDING_ERROR times the sum of the products'
# magnitudes. The excess over the unit roundoff covers the second-order terms for n up to 2⁴⁰.
ROUNDING_ERROR = UNIT_ROUNDOFF * (1 + 2.0**-10)
WEIGHT_ERROR = 32 * ROUNDING_ERROR  # 16 ulps: the relative error of a stored weight or bias
VALUE_ERROR = 8 * ROUNDING_ERROR  # 4 ulps: the relative error of a function record's value
INFLATION = 1 + 2.0**-30  # covers 2²² roundings in a sum of products of non-negative numbers
UNDERFLOW_ERROR = 2.0**-500  # covers underflow; the product of two such numbers is still normal
OVERFLOW_THRESHOLD = 2.0**1020  # larger values count as overflowed, so that reciprocals are normal


def inflate_bound[T: (float, Floats)](bound: T) -> T:
    """Return at least the exact value of a computed sum of products of non-negative numbers."""
    margin = bound * (INFLATION - 1)  # allowance: inflation
    floor = UNDERFLOW_ERROR  # allowance: underflow
    return bound + margin + floor


def round_up(value: ArrayLike) -> Floats:
    """Return at least the exact result of the one operation that computed `value`."""
    return np.nextafter(value, np.inf)


def round_down(value: ArrayLike) -> Floats:
    """Return at most the exact result of the one operation that computed `value`."""
    return np.nextafter(value, -np.inf)


def compute_midpoint(lower: Floats, upper: Floats) -> Floats:
    """Return the float64 nearest the midpoint; it never overflows or leaves the interval."""
    return np.clip(lower / 2 + upper / 2, lower, upper)


def compute_center_radius(lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
    """Return numbers such that center ± radius, in exact arithmetic, covers [lower, upper]."""
    center = compute_midpoint(lower, upper)
    radius = np.maximum(upper - center, center - lower)
    margin = 4 * ROUNDING_ERROR * radius  # allowance: center_radius
    return center, radius + margin + UNDERFLOW_ERROR


def compute_gamma(rounding_count: ArrayLike, unit: float = UNIT_ROUNDOFF) -> Floats:
    """Return at least n·u / (1 - n·u) for n roundings of size `unit`; infinity from n·u = 1/2."""
    growth = np.multiply(rounding_count, unit)
    return np.where(growth < 0.5, growth * (1 + 2 * growth + 4 * UNIT_ROUNDOFF), math.inf)


def require_default_arithmetic(one: float = 1.0, smallest: float = SMALLEST_NORMAL) -> None:
    """Raise if another library has changed this thread's floating-point modes.

    The operands are parameters so that Python cannot fold the expressions at compile time.
    """
    if smallest / 4 * 4 != smallest:
        mode = "flush tiny numbers to zero, as torch.set_flush_denormal(True) and some libraries "
        mode += "built with -ffast-math do"
    elif not one + UNIT_ROUNDOFF / 4 == one == one - UNIT_ROUNDOFF / 4:
        mode = "round in one direction, as interval libraries do"
    else:
        return
    raise PolycastError(
        f"Nothing can be proved in this thread: the processor is set to {mode}. Restore the "
        "default mode, or prove in a separate process, for example with the polycast command."
    )
