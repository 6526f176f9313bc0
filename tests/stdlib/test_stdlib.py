"""Compare the standard library, and the programs of docs/stdlib.md, with closed forms."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest
from scipy import linalg, stats

import planppl
from tests.examples.oracles import KalmanFilter, assert_exact_report

SERIES = [None if t in (3, 17, 18) else round(3 * np.sin(t * 1.5) + 0.2 * t, 2) for t in range(30)]
MANUAL_PAGE = Path(__file__).parents[2] / "docs" / "stdlib.md"
QUARTERLY_SOURCE, AIRLINE_SOURCE, TRACK_SOURCE, REGIMES_SOURCE = re.findall(
    r"```python\n(.*?)```", MANUAL_PAGE.read_text(), re.DOTALL
)


def run_source(source, data, particle_count=1):
    return planppl.loads(source).run(data, particles=particle_count, seed=1).to_dict()


def assert_matches_kalman_filter(source, kalman, transition, process_covariance, coefficients, variance):
    """Assert that on `SERIES` the program `source` yields the first state variable of `kalman`."""
    expected = []
    for y in SERIES:
        kalman.predict_state(transition, process_covariance)
        kalman.observe_value(coefficients, variance, y)
        expected.append(kalman.get_moments(1))
    assert_exact_report(run_source(source, SERIES), "yields", expected, kalman.log_evidence)


def test_local_level_matches_kalman_filter():
    source = """
from timeseries import local_level
def model(series):
    level = 1
    for y in series:
        level = local_level(level, 0.5)
        observe(Gaussian(level, 2), y)
        yield level
"""
    assert_matches_kalman_filter(source, KalmanFilter([1], [[0]]), [[1]], 0.5, [1], 2)


def test_trend_with_seasonal_matches_kalman_filter():
    kalman = KalmanFilter(np.zeros(5), np.diag([1e4, 1, 100, 100, 100]))
    transition = linalg.block_diag([[1, 1], [0, 1]], [[-1, -1, -1], [1, 0, 0], [0, 1, 0]])
    process_covariance = np.diag([0.5, 0.01, 0.1, 0, 0])
    assert_matches_kalman_filter(QUARTERLY_SOURCE, kalman, transition, process_covariance, [1, 0, 1, 0, 0], 2)


def test_autoregressive_matches_kalman_filter():
    source = """
from timeseries import autoregressive
def model(series):
    lags = [1, 2, 3]
    for y in series:
        lags = autoregressive(lags, [0.6, -0.3, 0.1], 1.5)
        observe(Gaussian(lags[0], 0.2), y)
        yield lags[0]
"""
    kalman = KalmanFilter([1, 2, 3], np.zeros((3, 3)))
    transition = [[0.6, -0.3, 0.1], [1, 0, 0], [0, 1, 0]]
    assert_matches_kalman_filter(source, kalman, transition, np.diag([1.5, 0, 0]), [1, 0, 0], 0.2)


def filter_constant_velocity(rows, variances):
    """Return the position's moments at each (dt, y) of `rows`, and the log evidence, given `variances`."""
    kalman = KalmanFilter([0, 0], np.diag([100, 10]))
    position_moments = []
    for (dt, y), variance in zip(rows, variances, strict=True):
        kalman.predict_state([[1, dt], [0, 1]], 0.3 * np.array([[dt**3 / 3, dt**2 / 2], [dt**2 / 2, dt]]))
        kalman.observe_value([1, 0], variance, y)
        position_moments.append(kalman.get_moments(1))
    return position_moments, kalman.log_evidence


def test_constant_velocity_matches_kalman_filter_on_irregular_intervals():
    rows = list(zip(itertools.cycle([1, 0.25, 0, 3]), SERIES))
    source = TRACK_SOURCE.replace("observe_with_outliers(x, 1, reading)", "observe(Gaussian(x, 1), reading)")
    expected_moments, expected_log_evidence = filter_constant_velocity(rows, np.ones(len(rows)))
    assert_exact_report(run_source(source, rows), "yields", expected_moments, expected_log_evidence)


def test_observe_with_outliers_matches_enumeration():
    rows = [(1, y) for y in (0.2, 1.1, 1.8, 25, 4.2, 4.9)]
    joint_densities, final_means = [], []
    for outlier_flags in itertools.product([False, True], repeat=len(rows)):
        position_moments, log_evidence = filter_constant_velocity(rows, np.where(outlier_flags, 100, 1))
        joint_densities.append(np.exp(log_evidence) * np.where(outlier_flags, 0.05, 0.95).prod())
        final_means.append(position_moments[-1][0, 0])
    expected_mean = np.average(final_means, weights=joint_densities)
    report = run_source(TRACK_SOURCE, rows, 100_000)
    assert report["log_evidence"] == pytest.approx(np.log(sum(joint_densities)), abs=0.1)
    assert report["yields"][-1]["mean"] == pytest.approx(expected_mean, abs=0.03)


def test_markov_step_matches_forward_algorithm():
    joint, expected = np.array([0.5, 0.5]), []
    for y in SERIES:
        likelihoods = 1 if y is None else stats.norm.pdf(y, 0, [1, 3])
        joint = joint @ [[0.95, 0.05], [0.2, 0.8]] * likelihoods
        probability = joint[1] / joint.sum()  # of the high-variance regime
        expected.append([probability, np.sqrt(probability * (1 - probability))])
    assert_exact_report(run_source(REGIMES_SOURCE, SERIES), "yields", expected, np.log(joint.sum()))


@pytest.mark.parametrize(
    ("source", "variable_names"),
    [
        (QUARTERLY_SOURCE, ["trend_level", "trend_slope", "first_effect", "effect"]),
        (TRACK_SOURCE, ["next_position", "next_velocity"]),
        (REGIMES_SOURCE, ["next_state"]),
    ],
    ids=["quarterly", "track", "regimes"],
)
def test_checker_accepts_library_variables_as_symbolic(source, variable_names):
    assert planppl.loads(source).check(plan=dict.fromkeys(variable_names, "symbolic")).satisfiable
