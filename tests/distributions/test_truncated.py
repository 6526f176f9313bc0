"""Checks truncated families against their SciPy references, which are renormalized here."""

import math

import numpy as np
import pytest
from scipy import stats

from planppl.distributions import FAMILIES
from planppl.distributions.truncated import format_truncated_name
from tests.distributions.evaluation import compute_log_densities, evaluate_outputs
from tests.distributions.references import REFERENCES

INF = math.inf
CASES = [
    ("Gaussian", (0, 1), 0, INF),
    ("Gaussian", (1, 4), -INF, -30),
    ("Gaussian", (0, 1), 30, 30.01),
    ("Gaussian", (1000, 1e-4), 0, 1e6),
    ("StudentT", (3, 1, 2), 0, INF),
    ("StudentT", (5, 0, 1), -INF, -1e3),
    ("Cauchy", (0, 2), -1, 500),
    ("Laplace", (1, 2), 0, INF),
    ("Gamma", (0.05, 1), 0, 2),
    ("Gamma", (3, 2), 100, INF),
    ("InvGamma", (0.5, 1), 0, 50),
    ("LogNormal", (0, 4), 0.1, INF),
    ("Weibull", (1.5, 2), 1, 4),
    ("HalfCauchy", (1,), 0, 10),
    ("Beta", (0.5, 30), 0.6, 1),
    ("Uniform", (0, 5), 1, 2),
    ("Poisson", (0.01,), 1, INF),
    ("Poisson", (5,), 59.5, 70),
    ("Binomial", (20, 0.3), 0, 4),
    ("MeanNegativeBinomial", (40, 2), 10, INF),
    ("RandInt", (-5, 5), -2, 3),
]


def make_truncation(name, params, low, high):
    """Return the truncated family and its parameters."""
    bounds = [bound for bound in (low, high) if math.isfinite(bound)]
    return FAMILIES[format_truncated_name(FAMILIES[name], low > -INF, high < INF)], (*params, *bounds)


@pytest.mark.parametrize(("name", "params", "low", "high"), CASES)
def test_density_tails_samples_and_moments_match_reference(name, params, low, high):
    family, all_params = make_truncation(name, params, low, high)
    reference = REFERENCES[name][0](*params)
    start = math.ceil(low) - 1 if family.is_discrete else low
    tail = reference.sf if reference.sf(start) < 0.5 else reference.cdf
    mass = abs(tail(start) - tail(high))

    def compute_cdf(x):
        return abs(tail(start) - tail(x)) / mass

    (samples,) = evaluate_outputs(lambda *args: [family.draw_sample(*args)], all_params, "uniform", 1500)
    assert low <= samples.min() and samples.max() <= high
    levels = compute_cdf(samples)
    if family.is_discrete:
        levels -= reference.pmf(samples) / mass * np.random.default_rng(1).random(len(samples))
    assert stats.kstest(levels, "uniform").pvalue > 1e-4

    points = samples[:5]
    log_density = reference.logpmf if family.is_discrete else reference.logpdf
    actual = compute_log_densities(family, all_params, "uniform", np.append(points, [low - 1, high + 1]))
    assert actual == pytest.approx([*log_density(points) - math.log(mass), -INF, -INF], abs=1e-8)
    cdfs = [math.exp(family.compute_log_tails(x, *all_params)[0]) for x in points.tolist()]
    assert cdfs == pytest.approx(compute_cdf(points), abs=1e-8)

    if family.is_discrete:
        values = np.arange(start + 1, min(high, 2000) + 1)
        weights = reference.pmf(values)
    else:  # the quantiles at the nodes of a tanh-sinh rule
        u = np.linspace(-3.2, 3.2, 1001)
        levels = 1 / (1 + np.exp(math.pi * np.sinh(u)))
        weights = np.cosh(u) * levels * levels[::-1]
        is_upper = tail == reference.sf or high == INF
        values = (
            reference.isf(reference.sf(high) + mass * levels)
            if is_upper
            else reference.ppf(tail(low) + mass * levels)
        )
        values = np.clip(values, low, min(high, 1000.1) if high == 1e6 else high)
    mean = np.average(values, weights=weights)
    variance = np.average((values - mean) ** 2, weights=weights)
    assert family.compute_moments(*all_params) == pytest.approx((mean, variance), rel=2e-5)


def test_gaussian_is_normalized_beyond_underflow():
    family, params = make_truncation("Gaussian", (0, 1), 500, INF)
    assert family.compute_log_density(500.001, *params) == pytest.approx(
        stats.truncnorm(500, INF).logpdf(500.001)
    )
    assert family.compute_moments(*params) == pytest.approx((500 + 1 / 500, 1 / 500**2), rel=1e-4)


def test_moments_of_heavy_tail_are_infinite():
    family, params = make_truncation("Cauchy", (0, 1), -INF, 3)
    assert family.compute_moments(*params) == (-INF, INF)


@pytest.mark.parametrize(
    "case",
    [
        ("Gaussian", (0, 1), 2, 1),
        ("Gaussian", (0, 1), 1, 1),
        ("Poisson", (2,), 1.2, 1.8),
        ("Beta", (2, 2), 2, 3),
    ],
)
def test_requirements_reject_interval_without_probability(case):
    family, params = make_truncation(*case)
    assert not all(requirement.condition for requirement in family.build_requirements(*params))
