"""Reads the value of an observation as numbers, each with the mask under which it is present."""

from planppl.data.cell_kinds import MISSING_KIND
from planppl.ir.dataflow import (
    IrValue,
    equal,
    or_,
    select,
)
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.values import Cell, Value
from planppl.tracer.operations.missing_values import may_derive_from_data
from planppl.tracer.operations.sequences import (
    is_missing,
    make_abstract_vector,
    unpack_sequence,
)
lazy from planppl.tracer.core.prediction_records import ObservedItem

# The mask under which an observed value is present, and the value under that mask.
type Observation = tuple[IrValue, IrValue]


def read_observed_number(trace: Trace, value: Value) -> Observation:
    """Return the mask under which `value` is present, and its number there. Sample its variables."""
    is_present, number = (False, 0.0) if value is None else _force_observed_number(trace, value)
    if trace.prediction_recorder and (scope := trace.prediction_recorder.scope):
        scope.items.append(ObservedItem(value, is_present, number))
    return is_present, number


def _force_observed_number(trace: Trace, value: Value) -> Observation:
    is_present: IrValue = True
    if isinstance(value, Cell) or may_derive_from_data(value):
        is_present = trace.host.get_presence_mask(trace, value)
    with trace.restrict_mask(is_present):
        number = trace.force_value(value, "an observed value")
        if type(value) is not Cell:
            trace.require_condition(equal(number, number), "the observed value is not a number")
    return is_present, number


def read_observed_items(
    trace: Trace, value: Value, item_count: int, has_unknown_width: bool = False
) -> list[Value]:
    """Return the `item_count` items of the observed vector `value`. If it is missing, every item is.

    `has_unknown_width` is true if the checker does not know the width of the distribution.
    """
    if value is None:
        return [None] * item_count
    if not isinstance(value, Cell):
        if has_unknown_width:
            return make_abstract_vector(trace, value)
        return unpack_sequence(trace, value, item_count)

    # The kind of a row is its length. A scalar cell has a negative kind, and is a vector of one item.
    is_row = equal(value.kind, item_count)
    has_valid_width = or_(is_row, is_missing(value), item_count == 1 and value.kind < 0.0)
    message = f"{{cell}}, but {item_count} values are needed here"
    trace.require_condition(has_valid_width, message, value, code="bad-width")
    return [_load_row_item(trace, value, is_row, index) for index in range(item_count)]


def _load_row_item(trace: Trace, row: Cell, is_row: IrValue, index: int) -> Cell:
    """Return item `index` of `row`. Where `is_row` is false, return `row` itself or a missing cell."""
    if row.is_direct_load:
        return Cell.from_index(trace.builder, select(is_row, row.value + index, row.cell_index))
    item = Cell.from_index(trace.builder, row.value + index)
    return Cell(item.cell_index, select(is_row, item.kind, MISSING_KIND), select(is_row, item.value, 0.0))


def read_observed_vector(
    trace: Trace, value: Value, width: int, has_unknown_width: bool
) -> list[Observation]:
    items = read_observed_items(trace, value, width, has_unknown_width)
    return [read_observed_number(trace, item) for item in items]
