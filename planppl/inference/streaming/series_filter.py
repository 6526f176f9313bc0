"""Filters one series of a stream, and returns to the state before a row if that row fails.

A failed step changes nothing, but a row may take several steps. So the series keeps a recent checkpoint and
the rows since then. It restores the checkpoint and replays those rows, with the same random numbers.
"""

from collections.abc import Iterator
from typing import NamedTuple

from planppl.checker.verdicts import SampledSites
from planppl.data.stream_index import StreamIndex
from planppl.data.table import Table
from planppl.data.time_index import TimeIndex
from planppl.diagnostics import Diagnostic, Error
from planppl.inference.execution import degeneracy
from planppl.inference.execution.degeneracy import Alarms
from planppl.inference.execution.inputs import InputTables
from planppl.inference.options import InferenceOptions
from planppl.inference.problem import InferenceProblem
from planppl.inference.reporting.trees import SummaryTree
from planppl.inference.result import InferenceResult
from planppl.inference.smc.online_filter import Checkpoint, OnlineFilter
from planppl.inference.streaming.row_log import RowLog, Rows, count_rows, slice_rows
lazy from planppl.inference.reporting.predictions import (
    Predictions,
    concatenate_predictions,
    select_rows_from,
)

CHECKPOINT_INTERVAL_ROWS = 64  # it trades the cost of copying the particles against that of a replay
MAX_SEGMENT_ROWS = 2**16  # rows that enter the cell heap at once
TAPE_WORDS_PER_PARTICLE_STEP = 8  # that cost as much to copy as to advance one particle by one row
MIN_ROWS_BETWEEN_ALARMS = 100  # below this gap, a live stream does not report an alarm again


class StreamSettings(NamedTuple):
    """Holds what all the series of a stream share."""

    problem: InferenceProblem
    inputs: InputTables
    options: InferenceOptions  # with `particles` None, each series adapts
    may_sample: bool  # false if the checker has proved that inference is exact
    sampled_sites: SampledSites  # that the checker finds
    has_yields: bool  # whether the program has a `yield`, or reports predictions
    has_row_diagnostics: bool


class SeriesFilter:
    """Runs an `OnlineFilter` with a fixed particle count on stream `stream_index`, and holds its yields."""

    advice = degeneracy.FIXED_COUNT_ADVICE  # ends the warning `degenerate`
    collapse_advice = f"use more particles, or {advice}"  # ends each warning `collapsed`

    def __init__(self, settings: StreamSettings, stream_index: int) -> None:
        self.settings = settings
        self.stream_index = stream_index
        self.row_log = RowLog()
        self.index = StreamIndex()
        self.pending_yields: list[SummaryTree] = []
        self.latest_yields: list[SummaryTree] = []  # the last one, if there has been any
        self.retained_yields: list[SummaryTree] | None = None  # set to a list to collect every yield
        self.pending_predictions: list[Predictions] = []
        self.first_pending_row = 0  # the first whose predictions have not been taken
        self.retained_predictions: list[Predictions] | None = None  # set to a list to collect them all
        self.yield_count = 0  # including those before a resumed state was saved
        self._first_yield_index = 0  # of this run
        self.alarms: Alarms | None = None
        self.new_warnings: list[Diagnostic] = []  # for a live stream to take
        self._checkpoint: Checkpoint | None = None  # None stands for the start of the program
        self._scheduled_checkpoint_row = 0  # of the latest one that no replay has made
        self.previous_log_evidence: float | None = None  # before the latest row
        self.online_filter = self.create_filter()

    def create_filter(self) -> OnlineFilter:
        """Return a filter at the start of the program, which has not run."""
        problem, inputs, options, *_ = self.settings
        return OnlineFilter(problem, inputs, options, self.stream_index)

    @property
    def row_count(self) -> int:
        return self.online_filter.row_count

    @property
    def last_log_likelihood(self) -> float | None:
        """Return the log predictive density of the latest row, or None before the first of this run."""
        previous = self.previous_log_evidence
        return None if previous is None else self.online_filter.log_evidence - previous

    @property
    def has_returned_yields(self) -> bool:
        """Return whether the caller has taken any yield of this run."""
        return self.yield_count - len(self.pending_yields) > self._first_yield_index

    def find_yield_index(self, count: int) -> TimeIndex | None:
        """Return the labels of the latest `count` yields, or None unless each row of this run has had one."""
        has_one_for_each_row = self.yield_count - self._first_yield_index == self.index.row_count
        return self.index.get_latest_labels(count) if has_one_for_each_row else None

    def list_checkpoints(self) -> list[Checkpoint]:
        """Return the checkpoints, whose particles refer to cells of the heap."""
        return [self._checkpoint] if self._checkpoint else []

    def start_series(self, keep_snapshots: bool) -> None:
        """Run until the program needs a row. With `keep_snapshots`, yields keep their joint distribution."""
        self._first_yield_index, self.first_pending_row = self.yield_count, self.row_count
        self.online_filter.process_rows(keep_snapshots)
        self._collect_outputs(self.online_filter.build_new_yields(), row=None)
        if self.row_count:  # the filter was restored from a saved state
            if self.row_log.stop_row < self.row_count:
                self.row_log = RowLog(self.row_count)
            self._save_checkpoint()

    def push_rows(self, rows: Rows, keep_snapshots: bool = False) -> None:
        """Filter `rows`. If one raises an `Error`, the state is that after the rows before it."""
        self.online_filter.require_open()
        start, total = 0, count_rows(rows)
        while start < total and not self.online_filter.is_finished:
            # The last row is a segment of its own, so that its log-likelihood is known.
            length = 1
            if start < total - 2 and not self.settings.has_row_diagnostics:
                length = min(self._get_max_segment_length(), total - 1 - start)
            self._filter_segment(slice_rows(rows, start, start + length), keep_snapshots)
            start += length

    def _get_max_segment_length(self) -> int:
        return MAX_SEGMENT_ROWS

    def _filter_segment(self, rows: Rows, keep_snapshots: bool) -> None:
        """Filter `rows` at once. If that is not acceptable, find the responsible row by bisection."""
        length, start_row = count_rows(rows), self.row_count
        if length == 1:
            self._filter_row(rows, keep_snapshots)
            return
        try:
            yields = self._advance_filter(rows, keep_snapshots)
        except Error:
            pass  # the bisection raises it again
        else:
            if not self._needs_adaptation():
                self._commit_rows(rows, yields)
                return
        self._rewind_to_row(start_row)
        for start, stop in (0, length // 2), (length // 2, length):
            if not self.online_filter.is_finished:
                self._filter_segment(slice_rows(rows, start, stop), keep_snapshots)

    def _needs_adaptation(self) -> bool:
        """Return whether the filter's latest rows must be filtered again in another way."""
        return False

    def _filter_row(self, row: Rows, keep_snapshots: bool) -> None:
        self._commit_rows(row, self._advance_one_row(row, keep_snapshots))

    def _advance_one_row(self, row: Rows, keep_snapshots: bool) -> list[SummaryTree]:
        """Filter `row` and return its yields. If it raises an `Error`, first restore the previous state."""
        online_filter, start_row = self.online_filter, self.row_count
        log_evidence, last_outputs = (
            online_filter.log_evidence,
            online_filter.output_buffer.last_yield_outputs,
        )
        try:
            yields = self._advance_filter(row, keep_snapshots)
        except Error:
            self._rewind_to_row(start_row)
            if self.online_filter is online_filter:
                online_filter.output_buffer.last_yield_outputs = last_outputs
            raise
        self.previous_log_evidence = log_evidence
        return yields

    def _advance_filter(self, rows: Rows, keep_snapshots: bool) -> list[SummaryTree]:
        self.online_filter.push_rows(rows, keep_snapshots, self.settings.may_sample)
        return self.online_filter.build_new_yields()

    def _commit_rows(self, rows: Rows, yields: list[SummaryTree]) -> None:
        """Accept `rows`, which the filter has just read, and their `yields`."""
        row_count = self.row_count
        self._collect_outputs(yields, row_count - 1)
        is_checkpoint_due = row_count >= self._scheduled_checkpoint_row + CHECKPOINT_INTERVAL_ROWS
        if is_checkpoint_due and self._can_afford_checkpoint(row_count):
            self._save_checkpoint()
            self.row_log.discard_rows_before(row_count)
        else:
            self.row_log.append_rows(rows)

    def adopt_rows(self, rows: Rows, stop_row: int, must_rewind: bool) -> None:
        """Accept `rows`, which end at `stop_row` and which the caller has made the filter read.

        If `must_rewind`, the filter has also executed a part of the next row.
        """
        if must_rewind:
            self.row_log.append_rows(rows)
            self._rewind_to_row(stop_row)
        elif count_rows(rows):
            self._commit_rows(rows, [])

    def _can_afford_checkpoint(self, row_count: int) -> bool:
        """Return whether the rows since the checkpoint have cost more than another, which copies the tape."""
        new_row_count = row_count - self._scheduled_checkpoint_row
        step_count = new_row_count * (self.online_filter.population.size + CHECKPOINT_INTERVAL_ROWS)
        return self.online_filter.tape_word_count <= TAPE_WORDS_PER_PARTICLE_STEP * step_count

    def _save_checkpoint(self) -> None:
        self._checkpoint = self.online_filter.create_checkpoint()
        self._scheduled_checkpoint_row = self.row_count

    def _rewind_to_row(self, row: int) -> None:
        """Restore the state before `row`, whose predecessors have been committed."""
        self._restore_filter(self._checkpoint)
        self._replay_rows(row)

    def _restore_filter(self, checkpoint: Checkpoint | None) -> None:
        """Restore `checkpoint`, or start a new filter if it is None."""
        self.settings.inputs.cells.rewind_stream(self.stream_index, checkpoint.row_count if checkpoint else 0)
        if checkpoint:
            self.online_filter.restore_checkpoint(checkpoint)
        else:
            self.online_filter = self.create_filter()
            self.online_filter.process_rows(keep_snapshots=False)
            self.online_filter.build_new_yields()  # the series already has those before the first row

    def _replay_rows(self, stop_row: int) -> None:
        """Filter the logged rows up to `stop_row` with no output, and save a checkpoint there."""
        for block in self.row_log.read_blocks(self.row_count, stop_row):
            for start in range(0, count_rows(block), MAX_SEGMENT_ROWS):
                rows = slice_rows(block, start, start + MAX_SEGMENT_ROWS)
                with self.settings.inputs.skip_predictions():
                    self.online_filter.push_rows(rows, False, self.settings.may_sample)
                self.online_filter.discard_yields()
        self.online_filter.take_alarms()
        self._checkpoint = self.online_filter.create_checkpoint() if stop_row else None

    def _collect_outputs(self, yields: list[SummaryTree], row: int | None) -> None:
        """Hold `yields` for `take_yields`, and record any alarms. `row` is None outside a row."""
        self.yield_count += len(yields)
        self.latest_yields = yields[-1:] or self.latest_yields
        if self.retained_yields is not None:
            self.retained_yields += yields
        self.pending_yields += self.attach_diagnostics(yields, row)
        if row is not None:  # the predictions before the first row wait for it, since a restart repeats them
            self._collect_predictions()
        if alarms := self._take_alarms():
            if not self.alarms or alarms.last_row >= self.alarms.last_row + MIN_ROWS_BETWEEN_ALARMS:
                self.new_warnings.append(degeneracy.make_alarm_warning(alarms, self.advice))
            self.alarms = alarms.merge_alarms(self.alarms)

    def _collect_predictions(self) -> None:
        if predictions := self.online_filter.output_buffer.take_predictions():
            self.pending_predictions.append(predictions)
            if self.retained_predictions is not None:
                self.retained_predictions.append(predictions)

    def take_predictions(self) -> Predictions:
        """Remove and return the pending predictions."""
        parts, self.pending_predictions, self.first_pending_row = self.pending_predictions, [], self.row_count
        return concatenate_predictions(parts) if parts else {}

    def adopt_predictions(self, all_predictions: Predictions) -> None:
        """Replace the pending predictions by those of `all_predictions`, from a run on all the rows."""
        self.pending_predictions = [select_rows_from(all_predictions, self.first_pending_row)]
        if self.retained_predictions is not None:
            self.retained_predictions = [all_predictions]

    def _take_alarms(self) -> Alarms | None:
        return self.online_filter.take_alarms()

    def attach_diagnostics(self, yields: list[SummaryTree], row: int | None) -> list[SummaryTree]:
        """Return `yields`, each in a dict with the diagnostics of `row` if the settings ask for those."""
        if not (yields and self.settings.has_row_diagnostics):
            return yields
        log_likelihood = None if row is None else self.last_log_likelihood
        diagnostics = {"row": row, "log_likelihood": log_likelihood, "ess": self.online_filter.ess}
        return [{"yield": tree, **diagnostics} for tree in yields]

    def take_yields(self) -> list[SummaryTree]:
        """Remove and return the pending yields."""
        yields, self.pending_yields = self.pending_yields, []
        return yields

    def iterate_warnings(self) -> Iterator[Diagnostic]:
        """Yield the warnings of degeneracy, for the rows so far."""
        yield from self.online_filter.list_collapsed_warnings(self.collapse_advice)
        if self.alarms:
            yield degeneracy.make_alarm_warning(self.alarms, self.advice)

    def adopt_yields(self, all_yields: list[SummaryTree]) -> None:
        """Replace the pending yields by the last of `all_yields`, which are from a run on all the rows."""
        if self.retained_yields is not None:
            self.retained_yields = all_yields[self.yield_count - len(self.retained_yields) :]
        if self.settings.has_row_diagnostics:  # only the filter has those
            self.pending_yields += self.attach_diagnostics(all_yields[self.yield_count :], row=None)
        else:
            self.pending_yields = all_yields[self.yield_count - len(self.pending_yields) :]
        self.yield_count = len(all_yields)

    def finish_series(self, header: Table | None) -> InferenceResult:
        """Run any forecast, whose rows have the columns of `header`, and the rest of the model."""
        self.online_filter.finish_stream(header)
        self._collect_outputs(self.online_filter.build_new_yields(), row=None)
        self._collect_predictions()
        return InferenceResult.from_filter(self.online_filter, list(self.iterate_warnings()))
