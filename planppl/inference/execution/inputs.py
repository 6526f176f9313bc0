"""Loads the data of one run, and serves the named tables that its steps read.

The *main data* is the source that a caller's data replaces and that a forecast extends. Besides the tables of
the cell heap, there are:

    roots         the index of the root cell of each data source
    stream        the descriptor of the selected stream
    keep          one entry, which is positive if a yield must export its marginal subgraph
    skip          one entry, which is positive while a stream needs no predictions
    constants:N   a literal list of the program
"""

import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from planppl.data.loading import SourceLoader
from planppl.data.options import DEFAULT_READ_OPTIONS, ReadOptions
from planppl.data.row_order import order_rows
from planppl.data.stream_heap import StreamHeap
from planppl.data.table import OptionalIndex, Table, describe_column, find_column_index
from planppl.diagnostics import Diagnostic, Error, Label, Span, make_error
from planppl.frontend import Program
from planppl.ir.prng import FloatArray
from planppl.tracer.core.detached_values import NestedResult
from planppl.tracer.core.value_shapes import ValueShape
from planppl.tracer.interpreter.builtin_functions import CsvFile
lazy from planppl.data.forecast import build_forecast_rows
lazy from planppl.data.time_index import concatenate_indices


class MainDataSource(NamedTuple):
    """Identifies the main data, and holds what the caller supplies for it."""

    read_csv_span: Span | None  # of its `read_csv` call; if None, it is the model's first argument
    data: object = None  # a path, rows, an array or a frame; None keeps the program's data
    forecast_row_count: int = 0
    is_stream: bool = False
    read_options: ReadOptions = DEFAULT_READ_OPTIONS  # the caller's, which override those of `read_csv`
    future: object = None  # the forecast rows, in any form of `data`

    def matches_key(self, key: Hashable) -> bool:
        """Return whether `key`, a `CsvFile` or the index of an argument, denotes the main data."""
        if isinstance(key, CsvFile):
            return key.span == self.read_csv_span
        return key == 0 and self.read_csv_span is None


class DataSummary(NamedTuple):
    """Describes the rows of a run's main data."""

    row_count: int = 0  # including the forecast rows
    forecast_row_count: int = 0
    time_index: OptionalIndex = None  # with a label for each of those rows
    warnings: tuple[Diagnostic, ...] = ()


class InputTables:
    """The data sources of `program`, each loaded into `cells` when a traced step first uses it."""

    def __init__(
        self, program: Program, main_source: MainDataSource, cells: StreamHeap | None = None
    ) -> None:
        self.program = program
        self.main_source = main_source
        self.cells = cells or StreamHeap()
        self.load_seconds = 0.0
        self.row_count = 0  # of the main data or, until that is read, of the longest other source
        self.columns: tuple[str, ...] | None = None  # that the program selects from its main data
        self.reads_main_data = False
        self._program_options = DEFAULT_READ_OPTIONS  # of the main data's `read_csv`
        self._summary = DataSummary()  # of the main data
        self._future: Table | None = None
        self._other_warnings: list[Diagnostic] = []  # about the other sources
        self._covariate_errors: dict[str, Error] = {}  # by the description of a column
        self.has_single_pending_row = False  # the stream has one row that the particles have yet to consume
        self.loaded_files: dict[CsvFile, Table] = {}  # the tables other than the main data
        # The step caches whose steps read these tables. `StepCache` is defined in a module that imports this.
        self.step_caches: dict[Hashable, Any] = {}
        self.nested_results: dict[ValueShape, NestedResult] = {}  # of each nested `infer`, by its call
        self.active_nested_calls: list[ValueShape] = []  # outermost first
        self._root_indices: dict[Hashable, int] = {}
        self._constant_table_names: dict[tuple[float, ...], str] = {}
        self._tables: dict[str, FloatArray] = {"roots": np.zeros(0), "keep": np.zeros(1), "skip": np.zeros(1)}

    @cached_property
    def loader(self) -> SourceLoader:
        """The loader of the main data. Unless a caller sets it, the program must have reached that data."""
        return SourceLoader(self._program_options.override_with(self.main_source.read_options))

    @property
    def may_have_forecast(self) -> bool:
        source = self.main_source
        return source.is_stream or source.forecast_row_count > 0 or self._future is not None

    def get_table(self, name: str) -> FloatArray:
        """Return the table `name`, which may end with unused entries."""
        return self._tables[name] if name in self._tables else self.cells.get_padded_table(name)

    @contextmanager
    def skip_predictions(self) -> Iterator[None]:
        """Make the filters of a stream record no predictions within the block, which saves their pauses."""
        table = self._tables["skip"]
        outer_entry, table[0] = table[0], 1.0
        try:
            yield
        finally:
            table[0] = outer_entry

    @property
    def skips_predictions(self) -> bool:
        return self._tables["skip"].item() > 0

    def select_stream(self, stream_index: int) -> None:
        """Make steps read stream `stream_index`, and open it if it is the first that does not exist."""
        if stream_index == self.cells.stream_count:
            self.cells.open_stream()
        self._tables["stream"] = self.cells.get_stream_descriptor(stream_index)

    def intern_constants(self, values: tuple[float, ...]) -> str:
        """Return the name of a table that holds `values`."""
        if values not in self._constant_table_names:
            name = f"constants:{len(self._constant_table_names)}"
            self._constant_table_names[values] = name
            self._tables[name] = np.array(values)
        return self._constant_table_names[values]

    def get_root_index(self, key: Hashable, source: object) -> int | None:
        """Return the index in `roots` for `key`, or None for the stream. The first call loads `source`."""
        is_main = self.main_source.matches_key(key)
        if is_main:
            self.reads_main_data = True
            self.set_program_source(source)
            if self.main_source.is_stream:
                return None
        if key not in self._root_indices:
            start_time = time.perf_counter()
            root_cell = self._add_data(self._load_rows(source, is_main), is_main)
            self._root_indices[key] = len(self._root_indices)
            self._tables["roots"] = np.append(self._tables["roots"], root_cell)
            self.load_seconds += time.perf_counter() - start_time
        return self._root_indices[key]

    def set_program_source(self, source: object) -> None:
        """Adopt the columns and the options of `source`, the main data as the program names it."""
        self.columns = source.columns if isinstance(source, CsvFile) else None
        self._program_options = source.options if isinstance(source, CsvFile) else DEFAULT_READ_OPTIONS

    @property
    def main_cell_index(self) -> int:
        """The index of the main data's root cell. The program must have read its main data."""
        return next(
            int(self._tables["roots"][root_index])
            for key, root_index in self._root_indices.items()
            if self.main_source.matches_key(key)
        )

    def replace_main_data(self, rows: object) -> None:
        """Make `rows` the main data, also for the steps that have already been traced."""
        self.main_source = self.main_source._replace(data=rows)
        for key, root_index in self._root_indices.items():
            if self.main_source.matches_key(key):
                self._tables["roots"][root_index] = self._add_data(self.load_main_rows(rows), is_main=True)

    def load_main_rows(self, rows: object) -> object:
        """Return a caller's `rows`, or the table at that path, with the columns that the program selects."""
        return self.loader.load_rows(rows, self.columns, needs_table=self.main_source.future is not None)

    def resolve_path(self, file: CsvFile) -> Path:
        """Return the path of `file`, which is relative to the module that calls `read_csv`."""
        module = next(module for module in self.program.modules if module.source == file.span.source)
        return module.directory / file.path

    def load_main_source(self, source: object) -> object:
        """Return the rows of `source`, the main data as the program names it."""
        return (
            self._load_file(source, self.loader)
            if isinstance(source, CsvFile)
            else self.load_main_rows(source)
        )

    def _load_file(self, file: CsvFile, loader: SourceLoader) -> object:
        try:
            return loader.load_rows(self.resolve_path(file), file.columns)
        except Error as error:
            first, *rest = error.diagnostics
            raise Error(first._replace(related=(Label(file.span, "it is read here"),)), *rest) from None

    def _load_rows(self, source: object, is_main: bool) -> object:
        """Return the rows of `source`, or the caller's if they replace it. Cache any other file's table."""
        if is_main:
            data = self.main_source.data
            return self.load_main_source(source) if data is None else self.load_main_rows(data)
        # The other tables are ordered as the main data is, so that their rows stay aligned.
        options = source.options if isinstance(source, CsvFile) else DEFAULT_READ_OPTIONS
        loader = SourceLoader(
            options._replace(index=self.main_source.read_options.index), is_index_optional=True
        )
        if not isinstance(source, CsvFile):
            return loader.load_rows(source)
        if source not in self.loaded_files:
            table = self._load_file(source, loader)
            assert isinstance(table, Table)
            self.loaded_files[source] = table
        return self.loaded_files[source]

    def _add_data(self, rows: object, is_main: bool) -> int:
        """Add `rows` to the heap in order, update `row_count`, and return the index of their root cell."""
        forecast: int | Table = 0
        if is_main:
            rows, forecast = self._prepare_main_rows(rows)
        elif isinstance(rows, Table):
            rows = self._order_rows(rows, reports_problems=False)
            self._other_warnings += rows.warnings
        root_cell = self.cells.add_data(rows, forecast)
        length = max(0, int(self.cells.get_table("kind")[root_cell]))  # a scalar's kind is negative
        if is_main:
            self.row_count = length
        elif not self.reads_main_data:
            self.row_count = max(self.row_count, length)
        return root_cell

    def _order_rows(self, table: Table, reports_problems: bool = True) -> Table:
        """Apply `order_rows`. A table that lacks the column of the option `index` is not sorted."""
        options = self.main_source.read_options
        is_named_index = (
            table.index is not None and find_column_index([table.index.name], options.index or "") == 0
        )
        return order_rows(table, options.is_sort_requested and is_named_index, reports_problems)

    def _prepare_main_rows(self, rows: object) -> tuple[object, int | Table]:
        """Return the main data `rows` in order, and their forecast. Record their summary."""
        source = self.main_source
        self._covariate_errors = {}
        self._summary = DataSummary(forecast_row_count=source.forecast_row_count)
        if not isinstance(rows, Table):
            if source.future is not None:
                raise make_error(
                    "bad-data", "`future` needs data that is a table: rows with the same columns"
                )
            return rows, source.forecast_row_count
        table = self._order_rows(rows)
        future = table.future if source.future is None else self.loader.load_future(source.future)
        self._summary = DataSummary(time_index=table.index, warnings=table.warnings)
        if future is None and not source.forecast_row_count:
            return table, 0
        forecast = (
            source.forecast_row_count if future is None else self._order_rows(future, reports_problems=False)
        )
        forecast_rows = build_forecast_rows(table, table.index, forecast, self.columns is not None)
        self.record_future(forecast_rows)
        index = None
        if table.index is not None and forecast_rows.index is not None:
            index = concatenate_indices([table.index, forecast_rows.index])
        self._summary = DataSummary(0, len(forecast_rows), index, table.warnings + forecast_rows.warnings)
        return table, forecast_rows

    def record_future(self, forecast_rows: Table) -> None:
        """Record the next `forecast_rows`, in which `check_forecast` looks for observed cells."""
        self._future = forecast_rows

    def defer_covariate_error(self, cell_index: int, error: Error) -> None:
        """Hold the `error` of testing the forecast cell `cell_index`, whose column may yet be observed."""
        column = self.cells.get_column_description(cell_index)
        self._covariate_errors.setdefault(column, error)
        self.cells.clear_forecast_flags(column)

    def check_forecast(self) -> list[Diagnostic]:
        """Raise the first deferred error whose column the run has not observed. Return any warnings."""
        errors, self._covariate_errors = self._covariate_errors, {}
        for column, error in errors.items():
            if column not in self.cells.observed_columns:
                raise error
        future = self._future
        if future is None:
            return []
        return [
            Diagnostic(
                "observed-future",
                f"`future` has values in {description or 'the column'}, which the model observes, so they "
                "count as data: remove that column for a forecast",
                future.get_row_span(0),
                "warning",
            )
            for column in np.flatnonzero(~np.isnan(future.values).all(0)).tolist()
            if (description := describe_column(future.column_names, column, future.column_count))
            in self.cells.observed_columns
        ]

    def summarize_data(self) -> DataSummary:
        """Return the summary of the main data after a run, and apply `check_forecast`."""
        warnings = (*self._summary.warnings, *self._other_warnings, *self.check_forecast())
        return self._summary._replace(row_count=self.row_count, warnings=warnings)
