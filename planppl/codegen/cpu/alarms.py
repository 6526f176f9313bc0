"""Emits the update of a `DegeneracyMonitor` after a step. `runtime.alarms` is its reference.

`state` points to a `DriverState`, and `step` to a `StepDescriptor`.
"""

import math

from planppl.codegen.abi import (
    ENTROPY_POWER_SAMPLE_COUNT,
    MAX_STEP_SURPRISE,
    MAX_TOTAL_SURPRISE,
    SURPRISE_ALLOWANCE,
)
from planppl.codegen.llvm.builder import FLOAT64, INT64, LlvmValue, maximum, minimum, select
from planppl.codegen.llvm.control_flow import emit_for_loop, emit_if

# The bits of a positive float, as an integer, are linear in its logarithm to within 0.03 nats.
_NATS_PER_BIT_PATTERN = math.log(2.0) / 2**52
_LOG_OFFSET = (1023 - 0.043) * math.log(2.0)


def store_mean_log_entropy_power(state: LlvmValue, entropy_powers: LlvmValue, count: LlvmValue) -> None:
    """Set `state.mean_log_entropy_power` from evenly spaced entries of `entropy_powers[:count]`."""
    builder = state.builder
    total = builder.allocate_variable(0.0, FLOAT64)
    with emit_for_loop(builder.make_constant(ENTROPY_POWER_SAMPLE_COUNT, INT64)) as i:
        total.value += (
            abs(entropy_powers[i * count / ENTROPY_POWER_SAMPLE_COUNT]).bitcast().convert_to(FLOAT64)
        )
    state.mean_log_entropy_power = (
        total.value * (_NATS_PER_BIT_PATTERN / ENTROPY_POWER_SAMPLE_COUNT) - _LOG_OFFSET
    )


def update_monitor(state: LlvmValue, step: LlvmValue, best_log_weight_gain: LlvmValue) -> None:
    """Record the committed `step`, which raised the largest log-weight by `best_log_weight_gain`."""
    monitor = state.monitor
    expected = step.scalar_values[step.expected_log_weight_index]
    expected -= select(step.entropy_power_row >= 0, 0.5 * state.mean_log_entropy_power, 0.0)
    surprise = minimum(expected - best_log_weight_gain, MAX_STEP_SURPRISE)
    monitor.total_surprise = total = maximum(monitor.total_surprise + surprise - SURPRISE_ALLOWANCE, 0.0)
    ess = state.weight_sum * state.weight_sum / state.squared_weight_sum
    monitor.lowest_ess = select(ess < monitor.lowest_ess, ess, monitor.lowest_ess)
    has_low_ess = ess < monitor.min_ess
    with emit_if(has_low_ess | (total > MAX_TOTAL_SURPRISE), is_unlikely=True):
        row = monitor.current_row
        monitor.first_row = select(monitor.alarm_count.eq(0), row, minimum(monitor.first_row, row))
        monitor.last_row = select(monitor.alarm_count.eq(0), row, maximum(monitor.last_row, row))
        monitor.low_ess_count += has_low_ess.convert_to(INT64)
        monitor.alarm_count += 1
        monitor.total_surprise = minimum(total, MAX_TOTAL_SURPRISE)
