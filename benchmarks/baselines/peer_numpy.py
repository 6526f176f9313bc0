"""The NumPy baseline: vectorized steps over blocks of particles that fit in the CPU cache."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from benchmarks.baselines import steps
from benchmarks.baselines.problems import PROBLEMS, FilterResult, FloatArray, PreparedFilter

BLOCK_SIZE = 8192  # particles; trades the overhead of NumPy calls against cache misses on temporaries


@dataclass
class NumpySampler:
    """Implement `steps.Sampler` for `particle_count` particles."""

    rng: np.random.Generator
    particle_count: int

    def sample_uniform(self) -> FloatArray:
        return self.rng.random(self.particle_count)

    def sample_normal(self) -> FloatArray:
        return self.rng.standard_normal(self.particle_count)

    def sample_gamma(self, shape: float) -> FloatArray:
        # Adding one ulp disables NumPy's exponential shortcut for shape == 1.
        return self.rng.standard_gamma(math.nextafter(shape, math.inf), self.particle_count)


def select_ancestors(weights: FloatArray, offset: float) -> NDArray[np.intp]:
    """Return the ancestor indices of systematic resampling with `offset` in [0, 1), in O(n).

    The ancestor of index i is the number of offspring ranges that end at or before i.
    """
    particle_count, cumulative_weights = len(weights), weights.cumsum()
    range_ends = (cumulative_weights[:-1] * (particle_count / cumulative_weights[-1]) + offset).astype(
        np.intp
    )
    return np.bincount(range_ends, minlength=particle_count)[:particle_count].cumsum()


def run_particle_filter(model: str, rows: FloatArray, particle_count: int, seed: int) -> FilterResult:
    """Return the log evidence and the posterior means of `model` on `rows`."""
    initialize, step = steps.FILTERS[model]
    rng = np.random.Generator(np.random.SFC64(seed))
    state = tuple(np.full(particle_count, value) for value in initialize(NumpySampler(rng, particle_count)))
    log_weights, weights = np.zeros(particle_count), np.empty(particle_count)
    min_ess = steps.RESAMPLING_THRESHOLD * particle_count
    log_evidence = 0.0
    for t, row in enumerate(rows.tolist()):
        if particle_count <= BLOCK_SIZE:
            state, log_likelihood = step(np, NumpySampler(rng, particle_count), state, row, t)
            log_weights += log_likelihood
        else:
            for start in range(0, particle_count, BLOCK_SIZE):
                block = tuple(column[start : start + BLOCK_SIZE] for column in state)
                next_block, log_likelihood = step(np, NumpySampler(rng, len(block[0])), block, row, t)
                log_weights[start : start + BLOCK_SIZE] += log_likelihood
                for view, values in zip(block, next_block, strict=True):
                    if values is not view:
                        view[:] = values
        max_log_weight = log_weights.max()
        np.exp(np.subtract(log_weights, max_log_weight, out=weights), out=weights)
        weight_sum = weights.sum()
        # einsum, because a BLAS dot product would wake its thread pool on every row.
        if t + 1 < len(rows) and weight_sum * weight_sum < min_ess * np.einsum("i,i", weights, weights):
            log_evidence += max_log_weight + math.log(weight_sum / particle_count)
            ancestor_indices = select_ancestors(weights, rng.random())
            state = tuple(column.take(ancestor_indices) for column in state)
            log_weights.fill(0.0)
    result_columns = state[: len(PROBLEMS[model].result_names)]
    means = [float(np.einsum("i,i", weights, column) / weight_sum) for column in result_columns]
    return float(log_evidence + max_log_weight + math.log(weight_sum / particle_count)), means


def run_kalman_filter(observations: list[float]) -> FilterResult:
    """Filter `observations` on Python floats, because one particle leaves nothing to vectorize."""
    state: steps.State = (0.0, 0.0, 0.0)
    for y in observations:
        state = steps.step_kalman(math, state, y)
    mean, _, log_evidence = state
    return log_evidence, [mean]


def prepare_filter(model: str, rows: FloatArray, particle_count: int, seed: int) -> PreparedFilter:
    """Return a function that filters `rows` under `model`, with the same result on every call."""
    if model == "kalman":
        observations = rows[:, 0].tolist()
        return lambda: run_kalman_filter(observations)
    return lambda: run_particle_filter(model, rows, particle_count, seed)
