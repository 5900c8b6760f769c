"""Bounded reading of the compressed files that hold models."""

import zipfile
from pathlib import Path

from polycast.base.errors import InputError, ModelError, TooLargeError
from polycast.files.access import read_bytes

MAX_MEMBER_BYTES = 2**31
HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"


def read_member(archive: zipfile.ZipFile, name: str, limit: int = MAX_MEMBER_BYTES) -> bytes:
    """Return one file of a zip archive, unless it unpacks to more than `limit` bytes."""
    size = archive.getinfo(name).file_size
    if size > limit:
        raise TooLargeError(
            f"The model's {name} has {size:,} bytes, past the limit of {limit:,}. "
            "Use a smaller model."
        )
    with archive.open(name) as stream:
        return stream.read(size)


def read_model_file(path: Path, limit: int, remedy: str) -> bytes:
    """Return a model file's bytes, decompressed if it is a .gz file. `remedy` is for its size."""
    try:
        return read_bytes(path, limit)
    except TooLargeError:
        raise TooLargeError(f"{path} is past the limit of {limit:,} bytes. {remedy}") from None
    except InputError as error:
        raise ModelError(f"Cannot read {path} ({error.__cause__}). Download it again.") from error
