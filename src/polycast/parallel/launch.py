"""Starting worker processes, or connecting to a Dask scheduler, for one command."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any

from polycast.base.errors import InputError, TooLargeError, import_extra

CONNECT_TIMEOUT_SECONDS = 10
MAX_WORKERS = max(16, 2 * (os.cpu_count() or 1))


@contextmanager
def start_process_pool(count: int) -> Iterator[ProcessPoolExecutor]:
    """Start `count` workers that stop at Ctrl-C, and exit with this process, even if killed."""
    if count > MAX_WORKERS:
        raise TooLargeError(
            f"{count:,} workers are past this machine's limit of {MAX_WORKERS}. Use one for each "
            "core, or --scheduler for a cluster."
        )
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _start_worker)
    try:
        _block_interrupts(True)  # the workers inherit this, until they are ready for Ctrl-C
        try:
            for _ in range(count):  # a pool starts a process only when it is given a task
                pool.submit(int)
        finally:
            _block_interrupts(False)
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker() -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    from polycast.parallel.worker import interrupted  # the parent need not import numba yet

    signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    _block_interrupts(False)


def _exit_with_parent() -> None:
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)


def _block_interrupts(block: bool) -> None:
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_BLOCK if block else signal.SIG_UNBLOCK, {signal.SIGINT})


def connect_dask_client(address: str) -> Any:
    """Return a client of the scheduler at `address`. It closes at the end of a `with` block."""
    if not address.strip():  # Dask would start a local cluster
        raise InputError("--scheduler is empty. Give an address, such as tcp://127.0.0.1:8786.")
    distributed = import_extra("distributed", "dask")
    try:
        return distributed.Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except Exception as error:
        raise InputError(
            f"Cannot reach a Dask scheduler at {address} ({error}). Start one with `dask "
            "scheduler` and give the address that it prints, or use --workers N on this machine."
        ) from error
