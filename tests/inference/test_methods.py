"""`rejection`, `mh`, `pmmh` and the chain diagnostics, against closed forms and quadrature."""

import itertools

import numpy as np
import pytest
from scipy import stats

import planppl
from tests.inference.references import (
    LocalLevelReference,
    assert_moments_close,
    compute_moments,
    get_warning_codes,
    load_nile_flows,
    simulate_random_walk,
)

# The number of draws is itself random: a geometric count of Gaussian terms.
GEOMETRIC_SUM_SOURCE = """
def flips():
    if sample(Bernoulli(0.4)):
        return 0
    return 1 + flips()

def model():
    n = flips()
    total = 0
    k = 0
    while k < n:
        total += sample(Gaussian(1, 1))
        k += 1
    observe(Gaussian(total, 1), 4)
    return n
"""


@pytest.mark.parametrize("method", ["rejection", "mh"])
def test_random_number_of_draws_matches_closed_form(method):
    n = np.arange(60)
    log_weights = n * np.log(0.6) + stats.norm(n, np.sqrt(n + 1)).logpdf(4)
    posterior = planppl.loads(GEOMETRIC_SUM_SOURCE).run(method=method, samples=3000, seed=1)
    assert posterior.particles == 3000
    assert_moments_close(posterior.result, compute_moments(log_weights, n))
    assert posterior.log_evidence == pytest.approx(np.log(0.4 * np.exp(log_weights).sum()), abs=0.15)


def test_rejection_handles_densities_above_one():
    model = planppl.loads("def m():\n x = sample(Gaussian(0, 1))\n observe(Gaussian(x, 0.01), 1)\n return x")
    posterior = model.run(method="rejection", samples=5000, seed=1)
    assert_moments_close(posterior.result, (100 / 101, 101**-0.5), 0.05, 0.05)
    assert posterior.ess == pytest.approx(5000)
    assert len(np.unique(posterior.draws(5000))) > 3000


def test_rejection_reports_trial_count_when_none_is_accepted(monkeypatch):
    monkeypatch.setattr("planppl.inference.methods.rejection.MAX_TRIALS", 100_000)
    model = planppl.loads("def m():\n x = sample(Gaussian(0, 1))\n assume(abs(x) > 9)\n return x")
    with pytest.raises(planppl.Error, match=r"none of 10\d,\d{3} trials") as raised:
        model.run(method="rejection", samples=10, seed=1)
    assert raised.value.exit_status == 3


def test_mh_addresses_draws_by_loop_iteration():
    source = """
def chain(ys):
    z, zs = False, []
    for y in ys:
        z:sample = sample(Bernoulli(0.8 if z else 0.3))
        observe(Gaussian(2 if z else 0, 1), y)
        zs.append(z)
    return zs
"""
    ys = [0.2, 1.9, 1.0, 2.5, -0.3, 1.1]
    paths = np.array(list(itertools.product([0, 1], repeat=6)))
    probabilities = np.where(np.insert(paths[:, :-1], 0, 0, axis=1), 0.8, 0.3)
    log_weights = (stats.bernoulli(probabilities).logpmf(paths) + stats.norm(2 * paths).logpdf(ys)).sum(
        axis=1
    )
    posterior = planppl.loads(source).run(ys, method="mh", samples=8000, seed=1)
    assert_moments_close(posterior.result, [compute_moments(log_weights, column) for column in paths.T])


def test_mh_keeps_symbolic_parent_exact():
    source = """
def m():
    p:symbolic = sample(Beta(2, 2))
    heads:sample = sample(Binomial(10, p))
    observe(Gaussian(heads, 1), 8)
    return p
"""
    k = np.arange(11)
    posterior = planppl.loads(source).run(method="mh", seed=1)
    conditional = stats.beta(2 + k, 12 - k)
    log_weights = stats.betabinom(10, 2, 2).logpmf(k) + stats.norm(k).logpdf(8)
    assert_moments_close(
        posterior.result, compute_moments(log_weights, conditional.mean(), conditional.var())
    )
    assert (posterior.plan, posterior.violations) == ({"p": "symbolic", "heads": "sample"}, [])


def test_pmmh_estimates_nile_parameters_with_one_particle():
    nile = LocalLevelReference(load_nile_flows(), 15000, 1500, 1000, 250000)
    posterior = nile.load_model().run(nile.ys, method="pmmh", seed=1)
    chains = posterior.to_dict()["chains"]
    assert_moments_close(posterior.result, nile.result)
    assert (posterior.particles, posterior.warnings) == (1, [])
    assert chains["count"] > 1
    assert chains["r_hat"] < 1.05
    assert chains["ess"] > 400
    assert 0 < chains["acceptance"] < 1


def test_pmmh_filters_sampled_states():
    reference = LocalLevelReference(simulate_random_walk(20, 0.5, 2.0))
    posterior = reference.load_model("sample", has_yields=True).run(
        reference.ys, method="pmmh", samples=3000, seed=1
    )
    assert_moments_close(posterior.result, reference.result, 0.2, 0.25)
    assert_moments_close(posterior.yields, reference.yields, 0.2, 0.2)
    assert posterior.log_evidence == pytest.approx(reference.log_evidence, abs=0.3)
    assert not get_warning_codes(posterior)


def test_pmmh_rejects_model_without_static_parameters():
    model = planppl.loads(
        "def m(ys):\n for y in ys:\n  x:sample = sample(Gaussian(0, 1))\n  observe(Gaussian(x, 1), y)"
    )
    with pytest.raises(planppl.Error, match="before the first conditioning loop"):
        model.run([1.0, 2.0], method="pmmh")


def test_rejection_aborts_on_unlikely_data():
    model = planppl.loads("def m():\n x = sample(Gaussian(0, 1))\n observe(Gaussian(x, 1e-18), 1)\n return x")
    with pytest.raises(planppl.Error, match="only the heaviest"):
        model.run(method="rejection", seed=1)


def test_pmmh_proposes_unannotated_static_parameters():
    reference = LocalLevelReference(simulate_random_walk(20, 0.5, 2.0))
    posterior = reference.load_model().run(
        reference.ys, method="pmmh", plan=dict.fromkeys("rqx", "auto"), seed=1
    )
    assert_moments_close(posterior.result, reference.result, 0.15, 0.25)
    assert posterior.plan == {"r": "sample", "q": "sample", "x": "symbolic"}


@pytest.mark.parametrize("method", ["rejection", "mh", "pmmh"])
def test_model_without_data_gives_prior_and_rejects_sample_count_beyond_memory(method):
    model = planppl.loads("def m():\n x:sample = sample(Gaussian(3, 4))\n return x")
    assert_moments_close(model.run(method=method, seed=1).result, (3, 2))
    with pytest.raises(planppl.Error, match="GB of memory"):
        model.run(method=method, samples=10**13)
