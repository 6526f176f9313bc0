"""Signatures: hashable abstractions of values that omit unknown numbers and the identities of variables.

Widening keeps one representative of the values that have the same signature.
"""

from planppl.bytecode.constants import CompoundValue
from planppl.ir.dataflow import IrNode, is_literal
from planppl.symbolic.expressions import (
    Affine,
    Apply,
    Expression,
    Var,
    collect_operations,
    collect_variables,
    match_single_variable,
)
from planppl.symbolic.graph import SymbolicGraph
from planppl.symbolic.normal_forms import match_monomial
from planppl.tracer.core.traversal import find_expressions
from planppl.tracer.core.values import Cell, ListValue, Value

# Levels of containers, below which a value is compared by identity. A list may contain itself.
MAX_NESTING_DEPTH = 6


def compute_item_signature(graph: SymbolicGraph, item: Value) -> object:
    """Return the signature of the list item `item`, with the edges of its variables in `graph`.

    Items with equal signatures have the same edges among their own variables, and the same other parents.
    """
    references = [*collect_variables([expression]) for expression in find_expressions([item])]
    local_indices: dict[Var, object] = {var: index for index, var in enumerate(dict.fromkeys(references))}
    edges = tuple(
        (local_indices[var], *(local_indices.get(parent, parent) for parent in graph.nodes[var].parents))
        for var in references
    )
    return compute_value_signature(graph, item), edges


def compute_value_signature(graph: SymbolicGraph, value: Value, depth: int = 0) -> object:
    """Return the signature of `value`, which is nested in `depth` containers."""
    if isinstance(value, Expression):
        variable_signatures = frozenset(_compute_variable_signature(graph, var) for var in value.variables)
        return _compute_expression_signature(value), variable_signatures, len(list(value.variables)) > 1
    if isinstance(value, IrNode):
        return IrNode, value.is_uniform, value.is_boolean
    if isinstance(value, Cell):
        return Cell, compute_value_signature(graph, value.cell_index)
    if isinstance(value, (tuple, CompoundValue, ListValue)) and depth > MAX_NESTING_DEPTH:
        return id(value)
    if isinstance(value, ListValue):
        items = tuple(compute_value_signature(graph, item, depth + 1) for item in value.items)
        summary_elements = frozenset(
            compute_value_signature(graph, element, depth + 1) for element in value.summary_elements
        )
        keys = value.keys and tuple(value.keys)
        return ListValue, value.abstraction_kind, value.is_array, keys, items, summary_elements
    if isinstance(value, (tuple, CompoundValue)):
        tag, components = (None, value) if isinstance(value, tuple) else (value.tag, value.components)
        return type(value), tag, tuple(compute_value_signature(graph, item, depth + 1) for item in components)
    return type(value), value


def _compute_expression_signature(expression: Expression) -> object:
    """Return the properties of `expression` that the conjugacy rules distinguish."""
    if isinstance(expression, Apply):
        return frozenset(operation.opcode for operation in collect_operations([expression]))
    is_single_variable = match_single_variable(expression) is not None
    is_monomial = isinstance(expression, Affine) and match_monomial(expression) is not None
    return type(expression), is_single_variable, is_monomial


def _compute_variable_signature(graph: SymbolicGraph, var: Var) -> object:
    """Return the sites, domain and family of `var`, and the signature of each of its parameters."""
    node = graph.nodes[var]
    parameter_signatures: list[object] = []
    for param in node.params:
        if isinstance(param, Expression):
            parents = frozenset((parent.sites, graph.nodes[parent].family_name) for parent in param.variables)
            parameter_signatures.append((_compute_expression_signature(param), parents))
        else:
            parameter_signatures.append(is_literal(param, 0))
    return var.sites, var.domain, node.family_name, tuple(parameter_signatures)
