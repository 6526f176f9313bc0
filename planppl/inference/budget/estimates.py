"""The protocol between the controller of the default run and its strategies.

A *strategy* is a generator. It returns at once if it does not apply to the model. Otherwise it
yields an `Estimate` from a sample of its own choice of size, and receives the factor by which the next sample
must be larger. Only the controller decides whether to continue. A strategy that finds that it fits the model
badly returns, and the controller moves on to the next one.
"""

import math
from collections.abc import Generator, Sequence
from typing import NamedTuple

from planppl.diagnostics import Diagnostic
from planppl.inference.result import MethodDetails
from planppl.inference.smc.particle_filter import ParticleFilter


class Estimate(NamedTuple):
    """Holds one approximation of the posterior, with its error and the cost of improving it."""

    method: str  # for `effort.method`
    description: str  # of what was done, for `effort.summary`
    output_pass: ParticleFilter  # finished, and without quantiles; `copy_with_options` must reproduce it
    error_sd: float  # the Monte Carlo error of the worst mean, in posterior standard deviations
    work: float  # of another estimate of the same size, without the strategy's set-up
    max_growth: float = math.inf  # the largest factor on the size that fits in memory, or 0 if none helps
    warnings: Sequence[Diagnostic] = ()  # reported if this estimate is the run's result
    details: MethodDetails = frozendict()  # objects of the JSON output, beside `effort`
    has_evidence: bool = True  # if false, the log evidence of `output_pass` is too imprecise to report
    # Whether `output_pass` is a filter that keeps more parameter values than a plain one. A plain filter
    # could replace it only by understating its own error, since its replicates lose the same values.
    supersedes_plain_filter: bool = False


type EstimateSequence = Generator[Estimate, float]
