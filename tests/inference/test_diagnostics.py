"""R-hat, the effective sample size and Pareto k match ArviZ, and every kind of run has effective draws."""

import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy.signal import lfilter

import planppl
from planppl.inference.mcmc.convergence import compute_r_hat_and_ess
from planppl.inference.proposals.pareto import estimate_effective_draws, estimate_pareto_k


def simulate_chains(correlation, seed=0):
    """Return 1,000 iterations of four stationary AR(1) chains."""
    return lfilter([1], [1, -correlation], np.random.default_rng(seed).normal(size=(1100, 4)), axis=0)[100:]


CHAINS = {
    "independent": simulate_chains(0.0),
    "correlated": simulate_chains(0.9),
    "shifted": simulate_chains(0.5) + np.array([0, 0, 0, 0.5]),
    "scaled": simulate_chains(0.0) * np.array([1, 1, 0.1, 5]),
    "drifting": simulate_chains(0.5) + np.linspace(0, 0.5, 1000)[:, None],
    "heavy_tailed": simulate_chains(0.7) / simulate_chains(0.7, seed=1),
    "discrete": np.round(simulate_chains(0.8)),
}


@pytest.mark.parametrize("name", CHAINS)
def test_r_hat_and_ess_match_arviz(name):
    r_hat, ess = compute_r_hat_and_ess(CHAINS[name])
    assert r_hat == pytest.approx(array_stats.rhat(CHAINS[name].T), rel=1e-6)
    assert ess == pytest.approx(min(array_stats.ess(CHAINS[name].T), CHAINS[name].size), rel=0.03)


def test_r_hat_detects_chains_that_differ_only_in_scale():
    assert compute_r_hat_and_ess(CHAINS["scaled"])[0] > 1.5


@pytest.mark.parametrize("count", [100, 4000])
@pytest.mark.parametrize("target_sd", [0.8, 1.2, 2.0, 6.0])
def test_pareto_k_matches_arviz(count, target_sd):
    log_weights = 0.5 * np.random.default_rng(count).normal(size=count) ** 2 * (1 - target_sd**-2)
    _, expected = array_stats.psislw(-log_weights)  # it takes log-likelihoods, whose inverses are the weights
    assert estimate_pareto_k(log_weights) == pytest.approx(expected, abs=1e-6)


def test_effective_draws_fall_below_ess_only_for_heavy_tails():
    squares = np.random.default_rng(0).normal(size=20_000) ** 2
    for exponent, is_heavy in [(-0.2, False), (0.1, False), (0.49, True)]:
        weights = np.exp(exponent * squares)
        ratio = estimate_effective_draws(exponent * squares) / (weights.sum() ** 2 / (weights @ weights))
        assert ratio < 0.5 if is_heavy else ratio == pytest.approx(1)


LEVEL_SOURCE = """
def m(ys):
    shift:sample = sample(Gaussian(0, 1))
    for y in ys:
        observe(Gaussian(shift, 1), y)
    return shift
"""


@pytest.mark.parametrize(
    "options", [{}, {"particles": 200}, {"method": "importance"}, {"method": "rejection", "samples": 200}]
)
def test_effective_draws_predict_the_error_of_a_mean(options):
    model, ys = planppl.loads(LEVEL_SOURCE), np.array([1.5, 0.5, 2.0, 1.0])
    posteriors = [model.run(ys, seed=seed, threads=1, **options) for seed in range(12)]
    scores = [(run.result["mean"] - 1.0) * 5**0.5 * run.effective_draws**0.5 for run in posteriors]
    # The balanced sample of the default run is more accurate than independent draws.
    assert (0.4 if options else 0.0) < np.sqrt(np.mean(np.square(scores))) < 1.6


def test_collapsed_run_has_few_effective_draws_despite_even_weights():
    ys = np.random.default_rng(0).normal(6, 1, 200)
    posterior = planppl.loads(LEVEL_SOURCE).run(ys, particles=2000, seed=1)
    assert posterior.to_dict()["effective_draws"] <= 2 < 500 < posterior.ess


def test_exact_run_has_no_effective_draws():
    assert planppl.loads(LEVEL_SOURCE.replace(":sample", "")).run([1.0]).effective_draws is None
