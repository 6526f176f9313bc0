"""The JAX baseline: one compiled `lax.scan` over the rows, with resampling under a `lax.cond`."""

import math
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks.baselines import series, steps
from benchmarks.baselines.problems import PROBLEMS, FilterResult, FloatArray, PreparedFilter
from benchmarks.baselines.steps import State, StepResult

jax.config.update("jax_enable_x64", True)

COMPILER_OPTIONS = {"xla_cpu_prefer_vector_width": 512}
SPLITMIX_INCREMENT = np.uint64(0x9E3779B97F4A7C15)

# Particles per spare Gamma sample. At most 5% of proposals are rejected, so 1 in 16 usually suffices.
PARTICLES_PER_SPARE = 16
# Particles. At or below this count, rejections are retried on the full array, with no spare samples.
MAX_PARTICLES_WITHOUT_SPARES = 256


def evaluate_polynomial(coefficients: tuple[float, ...], x: Array) -> Array:
    total = jnp.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


def log(x: Array) -> Array:
    """Return the logarithm of a positive, normal `x`. XLA vectorizes its float64 exp, but not its log."""
    bits = lax.bitcast_convert_type(x, jnp.int64)
    exponent = (bits - series.SQRT_HALF_BITS) >> 52
    mantissa = lax.bitcast_convert_type(bits - (exponent << 52), jnp.float64)
    s = (mantissa - 1) / (mantissa + 1)
    return exponent * series.LN_2 + s * evaluate_polynomial(series.LOG_COEFFICIENTS, s * s)


MATH_NAMESPACE = SimpleNamespace(exp=jnp.exp, log=log, sqrt=jnp.sqrt, where=jnp.where)


def mix_bits(z: Array) -> Array:
    """Apply the output function of SplitMix64 to the counters `z`."""
    z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> 31)


@dataclass
class SplitMixSampler:
    """Implement `steps.Sampler` with SplitMix64, which on a CPU is much faster than threefry or rbg."""

    counter: Array
    particle_count: int

    def generate_uniforms(self, count: int) -> Array:
        """Return `count` samples from the open interval (0, 1)."""
        counters = self.counter + (lax.iota(jnp.uint64, count) + 1) * SPLITMIX_INCREMENT
        self.counter += np.uint64(count * int(SPLITMIX_INCREMENT) % 2**64)
        bits = (mix_bits(counters) >> 12) | np.uint64(0x3FF << 52)
        return lax.bitcast_convert_type(bits, jnp.float64) - (1 - 2.0**-53)

    def sample_uniform(self) -> Array:
        return self.generate_uniforms(self.particle_count)

    def sample_normal(self) -> Array:
        """Sample by the Box-Muller transform, which in float64 is faster than the inverse error function."""
        angle = math.pi * (self.sample_uniform() - 0.5)
        sine = angle * evaluate_polynomial(series.SIN_COEFFICIENTS, angle * angle)
        return jnp.sqrt(-2 * log(self.sample_uniform())) * sine

    def sample_gamma(self, shape: float) -> Array:
        """Sample Gamma(`shape`, 1) by Marsaglia and Tsang's method. Spare samples replace the rejections."""
        if shape < 1:
            return self.sample_gamma(shape + 1) * self.sample_uniform() ** (1 / shape)
        values = self.propose_gamma(shape)
        if self.particle_count > MAX_PARTICLES_WITHOUT_SPARES:
            spare_sampler = SplitMixSampler(self.counter, self.particle_count // PARTICLES_PER_SPARE)
            spares = spare_sampler.sample_gamma(shape)
            self.counter = spare_sampler.counter
            spare_indices = cumsum((values == 0).astype(jnp.int32)) - 1
            replacements = spares.at[spare_indices].get(mode="fill", fill_value=0.0)
            values = jnp.where(values == 0, replacements, values)

        def has_rejections(carry: State) -> Array:
            return carry[0].min() == 0

        def retry_rejections(carry: State) -> State:
            values, counter = carry
            sampler = SplitMixSampler(counter, self.particle_count)
            values = jnp.where(values == 0, sampler.propose_gamma(shape), values)
            return values, sampler.counter

        values, self.counter = lax.while_loop(has_rejections, retry_rejections, (values, self.counter))
        return values

    def propose_gamma(self, shape: float) -> Array:
        """Return one Gamma(`shape`, 1) proposal per particle, with 0 for a rejected one."""
        d, z = shape - 1 / 3, self.sample_normal()
        v = (1 + z / math.sqrt(9 * d)) ** 3
        acceptance_probability = jnp.exp(0.5 * z * z + d * (1 - v + log(v)))
        return jnp.where((v > 0) & (self.sample_uniform() < acceptance_probability), d * v, 0.0)


def cumsum(x: Array) -> Array:
    """Accumulate `x` with a scan, which on a CPU compiles and runs faster than `jnp.cumsum`."""
    return lax.scan(lambda total, value: (total + value,) * 2, jnp.zeros((), x.dtype), x)[1]


def select_ancestors(weights: Array, offset: Array) -> Array:
    """Return the ancestor indices of systematic resampling with `offset` in (0, 1), in O(n).

    The ancestor of index i is the number of offspring ranges that end at or before i.
    """
    particle_count, cumulative_weights = len(weights), cumsum(weights)
    scale = particle_count / cumulative_weights[-1]
    range_ends = (cumulative_weights[:-1] * scale + offset).astype(jnp.int32)
    return cumsum(jnp.zeros(particle_count, jnp.int32).at[range_ends].add(1, mode="drop"))


def resample_particles(state: State, log_weights: Array, weights: Array, offset: Array) -> StepResult:
    ancestor_indices = select_ancestors(weights, offset)
    next_state = tuple(column.at[ancestor_indices].get(mode="promise_in_bounds") for column in state)
    return next_state, jnp.zeros(len(weights))


def keep_particles(state: State, log_weights: Array, weights: Array, offset: Array) -> StepResult:
    return state, log_weights


@partial(jax.jit, static_argnums=(0, 1), compiler_options=COMPILER_OPTIONS)
def run_particle_filter(model: str, particle_count: int, rows: Array, seed: Array) -> Array:
    """Return the log evidence of `model` on `rows`, followed by the posterior means."""
    initialize, step = steps.FILTERS[model]
    min_ess = steps.RESAMPLING_THRESHOLD * particle_count

    def process_row(carry: State, indexed_row: State) -> tuple[State, None]:
        state, log_weights, log_evidence, counter = carry
        t, row = indexed_row
        sampler = SplitMixSampler(counter, particle_count)
        state, log_likelihood = step(MATH_NAMESPACE, sampler, state, row, t)
        log_weights += log_likelihood
        max_log_weight = log_weights.max()
        weights = jnp.exp(log_weights - max_log_weight)
        weight_sum = weights.sum()
        needs_resampling = (t + 1 < len(rows)) & (weight_sum * weight_sum < min_ess * (weights @ weights))
        log_evidence += jnp.where(
            needs_resampling, max_log_weight + jnp.log(weight_sum / particle_count), 0.0
        )
        offset = sampler.generate_uniforms(1)[0]
        state, log_weights = lax.cond(
            needs_resampling, resample_particles, keep_particles, state, log_weights, weights, offset
        )
        return (state, log_weights, log_evidence, sampler.counter), None

    sampler = SplitMixSampler(mix_bits(seed), particle_count)
    state = tuple(jnp.full(particle_count, value) for value in initialize(sampler))
    initial_carry: State = (state, jnp.zeros(particle_count), 0.0, sampler.counter)
    final_carry, _ = lax.scan(process_row, initial_carry, (jnp.arange(len(rows)), rows))
    state, log_weights, log_evidence, _ = final_carry
    log_weight_sum = jax.nn.logsumexp(log_weights)
    weights = jnp.exp(log_weights - log_weight_sum)
    means = [weights @ column for column in state[: len(PROBLEMS[model].result_names)]]
    return jnp.stack([log_evidence + log_weight_sum - math.log(particle_count), *means])


@jax.jit
def run_kalman_filter(rows: Array) -> Array:
    """Return the log evidence of `rows` and the last filtered mean."""

    def process_row(state: State, y: Array) -> tuple[State, None]:
        return steps.step_kalman(jnp, state, y), None

    (mean, _, log_evidence), _ = lax.scan(process_row, (0.0, 0.0, 0.0), rows[:, 0])
    return jnp.stack([log_evidence, mean])


def prepare_filter(model: str, rows: FloatArray, particle_count: int, seed: int) -> PreparedFilter:
    """Return a function that filters `rows` under `model`, with the same result on every call."""
    device_rows, device_seed = jax.device_put((rows, np.uint64(seed)))

    def run_filter() -> FilterResult:
        if model == "kalman":
            output = run_kalman_filter(device_rows)
        else:
            output = run_particle_filter(model, particle_count, device_rows, device_seed)
        log_evidence, *means = output.tolist()
        return log_evidence, means

    return run_filter
