"""The checker's symbolic graph, in which only the forced samples matter, and not the numbers."""

from collections.abc import Mapping

from planppl.ir.dataflow import IrValue, is_literal
from planppl.symbolic.abstract_values import UnkD
from planppl.symbolic.engines import BeliefPropagationGraph, BootstrapGraph, DelayedSamplingGraph
from planppl.symbolic.expressions import MAX_TABLE_ENTRIES, Var
from planppl.symbolic.finite_tables import LOG_CATEGORICAL, get_tabular_parameters
from planppl.symbolic.graph import SymbolicGraph
from planppl.symbolic.hoisting import is_linear_gaussian, iterate_mask_cases
from planppl.symbolic.nodes import Node
from planppl.symbolic.normal_forms import compute_max_case_count

MAX_FOREST_CASES = 256  # mask cases of one distribution that are searched for a second finite parent


class NotAForest(Exception):
    """The finite variables may not form a forest, so the analysis must restart without that assumption."""


class AbstractGraph(SymbolicGraph):
    """The `ssi` engine without the swaps that are certain to succeed, and without numerical routines."""

    # The assumption that no distribution has two finite parents, under which every finite swap succeeds.
    assumes_forest = False

    def abstract_node(self, node: Node) -> Node:
        """Return an `UnkD` in place of `node` if all its swaps are certain to succeed."""
        if self.can_skip_gaussian_swaps(node) and not is_literal(node.params[1], 0):
            return UnkD(node.family_name, self.builder.random_normal(), self.builder.random_normal())
        if self.can_skip_finite_swaps(node) and node.domain:
            log_probabilities = (self.builder.random_normal() for _ in node.domain)
            return UnkD(LOG_CATEGORICAL, *log_probabilities, domain=node.domain)
        return node

    def reject_forest_assumption(self) -> None:
        """Raise `NotAForest` if this graph relies on the assumption."""
        if self.assumes_forest:
            raise NotAForest

    def can_skip_finite_swaps(self, node: Node) -> bool:
        """Return whether each mask case of `node` is a table over one finite root, or raise `NotAForest`."""
        if not (self.assumes_forest and any(var.domain for var in node.parents)):
            return False
        max_domain_size = max(len(node.domain), *(len(var.domain) for var in node.parents))
        if max_domain_size**3 > MAX_TABLE_ENTRIES or compute_max_case_count(node.params) > MAX_FOREST_CASES:
            raise NotAForest
        cases = [case for _, case in iterate_mask_cases(node)]
        if any(sum(bool(var.domain) for var in case.parents) > 1 for case in cases):
            raise NotAForest
        are_roots = all(var.domain and not self.nodes[var].parents for var in node.parents)
        return are_roots and all(get_tabular_parameters(case) is not None for case in cases)

    def can_skip_gaussian_swaps(self, node: Node) -> bool:
        """Return whether `node` and its ancestors are linear Gaussians, among which every swap succeeds."""
        if not (node.parents and is_linear_gaussian(node)):
            return False
        return all(is_linear_gaussian(self.nodes[var]) for var in self.find_ancestors(node.parents))

    # These optimizations change only the cost of a run, so the checker disables them.

    def gather_choice(self, node: Node) -> None:
        return None

    def condition_dense_group(self, node: Node, value: IrValue, mask: IrValue, present: IrValue) -> Node:
        return node

    def marginalize_dense_group(self, children: Mapping[Var, set[Var]]) -> list[Var]:
        return []


class AbstractDelayedSamplingGraph(DelayedSamplingGraph, AbstractGraph):
    """The `ds` engine on an abstract graph."""


class AbstractBeliefPropagationGraph(BeliefPropagationGraph, AbstractGraph):
    """The `bp` engine on an abstract graph."""


class AbstractBootstrapGraph(BootstrapGraph, AbstractGraph):
    """The `none` engine on an abstract graph."""


ABSTRACT_ENGINES: Mapping[str, type[AbstractGraph]] = frozendict(
    ssi=AbstractGraph,
    ds=AbstractDelayedSamplingGraph,
    bp=AbstractBeliefPropagationGraph,
    none=AbstractBootstrapGraph,
)
