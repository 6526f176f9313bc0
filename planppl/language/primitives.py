"""The probabilistic primitives, the functions of a distribution, and access to data."""

from collections.abc import Callable
from typing import Any

from planppl.language.values import Distribution, Value, make_call_error


class sample(Any):  # type: ignore[misc]  # its value is of any type
    """Return a new random variable from `distribution`. It stays symbolic until its value is needed.

    As an annotation, it is the plan of a variable that is sampled immediately: `x: sample = sample(D)`. It is
    a class so that a type checker accepts both uses.
    """

    def __new__(cls, distribution: Distribution) -> Value:
        raise make_call_error("sample")


def observe(distribution: Distribution, value: Value) -> Value:
    """Condition on `value` being a draw from `distribution`, and return it.

    A missing `value` is skipped, and the result is then a new variable from `distribution`.
    """
    raise make_call_error("observe")


def assume(condition: Value) -> None:
    """Condition on `condition`: a particle in which it is false gets weight zero."""
    raise make_call_error("assume")


def factor(log_weight: Value) -> None:
    """Add `log_weight` to the log of the particle's weight."""
    raise make_call_error("factor")


def resample() -> None:
    """Mark a further point at which the particles may be resampled."""
    raise make_call_error("resample")


def infer(model: Callable[..., object], *arguments: Value, **keywords: Value) -> Distribution:
    """Return the normalised posterior of what `model` returns. Its evidence does not weigh the caller."""
    raise make_call_error("infer")


def mean(distribution: Distribution) -> Value:
    """Return the mean of `distribution`. For a list of numbers, write `sum(xs) / len(xs)`."""
    raise make_call_error("mean")


def variance(distribution: Distribution) -> Value:
    """Return the variance of `distribution`, or the covariance matrix of an `MvGaussian`."""
    raise make_call_error("variance")


def log_density(distribution: Distribution, x: Value) -> Value:
    """Return the log density or the log mass of `distribution` at `x`."""
    raise make_call_error("log_density")


def cdf(distribution: Distribution, x: Value) -> Value:
    """Return the probability that a draw from `distribution` is at most `x`."""
    raise make_call_error("cdf")


def predictive(distribution: Distribution) -> Distribution:
    """Return the Gaussian `distribution` with the particle's symbolic Gaussians integrated out."""
    raise make_call_error("predictive")


def read_csv(
    path: str, columns: Value = None, missing: Value = None, encoding: Value = None, date_format: Value = None
) -> Value:
    """Return the rows of the data file at `path`, which is relative to the model's file.

    `columns` selects columns by name, and `missing` lists further markers of a missing cell.
    """
    raise make_call_error("read_csv")


def unique(iterable: Value) -> Value:
    """Return the distinct data cells in `iterable` in order of appearance, without missing ones."""
    raise make_call_error("unique")
