"""Defines the truncation of each scalar family to an interval, which includes its bounds.

Each combination of finite bounds is a family of its own, so that the structure of a model, and not a
number, says whether a support is bounded.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from planppl.distributions import counts, finite, location_scale, positive, proportions
from planppl.distributions.family import NOT_NAN, Family, LogTails, Moments, ParameterDomain
from planppl.distributions.gaussian_tails import sample_truncated_gaussian
from planppl.distributions.samplers import LoopUpdate
from planppl.distributions.special_functions import (
    MAX_POSITIVE_SAMPLE,
    MIN_POSITIVE_SAMPLE,
    compute_log_complement,
)
from planppl.ir.dataflow import (
    INF,
    IrBuilder,
    IrValue,
    absolute,
    and_,
    exp,
    floor,
    is_literal,
    log1p,
    maximum,
    minimum,
    not_,
    or_,
    select,
    sqrt,
)
lazy from planppl.distributions.truncated_moments import compute_truncated_moments

MAX_INVERSION_STEPS = 100  # bisection alone resolves any float64 in about 65
# The search for a continuous quantile stops at this error in its level, or at this relative step.
_LEVEL_TOLERANCE = 1e-11
_STEP_TOLERANCE = 4e-16
_MAX_STEP_RATIO = (
    0.4  # a Newton step that exceeds this fraction of the previous step is replaced by bisection
)


class _IntervalMass(NamedTuple):
    """The probability of an interval, as a fraction of the smaller of the two tails that contain it."""

    is_upper_tail: IrValue
    log_tail: IrValue
    log_fraction: IrValue

    @property
    def log_probability(self) -> IrValue:
        return self.log_tail + self.log_fraction


def _measure_interval(lower_tails: LogTails, upper_tails: LogTails) -> _IntervalMass:
    """Return the probability between two points, given the log tails at the lower and at the upper one."""
    is_upper_tail = lower_tails[1] < upper_tails[0]
    log_tail = select(is_upper_tail, lower_tails[1], upper_tails[0])
    log_excluded = select(is_upper_tail, upper_tails[1], lower_tails[0])
    log_fraction = select(log_excluded > -INF, compute_log_complement(log_excluded - log_tail), 0.0)
    return _IntervalMass(is_upper_tail, log_tail, log_fraction)


def _bisect_magnitudes(low: IrValue, high: IrValue) -> IrValue:
    """Return a point between `low` and `high` that halves their exponents, or else their difference."""
    smaller = maximum(minimum(absolute(low), absolute(high)), MIN_POSITIVE_SAMPLE)
    larger = maximum(absolute(low), absolute(high))
    geometric_mean = select(high > 0.0, 1.0, -1.0) * sqrt(smaller) * sqrt(larger)
    midpoint = select(larger > 4.0 * smaller, geometric_mean, 0.5 * (low + high))
    return select(and_(low < 0.0, high > 0.0), 0.0, midpoint)


class Truncated(Family):
    """The family `base` given that it lies between bounds. Its parameters are those of `base`, then those."""

    def __init__(self, base: Family, has_low: bool, has_high: bool) -> None:
        self.base = base
        self.has_low = has_low
        self.has_high = has_high
        self.name = format_truncated_name(base, has_low, has_high)
        self.spelling = f"Truncated {base.spelling}"
        self.parameter_names = (*base.parameter_names, *["low"] * has_low, *["high"] * has_high)
        self.is_discrete = base.is_discrete

    def get_domain(self, index: int) -> ParameterDomain:
        return self.base.get_domain(index) if index < len(self.base.parameter_names) else NOT_NAN

    def split_parameters[P](self, params: Sequence[P]) -> tuple[Sequence[P], P | float, P | float]:
        """Return the parameters of `base`, the lower bound and the upper bound."""
        count = len(self.base.parameter_names)
        return params[:count], params[count] if self.has_low else -INF, params[-1] if self.has_high else INF

    def get_support_bounds[P](self, *params: P) -> tuple[P | float, P | float]:
        return self.split_parameters(params)[1:]

    def _compute_bound_tails(self, params: Sequence[IrValue]) -> tuple[LogTails, LogTails]:
        """Return the log tails of `base` just below the lower bound, and at the upper bound."""
        base_params, low, high = self.split_parameters(params)
        last_excluded = -floor(-low) - 1.0 if self.is_discrete else low
        return (
            (-INF, 0.0)
            if is_literal(low, -INF)
            else self.base.compute_log_tails(last_excluded, *base_params),
            (0.0, -INF) if is_literal(high, INF) else self.base.compute_log_tails(high, *base_params),
        )

    def _compute_log_normalizer(self, params: Sequence[IrValue]) -> IrValue:
        return _measure_interval(*self._compute_bound_tails(params)).log_probability

    def _build_joint_requirement(self, *params: IrValue) -> tuple[IrValue, str]:
        _, low, high = self.split_parameters(params)
        is_valid = and_(low <= high, self._compute_log_normalizer(params) > -INF)
        return is_valid, f"{self.base.spelling} must have some probability between the bounds of Truncated"

    def _compute_log_density(self, x: IrValue, *params: IrValue) -> IrValue:
        base_params, low, high = self.split_parameters(params)
        log_density = self.base._compute_log_density(x, *base_params) - self._compute_log_normalizer(params)
        return select(and_(low <= x, x <= high), log_density, -INF)

    def _compute_log_tails(self, x: IrValue, *params: IrValue) -> LogTails:
        lower_tails, upper_tails = self._compute_bound_tails(params)
        tails = self.base.compute_log_tails(x, *self.split_parameters(params)[0])
        log_normalizer = self._compute_log_normalizer(params)
        return (
            minimum(0.0, _measure_interval(lower_tails, tails).log_probability - log_normalizer),
            minimum(0.0, _measure_interval(tails, upper_tails).log_probability - log_normalizer),
        )

    def _compute_moments(self, *params: IrValue) -> Moments:
        return compute_truncated_moments(
            self.base, *self.split_parameters(params), self._compute_log_normalizer(params)
        )

    def _draw_sample(self, builder: IrBuilder, *params: IrValue) -> IrValue:
        base_params, low, high = self.split_parameters(params)
        if isinstance(self.base, location_scale.Gaussian) and self.has_low != self.has_high:
            mean, var = base_params
            sign, bound = (1.0, low) if self.has_low else (-1.0, high)
            return sign * sample_truncated_gaussian(builder, sign * mean, sqrt(var), sign * bound)
        mass = _measure_interval(*self._compute_bound_tails(params))
        log_level = mass.log_tail + log1p(-builder.random_uniform() * exp(mass.log_fraction))
        low, high = maximum(low, -MAX_POSITIVE_SAMPLE), minimum(high, MAX_POSITIVE_SAMPLE)
        if self.is_discrete:
            return self._invert_discrete_tail(builder, base_params, low, high, mass, log_level)
        return self._invert_continuous_tail(builder, base_params, low, high, mass, log_level)

    def _invert_discrete_tail(
        self,
        builder: IrBuilder,
        base_params: Sequence[IrValue],
        low: IrValue,
        high: IrValue,
        mass: _IntervalMass,
        log_level: IrValue,
    ) -> IrValue:
        """Return the least integer from `low` to `high` where the tail of `mass` has passed `log_level`."""

        def bisect_bracket(below: IrValue, above: IrValue, step_count: IrValue) -> LoopUpdate:
            k = maximum(floor(_bisect_magnitudes(below, above)), below + 1.0)
            log_lower, log_upper = self.base.compute_log_tails(k, *base_params)
            has_passed = select(mass.is_upper_tail, log_upper <= log_level, log_lower >= log_level)
            below, above = select(has_passed, below, k), select(has_passed, k, above)
            should_continue = and_(above - below > 1.0, step_count < MAX_INVERSION_STEPS)
            return (below, above, step_count + 1.0), should_continue

        return builder.build_while_loop((-floor(-low) - 1.0, floor(high), 1.0), bisect_bracket)[1]

    def _invert_continuous_tail(
        self,
        builder: IrBuilder,
        base_params: Sequence[IrValue],
        low: IrValue,
        high: IrValue,
        mass: _IntervalMass,
        log_level: IrValue,
    ) -> IrValue:
        """Return the point at which the tail of `mass` is `log_level`, by Newton's method in a bracket."""
        tolerance = _LEVEL_TOLERANCE * exp(mass.log_fraction)

        def refine_point(
            x: IrValue, below: IrValue, above: IrValue, previous_step: IrValue, step_count: IrValue
        ) -> LoopUpdate:
            log_lower, log_upper = self.base.compute_log_tails(x, *base_params)
            log_tail = select(mass.is_upper_tail, log_upper, log_lower)
            excess = select(
                mass.is_upper_tail, log_level - log_upper, log_lower - log_level
            )  # increases in x
            below, above = select(excess > 0.0, below, x), select(excess > 0.0, x, above)
            newton_step = -excess * exp(log_tail - self.base.compute_log_density(x, *base_params))
            is_converging = absolute(newton_step) < _MAX_STEP_RATIO * previous_step
            uses_newton = and_(is_converging, below < x + newton_step, x + newton_step < above)
            next_x = select(uses_newton, x + newton_step, _bisect_magnitudes(below, above))
            has_converged = or_(
                absolute(excess) < tolerance, absolute(newton_step) < _STEP_TOLERANCE * absolute(x)
            )
            step = absolute(next_x - x)
            should_continue = and_(not_(has_converged), step > 0.0, step_count < MAX_INVERSION_STEPS)
            return (select(has_converged, x, next_x), below, above, step, step_count + 1.0), should_continue

        start = 0.5 * (low + high) if self.has_low and self.has_high else low if self.has_low else high
        point = builder.build_while_loop((start, low, high, INF, 1.0), refine_point)[0]
        return minimum(maximum(point, low), high)


def format_truncated_name(base: Family, has_low: bool, has_high: bool) -> str:
    """Return the name of the truncation of `base` with those bounds, such as "GaussianAbove"."""
    return base.name + ("Between" if has_low and has_high else "Above" if has_low else "Below")


def _list_truncations(base: Family) -> list[Truncated]:
    """Return the truncations of `base`. A bound of its own support is a bound of each."""
    low, high = base.get_support_bounds(*[math.nan] * len(base.parameter_names))
    return [
        Truncated(base, has_low, has_high)
        for has_low, has_high in ((True, True), (True, False), (False, True))
        if (has_low or low == -INF) and (has_high or high == INF)
    ]


# These have no scalar tails that a sampler's loop can evaluate, or are internal.
_EXCLUDED_FAMILY_NAMES = frozenset({"BetaBinomial", "BetaNegativeBinomial", "Lomax"})

FAMILIES = tuple(
    truncation
    for module in (location_scale, positive, proportions, counts, finite)
    for base in module.FAMILIES
    if not (base.has_vector_parameter or base.has_boolean_support or base.name in _EXCLUDED_FAMILY_NAMES)
    for truncation in _list_truncations(base)
)
