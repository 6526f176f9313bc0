"""Traces `y = observe(D, y)`, whose result is `y`, or a new variable from `D` where `y` is missing."""

from planppl.ir.dataflow import IrValue
from planppl.ir.operations import Opcode
from planppl.symbolic.expressions import Scalar, build_expression
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.values import AbstractVector, Distribution, Value, get_list, get_scalar
from planppl.tracer.operations.arrays import sum_scalars
from planppl.tracer.operations.missing_values import get_absence_mask
from planppl.tracer.primitives import conditioning, observed_values, parameters, sampling


def observe_or_sample(trace: Trace, distribution: Value, value: Value, site: int) -> Value:
    """Trace `observe(distribution, value)`. Return `value`, or a variable of `site` if it is missing."""
    distribution = sampling.require_distribution(distribution, "observe")
    if distribution.tag.family == "either" and _is_multivariate_gaussian(distribution):
        condition, true_arm, false_arm = distribution.get_choice()
        is_true = trace.specialize_on(trace.force_value(condition, "a choice between vector distributions"))
        return observe_or_sample(trace, true_arm if is_true else false_arm, value, site)
    if distribution.tag.family == "MvGaussian":
        return _complete_gaussian_vector(trace, distribution, value, site)
    is_absent = trace.specialize_on(get_absence_mask(trace, value))
    conditioning.observe_value(trace, distribution, value)
    return sampling.sample_distribution(trace, distribution, site) if is_absent else value


def _is_multivariate_gaussian(distribution: Distribution) -> bool:
    """Return whether `distribution` is an MvGaussian, or a choice whose first arm is one."""
    if distribution.tag.family == "either":
        return _is_multivariate_gaussian(distribution.get_choice()[1])
    return distribution.tag.family == "MvGaussian"


def _complete_gaussian_vector(trace: Trace, distribution: Distribution, value: Value, site: int) -> Value:
    """Observe the present items of `value`, and return an array with the others conditional on them."""
    means, _ = distribution.get_mean_and_covariance()
    items = observed_values.read_observed_items(trace, value, len(means), distribution.has_unknown_width)
    is_absent = [bool(trace.specialize_on(get_absence_mask(trace, item))) for item in items]
    conditioning.observe_value(trace, distribution, value)
    completed: dict[int, Scalar] = {
        index: trace.coerce_to_scalar(item) for index, item in enumerate(items) if not is_absent[index]
    }
    if absent_indices := [index for index in range(len(items)) if is_absent[index]]:
        conditional = _condition_gaussian(trace, distribution, completed, absent_indices)
        samples = get_list(sampling.sample_distribution(trace, conditional, site)).items
        completed.update(zip(absent_indices, map(get_scalar, samples), strict=True))
    scalars = [completed[index] for index in range(len(items))]
    return trace.allocate_list(AbstractVector(scalars) if distribution.has_unknown_width else scalars, True)


def _condition_gaussian(
    trace: Trace, distribution: Distribution, observed: dict[int, Scalar], absent_indices: list[int]
) -> Distribution:
    """Return the MvGaussian of the items of `distribution` at `absent_indices`, given those in `observed`."""
    means, covariance = distribution.get_mean_and_covariance()
    order = [*observed, *absent_indices]
    permuted = [[covariance[row][column] for column in order] for row in order]
    lower, pivots = parameters.factorize_covariance(trace, permuted, [True] * len(order))
    innovations: list[Scalar] = []
    conditional_means = []
    for index, lower_row in zip(order, lower, strict=True):
        mean = sampling.compute_conditional_mean(
            trace, means[index], lower_row[: len(innovations)], innovations
        )
        if index in observed:
            innovations.append(build_expression(Opcode.SUB, observed[index], mean))
        else:
            conditional_means.append(mean)

    # The conditional covariance is L D L' over the trailing block, in which L has a unit diagonal.
    rows = [[*lower_row, 1.0][len(observed) :] for lower_row in lower[len(observed) :]]

    def compute_entry(left: list[IrValue], right: list[IrValue]) -> Scalar:
        factors = zip(left, right, pivots[len(observed) :], strict=False)
        return sum_scalars(trace, [build_expression(Opcode.MUL, a * b, pivot) for a, b, pivot in factors])

    entries = tuple(tuple(compute_entry(left, right) for right in rows) for left in rows)
    return Distribution(
        distribution.tag._replace(is_abstract_vector=False), tuple(conditional_means), entries
    )
