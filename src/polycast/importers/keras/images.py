"""Convolution, pooling and padding layers in one to three dimensions.

Each rule here sees its input with the channels first.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from polycast.importers.keras.activations import get_activation
from polycast.importers.keras.core import add_bias
from polycast.importers.keras.layer import Layer, Rule, register_rule
from polycast.tracing.layers.convolution import convolve, convolve_transposed
from polycast.tracing.layers.pooling import average_pool, max_pool
from polycast.tracing.layers.windows import build_window_axes, compute_same_padding
from polycast.tracing.tensor import Operand


def register_image_rule(pattern: str) -> Callable[[Rule], Rule]:
    """Register `pattern` with each rank in its braces, and apply the layer's activation."""

    def register(function: Rule) -> Rule:
        @register_rule(*map(pattern.format, (1, 2, 3)))
        def apply_in_data_format(layer: Layer, x: Operand) -> Operand:
            channels = 1 if layer.get("data_format") == "channels_first" else -1
            y = function(layer, np.moveaxis(x, channels, 1))
            return get_activation(layer)(np.moveaxis(y, 1, channels))

        return function

    return register


def _get_window_options(layer: Layer, x: Operand, kernel: Operand) -> dict[str, Any]:
    strides, dilations = layer["strides"] or kernel, layer.get("dilation_rate", 1)
    pads = {
        "valid": 0,
        "same": compute_same_padding(x.shape[2:], kernel, strides, dilations),
        "causal": [
            (a.extent - 1, 0) for a in build_window_axes(x.shape[2:], kernel, 1, dilations, 0)
        ],
    }[layer["padding"]]
    return {"strides": strides, "dilations": dilations, "pads": pads}


def _move_spatial_last(kernel: Operand) -> Operand:
    """(*spatial, a, b) as (b, a, *spatial)."""
    return np.moveaxis(kernel, (-1, -2), (0, 1))


def _add_channel_bias(layer: Layer, y: Operand, bias: list[Operand]) -> Operand:
    return np.moveaxis(add_bias(layer, np.moveaxis(y, 1, -1), bias), -1, 1)


@register_image_rule("Conv{}D")
def _convolution(layer: Layer, x: Operand) -> Operand:
    kernel, *bias = layer.get_weights()
    options = _get_window_options(layer, x, kernel.shape[:-2])
    y = convolve(x, _move_spatial_last(kernel), groups=layer.get("groups", 1), **options)
    return _add_channel_bias(layer, y, bias)


def _convolve_depthwise(layer: Layer, x: Operand, kernel: Operand) -> Operand:
    filters = _move_spatial_last(kernel.reshape(*kernel.shape[:-2], 1, -1))
    return convolve(
        x, filters, groups=x.shape[1], **_get_window_options(layer, x, kernel.shape[:-2])
    )


@register_image_rule("DepthwiseConv{}D")
def _depthwise_convolution(layer: Layer, x: Operand) -> Operand:
    kernel, *bias = layer.get_weights()
    return _add_channel_bias(layer, _convolve_depthwise(layer, x, kernel), bias)


@register_image_rule("SeparableConv{}D")
def _separable_convolution(layer: Layer, x: Operand) -> Operand:
    depthwise, pointwise, *bias = layer.get_weights()
    return _add_channel_bias(
        layer,
        convolve(_convolve_depthwise(layer, x, depthwise), _move_spatial_last(pointwise)),
        bias,
    )


@register_image_rule("Conv{}DTranspose")
def _transposed_convolution(layer: Layer, x: Operand) -> Operand:
    kernel, *bias = layer.get_weights()
    strides, dilations = layer["strides"], layer["dilation_rate"]
    axes = build_window_axes(x.shape[2:], kernel.shape[:-2], strides, dilations, 0)
    extras = np.broadcast_to(np.array(layer.get("output_padding")), len(axes)).tolist()
    crops = []  # from the full result; a negative one extends it
    for axis, extra in zip(axes, extras, strict=True):
        extent = axis.extent
        if layer["padding"] == "valid":
            crops.append((0, min(extent - axis.stride, 0) if extra is None else -extra))
        else:
            total = extent - axis.stride if extra is None else extent - extent % 2 - extra
            crops.append((max(total // 2, 0), total - max(total // 2, 0)))
    y = convolve_transposed(
        x, _move_spatial_last(kernel), strides=strides, dilations=dilations, pads=crops
    )
    return _add_channel_bias(layer, y, bias)


def _apply_pooling(pool: Rule, layer: Layer, x: Operand) -> Operand:
    return pool(x, layer["pool_size"], **_get_window_options(layer, x, layer["pool_size"]))


register_image_rule("MaxPooling{}D")(partial(_apply_pooling, max_pool))
register_image_rule("AveragePooling{}D")(partial(_apply_pooling, average_pool))
for _name, _reduce in {"Max": np.max, "Average": np.mean}.items():
    register_image_rule(f"Global{_name}Pooling{{}}D")(
        lambda layer, x, f=_reduce: f(x, tuple(range(2, x.ndim)), keepdims=layer["keepdims"])
    )


@register_image_rule("ZeroPadding{}D")
def _zero_padding(layer: Layer, x: Operand) -> Operand:
    return np.pad(x, [(0, 0), (0, 0), *np.broadcast_to(layer["padding"], (x.ndim - 2, 2))])


@register_image_rule("Cropping{}D")
def _cropping(layer: Layer, x: Operand) -> Operand:
    margins = np.broadcast_to(layer["cropping"], (x.ndim - 2, 2))
    return x[(..., *(slice(first, -last or None) for first, last in margins))]


@register_image_rule("UpSampling{}D")
def _upsampling(layer: Layer, x: Operand) -> Operand:
    if layer.get("interpolation", "nearest") != "nearest":
        layer.reject(f"interpolation={layer['interpolation']!r}")
    for axis, count in enumerate(np.broadcast_to(layer["size"], x.ndim - 2), start=2):
        x = np.repeat(x, count, axis)
    return x
