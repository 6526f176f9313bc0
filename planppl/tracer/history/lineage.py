"""An index of the records of one lineage, which says where each item and each variable is defined."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from planppl.ir.dataflow import IrBuilder
from planppl.symbolic.expressions import Scalar, Var, collect_variables, match_single_variable
from planppl.symbolic.nodes import TAPED_ITEM
from planppl.tracer.core.host import RecordEntries
from planppl.tracer.core.shape_conversion import ValueInstantiator
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.value_shapes import TapeRecordLayout, ValueShape, VariableReference
from planppl.tracer.history.references import (
    ItemReference,
    flatten_columns,
    make_reference_reader,
    read_live_references,
)
from planppl.tracer.history.tape_records import read_records

FINAL_STATE = -1  # the `record_index` of a variable that is still in the graph


class ItemPosition(NamedTuple):
    """Locate an item. Records are numbered from the latest, in the order in which they can be read."""

    record_index: int
    item_index: int  # in the record


class ColumnPosition(NamedTuple):
    """Locate one column of an item."""

    item: ItemPosition
    column: int


class VariablePosition(NamedTuple):
    """Locate the node or the sample of a variable.

    `variable_index` counts through the variables of the record's layout, and then through its bindings. In
    `FINAL_STATE` it counts through the variables of the graph.
    """

    record_index: int
    variable_index: int


type Source = ColumnPosition | VariablePosition  # of the value of a variable


class ItemSummary(NamedTuple):
    """Describe an item of a layout. Its numbers are reads of the record's slots."""

    template: ValueShape  # as from `flatten_columns`
    columns: list[Scalar]
    variables: dict[Var, int]  # those of `columns`, each with its index in the layout
    aliases: list[int] | None  # that index for each column, if all are plain variables


class Record(NamedTuple):
    """Hold the `entries` of a record, and the index of its `layout` among those of the lineage."""

    layout: TapeRecordLayout
    layout_index: int
    entries: RecordEntries
    is_detached: bool  # whether it is outside the chain of `ProgramState.tape_address`


def _summarize_items(layout: TapeRecordLayout) -> list[ItemSummary]:
    instantiator = ValueInstantiator(IrBuilder(), layout.variables)
    variable_indices = {var: index for index, var in enumerate(instantiator.variables)}
    for node in layout.nodes:  # the items may share operations with them
        instantiator.instantiate_node(node)
    summaries = []
    for _, shape in layout.items:
        template, columns = flatten_columns(instantiator.instantiate_value(shape))
        variables = {var: variable_indices[var] for var in collect_variables(columns)}
        aliases = [variables[var] for var in map(match_single_variable, columns) if var]
        summaries.append(
            ItemSummary(template, columns, variables, aliases if len(aliases) == len(columns) else None)
        )
    return summaries


class Lineage:
    """Index the tape of the state of `trace`, whose particles must not have diverged.

    All lineages then have the same layouts and the same uniform slots, so any one of them serves.
    """

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._graph_variables = list(trace.graph.nodes)
        self._taped_variables = list(trace.graph.taped_variables)
        self.layouts: list[TapeRecordLayout] = []
        self.records: list[Record] = []
        self.item_positions: dict[int, list[ItemPosition]] = {}  # by history id, from the first item
        layout_indices: dict[tuple[int, bool], int] = {}  # by identity, since hashing a layout would be slow
        for layout, entries, is_detached in read_records(trace):
            layout_index = layout_indices.setdefault((id(layout), is_detached), len(layout_indices))
            if layout_index == len(self.layouts):
                self.layouts.append(layout)
            self.records.append(Record(layout, layout_index, entries, is_detached))
        for record_index in reversed(range(len(self.records))):
            for item_index, (history_id, _) in enumerate(self.records[record_index].layout.items):
                self.item_positions.setdefault(history_id, []).append(ItemPosition(record_index, item_index))
        self.item_summaries = list(map(_summarize_items, self.layouts))  # by layout index

    def get_summary(self, position: ItemPosition) -> ItemSummary:
        """Return the summary of the item at `position`."""
        return self.item_summaries[self.records[position.record_index].layout_index][position.item_index]

    def _locate_column(self, reference: ItemReference) -> ColumnPosition:
        """Return the position of the column to which `reference` refers."""
        history_id, column, item_index = reference
        return ColumnPosition(self.item_positions[history_id][item_index], column)

    def locate_reference(self, reference: Var) -> ColumnPosition:
        """Return the position of the column for which `reference`, a variable of the graph, stands."""
        position = self.final_sources[reference]
        assert isinstance(position, ColumnPosition)
        return position

    @cached_property
    def final_sources(self) -> dict[Var, Source]:
        """The source of each variable of the graph."""
        references = read_live_references(self._trace)
        return {
            var: self._locate_column(references[var])
            if var in references
            else VariablePosition(FINAL_STATE, index)
            for index, var in enumerate(self._graph_variables)
        }

    @cached_property
    def sources(self) -> list[Sequence[Source]]:
        """For each record, the source of each variable of its layout."""
        all_sources: list[Sequence[Source]] = []
        sources = [self.final_sources[var] for var in self._taped_variables]
        item_positions = self.item_positions
        readers = [
            [make_reference_reader(node) if node.family == TAPED_ITEM else None for node in layout.nodes]
            for layout in self.layouts
        ]
        for record_index, record in enumerate(self.records):
            for read_reference in readers[record.layout_index]:
                if read_reference is None:
                    sources.append(VariablePosition(record_index, len(sources)))
                else:
                    history_id, column, item_index = read_reference(record.entries)
                    sources.append(ColumnPosition(item_positions[history_id][item_index], column))
            all_sources.append(sources)
            sources = [
                sources[binding.variable_index]
                if isinstance(binding, VariableReference)
                else VariablePosition(record_index, index)
                for index, binding in enumerate(record.layout.bindings, len(sources))
            ]
        return all_sources

    def get_operands(self, position: ItemPosition) -> list[Source]:
        """Return the source of each variable of the item at `position`, in the order of its summary."""
        sources = self.sources[position.record_index]
        return [sources[index] for index in self.get_summary(position).variables.values()]

    def iterate_required_items(self, roots: Iterable[ItemPosition]) -> Iterator[ItemPosition]:
        """Yield `roots` and the items to which they refer, each once and before those to which it refers."""
        pending = set(roots)
        for record_index, record in enumerate(self.records):
            summaries, sources = self.item_summaries[record.layout_index], self.sources[record_index]
            for item_index in reversed(range(len(summaries))):
                if (record_index, item_index) in pending:
                    pending.remove(position := ItemPosition(record_index, item_index))
                    for index in summaries[item_index].variables.values():
                        if type(source := sources[index]) is ColumnPosition:
                            pending.add(source.item)
                    yield position
            if not pending:
                return
