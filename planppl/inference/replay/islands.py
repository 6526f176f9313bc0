"""Populations in which each particle belongs to a chain, with that chain's static parameter values.

A *group* is a run of consecutive chains. `IslandFilter` resamples within each group, and `StratifiedFilter`
resamples across the groups while it keeps each of them alive.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from planppl.inference.execution.step_cache import INITIAL_SHAPE_ID, CachedStep, StepCache
from planppl.inference.proposals.ess_monitor import EssMonitor
from planppl.inference.reporting.output_buffer import OutputBuffer
from planppl.inference.smc.population import Population, Subpopulation
from planppl.ir.prng import FloatArray
from planppl.runtime.particle_batch import ParticleBatch

# A resampling threshold, as a fraction of the particle count, that no ESS can reach.
FORCE_RESAMPLING_THRESHOLD = 2.0
# A finite floor for a maximum log-weight, so that subtracting it from -inf gives no NaN.
MIN_LOG_WEIGHT = -1e308
# Increments in which the prior-to-proposal ratio is applied. Each costs one sweep over the particles.
WEIGHT_INCREMENT_COUNT = 20
# Particles per group that are read at each checkpoint. They trade the noise of a test against its cost.
STRATUM_SUBSAMPLE_SIZE = 128  # to test whether a stratum is losing its weight
ISLAND_SUBSAMPLE_SIZE = 32  # to test whether resampling is due
# Nats by which a stratum may fall short of its target weight. A smaller value rebalances more often.
MAX_STRATUM_LOG_DEFICIT = 1.0
# Nats, plus one per dimension, by which a deferred log-ratio may differ from the median one.
BASE_LOG_RATIO_LIMIT = 3.0
# Chains from which that median is estimated, which bounds the cost of sorting.
MEDIAN_SUBSAMPLE_SIZE = 1000


def get_chain_indices(batch: ParticleBatch) -> NDArray[np.intp]:
    """Return the chain of each particle in `batch`."""
    return batch.get_row_views()[-1].astype(np.intp)


def _add_chain_log_weights(batches: Sequence[ParticleBatch], increments: FloatArray) -> None:
    """Add to each particle's log-weight the entry of `increments` for its chain."""
    for batch in batches:
        log_weights = batch.get_row_views()[0]
        log_weights += increments.take(get_chain_indices(batch))


class ChainPopulation(Population):
    """Starts `particles_per_chain` particles for each entry of `initial_log_weights`."""

    def __init__(
        self,
        step_cache: StepCache,
        output_buffer: OutputBuffer,
        initial_log_weights: FloatArray,
        particles_per_chain: int,
        chains_per_group: int,
    ) -> None:
        batch = ParticleBatch(INITIAL_SHAPE_ID, [], [], np.repeat(initial_log_weights, particles_per_chain))
        super().__init__(step_cache, output_buffer, batch.particle_count, batch)
        self.chain_count = len(initial_log_weights)
        self.particles_per_chain = particles_per_chain
        self.chains_per_group = chains_per_group
        self.stops_at_first_checkpoint = False  # by when the static parameters have been sampled
        self._checkpoint_index = 0
        self._checkpoint_sweeps = 0.0  # NumPy sweeps over all the particles that the checkpoints have cost

    @property
    def handled_particle_count(self) -> float:
        """Return the base count, with the checkpoints' actual sweeps in place of one sweep for each."""
        extra_sweeps = self._checkpoint_sweeps - self._checkpoint_index
        return max(self.advanced_particle_count + self.size * extra_sweeps, 0)

    def _sum_group_weights(
        self, batches: Sequence[ParticleBatch], chains_per_group: int, stride: int = 1
    ) -> tuple[FloatArray, FloatArray]:
        """Return, by group, the log of the sum of the weights and the log of the sum of their squares.

        Only one particle in `stride` is counted.
        """
        log_sums = np.full((2, self.chain_count // chains_per_group), -math.inf)
        for batch in batches:
            log_weights, *_, groups = (row[::stride] for row in batch.get_row_views())
            if chains_per_group > 1:
                groups = ((groups + 0.5) * (1.0 / chains_per_group)).astype(np.int32)
            is_run_start = np.concatenate([[True], groups[1:] != groups[:-1]])
            run_starts = np.flatnonzero(is_run_start)
            run_maxima = np.maximum.reduceat(log_weights, run_starts)
            run_maxima = np.maximum(run_maxima, MIN_LOG_WEIGHT)
            weights = np.repeat(run_maxima, np.diff(run_starts, append=len(groups)))
            np.exp(np.subtract(log_weights, weights, out=weights), out=weights)
            run_sums = np.add.reduceat(weights, run_starts)
            run_square_sums = np.add.reduceat(np.square(weights, out=weights), run_starts)
            run_groups = groups[run_starts].astype(np.intp)
            with np.errstate(divide="ignore", over="ignore"):
                log_scales = run_maxima + batch.shared_log_weight
                np.logaddexp.at(log_sums[0], run_groups, np.log(run_sums) + log_scales)
                np.logaddexp.at(log_sums[1], run_groups, np.log(run_square_sums) + 2 * log_scales)
        return log_sums[0], log_sums[1]

    def _add_group_log_weights(self, batches: Sequence[ParticleBatch], increments: FloatArray) -> None:
        """Add to each particle's log-weight the entry of `increments` for its group."""
        _add_chain_log_weights(batches, np.repeat(increments, self.chains_per_group))

    def compute_log_mean_weights(self) -> FloatArray:
        """Return, by chain, the log of the mean weight of its particles."""
        return self._sum_group_weights(self.batches, 1)[0] - math.log(self.particles_per_chain)

    def finalize_weights(self) -> None:
        """Adjust the weights once every subpopulation has finished. This is a hook for subclasses."""

    def _handle_lone_checkpoint(self, batch: ParticleBatch) -> None:
        """Handle a checkpoint while `batch` is the whole population. This is a hook for subclasses."""

    def _handle_pause(
        self, paused_step: CachedStep, subpopulation: Subpopulation, is_alone: bool
    ) -> Iterator[Subpopulation]:
        if paused_step.transition.boundary_kind == "checkpoint":
            if self.stops_at_first_checkpoint:
                return iter([subpopulation._replace(status="finished")])
            if is_alone:
                self._handle_lone_checkpoint(subpopulation.batch)
        return super()._handle_pause(paused_step, subpopulation, is_alone)


class IslandFilter(ChainPopulation):
    """Runs each group as a separate filter, an *island*: resampling preserves its fraction of the particles.

    It resamples when the islands' total ESS falls below the fraction `resample_below` of the particles. With
    `keeps_initial_weights`, each chain ends with its initial log-weight, whatever its likelihood.
    """

    def __init__(
        self,
        step_cache: StepCache,
        output_buffer: OutputBuffer,
        initial_log_weights: FloatArray,
        particles_per_chain: int,
        chains_per_group: int,
        *,
        resample_below: float,
        ess_monitor: EssMonitor | None,
        keeps_initial_weights: bool,
    ) -> None:
        super().__init__(
            step_cache, output_buffer, initial_log_weights, particles_per_chain, chains_per_group
        )
        self.island_size = particles_per_chain * chains_per_group
        self.resample_below = resample_below if self.island_size > 1 else 0.0
        self.ess_monitor = ess_monitor
        self.final_log_weights = initial_log_weights if keeps_initial_weights else None

    def finalize_weights(self) -> None:
        if self.final_log_weights is not None:
            log_totals = self._sum_group_weights(self.batches, 1)[0]
            increments = self.final_log_weights - np.where(log_totals > -math.inf, log_totals, 0.0)
            _add_chain_log_weights(self.batches, increments)
            self.recompute_result(self.batches)

    def _inspect_checkpoint(self, batches: Sequence[ParticleBatch]) -> FloatArray | None:
        """Update the ESS monitor. If resampling is due, return the islands' log total weights, else None."""
        if not (self.resample_below or self.ess_monitor):
            return None
        stride = max(self.island_size // ISLAND_SUBSAMPLE_SIZE, 1)
        log_totals, log_square_totals = self._sum_group_weights(batches, self.chains_per_group, stride)
        if self.ess_monitor:
            self.ess_monitor.record_checkpoint(self._checkpoint_index, log_totals)
        is_alive = log_square_totals > -math.inf
        log_squared_sums = 2.0 * log_totals[is_alive]
        unbounded_log_ess = log_squared_sums - log_square_totals[is_alive]
        log_ess = np.minimum(unbounded_log_ess, math.log(self.size))
        self._checkpoint_index += 1
        self._checkpoint_sweeps += 0.5 / stride
        if np.exp(log_ess).sum() * stride >= self.resample_below * self.size:
            return None
        if stride > 1:
            log_totals = self._sum_group_weights(batches, self.chains_per_group)[0]
        self._checkpoint_sweeps += 1.0 - 0.5 / stride
        return np.where(log_totals > -math.inf, log_totals, 0.0)

    def _handle_lone_checkpoint(self, batch: ParticleBatch) -> None:
        if (log_totals := self._inspect_checkpoint([batch])) is not None:
            # With equal totals, one systematic resampling of all the particles resamples each island.
            runtime = self.step_cache.runtime
            self._add_group_log_weights([batch], -log_totals)
            runtime.resample_threshold = FORCE_RESAMPLING_THRESHOLD
            runtime.evaluate_per_particle(batch, [])  # performs the resampling that is due
            runtime.resample_threshold = 0.0
            self._add_group_log_weights([batch], log_totals)

    def _resample_if_due(self) -> None:
        if (log_totals := self._inspect_checkpoint(self.batches)) is not None:
            self._add_group_log_weights(self.batches, -log_totals)
            self._resample_particles()
            self._add_group_log_weights(self.batches, log_totals)


def clip_log_ratios(log_ratios: FloatArray, dimension_count: int) -> FloatArray:
    """Return the part of each prior-to-proposal log-ratio that may be deferred, relative to their median.

    The rest applies at once, so that a value that the prior almost rules out cannot dominate in the meantime.
    """
    subsample = log_ratios[:: 1 + len(log_ratios) // MEDIAN_SUBSAMPLE_SIZE]
    finite_subsample = subsample[np.isfinite(subsample)]
    median = float(np.median(finite_subsample))
    limit = BASE_LOG_RATIO_LIMIT + dimension_count
    centered = log_ratios - median
    bounded_below = np.fmax(centered, -limit)
    bounded: FloatArray = np.fmin(bounded_below, limit)
    return bounded


class StratifiedFilter(ChainPopulation):
    """Runs one filter whose chains come from a proposal near the posterior, and keeps them near it.

    The prior-to-proposal log-ratios, which `compute_log_ratios` returns by chain at the first checkpoint, are
    applied in increments over `checkpoint_count` checkpoints, so that resampling does not pull the static
    parameters back to the prior. Each group is a *stratum*. One that loses weight gets an offset on its
    log-weights until the end, so that a mode that the early rows disfavour survives to see the later rows.
    """

    def __init__(
        self,
        step_cache: StepCache,
        output_buffer: OutputBuffer,
        initial_log_weights: FloatArray,
        particles_per_chain: int,
        chains_per_group: int,
        *,
        checkpoint_count: int,
        compute_log_ratios: Callable[[], FloatArray],
    ) -> None:
        super().__init__(
            step_cache, output_buffer, initial_log_weights, particles_per_chain, chains_per_group
        )
        self.checkpoint_count = checkpoint_count
        self.compute_log_ratios = compute_log_ratios
        self._log_ratio_increments: FloatArray | None = None
        self._applied_increment_count = WEIGHT_INCREMENT_COUNT  # the weights start with the whole ratio
        self._stratum_log_offsets = np.zeros(self.chain_count // chains_per_group)  # NaN once extinct

    def _apply_ratio_increments(self, batches: Sequence[ParticleBatch], increment_count: int) -> None:
        """Make the weights include exactly `increment_count` increments of the deferred log-ratios."""
        if self._log_ratio_increments is None:
            self._log_ratio_increments = self.compute_log_ratios() / WEIGHT_INCREMENT_COUNT
        if change := increment_count - self._applied_increment_count:
            _add_chain_log_weights(batches, change * self._log_ratio_increments)
            self._applied_increment_count = increment_count
            self._checkpoint_sweeps += 1

    def _compute_log_deficits(self, batches: Sequence[ParticleBatch], stride: int) -> FloatArray:
        """Return the log of each stratum's target weight over its current one, or NaN if it is extinct.

        The target divides half of the weight equally, and half in proportion to the weights without offsets.
        """
        log_totals = self._sum_group_weights(batches, self.chains_per_group, stride)[0]
        true_log_totals = np.fmax(log_totals - self._stratum_log_offsets, -math.inf)
        with np.errstate(invalid="ignore"):
            true_log_fractions = true_log_totals - np.logaddexp.reduce(true_log_totals)
            log_targets = np.logaddexp(true_log_fractions, -math.log(len(log_totals)))
            log_fractions = log_totals - np.logaddexp.reduce(log_totals)
            log_deficits = log_targets - np.logaddexp.reduce(log_targets) - log_fractions
            return np.asarray(log_deficits + 0.0 * self._stratum_log_offsets)  # propagates NaN

    def _rebalance_strata(self, batches: Sequence[ParticleBatch]) -> None:
        """Apply the ratio increments that are due, and update the offsets if any stratum is too light."""
        self._checkpoint_index += 1
        due_count = WEIGHT_INCREMENT_COUNT * self._checkpoint_index // self.checkpoint_count
        self._apply_ratio_increments(batches, min(due_count, WEIGHT_INCREMENT_COUNT))
        stride = 1 + self.size // (STRATUM_SUBSAMPLE_SIZE * len(self._stratum_log_offsets))
        if (self._compute_log_deficits(batches, stride) > MAX_STRATUM_LOG_DEFICIT).any():
            log_deficits = self._compute_log_deficits(batches, 1)
            self._stratum_log_offsets += np.where(np.isfinite(log_deficits), log_deficits, math.nan)
            self._add_group_log_weights(batches, np.nan_to_num(log_deficits, posinf=0.0))
            self._checkpoint_sweeps += 1

    def _handle_lone_checkpoint(self, batch: ParticleBatch) -> None:
        self._rebalance_strata([batch])

    def _resample_if_due(self) -> None:
        self._rebalance_strata(self.batches)
        super()._resample_if_due()

    def finalize_weights(self) -> None:
        """Apply the remaining ratio increments and remove the offsets, which restores the true weights."""
        if self._applied_increment_count < WEIGHT_INCREMENT_COUNT or self._stratum_log_offsets.any():
            self._apply_ratio_increments(self.batches, WEIGHT_INCREMENT_COUNT)
            self._add_group_log_weights(self.batches, -np.nan_to_num(self._stratum_log_offsets))
            self.recompute_result(self.batches)
