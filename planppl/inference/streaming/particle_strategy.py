"""The strategy that needs no proposal: a particle filter whose size follows its degeneracy."""

import math
from collections.abc import Hashable
from dataclasses import replace
from typing import override

import numpy as np

from planppl.inference.execution import batch_operations, memory
from planppl.inference.smc.enumeration import MAX_STRATUM_COUNT
from planppl.inference.smc.online_filter import OnlineFilter
from planppl.inference.streaming.series_filter import StreamSettings
from planppl.inference.streaming.strategy import TARGET_ESS, RowLoader, Strategy
from planppl.ir import prng
from planppl.runtime.particle_batch import ParticleBatch, compute_relative_weights
lazy from planppl.inference.surrogate.model.selection import draw_all_variables

BASE_PARTICLE_COUNT = 4096
GROWTH_FACTOR = 8  # on the particle count, from one rerun of a row to the next
MAX_PARTICLE_COUNT = BASE_PARTICLE_COUNT * GROWTH_FACTOR**2  # which bounds the latency of a row
MAX_PARTICLE_BYTES = 2**29  # of all the particles together; a checkpoint is another copy
MIN_STRATUM_PARTICLES = 1000  # on average; resampling leaves each stratum at least half of that
SHRINK_MARGIN = 2.0  # on `TARGET_ESS`, that a smaller filter must be expected to keep
# Rows for which surprise is tolerated once the largest filter has not removed it: the model does not fit.
SURPRISE_BACKOFF_ROWS = 512


def resample_batch(batch: ParticleBatch, factor: float, offset: float) -> ParticleBatch:
    """Return `factor` times as many particles as `batch` has, with `factor` times its total weight."""
    count = max(round(factor * batch.particle_count), 1)
    cumulative_weights = np.cumsum(compute_relative_weights(batch.get_row_views()[0])[0])
    positions = (np.arange(count) + offset) * (cumulative_weights[-1] / count)
    resampled = batch_operations.select_particles(batch, cumulative_weights.searchsorted(positions))
    resampled.get_row_views()[0][:] = 0.0
    resampled.shared_log_weight = batch_operations.compute_log_total_weight(batch) + math.log(factor / count)
    return resampled


def _count_required_particles(online_filter: OnlineFilter) -> int:
    """Return the smallest size of `online_filter`, which grows with its strata."""
    is_stratified = online_filter.step_cache.settings.is_stratified
    stratum_count = len(online_filter.population.subpopulations) if is_stratified else 1
    return max(BASE_PARTICLE_COUNT, MIN_STRATUM_PARTICLES * min(stratum_count, MAX_STRATUM_COUNT))


class ParticleStrategy(Strategy):
    """Reruns the recent rows with more particles when they degenerate, and shrinks again afterwards.

    Its static parameters, if `has_static_parameters`, are strata or else cannot be refreshed. With
    `draws_all`, it continues a window that has drawn every unannotated variable.
    """

    def __init__(self, has_static_parameters: bool, draws_all: bool = False) -> None:
        self.draws_all = draws_all
        self.has_static_parameters = has_static_parameters
        self.particle_count = BASE_PARTICLE_COUNT
        self._lowest_ess = math.inf  # since the last checkpoint
        self._surprise_resume_row = 0

    @property
    @override
    def identity(self) -> Hashable:
        return "particles", self.has_static_parameters

    @override
    def create_filter(self, settings: StreamSettings, stream_index: int) -> OnlineFilter:
        options = replace(settings.options, particles=self.particle_count)
        problem = draw_all_variables(settings.problem) if self.draws_all else settings.problem
        return OnlineFilter(problem, settings.inputs, options, stream_index)

    def _can_grow(self, online_filter: OnlineFilter) -> bool:
        count = GROWTH_FACTOR * self.particle_count
        particle_bytes = memory.estimate_particle_bytes(online_filter.step_cache.max_varying_slots)
        return count <= MAX_PARTICLE_COUNT and count * particle_bytes <= MAX_PARTICLE_BYTES

    @override
    def is_inaccurate(self, online_filter: OnlineFilter) -> bool:
        monitor = online_filter.population.monitor
        assert monitor is not None
        is_surprised = monitor.alarm_count and online_filter.row_count > self._surprise_resume_row
        is_small = self.particle_count < _count_required_particles(online_filter)
        return bool(monitor.lowest_ess < TARGET_ESS or is_surprised or is_small) and self._can_grow(
            online_filter
        )

    @override
    def try_improve(
        self, online_filter: OnlineFilter, row: int, load_rows: RowLoader, has_failed: bool
    ) -> bool:
        if can_grow := self._can_grow(online_filter):
            self.particle_count *= GROWTH_FACTOR
            self._lowest_ess = 0.0  # so that the next checkpoint does not undo it
        return can_grow

    @override
    def adjust_filter(self, online_filter: OnlineFilter) -> None:
        population = online_filter.population
        if population.size == self.particle_count:
            return
        key = prng.derive_stream_key(online_filter.options.seed)
        offset, factor = (
            prng.generate_scalar_uniform(key, population.rng_counter),
            self.particle_count / population.size,
        )
        population.rng_counter += 1
        population.subpopulations = [
            member._replace(batch=resample_batch(member.batch, factor, offset))
            for member in population.subpopulations
        ]
        # Rounding may have added particles. The evidence is relative to `size`, so it is corrected for them.
        size = max(self.particle_count, sum(batch.particle_count for batch in population.batches))
        for batch in population.batches:
            batch.shared_log_weight += math.log(size / self.particle_count)
        population.size = online_filter.particle_count = size

    @override
    def accept_rows(self, online_filter: OnlineFilter) -> None:
        monitor, row_count = online_filter.population.monitor, online_filter.row_count
        assert monitor is not None
        self._lowest_ess = min(self._lowest_ess, monitor.lowest_ess)
        if monitor.alarm_count > monitor.low_ess_count and row_count > self._surprise_resume_row:
            self._surprise_resume_row = (
                row_count - row_count % self.checkpoint_interval + SURPRISE_BACKOFF_ROWS
            )

    @override
    def end_interval(self, online_filter: OnlineFilter) -> None:
        is_calm = self._lowest_ess > SHRINK_MARGIN * GROWTH_FACTOR * TARGET_ESS
        can_shrink = self.particle_count >= GROWTH_FACTOR * _count_required_particles(online_filter)
        if is_calm and can_shrink and online_filter.is_waiting:
            self.particle_count //= GROWTH_FACTOR
            self.adjust_filter(online_filter)
        self._lowest_ess = math.inf

    @override
    def needs_file_run(self, online_filter: OnlineFilter) -> bool:
        return self.has_static_parameters
