"""Threads for kernels that release the GIL.

numba's own threading layers are either not safe across threads or not safe across fork, so
kernels are serial and this pool runs several at once. NUMBA_NUM_THREADS sets its size.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from queue import SimpleQueue

import numba

_limit: ContextVar[int | None] = ContextVar("limit", default=None)
_jobs: SimpleQueue[Callable[[], object]] = SimpleQueue()
_workers: list[threading.Thread] = []


def get_thread_count() -> int:
    """Return the number of threads that a call may use, its own included."""
    maximum: int = numba.config.NUMBA_NUM_THREADS
    return min(_limit.get() or maximum, maximum)


@contextmanager
def limit_threads(threads: int) -> Iterator[None]:
    """Let the calls inside the block use at most `threads` threads."""
    token = _limit.set(threads)
    try:
        yield
    finally:
        _limit.reset(token)


def submit_job(job: Callable[[], object], worker_count: int, pool_size: int = 0) -> None:
    """Queue `job` for `worker_count` pool threads. They may start late: never wait for them."""
    while len(_workers) < max(worker_count, pool_size):
        _workers.append(threading.Thread(target=_run_worker, args=(_jobs,), daemon=True))
        _workers[-1].start()
    for _ in range(worker_count):
        _jobs.put(job)


def run_tasks(task: Callable[[int], object], count: int) -> None:
    """Call `task(0)` ... `task(count - 1)` on this thread and the pool; return when all are done.

    The first error stops tasks that have not begun, and is raised here. Ctrl-C waits for at most
    one task, so keep each well under a second.
    """
    worker_count = min(get_thread_count(), count) - 1
    if worker_count < 1:
        for index in range(count):
            task(index)
        return
    unclaimed = list(range(count - 1, -1, -1))
    running: list[threading.Lock] = []
    errors: list[BaseException] = []

    def claim_tasks() -> None:
        with (busy := threading.Lock()):
            running.append(busy)
            try:
                while not errors:
                    try:
                        index = unclaimed.pop()
                    except IndexError:
                        return
                    task(index)
            except BaseException as error:
                errors.append(error)

    submit_job(claim_tasks, worker_count)
    claim_tasks()
    for busy in list(running):
        with busy:
            pass
    if errors:
        raise errors[0]


def run_ranges(task: Callable[[int, int], object], count: int, step: int) -> None:
    """Call `task(start, stop)` over [0, count) in ranges of `step`, as `run_tasks` does."""
    run_tasks(lambda i: task(i * step, min(count, (i + 1) * step)), -(-count // step))


def _run_worker(jobs: SimpleQueue[Callable[[], object]]) -> None:
    _limit.set(1)
    while True:
        jobs.get()()


def _reset_after_fork() -> None:
    global _jobs
    _jobs = SimpleQueue()
    _workers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)  # threads do not survive a fork
