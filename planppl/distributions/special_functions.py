"""Builds the terms of log densities, in forms that stay accurate for very small and very large parameters.

Counts use the saddle-point form of Loader, "Fast and accurate computation of binomial probabilities" (2000).
The *direct* form of a density is its textbook formula, whose `lgamma` terms cancel for large parameters.
"""

import math
from collections.abc import Sequence

from planppl.ir.dataflow import (
    IrNode,
    IrValue,
    absolute,
    div,
    equal,
    exp,
    is_uniform,
    lgamma,
    log,
    log1p,
    maximum,
    minimum,
    select,
    sum_terms,
)
from planppl.ir.operations import Opcode

HALF_LOG_TWO_PI = 0.5 * math.log(2.0 * math.pi)
SADDLE_POINT_THRESHOLD = 1e3  # a shape or a count; below it, the direct form's error is at most 1e-12

# Positive samples are clamped to this range, so that they can be added and scaled without overflow.
MIN_POSITIVE_SAMPLE = 1e-300
MAX_POSITIVE_SAMPLE = 1e300

_EXPM1_COEFFICIENTS = tuple(1 / math.factorial(k) for k in range(1, 11))  # of `expm1(a) / a`


def clamp(a: IrValue, low: float = MIN_POSITIVE_SAMPLE, high: float = MAX_POSITIVE_SAMPLE) -> IrValue:
    """Return `a`, limited to the interval from `low` to `high`."""
    return minimum(maximum(a, low), high)


def evaluate_polynomial(coefficients: Sequence[float], x: IrValue) -> IrValue:
    """Return the polynomial in `x` whose `coefficients` are in increasing powers, by Horner's rule."""
    value: IrValue = 0.0
    for coefficient in reversed(coefficients):
        value = value * x + coefficient
    return value


def build_simplified_log(a: IrValue) -> IrValue:
    """Return `log(a)`, with no per-particle logarithm if `a` is an `exp` or selects between uniforms."""
    if isinstance(a, IrNode) and a.opcode == Opcode.EXP:
        return a.args[0]
    if isinstance(a, IrNode) and a.opcode == Opcode.SELECT and all(map(is_uniform, a.args[1:])):
        return select(a.args[0], log(a.args[1]), log(a.args[2]))
    return log(a)


def xlogy(x: IrValue, y: IrValue) -> IrValue:
    """Return `x * log(y)`, which is zero wherever `x` is zero."""
    return select(equal(x, 0.0), 0.0, x * build_simplified_log(y))


def expm1(a: IrValue) -> IrValue:
    """Return `exp(a) - 1`, by its Taylor series where the difference would cancel."""
    return select(absolute(a) < 0.125, a * evaluate_polynomial(_EXPM1_COEFFICIENTS, a), exp(a) - 1.0)


def softplus(a: IrValue) -> IrValue:
    """Return `log(1 + exp(a))` without overflow. Its derivative is right at zero too."""
    is_positive = a > 0.0
    return select(is_positive, a, 0.0) + log1p(exp(select(is_positive, -a, a)))


def compute_log_complement(log_probability: IrValue) -> IrValue:
    """Return `log(1 - exp(log_probability))`."""
    return select(log_probability > -0.5, log(-expm1(log_probability)), log1p(-exp(log_probability)))


def log1p_square(a: IrValue) -> IrValue:
    """Return `log(1 + a * a)` for `a` >= 0. Where the square might overflow, it uses `2 * log(1 + a)`."""
    is_large = a > 1e100
    return select(is_large, 2.0, 1.0) * log1p(select(is_large, a, a * a))


def compute_log_gamma_half_ratio(a: IrValue) -> IrValue:
    """Return `log(gamma(a + 1/2) / (gamma(a) * sqrt(a)))`, by its asymptotic series for large `a`."""
    reciprocal = div(1.0, a)
    series = reciprocal * (reciprocal * reciprocal * (1 / 192) - 1 / 8)
    return select(a > 200.0, series, lgamma(a + 0.5) - lgamma(a) - 0.5 * log(a))


def compute_poisson_log_pmf_at_mean(k: IrValue) -> IrValue:
    """Return `k * log(k) - k - lgamma(k + 1)`, by Stirling's series for large `k`."""
    reciprocal = div(1.0, k)
    square = reciprocal * reciprocal
    correction = reciprocal * (square * (1 / 360 - square * (1 / 1260)) - 1 / 12)
    series = correction - 0.5 * log(k) - HALF_LOG_TWO_PI
    return select(k > 50.0, series, xlogy(k, k) - k - lgamma(k + 1.0))


def compute_poisson_log_pmf(k: IrValue, mean: IrValue) -> IrValue:
    """Return `k * log(mean) - mean - lgamma(k + 1)` for any real `k` >= 0, in the saddle-point form."""
    ratio = div(mean, k)  # both terms below use the same rounded ratio, so its error cancels
    return compute_poisson_log_pmf_at_mean(k) - select(equal(k, 0.0), mean, k * (ratio - 1.0 - log(ratio)))


def compute_multinomial_log_pmf(counts: Sequence[IrValue], probabilities: Sequence[IrValue]) -> IrValue:
    """Return the multinomial log mass of the real-valued `counts`, for `probabilities` that sum to 1.

    It is the joint mass of independent Poisson counts, divided by the mass of their sum.
    """
    n = sum_terms(counts)
    joint = sum_terms(compute_poisson_log_pmf(k, n * p) for k, p in zip(counts, probabilities, strict=True))
    return joint - compute_poisson_log_pmf_at_mean(n)


def compute_log_dirichlet_kernel(point: Sequence[IrValue], alphas: Sequence[IrValue]) -> IrValue:
    """Return the log of the Dirichlet density at `point` times the product of the components of `point`.

    It uses the saddle-point form, so it is accurate for `alphas` of any size.
    """
    return sum_terms(map(log, alphas)) - log(sum_terms(alphas)) + compute_multinomial_log_pmf(alphas, point)


def compute_dirichlet_multinomial_log_pmf(counts: Sequence[IrValue], alphas: Sequence[IrValue]) -> IrValue:
    """Return the multinomial log mass of `counts` when the probabilities are Dirichlet(`alphas`).

    By Bayes' rule it is likelihood * prior / posterior at any point. At the posterior mean no term is large.
    """
    posterior_alphas = [alpha + count for alpha, count in zip(alphas, counts, strict=True)]
    concentration = sum_terms(posterior_alphas)
    posterior_mean = [div(alpha, concentration) for alpha in posterior_alphas]
    log_likelihood = compute_multinomial_log_pmf(counts, posterior_mean)
    log_joint = log_likelihood + compute_log_dirichlet_kernel(posterior_mean, alphas)
    return log_joint - compute_log_dirichlet_kernel(posterior_mean, posterior_alphas)
