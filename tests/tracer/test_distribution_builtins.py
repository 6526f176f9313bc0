"""Checks the constructors of distributions, and `mean`, `variance`, `log_density` and `cdf`, in programs."""

import math

import numpy as np
import pytest
from scipy import integrate, special, stats

import planppl
from tests.tracer.test_mathematics import evaluate_source, get_means

SCALAR_CASES = [
    ("HalfNormal(2)", stats.halfnorm(0, 2), 1.5),
    ("Weibull(1.5, 2)", stats.weibull_min(1.5, scale=2), 3.0),
    ("LogNormal(1, sd=0.5)", stats.lognorm(0.5, scale=math.e), 2.0),
    ("Bernoulli(logits=-1)", stats.bernoulli(special.expit(-1)), 0.0),
    ("Binomial(9, logits=0.4)", stats.binom(9, special.expit(0.4)), 4.0),
    ("NegativeBinomial(mean=6, dispersion=2)", stats.nbinom(2, 0.25), 11.0),
    ("BetaBinomial(12, 2, 3)", stats.betabinom(12, 2, 3), 5.0),
    ("Truncated(Gaussian(1, 4), low=9)", stats.truncnorm(4, math.inf, 1, 2), 9.5),
    ("Truncated(Truncated(Gaussian(0, 1), high=3), -1, 5)", stats.truncnorm(-1, 3), 0.5),
    ("Truncated(Exponential(2), -1, 1)", stats.truncexpon(2, scale=0.5), 0.5),
    ("Gamma(3, 2) if x > 0 else Poisson(1)", stats.gamma(3, scale=0.5), 1.0),
]


@pytest.mark.parametrize(
    ("distribution", "reference", "x"), SCALAR_CASES, ids=[case[0] for case in SCALAR_CASES]
)
def test_queries_observation_and_sample_match_reference(distribution, reference, x):
    model = planppl.loads(f"""
def model(x):
    d = {distribution}
    observe(d, x)
    return mean(d), variance(d), log_density(d, x), cdf(d, x), sample(d)
""")
    assert model.check().satisfiable
    posterior = model.run(x, particles=1, quantiles=[0.8])
    log_density = reference.logpmf(x) if hasattr(reference, "pmf") else reference.logpdf(x)
    expected = [reference.mean(), reference.var(), log_density, reference.cdf(x), reference.mean()]
    assert get_means(posterior.result) == pytest.approx(expected, rel=1e-9)
    assert posterior.result[-1]["quantiles"]["0.8"] == pytest.approx(reference.ppf(0.8))
    assert posterior.log_evidence == pytest.approx(log_density)


def test_vector_queries_match_reference():
    covariance = [[2, 0.5], [0.5, 1]]
    gaussian, dirichlet = f"MvGaussian([1, 2], {covariance})", "Dirichlet([2, 6])"
    expression = ", ".join(f"mean({d}), variance({d}), log_density({d}, x)" for d in (gaussian, dirichlet))
    expected = [
        [1, 2],
        covariance,
        stats.multivariate_normal.logpdf([0.3, 0.7], [1, 2], covariance),
        *(
            stats.dirichlet.mean([2, 6]),
            stats.dirichlet.var([2, 6]),
            stats.dirichlet.logpdf([0.3, 0.7], [2, 6]),
        ),
    ]
    for actual, reference in zip(evaluate_source(expression, [0.3, 0.7]), expected, strict=True):
        assert np.array(actual) == pytest.approx(np.array(reference))


def test_queries_sample_no_variable():
    model = planppl.loads("""
def model(y):
    x:symbolic = sample(Gaussian(0, 1))
    observe(Gaussian(mean(Gaussian(x, 5)), 1), y)
    return x, cdf(Gaussian(x, 1), 0)
""")
    assert model.check().satisfiable
    x_mean, probability = get_means(model.run(2.0, particles=1, seed=1).result)
    assert x_mean == pytest.approx(1)
    assert probability == pytest.approx(stats.norm.cdf(0, 1, math.sqrt(1.5)), abs=0.015)


@pytest.mark.parametrize("bounds", ["low=0.5", "high=-0.5", "-0.5, 2"])
def test_truncated_prior_and_likelihood_give_normalized_evidence(bounds):
    source = f"""
def model(readings):
    location = sample(Truncated(Gaussian(0, 1), {bounds}))
    for y in readings:
        observe(Truncated(Gaussian(location, 1), low=0), y)
    return location
"""
    low, high = {"low=0.5": (0.5, 9), "high=-0.5": (-9, -0.5), "-0.5, 2": (-0.5, 2)}[bounds]
    readings, grid = np.array([0.4, 1.1, 0.2, 2.0]), np.linspace(low, high, 2001)
    likelihoods = stats.norm.pdf(readings[:, None], grid) / stats.norm.cdf(grid)
    joint = stats.truncnorm.pdf(grid, low, high) * likelihoods.prod(0)
    evidence = integrate.simpson(joint, x=grid)
    posterior = planppl.loads(source).run(readings, seed=1, particles=20_000)
    assert posterior.log_evidence == pytest.approx(math.log(evidence), abs=0.05)
    assert posterior.result["mean"] == pytest.approx(
        integrate.simpson(joint * grid, x=grid) / evidence, abs=0.03
    )


def test_bernoulli_of_sigmoid_keeps_rarer_outcome():
    source = "def model(x):\n    observe(Bernoulli(sigmoid(x)), False)"
    assert planppl.loads(source).run(60.0).log_evidence == pytest.approx(-60)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("Bernoulli(0.5, logits=x)", r"write `Bernoulli\(p\)` or `Bernoulli\(logits=...\)`"),
        ("NegativeBinomial(mean=x)", r"`NegativeBinomial\(mean=..., dispersion=...\)`"),
        ("NegativeBinomial(mean=-x, dispersion=1)", "the mean of NegativeBinomial must be >= 0"),
        ("HalfNormal(-x)", "the `scale` of HalfNormal must be positive"),
        ("Truncated(Gamma(1, 1), high=-x)", "some probability between the bounds"),
        ("Truncated(Dirichlet([1, 1]), x)", "cannot take Dirichlet"),
        ("mean([x, x])", r"sum\(xs\) / len\(xs\)"),
        ("cdf(Dirichlet([1, 1]), x)", "not defined for Dirichlet"),
    ],
)
def test_invalid_use_is_rejected(expression, message):
    with pytest.raises(planppl.Error, match=message):
        evaluate_source(f"[{expression}, 0][1]", 1.0)
