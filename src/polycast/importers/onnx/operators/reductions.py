"""Reductions, running sums, softmax and normalisation."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from polycast.importers.onnx.operators.shapes import flatten
from polycast.importers.onnx.registry import Operation, define_family
from polycast.importers.onnx.tensors import INT64
from polycast.tracing import activations
from polycast.tracing.folding import Kind
from polycast.tracing.layers.normalization import batch_norm, group_norm, layer_norm, rms_norm
from polycast.tracing.layers.pooling import average_pool
from polycast.tracing.numpy_rules.arithmetic import take_root
from polycast.tracing.tensor import Operand, Tensor

reduction = define_family("Reductions")
normalization = define_family("Softmax and normalisation")


def lp_norm(x: Operand, p: float, sum_function: Callable[[Operand], Operand]) -> Operand:
    return take_root(sum_function((x if p % 2 == 0 else np.abs(x)) ** p), p)


def _make_reduce_rule(function: Any) -> Callable[..., Operand]:
    def rule(
        op: Operation,
        x: Operand,
        _: Operand = None,
        *,
        axes: Any = None,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Operand:
        axes = op.get_integers(1, axes) or ([] if noop_with_empty_axes else range(x.ndim))
        return function(x, tuple(axes), keepdims=bool(keepdims))

    return rule


for _name, _function in {
    "Sum": np.sum,
    "Mean": np.mean,
    "Prod": np.prod,
    "SumSquare": lambda x, *axes, **forget_gate: np.sum(x * x, *axes, **forget_gate),
    "L1": lambda x, *axes, **forget_gate: np.sum(np.abs(x), *axes, **forget_gate),
    "L2": lambda x, *axes, **forget_gate: np.sqrt(np.sum(x * x, *axes, **forget_gate)),
    "LogSum": lambda x, *axes, **forget_gate: np.log(np.sum(x, *axes, **forget_gate)),
    "LogSumExp": activations.logsumexp,
}.items():
    reduction(f"Reduce{_name}")(_make_reduce_rule(_function))
reduction("ReduceMax", kind=Kind.EXACT)(_make_reduce_rule(np.max))
reduction("ReduceMin", kind=Kind.EXACT)(_make_reduce_rule(np.min))


def _argmax(x: Operand, axis: int, last: bool) -> Operand:
    return x.shape[axis] - 1 - np.argmax(np.flip(x, axis), axis) if last else np.argmax(x, axis)


@reduction("ArgMax", "ArgMin", kind=Kind.EXACT)
def _arg_extreme(
    op: Operation, x: Operand, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Operand:
    op.type = INT64
    index = _argmax(x if op.name == "ArgMax" else x * -1.0, axis, bool(select_last_index))
    return np.expand_dims(index, axis) if keepdims else index


@reduction("TopK", kind=Kind.EXACT, note="indices only of constants")
def _top_k(
    op: Operation,
    x: Operand,
    _: Operand = None,
    *,
    axis: int = -1,
    k: int = 0,
    largest: int = 1,
    sorted: int = 1,
) -> Operand:
    (count,), sign = op.get_integers(1, k), -1.0 if largest else 1.0
    if not 0 <= count <= x.shape[axis]:
        raise ValueError(f"k is {count}, on an axis of {x.shape[axis]}")
    if isinstance(x, Tensor):
        return np.take(np.sort(x * sign, axis), np.arange(count), axis) * sign
    indices = np.take(np.argsort(x * sign, axis, kind="stable"), np.arange(count), axis)
    if x.dtype.kind != "f":
        op.type = INT64  # wide enough for both results
    return np.take_along_axis(x, indices, axis), indices


@reduction("CumSum", "CumProd")
def _accumulate_axis(
    op: Operation, x: Operand, _: Operand, *, exclusive: int = 0, reverse: int = 0
) -> Operand:
    (axis,), direction = op.get_integers(1), -1 if reverse else 1
    function, neutral = (np.cumsum, 0) if op.name == "CumSum" else (np.cumprod, 1)
    x = np.moveaxis(x, axis, 0)[::direction]
    if exclusive:
        x = np.concatenate([np.full(x[:1].shape, neutral, x.dtype), x[:-1]])
    return np.moveaxis(function(x, 0)[::direction], 0, axis)


@reduction("LogCumSumExp")
def _log_cum_sum_exp(op: Operation, x: Operand, *, axis: int = 0) -> Operand:
    return activations.logcumsumexp(x, axis)


def _hardmax(x: Operand, axis: int) -> Operand:
    one_hot = np.equal(_argmax(x, axis, False)[..., None], np.arange(x.shape[axis]))
    return np.moveaxis(one_hot * 1.0, -1, axis)


@normalization("Softmax", "LogSoftmax", "Hardmax")
def _softmax(op: Operation, x: Operand, *, axis: int | None = None) -> Operand:
    function: Any = {
        "Softmax": activations.softmax, "LogSoftmax": activations.log_softmax, "Hardmax": _hardmax,
    }[op.name]  # fmt: skip
    if op.opset >= 13:
        return function(x, -1 if axis is None else axis)
    # Before opset 13 it ran over all the axes from `axis` on.
    return function(flatten(op, x, axis=1 if axis is None else axis), 1).reshape(x.shape)


@normalization("BatchNormalization", note="not in training mode")
def _batch_normalization(
    op: Operation,
    x: Operand,
    scale: Operand,
    bias: Operand,
    mean: Operand,
    variance: Operand,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    is_test: int = 0,
    training_mode: int = 0,
) -> Operand:
    if training_mode or len(op.requested) > 1 or (op.opset < 7 and not is_test):
        raise op.make_error("in training mode (it depends on the batch; export after model.eval())")
    return batch_norm(x, mean, variance, scale, bias, epsilon, axis=min(1, x.ndim - 1))


def _get_trailing_axes(axis: int, x: Operand) -> tuple[int, ...]:
    return tuple(range(range(x.ndim)[axis], x.ndim))


@normalization("LayerNormalization")
def _layer_normalization(
    op: Operation,
    x: Operand,
    scale: Operand,
    bias: Operand = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Operand:
    axes = _get_trailing_axes(axis, x)
    y = layer_norm(x, axes, scale, bias, epsilon)
    if not any(op.requested[1:]):
        return y
    return y, np.mean(x, axes, keepdims=True), (np.var(x, axes, keepdims=True) + epsilon) ** -0.5


@normalization("RMSNormalization")
def _rms_normalization(
    op: Operation,
    x: Operand,
    scale: Operand,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Operand:
    return rms_norm(x, _get_trailing_axes(axis, x), scale, epsilon)


@normalization("GroupNormalization", "InstanceNormalization")
def _group_normalization(
    op: Operation,
    x: Operand,
    scale: Operand,
    bias: Operand,
    *,
    num_groups: int = 0,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Operand:
    # Before opset 21, the scale and the bias had one entry per group.
    scale, bias = (np.repeat(p, x.shape[1] // len(p)) for p in (scale, bias))
    return group_norm(x, num_groups or x.shape[1], scale, bias, epsilon)


@normalization("LpNormalization")
def lp_normalization(op: Operation, x: Operand, *, axis: int = -1, p: int = 2) -> Operand:
    norm = lp_norm(x, p, lambda powers: np.sum(powers, axis, keepdims=True))
    return x / np.where(norm > 0, norm, 1.0)


@normalization("LRN")
def _local_response(
    op: Operation,
    x: Operand,
    *,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
) -> Operand:
    squares = (x * x).reshape(len(x), 1, x.shape[1], math.prod(x.shape[2:]))
    pads = [((size - 1) // 2, size // 2), (0, 0)]
    local = average_pool(squares, (size, 1), pads=pads, count_pads=True).reshape(x.shape)
    return x * (local * alpha + bias) ** -beta
