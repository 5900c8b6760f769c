"""Collects CPU instructions, groups them into stages, and allocates their buffers."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats
from polycast.expansion.cost import count_blocks
from polycast.expansion.kernels import program as code
from polycast.expansion.kernels.interpreter import compile_interpreter
from polycast.expansion.operations import Buffer, Schedule
from polycast.expansion.systems import TableKey
from polycast.native import spin_pool
from polycast.native.simd import LANES
from polycast.polynomial.products import get_product_table

MAX_BATCH, MAX_BATCH_FLOATS = 48, 2**15  # a batch of centres should stay in the L2 cache

_OUT, _A, _B, _C = range(4)
_ZEROS = 0, 0, 0, 0  # an absent operand or table

# The operands that these instructions read, or add to, outside the block they are working on.
_ACROSS_BLOCKS = {
    code.DENSE: (_A,), code.SPARSE: (_A,), code.SELECT: (_A, _B), code.UNSELECT: (_A, _B),
    code.ADD_PARTS: (_A,), code.SCATTER: (_A,), code.MERGE: (_A,),
}  # fmt: skip


@dataclass(eq=False)
class _Allocation:
    """The stages that use a buffer, and its offset in floats per centre."""

    buffer: Buffer
    first_stage: int
    last_stage: int = -1
    last_written: int = -1
    offset: int = 0

    @property
    def block_size(self) -> int:
        return self.buffer.copies * self.buffer.terms * LANES

    @property
    def is_local(self) -> bool:
        return self.first_stage == self.last_stage


@dataclass
class _Stage:
    first_instruction: int
    blocks: range
    allocations: list[_Allocation] = field(default_factory=list)  # those that begin here


class Program(NamedTuple):
    """A finished program. `address` stays valid as long as this object keeps `arrays` alive."""

    address: int
    arrays: list[NDArray[np.generic]]
    stage_count: int
    shared_floats: int  # for one batch of centres
    thread_floats: int

    def get_memory_size(self, capacity: int, thread_count: int, split: bool) -> int:
        """Return the 8-byte words that a call needs, with space for `capacity` diagnostics."""
        padding = 8 + LANES * LANES  # for alignment, and for a last panel that reads past its terms
        header = code.DIAGNOSTICS + 1 + 4 * capacity + padding
        shared = self.shared_floats * (1 if split else thread_count)
        return header + shared + thread_count * self.thread_floats


class Assembler:
    """A program under construction. Its sums over elements are split into `part_count` parts."""

    def __init__(self, schedule: Schedule, part_count: int) -> None:
        self.schedule, self.part_count = schedule, part_count
        self.ends = [schedule.count_terms(degree) for degree in range(schedule.strategy.order + 2)]
        self.steps: list[tuple[object, ...]] = []
        self._scratch_size = 0
        self._tables: dict[TableKey | None, tuple[int, ...]] = {None: _ZEROS}
        self._instructions: list[tuple[code.Fields, Sequence[Buffer | None]]] = []
        self._allocations: dict[Buffer, _Allocation] = {}
        self._stages: list[_Stage] = []
        self._arrays: list[NDArray[np.generic]] = []

    def retain_array(self, array: NDArray[np.generic]) -> int:
        """Return the address of a C-ordered array, which the program will keep alive."""
        self._arrays.append(array)
        return int(array.ctypes.data)

    def retain_padded(self, values: Floats) -> int:
        """Return the address of one constant per element, padded to whole blocks."""
        padded = np.zeros(count_blocks(len(values)) * LANES)
        padded[: len(values)] = values
        return self.retain_array(padded)

    def retain_table(self, key: TableKey | None) -> tuple[int, ...]:
        """Return the addresses of a product table's arrays."""
        if key is not None and key not in self._tables:
            starts, left, right, weights = get_product_table(*key)
            self._tables[key] = tuple(self.retain_array(a) for a in (starts, left, right, weights))
        return self._tables[key]

    def reserve_scratch(self, float_count: int) -> None:
        self._scratch_size = max(self._scratch_size, float_count)

    def is_written(self, buffer: Buffer) -> bool:
        return buffer in self._allocations

    def clear_if_new(self, buffer: Buffer) -> None:
        if not self.is_written(buffer):
            self.emit(code.ZERO, buffer.size, (buffer,))

    def emit(
        self,
        kind: int,
        size: int,
        operands: Sequence[Buffer | None] = (),
        fields: code.Fields | None = None,
        blocks: range | None = None,
    ) -> None:
        """Add an instruction on the operands (out, a, b, c), for `blocks` of `size` elements."""
        blocks = blocks or range(count_blocks(size))
        current = len(self._stages) - 1
        crossing = (operands[slot] for slot in _ACROSS_BLOCKS.get(kind, ()))
        if (
            current < 0
            or self._stages[current].blocks != blocks
            or kind in (code.GRADIENT, code.MERGE, code.CHECK)  # these reach across the result
            or any(b and self._allocations[b].last_written == current for b in crossing)
        ):
            self._stages.append(_Stage(len(self._instructions), blocks))
            current += 1
        for slot, buffer in enumerate(operands):
            if buffer is None:
                continue
            if buffer not in self._allocations:
                self._allocations[buffer] = _Allocation(buffer, current)
                self._stages[current].allocations.append(self._allocations[buffer])
            self._allocations[buffer].last_stage = current
            if slot == _OUT or (slot == _C and kind != code.CONTRACT):
                self._allocations[buffer].last_written = current
        defaults: code.Fields = {"kind": kind, "size": size, "copies": 1, "table": _ZEROS}
        self._instructions.append((defaults | (fields or {}), operands))

    def build_program(self, side_count: int) -> Program:
        """Finish the program, whose kinks choose `side_count` sides for each centre."""
        shared_size, local_size = _allocate_buffers(self._stages)
        stops = [stage.first_instruction for stage in self._stages[1:]] + [len(self._instructions)]
        tasks = [min(len(stage.blocks), self.part_count) for stage in self._stages]
        stages = [
            (stage.first_instruction, stop, stage.blocks.start, stage.blocks.stop, count, total)
            for stage, stop, count, total in zip(
                self._stages, stops, tasks, accumulate(tasks), strict=True
            )
        ]
        instructions = [self._encode_instruction(*pair) for pair in self._instructions]
        batch = min(MAX_BATCH, max(1, MAX_BATCH_FLOATS // (shared_size + local_size)))
        batch = 1 if self.part_count > 1 else batch
        result_terms, outputs = self.schedule.result_shape
        fields = {
            "instructions": self.retain_array(np.array(instructions, code.INSTRUCTION)),
            "stages": self.retain_array(np.array(stages, code.STAGE)),
            "steps": self.retain_array(np.array(self.steps, code.STEP)),
            "ends": self.retain_array(np.array(self.ends, np.int64)),
            "line_ends": self.retain_array(np.arange(1, len(self.ends))),
            "batch": batch,
            "shared_size": shared_size,
            "local_size": local_size,
            "scratch_size": self._scratch_size,
            "input_size": self.schedule.input_term_count * self.schedule.input_count,
            "result_terms": result_terms,
            "outputs": outputs,
            "parts": self.part_count,
            "side_count": side_count,
            "mailbox": spin_pool.MAILBOX,
            "interpreter": compile_interpreter().address,
        }
        header = np.array([tuple(fields[name] for name in code.PROGRAM.names or ())], code.PROGRAM)
        address, thread_floats = self.retain_array(header), self._scratch_size + batch * local_size
        return Program(address, self._arrays, len(stages), batch * shared_size, thread_floats)

    def _encode_instruction(
        self, fields: code.Fields, operands: Sequence[Buffer | None]
    ) -> tuple[object, ...]:
        fields = fields | dict.fromkeys(code.OPERAND_NAMES, _ZEROS)
        for name, buffer in zip(code.OPERAND_NAMES, operands, strict=False):
            if buffer is not None:
                memory = self._allocations[buffer]
                fields[name] = memory.offset, buffer.terms, memory.block_size, memory.is_local
        return tuple([fields.get(name, 0) for name in code.INSTRUCTION.names or ()])


def _allocate_buffers(stages: list[_Stage]) -> tuple[int, int]:
    """Set every offset, reusing memory after its last stage. Return the shared and local totals."""
    free: list[tuple[int, int]] = []  # (size, offset)
    expiring: dict[int, list[tuple[int, int]]] = defaultdict(list)
    shared_size = local_size = 0
    for index, stage in enumerate(stages):
        local_used = 0
        for allocation in stage.allocations:
            if allocation.is_local:
                allocation.offset, local_used = local_used, local_used + allocation.block_size
                continue
            size = count_blocks(allocation.buffer.size) * allocation.block_size
            slot = min((slot for slot in free[-32:] if slot[0] >= size), default=None)
            if slot is None:
                slot, shared_size = (size, shared_size), shared_size + size
            else:
                del free[len(free) - 1 - free[:-33:-1].index(slot)]
            allocation.offset = slot[1]
            expiring[allocation.last_stage].append(slot)
        local_size = max(local_size, local_used)
        free += expiring.pop(index, ())
    return shared_size, local_size
