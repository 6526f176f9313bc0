"""Samples the items on the tape jointly, in native code, with time and memory linear in the tape's length.

A backward step for each record samples its variables. Then a forward step for each item computes it from
those and from earlier items. Each step appends its values to a scratch tape, from which later steps load
them. A *plan* table has a row for each step: the index of its kernel, the offset of its record, and the
location of each input. The draws run in chunks, which bounds the scratch tape.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planppl.inference.execution.step_cache import StepCache
from planppl.ir.dataflow import IrBuilder, IrValue, as_float, equal, is_uniform, or_, select
from planppl.ir.prng import FloatArray
from planppl.ir.step import Step
from planppl.runtime.particle_batch import ParticleBatch
from planppl.runtime.state_machine import Runtime
from planppl.symbolic.expressions import (
    SampledValue,
    Scalar,
    SymbolicOpcode,
    Var,
    collect_operations,
    collect_variables,
    get_number,
)
from planppl.symbolic.nodes import TAPED_ITEM
from planppl.tracer.core.output_layouts import OutputLayout
from planppl.tracer.core.shape_conversion import TableValueInstantiator
from planppl.tracer.core.trace import Trace
from planppl.tracer.history.lineage import (
    FINAL_STATE,
    ColumnPosition,
    ItemPosition,
    Lineage,
    Record,
    Source,
)
from planppl.tracer.history.references import flatten_columns
from planppl.tracer.history.tape_records import RECORD_HEADER_SIZE
from planppl.tracer.interpreter.outputs import flatten_value

# Words of the scratch tape. More allow wider chunks, which spread the cost of each step over more draws.
MAX_SCRATCH_WORDS = 1 << 23
CHUNK_SIZE_MULTIPLE = 32  # draws: the width of the widest kernel

_PLAN_TABLE = "plan"
_SOURCE_TABLE = "source"  # the tape of the run
_SCRATCH_TABLE = "tape"
_ADDRESS_KEY = -1  # the key of the value that is the address of the next record to read
_ROW_HEADER_SIZE = 2  # entries of a row of the plan that precede its inputs


class Location(NamedTuple):
    """Locate a value. Draw `i` of `n` has it at `start * n + offset + stride * i` on the scratch tape."""

    start: int
    offset: int
    stride: int


class _Kernel(NamedTuple):
    """Describe a step, which writes `word_count` words for each draw."""

    kernel_index: int
    input_indices: Sequence[int]  # of the layout's variables that it loads, or `_ADDRESS_KEY`
    offsets: Mapping[int, int]  # of each variable, or else of each column and then each reported leaf
    word_count: int
    output_layout: OutputLayout | None  # of a reported item
    leaf_count: int


class _KernelBuilder:
    """Builds the step for a record of one layout."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.builder = trace.builder
        self.row_offset = self.builder.read_slot(0, True)
        self.input_indices: list[int] = []

    def load_input(self, index: int, width: int | None = None) -> SampledValue:
        """Return the next input, which is the variable `index`: a number, or a vector of `width`."""
        entry = self.row_offset + float(_ROW_HEADER_SIZE + 2 * len(self.input_indices))
        self.input_indices.append(index)
        start, stride = (self.builder.load_entry(_PLAN_TABLE, entry + shift) for shift in (0.0, 1.0))
        address = start + stride * self.builder.get_particle_index()
        if width is None:
            return self.builder.load_entry(_SCRATCH_TABLE, address)
        return tuple(self.builder.load_entry(_SCRATCH_TABLE, address + shift) for shift in range(width))

    def bind_variables(self, variable_indices: Mapping[Var, int], scalars: Sequence[Scalar]) -> None:
        """Make an input of each variable of `scalars` that is in `variable_indices`."""
        widths: dict[Var, int] = {}
        for operation in collect_operations(scalars):
            if operation.opcode == SymbolicOpcode.ITEM and isinstance(index := operation.args[1], int):
                var = next(iter(operation.variables))
                widths[var] = max(index + 1, widths.get(var, 0))
        for var in collect_variables(scalars):
            if var in variable_indices:
                self.trace.graph.sampled_values[var] = self.load_input(variable_indices[var], widths.get(var))

    def build_step(self, kernel_index: int, values: Sequence[IrValue]) -> Step:
        """Return the step that records `values` in the rows of the plan that have `kernel_index`."""
        row_size = _ROW_HEADER_SIZE + 2 * len(self.input_indices)
        return Step(
            guards=(equal(self.builder.load_entry(_PLAN_TABLE, self.row_offset), kernel_index),),
            uniform_slots=(self.row_offset + float(row_size),),
            draw_count=self.builder.draw_count,
            record=tuple(values),
        )


def lay_out_values(values: Mapping[int, SampledValue]) -> tuple[list[IrValue], dict[int, int]]:
    """Return the entries of a record that holds `values`, and the offset of each by its key."""
    entries: list[IrValue] = []
    offsets: dict[SampledValue, int] = {}
    for value in values.values():
        if value not in offsets:
            offsets[value] = len(entries)
            entries += map(as_float, value) if isinstance(value, tuple) else [as_float(value)]
    return entries, {key: offsets[value] for key, value in values.items()}


class HistorySampler:
    """Samples the items of `lineage` that are `required` or `reported`, given the final state's variables.

    `final_values` are samples of those, by their index in the graph. `tape_address` is that of the state.
    """

    def __init__(
        self,
        step_cache: StepCache,
        lineage: Lineage,
        final_values: Mapping[int, SampledValue],
        tape_address: IrValue,
        required: Sequence[ItemPosition],
        reported: Sequence[ItemPosition],
    ) -> None:
        self._step_cache = step_cache
        self._lineage = lineage
        self._has_uniform_address = is_uniform(tape_address)
        self._steps: list[Step] = []
        self._kernels: dict[tuple[int, int | None, bool], _Kernel] = {}
        self._plan_rows: list[tuple[int, int, list[Location]]] = []
        self.initial_values, offsets = lay_out_values({**final_values, _ADDRESS_KEY: tape_address})
        self._word_count = 1 + len(self.initial_values)  # for each draw
        # The kernel of each record and each item, and the `Location.start` of its values.
        self._visits: dict[int | ItemPosition, tuple[_Kernel, int]] = {
            FINAL_STATE: (_Kernel(-1, (), offsets, self._word_count, None, 0), 0)
        }
        positions = list(lineage.iterate_required_items([*required, *reported]))
        # For each record that is not detached, the visit that loads its address.
        self._address_visits: dict[int, int] = {}
        address_visit = FINAL_STATE
        for record_index in range(positions[-1].record_index + 1 if positions else 0):
            if not lineage.records[record_index].is_detached:
                self._address_visits[record_index], address_visit = address_visit, record_index
                self._add_visit(record_index, None, is_reported=False)
        reported_positions = set(reported)
        for position in reversed(positions):
            is_reported = position in reported_positions
            if is_reported or lineage.get_summary(position).aliases is None:
                self._add_visit(*position, is_reported)

    def _add_visit(self, record_index: int, item_index: int | None, is_reported: bool) -> None:
        """Append a step for the item `item_index` of a record, or for its variables if that is None."""
        record = self._lineage.records[record_index]
        key = (record.layout_index, item_index, is_reported)
        kernel = self._kernels.get(key)
        if kernel is None:
            kernel = self._kernels[key] = self._build_kernel(record, item_index, is_reported)
        if not kernel.offsets and item_index is None:
            return
        sources = self._lineage.sources[record_index]
        inputs = [
            self._locate_value(self._address_visits[record_index], index)
            if index == _ADDRESS_KEY
            else self.locate(sources[index])
            for index in kernel.input_indices
        ]
        # The entries are a view that extends to the end of the tape.
        self._plan_rows.append((kernel.kernel_index, len(record.entries), inputs))
        visit_key = record_index if item_index is None else ItemPosition(record_index, item_index)
        self._visits[visit_key] = kernel, self._word_count
        self._word_count += kernel.word_count

    def _locate_value(self, visit_key: int | ItemPosition, value_key: int) -> Location:
        kernel, start = self._visits[visit_key]
        return Location(start, 1 + kernel.offsets[value_key], kernel.word_count)

    def locate(self, source: Source) -> Location:
        """Return the location of `source`, which is a variable or a column of a required item."""
        if isinstance(source, ColumnPosition) and source.item not in self._visits:
            aliases = self._lineage.get_summary(source.item).aliases
            assert aliases is not None
            return self.locate(self._lineage.sources[source.item.record_index][aliases[source.column]])
        return self._locate_value(*source)

    def locate_leaves(self, position: ItemPosition) -> tuple[OutputLayout, list[Location]]:
        """Return the output layout of the reported item at `position`, and the location of each leaf."""
        kernel, _ = self._visits[position]
        assert kernel.output_layout is not None
        keys = range(len(kernel.offsets) - kernel.leaf_count, len(kernel.offsets))
        return kernel.output_layout, [self._locate_value(position, key) for key in keys]

    def _build_kernel(self, record: Record, item_index: int | None, is_reported: bool) -> _Kernel:
        cache, layout = self._step_cache, record.layout
        trace = Trace(cache.bytecode, cache.settings, cache, IrBuilder())
        graph, builder, kernel_builder = trace.graph, trace.builder, _KernelBuilder(trace)
        start: IrValue = builder.load_entry(_PLAN_TABLE, kernel_builder.row_offset + 1.0)
        values: dict[int, SampledValue] = {}
        if not (self._has_uniform_address or record.is_detached):
            address = get_number(kernel_builder.load_input(_ADDRESS_KEY))
            start = address + RECORD_HEADER_SIZE
            if item_index is None:
                values[_ADDRESS_KEY] = builder.load_entry(_SOURCE_TABLE, address)
        instantiator = TableValueInstantiator(
            builder, _SOURCE_TABLE, start, layout.uniform_count, layout.variables
        )
        variable_indices = {var: index for index, var in enumerate(instantiator.variables)}
        nodes = list(map(instantiator.instantiate_node, layout.nodes))
        output_layout, leaves = None, list[Scalar]()
        if item_index is None:
            eliminated_variables = instantiator.variables[len(variable_indices) - len(nodes) :]
            for var, node in zip(eliminated_variables, nodes, strict=True):
                if node.family_name != TAPED_ITEM:
                    graph.nodes[var] = node
            carried_indices = {
                var: index for var, index in variable_indices.items() if var not in graph.nodes
            }
            kernel_builder.bind_variables(carried_indices, [*node.params for node in graph.nodes.values()])
            sampler = graph.copy()
            sampler.nodes = {var: sampler.substitute_node_samples(node) for var, node in graph.nodes.items()}
            samples = sampler.sample_ancestrally(graph.nodes)
            values |= {variable_indices[var]: samples[var] for var in graph.nodes}
            for index, shape in enumerate(layout.bindings, len(variable_indices)):
                if not isinstance(binding := instantiator.instantiate_binding(shape), Var):
                    values[index] = binding
        else:
            item = [instantiator.instantiate_value(shape) for _, shape in layout.items][item_index]
            if is_reported:
                output_layout, leaves = flatten_value(trace, item)
            scalars = [*flatten_columns(item)[1], *leaves]
            kernel_builder.bind_variables(variable_indices, scalars)
            is_invalid = or_(*(check.condition for check in trace.runtime_checks))
            numbers = (get_number(graph.substitute_samples(scalar)) for scalar in scalars)
            values = {key: select(is_invalid, np.nan, number) for key, number in enumerate(numbers)}
        entries, offsets = lay_out_values(values)
        if all(map(is_uniform, entries)):  # such a record would be written once for all the draws
            entries.append(builder.get_particle_index())
        self._steps.append(kernel_builder.build_step(len(self._steps), entries))
        input_indices, word_count = kernel_builder.input_indices, 1 + len(entries)
        return _Kernel(len(self._steps) - 1, input_indices, offsets, word_count, output_layout, len(leaves))

    @property
    def step_count(self) -> int:
        """The number of steps that one draw takes."""
        return len(self._plan_rows)

    def choose_chunk_size(self, draw_count: int) -> int:
        """Return the draws in a chunk, so that as few equal chunks as fit hold at least `draw_count`."""
        max_size = max(MAX_SCRATCH_WORDS // (self._word_count * CHUNK_SIZE_MULTIPLE), 1) * CHUNK_SIZE_MULTIPLE
        chunk_count = -(-draw_count // max_size)
        return -(-draw_count // (chunk_count * CHUNK_SIZE_MULTIPLE)) * CHUNK_SIZE_MULTIPLE

    def iterate_chunks(
        self, initial_values: FloatArray, chunk_size: int, seed: int, locations: Sequence[Location]
    ) -> Iterator[FloatArray]:
        """Yield the values at `locations` in each chunk, with the shape (locations, `chunk_size`).

        `initial_values` has a row of draws for each of `self.initial_values`.
        """
        source = self._step_cache.runtime.tape.get_contents()
        plan: list[float] = []
        for kernel_index, entry_count, inputs in self._plan_rows:
            plan += kernel_index, len(source) - entry_count
            for start, offset, stride in inputs:
                plan += start * chunk_size + offset, stride
        tables = {_PLAN_TABLE: np.array([*plan, -1.0]), _SOURCE_TABLE: source}
        options = self._step_cache.options
        runtime = Runtime(
            lambda name: tables[name] if name in tables else self._step_cache.runtime.lookup_table(name),
            seed,
            options.threads,
            0.0,
            options.executor,
        )
        for step in self._steps:
            runtime.add_step(step)
        runtime.tape.reserve_words((self._word_count + 1) * chunk_size)
        starts, offsets, strides = np.array(locations, np.intp).reshape(-1, 3).T[:, :, None]
        addresses: NDArray[np.intp] = starts * chunk_size + offsets + strides * np.arange(chunk_size)
        batch = ParticleBatch(0, [0.0], [], np.zeros(chunk_size))
        for first_draw in range(0, initial_values.shape[1], chunk_size):
            runtime.tape.used_words = 0
            runtime.tape.append_records(list(initial_values[:, first_draw:][:, :chunk_size]), chunk_size)
            batch.uniform_slots = [0.0]
            while runtime.advance_batch(batch).reason == "budget":
                pass
            assert runtime.tape.used_words == self._word_count * chunk_size
            yield runtime.tape.get_contents()[addresses]
