"""Normalisation layers. A scale or a bias may be None."""

import math

import numpy as np

from polycast.base.rounding import INFLATION
from polycast.tracing.known_ranges import multiply_in_range
from polycast.tracing.tensor import Axes, Operand, find_builder, lift_value


def batch_norm(
    x: Operand,
    mean: Operand,
    variance: Operand,
    scale: Operand,
    bias: Operand,
    epsilon: float,
    axis: int = 1,
) -> Operand:
    """With stored statistics. The four parameters start at `axis` of x."""
    x = _lift_if_parameters_vary(x, mean, variance, scale, bias)
    mean, variance, scale, bias = (
        _align_parameter(p, x, axis) for p in (mean, variance, scale, bias)
    )
    factor = (1.0 if scale is None else scale) / np.sqrt(variance + np.float64(epsilon))
    return _apply_affine(
        x - mean, factor, bias
    )  # bias - mean · factor could cancel, so it is not folded


def layer_norm(x: Operand, axes: Axes, scale: Operand, bias: Operand, epsilon: float) -> Operand:
    """Over `axes`. The scale and the bias are broadcast against x."""
    x = _lift_if_parameters_vary(x, scale, bias)
    return _apply_affine(
        rms_norm(x - np.mean(x, axes, keepdims=True), axes, scale, epsilon), None, bias
    )


def rms_norm(x: Operand, axes: Axes, scale: Operand, epsilon: float) -> Operand:
    x = _lift_if_parameters_vary(x, scale)
    mean_square = np.mean(x * x, axes, keepdims=True)
    # No element's square exceeds the sum of all squares.
    limit = math.sqrt(x.size / max(mean_square.size, 1)) * INFLATION if epsilon >= 0 else math.inf
    normalized = multiply_in_range(x, (mean_square + epsilon) ** -0.5, -limit, limit)
    return _apply_affine(normalized, scale, None)


def group_norm(x: Operand, groups: int, scale: Operand, bias: Operand, epsilon: float) -> Operand:
    """x is (batch, channels, ...). With one channel a group, this is instance normalisation."""
    if groups < 1 or x.shape[1] % groups:
        raise ValueError(f"{x.shape[1]} channels do not form {groups} groups")
    x = _lift_if_parameters_vary(x, scale, bias)
    y = layer_norm(x.reshape(len(x), groups, -1), -1, None, None, epsilon).reshape(x.shape)
    return _apply_affine(y, _align_parameter(scale, x, 1), _align_parameter(bias, x, 1))


def _lift_if_parameters_vary(x: Operand, *parameters: Operand) -> Operand:
    """If only the parameters vary, the sums over x still go in the graph, where proofs see them."""
    builder = find_builder(parameters)
    return x if builder is None else lift_value(x, builder)


def _align_parameter(parameter: Operand, x: Operand, axis: int) -> Operand:
    if parameter is None:
        return None
    trailing = x.ndim - axis % x.ndim - np.ndim(parameter)
    return np.reshape(parameter, np.shape(parameter) + (1,) * trailing)


def _apply_affine(x: Operand, scale: Operand, bias: Operand) -> Operand:
    scaled = x if scale is None else x * scale
    return scaled if bias is None else scaled + bias
