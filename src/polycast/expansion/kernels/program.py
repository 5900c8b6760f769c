"""The memory layout of a program, and of a call to it.

A buffer holds one series per element, as [block][centre][copy][term][16 lanes]; a multiplier has
one copy per output. An instruction works on one block of its `out` buffer at a time. A stage is a
run of instructions that need nothing from each other's blocks, so threads can share its blocks out.
"""

import numpy as np

from polycast.native.atomics import atomic_add
from polycast.native.jit import subroutine
from polycast.native.kernel_types import Pointer, Record
from polycast.native.simd import as_int32_pointer, make_record_getter, offset_pointer

type Fields = dict[str, float | tuple[int, ...]]

(
    ZERO, LOAD, UNIT, STORE, GRADIENT, CHECK,  # moving data in and out
    BIAS, DENSE, SLOPES, DIAGONAL, SPARSE,  # linear nodes
    SEED, TANGENT, FUNCTION, PRODUCT, SELECT, UNSELECT,  # the other nodes
    CONTRACT, ADD_PARTS, SCATTER, MERGE,  # the high terms of the backward pass
) = range(21)  # fmt: skip


def _build_dtype(integers: str, floats: str = "", **nested: np.dtype[np.void]) -> np.dtype[np.void]:
    fields = [(name, np.int64) for name in integers.split()]
    return np.dtype([*fields, *((name, np.float64) for name in floats.split()), *nested.items()])


# Sizes and offsets count floats for one centre. A buffer that lives for one stage is `local`: each
# thread keeps only the block it is working on.
OPERAND = _build_dtype("offset terms block_size local")
OPERAND_NAMES = "out", "a", "b", "c"
TABLE = _build_dtype("starts left right weights")  # the addresses of a product table

# Each instruction's function says what it means by the general fields.
INSTRUCTION = _build_dtype(
    "kind node size copies add data first stop panel_term panels degree group completeness slope "
    "side_offset",
    "factor parameter second_parameter kink second_kink pole_radius",
    **dict.fromkeys(OPERAND_NAMES, OPERAND),
    table=TABLE,
)

# Task t of a stage runs instructions [first, stop) on every `tasks`-th block from first_block + t.
STAGE = _build_dtype("first stop first_block stop_block tasks tasks_so_far")

# One series of a function's differential system: out = factor · table(left, right), up to `degree`.
# The three are offsets in the thread's scratch floats, or one of the instruction's buffers.
STEP = _build_dtype("out left right seed degree", "factor", table=TABLE)
ARGUMENT, RESULT, SLOPE = -1, -2, -3

# `ends` is the address of the number of terms up to each degree, and `line_ends` of the same in
# one variable.
PROGRAM = _build_dtype(
    "instructions stages steps ends line_ends batch shared_size local_size scratch_size "
    "input_size result_terms outputs parts side_count mailbox interpreter"
)

# A call. If `split`, the threads share each stage of one centre; else each takes whole batches.
JOB = _build_dtype(
    "program inputs result centers first_stage stop_stage split capacity workspace mode sides"
)

instruction_at, stage_at, step_at = map(make_record_getter, (INSTRUCTION, STAGE, STEP))
program_at, job_at = map(make_record_getter, (PROGRAM, JOB))

# A call's memory starts with int64s: the job, counters a cache line apart, and then the number of
# diagnostics, followed by as many of them as the job's `capacity` allows.
MAX_PARTS = 16
PROGRESS, CLAIMS = 16, 24
DIAGNOSTICS = CLAIMS + 8 * MAX_PARTS

type Call = tuple[Record, Pointer[int], int]  # the job, its diagnostics, the batch's first centre


@subroutine(_nrt=False)
def record_diagnostic(call: Call, kind: int, center: int, node: int, element: int) -> None:
    job, entries, first_center = call
    index = atomic_add(entries, 1)
    if index < job.capacity:
        entry = offset_pointer(entries, 1 + 4 * index)
        entry[0], entry[1], entry[2], entry[3] = kind, first_center + center, node, element


@subroutine(_nrt=False)
def locate_side(call: Call, op: Record, center: int, element: int) -> Pointer[int]:
    """Return a pointer to an element's entry in the job's sides."""
    job, _, first_center = call
    row = (first_center + center) * program_at(job.program, 0).side_count
    return offset_pointer(as_int32_pointer(job.sides), row + op.side_offset + element)
