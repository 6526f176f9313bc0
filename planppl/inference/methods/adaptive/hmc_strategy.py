"""The strategy `hmc`: a group of Hamiltonian chains for each mode, weighted by its evidence.

With several modes, each point belongs to the mode whose Gaussian approximation is highest there, and each
group is confined to the points of its mode. So no mass is counted twice, even where the modes are connected.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planppl.diagnostics import Diagnostic
from planppl.inference.budget.estimates import Estimate, EstimateSequence
from planppl.inference.budget.monte_carlo_error import ASSUMED_ERROR_SD
from planppl.inference.density.errors import UnsupportedDensityError
from planppl.inference.density.log_density import LogDensity
from planppl.inference.hmc.chains import CHAIN_COUNT, ChainGroup
from planppl.inference.hmc.evidence import MAX_LOG_EVIDENCE_ERROR, LogEvidence, estimate_log_evidence
from planppl.inference.hmc.integrator import compute_half_squared_norms
from planppl.inference.hmc.metric import Metric
from planppl.inference.hmc.sampling import measure_mixing, tune_and_sample
from planppl.inference.mcmc.convergence import ChainDiagnostics
from planppl.inference.methods.adaptive.parameter_posterior import DensityPosterior
from planppl.inference.proposals.modes import ModeSearch, select_significant_modes
from planppl.inference.smc.particle_filter import ParticleFilter
from planppl.ir.prng import FloatArray

# Modes that get chains: those above a fraction of the largest mass, up to a count.
MIN_MODE_FRACTION = 1e-3
MAX_MODE_COUNT = 24
# The effective draws of the first estimate. The largest error of 100 means is then about 0.1 sd.
TARGET_ESS = 700
# The work of the NumPy operations in one leapfrog step: a fixed part, and one for each coordinate of a chain.
LEAPFROG_WORK = 1e6
COORDINATE_WORK = 200
# Coordinates in the draws of one group, which bounds their memory.
MAX_STORED_WORDS = 30_000_000
# The fraction of divergent transitions above which they may hide part of the posterior.
MAX_DIVERGENCE_RATE = 0.01


class HmcDiagnostics(ChainDiagnostics):
    """Adds the number of divergent transitions to the object `chains` of the JSON output."""

    divergences: int


class _Modes(NamedTuple):
    """Holds the Gaussian approximations of the modes."""

    centers: FloatArray  # (dimensions, modes)
    metrics: list[Metric]
    levels: FloatArray  # the log density at each center

    def is_in_mode(self, index: int, points: FloatArray) -> NDArray[np.bool_]:
        """Return whether each of `points` belongs to the mode `index`."""
        heights = [
            level - compute_half_squared_norms(metric.whiten_offsets(points - center[:, None]))
            for center, metric, level in zip(self.centers.T, self.metrics, self.levels, strict=True)
        ]
        return np.asarray(np.argmax(heights, axis=0) == index)


def _create_groups(
    density: LogDensity, rng: np.random.Generator, search: ModeSearch | None
) -> list[ChainGroup]:
    """Return a group for each significant mode of `search`, or else one from dispersed starts."""
    log_masses = search.log_masses if search else np.zeros(1)
    indices = select_significant_modes(log_masses, MAX_MODE_COUNT, MIN_MODE_FRACTION)
    if not search or not len(indices):
        return [ChainGroup(density, rng, density.sample_starts(rng, CHAIN_COUNT))]
    searches = search.searches
    metrics = list(map(Metric.from_factor, searches.bases[indices]))
    modes = _Modes(searches.points[:, indices], metrics, searches.levels[indices])
    groups = []
    for index, (center, metric) in enumerate(zip(modes.centers.T, metrics, strict=True)):
        region = partial(modes.is_in_mode, index) if len(metrics) > 1 else None
        group = ChainGroup(density, rng, np.repeat(center[:, None], CHAIN_COUNT, axis=1), metric, region)
        if np.isfinite(group.state.log_densities).all():  # else its center belongs to a higher mode
            groups.append(group)
    return groups or _create_groups(density, rng, None)


class _ModeSample:
    """Holds the draws of `group`, with their diagnostics and the evidence of its mode."""

    def __init__(self, group: ChainGroup, has_budget: Callable[[], bool]) -> None:
        self.group = group
        group.approach_posterior(has_budget)
        self.draws, self.mixing = tune_and_sample(group, has_budget)
        self.evidence = LogEvidence(0.0, 0.0)  # a placeholder, which suffices to allot the draws of one mode
        if group.region:
            self.evidence = estimate_log_evidence(group, self.draws, max_transition_count=0)

    @property
    def length(self) -> int:
        return len(self.draws.log_densities)

    @property
    def max_length(self) -> int:
        return MAX_STORED_WORDS // (CHAIN_COUNT * len(self.draws.points))

    def extend_draws(self, length: float) -> None:
        """Continue the chains to `length` transitions, as far as the memory allows."""
        if (added_count := math.ceil(min(length, self.max_length)) - self.length) > 0:
            self.draws = self.draws.append_draws(self.group.run_window(added_count))
            self.mixing = measure_mixing(self.draws)


class HmcSampler:
    """Samples `posterior` around the modes of `search`, or from dispersed starts if that is None."""

    def __init__(self, posterior: DensityPosterior, search: ModeSearch | None) -> None:
        self.posterior = posterior
        self.runner = runner = posterior.runner
        self.density = density = posterior.density
        self._charged_work = density.used_work
        self._leapfrog_work = LEAPFROG_WORK + COORDINATE_WORK * CHAIN_COUNT * density.dimension_count
        self._groups = _create_groups(density, runner.rng, search)
        self._may_have_missed_modes = search is not None and search.may_have_missed_modes
        self._samples = [_ModeSample(group, self._has_budget) for group in self._groups]
        self._charge_work()

    def _charge_work(self) -> None:
        """Charge the work since the last call."""
        step_total = sum(group.step_total for group in self._groups)
        total_work = self.density.used_work + self._leapfrog_work * step_total
        self.runner.used_work += total_work - self._charged_work
        self._charged_work = total_work

    def _has_budget(self) -> bool:
        self._charge_work()
        return self.runner.remaining_work > 0.0

    @property
    def _mode_weights(self) -> FloatArray:
        log_masses = np.array([sample.evidence.value for sample in self._samples])
        return np.exp(log_masses - np.logaddexp.reduce(log_masses))

    @property
    def sample_count(self) -> int:
        return CHAIN_COUNT * sum(sample.length for sample in self._samples)

    @property
    def ess(self) -> float:
        """The effective draws of the weighted mixture, given the weights."""
        return 1.0 / float(
            np.square(self._mode_weights) @ [1.0 / sample.mixing.ess for sample in self._samples]
        )

    @property
    def has_evidence(self) -> bool:
        errors = np.array([sample.evidence.error for sample in self._samples])
        return bool(np.linalg.norm(self._mode_weights * errors) <= MAX_LOG_EVIDENCE_ERROR)

    def _extend_draws(self, sample_count: float) -> None:
        for sample, weight in zip(self._samples, self._mode_weights, strict=True):
            sample.extend_draws(weight * sample_count / CHAIN_COUNT)
        self._charge_work()

    def extend_samples(self, sample_count: float) -> None:
        """Continue the chains to at least `sample_count` draws in all, and estimate the evidence again."""
        self._extend_draws(sample_count)
        for sample in self._samples:
            sample.evidence = estimate_log_evidence(sample.group, sample.draws, sample.length)
        self._charge_work()

    def _estimate_draw_work(self) -> float:
        """Return the work of one more draw."""
        step_count = float(self._mode_weights @ [group.mean_step_count for group in self._groups])
        return step_count * (self.density.work_per_point + self._leapfrog_work / CHAIN_COUNT)

    def build_diagnostics(self) -> HmcDiagnostics:
        """Return the diagnostics of the draws. A mode with a negligible weight does not count for R-hat."""
        samples, weights = self._samples, self._mode_weights
        return HmcDiagnostics(
            count=CHAIN_COUNT * len(samples),
            samples=self.sample_count,
            acceptance=float(weights @ [sample.draws.acceptance_probabilities.mean() for sample in samples]),
            ess=self.ess,
            r_hat=max(
                sample.mixing.r_hat
                for sample, weight in zip(samples, weights, strict=True)
                if weight >= 0.1 * weights.max()
            ),
            divergences=sum(int(sample.draws.is_divergent.sum()) for sample in samples),
        )

    @property
    def _divergence_rate(self) -> float:
        return float(self._mode_weights @ [sample.draws.is_divergent.mean() for sample in self._samples])

    @property
    def _may_be_biased(self) -> bool:
        return self._may_have_missed_modes or self._divergence_rate > MAX_DIVERGENCE_RATE

    def list_warnings(self) -> list[Diagnostic]:
        """Return the warning `divergent` if so many transitions diverged that the draws may be biased."""
        if self._divergence_rate <= MAX_DIVERGENCE_RATE:
            return []
        message = (
            f"{self._divergence_rate:.1%} of the Hamiltonian transitions diverged, so the chains may have "
            "missed a region of high curvature: use priors that keep the scales away from 0"
        )
        return [Diagnostic("divergent", message, severity="warning")]

    def estimate_error(self) -> float:
        """Return the Monte Carlo error of the worst mean, in posterior standard deviations."""
        weights = self._mode_weights
        errors = np.array([sample.evidence.error for sample in self._samples])
        # An error in a log-mass moves a mean that separates the modes by this many standard deviations.
        weight_variance = float((weights * (1.0 - weights)) @ np.square(errors))
        error_sd = math.sqrt(1.0 / self.ess + weight_variance)
        return max(error_sd, ASSUMED_ERROR_SD) if self._may_be_biased else error_sd

    def run_output_pass(self) -> ParticleFilter:
        """Return the finished pass over the draws, whose log evidence is the sum over the modes."""
        points = np.hstack([sample.draws.flat_points for sample in self._samples])
        counts = np.array([CHAIN_COUNT * sample.length for sample in self._samples])
        log_masses = np.array([sample.evidence.value for sample in self._samples])
        log_weights = np.repeat(log_masses + np.log(counts.sum() / counts), counts)
        return self.posterior.run_weighted_pass(points, log_weights)

    def iterate_estimates(self) -> EstimateSequence:
        """Yield estimates from ever longer chains."""
        draw_work = self._estimate_draw_work()
        # The effective size of a short sample is biased low, so it is measured again halfway.
        if self.ess < 0.5 * TARGET_ESS and self.sample_count * draw_work < self.runner.remaining_work:
            self._extend_draws(2 * self.sample_count)
        sample_count = self.sample_count * TARGET_ESS / self.ess
        sample_count = min(sample_count, self.sample_count + self.runner.remaining_work / draw_work)
        while True:
            self.extend_samples(sample_count)
            diagnostics, mode_count = self.build_diagnostics(), len(self._samples)
            modes = f" around {mode_count:,} modes" if mode_count > 1 else ""
            description = (
                f"{diagnostics['count']:,} Hamiltonian chains made {self.sample_count:,} draws of "
                f"{self.density.dimension_count:,} parameters{modes}"
            )
            max_growth = min(sample.max_length / sample.length for sample in self._samples)
            growth = yield Estimate(
                "hmc",
                description,
                self.run_output_pass(),
                self.estimate_error(),
                work=draw_work * self.sample_count,
                max_growth=0.0 if self._may_be_biased else max_growth,
                warnings=self.list_warnings(),
                details={"chains": diagnostics},
                has_evidence=self.has_evidence,
            )
            sample_count = growth * self.sample_count


def iterate_hmc_estimates(posterior: DensityPosterior, search: ModeSearch | None) -> EstimateSequence:
    """Yield estimates of `posterior`, unless it has no starting point."""
    try:
        sampler = HmcSampler(posterior, search)
    except UnsupportedDensityError:
        return
    yield from sampler.iterate_estimates()
