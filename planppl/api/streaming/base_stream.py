"""The implementation that `Stream` and `GroupStream` share: filters by group, saved states, finishing."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import wraps
from typing import IO, Concatenate, NoReturn, Protocol

from planppl.api.call_options import CallOptions
from planppl.api.data_source import create_main_loader
from planppl.api.exceptions import InternalError, raise_translated
from planppl.api.loaded_program import LoadedProgram
from planppl.api.preparation import prepare_run
from planppl.api.results.groups import name_group
from planppl.api.results.posterior import Posterior
from planppl.api.streaming.filter_creation import create_filters
from planppl.api.streaming.finishing import SeriesFinisher
from planppl.api.streaming.row_conversion import PlainRow, RowConverter
from planppl.api.streaming.state_guard import StateGuard
from planppl.api.streaming.stream_warnings import StreamWarnings
from planppl.api.streaming.warm_up import iterate_example_rows, warm_up_filters
from planppl.data.options import DEFAULT_READ_OPTIONS
from planppl.data.reading import stream_rows
from planppl.data.table import Table
from planppl.diagnostics import Diagnostic, Error, make_error
from planppl.inference.streaming.adaptive_series import AdaptiveSeries
from planppl.inference.streaming.filter_set import FilterSet
from planppl.inference.streaming.row_log import Rows, count_rows, slice_rows
from planppl.inference.streaming.series_filter import MAX_SEGMENT_ROWS, SeriesFilter
from planppl.support.files import require_distinct_from_inputs
from planppl.support.garbage_collection import reduce_gc_frequency
from planppl.support.option_validation import validate_file_path
lazy from planppl.api.options import FilePath
lazy from planppl.api.results.plots import save_plots
lazy from planppl.api.results.predictions import LabeledPredictions, summarize_predictions
lazy from planppl.api.results.types import PredictionSummary
lazy from planppl.inference.reporting.predictions import concatenate_predictions
lazy from planppl.persistence.state_file import SavedState, encode_state

SINGLE_PASS_METHODS = (None, "pf", "importance", "enumerate")
UNSKIPPABLE_ERROR_CODES = ("not-streamable", "out-of-memory", "stream-closed")  # no row is their cause
# The labels that a live stream keeps for its result, over all groups, unless it has a history or a plot.
MAX_RETAINED_LABELS = 100_000
UNGROUPED_KEY = ""  # the group of the only filter of a stream without `by`


class _Resumable(Protocol):
    _saved_state: SavedState | None


def translate_stream_exceptions[S: _Resumable, **P, R](
    method: Callable[Concatenate[S, P], R],
) -> Callable[Concatenate[S, P], R]:
    """Decorate a stream's `method` with `raise_translated`. A resumed stream reports a bug as `bad-state`.

    A state file that was edited and given a new checksum may cause a failure in any later call.
    """

    @wraps(method)
    def call_method(stream: S, /, *arguments: P.args, **keywords: P.kwargs) -> R:
        try:
            return method(stream, *arguments, **keywords)
        except Exception as exception:
            try:
                raise_translated(exception)
            except InternalError as bug:
                if stream._saved_state is None:
                    raise
                raise stream._saved_state.make_mismatch_error(bug.diagnostics[0].message) from exception

    return call_method


class BaseStream[Result](ABC):
    """An online filter for each group of rows. `Result` is the type that `finish` returns."""

    _saved_state: SavedState | None = None  # the state that this stream resumed from

    @translate_stream_exceptions
    def __init__(self, loaded: LoadedProgram, call: CallOptions) -> None:
        """Check the plan, create or restore the filters, and run each until it needs a row."""
        if call.inference_options.method not in SINGLE_PASS_METHODS:
            raise make_error(
                "bad-option",
                "a stream or a saved state needs the method `pf`, `importance` or `enumerate`, "
                f"got `{call.inference_options.method}`",
            )
        if call.scheduler is not None:
            message = "the groups of a stream or a saved state cannot run on a `scheduler`"
            raise make_error("bad-option", message)
        self.errors: dict[str, Error] = {}  # by group
        self._predicted_groups: dict[str, None] = {}  # an ordered set of those that may have new predictions
        self._warnings = StreamWarnings()
        self._call = call
        self._loaded = loaded
        self._is_file_run = False  # the data can be read again, so a failed run saves nothing
        self._is_closed = False
        self.retains_index = call.plots.has_plot  # the result needs the label of every row
        if call.resume_path is not None:
            self._open_saved_state(call.resume_path)
        self._state_guard = StateGuard(call, self._saved_state)
        automatic_sites = self._saved_state.decode_automatic_sites() if self._saved_state else None
        self._prepared_run = prepare_run(
            self._loaded,
            call.explicit_options,
            has_data=True,
            is_stream=True,
            automatic_sites=automatic_sites,
        )
        self._filter_set = create_filters(self._loaded, call, self._prepared_run, self._saved_state)
        self._inputs = self._filters.settings.inputs
        index_option, day_formats = self._saved_state.decode_read_state() if self._saved_state else (None, {})
        defaults = DEFAULT_READ_OPTIONS._replace(index=index_option)
        self._inputs.loader = create_main_loader(self._loaded, call, defaults)
        self._inputs.loader.interpreter.import_day_formats(day_formats)
        header = self._saved_state.decode_header() if self._saved_state else None
        self._converter = RowConverter(self._inputs, self._warnings, header)
        self._finisher = SeriesFinisher(self._loaded, call, self._filters, self._converter, self._warnings)

        groups = list(self._filters.by_group)
        if not groups and call.group_column is None:
            groups = [UNGROUPED_KEY]
        for group in groups:
            self._start_group(group)

    def _open_saved_state(self, path: str) -> None:
        """Read the state at `path`, and reload the program with the saved library if that has changed."""
        self._saved_state = SavedState(path)
        library = self._saved_state.find_replacement_library(self._loaded.program)
        if library is not None:
            self._loaded = self._loaded.replace_library(library)
            message = "this run uses the standard library that its state was saved with"
            self.add_warning("older-library", message)
        self._saved_state.bind_program(self._loaded.bytecode)

    def __repr__(self) -> str:
        return f"<planppl.{type(self).__name__} rows={self.rows}>"

    @property
    def _filters(self) -> FilterSet:
        """The filters, which are up to date with every row."""
        self._commit_deferred_rows()
        return self._filter_set

    def _commit_deferred_rows(self) -> None:  # noqa: B027
        """Do any bookkeeping that a subclass has deferred for its latest rows."""

    @property
    def rows(self) -> int:
        """The number of rows filtered so far, including those before a resumed state was saved."""
        return sum(series.row_count for series in self._filters.by_group.values())

    @abstractmethod
    def push_rows(self, rows: object) -> None:
        """Filter `rows` as `feed` does, but keep their yields for `take_yields` or `finish`."""

    @abstractmethod
    def _load_program_data(self) -> object:
        """Return the main data that the program names itself."""

    @abstractmethod
    def _build_result(self) -> Result:
        """End the data, and return the result of `finish`."""

    def parse_batches(self, file: IO[bytes]) -> Iterator[Table]:
        """Yield the rows of `file` as they arrive, for `push_rows`. An invalid line is a bad row."""
        loader, group_column = self._inputs.loader, self._call.group_column
        columns = self._inputs.columns if group_column is None else None
        on_error = self.report_bad_row if self._call.skips_failed_rows else None
        return stream_rows(
            file, "<stdin>", columns, group_column, loader.options, on_error, loader.interpreter
        )

    @property
    def has_index(self) -> bool:
        """Whether the rows so far have a time index."""
        return any(series.index.has_index for series in self._filters.by_group.values())

    def get_yield_labels(self, count: int, group: str = UNGROUPED_KEY) -> list[str | None] | None:
        """Return the labels of the latest `count` yields of `group`, or None unless each row has had one."""
        index = self._filters.by_group[group].find_yield_index(count)
        return None if index is None else index.format_labels()

    def take_labeled_predictions(self) -> dict[str, LabeledPredictions]:
        """Remove and return the arrays of the predictions that have not been returned, by group."""
        groups, self._predicted_groups = self._predicted_groups, {}
        labeled_predictions = {}
        for group in groups:
            series = self._filters.by_group[group]
            labels = series.index.get_latest_labels(series.row_count - series.first_pending_row)
            if predictions := series.take_predictions():
                labeled_predictions[group] = LabeledPredictions(predictions, labels, series.row_count)
        return labeled_predictions

    def _summarize_new_predictions(self) -> dict[str, dict[str, list[PredictionSummary]]]:
        """Return `take_labeled_predictions()` as JSON objects."""
        if not self._call.has_predictive:
            raise make_error("bad-option", "`take_predictions` needs a stream with `predictive=True`")
        labeled_predictions = self.take_labeled_predictions()
        return {group: summarize_predictions(item.predictions) for group, item in labeled_predictions.items()}

    def add_warning(self, code: str, message: str) -> None:
        """Add a warning with `code` and `message` to the result of `finish`."""
        self._warnings.add_warning(code, message)

    def take_live_warnings(self) -> list[Diagnostic]:
        """Return the warnings that rows have caused since the previous call."""
        return self._warnings.take_live_warnings()

    @translate_stream_exceptions
    def warm_up(self, row: object = None) -> None:
        """Trace and compile the model's steps now, so that no early row waits for that.

        It filters copies of the example `row`, which leave no trace in the results. The default is a row of
        ones with the columns that the program reads.
        """
        self._require_open()
        example_rows = iterate_example_rows(
            self._loaded.program, self._inputs.columns, self._converter.header
        )
        if row is not None:
            example_rows = iter([self._converter.select_row_columns(row)])
        try:
            warm_up_filters(self._filters, example_rows, keep_snapshots=self._call.group_column is None)
        finally:
            if self._call.group_column is None:
                self._filters.activate_series(UNGROUPED_KEY)

    @translate_stream_exceptions
    def read_data(self, data: object) -> None:
        """Push `data`. As in `Model.run`, None is the program's data, or no rows if the stream is resumed."""
        self._is_file_run = True
        if data is None and self._saved_state:
            message = "no data was given, so this is the result of the saved state alone"
            self.add_warning("no-new-rows", message)
            return
        rows = self._load_program_data() if data is None else data
        if self._call.save_state_path:
            data_path = rows.file_name if isinstance(rows, Table) else rows
            program_path = self._loaded.program.main_module.source.name
            require_distinct_from_inputs(self._call.save_state_path, [data_path, program_path])
        self.push_rows(rows)

    def save_state(self, path: FilePath) -> None:
        """Write the state after the latest row to `path`, atomically. The stream remains open.

        `Model.stream(resume=path)` and `Model.run(resume=path)` continue from it. After a row has failed,
        it is the state before that row.
        """
        self._state_guard.write_state(validate_file_path("path", path), self._encode_state())

    def finish(self) -> Result:
        """End the data, run any `forecast`, and return the `Posterior`, or with `by` the `Groups`.

        A posterior's `yields` are those that the stream has not returned. This call also writes the files of
        the options `save_state` and `plot`. The stream accepts no rows afterwards.
        """
        with self.finish_with_deferred_save() as result:
            return result

    @contextlib.contextmanager
    def finish_with_deferred_save(self) -> Iterator[Result]:
        """Provide the result of `finish`, and write `save_state` only if the block succeeds.

        A caller that fails to output the result can then repeat the run from the previous state. The rows of
        a live stream cannot be read again, so its state is saved even after an `Error` or an interrupt.
        """
        self._require_open()
        path = self._call.save_state_path
        state = self._encode_state() if path else b""  # the state before the forecast
        if path:
            self._state_guard.require_replaceable(path)
        self._is_closed = True
        try:
            with reduce_gc_frequency():
                result = self._build_result()
            yield result
        except Error as error:
            self._raise_after_saving(error, state)
        except KeyboardInterrupt:
            if path and not self._is_file_run:
                self._state_guard.write_state(path, state)
            raise
        if path and not (self.errors and self._is_file_run):
            self._state_guard.write_state(path, state)

    def report_bad_row(self, error: Error) -> None:
        """Handle the `error` of a row that has changed nothing: skip the row, or stop and raise `error`."""
        if not self._try_skip_row(error):
            self.stop_at_error(error)

    def stop_at_error(self, error: Error) -> NoReturn:
        """Close the stream, save any `save_state` as of the rows so far, and raise `error`."""
        self._is_closed = True
        self._raise_after_saving(error)

    def _try_skip_row(self, error: Error) -> bool:
        """Report the `error` of a row as a warning if `on_error` allows that. Return whether it does."""
        may_skip = self._call.skips_failed_rows and error.diagnostics[0].code not in UNSKIPPABLE_ERROR_CODES
        if may_skip:
            self._warnings.add_skipped_row(error)
        return may_skip

    def _raise_after_saving(self, error: Error, state: bytes = b"") -> NoReturn:
        """Raise `error`. A live stream first writes `state`, or else its current one, to `save_state`."""
        path = self._call.save_state_path
        if not path or self._is_file_run or not self._state_guard.has_new_rows:
            raise error
        try:
            self._state_guard.write_state(path, state or self._encode_state())
        except Error as save_error:
            raise type(error)(*error.diagnostics, *save_error.diagnostics) from None
        message = f"{path} has the state before this error, after {self.rows:,} rows in total"
        raise type(error)(*error.diagnostics, Diagnostic("state-saved", message, severity="note")) from None

    def _require_open(self) -> None:
        self._commit_deferred_rows()
        if self._is_closed:
            raise make_error("stream-closed", "this stream has finished, or has failed")

    @translate_stream_exceptions
    def _encode_state(self) -> bytes:
        for series in self._filters.by_group.values():
            series.online_filter.require_open()
        self._filters.compact_stream_heap()
        digests = self._state_guard.build_digests()
        return encode_state(self._filters, self._converter.header, self._call.group_column, digests)

    def _start_group(self, group: str) -> None:
        """Run the filter of `group`, which is created if it is new, until it needs a row."""
        if group in self._filters.by_group:
            series = self._filters.activate_series(group)
        else:
            series = self._filters.add_series(group)
        if self._call.plots.has_plot:
            series.retained_yields, series.retained_predictions = [], []
        series.start_series(keep_snapshots=self._call.group_column is None)

    def _push_to_series(
        self,
        series: SeriesFilter,
        rows: Rows,
        keep_snapshots: bool = False,
        group: str | None = None,
        plain_row: PlainRow | None = None,
    ) -> tuple[int, Error | None]:
        """Filter `rows` up to one that fails and is not skipped. Return its index and its error, if any.

        With `keep_snapshots`, a yield keeps its joint distribution for `Stream.draws`. Warnings name `group`.
        `plain_row` is the source of the only one of `rows`, if that needs no table.
        """
        if self._is_file_run and isinstance(series, AdaptiveSeries) and not series.row_count:
            series.is_rereadable = True
        if self._call.has_predictive:
            self._predicted_groups[group or UNGROUPED_KEY] = None
        index, total = 0, count_rows(rows)
        if isinstance(rows, Table) and rows.index is not None:
            try:
                series.new_warnings += series.index.check_order(rows, self._converter.is_sort_requested)
            except Error as error:
                return 0, error
            retains_all = self.retains_index or self._is_file_run or series.online_filter.tape_word_count
            label_count = max(
                MAX_RETAINED_LABELS // len(self._filters.by_group), len(series.pending_yields) + total
            )
            series.index.max_label_count = None if retains_all else label_count
        while index < total:
            if self._inputs.cells.needs_compaction:
                self._filters.compact_stream_heap()
            start = index
            stop, initial_row_count = min(index + MAX_SEGMENT_ROWS, total), series.row_count
            try:
                series.push_rows(slice_rows(rows, index, stop), keep_snapshots)
                index = stop
            except Error as error:
                index += series.row_count - initial_row_count
                if not self._try_skip_row(error):
                    return index, error
                index += 1
            finally:
                consumed_count = series.row_count - initial_row_count
                if isinstance(rows, Table) and rows.index is not None:
                    series.index.add_rows(rows.select_rows(slice(start, start + consumed_count)))
                elif consumed_count and plain_row and not math.isnan(plain_row.instant):
                    series.index.defer_row(*plain_row, self._converter.convert_plain_rows)
                else:
                    series.index.add_rows(consumed_count)
                if series.new_warnings:
                    self._warnings.add_live_warnings(
                        warning if group is None else name_group(warning, group)
                        for warning in series.new_warnings
                    )
                    series.new_warnings = []
        return total, None

    def _is_in_order(self, plain_row: PlainRow, series: SeriesFilter) -> bool:
        """Return whether any label of `plain_row` passes the checks of `series` for order and repetition."""
        return math.isnan(plain_row.instant) or plain_row.instant >= series.index.min_ordered_instant

    def _is_live_batch(self, rows: object) -> bool:
        """Return whether `rows` come from `parse_batches`."""
        return isinstance(rows, Table) and not self._is_file_run

    def _save_plot(self, posteriors: dict[str, Posterior]) -> None:
        """Write the files of the plot options, including the yields that the stream has returned."""
        if not self._call.plots.has_plot or not posteriors:
            return
        complete_posteriors = {
            group: posterior.copy_with_yields(self._filters.by_group[group].retained_yields or [])
            for group, posterior in posteriors.items()
        }
        for group, posterior in complete_posteriors.items():
            posterior.predictions = concatenate_predictions(
                self._filters.by_group[group].retained_predictions or []
            )
        save_plots(complete_posteriors, self._call.plots)
