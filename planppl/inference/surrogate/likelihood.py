"""The surrogate's approximation of the posterior density of static parameters, with a value in each lane."""

import math
from contextlib import suppress

import numpy as np

from planppl.codegen.abi import VECTOR_WIDTH
from planppl.inference.surrogate.errors import SurrogateUnsupportedError
from planppl.inference.surrogate.fitting.paths import MAX_SEARCH_ITERATIONS, PathBatch
from planppl.inference.surrogate.fitting.programs import FACTOR_TABLE, NOISE_TABLE, PROPOSAL_TABLE
from planppl.inference.surrogate.guided_filter import SurrogateMixture
from planppl.inference.surrogate.model.recording import PARAMETER_TABLE
from planppl.inference.surrogate.smoother import Smoother
from planppl.ir.dataflow import IrNode, IrValue, sort_topologically
from planppl.ir.numpy_evaluator import evaluate_ir_values
from planppl.ir.operations import Opcode
from planppl.ir.prng import FloatArray
from planppl.ir.rewriting import replace_nodes

# Rows times lanes of one batch. A smaller batch stays in the CPU caches, and a larger one saves calls.
BATCH_CELL_COUNT = 20_000
MIN_START_IMPROVEMENT = 2.0  # in nats, by which a point must beat the start's point to replace it
MAX_ITERATIONS = 12  # of a search from the start; a value that needs more is far from the posterior's bulk
MAX_ROUGH_ITERATIONS = 3
MAX_WARM_SWEEPS = 3  # of expectation propagation from the start, after which a mode search takes over
DEFAULT_PRIOR_SD = 2.0  # of a coordinate whose prior depends on the program's state


class SurrogateLikelihood:
    """Evaluates the log of the prior density times the surrogate's evidence, at the parameters' coordinates.

    Each evaluation starts from the factors at about the best point so far.
    """

    def __init__(self, smoother: Smoother) -> None:
        self.smoother = smoother
        self._start: tuple[FloatArray, FloatArray] | None = None  # the noises and the factors of one lane
        self._start_log_density = -math.inf
        lane_count = max(BATCH_CELL_COUNT // smoother.series.row_count // VECTOR_WIDTH, 1) * VECTOR_WIDTH
        self._batch = smoother.create_batch(
            np.zeros((len(smoother.catalog.step_cache.prior_draws), lane_count))
        )

    def sample_prior(self, rng: np.random.Generator, count: int) -> FloatArray:
        """Return the coordinates of `count` draws from the prior, with shape (parameters, `count`)."""
        step_cache = self.smoother.catalog.step_cache
        points = DEFAULT_PRIOR_SD * rng.standard_normal((len(step_cache.prior_draws), count))
        for index, draw in enumerate(step_cache.prior_draws):
            nodes = sort_topologically([draw])
            if not any(node.opcode is Opcode.SLOT for node in nodes):
                slots: dict[IrNode, IrValue] = {
                    node: node.builder.read_slot(int(field), False)
                    for node in nodes
                    if node.opcode is Opcode.LOAD and node.table_name == PARAMETER_TABLE
                    if isinstance(field := node.args[0], float)
                }
                seed, lookup_table = int(rng.integers(2**62)), step_cache.runtime.lookup_table
                [points[index]] = evaluate_ir_values(
                    replace_nodes([draw], slots), count, seed, points, tables=lookup_table
                )
        return points

    def _fit_batch(self, points: FloatArray, is_rough: bool) -> PathBatch:
        """Return the shared batch, with a surrogate for each of `points` in its first lanes."""
        batch, count = self._batch, points.shape[1]
        lanes = batch.make_lane_mask(0, count)
        batch.tables[PARAMETER_TABLE][0, :, :count] = points
        noises, factors = self._start or (0.0, None)
        batch.tables[NOISE_TABLE][:] = noises
        if factors is not None:
            batch.take_step(lanes, 0.0)
            batch.tables[FACTOR_TABLE][:] = factors
            # The path does not matter, so no mode is needed if a refinement updates every factor.
            if batch.catalog.is_linear and batch.catalog.refines_all_factors and not is_rough:
                batch.solve_surrogates(lanes)
                is_proper = np.isfinite(batch.log_evidences[:count]).all()
                if is_proper and batch.refine_surrogates(lanes, MAX_WARM_SWEEPS):
                    return batch
                batch.tables[FACTOR_TABLE][:] = factors
        max_iterations = (
            MAX_SEARCH_ITERATIONS if factors is None else MAX_ROUGH_ITERATIONS if is_rough else MAX_ITERATIONS
        )
        batch.find_modes(lanes, factors is not None, max_iterations)
        if not is_rough:
            batch.refine_surrogates(lanes)
        return batch

    def _update_start(self, point: FloatArray, log_density: float) -> None:
        if log_density > self._start_log_density + MIN_START_IMPROVEMENT:
            with suppress(SurrogateUnsupportedError):
                batch, (lane, *_) = self.smoother.fit_modes(point, None)
                noises, factors = (batch.tables[name][:, :, [lane]] for name in (NOISE_TABLE, FACTOR_TABLE))
                self._start, self._start_log_density = (noises, factors), log_density

    def compute_log_densities(
        self, points: FloatArray, is_rough: bool = False, proposals: FloatArray | None = None
    ) -> FloatArray:
        """Return the log density at each of `points`, and store their surrogates in any `proposals`.

        With `is_rough`, the surrogates are those of a short mode search.
        """
        log_densities = np.empty(points.shape[1])
        with np.errstate(all="ignore"):
            for start in range(0, len(log_densities), self._batch.lane_count):
                columns = slice(start, start + self._batch.lane_count)
                batch, count = self._fit_batch(points[:, columns], is_rough), len(log_densities[columns])
                values = batch.log_evidences[:count]
                log_densities[columns] = np.where(np.isfinite(values), values, -math.inf)
                if proposals is not None:
                    proposals[:, :, columns] = batch.tables[PROPOSAL_TABLE][1:, :, :count]
                elif not self._start or start + count == len(log_densities):
                    best_index = log_densities[: start + count].argmax()
                    self._update_start(points[:, best_index], log_densities[best_index])
        return log_densities

    @property
    def proposal_shape(self) -> tuple[int, int]:
        """Return the row count and the field count of one point's surrogate."""
        return self.smoother.rows.row_count, self.smoother.catalog.table_widths[PROPOSAL_TABLE]

    def build_mixture(self, points: FloatArray, log_proposal_densities: FloatArray) -> SurrogateMixture:
        """Return the mixture over the importance sample `points`."""
        proposals = np.empty((*self.proposal_shape, points.shape[1]))
        log_masses = self.compute_log_densities(points, proposals=proposals) - log_proposal_densities
        if not np.isfinite(log_masses).any():
            raise SurrogateUnsupportedError("no value of the static parameters has a finite density")
        log_masses -= math.log(len(log_masses))
        smoother = self.smoother
        return SurrogateMixture(
            smoother.catalog,
            smoother.rows.stage_indices,
            proposals,
            points.copy(),
            log_masses,
            [],
            math.inf,
            {},
        )
