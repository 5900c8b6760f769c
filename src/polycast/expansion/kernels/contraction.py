"""Instructions for the backward pass's sums over elements. `element_sums` gives their layout."""

from polycast.native.jit import subroutine
from polycast.native.kernel_types import Pointer, Record
from polycast.native.simd import (
    LANES,
    as_float64_pointer,
    as_int32_pointer,
    as_int64_pointer,
    load,
    offset_pointer,
    store,
)
from polycast.native.tile import multiply_block, transpose_square


@subroutine(_nrt=False)
def contract_series(
    op: Record, count: int, out: Pointer, a: Pointer, b: Pointer, c: Pointer, scratch: Pointer
) -> None:
    """Add Σ_elements row · column to a matrix whose columns are the terms of `a` from `panel_term`.

    There is a row for each term in [first, stop) and each output: that term of the multiplier `b`
    or, if there is a buffer `c`, of `c` times the multiplier's constant. For each of the `panels`,
    `data` gives its first row and where its sums start.
    """
    outputs, layout = op.copies, as_int64_pointer(op.data)
    panel, rows = scratch, offset_pointer(scratch, LANES * LANES)
    row_count = (op.stop - op.first) * outputs
    for center in range(count):
        for output in range(outputs):
            multiplier = offset_pointer(b, (center * outputs + output) * op.b.terms * LANES)
            for term in range(op.first, op.stop):
                if op.c.terms:
                    row = load(multiplier, 0) * load(c, center * op.c.block_size + term * LANES)
                else:
                    row = load(multiplier, term * LANES)
                store(rows, ((term - op.first) * outputs + output) * LANES, row)
        columns = offset_pointer(a, center * op.a.block_size + op.panel_term * LANES)
        for index in range(op.panels):
            for top in range(0, LANES, 8):
                for left in range(0, LANES, 8):
                    square = offset_pointer(columns, (index * LANES + top) * LANES + left)
                    transpose_square(
                        offset_pointer(panel, left * LANES + top), LANES, square, LANES
                    )
            first = layout[2 * index]
            sums = offset_pointer(out, center * op.out.block_size + layout[2 * index + 1])
            first_row = offset_pointer(rows, first * LANES)
            multiply_block(sums, row_count - first, first_row, 0, 0, LANES, panel, True)


@subroutine(_nrt=False)
def add_parts(op: Record, parts: int, count: int, part_index: int, sums: Pointer) -> None:
    """Add the other parts to the first, in order, over one part of the rows."""
    rows = count * op.a.terms
    for part in range(1, parts):
        for row in range(rows * part_index // parts, rows * (part_index + 1) // parts):
            store(
                sums, row * LANES, load(sums, row * LANES) + load(sums, (part * rows + row) * LANES)
            )


@subroutine(_nrt=False)
def scatter_sums(
    op: Record, parts: int, count: int, part_index: int, out: Pointer, sums: Pointer
) -> None:
    """out[right] += weight · sums[left], for each output, over a part of the `stop` entries."""
    entries, terms = as_int32_pointer(op.table.left), as_int32_pointer(op.table.right)
    weights, outputs = as_float64_pointer(op.table.weights), op.copies
    first, stop = op.stop * part_index // parts, op.stop * (part_index + 1) // parts
    for center in range(count):
        target = offset_pointer(out, center * op.out.block_size)
        source = offset_pointer(sums, center * op.a.block_size)
        for start in range(first, stop, 512):  # so that the table stays in cache for all outputs
            for output in range(outputs):
                own_target = offset_pointer(target, output)
                own_source = offset_pointer(source, output * LANES)
                for index in range(start, min(stop, start + 512)):
                    own_target[terms[index]] += weights[index] * own_source[entries[index]]


@subroutine(_nrt=False)
def merge_parts(op: Record, program: Record, count: int, parts: Pointer, result: Pointer) -> None:
    """Add the parts to the result, in order, so that the threads' timing cannot change it."""
    size = op.stop
    for part in range(program.parts):
        for center in range(count):
            target = offset_pointer(result, center * program.result_terms * program.outputs)
            source = offset_pointer(parts, (part * count + center) * op.a.block_size)
            for index in range(size):
                target[index] += source[index]
