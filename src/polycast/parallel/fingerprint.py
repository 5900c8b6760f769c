"""A digest of a value's content, the same in every process.

A pickle will not do: its bytes depend on which objects are shared, on the order of sets and on the
padding inside arrays, and it holds only the name of a function or class. Here the user's functions,
classes and modules count by their code, and those of installed libraries by name and version.
"""

import copyreg
import dataclasses
import dis
import hashlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

type _Memo = dict[int, tuple[object, bytes]]  # it holds each value, so that no id is reused


def compute_fingerprint(value: object) -> bytes:
    """Return the SHA-256 digest of `value`'s content."""
    return _compute_digest(value, {})


def _compute_digest(value: object, memo: _Memo) -> bytes:
    if id(value) in memo:
        return memo[id(value)][1]
    memo[id(value)] = value, b"cycle"
    digest = hashlib.sha256(type(value).__qualname__.encode())
    if value is None or type(value) in (bool, int, float, complex, str):
        digest.update(ascii(value).encode())
    elif isinstance(value, bytes | bytearray):
        digest.update(value)
    elif type(value) is np.ndarray and value.dtype.kind in "biufc":
        digest.update(f"{value.dtype.str}{value.shape}".encode())
        digest.update(np.ascontiguousarray(value).data)
    elif isinstance(value, set | frozenset):
        digest.update(b"".join(sorted(_compute_digest(item, memo) for item in value)))
    else:
        digest.update(b"" if isinstance(value, type) else _compute_digest(type(value), memo))
        for part in _list_parts(value):
            digest.update(_compute_digest(part, memo))
    memo[id(value)] = value, digest.digest()
    return digest.digest()


def _list_parts(value: Any) -> Iterable[object]:
    kind: Any = type(value)
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, ModuleType | type | FunctionType):
        return _list_definition_parts(value)
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, cached_property):
        return [value.func]
    if isinstance(value, classmethod | staticmethod):
        return [value.__func__]
    if "__wrapped__" in getattr(value, "__dict__", ()):  # a cache or a compiler around a function
        return [value.__wrapped__]
    if kind is np.ndarray:
        fields = value.dtype.names
        return [value[name] for name in fields] if fields else [value.tolist()]
    if kind.__reduce__ is object.__reduce__ and dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]  # no caches
    return _list_pickled_parts(value)


def _list_pickled_parts(value: Any) -> list[object]:
    try:
        if hasattr(value, "detach"):  # a tensor's pickle holds its address
            return [value.detach().cpu().double().numpy()]
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = value.__reduce_ex__(4) if reducer is None else reducer(value)
    except Exception:  # a lock, a file or a handle, of which only the type is known
        return []
    if isinstance(reduced, str):
        return [reduced]
    state = [list(part) if isinstance(part, Iterator) else part for part in reduced[1:]]
    return [getattr(reduced[0], "__name__", None), *state]


def _list_definition_parts(value: ModuleType | type | FunctionType) -> Iterator[object]:
    module = value.__name__ if isinstance(value, ModuleType) else value.__module__ or ""
    is_library = _is_library(module)
    if is_library:
        package = sys.modules.get(module.partition(".")[0])
        version = getattr(package, "__dict__", {}).get("__version__")
        yield from (module, getattr(value, "__qualname__", None), str(version))
    if isinstance(value, FunctionType):
        yield from _list_function_parts(value, follow_globals=not is_library)
    elif not is_library:
        yield getattr(value, "__bases__", None)
        for name, member in list(vars(value).items()):
            if not name.startswith("__") or isinstance(member, FunctionType):
                yield name, member


def _list_function_parts(function: FunctionType, follow_globals: bool) -> Iterator[object]:
    yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not yet assigned
            yield None
    if follow_globals:
        for instruction in _list_instructions(function.__code__):
            if instruction.opname == "LOAD_GLOBAL":
                yield function.__globals__.get(instruction.argval)
            elif instruction.opname == "IMPORT_NAME":
                yield sys.modules.get(instruction.argval)


def _list_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_instructions(constant)


def _is_library(module: str) -> bool:
    if module.partition(".")[0] in sys.stdlib_module_names | {"polycast"}:
        return True
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    return module != "__main__" and ("site-packages" in path or "dist-packages" in path)
