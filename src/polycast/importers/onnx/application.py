"""Apply one operator: on tensors it builds the graph, and on constants it is folded."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from polycast.base.symbolic import find_symbolic
from polycast.importers.onnx.registry import Operation, Operator, Step
from polycast.importers.onnx.tensors import get_storage_type, get_type_name
from polycast.importers.onnx.values import TypedValue, make_constant, make_value
from polycast.tracing.builder import Builder
from polycast.tracing.element_types import check_float_type, check_integer_range
from polycast.tracing.folding import Kind, fold_operation
from polycast.tracing.tensor import Operand, Tensor

_INTEGER_ARITHMETIC = ("Add", "Sub", "Mul")  # as on the reals, unless the result wraps around


def apply_operator(
    operator: Operator, op: Operation, attributes: Mapping[str, Any], builder: Builder
) -> list[TypedValue]:
    if unknown := attributes.keys() - operator.attributes:
        raise op.make_error(f"with the attribute {min(unknown)}")
    attributes, kind, input_type = {**operator.real_defaults, **attributes}, operator.kind, op.type
    operands = [value for value in op.inputs if value]

    def run(arguments: Sequence[Operand]) -> list[Operand]:
        op.type, remaining = input_type, iter(arguments)
        results = operator.rule(op, *(v and next(remaining) for v in op.inputs), **attributes)
        return list(results) if isinstance(results, tuple) else [results]

    if kind is Kind.SHAPE:
        return [_wrap_constant(y, op) for y in run([value.exact for value in operands])]
    native = None
    if all(value.known is not None for value in operands):
        known = [v.known if kind is Kind.EXACT else _widen(v.known) for v in operands]
        native = [_wrap_constant(y, op) for y in run(known)]
    elif kind is Kind.CONSTANT:
        raise op.make_error("on a value that depends on the input")
    elif not (kind is Kind.EXACT or operands[0].is_real or op.name in _INTEGER_ARITHMETIC):
        raise op.make_error("on integers that depend on the input")

    if (folded := fold_operation(kind, operands, run, native, builder)) is None:
        return native or []
    results, roundings = folded
    if native is not None:
        return [_pair(y, value, roundings) for y, value in zip(results, native, strict=True)]
    values = [_wrap_result(y, op, roundings, builder) for y in results]
    op.steps.append(Step(operator, op, input_type, attributes, values))
    return values


def _widen(x: Operand) -> Operand:
    is_real = isinstance(x, np.ndarray) and x.dtype.kind == "f"
    return x.astype(np.float64, copy=False) if is_real else x


def _wrap_constant(y: Operand, op: Operation) -> TypedValue:
    """A constant result takes the operation's type. Indices and masks beside reals keep theirs."""
    if isinstance(y, list):
        return make_value(y, y, op.type)
    array, dtype = np.asarray(y), get_storage_type(op.type)
    if dtype.kind == "f" and array.dtype.kind != "f":
        return make_constant(array)
    return make_constant(array.astype(dtype, copy=False), op.type)


def _pair(exact: Operand, native: TypedValue, roundings: int) -> TypedValue:
    if not native.is_real:
        return native
    exact = np.asarray(exact) if np.isscalar(exact) else exact
    return make_value(exact, native.known, native.type, roundings)


def _wrap_result(y: Operand, op: Operation, roundings: int, builder: Builder) -> TypedValue:
    if find_symbolic(y) is None:
        return _pair(y, _wrap_constant(y, op), roundings)
    if (dtype := get_storage_type(op.type)).kind == "f":
        check_float_type(builder, get_type_name(op.type))
    elif dtype.kind != "b" and isinstance(y, Tensor):
        check_integer_range(builder, y.indices, dtype)
    return make_value(y, None, op.type, roundings)
