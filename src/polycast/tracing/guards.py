"""Detect the ways in which a user's code can depart from what tracing records."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType

import numpy as np

from polycast.base.errors import UnsupportedError
from polycast.graph.nodes import Elementwise, Linear, Node
from polycast.tracing.builder import Builder
from polycast.tracing.tensor import NeedsValueError

LIBRARIES = frozenset([
    "equinox", "flax", "jax", "keras", "numpy", "pandas", "polycast", "scipy", "sklearn", "torch",
    *sys.stdlib_module_names,
])  # fmt: skip

_TOOL_ID = 4  # sys.monitoring reserves 0, 1, 2 and 5 for debuggers, coverage, profilers and JITs
_recorder: ContextVar[Callable[[BaseException, str], None] | None] = ContextVar(
    "recorder", default=None
)
_lock = threading.Lock()
_monitor_count = 0


def is_library_module(name: object) -> bool:
    return str(name).partition(".")[0] in LIBRARIES


@contextmanager
def reject_swallowed_errors(is_tracing_error: Callable[[BaseException], bool]) -> Iterator[None]:
    """Raise if the user's code catches an exception that only a symbolic input causes.

    The handler would be traced in place of the code that runs on numbers, as for a branch on the
    input inside `try ... except Exception`.
    """
    messages: list[str] = []

    def record(error: BaseException, location: str) -> None:
        # Only text is kept. A traceback would keep tensors alive, and torch.zeros copies a tensor
        # that has a second reference, which torch.export then fails to track.
        if any(map(is_tracing_error, _iterate_causes(error))):
            summary = str(error).strip().partition("\n")[0][:300]
            messages.append(
                f"The model catches an exception that arises only in tracing, {location}, so the "
                "traced code is not the code that runs on numbers. Remove the try statement, and "
                f"rewrite what raises it ({type(error).__name__}: {summary})"
            )

    token = _recorder.set(record)
    try:
        with _monitor_exceptions():
            yield
    finally:
        _recorder.reset(token)
    if messages:
        raise SwallowedError(messages[0]) from None


class SwallowedError(UnsupportedError):
    """The traced code caught an exception that tracing itself caused."""


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _record_exception(code: CodeType, offset: int, error: BaseException) -> None:
    """Called in every frame that an exception reaches, in the thread that raised it."""
    record, frame = _recorder.get(), sys._getframe(1)
    if record is not None and not is_library_module(frame.f_globals.get("__name__")):
        record(error, f"at line {frame.f_lineno} in {code.co_name}")


@contextmanager
def _monitor_exceptions() -> Iterator[None]:
    global _monitor_count
    monitoring = sys.monitoring
    with _lock:
        if _monitor_count == 0:
            monitoring.use_tool_id(_TOOL_ID, "polycast")
            monitoring.register_callback(_TOOL_ID, monitoring.events.RAISE, _record_exception)
            monitoring.set_events(_TOOL_ID, monitoring.events.RAISE)
        _monitor_count += 1
    try:
        yield
    finally:
        with _lock:
            _monitor_count -= 1
            if _monitor_count == 0:
                monitoring.free_tool_id(_TOOL_ID)


@contextmanager
def guard_numpy_trace(builder: Builder) -> Iterator[None]:
    """Apply both guards to a block that calls a user's function on symbolic tensors."""
    with (
        reject_aliased_writes(builder),
        reject_swallowed_errors(lambda error: isinstance(error, UnsupportedError)),
    ):
        yield


@contextmanager
def reject_aliased_writes(builder: Builder) -> Iterator[None]:
    """Raise if the user's code updates a constant array in place that has another reference.

    `total += x` rebinds `total` and fills the old array with NaN. An array that outlives the call,
    or a NaN in the graph, shows that a caller, a view or a global would have seen the update.
    """
    first_node, builder.overwritten = len(builder.nodes), []
    overwritten = builder.overwritten
    try:
        yield
    finally:
        builder.overwritten, is_aliased = None, False
        for reference, content in reversed(overwritten):
            if (array := reference()) is not None:
                array[...], is_aliased = content, True
        if is_aliased or (overwritten and any(map(_holds_nan, builder.nodes[first_node:]))):
            raise NeedsValueError(
                "The model updates an array in place (+= or out=) that is also used under another "
                "name, and tracing cannot follow that write. Return the new value instead, or "
                "create the array in the function with np.zeros or np.array."
            )


def _holds_nan(node: Node) -> bool:
    if not isinstance(node, Linear):
        return isinstance(node, Elementwise) and bool(np.isnan(node.function.parameters).any())
    arrays = [() if node.bias is None else node.bias, *(term.weights for _, term in node.terms)]
    return any(np.isnan(array).any() for array in arrays)


def reject_overrides(instance: object, package: str, methods: Iterable[str]) -> None:
    """Raise if a subclass or an attribute replaces one of the `methods` that `package` defines.

    An importer that reads an object's weights applies the package's formula, not the override.
    """
    bases = type(instance).__mro__
    is_own = [base.__module__.partition(".")[0] == package for base in bases]
    for method in methods:
        owners = [own for base, own in zip(bases, is_own, strict=True) if method in vars(base)]
        if any(owners) and (not owners[0] or method in getattr(instance, "__dict__", ())):
            raise UnsupportedError(
                f"{type(instance).__name__} overrides the method {method!r} of {package}, and "
                "polycast does not trace the override. Load the original class, and apply the "
                "change in a NumPy function that calls the loaded model."
            )
