"""Annotations for values that exist only in compiled code."""

from typing import Any, Protocol


class Pointer[T = float](Protocol):
    """An address that can be indexed, with no check of bounds."""

    def __getitem__(self, index: int, /) -> T: ...
    def __setitem__(self, index: int, value: T, /) -> None: ...


class Record(Protocol):
    """An entry of a structured array. Its dtype lists the fields."""

    def __getattr__(self, name: str, /) -> Any: ...
