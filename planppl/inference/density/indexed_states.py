"""Keeps a list of independent Gaussian states symbolic, when the data select the item that a row updates.

Merging a new value into every item would make all of them dependent. Instead the selected item is *checked
out* as one new variable, whose mean and variance are selected by the index. At the end of the step it is
*checked in*: its marginal is written back under the same masks. That is exact if nothing else has used the
items meanwhile, and if the value is independent of the rest of the state. Both are verified.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from planppl.ir.dataflow import IrNode, IrValue, equal, select, sum_terms
from planppl.symbolic.expressions import (
    Affine,
    Var,
    collect_variables,
    get_affine_parts,
    is_number,
    make_variable_reference,
    match_single_variable,
    select_by_value,
)
from planppl.symbolic.nodes import Node
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.traversal import find_expressions
from planppl.tracer.core.values import ListValue, Value

# The length of a list up to which its items are merged as usual, which also suits dependent ones.
MAX_MERGED_STATES = 6


@dataclass
class _Checkout:
    index: IrNode
    items: list[Value]  # of the list, as references to `nodes`
    nodes: dict[Var, Node]
    value: IrValue | Affine


def _get_moments(node: Node | None) -> list[IrValue]:
    """Return the mean and the variance of `node` if it is a Gaussian with no parents, or else nothing."""
    is_root = node is not None and node.is_gaussian and not node.parents
    return [param for param in node.params if is_number(param)] if node and is_root else []


class IndexedStates:
    """Serves the subscripts of `trace`, and calls `abandon` if a checkout turns out not to be exact."""

    def __init__(self, trace: Trace, abandon: Callable[[], NoReturn]) -> None:
        self._trace = trace
        self._abandon = abandon
        self._checkouts: dict[ListValue, _Checkout] = {}

    def read_item(self, container: ListValue, index: IrNode) -> Value:
        """Return the item of `container` at the uniform `index`, or None if it is not a list of states."""
        has_variables = any(isinstance(item, Affine) for item in container.items)
        checkout = self._check_out(container, index) if has_variables else None
        return checkout.value if checkout else None

    def write_item(self, container: ListValue, index: IrNode, value: Value) -> bool:
        """Assign `value` at the uniform `index` if `container` is a list of states. Return whether it is."""
        is_state = isinstance(value, Affine) or container in self._checkouts
        if not is_state or not (checkout := self._check_out(container, index)):
            return False
        if not (isinstance(value, Affine) or is_number(value)):
            self._abandon()
        checkout.value = value
        self._hold_values()
        return True

    def _hold_values(self) -> None:
        self._trace.held_roots = [checkout.value for checkout in self._checkouts.values()]

    def _check_out(self, container: ListValue, index: IrNode) -> _Checkout | None:
        graph = self._trace.graph
        if container in self._checkouts and self._checkouts[container].index is not index:
            self._check_in(container)
        if container in self._checkouts:
            return self._checkouts[container]
        if len(container.items) <= MAX_MERGED_STATES or container.keys or container.prefix_length is not None:
            return None
        variables = [
            match_single_variable(item) if isinstance(item, Affine) else None for item in container.items
        ]
        moments = [
            [item, 0.0] if is_number(item) else _get_moments(graph.nodes.get(variable) if variable else None)
            for item, variable in zip(container.items, variables, strict=True)
        ]
        if not all(moments):
            return None
        # A number becomes a variable too, so that any other use of it shows at the check-in.
        for item_index, (variable, pair) in enumerate(zip(variables, moments, strict=True)):
            if not variable:
                variables[item_index] = variable = graph.add_node(Node("Gaussian", *pair), frozenset())
                container.items[item_index] = make_variable_reference(variable)
        nodes = {variable: graph.nodes[variable] for variable in variables if variable}
        indices = range(len(moments))
        selected = Node(
            "Gaussian", *(select_by_value(index, indices, column) for column in zip(*moments, strict=True))
        )
        value = make_variable_reference(
            graph.add_node(selected, frozenset({*variable.sites for variable in nodes}))
        )
        assert isinstance(value, Affine)
        self._checkouts[container] = checkout = _Checkout(index, list(container.items), nodes, value)
        self._hold_values()
        self._trace.deferred_checks.append(lambda: self._check_in(container))
        return checkout

    def _check_in(self, container: ListValue) -> None:
        if not (checkout := self._checkouts.pop(container, None)):
            return
        trace, graph = self._trace, self._trace.graph
        value = graph.substitute_samples(checkout.value)
        trace.eliminate_dead_variables()
        self._hold_values()
        if (
            trace.outputs
            or container.items != checkout.items
            or not (isinstance(value, Affine) or is_number(value))
        ):
            self._abandon()
        constant, terms = get_affine_parts(value)
        expressions = find_expressions([container, *trace.state.iterate_roots(), *trace.held_roots])
        use_counts = Counter([*collect_variables([expression]) for expression in expressions])
        use_counts.update([*graph.taped_variables, *[*node.parents for node in graph.nodes.values()]])
        moments = [_get_moments(graph.nodes.get(variable)) for variable in terms]
        are_items_unused = len(checkout.nodes) == len(checkout.items) and all(
            graph.nodes.get(variable) is node and use_counts[variable] == 1 and variable not in terms
            for variable, node in checkout.nodes.items()
        )
        if not (are_items_unused and all(moments)) or any(use_counts[variable] for variable in terms):
            self._abandon()
        pairs = list(zip(terms.values(), moments, strict=True))
        mean = constant + sum_terms(slope * term_mean for slope, (term_mean, _) in pairs)
        variance = sum_terms(slope * slope * term_variance for slope, (_, term_variance) in pairs)
        for item_index, (variable, node) in enumerate(checkout.nodes.items()):
            is_selected, (old_mean, old_variance) = equal(checkout.index, item_index), _get_moments(node)
            graph.nodes[variable] = Node(
                "Gaussian", select(is_selected, mean, old_mean), select(is_selected, variance, old_variance)
            )
