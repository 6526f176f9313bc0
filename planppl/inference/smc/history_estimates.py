"""Estimates the summaries of values with references to the tape, from joint draws of that tape."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planppl.diagnostics import Span, make_error
from planppl.inference.execution import batch_operations
from planppl.inference.reporting import heavy_tails
from planppl.inference.reporting.marginals import (
    MIN_ESTIMATE_SAMPLES,
    MIN_YIELD_EVENT_SAMPLES,
    MixtureComponent,
    make_point_masses,
)
from planppl.inference.reporting.output_buffer import OutputBuffer
from planppl.inference.reporting.probabilities import tabulate_components
from planppl.inference.reporting.weighted_outputs import WeightedOutput
from planppl.inference.smc.history_sampler import HistorySampler, Location
from planppl.ir.dataflow import IrValue
from planppl.ir.numpy_evaluator import EvaluationSchedule, broadcast
from planppl.ir.prng import FloatArray, derive_stream_key
from planppl.runtime.particle_batch import ParticleBatch, compute_relative_weights
from planppl.symbolic.expressions import Scalar, collect_variables, get_number
from planppl.symbolic.nodes import TAPED_ITEM
from planppl.tracer.core.output_layouts import OutputLayout
from planppl.tracer.core.signals import RestartRun
from planppl.tracer.core.trace import Trace
from planppl.tracer.history.lineage import Lineage
from planppl.tracer.interpreter.outputs import flatten_scalar

# Steps of the sampler over all the draws. A long tape gets fewer draws, down to an error of 0.03 sd.
MAX_SAMPLED_STEPS = 50_000_000
MIN_TAPE_DRAWS = 1024
MAX_RARE_EVENT_ITEMS = 1000  # of a history that is reloaded for a rare event, at about 5 ms for each
# The largest deviation of a draw, in standard deviations, up to which a tail is too light to examine.
MAX_LIGHT_TAIL_DEVIATION = 10.0

_REFERENCE_TABLE = "references"  # the draws of each reference in the final state

type StoredDraws = Mapping[int, FloatArray]  # by leaf index


class _SampledValue(NamedTuple):
    """Describe a value to be reported under `tag`, whose leaves are consecutive."""

    tag: int
    layout: OutputLayout
    leaf_count: int


class _FinalStateDraws:
    """Evaluates numbers in `draw_count` particles of `batch`, which are resampled to equal weights."""

    def __init__(self, output_buffer: OutputBuffer, batch: ParticleBatch, draw_count: int) -> None:
        cumulative_weights = np.cumsum(compute_relative_weights(batch.copy_log_weights())[0])
        levels = (np.arange(draw_count) + 0.5) * (cumulative_weights[-1] / draw_count)
        self._batch = batch_operations.select_particles(batch, np.searchsorted(cumulative_weights, levels))
        self._runtime = output_buffer.step_cache.runtime
        self._stream_key = derive_stream_key(output_buffer.generate_estimate_seed())

    def evaluate_numbers(self, numbers: Sequence[IrValue], reference_draws: FloatArray) -> FloatArray:
        """Return a row of draws for each of `numbers`. Every call has the same draws of each variable."""
        context = self._runtime.build_evaluation_context(self._batch)
        context.stream_key = self._stream_key
        lookup_table = context.lookup_table
        context.lookup_table = lambda name: (
            reference_draws.ravel() if name == _REFERENCE_TABLE else lookup_table(name)
        )
        draw_count = self._batch.particle_count
        values = EvaluationSchedule(numbers).evaluate_outputs(context)
        return np.array([broadcast(value, draw_count) for value in values], float).reshape(-1, draw_count)


class _RunningMoments:
    """Accumulates the moments and the range of each row of the draws, chunk by chunk."""

    def __init__(self, first_draws: FloatArray) -> None:
        # Summing differences from these gives equal draws exactly.
        self._centers = np.where(np.isfinite(first_draws), first_draws, 0.0)
        self._sums, self._square_sums, self.max_deviations = np.zeros((3, len(first_draws)))
        self._draw_count = 0

    def add_chunk(self, draws: FloatArray) -> None:
        """Include `draws`, which has the shape (rows, draws)."""
        deviations = draws - self._centers[:, None]
        self._sums += deviations.sum(axis=1)
        self._square_sums += np.einsum("ij,ij->i", deviations, deviations)
        np.abs(deviations, out=deviations)
        np.maximum(self.max_deviations, deviations.max(axis=1), out=self.max_deviations)
        self._draw_count += draws.shape[1]

    def compute_moments(self) -> FloatArray:
        """Return the mean and the variance of each row, with the shape (rows, 2)."""
        shifts = self._sums / self._draw_count
        variances = self._square_sums / self._draw_count - shifts * shifts
        return np.column_stack([self._centers + shifts, variances])


def add_sampled_summaries(
    output_buffer: OutputBuffer,
    batch: ParticleBatch,
    trace: Trace,
    lineage: Lineage,
    history_ids: Sequence[int],
    scalars: Mapping[int, Scalar],
) -> None:
    """Add to `output_buffer` the summaries of the histories `history_ids`, and of `scalars` under their keys.

    `trace` holds the state of the finished `batch`, and `lineage` its tape.
    """
    assert trace.state.tape_address is not None
    graph, step_cache = trace.graph.copy(), output_buffer.step_cache
    variables = collect_variables(scalars.values()) | trace.graph.taped_variables
    samples = graph.sample_ancestrally(var for var in variables if not trace.is_reference(var))
    references = trace.find_references(scalars.values())
    columns = list(map(lineage.locate_reference, references))
    items = [(tag, position) for tag in history_ids for position in reversed(lineage.item_positions[tag])]
    sampler = HistorySampler(
        step_cache,
        lineage,
        final_values={index: samples[var] for index, var in enumerate(graph.nodes) if var in samples},
        tape_address=trace.state.tape_address,
        required=[column.item for column in columns],
        reported=[position for _, position in items],
    )
    affordable_count = MAX_SAMPLED_STEPS // max(sampler.step_count, 1)
    output_buffer.min_estimate_draws = min(max(affordable_count, MIN_TAPE_DRAWS), MIN_ESTIMATE_SAMPLES)
    chunk_size = sampler.choose_chunk_size(output_buffer.min_estimate_draws)
    draw_count = -(-output_buffer.min_estimate_draws // chunk_size) * chunk_size
    final_state = _FinalStateDraws(output_buffer, batch, draw_count)
    iterate_chunks = partial(
        sampler.iterate_chunks,
        final_state.evaluate_numbers(sampler.initial_values, np.zeros(0)),
        chunk_size,
        output_buffer.generate_estimate_seed(),
    )
    summarizer = _DrawSummarizer(output_buffer, step_cache.bytecode.spans[trace.span_index], draw_count)
    if items:
        values, locations = [], []
        for tag, position in items:
            layout, leaf_locations = sampler.locate_leaves(position)
            values.append(_SampledValue(tag, layout, len(leaf_locations)))
            locations += leaf_locations
        summarizer.add_histories(values, locations, iterate_chunks)
    if scalars:
        reference_draws = np.hstack(list(iterate_chunks(list(map(sampler.locate, columns)))))
        for row, var in enumerate(references):
            entry_index = trace.builder.get_particle_index() + float(row * draw_count)
            samples[var] = trace.builder.load_entry(_REFERENCE_TABLE, entry_index)
        values, numbers = [], []
        for tag, scalar in scalars.items():
            leaves: list[Scalar] = []
            values.append(_SampledValue(tag, flatten_scalar(trace, scalar, leaves), len(leaves)))
            numbers += [get_number(graph.substitute_samples(leaf)) for leaf in leaves]
        draws = final_state.evaluate_numbers(numbers, reference_draws)
        if _may_hide_rare_event(draws) and _is_reload_affordable(trace, lineage, batch):
            raise RestartRun(step_cache.settings._replace(reloads_histories=True))
        summarizer.add_values(values, draws)


def _may_hide_rare_event(draws: FloatArray) -> bool:
    """Return whether some row of `draws` is constant, or nearly so."""
    deviation_counts = np.count_nonzero(draws != np.median(draws, axis=1, keepdims=True), axis=1)
    return bool(deviation_counts.min() < MIN_YIELD_EVENT_SAMPLES)


def _is_reload_affordable(trace: Trace, lineage: Lineage, batch: ParticleBatch) -> bool:
    """Return whether the run can start again and reload the tape, on which subset simulation can run."""
    if batch.particle_count > 1 or trace.state.has_started_stream or trace.graph.defers_gaussians:
        return False
    nodes = (*layout.nodes for layout in lineage.layouts)
    has_finite_variable = any(node.domain and node.family != TAPED_ITEM for node in nodes)
    item_count = max(map(len, lineage.item_positions.values()))
    return not has_finite_variable and item_count <= MAX_RARE_EVENT_ITEMS


class _DrawSummarizer:
    """Adds the summaries of `draw_count` equally weighted draws to `output_buffer`."""

    def __init__(self, output_buffer: OutputBuffer, span: Span, draw_count: int) -> None:
        self._output_buffer = output_buffer
        self._span = span
        self._weights = np.full(draw_count, 1 / draw_count)
        self._has_probabilities = output_buffer.step_cache.settings.reports_probabilities
        output_buffer.has_sampled_estimates = True

    def add_values(self, values: Sequence[_SampledValue], draws: FloatArray) -> None:
        """Add `values`, whose leaves are the rows of `draws`."""
        moments, _ = self._compute_moments(iter([draws]))
        self._append_trees(values, moments, dict(enumerate(draws)))

    def add_histories(
        self,
        values: Sequence[_SampledValue],
        locations: Sequence[Location],
        iterate_chunks: Callable[[Sequence[Location]], Iterator[FloatArray]],
    ) -> None:
        """Add `values`, whose leaves are at `locations`. Store the draws only of those that need them."""
        moments, needs_draws = self._compute_moments(iterate_chunks(locations))
        needs_draws |= self._has_probabilities or bool(self._output_buffer.step_cache.options.quantiles)
        # A value has the draws of all its leaves or of none.
        value_indices = np.repeat(np.arange(len(values)), [value.leaf_count for value in values])
        leaf_indices = np.flatnonzero(np.isin(value_indices, value_indices[needs_draws])).tolist()
        draws = np.empty((len(leaf_indices), len(self._weights)))
        start = 0
        for chunk in iterate_chunks([locations[index] for index in leaf_indices]) if leaf_indices else ():
            draws[:, start : start + chunk.shape[1]] = chunk
            start += chunk.shape[1]
        self._append_trees(values, moments, dict(zip(leaf_indices, draws, strict=True)))

    def _compute_moments(self, chunks: Iterator[FloatArray]) -> tuple[FloatArray, NDArray[np.bool_]]:
        """Return the moments of each row of `chunks`, and whether its tail may be heavy."""
        running_moments = None
        with np.errstate(all="ignore"):
            for chunk in chunks:
                running_moments = running_moments or _RunningMoments(chunk[:, 0])
                running_moments.add_chunk(chunk)
            assert running_moments is not None
            if np.isnan(running_moments.max_deviations).any():
                message = "a reported value is not a number for some values of its random variables"
                raise make_error("run-time-error", message, self._span)
            moments = running_moments.compute_moments()
            limits = MAX_LIGHT_TAIL_DEVIATION * np.sqrt(moments[:, 1])
            return moments, ~((running_moments.max_deviations <= limits) & np.isfinite(limits))

    def _append_trees(self, values: Sequence[_SampledValue], moments: FloatArray, draws: StoredDraws) -> None:
        output_buffer = self._output_buffer
        for leaf_index, leaf_draws in draws.items():
            tail_index = heavy_tails.estimate_tail_index(leaf_draws, self._weights)
            mean, variance = moments[leaf_index].tolist()
            moments[leaf_index] = heavy_tails.discard_divergent_moments(mean, variance, tail_index)
        if not (np.isfinite(moments).all() or output_buffer.warnings):
            output_buffer.warnings.append(heavy_tails.make_infinite_moment_warning(self._span))
        summarizer = output_buffer.make_summarizer()
        starts = np.cumsum([0, *(value.leaf_count for value in values)]).tolist()
        # A run of equal values without draws is summarized at once.
        keys = [
            (value, start if start in draws else None) for value, start in zip(values, starts, strict=False)
        ]
        start = 0
        for ((tag, layout, leaf_count), first_leaf), run in groupby(keys):
            value_count = len(list(run))
            stop = start + value_count * leaf_count
            output = WeightedOutput(1.0, layout, moments[start:stop].reshape(value_count, 2 * leaf_count))
            if first_leaf is not None and leaf_count:
                output = self._attach_draws(output, [draws[index] for index in range(start, stop)])
            output_buffer.append_trees(tag, summarizer.build_trees([output]))
            start = stop

    def _attach_draws(self, output: WeightedOutput, draws: Sequence[FloatArray]) -> WeightedOutput:
        """Return `output` with the distribution of each leaf, of which `draws` has the draws."""

        def get_components(leaf_index: int, requires_samples: bool) -> list[MixtureComponent]:
            return [make_point_masses(draws[leaf_index], self._weights)]

        tables = None
        if self._has_probabilities:
            tables = [tabulate_components(get_components(index, True)) for index in range(len(draws))]
        return output._replace(get_components=get_components, tables=tables)
