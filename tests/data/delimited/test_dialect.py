"""Checks the detection of a file's delimiter, header and columns."""

import io

import numpy as np
import pytest

from planppl.data.reading import read_cells
from tests.data.sample_files import CLEAN_COLUMN_NAMES, CLEAN_ROWS, FILE_VARIANTS


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_each_file_variant_reads_as_the_clean_table(read_content, variant):
    table = read_content(FILE_VARIANTS[variant])
    assert (table.column_names, table.to_rows()) == (CLEAN_COLUMN_NAMES, CLEAN_ROWS)


def test_header_may_have_empty_or_numeric_names(read_content):
    assert read_content(",a,b\n0,x,y\n1,z,2\n").column_names == ("", "a", "b")
    assert read_content("country,2019,2020\nPeru,1,2\n").column_names == ("country", "2019", "2020")
    assert read_content("Title\ncountry,2019,2020\nPeru,1,2\n").column_names == ("country", "2019", "2020")
    assert read_content("day,10,20,50\nMonday,1,2,1\n").column_names == ("day", "10", "20", "50")
    assert read_content("a,b\n1,x;y\n2,x;y\n").to_rows() == [(1, "x;y"), (2, "x;y")]
    assert read_content("a,b\n1,x\n").column_names == ("a", "b")


def test_space_is_a_delimiter_only_if_all_rows_have_one_width(read_content):
    assert read_content("t y\n1 200\n2 300\n").to_rows() == [(1, 200), (2, 300)]
    assert read_content("mean flow\n1 200\n300\n").to_rows() == [(1200,), (300,)]


@pytest.mark.parametrize("delimiter", " ,")
def test_numpy_savetxt_output_round_trips(read_content, delimiter):
    values = np.random.default_rng(0).normal(size=(200, 2))
    file = io.StringIO()
    np.savetxt(file, values, delimiter=delimiter, header=f"x{delimiter}y")
    assert read_content(file.getvalue(), columns=["x", "y"]).values.tolist() == values.tolist()


def test_header_is_optional_for_bits_or_when_disabled(read_content, tmp_path):
    table = read_content("0,1\n1,\n")
    assert (table.column_names, table.to_rows()) == ((), [(0, 1), (1, None)])
    (tmp_path / "numbers.csv").write_text("5,6\n7,8\n")
    assert read_cells(tmp_path / "numbers.csv", header=False).to_rows() == [(5, 6), (7, 8)]
