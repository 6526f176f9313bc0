"""Closed-form results that are computed without planppl, and the comparison of a report with them."""

import numpy as np
from scipy import stats


class KalmanFilter:
    """Filter scalar observations of a linear-Gaussian state, and accumulate their log evidence."""

    def __init__(self, mean, covariance):
        self.mean = np.array(mean, float)
        self.covariance = np.array(covariance, float)
        self.log_evidence = 0.0

    def predict_state(self, transition, process_covariance):
        """Multiply the state by the matrix `transition`, and add noise with `process_covariance`."""
        transition = np.array(transition)
        self.mean = transition @ self.mean
        self.covariance = transition @ self.covariance @ transition.T + process_covariance

    def observe_value(self, coefficients, variance, y):
        """Condition on `y` ~ Gaussian(`coefficients` @ state, `variance`), unless `y` is None or NaN."""
        if y is None or np.isnan(y):
            return
        cross_covariance = self.covariance @ coefficients
        innovation = y - self.mean @ coefficients
        innovation_variance = cross_covariance @ coefficients + variance
        self.log_evidence -= 0.5 * (
            innovation**2 / innovation_variance + np.log(2 * np.pi * innovation_variance)
        )
        self.mean = self.mean + cross_covariance * innovation / innovation_variance
        self.covariance = self.covariance - np.outer(cross_covariance, cross_covariance) / innovation_variance

    def get_moments(self, variable_count=None):
        """Return a (mean, sd) row for each of the first `variable_count` state variables, or for all."""
        return np.transpose([self.mean, np.sqrt(np.diag(self.covariance))])[:variable_count]


def compute_beta_moments(a, b):
    """Return the mean and the standard deviation of Beta(`a`, `b`)."""
    return [stats.beta.mean(a, b), stats.beta.std(a, b)]


def collect_moments(tree):
    """Return a (mean, sd) row for each summary in the reported `tree`, in depth-first order."""
    if isinstance(tree, dict) and "mean" in tree:
        return np.array([[tree["mean"], tree["sd"]]], float)
    children = tree.values() if isinstance(tree, dict) else tree
    return np.concatenate([collect_moments(child) for child in children])


def assert_exact_report(report, key, expected_moments, expected_log_evidence):
    """Assert that `report` is exact, with `expected_moments` under `key` and with `expected_log_evidence`."""
    assert report["exact"]
    expected_moments = np.reshape(expected_moments, (-1, 2))
    np.testing.assert_allclose(collect_moments(report[key]), expected_moments, rtol=1e-7, atol=1e-8)
    np.testing.assert_allclose(report["log_evidence"], expected_log_evidence, rtol=1e-9)
