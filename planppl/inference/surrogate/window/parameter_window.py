"""A short sliding window with a value of the static parameters in each lane, which gives their yields.

It follows one mode for each value, so it serves the models whose factors give no reason to expect others.
"""

import math
from collections.abc import Iterator

import numpy as np

from planppl.inference.surrogate.errors import SurrogateUnsupportedError
from planppl.inference.surrogate.fitting.paths import LaneMask, PathBatch
from planppl.inference.surrogate.fitting.programs import NOISE_TABLE, Control
from planppl.inference.surrogate.fitting.series import Series, StageCatalog
from planppl.inference.surrogate.model.recording import PARAMETER_TABLE
from planppl.inference.surrogate.model.stages import ANCHOR_TABLE
from planppl.inference.surrogate.window.anchors import Anchors, fold_rows
from planppl.inference.surrogate.window.mixtures import RowMixture, StateDraws
from planppl.inference.surrogate.window.predictions import PredictionReporter, make_initial_draws
from planppl.inference.surrogate.window.yields import YieldReporter
from planppl.ir.prng import FloatArray, derive_stream_key

# The window grows to the larger of these row counts, and then shrinks to the smaller.
MIN_WINDOW_ROWS = 8
MAX_WINDOW_ROWS = 16
DRAWS_PER_POINT = 4  # of the state, at each yield


def filter_points(
    catalog: StageCatalog,
    rows: Series,
    points: FloatArray,
    log_weights: FloatArray,
    reporter: YieldReporter,
    seed: int,
) -> Iterator[FloatArray]:
    """Report the yields of `rows`, given parameters that have the coordinates `points` and `log_weights`.

    After each row that yields, generate the points' log weights, which include their prior densities.
    """
    point_count, first_row = points.shape[1], 0
    anchors = Anchors(np.zeros((0, point_count)), log_weights, np.zeros((0, 0, point_count)))
    has_predictions = catalog.step_cache.settings.predictions != "none"  # which need the row before theirs
    prediction_reporter = PredictionReporter(reporter)
    draws = make_initial_draws(np.tile(log_weights, DRAWS_PER_POINT))
    for stop in (np.flatnonzero(catalog.has_yields[rows.stage_indices] | has_predictions) + 1).tolist():
        batch = PathBatch(catalog, catalog.prepend_anchor(rows.slice_rows(first_row, stop)), point_count)
        row_count, noise_count, _ = anchors.noises.shape
        batch.controls[Control.LAST_ROW, :point_count] = stop - first_row
        batch.tables[PARAMETER_TABLE][0, :, :point_count] = points
        batch.tables[ANCHOR_TABLE][0, : len(anchors.fields), :point_count] = anchors.fields
        batch.tables[NOISE_TABLE][:row_count, :noise_count, :point_count] = anchors.noises
        lanes = batch.make_lane_mask(0, point_count)
        lanes[:point_count] = np.isfinite(anchors.log_masses)
        with np.errstate(all="ignore"):
            batch.find_modes(lanes, follows_factors=False)
            batch.refine_surrogates(lanes)
            log_masses = anchors.log_masses + batch.log_evidences[:point_count]
            mixture = RowMixture(batch, stop - first_row, [], log_masses, first_row, derive_stream_key(seed))
            prior_draws, draws = draws, _sample_states(mixture, lanes, points)
            reporter.report_draws(mixture, draws)
            if mixture.stage.predictions:
                parameters = list(np.tile(points, DRAWS_PER_POINT))
                prediction_reporter.report_row(mixture, [prior_draws], draws, parameters)
            anchors = anchors._replace(noises=batch.tables[NOISE_TABLE][:, :, :point_count])
            if stop - first_row >= MAX_WINDOW_ROWS:
                folded_count = stop - first_row - MIN_WINDOW_ROWS
                folded = fold_rows(batch, np.arange(point_count), 1 + folded_count)
                anchors = folded._replace(log_masses=anchors.log_masses + folded.log_masses)
                first_row += folded_count
        yield np.logaddexp.reduce(draws.log_weights.reshape(DRAWS_PER_POINT, point_count), axis=0)


def _sample_states(mixture: RowMixture, lanes: LaneMask, points: FloatArray) -> StateDraws:
    """Return `DRAWS_PER_POINT` draws in each lane, whose variables end with the lane's one of `points`."""
    stage, point_count = mixture.stage, points.shape[1]
    draws = mixture.batch.sample_paths(lanes, DRAWS_PER_POINT, mixture.draw_key, shares_draws=False)
    log_weights = np.fmax(draws[0, :, :point_count] + mixture.log_masses, -math.inf).ravel()
    if not np.isfinite(log_weights.max()):
        raise SurrogateUnsupportedError("every value of the static parameters has weight zero")
    state, variables = np.split(
        draws[1:, :, :point_count].reshape(len(draws) - 1, -1), [len(stage.target_kinds)]
    )
    variables = variables[: len(stage.source_kinds) + len(stage.noises)]
    return StateDraws(log_weights, state, np.vstack([variables, np.tile(points, DRAWS_PER_POINT)]))
