"""Compare ARIMA and the structural components with statsmodels' Kalman filter."""

import numpy as np
import pytest
from statsmodels.tsa.statespace.sarimax import SARIMAX
from statsmodels.tsa.statespace.structural import UnobservedComponents

import planppl
from tests.examples.oracles import collect_moments

# statsmodels 0.15 calls `numpy.require` in a deprecated way.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:statsmodels")

ARIMA_SOURCE = """
from timeseries import arima, arima_start
def model(series):
    state = arima_start{}
    values = []
    for y in series:
        value, state = arima(state)
        observe(Gaussian(value, 0), y)
        values.append(value)
    return values
"""


def remove_rows(series):
    """Return `series` with missing rows at its start, in its middle and at its end."""
    series[[2, 30, 31, 43, -2, -1]] = np.nan
    return series


def smooth_exactly(reference, params):
    """Return statsmodels' results for `params`, with every row counted and no steady-state shortcut."""
    reference.loglikelihood_burn, reference.ssm.tolerance = 0, 0
    return reference.smooth(params)


@pytest.mark.parametrize(
    ("ar", "ma", "d", "seasonal_ar", "seasonal_ma", "seasonal_d", "period"),
    [
        ([0.5, -0.3], [0.4], 0, [], [], 0, 2),
        ([], [-0.2, 0.1], 1, [], [], 0, 2),
        ([0.7], [], 2, [], [], 0, 2),
        ([0.5], [-0.4], 1, [0.3], [-0.6], 1, 4),
    ],
)
def test_arima_matches_statsmodels(ar, ma, d, seasonal_ar, seasonal_ma, seasonal_d, period):
    orders = {
        "order": (len(ar), d, len(ma)),
        "seasonal_order": (len(seasonal_ar), seasonal_d, len(seasonal_ma), period),
    }
    params = [*ar, *ma, *seasonal_ar, *seasonal_ma, 1.7]
    series = remove_rows(np.random.default_rng(1).normal(size=80).cumsum())
    expected = smooth_exactly(SARIMAX(series, **orders), params)
    source = ARIMA_SOURCE.format((ar, ma, 1.7, d, seasonal_ar, seasonal_ma, seasonal_d, period, 1e6))
    posterior = planppl.loads(source).run(series, particles=1)
    assert posterior.exact
    assert posterior.log_evidence == pytest.approx(expected.llf, abs=1e-8, rel=0)
    means = collect_moments(posterior.result)[:, 0]
    assert means == pytest.approx(expected.smoother_results.smoothed_forecasts[0], abs=1e-4)


def test_differenced_arima_requires_start_variance():
    with pytest.raises(planppl.Error, match="needs `start_var`"):
        planppl.loads(ARIMA_SOURCE.format(([], [], 1.7, 1))).run([1e5, 1e5 + 1], particles=1)


def test_smoother_is_accurate_for_small_moving_average_coefficients():
    """Each backward step divides by the last coefficient, which amplifies any rounding error of a mean."""
    rng = np.random.default_rng(0)
    series = np.where(rng.random(60) < 0.3, np.nan, rng.normal(size=60).cumsum().cumsum())
    reference = SARIMAX(series, order=(0, 2, 2), seasonal_order=(0, 1, 0, 4))
    expected = smooth_exactly(reference, [0.003, 0.001, 1.7]).smoother_results.smoothed_forecasts[0]
    source = ARIMA_SOURCE.format(([], [0.003, 0.001], 1.7, 2, [], [], 1, 4, 1e6))
    posterior = planppl.loads(source).run(series, particles=1)
    assert collect_moments(posterior.result)[:, 0] == pytest.approx(expected, abs=1e-5)


def test_noiseless_sums_stay_accurate_after_missing_rows():
    """Each observation constrains a sum of variables, so slopes cancel only up to rounding."""
    source = """
def model(series):
    change, slope, level = sample(Gaussian(0, 1.7 / 0.51)), sample(Gaussian(0, 1e6)), sample(Gaussian(0, 1e6))
    for y in series:
        change = sample(Gaussian(0.7 * change, 1.7))
        slope = slope + change
        level = level + slope
        observe(Gaussian(level, 0), y)
"""
    series = remove_rows(np.random.default_rng(1).normal(size=60).cumsum().cumsum())
    expected = smooth_exactly(SARIMAX(series, order=(1, 2, 0)), [0.7, 1.7]).llf
    assert planppl.loads(source).run(series, particles=1).log_evidence == pytest.approx(
        expected, abs=1e-8, rel=0
    )


def test_structural_components_match_statsmodels():
    source = """
from timeseries import cycle, cycle_start, damped_trend, trigonometric_season, trigonometric_start
def model(series):
    level, slope = sample(Gaussian(0, 100)), sample(Gaussian(0, 1))
    season, wave = trigonometric_start(2, 9), cycle_start(0.3, 0.9)
    for y in series:
        level, slope = damped_trend(level, slope, 0.5, 0.02, 0.8)
        effect, season = trigonometric_season(season, 7.3, 0.1)
        wave = cycle(wave, 20, 0.3, 0.9)
        observe(Gaussian(level + effect + wave[0], 2), y)
"""
    series = remove_rows(np.random.default_rng(1).normal(size=80).cumsum())
    cycle_options = {"cycle": True, "stochastic_cycle": True, "damped_cycle": True}
    reference = UnobservedComponents(
        series, "lltrend", freq_seasonal=[{"period": 7.3, "harmonics": 2}], **cycle_options
    )
    reference.update([2, 0.5, 0.02, 0.1, 0.3, 2 * np.pi / 20, 0.9])
    reference["transition", 1, 1] = 0.8  # statsmodels has no option that damps the slope
    transition, selection = reference["transition"], reference["selection"]
    start_covariance = np.diag([100, 1, 9, 9, 9, 9, 0.3 / 0.19, 0.3 / 0.19])
    noise_covariance = selection @ reference["state_cov"] @ selection.T
    reference.ssm.initialize_known(
        np.zeros(8), transition @ start_covariance @ transition.T + noise_covariance
    )
    reference.loglikelihood_burn, reference.ssm.tolerance = 0, 0
    posterior = planppl.loads(source).run(series, particles=1)
    assert posterior.exact
    assert posterior.log_evidence == pytest.approx(reference.ssm.loglike(), abs=1e-8, rel=0)


def test_coefficient_priors_are_uniform_over_stationary_region():
    source = (
        "from timeseries import invertible_coefficients\ndef model():\n    return invertible_coefficients(3)"
    )
    draws = -np.transpose(planppl.loads(source).run(particles=1, seed=1).draws(4000))
    candidates = np.random.default_rng(1).uniform([-3, -3, -1], [3, 1, 1], (40_000, 3))

    def is_stationary(coefficients):
        companions = np.tile(np.eye(3, k=-1), (len(coefficients), 1, 1))
        companions[:, 0] = coefficients
        return abs(np.linalg.eigvals(companions)).max(axis=1) < 1

    expected = candidates[is_stationary(candidates)]
    assert is_stationary(draws).all()
    assert draws.mean(axis=0) == pytest.approx(expected.mean(axis=0), abs=0.06)
    assert np.cov(draws.T) == pytest.approx(np.cov(expected.T), abs=0.07)


def test_explosive_coefficients_are_rejected():
    source = "from timeseries import arma_start\ndef model(ar):\n    return arma_start(ar, [], 1)"
    with pytest.raises(planppl.Error, match="the AR coefficients must be stationary"):
        planppl.loads(source).run([0.9, 0.2], particles=1)


@pytest.mark.parametrize("variance", ["variance = 1", "variance:symbolic = sample(InvGamma(3, 3))"])
def test_innovations_of_noiseless_moving_average_are_smoothed_stably(variance):
    source = f"""
def model(series):
    {variance}
    innovations = [sample(Gaussian(0, variance))]
    for y in series:
        innovations.append(sample(Gaussian(0, variance)))
        observe(Gaussian(innovations[-1] + 0.4 * innovations[-2], 0), y)
    return innovations
"""
    series = np.random.default_rng(1).normal(size=150)
    design = 0.4 * np.eye(150, 151) + np.eye(150, 151, k=1)
    means = collect_moments(planppl.loads(source).run(series, particles=1).result)[:, 0]
    assert means == pytest.approx(np.linalg.pinv(design) @ series, abs=1e-7)
