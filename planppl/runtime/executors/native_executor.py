"""Executes steps in native code: calls the driver, and compiles or allocates whatever it stops to request."""

import ctypes
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from planppl.codegen.abi import DriverStatus
from planppl.codegen.cpu import libraries
from planppl.ir.dataflow import sort_topologically
from planppl.ir.operations import OPCODE_TABLE
from planppl.ir.step import TIME_SLICE_SECONDS, Step, StopEvent, StopReason
from planppl.runtime.context import ExecutionContext
from planppl.runtime.executors import thread_pool
from planppl.runtime.executors.driver_memory import DriverMemory
from planppl.runtime.executors.protocol import ExecutionTier, MomentLog
from planppl.runtime.executors.step_matcher import StepMatcher
from planppl.runtime.executors.tiering import MAX_COMPILED_OPERATIONS, NativeStep
from planppl.runtime.particle_batch import UNREACHABLE_STEP_COUNT, ParticleBatch
lazy from planppl.runtime.executors.resident_batch import ResidentBatch

# In additions: a few hundredths of a second, after which the driver returns so that Python handles signals.
NATIVE_CALL_BUDGET = 100_000_000
# In words. A smaller tape only grows, which trades memory against the time of compaction.
MIN_COMPACTION_WORDS = 1 << 20
# In words. Up to this limit, a full tape gets twice its size in free space, so that compactions are rarer.
MAX_TAPE_SLACK_WORDS = 1 << 25
# The visits after which a step is assumed to run until its loop counter reaches its limit.
MIN_TRIP_COUNT_VISITS = 4

_DRIVER_TYPE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)
_WORKER_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)
_COMPACTION_TYPE = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 6)
_STOP_REASONS: Mapping[int, StopReason] = frozendict(
    {DriverStatus.PAUSED: "paused", DriverStatus.FAULT: "fault", DriverStatus.EXTINCT: "extinct"}
)
_EMPTY_STEP = Step(should_pause=True)  # forcing it makes the driver resample and return


@contextmanager
def _measure_compile_time(context: ExecutionContext) -> Iterator[None]:
    start_time = time.perf_counter()
    yield
    context.compile_seconds += time.perf_counter() - start_time


class NativeExecutor:
    """Implement `Executor` with the vector VM and, if `may_compile`, with compiled steps.

    `compiles_eagerly` compiles each step at its first visit, whether or not that pays off.
    """

    def __init__(self, may_compile: bool, compiles_eagerly: bool) -> None:
        self._may_compile = may_compile
        self._compiles_eagerly = compiles_eagerly
        self._core_library = core = libraries.load_core_library()
        self._native_driver: Callable[[int], int] = _DRIVER_TYPE(core.get_symbol_address("advance_batch"))
        self._memory = DriverMemory()
        self._memory.state.fill_uniforms = core.get_symbol_address("fill_uniforms")
        self._memory.state.fill_normals = core.get_symbol_address("fill_normals")
        self._empty_step = NativeStep(_EMPTY_STEP, -1, self._memory.get_table_address)
        self._empty_step.descriptor.hot_threshold = UNREACHABLE_STEP_COUNT
        self._native_steps: dict[Step, NativeStep] = {}
        self._steps_by_address = {self._empty_step.address: self._empty_step}
        self._inexact_steps = StepMatcher()  # those whose guards may round differently in native code
        self._tape_slot_by_shape: dict[int, int | None] = {}  # None unless all steps to the shape agree
        self._compiled_step_count = 0

    def add_step(self, context: ExecutionContext, step: Step, step_index: int) -> None:
        """Encode `step`, which has the index `step_index`, and make it available to the driver."""
        with _measure_compile_time(context):
            native_step = NativeStep(step, step_index, self._memory.get_table_address)
        native_step.descriptor.hot_threshold = 0 if self._may_compile else UNREACHABLE_STEP_COUNT
        self._native_steps[step] = self._steps_by_address[native_step.address] = native_step
        self._memory.link_step(native_step)
        if self._tape_slot_by_shape.setdefault(step.target_shape, step.tape_slot) != step.tape_slot:
            self._tape_slot_by_shape[step.target_shape] = None
        if not all(OPCODE_TABLE[node.opcode].is_bit_exact for node in sort_topologically(step.guards)):
            self._inexact_steps.add_step(step)

    def get_execution_tier(self, step: Step) -> ExecutionTier:
        """Return "compiled" if `step` has its own code, else "looped"."""
        native_step = self._native_steps.get(step)
        return "compiled" if native_step and native_step.compiled_libraries else "looped"

    def get_visit_count(self, step: Step) -> int:
        """Return how many times `step` has been committed."""
        return self._native_steps[step].descriptor.visit_count

    def take_moments(self) -> MomentLog:
        """Return and clear the moments of the steps executed since the last call."""
        return self._memory.take_moments()

    def resample_if_due(self, context: ExecutionContext, batch: ParticleBatch) -> None:
        """Resample `batch` if its last step was a checkpoint and its ESS is below the threshold."""
        self._memory.load_batch(context, batch, is_only_batch=True)
        self._memory.state.forced_step = self._empty_step.address
        self._memory.state.monitor = 0
        self._call_driver(context, batch)

    def advance_batch(
        self, context: ExecutionContext, batch: ParticleBatch, is_only_batch: bool
    ) -> StopEvent:
        """Execute steps on `batch` until one stops it. Unless `is_only_batch`, pause at each checkpoint."""
        event = self._run_time_slice(context, batch, is_only_batch)
        # A native guard may reject the state for which its step was traced. Python's arithmetic decides.
        while event.reason == "unknown" and (step := self._inexact_steps.find_matching_step(context, batch)):
            event = self._run_time_slice(context, batch, is_only_batch, forced_step=step)
        return event

    def make_resident(self, context: ExecutionContext, batch: ParticleBatch) -> ResidentBatch:
        """Load `batch`, which has one particle, for repeated native calls."""
        return ResidentBatch(
            context, batch, self._memory, self._steps_by_address, self._native_driver, NATIVE_CALL_BUDGET
        )

    def _run_time_slice(
        self,
        context: ExecutionContext,
        batch: ParticleBatch,
        is_only_batch: bool,
        forced_step: Step | None = None,
    ) -> StopEvent:
        """Call the driver and serve its requests until `batch` stops, starting with `forced_step` if any."""
        deadline = time.perf_counter() + TIME_SLICE_SECONDS
        memory, state = self._memory, self._memory.state
        memory.load_batch(context, batch, is_only_batch)
        if forced_step:
            state.forced_step = self._native_steps[forced_step].address
        while (status := self._call_driver(context, batch)) != DriverStatus.NO_MATCHING_STEP:
            native_step = self._steps_by_address[state.current_step]
            if status in _STOP_REASONS:
                if status == DriverStatus.PAUSED and native_step.step.should_pause:
                    context.exports = memory.copy_exports(native_step, batch.particle_count)
                return StopEvent(_STOP_REASONS[status], native_step.step)
            if status == DriverStatus.HOT_STEP:
                self._promote_step(context, batch, native_step)
            elif status == DriverStatus.BUFFER_FULL:
                self._grow_buffers(context, batch, native_step)
            if not batch.steps_until_merge or (state.committed_step and time.perf_counter() > deadline):
                return StopEvent("budget", None)
        return StopEvent("unknown", None)

    def _call_driver(self, context: ExecutionContext, batch: ParticleBatch) -> int:
        """Return the `DriverStatus` of one native call. `batch` is updated even after an interrupt."""
        memory, state = self._memory, self._memory.state
        state.remaining_budget = NATIVE_CALL_BUDGET
        state.thread_pool = state.is_cancelled = 0
        pool = None
        if memory.thread_count > 1:
            run_worker = _WORKER_TYPE(self._core_library.get_symbol_address("run_worker"))
            pool = thread_pool.acquire_pool(memory.thread_count, run_worker)
            pool.shared_state.driver_state = memory.address
            state.thread_pool = pool.address
            pool.wake_workers()
        try:
            if memory.max_step_cost > NATIVE_CALL_BUDGET:
                return thread_pool.run_interruptibly(self._native_driver, state)
            return self._native_driver(memory.address)
        finally:
            if pool:
                thread_pool.release_pool(pool)
            if state.committed_step:
                memory.store_resampling(batch)
                last_step = self._steps_by_address[state.committed_step]
                if last_step is not self._empty_step:
                    memory.store_step(context, batch, last_step)

    def _promote_step(self, context: ExecutionContext, batch: ParticleBatch, step: NativeStep) -> None:
        """Move the hot `step` to a faster tier if that pays off, and reconsider at twice its visit count."""
        particle_count = batch.particle_count
        step.descriptor.hot_threshold = max(2 * step.descriptor.visit_count, 2)
        if step.compiled_libraries:
            if step.uses_prefetch != step.needs_prefetch(particle_count):
                with _measure_compile_time(context):
                    step.compile_kernel(particle_count)
            if step.should_compile_fused_loop(particle_count):
                with _measure_compile_time(context):
                    step.compile_fused_loop()
        elif self._should_compile(context, batch, step):
            with _measure_compile_time(context):
                step.compile_kernel(particle_count)
            self._compiled_step_count += 1

    def compile_self_loops(self, context: ExecutionContext, particle_count: int) -> None:
        """Compile each step that repeats itself for `particle_count` particles, unless it is too large."""
        for step in self._native_steps.values() if self._may_compile else ():
            linear_ir = step.linear_ir
            if linear_ir.is_self_loop and linear_ir.operation_count <= MAX_COMPILED_OPERATIONS:
                with _measure_compile_time(context):
                    if not step.compiled_libraries:
                        step.compile_kernel(particle_count)
                    if linear_ir.can_use_fused_loop(particle_count) and not step.descriptor.fused_loop:
                        step.compile_fused_loop()

    def _should_compile(self, context: ExecutionContext, batch: ParticleBatch, step: NativeStep) -> bool:
        if self._compiles_eagerly and step.linear_ir.operation_count <= MAX_COMPILED_OPERATIONS:
            return True
        remaining_visits = 0.0
        if step.descriptor.visit_count >= MIN_TRIP_COUNT_VISITS:
            trip_counts = step.step.iterate_remaining_trip_counts()
            remaining_visits = min(
                (context.evaluate_uniform(batch, count) for count in trip_counts), default=0.0
            )
        return step.should_compile(batch.particle_count, self._compiled_step_count, remaining_visits)

    def _grow_buffers(self, context: ExecutionContext, batch: ParticleBatch, step: NativeStep) -> None:
        """Ensure capacity for the rows, the moments and the records of `step`."""
        memory, descriptor, tape = self._memory, step.descriptor, context.tape
        if descriptor.max_row_index >= len(batch.row_buffers):
            batch.reserve_slots(
                descriptor.max_row_index + batch.varying_slot_count // 4
            )  # grows geometrically
            memory.bind_rows(batch, context.max_threads)
        memory.reserve_moments(2 * descriptor.moment_count)
        record_words = max(descriptor.record_stride * batch.particle_count, descriptor.record_length + 1)
        if descriptor.record_length and tape.used_words + record_words > tape.limit_words:
            tape_slot = self._tape_slot_by_shape.get(batch.shape_id)
            if (
                memory.state.is_only_batch
                and tape_slot is not None
                and tape.used_words >= MIN_COMPACTION_WORDS
            ):
                self.compact_tape(context, batch, tape_slot)
            slack_words = max(tape.used_words, min(2 * tape.used_words, MAX_TAPE_SLACK_WORDS))
            tape.reserve_words(max(record_words, slack_words))
            memory.bind_tape(tape)

    def compact_tape(self, context: ExecutionContext, batch: ParticleBatch, tape_slot: int) -> None:
        """Free the records that no live particle of `batch` reaches from `tape_slot`."""
        with _measure_compile_time(context):
            library = libraries.TAPE_COMPACTION.load_library()
        tape = context.tape
        log_weights, *slots = batch.get_row_views()
        bitmaps = np.zeros(3 * (tape.used_words // 64 + 1), np.int64)  # as `tape_compaction` describes
        tape.used_words = _COMPACTION_TYPE(library.get_symbol_address("compact_tape"))(
            tape.buffer.ctypes.data,
            tape.used_words,
            slots[tape_slot].ctypes.data,
            log_weights.ctypes.data,
            batch.particle_count,
            bitmaps.ctypes.data,
        )
