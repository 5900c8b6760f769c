"""The types that callers of `BatchRunner` use."""

from collections.abc import Callable
from typing import Any, Protocol

from numpy.typing import NDArray

type Batch = tuple[Any, ...]  # the arguments of one call of a task, after the shared ones
type Arrays = tuple[NDArray[Any], ...]
type Task = Callable[..., tuple[Any, ...]]  # (shared, *batch) -> arrays


class Executor(Protocol):
    """A `concurrent.futures` executor or a Dask client."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Schedule `function(*args, **kwargs)` and return its future."""
