"""Implements the differences, the comparisons and the attributes of date cells, as arithmetic in a step.

The tables `detail` and `utc_offset` hold a date's instant and its offset from UTC, in microseconds.
"""

from planppl.data.cell_kinds import (
    AMBIGUOUS_DATE_KIND,
    DATE_KIND,
    HAS_DATES,
    MICROSECONDS_PER_DAY,
    MICROSECONDS_PER_SECOND,
    MISSING_KIND,
)
from planppl.ir.dataflow import IrValue, and_, apply_operation, div, equal, floor, not_, or_, select
from planppl.ir.operations import Opcode
from planppl.tracer.core.errors import ProgramError
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.values import Cell, ComputedCell, Value
lazy from planppl.data.date_literals import try_parse_date_literal

DATE_ATTRIBUTES = ("year", "month", "day", "weekday", "hour", "minute", "second", "day_of_year")

_DAYS_FROM_MARCH_OF_YEAR_0 = 719_468  # to 1970-01-01
_DAYS_PER_400_YEARS = 146_097
_THURSDAY = 3  # the weekday of 1970-01-01
_DATE_NEEDED_MESSAGE = "{cell}, but a date is needed here"


def are_dates(trace: Trace, *operands: Value) -> bool:
    """Return whether `operands` are a cell and a string, or cells of which one is a date.

    Where the data has dates, this specializes the step on the kinds of the cells.
    """
    cells = [
        operand for operand in operands if isinstance(operand, Cell) and not isinstance(operand, ComputedCell)
    ]
    if not cells or len(cells) + sum(isinstance(operand, str) for operand in operands) < len(operands):
        return False
    if len(cells) < len(operands):
        return True
    has_date = or_(*(cell.kind <= DATE_KIND for cell in cells))
    return trace.host.has_data_trait(trace, HAS_DATES) and bool(trace.specialize_on(has_date))


def subtract_dates(trace: Trace, left: Value, right: Value) -> IrValue:
    """Return `left - right` in seconds, and check that each is a date cell or an ISO 8601 string."""
    for operand in left, right:
        if isinstance(operand, Cell):
            trace.require_condition(
                equal(operand.kind, DATE_KIND), _DATE_NEEDED_MESSAGE, operand, code="bad-cell"
            )
        elif try_parse_date_literal(str(operand)) is None:
            message = f'a string here must be an ISO 8601 date, such as "2024-01-31", got "{operand}"'
            raise ProgramError(message, "type-error")
    microseconds, is_comparable = _compute_difference(trace, left, right)
    message = "{cell}, and only one of the two times has a time zone here"
    cell = left if isinstance(left, Cell) else right
    assert isinstance(cell, Cell)
    trace.require_condition(is_comparable, message, cell, code="bad-cell")
    return div(microseconds, MICROSECONDS_PER_SECOND)


def compare_dates_equal(trace: Trace, cell: Cell, other: Cell | str) -> IrValue:
    """Return whether `cell` is a date, and denotes the same time as `other`."""
    is_date = equal(cell.kind, DATE_KIND)
    if isinstance(other, str) and try_parse_date_literal(other) is None:
        return False
    if not trace.host.has_data_trait(trace, HAS_DATES):
        return False
    if isinstance(other, Cell):
        is_date = and_(is_date, equal(other.kind, DATE_KIND))
    else:
        is_ambiguous = equal(cell.kind, AMBIGUOUS_DATE_KIND)
        trace.require_condition(not_(is_ambiguous), _DATE_NEEDED_MESSAGE, cell, code="bad-cell")
    microseconds, is_comparable = _compute_difference(trace, cell, other)
    return and_(is_date, is_comparable, equal(microseconds, 0.0))


def _compute_difference(trace: Trace, left: Value, right: Value) -> tuple[IrValue, IrValue]:
    """Return `left - right` in microseconds, and whether both or neither have a time zone.

    A string with no time zone is in that of the cell.
    """
    (left_instant, left_offset), (right_instant, right_offset) = (
        _load_time(trace, left),
        _load_time(trace, right),
    )
    difference = left_instant - right_instant
    left_has_zone, right_has_zone = equal(left_offset, left_offset), equal(right_offset, right_offset)
    if right_has_zone is False:
        return difference + select(left_has_zone, left_offset, 0.0), True
    if left_has_zone is False:
        return difference - select(right_has_zone, right_offset, 0.0), True
    return difference, equal(left_has_zone, right_has_zone)


def _load_time(trace: Trace, date: Value) -> tuple[IrValue, IrValue]:
    """Return the instant of `date`, a cell or a valid string, and its offset from UTC or else NaN."""
    if isinstance(date, Cell):
        load = trace.builder.load_entry
        return load("detail", date.cell_index), load("utc_offset", date.cell_index)
    time = try_parse_date_literal(str(date))
    assert time is not None
    return time


def is_date_attribute(trace: Trace, cell: Cell, name: str) -> bool:
    """Return whether `cell.name` is the attribute of a date, or of a missing one, rather than a column."""
    return (
        name in DATE_ATTRIBUTES
        and trace.host.has_data_trait(trace, HAS_DATES)
        and bool(trace.specialize_on(or_(cell.kind <= DATE_KIND, equal(cell.kind, MISSING_KIND))))
    )


def compute_date_attribute(trace: Trace, name: str, cell: Cell) -> IrValue:
    """Return the attribute `name` of the date `cell`, in its own time zone."""
    trace.require_condition(equal(cell.kind, DATE_KIND), _DATE_NEEDED_MESSAGE, cell, code="bad-cell")
    instant, offset = _load_time(trace, cell)
    local_time = instant + select(equal(offset, offset), offset, 0.0)
    microseconds = _modulo(local_time, MICROSECONDS_PER_DAY)
    day_count = floor(div(local_time - microseconds, MICROSECONDS_PER_DAY) + 0.5)
    match name:
        case "weekday":
            return _modulo(day_count + _THURSDAY, 7)
        case "hour":
            return _divide(microseconds, 3600 * MICROSECONDS_PER_SECOND)
        case "minute":
            return _modulo(_divide(microseconds, 60 * MICROSECONDS_PER_SECOND), 60)
        case "second":
            return _modulo(_divide(microseconds, MICROSECONDS_PER_SECOND), 60)
    return _compute_calendar_fields(day_count)[name]


def _compute_calendar_fields(day_count: IrValue) -> dict[str, IrValue]:
    """Return the Gregorian fields of the day `day_count` after 1970-01-01.

    The computation uses years that start in March, so that a leap day is the last of its year.
    """
    days = day_count + _DAYS_FROM_MARCH_OF_YEAR_0
    century = _divide(4 * days + 3, _DAYS_PER_400_YEARS)
    day_of_century = days - _divide(century * _DAYS_PER_400_YEARS, 4)
    year_of_century = _divide(4 * day_of_century + 3, 1461)
    days_from_march = day_of_century - _divide(year_of_century * 1461, 4)
    months_from_march = _divide(5 * days_from_march + 2, 153)  # five months from March have 153 days
    is_next_year = months_from_march >= 10
    year = 100 * century + year_of_century
    is_leap = equal(_modulo(select(equal(year_of_century, 0), century, year_of_century), 4), 0)
    return {
        "year": year + select(is_next_year, 1.0, 0.0),
        "month": months_from_march + select(is_next_year, -9.0, 3.0),
        "day": days_from_march - _divide(153 * months_from_march + 2, 5) + 1,
        "day_of_year": days_from_march + select(is_next_year, -305.0, select(is_leap, 61.0, 60.0)),
    }


def _divide(dividend: IrValue, divisor: float) -> IrValue:
    """Return the floor of the quotient of two integers. The half makes it robust to a rounded reciprocal."""
    return floor(div(dividend + 0.5, divisor))


def _modulo(dividend: IrValue, divisor: float) -> IrValue:
    return apply_operation(Opcode.MOD, dividend, divisor)
