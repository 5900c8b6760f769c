"""The constants of a function's series, from the record's own `seed`."""

import math
from collections.abc import Callable
from functools import cache
from types import FunctionType

from numba import types

from polycast.expansion.flags import (
    KINK,
    KNOWN_EXACTLY,
    NEAR_POLE,
    PARTLY_KNOWN,
    PERTURB_SEEDS,
    RECORD_SIDES,
    REPLAY_SIDES,
    SEED_PERTURBATION,
    SINGULARITY,
)
from polycast.expansion.kernels.program import Call, locate_side, record_diagnostic
from polycast.graph.functions import Seeds, get_function
from polycast.native.elementary import exp, vector_math
from polycast.native.jit import Callback, callback, subroutine
from polycast.native.kernel_types import Pointer, Record
from polycast.native.simd import (
    LANES,
    any_nonzero,
    equal,
    load,
    make_caller,
    maximum,
    offset_pointer,
    splat,
    store,
)

MAX_CONTINUOUS_SLOPE = 1e3  # a steeper change across a kink is a jump

_FLOATS = types.CPointer(types.float64)
_SIGNATURE = types.void(_FLOATS, _FLOATS, types.int64, types.float64, types.float64)
_call_seed = make_caller(_SIGNATURE)


@cache
def compile_seed(name: str) -> Callback:
    """Compile the record's `seed` over the lanes of a block, when a model first uses it."""
    record = get_function(name)
    seed_lanes = _vectorize_seed(record.seed, 1 + len(record.system))
    seed_lanes.__qualname__ = f"seed_{name}"
    return callback(seed_lanes, _SIGNATURE, record.seed, exp)


def _vectorize_seed(
    scalar: Callable[[float, float, float], Seeds], rows: int
) -> Callable[..., None]:
    names = scalar.__globals__ | {"math": vector_math}
    copy = FunctionType(scalar.__code__, names, closure=scalar.__closure__)
    seed = subroutine(copy, _nrt=False, forceinline=True)

    @subroutine(_nrt=False, forceinline=True)
    def seed_lane(out: Pointer, u: float, a: float, b: float) -> None:
        constants = seed(u, a, b)
        for row in range(rows):
            out[row * LANES] = constants[row]

    def seed_lanes(out: Pointer, u: Pointer, lanes: int, a: float, b: float) -> None:
        lane = 0
        while lane < lanes:  # LLVM vectorises this; from a `range` it would peel one lane off first
            seed_lane(offset_pointer(out, lane), u[lane], a, b)
            lane += 1

    return seed_lanes


@subroutine(_nrt=False)
def compute_seeds(
    op: Record, count: int, block: int, lanes: int, out: Pointer, a: Pointer, call: Call
) -> None:
    """out = the value and the constants at the centre of `a`, by the callback at `data`.

    The bits of `first` mark the rows that the expansion uses; each must be finite.
    """
    for center in range(count):
        seeds = offset_pointer(out, center * op.out.block_size)
        u = offset_pointer(a, center * op.a.block_size)
        for row in range(op.out.terms if lanes < LANES else 0):
            store(seeds, row * LANES, splat(0.0))
        _call_seed(op.data, (seeds, u, lanes, op.parameter, op.second_parameter))
    for center in range(count):
        seeds = offset_pointer(out, center * op.out.block_size)
        u = offset_pointer(a, center * op.a.block_size)
        constant = load(u, 0)
        is_special = equal(constant, op.kink) + equal(constant, op.second_kink)
        is_special += 1.0 - equal(constant, constant)
        for row in range(op.out.terms):
            is_special += load(seeds, row * LANES) * 0.0
        if any_nonzero(is_special):
            _diagnose_block(op, center, block, lanes, seeds, u, call)
        if op.pole_radius > 0 and _is_near_pole(op, lanes, u):
            record_diagnostic(call, NEAR_POLE, center, op.node, block * LANES)
        if call[0].mode & PERTURB_SEEDS and math.isnan(op.kink):
            for row in range(op.out.terms):
                factor = 1 + (1 + row * row) * SEED_PERTURBATION
                store(seeds, row * LANES, load(seeds, row * LANES) * factor)


@subroutine(_nrt=False)
def _is_near_pole(op: Record, lanes: int, u: Pointer) -> bool:
    """Whether an argument is within `pole_radius` of 0, in its own units or the inputs'.

    The terms before `stop` are those of degree at most 1.
    """
    scale = splat(1.0)
    for term in range(1, op.stop):
        scale = maximum(abs(load(u, term * LANES)), scale)
    is_near = maximum(scale * op.pole_radius - abs(load(u, 0)), 0.0)
    return any_nonzero(is_near * (1.0 - equal(load(u, 0), 0.0)))  # padding lanes hold 0


@subroutine(_nrt=False)
def _diagnose_block(
    op: Record, center: int, block: int, lanes: int, seeds: Pointer, u: Pointer, call: Call
) -> None:
    """Report kinks and singular elements. The latter are zeroed: a later `where` may drop them."""
    for lane in range(lanes):
        element, is_singular = block * LANES + lane, math.isnan(u[lane])
        for row in range(op.out.terms):
            is_singular |= op.first >> row & 1 and not math.isfinite(seeds[row * LANES + lane])
        if not (is_singular or u[lane] == op.kink or u[lane] == op.second_kink):
            continue
        leading = 0.0  # the first non-zero term after the constant
        for term in range(1, op.a.terms):
            leading = u[term * LANES + lane] if leading == 0 else leading
        if is_singular:
            is_constant = op.completeness == KNOWN_EXACTLY and leading == 0
            is_harmless = is_constant and math.isfinite(seeds[lane] + u[lane])
            for row in range(1 if is_harmless else 0, op.out.terms):
                seeds[row * LANES + lane] = 0.0
            if not is_harmless:
                record_diagnostic(call, SINGULARITY, center, op.node, element)
            continue
        if leading != 0 or op.completeness == PARTLY_KNOWN:
            record_diagnostic(call, KINK, center, op.node, element)
        mode, side = call[0].mode, locate_side(call, op, center, element)
        if mode & RECORD_SIDES:
            side[0] = leading < 0
        if mode & (RECORD_SIDES | REPLAY_SIDES) and side[0]:
            _take_left_side(op, offset_pointer(seeds, lane), u[lane])


@subroutine(_nrt=False)
def _take_left_side(op: Record, seeds: Pointer, kink: float) -> None:
    """Replace one element's seeds by their limits from the left of the kink."""
    value, gap = seeds[0], max(abs(kink) * 2.0**-52, 1e-300)
    seeds[0] = kink - gap
    _call_seed(op.data, (seeds, seeds, 1, op.parameter, op.second_parameter))
    if abs(seeds[0] - value) <= MAX_CONTINUOUS_SLOPE * gap:
        seeds[0] = value  # exactly, so that later units stay on their own kinks
