"""The posterior of the static parameters, as a target for mode search and importance sampling."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from planppl.codegen.abi import VECTOR_WIDTH
from planppl.diagnostics import InferenceError
from planppl.inference.budget.pass_runner import PassRunner
from planppl.inference.budget.pilot_run import PilotRun
from planppl.inference.density.errors import UnsupportedDensityError
from planppl.inference.execution import cost_model
from planppl.inference.options import DEFAULT_PARTICLE_COUNT
from planppl.inference.proposals.ess_monitor import EssMonitor
from planppl.inference.proposals.target import Target
from planppl.inference.replay.addresses import ChainStates
from planppl.inference.replay.likelihood import LikelihoodEstimator, make_empty_coordinates
from planppl.inference.smc.particle_filter import ParticleFilter
from planppl.ir.prng import FloatArray
lazy from planppl.inference.density.log_density import LogDensity
lazy from planppl.inference.proposals.student_t import StudentTMixture

# Points of the pass that measures the work and the memory of a density's output pass.
PROBE_POINT_COUNT = 32
# Points at which a density is tested for errors of the program. They find one of probability 0.05.
ERROR_PROBE_POINT_COUNT = 64


class ParameterPosterior(Target):
    """Adds the pass that outputs the model's result to a target, whose integral is the evidence."""

    runner: PassRunner  # to which every evaluation is charged
    work_per_point: float  # of a log-density
    min_start_count: int = 1  # of a search, if fewer would cost as much
    yield_checkpoint_count: int = 0  # checkpoints of a model that yields, or 0 if it does not

    @abstractmethod
    def estimate_slope_work(self, dimension_count: int) -> float:
        """Return the work of the slopes at one point."""

    @abstractmethod
    def measure_output_pass(self, proposal: StudentTMixture) -> PilotRun:
        """Return a run with the work and the memory per point of an output pass from `proposal`."""

    @abstractmethod
    def run_output_pass(
        self, points: FloatArray, log_proposal_densities: FloatArray, ess_monitor: EssMonitor | None
    ) -> tuple[ParticleFilter, FloatArray]:
        """Return the finished pass over the importance sample `points`, and their final log-weights."""


class ReplayPosterior(ParameterPosterior):
    """Evaluates the posterior by the replays of `estimator`, whose likelihood must be deterministic."""

    def __init__(self, estimator: LikelihoodEstimator, pilot: PilotRun) -> None:
        self.estimator = estimator
        self.pilot = pilot
        self.runner = estimator.runner
        self.work_per_point = pilot.work_per_particle + cost_model.COORDINATE_COST * pilot.draw_count
        self.yield_checkpoint_count = max(pilot.checkpoint_count, 1) if pilot.has_yields else 0

    @property
    def is_continuous(self) -> bool:
        """Return whether the executions so far have all sampled the same continuous addresses."""
        addresses = self.estimator.addresses
        return bool(len(addresses)) and not (addresses.optional_paths or addresses.is_discrete.any())

    def sample_prior(self, count: int) -> tuple[FloatArray, FloatArray]:
        """Return no points unless `is_continuous`."""
        if len(self.estimator.addresses) and not self.is_continuous:
            return np.zeros((0, 0)), np.zeros(0)
        count = max(self.pilot.limit_particle_count(count), 1)
        states = self.estimator.evaluate_chains(make_empty_coordinates(count))
        self.work_per_point = self.estimator.last_evaluation_work / count or self.work_per_point
        log_densities = _sum_log_densities(states)
        is_valid = np.isfinite(log_densities + states.coordinates.sum(axis=0)) & self.is_continuous
        return states.coordinates[:, is_valid], log_densities[is_valid]

    def compute_log_densities(self, points: FloatArray) -> FloatArray:
        is_finite = np.isfinite(points).all(axis=0)  # a NaN would request a fresh draw
        states = self.estimator.evaluate_chains(np.where(is_finite, points, 0.0))
        return np.where(is_finite, _sum_log_densities(states), -math.inf)

    def estimate_slope_work(self, dimension_count: int) -> float:
        return (1 + dimension_count) * self.work_per_point

    def measure_output_pass(self, proposal: StudentTMixture) -> PilotRun:
        return self.pilot

    def run_output_pass(
        self, points: FloatArray, log_proposal_densities: FloatArray, ess_monitor: EssMonitor | None
    ) -> tuple[ParticleFilter, FloatArray]:
        output_pass = self.estimator.run_output_pass(
            points, -log_proposal_densities, has_yields=True, ess_monitor=ess_monitor
        )
        return output_pass, output_pass.population.compute_log_mean_weights()


class DensityPosterior(ParameterPosterior):
    """Evaluates the posterior and its gradient by `density`. Its output passes do not serve yields."""

    def __init__(self, runner: PassRunner, density: LogDensity) -> None:
        self.runner = runner
        self.density = density
        self._charged_compile_seconds = 0.0
        self.min_start_count = VECTOR_WIDTH
        self.work_per_point = density.work_per_density + cost_model.COORDINATE_COST

    @contextmanager
    def _charge_work(self, point_count: int) -> Iterator[None]:
        initial_work = self.density.used_work
        yield
        handling_work = cost_model.COORDINATE_COST * point_count
        self.runner.used_work += self.density.used_work - initial_work + handling_work
        self.runner.compile_seconds += self.density.compile_seconds - self._charged_compile_seconds
        self._charged_compile_seconds = self.density.compile_seconds

    def sample_prior(self, count: int) -> tuple[FloatArray, FloatArray]:
        points = self.density.sample_candidates(self.runner.rng, count)
        log_densities = self.compute_log_densities(points)
        return points[:, log_densities > -math.inf], log_densities[log_densities > -math.inf]

    def compute_log_densities(self, points: FloatArray) -> FloatArray:
        with self._charge_work(points.shape[1]):
            return self.density.compute_log_densities(points)

    def compute_slopes(self, points: FloatArray, bases: FloatArray) -> tuple[FloatArray, FloatArray]:
        if self.estimate_slope_work(len(points)) < self.density.work_per_point:
            return super().compute_slopes(points, bases)
        with self._charge_work(points.shape[1]):
            log_densities, gradients = self.density.compute_gradients(points)
        return log_densities, np.vecmat(gradients.T, bases)

    def estimate_slope_work(self, dimension_count: int) -> float:
        """Return the work of a gradient or, if that is less, of forward differences."""
        return min(self.density.work_per_point, (1 + dimension_count) * self.work_per_point)

    def measure_output_pass(self, proposal: StudentTMixture) -> PilotRun:
        points = proposal.sample_points(self.runner.rng, PROBE_POINT_COUNT)
        return PilotRun(self.run_output_pass(points, np.zeros(PROBE_POINT_COUNT), None)[0], is_adaptive=True)

    def run_output_pass(
        self, points: FloatArray, log_proposal_densities: FloatArray, ess_monitor: EssMonitor | None
    ) -> tuple[ParticleFilter, FloatArray]:
        log_weights = self.compute_log_densities(points) - log_proposal_densities
        return self.run_weighted_pass(points, log_weights), log_weights

    def run_weighted_pass(self, points: FloatArray, log_weights: FloatArray) -> ParticleFilter:
        """Return the finished output pass in which `points` have `log_weights`."""
        runner, problem = self.runner, self.runner.problem
        options = runner.make_pass_options(len(log_weights))
        with self._charge_work(len(log_weights)):
            output_pass = self.density.create_output_pass(points, log_weights, options)
        try:
            return runner.run_pass(output_pass)
        finally:
            runner.problem = problem


def create_density_posterior(runner: PassRunner) -> DensityPosterior | None:
    """Return the result of `build_density_posterior`, or None if there is none or it has no parameter.

    Its output passes do not serve predictions, so a run that reports those has none.
    """
    if runner.problem.settings.predictions != "none":
        return None
    try:
        posterior = build_density_posterior(runner)
    except UnsupportedDensityError:
        return None
    return posterior if posterior.density.dimension_count else None


def build_density_posterior(runner: PassRunner) -> DensityPosterior:
    """Return the differentiable posterior of `runner.problem`, or raise `UnsupportedDensityError`.

    The density is zero where the program fails. So if it is zero at typical values of the priors, a particle
    filter runs, to raise any such error.
    """
    density = LogDensity(runner.problem, runner.inputs, runner.options)
    posterior = DensityPosterior(runner, density)
    points = runner.rng.standard_normal((density.dimension_count, ERROR_PROBE_POINT_COUNT))
    if posterior.compute_log_densities(points).min() == -math.inf:
        try:
            runner.run_filter(DEFAULT_PARTICLE_COUNT)
        except InferenceError as error:
            if error.diagnostics[0].code != "zero-weight":
                raise
    return posterior


def _sum_log_densities(states: ChainStates) -> FloatArray:
    """Return the log of the prior times the likelihood of each chain, with -inf for an invalid one."""
    with np.errstate(invalid="ignore"):
        log_priors = states.log_densities.sum(axis=0)
        log_products = states.log_likelihoods + log_priors
        log_densities: FloatArray = np.fmax(log_products, -math.inf)
        return log_densities
