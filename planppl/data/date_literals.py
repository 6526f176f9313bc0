"""Converts single dates to microseconds. The tracer uses this module, so it does not import NumPy."""

import math
import re
lazy from datetime import datetime, timedelta

_EPOCH_ORDINAL = 719_163  # of 1 January 1970
_ISO_PREFIX = re.compile(r"\d{4}-\d\d-\d\d(?:$|[T ]\d)")
_ISO_YEAR_OR_MONTH = re.compile(r"\d{4}(?:-\d\d)?")


def convert_datetime(moment: datetime) -> tuple[float, float]:
    """Return the instant of `moment` and its offset from UTC, in microseconds.

    Without a time zone, the instant is the local time, and the offset is NaN.
    """
    hours = 24 * (moment.toordinal() - _EPOCH_ORDINAL) + moment.hour
    local_time = ((hours * 60 + moment.minute) * 60 + moment.second) * 1_000_000 + moment.microsecond
    offset = moment.utcoffset()
    if offset is None:
        return float(local_time), math.nan
    offset_microseconds = offset // timedelta.resolution
    return float(local_time - offset_microseconds), float(offset_microseconds)


def try_parse_iso_date(text: str) -> tuple[float, float] | None:
    """Return `convert_datetime` of the ISO 8601 date or timestamp `text`, or None if it is neither."""
    try:
        return convert_datetime(datetime.fromisoformat(text)) if _ISO_PREFIX.match(text) else None
    except ValueError:
        return None


def try_parse_date_literal(text: str) -> tuple[float, float] | None:
    """Return `try_parse_iso_date(text)`, in which a year or a month also denotes its first day."""
    return try_parse_iso_date(f"{text}-01-01"[:10] if _ISO_YEAR_OR_MONTH.fullmatch(text) else text)
