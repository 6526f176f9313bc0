"""Computes the effective sample size (ESS) of importance weights, and tempers weights to raise it."""

import math

import numpy as np

from planppl.ir.prng import FloatArray
from planppl.runtime.particle_batch import compute_relative_weights

MIN_LOG_INVERSE_TEMPERATURE = -700.0  # the lower end of the search; its exponential is near the least float
BISECTION_ITERATIONS = 30  # they narrow the logarithm of the inverse temperature to about 1e-6


def compute_ess(weights: FloatArray) -> float:
    """Return `sum(weights) ** 2 / sum(weights ** 2)`: how many equal weights give a mean as precise."""
    return float(weights.sum() ** 2 / np.square(weights).sum())


def compute_ess_from_log_weights(log_weights: FloatArray) -> float:
    """Return the ESS of `exp(log_weights)`, or 0 if every weight is zero."""
    weights, max_log_weight = compute_relative_weights(log_weights)
    return compute_ess(weights) if max_log_weight > -math.inf else 0.0


def temper_log_weights(log_weights: FloatArray, inverse_temperature: float) -> FloatArray:
    """Return `inverse_temperature * log_weights`, where zero times minus infinity is zero."""
    return inverse_temperature * log_weights if inverse_temperature else np.zeros(len(log_weights))


def find_inverse_temperature(log_weights: FloatArray, ess_fraction: float, maximum: float = 1.0) -> float:
    """Return the largest inverse temperature up to `maximum` that keeps enough ESS in `log_weights`.

    The target ESS is `ess_fraction` times the number of nonzero weights. The search bisects on a log scale.
    """
    live_log_weights = log_weights[log_weights > -math.inf]
    target_ess = ess_fraction * len(live_log_weights)
    if compute_ess_from_log_weights(maximum * live_log_weights) >= target_ess:
        return maximum
    low, high = MIN_LOG_INVERSE_TEMPERATURE, math.log(maximum)
    for _ in range(BISECTION_ITERATIONS):
        middle = 0.5 * (low + high)
        if compute_ess_from_log_weights(math.exp(middle) * live_log_weights) >= target_ess:
            low = middle
        else:
            high = middle
    return math.exp(low)
