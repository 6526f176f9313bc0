"""The pilot run: a first pass that identifies the static parameters and measures the cost of a particle."""

from collections import Counter
from collections.abc import Iterable, Iterator, Set
from typing import NamedTuple

from planppl.inference.execution import memory
from planppl.inference.execution.record import ExecutionRecord
from planppl.inference.smc.particle_filter import ParticleFilter
from planppl.ir.dataflow import is_uniform
from planppl.tracer.primitives.guided_sampling import ConcreteTrace, GuidedSites

# Work that an output pass uses even if less would do, since it is only 1% of the default budget.
BASELINE_WORK = 1e9
# Particles that this work buys at most, for a model so cheap that more would not be noticed in the error.
MAX_BASELINE_PARTICLES = 100_000
# Limits on a pass whose size a method chooses. They are fixed, so that results do not depend on the machine
# unless its memory is short.
MAX_PARTICLES = 2_000_000
MAX_MEMORY_WORDS = 100_000_000  # of 8 bytes, in the varying slots and on the tape
# Bytes of available memory per word of a pass: the tape grows by doubling, and an earlier pass is alive.
REQUIRED_BYTES_PER_WORD = 24
# Words per varying slot of a particle, for its two buffers and for the copies that summaries make.
WORDS_PER_SLOT = 4.0
# Rough limits on the tape records per particle that survive resampling: a fraction of them, and a count.
SURVIVING_RECORD_FRACTION = 0.05
MAX_SURVIVING_RECORDS = 60
# Checkpoints at which a static site may be sampled. With more, adaptive inference treats it as a state.
MAX_STATIC_DRAW_CHECKPOINTS = 32
# Visits up to which a site after the first loop is taken to be outside the loops over the data.
MAX_STATIC_SITE_VISITS = 2
# Checkpoints up to which a series is too short for resampling to be the main source of error.
MAX_SHORT_SERIES_CHECKPOINTS = 10


class SamplingStep(NamedTuple):
    """Describes a visited step that samples."""

    draw_sites: list[frozenset[int]]  # for each of its draws, the sites of the sampled variable
    visit_count: int
    is_checkpoint: bool


def iterate_sampling_steps(record: ExecutionRecord, skips_final_draws: bool = True) -> Iterator[SamplingStep]:
    """Yield the steps of `record` that sample.

    With `skips_final_draws`, omit a final step that does not condition, as no weight depends on its draws.
    """
    for cached, visit_count in record.visited_steps:
        trace = cached.transition.trace
        follows_conditioning = cached.transition.boundary_kind == "finished" and not trace.weight_updates
        if trace.draws and not (skips_final_draws and follows_conditioning):
            draw_sites = [draw.sites for draw, _ in trace.draws]
            yield SamplingStep(draw_sites, visit_count, cached.step.is_checkpoint)


def count_draws_outside_sites(steps: Iterable[SamplingStep], known_sites: Set[int]) -> int:
    """Return the number of visits to those `steps` that sample any variable outside `known_sites`."""
    return sum(
        step.visit_count
        for step in steps
        if not all(sites and sites <= known_sites for sites in step.draw_sites)
    )


class PilotRun:
    """Analyzes the finished `particle_filter`.

    The static parameters are the sampled sites that are created before the first conditioning loop or yield.
    `is_adaptive` changes this in three ways. Draws after all conditioning are left to the filter, and so is a
    site that is sampled at many checkpoints. If there are no yields, a site between two loops is static too.
    """

    def __init__(self, particle_filter: ParticleFilter, is_adaptive: bool) -> None:
        self.particle_filter = particle_filter
        self.execution_record = particle_filter.execution_record
        self.work_per_particle, self.fixed_work = particle_filter.work_estimate
        self.baseline_particle_count = min(BASELINE_WORK / self.work_per_particle, MAX_BASELINE_PARTICLES)
        steps = self.execution_record.visited_steps
        self.has_yields = particle_filter.has_yields
        self.checkpoint_count = sum(count for cached, count in steps if cached.step.is_checkpoint)
        self.reads_tape = any(cached.transition.is_single_use for cached, _ in steps)
        self._classify_sites(is_adaptive)
        self._measure_memory()

    def _classify_sites(self, is_adaptive: bool) -> None:
        """Find the static parameters, and whether the weights depend on any other sample."""
        initial_sites = set[int]()  # created before the first conditioning loop or yield
        later_visit_counts = Counter[int]()  # by site, of the steps that create it after that
        for cached, visit_count in self.execution_record.visited_steps:
            if isinstance(trace := cached.transition.trace, ConcreteTrace):
                initial_sites |= trace.static_sites
                later_visit_counts.update(dict.fromkeys(trace.time_varying_sites, visit_count))
        later_sites = set(later_visit_counts)
        annotated_sites = self.particle_filter.step_cache.settings.plan.keys()
        self.unannotated_static_sites = initial_sites - later_sites - annotated_sites

        steps = list(iterate_sampling_steps(self.execution_record, skips_final_draws=is_adaptive))
        checkpoint_counts = Counter[int]()  # by sampled site, of the checkpoints that sample it
        for step in steps:
            sites = set[int]().union(*step.draw_sites)
            checkpoint_counts.update(dict.fromkeys(sites, step.visit_count if step.is_checkpoint else 0))
        self.sampled_sites = set(checkpoint_counts)
        self.static_sites = {
            site
            for site in self.sampled_sites & initial_sites
            if not is_adaptive
            or site in later_sites
            or checkpoint_counts[site] <= MAX_STATIC_DRAW_CHECKPOINTS
        }
        # A mixed site creates both static and time-varying variables.
        self.has_mixed_sites = not self.static_sites.isdisjoint(later_sites)

        self._sites_between_loops: set[int] = set()
        is_long_series = self.checkpoint_count > MAX_SHORT_SERIES_CHECKPOINTS
        if is_adaptive and is_long_series and not (self.has_yields or self.has_mixed_sites):
            self._sites_between_loops = {
                site
                for site in self.sampled_sites & later_sites
                if later_visit_counts[site] <= MAX_STATIC_SITE_VISITS
            }
        self.static_sites |= self._sites_between_loops

        self.draw_count = sum(step.visit_count * len(step.draw_sites) for step in steps)
        purely_static_sites = (self.static_sites - later_sites) | self._sites_between_loops
        self.time_varying_draw_count = count_draws_outside_sites(steps, purely_static_sites)
        # Whether a filter can only estimate the likelihood of the static parameters, and not compute it.
        self.has_stochastic_likelihood = self.time_varying_draw_count > 0

    def _measure_memory(self) -> None:
        """Estimate the words per particle, with a complete tape and with one that resampling prunes."""
        slot_words = WORDS_PER_SLOT * (self.particle_filter.step_cache.max_varying_slots + 2)
        self.words_per_particle = self.pruned_words_per_particle = slot_words
        for cached, visit_count in self.execution_record.visited_steps:
            if all(map(is_uniform, cached.step.record)):
                continue
            tape_words = visit_count * (1 + len(cached.step.record))
            surviving_fraction = 1.0
            if cached.step.is_checkpoint:
                surviving_fraction = min(SURVIVING_RECORD_FRACTION, MAX_SURVIVING_RECORDS / visit_count)
            self.words_per_particle += tape_words
            self.pruned_words_per_particle += tape_words * surviving_fraction

    def make_guide(self, includes_all_sites: bool = False) -> GuidedSites:
        """Return the sites whose values a replay supplies: the static parameters, or all sampled sites."""
        if includes_all_sites:
            return GuidedSites(frozenset(self.sampled_sites), True)
        return GuidedSites(frozenset(self.static_sites), bool(self._sites_between_loops))

    def estimate_particle_capacity(self, resamples: bool = True) -> int:
        """Return the largest particle count within the fixed limits, in a pass that `resamples` or not."""
        return int(min(MAX_PARTICLES, MAX_MEMORY_WORDS / self._get_particle_words(resamples)))

    def limit_particle_count(self, count: float, resamples: bool = True) -> int:
        """Return `count`, reduced if necessary to the capacity and to the memory that is available now."""
        count = min(count, self.estimate_particle_capacity(resamples))
        particle_bytes = REQUIRED_BYTES_PER_WORD * self._get_particle_words(resamples)
        if count * particle_bytes > memory.MAX_UNCHECKED_BYTES:
            count = min(count, memory.get_available_bytes() / particle_bytes)
        return int(count)

    def _get_particle_words(self, resamples: bool) -> float:
        return self.pruned_words_per_particle if resamples else self.words_per_particle
