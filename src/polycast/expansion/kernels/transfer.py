"""Instructions that move data between the caller's arrays and the blocks.

In all instructions `count` is the number of centres in the batch, and `lanes` is how many lanes of
this block are real. The rest are padding, and hold zeros.
"""

from polycast.expansion.flags import OVERFLOW
from polycast.expansion.kernels.program import Call, record_diagnostic
from polycast.native.jit import subroutine
from polycast.native.kernel_types import Pointer, Record
from polycast.native.simd import LANES, as_int64_pointer, splat, store


@subroutine(_nrt=False)
def clear_block(out: Pointer, size: int) -> None:
    for offset in range(0, size, LANES):
        store(out, offset, splat(0.0))


@subroutine(_nrt=False)
def load_inputs(
    op: Record, count: int, block: int, lanes: int, out: Pointer, inputs: Pointer
) -> None:
    """Copy the first `stop` terms from (centres, first, inputs)."""
    for center in range(count):
        for term in range(op.stop):
            source = (center * op.first + term) * op.size + block * LANES
            for lane in range(lanes):
                out[center * op.out.block_size + term * LANES + lane] = inputs[source + lane]


@subroutine(_nrt=False)
def set_units(op: Record, count: int, block: int, lanes: int, out: Pointer) -> None:
    """Write a 1 in the row that `data` gives for each element, if it gives one."""
    for lane in range(lanes):
        row = as_int64_pointer(op.data)[block * LANES + lane]
        for center in range(count if row >= 0 else 0):
            out[center * op.out.block_size + row * LANES + lane] = 1.0


@subroutine(_nrt=False)
def store_outputs(
    op: Record, count: int, block: int, lanes: int, a: Pointer, result: Pointer
) -> None:
    """Fill (centres, stop, outputs), with zeros past the terms of `a`."""
    for center in range(count):
        for lane in range(lanes):
            source = center * op.a.block_size + lane
            target = center * op.stop * op.size + block * LANES + lane
            for term in range(op.stop):
                result[target + term * op.size] = (
                    a[source + term * LANES] if term < op.a.terms else 0.0
                )


@subroutine(_nrt=False)
def store_gradient(
    op: Record, count: int, block: int, lanes: int, a: Pointer, result: Pointer
) -> None:
    """The input's multipliers are the terms of degree 1; `data` gives each element's term."""
    for lane in range(lanes):
        term = as_int64_pointer(op.data)[block * LANES + lane]
        for center in range(count if term >= 0 else 0):
            for output in range(op.copies):
                value = a[(center * op.copies + output) * LANES + lane]
                result[(center * op.stop + term) * op.copies + output] = value


@subroutine(_nrt=False)
def check_result(op: Record, count: int, result: Pointer, call: Call) -> None:
    """Report each centre whose `stop` coefficients are not all finite."""
    size = op.stop
    for center in range(count):
        faults = 0
        for index in range(size):
            faults += result[center * size + index] * 0.0 != 0.0
        if faults:
            record_diagnostic(call, OVERFLOW, center, 0, 0)
