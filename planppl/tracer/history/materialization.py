"""Materialization of histories as data tables.

A long history that was computed from the data alone is the same in every particle. It is copied from the tape
into a table, so that a later loop reads it like data instead of being unrolled over its items.
"""

from array import array
from collections.abc import Mapping
from hashlib import sha256
from math import isnan
from typing import NamedTuple

from planppl.ir.dataflow import IrBuilder, IrNode, IrValue, is_uniform
from planppl.ir.operations import OPCODE_TABLE, Opcode
from planppl.symbolic.expressions import Scalar
from planppl.symbolic.graph import SymbolicGraph
from planppl.tracer.core.host import RecordEntries
from planppl.tracer.core.shape_conversion import (
    GeneralizationRule,
    TableValueInstantiator,
    ValueInstantiator,
    ValueShapeExtractor,
)
from planppl.tracer.core.state import ProgramState
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.traversal import find_expressions, find_lists
from planppl.tracer.core.value_shapes import TableRowLayout, TapeRecordLayout, ValueShape
from planppl.tracer.core.values import ListValue, RowLayout, Value
from planppl.tracer.core.views import SliceView, TableView
from planppl.tracer.history.references import evaluate_uniform, may_have_references

# Tape records. Fewer are reloaded as ordinary lists, which cost tracing time per item but allow mutation.
MIN_RECORDS_TO_MATERIALIZE = 64


class _Row(NamedTuple):
    """Hold an item of a history as a `shape` in which every number is a slot, and those `numbers`."""

    history_id: int
    shape: ValueShape
    numbers: list[IrValue]


def materialize_tables(trace: Trace, state: ProgramState) -> bool:
    """Replace every history in `state` by a table, or none if one cannot be. Return whether they were."""
    if (
        state.tape_address is None
        or not is_uniform(state.tape_address)
        or may_have_references(state)
        or trace.span_index in trace.settings.exact_list_spans
    ):
        return False
    lists_by_range = {
        container.history_range: container
        for container in find_lists(state.iterate_roots())
        if container.history_range
    }
    if not all(history_range.is_full_history for history_range in lists_by_range):
        return False
    histories = {history_range.history_id: history for history_range, history in lists_by_range.items()}
    resident_items = [*history.items for history in histories.values()]
    if find_expressions(resident_items) or find_lists(resident_items):
        return False

    records = trace.host.read_lineage(state.tape_address)
    layouts = {id(layout): layout for layout, _ in records}  # hashing a layout per record would be slow
    if len(records) < MIN_RECORDS_TO_MATERIALIZE or any(layout.variables for layout in layouts.values()):
        return False
    rows_by_layout = {key: _flatten_record(layout, histories) for key, layout in layouts.items()}
    resident_rows = [
        _flatten_item(history_id, item) for history_id, history in histories.items() for item in history.items
    ]
    row_formats = {
        (row.history_id, row.shape, len(row.numbers))
        for rows in (resident_rows, *rows_by_layout.values())
        for row in rows
    }
    if len(row_formats) > len(histories):  # the items of some history differ in shape
        return False
    if trace.graph.defers_gaussians and any(
        width == _count_items(trace, histories[history_id]) for history_id, _, width in row_formats
    ):
        return False  # a square matrix: once it is reloaded, no step boundary precedes its `MvGaussian`
    if not all(is_uniform(number) for row in resident_rows for number in row.numbers):
        return False

    tables = {history_id: array("d") for history_id in histories}
    for layout, entries in reversed(records):
        for history_id, _, numbers in rows_by_layout[id(layout)]:
            tables[history_id].extend([evaluate_number(number, entries) for number in numbers])
    for history_id, _, numbers in resident_rows:
        for number in numbers:
            tables[history_id].append(evaluate_uniform(trace, number))
    if any(any(map(isnan, table)) for table in tables.values()):  # in data, NaN denotes a missing cell
        return False

    views = {}
    for history_id, row_shape, slot_count in row_formats:
        history = histories[history_id]
        row_layout = TableRowLayout(row_shape, slot_count, trace.span_index)
        views[history] = _register_table(trace, history, tables[history_id], row_layout)
    state.rewrite_values(lambda scalar: scalar, views)
    state.tape_address = None
    return True


def _count_items(trace: Trace, history: ListValue) -> float:
    assert history.prefix_length is not None
    return evaluate_uniform(trace, history.prefix_length) + len(history.items)


def _flatten_item(history_id: int, item: Value) -> _Row:
    """Return `item` as a row of the history `history_id`."""
    return _Row(history_id, *flatten_item(item))


def flatten_item(item: Value) -> tuple[ValueShape, list[IrValue]]:
    """Return the shape of `item` in which every number is a slot, and those numbers."""
    rule = GeneralizationRule(lists_modified_after=-1)
    extractor = ValueShapeExtractor(SymbolicGraph(IrBuilder()), rule=rule)
    extractor.store_mutable = lambda number: extractor.allocate_slot(number, True)
    shape = extractor.extract_value(item, extractor.store_mutable)
    return shape, extractor.uniform_values


def _flatten_record(layout: TapeRecordLayout, histories: Mapping[int, ListValue]) -> list[_Row]:
    """Return the rows of `histories` in a record of `layout`. Their numbers refer to the record's slots."""
    return [
        _flatten_item(history_id, ValueInstantiator(IrBuilder(), ()).instantiate_value(item_shape))
        for history_id, item_shape in layout.items
        if history_id in histories
    ]


def evaluate_number(number: IrValue, entries: RecordEntries) -> float:
    """Return the value of `number`, a function of uniform slots, in a record with these `entries`."""
    if not isinstance(number, IrNode):
        return number
    if number.opcode == Opcode.SLOT:
        return float(entries[number.index])
    return OPCODE_TABLE[number.opcode].fold_constants(*(evaluate_number(arg, entries) for arg in number.args))


def _register_table(
    trace: Trace, history: ListValue, table: array[float], row_layout: TableRowLayout
) -> TableView:
    """Register `table` as data with the host, and return the view of it that replaces `history`."""
    root_index = trace.host.register_data(sha256(table).hexdigest(), table.tolist())
    assert root_index is not None and history.prefix_length is not None
    start_offset = trace.builder.load_entry("value", trace.builder.load_entry("roots", root_index))
    return TableView(history.prefix_length + len(history.items), start_offset, RowLayout(row_layout))


def _get_row_layout(table: TableView) -> TableRowLayout:
    layout = table.components[2].tag
    assert isinstance(layout, TableRowLayout)
    return layout


def load_table_item(trace: Trace, table: TableView, index: Scalar) -> Value:
    """Return the item of `table` at `index`, sampling `index` if it is symbolic."""
    _, start_offset, _ = table.components
    item_shape, slot_count, span_index = _get_row_layout(table)
    row_offset = start_offset + slot_count * trace.force_value(index, "an index into data")
    instantiator = TableValueInstantiator(trace.builder, "value", row_offset, slot_count)
    item = instantiator.instantiate_value(item_shape)
    for container in instantiator.lists:
        container.copy_span_index = span_index  # mutating this copy restarts the run without the table
    return item


def get_table_span_index(value: Value) -> int | None:
    """Return the span index at which `value`, a table or a slice of one, was materialized; otherwise None."""
    if isinstance(value, SliceView):
        return get_table_span_index(value.components[-1])
    return _get_row_layout(value).span_index if isinstance(value, TableView) else None
