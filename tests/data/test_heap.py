"""Checks the tables of the cell heap, by indexing them as a kernel does."""

from planppl.data.cell_kinds import MISSING_KIND, NUMBER_KIND, TEXT_KIND
from planppl.data.writable_heap import WritableHeap


def get_item_cell(heap, cell_index, item_index):
    """Return the cell index of item `item_index` of a sequence. Item -1 is its header."""
    return int(heap.get_table("value")[cell_index]) + item_index


def find_field_index(heap, cell_index, name):
    layout_id = heap.get_table("value")[get_item_cell(heap, cell_index, -1)]
    return int(heap.get_table(f"field:{name}")[int(layout_id)])


def test_file_is_stored_with_kinds_values_fields_and_origins(read_content):
    heap = WritableHeap()
    root = heap.add_data(read_content("Time,y\n1,0.5\n\n2,\n3,wet\n"), forecast=1)
    kinds, values = heap.get_table("kind"), heap.get_table("value")
    assert kinds.flags.c_contiguous and kinds[root] == 4
    row_cells = [get_item_cell(heap, root, index) for index in range(4)]
    assert [find_field_index(heap, row_cells[0], name) for name in ("time", "y", "z")] == [0, 1, -1]
    y_cells = [get_item_cell(heap, row_cell, 1) for row_cell in row_cells]
    assert kinds[y_cells].tolist() == [NUMBER_KIND, MISSING_KIND, TEXT_KIND, MISSING_KIND]
    assert values[y_cells].tolist() == [0.5, 0, heap.get_table("text:wet")[0], 0]
    assert heap.get_table("text:dry")[0] != values[y_cells[2]]
    span, description = heap.describe_cell(y_cells[2])
    assert (span.line, description) == (5, "the cell in column `y` of row 3")
    assert heap.describe_cell(row_cells[1])[1] == "row 2"


def test_forecast_rows_have_the_structure_of_the_last_row():
    heap = WritableHeap()
    rows = [{"t": 1, "y": [2, 3]}]
    actual = heap.to_python(heap.add_data(rows, forecast=1))
    assert actual == [*rows, {"t": None, "y": [None, None]}]
