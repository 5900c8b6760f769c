"""Operators that make constants, or that have no polynomial and so take only constants."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from polycast.importers.onnx.operators.elementwise import make_binary_rule, make_unary_rule
from polycast.importers.onnx.registry import Operation, define_family
from polycast.importers.onnx.tensors import BOOL, FLOAT, INT64
from polycast.importers.onnx.values import TypedValue, make_constant
from polycast.tracing.builder import check_size
from polycast.tracing.folding import Kind
from polycast.tracing.tensor import Ints, Operand

operator = define_family("On constants only", Kind.CONSTANT)

for _name, _function in {
    "Floor": np.floor, "Ceil": np.ceil, "Round": np.rint, "BitwiseNot": np.invert,
}.items():  # fmt: skip
    operator(_name)(make_unary_rule(_function))
for _name in ("And", "Or", "Xor"):
    operator(f"Bitwise{_name}")(make_binary_rule(getattr(np, f"bitwise_{_name.lower()}")))


@operator("Constant")
def _constant(
    op: Operation,
    *,
    value: TypedValue | None = None,
    sparse_value: TypedValue | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Operand:
    if stored := value or sparse_value:
        op.type = stored.type
        return stored.known
    numbers = (value_float, FLOAT), (value_floats, FLOAT), (value_int, INT64), (value_ints, INT64)
    ((provided, op.type),) = (pair for pair in numbers if pair[0] is not None)
    return np.array(provided)


@operator("ConstantOfShape")
def _constant_of_shape(
    op: Operation, shape: Operand, *, value: TypedValue | None = None
) -> Operand:
    check_size(math.prod(op.get_integers(0)))
    fill = value or make_constant(np.zeros((), np.float32))
    op.type = fill.type
    return np.broadcast_to(fill.known.reshape(()), op.get_integers(0))


@operator("Range", kind=Kind.GENERAL)
def _range(
    op: Operation, start: Operand, limit: Operand, delta: Operand, *, stash_type: int = 1
) -> Operand:
    first, last, step = (op.get_constant(position).item() for position in range(3))
    check_size(count := max(math.ceil((last - first) / step), 0))
    return start.reshape(()) + np.arange(count) * delta.reshape(())


@operator("Mod")
def _mod(op: Operation, a: Operand, b: Operand, *, fmod: int = 0) -> Operand:
    return make_binary_rule(np.fmod if fmod else np.mod)(op, a, b)


@operator("IsInf")
def _is_inf(
    op: Operation, x: Operand, *, detect_negative: int = 1, detect_positive: int = 1
) -> Operand:
    op.type = BOOL
    return np.isinf(x) & np.where(x > 0, bool(detect_positive), bool(detect_negative))


@operator("NonZero")
def _non_zero(op: Operation, x: Operand) -> Operand:
    check_size(x.size * x.ndim)
    op.type = INT64
    return np.argwhere(x).T


@operator("DequantizeLinear", kind=Kind.PRODUCT)
def _dequantize(
    op: Operation,
    x: Operand,
    scale: Operand,
    zero: Operand = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Operand:
    def broadcast_parameter(parameter: Any) -> Operand:
        if block_size:
            return np.take(parameter, np.arange(x.shape[axis]) // block_size, axis)
        if parameter.size == 1:
            return parameter.reshape(())
        return parameter.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))

    if not all(map(op.is_constant, range(len(op.inputs)))):
        raise op.make_error("on a value that depends on the input")
    op.take_type(1)
    op.type = output_dtype or op.type
    levels = x.astype(np.float64) - np.broadcast_to(
        0 if zero is None else broadcast_parameter(zero), x.shape
    )
    return levels * np.broadcast_to(broadcast_parameter(scale), x.shape)
