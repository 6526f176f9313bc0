"""Summarizes the parts of a result that have references to the tape, once the pass has finished.

An exact backward pass serves the functions of a few neighbouring items that have a closed form, and the
functions of a few linear sums. Joint samples of the tape serve the rest.
"""

from contextlib import suppress
from typing import override

import numpy as np

from planppl.inference.execution import batch_operations
from planppl.inference.execution.inputs import InputTables
from planppl.inference.execution.step_cache import StepCache
from planppl.inference.problem import InferenceProblem
from planppl.inference.reporting.output_buffer import OutputBuffer
from planppl.inference.reporting.trees import SummaryTree
from planppl.inference.smc.history_estimates import add_sampled_summaries
from planppl.inference.smc.population import Population
from planppl.ir.prng import FloatArray
from planppl.runtime.particle_batch import ParticleBatch
from planppl.symbolic.expressions import Var
from planppl.tracer.core.output_layouts import get_reference_tag
from planppl.tracer.core.state_shapes import StateShape, instantiate_shape
from planppl.tracer.core.transitions import Transition
from planppl.tracer.core.traversal import find_lists
from planppl.tracer.history.lineage import Lineage
from planppl.tracer.history.local_plans import (
    MAX_HELD_VALUES,
    LinearSum,
    NotLocalError,
    expand_linear_sum,
    plan_local_pass,
)
from planppl.tracer.interpreter.local_pass import ITEM_TAG, PLAN_TABLE_NAME, LocalPassTracer
from planppl.tracer.interpreter.outputs import find_referring_scalars
from planppl.tracer.interpreter.smoothing import find_model_end_span_index

# Distinct steps of an exact pass, beyond three for each layout, above which its shape is not expected to
# recur.
MAX_EXTRA_LOCAL_STEPS = 4 * MAX_HELD_VALUES


class _LocalPassCache(StepCache):
    """Caches the steps that `tracer` traces, over the tape of `source`."""

    def __init__(
        self, problem: InferenceProblem, inputs: InputTables, source: StepCache, tracer: LocalPassTracer
    ) -> None:
        super().__init__(problem._replace(settings=source.settings), inputs, source.options)
        self.runtime.tape = source.runtime.tape
        self._tracer = tracer
        self._plan_table = np.array(tracer.plan.table, float)

    @override
    def _get_table(self, name: str) -> FloatArray:
        return self._plan_table if name == PLAN_TABLE_NAME else super()._get_table(name)

    @override
    def _trace_transition(self, batch: ParticleBatch) -> Transition:
        if len(self.cached_steps) > MAX_EXTRA_LOCAL_STEPS + 3 * len(self._tracer.lineage.layouts):
            raise NotLocalError
        shape = self.shapes[batch.shape_id]
        assert isinstance(shape, StateShape)
        return self._tracer.trace_step(self.create_trace(batch), shape, is_first=not self.cached_steps)


class HistoryFunctionEvaluator:
    """Adds to `output_buffer` the summaries that the result of the finished `batch` left to the tape."""

    def __init__(
        self,
        problem: InferenceProblem,
        inputs: InputTables,
        output_buffer: OutputBuffer,
        batch: ParticleBatch,
    ) -> None:
        self._problem = problem
        self._inputs = inputs
        self._output_buffer = output_buffer
        self._batch = batch
        self._step_cache = step_cache = output_buffer.step_cache
        self._shape = shape = step_cache.shapes[batch.shape_id]
        assert isinstance(shape, StateShape)
        self._trace = trace = step_cache.create_trace(batch)
        trace.state = instantiate_shape(trace, shape)
        trace.span_index = find_model_end_span_index(trace)
        self._lineage = Lineage(trace)
        self._scalars = find_referring_scalars(trace, trace.state.result)

    def add_summaries(self) -> None:
        """Add the summaries of the histories and of the scalars that have references."""
        ranges = (history.history_range for history in find_lists([self._trace.state.result]))
        history_ids = sorted({item.history_id for item in ranges if item and item.has_references})
        sampled_ids = [history_id for history_id in history_ids if not self._try_exact_history(history_id)]
        exact_indices = self._add_exact_scalars()
        sampled_indices = [index for index in range(len(self._scalars)) if index not in exact_indices]
        if sampled_ids or sampled_indices:
            scalars = {get_reference_tag(index): self._scalars[index] for index in sampled_indices}
            add_sampled_summaries(
                self._output_buffer, self._batch, self._trace, self._lineage, sampled_ids, scalars
            )

    def _run_local_pass(self, tracer: LocalPassTracer) -> list[SummaryTree]:
        """Return the summary of each output of the pass that `tracer` traces, or raise `NotLocalError`."""
        step_cache = _LocalPassCache(self._problem, self._inputs, self._step_cache, tracer)
        output_buffer, batch = OutputBuffer(step_cache), batch_operations.copy_batch(self._batch)
        batch.shape_id = step_cache.intern_shape(self._shape)
        batch.schedule_merge()
        Population(step_cache, output_buffer, batch.particle_count, batch).run()
        self._output_buffer.has_sampled_estimates |= output_buffer.has_sampled_estimates
        self._output_buffer.warnings = self._output_buffer.warnings or output_buffer.warnings
        return output_buffer.take_summaries()[ITEM_TAG]

    def _try_exact_history(self, history_id: int) -> bool:
        """Add the summaries of the items of `history_id` if an exact pass can, and return whether it did."""
        try:
            plan = plan_local_pass(self._lineage, items=self._lineage.item_positions[history_id])
            trees = self._run_local_pass(LocalPassTracer(self._lineage, plan, self._trace.span_index))
        except NotLocalError:
            return False
        order = np.argsort(plan.reported_indices)[::-1].tolist()  # a history is output from its last item
        self._output_buffer.append_trees(history_id, [trees[index] for index in order])
        return True

    def _add_exact_scalars(self) -> list[int]:
        """Add the summaries of the scalars that are functions of linear sums, and return their indices."""
        trace, lineage = self._trace, self._lineage
        sums: dict[Var, LinearSum] = {}  # by reference
        indices: list[int] = []
        for index, scalar in enumerate(self._scalars):
            references = [var for var in trace.find_references([scalar]) if var not in sums]
            if len(sums) + len(references) <= MAX_HELD_VALUES:
                with suppress(NotLocalError):
                    sums |= {
                        var: expand_linear_sum(lineage, lineage.locate_reference(var)) for var in references
                    }
                    indices.append(index)
        if not indices:
            return []
        try:
            plan = plan_local_pass(lineage, sums=list(sums.values()))
            constants = [linear_sum.constant for linear_sum in sums.values()]
            trees = self._run_local_pass(LocalPassTracer(lineage, plan, trace.span_index, indices, constants))
        except NotLocalError:
            return []
        for index, tree in zip(indices, trees, strict=True):
            self._output_buffer.append_trees(get_reference_tag(index), [tree])
        return indices
