"""An SQLite database of finished batches, from which a job resumes.

The table `job` has a digest of each part of the job. The table `batches` has the arrays of each
batch, under a digest of its inputs. A row that fails its checksum is computed again.
"""

import hashlib
import io
import os
import sqlite3
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager

import numpy as np

from polycast.base.errors import InputError
from polycast.parallel.fingerprint import compute_fingerprint
from polycast.parallel.protocols import Arrays

APPLICATION_ID = b"plyc"  # at byte 68 of the database's header
LOCK_TIMEOUT_SECONDS = 30

_SCHEMA = f"""
PRAGMA application_id = {int.from_bytes(APPLICATION_ID)};
CREATE TABLE IF NOT EXISTS job (part TEXT PRIMARY KEY, digest BLOB);
CREATE TABLE IF NOT EXISTS batches (key BLOB PRIMARY KEY, arrays BLOB, checksum BLOB);
"""


class Checkpoint:
    """`job` names what the results depend on, such as {"model": ..., "box": ...}.

    The file is created with the first result, so a call that is refused leaves none.
    """

    def __init__(self, path: str | os.PathLike[str], job: Mapping[str, object]) -> None:
        if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
            raise InputError(f"checkpoint must be the name of a file; got {path!r:.60}.")
        if os.path.exists(path) and not os.path.isfile(path):
            raise InputError(f"checkpoint {path} is not a plain file. Give the name of a file.")
        self._path, self._lock = os.path.abspath(path), threading.Lock()
        self._digests = {part: compute_fingerprint(value) for part, value in job.items()}
        self._connection: sqlite3.Connection | None = None
        if self._exists():
            with self._wrap_errors(), open(path, "rb") as stream:
                is_checkpoint = stream.read(72)[68:] == APPLICATION_ID
            if not is_checkpoint:
                raise InputError(
                    f"{path} is not a polycast checkpoint of this release, and was left "
                    "unchanged. Give checkpoint another name."
                )
            with closing(self), self._transaction():
                pass

    def load_batch(self, key: bytes) -> Arrays | None:
        """Return the arrays that were saved under `key`, if they are intact."""
        if not self._exists():
            return None
        with self._transaction() as connection:
            query = "SELECT arrays, checksum FROM batches WHERE key = ?"
            data, checksum = connection.execute(query, [key]).fetchone() or (None, None)
        if not isinstance(data, bytes) or checksum != hashlib.sha256(key + data).digest():
            return None
        stream, arrays = io.BytesIO(data), []
        while stream.tell() < len(data):
            arrays.append(np.load(stream, allow_pickle=False))
        return tuple(arrays)

    def save_batch(self, key: bytes, arrays: Arrays) -> None:
        """Commit `arrays` under `key`."""
        stream = io.BytesIO()
        for array in arrays:
            np.save(stream, array, allow_pickle=False)
        row = key, stream.getvalue(), hashlib.sha256(key + stream.getvalue()).digest()
        with self._transaction() as connection:
            connection.execute("REPLACE INTO batches VALUES (?, ?, ?)", row)

    def close(self) -> None:
        """Close the database. The next load or save opens it again."""
        with self._lock:
            if self._connection is not None:
                self._connection.close()
                self._connection = None

    def _exists(self) -> bool:
        return os.path.exists(self._path) and os.path.getsize(self._path) > 0

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._wrap_errors():
            if self._connection is None:
                self._connection = sqlite3.connect(
                    self._path, timeout=LOCK_TIMEOUT_SECONDS, check_same_thread=False
                )
                self._initialize(self._connection)
            with self._connection:
                yield self._connection

    def _initialize(self, connection: sqlite3.Connection) -> None:
        """Record the job in a new database, and refuse the database of another job."""
        if not self._exists():
            connection.executescript(f"BEGIN IMMEDIATE; {_SCHEMA}")
            with connection:
                connection.executemany(
                    "INSERT OR IGNORE INTO job VALUES (?, ?)", self._digests.items()
                )
            connection.execute("PRAGMA journal_mode = WAL")
        # With a write-ahead log, a power cut can then lose the last commits, but corrupt nothing.
        connection.execute("PRAGMA synchronous = NORMAL")
        saved = dict(connection.execute("SELECT part, digest FROM job"))
        for part, digest in self._digests.items():
            if saved.get(part) != digest:
                raise InputError(
                    f"checkpoint {self._path} was made with another {part}, and was left "
                    "unchanged. Repeat the call that made it, or give a new file name."
                )

    @contextmanager
    def _wrap_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error, UnicodeDecodeError) as error:
            raise InputError(
                f"Cannot use checkpoint {self._path}: {error}. It needs a writable directory with "
                "free space, and its saved work is kept. If the file is damaged, delete it."
            ) from error
