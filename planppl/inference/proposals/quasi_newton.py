"""Maximizes a log-density from many starting points at once, by the BFGS method.

Each search has a *basis*: a matrix whose product with its own transpose approximates the inverse of the
negative Hessian. Slopes and steps are measured along its columns, so they do not depend on the units of the
parameters. An iteration evaluates the target once, at one trial step of each search.
"""

from copy import copy

import numpy as np
from numpy.typing import NDArray

from planppl.inference.proposals.target import Target
from planppl.ir.prng import FloatArray

# A step is at most as long as its search's radius.
RADIUS_GROWTH_FACTOR = 3.0  # on the length of a successful step
MIN_BACKTRACKING_FACTOR = 0.1  # on the length of a failed step; an interpolation may give up to 0.5
MAX_FAILURE_COUNT = 8  # in a row, after which a search ends, as it does at a boundary of the support
# Fraction of its slope that a step may leave. After a step that leaves more, the next one is stretched.
MAX_REMAINING_SLOPE = 0.35
STRETCH_FACTOR = 2.0
MAX_STRETCH = 8.0
# Difference between the gain of a step and that along a parabola, relative to its largest rate of gain, from
# which its mean curvature is misleading and does not update the basis.
MAX_QUADRATIC_MISFIT = 0.25
# Least curvature that an update accepts, relative to the one that the basis assumes (Powell's damping).
MIN_CURVATURE_RATIO = 0.02
# Limits on a basis.
MIN_LOG_VOLUME = -10.0  # per dimension, once its rows have unit length
MIN_RELATIVE_LENGTH = 1e-14  # of a row, relative to its coordinate
MAX_CURVATURE = 1e100
# Gain of an iteration, in nats, up to which it may be the last one.
MAX_FINAL_GAIN = 0.5
# Iterations of one call of `climb`: a base count, and more for each dimension.
BASE_ITERATION_LIMIT = 80
ITERATION_LIMIT_PER_DIMENSION = 4

# A search is abandoned if it would need many more iterations, at its recent rate, to come near the best.
PROGRESS_WINDOW = 8  # iterations over which the rate is measured
MAX_CATCH_UP_WINDOWS = 8
MAX_LEVEL_DEFICIT = 20.0  # in nats, plus one per dimension, up to which a mode may have a significant mass

# Two searches are at different modes if the log-density between them is this many nats below both.
MIN_VALLEY_DEPTH = 0.3
VALLEY_FRACTIONS = (0.21, 0.5, 0.83)  # of the way; they are uneven, so as not to land on periodic peaks
# Step of the differences of slopes that give a Hessian, in lengths of a basis vector.
HESSIAN_STEP = 0.05
# Range of the curvatures along a basis. Outside it they are unreliable, so the basis is measured again.
MIN_CURVATURE = 1e-3
ACCURATE_CURVATURE_RATIO = 10.0
MAX_HESSIAN_ROUNDS = 4


class SearchBatch:
    """Holds a search from each of `points`, whose log-densities are roughly `levels`.

    `scales` has a rough length for each dimension. A search ends when its quadratic model predicts a further
    gain of under `tolerance` nats.
    """

    def __init__(
        self, target: Target, points: FloatArray, levels: FloatArray, scales: FloatArray, tolerance: float
    ) -> None:
        self.target = target
        self.tolerance = tolerance
        self.points = points.copy()  # (dimensions, searches)
        self.start_counts = np.ones(len(levels), int)  # of the searches that have merged into each
        self.scales = scales
        self.bases = np.tile(np.diag(scales), (len(levels), 1, 1))
        exact_levels, self.slopes = target.compute_slopes(self.points, self.bases)
        self.levels = np.where(np.isfinite(exact_levels), exact_levels, levels)

    @np.errstate(all="ignore")  # a step may overflow far from a mode
    def converge(self) -> None:
        """Run the searches to distinct local maxima, and leave those that may matter, best first.

        BFGS can stop early with a basis that is too small, so each basis is then replaced by a measured one.
        """
        is_active = np.ones(len(self.levels), bool)
        for _ in range(MAX_HESSIAN_ROUNDS):
            self._climb(np.flatnonzero(is_active))
            is_active = self._merge_searches(is_active)
            indices = np.flatnonzero(is_active)
            if not len(indices):
                break
            is_active[indices] = ~self._measure_curvatures(indices) | self._can_improve(indices)
            if not is_active.any():
                break
        self._merge_searches(is_active)

    def _can_improve(self, indices: NDArray[np.intp]) -> NDArray[np.bool_]:
        return np.asarray(np.linalg.norm(self.slopes[indices], axis=1) > (2.0 * self.tolerance) ** 0.5)

    def _transform_bases(self, indices: NDArray[np.intp], matrices: FloatArray) -> None:
        """Multiply the bases at `indices` by `matrices`, and express the slopes along the new columns.

        A basis is left unchanged if it would overflow or become singular, as it may at a discontinuity.
        """
        bases, slopes = self.bases[indices] @ matrices, np.vecmat(self.slopes[indices], matrices)
        row_lengths = np.linalg.norm(bases, axis=2, keepdims=True)
        unit_rows = np.nan_to_num(bases / row_lengths)
        log_volumes = np.linalg.slogdet(unit_rows).logabsdet
        is_valid = (log_volumes > MIN_LOG_VOLUME * len(self.points)) & np.isfinite(slopes).all(axis=1)
        magnitudes = np.abs(self.points[:, indices].T)
        min_lengths = MIN_RELATIVE_LENGTH * magnitudes
        is_valid &= (row_lengths[..., 0] > min_lengths).all(axis=1)
        self.bases[indices[is_valid]], self.slopes[indices[is_valid]] = bases[is_valid], slopes[is_valid]

    def _climb(self, indices: NDArray[np.intp]) -> None:
        """Iterate the searches at `indices` until each has converged or been abandoned."""
        dimension_count, history = len(self.points), [self.levels.copy()]
        radii = np.ones(len(self.levels))  # the longest steps, in units of `scales`
        stretches = np.ones(len(self.levels))  # factors on the quasi-Newton steps
        failure_counts = np.zeros(len(self.levels), int)
        for _ in range(BASE_ITERATION_LIMIT + ITERATION_LIMIT_PER_DIMENSION * dimension_count):
            # A large gain may have left the basis too small, so one more step tests it.
            is_active = self.levels - history[max(len(history) - 2, 0)] > MAX_FINAL_GAIN
            is_active[indices] |= self._can_improve(indices)
            is_active &= failure_counts < MAX_FAILURE_COUNT
            if len(history) > PROGRESS_WINDOW:
                gains = self.levels - history[-1 - PROGRESS_WINDOW]
                deficits = self.levels.max() - self.levels - MAX_LEVEL_DEFICIT - dimension_count
                is_active &= MAX_CATCH_UP_WINDOWS * gains >= deficits
            if not len(indices := indices[is_active[indices]]):
                break
            radii[indices], stretches[indices] = self._iterate(indices, radii[indices], stretches[indices])
            has_improved = self.levels > history[-1]
            failure_counts = np.where(has_improved, 0, failure_counts + 1)
            history.append(self.levels.copy())

    def _iterate(
        self, indices: NDArray[np.intp], radii: FloatArray, stretches: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Try a step of each search at `indices`, and return their next `radii` and `stretches`."""
        old_slopes, bases = self.slopes[indices], self.bases[indices]
        directions = np.matvec(bases, old_slopes)
        relative_directions = directions / self.scales
        lengths = np.abs(relative_directions).max(axis=1)
        factors = np.fmin(radii / lengths, stretches)
        steps, lengths = factors[:, None] * old_slopes, factors * lengths
        points = self.points[:, indices] + factors * directions.T
        levels, slopes = self.target.compute_slopes(points, bases)

        gains = levels - self.levels[indices]
        initial_rates, final_rates = np.vecdot(steps, old_slopes), np.vecdot(steps, slopes)
        has_improved = gains > 0.0
        moved = indices[has_improved]
        self.points[:, moved], self.levels[moved] = points[:, has_improved], levels[has_improved]
        self.slopes[moved] = slopes[has_improved]
        # The gain along a parabola is the mean of the two rates.
        misfits = np.abs(gains - 0.5 * (initial_rates + final_rates))
        updates = _compute_basis_updates(steps, old_slopes - slopes)
        max_rates = np.maximum(initial_rates, np.abs(final_rates))
        is_valid = misfits < MAX_QUADRATIC_MISFIT * max_rates
        self._transform_bases(indices[is_valid], updates[is_valid])

        half_rates, shortfalls = 0.5 * initial_rates, initial_rates - gains
        vertex_factors = half_rates / shortfalls
        backtracking_factors = np.fmax(vertex_factors, MIN_BACKTRACKING_FACTOR)
        grown_radii = np.maximum(RADIUS_GROWTH_FACTOR * lengths, radii)
        is_short = has_improved & (final_rates > MAX_REMAINING_SLOPE * initial_rates) & (factors == stretches)
        shrunk_radii = backtracking_factors * lengths
        grown_stretches = np.minimum(STRETCH_FACTOR * stretches, MAX_STRETCH)
        return np.where(has_improved, grown_radii, shrunk_radii), np.where(is_short, grown_stretches, 1.0)

    def _measure_curvatures(self, indices: NDArray[np.intp]) -> NDArray[np.bool_]:
        """Set the bases at `indices` to the principal axes of the Hessian. Return which are accurate."""
        dimension_count = len(self.points)
        offsets = np.zeros((dimension_count, len(indices), 1 + dimension_count))
        offsets[:, :, 1:] = HESSIAN_STEP * self.bases[indices].transpose(1, 0, 2)
        repeated = np.repeat(indices, 1 + dimension_count)
        slopes = self.target.compute_slopes(
            self.points[:, repeated] + offsets.reshape(dimension_count, -1),
            self.bases[repeated],
        )[1].reshape(len(indices), 1 + dimension_count, dimension_count)
        slope_differences = slopes[:, :1] - slopes[:, 1:]
        hessians = np.nan_to_num(slope_differences / (2.0 * HESSIAN_STEP))
        hessians = np.clip(hessians, -MAX_CURVATURE, MAX_CURVATURE)
        curvatures, axes = np.linalg.eigh(hessians + hessians.mT)
        curvatures = np.maximum(np.abs(curvatures), MIN_CURVATURE)
        # An axis that is too short to show any curvature gets the length of `scales`.
        principal_axes = self.bases[indices] @ axes
        relative_axes = principal_axes / self.scales[:, None]
        relative_lengths = np.abs(relative_axes).max(axis=1)
        is_curved = curvatures > MIN_CURVATURE
        curved_lengths, flat_lengths = curvatures**-0.5, 1.0 / relative_lengths
        lengths = np.where(is_curved, curved_lengths, flat_lengths)
        self.slopes[indices] = slopes[:, 0]
        self._transform_bases(indices, axes * lengths[:, None, :])
        log_curvatures = np.log(curvatures)
        max_log_ratios = np.abs(log_curvatures).max(axis=1)
        is_accurate: NDArray[np.bool_] = max_log_ratios < np.log(ACCURATE_CURVATURE_RATIO)
        return is_accurate

    def _merge_searches(self, flags: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Keep the best search at each mode that is not far below the best. Return their `flags`.

        A search joins the nearest better one unless a valley lies between them.
        """
        min_level = self.levels.max() - MAX_LEVEL_DEFICIT - len(self.points)
        order = np.argsort(-self.levels, kind="stable")[: np.count_nonzero(self.levels >= min_level)]
        points, levels, start_counts = self.points[:, order], self.levels[order], self.start_counts[order]
        is_kept = np.ones(len(order), bool)
        if len(order) > 1:
            offsets = points - points.T[:, :, None]  # (origins, dimensions, searches)
            inverse_bases = np.linalg.pinv(self.bases[order], rtol=0.0)
            whitened_offsets = inverse_bases @ offsets
            distances = np.linalg.norm(whitened_offsets, axis=1)
            distances[np.tril_indices(len(order))] = np.inf
            neighbours = distances.argmin(axis=0)
            segments = (points[:, neighbours] - points)[:, :, None] * VALLEY_FRACTIONS
            valley_levels = self.target.compute_offset_log_densities(points, segments).min(axis=1)
            max_valley_levels = levels[1:] - MIN_VALLEY_DEPTH
            has_valley = valley_levels[1:] < max_valley_levels
            is_kept[1:] = has_valley
            for index in np.flatnonzero(~is_kept)[::-1]:
                neighbour = neighbours[index]
                start_counts[neighbour] += start_counts[index]
        kept = order[is_kept]
        self.points, self.levels, self.bases = self.points[:, kept], self.levels[kept], self.bases[kept]
        self.slopes, self.start_counts = self.slopes[kept], start_counts[is_kept]
        return flags[kept]

    def reflect_searches(self, dimension: int) -> SearchBatch:
        """Return a copy in which the coordinate `dimension` is negated, with the levels at its new points."""
        reflected = copy(self)
        reflected.points, reflected.bases = self.points.copy(), self.bases.copy()
        reflected.points[dimension] *= -1.0
        reflected.bases[:, dimension] *= -1.0
        reflected.levels = self.target.compute_log_densities(reflected.points)
        return reflected

    def absorb_searches(self, other: SearchBatch) -> None:
        """Add the converged searches of `other`, merging those at the same modes."""
        self.points = np.hstack([self.points, other.points])
        self.levels = np.concatenate([self.levels, other.levels])
        self.bases = np.concatenate([self.bases, other.bases])
        self.slopes = np.concatenate([self.slopes, other.slopes])
        self.start_counts = np.concatenate([self.start_counts, other.start_counts])
        self._merge_searches(np.zeros(len(self.levels), bool))


def _compute_basis_updates(steps: FloatArray, slope_decreases: FloatArray) -> FloatArray:
    """Return the matrices that apply the damped BFGS update to bases, from the rows of the arguments."""
    squared_lengths = np.vecdot(steps, steps)[:, None]
    ratios = np.vecdot(steps, slope_decreases)[:, None] / squared_lengths
    fractions = np.where(ratios < MIN_CURVATURE_RATIO, (1.0 - MIN_CURVATURE_RATIO) / (1.0 - ratios), 1.0)
    decreases = fractions * slope_decreases + (1.0 - fractions) * steps
    ratios = np.maximum(ratios, MIN_CURVATURE_RATIO)
    rows = (steps / np.sqrt(ratios) - decreases / ratios) / squared_lengths
    return np.asarray(np.eye(steps.shape[1]) + steps[:, :, None] * rows[:, None, :])
