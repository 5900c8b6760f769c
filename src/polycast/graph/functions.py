"""One record per elementwise function. To add an activation, add a record here.

A function's series comes from a small differential system in its argument u. Each named series
is an `Integral` of another, a `Multiple` of two others, or `Flat`; the first is the function
itself. The rules fix every coefficient but the constants, which `seed` computes directly, so that
saturated units keep their digits (sech², not 1 - tanh²).
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from polycast.base.arrays import Floats
from polycast.graph import derivative_bounds as bounds


class Integral(NamedTuple):
    """ds/du = factor · slope."""

    slope: str
    factor: float = 1.0


class Multiple(NamedTuple):
    """s = factor · left · right, up to a constant. "u" is the argument."""

    left: str
    right: str
    factor: float = 1.0


class Flat(NamedTuple):
    """s is constant between kinks."""


type Rule = Integral | Multiple | Flat
type Seeds = tuple[float, ...]


@dataclass(frozen=True, eq=False)
class Function:
    """`value` works on arrays. `seed(u, a, b)` is compiled: from a number and the two parameters it
    gives the value, then the constant of each series in `system`. At a kink both take the side to
    the right. The function is smooth inside the open interval `domain`, except at its `kinks` (at
    most two) and `poles` (at most one).

    Proofs rely on the value from `seed` to within 4 ulps. `bound(k, lo, hi, a, b)` is compiled too,
    and is at least |f⁽ᵏ⁾| / k! on [lo, hi], for k >= 1; it is only used where no kink lies in
    (lo, hi]. All values lie within `limits`, and a `monotone` function does not change direction
    between its kinks and poles."""

    value: Callable[[Floats], Floats]
    seed: Callable[[float, float, float], Seeds]
    system: Mapping[str, Rule]
    bound: Callable[[int, float, float, float, float], float]
    kinks: tuple[float, ...] = ()
    poles: tuple[float, ...] = ()
    domain: tuple[float, float] = (-math.inf, math.inf)
    limits: tuple[float, float] = (-math.inf, math.inf)
    monotone: bool = True
    name: str = field(default="")
    parameters: tuple[float, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return get_function, (self.name, *self.parameters)

    def __repr__(self) -> str:
        return f"{self.name}{self.parameters or ''}"

    @property
    def piecewise_degree(self) -> int | None:
        """0 or 1 if the function is constant or linear between its kinks, else None."""
        rules = list(self.system.values())
        return len(rules) - 1 if isinstance(rules[-1], Flat) else None


# Each factory's default parameters are an example, which the tests use.
RECORDS: dict[str, Callable[..., Function]] = {}


def register_record(factory: Callable[..., Function]) -> Callable[..., Function]:
    RECORDS[factory.__name__.lstrip("_")] = factory
    return factory


@lru_cache(maxsize=1024)
def get_function(name: str, *parameters: float) -> Function:
    """The record called `name`, such as function("tanh") or function("power", 1.5)."""
    factory = RECORDS[name]
    values = tuple(map(float, parameters or factory.__defaults__ or ()))
    return replace(factory(*values), name=name, parameters=values)


def _import_special() -> Any:
    import scipy.special  # slow to import, and few models need it

    return scipy.special


_LINEAR_PIECES: dict[str, Rule] = {"y": Integral("g"), "g": Flat()}
_POSITIVE, _UNIT = (0.0, math.inf), (-1.0, 1.0)


@register_record
def _step() -> Function:
    def value(u: Floats) -> Floats:
        return np.heaviside(u, 1.0)

    def seed(u: float, a: float, b: float) -> Seeds:
        y = 1.0 if u >= 0 else 0.0
        return y, y

    return Function(value, seed, {"y": Flat()}, bounds.bound_constant, (0.0,), limits=(0.0, 1.0))


@register_record
def _relu() -> Function:
    def seed(u: float, a: float, b: float) -> Seeds:
        y = max(u, 0.0)
        return y, y, 1.0 if u >= 0 else 0.0

    return Function(
        lambda u: np.maximum(u, 0.0),
        seed,
        _LINEAR_PIECES,
        bounds.bound_unit_slope,
        (0.0,),
        limits=_POSITIVE,
    )


@register_record
def _leaky_relu(slope: float = 0.01) -> Function:
    def seed(u: float, a: float, b: float) -> Seeds:
        g = 1.0 if u >= 0 else a
        return g * u, g * u, g

    def bound(k: int, lo: float, hi: float, a: float, b: float) -> float:
        return max(1.0, abs(a)) if k == 1 else 0.0

    return Function(lambda u: np.where(u >= 0, u, slope * u), seed, _LINEAR_PIECES, bound, (0.0,))


@register_record
def _abs() -> Function:
    def seed(u: float, a: float, b: float) -> Seeds:
        return abs(u), abs(u), 1.0 if u >= 0 else -1.0

    return Function(np.abs, seed, _LINEAR_PIECES, bounds.bound_unit_slope, (0.0,), limits=_POSITIVE)


@register_record
def _clip(lower: float = -1.0, upper: float = 0.5) -> Function:
    def seed(u: float, a: float, b: float) -> Seeds:
        y = min(max(u, a), b)
        return y, y, 1.0 if a <= u < b else 0.0

    kinks = tuple(side for side in (lower, upper) if math.isfinite(side))
    limits = min(lower, upper), upper
    return Function(
        lambda u: np.clip(u, lower, upper),
        seed,
        _LINEAR_PIECES,
        bounds.bound_unit_slope,
        kinks,
        limits=limits,
    )


@register_record
def _elu(alpha: float = 1.0) -> Function:
    def value(u: Floats) -> Floats:
        return np.where(u >= 0, u, alpha * np.expm1(np.minimum(u, 0.0)))

    def seed(u: float, a: float, b: float) -> Seeds:
        if u >= 0:
            return u, u, 1.0, 0.0
        y, e = a * math.expm1(u), a * math.exp(u)
        return y, y, e, e

    def bound(k: int, lo: float, hi: float, a: float, b: float) -> float:
        if lo >= 0:
            return 1.0 if k == 1 else 0.0
        return abs(a) * bounds.bound_exp(k, lo, hi, a, b)

    system = {"y": Integral("g"), "g": Integral("e"), "e": Integral("e")}
    return Function(value, seed, system, bound, kinks=(0.0,))


@register_record
def _tanh() -> Function:
    def seed(u: float, a: float, b: float) -> Seeds:
        y, e = math.tanh(u), math.exp(-2 * abs(u))
        return y, y, 4 * e / ((1 + e) * (1 + e))

    system: dict[str, Rule] = {"y": Integral("g"), "g": Multiple("y", "y", -1.0)}
    return Function(np.tanh, seed, system, bounds.bound_tanh, limits=_UNIT)


@register_record
def _sech2() -> Function:
    """The derivative of tanh. As 1 - tanh² it would lose its digits and its bounds."""

    def value(u: Floats) -> Floats:
        e = np.exp(-2 * np.abs(u))
        values: Floats = 4 * e / (1 + e) ** 2
        return values

    def seed(u: float, a: float, b: float) -> Seeds:
        t, e = math.tanh(u), math.exp(-2 * abs(u))
        y = 4 * e / ((1 + e) * (1 + e))
        return y, y, t, t * y

    def bound(k: int, lo: float, hi: float, a: float, b: float) -> float:
        return (k + 1) * bounds.bound_tanh(k + 1, lo, hi, a, b)

    system: dict[str, Rule] = {
        "y": Integral("h", -2.0),
        "t": Integral("y"),
        "h": Multiple("t", "y"),
    }
    return Function(value, seed, system, bound, limits=(0.0, 1.0), monotone=False)


@register_record
def _sigmoid() -> Function:
    def value(u: Floats) -> Floats:
        values: Floats = 1 / (1 + np.exp(-u))
        return values

    def seed(u: float, a: float, b: float) -> Seeds:
        e = math.exp(-abs(u))
        return (1.0 if u >= 0 else e) / (1 + e), math.tanh(u / 2) / 2, e / ((1 + e) * (1 + e))

    # t = σ - 1/2, so σ' = 1/4 - t².
    system: dict[str, Rule] = {"t": Integral("g"), "g": Multiple("t", "t", -1.0)}
    return Function(value, seed, system, bounds.bound_sigmoid, limits=(0.0, 1.0))


@register_record
def _silu() -> Function:
    def seed(u: float, a: float, b: float) -> Seeds:
        e = math.exp(-abs(u))
        s, t, q = (1.0 if u >= 0 else e) / (1 + e), math.tanh(u / 2) / 2, e / ((1 + e) * (1 + e))
        return u * s, u * s, s + u * q, t, q, 2 - 2 * u * t, q * (2 - 2 * u * t)

    def bound(k: int, lo: float, hi: float, a: float, b: float) -> float:
        # Leibniz's rule on u · σ.
        lower = bounds.bound_sigmoid(k - 1, lo, hi, a, b) if k > 1 else math.exp(min(hi, 0.0))
        cap = math.pi ** (1 - k) / 2  # |u| times the bound from the poles of σ is never larger
        return min(max(-lo, hi) * bounds.bound_sigmoid(k, lo, hi, a, b), cap) + lower

    # With t and q = σ' as for the sigmoid, (u σ)'' = q · (2 - 2 u t).
    system: dict[str, Rule] = {
        "y": Integral("g"), "g": Integral("h"), "t": Integral("q"), "q": Multiple("t", "t", -1.0),
        "m": Multiple("u", "t", -2.0), "h": Multiple("q", "m"),
    }  # fmt: skip
    limits = -0.279, math.inf
    return Function(
        lambda u: u / (1 + np.exp(-u)), seed, system, bound, limits=limits, monotone=False
    )


@register_record
def _softplus() -> Function:
    def value(u: Floats) -> Floats:
        return np.maximum(u, 0.0) + np.log1p(np.exp(-np.abs(u)))

    def seed(u: float, a: float, b: float) -> Seeds:
        e = math.exp(-abs(u))
        y, s = max(u, 0.0) + math.log1p(e), (1.0 if u >= 0 else e) / (1 + e)
        return y, y, s, math.tanh(u / 2) / 2, e / ((1 + e) * (1 + e))

    system: dict[str, Rule] = {
        "y": Integral("s"), "s": Integral("g"), "t": Integral("g"), "g": Multiple("t", "t", -1.0),
    }  # fmt: skip
    return Function(value, seed, system, bounds.bound_softplus, limits=_POSITIVE)


@register_record
def _cut_softplus(start: float = 1.25) -> Function:
    """PyTorch's softplus, which jumps down to the line y = u at `start` > 0."""
    smooth = _softplus()

    def seed(u: float, a: float, b: float) -> Seeds:
        e = math.exp(-abs(u)) if u < a else 0.0
        y, s = max(u, 0.0) + math.log1p(e), (1.0 if u >= 0 else e) / (1 + e)
        return y, y, s, math.tanh(u / 2) / 2, e / ((1 + e) * (1 + e))

    def value(u: Floats) -> Floats:
        return np.where(u < start, smooth.value(u), u)

    return replace(smooth, value=value, seed=seed, kinks=(start,))


@register_record
def _exp() -> Function:
    def seed(u: float, a: float, b: float) -> Seeds:
        y = math.exp(u)
        return y, y

    return Function(np.exp, seed, {"y": Integral("y")}, bounds.bound_exp, limits=_POSITIVE)


@register_record
def _expm1() -> Function:
    def seed(u: float, a: float, b: float) -> Seeds:
        return math.expm1(u), math.exp(u)

    return Function(np.expm1, seed, {"e": Integral("e")}, bounds.bound_exp, limits=(-1, math.inf))


_LOGARITHM: dict[str, Rule] = {
    "y": Integral("r"),
    "r": Integral("q", -1.0),
    "q": Multiple("r", "r"),
}


@register_record
def _log() -> Function:
    def seed(u: float, a: float, b: float) -> Seeds:
        y, r = math.log(u), 1 / u
        return y, y, r, r * r

    return Function(np.log, seed, _LOGARITHM, bounds.bound_log, domain=_POSITIVE)


@register_record
def _log1p() -> Function:
    def seed(u: float, a: float, b: float) -> Seeds:
        y, r = math.log1p(u), 1 / (1 + u)
        return y, y, r, r * r

    return Function(np.log1p, seed, _LOGARITHM, bounds.bound_log1p, domain=(-1.0, math.inf))


@register_record
def _reciprocal() -> Function:
    def seed(u: float, a: float, b: float) -> Seeds:
        y = 1 / u
        return y, y, y * y

    system: dict[str, Rule] = {"y": Integral("q", -1.0), "q": Multiple("y", "y")}
    return Function(lambda u: 1 / u, seed, system, bounds.bound_reciprocal, poles=(0.0,))


@register_record
def _power(exponent: float = 1.5) -> Function:
    """For exponents that are not whole numbers; those become products."""

    def seed(u: float, a: float, b: float) -> Seeds:
        y, r = math.pow(u, a), 1 / u
        return y, y, y * r, r, r * r

    system: dict[str, Rule] = {
        "y": Integral("g", exponent), "g": Multiple("y", "r"),
        "r": Integral("q", -1.0), "q": Multiple("r", "r"),
    }  # fmt: skip
    bound = bounds.bound_power
    return Function(lambda u: u**exponent, seed, system, bound, domain=_POSITIVE, limits=_POSITIVE)


@register_record
def _sqrt() -> Function:
    def seed(u: float, a: float, b: float) -> Seeds:
        y, r = math.sqrt(u), 1 / u
        return y, y, 1 / y, r, r * r

    return replace(_power(0.5), value=np.sqrt, seed=seed, bound=bounds.bound_sqrt)


@register_record
def _sin() -> Function:
    def seed(u: float, a: float, b: float) -> Seeds:
        y = math.sin(u)
        return y, y, math.cos(u)

    system = {"y": Integral("c"), "c": Integral("y", -1.0)}
    return Function(np.sin, seed, system, bounds.bound_sin, limits=_UNIT, monotone=False)


@register_record
def _cos() -> Function:
    def seed(u: float, a: float, b: float) -> Seeds:
        y = math.cos(u)
        return y, y, math.sin(u)

    system = {"y": Integral("s", -1.0), "s": Integral("y")}
    return Function(np.cos, seed, system, bounds.bound_sin, limits=_UNIT, monotone=False)


@register_record
def _sinh() -> Function:
    def seed(u: float, a: float, b: float) -> Seeds:
        y = math.sinh(u)
        return y, y, math.cosh(u)

    return Function(np.sinh, seed, {"y": Integral("c"), "c": Integral("y")}, bounds.bound_cosh)


@register_record
def _cosh() -> Function:
    def seed(u: float, a: float, b: float) -> Seeds:
        y = math.cosh(u)
        return y, y, math.sinh(u)

    system = {"y": Integral("s"), "s": Integral("y")}
    return Function(np.cosh, seed, system, bounds.bound_cosh, limits=(1, math.inf), monotone=False)


@register_record
def _erf() -> Function:
    def seed(u: float, a: float, b: float) -> Seeds:
        y, g = math.erf(u), 2 / math.sqrt(math.pi) * math.exp(-u * u)
        return y, y, g, u * g

    system: dict[str, Rule] = {
        "y": Integral("g"),
        "g": Integral("h", -2.0),
        "h": Multiple("u", "g"),
    }
    return Function(
        lambda u: _import_special().erf(u), seed, system, bounds.bound_erf, limits=_UNIT
    )


@register_record
def _atan() -> Function:
    def seed(u: float, a: float, b: float) -> Seeds:
        y, g = math.atan(u), 1 / (1 + u * u)
        return y, y, g, g * g, u * g * g

    system: dict[str, Rule] = {
        "y": Integral("g"), "g": Integral("h", -2.0),
        "q": Multiple("g", "g"), "h": Multiple("u", "q"),
    }  # fmt: skip
    return Function(np.arctan, seed, system, bounds.bound_atan)


def _build_inverse_sine_system(sign: float, curvature: float) -> dict[str, Rule]:
    """y' = sign · g, where g = (c - curvature · u²)^(-1/2), so that g' = curvature · u · g³."""
    return {
        "y": Integral("g", sign), "g": Integral("h", curvature),
        "q": Multiple("g", "g"), "p": Multiple("u", "g"), "h": Multiple("p", "q"),
    }  # fmt: skip


@register_record
def _asin() -> Function:
    def seed(u: float, a: float, b: float) -> Seeds:
        y, g = math.asin(u), 1 / math.sqrt((1 - u) * (1 + u))
        return y, y, g, g * g, u * g, u * g * g * g

    return Function(
        np.arcsin, seed, _build_inverse_sine_system(1.0, 1.0), bounds.bound_asin, domain=_UNIT
    )


@register_record
def _acos() -> Function:
    def seed(u: float, a: float, b: float) -> Seeds:
        y, g = math.acos(u), 1 / math.sqrt((1 - u) * (1 + u))
        return y, y, g, g * g, u * g, u * g * g * g

    return Function(
        np.arccos, seed, _build_inverse_sine_system(-1.0, 1.0), bounds.bound_asin, domain=_UNIT
    )


@register_record
def _asinh() -> Function:
    def seed(u: float, a: float, b: float) -> Seeds:
        y, g = math.asinh(u), 1 / math.hypot(1.0, u)
        return y, y, g, g * g, u * g, u * g * g * g

    return Function(np.arcsinh, seed, _build_inverse_sine_system(1.0, -1.0), bounds.bound_atan)
