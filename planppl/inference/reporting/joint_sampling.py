"""Samples a yielded or returned value jointly from the posterior, as a tree of arrays.

Each draw selects a particle by weight, and then samples the symbolic variables given that particle.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planppl.data.cell_kinds import NUMBER_KIND
from planppl.inference.execution import batch_operations, memory
from planppl.inference.execution.step_cache import StepCache
from planppl.inference.reporting.marginals import build_joint_sampler
from planppl.inference.reporting.output_buffer import OutputBuffer
from planppl.inference.reporting.trees import DrawTree
from planppl.ir.dataflow import IrNode
from planppl.ir.numpy_evaluator import EvaluationSchedule, NodeArray, broadcast
from planppl.ir.prng import FloatArray, derive_stream_key
from planppl.runtime.particle_batch import ParticleBatch
from planppl.tracer.core.output_layouts import (
    CellLayout,
    DictLayout,
    ListLayout,
    LiteralLayout,
    NumberLayout,
    OpaqueLayout,
    OutputLayout,
    get_value_layout,
)
from planppl.tracer.core.state_shapes import StateShape, instantiate_shape
from planppl.tracer.history import tape_records
from planppl.tracer.interpreter.outputs import flatten_value

type IndexArray = NDArray[np.intp]


class SubpopulationDraws(NamedTuple):
    """The draws that came from one subpopulation, in which the value has one layout."""

    draw_indices: IndexArray  # among all the draws
    layout: OutputLayout
    leaves: Sequence[NodeArray]  # each with an entry for each of `draw_indices`


def sample_last_yield(output_buffer: OutputBuffer, draw_count: int) -> DrawTree:
    """Return `draw_count` joint draws of the last yield, whose step must have exported its subgraph."""
    subpopulations = output_buffer.last_yield_outputs
    max_log_weight = max(subpopulation.log_total_weight for subpopulation in subpopulations)
    weights = [
        subpopulation.weights * math.exp(subpopulation.log_total_weight - max_log_weight)
        for subpopulation in subpopulations
        if subpopulation.weights is not None
    ]
    selections = _sample_particle_indices(weights, draw_count, output_buffer.generate_user_seed())
    draws = []
    for subpopulation, (draw_indices, particle_indices) in zip(subpopulations, selections, strict=True):
        if len(draw_indices):
            evaluator = output_buffer.get_evaluator(subpopulation.output)
            seed = output_buffer.generate_user_seed()
            leaves = evaluator.sample_leaves(subpopulation, particle_indices, seed)
            draws.append(
                SubpopulationDraws(draw_indices, get_value_layout(subpopulation.output.layout), leaves)
            )
    return build_draw_tree(draws, draw_count)


def sample_subpopulations(
    output_buffer: OutputBuffer,
    finished_batches: Sequence[ParticleBatch],
    draw_count: int,
    histories: bool = True,
    prepare_draws: Callable[[IndexArray], None] = lambda particle_indices: None,
) -> list[SubpopulationDraws]:
    """Return `draw_count` joint draws of the value that `finished_batches` returned, grouped by its layout.

    Without `histories`, a list lacks the items that are on the tape. `prepare_draws` receives each selection
    of a batch's particles before it is sampled.
    """
    step_cache = output_buffer.step_cache
    weights = batch_operations.compute_weights_by_batch(finished_batches)
    selections = _sample_particle_indices(weights, draw_count, output_buffer.generate_user_seed())
    draws = []
    for batch, (draw_indices, particle_indices) in zip(finished_batches, selections, strict=True):
        for group in group_by_record_layouts(step_cache, batch, particle_indices):
            selected_batch = batch_operations.select_particles(batch, particle_indices[group])
            prepare_draws(particle_indices[group])
            seed = output_buffer.generate_user_seed()
            layout, leaves = _sample_batch_result(step_cache, selected_batch, seed, histories)
            draws.append(SubpopulationDraws(draw_indices[group], layout, leaves))
    return draws


def read_particle_results(
    step_cache: StepCache, batch: ParticleBatch, particle_indices: IndexArray, first_draw_index: int
) -> Iterator[SubpopulationDraws]:
    """Yield the value that `batch` returned in each of `particle_indices`, as consecutive draws."""
    for group in group_by_record_layouts(step_cache, batch, particle_indices):
        selected_batch = batch_operations.select_particles(batch, particle_indices[group])
        layout, leaves = _sample_batch_result(step_cache, selected_batch, step_cache.runtime.seed, True)
        yield SubpopulationDraws(first_draw_index + group, layout, leaves)


def iterate_sampled_numbers(
    step_cache: StepCache, batch: ParticleBatch
) -> Iterator[tuple[tuple[int | str, ...], FloatArray]]:
    """Yield the path and each particle's value of the numbers in the result of `batch` that are samples.

    A list index in a path counts from the end, since the items on the tape precede the others.
    """
    trace, shape = step_cache.create_trace(batch), step_cache.shapes[batch.shape_id]
    assert isinstance(shape, StateShape)
    root, leaves = flatten_value(trace, instantiate_shape(trace, shape).result, True)
    context = step_cache.runtime.build_evaluation_context(batch)
    pending: list[tuple[tuple[int | str, ...], OutputLayout]] = [((), root)]
    while pending:
        path, layout = pending.pop()
        if isinstance(layout, ListLayout | DictLayout):
            keys: Sequence[int | str] = (
                layout.keys if isinstance(layout, DictLayout) else range(-len(layout.items), 0)
            )
            pending += [((*path, key), item) for key, item in zip(keys, layout.items, strict=True)]
        elif isinstance(layout, NumberLayout):
            leaf = leaves[layout.leaf_index]
            if isinstance(leaf, IrNode) and not (leaf.is_uniform or leaf.is_boolean):
                yield path, EvaluationSchedule([leaf]).evaluate_outputs(context)[0]


def _sample_particle_indices(
    weights: Sequence[FloatArray], draw_count: int, seed: int
) -> list[tuple[IndexArray, IndexArray]]:
    """Select `draw_count` particles with replacement, given the `weights` of each subpopulation.

    Return, for each subpopulation, the indices of its draws and the index of each one's particle within it.
    """
    memory.require_available_memory(draw_count, memory.estimate_particle_bytes(1), "draws")
    all_weights = np.concatenate(weights)
    probabilities = all_weights / all_weights.sum()
    global_indices = np.random.default_rng(seed).choice(len(all_weights), draw_count, p=probabilities)
    starts = np.cumsum([0, *map(len, weights)])
    subpopulation_indices = np.searchsorted(starts, global_indices, side="right") - 1
    selections = []
    for index in range(len(weights)):
        draw_indices = np.flatnonzero(subpopulation_indices == index)
        selections.append((draw_indices, global_indices[draw_indices] - starts[index]))
    return selections


def group_by_record_layouts(
    step_cache: StepCache, batch: ParticleBatch, particle_indices: IndexArray
) -> list[IndexArray]:
    """Group the entries of `particle_indices` by the sequence of record layouts in the particle's lineage.

    Return indices into `particle_indices`. The sequences differ only if `batch` has diverged.
    """
    shape = step_cache.shapes[batch.shape_id]
    labels = np.zeros(len(particle_indices), np.intp)
    if isinstance(shape, StateShape) and shape.is_divergent and shape.tape_address_slot is not None:
        tape = step_cache.runtime.tape.get_contents()
        addresses = batch.get_row_views()[1 + shape.tape_address_slot][particle_indices].astype(np.intp)
        radix = 1 + len(step_cache.record_layouts)
        while (has_record := addresses >= 0).any():
            layout_ids = np.where(has_record, tape[addresses + 1], -1).astype(np.intp)
            _, labels = np.unique(labels * radix + layout_ids, return_inverse=True)
            addresses = np.where(has_record, tape[addresses], -1).astype(np.intp)
    return [np.flatnonzero(labels == label) for label in np.unique(labels)]


def _sample_batch_result(
    step_cache: StepCache, batch: ParticleBatch, seed: int, histories: bool
) -> tuple[OutputLayout, list[NodeArray]]:
    """Return the layout of the result in `batch`, and its leaves with one joint sample for each particle."""
    trace = step_cache.create_trace(batch)
    shape = step_cache.shapes[batch.shape_id]
    assert isinstance(shape, StateShape)
    state = instantiate_shape(trace, shape)
    if histories:
        tape_records.reload_from_tape(trace, state, samples_variables=True)
    layout, leaves = flatten_value(trace, state.result, True)
    context = step_cache.runtime.build_evaluation_context(batch)
    context.stream_key = derive_stream_key(seed)
    samples = build_joint_sampler(trace.graph, leaves).evaluate_outputs(context)
    return layout, [broadcast(sample, batch.particle_count) for sample in samples]


def build_draw_tree(draws: Sequence[SubpopulationDraws], draw_count: int) -> DrawTree:
    """Combine `draws` into one tree. If any is a list or a dict, the tree has the union of their items."""
    draws_by_key: dict[int | str, list[SubpopulationDraws]] = {}
    first_container = None
    for subpopulation in draws:
        layout = subpopulation.layout
        if isinstance(layout, ListLayout | DictLayout):
            first_container = first_container or layout
            for index, item in enumerate(layout.items):
                key = layout.keys[index] if isinstance(layout, DictLayout) else index
                draws_by_key.setdefault(key, []).append(subpopulation._replace(layout=item))
    if isinstance(first_container, DictLayout):
        return {str(key): build_draw_tree(items, draw_count) for key, items in draws_by_key.items()}
    if isinstance(first_container, ListLayout):
        return [build_draw_tree(items, draw_count) for items in draws_by_key.values()]
    return _stack_scalar_draws(draws, draw_count)


def _stack_scalar_draws(draws: Sequence[SubpopulationDraws], draw_count: int) -> DrawTree:
    """Return an array of `draws`, or the string or None that all of them equal.

    A number is NaN in the draws that lack it. If any draw is a string, the array has the dtype `object`.
    """
    layouts = {subpopulation.layout for subpopulation in draws}
    if len(layouts) == 1 and isinstance(draws[0].layout, OpaqueLayout):
        return draws[0].layout.value
    has_text = any(isinstance(layout, OpaqueLayout) and layout.value is not None for layout in layouts)
    values = np.full(draw_count, None if has_text else math.nan)
    for draw_indices, layout, leaves in draws:
        match layout:
            case CellLayout(leaf_index):
                is_number = leaves[leaf_index] == NUMBER_KIND
                values[draw_indices] = np.where(is_number, leaves[leaf_index + 1], math.nan)
            case NumberLayout(leaf_index):
                values[draw_indices] = leaves[leaf_index]
            case LiteralLayout() | OpaqueLayout():
                values[draw_indices] = layout.value
    return values
