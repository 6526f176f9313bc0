"""Runs the default inference on the rows that a series has kept, to give the result of a run on a file."""

from planppl.api.call_options import CallOptions
from planppl.api.loaded_program import LoadedProgram
from planppl.api.preparation import prepare_run
from planppl.inference.execution.inputs import InputTables
from planppl.inference.methods.dispatch import run_inference
from planppl.inference.result import InferenceResult
from planppl.inference.streaming.row_log import Rows
from planppl.inference.streaming.series_filter import StreamSettings
lazy from planppl.inference.methods.prediction import PredictionResult, run_predictions


class FileRunner:
    """Runs `loaded` as `Model.run` would, under the options of `call` and the stream's `settings`."""

    def __init__(self, loaded: LoadedProgram, call: CallOptions, settings: StreamSettings) -> None:
        self._loaded = loaded
        self._settings = settings
        self._prediction_detail = call.prediction_detail
        automatic_sites = settings.problem.automatic_sites
        self._problem = prepare_run(
            loaded, call.explicit_options, True, automatic_sites=automatic_sites
        ).problem
        self._shared_inputs = self._create_inputs()

    def _create_inputs(self) -> InputTables:
        stream_inputs = self._settings.inputs
        source = stream_inputs.main_source._replace(
            is_stream=False, forecast_row_count=self._settings.options.forecast
        )
        inputs = InputTables(self._loaded.program, source)
        inputs.loaded_files = stream_inputs.loaded_files
        return inputs

    def predict_latest_rows(self, log_evidence: float | None) -> PredictionResult:
        """Return the predictions of the latest shared `run_on_rows`, which gave `log_evidence`."""
        return run_predictions(
            self._problem, self._shared_inputs, self._settings.options, log_evidence, self._prediction_detail
        )

    def run_on_rows(self, rows: Rows, is_isolated: bool = False) -> InferenceResult:
        """Return the result for `rows`. Unless `is_isolated`, the next call invalidates its particles."""
        inputs = self._create_inputs() if is_isolated else self._shared_inputs
        inputs.replace_main_data(rows)
        result = run_inference(self._problem, inputs, self._settings.options)
        inputs.check_forecast()
        return result
