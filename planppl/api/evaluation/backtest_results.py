"""`Backtest`, the forecasts of a backtest and their scores."""

from collections.abc import Mapping, Sequence

lazy import narwhals

from planppl.api.evaluation.forecast_scores import Forecast, convert_number, summarize_forecasts
from planppl.api.exceptions import translate_exceptions
from planppl.api.results.posterior import summarize_warning
from planppl.api.results.types import (
    DataFrame,
    FrameBackend,
    PlotFigure,
    ResultTree,
    RunSummary,
    WarningSummary,
)
from planppl.diagnostics import Diagnostic
from planppl.inference.reporting.predictions import Predictions
from planppl.support.option_validation import require_choice, validate_file_path
from planppl.support.optional_packages import require_package
lazy from planppl.api.evaluation.backtest_plot import plot_backtest
lazy from planppl.api.options import FilePath
lazy from planppl.data.time_index import TimeIndex


class Backtest:
    """The result of `Model.backtest`. It has these attributes:

    origins       the number of rows that each origin saw
    scores        by the name of an observed value: `mae`, `rmse`, `crps`, `log_score`, `coverage_90` and
                  `naive_mae`, as means over all the forecast rows. A score that is not finite is None
    horizon       the number of rows that each origin forecast
    seed          the random seed, which reproduces the backtest
    diagnostics   the warnings, each with a `code`, a `message` and a `span`
    """

    def __init__(
        self,
        origins: Sequence[int],
        horizon: int,
        seed: int,
        forecasts: Mapping[str, Sequence[Forecast]],
        observations: Predictions,
        time_index: TimeIndex | None,
        diagnostics: Sequence[Diagnostic],
    ) -> None:
        self.origins = list(origins)
        self.horizon = horizon
        self.seed = seed
        self.scores = {name: summarize_forecasts(items) for name, items in forecasts.items()}
        self.diagnostics = tuple(diagnostics)
        self.time_index = time_index
        self._forecasts = forecasts
        self._observations = observations

    def __repr__(self) -> str:
        return f"<planppl.Backtest origins={len(self.origins)} scores={self.scores}>"

    def __getitem__(self, key: str) -> ResultTree:
        """Return the item `key` of `to_dict()`."""
        return self.to_dict()[key]

    @property
    def forecasts(self) -> dict[str, list[ResultTree]]:
        """A dict for each forecast, by the name of the observed value, in order of origin and row.

        It has `origin`, `row`, `observed`, `mean`, `sd`, `median`, the 90% interval `lower` and `upper`,
        `crps`, `log_score`, `naive`, and with a time index the row's label `index`.
        """
        labels = None if self.time_index is None else self.time_index.format_labels()
        return {
            name: [
                dict(zip(Forecast._fields, map(convert_number, item), strict=True))
                | ({} if labels is None else {"index": labels[item.row]})
                for item in items
            ]
            for name, items in self._forecasts.items()
        }

    @property
    def warnings(self) -> list[WarningSummary]:
        """The `code` and the `message` of each warning."""
        return list(map(summarize_warning, self.diagnostics))

    def to_dict(self) -> RunSummary:
        """Return the object that `planppl backtest --format json` prints."""
        return {
            "origins": self.origins,
            "scores": self.scores,
            "horizon": self.horizon,
            "seed": self.seed,
            "warnings": self.warnings,
            "forecasts": self.forecasts,
        }

    @translate_exceptions
    def to_frame(self, backend: FrameBackend = "pandas") -> DataFrame:
        """Return `forecasts` as a data frame of `backend`, "pandas" or "polars", with the column `name`."""
        require_choice("backend", backend, ("pandas", "polars"))
        require_package(backend, "`to_frame`")
        records = [{"name": name, **item} for name, items in self.forecasts.items() for item in items]
        frame: DataFrame = narwhals.from_dicts(records, backend=backend).to_native()
        return frame

    @translate_exceptions
    def plot(self, path: FilePath | None = None) -> PlotFigure:
        """Return a matplotlib figure of the forecasts over the observations, and save it to any `path`."""
        valid_path = None if path is None else validate_file_path("path", path)
        return plot_backtest(self._forecasts, self._observations, self.time_index, valid_path)
