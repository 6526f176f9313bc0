"""Selects the strategy of a series from a pilot run, much as the default run on a file does."""

from contextlib import suppress

from planppl.diagnostics import Error
from planppl.inference.budget.pass_runner import PassRunner
from planppl.inference.replay.likelihood import recheck_stochastic_likelihood
from planppl.inference.streaming.parameter_strategy import ParameterStrategy
from planppl.inference.streaming.particle_strategy import ParticleStrategy
from planppl.inference.streaming.series_filter import StreamSettings
from planppl.inference.streaming.strategy import Strategy, run_pilot
from planppl.inference.streaming.window_strategy import WindowStrategy
from planppl.inference.surrogate.candidates import may_apply_smoother


def select_initial_strategy(settings: StreamSettings) -> Strategy:
    """Return the strategy to try before any row. The first rows show whether the window applies."""
    is_stratified = settings.problem.settings.is_stratified
    if settings.sampled_sites.has_other_draws and not is_stratified and may_apply_smoother(settings.problem):
        return WindowStrategy()
    return ParticleStrategy(has_static_parameters=is_stratified)


def select_strategy(runner: PassRunner, settings: StreamSettings) -> Strategy:
    """Return a strategy for the model of `runner`, judging by the rows that it has been given."""
    pilot = run_pilot(runner)
    live_sites = pilot.particle_filter.static_sites_and_ess[0]
    with suppress(Error):
        recheck_stochastic_likelihood(runner, pilot)
    is_stochastic = pilot.has_stochastic_likelihood
    if not pilot.static_sites or (is_stochastic and not live_sites):
        # A pilot cannot tell that a sampled PSDD is static, but the checker can.
        provenance = pilot.particle_filter.step_cache.provenance
        return ParticleStrategy(
            bool(settings.sampled_sites.parameters & pilot.sampled_sites - provenance.static_sites)
        )
    strategy = ParameterStrategy(pilot.make_guide(), is_stochastic, settings.has_yields)
    with suppress(Error):
        if strategy.try_sample_prior(lambda: runner):
            return strategy
    return ParticleStrategy(has_static_parameters=True)
