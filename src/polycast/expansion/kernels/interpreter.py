"""The interpreter's loop."""

from functools import cache

from polycast.base.arrays import Floats, Indices
from polycast.expansion.kernels import program as code
from polycast.expansion.kernels.contraction import (
    add_parts,
    contract_series,
    merge_parts,
    scatter_sums,
)
from polycast.expansion.kernels.linear import (
    add_bias,
    add_input_slopes,
    apply_dense,
    apply_diagonal,
    apply_sparse,
)
from polycast.expansion.kernels.program import instruction_at, job_at, program_at, stage_at
from polycast.expansion.kernels.seeds import compute_seeds
from polycast.expansion.kernels.selection import propagate_selection, select_maximum
from polycast.expansion.kernels.series import apply_function, apply_tangent, multiply_series
from polycast.expansion.kernels.transfer import (
    check_result,
    clear_block,
    load_inputs,
    set_units,
    store_gradient,
    store_outputs,
)
from polycast.native import spin_pool
from polycast.native.atomics import atomic_add, atomic_max, wait_for_counter
from polycast.native.jit import Callback, callback, kernel, subroutine
from polycast.native.kernel_types import Pointer, Record
from polycast.native.simd import LANES, as_float64_pointer, as_int64_pointer, offset_pointer
from polycast.native.spin_pool import run_parallel


@kernel(_nrt=False)
def run_program(
    address: int,
    inputs: Floats,
    result: Floats,
    memory: Indices,
    capacity: int,
    worker_count: int,
    split: bool,
    first_stage: int,
    stop_stage: int,
    mode: int,
    sides: int,
) -> int:
    """Run these stages of a program for every centre. Return the number of diagnostics so far."""
    start, program = memory.ctypes.data, program_at(address, 0)
    job = job_at(start, 0)
    job.program, job.inputs, job.result = address, inputs.ctypes.data, result.ctypes.data
    job.centers, job.first_stage, job.stop_stage = len(result), first_stage, stop_stage
    job.split, job.capacity, job.mode, job.sides = split, capacity, mode, sides
    job.workspace = (start + 8 * (code.DIAGNOSTICS + 1 + 4 * capacity) + 63) // 64 * 64
    for counter in range(code.PROGRESS, code.DIAGNOSTICS + 1 if first_stage == 0 else 0, 8):
        memory[counter] = 0
    run_parallel(program.mailbox, program.interpreter, start, worker_count)
    return memory[code.DIAGNOSTICS]


@cache
def compile_interpreter() -> Callback:
    return callback(_interpret, spin_pool.JOB_SIGNATURE)


def _interpret(start: int, thread: int) -> None:
    job, counters = job_at(start, 0), as_int64_pointer(start)
    program, progress = program_at(job.program, 0), offset_pointer(counters, code.PROGRESS)
    batch, split = min(program.batch, job.centers), job.split != 0
    shared_size = batch * program.shared_size
    own_size = program.scratch_size + batch * program.local_size
    shared = offset_pointer(
        as_float64_pointer(job.workspace), 0 if split else thread * (shared_size + own_size)
    )
    scratch = offset_pointer(shared, shared_size + (thread * own_size if split else 0))
    first = 0 if split else atomic_add(progress, batch)
    while first < job.centers:
        count = min(batch, job.centers - first)
        inputs = offset_pointer(as_float64_pointer(job.inputs), first * program.input_size)
        result = offset_pointer(
            as_float64_pointer(job.result), first * program.result_terms * program.outputs
        )
        call = job, offset_pointer(counters, code.DIAGNOSTICS), first
        for index in range(job.first_stage, job.stop_stage):
            stage = stage_at(program.stages, index)
            for turn in range(stage.tasks):
                # A thread tries its own task first, whose blocks are in its cache.
                task = (thread + turn) % stage.tasks if split else turn
                if (
                    split
                    and atomic_max(offset_pointer(counters, code.CLAIMS + 8 * task), index + 1)
                    > index
                ):
                    continue
                for block in range(stage.first_block + task, stage.stop_block, stage.tasks):
                    for instruction_index in range(stage.first, stage.stop):
                        op = instruction_at(program.instructions, instruction_index)
                        _execute_instruction(
                            op, program, count, block, shared, scratch, inputs, result, call
                        )
                if split:
                    atomic_add(progress, 1)
            if split:
                wait_for_counter(progress, stage.tasks_so_far)
        first = job.centers if split else atomic_add(progress, batch)


@subroutine(_nrt=False)
def _locate_block(
    operand: Record, count: int, block: int, shared: Pointer, local: Pointer
) -> Pointer:
    if operand.local:
        return offset_pointer(local, count * operand.offset)
    return offset_pointer(shared, count * (operand.offset + block * operand.block_size))


@subroutine(_nrt=False, inline="always")
def _execute_instruction(
    op: Record,
    program: Record,
    count: int,
    block: int,
    shared: Pointer,
    scratch: Pointer,
    inputs: Pointer,
    result: Pointer,
    call: code.Call,
) -> None:
    local = offset_pointer(scratch, program.scratch_size)
    out = _locate_block(op.out, count, block, shared, local)
    c = _locate_block(op.c, count, block, shared, local)
    a = _locate_block(op.a, count, block, shared, local)
    b = _locate_block(op.b, count, block, shared, local)
    whole_a = offset_pointer(shared, count * op.a.offset)
    whole_b = offset_pointer(shared, count * op.b.offset)
    kind, lanes = op.kind, min(LANES, op.size - block * LANES)
    if kind == code.ZERO:
        clear_block(out, count * op.out.block_size)
    elif kind == code.LOAD:
        load_inputs(op, count, block, lanes, out, inputs)
    elif kind == code.UNIT:
        set_units(op, count, block, lanes, out)
    elif kind == code.STORE:
        store_outputs(op, count, block, lanes, a, result)
    elif kind == code.GRADIENT:
        store_gradient(op, count, block, lanes, a, result)
    elif kind == code.CHECK:
        check_result(op, count, result, call)
    elif kind == code.BIAS:
        add_bias(op, count, block, out)
    elif kind == code.DENSE:
        apply_dense(op, count, block, out, whole_a)
    elif kind == code.SLOPES:
        add_input_slopes(op, count, block, out)
    elif kind == code.DIAGONAL:
        apply_diagonal(op, count, block, out, a)
    elif kind == code.SPARSE:
        apply_sparse(op, count, block, out, whole_a)
    elif kind == code.SEED:
        compute_seeds(op, count, block, lanes, out, a, call)
    elif kind == code.TANGENT:
        apply_tangent(op, count, out, a, b, c)
    elif kind == code.FUNCTION:
        apply_function(op, program, count, out, a, b, c, scratch)
    elif kind == code.PRODUCT:
        multiply_series(op, count, out, a, b)
    elif kind == code.SELECT:
        select_maximum(op, count, block, lanes, out, whole_a, whole_b, c, call)
    elif kind == code.UNSELECT:
        propagate_selection(op, count, block, lanes, out, whole_a, whole_b)
    elif kind == code.CONTRACT:
        part = _locate_block(op.out, count, (block & (program.parts - 1)), shared, local)
        contract_series(op, count, part, a, b, c, scratch)
    elif kind == code.SCATTER:
        scatter_sums(op, program.parts, count, block, out, whole_a)
    elif kind == code.ADD_PARTS:
        add_parts(op, program.parts, count, block, whole_a)
    else:
        merge_parts(op, program, count, whole_a, result)
