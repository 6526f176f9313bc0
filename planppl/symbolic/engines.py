"""The engines other than `ssi`. They use the same swap rules, with policies that sample more variables."""

from collections.abc import Iterable, Mapping

from planppl.ir.dataflow import IrNode, IrValue, and_
from planppl.symbolic.expressions import (
    Affine,
    SampledValue,
    Table,
    Var,
    collect_operations,
    collect_variables,
    is_number,
    match_single_variable,
    sort_variables,
)
from planppl.symbolic.graph import SymbolicGraph
from planppl.symbolic.hoisting import HoistFailure, MaskOutcomes, build_case_mask, iterate_mask_cases
from planppl.symbolic.nodes import Node, Refusal
from planppl.symbolic.normal_forms import compute_max_case_count, flatten_to_affine

# Mask cases of one distribution that `bp` and `ds` enumerate, in addition to one for each of its operations.
# The limit trades tracing time against the number of variables that stay symbolic.
MAX_ENGINE_CASES = 128


class BootstrapGraph(SymbolicGraph):
    """Implement the engine `none`, which samples each variable when it is created."""

    def create_variable(self, node: Node, sites: frozenset[int], mask: IrValue = True) -> Var:
        var = self.add_node(self.substitute_node_samples(node), sites)
        self.sample_variable(var, Refusal((var,), "the engine `none` draws every variable"), mask)
        return var


def _enumerate_cases(node: Node) -> list[tuple[MaskOutcomes, Node]]:
    """Return each mask case of `node`, or a single case if their number may exceed the limit."""
    if compute_max_case_count(node.params) <= MAX_ENGINE_CASES + len(collect_operations(node.params)):
        return list(iterate_mask_cases(node))
    mean = flatten_to_affine(node.params[0]) if node.is_gaussian else None
    return [({}, node if mean is None else node.with_params((mean, node.params[1])))]


class BeliefPropagationGraph(SymbolicGraph):
    """Implement the engine `bp`: in each mask case only a Gaussian keeps a parent, which is one Gaussian."""

    merges_gaussians = False
    refusal_cause = "the engine `bp` keeps only trees: a Gaussian whose mean is affine in one Gaussian parent"
    # The parents of the node that `prepare_node` processed last, each with the mask of its case.
    masked_parents: list[tuple[Var, IrValue]]

    def is_supported_pair(self, parent: Var, child: Node) -> bool:
        """Return whether this engine can keep `parent` symbolic as the only parent of `child`."""
        if not (child.is_gaussian and self.nodes[parent].is_gaussian):
            return False
        return isinstance(child.params[0], Affine) and parent not in collect_variables(child.params[1:])

    def prepare_node(self, node: Node, mask: IrValue, is_observed: bool = False) -> Node:
        """Sample parents of `node` until each case has at most one, in a supported pair, and return it."""
        self.at_risk_sites.update(*(var.sites for var in node.parents))
        cases = _enumerate_cases(node)
        while parent := self._find_unsupported_parent(cases):
            self.sample_variable(parent, self._make_parent_refusal(parent, node))
            node = self.substitute_node_samples(node)
            cases = _enumerate_cases(node)
        self.masked_parents = [
            (var, and_(mask, build_case_mask(outcomes))) for outcomes, case in cases for var in case.parents
        ]
        if is_observed and len(cases) > 1 and not any(self.nodes[var].parents for var in node.parents):
            return node  # it selects among roots, which a flattened mean would link
        return super().prepare_node(node, mask)

    def _find_unsupported_parent(self, cases: list[tuple[MaskOutcomes, Node]]) -> Var | None:
        """Return the leftmost parent in `cases` that must be sampled, or None."""
        self.case_count += len(cases) - 1
        for _, node in cases:
            parents = list(node.parents)
            if parents and not self.is_supported_pair(parents[0], node):
                return parents[0]
            if len(parents) > 1:
                return parents[1]
        return None

    def _make_parent_refusal(self, parent: Var, node: Node) -> Refusal:
        expression = next(param for param in node.params if parent in collect_variables([param]))
        if len(node.parents) > 1 and self.is_supported_pair(parent, node):
            label = "`{name}` is a second parent here"
        else:
            label = "`{name}` is in no pair that this engine keeps"
        return Refusal(
            (parent,), self.refusal_cause, expression, label, related_variables=tuple(node.parents)
        )


class DelayedSamplingGraph(BeliefPropagationGraph):
    """Implement the engine `ds`: each variable has one parent, and each tree has one marginalized path.

    A variable has `conditional_parents` until it is *grafted*, which moves it to the `marginalized_children`
    of those parents. Grafting first *prunes* the previous path, which samples the variables on it.
    """

    refusal_cause = "the engine `ds` keeps one parent for each distribution, and only in a conjugate pair"
    prune_cause = (
        "the engine `ds` keeps one marginalised path in each tree, and `{name}` is on the one it leaves"
    )

    def is_supported_pair(self, parent: Var, child: Node) -> bool:
        last_param = child.params[-1]
        match self.nodes[parent].family_name, child.family_name:
            case "InvGamma", "Gaussian":
                return is_number(child.params[0]) and match_single_variable(last_param) is parent
            case ("Beta", "Bernoulli" | "Binomial") | ("Gamma", "Poisson"):
                return match_single_variable(last_param) is parent and all(map(is_number, child.params[:-1]))
            # The identity test excludes the domain (0, 1), which compares equal.
            case _, "Bernoulli" if parent.domain == (False, True) and parent.domain[0] is False:
                return isinstance(last_param, Table)
        return super().is_supported_pair(parent, child)

    def create_variable(self, node: Node, sites: frozenset[int], mask: IrValue = True) -> Var:
        var = super().create_variable(node, sites, mask)
        var.conditional_parents = tuple(dict.fromkeys(parent for parent, _ in self.masked_parents))
        return var

    def graft_parents(self, node: Node, mask: IrValue) -> None:
        for parent, case_mask in self.masked_parents:
            self.graft_variables([parent], case_mask)

    def graft_variables(self, variables: Iterable[Var], mask: IrValue) -> None:
        """Make each of `variables` the end of the marginalized path of its tree, under `mask`."""
        for var in variables:
            path = [var]
            for ancestor in path:  # breadth-first search: the loop visits what it appends
                path += [
                    parent
                    for parent in ancestor.conditional_parents
                    if parent in self.nodes and parent not in path
                ]
            for ancestor in sort_variables(path):
                self._prune_children(ancestor, mask)
            for ancestor in path:
                for parent in ancestor.conditional_parents:
                    parent.marginalized_children = (*parent.marginalized_children, (ancestor, mask))
                ancestor.conditional_parents = ()

    def _prune_children(self, var: Var, mask: IrValue) -> None:
        """Sample each marginalized child of `var` whose link may exist in a particle under `mask`."""
        for child, link_mask in var.marginalized_children:
            overlap = and_(mask, link_mask)
            may_overlap = isinstance(overlap, IrNode) or overlap
            if may_overlap and child in self.nodes and child not in self.sampling_stack:
                refusal = Refusal((child,), self.prune_cause, related_variables=tuple(self.nodes))
                self.sample_variable(child, refusal)
        var.marginalized_children = tuple(
            (child, link_mask) for child, link_mask in var.marginalized_children if child in self.nodes
        )

    def choose_blocking_variable(self, failure: HoistFailure) -> Var:
        """Return the first blocking variable of `failure`, whatever its annotation."""
        return failure.refusal.blocking_variables[0]

    def is_unlinked(self, var: Var) -> bool:
        has_outgoing_link = not self.nodes.keys().isdisjoint(_get_linked_variables(var))
        return not has_outgoing_link and not any(var in _get_linked_variables(other) for other in self.nodes)

    def find_retained_variables(self, live: set[Var]) -> set[Var]:
        stack = list(live)
        while stack:
            for var in _get_linked_variables(stack.pop()):
                if var in self.nodes and var not in live:
                    live.add(var)
                    stack.append(var)
        return live

    def bind_sample(self, var: Var, value: SampledValue) -> None:
        var.conditional_parents = var.marginalized_children = ()
        super().bind_sample(var, value)


def _get_linked_variables(var: Var) -> list[Var]:
    """Return the conditional parents and the marginalized children of `var`."""
    return [*var.conditional_parents, *[child for child, _ in var.marginalized_children]]


ENGINES: Mapping[str, type[SymbolicGraph]] = frozendict(
    ssi=SymbolicGraph,
    ds=DelayedSamplingGraph,
    bp=BeliefPropagationGraph,
    none=BootstrapGraph,
)
