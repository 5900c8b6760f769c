"""Pointers, and vectors of 16 float64 lanes, for kernels.

A vector lives in registers, which a loop over a small array does not guarantee. It has
+ - * / (with vectors or numbers), unary minus and `abs`, all correctly rounded lane by lane.
`load` and `store` take a pointer or a C-ordered array and a flat offset; nothing is bounds-checked.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
VECTOR_IR = ir.VectorType(ir.DoubleType(), LANES)
_INT32 = ir.IntType(32)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("polycast.vector")


vector = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, VECTOR_IR)


def emit_splat(builder: Any, number: Any) -> Any:
    first = builder.insert_element(VECTOR_IR(ir.Undefined), number, _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, LANES)(None))


def emit_call(builder: Any, name: str, *operands: Any) -> Any:
    """Call the LLVM intrinsic `name` on vectors."""
    kind = ir.FunctionType(VECTOR_IR, [VECTOR_IR] * len(operands))
    callee = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f64")
    return builder.call(callee, operands)


def emit_vector_at(builder: Any, pointer: Any, offset: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [offset]), VECTOR_IR.as_pointer())


def _emit_data_pointer(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    if isinstance(kind, types.Array):
        return context.make_array(kind)(context, builder, value).data
    return value


def _make_pointer_cast(element: Any) -> Any:
    @intrinsic
    def pointer(typing: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

        return types.CPointer(element)(types.int64), emit

    return pointer


# From an address (`array.ctypes.data`) to a pointer that can be indexed.
as_float64_pointer = _make_pointer_cast(types.float64)
as_int64_pointer = _make_pointer_cast(types.int64)
as_int32_pointer = _make_pointer_cast(types.int32)


def make_record_getter(dtype: Any) -> Any:
    """A function (address, i) for kernels, giving entry i of a structured array of this dtype."""

    @intrinsic
    def record_at(typing: Any, address: Any, index: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            start = builder.add(args[0], builder.mul(args[1], args[1].type(dtype.itemsize)))
            return builder.inttoptr(start, context.get_value_type(signature.return_type))

        return from_dtype(dtype)(types.int64, types.int64), emit

    return record_at


def make_caller(callee: Any) -> Any:
    """A function (address, arguments) for kernels, which calls a `callback` of this signature."""

    @intrinsic
    def call(typing: Any, address: Any, arguments: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            pairs = zip(cgutils.unpack_tuple(builder, args[1]), arguments, callee.args, strict=True)
            values = [context.cast(builder, *conversion) for conversion in pairs]
            kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
            builder.call(builder.inttoptr(args[0], kind.as_pointer()), values)

        return types.void(types.int64, arguments), emit

    return call


@intrinsic
def offset_pointer(typing: Any, base: Any, offset: Any) -> Any:
    """A pointer to entry `offset` of a pointer or an array."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.gep(_emit_data_pointer(context, builder, base, args[0]), [args[1]])

    return types.CPointer(base.dtype)(base, types.int64), emit


@intrinsic
def load(typing: Any, base: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _emit_data_pointer(context, builder, base, args[0])
        return builder.load(emit_vector_at(builder, pointer, args[1]), align=8)

    return (vector(base, types.int64), emit) if base.dtype == types.float64 else None


@intrinsic
def store(typing: Any, base: Any, offset: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _emit_data_pointer(context, builder, base, args[0])
        builder.store(args[2], emit_vector_at(builder, pointer, args[1]), align=8)

    return (types.void(base, types.int64, vector), emit) if base.dtype == types.float64 else None


def _make_lanewise(operation: Any, *operands: Any) -> Any:
    """The signature and code of `operation(builder, *vectors)`; numbers are spread over lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = zip(args, signature.args, strict=True)
        return operation(builder, *(v if t == vector else emit_splat(builder, v) for v, t in pairs))

    return vector(*(vector if kind == vector else types.float64 for kind in operands)), emit


@intrinsic
def splat(typing: Any, number: Any) -> Any:
    """A vector with `number` in every lane."""
    return _make_lanewise(lambda builder, x: x, number)


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """a · b + c, rounded once where the processor can, and otherwise twice."""
    return _make_lanewise(lambda builder, *xs: emit_call(builder, "fmuladd", *xs), a, b, c)


@intrinsic
def maximum(typing: Any, a: Any, b: Any) -> Any:
    """a where a > b, and b elsewhere: also where either is NaN."""
    return _make_lanewise(lambda ir_, x, y: ir_.select(ir_.fcmp_ordered(">", x, y), x, y), a, b)


@intrinsic
def equal(typing: Any, a: Any, b: Any) -> Any:
    """1 where a == b, and 0 elsewhere."""
    return _make_lanewise(
        lambda ir_, x, y: ir_.uitofp(ir_.fcmp_ordered("==", x, y), VECTOR_IR), a, b
    )


@intrinsic
def minimum(typing: Any, a: Any, b: Any) -> Any:
    """a where a < b, and b elsewhere: also where either is NaN."""
    return _make_lanewise(lambda ir_, x, y: ir_.select(ir_.fcmp_ordered("<", x, y), x, y), a, b)


@intrinsic
def greater(typing: Any, a: Any, b: Any) -> Any:
    """1 where a > b, and 0 elsewhere."""
    return _make_lanewise(
        lambda ir_, x, y: ir_.uitofp(ir_.fcmp_ordered(">", x, y), VECTOR_IR), a, b
    )


@intrinsic
def sum_lanes(typing: Any, value: Any) -> Any:
    """The sum of the lanes, added pairwise."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total, count = args[0], LANES
        while count := count // 2:
            masks = (ir.VectorType(_INT32, count)([*range(k, k + count)]) for k in (0, count))
            total = builder.fadd(*[builder.shuffle_vector(total, total, mask) for mask in masks])
        return builder.extract_element(total, _INT32(0))

    return types.float64(vector), emit


@intrinsic
def any_nonzero(typing: Any, value: Any) -> Any:
    """Whether some lane is not zero; NaN counts."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = builder.fcmp_unordered("!=", args[0], VECTOR_IR(None))
        mask = builder.bitcast(lanes, ir.IntType(LANES))
        return builder.icmp_unsigned("!=", mask, mask.type(0))

    return types.boolean(vector), emit


def _define_binary(instruction: str, *operators: Any) -> None:
    @intrinsic
    def compute(typing: Any, a: Any, b: Any) -> Any:
        return _make_lanewise(lambda builder, x, y: getattr(builder, instruction)(x, y), a, b)

    def select_implementation(a, b):  # type: ignore[no-untyped-def]  # numba wants the lambda's signature
        return (lambda a, b: compute(a, b)) if vector in (a, b) else None

    for python_operator in operators:
        overload(python_operator)(select_implementation)


def _define_unary(python_operator: Any, operation: Any) -> None:
    @intrinsic
    def compute(typing: Any, a: Any) -> Any:
        return _make_lanewise(operation, a)

    overload(python_operator)(lambda a: (lambda a: compute(a)) if a == vector else None)


_define_binary("fadd", operator.add, operator.iadd)
_define_binary("fsub", operator.sub, operator.isub)
_define_binary("fmul", operator.mul, operator.imul)
_define_binary("fdiv", operator.truediv, operator.itruediv)
_define_unary(operator.neg, lambda builder, x: builder.fneg(x))
_define_unary(abs, lambda builder, x: emit_call(builder, "fabs", x))
