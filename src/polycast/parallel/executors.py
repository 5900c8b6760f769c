"""One interface to thread pools, process pools and Dask clients."""

import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, cast

from polycast.base.errors import InputError, ModelError, PolycastError
from polycast.parallel import worker
from polycast.parallel.libraries import suspend_malloc_trimming
from polycast.parallel.protocols import Batch, Executor, Task
from polycast.parallel.worker import Reply, Request, WorkerError


class ExecutorAdapter:
    """Submits groups of batches. `size` is the number of tasks that run at once."""

    def __init__(self, executor: Executor) -> None:
        if isinstance(executor, type) or not callable(getattr(executor, "submit", None)):
            raise InputError(
                "executor must be a concurrent.futures executor, such as ProcessPoolExecutor(4), "
                f"or a Dask Client; got {executor!r:.60}."
            )
        self._executor: Any = executor
        self._is_dask = isinstance(executor, getattr(sys.modules.get("distributed"), "Client", ()))
        self._payloads: dict[int, tuple[object, bytes]] = {}  # by the id of the value
        self._futures: list[Future[Reply]] = []
        self.size: int = getattr(executor, "_max_workers", None) or os.cpu_count() or 1
        if self._is_dask:
            client = cast(Any, executor)
            if client.asynchronous:
                raise InputError(
                    "executor is an asynchronous Dask client; expected a blocking one."
                )
            with wrap_executor_errors():
                self.size = max(1, sum(client.nthreads().values()))

    def submit(
        self, task: Task, shared: tuple[object, ...], groups: Sequence[Sequence[Batch]]
    ) -> Iterator[Future[Reply]]:
        """Yield a future for each group of batches."""
        if isinstance(self._executor, ThreadPoolExecutor):
            yield from (self._executor.submit(worker.run_task, task, shared, g) for g in groups)
            return
        cached = self._payloads
        self._payloads = {id(x): cached.get(id(x)) or (x, _serialize(x)) for x in shared}
        payloads = [self._payloads[id(x)][1] for x in shared]
        requests = [
            Request(worker.get_version(), _serialize((task, type(shared), group)), payloads)
            for group in groups
        ]
        if self._is_dask:
            # Its client pauses 10 ms after each message. So the tasks go in one message, ahead of
            # the one that releases the finished futures.
            futures = self._executor.map(run_polycast_batches, requests, pure=False)
            self._futures = [*(f for f in self._futures if not f.done()), *futures]
            yield from futures
        else:
            yield from (self._executor.submit(worker.serve_request, r) for r in requests)


def run_polycast_batches(request: Request) -> Reply:
    """Serve a request on a Dask worker, under the name that Dask's dashboard shows."""
    with suspend_malloc_trimming():
        return worker.serve_request(request)


@contextmanager
def wrap_executor_errors() -> Iterator[None]:
    """Turn the many ways in which an executor fails into a WorkerError."""
    try:
        yield
    except PolycastError, MemoryError:
        raise
    except (Exception, CancelledError) as error:
        raise WorkerError(
            f"The workers failed ({type(error).__name__}: {str(error).strip()[:300]}). Check that "
            "they are running, with polycast installed and enough memory, and run again. With "
            "checkpoint= (--checkpoint), finished work is not repeated."
        ) from error


def _serialize(value: object) -> bytes:
    import cloudpickle  # it also sends lambdas, and functions defined in a notebook

    try:
        return bytes(cloudpickle.dumps(value))
    except MemoryError:
        raise
    except Exception as error:
        raise ModelError(
            f"The model cannot be sent to other processes ({type(error).__name__}: {error}). "
            "Pass it through load_model first, or use a ThreadPoolExecutor."
        ) from error
