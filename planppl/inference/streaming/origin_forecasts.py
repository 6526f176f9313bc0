"""Forecasts from successive origins with one filter, which never reads an observation before it is due."""

from contextlib import suppress
from functools import partial
from typing import override

from planppl.data.table import Table
from planppl.diagnostics import Diagnostic, Error
from planppl.inference.execution.degeneracy import Alarms
from planppl.inference.reporting.predictions import Predictions
from planppl.inference.streaming.adaptive_series import AdaptiveSeries
from planppl.inference.streaming.origin_strategy import ORIGIN_TARGET_ESS, OriginStrategy
from planppl.inference.streaming.parameter_strategy import ParameterStrategy
from planppl.inference.streaming.particle_strategy import resample_batch
from planppl.inference.streaming.series_filter import SeriesFilter, StreamSettings

# A larger adaptive filter is resampled for a forecast, which has no observation that could deplete it.
MAX_FORECAST_PARTICLES = 8192


class _OriginSeries(AdaptiveSeries):
    """Refits exactly replayed parameters only at `origin`, since no row between two origins is reported."""

    origin = 0
    postpones_fits = True

    def adopt_checked_parameters(self, first_row: Table) -> None:
        """Use `OriginStrategy` if the checker has found only static parameters, which saves pilot runs."""
        problem, sampled = self.settings.problem, self.settings.sampled_sites
        if sampled.has_other_draws or not sampled.parameters or problem.settings.is_stratified:
            return
        strategy = OriginStrategy(problem, sampled.parameters)
        with suppress(Error):  # a pilot run then decides
            if strategy.try_sample_prior(partial(self._load_rows, first_row)):
                self.strategy, self._examined_sites = strategy, set(sampled.parameters)
        self.settings.inputs.cells.rewind_stream(self.stream_index, 0)
        self.online_filter = self.create_filter()

    @property
    def is_postponing(self) -> bool:
        strategy = self.strategy
        return self.postpones_fits and isinstance(strategy, ParameterStrategy) and not strategy.is_stochastic

    @override
    def _needs_adaptation(self) -> bool:
        return not (self.is_postponing and self.row_count < self.origin) and super()._needs_adaptation()

    @override
    def _take_alarms(self) -> Alarms | None:
        alarms = super()._take_alarms()
        return None if self.is_postponing and self.row_count < self.origin else alarms


class OriginForecaster:
    """Filters `rows` under `settings`, whose steps record the mixtures of their predictions."""

    def __init__(self, settings: StreamSettings, rows: Table) -> None:
        self._settings = settings
        self._rows = rows
        self._series = (SeriesFilter if settings.options.particles else _OriginSeries)(settings, 0)
        with settings.inputs.skip_predictions():
            if isinstance(self._series, _OriginSeries):
                self._series.adopt_checked_parameters(rows.select_rows(slice(1)))
            self._series.start_series(keep_snapshots=False)

    def _filter_until(self, origin: int) -> None:
        series = self._series
        if isinstance(series, _OriginSeries):
            series.origin = origin
        with self._settings.inputs.skip_predictions():
            series.push_rows(self._rows.select_rows(slice(series.row_count, origin)))
        if (
            isinstance(series, _OriginSeries)
            and series.is_postponing
            and series.online_filter.ess < ORIGIN_TARGET_ESS
        ):
            # One fit could not reach the posterior, so approach it row by row, as a stream does.
            self._settings.inputs.cells.rewind_stream(0, 0)
            self._series = _OriginSeries(self._settings, 0)
            self._series.postpones_fits = False
            self._series.start_series(keep_snapshots=False)
            self._filter_until(origin)

    def forecast_from(self, origin: int, future: Table) -> Predictions:
        """Return the predictions of the rows `future`, given the first `origin` rows. Origins must ascend."""
        self._filter_until(origin)
        online_filter = self._series.online_filter
        if online_filter.is_finished:
            return {}
        cells = self._settings.inputs.cells
        checkpoint, traits = online_filter.create_checkpoint(), cells.get_table("traits")[0]
        population = online_filter.population
        if isinstance(self._series, _OriginSeries) and population.size > MAX_FORECAST_PARTICLES:
            factor = MAX_FORECAST_PARTICLES / population.size
            population.subpopulations = [
                member._replace(batch=resample_batch(member.batch, factor, 0.5))
                for member in population.subpopulations
            ]
            population.size = sum(batch.particle_count for batch in population.batches)
        online_filter.push_rows(future, False, self._settings.may_sample)
        predictions = online_filter.output_buffer.take_predictions()
        cells.rewind_stream(0, origin)
        cells.get_table("traits")[0] = traits  # the steps that allow for missing cells are slower
        online_filter.restore_checkpoint(checkpoint)
        return predictions

    def list_warnings(self) -> list[Diagnostic]:
        """Return the warnings of degeneracy, for the rows so far."""
        return list(self._series.iterate_warnings())
