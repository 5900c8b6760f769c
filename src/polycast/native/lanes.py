"""Operations for kernels that are written once, for floats and for vectors of LANES floats.

A block is laid out as [term][lane]. The argument `zero`, which is 0.0 or a vector of zeros,
selects blocks of one lane or of LANES lanes.
"""

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload

from polycast.native.simd import LANES, fma, load, store, vector


def get_width(zero):
    """Return the number of lanes of a block."""


def load_term(zero, block, term):
    """Return one term of a block."""


def store_term(block, term, value):
    """Set one term of a block."""


def multiply_add(a, b, c):
    """Return a · b + c, rounded once or twice."""


@overload(get_width, jit_options={"_nrt": False})
def _overload_get_width(zero):
    width = 1 if isinstance(zero, types.Float) else LANES
    return lambda zero: width


@overload(load_term, jit_options={"_nrt": False})
def _overload_load_term(zero, block, term):
    if isinstance(zero, types.Float):
        return lambda zero, block, term: block[term]
    return lambda zero, block, term: load(block, term * LANES)


@overload(store_term, jit_options={"_nrt": False})
def _overload_store_term(block, term, value):
    def store_float(block, term, value):
        block[term] = value

    if isinstance(value, types.Float):
        return store_float
    return lambda block, term, value: store(block, term * LANES, value)


@overload(multiply_add, jit_options={"_nrt": False, "fastmath": {"contract"}})
def _overload_multiply_add(a, b, c):
    if isinstance(c, types.Float):
        return lambda a, b, c: a * b + c
    return lambda a, b, c: fma(a, b, c)


@intrinsic
def sum_lanes(typing_context, value):
    """Return the sum of a vector's lanes."""

    def emit(context, builder, signature, arguments):
        total, count = arguments[0], LANES
        while count := count // 2:
            indices = ir.VectorType(ir.IntType(32), count)
            halves = (indices(list(range(start, start + count))) for start in (0, count))
            total = builder.fadd(*(builder.shuffle_vector(total, total, half) for half in halves))
        return builder.extract_element(total, ir.IntType(32)(0))

    return types.float64(vector), emit
