"""Forward simulation with one particle: each `observe` samples its value, and writes it to its data cell."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planppl.bytecode.constants import Builtin
from planppl.bytecode.instructions import Instruction
from planppl.data.table import Table
from planppl.diagnostics import Error, InferenceError, make_error
from planppl.inference.execution.inputs import InputTables
from planppl.inference.execution.step_cache import StepCache, StepEvent
from planppl.inference.methods.inversion import NOT_INVERTIBLE_MESSAGE, solve_for_cell
from planppl.inference.options import InferenceOptions
from planppl.inference.problem import InferenceProblem
from planppl.inference.smc.particle_filter import ParticleFilter
from planppl.ir.dataflow import IrNode, IrValue, as_float, select
from planppl.ir.prng import FloatArray, derive_draw_key
from planppl.ir.step import Step
from planppl.runtime.particle_batch import ParticleBatch
from planppl.tracer.core.errors import ProgramError
from planppl.tracer.core.signals import CallPrelude
from planppl.tracer.core.state import CallFrame, MaskedPath
from planppl.tracer.core.state_shapes import StateShape
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.transitions import Transition
from planppl.tracer.core.values import Cell, ListValue, Value
from planppl.tracer.interpreter.dispatch import Interpreter
from planppl.tracer.interpreter.outputs import materialize_varying_views
from planppl.tracer.operations.sequences import get_items
from planppl.tracer.primitives import observed_values, sampling

# Attempts to simulate a data set that passes every `assume`. A larger table gets fewer, to bound the time.
MAX_SIMULATION_ATTEMPTS = 2000
# Cells that cost about as much as the fixed overhead of one attempt.
CELLS_PER_ATTEMPT_OVERHEAD = 100


class SimulationInterpreter(Interpreter):
    """Traces `observe` as a sample and a write to a cell. It discards yields."""

    def __init__(self, trace: Trace, shape: StateShape | None, pauses_after_observe: bool) -> None:
        super().__init__(trace, shape)
        self.pauses_after_observe = pauses_after_observe
        self.cell_writes: list[IrValue] = []  # alternating cell indices and values

    def _execute_call(
        self, frame: CallFrame, path: MaskedPath, instruction: Instruction, callee: Value, *arguments: Value
    ) -> Transition | None:
        name = callee.tag if isinstance(callee, Builtin) else None
        if name == "factor":
            raise ProgramError("`simulate` cannot sample a model that has a `factor`", "cannot-simulate")
        if name != "observe" or len(arguments) != 2:
            return super()._execute_call(frame, path, instruction, callee, *arguments)
        is_swapped = instruction.immediate[0] == ("value", "distribution")
        distribution, observed = arguments[::-1] if is_swapped else arguments
        try:
            sampled = sampling.sample_distribution(self.trace, distribution, None)
        except CallPrelude:  # only for a nested posterior whose outcomes are not all numbers
            raise ProgramError(
                "`simulate` needs this posterior to be over numbers", "cannot-simulate"
            ) from None
        self.cell_writes += list(
            self._trace_cell_writes(sampled, observed)
        )  # a list, so all or none are added
        self._complete_instruction(path, instruction, sampled)
        return self.finalizer.finalize_step() if self.pauses_after_observe else None

    def _trace_cell_writes(self, sampled: Value, observed: Value) -> Iterator[IrValue]:
        """Yield the cell index and the value for each scalar of `sampled`. A masked write has index 0."""
        trace = self.trace
        if isinstance(sampled, ListValue | tuple):
            sampled_items = get_items(trace, sampled)
            observed_items = observed_values.read_observed_items(trace, observed, len(sampled_items))
            for sampled_item, observed_item in zip(sampled_items, observed_items, strict=True):
                yield from self._trace_cell_writes(sampled_item, observed_item)
        elif observed is not None:
            number = as_float(trace.force_value(sampled, "`simulate`"))
            if type(observed) is Cell:
                cell_index = observed.cell_index
            else:
                computed = observed.value if isinstance(observed, Cell) else observed
                cell_index, number = solve_for_cell(
                    trace, computed if isinstance(computed, IrNode) else 0.0, number
                )
            yield select(trace.force_mask(), cell_index, 0.0)
            yield number

    def _execute_yield(
        self, frame: CallFrame, path: MaskedPath, instruction: Instruction, value: Value
    ) -> None:
        path.pc += 1

    def record_result(self) -> None:
        """Keep the result in the state, with no output."""
        self.state.result = materialize_varying_views(self.trace, self.state.result)


class SimulationStepCache(StepCache):
    """Collects cell writes. With `pauses_after_observe` it applies each at once, for the model to read."""

    def __init__(
        self,
        problem: InferenceProblem,
        inputs: InputTables,
        options: InferenceOptions,
        pauses_after_observe: bool,
    ) -> None:
        super().__init__(problem, inputs, options)
        self.pauses_after_observe = pauses_after_observe
        self.cell_writes: list[FloatArray] = []  # each of shape (writes, 2): a cell index and a value
        self._traced_writes: list[IrValue] = []  # of the latest transition

    def _trace_transition(self, batch: ParticleBatch) -> Transition:
        shape = self.shapes[batch.shape_id]
        assert shape is None or isinstance(shape, StateShape)
        interpreter = SimulationInterpreter(self.create_trace(batch), shape, self.pauses_after_observe)
        self._traced_writes = interpreter.cell_writes
        return interpreter.trace_step()

    def _transform_step(self, step: Step, transition: Transition) -> Step:
        """Replace the moments of `step` by its cell writes, so that the runtime collects those."""
        moments = tuple((value, 0.0) for value in self._traced_writes)
        needs_pause = self.pauses_after_observe and bool(moments)
        return replace(step, moments=moments, should_pause=step.should_pause or needs_pause)

    def advance_batch(self, batch: ParticleBatch, is_alone: bool) -> StepEvent:
        """Advance `batch` and collect its cell writes, handling the pauses after `observe` here."""
        while True:
            event = super().advance_batch(batch, is_alone)
            _, moments = self.runtime.take_moments()
            self.cell_writes.append(moments[::2].reshape(-1, 2))
            if self.pauses_after_observe:
                for cell_index, value in self.cell_writes[-1].tolist():
                    self.inputs.cells.set_number(int(cell_index), value)
            paused_step = event.cached_step if event.reason == "paused" else None
            if paused_step is None or paused_step.transition.boundary_kind != "cut":
                return event


class _SimulationPass(ParticleFilter):
    """Runs one particle through the steps of a `SimulationStepCache`."""

    step_cache: SimulationStepCache

    def __init__(
        self, problem: InferenceProblem, inputs: InputTables, seed: int, pauses_after_observe: bool
    ) -> None:
        self.pauses_after_observe = pauses_after_observe
        super().__init__(problem, inputs, InferenceOptions(particles=1, seed=seed, threads=1))

    def _get_step_cache(self, problem: InferenceProblem, options: InferenceOptions) -> StepCache:
        step_cache = SimulationStepCache.get_or_create(
            problem, self.inputs, options, self.pauses_after_observe
        )
        step_cache.cell_writes = []
        return step_cache

    def _finish_pass(self) -> None:
        """Skip smoothing, since there is no result."""


class Simulation(NamedTuple):
    """One simulated data set, and the pass that made it."""

    table: Table
    is_simulated: NDArray[np.bool_]  # for each cell of `table`
    final_pass: ParticleFilter
    reads_simulated_cells: bool  # so that each `observe` had to pause


def _simulate_once(
    problem: InferenceProblem, inputs: InputTables, table: Table, seed: int, pauses_after_observe: bool
) -> Simulation:
    """Run one pass over `table`, and return a copy with a sample in each observed cell."""
    inputs.replace_main_data(table)
    simulation = _SimulationPass(problem, inputs, seed, pauses_after_observe)
    simulation.run()
    writes = np.concatenate(simulation.step_cache.cell_writes)
    cell_indices, samples = writes[writes[:, 0] != 0].T
    values, is_simulated = table.values.copy(), np.zeros(table.values.shape, bool)
    if len(cell_indices):
        table_cells = (
            inputs.cells.get_cell_indices(inputs.main_cell_index).ravel()
            if inputs.reads_main_data
            else np.zeros(0)
        )
        offsets = np.searchsorted(table_cells, cell_indices)
        if offsets.max() == len(table_cells) or (table_cells[offsets] != cell_indices).any():
            raise make_error(
                "cannot-simulate", f"{NOT_INVERTIBLE_MESSAGE}, but this model observes other values too"
            )
        values.flat[offsets] = samples
        is_simulated.flat[offsets] = True
    elif len(table):
        message = "there is nothing to simulate: the model observes none of its data"
        raise make_error("cannot-simulate", message)
    table = replace(table, values=values, is_text=table.is_text & ~is_simulated)
    return Simulation(table, is_simulated, simulation, pauses_after_observe)


def count_attempts(table: Table) -> int:
    """Return how often to try to simulate a data set like `table` that passes every `assume`."""
    return math.ceil(MAX_SIMULATION_ATTEMPTS / (1 + table.values.size / CELLS_PER_ATTEMPT_OVERHEAD))


def simulate_observations(
    problem: InferenceProblem, inputs: InputTables, table: Table, seed: int
) -> Simulation:
    """Return a copy of `table` with a sample of the prior predictive in each cell that the model observes."""
    problem = problem._replace(settings=problem.settings._replace(plan={}, engine="none"))
    # A pass without pauses is faster, but reads stale cells. It is valid if its output is a fixed point.
    with suppress(Error):
        first = _simulate_once(problem, inputs, table, seed, pauses_after_observe=False)
        second = _simulate_once(problem, inputs, first.table, seed, pauses_after_observe=False)
        if np.array_equal(first.table.values, second.table.values, equal_nan=True):
            return second
    attempt_count = count_attempts(table)
    for attempt in range(attempt_count):
        attempt_seed = derive_draw_key(seed, attempt) if attempt else seed
        try:
            return _simulate_once(problem, inputs, table, attempt_seed, pauses_after_observe=True)
        except InferenceError as error:
            last_failure = error.diagnostics[0]
    message = f"none of {attempt_count:,} simulated data sets satisfies this condition"
    raise InferenceError(last_failure._replace(message=message, cause=""))
