"""Hoisting: swapping a distribution with its ancestors until it has no parents and is a marginal.

Where masks select among parameters, the hoist splits into one case for each outcome. Nothing here mutates the
graph: the caller applies a `HoistResult`, or samples a variable after a `HoistFailure` and retries.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from planppl.ir.dataflow import IrNode, IrValue, and_, not_, select
from planppl.symbolic import conjugacy, finite_tables, psdd_variables
from planppl.symbolic.expressions import (
    Apply,
    SampledValue,
    Scalar,
    Table,
    Var,
    collect_operations,
    count_table_entries,
    is_number,
)
from planppl.symbolic.nodes import POTENTIAL, SWAP_RULES, Node, PosteriorFunction, Refusal, Swap
from planppl.symbolic.normal_forms import compute_max_case_count, find_first_mask, merge_parameters
from planppl.symbolic.psdd_nodes import PsddNode
from planppl.symbolic.substitution import Substitution

# Splits in one hoist, in addition to one for each operation in the distribution. Each case is traced
# separately, so the limit trades exactness against the size of the IR.
MAX_HOIST_CASES = 2048
# Masks that select one case. The limit bounds the recursion of the hoist.
MAX_MASK_DEPTH = 64
# Splits in one hoist over finite summary variables. The limit trades the checker's precision against time.
MAX_SUMMARY_CASES = 16
# Cases times the entries of the table that they link: about a second of tracing.
MAX_CASE_TABLE_ENTRIES = 20_000
# Failing cases that are collected for one explanation. The limit bounds the search for more.
MAX_REPORTED_FAILURES = 8

type MaskOutcomes = Mapping[IrNode, bool]
type SwappedParents = list[tuple[Var, PosteriorFunction]]


class HoistResult(NamedTuple):
    """Hold a sequence of swaps that ends in a marginal or a split on a mask. A skipped case has neither."""

    swaps: SwappedParents
    marginal: Node | None = None
    mask_split: tuple[IrNode, HoistResult, HoistResult] | None = None  # the mask, its true and false cases

    def select_over_marginals(self, function: Callable[[Node], IrValue]) -> IrValue:
        """Return `function` of the marginal of each particle's case, or 0 in a skipped case."""
        if self.mask_split:
            mask, if_true, if_false = self.mask_split
            return select(
                mask, if_true.select_over_marginals(function), if_false.select_over_marginals(function)
            )
        return function(self.marginal) if self.marginal else 0.0

    def iterate_marginals(self, mask: IrValue = True) -> Iterator[tuple[IrValue, Node]]:
        """Yield the mask of each case, conjoined with `mask`, and the marginal of that case."""
        if self.mask_split:
            split_mask, if_true, if_false = self.mask_split
            yield from if_true.iterate_marginals(and_(mask, split_mask))
            yield from if_false.iterate_marginals(and_(mask, not_(split_mask)))
        elif self.marginal:
            yield mask, self.marginal

    def compute_posteriors(self, nodes: Mapping[Var, Node], value: Scalar) -> dict[Var, Node]:
        """Return the distribution of each swapped variable given that the child is `value`.

        In a case that does not swap it, a variable keeps its distribution in `nodes`.
        """
        posteriors = {var: compute_posterior(value) for var, compute_posterior in self.swaps}
        if self.mask_split:
            mask, true_case, false_case = self.mask_split
            if_true = true_case.compute_posteriors(nodes, value)
            if_false = false_case.compute_posteriors(nodes, value)
            for var in if_true | if_false:
                prior = nodes[var]
                posteriors[var] = merge_nodes(mask, if_true.get(var, prior), if_false.get(var, prior))
        return posteriors


class HoistFailure(NamedTuple):
    """Describe a refused swap, and the case in which the hoist reached it."""

    refusal: Refusal
    involved_variables: tuple[Var, ...]  # the parents of both nodes of the swap
    mask_outcomes: MaskOutcomes


def build_case_mask(outcomes: MaskOutcomes) -> IrValue:
    """Return the mask of the particles in which all of `outcomes` hold."""
    return and_(*(mask if outcome else not_(mask) for mask, outcome in outcomes.items()))


def _specialize_node(node: Node, outcomes: MaskOutcomes) -> Node:
    """Return `node` with its selects on the masks in `outcomes` resolved."""
    if outcomes and any(isinstance(param, Apply) for param in node.params):
        return node.with_params(map(Substitution({}, outcomes), node.params))
    return node


def iterate_mask_cases(
    node: Node, outcomes: MaskOutcomes | None = None
) -> Iterator[tuple[MaskOutcomes, Node]]:
    """Yield each mask case of `node` that extends `outcomes`, with `node` specialized to that case."""
    outcomes = outcomes or {}
    node = _specialize_node(node, outcomes)
    mask = find_first_mask(node.params)
    if mask is None:
        yield outcomes, node
    else:
        for outcome in (True, False):
            yield from iterate_mask_cases(node, {**outcomes, mask: outcome})


def is_costly_finite_choice(node: Node) -> bool:
    """Return whether masks select several of the finite parents of `node` at once, in too many ways.

    Observing it would make all those parents dependent, and trace their joint table for each case.
    """
    finite_parents = [var for var in node.parents if var.domain]
    if len(finite_parents) < 2 or (case_count := compute_max_case_count(node.params)) == 1:
        return False
    if case_count * count_table_entries(finite_parents) <= MAX_CASE_TABLE_ENTRIES:
        return False
    cases = islice(iterate_mask_cases(node), MAX_HOIST_CASES)
    return any(1 < sum(bool(var.domain) for var in case.parents) < len(finite_parents) for _, case in cases)


def merge_nodes(mask: IrValue, if_true: Node, if_false: Node) -> Node:
    """Return the distribution that is `if_true` under `mask`, else `if_false`."""
    if not isinstance(mask, IrNode):
        return if_true if mask else if_false
    if if_true.family_name != if_false.family_name:
        if_true, if_false = finite_tables.convert_to_common_family(if_true, if_false)
    params: list[Scalar] = []
    for index, (true_param, false_param) in enumerate(zip(if_true.params, if_false.params, strict=True)):
        if true_param is false_param and (not if_true.parents or is_number(true_param)):
            params.append(true_param)
        else:
            is_mean = if_true.is_gaussian and index == 0
            params.append(merge_parameters(mask, true_param, false_param, is_mean))
    if isinstance(if_true, PsddNode):
        return if_true.with_params(params)
    span_index = max(if_true.span_index, if_false.span_index)  # `NO_SPAN` only if neither awaits validation
    return Node(if_true.family_name, *params, span_index=span_index, domain=if_true.domain)


def reverse_edge(parent: Var, prior: Node, child: Node) -> Swap | Refusal:
    """Swap `parent`, whose distribution is `prior`, with `child`, by a registered rule or by enumeration."""
    if rule := SWAP_RULES.get((prior.family_name, child.family_name)):
        return rule(parent, prior, child)
    if any(var.domain for var in child.parents):
        if finite_tables.get_tabular_parameters(child) is None:
            return finite_tables.make_non_tabular_refusal(child)
        if child.domain or child.family_name == POTENTIAL:
            return finite_tables.swap_finite_parent(parent, prior, child)
    return conjugacy.make_no_rule_refusal(parent, prior, child)


class Hoister:
    """Compute the marginal of a distribution whose ancestors are in `nodes`.

    `get_child_value` returns the child's value if it is known: finite parents then need only its likelihood.
    `can_skip_failure` returns whether a failing case may be assumed to have no particles.
    If `defers_weight`, a PSDD keeps its factor of the evidence pending until the end of the step.
    """

    def __init__(
        self,
        nodes: Mapping[Var, Node],
        get_child_value: Callable[[Node], SampledValue | None] = lambda child: None,
        can_skip_failure: Callable[[HoistFailure], bool] = lambda failure: False,
        defers_weight: bool = False,
    ) -> None:
        self.nodes = nodes
        self.get_child_value = get_child_value
        self.can_skip_failure = can_skip_failure
        self.defers_weight = defers_weight
        self.case_count = 0
        self.max_case_count = MAX_HOIST_CASES

    def __call__(self, child: Node, outcomes: MaskOutcomes | None = None) -> HoistResult | HoistFailure:
        """Hoist `child` in the case `outcomes`, and return the swaps or the first unskipped failure."""
        outcomes = outcomes or {}
        child = _specialize_node(child, outcomes)
        swaps: SwappedParents = []
        while child.parents:
            # No other parent descends from the last one, so reversing its edge creates no cycle.
            parent = max(child.parents, key=lambda var: var.topological_index)
            prior = _specialize_node(self.nodes[parent], outcomes)
            mask = find_first_mask((*child.params, *prior.params))
            if mask is not None:
                return self._split_on_mask(mask, child, outcomes, swaps)
            if (
                parent.domain
                and child.family_name != POTENTIAL
                and finite_tables.get_tabular_parameters(child) is not None
            ):
                child = self._convert_to_potential(child)
                if parent not in child.parents:  # the likelihood is the same at each value of `parent`
                    continue
            if any(psdd_variables.is_bit(self.nodes, var) for var in child.parents if var.domain):
                parent, result = psdd_variables.swap_bit_child(self.nodes, child, self.defers_weight)
            else:
                result = reverse_edge(parent, prior, child)
            if isinstance(result, Refusal):
                failure = HoistFailure(result, (*child.parents, *prior.parents), outcomes)
                return HoistResult([]) if self.can_skip_failure(failure) else failure
            swaps.append((parent, result.posterior))
            child = result.marginal
        return HoistResult(swaps, child)

    def find_all_failures(self, child: Node) -> list[HoistFailure]:
        """Return the failure of each case of hoisting `child`, up to `MAX_REPORTED_FAILURES`."""
        failures: list[HoistFailure] = []

        def record_failure(failure: HoistFailure) -> bool:
            failures.append(failure)
            return len(failures) < MAX_REPORTED_FAILURES

        Hoister(self.nodes, self.get_child_value, record_failure, self.defers_weight)(child)
        return failures

    def _convert_to_potential(self, child: Node) -> Node:
        """Return the log-likelihood of the value of `child` as a node, or `child` if its value is unknown."""
        value = self.get_child_value(child)
        return child if value is None else Node(POTENTIAL, finite_tables.compute_log_likelihood(child, value))

    def _split_on_mask(
        self, mask: IrNode, child: Node, outcomes: MaskOutcomes, swaps: SwappedParents
    ) -> HoistResult | HoistFailure:
        """Continue the hoist of `child` after `swaps`, once for each outcome of `mask`."""
        self.case_count += 1
        if not outcomes:  # indexing a list creates one case for each of its items
            self.max_case_count += len(collect_operations(child.params))
        is_imprecise = self.case_count > MAX_SUMMARY_CASES and any(
            var.is_summary and var.domain for var in child.parents
        )
        if self.case_count > self.max_case_count or len(outcomes) >= MAX_MASK_DEPTH or is_imprecise:
            cause = "sampled conditions choose `{name}` or another unknown in too many ways"
            return HoistFailure(Refusal(tuple(child.parents), cause, is_imprecise=is_imprecise), (), {})
        if_true = self(child, {**outcomes, mask: True})
        if isinstance(if_true, HoistFailure):
            return if_true
        if_false = self(child, {**outcomes, mask: False})
        if isinstance(if_false, HoistFailure):
            return if_false
        return HoistResult(swaps, mask_split=(mask, if_true, if_false))


def is_known_variance_gaussian(node: Node) -> bool:
    """Return whether `node` is a Gaussian whose variance is a number."""
    return node.is_gaussian and is_number(node.params[1])


def is_linear_gaussian(node: Node) -> bool:
    """Return whether `node` is a Gaussian with an affine mean and a numeric variance.

    Every swap between two such nodes succeeds, and returns two such nodes.
    """
    return is_known_variance_gaussian(node) and not isinstance(node.params[0], (Apply, Table))
