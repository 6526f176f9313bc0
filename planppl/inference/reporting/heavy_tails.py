"""Detects the samples whose tail is too heavy for their mean or sd to converge, and warns of such numbers.

If P(|X| > x) falls as x ** (-1 / k), the mean exists only for a *tail index* k < 1, and the sd for k < 1/2.
"""

import math

import numpy as np

from planppl.diagnostics import Diagnostic, Span
from planppl.ir.prng import FloatArray

MIN_TAIL_SAMPLE_SIZE = 1000  # effective samples; with fewer, the index is too noisy to discard a moment
TAIL_SAMPLE_COUNT = 4000  # equally weighted samples from which the index is estimated
# The estimate is the smallest over these counts of extreme samples, so that the whole tail must be heavy.
# Each has a factor that offsets the noise of its estimate, which is 1 / sqrt(count) of the index.
TAIL_COUNT_FACTORS = frozendict({160: 1.0, 40: 1.25, 10: 2.0})
# Estimated indices from which a moment is discarded. They are 2.5 standard errors from the index of a Cauchy
# distribution, and 4 from that of a Student-t with three degrees of freedom.
MIN_INFINITE_MEAN_INDEX = 0.8
MIN_INFINITE_SD_INDEX = 0.6


def estimate_tail_index(values: FloatArray, weights: FloatArray) -> float:
    """Return Hill's estimate of the tail index of the weighted `values`, or 0 if they are too few."""
    if weights.sum() ** 2 < MIN_TAIL_SAMPLE_SIZE * (weights @ weights):
        return 0.0
    cumulative_weights = np.cumsum(weights)
    levels = (np.arange(TAIL_SAMPLE_COUNT) + 0.5) * (cumulative_weights[-1] / TAIL_SAMPLE_COUNT)
    samples = np.sort(values[np.searchsorted(cumulative_weights, levels)])
    with np.errstate(all="ignore"):
        deviations = np.sort(np.abs(samples - samples[TAIL_SAMPLE_COUNT // 2]))
        log_tail = np.log(deviations[: -2 - max(TAIL_COUNT_FACTORS) : -1])  # in descending order
    if not math.isfinite(log_tail[-1]):  # most samples are equal, as for a rare event
        return 0.0
    return min(
        factor * float(log_tail[:count].mean() - log_tail[count])
        for count, factor in TAIL_COUNT_FACTORS.items()
    )


def discard_divergent_moments(mean: float, variance: float, tail_index: float) -> tuple[float, float]:
    """Return the estimates `mean` and `variance`, with NaN and infinity for those that `tail_index` voids."""
    if tail_index >= MIN_INFINITE_MEAN_INDEX:
        return math.nan, math.inf
    return mean, math.inf if tail_index >= MIN_INFINITE_SD_INDEX else variance


def make_infinite_moment_warning(span: Span | None) -> Diagnostic:
    """Return the warning for the output at `span`, in which a number has a median in place of a moment."""
    message = (
        "a number reported here has a tail too heavy for a mean or an sd, so that is left out and it has a "
        "`median`: use `quantiles` for its spread, or give its scale a prior with a lighter tail"
    )
    return Diagnostic("infinite-moment", message, span, "warning")
