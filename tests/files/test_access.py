import os

import pytest

import polycast as pc
from polycast.files.access import atomic_write


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="needs /dev/fd")
def test_atomic_write_appends_to_open_descriptor(tmp_path):
    (path := tmp_path / "all.csv").write_bytes(b"old\n")
    with path.open("ab") as file:
        (link := tmp_path / "link").symlink_to(f"/dev/fd/{file.fileno()}")
        for name in link, link.readlink():
            with atomic_write(name) as stream:
                stream.write(b"new\n")
    assert path.read_bytes() == b"old\nnew\nnew\n"


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="needs /dev/fd")
def test_save_writes_valid_archive_to_appending_descriptor(tmp_path):
    with (tmp_path / "p.npz").open("ab") as file:
        pc.variables(1)[0].save(f"/dev/fd/{file.fileno()}")
    assert pc.load(tmp_path / "p.npz")([3]) == 3
