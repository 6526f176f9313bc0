"""Plans a backward pass that computes functions of a few neighbouring items, or their sums, exactly.

The pass reads the records from the latest, as the smoother does. It *holds* each variable and column that it
still needs, and computes an item with references as soon as it holds all their sources.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from planppl.ir.dataflow import IrValue, is_uniform
from planppl.symbolic.expressions import get_affine_parts
from planppl.symbolic.normal_forms import flatten_to_affine
from planppl.symbolic.normalization.shape_types import Slot
from planppl.tracer.core.host import RecordEntries
from planppl.tracer.core.value_shapes import find_shapes
from planppl.tracer.history.lineage import (
    FINAL_STATE,
    ColumnPosition,
    ItemPosition,
    Lineage,
    Source,
    VariablePosition,
)
from planppl.tracer.history.materialization import evaluate_number

# Values that the pass holds at once. Its steps take at least quadratic time in this.
MAX_HELD_VALUES = 64
# The depth of a chain of items that each refer to the next. An accumulator's is as long as its loop.
MAX_REFERENCE_DEPTH = 8


class NotLocalError(Exception):
    """Report that a value has no closed form that a backward pass with a small state can compute."""


class Computation(NamedTuple):
    """Describe the item `item_index` of a layout, whose variables are the held values at `operands`.

    Without `operands`, it is an item of the record that the step reads. Its `columns` are then held.
    """

    layout_index: int
    item_index: int
    operands: tuple[int, ...] | None
    columns: tuple[int, ...]
    is_reported: bool


class StepActions(NamedTuple):
    """Describe a step, whose fields are in the order of execution. It appends to the held values."""

    layout_index: int | None  # of the record that it reads; None for the final state
    variable_indices: tuple[int, ...]  # to hold, as in `VariablePosition`
    computations: tuple[Computation, ...]
    terms: tuple[tuple[int, int], ...]  # the index of a sum, and that of a held value to add to it
    kept_indices: tuple[int, ...]  # of the held values that remain


class LocalPlan(NamedTuple):
    """Hold the distinct `actions` of a pass, and the `table` that drives it.

    `table` starts with the offset of the first step. For each step it has the index of its actions, the
    uniform slots of each computation that has operands, and the coefficient of each term. It ends with -1.
    """

    actions: list[StepActions]
    table: list[float]
    reported_indices: list[int]  # among the requested items, in the order in which the pass reports them


class LinearSum(NamedTuple):
    """Represent `constant` plus the sum of each source times its coefficient."""

    constant: float
    coefficients: dict[Source, float]


def _has_references(lineage: Lineage, position: ItemPosition) -> bool:
    """Return whether the item at `position` has references, or is detached as such items are."""
    return lineage.records[position.record_index].is_detached or any(
        isinstance(source, ColumnPosition) for source in lineage.get_operands(position)
    )


def expand_linear_sum(lineage: Lineage, root: ColumnPosition) -> LinearSum:
    """Return `root` as a sum of variables and of columns without references, or raise `NotLocalError`."""
    constant, coefficients = 0.0, defaultdict[Source, float](float, {root: 1.0})
    for position in lineage.iterate_required_items([root.item]):
        summary, entries = lineage.get_summary(position), lineage.records[position.record_index].entries
        if not _has_references(lineage, position):
            continue
        sources = lineage.sources[position.record_index]
        for column, scalar in enumerate(summary.columns):
            if not (factor := coefficients.pop(ColumnPosition(position, column), 0.0)):
                continue
            if (affine := flatten_to_affine(scalar)) is None:
                raise NotLocalError
            offset, terms = get_affine_parts(affine)
            constant += factor * _evaluate_coefficient(offset, entries)
            for var, coefficient in terms.items():
                coefficients[sources[summary.variables[var]]] += factor * _evaluate_coefficient(
                    coefficient, entries
                )
    if len(coefficients) > 1:
        columns = (source for source in coefficients if isinstance(source, ColumnPosition))
        scalars = {lineage.get_summary(item).columns[column] for item, column in columns}
        if any(flatten_to_affine(scalar) is None for scalar in scalars):
            raise NotLocalError
    return LinearSum(constant, coefficients)


def _evaluate_coefficient(number: IrValue, entries: RecordEntries) -> float:
    if not is_uniform(number):
        raise NotLocalError
    return evaluate_number(number, entries)


class _Planner:
    """Finds the step at which each source becomes available, and the last step that needs it."""

    def __init__(self, lineage: Lineage) -> None:
        self._lineage = lineage
        self._item_times: dict[ItemPosition, int] = {}  # a time is a record index
        self._operands: dict[ItemPosition, list[Source]] = {}  # of the items with references
        self._last_uses: dict[Source, int] = {}
        self._items_by_time = defaultdict[int, list[ItemPosition]](list)
        self._variables_by_time = defaultdict[int, list[VariablePosition]](list)
        self._terms_by_time = defaultdict[int, list[tuple[int, Source, float]]](list)
        self._is_uniform = [
            all(slot.is_uniform for slot in find_shapes(layout, Slot)) for layout in lineage.layouts
        ]

    def schedule_item(self, position: ItemPosition, depth: int = 0) -> int:
        """Schedule the item at `position` after its operands, and return its time."""
        if position not in self._item_times:
            time, lineage = position.record_index, self._lineage
            if _has_references(lineage, position):
                if depth > MAX_REFERENCE_DEPTH or not self._is_uniform[lineage.records[time].layout_index]:
                    raise NotLocalError
                operands = self._operands[position] = lineage.get_operands(position)
                time = max([FINAL_STATE, *(self._schedule_source(source, depth + 1) for source in operands)])
                for source in operands:
                    self._record_use(source, time)
            self._item_times[position] = time
            self._items_by_time[time].append(position)
        return self._item_times[position]

    def schedule_term(self, sum_index: int, source: Source, coefficient: float) -> None:
        """Schedule the addition of `coefficient` times `source` to the sum `sum_index`."""
        time = self._schedule_source(source, 0)
        self._record_use(source, time)
        self._terms_by_time[time].append((sum_index, source, coefficient))

    def _schedule_source(self, source: Source, depth: int) -> int:
        if isinstance(source, ColumnPosition):
            return self.schedule_item(source.item, depth)
        return source.record_index

    def _record_use(self, source: Source, time: int) -> None:
        if isinstance(source, VariablePosition) and source not in self._last_uses:
            self._variables_by_time[source.record_index].append(source)
        self._last_uses[source] = max(time, self._last_uses.get(source, time))

    def build_plan(self, reported_items: Sequence[ItemPosition]) -> LocalPlan:
        """Return the plan of what has been scheduled, which reports each of `reported_items`."""
        lineage, last_uses = self._lineage, self._last_uses
        report_indices = {position: index for index, position in enumerate(reported_items)}
        action_indices: dict[StepActions, int] = {}
        plan = LocalPlan([], [1.0], [])
        held: list[Source] = []
        for time in range(FINAL_STATE, max([FINAL_STATE, *self._items_by_time, *self._terms_by_time]) + 1):
            if time != FINAL_STATE and lineage.records[time].is_detached:
                continue
            variables = self._variables_by_time.get(time, [])
            held += variables
            computations, numbers = [], list[float]()
            for position in self._items_by_time.get(time, ()):
                record, operands = lineage.records[position.record_index], None
                if position in self._operands:
                    operands = tuple(map(held.index, self._operands[position]))
                    numbers.extend(record.entries[: record.layout.uniform_count])
                column_count = len(lineage.get_summary(position).columns)
                columns = tuple(column for column in range(column_count) if (position, column) in last_uses)
                held += [ColumnPosition(position, column) for column in columns]
                if is_reported := position in report_indices:
                    plan.reported_indices.append(report_indices[position])
                computations.append(
                    Computation(record.layout_index, position.item_index, operands, columns, is_reported)
                )
            terms = self._terms_by_time.get(time, [])
            kept_indices = tuple(index for index, source in enumerate(held) if last_uses[source] > time)
            if len(kept_indices) > MAX_HELD_VALUES:
                raise NotLocalError
            actions = StepActions(
                None if time == FINAL_STATE else lineage.records[time].layout_index,
                tuple(variable.variable_index for variable in variables),
                tuple(computations),
                tuple((sum_index, held.index(source)) for sum_index, source, _ in terms),
                kept_indices,
            )
            plan.table.append(action_indices.setdefault(actions, len(action_indices)))
            plan.table.extend([*numbers, *(coefficient for _, _, coefficient in terms)])
            held = [held[index] for index in kept_indices]
        plan.table.append(-1.0)
        plan.actions.extend(action_indices)
        return plan


def plan_local_pass(
    lineage: Lineage, items: Sequence[ItemPosition] = (), sums: Sequence[LinearSum] = ()
) -> LocalPlan:
    """Return the plan of a pass that reports `items` and adds up `sums`, or raise `NotLocalError`."""
    planner = _Planner(lineage)
    for position in reversed(items):
        planner.schedule_item(position)
    for sum_index, (_, coefficients) in enumerate(sums):
        for source, coefficient in coefficients.items():
            planner.schedule_term(sum_index, source, coefficient)
    return planner.build_plan(items)
