"""Validation and defaults of the options of a run or of the PSDD learner.

Each validator takes the option's `name` for its message, and raises `bad-option` for an invalid `value`.
"""

import os
from collections.abc import Sequence
from numbers import Real
from typing import TypeGuard

from planppl.diagnostics import Error, make_error

MAX_INTEGER_OPTION = 2**128 - 1  # the bound of an option that has no `maximum`; it admits a 128-bit seed


def count_usable_cores() -> int:
    """Return the number of CPU cores on which this process may run."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def is_real_number(value: object) -> TypeGuard[float]:
    """Return whether `value` is a Python or NumPy real number other than a `bool`."""
    return isinstance(value, Real) and not isinstance(value, bool)


def make_option_error(name: str, requirement: str, value: object) -> Error:
    """Return the error that option `name` "must be `requirement`", quoting the start of `value`."""
    return make_error("bad-option", f"`{name}` must be {requirement}, got {value!r:.40}")


def validate_integer(name: str, value: object, minimum: int, maximum: int | None = None) -> int:
    """Return `value` as an `int` from `minimum` to `maximum`. An integral float such as 1e3 is valid."""
    upper_bound = MAX_INTEGER_OPTION if maximum is None else maximum
    if not is_real_number(value) or not minimum <= value <= upper_bound or value % 1:
        bounds = f">= {minimum}" if maximum is None else f"from {minimum} to {maximum:,}"
        raise make_option_error(name, f"an integer {bounds}", value)
    return int(value)


def validate_file_path(name: str, value: object) -> str:
    """Return `value`, a non-empty string or a path object, as a string."""
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path or "\0" in path:
        raise make_option_error(name, "the path of a file", value)
    return path


def require_in_range(name: str, value: object, minimum: float, maximum: float) -> None:
    """Require `value` to be a real number from `minimum` to `maximum`, inclusive."""
    if not is_real_number(value) or not minimum <= value <= maximum:
        raise make_option_error(name, f"a number from {minimum:g} to {maximum:g}", value)


def require_choice(name: str, value: object, choices: Sequence[str]) -> None:
    """Require `value` to be one of `choices`."""
    if str(value) not in choices:
        raise make_option_error(name, f"one of {', '.join(choices)}", value)
