"""The saved-file container: a versioned .npz of plain arrays with a JSON header, and no pickle."""

import json
import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from tokenize import TokenError
from typing import Any, BinaryIO, ClassVar, Self

import numpy as np

from polycast.base.errors import InputError, PolycastError, TooLargeError
from polycast.files.access import PathLike, as_path, atomic_write

FORMAT_VERSION = 2
MAX_UNPACKED_BYTES = 16 * 2**30
MAX_COMPRESSION = 1100  # deflate cannot do better, so a header that claims more is false

# What zipfile, NumPy, json and the constructors raise on a damaged file.
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile, zlib.error, TokenError, SyntaxError, EOFError, OSError, RuntimeError,
    ValueError, TypeError, LookupError, AttributeError, OverflowError,
)  # fmt: skip


class Saveable:
    """A result that can be saved. `polycast.api.load` maps each `kind` back to its class."""

    kind: ClassVar[str]

    def to_fields(self) -> dict[str, Any]:
        """What to save: NumPy arrays go in as arrays, everything else in the JSON header."""
        raise NotImplementedError

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        """Rebuild from `to_fields`, checking everything: the file may be damaged."""
        raise NotImplementedError

    def save(self, path: PathLike) -> None:
        """Write to `path`, atomically. `polycast.load` reads it back."""
        write_archive(path, self.kind, self.to_fields())


def write_archive(path: PathLike, kind: str, fields: Mapping[str, Any]) -> None:
    with atomic_write(path) as stream:
        pack_archive(stream, kind, fields)


def pack_archive(stream: BinaryIO, kind: str, fields: Mapping[str, Any]) -> None:
    arrays: dict[str, Any] = {k: v for k, v in fields.items() if isinstance(v, np.ndarray)}
    header = {"format": "polycast", "version": FORMAT_VERSION, "kind": kind}
    header |= {key: value for key, value in fields.items() if key not in arrays}
    np.savez(stream, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)


@contextmanager
def read_archive(path: PathLike) -> Iterator[dict[str, Any]]:
    """The header's entries and the arrays. A bad field met inside the block blames the file."""
    try:
        stream = open(as_path(path), "rb")  # noqa: SIM115
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    with unpack_archive(stream, path) as fields:
        yield fields


@contextmanager
def unpack_archive(stream: BinaryIO, path: PathLike) -> Iterator[dict[str, Any]]:
    """As `read_archive`, from a stream, which it closes."""
    try:
        with stream, zipfile.ZipFile(stream) as archive:
            yield _read_fields(archive, path, file_size=stream.seek(0, 2))
    except _CORRUPTION_ERRORS as error:
        raise InputError(
            f"{path} is not a whole polycast file ({type(error).__name__}: {error}). "
            "Give a file that polycast saved, or save it again."
        ) from error


def _read_fields(archive: zipfile.ZipFile, path: PathLike, file_size: int) -> dict[str, Any]:
    members = archive.infolist()
    unpacked = sum(member.file_size for member in members)
    if unpacked > min(MAX_UNPACKED_BYTES, MAX_COMPRESSION * file_size):
        raise TooLargeError(
            f"{path} claims to unpack to {unpacked:,} bytes, past the limit of "
            f"{MAX_UNPACKED_BYTES:,} or what its size allows. Save it again, in smaller parts."
        )
    arrays = {m.filename.removesuffix(".npy"): _read_array(archive, m) for m in members}
    header = json.loads(arrays.pop("header").tobytes())
    if header["format"] != "polycast":
        raise ValueError("another program's header")
    if header["version"] > FORMAT_VERSION:
        raise PolycastError(
            f"{path} has format version {header['version']}, and this polycast reads up to "
            f"{FORMAT_VERSION}. Upgrade polycast."
        )
    return {**header, **arrays}


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(member) as stream:
        np.lib.format.read_magic(stream)
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        if math.prod(shape) * dtype.itemsize > member.file_size:
            raise ValueError(f"{member.filename} declares more data than it holds")
        stream.seek(0)
        return np.lib.format.read_array(stream, allow_pickle=False)
