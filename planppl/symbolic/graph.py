"""The graph of symbolic random variables that all particles share, and the `ssi` engine on it.

To observe or sample, the engine hoists the distribution to its marginal. If a swap is refused, it samples one
of the blocking variables and retries. `engines` and the checker's `AbstractGraph` override parts of this.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, overload

from planppl.ir.dataflow import IrBuilder, IrValue, and_
from planppl.symbolic.conjugacy import canonicalize_prior
from planppl.symbolic.expressions import (
    Affine,
    Apply,
    Expression,
    SampledValue,
    Scalar,
    Table,
    Var,
    collect_variables,
    get_number,
    is_number,
    sort_variables,
)
from planppl.symbolic.hoisting import (
    Hoister,
    HoistFailure,
    HoistResult,
    build_case_mask,
    is_costly_finite_choice,
    merge_nodes,
)
from planppl.symbolic.nodes import POTENTIAL, MaskCase, Node, Refusal
from planppl.symbolic.normal_forms import flatten_to_affine, match_monomial
from planppl.symbolic.psdd_nodes import PsddNode, get_psdd_node, select_entry
from planppl.symbolic.substitution import Substitution
lazy from planppl.symbolic import dense_gaussians, finite_tables, psdd_variables
lazy from planppl.symbolic.indexed_means import GatheredChoice

# Table entries that count as one mask case in `SymbolicGraph.case_count`, against the checker's work limit.
TABLE_ENTRIES_PER_CASE = 8
# A log-probability at or below this represents probability 0.
_LOG_ZERO_THRESHOLD = -1e308


class SampleEvent(NamedTuple):
    """Record why a variable was sampled. Without a `refusal`, its plan or the engine `none` requested it."""

    sites: frozenset[int]
    refusal: Refusal | None
    mask_outcomes: MaskCase = ()  # the case in which the swap was refused
    triggering_sites: frozenset[int] = frozenset()  # those of the variables whose sampling required this one
    family_name: str = ""  # of the variable
    dependent_sites: frozenset[int] = (
        frozenset()
    )  # of the variable whose parameter it is, if not the trigger's

    @property
    def implicated_sites(self) -> frozenset[int]:
        """Return the sites whose annotations contributed to the event."""
        refusal = self.refusal
        variables = (*refusal.blocking_variables, *refusal.related_variables) if refusal else ()
        return self.sites.union(self.triggering_sites, *(var.sites for var in variables))


class SymbolicGraph:
    """Map each unsampled variable to its distribution given the earlier variables and all observations."""

    merges_gaussians = True  # whether a live sum of Gaussians may be replaced by a new variable
    defers_gaussians = False  # whether linear Gaussians are logged as equations, instead of being swapped

    def __init__(self, builder: IrBuilder, symbolic_sites: frozenset[int] = frozenset()) -> None:
        self.builder = builder
        self.symbolic_sites = symbolic_sites  # the sites that are annotated `symbolic`
        self.nodes: dict[Var, Node] = {}  # in topological order
        self.sampled_values: dict[Var, SampledValue] = {}
        self.at_risk_sites: set[int] = set()  # sites that the engine might sample if others stayed symbolic
        self.has_indexed_mean = False  # whether the mean of an observation has selected one of many Gaussians
        self.sampling_stack: list[Var] = []  # variables being sampled; each requires the value of the next
        self.case_count = 0  # the work done, in mask cases and their equivalent in table entries
        self.marginalized_sites: set[int] = set()  # the sites of the variables that were marginalized out
        self.taped_variables: dict[Var, None] = {}  # variables that a history may reference
        # The taped variables that have left the graph, each with its last distribution or its value.
        self.elimination_log: list[tuple[Var, Node | SampledValue]] = []
        self.on_sample: Callable[[SampleEvent, SampledValue], None] = lambda event, value: None
        # Called when a sample changes parameters that await validation. Returns whether all are validated.
        self.on_parameters_changed: Callable[[Node], bool] = lambda node: True
        # Called before a `symbolic` variable is sampled for the particles under a mask. Returns whether that
        # mask may be assumed to be empty.
        self.try_assume_empty: Callable[[Var, IrValue], bool] = lambda var, mask: False

    def copy(self) -> SymbolicGraph:
        """Return a scratch graph with the same variables, the `ssi` engine and no callbacks."""
        graph = SymbolicGraph(self.builder)
        graph.nodes = dict(self.nodes)
        graph.sampled_values = dict(self.sampled_values)
        return graph

    # Queries.

    def contains_all(self, variables: Iterable[Var]) -> bool:
        """Return whether all of `variables` are symbolic variables of this graph."""
        return all(var in self.nodes for var in variables)

    def is_annotated_symbolic(self, var: Var) -> bool:
        """Return whether any site of `var` is annotated `symbolic`."""
        return not self.symbolic_sites.isdisjoint(var.sites)

    def find_ancestors(self, variables: Iterable[Var]) -> list[Var]:
        """Return `variables` and all their ancestors, in topological order."""
        ancestors = set(variables)
        stack = list(ancestors)
        while stack:
            new_parents = [parent for parent in self.nodes[stack.pop()].parents if parent not in ancestors]
            ancestors.update(new_parents)
            stack += new_parents
        return sort_variables(ancestors)

    def have_common_scale(self, variables: Iterable[Var], *extra_nodes: Node) -> bool:
        """Return whether `variables` and `extra_nodes` are Gaussians whose variances have one scale.

        That is, the variances are all numbers, or all multiples of the same power of one variable.
        """
        scales: set[tuple[Var | None, int] | None] = set()
        for node in [*extra_nodes, *(self.nodes[var] for var in variables)]:
            variance = match_monomial(node.params[1]) if node.is_gaussian else None
            scales.add(None if variance is None else (variance.variable, variance.exponent))
        return len(scales) == 1 and None not in scales

    def is_condition_possible(self, condition: Expression) -> IrValue | None:
        """Return whether `condition` on finite variables is possible, or None if that needs a sample."""
        if psdd_variables.find_common_vector(self.nodes, condition.variables):
            return psdd_variables.is_condition_possible(self.nodes, condition)
        result = Hoister(self.nodes)(Node(POTENTIAL, finite_tables.build_log_indicator(condition)))
        if isinstance(result, HoistFailure):
            return None
        log_probability = result.select_over_marginals(lambda marginal: get_number(marginal.params[0]))
        return log_probability > _LOG_ZERO_THRESHOLD

    @overload
    def substitute_samples(self, value: Scalar) -> Scalar: ...
    @overload
    def substitute_samples[Other](self, value: Scalar | Other) -> Scalar | Other: ...
    def substitute_samples(self, value: object) -> object:
        """Return `value` with each sampled variable replaced by its sample. A non-expression is unchanged."""
        if self.sampled_values and isinstance(value, Expression):
            return Substitution(self.sampled_values)(value)
        return value

    def substitute_node_samples(self, node: Node) -> Node:
        """Return `node` with each sampled parent replaced by its sample, and validate the new parameters."""
        if self.sampled_values.keys().isdisjoint(node.parents):
            return node
        node = node.with_params(map(Substitution(self.sampled_values), node.params))
        if node.span_index >= 0 and self.on_parameters_changed(node):
            # Omitting the span marks the parameters as validated.
            return Node(
                node.family_name,
                *node.params,
                domain=node.domain,
                has_positive_variance=node.has_positive_variance,
            )
        return node

    # Methods that the other engines override.

    def prepare_node(self, node: Node, mask: IrValue, is_observed: bool = False) -> Node:
        """Return `node`, created or observed under `mask`, in the form that this engine stores.

        `ssi` moves the masks of a Gaussian's mean into its coefficients. Other engines also sample parents.
        """
        mean = node.params[0]
        if not (isinstance(mean, Apply) and self.have_common_scale(mean.variables, node)):
            return node
        new_mean = flatten_to_affine(mean)
        return node if new_mean is None else node.with_params((new_mean, node.params[1]))

    def graft_variables(self, variables: Iterable[Var], mask: IrValue) -> None:
        """Prepare `variables` to be sampled or conditioned on under `mask`. Only `ds` needs this."""

    def graft_parents(self, node: Node, mask: IrValue) -> None:
        """Prepare the parents of `node` for its observation under `mask`. Only `ds` needs this."""

    def is_unlinked(self, var: Var) -> bool:
        """Return whether the engine has no state for `var` other than its node."""
        return True

    def find_retained_variables(self, live: set[Var]) -> set[Var]:
        """Return the variables that the engine needs if the program needs `live`, which may be mutated."""
        return live

    def choose_blocking_variable(self, failure: HoistFailure) -> Var:
        """Return the variable to sample after `failure`, one that is not annotated `symbolic` if possible.

        Among the candidates it prefers finite variables, and then the last in topological order.
        """
        blocking_variables = failure.refusal.blocking_variables
        for candidates in blocking_variables, failure.involved_variables:
            if unannotated := [var for var in candidates if not self.is_annotated_symbolic(var)]:
                return max(unannotated, key=_get_sampling_priority)
        return max(blocking_variables, key=_get_sampling_priority)

    # Methods that a graph overrides if it `defers_gaussians`.

    def is_gaussian_variable(self, var: Var) -> bool:
        """Return whether `var` may be a term in the mean of a linear Gaussian."""
        return self.nodes[var].is_gaussian

    def is_deferred_sum(self, scalar: Scalar) -> bool:
        """Return whether `scalar` is affine in variables whose distribution is not in `nodes`."""
        return False

    def defer_noise(
        self, covariance: Sequence[Sequence[IrValue]], sites: frozenset[int]
    ) -> tuple[list[Affine], IrValue]:
        """Return new Gaussians for `sites` with mean 0 and `covariance`, and whether that is valid."""
        raise NotImplementedError

    def resolve_outputs(
        self, leaves: list[Scalar], is_smoothed: bool, is_joint: bool
    ) -> tuple[SymbolicGraph, list[Scalar]]:
        """Return a graph and scalars with the distribution of each of `leaves`, or of all if `is_joint`.

        `is_smoothed` says that they are conditional on the later observations too.
        """
        return self, leaves

    # Methods that the checker overrides.

    def abstract_node(self, node: Node) -> Node:
        """Return the node to store for a new variable with the distribution `node`. A run stores `node`."""
        return node

    def reject_forest_assumption(self) -> None:
        """Signal that a run may link two finite variables at this point."""

    def can_skip_finite_swaps(self, node: Node) -> bool:
        """Return whether an observation of `node` may omit its swaps with finite parents, as no run does."""
        return False

    def can_skip_gaussian_swaps(self, node: Node) -> bool:
        """Return whether an observation of `node` may omit its swaps with Gaussians, as no run does."""
        return False

    def gather_choice(self, node: Node) -> GatheredChoice | None:
        """Return `node` in a form to hoist once, if it selects one of many variables, or None."""
        has_choice = self.merges_gaussians and any(isinstance(param, Apply) for param in node.params)
        return GatheredChoice.try_create(self.nodes, node) if has_choice else None

    def condition_dense_group(self, node: Node, value: IrValue, mask: IrValue, present: IrValue) -> Node:
        """Condition a dense group of ancestors on `value` by one routine, and return `node` without them."""
        return dense_gaussians.condition_on_observation(
            self.builder, self.nodes, node, value, and_(mask, present)
        )

    def marginalize_dense_group(self, children: Mapping[Var, set[Var]]) -> list[Var]:
        """Make leaves of the dead variables in a dense group by one routine, and return them in order.

        `children` has the children of each dead variable.
        """
        leaves, updated_nodes = dense_gaussians.marginalize_variables(
            self.builder, self.nodes, children, self.taped_variables
        )
        self.nodes.update(updated_nodes)
        return leaves

    # Creation and observation.

    def create_variable(self, node: Node, sites: frozenset[int], mask: IrValue = True) -> Var:
        """Return a new variable with the distribution `node`, for the `sample` calls `sites` under `mask`."""
        node = self.prepare_node(canonicalize_prior(self.substitute_node_samples(node)), mask)
        return self.add_node(self.abstract_node(node), sites)

    def add_node(self, node: Node, sites: frozenset[int]) -> Var:
        """Return a new variable for `sites`, and store `node` unchanged as its distribution."""
        var = Var(sites, node.domain)
        self.nodes[var] = node
        return var

    def move_to_front(self, variables: Sequence[Var]) -> None:
        """Make `variables` the first in topological order. The parents of each must precede it among them."""
        if not variables:
            return
        first_index = next(iter(self.nodes)).topological_index - len(variables)
        for index, var in enumerate(variables, first_index):
            var.topological_index = index
        self.nodes = dict(sorted(self.nodes.items(), key=lambda item: item[0].topological_index))

    def observe_value(
        self,
        node: Node,
        value: SampledValue,
        mask: IrValue,
        present: IrValue = True,
        check_marginals: Callable[[HoistResult], None] | None = None,
    ) -> IrValue:
        """Condition the graph on `value` ~ `node` where `mask` and `present` hold.

        Return the marginal log-density of `value`, which is valid only in those particles.
        `check_marginals` receives the hoist of `node`, before its posteriors are stored.
        """
        if node.parents:
            node = canonicalize_prior(self.substitute_node_samples(node))
        if is_number(value) and (choice := self.gather_choice(node)):
            log_density = self._try_observe_choice(choice, value, and_(mask, present), check_marginals)
            if log_density is not None:
                return log_density
        node = self.prepare_node(node, mask, is_observed=True)
        self.graft_parents(node, mask)
        self._sample_costly_finite_choice(node)
        if self.can_skip_finite_swaps(node := self.substitute_node_samples(node)):
            return self.builder.random_normal()  # the checker needs only an arbitrary number
        while True:
            node = self.substitute_node_samples(node)
            if self.can_skip_gaussian_swaps(node):
                return self.builder.random_normal()
            if is_number(value):
                node = self.condition_dense_group(node, value, mask, present)
            hoister = Hoister(
                self.nodes,
                get_child_value=lambda child: value,
                can_skip_failure=lambda failure: self._try_skip_failure(failure, mask),
                defers_weight=True,
            )
            result = self._hoist_and_count(hoister, node)
            if isinstance(result, HoistResult):
                if check_marginals:
                    check_marginals(result)
                self.store_posteriors(result, value, and_(mask, present))
                return result.select_over_marginals(
                    lambda marginal: get_number(finite_tables.compute_log_likelihood(marginal, value))
                )
            if self._try_skip_failure(result._replace(mask_outcomes={}), mask):
                return 0.0
            self._sample_blocking_variable(result, hoister, node)

    def _try_observe_choice(
        self,
        choice: GatheredChoice,
        value: IrValue,
        mask: IrValue,
        check_marginals: Callable[[HoistResult], None] | None,
    ) -> IrValue | None:
        """Do as `observe_value` for `choice`, or return None and change nothing if that needs a sample."""
        result = Hoister(choice.nodes, lambda child: value)(choice.child)
        if isinstance(result, HoistFailure) or result.marginal is None:
            return None
        posteriors = result.compute_posteriors(choice.nodes, value)
        masked = {var: merge_nodes(mask, node, choice.nodes[var]) for var, node in posteriors.items()}
        if (updated_nodes := choice.try_scatter(masked)) is None:
            return None
        if check_marginals:
            check_marginals(result)
        self.move_to_front(choice.shared_variables)
        self.nodes.update(updated_nodes)
        self.has_indexed_mean |= choice.child.is_gaussian
        return get_number(finite_tables.compute_log_likelihood(result.marginal, value))

    def _hoist_and_count(self, hoister: Hoister, node: Node) -> HoistResult | HoistFailure:
        """Return the result of `hoister` on `node`, and add its work to `case_count`."""
        result = hoister(node)
        entry_count = sum(len(param.entries) for param in node.params if isinstance(param, Table))
        self.case_count += hoister.case_count + entry_count // TABLE_ENTRIES_PER_CASE
        return result

    def store_posteriors(self, result: HoistResult, value: SampledValue, mask: IrValue) -> None:
        """Condition the variables that `result` swapped on the child's `value`, under `mask`."""
        scalar_value = Table((), value) if isinstance(value, tuple) else value  # holds a vector's entries
        for var, posterior in result.compute_posteriors(self.nodes, scalar_value).items():
            self.nodes[var] = merge_nodes(mask, posterior, self.nodes[var])

    def _try_skip_failure(self, failure: HoistFailure, mask: IrValue) -> bool:
        """Return whether `failure` would sample a `symbolic` variable, and its case is assumed empty."""
        var = self.choose_blocking_variable(failure)
        return self.is_annotated_symbolic(var) and self.try_assume_empty(
            var, and_(mask, build_case_mask(failure.mask_outcomes))
        )

    # Sampling.

    def _sample_blocking_variable(self, failure: HoistFailure, hoister: Hoister, node: Node) -> None:
        """Sample a variable that caused `failure` of `hoister` on `node`."""
        var = self.choose_blocking_variable(failure)
        refusal = failure.refusal
        if self.is_annotated_symbolic(var):
            # This violates the plan, so collect what the explanation and the search for another plan need.
            case_failures = hoister.find_all_failures(node) if failure.mask_outcomes else []
            refusal = refusal._replace(
                related_variables=tuple(self.find_ancestors(node.parents)),
                other_cases=tuple(
                    (case.refusal, tuple(case.mask_outcomes.items()))
                    for case in case_failures
                    if var in case.refusal.blocking_variables
                ),
            )
        ancestors = () if var in node.parents else reversed(self.find_ancestors(node.parents))
        dependent_sites = next((child.sites for child in ancestors if var in self.nodes[child].parents), None)
        self.sample_variable(var, refusal, True, tuple(failure.mask_outcomes.items()), dependent_sites)

    def _sample_costly_finite_choice(self, node: Node) -> None:
        """Sample the unannotated finite parents of `node`, if its observation would link too many."""
        parents = [var for var in node.parents if var.domain and not self.is_annotated_symbolic(var)]
        if not parents or any(psdd_variables.is_bit(self.nodes, var) for var in parents):
            return
        if is_costly_finite_choice(node):
            cause = "an index chooses `{name}` together with another of many finite variables"
            for var in sorted(parents, key=_get_sampling_priority):
                if var in self.nodes:
                    self.sample_variable(var, Refusal(tuple(parents), cause))

    def force_to_number(self, scalar: Scalar, refusal: Refusal) -> IrValue:
        """Sample variables of `scalar`, citing `refusal`, until it is a number, and return that number."""
        while not is_number(scalar := self.substitute_samples(scalar)):
            candidates = tuple(collect_variables([scalar]))
            failure = HoistFailure(refusal._replace(blocking_variables=candidates), (), {})
            self.sample_variable(self.choose_blocking_variable(failure), refusal)
        return scalar

    def sample_variable(
        self,
        var: Var,
        refusal: Refusal | None,
        mask: IrValue = True,
        outcomes: MaskCase = (),
        dependent_sites: frozenset[int] | None = None,
    ) -> SampledValue:
        """Sample `var` from its marginal, condition the graph on the value, and return the value.

        Only a newly created variable may have a `mask`. The other arguments go into the `SampleEvent`.
        """
        triggering_sites = frozenset[int]().union(*(dependent.sites for dependent in self.sampling_stack))
        family_name = self.nodes[var].family_name if var in self.nodes else ""
        dependent_sites = dependent_sites or frozenset()
        event = SampleEvent(var.sites, refusal, outcomes, triggering_sites, family_name, dependent_sites)
        self.sampling_stack.append(var)
        self.graft_variables([var], mask)
        if var in self.nodes and psdd_variables.is_bit(self.nodes, var):
            self._sample_psdd(psdd_variables.locate_bit(self.nodes[var])[0], event)

        ancestral_sample: SampledValue | None = None

        def sample_mixture(child: Node) -> SampledValue | None:
            # A mixture over finite parents has no marginal family, so it is sampled through its ancestors.
            nonlocal ancestral_sample
            if child.domain:
                return None
            if ancestral_sample is None:
                ancestral_sample = self.copy().sample_ancestrally([var])[var]
            return ancestral_sample

        while var in self.nodes:
            ancestral_sample = None
            hoister = Hoister(self.nodes, sample_mixture)
            result = self._hoist_and_count(hoister, self.nodes[var])
            if isinstance(result, HoistFailure):
                self._sample_blocking_variable(result, hoister, self.nodes[var])
                continue
            value = self._sample_marginal(result) if ancestral_sample is None else ancestral_sample
            self.store_posteriors(result, value, mask)
            self.on_sample(event, value)
            self.bind_sample(var, value)
        self.sampling_stack.pop()
        return self.sampled_values[var]

    def _sample_psdd(self, var: Var, event: SampleEvent) -> None:
        """Sample all bits of the PSDD variable `var` jointly. Its node stays in the graph and stores them."""
        node = get_psdd_node(self.nodes, var)
        bits = node.sample_bits(self.builder)
        self.on_sample(event, tuple(bits))
        self.nodes[var] = node.bind_bits(bits)
        var.sites = frozenset()
        for bit_variable, index in psdd_variables.find_bit_variables(self.nodes, var).items():
            self.bind_sample(bit_variable, select_entry(bits, index))

    def _sample_marginal(self, result: HoistResult) -> SampledValue:
        """Return a sample from the marginal of each particle's case in `result`."""
        if result.mask_split is None:
            assert result.marginal is not None
            return self._sample_root(result.marginal)
        cases = list(result.iterate_marginals())
        if len({marginal.family_name for _, marginal in cases}) == 1:
            _, merged = cases[-1]
            for mask, marginal in cases[:-1]:
                merged = merge_nodes(mask, marginal, merged)
            return self._sample_root(merged)
        samples = {marginal: self._sample_root(marginal) for _, marginal in cases}
        return result.select_over_marginals(lambda marginal: get_number(samples[marginal]))

    def _sample_root(self, node: Node) -> SampledValue:
        """Return a sample from `node`, which has no parents."""
        value: SampledValue = node.family.draw_sample(self.builder, *map(get_number, node.params))
        if node.family_name == finite_tables.LOG_CATEGORICAL:
            return finite_tables.get_domain_value(get_number(value), node.domain)
        return value

    def bind_sample(self, var: Var, value: SampledValue) -> None:
        """Remove `var` from the graph, and substitute `value` for it in its children."""
        del self.nodes[var]
        self.sampled_values[var] = value
        if var in self.taped_variables:
            del self.taped_variables[var]
            self.elimination_log.append((var, value))
        for child, node in self.nodes.items():
            if var in node.parents:
                self.nodes[child] = self.substitute_node_samples(node)

    def sample_ancestrally(self, variables: Iterable[Var]) -> dict[Var, SampledValue]:
        """Sample `variables` and their ancestors jointly, and return all samples.

        This invalidates the graph, so call it on a `copy`.
        """
        for var in self.find_ancestors(variables):
            node = self.nodes[var]
            if isinstance(node, PsddNode):
                bits = node.sample_bits(self.builder)
                for bit_variable, index in psdd_variables.find_bit_variables(self.nodes, var).items():
                    self.sampled_values[bit_variable] = select_entry(bits, index)
            elif var not in self.sampled_values:
                self.sampled_values[var] = self._sample_root(self.substitute_node_samples(node))
        return self.sampled_values


def _get_sampling_priority(var: Var) -> tuple[bool, int]:
    return bool(var.domain), var.topological_index
