"""Creates the filters of a stream from its options, or restores them from a saved state."""

from dataclasses import replace

from planppl.api.call_options import CallOptions
from planppl.api.loaded_program import LoadedProgram
from planppl.api.preparation import PreparedRun
from planppl.bytecode.opcodes import Opcode
from planppl.inference.execution.inputs import InputTables, MainDataSource
from planppl.inference.options import DEFAULT_PARTICLE_COUNT
from planppl.inference.streaming.enumeration import enumerate_parameters
from planppl.inference.streaming.filter_set import FilterSet
from planppl.inference.streaming.series_filter import StreamSettings
lazy from planppl.persistence.state_file import SavedState


def create_filters(
    loaded: LoadedProgram, call: CallOptions, prepared: PreparedRun, saved_state: SavedState | None
) -> FilterSet:
    """Return the filters of `saved_state`, or else an empty set of filters for the run `prepared`."""
    is_exact = prepared.is_exact
    problem = prepared.problem
    has_predictions = call.has_predictive or call.plots.has_plot
    trace_settings = problem.settings._replace(
        keeps_marginal_subgraphs=True, predictions=call.prediction_detail if has_predictions else "none"
    )
    problem = problem._replace(settings=trace_settings)
    source = MainDataSource(loaded.find_data_call_span(), is_stream=True, read_options=call.read_options)
    inputs = InputTables(loaded.program, source)
    functions = loaded.bytecode.functions.values()
    has_yields = any(item.opcode is Opcode.YIELD for function in functions for item in function.instructions)
    options, sampled_sites = call.inference_options, prepared.sampled_sites
    settings = StreamSettings(
        problem,
        inputs,
        options,
        not is_exact,
        sampled_sites,
        has_yields or has_predictions,
        call.has_row_diagnostics,
    )
    if saved_state:
        return saved_state.restore_filters(settings, call.explicit_options, call.group_column)
    if options.particles is None and options.method is None:
        settings = enumerate_parameters(settings, call.group_column is not None)
    if settings.options.particles is None and (is_exact or options.method):
        particle_count = 1 if is_exact else DEFAULT_PARTICLE_COUNT
        settings = settings._replace(options=replace(options, particles=particle_count))
    return FilterSet(settings)
