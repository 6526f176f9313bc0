"""Mixes the prediction of one observation over particles, and over the parts in which they execute it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from planppl.inference.reporting.heavy_tails import discard_divergent_moments, estimate_tail_index
from planppl.inference.reporting.marginals import MixtureComponent, compute_mixture_moments
from planppl.inference.reporting.predictive_mixtures import (
    PredictiveMixture,
)
from planppl.ir.prng import FloatArray
from planppl.tracer.core.prediction_records import PredictionFields

# Fraction of a variance from one particle, above which the tail is tested. The test sorts the particles.
MAX_VARIANCE_FRACTION = 0.05


class PredictionPart(NamedTuple):
    """Holds the statistics of a prediction over some particles, whose total weight is exp(`log_mass`)."""

    log_mass: float
    observed: float
    mean: float
    variance: float
    pit: float
    log_likelihood: float  # NaN if the value is missing
    log_likelihood_variance: float


@dataclass(eq=False)
class MixedEntry:
    """Accumulates the parts of one prediction."""

    name: str
    row: int
    missing_count: int  # of the particles that have yet to contribute
    is_discrete: bool = True
    parts: list[PredictionPart] = field(default_factory=list)
    components: list[list[MixtureComponent]] = field(default_factory=list)  # of each part
    unmasked_sources: set[int] = field(default_factory=set)  # batches of which all particles have contributed
    # Once it is closed:
    total: PredictionPart | None = None
    quantiles: Sequence[float] = ()
    mixture: PredictiveMixture | None = None

    @property
    def log_likelihood_variance(self) -> float:
        """That of the Monte Carlo error, or NaN unless the entry is closed and has an observed value."""
        is_observed = self.total and not math.isnan(self.total.log_likelihood)
        return self.total.log_likelihood_variance if self.total and is_observed else math.nan

    def correct_log_likelihood(self, increment: float, variance: float) -> None:
        """Add `increment` to the log-likelihood of this closed entry, whose error then has `variance`."""
        assert self.total is not None
        log_likelihood = self.total.log_likelihood + increment
        self.total = self.total._replace(log_likelihood=log_likelihood, log_likelihood_variance=variance)


def normalize_weights(
    fields: PredictionFields[FloatArray], relative_weights: FloatArray
) -> tuple[float, FloatArray]:
    """Return the log total weight of the particles that execute a prediction, and the fraction of each."""
    log_scale, weights = float(fields.log_prior_weight[0]), relative_weights
    if (fields.log_prior_weight != log_scale).any() or not fields.is_executed.all():
        log_weights = np.log(relative_weights) + fields.log_prior_weight
        log_weights = np.where((fields.is_executed != 0) & (log_weights < math.inf), log_weights, -math.inf)
        log_scale = float(log_weights.max())
        weights = np.exp(log_weights - log_scale)
    total = float(weights.sum())
    return (log_scale + math.log(total), weights * (1.0 / total)) if total > 0 else (-math.inf, weights)


def summarize_part(
    fields: PredictionFields[FloatArray], fractions: FloatArray, log_mass: float
) -> PredictionPart:
    """Return the statistics of `fields` over particles with `fractions` of the weight exp(`log_mass`)."""
    arrays = [fields.observed, fields.mean, fields.variance, fields.pit, fields.log_likelihood]
    is_present = fields.is_present
    if fractions.min() <= 0:  # the numbers of a particle of weight zero are arbitrary
        live_indices = np.flatnonzero(fractions)
        *arrays, is_present = (
            item[live_indices] if len(item) > 1 else item for item in (*arrays, is_present)
        )
        live_weights = fractions[live_indices]
    else:
        live_weights = fractions
    values, means, variances, pits, log_likelihoods = arrays

    def compute_average(array: FloatArray) -> float:
        return float(array[0] if len(array) == 1 else live_weights @ array)

    center = means[live_weights.argmax() if len(means) > 1 else 0]  # so that equal means give exactly that
    mean = center + compute_average(means - center)
    second_moments = variances + np.square(means - mean)
    variance = compute_average(second_moments)
    if (live_weights * second_moments).max() > MAX_VARIANCE_FRACTION * variance and len(second_moments) > 1:
        tail_index = estimate_tail_index(np.sqrt(second_moments), live_weights)
        mean, variance = discard_divergent_moments(mean, variance, tail_index)
    if not is_present.any():
        return PredictionPart(log_mass, math.nan, mean, variance, math.nan, math.nan, 0.0)
    pit = compute_average(pits)
    max_log_likelihood = float(np.fmax.reduce(log_likelihoods))
    ratios = np.exp(log_likelihoods - max_log_likelihood)
    likelihood = np.float64(compute_average(np.fmax(ratios, 0.0, out=ratios)))
    changes = live_weights * (ratios / likelihood - 1.0)
    log_likelihood = float(max_log_likelihood + np.log(likelihood))
    observed = float(values[0]) if len(values) == 1 else compute_mixture_moments(live_weights, values, 0.0)[0]
    return PredictionPart(
        log_mass, observed, mean, variance, pit, log_likelihood, float(np.fmax(changes @ changes, 0.0))
    )


def mix_parts(parts: Sequence[PredictionPart]) -> tuple[list[float], PredictionPart]:
    """Return the weight fraction of each of `parts`, and the statistics of their mixture."""
    if len(parts) == 1:
        return [1.0], parts[0]
    log_masses, values, means, variances, pits, log_likelihoods, error_variances = np.array(parts).T
    log_mass = float(np.logaddexp.reduce(log_masses))
    fractions = np.exp(log_masses - log_mass)
    mean, variance = compute_mixture_moments(fractions, means, variances)
    log_likelihood = float(np.logaddexp.reduce(log_masses + log_likelihoods)) - log_mass
    observed = compute_mixture_moments(fractions, values, 0.0)[0]
    statistics = observed, mean, variance, float(fractions @ pits), log_likelihood
    return fractions.tolist(), PredictionPart(log_mass, *statistics, float(fractions @ error_variances))
