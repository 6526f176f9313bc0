"""Checks the streams, the compaction and the exported state of the cell heap."""

import random

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from planppl.data.stream_heap import StreamHeap

NESTED_DATA = st.recursive(
    st.none() | st.floats(allow_nan=False) | st.text("ab", max_size=2),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text("xy", max_size=2), inner, min_size=1),
    max_leaves=12,
)


@settings(derandomize=True, deadline=None)
@given(NESTED_DATA)
def test_nested_data_round_trips_through_heap_and_exported_state(data):
    heap = StreamHeap()
    root = heap.add_data(data)
    assert heap.to_python(root) == data
    assert StreamHeap.import_state(heap.export_state()).to_python(root) == data


def test_compaction_keeps_live_cells_and_bounds_the_heap():
    rng = random.Random(1)
    heap = StreamHeap()
    pinned_root = heap.add_data({"k": ["text", 2]})
    stream_index = heap.open_stream()
    live_cells, expected_values = [], []
    fed_count = 0
    for _ in range(200):
        row_count = rng.choice([0, 1, 40])
        rows = [{"id": f"row {fed_count + index}", "y": [rng.random(), []]} for index in range(row_count)]
        heap.feed_rows(stream_index, rows)
        start_row, stop_row, first_cell, is_closed = map(int, heap.get_stream_descriptor(stream_index))
        assert (start_row, stop_row, is_closed) == (fed_count, fed_count + row_count, 0)
        fed_count = stop_row
        if rows:
            last_id_cell = int(heap.get_table("value")[first_cell + row_count - 1])
            live_cells = [*live_cells[-4:], first_cell, last_id_cell]
            expected_values = [*expected_values[-4:], rows[0], rows[-1]["id"]]
        if rng.random() < 0.3:
            live_cells = heap.compact_cells(live_cells)
            assert len(heap.get_table("kind")) < 400 and len(heap.export_state().texts) < 50
            heap = StreamHeap.import_state(heap.export_state())
        first_cell = int(heap.get_stream_descriptor(stream_index)[2])
        assert [heap.to_python(first_cell + index) for index in range(row_count)] == rows
        assert [heap.to_python(cell_index) for cell_index in live_cells] == expected_values

    heap.feed_missing_rows(stream_index, 2)
    heap.close_stream(stream_index)
    start_row, stop_row, first_cell, is_closed = map(int, heap.get_stream_descriptor(stream_index))
    assert (stop_row - start_row, is_closed) == (2, 1)
    assert heap.to_python(first_cell) == {"id": None, "y": [None, []]}
    assert heap.describe_cell(first_cell)[1] == f"row {fed_count + 1}"
    assert heap.to_python(pinned_root) == {"k": ["text", 2]}


def test_needs_compaction_is_true_above_threshold():
    heap = StreamHeap()
    stream_index = heap.open_stream()
    for _ in range(100):
        heap.feed_rows(stream_index, np.zeros((1000, 2)))
        if heap.needs_compaction:
            heap.compact_cells([])
        assert len(heap.get_table("kind")) < 40_000
