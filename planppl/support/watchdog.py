"""Interrupts a computation that exceeds a limit on CPU time or on memory.

A background thread periodically enables a monitoring event. The computation then checks its own usage at its
next function call, so it has no overhead in between and needs no checks in its loops.
"""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import CodeType

lazy import psutil

POLL_INTERVAL_SECONDS = 0.25
_MONITORING_TOOL_ID = 4  # not one of those that Python reserves for debuggers, coverage tools and profilers
_TOOL_NAME = "planppl"

_usage_checks: dict[int, Callable[[], None]] = {}  # by thread id


class ResourceLimitExceeded(Exception):
    """Report that the block of `limit_resources` has used too much CPU time or memory."""


def _check_current_thread(code: CodeType, instruction_offset: int) -> None:
    if check_usage := _usage_checks.get(threading.get_ident()):
        sys.monitoring.set_events(_MONITORING_TOOL_ID, sys.monitoring.events.NO_EVENTS)
        check_usage()


def _request_checks(is_finished: threading.Event) -> None:
    monitoring = sys.monitoring
    while not is_finished.wait(POLL_INTERVAL_SECONDS):
        with contextlib.suppress(ValueError):  # the id is in use
            monitoring.use_tool_id(_MONITORING_TOOL_ID, _TOOL_NAME)
            monitoring.register_callback(
                _MONITORING_TOOL_ID, monitoring.events.PY_START, _check_current_thread
            )
        if monitoring.get_tool(_MONITORING_TOOL_ID) == _TOOL_NAME:
            monitoring.set_events(_MONITORING_TOOL_ID, monitoring.events.PY_START)


@contextlib.contextmanager
def limit_resources(get_max_seconds: Callable[[], float], max_bytes: int) -> Iterator[None]:
    """Raise `ResourceLimitExceeded` in the block after `get_max_seconds()` of CPU time.

    So does a growth of the process by `max_bytes`, which is measured from the first poll. Blocks do not nest.
    """
    thread_id = threading.get_ident()
    start_seconds = time.thread_time()
    initial_bytes = 0

    def check_usage() -> None:
        nonlocal initial_bytes
        resident_bytes = psutil.Process().memory_info().rss
        initial_bytes = initial_bytes or resident_bytes
        if (
            time.thread_time() - start_seconds > get_max_seconds()
            or resident_bytes - initial_bytes > max_bytes
        ):
            raise ResourceLimitExceeded

    is_finished = threading.Event()
    poller = threading.Thread(target=_request_checks, args=(is_finished,), daemon=True)
    poller.start()
    _usage_checks[thread_id] = check_usage
    try:
        yield
    finally:
        del _usage_checks[thread_id]
        is_finished.set()
        poller.join()
        if not _usage_checks and sys.monitoring.get_tool(_MONITORING_TOOL_ID) == _TOOL_NAME:
            sys.monitoring.set_events(_MONITORING_TOOL_ID, sys.monitoring.events.NO_EVENTS)
