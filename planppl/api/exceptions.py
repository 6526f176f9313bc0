"""Translates the exceptions that escape from a public call into `Error` or `InternalError`."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import NoReturn
lazy import traceback

from planppl.diagnostics import NO_SPAN, Diagnostic, Error, Span, make_error
from planppl.support.garbage_collection import reduce_gc_frequency
lazy from planppl.tracer.core.trace import Trace

# An exception whose traceback lies entirely in these packages and the standard library is a bug in planppl.
INTERNAL_PACKAGES = frozenset(
    {"planppl", "numpy", "scipy", "llvmlite", "lark", "oxidd", "narwhals", "matplotlib", "joblib"}
)


class InternalError(Exception):
    """A bug in planppl. Its one diagnostic locates the line of the program that triggered it.

    It is not a subclass of `Error`, which is for problems that the user can fix. Setting the environment
    variable `PLANPPL_DEBUG=1` raises the original exception instead.
    """

    exit_status = 70

    def __init__(self, diagnostic: Diagnostic) -> None:
        super().__init__(diagnostic)
        self.diagnostics = (diagnostic,)


def translate_exceptions[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a public `function` with `raise_translated` and `reduce_gc_frequency`."""

    @wraps(function)
    def call_function(*arguments: P.args, **keywords: P.kwargs) -> R:
        try:
            with reduce_gc_frequency():
                return function(*arguments, **keywords)
        except Exception as exception:
            raise_translated(exception)

    return call_function


def raise_translated(exception: Exception) -> NoReturn:
    """Raise the user-facing form of `exception`, which the wrapper of a public function has caught.

    An `OSError`, and an exception from the caller's code such as a generator of rows, are raised unchanged.
    """
    if isinstance(exception, Error | InternalError | OSError) or _is_from_caller_code(exception):
        raise exception
    if isinstance(exception, TypeError) and exception.__traceback__ and not exception.__traceback__.tb_next:
        # The wrapper's frame is the only one, so the arguments did not match the function's signature.
        raise make_error("bad-option", str(exception)) from None
    raise convert_exception(exception) from exception


def convert_exception(exception: Exception) -> Error | InternalError:
    """Return `exception` as an `Error` or an `InternalError`. Under `PLANPPL_DEBUG`, re-raise a bug."""
    if isinstance(exception, Error | InternalError):
        return exception
    if isinstance(exception, MemoryError):
        return make_error("out-of-memory", "out of memory: use fewer particles or draws, or stream the data")
    if os.environ.get("PLANPPL_DEBUG"):
        raise exception
    return InternalError(_build_bug_diagnostic(exception))


def _is_from_caller_code(exception: Exception) -> bool:
    frames = traceback.walk_tb(exception.__traceback__)
    packages = {frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames}
    return not packages <= INTERNAL_PACKAGES | sys.stdlib_module_names


def _build_bug_diagnostic(exception: Exception) -> Diagnostic:
    """Return a diagnostic with planppl's failing line, and the program span of the innermost frame."""
    program_span = None
    failing_line = ""
    for frame, line_number in traceback.walk_tb(exception.__traceback__):
        module_name = frame.f_globals.get("__name__", "")
        if module_name.startswith("planppl"):
            failing_line = f"{module_name}:{line_number}"
            for value in frame.f_locals.values():
                program_span = _find_program_span(value) or program_span
    return Diagnostic(
        "internal-error",
        f"this is a bug in planppl, not in your program: {type(exception).__name__} at {failing_line}: "
        f"{exception}",
        program_span,
        label="planppl was processing this",
        cause="please report it with the program and the traceback that `PLANPPL_DEBUG=1` prints",
    )


def _find_program_span(value: object) -> Span | None:
    """Return `value` if it is a span, else the current span of a trace that it is or holds."""
    with suppress(ReferenceError):  # from a weak proxy whose object is gone
        if isinstance(value, Span):
            return value
        for candidate in value, *getattr(value, "__dict__", {}).values():
            if isinstance(candidate, Trace) and candidate.span_index > NO_SPAN:
                return candidate.bytecode.spans[candidate.span_index]
    return None
