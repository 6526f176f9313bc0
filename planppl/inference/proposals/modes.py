"""Finds the modes of a log-density from many starting points, and fits a Student-t distribution to each."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from planppl.inference.proposals.quasi_newton import SearchBatch
from planppl.inference.proposals.student_t import MultivariateStudentT, StudentTMixture
from planppl.inference.proposals.target import Target
from planppl.ir.prng import FloatArray

# Predicted gain at which a search ends, in nats. It is then within 0.15 standard deviations of its mode.
SEARCH_TOLERANCE = 0.01
# Growth of the prior samples from one round to the next, relative to that of the starts. Narrow modes need
# more samples, and many modes more starts.
SAMPLE_GROWTH_RATIO = 2
MAX_ROUND_COUNT = 4  # in one extension
MAX_START_COUNT = 1000  # in one round, which bounds its memory
MAX_SAMPLE_COUNT = 250_000
# Starts that must have reached every heavy mode. With fewer, other modes probably exist.
MIN_STARTS_PER_MODE = 2
HEAVY_MODE_FRACTION = 0.05  # of the largest mass
# Modes that get a component: those above a fraction of the largest mass, up to a count.
MIN_MODE_FRACTION = 1e-5
MAX_MODE_COUNT = 128
# A mode's reflection in one coordinate counts as a mode if that coordinate is far from 0 and the log-density
# is about as high. Around a single Gaussian mode, it would be at least 8 nats lower.
MIN_REFLECTION_DISTANCE_SD = 2.0
MAX_REFLECTION_DEFICIT = 3.0  # in nats

# The width of a mode along each axis is where the log-density has fallen as far as at 2 standard deviations.
PROFILE_DROP = 2.0  # in nats
PROFILE_RADII = tuple(2.0 * 3.0**power for power in range(-5, 5))  # in standard deviations of the Hessian


class ModeSearch:
    """Searches `target` from `start_count` starts, selected among about its square of prior samples.

    `prior_points` are the first of those, and `prior_levels` their log-densities.
    """

    def __init__(
        self, target: Target, prior_points: FloatArray, prior_levels: FloatArray, start_count: int
    ) -> None:
        self.target = target
        self._start_count, self._sample_count = start_count, start_count**2
        if self._sample_count > 2 * len(prior_levels):
            points, levels = target.sample_prior(self._sample_count)
            if len(levels):
                prior_points, prior_levels = (
                    np.hstack([prior_points, points]),
                    np.append(prior_levels, levels),
                )
        self.prior_points = prior_points
        lower, upper = np.quantile(prior_points, [0.16, 0.84], axis=1)
        self.prior_scales = np.where(upper > lower, 0.5 * (upper - lower), 1.0)
        self.searches = self._run_round(prior_points, prior_levels)

    def _run_round(self, points: FloatArray, levels: FloatArray) -> SearchBatch:
        """Return the converged searches from the best of `points` and from as many others."""
        order = np.argsort(-levels, kind="stable")
        best, others = np.split(order, [(self._start_count + 1) // 2])
        starts = np.concatenate([best, np.sort(others)[: self._start_count // 2]])
        searches = SearchBatch(
            self.target, points[:, starts], levels[starts], self.prior_scales, SEARCH_TOLERANCE
        )
        searches.converge()
        return searches

    def add_reflected_modes(self) -> None:
        """Add the modes that differ from known ones in sign, as under `abs` or a square of a parameter."""
        searches = self.searches
        best_point: FloatArray = searches.points[:, 0]
        sds: FloatArray = np.linalg.norm(searches.bases[0], axis=1)
        signs: FloatArray = 1.0 - 2.0 * np.eye(len(best_point))
        levels = self.target.compute_log_densities(signs * best_point[:, None])
        is_distant = np.abs(best_point) > MIN_REFLECTION_DISTANCE_SD * sds
        is_high = np.abs(levels - searches.levels[0]) < MAX_REFLECTION_DEFICIT
        for dimension in np.flatnonzero(is_distant & is_high):
            if 2 * len(searches.levels) <= MAX_MODE_COUNT:
                searches.absorb_searches(searches.reflect_searches(int(dimension)))

    def extend_search(self, target_start_count: int, growth: int, can_continue: Callable[[], bool]) -> None:
        """Run rounds while `can_continue`, until `target_start_count` starts have reached each heavy mode.

        Each has `growth` times the starts of the previous one. There is none if all the starts agree.
        """
        for _ in range(MAX_ROUND_COUNT):
            if self.min_start_count >= min(target_start_count, self._start_count) or not can_continue():
                break
            self._start_count *= growth
            self._sample_count = min(SAMPLE_GROWTH_RATIO * growth * self._sample_count, MAX_SAMPLE_COUNT)
            if self._start_count > MAX_START_COUNT:
                break
            points, levels = self.target.sample_prior(self._sample_count)
            if len(levels):
                self.searches.absorb_searches(self._run_round(points, levels))

    @property
    def log_masses(self) -> FloatArray:
        """Return Laplace's approximation of the log of the integral of the target around each mode."""
        log_volumes = np.linalg.slogdet(math.sqrt(math.tau) * self.searches.bases).logabsdet
        return np.asarray(self.searches.levels + log_volumes)

    @property
    def _is_heavy(self) -> NDArray[np.bool_]:
        return np.asarray(self.log_masses >= self.log_masses.max() + math.log(HEAVY_MODE_FRACTION))

    @property
    def heavy_mode_count(self) -> int:
        return int(self._is_heavy.sum())

    @property
    def min_start_count(self) -> int:
        """Return the smallest number of starts that have reached any one heavy mode."""
        return int(self.searches.start_counts[self._is_heavy].min())

    @property
    def may_have_missed_modes(self) -> bool:
        return self.min_start_count < MIN_STARTS_PER_MODE

    def fit_mixture(self) -> StudentTMixture:
        """Return a mixture with a component for each significant mode.

        The Hessian gives only the axes. The widths are measured on both sides of each, which also suits a
        mode that is skewed, flat, or on the boundary of the support.
        """
        log_masses, searches = self.log_masses, self.searches
        indices = select_significant_modes(log_masses, MAX_MODE_COUNT, MIN_MODE_FRACTION)
        points, levels, bases = searches.points[:, indices], searches.levels[indices], searches.bases[indices]
        radii = np.array(PROFILE_RADII)
        offsets = bases.transpose(1, 0, 2)[..., None, None] * np.array([radii, -radii])
        profiles = self.target.compute_offset_log_densities(points, offsets.reshape(*points.shape, -1))
        drops = (levels[:, None] - profiles).reshape(offsets.shape[1:])  # (modes, axes, sides, radii)
        positive, negative = np.moveaxis(_interpolate_widths(drops), -1, 0)
        # The moments of two half Gaussians with those widths.
        shifts = math.sqrt(2.0 / math.pi) * (positive - negative)
        widths = np.sqrt((1.0 - 2.0 / math.pi) * np.square(positive - negative) + positive * negative)
        means, factors = points.T + np.matvec(bases, shifts), bases * widths[:, None, :]
        log_weights = log_masses[indices] + np.log(positive + negative).sum(axis=1)
        return StudentTMixture.from_masses(
            [*map(MultivariateStudentT, means, factors, strict=True)], np.exp(log_weights - log_weights.max())
        )


def _interpolate_widths(drops: FloatArray) -> FloatArray:
    """Return the standard deviation that each profile implies. The last axis of `drops` is over the radii."""
    log_radii, log_target = np.log(PROFILE_RADII), math.log(PROFILE_DROP)
    # The limits keep a discontinuous profile finite, and span more than a quadratic does between two radii.
    log_drops = np.log(np.clip(drops, PROFILE_DROP / 100, PROFILE_DROP * 100))
    last_log_drops = np.maximum(log_drops[..., -1], log_target)
    log_drops[..., 0], log_drops[..., -1] = log_target - 1.0, last_log_drops
    outer = (log_drops >= log_target).argmax(axis=-1, keepdims=True)
    inner_drops, outer_drops = (np.take_along_axis(log_drops, index, axis=-1) for index in (outer - 1, outer))
    fractions = (log_target - inner_drops) / (outer_drops - inner_drops)
    log_widths = log_radii[outer - 1] + fractions * (log_radii[1] - log_radii[0])
    return np.asarray(np.exp(log_widths[..., 0]) / math.sqrt(2.0 * PROFILE_DROP))


def select_significant_modes(log_masses: FloatArray, max_count: int, min_fraction: float) -> NDArray[np.intp]:
    """Return the indices of up to `max_count` largest `log_masses`, down to `min_fraction` of the first."""
    indices = np.argsort(-log_masses, kind="stable")[:max_count]
    is_significant = log_masses[indices] >= log_masses.max() + math.log(min_fraction)
    return indices.compress(is_significant)
