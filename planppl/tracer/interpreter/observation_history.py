"""Keeps a history of a run's observations, so that their distributions can be drawn jointly with its result.

The run then returns the pair of the model's result and that history, whose items are `ObservationRecord`s.
"""

from typing import NamedTuple, override

from planppl.bytecode.constants import Builtin
from planppl.bytecode.instructions import Instruction, Loop
from planppl.distributions import FAMILIES
from planppl.ir.dataflow import is_uniform
from planppl.symbolic.expressions import collect_variables
from planppl.tracer.core.state import CallFrame, MaskedPath
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.transitions import Transition
from planppl.tracer.core.traversal import find_expressions
from planppl.tracer.core.values import SCALAR_TYPES, Cell, Distribution, HistoryRange, ListValue, Value
from planppl.tracer.history import tape_records
from planppl.tracer.interpreter.calls import bind_builtin_arguments
from planppl.tracer.interpreter.dispatch import Interpreter
from planppl.tracer.interpreter.step_finalizer import StepFinalizer
from planppl.tracer.primitives import observed_values
from planppl.tracer.primitives.observation_predictions import find_source_cells

_HISTORY_KEY = "<observations>"  # among the globals; no variable of a program has such a name


class ObservationRecord[T](NamedTuple):
    """Describes one execution of `observe`: by values in a trace, and by trees of arrays in the draws."""

    span_index: T
    mask: T
    loop_index: T
    is_vector: T
    items: T  # a sequence of `ItemRecord`
    distribution: T  # its family name and its components, or None if it is not supported


class ItemRecord[T](NamedTuple):
    """Describes one observed number. The last two fields are as in `Prediction`."""

    is_present: T
    number: T
    is_cell: T
    cell_indices: T


def _encode_distribution(distribution: Distribution) -> tuple[Value, int | None]:
    """Return `distribution` as nested tuples, or None, and its width if it is over vectors."""
    family_name, components = distribution.tag.family, distribution.components
    if family_name == "either":
        condition, *arms = distribution.get_choice()
        (first, width), (second, other_width) = map(_encode_distribution, arms)
        is_supported = first is not None and second is not None and width == other_width
        return (family_name, condition, first, second) if is_supported else None, width
    if family_name == "MvGaussian":
        return (family_name, *components), len(distribution.get_mean_and_covariance()[0])
    if family_name == "Delta":
        return (family_name, *components) if isinstance(components[0], SCALAR_TYPES) else None, None
    if (family := FAMILIES.get(family_name)) is None:
        return None, None
    return (family_name, *components), family.count_vector_entries(
        len(components)
    ) if family.has_vector_support else None


def _build_record(trace: Trace, distribution: Distribution, value: Value) -> Value:
    """Return the record of the `observe` of `value` that has just run."""
    encoded, width = _encode_distribution(distribution)
    values: list[Value] = []
    if encoded is not None:
        values = [value] if width is None else observed_values.read_observed_items(trace, value, width)
    items: list[Value] = []
    for item in values:
        is_cell = type(item) is Cell and is_uniform(item.cell_index)
        cell_indices = find_source_cells(item)
        if is_cell and width is not None and type(value) is Cell:
            cell_indices += find_source_cells(value)
        items.append((*observed_values.read_observed_number(trace, item), is_cell, cell_indices))
    loop_index = trace.weight_updates[-1].row_index if trace.weight_updates else -1.0
    return trace.span_index, trace.force_mask(), loop_index, width is not None, tuple(items), encoded


class _ObservationFinalizer(StepFinalizer):
    """Spills the history of observations at the end of every iteration of any loop."""

    @override
    def _spill_histories(self, loop: Loop) -> tape_records.SpilledItems:
        graph, state = self.trace.graph, self.state
        history, items = state.globals.get(_HISTORY_KEY), []
        if isinstance(history, ListValue) and history.items and self.trace.settings.spills_histories:
            if history.history_range is None:
                history.history_range = HistoryRange(state.history_count)
                state.history_count += 1
            items = [(history.history_range.history_id, item) for item in history.items]
            expressions = map(graph.substitute_samples, find_expressions(history.items))
            graph.taped_variables.update(collect_variables(expressions))
            history.items, history.prefix_length = [], 0  # nothing reads its length
        return items + super()._spill_histories(loop)


class ObservationInterpreter(Interpreter):
    """Appends a record to the history for each `observe`, and reports no yield."""

    finalizer_class = _ObservationFinalizer

    def _get_history(self) -> ListValue:
        if _HISTORY_KEY not in self.state.globals:
            self.state.globals[_HISTORY_KEY] = self.trace.allocate_list([])
        history = self.state.globals[_HISTORY_KEY]
        assert isinstance(history, ListValue)
        return history

    @override
    def _execute_call(
        self, frame: CallFrame, path: MaskedPath, instruction: Instruction, callee: Value, *arguments: Value
    ) -> Transition | None:
        transition = super()._execute_call(frame, path, instruction, callee, *arguments)
        if isinstance(callee, Builtin) and callee.tag == "observe":
            distribution, value = bind_builtin_arguments(
                callee.tag, arguments, instruction.immediate.keywords
            )
            assert isinstance(distribution, Distribution)
            history = self._get_history()
            history.items.append(_build_record(self.trace, distribution, value))
            history.modified_at = self.trace.advance_clock()
        return transition

    @override
    def record_yield(self, mask: Value, value: Value) -> None:
        pass

    @override
    def record_result(self) -> None:
        self.state.result = self.state.result, self._get_history()
        super().record_result()
