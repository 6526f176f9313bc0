"""Tests `backtest` against a Kalman filter and quadrature, and that no forecast sees a later observation."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest
from pytest import approx
from scipy import stats

import planppl
from planppl.api.evaluation import forecasts
from planppl.cli import main
from planppl.inference.reporting.marginals import MixtureComponent
from planppl.inference.reporting.predictive_mixtures import PredictiveMixture
from planppl.inference.reporting.scores import score_forecast

LEVEL = """
def level(rows):
    x = sample(Gaussian(0, 100))
    for y in rows:
        x = sample(Gaussian(x, 0.5))
        observe(Gaussian(x, 1), y)
"""
UNKNOWN_NOISE = """
def level(rows):
    noise = sample(Uniform(0.3, 3))
    x = sample(Gaussian(0, 100))
    for y in rows:
        x = sample(Gaussian(x, 0.5))
        observe(Gaussian(x, noise), y)
"""
INDEXED = UNKNOWN_NOISE.replace("for y in rows:", "for t in range(len(rows)):").replace(", y)", ", rows[t])")
COUNTS = """
def counts(rows):
    x = sample(Gaussian(1, 1))
    for y in rows:
        x = sample(Gaussian(x, 0.05))
        observe(Poisson(exp(x)), y)
"""
REGRESSION = """
def regression(rows):
    slope = sample(Gaussian(0, 100))
    for row in rows:
        observe(Gaussian(slope * row.x, 0.01), log(row.y))
"""
SERIES = np.cumsum(np.random.default_rng(0).normal(size=30))


def run_kalman_filter(series, noise):
    """Return the mean and the variance of the level after `series`, and its log-likelihood."""
    mean, variance, log_likelihood = 0.0, 100.0, 0.0
    for value in series:
        variance = variance + 0.5
        if not np.isnan(value):
            log_likelihood += stats.norm.logpdf(value, mean, np.sqrt(variance + noise))
            gain = variance / (variance + noise)
            mean, variance = mean + gain * (value - mean), variance * (1 - gain)
    return mean, variance, log_likelihood


def get_forecasts(backtest):
    [items] = backtest.forecasts.values()
    return items


def test_scores_equal_the_closed_forms_of_a_kalman_filter():
    series = SERIES.copy()
    series[[21, 26]] = np.nan
    backtest = planppl.loads(LEVEL).backtest(series, horizon=4, origins=3, stride=2)
    assert backtest.origins == [22, 24, 26]
    rows = []
    for origin in backtest.origins:
        mean, variance, _ = run_kalman_filter(series[:origin], 1.0)
        last = series[:origin][~np.isnan(series[:origin])][-1]
        rows += [(series[origin + h], mean, np.sqrt(variance + 0.5 * (h + 1) + 1), last) for h in range(4)]
    observed, means, sds, naive = np.array([row for row in rows if not np.isnan(row[0])]).T
    z = (observed - means) / sds
    crps = sds * (z * (2 * stats.norm.cdf(z) - 1) + 2 * stats.norm.pdf(z) - np.pi**-0.5)
    expected = {
        "mae": np.abs(observed - means).mean(),
        "rmse": np.sqrt(np.square(observed - means).mean()),
        "crps": crps.mean(),
        "log_score": stats.norm.logpdf(observed, means, sds).mean(),
        "coverage_90": (np.abs(z) < stats.norm.ppf(0.95)).mean(),
        "naive_mae": np.abs(observed - naive).mean(),
    }
    assert backtest.scores == {"y": approx(expected, rel=1e-6)}
    assert backtest.to_frame("polars").shape == (12, 12)


def test_an_unknown_parameter_is_integrated_out():
    backtest = planppl.loads(UNKNOWN_NOISE).backtest(
        SERIES, horizon=1, origins=2, stride=15, seed=1, threads=1
    )
    noises = np.linspace(0.3, 3, 200)
    for item in get_forecasts(backtest):
        means, variances, log_likelihoods = run_kalman_filter(SERIES[: item["origin"]], noises)
        weights, sds = np.exp(log_likelihoods - log_likelihoods.max()), np.sqrt(variances + 0.5 + noises)
        density = np.average(stats.norm.pdf(item["observed"], means, sds), weights=weights)
        assert item["log_score"] == approx(np.log(density), abs=0.03)
        assert np.average(stats.norm.cdf(item["upper"], means, sds), weights=weights) == approx(
            0.95, abs=0.005
        )


@pytest.mark.parametrize(
    ("source", "options"),
    [(UNKNOWN_NOISE, {}), (INDEXED, {}), (COUNTS, {}), (COUNTS, {"particles": 200})],
    ids=["parameters", "separate runs", "window", "particles"],
)
def test_no_forecast_changes_with_a_later_observation(source, options):
    series, model = np.round(np.abs(SERIES[:16])), planppl.loads(source)
    changed = np.where(np.arange(16) < 11, series, series + 3)
    before, after = (
        [
            [item[key] for key in ("mean", "sd", "lower", "median", "upper")]
            for item in get_forecasts(model.backtest(data, horizon=3, origins=2, stride=2, seed=2, **options))
        ]
        for data in (series, changed)
    )
    assert before[:3] == after[:3]  # from the origin 11
    assert before[3] != after[3]


def test_a_process_pool_gives_the_same_forecasts(monkeypatch):
    model = planppl.loads(INDEXED)
    expected = model.backtest(SERIES, horizon=1, origins=5, seed=3, particles=50, threads=1)
    monkeypatch.setattr(forecasts, "MIN_PARALLEL_WORK_SECONDS", 0.0)
    with forecasts.joblib.parallel_config("sequential"):
        actual = model.backtest(SERIES, horizon=1, origins=5, seed=3, particles=50, threads=2)
    assert actual.to_dict() == expected.to_dict()


def test_intervals_cover_data_from_the_model():
    model = planppl.loads(LEVEL)
    backtest = model.backtest(model.simulate(1210, seed=4), horizon=6, origins=200, threads=1)
    assert 0.87 < backtest.scores["y"]["coverage_90"] < 0.93


def test_a_forecast_reads_the_later_covariates_and_scores_the_transformed_value():
    rows = [{"x": x, "y": np.exp(2.0 * x)} for x in (1, 2, 3, 1, 5, 4)]
    items = planppl.loads(REGRESSION).backtest(rows, horizon=2, origins=1).forecasts["log(row.y)"]
    assert [[item[key] for key in ("median", "observed", "naive")] for item in items] == [
        approx([10, 10, 2], abs=1e-3),
        approx([8, 8, 2], abs=1e-3),
    ]


def test_a_count_has_the_crps_of_its_steps():
    source = "def counts(rows):\n    for y in rows:\n        observe(Poisson(3.5), y)"
    [item] = get_forecasts(planppl.loads(source).backtest([1, 2, 40], horizon=1, origins=1))
    values = np.arange(100)
    assert item["crps"] == approx(np.square(stats.poisson.cdf(values, 3.5) - (values >= 40)).sum(), rel=1e-6)
    assert [item["lower"], item["median"], item["upper"]] == [1, 3, 7]


def test_an_angle_is_scored_on_the_circle():
    source = "def headings(rows):\n    for y in rows:\n        observe(WrappedGaussian(3.1, 0.01), y)"
    scores = planppl.loads(source).backtest([3.0, 3.2 - 2 * np.pi], horizon=1, origins=1).scores["y"]
    assert [scores[key] for key in ("mae", "rmse", "naive_mae", "coverage_90")] == approx([0.1, 0.1, 0.2, 1])
    assert scores["log_score"] == approx(stats.norm.logpdf(0.1, 0, 0.1))


def test_a_hidden_reading_that_reaches_a_parameter_gets_advice():
    source = """
def lagged(rows):
    last = 0
    for y in rows:
        observe(Gaussian(last, 1), y)
        last = y
"""
    with pytest.raises(planppl.Error) as error:
        planppl.loads(source).backtest(SERIES, horizon=2, origins=1)
    assert "y = observe(D, y)" in error.value.diagnostics[-1].message


def test_a_model_that_observes_after_its_loop_gets_a_run_for_each_origin():
    source = LEVEL.replace("    for y in rows:", "    copies = [y for y in rows]\n    for y in copies:")
    scores = [
        planppl.loads(text).backtest(SERIES, horizon=2, origins=2).scores["y"] for text in (source, LEVEL)
    ]
    assert scores[0] == approx(scores[1])


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (LEVEL, {"origins": 15}, "need more than 30 rows, but the data has 30"),
        (LEVEL, {"horizon": 0}, "`horizon` must be"),
        (
            LEVEL.replace("        observe", "        if y is not None:\n            observe"),
            {},
            "remove any test",
        ),
        (LEVEL.replace(", y)", ", 0 if y is None else y)"), {}, "earlier rows alone"),
        (LEVEL.replace("observe(Gaussian(x, 1), y)", "pass"), {}, "observes no value"),
    ],
    ids=["too few rows", "no horizon", "skipped", "filled in", "no observation"],
)
def test_a_backtest_that_would_mislead_is_refused(source, options, message):
    with pytest.raises(planppl.Error, match=message):
        planppl.loads(source).backtest(SERIES, **{"horizon": 2, "origins": 2, **options})


def test_the_command_keeps_a_column_name_literal(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    name = "=[bold]$\\bad{$ <b>\x1b[31m"
    lines = (f"2024-01-{day:02},{value}" for day, value in enumerate(SERIES[:20], 1))
    (tmp_path / "data.csv").write_text(f"date,{name}\n" + "\n".join(lines))
    (tmp_path / "model.ppl").write_text(LEVEL.replace("for y in", "for day, y in"))
    command = ["backtest", "model.ppl", "--data", "data.csv", "--horizon", "2", "--origins", "3"]
    assert main([*command, "--plot", "plot.svg"]) == 0
    table, escaped_name = capsys.readouterr().out, name.replace("\x1b", "\\x1b")
    assert escaped_name in table and "\x1b" not in table and "(2024-01-14)" in table
    assert escaped_name in ElementTree.parse("plot.svg").getroot().itertext()
    assert main([*command, "--format", "json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary["origins"] == [14, 16, 18] and summary["forecasts"][name][0]["index"] == "2024-01-15"


@pytest.mark.parametrize("entry_count", [1, 1000])
@pytest.mark.parametrize("family_name", ["Gaussian", "StudentT"])
def test_the_crps_of_a_mixture_equals_its_integral(family_name, entry_count):
    rng, ones = np.random.default_rng(5), np.ones(entry_count)
    means, sds = rng.normal(size=entry_count), rng.uniform(1, 2, entry_count)
    params = [means, sds**2] if family_name == "Gaussian" else [3 * ones, means, sds]
    mixture = PredictiveMixture([MixtureComponent(family_name, ones / entry_count, 0 * ones, ones, params)])
    points = 2.5 + np.sinh(np.linspace(-6, 6, 401))
    standard = stats.norm() if family_name == "Gaussian" else stats.t(3)
    centers = (points[1:] + points[:-1]) / 2
    cdfs = standard.cdf((centers[:, None] - means) / sds).mean(axis=1)
    expected = np.square(cdfs - (centers > 2.5)) @ np.diff(points)
    assert score_forecast(mixture, 2.5).crps == approx(expected, rel=0.005)
