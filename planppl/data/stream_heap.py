"""Adds streams to the cell heap, with the compaction that bounds their memory, and exports its contents.

A *stream* receives rows in batches. Only its latest batch, the *pending* one, can be indexed by row. Cells of
earlier batches become garbage unless the program still refers to them.
"""

import copy
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planppl.data.cell_kinds import HAS_MISSING_CELLS, MISSING_KIND, SCALAR_KINDS, TEXT_KIND
from planppl.data.conversion import DataSequence, build_table_from_columns, try_convert_to_table
from planppl.data.table import MAX_EXACT_INTEGER, Table
from planppl.data.writable_heap import WritableHeap
from planppl.ir.prng import FloatArray
lazy from planppl.data.forecast import check_forecast_length

_MIN_COMPACTION_CELLS = 20_000  # new cells between compactions; more means fewer compactions, and more memory
_DESCRIPTOR_SIZE = 4  # entries for each stream; see `get_stream_descriptor`


class SavedCells(NamedTuple):
    """The contents of a `StreamHeap`. The arrays are flat, in row-major order."""

    heap: FloatArray  # two rows: the kind and the value of each cell
    origins: NDArray[np.uint32]  # three rows: the location index, the row number and the line of each cell
    fixed_cell_count: int  # the number of pinned cells
    column_names: Sequence[tuple[str, ...]]  # of each layout
    locations: Sequence[tuple[str, str]]  # a file name, and the description of a column
    texts: Sequence[tuple[int, str]]  # each with its id
    program_texts: Sequence[str]  # the texts that are literals of the program
    streams: FloatArray  # the descriptor of each stream
    details: FloatArray  # two rows: the tables `detail` and `utc_offset`; empty if no cell needs them
    observed_columns: Sequence[str]


class RowBlock(NamedTuple):
    """Locates the cells of `row_count` future rows of a stream, which hold the number zero."""

    descriptor: FloatArray  # of the stream; raising its stop row makes a row pending
    previous_descriptor: FloatArray
    row_count: int
    first_field_cell: int  # of the first row
    stride: int  # from the fields of one row to those of the next; 1 if the rows are scalars


class StreamHeap(WritableHeap):
    """A cell heap that also holds the pending batch of each of several streams."""

    def __init__(self) -> None:
        super().__init__()
        self._descriptors = np.zeros(0)

    # Streams

    def open_stream(self) -> int:
        """Add an empty stream, and return its index."""
        self._descriptors = np.concatenate([self._descriptors, np.zeros(_DESCRIPTOR_SIZE)])
        return self.stream_count - 1

    @property
    def stream_count(self) -> int:
        return len(self._descriptors) // _DESCRIPTOR_SIZE

    def get_stream_descriptor(self, stream_index: int) -> FloatArray:
        """Return a view of [start row, stop row, first cell, is closed] for stream `stream_index`.

        The pending batch is the rows in `range(start row, stop row)`, stored from the index `first cell`.
        """
        return self._descriptors[stream_index * _DESCRIPTOR_SIZE : (stream_index + 1) * _DESCRIPTOR_SIZE]

    def feed_rows(
        self,
        stream_index: int,
        rows: Table | DataSequence | Sequence[object] | FloatArray,
        forecast: int | Table = 0,
    ) -> None:
        """Replace the pending batch of stream `stream_index` with `rows` and `forecast`, as in `add_data`."""
        descriptor = self.get_stream_descriptor(stream_index)
        batch: Table | DataSequence
        if isinstance(rows, Table | DataSequence):
            batch = rows
        elif (table := try_convert_to_table(rows)) is not None:
            batch = table
        else:
            batch = DataSequence(list(rows))
        start_row, stop_row, first_cell, _ = map(int, descriptor.tolist())
        if forecast or len(batch.items if isinstance(batch, DataSequence) else batch):
            first_cell, row_count = self._write_rows(batch, forecast, stop_row)
        else:
            first_cell += stop_row - start_row  # so that the latest row stays just before the batch's end
            row_count = 0
        descriptor[:3] = stop_row, stop_row + row_count, first_cell

    def feed_missing_rows(self, stream_index: int, row_count: int, header: Table | None = None) -> None:
        """Feed `row_count` rows of missing cells to stream `stream_index`.

        They have the structure of the stream's latest row or, if it has none, the columns of `header`. If
        `header` has a `future`, those rows replace them.
        """
        if header is not None and header.future is not None:
            self.feed_rows(stream_index, header, header.future)
            return
        check_forecast_length(row_count)
        latest_row = self._get_latest_row_cell(stream_index)
        missing_row = self._make_missing_row(latest_row)
        if header is not None:
            header_row = None
            if header.column_count > 1:
                header_row = DataSequence([None] * header.column_count, header.column_names)
            if not latest_row or missing_row == header_row:  # a table is faster to write than a sequence
                self.feed_rows(stream_index, header, row_count)
                return
        first_cell, data_row_count = self._cell_count, int(self.get_stream_descriptor(stream_index)[1])
        self.feed_rows(stream_index, DataSequence([missing_row] * row_count))
        if row_count:
            self._mark_forecast_cells(first_cell, data_row_count)

    def find_latest_row_names(self, stream_index: int) -> tuple[str, ...] | None:
        """Return any field names of the latest row of stream `stream_index`, or None if it is nested."""
        row_cell = self._get_latest_row_cell(stream_index)
        kind, value = self._cells[:, row_cell].tolist()
        if kind >= 0 and (self._cells[0, int(value) : int(value + kind)] >= 0).any():
            return None
        return self.get_item_names(row_cell)

    def reserve_row_block(self, stream_index: int, row_count: int) -> RowBlock:
        """Start an empty pending batch with cells for `row_count` rows like the latest, which is flat."""
        descriptor = self.get_stream_descriptor(stream_index)
        previous_descriptor, start_row = descriptor.copy(), int(descriptor[1])
        latest_row = self._get_latest_row_cell(stream_index)
        first_row, first_field_cell, stride = self._write_blank_rows(latest_row, row_count, start_row)
        descriptor[:3] = start_row, start_row, first_row
        return RowBlock(descriptor, previous_descriptor, row_count, first_field_cell, stride)

    def rewind_stream(self, stream_index: int, row_count: int) -> None:
        """Make stream `stream_index` open and empty, so that its next row has the index `row_count`."""
        descriptor = self.get_stream_descriptor(stream_index)
        start_row, stop_row, first_cell, _ = descriptor.tolist()
        descriptor[:] = row_count, row_count, first_cell + stop_row - start_row, 0.0

    def truncate_streams(self, stream_count: int) -> None:
        """Remove the streams after the first `stream_count`."""
        self._descriptors = self._descriptors[: stream_count * _DESCRIPTOR_SIZE]

    def make_template_row(self, stream_index: int, header: Table) -> Table:
        """Return `header` with one row of missing cells, whose lists are like those of the latest row."""
        row = self._make_missing_row(self._get_latest_row_cell(stream_index))
        cells = [row] if header.column_count == 1 or row is None else row.items
        if len(cells) != header.column_count:
            return header
        table = build_table_from_columns([[cell] for cell in cells], header.column_names, allows_lists=True)
        assert table is not None
        return copy.replace(table, file_name=header.file_name)

    def close_stream(self, stream_index: int) -> None:
        """Mark the pending batch of stream `stream_index` as its last."""
        self.get_stream_descriptor(stream_index)[3] = 1.0

    def _get_latest_row_cell(self, stream_index: int) -> int:
        """Return the cell index of the last row fed to stream `stream_index`, or 0 if there is none."""
        start_row, stop_row, first_cell, _ = self.get_stream_descriptor(stream_index).tolist()
        return int(first_cell + stop_row - start_row - 1) if stop_row else 0

    def _make_missing_row(self, cell_index: int) -> DataSequence | None:
        """Return data with the structure of cell `cell_index`, in which every scalar is None."""
        kind, first_item = map(float, self._cells[:, cell_index])
        if kind < 0:
            return None
        items = [self._make_missing_row(index) for index in range(int(first_item), int(first_item + kind))]
        return DataSequence(items, self.get_item_names(cell_index))

    # Compaction

    @property
    def needs_compaction(self) -> bool:
        """Whether enough cells have been added since the last `compact_cells` to amortize another."""
        new_cell_count = self._cell_count - self._survivor_count
        return new_cell_count > _MIN_COMPACTION_CELLS + self._survivor_count - self._pinned_count

    def compact_cells(self, live_cells: Iterable[int]) -> list[int]:
        """Run a mark-compact collection, and return the new index of each of `live_cells`.

        The roots are `live_cells`, the pinned cells, and each stream's pending batch and latest row. A text
        keeps its id while a retained cell or the program refers to it.
        """
        live_indices = np.array(list(live_cells), np.intp)
        descriptors = self._descriptors.reshape(-1, _DESCRIPTOR_SIZE)
        latest_rows = np.array(list(map(self._get_latest_row_cell, range(self.stream_count))), np.intp)
        batch_sizes = (descriptors[:, 1] - descriptors[:, 0]).astype(np.intp)
        pending_rows = _concatenate_ranges(latest_rows - batch_sizes + 1, batch_sizes)
        is_retained = self._mark_reachable_cells(np.concatenate([live_indices, latest_rows, pending_rows]))

        new_indices = np.cumsum(is_retained) - 1
        start = self._pinned_count
        moved_cells = np.flatnonzero(is_retained[start:]) + start
        contents = self._cells[:, moved_cells]
        is_sequence = contents[0] >= 0
        # Relocate by way of the header, because an empty sequence has no first item.
        contents[1, is_sequence] = new_indices[contents[1, is_sequence].astype(np.intp) - 1] + 1
        self._cell_count = self._survivor_count = start + len(moved_cells)
        self._cells[:, start : self._cell_count] = contents
        self._origins[:, start : self._cell_count] = self._origins[:, moved_cells]
        if self._details.size:
            self._details[:, start : self._cell_count] = self._details[:, moved_cells]
        descriptors[:, 2] = new_indices[latest_rows] - batch_sizes + 1
        self._drop_unused_texts()
        return list(new_indices[live_indices].tolist())

    def _mark_reachable_cells(self, roots: NDArray[np.intp]) -> NDArray[np.bool_]:
        """Return a mask of the cells that are pinned or reachable from `roots`, with one extra entry."""
        is_marked = np.zeros(self._cell_count + 1, bool)
        is_marked[: self._pinned_count] = True
        frontier = roots
        # Without the counts, `np.unique` imports `numpy.ma`, which would delay one row of a live stream.
        while len(frontier := np.unique(frontier[~is_marked[frontier]], return_counts=True)[0]):
            is_marked[frontier] = True
            sequences = frontier[self._cells[0, frontier] >= 0]
            lengths, first_items = self._cells[:, sequences].astype(np.intp)
            frontier = _concatenate_ranges(first_items - 1, lengths + 1)  # the headers and the items
        return is_marked

    def _drop_unused_texts(self) -> None:
        if len(self._texts) > len(self._literal_texts):
            used_ids = set(self.get_table("value")[self.get_table("kind") <= TEXT_KIND].tolist())
            self._replace_texts(
                (text_id, text)
                for text_id, text in self._texts.items()
                if text_id in used_ids or text in self._literal_texts
            )

    def _replace_texts(self, texts: Iterable[tuple[int, str]]) -> None:
        self._texts = dict(texts)
        self._text_ids = {text: text_id for text_id, text in self._texts.items()}

    # Saving

    def export_state(self) -> SavedCells:
        """Return the contents, for `import_state`."""
        return SavedCells(
            heap=self._cells[:, : self._cell_count].ravel(),
            origins=self._origins[:, : self._cell_count].ravel(),
            fixed_cell_count=self._pinned_count,
            column_names=list(self._layout_ids),
            locations=list(self._location_ids),
            texts=list(self._texts.items()),
            program_texts=sorted(self._literal_texts),
            streams=self._descriptors,
            details=self._details[:, : self._cell_count].ravel(),
            observed_columns=sorted(self.observed_columns),
        )

    @classmethod
    def import_state(cls, saved: SavedCells) -> StreamHeap:
        """Return a heap with a copy of the contents `saved`. Raise `ValueError` if they are inconsistent."""
        heap = cls()
        heap._cells = saved.heap.reshape(2, -1).copy()
        heap._origins = saved.origins.reshape(3, -1).copy()
        heap._cell_count = heap._survivor_count = heap._cells.shape[1]
        if saved.details.size:
            heap._details = saved.details.reshape(heap._cells.shape).copy()
        heap.add_traits(HAS_MISSING_CELLS * bool((heap._cells[0, 1:] == MISSING_KIND).any()))
        heap._add_traits_of_kinds(heap._cells[0])
        heap.observed_columns = set(saved.observed_columns)
        heap._pinned_count = saved.fixed_cell_count
        heap._layout_ids = {names: index for index, names in enumerate(saved.column_names)}
        heap._location_ids = {location: index for index, location in enumerate(saved.locations)}
        heap._replace_texts(saved.texts)
        heap._next_text_id = max(heap._texts, default=-1) + 1
        heap._literal_texts = set(saved.program_texts)
        heap._descriptors = saved.streams.reshape(-1, _DESCRIPTOR_SIZE).flatten()
        if not (heap._has_valid_scalars() and heap._has_valid_sequences() and heap._has_valid_descriptors()):
            raise ValueError("the cells refer to contents that are absent")
        return heap

    def _has_valid_scalars(self) -> bool:
        """Return whether the counts agree, and each scalar kind, text id and location id exists."""
        kinds, values = self._cells
        return bool(
            0 < self._pinned_count <= self._cell_count == self._origins.shape[1]
            and np.isin(kinds[~(kinds >= 0)], SCALAR_KINDS).all()  # rejects NaN
            and np.isin(values[kinds <= TEXT_KIND], list(self._texts)).all()
            and self._origins[0].max() < len(self._location_ids)
        )

    def _has_valid_sequences(self) -> bool:
        """Return whether each sequence's items follow it within the heap, under a layout of their length."""
        kinds, values = self._cells
        sequences = np.flatnonzero(kinds >= 0)
        lengths, first_items = kinds[sequences], values[sequences]
        is_in_bounds = (
            (sequences + 1 < first_items)
            & (first_items <= self._cell_count)
            & (lengths <= self._cell_count - first_items)
        )
        if not is_in_bounds.all():
            return False
        layout_ids = values[first_items.astype(np.intp) - 1]
        if not np.isin(layout_ids, range(len(self._layout_ids))).all():
            return False
        name_counts = np.array([len(names) for names in self._layout_ids])[layout_ids.astype(np.intp)]
        return bool(((name_counts == 0) | (name_counts == lengths)).all())

    def _has_valid_descriptors(self) -> bool:
        """Return whether each stream's pending batch is a range of rows that lies within the heap."""
        start_rows, stop_rows, first_cells, closed_flags = self._descriptors.reshape(-1, _DESCRIPTOR_SIZE).T
        return bool(
            ((start_rows >= 0) & (start_rows <= stop_rows) & (stop_rows < MAX_EXACT_INTEGER)).all()
            and ((first_cells >= 0) & np.isin(closed_flags, (0, 1))).all()
            and (first_cells + stop_rows - start_rows <= self._cell_count).all()
        )


def _concatenate_ranges(starts: NDArray[np.intp], lengths: NDArray[np.intp]) -> NDArray[np.intp]:
    """Concatenate `range(start, start + length)` for each pair of `starts` and `lengths`."""
    indices = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    indices += np.arange(len(indices))
    return indices
