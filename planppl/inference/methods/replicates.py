"""Simulates many data sets in one pass, with a particle for each.

Every particle has its own copy of the observed cells, so a model may read back what it has simulated. Where
that pass cannot follow the program, as when control flow splits the particles, each data set gets a pass.
"""

import weakref
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, override

import numpy as np
from numpy.typing import NDArray

from planppl.data.table import Table
from planppl.diagnostics import Error, InferenceError
from planppl.inference.execution.inputs import InputTables
from planppl.inference.execution.step_cache import StepCache, StepEvent
from planppl.inference.methods.inversion import ADDRESS_TABLE, REPLICATE_TABLE
from planppl.inference.methods.simulation import (
    Simulation,
    SimulationStepCache,
    count_attempts,
    simulate_observations,
)
from planppl.inference.options import InferenceOptions
from planppl.inference.problem import InferenceProblem
from planppl.inference.reporting.joint_sampling import (
    SubpopulationDraws,
    build_draw_tree,
    read_particle_results,
)
from planppl.inference.reporting.trees import DrawTree
from planppl.inference.smc.particle_filter import ParticleFilter
from planppl.ir.dataflow import IrValue, and_, as_float, is_uniform, or_, sort_topologically
from planppl.ir.operations import Opcode
from planppl.ir.prng import FloatArray, derive_draw_key
from planppl.ir.step import Step
from planppl.runtime.particle_batch import ParticleBatch
from planppl.tracer.core.output_layouts import CellLayout, iterate_scalars
from planppl.tracer.core.transitions import Transition
from planppl.tracer.core.values import Cell
from planppl.tracer.primitives.guided_sampling import ConcreteTrace

# In units of one row of a pass that never pauses: the fixed cost of a pass, and the cost of a pause.
PASS_COST_ROWS = 3000
PAUSE_COST_ROWS = 60
FIRST_REPLICATE_KEY = 2**40  # the draw keys of the later passes start here, above those of the attempts


class Replicates(NamedTuple):
    """Simulated data sets, which share their columns and their texts."""

    values: FloatArray  # (replicates, rows, columns), as in a `Table`
    is_text: NDArray[np.bool_]
    truth: DrawTree  # the value that the model returned, with an array over the replicates for each number


class _NotVectorizable(Exception):
    """Reports that the particles of one pass cannot stand for the replicates."""


class _ReplicateTrace(ConcreteTrace):
    """Reads the number in a simulated cell from the particle's own copy."""

    @override
    def read_cell_number(self, cell: Cell) -> tuple[IrValue, IrValue]:
        if type(cell) is Cell and cell.is_direct_load and is_uniform(cell.cell_index):
            address = self.builder.load_entry(ADDRESS_TABLE, cell.cell_index)
            if self.specialize_on(address >= 0.0):
                return True, self.builder.load_entry(
                    REPLICATE_TABLE, address + self.builder.get_particle_index()
                )
        return super().read_cell_number(cell)


class _ReplicateStepCache(SimulationStepCache):
    """Pauses after each `observe`, and writes the samples of all the particles to `tables`."""

    tables: dict[str, FloatArray]
    is_written: NDArray[np.bool_]  # for each entry of `REPLICATE_TABLE`

    @override
    def _get_table(self, name: str) -> FloatArray:
        return self.tables[name] if name in self.tables else super()._get_table(name)

    @override
    def create_trace(self, batch: ParticleBatch) -> ConcreteTrace:
        super().create_trace(batch)
        return _ReplicateTrace(self.bytecode, self.settings, weakref.proxy(self))

    @override
    def _transform_step(self, step: Step, transition: Transition) -> Step:
        """Export the cell writes of `step`. Its moment is positive if it reads a cell's shared copy."""
        if transition.boundary_kind in ("split", "expand"):
            raise _NotVectorizable
        builder, writes = transition.trace.builder, list(self._traced_writes)
        writes[::2] = [builder.load_entry(ADDRESS_TABLE, cell_index) for cell_index in writes[::2]]
        values = [*step.guards, *step.faults, step.log_weight, *step.uniform_slots, *step.varying_slots]
        stale_reads = [
            builder.load_entry(ADDRESS_TABLE, node.args[0]) >= 0.0
            for node in sort_topologically([*values, *step.record, *writes])
            if node.opcode is Opcode.LOAD and node.immediate == "value"
        ]
        # A cell with no address was not simulated in the first data set. A masked write has the index 0.
        stray_writes = [
            and_(as_float(cell_index) > 0.0, address < 0.0)
            for cell_index, address in zip(self._traced_writes[::2], writes[::2], strict=True)
        ]
        return replace(
            step,
            moments=((as_float(or_(*stale_reads, *stray_writes)), 0.0),),
            exports=tuple(writes),
            should_pause=step.should_pause or bool(writes),
        )

    @override
    def advance_batch(self, batch: ParticleBatch, is_alone: bool) -> StepEvent:
        particle_indices = np.arange(batch.particle_count)
        while True:
            event = StepCache.advance_batch(self, batch, is_alone)
            if self.runtime.take_moments()[1].any():
                raise _NotVectorizable
            if event.reason != "paused" or event.cached_step is None:
                return event
            exports = [np.broadcast_to(export, batch.particle_count) for export in self.runtime.exports]
            for addresses, samples in zip(exports[::2], exports[1::2], strict=True):
                is_running = addresses >= 0
                indices = (addresses.astype(np.intp) + particle_indices)[is_running]
                self.tables[REPLICATE_TABLE][indices] = samples[is_running]
                self.is_written[indices] = True
            if event.cached_step.transition.boundary_kind != "cut":
                return event


class _ReplicatePass(ParticleFilter):
    """Runs `options.particles` replicates through the steps of a `_ReplicateStepCache`."""

    step_cache: _ReplicateStepCache

    @override
    def _get_step_cache(self, problem: InferenceProblem, options: InferenceOptions) -> StepCache:
        step_cache = _ReplicateStepCache.get_or_create(problem, self.inputs, options, True)
        if "step_cache" in vars(self):  # a restart, which would read the cells of the earlier attempt
            raise _NotVectorizable
        return step_cache

    @override
    def _finish_pass(self) -> None:
        """Skip smoothing, since the result has no output."""


def _simulate_in_parallel(
    first: Simulation, template: Table, options: InferenceOptions, count: int, needs_truth: bool
) -> Replicates:
    """Return `count` data sets like `first`. A pass is repeated while an `assume` rejects some."""
    problem, inputs = first.final_pass.problem, first.final_pass.inputs
    problem = problem._replace(settings=first.final_pass.step_cache.settings)
    inputs.replace_main_data(first.table)
    is_simulated = np.broadcast_to(first.is_simulated.any(axis=0), template.values.shape)
    cell_indices = inputs.cells.get_cell_indices(inputs.main_cell_index)[is_simulated]
    addresses = np.full(len(inputs.cells.get_table("kind")), -1.0)
    addresses[cell_indices] = count * np.arange(len(cell_indices))
    values = np.repeat(template.values[None], count, axis=0)
    is_text = np.repeat(template.is_text[None], count, axis=0)
    draws: list[SubpopulationDraws] = []
    accepted_count = 0
    for attempt in range(count_attempts(template)):
        seed = derive_draw_key(options.seed, FIRST_REPLICATE_KEY + attempt)
        pass_options = InferenceOptions(count, "importance", seed=seed, threads=options.threads)
        replicate_pass = _ReplicatePass(problem, inputs, pass_options)
        step_cache, samples = replicate_pass.step_cache, np.repeat(template.values[is_simulated], count)
        step_cache.tables = {ADDRESS_TABLE: addresses, REPLICATE_TABLE: samples}
        step_cache.is_written = np.zeros(len(samples), bool)
        with suppress(InferenceError):  # every replicate has violated an `assume`
            replicate_pass.run()
        if not replicate_pass.is_finished:
            continue
        [batch] = replicate_pass.population.batches
        survivors = np.flatnonzero(batch.copy_log_weights() > -np.inf)[: count - accepted_count]
        accepted = slice(accepted_count, accepted_count + len(survivors))
        values[accepted, is_simulated] = samples.reshape(-1, count).T[survivors]
        is_text[accepted, is_simulated] &= ~step_cache.is_written.reshape(-1, count).T[survivors]
        if needs_truth:
            draws += read_particle_results(step_cache, batch, survivors, accepted_count)
            if any(isinstance(scalar, CellLayout) for _, scalar in iterate_scalars(draws[-1].layout)):
                break  # a returned cell would show its shared copy
        if (accepted_count := accepted.stop) == count:
            return Replicates(values, is_text, build_draw_tree(draws, count) if needs_truth else None)
    raise _NotVectorizable


def simulate_replicates(
    problem: InferenceProblem,
    inputs: InputTables,
    template: Table,
    options: InferenceOptions,
    count: int,
    needs_truth: bool,
) -> Replicates:
    """Return `count` copies of `template` with samples in the observed cells, and any returned values."""
    simulation = simulate_observations(problem, inputs, template, options.seed)
    row_count = len(template)
    is_cheaper = count * (PASS_COST_ROWS + row_count) > PAUSE_COST_ROWS * row_count
    if count > 1 and row_count and (is_cheaper or simulation.reads_simulated_cells):
        with suppress(_NotVectorizable, Error):  # the passes below locate an error
            return _simulate_in_parallel(simulation, template, options, count, needs_truth)
    tables, draws = [], list[SubpopulationDraws]()
    for index in range(count):
        if count > 1:
            seed = derive_draw_key(options.seed, FIRST_REPLICATE_KEY + index)
            simulation = simulate_observations(problem, inputs, template, seed)
        tables.append(simulation.table)
        if needs_truth:
            [batch] = simulation.final_pass.population.batches
            draws += read_particle_results(
                simulation.final_pass.step_cache, batch, np.zeros(1, np.intp), index
            )
    return Replicates(
        np.array([table.values for table in tables]),
        np.array([table.is_text for table in tables]),
        build_draw_tree(draws, count) if needs_truth else None,
    )
