"""Tunes a group of chains until its draws mix well, and measures their effective number."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from planppl.inference.hmc.chains import CHAIN_COUNT, MAX_STEP_COUNT, ChainGroup, Draws
from planppl.inference.mcmc.convergence import compute_r_hat_and_ess
from planppl.ir.prng import FloatArray

# Window lengths, in transitions.
METRIC_WINDOW_LENGTH = 16
STEP_WINDOW_LENGTH = 8
FIRST_TRIAL_LENGTH = 32  # of a window that becomes the sample if it mixes well, and else doubles

MAX_TUNING_ROUNDS = 5
# Effective draws per draw from which a trial mixes well, and the same if longer trajectories would help.
MIN_EFFICIENCY = 0.08
TARGET_EFFICIENCY = 0.2
MIN_DURATION_GROWTH = 1.6  # from which they would
MAX_DURATION_GROWTH = 3.0  # in one round
# The fraction of divergent transitions above which the steps are made smaller, and the largest such target.
MAX_TUNED_DIVERGENCE_RATE = 0.002
MAX_TARGET_ACCEPTANCE = 0.97
# The coordinates with the slowest chains, by each of three quick measures, that get full diagnostics.
DIAGNOSED_COUNT = 3


class Mixing(NamedTuple):
    """Holds the diagnostics of the worst coordinate, or of the log density if that is worse."""

    r_hat: float
    ess: float


def _compute_autocorrelations(series: FloatArray) -> FloatArray:
    """Return the lag-1 autocorrelation of each row of `series`, of shape (rows, transitions, chains)."""
    squared_jumps: FloatArray = np.square(np.diff(series, axis=1)).mean(axis=(1, 2))
    return 1.0 - squared_jumps / np.maximum(2.0 * series.var(axis=(1, 2)), 1e-300)


def measure_mixing(draws: Draws) -> Mixing:
    """Return the diagnostics of `draws`. The ESS also covers the distances from the mean, for the sds."""
    offsets: FloatArray = draws.points - draws.points.mean(axis=(1, 2), keepdims=True)
    distances = np.abs(offsets)
    drifts: FloatArray = offsets.mean(axis=1).var(axis=1) / np.maximum(offsets.var(axis=(1, 2)), 1e-300)
    slowest = [
        np.argsort(scores)[-DIAGNOSED_COUNT:] for scores in (_compute_autocorrelations(offsets), drifts)
    ]
    indices = np.unique(slowest)
    statistics = [compute_r_hat_and_ess(series) for series in offsets[indices]]
    slowest_distances = distances[np.argsort(_compute_autocorrelations(distances))[-DIAGNOSED_COUNT:]]
    distance_ess = min(compute_r_hat_and_ess(series)[1] for series in slowest_distances)
    return Mixing(max(r_hat for r_hat, _ in statistics), min(distance_ess, *(ess for _, ess in statistics)))


def tune_and_sample(group: ChainGroup, has_budget: Callable[[], bool]) -> tuple[Draws, Mixing]:
    """Adapt `group`, and return its first draws under fixed settings. Rounds repeat while `has_budget`."""
    group.adapt_to_draws(group.run_window(METRIC_WINDOW_LENGTH, "shared"))
    length, round_index = FIRST_TRIAL_LENGTH, 0
    while True:
        group.run_window(STEP_WINDOW_LENGTH * (1 + round_index), "shared")
        draws = group.run_window(length)
        mixing, round_index = measure_mixing(draws), round_index + 1
        should_shorten_steps = (
            draws.is_divergent.mean() > MAX_TUNED_DIVERGENCE_RATE
            and group.target_acceptance < MAX_TARGET_ACCEPTANCE
        )
        # A harmonic oscillator with this autocorrelation has advanced by `phase`, where pi / 2 is best.
        move_fraction = max(float(draws.acceptance_probabilities.mean()), 0.1)
        decay = (1.0 - float(_compute_autocorrelations(draws.points).max())) / move_fraction
        phase = math.acos(1.0 - min(max(decay, 1e-6), 1.0))
        duration_growth = min(0.5 * math.pi / phase, MAX_DURATION_GROWTH)
        min_efficiency = TARGET_EFFICIENCY if duration_growth > MIN_DURATION_GROWTH else MIN_EFFICIENCY
        is_tuned = mixing.ess >= min_efficiency * length * CHAIN_COUNT and not should_shorten_steps
        if is_tuned or round_index == MAX_TUNING_ROUNDS or not has_budget():
            return draws, mixing
        if should_shorten_steps:
            group.target_acceptance = min(1.0 - (1.0 - group.target_acceptance) / 2.5, MAX_TARGET_ACCEPTANCE)
        duration = group.duration * group.duration_factor * duration_growth
        group.adapt_to_draws(draws)
        max_duration = MAX_STEP_COUNT * float(group.step_sizes[0])
        group.duration_factor = max(min(duration, max_duration) / group.duration, 1.0)
        length += length // 2
