"""Computes or estimates the likelihood of many chains at once, by a replay of the program."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from planppl.diagnostics import Error
from planppl.inference.budget.pass_runner import PassRunner
from planppl.inference.budget.pilot_run import (
    MAX_STATIC_SITE_VISITS,
    PilotRun,
    count_draws_outside_sites,
    iterate_sampling_steps,
)
from planppl.inference.execution import cost_model
from planppl.inference.execution.inputs import InputTables
from planppl.inference.execution.step_cache import StepCache
from planppl.inference.options import InferenceOptions
from planppl.inference.problem import InferenceProblem
from planppl.inference.proposals.ess_monitor import EssMonitor
from planppl.inference.replay.addresses import AddressTable, ChainStates
from planppl.inference.replay.steps import ReplayMode, ReplayStepCache, ReplayTable
from planppl.inference.smc.particle_filter import ParticleFilter
from planppl.ir.dataflow import INF
from planppl.ir.prng import FloatArray
from planppl.tracer.primitives.guided_sampling import GuidedSites
lazy from planppl.inference.replay.islands import (
    ChainPopulation,
    IslandFilter,
    StratifiedFilter,
    clip_log_ratios,
)

# Cap on the variance from one pair of log-likelihood estimates, in squared nats, since either may be -inf.
MAX_PAIRWISE_VARIANCE = 100.0


class ReplayConfig(NamedTuple):
    """Specifies one replay. A positive `checkpoint_count` selects `StratifiedFilter`, else `IslandFilter`."""

    mode: ReplayMode
    addresses: AddressTable
    given_coordinates: FloatArray  # (addresses, chains)
    particles_per_chain: int
    initial_log_weights: FloatArray  # (chains,)
    chains_per_group: int = 1  # in each island or stratum
    ess_monitor: EssMonitor | None = None  # of islands
    keeps_initial_weights: bool = False  # of islands
    checkpoint_count: int = 0  # over which strata spread the prior-to-proposal ratio


class ReplayFilter(ParticleFilter):
    """Runs the replay that `config` specifies."""

    population: ChainPopulation

    def __init__(
        self, problem: InferenceProblem, inputs: InputTables, options: InferenceOptions, config: ReplayConfig
    ) -> None:
        self.config = config
        super().__init__(problem, inputs, options)

    @property
    def has_plain_state(self) -> bool:
        return True

    def copy_with_options(self, options: InferenceOptions) -> ParticleFilter:
        return ReplayFilter(self.problem, self.inputs, options, self.config)

    def _get_step_cache(self, problem: InferenceProblem, options: InferenceOptions) -> StepCache:
        config = self.config
        if not config.checkpoint_count:  # the runtime must not resample across islands
            options = replace(options, resample_below=0.0)
        step_cache = ReplayStepCache.get_or_create(
            problem, self.inputs, options, config.mode, reuse_deoptimized=True
        )
        self.replay_table = step_cache.replay_table = ReplayTable(
            config.addresses, config.given_coordinates, config.particles_per_chain
        )
        return step_cache

    def _create_population(self) -> ChainPopulation:
        config, table = self.config, self.replay_table

        def compute_log_ratios() -> FloatArray:
            log_ratios = config.initial_log_weights + table.sum_given_log_densities()
            return clip_log_ratios(log_ratios, len(config.given_coordinates))

        if config.checkpoint_count:
            return StratifiedFilter(
                self.step_cache,
                self.output_buffer,
                config.initial_log_weights,
                config.particles_per_chain,
                config.chains_per_group,
                checkpoint_count=config.checkpoint_count,
                compute_log_ratios=compute_log_ratios,
            )
        return IslandFilter(
            self.step_cache,
            self.output_buffer,
            config.initial_log_weights,
            config.particles_per_chain,
            config.chains_per_group,
            resample_below=self.options.resample_below,
            ess_monitor=config.ess_monitor,
            keeps_initial_weights=config.keeps_initial_weights,
        )

    def _finish_pass(self) -> None:
        self.population.finalize_weights()
        if self.config.mode.has_result:
            super()._finish_pass()


class LikelihoodEstimator:
    """Evaluates coordinates for the sites of `guide`, each chain by a filter over the other variables.

    If those filters sample, the likelihood is *stochastic*: an unbiased estimate, as pseudo-marginal methods
    use. Coordinates have shape (addresses, chains), and a NaN or a missing row asks for a fresh draw.
    """

    def __init__(
        self, runner: PassRunner, guide: GuidedSites, *, has_stochastic_likelihood: bool, reads_tape: bool
    ) -> None:
        self.runner = runner
        self.addresses = AddressTable()
        self.mode = ReplayMode(guide, pauses_at_checkpoints=has_stochastic_likelihood, has_tape=reads_tape)
        self.has_stochastic_likelihood = has_stochastic_likelihood
        self.particles_per_chain = 1
        self.last_evaluation_work = 0.0  # of the latest `evaluate_chains`

    def _create_replay(self, config: ReplayConfig) -> ReplayFilter:
        """Return a replay with a fresh seed that has not run, and charge the handling of its coordinates."""
        runner, chain_count = self.runner, len(config.initial_log_weights)
        runner.used_work += cost_model.COORDINATE_COST * chain_count * (len(self.addresses) + 1)
        particle_count = chain_count * config.particles_per_chain
        options = runner.make_pass_options(particle_count, seed=runner.generate_seed())
        return ReplayFilter(runner.problem, runner.inputs, options, config)

    def _create_unweighted_replay(self, coordinates: FloatArray, particles_per_chain: int) -> ReplayFilter:
        log_weights = np.zeros(coordinates.shape[1])
        return self._create_replay(
            ReplayConfig(self.mode, self.addresses, coordinates, particles_per_chain, log_weights)
        )

    def _run_replay(self, replay: ReplayFilter) -> FloatArray:
        """Run `replay`, and return its log mean weights by chain: all -inf if no particle survives."""
        try:
            self.runner.run_pass(replay)
        except Error as error:
            if error is not replay.population.failure:
                raise
            return np.full(replay.population.chain_count, -INF)
        return replay.population.compute_log_mean_weights()

    def _replay_chains(
        self, coordinates: FloatArray, particles_per_chain: int, stops_at_first_checkpoint: bool = False
    ) -> ChainStates:
        replay = self._create_unweighted_replay(coordinates, particles_per_chain)
        replay.population.stops_at_first_checkpoint = stops_at_first_checkpoint
        log_mean_weights = self._run_replay(replay)  # first, since a restart replaces the replay table
        return replay.replay_table.build_chain_states(log_mean_weights)

    def run_island_filters(
        self, coordinates: FloatArray, initial_log_weights: FloatArray, chains_per_island: int
    ) -> FloatArray:
        """Return the chains' final log-weights, when they resample in islands of `chains_per_island`."""
        config = ReplayConfig(
            self.mode,
            self.addresses,
            coordinates,
            self.particles_per_chain,
            initial_log_weights,
            chains_per_island,
        )
        return self._run_replay(self._create_replay(config))

    def sample_missing_coordinates(self, coordinates: FloatArray) -> ChainStates:
        """Complete `coordinates` with fresh draws. The log-likelihoods may stop at the first row."""
        return self._replay_chains(coordinates, 1, not self.mode.guide.includes_time_varying)

    def evaluate_chains(self, coordinates: FloatArray) -> ChainStates:
        """Return the states at `coordinates`. All the particles of a chain share its fresh guided draws."""
        if self.particles_per_chain > 1:
            may_be_incomplete = (
                not len(coordinates) or self.addresses.optional_paths or np.isnan(coordinates).any()
            )
            if may_be_incomplete:
                coordinates = self.sample_missing_coordinates(coordinates).coordinates
        initial_work = self.runner.used_work
        states = self._replay_chains(coordinates, self.particles_per_chain)
        self.last_evaluation_work = self.runner.used_work - initial_work
        return states

    def count_unguided_draws(self, chain_count: int) -> int:
        """Return how many steps make unguided draws that affect weights, for `chain_count` prior samples."""
        replay = self._create_unweighted_replay(make_empty_coordinates(chain_count), 1)
        self._run_replay(replay)
        return count_draws_outside_sites(
            iterate_sampling_steps(replay.execution_record), self.mode.guide.sites
        )

    def estimate_noise_variance(self, coordinates: FloatArray) -> float:
        """Return the mean variance of the log-likelihood estimate at `coordinates`, in squared nats."""
        first, second = self.evaluate_chains(np.tile(coordinates, 2)).log_likelihoods.reshape(2, -1)
        return float(estimate_pairwise_variances(first, second).mean())

    def run_output_pass(
        self,
        coordinates: FloatArray,
        initial_log_weights: FloatArray,
        *,
        has_yields: bool,
        chains_per_group: int = 1,
        ess_monitor: EssMonitor | None = None,
        keeps_initial_weights: bool = False,
        checkpoint_count: int = 0,
    ) -> ReplayFilter:
        """Run and return a replay that outputs the model's result. `ReplayConfig` defines the keywords."""
        mode = self.mode._replace(
            pauses_at_checkpoints=self.mode.pauses_at_checkpoints or ess_monitor is not None,
            has_result=True,
            has_yields=has_yields,
            has_tape=True,
        )
        config = ReplayConfig(
            mode,
            self.addresses,
            coordinates,
            self.particles_per_chain,
            initial_log_weights,
            chains_per_group=chains_per_group,
            ess_monitor=ess_monitor,
            keeps_initial_weights=keeps_initial_weights,
            checkpoint_count=checkpoint_count,
        )
        return self.runner.run_pass(self._create_replay(config))


def make_empty_coordinates(chain_count: int) -> FloatArray:
    """Return coordinates with no rows, so that each of `chain_count` chains samples from the prior."""
    return np.zeros((0, chain_count))


def recheck_stochastic_likelihood(runner: PassRunner, pilot: PilotRun) -> None:
    """Clear `pilot.has_stochastic_likelihood` if a replay makes no unguided draws.

    The first rows may have forced samples in the pilot only because the static parameters were symbolic.
    """
    has_few_draws = MAX_STATIC_SITE_VISITS * pilot.time_varying_draw_count < pilot.checkpoint_count
    if pilot.has_stochastic_likelihood and has_few_draws and not pilot.has_mixed_sites:
        estimator = LikelihoodEstimator(
            runner, pilot.make_guide(), has_stochastic_likelihood=False, reads_tape=pilot.reads_tape
        )
        unguided_count = estimator.count_unguided_draws(pilot.particle_filter.particle_count)
        pilot.has_stochastic_likelihood = unguided_count > 0


def estimate_pairwise_variances(first: FloatArray, second: FloatArray) -> FloatArray:
    """Return the sample variance of each pair in `first` and `second`, which estimate one log-likelihood."""
    with np.errstate(invalid="ignore", over="ignore"):
        return np.fmin(0.5 * np.square(first - second), MAX_PAIRWISE_VARIANCE)
