"""Defines the families over the non-negative integers."""

from typing import ClassVar

from planppl.distributions import samplers
from planppl.distributions.elementary import match_logit, sigmoid
from planppl.distributions.family import (
    NON_NEGATIVE,
    NON_NEGATIVE_INTEGER,
    NOT_NAN,
    POSITIVE,
    PROBABILITY,
    LogTails,
    Moments,
    NonNegativeFamily,
    ParameterDomain,
)
from planppl.distributions.proportions import BETA
from planppl.distributions.quadrature import iterate_while
from planppl.distributions.special_functions import (
    MAX_POSITIVE_SAMPLE,
    SADDLE_POINT_THRESHOLD,
    compute_dirichlet_multinomial_log_pmf,
    compute_multinomial_log_pmf,
    compute_poisson_log_pmf,
    softplus,
    xlogy,
)
from planppl.distributions.tails import compute_beta_log_tails, compute_gamma_log_tails
from planppl.ir.dataflow import (
    INF,
    IrBuilder,
    IrValue,
    absolute,
    and_,
    div,
    equal,
    exp,
    is_uniform,
    lgamma,
    log,
    minimum,
    or_,
    select,
)

POSITIVE_PROBABILITY = ParameterDomain(lambda p: and_(p > 0.0, p <= 1.0), "above 0 and at most 1")
POSITIVE_OR_INFINITE = ParameterDomain(lambda a: a > 0.0, "positive")
MAX_DISPERSION = 1e20  # a larger one differs from a Poisson only by rounding, for any count below 2 ** 53


def _select_density_form(count: IrValue, direct_form: IrValue, saddle_point_form: IrValue) -> IrValue:
    """Return `direct_form` where it is accurate for `count` and saves per-particle work, else the other."""
    if is_uniform(saddle_point_form):
        return saddle_point_form
    return select(count < SADDLE_POINT_THRESHOLD, direct_form, saddle_point_form)


def _compute_binomial_log_pmf(successes: IrValue, failures: IrValue, p: IrValue) -> IrValue:
    """Return the log probability of these counts, in any order, for the success probability `p`."""
    if (logit := match_logit(p)) is not None:
        return _compute_logit_binomial_log_pmf(successes, failures, logit)
    n = successes + failures
    q = 1.0 - p
    log_coefficient = lgamma(n + 1.0) - lgamma(successes + 1.0) - lgamma(failures + 1.0)
    direct_form = log_coefficient + xlogy(successes, p) + xlogy(failures, q)
    return _select_density_form(n, direct_form, compute_multinomial_log_pmf((successes, failures), (p, q)))


def _compute_logit_binomial_log_pmf(successes: IrValue, failures: IrValue, logit: IrValue) -> IrValue:
    """Return the log probability of these counts, in any order, for the log odds `logit` of a success."""
    n = successes + failures
    log_coefficient = lgamma(n + 1.0) - lgamma(successes + 1.0) - lgamma(failures + 1.0)
    is_success_rarer = logit < 0.0
    rarer_count = select(is_success_rarer, successes, failures)
    rarer_logit = select(is_success_rarer, logit, -logit)
    log_odds_term = select(equal(rarer_count, 0.0), 0.0, rarer_count * rarer_logit)
    direct_form = log_coefficient + log_odds_term - n * softplus(rarer_logit)
    saddle_point_form = compute_multinomial_log_pmf((successes, failures), (sigmoid(logit), sigmoid(-logit)))
    is_direct_accurate = or_(
        n < SADDLE_POINT_THRESHOLD, absolute(logit) > 600.0
    )  # there `sigmoid` underflows
    return select(is_direct_accurate, direct_form, saddle_point_form)


def _compute_last_success_log_probability(successes: IrValue, failures: IrValue) -> IrValue:
    """Return the log probability that exchangeable trials with these counts end with a success."""
    return log(div(successes, successes + failures))


class _CountFamily(NonNegativeFamily):
    """A family over the non-negative integers."""

    is_discrete = True


class _BoundedCountFamily(_CountFamily):
    """A family of counts whose first parameter, the number of trials, bounds the support."""

    def get_support_bounds[P](self, *params: P) -> tuple[P | float, P | float]:
        return 0.0, params[0]


class Poisson(_CountFamily):
    """The count with mass `rate ** k * exp(-rate) / k!`."""

    domains: ClassVar = {"rate": NON_NEGATIVE}

    def _compute_log_density(self, k: IrValue, rate: IrValue) -> IrValue:
        direct_form = xlogy(k, rate) - rate - lgamma(k + 1.0)
        is_in_support = NON_NEGATIVE_INTEGER.contains(k)
        log_mass = _select_density_form(k, direct_form, compute_poisson_log_pmf(k, rate))
        return select(is_in_support, log_mass, -INF)

    def _draw_sample(self, builder: IrBuilder, rate: IrValue) -> IrValue:
        return samplers.sample_poisson(builder, minimum(rate, MAX_POSITIVE_SAMPLE))

    def _compute_moments(self, rate: IrValue) -> Moments:
        return rate, rate

    def _compute_log_tails(self, k: IrValue, rate: IrValue) -> LogTails:
        return compute_gamma_log_tails(k + 1.0, rate)[::-1]


class Binomial(_BoundedCountFamily):
    """The number of successes in `n` trials, with mass `C(n, k) * p ** k * (1 - p) ** (n - k)`."""

    domains: ClassVar = {"n": NON_NEGATIVE_INTEGER, "p": PROBABILITY}

    def _compute_log_density(self, k: IrValue, n: IrValue, p: IrValue) -> IrValue:
        is_in_support = and_(NON_NEGATIVE_INTEGER.contains(k), k <= n)
        return select(is_in_support, _compute_binomial_log_pmf(k, n - k, p), -INF)

    def _draw_sample(self, builder: IrBuilder, n: IrValue, p: IrValue) -> IrValue:
        return samplers.sample_binomial(builder, n, p)

    def _compute_moments(self, n: IrValue, p: IrValue) -> Moments:
        return n * p, n * p * (1.0 - p)

    def _compute_log_tails(self, k: IrValue, n: IrValue, p: IrValue) -> LogTails:
        return compute_beta_log_tails(n - k, k + 1.0, 1.0 - p, p)


class LogitBinomial(_BoundedCountFamily):
    """A Binomial whose success probability is `sigmoid(logits)`."""

    domains: ClassVar = {"n": NON_NEGATIVE_INTEGER, "logits": NOT_NAN}
    spelling = "Binomial"

    def _compute_log_density(self, k: IrValue, n: IrValue, logit: IrValue) -> IrValue:
        is_in_support = and_(NON_NEGATIVE_INTEGER.contains(k), k <= n)
        return select(is_in_support, _compute_logit_binomial_log_pmf(k, n - k, logit), -INF)

    def _draw_sample(self, builder: IrBuilder, n: IrValue, logit: IrValue) -> IrValue:
        return samplers.sample_binomial(builder, n, sigmoid(logit))

    def _compute_moments(self, n: IrValue, logit: IrValue) -> Moments:
        mean = n * sigmoid(logit)
        return mean, mean * sigmoid(-logit)

    def _compute_log_tails(self, k: IrValue, n: IrValue, logit: IrValue) -> LogTails:
        return compute_beta_log_tails(n - k, k + 1.0, sigmoid(-logit), sigmoid(logit))


class NegativeBinomial(_CountFamily):
    """The number of failures before success number `n`, which need not be an integer.

    Its mass is `C(n + k - 1, k) * p ** n * (1 - p) ** k`.
    """

    domains: ClassVar = {"n": POSITIVE, "p": POSITIVE_PROBABILITY}

    def _compute_log_density(self, k: IrValue, n: IrValue, p: IrValue) -> IrValue:
        is_in_support = NON_NEGATIVE_INTEGER.contains(k)
        log_mass = _compute_last_success_log_probability(n, k) + _compute_binomial_log_pmf(n, k, p)
        return select(is_in_support, log_mass, -INF)

    def _draw_sample(self, builder: IrBuilder, n: IrValue, p: IrValue) -> IrValue:
        """Sample a Poisson whose rate is Gamma(`n`) times the odds of failure."""
        return POISSON._draw_sample(builder, samplers.sample_gamma(builder, n).value * div(1.0 - p, p))

    def _compute_moments(self, n: IrValue, p: IrValue) -> Moments:
        mean = div(n * (1.0 - p), p)
        return mean, div(mean, p)

    def _compute_log_tails(self, k: IrValue, n: IrValue, p: IrValue) -> LogTails:
        return compute_beta_log_tails(n, k + 1.0, p, 1.0 - p)


class MeanNegativeBinomial(_CountFamily):
    """A NegativeBinomial with variance `mean + mean ** 2 / dispersion`.

    Neither probability is computed as the complement of the other, so the Poisson limit is accurate.
    """

    domains: ClassVar = {"mean": NON_NEGATIVE, "dispersion": POSITIVE_OR_INFINITE}
    spelling = "NegativeBinomial"

    @staticmethod
    def _convert_parameters(mean: IrValue, dispersion: IrValue) -> tuple[IrValue, IrValue, IrValue]:
        """Return the number of successes, and the probabilities of a success and of a failure."""
        n = minimum(dispersion, MAX_DISPERSION)
        reciprocal = div(1.0, n + mean)
        return n, n * reciprocal, mean * reciprocal

    def _compute_log_density(self, k: IrValue, mean: IrValue, dispersion: IrValue) -> IrValue:
        n, p, q = self._convert_parameters(mean, dispersion)
        log_mass = _compute_last_success_log_probability(n, k) + compute_multinomial_log_pmf((n, k), (p, q))
        return select(NON_NEGATIVE_INTEGER.contains(k), log_mass, -INF)

    def _draw_sample(self, builder: IrBuilder, mean: IrValue, dispersion: IrValue) -> IrValue:
        n = minimum(dispersion, MAX_DISPERSION)
        return POISSON._draw_sample(builder, samplers.sample_gamma(builder, n).value * div(mean, n))

    def _compute_moments(self, mean: IrValue, dispersion: IrValue) -> Moments:
        return mean, mean + mean * div(mean, dispersion)

    def _compute_log_tails(self, k: IrValue, mean: IrValue, dispersion: IrValue) -> LogTails:
        n, p, q = self._convert_parameters(mean, dispersion)
        return compute_beta_log_tails(n, k + 1.0, p, q)


class BetaBinomial(_BoundedCountFamily):
    """The marginal of Binomial(`n`, p) where p is Beta(`a`, `b`)."""

    domains: ClassVar = {"n": NON_NEGATIVE_INTEGER, "a": POSITIVE, "b": POSITIVE}

    def _compute_log_density(self, k: IrValue, n: IrValue, a: IrValue, b: IrValue) -> IrValue:
        is_in_support = and_(NON_NEGATIVE_INTEGER.contains(k), k <= n)
        return select(is_in_support, compute_dirichlet_multinomial_log_pmf((k, n - k), (a, b)), -INF)

    def _draw_sample(self, builder: IrBuilder, n: IrValue, a: IrValue, b: IrValue) -> IrValue:
        return samplers.sample_binomial(builder, n, BETA._draw_sample(builder, a, b))

    def _compute_moments(self, n: IrValue, a: IrValue, b: IrValue) -> Moments:
        beta_mean, beta_variance = BETA._compute_moments(a, b)
        return n * beta_mean, n * (a + b + n) * beta_variance

    def _compute_log_tails(self, k: IrValue, n: IrValue, a: IrValue, b: IrValue) -> LogTails:
        """Sum the `n + 1` masses, in a loop."""

        def add_mass(count: IrValue, lower: IrValue, upper: IrValue) -> samplers.LoopUpdate:
            mass = exp(compute_dirichlet_multinomial_log_pmf((count, n - count), (a, b)))
            tails = select(count <= k, lower + mass, lower), select(count <= k, upper, upper + mass)
            return (count + 1.0, *tails), and_(count < n, n < INF)

        _, lower, upper = iterate_while((k, n, a, b), (0.0, 0.0, 0.0), add_mass)
        return log(div(lower, lower + upper)), log(div(upper, lower + upper))


class BetaNegativeBinomial(_CountFamily):
    """The marginal of NegativeBinomial(`n`, p) where p is Beta(`a`, `b`)."""

    domains: ClassVar = {"n": POSITIVE, "a": POSITIVE, "b": POSITIVE}

    def _compute_log_density(self, k: IrValue, n: IrValue, a: IrValue, b: IrValue) -> IrValue:
        is_in_support = NON_NEGATIVE_INTEGER.contains(k)
        log_mass = _compute_last_success_log_probability(n, k) + compute_dirichlet_multinomial_log_pmf(
            (n, k), (a, b)
        )
        return select(is_in_support, log_mass, -INF)

    def _draw_sample(self, builder: IrBuilder, n: IrValue, a: IrValue, b: IrValue) -> IrValue:
        """Sample p and q = 1 - p together, so that neither rounds to zero, and then a NegativeBinomial."""
        p, q = samplers.sample_dirichlet(builder, (a, b))
        return POISSON._draw_sample(builder, samplers.sample_gamma(builder, n).value * div(q, p))

    def _compute_moments(self, n: IrValue, a: IrValue, b: IrValue) -> Moments:
        mean = div(n * b, a - 1.0)
        variance = mean * div(n + a - 1.0, a - 1.0) * div(a + b - 1.0, a - 2.0)
        return select(a > 1.0, mean, INF), select(a > 2.0, variance, INF)


POISSON = Poisson()
FAMILIES = (
    POISSON,
    Binomial(),
    LogitBinomial(),
    NegativeBinomial(),
    MeanNegativeBinomial(),
    BetaBinomial(),
    BetaNegativeBinomial(),
)
