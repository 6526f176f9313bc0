"""Builds the rejection and inversion samplers that several families share.

Each sampler terminates for any parameters, including NaN.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

from planppl.distributions.special_functions import MIN_POSITIVE_SAMPLE, evaluate_polynomial
from planppl.ir.dataflow import (
    IrBuilder,
    IrNode,
    IrValue,
    absolute,
    and_,
    div,
    exp,
    floor,
    log,
    log1p,
    maximum,
    minimum,
    mul,
    or_,
    select,
    sqrt,
    sum_terms,
)

# The result of a loop body: the next state, and whether to iterate again.
type LoopUpdate = tuple[Sequence[IrValue], IrValue]

MIN_REJECTION_MEAN = 10.0  # a count with a lower mean is sampled by inversion, and any other by rejection
MAX_REJECTION_MEAN = 1e28  # from this mean, a count's standard deviation is lost in rounding
MIN_INVERSION_MASS = (
    1e-18  # inversion stops at a count with less probability, even if rounding left a residual
)

# With x = k + 1/2, the coefficients of x log(x) - x + log(2 pi) / 2 - log(k!) in 1/x, 1/x^3, 1/x^5, ...
# They are fitted by least squares, and the error is below 1e-13 at every integer k >= 0.
_HALF_INTEGER_STIRLING_COEFFICIENTS = (
    0.0416666666662033,
    -0.0024305552381709153,
    0.0007688048418478884,
    -0.0005882475378996264,
    0.000782627913500957,
    -0.0011892386157923427,
    0.0010977990202312193,
    -0.00021054517818891113,
)


class GammaSample(NamedTuple):
    """The number `base_value * exp(log_scale)`, in two factors because it underflows for a tiny shape."""

    base_value: IrValue
    log_scale: IrValue = 0.0

    @property
    def value(self) -> IrValue:
        return self.base_value * exp(self.log_scale)


class _Envelope(NamedTuple):
    """The hat function of Hörmann's transformed rejection (1993). `a` and `b` are named as in his papers."""

    a: IrValue
    b: IrValue
    center: IrValue
    height: IrValue


def sample_gamma(builder: IrBuilder, shape: IrValue) -> GammaSample:
    """Sample Gamma(`shape`, 1) by rejection.

    See Marsaglia and Tsang, "A simple method for generating gamma variables" (2000). A literal `shape` needs
    no loop if it is a small integer (a sum of exponentials) or 1/2 (a squared normal).
    """
    if not isinstance(shape, IrNode):
        if shape in (1, 2, 3, 4, 5):
            uniforms: list[IrValue] = [builder.random_uniform() for _ in range(int(shape))]
            return GammaSample(-log(reduce(mul, uniforms)))
        if shape == 0.5:
            normal = builder.random_normal()
            return GammaSample(0.5 * normal * normal)
    # Below shape 1, the method samples Gamma(shape + 1) and multiplies it by uniform ** (1 / shape).
    is_below_one = shape < 1.0
    d = shape + select(is_below_one, 2 / 3, -1 / 3)
    c = div(1 / 3, sqrt(d))

    def propose_candidate(*_: IrValue) -> LoopUpdate:
        normal = builder.random_normal()
        root = 1.0 + c * normal
        cube = maximum(root * root * root, 0.0)
        excess = log(builder.random_uniform()) - 0.5 * normal * normal - d * (1.0 - cube + log(cube))
        return (cube, excess), excess > 0.0

    # After acceptance, `excess` is the logarithm of a uniform sample that is independent of `cube`.
    cube, excess = builder.build_while_loop((0.0, 0.0), propose_candidate)
    return GammaSample(d * cube, select(is_below_one, div(excess, shape), 0.0))


def sample_dirichlet(builder: IrBuilder, alphas: Sequence[IrValue]) -> list[IrValue]:
    """Sample Dirichlet(`alphas`) by normalizing Gamma samples. Every component is positive."""
    gammas = [sample_gamma(builder, alpha) for alpha in alphas]
    max_log_scale = reduce(maximum, (gamma.log_scale for gamma in gammas))
    weights = [gamma.base_value * exp(gamma.log_scale - max_log_scale) for gamma in gammas]
    normalizer = div(1.0, sum_terms(weights))
    return [maximum(weight * normalizer, MIN_POSITIVE_SAMPLE) for weight in weights]


def sample_poisson(builder: IrBuilder, mean: IrValue) -> IrValue:
    """Sample Poisson(`mean`): by inversion for a small mean, and otherwise by Hörmann's PTRS."""
    b = 0.931 + 2.53 * sqrt(mean)
    height = (1.1239 + div(1.1328, b - 3.4)) * sqrt(mean) * math.sqrt(2.0 * math.pi)
    envelope = _Envelope(0.02483 * b - 0.059, b, mean + 0.43, height)
    inversion_sample = _sample_by_inversion(
        builder, mean < MIN_REJECTION_MEAN, exp(-mean), lambda k: div(mean, k + 1.0)
    )
    rejection_sample = _sample_by_rejection(
        builder,
        mean >= MIN_REJECTION_MEAN,
        envelope,
        2.0 * MAX_REJECTION_MEAN,
        lambda k: compute_scaled_poisson_log_pmf(k, mean),
    )
    return select(mean < MIN_REJECTION_MEAN, inversion_sample, rejection_sample)


def sample_binomial(builder: IrBuilder, n: IrValue, probability: IrValue) -> IrValue:
    """Sample Binomial(`n`, `probability`): by inversion for a small mean, else by Hörmann's BTRS."""
    p = maximum(minimum(probability, 1.0 - probability), 0.0)  # of the rarer outcome
    mean = n * p
    q = 1.0 - p
    sd = sqrt(mean * q)
    odds = div(p, q)

    def compute_log_mass(k: IrValue) -> IrValue:
        """Return the log mass at `k` up to a constant, which the height of the envelope includes too."""
        return compute_scaled_poisson_log_pmf(k, mean) + compute_scaled_poisson_log_pmf(n - k, n * q)

    b = 1.15 + 2.53 * sd
    height = (2.83 + div(5.1, b)) * sd * exp(compute_log_mass(floor(mean + p)))
    envelope = _Envelope(0.0248 * b + 0.01 * p - 0.0873, b, mean + 0.5, height)
    has_small_mean = mean < MIN_REJECTION_MEAN
    inversion_sample = _sample_by_inversion(
        builder, and_(has_small_mean, n > 0.0), exp(n * log1p(-p)), lambda k: div(odds * (n - k), k + 1.0)
    )
    rarer_count = select(
        has_small_mean,
        minimum(inversion_sample, n),
        _sample_by_rejection(builder, mean >= MIN_REJECTION_MEAN, envelope, n, compute_log_mass),
    )
    return select(probability > 0.5, n - rarer_count, rarer_count)


def compute_scaled_poisson_log_pmf(k: IrValue, mean: IrValue) -> IrValue:
    """Return the Poisson log mass at the integer `k` plus `log(2 pi mean) / 2`, with one logarithm."""
    x = k + 0.5
    reciprocal = div(1.0, x)
    square = reciprocal * reciprocal
    ratio = mean * reciprocal
    series = evaluate_polynomial(_HALF_INTEGER_STIRLING_COEFFICIENTS, square)
    return series * reciprocal - x * (ratio - 1.0 - log(ratio))


def _sample_by_inversion(
    builder: IrBuilder, mask: IrValue, mass_at_zero: IrValue, compute_mass_ratio: Callable[[IrValue], IrValue]
) -> IrValue:
    """Sample a count by sequential search from zero. The result is arbitrary where `mask` is false.

    `compute_mass_ratio(k)` is the probability of `k + 1` divided by that of `k`.
    """
    if mask is False:
        return 0.0

    def advance_search(k: IrValue, residual: IrValue, mass: IrValue) -> LoopUpdate:
        next_mass = mass * compute_mass_ratio(k)
        should_continue = and_(mask, residual > next_mass, next_mass > MIN_INVERSION_MASS)
        return (k + (residual > 0.0), residual - next_mass, next_mass), should_continue

    initial_state = (0.0, builder.random_uniform() - mass_at_zero, mass_at_zero)
    return builder.build_while_loop(initial_state, advance_search)[0]


def _sample_by_rejection(
    builder: IrBuilder,
    mask: IrValue,
    envelope: _Envelope,
    max_count: IrValue,
    compute_log_mass: Callable[[IrValue], IrValue],
) -> IrValue:
    """Sample a count up to `max_count` by transformed rejection. It is arbitrary where `mask` is false."""
    if mask is False:
        return 0.0
    mask = and_(mask, envelope.center < MAX_REJECTION_MEAN)
    a, b, center, height = envelope

    def propose_candidate(_: IrValue) -> LoopUpdate:
        u = builder.random_uniform() - 0.5
        stretch = div(1.0, 0.5 - absolute(u))
        k = floor((2.0 * a * stretch + b) * u + center)
        log_threshold = log(div(builder.random_uniform() * height, a * stretch * stretch + b))
        is_rejected = or_(k < 0.0, k > max_count, log_threshold > compute_log_mass(k))
        return (k,), and_(mask, is_rejected)

    return select(mask, builder.build_while_loop((0.0,), propose_candidate)[0], floor(center))
