"""A Numba bootstrap filter for the models of `tests.inference.random_models`, which reports every row's mean.

python -m benchmarks.baselines.bootstrap_numba SEED

It reads a particle count from each line of standard input. For each, it prints one line of JSON: the least
CPU time of `RUN_COUNT` runs with different seeds, and the means of each run. Compilation is not timed.
"""

import json
import math
import sys
import time
from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from benchmarks.baselines.peer_numba import exp, jit, jit_inline, log, resample_particles, sum_weights
from benchmarks.baselines.problems import FloatArray
from benchmarks.baselines.steps import RESAMPLING_THRESHOLD
from tests.inference.random_models import OUTLIER_SD_RATIO, RandomModel, compile_transition, generate_model

RUN_COUNT = 3

# The log density of a reading y given the state x, up to a constant. s is the scale and p the parameter.
LOG_DENSITIES: frozendict[str, Callable[[float, float, float, float], float]] = frozendict(
    gaussian=lambda y, x, s, p: -0.5 * ((y - x) / s) ** 2,
    student_t=lambda y, x, s, p: -0.5 * (p + 1) * log(p + ((y - x) / s) ** 2),
    cauchy=lambda y, x, s, p: -log(1 + ((y - x) / s) ** 2),
    laplace=lambda y, x, s, p: -abs(y - x) / s,
    outliers=lambda y, x, s, p: (
        log(p / OUTLIER_SD_RATIO + (1 - p) * exp(-0.5 * (1 - OUTLIER_SD_RATIO**-2.0) * ((y - x) / s) ** 2))
        - 0.5 * ((y - x) / (s * OUTLIER_SD_RATIO)) ** 2
    ),
    range=lambda y, x, s, p: -0.5 * ((y - math.sqrt(x * x + (p * s) ** 2)) / s) ** 2,
    bearing=lambda y, x, s, p: -0.5 * ((y - math.atan2(x, p * s)) * p) ** 2,
    poisson=lambda y, x, s, p: y * x - exp(x),
    negative_binomial=lambda y, x, s, p: y * x - (y + p) * log(p + exp(x)),
    binomial=lambda y, x, s, p: y * x - p * log(1 + exp(x)),
    gamma=lambda y, x, s, p: -p * (x + y * exp(-x)),
    volatility=lambda y, x, s, p: -0.5 * (x + y * y * exp(-x)),
)


def build_filter(model: RandomModel) -> Callable[[Generator, FloatArray, int], FloatArray]:
    """Return a compiled filter for `model`, which returns the posterior mean at each row."""
    compute_log_density = jit_inline(LOG_DENSITIES[model.family])
    compute_transition_mean = jit_inline(compile_transition(model.transition_expression))
    centre, prior_sd, transition_sd = model.centre, model.prior_sd, model.transition_sd
    scale, parameter = model.scale, float(model.parameter)
    is_observed = ~np.isnan(model.readings)  # `fastmath` cannot test for NaN

    @jit
    def run_filter(rng: Generator, readings: FloatArray, particle_count: int) -> FloatArray:
        state = centre + prior_sd * rng.standard_normal((1, particle_count))
        next_state, ancestor_indices = np.empty_like(state), np.empty(particle_count + 1, np.uint32)
        log_weights, weights = np.zeros(particle_count), np.empty(particle_count)
        means = np.empty(len(readings))
        for row, y in enumerate(readings):
            x = state[0]
            for i in range(particle_count):
                x[i] = compute_transition_mean(x[i]) + transition_sd * rng.standard_normal()
            if is_observed[row]:
                for i in range(particle_count):
                    log_weights[i] += compute_log_density(y, x[i], scale, parameter)
            _, weight_sum, square_sum = sum_weights(log_weights, weights)
            weighted_sum = 0.0
            for i in range(particle_count):
                weighted_sum += weights[i] * x[i]
            means[row] = weighted_sum / weight_sum
            if weight_sum * weight_sum < RESAMPLING_THRESHOLD * particle_count * square_sum:
                resample_particles(state, next_state, weights, weight_sum, rng.random(), ancestor_indices)
                state, next_state = next_state, state
                log_weights[:] = 0.0
        return means

    return run_filter


def main() -> None:
    model = generate_model(int(sys.argv[1]))
    run_filter = build_filter(model)
    run_filter(Generator(np.random.SFC64(0)), model.readings, 2)
    for line in sys.stdin:
        cpu_seconds, means = [], []
        for seed in range(RUN_COUNT):
            rng = Generator(np.random.SFC64(seed))
            start_time = time.process_time()
            means.append(run_filter(rng, model.readings, int(line)).tolist())
            cpu_seconds.append(time.process_time() - start_time)
        print(json.dumps({"cpu_seconds": min(cpu_seconds), "means": means}), flush=True)


if __name__ == "__main__":
    main()
