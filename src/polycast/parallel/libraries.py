"""Other libraries' settings while batches run: their thread pools, and the C allocator."""

import ctypes
import os
import platform
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import lru_cache
from typing import Any, cast

_lock, _restore_stack = threading.Lock(), ExitStack()
_active_limits: list[Any] = []
_active_suspensions: list[None] = []
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's options


@lru_cache(maxsize=2)
def _find_libraries(api: str, module_count: int) -> Any:
    """Return the loaded libraries. The search is slow, so it is repeated after imports only."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api=api)


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread in the whole process, until the last overlapping block ends."""
    libraries = _find_libraries("blas", len(sys.modules))
    with _lock:
        if libraries not in _active_limits:
            for library in libraries.lib_controllers:
                _restore_stack.callback(_set_threads, library, library.num_threads)
                _set_threads(library, 1)
        _active_limits.append(libraries)
    try:
        yield
    finally:
        with _lock:
            _active_limits.remove(libraries)
            if not _active_limits:
                _restore_stack.close()


def _set_threads(library: Any, count: int) -> None:
    """threadpoolctl 3.8 ignores all threads but the first that sets OpenBLAS's limit, until that
    one lets go. Here another thread may be the one to lift the limit."""
    library.set_num_threads(count)
    if hasattr(library, "clear_controlling_thread"):
        library.clear_controlling_thread()


def limit_openmp_threads() -> AbstractContextManager[object]:
    """Limit OpenMP to one thread, for the calling thread. After a fork, this also keeps OpenMP
    from waiting forever on the parent's threads."""
    limiter = _find_libraries("openmp", len(sys.modules)).limit(limits=1)
    return cast(AbstractContextManager[object], limiter)


@contextmanager
def suspend_malloc_trimming() -> Iterator[None]:
    """Suspend MALLOC_TRIM_THRESHOLD_, which Dask sets for its workers.

    With it, glibc maps fresh pages for every array of 128 kB or more, and batches take three times
    as long. Inside the block the thresholds are those to which glibc would rise on its own.
    """
    trim = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    mmap = os.environ.get("MALLOC_MMAP_THRESHOLD_", str(2**17))
    if not (trim.isdecimal() and mmap.isdecimal() and platform.libc_ver()[0] == "glibc"):
        yield
        return
    set_option = ctypes.CDLL(None).mallopt
    with _lock:
        _active_suspensions.append(None)
        set_option(_M_TRIM_THRESHOLD, 2**26)
        set_option(_M_MMAP_THRESHOLD, 2**25)
    try:
        yield
    finally:
        with _lock:
            _active_suspensions.pop()
            if not _active_suspensions:
                set_option(_M_TRIM_THRESHOLD, min(int(trim), 2**31 - 1))
                set_option(_M_MMAP_THRESHOLD, min(int(mmap), 2**25))


def _reset_after_fork() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)  # another thread may have held it
