"""The particle filter that corrects a surrogate: it draws from the surrogate's posterior, row by row.

Its weights are the ratios of the model to the surrogate, so it is consistent however poor that is. It is the
twisted filter of Guarniero, Johansen and Lee (2017), with the twist of Vihola, Helske and Franks (2020).
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from planppl.inference.execution.fault_diagnosis import FaultDiagnoser
from planppl.inference.execution.inputs import InputTables
from planppl.inference.execution.step_cache import StepCache
from planppl.inference.options import InferenceOptions
from planppl.inference.problem import InferenceProblem
from planppl.inference.reporting.trees import SummaryTree
from planppl.inference.smc.particle_filter import ParticleFilter
from planppl.inference.surrogate.errors import SurrogateUnsupportedError
from planppl.inference.surrogate.fitting.programs import PROPOSAL_TABLE
from planppl.inference.surrogate.fitting.series import IndexArray, StageCatalog
from planppl.inference.surrogate.model.recording import PARAMETER_TABLE
from planppl.inference.surrogate.model.stages import read_inputs
from planppl.ir.dataflow import INF, IrNode, IrValue, as_float, maximum
from planppl.ir.prng import FloatArray
from planppl.ir.rewriting import replace_nodes
from planppl.ir.step import Step, WeightDiagnostics
from planppl.runtime.particle_batch import ParticleBatch, compute_relative_weights
from planppl.runtime.scan import read_field
from planppl.tracer.core.state_shapes import StateShape
from planppl.tracer.core.transitions import Transition
from planppl.tracer.interpreter.outputs import YIELD_TAG
lazy from planppl.inference.reporting.predictions import Predictions

_COMPONENT_TABLE = "components"  # by particle: its initial component


class SurrogateMixture(NamedTuple):
    """Holds a surrogate of a whole series for each *component*: a mode, or a value of the parameters."""

    catalog: StageCatalog
    stage_indices: IndexArray  # by row
    proposals: FloatArray  # (rows, fields, components), as in `PROPOSAL_TABLE`
    parameters: FloatArray  # (parameters, components)
    log_masses: FloatArray  # by component; the sum of the masses approximates the evidence
    yields: list[SummaryTree]  # from a sliding window
    yield_ess: float  # the least among those that were corrected by sampling
    step_caches: dict[Sequence[float], _GuidedStepCache]  # that passes share, by their quantile levels
    predictions: Predictions | None = None  # from the sliding window too


class _GuidedStepCache(StepCache):
    """Caches the recorded steps of `mixture`, with their draws and weights replaced.

    A running batch has an extra uniform slot, the row, and an extra varying slot, the particle's component.
    """

    def __init__(
        self,
        problem: InferenceProblem,
        inputs: InputTables,
        options: InferenceOptions,
        mixture: SurrogateMixture,
    ) -> None:
        super().__init__(problem, inputs, options)
        recording = mixture.catalog.step_cache
        self.records_predictions = False  # `mixture` has them
        self.provenance = recording.provenance
        self.record_layouts, self._layout_indices = recording.record_layouts, recording._layout_indices
        self.mixture = mixture._replace(step_caches={})  # with no reference cycle
        self.tables = {
            PROPOSAL_TABLE: mixture.proposals.ravel(),
            PARAMETER_TABLE: mixture.parameters.ravel(),
        }
        self._transform: Callable[[Step], Step] | None = None  # of the transition that was traced last

    def _get_table(self, name: str) -> FloatArray:
        return self.tables[name] if name in self.tables else super()._get_table(name)

    def _try_deoptimize(self, diagnoser: FaultDiagnoser) -> bool:
        raise SurrogateUnsupportedError("a runtime check has failed")

    def _trace_transition(self, batch: ParticleBatch) -> Transition:
        shape = self.shapes[batch.shape_id]
        if shape is not None and not (isinstance(shape, StateShape) and shape.frames):
            self._transform = None
            return super()._trace_transition(batch)
        catalog = self.mixture.catalog
        stage_index = self.mixture.stage_indices[0 if shape is None else int(batch.uniform_slots[-1])]
        recorded = catalog.get_recorded_step(stage_index)
        self.create_trace(batch)  # makes `batch` the one whose memory is checked
        trace = copy(recorded.transition.trace)
        trace.outputs = [output for output in trace.outputs if output.tag != YIELD_TAG]
        builder = trace.builder
        row: IrValue = 0.0
        component: IrValue = builder.load_entry(_COMPONENT_TABLE, builder.get_particle_index())
        if shape is not None:
            row = builder.read_slot(len(batch.uniform_slots) - 1, True)
            component = builder.read_slot(batch.varying_slot_count - 1, False)
        if len(self.mixture.log_masses) == 1 and not len(self.mixture.parameters):
            component = 0.0
        self._transform = lambda step: self._guide_step(step, stage_index, row, component)
        transition = recorded.transition
        return transition._replace(
            trace=trace,
            uniform_values=(*transition.uniform_values, row + 1.0),
            varying_values=(*transition.varying_values, component),
        )

    def _transform_step(self, step: Step, transition: Transition) -> Step:
        return self._transform(step) if self._transform else step

    def _guide_step(self, step: Step, stage_index: int, row: IrValue, component: IrValue) -> Step:
        """Return `step`, drawing from the proposal of the stage `stage_index` at `row` for `component`."""
        mixture = self.mixture
        recorded, programs = (
            mixture.catalog.get_recorded_step(stage_index),
            mixture.catalog.builders[stage_index],
        )
        builder = programs.stage.builder
        _, field_count, component_count = mixture.proposals.shape
        replacements: dict[IrNode, IrValue] = {
            field: as_float(node) for node, field in read_inputs(recorded).items()
        }
        for index, field in enumerate(programs.proposal_coefficients.values()):
            offset = (row * field_count + index) * component_count
            replacements[field] = builder.load_entry(PROPOSAL_TABLE, offset + component)
        for index in range(len(mixture.parameters)):
            coordinate = builder.load_entry(PARAMETER_TABLE, index * component_count + component)
            replacements[read_field(builder, PARAMETER_TABLE, index)] = coordinate
        replacements = programs.draw_noises(replacements)
        flag_draws = replace_nodes(recorded.flag_draws.values(), replacements)
        replacements |= zip(recorded.flag_draws, flag_draws, strict=True)

        def guide_values(values: tuple[IrValue, ...]) -> tuple[IrValue, ...]:
            return tuple(replace_nodes(values, replacements))

        moments = guide_values((*(*pair for pair in step.moments),))
        return replace(
            step,
            faults=guide_values(step.faults),
            log_weight=maximum(guide_values((programs.proposal.log_weight,))[0], -INF),
            varying_slots=guide_values(step.varying_slots),
            moments=tuple(zip(moments[::2], moments[1::2], strict=True)),
            exports=guide_values(step.exports),
            record=guide_values(step.record),
            diagnostics=step.diagnostics and WeightDiagnostics(step.diagnostics.row, -INF, 1.0),
        )


class GuidedFilter(ParticleFilter):
    """Runs one pass whose particles are allotted to the components of `mixture` by their masses."""

    def __init__(self, mixture: SurrogateMixture, inputs: InputTables, options: InferenceOptions) -> None:
        self.mixture = mixture
        super().__init__(mixture.catalog.step_cache.problem, inputs, options)

    def copy_with_options(self, options: InferenceOptions) -> GuidedFilter:
        return GuidedFilter(self.mixture, self.inputs, options)

    def _get_step_cache(self, problem: InferenceProblem, options: InferenceOptions) -> StepCache:
        if problem.settings.spills_histories != self.problem.settings.spills_histories:
            raise SurrogateUnsupportedError("the histories of the particles do not align")
        if step_cache := self.mixture.step_caches.get(options.quantiles):
            step_cache.reset_for_pass(options)
        else:
            step_cache = _GuidedStepCache(self.problem, self.inputs, options, self.mixture)
            self.mixture.step_caches[options.quantiles] = step_cache
        masses, _ = compute_relative_weights(self.mixture.log_masses)
        offset = np.random.default_rng(options.seed).random()
        positions = (np.arange(self.particle_count) + offset) * (masses.sum() / self.particle_count)
        components = np.minimum(masses.cumsum().searchsorted(positions), len(masses) - 1)
        step_cache.tables[_COMPONENT_TABLE] = components.astype(float)
        return step_cache

    @cached_property
    def _log_surrogate_evidence(self) -> float:
        return float(np.logaddexp.reduce(self.mixture.log_masses))

    @property
    def log_evidence(self) -> float:
        return self._log_surrogate_evidence + super().log_evidence

    def compute_component_weights(self) -> FloatArray:
        """Return the fraction of the final weight that each component's particles have."""
        [batch] = self.population.batches
        log_weights, *_, components = batch.get_row_views()
        weights, _ = compute_relative_weights(log_weights)
        sums = np.bincount(components.astype(np.intp), weights, len(self.mixture.log_masses))
        return np.asarray(sums / sums.sum())

    @property
    def effective_draws(self) -> float:
        return min(super().effective_draws, self.mixture.yield_ess)

    @property
    def yields(self) -> list[SummaryTree]:
        return self.mixture.yields

    @cached_property
    def predictions(self) -> Predictions:
        return self.mixture.predictions or {}
