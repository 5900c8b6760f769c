"""Time budgets and batch scheduling for branch and bound."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from polycast.base.arrays import as_number
from polycast.base.errors import InputError, PolycastError
from polycast.native import threads
from polycast.parallel.batches import BatchRunner
from polycast.parallel.libraries import limit_blas_threads

MAX_BATCH_SECONDS = 0.4  # a longer batch stays on the calling thread, where Ctrl-C can stop it
MIN_BATCH_COUNT = 4  # a round is divided at least this far, whatever the number of threads


class BudgetError(PolycastError):
    """A search ran out of time or of pieces.

    Attributes
    ----------
    result : object or None
        What the search reached: proved, but short of the request. Each function that raises this
        error documents the type.

    Examples
    --------
    >>> import numpy as np, polycast as pc
    >>> try:
    ...     pc.approximate(np.sin, pc.Box(0, 9), order=1, tol=1e-6, max_pieces=2)
    ... except pc.BudgetError as error:
    ...     print(error.result.n_pieces)
    2
    """

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class Deadline:
    """A time limit in seconds, or None for no limit."""

    def __init__(self, time_limit: float | None) -> None:
        self.limit = math.inf if time_limit is None else require_positive(time_limit, "time_limit")
        self.restart()

    def restart(self) -> None:
        """Leave out the time so far, which went on loading or compiling."""
        self.start_time = time.monotonic()

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self.start_time

    @property
    def remaining_seconds(self) -> float:
        """A time limit for a part of the job: above 0, and infinite if there is no limit."""
        return max(self.limit - self.elapsed_seconds, 1e-3)

    @property
    def elapsed_fraction(self) -> float:
        """The fraction of the limit that has passed."""
        return self.elapsed_seconds / self.limit

    def is_expired(self) -> bool:
        return self.elapsed_fraction >= 1


def require_positive(value: object, parameter: str) -> float:
    if not (number := as_number(value, parameter)) > 0:
        raise InputError(f"{parameter} must be a number above 0; got {value!r}.")
    return number


class Batching(NamedTuple):
    rows: int  # the most in one batch
    seconds: float  # an estimate for that many, which never depends on the machine


def map_batches(
    runner: BatchRunner,
    task: Callable[..., Any],
    shared: Any,
    rows: tuple[np.ndarray, ...],
    batching: Batching,
    deadline: Deadline | None,
) -> list[np.ndarray]:
    """Call `task(shared, *rows)` on slices of the rows, and join the arrays that it returns.

    The slices depend only on the row count. Once `deadline` expires no more are begun, and only
    the leading rows have results.
    """
    count, max_size = len(rows[0]), batching.rows
    size = max(1, min(max_size, max(max_size // 16, -(-count // MIN_BATCH_COUNT))))
    batches = [tuple(x[start : start + size] for x in rows) for start in range(0, count, size)]
    results: list[Any] = [None] * len(batches)
    should_stop = (lambda: False) if deadline is None else deadline.is_expired
    is_interruptible = batching.seconds <= MAX_BATCH_SECONDS
    with threads.limit_threads(threads.get_thread_count() if is_interruptible else 1):
        runner.run_batches(
            task, shared, batches, results.__setitem__, side_by_side=True, stop=should_stop
        )
    done_count = next((i for i, result in enumerate(results) if result is None), len(results))
    return [np.concatenate(parts) for parts in zip(*results[:done_count], strict=True)]


@contextmanager
def limit_blas_and_ignore_overflow() -> Iterator[None]:
    """Keep BLAS to one thread, since batches have threads of their own, and silence NumPy's
    overflow warnings, since proofs check for overflow."""
    with limit_blas_threads(), np.errstate(all="ignore"):
        yield
