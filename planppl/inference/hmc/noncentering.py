"""Fits the pseudo-likelihoods of a hierarchical density, which `density.transforms` defines."""

from operator import itemgetter

import numpy as np

from planppl.inference.density.log_density import LogDensity
from planppl.inference.hmc.metric import Metric, compute_fisher_divergence, fit_metric
from planppl.ir.prng import FloatArray

# Points at which the curvature is probed. Its noise comes from the coupling between the coordinates.
PROBE_COUNT = 64
DIFFERENCE_STEP = 1e-5  # in the coordinates, whose conditional standard deviation is at most about 1
# The fraction of a parameter's conditional precision that its data must have to get a pseudo-likelihood.
MIN_PRECISION_FRACTION = 0.02
# Dimensions above which the candidates are compared under diagonal metrics, as a dense one would overfit.
MAX_COMPARED_DIMENSIONS = 40


def _compute_standardization(
    priors: FloatArray, pseudo_likelihoods: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the offset and the squared factor that map each coordinate to its prior's standard form."""
    (locations, scales), (precisions, shifts) = priors, pseudo_likelihoods[..., None]
    shrinkages: FloatArray = 1.0 / (1.0 + precisions * np.square(scales))
    residuals: FloatArray = shifts - precisions * locations
    return scales * shrinkages * residuals, shrinkages


def _estimate_pseudo_likelihoods(
    density: LogDensity, points: FloatArray, rng: np.random.Generator
) -> FloatArray:
    """Return the quadratics that match the mean slope and curvature at `points` of all but each prior."""
    indices = density.hierarchical_indices
    signs = rng.choice([-1.0, 1.0], (len(indices), points.shape[1]))
    shifted_points = points.copy()
    shifted_points[indices] += DIFFERENCE_STEP * signs
    gradients = density.compute_gradients(points, includes_density=False)[1][indices]
    shifted_gradients = density.compute_gradients(shifted_points, includes_density=False)[1][indices]
    curvatures: FloatArray = (gradients - shifted_gradients) * (signs / DIFFERENCE_STEP)

    locations, scales = priors = density.compute_priors(points)
    offsets, shrinkages = _compute_standardization(priors, density.pseudo_likelihoods)
    factors = np.sqrt(shrinkages)
    standardized: FloatArray = offsets + factors * points[indices]
    variances: FloatArray = shrinkages * np.square(scales)  # of the values given the priors, used as weights
    total_variances = variances.sum(axis=1)
    precisions: FloatArray = (curvatures - shrinkages).sum(axis=1) / total_variances
    weighted_slopes: FloatArray = scales * (factors * gradients + shrinkages * standardized)
    weighted_values: FloatArray = variances * (locations + scales * standardized)
    shifts = (weighted_slopes.sum(axis=1) + precisions * weighted_values.sum(axis=1)) / total_variances
    is_informative = precisions * np.square(scales).mean(axis=1) > MIN_PRECISION_FRACTION
    return np.where(is_informative & np.isfinite(precisions + shifts), [precisions, shifts], 0.0)


@np.errstate(all="ignore")
def refit_coordinates(
    density: LogDensity, points: FloatArray, fallback: Metric, rng: np.random.Generator
) -> tuple[FloatArray, Metric]:
    """Choose the pseudo-likelihoods of `density`, and return `points` in the new coordinates with a metric.

    A new fit competes with the present one and with flat ones, since it can be worse than either where the
    data inform a parameter mostly through others.
    """
    indices, priors = density.hierarchical_indices, density.compute_priors(points)
    candidates = [density.pseudo_likelihoods]
    offsets, shrinkages = _compute_standardization(priors, candidates[0])
    standardized: FloatArray = offsets + np.sqrt(shrinkages) * points[indices]
    candidates.append(_estimate_pseudo_likelihoods(density, points[:, -PROBE_COUNT:], rng))
    if candidates[0].any():
        candidates.append(np.zeros_like(candidates[0]))
    fits = []
    for candidate in candidates:
        offsets, shrinkages = _compute_standardization(priors, candidate)
        new_points = points.copy()
        new_points[indices] = (standardized - offsets) / np.sqrt(shrinkages)
        if np.isfinite(new_points).all():
            density.pseudo_likelihoods = candidate
            gradients = density.compute_gradients(new_points, includes_density=False)[1]
            metric = fit_metric(
                new_points, gradients, fallback, is_diagonal=len(points) > MAX_COMPARED_DIMENSIONS
            )
            fits.append(
                (compute_fisher_divergence(metric, new_points, gradients), candidate, new_points, gradients)
            )
    _, density.pseudo_likelihoods, points, gradients = min(fits, key=itemgetter(0))
    return points, fit_metric(points, gradients, fallback)
