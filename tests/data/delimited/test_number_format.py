"""Checks how cells are classified as numbers, missing values or text."""

import math

import pytest

from planppl.data.delimited.number_format import explain_ambiguous_numeral
from planppl.diagnostics import Error
from tests.data.sample_files import SingleByteReader, read_streamed_rows


@pytest.mark.parametrize(
    ("content", "expected_cells"),
    [
        ("y\n1\n\n\n2\n\n", [1, None, None, 2]),
        ('y\n""\n1\nNA\n', [None, 1, None]),
        ("y\n1,5\n2,25\n1,234\n", [1.5, 2.25, 1.234]),
        ("y\n1,5\n2\n3\n", [1.5, 2, 3]),
        ('y\n"1,234"\n"1,234.5"\n"1,234,567"\n', [1234, 1234.5, 1234567]),
        ('y\n"1,234"\n"1,234,567"\n', [1234, 1234567]),
        ("River flows\n\ny\n1\n2\n", [1, 2]),
        ("Flows of the Nile\ny\n1\n2\n", [1, 2]),
        ("y\nbroken\n1\n", ["broken", 1]),
        ("y\nrain\nsun\n", ["rain", "sun"]),
        ("y\nTrue\nFALSE\n-inf\n", [1, 0, -math.inf]),
        (
            "y\n2020_01\n1.2.3\n1e\n-\n0x1F\n192.168.100.200\n",
            ["2020_01", "1.2.3", "1e", "-", "0x1F", "192.168.100.200"],
        ),
        ('y\n"two\nlines"\n1\n', ["two\nlines", 1]),
        ("sep=,\ny\n1\n", [1]),
        ("y\n", []),
    ],
)
def test_single_column_cells_are_parsed(read_content, content, expected_cells):
    table = read_content(content)
    assert (table.column_names, table.to_rows()) == (("y",), [(cell,) for cell in expected_cells])


@pytest.mark.parametrize(
    ("content", "expected_text"),
    [
        ("y\n1,234\n", "1,234"),
        ('t,y\n0.5,"1,234"\n', "1,234"),
        ("t;y\n1;1,234\n", "1,234"),
        ("t;y\n0,5;1.234\n", "1.234"),
        ("t;y\n" + "1;999\n2;1.234\n" * 60, "1.234"),
        ("y\n0.5\n2,3\n", "2,3"),
    ],
)
def test_ambiguous_numeral_is_text_with_an_explanation(read_content, content, expected_text):
    assert read_content(content).to_rows()[-1][-1] == expected_text
    assert "decimals or thousands" in explain_ambiguous_numeral(expected_text)


def test_stream_raises_if_decimal_comma_follows_assumed_decimal_point():
    with pytest.raises(Error, match="decimal commas begin"):
        read_streamed_rows(SingleByteReader("t;y\n1;1.234\n2;0,5\n"))
