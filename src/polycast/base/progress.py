"""How long jobs report their progress, without knowing who listens."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

COMPILING_MESSAGE = "Compiling kernels (first use only, if they can be cached; see NUMBA_CACHE_DIR)"

type Listener = Callable[[str, float | None], None]  # (activity, fraction done or None if unknown)

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def report_progress(activity: str, fraction: float | None = None) -> None:
    """Send `activity` and the `fraction` of it that is done to the current listener, if any."""
    listener = _listener.get()
    if listener is not None:
        listener(activity, fraction)


@contextmanager
def use_listener(listener: Listener) -> Iterator[None]:
    """Send the progress of the calls inside the block to `listener`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
