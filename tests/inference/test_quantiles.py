"""Checks mixture quantiles against SciPy's quantile functions and CDFs."""

import math
import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

from planppl.distributions import FAMILIES
from planppl.inference.reporting.quantiles import compute_mixture_quantiles
from tests.distributions.references import REFERENCES, parametrize_families

LEVELS = [0.001, 0.051, 0.37, 0.61, 0.951, 0.999]


@parametrize_families
@pytest.mark.parametrize("scale", [1, -2.5])
def test_single_component_quantiles_match_reference(family, reference, params, scale):
    expected = scale * reference.ppf([level if scale > 0 else 1 - level for level in LEVELS])
    if family.is_discrete and reference.var() == 0:
        expected[:] = scale * reference.mean()
    actual = compute_mixture_quantiles(family.name, params, scale, 0, np.ones(3), LEVELS)
    assert actual == pytest.approx(expected, rel=1e-9, abs=1e-300)


@pytest.mark.parametrize("name", [name for name in REFERENCES if not FAMILIES[name].has_vector_parameter])
def test_mixture_cdf_crosses_each_level_at_its_quantile(name):
    make_reference, parameter_sets = REFERENCES[name]
    rng = np.random.default_rng(1)
    scale = rng.choice([-2, 0.5, 3], len(parameter_sets))
    offset, weights = rng.random((2, len(parameter_sets)))

    def compute_reference_cdf(x):
        pairs = zip(parameter_sets, (x - offset) / scale, strict=True)
        cdfs = np.array([make_reference(*params).cdf(argument) for params, argument in pairs])
        return np.average(np.where(scale > 0, cdfs, 1 - cdfs), weights=weights)

    params = list(np.transpose(parameter_sets))
    quantiles = compute_mixture_quantiles(name, params, scale, offset, weights, LEVELS)
    for level, quantile in zip(LEVELS, quantiles, strict=True):
        margin = 1e-9 * abs(quantile)
        assert compute_reference_cdf(quantile - margin) <= level <= compute_reference_cdf(quantile + margin)


@pytest.mark.parametrize("component_count", [32, 1001])
def test_native_gaussian_mixture_is_accurate_in_the_tails(component_count):
    rng = np.random.default_rng(component_count)
    levels = [1e-200, 1e-12, *LEVELS]
    mean, scale, offset = rng.normal(size=(3, component_count))
    sd = np.exp(rng.normal(size=component_count))
    weights = rng.random(component_count)
    quantiles = compute_mixture_quantiles("Gaussian", [mean, sd**2], scale, offset, weights, levels)
    cdfs = stats.norm.cdf(np.c_[quantiles], scale * mean + offset, abs(scale) * sd)
    np.testing.assert_allclose(np.average(cdfs, axis=1, weights=weights), levels, rtol=1e-11)


def test_point_mass_quantiles_ignore_zero_weights():
    values, weights = [3, 1, math.nan, 2, 9], [1, 1, 0, 1, 1]
    assert compute_mixture_quantiles(None, [], 1, values, weights, [0.1, 0.5, 0.51, 0.99]) == [1, 2, 3, 9]


def test_degenerate_gaussians_are_point_masses():
    means, variances = [0, 7, 0], [1, 0, 1]
    actual = compute_mixture_quantiles(
        "Gaussian",
        [means, variances],
        scale=[1, 1, 0],
        offset=[0, 0, -9],
        weights=[2, 1, 1],
        levels=[0.2, 0.3, 0.8],
    )
    assert actual == [-9, pytest.approx(stats.norm.ppf(0.1), abs=1e-9), 7]


def test_gaussian_quantiles_do_not_import_scipy():
    script = """
import sys
import planppl.distributions
assert "numpy" not in sys.modules
from planppl.inference.reporting.quantiles import compute_mixture_quantiles
compute_mixture_quantiles("Gaussian", [[0, 1], 1], 1, 0, 1, [0.3])
assert "scipy" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize("family_name", ["norm", "cauchy", "bernoulli"])
def test_many_point_masses_match_numpy(family_name):
    rng = np.random.default_rng(0)
    values = getattr(stats, family_name).rvs(0.5, size=5000, random_state=rng).astype(float)
    weights = rng.exponential(size=5000) * (rng.random(5000) < 0.7)
    levels = [1e-9, *LEVELS, 1 - 1e-9]
    expected = np.quantile(values, levels, weights=weights, method="inverted_cdf")
    assert compute_mixture_quantiles(None, [], 1, values, weights, levels) == expected.tolist()


def test_many_gaussians_ignore_dead_components_and_keep_atoms():
    means, variances, weights = np.zeros(40), np.ones(40), np.ones(40)
    means[0], variances[1], weights[:2] = math.nan, -1.0, 0.0
    actual = compute_mixture_quantiles("Gaussian", [means, variances], 2, 1, weights, LEVELS)
    assert actual == pytest.approx(stats.norm.ppf(LEVELS, 1, 2), abs=1e-10)
    variances[20:] = 0.0
    assert compute_mixture_quantiles("Gaussian", [means, variances], 2, 1, weights, [0.3, 0.7]) == [1, 1]
