"""Loads the data of a model, and finds the values that the model observes in it."""

from contextlib import suppress
from dataclasses import replace

from planppl.api.call_options import CallOptions
from planppl.api.data_source import create_inputs, find_data_source
from planppl.api.loaded_program import LoadedProgram
from planppl.data.row_order import order_rows
from planppl.data.table import Table
from planppl.diagnostics import Error, make_error
from planppl.inference.execution.inputs import InputTables
from planppl.inference.methods.observed_values import list_observed_values
from planppl.inference.methods.prediction import run_predictions
from planppl.inference.options import InferenceOptions
from planppl.inference.problem import InferenceProblem
from planppl.inference.reporting.predictions import Predictions
from planppl.tracer.interpreter.builtin_functions import CsvFile


def load_ordered_table(loaded: LoadedProgram, data: object, call: CallOptions) -> Table:
    """Return `data`, or else the program's data, as a table of the program's columns in time order."""
    inputs = create_inputs(loaded, None, call)
    if data is None or loaded.find_data_call_span() is not None:
        inputs, source = find_data_source(loaded, call)
        if data is None:
            data = inputs.load_main_source(source) if isinstance(source, CsvFile) else source
    table = inputs.loader.load_rows(data, inputs.columns, needs_table=True)
    if not isinstance(table, Table):
        raise make_error("bad-data", "`backtest` needs a table: rows that all have the same columns")
    return order_rows(table, inputs.loader.options.is_sort_requested, reports_problems=True)


def find_observations(
    problem: InferenceProblem, inputs: InputTables, options: InferenceOptions
) -> Predictions:
    """Return predictions whose `rows` and `observed` are those of `problem`. Their statistics are void."""
    with suppress(Error):  # a sample from the prior may fail where the posterior does not
        return list_observed_values(problem, inputs, options.seed)
    return run_predictions(problem, inputs, replace(options, progress=None)).predictions
