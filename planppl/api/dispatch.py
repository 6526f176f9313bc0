"""Routes a call of `Model.run` or `Model.stream` to a batch run, a grouped run or a stream."""

from functools import partial

from planppl.api.call_options import CallOptions
from planppl.api.data_source import create_inputs
from planppl.api.loaded_program import LoadedProgram
from planppl.api.prediction_runs import PredictionRunner
from planppl.api.preparation import prepare_run
from planppl.api.results.posterior import Posterior
from planppl.diagnostics.escaping import escape_unprintable
from planppl.inference.methods.dispatch import run_inference
lazy from planppl.api.grouped.driver import run_groups
lazy from planppl.api.results.groups import Groups
lazy from planppl.api.results.plots import save_plots
lazy from planppl.api.streaming.group_stream import GroupStream
lazy from planppl.api.streaming.state_guard import lock_state_file
lazy from planppl.api.streaming.stream import Stream


def run_model(loaded: LoadedProgram, data: object, call: CallOptions) -> Posterior | Groups:
    """Run inference on `data`, or on the program's data if it is None."""
    result: Posterior | Groups
    call.request_plot_statistics(loaded.program)
    if call.has_forecast and not call.needs_stream:  # a stream has no length
        loaded.reject_row_count_use(call.explicit_options.get("model"))
    if call.needs_stream:
        with lock_state_file(call.save_state_path):
            stream = create_stream(loaded, call)
            stream.read_data(data)
            result = stream.finish()
    elif call.group_column is not None:
        result = run_groups(loaded, data, call)
    else:
        result = _run_ungrouped(loaded, data, call)
    if call.should_explain:
        print(*map(escape_unprintable, result.explanation), sep="\n")
    return result


def _run_ungrouped(loaded: LoadedProgram, data: object, call: CallOptions) -> Posterior:
    options = call.inference_options
    prepared = prepare_run(loaded, call.explicit_options, has_data=data is not None)
    inputs = create_inputs(loaded, data, call)
    inference_result = run_inference(prepared.problem, inputs, options)
    posterior = Posterior(inference_result, prepared, options, inputs.summarize_data())
    posterior.run_with_options = partial(run_inference, prepared.problem, inputs)
    PredictionRunner(loaded, call, prepared).attach_to_posterior(posterior, lambda: inputs)
    if call.has_predictive:
        posterior.enable_predictive()
    if call.plots.has_plot:
        save_plots({"": posterior}, call.plots)
    return posterior


def create_stream(loaded: LoadedProgram, call: CallOptions) -> Stream | GroupStream:
    """Return a `GroupStream` if `call` has a group column, and otherwise a `Stream`."""
    call.request_plot_statistics(loaded.program)
    return Stream(loaded, call) if call.group_column is None else GroupStream(loaded, call)
