"""The strategy `smoother`: a Gaussian surrogate of the states, corrected by a guided particle filter."""

import math
from contextlib import suppress

import numpy as np

from planppl.diagnostics import Error, InferenceError
from planppl.inference.budget.estimates import Estimate, EstimateSequence
from planppl.inference.budget.monte_carlo_error import LOG_EVIDENCE_ERROR_PER_SD, estimate_monte_carlo_error
from planppl.inference.budget.pass_runner import PassRunner
from planppl.inference.budget.pilot_run import PilotRun
from planppl.inference.methods.adaptive.parameter_posterior import ParameterPosterior
from planppl.inference.options import DEFAULT_PARTICLE_COUNT
from planppl.inference.proposals.ess_monitor import YIELD_ERROR_TOLERANCE_FACTOR, EssMonitor
from planppl.inference.reporting.output_buffer import OutputBuffer
from planppl.inference.smc.particle_filter import ParticleFilter
from planppl.inference.surrogate.errors import SurrogateUnsupportedError
from planppl.inference.surrogate.model.selection import record_model
from planppl.inference.surrogate.smoother import Smoother
from planppl.ir.prng import FloatArray
lazy from planppl.inference.methods.adaptive.mode_importance import iterate_importance_estimates
lazy from planppl.inference.proposals.student_t import StudentTMixture
lazy from planppl.inference.surrogate.guided_filter import GuidedFilter
lazy from planppl.inference.surrogate.likelihood import SurrogateLikelihood
lazy from planppl.inference.surrogate.window.parameter_window import MAX_WINDOW_ROWS, filter_points
lazy from planppl.inference.surrogate.window.yields import YieldReporter

INITIAL_PARTICLE_COUNT = (
    4000  # which give an error of 0.016 posterior standard deviations, if the fit is good
)
REPLICA_SIZE_DIVISOR = 4  # of the particle count, for the pass with which the first is compared
MAX_PARTICLE_COUNT = 256_000  # a surrogate that needs more fits badly
PARTICLES_PER_POINT = 8  # for each value of the static parameters
MEMORY_SAFETY_FACTOR = 3  # on the size of the surrogates, since two passes may hold theirs at once
WORK_PER_TABLE_FIELD = 120  # to fit one row in one lane, for each field of its tables

# A plain filter contradicts a guided one if its log evidence is higher by this many nats. By Markov's
# inequality, it exceeds the true evidence by as much with a probability under 0.007.
MAX_EVIDENCE_DEFICIT = 5.0
# In a nonlinear model it also does if it has these effective draws, and a mean that differs by this much.
MIN_PLAIN_DRAWS = 100
MAX_DISAGREEMENT_SD = 0.3


def iterate_smoother_estimates(runner: PassRunner) -> EstimateSequence:
    """Yield guided passes, unless the smoother does not apply.

    An error in the program ends the strategy, so that the particle filter reports it.
    """
    with suppress(SurrogateUnsupportedError, Error, StopIteration):
        smoother = Smoother(record_model(runner.problem, runner.inputs, runner.options))
        if not smoother.catalog.step_cache.parameter_sites:
            estimates, suffix = _iterate_state_estimates(runner, smoother), ""
        elif smoother.catalog.has_yields.any() and smoother.may_have_modes:
            return
        else:
            estimates = iterate_importance_estimates(SurrogatePosterior(runner, smoother))
            suffix = ", each with a Gaussian surrogate of the states"
        estimate, plain_pass = next(estimates), None
        with suppress(InferenceError):
            plain_pass = runner.run_filter(DEFAULT_PARTICLE_COUNT)
        while True:
            estimate = estimate._replace(method="smoother", description=estimate.description + suffix)
            if error_sd := _measure_misfit(estimate.output_pass, plain_pass, smoother.catalog.is_linear):
                estimate = estimate._replace(error_sd=max(estimate.error_sd, error_sd), max_growth=0.0)
            estimate = estimates.send((yield estimate))


def _measure_misfit(guided_pass: ParticleFilter, plain_pass: ParticleFilter | None, is_linear: bool) -> float:
    """Return the error of `guided_pass` if there is a sign that it has missed a mode, and otherwise 0.

    Even weights cannot rule that out. `plain_pass` finds such a mode where the prior makes it likely.
    """
    deficit = plain_pass.log_evidence - guided_pass.log_evidence if plain_pass else -math.inf
    if deficit > MAX_EVIDENCE_DEFICIT:
        return deficit / LOG_EVIDENCE_ERROR_PER_SD
    if plain_pass and not is_linear and deficit > 0.0 and plain_pass.effective_draws >= MIN_PLAIN_DRAWS:
        error_sd = estimate_monte_carlo_error(plain_pass, guided_pass)
        return error_sd if error_sd > MAX_DISAGREEMENT_SD else 0.0
    return 0.0


def _iterate_state_estimates(runner: PassRunner, smoother: Smoother) -> EstimateSequence:
    """Yield ever larger guided passes over a model with no static parameters."""
    mixture = smoother.fit_mixture()
    yield_error_sd = mixture.yield_ess**-0.5 / YIELD_ERROR_TOLERANCE_FACTOR
    particle_count = INITIAL_PARTICLE_COUNT
    options = runner.make_pass_options(particle_count // REPLICA_SIZE_DIVISOR, seed=runner.generate_seed())
    earlier_pass = runner.run_pass(GuidedFilter(mixture, runner.inputs, options))
    while True:
        initial_work = runner.used_work
        options = runner.make_pass_options(particle_count, seed=runner.generate_seed())
        output_pass = runner.run_pass(GuidedFilter(mixture, runner.inputs, options))
        error_sd = estimate_monte_carlo_error(output_pass, earlier_pass)
        growth = yield Estimate(
            "smoother",
            f"a Gaussian surrogate of the states guided {particle_count:,} particles",
            output_pass,
            max(error_sd, yield_error_sd),
            work=runner.used_work - initial_work,
            max_growth=MAX_PARTICLE_COUNT / particle_count if error_sd > yield_error_sd else 0.0,
        )
        earlier_pass, particle_count = output_pass, int(particle_count * growth)


class _OutputCost(PilotRun):
    """Holds the work and the memory of one point of an output pass, which need no run to measure."""

    def __init__(self, work_per_point: float, words_per_point: int) -> None:
        self.work_per_particle = work_per_point
        self.words_per_particle = self.pruned_words_per_particle = words_per_point


class SurrogatePosterior(ParameterPosterior):
    """Evaluates the posterior of the static parameters with the surrogates of `smoother`."""

    def __init__(self, runner: PassRunner, smoother: Smoother) -> None:
        self.runner = runner
        self.likelihood = SurrogateLikelihood(smoother)
        field_count = sum(smoother.catalog.table_widths.values())
        self.work_per_point = WORK_PER_TABLE_FIELD * field_count * smoother.rows.row_count
        self.yield_checkpoint_count = int(smoother.catalog.has_yields[smoother.rows.stage_indices].sum())
        self._output_work = self.work_per_point * (MAX_WINDOW_ROWS if self.yield_checkpoint_count else 1)

    def sample_prior(self, count: int) -> tuple[FloatArray, FloatArray]:
        points = self.likelihood.sample_prior(self.runner.rng, count)
        self.runner.used_work += self.work_per_point * count
        log_densities = self.likelihood.compute_log_densities(points, is_rough=True)
        is_valid = np.isfinite(log_densities)
        return points[:, is_valid], log_densities[is_valid]

    def compute_log_densities(self, points: FloatArray) -> FloatArray:
        self.runner.used_work += self.work_per_point * points.shape[1]
        return self.likelihood.compute_log_densities(points)

    def estimate_slope_work(self, dimension_count: int) -> float:
        return (1 + dimension_count) * self.work_per_point

    def measure_output_pass(self, proposal: StudentTMixture) -> PilotRun:
        return _OutputCost(
            self._output_work, MEMORY_SAFETY_FACTOR * math.prod(self.likelihood.proposal_shape)
        )

    def run_output_pass(
        self, points: FloatArray, log_proposal_densities: FloatArray, ess_monitor: EssMonitor | None
    ) -> tuple[ParticleFilter, FloatArray]:
        runner, point_count = self.runner, points.shape[1]
        runner.used_work += self._output_work * point_count
        mixture = self.likelihood.build_mixture(points, log_proposal_densities)
        if self.yield_checkpoint_count:
            catalog, rows = mixture.catalog, self.likelihood.smoother.rows
            reporter = YieldReporter(OutputBuffer(catalog.step_cache))
            log_weights_by_row = filter_points(
                catalog, rows, points, -log_proposal_densities, reporter, runner.generate_seed()
            )
            for index, log_weights in enumerate(log_weights_by_row):
                if ess_monitor:
                    ess_monitor.record_checkpoint(index, log_weights)
            mixture = mixture._replace(
                yields=reporter.trees, predictions=reporter.output_buffer.take_predictions()
            )
        options = runner.make_pass_options(PARTICLES_PER_POINT * point_count, seed=runner.generate_seed())
        output_pass = runner.run_pass(GuidedFilter(mixture, runner.inputs, options))
        with np.errstate(divide="ignore"):
            return output_pass, np.log(output_pass.compute_component_weights())
