"""The strategy `fitted-proposal`, for static parameters whose likelihood is stochastic.

The output pass samples them from a proposal that is fitted to their posterior, and weights each sample by its
prior over its proposal density.
"""

from typing import NamedTuple

from planppl.diagnostics import InferenceError
from planppl.inference.budget.estimates import Estimate, EstimateSequence
from planppl.inference.budget.monte_carlo_error import ASSUMED_ERROR_SD
from planppl.inference.budget.pass_runner import PassRunner
from planppl.inference.budget.pilot_run import PilotRun
from planppl.inference.execution import cost_model
from planppl.inference.methods.adaptive.proposal_adaptation import (
    ADAPTATION_WORK_FRACTION,
    CHAINS_PER_ISLAND,
    NOISE_DOMINATED_ISLAND_SIZE,
    ProposalAdapter,
)
from planppl.inference.proposals.ess_monitor import YIELD_ERROR_TOLERANCE_FACTOR, EssMonitor
from planppl.inference.proposals.pareto import estimate_effective_draws
from planppl.inference.proposals.student_t import StudentTMixture, fit_prior
from planppl.inference.replay.likelihood import LikelihoodEstimator, make_empty_coordinates
from planppl.inference.replay.parameter_space import StaticParameterSpace
from planppl.ir.prng import FloatArray

# Effective samples of the static parameters: errors of 0.05 and 0.07 posterior standard deviations.
TARGET_ESS = 400  # by which a pass is sized
ACCEPTABLE_ESS = 200  # from which a pass is final

# The fit to the prior, which is the widest defensive component.
PRIOR_SAMPLE_COUNT = 1024  # enough for its moments in up to `MAX_FITTED_DIMENSIONS`

# Mixture weights of the output proposal. They trade its efficiency against its coverage.
YIELD_DEFENSIVE_WEIGHT = 0.4  # of the prior and the earlier fits, if the model yields
MULTIMODAL_DEFENSIVE_WEIGHT = 0.2  # the same, if a fit has had several components
DEFAULT_DEFENSIVE_WEIGHT = 0.05  # of the prior and the previous fit, in other cases
TAIL_WEIGHT = 0.2  # of a widened copy of the last fit, as a fraction of the rest
REFINEMENT_WEIGHT = 0.5  # of each refinement, relative to all of the above

# The size of an output pass. A *noise count* is the particle count whose log-likelihood has variance 1.
ISLANDS_PER_EFFECTIVE_SAMPLE = 4.0  # of a noise count each, for one effective sample of a yield
NOISE_COUNTS_PER_EFFECTIVE_SAMPLE = 0.8  # in the stratified filter, where the chains share their particles
NOISE_DOMINATED_COUNT = 100 * NOISE_DOMINATED_ISLAND_SIZE  # assumed if the noise is too large to measure
MIN_ISLANDS = 64  # whatever the budget, so that the static parameters have a spread
STRATUM_COUNT = 32  # more protect smaller modes, and leave each stratum fewer particles
TARGET_CHAIN_COUNT = 100_000  # beyond it, particles share a chain, since each chain costs proposal work

# The sequence of output passes.
TRIAL_WORK_FRACTION = 0.25  # of the remaining work, for a pass from a fit that noise has kept unconverged
MAX_GROWTH_FACTOR = 5.0  # on the particle count that the error calls for, since that estimate is noisy
GROWTH_EXPONENT = 0.7  # on that factor, since each pass also improves the fit
# Clusters from which some modes have probably been lost, so that the measured error is too small.
UNRELIABLE_MODE_COUNT = 12


class OutputAttempt(NamedTuple):
    """Holds one output pass, with the weighted points that can improve the proposal."""

    estimate: Estimate
    points: FloatArray  # (dimensions, chains)
    log_weights: FloatArray  # (chains,)


class FittedProposalSampler:
    """Runs output passes from the fits of `adapter`, mixed with a fit to `prior_points`."""

    def __init__(self, adapter: ProposalAdapter, prior_points: FloatArray, pilot: PilotRun) -> None:
        self.adapter = adapter
        self.parameter_space = adapter.parameter_space
        self.pilot = pilot
        self.prior_proposal = StudentTMixture([fit_prior(prior_points)])
        self.refinement_proposals: list[StudentTMixture] = []  # for the worst yields of earlier passes
        adapter.proposals = adapter.proposals or [self.prior_proposal]
        self.work_per_particle = adapter.work_per_particle if pilot.has_yields else pilot.work_per_particle

    @property
    def _noise_count(self) -> float:
        """Return the particle count whose log-likelihood estimate has a variance of about 1."""
        minimum = NOISE_DOMINATED_COUNT if self.adapter.is_noise_dominated else CHAINS_PER_ISLAND
        return max(self.adapter.single_particle_variance, minimum)

    @property
    def target_particle_count(self) -> float:
        """Return the particle count that should give `TARGET_ESS`."""
        factor = ISLANDS_PER_EFFECTIVE_SAMPLE if self.pilot.has_yields else NOISE_COUNTS_PER_EFFECTIVE_SAMPLE
        return TARGET_ESS * self._noise_count * factor

    def _build_proposal(self) -> StudentTMixture:
        """Return the last fit, defensively mixed with wider ones, which yields and missed modes need."""
        *earlier_fits, last_fit = self.adapter.proposals
        if self.pilot.has_yields:
            defensive_weight = YIELD_DEFENSIVE_WEIGHT
        elif self.adapter.is_multimodal:
            defensive_weight = MULTIMODAL_DEFENSIVE_WEIGHT
        else:
            defensive_weight, earlier_fits = DEFAULT_DEFENSIVE_WEIGHT, earlier_fits[-1:]
        defensive_fits = [self.prior_proposal, *earlier_fits]
        widened_fit = last_fit.inflate_scale(1.0 + 2.0 / len(self.parameter_space))
        posterior_fit = StudentTMixture.from_mixtures([widened_fit, last_fit], [TAIL_WEIGHT, 1 - TAIL_WEIGHT])
        defensive_weights = [defensive_weight / len(defensive_fits)] * len(defensive_fits)
        proposal = StudentTMixture.from_mixtures(
            [*defensive_fits, posterior_fit], [*defensive_weights, 1.0 - defensive_weight]
        )
        refinement_weights = [REFINEMENT_WEIGHT] * len(self.refinement_proposals)
        return StudentTMixture.from_mixtures(
            [proposal, *self.refinement_proposals], [1.0, *refinement_weights]
        )

    def run_output_pass(self, particle_count: float) -> OutputAttempt:
        """Run a pass of about `particle_count` particles: islands if the model yields, and else strata."""
        pilot, space = self.pilot, self.parameter_space
        monitor = EssMonitor(ACCEPTABLE_ESS / YIELD_ERROR_TOLERANCE_FACTOR**2)
        if pilot.has_yields:
            # Under a short budget, fewer islands lose less accuracy than noisier ones.
            size_factor = (particle_count / self.target_particle_count) ** 0.25
            particles_per_chain = max(int(self._noise_count * size_factor), CHAINS_PER_ISLAND)
            chain_count = max(int(particle_count / particles_per_chain), MIN_ISLANDS)
            chains_per_group, checkpoint_count = 1, 0
            description = (
                f"{chain_count:,} values of the static parameters were each filtered "
                f"by {particles_per_chain:,} particles"
            )
        else:
            particles_per_chain = max(int(particle_count / TARGET_CHAIN_COUNT), 1)
            particle_count = max(particle_count, pilot.particle_filter.particle_count)
            chains_per_group = int(particle_count / particles_per_chain / STRATUM_COUNT)
            chain_count, checkpoint_count = chains_per_group * STRATUM_COUNT, max(pilot.checkpoint_count, 1)
            description = (
                f"{chain_count * particles_per_chain:,} particles sampled their static parameters "
                "from a proposal fitted to the posterior"
            )
        points, log_densities = space.sample_proposal(self._build_proposal(), chain_count, STRATUM_COUNT)
        space.estimator.particles_per_chain = particles_per_chain
        output_pass = space.estimator.run_output_pass(
            space.to_coordinates(points),
            -log_densities,
            has_yields=True,
            chains_per_group=chains_per_group,
            ess_monitor=monitor if pilot.has_yields else None,
            checkpoint_count=checkpoint_count,
        )
        self.work_per_particle = output_pass.work_estimate.per_particle
        log_weights = output_pass.population.compute_log_mean_weights()
        if refinement := monitor.fit_refinement_proposal(points):
            self.refinement_proposals.append(refinement)
        final_error_sd = estimate_effective_draws(log_weights) ** -0.5
        settings = output_pass.step_cache.settings
        if settings.omits_outputs and settings.predictions != "none":  # the last row counts as any other
            final_error_sd /= YIELD_ERROR_TOLERANCE_FACTOR
        error_sd = max(final_error_sd, monitor.error_sd)
        if self.adapter.cluster_count >= UNRELIABLE_MODE_COUNT:
            error_sd = max(error_sd, ASSUMED_ERROR_SD)
        work = output_pass.particle_count * self.work_per_particle
        estimate = Estimate(
            "fitted-proposal", description, output_pass, error_sd, work, supersedes_plain_filter=True
        )
        return OutputAttempt(estimate, points, log_weights)


def iterate_fitted_proposal_estimates(runner: PassRunner, pilot: PilotRun) -> EstimateSequence:
    """Yield output passes, each of which improves the fit for the next."""
    estimator = LikelihoodEstimator(
        runner, pilot.make_guide(), has_stochastic_likelihood=True, reads_tape=pilot.reads_tape
    )
    prior_states = estimator.sample_missing_coordinates(make_empty_coordinates(PRIOR_SAMPLE_COUNT))
    space = StaticParameterSpace(estimator, prior_states.coordinates)
    if not len(space):
        return
    handling_work = cost_model.PARTICLE_HANDLING_COST * pilot.checkpoint_count
    adapter = ProposalAdapter(space, pilot.work_per_particle + handling_work)
    adapter.adapt_proposal(ADAPTATION_WORK_FRACTION * runner.remaining_work)
    if adapter.is_noise_dominated and pilot.has_yields:  # yields need islands, which would be too small
        return
    sampler = FittedProposalSampler(adapter, space.to_points(prior_states.coordinates), pilot)
    affordable_count = runner.remaining_work / sampler.work_per_particle
    if adapter.is_noise_dominated and not adapter.is_converged:
        affordable_count *= TRIAL_WORK_FRACTION
    target_count = max(pilot.baseline_particle_count, sampler.target_particle_count)
    particle_count = min(target_count, affordable_count)
    while True:
        allowed_count = pilot.limit_particle_count(particle_count)
        try:
            estimate, points, log_weights = sampler.run_output_pass(allowed_count)
        except InferenceError:
            return
        growth = yield estimate._replace(max_growth=0.0) if allowed_count < int(particle_count) else estimate
        particle_count = (
            estimate.output_pass.particle_count * min(growth, MAX_GROWTH_FACTOR) ** GROWTH_EXPONENT
        )
        adapter.refit_proposal(points, log_weights)
