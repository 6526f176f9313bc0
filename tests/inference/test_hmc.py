"""Hamiltonian Monte Carlo, against closed forms and quadrature."""

import math

import numpy as np
import pytest
from scipy import stats

import planppl
from planppl.diagnostics import Error
from planppl.inference.hmc import evidence, sampling
from planppl.inference.hmc.metric import Metric, fit_metric

FUNNEL_SOURCE = """
def fit(rows):
    spread = sample(HalfNormal(1))
    effects = [sample(Gaussian(0, sd=spread)) for _ in range(50)]
    for row in rows:
        observe(Gaussian(effects[row[0]], sd=row[2]), row[1])
    return spread
"""


def run_hmc(source, data=None, samples=2000, **options):
    return planppl.loads(source).run(
        data, method="hmc", samples=samples, seed=1, threads=1, executor="looped", **options
    )


def assert_matches_grid(summary, values, weights):
    mean = np.average(values, weights=weights)
    sd = math.sqrt(np.average(np.square(values - mean), weights=weights))
    assert abs(summary["mean"] - mean) < 0.15 * sd
    assert summary["sd"] == pytest.approx(sd, rel=0.12)


def test_metric_is_exact_for_a_gaussian_wherever_the_draws_lie():
    rng = np.random.default_rng(0)
    factor = rng.standard_normal((6, 6)) * np.geomspace(1e-3, 1e3, 6)[:, None]
    precision = np.linalg.inv(factor @ factor.T)
    points = factor @ rng.exponential(5, (6, 40))
    metric = fit_metric(points, -precision @ points, Metric.from_scales(np.ones(6)))
    variances = np.linalg.svd(metric.whiten_offsets(factor), compute_uv=False) ** 2
    assert (variances > 0.6).all() and (variances < 1.7).all()  # nearer 1, a direction is left as it is


@pytest.mark.parametrize(("noise", "anneals"), [(3.0, False), (0.02, True)])
def test_hierarchy_with_weak_or_strong_data_matches_quadrature(noise, anneals, monkeypatch):
    if anneals:  # an exact Gaussian reference would otherwise make the bridge sufficient
        monkeypatch.setattr(evidence, "MAX_BRIDGE_SAMPLES", 2)
    readings = np.random.default_rng(0).normal(0, math.hypot(0.5, noise), 50)
    posterior = run_hmc(
        FUNNEL_SOURCE, [[index, reading, noise] for index, reading in enumerate(readings.tolist())]
    )
    spreads, spacing = np.linspace(0.0005, 5, 5000, retstep=True)
    log_likelihoods = stats.norm.logpdf(readings[:, None], 0, np.hypot(spreads, noise)).sum(axis=0)
    weights = np.exp(log_likelihoods + stats.halfnorm.logpdf(spreads))
    assert_matches_grid(posterior.result, spreads, weights)
    assert posterior.log_evidence == pytest.approx(
        math.log(weights.sum() * spacing), abs=0.5 if anneals else 0.2
    )
    chains = posterior.to_dict()["chains"]
    assert (posterior.warnings, chains["divergences"]) == ([], 0) and chains["samples"] >= 2000


def test_separate_modes_keep_their_weights():
    source = "def fit():\n x = sample(Gaussian(1, 9))\n observe(Gaussian(x * x, 0.1), 16)\n return x"
    posterior = run_hmc(source)
    xs, spacing = np.linspace(-6, 6, 12001, retstep=True)
    weights = stats.norm.pdf(xs, 1, 3) * stats.norm.pdf(16, xs * xs, math.sqrt(0.1))
    assert_matches_grid(posterior.result, xs, weights)
    assert posterior.log_evidence == pytest.approx(math.log(weights.sum() * spacing), abs=0.05)


def test_simplex_order_and_nonlinear_constraint_match_closed_forms():
    source = """
def fit():
    p = sample(Dirichlet([1, 2, 3]))
    observe(Categorical(p), 0)
    low, high = sample(Uniform(0, 1)), sample(Uniform(0, 1))
    assume(low < high)
    x = sample(Gaussian(0, 1))
    assume(x * x * x > 0.125)
    return p[0], low, x
"""
    posterior = run_hmc(source, samples=4000, quantiles=[0.5])
    references = stats.beta(2, 5), stats.beta(1, 2), stats.truncnorm(0.5, np.inf)
    for summary, reference in zip(posterior.result, references, strict=True):
        assert_matches_grid(summary, reference.ppf(np.linspace(0.0005, 0.9995, 1000)), None)
    assert posterior.log_evidence == pytest.approx(math.log(stats.norm.sf(0.5) / 12), abs=0.15)
    assert (posterior.draws(50)[2] > 0.5).all()


def test_trajectories_that_diverge_are_reported(monkeypatch):
    monkeypatch.setattr(sampling, "MAX_TUNING_ROUNDS", 1)
    source = """
def fit():
    x, y = sample(Gaussian(0, 9)), sample(Gaussian(0, 1e6))
    factor(-0.5 * y * y * exp(-3 * x) - 1.5 * x)
    return x
"""
    posterior = run_hmc(source, samples=500)
    assert posterior.to_dict()["chains"]["divergences"] > 0
    assert posterior.warnings


def test_discrete_parameter_is_refused():
    with pytest.raises(Error, match="`k` has to be sampled"):
        run_hmc("def fit():\n k = sample(Poisson(3))\n observe(Gaussian(k, 1), 2)\n return k")
