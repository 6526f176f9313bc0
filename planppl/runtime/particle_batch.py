"""A batch of particles that share one shape, and the arithmetic on its weights."""

import ctypes
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from planppl.ir.prng import FloatArray

CACHE_LINE_BYTES = 64
ROW_PADDING_MULTIPLE = 32  # in particles: the width of the widest kernel
ROW_SKEW_WORDS = 8  # one more cache line per row, so that rows do not compete for the same cache sets
# A batch of up to `MAX_SMALL_BATCH_SIZE` particles starts with spare rows, which saves reallocations.
MAX_SMALL_BATCH_SIZE = 8192
SPARE_ROW_COUNT = 6
# The next three trade the cost of a merge against the work that duplicates waste.
MERGE_INTERVAL_STEPS = 16
MIN_MERGE_BATCH_SIZE = 64  # in particles
MAX_DISTINCT_FRACTION = 0.9  # at or above this fraction of distinct particles, a merge is skipped
UNREACHABLE_STEP_COUNT = 2**62


def get_array_address(array: NDArray[np.generic]) -> int:
    """Return the address of the contiguous `array`. The buffer protocol takes a third of NumPy's time."""
    if array.size and array.flags.writeable:
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))
    return array.ctypes.data


def allocate_aligned[T: np.generic](count: int, dtype: type[T]) -> NDArray[T]:
    """Return `count` uninitialized elements of `dtype`, of 4 or more bytes, that start on a cache line."""
    buffer = np.empty(count + CACHE_LINE_BYTES // 4, dtype)
    return buffer[-get_array_address(buffer) % CACHE_LINE_BYTES // buffer.itemsize :][:count]


def compute_relative_weights(log_weights: FloatArray) -> tuple[FloatArray, float]:
    """Return the weights divided by their maximum, and the maximum of `log_weights`."""
    max_log_weight = float(log_weights.max())
    relative = log_weights - (max_log_weight if max_log_weight > -math.inf else 0.0)
    return np.exp(relative, out=relative), max_log_weight


def resample_systematic(weights: FloatArray, offset: float) -> NDArray[np.intp]:
    """Return sorted ancestor indices for `weights`, given `offset` in (0, 1). No zero weight is selected."""
    particle_count = len(weights)
    cumulative = np.cumsum(weights)
    positions = cumulative * (particle_count / cumulative[-1]) + offset
    offspring_ends = np.minimum(positions.astype(np.intp), particle_count)
    offspring_ends[cumulative == cumulative[-1]] = particle_count
    return np.repeat(np.arange(particle_count), np.diff(offspring_ends, prepend=0))


class ParticleBatch:
    """Hold the slots and log-weights of particles in one shape.

    `row_buffers` has the shape (row, 2, padded particle count). Row 0 holds the log-weights, and row 1 + k
    holds varying slot k. Each row is double-buffered, and `buffer_index[row]` selects its current buffer.
    A batch rebuilt from the public attributes and `get_row_views()` continues bit for bit.
    """

    def __init__(
        self,
        shape_id: int,
        uniform_slots: Sequence[float] | FloatArray,
        varying_slots: Sequence[ArrayLike],
        log_weights: FloatArray,
    ) -> None:
        self.shape_id = shape_id
        self.uniform_slots = uniform_slots
        self.draw_counter = 0
        self.shared_log_weight = 0.0  # added to the log-weight of every particle
        self.is_resample_due = False  # whether the last step was a checkpoint
        self.steps_until_merge = UNREACHABLE_STEP_COUNT
        self._reset_particles(varying_slots, log_weights)

    def _reset_particles(self, varying_slots: Sequence[ArrayLike], log_weights: FloatArray) -> None:
        self.particle_count = len(log_weights)
        self.varying_slot_count = len(varying_slots)
        spare_count = SPARE_ROW_COUNT if self.particle_count <= MAX_SMALL_BATCH_SIZE else 0
        self._allocate_rows(1 + len(varying_slots) + spare_count)
        self._fill_rows((log_weights, *varying_slots))

    def _allocate_rows(self, row_count: int) -> None:
        """Allocate `row_count` rows, padded with dead particles."""
        row_length = self.particle_count + -self.particle_count % ROW_PADDING_MULTIPLE + ROW_SKEW_WORDS
        words = allocate_aligned(row_count * 2 * row_length, np.float64)
        self.row_buffers: FloatArray = words.reshape(row_count, 2, row_length)
        self.row_buffers[1:, :, self.particle_count :] = 0.0
        self.row_buffers[0, :, self.particle_count :] = -math.inf
        self.buffer_index = np.zeros(row_count, np.int64)

    def _fill_rows(self, rows: Sequence[ArrayLike]) -> None:
        first_buffers = self.row_buffers[:, 0, : self.particle_count]
        for row, values in enumerate(rows):
            first_buffers[row] = values

    def _get_log_weight_view(self) -> FloatArray:
        return self.row_buffers[0, self.buffer_index[0], : self.particle_count]

    @property
    def uniform_slots(self) -> FloatArray:
        """Return the uniform slots. Assigning to this property stores a copy."""
        return self._uniform_slots

    @uniform_slots.setter
    def uniform_slots(self, values: Sequence[float] | FloatArray) -> None:
        self._uniform_slots = np.array(values, float)

    @property
    def log_evidence(self) -> float:
        """Return the logarithm of the mean weight, including `shared_log_weight`."""
        if self.particle_count == 1:  # a stream asks at every row
            return self.shared_log_weight + float(self.row_buffers.item(0, self.buffer_index.item(0), 0))
        return self.compute_log_evidence_and_ess()[0]

    @property
    def ess(self) -> float:
        """Return the effective sample size, which is 0 if all particles are dead."""
        return self.compute_log_evidence_and_ess()[1]

    def compute_log_evidence_and_ess(self) -> tuple[float, float]:
        """Return `log_evidence` and `ess`, with one exponential per particle."""
        weights, max_log_weight = compute_relative_weights(self._get_log_weight_view())
        if not max_log_weight > -math.inf:
            return max_log_weight, 0.0
        weight_sum = weights.sum()
        log_evidence = self.shared_log_weight + max_log_weight + math.log(weight_sum / self.particle_count)
        return log_evidence, float(weight_sum**2 / np.square(weights, out=weights).sum())

    def copy_log_weights(self) -> FloatArray:
        """Return a copy of the log-weights, excluding `shared_log_weight`."""
        return self._get_log_weight_view().copy()

    def get_row_views(self) -> list[FloatArray]:
        """Return views of the log-weights and of each varying slot, which are valid until the next step."""
        buffers = self.row_buffers[:, :, : self.particle_count]
        buffer_indices = self.buffer_index[: 1 + self.varying_slot_count].tolist()
        return [buffers[row, buffer_index] for row, buffer_index in enumerate(buffer_indices)]

    def schedule_merge(self) -> None:
        """Request `merge_duplicates` after `MERGE_INTERVAL_STEPS` steps without a pause, unless too small."""
        is_large = self.particle_count >= MIN_MERGE_BATCH_SIZE
        self.steps_until_merge = MERGE_INTERVAL_STEPS if is_large else UNREACHABLE_STEP_COUNT

    def merge_duplicates(self) -> None:
        """Merge each run of identical particles into one with their total weight, and drop dead ones."""
        log_weights, *slots = self.get_row_views()
        starts_run = np.zeros(self.particle_count, bool)
        starts_run[0] = True
        for slot in slots:
            bits = slot.view(np.int64)
            starts_run[1:] |= bits[1:] != bits[:-1]
        if np.count_nonzero(starts_run) < MAX_DISTINCT_FRACTION * self.particle_count:
            weights, max_log_weight = compute_relative_weights(log_weights)
            run_starts = np.flatnonzero(starts_run)
            run_weights = np.add.reduceat(weights, run_starts)
            is_alive = run_weights > 0
            survivors = run_starts[is_alive]
            self.shared_log_weight += max_log_weight + math.log(len(survivors) / self.particle_count)
            self._reset_particles([slot[survivors] for slot in slots], np.log(run_weights[is_alive]))
        self.schedule_merge()

    def reserve_slots(self, slot_count: int) -> None:
        """Ensure capacity for `slot_count` varying slots."""
        if slot_count >= len(self.row_buffers):
            rows = self.get_row_views()
            self._allocate_rows(1 + slot_count)
            self._fill_rows(rows)

    def store_particles(self, varying_slots: Sequence[ArrayLike], log_weights: ArrayLike) -> None:
        """Overwrite `varying_slots` and `log_weights` with numbers or arrays that do not alias the rows."""
        self.reserve_slots(len(varying_slots))
        self.varying_slot_count = len(varying_slots)
        self.buffer_index[:] = 0
        self._fill_rows((log_weights, *varying_slots))
