"""A reported inequality between affine functions of Gaussians has a closed form."""

import numpy as np
import pytest
from scipy import stats

import planppl

EXECUTORS = ("arrays", "looped", "native")


def run_model(expression, **options):
    """Return the posterior of `expression`, in which x ~ Gaussian(1, 4) and y ~ Gaussian(x, 5)."""
    source = f"""
def model():
    x:symbolic = sample(Gaussian(1, 4))
    y:symbolic = sample(Gaussian(x, 5))
    point = sample(Gaussian(2, 0))
    return {expression}
"""
    return planppl.loads(source).run(seed=1, **options)


@pytest.mark.parametrize(
    ("expression", "probability"),
    [
        ("x < -59", stats.norm.cdf(-30)),
        ("x >= 21", stats.norm.sf(10)),
        ("not x < 21", stats.norm.sf(10)),
        ("1 - int(x < 21)", stats.norm.sf(10)),
        ("x + y > 50", stats.norm.sf(48 / np.sqrt(21))),
        ("x + 20 <= y", stats.norm.sf(20 / np.sqrt(5))),
        ("x < inf", 1),
        ("x > inf", 0),
        ("point < 2", 0),
        ("point <= 2", 1),
        ("point > 1", 1),
    ],
)
def test_probability_keeps_relative_precision(expression, probability):
    posterior = run_model(expression)
    expected = {"mean": probability, "sd": np.sqrt(probability * (1 - probability))}
    assert posterior.result == pytest.approx(expected, rel=1e-12, abs=0)


def test_sd_of_nearly_certain_inequality_keeps_relative_precision():
    assert run_model("x < 21").result["sd"] == pytest.approx(np.sqrt(stats.norm.sf(10)), rel=1e-12, abs=0)


def test_other_functions_of_inequalities_are_estimated():
    product, difference, square = run_model("x * (x > 1), (x > 1) - (x > 3), x * x > 1").result
    assert product["mean"] == pytest.approx(0.5 + 2 * stats.norm.pdf(0), abs=0.1)
    assert difference["mean"] == pytest.approx(stats.norm.cdf(1) - 0.5, abs=0.03)
    assert square["mean"] == pytest.approx(0.5 + stats.norm.cdf(-1), abs=0.03)


def test_quantiles_are_the_two_outcomes():
    result = run_model("10 * (x > 3)", quantiles=[0.84, 0.85]).result
    assert list(result["quantiles"].values()) == [0, 10]  # P(x <= 3) is 0.8413


def test_draws_are_joint_with_the_operands():
    x, is_large = run_model("x, x > 3").draws(1000)
    assert np.array_equal(is_large, x > 3)


@pytest.mark.parametrize("seed", range(6))
def test_yields_and_history_match_kalman_filter_and_smoother(seed):
    rng = np.random.default_rng(seed)
    rows = np.column_stack([rng.normal(size=60), rng.uniform(-15, 15, 60)])
    source = """
def model(rows):
    x, flags = 0, []
    for y, threshold in rows:
        x:symbolic = sample(Gaussian(x, 1))
        observe(Gaussian(x, 2), y)
        yield x > threshold
        flags.append(x > threshold)
    return flags
"""
    quantiles = [0.5] if seed >= len(EXECUTORS) else []
    posterior = planppl.loads(source).run(
        rows.tolist(), particles=1, executor=EXECUTORS[seed % 3], quantiles=quantiles
    )

    def compute_probabilities(row_count):
        times = np.arange(1, row_count + 1)
        prior = np.minimum.outer(times, times)
        covariance = np.linalg.inv(np.linalg.inv(prior) + np.eye(row_count) / 2)
        values, thresholds = rows[:row_count].T
        return stats.norm(covariance @ values / 2, np.sqrt(np.diag(covariance))).sf(thresholds)

    filtered = [compute_probabilities(row_count)[-1] for row_count in range(1, 61)]
    assert [summary["mean"] for summary in posterior.yields] == pytest.approx(filtered, rel=1e-9, abs=0)
    smoothed = compute_probabilities(60)
    assert [summary["mean"] for summary in posterior.result] == pytest.approx(smoothed, rel=1e-9, abs=0)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_probability_is_averaged_over_particles(executor):
    source = """
def model(rows):
    b:sample = sample(Bernoulli(0.5))
    x = sample(Gaussian(0, 1))
    z = sample(Gaussian(0, 4))
    for threshold in rows:
        yield b, (x if b else z) > threshold, x > threshold if b else z < -threshold
"""
    thresholds = np.linspace(0, 40, 30)
    posterior = planppl.loads(source).run(thresholds.tolist(), particles=100, seed=1, executor=executor)
    for threshold, (fraction, *probabilities) in zip(thresholds, posterior.yields, strict=True):
        expected = stats.norm.sf(threshold / np.array([1, 2])) @ [fraction["mean"], 1 - fraction["mean"]]
        actual = [summary["mean"] for summary in probabilities]
        assert actual == pytest.approx([expected] * 2, rel=1e-10, abs=0)
