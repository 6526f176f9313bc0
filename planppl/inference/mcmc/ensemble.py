"""Metropolis-Hastings moves on an ensemble of chains, and the tempered SMC that takes it to the posterior.

The target at *inverse temperature* beta is the prior times the likelihood to the power beta. Tempered SMC
raises beta from 0 to 1 in stages, and resamples and moves the chains at each (Del Moral, Doucet and Jasra,
2006). A *sweep* applies each enabled kind of move to all the chains.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planppl.diagnostics import Diagnostic, InferenceError
from planppl.inference.execution import cost_model
from planppl.inference.execution.weights import compute_ess, find_inverse_temperature, temper_log_weights
from planppl.inference.mcmc.kernels import ReferenceEnsemble
from planppl.inference.mcmc.mixing import estimate_decorrelation, estimate_drift
from planppl.inference.proposals.student_t import MAX_CLUSTERING_DIMENSIONS
from planppl.inference.replay.addresses import ChainStates
from planppl.inference.replay.likelihood import LikelihoodEstimator, make_empty_coordinates
from planppl.inference.replay.parameter_space import StaticParameterSpace
from planppl.ir.prng import FloatArray
from planppl.runtime.particle_batch import compute_relative_weights, resample_systematic

# Initialization. It samples the prior until enough samples have a positive likelihood.
MAX_INITIAL_COPIES = 8  # chains per such sample, since the moves must then separate the copies
INITIALIZATION_RESERVE_FRACTION = 0.7  # of the budget, which it leaves for tempering
MAX_INITIALIZATION_PARTICLES = 100_000  # in a batch that exceeds the ensemble, which bounds its memory

# Tempering.
TARGET_ESS_FRACTION = 0.5  # that each stage retains; more gives more stages, each with less variance
MAX_STAGES = 300  # after which beta jumps to 1, so that tempering ends
MAX_FORECAST_STAGES = 30.0  # over which the remaining work is divided, so that each stage gets some

# Moves.
MAX_JOINT_DIMENSIONS = 512  # addresses that move together, which bounds the cubic cost of a fit
SUFFICIENT_INDEPENDENCE_RATE = 0.3  # acceptance rate above which independence moves replace all the others
TARGET_ACCEPTANCE_RATE = 0.3  # of Crank-Nicolson moves, near the optimum for a random walk
STEP_SIZE_GAIN = 2.0  # change in the log step size per unit of excess acceptance rate
MIN_STEP_SIZE = 0.02  # in scales of the fit, so that a run of rejections cannot freeze the chains
MAX_SINGLE_SITE_MOVES = 4  # per sweep, since each costs a replay
# Relative probabilities that a single-site move selects an address.
JOINT_SITE_WEIGHT = 0.25  # for a joint address, which other moves cover
MIN_SITE_WEIGHT = 0.01  # for any other, added to the fraction of the chains that have it

# Mixing. The thresholds trade the error of a stage against its sweeps.
MIN_DECORRELATION = 0.72  # 1 - the correlation with the initial states, from which the chains have mixed
MAX_DRIFT = 0.01  # in nats, up to which the chains are stationary
ERROR_SD_PER_DRIFT = 2.0  # roughly, the bias in posterior standard deviations per nat of remaining drift
BASE_SWEEP_LIMIT = 20  # sweeps after which the chains are left unmixed,
SWEEP_LIMIT_PER_ADDRESS = 4  # plus these for each address, since mixing slows with the dimension

type Proposal = Callable[[ReferenceEnsemble, FloatArray], FloatArray | float]


class TemperingStage(NamedTuple):
    """Holds samples from the target at `inverse_temperature`, and the log of its normalizing constant."""

    inverse_temperature: float
    log_normalizer: float
    states: ChainStates


class ChainEnsemble:
    """Runs `chain_count` chains in one replay per move. They start from the prior, at beta = 0."""

    def __init__(self, estimator: LikelihoodEstimator, chain_count: int) -> None:
        self.estimator = estimator
        self.runner = estimator.runner
        self.rng = estimator.runner.rng
        self.inverse_temperature = 0.0
        self.log_normalizer = 0.0
        self.step_size = 1.0  # of Crank-Nicolson moves
        self.uses_independence_moves = False
        self.independence_acceptance_rate = 0.0  # of the latest adaptive sweep
        # The squared error that common ancestors and drift add to a mean, in posterior variances.
        self.mixing_squared_error = 0.0
        self.accepted_count = self.proposed_count = 0  # of the proposals that change a coordinate
        prior_states = estimator.evaluate_chains(make_empty_coordinates(chain_count))
        self.stages = [TemperingStage(0.0, 0.0, prior_states)]
        self._initialize_states(prior_states)
        self.adapt_kernels()

    def _initialize_states(self, prior_states: ChainStates) -> None:
        """Start the chains from the `prior_states` with a positive likelihood, sampling more if needed."""
        runner, chain_count = self.runner, prior_states.chain_count
        max_batch_size = max(chain_count, MAX_INITIALIZATION_PARTICLES // self.estimator.particles_per_chain)
        batch, survivors = prior_states, list[ChainStates]()
        trial_count = survivor_count = 0
        while True:
            survivors.append(batch.select_chains(batch.log_likelihoods > -math.inf))
            trial_count += batch.chain_count
            survivor_count += survivors[-1].chain_count
            if survivor_count >= chain_count // MAX_INITIAL_COPIES:
                break
            if runner.remaining_work < INITIALIZATION_RESERVE_FRACTION * runner.work_limit:
                break
            batch = self.estimator.evaluate_chains(make_empty_coordinates(min(trial_count, max_batch_size)))
        if not survivor_count:
            message = (
                f"all {trial_count:,} samples from the prior have zero likelihood, so no chain can start"
            )
            raise InferenceError(Diagnostic("zero-weight", message))
        self.log_normalizer = math.log(survivor_count / trial_count)
        self.mixing_squared_error = 1.0 / survivor_count
        self.states = ChainStates.concatenate_chains(survivors).select_evenly(chain_count)

    def adapt_kernels(self, earlier_states: Sequence[ChainStates] = ()) -> None:
        """Fit the proposals to the current states and to `earlier_states` of the same chains."""
        self.states = self.states.pad_to_rows(len(self.estimator.addresses))
        row_count = len(self.states.coordinates)
        snapshots = [states.pad_to_rows(row_count).coordinates for states in (*earlier_states, self.states)]
        # The snapshots of a chain are adjacent, so that each half of the columns is half of the chains.
        coordinates = np.stack(snapshots, axis=2).reshape(row_count, len(snapshots) * self.states.chain_count)
        presence_fractions = np.isfinite(coordinates).mean(axis=1)
        is_joint = (presence_fractions == 1.0) & ~self.estimator.addresses.is_discrete
        is_joint &= np.cumsum(is_joint) <= MAX_JOINT_DIMENSIONS
        self.joint_rows = np.flatnonzero(is_joint)
        self.single_site_rows = np.flatnonzero(~is_joint)
        self.site_selection_weights = np.where(
            is_joint, JOINT_SITE_WEIGHT, presence_fractions + MIN_SITE_WEIGHT
        )
        self.parameter_space = StaticParameterSpace(self.estimator, coordinates, allow_missing=True)
        self.references = [
            ReferenceEnsemble(half, self.joint_rows, self.parameter_space)
            for half in reversed(np.array_split(coordinates, 2, axis=1))
        ]

    @property
    def address_count(self) -> int:
        """Return the number of addresses at the latest adaptation."""
        return len(self.site_selection_weights)

    def split_halves(self) -> list[tuple[slice, ReferenceEnsemble]]:
        """Return the slice of each half of the chains, with its reference from the other half."""
        middle = (self.states.chain_count + 1) // 2
        return list(zip((slice(middle), slice(middle, None)), self.references, strict=True))

    def _run_local_move(self, propose: Proposal, is_joint: bool) -> float:
        """Apply a Metropolis-Hastings move by `propose`, and return its acceptance rate.

        A move that `is_joint` is rejected where the new execution skips a joint address.
        """
        coordinates, log_ratios = self.states.coordinates.copy(), np.zeros(self.states.chain_count)
        with np.errstate(all="ignore"):
            for half, reference in self.split_halves():
                log_ratios[half] = propose(reference, coordinates[:, half])
        proposed_states = self.estimator.evaluate_chains(coordinates)
        if is_joint:
            log_ratios[np.isnan(proposed_states.coordinates[self.joint_rows]).any(axis=0)] = -math.inf
        return self._accept_or_reject(coordinates, proposed_states, log_ratios)

    def _run_independence_move(self) -> float:
        """Propose a fresh sample of the fitted mixture, to rebalance modes. Return the acceptance rate."""
        space, coordinates = self.parameter_space, self.states.coordinates.copy()
        current_points = space.to_points(coordinates)
        proposed_points, log_ratios = current_points.copy(), np.zeros(self.states.chain_count)
        with np.errstate(all="ignore"):
            for half, reference in self.split_halves():
                mixture = reference.mixture
                samples = mixture.sample_points(self.rng, len(log_ratios[half]))
                proposed_points[:, half] = self.rng.permutation(samples, axis=1)
                log_ratios[half] = space.compute_proposal_log_density(mixture, current_points[:, half])
                log_ratios[half] -= space.compute_proposal_log_density(mixture, proposed_points[:, half])
            coordinates[space.address_rows] = space.to_coordinates(proposed_points)[space.address_rows]
            proposed_states = self.estimator.evaluate_chains(coordinates)
            proposed_log_priors = space.compute_log_priors(proposed_points, proposed_states)
            log_ratios += proposed_log_priors - space.compute_log_priors(current_points, self.states)
        return self._accept_or_reject(coordinates, proposed_states, log_ratios, space.address_rows)

    def _accept_or_reject(
        self,
        given_coordinates: FloatArray,
        proposed: ChainStates,
        log_ratios: FloatArray,
        included_prior_rows: NDArray[np.intp] | None = None,
    ) -> float:
        """Apply the Metropolis-Hastings test to `proposed`, and return the acceptance rate.

        `log_ratios` cover the proposal densities, and the priors of `included_prior_rows`. The priors of
        fresh and of dropped draws cancel against their proposal densities.
        """
        current, row_count = self.states.pad_to_rows(len(proposed.coordinates)), len(given_coordinates)
        needs_prior = ~np.isnan(given_coordinates + proposed.coordinates[:row_count])
        if included_prior_rows is not None:
            needs_prior[included_prior_rows] = False
        with np.errstate(all="ignore"):
            log_density_changes = proposed.log_densities[:row_count] - current.log_densities[:row_count]
            log_prior_ratios = np.where(needs_prior, log_density_changes, 0.0).sum(axis=0)
            log_likelihood_ratios = proposed.log_likelihoods - current.log_likelihoods
            log_ratios = log_ratios + log_prior_ratios + self.inverse_temperature * log_likelihood_ratios
        is_accepted = np.log1p(-self.rng.random(current.chain_count)) < log_ratios
        self.states = ChainStates(
            *(np.where(is_accepted, new, old) for new, old in zip(proposed, current, strict=True))
        )
        old_coordinates = current.coordinates[:row_count]
        is_changed = ((given_coordinates != old_coordinates) & ~np.isnan(old_coordinates)).any(axis=0)
        is_changed |= row_count == 0  # every draw is then fresh
        self.accepted_count += int((is_accepted & is_changed).sum())
        self.proposed_count += int(is_changed.sum())
        return float(is_accepted.mean())

    @property
    def supports_independence_moves(self) -> bool:
        return 0 < len(self.parameter_space) <= MAX_CLUSTERING_DIMENSIONS

    @property
    def is_single_proposal_sufficient(self) -> bool:
        """Return whether one Student-t distribution is an adequate proposal for all the addresses."""
        return self.step_size == 1.0 and not self.uses_independence_moves and not len(self.single_site_rows)

    def run_sweep(self, adapts: bool) -> None:
        """Apply each enabled kind of move. With `adapts`, tune the moves by their acceptance rates."""
        if not self.address_count:  # a replay then proposes every draw from its prior
            self._run_local_move(lambda reference, coordinates: 0.0, is_joint=True)
        if self.uses_independence_moves and self.supports_independence_moves:
            acceptance_rate = self._run_independence_move()
            if adapts:
                self.independence_acceptance_rate = acceptance_rate
            covers_all_addresses = len(self.parameter_space) == self.address_count
            if self.independence_acceptance_rate > SUFFICIENT_INDEPENDENCE_RATE and covers_all_addresses:
                return
        if len(self.joint_rows):
            crank_nicolson = partial(ReferenceEnsemble.propose_crank_nicolson, step_size=self.step_size)
            acceptance_rate = self._run_local_move(crank_nicolson, is_joint=True)
            if adapts:
                self._adapt_step_size(acceptance_rate)
            if self.step_size < 1.0:
                self._run_local_move(ReferenceEnsemble.propose_differential_evolution, is_joint=True)
        single_site = partial(
            ReferenceEnsemble.propose_single_site, selection_weights=self.site_selection_weights
        )
        move_count = len(self.single_site_rows) + (1 if self.step_size < 1.0 else 0)
        for _ in range(min(move_count, MAX_SINGLE_SITE_MOVES)):
            self._run_local_move(single_site, is_joint=False)

    def _adapt_step_size(self, acceptance_rate: float) -> None:
        target_rate = TARGET_ACCEPTANCE_RATE
        if self.estimator.particles_per_chain > 1:  # the likelihood's noise alone rejects about half
            target_rate /= 2
        step_size = self.step_size * math.exp(STEP_SIZE_GAIN * (acceptance_rate - target_rate))
        self.step_size = min(max(step_size, MIN_STEP_SIZE), 1.0)

    def _compute_log_fit_ratios(self) -> FloatArray:
        """Return each chain's log-ratio of the target to the fit. Its mean rises until stationarity."""
        states = self.states
        log_ratios: FloatArray = self.inverse_temperature * states.log_likelihoods
        log_ratios += states.log_densities.sum(axis=0)
        for half, reference in self.split_halves():
            joint_coordinates = states.coordinates[self.joint_rows, half]
            log_ratios[half] -= reference.student_t.compute_log_density(joint_coordinates)
        return log_ratios

    def run_until_mixed(self, work_allowance: float, adapts: bool = True) -> int:
        """Sweep until the chains are stationary and decorrelated, or `work_allowance` is used up.

        Return the number of sweeps.
        """
        initial_states, initial_work = self.states, self.runner.used_work
        log_ratio_history = [self._compute_log_fit_ratios()]
        while True:
            # Independence moves need a clustering of each half, which pays once the sweeps cost as much.
            projected_work = self.runner.used_work - initial_work + self.estimator.last_evaluation_work
            if (
                adapts
                and projected_work > 2 * cost_model.CLUSTERING_COST
                and self.supports_independence_moves
                and not self.is_single_proposal_sufficient
            ):
                self.uses_independence_moves = True
            self.run_sweep(adapts)
            log_ratio_history.append(self._compute_log_fit_ratios())
            sweep_count = len(log_ratio_history) - 1
            drift = estimate_drift(log_ratio_history[sweep_count // 2], log_ratio_history[-1])
            decorrelation = min(estimate_decorrelation(initial_states, self.states), 1.0)
            sweep_limit = BASE_SWEEP_LIMIT + SWEEP_LIMIT_PER_ADDRESS * len(self.states.coordinates)
            if (
                self.runner.used_work >= initial_work + work_allowance
                or sweep_count >= sweep_limit
                or (decorrelation >= MIN_DECORRELATION and drift <= MAX_DRIFT)
            ):
                self.mixing_squared_error *= (1.0 - decorrelation) ** 2
                self.mixing_squared_error += min(ERROR_SD_PER_DRIFT * drift, 1.0) ** 2
                return sweep_count

    def anneal_to_posterior(self, work_allowance: float) -> None:
        """Run tempered SMC up to beta = 1 with about `work_allowance`. At twice that, beta jumps to 1."""
        work_limit = self.runner.used_work + work_allowance
        while (beta := self.inverse_temperature) < 1.0:
            log_likelihoods, max_increment = self.states.log_likelihoods, 1.0 - beta
            if len(self.stages) >= MAX_STAGES or self.runner.used_work > work_limit + work_allowance:
                increment = max_increment
            else:
                increment = find_inverse_temperature(log_likelihoods, TARGET_ESS_FRACTION, max_increment)
            weights, log_scale = compute_relative_weights(temper_log_weights(log_likelihoods, increment))
            self.inverse_temperature = 1.0 if increment == max_increment else beta + increment
            self.log_normalizer += log_scale + math.log(weights.mean())
            self.mixing_squared_error += 1.0 / compute_ess(weights)
            self.states = self.states.select_chains(resample_systematic(weights, self.rng.random()))
            self.adapt_kernels()
            # The forecast assumes that beta keeps growing by the same factor, which is 2 after stage 1.
            remaining_stages = math.log(beta + increment) / -math.log1p(increment / (beta or increment))
            stage_count = 1.0 + min(remaining_stages, MAX_FORECAST_STAGES)
            self.run_until_mixed((work_limit - self.runner.used_work) / stage_count)
            self.stages.append(TemperingStage(self.inverse_temperature, self.log_normalizer, self.states))

    def update_last_stage(self) -> None:
        """Replace the samples of the last stage by the current states, which have mixed further."""
        self.stages[-1] = self.stages[-1]._replace(states=self.states)

    def correct_log_normalizers(self, log_evidence: float) -> None:
        """Adopt `log_evidence`, assuming that the error of tempered SMC grew linearly over the stages."""
        correction = log_evidence - self.log_normalizer
        tempered_count = max(sum(stage.inverse_temperature < 1.0 for stage in self.stages), 1)
        self.log_normalizer = log_evidence
        for index, stage in enumerate(self.stages):
            log_normalizer = stage.log_normalizer + correction * min(index / tempered_count, 1.0)
            self.stages[index] = stage._replace(log_normalizer=log_normalizer)
