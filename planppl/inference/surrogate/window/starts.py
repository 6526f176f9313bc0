"""Further starts for the mode search of a window, where its first mode may not be the only one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from planppl.inference.surrogate.errors import SurrogateUnsupportedError
from planppl.inference.surrogate.fitting.paths import LANE_INPUT_TABLES, PATH_TABLES, PathBatch
from planppl.inference.surrogate.fitting.programs import MARGINAL_TABLE, NOISE_TABLE, Control
from planppl.inference.surrogate.fitting.series import IndexArray, StageCatalog
from planppl.inference.surrogate.window.mixtures import read_marginals
from planppl.ir.prng import FloatArray

OUTLIER_WEIGHT = 0.5  # of a residual in reweighted least squares, below which it is an outlier
# Pairs (rows, outliers): if that many of those newest rows are outliers, a start trusts only those rows.
TRUSTING_STARTS = ((1, 1), (4, 2), (16, 4), (1024, 8))
# Pairs (rows, cost): a start ignores those newest rows, if the noises around them cost that many nats.
DISTRUSTING_STARTS = ((1, 1.0), (2, 1.5), (4, 3.0))
COST_MARGIN_ROWS = 2  # before the ignored rows, in which the path has already started to follow them
# Under a vague prior, each reading that a mode discounts may hold another mode. In the first block, a start
# trusts each of up to this many such readings alone.
MAX_SINGLE_ROW_STARTS = 16
# The initial noises, in prior standard deviations, from which a nonlinear model also starts. They are pairs
# of opposite points.
DISPERSED_START_SDS = (1.0, -1.0, 2.0, -2.0, 3.5, -3.5)
# A mode counts as another branch from this distance, if its log evidence is at most this many nats lower.
MIN_BRANCH_DISTANCE_SD = 3.0
MAX_BRANCH_DEFICIT = 6.0


class _Start(NamedTuple):
    """Replaces the heavy-tailed factors of `lane`. The other fields are those of `Control`."""

    lane: int
    first_changed_row: int
    first_trusted_row: int
    last_trusted_row: int


def count_max_starts(catalog: StageCatalog, is_first_block: bool) -> int:
    """Return how many further starts one row may need."""
    outlier_start_count = len(TRUSTING_STARTS) + len(DISTRUSTING_STARTS)
    outlier_start_count += MAX_SINGLE_ROW_STARTS * is_first_block
    is_dispersed = is_first_block and not catalog.is_linear
    return outlier_start_count * catalog.has_heavy_tails + len(DISPERSED_START_SDS) * is_dispersed


def _list_outlier_starts(batch: PathBatch, ends: IndexArray, is_first_block: bool) -> list[_Start]:
    """Return the starts that revise which readings the first lanes of `batch` take for outliers."""
    is_inlier = batch.tables[MARGINAL_TABLE][:, 0, : len(ends)] >= OUTLIER_WEIGHT
    noises = batch.tables[NOISE_TABLE][:, :, : len(ends)]
    outlier_totals = (~is_inlier).cumsum(axis=0).T.tolist()
    cost_totals = np.square(noises).sum(axis=1).cumsum(axis=0).T.tolist()
    starts = []
    for lane, (end, outliers, costs) in enumerate(
        zip(ends.tolist(), outlier_totals, cost_totals, strict=True)
    ):
        for row_count, min_outlier_count in TRUSTING_STARTS:
            if outliers[end] - outliers[max(end - row_count, 0)] >= min_outlier_count:
                starts.append(_Start(lane, 0, end + 1 - row_count, end))
        for row_count, min_cost in DISTRUSTING_STARTS:
            if 0.5 * (costs[end] - costs[max(end - row_count - COST_MARGIN_ROWS, 0)]) >= min_cost:
                starts.append(_Start(lane, end + 1 - row_count, 0, -1))
        if is_first_block:  # `TRUSTING_STARTS` has the row `end`
            outlier_rows = np.flatnonzero(~is_inlier[:end, lane]).tolist()
            starts += [_Start(lane, 0, row, row) for row in outlier_rows[:MAX_SINGLE_ROW_STARTS]]
    return starts


def _disperse_noises(magnitudes: Sequence[float], noise_count: int) -> FloatArray:
    """Return a column of `noise_count` noises for each of `magnitudes`. A pair shares its signs."""
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (len(magnitudes) // 2, noise_count))
    return np.asarray(signs.repeat(2, axis=0).T * magnitudes)


def _list_noisy_rows(batch: PathBatch) -> list[int]:
    stages = batch.catalog.stages
    return [row for row, index in enumerate(batch.series.stage_indices) if stages[index].noises]


def _disperse_paths(batch: PathBatch, first_lane: int, end_count: int) -> None:
    """Give each group of `end_count` lanes from `first_lane` one of the dispersed initial noises."""
    noises = batch.tables[NOISE_TABLE][:, :, first_lane : first_lane + end_count * len(DISPERSED_START_SDS)]
    noises[:] = 0.0
    noises[_list_noisy_rows(batch)[:1]] = _disperse_noises(DISPERSED_START_SDS, noises.shape[1]).repeat(
        end_count, axis=1
    )


def _require_unambiguous_rows(batch: PathBatch, ends: IndexArray) -> None:
    """Raise `SurrogateUnsupportedError` if other noises in one of the rows `ends` lead to another mode.

    The first lanes of `batch` hold a fitted mode for each of `ends`. Where every row can branch, as under an
    observation of a square, the modes multiply and no window could keep them.
    """
    noisy_rows = _list_noisy_rows(batch)[1:]
    sources = np.flatnonzero(np.isin(ends, noisy_rows)).repeat(len(DISPERSED_START_SDS))
    if not len(sources):
        return
    probe = PathBatch(batch.catalog, batch.series, len(sources))
    probe.copy_lanes(0, batch, sources, (*LANE_INPUT_TABLES, NOISE_TABLE))
    rows, lanes, noises = ends[sources], np.arange(len(sources)), probe.tables[NOISE_TABLE]
    noises[rows, :, lanes] = np.resize(
        _disperse_noises(DISPERSED_START_SDS, noises.shape[1]).T, (len(rows), noises.shape[1])
    )
    probe.fit_surrogates(probe.make_lane_mask(0, len(sources)))
    means, variances = read_marginals(batch, rows, sources)
    is_far = np.square(read_marginals(probe, rows, lanes)[0] - means) > MIN_BRANCH_DISTANCE_SD**2 * variances
    is_heavy = probe.log_evidences[lanes] > batch.log_evidences[sources] - MAX_BRANCH_DEFICIT
    if (is_far.any(axis=1) & is_heavy).any():
        raise SurrogateUnsupportedError("a single row gives the state several modes")


def fit_further_starts(batch: PathBatch, ends: IndexArray, first_lane: int, is_first_block: bool) -> None:
    """Fit further starts in the lanes from `first_lane`, which begins a vector.

    The first lanes of `batch` hold a fitted mode for each of the rows `ends`.
    """
    if is_first_block and not batch.catalog.has_heavy_tails:
        _require_unambiguous_rows(batch, ends)
    starts = _list_outlier_starts(batch, ends, is_first_block) if batch.catalog.has_heavy_tails else []
    dispersed_count = len(DISPERSED_START_SDS) if is_first_block and not batch.catalog.is_linear else 0
    sources = [*(start.lane for start in starts), *list(range(len(ends))) * dispersed_count]
    if not sources:
        return
    batch.copy_lanes(first_lane, batch, np.array(sources), (*LANE_INPUT_TABLES, *PATH_TABLES))
    first_dispersed_lane = first_lane + len(starts)
    lanes = batch.make_lane_mask(first_lane, first_lane + len(sources))
    if dispersed_count:
        _disperse_paths(batch, first_dispersed_lane, len(ends))
    batch.take_step(lanes, 0.0)
    if starts:
        batch.controls[Control.FIRST_CHANGED_ROW :, first_lane:first_dispersed_lane] = np.array(starts).T[1:]
        batch.trust_residuals(batch.make_lane_mask(first_lane, first_dispersed_lane))
    batch.fit_surrogates(lanes, follows_factors=True)
