"""The step caches of the two passes over a program with parameters: its recording, and its outputs."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from planppl.inference.density.errors import UnsupportedDensityError
from planppl.inference.density.parameter_trace import (
    PARAMETER_TABLE,
    PARTICLE_COUNT_TABLE,
    ParameterSelection,
    ParameterTrace,
)
from planppl.inference.density.step_templates import StepTemplate, build_step_template, read_reference
from planppl.inference.execution.inputs import InputTables
from planppl.inference.execution.provenance import SavedProvenance
from planppl.inference.execution.step_cache import StepCache
from planppl.inference.execution.step_lowering import lower_transition
from planppl.inference.options import InferenceOptions
from planppl.inference.problem import InferenceProblem
from planppl.ir.dataflow import IrValue, as_float, is_reduce_max, is_uniform, sort_topologically
from planppl.ir.numpy_evaluator import EvaluationSchedule
from planppl.ir.operations import RANDOM_OPCODES, Opcode
from planppl.ir.prng import FloatArray
from planppl.ir.step import Step
from planppl.runtime.particle_batch import ParticleBatch
from planppl.symbolic.expressions import Var
from planppl.tracer.core.transitions import BatchShape, Transition
from planppl.tracer.core.value_shapes import BackwardShape

# Steps that one recording may trace. A program with more has a shape that never recurs.
MAX_TRACED_STEPS = 400


class FinalState(NamedTuple):
    """Holds the state from which the last step of a recording starts."""

    shape: BatchShape
    provenance: SavedProvenance
    uniform_slots: FloatArray
    references: FloatArray  # by varying slot. One that the step's results do not need is 0.
    parameter_count: int  # that the step draws


class ParameterStepCache(StepCache):
    """Traces with a `ParameterTrace`. The last uniform slot holds a counter."""

    trace_class = ParameterTrace

    def __init__(
        self,
        problem: InferenceProblem,
        inputs: InputTables,
        options: InferenceOptions,
        selection: ParameterSelection,
    ) -> None:
        super().__init__(problem, inputs, replace(options, resample_below=0.0))
        self.selection = selection

    def create_trace(self, batch: ParticleBatch) -> ParameterTrace:
        host = super().create_trace(batch).host
        trace = self.trace_class(self.bytecode, self.settings, host, self.selection)
        if slot_count := len(batch.uniform_slots):
            trace.first_parameter_index = trace.builder.read_slot(slot_count - 1, is_uniform=True)
        return trace

    def _trace_program(self, batch: ParticleBatch) -> Transition:
        """Return the next transition of `batch`, without the counter."""
        return super()._trace_transition(batch)

    def can_speculate_empty(self, variable: Var) -> bool:
        return False


def _get_trace(transition: Transition) -> ParameterTrace:
    assert isinstance(transition.trace, ParameterTrace)
    return transition.trace


def _append_counter(transition: Transition, increment: int) -> Transition:
    """Return `transition` with the counter, raised by `increment`, as its last uniform slot."""
    if transition.boundary_kind not in ("cut", "checkpoint", "finished"):
        return transition
    counter = _get_trace(transition).first_parameter_index + float(increment)
    return transition._replace(uniform_values=(*transition.uniform_values, counter))


class RecordingStepCache(ParameterStepCache):
    """Runs one particle whose varying values are references. The counter is the index of the visit.

    Each step logs its constants and the references of its aliases, as the variances of its moments.
    """

    def __init__(
        self,
        problem: InferenceProblem,
        inputs: InputTables,
        options: InferenceOptions,
        selection: ParameterSelection,
    ) -> None:
        super().__init__(
            problem, inputs, replace(options.with_statistics(None), executor="looped"), selection
        )
        self.templates: list[StepTemplate] = []  # by step index
        self.final_state: FinalState | None = None

    def _trace_transition(self, batch: ParticleBatch) -> Transition:
        if len(self.templates) >= MAX_TRACED_STEPS:
            raise UnsupportedDensityError("the symbolic state changes its shape in every row")
        transition = self._trace_program(batch)
        trace = _get_trace(transition)
        trace.require_indexed_states()
        if trace.weight_updates and len(trace.draws) > len(trace.parameter_events):
            self.selection.require_sites(trace.sampled_sites, self.settings)
            nodes = sort_topologically(update.log_weight for update in trace.weight_updates)
            if any(node.opcode in RANDOM_OPCODES for node in nodes):
                raise trace.make_sampling_error()
        is_backward = isinstance(transition.target_shape, BackwardShape)  # its reduction is of a layout index
        has_reduction = not is_backward and any(map(is_reduce_max, transition.uniform_values))
        if transition.boundary_kind in ("split", "expand") or has_reduction:
            self.selection.require_sites(trace.sampled_sites, self.settings)
            raise UnsupportedDensityError("the control flow depends on a sampled value")
        if transition.boundary_kind == "finished" and self.final_state is None:
            self.final_state = self._capture_final_state(batch, transition)
        return _append_counter(transition, 1)

    def continues_after(self, transition: Transition) -> bool:
        """Return whether the recording goes on after the step of `transition` has paused."""
        return False

    def _capture_final_state(self, batch: ParticleBatch, transition: Transition) -> FinalState:
        step = lower_transition(transition, 0, 0, (), exports_subgraphs=True)
        results = [*step.faults, *step.varying_slots, *step.exports, *[*pair for pair in step.moments]]
        nodes = sort_topologically(results, include_uniform=False)
        references, rows = np.zeros(batch.varying_slot_count), batch.get_row_views()
        for index in {node.index for node in nodes if node.opcode is Opcode.SLOT}:
            references[index] = rows[1 + index].item()
        shape = self.shapes[batch.shape_id]
        provenance, parameter_count = (
            self.provenance.export_state(shape),
            len(_get_trace(transition).parameters),
        )
        return FinalState(shape, provenance, batch.uniform_slots.copy(), references, parameter_count)

    def _choose_variants(
        self, transition: Transition, guards: tuple[IrValue, ...]
    ) -> list[tuple[bool, tuple[IrValue, ...]]]:
        return [(False, guards)]

    def _transform_step(self, step: Step, transition: Transition) -> Step:
        template = build_step_template(transition, _get_trace(transition).first_parameter_index)
        if transition.is_single_use:  # it may read a whole matrix, which is faster to evaluate than to lower
            context = self.runtime.build_evaluation_context(self._traced_batch)
            values = EvaluationSchedule(template.recorded_references).evaluate_outputs(context)
            template = template._replace(recorded_references=[np.asarray(value).item() for value in values])
        self.templates.append(template)
        references = [*map(read_reference, template.aliases), *template.list_logged_references()]
        logged_values = [*template.constants, *references, 0.0]
        return replace(
            step,
            faults=tuple(filter(is_uniform, step.faults)),
            log_weight=0.0,
            varying_slots=tuple(template.slot_references),
            record=_keep_record_varying(step, template),
            moments=tuple((0.0, as_float(value)) for value in logged_values),
            exports=(),
            should_pause=transition.boundary_kind not in ("cut", "checkpoint"),
            diagnostics=None,
        )


def _keep_record_varying(step: Step, template: StepTemplate) -> tuple[IrValue, ...]:
    """Return the references of the record of `step`. They are varying if it is, since its address then is."""
    if all(map(is_uniform, step.record)):
        return step.record
    previous_address, *entries = template.record_references
    return previous_address + template.trace.builder.get_particle_index(), *entries  # the index is 0


class OutputStepCache(ParameterStepCache):
    """Runs a particle for each column of `values`, and changes no weight. The counter counts parameters."""

    values: FloatArray  # of shape (parameters, particles)

    def _get_table(self, name: str) -> FloatArray:
        if name == PARTICLE_COUNT_TABLE:
            return np.array(self.values.shape[1:], float)
        return self.values.ravel() if name == PARAMETER_TABLE else super()._get_table(name)

    def _trace_transition(self, batch: ParticleBatch) -> Transition:
        transition = self._trace_program(batch)
        return _append_counter(transition, len(_get_trace(transition).parameters))

    def _transform_step(self, step: Step, transition: Transition) -> Step:
        return replace(step, log_weight=0.0, diagnostics=None)
