"""Holds the series of a stream. They share the cell heap and the step caches, so one is active at a time."""

from collections.abc import Iterator
from contextlib import contextmanager

from planppl.data.conversion import DataSequence
from planppl.inference.smc.live_cells import collect_dead_cells
from planppl.inference.streaming.adaptive_series import AdaptiveSeries
from planppl.inference.streaming.series_filter import SeriesFilter, StreamSettings


class FilterSet:
    """Holds a `SeriesFilter` for each group."""

    def __init__(self, settings: StreamSettings) -> None:
        self.settings = settings
        self.by_group: dict[str, SeriesFilter] = {}
        self._active_series: SeriesFilter | None = None

    def _create_series(self) -> SeriesFilter:
        if self._active_series:
            self._active_series.online_filter.release_step_cache()
        series_class = SeriesFilter if self.settings.options.particles else AdaptiveSeries
        self._active_series = series_class(self.settings, len(self.by_group))
        return self._active_series

    def add_series(self, group: str) -> SeriesFilter:
        """Create, activate and return the series of `group`."""
        self.by_group[group] = self._create_series()
        return self.by_group[group]

    def activate_series(self, group: str) -> SeriesFilter:
        """Hand the step cache to the series of `group`, and return that series."""
        series = self.by_group[group]
        if series is not self._active_series:
            if self._active_series:
                self._active_series.online_filter.release_step_cache()
            series.online_filter.acquire_step_cache()
            self._active_series = series
        return series

    @contextmanager
    def open_scratch_series(self) -> Iterator[SeriesFilter]:
        """Provide a series that leaves nothing behind but traced steps. Any other must be activated again."""
        cells = self.settings.inputs.cells
        traits, observed_columns = cells.get_table("traits")[0], set(cells.observed_columns)
        try:
            yield self._create_series()
        finally:
            self._active_series = None
            cells.truncate_streams(len(self.by_group))
            cells.get_table("traits")[0], cells.observed_columns = traits, observed_columns

    def compact_stream_heap(self) -> None:
        """Free the cells that no particle refers to, after building the summaries that may read them."""
        roots = []
        for series in self.by_group.values():
            online_filter = series.online_filter
            if online_filter.is_closed:
                continue
            self.settings.inputs.cells.feed_rows(series.stream_index, DataSequence([]))
            if online_filter.is_finished:
                _ = online_filter.result  # caches the summary
            batches = online_filter.population.batches
            batches += [
                member.batch
                for saved in series.list_checkpoints()
                for member in saved.population.subpopulations
            ]
            roots += [(online_filter.step_cache, batch) for batch in batches]
        if roots:
            collect_dead_cells(self.settings.inputs.cells, roots)
