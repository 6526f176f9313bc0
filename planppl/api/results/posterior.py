"""`Posterior`, the result of a run."""

import copy
import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Literal, NamedTuple, Self, overload

from planppl.api.exceptions import translate_exceptions
from planppl.api.preparation import PreparedRun
from planppl.api.results.series import Series, attach_labels, extract_result_series, extract_yield_series
from planppl.api.results.types import (
    ArvizData,
    DataFrame,
    FrameBackend,
    PandasFrame,
    PlotFigure,
    PolarsFrame,
    ResultTree,
    RunSummary,
    Timing,
    ViolationSummary,
    WarningSummary,
)
from planppl.diagnostics import Diagnostic, make_error
from planppl.inference.execution.inputs import DataSummary
from planppl.inference.options import InferenceOptions
from planppl.inference.reporting.covariance import read_covariance, read_yield_covariance
from planppl.inference.result import InferenceResult
from planppl.support.option_validation import validate_integer
lazy from planppl.api.options import FilePath
lazy from planppl.api.results.arviz_export import convert_to_arviz
lazy from planppl.api.results.exports import build_data_frame, render_html
lazy from planppl.api.results.plot_options import validate_coordinate_names, validate_plot_path
lazy from planppl.api.results.plots import plot_diagnostics, plot_posteriors
lazy from planppl.api.results.predictions import (
    LabeledPredictions,
    build_prediction_frame,
    summarize_predictions,
)
lazy from planppl.data.time_index import TimeIndex
lazy from planppl.inference.methods.prediction import PredictionResult
lazy from planppl.inference.reporting.predictions import Predictions
lazy from planppl.inference.reporting.snapshots import add_reference_covariances, add_result_probabilities


class _Summaries(NamedTuple):
    """The result trees of a run, which are built on first use."""

    result: ResultTree
    yields: list[ResultTree]


def summarize_warning(warning: Diagnostic) -> WarningSummary:
    """Return the JSON object of `warning`."""
    summary = WarningSummary(code=warning.code, message=warning.message)
    if warning.variable:
        summary["variable"] = warning.variable
    if warning.rows:
        summary["first_row"], summary["last_row"] = warning.rows
    return summary


class Posterior:
    """The result of a run: summaries of the model's outputs, diagnostics, and a source of joint draws.

    Besides the properties below, it has these attributes:

        log_evidence  the log marginal likelihood of the data, or None if the method has no estimate
        ess           the effective sample size of the final weights
        effective_draws
                      how many independent draws would be as accurate as the worst reported number, or None
                      if the result is exact
        exact         whether inference was exact, so that the numbers have no Monte Carlo error
        particles     the particle count
        seed          the random seed, which reproduces the run
        plan          what the run did with each variable: "symbolic", "sample" or "dynamic", by name
        time_index    the `TimeIndex` behind `index`, or None; its `to_array()` gives `datetime64` or numbers
        diagnostics   the violations and the warnings, each with a `code`, a `message` and a `span`

    A pickled or copied posterior has the summaries but no particles, and so no `draws` or `explanation`.
    """

    # Recomputes the particles of a group's posterior, which has released them.
    rerun_inference: Callable[[], InferenceResult] | None = None
    # Runs the model again for its predictions, given the levels of their quantiles and the log evidence.
    run_predictions: Callable[[Sequence[float] | None, float | None], PredictionResult] | None = None
    # Runs the model again with other options, for statistics that a plot needs.
    run_with_options: Callable[[InferenceOptions], InferenceResult] | None = None
    # Runs the model again, for its result paired with a history of its observations.
    run_with_observations: Callable[[], InferenceResult] | None = None
    has_predictive = False  # whether the option `predictive` was set

    def __init__(
        self,
        inference_result: InferenceResult,
        prepared: PreparedRun,
        options: InferenceOptions,
        data: DataSummary,
        warnings: Sequence[Diagnostic] = (),
        earlier_yields: Sequence[ResultTree] = (),
        yield_index: TimeIndex | None = None,
    ) -> None:
        """Wrap `inference_result`, of a run on `data`.

        A stream passes its own `warnings`, the yields that it has built, and any labels of those.
        """
        start_time = time.perf_counter()
        self._inference_result = inference_result
        self.output_names = prepared.output_names
        self.row_count = data.row_count  # includes the rows of the forecast
        self.forecast_row_count = data.forecast_row_count
        self.time_index: TimeIndex | None = data.time_index
        self.log_evidence: float | None = inference_result.log_evidence
        self.ess: float = inference_result.ess
        draw_count = inference_result.effective_draws
        self.effective_draws: int | None = max(round(draw_count), 1) if draw_count < math.inf else None
        self.exact: bool = inference_result.is_exact
        self.particles: int = inference_result.particle_count
        self.seed: int = options.seed
        self._options = options if options.progress is None else copy.replace(options, progress=None)
        self._automatic_sites = prepared.problem.automatic_sites
        self.plan: dict[str, str] = inference_result.execution_record.inferred_plan
        self._method_details = dict(inference_result.details)
        self._violations = list(inference_result.execution_record.find_violations())
        self._warnings = [*prepared.warnings, *data.warnings, *warnings, *inference_result.warnings]
        self.diagnostics: tuple[Diagnostic, ...] = (*self._violations, *self._warnings)
        self._earlier_yields = earlier_yields
        self._yield_index = yield_index
        self._compile_seconds = prepared.check_seconds + inference_result.compile_seconds
        self._run_seconds = inference_result.elapsed_seconds - inference_result.compile_seconds
        self._run_seconds += time.perf_counter() - start_time

    def __repr__(self) -> str:
        return f"<planppl.Posterior log_evidence={self.log_evidence} particles={self.particles}>"

    def __getstate__(self) -> dict[str, object]:
        """Return the attributes with the summaries, and without the particles, which are in native memory."""
        _ = self._summaries
        rerun_names = ("rerun_inference", "run_predictions", "run_with_options", "run_with_observations")
        excluded_names = ("_inference_result", *rerun_names)
        return {name: value for name, value in vars(self).items() if name not in excluded_names}

    @cached_property
    def _inference_result(self) -> InferenceResult:
        """Recompute the inference result. `__init__` sets it, so this runs only once it has been dropped."""
        if self.rerun_inference is None:
            message = "a copied or unpickled posterior has its summaries, but no particles"
            raise make_error("no-particles", message)
        return self.rerun_inference()

    @cached_property
    @translate_exceptions
    def _summaries(self) -> _Summaries:
        start_time = time.perf_counter()
        result = self._inference_result.result
        output_pass = self._inference_result.output_pass
        if self._options.covariance and result is not None:
            result = add_reference_covariances(output_pass.output_buffer, result, output_pass.sample_result)
        if self._options.probabilities == "result":
            add_result_probabilities(output_pass.output_buffer, output_pass.population.batches, result)
        yields = self._inference_result.yields
        self._run_seconds += time.perf_counter() - start_time
        return _Summaries(result, [*self._earlier_yields, *yields] if self._earlier_yields else yields)

    @property
    def result(self) -> ResultTree:
        """The model's return value, with a dict of statistics in place of each number.

        The dict has `mean`, `sd` and, if they were requested, `quantiles` by level as a string, as in
        `result["quantiles"]["0.95"]`. A statistic that is undefined or infinite is None. A tuple is a list.
        """
        return self._summaries.result

    @property
    def yields(self) -> list[ResultTree]:
        """The values that the model yielded, each in the form of `result`, given the data up to the yield."""
        return self._summaries.yields

    @property
    def covariance(self) -> ResultTree:
        """A dict of the covariance matrices of `result` and of `yields`, or None without `covariance=True`.

        Each is a list of rows, over the value's numbers in order, leaving out histories. An entry that does
        not exist is None, as is the matrix of a value whose structure is random.
        """
        if not self._options.covariance:
            return None
        return {
            "result": read_covariance(self.result),
            "yields": list(map(read_yield_covariance, self.yields)),
        }

    def compute_summaries(
        self, covariance: bool = False, probabilities: bool = False
    ) -> tuple[ResultTree, list[ResultTree]]:
        """Return `result` and `yields` with those statistics, from another run if need be."""
        options = self._options
        is_lacking = (covariance and not options.covariance) or (
            probabilities and not options.has_all_probabilities
        )
        if not is_lacking or self.run_with_options is None:
            return self._summaries
        options = copy.replace(options, quantiles=(), covariance=covariance, probabilities=probabilities)
        inference_result = self.run_with_options(options)
        return inference_result.result, inference_result.yields

    @cached_property
    def predictions(self) -> Predictions:
        """The arrays behind `predictive`, by name. They are computed on first use."""
        return self.compute_predictions(self._options.quantiles)

    @translate_exceptions
    def compute_predictions(self, levels: Sequence[float] | None) -> Predictions:
        """Return `predictions` with the quantiles at `levels`, and add any warnings of their run.

        If `levels` is None, only a missing value needs quantiles, and those are at `FAN_LEVELS`.
        The posterior of a stream, or a copy, cannot run again. It returns any that it has, at their levels.
        """
        if self.run_predictions is None:
            return self.predictions if "predictions" in vars(self) else {}
        start_time = time.perf_counter()
        predictions, warnings = self.run_predictions(levels, self.log_evidence)
        self._run_seconds += time.perf_counter() - start_time
        self.add_warnings(warnings)
        return predictions

    def add_warnings(self, warnings: Sequence[Diagnostic]) -> None:
        """Add those of `warnings` whose code, variable and rows no present warning has."""
        known_keys = {(item.code, item.variable, item.rows) for item in self._warnings}
        new_warnings = [item for item in warnings if (item.code, item.variable, item.rows) not in known_keys]
        self._warnings = [*self._warnings, *new_warnings]
        self.diagnostics += tuple(new_warnings)

    def enable_predictive(self) -> None:
        """Compute `predictions`, and make them a part of `to_dict`."""
        _ = self.predictions
        self.has_predictive = True

    def label_predictions(self) -> LabeledPredictions:
        """Return `predictions` with the labels of their rows."""
        if not (self.predictions or self.has_predictive or self.run_predictions):
            message = "the posterior of a stream, or a copy, has predictions only with `predictive=True`"
            raise make_error("bad-option", message)
        return LabeledPredictions(self.predictions, self.time_index, self.row_count)

    def take_predictions(self) -> LabeledPredictions:
        """Return `label_predictions()`, and remove them, so that `to_dict` builds no object for each."""
        labeled, self.predictions = self.label_predictions(), {}
        return labeled

    @overload
    def predictive(self, backend: Literal["pandas"] = "pandas") -> PandasFrame: ...

    @overload
    def predictive(self, backend: Literal["polars"]) -> PolarsFrame: ...

    @translate_exceptions
    def predictive(self, backend: FrameBackend = "pandas") -> DataFrame:
        """Return a data frame of `backend` with the prediction of each observation, given the earlier ones.

        The columns are `name` (the observed column, or else the observed expression), `row`, `observed`,
        `mean`, `sd`, one such as `q0.05` for each quantile, `pit`, `log_likelihood` and any `index`.
        """
        return build_prediction_frame({"": self.label_predictions()}, backend, is_grouped=False)

    @cached_property
    def index(self) -> list[str | None] | None:
        """The ISO 8601 label of each row, including the forecast's, or None if the data has no index.

        A row with no date has None, as do the forecast rows of an irregular index.
        """
        return None if self.time_index is None else self.time_index.format_labels()

    def get_yield_labels(self) -> Sequence[str | None] | None:
        """Return the label of each of `yields` if the model yields once for each row, and otherwise None."""
        if self._yield_index is not None:
            return self._yield_index.format_labels()
        if self.time_index is None or self._earlier_yields:
            return None
        is_built = "_summaries" in vars(self)
        yield_count = len(self.yields) if is_built else self._inference_result.count_yields()
        return self.index if yield_count == len(self.time_index) else None

    @property
    def method(self) -> str | None:
        """The `method` of the call, or else the one that the default run has chosen, or else None."""
        effort = self._method_details.get("effort")
        return self._options.method or (effort["method"] if isinstance(effort, dict) else None)

    @property
    def timing(self) -> Timing:
        """The seconds spent on checking and compilation (`compile_s`), and on inference (`run_s`)."""
        _ = self._summaries  # building them is part of the run time
        return {"compile_s": self._compile_seconds, "run_s": self._run_seconds}

    @property
    def violations(self) -> list[ViolationSummary]:
        """The `variable` and `line` of each `symbolic` variable that was sampled, as under `force`."""
        return [
            {"variable": violation.variable, "line": violation.span.line if violation.span else None}
            for violation in self._violations
        ]

    @property
    def warnings(self) -> list[WarningSummary]:
        """The `code` and `message` of each warning, and any `variable`, `first_row` and `last_row`."""
        return list(map(summarize_warning, self._warnings))

    @property
    def explanation(self) -> list[str]:
        """The lines of `--explain`: which variables were sampled and why, and how each loop was executed."""
        return self._inference_result.execution_record.build_explanation(self._automatic_sites)

    def take_yields(self) -> Iterator[list[ResultTree]]:
        """Iterate over the yields in batches, removing them from `yields`.

        If `yields` has not been read, each batch is built on demand, so a long series does not fill memory.
        """
        while "_summaries" not in vars(self):
            start_time = time.perf_counter()
            batch = self._inference_result.take_yield_batch()
            self._run_seconds += time.perf_counter() - start_time
            if not batch:
                break
            yield batch
        remaining_yields = self.yields
        self._summaries = _Summaries(self.result, [])
        yield remaining_yields

    @translate_exceptions
    def draws(self, count: int, histories: bool = True) -> ResultTree:
        """Return joint posterior draws of the result, with an array of shape (`count`,) for each number.

        If `histories` is false, a list that the main loop appends to may hold only its last items, which is
        faster on a long series.
        """
        return self._inference_result.sample_result(validate_integer("count", count, 1), histories)

    def to_dict(self) -> RunSummary:
        """Return the object that `planppl run --format json` prints.

        Its keys are the attributes of the same names, and the method's `effort`, `chains` or `rejection`.
        """
        return {
            "log_evidence": self.log_evidence,
            "ess": self.ess,
            "exact": self.exact,
            "particles": self.particles,
            "seed": self.seed,
            "result": self.result,
            "yields": self.yields,
            "plan": self.plan,
            "violations": self.violations,
            "warnings": self.warnings,
            "timing": self.timing,
            **self._method_details,
            "effective_draws": self.effective_draws,
            **({} if self.index is None else {"index": self.index}),
            **({"covariance": self.covariance} if self._options.covariance else {}),
            **({"predictive": summarize_predictions(self.predictions)} if self.has_predictive else {}),
        }

    @overload
    def to_frame(self, backend: Literal["pandas"] = "pandas") -> PandasFrame: ...

    @overload
    def to_frame(self, backend: Literal["polars"]) -> PolarsFrame: ...

    @translate_exceptions
    def to_frame(self, backend: FrameBackend = "pandas") -> DataFrame:
        """Return a data frame of `backend`, "pandas" or "polars", with a row for each number.

        The columns are `part` ("result" or "yield"), `name` (the number's expression in the model), `step`
        (its index in a series, or 0), `mean`, `sd`, and one such as `q0.05` for each quantile. With a time
        index, `index` has the label of each step of a series that has one item for each row.
        """
        return build_data_frame({"": self}, backend, is_grouped=False)

    @translate_exceptions
    def to_arviz(self, draws: int = 1000, observations: bool | None = None) -> ArvizData:
        """Return `draws` joint draws as one chain for ArviZ, with the run's warnings as an attribute.

        The group `posterior` has the result. With `observations`, the model runs again for `observed_data`,
        `posterior_predictive`, `log_likelihood` and the forecast's `predictions`. That is the default,
        unless this is a stream's posterior or rows times `draws` exceed 20 million. The draws are resampled
        from particles, so ArviZ's R-hat and effective sample size do not describe the run. Needs `arviz`.
        """
        draws = validate_integer("draws", draws, 1)
        return convert_to_arviz(self, draws, observations, self.run_with_observations, self.diagnostics)

    @translate_exceptions
    def plot(self, path: FilePath | None = None, xy: Sequence[str] | None = None) -> PlotFigure:
        """Return a matplotlib figure of the outputs, and save it if `path`, a .png or .svg file, is given.

        A series is drawn as its mean in a band, under the observations that it fits and the fan of their
        forecast. A discrete series is a stack of probabilities, and a scalar a histogram. With `xy`, the
        names of two series, the figure is their track in the plane. Needs the package `matplotlib`.
        """
        return plot_posteriors({"": self}, validate_plot_path(path), validate_coordinate_names("xy", xy))

    @translate_exceptions
    def plot_diagnostics(self, path: FilePath | None = None) -> PlotFigure:
        """Return a figure of the standardised one-step errors, their autocorrelation and their `pit`.

        `path` is as in `plot`.
        """
        if self.run_predictions is None:
            self.label_predictions()  # raises if there are none
        return plot_diagnostics({"": self}, validate_plot_path(path))

    def _repr_html_(self) -> str:
        """Return the table that a notebook displays."""
        fields: list[tuple[str, object]] = [
            ("log_evidence", self.log_evidence),
            ("ess", self.ess),
            ("effective_draws", self.effective_draws),
            ("exact", self.exact),
            ("particles", self.particles),
            ("seed", self.seed),
        ]
        fields += [(diagnostic.severity, diagnostic) for diagnostic in self.diagnostics]
        return render_html(self, fields)

    def extract_series(self) -> dict[str, list[Series]]:
        """Return the named series and scalars of the outputs, under the keys "result" and "yield"."""
        return {
            "result": attach_labels(extract_result_series(self.result, self.output_names.result), self.index),
            "yield": attach_labels(
                extract_yield_series(self.yields, self.output_names.yields), self.get_yield_labels(), True
            ),
        }

    def release_particles(self) -> Self:
        """Build the summaries, free the particles, and return this posterior."""
        _ = self._summaries
        del self._inference_result
        return self

    def copy_with_yields(self, yields: list[ResultTree]) -> Self:
        """Return a copy that shares the particles, and has `yields` as its yields."""
        posterior = copy.copy(self)
        posterior._inference_result = self._inference_result
        posterior._summaries = _Summaries(self.result, yields)
        posterior._earlier_yields, posterior._yield_index = (), None
        return posterior
