"""Mapping a pure function over batches: on this process's threads, or on an executor.

The caller cuts the batches without regard to the workers, so the results cannot depend on them.
Only the number of batches that travel together, as one task, follows the workers and the clock.
"""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

from polycast.base import progress
from polycast.base.errors import PolycastError
from polycast.base.sources import compute_source_digest
from polycast.native import threads
from polycast.parallel import worker
from polycast.parallel.checkpoint import Checkpoint
from polycast.parallel.executors import ExecutorAdapter, wrap_executor_errors
from polycast.parallel.fingerprint import compute_fingerprint
from polycast.parallel.libraries import limit_blas_threads
from polycast.parallel.protocols import Arrays, Batch, Executor, Task

TASK_SECONDS, TASK_BYTES = 0.5, 2**24  # of work and of results: a task aims to stay under both
TASKS_PER_WORKER = 2  # in flight: one running and one queued

type ResultHandler = Callable[[int, Arrays], None]


class BatchRunner:
    """Runs the batches of one call, and saves the finished ones if there is a checkpoint.

    `describe_job` returns what the results depend on, under the names that a refusal should use.
    It is called only if there is a checkpoint.
    """

    def __init__(
        self,
        executor: Executor | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        describe_job: Callable[[], Mapping[str, object]] = dict,
    ) -> None:
        self._adapter = None if executor is None else ExecutorAdapter(executor)
        self._checkpoint = None
        if checkpoint is not None:
            job = {"release": worker.get_version(), **describe_job()}
            self._checkpoint = Checkpoint(checkpoint, job)
        self._fingerprints: dict[int, tuple[object, bytes]] = {}  # by the id of the value
        self._task_sizes: dict[Task, int] = {}

    def run_batches(
        self,
        task: Task,
        shared: tuple[object, ...],
        batches: Sequence[Batch],
        on_result: ResultHandler,
        *,
        side_by_side: bool,
        activity: str | None = None,
        stop: Callable[[], bool] = lambda: False,
    ) -> None:
        """Call `on_result(i, task(shared, *batches[i]))` for every i, in any order and thread.

        `task` is a module-level function that returns arrays. `shared` is a named tuple whose
        fields never change. Without an executor, the batches run concurrently on this process's
        threads if `side_by_side`, or else in turn, each with all threads. Once `stop` is true, no
        batch but the first is started. Of several errors, that of the earliest batch is raised.
        """
        checkpoint, finished = self._checkpoint, list[int]()
        keys = [] if checkpoint is None else self._compute_keys(task, shared, batches)

        def deliver(index: int, arrays: Arrays) -> None:
            on_result(index, arrays)
            finished.append(index)
            if activity is not None:
                progress.report_progress(activity, len(finished) / len(batches))

        def save_and_deliver(index: int, arrays: Arrays) -> None:
            if checkpoint is not None:
                checkpoint.save_batch(keys[index], arrays)
            deliver(index, arrays)

        try:
            for index, key in enumerate(keys):
                if checkpoint is not None and (arrays := checkpoint.load_batch(key)) is not None:
                    deliver(index, arrays)
            pending = sorted(set(range(len(batches))).difference(finished))
            run = _Run(task, shared, batches, pending, save_and_deliver, stop)
            # One BLAS thread, as on a worker, so that the rounding is the same.
            with limit_blas_threads() if side_by_side or self._adapter else nullcontext():
                if self._adapter is None:
                    run.run_locally(side_by_side)
                else:
                    run.run_on_executor(self._adapter, self._task_sizes)
        finally:
            if checkpoint is not None:
                checkpoint.close()
        if run.errors:
            raise run.errors[min(run.errors)]

    def _compute_keys(
        self, task: Task, shared: tuple[object, ...], batches: Sequence[Batch]
    ) -> list[bytes]:
        """Key each batch by its inputs and by the task's source. A search that resumes meets the
        same batches again, and one that takes another path cannot be given a wrong result."""
        cached = self._fingerprints
        self._fingerprints = {
            id(x): cached.get(id(x)) or (x, compute_fingerprint(x)) for x in shared
        }
        sources = [compute_source_digest(code.__module__) for code in (task, type(shared))]
        fields = [self._fingerprints[id(x)][1] for x in shared]
        common = compute_fingerprint((task.__name__, sources, fields))
        return [compute_fingerprint((common, *batch)) for batch in batches]


@dataclass
class _Run:
    """One call of `run_batches`. `pending` and `errors` refer to batches by index."""

    task: Task
    shared: tuple[object, ...]
    batches: Sequence[Batch]
    pending: list[int]
    on_result: ResultHandler
    should_stop: Callable[[], bool]
    errors: dict[int, PolycastError] = field(default_factory=dict)

    def run_locally(self, concurrent: bool) -> None:
        def run_one(position: int) -> None:
            index = self.pending[position]
            if self._is_needed(index) and (index == 0 or not self.should_stop()):
                try:
                    arrays = worker.run_batch(self.task, self.shared, self.batches[index])
                except PolycastError as error:
                    self.errors[index] = error
                else:
                    self.on_result(index, arrays)

        if concurrent:
            threads.run_tasks(run_one, len(self.pending))
        else:
            for position in range(len(self.pending)):
                run_one(position)

    def run_on_executor(self, adapter: ExecutorAdapter, task_sizes: dict[Task, int]) -> None:
        in_flight: dict[Future[worker.Reply], list[int]] = {}
        completed: SimpleQueue[Future[worker.Reply]] = SimpleQueue()
        window, per_worker = TASKS_PER_WORKER * adapter.size, -(-len(self.pending) // adapter.size)
        try:
            while True:
                if self.errors or self.should_stop():
                    self.pending = [index for index in self.pending if index == 0]
                groups: list[list[int]] = []
                while self.pending and len(in_flight) + len(groups) < window:
                    full_size = task_sizes.get(self.task, 1)
                    size = _choose_task_size(full_size, len(self.pending) / window, per_worker)
                    groups.append(self.pending[:size])
                    del self.pending[:size]
                with wrap_executor_errors():
                    tasks = [[self.batches[i] for i in group] for group in groups]
                    futures = adapter.submit(self.task, self.shared, tasks) if tasks else ()
                    for future, group in zip(futures, groups, strict=True):
                        in_flight[future] = group
                        future.add_done_callback(completed.put)
                    if not any(self._is_needed(group[0]) for group in in_flight.values()):
                        return
                    future = _wait_for_future(completed, is_first=not task_sizes)
                    group, reply = in_flight.pop(future), future.result()
                for index, arrays in zip(group, reply.results, strict=False):
                    self.on_result(index, arrays)
                if reply.error is not None:
                    self.errors[group[len(reply.results)]] = reply.error
                else:
                    task_sizes[self.task] = _estimate_task_size(reply)
        finally:
            for future in in_flight:
                with suppress(Exception):  # a cluster that is gone has nothing left to cancel
                    future.cancel()

    def _is_needed(self, index: int) -> bool:
        return index < min(self.errors.copy(), default=math.inf)


def _wait_for_future[F](completed: SimpleQueue[F], is_first: bool) -> F:
    while True:
        with suppress(Empty):
            return completed.get(timeout=1)
        if is_first:
            progress.report_progress("Waiting for the first worker")


def _choose_task_size(full_size: int, even_size: float, per_worker: int) -> int:
    """Shrink tasks from `full_size` to an even part of the remaining batches, so that the workers
    finish together. Stop near a tenth of it, at a whole fraction of the batches `per_worker`."""
    part_count = max(1, per_worker // max(1, full_size // 10))
    return min(full_size, math.ceil(max(even_size, per_worker / part_count)))


def _estimate_task_size(reply: worker.Reply) -> int:
    """Return how many batches like those of `reply` make a full task."""
    byte_count = sum(array.nbytes for arrays in reply.results for array in arrays)
    growth = min(TASK_SECONDS / (reply.seconds + 1e-9), TASK_BYTES / (byte_count + 1), 64)
    return max(1, int(len(reply.results) * growth))
