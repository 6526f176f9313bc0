"""Fits Gaussian surrogates to a series, in many lanes at once: a mode search, then expectation propagation.

The search is Gauss-Newton with a line search (Bell, 1994; Durbin and Koopman, 1997). The result in a lane
depends on no other lane.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from planppl.codegen.abi import VECTOR_WIDTH
from planppl.inference.surrogate.fitting.programs import (
    CARRY_TABLE,
    CONTROL_TABLE,
    DRAW_TABLE,
    FACTOR_TABLE,
    MARGINAL_TABLE,
    NOISE_TABLE,
    POLICY_TABLE,
    PROPOSAL_TABLE,
    ROW_TABLE,
    STATE_TABLE,
    TABLE_NAMES,
    TOTAL_TABLE,
    YIELD_TABLE,
    Control,
    ProgramBuilder,
    Total,
)
from planppl.inference.surrogate.fitting.series import IndexArray, Pass, Series, StageCatalog
from planppl.inference.surrogate.model.recording import PARAMETER_TABLE
from planppl.inference.surrogate.model.stages import ANCHOR_TABLE, INPUT_TABLE
from planppl.ir.prng import FloatArray
from planppl.runtime.scan import Scan

type LaneMask = NDArray[np.bool_]

# Half the squared size of an update, in posterior standard deviations, below which iteration stops.
SEARCH_TOLERANCE = 0.01
REFINEMENT_TOLERANCE = 0.02
REFINEMENT_TOLERANCE_PER_ROW = 2e-4  # of a long series, since the last update is still applied
MAX_SEARCH_ITERATIONS = 100
MAX_REFINEMENT_SWEEPS = 6
MAX_MISFIT_RATIO = 2.0  # between consecutive sweeps; above it, they are taken to diverge
STEP_SIZE_FACTOR = 4.0  # by which the line search shrinks a step, and the next iteration grows it
MIN_STEP_SIZE = 1e-12
MAX_FINAL_CHANGE_PER_ROW = 1.0  # a search that ends with a larger step has failed, rather than met a kink

PATH_TABLES = (STATE_TABLE, NOISE_TABLE, FACTOR_TABLE)  # with the lanes' inputs, they determine all others
LANE_INPUT_TABLES = (CONTROL_TABLE, ANCHOR_TABLE, PARAMETER_TABLE)
_ROW_TABLES = (*PATH_TABLES, POLICY_TABLE, PROPOSAL_TABLE, MARGINAL_TABLE, YIELD_TABLE)


def pad_lane_count(lane_count: int) -> int:
    """Return `lane_count`, rounded up to whole vectors."""
    return -(-lane_count // VECTOR_WIDTH) * VECTOR_WIDTH


class PathBatch:
    """Holds a path and a surrogate in each lane, over `series`, whose first row is an anchor.

    A method that takes `lanes` may also recompute the derived tables of other lanes in their vectors.
    """

    def __init__(self, catalog: StageCatalog, series: Series, lane_count: int) -> None:
        self.catalog = catalog
        self.series = series
        self.lane_count = lane_count = pad_lane_count(lane_count)
        row_count = series.row_count
        widths = catalog.table_widths | {PARAMETER_TABLE: len(catalog.step_cache.prior_draws)}
        shapes = {
            name: (row_count if name in _ROW_TABLES else 1, widths.get(name, 0), lane_count)
            for name in TABLE_NAMES
        }
        shapes |= {INPUT_TABLE: (row_count, series.inputs.shape[1], 1), ROW_TABLE: (row_count, 1, 1)}
        self._scan = Scan(shapes, series.stage_indices)
        self.tables = self._scan.tables
        self.tables[INPUT_TABLE][:, :, 0] = series.inputs
        self.tables[ROW_TABLE][:, 0, 0] = np.arange(row_count)
        self.controls: FloatArray = self.tables[CONTROL_TABLE][0]
        self.controls[Control.LAST_ROW] = -1
        self.log_evidences = np.full(lane_count, np.nan)  # of the surrogates; NaN where the fit has failed

    def make_lane_mask(self, start: int, stop: int) -> LaneMask:
        """Return the mask of the lanes from `start` up to `stop`."""
        lanes = np.zeros(self.lane_count, bool)
        lanes[start:stop] = True
        return lanes

    def copy_lanes(self, start: int, source: PathBatch, indices: IndexArray, names: Iterable[str]) -> None:
        """Copy the tables `names` from the lanes `indices` of `source` to the lanes from `start`."""
        for name in names:
            table = self.tables[name]
            table[:, :, start : start + len(indices)] = source.tables[name][: len(table), :, indices]

    def _run_pass(self, build_pass: Pass, lanes: LaneMask, is_backward: bool = False) -> FloatArray:
        """Run a pass in `lanes`, and return its totals, which the next pass overwrites."""
        totals: FloatArray = self.tables[TOTAL_TABLE][0]
        totals.fill(0.0)
        rows = range(self.series.row_count)
        if is_backward:
            self.tables[CARRY_TABLE].fill(0.0)
        self._scan.run_programs(
            self.catalog.get_programs(build_pass), rows[::-1] if is_backward else rows, lanes
        )
        return totals

    def solve_surrogates(self, lanes: LaneMask) -> FloatArray:
        """Compute the policies and `log_evidences` in `lanes`. Return the size of each one's Newton step."""
        totals = self._run_pass(ProgramBuilder.get_backward_pass, lanes, is_backward=True)
        np.copyto(self.log_evidences, totals[Total.LOG_DENSITY], where=lanes)
        change: FloatArray = totals[Total.CHANGE]
        return change

    def take_step(self, lanes: LaneMask, step_sizes: FloatArray | float) -> FloatArray:
        """Move the paths by `step_sizes` and expand the factors there. Return the paths' log densities."""
        self.controls[Control.STEP_SIZE] = step_sizes
        log_densities: FloatArray = self._run_pass(ProgramBuilder.build_update, lanes)[Total.LOG_DENSITY]
        return log_densities.copy()

    def trust_residuals(self, lanes: LaneMask) -> None:
        """Replace the heavy-tailed factors in `lanes` by those of a start, which the controls describe."""
        self.controls[Control.STEP_SIZE] = lanes
        self._run_pass(ProgramBuilder.build_start, lanes)

    def find_modes(
        self, lanes: LaneMask, follows_factors: bool, max_iterations: int = MAX_SEARCH_ITERATIONS
    ) -> None:
        """Move the paths in `lanes` to modes, from their noises or from the means of their surrogates."""
        if follows_factors:
            self.solve_surrogates(lanes)
        log_densities = self.take_step(lanes, float(follows_factors))
        is_searching, step_sizes = lanes.copy(), np.ones(self.lane_count)
        changes = np.zeros(self.lane_count)
        for iteration in range(max_iterations + 1):
            np.copyto(changes, self.solve_surrogates(is_searching), where=is_searching)
            is_searching &= changes > SEARCH_TOLERANCE
            if iteration == max_iterations or not is_searching.any():
                break
            step_sizes = np.minimum(step_sizes * STEP_SIZE_FACTOR, 1.0)
            is_pending = is_searching.copy()
            while is_pending.any():
                self.controls[Control.STEP_SIZE] = step_sizes
                trials = self._run_pass(ProgramBuilder.build_trial, is_pending)[Total.LOG_DENSITY]
                is_pending &= ~(trials > log_densities)
                step_sizes[is_pending] /= STEP_SIZE_FACTOR
                is_searching &= step_sizes > MIN_STEP_SIZE
                is_pending &= is_searching
            log_densities = self.take_step(is_searching, step_sizes * is_searching)
        self.log_evidences[changes > MAX_FINAL_CHANGE_PER_ROW * np.abs(self.controls[Control.LAST_ROW])] = (
            np.nan
        )

    def refine_surrogates(self, lanes: LaneMask, sweep_count: int = MAX_REFINEMENT_SWEEPS) -> bool:
        """Run expectation propagation (Minka, 2001) from the solved surrogates in `lanes`.

        A sweep measures the misfit of the surrogate that it starts from. If that is improper, or fits much
        worse than the one before, the earlier one is restored and its update is damped further. Return
        whether every lane has converged.
        """
        if not self.catalog.needs_refinement:
            return True
        factors = self.tables[FACTOR_TABLE]
        best_factors, best_misfits = factors.copy(), np.full(self.lane_count, np.inf)
        is_refining, dampings = lanes & np.isfinite(self.log_evidences), np.ones(self.lane_count)
        tolerances = np.maximum(
            REFINEMENT_TOLERANCE, REFINEMENT_TOLERANCE_PER_ROW * self.controls[Control.LAST_ROW]
        )
        for sweep in range(sweep_count):
            old_factors = factors.copy() if sweep else best_factors
            self.controls[Control.STEP_SIZE] = dampings * is_refining
            misfits = self._run_pass(ProgramBuilder.build_refinement, is_refining)[Total.CHANGE]
            is_better = (
                is_refining & (misfits < MAX_MISFIT_RATIO * best_misfits) & np.isfinite(self.log_evidences)
            )
            np.copyto(best_misfits, misfits, where=is_better)
            if sweep:
                np.copyto(best_factors, old_factors, where=is_better)
            is_converged = is_better & (misfits < tolerances)
            is_restored = is_refining & ~(is_converged if sweep == sweep_count - 1 else is_better)
            if is_restored.any():
                np.copyto(factors, best_factors, where=is_restored)
                dampings[is_restored] /= 2
                best_misfits[is_restored] = np.inf
            self.solve_surrogates(is_refining)
            is_refining &= ~(is_converged & np.isfinite(self.log_evidences))
            if not is_refining.any():
                return True
        if (is_improper := is_refining & ~np.isfinite(self.log_evidences)).any():
            np.copyto(factors, best_factors, where=is_improper)
            self.solve_surrogates(is_improper)
        return False

    def fit_surrogates(self, lanes: LaneMask, follows_factors: bool = False) -> None:
        """Find the modes as `find_modes` does, refine the surrogates, and store their marginals."""
        self.find_modes(lanes, follows_factors)
        self.refine_surrogates(lanes)
        self.summarize_surrogates(lanes)

    def summarize_surrogates(self, lanes: LaneMask) -> None:
        """Store the marginals and the yields' moments, and leave the last state's moments in the carry."""
        self._run_pass(ProgramBuilder.build_summary, lanes)

    def sample_paths(
        self,
        lanes: LaneMask,
        count: int,
        draw_key: int,
        shares_draws: bool,
        weighted_row_count: float = np.inf,
    ) -> FloatArray:
        """Return `DRAW_TABLE`, of shape (fields, count, lanes), for `count` paths from each surrogate.

        With `shares_draws`, all lanes use the same random numbers, so that none depends on its position. The
        weights correct the factors of the last `weighted_row_count` rows.
        """
        self.controls[Control.WEIGHTED_ROW_COUNT] = weighted_row_count
        field_count = self.tables[DRAW_TABLE].shape[1]
        draws = self._scan.replace_table(DRAW_TABLE, field_count, count * self.lane_count)
        programs, rows = self.catalog.get_programs(ProgramBuilder.build_sampler), range(self.series.row_count)
        self._scan.run_programs(programs, rows, np.tile(lanes, count), draw_key, shares_draws)
        return draws.reshape(field_count, count, self.lane_count)
