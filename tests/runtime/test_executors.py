"""The executors agree with each other and with closed forms."""

import itertools
import math

import numpy as np
import pytest
from scipy import stats

from planppl.codegen.scheduling.lowering import lower_step
from planppl.ir import dataflow
from planppl.ir.dataflow import IrBuilder
from planppl.ir.operations import Opcode
from planppl.ir.step import Step
from planppl.runtime.particle_batch import ParticleBatch
from tests.runtime.state_machines import (
    EXECUTORS,
    build_kalman_walk,
    build_sampled_walk,
    compute_gaussian_log_density,
    create_run,
    run_random_step,
    run_until_stopped,
    simulate_walk_tables,
)


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.subsampled(2)
def test_executors_agree_on_random_steps(seed):
    particle_count = (7, 16, 150, 1025, 2500)[seed % 5]
    arrays, interpreted, compiled = (
        run_random_step(seed, particle_count, executor) for executor in EXECUTORS
    )
    np.testing.assert_array_equal(interpreted, compiled)
    np.testing.assert_allclose(interpreted, arrays, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_log_evidence_matches_joint_gaussian(executor):
    tables = simulate_walk_tables(30)
    times = np.arange(1, 31)
    expected = stats.multivariate_normal(cov=np.minimum.outer(times, times) + np.eye(30)).logpdf(tables["y"])
    runtime, batch = create_run([build_kalman_walk(30)], 1, executor, tables, uniform_slots=(0, 0, 0))
    run_until_stopped(runtime, batch)
    assert batch.log_evidence == pytest.approx(expected, abs=1e-10)
    runtime, batch = create_run(
        [build_sampled_walk(30)], 50_000, executor, tables, max_threads=2, varying_slots=[0.0]
    )
    run_until_stopped(runtime, batch)
    assert batch.log_evidence == pytest.approx(expected, abs=0.15)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_one_of_several_batches_pauses_at_checkpoints_without_resampling(executor):
    steps, tables = [build_sampled_walk(10)], simulate_walk_tables(10)
    runtime, batch = create_run(steps, 50, executor, tables, resample_threshold=1.0, varying_slots=[0.0])
    reasons = [runtime.advance_batch(batch, is_only_batch=False).reason for _ in range(11)]
    assert reasons == ["paused"] * 10 + ["unknown"]
    assert batch.shared_log_weight == 0


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize(
    ("build_fields", "expected_reason"),
    [
        (lambda x, t: {"faults": (x > 1.5,)}, "fault"),
        (lambda x, t: {"faults": (x > 2.5,)}, "paused"),  # only in the dead particle
        (lambda x, t: {"faults": (t < 1,)}, "fault"),
        (lambda x, t: {"log_weight": dataflow.log(1.5 - x)}, "fault"),
        (lambda x, t: {"log_weight": dataflow.log(2.5 - x)}, "paused"),
        (lambda x, t: {"log_weight": dataflow.div(1.0, x - 1)}, "fault"),
        (lambda x, t: {"log_weight": dataflow.log(t - 1)}, "fault"),
        (lambda x, t: {"log_weight": dataflow.log(t)}, "extinct"),
        (lambda x, t: {"log_weight": dataflow.select(x < 2.5, -math.inf, 0.0)}, "extinct"),
    ],
)
def test_failed_step_is_not_committed(executor, build_fields, expected_reason):
    builder = IrBuilder()
    x, t = builder.read_slot(0, is_uniform=False), builder.read_slot(0, is_uniform=True)
    step = Step(
        target_shape=1,
        varying_slots=(x + 10,),
        uniform_slots=(t + 1,),
        should_pause=True,
        exports=(x, t),
        **build_fields(x, t),
    )
    runtime, _ = create_run([step], 3, executor)
    batch = ParticleBatch(0, [0], [[1, 2, 3]], np.array([0, -1, -math.inf]))
    assert runtime.advance_batch(batch) == (expected_reason, step)
    slot = list(batch.get_row_views()[1])
    if expected_reason == "paused":
        assert [list(values) for values in runtime.exports] == [[1, 2, 3], [0]]
        assert (batch.shape_id, slot) == (1, [11, 12, 13])
    else:
        assert (batch.shape_id, list(batch.uniform_slots), slot) == (0, [0], [1, 2, 3])
        assert list(batch.copy_log_weights()) == [0, -1, -math.inf]


@pytest.mark.parametrize("executor", EXECUTORS)
def test_out_of_range_load_returns_nan(executor):
    builder, tables = IrBuilder(), {"y": np.array([5.0, 6.0]), "empty": np.empty(0)}
    indices = [0, 1, 2, -1, -0.5, 2.0**32, 2.0**63, 1e300, -1e300, math.inf, -math.inf, math.nan]
    slots = [builder.read_slot(0, is_uniform=False)]
    slots += (builder.read_slot(index, is_uniform=True) for index in range(len(indices)))
    exports = tuple(builder.load_entry(table, slot) for table in ("y", "empty", "tape") for slot in slots)
    step = Step(should_pause=True, exports=exports)
    runtime, batch = create_run(
        [step], len(indices), executor, tables, uniform_slots=indices, varying_slots=[indices]
    )
    runtime.advance_batch(batch)
    expected = np.full((6, len(indices)), math.nan)
    expected[:2, :2] = tables["y"]
    np.testing.assert_array_equal(np.concatenate(runtime.exports), expected.ravel())


def test_mixture_of_equal_means_is_exact():
    builder = IrBuilder()
    log_weight = builder.random_normal()
    step = Step(
        target_shape=1, log_weight=log_weight, moments=((builder.read_slot(0, is_uniform=False), 0.0),)
    )
    runtime, batch = create_run([step], 5000, varying_slots=[0.1])
    runtime.advance_batch(batch)
    assert list(runtime.take_moments()[1]) == [0.1, 0.0]


def test_merged_logarithms_preserve_extreme_weights():
    variances = [1e-320, 1e-200, 1e-60, 0.0, -2.0, 1.0, 3.0, 1e200, math.inf, math.nan]
    slots = np.transpose(list(itertools.product(variances, repeat=3)))
    builder = IrBuilder()
    a, b, c = (
        dataflow.maximum(compute_gaussian_log_density(0.0, 0.0, builder.read_slot(index, False)), -math.inf)
        for index in range(3)
    )
    step = Step(target_shape=1, log_weight=a + b + dataflow.select(builder.random_uniform() < 0.5, c, 0.0))
    opcodes = [instruction.opcode for instruction in lower_step(step)[0].vector_instructions]
    assert opcodes.count(Opcode.BOUNDED_LOG) == 1
    runs = [create_run([step], slots.shape[1], executor, varying_slots=slots) for executor in EXECUTORS]
    _, numpy_batch = runs[0]
    for runtime, batch in runs:
        assert runtime.advance_batch(batch).reason == "unknown"
        np.testing.assert_allclose(batch.copy_log_weights(), numpy_batch.copy_log_weights(), rtol=1e-13)
