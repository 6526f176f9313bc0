"""An atomic write preserves the old file on failure, and CSV output is safe to open."""

import errno
import io
import math
import os

import pytest

from planppl.diagnostics import Error
from planppl.support.files import write_atomically, write_csv


def test_atomic_write_keeps_mode_and_symlink(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.write_text("old")
    target.chmod(0o640)
    link.symlink_to(target)
    write_atomically(link, b"new")
    assert (link.is_symlink(), target.read_text(), target.stat().st_mode & 0o777) == (True, "new", 0o640)


def test_atomic_write_keeps_old_content_on_full_disk(tmp_path, monkeypatch):
    def raise_disk_full(file_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "file").write_text("old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(Error, match="No space"):
        write_atomically(tmp_path / "file", b"new")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]


def test_csv_escapes_text_and_converts_special_values():
    buffer = io.StringIO()
    write_csv(buffer, [["=1+1", "\t@x", "\x1b[2J", "a\rb", -1.5, True, None, math.nan]])
    assert buffer.getvalue() == "'=1+1,' @x,\\x1b[2J,\"a\nb\",-1.5,1,,\n"
