"""Tests that `step` gives the same with and without a table for each row."""

import datetime

import pytest

import planppl
from planppl.api.streaming.row_conversion import RowConverter

SOURCE = """
def model(rows):
    x = sample(Gaussian(0, 4))
    path = []
    for row in rows:
        x = sample(Gaussian(x + row.day.month / 10, 1))
        count:sample = sample(Poisson(2 if row.site == "a" else 1))
        observe(Gaussian(x, 1 + count), row.y)
        path.append(x)
        yield x
    return path
"""


def make_row(index):
    day = datetime.date(2024, 1, 20) + datetime.timedelta(3 if index == 20 else index + (index > 15))
    y = "bad" if index == 17 else None if index % 9 == 8 else index % 5
    row = {"day": day if index % 2 else str(day), "site": "ab"[index // 2 % 2], "y": y}
    return dict(reversed(row.items())) if index % 7 == 6 else row


def record_stream(state_path, **options):
    model = planppl.loads(SOURCE)
    stream = model.stream(seed=1, on_error="skip", executor="looped", **options)
    records = [stream.step(make_row(index)) for index in range(24)]
    stream.save_state(state_path)
    return records, stream.warnings, stream._state_guard.build_digests(), stream.finish().to_dict()


def drop_timing(tree):
    return (
        {key: drop_timing(value) for key, value in tree.items() if key != "timing"}
        if type(tree) is dict
        else tree
    )


@pytest.mark.parametrize("options", [{}, {"by": "site", "particles": 20}])
def test_plain_rows_agree_with_tables(options, tmp_path, monkeypatch):
    monkeypatch.setattr("planppl.inference.execution.cost_model.DEFAULT_WORK_BUDGET", 1e7)
    outcomes, try_read_plain_row = [], RowConverter.try_read_plain_row

    def record_outcome(converter, row):
        outcomes.append(try_read_plain_row(converter, row))
        return outcomes[-1]

    monkeypatch.setattr(RowConverter, "try_read_plain_row", record_outcome)
    *actual, actual_report = record_stream(tmp_path / "actual.state", **options)
    monkeypatch.setattr(RowConverter, "try_read_plain_row", lambda *arguments: None)
    *expected, expected_report = record_stream(tmp_path / "expected.state", **options)
    assert sum(map(bool, outcomes)) > 10
    assert actual == expected and drop_timing(actual_report) == drop_timing(expected_report)
