"""Converts the result of a finished model into a distribution, where its graph gives a closed form."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import product

from planppl.ir.dataflow import IrValue, is_literal, sum_terms
from planppl.symbolic.expressions import (
    Affine,
    Apply,
    Scalar,
    SymbolicOpcode,
    Table,
    Var,
    collect_sorted_variables,
    count_table_entries,
    get_affine_parts,
    is_number,
)
from planppl.symbolic.marginals import MarginalSolver
from planppl.symbolic.normal_forms import flatten_to_affine
from planppl.symbolic.substitution import Substitution
from planppl.tracer.core.detached_values import copy_value, detach_value
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.traversal import find_expressions, find_lists
from planppl.tracer.core.type_checks import is_dict
from planppl.tracer.core.values import SCALAR_TYPES, Distribution, DistributionTag, ListValue, Value
from planppl.tracer.primitives.posteriors import make_finite_posterior

# These limits bound the size of the IR of one posterior.
MAX_JOINT_OUTCOMES = 4096  # joint values of the finite variables of a result
MAX_GAUSSIAN_VECTOR_LENGTH = 64


def describe_posterior(trace: Trace, result: Value, span_index: int) -> Distribution | None:
    """Return the distribution of `result` in each particle, or None if it has no closed form.

    It has a named family, or else is a finite posterior. `span_index` is that of the call of `infer`.
    """
    result = copy_value(result, trace.graph.substitute_samples)
    if any(items.prefix_length is not None or items.abstraction_kind for items in find_lists([result])):
        return None
    variables = collect_sorted_variables(find_expressions([result]))
    if not variables:
        return make_finite_posterior(span_index, [result], [1.0])
    if isinstance(result, SCALAR_TYPES) and (posterior := _describe_scalar(trace, result, span_index)):
        return posterior
    if all(variable.domain for variable in variables):
        return _describe_finite_value(trace, result, variables, span_index)
    if isinstance(result, (tuple, ListValue)) and not is_dict(result):
        items = result if isinstance(result, tuple) else result.items
        scalars = [item for item in items if isinstance(item, SCALAR_TYPES)]
        if len(scalars) == len(items):
            return _describe_dirichlet(trace, scalars, span_index) or _describe_gaussian_vector(
                trace, scalars, span_index
            )
    return None


def iterate_assigned_values(root: Value, variables: Sequence[Var]) -> Iterator[Value]:
    """Yield a copy of `root` at each joint value of the finite `variables`, in the order of a `Table`."""
    for values in product(*(variable.domain for variable in variables)):
        substitute = Substitution(dict(zip(variables, values, strict=True)))
        yield copy_value(root, lambda leaf, substitute=substitute: _substitute_leaf(substitute, leaf))  # type: ignore[misc]


def _substitute_leaf(substitute: Substitution, leaf: Value) -> Value:
    return substitute(leaf) if isinstance(leaf, SCALAR_TYPES) else leaf


def index_distinct_values(values: Sequence[Value]) -> tuple[list[Value], list[int]]:
    """Return the distinct ones of `values`, which have no variables, and the index of each among those."""
    indices_by_key: dict[Hashable, int] = {}
    distinct_values: list[Value] = []
    indices = []
    for value in values:
        index = indices_by_key.setdefault(detach_value(value), len(distinct_values))
        if index == len(distinct_values):
            distinct_values.append(value)
        indices.append(index)
    return distinct_values, indices


def _describe_scalar(trace: Trace, scalar: Scalar, span_index: int) -> Distribution | None:
    components = MarginalSolver(trace.graph, [scalar])(scalar)
    if not components:
        return None
    if all(component.family_name is None for component in components):
        weights, offsets = zip(*(component[:2] for component in components), strict=True)
        return make_finite_posterior(span_index, offsets, weights)
    (_, offset, family_name, params, scale), *further_components = components
    if further_components or family_name is None:
        return None
    if family_name == "Gaussian":
        params = offset + scale * params[0], scale * scale * params[1]
    elif not (is_literal(offset, 0) and is_literal(scale, 1)):
        return None
    return Distribution(DistributionTag(family_name, span_index), *params)


def _describe_finite_value(
    trace: Trace, result: Value, variables: tuple[Var, ...], span_index: int
) -> Distribution | None:
    if count_table_entries(variables) > MAX_JOINT_OUTCOMES or any(var.is_summary for var in variables):
        return None
    outcomes, indices = index_distinct_values(list(iterate_assigned_values(result, variables)))
    components = MarginalSolver(trace.graph)(Table(variables, indices))
    if components is None:
        return None
    probabilities: list[IrValue] = [0.0] * len(outcomes)
    for component in components:
        assert isinstance(component.offset, (int, float))
        probabilities[int(component.offset)] += component.weight
    return make_finite_posterior(span_index, outcomes, probabilities)


def _describe_dirichlet(trace: Trace, items: Sequence[Scalar], span_index: int) -> Distribution | None:
    """Return the distribution of `items` if they are the entries of one Dirichlet variable, in order."""
    variables = collect_sorted_variables(items)
    node = trace.graph.nodes[variables[0]]
    are_entries = all(
        isinstance(item, Apply) and item.opcode == SymbolicOpcode.ITEM and item.args[1] == index
        for index, item in enumerate(items)
    )
    if are_entries and len(variables) == 1 and len(node.params) == len(items) and not node.parents:
        return Distribution(DistributionTag(node.family_name, span_index), *node.params)
    return None


def _describe_gaussian_vector(trace: Trace, items: Sequence[Scalar], span_index: int) -> Distribution | None:
    """Return the MvGaussian of `items` if all are affine in Gaussians whose variances are known."""
    graph = trace.graph
    sums = [affine for affine in map(flatten_to_affine, items) if affine is not None]
    variable_means = MarginalSolver(graph).means
    if not len(sums) == len(items) <= MAX_GAUSSIAN_VECTOR_LENGTH:
        return None
    if not variable_means.keys() >= set(collect_sorted_variables(sums)):
        return None
    means, noise_loadings = [], []
    for affine in sums:
        constant, terms = get_affine_parts(affine)
        means.append(constant + sum_terms(weight * variable_means[var] for var, weight in terms.items()))
        loadings = dict(terms)  # back-substitution makes them those of the ancestors' independent noises
        for var in reversed(graph.find_ancestors(terms)):
            if isinstance(mean := graph.nodes[var].params[0], Affine):
                for parent, weight in mean.terms.items():
                    loadings[parent] = loadings.get(parent, 0.0) + loadings[var] * weight
        noise_loadings.append(loadings)

    def compute_covariance(left: dict[Var, IrValue], right: dict[Var, IrValue]) -> IrValue:
        variances = ((var, graph.nodes[var].params[1]) for var in graph.nodes if var in left and var in right)
        return sum_terms(
            left[var] * right[var] * variance for var, variance in variances if is_number(variance)
        )

    covariance = tuple(
        tuple(compute_covariance(left, right) for right in noise_loadings) for left in noise_loadings
    )
    return Distribution(DistributionTag("MvGaussian", span_index), tuple(means), covariance)
