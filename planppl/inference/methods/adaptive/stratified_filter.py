"""The strategy for a few finite static parameters beside sampled states: a stratum for each combination."""

from contextlib import closing

from planppl.diagnostics import Error
from planppl.inference.budget.estimates import EstimateSequence
from planppl.inference.budget.pass_runner import PassRunner
from planppl.inference.budget.pilot_run import PilotRun
from planppl.inference.methods.adaptive.plain_filter import iterate_plain_filter_estimates
from planppl.inference.smc.enumeration import MAX_STRATUM_COUNT, measure_enumeration

MAX_STRATUM_PAUSES = 20_000  # strata times checkpoints, in one pass; each costs a return to Python


def iterate_stratified_estimates(runner: PassRunner, pilot: PilotRun) -> EstimateSequence:
    """Yield ever larger stratified filters, unless a static parameter is continuous or there are many."""
    provenance = pilot.particle_filter.step_cache.provenance
    live_sites = pilot.particle_filter.static_sites_and_ess[0]
    sites = pilot.sampled_sites - provenance.time_varying_sites
    continuous_sites = provenance.static_sites - provenance.discrete_sites
    if not pilot.has_stochastic_likelihood or sites <= continuous_sites or live_sites & continuous_sites:
        return
    enumeration = measure_enumeration(runner.problem, runner.inputs, runner.options, sites)
    max_count = min(MAX_STRATUM_COUNT, MAX_STRATUM_PAUSES / max(pilot.checkpoint_count, 1))
    if not enumeration or enumeration.combination_count > max_count:
        return
    problem = runner.problem
    runner.problem = enumeration.apply_to(problem, is_stratified=True)
    description = f", in a stratum for each of {enumeration.combination_count} combinations of parameters"
    try:
        with closing(iterate_plain_filter_estimates(runner, runner.run_pilot(is_adaptive=True))) as estimates:
            estimate = next(estimates)
            while True:
                growth = yield estimate._replace(description=estimate.description + description)
                estimate = estimates.send(growth)
    except Error:
        return  # strata may be unable to share a yield; the next strategy reports any other error
    finally:
        runner.problem = problem
