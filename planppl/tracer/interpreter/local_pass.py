"""The steps of the exact backward pass that `history.local_plans` plans.

Its state has no frames. The result holds the pass's own values, as the fields of a `_PassState`.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from planppl.ir.dataflow import IrValue
from planppl.ir.operations import Opcode
from planppl.symbolic.expressions import (
    Affine,
    Scalar,
    Var,
    build_expression,
    collect_variables,
    get_number,
    make_variable_reference,
)
from planppl.symbolic.normalization.elimination import eliminate_dead_variables, introduce_sum_variables
from planppl.tracer.core.shape_conversion import GeneralizationRule, TableValueInstantiator
from planppl.tracer.core.state_shapes import StateShape, extract_shape, instantiate_shape
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.transitions import Transition
from planppl.tracer.core.traversal import find_expressions
from planppl.tracer.core.values import Value, get_scalar
from planppl.tracer.history.lineage import Lineage
from planppl.tracer.history.local_plans import (
    MAX_HELD_VALUES,
    Computation,
    LocalPlan,
    NotLocalError,
    StepActions,
)
from planppl.tracer.history.references import flatten_columns, replace_variables, rewrite_item
from planppl.tracer.history.tape_records import Binding, load_previous_address, read_record
from planppl.tracer.interpreter.outputs import build_output, find_referring_scalars

PLAN_TABLE_NAME = "local plan"
ITEM_TAG = 0  # of the outputs of the pass


class _PassState(NamedTuple):
    """Hold the values that the pass carries from one step to the next."""

    table_offset: IrValue
    bindings: tuple[Value, ...]  # of the taped variables, as from `_encode_binding`
    held: tuple[Value, ...]
    scalars: tuple[Value, ...]  # to report at the end
    references: tuple[Value, ...]  # in `scalars`, as from `_encode_binding`
    sums: tuple[Value, ...]  # for each of `references`, the part of its value so far


def _read_state(result: Value) -> _PassState:
    assert isinstance(result, tuple)
    fields = (field for field in result if isinstance(field, tuple))
    return _PassState(get_number(result[0]), *fields)


def _encode_binding(binding: Binding) -> Value:
    return Affine(0.0, {binding: 1.0}) if isinstance(binding, Var) else binding


def _decode_binding(value: Value) -> Binding:
    if isinstance(value, Affine):
        return next(iter(value.terms))
    return tuple(map(get_number, value)) if isinstance(value, tuple) else get_number(value)


def _get_binding_value(binding: Binding) -> Value:
    return make_variable_reference(binding) if isinstance(binding, Var) else binding


class LocalPassTracer(NamedTuple):
    """Traces the steps of `plan`, which reports items and then the result's scalars at `scalar_indices`.

    The references in those scalars are the plan's sums, in order, which start from `constants`.
    """

    lineage: Lineage
    plan: LocalPlan
    span_index: int  # of the outputs
    scalar_indices: Sequence[int] = ()
    constants: Sequence[float] = ()

    def trace_step(self, trace: Trace, shape: StateShape, is_first: bool) -> Transition:
        """Return the next transition from `shape`, which is that of the finished model if `is_first`."""
        trace.state = instantiate_shape(trace, shape)
        values = self._create_state(trace) if is_first else _read_state(trace.state.result)
        offset = values.table_offset
        trace.span_index = self.span_index
        action_index = trace.specialize_on_integer(trace.builder.load_entry(PLAN_TABLE_NAME, offset), ())
        if action_index < 0:
            references = collect_variables(map(get_scalar, values.references))
            sums = dict(zip(references, map(get_scalar, values.sums), strict=True))
            for scalar in map(get_scalar, values.scalars):
                trace.outputs.append(build_output(trace, replace_variables(scalar, sums), ITEM_TAG))
            return Transition("finished", trace)
        return _finalize_step(trace, self._execute_actions(trace, self.plan.actions[action_index], values))

    def _create_state(self, trace: Trace) -> _PassState:
        referring_scalars = find_referring_scalars(trace, trace.state.result)
        scalars = [referring_scalars[index] for index in self.scalar_indices]
        references = tuple(map(_encode_binding, trace.find_references(scalars)))
        bindings = tuple(map(_encode_binding, trace.graph.taped_variables))
        offset = trace.builder.load_entry(PLAN_TABLE_NAME, 0.0)  # a literal would be part of each shape
        return _PassState(offset, bindings, (), tuple(scalars), references, tuple(self.constants))

    def _execute_actions(self, trace: Trace, actions: StepActions, values: _PassState) -> _PassState:
        graph, state = trace.graph, trace.state
        bindings = list(map(_decode_binding, values.bindings))
        variables: list[Binding] = [*graph.nodes]
        items: list[Value] = []
        if actions.layout_index is not None:
            assert state.tape_address is not None
            layout, final_bindings = self.lineage.layouts[actions.layout_index], bindings
            bindings, tagged_items = read_record(graph, layout, state.tape_address, final_bindings)
            variables = [*final_bindings, *list(graph.nodes)[len(variables) :], *bindings]
            items = [item for _, item in tagged_items]
            state.tape_address = load_previous_address(trace.builder, state.tape_address)
        held = [*values.held, *(_get_binding_value(variables[index]) for index in actions.variable_indices)]
        offset = values.table_offset + 1.0
        for computation in actions.computations:
            if computation.operands is None:
                item = items[computation.item_index]
            else:
                item = self._compute_item(trace, computation, held, offset)
                offset += self.lineage.layouts[computation.layout_index].uniform_count
            columns = flatten_columns(item)[1]
            held += [graph.substitute_samples(columns[column]) for column in computation.columns]
            if computation.is_reported:
                trace.outputs.append(build_output(trace, item, ITEM_TAG))
                if trace.outputs[-1].moments is None:
                    raise NotLocalError
        sums = list(map(get_scalar, values.sums))
        for sum_index, held_index in actions.terms:
            coefficient = trace.builder.load_entry(PLAN_TABLE_NAME, offset)
            term = build_expression(Opcode.MUL, coefficient, get_scalar(held[held_index]))
            sums[sum_index] = build_expression(Opcode.ADD, sums[sum_index], term)
            offset += 1.0
        return values._replace(
            table_offset=offset,
            bindings=tuple(map(_encode_binding, bindings)),
            held=tuple(held[index] for index in actions.kept_indices),
            sums=tuple(sums),
        )

    def _compute_item(
        self, trace: Trace, computation: Computation, held: Sequence[Value], offset: IrValue
    ) -> Value:
        """Return the item of `computation`, whose record's slots are at `offset` in the plan's table."""
        layout_index, item_index, operands, _, _ = computation
        layout = self.lineage.layouts[layout_index]
        instantiator = TableValueInstantiator(
            trace.builder, PLAN_TABLE_NAME, offset, layout.uniform_count, layout.variables
        )
        for node in layout.nodes:
            instantiator.instantiate_node(node)
        items = [instantiator.instantiate_value(shape) for _, shape in layout.items]
        variable_indices = self.lineage.item_summaries[layout_index][item_index].variables.values()
        replacements: dict[Var, Scalar] = {}
        for variable_index, held_index in zip(variable_indices, operands or (), strict=True):
            if isinstance(value := held[held_index], tuple):  # the sample of a vector variable
                raise NotLocalError
            replacements[instantiator.variables[variable_index]] = get_scalar(value)
        return rewrite_item(items[item_index], partial(replace_variables, replacements=replacements))


def _finalize_step(trace: Trace, values: _PassState) -> Transition:
    """Return the transition to the shape that holds `values`, with one variable for each sum."""
    graph, state = trace.graph, trace.state
    sums = list(map(get_scalar, values.sums))
    # A variable that is marked as taped has another use than in a sum.
    graph.taped_variables = collect_variables(find_expressions(values._replace(sums=())))
    replacements = introduce_sum_variables(graph, sums)
    graph.taped_variables = {}
    sums = [replacements.get(scalar, scalar) for scalar in sums]
    if any(len(collect_variables([scalar])) > MAX_HELD_VALUES for scalar in sums):
        raise NotLocalError
    state.result = tuple(values._replace(sums=tuple(sums)))
    eliminate_dead_variables(graph, collect_variables(find_expressions([state.result])))
    shape, extractor = extract_shape(trace, state, GeneralizationRule())
    return Transition("cut", trace, shape, extractor.uniform_values, extractor.varying_values)
