"""Filters a stream with the sliding window, in constant memory."""

import time
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import overload

import numpy as np

from planppl.data.conversion import DataSequence
from planppl.data.table import Table
from planppl.inference.execution.degeneracy import Alarms
from planppl.inference.execution.inputs import InputTables
from planppl.inference.execution.step_cache import StepCache
from planppl.inference.options import InferenceOptions
from planppl.inference.problem import InferenceProblem
from planppl.inference.reporting.marginals import SubpopulationOutput
from planppl.inference.reporting.output_buffer import OutputBuffer
from planppl.inference.reporting.trees import SummaryTree
from planppl.inference.smc.online_filter import Checkpoint, CumulativeExecutionRecord, OnlineFilter
from planppl.inference.smc.population import Population
from planppl.inference.surrogate.errors import SurrogateUnsupportedError
from planppl.inference.surrogate.fitting.series import StageCatalog
from planppl.inference.surrogate.model import selection
from planppl.inference.surrogate.model.recording import InputLoggingStepCache
from planppl.inference.surrogate.model.stages import ValueKind
from planppl.inference.surrogate.window.mixtures import DRAW_COUNTS, RowMixture
from planppl.inference.surrogate.window.sliding_window import SlidingWindow
from planppl.inference.surrogate.window.yields import YieldReporter
from planppl.runtime.particle_batch import ParticleBatch
from planppl.tracer.core.settings import TraceSettings
from planppl.tracer.core.signals import RestartRun

MIN_ROW_ESS = 25.0  # of a corrected row, below which it has an alarm: its means have an error of 0.2 sd
# Rows after which a model must have drawn a state, and its recurring steps show its static parameters.
PROBE_ROW_COUNT = 4


class _StreamStepCache(InputLoggingStepCache):
    """Adds the stages of its steps, which the series of a stream share."""

    @cached_property
    def catalog(self) -> StageCatalog:
        return StageCatalog(self)


class _WindowCheckpoint(Checkpoint):
    """Adds a snapshot of the window."""

    window: SlidingWindow


class _LastYield(Sequence[SubpopulationOutput]):
    """Holds the one subpopulation of the last yield of `mixture`, whose draws are made on first use."""

    def __init__(self, reporter: YieldReporter, mixture: RowMixture) -> None:
        self._reporter = reporter
        self._mixture = mixture

    @cached_property
    def _outputs(self) -> list[SubpopulationOutput]:
        return self._reporter.evaluate_outputs(self._mixture, self._mixture.sample_states(DRAW_COUNTS[-1:]))[
            -1:
        ]

    def __len__(self) -> int:
        return 1

    @overload
    def __getitem__(self, index: int) -> SubpopulationOutput: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[SubpopulationOutput]: ...
    def __getitem__(self, index: int | slice) -> SubpopulationOutput | Sequence[SubpopulationOutput]:
        return self._outputs[index]


class WindowFilter(OnlineFilter):
    """Filters a stream with a sliding window. Its one particle only carries the program's uniform state.

    `process_rows` and `push_rows` raise `SurrogateUnsupportedError` if the window does not apply. With
    `draws_all`, every unannotated variable is drawn; the filter sets it itself if the first rows need it.
    """

    def __init__(
        self,
        problem: InferenceProblem,
        inputs: InputTables,
        options: InferenceOptions,
        stream_index: int,
        draws_all: bool = False,
    ) -> None:
        self.draws_all = draws_all
        self.window: SlidingWindow | None = None  # None after `convert_to_particles`
        self._alarms: Alarms | None = None
        self._checked_step_count = 0
        problem = selection.draw_all_variables(problem) if draws_all else problem
        super().__init__(problem, inputs, replace(options, particles=1), stream_index)

    def _get_step_cache(self, problem: InferenceProblem, options: InferenceOptions) -> StepCache:
        return _StreamStepCache.get_or_create(problem, self.inputs, options)

    def _start_pass(self, settings: TraceSettings) -> None:
        super()._start_pass(settings)
        assert isinstance(self.step_cache, _StreamStepCache)
        self._reporter = YieldReporter(self.output_buffer)
        self.window = SlidingWindow(self.step_cache.catalog, self._reporter, self.options.seed)
        self._checked_step_count = 0

    def _restart_on_first_rows(self) -> None:
        """Keep the pass, since the window needs no particular sampler."""

    def run(self) -> None:
        if not (window := self.window):
            super().run()
            return
        start_time, catalog = time.perf_counter(), window.catalog
        [batch] = self.population.batches
        catalog.slot_kinds.setdefault(batch.shape_id, (ValueKind.LATENT,) * batch.varying_slot_count)
        try:
            has_finished = catalog.step_cache.record_rows(batch)
        except RestartRun:
            raise SurrogateUnsupportedError("the stream needs other trace settings") from None
        if catalog.step_cache.draws_flags and not self.draws_all and not self.inputs.get_table("stream")[0]:
            self.draws_all, self.problem = True, selection.draw_all_variables(self.problem)
            self._start_pass(self.problem.settings)
            self.run()
            return
        if has_finished:
            raise SurrogateUnsupportedError("the model returns before the stream ends")
        series = catalog.take_series()
        self._require_supported_steps(catalog)
        window.push_rows(series)
        self._collect_alarms(window, series.row_count)
        if self._reporter.trees and (mixture := self._reporter.last_mixture):
            keeps_draws = self.inputs.get_table("keep")[0]
            self.output_buffer.last_yield_outputs = _LastYield(self._reporter, mixture) if keeps_draws else []
        self.elapsed_seconds += time.perf_counter() - start_time

    def _require_supported_steps(self, catalog: StageCatalog) -> None:
        step_cache = catalog.step_cache
        if self._checked_step_count == len(step_cache.recorded_steps):
            return
        if any(ValueKind.OPAQUE in kinds for kinds in catalog.slot_kinds.values()):
            raise SurrogateUnsupportedError("the state holds a history, or a draw that is not Gaussian")
        if selection.find_parameter_sites(step_cache):
            raise SurrogateUnsupportedError("the model has static parameters")
        if max((count for _, count in step_cache.get_visited_steps()), default=0) >= 2:
            if self.row_count >= PROBE_ROW_COUNT and not step_cache.draws_states:
                raise SurrogateUnsupportedError("no continuous time-varying variable is drawn")
            self._checked_step_count = len(step_cache.recorded_steps) * step_cache.draws_states

    def _collect_alarms(self, window: SlidingWindow, stage_count: int) -> None:
        """Record an alarm for each poor correction among the last `stage_count` stages."""
        first_row, stop_row = self.inputs.get_table("stream")[:2]
        stage_stop = window.first_row + window.rows.row_count
        for stage_row, ess in self._reporter.corrections:
            if ess < MIN_ROW_ESS:  # the rows that were pushed together have about equally many stages
                row = (
                    int(stop_row)
                    - 1
                    - int((stage_stop - 1 - stage_row) * (stop_row - first_row) / stage_count)
                )
                self._alarms = Alarms(row, row, has_low_ess=True).merge_alarms(self._alarms)
        self._reporter.corrections.clear()

    def convert_to_particles(self) -> None:
        """Continue as a plain particle filter, from weighted draws of the current state."""
        if not (window := self.window):
            return
        self.suspended_record = CumulativeExecutionRecord(self)
        recording, [recorded_batch] = self.step_cache, self.population.batches
        log_weights, state = np.zeros(DRAW_COUNTS[-1]), np.zeros((0, DRAW_COUNTS[-1]))
        if window.rows.row_count:
            log_weights, state, _ = window.get_last_mixture().sample_states(DRAW_COUNTS[-1:])
        self.window, self.particle_count = None, len(log_weights)
        self.options = replace(self.options, particles=self.particle_count)
        self.step_cache = StepCache.get_or_create(
            self.problem._replace(settings=recording.settings), self.inputs, self.options
        )
        shape = recording.shapes[recorded_batch.shape_id]
        self.step_cache.provenance.import_state(shape, recording.provenance.export_state(shape))
        batch = ParticleBatch(
            self.step_cache.intern_shape(shape),
            recorded_batch.uniform_slots,
            list(state),
            log_weights - log_weights.max(),
        )
        batch.shared_log_weight = float(log_weights.max())
        self._tape = self.step_cache.runtime.tape
        predictions = self.output_buffer.take_predictions()
        self.output_buffer = OutputBuffer(self.step_cache)
        if predictions:
            self.output_buffer.predictions.append_predictions(predictions)
        self.population = Population(self.step_cache, self.output_buffer, self.particle_count, batch)

    def finish_stream(self, header: Table | None) -> None:
        self.push_rows(DataSequence([]), keep_snapshots=False, may_sample=False)
        if self.window and not self.is_finished:
            self.inputs.cells.feed_missing_rows(self.stream_index, self.options.forecast, header)
            self.process_rows(keep_snapshots=False)
            self.convert_to_particles()
            self.options = replace(self.options, forecast=0)
        super().finish_stream(header)

    @property
    def log_evidence(self) -> float:
        return self.window.log_evidence if self.window else super().log_evidence

    @property
    def ess(self) -> float:
        return min(self._reporter.last_ess, DRAW_COUNTS[-1]) if self.window else super().ess

    def build_new_yields(self) -> list[SummaryTree]:
        trees, self._reporter.trees = self._reporter.trees, []
        skipped_count = min(self._duplicate_yield_count, len(trees))
        self._duplicate_yield_count -= skipped_count
        self.built_yield_count += len(trees) - skipped_count
        return trees[skipped_count:] + ([] if self.window else super().build_new_yields())

    def discard_yields(self) -> None:
        self._reporter.trees = []
        super().discard_yields()

    def take_alarms(self) -> Alarms | None:
        alarms, self._alarms = self._alarms, None
        return alarms.merge_alarms(super().take_alarms()) if alarms else super().take_alarms()

    def create_checkpoint(self) -> Checkpoint:
        if not self.window:
            return super().create_checkpoint()
        checkpoint = _WindowCheckpoint(*super().create_checkpoint())
        checkpoint.window = copy(self.window)
        return checkpoint

    def restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Return to `checkpoint`, which must not be from before `convert_to_particles`."""
        super().restore_checkpoint(checkpoint)
        if isinstance(checkpoint, _WindowCheckpoint):
            self.window = copy(checkpoint.window)
            self.step_cache.runtime.take_moments()
            self._reporter.corrections.clear()
