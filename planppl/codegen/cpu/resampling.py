"""Emits systematic resampling: allocate the offspring to chunks, select the ancestors, gather their rows.

An offspring position is a cumulative offspring count in fixed point, where sums are exact and so monotonic.
`state` points to a `DriverState`.
"""

import math
from collections.abc import Callable

from planppl.codegen.abi import CHUNK_SIZE, VECTOR_WIDTH
from planppl.codegen.cpu.weights import get_chunk_summary
from planppl.codegen.llvm import instructions
from planppl.codegen.llvm.builder import (
    FLOAT64,
    INT32,
    INT64,
    LlvmValue,
    StackVariable,
    call_intrinsic,
    maximum,
    minimum,
    select,
)
from planppl.codegen.llvm.control_flow import emit_for_loop, emit_if, native_function
from planppl.codegen.llvm.vector_math import ROUNDING_MAGIC

# Factors that raise offspring counts by more than the rounding error of their sums, so that every new
# particle gets an ancestor.
CHUNK_ROUNDING_MARGIN = 1 + 2.0**-44
PARTICLE_ROUNDING_MARGIN = 1 + 2.0**-43
GROUP_SIZE = VECTOR_WIDTH // 2  # particles per iteration of the inner loops: one AVX-512 register
ROWS_PER_GATHER = (4, 2, 1)  # the addresses of more would not fit in the registers
GATHER_WIDTH = 4  # particles per store of a gather without AVX-512: one AVX2 register
GATHER_PREFETCH_DISTANCE = 64  # in particles: enough to hide the latency of the outer caches


def _compute_offspring_per_weight(state: LlvmValue) -> LlvmValue:
    """Return the factor from a relative weight to a fixed-point offspring count."""
    margin = 1.0 + (state.chunk_count - 1).convert_to(FLOAT64) * 2.0**-52  # for `combine_weight_sums`
    return (state.particle_count << state.fraction_bits).convert_to(FLOAT64) * margin / state.weight_sum


def _ceil_to_integer(x: LlvmValue) -> LlvmValue:
    """Return ceil(`x`) as an integer. Without AVX-512, a vector is read in halves from the bits of floats."""
    ceiling = call_intrinsic("ceil", x)
    if x.width == 1 or x.builder.module.has_avx512:
        return ceiling.convert_to(INT64)
    high = ceiling + 2.0**84
    low = ceiling - (high - 2.0**84) + ROUNDING_MAGIC
    return (high.bitcast() << 32) + (low.bitcast() - x.coerce_operand(ROUNDING_MAGIC).bitcast())


def _draw_first_position(state: LlvmValue) -> LlvmValue:
    offset = instructions.emit_resampling_offset(state)
    return (offset * (1 << state.fraction_bits).convert_to(FLOAT64)).convert_to(INT64)


def _scan_lanes(vector: LlvmValue, combine: Callable[[LlvmValue, LlvmValue], LlvmValue]) -> LlvmValue:
    """Return the inclusive prefix scan of `vector` under `combine`, whose identity must be 0."""
    distance = 1
    while distance < vector.width:
        lanes = range(vector.width - distance, 2 * vector.width - distance)
        vector = combine(vector, vector.coerce_operand(0).shuffle_lanes(lanes, vector))
        distance *= 2
    return vector


@native_function(inline=True)
def allocate_offspring(state: LlvmValue) -> None:
    """Store the range of offspring positions of each chunk in its summary."""
    position = StackVariable(_draw_first_position(state))
    scale = _compute_offspring_per_weight(state) * CHUNK_ROUNDING_MARGIN
    with emit_for_loop(state.chunk_count) as chunk_index:
        summary = get_chunk_summary(state, chunk_index)
        summary.offspring_start = position.value
        end = position.value + _ceil_to_integer(summary.weight_sum * (summary.weight_scale * scale))
        summary.offspring_end = position.value = end


@native_function(inline=False)
def select_ancestors(state: LlvmValue, chunk_index: LlvmValue, count: LlvmValue) -> None:
    """Fill `state.ancestor_indices` for the offspring of the `count` particles of chunk `chunk_index`.

    Each particle writes its index at its first offspring, and a running maximum fills the gaps. The entry of
    a particle without offspring is overwritten by the next particle.
    """
    builder = state.builder
    summary = get_chunk_summary(state, chunk_index)
    ancestors, fraction_bits = state.ancestor_indices, state.fraction_bits
    start, end = (
        minimum(position >> fraction_bits, state.particle_count)
        for position in (summary.offspring_start, summary.offspring_end)
    )
    with emit_if(start.eq(end)):
        builder.emit_return()
    first_particle = chunk_index * CHUNK_SIZE
    weights = state.weights + first_particle
    scale = summary.weight_scale * _compute_offspring_per_weight(state) * PARTICLE_ROUNDING_MARGIN
    increments = builder.allocate_array(INT64, CHUNK_SIZE)
    with emit_for_loop(count, GROUP_SIZE) as i:
        instructions.emit_prefetch(weights + (i + CHUNK_SIZE), cache_level=2)
        instructions.emit_prefetch(ancestors + (end + i), cache_level=2)
        increments[i] = _ceil_to_integer((weights + i).load(GROUP_SIZE) * scale)

    chunk_ancestors, offspring_count = ancestors + start, end - start
    vectorized_count = offspring_count & -VECTOR_WIDTH
    with emit_for_loop(vectorized_count, VECTOR_WIDTH) as i:
        chunk_ancestors[i] = builder.make_constant(0, INT32, VECTOR_WIDTH)
    with emit_for_loop(offspring_count, start=vectorized_count) as i:
        chunk_ancestors[i] = 0
    position = StackVariable(summary.offspring_start)
    end_label = builder.generate_name()
    with emit_for_loop(count, GROUP_SIZE) as i:
        for lane in range(GROUP_SIZE):
            first_offspring = position.value >> fraction_bits
            builder.branch_unless(first_offspring < end, end_label)
            ancestors[first_offspring] = first_particle + i + lane
            position.value += increments[i + lane]
    builder.start_block(end_label)

    carry = builder.allocate_variable(0, INT32, VECTOR_WIDTH)
    with emit_for_loop(vectorized_count, VECTOR_WIDTH) as i:
        prefix_maxima = _scan_lanes((chunk_ancestors + i).load(VECTOR_WIDTH), maximum)
        chunk_ancestors[i] = maximum(prefix_maxima, carry.value)
        carry.value = maximum(prefix_maxima.shuffle_lanes([VECTOR_WIDTH - 1] * VECTOR_WIDTH), carry.value)
    scalar_carry = StackVariable(carry.value.extract_lane(0))
    with emit_for_loop(offspring_count, start=vectorized_count) as i:
        chunk_ancestors[i] = scalar_carry.value = maximum(chunk_ancestors[i], scalar_carry.value)


def select_vector_ancestors(state: LlvmValue) -> LlvmValue:
    """Return, as a vector, the ancestors that `select_ancestors` chooses in a batch of one vector."""
    weights = state.weights.load(VECTOR_WIDTH)
    increments = _ceil_to_integer(weights * (_compute_offspring_per_weight(state) * PARTICLE_ROUNDING_MARGIN))
    end_positions = _scan_lanes(increments, LlvmValue.__add__) + _draw_first_position(state)
    ends = (end_positions >> state.fraction_bits).convert_to(INT32)
    # The ancestor of offspring i is the number of particles whose offspring end at or before i.
    offspring = state.builder.make_constant_vector(range(VECTOR_WIDTH), INT32)
    counts = [
        (ends.shuffle_lanes([lane] * VECTOR_WIDTH) <= offspring).convert_to(INT32)
        for lane in range(VECTOR_WIDTH - 1)
    ]
    while len(counts) > 1:
        counts.append(counts.pop(0) + counts.pop(0))
    return counts[0].convert_to(INT64)


def make_equal_log_weights(state: LlvmValue, first_particle: LlvmValue) -> LlvmValue:
    """Return the vector of log-weights from `first_particle` after resampling: 0, or -inf in the padding."""
    return select(instructions.emit_integer_indices(first_particle) < state.particle_count, 0.0, -math.inf)


def _copy_group(source: LlvmValue, ancestors: LlvmValue, target: LlvmValue) -> None:
    for lane in range(GROUP_SIZE):
        target[lane] = source[ancestors[lane].convert_to(INT64)]


def _get_prefetch_row(state: LlvmValue, row: LlvmValue) -> LlvmValue:
    """Return the buffer that is gathered after `row`. A chunk is too short for the hardware prefetcher."""
    is_last = row.eq(state.varying_slot_count)
    next_chunk = state.read_buffers[1] + CHUNK_SIZE
    return select(is_last, next_chunk, state.read_buffers[select(is_last, row, row + 1)])


@native_function(inline=False)
def gather_ancestors(state: LlvmValue, start: LlvmValue, count: LlvmValue) -> None:
    """Copy the ancestors of the `count` particles from `start` to the write buffers, with equal weights."""
    ancestors = state.ancestor_indices + start
    log_weights = state.write_buffers[0] + start
    with emit_for_loop(count, VECTOR_WIDTH) as i:
        log_weights[i] = make_equal_log_weights(state, start + i)
    gather_rows = _gather_by_permutation if state.builder.module.has_avx512 else _gather_by_lane
    gather_rows(state, ancestors, start, count)


def _load_lanes(source: LlvmValue, indices: list[LlvmValue]) -> LlvmValue:
    """Return the vector of the entries of `source` at the scalar `indices`."""
    vector = source.builder.make_constant(0.0, FLOAT64, len(indices))
    for lane, index in enumerate(indices):
        vector = vector.insert_lane(lane, source[index])
    return vector


def _gather_by_lane(state: LlvmValue, ancestors: LlvmValue, start: LlvmValue, count: LlvmValue) -> None:
    """Gather several rows in each pass, so that they share the loads of `ancestors`."""
    stop_row = state.varying_slot_count + 1
    first_row = state.builder.make_constant(1, INT64)
    for row_count in ROWS_PER_GATHER:
        with emit_for_loop(stop_row - (row_count - 1), row_count, first_row) as row:
            buffers = [
                (state.read_buffers[row + k], state.write_buffers[row + k] + start) for k in range(row_count)
            ]
            with emit_for_loop(count, GROUP_SIZE) as i:
                ahead = ancestors[i].convert_to(INT64) + GATHER_PREFETCH_DISTANCE
                for source, target in buffers:
                    instructions.emit_prefetch(target + (i + GATHER_PREFETCH_DISTANCE), cache_level=1)
                    instructions.emit_prefetch(source + ahead, cache_level=1)
                for offset in range(0, GROUP_SIZE, GATHER_WIDTH):
                    indices = [ancestors[i + (offset + k)].convert_to(INT64) for k in range(GATHER_WIDTH)]
                    for source, target in buffers:
                        target[i + offset] = _load_lanes(source, indices)
        first_row = stop_row - (state.varying_slot_count & row_count - 1)


def _gather_by_permutation(
    state: LlvmValue, ancestors: LlvmValue, start: LlvmValue, count: LlvmValue
) -> None:
    """Gather each group with one vector load and a permute.

    `ancestors` are sorted, so those of a group mostly lie within one vector. A scattered group is then
    copied again, lane by lane.
    """
    builder = state.builder
    scattered_count = builder.allocate_variable(0, INT64)
    bases = builder.allocate_array(INT32, CHUNK_SIZE // GROUP_SIZE + 1)
    scattered_groups = builder.allocate_array(INT32, CHUNK_SIZE // GROUP_SIZE + 1)
    max_base = (state.padded_count - VECTOR_WIDTH).convert_to(INT32)
    with emit_for_loop(count, GROUP_SIZE) as i:
        bases[i / GROUP_SIZE] = base = minimum(ancestors[i], max_base)
        scattered_groups[scattered_count.value] = i
        old_count = scattered_count.value
        is_scattered = ~(ancestors[i + (GROUP_SIZE - 1)] - base).is_below_unsigned(VECTOR_WIDTH)
        scattered_count.value = old_count + is_scattered.convert_to(INT64)
    with emit_for_loop(state.varying_slot_count + 1, start=1) as row:
        source, target = state.read_buffers[row], state.write_buffers[row] + start
        prefetch_row = _get_prefetch_row(state, row)
        with emit_for_loop(count, GROUP_SIZE) as i:
            instructions.emit_prefetch(prefetch_row + bases[i / GROUP_SIZE].convert_to(INT64), cache_level=2)
            window = (source + bases[i / GROUP_SIZE].convert_to(INT64)).load(VECTOR_WIDTH)
            offsets = ((ancestors + i).load(GROUP_SIZE) - bases[i / GROUP_SIZE]).convert_to(INT64)
            target[i] = instructions.emit_permute(window, offsets)
        with emit_for_loop(scattered_count.value) as group_index:
            i = scattered_groups[group_index].convert_to(INT64)
            _copy_group(source, ancestors + i, target + i)
