"""Reads a file of any supported format into a table, and a stream into a sequence of tables."""

import copy
import io
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import IO

import numpy as np

from planppl.data.delimited.dialect import MAX_PREAMBLE_LINES, can_detect_dialect, detect_dialect
from planppl.data.delimited.parser import TableParser
from planppl.data.formats import limits
from planppl.data.formats.detection import SIGNATURE_BYTES, detect_format
from planppl.data.formats.limits import make_file_error
from planppl.data.formats.text import (
    decode_line_chunks,
    decode_text,
    read_blocks,
    read_bytes,
    split_into_chunks,
)
from planppl.data.interpretation import ColumnInterpreter
from planppl.data.options import DEFAULT_READ_OPTIONS, ReadOptions
from planppl.data.table import ColumnSelection, Table, concatenate_tables
from planppl.data.totals import TotalsChecker, reject_total_rows
from planppl.diagnostics import Error
lazy from planppl.data.formats.excel import convert_workbook
lazy from planppl.data.formats.json_lines import JsonLinesParser, concatenate_chunks
lazy from planppl.data.formats.parquet import read_parquet

type FilePath = str | os.PathLike[str]
type ErrorHandler = Callable[[Error], None]


def read_table(
    path: FilePath,
    columns: ColumnSelection = None,
    by: str | None = None,
    options: ReadOptions = DEFAULT_READ_OPTIONS,
    interpreter: ColumnInterpreter | None = None,
) -> Table:
    """Return `columns` of the table in the file `path`, in the file's order, with group keys from `by`.

    `interpreter`, if given, brings the decisions that it has made about the same columns of another table.
    """
    table = (interpreter or ColumnInterpreter(options)).interpret_table(read_cells(path, True, by, options))
    reject_total_rows(table)
    return table.select_columns(columns)


def read_cells(
    path: FilePath, header: bool = True, by: str | None = None, options: ReadOptions = DEFAULT_READ_OPTIONS
) -> Table:
    """Return the uninterpreted table in the file `path`, with group keys from the column `by`.

    With `header`, delimited text must start with its columns' names, unless it has comments or only bits.
    """
    file_name = os.fspath(path)
    data = read_bytes(file_name)
    file_format = detect_format(file_name, data[:SIGNATURE_BYTES], options.input_format)
    if file_format == "parquet":
        return read_parquet(file_name, data)
    if file_format == "xlsx":
        return _read_workbook(file_name, data, header, by)
    text = decode_text(file_name, data, options.encoding)
    del data
    if file_format == "csv":
        return _parse_delimited_text(file_name, text, header, by)
    limits.check_cell_count(file_name, text.count(",") + text.count("\n"))
    parser = JsonLinesParser(file_name)
    tables = []
    cell_count = 0
    for chunk in split_into_chunks(file_name, text, 0, len(text)):
        tables.append(parser.parse_chunk(chunk))
        cell_count += tables[-1].values.size
        limits.check_cell_count(file_name, cell_count)
    if not cell_count:
        raise make_file_error("bad-table", "the file holds no table", file_name)
    return concatenate_chunks(tables)


def _read_workbook(file_name: str, data: bytes, header: bool, by: str | None) -> Table:
    """Return the data sheet of the workbook `data`. Among dated rows, an empty row is only a separator."""
    text = decode_text(file_name, convert_workbook(file_name, data), "utf-8")
    if re.search(r"(?:^|\t)\d{4}-\d\d-\d\d", text, re.MULTILINE):
        text = re.sub(r"^\t+$", "", text, flags=re.MULTILINE)
    return _parse_delimited_text(file_name, text, header, by, delimiters="\t")


def _parse_delimited_text(
    file_name: str, text: str, header: bool, by: str | None, delimiters: str | None = None
) -> Table:
    first_lines = text[: limits.MAX_LINE_BYTES].split("\n", MAX_PREAMBLE_LINES)[:MAX_PREAMBLE_LINES]
    dialect = detect_dialect(file_name, [line + "\n" for line in first_lines], header, delimiters)
    start = sum(len(line) + 1 for line in first_lines[: dialect.preamble_line_count])
    stop = _find_padding_start(text, dialect.delimiter)
    limits.check_cell_count(file_name, text.count("\n", start, stop) * dialect.field_count)
    parser = TableParser(file_name, dialect, by)
    tables = list(map(parser.parse_chunk, split_into_chunks(file_name, text, start, stop)))
    return concatenate_tables([*tables, parser.finish_input()])


def _find_padding_start(text: str, delimiter: str) -> int:
    """Return the offset of the last lines of `text` that have only `delimiter` and empty cells."""
    if delimiter in " \n":
        return len(text)
    start = text.index("\n", len(text.rstrip(delimiter + ' "\t\n'))) + 1
    closing_quote = text[start:].replace('""', "  ").rfind('"')  # of a cell that has several lines
    return start if closing_quote < 0 else text.index("\n", start + closing_quote) + 1


def stream_rows(
    file: IO[bytes],
    name: str = "<stdin>",
    columns: ColumnSelection = None,
    by: str | None = None,
    options: ReadOptions = DEFAULT_READ_OPTIONS,
    on_error: ErrorHandler | None = None,
    interpreter: ColumnInterpreter | None = None,
) -> Iterator[Table]:
    """Yield the rows of `file` in batches, each as soon as it has arrived. The last batch is empty.

    Messages refer to the stream as `name`. `columns`, `by` and `interpreter` are as in `read_table`. The
    rows before an invalid line are yielded first. Its error is then passed to `on_error`, or else raised.
    """
    interpreter, totals = interpreter or ColumnInterpreter(options), TotalsChecker()
    parser, chunks = _open_stream(file, name, by, options)
    delayed_tables: list[Table] = []  # from a row that is a total unless another row follows it
    for cells in _parse_chunks(parser, chunks, on_error):
        table = interpreter.interpret_table(cells)
        totals.add_rows(table)
        if not len(table):
            totals.finish_input()
            if isinstance(parser, TableParser) or table.column_names:
                yield table.select_columns(columns)
            return
        occupied_rows = np.flatnonzero(~np.isnan(table.values).all(1)) if totals.ends_with_total() else None
        table = table.select_columns(columns)
        if occupied_rows is not None and not len(occupied_rows):
            delayed_tables.append(table)
            continue
        yield from delayed_tables
        delayed_tables = []
        if occupied_rows is not None:
            delayed_tables = [copy.replace(table.select_rows(slice(occupied_rows[-1], None)), warnings=())]
            table = table.select_rows(slice(occupied_rows[-1]))
        if len(table):
            yield table


def _open_stream(
    file: IO[bytes], name: str, by: str | None, options: ReadOptions
) -> tuple[TableParser | JsonLinesParser, Iterator[str]]:
    """Read the start of `file`, and return a parser and the chunks of lines that it has yet to parse."""
    blocks = read_blocks(file, name)
    head = b""
    while len(head) < SIGNATURE_BYTES and b"\n" not in head and (block := next(blocks, b"")):
        head += block
    file_format = detect_format(name, head[:SIGNATURE_BYTES], options.input_format)
    if file_format not in ("csv", "jsonl"):
        message = "a Parquet file, an Excel workbook or a ZIP archive cannot be streamed: pass `--data FILE`"
        raise make_file_error("bad-format", message, name)
    chunks = decode_line_chunks(name, itertools.chain([head], blocks), options.encoding)
    if file_format == "jsonl":
        return JsonLinesParser(name), chunks
    first_lines: list[str] = []
    for chunk in chunks:
        first_lines += io.StringIO(chunk)
        if can_detect_dialect(first_lines):
            break
    dialect = detect_dialect(name, first_lines, expects_header=True)
    first_chunk = "".join(first_lines[dialect.preamble_line_count :])
    return TableParser(name, dialect, by), itertools.chain([first_chunk], chunks)


def _parse_chunks(
    parser: TableParser | JsonLinesParser, chunks: Iterable[str], on_error: ErrorHandler | None
) -> Iterator[Table]:
    """Yield the rows of `chunks`, and finally an empty table. A chunk that fails is bisected."""
    for chunk in chunks:
        pending_texts = [chunk]
        tables: list[Table] = []
        while pending_texts:
            text = pending_texts.pop()
            earlier_state = parser.copy_state()
            try:
                if table := parser.parse_chunk(text):
                    tables.append(table)
            except Error as error:
                parser = earlier_state
                middle = text.find("\n", len(text) // 2, -1) + 1 or text.rfind("\n", 0, -1) + 1
                if middle:
                    pending_texts += text[middle:], text[:middle]
                    continue
                yield from _merge_tables(tables)
                tables = []
                if on_error is None:
                    raise
                on_error(error)
                parser.skip_line()
        yield from _merge_tables(tables)
    yield parser.finish_input()


def _merge_tables(tables: list[Table]) -> list[Table]:
    """Return `tables` as one if they have the same columns, since a larger batch determines more formats."""
    has_same_columns = len(tables) > 1 and tables[0].column_names == tables[-1].column_names
    return [concatenate_tables(tables)] if has_same_columns else tables
