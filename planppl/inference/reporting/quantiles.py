"""Computes quantiles of a weighted mixture by inverting its cumulative distribution function (CDF).

An *atom* is a value that has positive probability.
"""

import itertools
import math
import os
import struct
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Self, override
lazy from statistics import NormalDist

import numpy as np

from planppl.distributions import FAMILIES
from planppl.distributions.cdf import compute_cdf
from planppl.ir.dataflow import IrBuilder, IrNode
from planppl.ir.numpy_evaluator import evaluate_ir_values
from planppl.ir.prng import FloatArray
from planppl.runtime.particle_batch import ROW_PADDING_MULTIPLE, get_array_address
lazy from planppl.routines.libraries import load_mixture_cdf

LEVEL_RELATIVE_TOLERANCE = 1e-10  # an atom that misses a level by this fraction, through rounding, reaches it
PROBIT_TOLERANCE = 1e-13  # the search on a continuous CDF stops at this error on the probit scale
MIN_NATIVE_COMPONENTS = 32  # from this many Gaussians, the native CDF repays loading it
MIN_BINNED_VALUES = 1500  # from this many point masses, a histogram costs less than sorting them all
BIN_COUNT = 1024
MAX_PURE_SECANT_STEPS = 12  # after these, every other step bisects the bracket, which guarantees termination


def compute_mixture_quantiles(
    family_name: str | None,
    params: Sequence[FloatArray],
    scale: FloatArray,
    offset: FloatArray,
    weights: FloatArray,
    levels: Iterable[float],
) -> list[float]:
    """Return, for each of `levels`, the least value at which the CDF of a mixture reaches it.

    Each component is `scale * X + offset`, where X follows `family_name` with `params`, or is zero if
    `family_name` is None. Each array has one entry for each component, or one for all. `weights` need not sum
    to 1. `levels` lie strictly between 0 and 1.
    """
    arrays = [np.atleast_1d(np.asarray(array, float)) for array in (weights, scale, offset, *params)]
    with np.errstate(all="ignore"):
        if family_name is None:
            return _select_weighted_values(*np.broadcast_arrays(arrays[2], arrays[0]), list(levels))
        if family_name == "Gaussian" and (mixture := _NativeGaussianMixture.try_create(*arrays)):
            return list(map(mixture.compute_quantile, levels))
        weights, scale, offset, *params = _merge_components(arrays)
        if family_name in ("Bernoulli", "Categorical", "LogCategorical"):
            support = np.arange(2 if family_name == "Bernoulli" else len(params), dtype=float)
            atoms, masses = enumerate_atoms(family_name, support, params, scale, offset, weights)
            return _select_weighted_values(atoms.ravel(), masses.ravel(), list(levels))
        return list(map(_FamilyMixture(family_name, params, scale, offset, weights).compute_quantile, levels))


def try_compute_gaussian_cdfs(arrays: Sequence[FloatArray], points: FloatArray) -> FloatArray | None:
    """Return the CDF at `points` of many Gaussians, or None if no precompiled routine applies to them.

    `arrays` has their weights, scales, offsets, means and variances.
    """
    mixture = _NativeGaussianMixture.try_create(*arrays)
    return None if mixture is None else np.array(list(map(mixture.compute_total_cdf, points.tolist())))


def _merge_components(arrays: Sequence[FloatArray]) -> FloatArray:
    """Return `arrays`, of which the first has the weights, as rows with no impossible or repeated column.

    Resampling leaves the copies of a particle adjacent, so only runs of equal columns are merged.
    """
    table = np.array(np.broadcast_arrays(*arrays))
    if not (is_possible := table[0] > 0).all():
        table = table.compress(is_possible, axis=1)
    starts_run = np.ones(table.shape[1], bool)
    starts_run[1:] = (table[1:, 1:] != table[1:, :-1]).any(0)
    run_starts = np.flatnonzero(starts_run)
    merged: FloatArray = table[:, run_starts]
    merged[0] = np.add.reduceat(table[0], run_starts) / table[0].sum()
    return merged


def _select_weighted_values(values: FloatArray, weights: FloatArray, levels: Sequence[float]) -> list[float]:
    """Return the least of `values` at which the cumulative fraction of `weights` reaches each of `levels`."""
    total_weight = float(weights.sum())
    targets = [level * (1.0 - LEVEL_RELATIVE_TOLERANCE) * total_weight for level in levels]
    return _find_cumulative_targets(values, weights, targets)


def _find_cumulative_targets(
    values: FloatArray, weights: FloatArray, targets: Sequence[float]
) -> list[float]:
    """Return the least of `values` at which the cumulative sum of `weights` reaches each of `targets`.

    A histogram of many values locates each target, so that only the values in its bin need sorting.
    """
    if len(values) >= MIN_BINNED_VALUES:
        low = float(values.min())
        bin_scale = (BIN_COUNT - 1) / (values.max() - low)
        if 0 < bin_scale < math.inf:
            scaled_values = values - low
            scaled_values *= bin_scale
            bins = scaled_values.astype(np.intp)
            bin_weights = np.bincount(bins, weights)
            bin_ends = bin_weights.cumsum()
            results = []
            for target in targets:
                index = int(bin_ends.searchsorted(min(target, bin_ends[-1])))
                members = np.flatnonzero(bins == index)
                remainder = target - bin_ends[index - 1] if index else target
                results += _search_sorted_values(values[members], weights[members], [remainder])
            return results
    return _search_sorted_values(values, weights, targets)


def _search_sorted_values(values: FloatArray, weights: FloatArray, targets: Sequence[float]) -> list[float]:
    order = values.argsort()
    cumulative_weights = weights[order].cumsum()
    positions = cumulative_weights.searchsorted(np.minimum(targets, cumulative_weights[-1]))
    results: list[float] = values[order[positions]].tolist()
    return results


def _make_parameter_slots(count: int) -> list[IrNode]:
    """Return IR nodes that read the first `count` varying slots."""
    builder = IrBuilder()
    return [builder.read_slot(index, is_uniform=False) for index in range(count)]


def enumerate_atoms(
    family_name: str,
    support: FloatArray,
    params: Sequence[FloatArray],
    scale: FloatArray,
    offset: FloatArray,
    weights: FloatArray,
) -> tuple[FloatArray, FloatArray]:
    """Return the atom of each entry of a mixture over `family_name` at each of `support`, and its mass."""
    slots = _make_parameter_slots(len(params))
    log_masses = [FAMILIES[family_name].compute_log_density(value, *slots) for value in support.tolist()]
    masses = np.exp(evaluate_ir_values(log_masses, len(weights), varying_slots=params)) * weights
    return support[:, None] * scale + offset, masses


class _PointMasses:
    """Weighted values, in increasing order."""

    def __init__(self, values: FloatArray, weights: FloatArray) -> None:
        order = np.argsort(values)
        self.values = values[order]
        self.cumulative_weights = np.append(0.0, np.cumsum(weights[order]))  # of the first 0, 1, ... values

    def count_at_or_below(self, x: float) -> int:
        return int(np.searchsorted(self.values, x, side="right"))


class _Mixture(ABC):
    """A distribution with a `mean` and an `sd`, whose quantiles are found from its CDF."""

    mean: float
    sd: float
    is_continuous = True

    @abstractmethod
    def compute_total_cdf(self, x: float) -> float:
        """Return the probability at or below `x`."""

    def find_unique_atom(self, low: float, high: float) -> float | None:
        """Return the atom that has all the probability of the interval (`low`, `high`], or None."""
        return None

    def compute_quantile(self, level: float) -> float:
        """Return the quantile at `level`, by the secant method with bisection as a safeguard.

        The search is on the probit scale, where most CDFs are nearly linear.
        """
        is_continuous = self.is_continuous
        target = _compute_probit(level if is_continuous else level * (1.0 - LEVEL_RELATIVE_TOLERANCE))
        low, high = -sys.float_info.max, sys.float_info.max
        x = self.mean + self.sd * target
        previous_x = previous_error = math.nan
        for iteration in itertools.count():
            if not low < x < high or (iteration > MAX_PURE_SECANT_STEPS and iteration % 2):
                x = _find_middle_float(low, high)
            if x == low:
                break
            error = _compute_probit(self.compute_total_cdf(x)) - target
            if is_continuous and abs(error) < PROBIT_TOLERANCE:
                return x
            if error < 0:
                low = x
            else:
                high = x
            if not is_continuous and (atom := self.find_unique_atom(low, high)) is not None:
                return atom
            if iteration == 0:
                inverse_slope = self.sd  # exact for one Gaussian
            elif error != previous_error:
                inverse_slope = (x - previous_x) / (error - previous_error)
            else:
                inverse_slope = math.nan  # so that the next iteration bisects
            previous_x, previous_error = x, error
            x -= error * inverse_slope
        return high


class _FamilyMixture(_Mixture):
    """A mixture of affine transforms of one family, with `weights` that sum to 1.

    Degenerate components, those with variance zero, go to `point_masses`. The arrays hold the rest.
    """

    def __init__(
        self,
        family_name: str,
        params: Sequence[FloatArray],
        scale: FloatArray,
        offset: FloatArray,
        weights: FloatArray,
    ) -> None:
        self.family = FAMILIES[family_name]
        moments = self.family.compute_moments(*_make_parameter_slots(len(params)))
        unscaled_means, unscaled_variances = evaluate_ir_values(moments, len(weights), varying_slots=params)
        means = np.where(scale == 0, 0.0, scale * unscaled_means) + offset
        self.mean = float((weights * means).sum())
        second_moments = scale * scale * unscaled_variances + (means - self.mean) ** 2
        self.sd = float(np.sqrt((weights * second_moments).sum()))

        is_degenerate = (scale == 0) | ((unscaled_variances == 0) & np.isfinite(means))
        self.point_masses = _PointMasses(means[is_degenerate], weights[is_degenerate])
        self.has_point_masses = len(self.point_masses.values) > 0
        self.is_continuous = not self.family.is_discrete and not self.has_point_masses
        selection = ~is_degenerate if self.has_point_masses else slice(None)  # a slice avoids copies
        self.scale = scale[selection]
        self.offset = offset[selection]
        self.weights = weights[selection]
        self.params = [param[selection] for param in params]

    def invert_affine_map(self, x: float) -> FloatArray:
        """Return, for each component, the argument of the family's CDF that corresponds to `x`."""
        arguments: FloatArray = (x - self.offset) / self.scale
        if not self.family.is_discrete:
            return arguments
        return np.where(self.scale > 0, np.floor(arguments), np.ceil(arguments) - 1)

    def compute_nondegenerate_cdf(self, x: float) -> float:
        """Return the probability at or below `x`, without that of `point_masses`."""
        cdfs = compute_cdf(self.family, self.invert_affine_map(x), self.params)
        return float((self.weights * np.where(self.scale > 0, cdfs, 1.0 - cdfs)).sum())

    @override
    def compute_total_cdf(self, x: float) -> float:
        probability = self.compute_nondegenerate_cdf(x)
        if self.has_point_masses:
            point_masses = self.point_masses
            probability += float(point_masses.cumulative_weights[point_masses.count_at_or_below(x)])
        return probability

    @override
    def find_unique_atom(self, low: float, high: float) -> float | None:
        point_masses = self.point_masses
        start, stop = point_masses.count_at_or_below(low), point_masses.count_at_or_below(high)
        atoms = point_masses.values[start:stop]
        if self.family.is_discrete:
            at_low, at_high = self.invert_affine_map(low), self.invert_affine_map(high)
            if (abs(at_high - at_low) > 1).any():
                return None
            candidates = np.maximum(at_low, at_high) * self.scale + self.offset
            atoms = np.append(atoms, candidates[at_low != at_high])
        elif math.nextafter(low, high) < high:
            return None
        return float(atoms[0]) if len(atoms) and atoms.min() == atoms.max() else None

    @override
    def compute_quantile(self, level: float) -> float:
        if len(self.weights):
            return super().compute_quantile(level)
        point_masses = self.point_masses
        return _select_weighted_values(
            point_masses.values, np.diff(point_masses.cumulative_weights), [level]
        )[0]


class _NativeGaussianMixture(_Mixture):
    """A mixture of Gaussians with positive variances, whose CDF a precompiled routine evaluates."""

    def __init__(self, table: FloatArray, mean: float, sd: float) -> None:
        self._table = table  # as `load_mixture_cdf` describes it
        self._compute_cdf = partial(load_mixture_cdf(), get_array_address(table), table.shape[1])
        self.mean, self.sd = mean, sd

    @classmethod
    def try_create(cls, *arrays: FloatArray) -> Self | None:
        """Return the mixture of many components, with `arrays` of weights, scales, offsets and parameters.

        Return None if there are few, or if one is degenerate or not finite.
        """
        weights, scale, offset, unscaled_means, unscaled_variances = arrays
        count = max(map(len, arrays))
        if count < MIN_NATIVE_COMPONENTS or os.name != "posix":
            return None
        table = np.zeros((3, count + -count % ROW_PADDING_MULTIPLE))
        fractions, means, inverse_sds = table[:, :count]
        fractions[:] = weights
        fractions /= fractions.sum()
        np.multiply(scale, unscaled_means, out=means)
        means += offset
        np.multiply(scale * scale, unscaled_variances, out=inverse_sds)
        if not (inverse_sds.min() > 0 and np.isfinite(table[1:].sum())):
            is_impossible = fractions == 0  # a dead particle may hold anything
            means[is_impossible], inverse_sds[is_impossible] = 0.0, 1.0
        mean = float((fractions * means).sum())
        deviations = means - mean
        variance = float((fractions * (deviations * deviations + inverse_sds)).sum())
        if not (inverse_sds.min() > 0 and math.isfinite(variance)):
            return None
        np.reciprocal(np.sqrt(inverse_sds, out=inverse_sds), out=inverse_sds)
        return cls(table, mean, math.sqrt(variance))

    @override
    def compute_total_cdf(self, x: float) -> float:
        return self._compute_cdf(x)


def _compute_probit(level: float) -> float:
    """Return the standard normal quantile at `level`, which is infinite outside the interval (0, 1)."""
    if 0 < level < 1:
        return NormalDist().inv_cdf(level)
    return math.inf if level >= 1 else -math.inf


def _find_middle_float(low: float, high: float) -> float:
    """Return the median of all the floats from `low` to `high`, so that 64 bisections close any bracket."""
    rank = (_get_float_rank(low) + _get_float_rank(high)) // 2
    magnitude: float = struct.unpack("d", struct.pack("q", abs(rank)))[0]
    return -magnitude if rank < 0 else magnitude


def _get_float_rank(x: float) -> int:
    """Return the signed number of floats from zero to `x`, which is the bit pattern of its magnitude."""
    rank: int = struct.unpack("q", struct.pack("d", abs(x)))[0]
    return -rank if x < 0 else rank
