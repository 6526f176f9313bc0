"""The interface of an unnormalized log-density that is evaluated at many points at once."""

from abc import ABC, abstractmethod

import numpy as np

from planppl.ir.prng import FloatArray

# Step of a forward difference, in lengths of its direction, which is about a standard deviation.
DIFFERENCE_STEP = 1e-4


class Target(ABC):
    """Defines a target on an unconstrained space. Points have shape (dimensions, count)."""

    @abstractmethod
    def compute_log_densities(self, points: FloatArray) -> FloatArray:
        """Return the log-density at each of `points`, which is -inf outside the support."""

    @abstractmethod
    def sample_prior(self, count: int) -> tuple[FloatArray, FloatArray]:
        """Return up to `count` dispersed points inside the support, and a rough log-density at each."""

    def compute_slopes(self, points: FloatArray, bases: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the log-density at each of `points`, and its derivatives along the columns of a matrix.

        `bases` has shape (count, dimensions, dimensions), and the derivatives (count, dimensions). This
        implementation takes forward differences, and gives 0 for a direction that leaves the support.
        """
        dimension_count, count = points.shape
        offsets = np.zeros((dimension_count, count, 1 + dimension_count))
        offsets[:, :, 1:] = DIFFERENCE_STEP * bases.transpose(1, 0, 2)
        levels = self.compute_offset_log_densities(points, offsets)
        with np.errstate(invalid="ignore"):
            differences = levels[:, 1:] - levels[:, :1]
            slopes = differences / DIFFERENCE_STEP
        return levels[:, 0], np.nan_to_num(slopes, posinf=0.0, neginf=0.0)

    def compute_offset_log_densities(self, points: FloatArray, offsets: FloatArray) -> FloatArray:
        """Return the log-densities at `points` plus `offsets`, of shape (dimensions, count, offset count)."""
        shifted = points[:, :, None] + offsets
        return self.compute_log_densities(shifted.reshape(len(points), -1)).reshape(shifted.shape[1:])
