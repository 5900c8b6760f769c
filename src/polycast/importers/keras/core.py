"""Dense, activation, merging, normalisation and attention layers."""

from functools import reduce
from typing import Any

import numpy as np

from polycast.base.errors import ModelError, UnsupportedError
from polycast.importers.keras.activations import get_activation, relu
from polycast.importers.keras.layer import LAYERS, Layer, Rule, register_rule
from polycast.tracing import activations
from polycast.tracing.builder import check_size
from polycast.tracing.layers import normalization
from polycast.tracing.layers.attention import apply_attention
from polycast.tracing.tensor import Operand, apply_function

KERAS_EPSILON = 1e-7


def add_bias(layer: Layer, y: Operand, bias: list[Operand]) -> Operand:
    """`bias` holds the layer's last weights: one array if it uses a bias, else none."""
    if len(bias) != bool(layer.get("use_bias", True)):
        raise ValueError("the stored weights do not fit the layer")
    return y + bias[0] if bias else y


@register_rule("Dense")
def _dense(layer: Layer, x: Operand) -> Operand:
    kernel, *bias = layer.get_weights()
    return get_activation(layer)(add_bias(layer, x @ kernel, bias))


@register_rule("EinsumDense")
def _einsum_dense(layer: Layer, x: Operand) -> Operand:
    kernel, *bias = layer.get_weights()
    y = np.einsum(layer["equation"], x, kernel)
    return get_activation(layer)(y + bias[0] if layer["bias_axes"] else y)


@register_rule("Embedding")
def _embedding(layer: Layer, indices: Operand) -> Operand:
    (table,) = layer.get_weights()
    rows = indices.builder.get_constant_values(indices.indices)
    if np.isnan(rows).any():
        raise UnsupportedError(
            f"{layer.title} is looked up with an input that varies. Hold that input constant, "
            "with fixed= or --fix."
        )
    if not ((rows >= 0) & (rows < len(table))).all():
        raise ModelError(
            f"{layer.title} has {len(table)} rows. Fix its input to numbers below that."
        )
    check_size(rows.size * table.shape[1])
    return indices.lift(table[rows.astype(np.int64)])


@register_rule(
    "InputLayer", "Identity", "ActivityRegularization", "Dropout", "AlphaDropout", "GaussianNoise",
    "GaussianDropout", "SpatialDropout1D", "SpatialDropout2D", "SpatialDropout3D",
)  # fmt: skip
def _inference_identity(layer: Layer, x: Operand) -> Operand:
    for option in ("data_format", "l1", "l2"):
        layer.get(option)
    return x


@register_rule("Flatten")
def _flatten(layer: Layer, x: Operand) -> Operand:
    if layer["data_format"] == "channels_first" and x.ndim > 1:
        x = np.moveaxis(x, 1, -1)
    return x.reshape(len(x), -1)


def _make_merge_rule(combine: Rule) -> Rule:
    def merge_inputs(layer: Layer, inputs: Any) -> Operand:
        rank = max(x.ndim for x in inputs)  # a shorter shape gains axes after the batch's
        return combine([np.expand_dims(x, tuple(range(1, 1 + rank - x.ndim))) for x in inputs])

    return merge_inputs


def _normalize_l2(x: Operand, axis: Any, epsilon: float) -> Operand:
    return x * np.maximum(np.sum(x * x, axis, keepdims=True), epsilon**2) ** -0.5


@register_rule("Dot")
def _dot(layer: Layer, inputs: Any) -> Operand:
    axes = np.broadcast_to(layer["axes"], 2).tolist()
    a, b = (np.moveaxis(x, axis, -1) for x, axis in zip(inputs, axes, strict=True))
    floor = layer.get("norm_floor", KERAS_EPSILON)
    if layer["normalize"]:
        a, b = _normalize_l2(a, -1, floor), _normalize_l2(b, -1, floor)
    y = np.stack([np.tensordot(left, right, (-1, -1)) for left, right in zip(a, b, strict=True)])
    return y[:, None] if y.ndim == 1 else y


LAYERS |= {
    "Activation": lambda layer, x: get_activation(layer)(x),
    "ReLU": lambda layer, x: relu(
        x, *(layer[k] for k in ("negative_slope", "max_value", "threshold"))
    ),
    "LeakyReLU": lambda layer, x: relu(x, layer["negative_slope"]),
    "PReLU": lambda layer, x: activations.prelu(x, layer.get_weights()[0]),
    "ELU": lambda layer, x: apply_function(x, "elu", layer.get("alpha", 1.0)),
    "Softmax": lambda layer, x: activations.softmax(x, _get_axes(layer, x) or None),
    "Reshape": lambda layer, x: x.reshape(len(x), *layer["target_shape"]),
    "Permute": lambda layer, x: x.transpose(0, *layer["dims"]),
    "RepeatVector": lambda layer, x: np.repeat(x[:, None], layer["n"], 1),
    "UnitNormalization": lambda layer, x: _normalize_l2(
        x, _get_axes(layer, x), layer.get("norm_floor", 1e-12)
    ),
    "Concatenate": lambda layer, inputs: np.concatenate(inputs, layer["axis"]),
    "Add": _make_merge_rule(lambda inputs: reduce(np.add, inputs)),
    "Subtract": _make_merge_rule(lambda inputs: np.subtract(*inputs)),
    "Multiply": _make_merge_rule(lambda inputs: reduce(np.multiply, inputs)),
    "Average": _make_merge_rule(lambda inputs: reduce(np.add, inputs) / len(inputs)),
    "Maximum": _make_merge_rule(lambda inputs: reduce(np.maximum, inputs)),
    "Minimum": _make_merge_rule(lambda inputs: reduce(np.minimum, inputs)),
}


def _get_axes(layer: Layer, x: Operand) -> tuple[int, ...]:
    provided = layer["axis"]
    return () if provided is None else tuple(sorted(range(x.ndim)[i] for i in np.ravel(provided)))


def _align_with_axes(axes: tuple[int, ...], x: Operand, values: Any) -> Operand:
    """`values`, whose axes are the last of `axes`, ready to be broadcast against x."""
    if values is None:
        return None
    values = np.broadcast_to(values, [x.shape[axis] for axis in axes])
    return np.expand_dims(values, tuple(axis for axis in range(x.ndim) if axis not in axes))


def _get_scale_and_center(layer: Layer) -> list[Operand]:
    """γ and β, each None if the layer has none, and then its other weights."""
    weights = layer.get_weights()
    present = layer["scale"], layer["center"]
    if layer.get("rms_scaling"):
        present = True, False
    return [weights.pop(0) if flag else None for flag in present] + weights


@register_rule("Rescaling")
def _rescaling(layer: Layer, x: Operand) -> Operand:
    """A vector of scales lies along the axis that Keras's global image_data_format names."""
    scale = np.asarray(layer["scale"], np.float64)
    if scale.ndim and layer.image_format is None and x.ndim > 3:
        along_first = scale.reshape(scale.shape + (1,) * (3 - scale.ndim))
        if scale.size > 1 and _can_broadcast(along_first, x):
            if _can_broadcast(scale, x):
                layer.reject(
                    "scales that fit both image data formats, since a file does not say which "
                    "applies (load the model in Keras, and give that to load_model)"
                )
            scale = along_first
    elif scale.ndim and layer.image_format == "channels_first":
        scale = scale.reshape(scale.shape + (1,) * (3 - scale.ndim))
    return x * scale + layer["offset"]


def _can_broadcast(values: Any, x: Operand) -> bool:
    return all(
        n in (1, length) for n, length in zip(values.shape[::-1], x.shape[::-1], strict=False)
    )


@register_rule("Normalization")
def _normalization(layer: Layer, x: Operand) -> Operand:
    provided = layer["mean"], layer["variance"]
    statistics = layer.get_weights()[:2] if provided[0] is None else provided
    mean, variance = (
        _align_with_axes(_get_axes(layer, x), x, np.float64(values)) for values in statistics
    )
    deviation = np.maximum(np.sqrt(variance), KERAS_EPSILON)
    return x * deviation + mean if layer.get("invert") else (x - mean) / deviation


@register_rule("BatchNormalization")
def _batch_normalization(layer: Layer, x: Operand) -> Operand:
    scale, center, mean, variance, *_ = _get_scale_and_center(layer)
    return normalization.batch_norm(
        x, mean, variance, scale, center, layer["epsilon"], layer["axis"]
    )


@register_rule("LayerNormalization")
def _layer_normalization(layer: Layer, x: Operand) -> Operand:
    axes = _get_axes(layer, x)
    scale, center = (_align_with_axes(axes, x, values) for values in _get_scale_and_center(layer))
    if layer.get("rms_scaling"):  # despite its name, this divides by the standard deviation
        return x * (np.var(x, axes, keepdims=True) + layer["epsilon"]) ** -0.5 * scale
    return normalization.layer_norm(x, axes, scale, center, layer["epsilon"])


@register_rule("RMSNormalization")
def _rms_normalization(layer: Layer, x: Operand) -> Operand:
    axes = _get_axes(layer, x)
    return normalization.rms_norm(
        x, axes, _align_with_axes(axes, x, layer.get_weights()[0]), layer["epsilon"]
    )


@register_rule("GroupNormalization")
def _group_normalization(layer: Layer, x: Operand) -> Operand:
    x, (scale, center) = np.moveaxis(x, layer["axis"], 1), _get_scale_and_center(layer)
    groups = x.shape[1] if layer["groups"] == -1 else layer["groups"]
    y = normalization.group_norm(x, groups, scale, center, layer["epsilon"])
    return np.moveaxis(y, 1, layer["axis"])


@register_rule("MultiHeadAttention")
def _multi_head_attention(
    layer: Layer,
    query: Operand,
    value: Any,
    key: Any = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
) -> Operand:
    def project_input(x: Operand, name: str, axes: int) -> Operand:
        kernel, *bias = layer.get_weights(f"{name}_dense")
        return add_bias(layer, np.tensordot(x, kernel, axes), bias)

    positions = tuple(range(1, query.ndim - 1))
    if tuple(np.ravel(layer["attention_axes"] or positions)) != positions:
        layer.reject("attention over only some axes")
    sources = {"query": query, "key": value if key is None else key, "value": value}
    projections = [project_input(x, name, 1) for name, x in sources.items()]
    heads = [x.reshape(len(x), -1, *x.shape[-2:]).swapaxes(1, 2) for x in projections]
    y, scores = apply_attention(*heads, causal=use_causal_mask)
    y = project_input(y.swapaxes(1, 2).reshape(*query.shape[:-1], y.shape[1], -1), "output", 2)
    scores = scores.reshape(*scores.shape[:2], *query.shape[1:-1], *value.shape[1:-1])
    return [y, scores] if return_attention_scores else y


@register_rule("Attention")
def _attention(
    layer: Layer, inputs: Any, return_attention_scores: bool = False, use_causal_mask: bool = False
) -> Operand:
    if layer["score_mode"] != "dot":
        layer.reject(f"score_mode={layer['score_mode']!r}")
    scale = float(layer.get_weights()[0]) if layer["use_scale"] else 1.0
    query, value, key = inputs[0], inputs[1], inputs[-1]
    y, scores = apply_attention(query, key, value, causal=use_causal_mask, scale=scale)
    return [y, scores] if return_attention_scores else y
