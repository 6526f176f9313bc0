"""The strategy for static parameters: when their ESS is low, draw new values and replay the rows.

The values come from a proposal that is fitted to their posterior, and are never resampled. The posterior
contracts ever more slowly, so the number of refreshes grows with the logarithm of the number of rows.
"""

import math
from collections.abc import Hashable
from dataclasses import replace
from typing import override

import numpy as np

from planppl.inference.budget.pass_runner import PassRunner
from planppl.inference.budget.pilot_run import PilotRun
from planppl.inference.execution.degeneracy import MIN_ROW_ESS, Alarms
from planppl.inference.execution.weights import compute_ess_from_log_weights, find_inverse_temperature
from planppl.inference.methods.adaptive.mode_importance import search_modes
from planppl.inference.methods.adaptive.parameter_posterior import ReplayPosterior
from planppl.inference.proposals.mixture_adaptation import adapt_mixture, add_heavy_tails
from planppl.inference.proposals.student_t import StudentTMixture, fit_prior
from planppl.inference.replay.addresses import AddressTable
from planppl.inference.replay.likelihood import LikelihoodEstimator, make_empty_coordinates
from planppl.inference.replay.parameter_space import StaticParameterSpace
from planppl.inference.replay.steps import ReplayMode
from planppl.inference.smc.online_filter import OnlineFilter
from planppl.inference.streaming.parameter_filter import ParameterFilter, ParameterSample
from planppl.inference.streaming.series_filter import StreamSettings
from planppl.inference.streaming.strategy import TARGET_ESS, RowLoader, Strategy, run_pilot
from planppl.ir.prng import FloatArray
from planppl.runtime.particle_batch import compute_relative_weights
from planppl.tracer.primitives.guided_sampling import GuidedSites

# With an exact likelihood, each chain is one particle.
EXACT_CHAIN_COUNT = 2048
# With sampled states, each chain is a filter, whose noise grows with the number of rows.
ISLAND_COUNT = 512
MIN_ISLAND_SIZE = 32  # in particles
MAX_ISLAND_SIZE = 512
TARGET_ISLAND_ESS = 64.0

PRIOR_SAMPLE_COUNT = 512
ADAPTATION_SAMPLE_COUNT = 512  # in each round that improves the result of a mode search
ADAPTATION_ROUNDS = 4
MIN_FIT_ESS_PER_DIMENSION = 12  # with one dimension added; the weights are tempered to keep that much
# Mixture weights of the proposal, beside the fit. They cover the values that later rows may favour.
WIDE_FIT_WEIGHT = 0.12
WIDE_FIT_SCALE = 2.5
EARLIER_MODES_WEIGHT = 0.08
PRIOR_WEIGHT = 0.05

MAX_REFRESHES_PER_ROW = 8
# A mode search is due whenever the row count has grown by this factor, since no ESS shows a distant mode.
SEARCH_ROW_FACTOR = 4
# The rows that may be replayed in all: a constant, and a multiple of the rows so far.
BASE_REPLAY_ROWS = 20_000
REPLAY_ROWS_PER_ROW = 16
BACKOFF_ROW_FACTOR = 1.25  # on the row count, up to which refreshes pause after they have failed

MAX_FILE_RUN_ROWS = 10_000  # up to which a default run on all the rows gives the result, at little cost


class ParameterStrategy(Strategy):
    """Refreshes the static parameters of `guide`. If `is_stochastic`, other variables are sampled too."""

    has_static_parameters = True
    replays_all_rows = True

    def __init__(self, guide: GuidedSites, is_stochastic: bool, has_yields: bool) -> None:
        self._has_yields = has_yields
        self.guide = guide
        self.is_stochastic = is_stochastic
        self.checkpoint_interval = 32 if is_stochastic else 512
        self.chain_count = ISLAND_COUNT if is_stochastic else EXACT_CHAIN_COUNT
        self.particles_per_chain = MIN_ISLAND_SIZE if is_stochastic else 1
        self.has_tape = False
        self.min_ess = self._target_ess  # below which a refresh is due
        self.replayed_row_count = 0
        self.next_refresh_row = 0  # the first at which one may start
        self.next_search_row = SEARCH_ROW_FACTOR
        self.sample = ParameterSample(
            AddressTable(), make_empty_coordinates(self.chain_count), np.zeros(self.chain_count)
        )
        self._refresh_count = 0  # for the current row
        self._has_searched = False  # for the current row
        self._modes: StudentTMixture | None = None  # of the latest search

    @property
    @override
    def identity(self) -> Hashable:
        return "parameters", self.guide, self.is_stochastic

    @property
    def _target_ess(self) -> float:
        return TARGET_ISLAND_ESS if self.is_stochastic else TARGET_ESS

    @override
    def create_filter(self, settings: StreamSettings, stream_index: int) -> OnlineFilter:
        mode = ReplayMode(
            self.guide, self.is_stochastic, has_result=True, has_yields=True, has_tape=self.has_tape
        )
        options = replace(settings.options, particles=len(self.sample.log_weights) * self.particles_per_chain)
        return ParameterFilter(settings.problem, settings.inputs, options, stream_index, mode, self.sample)

    def _can_refresh(self, row: int) -> bool:
        return row >= self.next_refresh_row and self._refresh_count < MAX_REFRESHES_PER_ROW

    def _is_search_due(self, online_filter: OnlineFilter) -> bool:
        """Without yields, only the result counts, and a short series gets that from a default run."""
        row_count = online_filter.row_count
        if self.is_stochastic or row_count < self.next_search_row:
            return False
        return row_count > MAX_FILE_RUN_ROWS or self._has_yields

    @override
    def is_inaccurate(self, online_filter: OnlineFilter) -> bool:
        monitor = online_filter.population.monitor
        assert monitor is not None
        min_ess = self._target_ess if self._refresh_count else self.min_ess
        is_due = monitor.lowest_ess < min_ess or self._is_search_due(online_filter)
        return is_due and self._can_refresh(online_filter.row_count - 1)

    def _create_estimator(self, runner: PassRunner) -> LikelihoodEstimator:
        return LikelihoodEstimator(
            runner, self.guide, has_stochastic_likelihood=self.is_stochastic, reads_tape=self.has_tape
        )

    def _run_pilot(self, estimator: LikelihoodEstimator) -> PilotRun:
        """Return a run that shows the cost of one evaluation by `estimator`."""
        return run_pilot(estimator.runner)

    def _create_space(self, load_rows: RowLoader) -> tuple[StaticParameterSpace, FloatArray]:
        """Return the space of the parameters over the rows so far, and points from their prior."""
        estimator = self._create_estimator(load_rows())
        coordinates = estimator.sample_missing_coordinates(
            make_empty_coordinates(PRIOR_SAMPLE_COUNT)
        ).coordinates
        space = StaticParameterSpace(estimator, coordinates)
        return space, space.to_points(coordinates)

    def try_sample_prior(self, load_rows: RowLoader) -> bool:
        """Start the chains from the prior. Return False if no proposal can be fitted to the parameters."""
        space, _ = self._create_space(load_rows)
        if len(space):
            self._set_sample(space, *space.sample_prior(self.chain_count, 1))
        return len(space) > 0

    def _set_sample(self, space: StaticParameterSpace, points: FloatArray, log_densities: FloatArray) -> None:
        self.sample = ParameterSample(space.estimator.addresses, space.to_coordinates(points), -log_densities)

    @override
    def try_improve(
        self, online_filter: OnlineFilter, row: int, load_rows: RowLoader, has_failed: bool
    ) -> bool:
        assert isinstance(online_filter, ParameterFilter)
        if not self._can_refresh(row) or (has_failed and self._refresh_count):
            return False
        log_weights = online_filter.population.compute_log_mean_weights()
        # A fit to a few heavy chains may settle on a minor mode, or need many rounds.
        is_lost = has_failed or self._refresh_count or compute_ess_from_log_weights(log_weights) < MIN_ROW_ESS
        should_search = not self._has_searched and (is_lost or self._is_search_due(online_filter))
        space, prior_points = self._create_space(load_rows)
        fit = self._search_modes(space, row) if should_search and not self.is_stochastic else None
        fit = fit or self._fit_chains(space, log_weights)
        if self.is_stochastic and self._refresh_count % 2:  # one refit has not been enough
            self.particles_per_chain = min(2 * self.particles_per_chain, MAX_ISLAND_SIZE)

        parts = [(StudentTMixture([fit_prior(prior_points)]), PRIOR_WEIGHT)]
        if fit:
            parts += (add_heavy_tails(fit), 1.0), (fit.inflate_scale(WIDE_FIT_SCALE), WIDE_FIT_WEIGHT)
        if self._modes:
            parts.append((self._modes, EARLIER_MODES_WEIGHT))
        proposal = StudentTMixture.from_mixtures([part[0] for part in parts], [part[1] for part in parts])
        self._set_sample(space, *space.sample_proposal(proposal, self.chain_count, 1))
        self._refresh_count += 1
        self.replayed_row_count += row
        return True

    def _search_modes(self, space: StaticParameterSpace, row: int) -> StudentTMixture | None:
        """Return a mixture around the modes of the posterior, or None if it is not continuous."""
        self._has_searched = True
        while self.next_search_row <= row + 1:
            self.next_search_row *= SEARCH_ROW_FACTOR
        estimator = space.estimator
        posterior = ReplayPosterior(estimator, self._run_pilot(estimator))
        if len(space) < len(estimator.addresses) or not (search := search_modes(posterior)):
            return None
        self.replayed_row_count += row
        self._modes = search.fit_mixture()
        return adapt_mixture(posterior, self._modes, space.rng, ADAPTATION_SAMPLE_COUNT, ADAPTATION_ROUNDS)[0]

    def _fit_chains(self, space: StaticParameterSpace, log_weights: FloatArray) -> StudentTMixture | None:
        """Return a fit to the current chains under `log_weights`, which are tempered if they are uneven."""
        coordinates = self.sample.coordinates
        min_ess = MIN_FIT_ESS_PER_DIMENSION * (1 + len(space))
        live_count = np.count_nonzero(log_weights > -math.inf)
        if len(coordinates) <= space.address_rows[-1] or live_count <= 2 * len(space):
            return None
        inverse_temperature = find_inverse_temperature(log_weights, min(min_ess / live_count, 0.5))
        weights = compute_relative_weights(inverse_temperature * log_weights)[0]
        return StudentTMixture.fit_to_points(space.to_points(coordinates), weights)

    @override
    def accept_rows(self, online_filter: OnlineFilter) -> None:
        if not self._refresh_count:
            return
        monitor, row_count = online_filter.population.monitor, online_filter.row_count
        assert monitor is not None
        self._refresh_count, self._has_searched = 0, False
        self.min_ess = min(self._target_ess, max(monitor.lowest_ess / 2, monitor.min_ess))
        self.next_refresh_row = math.ceil((self.replayed_row_count - BASE_REPLAY_ROWS) / REPLAY_ROWS_PER_ROW)
        if monitor.lowest_ess < self._target_ess:
            self.next_refresh_row = max(self.next_refresh_row, int(BACKOFF_ROW_FACTOR * row_count))

    @override
    def select_alarms(self, alarms: Alarms) -> Alarms | None:
        """With an exact likelihood, surprise shows only that the model does not fit."""
        return alarms if alarms.has_low_ess or self.is_stochastic else None

    @override
    def needs_file_run(self, online_filter: OnlineFilter) -> bool:
        is_short = online_filter.row_count <= MAX_FILE_RUN_ROWS
        return self.is_stochastic or is_short or online_filter.ess < TARGET_ESS / 2
