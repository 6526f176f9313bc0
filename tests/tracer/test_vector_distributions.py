"""Checks Multinomial, LKJ and `predictive` in programs."""

import math

import numpy as np
import pytest
from scipy import stats

import planppl
from tests.tracer.test_mathematics import evaluate_source, get_means


def test_dirichlet_stays_exact_under_multinomial():
    model = planppl.loads("""
def model(rows):
    shares:symbolic = sample(Dirichlet([1, 2, 3]))
    for counts in rows:
        observe(Multinomial(10, shares), counts)
    return shares, sample(Multinomial(5, shares))
""")
    assert model.check().satisfiable
    posterior = model.run([[2, 3, 5], [None] * 3, [0, 9, 1]], particles=1)
    first, second = stats.dirichlet_multinomial([1, 2, 3], 10), stats.dirichlet_multinomial([3, 5, 8], 10)
    assert posterior.exact
    assert posterior.log_evidence == pytest.approx(first.logpmf([2, 3, 5]) + second.logpmf([0, 9, 1]))
    shares, forecast = posterior.result
    assert get_means(shares) == pytest.approx(stats.dirichlet.mean([3, 14, 9]))
    assert [item["sd"] ** 2 for item in forecast] == pytest.approx(
        stats.dirichlet_multinomial.var([3, 14, 9], 5)
    )


def test_multinomial_queries_and_samples_match_reference():
    model = planppl.loads("""
def model(probs):
    d = Multinomial(30, probs)
    counts:sample = sample(d)
    return counts, mean(d), variance(d), sum(counts), log_density(d, [5, 0, 20, 5])
""")
    assert model.check().satisfiable
    reference = stats.multinomial(30, probs := [0.2, 0, 0.7, 0.1])
    counts, *others, total, log_density = model.run(probs, particles=20_000, seed=1).result
    variances = np.diag(reference.cov())
    assert get_means(counts) == pytest.approx(reference.mean(), abs=0.06)
    assert [item["sd"] ** 2 for item in counts] == pytest.approx(variances, rel=0.04)
    assert np.array(get_means(others)) == pytest.approx(np.array([reference.mean(), variances]))
    assert total == {"mean": 30, "sd": 0}
    assert log_density["mean"] == pytest.approx(reference.logpmf([5, 0, 20, 5]))


@pytest.mark.parametrize("concentration", [0.6, 3.0])
def test_lkj_correlations_have_beta_marginals(concentration):
    source = """
def model(eta):
    r:sample = sample(LKJ(4, eta))
    return r, cholesky(r)[0][0], variance(LKJ(4, eta))
"""
    matrix, _, variances = planppl.loads(source).run(concentration, particles=20_000, seed=1).result
    variance = stats.beta.var(concentration + 1, concentration + 1, scale=2)
    assert np.array(get_means(matrix)) == pytest.approx(np.eye(4), abs=0.015)
    expected = variance * (1 - np.eye(4))
    assert np.array([[entry["sd"] ** 2 for entry in row] for row in matrix]) == pytest.approx(
        expected, rel=0.04
    )
    assert np.array(get_means(variances)) == pytest.approx(expected)


def test_lkj_density_is_normalized():
    """The 3 by 3 correlation matrices have the volume pi ** 2 / 2, and the mean determinant 3 / 8."""
    matrix = [[1, 0.3, -0.2], [0.3, 1, 0.5], [-0.2, 0.5, 1]]
    log_volume = math.log(math.pi**2 / 2)
    expression = (
        "log_density(LKJ(3, 1), x), log_density(LKJ(3, 2), x), log_density(LKJ(3, 1), 2 * array(x)) == -inf"
    )
    expected = [-log_volume, math.log(np.linalg.det(matrix) / (3 / 8)) - log_volume, 1]
    assert evaluate_source(expression, matrix) == pytest.approx(expected)


def test_lkj_prior_gives_posterior_of_correlation():
    rows = stats.multivariate_normal.rvs(cov=[[1, 0.7], [0.7, 1]], size=20, random_state=1)
    model = planppl.loads("""
def model(rows):
    correlations = sample(LKJ(len(rows[0]), 2))
    for row in rows:
        observe(MvGaussian(zeros(len(row)), correlations), row)
    return correlations[0, 1]
""")
    grid = np.linspace(-0.995, 0.995, 200)
    joint = [
        0.75 * (1 - r * r) * stats.multivariate_normal.pdf(rows, cov=[[1, r], [r, 1]]).prod() for r in grid
    ]
    posterior = model.run(rows, seed=1)
    assert posterior.result["mean"] == pytest.approx(np.average(grid, weights=joint), abs=0.01)
    assert posterior.log_evidence == pytest.approx(math.log(np.trapezoid(joint, grid)), abs=0.05)


def test_predictive_integrates_out_gaussians_and_leaves_them_symbolic():
    model = planppl.loads("""
def model(y):
    x:symbolic = sample(Gaussian(1, 4))
    observe(Gaussian(x, 4), y)
    pair = predictive(MvGaussian([x, 3 * x], eye(2)))
    return mean(pair), variance(pair), variance(predictive(Gaussian(x, 5))), x
""")
    assert model.check().satisfiable
    posterior = model.run(3.0, particles=1)
    assert posterior.exact
    assert get_means(posterior.result) == [[2, 6], [[3, 6], [6, 19]], 7, 2]
