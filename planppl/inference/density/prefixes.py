"""The density of a program given only its first observations, and the pass that predicts the later ones.

An *observing visit* is an execution of a step that has an `observe`. A prefix is counted in those.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import override

import numpy as np

from planppl.bytecode.constants import Builtin
from planppl.bytecode.instructions import Instruction
from planppl.inference.density.errors import UnsupportedDensityError
from planppl.inference.density.gradient_program import ForwardProgram, GradientProgram
from planppl.inference.density.log_density import LogDensity
from planppl.inference.density.parameter_trace import ParameterTrace
from planppl.inference.density.recording import RecordedStep, record_program
from planppl.inference.density.step_caches import OutputStepCache, RecordingStepCache
from planppl.inference.execution.inputs import InputTables
from planppl.inference.execution.prediction_steps import (
    SilentInterpreter,
    StepPredictions,
    list_prediction_nodes,
    needs_components,
)
from planppl.inference.execution.step_cache import INITIAL_SHAPE_ID, StepCache
from planppl.inference.options import InferenceOptions
from planppl.inference.problem import InferenceProblem
from planppl.inference.reporting.observation_names import NodeArrays
from planppl.ir.dataflow import IrValue, as_float, is_uniform, not_
from planppl.ir.prng import FloatArray
from planppl.ir.step import Step
from planppl.runtime.particle_batch import UNREACHABLE_STEP_COUNT, ParticleBatch
from planppl.tracer.core.prediction_records import Prediction
from planppl.tracer.core.signals import EndStep
from planppl.tracer.core.state import CallFrame, MaskedPath
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.transitions import Transition
from planppl.tracer.core.values import Value
from planppl.tracer.interpreter.dispatch import Interpreter

_FIRST_COUNTER_TABLE = "first_counter"  # one entry: the counter from which visits export their predictions


def _get_predictions(trace: Trace) -> list[Prediction]:
    return trace.prediction_recorder.predictions if trace.prediction_recorder else []


class _SeparatingInterpreter(SilentInterpreter):
    """Ends a step that has drawn parameters before it observes, so that some prefix is the prior."""

    @override
    def _execute_call(
        self, frame: CallFrame, path: MaskedPath, instruction: Instruction, callee: Value, *arguments: Value
    ) -> Transition | None:
        assert isinstance(self.trace, ParameterTrace)
        if isinstance(callee, Builtin) and callee.tag == "observe" and self.trace.parameters:
            raise EndStep
        return super()._execute_call(frame, path, instruction, callee, *arguments)


class _PredictingStepCache(StepCache):
    """Traces predictions, and leaves it to a subclass to export them."""

    @override
    def _trace_transition(self, batch: ParticleBatch) -> Transition:
        self.records_predictions = True
        try:
            return super()._trace_transition(batch)
        finally:
            self.records_predictions = False

    @override
    def _get_interpreter_class(self) -> type[Interpreter]:
        return _SeparatingInterpreter


class _PrefixRecordingCache(_PredictingStepCache, RecordingStepCache):
    pass


class _PrefixOutputCache(_PredictingStepCache, OutputStepCache):
    """Its counter also counts observing visits. They export their predictions from `first_counter` on."""

    first_counter: FloatArray

    @override
    def _get_table(self, name: str) -> FloatArray:
        return self.first_counter if name == _FIRST_COUNTER_TABLE else super()._get_table(name)

    @override
    def _trace_transition(self, batch: ParticleBatch) -> Transition:
        transition = super()._trace_transition(batch)
        if not _get_predictions(transition.trace) or transition.boundary_kind not in ("cut", "checkpoint"):
            return transition
        *values, counter = transition.uniform_values
        return transition._replace(uniform_values=(*values, counter + 1.0))

    def _build_export_guard(self, trace: Trace) -> IrValue:
        assert isinstance(trace, ParameterTrace)
        return trace.builder.load_entry(_FIRST_COUNTER_TABLE, 0.0) <= trace.first_parameter_index

    @override
    def _choose_variants(
        self, transition: Transition, guards: tuple[IrValue, ...]
    ) -> list[tuple[bool, tuple[IrValue, ...]]]:
        if not _get_predictions(transition.trace):
            return [(False, guards)]
        is_exported = self._build_export_guard(transition.trace)
        return [(False, (*guards, is_exported)), (False, (*guards, not_(is_exported)))]

    def build_layout(self, trace: Trace) -> StepPredictions:
        """Return the layout of the exports of a step with `trace`."""
        predictions = _get_predictions(trace)
        with_components = needs_components(predictions, self.keeps_distributions)
        return StepPredictions(
            predictions, list_prediction_nodes(predictions, with_components), False, with_components
        )

    @override
    def _transform_step(self, step: Step, transition: Transition) -> Step:
        step = replace(
            super()._transform_step(step, transition), faults=tuple(filter(is_uniform, step.faults))
        )
        if not step.guards or step.guards[-1] is not self._build_export_guard(transition.trace):
            return replace(step, exports=())
        exports = tuple(map(as_float, self.build_layout(transition.trace).nodes))
        return replace(step, exports=exports or (0.0,), should_pause=True)


class _PrefixProgram(GradientProgram):
    def select_visits(self, stop: int) -> None:
        """Evaluate only the visits before the index `stop`."""
        stop_time = stop - 0.75  # the hoisted part of a visit precedes it by a half
        for sweep in self._density_sweep, self._state_sweep:
            sweep.select_visits(-math.inf, stop_time)
        self._backward_sweep.select_visits(-stop_time, math.inf)
        self.density_work = self._density_sweep.work
        self.gradient_work = self.density_work + self._backward_sweep.work


class PrefixDensity(LogDensity):
    """The density given the first `prefix_length` observing visits, which is at first the prior.

    It raises `UnsupportedDensityError` if anything but an `observe` adds a weight after the first of those.
    """

    def __init__(self, problem: InferenceProblem, inputs: InputTables, options: InferenceOptions) -> None:
        super().__init__(problem, inputs, options)
        steps = self._recording.steps
        visits = [step.visit_indices for step in steps if _get_predictions(step.template.trace)]
        self._observing_visits = np.sort(np.concatenate([np.zeros(0, np.intp), *visits]))
        if not visits or any(
            _has_other_weights(step) and step.visit_indices[-1] >= self._observing_visits[0] for step in steps
        ):
            raise UnsupportedDensityError("a parameter or a condition follows the first observation")
        self.step_cache = _PrefixOutputCache(self.problem, inputs, options, self._selection)
        self.step_cache.records_predictions = False
        self._layouts: dict[Step, StepPredictions] = {}
        self.set_prefix_length(0)

    @override
    def _record_program(self, options: InferenceOptions) -> None:
        self._recording_cache = _PrefixRecordingCache(self.problem, self.inputs, options, self._selection)
        self._recording_cache.records_predictions = False
        self._recording = record_program(self._recording_cache)

    @override
    def _create_program(self) -> ForwardProgram:
        return _PrefixProgram(self._recording, self._includes_jacobian, self._may_compile)

    @property
    def visit_count(self) -> int:
        """The number of observing visits in the whole program."""
        return len(self._observing_visits)

    def set_prefix_length(self, length: int) -> None:
        """Condition on the first `length` observing visits, which must be fewer than all."""
        assert isinstance(self._program, _PrefixProgram)
        self.prefix_length = length
        self._program.select_visits(int(self._observing_visits[length]))

    def iterate_later_visits(self, points: FloatArray) -> Iterator[tuple[StepPredictions, NodeArrays]]:
        """Yield the predictions of each observing visit after the prefix, and their arrays at `points`."""
        step_cache = self.step_cache
        step_cache.values = self.compute_values(points)
        step_cache.first_counter = np.array([self.dimension_count + self.prefix_length], float)
        batch = ParticleBatch(INITIAL_SHAPE_ID, [], [], np.zeros(points.shape[1]))
        while True:
            reason, cached_step, _ = step_cache.advance_batch(batch, True)
            batch.steps_until_merge = UNREACHABLE_STEP_COUNT  # the particles must stay aligned with `points`
            step_cache.runtime.take_moments()
            if reason != "paused" or cached_step is None:
                continue
            if (step := cached_step.step).exports:
                if step not in self._layouts:
                    self._layouts[step] = step_cache.build_layout(cached_step.transition.trace)
                layout = self._layouts[step]
                yield layout, dict(zip(layout.nodes, step_cache.runtime.exports, strict=False))
            if cached_step.transition.boundary_kind == "finished":
                return


def _has_conditions(step: RecordedStep) -> bool:
    recorder = step.template.trace.prediction_recorder
    return recorder is not None and recorder.has_other_weights


def _has_other_weights(step: RecordedStep) -> bool:
    return bool(step.template.parameters) or _has_conditions(step)
