"""Lists whose length differs between particles, stored so that the particles need not split.

A *padded* list has a varying length in `prefix_length`, and its items in the leading slots of `padding`.
Each operation here is a masked write to those slots. Any other raises `UnpadList`, which splits the particles
by the length. Only numbers, cells and tuples of them can be padded.
"""

from collections.abc import Sequence

from planppl.ir.dataflow import IrNode, IrValue, and_, equal, maximum, select
from planppl.tracer.core.signals import RestartRun, UnpadList
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.traversal import find_expressions, find_lists
from planppl.tracer.core.values import SCALAR_TYPES, ListValue, Padding, Value
from planppl.tracer.operations.merging import MergeError, make_conditional_merger, make_indexed_merger

# The slot counts of a padded list. Each is traced separately, and an operation costs a select for each slot.
_CAPACITIES = (4, 8, 16, 32, 64, 128)


def get_padded_length(container: ListValue) -> IrValue:
    """Return the length of the padded `container` in each particle."""
    assert container.prefix_length is not None
    return container.prefix_length


def require_slots(trace: Trace, container: ListValue) -> tuple[tuple[Value, ...], IrValue]:
    """Return the slots and the length bound of `container`, or restart the run if it has dropped items."""
    assert container.padding is not None
    slots, length_bound = container.padding
    if length_bound is None:
        raise RestartRun(trace.settings._replace(predication="all-items"))
    return slots, length_bound


def unpad_list(trace: Trace, container: ListValue) -> None:
    """Make the padded `container` an ordinary list, by specializing on its length."""
    slots, _ = require_slots(trace, container)
    length = trace.specialize_on(get_padded_length(container), ())
    container.items = list(slots[: int(length)])
    container.padding = container.prefix_length = None


def _specialize_capacity(trace: Trace, item_count: IrValue) -> int:
    """Return the least capacity that holds the uniform `item_count`, or 0 if none does."""
    capacity: IrValue = 0.0
    for candidate in reversed(_CAPACITIES):
        capacity = select(item_count <= candidate, candidate, capacity)
    return int(trace.specialize_on(capacity, ()))


def _resize_slots(slots: Sequence[Value], capacity: int, fill_value: Value) -> list[Value]:
    return [*slots[:capacity], *[fill_value] * (capacity - len(slots))]


def trim_slots(trace: Trace, container: ListValue) -> None:
    """Drop the slots of `container` that no particle uses, so that a loop over it is short."""
    slots, length_bound = require_slots(trace, container)
    container.padding = Padding(slots[: _specialize_capacity(trace, length_bound)], length_bound)


def _prepare_item(trace: Trace, item: Value) -> Value:
    """Return `item` with its samples substituted, or raise `MergeError` if a slot cannot hold it."""
    if isinstance(item, tuple):
        return tuple(_prepare_item(trace, part) for part in item)
    item = trace.graph.substitute_samples(item) if isinstance(item, SCALAR_TYPES) else item
    if find_expressions([item]) or find_lists([item]):
        raise MergeError
    return item


def _merge_slot(trace: Trace, mask: IrValue, if_true: Value, if_false: Value) -> Value:
    merger = make_conditional_merger(trace, mask)
    merger.numbers_only = True
    return merger([if_true, if_false])


def _get_padded_form(trace: Trace, container: ListValue, drops_items: bool) -> tuple[IrValue, Padding]:
    """Return the length and the padding of `container`, which may be an ordinary list."""
    if container.padding is not None:
        return get_padded_length(container), container.padding
    if container.prefix_length is not None:  # a history
        raise MergeError
    slots = tuple(_prepare_item(trace, item) for item in container.items)
    return len(slots), Padding(slots[-1:], None) if drops_items else Padding(slots, len(slots))


def _store_padded_form(container: ListValue, length: IrValue, padding: Padding) -> None:
    container.items, container.prefix_length, container.padding = [], length, padding


def append_padded(
    trace: Trace, container: ListValue, items: Sequence[Value], mask: IrValue, drops_items: bool
) -> None:
    """Append `items` to `container` under `mask`, or raise `MergeError` and leave it unchanged.

    If `drops_items`, an ordinary list keeps only its length and its last item.
    """
    length, (slots, length_bound) = _get_padded_form(trace, container, drops_items)
    for item in [_prepare_item(trace, item) for item in items]:
        if length_bound is None:
            slots = (_merge_slot(trace, mask, item, slots[0] if slots else item),)
        else:
            length_bound = length_bound + 1
            if not (capacity := _specialize_capacity(trace, length_bound)):
                raise MergeError
            slots = tuple(
                _merge_slot(trace, and_(mask, equal(length, index)), item, slot)
                for index, slot in enumerate(_resize_slots(slots, capacity, item))
            )
            _require_common_structure(trace, slots)
        length = length + select(mask, 1, 0)
    _store_padded_form(container, length, Padding(slots, length_bound))


def _require_common_structure(trace: Trace, slots: Sequence[Value]) -> None:
    """Raise `MergeError` unless a varying index can select among `slots`."""
    _select_slot(trace, slots, trace.builder.get_particle_index())


def _select_slot(trace: Trace, slots: Sequence[Value], index: IrValue) -> Value:
    merger = make_indexed_merger(trace, index)
    merger.numbers_only = True
    return merger(slots)


def merge_padded(
    trace: Trace, condition: IrValue, options: Sequence[ListValue], drops_items: bool
) -> tuple[IrValue, Padding]:
    """Return the length and the padding of the first of two `options` under `condition`, else the second."""
    forms = [_get_padded_form(trace, option, drops_items) for option in options]
    (first_length, (first_slots, first_bound)), (second_length, (second_slots, second_bound)) = forms
    if first_bound is None or second_bound is None:
        assert first_bound is None and second_bound is None
        length_bound, capacity = None, 1
    else:
        length_bound = maximum(first_bound, second_bound)
        if not (capacity := _specialize_capacity(trace, length_bound)):
            raise MergeError
    fill_value = (*first_slots, *second_slots)[0]
    pairs = zip(
        *(_resize_slots(slots, capacity, fill_value) for slots in (first_slots, second_slots)), strict=True
    )
    slots = tuple(_merge_slot(trace, condition, *pair) for pair in pairs)
    _require_common_structure(trace, slots)
    return select(condition, first_length, second_length), Padding(slots, length_bound)


def copy_padded_list(trace: Trace, source: ListValue) -> ListValue:
    """Return a new list with the items of the padded `source`."""
    assert source.padding is not None
    copy = trace.allocate_list([])
    _store_padded_form(copy, get_padded_length(source), source.padding)
    return copy


def read_padded_item(trace: Trace, container: ListValue, index: IrValue) -> Value:
    """Return the item of `container` at the non-negative `index`, or any item if that is out of range."""
    slots, _ = require_slots(trace, container)
    if isinstance(index, IrNode):
        return _select_slot(trace, slots, index)
    return slots[min(int(index), len(slots) - 1)]


def has_only_last_item(container: ListValue) -> bool:
    """Return whether `container` is padded, and has dropped its other items."""
    return container.padding is not None and container.padding.length_bound is None


def get_last_item(container: ListValue) -> Value:
    """Return the stored item of a `container` that `has_only_last_item`."""
    assert container.padding is not None
    return container.padding.slots[0]


def write_padded_item(trace: Trace, container: ListValue, index: IrValue, item: Value, mask: IrValue) -> None:
    """Write `item` at the non-negative `index` of `container`, under `mask`."""
    slots, length_bound = require_slots(trace, container)
    try:
        item = _prepare_item(trace, item)
        slots = tuple(
            _merge_slot(trace, and_(mask, equal(index, slot_index)), item, slot)
            for slot_index, slot in enumerate(slots)
        )
        _require_common_structure(trace, slots)
    except MergeError:
        raise UnpadList(container) from None
    container.padding = Padding(slots, length_bound)


def remove_padded_item(trace: Trace, container: ListValue, index: IrValue, mask: IrValue) -> Value:
    """Remove and return the item at the non-negative `index` of `container`, under `mask`."""
    item = read_padded_item(trace, container, index)
    slots, length_bound = require_slots(trace, container)
    shifted_slots = tuple(
        _merge_slot(trace, and_(mask, index <= slot_index), successor, slot)
        for slot_index, (slot, successor) in enumerate(zip(slots, (*slots[1:], slots[-1]), strict=True))
    )
    length = get_padded_length(container) - select(mask, 1, 0)
    _store_padded_form(container, length, Padding(shifted_slots, length_bound))
    return item


def pad_list(trace: Trace, container: ListValue, drops_items: bool) -> None:
    """Pad the ordinary, non-empty `container`, or raise `MergeError` and leave it unchanged."""
    length, padding = _get_padded_form(trace, container, drops_items)
    if not _specialize_capacity(trace, length):
        raise MergeError
    _require_common_structure(trace, padding.slots)
    _store_padded_form(container, length, padding)
