"""Parses a column of texts as dates or timestamps, with NumPy and the module `datetime`.

A *times array* has shape (n, 2), in microseconds. A row holds the instant since 1970, or NaN for no date, and
the offset from UTC, or NaN if the text has no time zone. The instant is then the local time.

All the cells of a column share one format, so a cell such as `13/01/2024` determines the order of the day and
the month in the others.
"""

import contextlib
import math
import re
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime, time, timedelta, timezone, tzinfo
lazy import zoneinfo

import numpy as np

from planppl.data.date_literals import convert_datetime
from planppl.ir.prng import FloatArray

SAMPLE_SIZE = 4  # the first texts of a column, of which one must look like a date
MAX_INVALID_FRACTION = 0.1  # of the texts of a date column, beyond a single one
MIN_VECTORIZED_TEXTS = 8  # below this, the checks for NumPy's parser cost more than it saves
YEAR_MONTH_RANGE = range(1600, 2300)  # of years; outside it, a text such as 1001-01 is a code

_NO_TIME = (math.nan, math.nan)
_DATE_START = re.compile(
    r"\d{1,4}(?:[-/年]|\. ?\d+\. ?)\d|\d{4}[- ]?[MQW]\d|\d{8}T\d|Q\d\W*\d{4}|\d{4}\W(?:MONTH)"
    r"|(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\W+)?(?:\d\d?(?:st|nd|rd|th)?\W*)?(?:MONTH)[a-z]*\W*\d".replace(
        "MONTH", "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
    ),
    re.IGNORECASE,
)
_SEPARATORS = re.compile(
    r"(?<=\d)(?:st|nd|rd|th|-?m)(?![a-z])|[-/.,\s年月日]+|(?<=\d)(?=[a-z])|(?<=[a-z])(?=\d)"
)
_MONTH_ABBREVIATIONS = frozendict(
    (name, name[:3])
    for name in [
        "january",
        "february",
        "march",
        "april",
        "june",
        "july",
        "august",
        "sept",
        "september",
        "october",
        "november",
        "december",
    ]
)
_WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\W+")
_QUARTER = re.compile(r"(?:(\d{4}) )?q ([1-4])(?: (\d{4}))?")
_DOTTED_DATE = re.compile(r"\d+\. ?\d+\. ?\d{4}|\d\d\.\d\d\.\d\d")
_ISO_ZONE = re.compile(r"(?:Z|[-+]\d\d:\d\d)$")
_PLAIN_ISO_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d(?:[T ](?!24)\d\d:[\d:.]+(?:Z|[-+][\d:]+)?)?")
_CLOCK = re.compile(
    r"(?P<time>\d+:\d+(?::\d+(?:[.,]\d+)?)?) ?(?P<half>[AP]M)? ?(?:UTC|GMT)?"
    r"(?P<offset>Z|[-+]\d\d(?::?\d\d)?)? ?\[?(?P<zone>[A-Z][-+\w/]+)?\]?",
    re.IGNORECASE,
)
# The North American names of RFC 5322, and the European ones, as hours from UTC.
_ZONE_HOURS = frozendict(
    {"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
    | {"WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3}
)
# The formats of a day, in which a space stands for any separator. A column has one of `DAY_FORMATS`. The
# others cannot be confused, so they may be mixed.
DAY_FORMATS = (
    "%Y %m %d",
    "%d %m %Y",
    "%m %d %Y",
    "%d %m %y",
    "%m %d %y",
    "%y %m %d",
    "%Y %m",
    "%m %Y",
    "%b %y",
)
_NAMED_MONTH_FORMATS = ("%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y", "%b %Y", "%Y %b")


class AmbiguousDateError(Exception):
    """Reports that a column fits several formats, which give different dates for `text`."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.text = text


class DateParser:
    """Parses the successive batches of one column. It tries `date_format`, if given, before the others."""

    def __init__(self, date_format: str | None) -> None:
        self._date_format = date_format
        self.day_formats: Sequence[str] = DAY_FORMATS  # those that fit all the batches so far
        self.uses_date_format = False
        self.has_dates = False

    def parse_texts(self, texts: Sequence[str]) -> FloatArray | None:
        """Return the times array of `texts`, or None unless they are a column of dates.

        Raise `AmbiguousDateError` if the order of the day and the month is undetermined.
        """
        times = None
        sample = texts[:SAMPLE_SIZE]
        if (date_format := self._date_format) and (
            self.uses_date_format or any(_try_strptime(text, date_format) for text in sample)
        ):
            times = _parse_with_format(texts, date_format)
            self.uses_date_format = True
        elif self.has_dates or any(map(looks_like_date, sample)):
            times = _try_parse_iso_column(texts)
            if times is None:
                times = _combine_parts(*_split_clocks(texts), self._parse_days, _parse_clock)
        if times is None or not (
            self.has_dates or _is_mostly_valid(int(np.isnan(times[:, 0]).sum()), len(texts))
        ):
            return None
        self.has_dates = True
        return times

    def parse_text(self, text: str) -> tuple[float, float] | None:
        """Return the row of a times array for `text`, in a column that `has_dates`; None if it is no date."""
        if self._date_format is None and _PLAIN_ISO_TIMESTAMP.fullmatch(text):
            try:
                return convert_datetime(datetime.fromisoformat(text))
            except ValueError:
                return None
        try:
            times = self.parse_texts([text])
        except AmbiguousDateError:
            return None
        return None if times is None or math.isnan(times[0, 0]) else (times.item(0), times.item(1))

    def _parse_days(self, texts: Sequence[str]) -> list[datetime | None]:
        """Return the date of each of `texts`, in ISO 8601 or the format that fits the most."""
        days_by_text = {text: _try_parse_iso_day(text) for text in texts}
        fields_by_text = {
            text: _normalize_day(text)
            for text, day in days_by_text.items()
            if day is None and looks_like_date(text)
        }
        days_by_text |= {text: _try_parse_named_day(fields) for text, fields in fields_by_text.items()}
        remaining = [text for text in fields_by_text if days_by_text[text] is None]
        if not remaining:
            return list(map(days_by_text.get, texts))
        fields = [fields_by_text[text] for text in remaining]
        readings = {
            day_format: [_try_parse_day(text, day_format) for text in fields]
            for day_format in self._select_day_formats(remaining, fields)
        }
        if readings:
            best_days = min(readings.values(), key=lambda days: days.count(None))
            for days in readings.values():
                _reject_conflicting_days(remaining, best_days, days)
            self.day_formats = [day_format for day_format, days in readings.items() if days == best_days]
            days_by_text.update(zip(remaining, best_days, strict=True))
        return list(map(days_by_text.get, texts))

    def _select_day_formats(self, texts: Sequence[str], fields: Sequence[str]) -> list[str]:
        """Return the formats that fit one of the first `texts`, whose normalized forms are `fields`."""
        excluded: set[str] = set()
        if "-" not in texts[0]:  # a two-digit year comes first only in the style of ISO 8601
            excluded.add("%y %m %d")
        if _DOTTED_DATE.fullmatch(texts[0]):  # the locales that write dots put the day first
            excluded |= {"%m %d %Y", "%m %d %y"}
        elif re.fullmatch(r"[\d.]+", texts[0]):  # such as the version number 1.2.10
            excluded |= {"%d %m %y", "%m %d %y"}
        if len({text[:3] for text in fields[:SAMPLE_SIZE]}) < len(fields[:SAMPLE_SIZE]):
            excluded.add("%b %y")  # in Jan-01, Jan-02, the number is a day
        return [
            day_format
            for day_format in self.day_formats
            if day_format not in excluded
            and any(_try_parse_day(text, day_format) for text in fields[:SAMPLE_SIZE])
        ]


def looks_like_date(text: str) -> bool:
    """Return whether `text` starts as every supported date does, and as little other text does."""
    return _DATE_START.match(text) is not None


def _reject_conflicting_days(
    texts: Sequence[str], best_days: list[datetime | None], other_days: list[datetime | None]
) -> None:
    """Raise `AmbiguousDateError` if `other_days` is as valid but differs, or fills a gap of `best_days`."""
    is_tied = other_days.count(None) == best_days.count(None)
    for text, best_day, other_day in zip(texts, best_days, other_days, strict=True):
        if other_day is not None and other_day != best_day and (is_tied or best_day is None):
            raise AmbiguousDateError(text)


def _is_mostly_valid(invalid_count: int, total_count: int) -> bool:
    return 2 * invalid_count < total_count and invalid_count <= max(1, MAX_INVALID_FRACTION * total_count)


def _try_parse_iso_column(texts: Sequence[str]) -> FloatArray | None:
    """Parse `texts` with NumPy, if all are ISO 8601 dates or timestamps whose zones have one length."""
    if len(texts) < MIN_VECTORIZED_TEXTS:
        return None
    times = np.full((len(texts), 2), np.nan)
    if zone := _ISO_ZONE.search(texts[0]):
        zone_length = len(zone[0])
        zones = [text[-zone_length:] for text in texts]
        offsets = {}
        for name in set(zones):
            if not _ISO_ZONE.fullmatch(name) or (clock := _parse_clock("00:00" + name)) is None:
                return None
            offsets[name] = convert_datetime(datetime.combine(datetime.min, clock))[1]
        times[:, 1] = list(map(offsets.get, zones))
        texts = [text[:-zone_length] for text in texts]
    # NumPy also accepts words, bare years and further zones, which these checks exclude.
    joined = "".join(texts)
    if (
        joined.encode(errors="replace").translate(None, b"0123456789-:T .")
        or joined.count("-") != 2 * len(texts)
        or min(map(len, texts)) < len("2024-01-01")
        or {text[4] + text[7] for text in texts} != {"--"}
    ):
        return None
    try:
        times[:, 0] = np.array(texts, "datetime64[us]").astype(np.int64)
    except ValueError:
        return None
    if zone:
        times[:, 0] -= times[:, 1]
    return times


def _split_clocks(texts: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split each of `texts` two characters before its first colon, into a day and a time of day."""
    offsets = [max(text.find(":") - 2, 0) or len(text) for text in texts]
    days = [text[:offset] for text, offset in zip(texts, offsets, strict=True)]
    return days, [text[offset:] for text, offset in zip(texts, offsets, strict=True)]


def _combine_parts(
    days: Sequence[str],
    clocks: Sequence[str],
    parse_days: Callable[[Sequence[str]], list[datetime | None]],
    parse_clock: Callable[[str], time | None],
) -> FloatArray:
    """Return the times array of the pairs of `days` and `clocks`. Each distinct part is parsed once."""
    day_codes = {text: code for code, text in enumerate(dict.fromkeys(days))}
    clock_codes = {text: code for code, text in enumerate(dict.fromkeys(clocks))}
    parsed_days = parse_days([text.rstrip(" T,") for text in day_codes])
    parsed_clocks = list(map(parse_clock, clock_codes))
    day_indices = list(map(day_codes.__getitem__, days))
    clock_indices = list(map(clock_codes.__getitem__, clocks))
    zones = {clock.tzinfo for clock in parsed_clocks if clock is not None}
    if not all(zone is None or isinstance(zone, timezone) for zone in zones):  # the day affects the offset
        pairs = zip(
            map(parsed_days.__getitem__, day_indices),
            map(parsed_clocks.__getitem__, clock_indices),
            strict=True,
        )
        return _build_times(
            None if day is None or clock is None else datetime.combine(day, clock) for day, clock in pairs
        )
    epoch = datetime(1970, 1, 1)
    day_times = _build_times(parsed_days)[day_indices]
    clock_times = _build_times(
        None if clock is None else datetime.combine(epoch, clock) for clock in parsed_clocks
    )
    times = clock_times[clock_indices]
    times[:, 0] += day_times[:, 0]
    utc_offsets = np.fmax(times[:, 1], day_times[:, 1])  # a compact timestamp has no colon, so it is a day
    times[:, 1] = utc_offsets
    return times


def _build_times(moments: Iterable[datetime | None]) -> FloatArray:
    rows = [_NO_TIME if moment is None else convert_datetime(moment) for moment in moments]
    return np.array(rows, float).reshape(-1, 2)


def _parse_with_format(texts: Sequence[str], date_format: str) -> FloatArray:
    """Return the times array of `texts` in `date_format`, by parts if that ends with its time of day."""
    parts = re.fullmatch(r"(?P<day>[^:]*?)[ T,]+(?P<clock>%[HI]:(?:%[MSfpz]|[^%])*)", date_format)
    if parts is None:
        return _build_times(_try_strptime(text, date_format) for text in texts)

    def parse_days(days: Sequence[str]) -> list[datetime | None]:
        return [_try_strptime(day, parts["day"]) for day in days]

    def parse_clock(clock: str) -> time | None:
        moment = _try_strptime(clock.lstrip(" T"), parts["clock"])
        return None if moment is None else moment.timetz()

    return _combine_parts(*_split_clocks(texts), parse_days, parse_clock)


def _try_strptime(text: str, date_format: str) -> datetime | None:
    try:
        return datetime.strptime(text, date_format)
    except ValueError, re.PatternError:  # the second is for a repeated directive
        return None


def _try_parse_iso_day(text: str) -> datetime | None:
    with contextlib.suppress(ValueError):
        if re.fullmatch(r"\d{4}-\d\d-\d\d(?:T\d+Z?)?|\d{8}T[\d.]+(?:Z|[-+]\d+)?|\d{4}-W\d\d(?:-\d)?", text):
            return datetime.fromisoformat(text)
    return None


def _normalize_day(text: str) -> str:
    """Return the fields of the day `text`, separated by spaces. A quarter becomes its first month."""
    fields = " ".join(_SEPARATORS.sub(" ", _WEEKDAY.sub("", text.lower())).split())
    if quarter := _QUARTER.fullmatch(fields):
        return f"{quarter[1] or quarter[3]} {3 * int(quarter[2]) - 2}"
    return " ".join(_MONTH_ABBREVIATIONS.get(field, field) for field in fields.split())


def _try_parse_named_day(fields: str) -> datetime | None:
    """Return the day of the normalized `fields`, if they have the name of a month."""
    if fields.replace(" ", "").isdigit():
        return None
    return next(
        filter(None, (_try_parse_day(fields, day_format) for day_format in _NAMED_MONTH_FORMATS)), None
    )


def _try_parse_day(fields: str, day_format: str) -> datetime | None:
    day = _try_strptime(fields, day_format) if fields.count(" ") == day_format.count(" ") else None
    is_code = day is not None and day_format in ("%Y %m", "%m %Y") and day.year not in YEAR_MONTH_RANGE
    return None if is_code else day


def _parse_clock(text: str) -> time | None:
    """Return the time of day in `text` with its zone, midnight if `text` is empty, or None if invalid."""
    text = text.lstrip(" T") or "00:00"
    with contextlib.suppress(ValueError):
        return time.fromisoformat(text) if not text.startswith("24") else None
    match = _CLOCK.fullmatch(text)
    if match is None:
        return None
    try:
        digits = "0" * (match["time"][1] == ":") + match["time"]
        clock = time.fromisoformat(digits + (match["offset"] or "").upper())
        if half := match["half"]:
            clock = clock.replace(hour=clock.hour % 12 + 12 * (half.upper() == "PM"))
        if clock.tzinfo is None and (match["zone"] or text.endswith(("UTC", "GMT"))):
            clock = clock.replace(tzinfo=find_zone(match["zone"]) if match["zone"] else UTC)
    except ValueError, LookupError, OSError:
        return None
    return clock


def find_zone(name: str) -> tzinfo:
    """Return the time zone `name`, an abbreviation or an IANA key. Raise `LookupError` if it is unknown."""
    return timezone(timedelta(hours=_ZONE_HOURS[name])) if name in _ZONE_HOURS else zoneinfo.ZoneInfo(name)
