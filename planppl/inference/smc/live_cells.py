"""Garbage collection of a stream's cell heap. The roots are the cells that the particles refer to."""

from collections.abc import Iterable, Sequence

import numpy as np

from planppl.data.stream_heap import StreamHeap
from planppl.inference.execution.step_cache import StepCache
from planppl.ir.prng import FloatArray
from planppl.runtime.particle_batch import ParticleBatch
from planppl.symbolic.normalization.shape_types import NumberShape, Slot
from planppl.tracer.core.state_shapes import StateShape
from planppl.tracer.core.transitions import BatchShape, RepeatedResultShape
from planppl.tracer.core.value_shapes import CellShape, find_shapes


def _get_slot_view(batch: ParticleBatch, number: NumberShape) -> FloatArray:
    """Return a writable view of the slot `number` in `batch`. For a literal, return a scratch array."""
    if not isinstance(number, Slot):
        return np.full(1, -1.0)
    if number.is_uniform:
        return batch.uniform_slots[number.slot_index : number.slot_index + 1]
    return batch.get_row_views()[1 + number.slot_index]


def _find_cell_shapes(shape: BatchShape) -> Iterable[CellShape]:
    """Return the distinct cells of the state that `shape` describes."""
    state = shape.finished_state if isinstance(shape, RepeatedResultShape) else shape
    return dict.fromkeys(state.find_components(CellShape)) if isinstance(state, StateShape) else ()


def collect_dead_cells(heap: StreamHeap, roots: Sequence[tuple[StepCache, ParticleBatch]]) -> None:
    """Free the cells of `heap` that the batches in `roots` cannot reach, and update their cell indices.

    Do nothing if a history contains a cell, since the tape then stores cell indices too.
    """
    step_caches = {step_cache for step_cache, _ in roots}
    if any(any(find_shapes(tuple(step_cache.record_layouts), CellShape)) for step_cache in step_caches):
        return
    references = [
        [_get_slot_view(batch, number) for number in (cell.cell_index, *(cell.contents or ()))]
        for step_cache, batch in roots
        for cell in _find_cell_shapes(step_cache.shapes[batch.shape_id])
    ]
    cell_count = len(heap.get_table("kind"))
    root_indices = [
        np.where((index_slot > 0) & (index_slot < cell_count), index_slot, 0).astype(np.intp)
        for index_slot, *_ in references
    ]
    live_indices, _ = np.unique(np.concatenate([np.zeros(1, np.intp), *root_indices]), return_counts=True)
    relocated_indices = np.array(heap.compact_cells(live_indices))
    for (index_slot, *content_slots), old_indices in zip(references, root_indices, strict=True):
        new_indices = relocated_indices[np.searchsorted(live_indices, old_indices)]
        index_slot[old_indices > 0] = new_indices[old_indices > 0]
        # The value of a sequence cell is the index of its first item, which has moved too.
        if content_slots and len(content_slots[1]) == len(new_indices):
            is_sequence = heap.get_table("kind")[new_indices] >= 0
            np.copyto(content_slots[1], heap.get_table("value")[new_indices], where=is_sequence)
