"""TFLite's float operators. Images are (batch, height, width, channels).

A rule takes the node's inputs, then its options. `fields` lists the options table's fields in the
schema's order, as name:type[=default], with the type codes of `struct` and v for a vector.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from polycast.base.errors import UnsupportedError
from polycast.tracing import activations
from polycast.tracing.builder import check_size
from polycast.tracing.folding import Kind
from polycast.tracing.layers.convolution import convolve, convolve_transposed
from polycast.tracing.layers.pooling import average_pool, max_pool
from polycast.tracing.layers.windows import compute_same_padding
from polycast.tracing.tensor import Operand, apply_function

type Function = Callable[..., Operand]


class Rule(NamedTuple):
    function: Function
    kind: Kind
    fields: str
    settings: tuple[int, ...]  # the inputs that are shapes, axes or indices, and must be constant


RULES: dict[str, Rule] = {}

# The option `activation` is applied to the result. 0 is none.
FUSED_ACTIVATIONS: dict[int, Function] = {
    1: lambda x: np.maximum(x, 0.0),
    2: lambda x: np.clip(x, -1.0, 1.0),
    3: lambda x: np.clip(x, 0.0, 6.0),
}
_SAME = 0  # the padding; 1 is VALID
_WINDOW = "padding:b stride_w:i stride_h:i"
_DILATION = "dilation_w:i=1 dilation_h:i=1"


def register_rule(
    names: str, kind: Kind = Kind.GENERAL, fields: str = "", settings: tuple[int, ...] = ()
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        RULES.update(dict.fromkeys(names.split(), Rule(function, kind, fields, settings)))
        return function

    return register


def _divide(a: Operand, b: Operand) -> Operand:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b  # integers truncate


register_rule("ADD", Kind.SUM, "activation:b")(np.add)
register_rule("SUB", Kind.SUM, "activation:b")(np.subtract)
register_rule("MUL", Kind.PRODUCT, "activation:b")(np.multiply)
register_rule("DIV", Kind.PRODUCT, "activation:b")(_divide)
register_rule("POW", Kind.POWER)(np.power)
register_rule("LEAKY_RELU", fields="alpha:f")(lambda x, alpha: activations.prelu(x, alpha))
register_rule("GELU", fields="approximate:?")(activations.gelu)
register_rule("SOFTMAX", fields="beta:f")(
    lambda x, beta: activations.softmax(x if beta == 1 else x * beta)
)

_FUNCTIONS: dict[Kind, dict[str, Operand]] = {
    Kind.GENERAL: {
        "EXP": np.exp, "LOG": np.log, "SIN": np.sin, "COS": np.cos, "TANH": np.tanh,
        "SQRT": np.sqrt, "SQUARE": np.square, "ATAN2": np.arctan2, "RSQRT": lambda x: x**-0.5,
        "LOGISTIC": activations.sigmoid, "HARD_SWISH": activations.hard_swish,
        "LOG_SOFTMAX": activations.log_softmax, "PRELU": activations.prelu,
        "ELU": lambda x: apply_function(x, "elu", 1.0),
        "SQUARED_DIFFERENCE": lambda a, b: np.square(a - b),
        "ADD_N": lambda *parts: reduce(np.add, parts),
    },
    Kind.EXACT: {
        "NEG": np.negative, "ABS": np.abs, "SIGN": np.sign, "MAXIMUM": np.maximum,
        "MINIMUM": np.minimum, "LESS": np.less, "LESS_EQUAL": np.less_equal, "GREATER": np.greater,
        "GREATER_EQUAL": np.greater_equal, "EQUAL": np.equal, "NOT_EQUAL": np.not_equal,
        "LOGICAL_AND": np.logical_and, "LOGICAL_OR": np.logical_or, "LOGICAL_NOT": np.logical_not,
        "RELU": FUSED_ACTIVATIONS[1], "RELU_N1_TO_1": FUSED_ACTIVATIONS[2],
        "RELU6": FUSED_ACTIVATIONS[3], "RELU_0_TO_1": lambda x: np.clip(x, 0.0, 1.0),
        "SELECT_V2": np.where,
        "SELECT": lambda c, a, b: np.where(c.reshape(c.shape + (1,) * (a.ndim - c.ndim)), a, b),
        "CAST DEQUANTIZE": lambda x: x,  # every result is converted to its declared type
    },
    Kind.SHAPE: {
        "SHAPE": lambda x: np.array(x.shape), "RANK": np.ndim,
        "ZEROS_LIKE": lambda x: np.zeros(x.shape),
    },
}  # fmt: skip
_function: Operand
for _kind, _functions in _FUNCTIONS.items():
    for _names, _function in _functions.items():
        register_rule(_names, _kind)(_function)


def _reduce_axes(function: Function, x: Operand, axes: Operand, keep_dims: bool) -> Operand:
    return function(x, tuple({range(x.ndim)[axis] for axis in axes.flat}), keepdims=keep_dims)


for _name, _function in {
    "SUM": np.sum, "MEAN": np.mean, "REDUCE_PROD": np.prod, "REDUCE_MAX": np.max,
    "REDUCE_MIN": np.min,
}.items():  # fmt: skip
    register_rule(_name, Kind.GENERAL, "keep_dims:?", (1,))(partial(_reduce_axes, _function))
register_rule("ARG_MAX", Kind.EXACT, "", (1,))(lambda x, axis: np.argmax(x, axis.item()))
register_rule("ARG_MIN", Kind.EXACT, "", (1,))(lambda x, axis: np.argmin(x, axis.item()))


@register_rule("L2_NORMALIZATION", fields="activation:b")
def _l2_normalization(x: Operand) -> Operand:
    return x * np.maximum(np.sum(x * x, -1, keepdims=True), 1e-12) ** -0.5


@register_rule("FULLY_CONNECTED", Kind.MATMUL, "activation:b weights_format:b keep_dims:?")
def _fully_connected(
    x: Operand, weights: Operand, bias: Operand = None, *, weights_format: int, keep_dims: bool
) -> Operand:
    if weights_format:
        raise UnsupportedError("with shuffled weights")
    y = (x if keep_dims else x.reshape(-1, weights.shape[1])) @ weights.T
    return y if bias is None else y + bias


@register_rule("BATCH_MATMUL", Kind.MATMUL, "adjoint_a:? adjoint_b:?")
def _batch_matmul(a: Operand, b: Operand, *, adjoint_a: bool, adjoint_b: bool) -> Operand:
    return (a.mT if adjoint_a else a) @ (b.mT if adjoint_b else b)


def _apply_window(
    layer: Function,
    x: Operand,
    kernel: tuple[int, ...],
    padding: int,
    stride_w: int,
    stride_h: int,
    dilation_w: int = 1,
    dilation_h: int = 1,
) -> Operand:
    strides, dilations = (stride_h, stride_w), (dilation_h, dilation_w)
    pads = compute_same_padding(x.shape[1:3], kernel, strides, dilations) if padding == _SAME else 0
    y = layer(np.moveaxis(x, -1, 1), strides=strides, pads=pads, dilations=dilations)
    return np.moveaxis(y, 1, -1)


@register_rule("CONV_2D", fields=f"{_WINDOW} activation:b {_DILATION}")
def _conv_2d(x: Operand, weights: Operand, bias: Operand = None, **window: int) -> Operand:
    groups = x.shape[-1] // weights.shape[-1]
    layer = partial(convolve, weights=np.moveaxis(weights, -1, 1), bias=bias, groups=groups)
    return _apply_window(layer, x, weights.shape[1:3], **window)


@register_rule("DEPTHWISE_CONV_2D", fields=f"{_WINDOW} _:i activation:b {_DILATION}")
def _depthwise_conv_2d(
    x: Operand, weights: Operand, bias: Operand = None, **window: int
) -> Operand:
    return _conv_2d(x, np.swapaxes(weights, 0, -1), bias, **window)


def _pool_2d(pool: Function, x: Operand, *, width: int, height: int, **window: int) -> Operand:
    return _apply_window(partial(pool, kernel=(height, width)), x, (height, width), **window)


for _name, _function in {"MAX_POOL_2D": max_pool, "AVERAGE_POOL_2D": average_pool}.items():
    register_rule(_name, fields=f"{_WINDOW} width:i height:i activation:b")(
        partial(_pool_2d, _function)
    )


@register_rule("TRANSPOSE_CONV", fields=f"{_WINDOW} activation:b", settings=(0,))
def _transpose_conv(
    shape: Operand,
    weights: Operand,
    x: Operand,
    bias: Operand = None,
    *,
    padding: int,
    stride_w: int,
    stride_h: int,
) -> Operand:
    """The transpose of the convolution that maps `shape` to that of x."""
    strides, kernel, lengths = (stride_h, stride_w), weights.shape[1:3], shape[1:3].tolist()
    before = np.array(compute_same_padding(lengths, kernel, strides))[:, 0] * (padding == _SAME)
    excess = (np.array(x.shape[1:3]) - 1) * strides + kernel - lengths
    pads = np.stack([before, excess - before], axis=1)
    filters = np.moveaxis(weights, -1, 0)
    y = convolve_transposed(np.moveaxis(x, -1, 1), filters, bias, strides=strides, pads=pads)
    return np.moveaxis(y, 1, -1)


register_layout = partial(register_rule, kind=Kind.EXACT)

register_layout("TRANSPOSE", settings=(1,))(np.transpose)
register_layout("TILE", settings=(1,))(np.tile)
register_layout("EXPAND_DIMS", settings=(1,))(lambda x, axis: np.expand_dims(x, axis.item()))
register_layout("REVERSE_V2", settings=(1,))(lambda x, axes: np.flip(x, tuple(axes.flat)))
register_layout("SQUEEZE", fields="axes:v")(lambda x, axes: np.squeeze(x, tuple(axes) or None))
register_layout("CONCATENATION", fields="axis:i activation:b")(
    lambda *parts, axis: np.concatenate(parts, axis)
)
register_layout("PACK", fields="_:i axis:i")(lambda *parts, axis: np.stack(parts, axis))
register_layout("UNPACK", fields="_:i axis:i")(lambda x, axis: list(np.moveaxis(x, axis, 0)))
register_layout("SPLIT", fields="count:i", settings=(0,))(
    lambda axis, x, count: np.split(x, count, axis.item())
)


@register_layout("RESHAPE", fields="new_shape:v", settings=(1,))
def _reshape(x: Operand, shape: Operand = None, *, new_shape: list[int]) -> Operand:
    return x.reshape(new_shape if shape is None or shape.ndim != 1 else shape.tolist())


@register_layout("BROADCAST_TO", settings=(1,))
def _broadcast_to(x: Operand, shape: Operand) -> Operand:
    check_size(math.prod(shape.tolist()))
    return np.broadcast_to(x, shape.tolist())


register_layout("FILL", settings=(0,))(lambda shape, value: _broadcast_to(value, shape))


@register_layout("SPLIT_V", settings=(1, 2))
def _split_v(x: Operand, sizes: Operand, axis: Operand) -> Operand:
    sizes = np.where(sizes < 0, x.shape[axis.item()] - sizes[sizes >= 0].sum(), sizes)
    return np.split(x, np.cumsum(sizes)[:-1], axis.item())


@register_layout("GATHER", fields="axis:i batch_dims:i", settings=(1,))
def _gather(x: Operand, indices: Operand, *, axis: int, batch_dims: int) -> Operand:
    if batch_dims:
        raise UnsupportedError("with batch_dims")
    return np.take(x, indices, axis)


@register_layout("SLICE", settings=(1, 2))
def _slice(x: Operand, starts: Operand, sizes: Operand) -> Operand:
    pairs = zip(starts, sizes, strict=True)
    return x[tuple(slice(start, None if size < 0 else start + size) for start, size in pairs)]


@register_layout(
    "STRIDED_SLICE",
    fields="no_start:i no_stop:i ellipsis:i new_axis:i shrink:i is_offset:?",
    settings=(1, 2, 3),
)
def _strided_slice(
    x: Operand, starts: Operand, stops: Operand, steps: Operand, *, is_offset: bool, **masks: int
) -> Operand:
    """Bit i of each mask applies to entry i of the key."""
    key: list[object] = []
    for i, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        bit = {name: mask >> i & 1 for name, mask in masks.items()}
        if bit["ellipsis"] or bit["new_axis"] or bit["shrink"]:
            key.append(... if bit["ellipsis"] else None if bit["new_axis"] else int(start))
        else:
            stop = None if bit["no_stop"] else stop + start * is_offset
            key.append(slice(None if bit["no_start"] else start, stop, step))
    return x[tuple(key)]


@register_layout("PAD PADV2", settings=(1,))
def _pad(x: Operand, widths: Operand, value: Operand = 0) -> Operand:
    check_size(math.prod((x.shape + widths.sum(axis=1, dtype=np.int64)).tolist()))
    is_inside = np.pad(np.ones(x.shape, bool), widths)
    return np.where(is_inside, np.pad(x, widths), np.reshape(value, ()))


@register_layout("MIRROR_PAD", fields="mode:b", settings=(1,))
def _mirror_pad(x: Operand, widths: Operand, *, mode: int) -> Operand:
    return np.pad(x, widths, "symmetric" if mode else "reflect")


@register_layout("SPACE_TO_BATCH_ND", settings=(1, 2))
def _space_to_batch(x: Operand, block: Operand, widths: Operand) -> Operand:
    """With BATCH_TO_SPACE_ND, this is how a dilated convolution is often stored."""
    rank, x = len(block), _pad(x, np.pad(widths, [(1, 1), (0, 0)]))
    lengths = np.array(x.shape[1:-1]) // block
    x = x.reshape(len(x), *np.stack([lengths, block], axis=1).flat, -1)
    x = np.moveaxis(x, range(2, 2 * rank + 1, 2), range(rank))
    return x.reshape(-1, *lengths, x.shape[-1])


@register_layout("BATCH_TO_SPACE_ND", settings=(1, 2))
def _batch_to_space(x: Operand, block: Operand, crops: Operand) -> Operand:
    rank, lengths = len(block), np.array(x.shape[1:-1]) * block
    x = np.moveaxis(x.reshape(*block, -1, *x.shape[1:]), range(rank), range(2, 2 * rank + 1, 2))
    x = x.reshape(len(x), *lengths, -1)
    return x[(slice(None), *(slice(before, -after or None) for before, after in crops))]
