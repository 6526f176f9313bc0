"""Prints diagnostics on standard error."""

import contextlib
import sys
from collections.abc import Iterable

from planppl.diagnostics import Diagnostic
lazy from planppl.cli.output.source_snippets import render_diagnostic
lazy from planppl.diagnostics.formats import format_gnu_lines


def print_diagnostics(diagnostics: Iterable[Diagnostic]) -> None:
    """Print `diagnostics` with source snippets on a terminal, and otherwise in the GNU format.

    A failure to write is ignored, so that the exit status still reports the original problem.
    """
    with contextlib.suppress(OSError):
        for diagnostic in diagnostics:
            if sys.stderr.isatty():
                render_diagnostic(diagnostic, sys.stderr)
            else:
                print(*format_gnu_lines(diagnostic), sep="\n", file=sys.stderr)
