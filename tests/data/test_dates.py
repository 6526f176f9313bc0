"""Checks the parsing of dates against the module `datetime`, and the frequency of an index against pandas."""

import datetime
import random
import zoneinfo

import numpy as np
import pandas as pd
import pytest

from planppl.data.dates import AmbiguousDateError, DateParser
from planppl.data.loading import SourceLoader
from planppl.data.options import ReadOptions
from planppl.data.row_order import order_rows
from planppl.data.time_index import continue_index
from planppl.diagnostics import Error
from tests.fuzzing import FUZZ_CASE_COUNT, mutate_tokens

DAY_FORMATS = [
    *("%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m/%d/%y", "%d %b %Y"),
    *("%d-%b-%y", "%d%b%Y", "%B %d, %Y", "%a, %d %b %Y", "%Y年%m月%d日"),
]
CLOCK_FORMATS = ["", " %H:%M", " %H:%M:%S", " %I:%M:%S %p", " %H:%M:%S.%f", " %H:%M%z", " %H:%M:%S %z"]
ZONE = zoneinfo.ZoneInfo("Europe/Paris")
MOMENTS = [
    datetime.datetime(2023, 1, 25, tzinfo=ZONE) + datetime.timedelta(17.3 * n, 7, 250) for n in range(12)
]


def parse_seconds(texts, date_format=None):
    times = DateParser(date_format).parse_texts(texts)
    return None if times is None else (times[:, 0] / 1e6).tolist()


def compute_seconds(moment):
    return (moment if moment.tzinfo else moment.replace(tzinfo=datetime.UTC)).timestamp()


@pytest.mark.parametrize("day_format", DAY_FORMATS)
def test_each_format_matches_strptime_with_and_without_date_format(day_format):
    for date_format in (day_format + clock_format for clock_format in CLOCK_FORMATS):
        texts = [moment.strftime(date_format) for moment in MOMENTS]
        expected = [compute_seconds(datetime.datetime.strptime(text, date_format)) for text in texts]
        assert parse_seconds(texts) == pytest.approx(expected, abs=1e-6, rel=0), date_format
        assert parse_seconds(texts, date_format) == pytest.approx(expected, abs=1e-6, rel=0), date_format


@pytest.mark.parametrize("count", [1, 12])
@pytest.mark.parametrize(
    "format_moment",
    [
        datetime.datetime.isoformat,
        lambda moment: moment.astimezone(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        lambda moment: moment.astimezone(datetime.UTC).strftime("%Y%m%dT%H%M%S.%fZ"),
        lambda moment: moment.astimezone(datetime.UTC).strftime("%Y-%m-%d %H:%M:%S.%f UTC"),
        lambda moment: moment.strftime("%Y-%m-%d %H:%M:%S.%f %Z"),
        lambda moment: moment.strftime("%Y-%m-%d %H:%M:%S.%f Europe/Paris"),
        lambda moment: moment.isoformat() + "[Europe/Paris]",
    ],
)
def test_time_zones_give_the_same_instants(format_moment, count):
    expected = [moment.timestamp() for moment in MOMENTS[:count]]
    assert parse_seconds(list(map(format_moment, MOMENTS[:count]))) == pytest.approx(
        expected, abs=1e-6, rel=0
    )


@pytest.mark.parametrize(
    "texts",
    [
        "2020-01|2020-04",
        "2020/1|2020/4",
        "01/2020|04/2020",
        "2020M01|2020M04",
        "2020-M01|2020-M04",
        "2020Q1|2020Q2",
        "2020-Q1|2020 Q2",
        "Q1 2020|Q2 2020",
        "Jan 2020|April 2020",
        "2020 JAN|2020 APR",
        "Jan-20|Apr-20",
        "1.1.2020|1.4.2020",
        "January 1st, 2020|1st April 2020",
    ],
)
def test_month_or_quarter_is_its_first_day(texts):
    expected = [compute_seconds(datetime.datetime(2020, month, 1)) for month in (1, 4)]
    assert parse_seconds(texts.split("|")) == expected


@pytest.mark.parametrize(
    "texts",
    [
        "1.2.10|1.2.11",
        "1001-01|1001-02",
        "10-20|20-30",
        "May|June",
        "Jan-01|Jan-02",
        "10:30|11:00",
        "10.0.0.1|x",
    ],
)
def test_other_text_is_no_date(texts):
    assert parse_seconds(texts.split("|")) is None


@pytest.mark.parametrize("texts", ["01/02/2024|01/03/2024", "13/01/2024|14/01/2024|01/15/2024", "01-02-03"])
def test_undetermined_or_mixed_order_of_day_and_month_is_ambiguous(texts):
    with pytest.raises(AmbiguousDateError):
        parse_seconds(texts.split("|"))


def test_ambiguous_index_names_the_option_and_the_line(read_content):
    content = "day,y\n01/01/2024,1\n01/02/2024,2\n"
    with pytest.raises(Error, match=r"csv:3: .*--date-format '%d/%m/%Y'"):
        read_content(content)
    table = read_content(content, options=ReadOptions(date_format="%d/%m/%Y"))
    assert table.index.format_labels() == ["2024-01-01", "2024-02-01"]
    assert read_content(content, options=ReadOptions(index="none")).index is None
    with pytest.raises(Error, match="no column has dates in the format"):
        read_content("day,y\nx,1\n", options=ReadOptions(date_format="%d/%m/%Y"))


@pytest.mark.parametrize("options", [ReadOptions(index="day"), ReadOptions(date_format="%Y%m%d")])
def test_integer_dates_need_an_option(read_content, options):
    content = "y,day\n1,20240131\n2,20240201\n"
    assert read_content(content).index is None
    assert read_content(content, options=options).index.format_labels() == ["2024-01-31", "2024-02-01"]


def test_mutated_dates_parse_or_are_rejected_consistently():
    rng = random.Random(0)
    date_count = 0
    for _ in range(FUZZ_CASE_COUNT):
        date_format = rng.choice(DAY_FORMATS) + rng.choice(CLOCK_FORMATS)
        texts = [moment.strftime(date_format) for moment in MOMENTS[: rng.choice([1, 9])]]
        texts[0] = "".join(mutate_tokens(rng, texts[0], list("0123459:-/.+TZ QMé[")))
        try:
            times = DateParser(rng.choice([None, date_format])).parse_texts(texts)
        except AmbiguousDateError:
            continue
        if times is not None:
            date_count += 1
            assert times.shape == (len(texts), 2) and not (abs(times) > 3e17).any(), texts
    assert date_count > FUZZ_CASE_COUNT / 10


def load_index(dates):
    return SourceLoader(ReadOptions()).load_rows(pd.Series(np.ones(len(dates)), dates))


@pytest.mark.parametrize("zone", [None, "America/New_York"])
@pytest.mark.parametrize(
    "frequency",
    ["250ms", "15min", "h", "D", "B", "W", "2W-TUE", "MS", "ME", "BME", "BMS", "QS", "QE", "YS", "YE"],
)
def test_forecast_labels_match_pandas_despite_a_gap(frequency, zone):
    dates = pd.date_range("2023-02-24", periods=30, freq=frequency, tz=zone)
    table = order_rows(load_index(dates[:14].delete(3)), False)
    [warning] = table.warnings
    assert warning.code == "irregular-index" and "1 missing period" in warning.message
    assert list(map(pd.Timestamp, continue_index(table.index, 16).format_labels())) == list(dates[14:])


def test_irregular_times_give_no_warning_and_no_forecast_labels():
    table = order_rows(load_index(pd.to_datetime([0, 130, 170, 460, 1000], unit="ms")), False)
    assert table.warnings == () and continue_index(table.index, 2).format_labels() == [None, None]
