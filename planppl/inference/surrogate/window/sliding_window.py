"""The sliding window, which gives the posterior after each row that yields.

Rows are taken in *blocks*. For each yield of a block, one lane smooths the window up to that row, from the
mode at the end of the previous block. Further lanes try other starts. The boundaries of the blocks depend on
the rows only, so the results do not depend on how the rows arrive.
"""

import math
from collections import deque

import numpy as np

from planppl.inference.surrogate.errors import SurrogateUnsupportedError
from planppl.inference.surrogate.fitting.paths import PathBatch, pad_lane_count
from planppl.inference.surrogate.fitting.programs import MARGINAL_TABLE, NOISE_TABLE, Control
from planppl.inference.surrogate.fitting.series import EMPTY_SERIES, IndexArray, Series, StageCatalog
from planppl.inference.surrogate.model.recording import PARAMETER_TABLE
from planppl.inference.surrogate.model.stages import ANCHOR_TABLE
from planppl.inference.surrogate.window.anchors import Hypothesis, extend_history, fold_rows
from planppl.inference.surrogate.window.mixtures import RowMixture, select_distinct_lanes
from planppl.inference.surrogate.window.starts import OUTLIER_WEIGHT, count_max_starts, fit_further_starts
from planppl.inference.surrogate.window.yields import YieldReporter
from planppl.ir.prng import FloatArray, derive_draw_key, derive_stream_key
lazy from planppl.inference.surrogate.window.predictions import PredictionReporter

# A block ends after this many yields or rows with factors, or after `MAX_BLOCK_ROWS` rows of any kind.
BLOCK_SIZE = 16
MAX_BLOCK_ROWS = 64
# The rows with factors that stay in the window after a block, and so can still be revised.
WINDOW_SIZE = 32
HEAVY_TAILED_WINDOW_SIZE = 64
MAX_WINDOW_ROWS = 512  # of any kind; the window grows to this while it discounts most new readings

MAX_HYPOTHESES = 4
MAX_HYPOTHESIS_DEFICIT = 300.0  # in nats; a hypothesis that is further behind the best is dropped
MIN_DISTANCE_SD = 1.0  # between distinct modes, in one of the last `COMPARED_ROWS` rows
COMPARED_ROWS = 2


class SlidingWindow:
    """Filters the rows that it is given, and passes their yields to `reporter`, if there is one.

    `parameters` has the coordinates of the static parameters. With `keeps_history`, each hypothesis keeps the
    path of all the rows. Attributes are replaced and never mutated, so a shallow copy is a snapshot.
    """

    def __init__(
        self,
        catalog: StageCatalog,
        reporter: YieldReporter | None,
        seed: int,
        parameters: FloatArray | None = None,
        keeps_history: bool = False,
    ) -> None:
        self.catalog = catalog
        self.reporter = reporter
        self._prediction_reporter = None
        if reporter and catalog.step_cache.settings.predictions != "none":
            self._prediction_reporter = PredictionReporter(reporter)
        self.parameters = np.zeros(0) if parameters is None else parameters
        self.keeps_history = keeps_history
        self.hypotheses = [Hypothesis(np.zeros(0), 0.0, np.zeros((0, 0)))]
        self.rows = EMPTY_SERIES  # of the window, and then those of the open block
        self.first_row = 0  # the index of the first of `rows` among all rows
        self.closed_row_count = 0  # of `rows`, before the open block
        self.log_evidence = 0.0
        # The posterior at the last row, and the hypothesis whose anchor each of its lanes has.
        self._last_fit: tuple[RowMixture, list[Hypothesis]] | None = None
        self._stream_key = derive_stream_key(seed)

    def push_rows(self, series: Series) -> None:
        """Append `series`, and report its yields."""
        catalog, new_row_count = self.catalog, series.row_count
        self.rows = self.rows.concatenate(series)
        while new_row_count:
            stage_indices = self.rows.stage_indices[self.closed_row_count :][:MAX_BLOCK_ROWS]
            counts = np.maximum(
                catalog.has_factors[stage_indices].cumsum(), catalog.has_yields[stage_indices].cumsum()
            )
            block_size = min(int(counts.searchsorted(BLOCK_SIZE)) + 1, MAX_BLOCK_ROWS)
            start = self.rows.row_count - new_row_count
            stop = min(self.closed_row_count + block_size, self.rows.row_count)
            new_row_count -= stop - start
            with np.errstate(all="ignore"):
                self._fit_rows(start, stop, self.reporter)
                if block_size <= len(stage_indices):
                    self._close_block()

    def get_last_mixture(self) -> RowMixture:
        """Return the posterior at the last row, which must exist."""
        if self._last_fit is None:
            with np.errstate(all="ignore"):
                self._fit_rows(self.rows.row_count - 1, self.rows.row_count, reporter=None)
        assert self._last_fit is not None
        return self._last_fit[0]

    def _fit_rows(self, start: int, stop: int, reporter: YieldReporter | None) -> None:
        """Fit the window up to the last of the rows from `start` to `stop`, and to those that are reported.

        `reporter` gets the rows that yield. In a nonlinear model with none, it checks the rows with factors.
        """
        catalog, stage_indices = self.catalog, self.rows.stage_indices[start:stop]
        is_reported = catalog.has_yields[stage_indices]
        if not (catalog.is_linear or catalog.has_yields.any()):
            is_reported = catalog.has_factors[stage_indices]
        is_reported &= reporter is not None
        reported_ends = np.flatnonzero(is_reported) + (start + 1)  # the batch's first row is the anchor
        ends = reported_ends if is_reported[-1] else np.append(reported_ends, stop)
        needs_predictions = reporter and not catalog.step_cache.inputs.skips_predictions
        prediction_reporter = self._prediction_reporter if needs_predictions else None
        if prediction_reporter:  # each row is predicted from the posterior at the one before it
            ends = np.arange(max(start, 1), stop + 1)
        batch, sources = self._fit_batch(ends)
        log_masses = batch.log_evidences + [hypothesis.log_mass for hypothesis in sources]
        lanes_by_end: dict[int, list[int]] = {end: [] for end in ends.tolist()}
        lane_ends = batch.controls[Control.LAST_ROW].astype(int).tolist()
        for lane in np.flatnonzero(np.isfinite(log_masses)).tolist():
            lanes_by_end[lane_ends[lane]].append(lane)
        mixtures = []
        for end, lanes in lanes_by_end.items():
            if not lanes:
                raise SurrogateUnsupportedError("the search found no mode of finite density")
            if len(lanes) > 1:
                compared_rows = slice(max(end + 1 - COMPARED_ROWS, 0), end + 1)
                lanes = select_distinct_lanes(batch, lanes, log_masses, compared_rows, MIN_DISTANCE_SD)
            mixtures.append(RowMixture(batch, end, lanes, log_masses, self.first_row, self._stream_key))
        self._last_fit = mixtures[-1], sources
        self.log_evidence = float(np.logaddexp.reduce(log_masses[mixtures[-1].lanes]))
        if reporter and len(reported_ends):
            check_key = derive_draw_key(self._stream_key, -1 - self.first_row - self.closed_row_count)
            reporter.report_yields([mixtures[index] for index in ends.searchsorted(reported_ends)], check_key)
        if prediction_reporter:
            prediction_reporter.report_rows(mixtures[0] if start else None, mixtures[bool(start) :])

    def _fit_batch(self, ends: IndexArray) -> tuple[PathBatch, list[Hypothesis]]:
        """Return a batch with modes of the window up to each of `ends`, and the source of each lane."""
        catalog, is_first_block = self.catalog, not self.closed_row_count
        series = catalog.prepend_anchor(self.rows.slice_rows(0, ends[-1]))
        carried_count = len(self.hypotheses) * len(ends)
        start_count = count_max_starts(catalog, is_first_block) * len(ends)
        batch = PathBatch(catalog, series, pad_lane_count(carried_count) + start_count)
        batch.tables[PARAMETER_TABLE][0] = self.parameters[:, None]
        sources = [self.hypotheses[0]] * batch.lane_count
        for index, hypothesis in enumerate(self.hypotheses):
            lanes = slice(index * len(ends), (index + 1) * len(ends))
            row_count, noise_count = hypothesis.noises.shape
            batch.tables[NOISE_TABLE][:row_count, :noise_count, lanes] = hypothesis.noises[:, :, None]
            batch.tables[ANCHOR_TABLE][0, : len(hypothesis.anchor), lanes] = hypothesis.anchor[:, None]
            batch.controls[Control.LAST_ROW, lanes] = ends
            sources[lanes] = [hypothesis] * len(ends)
        batch.fit_surrogates(batch.make_lane_mask(0, carried_count))
        if start_count:
            fit_further_starts(batch, ends, pad_lane_count(carried_count), is_first_block)
        return batch, sources

    def _close_block(self) -> None:
        """Make the modes at the last fitted row the hypotheses, and fold old rows into their anchors."""
        assert self._last_fit is not None
        (batch, self.closed_row_count, lanes, log_masses, *_), sources = self._last_fit
        min_log_mass = log_masses[lanes[0]] - MAX_HYPOTHESIS_DEFICIT
        lanes = [lane for lane in lanes[:MAX_HYPOTHESES] if log_masses[lane] >= min_log_mass]
        folded_count = self._count_rows_to_fold(batch, lanes[0])
        if not folded_count:
            noises = batch.tables[NOISE_TABLE]
            self.hypotheses = [sources[lane]._replace(noises=noises[:, :, lane].copy()) for lane in lanes]
            return
        folded = fold_rows(batch, np.array(lanes), 1 + folded_count)
        hypotheses = []
        for index, lane in enumerate(lanes):
            log_mass, history = (
                sources[lane].log_mass + float(folded.log_masses[index]),
                sources[lane].history,
            )
            if self.keeps_history:
                history = extend_history(history, batch, lane, 1 + folded_count)
            if math.isfinite(log_mass):
                hypotheses.append(
                    Hypothesis(folded.fields[:, index], log_mass, folded.noises[:, :, index], history)
                )
        if not hypotheses:
            raise SurrogateUnsupportedError("the oldest rows of the window have no proper surrogate")
        self.hypotheses = hypotheses
        self.rows = self.rows.slice_rows(folded_count)
        self.first_row += folded_count
        self.closed_row_count -= folded_count

    def _count_rows_to_fold(self, batch: PathBatch, best_lane: int) -> int:
        factor_rows = np.flatnonzero(self.catalog.has_factors[batch.series.stage_indices])
        size = WINDOW_SIZE
        if self.catalog.has_heavy_tails:
            weights = batch.tables[MARGINAL_TABLE][factor_rows[-BLOCK_SIZE:], 0, best_lane]
            is_discounting = 2 * np.count_nonzero(weights < OUTLIER_WEIGHT) > BLOCK_SIZE
            size = MAX_WINDOW_ROWS if is_discounting else HEAVY_TAILED_WINDOW_SIZE
        folded_count = int(factor_rows[-size]) - 1 if len(factor_rows) >= size else 0
        return max(folded_count, self.closed_row_count - MAX_WINDOW_ROWS)

    def build_paths(self) -> list[list[FloatArray]]:
        """Return the `PATH_TABLES` of each mode, as (rows, fields) arrays. This needs `keeps_history`."""
        assert self._last_fit is not None
        mixture, sources = self._last_fit
        paths = []
        for lane in mixture.lanes:
            history = extend_history(sources[lane].history, mixture.batch, lane, mixture.row + 1)
            chunks = deque([history.tables])
            while history.earlier:
                history = history.earlier
                chunks.appendleft(history.tables)
            paths.append([_stack_rows(tables) for tables in zip(*chunks, strict=True)])
        return paths


def _stack_rows(tables: tuple[FloatArray, ...]) -> FloatArray:
    """Return the rows of `tables`, padded to the width of the last, which is the widest."""
    width = tables[-1].shape[1]
    padded = [
        np.pad(table, [(0, 0), (0, width - table.shape[1])]) if table.shape[1] < width else table
        for table in tables
    ]
    return np.concatenate(padded)
