"""Runs the uniform part of a model's steps once, and logs the uniform values that each execution reads."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planppl.inference.execution.inputs import InputTables
from planppl.inference.execution.step_cache import StepCache
from planppl.inference.options import InferenceOptions
from planppl.inference.problem import InferenceProblem
from planppl.inference.surrogate.errors import SurrogateUnsupportedError
from planppl.inference.surrogate.model.flags import sum_out_flags
from planppl.ir.dataflow import (
    INF,
    IrNode,
    IrValue,
    as_float,
    is_literal,
    is_reduce_max,
    is_uniform,
    sort_topologically,
)
from planppl.ir.operations import Opcode
from planppl.ir.prng import FloatArray
from planppl.ir.rewriting import replace_nodes
from planppl.ir.step import Step
from planppl.runtime.particle_batch import ParticleBatch
from planppl.symbolic.graph import SampleEvent
from planppl.symbolic.nodes import Node
from planppl.tracer.core.output_records import Output
from planppl.tracer.core.prediction_records import Prediction, PredictionRecorder
from planppl.tracer.core.transitions import Transition
from planppl.tracer.interpreter.outputs import YIELD_TAG
from planppl.tracer.primitives.guided_sampling import (
    ConcreteTrace,
    GuidedSites,
    map_to_coordinate,
    map_to_support,
)
lazy from planppl.runtime.scan import read_field

PARAMETER_TABLE = "parameters"  # the coordinate of each static parameter, as in `guided_sampling`
# Distinct steps, beyond which the shapes of a model do not recur and the smoother's set-up would dominate.
MAX_STEP_COUNT = 96


class RecordedTransition(NamedTuple):
    """Holds a traced `transition`, with the parts of it that depend on the particle."""

    transition: Transition
    terms: list[IrValue]  # whose sum is the log weight, with the flags summed out
    flag_draws: dict[IrNode, IrValue]
    yields: list[Output]  # in terms of `flag_draws`
    predictions: list[Prediction]  # which draw the flags from their prior
    inputs: list[IrNode]  # the uniform nodes that the above read, which each execution logs


class _RecordingTrace(ConcreteTrace):
    """A trace whose guided draws are static parameters, read from `PARAMETER_TABLE`."""

    prior_draws: list[IrValue]  # of the coordinate of each parameter, in all the steps so far

    def sample_guided(self, node: Node, site: int, item_index: int) -> IrValue:
        mask = self.force_mask()
        if node.family.is_discrete or mask is not True:
            raise SurrogateUnsupportedError("a static parameter is discrete or conditional")
        coordinate = read_field(self.builder, PARAMETER_TABLE, len(self.prior_draws))
        bounds = self._force_finite_bounds(node)
        value, log_jacobian = map_to_support(coordinate, bounds)
        node = self.graph.substitute_node_samples(node)
        self.prior_draws.append(map_to_coordinate(self._sample_without_conditioning(node), bounds))
        self.add_log_weight(True, self._condition_on_value(node, value, mask) + log_jacobian)
        self.graph.on_sample(SampleEvent(frozenset([site]), None), value)
        return value


def list_output_values(output: Output) -> list[IrValue]:
    """Return the moments of `output`, followed by its exports."""
    return [*(*pair for pair in output.moments or ()), *output.exports]


def replace_output_nodes(output: Output, replacements: dict[IrNode, IrValue]) -> Output:
    """Return `output` with `replacements` applied to its moments and exports."""
    values = replace_nodes(list_output_values(output), replacements)
    moment_count = len(values) - len(output.exports)
    pairs = zip(values[:moment_count:2], values[1:moment_count:2], strict=True)
    moments = None if output.moments is None else tuple(pairs)
    return output._replace(moments=moments, exports=tuple(values[moment_count:]))


def _remove_support_masks(log_weights: Sequence[IrValue]) -> list[IrValue]:
    """Return `log_weights` without the operations that only matter where their sum is not finite."""
    is_alive = [log_weight > -INF for log_weight in log_weights]
    terms = replace_nodes(log_weights, {mask: True for mask in is_alive if isinstance(mask, IrNode)})
    guarded_nodes = {
        node: node.args[0]
        for node in sort_topologically(terms, include_uniform=False)
        if node.opcode is Opcode.MAX and is_literal(node.args[1], -INF)
    }
    return replace_nodes(terms, guarded_nodes)


def _record_transition(transition: Transition) -> RecordedTransition:
    trace = transition.trace
    terms, flag_draws = sum_out_flags(
        _remove_support_masks([update.log_weight for update in trace.weight_updates])
    )
    yields = [replace_output_nodes(output, flag_draws) for output in trace.outputs if output.tag == YIELD_TAG]
    roots = [*terms, *transition.varying_values, *(*list_output_values(output) for output in yields)]
    predictions = trace.prediction_recorder.predictions if trace.prediction_recorder else []
    roots += (*prediction.iterate_values(with_components=True) for prediction in predictions)
    operands = [*roots, *(*node.args for node in sort_topologically(roots, include_uniform=False))]
    inputs = dict.fromkeys(node for node in operands if isinstance(node, IrNode) and node.is_uniform)
    return RecordedTransition(transition, terms, flag_draws, yields, predictions, list(inputs))


class InputLoggingStepCache(StepCache):
    """Caches steps for one particle that is never weighted. Their moments are their logged inputs."""

    def __init__(
        self,
        problem: InferenceProblem,
        inputs: InputTables,
        options: InferenceOptions,
        parameter_sites: frozenset[int] = frozenset(),
    ) -> None:
        super().__init__(problem, inputs, options)
        self.records_predictions = False  # the window evaluates those of the traces
        self.problem = problem
        self.parameter_sites = parameter_sites
        self.prior_draws: list[IrValue] = []  # of the coordinate of each parameter
        self.recorded_steps: list[RecordedTransition] = []  # in the order of `cached_steps`

    @property
    def draws_states(self) -> bool:
        """Return whether some step draws a continuous time-varying variable."""
        return self._draws_any(self.provenance.time_varying_sites - self.provenance.discrete_sites)

    @property
    def draws_flags(self) -> bool:
        """Return whether some step draws a discrete time-varying variable."""
        return self._draws_any(self.provenance.time_varying_sites & self.provenance.discrete_sites)

    def _draws_any(self, sites: set[int]) -> bool:
        draws = (*recorded.transition.trace.draws for recorded in self.recorded_steps)
        return any(not sites.isdisjoint(event.sites) for event, _ in draws)

    def _get_table(self, name: str) -> FloatArray:
        return np.zeros(len(self.prior_draws)) if name == PARAMETER_TABLE else super()._get_table(name)

    def create_trace(self, batch: ParticleBatch) -> ConcreteTrace:
        trace = _RecordingTrace(self.bytecode, self.settings, super().create_trace(batch).host)
        trace.guided_sites = GuidedSites(self.parameter_sites)
        trace.prior_draws = self.prior_draws
        if self.settings.predictions != "none":
            trace.prediction_recorder = PredictionRecorder()
        return trace

    def _choose_variants(
        self, transition: Transition, guards: tuple[IrValue, ...]
    ) -> list[tuple[bool, tuple[IrValue, ...]]]:
        return [(False, guards)]

    def _transform_step(self, step: Step, transition: Transition) -> Step:
        if transition.boundary_kind in ("split", "expand") or any(map(is_reduce_max, step.uniform_slots)):
            raise SurrogateUnsupportedError("the control flow depends on a random draw")
        if len(self.recorded_steps) >= MAX_STEP_COUNT:
            raise SurrogateUnsupportedError(f"the model has over {MAX_STEP_COUNT} distinct steps")
        recorded = _record_transition(transition)
        self.recorded_steps.append(recorded)
        values = [*map(as_float, recorded.inputs), 0.0, 0.0]  # a step with no moments is not logged
        return replace(
            step,
            faults=tuple(filter(is_uniform, step.faults)),
            log_weight=0.0,
            diagnostics=None,
            moments=tuple(zip(values[::2], values[1::2], strict=False)),
            should_pause=transition.boundary_kind not in ("cut", "checkpoint"),
        )

    def record_rows(self, batch: ParticleBatch) -> bool:
        """Advance `batch` until it finishes or waits for a row, and return whether it has finished."""
        while (event := self.advance_batch(batch, is_only_batch=True)).reason == "budget":
            pass
        return event.reason == "paused"

    def take_log(self) -> tuple[NDArray[np.int64], FloatArray]:
        """Remove and return the index of each executed step, and a row of its inputs with any padding."""
        step_indices, values = self.runtime.take_moments()
        widths = np.array([2 * len(cached.step.moments) for cached in self.cached_steps], np.intp)
        row_widths = widths[step_indices]
        indices = (np.cumsum(row_widths) - row_widths)[:, None] + np.arange(widths.max(initial=0))
        return step_indices, values.take(indices, mode="clip")
