"""Checks the log tails of each family against SciPy, and far from the mean against mpmath."""

import math

import mpmath
import numpy as np
import pytest

from planppl.distributions import FAMILIES
from tests.distributions.evaluation import evaluate_outputs
from tests.distributions.references import REFERENCES


@pytest.mark.parametrize("name", sorted(set(REFERENCES) - {"LogCategorical", "BetaNegativeBinomial"}))
def test_tails_match_reference(name):
    make_reference, parameter_sets = REFERENCES[name]
    for params in parameter_sets:
        reference = make_reference(*params)
        levels = [1e-6, 0.01, 0.3, 0.5, 0.6, 0.99, 1 - 1e-6]
        for x in [*reference.ppf(levels).tolist(), -1.0, 0.0, 1.0, math.inf, -math.inf]:
            actual = np.exp(FAMILIES[name].compute_log_tails(x, *params))
            assert actual == pytest.approx([reference.cdf(x), reference.sf(x)], rel=1e-9, abs=1e-11), (
                params,
                x,
            )


def compute_beta_tails(a, b, x):
    return [
        mpmath.betainc(a, b, 0, x, regularized=True),
        mpmath.betainc(b, a, 0, 1 - mpmath.mpf(x), regularized=True),
    ]


def compute_gamma_tails(shape, x):
    return [mpmath.gammainc(shape, *bounds, regularized=True) for bounds in ((0, x), (x, mpmath.inf))]


@pytest.mark.parametrize(
    ("name", "compute_tails"), [("Beta", compute_beta_tails), ("Gamma", compute_gamma_tails)]
)
def test_incomplete_functions_keep_relative_precision_in_both_tails(name, compute_tails):
    rng = np.random.default_rng(1)
    a, b = 10 ** rng.uniform(-2, 3, (2, 80))
    ratio = np.exp(rng.normal(0, 1, 80) * rng.choice([0.03, 1, 4], 80))
    operands = [a * ratio / (a * ratio + b), a, b] if name == "Beta" else [a * ratio, a, np.ones(80)]
    actual = evaluate_outputs(
        lambda _, *slots: FAMILIES[name].compute_log_tails(*slots), (), "varying", 80, operands
    )
    with mpmath.workdps(30):
        arguments = (
            zip(a, b, operands[0], strict=True) if name == "Beta" else zip(a, operands[0], strict=True)
        )
        expected = [[float(mpmath.log(tail)) for tail in compute_tails(*row)] for row in arguments]
    assert np.transpose(actual) == pytest.approx(np.array(expected), rel=1e-12, abs=1e-11)


@pytest.mark.parametrize("dispersion", [1e-3, 1e6, 1e12, 1e18, 1e300, math.inf])
def test_negative_binomial_is_accurate_up_to_poisson_limit(dispersion):
    with mpmath.workdps(80):
        r, mean = mpmath.mpf(min(dispersion, 1e50)), mpmath.mpf(7.5)
        for k in (0, 1, 8, 200):
            log_coefficient = mpmath.loggamma(k + r) - mpmath.loggamma(r) - mpmath.loggamma(k + 1)
            expected = log_coefficient + r * mpmath.log(r / (r + mean)) + k * mpmath.log(mean / (r + mean))
            actual = FAMILIES["MeanNegativeBinomial"].compute_log_density(k, 7.5, dispersion)
            assert actual == pytest.approx(float(expected), rel=1e-11)


@pytest.mark.parametrize("logit", [40, 800])
def test_logits_keep_the_rarer_outcome(logit):
    assert FAMILIES["LogitBernoulli"].compute_log_density(False, logit) == pytest.approx(-logit)
    for n in (5, 5000):
        assert FAMILIES["LogitBinomial"].compute_log_density(n - 1, n, logit) == pytest.approx(
            math.log(n) - logit
        )
