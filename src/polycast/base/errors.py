"""Every error that a user can cause. Each message names the cause and the remedy."""

from collections.abc import Sequence
from importlib import import_module
from types import ModuleType


class PolycastError(Exception):
    """Base class of the errors that polycast raises on purpose.

    Examples
    --------
    >>> import numpy as np, polycast as pc
    >>> try:
    ...     pc.load("missing.npz")
    ... except pc.PolycastError as error:
    ...     print(type(error).__name__)
    InputError
    """


class InputError(PolycastError, ValueError):
    """An argument, a table or a saved file is not what the call needs.

    Examples
    --------
    >>> import numpy as np, polycast as pc
    >>> try:
    ...     pc.Box(lower=[1], upper=[0])
    ... except pc.InputError as error:
    ...     print(type(error).__name__)
    InputError
    """


class ModelError(PolycastError):
    """A model cannot be read, or cannot be sent to a worker.

    Examples
    --------
    >>> import polycast as pc
    >>> issubclass(pc.UnsupportedError, pc.ModelError)
    True
    """


class UnsupportedError(ModelError):
    """A model uses an operation that has no polynomial here.

    Examples
    --------
    >>> import numpy as np, polycast as pc
    >>> try:
    ...     pc.load_model(np.floor, example=np.zeros(1))
    ... except pc.UnsupportedError as error:
    ...     print(type(error).__name__)
    UnsupportedError
    """


class SingularityError(PolycastError, ArithmeticError):
    """An operation is singular or overflows at the point, or in the box, asked for.

    Examples
    --------
    >>> import numpy as np, polycast as pc
    >>> try:
    ...     pc.taylor(np.log, at=[0.0], order=2)
    ... except pc.SingularityError as error:
    ...     print(type(error).__name__)
    SingularityError
    """


class TooLargeError(PolycastError):
    """A job is past a stated size limit.

    Examples
    --------
    >>> import numpy as np, polycast as pc
    >>> try:
    ...     pc.variables(10**6)
    ... except pc.TooLargeError as error:
    ...     print(type(error).__name__)
    TooLargeError
    """


class MissingExtraError(PolycastError, ImportError):
    """An optional dependency is not installed.

    Examples
    --------
    >>> import polycast as pc
    >>> issubclass(pc.MissingExtraError, ImportError)
    True
    """


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {module}, which did not import ({error}). "
            f'In the polycast directory, run: pip install ".[{extra}]"'
        ) from error


def format_list(items: Sequence[object], max_count: int = 12) -> str:
    """Return the first `max_count` items, separated by commas, for a message."""
    return ", ".join(map(str, items[:max_count])) + (", ..." if len(items) > max_count else "")
