"""Runs a state machine, whose states are shapes and whose transitions are steps, on particle batches."""

import os
import time
from collections.abc import Sequence
from typing import Literal

from planppl.ir.dataflow import IrValue
from planppl.ir.numpy_evaluator import EvaluationSchedule, NodeArray, TableLookup, broadcast
from planppl.ir.step import Step, StopEvent
from planppl.runtime.context import ExecutionContext
from planppl.runtime.executors.protocol import ExecutionTier, Executor, MomentLog
from planppl.runtime.particle_batch import MERGE_INTERVAL_STEPS, ParticleBatch
lazy from planppl.runtime.executors.native_executor import NativeExecutor
lazy from planppl.runtime.executors.numpy_executor import NumpyExecutor
lazy from planppl.runtime.executors.resident_batch import ResidentBatch

# `looped` interprets every step in the vector VM, `native` compiles every step that it can, and `auto`
# interprets a step until compiling it pays off. These three compute the same bits. `arrays` uses NumPy, and
# agrees with them up to rounding.
ExecutorKind = Literal["auto", "arrays", "looped", "native"]


class Runtime(ExecutionContext):
    """Execute steps with the executor `executor_kind`.

    The executor receives the context in each call and keeps no reference to it. Without a reference cycle,
    the memory of a run is freed as soon as its runtime is dropped.
    """

    def __init__(
        self,
        lookup_table: TableLookup,
        seed: int,
        max_threads: int,
        resample_threshold: float,
        executor_kind: ExecutorKind = "auto",
    ) -> None:
        super().__init__(lookup_table, seed, max_threads, resample_threshold)
        self._steps: list[Step] = []
        self._executor: Executor
        if executor_kind == "arrays" or os.name != "posix":
            self._executor = NumpyExecutor()
        else:
            start_time = time.perf_counter()
            self._executor = NativeExecutor(
                may_compile=executor_kind != "looped", compiles_eagerly=executor_kind == "native"
            )
            self.compile_seconds = time.perf_counter() - start_time

    def add_step(self, step: Step) -> None:
        """Add the transition `step`, whose index is the number of steps added before it."""
        self._executor.add_step(self, step, len(self._steps))
        self._steps.append(step)

    @property
    def visit_counts(self) -> list[int]:
        """Return how many times each step has been committed, by step index."""
        return list(map(self._executor.get_visit_count, self._steps))

    def get_execution_tier(self, step: Step) -> ExecutionTier:
        """Return how `step` is currently executed."""
        return self._executor.get_execution_tier(step)

    def compile_self_loops(self, particle_count: int) -> None:
        """Compile now each step that repeats itself, as a long run with `particle_count` particles would."""
        self._executor.compile_self_loops(self, particle_count)

    def take_moments(self) -> MomentLog:
        """Return and clear the moments of the steps executed since the last call."""
        return self._executor.take_moments()

    def compact_tape(self, batch: ParticleBatch, tape_slot: int) -> None:
        """Free the records that no live particle reaches from `tape_slot`. `batch` must be the only one."""
        self._executor.compact_tape(self, batch, tape_slot)

    def evaluate_per_particle(self, batch: ParticleBatch, values: Sequence[IrValue]) -> list[NodeArray]:
        """Resample `batch` if due, and return each of `values` as an array with one entry per particle."""
        if batch.is_resample_due:
            self._executor.resample_if_due(self, batch)
        results = EvaluationSchedule(values).evaluate_outputs(self.build_evaluation_context(batch))
        return [broadcast(result, batch.particle_count) for result in results]

    def try_make_resident(self, batch: ParticleBatch) -> ResidentBatch | None:
        """Load `batch`, which has one particle, for repeated native calls. Return None if there are none."""
        if isinstance(self._executor, NumpyExecutor):
            return None
        assert isinstance(self._executor, NativeExecutor)
        return self._executor.make_resident(self, batch)

    def advance_batch(self, batch: ParticleBatch, is_only_batch: bool = True) -> StopEvent:
        """Execute steps on `batch`, and return the event that stopped it.

        Unless `is_only_batch`, it pauses at each checkpoint and is not resampled.
        """
        event = self._executor.advance_batch(self, batch, is_only_batch)
        if event.reason in ("fault", "extinct"):
            # Leave the particles as the failed step saw them.
            if is_only_batch and batch.is_resample_due:
                self._executor.resample_if_due(self, batch)
            batch.is_resample_due = False
        elif event.reason == "paused" and batch.steps_until_merge <= MERGE_INTERVAL_STEPS:
            batch.schedule_merge()
        elif not batch.steps_until_merge:
            batch.merge_duplicates()
        return event
