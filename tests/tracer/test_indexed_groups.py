"""Models in which a data column indexes a long list of random variables."""

import numpy as np
import pytest
from scipy import stats

import planppl
from planppl.symbolic.indexed_means import GatheredChoice
from tests.tracer.test_linear_gaussian import assert_exact, count_traced_steps

GROUP_COUNT = 70
RNG = np.random.default_rng(0)
GROUP_INDICES = RNG.integers(GROUP_COUNT, size=200)
BLOCK_INDICES = RNG.integers(3, size=200)
COVARIATES, OBSERVATIONS = RNG.normal(size=(2, 200))


@pytest.fixture
def gathered_counts(monkeypatch):
    """Collect, for each observation that is hoisted once for all its cases, the variables that it updates."""
    counts, try_scatter = [], GatheredChoice.try_scatter

    def record_count(choice, posteriors):
        counts.append(len(updated_nodes := try_scatter(choice, posteriors)))
        return updated_nodes

    monkeypatch.setattr(GatheredChoice, "try_scatter", record_count)
    return counts


def build_loadings():
    """Return a dict from each variable of the hierarchical model to its loadings on standard normal noise."""
    noise = np.eye(2 * GROUP_COUNT + 5)
    centre, slope = noise[:2]
    return {
        "centre": centre,
        "slope": slope,
        "levels": centre + noise[2 : 2 + GROUP_COUNT],
        "slopes": slope + noise[2 + GROUP_COUNT : -3],
        "blocks": noise[-3:],
    }


@pytest.mark.parametrize(
    "mean",
    [
        "levels[g]",
        "levels[g] + slopes[g] * x",
        "levels[g] + blocks[h] + slope * x",
        "([0 * centre, 2 * slope] + list(levels))[g] + centre",
    ],
)
def test_hierarchical_gaussian_model_is_exact(mean, gathered_counts):
    source = f"""
def model(rows):
    centre:symbolic = sample(Gaussian(0, 1))
    levels = [sample(Gaussian(centre, 1)) for _ in range({GROUP_COUNT})]
    slope:symbolic = sample(Gaussian(0, 1))
    slopes = [sample(Gaussian(slope, 1)) for _ in levels]
    blocks = [sample(Gaussian(0, 1)) for _ in range(3)]
    for g, h, x, y in rows:
        observe(Gaussian({mean}, 2), y)
    return [centre, slope] + levels + slopes
"""
    loadings = build_loadings()
    rows = list(zip(GROUP_INDICES, BLOCK_INDICES, COVARIATES, OBSERVATIONS, strict=True))
    observation_loadings = [eval(mean, {**loadings, "g": g, "h": h, "x": x}) for g, h, x, _ in rows]
    result_loadings = np.vstack([loadings[name] for name in ("centre", "slope", "levels", "slopes")])
    assert_exact(source, rows, observation_loadings, result_loadings, OBSERVATIONS)
    assert min(gathered_counts) > GROUP_COUNT


def test_nested_hierarchy_with_missing_readings_is_exact(gathered_counts):
    source = """
def model(rows):
    centre = sample(Gaussian(0, 1))
    districts = [sample(Gaussian(centre, 1)) for _ in range(10)]
    schools = [sample(Gaussian(districts[k % 10], 1)) for k in range(40)]
    for g, y in rows:
        observe(Gaussian(schools[g], 2), y)
    return [centre] + districts + schools
"""
    noise = np.eye(51)
    districts = noise[0] + noise[1:11]
    schools = districts[np.arange(40) % 10] + noise[11:]
    groups, is_present = GROUP_INDICES % 40, BLOCK_INDICES > 0
    rows = list(zip(groups, np.where(is_present, OBSERVATIONS, np.nan), strict=True))
    result_loadings = np.vstack([noise[0], districts, schools])
    assert_exact(source, rows, schools[groups[is_present]], result_loadings, OBSERVATIONS[is_present])
    assert set(gathered_counts) == {51}


def test_gamma_poisson_rate_per_group_is_exact(gathered_counts):
    source = f"""
def model(rows):
    rates = [sample(Gamma(2, 1)) for _ in range({GROUP_COUNT})]
    for g, exposure, count in rows:
        observe(Poisson(rates[g] * exposure), count)
    return rates
"""
    exposures = np.exp(COVARIATES)
    counts = stats.poisson(3).rvs(len(GROUP_INDICES), random_state=0)
    posterior = planppl.loads(source).run(list(zip(GROUP_INDICES, exposures, counts, strict=True)))
    shapes = 2 + np.bincount(GROUP_INDICES, counts, GROUP_COUNT)
    rates = 1 + np.bincount(GROUP_INDICES, exposures, GROUP_COUNT)
    expected = stats.gamma(shapes, scale=1 / rates)
    assert [summary["mean"] for summary in posterior.result] == pytest.approx(expected.mean())
    assert [summary["sd"] for summary in posterior.result] == pytest.approx(expected.std())
    assert count_traced_steps(posterior) < 8 and set(gathered_counts) == {GROUP_COUNT}


@pytest.mark.parametrize("statement", ["observe(Poisson(exp(levels[g])), 2)", "assume(levels[g] > 0)"])
def test_forced_sample_affects_only_indexed_variable(statement):
    source = f"""
def model(groups):
    levels = [sample(Gaussian(0, 1)) for _ in range({GROUP_COUNT})]
    for g in groups:
        {statement}
    return levels
"""
    result = planppl.loads(source).run([5, 68], particles=100, seed=1).result
    is_prior = [summary == pytest.approx({"mean": 0, "sd": 1}) for summary in result]
    assert is_prior == [group not in (5, 68) for group in range(GROUP_COUNT)]
