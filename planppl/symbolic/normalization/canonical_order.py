"""Give a large linear-Gaussian state the same shape after each step.

Without this, the shape would change on each data row, until the edges had filled in and all the initial
variables had been eliminated.

A variable's *role* is its position among the variables that the program state refers to. The canonical order
sorts the variables as the previous holders of their roles were sorted at the start of the step.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

from planppl.symbolic.expressions import Var, make_variable_reference, sort_variables
from planppl.symbolic.graph import SymbolicGraph
from planppl.symbolic.hoisting import is_linear_gaussian, reverse_edge
from planppl.symbolic.nodes import Swap
lazy from planppl.symbolic import dense_gaussians

# In variables. A smaller group soon reaches a fixed shape by itself. A larger one is normalized only if it is
# dense, because storing every edge takes quadratic space.
NORMALIZED_GROUP_SIZES = range(10, 200)
# Keeps the number of swaps that restore an order linear in the size of the group.
MAX_SWAPS_PER_VARIABLE = 4


def find_linear_gaussian_groups(
    graph: SymbolicGraph, links: Iterable[tuple[Var, Var]] = ()
) -> list[list[Var]]:
    """Return the connected components of `graph` that have only linear Gaussians, in topological order.

    A linear Gaussian has an affine mean and a known variance. Each pair in `links` counts as an edge.
    """
    component_by_variable = {var: [var] for var in graph.nodes}
    edges = ((var, parent) for var, node in graph.nodes.items() for parent in node.parents)
    for var, neighbor in chain(edges, links):
        smaller, larger = sorted((component_by_variable[var], component_by_variable[neighbor]), key=len)
        if smaller is not larger:
            larger += smaller
            component_by_variable.update(dict.fromkeys(smaller, larger))
    components = {id(component): component for component in component_by_variable.values()}
    return [
        sort_variables(component)
        for component in components.values()
        if all(is_linear_gaussian(graph.nodes[var]) for var in component)
    ]


class GaussianOrderNormalizer:
    """Record the order of the variables at the start of a step, and restore it at the end."""

    def __init__(self, graph: SymbolicGraph, roles: Sequence[Var]) -> None:
        """`roles` has the variables that the program state refers to, in the order of the references."""
        self.graph = graph
        self.initial_roles = roles
        self.initial_ranks = [var.topological_index for var in roles]
        self.initial_sites = [var.sites for var in roles]
        self.initial_node_count = len(graph.nodes)
        self.initial_edge_count = _count_edges(graph)

    def __call__(self, roles: Sequence[Var]) -> list[list[Var]]:
        """Restore the initial order of `roles`, and return the groups to store with every possible edge."""
        graph = self.graph
        if len(graph.nodes) != self.initial_node_count or len(roles) != len(self.initial_ranks):
            return []
        ranks = dict(zip(roles, self.initial_ranks, strict=True))
        previous_sites = dict(zip(roles, self.initial_sites, strict=True))
        has_changed = _count_edges(graph) != self.initial_edge_count
        # In a list of lags, a variable without edges gets those of a role when it shifts into that role.
        shifts = [pair for pair in zip(roles, self.initial_roles, strict=True) if graph.contains_all(pair)]
        groups = find_linear_gaussian_groups(graph, shifts if has_changed else ())
        groups = [group for group in groups if _should_normalize(graph, group)]
        for group in groups:
            if all(var in ranks for var in group):
                has_changed |= _restore_order(graph, group, ranks)
                _merge_sites(graph, group, previous_sites)
        if not has_changed:
            groups = [group for group in groups if len(graph.nodes[group[-1]].parents) == len(group) - 1]
        for group in groups:
            _tape_group(graph, group)
        return groups


def _tape_group(graph: SymbolicGraph, group: Sequence[Var]) -> None:
    """Tape all of the dense `group`, in its order, if any of it is taped, as elimination soon would."""
    if not graph.taped_variables.keys().isdisjoint(group):
        members = dict.fromkeys(group)
        graph.taped_variables = {var: None for var in graph.taped_variables if var not in members} | members


def _should_normalize(graph: SymbolicGraph, group: Sequence[Var]) -> bool:
    """Return whether `group` has a size in the normal range, or is larger and has half its possible edges."""
    if len(group) < NORMALIZED_GROUP_SIZES.stop:
        return len(group) in NORMALIZED_GROUP_SIZES
    edge_count = sum(len(graph.nodes[var].parents) for var in group)
    return len(group) ** 2 <= 4 * edge_count


def _count_edges(graph: SymbolicGraph) -> int:
    return sum(len(node.parents) for node in graph.nodes.values())


def _restore_order(graph: SymbolicGraph, group: list[Var], ranks: Mapping[Var, int]) -> bool:
    """Sort `group` in place by `ranks`, reversing edges as needed. Return whether the order changed."""
    inversion_count = sum(
        ranks[earlier] > ranks[var] for index, var in enumerate(group) for earlier in group[:index]
    )
    if not 0 < inversion_count <= MAX_SWAPS_PER_VARIABLE * len(group):
        return False
    nodes = graph.nodes
    target_order = sorted(group, key=ranks.__getitem__)
    dense_updates = dense_gaussians.reorder_variables(graph.builder, nodes, target_order)
    nodes.update(dense_updates)
    # An insertion sort, because only the edge between two adjacent variables can be reversed.
    for start in range(1, len(group)):
        for index in range(start, 0, -1):
            earlier, later = group[index - 1], group[index]
            if ranks[earlier] <= ranks[later]:
                break
            if not dense_updates and earlier in nodes[later].parents:
                swap = reverse_edge(earlier, nodes[earlier], nodes[later])
                assert isinstance(swap, Swap)
                nodes[earlier] = swap.posterior(make_variable_reference(later))
                nodes[later] = swap.marginal
            group[index - 1], group[index] = later, earlier
            earlier.topological_index, later.topological_index = (
                later.topological_index,
                earlier.topological_index,
            )
    graph.nodes = dict(sorted(nodes.items(), key=lambda item: item[0].topological_index))
    return True


def _merge_sites(
    graph: SymbolicGraph, group: Sequence[Var], previous_sites: Mapping[Var, frozenset[int]]
) -> None:
    """Unite the sites of each variable of `group` with the `previous_sites` of its role.

    Sites are part of the shape. A site that is annotated `symbolic` is never united with one that is not.
    """
    for var in group:
        if var.sites == previous_sites[var]:
            continue
        sites = var.sites | previous_sites[var]
        if sites <= graph.symbolic_sites or sites.isdisjoint(graph.symbolic_sites):
            sites = sites.union(*(member.sites for member in group if member.sites & sites))
            for member in group:
                if member.sites & sites:
                    member.sites = sites
