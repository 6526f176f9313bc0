"""A series that chooses its own strategy, and filters a row again until it is accurate.

It starts with the sliding window where that may apply, and otherwise with a particle filter. Once that has
drawn a static parameter, a pilot run selects a strategy for it, which replays the rows. Every decision is
made at a row that depends on the data alone, so the results do not depend on how the rows are batched.
"""

import math
from collections import deque
from dataclasses import replace
from functools import partial
from typing import override

from planppl.diagnostics import Error, InferenceError
from planppl.inference.budget.pass_runner import PassRunner
from planppl.inference.execution.degeneracy import Alarms
from planppl.inference.reporting.trees import SummaryTree
from planppl.inference.smc.online_filter import Checkpoint, CumulativeExecutionRecord, OnlineFilter
from planppl.inference.streaming.parameter_filter import TapeNeeded
from planppl.inference.streaming.parameter_strategy import ParameterStrategy
from planppl.inference.streaming.particle_strategy import ParticleStrategy
from planppl.inference.streaming.row_log import Rows, concatenate_rows, count_rows
from planppl.inference.streaming.selection import select_initial_strategy, select_strategy
from planppl.inference.streaming.series_filter import SeriesFilter, StreamSettings
from planppl.inference.streaming.window_strategy import WindowStrategy, convert_to_particles
from planppl.inference.surrogate.errors import SurrogateUnsupportedError
from planppl.ir.prng import derive_draw_key, derive_stream_key

WINDOW_CHECKPOINT_COUNT = 2  # a rerun starts from the oldest, and so covers one or two intervals
PROBE_ROW_COUNT = 4  # the first rows, which select the strategy, are filtered one at a time
MIN_PILOT_ROWS = 64  # the rows are repeated up to this count, so that every initial state has been replaced


class _WindowFailure(Error):
    """Reports that the window cannot fit some row. It is an `Error` so that the series finds that row."""


class AdaptiveSeries(SeriesFilter):
    """Filters the stream `stream_index` by a `Strategy` that suits the model."""

    advice = (
        "the stream has tried its largest filter, so check that the model fits these rows, or run it on a "
        "file, which has a larger budget"
    )
    collapse_advice = "run it on a file, where the parameters can be fitted to all the rows at once"

    def __init__(self, settings: StreamSettings, stream_index: int) -> None:
        self.strategy = select_initial_strategy(settings)
        self.is_rereadable = False  # whether the caller has all the rows anyway, so that the log keeps them
        self._examined_sites: set[int] = set()  # the drawn sites that the choice of `strategy` reflects
        self._examined_step_count = 0
        self._window_checkpoints = deque[Checkpoint | None]([None], WINDOW_CHECKPOINT_COUNT)
        self._lowest_ess = math.inf
        super().__init__(settings, stream_index)

    @override
    def create_filter(self) -> OnlineFilter:
        return self.strategy.create_filter(self.settings, self.stream_index)

    @override
    def list_checkpoints(self) -> list[Checkpoint]:
        checkpoints = [self._checkpoint, *self._window_checkpoints]
        return list({id(checkpoint): checkpoint for checkpoint in checkpoints if checkpoint}.values())

    @property
    def needs_all_rows(self) -> bool:
        """Return whether the log has all the rows, and a saved state must have them too."""
        has_use = self.strategy.has_static_parameters or self.online_filter.has_history
        return has_use and not self.row_log.start_row

    @property
    def needs_file_run(self) -> bool:
        """Return whether the result should come from a default run on the rows of the log."""
        online_filter = self.online_filter
        if self.row_log.start_row or not self.row_count:
            return False
        is_better = (
            self.is_rereadable or online_filter.has_history or self.strategy.needs_file_run(online_filter)
        )
        return is_better and (online_filter.has_draws or online_filter.has_history)

    # Filtering

    @override
    def start_series(self, keep_snapshots: bool) -> None:
        try:
            super().start_series(keep_snapshots)
        except SurrogateUnsupportedError:
            self.strategy = ParticleStrategy(has_static_parameters=False)
            self.online_filter = self.create_filter()
            super().start_series(keep_snapshots)
        self._window_checkpoints = deque([self._checkpoint], WINDOW_CHECKPOINT_COUNT)
        if self.row_count:  # the filter was restored from a saved state
            self._examined_sites = CumulativeExecutionRecord(self.online_filter).sampled_sites
            if monitor := self.online_filter.population.monitor:
                self._lowest_ess = monitor.lowest_ess

    @override
    def _get_max_segment_length(self) -> int:
        interval, row_count = self.strategy.checkpoint_interval, self.row_count
        if row_count < PROBE_ROW_COUNT:
            return 1
        return (
            self._find_next_checked_row_count(row_count) or row_count - row_count % interval + interval
        ) - row_count

    def _find_next_checked_row_count(self, row_count: int) -> int | None:
        if self.row_log.start_row or not isinstance(self.strategy, WindowStrategy):
            return None
        return self.strategy.find_next_checked_row_count(self.online_filter, row_count)

    def _check_window(self, rows: Rows, yields: list[SummaryTree]) -> None:
        """Raise `_WindowFailure` if a check is due after `rows`, which gave `yields`, and fails."""
        row_count = self.row_count
        if (
            isinstance(self.strategy, WindowStrategy)
            and self._find_next_checked_row_count(row_count - 1) == row_count
        ):
            has_missed_mode = self.strategy.has_missed_mode(
                self.online_filter.log_evidence, yields, self._load_rows(rows)
            )
            self.settings.inputs.cells.rewind_stream(self.stream_index, row_count)
            if has_missed_mode:
                raise _WindowFailure

    @override
    def _advance_filter(self, rows: Rows, keep_snapshots: bool) -> list[SummaryTree]:
        start_row = self.row_count
        while True:
            if monitor := self.online_filter.population.monitor:
                monitor.lowest_ess = self.online_filter.population.size
            try:
                yields = super()._advance_filter(rows, keep_snapshots)
            except SurrogateUnsupportedError:
                raise _WindowFailure from None
            except TapeNeeded:
                assert isinstance(self.strategy, ParameterStrategy)
                self.strategy.has_tape = True
                self._restart_filter(start_row)
            else:
                self._check_window(rows, yields)
                if not self._reselect_strategy(rows, start_row):
                    return yields

    @override
    def _needs_adaptation(self) -> bool:
        return self.strategy.is_inaccurate(self.online_filter)

    @override
    def _filter_row(self, row: Rows, keep_snapshots: bool) -> None:
        index = self.row_count
        load_rows = partial(self._load_rows, row)
        while True:
            try:
                yields = self._advance_one_row(row, keep_snapshots)
            except _WindowFailure:
                self._filter_row_without_window(row, keep_snapshots)
                return
            except InferenceError as error:
                is_extinct = error.diagnostics[0].code == "zero-weight"
                if not (is_extinct and self.strategy.try_improve(self.online_filter, index, load_rows, True)):
                    raise
            else:
                if not (
                    self._needs_adaptation()
                    and self.strategy.try_improve(self.online_filter, index, load_rows, False)
                ):
                    self._commit_rows(row, yields)
                    return
            if self.strategy.replays_all_rows:
                self._restart_filter(index)
            else:
                self._restore_filter(self._window_checkpoints[0])
                self.strategy.adjust_filter(self.online_filter)
                self._replay_rows(index)

    def _filter_row_without_window(self, row: Rows, keep_snapshots: bool) -> None:
        """Filter `row` with particles. If it fails with those too, the window is kept for the later rows."""
        index = self.row_count
        previous = self.strategy, self.online_filter, self._checkpoint, self._window_checkpoints
        if had_window := isinstance(self.strategy, WindowStrategy):
            self.online_filter.release_step_cache()
            self._leave_window(index)
        try:
            self._filter_row(row, keep_snapshots)
        except Error:
            if had_window:
                self.strategy, self.online_filter, self._checkpoint, self._window_checkpoints = previous
                self.online_filter.acquire_step_cache()
                self._rewind_to_row(index)
            raise

    @override
    def _rewind_to_row(self, row: int) -> None:
        try:
            super()._rewind_to_row(row)
        except SurrogateUnsupportedError:  # a step that the later rows have traced rules the window out
            if self._checkpoint:
                self._restore_filter(self._checkpoint)
            self._leave_window(row)

    def _leave_window(self, row: int) -> None:
        """Replace the window by a particle filter before `row`: from the first row, if the log has it."""
        if not self.row_log.start_row:
            self.strategy = ParticleStrategy(has_static_parameters=False)
            self._restart_filter(row)
            return
        self.strategy, self.online_filter = convert_to_particles(self.online_filter)
        self._window_checkpoints = deque([self.online_filter.create_checkpoint()], WINDOW_CHECKPOINT_COUNT)
        self._replay_rows(row)

    def _restart_filter(self, row: int) -> None:
        """Create a filter by the current strategy, and replay the rows before `row`."""
        self._window_checkpoints = deque([None], WINDOW_CHECKPOINT_COUNT)
        self._examined_step_count = 0
        self._restore_filter(None)
        self._replay_rows(row)

    @override
    def _commit_rows(self, rows: Rows, yields: list[SummaryTree]) -> None:
        online_filter, row_count = self.online_filter, self.row_count
        self.row_log.append_rows(rows)
        self.strategy.accept_rows(online_filter)
        self._collect_outputs(yields, row_count - 1)
        if monitor := online_filter.population.monitor:
            monitor.lowest_ess = self._lowest_ess = min(self._lowest_ess, monitor.lowest_ess)
        if row_count % self.strategy.checkpoint_interval:
            return
        self.strategy.end_interval(online_filter)
        if self._can_afford_checkpoint(row_count):
            self._save_checkpoint()
            self._window_checkpoints.append(self._checkpoint)
            oldest = self._window_checkpoints[0]
            if oldest and not (self.is_rereadable or self.needs_all_rows):
                self.row_log.discard_rows_before(oldest.row_count)

    @override
    def _take_alarms(self) -> Alarms | None:
        alarms = super()._take_alarms()
        if not alarms or (not self.settings.has_yields and self.needs_file_run):
            return None  # nothing that the alarms concern is reported
        return self.strategy.select_alarms(alarms)

    # Selecting a strategy

    def _load_rows(self, new_rows: Rows, min_row_count: int = 0) -> PassRunner:
        """Make the logged rows and `new_rows` the pending batch, and return a runner for passes over them."""
        problem, inputs, options, *_ = self.settings
        rows = concatenate_rows([self.row_log.read_all_rows(), new_rows])
        row_count = count_rows(rows)
        if row_count < min_row_count:
            rows = concatenate_rows([rows] * -(-min_row_count // row_count))
        inputs.cells.rewind_stream(self.stream_index, 0)
        inputs.cells.feed_rows(self.stream_index, rows)
        inputs.row_count, inputs.has_single_pending_row = count_rows(rows), False
        inputs.get_table("keep")[0] = 0.0
        seed = derive_draw_key(derive_stream_key(options.seed), -row_count)
        problem = problem._replace(settings=problem.settings._replace(predictions="none"))
        return PassRunner(problem, inputs, replace(options.with_statistics(None), seed=seed, progress=None))

    def _find_new_drawn_sites(self) -> set[int]:
        """Return the sites that the filter has drawn since its strategy was last reviewed."""
        cached_steps = self.online_filter.step_cache.cached_steps
        if len(cached_steps) == self._examined_step_count:
            return set()
        # The steps of other groups are here too, so only the slower record is conclusive.
        traced_sites = {*draw.sites for cached in cached_steps for draw, _ in cached.transition.trace.draws}
        if traced_sites <= self._examined_sites:
            self._examined_step_count = len(cached_steps)
            return set()
        return CumulativeExecutionRecord(self.online_filter).sampled_sites - self._examined_sites

    def _reselect_strategy(self, rows: Rows, start_row: int) -> bool:
        """Review the strategy if `rows` have drawn a new site. Return whether they must be filtered again."""
        is_fixed = self.row_log.start_row or self.settings.problem.settings.is_stratified
        if (
            is_fixed
            or isinstance(self.strategy, WindowStrategy)
            or not (new_sites := self._find_new_drawn_sites())
        ):
            return False
        self._examined_sites |= new_sites
        provenance = self.online_filter.step_cache.provenance
        if self._examined_sites <= provenance.time_varying_sites - provenance.static_sites:
            return False
        self.online_filter.release_step_cache()
        strategy = select_strategy(self._load_rows(rows, MIN_PILOT_ROWS), self.settings)
        if strategy.identity == self.strategy.identity:
            self.online_filter.acquire_step_cache()
            self._rewind_to_row(start_row)
        else:
            self.strategy = strategy
            self._restart_filter(start_row)
        return True
