"""Checks the time index in every output, future covariates, and the index of a saved state."""

import csv
import io
import json
from pathlib import Path

import pandas as pd
import pytest
from pytest import approx

import planppl

PRICED = """
def model(rows):
    level = sample(Gaussian(0, 100))
    levels = []
    for row in rows:
        level = sample(Gaussian(level, 1))
        observe(Gaussian(level + (2 if row.promo else 0), 1), row.y)
        levels.append(level)
        yield level + (2 if row.promo else 0) + row.day.day
    return levels
"""
DAYS = [f"2024-01-{day}" for day in range(28, 32)]
ROWS = [f"{day},{y},{promo}\n" for day, y, promo in zip(DAYS, [1, 3, 2, 5], ["no", "yes"] * 2, strict=True)]
HEADER = "day,y,promo\n"
DATA = HEADER + "".join(ROWS)
LABELS = [*DAYS, "2024-02-01", "2024-02-02"]


@pytest.fixture(autouse=True)
def sample_files(working_directory):
    Path("model.ppl").write_text(PRICED)
    Path("data.csv").write_text(DATA)
    Path("future.csv").write_text("promo\nyes\nno\n")


@pytest.fixture
def run_json(run_cli):
    def run_model(options, stdin=""):
        status, stdout, stderr = run_cli(f"run model.ppl --format json {options}", stdin)
        assert status == 0, stderr
        return json.loads(stdout)

    return run_model


def list_codes(output):
    return [warning["code"] for warning in output["warnings"]]


def list_means(summaries):
    return [summary["mean"] for summary in summaries]


@pytest.mark.parametrize("source", ["data.csv", "-", "data.csv --save-state state"])
def test_future_rows_continue_the_index_in_every_format(run_cli, run_json, source):
    Path("all.csv").write_text(DATA + "2024-02-01,,yes\n2024-02-02,,no\n")
    options = f"--data {source} --future future.csv"
    output = run_json(options, DATA)
    assert (output["index"], output["warnings"]) == (LABELS, [])
    assert list_means(output["yields"]) == approx(list_means(run_json("--data all.csv")["yields"]))
    rows = csv.DictReader(io.StringIO(run_cli(f"run model.ppl --format csv {options}", DATA).stdout))
    assert [row["index"] for row in rows] == [*LABELS, *LABELS, ""]
    assert run_cli(f"run model.ppl {options}", DATA).stdout.count("2024-02-02") == 2
    diagnosed = run_cli(f"run model.ppl --format jsonl --row-diagnostics {options}", DATA).stdout.splitlines()
    assert [json.loads(line)["index"] for line in diagnosed] == [*LABELS, LABELS]


def test_frames_and_single_rows_have_the_index():
    model = planppl.load("model.ppl")
    frame = pd.read_csv("data.csv")
    posterior = model.run(frame[::-1], future={"promo": ["yes", "no"]})
    assert posterior.to_frame()["index"].tolist() == LABELS * 2 and list_codes(posterior.to_dict()) == [
        "reversed-index"
    ]
    stream = model.stream()
    yields = list(map(stream.step, frame.to_dict("records")))
    assert list_means(yields) == approx(list_means(posterior.yields[:4])) and stream.finish().index == DAYS
    series = pd.Series([1.0, 2.0], pd.period_range("2023Q3", periods=2, freq="Q"))
    assert planppl.load("level.ppl").run(series, forecast=1).index == [
        "2023-07-01",
        "2023-10-01",
        "2024-01-01",
    ]


@pytest.mark.parametrize(
    ("order", "options", "expected_order", "expected_codes"),
    [
        ([3, 2, 1, 0], "", [0, 1, 2, 3], ["reversed-index"]),
        ([0, 2, 1, 3], "", [0, 2, 1, 3], ["unsorted-index"]),
        ([0, 2, 1, 3], "--index day", [0, 1, 2, 3], []),
        ([0, 1, 3], "", [0, 1, 3], ["irregular-index"]),
        ([0, 1, 1, 2], "", [0, 1, 1, 2], ["irregular-index"]),
    ],
)
@pytest.mark.parametrize("mode", ["", "--save-state state"])
def test_order_of_rows_follows_the_index(run_json, order, options, expected_order, expected_codes, mode):
    Path("data.csv").write_text(HEADER + "".join(ROWS[row] for row in order))
    output = run_json(f"--data data.csv {options} {mode}")
    assert (output["index"], list_codes(output)) == ([DAYS[row] for row in expected_order], expected_codes)
    Path("data.csv").write_text(HEADER + "".join(ROWS[row] for row in expected_order))
    unindexed = run_json("--data data.csv --index none")
    assert "index" not in unindexed and list_means(output["yields"]) == approx(
        list_means(unindexed["yields"])
    )


def test_stream_that_is_newest_first_is_an_error(run_cli):
    status, _, stderr = run_cli("run model.ppl --data -", HEADER + "".join(ROWS[::-1]))
    assert status == 2 and "newest first" in stderr


def test_numbers_are_the_index_only_on_request(run_json):
    Path("model.ppl").write_text("def model(rows):\n    for row in rows:\n        yield row.year\n")
    Path("data.csv").write_text("year,y\n1971,1\n1970,2\n")
    assert "index" not in run_json("--data data.csv")
    output = run_json("--data data.csv --index year --forecast 1")
    assert (output["index"], list_means(output["yields"])) == (["1970", "1971", "1972"], [1970, 1971, 1972])


@pytest.mark.parametrize("mode", ["", "--save-state state"])
def test_each_group_has_its_own_order_and_future(run_json, mode):
    Path("data.csv").write_text(
        "shop," + HEADER + "".join([*("a," + row for row in ROWS), *("b," + row for row in ROWS[::-1])])
    )
    Path("future.csv").write_text("promo,shop\nyes,b\nyes,a\nno,b\n")
    groups = run_json(f"--data data.csv --by shop --future future.csv {mode}")["groups"]
    assert (groups["a"]["index"], groups["b"]["index"]) == (LABELS[:5], LABELS)
    assert list_means(groups["a"]["yields"]) == approx(list_means(groups["b"]["yields"][:5]))


def test_resume_refuses_rows_that_the_index_has_passed(run_cli, run_json):
    Path("old.csv").write_text(DATA.replace("2024-01-28", "28/01/2024"))
    run_json("--data old.csv --save-state state")
    for rows in ROWS[2:], ROWS[3:]:
        status, _, stderr = run_cli("run model.ppl --resume state --data -", HEADER + "".join(rows))
        assert status == 2 and f"drop {len(rows)} row" in stderr
    repeated = run_json("--resume state --data - --allow-repeated-rows", HEADER + ROWS[3])
    assert repeated["index"] == DAYS[3:]
    assert list_codes(run_json("--resume state --data -", HEADER + "2024-01-31,7,no\n")) == [
        "irregular-index"
    ]
    assert run_json("--resume state --data -", HEADER + "01/02/2024,7,no\n")["index"] == ["2024-02-01"]
    assert run_json("--resume state --future future.csv")["index"] == LABELS[4:]


def test_future_with_other_columns_or_earlier_dates_is_an_error(run_cli):
    for content, expected in [
        ("promotion\nyes\n", "`promotion`"),
        ("day,promo\n2024-01-31,no\n", "after the data"),
    ]:
        Path("future.csv").write_text(content)
        status, _, stderr = run_cli("run model.ppl --data data.csv --future future.csv")
        assert status == 2 and expected in stderr


def test_read_csv_options_apply_to_replacement_data(run_json):
    call = 'infer(model, read_csv("absent.csv", missing=[-999], encoding="cp1251", date_format="%m/%d/%Y"))'
    Path("model.ppl").write_text(
        f"def model(rows):\n    for row in rows:\n        yield row.y is None\n{call}"
    )
    Path("data.csv").write_bytes("day,y,shop\n01/02/2024,-999,Я\n01/03/2024,M,Я\n".encode("cp1251"))
    for mode in "", "--save-state state":
        group = run_json(f"--data data.csv --by shop --missing M {mode}")["groups"]["Я"]
        assert (list_means(group["yields"]), group["index"]) == ([1, 1], ["2024-01-02", "2024-01-03"])
