"""Hot steps are compiled, and every tier computes the same bits."""

import math

import numpy as np
import pytest

from planppl.codegen.cpu.fused_loop import find_data_independent_instructions
from planppl.codegen.scheduling.lowering import lower_step
from planppl.ir import dataflow
from planppl.ir.dataflow import IrBuilder, select
from planppl.ir.step import Step
from planppl.runtime.executors import tiering
from planppl.runtime.executors.driver_memory import MOMENT_BUFFER_WORDS
from planppl.runtime.executors.tiering import MIN_FUSED_LOOP_VISITS
from tests.runtime.state_machines import (
    build_row_step,
    build_sampled_walk,
    compute_gaussian_log_density,
    create_run,
    flatten_state,
    load_observation,
    run_random_step,
    run_until_stopped,
    simulate_walk_tables,
)


@pytest.mark.parametrize(("chain_length", "expected_tier"), [(20, "compiled"), (1500, "looped")])
def test_only_small_recurring_steps_are_compiled(chain_length, expected_tier):
    builder = IrBuilder()
    x = builder.read_slot(0, is_uniform=False)
    for _ in range(chain_length):
        x = x * 0.5 + 1
    loop_step = build_row_step(builder, 100, varying_slots=(x,))
    exit_step = Step(target_shape=1, guards=(dataflow.not_(loop_step.guards[0]),))
    runtime, batch = create_run([loop_step, exit_step], 16, varying_slots=[2.0])
    run_until_stopped(runtime, batch)
    assert runtime.get_execution_tier(loop_step) == expected_tier
    assert runtime.get_execution_tier(exit_step) == "looped"
    assert runtime.visit_counts == [100, 1]


@pytest.mark.parametrize(("seed", "particle_count"), [(2, 16), (4, 16), (10, 5), (12, 11), (20, 1), (26, 16)])
@pytest.mark.subsampled(2)
def test_fused_loop_matches_vector_vm(seed, particle_count):
    expected = run_random_step(seed, particle_count, "looped", row_count=2 * MIN_FUSED_LOOP_VISITS)
    actual = run_random_step(seed, particle_count, "native", row_count=2 * MIN_FUSED_LOOP_VISITS)
    np.testing.assert_array_equal(actual, expected)


def test_fused_loop_writes_uniform_moments_and_reads_its_own_records():
    row_count, builder = 3 * MOMENT_BUFFER_WORDS // 4, IrBuilder()
    address, y = builder.read_slot(1, is_uniform=True), load_observation(builder)
    total = y + select(address < 0, 0.0, builder.load_entry("tape", address + 1))
    next_address = builder.get_record_address(is_uniform=True)
    step = build_row_step(builder, row_count, (next_address,), moments=((total, y),), record=(address, total))
    assert lower_step(step)[0].can_use_fused_loop(1)
    tables = simulate_walk_tables(row_count)
    runtime, batch = create_run([step], 1, "native", tables, uniform_slots=(0, -1))
    run_until_stopped(runtime, batch)
    expected_totals = tables["y"].cumsum()
    np.testing.assert_array_equal(runtime.take_moments()[1], np.ravel([expected_totals, tables["y"]], "F"))
    np.testing.assert_array_equal(runtime.tape.get_contents()[2::3], expected_totals)


def test_fused_loop_recomputes_converged_gain_after_missing_data():
    row_count, builder = 3 * MIN_FUSED_LOOP_VISITS, IrBuilder()
    tables = simulate_walk_tables(row_count)
    tables["y"][-40:-3] = math.nan
    mean, variance = builder.read_slot(1, is_uniform=True), builder.read_slot(2, is_uniform=True) + 1
    y = load_observation(builder)
    is_observed, gain = dataflow.equal(y, y), dataflow.div(variance, variance + 1)
    uniform_slots = select(is_observed, mean + gain * (y - mean), mean), select(is_observed, gain, variance)
    log_weight = select(is_observed, compute_gaussian_log_density(y, mean, variance + 1), 0.0)
    step = build_row_step(builder, row_count, uniform_slots, log_weight=log_weight)
    assert find_data_independent_instructions(lower_step(step)[0])
    runs = [
        create_run([step], 1, executor, tables, uniform_slots=(0, 0, 0)) for executor in ("arrays", "auto")
    ]
    for run in runs:
        run_until_stopped(*run)
    np.testing.assert_allclose(flatten_state(*runs[0]), flatten_state(*runs[1]), rtol=1e-13)


@pytest.mark.parametrize(("observation", "expected_reason"), [(math.nan, "fault"), (math.inf, "extinct")])
def test_fused_loop_stops_at_failing_row(observation, expected_reason):
    failing_row = 2 * MIN_FUSED_LOOP_VISITS
    tables = simulate_walk_tables(failing_row + 9)
    tables["y"][failing_row] = observation
    runs = [
        create_run([build_sampled_walk(failing_row + 9)], 9, executor, tables, varying_slots=[0.0])
        for executor in ("looped", "native")
    ]
    for runtime, batch in runs:
        assert run_until_stopped(runtime, batch).reason == expected_reason
        assert batch.uniform_slots[0] == failing_row
    np.testing.assert_array_equal(flatten_state(*runs[0]), flatten_state(*runs[1]))


@pytest.mark.parametrize(("seed", "particle_count"), [(0, 7), (1, 40), (4, 1025), (5, 2500)])
def test_double_width_kernel_matches_vector_vm(monkeypatch, seed, particle_count):
    monkeypatch.setattr(tiering.NativeStep, "_choose_vector_width", lambda *_: 32)
    actual = run_random_step(seed, particle_count, "native")
    np.testing.assert_array_equal(actual, run_random_step(seed, particle_count, "looped"))


def test_prefetching_kernel_matches_vector_vm(monkeypatch):
    expected = run_random_step(2, 20_003, "looped")
    monkeypatch.setattr(tiering, "MIN_PREFETCH_WORDS", 1)
    np.testing.assert_array_equal(run_random_step(2, 20_003, "native", max_threads=2), expected)
