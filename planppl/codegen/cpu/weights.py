"""Emits the sums of weights: over each chunk, then over the batch. `state` points to a `DriverState`."""

import math
from itertools import product

from planppl.codegen.abi import CACHE_LINE_WORDS, CHUNK_SIZE, CHUNK_SUMMARY_WORDS, VECTOR_WIDTH
from planppl.codegen.llvm import vector_math
from planppl.codegen.llvm.builder import (
    BOOL,
    FLOAT32,
    FLOAT64,
    LlvmValue,
    Operand,
    StackVariable,
    fma,
    maximum,
    select,
)
from planppl.codegen.llvm.control_flow import emit_for_loop, emit_if, native_function
from planppl.codegen.llvm.instructions import emit_prefetch

# A factor that exceeds the relative error of an effective sample size (ESS) from approximate sums.
ESS_ERROR_MARGIN = 1 + 5 * vector_math.APPROXIMATE_EXP_ERROR


def get_chunk_summary(state: LlvmValue, chunk_index: Operand) -> LlvmValue:
    """Return a pointer to the `ChunkSummary` of chunk `chunk_index`."""
    return (state.chunk_summaries + state.summary_stride * chunk_index).convert_to("*ChunkSummary")


def get_chunk_maxima(state: LlvmValue, chunk_index: Operand) -> LlvmValue:
    """Return a pointer to the `REDUCE_MAX` results of chunk `chunk_index`, which its moments follow."""
    return get_chunk_summary(state, chunk_index).convert_to("*double") + CHUNK_SUMMARY_WORDS


@native_function(inline=True)
def compute_row_max(row: LlvmValue, count: LlvmValue) -> LlvmValue:
    """Return the maximum of the first `count` entries of `row`, ignoring NaN."""
    maxima = row.builder.allocate_variable(-math.inf, FLOAT64, VECTOR_WIDTH)
    with emit_for_loop(count, VECTOR_WIDTH) as i:
        maxima.value = maximum((row + i).load(VECTOR_WIDTH), maxima.value)
    return maxima.value.reduce_lanes(maximum)


def store_sums(
    target: LlvmValue, max_log_weight: LlvmValue, weight_sum: LlvmValue, squared_weight_sum: LlvmValue
) -> None:
    """Set the three fields of `target`, which is a `ChunkSummary` or a `DriverState`."""
    target.max_log_weight = max_log_weight
    target.weight_sum = weight_sum
    target.squared_weight_sum = squared_weight_sum


def _add_lanes(vector: LlvmValue) -> LlvmValue:
    return vector.reduce_lanes(LlvmValue.__add__).convert_to(FLOAT64)


@native_function(inline=False)
def sum_exact_weights(
    log_weights: LlvmValue, count: LlvmValue, summary: LlvmValue, weights: LlvmValue
) -> None:
    """Store the sums for `count` `log_weights` in `summary`, and the relative weights in `weights`."""
    builder = count.builder
    max_log_weight = compute_row_max(log_weights, count)
    sums, squared_sums = (builder.allocate_variable(0.0, FLOAT64, VECTOR_WIDTH) for _ in range(2))
    with emit_for_loop(count, VECTOR_WIDTH) as i:
        for row, offset in product((log_weights, weights), range(0, VECTOR_WIDTH, CACHE_LINE_WORDS)):
            emit_prefetch(row + (i + (CHUNK_SIZE + offset)), cache_level=2)
        weights[i] = vector_math.exp_nonpositive((log_weights + i).load(VECTOR_WIDTH) - max_log_weight)
    with emit_for_loop(count, VECTOR_WIDTH) as i:  # in a loop of its own, the sums take no registers from exp
        weight = (weights + i).load(VECTOR_WIDTH)
        sums.value += weight
        squared_sums.value = fma(weight, weight, squared_sums.value)
    store_sums(summary, max_log_weight, _add_lanes(sums.value), _add_lanes(squared_sums.value))


@native_function(inline=False)
def sum_approximate_weights(log_weights: LlvmValue, count: LlvmValue, summary: LlvmValue) -> None:
    """Store the maximum of `count` `log_weights` in `summary`, with approximate sums."""
    builder = count.builder
    max_log_weight = compute_row_max(log_weights, count)
    sums, squared_sums = (builder.allocate_variable(0.0, FLOAT32, VECTOR_WIDTH) for _ in range(2))
    with emit_for_loop(count, VECTOR_WIDTH) as i:
        weight = vector_math.approximate_exp((log_weights + i).load(VECTOR_WIDTH) - max_log_weight)
        sums.value += weight
        squared_sums.value = fma(weight, weight, squared_sums.value)
    store_sums(summary, max_log_weight, _add_lanes(sums.value), _add_lanes(squared_sums.value))


def sum_vector_weights(log_weights: LlvmValue, state: LlvmValue, is_approximate: bool) -> None:
    """Do the work of `sum_exact_weights` or `sum_approximate_weights` for a whole batch of one vector."""
    max_log_weight = log_weights.reduce_lanes(maximum)
    state.is_approximate = is_approximate
    if is_approximate:
        weights = vector_math.approximate_exp(log_weights - max_log_weight)
    else:
        state.weights[0] = weights = vector_math.exp_nonpositive(log_weights - max_log_weight)
    store_sums(state, max_log_weight, _add_lanes(weights), _add_lanes(weights * weights))


@native_function(inline=False)
def combine_weight_sums(state: LlvmValue) -> None:
    """Store the sums over all chunks in `state`, and set the `weight_scale` of each chunk."""
    builder, chunk_count = state.builder, state.chunk_count
    first_summary = get_chunk_summary(state, 0)
    with emit_if(chunk_count.eq(1)):
        first_summary.weight_scale = 1.0
        store_sums(
            state, first_summary.max_log_weight, first_summary.weight_sum, first_summary.squared_weight_sum
        )
        builder.emit_return()
    max_log_weight = StackVariable(first_summary.max_log_weight)
    with emit_for_loop(chunk_count) as chunk_index:
        max_log_weight.value = maximum(
            get_chunk_summary(state, chunk_index).max_log_weight, max_log_weight.value
        )
    weight_sum = builder.allocate_variable(0.0, FLOAT64)
    squared_weight_sum = builder.allocate_variable(0.0, FLOAT64)
    with emit_for_loop(chunk_count) as chunk_index:
        summary = get_chunk_summary(state, chunk_index)
        scale = vector_math.exp_nonpositive(summary.max_log_weight - max_log_weight.value)
        summary.weight_scale = scale
        weight_sum.value += scale * summary.weight_sum
        squared_weight_sum.value += scale * scale * summary.squared_weight_sum
    store_sums(state, max_log_weight.value, weight_sum.value, squared_weight_sum.value)


def is_degenerate(state: LlvmValue) -> LlvmValue:
    """Return whether the ESS is below the resampling threshold. Approximate sums err only toward true."""
    min_ess = state.resample_threshold * state.particle_count.convert_to(FLOAT64)
    min_ess *= select(state.is_approximate.convert_to(BOOL), ESS_ERROR_MARGIN, 1.0)
    return state.weight_sum * state.weight_sum < min_ess * state.squared_weight_sum


def compute_log_mean_weight(state: LlvmValue) -> LlvmValue:
    """Return the logarithm of the mean weight, excluding `state.shared_log_weight`."""
    max_log_weight = state.max_log_weight
    relative_mean = state.weight_sum / state.particle_count.convert_to(FLOAT64)
    return max_log_weight + vector_math.call_libm("log", relative_mean)
