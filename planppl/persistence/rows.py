"""Encodes and decodes the rows that a series keeps for replay."""

import math

import numpy as np

from planppl.data.cell_kinds import SCALAR_KINDS, TEXT_KIND
from planppl.data.conversion import DataSequence
from planppl.data.table import Table, TextMeanings
from planppl.inference.streaming.row_log import RowLog, Rows, freeze_row
from planppl.persistence.json_values import (
    Json,
    decode_array,
    decode_float,
    decode_integer,
    decode_items,
    decode_list,
    decode_object,
    decode_string,
    encode_array,
    require_valid,
)


def encode_row_log(row_log: RowLog) -> Json:
    """Return the JSON array of the blocks of `row_log`, which must start at row 0."""
    blocks = row_log.read_blocks(0, row_log.stop_row)
    return [_encode_table(block) if isinstance(block, Table) else _encode_cell(block) for block in blocks]


def decode_row_log(value: object) -> RowLog:
    """Return the log that `value`, a result of `encode_row_log`, encodes."""
    row_log = RowLog()
    for block in decode_list(value):
        row_log.append_rows(_decode_block(block))
    return row_log


def _encode_table(table: Table) -> Json:
    return {
        "names": table.column_names,
        "width": table.column_count,
        "values": encode_array(table.values, np.float64),
        "text_cells": encode_array(np.flatnonzero(table.is_text), np.int64),
        "texts": [_encode_cell(freeze_row(text)) for text in table.texts],
        "meanings": table.meanings and [encode_array(field.ravel(), np.float64) for field in table.meanings],
    }


def _encode_cell(cell: object) -> Json:
    """Return a sequence as [names, items], and a number that JSON lacks as [text]."""
    if isinstance(cell, DataSequence):
        return [cell.names, list(map(_encode_cell, cell.items))]
    if isinstance(cell, float):
        return cell if math.isfinite(cell) else [repr(cell)]
    return str(cell)


def _decode_cell(value: object) -> object:
    match value:
        case ["nan" | "inf" | "-inf" as text]:
            return float(text)
        case [names, items]:
            sequence = DataSequence(decode_items(items, _decode_cell), decode_items(names, decode_string))
            require_valid(
                len(sequence.names) in (0, len(sequence.items)), "a row's names disagree with its width"
            )
            return sequence
    return value if isinstance(value, str) else decode_float(value)


def _decode_text(value: object) -> str | DataSequence:
    cell = _decode_cell(value)
    return cell if isinstance(cell, DataSequence) else decode_string(cell)


def _decode_block(value: object) -> Rows:
    if isinstance(value, list):
        return DataSequence(decode_items(decode_list(value, 2)[1], _decode_cell))
    fields = decode_object(value)
    names, width = decode_items(fields["names"], decode_string), decode_integer(fields["width"], 1)
    values, texts = decode_array(fields["values"], np.float64), decode_items(fields["texts"], _decode_text)
    require_valid(len(values) % width == 0 and len(names) in (0, width), "the rows disagree with their width")
    is_text = np.isin(np.arange(len(values)), decode_array(fields["text_cells"], np.int64))
    require_valid(np.isin(values[is_text], range(len(texts))).all(), "a row refers to a text that is absent")
    line_numbers = np.zeros(len(values) // width, np.int64)
    meanings = None
    if fields["meanings"] is not None:
        kinds, times = (decode_array(field, np.float64) for field in decode_list(fields["meanings"], 2))
        are_text_kinds = np.isin(kinds, SCALAR_KINDS).all() and (kinds <= TEXT_KIND).all()
        require_valid(
            are_text_kinds and len(times) == 2 * len(kinds) == 2 * len(texts), "a text has no meaning"
        )
        meanings = TextMeanings(kinds, times.reshape(-1, 2))
    return Table(
        "",
        names,
        values.reshape(-1, width),
        is_text.reshape(-1, width),
        texts,
        line_numbers,
        meanings=meanings,
    )
