"""Defines the families whose samples are probabilities: Beta and Dirichlet."""

from collections.abc import Sequence
from typing import ClassVar

from planppl.distributions import samplers
from planppl.distributions.family import POSITIVE, PROBABILITY_SUM_TOLERANCE, Family, LogTails, Moments
from planppl.distributions.special_functions import (
    SADDLE_POINT_THRESHOLD,
    clamp,
    compute_log_dirichlet_kernel,
    xlogy,
)
from planppl.distributions.tails import compute_beta_log_tails
from planppl.ir.dataflow import (
    INF,
    IrBuilder,
    IrValue,
    absolute,
    and_,
    div,
    equal,
    exp,
    is_literal,
    lgamma,
    log,
    minimum,
    or_,
    select,
    sum_terms,
)

MAX_FLOAT_BELOW_ONE = 1.0 - 2.0**-53


def _compute_dirichlet_log_density(point: Sequence[IrValue], alphas: Sequence[IrValue]) -> IrValue:
    """Return the log density of Dirichlet(`alphas`) at `point`, whose components must sum to 1."""
    pairs = list(zip(point, alphas, strict=True))
    concentration = sum_terms(alphas)
    log_constant = lgamma(concentration) - sum_terms(map(lgamma, alphas))
    direct_form = log_constant + sum_terms(xlogy(a - 1.0, x) for x, a in pairs)
    saddle_point_form = compute_log_dirichlet_kernel(point, alphas) - sum_terms(map(log, point))
    is_on_boundary = or_(*(and_(equal(a, 1.0), equal(x, 0.0)) for x, a in pairs))
    is_in_support = and_(*(or_(x > 0.0, and_(equal(a, 1.0), x >= 0.0)) for x, a in pairs))
    uses_direct_form = or_(concentration < SADDLE_POINT_THRESHOLD, is_on_boundary)
    return select(is_in_support, select(uses_direct_form, direct_form, saddle_point_form), -INF)


class _ProportionFamily(Family):
    """A family whose samples, or their components, lie between 0 and 1."""

    def get_support_bounds[P](self, *params: P) -> tuple[P | float, P | float]:
        return 0.0, 1.0


class Beta(_ProportionFamily):
    """The distribution with density proportional to `x ** (a - 1) * (1 - x) ** (b - 1)`."""

    domains: ClassVar = {"a": POSITIVE, "b": POSITIVE}

    def _compute_log_density(self, x: IrValue, a: IrValue, b: IrValue) -> IrValue:
        return _compute_dirichlet_log_density((x, 1.0 - x), (a, b))

    def _draw_sample(self, builder: IrBuilder, a: IrValue, b: IrValue) -> IrValue:
        """Sample a component of a Dirichlet, or invert the CDF `x ** a` if `b` is the literal 1."""
        if not is_literal(b, 1):
            return minimum(samplers.sample_dirichlet(builder, (a, b))[0], MAX_FLOAT_BELOW_ONE)
        if is_literal(a, 1):
            return builder.random_uniform()
        return clamp(exp(div(1.0, a) * log(builder.random_uniform())), high=MAX_FLOAT_BELOW_ONE)

    def _compute_moments(self, a: IrValue, b: IrValue) -> Moments:
        concentration = a + b
        mean = div(a, concentration)
        return mean, div(mean * div(b, concentration), concentration + 1.0)

    def _compute_log_tails(self, x: IrValue, a: IrValue, b: IrValue) -> LogTails:
        return compute_beta_log_tails(a, b, x, 1.0 - x)


class Dirichlet(_ProportionFamily):
    """The distribution over tuples that sum to 1, with density proportional to `prod(x ** (alphas - 1))`.

    It has no scalar moments. Component `i` is Beta(`alphas[i]`, `sum(alphas) - alphas[i]`).
    """

    domains: ClassVar = {"alphas": POSITIVE}
    has_vector_parameter = True
    has_vector_support = True

    def _build_joint_requirement(self, *alphas: IrValue) -> tuple[IrValue, str] | None:
        return None if alphas else (False, "the `alphas` of Dirichlet must not be empty")

    def _compute_log_density(self, x: tuple[IrValue, ...], *alphas: IrValue) -> IrValue:
        is_normalized = absolute(sum_terms(x) - 1.0) <= PROBABILITY_SUM_TOLERANCE
        return select(is_normalized, _compute_dirichlet_log_density(x, alphas), -INF)

    def _draw_sample(self, builder: IrBuilder, *alphas: IrValue) -> tuple[IrValue, ...]:
        return tuple(samplers.sample_dirichlet(builder, alphas))


BETA = Beta()
FAMILIES = (BETA, Dirichlet())
