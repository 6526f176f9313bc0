"""The hypotheses of a sliding window, and the folding of its oldest rows into their anchors."""

from functools import cache
from typing import NamedTuple

import numpy as np

from planppl.inference.surrogate.fitting.paths import LANE_INPUT_TABLES, PATH_TABLES, PathBatch
from planppl.inference.surrogate.fitting.programs import CARRY_TABLE, FACTOR_TABLE, NOISE_TABLE, STATE_TABLE
from planppl.inference.surrogate.fitting.series import IndexArray
from planppl.inference.surrogate.model.stages import list_latent_slots
from planppl.ir.prng import FloatArray

MIN_EIGENVALUE = 1e-14  # of a correlation matrix; a direction with a smaller one is deterministic


class PathHistory(NamedTuple):
    """Holds consecutive rows of one lane's `PATH_TABLES`, and the rows before them."""

    earlier: PathHistory | None
    tables: list[FloatArray]  # each of shape (rows, fields)


class Hypothesis(NamedTuple):
    """Holds one mode of a window's posterior."""

    anchor: FloatArray  # the Gaussian state at the window's start, as in `ANCHOR_TABLE`
    log_mass: float  # the log evidence of the rows before the window
    noises: FloatArray  # (rows, fields): the path in the window, from the anchor's row on
    history: PathHistory | None = None  # the rows before the window, if they are kept


def extend_history(history: PathHistory | None, batch: PathBatch, lane: int, stop: int) -> PathHistory:
    """Return `history`, followed by the rows of `lane` after the anchor and up to `stop`."""
    return PathHistory(history, [batch.tables[name][1:stop, :, lane].copy() for name in PATH_TABLES])


class Anchors(NamedTuple):
    """Holds the fields of a `Hypothesis` for several lanes, along the last axis."""

    fields: FloatArray  # as in `ANCHOR_TABLE`
    log_masses: FloatArray
    noises: FloatArray


def fold_rows(batch: PathBatch, lanes: IndexArray, row_count: int) -> Anchors:
    """Filter the first `row_count` rows of `batch` with the factors of each of `lanes`.

    Return the resulting anchors, the log evidences of those rows, and the same paths from those anchors.
    """
    slot_kinds = batch.catalog.stages[batch.series.stage_indices[row_count]].source_kinds
    head = PathBatch(batch.catalog, batch.series.slice_rows(0, row_count), len(lanes))
    head.copy_lanes(0, batch, lanes, (*LANE_INPUT_TABLES, *PATH_TABLES))
    mask = head.make_lane_mask(0, len(lanes))
    head.solve_surrogates(mask)
    if (is_improper := mask & ~np.isfinite(head.log_evidences)).any():  # without the later rows' factors
        factors = head.tables[FACTOR_TABLE]
        refined_factors = factors.copy()
        head.take_step(mask, 0.0)
        np.copyto(factors, refined_factors, where=~is_improper)
        head.solve_surrogates(mask)
    head.summarize_surrogates(mask)

    slots = list_latent_slots(slot_kinds)
    carry = head.tables[CARRY_TABLE][0, :, : len(lanes)]
    means = carry[: len(slot_kinds)]
    covariances = carry[len(slot_kinds) :].T[:, _index_triangle(len(slots))]
    deviations = (batch.tables[STATE_TABLE][row_count, : len(means), lanes] - means.T)[:, slots]
    roots, anchor_noises = _factorize_covariances(covariances, deviations)
    old_noises = batch.tables[NOISE_TABLE][row_count - 1 :, :, lanes]
    noises = np.zeros((len(old_noises), max(old_noises.shape[1], len(slots)), len(lanes)))
    noises[:, : old_noises.shape[1]] = old_noises
    noises[0, : len(slots)] = anchor_noises.T
    fields = np.concatenate([means, roots.reshape(len(lanes), -1).T])
    return Anchors(fields, head.log_evidences[: len(lanes)], noises)


@cache
def _index_triangle(size: int) -> IndexArray:
    """Return, for each entry of a symmetric matrix of `size` rows, its index in the upper triangle."""
    indices, upper = np.empty((size, size), np.int64), np.triu_indices(size)
    indices[upper] = indices.T[upper] = np.arange(len(upper[0]))
    return indices


def _factorize_covariances(covariances: FloatArray, deviations: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return, by lane, R with `R @ R.T == covariance` and the least-squares x for `R @ x == deviation`."""
    variances = covariances.diagonal(axis1=1, axis2=2)
    sds = np.sqrt(np.where(variances > 0.0, variances, 1.0))
    correlations: FloatArray = covariances / sds[:, :, None] / sds[:, None]
    eigenvalues, eigenvectors = np.linalg.eigh(np.where(np.isfinite(correlations), correlations, 0.0))
    is_random = eigenvalues > MIN_EIGENVALUE
    scales = np.sqrt(np.where(is_random, eigenvalues, 1.0))
    roots: FloatArray = sds[:, :, None] * eigenvectors * (scales * is_random)[:, None]
    solutions: FloatArray = np.vecmat(deviations / sds, eigenvectors) * (is_random / scales)
    return roots, solutions
