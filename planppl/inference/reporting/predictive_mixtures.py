"""The distribution of a predicted observation: a mixture whose components may have different families."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from planppl.distributions import FAMILIES
from planppl.distributions.cdf import compute_cdf
from planppl.inference.reporting.marginals import MixtureComponent
from planppl.inference.reporting.quantiles import LEVEL_RELATIVE_TOLERANCE, compute_mixture_quantiles
from planppl.ir.dataflow import IrBuilder
from planppl.ir.numpy_evaluator import EvaluationContext, EvaluationSchedule, broadcast
from planppl.ir.prng import FloatArray
from planppl.tracer.core.prediction_records import LOG_STUDENT_T

_MAX_FLOAT_RANK = np.array(np.finfo(float).max).view(np.int64).item()
_RANK_BITS = 64  # bisections that close any bracket of floats


def is_discrete_family(family_name: str | None) -> bool:
    """Return whether a component of `family_name` consists of point masses."""
    return family_name is None or (family_name in FAMILIES and FAMILIES[family_name].is_discrete)


def _standardize(component: MixtureComponent, x: FloatArray) -> tuple[str, FloatArray, list[FloatArray]]:
    """Return the family of `component`, the value of its variable at `x`, and its parameters."""
    z, params = (x - component.offset) / component.scale, list(component.params)
    if component.family == LOG_STUDENT_T:
        return "StudentT", np.log(np.maximum(z, 0.0)), params
    return component.family or "", z, params


def compute_component_cdf(component: MixtureComponent, x: FloatArray) -> FloatArray:
    """Return P(X <= `x`) for each entry of `component`, whose scale must be positive."""
    if component.family is None:
        return np.asarray(component.offset <= x, float)
    family_name, z, params = _standardize(component, x)
    family = FAMILIES[family_name]
    z, *params = np.broadcast_arrays(np.floor(z) if family.is_discrete else z, *params)
    return compute_cdf(family, z, params)


@cache
def _get_log_density_schedule(family_name: str, are_uniform: tuple[bool, ...]) -> EvaluationSchedule:
    """Return the schedule of a log density. Each argument is in the slot of its own index."""
    builder = IrBuilder()
    slots = [builder.read_slot(index, is_uniform) for index, is_uniform in enumerate(are_uniform)]
    return EvaluationSchedule([FAMILIES[family_name].compute_log_density(*slots)])


def compute_component_log_density(component: MixtureComponent, x: FloatArray) -> FloatArray:
    """Return the log density or log mass at `x` for each entry of `component`."""
    if component.family is None:
        return np.where(component.offset == x, 0.0, -math.inf)
    family_name, z, params = _standardize(component, x)
    arrays = [z, *params]
    count, first_entries = max(map(len, arrays)), [array.item(0) for array in arrays]
    context = EvaluationContext(count, first_entries, arrays, dict[str, FloatArray]().__getitem__, 0)
    schedule = _get_log_density_schedule(family_name, tuple(len(array) == 1 for array in arrays))
    [values] = schedule.evaluate_outputs(context)
    log_jacobian = np.log(component.scale) + (z if component.family == LOG_STUDENT_T else 0.0)
    log_densities: FloatArray = np.fmax(broadcast(values, count) - log_jacobian, -math.inf)
    return log_densities


def _weigh_entries(component: MixtureComponent, values: FloatArray) -> FloatArray:
    """Return `values` times the weights of `component`, and 0 where a weight is 0."""
    return np.where(component.weights > 0, component.weights * values, 0.0)


def compute_entry_pits(components: Sequence[MixtureComponent], x: FloatArray) -> FloatArray:
    """Return P(X < `x`) + P(X = `x`) / 2 for each entry, as the weighted sum over `components`."""
    pits = np.zeros(1)
    for component in components:
        is_circular = component.family in FAMILIES and FAMILIES[component.family].is_circular
        cdfs = compute_component_cdf(component, (x + math.pi) % math.tau - math.pi if is_circular else x)
        if is_discrete_family(component.family):
            cdfs = cdfs - 0.5 * np.exp(compute_component_log_density(component, x))
        pits = pits + _weigh_entries(component, cdfs)
    return pits


def compute_entry_quantiles(components: Sequence[MixtureComponent], level: float, count: int) -> FloatArray:
    """Return the quantile at `level` of each of `count` entries, each a mixture over `components`."""

    def compute_cdfs(x: FloatArray) -> FloatArray:
        return np.asarray(sum(_weigh_entries(item, compute_component_cdf(item, x)) for item in components))

    return _invert_cdfs(compute_cdfs, np.full(count, level), components)


def _invert_cdfs(
    compute_cdfs: Callable[[FloatArray], FloatArray],
    levels: FloatArray,
    components: Sequence[MixtureComponent],
) -> FloatArray:
    """Return the least floats at which `compute_cdfs` reaches `levels`, by bisecting their bit patterns."""

    def convert_to_floats(ranks: NDArray[np.int64]) -> FloatArray:
        return np.copysign(np.abs(ranks).view(float), ranks)

    if any(is_discrete_family(component.family) for component in components):
        levels = levels * (1.0 - LEVEL_RELATIVE_TOLERANCE)
    low, high = np.full(len(levels), -_MAX_FLOAT_RANK), np.full(len(levels), _MAX_FLOAT_RANK)
    for _ in range(_RANK_BITS):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        is_reached = compute_cdfs(convert_to_floats(middle)) >= levels
        low, high = np.where(is_reached, low, middle), np.where(is_reached, middle, high)
    return np.where(high < _MAX_FLOAT_RANK, convert_to_floats(high), math.nan)


class PredictiveMixture:
    """A mixture over all the entries of `components`, whose weights sum to 1."""

    def __init__(self, components: Sequence[MixtureComponent]) -> None:
        self.components = _merge_families(components)

    @np.errstate(all="ignore")
    def compute_cdf(self, x: FloatArray) -> FloatArray:
        """Return P(X <= value) for each value in `x`."""
        return np.array(
            [
                sum(item.weights @ compute_component_cdf(item, value) for item in self.components)
                for value in np.reshape(x, (-1, 1))
            ]
        )

    @np.errstate(all="ignore")
    def compute_log_density(self, x: float) -> float:
        """Return the log density or log mass at `x`."""
        terms = [
            np.log(item.weights) + compute_component_log_density(item, np.array([x], float))
            for item in self.components
        ]
        return float(np.logaddexp.reduce(np.concatenate(terms)))

    @np.errstate(all="ignore")
    def compute_quantiles(self, levels: Sequence[float]) -> list[float]:
        """Return the least value at which the CDF reaches each of `levels`."""
        family_name, weights, offset, scale, params = self.components[0]
        if len(self.components) > 1 or family_name == LOG_STUDENT_T:
            return list(_invert_cdfs(self.compute_cdf, np.array(levels), self.components).tolist())
        return compute_mixture_quantiles(family_name, params, scale, offset, weights, levels)


def _merge_families(components: Sequence[MixtureComponent]) -> list[MixtureComponent]:
    """Return one component for each family among `components`, without the entries of weight zero."""
    tables: dict[tuple[str | None, int], list[FloatArray]] = {}
    for family_name, weights, offset, scale, params in components:
        table = np.array(np.broadcast_arrays(weights, offset, scale, *params), float)
        tables.setdefault((family_name, len(params)), []).append(table.compress(table[0] > 0, axis=1))
    merged = []
    for (family_name, _), family_tables in tables.items():
        weights, offset, scale, *params = np.concatenate(family_tables, axis=1)
        if len(weights):
            merged.append(MixtureComponent(family_name, weights, offset, scale, params))
    return merged
