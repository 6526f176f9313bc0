"""Evaluates cumulative distribution functions (CDFs) on NumPy arrays, for reported quantiles.

A CDF that is a special function comes from `math` or SciPy, which is faster than its IR on NumPy arrays.
"""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
lazy from scipy import special

from planppl.distributions import FAMILIES, Family
from planppl.ir.dataflow import IrBuilder
from planppl.ir.numpy_evaluator import EvaluationContext, EvaluationSchedule, broadcast
from planppl.ir.prng import FloatArray

type BetaParameters = tuple[FloatArray, FloatArray]

# The tanh-sinh rule. More nodes are more accurate, and each costs two special functions for each component.
QUADRATURE_NODE_COUNT = 97
QUADRATURE_HALF_WIDTH = 3.0  # in the transformed variable; each tail beyond it has a probability of 2e-14
MAX_COUNT = 1e100  # larger counts are clamped, so that the variance of a Beta does not overflow
# On either side of this variance, the terms of a wrapped Gaussian beyond these counts are below 1e-15.
MAX_NARROW_WRAPPED_VARIANCE = 2.0
WRAPPED_TURN_COUNT = 2
WRAPPED_HARMONIC_COUNT = 5


def compute_cdf(family: Family, x: FloatArray, params: Sequence[FloatArray]) -> FloatArray:
    """Return P(X <= `x`) elementwise, where X follows `family` with `params`.

    For a discrete family, `x` must hold integers.
    """
    interior_cdf = _compute_interior_cdf(family.name, x, params)
    low, high = family.get_support_bounds(*params)
    return np.where(x < np.asarray(low), 0.0, np.where(x >= np.asarray(high), 1.0, interior_cdf))


def _compute_interior_cdf(family_name: str, x: FloatArray, params: Sequence[FloatArray]) -> FloatArray:
    """Return the CDF at `x` by a formula that is valid between the bounds of the support."""
    cdf: FloatArray
    match family_name, params:
        case "Gaussian", (mean, var):
            erfc_arguments = ((mean - x) / np.sqrt(2.0 * var)).tolist()
            cdf = 0.5 * np.fromiter(map(math.erfc, erfc_arguments), float, len(erfc_arguments))
        case "LogNormal", _:
            cdf = _compute_interior_cdf("Gaussian", np.log(x), params)
        case "StudentT", (df, loc, scale):
            cdf = special.stdtr(df, (x - loc) / scale)
        case "Gamma", (shape, rate):
            cdf = special.gammainc(shape, rate * x)
        case "InvGamma", (shape, scale):
            cdf = special.gammaincc(shape, scale / abs(x))
        case "Beta", (a, b):
            cdf = special.betainc(a, b, x)
        case "Poisson", (rate,):
            cdf = special.gammaincc(x + 1.0, rate)
        case "Binomial", (n, p):
            cdf = special.betaincc(x + 1.0, n - x, p)
        case "NegativeBinomial", (n, p):
            cdf = special.betainc(n, x + 1.0, p)
        case "BetaBinomial", (n, a, b):
            cdf = _compute_beta_order_probability((a, b), (x + 1.0, n - x))
        case "BetaNegativeBinomial", (n, a, b):
            cdf = _compute_beta_order_probability((n, np.minimum(x, MAX_COUNT) + 1.0), (a, b))
        case "WrappedGaussian", (mean, var):
            cdf = _compute_wrapped_gaussian_cdf(x, mean, var)
        case _:
            columns = [np.asarray(column, float) for column in np.broadcast_arrays(x, *params)]
            context = EvaluationContext(len(columns[0]), (), columns, dict[str, FloatArray]().__getitem__, 0)
            [log_cdf] = _get_log_cdf_schedule(family_name, len(params)).evaluate_outputs(context)
            cdf = np.exp(broadcast(log_cdf, len(columns[0])))
    return cdf


@cache
def _get_log_cdf_schedule(family_name: str, parameter_count: int) -> EvaluationSchedule:
    """Return the schedule of the log CDF, whose slots are the point and then the parameters."""
    builder = IrBuilder()
    slots = [builder.read_slot(index, is_uniform=False) for index in range(1 + parameter_count)]
    return EvaluationSchedule(FAMILIES[family_name].compute_log_tails(*slots)[:1])


def _compute_wrapped_gaussian_cdf(x: FloatArray, mean: FloatArray, var: FloatArray) -> FloatArray:
    """Return the probability from -pi to `x`: a sum over turns if `var` is small, else a Fourier series."""
    mean = (mean + math.pi) % math.tau - math.pi
    upper, lower, sd = x - mean, -math.pi - mean, np.sqrt(var)
    turns = math.tau * np.arange(-WRAPPED_TURN_COUNT, WRAPPED_TURN_COUNT + 1)[:, None]
    cdf: FloatArray = (special.ndtr((upper + turns) / sd) - special.ndtr((lower + turns) / sd)).sum(0)
    if (is_wide := var > MAX_NARROW_WRAPPED_VARIANCE).any():
        orders = np.arange(1, WRAPPED_HARMONIC_COUNT + 1)[:, None]
        harmonics = (
            np.exp(-0.5 * orders**2 * var) * (np.sin(orders * upper) - np.sin(orders * lower)) / orders
        )
        cdf = np.where(is_wide, (x + math.pi) / math.tau + harmonics.sum(0) / math.pi, cdf)
    return cdf


def _compute_beta_order_probability(first: BetaParameters, second: BetaParameters) -> FloatArray:
    """Return P(X < Y) for independent X ~ Beta(*`first`) and Y ~ Beta(*`second`).

    It integrates the CDF of the wider variable over the quantiles of the narrower, by tanh-sinh quadrature.
    """
    nodes = np.linspace(-QUADRATURE_HALF_WIDTH, QUADRATURE_HALF_WIDTH, QUADRATURE_NODE_COUNT)[:, None]
    levels = special.expit(math.pi * np.sinh(nodes))
    weights = np.cosh(nodes) * levels * (1.0 - levels)
    first_variance, second_variance = (a * b / (a + b) ** 2 / (a + b + 1.0) for a, b in (first, second))
    is_first_narrower = first_variance < second_variance
    narrower, wider = np.where(is_first_narrower, (first, second), (second, first))
    integrand = special.betainc(*wider, special.betaincinv(*narrower, levels))
    integral = (weights * integrand).sum(0) / weights.sum()  # P(wider < narrower)
    probability: FloatArray = np.where(is_first_narrower, 1.0 - integral, integral)
    return probability
