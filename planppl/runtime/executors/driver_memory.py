"""Owns the `DriverState` and its buffers, and copies a batch and its context into and out of them."""

import ctypes
import weakref

import numpy as np
from numpy.typing import NDArray

from planppl.codegen import abi
from planppl.codegen.abi import BLOCK_SIZE, CACHE_LINE_WORDS, CHUNK_SIZE, CHUNK_SUMMARY_WORDS, VECTOR_WIDTH
from planppl.codegen.linear_ir import SLOT_TABLE_NAME, estimate_batch_cost
from planppl.ir import prng
from planppl.ir.dataflow import TAPE_TABLE_NAME, Routine, is_uniform
from planppl.ir.prng import FloatArray
from planppl.runtime.context import ExecutionContext
from planppl.runtime.executors import thread_pool
from planppl.runtime.executors.protocol import MomentLog
from planppl.runtime.executors.tiering import NativeStep
from planppl.runtime.particle_batch import (
    ROW_PADDING_MULTIPLE,
    ParticleBatch,
    allocate_aligned,
    get_array_address,
)
from planppl.runtime.tape import Tape

MAX_BATCH_PARTICLES = 2_000_000_000  # an ancestor index has 32 bits
# In additions: the work per step that pays for the synchronization of one more thread.
MIN_COST_PER_THREAD = 300_000
PARTICLE_OVERHEAD_COST = 50  # in additions: the work per particle besides the kernel's
MIN_LOOKAHEAD_PARTICLES = 32 * abi.PILOT_SIZE  # below this, the pilot costs more than the cache misses
MOMENT_BUFFER_WORDS = 1 << 14  # it trades memory against the number of returns to Python

_EMPTY_TABLE = np.zeros(1)  # native code may read entry 0 of any table


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


class _Buffer[T: np.generic]:
    """Own a growable array of `dtype` that starts on a cache line."""

    def __init__(self, dtype: type[T]) -> None:
        self._dtype = dtype
        self._address = 0
        self.array: NDArray[T] = np.empty(0, dtype)

    def reserve_capacity(self, count: int, keep_contents: bool = False) -> int:
        """Ensure at least `count` elements, and return their address."""
        old_array = self.array
        if len(old_array) < count:
            self.array = allocate_aligned(2 * count if keep_contents else count, self._dtype)
            self._address = get_array_address(self.array)
            if keep_contents:
                self.array[: len(old_array)] = old_array
        return self._address


class _Table:
    """Own a `TableDescriptor`, and keep its entries alive."""

    def __init__(self) -> None:
        self.descriptor = abi.TableDescriptor()
        self.address = ctypes.addressof(self.descriptor)
        self._source: FloatArray | None = None  # None if the entries are a copy, which may become stale

    def bind_entries(self, entries: FloatArray) -> None:
        """Point the descriptor at `entries`, or at a copy unless they are contiguous floats."""
        if entries is not self._source:
            self._entries = np.ascontiguousarray(entries, float) if len(entries) else _EMPTY_TABLE
            self._source = entries if self._entries is entries else None
            self.descriptor.entries = get_array_address(self._entries)
            self.descriptor.length = len(entries)


class _StepMaxima:
    """Track the largest requirements of any step, from which the buffers are sized."""

    def __init__(self) -> None:
        self.uniform_slot_count = 0
        self.extra_row_count = 0
        self.register_count = 0
        self.summary_words = 0
        self.export_count = 0
        self.varying_cost = 0
        self.frame_scalar_count = 0  # scalar values and uniform slots; 0 if no step can look ahead

    def include_step(self, step: NativeStep) -> None:
        """Raise each maximum to what `step` requires."""
        descriptor = step.descriptor
        self.uniform_slot_count = max(self.uniform_slot_count, step.encoded.uniform_slot_count)
        self.extra_row_count = max(self.extra_row_count, descriptor.extra_row_count)
        self.register_count = max(self.register_count, step.encoded.register_count)
        self.summary_words = max(
            self.summary_words, descriptor.reduce_max_count + 2 * descriptor.moment_count
        )
        self.export_count = max(self.export_count, descriptor.export_count)
        self.varying_cost = max(self.varying_cost, descriptor.varying_cost)
        if descriptor.can_look_ahead:
            scalar_count = descriptor.scalar_count + descriptor.uniform_slot_count
            self.frame_scalar_count = max(self.frame_scalar_count, scalar_count)


class DriverMemory:
    """Own all memory that the driver reads and writes, except the batch's rows, the tables and the steps."""

    def __init__(self) -> None:
        self._tables: dict[str | Routine, _Table] = {}
        self._tape_table = _Table()
        self._slot_table = _Table()
        self.state = abi.DriverState(tape=self._tape_table.address)
        self.address = ctypes.addressof(self.state)
        self.thread_count = 1
        self.max_step_cost = 0  # in additions, for the whole batch
        self._maxima = _StepMaxima()
        self._shape_indices: dict[int, int] = {}  # the driver needs consecutive shape ids
        self._flushed_moments: list[MomentLog] = []
        # What `state` was last prepared for.
        self._dimensions: tuple[int, int, int] | None = None
        self._seed: int | None = None
        self._row_buffers: weakref.ref[FloatArray] | None = None  # weak, so that the batch can be freed

        self._first_step_by_shape = _Buffer(np.int64)
        self._uniform_slots = _Buffer(np.float64)
        self._read_buffers = _Buffer(np.int64)
        self._write_buffers = _Buffer(np.int64)
        self._weights = _Buffer(np.float64)
        self._ancestor_indices = _Buffer(np.int32)
        self._chunk_summaries = _Buffer(np.float64)
        self._scratch = _Buffer(np.float64)
        self._moment_steps = _Buffer(np.int64)
        self._moments = _Buffer(np.float64)
        self._exports = _Buffer(np.float64)
        self._frames = _Buffer(np.float64)
        self._updated_rows = _Buffer(np.int64)
        self._pilot = _Buffer(np.float64)
        self._pilot_rows = _Buffer(np.int64)

    def get_table_address(self, table: str | Routine) -> int:
        """Return the address of the descriptor of `table`, which `load_batch` keeps up to date."""
        if table == TAPE_TABLE_NAME:
            return self._tape_table.address
        if table == SLOT_TABLE_NAME:
            return self._slot_table.address
        return self._tables.setdefault(table, _Table()).address

    def _intern_shape(self, shape_id: int) -> int:
        if shape_id not in self._shape_indices:
            index = self._shape_indices[shape_id] = len(self._shape_indices)
            first_steps = self._first_step_by_shape
            self.state.first_step_by_shape = first_steps.reserve_capacity(index + 1, keep_contents=True)
            first_steps.array[index] = 0
        return self._shape_indices[shape_id]

    def link_step(self, step: NativeStep) -> None:
        """Put `step` at the head of the linked list of its source shape."""
        source_index = self._intern_shape(step.step.source_shape)
        step.descriptor.target_shape = self._intern_shape(step.step.target_shape)
        first_steps = self._first_step_by_shape.array
        step.descriptor.next_sibling = int(first_steps[source_index])
        first_steps[source_index] = step.address
        self._maxima.include_step(step)
        self._dimensions = None

    def _resize_buffers(self, particle_count: int, row_count: int, max_threads: int) -> None:
        """Choose the thread count, and lay out the work buffers for a batch of these dimensions."""
        if particle_count > MAX_BATCH_PARTICLES:
            raise MemoryError(
                f"a batch holds at most {MAX_BATCH_PARTICLES:,} particles, got {particle_count:,}"
            )
        state, maxima = self.state, self._maxima
        state.particle_count = particle_count
        state.padded_count = padded_count = _round_up(particle_count, VECTOR_WIDTH)
        state.chunk_count = chunk_count = -(-particle_count // CHUNK_SIZE)
        state.fraction_bits = 62 - particle_count.bit_length()

        threads_by_cost = (
            particle_count * (maxima.varying_cost + PARTICLE_OVERHEAD_COST) // MIN_COST_PER_THREAD
        )
        threads_by_chunks = (particle_count + CHUNK_SIZE // 2) // CHUNK_SIZE
        self.thread_count = thread_pool.limit_thread_count(
            min(max_threads, threads_by_cost, threads_by_chunks)
        )
        self.max_step_cost = estimate_batch_cost(maxima.varying_cost + row_count, particle_count)

        row_stride = min(_round_up(particle_count, ROW_PADDING_MULTIPLE), CHUNK_SIZE) + CACHE_LINE_WORDS
        state.summary_stride = _round_up(CHUNK_SUMMARY_WORDS + maxima.summary_words, CACHE_LINE_WORDS)
        state.extra_row_stride = row_stride
        state.scratch_stride = maxima.extra_row_count * row_stride + maxima.register_count * BLOCK_SIZE

        state.scratch = self._scratch.reserve_capacity(state.scratch_stride * self.thread_count)
        state.chunk_summaries = self._chunk_summaries.reserve_capacity(state.summary_stride * chunk_count)
        state.weights = self._weights.reserve_capacity(padded_count)
        state.exports = self._exports.reserve_capacity(padded_count * maxima.export_count)
        state.ancestor_indices = self._ancestor_indices.reserve_capacity(padded_count)
        self._ancestor_indices.array[particle_count:padded_count] = particle_count - 1
        state.frames = 0
        if maxima.frame_scalar_count and particle_count >= MIN_LOOKAHEAD_PARTICLES:
            self._reserve_frames(row_count)

    def _reserve_frames(self, row_count: int) -> None:
        """Lay out the frames and the pilot of the lookahead, for a batch of `row_count` rows."""
        state = self.state
        body_words = state.summary_stride * state.chunk_count + self._maxima.frame_scalar_count
        state.frame_stride = abi.FRAME_HEADER_WORDS + _round_up(body_words, CACHE_LINE_WORDS)
        state.frames = self._frames.reserve_capacity((abi.MAX_FRAME_COUNT - 1) * state.frame_stride)
        state.updated_rows = self._updated_rows.reserve_capacity(row_count)
        row_stride = abi.PILOT_SIZE + CACHE_LINE_WORDS
        pilot_address = self._pilot.reserve_capacity(row_count * row_stride)
        state.pilot_rows = self._pilot_rows.reserve_capacity(row_count)
        self._pilot_rows.array[:row_count] = (
            pilot_address + np.arange(row_count) * row_stride * abi.WORD_BYTES
        )

    def bind_rows(self, batch: ParticleBatch, max_threads: int) -> None:
        """Point the state at the rows of `batch`, with work buffers for up to `max_threads` threads."""
        row_buffers = batch.row_buffers
        dimensions = batch.particle_count, len(row_buffers), max_threads
        if self._dimensions != dimensions:
            self._resize_buffers(*dimensions)
            self._dimensions = dimensions
        if self._row_buffers is None or self._row_buffers() is not row_buffers:
            state = self.state
            self._row_buffers = weakref.ref(row_buffers)
            state.row_buffers = get_array_address(row_buffers)
            state.buffer_index = get_array_address(batch.buffer_index)
            state.row_capacity, _, state.buffer_stride = row_buffers.shape
            state.read_buffers = self._read_buffers.reserve_capacity(len(row_buffers))
            state.write_buffers = self._write_buffers.reserve_capacity(len(row_buffers))

    def bind_tape(self, tape: Tape) -> None:
        """Point the state at `tape`."""
        self._tape_table.bind_entries(tape.buffer)
        self._tape_table.descriptor.length = tape.used_words
        self.state.tape_capacity = tape.limit_words

    def load_batch(self, context: ExecutionContext, batch: ParticleBatch, is_only_batch: bool) -> None:
        """Prepare the state to advance `batch` in `context`."""
        state = self.state
        self.bind_rows(batch, context.max_threads)
        if self._seed != context.seed:
            self._seed = context.seed
            state.stream_key = prng.derive_stream_key(context.seed)
        for source, table in self._tables.items():
            table.bind_entries(context.lookup_table(source) if isinstance(source, str) else source.table)
        self.bind_tape(context.tape)
        slots = batch.uniform_slots
        state.uniform_slots = self._uniform_slots.reserve_capacity(
            max(len(slots), self._maxima.uniform_slot_count)
        )
        self._uniform_slots.array[: len(slots)] = slots
        self._slot_table.bind_entries(self._uniform_slots.array)
        state.shape_id = self._intern_shape(batch.shape_id)
        state.varying_slot_count = batch.varying_slot_count
        state.shared_log_weight = batch.shared_log_weight
        state.resample_threshold = context.resample_threshold
        state.is_resample_due = batch.is_resample_due
        state.is_only_batch = is_only_batch
        state.monitor = ctypes.addressof(context.monitor) if context.monitor else 0
        state.draw_counter = batch.draw_counter
        state.steps_until_merge = batch.steps_until_merge
        state.has_weight_sums = state.committed_step = state.forced_step = 0

    def store_resampling(self, batch: ParticleBatch) -> None:
        """Copy the fields that resampling changes back to `batch`."""
        batch.shared_log_weight = self.state.shared_log_weight
        batch.is_resample_due = bool(self.state.is_resample_due)

    def store_step(self, context: ExecutionContext, batch: ParticleBatch, last_step: NativeStep) -> None:
        """Copy the other fields back to `batch` and `context`, as of the commit of `last_step`."""
        state = self.state
        batch.shape_id = last_step.step.target_shape
        batch.varying_slot_count = state.varying_slot_count
        batch.draw_counter = state.draw_counter
        batch.steps_until_merge = state.steps_until_merge
        batch.uniform_slots = self._uniform_slots.array[: last_step.descriptor.uniform_slot_count]
        context.tape.used_words = self._tape_table.descriptor.length

    def copy_exports(self, step: NativeStep, particle_count: int) -> list[FloatArray]:
        """Return the exports of `step`: one value for each uniform one, else `particle_count` values."""
        rows, stride = self._exports.array, self.state.padded_count
        exports = []
        for row, (index, value) in enumerate(zip(step.linear_ir.exports, step.step.exports, strict=True)):
            if index < 0:
                exports.append(rows[row * stride : row * stride + particle_count].copy())
            else:  # a varying export may have been simplified to a uniform one
                count = 1 if is_uniform(value) else particle_count
                exports.append(step.scalar_values[index : index + 1].repeat(count))
        return exports

    def reserve_moments(self, word_count: int) -> None:
        """Ensure capacity for `word_count` more words of moments."""
        state = self.state
        if state.moment_count + word_count > state.moment_capacity:
            self._flush_moments()
            state.moment_capacity = max(MOMENT_BUFFER_WORDS, word_count)
            state.moments = self._moments.reserve_capacity(state.moment_capacity)
            state.moment_steps = self._moment_steps.reserve_capacity(state.moment_capacity)

    def _flush_moments(self) -> None:
        state = self.state
        if state.moment_step_count:
            step_indices = self._moment_steps.array[: state.moment_step_count].copy()
            self._flushed_moments.append((step_indices, self._moments.array[: state.moment_count].copy()))
            state.moment_step_count = state.moment_count = 0

    def take_moments(self) -> MomentLog:
        """Return and clear the moments that the driver has written since the last call."""
        self._flush_moments()
        logs, self._flushed_moments = self._flushed_moments, []
        if not logs:
            return np.empty(0, np.int64), np.empty(0)
        if len(logs) == 1:
            return logs[0]
        step_indices, moments = zip(*logs, strict=True)
        return np.concatenate(step_indices), np.concatenate(moments)
