"""Defines the continuous families over the non-negative reals."""

import math
from typing import ClassVar

from planppl.distributions import samplers
from planppl.distributions.elementary import atan2, erf
from planppl.distributions.family import FINITE, POSITIVE, LogTails, Moments, NonNegativeFamily
from planppl.distributions.gaussian_tails import compute_normal_log_tail
from planppl.distributions.location_scale import Cauchy, Gaussian, compute_gaussian_log_density
from planppl.distributions.special_functions import (
    SADDLE_POINT_THRESHOLD,
    build_simplified_log,
    clamp,
    compute_log_complement,
    compute_poisson_log_pmf,
    expm1,
    xlogy,
)
from planppl.distributions.tails import compute_gamma_log_tails, order_log_tails
from planppl.ir.dataflow import (
    INF,
    IrBuilder,
    IrNode,
    IrValue,
    absolute,
    and_,
    div,
    equal,
    exp,
    lgamma,
    log,
    log1p,
    or_,
    select,
    sqrt,
)


def _clamp_gamma_sample(sample: IrValue, shape: IrValue, scale: IrValue) -> IrValue:
    """Clamp `sample`, a scaled Gamma sample or its reciprocal, so that it is positive and finite.

    The clamp is omitted if `shape` and `scale` are literals that rule out underflow and overflow.
    """
    if isinstance(shape, IrNode) or isinstance(scale, IrNode):
        return clamp(sample)
    return sample if 1.0 <= shape < 1e100 and 1e-100 < scale < 1e100 else clamp(sample)


class Gamma(NonNegativeFamily):
    """The distribution with density `rate ** shape * x ** (shape - 1) * exp(-rate * x) / gamma(shape)`."""

    domains: ClassVar = {"shape": POSITIVE, "rate": POSITIVE}

    def _compute_log_density(self, x: IrValue, shape: IrValue, rate: IrValue) -> IrValue:
        direct_form = shape * build_simplified_log(rate) - lgamma(shape) + xlogy(shape - 1.0, x) - rate * x
        saddle_point_form = log(shape) + compute_poisson_log_pmf(shape, rate * x) - build_simplified_log(x)
        is_in_support = or_(x > 0.0, and_(equal(shape, 1.0), x >= 0.0))
        log_density = select(shape < SADDLE_POINT_THRESHOLD, direct_form, saddle_point_form)
        return select(is_in_support, log_density, -INF)

    def _draw_sample(self, builder: IrBuilder, shape: IrValue, rate: IrValue) -> IrValue:
        return _clamp_gamma_sample(samplers.sample_gamma(builder, shape).value * div(1.0, rate), shape, rate)

    def _compute_moments(self, shape: IrValue, rate: IrValue) -> Moments:
        mean = div(shape, rate)
        return mean, div(mean, rate)

    def _compute_log_tails(self, x: IrValue, shape: IrValue, rate: IrValue) -> LogTails:
        return compute_gamma_log_tails(shape, rate * x)


GAMMA = Gamma()


class Exponential(NonNegativeFamily):
    """Gamma(1, `rate`), with density `rate * exp(-rate * x)`."""

    domains: ClassVar = {"rate": POSITIVE}

    def _compute_log_density(self, x: IrValue, rate: IrValue) -> IrValue:
        return GAMMA._compute_log_density(x, 1.0, rate)

    def _draw_sample(self, builder: IrBuilder, rate: IrValue) -> IrValue:
        return GAMMA._draw_sample(builder, 1.0, rate)

    def _compute_moments(self, rate: IrValue) -> Moments:
        return GAMMA._compute_moments(1.0, rate)

    def _compute_log_tails(self, x: IrValue, rate: IrValue) -> LogTails:
        return order_log_tails(False, -rate * x)


class InvGamma(NonNegativeFamily):
    """The distribution of `scale / y`, where y is Gamma(`shape`, 1)."""

    domains: ClassVar = {"shape": POSITIVE, "scale": POSITIVE}

    def _compute_log_density(self, x: IrValue, shape: IrValue, scale: IrValue) -> IrValue:
        log_constant = shape * build_simplified_log(scale) - lgamma(shape)
        direct_form = log_constant - (shape + 1.0) * build_simplified_log(x) - div(scale, x)
        saddle_point_form = (
            log(shape) + compute_poisson_log_pmf(shape, div(scale, x)) - build_simplified_log(x)
        )
        return select(x > 0.0, select(shape < SADDLE_POINT_THRESHOLD, direct_form, saddle_point_form), -INF)

    def _draw_sample(self, builder: IrBuilder, shape: IrValue, scale: IrValue) -> IrValue:
        return _clamp_gamma_sample(div(scale, samplers.sample_gamma(builder, shape).value), shape, scale)

    def _compute_moments(self, shape: IrValue, scale: IrValue) -> Moments:
        mean = div(scale, shape - 1.0)
        return select(shape > 1.0, mean, INF), select(shape > 2.0, mean * div(mean, shape - 2.0), INF)

    def _compute_log_tails(self, x: IrValue, shape: IrValue, scale: IrValue) -> LogTails:
        return compute_gamma_log_tails(shape, div(scale, x))[::-1]


class LogNormal(NonNegativeFamily):
    """The distribution of `exp(y)`, where y is Gaussian(`mean`, `var`)."""

    domains: ClassVar = {"mean": FINITE, "var": POSITIVE}

    def _compute_log_density(self, x: IrValue, mean: IrValue, var: IrValue) -> IrValue:
        log_x = build_simplified_log(x)
        return compute_gaussian_log_density(log_x, mean, var) - log_x  # NaN for x <= 0

    def _draw_sample(self, builder: IrBuilder, mean: IrValue, var: IrValue) -> IrValue:
        return clamp(exp(mean + sqrt(var) * builder.random_normal()))

    def _compute_moments(self, mean: IrValue, var: IrValue) -> Moments:
        return exp(mean + 0.5 * var), expm1(var) * exp(2.0 * mean + var)

    def _compute_log_tails(self, x: IrValue, mean: IrValue, var: IrValue) -> LogTails:
        return Gaussian()._compute_log_tails(log(x), mean, var)


class Lomax(NonNegativeFamily):
    """The marginal of an Exponential whose rate is Gamma(`shape`, `scale`).

    Its density is `shape / scale * (1 + x / scale) ** -(shape + 1)`.
    """

    domains: ClassVar = {"shape": POSITIVE, "scale": POSITIVE}

    def _compute_log_density(self, x: IrValue, shape: IrValue, scale: IrValue) -> IrValue:
        return select(x >= 0.0, log(shape) - log(scale) - (shape + 1.0) * log1p(div(x, scale)), -INF)

    def _draw_sample(self, builder: IrBuilder, shape: IrValue, scale: IrValue) -> IrValue:
        """Sample by inverting the CDF."""
        return clamp(scale * expm1(div(-1.0, shape) * log(builder.random_uniform())))

    def _compute_moments(self, shape: IrValue, scale: IrValue) -> Moments:
        mean = div(scale, shape - 1.0)
        return select(shape > 1.0, mean, INF), select(shape > 2.0, mean * mean * div(shape, shape - 2.0), INF)

    def _compute_log_tails(self, x: IrValue, shape: IrValue, scale: IrValue) -> LogTails:
        return order_log_tails(False, -shape * log1p(div(x, scale)))


class Weibull(NonNegativeFamily):
    """The distribution whose probability above `x` is `exp(-(x / scale) ** shape)`."""

    domains: ClassVar = {"shape": POSITIVE, "scale": POSITIVE}

    def _compute_log_density(self, x: IrValue, shape: IrValue, scale: IrValue) -> IrValue:
        log_scale = build_simplified_log(scale)
        log_ratio = build_simplified_log(x) - log_scale
        log_density = log(shape) - log_scale + (shape - 1.0) * log_ratio - exp(shape * log_ratio)
        return select(x > 0.0, log_density, select(and_(equal(shape, 1.0), x >= 0.0), -log_scale, -INF))

    def _draw_sample(self, builder: IrBuilder, shape: IrValue, scale: IrValue) -> IrValue:
        """Sample by inverting the CDF."""
        return clamp(scale * exp(div(1.0, shape) * log(-log(builder.random_uniform()))))

    def _compute_moments(self, shape: IrValue, scale: IrValue) -> Moments:
        log_first, log_second = (lgamma(1.0 + div(order, shape)) for order in (1.0, 2.0))
        mean = scale * exp(log_first)
        return mean, mean * mean * expm1(log_second - 2.0 * log_first)

    def _compute_log_tails(self, x: IrValue, shape: IrValue, scale: IrValue) -> LogTails:
        log_hazard = shape * log(div(x, scale))
        log_upper = -exp(log_hazard)
        return select(log_hazard < -40.0, log_hazard, compute_log_complement(log_upper)), log_upper


class HalfNormal(NonNegativeFamily):
    """The absolute value of a Gaussian with mean zero and standard deviation `scale`."""

    domains: ClassVar = {"scale": POSITIVE}

    def _compute_log_density(self, x: IrValue, scale: IrValue) -> IrValue:
        z = x * div(1.0, scale)
        log_constant = 0.5 * math.log(2.0 / math.pi) - build_simplified_log(scale)
        return select(x >= 0.0, log_constant - 0.5 * z * z, -INF)

    def _draw_sample(self, builder: IrBuilder, scale: IrValue) -> IrValue:
        return clamp(scale * absolute(builder.random_normal()))

    def _compute_moments(self, scale: IrValue) -> Moments:
        return scale * math.sqrt(2.0 / math.pi), scale * scale * (1.0 - 2.0 / math.pi)

    def _compute_log_tails(self, x: IrValue, scale: IrValue) -> LogTails:
        z = div(x, scale)
        return log(erf(z * math.sqrt(0.5))), compute_normal_log_tail(z) + math.log(2.0)


class HalfCauchy(NonNegativeFamily):
    """The absolute value of Cauchy(0, `scale`)."""

    domains: ClassVar = {"scale": POSITIVE}

    def _compute_log_density(self, x: IrValue, scale: IrValue) -> IrValue:
        return select(x >= 0.0, Cauchy()._compute_log_density(x, 0.0, scale) + math.log(2.0), -INF)

    def _draw_sample(self, builder: IrBuilder, scale: IrValue) -> IrValue:
        return clamp(absolute(Cauchy()._draw_sample(builder, 0.0, scale)))

    def _compute_moments(self, scale: IrValue) -> Moments:
        return INF, INF

    def _compute_log_tails(self, x: IrValue, scale: IrValue) -> LogTails:
        return log(atan2(x, scale) * (2.0 / math.pi)), log(atan2(scale, x) * (2.0 / math.pi))


FAMILIES = (GAMMA, Exponential(), InvGamma(), LogNormal(), Lomax(), Weibull(), HalfNormal(), HalfCauchy())
