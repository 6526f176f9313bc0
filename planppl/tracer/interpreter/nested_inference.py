"""Traces a nested `infer`, whose value is the normalized posterior of a function's result.

A *call* is a tuple of the function, its arguments, their keywords, and the globals that it may read. If it
holds finite variables, there is one call for each of their joint values, and the posteriors are merged.

The host infers a call whose numbers are literals, and caches the posterior. Where the numbers change from
row to row, an exact model is *inlined* instead: it is traced into the step, on a symbolic graph of its own.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import cast

from planppl.bytecode.opcodes import Opcode as BytecodeOpcode
from planppl.ir.dataflow import IrNode, IrValue, not_, sort_topologically
from planppl.ir.operations import Opcode
from planppl.symbolic.abstract_values import TopE
from planppl.symbolic.expressions import (
    Affine,
    Apply,
    Scalar,
    Table,
    Var,
    build_expression,
    collect_sorted_variables,
    count_table_entries,
    get_number,
    make_table,
)
from planppl.symbolic.finite_tables import FINITE_FAMILIES_HINT
from planppl.symbolic.graph import SampleEvent
from planppl.tracer.core.detached_values import NestedResult, attach_value, copy_value, detach_value
from planppl.tracer.core.errors import AnalysisAborted, ProgramError, RuntimeCheck
from planppl.tracer.core.settings import TraceSettings
from planppl.tracer.core.signals import RestartRun
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.transitions import Transition
from planppl.tracer.core.traversal import find_expressions, find_lists, walk_values
from planppl.tracer.core.type_checks import describe_type
from planppl.tracer.core.values import AbstractVector, Cell, Distribution, Function, Value
from planppl.tracer.interpreter.calls import push_call_frame
from planppl.tracer.operations.constants import is_shared, specialize_key
from planppl.tracer.operations.merging import MergeError, make_indexed_merger
from planppl.tracer.operations.sequences import NOT_STREAMABLE_MESSAGE, is_streamed, require_all_items
lazy from planppl.tracer.primitives.posterior_forms import (
    describe_posterior,
    index_distinct_values,
    iterate_assigned_values,
)
lazy from planppl.tracer.primitives.posteriors import (
    EMPIRICAL_FAMILY,
    FINITE_FAMILY,
    get_outcomes,
    make_finite_posterior,
)

MAX_ARGUMENT_COMBINATIONS = 1024  # joint values of a call's finite variables; each is a separate inference
MAX_INLINED_DEPTH = 4  # levels of `infer`; inlined calls are not cached, so the work may grow exponentially

CONTINUOUS_ARGUMENT_MESSAGE = (
    "an argument of a nested `infer`, or a variable that its function uses, must be shared by all particles "
    "or be a finite variable, but {name} is neither: sample it inside the function, or give it finitely many "
    "values"
)
ZERO_EVIDENCE_MESSAGE = "the model of this `infer` has no posterior: every execution has weight zero"

type Call = tuple[Function, tuple[Value, ...], tuple[str, ...], tuple[tuple[str, Value], ...]]
type StepTracingFunction = Callable[[Trace], Transition]  # traces a step from the start of a program


def make_nested_settings(settings: TraceSettings) -> TraceSettings:
    """Return the settings of a nested model under the outer `settings`, whose method does not apply to it."""
    return TraceSettings(
        settings.model_name,
        settings.plan,
        exact_list_spans=settings.exact_list_spans,
        copies_data=settings.copies_data,
        spills_histories=settings.spills_histories or settings.engine == "none",
    )


def infer_nested(
    trace: Trace, arguments: Sequence[Value], keywords: Sequence[str], trace_step: StepTracingFunction
) -> Value:
    """Return the distribution `infer(*arguments)`, whose trailing `arguments` have the names `keywords`."""
    call = _build_call(trace, arguments, keywords)
    _sample_discrete_arguments(trace, call)
    call = copy_value(call, trace.graph.substitute_samples)
    variables = collect_sorted_variables(find_expressions([call]))
    _check_combination_count(trace, variables)
    if not all(is_shared(trace, value) for value in walk_values([call]) if isinstance(value, (IrNode, Cell))):
        trace.require_unmasked()  # the other particles may hold arguments on which the model does not end

    calls = list(iterate_assigned_values(call, variables))
    call_index = make_table(variables, range(len(calls)))
    mask = trace.graph.substitute_samples(trace.mask)
    if isinstance(mask, Table) and set(mask.variables) <= set(variables):
        are_possible = [entry is not False for entry in iterate_assigned_values(mask, variables)]
    else:
        are_possible = [True] * len(calls)
    options_by_call = [
        _infer_call(trace, call, build_expression(Opcode.EQ, call_index, index), trace_step)
        if is_possible
        else []
        for index, (call, is_possible) in enumerate(zip(calls, are_possible, strict=True))
    ]

    # Only the checker has several options. A failed call takes another's posterior, which nothing uses.
    fallback = max(options_by_call, key=len)
    if not fallback:
        raise ProgramError(ZERO_EVIDENCE_MESSAGE, "bad-infer")
    choice = int(trace.specialize_on(trace.make_unknown(), range(len(fallback)))) if len(fallback) > 1 else 0
    posteriors = [
        (options or fallback)[min(choice, len(options or fallback) - 1)] for options in options_by_call
    ]
    if not variables:
        return posteriors[0]
    if merged := _merge_posteriors(trace, posteriors, variables):
        return merged
    for variable in variables:
        trace.force_variable(variable, "a nested `infer` whose posterior is a sample")
    return infer_nested(trace, arguments, keywords, trace_step)


def enter_nested_call(trace: Trace) -> bool:
    """Enter the function of the nested call that `trace` runs as its model. Return False if it has none."""
    call = trace.inlined_call
    if trace.settings.nested_call is not None:
        call = attach_value(trace.builder, trace.settings.nested_call, partial(_make_unknown, trace, True))
    if call is None:
        return False
    function, arguments, keywords, global_entries = cast("Call", call)
    trace.state.globals = dict(global_entries)
    trace.span_index = trace.bytecode.get_function(function.tag).instructions[-1].span_index
    push_call_frame(trace, function, arguments, keywords)
    return True


def _make_unknown(trace: Trace, is_uniform: bool, slot_index: int, is_boolean: bool) -> IrValue:
    """Return the checker's value for a slot of a detached value. In a run, those have no slots."""
    unknown = trace.make_unknown(is_uniform)
    return unknown > 0.0 if is_boolean else unknown


def _build_call(trace: Trace, arguments: Sequence[Value], keywords: Sequence[str]) -> Value:
    """Return a copy of the call that `infer(*arguments)` makes, with its samples substituted."""
    function = arguments[0] if len(arguments) > len(keywords) else None
    if not isinstance(function, Function):
        raise ProgramError(
            f"`infer` needs a function of the program, got {describe_type(function)}", "bad-infer"
        )
    global_values = _find_used_globals(trace, arguments)
    call = (function, tuple(arguments[1:]), tuple(keywords), tuple(global_values.items()))
    if any(map(is_streamed, walk_values([call]))):
        raise ProgramError(NOT_STREAMABLE_MESSAGE, "not-streamable")
    for items in find_lists([call]):
        require_all_items(items)
    return copy_value(call, trace.graph.substitute_samples)


def _find_used_globals(trace: Trace, roots: Sequence[Value]) -> dict[str, Value]:
    """Return the globals that the functions within `roots` may read, directly or through other functions."""
    used_globals: dict[str, Value] = {}
    visited_keys: set[str] = set()

    def list_function_keys(values: Sequence[Value]) -> list[str]:
        return [value.tag for value in walk_values(values) if isinstance(value, Function)]

    pending_keys = list_function_keys(roots)
    while pending_keys:
        if (function_key := pending_keys.pop()) in visited_keys:
            continue
        visited_keys.add(function_key)
        for instruction in trace.bytecode.get_function(function_key).instructions:
            key = instruction.immediate
            if instruction.opcode is BytecodeOpcode.MAKE_FUNCTION:
                pending_keys.append(key)
            elif instruction.opcode is BytecodeOpcode.LOAD_GLOBAL and key in trace.state.globals:
                used_globals[key] = trace.state.globals[key]
                pending_keys += list_function_keys([used_globals[key]])
    return dict(sorted(used_globals.items()))


def _sample_discrete_arguments(trace: Trace, call: Value) -> None:
    """Sample the expressions in `call` that are discrete, but not over finite variables. Reject any other."""
    expressions = find_expressions([call])
    numbers = [value for value in walk_values([call]) if isinstance(value, IrNode) and not value.is_uniform]
    continuous_variables = [*_iterate_continuous_variables(trace, expression) for expression in expressions]
    sites = [*variable.sites for variable in continuous_variables]
    sites += filter(partial(trace.host.is_continuous_site, trace), _find_origin_sites(trace, numbers))
    if sites or continuous_variables:
        name = next((f"`{name}`" for site in sites if (name := trace.bytecode.sites[site].name)), "one")
        raise ProgramError(CONTINUOUS_ARGUMENT_MESSAGE.replace("{name}", name), "bad-infer")
    for expression in expressions:
        if not trace.can_stay_symbolic(trace.graph.substitute_samples(expression)):
            trace.force_value(expression, "an argument of a nested `infer`", FINITE_FAMILIES_HINT)


def _iterate_continuous_variables(trace: Trace, root: Scalar) -> Iterator[Var]:
    """Yield the continuous variables that reach `root` other than through a comparison or `floor`."""
    pending, visited = [root], set[Scalar]()
    while pending:
        scalar = pending.pop()
        if isinstance(scalar, Affine):
            yield from (var for var in scalar.terms if not trace.graph.nodes[var].family.is_discrete)
        elif isinstance(scalar, Apply) and scalar not in visited:
            visited.add(scalar)
            if not (scalar.is_boolean or scalar.opcode == Opcode.FLOOR):
                pending += scalar.args


def _check_combination_count(trace: Trace, variables: Sequence[Var]) -> None:
    """Raise unless the finite `variables` of a call have at most `MAX_ARGUMENT_COMBINATIONS` joint values."""
    if (count := count_table_entries(variables)) > MAX_ARGUMENT_COMBINATIONS:
        if trace.has_abstract_vector or any(variable.is_summary for variable in variables):
            raise AnalysisAborted(TopE(trace.span_index))
        message = (
            f"the arguments of a nested `infer` are limited to {MAX_ARGUMENT_COMBINATIONS:,} joint values"
        )
        raise ProgramError(f"{message}, got {count:,}", "too-large")


def _find_origin_sites(trace: Trace, numbers: Sequence[IrNode]) -> list[int]:
    """Return the sites of the samples that reach `numbers` other than through a comparison or `floor`."""
    reaching_nodes = set(numbers)
    sites: list[int] = []
    for node in reversed(sort_topologically(numbers)):
        if node not in reaching_nodes or node.is_boolean:
            continue
        if node in trace.origin_sites:
            sites += trace.origin_sites[node]
        elif node.opcode is not Opcode.FLOOR:
            reaching_nodes.update(arg for arg in node.args if isinstance(arg, IrNode))
    return sites


def _infer_call(
    trace: Trace, call: Value, is_selected: Scalar, trace_step: StepTracingFunction
) -> list[Distribution]:
    """Return the possible posteriors of `call`, which has no variables. Report errors where `is_selected`."""
    is_uniform = is_shared(trace, call)
    if trace.host.has_data:
        is_repeated = trace.inlined_depth > 0 or trace.state.get_active_loops() or not is_uniform
        if (
            is_repeated
            and detach_value(call)[1]
            and (posterior := _inline_call(trace, call, is_selected, trace_step))
        ):
            return [posterior]
        call = copy_value(call, partial(_specialize_leaf, trace))
    result = trace.host.infer_nested(trace, detach_value(call)[0])
    _record_result(trace, result, is_selected)
    make_unknown = partial(_make_unknown, trace, is_uniform)
    posteriors = [attach_value(trace.builder, shape, make_unknown) for shape in result.posteriors]
    return [
        Distribution(posterior.tag._replace(span_index=trace.span_index), *posterior.components)
        for posterior in posteriors
        if isinstance(posterior, Distribution)
    ]


def _specialize_leaf(trace: Trace, leaf: Value) -> Value:
    """Return `leaf` as a literal. A sequence from the data stays a cell, with a literal index."""
    if isinstance(leaf, Cell) and trace.specialize_on(leaf.kind >= 0.0):
        return Cell.from_index(trace.builder, trace.specialize_on(leaf.cell_index, ()))
    if not isinstance(leaf, (Cell, IrNode)):
        return leaf
    literal = specialize_key(trace, leaf)
    is_integer = isinstance(literal, float) and literal.is_integer() and abs(literal) < 2.0**53
    return int(literal) if isinstance(literal, float) and is_integer else literal


def _record_result(trace: Trace, result: NestedResult, is_selected: Scalar) -> None:
    """Add the error, the samples and the warnings of `result` to `trace`."""
    if not result.posteriors:
        is_other_call = build_expression(Opcode.NOT, is_selected)
        trace.require_condition(is_other_call, result.error_message, code=result.error_code)
    if result.sampled_sites is not None:
        # The event without a site keeps a method from enumerating the nested model's sites in the outer one.
        trace.draws += [
            (SampleEvent(sites, None), trace.span_index) for sites in (frozenset(), result.sampled_sites)
        ]
    trace.warnings += result.warnings
    trace.is_single_use |= not result.is_reusable


def _inline_call(
    trace: Trace, call: Value, is_selected: Scalar, trace_step: StepTracingFunction
) -> Distribution | None:
    """Trace `call` into the step and return its posterior, or return None unless it is exact in one step."""
    if trace.inlined_depth >= MAX_INLINED_DEPTH:
        return None
    inner = Trace(trace.bytecode, make_nested_settings(trace.settings), trace.host, trace.builder)
    inner.inlined_call, inner.inlined_depth = copy_value(call), trace.inlined_depth + 1
    inner.specialized_values = dict(trace.specialized_values)
    inner.origin_sites = trace.origin_sites
    try:
        transition = trace_step(inner)
    except RestartRun:
        return None
    if transition.boundary_kind != "finished" or inner.draws:
        return None
    posterior = describe_posterior(inner, inner.state.result, trace.span_index)
    if posterior is None:
        return None
    trace.guards += inner.guards
    trace.specialized_values |= inner.specialized_values
    trace.speculations += inner.speculations
    trace.is_single_use |= inner.is_single_use
    is_running = build_expression(Opcode.AND, trace.mask, is_selected)
    zero_evidence_check = RuntimeCheck(
        not_(inner.alive_mask), trace.span_index, ZERO_EVIDENCE_MESSAGE, "bad-infer"
    )
    for check in (*inner.runtime_checks, zero_evidence_check):
        violation = build_expression(Opcode.AND, is_running, check.condition)
        trace.add_runtime_check(violation, check._replace(condition=trace.alive_mask))
    return posterior


def _merge_posteriors(
    trace: Trace, posteriors: Sequence[Distribution], variables: tuple[Var, ...]
) -> Distribution | None:
    """Return the one of `posteriors` at each joint value of `variables`, or None if they need a sample."""
    first = posteriors[0]
    if estimate := next((posterior for posterior in posteriors if posterior.has_unknown_width), None):
        if trace.specialize_on(trace.make_unknown() > 0.0):
            return None
        unknowns = (
            Table(variables, [trace.make_unknown() for _ in posteriors]) for _ in range(AbstractVector.WIDTH)
        )
        return Distribution(estimate.tag, estimate.components[0], tuple(unknowns))
    if all(posterior.tag.family == FINITE_FAMILY for posterior in posteriors):
        supports = [get_outcomes(trace, posterior) for posterior in posteriors]
        outcomes, indices = index_distinct_values([*support for support, _ in supports])
        columns: list[list[IrValue]] = [[0.0] * len(posteriors) for _ in outcomes]
        entries = [(row, p) for row, (_, probabilities) in enumerate(supports) for p in probabilities]
        for index, (row, probability) in zip(indices, entries, strict=True):
            columns[index][row] += get_number(probability)
        return make_finite_posterior(
            trace.span_index, outcomes, [make_table(variables, column) for column in columns]
        )
    signatures = {(posterior.tag.family, len(posterior.components)) for posterior in posteriors}
    if len(signatures) > 1 or first.tag.family == EMPIRICAL_FAMILY:
        return None
    merger = make_indexed_merger(trace, Table(variables, range(len(posteriors))))
    try:
        components = merger([posterior.components for posterior in posteriors])
    except MergeError:
        return None
    assert isinstance(components, tuple)
    return Distribution(first.tag, *components)
