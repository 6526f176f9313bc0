"""Forecasts and quantiles, compared with statsmodels and SciPy."""

import numpy as np
import pytest
from pytest import approx
from scipy import optimize, stats
lazy from statsmodels.tsa.statespace.structural import UnobservedComponents

import planppl

TREND = """
def trend(data):
    level = sample(Gaussian(10, 100))
    slope = sample(Gaussian(0, 4))
    levels = []
    for y in data:
        reading = sample(Gaussian(level, 2))
        observe(Gaussian(level, 2), y)
        yield reading
        levels.append(level)
        level = sample(Gaussian(level + slope, 0.5))
        slope = sample(Gaussian(slope, 0.01))
    return levels
"""


def stack_statistics(summaries):
    """Return a row of the mean and the quantiles for each of `summaries`."""
    return np.array([[summary["mean"], *summary["quantiles"].values()] for summary in summaries])


@pytest.mark.parametrize("is_streamed", [False, True])
def test_local_linear_trend_with_missing_rows_matches_statsmodels(is_streamed):
    rng = np.random.default_rng(1)
    observations = 10 + np.cumsum(0.3 + rng.normal(size=80))
    observations[[0, 17, 18, 19, 50, 79]] = np.nan
    reference = UnobservedComponents(np.append(observations, [np.nan] * 12), "local linear trend")
    reference.ssm.initialize_known(np.array([10.0, 0.0]), np.diag([100.0, 4.0]))
    reference.loglikelihood_burn = 0
    fit = reference.smooth([2, 0.5, 0.01])
    prediction = fit.get_prediction(80, 91)

    model = planppl.loads(TREND)
    options = {"forecast": 12, "quantiles": [0.05, 0.95]}
    if is_streamed:
        stream = model.stream(**options)
        stream.feed(observations)
        posterior = stream.finish()
    else:
        posterior = model.run(observations, **options)
    expected = np.column_stack([prediction.predicted_mean, prediction.conf_int(alpha=0.1)])
    assert stack_statistics(posterior.yields[-12:]) == approx(expected, abs=1e-6)
    smoothed = stats.norm(fit.smoothed_state[0], np.sqrt(fit.smoothed_state_cov[0, 0]))
    expected = np.column_stack([smoothed.mean(), smoothed.ppf(0.05), smoothed.ppf(0.95)])
    assert stack_statistics(posterior.result) == approx(expected, abs=1e-6)
    assert posterior.exact and posterior.log_evidence == approx(fit.llf, abs=1e-6)


def test_yield_quantiles_follow_each_steps_distribution():
    text = """
def coin(flips):
    p = sample(Beta(1, 1))
    for flip in flips:
        observe(Bernoulli(p), flip)
        yield p, flip, 7
"""
    flips = [1, 0, 1, 1, 1] * 5
    yields = planppl.loads(text).run(flips, quantiles=[0.1]).yields
    head_counts = np.cumsum(flips)
    expected = np.column_stack(
        [stats.beta(1 + head_counts, 2 + np.arange(25) - head_counts).ppf(0.1), flips, [7] * 25]
    )
    assert [[summary["quantiles"]["0.1"] for summary in row] for row in yields] == approx(expected)


@pytest.mark.parametrize("list_statement", ["xs = [1] * k", "xs = []"])
def test_quantiles_are_those_of_the_mixture(list_statement):
    text = f"""
def model():
    k = sample(Categorical([0.25, 0.75]))
    {list_statement}
    x = sample(Gaussian(10 * (len(xs) if xs else k), 1))
    return x
"""
    posterior = planppl.loads(text).run(quantiles=[0.1, 0.5], particles=20_000, seed=1)

    def compute_cdf_residual(x, level):
        return 0.25 * stats.norm.cdf(x) + 0.75 * stats.norm.cdf(x - 10) - level

    expected = [optimize.brentq(compute_cdf_residual, -9, 19, args=(level,)) for level in (0.1, 0.5)]
    assert list(posterior.result["quantiles"].values()) == approx(expected, abs=0.05)


COVARIATE_ROWS = [{"x": row % 2, "y": 1.0 + row} for row in range(4)]


@pytest.mark.parametrize(
    ("statement", "is_allowed"),
    [
        ("yield 1 if row.x else 0", False),
        ("yield row.x != 1", False),
        ("yield 2 * row.x in (0, 2)", False),
        ("yield row.x is not None and row.x == 1", True),
        ("yield row.x == None", True),
        ("yield 1 if row.y else 0", True),
    ],
)
def test_forecast_row_allows_only_a_test_against_none_of_a_covariate(statement, is_allowed):
    # The tests precede every `observe`, so the run cannot know yet which columns are observed.
    model = planppl.loads(f"""
def model(rows):
    for row in rows:
        {statement}
    for row in rows:
        observe(Gaussian(0, 1), log(row.y))
""")
    if is_allowed:
        assert len(model.run(COVARIATE_ROWS, forecast=2).yields) == 6
    else:
        with pytest.raises(planppl.Error, match="column `x` of row 5 is missing"):
            model.run(COVARIATE_ROWS, forecast=2)


@pytest.mark.parametrize(
    ("setup", "mean", "is_allowed"),
    [
        ("n = len(ys)", "t / n", False),
        ("times = [t / len(ys) for t in range(len(ys))]", "times[t]", False),
        ("copies = [y for y in ys]", "scale(t, copies[1:])", False),
        ("pass", "1 if t < len(ys) // 2 else 0", False),
        ("change = sample(RandInt(0, len(ys) - 1))", "0", False),
        ("n = len([y for y in ys if y is not None])", "t / n", True),
        ("zeros = [0] * len(ys)", "zeros[len(ys) - 1 - t] + scale(t, [1, 2])", True),
        ("pass", "len(earlier)", True),
    ],
)
def test_row_count_that_reaches_a_parameter_is_an_error_under_a_forecast(setup, mean, is_allowed):
    model = planppl.loads(f"""
def scale(t, items):
    return t / len(items)

def model(ys):
    {setup}
    earlier = []
    for t in range(len(ys)):
        observe(Gaussian({mean}, 1), ys[t])
        earlier.append(t)
""")
    log_evidence = model.run([1.0, 2.0]).log_evidence
    if is_allowed:
        assert model.run([1.0, 2.0], forecast=3).log_evidence == approx(log_evidence)
    else:
        with pytest.raises(planppl.Error, match="depends on the number of rows"):
            model.run([1.0, 2.0], forecast=3)
