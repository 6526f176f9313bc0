"""Gauss-Hermite quadrature on the Gaussian marginal of a predictor, as nodes of the dataflow graph."""

import math
from collections.abc import Callable

from planppl.inference.surrogate.model.factors import Expansion, Factor
from planppl.inference.surrogate.model.stages import Stage, ValueKind, classify_values
from planppl.ir.dataflow import (
    IrValue,
    div,
    exp,
    log,
    maximum,
    minimum,
    select,
    sort_topologically,
    sqrt,
    sum_terms,
)
from planppl.ir.operations import Opcode
from planppl.ir.rewriting import replace_nodes

# The 7-point rule for a standard normal, as (node, weight): the roots of the Hermite polynomial He_7.
_POSITIVE_HALF = (
    (1.1544053947399682, 0.24012317860501273),
    (2.3667594107345415, 0.030757123967586491),
    (3.7504397177257425, 0.00054826885597221773),
)
RULE = ((0.0, 16 / 35), *_POSITIVE_HALF, *((-node, weight) for node, weight in _POSITIVE_HALF))

# For heavy tails and kinks, whose features may be narrower than the gaps of `RULE`: the trapezoidal rule,
# scaled so that its variance is exactly 1.
_GRID = tuple(0.55 * index for index in sorted(range(-7, 8), key=abs))
_GRID_MASSES = tuple(math.exp(-0.5 * node * node) for node in _GRID)
_GRID_SD = math.sqrt(math.sumprod([node * node for node in _GRID], _GRID_MASSES) / sum(_GRID_MASSES))
FINE_RULE = tuple(
    (node / _GRID_SD, mass / sum(_GRID_MASSES)) for node, mass in zip(_GRID, _GRID_MASSES, strict=True)
)

# One update moves a marginal by at most this much, since the rule is accurate only near the old marginal.
MAX_MEAN_SHIFT_SD = 1.0
MAX_VARIANCE_RATIO = 4.0
# A factor's curvature is at least minus this fraction of the precision that the rest of the model gives.
MAX_NEGATIVE_CURVATURE = 0.5
MAX_LOG_RATIO = 300.0  # of a weight to its surrogate, so that sums of the ratios are finite

_DISCONTINUOUS_OPCODES = frozenset({Opcode.FLOOR, Opcode.MOD, Opcode.LT, Opcode.LE, Opcode.EQ})


def _clip(value: IrValue, low: IrValue, high: IrValue) -> IrValue:
    """Return `value` limited to the interval from `low` to `high`. NaN becomes `low`."""
    return minimum(maximum(value, low), high)


def match_moments(
    factor: Factor, old: Expansion, variance: IrValue, damping: IrValue
) -> tuple[Expansion, IrValue]:
    """Return the surrogate under which the predictor has the moments that it has under `factor` itself.

    Under the surrogate `old`, the predictor has the mean `old.point` and `variance`. The fraction `damping`
    of the update applies. The second result is half the squared size of the whole update.
    """
    sd = sqrt(variance)
    center = factor.compute_log_weight(old.point)
    scaled_slope, scaled_curvature = old.slope * sd, old.curvature * variance
    rule = FINE_RULE if factor.has_heavy_tails else RULE
    masses: list[IrValue] = [rule[0][1]]
    for node, weight in rule[1:]:
        surrogate = node * scaled_slope - (0.5 * node * node) * scaled_curvature
        log_ratio = factor.compute_log_weight(old.point + node * sd) - center - surrogate
        masses.append(weight * exp(_clip(log_ratio, -MAX_LOG_RATIO, MAX_LOG_RATIO)))
    total, first_sum, second_sum = (
        sum_terms(node**order * mass for (node, _), mass in zip(rule, masses, strict=True))
        for order in range(3)
    )
    # From here on, the unit is the old marginal's standard deviation.
    mean = div(first_sum, total)
    ratio = _clip(div(second_sum, total) - mean * mean, 1 / MAX_VARIANCE_RATIO, MAX_VARIANCE_RATIO)
    mean = _clip(mean, -MAX_MEAN_SHIFT_SD, MAX_MEAN_SHIFT_SD)
    min_precision = (1.0 - MAX_NEGATIVE_CURVATURE) * (1.0 - scaled_curvature)
    full_precision = maximum(div(1.0, ratio), min_precision)
    added_curvature, added_slope = damping * (full_precision - 1.0), damping * mean * full_precision
    precision = 1.0 + added_curvature
    value = center + log(total * sqrt(precision)) - 0.5 * added_slope * div(added_slope, precision)
    is_uncertain = variance > 0.0
    new = Expansion(
        old.point,
        select(is_uncertain, value, center),
        old.slope + select(is_uncertain, div(added_slope, sd), 0.0),
        old.curvature + select(is_uncertain, div(added_curvature, variance), 0.0),
    )
    change = 0.5 * mean * mean + 0.25 * (full_precision - 1.0) * (full_precision - 1.0)
    return new, select(is_uncertain, change, 0.0)


def compute_yield_moments(
    stage: Stage, compute_moments: Callable[[IrValue], tuple[IrValue, IrValue]]
) -> list[IrValue] | None:
    """Return the mean and the variance of each number that `stage` yields, or None if some need draws.

    `compute_moments` returns those of an affine value. A smooth function of one such value uses quadrature.
    """
    dependence = stage.dependence
    results: list[IrValue] = []
    for output in stage.yields:
        if output.moments is None:
            return None
        for mean, variance in output.moments:
            nodes = sort_topologically([mean, variance])
            if (
                variance in dependence.nodes
                or ValueKind.OPAQUE in classify_values([mean, variance], stage.source_kinds)
                or any(node.opcode is Opcode.RANDOM_NORMAL and node not in stage.noises for node in nodes)
                or any(node.opcode in _DISCONTINUOUS_OPCODES and node in dependence.nodes for node in nodes)
            ):
                return None
            if dependence.is_affine(mean):
                mean, added_variance = compute_moments(mean)
            elif arguments := list(filter(dependence.is_affine, dependence.find_dominators(mean))):
                center, argument_variance = compute_moments(arguments[0])
                sd = sqrt(maximum(argument_variance, 0.0))
                points = [
                    (replace_nodes([mean], {arguments[0]: center + node * sd})[0], weight)
                    for node, weight in RULE
                ]
                mean = sum_terms(weight * value for value, weight in points)
                added_variance = sum_terms(
                    weight * (value - mean) * (value - mean) for value, weight in points
                )
            else:
                return None
            results += mean, variance + added_variance
    return results
