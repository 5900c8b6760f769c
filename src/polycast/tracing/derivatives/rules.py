"""The derivative of each function record, as a formula in the records."""

import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from polycast.tracing.tensor import Tensor, apply_function, select_by_key

# From a kink's position c: 1 where the argument is to the right of c, and 0 to its left.
type Gate = Callable[[float], Tensor]
type SlopeRule = Callable[..., Tensor]  # (argument u, value y, gate, *parameters) -> dy/du

# PyTorch's softplus drops by log1p(exp(-start)) at its threshold: 2e-9 at the default of 20.
MIN_SOFTPLUS_THRESHOLD = 20.0
SOFTPLUS_THRESHOLD_LABEL = "the threshold of softplus"


def _compute_sigmoid_slope(u: Tensor) -> Tensor:
    slope: Tensor = apply_function(u * 0.5, "sech2") * 0.25
    return slope


def _compute_clip_slope(u: Tensor, y: Tensor, gate: Gate, lower: float, upper: float) -> Tensor:
    left = gate(lower) if math.isfinite(lower) else u.lift(np.ones(u.shape))
    slope: Tensor = left - gate(upper) if math.isfinite(upper) else left
    return slope


def _compute_elu_slope(u: Tensor, y: Tensor, gate: Gate, alpha: float) -> Tensor:
    left: Tensor = apply_function(apply_function(u, "clip", -math.inf, 0.0), "exp")
    return left if alpha == 1 else u.lift(gate(0.0) + (1 - gate(0.0)) * left * alpha)


def _compute_power_slope(u: Tensor, y: Tensor, gate: Gate, exponent: float) -> Tensor:
    is_exact = Fraction(exponent) - 1 == exponent - 1
    lower: Tensor = apply_function(u, "power", exponent - 1) if is_exact else y / u
    return u.lift(lower * exponent)


def _compute_cut_softplus_slope(u: Tensor, y: Tensor, gate: Gate, start: float) -> Tensor:
    keys = np.stack([u, u.lift(np.full(u.shape, start))], axis=-1)
    slopes = np.stack([u.lift(np.ones(u.shape)), apply_function(u, "sigmoid")], axis=-1)
    with u.builder.use_label(SOFTPLUS_THRESHOLD_LABEL):
        return u.lift(select_by_key(u.lift(keys), u.lift(slopes)))


def _compute_asin_slope(u: Tensor) -> Tensor:
    slope: Tensor = apply_function((1 - u) * (1 + u), "power", -0.5)
    return slope


# `step` has no rule, because it jumps.
SLOPE_RULES: dict[str, SlopeRule] = {
    "relu": lambda u, y, gate: gate(0.0),
    "leaky_relu": lambda u, y, gate, slope: gate(0.0) + (1 - gate(0.0)) * slope,
    "abs": lambda u, y, gate: gate(0.0) * 2 - 1,
    "clip": _compute_clip_slope,
    "elu": _compute_elu_slope,
    "tanh": lambda u, y, gate: apply_function(u, "sech2"),
    "sech2": lambda u, y, gate: y * apply_function(u, "tanh") * -2,
    "sigmoid": lambda u, y, gate: _compute_sigmoid_slope(u),
    "silu": lambda u, y, gate: apply_function(u, "sigmoid") + u * _compute_sigmoid_slope(u),
    "softplus": lambda u, y, gate: apply_function(u, "sigmoid"),
    "cut_softplus": _compute_cut_softplus_slope,
    "exp": lambda u, y, gate: y,
    "expm1": lambda u, y, gate: apply_function(u, "exp"),
    "log": lambda u, y, gate: apply_function(u, "reciprocal"),
    "log1p": lambda u, y, gate: apply_function(1 + u, "reciprocal"),
    "reciprocal": lambda u, y, gate: -(y * y),
    "power": _compute_power_slope,
    "sqrt": lambda u, y, gate: apply_function(u, "power", -0.5) * 0.5,
    "sin": lambda u, y, gate: apply_function(u, "cos"),
    "cos": lambda u, y, gate: -apply_function(u, "sin"),
    "sinh": lambda u, y, gate: apply_function(u, "cosh"),
    "cosh": lambda u, y, gate: apply_function(u, "sinh"),
    "erf": lambda u, y, gate: apply_function(-(u * u), "exp") * (2 / math.sqrt(math.pi)),
    "atan": lambda u, y, gate: apply_function(1 + u * u, "reciprocal"),
    "asin": lambda u, y, gate: _compute_asin_slope(u),
    "acos": lambda u, y, gate: -_compute_asin_slope(u),
    "asinh": lambda u, y, gate: apply_function(1 + u * u, "power", -0.5),
}
