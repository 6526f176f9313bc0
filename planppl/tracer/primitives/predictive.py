"""Computes each particle's distribution of a Gaussian reading, with its symbolic variables integrated out.

That depends on which variables the particle has sampled, so it is for proposals that weights correct.
"""

from collections.abc import Sequence
from itertools import chain

from planppl.ir.dataflow import IrValue, add
from planppl.symbolic.expressions import Affine, Scalar, Var, collect_variables
from planppl.symbolic.graph import SymbolicGraph
from planppl.symbolic.hoisting import HoistFailure
from planppl.symbolic.nodes import Refusal
from planppl.symbolic.normal_forms import find_nonlinear_subexpression, flatten_to_affine
from planppl.tracer.core.errors import ProgramError
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.values import Distribution, Value
from planppl.tracer.primitives import sampling
from planppl.tracer.primitives.guided_sampling import ConcreteTrace
lazy from planppl.symbolic.marginals import MarginalSolver


def _find_blocking_variables(graph: SymbolicGraph, means: Sequence[Scalar]) -> tuple[Var, ...]:
    """Return variables of which one must be sampled before `means` are jointly Gaussian, if any."""
    ancestors = [graph.nodes[var] for var in graph.find_ancestors(collect_variables(means))]
    gaussians = [node for node in ancestors if node.is_gaussian]
    if variables := collect_variables(node.params[1] for node in gaussians):
        return tuple(variables)
    for mean in chain(means, (node.params[0] for node in gaussians)):
        if others := [var for var in collect_variables([mean]) if not graph.nodes[var].is_gaussian]:
            return tuple(others)
        if flatten_to_affine(mean) is None:
            return tuple(collect_variables([find_nonlinear_subexpression(mean)]))
    return ()


def compute_joint_moments(
    trace: Trace, scalars: Sequence[Scalar], consumer: str
) -> tuple[list[IrValue], list[list[IrValue]]]:
    """Return the means and the covariance of `scalars`, after sampling variables until they are Gaussian.

    `consumer` is a noun phrase for the operation that needs them, as in `Trace.force_value`.
    """
    graph = trace.graph
    while blocking_variables := _find_blocking_variables(
        graph, scalars := [*map(graph.substitute_samples, scalars)]
    ):
        refusal = Refusal(blocking_variables, f"{consumer} needs a value for `{{name}}`")
        graph.sample_variable(graph.choose_blocking_variable(HoistFailure(refusal, (), {})), refusal)
    if not isinstance(trace, ConcreteTrace):  # the checker's graph omits swaps, so its numbers mean nothing
        covariance: list[list[IrValue]] = [[trace.make_unknown(False) for _ in scalars] for _ in scalars]
        return [trace.make_unknown(False) for _ in scalars], covariance
    ancestor_graph = SymbolicGraph(trace.builder)
    for var in graph.find_ancestors(collect_variables(scalars)):
        mean, variance = graph.nodes[var].params
        ancestor_graph.nodes[var] = graph.nodes[var].with_params((_flatten_mean(mean), variance))
    return MarginalSolver(ancestor_graph).compute_joint_moments(list(map(_flatten_mean, scalars)))


def _flatten_mean(mean: Scalar) -> IrValue | Affine:
    affine = flatten_to_affine(mean)
    assert affine is not None
    return affine


def build_predictive(trace: Trace, distribution: Value) -> Distribution:
    """Return the Gaussian or MvGaussian `distribution` given the observations and the particle's samples."""
    distribution = sampling.require_distribution(distribution, "predictive")
    while distribution.tag.family == "either":
        condition, arms = sampling.resolve_choice_arms(trace, distribution)
        distribution = (
            arms[0] if trace.specialize_on(trace.force_value(condition, "`predictive`")) else arms[1]
        )
    if distribution.tag.family == "MvGaussian":
        means, noise = distribution.get_mean_and_covariance()
    elif distribution.tag.family == "Gaussian":
        mean, variance = distribution.get_parameters()
        means, noise = [mean], [[variance]]
    else:
        raise ProgramError("`predictive` needs a Gaussian or an MvGaussian", "type-error")
    noise_rows = [[trace.force_value(entry, "`predictive`") for entry in row] for row in noise]
    numbers, covariance = compute_joint_moments(trace, means, "`predictive`")
    rows = tuple(tuple(map(add, *pair, strict=True)) for pair in zip(covariance, noise_rows, strict=True))
    if distribution.tag.family == "Gaussian":
        return Distribution(distribution.tag, numbers[0], rows[0][0])
    return Distribution(distribution.tag, tuple(numbers), rows)
