"""Runs `exact` and `laplace` on a large linear-Gaussian state, whose variables are deferred."""

import math
from contextlib import suppress

import numpy as np

from planppl.diagnostics import InferenceError
from planppl.inference.budget.estimates import EstimateSequence
from planppl.inference.budget.pass_runner import PassRunner
from planppl.inference.budget.pilot_run import PilotRun
from planppl.inference.deferred.equations import ANSWER_TABLE
from planppl.inference.deferred.log_density import DeferredDensity, DeferredOutputPass
from planppl.inference.density.errors import UnsupportedDensityError
from planppl.inference.methods.adaptive.mode_importance import iterate_importance_estimates
from planppl.inference.methods.adaptive.parameter_posterior import (
    ERROR_PROBE_POINT_COUNT,
    PROBE_POINT_COUNT,
    DensityPosterior,
)
from planppl.inference.proposals.ess_monitor import EssMonitor
from planppl.inference.proposals.student_t import StudentTMixture
from planppl.inference.smc.enumeration import make_exact_options
from planppl.inference.smc.particle_filter import ParticleFilter
from planppl.ir.prng import FloatArray
from planppl.tracer.core.signals import RestartRun

# Rows for each variable of the state, beyond which recording them all takes longer than tracing one step.
MAX_EXACT_ROWS_PER_VARIABLE = 200
# Work for one point, above which states that the data select are sampled instead, in time linear in the rows.
MAX_INDEXED_WORK = 1e8


class _DeferredPosterior(DensityPosterior):
    """Adds the work and the memory of the elimination to those of the output pass."""

    density: DeferredDensity

    def __init__(self, runner: PassRunner, density: DeferredDensity) -> None:
        super().__init__(runner, density)
        self.min_start_count = 1  # forward differences fill the lanes
        self.yield_checkpoint_count = len(density.system.weight_rows)

    def measure_output_pass(self, proposal: StudentTMixture) -> PilotRun:
        initial_work = self.density.used_work
        pilot = super().measure_output_pass(proposal)
        pilot.work_per_particle += (self.density.used_work - initial_work) / PROBE_POINT_COUNT
        pilot.words_per_particle += self.density.solution_word_count
        return pilot

    def run_output_pass(
        self, points: FloatArray, log_proposal_densities: FloatArray, ess_monitor: EssMonitor | None
    ) -> tuple[ParticleFilter, FloatArray]:
        """Return the pass and the log-weights, from one elimination at each of `points`."""
        runner, problem, density = self.runner, self.runner.problem, self.density
        with self._charge_work(points.shape[1]):
            solution = density.solve_points(points, runner.generate_seed())
        initial_weights = log_weights = solution.log_densities - log_proposal_densities
        if self.yield_checkpoint_count:
            is_possible = log_weights > -math.inf
            initial_weights = np.where(is_possible, solution.log_priors - log_proposal_densities, -math.inf)
        if ess_monitor:
            row_weights = initial_weights
            for index, row in enumerate(density.system.weight_rows):
                row_weights = row_weights + solution.tables[ANSWER_TABLE][row]
                ess_monitor.record_checkpoint(index, row_weights)
        output_pass = DeferredOutputPass(density, solution, initial_weights, runner.make_pass_options(1))
        try:
            return runner.run_pass(output_pass), log_weights
        finally:
            runner.problem = problem

    def raise_program_errors(self, points: FloatArray) -> None:
        """Raise any error that the program has at `points`, unless an `assume` has excluded the point."""
        try:
            self.run_weighted_pass(points, np.zeros(points.shape[1]))
        except InferenceError as error:
            if error.diagnostics[0].code != "zero-weight":
                raise


def try_exact_pass(runner: PassRunner, variable_count: int) -> ParticleFilter | None:
    """Return a finished pass that samples nothing, or None if a state of `variable_count` must be traced.

    That includes an observation with no density, which only a traced pass can locate.
    """
    if runner.inputs.row_count > MAX_EXACT_ROWS_PER_VARIABLE * variable_count:
        return None
    problem, point = runner.problem, np.zeros((0, 1))
    try:
        density = DeferredDensity(problem, runner.inputs, runner.options, allows_parameters=False)
        runner.compile_seconds += density.compile_seconds
        solution = density.solve_points(point, runner.options.seed)
        log_evidences = solution.log_densities
        log_weights = np.nan_to_num(log_evidences, neginf=0.0)  # so that the pass reports a failed check
        exact_pass = DeferredOutputPass(density, solution, log_weights, make_exact_options(runner.options))
        runner.run_pass(exact_pass)
        return exact_pass if log_evidences[0] > -math.inf else None
    except UnsupportedDensityError, RestartRun:
        return None
    finally:
        runner.problem, runner.used_work = problem, 0.0


def iterate_estimates(runner: PassRunner) -> EstimateSequence:
    """Yield importance samples of the static parameters, if the model is linear-Gaussian given those."""
    with suppress(UnsupportedDensityError):
        density = DeferredDensity(runner.problem, runner.inputs, runner.options, allows_parameters=True)
        # With a gradient, it is faster to sample static variables, such as a regression's coefficients.
        if not density.dimension_count or density.has_latent_states or density.has_only_static_variables:
            return
        points = runner.rng.standard_normal((density.dimension_count, ERROR_PROBE_POINT_COUNT))
        density.compute_log_densities(points[:, :1])  # which measures the work
        if density.has_indexed_variables and density.work_per_density > MAX_INDEXED_WORK:
            return
        is_impossible = density.compute_log_densities(points) == -math.inf
        posterior = _DeferredPosterior(runner, density)
        if is_impossible.any():
            posterior.raise_program_errors(points[:, is_impossible])
        yield from iterate_importance_estimates(posterior)
