"""Running a schedule on the CPU: threads, batches and working memory."""

import os

import numpy as np
from numpy.typing import NDArray

from polycast.base import progress
from polycast.base.arrays import Floats, Indices
from polycast.expansion.kernels import program as code
from polycast.expansion.kernels.interpreter import run_program
from polycast.expansion.lowering import PackedWeights, lower_schedule
from polycast.expansion.operations import Schedule
from polycast.native import spin_pool, threads

# (centres, sides): for each element of a kinked function, 1 on the left side of its kink; for
# each element of a maximum, the index of the winner in its group.
type Sides = NDArray[np.int32]

MIN_PARALLEL_CYCLES = 150_000  # above this, one centre is worth waking other threads for
TASK_CYCLES = 100_000_000  # between two checks for an interrupt
MAX_CACHED_WORDS = 2**23  # memory up to this size is kept for the next call: fresh pages are slow
DIAGNOSTIC_CAPACITY = 64  # a call that reports more runs again
CORE_COUNT = min(os.cpu_count() or 1, code.MAX_PARTS)

_NO_DIAGNOSTICS = np.zeros((0, 4), np.int64)
_idle_memory: list[Indices] = []


class Runner:
    """A schedule's program. A result depends on its own centre, not on the batch or the threads."""

    def __init__(
        self, schedule: Schedule, core_count: int, packed: PackedWeights, side_offsets: list[int]
    ) -> None:
        self.shape, self.side_count = schedule.result_shape, side_offsets[-1]
        self._input_size = schedule.input_term_count * schedule.input_count
        self._cycles = schedule.strategy.cost.cycles
        # A power of two that depends on the machine alone, since the parts fix the order of sums.
        core_count = min(core_count, 2 * int(self._cycles / MIN_PARALLEL_CYCLES) or 1)
        self._part_count = 1 << core_count.bit_length() - 1
        program = self._program = lower_schedule(schedule, self._part_count, packed, side_offsets)
        self._serial_memory = program.get_memory_size(DIAGNOSTIC_CAPACITY, 1, False)
        self._stages_per_task = max(1, int(program.stage_count * TASK_CYCLES / self._cycles))

    def run(
        self, inputs: Floats, mode: int = 0, sides: Sides | None = None
    ) -> tuple[Floats, Indices]:
        """Return the (centres, terms, outputs) result of C-ordered `inputs`, and the diagnostics.

        `mode` combines the modes in `flags`, two of which write or read `sides`.
        """
        count = len(inputs)
        if inputs.size != count * self._input_size:
            raise ValueError(f"inputs has shape {inputs.shape}; expected {self._input_size} a row")
        result = np.empty((count, *self.shape))
        if count * self._cycles <= MIN_PARALLEL_CYCLES:
            return result, self._run_batch(inputs, result, mode, sides, 1, False)

        # Give each thread its own centres; or, if they are few or large, split each one.
        thread_count = threads.get_thread_count()
        is_few_or_large = count < 2 * thread_count or self._serial_memory > MAX_CACHED_WORDS
        split = self._cycles > TASK_CYCLES or (self._part_count > 1 and is_few_or_large)
        step = 1 if split else int(TASK_CYCLES / self._cycles) * thread_count
        thread_count = min(thread_count, self._part_count) if split else thread_count
        if count <= step:
            return result, self._run_batch(inputs, result, mode, sides, thread_count, split)
        diagnostics = []
        for start in range(0, count, step):
            rows = slice(start, start + step)
            own_sides = None if sides is None else sides[rows]
            own = self._run_batch(inputs[rows], result[rows], mode, own_sides, thread_count, split)
            diagnostics.append(own + np.array([0, start, 0, 0]))
            progress.report_progress("Expanding", min(1, rows.stop / count))
        return result, np.concatenate(diagnostics)

    def _run_batch(
        self,
        inputs: Floats,
        result: Floats,
        mode: int,
        sides: Sides | None,
        thread_count: int,
        split: bool,
        capacity: int = DIAGNOSTIC_CAPACITY,
    ) -> Indices:
        """Run the program once. Return its diagnostics, a row each."""
        program = self._program
        address, stage_count, workers = program.address, program.stage_count, thread_count - 1
        if workers or capacity != DIAGNOSTIC_CAPACITY:
            memory = _acquire_memory(program.get_memory_size(capacity, thread_count, split))
        else:
            memory = _acquire_memory(self._serial_memory)
        sides_address = 0 if sides is None else sides.ctypes.data
        first, step = 0, self._stages_per_task if split else stage_count
        while True:
            if workers:
                spin_pool.wake_workers(workers)
            stop = first + step if first + step < stage_count else stage_count
            count = run_program(
                address, inputs, result, memory, capacity, workers, split, first, stop, mode,
                sides_address,
            )  # fmt: skip
            if (first := stop) == stage_count:
                break
            if len(inputs) == 1:
                progress.report_progress("Expanding", first / stage_count)
        diagnostics = _NO_DIAGNOSTICS
        if 0 < count <= capacity:
            diagnostics = memory[code.DIAGNOSTICS + 1 :][: 4 * count].reshape(count, 4).copy()
        if len(memory) <= MAX_CACHED_WORDS:
            _idle_memory.append(memory)
        if count > capacity:
            return self._run_batch(inputs, result, mode, sides, thread_count, split, count)
        return diagnostics


def _acquire_memory(size: int) -> Indices:
    try:
        memory = _idle_memory.pop()
    except IndexError:
        return np.empty(size, np.int64)
    return memory if len(memory) >= size else np.empty(size, np.int64)
