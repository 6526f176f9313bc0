"""Traces steps that read the given coordinates of guided draws, and records the draws that they make."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import batched
from typing import NamedTuple

import numpy as np

from planppl.inference.execution.inputs import InputTables
from planppl.inference.execution.step_cache import StepCache, StepEvent
from planppl.inference.options import InferenceOptions
from planppl.inference.problem import InferenceProblem
from planppl.inference.replay.addresses import EMPTY_ROWS, AddressTable, ChainStates, pad_rows
from planppl.ir.dataflow import INF, and_, div, floor, is_uniform, not_, select
from planppl.ir.prng import FloatArray
from planppl.ir.step import Step
from planppl.runtime.particle_batch import ParticleBatch
from planppl.tracer.core.transitions import Transition
from planppl.tracer.interpreter.outputs import YIELD_TAG
from planppl.tracer.primitives.guided_sampling import (
    CHAIN_COUNT_TABLE,
    DRAW_COUNT_TABLE_PREFIX,
    REPLAY_VALUES_TABLE,
    ROW_TABLE_PREFIX,
    ConcreteTrace,
    GuidedSites,
    RandomChoice,
)
lazy from planppl.inference.replay.islands import get_chain_indices

EXPORTS_PER_CHOICE = 3  # its iteration, its coordinate and its log-density


class ReplayMode(NamedTuple):
    """Selects what the steps of a replay compute. Each mode has its own step cache."""

    guide: GuidedSites
    pauses_at_checkpoints: bool  # required for resampling within each chain
    has_result: bool = False
    has_yields: bool = False
    has_tape: bool = True


class ReplayTable:
    """Holds the coordinates that one replay is given, with NaN for a fresh draw, and those it records."""

    def __init__(
        self, addresses: AddressTable, given_coordinates: FloatArray, particles_per_chain: int
    ) -> None:
        self.addresses = addresses
        self.given_coordinates = given_coordinates
        self.chain_count = given_coordinates.shape[1]
        self.coordinates = np.full((len(addresses), self.chain_count), math.nan)
        self.log_densities = np.zeros_like(self.coordinates)
        self._tables = {
            REPLAY_VALUES_TABLE: given_coordinates.ravel(),
            CHAIN_COUNT_TABLE: np.array([self.chain_count, particles_per_chain], float),
        }

    def get_table(self, name: str) -> FloatArray | None:
        """Return the table `name` for the steps to read, or None if it is not a replay table."""
        if name.startswith(ROW_TABLE_PREFIX):
            return self.addresses.rows_by_path.get(name.removeprefix(ROW_TABLE_PREFIX), EMPTY_ROWS)
        if name.startswith(DRAW_COUNT_TABLE_PREFIX) and name not in self._tables:
            self._tables[name] = np.zeros(self.chain_count)
        return self._tables.get(name)

    def record_draws(
        self, batch: ParticleBatch, choices: Sequence[RandomChoice], exports: Sequence[FloatArray]
    ) -> None:
        """Store the `choices` that `batch` made in one step. A uniform array of `exports` has length 1."""
        chain_indices = get_chain_indices(batch)
        exports_by_choice = batched(exports, EXPORTS_PER_CHOICE, strict=True)
        for choice, (iterations, coordinates, log_densities) in zip(choices, exports_by_choice, strict=True):
            if not choice.is_unconditional:
                self.addresses.optional_paths.add(choice.call_path)
            particles = np.flatnonzero(~np.isnan(coordinates))
            if not len(particles):
                continue
            chains = chain_indices[particles]
            if len(iterations) > 1:
                iterations = iterations[particles]
            rows = self.addresses.get_or_allocate_rows(choice, iterations.astype(np.intp))
            if len(self.addresses) > len(self.coordinates):
                self.coordinates = pad_rows(self.coordinates, 2 * len(self.addresses), math.nan)
                self.log_densities = pad_rows(self.log_densities, 2 * len(self.addresses), 0.0)
            self.coordinates[rows, chains] = coordinates[particles]
            self.log_densities[rows, chains] = log_densities[particles if len(log_densities) > 1 else 0]
            if choice.uses_draw_counter:
                self._tables[DRAW_COUNT_TABLE_PREFIX + choice.call_path][chains] = iterations + 1

    def sum_given_log_densities(self) -> FloatArray:
        """Return, by chain, the log prior density of the given coordinates that the replay has used."""
        log_densities = self.log_densities[: len(self.given_coordinates)]
        with np.errstate(invalid="ignore"):
            return np.asarray(np.where(np.isnan(self.given_coordinates), 0.0, log_densities).sum(axis=0))

    def build_chain_states(self, log_weights: FloatArray) -> ChainStates:
        """Return the recorded states. `log_weights`, by chain, include the given coordinates' log priors."""
        row_count = len(self.addresses)
        with np.errstate(invalid="ignore"):
            is_valid = np.isfinite(log_weights + self.log_densities.sum(axis=0))
            log_likelihoods = np.where(is_valid, log_weights - self.sum_given_log_densities(), -INF)
        return ChainStates(self.coordinates[:row_count], self.log_densities[:row_count], log_likelihoods)


class ReplayStepCache(StepCache):
    """Caches the steps of a replay. Each batch has an extra last varying slot: the particle's chain index."""

    def __init__(
        self, problem: InferenceProblem, inputs: InputTables, options: InferenceOptions, mode: ReplayMode
    ) -> None:
        super().__init__(problem, inputs, options)
        self.mode = mode
        self.records_predictions &= mode.has_yields
        self.replay_table = ReplayTable(AddressTable(), np.zeros((0, 0)), 1)

    def _get_table(self, name: str) -> FloatArray:
        table = self.replay_table.get_table(name)
        return super()._get_table(name) if table is None else table

    def create_trace(self, batch: ParticleBatch) -> ConcreteTrace:
        trace = super().create_trace(batch)
        builder = trace.builder
        trace.guided_sites = self.mode.guide
        # The initial batch has no slots, and the particles of each chain are contiguous in it.
        trace.chain_index = floor(
            div(builder.get_particle_index() + 0.5, builder.load_entry(CHAIN_COUNT_TABLE, 1.0))
        )
        if batch.varying_slot_count:
            trace.chain_index = builder.read_slot(batch.varying_slot_count - 1, False)
        return trace

    def _trace_transition(self, batch: ParticleBatch) -> Transition:
        """Trace a transition that carries the chain index, exports its draws and omits unused outputs."""
        transition, mode = super()._trace_transition(batch), self.mode
        trace = transition.trace
        assert isinstance(trace, ConcreteTrace)
        trace.outputs = [
            output
            for output in trace.outputs
            if (mode.has_yields if output.tag == YIELD_TAG else mode.has_result)
        ]
        draws = [*(choice.iteration, choice.coordinate, choice.log_density) for choice in trace.choices]
        transition = transition._replace(
            varying_values=(*transition.varying_values, trace.chain_index),
            exports=(*transition.exports, *draws),
        )
        return transition if mode.has_tape else transition._replace(tape_record=(), tape_address_slot=None)

    def _transform_step(self, step: Step, transition: Transition) -> Step:
        """Make `step` pause after guided draws, and give weight zero where it would raise a varying error."""
        trace = transition.trace
        assert isinstance(trace, ConcreteTrace)
        speculation_masks = {mask for _, mask in trace.speculations}
        kept_faults = tuple(fault for fault in step.faults if is_uniform(fault) or fault in speculation_masks)
        if transition.boundary_kind != "failed":
            is_valid = and_(
                step.log_weight < INF, *(not_(fault) for fault in step.faults if fault not in kept_faults)
            )
            step = replace(step, faults=kept_faults, log_weight=select(is_valid, step.log_weight, -INF))
        needs_pause = bool(trace.choices) or (step.is_checkpoint and self.mode.pauses_at_checkpoints)
        return replace(step, should_pause=step.should_pause or needs_pause)

    def advance_batch(self, batch: ParticleBatch, is_alone: bool) -> StepEvent:
        event = super().advance_batch(batch, is_alone)
        if event.reason == "paused" and event.cached_step:
            transition = event.cached_step.transition
            assert isinstance(transition.trace, ConcreteTrace)
            if choices := transition.trace.choices:
                end = len(transition.exports)
                exports = self.runtime.exports[end - EXPORTS_PER_CHOICE * len(choices) : end]
                self.replay_table.record_draws(batch, choices, exports)
        return event
