"""Advances all the particles of a pass through a program.

The particles of a batch share one state shape. When control flow gives them different shapes, the population
splits into *subpopulations*, one batch for each, which merge again once their shapes agree.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple

import numpy as np

from planppl.codegen.abi import DegeneracyMonitor
from planppl.diagnostics import Error, make_error
from planppl.inference.execution import batch_operations
from planppl.inference.execution.degeneracy import compute_distinct_ess
from planppl.inference.execution.provenance import AncestorKeySlots
from planppl.inference.execution.step_cache import INITIAL_SHAPE_ID, CachedStep, StepCache
from planppl.inference.execution.weights import compute_ess_from_log_weights
from planppl.inference.reporting.marginals import SubpopulationOutput
from planppl.inference.reporting.output_buffer import OutputBuffer
from planppl.ir.prng import FloatArray
from planppl.runtime.alarms import update_monitor
from planppl.runtime.particle_batch import ParticleBatch, compute_relative_weights
from planppl.symbolic.normalization.shapes import extract_literal
from planppl.tracer.core.settings import MAX_STATIC_COMBINATIONS
from planppl.tracer.core.state_shapes import StateShape
from planppl.tracer.core.transitions import RepeatedResultShape, Transition
from planppl.tracer.core.value_shapes import BackwardShape
from planppl.tracer.interpreter.dispatch import DIVERGENT_YIELD_MESSAGE
from planppl.tracer.interpreter.outputs import RESULT_TAG

type SubpopulationStatus = Literal["ready", "checkpoint", "waiting", "finished"]

MAX_PROTECTED_SUBPOPULATIONS = 64  # from resampling, under strata; control flow may create ever more
MAX_LOGGED_PREDICTION_STEPS = 2**14  # that are collected at once, so that their log stays in the CPU caches


class Subpopulation(NamedTuple):
    """Pairs a batch of particles with its progress through the program."""

    batch: ParticleBatch
    status: SubpopulationStatus = "ready"
    output_count: int = 0  # outputs that it has produced at pauses, which align those of subpopulations
    checkpoint_position: tuple[int, ...] = ()  # the program counters of its latest checkpoint


class _AncestorKeys(NamedTuple):
    """Holds the values that tell resampled copies of the static parameters from distinct samples."""

    batch: ParticleBatch
    slots: AncestorKeySlots
    values: list[FloatArray]  # one array over the particles for each of the slots


class PopulationSnapshot(NamedTuple):
    """Holds the attributes of a `Population` that its steps change."""

    subpopulations: list[Subpopulation]
    size: int
    rng_counter: int
    monitor: DegeneracyMonitor | None
    pending_outputs: dict[int, list[SubpopulationOutput]]
    finished_keys: list[_AncestorKeys]


def _copy_snapshot(snapshot: PopulationSnapshot) -> PopulationSnapshot:
    return snapshot._replace(
        subpopulations=[
            member._replace(batch=batch_operations.copy_batch(member.batch))
            for member in snapshot.subpopulations
        ],
        monitor=snapshot.monitor and DegeneracyMonitor.from_buffer_copy(snapshot.monitor),
        pending_outputs={index: list(outputs) for index, outputs in snapshot.pending_outputs.items()},
        finished_keys=list(snapshot.finished_keys),
    )


class Population:
    """Advances subpopulations in rounds, each to its next pause, and merges those that are then alike."""

    def __init__(
        self,
        step_cache: StepCache,
        output_buffer: OutputBuffer,
        size: int,
        initial_batch: ParticleBatch | None = None,
    ) -> None:
        if initial_batch is None:
            initial_batch = ParticleBatch(INITIAL_SHAPE_ID, [], [], np.zeros(size))
        self.step_cache = step_cache
        self.output_buffer = output_buffer
        self.size = size
        self.subpopulations = [Subpopulation(initial_batch)]
        self.rng_counter = initial_batch.draw_counter  # shared, so that no two batches reuse a random key
        self.progress_callback: Callable[[], None] = lambda: None
        self.pause_count = 0  # times that a subpopulation has been advanced
        self.advanced_particle_count = 0  # the sum of its particle count over those times
        self.failure: Error | None = None  # why the latest subpopulation lost all its weight
        self.monitor: DegeneracyMonitor | None = None
        self._cached_estimates: tuple[float, float] | None = None  # `log_evidence` and `ess`
        self._finished_keys: list[_AncestorKeys] = []
        # By index, the outputs that some subpopulation has yet to produce.
        self._pending_outputs: dict[int, list[SubpopulationOutput]] = {}

    @property
    def batches(self) -> list[ParticleBatch]:
        return [subpopulation.batch for subpopulation in self.subpopulations]

    def _get_whole_batch(self) -> ParticleBatch | None:
        """Return the batch that has all `size` particles, if there is one."""
        batches = self.batches
        return batches[0] if len(batches) == 1 and batches[0].particle_count == self.size else None

    @contextmanager
    def cache_estimates(self) -> Iterator[None]:
        """Compute `log_evidence` and `ess` once for a block in which the weights do not change."""
        if (batch := self._get_whole_batch()) and batch.particle_count > 1:
            self._cached_estimates = batch.compute_log_evidence_and_ess()
        try:
            yield
        finally:
            self._cached_estimates = None

    @property
    def log_evidence(self) -> float:
        if self._cached_estimates:
            return self._cached_estimates[0]
        if batch := self._get_whole_batch():
            return batch.log_evidence
        log_total_weights = [batch_operations.compute_log_total_weight(batch) for batch in self.batches]
        return float(np.logaddexp.reduce(log_total_weights)) - math.log(self.size)

    @property
    def ess(self) -> float:
        if self._cached_estimates:
            return self._cached_estimates[1]
        return compute_ess_from_log_weights(batch_operations.concatenate_log_weights(self.batches)[0])

    @property
    def handled_particle_count(self) -> float:
        """Return the number of particles that NumPy has processed between steps, for the cost model."""
        return self.advanced_particle_count

    def compute_static_sites_and_ess(self) -> tuple[frozenset[int], float]:
        """Return the sites of the live static parameters, and their ESS with copies counted as one."""
        keys = list(self._finished_keys)
        if not self._has_status("finished"):
            keys += map(self._read_ancestor_keys, self.batches)
        keys = [key for key in keys if key.slots.sites]
        if not keys:
            return frozenset(), math.inf
        log_weights = batch_operations.concatenate_log_weights([key.batch for key in keys])[0]
        weights = compute_relative_weights(log_weights)[0]
        shape = self.step_cache.shapes[keys[0].batch.shape_id]
        are_copies_adjacent = len(keys) == 1 and isinstance(shape, StateShape) and not shape.is_divergent
        if are_copies_adjacent:
            columns = keys[0].values
        else:
            columns = [np.concatenate([key.values[index] for key in keys]) for index in (0, -1)]
        has_ancestor_tag = all(key.slots.has_ancestor_tag for key in keys)
        sites = frozenset[int]().union(*(key.slots.sites for key in keys))
        return sites, compute_distinct_ess(weights, columns, are_copies_adjacent, has_ancestor_tag)

    def _read_ancestor_keys(self, batch: ParticleBatch) -> _AncestorKeys:
        slots = self.step_cache.provenance.get_ancestor_key_slots(self.step_cache.shapes[batch.shape_id])
        values = [batch.get_row_views()[1 + slot_index] for slot_index in slots.varying_slots]
        return _AncestorKeys(batch, slots, values)

    def recompute_result(self, finished_batches: Sequence[ParticleBatch]) -> None:
        """Replace the particles by `finished_batches`, and output the model's result again from those."""
        for batch in finished_batches:
            shape = self.step_cache.shapes[batch.shape_id]
            assert isinstance(shape, StateShape)
            batch.shape_id = self.step_cache.intern_shape(RepeatedResultShape(shape))
        self.size = sum(batch.particle_count for batch in finished_batches)
        self._finished_keys = []
        self._merge_subpopulations(list(map(Subpopulation, finished_batches)))
        self.run()

    def create_snapshot(self) -> PopulationSnapshot:
        """Return a copy of the state, which later steps do not change."""
        return _copy_snapshot(
            PopulationSnapshot(
                self.subpopulations,
                self.size,
                self.rng_counter,
                self.monitor,
                self._pending_outputs,
                self._finished_keys,
            )
        )

    def restore_snapshot(self, snapshot: PopulationSnapshot) -> None:
        """Continue from a copy of `snapshot`."""
        (
            self.subpopulations,
            self.size,
            self.rng_counter,
            self.monitor,
            self._pending_outputs,
            self._finished_keys,
        ) = _copy_snapshot(snapshot)

    def run(self) -> None:
        """Advance until every subpopulation has finished or waits for a row of a stream."""
        self._mark_ready("waiting")
        while self._has_status("ready") or self._cross_checkpoint():
            is_alone = len(self.subpopulations) == 1
            successors: list[Subpopulation] = []
            for subpopulation in self.subpopulations:
                if subpopulation.status == "ready":
                    successors += self._advance_subpopulation(subpopulation, is_alone)
                else:
                    successors.append(subpopulation)
            if not successors:
                assert self.failure is not None
                raise self.failure
            self._merge_subpopulations(successors)
            self._flush_complete_outputs()

    def _has_status(self, status: SubpopulationStatus) -> bool:
        return any(subpopulation.status == status for subpopulation in self.subpopulations)

    def _mark_ready(self, status: SubpopulationStatus) -> None:
        """Resume the subpopulations that have `status`."""
        self.subpopulations = [
            subpopulation._replace(status="ready") if subpopulation.status == status else subpopulation
            for subpopulation in self.subpopulations
        ]

    def _advance_subpopulation(self, subpopulation: Subpopulation, is_alone: bool) -> list[Subpopulation]:
        """Run `subpopulation` to its next pause. Return its successors: none if every weight is zero."""
        batch = subpopulation.batch
        batch.draw_counter = self.rng_counter
        self.step_cache.runtime.monitor = self.monitor
        logs_predictions = self.step_cache.records_predictions and batch.particle_count == 1
        while True:
            if logs_predictions:  # one particle has nothing to merge, so this only ends the time slice
                batch.steps_until_merge = MAX_LOGGED_PREDICTION_STEPS
            if (event := self.step_cache.advance_batch(batch, is_alone)).reason != "budget":
                break
            if logs_predictions:
                self.output_buffer.collect_outputs(batch, None)
            self.progress_callback()
        self.rng_counter = batch.draw_counter
        self.pause_count += 1
        self.advanced_particle_count += batch.particle_count
        paused_step = event.cached_step if event.reason == "paused" else None
        outputs = self.output_buffer.collect_outputs(batch, paused_step)
        if paused_step and paused_step.predictions and not paused_step.predictions.is_logged:
            size = batch.particle_count if is_alone else sum(item.particle_count for item in self.batches)
            self.output_buffer.predictions.add_paused_step(paused_step.predictions, batch, size)
        if event.reason == "extinct":
            self.failure = event.failure
            return []
        if paused_step is None:
            return [subpopulation._replace(status="waiting")]
        for output_index, output in enumerate(outputs, subpopulation.output_count):
            self._pending_outputs.setdefault(output_index, []).append(output)
        subpopulation = subpopulation._replace(output_count=subpopulation.output_count + len(outputs))
        return list(self._handle_pause(paused_step, subpopulation, is_alone))

    def _handle_pause(
        self, paused_step: CachedStep, subpopulation: Subpopulation, is_alone: bool
    ) -> Iterator[Subpopulation]:
        """Yield the successors of `subpopulation`, according to the boundary that ends `paused_step`."""
        transition, batch = paused_step.transition, subpopulation.batch
        exports = self.step_cache.runtime.exports
        if transition.boundary_kind == "split":
            is_boolean = tuple(map(type, transition.split_candidates)) == (bool, bool)
            for value, branch_batch in batch_operations.split_batch(batch, exports[0]):
                self._specialize_shape(branch_batch, transition, bool(value) if is_boolean else value)
                yield subpopulation._replace(batch=branch_batch)
        elif transition.boundary_kind == "expand":
            span = self.step_cache.bytecode.spans[transition.trace.span_index]
            is_requested = self.step_cache.settings.enumerates_support
            max_count = math.inf if is_requested else MAX_STATIC_COMBINATIONS
            expanded_batch = batch_operations.enumerate_support(
                batch, exports[0], exports[1], span, max_count
            )
            self._specialize_shape(expanded_batch, transition, batch.varying_slot_count)
            yield subpopulation._replace(batch=expanded_batch)
        elif transition.boundary_kind == "checkpoint" and not is_alone:
            batch.is_resample_due = False
            yield subpopulation._replace(status="checkpoint", checkpoint_position=transition.program_counters)
        elif transition.boundary_kind == "finished":
            slots = paused_step.ancestor_key_slots
            self._finished_keys.append(_AncestorKeys(batch, slots, exports[: len(slots.varying_slots)]))
            yield subpopulation._replace(status="finished")
        elif self.step_cache.has_consumed_row(batch):
            yield subpopulation._replace(status="waiting")
        else:
            yield subpopulation

    def _specialize_shape(self, batch: ParticleBatch, transition: Transition, decision: float) -> None:
        """Give `batch` the target shape of `transition`, with `decision` as the value that it awaits."""
        target = transition.target_shape
        if isinstance(target, StateShape):
            batch.shape_id = self.step_cache.intern_shape(target.with_decisions(*target.decisions, decision))
        else:
            assert isinstance(target, BackwardShape)
            batch.shape_id = self.step_cache.intern_shape(
                target._replace(layout_index=extract_literal(decision))
            )

    def _merge_subpopulations(self, subpopulations: list[Subpopulation]) -> None:
        """Adopt `subpopulations`, merging those with equal shapes, uniform slots and progress."""
        if len(subpopulations) > 1:
            groups: dict[Hashable, list[Subpopulation]] = {}
            for subpopulation in subpopulations:
                batch, *progress = subpopulation
                key = (batch.shape_id, batch.uniform_slots.tobytes(), *progress)
                groups.setdefault(key, []).append(subpopulation)
            subpopulations = [
                group[0]._replace(batch=batch_operations.concatenate_batches([item.batch for item in group]))
                for group in groups.values()
            ]
        if len(subpopulations) == 1 and (batch := subpopulations[0].batch).particle_count < self.size:
            subpopulations = [subpopulations[0]._replace(batch=batch_operations.pad_batch(batch, self.size))]
        self.subpopulations = subpopulations

    def _flush_complete_outputs(self) -> None:
        """Move each output that every subpopulation has produced to the output buffer."""
        while self._pending_outputs:
            output_index = next(iter(self._pending_outputs))
            if output_index >= min(subpopulation.output_count for subpopulation in self.subpopulations):
                break
            outputs = self._pending_outputs.pop(output_index)
            self._check_outputs_match(outputs)
            self.output_buffer.append_output(outputs)

    def _check_outputs_match(self, outputs: Sequence[SubpopulationOutput]) -> None:
        """Raise `divergent-yield` unless `outputs` are all results, or all from the same `yield`."""
        span_indices = [None if item.output.tag == RESULT_TAG else item.output.span_index for item in outputs]
        if len(set(span_indices)) > 1:
            span = self.step_cache.bytecode.spans[next(index for index in span_indices if index is not None)]
            raise make_error("divergent-yield", DIVERGENT_YIELD_MESSAGE, span)

    def _cross_checkpoint(self) -> bool:
        """Resume the subpopulations that are at a checkpoint, and return whether there were any.

        Resampling is considered only if all the particles are at the same checkpoint.
        """
        if not self._has_status("checkpoint"):
            return False
        if len({(item.status, item.checkpoint_position) for item in self.subpopulations}) == 1:
            if self.monitor:
                update_monitor(self.monitor, self.ess, surprise=0.0)
            self._resample_if_due()
        self._mark_ready("checkpoint")
        return True

    def _resample_if_due(self) -> None:
        threshold = self.step_cache.runtime.resample_threshold
        if threshold and self.step_cache.settings.is_stratified:
            self._resample_strata(threshold)
        elif threshold and self.ess < threshold * self.size:
            self._resample_particles()

    def _resample_strata(self, threshold: float) -> None:
        """Resample if the ESS is below the fraction `threshold`, and keep every subpopulation.

        Half of the particles are divided equally among the subpopulations, and half by their weights.
        """
        log_totals = np.array(list(map(batch_operations.compute_log_total_weight, self.batches)))
        log_fractions = log_totals - np.logaddexp.reduce(log_totals)
        log_offsets = np.zeros(len(log_totals))
        if len(log_totals) <= MAX_PROTECTED_SUBPOPULATIONS:
            log_offsets = np.logaddexp(log_fractions, -math.log(len(log_totals))) - log_fractions
        for batch, log_offset in zip(self.batches, log_offsets.tolist(), strict=True):
            batch.shared_log_weight += log_offset
        if self.ess < threshold * self.size:
            log_offsets = log_offsets[self._resample_particles()]
        for batch, log_offset in zip(self.batches, log_offsets.tolist(), strict=True):
            batch.shared_log_weight -= log_offset

    def _resample_particles(self) -> list[bool]:
        """Resample `size` particles across all subpopulations, and return which of those have offspring."""
        log_weights = batch_operations.concatenate_log_weights(self.batches)[0]
        log_evidence = self.log_evidence
        padding = np.full(self.size - len(log_weights), -math.inf)
        ancestor_indices = self.step_cache.runtime.sample_ancestor_indices(
            np.concatenate([log_weights, padding]), self.rng_counter
        )
        self.rng_counter += 1
        offsets = np.cumsum([0, *(batch.particle_count for batch in self.batches)])[:-1]
        indices_by_batch = np.split(ancestor_indices, np.searchsorted(ancestor_indices, offsets[1:]))
        survivors = []
        for subpopulation, offset, indices in zip(
            self.subpopulations, offsets, indices_by_batch, strict=True
        ):
            if len(indices):
                batch = batch_operations.select_particles(subpopulation.batch, indices - offset)
                batch.get_row_views()[0][:] = 0.0
                batch.shared_log_weight = log_evidence
                survivors.append(subpopulation._replace(batch=batch))
        self.subpopulations = survivors
        return [len(indices) > 0 for indices in indices_by_batch]
