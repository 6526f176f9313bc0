"""A runtime pauses, resumes, resamples, merges and compacts without changing the distribution."""

import math
import signal
import weakref

import numpy as np
import pytest

from planppl.ir import dataflow
from planppl.ir.dataflow import IrBuilder, apply_operation
from planppl.ir.operations import Opcode
from planppl.ir.step import Step
from planppl.runtime.particle_batch import ParticleBatch
from tests.runtime.state_machines import (
    EXECUTORS,
    build_sampled_walk,
    create_run,
    run_until_stopped,
    simulate_walk_tables,
)


@pytest.mark.parametrize("particle_count", [5, 16, 3000])
def test_rebuilt_batch_continues_bit_for_bit(particle_count):
    tables = simulate_walk_tables(40)
    runtime, expected = create_run(
        [build_sampled_walk(40)], particle_count, tables=tables, varying_slots=[0.0]
    )
    run_until_stopped(runtime, expected)
    batch = ParticleBatch(0, [0], [0.0], np.zeros(particle_count))
    for _ in range(40):
        runtime, _ = create_run([build_sampled_walk(40, should_pause=True)], particle_count, tables=tables)
        assert runtime.advance_batch(batch).reason == "paused"
        paused = batch
        varying_slots = paused.get_row_views()[1:]
        batch = ParticleBatch(paused.shape_id, paused.uniform_slots, varying_slots, paused.copy_log_weights())
        batch.draw_counter = paused.draw_counter
        batch.shared_log_weight = paused.shared_log_weight
        batch.is_resample_due = paused.is_resample_due
    assert batch.log_evidence == expected.log_evidence
    np.testing.assert_array_equal(batch.get_row_views()[1:], expected.get_row_views()[1:])


def test_runtime_is_reusable_with_new_batch_seed_and_table():
    runtime, batch = create_run(
        [build_sampled_walk(20)], 5000, tables=simulate_walk_tables(20), varying_slots=[0.0]
    )
    run_until_stopped(runtime, batch)
    tables = {"y": np.linspace(0, 3, 20)}
    runtime.seed, runtime.lookup_table = 9, tables.__getitem__
    actual = ParticleBatch(0, [0], [0.0], np.zeros(33))
    run_until_stopped(runtime, actual)
    runtime, expected = create_run([build_sampled_walk(20)], 33, tables=tables, seed=9, varying_slots=[0.0])
    run_until_stopped(runtime, expected)
    assert actual.log_evidence == expected.log_evidence


@pytest.mark.parametrize("executor", EXECUTORS)
def test_runtime_is_freed_by_reference_counting(executor):
    runtime, batch = create_run(
        [build_sampled_walk(5)], 20, executor, simulate_walk_tables(5), varying_slots=[0.0]
    )
    run_until_stopped(runtime, batch)
    references = weakref.ref(runtime), weakref.ref(runtime._executor), weakref.ref(batch.row_buffers)
    del runtime, batch
    assert all(reference() is None for reference in references)


def test_infinite_loop_returns_after_time_slice():
    runtime, batch = create_run([Step()], 1)
    assert runtime.advance_batch(batch).reason == "budget"


def test_interrupt_stops_compiled_loop():
    previous_handler = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    step, tables = build_sampled_walk(1e15), {"y": np.zeros(10**6)}
    runtime, batch = create_run([step], 20_000, "native", tables, max_threads=2, varying_slots=[0.0])
    runtime.advance_batch(batch)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
    with pytest.raises(KeyboardInterrupt):
        run_until_stopped(runtime, batch)
    signal.signal(signal.SIGVTALRM, previous_handler)
    assert runtime.get_execution_tier(step) == "compiled"


def test_interrupt_cancels_long_step_without_committing_it():
    builder = IrBuilder()
    x = builder.read_slot(0, is_uniform=False)
    for _ in range(4):  # each loop runs to the iteration limit, which takes minutes in total
        (x,) = builder.build_while_loop([x], lambda a: ((apply_operation(Opcode.SIN, a) + 1,), a > 0))
    step = Step(target_shape=1, varying_slots=(x,))
    runtime, batch = create_run([step], 1_000_000, "looped", max_threads=2, varying_slots=[1.0])
    previous_handler = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
    with pytest.raises(KeyboardInterrupt):
        runtime.advance_batch(batch)
    signal.signal(signal.SIGVTALRM, previous_handler)
    assert (batch.shape_id, set(batch.get_row_views()[1])) == (0, {1.0})


@pytest.mark.parametrize("particle_count", [1, 2, 15, 16, 17, 1024, 1025, 9000])
@pytest.mark.parametrize("log_weight_sd", [0.5, 5, 500])
def test_offspring_counts_are_within_one_of_expectation(particle_count, log_weight_sd):
    rng = np.random.default_rng(particle_count)
    is_dead = rng.random(particle_count) < 0.3
    log_weights = np.where(is_dead, -math.inf, log_weight_sd * rng.normal(size=particle_count))
    log_weights[particle_count // 3 : particle_count // 2] = -math.inf
    log_weights[particle_count // 2] = 0
    runtime, _ = create_run([], particle_count, max_threads=2, resample_threshold=1.0)
    batch = ParticleBatch(0, [], [np.arange(particle_count)], log_weights)
    batch.is_resample_due = True
    expected_evidence = batch.log_evidence
    (ancestors,) = runtime.evaluate_per_particle(batch, [IrBuilder().read_slot(0, is_uniform=False)])
    weights = np.exp(log_weights - log_weights.max())
    counts = np.bincount(ancestors.astype(int), minlength=particle_count)
    assert np.all(abs(counts - particle_count * weights / weights.sum()) < 1 + 1e-9)
    assert not counts[weights == 0].any()
    assert batch.log_evidence == pytest.approx(expected_evidence, abs=1e-12)


@pytest.mark.parametrize("seed", range(8))
def test_resampling_threshold_is_exact_despite_approximate_sums(seed):
    rng = np.random.default_rng(seed)
    log_weights = rng.choice(rng.normal(size=2 + seed) * 2, 4000) - 10.0**seed
    weights = np.exp(log_weights - log_weights.max())
    ess_fraction = weights.sum() ** 2 / np.square(weights).sum() / 4000
    steps = [
        Step(0, 1, log_weight=IrBuilder().read_slot(0, is_uniform=False), is_checkpoint=True),
        Step(1, 2),
    ]
    for factor in 1 - 1e-9, 1 + 1e-9:
        threshold = ess_fraction * factor
        runtime, batch = create_run(steps, 4000, resample_threshold=threshold, varying_slots=[log_weights])
        run_until_stopped(runtime, batch)
        np.testing.assert_array_equal(batch.copy_log_weights(), 0 if factor > 1 else log_weights)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_merging_duplicates_preserves_evidence_and_moments(executor):
    builder, rng = IrBuilder(), np.random.default_rng(2)
    x = dataflow.floor(builder.read_slot(0, is_uniform=False) * 0.875)
    counter = builder.read_slot(0, is_uniform=True)
    step = Step(guards=(counter < 40,), uniform_slots=(counter + 1,), varying_slots=(x,), moments=((x, 0.0),))
    values = np.arange(5000.0)
    log_weights = np.where(rng.random(5000) < 0.2, -math.inf, rng.normal(size=5000))
    runtime, _ = create_run([step], 1, executor)
    batch = ParticleBatch(0, [0], [values], log_weights)
    expected_evidence = batch.log_evidence
    batch.schedule_merge()
    run_until_stopped(runtime, batch)
    assert batch.particle_count < 100
    assert batch.log_evidence == pytest.approx(expected_evidence, abs=1e-12)
    for mean, variance in runtime.take_moments()[1].reshape(40, 2):
        values = np.floor(values * 0.875)
        assert mean == pytest.approx(np.average(values, weights=np.exp(log_weights)), rel=1e-12)
        assert variance == pytest.approx(np.cov(values, aweights=np.exp(log_weights), ddof=0), rel=1e-12)


def test_tape_compaction_preserves_every_lineage():
    def collect_histories(executor):
        steps, tables = [build_sampled_walk(150, has_history=True)], simulate_walk_tables(150)
        runtime, batch = create_run(steps, 5000, executor, tables, varying_slots=[0.0, -1.0])
        run_until_stopped(runtime, batch)
        tape = runtime.tape.get_contents()
        addresses = batch.get_row_views()[2].astype(int)
        histories = []
        while addresses[0] >= 0:
            histories.append(tape[addresses + 1])
            addresses = tape[addresses].astype(int)
        return np.array(histories), len(tape)

    expected, uncompacted_words = collect_histories("arrays")
    actual, compacted_words = collect_histories("auto")
    np.testing.assert_allclose(actual, expected, atol=1e-11)
    assert actual.shape == (150, 5000)
    assert compacted_words < 0.7 * uncompacted_words
