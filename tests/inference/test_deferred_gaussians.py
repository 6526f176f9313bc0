"""The default run on a large linear-Gaussian state matches dense linear algebra, by native elimination."""

import math

import numpy as np
import pytest
from scipy import special, stats

import planppl
from planppl.inference.deferred import log_density
from planppl.inference.deferred.covariances import factorize_covariance
from planppl.inference.deferred.log_density import DeferredOutputPass
from planppl.inference.methods.adaptive import mode_importance
from tests.symbolic.test_dense_gaussians import (
    PROGRAMS,
    assert_posterior_matches,
    compute_expected,
    make_rows,
)

PERIOD = 13
READINGS = [None if t % 9 == 4 else 3 + math.sin(t) + 0.6 * math.cos(t * t) for t in range(40)]


def is_deferred(posterior):
    return isinstance(posterior._inference_result.output_pass, DeferredOutputPass)


def make_season(result="xs", preamble="noise = 0.3", statement="pass"):
    """Return the source of a level and a season, whose signal is the history `xs`."""
    return f"""
def model(readings):
    {preamble}
    level = sample(Gaussian(3, 4))
    e = [sample(Gaussian(0, 1)) for _ in range({PERIOD - 1})]
    xs = []
    for reading in readings:
        level = sample(Gaussian(level, 0.05))
        e = [sample(Gaussian(-sum(e), 0.01))] + e[:-1]
        observe(Gaussian(level + e[0], noise), reading)
        xs.append(level + e[0])
        {statement}
    return {result}
"""


def compute_signal_covariance():
    """Return the prior covariance of the signal of `make_season`, from its loadings on independent noises."""
    noises = iter(np.eye(PERIOD + 2 * len(READINGS)))
    level, effects, signals = 2 * next(noises), [next(noises) for _ in range(PERIOD - 1)], []
    for _ in READINGS:
        level = level + math.sqrt(0.05) * next(noises)
        effects = [0.1 * next(noises) - sum(effects), *effects[:-1]]
        signals.append(level + effects[0])
    return np.array(signals) @ np.array(signals).T


def condition_gaussian(mean, covariance, readings, noise):
    """Return the posterior mean, covariance and log evidence, given noisy `readings` of the first items."""
    indices = [index for index, reading in enumerate(readings) if reading is not None]
    residuals = np.array([readings[index] for index in indices]) - mean
    observed = covariance[np.ix_(indices, indices)] + noise * np.eye(len(indices))
    gain = np.linalg.solve(observed, covariance[indices]).T
    log_evidence = stats.multivariate_normal.logpdf(residuals, cov=observed)
    return mean + gain @ residuals, covariance - gain @ covariance[indices], log_evidence


SIGNAL_COVARIANCE = compute_signal_covariance()
SIGNAL_MEANS, SMOOTHED_COVARIANCE, LOG_EVIDENCE = condition_gaussian(3, SIGNAL_COVARIANCE, READINGS, 0.3)
MAXIMA = np.random.default_rng(0).multivariate_normal(SIGNAL_MEANS, SMOOTHED_COVARIANCE, 8000).max(axis=1)


def integrate_noise(readings):
    """Return the mean and variance of each signal, and the log evidence, under noise ~ InvGamma(3, 1)."""
    noises = np.geomspace(0.02, 30, 60)
    means, covariances, log_likelihoods = map(
        np.array,
        zip(*(condition_gaussian(3, SIGNAL_COVARIANCE, readings, noise) for noise in noises), strict=True),
    )
    log_weights = (
        log_likelihoods + stats.invgamma.logpdf(noises, 3) + np.log(noises * np.log(noises[1] / noises[0]))
    )
    weights = special.softmax(log_weights)
    variances = np.einsum("kii->ki", covariances) + (means - weights @ means) ** 2
    return weights @ means, weights @ variances, special.logsumexp(log_weights)


def assert_summary_is_close(summary, mean, variance, tolerance_sd=0.1):
    assert summary["mean"] == pytest.approx(mean, abs=tolerance_sd * math.sqrt(variance))
    assert summary["sd"] == pytest.approx(math.sqrt(variance), rel=tolerance_sd)


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    """Keep an importance sample at the size that its accuracy needs, although these models are cheap."""
    monkeypatch.setattr(mode_importance, "MAX_BASELINE_SAMPLES", 0)
    monkeypatch.setattr(mode_importance, "MAX_MONITORED_BASELINE_SAMPLES", 0)


@pytest.mark.parametrize(
    "name", ["season by index", "drifting ratings", "zero variances", "under a condition"]
)
def test_deferred_state_is_exact(name):
    posterior = planppl.loads(PROGRAMS[name]).run(make_rows())
    assert posterior.exact and is_deferred(posterior)
    assert_posterior_matches(posterior, *compute_expected(PROGRAMS[name], make_rows()))


def test_history_has_exact_quantiles_and_joint_draws():
    posterior = planppl.loads(make_season()).run(READINGS, quantiles=[0.9], seed=1)
    sds = np.sqrt(SMOOTHED_COVARIANCE.diagonal())
    assert is_deferred(posterior)
    assert_posterior_matches(posterior, SIGNAL_MEANS, sds**2, LOG_EVIDENCE)
    quantiles = [summary["quantiles"]["0.9"] for summary in posterior.result]
    assert quantiles == pytest.approx(stats.norm.ppf(0.9, SIGNAL_MEANS, sds))
    draws = np.array(posterior.draws(4001))
    assert np.abs((draws.mean(axis=1) - SIGNAL_MEANS) / sds).max() < 0.08
    assert np.abs((np.cov(draws) - SMOOTHED_COVARIANCE) / np.outer(sds, sds)).max() < 0.1


def test_functions_of_history_are_exact():
    result = "[sum(xs), xs[0] - xs[-1], xs[3] * xs[16], exp(xs[5]), xs[7] > xs[20]]"
    posterior = planppl.loads(make_season(result)).run(READINGS)
    mean, covariance = SIGNAL_MEANS, SMOOTHED_COVARIANCE
    difference_sd = math.sqrt(covariance[7, 7] + covariance[20, 20] - 2 * covariance[7, 20])
    expected_means = [
        mean.sum(),
        mean[0] - mean[-1],
        mean[3] * mean[16] + covariance[3, 16],
        math.exp(mean[5] + covariance[5, 5] / 2),
        stats.norm.cdf((mean[7] - mean[20]) / difference_sd),
    ]
    assert posterior.exact and is_deferred(posterior)
    assert [summary["mean"] for summary in posterior.result] == pytest.approx(expected_means, abs=1e-9)
    assert posterior.result[0]["sd"] ** 2 == pytest.approx(covariance.sum())


def test_covariance_of_result_is_exact():
    posterior = planppl.loads(make_season("[xs[0], xs[13], xs[-1], xs[0]]")).run(READINGS, covariance=True)
    indices = [0, 13, -1, 0]
    assert is_deferred(posterior)
    assert np.array(posterior.covariance["result"]) == pytest.approx(
        SMOOTHED_COVARIANCE[np.ix_(indices, indices)]
    )


def test_child_of_another_family_shares_its_parent():
    preamble, result = "noise = 0.3", "[count, count - exp(level + e[0])]"
    source = make_season(result, preamble, "count = sample(Poisson(exp(level + e[0])))")
    posterior = planppl.loads(source).run(READINGS, seed=1)
    rate = stats.lognorm(math.sqrt(SMOOTHED_COVARIANCE[-1, -1]), scale=math.exp(SIGNAL_MEANS[-1]))
    assert is_deferred(posterior)
    assert_summary_is_close(posterior.result[0], rate.mean(), rate.mean() + rate.var())
    assert_summary_is_close(posterior.result[1], 0, rate.mean())


@pytest.mark.parametrize(
    ("result", "preamble", "statement"),
    [
        ("max(xs + [x - 1 for x in xs])", "noise = 0.3", "pass"),
        ("peak", "noise, peak = 0.3, -9", "peak = max(peak, level + e[0])"),
    ],
)
def test_maximum_of_history_is_sampled_jointly(result, preamble, statement):
    posterior = planppl.loads(make_season(result, preamble, statement)).run(READINGS, seed=1)
    assert is_deferred(posterior) and not posterior.exact
    assert posterior.log_evidence == pytest.approx(LOG_EVIDENCE)
    assert_summary_is_close(posterior.result, MAXIMA.mean(), MAXIMA.var())


def test_sampled_maximum_is_the_same_on_any_thread_count(monkeypatch):
    monkeypatch.setattr(log_density, "MIN_THREADED_WORK", 0)
    model = planppl.loads(make_season("max(xs + [x - 1 for x in xs])", "noise = sample(InvGamma(1e4, 3e3))"))
    first, second = (model.run(READINGS, seed=1, threads=threads) for threads in (1, 2))
    assert is_deferred(first) and first.result == second.result
    assert_summary_is_close(first.result, MAXIMA.mean(), MAXIMA.var())


def test_yields_are_filtered():
    posterior = planppl.loads(make_season(statement="yield level + e[0]")).run(READINGS)
    assert posterior.exact and is_deferred(posterior)
    for row in 0, 4, 17, 39:
        means, covariance, _ = condition_gaussian(3, SIGNAL_COVARIANCE, READINGS[: row + 1], 0.3)
        assert_summary_is_close(posterior.yields[row], means[row], covariance[row, row], 1e-9)


def test_parameters_are_integrated_for_history_and_yields():
    source = make_season("xs", "noise = sample(InvGamma(3, 1))", "yield level + e[0]")
    posterior = planppl.loads(source).run(READINGS, seed=1)
    means, variances, log_evidence = integrate_noise(READINGS)
    assert is_deferred(posterior) and not posterior.warnings
    assert posterior.log_evidence == pytest.approx(log_evidence, abs=0.05)
    for row in 0, 13, 39:
        assert_summary_is_close(posterior.result[row], means[row], variances[row], 0.03)
    draws = posterior.draws(2000)[13]
    assert_summary_is_close({"mean": draws.mean(), "sd": draws.std()}, means[13], variances[13])
    means, variances, _ = integrate_noise(READINGS[:3])
    assert_summary_is_close(posterior.yields[2], means[2], variances[2], 0.05)


def test_vague_prior_loses_no_precision():
    """Only the sum of the two offsets is observed, so a covariance would cancel by 14 digits."""
    source = make_season().replace(
        "sample(Gaussian(3, 4))", "sample(Gaussian(0, 1e14)) + sample(Gaussian(0, 1e14))"
    )
    posterior = planppl.loads(source).run(READINGS)
    means, covariance, _ = condition_gaussian(3, SIGNAL_COVARIANCE + 1e6, READINGS, 0.3)
    assert is_deferred(posterior)
    assert_summary_is_close(posterior.result[0], means[0], covariance[0, 0], 1e-5)


def test_logarithm_of_total_keeps_its_moments():
    result = "[sum([exp(x) for x in xs[-3:]]), log(sum([exp(x) for x in xs[-3:]]) / 3)]"
    source = make_season(result, "noise = sample(InvGamma(3, 1))", "xs[-1] = sample(Gaussian(xs[-1], noise))")
    posterior = planppl.loads(source).run(READINGS, seed=1)
    assert is_deferred(posterior) and posterior.result[0]["mean"] is None
    assert posterior.result[1]["mean"] == pytest.approx(
        special.logsumexp(SIGNAL_MEANS[-3:], b=1 / 3), abs=0.3
    )


def test_assumption_guards_later_check():
    preamble = "a = sample(Gaussian(0, 1)); assume(a * a < 1); noise = sqrt(1 - a * a) + 0.1"
    assert is_deferred(planppl.loads(make_season("a * a", preamble)).run(READINGS, seed=1))


def test_error_at_typical_parameter_is_reported():
    with pytest.raises(planppl.Error, match="variance"):
        planppl.loads(make_season("noise", "noise:sample = sample(Gaussian(1, 1))")).run(READINGS, seed=1)


def test_finite_parameter_returns_to_traced_graph():
    posterior = planppl.loads(make_season("noise", "noise = 0.3 if sample(Bernoulli(0.5)) else 3")).run(
        READINGS[:3]
    )
    log_evidences = [condition_gaussian(3, SIGNAL_COVARIANCE, READINGS[:3], noise)[2] for noise in (0.3, 3)]
    assert posterior.exact and not is_deferred(posterior)
    assert posterior.result["mean"] == pytest.approx(special.softmax(log_evidences) @ [0.3, 3])


def make_process(body, jitter=0.01, size=70, preamble="scale = 50"):
    return f"""
def model(readings):
    {preamble}
    points = range({size})
    cov = [[exp(-(i - j) ** 2 / scale) + ({jitter} if i == j else 0) for j in points] for i in points]
    {body}
"""


def compute_kernel(scale=50, jitter=0.01, size=70):
    return np.exp(-(np.subtract.outer(range(size), range(size)) ** 2) / scale) + jitter * np.eye(size)


@pytest.mark.parametrize(("jitter", "size"), [(0.01, 70), (0, 40)])
def test_gaussian_process_is_exact(jitter, size):
    body = f"xs = sample(MvGaussian([3] * {size}, cov))\n    for i, y in enumerate(readings):\n"
    body += "        observe(Gaussian(xs[i], 0.3), y)\n    return xs"
    posterior = planppl.loads(make_process(body, jitter, size)).run(READINGS)
    means, covariance, log_evidence = condition_gaussian(3, compute_kernel(50, jitter, size), READINGS, 0.3)
    assert posterior.exact and is_deferred(posterior)
    assert_posterior_matches(posterior, means, covariance.diagonal(), log_evidence)


def test_length_scale_of_observed_process_is_integrated():
    body = "observe(MvGaussian([3] * 24, cov), readings)\n    return log(scale)"
    source = make_process(body, 0.3, 24, "scale = exp(sample(Gaussian(2, 1)))")
    readings = READINGS[:24]
    posterior = planppl.loads(source).run(readings, seed=1)
    grid = np.linspace(-3, 7, 60)
    log_weights = [condition_gaussian(3, compute_kernel(math.exp(x), 0.3, 24), readings, 0)[2] for x in grid]
    log_weights += stats.norm.logpdf(grid, 2) + math.log(grid[1] - grid[0])
    weights = special.softmax(log_weights)
    assert is_deferred(posterior)
    assert posterior.log_evidence == pytest.approx(special.logsumexp(log_weights), abs=0.05)
    assert_summary_is_close(posterior.result, weights @ grid, weights @ (grid - weights @ grid) ** 2)


def test_indefinite_covariance_is_located():
    source = make_process("return sample(MvGaussian([0] * 30, cov))", -0.5, 30)
    with pytest.raises(planppl.Error, match=r":6:.*positive semi-definite"):
        planppl.loads(source).run(READINGS)


@pytest.mark.parametrize("rank", [3, 8])
def test_factorization_reproduces_covariance(rank):
    loadings = np.random.default_rng(rank).normal(size=(8, rank)) * np.geomspace(1e-3, 1e3, 8)[:, None]
    loadings[2] = 0
    variances, coefficients = np.split(factorize_covariance(loadings @ loadings.T), [8])
    regression = np.eye(8)
    regression[np.tril_indices(8, -1)] = -coefficients
    factor = np.linalg.inv(regression)
    assert factor * variances @ factor.T == pytest.approx(loadings @ loadings.T, rel=1e-6, abs=1e-12)
    assert np.isnan(factorize_covariance(loadings @ loadings.T + np.tri(8, k=-1))).all()
