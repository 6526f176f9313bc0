"""Spilling of histories to the tape, and reading of the resulting records.

A history is a list that grows in a loop, which reads only its last few items (its window). Older items are
moved to the tape, so that the state keeps a fixed shape. A record holds the items that one step spilled and
the changes to the taped variables, which are those that spilled items refer to. Its header is the address of
the lineage's previous record and the index of its layout.

A loop over an indexed history records the same references in every particle. Those *detached* records form a
second chain, which all lineages share and which only the readers of references need.
"""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from planppl.bytecode.instructions import Loop
from planppl.ir.dataflow import TAPE_TABLE_NAME, IrBuilder, IrNode, IrValue, is_uniform, select
from planppl.symbolic.expressions import SampledValue, Var, collect_variables, get_number
from planppl.symbolic.graph import SymbolicGraph
from planppl.symbolic.nodes import TAPED_ITEM, Node
from planppl.symbolic.substitution import rename_variables
from planppl.tracer.core.host import RecordEntries
from planppl.tracer.core.shape_conversion import TableValueInstantiator, ValueShapeExtractor
from planppl.tracer.core.state import CallFrame, ProgramState
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.traversal import find_expressions, find_lists
from planppl.tracer.core.type_checks import is_list
from planppl.tracer.core.value_shapes import TapeRecordLayout
from planppl.tracer.core.values import HistoryRange, ListValue, Value
from planppl.tracer.history.references import (
    ACCUMULATORS_KEY,
    LONG_TAPE_KEY,
    ItemReference,
    make_reference_reader,
    read_live_references,
    rewrite_item,
)
lazy from planppl.tracer.history.resolution import ReferenceResolver

RECORD_HEADER_SIZE = 2  # entries
# Items, above which a growing list may be treated as a history. A higher value traces more steps first; a
# lower one spills more lists that would have stayed short.
HISTORY_DETECTION_THRESHOLD = 6
# Items. It bounds the memory of the tape, and stops a `while` loop that appends forever.
MAX_HISTORY_LENGTH = 10_000_000

DETACHED_ADDRESS_KEY = "detached address'"  # of the global that holds the latest detached record's address
NOT_INDEXABLE = "not indexable"  # a `HistoryRange.item_layout`: a read of an old item needs a reload

_NO_ADDRESS = -1.0  # the previous address of a lineage's first record

type SpilledItems = list[tuple[int, Value]]  # each item with its history id
type Binding = Var | SampledValue  # a taped variable, or its value if it has been sampled


class _HistoryUse(NamedTuple):
    """Describe how the program reads a history."""

    window: int  # the number of trailing items that the loop reads
    is_live_after_loop: bool


def find_growing_lists(
    trace: Trace, lists: Iterable[ListValue], is_full_iteration: bool
) -> dict[ListValue, int]:
    """Return the window of each of `lists` that grew in this step and is read only near its end.

    A new history is detected only if the step `is_full_iteration`, and so has made all the loop's reads.
    """
    windows = {}
    for container in lists:
        initial_count = container.initial_item_count
        item_count = len(container.items)
        if not is_list(container) or initial_count is None or item_count <= initial_count:
            continue
        is_history = container.history_range is not None
        if is_history or (is_full_iteration and item_count > HISTORY_DETECTION_THRESHOLD):
            lookback = trace.specialize_on(container.max_lookback, ())
            if lookback < item_count:
                min_window = initial_count if is_history else 0
                windows[container] = max(int(lookback), min_window)
    return windows


def _find_histories(
    frame: CallFrame, reference_counts: Counter[ListValue], loop: Loop, growing_lists: Mapping[ListValue, int]
) -> dict[ListValue, _HistoryUse]:
    """Return the histories that can be spilled: `growing_lists`, and those the compiler found in `loop`."""
    histories = {container: _HistoryUse(window, True) for container, window in growing_lists.items()}
    for register, window in loop.history_windows.items():
        value = frame.paths[0].registers[register]
        if is_list(value) and reference_counts[value] == 1:
            live_bitset = frame.function.liveness_bitsets[loop.back_edge_pc + 1]
            histories[value] = _HistoryUse(window, bool(live_bitset >> register & 1))
    return {
        history: use
        for history, use in histories.items()
        if not history.summary_elements
        and (history.history_range is None or history.history_range.is_full_history)
    }


def count_spillable_items(
    history: ListValue, window: int, reference_counts: Counter[ListValue], histories: Container[ListValue]
) -> int:
    """Return the number of leading items of `history`, outside its `window`, that can leave the state.

    An item must stay if it contains a list that has an alias elsewhere or that is a history itself.
    """
    spill_count = 0
    while spill_count < len(history.items) - window:
        nested_counts = Counter(find_lists([history.items[spill_count]]))
        if any(
            reference_counts[nested] != count or nested.prefix_length is not None or nested in histories
            for nested, count in nested_counts.items()
        ):
            break
        spill_count += 1
    return spill_count


def spill_to_tape(
    trace: Trace,
    state: ProgramState,
    loop: Loop,
    reference_counts: Counter[ListValue],
    growing_lists: Mapping[ListValue, int],
) -> SpilledItems:
    """Remove from each history the items that `loop` will not read again, and return those to be recorded.

    `reference_counts` counts the references to each list, and `growing_lists` is from `find_growing_lists`.
    """
    spilled_items: SpilledItems = []
    histories = _find_histories(state.frames[-1], reference_counts, loop, growing_lists)
    for history, (window, is_live_after_loop) in histories.items():
        spill_count = count_spillable_items(history, window, reference_counts, histories)
        if not spill_count:
            continue
        if is_live_after_loop and history.history_range is None:
            history.history_range = HistoryRange(state.history_count)
            state.history_count += 1
        # Once a history is on the tape it must stay complete, because reloading it restores its length.
        spilled_items += spill_items(trace, history, spill_count)
        if history.history_range is not None or loop.sequence_register is None:
            message = f"a history is limited to {MAX_HISTORY_LENGTH:,} items: `yield` them instead"
            is_within_limit = get_number(history.prefix_length) <= MAX_HISTORY_LENGTH
            trace.require_condition(is_within_limit, message, code="too-large")
    return spilled_items


def spill_items(trace: Trace, history: ListValue, item_count: int) -> SpilledItems:
    """Remove the first `item_count` resident items of `history`, and return them if it is on the tape."""
    items, history.items = history.items[:item_count], history.items[item_count:]
    prefix_length = history.prefix_length
    history.prefix_length = item_count if prefix_length is None else prefix_length + item_count
    if (history_range := history.history_range) is None:
        return []
    graph = trace.graph
    variables = collect_variables(map(graph.substitute_samples, find_expressions(items)))
    # A record has its own copy of each reference, so that none is a taped variable.
    copies = {var: Var(var.sites, var.domain) for var in variables if trace.is_reference(var)}
    graph.elimination_log += [(copy, graph.nodes[var]) for var, copy in copies.items()]
    graph.taped_variables.update((var, None) for var in variables if var not in copies)
    if copies:
        items = [rewrite_item(item, partial(rename_variables, renaming=copies)) for item in items]
    history.history_range = history_range._replace(
        has_references=history_range.has_references or bool(copies),
        item_layout=history_range.item_layout and NOT_INDEXABLE,
    )
    return [(history_range.history_id, item) for item in items]


def write_record(
    trace: Trace, state: ProgramState, initial_variables: Sequence[Var], items: SpilledItems
) -> tuple[IrValue, ...]:
    """Return the entries of this step's tape record, if it needs one, and advance `state.tape_address`.

    `initial_variables` are those that were taped at the start of the step, and `items` are those it spilled.
    """
    graph = trace.graph
    if not (items or graph.elimination_log):
        return ()
    record_graph = SymbolicGraph(graph.builder)
    record_graph.sampled_values = graph.sampled_values
    record_graph.nodes = {variable: graph.nodes[variable] for variable in graph.taped_variables}
    record_graph.nodes.update(
        (variable, node) for variable, node in reversed(graph.elimination_log) if isinstance(node, Node)
    )
    eliminated_nodes = list(record_graph.nodes.values())[len(graph.taped_variables) :]

    extractor = ValueShapeExtractor(record_graph)
    store = extractor.store_keeping_literals
    node_shapes = tuple(extractor.extract_node(node, store) for node in eliminated_nodes)
    binding_shapes = tuple(
        extractor.extract_binding_shape(graph.sampled_values.get(variable, variable))
        for variable in initial_variables
    )
    item_shapes = tuple((history_id, extractor.extract_value(item, store)) for history_id, item in items)
    layout = TapeRecordLayout(
        extractor.extract_variables(), node_shapes, binding_shapes, item_shapes, len(extractor.uniform_values)
    )
    layout_index = trace.host.intern_record_layout(layout)

    if not extractor.varying_values and _can_detach(trace, initial_variables, eliminated_nodes, items):
        previous_address = get_number(state.globals.get(DETACHED_ADDRESS_KEY, _NO_ADDRESS))
        state.globals[DETACHED_ADDRESS_KEY] = trace.builder.get_record_address(True)
        return previous_address, layout_index, *extractor.uniform_values
    previous_address = _NO_ADDRESS if state.tape_address is None else state.tape_address
    if state.is_divergent and is_uniform(previous_address):
        # Subpopulations can merge only if each particle has its own address. The condition always holds; it
        # only makes the value varying.
        previous_address = select(trace.builder.get_particle_index() >= 0.0, previous_address, -2.0)
    record = (previous_address, layout_index, *extractor.uniform_values, *extractor.varying_values)
    state.tape_address = trace.builder.get_record_address(all(map(is_uniform, record)))
    return record


def _can_detach(
    trace: Trace, initial_variables: Sequence[Var], eliminated_nodes: Iterable[Node], items: SpilledItems
) -> bool:
    """Return whether the smoother can skip the step's record, which each particle would otherwise copy."""
    state = trace.state
    if LONG_TAPE_KEY not in state.globals or state.tape_address is None or is_uniform(state.tape_address):
        return False
    if state.is_divergent or any(loop.may_condition for loop in state.get_active_loops()):
        return False
    ranges = (history.history_range for history in find_lists(state.iterate_roots()))
    referring_ids = {item.history_id for item in ranges if item and item.has_references}
    return (
        list(trace.graph.taped_variables) == initial_variables
        and all(node.family_name == TAPED_ITEM for node in eliminated_nodes)
        and all(history_id in referring_ids for history_id, _ in items)
    )


def read_records(trace: Trace) -> list[tuple[TapeRecordLayout, RecordEntries, bool]]:
    """Return the layout and the entries of one lineage's records from the latest, and which are detached."""
    state = trace.state
    addresses = {False: state.tape_address, True: state.globals.get(DETACHED_ADDRESS_KEY)}
    records = [
        (layout, entries, is_detached)
        for is_detached, address in addresses.items()
        if address is not None
        for layout, entries in trace.host.read_lineage(get_number(address))
    ]
    return sorted(records, key=lambda record: len(record[1]))  # the entries extend to the end of the tape


def read_record(
    graph: SymbolicGraph, layout: TapeRecordLayout, address: IrValue, final_bindings: Sequence[Binding]
) -> tuple[list[Binding], SpilledItems]:
    """Add the variables of the record at `address`, which has `layout`, to `graph`.

    `final_bindings` are those of the variables that were taped at the end of the record's step. Return the
    bindings of those that were taped at its start, and the record's items.
    """
    existing_variables = {
        index: binding for index, binding in enumerate(final_bindings) if isinstance(binding, Var)
    }
    instantiator = TableValueInstantiator(
        graph.builder,
        TAPE_TABLE_NAME,
        address + RECORD_HEADER_SIZE,
        layout.uniform_count,
        layout.variables,
        existing_variables,
    )
    for variable, binding in zip(instantiator.variables, final_bindings, strict=False):
        if not isinstance(binding, Var):
            graph.sampled_values[variable] = binding
    eliminated_variables = instantiator.variables[len(final_bindings) :]
    for variable, node_shape in zip(eliminated_variables, layout.nodes, strict=True):
        node = instantiator.instantiate_node(node_shape)
        graph.nodes[variable] = node.with_params(map(graph.substitute_samples, node.params))
    initial_bindings = [
        graph.sampled_values.get(binding, binding) if isinstance(binding, Var) else binding
        for binding in map(instantiator.instantiate_binding, layout.bindings)
    ]
    items = [(history_id, instantiator.instantiate_value(shape)) for history_id, shape in layout.items]
    return initial_bindings, items


def load_previous_address(builder: IrBuilder, address: IrValue) -> IrNode:
    """Return the address of the record that precedes the one at `address`; it is negative if none does."""
    return builder.load_entry(TAPE_TABLE_NAME, address)


def reload_from_tape(trace: Trace, state: ProgramState, samples_variables: bool = False) -> None:
    """Restore the spilled items of every history in `state`, and add their variables to the graph.

    Every reference is resolved. If `samples_variables`, all variables are sampled first, which invalidates
    the graph, so that no reference becomes a large expression.
    """
    graph, trace.state = trace.graph, state
    references = read_live_references(trace)
    reversed_items: SpilledItems = []
    records = read_records(trace)
    addresses = [state.tape_address, state.globals.pop(DETACHED_ADDRESS_KEY, None)]
    bindings: list[Binding] = list(graph.taped_variables)
    for layout, entries, is_detached in records:
        address = get_number(addresses[is_detached])
        bindings, items = read_record(graph, layout, address, bindings)
        for node, var in zip(reversed(layout.nodes), reversed(graph.nodes), strict=False):
            if node.family == TAPED_ITEM:
                references[var] = ItemReference(*make_reference_reader(node)(entries))
        reversed_items += reversed(items)
        addresses[is_detached] = load_previous_address(trace.builder, address)
    for var in references:
        del graph.nodes[var]
    graph.taped_variables = {}
    if samples_variables and references:
        graph.sample_ancestrally(graph.nodes)

    resolver = ReferenceResolver(references, graph.substitute_samples)
    items_by_history: dict[int, list[Value]] = {}
    for history_id, item in reversed(reversed_items):
        history_items = items_by_history.setdefault(history_id, [])
        resolver.add_item(history_id, len(history_items), item)
        history_items.append(item)
    state.globals.pop(LONG_TAPE_KEY, None)
    if state.globals.get(ACCUMULATORS_KEY) is not None:
        del state.globals[ACCUMULATORS_KEY]
    for history in find_lists(state.iterate_roots()):
        if (history_range := history.history_range) is not None:
            history.items[:0] = items_by_history[history_range.history_id][
                history_range.start : history_range.stop
            ]
            history.prefix_length = history.history_range = None
    if references:
        state.rewrite_values(resolver.resolve_scalar)
    state.tape_address = None
