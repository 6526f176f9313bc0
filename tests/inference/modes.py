"""Models with multimodal posteriors or long series, with reference posteriors by quadrature.

The parameter `plan` annotates a model's states. With `symbolic` the likelihood of the static parameters is
exact, and with `sample` it is stochastic.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.signal import lfilter
from scipy.special import logsumexp

from tests.inference.references import compute_gaussian_log_density, compute_moments


class Case(NamedTuple):
    """Pairs a program and its data with the reference posterior."""

    source: str
    data: np.ndarray
    result: list[tuple[float, float]]  # the mean and the standard deviation of each returned number
    log_evidence: float


def make_grid(*axes):
    """Return the flattened coordinates of the product of `axes`, and then the log volume of a cell."""
    coordinates = [array.ravel() for array in np.meshgrid(*axes, indexing="ij")]
    return *coordinates, sum(np.log(axis[1] - axis[0]) for axis in axes)


def make_axis_around(centers, radius, count):
    """Return `count` evenly spaced points within `radius` of each of `centers`."""
    return np.concatenate([center + np.linspace(-radius, radius, count) for center in centers])


def make_case_from_grid(source, data, log_weights, *returned_values):
    """Return the case whose posterior gives `returned_values` the unnormalized `log_weights`."""
    result = [compute_moments(log_weights, values) for values in returned_values]
    return Case(source, data, result, logsumexp(log_weights))


def format_signal_source(priors, mean, result, plan):
    """Return a program that observes the expression `mean` plus an AR(1) process and white noise."""
    return f"""
def signal(ys):
    {priors}
    x = 0
    for t, y in enumerate(ys):
        x:{plan} = sample(Gaussian(0.8 * x, 0.2))
        observe(Gaussian({mean} + x, 1), y)
    return [{result}]
"""


def simulate_noise(rng, row_count):
    """Return a sample of the AR(1) process plus the white noise of `format_signal_source`."""
    return lfilter([1], [1, -0.8], rng.normal(0, 0.2**0.5, row_count)) + rng.normal(size=row_count)


def compute_noise_log_likelihood(residuals):
    """Return the log-likelihood of `residuals` under `simulate_noise`, by a Kalman filter."""
    mean = variance = log_likelihood = 0.0
    for residual in residuals:
        mean, variance = 0.8 * mean, 0.64 * variance + 0.2
        log_likelihood = log_likelihood + compute_gaussian_log_density(residual, mean, variance + 1)
        gain = variance / (variance + 1)
        mean, variance = mean + gain * (residual - mean), variance * (1 - gain)
    return log_likelihood


def make_sign_case(rng, plan):
    """Return a case that observes only the square of a parameter."""
    ys = 9 + simulate_noise(rng, 100)
    a, log_volume = make_grid(np.linspace(-5, 5, 2001))
    log_weights = log_volume + compute_gaussian_log_density(a, 1, 4)
    log_weights += compute_noise_log_likelihood(y - a * a for y in ys)
    source = format_signal_source("a:sample = sample(Gaussian(1, 4))", "a * a", "a", plan)
    return make_case_from_grid(source, ys, log_weights, a)


def make_aliasing_case(rng, plan, row_count=150):
    """Return a case in which a frequency and its alias both fit, each with a very narrow peak."""
    ys = 1.5 * np.sin(1.1 * np.arange(row_count) + 2) + simulate_noise(rng, row_count)
    frequencies = make_axis_around([1.1, 2 * np.pi - 1.1], 0.02 * (150 / row_count) ** 1.5, 41)
    w, phase, log_volume = make_grid(frequencies, np.linspace(0, 2 * np.pi, 101)[:-1])
    log_weights = log_volume - np.log(12 * np.pi)
    log_weights += compute_noise_log_likelihood(y - 1.5 * np.sin(w * t + phase) for t, y in enumerate(ys))
    priors = "w, phase = sample(Uniform(0, 6)), sample(Uniform(0, 2 * pi))"
    source = format_signal_source(priors, "1.5 * sin(w * t + phase)", "w, phase", plan)
    return make_case_from_grid(source, ys, log_weights, w, phase)


def make_trend_or_step_case(rng, plan):
    """Return a case that selects between a linear trend and a step, on data that has both."""
    times = np.arange(100)
    ys = times / 80 + 1.4 * (times >= 50) + simulate_noise(rng, 100)
    k, a, log_volume = make_grid(np.arange(2.0), np.linspace(-2, 8, 501))
    log_weights = log_volume + np.log(0.5) + stats.laplace(0, 3).logpdf(a)
    log_weights += compute_noise_log_likelihood(
        y - a * np.where(k, t / 100, t >= 50) for t, y in enumerate(ys)
    )
    priors = "k:sample = sample(Bernoulli(0.5))\n    a = sample(Laplace(0, 3))"
    source = format_signal_source(priors, "a * (t / 100 if k else t >= 50)", "k, a", plan)
    return make_case_from_grid(source, ys, log_weights, k, a)


def make_change_point_case(rng, plan):
    """Return a case whose model has one change point, and whose data has two."""
    noise = simulate_noise(rng, 100)
    ys = 2.0 * (abs(np.arange(200) - 99.5) < 40) - 0.5 + np.concatenate([noise, noise[::-1]])
    change_row, a, log_volume = make_grid(np.arange(200.0), np.linspace(-5, 5, 201))
    log_weights = log_volume - np.log(200) + stats.laplace(0, 3).logpdf(a)
    log_weights += compute_noise_log_likelihood(
        y - a * np.where(t < change_row, -1, 1) for t, y in enumerate(ys)
    )
    priors = "change_row:sample = sample(RandInt(0, 199))\n    a = sample(Laplace(0, 3))"
    source = format_signal_source(priors, "(-a if t < change_row else a)", "change_row, a", plan)
    return make_case_from_grid(source, ys, log_weights, change_row, a)


def make_evidence_reversal_case(rng, plan):
    """Return a case in which each half of the rows rules out one value of a Boolean parameter."""
    noise = simulate_noise(rng, 100)
    ys = np.concatenate([noise - noise.mean(), 1.5 - (noise - noise.mean())[::-1]])
    k = np.arange(2.0)
    log_weights = np.log([0.3, 0.7]) + compute_noise_log_likelihood(y - 1.5 * k for y in ys)
    source = format_signal_source("k:sample = sample(Bernoulli(0.7))", "1.5 * k", "k", plan)
    return make_case_from_grid(source, ys, log_weights, k)


def make_mixture_case(rng, plan, component_count=2, mean_plan="sample", row_count=150):
    """Return a Gaussian mixture, with a mode for each permutation. An empty plan omits its annotation."""
    centers, names = 6.0 * np.arange(component_count) - 3, "abcd"[:component_count]
    ys = rng.normal(rng.choice(centers, row_count))
    mean_annotation = f":{mean_plan}" if mean_plan else ""
    label_annotation = f":{plan}" if plan else ""
    priors = "".join(
        f"    {name}{mean_annotation} = sample(Gaussian({index}, 25))\n" for index, name in enumerate(names)
    )
    source = f"""
def mixture(ys):
{priors}    means = [{", ".join(names)}]
    for y in ys:
        z{label_annotation} = sample(RandInt(0, {component_count - 1}))
        observe(Gaussian(means[z], 1), y)
    return means
"""
    axis = make_axis_around(centers, 0.7 * (150 / row_count) ** 0.5, 9 if component_count < 4 else 7)
    *means, log_volume = make_grid(*[axis] * component_count)
    log_priors = sum(compute_gaussian_log_density(mean, index, 25) for index, mean in enumerate(means))
    log_weights = log_volume + log_priors
    for y in ys:
        densities = sum(np.exp(compute_gaussian_log_density(y, mean, 1)) for mean in means)
        log_weights += np.log(densities / component_count + 1e-300)
    return make_case_from_grid(source, ys, log_weights, *means)


def make_regimes_case(rng, plan):
    """Return a hidden Markov model whose two states can switch labels."""
    ys = rng.normal(4.0 * (np.cumsum(rng.random(200) < 0.1) % 2) - 2)
    source = f"""
def regimes(ys):
    a:sample = sample(Gaussian(-1, 9))
    b:sample = sample(Gaussian(0, 9))
    z = False
    for y in ys:
        z:{plan} = sample(Bernoulli(0.9 if z else 0.1))
        observe(Gaussian(b if z else a, 1), y)
    return a, b
"""
    a, b, log_volume = make_grid(*[make_axis_around([-2, 2], 0.7, 29)] * 2)
    log_weights = log_volume + compute_gaussian_log_density(a, -1, 9) + compute_gaussian_log_density(b, 0, 9)
    probability = 0.0  # that `z` is true
    for y in ys:
        probability = 0.1 + 0.8 * probability
        joint_false = (1 - probability) * np.exp(compute_gaussian_log_density(y, a, 1))
        joint_true = probability * np.exp(compute_gaussian_log_density(y, b, 1))
        log_weights += np.log(joint_false + joint_true)
        probability = joint_true / (joint_false + joint_true)
    return make_case_from_grid(source, ys, log_weights, a, b)


def make_conflict_case(rng):
    """Return a Cauchy location model whose observations form two distant clusters."""
    ys = np.repeat([-8.0, 8.0], 20) + np.tile(rng.normal(0, 0.1, 20), 2)
    source = """
def conflict(ys):
    location = sample(Gaussian(3, 50))
    for y in ys:
        observe(Cauchy(location, 0.2), y)
    return [location]
"""
    location, log_volume = make_grid(np.linspace(-10, 10, 8001))
    log_weights = log_volume + compute_gaussian_log_density(location, 3, 50)
    log_weights += stats.cauchy(location, 0.2).logpdf(ys[:, None]).sum(axis=0)
    return make_case_from_grid(source, ys, log_weights, location)


def make_line_or_parabola_case(rng):
    """Return a selection between two regressions, one of which has an extra parameter."""
    xs = rng.uniform(1, 3, 60)
    ys = 1 + xs + 0.5 * (xs - 2) ** 2 + rng.normal(0, 0.3, 60)
    source = """
def fit(rows):
    is_quadratic:sample = sample(Bernoulli(0.5))
    a:sample = sample(Gaussian(0, 100))
    b:sample = sample(Gaussian(0, 100))
    c = 0
    if is_quadratic:
        c:sample = sample(Gaussian(0, 100))
    for x, y in rows:
        observe(Gaussian(a + b * x + c * x * x, 0.09), y)
    return is_quadratic, b
"""
    log_weights, slope_means, slope_variances = np.zeros((3, 2))
    for k in (0, 1):
        design = np.vander(xs, 2 + k, increasing=True)
        covariance = np.linalg.inv(design.T @ design / 0.09 + np.eye(2 + k) / 100)
        log_weights[k] = stats.multivariate_normal(cov=100 * design @ design.T + 0.09 * np.eye(60)).logpdf(ys)
        slope_means[k] = (covariance @ design.T @ ys / 0.09)[1]
        slope_variances[k] = covariance[1, 1]
    result = [
        compute_moments(log_weights, np.arange(2)),
        compute_moments(log_weights, slope_means, slope_variances),
    ]
    return Case(source, np.column_stack([xs, ys]), result, logsumexp(log_weights) - np.log(2))


def make_bearings_case(rng):
    """Return a towed array that measures the cosine of a bearing, which is equal to port and to starboard."""
    ys = np.cos(np.arctan2(8, 5 - 0.2 * np.arange(60))) + rng.normal(0, 0.01, 60)
    source = """
def bearings(cosines):
    x, y = sample(Gaussian(0, 100)), sample(Gaussian(3, 100))
    for t, cosine in enumerate(cosines):
        observe(Gaussian(cos(atan2(y, x - 0.2 * t)), sd=0.01), cosine)
    return x, y
"""
    x, y, log_volume = make_grid(make_axis_around([5], 0.2, 81), make_axis_around([-8, 8], 0.3, 81))
    log_weights = (
        log_volume + compute_gaussian_log_density(x, 0, 100) + compute_gaussian_log_density(y, 3, 100)
    )
    for t, cosine in enumerate(ys):
        log_weights += compute_gaussian_log_density(cosine, np.cos(np.arctan2(y, x - 0.2 * t)), 1e-4)
    return make_case_from_grid(source, ys, log_weights, x, y)


def make_mirrored_case(rng, row_count=300):
    """Return a case with no static parameter, whose modes are the two signs of a sampled state."""
    ys = 10 + np.cumsum(rng.normal(0, 0.1, row_count)) + rng.normal(0, 0.2, row_count)
    source = """
def mirrored(ys):
    x, variance = 2, 50
    for y in ys:
        x = sample(Gaussian(x, variance))
        variance = 0.01
        observe(Gaussian(abs(x), 0.04), y)
    return [x]
"""
    signs = np.array([1.0, -1.0])
    means, variance, log_weights = 2 * signs, 50, np.zeros(2)
    for y in ys:
        log_weights += compute_gaussian_log_density(y, means, variance + 0.04)
        gain = variance / (variance + 0.04)
        means, variance = means + gain * (y - means), variance * (1 - gain) + 0.01
    return Case(
        source, ys, [compute_moments(log_weights, signs * means, variance - 0.01)], logsumexp(log_weights)
    )


def make_volatility_case(rng, row_count):
    """Return stochastic volatility with three static parameters. The reference is a grid filter."""
    ys = rng.normal(0, np.exp((lfilter([1], [1, -0.95], rng.normal(0, 0.25, row_count)) - 1) / 2))
    source = """
def volatility(ys):
    mu = sample(Gaussian(0, 10))
    phi = sample(Uniform(-1, 1))
    sigma = sample(Exponential(1))
    h = mu
    for y in ys:
        h = sample(Gaussian(mu + phi * (h - mu), sd=sigma))
        observe(Gaussian(0, exp(h)), y)
    return mu, phi, sigma, h
"""
    offsets, scale = np.linspace(-5, 5, 101), (1000 / row_count) ** 0.5  # the offsets are values of h - mu
    mu_axis = make_axis_around([-1], 1.4 * scale, 21)

    def run_grid_filter(phi, sigma):
        """Return the log-likelihood, and the mean and the variance of the last `h`, along `mu_axis`."""
        transitions = stats.norm(phi * offsets[:, None], sigma).pdf(offsets) * 0.1
        probabilities, log_likelihoods = np.tile(1.0 * (np.arange(101) == 50), (len(mu_axis), 1)), 0.0
        variances = np.exp(mu_axis[:, None] + offsets)
        for y in ys:
            probabilities = (
                probabilities @ transitions * np.exp(compute_gaussian_log_density(y, 0, variances))
            )
            totals = probabilities.sum(axis=1)
            log_likelihoods += np.log(totals)
            probabilities /= totals[:, None]
        mean_offsets = probabilities @ offsets
        return log_likelihoods, mu_axis + mean_offsets, probabilities @ offsets**2 - mean_offsets**2

    phi_log_odds, log_sigma, mu, log_volume = make_grid(
        make_axis_around([3.66], 2.2 * scale, 17), make_axis_around([-1.39], 0.9 * scale, 15), mu_axis
    )
    phi, sigma = np.tanh(phi_log_odds / 2), np.exp(log_sigma)
    log_weights, h_means, h_variances = np.hstack(
        [*map(run_grid_filter, phi[::21], sigma[::21], strict=True)]
    )
    log_priors = compute_gaussian_log_density(mu, 0, 10) + np.log((1 - phi**2) / 4) - sigma + log_sigma
    log_weights += log_volume + log_priors
    parameter_case = make_case_from_grid(source, ys, log_weights, mu, phi, sigma)
    h_moments = compute_moments(log_weights, h_means, h_variances)
    return parameter_case._replace(result=[*parameter_case.result, h_moments])


_FACTORIES_WITH_PLAN = frozendict(
    sign=make_sign_case,
    aliases=make_aliasing_case,
    trend_or_step=make_trend_or_step_case,
    change_point=make_change_point_case,
    evidence_reversal=make_evidence_reversal_case,
    regimes=make_regimes_case,
    mixture_2=partial(make_mixture_case, component_count=2),
    mixture_3=partial(make_mixture_case, component_count=3),
    mixture_4=partial(make_mixture_case, component_count=4),
)
CASES = {
    **{name: partial(factory, plan="symbolic") for name, factory in _FACTORIES_WITH_PLAN.items()},
    **{f"{name}_drawn": partial(factory, plan="sample") for name, factory in _FACTORIES_WITH_PLAN.items()},
    "conflict": make_conflict_case,
    "line_or_parabola": make_line_or_parabola_case,
    "bearings": make_bearings_case,
    "mirrored": make_mirrored_case,
    "aliases_600": partial(make_aliasing_case, plan="symbolic", row_count=600),
    "mixture_3_2000": partial(make_mixture_case, plan="symbolic", component_count=3, row_count=2000),
    "mixture_3_unplanned": partial(make_mixture_case, plan="", component_count=3, mean_plan=""),
    "volatility_1000": partial(make_volatility_case, row_count=1000),
    "volatility_5000": partial(make_volatility_case, row_count=5000),
}


def make_case(name):
    """Return the case `name` of `CASES`, with data from a fixed seed."""
    return CASES[name](np.random.default_rng(0))
