"""The initialization and the filter step of each model, written once for NumPy and JAX.

A state is a tuple of per-particle arrays that starts with the variables that the model returns. A step takes
the array namespace `xp`, and returns the next state and the log-likelihood of `row`, whose index is `t`.
Symbols are those of the programs in `models/`.
"""

import math
from collections.abc import Callable
from typing import Any, Protocol

type Array = Any  # a NumPy or JAX array, or a scalar that broadcasts to one
type State = tuple[Array, ...]
type StepResult = tuple[State, Array]

LOG_2PI = math.log(2 * math.pi)
RESAMPLING_THRESHOLD = 0.5  # effective sample size over particle count; the same as planppl's default


class MathNamespace(Protocol):
    """Provide the elementwise functions that a step calls."""

    def exp(self, x: Array, /) -> Array: ...
    def log(self, x: Array, /) -> Array: ...
    def sqrt(self, x: Array, /) -> Array: ...
    def where(self, condition: Array, if_true: Array, if_false: Array, /) -> Array: ...


class Sampler(Protocol):
    """Return one independent sample per particle from each call."""

    def sample_uniform(self) -> Array: ...
    def sample_normal(self) -> Array: ...
    def sample_gamma(self, shape: float) -> Array: ...


def initialize_tracker(sampler: Sampler) -> State:
    return 0.0, 0.0, 1 / sampler.sample_gamma(1.0), 1 / sampler.sample_gamma(1.0), 0.0


def step_tracker(xp: MathNamespace, sampler: Sampler, state: State, row: Array, t: Array) -> StepResult:
    x, a, q, r, variance = state
    a = a + xp.sqrt(q) * sampler.sample_normal()
    v = r + (a < 5) / sampler.sample_gamma(1.0)
    variance = variance + q
    s = variance + v  # the innovation variance of x
    dx, da = row[0] - x, row[1] - a
    gain = variance / s
    sv = s * v
    log_likelihood = -LOG_2PI - 0.5 * (xp.log(sv) + (dx * dx * v + da * da * s) / sv)
    return (x + gain * dx, a, q, r, gain * v), log_likelihood


def initialize_volatility(sampler: Sampler) -> State:
    return (math.sqrt(0.4) * sampler.sample_normal() - 1,)


def step_volatility(xp: MathNamespace, sampler: Sampler, state: State, row: Array, t: Array) -> StepResult:
    h = 0.95 * state[0] - 0.05 + 0.2 * sampler.sample_normal()
    return (h,), -0.5 * (LOG_2PI + h + row[0] * row[0] * xp.exp(-h))


def initialize_outlier(sampler: Sampler) -> State:
    return 0.0, 100 / 1100, 2500.0


def step_outlier(xp: MathNamespace, sampler: Sampler, state: State, row: Array, t: Array) -> StepResult:
    x, p, variance = state  # p is the mean of a Beta whose total count is 1100 + t in every particle
    is_outlier = sampler.sample_uniform() < p
    p = p + (is_outlier - p) * (1 / (1101 + t))
    variance = variance + 1
    precision = 1 / xp.where(is_outlier, 10000.0, variance + 1)
    residual = row[0] - x * ~is_outlier
    gain = variance * precision * ~is_outlier
    log_likelihood = 0.5 * (xp.log(precision) - residual * residual * precision - LOG_2PI)
    return (x + gain * residual, p, variance - gain * variance), log_likelihood


def initialize_maneuver(sampler: Sampler) -> State:
    return 0.0, 0.0, 0.0, 0.0, 100.0, 0.0, 100.0, False


def step_maneuver(xp: MathNamespace, sampler: Sampler, state: State, row: Array, t: Array) -> StepResult:
    # Both axes share the covariance [[pp, pv], [pv, vv]] of position and velocity.
    x, y, vx, vy, pp, pv, vv, mode = state
    mode = sampler.sample_uniform() < 0.05 + 0.75 * mode
    vv = vv + (0.01 + 3.99 * mode)
    pp = pp + 2 * pv + vv + 0.01
    pv = pv + vv
    dx, dy = row[0] - x - vx, row[1] - y - vy
    precision = 1 / (pp + 1)
    scaled_dx, scaled_dy, velocity_gain = dx * precision, dy * precision, pv * precision
    log_likelihood = xp.log(precision) - 0.5 * (dx * scaled_dx + dy * scaled_dy) - LOG_2PI
    means = row[0] - scaled_dx, row[1] - scaled_dy, vx + velocity_gain * dx, vy + velocity_gain * dy
    return (*means, 1 - precision, velocity_gain, vv - velocity_gain * pv, mode), log_likelihood


def step_kalman(xp: MathNamespace, state: State, y: Array) -> State:
    """Return the (mean, variance, log evidence) that follow `state` after the observation `y`."""
    x, variance, log_evidence = state
    s, residual = variance + 2, y - x
    gain = (variance + 1) / s
    return x + gain * residual, gain, log_evidence - 0.5 * (LOG_2PI + xp.log(s) + residual * residual / s)


type Initializer = Callable[[Sampler], State]
type Step = Callable[[MathNamespace, Sampler, State, Array, Array], StepResult]

FILTERS: frozendict[str, tuple[Initializer, Step]] = frozendict(
    tracker=(initialize_tracker, step_tracker),
    volatility=(initialize_volatility, step_volatility),
    outlier=(initialize_outlier, step_outlier),
    maneuver=(initialize_maneuver, step_maneuver),
)
