"""Filters single rows of an exact series at the cost of one native call each.

The particle stays in the driver's memory, and the series learns of the rows only when the run ends. Whatever
is unusual ends the run: a step that has yet to be traced, an error, or a yield that needs more than its
moments. The series then filters that row in the general way, from the state before it.
"""

import math
import time
from typing import Self

import numpy as np

from planppl.inference.execution.step_cache import CachedStep
from planppl.inference.reporting.trees import SummaryTree
from planppl.inference.streaming.row_log import Rows
from planppl.inference.streaming.series_filter import SeriesFilter
from planppl.ir.prng import FloatArray
lazy from planppl.runtime.executors.resident_batch import ResidentBatch
lazy from planppl.runtime.executors.tiering import NativeStep


class ResidentFilter:
    """Advances `resident`, the only batch of `series`, which must not be used until `commit_rows`."""

    def __init__(self, series: SeriesFilter, resident: ResidentBatch) -> None:
        self._series = series
        self._resident = resident
        self._step_cache = series.online_filter.step_cache
        self._output_buffer = series.online_filter.output_buffer
        self._log_weight = series.online_filter.population.batches[0].copy_log_weights().item()
        self.start_row = series.row_count
        self._accepted_steps: dict[NativeStep, CachedStep] = {}
        self._seconds = 0.0
        self._yield_count = 0
        # What `Stream.draws` needs: the step, its scalar values, and its moments.
        self._last_output: tuple[NativeStep, FloatArray, list[float]] | None = None
        self._previous_log_evidence = series.previous_log_evidence  # before the latest row
        self._is_inside_row = False  # the batch has executed a part of a row that is not accepted
        self.row_count = 0
        self.last_yield: SummaryTree = None  # of the latest row

    @staticmethod
    def is_applicable(series: SeriesFilter) -> bool:
        """Return whether `series` is one exact particle that awaits a row, and reports only its yields."""
        settings, online_filter = series.settings, series.online_filter
        population = online_filter.population
        return (
            type(series) is SeriesFilter
            and not (settings.may_sample or settings.has_row_diagnostics)
            and series.retained_yields is None
            and not online_filter.step_cache.records_predictions
            and population.size == len(population.subpopulations) == 1
            and online_filter.is_waiting
            and population.batches[0].shape_id in online_filter.step_cache.row_reading_shapes
        )

    @classmethod
    def try_create(cls, series: SeriesFilter) -> Self | None:
        """Return a filter for `series`, which `is_applicable`, or None if the executor is not native."""
        online_filter = series.online_filter
        resident = online_filter.step_cache.runtime.try_make_resident(online_filter.population.batches[0])
        return None if resident is None else cls(series, resident)

    @property
    def log_evidence(self) -> float:
        return self._resident.state.shared_log_weight + self._log_weight

    @property
    def last_log_likelihood(self) -> float | None:
        previous = self._previous_log_evidence
        return None if previous is None else self.log_evidence - previous

    @property
    def is_consistent(self) -> bool:
        """Whether the attributes describe the state after a whole number of rows."""
        return not self._is_inside_row

    def try_filter_row(self) -> bool:
        """Filter the stream's new row, and set `last_yield`. If it returns False, call `commit_rows` next."""
        start_time = time.perf_counter()
        resident = self._resident
        log_evidence = resident.state.shared_log_weight + self._log_weight
        self._is_inside_row = True
        step = resident.advance_batch()
        if step is None:
            self._is_inside_row = False
            return False
        trees, last_output, yield_count = None, self._last_output, self._yield_count
        while True:
            cached_step = self._accepted_steps.get(step) or self._try_accept_step(step)
            if cached_step is None or resident.has_stalled:
                return False
            if cached_step.pauses_for_output:
                moments = resident.read_moments()
                if not math.isfinite(sum(moments)):
                    return False
                trees = self._output_buffer.build_step_trees(cached_step, moments)
                yield_count += len(trees)
                last_output = step, step.scalar_values.copy(), moments
            if step.step.target_shape in self._step_cache.row_reading_shapes:
                break
            if (step := resident.advance_batch()) is None:
                return False
        if trees:
            self._series.latest_yields = trees[-1:]
        self.last_yield = trees[-1] if trees else None
        self._last_output, self._yield_count = last_output, yield_count
        self._previous_log_evidence = log_evidence
        self.row_count += 1
        self._is_inside_row = False
        self._seconds += time.perf_counter() - start_time
        return True

    def _try_accept_step(self, step: NativeStep) -> CachedStep | None:
        """Return the cached step of `step`, unless it needs more than a summary of its moments."""
        cached_step = self._step_cache.cached_steps[step.descriptor.step_index]
        if (
            step.linear_ir.vector_instructions
            or cached_step.transition.boundary_kind not in ("cut", "checkpoint")
            or self._step_cache.needs_subgraphs(cached_step.outputs)
        ):
            return None
        self._accepted_steps[step] = cached_step
        return cached_step

    def commit_rows(self, rows: Rows) -> None:
        """Bring the series to the state after `rows`, which are those that `try_filter_row` has accepted."""
        series, online_filter = self._series, self._series.online_filter
        population = online_filter.population
        last_outputs = self._output_buffer.last_yield_outputs
        self._resident.store_batch()
        batch = population.batches[0]
        population.rng_counter = batch.draw_counter
        if self._last_output:
            step, scalar_values, moments = self._last_output
            self._resident.export_uniform_values(step, scalar_values)
            outputs = self._output_buffer.read_paused_outputs(
                batch, self._accepted_steps[step], np.array(moments)
            )
            last_outputs = list(outputs)[-1:]
        online_filter.elapsed_seconds += self._seconds
        online_filter.built_yield_count += self._yield_count
        series.yield_count += self._yield_count
        series.previous_log_evidence = self._previous_log_evidence
        series.adopt_rows(rows, self.start_row + self.row_count, self._is_inside_row)
        series.online_filter.output_buffer.last_yield_outputs = last_outputs
