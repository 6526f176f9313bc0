"""Executes steps with NumPy. It is the reference for native code, and the fallback on non-POSIX systems."""

import math
import time
from collections.abc import Sequence
from itertools import batched, islice

import numpy as np

from planppl.codegen.abi import DegeneracyMonitor
from planppl.ir.dataflow import IrNode, is_reduce_max, is_uniform
from planppl.ir.numpy_evaluator import EvaluationSchedule, broadcast
from planppl.ir.prng import FloatArray
from planppl.ir.step import TIME_SLICE_SECONDS, Step, StopEvent, StopReason
from planppl.runtime.alarms import update_monitor
from planppl.runtime.context import ExecutionContext
from planppl.runtime.executors.protocol import ExecutionTier, MomentLog
from planppl.runtime.executors.step_matcher import StepMatcher
from planppl.runtime.particle_batch import ParticleBatch, compute_relative_weights


class _ScheduledStep:
    """Hold the schedule that computes all outputs of `step`, with each `REDUCE_MAX` as its operand."""

    def __init__(self, step: Step, step_index: int) -> None:
        self.step_index = step_index
        self.visit_count = 0
        uniform_slots = [
            value.args[0] if isinstance(value, IrNode) and is_reduce_max(value) else value
            for value in step.uniform_slots
        ]
        moments = [*pair for pair in step.moments]
        outputs = moments, step.exports, step.record, step.diagnostics or ()
        groups = step.faults, uniform_slots, step.varying_slots, *outputs
        self.group_lengths = list(map(len, groups))
        self.schedule = EvaluationSchedule([step.log_weight, *[*group for group in groups]])


class NumpyExecutor:
    """Implement `Executor` with one array operation per node."""

    def __init__(self) -> None:
        self._scheduled_steps: dict[Step, _ScheduledStep] = {}
        self._matcher = StepMatcher()
        self._moment_steps: list[int] = []
        self._moments: list[float] = []

    def add_step(self, context: ExecutionContext, step: Step, step_index: int) -> None:
        """Schedule the nodes of `step`, which has the index `step_index`."""
        self._scheduled_steps[step] = _ScheduledStep(step, step_index)
        self._matcher.add_step(step)

    def get_execution_tier(self, step: Step) -> ExecutionTier:
        """Return "arrays" for any `step`."""
        return "arrays"

    def get_visit_count(self, step: Step) -> int:
        """Return how many times `step` has been committed."""
        return self._scheduled_steps[step].visit_count

    def take_moments(self) -> MomentLog:
        """Return and clear the moments of the steps executed since the last call."""
        moment_log = np.array(self._moment_steps, np.int64), np.array(self._moments, float)
        self._moment_steps, self._moments = [], []
        return moment_log

    def compile_self_loops(self, context: ExecutionContext, particle_count: int) -> None:
        """Do nothing, since this executor has no compiler."""

    def compact_tape(self, context: ExecutionContext, batch: ParticleBatch, tape_slot: int) -> None:
        """Keep every record, since compaction needs native code."""

    def resample_if_due(self, context: ExecutionContext, batch: ParticleBatch) -> None:
        """Resample `batch` if its last step was a checkpoint and its ESS is below the threshold."""
        if batch.is_resample_due and batch.ess < context.resample_threshold * batch.particle_count:
            log_weights, *slots = batch.get_row_views()
            ancestors = context.sample_ancestor_indices(log_weights, batch.draw_counter - 1)
            batch.shared_log_weight = batch.log_evidence
            batch.store_particles([slot[ancestors] for slot in slots], 0.0)
        batch.is_resample_due = False

    def advance_batch(
        self, context: ExecutionContext, batch: ParticleBatch, is_only_batch: bool
    ) -> StopEvent:
        """Execute steps on `batch` until one stops it. Unless `is_only_batch`, pause at each checkpoint."""
        deadline = time.perf_counter() + TIME_SLICE_SECONDS
        monitor = context.monitor if is_only_batch else None
        while step := self._matcher.find_matching_step(context, batch):
            if is_only_batch:
                self.resample_if_due(context, batch)
            if failure := self._execute_step(context, step, batch, monitor):
                return StopEvent(failure, step)
            self._scheduled_steps[step].visit_count += 1
            batch.steps_until_merge -= 1
            if step.should_pause or (step.is_checkpoint and not is_only_batch):
                return StopEvent("paused", step)
            if not batch.steps_until_merge or time.perf_counter() > deadline:
                return StopEvent("budget", None)
        return StopEvent("unknown", None)

    def _execute_step(
        self, context: ExecutionContext, step: Step, batch: ParticleBatch, monitor: DegeneracyMonitor | None
    ) -> StopReason | None:
        """Apply `step` to `batch` and return None, or change nothing and return why it failed."""
        scheduled = self._scheduled_steps[step]
        inputs = context.build_evaluation_context(batch)
        inputs.record_stride = 0 if all(map(is_uniform, step.record)) else 1 + len(step.record)
        outputs = iter(scheduled.schedule.evaluate_outputs(inputs))
        log_weight = next(outputs)
        shared_increment, increment = (log_weight, 0.0) if is_uniform(step.log_weight) else (0.0, log_weight)
        faults, uniform_slots, varying_slots, moments, exports, record, diagnostics = (
            list(islice(outputs, length)) for length in scheduled.group_lengths
        )
        was_alive = inputs.alive_mask
        assert was_alive is not None
        with np.errstate(all="ignore"):
            log_weights = np.where(was_alive, batch.get_row_views()[0] + increment, -math.inf)
            has_valid_weights = log_weights.max() < math.inf and shared_increment < math.inf
            if not has_valid_weights or any(
                (was_alive & fault).any() for fault in faults if fault is not False
            ):
                return "fault"
            is_alive = log_weights > -math.inf
            if not is_alive.any() or shared_increment == -math.inf:
                return "extinct"
            if moments:
                self._moment_steps.append(scheduled.step_index)
                self._append_mixture_moments(moments, log_weights)
            if context.monitor and diagnostics:
                context.monitor.current_row = int(diagnostics[0])
            if monitor and diagnostics:
                _, expected_log_weight, entropy_powers = diagnostics
                gain = log_weights.max() - batch.get_row_views()[0].max() + shared_increment
                mean_log_entropy_power = np.log(broadcast(entropy_powers, len(is_alive))[is_alive]).mean()
                weights = compute_relative_weights(log_weights)[0]
                ess = float(weights.sum() ** 2 / np.square(weights).sum())
                update_monitor(monitor, ess, float(expected_log_weight - 0.5 * mean_log_entropy_power - gain))

        batch.uniform_slots = [
            np.fmax.reduce(value[is_alive], initial=-math.inf) if is_reduce_max(node) else value
            for node, value in zip(step.uniform_slots, uniform_slots, strict=True)
        ]
        batch.store_particles(varying_slots, log_weights)
        batch.shared_log_weight += shared_increment
        if record:
            context.tape.append_records(record, batch.particle_count if inputs.record_stride else 1)
        if step.should_pause:
            context.exports = [np.array(value, float, ndmin=1) for value in exports]
        batch.shape_id = step.target_shape
        batch.is_resample_due = step.is_checkpoint
        batch.draw_counter += step.draw_count + step.is_checkpoint
        return None

    def _append_mixture_moments(self, moments: Sequence[float | FloatArray], log_weights: FloatArray) -> None:
        """Log the mean and variance under `log_weights` of each (mean, variance) pair in `moments`."""
        weights = compute_relative_weights(log_weights)[0]
        has_weight = weights > 0
        weights = weights[has_weight] / weights.sum()
        for pair in batched(moments, 2, strict=True):
            means, variances = (broadcast(value, len(has_weight))[has_weight] * 1.0 for value in pair)
            center = means[weights.argmax()]  # so that equal means yield exactly that mean
            mean = center + (weights * (means - center)).sum()
            self._moments += mean, (weights * (variances + (means - mean) ** 2)).sum()
