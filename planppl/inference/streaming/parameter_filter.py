"""An online filter in which each chain keeps one value of the static parameters, which is never resampled."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, NoReturn, override

from planppl.codegen.abi import SURPRISE_ALLOWANCE
from planppl.inference.execution import degeneracy
from planppl.inference.execution.inputs import InputTables
from planppl.inference.execution.step_cache import StepCache
from planppl.inference.execution.weights import compute_ess_from_log_weights
from planppl.inference.options import InferenceOptions
from planppl.inference.problem import InferenceProblem
from planppl.inference.proposals.ess_monitor import EssMonitor
from planppl.inference.replay.addresses import AddressTable
from planppl.inference.replay.islands import ChainPopulation, IslandFilter
from planppl.inference.replay.steps import ReplayMode, ReplayStepCache, ReplayTable
from planppl.inference.reporting.trees import SummaryTree
from planppl.inference.smc.online_filter import OnlineFilter
from planppl.ir.dataflow import IrValue
from planppl.ir.prng import FloatArray
from planppl.runtime.alarms import update_monitor
from planppl.runtime.particle_batch import ParticleBatch
from planppl.symbolic.normalization.shape_types import Slot
from planppl.tracer.core.state_shapes import StateShape
from planppl.tracer.core.transitions import Transition


class TapeNeeded(Exception):
    """Report that the program reads a history, in a filter that does not record it."""


class ParameterSample(NamedTuple):
    """Holds the values of the static parameters with which the chains start."""

    addresses: AddressTable
    coordinates: FloatArray  # (addresses, chains)
    log_weights: FloatArray  # (chains,): minus the log-density of the proposal


class TapelessStepCache(ReplayStepCache):
    """Records no history, which would take memory for every chain and row. A run on the rows smooths it."""

    @override
    def _trace_transition(self, batch: ParticleBatch) -> Transition:
        """Trace a transition whose target has the null tape address."""
        transition = super()._trace_transition(batch)
        shape = transition.target_shape
        if not (isinstance(shape, StateShape) and isinstance(slot := shape.tape_address, Slot)):
            return transition
        values = list(transition.uniform_values if slot.is_uniform else transition.varying_values)
        values[slot.slot_index] = -1.0
        return (
            transition._replace(uniform_values=values)
            if slot.is_uniform
            else transition._replace(varying_values=values)
        )

    @override
    def read_lineage(self, address: IrValue) -> NoReturn:
        raise TapeNeeded


class _ChainEssMonitor(EssMonitor):
    """Passes the ESS of the chains at each checkpoint to the degeneracy monitor of `step_cache`."""

    def __init__(self, step_cache: StepCache) -> None:
        self._runtime = step_cache.runtime

    @override
    def record_checkpoint(self, checkpoint_index: int, log_weights: FloatArray) -> None:
        if monitor := self._runtime.monitor:
            update_monitor(monitor, compute_ess_from_log_weights(log_weights), SURPRISE_ALLOWANCE)


class ParameterFilter(OnlineFilter):
    """Filters each chain of `sample` with `options.particles` divided equally among them."""

    population: ChainPopulation

    def __init__(
        self,
        problem: InferenceProblem,
        inputs: InputTables,
        options: InferenceOptions,
        stream_index: int,
        mode: ReplayMode,
        sample: ParameterSample,
    ) -> None:
        self.mode = mode
        self.sample = sample
        super().__init__(problem, inputs, options, stream_index)

    @property
    def particles_per_chain(self) -> int:
        return self.particle_count // len(self.sample.log_weights)

    @override
    def _get_step_cache(self, problem: InferenceProblem, options: InferenceOptions) -> StepCache:
        cache_class = ReplayStepCache if self.mode.has_tape else TapelessStepCache
        options = replace(options, resample_below=0.0)  # the runtime must not resample across chains
        step_cache = cache_class.get_or_create(
            problem, self.inputs, options, self.mode, reuse_deoptimized=True
        )
        self.replay_table = step_cache.replay_table = ReplayTable(
            self.sample.addresses, self.sample.coordinates, self.particles_per_chain
        )
        return step_cache

    @override
    def _create_population(self) -> ChainPopulation:
        population = IslandFilter(
            self.step_cache,
            self.output_buffer,
            self.sample.log_weights,
            self.particles_per_chain,
            chains_per_group=1,
            resample_below=self.options.resample_below,
            ess_monitor=_ChainEssMonitor(self.step_cache) if self.mode.pauses_at_checkpoints else None,
            keeps_initial_weights=False,
        )
        population.monitor = degeneracy.create_monitor(len(self.sample.log_weights))
        return population

    @override
    def acquire_step_cache(self) -> None:
        super().acquire_step_cache()
        assert isinstance(self.step_cache, ReplayStepCache)
        self.step_cache.replay_table = self.replay_table

    @property
    def _lacks_history(self) -> bool:
        return self.has_history and not self.mode.has_tape

    @override
    def _finish_pass(self) -> None:
        if not self._lacks_history:
            super()._finish_pass()

    @cached_property
    @override
    def result(self) -> SummaryTree:
        return None if self._lacks_history else super().result
