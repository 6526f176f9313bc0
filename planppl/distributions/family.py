"""Defines the interface of a distribution family, and the domains of parameters.

A *family* is a distribution with free parameters, such as Gaussian. Its methods take IR values and return IR
values: on literals they compute a number, and on nodes they add the computation to the dataflow graph.
"""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

from planppl.ir.dataflow import (
    INF,
    IrBuilder,
    IrValue,
    absolute,
    and_,
    as_float,
    floor,
    is_integer_valued,
    maximum,
    select,
)

type Sample = IrValue | tuple[IrValue, ...]  # a tuple if the family `has_vector_support`
type LogTails = tuple[IrValue, IrValue]  # log P(X <= x) and log P(X > x), each to its own precision
type Moments = tuple[IrValue, IrValue]  # the mean and the variance


class Requirement(NamedTuple):
    """A condition that valid parameters satisfy, with the error message for those that do not."""

    parameter_indices: tuple[int, ...]  # of the parameters that `condition` depends on
    condition: IrValue  # false for NaN
    message: str


class ParameterDomain(NamedTuple):
    """The valid values of one parameter."""

    contains: Callable[[IrValue], IrValue]
    description: str  # completes "the parameter must be ..."


FINITE = ParameterDomain(lambda a: absolute(a) < INF, "a finite number")
POSITIVE = ParameterDomain(lambda a: and_(a > 0.0, a < INF), "positive and finite")
# Overflow is not an error, so a variance or a count's rate may be infinite. Every density is then zero.
NON_NEGATIVE = ParameterDomain(lambda a: a >= 0.0, ">= 0")
NOT_NAN = ParameterDomain(lambda a: a <= INF, "a number")
PROBABILITY = ParameterDomain(lambda a: and_(a >= 0.0, a <= 1.0), "between 0 and 1")
INTEGER = ParameterDomain(is_integer_valued, "an integer")
NON_NEGATIVE_INTEGER = ParameterDomain(lambda a: and_(is_integer_valued(a), a >= 0.0), "an integer >= 0")

PROBABILITY_SUM_TOLERANCE = 1e-6  # the absolute error allowed in probabilities that must sum to 1

# How messages refer to a parameter, where that is not its name in backticks.
_PARAMETER_DESCRIPTIONS = frozendict(var="variance", p="probability `p`", rate="rate", mean="mean")


class Family:
    """A distribution family. A subclass's name and the keys of its `domains` are names in the language.

    No method branches on the value of an `IrNode`, which is unknown while a step is traced.
    """

    domains: ClassVar[dict[str, ParameterDomain]]  # by parameter name, in positional order
    has_vector_parameter = False  # the last parameter is a list, whose elements end the methods' `params`
    has_vector_support = False  # a sample is a tuple
    is_discrete = False
    has_boolean_support = False
    has_full_support = False  # the density is positive on the whole real line
    is_circular = False  # a sample is an angle, and the density is periodic
    spelling = ""  # the name of its constructor, if that is not the name of the class

    # Each subclass defines these as methods, with one float argument for each of its parameters.
    _compute_log_density: Callable[..., IrValue]  # of `(x, *params)`; NaN stands for minus infinity
    _draw_sample: Callable[..., Sample]  # of `(builder, *params)`
    _compute_moments: Callable[..., Moments]  # of `params`; only if the samples are scalars
    _compute_log_tails: Callable[..., LogTails]  # of `(x, *params)`, for a scalar `x` between the bounds

    def __init__(self) -> None:
        self.name = type(self).__name__
        self.spelling = self.spelling or self.name
        self.parameter_names = tuple(self.domains)

    def __repr__(self) -> str:
        return self.name

    def count_vector_entries(self, parameter_count: int) -> int:
        """Return how many of `parameter_count` parameters are the elements of the last one, a list."""
        return parameter_count - len(self.parameter_names) + 1

    def get_domain(self, index: int) -> ParameterDomain:
        """Return the domain of the parameter at `index`. The elements of a list share one."""
        return self.domains[self.parameter_names[min(index, len(self.parameter_names) - 1)]]

    def build_requirements(self, *params: IrValue) -> list[Requirement]:
        """Return a requirement for each of `params`, followed by any that relates them to each other."""
        params = tuple(map(as_float, params))
        requirements = []
        for index, param in enumerate(params):
            name = self.parameter_names[min(index, len(self.parameter_names) - 1)]
            if self.has_vector_parameter and name == self.parameter_names[-1]:
                subject = f"each of the `{name}`"
            else:
                subject = "the " + _PARAMETER_DESCRIPTIONS.get(name, f"`{name}`")
            domain = self.get_domain(index)
            message = f"{subject} of {self.spelling} must be {domain.description}"
            requirements.append(Requirement((index,), domain.contains(param), message))
        if joint_requirement := self._build_joint_requirement(*params):
            requirements.append(Requirement(tuple(range(len(params))), *joint_requirement))
        return requirements

    def compute_log_density(self, x: Sample, *params: IrValue) -> IrValue:
        """Return the log density or log mass at `x`: minus infinity outside the support, and never NaN."""
        if not self.has_boolean_support:
            x = tuple(map(as_float, x)) if isinstance(x, tuple) else as_float(x)
        return maximum(self._compute_log_density(x, *map(as_float, params)), -INF)

    def draw_sample(self, builder: IrBuilder, *params: IrValue) -> Sample:
        """Return a sample inside the support. For invalid `params` it terminates, with an arbitrary value."""
        return self._draw_sample(builder, *map(as_float, params))

    def compute_moments(self, *params: IrValue) -> Moments:
        """Return the mean and the variance of a scalar family. One that does not exist is NaN or infinite."""
        return self._compute_moments(*map(as_float, params))

    @property
    def has_log_tails(self) -> bool:
        """Whether the family implements `compute_log_tails`."""
        return hasattr(self, "_compute_log_tails")

    def compute_log_tails(self, x: IrValue, *params: IrValue) -> LogTails:
        """Return log P(X <= `x`) and log P(X > `x`) for a scalar family."""
        params = tuple(map(as_float, params))
        x = floor(x) if self.is_discrete else as_float(x)
        log_lower, log_upper = self._compute_log_tails(x, *params)
        if self.is_circular:
            return log_lower, log_upper
        low, high = self.get_support_bounds(*params)
        is_below, is_above = x < low if self.is_discrete else x <= low, x >= high
        return (
            select(is_above, 0.0, select(is_below, -INF, log_lower)),
            select(is_above, -INF, select(is_below, 0.0, log_upper)),
        )

    def get_support_bounds[P](self, *params: P) -> tuple[P | float, P | float]:
        """Return the lower and the upper bound of the support. Each is a constant or one of `params`."""
        return -INF, INF

    def _build_joint_requirement(self, *params: IrValue) -> tuple[IrValue, str] | None:
        """Return a condition on all of `params` together and its error message, if the family has one."""
        return None


class NonNegativeFamily(Family):
    """A family whose support lies in [0, infinity)."""

    def get_support_bounds[P](self, *params: P) -> tuple[P | float, P | float]:
        return 0.0, INF
