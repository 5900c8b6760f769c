"""Digests of polycast's own source, so that no cache outlives the code that filled it."""

import hashlib
import re
import sys
from functools import cache
from pathlib import Path

_IMPORT = re.compile(r"^from (polycast[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


@cache
def compute_source_digest(module: str) -> bytes:
    """Return a digest of `module` and of the polycast modules that it imports, directly or not."""
    digests, pending = {}, [module]
    while pending:
        if (name := pending.pop()) not in digests:
            digests[name], imports = _read_module(name)
            pending += imports
    return hashlib.sha256(b"".join(digests[name] for name in sorted(digests))).digest()


@cache
def _read_module(name: str) -> tuple[bytes, list[str]]:
    path = getattr(sys.modules.get(name), "__file__", None)
    source = Path(path).read_bytes() if path else b""
    imports = []
    for parent, members in _IMPORT.findall(source.decode()):
        imports += [parent, *(f"{parent}.{member}" for member in re.findall(r"\w+", members))]
    return hashlib.sha256(source).digest(), [name for name in imports if name in sys.modules]
