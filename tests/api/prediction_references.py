"""Small models, with their one-step predictions by quadrature and by grid filtering."""

import numpy as np
from scipy import special, stats

LEVEL = """
def level(readings):
    drift = {drift}
    x = sample(Gaussian(0, 4))
    for y in readings:
        x{plan} = sample(Gaussian(x, drift * drift))
        observe(Gaussian(x, 1), y)
    return x
"""
KNOWN_LEVEL = LEVEL.format(drift="0.5", plan="")
UNKNOWN_LEVEL = LEVEL.format(drift="sample(HalfNormal(2))", plan="")
COUNTS = """
def rate(counts):
    log_rate = sample(Gaussian(1, 1))
    for count in counts:
        log_rate = sample(Gaussian(log_rate, 0.05))
        observe(Poisson(exp(log_rate)), count)
    return log_rate
"""
DRIFTS = (np.arange(800) + 0.5) / 80


def mix_components(log_weights, distribution, value, is_discrete=False):
    """Return the statistics of the mixture of `distribution` under `log_weights`, and the new weights."""
    weights = special.softmax(log_weights)
    mean = weights @ distribution.mean()
    sd = np.sqrt(weights @ (distribution.var() + (distribution.mean() - mean) ** 2))
    if value is None:
        return [mean, sd, np.nan, np.nan], log_weights
    log_densities = distribution.logpmf(value) if is_discrete else distribution.logpdf(value)
    pit = weights @ (distribution.cdf(value) - 0.5 * is_discrete * np.exp(log_densities))
    return [mean, sd, pit, special.logsumexp(log_densities, b=weights)], log_weights + log_densities


def predict_level(values, drifts, log_priors, initial_variance):
    """Return rows of mean, sd, pit and log-likelihood for a local level whose step has an sd in `drifts`."""
    means, variances = np.zeros(len(drifts)), np.full(len(drifts), float(initial_variance))
    log_weights, rows = log_priors, []
    for value in values:
        variances = variances + drifts**2
        row, log_weights = mix_components(log_weights, stats.norm(means, np.sqrt(variances + 1)), value)
        rows.append(row)
        if value is not None:
            means, variances = (
                means + variances / (variances + 1) * (value - means),
                variances / (variances + 1),
            )
    return np.array(rows)


def predict_known_level(values):
    return predict_level(values, np.array([0.5]), np.zeros(1), 4)


def predict_unknown_level(values):
    return predict_level(values, DRIFTS, stats.halfnorm.logpdf(DRIFTS, scale=2), 4)


def predict_counts(counts, step_variance):
    """Return the same rows for Poisson counts whose log rate is a random walk from Gaussian(1, 1)."""
    grid = np.linspace(-5, 7, 600)
    transition = stats.norm.pdf(grid[:, None], grid, np.sqrt(step_variance))
    log_weights, rows = stats.norm.logpdf(grid, 1, 1), []
    for count in counts:
        with np.errstate(divide="ignore"):
            log_weights = np.log(transition @ special.softmax(log_weights))
        row, log_weights = mix_components(log_weights, stats.poisson(np.exp(grid)), count, is_discrete=True)
        rows.append(row)
    return np.array(rows)


def measure_errors(frame, expected):
    """Return the largest error of the mean in sd, of the sd as a ratio, of pit and of log-likelihood."""
    actual = frame[["mean", "sd", "pit", "log_likelihood"]].to_numpy(float)
    assert np.array_equal(np.isnan(actual), np.isnan(expected))
    errors = np.abs(actual - expected)
    errors[:, :2] /= expected[:, 1:2]
    return np.nanmax(errors, axis=0)
