"""Accumulators: values that a loop carries and extends, such as a running maximum, and that it only reports.

An accumulator would keep the variables of every iteration live. At the loop's back edge its expression is
therefore moved to the tape, and a reference replaces it. This looks at values and never at their source, so
every way to write an accumulator is equally fast.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Set
from math import prod

from planppl.bytecode.instructions import Loop
from planppl.ir.dataflow import is_uniform
from planppl.symbolic.expressions import (
    Expression,
    Scalar,
    Table,
    Var,
    collect_operations,
    collect_variables,
    get_number,
    is_boolean,
    match_single_variable,
)
from planppl.symbolic.finite_tables import BOOLEAN_DOMAIN
from planppl.symbolic.normal_forms import flatten_to_affine
from planppl.symbolic.normalization.elimination import MAX_SUM_DOMAIN_SIZE
from planppl.tracer.core.signals import MaterializeHistory
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.traversal import find_expressions, find_lists
from planppl.tracer.core.values import HistoryRange, ListValue, Value
from planppl.tracer.history import tape_records
from planppl.tracer.history.references import (
    ACCUMULATORS_KEY,
    FINITE_ACCUMULATORS,
    LONG_TAPE_KEY,
    MAX_RELOADED_ITEMS,
    can_create_references,
    create_reference,
    may_have_references,
)
from planppl.tracer.interpreter.unbounded_expressions import is_growing_choice
from planppl.tracer.operations.predication import is_streaming
from planppl.tracer.operations.sequences import get_length
lazy from planppl.compiler.analysis.result_slices import find_enclosing_statement, find_result_statements

# The built-ins through which a value affects inference.
CONSUMING_BUILTINS = frozenset({"sample", "observe", "assume", "factor", "infer", "predictive"})

# Each limit trades the size of the shape against the cost of the tape.
MAX_ACCUMULATOR_VARIABLES = 4  # of earlier iterations, that nothing else uses
MAX_ACCUMULATOR_OPERATIONS = 64
MAX_JOINTLY_COUNTED_ITERATIONS = 16  # of a loop in which several finite accumulators stay exact


def record_consumption(trace: Trace, values: Iterable[Value]) -> None:
    """Record that `values` affect inference or a yield. Raise `MaterializeHistory` for a reference."""
    if trace.host.has_data:
        expressions = [trace.mask, *find_expressions(values)]
        if may_have_references(trace.state):
            trace.require_no_references(expressions)
        trace.consumed_expressions += expressions


def is_updating_accumulator(trace: Trace, condition: Scalar) -> bool:
    """Return whether the running instruction is in a loop, and only the model's result depends on it.

    A branch there needs no sample of its `condition`: it becomes a select in an accumulator. A stream samples
    it unless the plan forbids that, because the tape would grow with each row.
    """
    variables = collect_variables([condition])
    if trace.state.has_started_stream and not any(map(trace.graph.is_annotated_symbolic, variables)):
        return False
    frames = trace.state.frames[1:]
    if not (frames and trace.state.get_active_loops()):
        return False
    statements = find_result_statements(trace.bytecode)
    for frame in reversed(frames):
        span_index = frame.get_span_index()
        if span_index >= 0:  # the prelude only returns what it computes
            statement = find_enclosing_statement(statements, trace.bytecode.spans[span_index])
            if statement is None or not statement.is_returned:
                return statement is not None
    return True


def require_reportable_references(trace: Trace, result: Value) -> None:
    """Raise `MaterializeHistory` if only a reload resolves the references of `result`, or is cheap."""
    state, settings = trace.state, trace.settings
    if not may_have_references(state):
        return
    ranges = (history.history_range for history in find_lists([result]))
    has_referring_history = any(item and item.has_references for item in ranges)
    if not (has_referring_history or trace.find_references(find_expressions([result]))):
        return
    if state.is_divergent or settings.nested_call is not None:
        raise MaterializeHistory
    if settings.reports_covariance or settings.reloads_histories:
        raise MaterializeHistory
    if trace.graph.defers_gaussians:  # its tape has no distributions, and reloads in linear time
        raise MaterializeHistory
    history = state.globals.get(ACCUMULATORS_KEY)
    if LONG_TAPE_KEY in state.globals or not isinstance(history, ListValue):
        return
    if trace.specialize_on(get_number(history.prefix_length) <= MAX_RELOADED_ITEMS):
        raise MaterializeHistory


def defer_accumulators(
    trace: Trace, loop: Loop, inherited_variables: Set[Var], may_spill: Callable[[Loop], bool]
) -> tape_records.SpilledItems:
    """Replace each accumulator of `loop` by a reference, and return the items that the step must record.

    `inherited_variables` existed before this step. `may_spill` says whether a loop can start a history.
    """
    state, graph = trace.state, trace.graph
    if not can_create_references(trace) or state.globals.get(ACCUMULATORS_KEY, True) is None:
        return []
    roots = [root for root in _iterate_modified_scalars(trace, loop) if not match_single_variable(root)]
    if not roots:
        return []
    used_variables = {*map(match_single_variable, find_expressions(state.iterate_roots()))}
    used_variables.update(collect_variables(trace.consumed_expressions))
    used_operations = set(collect_operations(trace.consumed_expressions))
    is_inner_loop = any(outer.may_condition for outer in state.get_active_loops() if outer is not loop)
    expressions = {}
    counters: dict[Scalar, Table] = {}  # the accumulators that are functions of finite variables
    for root in roots:
        expression = graph.substitute_samples(root)
        old_variables = [var for var in collect_variables([expression]) if var in inherited_variables]
        if any(map(trace.is_reference, old_variables)):
            if len(collect_variables([expression])) > 1 or len(collect_operations([expression])) > 1:
                expressions[root] = expression
            continue
        variable_count = sum(var not in used_variables for var in old_variables)
        operation_count = sum(item not in used_operations for item in collect_operations([root]))
        if is_inner_loop or not old_variables:
            continue
        if _has_outgrown_state(trace, expression, variable_count, operation_count) and may_spill(loop):
            expressions[root] = expression
        elif variable_count and isinstance(expression, Table) and len(set(expression.entries)) > 2:
            counters[root] = expression
    if _have_many_joint_values(trace, loop, counters.values()) and may_spill(loop):
        expressions |= counters
    variables = collect_variables(expressions.values())
    if any(var.domain and not trace.is_reference(var) for var in variables):
        state.globals[LONG_TAPE_KEY] = (
            FINITE_ACCUMULATORS  # a reload would trace tables over many such variables
        )
    return _replace_by_references(trace, expressions) if expressions else []


def _iterate_modified_scalars(trace: Trace, loop: Loop) -> Iterator[Scalar]:
    """Yield the live expressions that `loop` may have assigned, except those that it is about to spill."""
    frame = trace.state.frames[-1]
    registers, entry_time = frame.paths[0].registers, frame.loop_entered_at.get(loop, 0)
    windows = {id(registers[register]): window for register, window in loop.history_windows.items()}
    values: list[Value] = []
    for path in frame.paths:  # the others have left the loop
        values.append(path.mask)
        for register, value in frame.get_live_values(path):
            if register in loop.assigned_registers and not isinstance(value, ListValue):
                values.append(value)
    for container in dict.fromkeys(find_lists(trace.state.iterate_roots())):
        if container.modified_at > entry_time:
            item_count = len(container.items)
            items = container.items[max(item_count - windows.get(id(container), item_count), 0) :]
            values += [item for item in items if not isinstance(item, ListValue)]
    yield from dict.fromkeys(find_expressions(values))


def _has_outgrown_state(trace: Trace, expression: Scalar, variable_count: int, operation_count: int) -> bool:
    """Return whether `expression` cannot stay in a recurring shape.

    It has `variable_count` old variables and `operation_count` operations that nothing else uses.
    """
    if not variable_count and operation_count <= MAX_ACCUMULATOR_OPERATIONS:
        return False
    assert isinstance(expression, Expression)
    nodes = [trace.graph.nodes[var] for var in expression.variables]
    if all(node.domain for node in nodes):
        return is_growing_choice(trace.graph, expression) and _may_defer_finite_values(trace)
    if (
        all(map(trace.graph.is_gaussian_variable, expression.variables))
        and flatten_to_affine(expression) is not None
    ):
        return False  # a sum variable replaces it
    return variable_count > MAX_ACCUMULATOR_VARIABLES or operation_count > MAX_ACCUMULATOR_OPERATIONS


def _may_defer_finite_values(trace: Trace) -> bool:
    """Return whether to defer a finite accumulator, and not to sample it, as a stream's memory requires."""
    return not (is_streaming(trace) or trace.settings.reloads_histories)


def _have_many_joint_values(trace: Trace, loop: Loop, counters: Collection[Table]) -> bool:
    """Return whether `loop` is long, and sum variables for `counters` would need large joint tables."""
    value_counts = [len(set(counter.entries)) for counter in counters]
    if len(counters) < 2 or prod(value_counts) <= MAX_SUM_DOMAIN_SIZE or not _may_defer_finite_values(trace):
        return False
    if loop.sequence_register is None:
        return True
    trip_count = get_length(trace, trace.state.frames[-1].paths[0].registers[loop.sequence_register])
    return is_uniform(trip_count) and bool(trace.specialize_on(trip_count > MAX_JOINTLY_COUNTED_ITERATIONS))


def _replace_by_references(trace: Trace, expressions: dict[Scalar, Scalar]) -> tape_records.SpilledItems:
    """Spill the values of `expressions` as accumulators, and replace their keys in the state."""
    state = trace.state
    history = state.globals.get(ACCUMULATORS_KEY)
    if not isinstance(history, ListValue):
        history = state.globals[ACCUMULATORS_KEY] = trace.allocate_list([])
        history.prefix_length, history.history_range = 0, HistoryRange(state.history_count)
        state.history_count += 1
    assert history.history_range is not None
    history_id, first_index = history.history_range.history_id, get_number(history.prefix_length)
    references: dict[Scalar, Scalar] = {}
    for offset, (root, expression) in enumerate(expressions.items()):
        domain = BOOLEAN_DOMAIN if is_boolean(expression) else ()
        references[root] = create_reference(trace.graph, history_id, 0, first_index + offset, domain)
    state.rewrite_values(lambda scalar: references.get(scalar, scalar))
    history.items += expressions.values()
    return tape_records.spill_items(trace, history, len(expressions))
