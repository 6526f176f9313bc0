"""Evaluates the subscripts, slices and attributes in a program, with their bounds and key checks.

A *history* is a list whose first `prefix_length` items are on the tape. Its other items are *resident*.
A read of resident items only records its distance from the end in `max_lookback`, and needs no reload.
"""

from functools import partial

from planppl.ir import dataflow
from planppl.ir.dataflow import (
    IrNode,
    IrValue,
    and_,
    floor,
    is_integer_valued,
    is_literal,
    maximum,
    minimum,
    select,
)
from planppl.ir.operations import Opcode
from planppl.symbolic.expressions import Scalar, build_expression
from planppl.tracer.core.errors import ProgramError
from planppl.tracer.core.signals import CallPrelude
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.traversal import find_lists
from planppl.tracer.core.type_checks import describe_type, has_unknown_width, is_array, is_dict, is_padded
from planppl.tracer.core.values import (
    Cell,
    ListValue,
    SliceValue,
    Value,
    View,
    get_list,
    get_rows,
    make_items_like,
)
from planppl.tracer.core.views import CellsView, SliceView
from planppl.tracer.history.indexed_histories import is_indexed, slice_indexed_history
from planppl.tracer.operations.dates import compute_date_attribute, is_date_attribute
from planppl.tracer.operations.dicts import load_dict_item
from planppl.tracer.operations.missing_values import propagate_missing, require_computed_value
from planppl.tracer.operations.padded_lists import get_last_item, has_only_last_item
from planppl.tracer.operations.sequences import (
    coerce_to_integer,
    get_item,
    get_items,
    get_length,
    require_all_items,
)

MAX_RESIDENT_SLICE_ITEMS = 64  # of a slice of an indexed history that holds a reference for each

_ZERO_STEP_MESSAGE = "a slice's step cannot be zero"


def evaluate_subscript(trace: Trace, container: Value, index: Value) -> Value:
    """Return `container[index]`, for an integer, a slice, a key, a column name or a pair of array indices."""
    if is_dict(container):
        return load_dict_item(trace, container, index)
    index = require_computed_value(trace, index)
    if isinstance(index, SliceValue):
        if is_indexed(container):
            return _slice_indexed_history(trace, container, index)
        if is_padded(container):
            raise CallPrelude("copy_items", _make_slice_view(trace, container, index))
        return slice_sequence(trace, container, index)
    if isinstance(index, str) and isinstance(container, (Cell, CellsView)):
        return get_attribute(trace, container, index)
    if isinstance(index, tuple) and is_array(container) and len(index) == 2:
        return _subscript_matrix(trace, container, index[0], index[1])
    if not isinstance(container, ListValue) or container.padding is not None or is_indexed(container):
        normalized_index = normalize_index(trace, index, get_length(trace, container))
        if is_padded(container) and has_only_last_item(container) and is_literal(index, -1):
            return get_last_item(container)
        return get_item(trace, container, normalized_index)
    if (resident_index := find_resident_index(trace, container, index)) is not None:
        return container.items[resident_index]
    max_lookback = maximum(container.max_lookback, trace.host.compute_lookback(trace, container, index))
    item = get_item(trace, container, normalize_index(trace, index, get_length(trace, container)))
    container.max_lookback = max_lookback  # `get_item` sets it to infinity
    return item


def _subscript_matrix(trace: Trace, matrix: ListValue, row_index: Value, column_index: Value) -> Value:
    selection = evaluate_subscript(trace, matrix, row_index)
    if not isinstance(row_index, SliceValue):
        return evaluate_subscript(trace, selection, column_index)
    items = (evaluate_subscript(trace, row, column_index) for row in get_list(selection).items)
    return trace.allocate_list(make_items_like(selection, items), True)


def normalize_index(trace: Trace, index: Value, length: IrValue) -> Scalar:
    """Check that `index` is an integer in [-`length`, `length`), and return its non-negative equivalent."""
    index = coerce_to_integer(trace, index)
    is_in_range = build_expression(
        Opcode.AND, build_expression(Opcode.LE, -length, index), build_expression(Opcode.LT, index, length)
    )
    message = "the index {value} is out of range"
    if not isinstance(length, IrNode):
        message += f" for {length} items"
    trace.require_condition(is_in_range, message, message_value=index, code="index-error")
    if isinstance(index, IrNode) and index.is_boolean:
        return index
    is_negative = build_expression(Opcode.LT, index, 0)
    return build_expression(Opcode.SELECT, is_negative, build_expression(Opcode.ADD, index, length), index)


def get_attribute(trace: Trace, value: Value, name: str) -> Value:
    """Return the attribute `name` of `value`: a column of a data row, or the transpose `T` of an array."""
    if is_array(value) and name == "T":
        return _transpose_array(trace, value)
    if isinstance(value, CellsView):
        cell_index = trace.force_value(value.components[2], "a column of a chosen row")
        value = Cell.from_index(trace.builder, cell_index)
    if not isinstance(value, Cell):
        hint = f': write `["{name}"]`' if is_dict(value) else ""
        raise ProgramError(f"{describe_type(value)} has no attribute `{name}`{hint}", "type-error")
    if is_date_attribute(trace, value, name):
        return propagate_missing(trace, partial(compute_date_attribute, trace, name), value)
    layout_id = trace.builder.load_entry("value", value.value - 1.0)  # the header precedes the first item
    column_index = trace.builder.load_entry("field:" + name, layout_id)
    escaped_name = name.replace("{", "{ ")  # so that it cannot contain a placeholder of the message
    trace.require_condition(
        and_(value.kind > 0.0, column_index >= 0.0),
        f"{{cell}}, and has no column `{escaped_name}`",
        value,
        code="no-column",
    )
    return Cell.from_index(trace.builder, value.value + column_index)


def _transpose_array(trace: Trace, array: ListValue) -> ListValue:
    if not (array.items and is_array(array.items[0])):
        return array
    columns = zip(*(row.items for row in get_rows(array)), strict=True)
    rows = (trace.allocate_list(make_items_like(array, column), True) for column in columns)
    return trace.allocate_list(make_items_like(array.items[0], rows), True)


def convert_to_negative_index(trace: Trace, sequence: Value, index: Value) -> Value:
    """Return `index` as a negative literal if it addresses a resident item of `sequence`, else unchanged."""
    lookback = trace.host.compute_lookback(trace, sequence, index)
    if not isinstance(lookback, IrNode) or is_padded(sequence):
        return index
    resident_count = len(get_list(sequence).items)
    is_resident = and_(lookback >= 1, lookback <= resident_count, is_integer_valued(lookback))
    literal_lookback = trace.specialize_on_integer(select(is_resident, lookback, 0), ())
    return -literal_lookback if literal_lookback else index


def find_resident_index(trace: Trace, sequence: ListValue, index: Value) -> int | None:
    """Return `index` as a negative index into the resident items of `sequence`, and record the lookback.

    Return None if `index` is not known to address one of them from the end.
    """
    if sequence.prefix_length is not None:
        index = convert_to_negative_index(trace, sequence, index)
    if type(index) is not int or not -len(sequence.items) <= index < 0:
        return None
    sequence.max_lookback = maximum(sequence.max_lookback, -index)
    return index


def specialize_slice(trace: Trace, bounds: SliceValue, length: int) -> slice:
    """Return `bounds` as a Python slice of a sequence of `length` items, and specialize the trace on it."""
    # Every number beyond these limits selects the same items as the limit does.
    low, high = -length - 1, length

    def specialize_bound(bound: Value) -> int | None:
        if bound is None:
            return None
        number = _force_slice_bound(trace, bound)
        if isinstance(number, IrNode):
            number = minimum(maximum(number, low), high)
        return trace.specialize_on_integer(number, range(low, high + 1))

    start, stop, step = map(specialize_bound, bounds.components)
    if step == 0:
        raise ProgramError(_ZERO_STEP_MESSAGE)
    return slice(start, stop, step)


def _force_slice_bound(trace: Trace, bound: Value) -> IrValue:
    return trace.force_value(coerce_to_integer(trace, bound), "a slice")


def slice_sequence(trace: Trace, sequence: Value, bounds: SliceValue) -> Value:
    """Return `sequence[bounds]`: a copy for a list, a tuple or a string, and a view for data or a view."""
    trace.host.force_index(trace, bounds)
    if isinstance(sequence, ListValue):
        return _slice_list(trace, sequence, bounds)
    if isinstance(sequence, (tuple, str)):
        return sequence[specialize_slice(trace, bounds, len(sequence))]
    view = _make_slice_view(trace, sequence, bounds)
    return copy_data_if_mutable(trace, view) if isinstance(sequence, Cell) else view


def _slice_list(trace: Trace, source: ListValue, bounds: SliceValue) -> ListValue:
    if has_unknown_width(source):
        return trace.allocate_list(get_items(trace, source), source.is_array)
    start, stop, step = bounds.components
    if type(start) is int and stop is None and step is None:
        if -len(source.items) <= start < 0:
            source.max_lookback = maximum(source.max_lookback, -start)
            return trace.allocate_list(source.items[start:], source.is_array)
        if start >= 0 and (suffix := _slice_history_suffix(trace, source, start)) is not None:
            return suffix
    if require_all_items(source).prefix_length is None:
        items = source.items[specialize_slice(trace, bounds, len(source.items))]
        return trace.allocate_list(items, source.is_array)
    # A slice of one of the checker's summarized lists may have any number of its items.
    summary = trace.allocate_list([], source.is_array)
    summary.prefix_length = trace.make_unknown()
    summary.summary_elements = source.summary_elements + source.items
    summary.abstraction_kind = source.abstraction_kind
    return summary


def _slice_indexed_history(trace: Trace, history: ListValue, bounds: SliceValue) -> ListValue:
    """Return `history[bounds]`, as a range of the tape if it is long and contiguous."""
    view = _make_slice_view(trace, history, bounds)
    length, start, step, _ = view.components
    if trace.specialize_on(length <= MAX_RESIDENT_SLICE_ITEMS):
        return trace.allocate_list(get_items(trace, view))
    if step != 1:
        raise CallPrelude("copy_items", view)
    return slice_indexed_history(
        trace, history, trace.specialize_on_integer(start, ()), trace.specialize_on_integer(length, ())
    )


def _slice_history_suffix(trace: Trace, history: ListValue, start: int) -> ListValue | None:
    """Return `history[start:]` with its prefix still on the tape, or None if that is not possible."""
    history_range = history.history_range
    if (
        history.prefix_length is None
        or history_range is None
        or not history_range.is_full_history
        or history.summary_elements
        or find_lists(history.items)
    ):
        return None
    prefix_length = trace.host.specialize_size(trace, history.prefix_length)
    if prefix_length is None:  # the checker takes the case in which the suffix begins on the tape
        prefix_length = start + 1
    if prefix_length <= start:
        return None
    suffix = trace.allocate_list(history.items)
    suffix.prefix_length = history.prefix_length - start
    suffix.history_range = history_range._replace(start=start, stop=prefix_length)
    return suffix


def _make_slice_view(trace: Trace, source: Value, bounds: SliceValue) -> SliceView:
    """Return a view of `source[bounds]`. Only the step is specialized; the start and stop may be IR nodes."""
    start, stop, step_bound = bounds.components
    length = get_length(trace, source)
    traced_step = 1 if step_bound is None else _force_slice_bound(trace, step_bound)
    step = trace.host.specialize_size(trace, traced_step, (1,))
    if step is None:  # in the checker: any of the items, in any order
        return SliceView(trace.make_unknown(), trace.make_unknown(), traced_step, source)
    if step == 0:
        raise ProgramError(_ZERO_STEP_MESSAGE)
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def clamp_bound(bound: Value, default: IrValue) -> IrValue:
        if bound is None:
            return default
        index = _force_slice_bound(trace, bound)
        return minimum(maximum(select(index < 0, index + length, index), low), high)

    start_index = clamp_bound(start, low if step > 0 else high)
    stop_index = clamp_bound(stop, high if step > 0 else low)
    slice_length = compute_range_length(start_index, stop_index, step)
    if isinstance(source, SliceView):
        _, offset, stride, underlying = source.components
        return SliceView(slice_length, offset + stride * start_index, stride * step, underlying)
    return SliceView(slice_length, start_index, step, source)


def copy_data_if_mutable(trace: Trace, data: Cell | View) -> Value:
    """Return the sequence `data` as a new list if the program mutates any data, and otherwise unchanged."""
    if not trace.settings.copies_data:
        return data
    if isinstance(data, Cell) and not trace.specialize_on(data.kind >= 0.0):
        return data
    return trace.host.copy_data(trace, data)


def compute_range_length(start: IrValue, stop: IrValue, step: IrValue) -> IrValue:
    """Return `len(range(start, stop, step))`."""
    length = stop - start if step == 1 else -floor(dataflow.div(start - stop, step))
    return maximum(length, 0)
