"""The types of summary trees and of draw trees.

A *summary tree* has the lists, dicts, strings and None of a yielded or returned value, and these dicts:

    {"mean": m, "sd": s, "quantiles": {level: q}}     a number; a statistic that is not finite is None
    {..., "median": m}                                a number whose mean or sd is None
    {..., "circular_mean": m, "circular_sd": s}       a number that is an angle
    {..., "probabilities": {value: p}}                a number with few integer values, if requested
    {"length": number, "items": [...]}                a list whose length differs between subpopulations
    {"cases": [{"probability": number, "value": v}]}  a value whose type differs between subpopulations
"""

lazy import numpy as np
lazy from numpy.typing import NDArray

lazy from planppl.ir.prng import FloatArray

type SummaryTree = float | str | list[SummaryTree] | dict[str, SummaryTree] | None
# The structure of a value, with an array of shape (draws,) for each number.
type DrawTree = FloatArray | NDArray[np.object_] | str | list[DrawTree] | dict[str, DrawTree] | None
