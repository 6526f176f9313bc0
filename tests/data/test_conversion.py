"""Checks the conversion of arrays, frames and other Python objects, by reading them back from a heap."""

import collections
import dataclasses
import datetime

import numpy as np
import pandas
import polars
import pytest

from planppl.data.writable_heap import WritableHeap
from planppl.diagnostics import Error

COLUMNS = {"day": [datetime.date(2024, 3, 1), None], "n": [1, 2], "y": [0.5, None], "ok": [True, False]}
RECORDS = [{"day": "2024-03-01", "n": 1, "y": 0.5, "ok": 1}, {"day": None, "n": 2, "y": None, "ok": 0}]
Point = collections.namedtuple("Point", "x y")


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (pandas.DataFrame(COLUMNS), RECORDS),
        (pandas.DataFrame(COLUMNS).convert_dtypes().astype({"day": "datetime64[ns]"}), RECORDS),
        (polars.DataFrame(COLUMNS), RECORDS),
        (polars.LazyFrame(COLUMNS), RECORDS),
        ([row for _, row in pandas.DataFrame(COLUMNS).iterrows()], RECORDS),
        (pandas.DataFrame([[1, 2]]), [{"0": 1, "1": 2}]),
        (pandas.DataFrame({"y": [1.0, np.nan]}), [1, None]),
        (pandas.Series([1.0, np.nan], index=["a", "b"]), [1, None]),
        (polars.Series([1, None]), [1, None]),
        (np.array([1.0, np.nan]), [1, None]),
        (np.ma.array([1, 2], mask=[False, True]), [1, None]),
        (np.array([[1], [2]]), [1, 2]),
        (np.array([[1, 2], [3, 4]]), [[1, 2], [3, 4]]),
        (np.zeros((0, 2)), []),
        (np.ones((1, 2, 1)), [[[1], [1]]]),
        (np.array([(1, "a")], dtype=[("n", int), ("s", "U1")]), [{"n": 1, "s": "a"}]),
        ([Point(1, np.float32(2))], [{"x": 1, "y": 2}]),
        ([(1, "1.0")] * 40, [[1, "1.0"]] * 40),
        ([{"a": 1, "b": None}] * 40, [{"a": 1, "b": None}] * 40),
        ([(1, [2])] * 40, [[1, [2]]] * 40),
        ([(1,)] * 40, [[1]] * 40),
        (range(2), [0, 1]),
        ([dataclasses.make_dataclass("Point", "xy")(1, 2)], [{"x": 1, "y": 2}]),
        (pandas.Index([1, 2]), [1, 2]),
    ],
)
def test_supported_objects_convert_to_plain_data(data, expected):
    heap = WritableHeap()
    assert heap.to_python(heap.add_data(data)) == expected


@pytest.mark.parametrize("repeat_count", [1, 40])
def test_records_take_the_field_order_of_the_first(repeat_count):
    heap = WritableHeap()
    rows = heap.to_python(heap.add_data([{"x": 1, "y": 2}, {"y": 2, "x": 1}] * repeat_count))
    assert {tuple(row.values()) for row in rows} == {(1, 2)}


def test_unsupported_objects_are_rejected():
    cyclic_list = []
    cyclic_list.append(cyclic_list)
    for data, expected_message in [
        ([object()], "cannot contain"),
        ([1j], "cannot contain"),
        (cyclic_list, "nesting"),
    ]:
        with pytest.raises(Error, match=expected_message):
            WritableHeap().add_data(data)
