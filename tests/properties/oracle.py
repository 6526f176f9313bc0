"""A reference implementation: enumerates a program's execution paths in plain Python for its exact posterior.

A Gaussian variable is an affine form in independent standard normal noise terms, which observations
condition. A finite distribution is a dict from value to probability. Beta, Dirichlet, Uniform, Gamma and
InvGamma distributions are discretized to such dicts by quadrature.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import special, stats

# Coefficients per affine form: one for the constant, and one per Gaussian variable that a path may sample.
COEFFICIENT_COUNT = 48
BASIS = np.eye(COEFFICIENT_COUNT)


class SizeLimitError(Exception):
    """The program has too many execution paths, or too many Gaussian variables on one path."""


class ZeroProbabilityError(Exception):
    """An execution path, or the whole program, has probability zero."""


class AffineForm:
    """The constant `coefficients[0]` plus the sum over i >= 1 of `coefficients[i]` times noise term i."""

    def __init__(self, coefficients):
        self.coefficients = coefficients

    def __add__(self, other):
        return AffineForm(self.coefficients + get_coefficients(other))

    def __sub__(self, other):
        return AffineForm(self.coefficients - get_coefficients(other))

    def __mul__(self, factor):
        return AffineForm(self.coefficients * float(factor))

    def __truediv__(self, divisor):
        return self * (1 / divisor)

    def __neg__(self):
        return self * -1

    def __rsub__(self, other):
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__


def get_coefficients(value):
    """Return the coefficient vector of `value`, an affine form or a constant."""
    return value.coefficients if isinstance(value, AffineForm) else BASIS[0] * value


class Gaussian(NamedTuple):
    """A Gaussian distribution whose `mean` is an affine form or a constant."""

    mean: object
    var: float


class MvGaussian(NamedTuple):
    """A multivariate Gaussian distribution with a constant covariance matrix `cov`."""

    mean: object
    cov: object

    def compute_cholesky_factor(self):
        return np.linalg.cholesky(np.array(self.cov, float))


class Density:
    """A distribution that can be observed but not sampled. Indexing it by a value returns the density."""

    def __init__(self, density_function):
        self.density_function = density_function

    def __getitem__(self, value):
        return self.density_function(value)


def make_object_array(items):
    return np.array(items, dtype=object)


@cache
def discretize_beta(a, b):
    """Return the 10-node Gauss-Jacobi rule for Beta(`a`, `b`), as a dict from node to probability."""
    nodes, weights = special.roots_jacobi(10, b - 1, a - 1)
    return dict(zip(((nodes + 1) / 2).tolist(), weights / weights.sum(), strict=True))


@cache
def discretize_gamma(shape, rate, exponent=1):
    """Return the distribution of x ** `exponent` for x ~ Gamma(`shape`, `rate`), on a logarithmic grid."""
    nodes = np.exp(np.arange(-4.5, 3.7, 0.3))
    weights = stats.gamma.pdf(nodes, shape) * nodes
    return dict(zip(((nodes / rate) ** exponent).tolist(), weights / weights.sum(), strict=True))


def discretize_dirichlet(alphas):
    """Return a quadrature rule for Dirichlet(`alphas`), by the stick-breaking construction."""
    if len(alphas) == 1:
        return {(1.0,): 1.0}
    heads = discretize_beta(alphas[0], sum(alphas[1:]))
    tails = discretize_dirichlet(alphas[1:])
    return {
        (head, *((1 - head) * component for component in tail)): heads[head] * tails[tail]
        for head in heads
        for tail in tails
    }


BUILTINS = {
    **{name: getattr(math, name) for name in ("exp", "sqrt", "sin", "cos")},
    "array": make_object_array,
    "eye": np.eye,
    "Gaussian": lambda mean, var=None, sd=None: Gaussian(mean, sd**2 if var is None else var),
    "MvGaussian": MvGaussian,
    "Bernoulli": lambda p: {False: 1 - p, True: p},
    "Categorical": lambda probs: dict(enumerate(probs)),
    "RandInt": lambda low, high: dict.fromkeys(range(low, high + 1), 1 / (high - low + 1)),
    "Binomial": lambda n, p: {k: math.comb(n, k) * p**k * (1 - p) ** (n - k) for k in range(n + 1)},
    "Poisson": lambda rate: Density(lambda k: math.exp(-rate) * rate**k / math.factorial(k)),
    "NegativeBinomial": lambda n, p: Density(lambda k: math.comb(k + n - 1, k) * p**n * (1 - p) ** k),
    "Exponential": lambda rate: Density(lambda y: rate * math.exp(-rate * y)),
    "Laplace": lambda loc, scale: Density(lambda y: math.exp(-abs(y - loc) / scale) / (2 * scale)),
    "Delta": lambda value: Density(lambda y: y == value),
    "Uniform": lambda low, high: {
        low + (high - low) * node: weight for node, weight in discretize_beta(1, 1).items()
    },
    "Dirichlet": discretize_dirichlet,
    "Beta": discretize_beta,
    "Gamma": discretize_gamma,
    "InvGamma": lambda shape, scale: discretize_gamma(shape, scale, -1),
}


class ExecutionPath:
    """One execution of a model. Its methods implement the language's statements of the same names.

    It replays the values in `choices`. After those, each choice takes the first value of the support and
    appends one choice sequence per alternative to `worklist`. Likelihoods are raised to the integer `power`.
    """

    def __init__(self, choices, worklist, power):
        self.choices = choices
        self.worklist = worklist
        self.power = power
        self.choice_index = 0
        self.noise_count = 0
        self.weight = 1.0
        # Joint posterior of the constant 1 (index 0) and the noise terms.
        self.mean = BASIS[0].copy()
        self.covariance = np.diag(1 - BASIS[0])

    def sample(self, distribution):
        if isinstance(distribution, MvGaussian):
            noise = make_object_array([self.sample(Gaussian(0, 1)) for _ in distribution.mean])
            cholesky_factor = make_object_array(distribution.compute_cholesky_factor())
            return cholesky_factor @ noise + make_object_array(distribution.mean)
        if isinstance(distribution, Gaussian):
            self.noise_count += 1
            if self.noise_count == COEFFICIENT_COUNT:
                raise SizeLimitError
            return AffineForm(BASIS[self.noise_count] * math.sqrt(distribution.var)) + distribution.mean
        if self.choice_index == len(self.choices):
            first, *alternatives = (value for value, probability in distribution.items() if probability > 0)
            self.worklist.extend([*self.choices, alternative] for alternative in alternatives)
            self.choices.append(first)
        value = self.choices[self.choice_index]
        self.choice_index += 1
        self.weight *= distribution[value]
        return value

    def observe(self, distribution, value):
        if isinstance(distribution, MvGaussian):
            whitening = np.linalg.inv(distribution.compute_cholesky_factor())
            self.weight *= np.linalg.det(whitening) ** self.power
            means = make_object_array(whitening) @ make_object_array(distribution.mean)
            for mean, component in zip(means, whitening @ value, strict=True):
                self.observe(Gaussian(mean, 1), component)
        elif value is not None:
            for _ in range(self.power):
                if isinstance(distribution, Gaussian):
                    self._apply_kalman_update(distribution, value)
                else:
                    self.weight *= distribution[value]

    def _apply_kalman_update(self, gaussian, value):
        """Condition the noise terms on observing `value` from `gaussian`, and weight by its likelihood."""
        coefficients = get_coefficients(gaussian.mean)
        cross_covariance = self.covariance @ coefficients
        innovation = value - coefficients @ self.mean
        variance = coefficients @ cross_covariance + gaussian.var
        self.weight *= math.exp(-0.5 * innovation**2 / variance) / math.sqrt(2 * math.pi * variance)
        self.mean += cross_covariance * (innovation / variance)
        self.covariance -= np.outer(cross_covariance, cross_covariance / variance)

    def assume(self, condition):
        if not condition:
            raise ZeroProbabilityError

    def factor(self, log_weight):
        self.weight *= math.exp(self.power * log_weight)

    def resample(self):
        pass


class ExactPosterior(NamedTuple):
    """The log evidence, and the mean and standard deviation of each element of the model's result."""

    log_evidence: float
    means: np.ndarray
    sds: np.ndarray


def compute_exact_posterior(source, rows, max_paths, power=1):
    """Return the posterior of `model(rows)` in `source`, with every likelihood raised to `power`.

    The model must return a tuple of numbers. More than `max_paths` paths raise `SizeLimitError`.
    """
    namespace = dict(BUILTINS)
    exec(source, namespace)
    worklist = [[]]
    weights, means, variances = [], [], []
    while worklist:
        if len(weights) + len(worklist) > max_paths:
            raise SizeLimitError
        path = ExecutionPath(worklist.pop(), worklist, power)
        namespace.update(
            sample=path.sample,
            observe=path.observe,
            assume=path.assume,
            factor=path.factor,
            resample=path.resample,
        )
        try:
            coefficients = np.array([get_coefficients(element) for element in namespace["model"](rows)])
        except ZeroProbabilityError:
            continue
        weights.append(path.weight)
        means.append(coefficients @ path.mean)
        variances.append((coefficients @ path.covariance * coefficients).sum(axis=1))
    if not sum(weights):
        raise ZeroProbabilityError
    mean = np.average(means, axis=0, weights=weights)
    variance = np.average(np.add(variances, np.subtract(means, mean) ** 2), axis=0, weights=weights)
    return ExactPosterior(math.log(sum(weights)), mean, np.sqrt(np.maximum(variance, 0)))
