"""Builds the mean and the variance of a truncated family, by quadrature or by summation.

Each is measured from a *center*, the point of the interval that is nearest to the bulk of the family, so that
nothing cancels far in a tail.
"""

import math
from collections.abc import Callable, Sequence

from planppl.distributions.family import Family, Moments
from planppl.distributions.location_scale import Gaussian
from planppl.distributions.quadrature import NEGLIGIBLE_LOG_DENSITY, iterate_legendre_nodes, iterate_while
from planppl.distributions.samplers import LoopUpdate
from planppl.ir.dataflow import (
    INF,
    IrValue,
    absolute,
    and_,
    div,
    exp,
    floor,
    maximum,
    minimum,
    or_,
    select,
    sqrt,
)

type PowerSums = Sequence[
    IrValue
]  # of the masses times the powers 0, 1 and 2 of their offsets from the center

# The trapezoid rule in the log distance from the center, relative to the width of the density there. Beyond
# `_LINEAR_RANGE`, its nodes spread exponentially, to cover heavy tails and poles.
_STEP_SIZE = 0.15
_LINEAR_RANGE = 20.0
_HALF_RANGE = 25.8
_MAX_DISTANCE = 1e150  # its square is finite
_MIN_POLE_MASS = 1e-9  # more mass than this that the rule misses lies in a pole at the lower bound
_MAX_TERMS_PER_WIDTH = 1e4  # a wider discrete distribution is summed with a stride
_MAX_TERM_COUNT = 1e7
_NEGLIGIBLE_MASS = 1e-22


def compute_truncated_moments(
    base: Family, params: Sequence[IrValue], low: IrValue, high: IrValue, log_normalizer: IrValue
) -> Moments:
    """Return the moments of `base(*params)` from `low` to `high`, whose log mass is `log_normalizer`."""
    base_mean, base_variance = base.compute_moments(*params)
    bulk = params[base.parameter_names.index("loc")] if "loc" in base.parameter_names else base_mean
    if base.is_discrete:
        low, high, bulk = -floor(-low), floor(high), floor(bulk)
    center = minimum(maximum(select(bulk < INF, bulk, low), low), high)

    def compute_density(x: IrValue) -> IrValue:
        return exp(base.compute_log_density(x, *params) - log_normalizer)

    operands = (*params, low, high)
    if isinstance(base, Gaussian):
        sums = _integrate_gaussian(center - base_mean, base_variance, low - center, high - center)
    elif base.is_discrete:
        sums = _sum_masses(compute_density, operands, center, low, high)
    else:
        sums = _integrate_density(compute_density, operands, center, low, high)
    offset = div(sums[1], sums[0])
    is_bounded = and_(low > -INF, high < INF)
    infinite_mean = select(high < INF, -INF, select(low > -INF, INF, math.nan))
    has_light_tails = or_(is_bounded, base_variance < INF)
    return (
        select(or_(is_bounded, absolute(base_mean) < INF), center + offset, infinite_mean),
        select(has_light_tails, div(sums[2], sums[0]) - offset * offset, INF),
    )


def _add_mass(sums: PowerSums, mass: IrValue, offset: IrValue) -> PowerSums:
    return sums[0] + mass, sums[1] + mass * offset, sums[2] + mass * offset * offset


def _integrate_gaussian(residual: IrValue, var: IrValue, start: IrValue, stop: IrValue) -> PowerSums:
    """Return a Gaussian's sums from offset `start` to `stop`. The center is `residual` above its mean."""
    squared_reach = 2.0 * NEGLIGIBLE_LOG_DENSITY * var
    reach = div(squared_reach, sqrt(residual * residual + squared_reach) + absolute(residual))
    precision = div(1.0, var)
    sums: PowerSums = (0.0, 0.0, 0.0)
    for offset, weight in iterate_legendre_nodes(maximum(start, -reach), minimum(stop, reach)):
        sums = _add_mass(sums, weight * exp(-precision * offset * (0.5 * offset + residual)), offset)
    return sums


def _integrate_density(
    compute_density: Callable[[IrValue], IrValue],
    operands: Sequence[IrValue],
    center: IrValue,
    low: IrValue,
    high: IrValue,
) -> PowerSums:
    """Return the sums of a normalized density. `operands` has every value that the other arguments read."""
    width = div(1.0, compute_density(center))
    width = minimum(select(and_(width > 0.0, width < INF), width, 1.0), high - low)
    bounds = maximum(low, center - _MAX_DISTANCE), minimum(high, center + _MAX_DISTANCE)

    def add_nodes(u: IrValue, *sums: IrValue) -> LoopUpdate:
        upper_stretch, lower_stretch = exp(u - _LINEAR_RANGE), exp(-u - _LINEAR_RANGE)
        distance = width * exp(u + upper_stretch - lower_stretch)
        weight = _STEP_SIZE * (1.0 + upper_stretch + lower_stretch)
        totals: PowerSums = sums
        for bound in bounds:
            # The node divides the way from the center to `bound` in the ratio of `distance` to its length.
            extent = bound - center
            reciprocal = div(1.0, distance + absolute(extent))
            near_part, far_part = distance * reciprocal, absolute(extent) * reciprocal
            x = select(near_part < 0.5, center + extent * near_part, bound - extent * far_part)
            mass = compute_density(x) * absolute(extent) * near_part * far_part * weight
            totals = _add_mass(totals, select(mass < INF, mass, 0.0), extent * near_part)
        return (u + _STEP_SIZE, *totals), u < _HALF_RANGE

    sums = iterate_while(operands, (-_HALF_RANGE, 0.0, 0.0, 0.0), add_nodes)[1:]
    has_pole = and_(sums[0] < 1.0 - _MIN_POLE_MASS, absolute(low) <= 0.0)
    return _add_mass(sums, select(has_pole, 1.0 - sums[0], 0.0), -center)


def _sum_masses(
    compute_mass: Callable[[IrValue], IrValue],
    operands: Sequence[IrValue],
    center: IrValue,
    low: IrValue,
    high: IrValue,
) -> PowerSums:
    """Return the sums of normalized masses, outwards from `center` until they are negligible."""
    center_mass = compute_mass(center)
    stride = maximum(floor(div(1 / _MAX_TERMS_PER_WIDTH, center_mass)), 1.0)

    def add_terms(term_count: IrValue, *sums: IrValue) -> LoopUpdate:
        totals: PowerSums = sums
        should_continue: IrValue = False
        for offset in (-term_count * stride, term_count * stride):
            k = center + offset
            mass = select(and_(low <= k, k <= high), compute_mass(k), 0.0)
            totals = _add_mass(totals, mass, offset)
            should_continue = or_(should_continue, mass > _NEGLIGIBLE_MASS * center_mass)
        return (term_count + 1.0, *totals), and_(should_continue, term_count < _MAX_TERM_COUNT)

    return iterate_while(operands, (1.0, center_mass, 0.0, 0.0), add_terms)[1:]
