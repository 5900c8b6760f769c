"""Instructions for functions and products of series."""

from polycast.expansion.kernels.program import ARGUMENT, RESULT, SLOPE, step_at
from polycast.native.jit import subroutine
from polycast.native.kernel_types import Pointer, Record
from polycast.native.simd import (
    LANES,
    as_float64_pointer,
    as_int32_pointer,
    as_int64_pointer,
    equal,
    load,
    maximum,
    offset_pointer,
    splat,
    store,
)
from polycast.polynomial.products import convolve


@subroutine(_nrt=False)
def _unpack_table(table: Record) -> tuple[Pointer[int], Pointer[int], Pointer[int], Pointer]:
    left, right = as_int32_pointer(table.left), as_int32_pointer(table.right)
    return as_int64_pointer(table.starts), left, right, as_float64_pointer(table.weights)


@subroutine(_nrt=False)
def multiply_series(op: Record, count: int, out: Pointer, a: Pointer, b: Pointer) -> None:
    """out (+)= a · b for the first `stop` terms. Every copy of `a` meets the same `b`."""
    for center in range(count):
        for copy in range(center * op.copies, (center + 1) * op.copies):
            convolve(
                offset_pointer(out, copy * op.out.terms * LANES),
                offset_pointer(a, copy * op.a.terms * LANES),
                offset_pointer(b, center * op.b.block_size),
                _unpack_table(op.table),
                0,
                op.stop,
                1.0,
                op.add != 0,
            )


@subroutine(_nrt=False)
def apply_tangent(op: Record, count: int, out: Pointer, a: Pointer, b: Pointer, c: Pointer) -> None:
    """out = the function's tangent, whose slope is `factor` times row `slope` of the seeds `b`."""
    for center in range(count):
        y = offset_pointer(out, center * op.out.block_size)
        u = offset_pointer(a, center * op.a.block_size)
        seeds = offset_pointer(b, center * op.b.block_size)
        slope = load(seeds, op.slope * LANES) * op.factor
        store(y, 0, load(seeds, 0))
        for at in range(LANES, op.out.block_size, LANES):
            store(y, at, load(u, at) * slope)
        if op.c.terms:
            store(c, center * LANES, slope)


@subroutine(_nrt=False)
def apply_function(
    op: Record,
    program: Record,
    count: int,
    out: Pointer,
    a: Pointer,
    b: Pointer,
    c: Pointer,
    scratch: Pointer,
) -> None:
    """out = f(a) up to `degree`, from the seeds `b` and steps [first, stop).

    If there is a buffer `c`, it gets f'(a), which is `factor` times the series at `slope`.
    If there is a `table`, the argument is affine.
    """
    for center in range(count):
        y = offset_pointer(out, center * op.out.block_size)
        slope = offset_pointer(c, center * op.c.block_size)
        u = offset_pointer(a, center * op.a.block_size)
        seeds = offset_pointer(b, center * op.b.block_size)
        if op.table.starts:
            _apply_function_to_affine(op, program, y, slope, u, seeds, scratch)
        else:
            _solve_system(
                op, program.steps, as_int64_pointer(program.ends), y, slope, u, seeds, scratch
            )
            source = _locate_series(op.slope, y, slope, u, scratch)
            for at in range(0, op.c.terms * LANES if op.slope != SLOPE else 0, LANES):
                store(slope, at, load(source, at) * op.factor)
        store(y, 0, load(seeds, 0))


@subroutine(_nrt=False)
def _locate_series(
    location: int, y: Pointer, slope: Pointer, u: Pointer, scratch: Pointer
) -> Pointer:
    if location >= 0:
        return offset_pointer(scratch, location)
    return u if location == ARGUMENT else y if location == RESULT else slope


@subroutine(_nrt=False)
def _solve_system(
    op: Record,
    steps: int,
    ends: Pointer[int],
    y: Pointer,
    slope: Pointer,
    u: Pointer,
    seeds: Pointer,
    scratch: Pointer,
) -> None:
    """The function's differential system, one degree at a time."""
    for degree in range(op.degree + 1):
        for index in range(op.first, op.stop):
            step = step_at(steps, index)
            target = _locate_series(step.out, y, slope, u, scratch)
            if degree == 0:
                store(target, 0, load(seeds, step.seed * LANES))
            elif degree <= step.degree:
                left = _locate_series(step.left, y, slope, u, scratch)
                right = _locate_series(step.right, y, slope, u, scratch)
                first, stop = ends[degree - 1], ends[degree]
                convolve(
                    target, left, right, _unpack_table(step.table), first, stop, step.factor, False
                )


@subroutine(_nrt=False)
def _apply_function_to_affine(
    op: Record,
    program: Record,
    y: Pointer,
    slope: Pointer,
    u: Pointer,
    seeds: Pointer,
    scratch: Pointer,
) -> None:
    """f(u0 + w·x) = Σ_k c_k (w·x / s)^k, where c is the series of f(u0 + s·t) in one input.

    s = max |w| keeps both factors in range. The scratch floats at `data` hold, in turn, the
    argument in t, the series c, and the powers.
    """
    ends = as_int64_pointer(program.ends)
    line = offset_pointer(scratch, op.data)
    c = offset_pointer(line, 2 * LANES)
    powers = offset_pointer(c, (op.degree + 1) * LANES)
    scale = splat(0.0)
    for term in range(1, ends[1]):
        scale = maximum(abs(load(u, term * LANES)), scale)
    scale += equal(scale, 0.0)
    store(line, 0, load(u, 0))
    store(line, LANES, scale)
    _solve_system(
        op, program.steps, as_int64_pointer(program.line_ends), c, slope, line, seeds, scratch
    )
    g = _locate_series(op.slope, c, slope, line, scratch)

    _, variable, parent, weights = _unpack_table(
        op.table
    )  # one pair for each term but the constant
    with_slope, last = op.c.terms > 0, op.degree
    if with_slope:
        store(slope, 0, load(g, 0) * op.factor)
    for degree in range(1, last + 1):
        c_k, g_k = load(c, degree * LANES), load(g, degree * LANES) * op.factor
        for term in range(ends[degree - 1], ends[degree]):
            if degree == 1:
                power = load(u, term * LANES) / scale
            else:
                power = load(powers, variable[term - 1] * LANES) * (degree * weights[term - 1])
                power *= load(powers, parent[term - 1] * LANES)
            if degree < last:
                store(powers, term * LANES, power)
            store(y, term * LANES, c_k * power)
            if with_slope:
                store(slope, term * LANES, g_k * power)
