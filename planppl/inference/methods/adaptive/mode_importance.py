"""The strategy `laplace`: importance sampling of continuous static parameters around their modes."""

import math
from contextlib import suppress
from functools import cached_property

from planppl.diagnostics import InferenceError
from planppl.inference.budget.estimates import Estimate, EstimateSequence
from planppl.inference.budget.monte_carlo_error import ASSUMED_ERROR_SD, estimate_monte_carlo_error
from planppl.inference.budget.pilot_run import BASELINE_WORK, PilotRun
from planppl.inference.execution import cost_model
from planppl.inference.methods.adaptive.parameter_posterior import ParameterPosterior
from planppl.inference.proposals.ess_monitor import EssMonitor
from planppl.inference.proposals.mixture_adaptation import (
    TARGET_EFFICIENCY,
    adapt_mixture,
    add_heavy_tails,
    refit_mixture,
)
from planppl.inference.proposals.modes import MIN_STARTS_PER_MODE, ModeSearch
from planppl.inference.proposals.pareto import estimate_effective_draws
from planppl.inference.proposals.student_t import MultivariateStudentT, StudentTMixture, fit_prior
from planppl.inference.smc.particle_filter import ParticleFilter
from planppl.ir.prng import FloatArray

# Dimensions above which importance weights degenerate for any but a Gaussian posterior.
MAX_DIMENSIONS = 48

# The mode search.
START_COUNTS = (32, 16, 8, 4)  # of the first round, in order of preference
# Starts up to which reflections of the modes are tested. All of 8 reach the same of two modes once in 128.
MAX_REFLECTED_START_COUNT = 8
TYPICAL_ITERATION_COUNT = 30  # of one start, for the forecast of its work
FIRST_ROUND_WORK = 1.5e9  # that the first round may use
# Starts that should reach every heavy mode. A similar mode is then missed with a probability of about e^-6.
TARGET_STARTS_PER_MODE = 6
# Work after which no further round starts: for that target, and for `MIN_STARTS_PER_MODE`.
OPTIONAL_SEARCH_WORK = 1.5e9
MAX_SEARCH_WORK = 2e10
# Prior samples that show whether the strategy applies. The next count is tried if too few have a density.
PROBE_SAMPLE_COUNTS = (64, 1024)
MIN_PRIOR_SAMPLE_COUNT = 16

# Samples in each round of the proposal's adaptation.
ADAPTATION_SAMPLES_PER_DIMENSION = 40  # for each component
MIN_ADAPTATION_SAMPLES = 128
MAX_ADAPTATION_SAMPLES = 4096
ADAPTATION_ROUND_WORK = 2e8  # up to which a round is enlarged, since a better fit then costs little
# Work of all rounds times the dimensions, up to which there are more rounds. In many, they rarely help.
ADAPTATION_WORK = 1e10

# The output pass.
MIN_EFFICIENCY = 0.02  # effective draws per sample, below which the proposal fits badly
MIN_TARGET_DRAWS = 500  # effective draws, which give an error of 0.045 posterior standard deviations
MAX_TARGET_DRAWS = 1500  # the same, up to `TARGET_DRAWS_WORK`; they give 0.026
TARGET_DRAWS_WORK = 2e9
MAX_BASELINE_SAMPLES = 10_000  # that `BASELINE_WORK` buys at most
MAX_MONITORED_BASELINE_SAMPLES = 4096  # the same with yields, whose weights are read at every row
MAX_GROWTH_FACTOR = 4.0  # on the sample size, since each pass also improves the proposal
MIN_OUTPUT_CAPACITY = 256  # points whatever their memory, so that a long history gets a usable sample
MAX_POOR_PASSES = 2  # with an efficiency under `MIN_EFFICIENCY`, after which the strategy ends

# Yields need the posterior given each prefix of the rows, which is wider than the final one.
PREFIX_WEIGHT = 0.6  # in the proposal, of the prior and of the approximations of those posteriors
PREFIX_RATIO = 3.0  # of the row counts of consecutive approximations
REFINEMENT_WEIGHT = 0.5  # of each fit to the worst rows of an earlier pass, relative to the above
TARGET_YIELD_ESS = 400  # below which a row gets such a fit
MAX_MONITORING_WORK = 1.2e10  # for the pauses at each row; a longer series is compared with a replica
REPLICA_SIZE_DIVISOR = 4


class ModeSampler:
    """Importance-samples `posterior` from a mixture that is fitted around the modes of `search`."""

    def __init__(self, posterior: ParameterPosterior, search: ModeSearch) -> None:
        self.posterior = posterior
        self.runner = posterior.runner
        self.search = search
        mixture = search.fit_mixture()
        sample_count = max(
            ADAPTATION_SAMPLES_PER_DIMENSION * len(search.prior_points) * len(mixture.components),
            ADAPTATION_ROUND_WORK / posterior.work_per_point,
            MIN_ADAPTATION_SAMPLES,
        )
        sample_count = int(min(sample_count, MAX_ADAPTATION_SAMPLES))
        round_limit = ADAPTATION_WORK / (sample_count * posterior.work_per_point * len(search.prior_points))
        self.mixture, self.efficiency = adapt_mixture(
            posterior, mixture, self.runner.rng, sample_count, round_limit
        )
        self._refinements: list[StudentTMixture] = []

    @cached_property
    def _output_pilot(self) -> PilotRun:
        return self.posterior.measure_output_pass(self.mixture)

    def choose_sample_count(self) -> int:
        """Return the size of the first output pass."""
        work_per_point = max(self.posterior.work_per_point, self._output_pilot.work_per_particle)
        efficiency = max(self.efficiency, MIN_EFFICIENCY)
        max_baseline_count = MAX_BASELINE_SAMPLES
        if self.posterior.yield_checkpoint_count:
            efficiency *= 1.0 - PREFIX_WEIGHT
            max_baseline_count = MAX_MONITORED_BASELINE_SAMPLES
        affordable_draws = TARGET_DRAWS_WORK * efficiency / work_per_point
        count = min(max(affordable_draws, MIN_TARGET_DRAWS), MAX_TARGET_DRAWS) / efficiency
        count = min(count, max(self.runner.remaining_work / work_per_point, MIN_TARGET_DRAWS))
        return int(max(count, min(BASELINE_WORK / work_per_point, max_baseline_count)))

    def _build_proposal(self) -> StudentTMixture:
        proposal = add_heavy_tails(self.mixture)
        if not (checkpoint_count := self.posterior.yield_checkpoint_count):
            return proposal
        prior_fit = fit_prior(self.search.prior_points)
        posterior_fit = MultivariateStudentT.fit_to_points(
            self.mixture.sample_points(self.runner.rng, MAX_ADAPTATION_SAMPLES)
        )
        powers = range(1, 2 + int(math.log(checkpoint_count, PREFIX_RATIO)))
        prefix_fits = [prior_fit.interpolate_towards(posterior_fit, PREFIX_RATIO**-power) for power in powers]
        return StudentTMixture.from_mixtures(
            [proposal, StudentTMixture([prior_fit, *prefix_fits]), *self._refinements],
            [1.0 - PREFIX_WEIGHT, PREFIX_WEIGHT, *[REFINEMENT_WEIGHT] * len(self._refinements)],
        )

    def _run_pass(
        self, sample_count: int, monitor: EssMonitor | None
    ) -> tuple[ParticleFilter, FloatArray, FloatArray]:
        """Return an output pass of `sample_count` points, the points, and their final log-weights."""
        proposal = self._build_proposal()
        points = proposal.sample_points(self.runner.rng, sample_count, is_balanced=True)
        self.runner.used_work += cost_model.PROPOSAL_DENSITY_COST * points.size * len(proposal.components)
        output_pass, log_weights = self.posterior.run_output_pass(
            points, proposal.compute_log_density(points), monitor
        )
        return output_pass, points, log_weights

    def iterate_estimates(self, sample_count: float) -> EstimateSequence:
        """Yield output passes, from `sample_count` points on. Each improves the proposal for the next."""
        runner, checkpoint_count = self.runner, self.posterior.yield_checkpoint_count
        is_monitored = 0 < cost_model.PAUSE_COST * checkpoint_count <= MAX_MONITORING_WORK
        poor_pass_count = 0
        while poor_pass_count < MAX_POOR_PASSES:
            initial_work, requested_count = runner.used_work, int(sample_count)
            sample_count = self._output_pilot.limit_particle_count(requested_count, resamples=False)
            sample_count = max(sample_count, min(requested_count, MIN_OUTPUT_CAPACITY))
            monitor = EssMonitor(TARGET_YIELD_ESS)
            output_pass, points, log_weights = self._run_pass(sample_count, monitor if is_monitored else None)
            draw_count = estimate_effective_draws(log_weights)
            error_sd = max(draw_count**-0.5, monitor.error_sd)
            if checkpoint_count and not is_monitored:
                replica = self._run_pass(sample_count // REPLICA_SIZE_DIVISOR, None)[0]
                error_sd = max(error_sd, estimate_monte_carlo_error(output_pass, replica))
            max_growth = MAX_GROWTH_FACTOR if sample_count == requested_count else 0.0
            if self.search.may_have_missed_modes:
                error_sd, max_growth = max(error_sd, ASSUMED_ERROR_SD), 0.0
            work = runner.used_work - initial_work
            description = self._describe_pass(sample_count)
            growth = yield Estimate("laplace", description, output_pass, error_sd, work, max_growth)

            poor_pass_count += draw_count < MIN_EFFICIENCY * sample_count
            if refinement := monitor.fit_refinement_proposal(points):
                self._refinements.append(refinement)
                growth **= 0.5
            if not checkpoint_count and draw_count < TARGET_EFFICIENCY * self.efficiency * sample_count:
                self.mixture = refit_mixture(self.mixture, points, log_weights)
            sample_count *= growth

    def _describe_pass(self, sample_count: int) -> str:
        mode_count = self.search.heavy_mode_count
        modes = f"{mode_count:,} modes" if mode_count > 1 else "mode"
        return (
            f"{sample_count:,} values of the static parameters were importance-sampled around their {modes}"
        )


def search_modes(posterior: ParameterPosterior, max_dimensions: int = MAX_DIMENSIONS) -> ModeSearch | None:
    """Return a finished search of `posterior`, or None if it has too many dimensions or no start."""
    runner = posterior.runner
    initial_work = runner.used_work
    probes = map(posterior.sample_prior, PROBE_SAMPLE_COUNTS)
    probe = next((probe for probe in probes if len(probe[1]) >= MIN_PRIOR_SAMPLE_COUNT), None)
    if not probe or not 0 < len(probe[0]) <= max_dimensions:
        return None
    points, levels = probe
    start_work = TYPICAL_ITERATION_COUNT * posterior.estimate_slope_work(len(points))
    start_count = next(
        (count for count in START_COUNTS if count * start_work < FIRST_ROUND_WORK), START_COUNTS[-1]
    )
    start_count = max(start_count, posterior.min_start_count)
    search = ModeSearch(posterior, points, levels, start_count)
    if start_count <= MAX_REFLECTED_START_COUNT:
        search.add_reflected_modes()
    optional_limit, required_limit = initial_work + OPTIONAL_SEARCH_WORK, initial_work + MAX_SEARCH_WORK
    search.extend_search(TARGET_STARTS_PER_MODE, 3, lambda: runner.used_work < optional_limit)
    search.extend_search(MIN_STARTS_PER_MODE, 1, lambda: runner.used_work < required_limit)
    return search


def iterate_estimates_around_modes(posterior: ParameterPosterior, search: ModeSearch) -> EstimateSequence:
    """Yield importance samples of `posterior`, unless no mixture around the modes of `search` fits it."""
    sampler = ModeSampler(posterior, search)
    if sampler.efficiency >= MIN_EFFICIENCY:
        with suppress(InferenceError):  # every weight is zero
            yield from sampler.iterate_estimates(sampler.choose_sample_count())


def iterate_importance_estimates(posterior: ParameterPosterior) -> EstimateSequence:
    """Search `posterior` for its modes, and yield importance samples around them."""
    if search := search_modes(posterior):
        yield from iterate_estimates_around_modes(posterior, search)
