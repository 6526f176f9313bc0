"""The pass that computes a program's result from weighted values of its parameters."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from numpy.typing import ArrayLike

from planppl.inference.density.step_caches import FinalState, OutputStepCache, RecordingStepCache
from planppl.inference.execution.inputs import InputTables
from planppl.inference.execution.record import ExecutionRecord, StepVisits
from planppl.inference.execution.step_cache import INITIAL_SHAPE_ID, StepCache
from planppl.inference.options import InferenceOptions
from planppl.inference.problem import InferenceProblem
from planppl.inference.smc.particle_filter import ParticleFilter
from planppl.inference.smc.population import Population
from planppl.ir.prng import FloatArray
from planppl.runtime.particle_batch import ParticleBatch


class OutputParticles(NamedTuple):
    """Holds the particles of a pass. They start at `final_state` if there is one, which skips the loops."""

    log_weights: FloatArray
    values: FloatArray  # of the parameters that the pass draws, of shape (parameters, particles)
    final_state: FinalState | None = None
    varying_slots: Sequence[ArrayLike] = ()


class _RecordedExecution(ExecutionRecord):
    """Describes the steps of a recording."""

    def _describe_loop_execution(self, step_visits: list[StepVisits]) -> str:
        return "compiled to a vectorised kernel, with its gradient"


class OutputPass(ParticleFilter):
    """Runs `particles` through the program that `recording_cache` has recorded, and changes no weight."""

    def __init__(
        self,
        problem: InferenceProblem,
        inputs: InputTables,
        options: InferenceOptions,
        recording_cache: RecordingStepCache,
        particles: OutputParticles,
    ) -> None:
        self.recording_cache = recording_cache
        self.particles = particles
        super().__init__(problem, inputs, options)

    def copy_with_options(self, options: InferenceOptions) -> ParticleFilter:
        return OutputPass(self.problem, self.inputs, options, self.recording_cache, self.particles)

    def _get_step_cache(self, problem: InferenceProblem, options: InferenceOptions) -> StepCache:
        selection = self.recording_cache.selection
        step_cache = OutputStepCache.get_or_create(problem, self.inputs, options, selection)
        step_cache.values = self.particles.values
        return step_cache

    def _create_population(self) -> Population:
        log_weights, _, state, varying_slots = self.particles
        batch = ParticleBatch(INITIAL_SHAPE_ID, [], varying_slots, log_weights)
        if state:
            self.step_cache.provenance.import_state(state.shape, state.provenance)
            batch.shape_id = self.step_cache.intern_shape(state.shape)
            batch.uniform_slots = [*state.uniform_slots[:-1], 0.0]  # the counter restarts
        return Population(self.step_cache, self.output_buffer, batch.particle_count, batch)

    @cached_property
    def execution_record(self) -> ExecutionRecord:
        record = ExecutionRecord(self.problem.variables, self.step_cache)
        if self.particles.final_state:
            own_record, record = record, _RecordedExecution(self.problem.variables, self.recording_cache)
            record.merge_record(own_record)
        return record
