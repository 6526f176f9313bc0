"""Keeps a saved state from losing or repeating rows: by a lock, and by digests of its file and its rows."""

import contextlib
import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

lazy import filelock

from planppl.api.call_options import CallOptions
from planppl.data.stream_index import StreamIndex
from planppl.data.table import Table
from planppl.diagnostics import Error, make_error
from planppl.inference.streaming.row_log import Rows
from planppl.persistence.envelope import SIGNATURE_SIZE, has_signature
from planppl.persistence.row_digests import RowDigester, RowDigests, list_leading_digests
from planppl.support.files import require_writable, write_atomically
lazy from planppl.persistence.state_file import SavedState

LOCK_TIMEOUT_SECONDS = 30.0  # that a run waits for another to finish with the same state


@contextlib.contextmanager
def lock_state_file(path: str | None) -> Iterator[None]:
    """Hold the lock of the state at `path`, if any. It is reentrant. A pipe or a device has none."""
    with contextlib.ExitStack() as stack:
        if path and (os.path.isfile(path) or not os.path.exists(path)):
            require_writable(path)
            target = Path(os.path.realpath(path))
            lock = filelock.FileLock(target.with_name(f".{target.name}.lock"), is_singleton=True)
            try:
                stack.enter_context(lock.acquire(timeout=LOCK_TIMEOUT_SECONDS))
            except filelock.Timeout:
                message = f"another run has been using {path} for over {LOCK_TIMEOUT_SECONDS:g} seconds"
                raise make_error("state-locked", f"{message}: repeat this one after it ends") from None
            except OSError as error:
                raise make_error("cannot-write", f"cannot lock {path}: {error.strerror}") from None
        yield


def _compute_file_digest(path: str) -> bytes | None:
    """Return the digest of the saved state at `path`, or None if that is absent or another kind of file."""
    if not os.path.isfile(path):
        return None
    with open(path, "rb") as file:
        if not has_signature(file.read(SIGNATURE_SIZE)):
            return None
        file.seek(0)
        return hashlib.file_digest(file, "sha256").digest()


class StateGuard:
    """Checks the rows of `call`, which has resumed `resumed_state`, and writes its states."""

    def __init__(self, call: CallOptions, resumed_state: SavedState | None) -> None:
        self._call = call
        self._digester = RowDigester(resumed_state.decode_row_digests() if resumed_state else RowDigests())
        self._file_digests: dict[str, bytes] = {}  # by real path, of the states that it has read or written
        if resumed_state:
            self._file_digests[os.path.realpath(resumed_state.path)] = resumed_state.file_digest
        self._refusal: Error | None = None  # of rows, after which no state may be saved
        # A live stream should fail at its first rows, and not when it ends.
        path = call.save_state_path
        self._required_digests = self._read_required_digests(path) if path else ()

    @property
    def has_new_rows(self) -> bool:
        return self._digester.row_count > 0

    def check_rows(self, rows: Rows) -> None:
        """Raise an `Error` if the next `rows` repeat the resumed state's, or rule out saving the state."""
        digester, call = self._digester, self._call
        if not self._refusal and not call.allows_repeated_rows and digester.repeats_last_call(rows):
            count = digester.resumed.last_call_row_count
            message = (
                f"the data begins with the {count:,} rows that {call.resume_path} was last saved with, which "
                f"would count twice: drop the first {count:,} rows, or pass `allow_repeated_rows`"
            )
            self._refusal = make_error("repeated-rows", message)
        if required_digests := self._required_digests[len(digester.leading_digests) :]:
            new_digests = list_leading_digests(rows, len(required_digests))
            if new_digests != list(required_digests[: len(new_digests)]):
                self._refusal = _make_existing_state_error(call.save_state_path or "")
        if self._refusal:
            raise self._refusal

    def count_acceptable_rows(self, max_count: int) -> int:
        """Return how many more rows, up to `max_count`, pass `check_rows` whatever their cells are."""
        digester = self._digester
        if self._refusal or len(self._required_digests) > len(digester.leading_digests):
            return 0
        missing_count = digester.resumed.last_call_row_count - digester.row_count
        return min(max_count, missing_count - 1) if missing_count > 0 else max_count

    def check_labels(self, index: StreamIndex, rows: Rows) -> None:
        """Raise an `Error` if the resumed state has passed a label of `rows`, the next ones of `index`."""
        if self._call.allows_repeated_rows or not isinstance(rows, Table) or rows.index is None:
            return
        count, first_row = index.count_repeated_rows(rows)
        if count:
            subject = "1 row" if count == 1 else f"{count:,} rows"
            message = (
                f"{self._call.resume_path} has already passed {subject} of the data by the time index, from "
                f"{rows.index.format_label(first_row)}: drop {subject}, or pass `allow_repeated_rows`"
            )
            self._refusal = make_error("repeated-rows", message, rows.get_row_span(first_row))
            raise self._refusal

    def add_rows(self, rows: Rows) -> None:
        """Record that the stream has consumed `rows`."""
        self._digester.add_rows(rows)

    def build_digests(self) -> RowDigests:
        """Return the digests for a state that is saved now."""
        return self._digester.build_digests()

    def _read_required_digests(self, path: str) -> Sequence[str]:
        """Return the digests of the rows with which this run must begin, to replace the file at `path`.

        Raise an `Error` if no rows would do.
        """
        if self._call.should_overwrite or (file_digest := _compute_file_digest(path)) is None:
            return ()
        if known_digest := self._file_digests.get(os.path.realpath(path)):
            if known_digest == file_digest:
                return ()
            message = (
                f"another run has saved {path} since this one read or wrote it, and its rows would be lost: "
                "resume that state, save to another file, or pass `overwrite`"
            )
            raise make_error("state-changed", message)
        try:
            return SavedState(path).decode_row_digests().required_digests
        except Error:
            raise _make_existing_state_error(path) from None

    def require_replaceable(self, path: str) -> None:
        """Raise an `Error` if saving to `path` would lose or repeat rows."""
        if self._refusal:
            raise self._refusal
        required_digests = list(self._read_required_digests(path))
        if self._digester.leading_digests[: len(required_digests)] != required_digests:
            raise _make_existing_state_error(path)

    def write_state(self, path: str, state: bytes) -> None:
        """Replace the file at `path` by `state`, atomically, if `require_replaceable` allows it."""
        with lock_state_file(path):
            self.require_replaceable(path)
            write_atomically(path, state)
        self._file_digests[os.path.realpath(path)] = hashlib.sha256(state).digest()


def _make_existing_state_error(path: str) -> Error:
    message = (
        f"{path} is a saved state with rows that this run lacks: pass it to `resume` to add the new rows to "
        "it, or pass `overwrite` to replace it"
    )
    return make_error("state-exists", message)
