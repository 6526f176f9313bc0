"""`--predictive` in each machine-readable format, on a file and on standard input."""

import csv
import json
from pathlib import Path

import pytest
from pytest import approx
from scipy import stats

import planppl

DATA = "date,=y\n2024-01-01,2\n2024-01-02,\n2024-01-03,4\n"
DATES = ["2024-01-01", "2024-01-02", "2024-01-03", "2024-01-04"]
MODEL = """\
def level(rows):
    x = sample(Gaussian(0, 1))
    for row in rows:
        observe(Gaussian(x, 1), row["=y"])
    return x
"""


def make_entry(row, observed, mean, variance):
    marginal = stats.norm(mean, variance**0.5)
    scores = [None, None] if observed is None else [marginal.cdf(observed), marginal.logpdf(observed)]
    keys = "row", "observed", "mean", "sd", "pit", "log_likelihood"
    return approx(dict(zip(keys, [row, observed, mean, variance**0.5, *scores], strict=True)))


EXPECTED = [
    make_entry(0, 2, 0, 2),
    make_entry(1, None, 1, 1.5),
    make_entry(2, 4, 1, 1.5),
    make_entry(3, None, 2, 4 / 3),
]


@pytest.fixture(params=["dated.csv", "-"])
def run_format(request, run_cli):
    Path("dated.csv").write_text(DATA)
    Path("dated.ppl").write_text(MODEL)
    command = f"run dated.ppl --data {request.param} --predictive --forecast 1 --format "
    return lambda output_format: run_cli(command + output_format, DATA).stdout


def test_json_has_the_predictions_last(run_format):
    assert list(json.loads(run_format("json")).items())[-1] == ("predictive", {"=y": EXPECTED})


@pytest.mark.parametrize("levels", [[], [0.5], [index / 20 for index in range(1, 20)]])
def test_json_equals_the_dict_of_the_python_interface(run_cli, levels):
    Path("two.ppl").write_text(
        Path("level.ppl").read_text().replace("return x", "observe(Gaussian(0, 1), 2)")
    )
    flag = f" --quantiles {','.join(map(str, levels))}" if levels else ""
    printed = json.loads(run_cli("run two.ppl --data y.csv --predictive --format json" + flag).stdout)
    posterior = planppl.load("two.ppl").run("y.csv", predictive=True, quantiles=levels)
    assert json.dumps(printed["predictive"]) == json.dumps(posterior.to_dict()["predictive"])


def test_json_lines_has_a_line_for_each_prediction(run_format):
    *lines, summary = map(json.loads, run_format("jsonl").splitlines())
    assert [(line.pop("predictive"), line.pop("index")) for line in lines] == [("=y", date) for date in DATES]
    assert lines == EXPECTED and "predictive" not in summary


def test_csv_has_the_scores_in_its_last_columns(run_format):
    rows = list(csv.DictReader(run_format("csv").splitlines(), restval="absent"))
    assert list(rows[0])[-4:] == ["index", "observed", "pit", "log_likelihood"]
    assert rows[-1]["part"] == "log_evidence" and rows[-1]["log_likelihood"] == ""
    predictions = [row for row in rows if row["part"] == "predictive"]
    assert [(row["path"], row["index"]) for row in predictions] == [("'=y", date) for date in DATES]
    columns = {"row": "step"} | {key: key for key in ("observed", "mean", "sd", "pit", "log_likelihood")}
    assert [
        {key: float(row[column]) if row[column] else None for key, column in columns.items()}
        for row in predictions
    ] == EXPECTED
