"""Stores the rows of a stream, so that a filter can read them again."""

import copy
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from planppl.data.cell_kinds import DATE_KIND, MAX_DATA_NESTING_DEPTH, TEXT_KIND
from planppl.data.conversion import DataSequence, build_table_from_columns, convert_outer_level
from planppl.data.date_literals import try_parse_iso_date
from planppl.data.table import Table, TextMeanings, concatenate_tables
from planppl.diagnostics import make_error

type Rows = Table | DataSequence  # the items of a sequence are results of `freeze_row`

MAX_UNMERGED_BLOCKS = 256  # a block has an overhead of about 1 kB


def freeze_row(row: object, depth: int = 0) -> object:
    """Return a deep copy of `row` that has only scalar cells and `DataSequence`. A caller may reuse `row`."""
    converted = convert_outer_level(row)
    if not isinstance(converted, DataSequence):
        return converted
    if depth >= MAX_DATA_NESTING_DEPTH:
        raise make_error("too-deep", f"data is limited to {MAX_DATA_NESTING_DEPTH} levels of nesting")
    items = [item if type(item) is float else freeze_row(item, depth + 1) for item in converted.items]
    return DataSequence(items, converted.names)


def count_rows(rows: Rows) -> int:
    """Return the number of `rows`."""
    return len(rows.items) if isinstance(rows, DataSequence) else len(rows)


def slice_rows(rows: Rows, start: int, stop: int) -> Rows:
    """Return the `rows` from `start` up to `stop`."""
    if start == 0 and stop >= count_rows(rows):
        return rows
    if isinstance(rows, DataSequence):
        return DataSequence(rows.items[start:stop])
    return rows.select_rows(slice(start, stop))


def _try_convert_frozen_rows(rows: Rows) -> Rows:
    """Return `rows` as a table if they are all scalars or all flat records with the same columns."""
    if isinstance(rows, Table):
        return rows
    records = [row for row in rows.items if isinstance(row, DataSequence)]
    if not records:
        return build_table_from_columns([rows.items], ()) or rows
    layouts = {(len(record.items), record.names) for record in records}
    if len(records) < len(rows.items) or len(layouts) > 1 or len(records[0].items) < 2:
        return rows
    columns = list(zip(*(record.items for record in records), strict=True))
    table = build_table_from_columns(columns, records[0].names)
    return _mark_iso_dates(table) if table else rows


def _mark_iso_dates(table: Table) -> Table:
    """Return `table` with the meanings that its texts had in a sequence, if any is a date."""
    times = [try_parse_iso_date(text) if isinstance(text, str) else None for text in table.texts]
    if not any(times):
        return table
    kinds = np.array([DATE_KIND if time else TEXT_KIND for time in times])
    return copy.replace(
        table, meanings=TextMeanings(kinds, np.array([time or (np.nan, np.nan) for time in times]))
    )


def _get_layout(rows: Rows) -> tuple[int, tuple[str, ...]] | None:
    """Return a key that is equal for blocks that can be concatenated. One column needs no name."""
    if isinstance(rows, DataSequence):
        return None
    return rows.column_count, rows.column_names if rows.column_count > 1 else ()


def _merge_blocks(blocks: Sequence[Rows]) -> list[Rows]:
    """Return the rows of `blocks` in as few blocks as possible, which are tables where possible."""

    def concatenate_runs(blocks: Sequence[Rows]) -> Iterator[Rows]:
        for layout, run in groupby(blocks, _get_layout):
            if layout is None:
                yield DataSequence([*block.items for block in run if isinstance(block, DataSequence)])
            else:
                yield concatenate_tables([block for block in run if isinstance(block, Table)])

    return list(concatenate_runs(list(map(_try_convert_frozen_rows, concatenate_runs(blocks)))))


def _list_rows(rows: Rows) -> Sequence[object]:
    if isinstance(rows, DataSequence):
        return rows.items
    cells = rows.to_rows()
    return [row[0] if rows.column_count == 1 else DataSequence(row, rows.column_names) for row in cells]


def concatenate_rows(blocks: Sequence[Rows]) -> Rows:
    """Return the rows of `blocks` as one block, which is a table if they all have the same columns."""
    blocks = list(filter(count_rows, blocks))
    if len(blocks) > 1:
        blocks = _merge_blocks(blocks)
    return blocks[0] if len(blocks) == 1 else DataSequence([*_list_rows(block) for block in blocks])


class RowLog:
    """Holds the rows of one series from `start_row` up to `stop_row`, as a list of blocks."""

    def __init__(self, start_row: int = 0) -> None:
        self.start_row = self.stop_row = start_row
        self._blocks: list[Rows] = []
        self._merged_block_count = 0

    def append_rows(self, rows: Rows) -> None:
        """Add a copy of `rows`, since a table may be a view of a caller's array."""
        self.stop_row += count_rows(rows)
        if isinstance(rows, Table):
            rows = rows.select_rows(np.arange(len(rows))).drop_unused_texts()
        self._blocks.append(rows)
        if len(self._blocks) >= self._merged_block_count + MAX_UNMERGED_BLOCKS:
            self._blocks[self._merged_block_count :] = _merge_blocks(self._blocks[self._merged_block_count :])
            self._merged_block_count = len(self._blocks)

    def discard_rows_before(self, row: int) -> None:
        """Free the rows before `row`, which may be beyond `stop_row`."""
        self._blocks = self._select_blocks(row, self.stop_row)
        self._merged_block_count = 0
        self.start_row, self.stop_row = row, max(row, self.stop_row)

    def _select_blocks(self, start_row: int, stop_row: int) -> list[Rows]:
        selected, block_stop = [], self.stop_row
        for block in reversed(self._blocks):
            if block_stop <= start_row:
                break
            block_start = block_stop - count_rows(block)
            if block_start < stop_row:
                selected.append(slice_rows(block, max(start_row - block_start, 0), stop_row - block_start))
            block_stop = block_start
        return selected[::-1]

    def read_blocks(self, start_row: int, stop_row: int) -> list[Rows]:
        """Return the rows from `start_row` up to `stop_row`, which the log must hold, in few blocks."""
        assert self.start_row <= start_row <= stop_row <= self.stop_row
        return _merge_blocks(self._select_blocks(start_row, stop_row))

    def read_all_rows(self) -> Rows:
        """Return all the rows of the log as one block."""
        self._blocks = self.read_blocks(self.start_row, self.stop_row)
        self._merged_block_count = len(self._blocks)
        return concatenate_rows(self._blocks)
