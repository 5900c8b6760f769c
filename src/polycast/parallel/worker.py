"""What runs on a worker."""

import pickle
import threading
import time
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from polycast.base import progress
from polycast.base.errors import ModelError, PolycastError
from polycast.native import threads
from polycast.parallel.libraries import limit_blas_threads, limit_openmp_threads
from polycast.parallel.protocols import Arrays, Batch, Task

MAX_CACHED_PAYLOADS = 16

interrupted = threading.Event()  # set by Ctrl-C, in the pools that polycast starts


class WorkerError(PolycastError):
    """The executor failed, as when a worker process dies or a scheduler is lost.

    Examples
    --------
    >>> import polycast as pc
    >>> issubclass(pc.WorkerError, pc.PolycastError)
    True
    """


class Request(NamedTuple):
    """A task for another process. `payloads` are the pickled fields of the shared tuple."""

    version: str
    call: bytes  # the pickled task, the type of the shared tuple, and the batches
    payloads: Sequence[bytes]


class Reply(NamedTuple):
    """The results of the leading batches, and the error that stopped the others, if any."""

    results: Sequence[Arrays]
    seconds: float
    error: PolycastError | None


@cache
def get_version() -> str:
    """Return the installed version of polycast."""
    import importlib.metadata

    return importlib.metadata.version("polycast")


def serve_request(request: Request) -> Reply:
    """Run a task from another process."""
    if request.version != get_version():
        raise WorkerError(
            f"A worker has polycast {get_version()}, and the caller has {request.version}. "
            "Install the same version on all machines."
        )
    task, shared_type, batches = pickle.loads(request.call)
    return run_task(task, shared_type(*map(_load_payload, request.payloads)), batches)


@lru_cache(MAX_CACHED_PAYLOADS)  # so that a model keeps the plans that are cached for it
def _load_payload(payload: bytes) -> Any:
    try:
        return pickle.loads(payload)
    except Exception as error:
        raise ModelError(
            f"A worker cannot rebuild the model ({type(error).__name__}: {error}). Install its "
            "code on the workers, or pass it through load_model first."
        ) from error


def run_task(task: Task, shared: object, batches: Sequence[Batch]) -> Reply:
    """Run `batches` in order, on this thread alone."""
    results, error, start_time = [], None, time.perf_counter()
    with (
        threads.limit_threads(1),
        limit_blas_threads(),
        limit_openmp_threads(),
        progress.use_listener(_check_interrupt),  # it replaces a forked parent's progress bar
    ):
        try:
            for batch in batches:
                _check_interrupt()
                results.append(run_batch(task, shared, batch))
        except PolycastError as batch_error:
            error = batch_error
    return Reply(results, time.perf_counter() - start_time, error)


def run_batch(task: Task, shared: object, batch: Batch) -> Arrays:
    """Run one batch. Overflow raises no warning, because the callers check for it.

    NumPy's order of summation follows an array's layout, which pickling or saving may change, so
    arrays go in and out in C order.
    """
    batch = tuple(np.ascontiguousarray(x) if isinstance(x, np.ndarray) else x for x in batch)
    with np.errstate(all="ignore"):
        return tuple(map(np.ascontiguousarray, task(shared, *batch)))


def _check_interrupt(*_: object) -> None:
    if interrupted.is_set():
        raise KeyboardInterrupt
