"""Results for a program: JSON and CSV, with digits that read back to the same float64."""

import csv
import io
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from polycast.base import progress
from polycast.cli.terminal import clear_progress
from polycast.files.access import atomic_write

CELLS_PER_BLOCK = 500_000


def write_json(document: Mapping[str, Any], path: Path | None = None) -> None:
    """Write one JSON object to `path` or standard output. NaN and infinities become null."""
    import orjson

    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS | orjson.OPT_APPEND_NEWLINE
    try:
        text = orjson.dumps(document, default=_convert_to_builtin, option=options)
    except TypeError:  # a name that is no UTF-8, as bytes on a command line may give
        text = orjson.dumps(
            _escape_surrogates(document), default=_convert_to_builtin, option=options
        )
    with _open_destination(path) as stream:
        stream.write(text)


def write_csv(header: Sequence[str], *columns: Any, path: Path | None = None) -> None:
    """Write arrays of shape (n,) or (n, k), of numbers or text, side by side under `header`."""
    import numpy as np

    arrays = [np.asarray(column) for column in columns]
    count, step = len(arrays[0]), CELLS_PER_BLOCK // len(header) + 1
    with _open_destination(path) as stream:
        stream.write(b",".join(map(_format_text_cell, header)) + b"\n")
        for start in range(0, count, step):
            rows = _join_columns([_format_rows(array[start : start + step]) for array in arrays])
            progress.report_progress("Writing", start / count)
            if stream.isatty():
                clear_progress()
            stream.write(b"\n".join(rows) + b"\n")


def _join_columns(parts: list[list[bytes]]) -> list[bytes]:
    return list(map(b",".join, zip(*parts, strict=True))) if len(parts) > 1 else parts[0]


def _format_rows(block: Any) -> list[bytes]:
    """Return each row of an array as comma-separated cells."""
    import numpy as np
    import orjson

    block = np.ascontiguousarray(block.reshape(len(block), -1))
    if block.dtype.kind not in "fiu":
        columns = [list(map(str, column)) for column in block.T.tolist()]
        cells = {text: _format_text_cell(text) for text in set().union(*columns)}
        return _join_columns([list(map(cells.__getitem__, column)) for column in columns])
    lines = orjson.dumps(block, option=orjson.OPT_SERIALIZE_NUMPY)[2:-2].split(b"],[")
    for row in np.flatnonzero(~np.isfinite(block).all(axis=1)):  # JSON has no nan or inf
        lines[row] = ",".join(map(repr, block[row].tolist())).encode()
    return lines


def _format_text_cell(text: str) -> bytes:
    """Quote `text` so that no spreadsheet runs it as a formula, and no terminal as a command."""
    if not text.isprintable():
        text = repr(text)[1:-1]
    is_signed_number = text[:1] in "+-" and text[1:].replace(".", "", 1).isdecimal()
    if text.lstrip().startswith(("=", "+", "-", "@")) and not is_signed_number:
        text = "'" + text
    line = io.StringIO()
    # A spreadsheet may split at semicolons too.
    quoting = csv.QUOTE_ALL if ";" in text else csv.QUOTE_MINIMAL
    csv.writer(line, lineterminator="", quoting=quoting).writerow([text])  # type: ignore[arg-type]
    return line.getvalue().encode()


@contextmanager
def _open_destination(path: Path | None) -> Iterator[BinaryIO]:
    if path is None:
        clear_progress()
        sys.stdout.flush()
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    else:
        with atomic_write(path) as stream:
            yield stream


def _escape_surrogates(value: Any) -> Any:
    """Return `value` with an escape for each lone surrogate in its strings."""
    if hasattr(value, "_asdict") or getattr(getattr(value, "dtype", 0), "kind", "") in ("U", "O"):
        value = _convert_to_builtin(value)
    if isinstance(value, Mapping):
        return {_escape_surrogates(key): _escape_surrogates(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_escape_surrogates, value))
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def _convert_to_builtin(value: Any) -> Any:
    """Convert what orjson rejects: paths, named tuples, and strided or text arrays."""
    if isinstance(value, os.PathLike):
        return os.fsencode(value).decode(errors="replace")
    if hasattr(value, "_asdict"):
        return value._asdict()
    return value.tolist()
