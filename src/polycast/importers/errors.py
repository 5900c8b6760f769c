"""Reading a damaged model raises all sorts of errors. Each becomes one that names the part."""

import lzma
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from polycast.base.errors import ModelError, PolycastError

# What archives, NumPy and the rules raise on data, operands or options that make no sense.
READ_ERRORS = (
    zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError, ValueError,
    TypeError, LookupError, AttributeError, ArithmeticError, AssertionError, MemoryError,
    struct.error,
)  # fmt: skip


@contextmanager
def wrap_model_errors(description: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except PolycastError:
        raise
    except READ_ERRORS as error:
        raise ModelError(
            f"Cannot read {description} ({type(error).__name__}: {error}). {remedy}"
        ) from error
