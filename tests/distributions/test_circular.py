"""Checks the families of angles, and the moments of periodic functions of a Gaussian."""

import math

import numpy as np
import pytest
from scipy import special, stats

from planppl.distributions import FAMILIES
from planppl.distributions.circular import compute_sinusoid_moments, compute_wrapped_moments
from planppl.ir.operations import Opcode
from tests.distributions.evaluation import compute_log_densities, draw_samples

WINDINGS = math.tau * np.arange(-60, 61)[:, None]


def wrap(angles):
    return (angles + math.pi) % math.tau - math.pi


def compute_reference_log_density(name, spread, deviations):
    if name == "VonMises":
        return stats.vonmises.logpdf(deviations, spread)
    return special.logsumexp(stats.norm.logpdf(deviations + WINDINGS, 0, math.sqrt(spread)), axis=0)


@pytest.mark.parametrize(
    ("name", "spread"),
    [
        *(("VonMises", k) for k in (0, 0.7, 19.9, 20, 1e6)),
        *(("WrappedGaussian", v) for v in (1e-6, 0.5, 2.99, 3, 400)),
    ],
)
def test_density_tails_samples_and_variance_match_reference(name, spread):
    family, mean = FAMILIES[name], 3.0
    points = np.linspace(-7, 7, 29)
    expected = compute_reference_log_density(name, spread, points - mean)
    assert compute_log_densities(family, (mean, spread), "varying", points) == pytest.approx(
        expected, rel=1e-9
    )

    samples = draw_samples(family, (mean, spread), "varying")
    assert -math.pi <= samples.min() and samples.max() < math.pi
    deviations = wrap(samples - mean)
    reach = min(math.pi, 10 * deviations.std())
    grid = np.linspace(-reach, reach, 4001)
    density = np.exp(compute_reference_log_density(name, spread, grid))
    cdf = np.append(0, np.cumsum(density[1:] + density[:-1])) * (reach / 4000)
    assert stats.kstest(np.interp(deviations, grid, cdf), "uniform").pvalue > 1e-4
    actual = [math.exp(family.compute_log_tails(mean + x, mean, spread)[0]) for x in grid[100::400].tolist()]
    assert actual == pytest.approx(cdf[100::400], abs=1e-6)
    assert family.compute_moments(mean, spread) == pytest.approx(
        (mean, np.trapezoid(density * grid**2, grid))
    )


@pytest.mark.parametrize("mean", [0.3, -3.1, 9.0])
@pytest.mark.parametrize("var", [1e-4, 0.59, 0.61, 30])
def test_periodic_moments_match_quadrature(mean, var):
    z = np.linspace(-9, 9, 200_001)
    angles, weights = mean + math.sqrt(var) * z, np.exp(-0.5 * z * z)
    for actual, values, tolerance in [
        (compute_sinusoid_moments(Opcode.SIN, mean, var), np.sin(angles), 1e-12),
        (compute_sinusoid_moments(Opcode.COS, mean, var), np.cos(angles), 1e-12),
        (compute_wrapped_moments(mean, var), wrap(angles), 3e-4),  # the grid does not resolve the jumps
    ]:
        expected_mean = np.average(values, weights=weights)
        expected_variance = np.average((values - expected_mean) ** 2, weights=weights)
        assert actual == pytest.approx((expected_mean, expected_variance), abs=tolerance)
