"""An observed LogNormal is exact wherever a Gaussian observation of its logarithm is."""

from unittest import mock

import numpy as np
import pytest
from scipy import stats

import planppl
from planppl.ir.dataflow import log
from planppl.symbolic.conjugacy import gaussian_mean
from planppl.symbolic.nodes import SWAP_RULES, Node, Refusal, Swap

CONSTANT_LEVEL = """
def model(prices):
    level:symbolic = sample(Gaussian(0, 1))
    for price in prices:
        observe(LogNormal(level, 1), price)
    return level
"""


@pytest.mark.parametrize("seed", range(6))
def test_sum_of_gaussians_with_missing_cells_matches_dense_conditioning(seed):
    rng = np.random.default_rng(seed)
    step_variance, noise_variance, slope = rng.uniform(0.1, 2, 3).tolist()
    source = f"""
def model(prices):
    offset:symbolic = sample(Gaussian(0, 1))
    level = 0
    for price in prices:
        level:symbolic = sample(Gaussian(level, {step_variance}))
        observe(LogNormal(level + {slope} * offset + 3, {noise_variance}), price)
    return offset
"""
    log_prices = rng.normal(3, 2, 30)
    is_present = rng.random(30) < 0.8
    rows = np.where(is_present, np.exp(log_prices), None).tolist()
    executor = ("arrays", "looped", "native")[seed % 3]
    posterior = planppl.loads(source).run(rows, particles=1, executor=executor)

    times, observed = np.flatnonzero(is_present) + 1, log_prices[is_present]
    covariance = step_variance * np.minimum.outer(times, times) + slope**2
    covariance += noise_variance * np.eye(len(times))
    gain = np.linalg.solve(covariance, np.full(len(times), slope))
    log_evidence = stats.multivariate_normal(cov=covariance).logpdf(observed - 3) - observed.sum()
    assert posterior.exact
    assert posterior.log_evidence == pytest.approx(log_evidence, rel=1e-10)
    expected = {"mean": gain @ (observed - 3), "sd": np.sqrt(1 - slope * gain.sum())}
    assert posterior.result == pytest.approx(expected, rel=1e-9)


def test_inverse_gamma_variance_stays_exact():
    source = "def m(y):\n v:symbolic = sample(InvGamma(3, 2))\n observe(LogNormal(1, v), y[0])\n return v"
    posterior = planppl.loads(source).run([20.0], particles=1)
    marginal = stats.t(6, 1, np.sqrt(2 / 3))
    assert posterior.log_evidence == pytest.approx(marginal.logpdf(np.log(20)) - np.log(20))
    assert posterior.result["mean"] == pytest.approx((2 + (np.log(20) - 1) ** 2 / 2) / 2.5)


@pytest.mark.parametrize("variance", ["0", "0 * v", "-v", "rows[0] * v"])
def test_non_positive_variance_is_an_error(variance):
    source = f"def m(rows):\n v = sample(InvGamma(3, 2))\n observe(LogNormal(0, {variance}), 2)"
    with pytest.raises(planppl.Error, match="variance of LogNormal must be positive"):
        planppl.loads(source).run([0.0], particles=1)


@pytest.mark.parametrize("price", [0.0, -2.0])
def test_non_positive_value_has_weight_zero(price):
    with pytest.raises(planppl.Error, match="weight zero"):
        planppl.loads(CONSTANT_LEVEL).run([1.0, price], particles=1)


def test_non_positive_value_removes_only_its_particles():
    source = """
def model():
    level:symbolic = sample(Gaussian(0, 1))
    is_valid:sample = sample(Bernoulli(0.5))
    observe(LogNormal(level, 1), exp(2) if is_valid else -1)
    return level, is_valid
"""
    level, is_valid = planppl.loads(source).run(particles=100, seed=1).result
    assert level == pytest.approx({"mean": 1, "sd": 0.5**0.5})
    assert is_valid["mean"] == 1


def test_user_rule_for_lognormal_leaves_result_unchanged():
    def swap_gaussian_log_mean(parent, prior, child):
        swap = gaussian_mean(parent, prior, Node("Gaussian", *child.params))
        if isinstance(swap, Refusal):
            return swap
        return Swap(Node("LogNormal", *swap.marginal.params), lambda price: swap.posterior(log(price)))

    with mock.patch.dict(SWAP_RULES, {("Gaussian", "LogNormal"): swap_gaussian_log_mean}):
        posterior = planppl.loads(CONSTANT_LEVEL).run([np.e] * 3, particles=1)
    assert posterior.result == pytest.approx({"mean": 0.75, "sd": 0.5})
