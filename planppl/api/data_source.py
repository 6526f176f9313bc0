"""Locates and loads a run's main data: the rows that a caller's data replaces and a forecast extends."""

import ast
import copy
from collections.abc import Hashable

from planppl.api.call_options import CallOptions
from planppl.api.loaded_program import LoadedProgram
from planppl.api.preparation import prepare_run
from planppl.data.loading import SourceLoader
from planppl.data.options import DEFAULT_READ_OPTIONS, ReadOptions
from planppl.data.table import Table
from planppl.diagnostics import make_error
from planppl.frontend.program import is_call_to
from planppl.inference.execution.inputs import InputTables, MainDataSource
from planppl.inference.options import InferenceOptions
from planppl.inference.smc.particle_filter import ParticleFilter
from planppl.tracer.interpreter.builtin_functions import CsvFile


def create_inputs(loaded: LoadedProgram, data: object, call: CallOptions) -> InputTables:
    """Return new inputs for `call` of `loaded`. Unless it is None, `data` replaces the main data."""
    source = MainDataSource(
        loaded.find_data_call_span(),
        data,
        call.inference_options.forecast,
        read_options=call.read_options,
        future=call.future,
    )
    return InputTables(loaded.program, source)


class _MainDataReached(Exception):
    """Stops a run at its first read of the main data."""

    def __init__(self, source: object) -> None:
        super().__init__()
        self.source = source


class _ProbeInputs(InputTables):
    """Inputs that raise `_MainDataReached` instead of loading the main data."""

    def get_root_index(self, key: Hashable, source: object) -> int | None:
        if self.main_source.matches_key(key):
            raise _MainDataReached(source)
        return super().get_root_index(key, source)


def find_data_source(loaded: LoadedProgram, call: CallOptions) -> tuple[InputTables, object]:
    """Run `loaded` under the options of `call` until it reads the main data that it names itself.

    Returns the inputs of that run, and the data as a `CsvFile` or as rows.
    """
    inputs = _ProbeInputs(
        loaded.program, MainDataSource(loaded.find_data_call_span(), read_options=call.read_options)
    )
    problem = prepare_run(loaded, call.explicit_options, has_data=False, automatic_sites=frozenset()).problem
    try:
        ParticleFilter(problem, inputs, InferenceOptions(particles=1, seed=0)).run()
    except _MainDataReached as reached:
        inputs.set_program_source(reached.source)
        return inputs, reached.source
    raise make_error("missing-argument", "the model reads no data: pass data in `infer`, or with --data FILE")


def create_main_loader(
    loaded: LoadedProgram, call: CallOptions, defaults: ReadOptions = DEFAULT_READ_OPTIONS
) -> SourceLoader:
    """Return a loader with `defaults`, then the options of the program's `read_csv`, then those of `call`."""
    nodes = ast.walk(loaded.program.main_module.tree)
    calls = [node for node in nodes if isinstance(node, ast.Call) and is_call_to(node, "read_csv")]
    has_options = any(
        len(node.args) > 2 or {keyword.arg for keyword in node.keywords} - {"path", "columns"}
        for node in calls
    )
    options = call.read_options
    if has_options and loaded.find_data_call_span() is not None:  # only then is a run worth its time
        options = find_data_source(loaded, call)[0].loader.options
    return SourceLoader(defaults.override_with(options))


def load_grouped_tables(loaded: LoadedProgram, data: object, call: CallOptions) -> dict[str, Table]:
    """Return the rows of `data`, or of the program's data if it is None, by the value of the group column."""
    loader = create_main_loader(loaded, call)
    table = load_full_table(loaded, data, call, loader)
    if call.future is not None:
        table = copy.replace(table, future=loader.load_future(call.future, call.group_column))
    return table.split_by_column(call.group_column or "")


def load_full_table(loaded: LoadedProgram, data: object, call: CallOptions, loader: SourceLoader) -> Table:
    """Return `data`, or the program's data if it is None, as a table from `loader`.

    The table has every column, because `read_csv` need not select the group column.
    """
    if data is None:
        inputs, source = find_data_source(loaded, call)
        data = inputs.resolve_path(source) if isinstance(source, CsvFile) else source
    table = loader.load_rows(data, by=call.group_column, needs_table=True)
    if not isinstance(table, Table):
        message = "`by` needs a table: a file, a data frame, or rows that all have the same named columns"
        raise make_error("bad-data", message)
    return table
