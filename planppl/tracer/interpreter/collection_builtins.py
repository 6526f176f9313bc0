"""The built-ins that convert, transform and order sequences.

Those that call a function of the program, or loop over a sequence of unknown length, run in the prelude.
"""

from collections.abc import Sequence
from itertools import combinations

from planppl.data.cell_kinds import TEXT_KIND
from planppl.ir.dataflow import IrNode, IrValue, as_float, equal, or_, sum_terms
from planppl.tracer.core.dict_keys import encode_key, is_literal_key
from planppl.tracer.core.errors import ProgramError
from planppl.tracer.core.signals import CallPrelude
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.traversal import find_expressions, find_lists, walk_values
from planppl.tracer.core.type_checks import has_spilled_items, is_dict
from planppl.tracer.core.values import Cell, ListValue, SliceValue, Value
from planppl.tracer.core.views import FixedView
from planppl.tracer.interpreter.unrolling import MAX_SHORT_LOOP_ITERATIONS
from planppl.tracer.operations.abstract_lists import smash_list
from planppl.tracer.operations.comparisons import compare_values
from planppl.tracer.operations.constants import is_shared, read_keys, share_cells
from planppl.tracer.operations.dicts import MAX_SPECIALIZED_KEYS
from planppl.tracer.operations.indexing import slice_sequence
from planppl.tracer.operations.mutation import call_method
from planppl.tracer.operations.sequences import (
    can_unroll_items,
    coerce_to_boolean,
    get_item,
    get_items,
    get_length,
    has_known_length,
    is_streamed,
    require_all_items,
    unpack_sequence,
)

# Items of a sort that differs between particles. It traces a comparison for each pair of them.
MAX_VARYING_SORT_ITEMS = 256
# Results of `unique` that form an ordinary list. A loop over it is unrolled, and so can fill a dict.
MAX_LISTED_KEYS = 4096

_MAP_PRELUDE_NAMES = ("map_items", "map_pairs", "map_triples")  # by the number of sequences


def call_list(trace: Trace, iterable: Value = ()) -> ListValue:
    """Return `list(iterable)`."""
    if is_streamed(iterable) or not can_unroll_items(trace, iterable):
        raise CallPrelude("copy_items", iterable)
    return trace.allocate_list(get_items(trace, iterable))


def call_tuple(trace: Trace, iterable: Value = ()) -> Value:
    """Return `tuple(iterable)`. Long data, and a length that the checker does not know, give a view."""
    if has_known_length(trace, iterable):
        return tuple(get_items(trace, iterable))
    length = get_length(trace, iterable)
    if trace.host.has_data and trace.specialize_on(length <= MAX_SHORT_LOOP_ITERATIONS):
        return tuple(get_items(trace, iterable))
    if isinstance(iterable, ListValue) and not is_dict(iterable):
        iterable = slice_sequence(trace, iterable, SliceValue(None, None, None, None))
    return FixedView(length, iterable)


def call_dict(trace: Trace, pairs: Value = ()) -> Value:
    """Return `dict(pairs)`, for a dict or a sequence of keys with their values."""
    if is_dict(pairs):
        return call_method(trace, "copy", pairs)
    if not (has_known_length(trace, pairs) or trace.host.has_data):
        raise CallPrelude("build_dict", pairs)
    entries = [unpack_sequence(trace, pair, 2) for pair in get_items(trace, pairs)]
    keys = tuple(key for key, _ in entries)
    if not is_literal_key(keys):
        if len(keys) <= MAX_SPECIALIZED_KEYS or not (is_shared(trace, keys) and trace.host.has_data):
            raise CallPrelude("build_dict", tuple(map(tuple, entries)))
        keys = tuple(read_keys(trace, keys))
    values_by_key = {encode_key(key): value for key, (_, value) in zip(keys, entries, strict=True)}
    return trace.allocate_list(values_by_key.values(), keys=list(values_by_key))


def call_reversed(trace: Trace, sequence: Value) -> Value:
    """Return the items of `sequence` from last to first."""
    if is_dict(sequence):
        raise CallPrelude("reverse_items", sequence)
    return slice_sequence(trace, sequence, SliceValue(None, None, None, -1))


def call_map(trace: Trace, function: Value, *iterables: Value) -> Value:
    """Return the list of the results of `function` on the corresponding items of `iterables`."""
    if len(iterables) > len(_MAP_PRELUDE_NAMES):
        message = f"`map` takes at most {len(_MAP_PRELUDE_NAMES)} sequences: write a comprehension over `zip`"
        raise ProgramError(message, "wrong-arguments")
    raise CallPrelude(_MAP_PRELUDE_NAMES[len(iterables) - 1], function, *iterables)


def call_filter(trace: Trace, function: Value, iterable: Value) -> Value:
    """Return the list of the items of `iterable` for which `function`, or else the item itself, is true."""
    raise CallPrelude("filter_items", function, iterable)


def call_sorted(trace: Trace, iterable: Value, key: Value = None, reverse: Value = False) -> Value:
    """Return a list of the items of `iterable` in the stable order of `key`."""
    if key is not None or is_streamed(iterable):
        raise CallPrelude("sort_items", iterable, key, reverse)
    return sort_by_keys(trace, iterable, iterable, reverse)


def sort_by_keys(trace: Trace, items: Value, keys: Value, reverse: Value) -> Value:
    """Return a list of `items` in the stable order of their `keys`, whose variables it samples."""
    is_reversed = trace.specialize_on(trace.force_value(coerce_to_boolean(trace, reverse), "`sorted`"))
    is_length_known = _require_all_keys(trace, keys)
    for expression in find_expressions([] if is_dict(keys) else [keys]):
        trace.force_value(expression, "`sorted`")
    keys = share_cells(trace, keys)
    is_uniform = is_dict(keys) or is_shared(trace, keys)
    length = get_length(trace, keys)
    if not (is_length_known and is_literal_key(tuple(get_items(trace, keys)))):
        if not trace.host.has_data:
            return _gather_items(trace, items, _make_unknown_indices(trace, length, is_uniform))
        if not is_uniform or (
            trace.specialize_on(length <= MAX_SHORT_LOOP_ITERATIONS) and not _contains_text(trace, keys)
        ):
            return _gather_items(trace, items, _compute_order(trace, get_items(trace, keys), is_reversed))
    literals = read_keys(trace, keys, is_chronological=True)
    is_data = not isinstance(items, (ListValue, tuple, str))
    try:
        order = sorted(range(len(literals)), key=literals.__getitem__, reverse=bool(is_reversed))  # type: ignore[arg-type]
    except TypeError:
        message = "`sorted` needs keys that are all numbers, all strings or all dates, and none missing"
        raise ProgramError(message, "type-error") from None
    return _gather_items(
        trace, items, _store_indices(trace, order, MAX_SHORT_LOOP_ITERATIONS if is_data else len(order))
    )


def call_unique(trace: Trace, iterable: Value) -> Value:
    """Return a list of the distinct items of `iterable` that are not missing, in order of appearance."""
    is_length_known = _require_all_keys(trace, iterable)
    iterable = share_cells(trace, iterable)
    if trace.host.has_data and not (is_dict(iterable) or is_shared(trace, iterable)):
        raise ProgramError("`unique` needs data or constants, got a random value", "type-error")
    if not (trace.host.has_data or (is_length_known and is_literal_key(tuple(get_items(trace, iterable))))):
        return _gather_items(trace, iterable, _make_unknown_indices(trace, trace.make_unknown(), True))
    first_indices: dict[object, int] = {}
    for index, key in enumerate(read_keys(trace, iterable)):
        first_indices.setdefault(key, index)
    first_indices.pop(None, None)
    return _gather_items(
        trace, iterable, _store_indices(trace, list(first_indices.values()), MAX_LISTED_KEYS)
    )


def _require_all_keys(trace: Trace, keys: Value) -> bool:
    """Reload each history that the sequence `keys` reads, and return whether its length is a literal."""
    for container in filter(has_spilled_items, find_lists([keys])):
        require_all_items(container)
    return has_known_length(trace, keys)


def _contains_text(trace: Trace, keys: Value) -> bool:
    """Return whether one of the shared `keys` has a text cell, and specialize the step on that."""
    cells = (value for value in walk_values(get_items(trace, keys)) if isinstance(value, Cell))
    return bool(trace.specialize_on(or_(*(cell.kind <= TEXT_KIND for cell in cells))))


def _compute_order(trace: Trace, keys: Sequence[Value], is_reversed: float) -> tuple[IrValue, ...]:
    """Return, for each rank, the index of the one of `keys` that has it, from a comparison of each pair."""
    if len(keys) > MAX_VARYING_SORT_ITEMS:
        message = f"`sorted` is limited to {MAX_VARYING_SORT_ITEMS} random items, got {len(keys):,}"
        raise ProgramError(message, "too-large")
    ranks: list[IrValue] = [0.0] * len(keys)
    for earlier, later in combinations(range(len(keys)), 2):
        comparison = compare_values(trace, "Gt" if is_reversed else "Lt", keys[later], keys[earlier])
        is_swapped = as_float(trace.force_value(comparison, "`sorted`"))
        ranks[earlier] += is_swapped
        ranks[later] += 1.0 - is_swapped
    return tuple(
        sum_terms(index * as_float(equal(key_rank, rank)) for index, key_rank in enumerate(ranks))
        for rank in range(len(keys))
    )


def _make_unknown_indices(trace: Trace, length: IrValue, is_uniform: bool) -> Value:
    """Return the checker's sequence of `length` unknown indices."""
    if not isinstance(length, IrNode):
        return tuple(trace.make_unknown(is_uniform) for _ in range(int(length)))
    indices = trace.allocate_list([trace.make_unknown(is_uniform)])
    smash_list(trace, indices)
    return indices


def _store_indices(trace: Trace, indices: list[int], max_listed_count: int) -> Value:
    """Return `indices` as a tuple or, if there are more than `max_listed_count`, as data."""
    if len(indices) <= max_listed_count or not trace.host.has_data:
        return tuple(indices)
    root_index = trace.host.register_data(tuple(indices), indices)
    assert root_index is not None
    return Cell.from_index(trace.builder, trace.builder.load_entry("roots", root_index))


def _gather_items(trace: Trace, items: Value, indices: Value) -> Value:
    """Return a list of the one of `items` at each of `indices`. The items of a dict are its keys."""
    if isinstance(indices, tuple):
        return trace.allocate_list(get_item(trace, items, trace.coerce_to_scalar(index)) for index in indices)
    raise CallPrelude("gather_items", FixedView(get_length(trace, items), items), indices)
