"""The validated options of an inference run."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Literal, Self, get_args

from planppl.diagnostics import make_error
from planppl.runtime.state_machine import ExecutorKind
from planppl.support.option_validation import (
    count_usable_cores,
    make_option_error,
    require_choice,
    require_in_range,
    validate_integer,
)
from planppl.tracer.core.settings import TraceSettings

METHODS = ("pf", "importance", "rejection", "enumerate", "mh", "pmmh", "hmc", "laplace")
METHODS_WITH_SAMPLES = ("rejection", "mh", "pmmh", "hmc")
DEFAULT_PARTICLE_COUNT = 1000  # of a single pass, and of a pilot run
DEFAULT_SAMPLE_COUNT = 4000  # of `METHODS_WITH_SAMPLES`


@dataclass(frozen=True)
class InferenceOptions:
    """Validates and holds the inference keywords of `Model.run`. The field names are those keywords."""

    particles: int | None = None
    method: str | None = None
    samples: int | None = None
    seed: int = field(default_factory=lambda: int.from_bytes(os.urandom(4)))
    threads: int = field(default_factory=count_usable_cores)
    resample_below: float = 0.5  # effective sample size, as a fraction of the particle count
    forecast: int = 0  # missing rows to append to the data
    quantiles: Sequence[float] = ()
    covariance: bool = False
    probabilities: bool | Literal["result"] = False  # "result" leaves out yields and histories
    progress: Callable[[float], None] | None = None  # receives the completed fraction of the work
    executor: ExecutorKind = "auto"

    def __post_init__(self) -> None:
        for name, value, minimum in (
            ("particles", self.particles, 1),
            ("samples", self.samples, 1),
            ("seed", self.seed, 0),
            ("threads", self.threads, 1),
            ("forecast", self.forecast, 0),
        ):
            if value is not None:
                object.__setattr__(self, name, validate_integer(name, value, minimum))
        if self.method is not None:
            require_choice("method", self.method, METHODS)
        require_choice("executor", self.executor, get_args(ExecutorKind))
        if not (self.progress is None or callable(self.progress)):
            message = (
                f"`progress` must be a function that takes the completed fraction, got {self.progress!r:.40}"
            )
            raise make_error("bad-option", message)
        if self.samples and self.method not in METHODS_WITH_SAMPLES:
            message = "`samples` applies only to the methods rejection, mh, pmmh and hmc: use `particles`"
            raise make_error("bad-option", message)
        require_in_range("resample_below", self.resample_below, 0, 1)
        object.__setattr__(self, "quantiles", _validate_quantiles(self.quantiles))
        if not isinstance(self.covariance, bool):
            raise make_option_error("covariance", "True or False", self.covariance)
        if not isinstance(self.probabilities, bool) and str(self.probabilities) != "result":
            raise make_option_error("probabilities", 'True, False or "result"', self.probabilities)

    @property
    def has_statistics(self) -> bool:
        """Whether a pass must report more than the mean and the variance of each number."""
        return bool(self.quantiles or self.covariance) or self.has_all_probabilities

    @property
    def has_all_probabilities(self) -> bool:
        return bool(self.probabilities) and self.probabilities != "result"

    def with_statistics(self, source: InferenceOptions | None) -> Self:
        """Return these options with the statistics that `source` requests, or with none."""
        if source is None:
            return replace(self, quantiles=(), covariance=False, probabilities=False)
        return replace(
            self, quantiles=source.quantiles, covariance=source.covariance, probabilities=source.probabilities
        )

    def apply_statistics(self, settings: TraceSettings) -> TraceSettings:
        """Return `settings` changed so that the traced steps compute the requested statistics."""
        return settings._replace(
            keeps_marginal_subgraphs=settings.keeps_marginal_subgraphs or bool(self.quantiles),
            reports_covariance=bool(self.covariance),
            reports_probabilities=self.has_all_probabilities,
        )


def _validate_quantiles(quantiles: object) -> tuple[float, ...]:
    """Return the distinct levels in `quantiles`, which is a number or an iterable of numbers, in order."""
    levels = []
    for level in quantiles if isinstance(quantiles, Iterable) else [quantiles]:
        if not (isinstance(level, Real) and 0.0 < float(level) < 1.0):
            message = f"each of `quantiles` must be a number strictly between 0 and 1, got {level!r:.40}"
            raise make_error("bad-option", message)
        levels.append(float(level))
    return tuple(dict.fromkeys(levels))
