"""One-step predictions, against statsmodels, closed forms, quadrature and a grid filter."""

import pickle

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats
from statsmodels.tsa.statespace.structural import UnobservedComponents

import planppl
from tests.api.prediction_references import (
    COUNTS,
    KNOWN_LEVEL,
    LEVEL,
    UNKNOWN_LEVEL,
    measure_errors,
    mix_components,
    predict_counts,
    predict_known_level,
    predict_unknown_level,
)

READINGS = [0.3, 1.1, None, 0.4, 2.0, 1.2, 1.5, 0.9]


def run_source(source, data, **options):
    return planppl.loads(source).run(data, predictive=True, seed=1, threads=1, **options)


def test_known_parameters_match_statsmodels():
    source = """
def trend(rows):
    level = sample(Gaussian(0, 100))
    slope = sample(Gaussian(0, 1))
    for row in rows:
        observe(Gaussian(level + 2 * row.price, 0.7), row.sales)
        level = sample(Gaussian(level + slope, 0.3))
        slope = sample(Gaussian(slope, 0.01))
    return level
"""
    rng = np.random.default_rng(0)
    prices, sales = rng.normal(size=45), np.cumsum(rng.normal(0.2, 1, 40))
    sales[[3, 17, 18]] = np.nan
    reference = UnobservedComponents(sales, "local linear trend", exog=prices[:40])
    reference.ssm.initialize_known(np.zeros(2), np.diag([100.0, 1.0]))
    reference.ssm.loglikelihood_burn = 0
    fit = reference.filter([0.7, 0.3, 0.01, 2.0])
    expected = fit.get_prediction(end=44, exog=prices[40:, None])

    data, future = pd.DataFrame({"sales": sales, "price": prices[:40]}), pd.DataFrame({"price": prices[40:]})
    frame = run_source(source, data, future=future, quantiles=[0.05, 0.95]).predictive()
    assert set(frame["name"]) == {"sales"} and list(frame["row"]) == list(range(45))
    assert frame["mean"].to_numpy() == approx(expected.predicted_mean, abs=1e-9)
    assert frame["sd"].to_numpy() == approx(expected.se_mean, abs=1e-9)
    assert frame[["q0.05", "q0.95"]].to_numpy() == approx(expected.conf_int(alpha=0.1), abs=1e-9)
    is_observed = ~np.isnan(sales)
    observed = frame[:40][is_observed]
    residuals = fit.standardized_forecasts_error[0, is_observed]
    assert stats.norm.ppf(observed["pit"]) == approx(residuals, abs=1e-9)
    assert observed["log_likelihood"].to_numpy() == approx(fit.llf_obs[is_observed], abs=1e-9)
    assert frame.drop(observed.index)[["observed", "pit", "log_likelihood"]].isna().all(axis=None)


def test_unknown_parameters_match_quadrature():
    posterior = run_source(UNKNOWN_LEVEL, READINGS, forecast=2)
    frame = posterior.predictive()
    assert measure_errors(frame, predict_unknown_level([*READINGS, None, None])).max() < 0.03
    assert frame["log_likelihood"].sum() == approx(posterior.log_evidence, abs=1e-9)
    assert not posterior.warnings


def test_hamiltonian_chains_match_a_conjugate_regression():
    source = """
def regression(rows):
    slopes:{plan} = [sample(Gaussian(0, 1)) for _ in range(12)]
    for row in rows:
        observe(Gaussian(sum(slopes[index] * row[index] for index in range(12)), 9), row[12])
    return slopes
"""
    rows = np.random.default_rng(0).normal(size=(10, 13)) * [*[1] * 12, 4]
    exact = run_source(source.format(plan="symbolic"), rows).predictive()
    posterior = run_source(source.format(plan="sample"), rows, method="hmc", samples=500)
    expected = exact[["mean", "sd", "pit", "log_likelihood"]].to_numpy()
    assert measure_errors(posterior.predictive(), expected).max() < 0.15 and not posterior.warnings


def test_fixed_filter_keeps_its_result_and_its_evidence():
    source = LEVEL.format(drift="0.5", plan=":sample")
    posterior = run_source(source, READINGS, particles=20_000)
    plain = planppl.loads(source).run(READINGS, seed=1, threads=1, particles=20_000)
    assert (posterior.result, posterior.log_evidence) == (plain.result, plain.log_evidence)
    frame = plain.predictive()  # which needs no option
    assert measure_errors(frame, predict_known_level(READINGS)).max() < 0.04
    assert frame["log_likelihood"].sum() == approx(plain.log_evidence, abs=1e-9)


def test_smoother_scores_a_spike_that_no_prior_draw_reaches():
    counts = [3, 2, None, 4, 3, 60, 20]
    posterior = run_source(COUNTS, counts, forecast=1)
    assert posterior.to_dict()["effort"]["method"] == "smoother"
    assert measure_errors(posterior.predictive(), predict_counts([*counts, None], 0.05)).max() < 0.15


def test_transforms_of_simulated_data_are_uniform():
    source = """
def regimes(readings):
    is_high = sample(Bernoulli(0.5))
    for y in readings:
        is_high = sample(Bernoulli(0.9 if is_high else 0.2))
        observe(StudentT(4, 3, 2) if is_high else Gaussian(0, 1), y)
    return is_high
"""
    readings = planppl.loads(source).simulate(3000, seed=2)
    pits = run_source(source, readings).predictions["y"].pit
    assert stats.kstest(pits, "uniform").pvalue > 0.05
    assert abs(np.corrcoef(pits[1:], pits[:-1])[0, 1]) < 3 / np.sqrt(len(pits))


@pytest.mark.parametrize(
    ("prior", "family", "values", "get_marginal"),
    [
        ("Gamma(2, 1)", "Poisson(p)", [3, 0, 5], lambda n, total: stats.nbinom(2 + total, (1 + n) / (2 + n))),
        ("Beta(2, 3)", "Binomial(6, p)", [1, 6, 0], lambda n, k: stats.betabinom(6, 2 + k, 3 + 6 * n - k)),
        ("Gamma(3, 2)", "Exponential(p)", [0.5, 2, 1], lambda n, total: stats.lomax(3 + n, scale=2 + total)),
    ],
)
def test_conjugate_families_match_their_marginals(prior, family, values, get_marginal):
    source = (
        f"def f(ys):\n    p = sample({prior})\n    for y in ys:\n        observe({family}, y)\n    return p"
    )
    series = run_source(source, values, quantiles=[0.1, 0.9]).predictions["y"]
    for index, value in enumerate(values):
        marginal = get_marginal(index, sum(values[:index]))
        jump = marginal.pmf(value) if series.is_discrete else 0.0
        assert (series.mean[index], series.sd[index]) == approx((marginal.mean(), marginal.std()))
        assert series.pit[index] == approx(marginal.cdf(value) - jump / 2)
        assert series.quantiles[index] == approx(marginal.ppf([0.1, 0.9]))


@pytest.mark.parametrize("variance", [0.01, 1.9, 2.1])
def test_wrapped_gaussian_matches_its_sum_over_turns(variance):
    source = f"def f(ys):\n    for y in ys:\n        observe(WrappedGaussian(9.4, {variance}), y)"
    series = run_source(source, [-3.1, 3.0 + 2 * np.pi], quantiles=[0.3]).predictions["y"]
    turns = stats.norm(9.4 + 2 * np.pi * np.arange(-9, 9)[:, None], np.sqrt(variance))
    cdfs = (turns.cdf([-3.1, 3.0, series.quantiles[0, 0]]) - turns.cdf(-np.pi)).sum(axis=0)
    assert cdfs == approx([*series.pit, 0.3], abs=1e-9)


def test_items_of_a_vector_are_given_the_earlier_present_ones():
    source = """
def pair(rows):
    x = sample(Gaussian(0, 4))
    for row in rows:
        observe(MvGaussian([x, 2 * x], [[2, 1], [1, 3]]), [row.a, row.b])
    return x
"""
    values = np.array([[1, 2], [np.nan, 3], [2, np.nan], [np.nan, np.nan]])
    frame = run_source(source, pd.DataFrame(values[:3], columns=["a", "b"]), forecast=1).predictive()
    loadings, flat = np.tile([1.0, 2.0], 4), values.ravel()
    covariance = 4 * np.outer(loadings, loadings) + np.kron(np.eye(4), [[2, 1], [1, 3]])
    for index, entry in enumerate(frame.sort_values(["row", "name"]).itertuples()):
        given = np.flatnonzero(~np.isnan(flat[:index]))
        slopes = np.linalg.solve(covariance[np.ix_(given, given)], covariance[given, index])
        variance = covariance[index, index] - slopes @ covariance[given, index]
        assert (entry.mean, entry.sd**2) == approx((slopes @ flat[given], variance))


def test_multinomial_items_follow_the_chain_rule():
    source = "def f(ys):\n    p = sample(Dirichlet([1, 2, 3]))\n    for y in ys:\n"
    posterior = run_source(
        source + "        observe(Multinomial(6, p), y)\n    return p", [[1, 2, 3]], forecast=1
    )
    first, second, third = posterior.predictions.values()
    assert first.log_likelihood[0] == approx(stats.betabinom(6, 1, 5).logpmf(1))
    assert second.log_likelihood[0] == approx(stats.betabinom(5, 2, 3).logpmf(2))
    assert third.log_likelihood[0] == approx(0, abs=1e-12)
    assert [series.mean[1] for series in (first, second, third)] == approx([1, 2, 3])


@pytest.mark.parametrize(
    "body",
    [
        "if z:\n            observe(Gaussian(3, 4), y)\n"
        "        else:\n            observe(Gaussian(0, 1), y)",
        "for item in [y] * (1 if z else 0):\n            observe(Gaussian(3, 4), y)\n"
        "        for item in [y] * (0 if z else 1):\n            observe(Gaussian(0, 1), y)",
    ],
    ids=["masks", "loops"],
)
def test_arms_that_observe_one_cell_make_one_prediction(body):
    source = f"def f(ys):\n    for y in ys:\n        z:sample = sample(Bernoulli(0.3))\n        {body}"
    posterior = run_source(source, READINGS, particles=20_000, quantiles=[0.9])
    components, log_weights = stats.norm([3, 0], [2, 1]), np.log([0.3, 0.7])
    expected = np.array([mix_components(log_weights, components, value)[0] for value in READINGS])
    frame = posterior.predictive()
    assert measure_errors(frame, expected).max() < 0.04
    assert components.cdf(frame[["q0.9"]]) @ [0.3, 0.7] == approx(0.9, abs=0.01)
    assert frame["log_likelihood"].sum() == approx(posterior.log_evidence, abs=1e-9)


def test_particles_that_an_observation_rules_out_still_predict_it():
    source = (
        "def f(ys):\n    high = sample(Uniform(1, 5))\n    for y in ys:\n        observe(Uniform(0, high), y)"
    )
    series = run_source(source, [4.0], particles=20_000).predictions["y"]
    assert (series.mean[0], np.exp(series.log_likelihood[0])) == approx((1.5, np.log(5 / 4) / 4), rel=0.05)


def test_names_and_rows_come_from_the_observed_cells():
    source = """
def f(rows):
    for t in range(1, len(rows)):
        observe(Gaussian(0, 1), rows[t].y)
        observe(Gaussian(0, 1), log(rows[t].y) - log(rows[t - 1].y))
    observe(Gaussian(0, 1), value=0.5)
    return 0
"""
    dates = ["2024-01-01", "2024-01-02", "2024-01-03"]
    posterior = run_source(source, pd.DataFrame({"date": dates, "y": [1.0, 2.0, 4.0]}))
    rows = {
        name: [item["row"] for item in items] for name, items in posterior.to_dict()["predictive"].items()
    }
    assert rows == {"y": [1, 2], "log(rows[t].y) - log(rows[t - 1].y)": [1, 2], "0.5": [None]}
    assert list(posterior.predictive()["index"][:2]) == dates[1:]


def test_each_group_is_predicted_from_its_own_rows():
    data = pd.DataFrame({"k": ["a", "b", "a"], "y": [1.0, 2.0, 3.0]})
    source = KNOWN_LEVEL.replace("1), y)", "1), y.y)")
    groups = planppl.loads(source).run(data, by="k")
    frame = groups.predictive()
    assert list(frame["group"]) == ["a", "a", "b"]
    assert (
        measure_errors(frame, np.vstack([predict_known_level([1, 3]), predict_known_level([2])])).max()
        < 1e-12
    )
    copy = pickle.loads(pickle.dumps(run_source(source, data, by="k")["b"]))
    assert copy.to_dict()["predictive"]["y"][0]["pit"] == frame["pit"][2]


@pytest.mark.parametrize(
    ("source", "values", "predict", "tolerance"),
    [
        (KNOWN_LEVEL, READINGS, predict_known_level, 1e-12),
        (UNKNOWN_LEVEL, READINGS, predict_unknown_level, 0.05),
        (COUNTS, [3, 2, None, 4, 3, 9], lambda counts: predict_counts(counts, 0.05), 0.15),
    ],
    ids=["exact", "parameters", "window"],
)
def test_stream_scores_each_row_once_across_a_saved_state(tmp_path, source, values, predict, tolerance):
    model, entries = planppl.loads(source), []
    stream = model.stream(predictive=True, seed=1, threads=1)
    for value in values[:4]:
        stream.step(value)
        entries += stream.take_predictions()["y" if source is not COUNTS else "count"]
    stream.save_state(tmp_path / "state")
    posterior = model.run(values[4:], resume=tmp_path / "state", predictive=True, forecast=1, threads=1)
    [later_entries] = posterior.to_dict()["predictive"].values()
    frame = pd.DataFrame(entries + later_entries)
    assert list(frame["row"]) == list(range(len(values) + 1))
    assert measure_errors(frame, predict([*values, None])).max() < tolerance


def test_stream_without_the_option_has_no_predictions():
    stream = planppl.loads(KNOWN_LEVEL).stream()
    stream.feed(READINGS)
    for use_predictions in stream.take_predictions, lambda: stream.finish().predictive():
        with pytest.raises(planppl.Error, match="predictive=True"):
            use_predictions()
