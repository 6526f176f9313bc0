"""Selects from, splits, concatenates and expands particle batches.

No operation normalizes the weights: each particle keeps its absolute weight.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from planppl.diagnostics import Span, make_error
from planppl.ir.prng import FloatArray
from planppl.runtime.particle_batch import ParticleBatch, compute_relative_weights

MAX_ENUMERATED_VALUES = 50_000_000  # float64 values in all the particles of one enumeration; it bounds memory


def compute_log_total_weight(batch: ParticleBatch) -> float:
    """Return the logarithm of the sum of the weights of `batch`."""
    return batch.log_evidence + math.log(batch.particle_count)


def make_batch_like(
    batch: ParticleBatch, varying_slots: Sequence[FloatArray], log_weights: FloatArray
) -> ParticleBatch:
    """Return a batch with the shape and the shared state of `batch`, but with the given particles."""
    new_batch = ParticleBatch(batch.shape_id, batch.uniform_slots, varying_slots, log_weights)
    new_batch.shared_log_weight = batch.shared_log_weight
    new_batch.draw_counter = batch.draw_counter
    return new_batch


def select_particles(batch: ParticleBatch, particle_indices: NDArray[np.intp]) -> ParticleBatch:
    """Return a new batch with a copy of each particle of `batch` at `particle_indices`."""
    log_weights, *varying_slots = (row[particle_indices] for row in batch.get_row_views())
    return make_batch_like(batch, varying_slots, log_weights)


def copy_batch(batch: ParticleBatch) -> ParticleBatch:
    """Return a copy of `batch` that continues bit for bit as `batch` does."""
    log_weights, *varying_slots = batch.get_row_views()
    new_batch = make_batch_like(batch, varying_slots, log_weights)
    new_batch.is_resample_due = batch.is_resample_due
    new_batch.steps_until_merge = batch.steps_until_merge
    return new_batch


def split_batch(batch: ParticleBatch, values: FloatArray) -> Iterator[tuple[float, ParticleBatch]]:
    """Yield each distinct value among the live particles of `batch`, with the particles that have it.

    `values` has one entry for each particle, or one for all. If no particle is excluded, `batch` itself is
    yielded.
    """
    is_pending = batch.get_row_views()[0] > -math.inf
    bit_patterns = (values + 0.0).view(np.int64)  # so that NaN equals itself; adding 0.0 turns -0.0 into 0.0
    while is_pending[first_index := is_pending.argmax()]:
        value_index = first_index % len(values)
        is_match = is_pending & (bit_patterns == bit_patterns[value_index])
        is_pending ^= is_match
        particle_indices = is_match.nonzero()[0]
        has_all_particles = len(particle_indices) == batch.particle_count
        subbatch = batch if has_all_particles else select_particles(batch, particle_indices)
        yield float(values[value_index]), subbatch


def concatenate_log_weights(batches: Sequence[ParticleBatch]) -> tuple[FloatArray, float]:
    """Return the log weights of all the particles of `batches` minus a common offset, and that offset."""
    offset = max(batch.shared_log_weight for batch in batches)
    log_weights = [batch.get_row_views()[0] + (batch.shared_log_weight - offset) for batch in batches]
    return np.concatenate(log_weights), offset


def concatenate_batches(batches: Sequence[ParticleBatch]) -> ParticleBatch:
    """Return one batch with the particles of `batches`, which have the same shape and uniform slots."""
    if len(batches) == 1:
        return batches[0]
    log_weights, offset = concatenate_log_weights(batches)
    rows_by_slot = zip(*(batch.get_row_views()[1:] for batch in batches), strict=True)
    combined_batch = make_batch_like(batches[0], list(map(np.concatenate, rows_by_slot)), log_weights)
    combined_batch.shared_log_weight = offset
    return combined_batch


def pad_batch(batch: ParticleBatch, particle_count: int) -> ParticleBatch:
    """Return `batch` extended to `particle_count` particles with copies that have weight zero."""
    padded_batch = select_particles(batch, np.arange(particle_count) % batch.particle_count)
    padded_batch.get_row_views()[0][batch.particle_count :] = -math.inf
    return padded_batch


def enumerate_support(
    batch: ParticleBatch, low: FloatArray, high: FloatArray, span: Span, max_count: float
) -> ParticleBatch:
    """Return a copy of each live particle for each integer from `low` to `high`, stored in a new last slot.

    Equal particles of `batch` are merged first. Raise `too-large` at `span` above `max_count` particles or
    `MAX_ENUMERATED_VALUES`.
    """
    log_weights, *varying_slots = batch.get_row_views()
    is_alive = log_weights > -math.inf
    columns = [np.broadcast_to(row, batch.particle_count) for row in (*varying_slots, low, high)]
    live_states = np.compress(is_alive, columns, axis=1)
    order = np.lexsort(live_states[::-1])  # ten times as fast as `np.unique` along an axis
    live_states = live_states.take(order, axis=1)
    is_new_state = (live_states[:, 1:] != live_states[:, :-1]).any(axis=0)
    first_indices = np.flatnonzero(np.append(True, is_new_state))
    states = live_states.take(first_indices, axis=1)
    state_log_weights = np.logaddexp.reduceat(log_weights[is_alive][order], first_indices)

    support_widths = states[-1] - states[-2]
    support_sizes = np.nan_to_num(support_widths + 1, nan=1.0)
    support_sizes = support_sizes.clip(1, MAX_ENUMERATED_VALUES + 1)
    combination_count = support_sizes.sum()
    if combination_count > max_count or combination_count * (2 + len(varying_slots)) > MAX_ENUMERATED_VALUES:
        message = (
            f"`enumerate` would hold {combination_count:,.0f} combinations here, which is too many: use `pf`"
        )
        raise make_error("too-large", message, span)

    copy_counts = support_sizes.astype(np.intp)
    offsets = np.arange(copy_counts.sum()) - np.repeat(np.cumsum(copy_counts) - copy_counts, copy_counts)
    *varying_slots, lower_bounds, _ = np.repeat(states, copy_counts, axis=1)
    new_slots = [*varying_slots, lower_bounds + offsets]
    return make_batch_like(batch, new_slots, np.repeat(state_log_weights, copy_counts))


def compute_weights_by_batch(batches: Sequence[ParticleBatch]) -> list[FloatArray]:
    """Return the weights of each of `batches`, relative to the largest weight among them all."""
    log_weights, _ = concatenate_log_weights(batches)
    batch_ends = np.cumsum([batch.particle_count for batch in batches])
    return np.split(compute_relative_weights(log_weights)[0], batch_ends[:-1])
