"""The local Metropolis-Hastings proposals of an ensemble, each shaped by a reference set of other chains."""

import math
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from planppl.inference.execution import cost_model
from planppl.inference.proposals.student_t import MultivariateStudentT, StudentTMixture
from planppl.inference.replay.parameter_space import StaticParameterSpace
from planppl.ir.prng import FloatArray

# Chains from which a mixture is fitted, which bounds the cost of clustering. A larger set is thinned.
MAX_CLUSTERED_CHAINS = 1100
# Scale of a differential evolution step in one dimension: about 2.38 / sqrt(2), optimal for a Gaussian.
DIFFERENTIAL_EVOLUTION_SCALE = 1.7
# Equally likely factors on a single-site shift. The smaller serves a conditional narrower than the marginal.
SINGLE_SITE_SCALES = (1.0, 0.3)
# Probability that a single-site move samples from the prior. The other moves shift the coordinate.
PRIOR_RESAMPLING_PROBABILITY = 0.5


class ReferenceEnsemble:
    """Holds half of the chains as of the latest adaptation, and proposes moves for the other half.

    The *joint rows* are the continuous addresses that every chain has. Each `propose_` method changes
    `coordinates` in place, and returns the log-ratio of the reverse to the forward proposal density.
    """

    def __init__(
        self, coordinates: FloatArray, joint_rows: NDArray[np.intp], parameter_space: StaticParameterSpace
    ) -> None:
        self.coordinates = coordinates
        self.joint_rows = joint_rows
        self.parameter_space = parameter_space
        self.rng = parameter_space.rng
        self.student_t = MultivariateStudentT.fit_to_points(coordinates[joint_rows])

    @cached_property
    def mixture(self) -> StudentTMixture:
        """Return a fit with a component for each mode. Resampled copies count as one weighted point."""
        space = self.parameter_space
        subsample = self.coordinates[:, :: 1 + self.coordinates.shape[1] // MAX_CLUSTERED_CHAINS]
        if space.is_discrete.all():  # equal values need not be copies
            indices, copy_counts = np.arange(subsample.shape[1]), np.ones(subsample.shape[1], np.intp)
        else:
            checksums = np.nansum(subsample[space.address_rows], axis=0)
            _, indices, copy_counts = np.unique(checksums, return_index=True, return_counts=True)
        space.estimator.runner.used_work += cost_model.CLUSTERING_COST
        points = space.to_points(subsample[:, indices])
        return StudentTMixture.fit_to_points(points, copy_counts.astype(float))

    def _sample_differences(self, rows: NDArray[np.intp], count: int) -> FloatArray:
        """Return the differences at `rows` of `count` random pairs of reference chains, or 0 for a NaN."""
        first, second = self.rng.integers(self.coordinates.shape[1], size=(2, count))
        differences: FloatArray = self.coordinates[rows, first] - self.coordinates[rows, second]
        return np.nan_to_num(differences)

    def propose_crank_nicolson(self, coordinates: FloatArray, step_size: float) -> FloatArray:
        """Move the joint rows by a Crank-Nicolson step of `step_size` around the fitted Student-t."""
        current = coordinates[self.joint_rows]
        proposed = self.student_t.propose_crank_nicolson(self.rng, current, step_size)
        coordinates[self.joint_rows] = proposed
        return self.student_t.compute_log_density(current) - self.student_t.compute_log_density(proposed)

    def propose_differential_evolution(self, coordinates: FloatArray) -> float:
        """Move the joint rows along the difference of two reference chains."""
        chain_count = coordinates.shape[1]
        scale = DIFFERENTIAL_EVOLUTION_SCALE / math.sqrt(len(self.joint_rows))
        # A factor of 1 jumps between modes, and the small factors serve a curved target.
        factors = self.rng.choice([1.0, scale, scale, scale / 3, scale / 3, scale / 10], chain_count)
        differences = self._sample_differences(self.joint_rows[:, None], chain_count)
        coordinates[self.joint_rows] += factors * differences
        return 0.0

    def propose_single_site(self, coordinates: FloatArray, selection_weights: FloatArray) -> float:
        """Shift one address of each chain, or set it to NaN for a fresh draw.

        The address is chosen by `selection_weights`, independently of the chain's state.
        """
        chain_count, rng = coordinates.shape[1], self.rng
        probabilities = selection_weights / selection_weights.sum()
        rows = rng.choice(len(probabilities), size=(chain_count,), p=probabilities)
        shifts = self._sample_differences(rows, chain_count) * rng.choice(SINGLE_SITE_SCALES, chain_count)
        unit_shifts = rng.choice([-1.0, 1.0], chain_count)
        integer_shifts = np.where(np.round(shifts) == 0, unit_shifts, np.round(shifts))
        is_discrete = self.parameter_space.estimator.addresses.is_discrete[rows]
        shifts = np.where(is_discrete, integer_shifts, shifts)
        is_fresh = rng.random(chain_count) < PRIOR_RESAMPLING_PROBABILITY
        coordinates[rows, np.arange(chain_count)] += np.where(is_fresh, math.nan, shifts)
        return 0.0
