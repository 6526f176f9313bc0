"""Diagnoses importance weights by the shape k of a generalized Pareto fit to the largest of them.

The weights have a finite variance if k < 0.5, and are unusable in practice if k > 0.7 (Vehtari, Simpson,
Gelman, Yao and Gabry, 2024). The fit is the empirical Bayes estimate of Zhang and Stephens (2009).
"""

import math

import numpy as np

from planppl.inference.execution.weights import compute_ess
from planppl.ir.prng import FloatArray
from planppl.runtime.particle_batch import compute_relative_weights

MIN_TAIL_SIZE = 5  # weights, with fewer of which k is infinite
# The weakly informative prior on k counts as this many weights with k = 0.5.
PRIOR_WEIGHT_COUNT = 10
# Ratio of the largest weight to the mean, up to which the shape of the tail cannot affect an estimate.
MAX_HARMLESS_WEIGHT_RATIO = 5.0
# Cap on k in the mass of the unseen tail, which is infinite from k = 1.
MAX_PARETO_K = 0.95
# Typical distance of that mass from the posterior mean, along one axis, in standard deviations.
TAIL_DISTANCE_SD = 2.0


def estimate_pareto_k(log_weights: FloatArray) -> float:
    """Return the Pareto shape of the upper tail of `exp(log_weights)`."""
    weights = np.sort(compute_relative_weights(log_weights)[0])
    tail_size = int(min(len(weights) / 5, 3.0 * math.sqrt(len(weights))))
    threshold = weights[-min(tail_size + 1, len(weights))]
    excesses = weights[weights > threshold] - threshold
    count = len(excesses)
    if count < MIN_TAIL_SIZE:
        return math.inf
    grid_size = 30 + math.isqrt(count)
    first_quartile = excesses[int(count / 4 + 0.5) - 1]
    with np.errstate(all="ignore"):
        # Each rate is -k / scale, and has a profile likelihood.
        rates = (1.0 - np.sqrt(grid_size / (np.arange(grid_size) + 0.5))) / (3.0 * first_quartile)
        rates += 1.0 / excesses[-1]
        shapes = np.log1p(-rates[:, None] * excesses).mean(axis=1)
        log_likelihoods = np.fmax(count * (np.log(-rates / shapes) - shapes - 1.0), -math.inf)
        rate_weights = compute_relative_weights(log_likelihoods)[0]
        shape = float(np.log1p(-(rates @ rate_weights / rate_weights.sum()) * excesses).mean())
    shape = (count * shape + 0.5 * PRIOR_WEIGHT_COUNT) / (count + PRIOR_WEIGHT_COUNT)
    return math.inf if math.isnan(shape) else shape


def estimate_effective_draws(log_weights: FloatArray) -> float:
    """Return how many independent draws are as accurate as a sample with `log_weights`, or 0 if all are -inf.

    It is the ESS, reduced for the weights beyond the largest one, which a sample does not show. In a Pareto
    tail, their expected total is the largest weight times k / (1 - k).
    """
    weights, max_log_weight = compute_relative_weights(log_weights)
    if max_log_weight == -math.inf:
        return 0.0
    ess = compute_ess(weights)
    if weights.max() <= MAX_HARMLESS_WEIGHT_RATIO * weights[weights > 0].mean():
        return ess
    k = min(max(estimate_pareto_k(log_weights), 0.0), MAX_PARETO_K)
    unseen_fraction = float(weights.max() / weights.sum()) * k / (1.0 - k)
    return max(1.0 / (1.0 / ess + (TAIL_DISTANCE_SD * unseen_fraction) ** 2), 1.0)
