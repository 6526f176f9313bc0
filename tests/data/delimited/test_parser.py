"""Checks that rows are split correctly, and that malformed input gets an error with its line."""

import csv
import gzip
import io
import random

import pytest

from planppl.data.formats import text
from planppl.diagnostics import Error
from tests.data.sample_files import CLEAN_CSV, read_streamed_rows


def test_line_of_delimiters_is_padding_only_at_the_end_of_a_file(read_content):
    content = 'a,b\n,\n1,2\nNA,\n,\n"",""\n\n , \n'
    assert read_content(content).to_rows() == [(None, None), (1, 2), (None, None)]
    assert read_streamed_rows(io.BytesIO(content.encode())) == [(None, None), (1, 2), *[(None, None)] * 4]
    assert read_content('a,b\n1,"x\n,"\n,\n').to_rows() == [(1, "x\n,")]


@pytest.mark.parametrize(
    ("content", "expected_line", "expected_message"),
    [
        ("t,y\n1,0.4\n2,0,9\n3,1.1\n", 3, "3 cells"),
        ("t,y\n1,0,4\n2,0,9\n3,1,1\n", 2, "decimals with a point"),
        ("t,y\nx,0,4\nx,0,9\nx,1,1\n", 2, "decimals with a point"),
        ("t,y,z\n1,2,3\n1,0,4,\n", 3, "4 cells"),
        ("Title\n\nt,y\n1,2\n\n3\n4,5\n", 6, "1 cell,"),
        ("t,y\n" + "1,2\n" * 500 + "3\n", 502, "1 cell,"),
        ('t,y\n1,"a\nb"\n2,"open\n3,4\n', 4, "never closed"),
        ('t,y\n1,"a"b\n', 2, "closing quote"),
        ("t,y,\n" + "1,2,\n" * 200 + "1,2,3\n", 202, "no name"),
        ("1.5,2\n3,4\n", 1, "header"),
        ("2024-01-01,5\n2024-01-02,6\n", 1, "header"),
        ("north,1120\nsouth,810\n", 1, "header"),
        ("t,y\n1,2\n2,4\nAverage,3\n", 4, "holds the mean"),
        ("t,y\n1,2\n2,4\n,\nTotal,6\nCount,2\n\n", 5, "holds the total"),
        ("\n\n", 0, "no table"),
        (b"PK\x03\x04\x00\x00", 0, "CSV"),
        (gzip.compress(CLEAN_CSV.encode())[:-12], 0, "cannot read"),
    ],
)
def test_malformed_file_raises_error_at_its_line(read_content, content, expected_line, expected_message):
    with pytest.raises(Error, match=expected_message) as raised:
        read_content(content)
    assert raised.value.diagnostics[0].span.line == expected_line


@pytest.mark.parametrize("seed", range(30))
def test_csv_writer_output_round_trips(read_content, monkeypatch, seed):
    monkeypatch.setattr(text, "CHUNK_SIZE", 4000)
    rng = random.Random(seed)
    column_count = rng.randint(1, 3)
    non_numeric_probability = rng.choice([0, 0.002, 0.3])

    def generate_cell():
        if rng.random() < non_numeric_probability:
            return rng.choice([None, "a,b", 'say "hi"', "two\n\nlines", "x;y", "é"])
        return rng.choice([rng.randint(-99, 99), rng.gauss(0, 1), rng.gauss(0, 1e30)])

    rows = [(0.5,) * column_count]
    rows += [tuple(generate_cell() for _ in range(column_count)) for _ in range(1500)]
    file = io.StringIO()
    csv.writer(file, delimiter=rng.choice(",;\t")).writerows([list("abc")[:column_count], *rows])
    assert read_content(file.getvalue()).to_rows() == rows
    assert read_streamed_rows(io.BytesIO(file.getvalue().encode())) == rows
