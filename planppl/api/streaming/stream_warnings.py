"""Collects the warnings of a stream, in bounded memory."""

from collections import deque
from collections.abc import Iterable

from planppl.diagnostics import Diagnostic, Error

MAX_LIVE_WARNINGS = 100_000  # that wait to be taken; a caller from Python may never take them


class StreamWarnings:
    """Holds the warnings for a stream's result, and the *live* ones, which report rows as they arrive."""

    def __init__(self) -> None:
        self._warnings: list[Diagnostic] = []
        self._live_warnings = deque[Diagnostic](maxlen=MAX_LIVE_WARNINGS)
        self._skipped_row_count = 0
        self._first_skipped_error = ""

    def add_warning(self, code: str, message: str) -> None:
        """Add a warning with `code` and `message` for the result, unless it is already there."""
        if (warning := Diagnostic(code, message, severity="warning")) not in self._warnings:
            self._warnings.append(warning)

    def add_data_warnings(self, warnings: Iterable[Diagnostic]) -> None:
        """Add those of `warnings` for the result whose code is new."""
        for warning in warnings:
            if all(warning.code != known.code for known in self._warnings):
                self._warnings.append(warning)

    def add_live_warnings(self, warnings: Iterable[Diagnostic]) -> None:
        """Add `warnings` for `take_live_warnings`."""
        self._live_warnings += warnings

    def add_skipped_row(self, error: Error) -> None:
        """Report that a row with `error` was skipped."""
        cause = error.diagnostics[0]
        self._skipped_row_count += 1
        self._first_skipped_error = self._first_skipped_error or str(cause)
        message = f"{cause.message}; the row was skipped"
        self._live_warnings.append(Diagnostic("skipped-row", message, cause.span, "warning"))

    def take_live_warnings(self) -> list[Diagnostic]:
        """Remove and return the live warnings."""
        warnings = list(self._live_warnings)
        self._live_warnings.clear()
        return warnings

    def list_warnings(self) -> list[Diagnostic]:
        """Return the warnings for the result, with one for all the skipped rows."""
        if not (count := self._skipped_row_count):
            return list(self._warnings)
        subject = (
            "1 row failed and was skipped" if count == 1 else f"{count:,} rows failed and were skipped, first"
        )
        summary = Diagnostic("skipped-row", f"{subject}: {self._first_skipped_error}", severity="warning")
        return [*self._warnings, summary]
