"""The one way that polycast compiles code.

Kernels compile on first use, release the GIL, follow IEEE arithmetic (no `fastmath` unless a
kernel asks for it) and are cached on disk wherever a writable directory can be found.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, overload

import numba
from numba.core.ccallback import CFunc

from polycast.native.cache import create_cache
from polycast.native.linking import LinkOnlyCompiler


class Decorator(Protocol):
    """Compiles a function and keeps its signature."""

    def __call__[F: Callable[..., Any]](self, function: F, /) -> F: ...


class Callback(Protocol):
    """Compiled code that kernels call through a function pointer."""

    address: int


@overload
def kernel[F: Callable[..., Any]](function: F, /, **options: object) -> F: ...
@overload
def kernel(**options: object) -> Decorator: ...
def kernel(function: Any = None, /, **options: Any) -> Any:
    """Compile a function that Python calls. `options` go to `numba.njit`."""
    if function is None:
        return partial(kernel, **options)
    compiled = numba.njit(nogil=True, error_model="numpy", **options)(function)
    if compiled is not function:  # it is, under NUMBA_DISABLE_JIT
        compiled._cache = create_cache([function])
    return compiled


@overload
def subroutine[F: Callable[..., Any]](function: F, /, **options: object) -> F: ...
@overload
def subroutine(**options: object) -> Decorator: ...
def subroutine(function: Any = None, /, **options: Any) -> Any:
    """Compile a function that only kernels call. It has no Python wrapper, so compiles sooner."""
    if function is None:
        return partial(subroutine, **options)
    return numba.njit(
        error_model="numpy",
        no_cpython_wrapper=True,
        no_cfunc_wrapper=True,
        pipeline_class=LinkOnlyCompiler,
        **options,
    )(function)


def callback(
    function: Callable[..., Any], signature: Any, *callees: Callable[..., Any]
) -> Callback:
    """Compile a function now, for kernels to call through its `address`.

    It is cached under its qualified name. A closure lists the functions that it calls as `callees`.
    """
    options = {"error_model": "numpy"}
    compiled: Any = CFunc(function, (signature.args, signature.return_type), {}, options)
    compiled._cache = create_cache([function, *callees])
    compiled.compile()
    result: Callback = compiled
    return result
