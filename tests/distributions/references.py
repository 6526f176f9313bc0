"""The SciPy distribution that serves as the reference for each family, and the parameters to test it with."""

import math

import numpy as np
import pytest
from scipy import special, stats

from planppl.distributions import FAMILIES


def make_categorical(probs):
    return stats.rv_discrete(values=(np.arange(len(probs)), probs))


# By family name: the constructor of its reference, and parameters that cover each branch of its code.
REFERENCES = {
    "Gaussian": (lambda m, v: stats.norm(m, math.sqrt(v)), [(0, 1), (-3.5, 1e-12), (1e6, 1e9)]),
    "StudentT": (stats.t, [(1, 0, 1), (0.3, 1, 2), (4.5, -2, 0.1), (500, 0, 1), (1e12, 0, 3)]),
    "Cauchy": (stats.cauchy, [(0, 1), (5, 1e-3)]),
    "Laplace": (stats.laplace, [(0, 1), (-2, 30)]),
    "Uniform": (lambda low, high: stats.uniform(low, high - low), [(0, 1), (-3, 8.5)]),
    "Gamma": (
        lambda a, b: stats.gamma(a, scale=1 / b),
        [(1, 1), (0.5, 2), (3, 0.1), (0.05, 1), (0.9, 1), (1.1, 5), (40, 1e-5), (5000, 2)],
    ),
    "Exponential": (lambda rate: stats.expon(scale=1 / rate), [(1,), (1e-8,)]),
    "InvGamma": (lambda a, b: stats.invgamma(a, scale=b), [(1, 1), (0.2, 3), (1.5, 1), (6.5, 2), (3000, 10)]),
    "LogNormal": (lambda m, v: stats.lognorm(math.sqrt(v), scale=math.exp(m)), [(0, 1), (3, 1e-4)]),
    "Lomax": (lambda a, s: stats.lomax(a, scale=s), [(0.5, 1), (1.5, 1), (3.5, 2), (1e9, 1e9)]),
    "Weibull": (lambda k, s: stats.weibull_min(k, scale=s), [(1, 2), (0.4, 1e-3), (25, 300)]),
    "HalfNormal": (lambda scale: stats.halfnorm(0, scale), [(1,), (1e4,)]),
    "HalfCauchy": (lambda scale: stats.halfcauchy(0, scale), [(1,), (1e-4,)]),
    "Beta": (stats.beta, [(1, 1), (2.5, 1), (1, 4), (0.5, 0.5), (0.1, 0.7), (30, 2), (4000, 9000), (1, 1e4)]),
    "Poisson": (stats.poisson, [(0,), (0.01,), (3,), (9.99,), (10,), (57.3,), (1e5,)]),
    "Binomial": (
        stats.binom,
        [
            (0, 0.3),
            (1, 0.5),
            (5, 0),
            (5, 1),
            (19, 0.5),
            (20, 0.5),
            (100, 0.93),
            (300, 0.8),
            (10**5, 0.4),
            (10**5, 2e-5),
        ],
    ),
    "NegativeBinomial": (stats.nbinom, [(1, 0.5), (0.3, 0.01), (7.5, 0.9), (4, 1), (2000, 0.4)]),
    "LogitBinomial": (lambda n, x: stats.binom(n, special.expit(x)), [(7, 0), (40, -2.5), (10**5, 1.2)]),
    "MeanNegativeBinomial": (lambda m, r: stats.nbinom(r, r / (r + m)), [(0, 2), (3, 0.2), (900, 45.5)]),
    "BetaBinomial": (stats.betabinom, [(1, 1, 1), (10, 0.2, 0.4), (200, 5, 9), (30, 4000, 2000)]),
    "BetaNegativeBinomial": (stats.betanbinom, [(3, 9, 2), (1, 4.5, 0.5), (20, 3000, 1000)]),
    "Bernoulli": (stats.bernoulli, [(0.3,), (0,), (1,)]),
    "LogitBernoulli": (lambda x: stats.bernoulli(special.expit(x)), [(0,), (-1.3,), (math.inf,)]),
    "Categorical": (lambda *probs: make_categorical(probs), [(1,), (0.2, 0.8), (0, 0.5, 0, 0.1, 0.4, 0)]),
    "LogCategorical": (
        lambda *logits: make_categorical(special.softmax(logits)),
        [(0, 1), (-math.inf, 2), (3, -math.inf), (-900, -901, -math.inf, -899.5)],
    ),
    "RandInt": (lambda low, high: stats.randint(low, high + 1), [(2, 3), (-3, 4), (0, 1000)]),
}

parametrize_families = pytest.mark.parametrize(
    ("family", "reference", "params"),
    [
        pytest.param(FAMILIES[name], make_reference(*params), params, id=f"{name}{params}")
        for name, (make_reference, parameter_sets) in REFERENCES.items()
        for params in parameter_sets
    ],
)
