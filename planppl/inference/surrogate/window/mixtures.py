"""Compares the lanes of a fitted batch, and draws from the mixture of those that hold distinct modes."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from planppl.codegen.abi import VECTOR_WIDTH
from planppl.inference.execution.weights import compute_ess_from_log_weights
from planppl.inference.surrogate.errors import SurrogateUnsupportedError
from planppl.inference.surrogate.fitting.paths import LANE_INPUT_TABLES, PathBatch
from planppl.inference.surrogate.fitting.programs import MARGINAL_TABLE, PROPOSAL_TABLE
from planppl.inference.surrogate.fitting.series import IndexArray
from planppl.inference.surrogate.model.stages import Stage
from planppl.ir.prng import FloatArray, derive_draw_key
from planppl.runtime.particle_batch import compute_relative_weights

# Floor on a standard deviation, relative to the mean, so that rounding errors do not separate two modes.
MIN_RELATIVE_SD = 1e-10
MIN_VARIANCE = 1e-300

DRAW_COUNTS = (1024, 8192)  # of a row; the second is used if the first has too small an ESS
TARGET_ESS = 400  # which gives an error of 0.05 posterior standard deviations
MAX_SAMPLED_MODES = VECTOR_WIDTH // 2


class StateDraws(NamedTuple):
    """Holds weighted draws of one row. Each array has the shape (fields, draws)."""

    log_weights: FloatArray  # their mean estimates the evidence
    next_state: FloatArray
    variables: FloatArray  # the slots and then the noises of a stage that yields

    @property
    def ess(self) -> float:
        """Return the effective sample size, which is 0 if no draw is possible."""
        is_possible = math.isfinite(self.log_weights.max())
        return compute_ess_from_log_weights(self.log_weights) if is_possible else 0.0


def read_marginals(
    batch: PathBatch, rows: slice | int | IndexArray, lane: int | IndexArray
) -> tuple[FloatArray, FloatArray]:
    """Return the means and the variances of the latent slots after `rows`, in `lane`."""
    marginals = batch.tables[MARGINAL_TABLE][rows, :, lane]
    means, variances = marginals[..., 1::2], marginals[..., 2::2]
    return means, np.maximum(variances, (MIN_RELATIVE_SD * means) ** 2 + MIN_VARIANCE)


def select_distinct_lanes(
    batch: PathBatch, lanes: Iterable[int], log_masses: FloatArray, rows: slice, min_distance_sd: float
) -> list[int]:
    """Return the fitted `lanes`, by falling `log_masses`, without those that are near a heavier one.

    Two lanes are near if no latent slot after `rows` differs by `min_distance_sd`.
    """
    kept: dict[int, tuple[FloatArray, FloatArray]] = {}
    for lane in sorted(
        (lane for lane in lanes if math.isfinite(log_masses[lane])), key=lambda i: -log_masses[i]
    ):
        means, variances = read_marginals(batch, rows, lane)
        if all(
            ((means - other_means) ** 2 > min_distance_sd**2 * other_variances).any()
            for other_means, other_variances in kept.values()
        ):
            kept[lane] = means, variances
    return list(kept)


class RowMixture(NamedTuple):
    """Holds the posterior at `row` of `batch`, as the surrogates of its distinct modes."""

    batch: PathBatch
    row: int
    lanes: list[int]  # heaviest first
    log_masses: FloatArray  # by lane of the batch
    first_row: int  # the index among all rows of the batch's row after its anchor
    stream_key: int

    @property
    def stage(self) -> Stage:
        return self.batch.catalog.stages[int(self.batch.series.stage_indices[self.row])]

    @property
    def draw_key(self) -> int:
        return derive_draw_key(self.stream_key, self.first_row + self.row)

    def sample_states(self, draw_counts: Sequence[int] = DRAW_COUNTS) -> StateDraws:
        """Return weighted draws of the row: the first of `draw_counts` that reaches `TARGET_ESS`."""
        with np.errstate(all="ignore"):
            for draw_count in draw_counts:
                if (draws := self._sample_paths(draw_count)).ess >= TARGET_ESS:
                    break
        if not draws.ess:
            raise SurrogateUnsupportedError("every draw from the surrogate has weight zero")
        return draws

    def _sample_paths(self, draw_count: int) -> StateDraws:
        """Return `draw_count` draws, divided among the modes by mass, with at least one lane for each.

        Each draw counts in proportion to its mode's fraction of the mixture's density at the draw's state,
        so that surrogates which overlap do not count any region twice.
        """
        batch, stage, lanes = self.batch, self.stage, self.lanes[:MAX_SAMPLED_MODES]
        log_masses = self.log_masses[lanes]
        weights, _ = compute_relative_weights(log_masses)
        lane_counts = 1 + (weights / weights.sum() * (VECTOR_WIDTH - len(lanes))).astype(np.int64)
        lane_counts[0] += VECTOR_WIDTH - lane_counts.sum()
        modes = np.repeat(np.arange(len(lanes)), lane_counts)
        sampler = PathBatch(batch.catalog, batch.series.slice_rows(0, self.row + 1), VECTOR_WIDTH)
        sampler.copy_lanes(0, batch, np.array(lanes)[modes], (*LANE_INPUT_TABLES, PROPOSAL_TABLE))
        all_lanes = sampler.make_lane_mask(0, VECTOR_WIDTH)
        draws = sampler.sample_paths(all_lanes, draw_count // VECTOR_WIDTH, self.draw_key, shares_draws=False)

        log_fractions = log_masses - np.log(lane_counts / VECTOR_WIDTH)
        log_weights = draws[0] + log_fractions[modes]
        if len(lanes) > 1:
            state = draws[1:][stage.target_slots]
            log_densities = np.empty((len(lanes), *log_weights.shape))
            for mode, lane in enumerate(lanes):
                marginals = read_marginals(batch, self.row, lane)
                means, variances = (moment[: len(state), None, None] for moment in marginals)
                distances = np.square(state - means) / variances + np.log(variances)
                log_densities[mode] = log_masses[mode] - 0.5 * distances.sum(axis=0)
            own_log_densities = log_densities[modes, :, np.arange(VECTOR_WIDTH)].T
            log_weights += own_log_densities - np.logaddexp.reduce(log_densities, axis=0)
        fields = draws.reshape(len(draws), -1)
        state_end = 1 + len(stage.target_kinds)
        return StateDraws(np.fmax(log_weights.ravel(), -math.inf), fields[1:state_end], fields[state_end:])
