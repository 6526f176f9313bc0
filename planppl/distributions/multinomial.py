"""Defines the families whose samples are tuples of counts with a fixed sum."""

from collections.abc import Sequence
from itertools import accumulate
from typing import ClassVar

from planppl.distributions import samplers
from planppl.distributions.family import (
    NON_NEGATIVE,
    NON_NEGATIVE_INTEGER,
    POSITIVE,
    PROBABILITY_SUM_TOLERANCE,
    Family,
)
from planppl.distributions.special_functions import (
    compute_dirichlet_multinomial_log_pmf,
    compute_multinomial_log_pmf,
)
from planppl.ir.dataflow import INF, IrBuilder, IrValue, absolute, add, and_, div, equal, select, sum_terms


def _is_partition(counts: Sequence[IrValue], n: IrValue) -> IrValue:
    """Return whether `counts` are non-negative integers that sum to `n`."""
    return and_(equal(sum_terms(counts), n), *map(NON_NEGATIVE_INTEGER.contains, counts))


def _sample_counts(builder: IrBuilder, n: IrValue, probs: Sequence[IrValue]) -> tuple[IrValue, ...]:
    """Sample each count but the last as a Binomial of the trials that remain."""
    tail_probs = list(accumulate(reversed(probs), add))[::-1]
    counts = []
    for p, tail_probability in zip(probs[:-1], tail_probs, strict=False):
        counts.append(samplers.sample_binomial(builder, n, select(p > 0.0, div(p, tail_probability), 0.0)))
        n = n - counts[-1]
    return (*counts, n)


class _PartitionFamily(Family):
    """A family over the ways to divide `n` trials, its first parameter, among categories."""

    is_discrete = True
    has_vector_parameter = True
    has_vector_support = True

    def get_support_bounds[P](self, *params: P) -> tuple[P | float, P | float]:
        return 0.0, params[0]


class Multinomial(_PartitionFamily):
    """The number of `n` independent trials that fall in each category, with probabilities `probs`."""

    domains: ClassVar = {"n": NON_NEGATIVE_INTEGER, "probs": NON_NEGATIVE}

    def _build_joint_requirement(self, *params: IrValue) -> tuple[IrValue, str]:
        is_normalized = absolute(sum_terms(params[1:]) - 1.0) <= PROBABILITY_SUM_TOLERANCE
        return is_normalized, "the probabilities of Multinomial must sum to 1"

    def _compute_log_density(self, counts: tuple[IrValue, ...], n: IrValue, *probs: IrValue) -> IrValue:
        return select(_is_partition(counts, n), compute_multinomial_log_pmf(counts, probs), -INF)

    def _draw_sample(self, builder: IrBuilder, n: IrValue, *probs: IrValue) -> tuple[IrValue, ...]:
        return _sample_counts(builder, n, probs)


class DirichletMultinomial(_PartitionFamily):
    """The marginal of Multinomial(`n`, probs) where probs is Dirichlet(`alphas`)."""

    domains: ClassVar = {"n": NON_NEGATIVE_INTEGER, "alphas": POSITIVE}

    def _compute_log_density(self, counts: tuple[IrValue, ...], n: IrValue, *alphas: IrValue) -> IrValue:
        return select(_is_partition(counts, n), compute_dirichlet_multinomial_log_pmf(counts, alphas), -INF)

    def _draw_sample(self, builder: IrBuilder, n: IrValue, *alphas: IrValue) -> tuple[IrValue, ...]:
        return _sample_counts(builder, n, samplers.sample_dirichlet(builder, alphas))


FAMILIES = (Multinomial(), DirichletMultinomial())
