"""Deferred allocation: a list such as `[0] * length` grows as a loop indexes it by a counter.

The list then behaves like a history that is appended to, and its resident part stays short. The checker
defers no allocation.
"""

from planppl.ir.dataflow import is_uniform, maximum, minimum
from planppl.symbolic.expressions import get_number, is_number
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.values import ListValue, Value
from planppl.tracer.operations import indexing, mutation, sequences


def _copy_fill_value(trace: Trace, value: Value) -> Value:
    """Return a deep copy of `value`, so that the items of the grown list share no inner list."""
    if isinstance(value, ListValue):
        return trace.allocate_list(
            _copy_fill_value(trace, item) for item in sequences.get_items(trace, value)
        )
    if isinstance(value, tuple):
        return tuple(_copy_fill_value(trace, item) for item in value)
    return value


def grow_list(trace: Trace, items: ListValue, length: Value, fill_value: Value, index: Value) -> None:
    """Append copies of `fill_value` to the deferred list `items`, up to `index` but not beyond `length`.

    An `index` that is not a uniform number allocates the full `length`.
    """
    if not trace.host.should_defer_allocation(trace, length):
        return
    target_length = get_number(length)
    if is_number(index) and is_uniform(index):
        target_length = minimum(index + 1, target_length)
    missing_count = trace.specialize_on_integer(
        maximum(target_length - sequences.get_length(trace, items), 0), ()
    )
    if missing_count:
        sequences.check_list_length(missing_count)
        resized = mutation.prepare_resize(trace, items)
        resized.items += [_copy_fill_value(trace, fill_value) for _ in range(missing_count)]


def ensure_index_allocated(
    trace: Trace, items: ListValue, length: Value, fill_value: Value, index: Value
) -> Value:
    """Grow `items` to include `index`, and return that index counted from the start.

    Return `index` unchanged if the allocation is not deferred.
    """
    if not trace.host.should_defer_allocation(trace, length):
        return index
    index_from_start = indexing.normalize_index(trace, index, get_number(length))
    grow_list(trace, items, length, fill_value, index_from_start)
    return index_from_start
