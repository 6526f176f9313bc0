"""Adaptive importance sampling of static parameters whose likelihood only a filter can estimate.

Each round samples the current proposal, weights the samples by island filters, and fits the next proposal to
them. The weights are first raised to a power *beta* <= 1 that leaves a sufficient ESS, so beta approaches 1
as the proposal approaches the posterior.
"""

import math
from typing import NamedTuple

import numpy as np

from planppl.inference.execution.degeneracy import MIN_RELIABLE_ESS
from planppl.inference.execution.weights import compute_ess_from_log_weights, find_inverse_temperature
from planppl.inference.proposals.student_t import MultivariateStudentT, StudentTMixture
from planppl.inference.replay.likelihood import estimate_pairwise_variances
from planppl.inference.replay.parameter_space import StaticParameterSpace
from planppl.ir.prng import FloatArray
from planppl.runtime.particle_batch import compute_relative_weights

# The budget.
ADAPTATION_WORK_FRACTION = 0.4  # of the remaining work, which leaves the larger part for the output pass
EXTENSION_WORK_FRACTION = 0.3  # of an extended budget, added for a search among many modes
ESTIMATED_ROUNDS = 8  # of a typical adaptation, over which the work is divided
MAX_ROUNDS = 30  # after which an adaptation that has not converged ends

# The size of a round.
CHAINS_PER_ISLAND = 16  # nearby parameter values, which share an island and so its particles
ISLANDS_PER_DIMENSION = 128  # by default, with one dimension added; it trades the fit's noise against work
MAX_ISLANDS = 4096  # which bounds the memory of a round and the cost of a fit
ISLANDS_PER_NOISE_PROBE = 6  # for each value that gets two islands of its own, to measure the noise
TARGET_ESS_FRACTION = 0.25  # of the islands, that tempering retains; more gives smaller and safer steps
STALLED_ESS_DIVISOR = 4  # of that fraction after a stalled round, so that the fit can contract to a peak

# Thresholds on beta. They trade the quality of the fit against the number of rounds.
CONVERGED_BETA = 0.6  # from which a fit is close to the posterior
LOW_DIMENSION_CONVERGED_BETA = 0.4  # the same, where a fit that is too wide wastes fewer samples
LOW_DIMENSION_LIMIT = 3  # dimensions up to which that applies
EXPLORATION_BETA = 0.1  # below which the fit is still far from the posterior
NOISE_DOMINATED_BETA = 0.05  # below which a round with high noise is discarded
MIN_BETA_GROWTH_FACTOR = 1.25  # per round, below which adaptation has stalled on very narrow peaks

# Thresholds on the *tempered noise*: beta times the difference between two estimates of one log-likelihood.
LOW_NOISE_THRESHOLD = 0.6  # nats, below which noise does not explain a stall
HIGH_NOISE_THRESHOLD = 1.0  # nats, above which the tempered weights are mostly noise
NOISE_DOMINATED_ISLAND_SIZE = 64  # particles, from which a noise-dominated island is not enlarged
MAX_ISLAND_GROWTH_FACTOR = 4  # per round, since the variance that calls for it is noisy

# Protection against the loss of a mode.
RESTART_CLUSTER_COUNT = 3  # clusters that suggest more modes, so that adaptation restarts from the prior
RESTART_ISLAND_FACTOR = 6.0  # the most by which a restart multiplies the island count, to bound its work
RESERVED_COMPONENT_WEIGHT = 0.4  # fraction of the weight that is reserved equally for the components
MAX_LOG_WEIGHT_DEFICIT = 6.0  # nats behind the best island, from which a component loses that reservation,
DEFICIT_NOISE_FACTOR = 4.0  # plus this many standard deviations of the noise
ELITE_POINT_COUNT = 6  # heaviest points that get a component each, in case they lie on narrow peaks
ELITE_MIXTURE_WEIGHT = 0.2  # of those components together, while exploring
ELITE_SCALE_FACTOR = 0.3  # of the last proposal's scale, for such components after an output pass
PREVIOUS_PROPOSAL_WEIGHT = 0.3  # that the last proposal keeps in a fit to an output pass


class _WeightedIslands(NamedTuple):
    """Holds the samples of one round."""

    points: FloatArray  # (dimensions, islands * CHAINS_PER_ISLAND)
    log_weights: FloatArray  # (islands, CHAINS_PER_ISLAND)
    probe_log_weights: FloatArray  # (2, probes), two independent estimates at each probed point


def _fit_around_center(center: FloatArray, points: FloatArray, scale: float = 1.0) -> MultivariateStudentT:
    """Return a Student-t at `center` with the shape of `points`, scaled by `scale`."""
    return MultivariateStudentT.fit_to_points(
        center[:, None] + scale * (points - points.mean(axis=1, keepdims=True))
    )


def _find_elite_indices(log_weights: FloatArray) -> list[int]:
    """Return the indices of the largest finite `log_weights`, in descending order of weight."""
    indices = np.argsort(-log_weights, kind="stable")[:ELITE_POINT_COUNT]
    return [index for index in indices if log_weights[index] > -math.inf]


def _temper_island_weights(
    log_weights: FloatArray, beta: float, proposal: StudentTMixture | None, max_deficit: float
) -> FloatArray:
    """Return the islands' weights at `beta`, with a floor on the total of each component of `proposal`.

    A component has no floor once its best island is `max_deficit` nats behind the best of all.
    """
    weights = compute_relative_weights(beta * log_weights)[0]
    weights /= weights.sum()
    if proposal is None or len(proposal.components) == 1:
        return weights
    min_weight = RESERVED_COMPONENT_WEIGHT / len(proposal.components)
    component_ends = np.cumsum(proposal.mixture_weights) * len(log_weights)
    for indices in np.split(np.arange(len(log_weights)), component_ends[:-1].round().astype(int)):
        local_log_weights = log_weights[indices]
        if (
            weights[indices].sum() < min_weight
            and (local_log_weights > log_weights.max() - max_deficit).any()
        ):
            local_beta = find_inverse_temperature(local_log_weights, 2 * TARGET_ESS_FRACTION)
            local_weights = compute_relative_weights(local_beta * local_log_weights)[0]
            weights[indices] = local_weights * (min_weight / local_weights.sum())
    return weights


class ProposalAdapter:
    """Fits a sequence of `proposals` over `parameter_space`, from the prior towards the posterior."""

    def __init__(self, parameter_space: StaticParameterSpace, work_per_particle: float) -> None:
        self.parameter_space = parameter_space
        self.estimator = parameter_space.estimator
        self.runner = parameter_space.estimator.runner
        self.work_per_particle = work_per_particle
        self.proposals: list[StudentTMixture] = []
        self.cluster_count = 1  # of the latest fit
        self.is_multimodal = False  # whether any fit has had several clusters
        self.is_converged = False  # whether the latest fit is close to the posterior
        self.is_noise_dominated = False  # whether the latest round was discarded for its noise
        self.single_particle_variance = 1.0  # of a log-likelihood estimate, times its particle count
        self._ess_fraction = TARGET_ESS_FRACTION
        self._island_factor = 1.0  # on the island count, above 1 after a restart

    @property
    def _min_island_count(self) -> int:
        """Return the number of islands that a round needs to fit the current clusters again."""
        return min((32 + 24 * len(self.parameter_space)) * self.cluster_count, MAX_ISLANDS)

    def _sample_islands(self, island_count: int) -> _WeightedIslands:
        """Sample the latest proposal, or else the prior, and weight the points by `island_count` filters."""
        space, chain_count = self.parameter_space, island_count * CHAINS_PER_ISLAND
        if self.proposals:
            points, log_densities = space.sample_proposal(self.proposals[-1], chain_count, island_count)
        else:
            points, log_densities = space.sample_prior(chain_count, island_count)
        probe_indices = np.arange(0, chain_count, ISLANDS_PER_NOISE_PROBE * CHAINS_PER_ISLAND)
        indices = np.concatenate([np.arange(chain_count), np.repeat(probe_indices, 2 * CHAINS_PER_ISLAND)])
        all_log_weights = self.estimator.run_island_filters(
            space.to_coordinates(points[:, indices]), -log_densities[indices], CHAINS_PER_ISLAND
        )
        log_weights, probe_islands = np.split(all_log_weights.reshape(-1, CHAINS_PER_ISLAND), [island_count])
        return _WeightedIslands(
            points, log_weights, np.logaddexp.reduce(probe_islands, axis=1).reshape(-1, 2).T
        )

    def _run_round(self, island_count: int) -> tuple[float, float]:
        """Sample, and append a fit unless noise dominates. Return the round's beta and its tempered noise."""
        islands, dimension_count = self._sample_islands(island_count), len(self.parameter_space)
        island_log_weights = np.asarray(np.logaddexp.reduce(islands.log_weights, axis=1))
        first, second = islands.probe_log_weights
        min_survivor_count = 8 + 4 * dimension_count  # islands, for a covariance
        survivor_count = np.count_nonzero(island_log_weights > -math.inf)
        if survivor_count < min_survivor_count or max(*first, *second) == -math.inf:
            return 0.0, math.inf
        min_ess_fraction = min(2 * min_survivor_count / island_count, TARGET_ESS_FRACTION)
        beta = find_inverse_temperature(island_log_weights, max(self._ess_fraction, min_ess_fraction))

        probe_weights = compute_relative_weights(beta * np.logaddexp(first, second))[0]
        variance = float(np.average(estimate_pairwise_variances(first, second), weights=probe_weights))
        scaled_variance = variance * CHAINS_PER_ISLAND * self.estimator.particles_per_chain
        if self.estimator.particles_per_chain > 1:  # a geometric mean damps the noise of this estimate
            scaled_variance = math.sqrt(scaled_variance * self.single_particle_variance)
        self.single_particle_variance = scaled_variance
        with np.errstate(invalid="ignore"):
            differences = np.fmin(beta * np.abs(first - second), 2 * HIGH_NOISE_THRESHOLD)
            tempered_noise = float(np.average(differences, weights=probe_weights))

        if beta >= NOISE_DOMINATED_BETA or tempered_noise <= HIGH_NOISE_THRESHOLD:
            self._append_fit(islands, island_log_weights, beta, variance**0.5)
        return beta, tempered_noise

    def _append_fit(
        self, islands: _WeightedIslands, island_log_weights: FloatArray, beta: float, noise_sd: float
    ) -> None:
        """Fit the next proposal to `islands`, tempering by `beta` between islands but not within them."""
        dimension_count = len(self.parameter_space)
        with np.errstate(invalid="ignore"):
            inner_weights = np.nan_to_num(np.exp(islands.log_weights - island_log_weights[:, None]))
        max_deficit = MAX_LOG_WEIGHT_DEFICIT + DEFICIT_NOISE_FACTOR * noise_sd
        previous_fit = self.proposals[-1] if self.proposals else None
        island_weights = _temper_island_weights(island_log_weights, beta, previous_fit, max_deficit)
        fit = StudentTMixture.fit_to_points(
            islands.points,
            (island_weights[:, None] * inner_weights).ravel(),
            degrees_of_freedom=8.0 + 4.0 * dimension_count,
        )
        self.cluster_count = len(fit.components)
        self.is_multimodal |= self.cluster_count > 1
        if beta < EXPLORATION_BETA:  # tempering has almost erased the advantage of the best islands
            points = islands.points.reshape(dimension_count, -1, CHAINS_PER_ISLAND)
            elite_fits = [
                _fit_around_center(points[:, index] @ inner_weights[index], points[:, index])
                for index in _find_elite_indices(island_log_weights)
            ]
            fit = StudentTMixture.from_mixtures(
                [fit, StudentTMixture(elite_fits)], [1.0 - ELITE_MIXTURE_WEIGHT, ELITE_MIXTURE_WEIGHT]
            )
        self.proposals.append(fit)

    def adapt_proposal(self, work_allowance: float) -> None:
        """Run rounds until the fit converges, noise dominates, or `work_allowance` is used up."""
        runner, dimension_count = self.runner, len(self.parameter_space)
        work_limit = runner.used_work + work_allowance
        is_low_dimensional = dimension_count <= LOW_DIMENSION_LIMIT
        converged_beta = LOW_DIMENSION_CONVERGED_BETA if is_low_dimensional else CONVERGED_BETA
        base_island_count = min(
            ISLANDS_PER_DIMENSION * (dimension_count + 1), work_allowance / self._estimate_adaptation_work(1)
        )
        self.estimator.particles_per_chain = 1
        beta, is_extended = 0.0, False
        for _ in range(MAX_ROUNDS):
            target_count = base_island_count * self._island_factor / self.estimator.particles_per_chain
            island_count = int(min(max(target_count, self._min_island_count), MAX_ISLANDS))
            previous_beta = beta
            beta, tempered_noise = self._run_round(island_count)
            self.is_converged = beta >= converged_beta and self._ess_fraction == TARGET_ESS_FRACTION
            self.is_noise_dominated = beta < NOISE_DOMINATED_BETA and tempered_noise > HIGH_NOISE_THRESHOLD
            is_exploring = beta < EXPLORATION_BETA
            has_stalled = (
                is_exploring
                and beta < MIN_BETA_GROWTH_FACTOR * previous_beta
                and tempered_noise < LOW_NOISE_THRESHOLD
                and len(self.proposals) > 1
            )
            if not is_exploring:
                self._ess_fraction = TARGET_ESS_FRACTION
            elif has_stalled:
                self._ess_fraction /= STALLED_ESS_DIVISOR

            has_many_modes = self.cluster_count >= RESTART_CLUSTER_COUNT
            has_restarted = self._island_factor > 1
            affordable_factor = (work_limit - runner.used_work) / self._estimate_adaptation_work(island_count)
            if (
                not has_restarted
                and (has_many_modes or has_stalled)
                and is_exploring
                and affordable_factor >= 2
            ):
                # Other modes may already have been lost, so start again from the prior with more islands.
                self.proposals = []
                self._island_factor = min(affordable_factor, RESTART_ISLAND_FACTOR)
                continue
            needs_work = has_restarted and has_many_modes and affordable_factor < 0.5
            if needs_work and not self.is_converged and not is_extended:
                runner.extend_budget()
                is_extended = True
                work_limit = (
                    runner.used_work + work_allowance + EXTENSION_WORK_FRACTION * runner.remaining_work
                )
            if self.is_converged or not self._resize_islands(beta, work_limit - runner.used_work):
                break

    def _estimate_adaptation_work(self, island_count: int) -> float:
        """Return the work of a typical adaptation with `island_count` islands and one particle per chain."""
        return ESTIMATED_ROUNDS * island_count * CHAINS_PER_ISLAND * self.work_per_particle

    def _resize_islands(self, beta: float, work_allowance: float) -> bool:
        """Size the islands for the round after one at `beta`. Return whether it is worth `work_allowance`."""
        island_size = CHAINS_PER_ISLAND * self.estimator.particles_per_chain
        probe_overhead = 1 + 2 / ISLANDS_PER_NOISE_PROBE
        affordable_size = work_allowance / (probe_overhead * self._min_island_count * self.work_per_particle)
        if self.is_noise_dominated:
            if island_size >= NOISE_DOMINATED_ISLAND_SIZE or affordable_size < 8 * island_size:
                return False
            target_size = math.inf
        else:  # a tempered variance of 1, if beta doubles
            target_size = self.single_particle_variance * min(2.0 * beta, 0.5) ** 2
        # One round takes at most a quarter of the allowance.
        new_size = min(target_size, MAX_ISLAND_GROWTH_FACTOR * island_size, affordable_size / 4)
        self.estimator.particles_per_chain = max(round(new_size / CHAINS_PER_ISLAND), 1)
        # A fit that is already near the posterior gains only from several more rounds at the current size.
        return affordable_size >= (3 * island_size if beta > 2 * EXPLORATION_BETA else CHAINS_PER_ISLAND)

    def refit_proposal(self, points: FloatArray, log_weights: FloatArray) -> None:
        """Fit to the weighted `points` of an output pass. If their ESS is low, adapt from the heaviest."""
        ess, previous_fit = compute_ess_from_log_weights(log_weights), self.proposals[-1]
        mixture_weights = [1.0 - PREVIOUS_PROPOSAL_WEIGHT, PREVIOUS_PROPOSAL_WEIGHT]
        min_ess = (2 if self.is_noise_dominated else MIN_RELIABLE_ESS) + 2 * len(self.parameter_space)
        if ess > min_ess:
            fit = StudentTMixture.fit_to_points(points, compute_relative_weights(log_weights)[0])
            fit = fit.inflate_scale(1.0 + 3.0 / ess)  # few samples underestimate the scale
            if self.is_multimodal:
                fit = StudentTMixture.from_mixtures([fit, previous_fit], mixture_weights)
            self.proposals.append(fit)
            self.is_converged = True
        elif self.is_noise_dominated:
            self.is_converged = True  # more rounds cannot improve the fit
        else:
            shape_points = previous_fit.sample_points(self.runner.rng, MAX_ISLANDS)
            elite_fits = [
                _fit_around_center(points[:, index], shape_points, ELITE_SCALE_FACTOR)
                for index in _find_elite_indices(log_weights)
            ]
            self.proposals.append(
                StudentTMixture.from_mixtures([StudentTMixture(elite_fits), previous_fit], mixture_weights)
            )
            self.adapt_proposal(ADAPTATION_WORK_FRACTION * self.runner.remaining_work)
