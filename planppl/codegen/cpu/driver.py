"""Emits the driver: the native loop that selects a step, resamples if due, executes the step and commits it.

A step writes only to write buffers and scratch space, so one that fails changes nothing. `state` points to a
`DriverState`, and `step` to a `StepDescriptor`.
"""

import math

from planppl.codegen.abi import DriverStatus, JobKind
from planppl.codegen.cpu import alarms, lookahead, moments, resampling, vector_vm, weights, work_stealing
from planppl.codegen.cpu.jobs import process_chunk, run_job
from planppl.codegen.linear_ir import estimate_batch_cost
from planppl.codegen.llvm.builder import (
    BOOL,
    INT64,
    VOID,
    LlvmValue,
    ModuleBuilder,
    Operand,
    StackVariable,
    maximum,
    minimum,
    select,
)
from planppl.codegen.llvm.control_flow import emit_for_loop, emit_if, emit_while_loop, native_function

# In additions: the driver's own cost per step.
STEP_OVERHEAD_COST = 200
# In additions. The driver returns below this budget, which pays for an iteration of any fused loop.
MIN_REMAINING_BUDGET = 1_000_000


def _return_if(condition: LlvmValue, status: DriverStatus) -> None:
    with emit_if(condition, is_unlikely=True):
        condition.builder.emit_return(condition.builder.make_constant(status, INT64))


@native_function(inline=False)
def _compute_exact_weight_sums(state: LlvmValue) -> None:
    state.is_approximate = 0
    state.has_weight_sums = 1
    run_job(state, JobKind.SUM_WEIGHTS)
    weights.combine_weight_sums(state)


@native_function(inline=True)
def _select_step(state: LlvmValue) -> LlvmValue:
    """Return the forced step, else the step from the current shape whose guard holds, else null."""
    builder = state.builder
    with emit_if(state.forced_step):
        builder.emit_return(state.forced_step)
    step = StackVariable(state.first_step_by_shape[state.shape_id])
    with emit_while_loop(builder, lambda: step.value):
        with emit_if(builder.emit_call(step.value.guard, INT64, state, step.value)):
            builder.emit_return(step.value)
        step.value = step.value.next_sibling
    return step.value


def _commit_rows(state: LlvmValue, step: LlvmValue, was_resampled: LlvmValue) -> None:
    """Swap the read and write buffers of each row that was resampled or that `step` wrote."""

    def swap_buffers(row: LlvmValue) -> None:
        new_buffer, old_buffer = state.write_buffers[row], state.read_buffers[row]
        state.read_buffers[row] = new_buffer
        state.write_buffers[row] = old_buffer

    resampled_row_count = select(was_resampled, state.varying_slot_count + 1, 0)
    with emit_for_loop(resampled_row_count) as row:
        swap_buffers(row)
    with emit_for_loop(step.written_row_count) as i:
        row = step.written_rows[i].convert_to(INT64)
        with emit_if(row >= resampled_row_count):
            swap_buffers(row)


def _commit_results(state: LlvmValue, step: LlvmValue) -> None:
    """Store the uniform slots and the moments of `step`, and add its records to the tape."""
    scalar_values, uniform_slots = step.scalar_values, state.uniform_slots
    with emit_for_loop(step.indexed_write_count) as i:
        slot_index = scalar_values[step.uniform_slots[step.indexed_write_count + i].convert_to(INT64)]
        uniform_slots[slot_index.convert_to(INT64)] = scalar_values[step.uniform_slots[i].convert_to(INT64)]
    with emit_for_loop(select(step.indexed_write_count > 0, 0, step.uniform_slot_count)) as slot:
        result_index = moments.sign_extend(step.uniform_slots[slot])
        result = StackVariable(scalar_values[maximum(result_index, 0)])
        with emit_if(result_index < 0, is_unlikely=True):  # a `REDUCE_MAX`
            result.value = -math.inf
            with emit_for_loop(state.chunk_count) as chunk_index:
                result.value = maximum(
                    weights.get_chunk_maxima(state, chunk_index)[~result_index], result.value
                )
        uniform_slots[slot] = result.value
    with emit_if(step.moment_count):
        target = state.moments + state.moment_count
        with emit_if(step.has_varying_moments):
            moments.combine_chunk_moments(state, step, target)
        with emit_if(step.has_varying_moments.eq(0)), emit_for_loop(step.moment_count * 2) as i:
            target[i] = scalar_values[step.moments[i].convert_to(INT64)]
        state.moment_count += step.moment_count * 2
        state.moment_steps[state.moment_step_count] = step.step_index
        state.moment_step_count += 1
    with emit_if(step.record_length):
        with emit_if(step.record_stride.eq(0)):
            record = state.tape.entries + state.tape.length
            record[0] = step.record_length
            with emit_for_loop(step.record_length) as i:
                record[i + 1] = scalar_values[step.record[i].convert_to(INT64)]
        state.tape.length += lookahead.count_record_words(state, step)


def _commit_iteration(state: LlvmValue, step: LlvmValue, previous_max_log_weight: LlvmValue) -> None:
    """Advance everything in `state` but its rows by `step`, whose weight sums it has."""
    step_log_weight = step.scalar_values[step.log_weight_index]
    state.shared_log_weight += step_log_weight
    _commit_results(state, step)
    shape_id, slot_count, is_checkpoint = step.target_shape, step.varying_slot_count, step.is_checkpoint
    state.shape_id = shape_id
    state.varying_slot_count = slot_count
    state.is_resample_due = is_checkpoint
    state.draw_counter += step.draw_count
    state.remaining_budget -= step.uniform_cost + STEP_OVERHEAD_COST
    state.steps_until_merge -= 1
    with emit_if(state.monitor), emit_if(step.row_index >= 0):
        state.monitor.current_row = step.scalar_values[step.row_index].convert_to(INT64)
        with emit_if(state.is_only_batch):
            gain = state.max_log_weight - previous_max_log_weight + step_log_weight
            alarms.update_monitor(state, step, gain)


@native_function(inline=True)
def _execute_step(state: LlvmValue, step: LlvmValue) -> LlvmValue:
    """Resample if due, execute `step`, and commit both unless it fails. Return a `DriverStatus`."""
    builder = state.builder
    builder.emit_call(step.prologue, INT64, state, step)
    step_log_weight = step.scalar_values[step.log_weight_index]
    _return_if(~(step_log_weight < math.inf), DriverStatus.FAULT)

    may_resample = (state.is_resample_due & state.is_only_batch).convert_to(BOOL)
    with (
        emit_if(state.is_approximate),
        emit_if(may_resample & weights.is_degenerate(state) | step.has_varying_moments.convert_to(BOOL)),
    ):
        _compute_exact_weight_sums(state)
    state.is_resampling = is_resampling = may_resample & weights.is_degenerate(state)
    shared_log_weight = StackVariable(state.shared_log_weight)
    previous_max_log_weight = StackVariable(select(is_resampling, 0.0, state.max_log_weight))
    with emit_if(is_resampling):
        shared_log_weight.value += weights.compute_log_mean_weight(state)
        resampling.allocate_offspring(state)
        run_job(state, JobKind.SELECT_ANCESTORS)

    with emit_if(is_resampling | step.kernel.convert_to(BOOL)):
        changes_weights = is_resampling | step.writes_log_weights.convert_to(BOOL)
        with emit_if(changes_weights):
            state.is_approximate = (state.chunk_count > 1) & step.has_varying_moments.eq(0)
        with emit_if(state.frames), emit_if(step.can_look_ahead & state.is_only_batch):
            lookahead.plan_frames(state, step)
        is_confirmed = builder.allocate_variable(False, BOOL)
        with emit_while_loop(builder, lambda: ~is_confirmed.value):
            run_job(state, JobKind.EXECUTE_STEP)
            with emit_if(changes_weights):
                weights.combine_weight_sums(state)
            step_cost = estimate_batch_cost(step.varying_cost, state.padded_count)
            state.remaining_budget -= step_cost * state.frame_count
            is_confirmed.value = True
            with emit_if(state.frames):
                is_confirmed.value = lookahead.confirm_frames(state, step)
    _return_if(state.get_field_pointer("is_cancelled").load_acquire(), DriverStatus.BUDGET_EXHAUSTED)
    _return_if(state.max_log_weight.eq(math.inf), DriverStatus.FAULT)
    _return_if(minimum(state.max_log_weight, step_log_weight).eq(-math.inf), DriverStatus.EXTINCT)

    state.shared_log_weight = shared_log_weight.value
    _commit_rows(state, step, is_resampling)
    with emit_for_loop(state.frame_count) as frame_index:
        frame = lookahead.get_frame(state, frame_index)
        with emit_if(frame_index):
            previous_max_log_weight.value = state.max_log_weight
            lookahead.load_frame(state, frame)
        _commit_iteration(state, frame.current_step, previous_max_log_weight.value)
    state.committed_step = step
    state.forced_step = 0
    step.visit_count += state.frame_count
    _return_if(step.should_pause | step.is_checkpoint & ~state.is_only_batch, DriverStatus.PAUSED)
    return builder.make_constant(DriverStatus.CONTINUE, INT64)


@native_function(inline=True)
def _run_steps(state: LlvmValue) -> LlvmValue:
    """Execute steps until Python must intervene, and return the `DriverStatus` that says why."""
    builder = state.builder
    with emit_while_loop(builder):
        state.frame_count = 1
        with emit_if(state.has_weight_sums.eq(0)):
            _compute_exact_weight_sums(state)
        state.current_step = step = _select_step(state)
        _return_if(step.eq(0), DriverStatus.NO_MATCHING_STEP)
        _return_if(step.visit_count >= step.hot_threshold, DriverStatus.HOT_STEP)
        _return_if(step.max_row_index >= state.row_capacity, DriverStatus.BUFFER_FULL)
        tape_words = state.tape.length + lookahead.count_record_words(state, step)
        _return_if(tape_words > state.tape_capacity, DriverStatus.BUFFER_FULL)
        moment_words = state.moment_count + step.moment_count * 2
        _return_if(moment_words > state.moment_capacity, DriverStatus.BUFFER_FULL)
        status = _execute_step(state, step)
        with emit_if(status.ne(DriverStatus.CONTINUE)):
            builder.emit_return(status)
        with emit_if(step.fused_loop):
            builder.emit_call(step.fused_loop, VOID, state, step)
        should_stop = (state.remaining_budget < MIN_REMAINING_BUDGET) | state.steps_until_merge.eq(0)
        _return_if(should_stop, DriverStatus.BUDGET_EXHAUSTED)
    return builder.make_constant(DriverStatus.NO_MATCHING_STEP, INT64)


def emit_module(module: ModuleBuilder) -> None:
    """Define the vector VM, the worker loop and `advance_batch(state)`, which returns a `DriverStatus`."""
    vector_vm.emit_vm_functions(module)
    work_stealing.emit_worker_loop(module, process_chunk)
    builder = module.define_function("advance_batch", "*DriverState")
    (state,) = builder.parameters

    def get_row_buffer(row: LlvmValue, buffer_index: Operand) -> LlvmValue:
        return state.row_buffers + (row * 2 + buffer_index) * state.buffer_stride

    with emit_for_loop(state.row_capacity) as row:
        state.read_buffers[row] = get_row_buffer(row, state.buffer_index[row])
        state.write_buffers[row] = get_row_buffer(row, 1 - state.buffer_index[row])
    status = _run_steps(state)
    with emit_for_loop(state.row_capacity) as row:
        state.buffer_index[row] = state.read_buffers[row].ne(get_row_buffer(row, 0))
    builder.emit_return(status)
