"""Convolution, pooling and resizing."""

import math
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from polycast.importers.onnx.operators.reductions import lp_norm
from polycast.importers.onnx.registry import Operation, define_family
from polycast.tracing.builder import check_size
from polycast.tracing.layers.convolution import convolve, convolve_transposed
from polycast.tracing.layers.pooling import average_pool, max_pool
from polycast.tracing.layers.windows import build_window_axes, compute_same_padding
from polycast.tracing.tensor import Ints, Operand

operator = define_family("Convolution, pooling and resizing")

MAX_RESIZED_LENGTH = 100_000
HALF = Fraction(1, 2)


def _resolve_pads(
    x: Operand,
    kernel: Ints,
    strides: int | Ints,
    dilations: int | Ints,
    pads: Ints | None,
    auto_pad: str,
) -> Operand:
    """ONNX lists every `before`, then every `after`."""
    if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        pairs = compute_same_padding(x.shape[2:], kernel, strides, dilations)
        return pairs if auto_pad == "SAME_UPPER" else [pair[::-1] for pair in pairs]
    if auto_pad not in ("NOTSET", "VALID", ""):
        raise ValueError(f"auto_pad is {auto_pad!r}")
    return np.reshape(pads, (2, -1)).T if pads and auto_pad != "VALID" else 0


@operator("Conv")
def _conv(
    op: Operation,
    x: Operand,
    weights: Operand,
    bias: Operand = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: int | Ints = 1,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: int | Ints = 1,
) -> Operand:
    pads = _resolve_pads(x, weights.shape[2:], strides, dilations, pads, auto_pad)
    return convolve(x, weights, bias, strides=strides, pads=pads, dilations=dilations, groups=group)


@operator("ConvTranspose")
def _conv_transpose(
    op: Operation,
    x: Operand,
    weights: Operand,
    bias: Operand = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: int | Ints = 1,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: int | Ints = 0,
    output_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: int | Ints = 1,
) -> Operand:
    if output_shape or auto_pad.startswith("SAME"):
        axes = build_window_axes(x.shape[2:], weights.shape[2:], strides, dilations, 0)
        full = np.add([(a.length - 1) * a.stride + a.extent for a in axes], output_padding)
        total = full - (output_shape or [a.length * a.stride for a in axes])[-len(axes) :]
        before = np.maximum(total // 2 if auto_pad == "SAME_UPPER" else total - total // 2, 0)
        crops = np.stack([before, total - before], axis=1)
    else:
        crops = _resolve_pads(x, weights.shape[2:], strides, dilations, pads, auto_pad)
    geometry: dict[str, Any] = {
        "strides": strides,
        "pads": crops,
        "dilations": dilations,
        "groups": group,
    }
    return convolve_transposed(x, weights, bias, output_padding=output_padding, **geometry)


@operator(
    "AveragePool",
    "LpPool",
    "MaxPool",
    note="no output of indices; no dilated average with both ceil_mode and count_include_pad",
)
def _pool(
    op: Operation,
    x: Operand,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: int | Ints = 1,
    p: int = 2,
    pads: Ints | None = None,
    storage_order: int = 0,
    strides: int | Ints = 1,
) -> Operand:
    window = {
        "kernel": kernel_shape,
        "strides": strides,
        "dilations": dilations,
        "pads": _resolve_pads(x, kernel_shape, strides, dilations, pads, auto_pad),
        "ceil_mode": bool(ceil_mode),
    }
    if op.name == "MaxPool":
        return max_pool(x, **window)
    if op.name == "LpPool":
        return lp_norm(x, p, partial(average_pool, divisor=1, **window))
    if ceil_mode and count_include_pad and np.max(dilations) > 1:
        raise op.make_error(
            "with dilations, ceil_mode and count_include_pad (runtimes disagree on it)"
        )
    return average_pool(x, count_pads=bool(count_include_pad), **window)


@operator("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")
def _global_pool(op: Operation, x: Operand, *, p: int = 2) -> Operand:
    over: Any = {"axis": tuple(range(2, x.ndim)), "keepdims": True}
    if op.name == "GlobalLpPool":
        return lp_norm(x, p, partial(np.sum, **over))
    return np.max(x, **over) if op.name == "GlobalMaxPool" else np.mean(x, **over)


@operator("Resize", "Upsample", note="nearest and linear; no antialiasing or cropping")
def _resize(
    op: Operation,
    x: Operand,
    *_: Operand,
    antialias: int = 0,
    axes: Any = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    scales: Any = None,
) -> Operand:
    transform, old = coordinate_transformation_mode, op.opset < 11
    if old:
        transform, nearest_mode = "asymmetric", "floor"
    if mode not in ("nearest", "linear") or antialias or keep_aspect_ratio_policy != "stretch":
        raise op.make_error("that is cubic, antialiased or keeps the aspect ratio")
    axes, sizes = axes or range(x.ndim), op.get_integers(3)
    if sizes:
        factors = [Fraction(size, x.shape[axis]) for size, axis in zip(sizes, axes, strict=True)]
    else:
        factors = [
            _recover_scale_fraction(float(scale))
            for scale in op.get_constant(1 if old else 2, scales)
        ]
    for axis, factor in zip(axes, factors, strict=True):
        if factor != 1 or transform == "tf_crop_and_resize":
            x = np.moveaxis(x, axis, -1)
            check_size(math.floor(x.size * factor))
            coordinates = _compute_source_coordinates(op, transform, x.shape[-1], factor)
            rounding = "ceil" if old and op.name == "Resize" and factor < 1 else nearest_mode
            x = (
                _resample_nearest(x, coordinates, rounding)
                if mode == "nearest"
                else _resample_linear(x, coordinates)
            )
            x = np.moveaxis(x, -1, axis)
    return x


def _recover_scale_fraction(scale: float) -> Fraction:
    """The simple fraction, such as 3/5, that a float32 scale stands for."""
    simple = Fraction(scale).limit_denominator(1000)
    return simple if np.float32(simple) == np.float32(scale) else Fraction(scale)


def _compute_source_coordinates(
    op: Operation, transform: str, length: int, factor: Fraction
) -> list[Fraction]:
    """Where each output position lies on the input's axis. Fractions keep the weights exact."""
    count = math.floor(length * factor)
    if not 0 < count <= MAX_RESIZED_LENGTH:
        raise op.make_error(f"to a length of {count}")
    step, start = 1 / factor, HALF / factor - HALF
    if transform == "asymmetric" or (transform == "pytorch_half_pixel" and count == 1):
        start = Fraction(0)
    elif transform == "align_corners":
        step, start = (length - 1) / Fraction(count - 1 or 1), Fraction(0)
    elif transform == "half_pixel_symmetric":
        start += (length - count / factor) / 2
    elif transform == "tf_half_pixel_for_nn":
        start += HALF
    elif transform not in ("half_pixel", "pytorch_half_pixel"):
        raise op.make_error(f"with {transform}")
    return [min(max(start + i * step, Fraction(0)), Fraction(length - 1)) for i in range(count)]


def _resample_nearest(x: Operand, coordinates: list[Fraction], rounding: str) -> Operand:
    rounded: Any = {
        "floor": math.floor,
        "ceil": math.ceil,
        "round_prefer_floor": lambda coordinate: math.ceil(coordinate - HALF),
        "round_prefer_ceil": lambda coordinate: math.floor(coordinate + HALF),
    }[rounding]
    return x[..., [rounded(coordinate) for coordinate in coordinates]]


def _resample_linear(x: Operand, coordinates: list[Fraction]) -> Operand:
    fractions = np.array(
        [(1 - coordinate % 1, coordinate % 1) for coordinate in coordinates], np.float64
    )
    return (
        _resample_nearest(x, coordinates, "floor") * fractions[:, 0]
        + _resample_nearest(x, coordinates, "ceil") * fractions[:, 1]
    )
