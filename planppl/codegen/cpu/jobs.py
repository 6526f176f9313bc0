"""Emits the driver's jobs: the work on each chunk of a batch, which a thread pool may share.

`state` points to a `DriverState`, and `step` to a `StepDescriptor`.
"""

from planppl.codegen.abi import CHUNK_SIZE, VECTOR_WIDTH, JobKind
from planppl.codegen.cpu import alarms, lookahead, moments, resampling, weights, work_stealing
from planppl.codegen.cpu.moments import sign_extend
from planppl.codegen.llvm.builder import (
    BOOL,
    FLOAT64,
    INT64,
    VOID,
    LlvmValue,
    StackVariable,
    minimum,
    select,
)
from planppl.codegen.llvm.control_flow import emit_for_loop, emit_if, native_function


@native_function(inline=False)
def _store_exports_and_records(
    state: LlvmValue, step: LlvmValue, extra_rows: LlvmValue, start: LlvmValue, count: LlvmValue
) -> None:
    """Copy the varying exports and records of the `count` particles from `start` out of `extra_rows`."""
    stride = step.record_stride
    with emit_for_loop(step.export_count) as export_index:
        result_index = sign_extend(step.exports[export_index])
        target = state.exports + (export_index * state.padded_count + start)
        with emit_if(result_index < 0):
            source = extra_rows + ~result_index * state.extra_row_stride
            with emit_for_loop(count, VECTOR_WIDTH) as i:
                target[i] = (source + i).load(VECTOR_WIDTH)
    with emit_if(stride):
        records = state.tape.entries + (state.tape.length + start * stride)
        unpadded_count = minimum(count, state.particle_count - start)
        record_length = step.record_length.convert_to(FLOAT64)
        with emit_for_loop(unpadded_count) as i:
            records[i * stride] = record_length
        with emit_for_loop(step.record_length) as column:
            locate_entry = moments.make_result_reader(
                state, step, extra_rows, sign_extend(step.record[column])
            )
            with emit_for_loop(unpadded_count) as i:
                records[i * stride + (column + 1)] = locate_entry(i).load()


@native_function(inline=False)
def process_chunk(state: LlvmValue, chunk_index: LlvmValue, thread_index: LlvmValue) -> None:
    """Do the job `state.job_kind` on chunk `chunk_index`, with the scratch space of `thread_index`."""
    with emit_for_loop(state.frame_count) as frame_index:
        with emit_if(state.get_field_pointer("is_cancelled").load_acquire()):
            state.builder.emit_return()
        _process_frame(lookahead.get_frame(state, frame_index), frame_index, chunk_index, thread_index)


def _choose_prefetch(
    state: LlvmValue, frame_index: LlvmValue, start: LlvmValue
) -> tuple[LlvmValue, LlvmValue]:
    """Return the `prefetch_rows` and the `prefetch_offset` of the kernel, for the chunk at particle `start`.

    The first frame fetches the inputs of the next chunk, and the second its outputs.
    """
    offset = StackVariable(select(frame_index < 2, CHUNK_SIZE, state.builder.make_constant(0, INT64)))
    with emit_if(state.is_resampling):
        next_start = minimum(start + CHUNK_SIZE, state.particle_count - 1)
        offset.value = state.ancestor_indices[next_start].convert_to(INT64) - start
    return select(frame_index.eq(0), state.read_buffers, state.write_buffers), offset.value


@native_function(inline=True)
def _process_frame(
    state: LlvmValue, frame_index: LlvmValue, chunk_index: LlvmValue, thread_index: LlvmValue
) -> None:
    builder, step, job_kind = state.builder, state.current_step, state.job_kind
    start = chunk_index * CHUNK_SIZE
    count = minimum(state.padded_count - start, CHUNK_SIZE)
    with emit_if(job_kind.eq(JobKind.SELECT_ANCESTORS)):
        resampling.select_ancestors(state, chunk_index, count)
        builder.emit_return()

    extra_rows = state.scratch + thread_index * state.scratch_stride
    # The buffers whose row 0 has log-weights to sum, or null.
    buffers_to_sum = StackVariable(select(job_kind.eq(JobKind.SUM_WEIGHTS), state.read_buffers, 0))
    with emit_if(job_kind.eq(JobKind.EXECUTE_STEP)):
        with emit_if(state.is_resampling):
            resampling.gather_ancestors(state, start, count)
        input_rows = select(state.is_resampling.convert_to(BOOL), state.write_buffers, state.read_buffers)
        with emit_if(step.kernel):
            prefetch = _choose_prefetch(state, frame_index, start)
            builder.emit_call(step.kernel, VOID, state, step, input_rows, extra_rows, start, count, *prefetch)
        has_new_weights = (state.is_resampling | step.writes_log_weights).convert_to(BOOL)
        buffers_to_sum.value = select(has_new_weights, state.write_buffers, 0)

    with emit_if(buffers_to_sum.value):
        log_weights = buffers_to_sum.value[0] + start
        summary = weights.get_chunk_summary(state, chunk_index)
        with emit_if(state.is_approximate):
            weights.sum_approximate_weights(log_weights, count, summary)
        with emit_if(state.is_approximate.eq(0)):
            weights.sum_exact_weights(log_weights, count, summary, state.weights + start)

    with emit_if(job_kind.eq(JobKind.EXECUTE_STEP)), emit_if(step.extra_row_count):
        with emit_for_loop(step.reduce_max_count) as row:
            row_max = weights.compute_row_max(extra_rows + row * state.extra_row_stride, count)
            weights.get_chunk_maxima(state, chunk_index)[row] = row_max
        with emit_if((step.entropy_power_row >= 0) & chunk_index.eq(0)):
            entropy_powers = extra_rows + step.entropy_power_row * state.extra_row_stride
            alarms.store_mean_log_entropy_power(
                state, entropy_powers, minimum(state.particle_count, CHUNK_SIZE)
            )
        with emit_if(step.has_varying_moments):
            moments.compute_chunk_moments(state, step, extra_rows, chunk_index, count)
        _store_exports_and_records(state, step, extra_rows, start, count)


@native_function(inline=False)
def _run_parallel_job(state: LlvmValue) -> None:
    work_stealing.emit_parallel_job(state, process_chunk)


def run_job(state: LlvmValue, job_kind: JobKind) -> None:
    """Do `job_kind` on every chunk, with the thread pool of `state` if it has one."""
    state.job_kind = job_kind
    with emit_if(state.thread_pool):
        _run_parallel_job(state)
    with emit_if(state.thread_pool.eq(0)), emit_for_loop(state.chunk_count) as chunk_index:
        process_chunk(state, chunk_index, state.builder.make_constant(0, INT64))
