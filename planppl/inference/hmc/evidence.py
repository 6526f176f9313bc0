"""Estimates the integral of a density from its chains, by bridge sampling to a Gaussian fit.

Where the two overlap too little, annealed importance sampling runs between them in both directions, and the
same estimator combines its weights (Neal, 2001; Shirts et al., 2003).
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from planppl.inference.hmc.chains import CHAIN_COUNT, ChainGroup, Draws
from planppl.inference.hmc.integrator import compute_half_squared_norms, evaluate_state, run_transition
from planppl.inference.hmc.metric import Metric
from planppl.inference.mcmc.bridge_sampling import solve_bridge_equation
from planppl.ir.prng import FloatArray

MAX_BRIDGE_SAMPLES = 1024  # from each side
MAX_CENTERING_SAMPLES = 128  # whose gradients refine the Gaussian's mean
# The error in nats above which annealing is tried, and above which there is no estimate.
MAX_BRIDGE_ERROR = 0.25
MAX_LOG_EVIDENCE_ERROR = 0.75
# Temperatures for each unit of variance of the log-ratio, which leaves the log-weights a variance of about 1.
TEMPERATURES_PER_VARIANCE = 1.5
MIN_TEMPERATURE_COUNT = 16


class LogEvidence(NamedTuple):
    """Holds an estimate and its standard error, in nats."""

    value: float
    error: float


class _Gaussian(NamedTuple):
    center: FloatArray  # (dimensions, 1)
    metric: Metric

    def sample_points(self, rng: np.random.Generator, count: int) -> FloatArray:
        return self.center + self.metric.unwhiten_offsets(rng.standard_normal((len(self.center), count)))

    def compute_gradients(self, points: FloatArray) -> tuple[FloatArray, FloatArray]:
        whitened = self.metric.whiten_offsets(points - self.center)
        log_constant = self.metric.log_determinant + 0.5 * len(points) * math.log(math.tau)
        return -log_constant - compute_half_squared_norms(whitened), -self.metric.unwhiten_gradients(whitened)


def _compute_log_ratios(group: ChainGroup, gaussian: _Gaussian, points: FloatArray) -> FloatArray:
    log_densities = group.density.compute_log_densities(points)
    if group.region:
        log_densities[~group.region(points)] = -math.inf
    return log_densities - gaussian.compute_gradients(points)[0]


def _fit_gaussian(group: ChainGroup, draws: Draws, points: FloatArray) -> _Gaussian:
    """Return a Gaussian with the metric of `group`, centered on `points`."""
    if draws.is_outside_support.any():  # a gradient has mean zero only if the density has no edge
        return _Gaussian(points.mean(axis=1, keepdims=True), group.metric)
    # The gradients are a control variate, whose noise cancels that of the mean of the same points.
    subset = points[:, :: math.ceil(points.shape[1] / MAX_CENTERING_SAMPLES)]
    gradient = group.compute_gradients(subset, False)[1].mean(axis=1, keepdims=True)
    correction = group.metric.apply_covariance(gradient)
    return _Gaussian(subset.mean(axis=1, keepdims=True) + correction, group.metric)


def _anneal_points(
    group: ChainGroup, gaussian: _Gaussian, points: FloatArray, exponents: FloatArray
) -> FloatArray:
    """Move `points` through the density to each of `exponents`, and return their integrated log-ratios."""

    def compute_gradients(
        exponent: float, points: FloatArray, includes_density: bool
    ) -> tuple[FloatArray, FloatArray]:
        target, reference = (
            group.compute_gradients(points, includes_density),
            gaussian.compute_gradients(points),
        )
        return (
            exponent * target[0] + (1.0 - exponent) * reference[0],
            exponent * target[1] + (1.0 - exponent) * reference[1],
        )

    log_ratios = _compute_log_ratios(group, gaussian, points)
    for exponent in exponents:
        function = partial(compute_gradients, float(exponent))
        state = evaluate_state(function, points)
        points = run_transition(function, state, group.metric, *group.choose_steps(), group.rng).state.points
        log_ratios += _compute_log_ratios(group, gaussian, points)
    return log_ratios / (len(exponents) + 1)


def _combine_log_ratios(target_log_ratios: FloatArray, proposal_log_ratios: FloatArray) -> LogEvidence:
    value, overlap = solve_bridge_equation(target_log_ratios, proposal_log_ratios)
    # Bennett's variance, with a floor since the draws of a chain are not independent.
    count = len(target_log_ratios)
    return LogEvidence(value, math.sqrt(max(1.0 / max(overlap, 1e-6) - 2.0 / count, 0.1 / count)))


def estimate_log_evidence(group: ChainGroup, draws: Draws, max_transition_count: int) -> LogEvidence:
    """Return the log integral of the density of `group`, in up to `max_transition_count` more transitions."""
    half_length = len(draws.log_densities) // 2
    fitted_points, points = np.hsplit(draws.flat_points, [half_length * CHAIN_COUNT])
    gaussian = _fit_gaussian(group, draws, fitted_points)
    stride = math.ceil(points.shape[1] / MAX_BRIDGE_SAMPLES) | 1  # odd, so that it reaches every chain
    log_densities = draws.log_densities[half_length:].ravel()
    target_log_ratios = log_densities[::stride] - gaussian.compute_gradients(points[:, ::stride])[0]
    proposal_points = gaussian.sample_points(group.rng, len(target_log_ratios))
    estimate = _combine_log_ratios(target_log_ratios, _compute_log_ratios(group, gaussian, proposal_points))
    temperature_count = TEMPERATURES_PER_VARIANCE * float(target_log_ratios.var())
    temperature_count = min(max(temperature_count, MIN_TEMPERATURE_COUNT), max_transition_count / 2)
    if estimate.error <= MAX_BRIDGE_ERROR or temperature_count < MIN_TEMPERATURE_COUNT:
        return estimate
    exponents = np.linspace(0.0, 1.0, int(temperature_count) + 2)[1:-1]
    annealed = _combine_log_ratios(
        _anneal_points(group, gaussian, group.state.points, exponents[::-1]),
        _anneal_points(group, gaussian, gaussian.sample_points(group.rng, CHAIN_COUNT), exponents),
    )
    return annealed if annealed.error < estimate.error else estimate
