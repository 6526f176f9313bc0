"""Reference posteriors by quadrature over a plain Kalman filter, and assertions that compare with them."""

from pathlib import Path

import numpy as np
from scipy import stats
from scipy.special import logsumexp

import planppl

LOCAL_LEVEL_SOURCE = """
def level(ys):
    r:sample = sample(InvGamma(2, {r}))
    q:sample = sample(InvGamma(2, {q}))
    x, variance = {mean}, {variance}
    xs = []
    for y in ys:
        x:{plan} = sample(Gaussian(x, variance))
        variance = q
        observe(Gaussian(x, r), y)
        xs.append(x)
        {yield_statement}
    return r, q, x, xs
"""


def load_nile_flows():
    """Return the annual flows of the Nile, with NaN for the missing years."""
    path = Path(__file__).parents[1] / "conformance" / "cases" / "core" / "nile_missing.csv"
    return np.genfromtxt(path, delimiter=",", skip_header=1)[:, 1]


def simulate_random_walk(row_count, q, r, seed=0):
    """Return a random walk with step variance `q`, observed with noise of variance `r`."""
    rng = np.random.default_rng(seed)
    return np.cumsum(rng.normal(0, q**0.5, row_count)) + rng.normal(0, r**0.5, row_count)


def compute_moments(log_weights, means, variances=0.0):
    """Return the mean and the standard deviation of a mixture with unnormalized `log_weights`."""
    weights = np.exp(log_weights - logsumexp(log_weights))
    mean = (weights * means).sum()
    return mean, np.sqrt((weights * (variances + (means - mean) ** 2)).sum())


class LocalLevelReference:
    """Computes the posterior of `LOCAL_LEVEL_SOURCE` given `ys`, on a grid over its two variances.

    `r` and `q` are the scales of their priors, and `mean` and `variance` define the first state's prior.
    """

    def __init__(self, ys, r=1.0, q=1.0, mean=0.0, variance=10.0):
        self.ys = ys
        self.hyperparameters = {"r": r, "q": q, "mean": mean, "variance": variance}
        log_offsets = np.linspace(-7, 11, 301)
        r_grid, q_grid = np.meshgrid(r * np.exp(log_offsets), q * np.exp(log_offsets))
        log_weights = stats.invgamma(2, scale=r).logpdf(r_grid) + stats.invgamma(2, scale=q).logpdf(q_grid)
        log_weights += np.log(r_grid * q_grid * (log_offsets[1] - log_offsets[0]) ** 2)

        means, variances = np.full_like(r_grid, mean), np.full_like(r_grid, variance)
        filtered_states, self.yields = [], []
        for t, y in enumerate(ys):
            if t > 0:
                variances = variances + q_grid
            if not np.isnan(y):
                innovation_variances = variances + r_grid
                log_weights = log_weights + compute_gaussian_log_density(y, means, innovation_variances)
                means = means + variances / innovation_variances * (y - means)
                variances = variances * r_grid / innovation_variances
            filtered_states.append((means, variances))
            self.yields.append(
                [compute_moments(log_weights, means, variances), compute_moments(log_weights, np.log(q_grid))]
            )
        self.r_grid, self.log_weights, self.log_evidence = r_grid, log_weights, logsumexp(log_weights)

        smoothed = [compute_moments(log_weights, means, variances)]  # from last to first
        for filtered_means, filtered_variances in filtered_states[-2::-1]:
            gains = filtered_variances / (filtered_variances + q_grid)
            means = filtered_means + gains * (means - filtered_means)
            variances = filtered_variances + gains**2 * (variances - filtered_variances - q_grid)
            smoothed.append(compute_moments(log_weights, means, variances))
        self.result = [
            compute_moments(log_weights, r_grid),
            compute_moments(log_weights, q_grid),
            smoothed[0],
            smoothed[::-1],
        ]

    def load_model(self, plan="symbolic", has_yields=False):
        """Return the model, with `plan` as the annotation of its state."""
        yield_statement = "yield x, log(q)" if has_yields else ""
        return planppl.loads(
            LOCAL_LEVEL_SOURCE.format(plan=plan, yield_statement=yield_statement, **self.hyperparameters)
        )


def compute_gaussian_log_density(x, mean, variance):
    return -0.5 * ((x - mean) ** 2 / variance + np.log(2 * np.pi * variance))


def assert_moments_close(actual, expected, mean_tolerance=0.1, sd_tolerance=0.15):
    """Compare the summary `actual` with nested lists of (mean, sd). Tolerances are in expected sds."""
    if isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_moments_close(actual_item, expected_item, mean_tolerance, sd_tolerance)
    else:
        expected_mean, expected_sd = expected
        assert abs(actual["mean"] - expected_mean) <= mean_tolerance * expected_sd, (actual, expected)
        assert abs(actual["sd"] - expected_sd) <= sd_tolerance * expected_sd, (actual, expected)


def get_warning_codes(posterior):
    return [warning["code"] for warning in posterior.warnings]
