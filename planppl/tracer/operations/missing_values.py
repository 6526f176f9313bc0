"""Passes missing cells through arithmetic, and rejects tests of the unknown covariates of forecast rows.

Until the data has a missing cell, arithmetic on cells gives plain numbers. The checker also sees only those,
so it assumes that any uniform number may be missing.
"""

from collections.abc import Callable
from typing import TypeGuard

from planppl.data.cell_kinds import HAS_FORECAST_ROWS, HAS_MISSING_CELLS, MISSING_KIND, NUMBER_KIND
from planppl.ir.dataflow import IrNode, IrValue, and_, as_float, equal, is_uniform, not_, or_, select
from planppl.symbolic.expressions import Scalar, is_number
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.values import Cell, ComputedCell, Value


def propagate_missing(trace: Trace, compute: Callable[..., Scalar], *operands: Value) -> Value:
    """Return `compute(*operands)`, which takes cells, or a missing value if one of them is missing.

    If the other operands differ between particles, the step is specialized on whether one is, so that the
    state of a particle never becomes a cell.
    """
    cells = [operand for operand in operands if isinstance(operand, Cell)]
    if not cells or not trace.host.has_data_trait(trace, HAS_MISSING_CELLS):
        return compute(*operands)
    masks = [equal(cell.kind, MISSING_KIND) for cell in cells]
    is_absent = or_(*masks)
    origin = cells[0].cell_index
    for mask, cell in zip(masks[1:], cells[1:], strict=True):
        origin = select(and_(mask, not_(masks[0])), cell.cell_index, origin)
    if is_absent is not True and all(
        isinstance(operand, Cell) or (is_number(operand) and is_uniform(operand)) for operand in operands
    ):
        with trace.restrict_mask(not_(is_absent)):
            number = compute(*operands)
        assert is_number(number)
        kind = select(is_absent, MISSING_KIND, NUMBER_KIND)
        return ComputedCell(origin, kind, select(is_absent, 0.0, as_float(number)))
    if is_uniform(is_absent) and trace.specialize_on(is_absent):
        return ComputedCell(origin, MISSING_KIND, 0.0)
    return compute(*operands)


def require_computed_value(trace: Trace, value: Value) -> Value:
    """Return `value`, as a number if it was computed from cells, which must then be present."""
    return trace.coerce_to_scalar(value) if isinstance(value, ComputedCell) else value


def get_absence_mask(trace: Trace, value: Value) -> IrValue:
    """Return whether `value` is None, a missing cell, or computed from one."""
    if isinstance(value, Cell):
        return equal(value.kind, MISSING_KIND)
    if not trace.host.has_data and may_derive_from_data(value):
        return not_(trace.host.get_presence_mask(trace, value))
    return value is None


def may_derive_from_data(value: Value) -> TypeGuard[IrNode]:
    """Return whether `value` is a number that would be a `ComputedCell` if it came from data with gaps."""
    return isinstance(value, IrNode) and value.is_uniform and not value.is_boolean


def require_known_cell(trace: Trace, cell: Cell) -> None:
    """Check that `cell`, which the program tests, is not missing only because it is in a forecast row.

    The host ignores a failure if the model observes that column.
    """
    if trace.host.has_data_trait(trace, HAS_FORECAST_ROWS):
        is_forecast = trace.builder.load_entry("detail", cell.cell_index) > 0.0
        is_unknown = and_(equal(cell.kind, MISSING_KIND), is_forecast)
        message = "{cell}, but its value is tested here"
        trace.require_condition(not_(is_unknown), message, cell, code="unknown-covariate")
