"""Orders the strategies of the default run, from what the pilot run shows about the model.

Resampling only copies static parameters, so a plain filter may end with too few distinct values of them.
"""

from collections.abc import Callable, Generator, Iterator

from planppl.bytecode.opcodes import Opcode
from planppl.diagnostics import InferenceError
from planppl.inference.budget.estimates import Estimate, EstimateSequence
from planppl.inference.budget.pass_runner import PassRunner
from planppl.inference.budget.pilot_run import PilotRun
from planppl.inference.methods.adaptive.parameter_posterior import (
    DensityPosterior,
    ReplayPosterior,
    create_density_posterior,
)
from planppl.inference.methods.adaptive.plain_filter import TARGET_ESS, iterate_plain_filter_estimates
from planppl.inference.methods.adaptive.stratified_filter import iterate_stratified_estimates
from planppl.inference.problem import InferenceProblem
from planppl.inference.replay.likelihood import LikelihoodEstimator, recheck_stochastic_likelihood
from planppl.inference.surrogate.candidates import may_apply_smoother
lazy from planppl.inference.methods.adaptive.fitted_proposal import iterate_fitted_proposal_estimates
lazy from planppl.inference.methods.adaptive.hmc_strategy import iterate_hmc_estimates
lazy from planppl.inference.methods.adaptive.mode_importance import (
    MAX_DIMENSIONS,
    iterate_estimates_around_modes,
    iterate_importance_estimates,
    search_modes,
)
lazy from planppl.inference.methods.adaptive.resample_move import iterate_resample_move_estimates
lazy from planppl.inference.methods.adaptive.surrogate_smoother import iterate_smoother_estimates

# Work that a plain filter may need to reach `TARGET_ESS`. Beyond it, the other strategies are cheaper.
MAX_PLAIN_FILTER_WORK = 4e9
# ESS of the pilot from which degeneracy is mild, so that a plain filter is kept whatever its work.
ACCEPTABLE_PILOT_ESS = 200
# ESS of the pilot below which it is too noisy to extrapolate to a larger particle count.
MIN_PILOT_ESS = 10
# Checkpoints up to which a fitted proposal comes before Hamiltonian chains over the states. Its work is
# quadratic in them, but it does not need a smooth density.
MAX_FITTED_PROPOSAL_CHECKPOINTS = 300
# Dimensions up to which tempering comes before Hamiltonian chains. It crosses ridges, walls and modes at less
# cost than they do.
MAX_TEMPERED_DIMENSIONS = 5
MAX_TEMPERED_MULTIMODAL_DIMENSIONS = 16  # if the search may have missed modes


def iterate_strategies(
    runner: PassRunner, get_best_estimate: Callable[[], Estimate | None]
) -> Iterator[EstimateSequence]:
    """Yield the strategies in the order to try them. `get_best_estimate` returns the best so far."""
    # The smoother finds out only by a recording that it does not apply, which is slow for many series.
    may_smooth = may_apply_smoother(runner.problem)
    is_smoother_first = may_smooth and not _may_have_many_series(runner.problem)
    if is_smoother_first:
        yield iterate_smoother_estimates(runner)
    has_data = runner.inputs.row_count > 0  # without any, sampling the prior is usually enough
    # Each value of a finite parameter is a mode of the states' density, and a chain stays in one.
    posterior = create_density_posterior(runner) if has_data and not runner.may_need_strata else None
    deferred_strategies = yield from _iterate_density_strategies(posterior)
    if may_smooth and not is_smoother_first:
        yield iterate_smoother_estimates(runner)
    try:
        pilot = runner.pilot
    except InferenceError:  # no sample of the prior is possible, but the density has `assume` as a support
        if not has_data:
            deferred_strategies = yield from _iterate_density_strategies(create_density_posterior(runner))
        yield from deferred_strategies
        raise
    recheck_stochastic_likelihood(runner, pilot)
    yield iterate_stratified_estimates(runner, pilot)
    is_filter_sufficient = _is_plain_filter_sufficient(pilot)
    if is_filter_sufficient:
        yield iterate_plain_filter_estimates(runner, pilot)
    if not has_data:
        posterior = create_density_posterior(runner)
        deferred_strategies = yield from _iterate_density_strategies(posterior)
    if posterior and posterior.density.has_latent_states and pilot.static_sites and not pilot.has_yields:
        if pilot.checkpoint_count > MAX_FITTED_PROPOSAL_CHECKPOINTS:
            yield iterate_hmc_estimates(posterior, None)
        else:
            deferred_strategies = [iterate_hmc_estimates(posterior, None)]
    if pilot.static_sites and pilot.has_stochastic_likelihood:
        yield iterate_fitted_proposal_estimates(runner, pilot)
    elif pilot.static_sites:
        estimator = LikelihoodEstimator(
            runner, pilot.make_guide(), has_stochastic_likelihood=False, reads_tape=pilot.reads_tape
        )
        yield iterate_importance_estimates(ReplayPosterior(estimator, pilot))
        yield iterate_resample_move_estimates(estimator, pilot)
    yield from deferred_strategies
    best_estimate = get_best_estimate()
    if not (is_filter_sufficient or (best_estimate and best_estimate.supersedes_plain_filter)):
        yield iterate_plain_filter_estimates(runner, pilot)


def _may_have_many_series(problem: InferenceProblem) -> bool:
    """Return whether `problem` has several loops that sample and observe, or one that assigns list items."""
    bodies = [
        function.instructions[loop.header_pc : loop.back_edge_pc]
        for function in problem.variables.bytecode.functions.values()
        for loop in function.loops
        if loop.may_sample and loop.may_condition
    ]
    return len(bodies) > 1 or any(item.opcode is Opcode.STORE_SUBSCRIPT for body in bodies for item in body)


def _iterate_density_strategies(
    posterior: DensityPosterior | None,
) -> Generator[EstimateSequence, None, list[EstimateSequence]]:
    """Yield the strategies that use the gradient of `posterior`, unless it has states. They need no pilot.

    Return those that should wait until tempering has failed.
    """
    if not posterior or posterior.density.has_yields or posterior.density.has_latent_states:
        return []
    if search := search_modes(posterior):
        yield iterate_estimates_around_modes(posterior, search)
    has_many_modes = search and search.may_have_missed_modes
    max_dimensions = MAX_TEMPERED_MULTIMODAL_DIMENSIONS if has_many_modes else MAX_TEMPERED_DIMENSIONS
    if posterior.density.dimension_count <= max_dimensions:
        return [iterate_hmc_estimates(posterior, search)]
    if posterior.density.dimension_count > MAX_DIMENSIONS:  # no later strategy is likely to succeed
        posterior.runner.extend_budget()
    yield iterate_hmc_estimates(posterior, search)
    return []


def _is_plain_filter_sufficient(pilot: PilotRun) -> bool:
    """Return whether a plain filter of a moderate size would keep enough values of the static parameters."""
    pilot_pass = pilot.particle_filter
    live_sites, ess = pilot_pass.static_sites_and_ess[0], pilot_pass.min_ess
    if not pilot.static_sites or (pilot.has_stochastic_likelihood and not live_sites):
        return True

    # The ESS cannot show that early rows have ruled out a value that later rows need. An exact likelihood
    # avoids that risk at no cost, and discrete values are the most exposed to it.
    has_discrete_site = not live_sites.isdisjoint(pilot_pass.step_cache.provenance.discrete_sites)
    if pilot.checkpoint_count and (
        not pilot.has_stochastic_likelihood or has_discrete_site or not pilot_pass.options.resample_below
    ):
        return False

    required_count = pilot_pass.particle_count * TARGET_ESS / ess
    if ess < MIN_PILOT_ESS or required_count > pilot.estimate_particle_capacity():
        return False
    return required_count * pilot.work_per_particle <= MAX_PLAIN_FILTER_WORK or ess >= ACCEPTABLE_PILOT_ESS
