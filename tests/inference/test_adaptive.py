"""Adaptive inference, which runs with neither `particles` nor `method`, is accurate or warns."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import betaln, logsumexp

import planppl
from planppl.inference.methods.adaptive import selection
from tests.inference.references import (
    LocalLevelReference,
    assert_moments_close,
    compute_moments,
    get_warning_codes,
    load_nile_flows,
    simulate_random_walk,
)


def get_strategy(posterior):
    return posterior.to_dict()["effort"]["method"]


def drop_timing(posterior):
    return {key: value for key, value in posterior.to_dict().items() if key != "timing"}


@pytest.fixture(scope="module")
def tail_level():
    """Return a local level whose data lies far in the tails of the priors."""
    return LocalLevelReference(simulate_random_walk(30, 400.0, 900.0), r=40.0, q=20.0, variance=1000.0)


@pytest.fixture(scope="module")
def typical_level():
    """Return a local level whose data is typical under the priors."""
    return LocalLevelReference(simulate_random_walk(60, 0.5, 2.0, seed=3))


def test_exact_model_uses_one_particle():
    model = planppl.loads(
        "def coin(ys):\n p = sample(Beta(1, 1))\n for y in ys:\n  observe(Bernoulli(p), y)\n return p"
    )
    posterior = model.run([1, 1, 0])
    assert (posterior.particles, posterior.exact, get_strategy(posterior)) == (1, True, "exact")
    assert posterior.result["mean"] == pytest.approx(3 / 5)


def test_nile_parameters_match_quadrature():
    nile = LocalLevelReference(load_nile_flows(), 15000, 1500, 1000, 250000)
    assert nile.log_evidence == pytest.approx(-389.3616, abs=1e-3)
    posterior = nile.load_model().run(nile.ys, seed=1)
    assert_moments_close(posterior.result, nile.result)
    assert posterior.log_evidence == pytest.approx(nile.log_evidence, abs=0.2)
    assert not posterior.warnings


def test_importance_sample_gives_result_yields_quantiles_and_draws(tail_level):
    posterior = tail_level.load_model(has_yields=True).run(tail_level.ys, seed=1, quantiles=[0.5])
    assert (get_strategy(posterior), posterior.warnings, posterior.plan["x"]) == (
        "laplace",
        [],
        "symbolic",
    )
    assert_moments_close(posterior.result, tail_level.result, 0.15)
    assert_moments_close(posterior.yields, tail_level.yields, 0.2, 0.2)
    assert posterior.log_evidence == pytest.approx(tail_level.log_evidence, abs=0.4)
    weights = np.exp(tail_level.log_weights - tail_level.log_evidence)
    median = posterior.result[0]["quantiles"]["0.5"]
    assert weights[tail_level.r_grid < median].sum() == pytest.approx(0.5, abs=0.06)
    r_draws, _, last_draws, path_draws = posterior.draws(2000)
    actual = [{"mean": draws.mean(), "sd": draws.std()} for draws in (r_draws, path_draws[3])]
    assert_moments_close(actual, [tail_level.result[0], tail_level.result[3][3]], 0.2)
    assert np.array_equal(last_draws, path_draws[-1])


@pytest.mark.parametrize(
    ("strategy", "has_yields"), [("smoother", False), ("smoother", True), ("fitted-proposal", True)]
)
def test_static_parameters_with_sampled_states_match_quadrature(
    typical_level, strategy, has_yields, monkeypatch
):
    if strategy != "smoother":
        monkeypatch.setattr(selection, "may_apply_smoother", lambda _: False)
    posterior = typical_level.load_model("sample", has_yields).run(typical_level.ys, seed=1, threads=1)
    assert (get_strategy(posterior), posterior.warnings) == (strategy, [])
    assert_moments_close(posterior.result, typical_level.result, 0.2, 0.2)
    assert_moments_close(posterior.yields, typical_level.yields if has_yields else [], 0.2, 0.2)
    assert posterior.log_evidence == pytest.approx(typical_level.log_evidence, abs=0.3)


@pytest.mark.parametrize("plan", ["symbolic", "sample"])
def test_result_is_independent_of_thread_count(plan, typical_level, tail_level):
    reference = tail_level if plan == "symbolic" else typical_level
    runs = [reference.load_model(plan).run(reference.ys, seed=5, threads=threads) for threads in (1, 3)]
    assert get_strategy(runs[0]) != "pf"
    assert drop_timing(runs[0]) == drop_timing(runs[1])


def test_regression_without_conditioning_loop_matches_closed_form():
    rng = np.random.default_rng(0)
    xs = rng.normal(size=(30, 6)) + rng.normal(size=(30, 1))
    ys = xs @ np.arange(6) + 0.1 * rng.normal(size=30)
    source = """
def fit(rows):
    ws = [sample(Gaussian(0, 100)) for _ in range(6)]
    factor(-50 * sum([(row[6] - sum([ws[k] * row[k] for k in range(6)])) ** 2 for row in rows]))
    return ws
"""
    covariance = np.linalg.inv(100 * xs.T @ xs + np.eye(6) / 100)
    posterior = planppl.loads(source).run(np.column_stack([xs, ys]), seed=1)
    assert_moments_close(
        posterior.result, list(zip(covariance @ xs.T @ ys * 100, np.diag(covariance) ** 0.5, strict=True))
    )


def test_change_point_with_bounded_and_discrete_parameters_matches_closed_form():
    ys = np.random.default_rng(1).random(300) < np.where(np.arange(300) < 120, 0.2, 0.6)
    source = """
def change(ys):
    change_row = sample(RandInt(0, 299))
    low:sample = sample(Uniform(0, 1))
    simplex:sample = sample(Dirichlet([1, 1]))
    for t, y in enumerate(ys):
        observe(Bernoulli(low if t < change_row else simplex[0]), y)
    return change_row, low
"""
    change_row = np.arange(300)
    hits_before = np.cumsum(ys) - ys
    hits_after = ys.sum() - hits_before
    log_weights = (
        betaln(1 + hits_before, 1 + change_row - hits_before)
        + betaln(1 + hits_after, 301 - change_row - hits_after)
        - np.log(300)
    )
    posterior = planppl.loads(source).run(ys, seed=1)
    low = stats.beta(1 + hits_before, 1 + change_row - hits_before)
    assert get_strategy(posterior) == "resample-move"
    assert_moments_close(
        posterior.result,
        [compute_moments(log_weights, change_row), compute_moments(log_weights, low.mean(), low.var())],
    )
    assert posterior.log_evidence == pytest.approx(logsumexp(log_weights), abs=0.2)


def test_particle_count_grows_until_rare_event_is_sampled():
    model = planppl.loads("def tail():\n x:sample = sample(Gaussian(0, 1))\n assume(x > 3.8)\n return x")
    posterior = model.run(seed=1)
    tail = stats.truncnorm(3.8, np.inf)
    assert_moments_close(posterior.result, (tail.mean(), tail.std()))
    assert posterior.log_evidence == pytest.approx(stats.norm.logsf(3.8), abs=0.2)


def test_forced_plan_reports_violation():
    source = (
        "def m(ys):\n s:symbolic = sample(Gaussian(0, 1))\n for y in ys:\n  observe(Gaussian(0, exp(s)), y)"
    )
    posterior = planppl.loads(source).run([50.0, -70.0] * 10, force=True, seed=1)
    assert (get_strategy(posterior), posterior.violations) == (
        "laplace",
        [{"variable": "s", "line": 2}],
    )


def test_quantiles_do_not_change_mean(tail_level):
    without_quantiles, with_quantiles = (
        tail_level.load_model().run(tail_level.ys, seed=2, quantiles=levels) for levels in ([], [0.1])
    )
    expected, actual = without_quantiles.result[0], with_quantiles.result[0]
    assert actual["quantiles"]["0.1"] < expected["mean"] == pytest.approx(actual["mean"])


def test_high_dimensional_funnel_is_accurate_or_warns_unsteady(monkeypatch):
    source = """
def m(ys):
    s:sample = sample(Gamma(2, 2))
    xs = []
    for _ in range(40):
        x:sample = sample(Gaussian(0, s))
        xs.append(x)
    for k in range(40):
        observe(Gaussian(xs[k], 0.25), ys[k])
    return s
"""
    ys, s = np.random.default_rng(0).normal(0, 1.2, 40), np.linspace(0.01, 8, 800)
    log_likelihoods = stats.norm(0, np.sqrt(s + 0.25)).logpdf(ys[:, None]).sum(axis=0)
    log_weights = log_likelihoods + stats.gamma(2, scale=0.5).logpdf(s)
    monkeypatch.setattr("planppl.inference.execution.cost_model.DEFAULT_WORK_BUDGET", 1e10)
    monkeypatch.setattr("planppl.inference.execution.cost_model.EXTENSION_FACTOR", 1)
    posterior = planppl.loads(source).run(ys, seed=1)
    mean, sd = compute_moments(log_weights, s)
    assert abs(posterior.result["mean"] - mean) < 0.2 * sd or "unsteady" in get_warning_codes(posterior)


def test_final_particle_count_reproduces_plain_filter_result():
    model = planppl.loads("def m():\n x = sample(Laplace(0, 1))\n observe(Gaussian(x, 1), 1)\n return x")
    adaptive = model.run(seed=3)
    assert (get_strategy(adaptive), adaptive.result) == (
        "pf",
        model.run(particles=adaptive.particles, seed=3).result,
    )


def test_static_parameters_between_two_loops_match_closed_form():
    source = """
def m(ys):
    a:sample = sample(Gaussian(0, 100))
    for y in ys[:100]:
        observe(Gaussian(a, 1), y)
    b:sample = sample(Gaussian(a, 100))
    c:sample = sample(Gaussian(0, 100))
    for t, y in enumerate(ys[100:]):
        observe(Gaussian(b + c * t / 100, 1), y)
    return a, b, c
"""
    ys, is_second_loop = np.random.default_rng(0).normal(3, 1, 500), np.arange(500) >= 100
    design = np.column_stack([~is_second_loop, is_second_loop, is_second_loop * (np.arange(500) / 100 - 1)])
    prior = np.array([[100, 100, 0], [100, 200, 0], [0, 0, 100]])
    covariance = np.linalg.inv(design.T @ design + np.linalg.inv(prior))
    posterior = planppl.loads(source).run(ys, seed=1)
    expected = zip(covariance @ design.T @ ys, np.diag(covariance) ** 0.5, strict=True)
    assert_moments_close(posterior.result, list(expected))
    log_evidence = stats.multivariate_normal(cov=design @ prior @ design.T + np.eye(500)).logpdf(ys)
    assert (posterior.log_evidence, posterior.warnings) == (pytest.approx(log_evidence, abs=0.1), [])


def test_recovers_when_late_row_rules_out_all_resampled_values():
    source = """
def m(ys):
    upper_bound = sample(Uniform(0, 10))
    for y in ys:
        observe(Uniform(0, upper_bound), y)
    return upper_bound
"""
    posterior = planppl.loads(source).run([1.0] * 60 + [5.0], seed=1)
    assert_moments_close(
        posterior.result, (stats.pareto(60, scale=5).mean(), stats.pareto(60, scale=5).std())
    )


def test_samples_forced_only_by_first_row_leave_likelihood_exact():
    source = """
def m(ys):
    outlier_sd = sample(Uniform(1, 1000))
    for y in ys:
        is_outlier = sample(Bernoulli(0.2))
        observe(Gaussian(0, sd=outlier_sd if is_outlier else 1), y)
    return outlier_sd
"""
    rng, outlier_sd = np.random.default_rng(0), np.linspace(1, 10, 1000)
    ys = rng.normal(0, np.where(rng.random(1000) < 0.2, 3, 1))[:, None]
    log_weights = np.log(0.2 * stats.norm(0, outlier_sd).pdf(ys) + 0.8 * stats.norm.pdf(ys)).sum(axis=0)
    posterior = planppl.loads(source).run(ys[:, 0], seed=1)
    assert get_strategy(posterior) == "laplace"
    assert_moments_close(posterior.result, compute_moments(log_weights, outlier_sd))


def test_yields_are_accurate_when_later_rows_shift_static_parameters():
    reference = LocalLevelReference(
        np.concatenate([simulate_random_walk(40, 2, 6, 1)[::-1], simulate_random_walk(100, 0.05, 0.3)]),
        r=0.5,
        q=0.5,
    )
    posterior = reference.load_model(has_yields=True).run(reference.ys, seed=1)
    assert_moments_close(posterior.yields, reference.yields, 0.2, 0.25)
    assert not posterior.warnings


def test_recovers_parameter_region_that_early_rows_disfavour():
    source = """
def m(ys):
    a = sample(Uniform(-1, 1))
    for y in ys:
        observe(Gaussian(2 * floor(a) + 1, 1), y)
    return a
"""
    posterior = planppl.loads(source).run([1.0] * 30 + [-1.0] * 40, seed=1)
    assert_moments_close(posterior.result, (-0.5, 12**-0.5))


def test_static_parameter_with_zero_variance_is_exact():
    source = """
def m(ys):
    a:sample = sample(Gaussian(2, 0))
    for y in ys:
        observe(Gaussian(0, 1), y)
    return a
"""
    posterior = planppl.loads(source).run([0.0] * 3, seed=1)
    assert posterior.result == {"mean": 2.0, "sd": 0.0}
    assert posterior.log_evidence == pytest.approx(3 * stats.norm.logpdf(0))


@pytest.mark.parametrize("method", [None, "mh"])
def test_prior_with_mass_beyond_float_range_matches_closed_form(method):
    source = """
def m(ys):
    k:sample = sample(Bernoulli(0.5))
    rate:sample = sample(Gamma(0.001, 0.001))
    p:sample = sample(Beta(0.01, 0.01))
    for y in ys:
        observe(Poisson(rate), y)
        observe(Bernoulli(p if k else 0.9), True)
    return k
"""
    log_weights = np.array([12 * np.log(0.9), betaln(12.01, 0.01) - betaln(0.01, 0.01)]) - np.log(2)
    posterior = planppl.loads(source).run([0] * 12, method=method, seed=1)
    assert_moments_close(posterior.result, compute_moments(log_weights, np.arange(2)))
    assert posterior.log_evidence == pytest.approx(
        logsumexp(log_weights) + 0.001 * np.log(0.001 / 12), abs=0.1
    )
