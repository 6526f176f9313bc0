"""A filter and smoother on a fixed grid, for a scalar state with Gaussian transitions.

Densities are kept as logarithms, because the posterior after a spike or a shift depends on the far tail of
the prediction. It uses no code of planppl.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

BLOCK_SIZE = 32  # points
MAX_SPACING = 1 / 1.2  # in transition sd, so that the kernel of two blocks is at least exp(-334)
# Relative to the largest term: negligible against that kernel, and their product is not subnormal (slow).
MIN_LOG_TERM = -370
MIN_LOG_DENSITY = -1e9  # replaces -inf, whose differences are undefined


class Moments(NamedTuple):
    """The posterior mean and sd of the state at each row."""

    means: np.ndarray
    sds: np.ndarray


class GridPosterior(NamedTuple):
    """The moments given the rows so far (`filtered`) and given all rows (`smoothed`), and the evidence."""

    filtered: Moments
    smoothed: Moments
    log_evidence: float


def build_grid(low, high, spacing):
    """Return points `spacing` apart that cover [`low`, `high`], in whole blocks."""
    block_count = int((high - low) / (spacing * BLOCK_SIZE)) + 1
    return low + spacing * np.arange(block_count * BLOCK_SIZE)


def compute_log_sum(log_terms):
    """Return the logarithm of the sum of exp(`log_terms`) along the first axis."""
    largest = log_terms.max(axis=0)
    return largest + np.log(np.exp(np.maximum(log_terms - largest, MIN_LOG_TERM)).sum(axis=0))


def build_gaussian_sum(targets, sources):
    """Return a function from `log_weights` to log sum_j w_j exp(-(t_i - s_j)^2 / 2), for each of `targets`.

    With u and v the offsets in a target block and a source block, and d the distance of their centres,
    (d + u - v)^2 = d^2 + 2 d u - 2 d v + (u - v)^2. Only the last term couples the points, and it is small.
    So each pair of blocks is one matrix product with its own scale, and no tail underflows.
    """
    targets, sources = targets.reshape(-1, BLOCK_SIZE), sources.reshape(-1, BLOCK_SIZE)
    target_centres, source_centres = targets.mean(axis=1), sources.mean(axis=1)
    u, v = targets - target_centres[:, None], sources - source_centres[:, None]
    d = (target_centres - source_centres[:, None])[:, :, None]  # (source block, target block, 1)
    source_tilts = d * v[:, None, :] - d * d / 2
    target_tilts = -d * u
    has_equal_target_blocks = np.allclose(u, u[0])
    if has_equal_target_blocks:
        kernels = np.exp(-0.5 * (u[0] - v[:, :, None]) ** 2)  # (source block, source, target)
    else:
        assert np.allclose(v, v[0]), "the targets or the sources must be equally spaced"
        kernels = np.exp(-0.5 * (u[:, None, :] - v[0][:, None]) ** 2)  # (target block, source, target)

    def compute_gaussian_sum(log_weights):
        tilted = log_weights.reshape(-1, 1, BLOCK_SIZE) + source_tilts
        scales = tilted.max(axis=2, keepdims=True)
        weights = np.exp(np.maximum(tilted - scales, MIN_LOG_TERM))
        if has_equal_target_blocks:
            sums = weights @ kernels
        else:
            sums = (weights.swapaxes(0, 1) @ kernels).swapaxes(0, 1)
        return compute_log_sum(np.log(sums) + scales + target_tilts).ravel()

    return compute_gaussian_sum


def compute_moments(grid, log_densities):
    """Return the moments of each row of the unnormalized `log_densities` on `grid`."""
    probabilities = softmax(log_densities, axis=1)
    means = probabilities @ grid
    return Moments(means, np.sqrt((probabilities * (grid - means[:, None]) ** 2).sum(axis=1)))


def compute_grid_posterior(grid, log_prior, transition_means, transition_sd, log_likelihoods):
    """Return the `GridPosterior` of a model whose every row is a transition and then an observation.

    `log_prior` and `transition_means` have an item for each point of `grid`, and `log_likelihoods` has shape
    (rows, points). The spacing must respect `MAX_SPACING`, and be below half of every likelihood's width.
    """
    log_spacing = np.log(grid[1] - grid[0])
    log_kernel_scale = log_spacing - np.log(transition_sd * np.sqrt(2 * np.pi))
    points, means = (grid - grid[0]) / transition_sd, (transition_means - grid[0]) / transition_sd
    log_likelihoods = np.maximum(log_likelihoods, MIN_LOG_DENSITY)

    predict = build_gaussian_sum(points, means)
    log_filtered = np.empty_like(log_likelihoods)
    log_probabilities, log_evidence = log_prior + log_spacing, 0.0
    for row, log_likelihood in enumerate(log_likelihoods):
        log_probabilities = predict(log_probabilities) + log_kernel_scale + log_likelihood
        log_increment = compute_log_sum(log_probabilities)
        log_filtered[row] = log_probabilities = log_probabilities - log_increment
        log_evidence += log_increment

    propagate_backward = build_gaussian_sum(means, points)
    log_messages = np.zeros_like(log_likelihoods)
    for row in range(len(log_likelihoods) - 1, 0, -1):
        log_messages[row - 1] = propagate_backward(log_messages[row] + log_likelihoods[row])
    return GridPosterior(
        compute_moments(grid, log_filtered),
        compute_moments(grid, log_filtered + log_messages),
        float(log_evidence),
    )
