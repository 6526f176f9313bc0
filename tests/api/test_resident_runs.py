"""Tests that consecutive calls of `step` on an exact model give what the general way gives, row by row."""

import datetime
import math
import random
from collections import namedtuple

import numpy as np
import pytest

import planppl
from planppl.api.streaming.resident_run import ResidentRun, RunSchedule

ROW_COUNT = 70
FIRST_DAY = datetime.datetime(2024, 1, 13)
Reading = namedtuple("Reading", "gain y")


def load_level(observed, ending="yield x", header="", result="x"):
    return planppl.loads(f"""
def level(rows):
    x = sample(Gaussian(0, 100))
    levels = []
    previous = None
    for row in rows:
        x = sample(Gaussian(x, 1))
        observe(Gaussian(x, 2), {observed})
        {ending}
    return {result}
{header}
""")


def get_day(index):
    return FIRST_DAY + datetime.timedelta(index + (index > 40))


def generate_values(seed=0):
    """Return readings of several types, of which some are missing."""
    rng = random.Random(seed)
    return [
        rng.choice([None, math.nan, 2, True, np.float32(0.5)]) if rng.random() < 0.2 else rng.gauss()
        for _ in range(ROW_COUNT)
    ]


def record_stream(model, rows, state_path, **options):
    """Return all that a caller can observe of a stream over `rows`."""
    stream = model.stream(seed=1, on_error="skip", executor="looped", **options)
    records = []
    for index, row in enumerate(rows):
        records.append((stream.step(row), stream.rows, stream.log_evidence, stream.last_log_likelihood))
        if index % 29 == 28:
            try:
                records.append(np.asarray(stream.draws(2)).tolist())
            except planppl.Error as error:
                records.append(str(error))
    records += stream.warnings, stream.ess, stream.has_returned
    stream.save_state(state_path)
    resumed = model.stream(resume=state_path, **options)
    report, resumed_report = stream.finish().to_dict(), resumed.finish().to_dict()
    del report["timing"], resumed_report["timing"]
    return records, report, resumed_report, stream._state_guard.build_digests()


def disable_runs(monkeypatch):
    monkeypatch.setattr(RunSchedule, "count_row", lambda schedule: False)


@pytest.fixture
def run_lengths(monkeypatch):
    """Collect the number of rows in each run."""
    lengths, commit_rows = [], ResidentRun.commit_rows

    def record_length(run):
        lengths.append(run.resident_filter.row_count)
        commit_rows(run)

    monkeypatch.setattr(ResidentRun, "commit_rows", record_length)
    return lengths


CASES = {
    "numbers": (load_level("row"), lambda i, y: y, {"quantiles": [0.1]}),
    "history": (load_level("row", "levels.append(x)", result="levels"), lambda i, y: y, {"forecast": 2}),
    "one key": (load_level("row.y"), lambda i, y: {"y": y}, {}),
    "named tuple": (load_level("row.y", "yield x\n        yield x * row.gain"), Reading, {}),
    "previous row": (
        load_level(
            "row[1]", "if row[0] % 3 == 1:\n            yield x + previous[0]\n        previous = row"
        ),
        lambda i, y: [i, y],
        {},
    ),
    "inner loop": (
        load_level(
            "row[1]", "for k in range(row[0]):\n            observe(Gaussian(x, 9), k)\n        yield x"
        ),
        lambda i, y: (i % 4, y),
        {},
    ),
    "failing rows": (
        load_level(
            "row[1]", "for k in range(row[0]):\n            observe(Gaussian(x, 2 - k), k)\n        yield x"
        ),
        lambda i, y: (4 if i % 25 == 24 else 1, "bad" if i == 60 else y),
        {},
    ),
    "reordered keys": (
        load_level("row[1]"),
        lambda i, y: {"y": y, "t": i} if i > 30 else {"t": i, "y": y},
        {},
    ),
    "selected columns": (
        load_level("row", header='infer(level, read_csv("absent.csv", columns=["y"]))'),
        lambda i, y: {"day": get_day(i).date(), "unread": i, "y": y},
        {"forecast": 1},
    ),
    "unsorted timestamps": (
        load_level("row.y", "yield x + row.t.day"),
        lambda i, y: {"t": f"{get_day(3 if i == 50 else i):%Y-%m-%dT10:30+02:00}", "y": y},
        {"forecast": 1},
    ),
    "day first": (
        load_level("row.y", "yield x + row.t.month"),
        lambda i, y: {"t": f"{get_day(i):%d/%m/%Y}", "y": y},
        {},
    ),
    "words and labels": (
        load_level("row.y", 'yield x + (1 if row.on else 0) + (5 if row.name == "b" else 0)'),
        lambda i, y: {"on": "maybe" if i == 64 else ("yes", "No")[i % 2], "name": "abc"[i % 3], "y": y},
        {},
    ),
    "markers and a named index": (
        load_level("row.y"),
        lambda i, y: {"t": i // 2, "y": -999 if i % 7 == 6 else y},
        {"index": "t", "missing": [-999]},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_runs_agree_with_the_general_way(name, tmp_path, monkeypatch, run_lengths):
    model, make_row, options = CASES[name]
    rows = [make_row(index, value) for index, value in enumerate(generate_values())]
    actual = record_stream(model, rows, tmp_path / "actual.state", **options)
    assert sum(run_lengths) > ROW_COUNT / 3
    disable_runs(monkeypatch)
    expected = record_stream(model, rows, tmp_path / "expected.state", **options)
    assert actual == expected


def test_steps_match_a_kalman_filter_when_the_caller_reuses_its_row(run_lengths):
    stream, row = load_level("row.y").stream(), {"t": 0, "y": 0.0}
    mean, variance = 0.0, 100.0
    for y in np.random.default_rng(0).normal(size=3000).tolist():
        row["y"] = y
        gain = (variance + 1) / (variance + 3)
        mean, variance = mean + gain * (y - mean), 2 * gain
        assert math.isclose(stream.step(row)["mean"], mean, abs_tol=1e-12)
    assert stream.mean == pytest.approx([mean]) and stream.covariance == pytest.approx(variance)
    assert stream.rows == 3000 and not stream.warnings and sum(run_lengths) > 2950


def test_failed_row_leaves_the_state_of_the_rows_in_a_run(tmp_path):
    model, rows = load_level("row"), [float(index) for index in range(50)]
    stream = model.stream(save_state=tmp_path / "level.state")
    list(map(stream.step, rows))
    with pytest.raises(planppl.Error, match="row 51"):
        stream.step("broken")
    resumed = model.stream(resume=tmp_path / "level.state")
    assert (resumed.rows, resumed.log_evidence) == (50, pytest.approx(model.run(rows).log_evidence))
    list(map(resumed.step, rows[:-1]))
    with pytest.raises(planppl.Error) as raised:
        resumed.step(rows[-1])
    assert raised.value.diagnostics[0].code == "repeated-rows"


def test_interrupted_row_is_not_counted(monkeypatch):
    model, rows = load_level("row"), [float(index) for index in range(40)]
    stream = model.stream()
    list(map(stream.step, rows))

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(stream._run.resident_filter._resident, "read_moments", interrupt)
        stream.step(1000.0)
    assert stream.step(40.0)["mean"] == pytest.approx(model.run([*rows, 40.0]).result["mean"])
