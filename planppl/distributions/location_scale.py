"""Defines the continuous families that are closed under shifting and scaling."""

import math
from typing import ClassVar

from planppl.distributions.family import FINITE, NON_NEGATIVE, POSITIVE, Family, LogTails, Moments
from planppl.distributions.gaussian_tails import compute_normal_log_tail
from planppl.distributions.special_functions import (
    HALF_LOG_TWO_PI,
    MAX_POSITIVE_SAMPLE,
    build_simplified_log,
    clamp,
    compute_log_gamma_half_ratio,
    expm1,
    log1p_square,
)
from planppl.distributions.tails import compute_beta_log_tails, order_log_tails
from planppl.ir.dataflow import (
    INF,
    IrBuilder,
    IrValue,
    absolute,
    and_,
    apply_operation,
    div,
    is_literal,
    log,
    minimum,
    select,
    sqrt,
)
from planppl.ir.operations import Opcode


def compute_gaussian_log_density(x: IrValue, mean: IrValue, var: IrValue) -> IrValue:
    """Return `-(x - mean) ** 2 / (2 * var) - log(2 * pi * var) / 2`."""
    residual = x - mean
    return div(-0.5, var) * residual * residual - (0.5 * build_simplified_log(var) + HALF_LOG_TWO_PI)


class Gaussian(Family):
    """The normal distribution with variance `var`. With `var` zero it can be sampled, but has no density."""

    domains: ClassVar = {"mean": FINITE, "var": NON_NEGATIVE}
    has_full_support = True

    def _compute_log_density(self, x: IrValue, mean: IrValue, var: IrValue) -> IrValue:
        return compute_gaussian_log_density(x, mean, var)

    def _draw_sample(self, builder: IrBuilder, mean: IrValue, var: IrValue) -> IrValue:
        return mean if is_literal(var, 0) else mean + sqrt(var) * builder.random_normal()

    def _compute_moments(self, mean: IrValue, var: IrValue) -> Moments:
        return mean, var

    def _compute_log_tails(self, x: IrValue, mean: IrValue, var: IrValue) -> LogTails:
        z = select(var > 0.0, div(x - mean, sqrt(var)), select(x < mean, -INF, INF))
        return compute_normal_log_tail(-z), compute_normal_log_tail(z)


class StudentT(Family):
    """Student's t, with density proportional to `(1 + z * z / df) ** (-(df + 1) / 2)`.

    Here `z` is `(x - loc) / scale`.
    """

    domains: ClassVar = {"df": POSITIVE, "loc": FINITE, "scale": POSITIVE}
    has_full_support = True

    def _compute_log_density(self, x: IrValue, df: IrValue, loc: IrValue, scale: IrValue) -> IrValue:
        log_constant = compute_log_gamma_half_ratio(0.5 * df) - HALF_LOG_TWO_PI - build_simplified_log(scale)
        return log_constant - 0.5 * (df + 1.0) * log1p_square(absolute(x - loc) * div(1.0, scale * sqrt(df)))

    def _draw_sample(self, builder: IrBuilder, df: IrValue, loc: IrValue, scale: IrValue) -> IrValue:
        """Sample one coordinate of a bivariate Student-t, whose radius has a closed-form inverse CDF."""
        squared_radius = df * expm1(div(-2.0, df) * log(builder.random_uniform()))
        radius = sqrt(minimum(squared_radius, MAX_POSITIVE_SAMPLE))
        return loc + scale * radius * apply_operation(Opcode.COS, math.pi * builder.random_uniform())

    def _compute_moments(self, df: IrValue, loc: IrValue, scale: IrValue) -> Moments:
        return select(df > 1.0, loc, math.nan), select(df > 2.0, scale * scale * div(df, df - 2.0), INF)

    def _compute_log_tails(self, x: IrValue, df: IrValue, loc: IrValue, scale: IrValue) -> LogTails:
        z = div(x - loc, scale)
        odds = clamp(div(z * z, df))
        point = div(1.0, 1.0 + odds)
        log_two_tails, _ = compute_beta_log_tails(0.5 * df, 0.5, point, odds * point)
        return order_log_tails(z < 0.0, log_two_tails - math.log(2.0))


class Cauchy(Family):
    """The distribution with density `1 / (pi * scale * (1 + ((x - loc) / scale) ** 2))`."""

    domains: ClassVar = {"loc": FINITE, "scale": POSITIVE}
    has_full_support = True

    def _compute_log_density(self, x: IrValue, loc: IrValue, scale: IrValue) -> IrValue:
        log_constant = -math.log(math.pi) - build_simplified_log(scale)
        return log_constant - log1p_square(absolute(x - loc) * div(1.0, scale))

    def _draw_sample(self, builder: IrBuilder, loc: IrValue, scale: IrValue) -> IrValue:
        """Sample by inverting the CDF."""
        return loc + scale * apply_operation(Opcode.TAN, math.pi * (builder.random_uniform() - 0.5))

    def _compute_moments(self, loc: IrValue, scale: IrValue) -> Moments:
        return math.nan, math.nan

    def _compute_log_tails(self, x: IrValue, loc: IrValue, scale: IrValue) -> LogTails:
        is_lower = x < loc
        angle = apply_operation(Opcode.ATAN2, scale, select(is_lower, loc - x, x - loc))
        return order_log_tails(is_lower, log(angle * (1 / math.pi)))


class Laplace(Family):
    """The distribution with density `exp(-abs(x - loc) / scale) / (2 * scale)`."""

    domains: ClassVar = {"loc": FINITE, "scale": POSITIVE}
    has_full_support = True

    def _compute_log_density(self, x: IrValue, loc: IrValue, scale: IrValue) -> IrValue:
        return -math.log(2.0) - build_simplified_log(scale) - absolute(x - loc) * div(1.0, scale)

    def _draw_sample(self, builder: IrBuilder, loc: IrValue, scale: IrValue) -> IrValue:
        """Sample an exponential with a random sign. One uniform sample supplies both."""
        u = 2.0 * builder.random_uniform() - 1.0
        return loc + select(u < 0.0, scale, -scale) * log(absolute(u))

    def _compute_moments(self, loc: IrValue, scale: IrValue) -> Moments:
        return loc, 2.0 * scale * scale

    def _compute_log_tails(self, x: IrValue, loc: IrValue, scale: IrValue) -> LogTails:
        is_lower = x < loc
        return order_log_tails(is_lower, div(select(is_lower, x - loc, loc - x), scale) - math.log(2.0))


class Uniform(Family):
    """The distribution with density `1 / (high - low)` from `low` to `high`."""

    domains: ClassVar = {"low": FINITE, "high": FINITE}

    def _build_joint_requirement(self, *params: IrValue) -> tuple[IrValue, str]:
        low, high = params
        message = "the `low` of Uniform must be below its `high`, by a finite amount"
        return POSITIVE.contains(high - low), message

    def _compute_log_density(self, x: IrValue, low: IrValue, high: IrValue) -> IrValue:
        return select(and_(low <= x, x <= high), -log(high - low), -INF)

    def _draw_sample(self, builder: IrBuilder, low: IrValue, high: IrValue) -> IrValue:
        return low + (high - low) * builder.random_uniform()

    def _compute_moments(self, low: IrValue, high: IrValue) -> Moments:
        width = high - low
        return low + 0.5 * width, width * width * (1 / 12)

    def _compute_log_tails(self, x: IrValue, low: IrValue, high: IrValue) -> LogTails:
        return log(div(x - low, high - low)), log(div(high - x, high - low))

    def get_support_bounds[P](self, *params: P) -> tuple[P | float, P | float]:
        low, high = params
        return low, high


FAMILIES = (Gaussian(), StudentT(), Cauchy(), Laplace(), Uniform())
