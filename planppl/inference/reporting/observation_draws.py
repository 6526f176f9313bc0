"""Evaluates the observations of a run at joint posterior draws of all the variables of its model.

Given those, the observations are independent, except within one vector.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planppl.distributions import FAMILIES
from planppl.inference.execution.step_cache import StepCache
from planppl.inference.reporting.joint_sampling import SubpopulationDraws, build_draw_tree
from planppl.inference.reporting.observation_names import ObservationKey, ObservationNamer
from planppl.inference.reporting.trees import DrawTree
from planppl.ir.dataflow import IrBuilder, IrValue, as_float
from planppl.ir.numpy_evaluator import evaluate_ir_values
from planppl.ir.prng import FloatArray
from planppl.tracer.core.output_layouts import (
    CellLayout,
    ListLayout,
    LiteralLayout,
    NumberLayout,
    OpaqueLayout,
    OutputLayout,
)
from planppl.tracer.interpreter.observation_history import ItemRecord, ObservationRecord

MAX_BATCH_ENTRIES = 2**20  # observations times draws times items that are evaluated at once

# The structure of a distribution: a family name and the structures of its components, or None for a number.
type Structure = tuple[Structure, ...] | str | None


@dataclass
class ObservationDraws:
    """Holds one observed number at each draw. The arrays are NaN in a draw that has not executed it."""

    key: ObservationKey
    observed: FloatArray  # NaN if it is missing
    replicates: FloatArray
    log_likelihoods: FloatArray  # given the variables and the rest of its vector; NaN without a density
    is_executed: NDArray[np.bool_]
    is_discrete: bool = True


class JointDraws(NamedTuple):
    """Holds draws of a model's `result`, and its `observations` at those draws, in the order of execution."""

    result: DrawTree
    observations: list[ObservationDraws]
    is_complete: bool  # false if some distribution is not supported


class _Evaluation(NamedTuple):
    """Holds arrays of shape (items, entries), where an entry is one draw of one observation."""

    replicates: FloatArray
    log_likelihoods: FloatArray
    is_discrete: bool


class _Execution(NamedTuple):
    """Holds one `observe` in some draws, and the `targets` of its items."""

    draw_indices: NDArray[np.intp]
    params: list[FloatArray]
    values: list[FloatArray]  # NaN if missing
    targets: list[ObservationDraws]


def _get_items(layout: OutputLayout) -> Sequence[OutputLayout]:
    assert isinstance(layout, ListLayout)
    return layout.items


def evaluate_observations(
    step_cache: StepCache, draws: Sequence[SubpopulationDraws], draw_count: int, rng: np.random.Generator
) -> JointDraws:
    """Return the result and the observations in `draws`, of a run that has kept a history of observations."""
    reader = _HistoryReader(ObservationNamer(step_cache.bytecode, step_cache.inputs), draw_count)
    for subpopulation in draws:
        for record in _get_items(_get_items(subpopulation.layout)[1]):
            reader.read_record(subpopulation, ObservationRecord(*_get_items(record)))
    for structure, executions in reader.executions.items():
        batch_size = max(MAX_BATCH_ENTRIES // (draw_count * len(executions[0].values) ** 2), 1)
        for start in range(0, len(executions), batch_size):
            _evaluate_batch(structure, executions[start : start + batch_size], rng)
    results = [item._replace(layout=_get_items(item.layout)[0]) for item in draws]
    return JointDraws(build_draw_tree(results, draw_count), reader.observations, reader.is_complete)


class _HistoryReader:
    """Groups the records of a history by the structure of their distributions, and aligns their draws."""

    def __init__(self, namer: ObservationNamer, draw_count: int) -> None:
        self.observations: list[ObservationDraws] = []
        self.executions: dict[Structure, list[_Execution]] = {}
        self.is_complete = True
        self._namer = namer
        self._draw_count = draw_count
        self._unfilled: dict[
            ObservationKey, list[ObservationDraws]
        ] = {}  # that some draws have yet to execute

    def read_record(self, draws: SubpopulationDraws, record: ObservationRecord[OutputLayout]) -> None:
        """Add `record`, whose leaves are those of `draws`."""
        selection = np.flatnonzero(_read_numbers(draws, record.mask))
        if not len(selection):
            return
        if isinstance(record.distribution, OpaqueLayout):
            self.is_complete = False
            return

        def read_integer(layout: OutputLayout) -> int:
            return int(_read_numbers(draws, layout)[selection[0]])

        execution = _Execution(draws.draw_indices[selection], [], [], [])
        for index, layout in enumerate(_get_items(record.items)):
            item = ItemRecord(*_get_items(layout))
            key = self._namer.identify_observation(
                (read_integer(record.span_index), index if read_integer(record.is_vector) else None),
                list(map(read_integer, _get_items(item.cell_indices))),
                bool(read_integer(item.is_cell)),
                read_integer(record.loop_index),
            )
            values = np.where(
                _read_numbers(draws, item.is_present), _read_numbers(draws, item.number), math.nan
            )
            execution.values.append(values[selection])
            execution.targets.append(self._find_target(key, execution.draw_indices))

        def read_structure(layout: OutputLayout) -> Structure:
            if isinstance(layout, ListLayout):
                return tuple(map(read_structure, layout.items))
            if isinstance(layout, OpaqueLayout):
                return layout.value
            execution.params.append(_read_numbers(draws, layout)[selection])
            return None

        self.executions.setdefault(read_structure(record.distribution), []).append(execution)

    def _find_target(self, key: ObservationKey, draw_indices: NDArray[np.intp]) -> ObservationDraws:
        """Return the first observation of `key` that `draw_indices` have not executed, and mark it."""
        candidates = self._unfilled.setdefault(key, [])
        target = next((item for item in candidates if not item.is_executed[draw_indices].any()), None)
        if target is None:
            observed, replicates, log_likelihoods = np.full((3, self._draw_count), math.nan)
            is_executed = np.zeros(self._draw_count, bool)
            candidates.append(
                target := ObservationDraws(key, observed, replicates, log_likelihoods, is_executed)
            )
            self.observations.append(target)
        target.is_executed[draw_indices] = True
        if target.is_executed.all():
            candidates[:] = [item for item in candidates if item is not target]
        return target


def _read_numbers(draws: SubpopulationDraws, layout: OutputLayout) -> FloatArray:
    """Return the number at `layout` in each of `draws`."""
    if isinstance(layout, LiteralLayout):
        return np.full(len(draws.draw_indices), float(layout.value))
    assert isinstance(layout, NumberLayout | CellLayout)
    return np.asarray(draws.leaves[layout.leaf_index + isinstance(layout, CellLayout)], float)


def _evaluate_batch(structure: Structure, executions: Sequence[_Execution], rng: np.random.Generator) -> None:
    """Fill in the targets of `executions`, whose distributions have `structure`."""
    params = np.concatenate([execution.params for execution in executions], axis=1)
    values = np.concatenate([execution.values for execution in executions], axis=1)
    with np.errstate(all="ignore"):
        evaluation = _evaluate_distribution(structure, iter(params), values, rng)
    start = 0
    for draw_indices, _, _, targets in executions:
        entries = slice(start, start := start + len(draw_indices))
        for index, target in enumerate(targets):
            target.observed[draw_indices] = values[index, entries]
            target.replicates[draw_indices] = evaluation.replicates[index, entries]
            target.log_likelihoods[draw_indices] = evaluation.log_likelihoods[index, entries]
            target.is_discrete &= evaluation.is_discrete


def _evaluate_distribution(
    structure: Structure, params: Iterator[FloatArray], values: FloatArray, rng: np.random.Generator
) -> _Evaluation:
    """Evaluate the distribution of `structure` at `values`. Its numbers are the next of `params`."""
    assert isinstance(structure, tuple)
    family_name, *components = structure
    if family_name == "either":
        is_first = next(params) != 0
        first, second = (_evaluate_distribution(arm, params, values, rng) for arm in components[1:])
        # Deleting an observation cannot be undone by weights if it rules out the other arm.
        has_density = ~np.isnan(first.log_likelihoods + second.log_likelihoods).all(axis=1, keepdims=True)
        return _Evaluation(
            np.where(is_first, first.replicates, second.replicates),
            np.where(
                has_density, np.where(is_first, first.log_likelihoods, second.log_likelihoods), math.nan
            ),
            first.is_discrete and second.is_discrete,
        )
    if family_name == "Delta":
        return _Evaluation(next(params)[None], np.full(values.shape, math.nan), True)
    if family_name == "MvGaussian":
        width = len(values)
        numbers = np.column_stack([next(params) for _ in range(width + width * width)])
        return _evaluate_gaussians(
            numbers[:, :width], numbers[:, width:].reshape(-1, width, width), values.T, rng
        )
    assert isinstance(family_name, str)
    family, builder = FAMILIES[family_name], IrBuilder()
    arrays = [*(next(params) for _ in components), *np.nan_to_num(values)]
    slots = [builder.read_slot(index, is_uniform=False) for index in range(len(arrays))]
    param_slots, value_slots = slots[: len(components)], tuple(slots[len(components) :])
    sample = family.draw_sample(builder, *param_slots)
    outputs: list[IrValue] = [math.nan, *sample] if isinstance(sample, tuple) else [math.nan, sample]
    if not family.has_vector_support:  # the other items of such a vector determine each one
        outputs[0] = family.compute_log_density(value_slots[0], *param_slots)
    seed = int(rng.integers(2**62))
    log_densities, *replicates = evaluate_ir_values(
        list(map(as_float, outputs)), values.shape[1], seed, arrays
    )
    return _Evaluation(
        np.array(replicates, float), np.broadcast_to(log_densities, values.shape), family.is_discrete
    )


def _evaluate_gaussians(
    means: FloatArray, covariances: FloatArray, values: FloatArray, rng: np.random.Generator
) -> _Evaluation:
    """Evaluate an MvGaussian for each row of `means`. The density of an item is given the present others."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariances)
    noises = np.sqrt(np.maximum(eigenvalues, 0.0)) * rng.standard_normal(means.shape)
    replicates = means + np.matvec(eigenvectors, noises)
    is_present = ~np.isnan(values)
    is_regular = eigenvalues[:, :1] > np.finfo(float).eps * eigenvalues[:, -1:]
    is_used = is_present[:, :, None] & is_present[:, None, :] & is_regular[:, :, None]
    precisions = np.linalg.inv(np.where(is_used, covariances, np.eye(means.shape[1])))
    diagonals = np.diagonal(precisions, axis1=1, axis2=2)
    scores = np.matvec(precisions, np.where(is_present, values - means, 0.0))
    log_densities = 0.5 * (np.log(diagonals / math.tau) - scores * scores / diagonals)
    return _Evaluation(replicates.T, np.where(is_regular, log_densities, math.nan).T, False)
