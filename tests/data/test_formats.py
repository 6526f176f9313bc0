"""Checks JSON Lines, Parquet and Excel files, their limits, other formats, and decoding."""

import bz2
import datetime
import gzip
import io
import json
import pickle
import random
import sys
import types
import zipfile

import pytest
lazy import openpyxl
lazy import pyarrow
lazy import pyarrow.parquet

from planppl.data.formats import excel, limits
from planppl.data.options import ReadOptions
from planppl.data.reading import read_table, stream_rows
from planppl.data.stream_heap import StreamHeap
from planppl.diagnostics import Error
from tests.data.sample_files import CLEAN_COLUMN_NAMES, CLEAN_CSV, CLEAN_ROWS, SingleByteReader
from tests.fuzzing import FUZZ_CASE_COUNT, mutate_tokens

RECORDS = [dict(zip(CLEAN_COLUMN_NAMES, row, strict=True)) for row in CLEAN_ROWS]
DATED_ROWS = [(datetime.date.fromisoformat(day), *cells) for day, *cells in CLEAN_ROWS]
JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
JSONL = ReadOptions(input_format="jsonl")


def encode_workbook(*sheets):
    workbook = openpyxl.Workbook()
    for cells in sheets:
        sheet = workbook.create_sheet()
        for row in cells:
            sheet.append(row)
    workbook.remove(workbook.worksheets[0])
    file = io.BytesIO()
    workbook.save(file)
    return file.getvalue()


def encode_parquet(table):
    file = io.BytesIO()
    pyarrow.parquet.write_table(table, file, compression="zstd")
    return file.getvalue()


def read_heap_rows(table):
    heap = StreamHeap()
    return heap.to_python(heap.add_data(table))


@pytest.mark.parametrize(
    ("file_name", "encode"),
    [
        ("a.JSONL", JSON_LINES.encode),
        ("a.ndjson.gz", lambda: gzip.compress(JSON_LINES.replace("null", "NaN").encode())),
        ("a.jsonl", lambda: ("\n" + JSON_LINES.replace(', "flow": null', "")).encode("utf-8-sig")),
        (
            "a.xlsx",
            lambda: encode_workbook(
                [["Notes"]], [["Flows"], [], CLEAN_COLUMN_NAMES, DATED_ROWS[0], [], *DATED_ROWS[1:]]
            ),
        ),
        (
            "a.parquet",
            lambda: encode_parquet(pyarrow.table(list(zip(*DATED_ROWS, strict=True)), CLEAN_COLUMN_NAMES)),
        ),
    ],
)
def test_each_format_reads_as_the_clean_table(tmp_path, file_name, encode):
    (tmp_path / file_name).write_bytes(encode())
    table = read_table(tmp_path / file_name)
    assert (table.column_names, table.to_rows()) == (CLEAN_COLUMN_NAMES, CLEAN_ROWS)
    assert table.index.format_labels() == [row[0] for row in CLEAN_ROWS]


def test_list_cells_reach_the_heap_from_files_and_streams(read_content):
    records = [
        {"t": 1, "scan": [[1, 2], [3, None]]},
        {"t": 2, "scan": []},
        {"t": 3, "scan": [{"x": 1, "id": "a"}, 4]},
    ]
    content = "".join(json.dumps(record) + "\n" for record in records)
    assert read_heap_rows(read_content(content, options=JSONL)) == records
    assert [
        *read_heap_rows(batch) for batch in stream_rows(SingleByteReader(content), options=JSONL)
    ] == records
    assert read_heap_rows(read_content(encode_parquet(pyarrow.Table.from_pylist(records[:2])))) == records[:2]


def test_error_in_a_workbook_has_the_row_number_of_its_sheet(read_content):
    rows = [[], [None, "name", "y"], [None, "a\nb", 1.234], [None, "c", 2], [None, "Total", 3.234]]
    with pytest.raises(Error, match="csv:5: this row holds the total"):
        read_content(encode_workbook(rows))


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", r"\.xls"),
        (b"ARROW1\0\0", "Feather"),
        (b"SQLite format 3\0", "SQLite"),
        (pickle.dumps([1]), "pickle"),
        (bz2.compress(b"y\n1\n"), "bzip2"),
        (b"<!DOCTYPE html>\n<html>", "HTML"),
        (json.dumps(RECORDS, indent=1).encode(), "JSON"),
        (b"PAR1\x15\0broken", "Parquet"),
    ],
)
def test_other_format_is_named_with_no_other_output(read_content, capfd, content, expected_message):
    with pytest.raises(Error, match=expected_message):
        read_content(content)
    assert capfd.readouterr() == ("", "")


def test_small_file_that_expands_beyond_a_limit_is_rejected(read_content, monkeypatch, capfd):
    distant_cell = encode_workbook([["y"], [1], [2]])
    source, file = zipfile.ZipFile(io.BytesIO(distant_cell)), io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name in source.namelist():
            archive.writestr(name, source.read(name).replace(b'r="A3"', b'r="XFD1048576"'))
    with pytest.raises(Error, match=f"limited to {excel.MAX_WORKER_BYTES >> 30} GiB"):
        read_content(file.getvalue())
    monkeypatch.setattr(limits, "MAX_TABLE_CELLS", 1000)
    with pytest.raises(Error, match="limited to 1,000 cells"):
        read_content(encode_parquet(pyarrow.table({"scan": [[0] * 2000]})))
    with pytest.raises(Error, match="limited to 1,000 cells"):
        read_content("".join(f'{{"key{number}": 1}}\n' for number in range(100)), options=JSONL)
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 2**14)
    with pytest.raises(Error, match="after decompression"):
        read_content(distant_cell)
    assert capfd.readouterr() == ("", "")


def test_mutated_json_lines_return_rows_or_raise_a_diagnostic(read_content):
    rng = random.Random(2)
    codes = set()
    for _ in range(FUZZ_CASE_COUNT):
        content = "".join(mutate_tokens(rng, JSON_LINES + '{"flow": [[1], {}]}\n', list('{}[]",:\n1.e-\\')))
        try:
            table = read_content(content, options=JSONL)
            assert len(read_heap_rows(table)) == len(table)
            codes.add("read")
        except Error as error:
            codes.add(error.diagnostics[0].code)
    assert codes >= {"read", "bad-table"}


def test_undecodable_bytes_are_an_error_whatever_is_installed(read_content, monkeypatch, caplog):
    detector = types.SimpleNamespace(detect=lambda data: {"encoding": "shift_jis"})
    monkeypatch.setattr(
        sys.modules.get("bs4.dammit") or __import__("bs4.dammit").dammit, "chardet_module", detector
    )
    content = CLEAN_CSV.replace("Zürich", "広島").encode("shift_jis")
    with pytest.raises(Error, match="--encoding"):
        read_content(content)
    with pytest.raises(Error, match="not in the encoding `utf-8`"):
        read_content(content, options=ReadOptions(encoding="utf-8"))
    assert not caplog.records
    assert read_content(content, options=ReadOptions(encoding="shift_jis")).get_cell(0, 1) == "広島"


def test_stream_takes_any_named_encoding():
    batches = stream_rows(
        SingleByteReader(CLEAN_CSV.encode("utf-16")), options=ReadOptions(encoding="utf-16")
    )
    assert [*batch.to_rows() for batch in batches] == CLEAN_ROWS


def test_composed_and_decomposed_accents_are_one_group(read_content):
    assert list(read_content("shop,y\nZürich,1\nZu\u0308rich,2\n", by="shop").split_by_column("shop")) == [
        "Zürich"
    ]
