"""Activations that are formulas in the elementwise functions, for tensors and constants alike."""

import math

import numpy as np

from polycast.graph.nodes import MAX_PIVOT_DEFICIT
from polycast.tracing.builder import check_size
from polycast.tracing.known_ranges import apply_on_range, multiply_in_range
from polycast.tracing.numpy_rules import reduce_axes
from polycast.tracing.tensor import Axes, Operand, Tensor, apply_function, select_by_key


def sigmoid(x: Operand) -> Operand:
    return apply_function(x, "sigmoid")


def silu(x: Operand) -> Operand:
    return apply_function(x, "silu")


def mish(x: Operand) -> Operand:
    return x * np.tanh(apply_function(x, "softplus"))


def softsign(x: Operand) -> Operand:
    return x / (1 + np.abs(x))


def selu(
    x: Operand, alpha: float = 1.6732632423543772, scale: float = 1.0507009873554805
) -> Operand:
    return apply_function(x, "elu", alpha) * scale


def celu(x: Operand, alpha: float = 1.0) -> Operand:
    if alpha < 0:  # x / alpha changes side
        return np.maximum(x, 0.0) + np.expm1(np.minimum(x, 0.0) / alpha) * alpha
    return apply_function(x / alpha, "elu", 1.0) * alpha


def hard_sigmoid(x: Operand, slope: float = 1 / 6, offset: float = 0.5) -> Operand:
    return np.clip(x * slope + offset, 0.0, 1.0)


def hard_swish(x: Operand) -> Operand:
    return x * hard_sigmoid(x)


def prelu(x: Operand, slope: Operand) -> Operand:
    if not isinstance(slope, Tensor) and np.size(slope) == 1:
        return apply_function(x, "leaky_relu", float(np.ravel(slope)[0]))
    positive = np.maximum(x, 0.0)  # one kink, so that both parts take the same side of it
    return positive + (x - positive) * slope


def gelu(x: Operand, approximate: bool = False) -> Operand:
    if approximate:  # (1 + tanh z) / 2 = σ(2z), which keeps its digits for negative z
        return x * apply_function((x + x**3 * 0.044715) * math.sqrt(8 / math.pi), "sigmoid")
    return x * (apply_function(x * math.sqrt(0.5), "erf") * 0.5 + 0.5)


def _select_pivot(x: Operand, axis: Axes) -> Operand:
    """The largest entry along `axis`. Subtracting it keeps exponentials in range."""
    if isinstance(x, Tensor):
        return reduce_axes(lambda flat: select_by_key(flat, free=True), x, axis, keepdims=True)
    return np.max(x, axis, keepdims=True)


def _exponentiate_shifted(shifted: Operand, name: str = "exp") -> Operand:
    return apply_on_range(shifted, name, upper=MAX_PIVOT_DEFICIT)


def _normalize_weights(weights: Operand, total: Operand) -> Operand:
    """Return weights / total, where the total includes the pivot's own term exp(0)."""
    if not isinstance(total, Tensor):
        return weights / total
    return multiply_in_range(weights, apply_on_range(total, "reciprocal", lower=1.0), 0.0, 1.0)


def _find_unmasked(x: Operand) -> Operand:
    return (x.builder.get_constant_values(x.indices) if isinstance(x, Tensor) else x) != -np.inf


def _exponentiate_masked(x: Operand, axis: Axes, allowed: Operand) -> tuple[Operand, Operand]:
    """The pivot, and exp(x - pivot) with zeros where it is not allowed. Each masked entry gives
    way to an allowed one, so that no infinity enters the graph."""
    coordinates = np.arange(x.size).reshape(x.shape)
    stand_in = np.ravel(x)[np.where(allowed, coordinates, 0).max(axis, keepdims=True)]
    x = np.where(allowed, x, np.where(allowed.any(axis, keepdims=True), stand_in, 0.0))
    pivot = _select_pivot(x, axis)
    return pivot, np.where(allowed, _exponentiate_shifted(x - pivot), 0.0)


def softmax(x: Operand, axis: Axes = -1, allowed: Operand = True) -> Operand:
    """Entries that are -inf, or that the constant mask `allowed` rules out, get weight 0, even if
    all in a row do."""
    if np.all(allowed := allowed & _find_unmasked(x)):
        weights = _exponentiate_shifted(x - _select_pivot(x, axis))
        total = np.sum(weights, axis, keepdims=True)
        return _normalize_weights(weights, total)
    _, weights = _exponentiate_masked(x, axis, allowed)
    total = np.sum(weights, axis, keepdims=True)
    return _normalize_weights(weights, np.where(allowed.any(axis, keepdims=True), total, 1.0))


def log_softmax(x: Operand, axis: Axes = -1) -> Operand:
    pivot, rest = _split_logsumexp(x, axis)
    return (x - pivot) - rest


def logsumexp(x: Operand, axis: Axes = -1, keepdims: bool = False) -> Operand:
    result = np.add(*_split_logsumexp(x, axis))
    return result if keepdims else np.squeeze(result, axis)


def logcumsumexp(x: Operand, axis: int) -> Operand:
    """The running logsumexp along `axis`. Entries that are -inf contribute nothing."""
    x = np.moveaxis(x, axis, -1)
    check_size(x.size * x.shape[-1])
    prefixes = np.where(np.tri(x.shape[-1], dtype=bool), x[..., None, :], -np.inf)
    return np.moveaxis(logsumexp(prefixes) if x.size else x, -1, axis)


def _split_logsumexp(x: Operand, axis: Axes) -> tuple[Operand, Operand]:
    """Two terms whose sum is log Σ exp."""
    if np.all(allowed := _find_unmasked(x)):
        pivot = _select_pivot(x, axis)
        return pivot, _log_sum_shifted(x - pivot, axis)
    pivot, weights = _exponentiate_masked(x, axis, allowed)
    least_total = float(allowed.any(axis).all())
    return pivot, apply_on_range(np.sum(weights, axis, keepdims=True), "log", lower=least_total)


def _log_sum_shifted(shifted: Operand, axis: Axes) -> Operand:
    """log Σ exp, where the largest entry is 0. It keeps its digits when the others are tiny."""
    if not isinstance(shifted, Tensor):
        return np.log(np.sum(np.exp(shifted), axis, keepdims=True))

    def reduce_last_axis(flat: Operand) -> Operand:
        # Every element of `excess` equals Σ exp - 1. At the largest entry nothing cancels.
        terms, excess = _exponentiate_shifted(flat), _exponentiate_shifted(flat, "expm1")
        excess[..., 1:] += np.cumsum(terms[..., :-1], -1)
        excess[..., :-1] += np.cumsum(terms[..., :0:-1], -1)[..., ::-1]
        selected = select_by_key(flat, excess, free=True)
        return apply_on_range(selected, "log1p", lower=0.0)

    return reduce_axes(reduce_last_axis, shifted, axis, keepdims=True)
