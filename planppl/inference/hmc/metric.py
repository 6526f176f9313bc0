"""The linear map that whitens a posterior, fitted to draws and their gradients.

The fit minimizes the Fisher divergence to a standard Gaussian as the sampler nutpie does. It is
exact for a Gaussian posterior wherever the draws lie, so it needs few of them, and none at equilibrium.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from planppl.ir.prng import FloatArray

# Dimensions up to which the correlations are fitted in the whole space. The cost is cubic in this.
MAX_DENSE_DIMENSIONS = 256
# With more, they are fitted in the span of this many draws and their gradients.
MAX_SPANNING_DRAWS = 32
# Added to the covariances of the scaled draws and gradients, so that both are positive definite.
REGULARIZATION = 1e-6
# A direction is kept if its variance differs from 1 by more than this factor, times the fit's noise.
MIN_VARIANCE_RATIO = 1.2
# Limits on a scale, which keep a degenerate window from ending the adaptation.
MIN_SCALE = 1e-100
MAX_SCALE = 1e100


class Metric(NamedTuple):
    """Maps whitened offsets to coordinates: it stretches along orthonormal `directions`, and then scales."""

    scales: FloatArray  # (dimensions, 1)
    directions: FloatArray  # (dimensions, rank)
    stretches: FloatArray  # (rank, 1)

    @classmethod
    def from_scales(cls, scales: FloatArray) -> Self:
        """Return the diagonal metric with the standard deviations `scales`."""
        return cls(scales[:, None], np.zeros((len(scales), 0)), np.zeros((0, 1)))

    @classmethod
    def from_factor(cls, factor: FloatArray) -> Self:
        """Return the metric whose covariance is `factor` times its transpose."""
        scales = np.linalg.norm(factor, axis=1, keepdims=True)
        directions, stretches, _ = np.linalg.svd(factor / scales)
        return cls(scales, directions, stretches[:, None])

    def _stretch_vectors(self, vectors: FloatArray, stretches: FloatArray) -> FloatArray:
        if not len(stretches):
            return vectors
        components: FloatArray = self.directions.T @ vectors
        components *= stretches - 1.0
        stretched: FloatArray = self.directions @ components
        stretched += vectors
        return stretched

    def unwhiten_offsets(self, whitened: FloatArray) -> FloatArray:
        """Return the offsets in the coordinates that the columns of `whitened` stand for."""
        return self.scales * self._stretch_vectors(whitened, self.stretches)

    def whiten_offsets(self, offsets: FloatArray) -> FloatArray:
        """Return the inverse of `unwhiten_offsets`."""
        return self._stretch_vectors(offsets / self.scales, 1.0 / self.stretches)

    def whiten_gradients(self, gradients: FloatArray) -> FloatArray:
        """Return `gradients` with respect to the whitened offsets."""
        return self._stretch_vectors(self.scales * gradients, self.stretches)

    def apply_covariance(self, gradients: FloatArray) -> FloatArray:
        """Return a new array with the product of the covariance and `gradients`."""
        products = self._stretch_vectors(self.scales * gradients, np.square(self.stretches))
        products *= self.scales
        return products

    def unwhiten_gradients(self, whitened: FloatArray) -> FloatArray:
        """Return the inverse of `whiten_gradients`."""
        return self._stretch_vectors(whitened, 1.0 / self.stretches) / self.scales

    @property
    def log_determinant(self) -> float:
        return float(np.log(self.scales).sum() + np.log(self.stretches).sum())


def _compute_matrix_power(matrix: FloatArray, exponent: float, min_eigenvalue: float) -> FloatArray:
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    factor: FloatArray = eigenvectors * np.maximum(eigenvalues, min_eigenvalue) ** exponent
    product: FloatArray = factor @ eigenvectors.T
    return product


def _fit_covariance(offsets: FloatArray, gradients: FloatArray) -> FloatArray:
    """Return the geometric mean of the covariance of `offsets` and the inverse of that of `gradients`."""
    dimension_count, count = offsets.shape
    ridge = REGULARIZATION * np.eye(dimension_count)
    offset_covariance: FloatArray = offsets @ offsets.T / count + ridge
    gradient_covariance: FloatArray = gradients @ gradients.T / count + ridge
    root = _compute_matrix_power(gradient_covariance, 0.5, REGULARIZATION)
    inverse_root = _compute_matrix_power(gradient_covariance, -0.5, REGULARIZATION)
    middle = _compute_matrix_power(
        np.linalg.multi_dot([root, offset_covariance, root]), 0.5, REGULARIZATION**2
    )
    covariance: FloatArray = np.linalg.multi_dot([inverse_root, middle, inverse_root])
    return covariance


def fit_metric(
    points: FloatArray, gradients: FloatArray, fallback: Metric, is_diagonal: bool = False
) -> Metric:
    """Return the metric for the columns of `points` and `gradients`.

    A dimension in which either is constant keeps its scale in `fallback`.
    """
    offsets = points - points.mean(axis=1, keepdims=True)
    gradients = gradients - gradients.mean(axis=1, keepdims=True)
    with np.errstate(all="ignore"):
        ratios: FloatArray = np.linalg.norm(offsets, axis=1) / np.linalg.norm(gradients, axis=1)
    scales = np.sqrt(ratios)[:, None]
    scales = np.where((scales > MIN_SCALE) & (scales < MAX_SCALE), scales, fallback.scales)
    offsets, gradients = offsets / scales, gradients * scales
    typical_offset = float(np.median(np.abs(offsets).mean(axis=1)))  # far above 1 before the chains converge
    if is_diagonal or not (
        typical_offset > 0.0 and np.abs(offsets).max() + np.abs(gradients).max() < MAX_SCALE**0.5
    ):
        return Metric.from_scales(scales[:, 0])
    offsets, gradients = offsets / typical_offset, gradients / typical_offset

    dimension_count, count = points.shape
    if dimension_count <= MAX_DENSE_DIMENSIONS:
        variances, directions = np.linalg.eigh(_fit_covariance(offsets, gradients))
    else:
        columns = np.linspace(0, count - 1, min(count, MAX_SPANNING_DRAWS)).astype(int)
        spanning_blocks = [offsets[:, columns], gradients[:, columns]]
        spanning_vectors = np.hstack(spanning_blocks)
        basis = np.linalg.qr(spanning_vectors).Q
        covariance = _fit_covariance(basis.T @ offsets, basis.T @ gradients)
        variances, directions = np.linalg.eigh(covariance)
        directions = basis @ directions
    min_ratio = MIN_VARIANCE_RATIO * (1.0 + math.sqrt(len(variances) / count))
    is_kept = (variances > min_ratio) | ((variances < 1.0 / min_ratio) & (variances > 0.0))
    return Metric(scales, directions[:, is_kept], np.sqrt(variances[is_kept])[:, None])


def compute_fisher_divergence(metric: Metric, points: FloatArray, gradients: FloatArray) -> float:
    """Return the mean squared difference between the whitened `gradients` and a standard Gaussian's."""
    residuals: FloatArray = metric.whiten_offsets(points) + metric.whiten_gradients(gradients)
    return float(np.nan_to_num(residuals.var(axis=1).sum(), nan=math.inf))
