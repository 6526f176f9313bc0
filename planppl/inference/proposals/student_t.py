"""Multivariate Student-t distributions and their mixtures, fitted to weighted points.

An array of points has shape (dimensions, points).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planppl.inference.execution.weights import compute_ess
from planppl.ir.prng import FloatArray

# Effective points per dimension, below which the correlations are too noisy and are shrunk towards zero.
MIN_ESS_PER_DIMENSION = 10
# Shrinkage that is always applied, as a fraction, so that the correlation matrix is positive definite.
MIN_SHRINKAGE = 1e-10
# Gain in mean log-density, in nats, that a split must achieve. It trades missed modes against spurious ones.
MIN_SPLIT_LOG_DENSITY_GAIN = 0.15
# Dimensions above which a fit has one component, since the points needed per cluster grow with them.
MAX_CLUSTERING_DIMENSIONS = 16
# Consecutive weak splits that are explored, since the first split through many modes gains little.
MAX_WEAK_SPLITS = 2
# Fraction of the variance that a strong split explains. A split of one Gaussian explains 2 / pi = 0.64.
STRONG_SPLIT_VARIANCE_FRACTION = 0.72
# Weight relative to the largest, at or below which a point is negligible and is left out of a mixture fit.
MIN_RELATIVE_WEIGHT = 1e-12
# Fraction of the total weight, at or below which a cluster is not split. It bounds the number of components.
MIN_SPLIT_WEIGHT = 0.02
# Fraction of a fitted mixture's weight that its components share equally, so that a light one is not lost.
UNIFORM_WEIGHT_FRACTION = 0.3
# Points from which a sample is balanced. That changes the distribution of each by about the inverse fraction.
MIN_BALANCED_POINTS_PER_DIMENSION = 25
# The fit to a prior.
PRIOR_CLIP_QUANTILES = (0.01, 0.99)  # so that a heavy-tailed prior's outliers do not set its scale
PRIOR_DEGREES_OF_FREEDOM = 3.0  # heavy tails, which cover what the clipping removes


class MultivariateStudentT:
    """Defines a Student-t at `mean`, whose scale matrix is `scale_factor` times its transpose."""

    def __init__(
        self, mean: FloatArray, scale_factor: FloatArray, degrees_of_freedom: float | None = None
    ) -> None:
        self.dimension_count = len(mean)
        self.degrees_of_freedom = degrees_of_freedom or 4.0 + 2.0 * self.dimension_count
        self.mean = mean
        self.scale_factor = scale_factor
        # Scaling the rows keeps the inverse accurate, whatever the units of the dimensions.
        self.marginal_scales = np.hypot.reduce(scale_factor, axis=1, keepdims=True, initial=0.0)
        correlation_factor = scale_factor / self.marginal_scales
        self._inverse_factor = np.linalg.inv(correlation_factor) / self.marginal_scales.T

        half_dimensions = 0.5 * self.dimension_count
        self.log_peak_density = (
            math.lgamma(0.5 * self.degrees_of_freedom + half_dimensions)
            - math.lgamma(0.5 * self.degrees_of_freedom)
            - half_dimensions * math.log(math.pi * self.degrees_of_freedom)
            - float(np.linalg.slogdet(correlation_factor).logabsdet + np.log(self.marginal_scales).sum())
        )

    @staticmethod
    def fit_to_points(
        points: FloatArray, weights: FloatArray | None = None, degrees_of_freedom: float | None = None
    ) -> MultivariateStudentT:
        """Return a Student-t whose scale matrix is the covariance of `points`, so it is wider than them."""
        dimension_count, point_count = points.shape
        weights = np.full(point_count, 1.0 / point_count) if weights is None else weights / weights.sum()
        mean = points @ weights
        offsets = points - mean[:, None]
        # Dividing by the range keeps the squares from overflowing.
        ranges = np.maximum(np.abs(offsets).max(axis=1, initial=0.0), 1e-300)[:, None]
        deviations = ranges * np.sqrt(np.square(offsets / ranges) @ weights)[:, None]
        marginal_scales = np.maximum(deviations, 1e-12 * np.abs(mean)[:, None] + 1e-300)
        scores = offsets / marginal_scales

        dimensions_per_ess = dimension_count * float(np.square(weights).sum())
        shrinkage = min(max(dimensions_per_ess - 1.0 / MIN_ESS_PER_DIMENSION, MIN_SHRINKAGE), 1.0)
        correlations = (1.0 - shrinkage) * (scores * weights) @ scores.T
        np.fill_diagonal(correlations, 1.0)
        scale_factor = marginal_scales * np.linalg.cholesky(correlations)
        return MultivariateStudentT(mean, scale_factor, degrees_of_freedom)

    def inflate_scale(self, factor: float) -> MultivariateStudentT:
        """Return a copy that is `factor` times as wide."""
        return MultivariateStudentT(self.mean, factor * self.scale_factor, self.degrees_of_freedom)

    def interpolate_towards(self, other: MultivariateStudentT, fraction: float) -> MultivariateStudentT:
        """Return the Student-t whose natural Gaussian parameters are `fraction` of the way to `other`."""
        weighted_fits = (math.sqrt(1.0 - fraction), self), (math.sqrt(fraction), other)
        # In the whitened coordinates of `other`, the mean solves a least-squares problem.
        design = np.vstack(
            [weight * fit._inverse_factor @ other.scale_factor for weight, fit in weighted_fits]
        )
        targets = np.vstack(
            [-weight * fit.whiten_points(other.mean[:, None]) for weight, fit in weighted_fits]
        )
        orthogonal, triangular = np.linalg.qr(design)
        scale_factor = other.scale_factor @ np.linalg.inv(triangular)
        mean = other.mean + (scale_factor @ orthogonal.T @ targets)[:, 0]
        return MultivariateStudentT(mean, scale_factor, self.degrees_of_freedom)

    def whiten_points(self, points: FloatArray) -> FloatArray:
        """Return the coordinates of `points` relative to the mean, along the columns of the scale factor."""
        offsets = points - self.mean[:, None]
        whitened: FloatArray = self._inverse_factor @ offsets
        return whitened

    def _unwhiten_points(self, whitened: FloatArray) -> FloatArray:
        offsets = self.scale_factor @ whitened
        points: FloatArray = self.mean[:, None] + offsets
        return points

    def compute_squared_mahalanobis(self, points: FloatArray) -> FloatArray:
        """Return the squared Mahalanobis distance of each of `points` from the mean."""
        return np.asarray(np.square(self.whiten_points(points)).sum(axis=0))

    def compute_log_density(self, points: FloatArray) -> FloatArray:
        """Return the normalized log-density at each of `points`."""
        log_bases = np.log1p(self.compute_squared_mahalanobis(points) / self.degrees_of_freedom)
        exponent = 0.5 * (self.degrees_of_freedom + self.dimension_count)
        return np.asarray(self.log_peak_density - exponent * log_bases)

    def sample_points(self, rng: np.random.Generator, count: int, is_balanced: bool = False) -> FloatArray:
        """Return `count` samples, which are independent unless `is_balanced`.

        A large balanced sample comes from Gaussian scores whose own mean and covariance are exact. That
        removes most of the Monte Carlo error of a mean or a variance under a similar target.
        """
        scales = np.sqrt(self.degrees_of_freedom / rng.chisquare(self.degrees_of_freedom, count))
        scores = rng.standard_normal((self.dimension_count, count))
        if is_balanced and count >= MIN_BALANCED_POINTS_PER_DIMENSION * (self.dimension_count + 1):
            scores -= scores.mean(axis=1, keepdims=True)
            scores = np.linalg.solve(np.linalg.cholesky(scores @ scores.T / count), scores)
        return self._unwhiten_points(scores * scales)

    def propose_crank_nicolson(
        self, rng: np.random.Generator, points: FloatArray, step_size: float
    ) -> FloatArray:
        """Return a preconditioned Crank-Nicolson step from `points`. It leaves this distribution invariant.

        At the largest `step_size`, 1, the step depends on a point only through its Mahalanobis distance.
        """
        whitened = self.whiten_points(points)
        chi_squares = rng.chisquare(self.degrees_of_freedom + self.dimension_count, points.shape[1])
        scales = np.sqrt((self.degrees_of_freedom + np.square(whitened).sum(axis=0)) / chi_squares)
        noise = step_size * scales * rng.standard_normal(whitened.shape)
        return self._unwhiten_points(math.sqrt(1.0 - step_size**2) * whitened + noise)


class StudentTMixture:
    """Mixes `components` in proportion to `mixture_weights`, which are equal by default."""

    def __init__(
        self, components: Sequence[MultivariateStudentT], mixture_weights: Sequence[float] = ()
    ) -> None:
        self.components = components
        self.mixture_weights = np.array(mixture_weights or [1.0] * len(components))
        self.mixture_weights /= self.mixture_weights.sum()

    @staticmethod
    def from_mixtures(mixtures: Sequence[StudentTMixture], weights: Sequence[float]) -> StudentTMixture:
        """Return the flattened mixture of `mixtures` in proportion to `weights`."""
        return StudentTMixture(
            [*mixture.components for mixture in mixtures],
            [*(weight * mixture.mixture_weights) for mixture, weight in zip(mixtures, weights, strict=True)],
        )

    @staticmethod
    def fit_to_points(
        points: FloatArray, weights: FloatArray, degrees_of_freedom: float | None = None
    ) -> StudentTMixture:
        """Return a mixture with a component for each well-separated cluster of the weighted `points`."""
        is_significant = weights > MIN_RELATIVE_WEIGHT * weights.max()
        points, weights = points[:, is_significant], weights[is_significant] / weights.sum()
        weak_split_limit = MAX_WEAK_SPLITS if len(points) <= MAX_CLUSTERING_DIMENSIONS else 0
        _, clusters = _find_clusters(points, weights, degrees_of_freedom, weak_split_limit)
        masses = np.array([cluster.weight for cluster in clusters])
        return StudentTMixture.from_masses([cluster.distribution for cluster in clusters], masses)

    @staticmethod
    def from_masses(components: Sequence[MultivariateStudentT], masses: FloatArray) -> StudentTMixture:
        """Return a mixture that weights `components` mostly in proportion to `masses`, and partly equally."""
        weights = (1.0 - UNIFORM_WEIGHT_FRACTION) * masses / masses.sum()
        return StudentTMixture(components, list(weights + UNIFORM_WEIGHT_FRACTION / len(components)))

    def inflate_scale(self, factor: float) -> StudentTMixture:
        """Return a copy whose components are `factor` times as wide."""
        components = [component.inflate_scale(factor) for component in self.components]
        return StudentTMixture(components, list(self.mixture_weights))

    def compute_log_density(self, points: FloatArray) -> FloatArray:
        """Return the normalized log-density at each of `points`."""
        terms, log_scales = self._compute_terms(points)
        totals = terms.sum(axis=0)
        log_totals: FloatArray = np.log(totals)
        return log_scales + log_totals

    def compute_responsibilities(self, points: FloatArray) -> FloatArray:
        """Return the probability that each of `points` came from each component, with a row per component."""
        terms = self._compute_terms(points)[0]
        totals: FloatArray = terms.sum(axis=0)
        return terms / totals

    def _compute_terms(self, points: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return each component's weighted density at `points` over a scale by point, and the log scales."""
        log_densities = np.array([component.compute_log_density(points) for component in self.components])
        maxima = log_densities.max(axis=0)
        return self.mixture_weights[:, None] * np.exp(log_densities - maxima), maxima

    def sample_by_component(
        self, rng: np.random.Generator, count: int, is_balanced: bool = False
    ) -> list[FloatArray]:
        """Return `count` samples by systematic allocation, as an array for each component that gets any."""
        ends = (np.cumsum(self.mixture_weights) * count + rng.random()).astype(int).clip(max=count)
        ends[-1] = count
        return [
            component.sample_points(rng, sample_count, is_balanced)
            for component, sample_count in zip(self.components, np.diff(ends, prepend=0), strict=True)
            if sample_count
        ]

    def sample_points(self, rng: np.random.Generator, count: int, is_balanced: bool = False) -> FloatArray:
        """Return `count` samples, ordered by component. See `MultivariateStudentT.sample_points`."""
        return np.hstack(self.sample_by_component(rng, count, is_balanced))


def fit_prior(prior_points: FloatArray) -> MultivariateStudentT:
    """Return a heavy-tailed fit to `prior_points`, which is the widest component of a defensive mixture."""
    bounds = np.quantile(prior_points, PRIOR_CLIP_QUANTILES, axis=1, keepdims=True)
    return MultivariateStudentT.fit_to_points(np.clip(prior_points, *bounds), None, PRIOR_DEGREES_OF_FREEDOM)


class _Cluster(NamedTuple):
    """Pairs the fit to a cluster's points with their total weight."""

    distribution: MultivariateStudentT
    weight: float


def _find_clusters(
    points: FloatArray, weights: FloatArray, degrees_of_freedom: float | None, weak_split_limit: int
) -> tuple[float, list[_Cluster]]:
    """Cluster `points` by recursive bisection. Return the penalized log-likelihood and the clusters.

    Both sides of a split are split further before it is scored. The recursion stops after `weak_split_limit`
    consecutive splits that do little better than one through a Gaussian.
    """
    distribution = MultivariateStudentT.fit_to_points(points, weights, degrees_of_freedom)
    total_weight, dimension_count = float(weights.sum()), len(points)
    # The small-sample AIC penalty of a Gaussian, per effective point.
    residual_ess = max(compute_ess(weights) - dimension_count - 2, 1.0)
    penalty = dimension_count * (dimension_count + 3) / (2.0 * residual_ess)
    log_likelihood = float(weights @ distribution.compute_log_density(points))
    score = log_likelihood + total_weight * (math.log(total_weight) - penalty)
    min_cluster_ess = 4 + 2 * dimension_count
    if weak_split_limit and total_weight > MIN_SPLIT_WEIGHT and len(weights) >= 2 * min_cluster_ess:
        # The square root flattens the weights, so that a light cluster can be split off.
        explained_fraction, is_left = _find_best_split(points, np.sqrt(weights), min_cluster_ess)
        if explained_fraction:
            is_strong = explained_fraction > STRONG_SPLIT_VARIANCE_FRACTION
            remaining_limit = MAX_WEAK_SPLITS if is_strong else weak_split_limit - 1
            (left_score, left_clusters), (right_score, right_clusters) = (
                _find_clusters(points[:, side], weights[side], degrees_of_freedom, remaining_limit)
                for side in (is_left, ~is_left)
            )
            split_score = left_score + right_score - total_weight * MIN_SPLIT_LOG_DENSITY_GAIN
            if split_score > score:
                return split_score, left_clusters + right_clusters
    return score, [_Cluster(distribution, total_weight)]


def _find_best_split(
    points: FloatArray, weights: FloatArray, min_ess: float
) -> tuple[float, NDArray[np.bool_]]:
    """Find the threshold on a coordinate or principal axis that explains most of the variance along it.

    Return the explained fraction, and the mask of the points at or below the threshold. Each side must have
    an ESS above `min_ess`; the fraction is 0 if no threshold allows that.
    """
    weights = weights / weights.sum()
    distribution = MultivariateStudentT.fit_to_points(points, weights)
    scores = (points - distribution.mean[:, None]) / distribution.marginal_scales
    principal_axes = np.linalg.eigh((scores * weights) @ scores.T)[1]
    projections = np.vstack([scores, principal_axes.T @ scores]) if len(points) > 1 else scores
    order = np.argsort(projections, axis=1)
    sorted_weights = weights[order]
    sorted_projections = np.take_along_axis(projections, order, axis=1)
    left_weights, left_squared_weights, left_sums = (
        np.cumsum(terms, axis=1)[:, :-1]
        for terms in (sorted_weights, sorted_weights**2, sorted_weights * sorted_projections)
    )
    has_left_ess = left_weights**2 > min_ess * left_squared_weights
    has_right_ess = (1 - left_weights) ** 2 > min_ess * (weights @ weights - left_squared_weights)
    with np.errstate(all="ignore"):
        variances = (projections**2 @ weights)[:, None]
        explained = left_sums**2 / (left_weights * (1 - left_weights) * variances)
    explained[~(has_left_ess & has_right_ess & (explained < 1.001))] = 0.0  # above 1 is rounding error
    axis_index, last_rank = np.unravel_index(explained.argmax(), explained.shape)
    return float(explained[axis_index, last_rank]), np.argsort(order[axis_index]) <= last_rank
