"""Reads, copies and joins the checker's lists of unknown length.

Such a list has `summary_elements`: values that together represent every item before its known last `items`.
A list inside a summary element represents many lists. A *singleton* list is reachable without passing through
a summary element, so it represents exactly one.
"""

from collections import Counter
from collections.abc import Iterable

from planppl.bytecode.constants import CompoundValue
from planppl.diagnostics import NO_SPAN
from planppl.ir.dataflow import IrNode, IrValue
from planppl.symbolic.abstract_values import UnkE
from planppl.symbolic.expressions import Expression, Scalar, Var, collect_sorted_variables, collect_variables
from planppl.symbolic.substitution import rename_variables
from planppl.tracer.core.state import CallFrame, MaskedPath, ProgramState
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.traversal import find_lists, walk_values
from planppl.tracer.core.values import (
    SCALAR_TYPES,
    SUMMARY_LIST,
    UNKNOWN_WIDTH,
    Cell,
    ListValue,
    Value,
    get_scalar,
    make_compound_value,
)
from planppl.tracer.operations.merging import make_conditional_merger


def find_singleton_lists(state: ProgramState) -> set[ListValue]:
    """Return the lists that `state` reaches without passing through a summary element."""
    values = walk_values(state.iterate_roots(), include_summaries=False)
    return {value for value in values if isinstance(value, ListValue)}


def find_owned_lists(element: Value, singletons: set[ListValue]) -> list[ListValue]:
    """Return the lists that the summary `element` reaches without passing through any of `singletons`."""
    values = walk_values([element], opaque_lists=singletons)
    return [value for value in values if isinstance(value, ListValue) and value not in singletons]


def read_summary_elements(trace: Trace, summary: ListValue) -> list[Value]:
    """Return the values that a read of the list `summary` may produce.

    Two reads may produce different items, so the summary elements are copied. At a span in
    `exact_list_spans` the result has at most one value, and the checker explores each choice of it.
    """
    singletons = find_singleton_lists(trace.state) if find_lists(summary.summary_elements) else set()
    if trace.span_index not in trace.settings.exact_list_spans:
        copies = [
            _ValueCopier(trace, singletons, trace.span_index).copy_value(element)
            for element in summary.summary_elements * 2
        ]
        return [*summary.items, *copies]
    options = [*summary.items, *summary.summary_elements]
    if not options:
        return []
    index = int(trace.specialize_on(trace.make_unknown(), range(len(options))))
    if index < len(summary.items):
        return [options[index]]
    return [_materialize_element(trace, options[index], singletons)]


def _materialize_element(trace: Trace, element: Value, singletons: set[ListValue]) -> Value:
    """Return a mutable copy of the summary `element`, and add it to each list that may contain it."""
    copier = _ValueCopier(trace, singletons)
    item = copier.copy_value(element)
    copied_lists = copier.list_copies.keys() - singletons
    for container in dict.fromkeys(find_lists(trace.state.iterate_roots())):
        if container in singletons:
            aliases = [
                candidate
                for candidate in container.summary_elements
                if not copied_lists.isdisjoint(find_owned_lists(candidate, singletons))
            ]
            container.summary_elements = [*container.summary_elements, *map(copier.copy_value, aliases)]
    return item


def join_values(trace: Trace, first: Value, second: Value) -> Value:
    """Return a value that represents both `first` and `second`, or raise `MergeError`.

    Where they contain different lists, the result contains a new one.
    """
    merger = make_conditional_merger(trace, trace.make_unknown() > 0.0)
    merger.may_link_variables = False
    return merger([first, second])


def approximate_list_reduction(trace: Trace, sequence: Value) -> Scalar | None:
    """Return an `UnkE` for a sum or a test over `sequence`, so that the checker need not analyze a loop.

    Return None unless `sequence` is a summarized list of scalars that depend on finite variables only.
    """
    if not (isinstance(sequence, ListValue) and sequence.summary_elements):
        return None
    items = sequence.summary_elements + sequence.items
    scalars = [trace.graph.substitute_samples(item) for item in items if isinstance(item, SCALAR_TYPES)]
    variables = collect_variables(scalars)
    if variables and all(variable.domain for variable in variables) and len(scalars) == len(items):
        elements = list(map(get_scalar, read_summary_elements(trace, sequence)))
        return UnkE.build_expression([*elements, trace.make_unknown(False)], trace.span_index)
    return None


def smash_list(trace: Trace, summary: ListValue) -> None:
    """Move the `items` of the list `summary` into its summary elements, and make its length unknown."""
    summary.summary_elements = summary.summary_elements + summary.items
    summary.items = []
    summary.prefix_length = trace.make_unknown()
    if summary.abstraction_kind == UNKNOWN_WIDTH:
        summary.abstraction_kind = ""


def copy_folded_frame(trace: Trace, state: ProgramState, frame: CallFrame) -> CallFrame:
    """Return a frame for one more of the calls that the folded `frame` represents.

    The copy shares each list that `state` also references from outside `frame`.
    """
    frame_references = Counter(find_lists(value for path in frame.paths for value in path.registers))
    all_references = Counter(find_lists(state.iterate_roots()))
    shared_lists = [target for target, count in frame_references.items() if all_references[target] > count]
    copier = _ValueCopier(trace, shared_lists)
    paths = [
        MaskedPath(path.pc, path.mask, list(map(copier.copy_value, path.registers))) for path in frame.paths
    ]
    return CallFrame(frame.function, paths)


class _ValueCopier:
    """Copy abstract values deeply, with fresh variables and fresh unknown numbers.

    `shared_lists` are not copied. A `span_index` other than `NO_SPAN` becomes the `copy_span_index` of each
    list copy, so that a mutation of the copy restarts the analysis with exact lists at that span.
    """

    def __init__(self, trace: Trace, shared_lists: Iterable[ListValue], span_index: int = NO_SPAN) -> None:
        self.trace = trace
        self.span_index = span_index
        self.variable_copies: dict[Var, Var] = {}
        self.list_copies = {shared: shared for shared in shared_lists}

    def copy_value(self, value: Value) -> Value:
        """Return a copy of `value`, whose variables depend on each other as the originals do."""
        graph = self.trace.graph
        nested_values = walk_values([value], opaque_lists=self.list_copies)
        expressions = (nested for nested in nested_values if isinstance(nested, Expression))
        for variable in collect_sorted_variables(map(graph.substitute_samples, expressions)):
            if variable not in self.variable_copies:
                self._copy_variable(variable)
        return self._copy_structure(value)

    def _copy_variable(self, variable: Var) -> None:
        graph = self.trace.graph
        node = graph.nodes[variable]
        parameters = (rename_variables(parameter, self.variable_copies) for parameter in node.params)
        copy = graph.add_node(node.with_params(parameters), variable.sites)
        copy.is_summary = bool(variable.domain)
        copy.conditional_parents = variable.conditional_parents
        self.variable_copies[variable] = copy

    def _copy_structure(self, value: Value) -> Value:
        """Return a copy of `value`, whose variables must already be in `variable_copies`."""
        value = self.trace.graph.substitute_samples(value)
        if isinstance(value, Expression):
            return rename_variables(value, self.variable_copies)
        if isinstance(value, IrNode):
            return self._copy_number(value)
        if isinstance(value, Cell):
            return Cell.from_index(self.trace.builder, self._copy_number(value.cell_index))
        if isinstance(value, tuple):
            return tuple(map(self._copy_structure, value))
        if isinstance(value, CompoundValue):
            return make_compound_value(type(value), value.tag, map(self._copy_structure, value.components))
        return self._copy_list(value) if isinstance(value, ListValue) else value

    def _copy_number(self, number: IrValue) -> IrValue:
        """Return a literal `number` itself, or else a fresh unknown of the same type and uniformity."""
        if not isinstance(number, IrNode):
            return number
        unknown = self.trace.make_unknown(number.is_uniform)
        return unknown > 0.0 if number.is_boolean else unknown

    def _copy_list(self, source: ListValue) -> ListValue:
        if source.abstraction_kind == SUMMARY_LIST:  # it already represents any number of lists
            source.copy_span_index = max(source.copy_span_index, self.span_index)
            return source
        if source in self.list_copies:
            return self.list_copies[source]
        keys = None if source.keys is None else list(source.keys)
        copy = self.trace.allocate_list([], source.is_array, keys)
        self.list_copies[source] = copy  # before the items, which may refer to `source`
        copy.items = list(map(self._copy_structure, source.items))
        copy.summary_elements = list(map(self._copy_structure, source.summary_elements))
        copy.prefix_length = None if source.prefix_length is None else self.trace.make_unknown()
        copy.abstraction_kind = source.abstraction_kind
        copy.copy_span_index = source.copy_span_index if self.span_index == NO_SPAN else self.span_index
        return copy
