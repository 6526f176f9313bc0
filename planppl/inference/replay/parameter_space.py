"""Embeds the static parameters in a continuous space of fixed dimension, where a proposal can be fitted."""

import math
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from planppl.inference.execution import cost_model
from planppl.inference.proposals.student_t import StudentTMixture
from planppl.inference.replay.addresses import ChainStates
from planppl.inference.replay.likelihood import LikelihoodEstimator, make_empty_coordinates
from planppl.ir.prng import FloatArray

# Limits on the dimensions of a space. The addresses that are left out are sampled from their priors.
MAX_FITTED_DIMENSIONS = 32  # for importance sampling, whose weights degenerate in high dimensions
MAX_MCMC_DIMENSIONS = 512  # with `allow_missing`; it bounds the cubic cost of a fit
MAX_DISCRETE_DIMENSIONS = 6  # with more, all are left out, since a mixture cannot cover their combinations
# Chains that must have an optional address for its mean and variance to be estimated.
MIN_SAMPLES_TO_FIT = 8
# Points from which the quantiles for binning are estimated, which bounds the cost of sorting.
QUANTILE_SUBSAMPLE_SIZE = 1024


class StaticParameterSpace:
    """Has a dimension for each suitable address in `coordinates`. Points have shape (dimensions, chains).

    A discrete value is dequantized to the unit interval around it. With `allow_missing`, a chain that skips a
    continuous address gets a value from a Gaussian pseudo-prior (Carlin and Chib, 1995). Without it, optional
    addresses are left out.
    """

    def __init__(
        self, estimator: LikelihoodEstimator, coordinates: FloatArray, allow_missing: bool = False
    ) -> None:
        self.estimator = estimator
        self.rng = estimator.runner.rng
        is_discrete = estimator.addresses.is_discrete
        presence_counts = np.isfinite(coordinates).sum(axis=1)
        is_included = presence_counts == coordinates.shape[1]
        if allow_missing:
            is_included |= ~is_discrete & (presence_counts >= MIN_SAMPLES_TO_FIT)
        else:
            is_included &= estimator.addresses.is_always_present
        if np.count_nonzero(is_included & is_discrete) > MAX_DISCRETE_DIMENSIONS:
            is_included &= ~is_discrete
        max_dimensions = MAX_MCMC_DIMENSIONS if allow_missing else MAX_FITTED_DIMENSIONS
        self.address_rows = np.flatnonzero(is_included)[:max_dimensions]
        self.is_discrete = is_discrete[self.address_rows]
        self._reference_coordinates = coordinates[self.address_rows]

    def __len__(self) -> int:
        return len(self.address_rows)

    @cached_property
    def _pseudo_prior(self) -> tuple[FloatArray, FloatArray]:
        """Return the mean and the standard deviation of each dimension, as columns."""
        values = np.ma.masked_invalid(self._reference_coordinates)
        return values.mean(axis=1).data[:, None], np.maximum(values.std(axis=1).data[:, None], 1e-100)

    def to_points(self, coordinates: FloatArray) -> FloatArray:
        """Return the points for `coordinates`, sampling the dequantization noise and the missing values."""
        points = coordinates[self.address_rows]
        points[self.is_discrete] += self.rng.uniform(-0.5, 0.5, points[self.is_discrete].shape)
        if (is_missing := ~np.isfinite(points)).any():
            points[is_missing] = self.rng.normal(*self._pseudo_prior, points.shape)[is_missing]
        return points

    def to_coordinates(self, points: FloatArray) -> FloatArray:
        """Return the coordinates for `points`, with NaN at the addresses outside the space."""
        coordinates = np.full((self.address_rows[-1] + 1, points.shape[1]), math.nan)
        integers = np.round(points) + 0.0  # the addition turns -0.0 into 0.0
        coordinates[self.address_rows] = np.where(self.is_discrete[:, None], integers, points)
        return coordinates

    def compute_log_priors(self, points: FloatArray, states: ChainStates) -> FloatArray:
        """Return the log prior density of `points`, whose executions are `states`.

        It includes the pseudo-prior of a skipped address, and is NaN if that address is discrete.
        """
        log_densities = states.log_densities[self.address_rows]
        if (is_missing := np.isnan(states.coordinates[self.address_rows])).any():
            means, sds = self._pseudo_prior
            log_pseudo_priors = -0.5 * np.square((points - means) / sds) - np.log(sds * math.sqrt(math.tau))
            log_pseudo_priors = np.where(self.is_discrete[:, None], math.nan, log_pseudo_priors)
            log_densities = np.where(is_missing, log_pseudo_priors, log_densities)
        return np.asarray(log_densities.sum(axis=0))

    def _order_by_locality(self, points: FloatArray, group_count: float) -> NDArray[np.intp]:
        """Return an order in which each of `group_count` equal runs holds nearby `points`.

        It sorts by the discrete values, and then by quantile bins of the first continuous dimensions.
        """
        binned_rows = points[~self.is_discrete][: max(int(math.log2(group_count)), 0)]
        bins_per_row = math.ceil(group_count ** (1 / max(len(binned_rows), 1)))
        levels = np.linspace(0, 1, bins_per_row + 1)[1:-1]
        bin_indices = [
            np.quantile(row[:QUANTILE_SUBSAMPLE_SIZE], levels).searchsorted(row).astype(np.int16)
            for row in binned_rows
        ]
        keys = [*bin_indices, *np.round(points[self.is_discrete])]
        return np.lexsort(keys) if keys else np.arange(points.shape[1])

    def sample_prior(self, count: int, group_count: int) -> tuple[FloatArray, FloatArray]:
        """Return `count` prior points, in `group_count` runs of nearby ones, and their log-densities."""
        states = self.estimator.sample_missing_coordinates(make_empty_coordinates(count))
        points = self.to_points(states.coordinates)
        log_priors = states.log_densities[self.address_rows].sum(axis=0)
        is_valid = np.isfinite(states.coordinates[self.address_rows].sum(axis=0) + log_priors)
        indices = np.resize(np.flatnonzero(is_valid), count)
        indices = indices[self._order_by_locality(points[:, indices], group_count)]
        return points[:, indices], log_priors[indices]

    def sample_proposal(
        self, proposal: StudentTMixture, count: int, group_count: int
    ) -> tuple[FloatArray, FloatArray]:
        """Return the same as `sample_prior` for `proposal`, with the points of each component contiguous."""
        ordered_samples = [
            samples[:, self._order_by_locality(samples, group_count * samples.shape[1] / count)]
            for samples in proposal.sample_by_component(self.rng, count)
        ]
        points = np.hstack(ordered_samples)
        return points, self.compute_proposal_log_density(proposal, points)

    def compute_proposal_log_density(self, proposal: StudentTMixture, points: FloatArray) -> FloatArray:
        """Return the log-density of `proposal` at `points`, and charge its work to the budget."""
        work = cost_model.PROPOSAL_DENSITY_COST * points.size * len(proposal.components)
        self.estimator.runner.used_work += work
        return proposal.compute_log_density(points)
