"""Infers the columns of the data that a model reads, and samples a data set with those columns."""

import ast
import contextlib
import io
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from planppl.api.call_options import CallOptions
from planppl.api.data_source import create_inputs, find_data_source
from planppl.api.loaded_program import LoadedProgram
from planppl.api.output_names import ValueName
from planppl.api.preparation import prepare_run
from planppl.api.results.series import extract_result_series
from planppl.api.results.types import ResultTree, SimulatedRow
from planppl.data.conversion import build_table_from_columns, try_convert_to_table
from planppl.data.forecast import repeat_rows
from planppl.data.formats.limits import MAX_TABLE_CELLS
from planppl.data.row_order import order_rows
from planppl.data.table import Table
from planppl.diagnostics import Error, make_error
from planppl.inference.methods.replicates import Replicates, simulate_replicates
from planppl.support.files import require_distinct_from_inputs, require_writable, write_atomically, write_csv
from planppl.support.option_validation import validate_file_path, validate_integer

# The widest table that is tried if the program does not name its columns. Each width costs one run.
MAX_CANDIDATE_COLUMNS = 64
PLACEHOLDER_VALUE = 1 - 2**-40  # the content of a cell until an `observe` samples it
ROW_NUMBER_COLUMN = "row number"  # not an identifier, so a program is unlikely to use it
REPLICATE_COLUMN = "replicate"
COLUMN_MISMATCH_CODES = ("bad-width", "bad-cell", "no-column", "index-error")  # errors from a wrong header
NON_COLUMN_ATTRIBUTES = ("append", "pop", "T")  # those of lists and arrays

type Header = tuple[str, ...]


class SimulatedData(NamedTuple):
    """The rows of all the simulated data sets, and the returned values if they were requested."""

    table: Table
    truth: ResultTree


class SimulatedRows(list[SimulatedRow]):
    """The simulated rows: plain values if there is one column, else dicts by `column_names`.

    With the option `truth`, the attribute `truth` is the value that the model returned, with an array over
    the replicates for each number.
    """

    def __init__(self, data: SimulatedData) -> None:
        table, self.truth = data
        self.column_names = table.column_names
        columns = [table.get_column(index) for index in range(table.column_count)]
        if table.column_count == 1:
            super().__init__(columns[0])
        else:
            rows = zip(*columns, strict=True)
            super().__init__(dict(zip(self.column_names, row, strict=True)) for row in rows)


def simulate_dataset(
    loaded: LoadedProgram,
    row_count: int,
    data: object,
    call: CallOptions,
    replicates: int | None,
    truth: object,
) -> SimulatedData:
    """Return `row_count` rows sampled from the model. Unobserved cells are copied from `data`.

    If `data` is None they come from the program's data. Without that too, each candidate header is tried.
    `replicates` and `truth` are as in `Model.simulate`.
    """
    row_count = validate_integer("steps", row_count, 0)
    replicate_count = 1 if replicates is None else validate_integer("replicates", replicates, 1)
    truth_path = None if isinstance(truth, bool | None) else validate_file_path("truth", truth)
    if truth_path is not None:
        require_writable(truth_path)
        require_distinct_from_inputs(truth_path, [data, loaded.program.main_module.source.name])
    options = {**call.explicit_options, "force": True}
    prepared = prepare_run(loaded, options, has_data=True, automatic_sites=frozenset())  # all is sampled
    problem = prepared.problem
    inputs = create_inputs(loaded, None, call)
    with contextlib.suppress(Error):  # the program's data file may be the one that is being generated
        inputs, source = find_data_source(loaded, CallOptions(options))
        if data is None:
            data = try_convert_to_table(inputs.load_main_source(source), include_short_lists=True) or None
    if inputs.columns:
        headers = [inputs.columns]
    else:
        headers = list(dict.fromkeys(_generate_candidate_headers(loaded, problem.settings.model_name)))

    if truth_path is not None and isinstance(data, Table):
        require_distinct_from_inputs(truth_path, [data.file_name])

    def sample_table(template: Table, has_placeholders: bool) -> SimulatedData:
        if replicate_count * max(row_count, 1) * template.column_count > MAX_TABLE_CELLS:
            raise make_error("data-too-large", f"a simulated table is limited to {MAX_TABLE_CELLS:,} cells")
        rows = repeat_rows(order_rows(template, call.read_options.is_sort_requested, False), row_count)
        simulation_inputs = create_inputs(loaded, None, call)
        samples = simulate_replicates(
            problem, simulation_inputs, rows, call.inference_options, replicate_count, bool(truth)
        )
        table = _stack_replicates(rows, samples)
        if has_placeholders:
            table = _remove_placeholders(table, row_count)
        if replicates is not None:
            table = _add_replicate_column(table, replicate_count)
        if truth_path is not None:
            _write_truth(truth_path, samples.truth, prepared.output_names.result, replicate_count)
        return SimulatedData(table, samples.truth)

    if data is not None:
        return sample_table(_convert_to_template(inputs.load_main_rows(data), headers), False)
    mismatches = []
    for header in headers:
        try:
            return sample_table(_make_placeholder_table(header), True)
        except Error as error:
            if error.diagnostics[0].code not in COLUMN_MISMATCH_CODES:
                raise
            mismatches.append(error)
    raise mismatches[0]


def _stack_replicates(template: Table, samples: Replicates) -> Table:
    """Return the rows of all `samples`, which are copies of `template`, in order."""
    shape = (-1, template.column_count)
    return replace(
        template,
        values=samples.values.reshape(shape),
        is_text=samples.is_text.reshape(shape),
        line_numbers=np.tile(template.line_numbers, len(samples.values)),
    )


def _add_replicate_column(table: Table, replicate_count: int) -> Table:
    """Return `table` with a last column that numbers its replicates, in place of any that has that name."""
    kept = [index for index, name in enumerate(table.column_names) if name != REPLICATE_COLUMN]
    numbers = np.repeat(np.arange(replicate_count), len(table) // replicate_count)
    return replace(
        table,
        column_names=(*(table.column_names[index] for index in kept), REPLICATE_COLUMN),
        values=np.column_stack([table.values[:, kept], numbers]),
        is_text=np.column_stack([table.is_text[:, kept], np.zeros(len(table), bool)]),
    )


def _write_truth(path: str, truth: ResultTree, name: ValueName, replicate_count: int) -> None:
    """Write a CSV row for each replicate to `path`, with a column for each number in `truth`."""
    columns: dict[str, Iterable[object]] = {REPLICATE_COLUMN: range(replicate_count)}
    for series in extract_result_series(truth, name):
        label = series.name + "'" * (series.name == REPLICATE_COLUMN)
        labels = [label] if series.steps is None else [f"{label}[{step}]" for step in series.steps]
        columns.update(zip(labels, (draws.tolist() for draws in series.values), strict=True))
    if len(columns) == 1:
        raise make_error("no-result", "`truth` needs a model that returns a number")
    buffer = io.StringIO()
    write_csv(buffer, [list(columns), *zip(*columns.values(), strict=True)])
    write_atomically(path, buffer.getvalue().encode())


def _generate_candidate_headers(loaded: LoadedProgram, model_name: str) -> Iterator[Header]:
    """Yield the headers that the model's data may have, the most likely first."""
    if resolved := loaded.program.main_module.resolve_function(model_name):
        module, function = resolved
        field_names = _find_field_names(module.tree)
        if len(field_names) == 1:  # a table of one column has plain values for rows, which have no fields
            yield (ROW_NUMBER_COLUMN, *field_names)
        elif field_names:
            yield field_names
        yield from _find_loop_target_names(function)
    yield ("y",)
    for column_count in range(2, MAX_CANDIDATE_COLUMNS + 1):
        yield _make_numbered_header(column_count)


def _find_field_names(tree: ast.AST) -> Header:
    """Return each distinct name that `tree` uses as in `row.name` or `row["name"]`."""
    names = []
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(value=str(name))):
                if name not in NON_COLUMN_ATTRIBUTES:
                    names.append(name)
    return tuple(dict.fromkeys(names))


def _find_loop_target_names(function: ast.FunctionDef) -> Iterator[Header]:
    """Yield the variable names of each loop target in `function` that may receive a row."""
    for loop in ast.walk(function):
        if not isinstance(loop, ast.For | ast.comprehension):
            continue
        if not isinstance(loop.iter, ast.Call):
            targets = [loop.target]
        elif isinstance(loop.target, ast.Tuple | ast.List):
            targets = loop.target.elts[::-1]  # the row is one element of an item of `enumerate` or `zip`
        else:
            continue
        for target in targets:
            elements = target.elts if isinstance(target, ast.Tuple | ast.List) else [target]
            names = tuple(map(ast.unparse, elements))
            if len(set(names)) == len(names):
                yield names


def _make_numbered_header(column_count: int) -> Header:
    return tuple(f"y{number}" for number in range(1, column_count + 1))


def _convert_to_template(data: object, headers: Iterable[Header]) -> Table:
    """Return `data` as a table. Unnamed columns take the first of `headers` that has the same width."""
    table = try_convert_to_table(data, include_short_lists=True)
    if not table:
        raise make_error("bad-data", "the `data` of `simulate` must be a table with at least one row")
    matching_headers = (header for header in headers if len(header) == table.column_count)
    column_names = table.column_names or next(matching_headers, _make_numbered_header(table.column_count))
    return replace(table, column_names=column_names)


def _make_placeholder_table(header: Header) -> Table:
    table = build_table_from_columns([[PLACEHOLDER_VALUE]] * len(header), header)
    assert table is not None
    return table


def _remove_placeholders(table: Table, row_count: int) -> Table:
    """Return `table` with its unsampled cells missing. Raise if the model samples no cell of a column."""
    values = np.where(table.values == PLACEHOLDER_VALUE, np.nan, table.values)
    for index, name in enumerate(table.column_names):
        if len(table) and np.isnan(values[:, index]).all():
            if name != ROW_NUMBER_COLUMN:
                message = f"the model does not observe the column `{name}`: pass its values with --data FILE"
                raise make_error("cannot-simulate", message)
            values[:, index] = np.arange(len(table)) % row_count + 1
    return replace(table, values=values)
