"""Checks streamed reading, the size limits, and robustness against corrupted files."""

import collections
import gzip
import io
import os
import random
import threading

import pytest

from planppl.data.delimited.number_format import explain_ambiguous_numeral
from planppl.data.formats import limits
from planppl.data.reading import read_table, stream_rows
from planppl.data.stream_heap import StreamHeap
from planppl.diagnostics import Error
from tests.data.sample_files import (
    CLEAN_ROWS,
    FILE_VARIANTS,
    SingleByteReader,
    encode_content,
    read_streamed_rows,
)
from tests.fuzzing import FUZZ_CASE_COUNT, mutate_tokens

MUTATION_BYTES = [*b",;\t|\"'\n\r .-+e019#\0\xff\xc3\x1f\xa0"]


@pytest.mark.parametrize("variant", [variant for variant in FILE_VARIANTS if "UTF-16" not in variant])
def test_each_file_variant_streams_as_the_clean_table(variant):
    content = FILE_VARIANTS[variant]
    assert read_streamed_rows(io.BytesIO(encode_content(content))) == CLEAN_ROWS
    assert read_streamed_rows(SingleByteReader(content)) == CLEAN_ROWS


def test_utf_16_stream_is_rejected():
    with pytest.raises(Error, match="UTF-8"):
        read_streamed_rows(io.BytesIO(FILE_VARIANTS["UTF-16"]))


def test_stream_yields_each_row_before_the_next_arrives():
    read_descriptor, write_descriptor = os.pipe()
    timeout = threading.Timer(20, os.close, [write_descriptor])
    timeout.start()
    with open(read_descriptor, "rb") as file:
        batches = stream_rows(file)
        for data, expected in [(b"y\n1.5\n", [(1.5,)]), (b"\n2\n", [(None,), (2.0,)])]:
            os.write(write_descriptor, data)
            assert next(batches).to_rows() == expected
        assert timeout.is_alive()
    timeout.cancel()
    os.close(write_descriptor)


def test_input_above_a_size_limit_is_rejected(read_content, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 2**20)
    monkeypatch.setattr(limits, "MAX_TABLE_CELLS", 1000)
    with pytest.raises(Error, match="limited to 1 MiB"):
        read_content(gzip.compress(b"y\n" + b"0\n" * 2**21))
    with pytest.raises(Error, match="limited to 1,000 cells"):
        read_content("a,b\n" + "1,2\n" * 1000)

    monkeypatch.setattr(limits, "MAX_LINE_BYTES", 1000)
    long_line_content = "a,b\n1,2\n" + "1," * 300_000
    with pytest.raises(Error, match="a line is limited"):
        read_content(long_line_content)
    with pytest.raises(Error, match="a line is limited"):
        read_streamed_rows(io.BytesIO(long_line_content.encode()))
    with pytest.raises(Error, match="a cell is limited"):
        read_content('a,b\n1,"' + "x" * 200_000)


def test_mutated_file_returns_rows_or_raises_a_diagnostic(tmp_path):
    rng = random.Random(1)
    outcome_counts = collections.Counter()
    path = tmp_path / "data.csv"
    edge_cases = [b"y\n1,5\n\n2\n", b"0,1\n1,0\n", b"a\n1", b"a;b\n" + b"1;2,5\n" * 120]
    corpus = [*map(encode_content, FILE_VARIANTS.values()), *edge_cases * 6]
    for _ in range(FUZZ_CASE_COUNT):
        content = bytes(mutate_tokens(rng, rng.choice(corpus), MUTATION_BYTES))
        path.write_bytes(content)
        try:
            table, heap = read_table(path), StreamHeap()
            assert len(heap.to_python(heap.add_data(table))) == len(table), content
            assert all(isinstance(explain_ambiguous_numeral(text), str) for text in table.texts)
            outcome_counts["read"] += 1
            list(stream_rows(io.BytesIO(content)))
        except Error as error:
            outcome_counts[error.diagnostics[0].code] += 1
    assert outcome_counts.keys() >= {"read", "bad-table"}, outcome_counts
