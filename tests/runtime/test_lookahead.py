"""The lookahead changes no result, whether or not its pilot predicts the next resampling."""

import math

import numpy as np
import pytest

from planppl.ir import dataflow
from planppl.ir.dataflow import IrBuilder, select
from planppl.runtime.executors import driver_memory
from tests.runtime.state_machines import (
    build_row_step,
    build_sampled_walk,
    create_run,
    flatten_state,
    load_observation,
    run_random_step,
    run_until_stopped,
)

PARTICLE_COUNT = 2500
ROW_COUNT = 30
UNSAMPLED_PARTICLE = PARTICLE_COUNT - 1  # an index that no particle of the pilot has


def run_with_and_without_lookahead(monkeypatch, run_steps):
    expected = run_steps()
    monkeypatch.setattr(driver_memory, "MIN_LOOKAHEAD_PARTICLES", PARTICLE_COUNT)
    np.testing.assert_array_equal(run_steps(), expected)


@pytest.mark.parametrize("seed", [0, 2, 4, 6, 8, 10])
def test_random_steps_give_equal_bits(monkeypatch, seed):
    run_with_and_without_lookahead(monkeypatch, lambda: run_random_step(seed, PARTICLE_COUNT, "looped", 12))


@pytest.mark.parametrize(("executor", "max_threads"), [("looped", 2), ("native", 1)])
def test_history_and_moments_give_equal_bits(monkeypatch, executor, max_threads):
    monkeypatch.setattr(driver_memory, "MIN_COST_PER_THREAD", 1)

    def run_steps():
        step = build_sampled_walk(ROW_COUNT, has_history=True)
        step.moments = ((step.varying_slots[0], 0.0),)
        tables = {"y": np.zeros(ROW_COUNT)}
        runtime, batch = create_run(
            [step], PARTICLE_COUNT, executor, tables, 1, max_threads, 0.1, varying_slots=[0.0, -1.0]
        )
        run_until_stopped(runtime, batch)
        return flatten_state(runtime, batch)

    run_with_and_without_lookahead(monkeypatch, run_steps)


@pytest.mark.parametrize(("rare_log_weight", "expected_reason"), [(20.0, "unknown"), (math.nan, "fault")])
def test_event_that_the_pilot_misses_gives_equal_bits(monkeypatch, rare_log_weight, expected_reason):
    builder = IrBuilder()
    x = builder.read_slot(0, is_uniform=False) + builder.random_normal()
    is_rare = dataflow.equal(builder.get_particle_index(), UNSAMPLED_PARTICLE)
    log_weight = select(is_rare, load_observation(builder), 0.0)
    step = build_row_step(builder, ROW_COUNT, log_weight=log_weight, varying_slots=(x,))
    tables = {"y": np.where(np.arange(ROW_COUNT) % 7 == 4, rare_log_weight, 0.0)}
    debts = []

    def run_steps():
        runtime, batch = create_run([step], PARTICLE_COUNT, "looped", tables, varying_slots=[0.0])
        assert run_until_stopped(runtime, batch).reason == expected_reason
        debts.append(runtime._executor._memory.state.lookahead_debt)
        return flatten_state(runtime, batch)

    run_with_and_without_lookahead(monkeypatch, run_steps)
    assert debts[0] == 0 < debts[1]
