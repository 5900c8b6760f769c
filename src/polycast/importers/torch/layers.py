"""Convolution, pooling, normalisation, attention, dropout and recurrent operators."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from polycast.base.errors import UnsupportedError
from polycast.importers.torch.registry import Function, register_rule, register_rules
from polycast.tracing.folding import Kind
from polycast.tracing.layers import normalization, pooling, recurrent
from polycast.tracing.layers.attention import apply_attention
from polycast.tracing.layers.convolution import convolve, convolve_transposed
from polycast.tracing.layers.windows import compute_same_padding
from polycast.tracing.tensor import Ints, Operand, apply_function


def _require_no_dropout(probability: float, training: bool = True) -> None:
    if training and probability > 0:
        raise UnsupportedError(", whose dropout is random in training mode (call model.eval())")


@register_rule(
    "dropout feature_dropout alpha_dropout feature_alpha_dropout native_dropout", Kind.EXACT
)
def _dropout(x: Operand, probability: float, training: bool | None) -> Operand:
    _require_no_dropout(probability, training is not False)
    return x


@register_rule("rrelu")
def _randomised_relu(x: Operand, lower: float, upper: float, training: bool, _: Operand) -> Operand:
    if training:
        raise UnsupportedError(", which is random in training mode (call model.eval())")
    return apply_function(x, "leaky_relu", (lower + upper) / 2)


def _apply_batched(
    function: Function, rank: int, x: Operand, *args: Any, **options: Any
) -> Operand:
    """Images of `rank` spatial axes may come without the batch's axis."""
    if x.ndim == rank + 1:
        return function(x[None], *args, **options)[0]
    return function(x, *args, **options)


@register_rule("convolution")
def _convolution(
    x: Operand,
    weights: Operand,
    bias: Operand,
    stride: Ints,
    padding: Any,
    dilation: Ints,
    transposed: bool,
    output_padding: int | Ints,
    groups: int,
) -> Operand:
    rank = weights.ndim - 2
    if isinstance(padding, str):
        lengths = x.shape[-rank:]
        padding = (
            compute_same_padding(lengths, weights.shape[2:], 1, dilation)
            if padding == "same"
            else 0
        )
    layer = partial(convolve_transposed, output_padding=output_padding) if transposed else convolve
    options = {"strides": stride, "pads": padding, "dilations": dilation, "groups": groups}
    return _apply_batched(layer, rank, x, weights, bias, **options)


@register_rule("conv1d conv2d conv3d")
def _forward_convolution(*args: Any) -> Operand:
    *first, groups = args
    return _convolution(*first, False, 0, groups)


@register_rule("conv_transpose1d conv_transpose2d conv_transpose3d")
def _transposed_convolution(*args: Any) -> Operand:
    *first, output_padding, groups, dilation = args
    return _convolution(*first, dilation, True, output_padding, groups)


def _max_pool(
    rank: int, x: Operand, kernel: Ints, stride: Ints, pads: Ints, dilation: Ints, ceil: bool
) -> Operand:
    options = {"strides": stride or kernel, "pads": pads, "dilations": dilation, "ceil_mode": ceil}
    return _apply_batched(pooling.max_pool, rank, x, kernel, **options)


def _average_pool(
    rank: int,
    x: Operand,
    kernel: Ints,
    stride: Ints,
    pads: Ints,
    ceil: bool,
    count_pads: bool,
    divisor: int | None = None,
) -> Operand:
    options = {"strides": stride or kernel, "pads": pads, "ceil_mode": ceil, "divisor": divisor}
    return _apply_batched(pooling.average_pool, rank, x, kernel, count_pads=count_pads, **options)


for _rank in (1, 2, 3):
    _adaptive = partial(_apply_batched, pooling.adaptive_pool, _rank)
    register_rules(Kind.GENERAL, {
        f"max_pool{_rank}d max_pool{_rank}d_with_indices": partial(_max_pool, _rank),
        f"avg_pool{_rank}d": partial(_average_pool, _rank),
        f"adaptive_avg_pool{_rank}d": _adaptive,
        f"adaptive_max_pool{_rank}d": partial(_adaptive, reduction=np.max),
    })  # fmt: skip


@register_rule("batch_norm _native_batch_norm_legit_functional")
def _batch_norm(
    x: Operand,
    scale: Operand,
    bias: Operand,
    mean: Operand,
    variance: Operand,
    training: bool,
    _: Operand,
    epsilon: float,
    *__: Operand,
) -> Operand:
    if training:
        raise UnsupportedError(
            ", which depends on the rest of the batch (call model.eval(), and keep "
            "track_running_stats=True)"
        )
    return normalization.batch_norm(x, mean, variance, scale, bias, epsilon)


@register_rule("_native_batch_norm_legit_no_training")
def _stored_batch_norm(*args: Any) -> Operand:
    return _batch_norm(*args[:5], False, *args[5:])


@register_rule("instance_norm")
def _instance_norm(x: Operand, *args: Any) -> Operand:
    scale, bias, _, _, own_statistics, _, epsilon, _ = args
    if own_statistics:
        return normalization.group_norm(x, x.shape[1], scale, bias, epsilon)
    return _batch_norm(x, *args)


@register_rule("_native_batch_norm_legit.no_stats")
def _unstored_batch_norm(x: Operand, scale: Operand, bias: Operand, *args: Any) -> Operand:
    """PyTorch rewrites instance normalisation as this, on a batch of one."""
    if len(x) > 1:
        return _batch_norm(x, scale, bias, None, None, *args)
    return normalization.group_norm(x, x.shape[1], scale, bias, args[-1])


@register_rule("layer_norm native_layer_norm")
def _layer_norm(
    x: Operand, shape: Ints, scale: Operand, bias: Operand, epsilon: float, *_: Operand
) -> Operand:
    return normalization.layer_norm(x, tuple(range(-len(shape), 0)), scale, bias, epsilon)


@register_rule("group_norm")
def _group_norm(
    x: Operand, groups: int, scale: Operand, bias: Operand, epsilon: float, _: Operand
) -> Operand:
    return normalization.group_norm(x, groups, scale, bias, epsilon)


@register_rule("scaled_dot_product_attention")
def _attention(
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand,
    dropout: float,
    causal: bool,
    *,
    scale: Operand,
    enable_gqa: bool,
) -> Operand:
    _require_no_dropout(dropout)
    if mask is not None and mask.dtype == bool and not isinstance(mask, np.ndarray):
        raise UnsupportedError(", with a mask that depends on the input")
    return apply_attention(query, key, value, mask=mask, causal=causal, scale=scale)[0]


_CELLS: dict[str, tuple[str, Callable[..., recurrent.Cell]]] = {
    "rnn_tanh": ("h", recurrent.RNNCell),
    "rnn_relu": ("h", partial(recurrent.RNNCell, activation=lambda x: np.maximum(x, 0.0))),
    "gru": ("rzh", recurrent.GRUCell),
    "lstm": ("ifco", recurrent.LSTMCell),
}


def _build_cell(name: str, weights: Operand, biases: Operand) -> recurrent.Cell:
    """`weights` are for the input, for the state and, in some LSTMs, for the projection."""
    order, make = _CELLS[name]
    gates = recurrent.split_gates(order, weights[0].T, weights[1].T, *biases)
    return make(gates, projection=weights[2].T) if len(weights) == 3 else make(gates)


def _run_cell(name: str, x: Operand, state: Operand, *parameters: Any) -> Operand:
    cell = _build_cell(name, parameters[:2], parameters[2:])
    _, new = recurrent.run_sequence(cell, x[None], state if name == "lstm" else [state])
    return new if name == "lstm" else new[0]


def _run_recurrent_layers(
    name: str,
    x: Operand,
    state: Operand,
    parameters: Any,
    biased: bool,
    depth: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Operand:
    _require_no_dropout(dropout, training and depth > 1)
    initial, directions = state if name == "lstm" else [state], 1 + bidirectional
    count, finals = len(parameters) // (depth * directions), []
    x = x.swapaxes(0, 1) if batch_first else x
    for layer in range(depth):
        outputs = []
        for k in range(layer * directions, (layer + 1) * directions):
            own = list(parameters[k * count : (k + 1) * count])
            biases = [own.pop(2), own.pop(2)] if biased else []
            cell, start = _build_cell(name, own, biases), [part[k] for part in initial]
            y, final = recurrent.run_sequence(cell, x, start, reverse=k % directions == 1)
            outputs.append(y)
            finals.append(final)
        x = np.concatenate(outputs, -1)
    return [x.swapaxes(0, 1) if batch_first else x, *map(np.stack, zip(*finals, strict=True))]


for _name in _CELLS:
    register_rule(f"{_name}.input")(partial(_run_recurrent_layers, _name))
    register_rule(f"{_name}_cell")(partial(_run_cell, _name))


@register_rule("rms_norm", first="dtype")
def _rms_norm(
    dtype: Any, x: Operand, shape: Ints, scale: Operand, epsilon: float | None
) -> Operand:
    if epsilon is None:  # half precision is computed in single
        epsilon = float(np.finfo(np.float64 if dtype.itemsize == 8 else np.float32).eps)
    return normalization.rms_norm(x, tuple(range(-len(shape), 0)), scale, epsilon)
