"""The Numba baseline: scalar loops on one thread, over a state array of shape (variables, particles).

The state and the symbols are those of `steps`. Random numbers are generated in a separate loop, into the
scratch array `noise`, so that the compiler vectorizes the loop that does the arithmetic.
"""

import math
from collections.abc import Callable

import numba
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from benchmarks.baselines import series
from benchmarks.baselines.problems import PROBLEMS, FilterResult, FloatArray, PreparedFilter
from benchmarks.baselines.steps import LOG_2PI, RESAMPLING_THRESHOLD

type Initializer = Callable[[Generator, int], FloatArray]
type Step = Callable[[Generator, FloatArray, FloatArray, FloatArray, FloatArray, int], None]
type ParticleFilter = Callable[[Generator, FloatArray, int, FloatArray], float]

jit = numba.njit(fastmath=True, error_model="numpy")
jit_inline = numba.njit(fastmath=True, error_model="numpy", inline="always")


@jit
def evaluate_polynomial(coefficients: tuple[float, ...], x: float) -> float:
    total = 0.0
    for coefficient in coefficients:
        total = total * x + coefficient
    return total


@jit_inline
def log(x: float) -> float:
    """Return the logarithm of a positive, normal `x`. A loop that calls `math.log` is not vectorized."""
    bits = np.float64(x).view(np.int64)
    exponent = (bits - series.SQRT_HALF_BITS) >> 52
    mantissa = np.int64(bits - (exponent << 52)).view(np.float64)
    s = (mantissa - 1) / (mantissa + 1)
    return exponent * series.LN_2 + s * evaluate_polynomial(series.LOG_COEFFICIENTS, s * s)


@jit_inline
def exp(x: float) -> float:
    """Return the exponential of `x`, which is first clamped to [-708, 708]."""
    x = min(max(x, -708.0), 708.0)
    exponent = np.rint(x / series.LN_2)
    scale = np.int64((np.int64(exponent) + 1023) << 52).view(np.float64)
    return scale * evaluate_polynomial(series.EXP_COEFFICIENTS, x - exponent * series.LN_2)


@jit_inline
def sample_gamma(rng: Generator, shape: float) -> float:
    """Return a Gamma(`shape`, 1) sample by Marsaglia and Tsang's method, with no shortcut for shape 1."""
    boost = rng.random() ** (1 / shape) if shape < 1 else 1.0
    d = shape + 2 / 3 if shape < 1 else shape - 1 / 3
    c = 1 / math.sqrt(9 * d)
    while True:
        z, u = rng.standard_normal(), rng.random()
        v = (1 + c * z) ** 3
        if v > 0 and (u < 1 - 0.0331 * z**4 or math.log(u) < 0.5 * z * z + d * (1 - v + math.log(v))):
            return d * v * boost


@jit
def initialize_tracker(rng: Generator, particle_count: int) -> FloatArray:
    state = np.zeros((5, particle_count))
    for variable_index in range(2, 4):  # q and r
        for i in range(particle_count):
            state[variable_index, i] = 1 / sample_gamma(rng, 1.0)
    return state


@jit
def step_tracker(
    rng: Generator, state: FloatArray, log_weights: FloatArray, noise: FloatArray, row: FloatArray, t: int
) -> None:
    x, a, q, r, variance = state[0], state[1], state[2], state[3], state[4]
    xo, ao = row[0], row[1]
    normals, gammas = noise[0], noise[1]
    for i in range(len(log_weights)):
        normals[i], gammas[i] = rng.standard_normal(), sample_gamma(rng, 1.0)
    for i in range(len(log_weights)):
        a[i] += math.sqrt(q[i]) * normals[i]
        v = r[i] + (a[i] < 5) / gammas[i]
        s = variance[i] + q[i] + v
        dx, da = xo - x[i], ao - a[i]
        gain = (variance[i] + q[i]) / s
        x[i] += gain * dx
        variance[i] = gain * v
        log_weights[i] -= LOG_2PI + 0.5 * (log(s * v) + dx * dx / s + da * da / v)


@jit
def initialize_volatility(rng: Generator, particle_count: int) -> FloatArray:
    state = np.empty((1, particle_count))
    for i in range(particle_count):
        state[0, i] = math.sqrt(0.4) * rng.standard_normal() - 1
    return state


@jit
def step_volatility(
    rng: Generator, state: FloatArray, log_weights: FloatArray, noise: FloatArray, row: FloatArray, t: int
) -> None:
    h, y_squared = state[0], row[0] * row[0]
    for i in range(len(log_weights)):
        h[i] = 0.95 * h[i] - 0.05 + 0.2 * rng.standard_normal()
    for i in range(len(log_weights)):
        log_weights[i] -= 0.5 * (LOG_2PI + h[i] + y_squared * exp(-h[i]))


@jit
def initialize_outlier(rng: Generator, particle_count: int) -> FloatArray:
    state = np.zeros((3, particle_count))
    for i in range(particle_count):
        state[1, i], state[2, i] = 100 / 1100, 2500.0
    return state


@jit
def step_outlier(
    rng: Generator, state: FloatArray, log_weights: FloatArray, noise: FloatArray, row: FloatArray, t: int
) -> None:
    x, p, variance = state[0], state[1], state[2]
    uniforms, y, inverse_count = noise[0], row[0], 1 / (1101 + t)
    for i in range(len(log_weights)):
        uniforms[i] = rng.random()
    for i in range(len(log_weights)):
        is_outlier = 1.0 if uniforms[i] < p[i] else 0.0
        predicted_variance = variance[i] + 1
        p[i] += (is_outlier - p[i]) * inverse_count
        precision = 1 / (is_outlier * 10000 + (1 - is_outlier) * (predicted_variance + 1))
        residual = y - (1 - is_outlier) * x[i]
        gain = (1 - is_outlier) * predicted_variance * precision
        x[i] += gain * residual
        variance[i] = predicted_variance - gain * predicted_variance
        log_weights[i] += 0.5 * (log(precision) - residual * residual * precision - LOG_2PI)


@jit
def initialize_maneuver(rng: Generator, particle_count: int) -> FloatArray:
    state = np.zeros((8, particle_count))
    for i in range(particle_count):
        state[4, i] = state[6, i] = 100.0
    return state


@jit
def step_maneuver(
    rng: Generator, state: FloatArray, log_weights: FloatArray, noise: FloatArray, row: FloatArray, t: int
) -> None:
    x, y, vx, vy = state[0], state[1], state[2], state[3]
    pp, pv, vv, mode = state[4], state[5], state[6], state[7]
    px, py = row[0], row[1]
    for i in range(len(log_weights)):
        mode[i] = rng.random() < 0.05 + 0.75 * mode[i]
    for i in range(len(log_weights)):
        predicted_vv = vv[i] + 0.01 + 3.99 * mode[i]
        predicted_pv = pv[i] + predicted_vv
        precision = 1 / (pp[i] + 2 * pv[i] + predicted_vv + 1.01)
        dx, dy = px - x[i] - vx[i], py - y[i] - vy[i]
        velocity_gain = predicted_pv * precision
        x[i], y[i] = px - dx * precision, py - dy * precision
        vx[i] += velocity_gain * dx
        vy[i] += velocity_gain * dy
        pp[i], pv[i], vv[i] = 1 - precision, velocity_gain, predicted_vv - velocity_gain * predicted_pv
        squared_distance = (dx * dx + dy * dy) * precision
        log_weights[i] += log(precision) - 0.5 * squared_distance - LOG_2PI


@jit
def sum_weights(log_weights: FloatArray, weights: FloatArray) -> tuple[float, float, float]:
    """Set `weights` to exp(`log_weights` - max), and return that max, their sum and their sum of squares."""
    max_log_weight, weight_sum, square_sum = log_weights[0], 0.0, 0.0
    for i in range(len(weights)):
        max_log_weight = max(max_log_weight, log_weights[i])
    for i in range(len(weights)):
        weights[i] = exp(log_weights[i] - max_log_weight)
        weight_sum += weights[i]
        square_sum += weights[i] * weights[i]
    return max_log_weight, weight_sum, square_sum


@jit
def resample_particles(
    state: FloatArray,
    next_state: FloatArray,
    weights: FloatArray,
    weight_sum: float,
    offset: float,
    ancestor_indices: NDArray[np.uint32],
) -> None:
    """Resample `state` into `next_state` systematically, with no unpredictable branch.

    `offset` is in [0, 1). `ancestor_indices` is scratch space with one entry more than `weights`.
    """
    particle_count = len(weights)
    ancestor_indices[:] = 0
    range_end, scale = offset, particle_count / weight_sum
    for i in range(particle_count - 1):
        range_end += weights[i] * scale
        ancestor_indices[np.uint64(min(int(range_end), particle_count))] = i + 1
    running_max = ancestor_indices[0]
    for i in range(particle_count):
        running_max = max(running_max, ancestor_indices[i])
        ancestor_indices[i] = running_max
    for variable_index in range(len(state)):
        for i in range(particle_count):
            next_state[variable_index, i] = state[variable_index, ancestor_indices[i]]


def build_particle_filter(initialize: Initializer, step: Step) -> ParticleFilter:
    """Return a compiled filter that stores the posterior means in `means` and returns the log evidence."""

    @jit
    def run_particle_filter(
        rng: Generator, rows: FloatArray, particle_count: int, means: FloatArray
    ) -> float:
        state = initialize(rng, particle_count)
        next_state, ancestor_indices = np.empty_like(state), np.empty(particle_count + 1, np.uint32)
        log_weights, weights = np.zeros(particle_count), np.empty(particle_count)
        noise = np.empty((2, particle_count))
        min_ess = RESAMPLING_THRESHOLD * particle_count
        log_evidence = 0.0
        for t in range(len(rows)):
            step(rng, state, log_weights, noise, rows[t], t)
            max_log_weight, weight_sum, square_sum = sum_weights(log_weights, weights)
            if t + 1 < len(rows) and weight_sum * weight_sum < min_ess * square_sum:
                log_evidence += max_log_weight + math.log(weight_sum / particle_count)
                resample_particles(state, next_state, weights, weight_sum, rng.random(), ancestor_indices)
                state, next_state = next_state, state
                log_weights[:] = 0.0
        for variable_index in range(len(means)):
            weighted_sum = 0.0
            for i in range(particle_count):
                weighted_sum += weights[i] * state[variable_index, i]
            means[variable_index] = weighted_sum / weight_sum
        return log_evidence + max_log_weight + math.log(weight_sum / particle_count)

    return run_particle_filter


@jit
def run_kalman_filter(rows: FloatArray) -> FilterResult:
    x = variance = log_evidence = 0.0
    for t in range(len(rows)):
        s, residual = variance + 2, rows[t, 0] - x
        variance = (variance + 1) / s
        x += variance * residual
        log_evidence -= 0.5 * (LOG_2PI + math.log(s) + residual * residual / s)
    return log_evidence, [x]


FILTERS: frozendict[str, tuple[Initializer, Step]] = frozendict(
    tracker=(initialize_tracker, step_tracker),
    volatility=(initialize_volatility, step_volatility),
    outlier=(initialize_outlier, step_outlier),
    maneuver=(initialize_maneuver, step_maneuver),
)


def prepare_filter(model: str, rows: FloatArray, particle_count: int, seed: int) -> PreparedFilter:
    """Return a function that filters `rows` under `model`, with the same result on every call."""
    if model == "kalman":
        return lambda: run_kalman_filter(rows)
    run_particle_filter = build_particle_filter(*FILTERS[model])
    rng = Generator(np.random.SFC64(seed))
    initial_rng_state = rng.bit_generator.state
    means = np.empty(len(PROBLEMS[model].result_names))

    def run_filter() -> FilterResult:
        rng.bit_generator.state = initial_rng_state  # passing a new Generator to Numba is slow
        return run_particle_filter(rng, rows, particle_count, means), means.tolist()

    return run_filter
