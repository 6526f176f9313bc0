"""Rank-normalized split R-hat and effective sample size (Vehtari et al., 2021)."""

import math
from functools import lru_cache
from typing import TypedDict
lazy from statistics import NormalDist

import numpy as np

from planppl.diagnostics import Diagnostic
from planppl.ir.prng import FloatArray

MIN_SCORE_VARIANCE = 1e-12  # below which all the samples are equal
# Conventional limits, beyond which the result has the warning `unmixed`.
MAX_R_HAT = 1.1
MIN_CHAIN_ESS = 100  # effective samples, or a quarter of the requested ones if that is less


class ChainDiagnostics(TypedDict):
    """Defines the object `chains` of the JSON output. `ess` and `r_hat` are the worst over the addresses."""

    count: int
    samples: int
    acceptance: float
    ess: float
    r_hat: float


@lru_cache(maxsize=4)
def _tabulate_normal_scores(count: int) -> FloatArray:
    """Return the normal score of each rank among `count` samples, from 1 in steps of one half."""
    levels = (np.arange(2, 2 * count + 1) / 2 - 0.375) / (count + 0.25)
    return np.array(list(map(NormalDist().inv_cdf, levels.tolist())))


def _rank_normalize(samples: FloatArray) -> FloatArray:
    """Return the normal scores of the ranks of `samples`. Ties, and all NaN values, get their mean rank."""
    _, value_indices, counts = np.unique(samples, return_inverse=True, return_counts=True)
    score_indices = 2 * np.cumsum(counts) - counts - 1  # twice the mean rank, less 2
    return _tabulate_normal_scores(samples.size)[score_indices][value_indices].reshape(samples.shape)


def _estimate_variances(scores: FloatArray) -> tuple[float, float]:
    """Return the variance of `scores` within the chains, and an overestimate of that of their target."""
    length = len(scores)
    within_variance = float(scores.var(axis=0, ddof=1).mean())
    return within_variance, within_variance * (length - 1) / length + float(scores.mean(axis=0).var(ddof=1))


def _compute_r_hat(scores: FloatArray) -> float:
    within_variance, pooled_variance = _estimate_variances(scores)
    if pooled_variance < MIN_SCORE_VARIANCE:
        return 1.0
    return math.sqrt(pooled_variance / max(within_variance, 1e-6 * pooled_variance))


def _compute_ess(scores: FloatArray) -> float:
    length = len(scores)
    within_variance, pooled_variance = _estimate_variances(scores)
    if pooled_variance < MIN_SCORE_VARIANCE:
        return float(scores.size)
    spectra = np.fft.rfft(scores - scores.mean(axis=0), 2 * length, axis=0)
    autocovariances = np.fft.irfft(np.square(np.abs(spectra)).mean(axis=1))[:length] / length
    autocorrelations = 1.0 - (within_variance - autocovariances) / pooled_variance
    autocorrelations[0] = 1.0
    # Geyer's initial monotone sequence truncates the sum where noise takes over.
    pair_sums = np.minimum.accumulate(autocorrelations[: length // 2 * 2].reshape(-1, 2).sum(axis=1))
    return scores.size / max(2.0 * float(pair_sums[pair_sums > 0].sum()) - 1.0, 1.0)


def compute_r_hat_and_ess(samples: FloatArray) -> tuple[float, float]:
    """Return the R-hat and the bulk ESS of one scalar, from `samples` of shape (iterations, chains).

    R-hat is the larger of those of the samples and of their distances from the median. The second detects
    chains that differ in scale. The ESS is at most the number of samples.
    """
    length = len(samples) // 2
    halves = np.hstack([samples[:length], samples[-length:]])
    scores = _rank_normalize(halves)
    present_samples = halves[~np.isnan(halves)]
    median = np.median(present_samples) if len(present_samples) else 0.0
    folded_scores = _rank_normalize(np.abs(halves - median))
    return max(_compute_r_hat(scores), _compute_r_hat(folded_scores)), _compute_ess(scores)


def list_unmixed_warnings(diagnostics: ChainDiagnostics, option_names: str) -> list[Diagnostic]:
    """Return the warning `unmixed`, which advises increasing `option_names`, if `diagnostics` call for it."""
    min_ess = min(MIN_CHAIN_ESS, diagnostics["samples"] / 4)
    if diagnostics["r_hat"] <= MAX_R_HAT and diagnostics["ess"] >= min_ess:
        return []
    message = (
        f"the chains have not mixed: R-hat is {diagnostics['r_hat']:.2f}, and the effective sample size is "
        f"{diagnostics['ess']:,.0f}. Increase {option_names}"
    )
    return [Diagnostic("unmixed", message, severity="warning")]
