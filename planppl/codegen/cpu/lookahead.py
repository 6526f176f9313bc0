"""Emits the lookahead: several iterations of a self-loop in one job, so that each chunk stays in the cache.

A *frame* is a copy of the `DriverState` and the `StepDescriptor` for one iteration. Frame 0 is the driver's
own, which writes to the write buffers. The later frames update those buffers in place, and assume that
nothing is resampled. A *pilot*, a small sample of the particles, predicts for how long that holds. If the
weight sums refute it, the job runs again with fewer frames, so no result depends on the prediction.

`state` points to the driver's `DriverState`, and `step` to its current `StepDescriptor`.
"""

import math

from planppl.codegen.abi import FRAME_HEADER_WORDS, MAX_FRAME_COUNT, PILOT_SIZE, STRUCT_FIELDS, JobKind
from planppl.codegen.cpu import weights
from planppl.codegen.linear_ir import estimate_batch_cost
from planppl.codegen.llvm.builder import (
    BOOL,
    INT64,
    VOID,
    LlvmValue,
    Operand,
    StackVariable,
    maximum,
    minimum,
    select,
)
from planppl.codegen.llvm.control_flow import emit_for_loop, emit_if, native_function

# A factor on the resampling threshold, for the sampling error of the pilot's effective sample size (ESS).
PILOT_ESS_MARGIN = 1.12
# In additions. It bounds the time of one job, and so the latency of a signal.
MAX_JOB_COST = 400_000_000
# A discarded frame adds this to `lookahead_debt`, and a committed step subtracts 1. There is no lookahead
# above `MAX_DEBT`, so a model that misleads the pilot wastes one step in this many.
DEBT_PER_DISCARDED_FRAME = 16
MAX_DEBT = DEBT_PER_DISCARDED_FRAME * MAX_FRAME_COUNT


def get_frame(state: LlvmValue, frame_index: LlvmValue) -> LlvmValue:
    """Return the `DriverState` of frame `frame_index`."""
    stored_frame = (state.frames + (frame_index - 1) * state.frame_stride).convert_to("*DriverState")
    return select(frame_index.eq(0), state, stored_frame)


@native_function(inline=False)
def _copy_words(source: LlvmValue, target: LlvmValue, count: LlvmValue) -> None:
    with emit_for_loop(count) as i:
        target[i] = source[i]


def _copy_array(source: LlvmValue, target: LlvmValue, word_count: Operand) -> None:
    count = source.builder.make_constant(0, INT64).coerce_operand(word_count)
    _copy_words(source.convert_to("*i64"), target.convert_to("*i64"), count)


def _copy_struct(source: LlvmValue, address: LlvmValue) -> LlvmValue:
    """Copy the structure `source` to `address`, and return the copy."""
    _copy_array(source, address, len(STRUCT_FIELDS[source.element_type[1:]]))
    return address.convert_to(source.element_type)


def count_record_words(state: LlvmValue, step: LlvmValue) -> LlvmValue:
    """Return the number of words that `step` appends to the tape."""
    single_record_words = select(step.record_length > 0, step.record_length + 1, 0)
    return maximum(step.record_stride * state.particle_count, single_record_words)


def _sample_pilot(state: LlvmValue) -> None:
    """Fill the pilot's rows with evenly spaced pairs of particles, after any resampling.

    A pair shares a cache line, which halves the misses.
    """
    builder = state.builder
    pilot_size = builder.make_constant(PILOT_SIZE, INT64)
    particles = builder.allocate_array(INT64, PILOT_SIZE)
    with emit_for_loop(pilot_size) as i:
        particles[i] = (i & -2) * state.particle_count / PILOT_SIZE + (i & 1)
        with emit_if(state.is_resampling):
            particles[i] = state.ancestor_indices[particles[i]]
    with emit_for_loop(state.varying_slot_count + 1) as row:
        source, target = state.read_buffers[row], state.pilot_rows[row]
        with emit_for_loop(pilot_size) as i:
            target[i] = source[particles[i]]
    with emit_if(state.is_resampling), emit_for_loop(pilot_size) as i:
        state.pilot_rows[0][i] = 0.0


def _advance_pilot(frame: LlvmValue) -> LlvmValue:
    """Run the step of `frame` on the pilot, and return whether the next step is unlikely to resample."""
    builder, step, rows = frame.builder, frame.current_step, frame.pilot_rows
    start, count = builder.make_constant(0, INT64), builder.make_constant(PILOT_SIZE, INT64)
    write_buffers, frame.write_buffers = frame.write_buffers, rows
    builder.emit_call(step.kernel, VOID, frame, step, rows, frame.scratch, start, count, rows, start)
    frame.write_buffers = write_buffers
    sums = builder.allocate_array(INT64, len(STRUCT_FIELDS["ChunkSummary"])).convert_to("*ChunkSummary")
    weights.sum_approximate_weights(rows[0], count, sums)
    threshold = select(step.is_checkpoint.convert_to(BOOL), frame.resample_threshold, 0.0)
    min_ess = threshold * (PILOT_ESS_MARGIN * PILOT_SIZE)
    return sums.weight_sum * sums.weight_sum > min_ess * sums.squared_weight_sum


def _create_frame(state: LlvmValue, frame_index: LlvmValue) -> LlvmValue:
    """Return frame `frame_index`, with the uniform state that follows the previous frame."""
    previous = get_frame(state, frame_index - 1)
    previous_step = previous.current_step
    frame = _copy_struct(previous, get_frame(state, frame_index))
    frame.current_step = step = _copy_struct(previous_step, frame + 1)
    frame.tape = _copy_struct(previous.tape, step + 1)
    frame.chunk_summaries = frame.convert_to("*double") + FRAME_HEADER_WORDS
    frame.uniform_slots = frame.chunk_summaries + state.summary_stride * state.chunk_count
    step.scalar_values = frame.uniform_slots + step.uniform_slot_count
    _copy_array(previous_step.scalar_values, step.scalar_values, step.scalar_count)  # for its constants
    with emit_for_loop(step.uniform_slot_count) as slot:
        frame.uniform_slots[slot] = previous_step.scalar_values[step.uniform_slots[slot].convert_to(INT64)]
    frame.read_buffers = state.updated_rows
    frame.job_kind = JobKind.EXECUTE_STEP
    frame.is_resampling = 0
    frame.draw_counter += step.draw_count
    frame.moment_count += step.moment_count * 2
    frame.tape.length += count_record_words(state, step)
    return frame


@native_function(inline=False)
def plan_frames(state: LlvmValue, step: LlvmValue) -> None:
    """Add a frame to `state` for each further iteration of `step` that is likely to need no resampling."""
    builder = state.builder

    def return_unless(condition: LlvmValue) -> None:
        with emit_if(~condition):
            builder.emit_return()

    step_cost = estimate_batch_cost(step.varying_cost, state.padded_count)
    max_frame_count = minimum(minimum(MAX_JOB_COST / step_cost, state.steps_until_merge), MAX_FRAME_COUNT)
    return_unless((state.lookahead_debt <= MAX_DEBT) & (max_frame_count > 1))
    _sample_pilot(state)
    with emit_for_loop(state.varying_slot_count + 1) as row:
        buffers = select(state.is_resampling.convert_to(BOOL), state.write_buffers, state.read_buffers)
        state.updated_rows[row] = buffers[row]
    with emit_for_loop(step.written_row_count) as i:
        row = step.written_rows[i].convert_to(INT64)
        state.updated_rows[row] = state.write_buffers[row]
    with emit_for_loop(max_frame_count, start=1) as frame_index:
        return_unless(_advance_pilot(get_frame(state, frame_index - 1)))
        frame = _create_frame(state, frame_index)
        frame_step = frame.current_step
        return_unless(frame.moment_count + step.moment_count * 2 <= state.moment_capacity)
        return_unless(frame.tape.length + count_record_words(state, step) <= state.tape_capacity)
        return_unless(builder.emit_call(step.guard, INT64, frame, frame_step).convert_to(BOOL))
        builder.emit_call(step.prologue, INT64, frame, frame_step)
        return_unless(abs(frame_step.scalar_values[step.log_weight_index]) < math.inf)
        state.frame_count += 1


@native_function(inline=False)
def confirm_frames(state: LlvmValue, step: LlvmValue) -> LlvmValue:
    """Combine the weight sums of the frames after the first, and return whether all can be committed.

    If not, only the frames before the first resampling or failure remain, and the job must run again.
    """
    builder = state.builder
    previous = StackVariable(state)
    with emit_for_loop(state.frame_count, start=1) as frame_index:
        frame = get_frame(state, frame_index)
        weights.combine_weight_sums(frame)
        may_resample = step.is_checkpoint.convert_to(BOOL) & weights.is_degenerate(previous.value)
        is_finite = (abs(frame.max_log_weight) < math.inf) & (abs(previous.value.max_log_weight) < math.inf)
        with emit_if(may_resample | ~is_finite):
            state.lookahead_debt += state.frame_count * DEBT_PER_DISCARDED_FRAME
            state.frame_count = frame_index
            builder.emit_return(builder.make_constant(False, BOOL))
        previous.value = frame
    state.lookahead_debt = maximum(state.lookahead_debt - state.frame_count, 0)
    return builder.make_constant(True, BOOL)


def load_frame(state: LlvmValue, frame: LlvmValue) -> None:
    """Copy the weight sums and the chunk summaries of `frame` to `state`."""
    weights.store_sums(state, frame.max_log_weight, frame.weight_sum, frame.squared_weight_sum)
    state.mean_log_entropy_power = frame.mean_log_entropy_power
    _copy_array(frame.chunk_summaries, state.chunk_summaries, state.summary_stride * state.chunk_count)
