"""The strategy of a backtest whose model is exact given its static parameters.

Its filter reports nothing between two origins, and so has the same steps as the replays that fit the
parameters. They share one step cache, which saves tracing and compiling each step twice.
"""

from contextlib import suppress
from dataclasses import replace
from typing import override

import numpy as np

from planppl.diagnostics import Error
from planppl.inference.budget.pass_runner import PassRunner
from planppl.inference.budget.pilot_run import PilotRun
from planppl.inference.execution.step_cache import StepCache
from planppl.inference.options import InferenceOptions
from planppl.inference.problem import InferenceProblem
from planppl.inference.replay.likelihood import (
    LikelihoodEstimator,
    ReplayConfig,
    ReplayFilter,
    make_empty_coordinates,
)
from planppl.inference.replay.steps import ReplayTable
from planppl.inference.streaming.parameter_filter import TapelessStepCache
from planppl.inference.streaming.parameter_strategy import ParameterStrategy
from planppl.inference.streaming.strategy import RowLoader
from planppl.tracer.primitives.guided_sampling import GuidedSites

# A forecast is much wider than the effect of the parameters on it, so it needs half the sample of a stream.
CHAIN_COUNT = 1024
ORIGIN_TARGET_ESS = 150.0
PRIOR_CHAIN_COUNT = 64  # before the first fit, which replaces them


class _TapelessReplay(ReplayFilter):
    """Runs on the step cache of a `ParameterFilter` with no tape."""

    @override
    def _get_step_cache(self, problem: InferenceProblem, options: InferenceOptions) -> StepCache:
        config = self.config
        step_cache = TapelessStepCache.get_or_create(
            problem, self.inputs, replace(options, resample_below=0.0), config.mode, reuse_deoptimized=True
        )
        self.replay_table = step_cache.replay_table = ReplayTable(
            config.addresses, config.given_coordinates, config.particles_per_chain
        )
        return step_cache


class _SharedEstimator(LikelihoodEstimator):
    """Evaluates the parameters with the steps of the filter."""

    @override
    def _create_replay(self, config: ReplayConfig) -> ReplayFilter:
        runner = self.runner
        mode = config.mode._replace(has_result=True, has_yields=True)
        options = runner.make_pass_options(len(config.initial_log_weights), seed=runner.generate_seed())
        replay_class = ReplayFilter if mode.has_tape else _TapelessReplay
        return replay_class(runner.problem, runner.inputs, options, config._replace(mode=mode))

    def run_pilot(self) -> PilotRun:
        """Return the analysis of a replay of values from the prior, as far as it gets without an error."""
        coordinates, log_weights = make_empty_coordinates(PRIOR_CHAIN_COUNT), np.zeros(PRIOR_CHAIN_COUNT)
        replay = self._create_replay(ReplayConfig(self.mode, self.addresses, coordinates, 1, log_weights))
        with suppress(Error):
            self.runner.run_pass(replay)
        return PilotRun(replay, is_adaptive=True)


class OriginStrategy(ParameterStrategy):
    """Refreshes the parameters of `problem` at `sites`, while its inputs skip the predictions."""

    def __init__(self, problem: InferenceProblem, sites: frozenset[int]) -> None:
        super().__init__(GuidedSites(sites), is_stochastic=False, has_yields=True)
        self._problem = problem

    @property
    @override
    def _target_ess(self) -> float:
        return ORIGIN_TARGET_ESS

    @override
    def _create_estimator(self, runner: PassRunner) -> LikelihoodEstimator:
        runner.problem = self._problem
        return _SharedEstimator(runner, self.guide, has_stochastic_likelihood=False, reads_tape=self.has_tape)

    @override
    def _run_pilot(self, estimator: LikelihoodEstimator) -> PilotRun:
        assert isinstance(estimator, _SharedEstimator)
        return estimator.run_pilot()

    @override
    def try_sample_prior(self, load_rows: RowLoader) -> bool:
        self.chain_count = PRIOR_CHAIN_COUNT
        try:
            return super().try_sample_prior(load_rows)
        finally:
            self.chain_count = CHAIN_COUNT
