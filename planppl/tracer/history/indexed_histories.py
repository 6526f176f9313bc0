"""Indexed histories: long histories whose items a step reads as references, without reloading them.

A loop over an indexed history is an ordinary loop, whose steps recur. A column that all particles share is
copied to a table, so that it is read like data.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, TypeGuard, override

from planppl.ir.dataflow import IrNode, IrValue, as_boolean, is_uniform
from planppl.symbolic.expressions import Scalar, Table, get_number, is_boolean, is_number
from planppl.symbolic.finite_tables import BOOLEAN_DOMAIN
from planppl.symbolic.normalization.shape_types import NumberShape, ScalarShape, Slot
from planppl.tracer.core.shape_conversion import ValueInstantiator, ValueShapeExtractor
from planppl.tracer.core.signals import MaterializeHistory
from planppl.tracer.core.state import ProgramState
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.traversal import find_lists
from planppl.tracer.core.value_shapes import CellShape, CompoundShape, ListShape, ValueShape, find_shapes
from planppl.tracer.core.values import HistoryRange, ListValue, Value
from planppl.tracer.history import tape_records
from planppl.tracer.history.materialization import evaluate_number
from planppl.tracer.history.references import (
    LONG_TAPE_KEY,
    MAX_RELOADED_ITEMS,
    create_reference,
)
lazy from planppl.tracer.history.lineage import ItemPosition, Lineage

# Items of a history of finite variables, up to which it is reloaded. A function of a few more would be traced
# as a table over all of them.
MAX_RELOADED_FINITE_ITEMS = 12
MAX_REFERENCE_DOMAIN_SIZE = 64  # values of a column, up to which its references are finite variables


class _Column(NamedTuple):
    """Describe how a step reads one column of a history's items."""

    table_name: str | None  # of the table that holds it, if all particles share it
    domain: tuple[float, ...]  # its values if they are few, else empty
    is_boolean: bool


class _ItemLayout(NamedTuple):
    """Describe the items of an indexed history. Each slot of `template` is an index in `columns`."""

    template: ValueShape
    columns: tuple[_Column, ...]
    span_index: int  # of the statement that indexed the history


def is_indexed(value: Value) -> TypeGuard[ListValue]:
    """Return whether `value` is a list whose items are all on the tape, and can be read as references."""
    return (
        isinstance(value, ListValue)
        and not value.items
        and value.history_range is not None
        and isinstance(value.history_range.item_layout, _ItemLayout)
    )


class _ItemInstantiator(ValueInstantiator):
    """Builds an item from its template and its `columns`."""

    def __init__(self, trace: Trace, columns: Sequence[Scalar]) -> None:
        super().__init__(trace.builder, ())
        self._columns = columns

    @override
    def instantiate_scalar(self, shape: ScalarShape) -> Scalar:
        assert isinstance(shape, Slot)
        return self._columns[shape.slot_index]

    @override
    def instantiate_number(self, shape: NumberShape) -> IrValue:
        return get_number(self.instantiate_scalar(shape))


def load_indexed_item(trace: Trace, history: ListValue, index: Scalar) -> Value:
    """Return the item of the indexed `history` at `index`, which must be in range."""
    if not (is_number(index) and is_uniform(index)):
        raise MaterializeHistory
    assert history.history_range is not None
    history_id, layout = history.history_range.history_id, history.history_range.item_layout
    assert isinstance(layout, _ItemLayout)
    tape_index = index + history.history_range.start
    columns: list[Scalar] = []
    for column_index, column in enumerate(layout.columns):
        if column.table_name is None:
            domain = BOOLEAN_DOMAIN if column.is_boolean else column.domain
            columns.append(create_reference(trace.graph, history_id, column_index, tape_index, domain))
        else:
            entry = trace.builder.load_entry(column.table_name, tape_index)
            columns.append(as_boolean(entry) if column.is_boolean else entry)
    instantiator = _ItemInstantiator(trace, columns)
    item = instantiator.instantiate_value(layout.template)
    for container in instantiator.lists:
        container.copy_span_index = layout.span_index  # mutating this copy restarts the run with a reload
    return item


def slice_indexed_history(trace: Trace, history: ListValue, start: int, length: int) -> ListValue:
    """Return a new list of the `length` items of the indexed `history` from `start`."""
    assert history.history_range is not None
    start += history.history_range.start
    result = trace.allocate_list([])
    result.prefix_length = length
    result.history_range = history.history_range._replace(start=start, stop=start + length)
    return result


def index_histories(
    trace: Trace, state: ProgramState, is_streaming: bool
) -> tape_records.SpilledItems | None:
    """Take one step towards indexing the histories of `state`, and return the items that it must record.

    The first step spills their resident items, and the second finds their layouts. Return None if no step
    remains, or if the histories are short enough to reload.
    """
    reference_counts = Counter(find_lists(state.iterate_roots()))
    ranges = {history: history.history_range for history in reference_counts if history.history_range}
    new_ranges = {history: item for history, item in ranges.items() if item.item_layout is None}
    if (
        not new_ranges
        or trace.settings.reloads_histories
        or trace.span_index in trace.settings.exact_list_spans
    ):
        return None
    if is_streaming and not (state.tape_address is None or is_uniform(state.tape_address)):
        return None  # a saved state cannot hold detached records
    lineage = Lineage(trace)
    has_finite_variable = any(var.domain for layout in lineage.layouts for var in layout.variables)
    max_item_count = MAX_RELOADED_FINITE_ITEMS if has_finite_variable else MAX_RELOADED_ITEMS
    if max(map(len, lineage.item_positions.values()), default=0) <= max_item_count:
        return None
    if spilled_items := _spill_resident_items(trace, new_ranges, lineage, reference_counts):
        return spilled_items
    layouts = {
        history_id: _find_item_layout(trace, lineage, lineage.item_positions[history_id], is_streaming)
        for history_id in {history_range.history_id for history_range in new_ranges.values()}
    }
    for history, history_range in new_ranges.items():
        layout = layouts[history_range.history_id]
        history.history_range = history_range._replace(item_layout=layout or tape_records.NOT_INDEXABLE)
    state.globals.setdefault(LONG_TAPE_KEY, True)
    return []


def _spill_resident_items(
    trace: Trace,
    ranges: dict[ListValue, HistoryRange],
    lineage: Lineage,
    reference_counts: Counter[ListValue],
) -> tape_records.SpilledItems:
    """Remove and return the resident items of the lists in `ranges`, where the tape can continue with them.

    A history and its slices have one id, so a slice gives up its items only if the history has the same.
    """
    spilled_items: tape_records.SpilledItems = []
    suffix_shapes: dict[int, list[ValueShape]] = {}  # by history id
    extractor = ValueShapeExtractor(trace.graph)
    for history in sorted(ranges, key=lambda history: not ranges[history].is_full_history):
        history_id, stop = ranges[history].history_id, ranges[history].stop
        if stop not in (None, len(lineage.item_positions[history_id])):
            continue
        item_count = len(history.items)
        extractor.operation_indices.clear()
        shapes = [extractor.extract_value(item, extractor.store_keeping_literals) for item in history.items]
        is_first = history_id not in suffix_shapes
        if suffix_shapes.setdefault(history_id, shapes) != shapes or not item_count:
            continue
        if tape_records.count_spillable_items(history, 0, reference_counts, ranges) < item_count:
            suffix_shapes[history_id] = []
            continue
        items = tape_records.spill_items(trace, history, item_count)
        spilled_items += items if is_first else []
        if stop is not None and history.history_range is not None:
            history.history_range = history.history_range._replace(stop=stop + item_count)
    return spilled_items


def _find_item_layout(
    trace: Trace, lineage: Lineage, positions: Sequence[ItemPosition], is_streaming: bool
) -> _ItemLayout | None:
    """Return the layout of the items at `positions`, or None unless they have a common one."""
    summaries = list(map(lineage.get_summary, positions))
    distinct_summaries = list({id(summary): summary for summary in summaries}.values())
    template = summaries[0].template
    # A stream cannot restart for a mutation, and moves its cells.
    unsupported_classes = (CompoundShape, ListShape, CellShape) if is_streaming else (CompoundShape,)
    if any(summary.template != template for summary in distinct_summaries) or any(
        any(find_shapes((template,), shape_class)) for shape_class in unsupported_classes
    ):
        return None
    columns = []
    for index, scalars in enumerate(zip(*(summary.columns for summary in distinct_summaries), strict=True)):
        table_name = None
        if all(is_number(scalar) and is_uniform(scalar) for scalar in scalars):
            values = (
                evaluate_number(get_number(summary.columns[index]), lineage.records[record_index].entries)
                for summary, (record_index, _) in zip(summaries, positions, strict=True)
            )
            table_name = trace.host.intern_constants(tuple(map(float, values)))
        columns.append(_Column(table_name, _find_domain(scalars), all(map(is_boolean, scalars))))
    for cell in find_shapes((template,), CellShape):
        if any(columns[slot.slot_index].table_name is None for slot in find_shapes((cell,), Slot)):
            return None
    return _ItemLayout(template, tuple(columns), trace.span_index)


def _find_domain(scalars: Sequence[Scalar]) -> tuple[float, ...]:
    """Return the values that `scalars` can have if those are a few literals, and otherwise none."""
    entries = [*(scalar.entries if isinstance(scalar, Table) else [scalar]) for scalar in scalars]
    values = [entry for entry in entries if is_number(entry) and not isinstance(entry, IrNode)]
    domain = tuple(sorted({int(value) if isinstance(value, bool) else value for value in values}))
    return domain if len(values) == len(entries) and len(domain) <= MAX_REFERENCE_DOMAIN_SIZE else ()
