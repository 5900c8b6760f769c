"""Instructions for linear nodes: out (+)= map(a), for all the terms of `a`."""

from polycast.native.jit import subroutine
from polycast.native.kernel_types import Pointer, Record
from polycast.native.simd import (
    LANES,
    as_float64_pointer,
    as_int64_pointer,
    fma,
    load,
    offset_pointer,
    splat,
    store,
)
from polycast.native.tile import multiply_block


@subroutine(_nrt=False)
def _count_runs(op: Record, count: int) -> tuple[int, int]:
    """(runs, rows in each): all rows line up in one run, unless `a` has fewer terms than `out`."""
    series = count * op.copies
    return (1, series * op.a.terms) if op.a.terms == op.out.terms else (series, op.a.terms)


@subroutine(_nrt=False)
def add_bias(op: Record, count: int, block: int, out: Pointer) -> None:
    bias, size = load(as_float64_pointer(op.data), block * LANES), op.out.block_size
    for center in range(count):
        store(out, center * size, load(out, center * size) + bias)


@subroutine(_nrt=False)
def apply_dense(op: Record, count: int, block: int, out: Pointer, source: Pointer) -> None:
    """`data` gives, for each block, the source elements that it reads and its panel of weights."""
    entry = offset_pointer(as_int64_pointer(op.data), 3 * block)
    runs, rows = _count_runs(op, count)
    for run in range(runs):
        multiply_block(
            offset_pointer(out, run * op.out.terms * LANES),
            rows,
            offset_pointer(source, run * rows * LANES),
            count * op.a.block_size,
            entry[0],
            entry[1],
            as_float64_pointer(entry[2]),
            op.add != 0,
        )


@subroutine(_nrt=False)
def add_input_slopes(op: Record, count: int, block: int, out: Pointer) -> None:
    """Add a dense map of the input's terms of degree 1, which is the map's own weights.

    `data` is as for `apply_dense`, and `table.left` gives each input's term.
    """
    entry = offset_pointer(as_int64_pointer(op.data), 3 * block)
    terms = as_int64_pointer(op.table.left)
    for center in range(count):
        for lane in range(entry[0], entry[1]):
            if terms[lane] >= 0:
                at = center * op.out.block_size + terms[lane] * LANES
                store(
                    out,
                    at,
                    load(out, at) + load(as_float64_pointer(entry[2]), (lane - entry[0]) * LANES),
                )


@subroutine(_nrt=False)
def apply_diagonal(op: Record, count: int, block: int, out: Pointer, a: Pointer) -> None:
    weights, add = load(as_float64_pointer(op.data), block * LANES), op.add != 0
    runs, rows = _count_runs(op, count)
    for run in range(runs):
        target = offset_pointer(out, run * op.out.terms * LANES)
        source = offset_pointer(a, run * rows * LANES)
        for at in range(0, rows * LANES, LANES):
            store(
                target, at, fma(load(source, at), weights, load(target, at) if add else splat(0.0))
            )


@subroutine(_nrt=False)
def apply_sparse(op: Record, count: int, block: int, out: Pointer, source: Pointer) -> None:
    """`table` has each block's (target lane, source element, weight), from block `first`."""
    starts, weights = as_int64_pointer(op.table.starts), as_float64_pointer(op.table.weights)
    targets, sources = as_int64_pointer(op.table.left), as_int64_pointer(op.table.right)
    first, stop = starts[block - op.first], starts[block - op.first + 1]
    runs, rows = _count_runs(op, count)
    stride, run_size = count * op.a.block_size, op.out.terms * LANES
    for run in range(runs):
        for start in range(0, rows, 64):  # so that the rows stay in cache for all entries
            row_count = min(64, rows - start)
            for entry in range(first, stop):
                lane, weight = sources[entry], weights[entry]
                to = offset_pointer(out, run * run_size + start * LANES + targets[entry])
                at = lane // LANES * stride + (run * rows + start) * LANES + lane % LANES
                for row in range(row_count):
                    to[row * LANES] += weight * source[at + row * LANES]
