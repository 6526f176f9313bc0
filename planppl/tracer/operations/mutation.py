"""Mutates lists, arrays and dicts, in the running particles only.

Particles that are not running may share the container. An assignment to an item then merges the new value
with the old one under the mask. A change of length pads the list, or else raises `SplitOnMask`.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from planppl.diagnostics import NO_SPAN
from planppl.ir.dataflow import IrNode, IrValue, and_, equal, is_uniform
from planppl.ir.operations import Opcode
from planppl.symbolic.expressions import Table, build_expression
from planppl.tracer.core.dict_keys import encode_key, has_unknown_keys, is_literal_key
from planppl.tracer.core.errors import ProgramError
from planppl.tracer.core.signals import CallPrelude, MaterializeHistory, RestartRun, SplitOnMask, UnpadList
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.traversal import find_expressions, find_lists
from planppl.tracer.core.type_checks import (
    describe_type,
    has_unknown_width,
    is_array,
    is_dict,
    is_list,
    is_padded,
)
from planppl.tracer.core.values import (
    SCALAR_TYPES,
    SUMMARY_LIST,
    AbstractVector,
    Cell,
    ListValue,
    SliceValue,
    Value,
    View,
    get_list,
    get_rows,
    get_scalar,
    make_items_like,
)
from planppl.tracer.core.views import SliceView
from planppl.tracer.history.materialization import get_table_span_index
from planppl.tracer.operations import padded_lists
from planppl.tracer.operations.abstract_lists import smash_list
from planppl.tracer.operations.arrays import (
    apply_elementwise,
    coerce_array_operand,
    format_array_size,
    get_rank,
    validate_array_element,
)
from planppl.tracer.operations.constants import specialize_key
from planppl.tracer.operations.dicts import add_unknown_key, find_key_index, force_key
from planppl.tracer.operations.indexing import (
    find_resident_index,
    normalize_index,
    slice_sequence,
    specialize_slice,
)
from planppl.tracer.operations.merging import (
    MergeError,
    have_different_finite_variables,
    make_conditional_merger,
)
from planppl.tracer.operations.predication import can_drop_items, can_predicate
from planppl.tracer.operations.sequences import (
    check_list_length,
    get_item,
    get_items,
    get_length,
    has_known_length,
    require_all_items,
    specialize_index,
)

_EMPTY_POP_MESSAGE = "`pop` needs a list that is not empty"
_FULL_SLICE = SliceValue(None, None, None, None)
_DICT_METHOD_PRELUDE_NAMES = frozendict(
    get="get_entry", items="list_entries", keys="copy_items", values="list_values"
)


def prepare_mutation(trace: Trace, container: Value) -> IrValue:
    """Check that `container` is mutable, and return the mask for a write to it: True if none is needed.

    A table, a merged copy or data only substitutes for a list. Mutating one raises `RestartRun`, with
    settings under which the program has the list itself.
    """
    if (table_span_index := get_table_span_index(container)) is not None:
        raise _make_exact_list_restart(trace, table_span_index)
    if isinstance(container, (Cell, SliceView)):
        if not trace.settings.copies_data and not trace.state.has_started_stream:
            raise RestartRun(trace.settings._replace(copies_data=True))
        message = "a row of data cannot be changed: copy it first, as in `[x for x in row]`"
        raise ProgramError(message, "type-error")
    if not isinstance(container, ListValue):
        raise ProgramError(f"{describe_type(container)} cannot be changed", "type-error")
    if container.copy_span_index != NO_SPAN:
        raise _make_exact_list_restart(trace, container.copy_span_index)
    container.modified_at = trace.advance_clock()
    if trace.mask is True or container.created_at > trace.diverged_at or not trace.is_shared_list(container):
        return True
    return trace.force_mask()


def _make_exact_list_restart(trace: Trace, span_index: int) -> RestartRun:
    settings = trace.settings
    return RestartRun(settings._replace(exact_list_spans=settings.exact_list_spans | {span_index}))


def prepare_resize(trace: Trace, container: Value) -> ListValue:
    """Return `container`, ready for a change of length. Raise `SplitOnMask` if a write would need a mask."""
    if prepare_mutation(trace, container) is not True:
        raise SplitOnMask
    assert isinstance(container, ListValue)
    if container.padding is not None:
        raise UnpadList(container)
    if has_unknown_width(container):
        smash_list(trace, container)
    return container


def store_item(trace: Trace, container: Value, index: Value, value: Value) -> None:
    """Execute `container[index] = value`."""
    mask = prepare_mutation(trace, container)
    assert isinstance(container, ListValue)
    if container.padding is not None and not isinstance(index, SliceValue):
        padded_lists.write_padded_item(
            trace, container, _resolve_store_index(trace, container, index), value, mask
        )
        return
    if container.prefix_length is not None or has_unknown_width(container):
        trace.host.force_index(trace, index)
    if is_list(container) and (resident_index := find_resident_index(trace, container, index)) is not None:
        _write_item(trace, container, len(container.items) + resident_index, value, mask)
    elif require_all_items(container).prefix_length is not None or (
        has_unknown_width(container) and is_list(container)
    ):
        # A weak update, because the checker does not know which item is overwritten.
        smash_list(trace, container)
        container.summary_elements += get_items(trace, value) if isinstance(index, SliceValue) else [value]
    elif container.is_array:
        _store_in_array(trace, container, index if isinstance(index, tuple) else (index,), value)
    elif container.keys is not None:
        _store_in_dict(trace, container, index, value, mask)
    elif isinstance(index, SliceValue):
        _store_in_slice(trace, container, index, value)
    elif mask is True and isinstance(index, Table) and trace.find_references([index]):
        _store_at_reference(trace, container, index, value)
    else:
        _write_item(trace, container, _resolve_store_index(trace, container, index), value, mask)


def replace_items(trace: Trace, container: ListValue, items: list[Value]) -> None:
    """Overwrite the items of `container` with `items`, which has the same length."""
    mask = prepare_mutation(trace, container)
    for index, item in enumerate(items):
        _write_item(trace, container, index, item, mask)


def _resolve_store_index(trace: Trace, container: ListValue, index: Value) -> IrValue:
    """Return `index` as a checked, non-negative number. In an abstract vector it may address any item."""
    normalized_index = normalize_index(trace, index, get_length(trace, container))
    store_index = trace.force_value(normalized_index, "an assignment to an item")
    if not has_unknown_width(container):
        return store_index
    if is_uniform(store_index):
        return int(trace.specialize_on(trace.make_unknown(), range(AbstractVector.WIDTH)))
    return trace.make_unknown(False)


def _store_at_reference(trace: Trace, container: ListValue, index: Table, value: Value) -> None:
    """Execute `container[index] = value` by a select in each item, so that the tape needs no reload."""
    if not all(isinstance(item, SCALAR_TYPES) for item in (value, *container.items)):
        raise MaterializeHistory
    normalized_index = normalize_index(trace, index, len(container.items))
    for candidate, item in enumerate(container.items):
        is_written = build_expression(Opcode.EQ, normalized_index, candidate)
        container.items[candidate] = build_expression(
            Opcode.SELECT, is_written, get_scalar(value), get_scalar(item)
        )


def _store_in_slice(trace: Trace, container: ListValue, bounds: SliceValue, value: Value) -> None:
    target = specialize_slice(trace, bounds, len(container.items))
    items = get_items(trace, value)
    if target.step not in (None, 1) and len(items) != (target_length := len(container.items[target])):
        raise ProgramError(f"{target_length} values are needed here, but this has {len(items)}")
    prepare_resize(trace, container).items[target] = items


def _store_in_dict(trace: Trace, mapping: ListValue, key: Value, value: Value, mask: IrValue) -> None:
    """Execute `mapping[key] = value` in the particles of `mask`. The step is specialized on a new `key`."""
    force_key(trace, key)
    if has_unknown_keys(mapping):
        add_unknown_key(trace, prepare_resize(trace, mapping), value)
        return
    is_found, key_index = (
        trace.force_value(part, "a dict key") for part in find_key_index(trace, mapping, key)
    )
    if trace.specialize_on(is_found):
        _write_item(trace, mapping, key_index, value, mask)
        return
    prepare_resize(trace, mapping)
    if is_literal_key(key) or trace.host.has_data:
        mapping.keys = [*(mapping.keys or ()), encode_key(specialize_key(trace, key))]
        mapping.items.append(value)
    else:
        add_unknown_key(trace, mapping, value)


def _store_in_array(trace: Trace, array: ListValue, indices: Sequence[Value], value: Value) -> None:
    """Broadcast `value` over the elements of `array` at `indices`. Each row keeps its identity."""
    if len(indices) > get_rank(array):
        message = f"an array {format_array_size(array)} cannot take {len(indices)} indices"
        raise ProgramError(message, "index-error")
    targets = _select_coordinates(trace, array, indices)
    if is_array(targets):
        value = coerce_array_operand(trace, value, targets)
    writes: list[tuple[tuple[IrValue, IrValue], Value]] = []
    broadcast = apply_elementwise(trace, lambda target, item: writes.append((target, item)), targets, value)
    has_known_size = is_array(targets) and not any(map(has_unknown_width, find_lists([targets, broadcast])))
    if get_rank(broadcast) != get_rank(targets) or (
        has_known_size and format_array_size(get_list(broadcast)) != format_array_size(get_list(targets))
    ):
        message = (
            f"an array {format_array_size(get_list(value))} cannot be broadcast to the selected elements"
        )
        raise ProgramError(message, "bad-width")
    rows = get_rows(array) if get_rank(array) == 2 else [array]
    for (row_index, column_index), item in writes:
        for candidate in _list_candidate_indices(row_index, len(rows)):
            element = validate_array_element(item)
            mask = and_(prepare_mutation(trace, rows[candidate]), equal(row_index, candidate))
            _write_item(trace, rows[candidate], column_index, element, mask)


def _select_coordinates(trace: Trace, array: ListValue, indices: Sequence[Value]) -> Value:
    """Return a value of the shape of `array[indices]` with a (row, column) pair for each element.

    A vector is row 0.
    """

    def map_axis(axis: ListValue, index: Value, make_item: Callable[[IrValue], Value]) -> Value:
        if not isinstance(index, SliceValue):
            return make_item(_resolve_store_index(trace, axis, index))
        if has_unknown_width(axis):
            items = AbstractVector(make_item(trace.make_unknown()) for _ in axis.items)
            return trace.allocate_list(items, True)
        length = len(axis.items)
        return trace.allocate_list(
            map(make_item, range(length)[specialize_slice(trace, index, length)]), True
        )

    outer_index, inner_index, *_ = (*indices, _FULL_SLICE, _FULL_SLICE)
    if get_rank(array) == 1:
        return map_axis(array, outer_index, lambda column: (0, column))
    first_row = get_list(array.items[0])
    return map_axis(
        array, outer_index, lambda row: map_axis(first_row, inner_index, lambda column: (row, column))
    )


def _list_candidate_indices(index: IrValue, length: int) -> Sequence[int]:
    """Return the values that `index` may have in a sequence of `length` items."""
    return range(length) if isinstance(index, IrNode) else [int(index)]


def _write_item(trace: Trace, container: ListValue, index: IrValue, value: Value, mask: IrValue) -> None:
    """Write `value` at the in-range `index` of `container`, in the particles of `mask`.

    If `index` is an IR node, `value` is merged into every item. If a merge fails, the particles split.
    """
    if isinstance(index, IrNode) and index.is_uniform and mask is True:
        if trace.try_write_item(container, index, value):
            return
        value = trace.specialize_finite_selects(trace.graph.substitute_samples(value))
        expressions = list(map(trace.graph.substitute_samples, find_expressions([value, *container.items])))
        if have_different_finite_variables(expressions):  # a merge would link them permanently
            index = specialize_index(trace, index, len(container.items))
    # Several merges work on a copy, so that `container` is unchanged if one of them fails.
    items = list(container.items) if isinstance(index, IrNode) else container.items
    for candidate in _list_candidate_indices(index, len(items)):
        is_written = and_(mask, equal(index, candidate))
        merger = make_conditional_merger(trace, is_written)
        try:
            items[candidate] = value if is_written is True else merger([value, items[candidate]])
        except MergeError:
            if mask is not True:
                raise SplitOnMask from None
            container.items[specialize_index(trace, index, len(items))] = value
            return
        merger.mark_aliased_copies(lambda source: True)
    container.items = items


def call_method(trace: Trace, name: str, receiver: Value, *arguments: Value) -> Value:
    """Return the result of the method `name` of `receiver`, which is a list, an array or a dict."""
    if name == "copy":
        return _copy_container(trace, receiver)
    if name in _DICT_METHOD_PRELUDE_NAMES and is_dict(receiver):
        default = [None] if name == "get" and len(arguments) == 1 else []
        raise CallPrelude(_DICT_METHOD_PRELUDE_NAMES[name], receiver, *arguments, *default)
    if name in _DICT_METHOD_PRELUDE_NAMES or not (is_list(receiver) or isinstance(receiver, (Cell, View))):
        raise ProgramError(f"{describe_type(receiver)} has no method `{name}`", "type-error")
    if name == "extend":
        extend_list(trace, receiver, *arguments)
        return None
    if name == "append":
        _append_items(trace, receiver, arguments)
        return None
    return _pop_item(trace, receiver, *arguments)


def extend_list(trace: Trace, container: Value, sequence: Value) -> Value:
    """Append the items of `sequence` to `container`, and return `container`."""
    if is_padded(sequence):
        raise CallPrelude("extended", container, padded_lists.copy_padded_list(trace, sequence))
    if not has_known_length(trace, sequence):
        prepare_resize(trace, container)
        raise CallPrelude("extended", container, slice_sequence(trace, sequence, _FULL_SLICE))
    _append_items(trace, container, get_items(trace, sequence))
    return container


def _append_items(trace: Trace, container: Value, items: Sequence[Value]) -> None:
    for nested in filter(is_padded, find_lists(items)):
        raise UnpadList(nested)  # a history cannot store it
    mask = prepare_mutation(trace, container)
    assert isinstance(container, ListValue)
    if container.padding is not None or (items and can_predicate(trace, mask)):
        with suppress(MergeError):
            padded_lists.append_padded(trace, container, items, mask, can_drop_items(trace))
            return
        trace.host.record_unpadded_items(trace, items)
    target = prepare_resize(trace, container)
    check_list_length(len(target.items) + len(items))
    target.items += items
    if target.abstraction_kind == SUMMARY_LIST:
        smash_list(trace, target)


def _copy_container(trace: Trace, source: Value) -> ListValue:
    """Return a shallow copy of `source`. As in NumPy, the copy of a matrix has its own rows."""
    if is_padded(source):
        return padded_lists.copy_padded_list(trace, source)
    if not isinstance(source, ListValue) or require_all_items(source).prefix_length is not None:
        raise CallPrelude("joined", source, ())
    items: Iterable[Value] = (
        _copy_container(trace, item) if source.is_array and is_array(item) else item for item in source.items
    )
    if has_unknown_keys(source):
        items = (slice_sequence(trace, values, _FULL_SLICE) for values in source.items)
    keys = None if source.keys is None else list(source.keys)
    return trace.allocate_list(make_items_like(source, items), source.is_array, keys)


def _pop_item(trace: Trace, container: Value, index: Value = -1) -> Value:
    mask = prepare_mutation(trace, container)
    assert isinstance(container, ListValue)
    if container.items and can_predicate(trace, mask):
        with suppress(MergeError):
            padded_lists.pad_list(trace, container, can_drop_items(trace))
    if container.padding is not None:
        length = get_length(trace, container)
        trace.require_condition(length > 0, _EMPTY_POP_MESSAGE, code="index-error")
        pop_index = trace.force_value(normalize_index(trace, index, length), "`pop`")
        return padded_lists.remove_padded_item(trace, container, pop_index, mask)
    prepare_resize(trace, container)
    if type(index) is int and -len(container.items) <= index < 0:
        return container.items.pop(index)
    if require_all_items(container).prefix_length is not None:
        trace.host.force_index(trace, index)
        item = get_item(trace, container, normalize_index(trace, index, get_length(trace, container)))
        smash_list(trace, container)
        return item
    length = len(container.items)
    if length == 0:
        raise ProgramError(_EMPTY_POP_MESSAGE, "index-error")
    pop_index = trace.force_value(normalize_index(trace, index, length), "`pop`")
    return container.items.pop(specialize_index(trace, pop_index, length))
