"""Computes a statistic that the steps were not traced to compute, from an output's marginal subgraph."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

import numpy as np

from planppl.diagnostics import NO_SPAN
from planppl.inference.execution import batch_operations
from planppl.inference.reporting import covariance
from planppl.inference.reporting.marginals import MIN_ESTIMATE_SAMPLES, MarginalEvaluator, SubpopulationOutput
from planppl.inference.reporting.output_buffer import OutputBuffer
from planppl.inference.reporting.probabilities import (
    ProbabilityTable,
    format_table,
    mix_tables,
    tabulate_leaves,
    tabulate_moments,
)
from planppl.inference.reporting.trees import DrawTree, SummaryTree
from planppl.ir.numpy_evaluator import EvaluationSchedule, broadcast
from planppl.runtime.particle_batch import ParticleBatch
from planppl.symbolic.expressions import Scalar, collect_variables
from planppl.symbolic.graph import SymbolicGraph
from planppl.tracer.core.output_layouts import (
    DictLayout,
    JointLayout,
    ListLayout,
    LiteralLayout,
    OutputLayout,
    ReferenceLayout,
    ValuePath,
    get_value_layout,
    get_value_leaf,
    iterate_scalars,
)
from planppl.tracer.core.output_records import Output
from planppl.tracer.core.state_shapes import StateShape, instantiate_shape
from planppl.tracer.interpreter.outputs import RESULT_TAG, extract_marginal_subgraph, flatten_value

MAX_TABULATED_SCALARS = 200  # in a result whose probabilities were not requested in full; it bounds the cost
CONTINUOUS_PLACEHOLDER = 0.5  # for a leaf that must get no table


def _is_finite(graph: SymbolicGraph, leaf: Scalar) -> bool:
    return all(var.domain for var in graph.find_ancestors(collect_variables([leaf])))


def add_result_probabilities(
    output_buffer: OutputBuffer, finished_batches: Sequence[ParticleBatch], tree: SummaryTree
) -> None:
    """Add the probabilities of the numbers outside histories to `tree`, the result of `finished_batches`."""
    step_cache = output_buffer.step_cache
    all_weights = batch_operations.compute_weights_by_batch(finished_batches)
    parts = defaultdict[ValuePath, list[tuple[float, ProbabilityTable | None]]](list)
    for batch, weights in zip(finished_batches, all_weights, strict=True):
        trace, shape = step_cache.create_trace(batch), step_cache.shapes[batch.shape_id]
        assert isinstance(shape, StateShape)
        layout, leaves = flatten_value(trace, instantiate_shape(trace, shape).result, True)
        if len(scalars := list(iterate_scalars(layout))) > MAX_TABULATED_SCALARS:
            return
        if not (total_weight := float(weights.sum())):
            continue
        if trace.graph.defers_gaussians:  # the graph lacks their distributions, so only finite leaves remain
            leaves = [leaf if _is_finite(trace.graph, leaf) else CONTINUOUS_PLACEHOLDER for leaf in leaves]
        subgraph, exports = extract_marginal_subgraph(trace.graph, leaves)
        values = EvaluationSchedule(exports).evaluate_outputs(
            step_cache.runtime.build_evaluation_context(batch)
        )
        subpopulation = SubpopulationOutput(
            Output(RESULT_TAG, NO_SPAN, layout, None, subgraph, exports),
            0.0,
            None,
            [broadcast(value, batch.particle_count).astype(float, copy=False) for value in values],
            weights / total_weight,
        )
        evaluator = MarginalEvaluator(subgraph, step_cache.runtime.lookup_table)
        sample_leaves = partial(evaluator.sample_empirical_components, subpopulation, step_cache.runtime.seed)
        tables = tabulate_leaves(evaluator, subpopulation, cache(sample_leaves))
        for path, scalar in scalars:
            if isinstance(scalar, LiteralLayout):
                table = tabulate_moments(scalar, ())
            else:
                table = tables[get_value_leaf(scalar)]
            parts[path].append((total_weight, table))
    for path, weighted_tables in parts.items():
        if (number := covariance.find_number(tree, path)) and (table := mix_tables(weighted_tables)):
            number["probabilities"] = format_table(table)


def add_last_yield_covariance(output_buffer: OutputBuffer, tree: SummaryTree) -> SummaryTree:
    """Return `tree`, the last yield, with its covariance. Its step must have exported its subgraph."""
    subpopulations = output_buffer.last_yield_outputs
    parts, paths, seed = [], set[tuple[ValuePath, ...]](), output_buffer.step_cache.runtime.seed
    for subpopulation in subpopulations:
        if not isinstance(value := subpopulation.output.layout, ListLayout | DictLayout):
            return tree
        scalars = dict(iterate_scalars(value))
        layout = JointLayout(value, tuple(scalars), tuple(scalars.values()), None)
        evaluator, moments = output_buffer.get_evaluator(subpopulation.output), subpopulation.moments
        if moments is None:
            samples = evaluator.sample_empirical_components(subpopulation, seed)
            moments = evaluator.compute_moments(subpopulation, samples)
        matrix, _ = covariance.evaluate_covariance(evaluator, subpopulation, layout, moments, seed)
        parts.append(covariance.decode_joint_moments(layout, moments[None], matrix))
        paths.add(layout.paths)
    if len(paths) > 1:
        return tree
    max_log_weight = max(subpopulation.log_total_weight for subpopulation in subpopulations)
    weights = np.array([math.exp(item.log_total_weight - max_log_weight) for item in subpopulations])
    mixture = covariance.mix_joint_moments(parts, weights)
    return covariance.attach_covariances([tree], paths.pop(), mixture.covariances)[0]


def _iterate_number_paths(layout: OutputLayout, path: ValuePath = ()) -> Iterator[ValuePath]:
    """Yield the paths of `iterate_scalars`, and between them those of the numbers with references."""
    match value := get_value_layout(layout):
        case ListLayout(items, history=None) | DictLayout(items):
            keys: Sequence[int | str] = value.keys if isinstance(value, DictLayout) else range(len(items))
            for key, item in zip(keys, items, strict=True):
                yield from _iterate_number_paths(item, (*path, key))
        case ReferenceLayout():
            yield path
        case _:
            yield from (scalar_path for scalar_path, _ in iterate_scalars(value, path))


def _get_draws(draws: DrawTree, path: ValuePath) -> DrawTree:
    for key in path:
        assert isinstance(draws, list | dict)
        draws = draws[int(key)] if isinstance(draws, list) else draws[str(key)]
    return draws


def add_reference_covariances(
    output_buffer: OutputBuffer, tree: SummaryTree, sample_result: Callable[[int], DrawTree]
) -> SummaryTree:
    """Return `tree`, the result, with rows in its covariance for the numbers that refer to the tape.

    Those have no leaf in the result's output, so their correlations come from the draws of `sample_result`.
    """
    known_matrix, known_paths = covariance.read_covariance(tree), covariance.list_covariance_paths(tree)
    all_paths = _iterate_number_paths(output_buffer.weighted_results[0].layout)
    numbers = {path: number for path in all_paths if (number := covariance.find_number(tree, path))}
    if known_matrix is None or len(numbers) == len(known_paths):
        return tree
    draws = sample_result(MIN_ESTIMATE_SAMPLES)
    values = np.array([_get_draws(draws, path) for path in numbers], float)
    sds = np.array([number["sd"] for number in numbers.values()], float)
    matrix = covariance.rescale_covariance(
        covariance.compute_weighted_covariance(values, np.ones(MIN_ESTIMATE_SAMPLES)), sds * sds
    )
    known_rows = [list(numbers).index(path) for path in known_paths]
    matrix[np.ix_(known_rows, known_rows)] = np.array(known_matrix, float).reshape(
        len(known_rows), len(known_rows)
    )
    return covariance.attach_covariances([tree], list(numbers), matrix[None])[0]
