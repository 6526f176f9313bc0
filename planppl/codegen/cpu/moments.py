"""Emits the weighted means and variances of a step's outputs: over each chunk, then over the batch.

`state` points to a `DriverState`, and `step` to a `StepDescriptor`.
"""

from collections.abc import Callable
from typing import NamedTuple

from planppl.codegen.abi import CHUNK_SIZE, VECTOR_WIDTH
from planppl.codegen.cpu.weights import get_chunk_maxima, get_chunk_summary
from planppl.codegen.llvm import instructions
from planppl.codegen.llvm.builder import FLOAT64, INT64, LlvmValue, fma, maximum, select
from planppl.codegen.llvm.control_flow import emit_for_loop, emit_if, native_function

type ResultReader = Callable[[LlvmValue], LlvmValue]  # from a particle's offset in its chunk to an address


def sign_extend(index: LlvmValue) -> LlvmValue:
    """Return the signed 32-bit `index` as a 64-bit integer."""
    return (index.convert_to(INT64) << 32).shift_right_signed(32)


def make_result_reader(
    state: LlvmValue, step: LlvmValue, extra_rows: LlvmValue, result_index: LlvmValue
) -> ResultReader:
    """Return the reader of result `result_index`. Its address holds a vector even for a uniform result."""
    uniform_copies = state.builder.allocate_array(FLOAT64, VECTOR_WIDTH)
    uniform_copies[0] = step.scalar_values[maximum(result_index, 0)].broadcast(VECTOR_WIDTH)
    row = select(result_index < 0, extra_rows + ~result_index * state.extra_row_stride, uniform_copies)
    offset_mask = result_index.shift_right_signed(63)  # zero for a uniform result
    return lambda offset: row + (offset & offset_mask)


def find_max_weight_offset(weights: LlvmValue, count: LlvmValue) -> LlvmValue:
    """Return the last offset below `count` at which the relative `weights` are 1."""
    offsets = count.builder.allocate_variable(0, INT64, VECTOR_WIDTH)
    with emit_for_loop(count, VECTOR_WIDTH) as i:
        is_max = (weights + i).load(VECTOR_WIDTH).eq(1.0)
        offsets.value = select(is_max, instructions.emit_integer_indices(i), offsets.value)
    return offsets.value.reduce_lanes(maximum)


class WeightedParticles(NamedTuple):
    """Hold the address of the relative `weights` of some particles, and what their moments share."""

    weights: LlvmValue
    particle_count: LlvmValue
    weight_sum: LlvmValue
    center_offset: LlvmValue  # of a particle of maximum weight

    def _compute_mean(self, emit_term: Callable[[LlvmValue], LlvmValue]) -> LlvmValue:
        sums = self.particle_count.builder.allocate_variable(0.0, FLOAT64, VECTOR_WIDTH)
        with emit_for_loop(self.particle_count, VECTOR_WIDTH) as i:
            weight = (self.weights + i).load(VECTOR_WIDTH)
            sums.value = fma(weight, select(weight > 0.0, emit_term(i), 0.0), sums.value)
        return sums.value.reduce_lanes(LlvmValue.__add__) / self.weight_sum

    def compute_moments(
        self, locate_mean: ResultReader, locate_variance: ResultReader
    ) -> tuple[LlvmValue, LlvmValue]:
        """Return the mean and the variance of the mixture of each particle's mean and variance.

        The sum is centered on a particle of maximum weight, so equal means yield exactly that mean.
        """
        center = locate_mean(self.center_offset).load()
        mean = center + self._compute_mean(lambda i: locate_mean(i).load(VECTOR_WIDTH) - center)

        def compute_second_moment(i: LlvmValue) -> LlvmValue:
            deviation = locate_mean(i).load(VECTOR_WIDTH) - mean
            return fma(deviation, deviation, locate_variance(i).load(VECTOR_WIDTH))

        return mean, self._compute_mean(compute_second_moment)


@native_function(inline=False)
def compute_chunk_moments(
    state: LlvmValue, step: LlvmValue, extra_rows: LlvmValue, chunk_index: LlvmValue, count: LlvmValue
) -> None:
    """Store the mean and variance of each output over the `count` particles of chunk `chunk_index`."""
    weights = state.weights + chunk_index * CHUNK_SIZE
    weight_sum = get_chunk_summary(state, chunk_index).weight_sum
    particles = WeightedParticles(weights, count, weight_sum, find_max_weight_offset(weights, count))
    chunk_moments = get_chunk_maxima(state, chunk_index) + step.reduce_max_count
    with emit_for_loop(step.moment_count * 2, 2) as moment_index:
        locate_mean, locate_variance = (
            make_result_reader(state, step, extra_rows, sign_extend(step.moments[moment_index + offset]))
            for offset in (0, 1)
        )
        mean, variance = particles.compute_moments(locate_mean, locate_variance)
        chunk_moments[moment_index], chunk_moments[moment_index + 1] = mean, variance


@native_function(inline=False)
def combine_chunk_moments(state: LlvmValue, step: LlvmValue, target: LlvmValue) -> None:
    """Store the (mean, variance) of each output over the batch in `target`, merging one chunk at a time."""
    with emit_if(state.chunk_count.eq(1)):
        with emit_for_loop(step.moment_count * 2) as i:
            target[i] = get_chunk_maxima(state, 0)[step.reduce_max_count + i]
        state.builder.emit_return()
    with emit_for_loop(step.moment_count * 2, 2) as moment_index:
        total_weight, mean, variance = (state.builder.allocate_variable(0.0, FLOAT64) for _ in range(3))
        with emit_for_loop(state.chunk_count) as chunk_index:
            summary = get_chunk_summary(state, chunk_index)
            chunk_moments = get_chunk_maxima(state, chunk_index) + (step.reduce_max_count + moment_index)
            chunk_weight = summary.weight_scale * summary.weight_sum
            with emit_if(chunk_weight > 0.0):
                old_fraction = total_weight.value / (total_weight.value + chunk_weight)
                total_weight.value += chunk_weight
                new_fraction = chunk_weight / total_weight.value
                difference = chunk_moments[0] - mean.value
                mean.value += new_fraction * difference
                within_variance = variance.value * old_fraction + chunk_moments[1] * new_fraction
                variance.value = within_variance + (old_fraction * difference) * (new_fraction * difference)
        target[moment_index], target[moment_index + 1] = mean.value, variance.value
