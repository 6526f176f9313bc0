"""Collects what the figures of a posterior show: its series and its observations, as arrays by row."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy from matplotlib.figure import Figure

from planppl.api.results.plotting.figures import escape_label
from planppl.api.results.plotting.layers import mask_extremes
from planppl.api.results.plotting.time_axis import TimeAxis
from planppl.api.results.posterior_view import PosteriorView
from planppl.api.results.row_alignment import find_first_row, get_first_forecast_row
from planppl.api.results.series import Series, extract_result_series, extract_yield_series
from planppl.api.results.types import ResultTree
from planppl.diagnostics import Error
from planppl.inference.reporting.predictions import FAN_LEVELS, Predictions, PredictionSeries
from planppl.ir.prng import FloatArray

MAX_STACKED_OUTCOMES = 10  # values of a discrete series; one with more is drawn as a mean in a band
MAX_OBSERVATIONS_PER_ROW = 12  # of one name; each is then a series of its own
BERNOULLI_TOLERANCE = 1e-6  # relative, in the test that a variance equals mean * (1 - mean)
# The fraction of the observations' variance that a series must explain to be drawn as their fit.
MIN_EXPLAINED_VARIANCE = 0.1
ACCURACY_WARNING_CODES = ("collapsed", "degenerate", "unsteady", "unmixed")


class OutputSeries(NamedTuple):
    """A series or a scalar of the result or of the yields."""

    series: Series
    is_yield: bool
    first_row: int | None  # the row of step 0, if it has a step for each row

    @property
    def rows(self) -> NDArray[np.int64]:
        """The row of each value, or its step if the series does not follow the rows."""
        return np.asarray(self.series.steps, np.int64) + (self.first_row or 0)

    def read_statistic(self, key: str) -> FloatArray:
        """Return the statistic `key` of each value, with NaN where it does not exist."""
        return np.array([summary.get(key) for summary in self.series.values], float)


class PlotData:
    """The contents of the figures of `posterior`, which is the `group` of a grouped run or else of ""."""

    def __init__(self, group: str, posterior: PosteriorView, needs_fans: bool) -> None:
        self._needs_fans = needs_fans
        self.group = group
        self.prediction_error = ""
        self.posterior = posterior
        self.first_forecast_row = get_first_forecast_row(posterior)
        self.row_axis = TimeAxis(posterior.time_index, posterior.row_count)

    def format_title(self, text: str) -> str:
        """Return `text`, after the group if there is one."""
        return f"{self.group}: {text}" if self.group else text

    def get_axis(self, output: OutputSeries) -> TimeAxis:
        """Return the axis on which the `rows` of `output` lie."""
        return (
            TimeAxis(name="step" if output.is_yield else "item")
            if output.first_row is None
            else self.row_axis
        )

    @cached_property
    def outputs(self) -> list[OutputSeries]:
        """The series and scalars of the result, and then those of the yields."""
        return self._extract_outputs(self.posterior.result, self.posterior.yields)

    def _extract_outputs(self, result: ResultTree, yields: list[ResultTree]) -> list[OutputSeries]:
        names = self.posterior.output_names.display
        pairs = [(series, False) for series in extract_result_series(result, names.result)]
        pairs += [(series, True) for series in extract_yield_series(yields, names.yields)]
        return [OutputSeries(*pair, find_first_row(self.posterior, *pair)) for pair in pairs]

    @cached_property
    def observations(self) -> Predictions:
        """The predictions, with the quantiles at `FAN_LEVELS` or, if they lack those, with none."""
        posterior = self.posterior
        if self._needs_fans and posterior.forecast_row_count:
            predictions = posterior.compute_predictions(None)
        else:
            predictions = (
                posterior.predictions if posterior.has_predictive else posterior.compute_predictions(())
            )
        return dict(
            part
            for name, series in predictions.items()
            for part in _split_by_ordinal(name, _select_fan_levels(series))
        )

    @cached_property
    def available_observations(self) -> Predictions:
        """`observations`, or none if the predictions fail. `prediction_error` then has the reason."""
        try:
            return self.observations
        except Error as error:
            self.prediction_error = error.diagnostics[0].message
            return {}

    def find_fitted_observations(self, output: OutputSeries) -> str | None:
        """Return the name of the observations that the means of `output` follow best."""
        if output.first_row is None or not (candidates := self.available_observations):
            return None
        means = np.full(self.posterior.row_count + 1, np.nan)  # the last is for entries outside the rows
        rows = output.rows
        means[rows[rows >= 0]] = output.read_statistic("mean")[rows >= 0]
        scores = {}
        for name, series in candidates.items():
            fitted = means[np.clip(series.rows, -1, len(means) - 1)]
            is_pair = ~np.isnan(mask_extremes(series.observed - fitted))
            if is_pair.sum() > 1:
                observed = series.observed[is_pair]
                scores[name] = 1 - np.mean((observed - fitted[is_pair]) ** 2) / observed.var()
        return max(
            (name for name in scores if scores[name] > MIN_EXPLAINED_VARIANCE),
            key=scores.__getitem__,
            default=None,
        )

    def find_probabilities(self, output: OutputSeries) -> dict[str, FloatArray] | None:
        """Return the probabilities of the series `output` by outcome, if it has few integer values."""
        means, variances = output.read_statistic("mean"), output.read_statistic("sd") ** 2
        if not variances.any():
            return None
        if is_boolean(means, variances):
            return {"0": 1 - means, "1": means}
        summaries = output.series.values
        if "probabilities" not in summaries[-1] and self._may_be_discrete(means, variances):
            summaries = self._summaries_with_probabilities.get(
                (output.series.name, output.is_yield), summaries
            )
        if not all("probabilities" in summary for summary in summaries):
            return None
        outcomes = sorted({*summary["probabilities"] for summary in summaries}, key=int)
        if len(outcomes) > MAX_STACKED_OUTCOMES:
            return None
        return {
            key: np.array([item["probabilities"].get(key, 0.0) for item in summaries]) for key in outcomes
        }

    def _may_be_discrete(self, means: FloatArray, variances: FloatArray) -> bool:
        """Return whether few integers can have these moments. It saves a run for most other series."""
        fractions = means % 1
        return bool(
            self.posterior.output_names.display.has_discrete_variable
            and (variances >= fractions * (1 - fractions) - BERNOULLI_TOLERANCE).all()
            and variances.max() < MAX_STACKED_OUTCOMES**2
        )

    @cached_property
    def _summaries_with_probabilities(self) -> dict[tuple[str, bool], Sequence[ResultTree]]:
        outputs = self._extract_outputs(*self.posterior.compute_summaries(probabilities=True))
        return {(output.series.name, output.is_yield): output.series.values for output in outputs}


def is_boolean(means: FloatArray, variances: FloatArray) -> bool:
    """Return whether these are the moments of numbers that are 0 or 1."""
    return np.allclose(variances, means * (1 - means), rtol=BERNOULLI_TOLERANCE, atol=np.finfo(float).eps)


def add_caption(
    figure: Figure, groups: Sequence[PlotData], sentences: Sequence[str], omitted_count: int
) -> None:
    """Write `sentences` under `figure`, with its omissions and the accuracy warnings of `groups`."""
    lines = [*sentences, *[f"{omitted_count:,} more panels or groups are not shown."] * bool(omitted_count)]
    if reason := next((data.prediction_error for data in groups if data.prediction_error), None):
        lines.append(escape_label(f"No observations: {reason}"))
    codes = {warning["code"] for data in groups for warning in data.posterior.warnings}
    if codes := codes.intersection(ACCURACY_WARNING_CODES):
        lines.append(f"The run may be inaccurate. Its warnings: {', '.join(sorted(codes))}.")
    if lines:
        figure.supxlabel("\n".join(lines), fontsize=9)


def _select_fan_levels(series: PredictionSeries) -> PredictionSeries:
    levels = FAN_LEVELS if set(FAN_LEVELS) <= set(series.levels) else ()
    columns = np.array([series.levels.index(level) for level in levels], np.intp)
    return series._replace(levels=levels, quantiles=series.quantiles[:, columns])


def _split_by_ordinal(name: str, series: PredictionSeries) -> Iterator[tuple[str, PredictionSeries]]:
    """Yield the entries of `series` that have a row, in order. If each row has a few, split them."""
    series = series.select_entries(np.flatnonzero(series.rows >= 0))
    if not (np.diff(series.rows) > 0).all():
        series = series.select_entries(np.argsort(series.rows, kind="stable"))
    count = int((series.rows == series.rows[0]).sum()) if len(series.rows) else 0
    if (
        1 < count <= MAX_OBSERVATIONS_PER_ROW
        and (np.unique(series.rows, return_counts=True)[1] == count).all()
    ):
        for ordinal in range(count):
            yield f"{name}[{ordinal}]", series.select_entries(slice(ordinal, None, count))
    elif count:
        yield name, series
