"""Derives the one-step predictive distribution of each observed number from the hoists of its `observe`.

It samples nothing and leaves the graph unchanged, so recording predictions does not change a run's weights.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import override

from planppl.distributions import FAMILIES
from planppl.ir.dataflow import (
    INF,
    IrNode,
    IrValue,
    and_,
    as_float,
    div,
    equal,
    exp,
    is_uniform,
    log,
    log_sum_exp,
    mul,
    not_,
    select,
    sum_terms,
)
from planppl.ir.operations import Opcode
from planppl.symbolic.conjugacy import canonicalize_prior
from planppl.symbolic.expressions import (
    Scalar,
    Table,
    broadcast_entries,
    collect_sorted_variables,
    is_number,
    is_tabular,
)
from planppl.symbolic.graph import SymbolicGraph
from planppl.symbolic.hoisting import Hoister, HoistFailure
from planppl.symbolic.marginals import MarginalComponent, MarginalSolver, compute_marginal_moments
from planppl.symbolic.nodes import POTENTIAL, Node
from planppl.symbolic.psdd_variables import find_pending_vectors, take_pending_weight
from planppl.tracer.core.prediction_records import (
    LOG_STUDENT_T,
    ObservationScope,
    ObservedItem,
    ObservedNode,
    Prediction,
    PredictionFields,
    PredictionRecorder,
)
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.values import SCALAR_TYPES, Cell, Distribution, Value
from planppl.tracer.operations.missing_values import get_absence_mask
from planppl.tracer.operations.psdd_variables import is_psdd
from planppl.tracer.primitives import parameters

MAX_SOURCE_CELLS = 4  # of a computed value, among which the latest row is taken as the observation's
# SciPy evaluates the CDFs of these families faster than their traced series, which are also slow to compile.
_UNTRACED_CDF_FAMILIES = frozenset(
    {"StudentT", LOG_STUDENT_T, "Gamma", "InvGamma", "Beta", "WrappedGaussian", "Poisson"}
    | {"Binomial", "NegativeBinomial", "BetaBinomial", "BetaNegativeBinomial"}
)

type Mixture = list[MarginalComponent]  # empty without a closed form
type Case = tuple[IrValue, tuple[IrValue, ...]]  # a probability, and the value of each of some scalars


def record_observation(
    trace: Trace,
    recorder: PredictionRecorder,
    distribution: Distribution,
    value: Value,
    handler: Callable[[Trace, Distribution, Value], None],
) -> None:
    """Observe `value` from `distribution` by `handler`, and append its predictions to those of `recorder`."""
    _apply_pending_weights(trace)
    mask, start = and_(trace.alive_mask, trace.force_mask()), len(trace.weight_updates)
    prediction_count, outer_scope = len(recorder.predictions), recorder.scope
    scope = recorder.scope = ObservationScope()
    try:
        handler(trace, distribution, value)
    finally:
        recorder.scope = outer_scope
    _apply_pending_weights(trace)
    if outer_scope is not None:
        outer_scope.nodes += scope.nodes
    if distribution.tag.family == "either" and len(recorder.predictions) > prediction_count:
        return  # each arm has recorded its own
    del recorder.predictions[prediction_count:]  # of any `observe` to which `handler` has delegated
    if len(trace.weight_updates) > start:
        builder = _PredictionBuilder(trace, value, trace.force_mask(), mask, start)
        recorder.predictions += builder.iterate_predictions(distribution, scope)


def _apply_pending_weights(trace: Trace) -> None:
    """Apply the weights that PSDDs have deferred, so that each belongs to its own observation."""
    for variable in find_pending_vectors(trace.graph.nodes):
        trace.add_log_weight(True, take_pending_weight(trace.graph.nodes, variable))


class _PredictionBuilder:
    """Builds the predictions of one `observe` of `value` under `mask`, whose updates begin at `start`."""

    def __init__(self, trace: Trace, value: Value, mask: IrValue, alive_mask: IrValue, start: int) -> None:
        self.trace = trace
        self.value = value
        self.mask = mask
        self.alive_mask = alive_mask
        self.start = start
        self.log_weights = [update.log_weight for update in trace.weight_updates]

    def iterate_predictions(
        self, distribution: Distribution, scope: ObservationScope
    ) -> Iterator[Prediction]:
        """Yield a prediction for each number that the handler of `distribution` has observed in `scope`."""
        family_name, items, nodes = distribution.tag.family, scope.items, scope.nodes
        family = FAMILIES.get(family_name)
        if family_name == "MvGaussian" and all(item.node.is_gaussian for item in nodes):
            starts = [self.start, *(item.update_index for item in nodes[1:]), len(self.log_weights)]
            for index, (item, observed) in enumerate(zip(items, nodes, strict=True)):
                weights = self._sum_updates(starts[index], starts[index + 1])
                yield self._build_prediction(item, _compute_marginal(observed), *weights, index)
        elif family_name == "MvGaussian":
            yield from self._chain_items(items, self._condition_gaussian_items(distribution, scope))
        elif family and family.has_vector_support and (vectors := _compute_marginal(nodes[0])):
            cases = [(vector.weight, _condition_vector_items(vector, items)) for vector in vectors]
            *predictions, last = self._chain_items(items, cases)
            yield from predictions
            yield last._replace(fields=last.fields._replace(pit=0.5))  # the others determine it
        else:
            is_scalar = len(items) == 1 and not is_psdd(distribution)
            item = items[0] if is_scalar else self._read_whole_value(family_name == "Delta")
            components = _find_scalar_mixture(self.trace, distribution, nodes)
            yield self._build_prediction(item, components, *self._sum_updates(self.start, None))

    def _sum_updates(self, start: int, stop: int | None) -> tuple[IrValue, IrValue]:
        """Return the sum of the weight updates before `start`, and that of those from there up to `stop`."""
        return sum_terms(self.log_weights[:start]), sum_terms(self.log_weights[start:stop])

    def _read_whole_value(self, may_be_number: bool) -> ObservedItem:
        """Return the item for a value that its handler has not read as a number."""
        value = self.trace.graph.substitute_samples(self.value)
        number: IrValue = math.nan
        if may_be_number and isinstance(value, Cell):
            number = select(*self.trace.read_cell_number(value), math.nan)
        elif may_be_number and is_number(value):
            number = value
        return ObservedItem(value, not_(get_absence_mask(self.trace, value)), number)

    def _condition_gaussian_items(
        self, distribution: Distribution, scope: ObservationScope
    ) -> list[tuple[IrValue, Mixture]]:
        """Return each case of an MvGaussian over finite variables, with its items given the earlier ones."""
        means, covariance = distribution.get_mean_and_covariance()
        width, cases = len(means), []
        presence_masks = [item.is_present for item in scope.items]
        scalars = [*means, *(*row for row in covariance)]
        for probability, numbers in _enumerate_cases(scope.nodes[0].graph, scalars):
            rows = [list(numbers[start : start + width]) for start in range(width, len(numbers), width)]
            lower, pivots = parameters.factorize_covariance(self.trace, rows, presence_masks)
            innovations: list[IrValue] = []
            components = []
            for mean, lower_row, pivot, item in zip(numbers, lower, pivots, scope.items, strict=False):
                assert is_number(pivot)
                mean += sum_terms(map(mul, lower_row, innovations, strict=True))
                components.append(MarginalComponent(1.0, 0.0, "Gaussian", (mean, pivot)))
                innovations.append(select(item.is_present, item.number - mean, 0.0))
            cases.append((probability, components))
        return cases

    def _chain_items(
        self, items: Sequence[ObservedItem], cases: Sequence[tuple[IrValue, Mixture]]
    ) -> Iterator[Prediction]:
        """Yield the prediction of each of `items`. A case has a probability, and a component for each."""
        log_prior_weight, remaining_log_likelihood = self._sum_updates(self.start, None)
        log_probabilities = [log(as_float(probability)) for probability, _ in cases]
        for index, item in enumerate(items):
            components = [
                case_components[index]._replace(weight=exp(log_probability))
                for log_probability, (_, case_components) in zip(log_probabilities, cases, strict=True)
            ]
            log_joints = [
                log_probability + select(item.is_present, _compute_log_density(component, item.number), 0.0)
                for log_probability, component in zip(log_probabilities, components, strict=True)
            ]
            log_marginal = log_sum_exp(log_joints) if cases else 0.0
            log_likelihood = select(self.alive_mask, log_marginal, 0.0)
            if index == len(items) - 1:  # the last of a constrained vector is certain, and has no density
                log_likelihood = select(log_prior_weight > -INF, remaining_log_likelihood, 0.0)
            yield self._build_prediction(item, components, log_prior_weight, log_likelihood, index)
            log_probabilities = [log_joint - log_marginal for log_joint in log_joints]
            log_prior_weight += log_likelihood
            remaining_log_likelihood -= log_likelihood

    def _build_prediction(
        self,
        item: ObservedItem,
        components: Mixture,
        log_prior_weight: IrValue,
        log_likelihood: IrValue,
        item_index: int | None = None,
    ) -> Prediction:
        number = as_float(item.number)
        mean, variance, pit = _compute_statistics(components, number)
        fields = PredictionFields(
            self.mask,
            log_prior_weight,
            number,
            item.is_present,
            mean,
            variance,
            pit,
            log_likelihood,
            self.trace.weight_updates[-1].row_index,
        )
        cell_indices = find_source_cells(item.value)
        is_cell = type(item.value) is Cell and is_uniform(item.value.cell_index)
        if is_cell and item_index is not None and type(self.value) is Cell:
            cell_indices += find_source_cells(self.value)
        return Prediction(self.trace.span_index, item_index, fields, cell_indices, is_cell, tuple(components))


def find_source_cells(value: Value) -> tuple[IrValue, ...]:
    """Return the uniform index of the cell `value`, or of the cells from which this step has computed it."""
    cell_indices: dict[IrValue, None] = {}
    pending: list[Value] = [value]
    if isinstance(value, Cell):
        cell_indices[value.cell_index] = None
        pending = [] if type(value) is Cell else [value.value]
    visited = set[IrNode]()
    while pending:
        node = pending.pop()
        if isinstance(node, IrNode) and node not in visited:
            visited.add(node)
            if node.opcode is not Opcode.LOAD:
                pending += node.args
            elif node.table_name in ("kind", "value"):
                cell_indices[node.args[0]] = None
    return tuple(filter(is_uniform, cell_indices))[:MAX_SOURCE_CELLS]


class _TabularMarginal(Node):
    """Ends a hoist at `child`, whose parameters are tables over finite variables."""

    def __init__(self, child: Node) -> None:
        super().__init__(POTENTIAL, 0.0)
        self.child = child


class _ContinuousHoister(Hoister):
    """Hoists a distribution past its continuous ancestors, and leaves its finite parents."""

    @override
    def _convert_to_potential(self, child: Node) -> Node:
        return _TabularMarginal(child)


def _compute_marginal(observed: ObservedNode) -> Mixture:
    """Return the distribution of `observed.node` in each particle."""
    graph, marginals = observed.graph, list(observed.hoist.iterate_marginals())
    if any(marginal.family_name not in FAMILIES for _, marginal in marginals):
        # The hoist has summed over finite parents at the observed value only. A case that fails here is one
        # that it has assumed to be empty.
        node = canonicalize_prior(graph.substitute_node_samples(observed.node))
        hoist = _ContinuousHoister(graph.nodes, can_skip_failure=lambda failure: True)(node)
        marginals = [] if isinstance(hoist, HoistFailure) else list(hoist.iterate_marginals())
    components = []
    for mask, marginal in marginals:
        node = marginal.child if isinstance(marginal, _TabularMarginal) else marginal
        if not (cases := _enumerate_cases(graph, node.params)) or node.family_name not in FAMILIES:
            return []
        components += [
            MarginalComponent(select(mask, probability, 0.0), 0.0, node.family_name, params)
            for probability, params in cases
        ]
    return components


def _enumerate_cases(graph: SymbolicGraph, scalars: Sequence[Scalar]) -> list[Case]:
    """Return each distinct joint value of `scalars` with its probability, or none unless all are tabular."""
    tables = [table for table in map(graph.substitute_samples, scalars) if is_tabular(table)]
    if len(tables) < len(scalars):
        return []
    variables = collect_sorted_variables(tables)
    joint_values = list(zip(*(broadcast_entries(table, variables) for table in tables), strict=True))
    if not variables:
        return [(1.0, joint_values[0])]
    case_indices = {values: index for index, values in enumerate(dict.fromkeys(joint_values))}
    atoms = MarginalSolver(graph)(Table(variables, [case_indices[values] for values in joint_values]))
    distinct_values = list(case_indices)
    return [(atom.weight, distinct_values[int(_get_literal(atom.offset))]) for atom in atoms or ()]


def _get_literal(value: IrValue) -> float:
    assert not isinstance(value, IrNode)
    return value


def _find_scalar_mixture(trace: Trace, distribution: Distribution, nodes: Sequence[ObservedNode]) -> Mixture:
    """Return the mixture of a `distribution` over numbers, whose handler has conditioned on `nodes`."""
    family_name = distribution.tag.family
    if not nodes or is_psdd(distribution):
        return []
    if family_name == "either":
        return list(_iterate_choice_components(nodes[0].graph, distribution, []))
    if family_name == "Delta":
        (point,) = distribution.components
        return (isinstance(point, SCALAR_TYPES) and MarginalSolver(nodes[0].graph)(point)) or []
    if family_name not in FAMILIES or FAMILIES[family_name].has_vector_support:
        return []
    # These two are observed as a Gaussian, of the logarithm and of the unwrapped angle.
    names = {
        "LogNormal": {"Gaussian": "LogNormal", "StudentT": LOG_STUDENT_T},
        "WrappedGaussian": {"Gaussian": "WrappedGaussian"},
    }.get(family_name, {})
    return [
        component._replace(family_name=names.get(component.family_name or "", component.family_name))
        for component in _compute_marginal(nodes[-1])
    ]


def _iterate_choice_components(
    graph: SymbolicGraph, distribution: Distribution, conditions: list[tuple[Scalar, bool]]
) -> Iterator[MarginalComponent]:
    """Yield the components of a choice over finite variables, where `conditions` have the given outcomes."""
    if distribution.tag.family == "either":
        condition, *arms = distribution.get_choice()
        for outcome, arm in zip((True, False), arms, strict=True):
            yield from _iterate_choice_components(graph, arm, [*conditions, (condition, outcome)])
        return
    scalars = [*(condition for condition, _ in conditions), *distribution.get_parameters()]
    for probability, numbers in _enumerate_cases(graph, scalars):
        matches = (equal(number, outcome) for number, (_, outcome) in zip(numbers, conditions, strict=False))
        if (is_selected := and_(*matches)) is False:
            continue
        weight, params = select(is_selected, probability, 0.0), numbers[len(conditions) :]
        if distribution.tag.family == "Delta":
            yield MarginalComponent(weight, params[0])
        else:
            yield MarginalComponent(weight, 0.0, distribution.tag.family, params)


def _condition_vector_items(vector: MarginalComponent, items: Sequence[ObservedItem]) -> Mixture:
    """Return each of `items` of a Dirichlet or a multinomial `vector`, given the earlier present ones."""
    weights = vector.params[-len(items) :]
    remainder = 1.0 if vector.family_name == "Dirichlet" else vector.params[0]  # of the sum of the items
    components = []
    for index, (weight, item) in enumerate(zip(weights, items, strict=True)):
        earlier_weight = select(item.is_present, 0.0, sum_terms(weights[:index]))
        other_weight = earlier_weight + sum_terms(weights[index + 1 :])
        if vector.family_name == "Dirichlet":
            component = MarginalComponent(1.0, 0.0, "Beta", (weight, other_weight), remainder)
        elif vector.family_name == "Multinomial":
            probability = select(weight > 0.0, div(weight, weight + other_weight), 0.0)
            component = MarginalComponent(1.0, 0.0, "Binomial", (remainder, probability))
        else:
            component = MarginalComponent(1.0, 0.0, "BetaBinomial", (remainder, weight, other_weight))
        components.append(component)
        remainder -= select(item.is_present, item.number, 0.0)
    return components


def _compute_log_density(component: MarginalComponent, x: IrValue) -> IrValue:
    family = FAMILIES[component.family_name or ""]
    return family.compute_log_density(div(x, component.scale), *component.params) - log(component.scale)


def _compute_statistics(components: Mixture, x: IrValue) -> tuple[IrValue, IrValue, IrValue]:
    """Return the mean and the variance of `components`, and the midpoint of the jump of their CDF at `x`.

    The last is NaN if the run should compute it from the components.
    """
    if not components:
        return math.nan, math.nan, math.nan
    pit: IrValue = math.nan
    if _UNTRACED_CDF_FAMILIES.isdisjoint(component.family_name for component in components):
        pit = sum_terms(
            select(as_float(item.weight) > 0.0, as_float(item.weight) * _compute_pit(item, x), 0.0)
            for item in components
        )
    if any(component.family_name == LOG_STUDENT_T for component in components):
        return INF, INF, pit
    return *compute_marginal_moments(components), pit


def _compute_pit(component: MarginalComponent, x: IrValue) -> IrValue:
    """Return P(X < `x`) + P(X = `x`) / 2 for `component`."""
    x = x - as_float(component.offset)
    if component.family_name is None:
        return select(x > 0.0, 1.0, select(x < 0.0, 0.0, 0.5))
    family, x = FAMILIES[component.family_name], div(x, component.scale)
    cdf = exp(family.compute_log_tails(x, *component.params)[0])
    return cdf - 0.5 * exp(family.compute_log_density(x, *component.params)) if family.is_discrete else cdf
