"""The step caches that record a program with deferred Gaussians, and that compute its outputs."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain

import numpy as np

from planppl.bytecode.opcodes import Opcode
from planppl.inference.deferred.equations import ANSWER_TABLE, COLUMN_COUNT_TABLE, DeferralMode
from planppl.inference.deferred.graph import DeferredGraph
from planppl.inference.density.errors import UnsupportedDensityError
from planppl.inference.density.parameter_trace import ParameterSelection, ParameterTrace
from planppl.inference.density.step_caches import OutputStepCache, ParameterStepCache, RecordingStepCache
from planppl.inference.execution.inputs import InputTables
from planppl.inference.options import InferenceOptions
from planppl.inference.problem import InferenceProblem
from planppl.inference.smc.smoother import has_histories
from planppl.ir.dataflow import INF, IrBuilder, IrNode, IrValue, and_, equal, is_uniform, not_, select
from planppl.ir.prng import FloatArray
from planppl.ir.step import Step
from planppl.runtime.particle_batch import ParticleBatch
from planppl.symbolic.expressions import Scalar, Var, collect_operations, collect_variables
from planppl.tracer.core.detached_values import NestedResult
from planppl.tracer.core.errors import RuntimeCheck
from planppl.tracer.core.settings import TraceSettings
from planppl.tracer.core.state import ProgramState
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.transitions import BatchShape, Transition
from planppl.tracer.core.traversal import find_expressions
from planppl.tracer.core.value_shapes import ValueShape
from planppl.tracer.interpreter.accumulators import MAX_ACCUMULATOR_OPERATIONS

_NESTED_INFER_REASON = "the program has a nested `infer`"


def _get_graph(trace: Trace) -> DeferredGraph:
    assert isinstance(trace.graph, DeferredGraph)
    return trace.graph


def _require_static_sites(
    selection: ParameterSelection, settings: TraceSettings, variables: Iterable[Var]
) -> None:
    """Raise `SelectionChanged` if some of the static `variables` can become parameters."""
    if selection.max_depth >= 0:
        sites = {*variable.sites for variable in variables}
        selection.require_sites([site for site in sites if selection.depths.get(site) == 0], settings)


def _has_growing_expression(trace: ParameterTrace) -> bool:
    """Return whether the state of `trace` keeps a long chain of operations on variables of earlier steps."""
    if not (trace.starts_time_varying and trace.state.get_active_loops()) or trace.is_single_use:
        return False
    expressions = find_expressions(trace.state.iterate_roots())
    return any(len(collect_operations([item])) > 2 * MAX_ACCUMULATOR_OPERATIONS for item in expressions)


class _DeferredTrace(ParameterTrace):
    """Records the numbers of the operations that its graph logs."""

    is_possible: IrValue = True  # the particles that no `assume` of this step has excluded

    def add_log_weight(
        self,
        mask: IrValue,
        log_weight: IrValue,
        may_vanish: bool = True,
        entropy_power: IrValue | None = None,
    ) -> None:
        super().add_log_weight(mask, log_weight)
        if may_vanish:
            self.is_possible = and_(self.is_possible, not_(and_(mask, equal(log_weight, -INF))))

    def add_runtime_check(self, violation: Scalar, check: RuntimeCheck, may_defer: bool = True) -> None:
        check = check._replace(condition=and_(check.condition, self.is_possible))
        super().add_runtime_check(violation, check, may_defer)

    def list_recorded_nodes(self) -> list[IrNode]:
        graph = _get_graph(self)
        values = [
            *(item.target, *item.variable_ids, *item.coefficients, item.constant, item.variance, item.mask)
            for item in graph.operations
        ]
        values += [*chain(*rows, [answer_row]) for _, rows, answer_row in graph.covariances]
        return list(dict.fromkeys(value for value in values if type(value) is IrNode))


class _DeferredStepCache(ParameterStepCache):
    """Traces with a `DeferredGraph`. There are no parameters if `selection.max_depth` is negative."""

    trace_class = _DeferredTrace
    tables: Mapping[str, FloatArray] = frozendict({ANSWER_TABLE: np.zeros(0), COLUMN_COUNT_TABLE: np.ones(1)})
    _latest_builder: IrBuilder | None = None

    def _get_table(self, name: str) -> FloatArray:
        return self.tables[name].ravel() if name in self.tables else super()._get_table(name)

    @cached_property
    def mode(self) -> DeferralMode:
        instructions = (*function.instructions for function in self.bytecode.functions.values())
        has_parameters = self.selection.max_depth >= 0
        has_yields = any(instruction.opcode is Opcode.YIELD for instruction in instructions)
        return DeferralMode(has_parameters, has_row_weights=has_parameters and has_yields)

    def create_graph(self, builder: IrBuilder, engine: str, symbolic_sites: frozenset[int]) -> DeferredGraph:
        if builder is self._latest_builder:  # only an inlined model shares the builder of another trace
            raise UnsupportedDensityError(_NESTED_INFER_REASON)
        self._latest_builder = builder
        graph = DeferredGraph(builder, symbolic_sites, self.mode)
        graph.on_values_needed = partial(_require_static_sites, self.selection, self.settings)
        return graph

    def infer_nested(self, trace: Trace, call: ValueShape) -> NestedResult:
        raise UnsupportedDensityError(_NESTED_INFER_REASON)

    def widen_state(self, trace: Trace, state: ProgramState) -> bool:
        """Normalize the deferred variables. Only a static one needs its sites, to become a parameter."""
        assert isinstance(trace, ParameterTrace)
        roles = collect_variables(find_expressions(state.iterate_roots()))
        _get_graph(trace).normalize_variables(roles, clears_sites=trace.is_time_varying)
        return False


class DeferredRecordingCache(_DeferredStepCache, RecordingStepCache):
    """Records the program, and then the backward pass over its histories, which logs their queries."""

    def __init__(
        self,
        problem: InferenceProblem,
        inputs: InputTables,
        options: InferenceOptions,
        selection: ParameterSelection,
    ) -> None:
        super().__init__(problem, inputs, options, selection)
        self.transitions: dict[BatchShape, list[Transition]] = {}  # by source shape, without the counter

    def _trace_program(self, batch: ParticleBatch) -> Transition:
        transition = super()._trace_program(batch)
        trace = transition.trace
        assert isinstance(trace, ParameterTrace)
        if len(trace.draws) > len(trace.parameter_events):
            raise trace.make_sampling_error()
        has_other_weights = not all(is_uniform(update.log_weight) for update in trace.weight_updates)
        if self.mode.has_row_weights and has_other_weights and trace.starts_time_varying:
            raise UnsupportedDensityError("a yield depends on an observation that is not deferred")
        if _has_growing_expression(trace):
            raise UnsupportedDensityError("the loop carries a nonlinear function of its earlier states")
        self.transitions.setdefault(self.shapes[batch.shape_id], []).append(transition)
        return transition

    def continues_after(self, transition: Transition) -> bool:
        is_finished = transition.boundary_kind == "finished" and transition.target_shape is not None
        return is_finished and any(has_histories(output.layout) for output in transition.trace.outputs)


class DeferredOutputCache(_DeferredStepCache, OutputStepCache):
    """Runs the transitions of `recording_cache` on real values, with the answers in `tables`."""

    def __init__(
        self,
        problem: InferenceProblem,
        inputs: InputTables,
        options: InferenceOptions,
        recording_cache: DeferredRecordingCache,
    ) -> None:
        super().__init__(problem, inputs, options, recording_cache.selection)
        self._transitions = recording_cache.transitions
        self.provenance = recording_cache.provenance
        self.record_layouts = recording_cache.record_layouts
        self._layout_indices = recording_cache._layout_indices

    def _transform_step(self, step: Step, transition: Transition) -> Step:
        trace = transition.trace
        assert isinstance(trace, _DeferredTrace)
        log_weight = select(trace.is_possible, _get_graph(trace).log_weight, -INF)
        return replace(super()._transform_step(step, transition), log_weight=log_weight)

    def _trace_program(self, batch: ParticleBatch) -> Transition:
        """Return the recorded transition that applies to `batch`, or trace it again if that is ambiguous."""
        transitions = [
            transition
            for transition in self._transitions.get(self.shapes[batch.shape_id], ())
            if self.runtime.evaluate_uniform(batch, and_(*transition.trace.guards))
        ]
        self._traced_batch = batch
        return transitions[0] if len(transitions) == 1 else super()._trace_program(batch)
