"""`GroupStream`, which has an online filter for each value of a column."""

import contextlib
from collections.abc import Iterator

import numpy as np

from planppl.api.call_options import CallOptions
from planppl.api.data_source import load_full_table
from planppl.api.loaded_program import LoadedProgram
from planppl.api.results.groups import GroupResults, Groups, name_group
from planppl.api.results.posterior import summarize_warning
from planppl.api.results.types import PredictionSummary, ResultTree, WarningSummary
from planppl.api.streaming.base_stream import BaseStream, translate_stream_exceptions
from planppl.api.streaming.row_conversion import PlainRow
from planppl.data.conversion import DataSequence, format_group_key
from planppl.data.table import Table
from planppl.diagnostics import Diagnostic, Error
from planppl.inference.streaming.row_log import Rows


class GroupStream(BaseStream[Groups]):
    """A stream with a filter for each value of the `by` column. `Model.stream(by=...)` creates one.

    A group starts with its first row. If it fails, `errors` maps it to its `Error`, its later rows are
    ignored, and the other groups continue. `finish` returns the `Groups`.
    """

    def __init__(self, loaded: LoadedProgram, call: CallOptions) -> None:
        self._pending_groups: dict[str, None] = {}  # an ordered set of the groups that may have new yields
        super().__init__(loaded, call)

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """The errors of the first ten groups that have failed."""
        failed_groups = Groups({**self.errors}, self._prepared_run.output_names, ())
        return [diagnostic for diagnostic in failed_groups.diagnostics if diagnostic.severity == "error"]

    @property
    def warnings(self) -> list[WarningSummary]:
        """The warnings so far, in the form of `Posterior.warnings`. One that concerns a group names it."""
        warnings = [*self._prepared_run.warnings, *self._warnings.list_warnings()]
        for group, series in self._filters.by_group.items():
            group_warnings = [*series.index.list_warnings(), *series.iterate_warnings()]
            warnings += (name_group(warning, group) for warning in group_warnings)
        return list(map(summarize_warning, warnings))

    def step(self, row: object) -> ResultTree:
        """Filter one `row`, which has the `by` column; return the last value that its group yields, or None.

        Raises the group's `Error` if the group has failed.
        """
        if not (
            groups := self._try_push_plain_row(row) or self._push_to_groups([row])
        ):  # the row was skipped
            return None
        [group] = groups
        if group in self.errors:
            raise self.errors[group]
        yields = self._filters.by_group[group].take_yields()
        return yields[-1] if yields else None

    def feed(self, rows: object) -> dict[str, list[ResultTree]]:
        """Filter `rows`, a table with the `by` column; return the yields not yet returned, by group."""
        self.push_rows(rows)
        return self.take_yields()

    def push_rows(self, rows: object) -> None:
        """Filter `rows` as `feed` does, but keep their yields for `take_yields` or `finish`."""
        self._push_to_groups(rows)

    @translate_stream_exceptions
    def take_yields(self) -> dict[str, list[ResultTree]]:
        """Return the yields that have not been returned, for each group that has any."""
        groups = self._pending_groups
        self._pending_groups = {}
        return {group: yields for group in groups if (yields := self._filters.by_group[group].take_yields())}

    @translate_stream_exceptions
    def take_predictions(self) -> dict[str, dict[str, list[PredictionSummary]]]:
        """Return the result of `Stream.take_predictions` for each group that has any."""
        return self._summarize_new_predictions()

    @translate_stream_exceptions
    def _try_push_plain_row(self, row: object) -> list[str] | None:
        """Do as `_push_to_groups` if `row` needs no table and its group is running. Otherwise return None."""
        self._require_open()
        plain_row = self._converter.try_read_plain_row(row)
        header, column = self._converter.header, self._call.group_column
        if plain_row is None or header is None or column not in (names := plain_row.fields.names):
            return None
        fields = plain_row.fields.items
        key = fields[names.index(column)]
        group = format_group_key(key)
        if (
            key != key
            or (series := self._filters.by_group.get(group)) is None
            or group in self.errors
            or not set(names).issuperset(header.column_names)
            or (self._inputs.columns is None and len(names) != header.column_count)
            or not self._is_in_order(plain_row, series)
        ):
            return None
        digested_rows = DataSequence([DataSequence([fields[names.index(name)] for name in sorted(names)])])
        self._state_guard.check_rows(digested_rows)
        with self._record_failure(group):
            self._push_rows_of_group(group, self._converter.convert_single_row(plain_row.fields), plain_row)
        self._state_guard.add_rows(digested_rows)
        return [group]

    @translate_stream_exceptions
    def _push_to_groups(self, rows: object) -> list[str]:
        """Pass each of `rows` to the filter of its group, and return the groups that occur."""
        self._require_open()
        full_table = load_full_table(self._loaded, rows, self._call, self._inputs.loader)
        names = full_table.column_names
        digested_rows = full_table.select_columns(sorted(range(len(names)), key=names.__getitem__) or None)
        self._state_guard.check_rows(digested_rows)
        tables = self._split_into_groups(full_table)
        is_live = self._is_live_batch(rows)
        for group, table in tables.items():
            if self._saved_state and group in self._filters.by_group and group not in self.errors:
                self._state_guard.check_labels(
                    self._filters.by_group[group].index, self._converter.convert_rows(table, True)
                )
        for group, table in tables.items():
            if group not in self.errors:
                with self._record_failure(group):
                    self._push_to_group(group, table, is_live)
        self._state_guard.add_rows(digested_rows)
        return list(tables)

    def _split_into_groups(self, table: Table) -> dict[str, Table]:
        """Return the rows of `table` by group. A row that is in no group is skipped, or stops the stream."""
        column = self._call.group_column or ""
        with contextlib.suppress(Error):
            return table.split_by_column(column)
        table.select_columns(column)  # raises if the column itself is missing
        valid_rows = []
        for row in range(len(table)):
            try:
                table.select_rows(slice(row, row + 1)).split_by_column(column)
                valid_rows.append(row)
            except Error as error:
                if not self._try_skip_row(error):
                    self._push_to_groups(table.select_rows(slice(row)))
                    self.stop_at_error(error)
        return table.select_rows(np.array(valid_rows, np.intp)).split_by_column(column)

    def _push_to_group(self, group: str, table: Table, is_live: bool) -> None:
        if group not in self._filters.by_group:
            self._start_group(group)
        self._push_rows_of_group(group, self._converter.convert_rows(table, is_live))

    def _push_rows_of_group(self, group: str, rows: Rows, plain_row: PlainRow | None = None) -> None:
        self._pending_groups[group] = None
        series = self._filters.activate_series(group)
        if error := self._push_to_series(series, rows, group=group, plain_row=plain_row)[1]:
            raise error

    @contextlib.contextmanager
    def _record_failure(self, group: str) -> Iterator[None]:
        """Suppress an `Error` from the block, and store it in `errors[group]`."""
        try:
            yield
        except Error as error:
            self.errors[group] = type(error)(*error.diagnostics)  # a copy, without the traceback's frames

    def _load_program_data(self) -> Table:
        return load_full_table(self._loaded, None, self._call, self._inputs.loader)

    @translate_stream_exceptions
    def _build_result(self) -> Groups:
        posteriors = {}
        for group in self._filters.by_group:
            if group not in self.errors:
                with self._record_failure(group):
                    posteriors[group] = self._finisher.finish_group(group, self._prepared_run)
                    # Only the first group reports the time of the plan check.
                    self._prepared_run = self._prepared_run._replace(check_seconds=0.0)
        self._save_plot(posteriors)
        if self.errors and self._call.save_state_path and self._is_file_run:
            self.add_warning("state-not-saved", "a group has failed, so the state was not saved")
        elif self.errors and self._call.save_state_path:
            self.add_warning(
                "state-saved", "the saved state has each failed group as it was before its error"
            )

        results: GroupResults = {**posteriors, **self.errors}
        # Groups are in order of their first rows, followed by any that failed before it had a filter.
        ordered_results = {group: results[group] for group in self._filters.by_group} | results
        warnings = [*self._prepared_run.warnings, *self._warnings.list_warnings()]
        return Groups(ordered_results, self._prepared_run.output_names, warnings)
