"""Reading files up to a limit, and writing them so that a failure leaves the old file intact."""

import gzip
import io
import os
import re
import secrets
import shutil
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO, TextIO

from polycast.base.errors import InputError, TooLargeError

type PathLike = str | os.PathLike[str]

# GB18030 is left out: it takes any two accented letters, as in "größe", for one character.
ENCODINGS = [
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp932"),
]
MAX_SYMLINK_DEPTH = 40


def as_path(path: object) -> str:
    """Return `path` as text. `open` would take a number for a file descriptor, and close it."""
    text = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""
    if not text or "\0" in text:
        raise InputError(f"path must be the name of a file, as text or a Path; got {path!r:.60}.")
    return text


def read_bytes(path: PathLike, limit: int) -> bytes:
    """Return a whole file of at most `limit` bytes, or standard input for "-".

    A file whose name ends in .gz is decompressed.
    """
    path, data = as_path(path), io.BytesIO()
    open_file = gzip.open if path.endswith(".gz") else open
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else open_file(path, "rb") as stream:
            size = 0 if path == "-" or path.endswith(".gz") else os.path.getsize(path)  # or a pipe
            if 0 < size <= limit:
                return stream.read()
            while size <= limit and (block := stream.read(2**22)):
                size += data.write(block)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {cause}. Check the path.") from error
    if size > limit:
        raise TooLargeError(f"{path} is past the limit of {limit:,} bytes for its kind. Split it.")
    return data.getvalue()


class TextFile:
    """A file in one of `ENCODINGS`, held as bytes so that it can be read several times."""

    def __init__(self, path: PathLike, limit: int) -> None:
        import chardet

        self._data = data = read_bytes(path, limit)
        candidates = chardet.detect_all(
            data, ignore_threshold=True, max_bytes=len(data) + 1, include_encodings=ENCODINGS
        )
        best = max(candidates, key=lambda c: _weigh_confidence(c["encoding"], c["confidence"]))
        self._encoding = best["encoding"] or "utf-8"

    def open(self, first_line: int = 1) -> TextIO:
        """Return the text from `first_line` on, with "\\n" for every line end."""
        stream = io.TextIOWrapper(io.BytesIO(self._data), self._encoding, "replace")
        for _ in range(first_line - 1):
            stream.readline()
        return stream


def _weigh_confidence(encoding: str | None, confidence: float) -> float:
    """Rank Windows-1252 first, unless another code page is clearly more likely.

    With few non-ASCII bytes chardet's scores are noise: up to about 0.001 in a table of numbers,
    and up to 3 times higher for Windows-1250, which would turn "m³" into "mł".
    """
    return 4 * confidence + 0.001 if encoding == "Windows-1252" else confidence


def read_text(path: PathLike, limit: int) -> str:
    """Return a whole file in any of `ENCODINGS`, with "\\n" for every line end."""
    return TextFile(path, limit).open().read()


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """Yield a binary stream whose bytes replace `path` only if the block ends without error.

    A pipe, a device or an open descriptor such as /dev/stdout is written to and never replaced.
    """
    target = Path(os.path.realpath(as_path(path)))
    temporary = target.parent / f".polycast-{secrets.token_hex(8)}.part"
    try:
        if is_stream(path):
            descriptor = _find_descriptor(path)
            file = path if descriptor is None else os.dup(descriptor)
            with io.BufferedWriter(_SequentialFile(file, "w")) as sequential:
                yield sequential
            return
        if target.exists() and not os.access(target, os.W_OK):  # renaming over it would work
            raise InputError(f"Cannot write {path}: it is read-only. Choose another path.")
        with open(temporary, "xb") as stream:
            if target.exists():
                shutil.copymode(target, temporary)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(temporary, target)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror or error}. "
            "Choose a file in a directory that exists, is writable and has free space."
        ) from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def is_stream(path: PathLike) -> bool:
    """Return whether `path` is a pipe, a device or an open file descriptor."""
    return (os.path.exists(path) and not os.path.isfile(path)) or _find_descriptor(path) is not None


def _find_descriptor(path: PathLike) -> int | None:
    """Return N if `path` is /dev/fd/N or a link to it, as /dev/stdout is."""
    link = Path(os.fsdecode(path))
    for _ in range(MAX_SYMLINK_DEPTH):
        link = Path(os.path.realpath(link.parent), link.name)
        if match := re.fullmatch(
            rf"(?:/dev|/proc/{os.getpid()}(?:/task/\d+)?)/fd/(\d+)", str(link)
        ):
            return int(match[1])
        if not link.is_symlink():
            break
        link = link.parent / link.readlink()
    return None


class _SequentialFile(io.FileIO):
    """Keeps zipfile from seeking back, which has no effect on a descriptor that appends."""

    def seekable(self) -> bool:
        return False
