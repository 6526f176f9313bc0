"""Defines each distribution family once, over IR values, for every executor and for the checker.

Only the module `cdf`, which this one does not import, needs NumPy.
"""

from planppl.distributions import (
    circular,
    counts,
    finite,
    location_scale,
    multinomial,
    positive,
    proportions,
    truncated,
)
from planppl.distributions.family import Family, Requirement

FAMILIES: frozendict[str, Family] = frozendict(
    (family.name, family)
    for module in (location_scale, positive, proportions, counts, finite, circular, multinomial, truncated)
    for family in module.FAMILIES
)
GAUSSIAN = FAMILIES["Gaussian"]

__all__ = ["FAMILIES", "GAUSSIAN", "Family", "Requirement"]
