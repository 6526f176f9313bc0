"""The progress bar of long commands."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

lazy from rich.progress import Progress

lazy from planppl.cli.output.terminal import TerminalRenderer

DISPLAY_DELAY_SECONDS = 1.0  # before the bar appears, so that a short command shows none


@contextlib.contextmanager
def show_progress_bar() -> Iterator[Callable[[float], None] | None]:
    """Provide a `progress` callback that draws a bar on standard error, or None if that is no terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    bar = Progress(console=TerminalRenderer(sys.stderr), transient=True, redirect_stdout=False)
    task = bar.add_task("running", total=1.0)
    display_time = time.monotonic() + DISPLAY_DELAY_SECONDS
    with contextlib.ExitStack() as stack:

        def update_bar(completed_fraction: float) -> None:
            if not bar.live.is_started and time.monotonic() > display_time:
                stack.enter_context(bar)
            bar.update(task, completed=completed_fraction)

        yield update_bar
    bar.disable = True  # a stream may still call `update_bar` when it finishes
