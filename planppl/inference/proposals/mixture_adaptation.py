"""Improves a mixture proposal from its own weighted samples, by population Monte Carlo.

A refit is one step of expectation-maximization on the importance weights (Cappé, Douc, Guillin, Marin and
Robert, 2008). Where a few points have large weights, it also adds a component around them.
"""

import numpy as np

from planppl.inference.execution.weights import compute_ess, find_inverse_temperature
from planppl.inference.proposals.pareto import estimate_effective_draws
from planppl.inference.proposals.student_t import MultivariateStudentT, StudentTMixture
from planppl.inference.proposals.target import Target
from planppl.ir.prng import FloatArray
from planppl.runtime.particle_batch import compute_relative_weights

# Effective draws per sample.
TARGET_EFFICIENCY = 0.5  # from which a proposal is not refitted
# Rounds of sampling and refitting.
MIN_ROUND_LIMIT = 6
MAX_ROUND_LIMIT = 24  # for a target so cheap that a curved ridge can get many components
MAX_STALLED_ROUNDS = 4  # in a row, that do not improve on the best proposal
MIN_GAIN_FACTOR = 1.1  # on the effective draws, which counts as an improvement
# Efficiency from which one stalled round ends the adaptation.
ACCEPTABLE_EFFICIENCY = 0.25

# A widened copy of the mixture covers tails that are heavier than the fit's.
TAIL_WEIGHT = 0.15
TAIL_DEGREES_OF_FREEDOM = 3.0
# Effective points that tempering retains for a fit: a base count, and more for each dimension.
BASE_FIT_ESS = 12
FIT_ESS_PER_DIMENSION = 3
# Fraction of the total mass that an added component starts with.
NEW_COMPONENT_MASS = 0.15


def add_heavy_tails(mixture: StudentTMixture) -> StudentTMixture:
    """Return `mixture`, mixed with a copy that is wider and has heavier tails."""
    scale = 1.0 + 1.0 / mixture.components[0].dimension_count
    components = [
        MultivariateStudentT(component.mean, scale * component.scale_factor, TAIL_DEGREES_OF_FREEDOM)
        for component in mixture.components
    ]
    tails = StudentTMixture(components, list(mixture.mixture_weights))
    return StudentTMixture.from_mixtures([mixture, tails], [1.0 - TAIL_WEIGHT, TAIL_WEIGHT])


def adapt_mixture(
    target: Target, mixture: StudentTMixture, rng: np.random.Generator, sample_count: int, round_limit: float
) -> tuple[StudentTMixture, float]:
    """Refit `mixture` to `target` in up to about `round_limit` rounds of `sample_count` points.

    Return the best fit, and its effective draws per point.
    """
    best_mixture, best_efficiency, stalled_count = mixture, 0.0, 0
    for _ in range(int(min(max(round_limit, MIN_ROUND_LIMIT), MAX_ROUND_LIMIT))):
        proposal = add_heavy_tails(mixture)
        points = proposal.sample_points(rng, sample_count)
        log_weights = target.compute_log_densities(points) - proposal.compute_log_density(points)
        efficiency = estimate_effective_draws(log_weights) / sample_count
        stalled_count = 0 if efficiency > MIN_GAIN_FACTOR * best_efficiency else stalled_count + 1
        if efficiency > best_efficiency:
            best_mixture, best_efficiency = mixture, efficiency
        stall_limit = MAX_STALLED_ROUNDS if best_efficiency < ACCEPTABLE_EFFICIENCY else 1
        if not 0.0 < efficiency < TARGET_EFFICIENCY or stalled_count >= stall_limit:
            break
        mixture = refit_mixture(mixture, points, log_weights)
    return best_mixture, best_efficiency


def refit_mixture(mixture: StudentTMixture, points: FloatArray, log_weights: FloatArray) -> StudentTMixture:
    """Return `mixture`, moved towards `points` with the importance weights `exp(log_weights)`."""
    weights = _temper_weights(log_weights, len(points))
    # The squared weights mark where the proposal is too thin.
    new_component = MultivariateStudentT.fit_to_points(
        points, _temper_weights(2.0 * log_weights, len(points))
    )
    mixture = StudentTMixture.from_mixtures(
        [mixture, StudentTMixture([new_component])], [1.0 - NEW_COMPONENT_MASS, NEW_COMPONENT_MASS]
    )
    memberships = mixture.compute_responsibilities(points) * weights
    components = [
        _update_component(component, points, component_weights)
        for component, component_weights in zip(mixture.components, memberships, strict=True)
    ]
    return StudentTMixture.from_masses(components, memberships.sum(axis=1))


def _temper_weights(log_weights: FloatArray, dimension_count: int) -> FloatArray:
    """Return `exp(log_weights)`, normalized, and raised to a power <= 1 that leaves enough ESS for a fit."""
    target_ess = BASE_FIT_ESS + FIT_ESS_PER_DIMENSION * dimension_count
    ess_fraction = min(target_ess / np.count_nonzero(log_weights > -np.inf), 0.5)
    weights = compute_relative_weights(find_inverse_temperature(log_weights, ess_fraction) * log_weights)[0]
    return np.asarray(weights / weights.sum())


def _update_component(
    component: MultivariateStudentT, points: FloatArray, weights: FloatArray
) -> MultivariateStudentT:
    """Return the fit to the weighted `points`, shrunk towards `component` as far as their noise requires."""
    dimension_count = len(points)
    if weights.sum() < 1e-12:
        return component
    is_used = weights > 0.0
    whitened, weights = component.whiten_points(points[:, is_used]), weights[is_used] / weights.sum()
    ess = compute_ess(weights)
    mean = whitened @ weights
    offsets = whitened - mean[:, None]
    fraction = ess / (ess + 2.0 + 2.0 * dimension_count)
    covariance = fraction * (offsets * weights) @ offsets.T + (1.0 - fraction) * np.eye(dimension_count)
    return MultivariateStudentT(
        component.mean + component.scale_factor @ (fraction * mean),
        component.scale_factor @ np.linalg.cholesky(covariance),
    )
