"""Sums, products, extremes and norms along axes."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from polycast.base.errors import UnsupportedError
from polycast.tracing.numpy_rules.arithmetic import take_root
from polycast.tracing.numpy_rules.choices import to_indicator
from polycast.tracing.numpy_rules.registry import Rule, register_rule
from polycast.tracing.tensor import BOOL, Operand, Tensor, select_by_key, sum_weighted


def reduce_axes(
    reduce_last_axis: Rule, x: Tensor, axis: Any = None, *, keepdims: bool = False
) -> Operand:
    """Reduce `axis` (one, several or all) with a function that reduces the last axis."""
    axes = normalize_axis_tuple(tuple(range(x.ndim)) if axis is None else axis, x.ndim)
    retained = [length for i, length in enumerate(x.shape) if i not in axes]
    indices = np.moveaxis(x.indices, axes, range(len(retained), x.ndim))
    result = reduce_last_axis(
        x.with_indices(indices.reshape(*retained, math.prod(x.shape[i] for i in axes)))
    )
    return np.expand_dims(result, axes) if keepdims else result


def _product(x: Operand) -> Operand:
    if x.shape[-1] == 0:
        return x.lift(np.ones(x.shape[:-1]))
    while (half := x.shape[-1] // 2) > 0:
        x = np.concatenate([x[..., :half] * x[..., half : 2 * half], x[..., 2 * half :]], axis=-1)
    return x[..., 0].astype(float)


def _all(x: Tensor) -> Tensor:
    return Tensor(x.builder, _product(to_indicator(x)).indices, BOOL)


def _mean(x: Tensor, lost: float = 0) -> Tensor:
    if x.shape[-1] <= lost:
        raise ValueError("too few values for a mean or a variance")
    return sum_weighted(x, 1 / (x.shape[-1] - lost))


@register_rule(np.var)
def _variance(x: Operand, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Operand:
    def reduce_last_axis(flat: Operand) -> Tensor:
        deviation = flat - _mean(flat)[..., None]
        return _mean(deviation * deviation, ddof)

    return reduce_axes(reduce_last_axis, x, axis, keepdims=keepdims)


def _argmax(x: Tensor) -> Tensor:
    indices = select_by_key(x, x.lift(np.broadcast_to(np.arange(x.shape[-1]), x.shape))).indices
    return Tensor(x.builder, indices, np.dtype(np.int64))


_REDUCTIONS: dict[Any, Rule] = {
    (np.sum,): lambda x: sum_weighted(x, 1.0),
    (np.mean,): _mean,
    (np.prod,): _product,
    (np.max, np.amax): select_by_key,
    (np.min, np.amin): lambda x: -select_by_key(-x),
    (np.argmax,): _argmax,
    (np.argmin,): lambda x: _argmax(-x.astype(float)),
    (np.all,): _all,
    (np.any,): lambda x: np.logical_not(_all(np.logical_not(x))),
}
for _functions, _reduce_last_axis in _REDUCTIONS.items():
    register_rule(*_functions)(partial(reduce_axes, _reduce_last_axis))

for _ufunc, _function in {
    np.add: np.sum, np.multiply: np.prod, np.maximum: np.max, np.minimum: np.min,
}.items():  # fmt: skip
    register_rule((_ufunc, "reduce"))(
        lambda x, axis=0, f=_function, **options: f(x, axis, **options)
    )

register_rule(np.std)(lambda *args, **kwargs: np.sqrt(_variance(*args, **kwargs)))


@register_rule(np.average)
def _average(
    x: Operand, axis: Any = None, weights: Operand = None, *, keepdims: Any = False
) -> Operand:
    if weights is None:
        return np.mean(x, axis, keepdims=keepdims)
    if np.shape(weights) != np.shape(x):
        weights = np.moveaxis(np.reshape(weights, (-1, *[1] * (np.ndim(x) - 1))), 0, axis)
    weighted = x * weights
    total = np.sum(weighted.lift(weights), axis, keepdims=keepdims)  # folded, it could cancel
    return np.sum(weighted, axis, keepdims=keepdims) / total


@register_rule(np.trace)
def _trace(x: Operand, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Operand:
    return np.sum(np.diagonal(x, offset, axis1, axis2), -1)


def _accumulate_axis(operation: Rule, x: Operand, axis: int | None = None) -> Operand:
    x = np.moveaxis(x.ravel() if axis is None else x, axis or 0, 0).astype(float)
    shift = 1
    while shift < len(x):  # doubling keeps the graph shallow
        x[shift:], shift = operation(x[shift:], x[:-shift]), 2 * shift
    return np.moveaxis(x, 0, axis or 0)


register_rule(np.cumsum)(partial(_accumulate_axis, np.add))
register_rule(np.cumprod)(partial(_accumulate_axis, np.multiply))


@register_rule(np.diff)
def _diff(
    x: Operand, n: int = 1, axis: int = -1, prepend: Operand = None, append: Operand = None
) -> Operand:
    edge = list(np.shape(x))
    edge[axis] = 1
    parts = [part for part in (prepend, x, append) if part is not None]
    x = np.concatenate([p if np.ndim(p) else np.broadcast_to(p, edge) for p in parts], axis)
    x = np.moveaxis(x, axis, 0)
    for _ in range(min(n, len(x))):
        x = x[1:] - x[:-1]
    return np.moveaxis(x, 0, axis)


@register_rule(np.sort)
def _sort(x: Operand, axis: int | None = -1) -> Operand:
    """An odd-even transposition network: n rounds of comparing neighbours."""
    x, axis = (x.ravel(), 0) if axis is None else (x, axis)
    x = np.moveaxis(x, axis, 0).astype(float)
    for start in np.arange(len(x)) % 2:
        low, high = x[start:-1:2], x[start + 1 :: 2]
        low[...], high[...] = np.minimum(low, high), np.maximum(low, high)
    return np.moveaxis(x, 0, axis)


@register_rule(np.linalg.vector_norm)
def _vector_norm(x: Operand, axis: Any = None, keepdims: Any = False, ord: Any = 2) -> Operand:
    if ord == 0:
        return np.sum(x != 0, axis, keepdims=keepdims)
    if abs(ord) == math.inf:
        return (np.max if ord > 0 else np.min)(np.abs(x), axis, keepdims=keepdims)
    powers = (x if ord % 2 == 0 else np.abs(x)) ** ord  # even powers have no kink
    return take_root(np.sum(powers, axis, keepdims=keepdims), ord)


@register_rule(np.linalg.norm)
def _norm(x: Operand, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Operand:
    if ord in (None, "fro"):
        return _vector_norm(x, axis, keepdims)
    if (x.ndim if axis is None else np.size(axis)) > 1:
        raise UnsupportedError(f"The matrix norm of order {ord} is not supported. Use 'fro'.")
    return _vector_norm(x, axis, keepdims, ord)
