"""The learner's options and their validation. The checker loads this module, so it must not import NumPy."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypedDict

from planppl.diagnostics import make_error
from planppl.support.option_validation import (
    count_usable_cores,
    require_choice,
    require_in_range,
    validate_integer,
)

type LearningMethod = Literal["auto", "bdd", "mixture", "sample", "chow-liu", "strudel"]
type WeightingMethod = Literal["likelihood", "uniform", "em", "stacking", "bmc"]

LEARNING_METHODS: tuple[LearningMethod, ...] = ("auto", "bdd", "mixture", "sample", "chow-liu", "strudel")
WEIGHTING_METHODS: tuple[WeightingMethod, ...] = ("likelihood", "uniform", "em", "stacking", "bmc")
MAX_DEFAULT_WORKERS = 8  # threads or processes when `threads` is not given; trades memory against speed


class LearningKeywords(TypedDict, total=False):
    """The keywords of `learn`. `LearningOptions` documents them, and None selects the default."""

    method: LearningMethod | None
    weights: WeightingMethod | None
    circuits: int | None
    smoothing: float | None
    seed: int | None
    threads: int | None
    primes: int | None
    lean: float | None
    exact: bool | None
    defer: bool | None
    reuse: bool | None
    split_free: bool | None
    splits: int | None


@dataclass(frozen=True)
class LearningOptions:
    """Validated options. The field names are public keywords, and None leaves the choice to the learner."""

    method: LearningMethod = "auto"
    weights: WeightingMethod | None = None  # fit each circuit separately, then weight them by this method
    circuits: int | None = None  # the number of mixture components
    smoothing: float | None = None  # each decision's pseudo-count, in rows
    seed: int = 0
    threads: int | None = None

    # These apply only to the method "sample".
    primes: int | None = None  # the number of primes in a partial partition
    lean: float | None = None  # the probability that a vtree split assigns a variable to the right
    exact: bool | None = None  # keep the constraint exactly at the root too, and not only in primes
    defer: bool | None = None  # forget variables only at the leaves
    reuse: bool | None = None  # share nodes with equal formula and vtree node from the start
    split_free: bool | None = None  # also partition variables that the constraint leaves free

    splits: int | None = None  # for the method "strudel": the maximum number of splits

    def __post_init__(self) -> None:
        require_choice("method", self.method, LEARNING_METHODS)
        if self.weights is not None:
            require_choice("weights", self.weights, WEIGHTING_METHODS)
        for name, value, minimum, maximum in (
            ("seed", self.seed, 0, None),
            ("circuits", self.circuits, 1, 1_000),
            ("primes", self.primes, 1, 4_096),
            ("splits", self.splits, 0, None),
            ("threads", self.threads, 1, 1_024),
        ):
            if value is not None:  # convert an integral float or a NumPy integer to `int`
                object.__setattr__(self, name, validate_integer(name, value, minimum, maximum))
        if self.smoothing is not None:
            require_in_range("smoothing", self.smoothing, 1e-9, 1e9)
        if self.lean is not None:
            require_in_range("lean", self.lean, 0.0, 1.0)
        for name, sample_option in (
            ("primes", self.primes),
            ("lean", self.lean),
            ("exact", self.exact),
            ("defer", self.defer),
            ("reuse", self.reuse),
            ("split_free", self.split_free),
        ):
            if self.method != "sample" and sample_option is not None:
                raise make_error("bad-option", f"`{name}` applies only to the method `sample`")
        if self.method != "strudel" and self.splits is not None:
            raise make_error("bad-option", "`splits` applies only to the method `strudel`")
        if self.method == "bdd" and self.circuits not in (None, 1):
            raise make_error("bad-option", "the method `bdd` learns one circuit; `mixture` learns several")

    @property
    def worker_count(self) -> int:
        """Return the number of threads or processes to use."""
        return self.threads or min(count_usable_cores(), MAX_DEFAULT_WORKERS)

    @staticmethod
    def from_keywords(keywords: Mapping[str, object]) -> LearningOptions:
        """Return the validated options in `keywords`, where a value of None selects the default."""
        option_names = LearningOptions.__dataclass_fields__
        for name in keywords:
            if name not in option_names:
                message = f"learning has no option `{name}`; the options are {', '.join(option_names)}"
                raise make_error("bad-option", message)
        overrides = {name: value for name, value in keywords.items() if value is not None}
        return LearningOptions(**overrides)  # type: ignore[arg-type]  # `__post_init__` validates them
