"""The output of a `yield` or of the model's result: a layout, and the distribution of each of its leaves."""

from collections.abc import Iterator
from copy import copy
from itertools import count

from planppl.ir.dataflow import INF, IrNode, IrValue, is_uniform, not_, or_
from planppl.ir.operations import Opcode
from planppl.symbolic.expressions import (
    Scalar,
    build_expression,
    collect_operations,
    collect_variables,
    is_number,
)
from planppl.symbolic.graph import SymbolicGraph
from planppl.symbolic.marginals import MarginalSolver
from planppl.symbolic.normalization.shapes import ShapeExtractor
from planppl.tracer.core.dict_keys import format_key
from planppl.tracer.core.errors import ProgramError
from planppl.tracer.core.output_layouts import (
    CellLayout,
    DictLayout,
    JointLayout,
    ListLayout,
    LiteralLayout,
    NumberLayout,
    OpaqueLayout,
    OutputLayout,
    ReferenceLayout,
    get_reference_tag,
    has_references,
)
from planppl.tracer.core.output_records import MarginalSubgraph, Output
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.traversal import MAX_VALUE_COUNT, ValueLimitExceeded, walk_values
from planppl.tracer.core.type_checks import describe_type
from planppl.tracer.core.values import SCALAR_TYPES, Cell, Distribution, Function, ListValue, Value, View
from planppl.tracer.operations.log_domain import stabilize_logarithms
from planppl.tracer.operations.mathematics import is_wrapped_angle
from planppl.tracer.operations.missing_values import require_computed_value
from planppl.tracer.operations.sequences import get_items, get_length, is_streamed, require_all_items
lazy from planppl.compiler.analysis.reported_expressions import find_reported_expressions
lazy from planppl.tracer.interpreter.output_statistics import (
    add_outcome_indicators,
    build_joint_layout,
    needs_components_for_probabilities,
)

# The tag of an output is one of these or, for an item of a history, the id of that history.
YIELD_TAG = -1
RESULT_TAG = -2

# Levels of nesting in an output. The limit also stops the traversal of a list that contains itself.
MAX_OUTPUT_DEPTH = 100


def is_computing_output(trace: Trace) -> bool:
    """Return whether the value of the running instruction reaches only a `yield` or the model's result.

    A branch there needs no sample of its condition: it becomes a select, which the output evaluates.
    """
    expressions = find_reported_expressions(trace.bytecode)
    for frame in reversed(trace.state.frames[1:]):
        span_index = frame.get_span_index()
        if span_index < 0:  # in the prelude
            return False
        span = trace.bytecode.spans[span_index]
        expression = next((item for item in expressions if item.contains_span(span)), None)
        if expression is None or not expression.is_returned:
            return expression is not None
    return len(trace.state.frames) > 1


def flatten_value(
    trace: Trace, root: Value, with_histories: bool = False, referring_scalars: list[Scalar] | None = None
) -> tuple[OutputLayout, list[Scalar]]:
    """Return the layout of `root`, and the leaves that the layout refers to by index.

    A data cell has two leaves, its kind and its value. If `with_histories`, the items on the tape stay there
    and the layout holds their range. A scalar with references then has no leaf, and is appended to
    `referring_scalars`.
    """
    leaves: list[Scalar] = []
    value_counter = count()
    referring_scalars = [] if referring_scalars is None else referring_scalars

    def build_layout(value: Value, depth: int) -> OutputLayout:
        if depth > MAX_OUTPUT_DEPTH:
            raise ProgramError(
                f"a reported value is limited to {MAX_OUTPUT_DEPTH} levels, and cannot contain itself",
                "too-deep",
            )
        if next(value_counter) > MAX_VALUE_COUNT:
            raise ValueLimitExceeded
        leaf_index = len(leaves)
        value = require_computed_value(trace, value)
        if isinstance(value, (int, float)):
            return LiteralLayout(value)
        if isinstance(value, SCALAR_TYPES):
            scalar = trace.graph.substitute_samples(value)
            if with_histories and trace.find_references([scalar]):
                referring_scalars.append(scalar)
                return ReferenceLayout(get_reference_tag(len(referring_scalars) - 1))
            return flatten_scalar(trace, scalar, leaves)
        if isinstance(value, Cell):
            leaves.extend((value.kind, value.value))
            return CellLayout(leaf_index)
        if value is None or isinstance(value, str):
            return OpaqueLayout(value)
        if isinstance(value, (tuple, View)):
            return ListLayout(tuple(build_layout(item, depth + 1) for item in get_items(trace, value)), None)
        if isinstance(value, (Function, Distribution)) and trace.settings.nested_call is not None:
            return OpaqueLayout(None)  # a nested model's output only steers its inference
        if not isinstance(value, ListValue):
            raise ProgramError(
                f"{describe_type(value)} cannot be reported: report numbers, in lists, tuples or dicts",
                "type-error",
            )
        if not with_histories or value.padding is not None:
            require_all_items(value)
        item_layouts = tuple(build_layout(item, depth + 1) for item in value.items)
        if value.keys is not None:
            return DictLayout(item_layouts, tuple(map(format_key, value.keys)))
        return ListLayout(item_layouts, value.history_range)

    return build_layout(root, 0), leaves


def flatten_scalar(trace: Trace, scalar: Scalar, leaves: list[Scalar]) -> NumberLayout:
    """Append `scalar` to `leaves`, with the further leaves that its summary needs, and return its layout."""
    leaf_index = len(leaves)
    leaves.append(scalar)
    if is_angle := is_wrapped_angle(scalar):
        leaves.extend(build_expression(opcode, scalar) for opcode in (Opcode.COS, Opcode.SIN))
    elif trace.settings.reports_probabilities:
        return add_outcome_indicators(leaves)
    return NumberLayout(leaf_index, is_angle)


def find_referring_scalars(trace: Trace, result: Value) -> list[Scalar]:
    """Return the scalars of `result` that have references, in the order of their tags."""
    scalars: list[Scalar] = []
    flatten_value(trace, result, with_histories=True, referring_scalars=scalars)
    return scalars


def materialize_varying_views(trace: Trace, root: Value) -> Value:
    """Return `root` with a list for each view whose length is varying, so that the shape holds it."""

    def is_varying_view(value: Value) -> bool:
        return isinstance(value, View) and not is_streamed(value) and not is_uniform(get_length(trace, value))

    def materialize_views(value: Value) -> Value:
        if is_varying_view(value):
            return trace.allocate_list(map(materialize_views, get_items(trace, value)))
        if isinstance(value, ListValue):
            list_copy = copy(value)
            list_copy.items = list(map(materialize_views, value.items))
            return list_copy
        return tuple(map(materialize_views, value)) if isinstance(value, tuple) else value

    return materialize_views(root) if any(map(is_varying_view, walk_values([root]))) else root


def extract_marginal_subgraph(
    graph: SymbolicGraph, leaves: list[Scalar]
) -> tuple[MarginalSubgraph, tuple[IrValue, ...]]:
    """Return the shape of `leaves` and their ancestors in `graph`, and its uniform and then varying slots."""
    ancestor_graph = SymbolicGraph(graph.builder)
    ancestor_graph.nodes = {var: graph.nodes[var] for var in graph.find_ancestors(collect_variables(leaves))}
    extractor = ShapeExtractor(ancestor_graph)
    variable_shapes = extractor.extract_variables()
    graph_shape = extractor.extract_graph()
    leaf_shapes = tuple(extractor.extract_scalar(leaf, extractor.store_keeping_literals) for leaf in leaves)
    uniform_values, varying_values = extractor.uniform_values, extractor.varying_values
    subgraph = MarginalSubgraph(
        variable_shapes, graph_shape, leaf_shapes, len(uniform_values), len(varying_values)
    )
    return subgraph, (*uniform_values, *varying_values)


def _compute_leaf_moments(
    solver: MarginalSolver, leaves: list[Scalar]
) -> tuple[tuple[IrValue, IrValue], ...] | None:
    """Return the moments of each of `leaves`, or None if any leaf has no closed form."""
    leaf_moments = []
    for leaf in leaves:
        moments = solver.compute_moments(leaf)
        if moments is None:
            return None
        leaf_moments.append(moments)
    return tuple(leaf_moments)


def build_output(trace: Trace, value: Value, tag: int) -> Output:
    """Return the output of `value` under `tag`.

    It includes the marginal subgraph if the moments have no closed form or may be infinite, or if the
    settings request it.
    """
    layout, leaves = flatten_value(trace, value, with_histories=tag == RESULT_TAG)
    settings = trace.settings
    is_joint = settings.reports_covariance and tag in (YIELD_TAG, RESULT_TAG)
    graph, leaves = trace.graph.resolve_outputs(leaves, tag != YIELD_TAG, is_joint)
    leaves = list(map(stabilize_logarithms, leaves))
    first_node_index = len(trace.builder.interned_nodes)
    solver = MarginalSolver(graph, leaves)
    moments = _compute_leaf_moments(solver, leaves)
    has_exp = has_references(layout) or any(
        operation.opcode == Opcode.EXP
        or (operation.opcode == Opcode.POW and not is_number(operation.args[1]))
        for operation in collect_operations(leaves)
    )
    variances = [variance for _, variance in moments or ()]
    conditions = list(_iterate_infinity_conditions(variances, first_node_index))
    conditions += [not_(variance < INF) for variance in variances if has_exp]  # it may overflow
    # Only a uniform condition can be a guard. A result can afford its subgraph in any case.
    may_be_infinite = or_(
        *(condition if is_uniform(condition) else tag == RESULT_TAG for condition in conditions)
    )
    needs_subgraph = settings.reports_probabilities and needs_components_for_probabilities(solver, leaves)
    if is_joint:
        layout, pair_moments = build_joint_layout(solver, layout, leaves, moments, tag == YIELD_TAG)
        needs_subgraph |= isinstance(layout, JointLayout) and layout.pair_start is None
        moments = moments and (*moments, *pair_moments)
    may_export = needs_subgraph or settings.keeps_marginal_subgraphs or may_be_infinite is not False
    if moments is not None and not may_export:
        return Output(tag, trace.span_index, layout, moments, None, (), False, has_exp)
    subgraph, exports = extract_marginal_subgraph(graph, leaves)
    return Output(
        tag, trace.span_index, layout, moments, subgraph, exports, may_be_infinite, has_exp, needs_subgraph
    )


def _iterate_infinity_conditions(variances: list[IrValue], first_node_index: int) -> Iterator[IrValue]:
    """Yield the conditions under which a family's formula for one of `variances` is infinite or NaN.

    Those formulas are the nodes from `first_node_index` on. Most have no such case, and so need no guard.
    """

    def is_infinite(value: IrValue) -> bool:
        return not isinstance(value, IrNode) and not value < INF

    pending, visited = list(variances), set[IrNode]()
    while pending:
        node = pending.pop()
        if not isinstance(node, IrNode):
            if is_infinite(node):
                yield True
        elif node.creation_index >= first_node_index and not node.is_boolean and node not in visited:
            visited.add(node)
            if node.opcode != Opcode.SELECT:
                pending += node.args
                continue
            condition, if_true, if_false = node.args
            for arm, arm_condition in (if_true, condition), (if_false, not_(condition)):
                if is_infinite(arm):
                    yield arm_condition
                else:
                    pending.append(arm)
