"""Elementwise operators, reductions and matrix products."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch

from polycast.base.errors import UnsupportedError
from polycast.base.symbolic import find_symbolic
from polycast.importers.torch.registry import (
    Function,
    get_numpy_type,
    register_rule,
    register_rules,
)
from polycast.tracing import activations
from polycast.tracing.folding import Kind
from polycast.tracing.tensor import RULES, Operand, Tensor, apply_function


@register_rule("to type_as _to_copy", Kind.EXACT, first="dtype")
def _cast(dtype: torch.dtype, x: Operand, *_: Operand) -> Operand:
    return x.astype(get_numpy_type(dtype), copy=False)


@register_rule("copy fill", Kind.EXACT, first="dtype")
def _copy(dtype: torch.dtype, target: Operand, source: Operand, *_: Operand) -> Operand:
    cast = _cast(dtype, source) if isinstance(source, Tensor) else _cast(dtype, np.asarray(source))
    tensor = find_symbolic([target, source])
    return np.broadcast_to(cast if tensor is None else tensor.lift(cast), target.shape)


def _scale_by(x: Operand, factor: float) -> Operand:
    return x if factor == 1 else x * factor


def _divide(a: Operand, b: Operand, rounding_mode: str | None = None) -> Operand:
    if rounding_mode is not None:
        raise UnsupportedError(f", with rounding_mode={rounding_mode!r}")
    return np.divide(a, b)


def _make_extremum_rule(function: Function) -> Function:
    """For max and min: of two tensors, of everything, or along one axis."""
    pairwise, locate = (np.maximum, np.argmax) if function is np.max else (np.minimum, np.argmin)

    def apply_extremum(x: Operand, other: Operand = None, keepdim: bool = False) -> Operand:
        if isinstance(other, Tensor | np.ndarray):
            return pairwise(x, other)
        values = _reduce_axes(function, x, other, keepdim)
        return values if other is None else (values, _find_extremum(locate, x, other, keepdim))

    return apply_extremum


def _reduce_axes(
    function: Function, x: Operand, dim: Any = None, keepdim: bool = False, **options: Any
) -> Operand:
    """No axis, or an empty list of them, means every axis."""
    axes = None if dim is None or not np.size(dim) or not x.ndim else tuple(np.ravel(dim).tolist())
    return function(x, axis=axes, keepdims=keepdim, **options)


def _find_extremum(
    function: Function, x: Operand, dim: Any = None, keepdim: bool = False
) -> Operand:
    return function(x, dim if x.ndim else None, keepdims=keepdim)


def _nan_to_num(
    x: Operand, nan: float | None, posinf: float | None, neginf: float | None
) -> Operand:
    return np.nan_to_num(x, nan=nan or 0.0, posinf=posinf, neginf=neginf)


def _sort(x: Operand, dim: int = -1, descending: bool = False, stable: Any = None) -> Operand:
    return np.flip(np.sort(x, dim), dim) if descending else np.sort(x, dim)


register_rules(Kind.EXACT, {
    "neg": np.negative, "abs": np.abs, "sign sgn": np.sign, "relu": lambda x: np.maximum(x, 0.0),
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater,
    "ge": np.greater_equal, "logical_not": np.logical_not, "bitwise_not": np.invert,
    "logical_and": np.logical_and, "bitwise_and __and__": np.bitwise_and,
    "logical_or": np.logical_or, "bitwise_or __or__": np.bitwise_or,
    "logical_xor": np.logical_xor, "bitwise_xor __xor__": np.bitwise_xor,
    "isnan": np.isnan, "isinf": np.isinf, "isfinite": np.isfinite, "nan_to_num": _nan_to_num,
    "argmax": partial(_find_extremum, np.argmax), "argmin": partial(_find_extremum, np.argmin),
    "fmax": np.fmax, "fmin": np.fmin,
    "where.self where.Scalar where.ScalarSelf where.ScalarOther": np.where,
    "masked_fill": lambda x, mask, value: np.where(mask, value, x),
    "threshold": lambda x, threshold, value: np.where(x > threshold, x, value),
    "hardshrink": lambda x, limit: np.where(np.abs(x) > limit, x, 0.0),
    "clamp clip hardtanh": np.clip, "relu6": lambda x: np.clip(x, 0.0, 6.0),
    "maximum clamp_min": np.maximum, "minimum clamp_max": np.minimum,
    "max": _make_extremum_rule(np.max), "min": _make_extremum_rule(np.min),
    "amax": partial(_reduce_axes, np.max), "amin": partial(_reduce_axes, np.min),
    "any": partial(_reduce_axes, np.any), "all": partial(_reduce_axes, np.all), "sort": _sort,
    "topk": lambda x, k, dim, largest, _: np.take(_sort(x, dim, largest), range(k), dim),
})  # fmt: skip

register_rules(Kind.PRODUCT, {
    "mul": np.multiply, "div true_divide": _divide, "sqrt": np.sqrt, "reciprocal": np.reciprocal,
    "rsqrt": lambda x: x**-0.5,
})  # fmt: skip

register_rules(Kind.POWER, {"pow": np.power})

register_rules(Kind.SUM, {
    "add": lambda a, b, alpha: np.add(a, _scale_by(b, alpha)),
    "sub": lambda a, b, alpha: np.subtract(a, _scale_by(b, alpha)),
    "rsub": lambda a, b, alpha: np.subtract(b, _scale_by(a, alpha)),
})  # fmt: skip


def _softplus(x: Operand, beta: float, threshold: float) -> Operand:
    """Past its threshold PyTorch returns x: a jump, of 2e-9 / beta by default."""
    u = _scale_by(x, beta)
    if threshold < 20:  # a comparison marks the jump for every analysis
        return np.where(u > threshold, x, _scale_by(apply_function(u, "softplus"), 1 / beta))
    return _scale_by(
        apply_function(u, "cut_softplus", math.nextafter(threshold, math.inf)), 1 / beta
    )


def _elu(x: Operand, alpha: float, scale: float, input_scale: float) -> Operand:
    if input_scale < 0:
        return np.where(x >= 0, x, np.expm1(np.minimum(x, 0.0) * input_scale) * alpha) * scale
    return _scale_by(
        apply_function(_scale_by(x, input_scale), "elu", alpha * input_scale), scale / input_scale
    )


def _prelu(x: Operand, slope: Operand) -> Operand:
    return activations.prelu(x, slope.reshape(slope.shape + (1,) * (x.ndim - 2)))


def _make_axis_rule(function: Function) -> Function:
    return lambda x, dim, *_: function(np.atleast_1d(x), dim).reshape(x.shape)


_LIKE_NUMPY = (
    "exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh asin acos atan atan2 asinh "
    "acosh atanh square hypot logaddexp deg2rad rad2deg"
)
register_rules(Kind.GENERAL, {name: getattr(np, name) for name in _LIKE_NUMPY.split()})
register_rules(Kind.GENERAL, {
    "sigmoid": activations.sigmoid, "silu": activations.silu, "mish": activations.mish,
    "selu": activations.selu, "celu": activations.celu, "elu": _elu, "prelu": _prelu,
    "hardsigmoid": activations.hard_sigmoid, "hardswish": activations.hard_swish,
    "gelu": lambda x, approximate: activations.gelu(x, approximate == "tanh"),
    "leaky_relu": lambda x, slope: apply_function(x, "leaky_relu", slope),
    "softplus": _softplus,
    "log_sigmoid log_sigmoid_forward": lambda x: -apply_function(-x, "softplus"),
    "sinc": np.sinc, "xlogy": RULES["xlogy"], "special_xlog1py": RULES["xlog1py"],
    "softshrink": lambda x, limit: x - np.clip(x, -limit, limit),
    "erf": lambda x: apply_function(x, "erf"), "erfc": lambda x: 1 - apply_function(x, "erf"),
    "softmax _softmax _safe_softmax": _make_axis_rule(activations.softmax),
    "log_softmax _log_softmax": _make_axis_rule(activations.log_softmax),
    "logcumsumexp": _make_axis_rule(activations.logcumsumexp),
    "cumsum": _make_axis_rule(np.cumsum), "cumprod": _make_axis_rule(np.cumprod),
    "sum": partial(_reduce_axes, np.sum), "mean": partial(_reduce_axes, np.mean),
    "prod": partial(_reduce_axes, np.prod),
    "logsumexp": partial(_reduce_axes, activations.logsumexp),
    "linalg_vector_norm": lambda x, ord, *axes: _reduce_axes(
        np.linalg.vector_norm, x, *axes, ord=ord
    ),
    "matmul mm bmm mv dot": np.matmul, "outer": np.outer, "trace": np.trace,
    "einsum.default": lambda equation, operands, path: np.einsum(equation, *operands),
    "tensordot": lambda a, b, *axes: np.tensordot(a, b, axes),
    "linalg_cross": lambda a, b, dim: np.cross(a, b, axis=dim),
    "linalg_det _linalg_det": np.linalg.det,
    "linalg_inv linalg_inv_ex inverse": lambda matrix, **_: np.linalg.inv(matrix),
})  # fmt: skip


def _reduce_with_correction(
    function: Function, x: Operand, dim: Any, *, correction: float | None, keepdim: bool
) -> Operand:
    return _reduce_axes(function, x, dim, keepdim, ddof=1 if correction is None else correction)


register_rules(Kind.GENERAL, {"var.correction": partial(_reduce_with_correction, np.var)})
register_rules(Kind.GENERAL, {"std.correction": partial(_reduce_with_correction, np.std)})


@register_rule("linear", Kind.MATMUL)
def _linear(x: Operand, weights: Operand, bias: Operand) -> Operand:
    y = x @ weights.T
    return y if bias is None else y + bias


@register_rule("addmm addmv baddbmm")
def _add_product(addend: Operand, a: Operand, b: Operand, *, beta: float, alpha: float) -> Operand:
    y = _scale_by((a if isinstance(b, Tensor) else find_symbolic([a, addend]).lift(a)) @ b, alpha)
    return y + _scale_by(addend, beta) if beta else y


@register_rule("bilinear")
def _bilinear(a: Operand, b: Operand, weights: Operand, bias: Operand) -> Operand:
    y = np.einsum("...i,...j,kij->...k", a, b, weights)
    return y if bias is None else y + bias


@register_rule("linalg_solve _linalg_solve_ex")
def _solve(matrix: Operand, right: Operand, *, left: bool, check_errors: bool = False) -> Operand:
    if not left:
        return np.linalg.solve(matrix.mT, right.mT).mT
    if right.shape == matrix.shape[:-1]:  # a batch of vectors
        return np.linalg.solve(matrix, right[..., None])[..., 0]
    return np.linalg.solve(matrix, right)


@register_rule("cdist _cdist_forward")
def _cdist(a: Operand, b: Operand, p: float, compute_mode: Any) -> Operand:
    return np.linalg.vector_norm(a[..., :, None, :] - b[..., None, :, :], axis=-1, ord=p)
