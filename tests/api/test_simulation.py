"""`Model.simulate` infers the columns that a model reads, and samples them from its observations."""

import csv

import numpy as np
import pytest
from pytest import approx
from scipy import stats

import planppl
from planppl.cli import main
from planppl.inference.methods import replicates


def simulate_rows(body, steps=3000, **options):
    """Return `steps` rows simulated from a model that has `body`."""
    return planppl.loads("def model(data):\n" + body).simulate(steps, seed=1, **options)


def is_standard_normal(values):
    return stats.kstest(values, "norm").pvalue > 1e-3


def test_column_names_come_from_field_accesses():
    rows = simulate_rows("""
    for t, row in enumerate(data):
        observe(Gaussian(t, 4), row.level)
        if row["count"] is not None:
            observe(Poisson(3), row["count"])
""")
    assert set(rows.column_names) == {"level", "count"}
    assert is_standard_normal([(row["level"] - t) / 2 for t, row in enumerate(rows)])
    assert np.mean([row["count"] for row in rows]) == approx(3, abs=0.15)


@pytest.mark.parametrize(
    "body",
    [
        "    last = 0\n    for y in data:\n        observe(Gaussian(0.9 * last, 1), y)\n        last = y",
        "    for t in range(1, len(data)):\n        observe(Gaussian(0.9 * data[t - 1], 1), data[t])",
    ],
)
def test_later_steps_read_sampled_cells(body):
    values = np.array(simulate_rows(body)[1:])
    assert is_standard_normal(values[1:] - 0.9 * values[:-1])


def test_single_named_column_gets_a_row_number_column():
    rows = simulate_rows("    for row in data:\n        observe(Delta(7), row.y)", 2)
    assert rows == [{"row number": 1, "y": 7}, {"row number": 2, "y": 7}]


def test_vector_observation_in_a_branch_is_sampled():
    rows = simulate_rows("""
    for row in data:
        far = sample(Bernoulli(0.3))
        if far:
            observe(MvGaussian([50, 0], [[1, 0.5], [0.5, 1]]), row)
        else:
            observe(MvGaussian([0, 0], [[1, 0.5], [0.5, 1]]), array(row))
""")
    first, second = np.array([list(row.values()) for row in rows]).T
    assert np.mean(first > 25) == approx(0.3, abs=0.03)
    assert is_standard_normal((second - 0.5 * (first - 50 * (first > 25))) / 0.75**0.5)


def test_unobserved_columns_are_copied_from_data():
    body = "    for x, y in data:\n        observe(Gaussian(10 * x, 1), y)"
    rows = simulate_rows(body, data=[{"x": 1, "y": None}, {"x": 2, "y": 0}])
    assert [row["x"] for row in rows[:3]] == [1, 2, 1]
    assert is_standard_normal([row["y"] - 10 * row["x"] for row in rows])
    with pytest.raises(planppl.Error, match="does not observe the column `x`"):
        simulate_rows(body)


def test_simulated_data_satisfies_assume():
    body = (
        "    k = sample(RandInt(0, 9))\n    assume(k == 7)\n    for y in data:\n        observe(Delta(k), y)"
    )
    assert simulate_rows(body, 3) == [7, 7, 7]


@pytest.mark.parametrize("statement", ["observe(Gaussian(0, 1), y * y)", "factor(-y)", "pass"])
def test_model_without_an_invertible_observation_is_rejected(statement):
    with pytest.raises(planppl.Error, match="simulate"):
        simulate_rows(f"    for y in data:\n        {statement}", 3)


@pytest.fixture
def pass_counter(monkeypatch):
    """Return a list that gets an item for each data set that is simulated alone."""
    calls, simulate = [], replicates.simulate_observations
    monkeypatch.setattr(
        replicates, "simulate_observations", lambda *arguments: calls.append(None) or simulate(*arguments)
    )
    return calls


def read_replicates(rows, column, count):
    assert [row["replicate"] for row in rows] == np.repeat(range(count), len(rows) // count).tolist()
    return np.array([row[column] for row in rows], float).reshape(count, -1)


@pytest.mark.parametrize("observed", ["y", "log(y)"])
def test_each_replicate_follows_its_own_truth(observed, pass_counter):
    body = f"""
    scale = sample(Uniform(0.1, 2))
    assume(scale > 1)
    x, xs = 0, []
    for y in data:
        x = sample(Gaussian(x, 9))
        observe(Gaussian(x, sd=scale), {observed})
        xs.append(x)
    return xs, scale
"""
    rows = simulate_rows(body, 6, replicates=400, truth=True)
    values, (states, scales) = read_replicates(rows, "y", 400), rows.truth
    errors = (values if observed == "y" else np.log(values)) - np.transpose(states)
    assert is_standard_normal((errors / scales[:, None]).ravel())
    assert stats.kstest(scales - 1, "uniform").pvalue > 1e-3
    assert len(pass_counter) == 1


@pytest.mark.parametrize(
    ("statements", "is_vectorized"),
    [
        ("observe(Gaussian(0.9 * last, 1), y)", True),
        ("observe(Gaussian(0, 1), y - 0.9 * last)", True),
        ("observe(Gaussian(0.9 * last + 0 * len({'a': 1} if sample(Bernoulli(0.5)) else [1]), 1), y)", False),
    ],
)
def test_each_replicate_reads_its_own_cells(statements, is_vectorized, pass_counter):
    body = f"    last = 0\n    for y in data:\n        {statements}\n        last = y"
    values = read_replicates(simulate_rows(body, 8, replicates=8), "y", 8)
    assert is_standard_normal((values[:, 1:] - 0.9 * values[:, :-1]).ravel())
    assert len(set(values[:, 0])) == 8
    assert (len(pass_counter) == 1) == is_vectorized


def test_a_comparison_with_a_simulated_cell_sees_the_replicate():
    body = """
    last = 0
    for y in data:
        observe(Bernoulli(1 if last == 1 else 0.3), y)
        last = y
"""
    values = read_replicates(simulate_rows(body, 5, replicates=60), "y", 60)
    assert (np.diff(values) >= 0).all() and 0 < values[:, 0].sum() < 60


def test_the_command_writes_replicates_that_run_reads_and_their_truth(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.ppl").write_text("""
def model(rows):
    mean = sample(Gaussian(0, 100))
    for row in rows:
        observe(Gaussian(mean, 1e-8), row.y)
    return {"=mean": mean, "pair": [1, 2 * mean]}
""")
    command = ["simulate", "model.ppl", "--steps", "2", "--replicates", "3", "--truth", "truth.csv"]
    assert main([*command, "--out", "data.csv"]) == 0
    header, *lines = csv.reader((tmp_path / "truth.csv").read_text().splitlines())
    assert header == ["replicate", "'=mean", "pair[0]", "pair[1]"]
    groups = planppl.load("model.ppl").run("data.csv", by="replicate")
    assert [groups[line[0]].result["=mean"]["mean"] for line in lines] == approx(
        [float(line[1]) for line in lines], abs=1e-3
    )
    assert main([*command, "--out", "truth.csv"]) == main([*command[:-1], "model.ppl"]) == 2
    assert capsys.readouterr().err.count("cannot-write") == 2
