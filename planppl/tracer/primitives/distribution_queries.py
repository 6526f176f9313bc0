"""Implements `mean`, `variance`, `log_density` and `cdf`, which are functions of a distribution's parameters.

They sample no variable of those parameters, and change no weight.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched

from planppl.distributions import FAMILIES, Family
from planppl.ir.dataflow import IrValue, and_, as_float, exp, sum_terms
from planppl.ir.operations import Opcode
from planppl.symbolic import finite_tables
from planppl.symbolic.expressions import Scalar, build_expression
from planppl.tracer.core.errors import ProgramError
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.type_checks import describe_type, is_sequence
from planppl.tracer.core.values import AbstractVector, Distribution, Value
from planppl.tracer.operations.arrays import apply_elementwise
from planppl.tracer.operations.comparisons import compare_equal
from planppl.tracer.operations.linear_algebra import compute_ldl_log_density, decompose_ldl
from planppl.tracer.operations.mathematics import BuiltinTable, apply_ir_function
from planppl.tracer.operations.merging import MergeError, make_conditional_merger
from planppl.tracer.primitives.observed_values import read_observed_items

# Takes the trace, the distribution, and for `log_density` and `cdf` the point.
type QueryHandler = Callable[..., Value]


def _query_distribution(query: str, trace: Trace, distribution: Value, *arguments: Value) -> Value:
    """Return the built-in `query` of `distribution` and any further `arguments`."""
    if not isinstance(distribution, Distribution):
        message = f"`{query}` needs a distribution, got {describe_type(distribution)}"
        if query == "mean" and is_sequence(distribution):
            message += ": for an average, write `sum(xs) / len(xs)`"
        raise ProgramError(message, "type-error")
    family_name = distribution.tag.family
    if family_name == "either":
        return _query_choice(query, trace, distribution, arguments)
    if handler := QUERY_HANDLERS.get((query, family_name)):
        return handler(trace, distribution, *arguments)
    family = FAMILIES.get(family_name)
    if family is None or (family.has_vector_support and query == "cdf"):
        raise ProgramError(f"`{query}` is not defined for {family_name}", "type-error")
    params = list(map(trace.coerce_to_scalar, distribution.components))
    if distribution.has_unknown_width:  # a literal result would depend on `AbstractVector.WIDTH`
        params = [build_expression(Opcode.ADD, param, trace.make_unknown()) for param in params]
    if family.has_vector_support:
        return _query_vector_family(query, trace, distribution, params, *arguments)
    if not arguments:
        return apply_ir_function(trace, partial(_compute_moment, query, family), *params)
    function = family.compute_log_density if query == "log_density" else partial(_compute_cdf, family)

    def evaluate_at_point(point: Value) -> Scalar:
        return apply_ir_function(trace, function, trace.coerce_to_scalar(point), *params)

    return apply_elementwise(trace, evaluate_at_point, *arguments)


def _compute_moment(query: str, family: Family, *params: IrValue) -> IrValue:
    mean, variance = family.compute_moments(*params)
    return mean if query == "mean" else variance


def _compute_cdf(family: Family, x: IrValue, *params: IrValue) -> IrValue:
    return exp(family.compute_log_tails(x, *params)[0])


def _query_choice(query: str, trace: Trace, distribution: Distribution, arguments: Sequence[Value]) -> Value:
    """Return `query` of the arm that the condition of the conditional choice `distribution` selects."""
    condition, *arms = distribution.get_choice()
    condition = trace.graph.substitute_samples(condition)
    results = []
    for mask, arm in zip((condition, build_expression(Opcode.NOT, condition)), arms, strict=True):
        with trace.restrict_mask(mask):
            results.append(_query_distribution(query, trace, arm, *arguments))
    try:
        return make_conditional_merger(trace, trace.graph.substitute_samples(condition))(results)
    except MergeError:
        raise ProgramError("the samples of these distributions have different sizes", "type-error") from None


def _read_point(trace: Trace, distribution: Distribution, point: Value, width: int) -> list[Scalar]:
    """Return the `width` entries of `point`, a value of the vector `distribution`."""
    items = read_observed_items(trace, point, width, distribution.has_unknown_width)
    return list(map(trace.coerce_to_scalar, items))


def _make_vector(trace: Trace, distribution: Distribution, items: Sequence[Value]) -> Value:
    """Return an array of `items`, one for each entry of a value of `distribution`."""
    return trace.allocate_list(AbstractVector(items) if distribution.has_unknown_width else items, True)


def _query_vector_family(
    query: str, trace: Trace, distribution: Distribution, params: Sequence[Scalar], point: Value = None
) -> Value:
    """Return `query` of a Dirichlet or a Multinomial. A moment is an array, with that of each entry."""
    family = FAMILIES[distribution.tag.family]
    width = family.count_vector_entries(len(params))
    if query == "log_density":
        entries = _read_point(trace, distribution, point, width)
        return apply_ir_function(
            trace,
            lambda *numbers: family.compute_log_density(numbers[:width], *numbers[width:]),
            *entries,
            *params,
        )

    def compute_entry_moment(index: int, *numbers: IrValue) -> IrValue:
        if family.is_discrete:
            return _compute_moment(query, FAMILIES["Binomial"], numbers[0], numbers[1 + index])
        remainder = sum_terms(numbers[:index] + numbers[index + 1 :])
        return _compute_moment(query, FAMILIES["Beta"], numbers[index], remainder)

    moments = [
        apply_ir_function(trace, partial(compute_entry_moment, index), *params) for index in range(width)
    ]
    return _make_vector(trace, distribution, moments)


def _get_multivariate_mean(trace: Trace, distribution: Distribution) -> Value:
    return _make_vector(trace, distribution, distribution.get_mean_and_covariance()[0])


def _get_multivariate_covariance(trace: Trace, distribution: Distribution) -> Value:
    _, covariance = distribution.get_mean_and_covariance()
    return _make_vector(trace, distribution, [_make_vector(trace, distribution, row) for row in covariance])


def _compute_multivariate_log_density(trace: Trace, distribution: Distribution, point: Value) -> Value:
    means, covariance = distribution.get_mean_and_covariance()
    entries = _read_point(trace, distribution, point, len(means))
    residuals = [
        build_expression(Opcode.SUB, entry, trace.coerce_to_scalar(mean))
        for entry, mean in zip(entries, means, strict=True)
    ]
    covariance_entries = [trace.coerce_to_scalar(entry) for row in covariance for entry in row]

    def check_covariance(*numbers: IrValue) -> IrValue:
        _, pivots, is_valid = decompose_ldl(list(map(list, batched(numbers, len(means), strict=True))))
        return and_(is_valid, *(pivot > 0.0 for pivot in pivots))

    def sum_conditional_log_densities(*numbers: IrValue) -> IrValue:
        residual_row, *rows = map(list, batched(numbers, len(means), strict=True))
        lower, pivots, _ = decompose_ldl(rows)
        observations = [(True, residual) for residual in residual_row]
        return compute_ldl_log_density(observations, [0.0] * len(means), lower, pivots)

    message = "`log_density` needs a symmetric, positive definite covariance"
    trace.require_condition(
        apply_ir_function(trace, check_covariance, *covariance_entries), message, code="invalid-parameter"
    )
    log_density = apply_ir_function(trace, sum_conditional_log_densities, *residuals, *covariance_entries)
    return build_expression(
        Opcode.ADD, log_density, trace.make_unknown() if distribution.has_unknown_width else 0.0
    )


def _compute_delta_log_mass(trace: Trace, distribution: Distribution, point: Value) -> Value:
    return finite_tables.build_log_indicator(compare_equal(trace, distribution.components[0], point))


def _compute_delta_cdf(trace: Trace, distribution: Distribution, point: Value) -> Value:
    operands = map(trace.coerce_to_scalar, (distribution.components[0], point))
    return apply_ir_function(trace, lambda value, x: as_float(value <= x), *operands)


# By the name of the built-in and of the family, for distributions that are not in `FAMILIES`.
QUERY_HANDLERS: dict[tuple[str, str], QueryHandler] = {
    ("mean", "MvGaussian"): _get_multivariate_mean,
    ("variance", "MvGaussian"): _get_multivariate_covariance,
    ("log_density", "MvGaussian"): _compute_multivariate_log_density,
    ("mean", "Delta"): lambda trace, distribution: distribution.components[0],
    ("variance", "Delta"): lambda trace, distribution: 0.0,
    ("log_density", "Delta"): _compute_delta_log_mass,
    ("cdf", "Delta"): _compute_delta_cdf,
}

BUILTINS: BuiltinTable = {
    "mean": ("distribution", partial(_query_distribution, "mean")),
    "variance": ("distribution", partial(_query_distribution, "variance")),
    "log_density": ("distribution x", partial(_query_distribution, "log_density")),
    "cdf": ("distribution x", partial(_query_distribution, "cdf")),
}
