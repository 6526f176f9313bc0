"""Bound the size of the graph: marginalize dead variables, and replace growing sums by new variables.

A variable is *dead* if neither the program state nor the engine refers to it.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain

from planppl.distributions import FAMILIES
from planppl.ir.dataflow import INF, IrNode
from planppl.ir.operations import Opcode
from planppl.symbolic.expressions import (
    Affine,
    Apply,
    Expression,
    Scalar,
    Table,
    Var,
    collect_operations,
    collect_variables,
    make_variable_reference,
    match_single_variable,
)
from planppl.symbolic.graph import SymbolicGraph
from planppl.symbolic.hoisting import merge_nodes, reverse_edge
from planppl.symbolic.nodes import Node, Refusal
from planppl.symbolic.normal_forms import flatten_to_affine, is_masked_select, is_unbounded_choice
lazy from planppl.symbolic import dense_gaussians, finite_tables
lazy from planppl.symbolic.normalization.masked_choices import simplify_masked_choice

# A dead variable with more children is kept unless they are already densely connected, because eliminating it
# adds an edge between each pair of them.
MAX_SPARSE_CHILDREN = 16
# The number of values of a finite sum that may become a variable. Its tables grow with the square of this.
MAX_SUM_DOMAIN_SIZE = 64


def eliminate_dead_variables(graph: SymbolicGraph, live_variables: Iterable[Var]) -> None:
    """Marginalize each variable outside `live_variables` that swaps can move past all of its children."""
    retained_variables = graph.find_retained_variables(set(live_variables))
    dead_variables = [var for var in graph.nodes if var not in retained_variables]
    if not dead_variables:
        return
    children = _find_children(graph, dead_variables)
    if leaves := graph.marginalize_dense_group(children):
        for leaf in leaves:
            _remove_leaf(graph, leaf)
        eliminate_dead_variables(graph, retained_variables)
        return
    for var in reversed(dead_variables):
        ordered_children = sorted(children[var], key=lambda child: child.topological_index)
        updates = _swap_with_children(graph, var, ordered_children)
        if updates is None:
            continue
        for updated_var, node in updates.items():
            for parent in children.keys() & graph.nodes[updated_var].parents.keys():
                children[parent].discard(updated_var)
            graph.nodes[updated_var] = node
            if updated_var is not var:
                for parent in children.keys() & node.parents.keys():
                    children[parent].add(updated_var)
        _remove_leaf(graph, var)


def _find_children(graph: SymbolicGraph, variables: Iterable[Var]) -> dict[Var, set[Var]]:
    children: dict[Var, set[Var]] = {var: set() for var in variables}
    for var, node in graph.nodes.items():
        for parent in children.keys() & node.parents.keys():
            children[parent].add(var)
    return children


def _remove_leaf(graph: SymbolicGraph, leaf: Var) -> None:
    """Remove `leaf` from `graph`. If the tape refers to it, log its distribution given its parents."""
    node = graph.nodes.pop(leaf)
    graph.marginalized_sites |= leaf.sites
    if leaf in graph.taped_variables:
        del graph.taped_variables[leaf]
        graph.taped_variables.update(node.parents)
        graph.elimination_log.append((leaf, node))


def _swap_with_children(graph: SymbolicGraph, var: Var, children: Sequence[Var]) -> dict[Var, Node] | None:
    """Return the nodes of `var` and its `children` once it is a leaf, or None if it must stay a parent."""
    node = graph.nodes[var]
    has_many_children = len(children) > MAX_SPARSE_CHILDREN
    if has_many_children and not dense_gaussians.are_densely_connected(graph.nodes, children):
        return None
    edge_count = sum(len(graph.nodes[child].parents) for child in children)
    if var.domain and len(children) == edge_count > 1:
        return None  # a fork in a tree: the sizes of the children's tables would multiply
    updates = {}
    for child in children:
        child_node = graph.nodes[child]
        if not ((node.is_gaussian and child_node.is_gaussian) or (var.domain and child.domain)):
            return None
        swap = reverse_edge(var, node, child_node)
        if isinstance(swap, Refusal):
            return None
        updates[child] = swap.marginal
        if child is not children[-1] or var in graph.taped_variables:  # only the tape uses the last posterior
            node = swap.posterior(make_variable_reference(child))
    updates[var] = node
    return updates


def introduce_sum_variables(graph: SymbolicGraph, scalars: Iterable[Scalar]) -> dict[Scalar, Scalar]:
    """Return a replacement for each of the live `scalars` that would otherwise grow with each data row.

    A replacement is a variable that this function adds to `graph`, or an equivalent smaller expression.
    """
    variables_by_expression = {
        scalar: collect_variables([scalar]) for scalar in scalars if isinstance(scalar, Expression)
    }
    variable_sets = variables_by_expression.values()
    # These stay live in any case, so a new variable for a sum of them would only enlarge the graph.
    standalone_variables = {var for variables in variable_sets if len(variables) == 1 for var in variables}
    use_counts = Counter(chain(*variable_sets, *(node.parents for node in graph.nodes.values())))
    replacements: dict[Scalar, Scalar] = {}
    for expression, variables in variables_by_expression.items():
        replacement: Scalar | None = None
        if (
            isinstance(expression, Apply)
            and len(variables) == 1
            and len(collect_operations([expression])) > 1
        ):
            if graph.have_common_scale(variables) or graph.is_deferred_sum(expression):
                replacement = flatten_to_affine(expression)
        elif not standalone_variables.issuperset(variables):
            is_only_use = all(
                use_counts[var] == 1 and var not in graph.taped_variables and graph.is_unlinked(var)
                for var in variables
            )
            replacement = _replace_by_variable(graph, expression, is_only_use)
        if replacement is None and isinstance(expression, Apply) and _has_several_choices(expression):
            replacement = simplify_masked_choice(expression)
        if replacement is not None:
            replacements[expression] = replacement
    return replacements


def _has_several_choices(expression: Apply) -> bool:
    return sum(map(is_masked_select, collect_operations([expression]))) > 1


def _replace_by_variable(graph: SymbolicGraph, expression: Expression, is_only_use: bool) -> Scalar | None:
    """Add a variable that can replace `expression` to `graph`, and return a reference to it, or None.

    `is_only_use` says that nothing else refers to the variables of `expression`.
    """
    node = None
    if graph.merges_gaussians or is_unbounded_choice(expression):
        if isinstance(expression, Table):
            node = _build_deterministic_finite_node(graph, expression)
        else:
            node = _build_deterministic_gaussian_node(graph, expression)
    if node is None and is_only_use:
        node = _merge_choice_nodes(graph, expression)
    if node is None:
        return None
    sites = frozenset[int]().union(*(var.sites for var in expression.variables))
    return make_variable_reference(graph.add_node(node, sites))


def _build_deterministic_finite_node(graph: SymbolicGraph, table: Table) -> Node | None:
    """Return the node of a variable that equals `table`, if that has few values and all are literals."""
    values = {entry for entry in table.entries if not isinstance(entry, IrNode) and entry == entry}  # no NaN
    if len(values) > MAX_SUM_DOMAIN_SIZE or not values.issuperset(table.entries):
        return None
    if not all(_has_tabular_parameters(graph.nodes[var]) for var in table.variables):
        return None
    graph.reject_forest_assumption()
    domain = tuple(sorted(values))
    log_indicators = (
        Table(table.variables, [0.0 if entry == value else -INF for entry in table.entries])
        for value in domain
    )
    return Node(finite_tables.LOG_CATEGORICAL, *log_indicators, domain=domain)


def _build_deterministic_gaussian_node(graph: SymbolicGraph, expression: Affine | Apply) -> Node | None:
    """Return the node of a variable that equals `expression`, if that is affine in Gaussians."""
    if graph.is_deferred_sum(expression):
        return Node("Gaussian", expression, 0.0)
    mean = flatten_to_affine(expression)
    if mean is None or not all(graph.nodes[var].is_gaussian for var in expression.variables):
        return None
    if isinstance(expression, Affine) or graph.have_common_scale(expression.variables):
        return Node("Gaussian", mean, 0.0)
    return None


def _merge_choice_nodes(graph: SymbolicGraph, choice: Scalar) -> Node | None:
    """Return the distribution of a masked `choice` among variables of one family, such as a reset creates.

    The result is independent of those variables, so nothing else may refer to them.
    """
    if var := match_single_variable(choice):
        node = graph.nodes[var]
        return node if node.family_name in FAMILIES and (node.domain or not node.parents) else None
    if not isinstance(choice, Apply) or choice.opcode != Opcode.SELECT:
        return None
    mask, true_arm, false_arm = choice.args
    if not isinstance(mask, IrNode):
        return None
    if_true = _merge_choice_nodes(graph, true_arm)
    if_false = _merge_choice_nodes(graph, false_arm)
    if if_true is None or if_false is None or if_true.domain != if_false.domain:
        return None
    if if_true.domain:
        can_merge = _has_tabular_parameters(if_true) and _has_tabular_parameters(if_false)
    else:
        can_merge = if_true.family_name == if_false.family_name and len(if_true.params) == len(
            if_false.params
        )
    return merge_nodes(mask, if_true, if_false) if can_merge else None


def _has_tabular_parameters(node: Node) -> bool:
    return finite_tables.get_tabular_parameters(node) is not None
