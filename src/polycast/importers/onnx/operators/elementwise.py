"""Arithmetic, comparisons and activations."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from polycast.importers.onnx.registry import Operation, define_family
from polycast.importers.onnx.tensors import BOOL, DOUBLE, FLOAT, NUMPY_TYPES, get_storage_type
from polycast.tracing import activations
from polycast.tracing.builder import check_size
from polycast.tracing.element_types import check_always_finite
from polycast.tracing.folding import Kind
from polycast.tracing.tensor import Operand, Tensor, apply_function

arithmetic = define_family("Arithmetic")
activation = define_family("Activations")
logic = define_family("Comparisons and logic", Kind.EXACT)

_CAST_NOTE = "a real value that varies can become only float32, float64, bool or the input's type"


def check_broadcast(*operands: Operand) -> None:
    check_size(math.prod(np.broadcast_shapes(*map(np.shape, operands))))


def make_unary_rule(function: Callable[[Operand], Operand]) -> Callable[..., Operand]:
    return lambda op, x: function(x)


def make_binary_rule(
    function: Callable[[Any, Any], Any], result: int | None = None
) -> Callable[..., Operand]:
    def rule(
        op: Operation, a: Operand, b: Operand, *, broadcast: int = 0, axis: int | None = None
    ) -> Operand:
        if axis is not None:  # before opset 7, b could be aligned with any axis of a
            b = b.reshape(b.shape + (1,) * (a.ndim - axis % a.ndim - b.ndim))
        check_broadcast(a, b)
        op.type = result or op.type
        return function(a, b)

    return rule


def make_variadic_rule(function: Callable[[Any, Any], Any]) -> Callable[..., Operand]:
    def rule(op: Operation, *operands: Operand) -> Operand:
        check_broadcast(*operands)
        return reduce(function, operands)

    return rule


def _divide(a: Operand, b: Operand) -> Operand:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b  # whole numbers truncate


arithmetic("Add", kind=Kind.SUM)(make_binary_rule(np.add))
arithmetic("Sub", kind=Kind.SUM)(make_binary_rule(np.subtract))
arithmetic("Mul", kind=Kind.PRODUCT)(make_binary_rule(np.multiply))
arithmetic("Div", kind=Kind.PRODUCT)(make_binary_rule(_divide))
arithmetic("Sqrt", kind=Kind.PRODUCT)(make_unary_rule(np.sqrt))
arithmetic("Reciprocal", kind=Kind.PRODUCT)(make_unary_rule(np.reciprocal))
arithmetic("Max", kind=Kind.EXACT)(make_variadic_rule(np.maximum))
arithmetic("Min", kind=Kind.EXACT)(make_variadic_rule(np.minimum))
arithmetic("Sum")(make_variadic_rule(np.add))
arithmetic("Mean")(lambda op, *operands: make_variadic_rule(np.add)(op, *operands) / len(operands))
arithmetic("Erf")(make_unary_rule(partial(apply_function, name="erf")))
for _name, _function in {"Neg": np.negative, "Abs": np.abs, "Sign": np.sign}.items():
    arithmetic(_name, kind=Kind.EXACT)(make_unary_rule(_function))
for _name in ("Exp", "Expm1", "Log", "Log1p", "Sin", "Cos", "Tan", "Sinh", "Cosh"):
    arithmetic(_name)(make_unary_rule(getattr(np, _name.lower())))
for _name in ("sin", "cos", "tan", "sinh", "cosh", "tanh"):
    arithmetic(f"A{_name}")(make_unary_rule(getattr(np, f"arc{_name}")))


@arithmetic("Pow", kind=Kind.POWER)
def _power(
    op: Operation, base: Operand, exponent: Operand, *, broadcast: int = 0, axis: int | None = None
) -> Operand:
    return make_binary_rule(np.power)(op, base, exponent.astype(np.float64), axis=axis)


@arithmetic("Clip", kind=Kind.EXACT)
def _clip(
    op: Operation,
    x: Operand,
    lower: Operand = None,
    upper: Operand = None,
    *,
    min: float | None = None,
    max: Any = None,
) -> Operand:
    limits: list[Operand] = [
        old if new is None else new.reshape(()) for new, old in ((lower, min), (upper, max))
    ]
    return x if all(side is None for side in limits) else np.clip(x, *limits)


@arithmetic("Cast", kind=Kind.EXACT, note=_CAST_NOTE)
def _cast(
    op: Operation, x: Operand, *, to: int, saturate: int = 1, round_mode: str = ""
) -> Operand:
    source, op.type = op.type, to
    if to == source:
        return x
    if to not in NUMPY_TYPES:
        raise op.make_error("to a type that NumPy does not have")
    target, from_real = NUMPY_TYPES[to], get_storage_type(source).kind == "f"
    if to in (FLOAT, DOUBLE):  # both stand for the real numbers
        return x if from_real else x.astype(np.float64)
    if not isinstance(x, Tensor):
        return x.astype(target)
    if to == BOOL:
        return x != 0
    if from_real and target.kind != "f":
        raise op.make_error(f"of a value that depends on the input, to {target}")
    return x.astype(np.float64)


@arithmetic("CastLike", kind=Kind.EXACT, note=_CAST_NOTE)
def _cast_like(
    op: Operation, x: Operand, like: Operand, *, saturate: int = 1, round_mode: str = ""
) -> Operand:
    assert op.inputs[1] is not None
    return _cast(op, x, to=op.inputs[1].type)


for _name, _comparison in {
    "Equal": np.equal, "Greater": np.greater, "GreaterOrEqual": np.greater_equal, "Less": np.less,
    "LessOrEqual": np.less_equal, "And": np.logical_and, "Or": np.logical_or, "Xor": np.not_equal,
}.items():  # fmt: skip
    logic(_name)(make_binary_rule(_comparison, BOOL))
logic("Not")(make_unary_rule(np.logical_not))


@logic("Where")
def _where(op: Operation, condition: Operand, a: Operand, b: Operand) -> Operand:
    check_broadcast(condition, a, b)
    op.take_type(1)
    return np.where(condition, a, b)


@logic("IsNaN", note="only of computed values that are defined for every input")
def _is_nan(op: Operation, x: Operand) -> Operand:
    op.type = BOOL
    if not isinstance(x, Tensor):
        return np.isnan(x)
    if (x.indices < x.builder.nodes[0].size).any():
        raise op.make_error("on the input (a test for missing values)")
    check_always_finite(x.builder, x.indices)
    return np.zeros(x.shape, bool)


# These are named, since recurrent operators name them too. Keywords are attributes.
ACTIVATIONS: dict[str, Any] = {
    "Tanh": lambda x: np.tanh(x),
    "Sigmoid": activations.sigmoid,
    "Relu": lambda x: np.maximum(x, 0),
    "Softplus": lambda x: apply_function(x, "softplus"),
    "Softsign": activations.softsign,
    "Mish": activations.mish,
    "HardSwish": activations.hard_swish,
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: activations.hard_sigmoid(x, alpha, beta),
    "LeakyRelu": lambda x, *, alpha=0.01: apply_function(x, "leaky_relu", alpha),
    "ThresholdedRelu": lambda x, *, alpha=1.0: np.where(x > alpha, x, 0.0),
    "Elu": lambda x, *, alpha=1.0: apply_function(x, "elu", alpha),
    "Celu": lambda x, *, alpha=1.0: activations.celu(x, alpha),
    "Swish": lambda x, *, alpha=1.0: x * activations.sigmoid(x if alpha == 1 else x * alpha),
    "Selu": lambda x, *, alpha=1.6732631921768188, gamma=1.0507010221481323: activations.selu(
        x, alpha, gamma
    ),
    "Gelu": lambda x, *, approximate="none": activations.gelu(
        x, {"none": False, "tanh": True}[approximate]
    ),
    "Shrink": lambda x, *, bias=0.0, lambd=0.5: np.where(
        x < -lambd, x + bias, np.where(x > lambd, x - bias, 0.0)
    ),
}


def _make_activation_rule(function: Callable[..., Operand]) -> Callable[..., Operand]:
    def rule(op: Operation, x: Operand, **attributes: Any) -> Operand:
        return function(x, **attributes)

    rule.__wrapped__ = function  # type: ignore[attr-defined]  # its signature lists the attributes
    return rule


for _name, _formula in ACTIVATIONS.items():
    activation(_name)(_make_activation_rule(_formula))


@activation("PRelu")
def _prelu(op: Operation, x: Operand, slope: Operand) -> Operand:
    if op.opset < 7 and slope.ndim == 1 and x.ndim > 2:  # one slope per channel
        slope = slope.reshape(-1, *[1] * (x.ndim - 2))
    check_broadcast(x, slope)
    return activations.prelu(x, slope)
