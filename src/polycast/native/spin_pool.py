"""Several threads inside one compiled call, for jobs too short to dispatch from Python.

Waking a thread takes as long as a small job, so after each job the workers poll a mailbox for a
fraction of a millisecond. A job is a `callback` of (address, thread number). Workers may join late
or never, so the threads of a job must claim their work as they go.
"""

import atexit
import os
import time

import numpy as np
from numba import types

from polycast.native import threads
from polycast.native.atomics import (
    atomic_add,
    atomic_exchange,
    atomic_load,
    wait_for_counter,
    yield_thread,
)
from polycast.native.jit import kernel, subroutine
from polycast.native.simd import as_int64_pointer, make_caller, offset_pointer

JOB_SIGNATURE = types.void(types.int64, types.int64)
MAX_IDLE_POLLS = 500  # of the mailbox, before a worker goes back to sleep
EXIT_TIMEOUT_SECONDS = 30

_LOCKED, _FREE_SLOTS, _FUNCTION, _ARGUMENT, _FINISHED, _EXITING = range(6)
_mailbox = np.zeros(6, np.int64)
_active_workers: list[None] = []  # a counter that threads can change without a lock
_call_job = make_caller(JOB_SIGNATURE)
MAILBOX = _mailbox.ctypes.data


def wake_workers(worker_count: int) -> None:
    """Have `worker_count` threads poll the mailbox."""
    for _ in range(worker_count - len(_active_workers)):
        _poll_mailbox(MAILBOX, 0)  # compiles on this thread, which can report the wait
        _active_workers.append(None)
        threads.submit_job(_run_worker, 1, pool_size=worker_count)


def _run_worker() -> None:
    try:
        _poll_mailbox(MAILBOX, MAX_IDLE_POLLS)
    finally:
        _active_workers.pop()


@kernel(_nrt=False)
def _poll_mailbox(address: int, max_idle_polls: int) -> None:
    mailbox, idle_polls = as_int64_pointer(address), 0
    free_slots = offset_pointer(mailbox, _FREE_SLOTS)
    while idle_polls < max_idle_polls and not atomic_load(offset_pointer(mailbox, _EXITING)):
        idle_polls += 1
        slot = atomic_add(free_slots, -1) if atomic_load(free_slots) > 0 else 0
        if slot > 0:
            _call_job(mailbox[_FUNCTION], (mailbox[_ARGUMENT], slot))
            atomic_add(offset_pointer(mailbox, _FINISHED), 1)
            idle_polls = 0
        else:
            yield_thread()


@subroutine(_nrt=False)
def run_parallel(address: int, function: int, argument: int, worker_count: int) -> None:
    """Run the job here as thread 0 and on up to `worker_count` others, and wait for them."""
    mailbox = as_int64_pointer(address)
    if worker_count == 0 or atomic_exchange(offset_pointer(mailbox, _LOCKED), 1):
        _call_job(function, (argument, 0))  # another call has the workers
        return
    mailbox[_FUNCTION], mailbox[_ARGUMENT], mailbox[_FINISHED] = function, argument, 0
    atomic_exchange(offset_pointer(mailbox, _FREE_SLOTS), worker_count)
    _call_job(function, (argument, 0))
    unused_slots = max(0, atomic_exchange(offset_pointer(mailbox, _FREE_SLOTS), 0))
    wait_for_counter(offset_pointer(mailbox, _FINISHED), worker_count - unused_slots)
    atomic_exchange(offset_pointer(mailbox, _LOCKED), 0)


@atexit.register
def _stop_workers() -> None:
    """Python must not free the mailbox, or the compiled code, while a worker polls."""
    _mailbox[_EXITING] = 1
    deadline = time.monotonic() + EXIT_TIMEOUT_SECONDS
    while _active_workers and time.monotonic() < deadline:
        time.sleep(0.0005)


def _reset_after_fork() -> None:
    _mailbox[:] = 0
    _active_workers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
