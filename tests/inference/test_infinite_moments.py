"""A moment that does not exist is None, with a median and a warning. Expected values come from SciPy."""

import csv
import io
import math

import numpy as np
import pytest
from scipy import stats

import planppl
from planppl.cli import main
from planppl.inference.reporting.heavy_tails import (
    MIN_INFINITE_MEAN_INDEX,
    MIN_INFINITE_SD_INDEX,
    estimate_tail_index,
)

LOG_LEVEL_MODEL = """
def model(readings):
    drift = sample({prior})
    x = sample(Gaussian(0, 1))
    for reading in readings:
        x = sample(Gaussian(x, drift))
        observe(Gaussian(x, 0.1), reading)
        yield exp(x)
    forecast = sample(Gaussian(x, drift))
    return exp(forecast), forecast
"""
LOG_READINGS = [*np.random.default_rng(0).normal(0, 0.3, 40).cumsum().tolist(), None]


def list_warning_codes(posterior):
    return [warning["code"] for warning in posterior.warnings if warning["code"] != "never-conditions"]


def run_expression(statement, expression):
    return planppl.loads(f"def model():\n {statement}\n return {expression}").run(seed=1, threads=1)


@pytest.mark.parametrize(
    ("distribution", "expression", "expected"),
    [
        ("Cauchy(3, 2)", "x", {"mean": None, "sd": None, "median": 3}),
        ("InvGamma(1.5, 2)", "x", {"mean": 4, "sd": None, "median": stats.invgamma.median(1.5, scale=2)}),
        ("Gaussian(1, 1e6)", "exp(x)", {"mean": None, "sd": None, "median": math.e}),
    ],
)
def test_closed_form_has_exact_median(distribution, expression, expected):
    posterior = run_expression(f"x = sample({distribution})", expression)
    assert posterior.result == pytest.approx(expected)
    assert posterior.exact and list_warning_codes(posterior) == ["infinite-moment"]


@pytest.mark.parametrize(
    ("statement", "expression", "median"),
    [
        ("x = sample(Gaussian(0, 1))", "5 + sample(Gaussian(0, 1)) / x", 5),
        ("x = sample(StudentT(30, 1, 0.1))", "2 * exp(x)", 2 * math.e),
        ("x:sample = sample(Cauchy(3, 1))", "x", 3),
    ],
)
def test_heavy_tailed_estimate_has_median(statement, expression, median):
    posterior = run_expression(statement, expression)
    assert posterior.result == pytest.approx({"mean": None, "sd": None, "median": median}, abs=0.1)
    assert list_warning_codes(posterior) == ["infinite-moment"]


@pytest.mark.parametrize(
    ("distribution", "has_moments"),
    [(stats.cauchy, False), (stats.t(4), True), (stats.lognorm(1), True), (stats.gamma(0.1), True)],
)
def test_tail_index_separates_distributions(distribution, has_moments):
    samples = distribution.rvs(size=(100, 4000), random_state=1)
    indices = np.array([estimate_tail_index(values, np.ones(4000)) for values in samples])
    if has_moments:
        assert indices.max() < MIN_INFINITE_SD_INDEX
    else:  # each of the three estimates falls short in about 1% of samples
        assert (indices > MIN_INFINITE_MEAN_INDEX).mean() > 0.9


@pytest.mark.parametrize("is_stream", [False, True])
def test_only_yields_without_sd_have_median(is_stream):
    model = planppl.loads("""
def model(readings):
    variance = sample(InvGamma(1, 1))
    for reading in readings:
        observe(Gaussian(0, variance), reading)
        yield variance
""")
    rows = [2.0] * 30
    yields = model.stream().feed(rows) if is_stream else model.run(rows).yields
    expected = [stats.invgamma.median(1.5, scale=3), stats.invgamma.median(2, scale=5), *[None] * 28]
    assert [summary.get("median") for summary in yields] == pytest.approx(expected)


def test_exponential_diverges_only_where_its_variance_is_unbounded():
    model = planppl.loads(LOG_LEVEL_MODEL.format(prior="InvGamma(2, 0.1)"))
    posterior = model.run(LOG_READINGS, seed=1, threads=1)
    forecast, log_forecast = posterior.result
    median = pytest.approx(math.exp(log_forecast["mean"]), rel=0.02)
    assert forecast == {"mean": None, "sd": None, "median": median}
    assert [summary["mean"] is None for summary in posterior.yields] == [False] * 40 + [True]
    assert list_warning_codes(posterior) == ["infinite-moment"]


def test_exponential_keeps_its_mean_under_bounded_prior():
    posterior = planppl.loads(LOG_LEVEL_MODEL.format(prior="Uniform(0, 1)")).run(
        LOG_READINGS, seed=1, threads=1
    )
    assert posterior.result[0].keys() == {"mean", "sd"} and posterior.warnings == []


def test_median_is_in_every_format(tmp_path, capsys):
    path = tmp_path / "model.ppl"
    path.write_text("def model():\n return {'a': sample(Cauchy(3.25, 1)), 'b': 1}\ninfer(model)\n")
    assert main(["run", str(path), "--format", "human"]) == 0
    header, _, row, *_ = capsys.readouterr().out.splitlines()
    assert (header.split()[-1], row.split()[-1]) == ("median", "3.25")
    assert main(["run", str(path), "--format", "csv"]) == 0
    means = {row["path"]: row["mean"] for row in csv.DictReader(io.StringIO(capsys.readouterr().out))}
    assert (means["a"], float(means["a.median"])) == ("", pytest.approx(3.25))
    posterior = planppl.load(path).run()
    assert posterior.to_frame()["median"].tolist() == pytest.approx([3.25, math.nan], nan_ok=True)
    assert "3.25" in posterior._repr_html_()
    assert "median 3.25" in posterior.plot().axes[0].get_xlabel()
