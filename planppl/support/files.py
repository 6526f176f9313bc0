"""File output: atomic writes, early checks of output paths, and CSV that is safe to open."""

import contextlib
import os
import stat
from collections.abc import Iterable
from typing import TextIO
lazy import csv

from planppl.diagnostics import Error, make_error
from planppl.diagnostics.escaping import escape_unprintable

SPREADSHEET_FORMULA_PREFIXES = ("=", "+", "-", "@")


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Replace the content of `path` with `data`, so that a failure leaves the old content intact.

    The file keeps its mode and any symbolic link to it. Raises `cannot-write` on an `OSError`.
    """
    try:
        existing = os.stat(path) if os.path.exists(path) else None
        if existing is None or stat.S_ISREG(existing.st_mode):
            _replace_regular_file(os.path.realpath(path), data, existing)
        else:
            with open(path, "wb") as special_file:  # renaming over a pipe or a device would destroy it
                special_file.write(data)
    except OSError as error:
        raise _make_write_error(os.fspath(path), error.strerror) from None


def _replace_regular_file(target_path: str, data: bytes, existing: os.stat_result | None) -> None:
    """Write `data` to a temporary file with the owner and mode of `existing`, and rename it."""
    if existing:
        os.close(os.open(target_path, os.O_WRONLY))  # a rename would ignore that the file is read-only
    temporary_path = os.path.join(os.path.dirname(target_path), f".planppl-{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary_path, "xb") as file:
            if existing:
                with contextlib.suppress(PermissionError, AttributeError):  # Windows has no `chown`
                    os.chown(temporary_path, existing.st_uid, existing.st_gid)
                os.chmod(temporary_path, stat.S_IMODE(existing.st_mode))
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary_path, target_path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary_path)


def require_writable(path: str) -> None:
    """Raise `cannot-write` if `write_atomically` would be unable to create or replace `path`."""
    directory = os.path.dirname(os.path.realpath(path))
    exists = os.path.exists(path)
    if not exists and not os.path.isdir(directory):
        raise _make_write_error(path, "its directory does not exist")
    if os.path.isdir(path) or (exists and not os.access(path, os.W_OK)):
        raise _make_write_error(path, "it is not a writable file")
    if (os.path.isfile(path) or not exists) and not os.access(directory, os.W_OK):
        raise _make_write_error(path, "its directory is not writable")


def require_distinct_from_inputs(path: str, inputs: Iterable[object]) -> None:
    """Raise `cannot-write` if `path` is the same file as one of `inputs`. Non-paths in it are ignored."""
    for input_path in inputs:
        if isinstance(input_path, str | os.PathLike):
            with contextlib.suppress(OSError, ValueError):
                if os.path.isfile(input_path) and os.path.samefile(path, input_path):
                    raise _make_write_error(path, "it is an input of this command")


def _make_write_error(path: str, reason: str | None) -> Error:
    return make_error("cannot-write", f"cannot write {path}: {reason}")


def write_csv(file: TextIO, rows: Iterable[Iterable[object]]) -> None:
    """Write `rows`, including any header, to `file`. `None` and NaN are empty; Booleans are 1 and 0."""
    csv.writer(file, lineterminator="\n").writerows(map(_convert_csv_cell, row) for row in rows)


def _convert_csv_cell(value: object) -> object:
    if isinstance(value, str):
        return escape_spreadsheet_text(value)
    if isinstance(value, bool):
        return int(value)
    is_nan = value != value
    return None if is_nan else value


def escape_spreadsheet_text(text: str) -> str:
    """Return `text` escaped, so that a spreadsheet sees no formula and a terminal no control sequence."""
    if not text.isprintable():
        text = "\n".join(escape_unprintable(line.replace("\t", " ")) for line in text.splitlines())
    return "'" + text if text.lstrip().startswith(SPREADSHEET_FORMULA_PREFIXES) else text
