"""Checks missing markers, totals rows, and the headers of published files."""

import io

import pytest

from planppl.data.options import ReadOptions
from planppl.data.reading import stream_rows
from planppl.diagnostics import Error
from tests.data.sample_files import SingleByteReader, read_streamed_rows

SALES_ROWS = [f"2024-01-0{day},{10 * day + day % 3},{day / 4}\n" for day in range(1, 7)]
SALES_TOTALS = ",216,5.25\n"


@pytest.mark.parametrize("marker", [".", ":", "-", "***", "..", "\N{EM DASH}", "?"])
def test_punctuation_is_missing_only_among_numbers(read_content, marker):
    content = f"y,note\n1,a\n{marker},{marker}\n2,b\n"
    expected = [(1, "a"), (None, marker), (2, "b")]
    assert read_content(content).to_rows() == read_streamed_rows(SingleByteReader(content)) == expected


def test_stream_warns_if_a_marker_turns_out_to_be_text():
    batches = list(stream_rows(SingleByteReader("t,sign\n1,-\n2,+\n")))
    assert [warning.code for batch in batches for warning in batch.warnings] == ["assumed-missing"]


def test_option_missing_matches_numbers_and_texts(read_content):
    table = read_content("a,b\n-999.0,M\n1,-999\n2,Mx\n", options=ReadOptions(missing=("-999", "M")))
    assert table.to_rows() == [(None, None), (1, None), (2, "Mx")]


@pytest.mark.parametrize("label", ["", "Gesamt", "合計"])
@pytest.mark.parametrize("position", [0, 6])
def test_totals_row_is_an_error_at_its_line(read_content, label, position):
    content = "".join(
        ["day,units,price\n", *SALES_ROWS[:position], label + SALES_TOTALS, *SALES_ROWS[position:]]
    )
    for read in (
        lambda: read_content(content + ",,\n", columns=["units"]),
        lambda: read_streamed_rows(SingleByteReader(content)),
    ):
        with pytest.raises(Error, match="holds the total") as raised:
            read()
        assert raised.value.diagnostics[0].span.line == position + 2


def test_stream_withholds_a_possible_total_until_another_row_follows():
    content = "".join(["day,units,price\n", *SALES_ROWS, SALES_TOTALS])
    rows = []
    with pytest.raises(Error):
        for batch in stream_rows(io.BytesIO(content.encode())):
            rows += batch.to_rows()
    assert len(rows) == 6
    assert len(read_streamed_rows(SingleByteReader(content + ",1,1\n"))) == 8


@pytest.mark.parametrize(
    "rows",
    [
        [*SALES_ROWS, "2024-01-07" + SALES_TOTALS],
        [*SALES_ROWS, ",216,1\n"],
        [f"x,{2**power},{3 * 2**power}\n" for power in range(20)],
        ["x,0,0\n"] * 5 + ["x,1,1\n"] * 2,
    ],
)
def test_ordinary_last_row_is_not_a_total(read_content, rows):
    assert len(read_content("".join(["day,units,price\n", *rows]))) == len(rows)


@pytest.mark.parametrize(
    ("header", "expected_names"),
    [
        ("Price,Close,Volume\nTicker,A,A\nDate,,\n", ("Date", "Close", "Volume")),
        ("Price,Close,Close\nTicker,A,B\nDate,,\n", ("Date", "A", "B")),
        ("Ticker,A,B\nPrice,Open,Close\nDate,,\n", ("Date", "A_Open", "B_Close")),
        ("day,units,price\n,-,$\n", ("day", "units", "price")),
        ("# a, b\n" * 150 + "#\n# day,units,price\n", ("# day", "units", "price")),
        ("# Sales of a shop\n", ()),
    ],
)
def test_lines_above_the_rows_are_not_rows(read_content, header, expected_names):
    content = header + "".join(SALES_ROWS)
    table = read_content(content)
    assert (table.column_names, len(table)) == (expected_names, 6)
    assert read_streamed_rows(SingleByteReader(content)) == table.to_rows()


def test_aligned_columns_under_comments_have_no_names(read_content):
    content = (
        "# Means, by month, at a station\n" * 120
        + "#   decimal\n#   date  mean\n 2001  1  -9.5\n 2001  2  10.0\n"
    )
    expected = [(2001, 1, -9.5), (2001, 2, 10)]
    assert read_content(content).to_rows() == read_streamed_rows(SingleByteReader(content)) == expected


def test_stream_yields_the_rows_around_an_invalid_line():
    errors = []
    content = b"a,b\n" + b"1,2\n" * 9 + b"3\n4,5\n6,7,8\n9,9\n"
    rows = [
        row for batch in stream_rows(io.BytesIO(content), on_error=errors.append) for row in batch.to_rows()
    ]
    assert rows == [(1, 2)] * 9 + [(4, 5), (9, 9)]
    assert [error.diagnostics[0].span.line for error in errors] == [11, 13]
