"""Arithmetic, and the elementwise functions of NumPy and scipy.special."""

import math
from functools import partial
from typing import Any

import numpy as np

from polycast.base.symbolic import find_symbolic
from polycast.tracing.numpy_rules.registry import as_operand, register_rule
from polycast.tracing.tensor import (
    BOOL,
    FLOAT64,
    NeedsValueError,
    Operand,
    Tensor,
    apply_function,
    as_constant,
    combine_linear,
    is_boolean,
    multiply_tensors,
)


@register_rule(np.add)
def _add(a: Operand, b: Operand) -> Operand:
    if not isinstance(a, Tensor):
        a, b = b, a
    if is_boolean(a) and is_boolean(b):
        return a | b
    return (
        combine_linear([(a, 1.0), (b, 1.0)])
        if isinstance(b, Tensor)
        else combine_linear([(a, 1.0)], b)
    )


@register_rule(np.subtract)
def _subtract(a: Operand, b: Operand) -> Tensor:
    if not isinstance(b, Tensor):
        return combine_linear([(a, 1.0)], -as_constant(b))
    return (
        combine_linear([(a, 1.0), (b, -1.0)])
        if isinstance(a, Tensor)
        else combine_linear([(b, -1.0)], a)
    )


@register_rule(np.multiply)
def _multiply(a: Operand, b: Operand) -> Tensor:
    if not isinstance(a, Tensor):
        a, b = b, a
    product = multiply_tensors(a, b) if isinstance(b, Tensor) else combine_linear([(a, b)])
    product.dtype = BOOL if is_boolean(a) and is_boolean(b) else FLOAT64
    return product


@register_rule(np.divide)
def _divide(a: Operand, b: Operand) -> Operand:
    return _multiply(a, apply_function(b, "reciprocal"))


@register_rule(np.power, np.float_power)
def _power(base: Operand, exponent: Operand) -> Operand:
    if isinstance(exponent, Tensor):
        return np.exp(exponent * np.log(exponent.lift(base)))
    exponent = as_constant(exponent)
    if exponent.ndim == 0:
        return _raise_to_scalar(base, float(exponent))
    base, exponent = np.broadcast_arrays(base, exponent)
    result = base.astype(float)
    for value in np.unique(exponent):
        result[exponent == value] = _raise_to_scalar(base[exponent == value], float(value))
    return result


def take_root(x: Operand, degree: float) -> Operand:
    """A proof allows for rounding in a weight, but not in an exponent such as 1/3."""
    return x ** (1 / degree) if abs(math.frexp(degree)[0]) == 0.5 else np.exp(np.log(x) / degree)


def _raise_to_scalar(x: Tensor, exponent: float) -> Operand:
    if not exponent.is_integer():
        return (
            apply_function(x, "sqrt") if exponent == 0.5 else apply_function(x, "power", exponent)
        )
    if exponent < 0:
        return _raise_to_scalar(apply_function(x, "reciprocal"), -exponent)
    if exponent == 0:
        return np.ones_like(x)
    result = x.astype(float)
    for bit in f"{int(exponent):b}"[1:]:  # square and multiply: exact at 0, unlike a series
        result = multiply_tensors(result, result)
        if bit == "1":
            result = multiply_tensors(result, x)
    return result


for _function, _name in {
    np.tanh: "tanh", np.exp: "exp", np.expm1: "expm1", np.log: "log", np.log1p: "log1p",
    np.sqrt: "sqrt", np.reciprocal: "reciprocal", np.sin: "sin", np.cos: "cos", np.sinh: "sinh",
    np.cosh: "cosh", np.arctan: "atan", np.arcsin: "asin", np.arccos: "acos", np.arcsinh: "asinh",
    np.abs: "abs", np.fabs: "abs", "expit": "sigmoid", "erf": "erf", "expm1": "expm1",
    "log1p": "log1p",
}.items():  # fmt: skip
    register_rule(_function)(partial(apply_function, name=_name))

_FORMULAS: dict[Any, Any] = {
    np.negative: lambda x: x * -1.0,
    np.positive: np.copy,
    np.conjugate: np.copy,
    np.square: lambda x: x * x,
    np.cbrt: lambda x: np.sign(x) * take_root(np.abs(x), 3),
    np.tan: lambda x: np.sin(x) / np.cos(x),
    # The half-angle form is smooth everywhere but on the cut, y = 0 with x <= 0.
    np.arctan2: lambda y, x: 2 * np.arctan(y / (np.hypot(x, y) + x)),
    np.arctanh: lambda x: (np.log1p(x) - np.log1p(-x)) * 0.5,
    np.arccosh: lambda x: np.log(x + np.sqrt(x - 1) * np.sqrt(x + 1)),
    np.exp2: lambda x: np.exp(x * math.log(2)),
    np.log2: lambda x: np.log(x) / math.log(2),
    np.log10: lambda x: np.log(x) / math.log(10),
    np.deg2rad: lambda x: x * (math.pi / 180),
    np.radians: np.deg2rad,
    np.rad2deg: lambda x: x * (180 / math.pi),
    np.degrees: np.rad2deg,
    np.hypot: lambda a, b: np.sqrt(a * a + b * b),
    np.logaddexp: lambda a, b: a + apply_function(b - a, "softplus"),
    "xlogy": lambda x, y: np.where(x == 0, 0.0, x * np.log(y)),
    "xlog1py": lambda x, y: np.where(x == 0, 0.0, x * np.log1p(y)),
    "exprel": lambda x: np.where(x == 0, 1.0, np.expm1(x) / x),
    np.sinc: lambda x: np.where(x == 0, 1.0, np.sin(x * math.pi) / (x * math.pi)),
    "erfc": lambda x: 1 - apply_function(x, "erf"),
    "ndtr": lambda x: apply_function(x * math.sqrt(0.5), "erf") * 0.5 + 0.5,
    "logit": lambda x: np.log(x) - np.log1p(-x),
    "log_expit": lambda x: -apply_function(-x, "softplus"),
    "exp2": np.exp2,
    "exp10": lambda x: np.exp(x * math.log(10)),
    "cbrt": np.cbrt,
}
for _function, _formula in _FORMULAS.items():
    register_rule(_function)(_formula)


@register_rule(np.polyval)
def _polyval(coefficients: Operand, x: Operand) -> Operand:
    x = find_symbolic([x, coefficients]).lift(x)
    value = np.zeros_like(x)
    for coefficient in coefficients:
        value = value * x + coefficient
    return value


@register_rule(np.interp)
def _interp(x: Operand, xp: Operand, fp: Operand) -> Operand:
    """The first value, plus each segment's rise times how much of the segment lies left of x."""
    if isinstance(xp, Tensor):
        raise NeedsValueError
    xp, fp = as_constant(xp), as_operand(fp) * 1.0
    if not (np.diff(xp) > 0).all():
        raise ValueError("np.interp needs increasing points")
    covered = np.clip((np.expand_dims(x, -1) - xp[:-1]) / np.diff(xp), 0.0, 1.0)
    return np.sum(covered * np.diff(fp), -1) + fp[0]
