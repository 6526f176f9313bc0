"""The human format of `planppl run`: abridged tables of the outputs, then the run's statistics."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import repeat

from planppl.api.results.posterior_view import PosteriorView
from planppl.api.results.series import EDGE_ITEM_COUNT, MAX_UNABRIDGED_LENGTH, Series, SeriesExtractor
from planppl.api.results.types import ResultTree, RunSummary
from planppl.cli.output import human_tables
from planppl.cli.output.rendering import TextTable, create_renderer, format_plan_fields, format_value
from planppl.cli.output.writer import Labels, ResultWriter
lazy from planppl.api.results.predictions import LabeledPredictions
lazy from planppl.cli.output.prediction_tables import PredictionLog

# Of a run's summary.
NON_FIELD_KEYS = (
    *("result", "yields", "plan", "violations", "warnings", "timing"),
    *("mode", "index", "covariance", "predictive"),
)
FIELD_LABELS = frozendict(ess="effective sample size")


class HumanWriter(ResultWriter):
    """Writes the tables of each group. It keeps only the first and the latest yields."""

    def __init__(self, quantiles: Sequence[float], is_grouped: bool) -> None:
        super().__init__(quantiles, is_grouped)
        self._renderer = create_renderer(sys.stdout)
        self._retained_yields = defaultdict[str, list[tuple[ResultTree, str | None]]](list)  # with labels
        self._omitted_yield_counts = Counter[str]()
        self._prediction_logs: dict[str, PredictionLog] = {}

    @property
    def needs_labels(self) -> bool:
        return self.has_index

    def add_yields(self, yields: list[ResultTree], group: str = "", labels: Labels = None) -> None:
        retained = self._retained_yields[group]
        retained.extend(zip(yields, labels or repeat(None), strict=False))
        forecast_count = self.posteriors[group].forecast_row_count if group in self.posteriors else 0
        omitted = slice(EDGE_ITEM_COUNT, -MAX_UNABRIDGED_LENGTH - forecast_count)
        self._omitted_yield_counts[group] += len(range(len(retained))[omitted])
        del retained[omitted]

    def add_predictions(self, labeled: LabeledPredictions, group: str = "") -> None:
        forecast_count = self.posteriors[group].forecast_row_count if group in self.posteriors else 0
        self._prediction_logs.setdefault(group, PredictionLog()).add_predictions(labeled, forecast_count)

    def write_summary(self, summary: RunSummary) -> None:
        group_summaries = list(self.get_group_summaries(summary).items())
        is_abridged = len(group_summaries) > MAX_UNABRIDGED_LENGTH
        for group, group_summary in group_summaries[:EDGE_ITEM_COUNT] if is_abridged else group_summaries:
            if self.is_grouped:
                self._renderer.write_line(f"group {group}", "bold underline")
            if "error" in group_summary:
                self._renderer.write_fields({"failed": group_summary["error"]["message"]})
            else:
                self.add_final_yields(group_summary["yields"], group)
                for table in self._build_tables(group, group_summary):
                    if table.rows:
                        self._renderer.write_table(*table)
                        self._renderer.write_line()
                self._write_run_fields(group_summary)
            if self.is_grouped:
                self._renderer.write_line()
        if is_abridged:
            omitted_count = len(group_summaries) - EDGE_ITEM_COUNT
            self._renderer.write_line(f"... {omitted_count:,} more groups: `--format csv` prints them all")

    def _build_tables(self, group: str, summary: RunSummary) -> Iterator[TextTable]:
        """Yield the tables of the yields and the result of `group`, some of which may have no rows."""
        posterior = self.posteriors[group]
        select_steps = partial(
            human_tables.select_candidate_steps, forecast_count=posterior.forecast_row_count
        )
        extractor = SeriesExtractor(human_tables.is_displayed_leaf, select_steps)
        result, result_name = summary["result"], posterior.output_names.display.result
        result_series = [] if result is None else extractor.extract_result(result, result_name)
        yield_series = self._extract_yield_series(group, extractor)
        entries, forecast_entries = human_tables.list_entries(posterior, result_series, is_yield=False)
        if "mode" in summary:
            mode_series = extractor.extract_result(summary["mode"], result_name)
            entries = _attach_modes(posterior, entries, mode_series)
        yield_entries, yield_forecast_entries = human_tables.list_entries(
            posterior, yield_series, is_yield=True
        )
        index_name = posterior.time_index.name if posterior.time_index else "index"
        for title, table_entries in (
            ("yield", yield_entries),
            ("yield: forecast", yield_forecast_entries),
            ("result", entries),
            ("result: forecast", forecast_entries),
        ):
            yield human_tables.build_output_table(title, table_entries, index_name, self.quantiles)
            yield human_tables.build_probability_table(table_entries)
        if group in self._prediction_logs:
            yield from self._prediction_logs[group].build_tables(index_name)
        if self.has_covariance:
            for last_yield, _ in self._retained_yields[group][-1:]:
                yield human_tables.build_covariance_table("last yield: covariance", last_yield, yield_series)
            yield human_tables.build_covariance_table("result: covariance", result, result_series)

    def _extract_yield_series(self, group: str, extractor: SeriesExtractor) -> list[Series]:
        """Return the series of those retained yields of `group` that `extractor` selects."""
        retained, omitted_count = self._retained_yields[group], self._omitted_yield_counts[group]
        items = {
            step: retained[step if step < EDGE_ITEM_COUNT else step - omitted_count]
            for step in extractor.select_steps(len(retained) + omitted_count)
            if not EDGE_ITEM_COUNT <= step < EDGE_ITEM_COUNT + omitted_count
        }
        trees = [tree for tree, _ in items.values()]
        all_series = extractor.extract_yields(
            list(items), trees, self.posteriors[group].output_names.display.yields
        )
        return [
            series._replace(labels=[items[step][1] for step in series.steps or ()]) for series in all_series
        ]

    def _write_run_fields(self, summary: RunSummary) -> None:
        fields = {
            FIELD_LABELS.get(key, key.replace("_", " ")): format_value(value)
            for key, value in summary.items()
            if key not in NON_FIELD_KEYS and (key, value) != ("effective_draws", None)
        }
        if "effort" in summary:
            fields["effort"] = format_value(summary["effort"]["summary"])
        self._renderer.write_fields(fields | format_plan_fields(summary["plan"]))


def _attach_modes(
    posterior: PosteriorView, entries: Sequence[human_tables.Entry], mode_series: Sequence[Series]
) -> list[human_tables.Entry]:
    """Return `entries`, each with the value of the same name in `mode_series` as its mode."""
    mode_entries, _ = human_tables.list_entries(posterior, mode_series, is_yield=False)
    modes = {entry.name: entry.value for entry in mode_entries}
    return [entry._replace(mode=modes.get(entry.name)) for entry in entries]
