"""The families of distributions."""

from math import inf

from planppl.language.values import Distribution, Value, make_call_error


def Gaussian(mean: Value, var: Value = None, sd: Value = None) -> Distribution:
    """A normal distribution. The second parameter is the **variance**; `sd=` is the alternative."""
    raise make_call_error("Gaussian")


def MvGaussian(mean: Value, cov: Value) -> Distribution:
    """A multivariate normal distribution with the covariance matrix `cov`, which may be singular."""
    raise make_call_error("MvGaussian")


def StudentT(df: Value, loc: Value, scale: Value) -> Distribution:
    """Student's t distribution with `df` degrees of freedom."""
    raise make_call_error("StudentT")


def Cauchy(loc: Value, scale: Value) -> Distribution:
    """A Cauchy distribution, whose quartiles are `loc - scale` and `loc + scale`."""
    raise make_call_error("Cauchy")


def Laplace(loc: Value, scale: Value) -> Distribution:
    """A double exponential distribution, whose variance is `2 * scale**2`."""
    raise make_call_error("Laplace")


def Uniform(low: Value, high: Value) -> Distribution:
    """A uniform distribution on the interval from `low` to `high`."""
    raise make_call_error("Uniform")


def Delta(v: Value) -> Distribution:
    """The distribution whose only value is `v`."""
    raise make_call_error("Delta")


def Gamma(shape: Value, rate: Value) -> Distribution:
    """A gamma distribution, whose mean is `shape / rate`."""
    raise make_call_error("Gamma")


def InvGamma(shape: Value, scale: Value) -> Distribution:
    """The distribution of `1 / Gamma(shape, scale)`, the conjugate prior of a Gaussian's variance."""
    raise make_call_error("InvGamma")


def Exponential(rate: Value) -> Distribution:
    """An exponential distribution, whose mean is `1 / rate`."""
    raise make_call_error("Exponential")


def Weibull(shape: Value, scale: Value) -> Distribution:
    """A Weibull distribution, whose survival function is `exp(-(x / scale) ** shape)`."""
    raise make_call_error("Weibull")


def HalfNormal(scale: Value) -> Distribution:
    """The absolute value of a Gaussian with mean zero and standard deviation `scale`."""
    raise make_call_error("HalfNormal")


def HalfCauchy(scale: Value) -> Distribution:
    """The absolute value of `Cauchy(0, scale)`."""
    raise make_call_error("HalfCauchy")


def LogNormal(mean: Value, var: Value = None, sd: Value = None) -> Distribution:
    """The exponential of `Gaussian(mean, var)`, or of `Gaussian(mean, sd=sd)`."""
    raise make_call_error("LogNormal")


def Beta(a: Value, b: Value) -> Distribution:
    """A distribution of a probability, whose mean is `a / (a + b)`."""
    raise make_call_error("Beta")


def Dirichlet(alphas: Value) -> Distribution:
    """A distribution of a list of probabilities, with the concentrations `alphas`."""
    raise make_call_error("Dirichlet")


def Bernoulli(p: Value = None, logits: Value = None) -> Distribution:
    """`True` with probability `p`, or with the log odds `logits`, and otherwise `False`."""
    raise make_call_error("Bernoulli")


def Binomial(n: Value, p: Value = None, logits: Value = None) -> Distribution:
    """The number of successes in `n` trials of probability `p`, or of the log odds `logits`."""
    raise make_call_error("Binomial")


def BetaBinomial(n: Value, a: Value, b: Value) -> Distribution:
    """`Binomial(n, p)`, where `p` is from `Beta(a, b)`."""
    raise make_call_error("BetaBinomial")


def Poisson(rate: Value) -> Distribution:
    """A count whose mean and variance are `rate`."""
    raise make_call_error("Poisson")


def NegativeBinomial(
    n: Value = None, p: Value = None, mean: Value = None, dispersion: Value = None
) -> Distribution:
    """The number of failures before `n` successes of probability `p`.

    With `mean` and `dispersion` in their place, the variance is `mean + mean**2 / dispersion`.
    """
    raise make_call_error("NegativeBinomial")


def Categorical(probs: Value) -> Distribution:
    """An index from 0, with the probabilities `probs`."""
    raise make_call_error("Categorical")


def RandInt(low: Value, high: Value) -> Distribution:
    """A uniform integer from `low` to `high`, including both."""
    raise make_call_error("RandInt")


def Multinomial(n: Value, probs: Value) -> Distribution:
    """The list of the counts of `n` draws from `Categorical(probs)`."""
    raise make_call_error("Multinomial")


def Truncated(distribution: Distribution, low: Value = -inf, high: Value = inf) -> Distribution:
    """`distribution` between `low` and `high`, inclusive, and normalised."""
    raise make_call_error("Truncated")


def VonMises(mean: Value, concentration: Value) -> Distribution:
    """An angle in radians, whose log density is `concentration * cos(x - mean)` plus a constant."""
    raise make_call_error("VonMises")


def WrappedGaussian(mean: Value, var: Value = None, sd: Value = None) -> Distribution:
    """A Gaussian angle in radians, wrapped to the circle."""
    raise make_call_error("WrappedGaussian")


def LKJ(n: Value, concentration: Value) -> Distribution:
    """A correlation matrix of `n` rows. A `concentration` of 1 is uniform."""
    raise make_call_error("LKJ")


def uniform_psdd(n: Value, constraint: Value) -> Distribution:
    """The uniform distribution of the lists of `n` bits that satisfy `constraint`."""
    raise make_call_error("uniform_psdd")


def load_psdd(path: str) -> Distribution:
    """The distribution of a list of bits in the PSDD model file at `path`."""
    raise make_call_error("load_psdd")


def learn_psdd(
    rows: Value,
    constraint: Value = None,
    method: Value = None,
    weights: Value = None,
    circuits: Value = None,
    smoothing: Value = None,
    seed: Value = None,
    primes: Value = None,
    lean: Value = None,
    exact: Value = None,
    defer: Value = None,
    reuse: Value = None,
    split_free: Value = None,
    splits: Value = None,
) -> Distribution:
    """A distribution of a list of bits, learned from `rows`, that keeps `constraint`.

    The further parameters are the options of `planppl psdd learn`.
    """
    raise make_call_error("learn_psdd")
