"""The two families that only a nested `infer` creates, for posteriors that have no named family.

`FINITE_FAMILY` has a tuple of outcomes, which are any values, and a tuple of their probabilities. In the
checker, one of unknown width also stands for every posterior that is estimated from samples.

`EMPIRICAL_FAMILY` has a tuple of tables, whose rows are equally probable samples, then its mean and variance.
"""

from collections.abc import Sequence
from functools import partial

from planppl.ir.dataflow import INF, floor, minimum
from planppl.ir.operations import Opcode
from planppl.symbolic.expressions import Scalar, build_expression, is_number
from planppl.tracer.core.detached_values import copy_value
from planppl.tracer.core.errors import ProgramError
from planppl.tracer.core.signals import CallPrelude
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.type_checks import is_dict
from planppl.tracer.core.values import Distribution, DistributionTag, ListValue, Value, get_scalar
from planppl.tracer.operations.arrays import sum_scalars
from planppl.tracer.operations.comparisons import compare_equal, compare_values
from planppl.tracer.operations.sequences import (
    coerce_to_integer,
    get_item,
    get_items,
    get_length,
    is_missing,
    select_item,
)
from planppl.tracer.primitives import conditioning, distribution_queries, sampling

FINITE_FAMILY = "FinitePosterior"
EMPIRICAL_FAMILY = "EmpiricalPosterior"

_NO_DENSITY_MESSAGE = (
    "the posterior of this `infer` is a weighted sample of continuous values, so it has no density to "
    "observe under: `sample` it, and observe with noise, as in `observe(Gaussian(sample(posterior), 1), y)`"
)


def make_finite_posterior(
    span_index: int,
    outcomes: Sequence[Value],
    probabilities: Sequence[Scalar],
    has_unknown_width: bool = False,
) -> Distribution:
    """Return the distribution in which each of `outcomes` has the corresponding one of `probabilities`."""
    tag = DistributionTag(FINITE_FAMILY, span_index, has_unknown_width)
    return Distribution(tag, tuple(outcomes), tuple(probabilities))


def get_outcomes(trace: Trace, distribution: Distribution) -> tuple[list[Value], list[Scalar]]:
    """Return the outcomes of the finite posterior `distribution`, and their probabilities."""
    outcomes, probabilities = (get_items(trace, component) for component in distribution.components)
    return outcomes, list(map(trace.coerce_to_scalar, probabilities))


def _sample_finite(trace: Trace, distribution: Distribution, site: int | None) -> Value:
    """Return a copy of the outcome at a new Categorical variable of `site`."""
    outcomes, probabilities = get_outcomes(trace, distribution)
    categorical = Distribution(distribution.tag._replace(family="Categorical"), *probabilities)
    index = get_scalar(sampling.sample_distribution(trace, categorical, site)) if len(outcomes) > 1 else 0
    if distribution.has_unknown_width and trace.specialize_on(trace.make_unknown() > 0.0):
        advice = "The model of the `infer` is not certain to be exact, so its posterior may be a sample"
        index = trace.force_value(index, "a draw from a nested `infer`", advice)
    return _select_outcome(trace, outcomes, index)


def _select_outcome(trace: Trace, outcomes: Sequence[Value], index: Scalar) -> Value:
    """Return a copy of the one of `outcomes` at `index`.

    Unless all are numbers, a computed index may split the particles, which repeats the instruction. So it
    then needs an instruction of its own.
    """
    if isinstance(index, (int, float)):
        return copy_value(outcomes[int(index)], clock=trace.advance_clock())
    if all(map(is_number, outcomes)):
        return select_item(trace, outcomes, coerce_to_integer(trace, index))
    raise CallPrelude("get_indexed", copy_value(tuple(outcomes), clock=trace.advance_clock()), index)


def _sample_empirical(trace: Trace, distribution: Distribution, site: int | None) -> Value:
    """Return the row at a uniform variable of `site`. The rows are sorted, so a proposal can tune it."""
    tables = get_items(trace, distribution.components[0])
    lengths = [get_length(trace, table) for table in tables]
    uniform = Distribution(distribution.tag._replace(family="Uniform"), 0.0, 1.0)
    fraction = trace.force_value(sampling.sample_distribution(trace, uniform, site), "a nested `infer`")
    row_count = sum(lengths[1:], lengths[0])
    row_index = minimum(floor(fraction * row_count), row_count - 1)
    rows = []
    table_index: Scalar = 0
    for table, length in zip(tables, lengths, strict=True):
        rows.append(get_item(trace, table, row_index))
        row_index -= length
        table_index = build_expression(Opcode.ADD, table_index, row_index >= 0)
    return _select_outcome(trace, rows, table_index if len(rows) > 1 else 0)


def _compute_probability(trace: Trace, distribution: Distribution, indicators: Sequence[Value]) -> Scalar:
    """Return the probability of the outcomes of `distribution` whose entry in `indicators` is true."""
    _, probabilities = get_outcomes(trace, distribution)
    terms = [
        build_expression(Opcode.SELECT, get_scalar(indicator), probability, 0.0)
        for indicator, probability in zip(indicators, probabilities, strict=True)
    ]
    return sum_scalars(trace, [*terms, *probabilities] if distribution.has_unknown_width else terms)


def _compute_log_mass(trace: Trace, distribution: Distribution, point: Value) -> Scalar:
    outcomes, _ = get_outcomes(trace, distribution)
    mass = _compute_probability(trace, distribution, [compare_equal(trace, item, point) for item in outcomes])
    return -INF if mass == 0 else build_expression(Opcode.LOG, mass, span_index=trace.span_index)


def _compute_cdf(trace: Trace, distribution: Distribution, point: Value) -> Scalar:
    outcomes, _ = get_outcomes(trace, distribution)
    point = trace.coerce_to_scalar(point)
    return _compute_probability(
        trace, distribution, [compare_values(trace, "LtE", item, point) for item in outcomes]
    )


def _observe_finite(trace: Trace, distribution: Distribution, value: Value) -> None:
    log_mass = _compute_log_mass(trace, distribution, value)
    conditioning.apply_factor(trace, build_expression(Opcode.SELECT, is_missing(value), 0.0, log_mass))


def _observe_empirical(trace: Trace, distribution: Distribution, value: Value) -> None:
    trace.require_condition(is_missing(value), _NO_DENSITY_MESSAGE, code="bad-infer")


def _reject_density(trace: Trace, distribution: Distribution, point: Value) -> None:
    raise ProgramError(_NO_DENSITY_MESSAGE, "bad-infer")


def _compute_finite_moment(query: str, trace: Trace, distribution: Distribution) -> Value:
    """Return the "mean" or the "variance" of numbers. Of vectors, return the mean or the covariance."""
    outcomes, probabilities = get_outcomes(trace, distribution)
    is_vector = isinstance(outcomes[0], (tuple, ListValue)) and not is_dict(outcomes[0])
    width = len(get_items(trace, outcomes[0])) if is_vector else 1
    rows = [get_items(trace, outcome, width) if is_vector else [outcome] for outcome in outcomes]
    if any(len(row) != width for row in rows):
        raise ProgramError(f"`{query}` needs outcomes of one length", "type-error")
    columns = [list(map(trace.coerce_to_scalar, column)) for column in zip(*rows, strict=True)]
    multiply = partial(build_expression, Opcode.MUL, span_index=trace.span_index)

    def compute_expectation(values: Sequence[Scalar]) -> Scalar:
        return sum_scalars(trace, list(map(multiply, probabilities, values, strict=True)))

    means = list(map(compute_expectation, columns))
    if query == "mean":
        return trace.allocate_list(means, is_array=True) if is_vector else means[0]
    deviations = [
        [build_expression(Opcode.SUB, value, mean) for value in column]
        for column, mean in zip(columns, means, strict=True)
    ]
    covariance = [
        [compute_expectation(list(map(multiply, left, right, strict=True))) for right in deviations]
        for left in deviations
    ]
    if not is_vector:
        return covariance[0][0]
    return trace.allocate_list((trace.allocate_list(row, is_array=True) for row in covariance), is_array=True)


def _get_empirical_moment(query: str, trace: Trace, distribution: Distribution) -> Value:
    moment = distribution.components[1 if query == "mean" else 2]
    if moment is None:
        raise ProgramError(
            f"`{query}` needs a model that returns a number, or a vector of one length", "type-error"
        )
    return copy_value(moment, clock=trace.advance_clock())


sampling.SAMPLE_HANDLERS.update({FINITE_FAMILY: _sample_finite, EMPIRICAL_FAMILY: _sample_empirical})
conditioning.OBSERVE_HANDLERS.update({FINITE_FAMILY: _observe_finite, EMPIRICAL_FAMILY: _observe_empirical})
distribution_queries.QUERY_HANDLERS.update(
    {
        ("mean", FINITE_FAMILY): partial(_compute_finite_moment, "mean"),
        ("variance", FINITE_FAMILY): partial(_compute_finite_moment, "variance"),
        ("log_density", FINITE_FAMILY): _compute_log_mass,
        ("cdf", FINITE_FAMILY): _compute_cdf,
        ("mean", EMPIRICAL_FAMILY): partial(_get_empirical_moment, "mean"),
        ("variance", EMPIRICAL_FAMILY): partial(_get_empirical_moment, "variance"),
        ("log_density", EMPIRICAL_FAMILY): _reject_density,
    }
)
