"""Defines the families of angles, and the moments of periodic functions of a Gaussian.

A sample lies in [-pi, pi), and a density accepts any angle. The *deviation* of an angle is its wrapped
difference from `mean`. The variance and the tails of a family are those of the deviation.
"""

import math
from typing import ClassVar

from planppl.distributions.elementary import atan2, cos, sin, wrap_angle
from planppl.distributions.family import FINITE, POSITIVE, Family, LogTails, Moments, ParameterDomain
from planppl.distributions.gaussian_tails import compute_normal_probabilities
from planppl.distributions.location_scale import compute_gaussian_log_density
from planppl.distributions.quadrature import NEGLIGIBLE_LOG_DENSITY, iterate_legendre_nodes
from planppl.distributions.samplers import LoopUpdate
from planppl.distributions.special_functions import evaluate_polynomial, expm1
from planppl.distributions.tails import order_log_tails
from planppl.ir.dataflow import (
    INF,
    IrBuilder,
    IrValue,
    absolute,
    and_,
    apply_operation,
    div,
    exp,
    log,
    log1p,
    maximum,
    minimum,
    select,
    sqrt,
    sum_terms,
)
from planppl.ir.operations import Opcode

FINITE_NON_NEGATIVE = ParameterDomain(lambda a: and_(a >= 0.0, a < INF), ">= 0 and finite")

# The Bessel function I0 has its power series below this argument, and its asymptotic series from it.
_BESSEL_SERIES_LIMIT = 20.0
_BESSEL_POWER_COEFFICIENTS = tuple(1 / math.factorial(k) ** 2 for k in range(36))  # in powers of x * x / 4
_BESSEL_ASYMPTOTIC_COEFFICIENTS = tuple(  # in powers of 1 / x
    math.prod(range(1, 2 * k, 2)) ** 2 / (math.factorial(k) * 8**k) for k in range(20)
)
# Above each variance, a wrapped Gaussian uses that many Fourier terms. Below it, it sums over the windings.
_DENSITY_VARIANCE_LIMIT, _DENSITY_TERM_COUNT = 3.0, 4
_MOMENT_VARIANCE_LIMIT, _MOMENT_TERM_COUNT = 0.6, 11


def _compute_log_scaled_bessel(x: IrValue) -> IrValue:
    """Return `log(I0(x)) - x` for `x` >= 0."""
    is_small, reciprocal = x < _BESSEL_SERIES_LIMIT, div(1.0, x)
    power_series = evaluate_polynomial(_BESSEL_POWER_COEFFICIENTS, 0.25 * x * x)
    asymptotic_series = evaluate_polynomial(_BESSEL_ASYMPTOTIC_COEFFICIENTS, reciprocal)
    value = select(is_small, power_series, asymptotic_series * sqrt(reciprocal * (1 / math.tau)))
    return log(value) - select(is_small, x, 0.0)


def _compute_circular_moments(mean: IrValue, var: IrValue, count: int) -> list[tuple[IrValue, IrValue]]:
    """Return the means of `cos(n * z)` and `sin(n * z)` for n from 1 to `count`, for a Gaussian z."""
    decay = exp(-0.5 * var)
    moments = [(decay * cos(mean), decay * sin(mean))]
    real_factor, imaginary_factor = moments[0]
    for _ in range(count - 1):
        real_factor, imaginary_factor = real_factor * (decay * decay), imaginary_factor * (decay * decay)
        real, imaginary = moments[-1]
        moments.append(
            (
                real * real_factor - imaginary * imaginary_factor,
                real * imaginary_factor + imaginary * real_factor,
            )
        )
    return moments


def compute_sinusoid_moments(opcode: Opcode, mean: IrValue, var: IrValue) -> Moments:
    """Return the moments of `opcode`, which is `SIN` or `COS`, applied to Gaussian(`mean`, `var`)."""
    value = apply_operation(opcode, mean)
    slope = cos(mean) if opcode is Opcode.SIN else sin(mean)
    dispersion = -expm1(-var)
    return exp(-0.5 * var) * value, dispersion * (0.5 * dispersion + (1.0 - dispersion) * slope * slope)


def compute_wrapped_moments(mean: IrValue, var: IrValue) -> Moments:
    """Return the ordinary mean and variance of `wrap_angle` applied to Gaussian(`mean`, `var`)."""
    mean, sd = wrap_angle(mean), sqrt(var)
    upper_z, lower_z = (select(var > 0.0, div(math.pi + offset, sd), INF) for offset in (-mean, mean))
    above, below = (compute_normal_probabilities(z)[1] for z in (upper_z, lower_z))
    mean_winding = above - below
    winding_covariance = sd * sum_terms(exp(-0.5 * z * z) for z in (upper_z, lower_z)) * math.tau**-0.5
    winding_variance = above + below - mean_winding * mean_winding
    narrow_variance = var + math.tau * (math.tau * winding_variance - 2.0 * winding_covariance)

    terms = list(enumerate(_compute_circular_moments(mean, var, _MOMENT_TERM_COUNT), 1))
    wide_mean = sum_terms(-2.0 * (-1) ** n / n * sine for n, (_, sine) in terms)
    wide_square = math.pi**2 / 3.0 + sum_terms(4.0 * (-1) ** n / n**2 * cosine for n, (cosine, _) in terms)
    is_narrow = var < _MOMENT_VARIANCE_LIMIT
    return (
        select(is_narrow, mean - math.tau * mean_winding, wide_mean),
        select(is_narrow, narrow_variance, wide_square - wide_mean * wide_mean),
    )


class _CircularFamily(Family):
    """A family of angles that is symmetric about its first parameter. The second is its `dispersion`."""

    is_circular = True
    has_full_support = True

    def get_support_bounds[P](self, *params: P) -> tuple[P | float, P | float]:
        return -math.pi, math.pi

    def _find_tail_end(self, deviation: IrValue, dispersion: IrValue) -> IrValue:
        """Return the deviation, at most pi, where the density is negligible beside that at `deviation`."""
        raise NotImplementedError

    def _compute_moments(self, mean: IrValue, dispersion: IrValue) -> Moments:
        nodes = iterate_legendre_nodes(0.0, self._find_tail_end(0.0, dispersion))
        terms = (weight * x * x * exp(self._compute_log_density(x, 0.0, dispersion)) for x, weight in nodes)
        return wrap_angle(mean), 2.0 * sum_terms(terms)

    def _compute_log_tails(self, x: IrValue, mean: IrValue, dispersion: IrValue) -> LogTails:
        deviation = wrap_angle(x - mean)
        start = absolute(deviation)
        log_peak = self._compute_log_density(start, 0.0, dispersion)
        nodes = iterate_legendre_nodes(start, maximum(start, self._find_tail_end(start, dispersion)))
        terms = (
            weight * exp(self._compute_log_density(x, 0.0, dispersion) - log_peak) for x, weight in nodes
        )
        return order_log_tails(deviation < 0.0, log_peak + log(sum_terms(terms)))


class VonMises(_CircularFamily):
    """The angle with density proportional to `exp(concentration * cos(x - mean))`."""

    domains: ClassVar = {"mean": FINITE, "concentration": FINITE_NON_NEGATIVE}

    def _compute_log_density(self, x: IrValue, mean: IrValue, concentration: IrValue) -> IrValue:
        half_chord = sin(0.5 * (x - mean))
        log_constant = math.log(math.tau) + _compute_log_scaled_bessel(concentration)
        return -2.0 * concentration * half_chord * half_chord - log_constant

    def _draw_sample(self, builder: IrBuilder, mean: IrValue, concentration: IrValue) -> IrValue:
        """Sample by rejection from a wrapped Cauchy, in the tangent of half the deviation.

        See Best and Fisher, "Efficient simulation of the von Mises distribution" (1979).
        """
        doubled = 2.0 * minimum(maximum(concentration, 0.0), 1e100)
        min_ratio = 0.5 + div(0.5, sqrt(1.0 + doubled * doubled) + doubled)
        scale = sqrt(div(min_ratio, min_ratio + doubled))

        def propose_candidate(_: IrValue) -> LoopUpdate:
            tangent = scale * apply_operation(Opcode.TAN, math.pi * (builder.random_uniform() - 0.5))
            ratio = min_ratio + doubled * div(tangent * tangent, 1.0 + tangent * tangent)
            return (tangent,), builder.random_uniform() > ratio * exp(1.0 - ratio)

        (tangent,) = builder.build_while_loop((0.0,), propose_candidate)
        return wrap_angle(mean + 2.0 * atan2(tangent, 1.0))

    def _find_tail_end(self, deviation: IrValue, dispersion: IrValue) -> IrValue:
        half_chord = sin(0.5 * deviation)
        square = half_chord * half_chord + div(0.5 * NEGLIGIBLE_LOG_DENSITY, dispersion)
        return select(square < 1.0, 2.0 * atan2(sqrt(square), sqrt(1.0 - square)), math.pi)


class WrappedGaussian(_CircularFamily):
    """The distribution of `wrap_angle(z)`, where z is Gaussian(`mean`, `var`)."""

    domains: ClassVar = {"mean": FINITE, "var": POSITIVE}

    def _compute_log_density(self, x: IrValue, mean: IrValue, var: IrValue) -> IrValue:
        deviation = wrap_angle(x - mean)
        rate = div(-math.tau, var)
        windings = sum_terms(exp(rate * (k * (math.pi * k + deviation))) for k in (-2, -1, 1, 2))
        harmonics = sum_terms(
            real for real, _ in _compute_circular_moments(deviation, var, _DENSITY_TERM_COUNT)
        )
        is_narrow = var < _DENSITY_VARIANCE_LIMIT
        leading_term = select(
            is_narrow, compute_gaussian_log_density(deviation, 0.0, var), -math.log(math.tau)
        )
        return leading_term + log1p(select(is_narrow, windings, 2.0 * harmonics))

    def _draw_sample(self, builder: IrBuilder, mean: IrValue, var: IrValue) -> IrValue:
        return wrap_angle(mean + sqrt(var) * builder.random_normal())

    def _find_tail_end(self, deviation: IrValue, dispersion: IrValue) -> IrValue:
        return minimum(sqrt(deviation * deviation + 2.0 * NEGLIGIBLE_LOG_DENSITY * dispersion), math.pi)


FAMILIES = (VonMises(), WrappedGaussian())
