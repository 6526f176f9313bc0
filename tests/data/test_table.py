"""Checks the selection of columns by name, and the splitting of a table into groups."""

import pytest

from planppl.diagnostics import Error
from tests.data.sample_files import CLEAN_CSV, CLEAN_ROWS


def test_column_names_match_exactly_or_else_ignoring_case(read_content):
    assert read_content(CLEAN_CSV, columns=["FLOW", "place"]).to_rows() == [
        (row[2], row[1]) for row in CLEAN_ROWS
    ]
    assert read_content("Units Sold,t\n1,2\n", columns="units_sold").to_rows() == [(1,)]
    assert read_content("y,Y\n1,2\n", columns="Y").to_rows() == [(2,)]
    with pytest.raises(Error, match="no column `depth`: the columns are `day`, `place`, `flow`"):
        read_content(CLEAN_CSV, columns=["depth"])
    with pytest.raises(Error, match="several columns"):
        read_content("y,y\n1,2\n", columns=["y"])


def test_split_by_column_preserves_order_columns_and_line_numbers(read_content):
    groups = read_content("id,y\nb,1\n7,2\nb,3\n0,4\n").split_by_column("ID")
    assert {key: table.to_rows() for key, table in groups.items()} == {
        "b": [("b", 1), ("b", 3)],
        "7": [(7, 2)],
        "0": [(0, 4)],
    }
    assert list(groups) == ["b", "7", "0"]
    assert groups["b"].line_numbers.tolist() == [2, 4]
    with pytest.raises(Error, match=r"data\.csv:3"):
        read_content("id,y\n1,1\n,2\n").split_by_column("id")


def test_group_keys_keep_their_spelling_in_the_file(read_content):
    keys = ["007", "7", "1.10", "1.1", "NA", "12345678901234567890", "12345678901234567891"]
    content = "id,y\n" + "".join(f"{key},1\n" for key in keys)
    groups = read_content(content, by="id").split_by_column("id")
    assert list(groups) == keys
    assert groups["007"].to_rows() == [(7, 1)]
