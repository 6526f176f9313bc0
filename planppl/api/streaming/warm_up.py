"""Traces and compiles the steps of a stream before its first row, by filtering example rows."""

import ast
from collections.abc import Iterable, Iterator
from contextlib import suppress

from planppl.data.cell_kinds import HAS_MISSING_CELLS
from planppl.data.conversion import DataSequence
from planppl.data.table import Table
from planppl.diagnostics import Error, make_error
from planppl.frontend import Program
from planppl.inference.streaming.filter_set import FilterSet
from planppl.inference.streaming.series_filter import SeriesFilter

EXAMPLE_ROW_COUNT = 6  # pushed one at a time; the shape of most models recurs by the third
EXAMPLE_BATCH_ROWS = (
    48  # pushed at once; two such batches fill a sliding window, which then folds its old rows
)
MAX_GUESSED_WIDTH = 8  # columns of an unnamed row


def iterate_example_rows(
    program: Program, columns: tuple[str, ...] | None, header: Table | None
) -> Iterator[object]:
    """Yield rows of ones, with the `columns` that `program` selects or those of `header`, or else guesses."""
    if names := columns or (header.column_names if header is not None else ()):
        yield 1.0 if len(names) == 1 else DataSequence([1.0] * len(names), names)
        return
    yield 1.0
    nodes = (node for module in program.modules for node in ast.walk(module.tree))
    names = tuple(dict.fromkeys(filter(None, map(_match_field_name, nodes))))
    yield DataSequence([1.0] * len(names), names)
    for width in range(2, MAX_GUESSED_WIDTH + 1):
        yield DataSequence([1.0] * width)


def _match_field_name(node: ast.AST) -> str | None:
    match node:
        case ast.Attribute(_, name) | ast.Subscript(_, ast.Constant(str(name))):
            return name
    return None


def warm_up_filters(filters: FilterSet, example_rows: Iterable[object], keep_snapshots: bool) -> None:
    """Trace and compile the steps of `filters` on the first of `example_rows` that the model accepts."""
    for row in example_rows:
        with filters.open_scratch_series() as series:
            with suppress(Error):
                series.start_series(keep_snapshots)
                _push_example_rows(series, row, keep_snapshots)
            if series.row_count or series.online_filter.is_finished:
                series.online_filter.step_cache.runtime.compile_self_loops(
                    series.online_filter.population.size
                )
                return
    message = "`warm_up` found no example row that the model accepts: pass it a typical row"
    raise make_error("bad-data", message)


def _push_example_rows(series: SeriesFilter, row: object, keep_snapshots: bool) -> None:
    """Push `row` as `step` and as `feed` do, first to complete data and then to data that has had a gap."""
    for has_gaps in False, True:
        if has_gaps:
            series.settings.inputs.cells.add_traits(HAS_MISSING_CELLS)
        for _ in range(EXAMPLE_ROW_COUNT):
            series.push_rows(DataSequence([row]), keep_snapshots)
        series.push_rows(DataSequence([row] * EXAMPLE_BATCH_ROWS))
