"""The backward pass over the tape, which outputs the smoothed items of each history from last to first.

Each of its steps reads one tape record, and leaves the address of the previous record in its shape.
"""

from collections.abc import Sequence

from planppl.ir.dataflow import TAPE_TABLE_NAME, IrValue, reduce_max, select
from planppl.symbolic.expressions import Var
from planppl.symbolic.normalization.elimination import eliminate_dead_variables
from planppl.tracer.core.errors import ProgramError, RuntimeCheck
from planppl.tracer.core.shape_conversion import ValueInstantiator, ValueShapeExtractor
from planppl.tracer.core.state_shapes import StateShape, instantiate_shape
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.transitions import Transition
from planppl.tracer.core.traversal import find_lists
from planppl.tracer.core.value_shapes import BackwardShape, TapeRecordLayout
from planppl.tracer.history.tape_records import Binding, load_previous_address, read_record
from planppl.tracer.interpreter.outputs import build_output

_NO_RECORD = -1.0  # the address, and the layout index, that precedes the first record


def start_backward_pass(trace: Trace, finished_shape: StateShape) -> Transition:
    """Return the transition from `finished_shape` to the backward pass over the histories in its result."""
    state = instantiate_shape(trace, finished_shape)
    ranges = (items.history_range for items in find_lists([state.result]))
    history_ids = {item.history_id for item in ranges if item and not item.has_references}
    if not history_ids:
        return Transition("finished", trace)
    address = _NO_RECORD if state.tape_address is None else state.tape_address
    bindings: list[Binding] = list(trace.graph.taped_variables)
    return _finalize_backward_step(trace, tuple(sorted(history_ids)), state.is_divergent, bindings, address)


def trace_backward_step(
    trace: Trace, shape: BackwardShape, record_layouts: Sequence[TapeRecordLayout]
) -> Transition:
    """Output the items of the record that `shape` addresses, and return the step's transition."""
    assert shape.layout_index is not None
    trace.builder.has_singular_gaussians = shape.has_singular_gaussians
    instantiator = ValueInstantiator(trace.builder, shape.variables)
    instantiator.instantiate_graph(shape.graph, trace.graph)
    bindings = list(map(instantiator.instantiate_binding, shape.bindings))
    layout_index = trace.specialize_on_integer(instantiator.instantiate_number(shape.layout_index), ())
    if layout_index < 0:
        return Transition("finished", trace)
    address = instantiator.instantiate_number(shape.address)
    previous_bindings, items = read_record(trace.graph, record_layouts[layout_index], address, bindings)
    trace.span_index = find_model_end_span_index(trace)
    try:
        trace.outputs += [
            build_output(trace, item, history_id)
            for history_id, item in reversed(items)
            if history_id in shape.history_ids
        ]
    except ProgramError as error:
        trace.runtime_checks.append(RuntimeCheck(True, trace.span_index, error.message, error.code))
        return Transition("failed", trace)
    previous_address = load_previous_address(trace.builder, address)
    return _finalize_backward_step(
        trace, shape.history_ids, shape.is_divergent, previous_bindings, previous_address
    )


def find_model_end_span_index(trace: Trace) -> int:
    """Return the span index of the model's last statement."""
    return max(
        (
            function.instructions[-1].span_index
            for function in trace.bytecode.functions.values()
            if function.name == trace.settings.model_name
        ),
        default=0,
    )


def _finalize_backward_step(
    trace: Trace, history_ids: tuple[int, ...], is_divergent: bool, bindings: list[Binding], address: IrValue
) -> Transition:
    """Return the transition to the record at `address`, keeping the variables among `bindings` live.

    If `is_divergent`, lineages may differ in the layout of that record. The particles then split on its
    index, which the caller adds to the shape.
    """
    trace.graph.taped_variables = {}
    eliminate_dead_variables(trace.graph, [binding for binding in bindings if isinstance(binding, Var)])
    extractor = ValueShapeExtractor(trace.graph, is_divergent=is_divergent)
    variable_shapes = extractor.extract_variables()
    graph_shape = extractor.extract_graph()
    binding_shapes = tuple(map(extractor.extract_binding_shape, bindings))
    layout_index = select(
        address >= 0.0, trace.builder.load_entry(TAPE_TABLE_NAME, address + 1.0), _NO_RECORD
    )
    if is_divergent:
        address_shape = extractor.store_in_varying_slot(address)
        layout_slot = None
    else:
        address_shape = extractor.store_keeping_literals(address)
        layout_slot = extractor.allocate_slot(reduce_max(layout_index), True)
    shape = BackwardShape(
        history_ids,
        is_divergent,
        variable_shapes,
        graph_shape,
        binding_shapes,
        address_shape,
        layout_slot,
        trace.builder.has_singular_gaussians,
    )
    if is_divergent:
        return Transition(
            "split", trace, shape, extractor.uniform_values, extractor.varying_values, (layout_index,)
        )
    return Transition("cut", trace, shape, extractor.uniform_values, extractor.varying_values)
