"""Checks the density, the sampler, the moments and the requirements of every family against SciPy."""

import math

import numpy as np
import pytest
from scipy import stats

from planppl.distributions import FAMILIES, circular, multinomial, truncated
from tests.distributions.evaluation import (
    SAMPLE_COUNT,
    compute_log_densities,
    draw_samples,
    parametrize_operand_kinds,
)
from tests.distributions.references import REFERENCES, parametrize_families


def test_every_scalar_family_has_a_reference():
    tested_separately = (
        *truncated.FAMILIES,
        *circular.FAMILIES,
        *multinomial.FAMILIES,
        FAMILIES["Dirichlet"],
    )
    assert set(FAMILIES) == {*REFERENCES, *(family.name for family in tested_separately)}


@parametrize_families
@parametrize_operand_kinds
def test_log_density_matches_reference(family, reference, params, operand_kind):
    points = np.concatenate([reference.rvs(size=20, random_state=1), [-1, 0, 0.5, 1, 2, 7, 300]])
    expected = reference.logpmf(points) if family.is_discrete else reference.logpdf(points)
    expected[expected == math.inf] = -math.inf  # a pole is outside the support
    actual = compute_log_densities(family, params, operand_kind, points)
    assert actual == pytest.approx(expected, rel=1e-9, abs=1e-9)
    constant_folded = [family.compute_log_density(float(point), *params) for point in points]
    assert constant_folded == pytest.approx(expected, rel=1e-9, abs=1e-9)
    non_finite_points = [math.inf, -math.inf, math.nan]
    assert list(compute_log_densities(family, params, operand_kind, non_finite_points)) == [-math.inf] * 3


@parametrize_families
@pytest.mark.parametrize("operand_kind", ["literal", "varying"])
def test_samples_are_in_support_and_follow_reference(family, reference, params, operand_kind):
    samples = draw_samples(family, params, operand_kind)
    low, high = family.get_support_bounds(*params)
    assert low <= samples.min() and samples.max() <= high
    assert np.isfinite(compute_log_densities(family, params, operand_kind, samples)).all()
    if family.is_discrete:  # the randomized probability integral transform
        values, value_indices = np.unique(samples, return_inverse=True)
        masses = reference.pmf(values)[value_indices]
        cumulative_masses = np.cumsum(np.append(0, reference.pmf(np.arange(low, samples.max()))))
        masses_below = cumulative_masses[(samples - low).astype(int)]
        levels = masses_below + masses * np.random.default_rng(1).random(SAMPLE_COUNT)
    else:
        levels = reference.cdf(samples)
    assert stats.kstest(levels, "uniform", method="asymp").pvalue > 1e-4


@parametrize_families
def test_moments_match_reference(family, reference, params):
    for actual, expected in zip(family.compute_moments(*params), reference.stats(), strict=True):
        if np.isfinite(expected):
            assert actual == pytest.approx(expected, rel=1e-6)
        else:
            assert not math.isfinite(actual)


@parametrize_families
def test_requirements_accept_valid_parameters_and_reject_nan(family, reference, params):
    assert all(requirement.condition for requirement in family.build_requirements(*params))
    for index in range(len(params)):
        requirements = family.build_requirements(*params[:index], math.nan, *params[index + 1 :])
        assert any(
            not requirement.condition and index in requirement.parameter_indices
            for requirement in requirements
        )


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("Gaussian", (0, -1)),
        ("Gaussian", (math.inf, 1)),
        ("Uniform", (1, 1)),
        ("Gamma", (0, 1)),
        ("Bernoulli", (1.01,)),
        ("Binomial", (2.5, 0.5)),
        ("NegativeBinomial", (2, 0)),
        ("Categorical", (0.5, 0.4)),
        ("Categorical", (1.5, -0.5)),
        ("Categorical", ()),
        ("Dirichlet", ()),
        ("LogCategorical", (-math.inf, -math.inf)),
        ("RandInt", (3, 2)),
    ],
)
def test_requirements_reject_invalid_parameters(name, params):
    assert not all(requirement.condition for requirement in FAMILIES[name].build_requirements(*params))
