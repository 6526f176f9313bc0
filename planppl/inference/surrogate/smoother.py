"""Fits surrogates to the whole series of a model."""

import math

import numpy as np

from planppl.inference.reporting.output_buffer import OutputBuffer
from planppl.inference.surrogate.errors import SurrogateUnsupportedError
from planppl.inference.surrogate.model.recording import PARAMETER_TABLE, InputLoggingStepCache
from planppl.ir.prng import FloatArray
lazy from planppl.inference.surrogate.fitting.paths import PATH_TABLES, PathBatch
lazy from planppl.inference.surrogate.fitting.programs import PROPOSAL_TABLE, Control
lazy from planppl.inference.surrogate.fitting.series import StageCatalog
lazy from planppl.inference.surrogate.guided_filter import SurrogateMixture
lazy from planppl.inference.surrogate.window.mixtures import select_distinct_lanes
lazy from planppl.inference.surrogate.window.sliding_window import SlidingWindow
lazy from planppl.inference.surrogate.window.yields import YieldReporter

MIN_MODE_DISTANCE_SD = 2.5  # at some row; the importance correction covers a nearer mode from the heavier one


class Smoother:
    """Holds the series that `step_cache` has recorded."""

    def __init__(self, step_cache: InputLoggingStepCache) -> None:
        self.catalog = catalog = StageCatalog(step_cache)
        self.rows = catalog.take_series()
        if not catalog.has_factors.any():
            raise SurrogateUnsupportedError("no weight depends on a Gaussian draw")
        self.series = catalog.prepend_anchor(self.rows)

    def create_batch(self, parameters: FloatArray) -> PathBatch:
        """Return a batch over the whole series, with a lane for each column of `parameters`."""
        lane_count = parameters.shape[1]
        batch = PathBatch(self.catalog, self.series, lane_count)
        batch.controls[Control.LAST_ROW, :lane_count] = self.series.row_count
        batch.tables[PARAMETER_TABLE][0, :, :lane_count] = parameters
        return batch

    def run_window(self, parameters: FloatArray, reporter: YieldReporter | None) -> SlidingWindow:
        """Return a window that has filtered all the rows, given the coordinates `parameters`."""
        window = SlidingWindow(
            self.catalog, reporter, self.catalog.step_cache.options.seed, parameters, self.may_have_modes
        )
        window.push_rows(self.rows)
        return window

    @property
    def may_have_modes(self) -> bool:
        """Return whether a search over the whole series may stop at a poor mode, without a window's start."""
        return self.catalog.has_heavy_tails or not self.catalog.is_linear

    def fit_modes(self, parameters: FloatArray, window: SlidingWindow | None) -> tuple[PathBatch, list[int]]:
        """Return a fitted batch, and its lanes with distinct modes, heaviest first.

        If the series `may_have_modes`, the starts are the paths of `window`, which is run if it is None.
        """
        paths = []
        if self.may_have_modes:
            paths = (window or self.run_window(parameters, reporter=None)).build_paths()
        lane_count = max(len(paths), 1)
        batch = self.create_batch(parameters[:, None].repeat(lane_count, axis=1))
        for lane, path in enumerate(paths):
            for name, table in zip(PATH_TABLES, path, strict=True):
                batch.tables[name][1:, : table.shape[1], lane] = table
        with np.errstate(all="ignore"):
            batch.fit_surrogates(batch.make_lane_mask(0, lane_count), follows_factors=bool(paths))
            lanes = select_distinct_lanes(
                batch, range(lane_count), batch.log_evidences, slice(None), MIN_MODE_DISTANCE_SD
            )
        if not lanes:
            raise SurrogateUnsupportedError("the search found no mode of finite density")
        return batch, lanes

    def fit_mixture(self) -> SurrogateMixture:
        """Return the mixture of the modes of a model with no parameters."""
        parameters = np.zeros(0)
        reporter = YieldReporter(OutputBuffer(self.catalog.step_cache))
        needs_window = self.catalog.has_yields.any() or not self.catalog.is_linear
        window = self.run_window(parameters, reporter) if needs_window else None
        batch, lanes = self.fit_modes(parameters, window)
        return SurrogateMixture(
            self.catalog,
            self.rows.stage_indices,
            np.ascontiguousarray(batch.tables[PROPOSAL_TABLE][1:, :, lanes]),
            np.zeros((0, len(lanes))),
            batch.log_evidences[lanes],
            reporter.trees,
            min((correction.ess for correction in reporter.corrections), default=math.inf),
            {},
            reporter.output_buffer.take_predictions(),
        )
