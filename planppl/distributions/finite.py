"""Defines the families with a finite support."""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from typing import ClassVar

from planppl.distributions.elementary import match_logit, sigmoid
from planppl.distributions.family import (
    INTEGER,
    NON_NEGATIVE,
    NOT_NAN,
    PROBABILITY,
    PROBABILITY_SUM_TOLERANCE,
    Family,
    LogTails,
    Moments,
    ParameterDomain,
)
from planppl.distributions.special_functions import build_simplified_log, softplus
from planppl.ir.dataflow import (
    INF,
    IrBuilder,
    IrNode,
    IrValue,
    absolute,
    add,
    and_,
    as_float,
    div,
    equal,
    exp,
    floor,
    is_boolean,
    is_integer_valued,
    is_uniform,
    log,
    log_sum_exp,
    maximum,
    or_,
    select,
    sum_terms,
)


def _select_by_index(index: IrValue, values: Sequence[IrValue], default: float) -> IrValue:
    """Return `values[index]`, or `default` where `index` is not a valid index."""
    if not isinstance(index, IrNode):
        return values[int(index)] if is_integer_valued(index) and 0 <= index < len(values) else default
    selected: IrValue = default
    for candidate_index, value in enumerate(values):
        selected = select(equal(index, candidate_index), value, selected)
    return selected


def _sample_index(builder: IrBuilder, weights: Sequence[IrValue]) -> IrValue:
    """Sample an index in proportion to `weights`, by inversion. An index of weight zero is never sampled."""
    *boundaries, total_weight = accumulate(weights, add)
    threshold = builder.random_uniform() * total_weight
    return sum_terms(as_float(threshold > boundary) for boundary in boundaries)


def _compute_index_moments(probs: Sequence[IrValue]) -> Moments:
    """Return the mean and the variance of an index that equals `i` with probability `probs[i]`."""
    mean = sum_terms(i * p for i, p in enumerate(probs))
    return mean, sum_terms((i - mean) * (i - mean) * p for i, p in enumerate(probs))


def _exponentiate_logits(logits: Sequence[IrValue]) -> list[IrValue]:
    """Return the exponentials of `logits`, scaled so that the largest is 1."""
    max_logit = reduce(maximum, logits)
    return [exp(logit - max_logit) for logit in logits]


def _read_boolean(x: IrValue) -> tuple[IrValue, IrValue]:
    """Return whether `x` is true or 1, and whether it is a Boolean, 0 or 1."""
    is_true = x if is_boolean(x) else equal(x, 1.0)
    return is_true, is_boolean(x) or or_(is_true, equal(x, 0.0))


class Bernoulli(Family):
    """A Boolean that is true with probability `p`. The numbers 0 and 1 are in its support too."""

    domains: ClassVar = {"p": PROBABILITY}
    is_discrete = True
    has_boolean_support = True

    def _compute_log_density(self, x: IrValue, p: IrValue) -> IrValue:
        if (logit := match_logit(p)) is not None:
            return LogitBernoulli()._compute_log_density(x, logit)
        is_true, is_in_support = _read_boolean(x)
        return select(is_in_support, build_simplified_log(select(is_true, p, 1.0 - p)), -INF)

    def _draw_sample(self, builder: IrBuilder, p: IrValue) -> IrValue:
        return builder.random_uniform() < p

    def _compute_moments(self, p: IrValue) -> Moments:
        return p, p * (1.0 - p)

    def get_support_bounds[P](self, *params: P) -> tuple[P | float, P | float]:
        return 0.0, 1.0

    def _compute_log_tails(self, k: IrValue, p: IrValue) -> LogTails:
        return self._compute_log_density(False, p), self._compute_log_density(True, p)


class LogitBernoulli(Bernoulli):
    """A Bernoulli whose probability is `sigmoid(logits)`."""

    domains: ClassVar = {"logits": NOT_NAN}
    spelling = "Bernoulli"

    def _compute_log_density(self, x: IrValue, logit: IrValue) -> IrValue:
        is_true, is_in_support = _read_boolean(x)
        return select(is_in_support, -softplus(select(is_true, -logit, logit)), -INF)

    def _draw_sample(self, builder: IrBuilder, logit: IrValue) -> IrValue:
        return builder.random_uniform() < sigmoid(logit)

    def _compute_moments(self, logit: IrValue) -> Moments:
        return sigmoid(logit), sigmoid(logit) * sigmoid(-logit)


class _IndexFamily(Family):
    """A family over the indices of its vector parameter."""

    is_discrete = True
    has_vector_parameter = True

    def get_support_bounds[P](self, *params: P) -> tuple[P | float, P | float]:
        return 0.0, len(params) - 1.0


class Categorical(_IndexFamily):
    """An index that equals `i` with probability `probs[i]`."""

    domains: ClassVar = {"probs": NON_NEGATIVE}

    def _build_joint_requirement(self, *probs: IrValue) -> tuple[IrValue, str]:
        is_normalized = absolute(sum_terms(probs) - 1.0) <= PROBABILITY_SUM_TOLERANCE
        return is_normalized, "the probabilities of Categorical must sum to 1"

    def _compute_log_density(self, x: IrValue, *probs: IrValue) -> IrValue:
        if not is_uniform(x) and all(map(is_uniform, probs)):  # then no logarithm is per particle
            return _select_by_index(x, [log(p) for p in probs], -INF)
        return build_simplified_log(_select_by_index(x, probs, 0.0))

    def _draw_sample(self, builder: IrBuilder, *probs: IrValue) -> IrValue:
        return _sample_index(builder, probs)

    def _compute_moments(self, *probs: IrValue) -> Moments:
        return _compute_index_moments(probs)

    def _compute_log_tails(self, k: IrValue, *probs: IrValue) -> LogTails:
        lower = sum_terms(select(k >= index, p, 0.0) for index, p in enumerate(probs))
        upper = sum_terms(select(k >= index, 0.0, p) for index, p in enumerate(probs))
        return log(lower), log(upper)


class LogCategorical(_IndexFamily):
    """A Categorical whose probabilities are the softmax of `logits`."""

    domains: ClassVar = {"logits": ParameterDomain(lambda a: a < INF, "below infinity")}

    def _build_joint_requirement(self, *logits: IrValue) -> tuple[IrValue, str]:
        has_support = or_(*(logit > -INF for logit in logits))
        return has_support, "at least one of the `logits` of LogCategorical must be above minus infinity"

    def _compute_log_density(self, x: IrValue, *logits: IrValue) -> IrValue:
        return _select_by_index(x, logits, -INF) - log_sum_exp(logits)

    def _draw_sample(self, builder: IrBuilder, *logits: IrValue) -> IrValue:
        if len(logits) == 2:  # the logistic function needs one exponential, and no maximum
            return as_float(builder.random_uniform() * (1.0 + exp(logits[0] - logits[1])) < 1.0)
        return _sample_index(builder, _exponentiate_logits(logits))

    def _compute_moments(self, *logits: IrValue) -> Moments:
        weights = _exponentiate_logits(logits)
        normalizer = div(1.0, sum_terms(weights))
        return _compute_index_moments([weight * normalizer for weight in weights])


class RandInt(Family):
    """The uniform distribution over the integers from `low` to `high`, both inclusive."""

    domains: ClassVar = {"low": INTEGER, "high": INTEGER}
    is_discrete = True

    def _build_joint_requirement(self, *params: IrValue) -> tuple[IrValue, str]:
        low, high = params
        return low <= high, "the `low` of RandInt must be at most its `high`"

    def _compute_log_density(self, x: IrValue, low: IrValue, high: IrValue) -> IrValue:
        return select(and_(is_integer_valued(x), low <= x, x <= high), -log(high - low + 1.0), -INF)

    def _draw_sample(self, builder: IrBuilder, low: IrValue, high: IrValue) -> IrValue:
        return low + floor((high - low + 1.0) * builder.random_uniform())

    def _compute_moments(self, low: IrValue, high: IrValue) -> Moments:
        width = high - low
        return low + 0.5 * width, width * (width + 2.0) * (1 / 12)

    def _compute_log_tails(self, k: IrValue, low: IrValue, high: IrValue) -> LogTails:
        return log(div(k - low + 1.0, high - low + 1.0)), log(div(high - k, high - low + 1.0))

    def get_support_bounds[P](self, *params: P) -> tuple[P | float, P | float]:
        low, high = params
        return low, high


FAMILIES = (Bernoulli(), LogitBernoulli(), Categorical(), LogCategorical(), RandInt())
