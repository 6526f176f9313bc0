"""Converts the finished particles of a nested model into a detached distribution of its result."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planppl.diagnostics import NO_SPAN
from planppl.inference.execution import batch_operations
from planppl.inference.execution.step_cache import StepCache
from planppl.inference.reporting.joint_sampling import group_by_record_layouts
from planppl.inference.result import InferenceResult
from planppl.ir.dataflow import IrBuilder, IrValue
from planppl.ir.prng import FloatArray
from planppl.runtime.particle_batch import ParticleBatch, compute_relative_weights
from planppl.symbolic.expressions import collect_variables, get_number
from planppl.symbolic.normalization.shape_types import Slot
from planppl.tracer.core.detached_values import attach_value, copy_value, detach_value
from planppl.tracer.core.state_shapes import StateShape, instantiate_shape
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.traversal import find_expressions, walk_values
from planppl.tracer.core.value_shapes import ListShape, TableRowLayout, TupleShape, ValueShape
from planppl.tracer.core.values import Distribution, DistributionTag, ListValue, RowLayout, Value
from planppl.tracer.core.views import TableView
from planppl.tracer.history import tape_records
from planppl.tracer.history.materialization import flatten_item
from planppl.tracer.primitives.posterior_forms import MAX_JOINT_OUTCOMES, describe_posterior
from planppl.tracer.primitives.posteriors import (
    EMPIRICAL_FAMILY,
    FINITE_FAMILY,
    get_outcomes,
    make_finite_posterior,
)

# The size of a posterior that is a sample. It trades Monte Carlo error against memory and the saved state.
MAX_SAMPLE_ROWS = 1 << 16
MIN_SAMPLE_ROWS = 1 << 12
MAX_SAMPLE_ENTRIES = 1 << 20  # numbers in all rows, which bounds their count down to `MIN_SAMPLE_ROWS`
# Distinct values up to which a sample is of a finite distribution, although they are not all integers.
MAX_NON_INTEGER_OUTCOMES = 128


class _WeightedRows(NamedTuple):
    """Values of one `shape`, whose numbers are `rows` of shape (values, slots)."""

    shape: ValueShape
    rows: FloatArray
    weights: FloatArray


def extract_posterior(result: InferenceResult) -> tuple[ValueShape, bool]:
    """Return the detached distribution of the returned value, and whether its moments are exact."""
    step_cache, batches = result.step_cache, result.population.batches
    is_exact = not result.execution_record.has_draws
    log_weights, _ = batch_operations.concatenate_log_weights(batches)
    weights = compute_relative_weights(log_weights)[0]
    weights_by_batch = np.split(weights, np.cumsum([batch.particle_count for batch in batches])[:-1])

    groups: list[_WeightedRows] = []
    for batch, batch_weights in _iterate_lineage_groups(step_cache, batches, weights_by_batch):
        trace, value = _instantiate_result(step_cache, batch)
        posterior = describe_posterior(trace, value, NO_SPAN)
        if posterior and posterior.tag.family == FINITE_FAMILY:
            for outcome, probability in zip(*get_outcomes(trace, posterior), strict=True):
                groups.append(_evaluate_rows(step_cache, batch, outcome, probability, batch_weights))
        elif posterior and len(weights) == 1:
            shape, rows, _ = _evaluate_rows(step_cache, batch, posterior, 1.0, batch_weights)
            return detach_value(_attach_row(shape, rows[0]))[0], is_exact
        else:
            groups = list(
                _sample_rows(step_cache, batches, weights_by_batch, len(list(walk_values([value]))))
            )
            distribution = _build_distribution(result, groups, is_enumerated=False)
            has_exact_moments = distribution.tag.family == EMPIRICAL_FAMILY and _is_number(groups)
            return detach_value(distribution)[0], has_exact_moments and result.is_exact
    return detach_value(_build_distribution(result, groups, is_enumerated=is_exact))[0], is_exact


def _iterate_lineage_groups(
    step_cache: StepCache, batches: Sequence[ParticleBatch], weights_by_batch: Sequence[FloatArray]
) -> Iterator[tuple[ParticleBatch, FloatArray]]:
    """Yield the live particles of `batches` with their weights, in groups whose histories have one layout."""
    for batch, weights in zip(batches, weights_by_batch, strict=True):
        live_indices = np.flatnonzero(weights > 0.0)
        for group in group_by_record_layouts(step_cache, batch, live_indices):
            yield batch_operations.select_particles(batch, live_indices[group]), weights[live_indices[group]]


def _instantiate_result(step_cache: StepCache, batch: ParticleBatch) -> tuple[Trace, Value]:
    """Return a trace with the graph of the finished `batch`, and its result with every history reloaded."""
    trace, shape = step_cache.create_trace(batch), step_cache.shapes[batch.shape_id]
    assert isinstance(shape, StateShape)
    state = instantiate_shape(trace, shape)
    tape_records.reload_from_tape(trace, state)
    return trace, state.result


def _evaluate_rows(
    step_cache: StepCache, batch: ParticleBatch, value: Value, probability: Value, weights: FloatArray
) -> _WeightedRows:
    """Return `value`, which has no variables, in each particle of `batch`, with `weights` * `probability`."""
    shape, numbers = flatten_item(copy_value(value))
    probabilities, *columns = step_cache.runtime.evaluate_per_particle(
        batch, [get_number(probability), *numbers]
    )
    rows = np.array(columns, float).reshape(len(columns), batch.particle_count).T
    return _WeightedRows(shape, rows, weights * probabilities)


def _sample_rows(
    step_cache: StepCache,
    batches: Sequence[ParticleBatch],
    weights_by_batch: Sequence[FloatArray],
    width: int,
) -> Iterator[_WeightedRows]:
    """Yield joint samples of a result of `width` values, with its symbolic variables sampled too."""
    total_weight = sum(float(weights.sum()) for weights in weights_by_batch)
    for batch, weights in _iterate_lineage_groups(step_cache, batches, weights_by_batch):
        group_weight = float(weights.sum())
        row_count = max(round(_choose_row_count(width) * group_weight / total_weight), 1)
        resampled = batch_operations.select_particles(batch, _resample_indices(weights, row_count))
        trace, value = _instantiate_result(step_cache, resampled)
        variables = collect_variables(map(trace.graph.substitute_samples, find_expressions([value])))
        trace.graph.sample_ancestrally(variables)
        value = copy_value(value, trace.graph.substitute_samples)
        yield _evaluate_rows(step_cache, resampled, value, 1.0, np.full(row_count, group_weight / row_count))


def _choose_row_count(width: int) -> int:
    return min(max(MAX_SAMPLE_ENTRIES // max(width, 1), MIN_SAMPLE_ROWS), MAX_SAMPLE_ROWS)


def _resample_indices(weights: FloatArray, count: int) -> NDArray[np.intp]:
    """Return the indices at `count` equally spaced quantiles of `weights`."""
    cumulative_weights = np.cumsum(weights)
    return np.searchsorted(cumulative_weights, (np.arange(count) + 0.5) * (cumulative_weights[-1] / count))


def _merge_equal_rows(groups: Iterable[_WeightedRows]) -> list[_WeightedRows]:
    """Return one group for each shape, with distinct sorted rows whose weights are positive and sum to 1."""
    groups_by_shape: dict[ValueShape, list[_WeightedRows]] = {}
    for group in groups:
        groups_by_shape.setdefault(group.shape, []).append(group)
    total_weight = sum(
        float(np.nansum(group.weights)) for groups in groups_by_shape.values() for group in groups
    )
    merged_groups = []
    for shape, shape_groups in groups_by_shape.items():
        weights = np.concatenate([group.weights for group in shape_groups])
        is_possible = weights > 0.0
        rows = np.concatenate([group.rows for group in shape_groups])[is_possible]
        if len(rows):
            distinct_rows, indices = np.unique(rows, axis=0, return_inverse=True)
            row_weights = np.bincount(indices.ravel(), weights[is_possible] / total_weight)
            merged_groups.append(_WeightedRows(shape, distinct_rows, row_weights.astype(float)))
    return merged_groups


def _build_distribution(
    result: InferenceResult, groups: list[_WeightedRows], is_enumerated: bool
) -> Distribution:
    """Return the finite posterior of `groups` if their values are discrete, else an empirical one."""
    groups = _merge_equal_rows(groups)
    outcome_count = sum(len(group.rows) for group in groups)
    is_discrete = is_enumerated or all(np.array_equal(group.rows, group.rows.round()) for group in groups)
    if outcome_count <= (MAX_JOINT_OUTCOMES if is_discrete else MAX_NON_INTEGER_OUTCOMES):
        outcomes = [_attach_row(group.shape, row) for group in groups for row in group.rows]
        return make_finite_posterior(NO_SPAN, outcomes, [*group.weights.tolist() for group in groups])

    cells = result.step_cache.inputs.cells
    row_count = _choose_row_count(max(group.rows.shape[1] for group in groups))
    tables = []
    for shape, rows, weights in groups:
        if length := round(row_count * float(weights.sum())):
            root_index = cells.add_data(np.append(rows[_resample_indices(weights, length)], 0.0))
            layout = RowLayout(TableRowLayout(shape, rows.shape[1], NO_SPAN))
            tables.append(TableView(length, float(cells.get_table("value")[root_index]), layout))
    return Distribution(
        DistributionTag(EMPIRICAL_FAMILY, NO_SPAN), tuple(tables), *_compute_moments(result, groups)
    )


def _is_number(groups: Sequence[_WeightedRows]) -> bool:
    return all(isinstance(group.shape, Slot) for group in groups)


def _compute_moments(result: InferenceResult, groups: Sequence[_WeightedRows]) -> tuple[Value, Value]:
    """Return the mean and the variance of a number, or the mean and the covariance of a vector, or None."""
    if _is_number(groups):
        summary = result.result
        assert isinstance(summary, dict)
        if result.output_pass.output_buffer.has_sampled_estimates:  # from fewer samples than `groups` has
            values = np.concatenate([group.rows[:, 0] for group in groups])
            weights = np.concatenate([group.weights for group in groups])
            return float(weights @ values), float(weights @ (values - weights @ values) ** 2)
        mean, sd = (value if isinstance(value := summary[key], float) else math.inf for key in ("mean", "sd"))
        return mean, sd * sd
    shape, rows, weights = groups[0]
    if not (isinstance(shape, TupleShape) or (isinstance(shape, ListShape) and shape.keys is None)):
        return None, None
    if len(groups) > 1 or not all(isinstance(item, Slot) for item in shape.items):
        return None, None
    means = weights @ rows
    deviations = rows - means
    covariance = (deviations.T * weights) @ deviations
    matrix_rows: list[Value] = [ListValue(row, 0, is_array=True) for row in covariance.tolist()]
    return ListValue(means.tolist(), 0, is_array=True), ListValue(matrix_rows, 0, is_array=True)


def _attach_row(shape: ValueShape, row: FloatArray) -> Value:
    """Return the value of `shape` whose slots hold `row`, as literals."""

    def read_slot(index: int, is_boolean: bool) -> IrValue:
        number = float(row[index])
        if is_boolean:
            return bool(number)
        return int(number) if number.is_integer() and abs(number) < 2.0**53 else number

    return attach_value(IrBuilder(), shape, read_slot)
