"""The types of the language's values and plans, for type checkers."""

from typing import Any

from planppl.diagnostics import Error, make_error

# A number, a random variable, a data row, or a list or an array of those. The language is dynamically typed.
type Value = Any

type symbolic = Any
"""The plan of a variable that is never sampled, on any data: `x: symbolic = sample(D)`."""


def make_call_error(name: str) -> Error:
    """Return the error for a call of the built-in `name` by Python."""
    message = f"`{name}` has a meaning only inside a function with the decorator `@planppl.model`"
    return make_error("called-from-python", message)


class Distribution:
    """A distribution, for `sample`, `observe`, `mean`, `variance`, `log_density` and `cdf`."""
