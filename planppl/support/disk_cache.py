"""The disk cache of object code, syntax trees and bytecode, which only its owner can write.

The name of an entry is a SHA-256 digest in hexadecimal, followed by a suffix for its kind. An I/O error is a
miss.
"""

import contextlib
import hashlib
import os
from pathlib import Path

from planppl.diagnostics import Error
lazy from planppl.support.files import write_atomically

FILE_MAGIC = b"planppl cache entry 1\n"
# In files of one kind. It bounds the disk usage: above it, `MAX_ENTRIES // 2` are deleted, by access time.
MAX_ENTRIES = 2000
_IGNORED_ERRORS = OSError, Error, RuntimeError  # `Path.home` raises the last if there is no home directory


def get_cache_directory() -> str:
    """Return `$PLANPPL_CACHE`, or else `planppl` in `$XDG_CACHE_HOME` or `~/.cache`."""
    cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return os.environ.get("PLANPPL_CACHE") or os.path.join(cache_home, "planppl")


def _is_private(directory: str) -> bool:
    """Return whether the current user owns `directory` and nobody else can write to it."""
    status = os.stat(directory)
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _make_header(name: str, payload: bytes) -> bytes:
    return FILE_MAGIC + hashlib.sha256(name.encode() + payload).digest()


def read_entry(name: str) -> bytes | None:
    """Return the payload of the entry `name`, or None if it is missing, corrupt or not private."""
    with contextlib.suppress(*_IGNORED_ERRORS):
        directory = get_cache_directory()
        if os.name == "posix" and _is_private(directory):
            with open(os.path.join(directory, name), "rb") as file:
                content = file.read() if os.fstat(file.fileno()).st_uid == os.geteuid() else b""
            payload = content[len(_make_header(name, b"")) :]
            if content.startswith(_make_header(name, payload)):
                return payload
    return None


def write_entry(name: str, payload: bytes) -> None:
    """Store `payload` as the entry `name`, if the cache directory is usable."""
    if os.name != "posix":
        return
    with contextlib.suppress(*_IGNORED_ERRORS):
        directory = get_cache_directory()
        os.makedirs(directory, 0o700, exist_ok=True)
        if _is_private(directory):
            path = os.path.join(directory, name)
            write_atomically(path, _make_header(name, payload) + payload)
            os.chmod(path, 0o600)
            _evict_entries(directory, name)


def _evict_entries(directory: str, name: str) -> None:
    """Enforce `MAX_ENTRIES` on the files in `directory` whose names have the length and suffix of `name`."""
    suffix = os.path.splitext(name)[1]
    entries = [
        entry
        for entry in os.scandir(directory)
        if len(entry.name) == len(name) and entry.name.endswith(suffix)
    ]
    if len(entries) > MAX_ENTRIES:
        for entry in sorted(entries, key=lambda entry: entry.stat().st_atime)[: MAX_ENTRIES // 2]:
            os.unlink(entry.path)
