import importlib
import os
import sys

import pytest

from polycast.base import progress, sources

KERNEL = """
from polycast.cache_test_constants import OFFSET
from polycast.native.jit import kernel

@kernel
def add_offset(x):
    return x + OFFSET
"""


@pytest.fixture
def run_kernel(tmp_path, monkeypatch):
    """Import the kernel as a new process would. Return its value, and whether it was compiled."""
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("polycast.__path__", [*sys.modules["polycast"].__path__, str(tmp_path)])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "cache_test_kernel.py").write_text(KERNEL)

    def run(offset):
        (tmp_path / "cache_test_constants.py").write_text(f"OFFSET = {offset}\n")
        importlib.invalidate_caches()
        sources.compute_source_digest.cache_clear()
        sources._read_module.cache_clear()
        activities = []
        with progress.use_listener(lambda activity, _: activities.append(activity)):
            value = importlib.import_module("polycast.cache_test_kernel").add_offset(1)
        del sys.modules["polycast.cache_test_kernel"], sys.modules["polycast.cache_test_constants"]
        return value, progress.COMPILING_MESSAGE in activities

    return run


def test_cache_follows_imported_constants(run_kernel):
    assert [run_kernel(offset) for offset in (1, 1, 2)] == [(2, True), (2, False), (3, True)]


def test_cache_rebuilds_damaged_file(run_kernel, tmp_path):
    run_kernel(1)
    (path,) = tmp_path.glob("cache/*/*")
    content = path.read_bytes()
    for damaged in b"", content[:500], content[:900] + bytes(8) + content[908:] + b"\0":
        path.write_bytes(damaged)
        assert [run_kernel(1), run_kernel(1)] == [(2, True), (2, False)]


def test_cache_ignores_old_kernel_after_failed_write(run_kernel, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    run_kernel(1)
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", fail)
        assert run_kernel(2) == (3, True)
    assert run_kernel(2) == (3, True)
