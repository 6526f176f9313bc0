"""The built-ins that construct distributions, with the alternative spellings of their parameters."""

from collections.abc import Callable
from functools import partial

from planppl.distributions import FAMILIES
from planppl.distributions.elementary import sigmoid
from planppl.distributions.truncated import Truncated, format_truncated_name
from planppl.ir.dataflow import INF, is_literal
from planppl.ir.operations import Opcode
from planppl.symbolic.expressions import Scalar, build_expression, is_number
from planppl.tracer.core.errors import ProgramError
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.values import Distribution, DistributionTag, Value
from planppl.tracer.operations.mathematics import BuiltinTable, apply_ir_function
from planppl.tracer.primitives import (
    angles,
    conditioning,
    correlations,
    distribution_queries,
    predictive,
    sampling,
)
from planppl.tracer.primitives.parameters import build_distribution, build_multivariate_gaussian

# The families whose constructor takes exactly their parameters.
_PLAIN_FAMILY_NAMES = (
    *("StudentT", "Cauchy", "Laplace", "Uniform", "Beta", "Dirichlet"),
    *("Gamma", "Exponential", "InvGamma", "Weibull", "HalfNormal", "HalfCauchy"),
    *("Poisson", "BetaBinomial", "Categorical", "RandInt", "Multinomial", "VonMises"),
)


def _build_plain_distribution(family_name: str, trace: Trace, *arguments: Value) -> Distribution:
    return build_distribution(trace, family_name, *arguments)


def _build_with_variance_or_sd(
    family_name: str, trace: Trace, mean: Value, var: Value = None, sd: Value = None
) -> Distribution:
    """Return `family_name` with `mean` and exactly one of the variance `var` and standard deviation `sd`."""
    if (var is None) == (sd is None):
        message = f"write `{family_name}(mean, var)` or `{family_name}(mean, sd=s)`"
        raise ProgramError(message, "wrong-arguments")
    if sd is not None:
        sd = trace.coerce_to_scalar(sd)
        message = f"the `sd` of {family_name} must be >= 0"
        if is_number(sd):
            message += ", got {value}"
        is_valid = build_expression(Opcode.LE, 0.0, sd)
        trace.require_condition(is_valid, message, message_value=sd, code="invalid-parameter")
        var = build_expression(Opcode.POW, sd, 2, span_index=trace.span_index)
    return build_distribution(trace, family_name, mean, var)


def _make_overloaded_builtin(*family_names: str) -> tuple[str, Callable[..., Distribution]]:
    """Return a parameter list, and a constructor of the one of `family_names` that fits its arguments."""
    families = [FAMILIES[name] for name in family_names]
    names = list(dict.fromkeys(name for family in families for name in family.parameter_names))
    required_names = [name for name in names if all(name in family.parameter_names for family in families)]
    spellings = [
        ", ".join(
            name if name in families[0].parameter_names else f"{name}=..." for name in family.parameter_names
        )
        for family in families
    ]

    def build_matching_family(trace: Trace, *arguments: Value) -> Distribution:
        given = {name: value for name, value in zip(names, arguments, strict=False) if value is not None}
        for family in families:
            if tuple(given) == family.parameter_names:
                return build_distribution(trace, family.name, *given.values())
        message = " or ".join(f"`{families[0].name}({spelling})`" for spelling in spellings)
        raise ProgramError(f"write {message}", "wrong-arguments")

    return " ".join(name if name in required_names else f"{name}?" for name in names), build_matching_family


def _build_delta(trace: Trace, value: Value) -> Distribution:
    return Distribution(DistributionTag("Delta", trace.span_index), value)


def _intersect_bounds(trace: Trace, opcode: Opcode, bound: Scalar, support_bound: Scalar) -> Scalar:
    """Return the tighter of two bounds, where `opcode` is `MAX` for lower ones and `MIN` for upper ones."""
    loosest = -INF if opcode is Opcode.MAX else INF
    if is_literal(bound, loosest) or is_literal(support_bound, loosest):
        return support_bound if is_literal(bound, loosest) else bound
    return build_expression(opcode, support_bound, bound, span_index=trace.span_index)  # keeps a NaN `bound`


def _build_truncated(
    trace: Trace, distribution: Value, low: Value = None, high: Value = None
) -> Distribution:
    """Return `distribution` given that it lies from `low` to `high`. A bound of None is infinite."""
    distribution = sampling.require_distribution(distribution, "Truncated")
    if distribution.tag.family == "either":
        condition, *arms = distribution.get_choice()
        truncated_arms = []
        for mask, arm in zip((condition, build_expression(Opcode.NOT, condition)), arms, strict=True):
            with trace.restrict_mask(mask):
                truncated_arms.append(_build_truncated(trace, arm, low, high))
        return Distribution(distribution.tag, condition, *truncated_arms)

    family = FAMILIES.get(distribution.tag.family)
    base = family.base if isinstance(family, Truncated) else family
    if family is None or base is None or format_truncated_name(base, True, True) not in FAMILIES:
        name = family.spelling if family else distribution.tag.family
        message = (
            f"`Truncated` cannot take {name}: restrict a sample of it with `assume`, which is not normalised"
        )
        raise ProgramError(message, "type-error")
    params = distribution.get_parameters()
    support_low, support_high = family.get_support_bounds(*params)
    low = _intersect_bounds(
        trace, Opcode.MAX, -INF if low is None else trace.coerce_to_scalar(low), support_low
    )
    high = _intersect_bounds(
        trace, Opcode.MIN, INF if high is None else trace.coerce_to_scalar(high), support_high
    )
    has_low, has_high = not is_literal(low, -INF), not is_literal(high, INF)
    if not (has_low or has_high):
        return distribution
    base_params = params[: len(base.parameter_names)]
    family_name = format_truncated_name(base, has_low, has_high)
    return build_distribution(trace, family_name, *base_params, *[low] * has_low, *[high] * has_high)


def _sample_logit_bernoulli(trace: Trace, distribution: Distribution, site: int | None) -> Value:
    """Sample the equal Bernoulli, since only that family is a finite variable."""
    probability = apply_ir_function(trace, sigmoid, *map(trace.coerce_to_scalar, distribution.components))
    return sampling.sample_distribution(trace, build_distribution(trace, "Bernoulli", probability), site)


sampling.SAMPLE_HANDLERS["LogitBernoulli"] = _sample_logit_bernoulli
for _module in (angles, correlations):
    sampling.SAMPLE_HANDLERS.update(_module.SAMPLE_HANDLERS)
    conditioning.OBSERVE_HANDLERS.update(_module.OBSERVE_HANDLERS)
distribution_queries.QUERY_HANDLERS.update(correlations.QUERY_HANDLERS)

BUILTINS: BuiltinTable = {
    **{
        name: (" ".join(FAMILIES[name].parameter_names), partial(_build_plain_distribution, name))
        for name in _PLAIN_FAMILY_NAMES
    },
    **{
        name: ("mean var? sd?", partial(_build_with_variance_or_sd, name))
        for name in ("Gaussian", "LogNormal", "WrappedGaussian")
    },
    "Bernoulli": _make_overloaded_builtin("Bernoulli", "LogitBernoulli"),
    "Binomial": _make_overloaded_builtin("Binomial", "LogitBinomial"),
    "NegativeBinomial": _make_overloaded_builtin("NegativeBinomial", "MeanNegativeBinomial"),
    "MvGaussian": ("mean cov", build_multivariate_gaussian),
    "LKJ": ("n concentration", correlations.build_lkj),
    "predictive": ("distribution", predictive.build_predictive),
    "Delta": ("v", _build_delta),
    "Truncated": ("distribution low? high?", _build_truncated),
}
