"""Finds the checkpoints where the static parameters have a low ESS, and fits a proposal that covers them.

A yield is conditioned only on the earlier rows, so a sample that suits the final posterior may not suit it.
"""

import math

from planppl.inference.execution.weights import compute_ess_from_log_weights, find_inverse_temperature
from planppl.ir.prng import FloatArray
from planppl.runtime.particle_batch import compute_relative_weights
lazy from planppl.inference.proposals.student_t import MultivariateStudentT, StudentTMixture

# Buckets for each factor of e in the checkpoint index. They grow because the posterior changes ever slower.
BUCKETS_PER_E_FOLD = 8
# Buckets that get a component in one refinement. Each component adds to the cost of the proposal's density.
MAX_REFINEMENT_COMPONENTS = 6
# Factor on the scale of a component: a proposal that is too wide costs less than one that is too narrow.
REFINEMENT_SCALE_FACTOR = 1.3
# Effective points that tempering retains for the fit of a component: a base count, and more per dimension.
REFINEMENT_BASE_ESS = 12
REFINEMENT_ESS_PER_DIMENSION = 6
# Upper limit of that ESS as a fraction of the points, so that the fit still favours the heavier ones.
MAX_REFINEMENT_ESS_FRACTION = 0.5
# Factor by which the Monte Carlo error of the worst of all yields may exceed that of a result.
YIELD_ERROR_TOLERANCE_FACTOR = 2.0


class EssMonitor:
    """Keeps the chains' log-weights at the worst checkpoint of each bucket, if its ESS < `target_ess`."""

    def __init__(self, target_ess: float) -> None:
        self.target_ess = target_ess
        self._worst_by_bucket: dict[int, tuple[float, FloatArray]] = {}  # the ESS and the log-weights

    def record_checkpoint(self, checkpoint_index: int, log_weights: FloatArray) -> None:
        """Keep `log_weights`, one per chain, if they have the lowest ESS so far in their bucket."""
        bucket = int(BUCKETS_PER_E_FOLD * math.log1p(checkpoint_index))
        ess = compute_ess_from_log_weights(log_weights)
        lowest_ess = self._worst_by_bucket[bucket][0] if bucket in self._worst_by_bucket else self.target_ess
        if 0 < ess < lowest_ess:
            self._worst_by_bucket[bucket] = ess, log_weights

    @property
    def error_sd(self) -> float:
        """Return the worst checkpoint's Monte Carlo error over the tolerance factor, or 0 if none is kept."""
        errors = (ess**-0.5 / YIELD_ERROR_TOLERANCE_FACTOR for ess, _ in self._worst_by_bucket.values())
        return max(errors, default=0.0)

    def fit_refinement_proposal(self, points: FloatArray) -> StudentTMixture | None:
        """Return a mixture around the heaviest `points` of the worst checkpoints, or None if none is kept.

        `points` has shape (dimensions, chains).
        """
        dimension_count, chain_count = points.shape
        retained_ess = REFINEMENT_BASE_ESS + REFINEMENT_ESS_PER_DIMENSION * dimension_count
        ess_fraction = min(retained_ess / chain_count, MAX_REFINEMENT_ESS_FRACTION)
        checkpoints = sorted(self._worst_by_bucket.values(), key=lambda checkpoint: checkpoint[0])
        components = []
        for _, log_weights in checkpoints[:MAX_REFINEMENT_COMPONENTS]:
            inverse_temperature = find_inverse_temperature(log_weights, ess_fraction)
            weights = compute_relative_weights(inverse_temperature * log_weights)[0]
            components.append(
                MultivariateStudentT.fit_to_points(points, weights).inflate_scale(REFINEMENT_SCALE_FACTOR)
            )
        return StudentTMixture(components) if components else None
