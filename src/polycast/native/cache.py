"""The disk cache of compiled kernels.

numba's own cache keeps an index beside its data files, and trusts both. Here each specialisation
is one file that is replaced atomically. It starts with a checksum of its content and of the source
that it was compiled from, so a damaged or stale file is compiled again.
"""

import hashlib
import os
import pickle
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core import serialize
from numba.core.caching import FunctionCache, NullCache
from numba.core.runtime import rtsys

from polycast.base import progress
from polycast.base.sources import compute_source_digest

_CHECKSUM_BYTES = 32


def create_cache(functions: Sequence[Callable[..., Any]]) -> Any:
    """Return numba's cache object for `functions[0]`, which may inline the other functions."""
    try:
        return _KernelCache(functions)
    except RuntimeError:  # no writable directory
        return _DisabledCache()


class _DisabledCache(NullCache):
    def load_overload(self, signature: Any, context: Any) -> None:
        progress.report_progress(progress.COMPILING_MESSAGE)


class _KernelCache(FunctionCache):
    def __init__(self, functions: Sequence[Callable[..., Any]]) -> None:
        super().__init__(functions[0])
        # Read at import, because the files may be upgraded before the first call.
        sources = b"".join(compute_source_digest(function.__module__) for function in functions)
        self._cache_file = _CacheFiles(
            Path(self._cache_path, self._impl.filename_base), numba.__version__.encode() + sources
        )

    def _index_key(self, signature: Any, codegen: Any) -> str:
        closure = [cell.cell_contents for cell in self._py_func.__closure__ or ()]
        constants = [value for value in closure if isinstance(value, int | float | str)]
        return repr((signature, codegen.magic_tuple(), constants))

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)  # numba's method imports all its typing rules, which takes 0.2 s
        if (compiled := self._load_overload(signature, context)) is None:
            progress.report_progress(progress.COMPILING_MESSAGE)
        return compiled

    def save_overload(self, signature: Any, data: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, data)


class _CacheFiles:
    def __init__(self, prefix: Path, version: bytes) -> None:
        self._prefix, self._version = prefix, version

    def load(self, key: str) -> Any:
        with suppress(OSError):
            content = self._get_path(key).read_bytes()
            checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
            if checksum == self._compute_checksum(key, payload):
                return pickle.loads(payload)
        return None

    def save(self, key: str, data: Any) -> None:
        payload, path = serialize.dumps(data), self._get_path(key)
        temporary = path.with_suffix(f".{secrets.token_hex(8)}.tmp")
        try:
            temporary.write_bytes(self._compute_checksum(key, payload) + payload)
            os.replace(temporary, path)
        finally:
            temporary.unlink(missing_ok=True)

    def _get_path(self, key: str) -> Path:
        return Path(f"{self._prefix}.{hashlib.sha256(key.encode()).hexdigest()[:16]}.nbc")

    def _compute_checksum(self, key: str, payload: bytes) -> bytes:
        return hashlib.sha256(self._version + key.encode() + payload).digest()
