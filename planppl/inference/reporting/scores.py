"""Scores a forecast against the value that was then observed."""

import math
from functools import cache
from itertools import pairwise
from typing import NamedTuple
lazy from statistics import NormalDist

import numpy as np

from planppl.distributions import FAMILIES
from planppl.inference.reporting.marginals import MixtureComponent
from planppl.inference.reporting.predictive_mixtures import (
    PredictiveMixture,
    compute_component_cdf,
    is_discrete_family,
)
from planppl.inference.reporting.quantiles import try_compute_gaussian_cdfs
from planppl.ir.prng import FloatArray

INTERVAL_LEVELS = (0.05, 0.5, 0.95)
# The entries to which a family with no native CDF is thinned. This moves the level of a quantile by about
# 0.002, and the CRPS by under 1%.
MAX_QUANTILE_ENTRIES = 1024
MAX_CRPS_ENTRIES = 256
NATIVE_FAMILIES = (None, "Gaussian")  # whose CDF is cheap enough for all the entries
# The CRPS is integrated over t, at `median + scale * sinh(t)`, where the scale is half the 90% interval.
PANEL_BOUNDS = (0.0, 1.0, 2.5, 6.0, 14.0)  # of |t|; a Cauchy tail beyond the last adds under 1e-7 scales
PANEL_NODE_COUNT = 10  # of the Gauss-Legendre rule
SUMMED_TAIL_LEVEL = 1e-7  # a discrete tail beyond this probability adds about its square
MAX_SUMMED_VALUES = 1000  # a wider discrete forecast is integrated as a continuous one


class ForecastScore(NamedTuple):
    """The median and the central 90% interval of a forecast, with its scores. NaN stands for no value."""

    lower: float = math.nan
    median: float = math.nan
    upper: float = math.nan
    crps: float = math.nan
    log_score: float = math.nan


@np.errstate(all="ignore")
def score_forecast(mixture: PredictiveMixture, observed: float) -> ForecastScore:
    """Return the scores of `mixture` at `observed`, which is NaN if the value is missing."""
    match mixture.components:
        case [("Gaussian", weights, offset, scale, [mean, variance])] if len(weights) == 1 and variance > 0:
            return _score_gaussian(
                (offset + scale * mean).item(), (scale * np.sqrt(variance)).item(), observed
            )
    interval_mixture = _thin_mixture(mixture, MAX_QUANTILE_ENTRIES)
    lower, median, upper = interval_mixture.compute_quantiles(INTERVAL_LEVELS)
    if not math.isfinite(observed):
        return ForecastScore(lower, median, upper)
    thinned = _thin_mixture(mixture, MAX_CRPS_ENTRIES)
    if (steps := _list_steps(thinned, observed)) is not None:
        points, widths = steps[:-1], np.diff(steps)
    else:
        points, widths = _build_quadrature(observed, median, 0.5 * (upper - lower))
    differences = _compute_cdfs(thinned, points) - (points >= observed)
    crps = float((widths * differences * differences).sum())
    return ForecastScore(lower, median, upper, crps, mixture.compute_log_density(observed))


def center_angles(mixture: PredictiveMixture) -> tuple[float, PredictiveMixture] | None:
    """Return the mean direction of `mixture`, and `mixture` rotated to 0, or None unless it is circular."""
    components = mixture.components
    if not all(item.family in FAMILIES and FAMILIES[item.family].is_circular for item in components):
        return None
    center = float(np.angle(sum((item.weights * np.exp(1j * item.params[0])).sum() for item in components)))
    rotated = [item._replace(params=[item.params[0] - center, *item.params[1:]]) for item in components]
    return center, PredictiveMixture(rotated)


def _score_gaussian(mean: float, sd: float, observed: float) -> ForecastScore:
    """Return the scores of one Gaussian by their closed forms, which take a hundredth of the time."""
    standard, z = NormalDist(), (observed - mean) / sd
    lower, median, upper = (mean + sd * standard.inv_cdf(level) for level in INTERVAL_LEVELS)
    crps = sd * (z * math.erf(z / math.sqrt(2.0)) + 2.0 * standard.pdf(z) - 1.0 / math.sqrt(math.pi))
    return ForecastScore(lower, median, upper, crps, -0.5 * (z * z + math.log(math.tau)) - math.log(sd))


def _thin_mixture(mixture: PredictiveMixture, max_count: int) -> PredictiveMixture:
    """Return `mixture` with at most `max_count` entries of each costly family, stratified by a parameter."""
    components = list(mixture.components)
    for index, (family_name, weights, offset, scale, params) in enumerate(components):
        if len(weights) <= max_count or family_name in NATIVE_FAMILIES:
            continue
        location = next((row for row in (offset, *params) if row.min() < row.max()), offset)
        order = location.argsort(kind="stable")
        cumulative_weights = np.cumsum(weights[order])
        entry_weight = cumulative_weights[-1] / max_count
        kept = order[cumulative_weights.searchsorted((np.arange(max_count) + 0.5) * entry_weight)]
        components[index] = MixtureComponent(
            family_name,
            np.full(max_count, entry_weight),
            offset[kept],
            scale[kept],
            [param[kept] for param in params],
        )
    return PredictiveMixture(components)


def _compute_cdfs(mixture: PredictiveMixture, points: FloatArray) -> FloatArray:
    """Return the CDF of `mixture` at each of `points`."""
    cdfs = np.zeros(len(points))
    for family_name, weights, offset, scale, params in mixture.components:
        if family_name == "Gaussian":
            gaussian_cdfs = try_compute_gaussian_cdfs([weights, scale, offset, *params], points)
            if gaussian_cdfs is not None:
                cdfs += weights.sum() * gaussian_cdfs
                continue
        if family_name is None:
            order = offset.argsort()
            cdfs += np.append(0.0, weights[order].cumsum())[offset[order].searchsorted(points, "right")]
            continue
        tiled_offset, tiled_scale, *tiled = (np.tile(row, len(points)) for row in (offset, scale, *params))
        tiled_component = MixtureComponent(family_name, weights, tiled_offset, tiled_scale, tiled)
        entry_cdfs = compute_component_cdf(tiled_component, np.repeat(points, len(weights)))
        cdfs += (entry_cdfs.reshape(len(points), -1) * weights).sum(axis=1)
    return cdfs


def _list_steps(mixture: PredictiveMixture, observed: float) -> FloatArray | None:
    """Return `observed` and the values of a discrete `mixture`, sorted, or None if those are too many."""
    if not all(is_discrete_family(component.family) for component in mixture.components):
        return None
    steps = [np.array([observed]), *(item.offset for item in mixture.components if item.family is None)]
    if any(component.family for component in mixture.components):
        low, high = mixture.compute_quantiles([SUMMED_TAIL_LEVEL, 1.0 - SUMMED_TAIL_LEVEL])
        if not high - low < MAX_SUMMED_VALUES:
            return None
        steps.append(np.arange(math.floor(low), high + 2.0))
    return np.unique(np.concatenate(steps))


@cache
def _get_panel_rule() -> tuple[FloatArray, FloatArray]:
    return np.polynomial.legendre.leggauss(PANEL_NODE_COUNT)


def _build_quadrature(observed: float, median: float, scale: float) -> tuple[FloatArray, FloatArray]:
    """Return the points and the weights of a rule over the real line, with a panel bound at `observed`."""
    scale = scale or abs(observed - median) or 1.0
    bounds = np.unique([*PANEL_BOUNDS, *np.negative(PANEL_BOUNDS), math.asinh((observed - median) / scale)])
    nodes, weights = _get_panel_rule()
    angles = np.concatenate([0.5 * (low + high + (high - low) * nodes) for low, high in pairwise(bounds)])
    widths = np.outer(0.5 * np.diff(bounds), weights).ravel()
    return median + scale * np.sinh(angles), widths * scale * np.cosh(angles)
