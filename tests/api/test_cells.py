"""Checks what a model computes from dates, Boolean words and missing cells, against plain Python."""

import datetime
import math
import zoneinfo

import numpy as np
import pandas as pd
import pytest
from pytest import approx
lazy import polars as pl
lazy import pyarrow

import planppl

LEVEL = """
def model(rows):
    level = sample(Gaussian(0, 100))
    for row in rows:
        level = sample(Gaussian(level, 1))
        observe(Gaussian(level, 1), {observed})
    return level
"""


def compute_yields(expression, rows, **options):
    """Return the value of `expression` for each of `rows`."""
    model = planppl.loads(f"def model(rows):\n    for row in rows:\n        yield {expression}\n")

    def get_means(tree):
        return (
            list(map(get_means, tree))
            if isinstance(tree, list)
            else tree["mean"]
            if isinstance(tree, dict)
            else tree
        )

    return get_means(model.run(rows, **options).yields)


def test_date_attributes_match_datetime():
    rng = np.random.default_rng(0)
    moments = [
        datetime.datetime(1600, 1, 1) + datetime.timedelta(seconds=int(n))
        for n in rng.integers(2.5e10, size=300)
    ]
    moments += [
        datetime.datetime(year, 3, 1) - datetime.timedelta(days)
        for year in (1900, 2000, 2024)
        for days in (0, 1, 60)
    ]
    expected = [[*moment.timetuple()[:6], moment.weekday(), moment.timetuple().tm_yday] for moment in moments]
    expression = (
        "row.year, row.month, row.day, row.hour, row.minute, row.second, row.weekday, row.day_of_year"
    )
    assert compute_yields(expression, moments, index="none") == expected


def test_differences_are_seconds_across_daylight_saving():
    zone = zoneinfo.ZoneInfo("Europe/Paris")
    start = datetime.datetime(2024, 3, 30, 12, tzinfo=zone)
    rows = [(start, start + datetime.timedelta(1, milliseconds=100)), (start, start.astimezone(datetime.UTC))]
    assert compute_yields(
        "row[1] - row[0], row[1] == row[0], max(row[0], row[1]) > row[0], row[1].hour", rows
    ) == [
        [23 * 3600 + 0.1, 0, 1, 12],
        [0, 1, 0, 11],
    ]
    with pytest.raises(planppl.Error, match="only one of the two times has a time zone"):
        compute_yields("row[1] - row[0]", [(start, start.replace(tzinfo=None))])


def test_date_compares_with_iso_strings_and_its_own_text():
    rows = [{"day": "30/01/2024", "year": 1}, {"day": "01/02/2024", "year": 2}]
    expression = 'row.day >= "2024-02", row.day == "2024-01-30", row.day == "01/02/2024", row.day, row.year'
    assert compute_yields(expression, rows) == [[0, 1, 0, "30/01/2024", 1], [1, 0, 1, "01/02/2024", 2]]
    with pytest.raises(planppl.Error, match="is the date 30/01/2024, but a number is needed"):
        compute_yields("row.day * 2", rows)


@pytest.mark.parametrize("words", [("Yes", "NO"), ("y", "n"), ("T", "F"), ("on", "Off")])
def test_boolean_words_are_conditions_numbers_and_text(words):
    expression = (
        f'2 if row else 3, 5 * row, row == 1, row == "{words[1]}", {{"{words[0]}": 7, "{words[1]}": 8}}[row]'
    )
    assert compute_yields(expression, list(words)) == [[2, 5, 1, 0, 7], [3, 0, 0, 1, 8]]


def test_single_rows_keep_the_meaning_of_their_columns():
    stream = planppl.loads("def model(rows):\n    for row in rows:\n        yield not row.flag").stream()
    rows = [{"sensor": "gps", "flag": flag} for flag in (None, "no", None, "yes", "no")]
    assert [stream.step(row)["mean"] for row in rows] == [1, 1, 1, 0, 1]


def test_resumed_forecast_has_the_structure_of_a_list_cell(tmp_path):
    model = planppl.loads("def model(rows):\n    for row in rows:\n        yield len(row.scan)")
    model.run([{"day": f"2024-01-0{day}", "scan": [1, 2]} for day in (1, 2)], save_state=tmp_path / "state")
    posterior = model.run(resume=tmp_path / "state", forecast=1)
    assert (posterior.index, posterior.yields[0]["mean"]) == (["2024-01-03"], 2)


def test_boolean_word_among_other_text_is_not_silently_true():
    assert compute_yields("1 if row else 0", ["N", "S", "E"]) == [1, 1, 1]
    with pytest.raises(planppl.Error, match="true or false is needed"):
        compute_yields("1 if row else 0", ["yes", "no", "maybe"])
    columns = {"promo": ["yes", "no"], "y": [1, 2]}
    model = planppl.loads('def model(data):\n    return sum(1 if promo else 0 for promo in data["promo"])')
    assert model.run(columns).result["mean"] == 1


@pytest.mark.parametrize(
    ("observed", "function"),
    [
        ("log(row.y)", lambda y, x: math.log(y)),
        ("-sqrt(max(row.y, 3) / row.x) ** 3", lambda y, x: -(math.sqrt(max(y, 3) / x) ** 3)),
        ("int(row.y) + round(row.x)", lambda y, x: int(y) + round(x)),
        ("array([2, 1]) @ array([row.y, row.x])", lambda y, x: 2 * y + x),
    ],
)
def test_missing_cell_passes_into_the_observed_value(observed, function):
    rows = [{"y": None if row % 7 in (0, 3) else 1.5 + row, "x": 2.0} for row in range(80)]
    expected = planppl.loads(LEVEL.format(observed="row")).run(
        [row["y"] and function(**row) for row in rows] + [None]
    )
    model = planppl.loads(LEVEL.format(observed=observed))
    stream = model.stream(forecast=1)
    stream.feed(rows)
    for posterior in model.run(rows, forecast=1), stream.finish():
        assert posterior.exact and posterior.result == approx(expected.result)
        assert posterior.log_evidence == approx(expected.log_evidence)


def test_missing_cell_passes_through_lists_states_and_random_operands(tmp_path):
    text = """
def model(rows):
    mean = sample(Gaussian(0, 4))
    previous = None
    for y in rows:
        if previous is not None:
            observe(Gaussian(mean, 1), log(y) - previous)
        previous = log(y)
    return mean
"""
    readings = [1.0, 2.0, None, 3.0, 9.0, 5.0]
    expected = math.log(2 * 3 * 5 / 9) / 3.25
    model = planppl.loads(text)
    model.run(readings[:3], save_state=tmp_path / "state")
    assert model.run(readings[3:], resume=tmp_path / "state").result["mean"] == approx(expected)
    listed = text.replace("in rows:", "in [2 * reading for reading in rows]:")
    assert planppl.loads(listed).run(readings + [None] * 200).result["mean"] == approx(expected)
    residual = planppl.loads(text.replace("mean, 1), log(y)", "0, 1), log(y) - mean"))
    assert residual.run(readings, particles=20000, seed=1).result["mean"] == approx(expected, abs=0.03)


@pytest.mark.parametrize(
    "use", ["sample(Gaussian(z, 1))", "[1, 2, 3][int(z)]", "z < 1", "factor(z)", "yield z", "kept.append(z)"]
)
def test_missing_value_is_an_error_at_its_row_elsewhere(use):
    text = f"""
def model(rows):
    kept = []
    for y in rows:
        z = y + 1
        {use}
    return kept
"""
    with pytest.raises(planppl.Error, match="row 30 is missing"):
        planppl.loads(text).run([1.0] * 29 + [None] + [1.0] * 70).to_dict()


def test_checker_explores_the_branch_for_a_missing_computed_value():
    text = """
def model(rows):
    x:symbolic = sample(Gaussian(0, 1))
    for y in rows:
        if log(y) is None:
            observe(Gaussian(x * x, 1), 0)
"""
    assert not planppl.loads(text).check().satisfiable


@pytest.mark.parametrize(
    ("observed", "function"),
    [
        ("log(row.y)", np.log),
        ("3 - 2 / log1p(row.y)", lambda y: 3 - 2 / np.log1p(y)),
        ("logit(row.y / 2)", lambda y: np.log(y / (2 - y))),
    ],
)
def test_simulation_inverts_a_transform(observed, function):
    text = LEVEL.replace("100", "1e-4").replace("level, 1)", "level, 1e-4)")
    plain, transformed = (
        [row["y"] for row in planppl.loads(text.format(observed=value)).simulate(20, seed=1)]
        for value in ("row.y", observed)
    )
    assert function(np.array(transformed)) == approx(plain)


def test_simulation_rejects_a_transform_with_no_inverse():
    with pytest.raises(planppl.Error, match="invertible"):
        planppl.loads(LEVEL.format(observed="abs(row.y)")).simulate(5)


def test_frames_with_unusual_columns_are_read():
    months = pd.period_range("2024-01", periods=2, freq="M")
    frame = pd.DataFrame(
        {"blob": [b"x", object()], "month": months, "scan": [[1.0], [2.0, 3.0]], "y": [1, None]}
    )
    expected = [[1, 1, 0], [2, 2, 1]]
    expression = "row.month.month, len(row.scan), row.y is None"
    arrow = pyarrow.table({"month": months.to_timestamp(), "scan": frame.scan, "y": [1, None]})
    for data in frame, arrow, arrow.to_pandas(types_mapper=pd.ArrowDtype), pl.from_arrow(arrow).lazy():
        assert compute_yields(expression, data) == expected
    prices = pd.DataFrame([[1, 2]], columns=pd.MultiIndex.from_tuples([("Open", "A"), ("Close", "A")]))
    assert compute_yields("row.Close", prices) == [2]
    duplicates = pd.DataFrame([[1, 2, 3]], columns=["a", "a", "y"])
    assert compute_yields("row.y", duplicates) == [3]
    with pytest.raises(planppl.Error, match="no column `a`"):
        compute_yields("row.a", duplicates)
    with pytest.raises(planppl.Error, match="query of this lazy frame failed"):
        compute_yields("row", pl.LazyFrame({"y": ["a"]}).select(pl.col("y").cast(pl.Float64)))
