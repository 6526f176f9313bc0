"""Measures, across an ensemble, how far its chains have decorrelated and whether they still drift."""

import math

import numpy as np

from planppl.inference.replay.addresses import ChainStates
from planppl.ir.prng import FloatArray

# Summed variance of a coordinate's signs, at most 2, at or below which it is too constant to show mixing.
MIN_SIGN_VARIANCE = 0.1
# Standard errors of the mean increase that are attributed to chance, and not to drift.
DRIFT_Z_THRESHOLD = 2.0


def estimate_decorrelation(before: ChainStates, after: ChainStates) -> float:
    """Return the minimum over coordinates of 1 - the sign correlation between `before` and `after`.

    Signs are relative to the median of `after`, and the log-likelihood counts as a coordinate.
    """
    first = np.vstack([before.pad_to_rows(len(after.coordinates)).coordinates, before.log_likelihoods])
    second = np.vstack([after.coordinates, after.log_likelihoods])
    with np.errstate(invalid="ignore"):
        medians = np.nan_to_num(np.sort(second, axis=1)[:, [after.chain_count // 2]])
        first_signs = np.nan_to_num(np.sign(first - medians), nan=-1)
        second_signs = np.nan_to_num(np.sign(second - medians), nan=-1)
    variances = first_signs.var(axis=1) + second_signs.var(axis=1)
    is_varying = variances > MIN_SIGN_VARIANCE
    decorrelations = np.square(first_signs - second_signs).mean(axis=1)[is_varying] / variances[is_varying]
    if not len(decorrelations):
        return 1.0
    # The minimum of many noisy estimates is too low by about this fraction.
    selection_bias = math.sqrt(2.0 * math.log(len(decorrelations)) / after.chain_count)
    return float(decorrelations.min() * (1.0 + selection_bias))


def estimate_drift(before: FloatArray, after: FloatArray) -> float:
    """Return the mean increase over the chains from `before` to `after` that chance cannot explain, or 0."""
    increases = after - before
    margin = DRIFT_Z_THRESHOLD * increases.std() / math.sqrt(len(increases))
    return max(float(increases.mean() - margin), 0.0)
