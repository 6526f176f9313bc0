"""Traversal of the values that are reachable from a set of roots."""

from collections.abc import Iterable, Iterator

from planppl.bytecode.constants import CompoundValue
from planppl.symbolic.expressions import Affine, Apply, Scalar, Table
from planppl.tracer.core.values import ListValue, Value

# Values in one state or output. A shared tuple counts once per reference, so nesting can make the count
# exponential in the size of the program.
MAX_VALUE_COUNT = 2_000_000


class ValueLimitExceeded(Exception):
    """Report that a state or an output contains more than `MAX_VALUE_COUNT` values."""


def walk_values(
    roots: Iterable[Value], include_summaries: bool = True, opaque_lists: Iterable[ListValue] = ()
) -> Iterator[Value]:
    """Yield each value reachable from `roots`: a container once per reference, but its contents only once.

    The contents of `opaque_lists` are skipped, and so are summary elements unless `include_summaries`.
    """
    pending = list(roots)
    visited_ids = set(map(id, opaque_lists))
    while pending:
        value = pending.pop()
        yield value
        if isinstance(value, (tuple, CompoundValue, ListValue)) and id(value) not in visited_ids:
            visited_ids.add(id(value))
            if isinstance(value, ListValue):
                pending += value.items
                if include_summaries:
                    pending += value.summary_elements
            else:
                pending += value if isinstance(value, tuple) else value.components


def find_expressions(roots: Iterable[Value]) -> list[Scalar]:
    """Return the symbolic expressions that are reachable from `roots`."""
    return [value for value in walk_values(roots) if isinstance(value, (Affine, Table, Apply))]


def find_lists(roots: Iterable[Value]) -> list[ListValue]:
    """Return the lists, arrays and dicts that are reachable from `roots`, each once per reference."""
    return [value for value in walk_values(roots) if isinstance(value, ListValue)]
