"""Decides whether the finite static parameters of a model have few enough combinations to be enumerated.

If nothing else is sampled, each combination is one particle, and the result is exact. Otherwise each is a
*stratum*: a subpopulation that resampling never removes. Either way, a value that the early rows disfavour
survives to see the later rows.
"""

from collections.abc import Iterator, Set
from dataclasses import replace
from typing import NamedTuple

from planppl.diagnostics import Error, make_error
from planppl.inference.execution.inputs import InputTables
from planppl.inference.execution.step_cache import CachedStep, StepCache
from planppl.inference.options import InferenceOptions
from planppl.inference.problem import InferenceProblem
from planppl.inference.smc.particle_filter import ParticleFilter
from planppl.inference.smc.population import Population, Subpopulation
from planppl.symbolic.graph import SampleEvent

MAX_STRATUM_COUNT = 16  # each stratum is traced separately, and pauses at every row
# Before the first row. Each variable takes one, and a recursion may create variables without end.
MAX_PREFIX_PAUSES = 48


class Enumeration(NamedTuple):
    """The `sites` that create finite static variables, and the size of their joint support."""

    sites: frozenset[int]
    combination_count: int
    row_work: float  # of the first row, for one combination, in the units of `cost_model`

    def apply_to(self, problem: InferenceProblem, is_stratified: bool = False) -> InferenceProblem:
        """Return `problem` with the sites enumerated or, if `is_stratified`, stratified."""
        settings = problem.settings._replace(enumerated_sites=self.sites, is_stratified=is_stratified)
        return problem._replace(settings=settings)


class _PrefixPopulation(Population):
    """Stops at the first checkpoint, by when every static variable has been created."""

    combination_count = 1
    row_work = 0.0

    def _handle_pause(
        self, paused_step: CachedStep, subpopulation: Subpopulation, is_alone: bool
    ) -> Iterator[Subpopulation]:
        if paused_step.step.is_checkpoint:
            self.row_work = paused_step.work_per_particle
            return iter([subpopulation._replace(status="finished")])
        return super()._handle_pause(paused_step, subpopulation, is_alone)

    def _advance_subpopulation(self, subpopulation: Subpopulation, is_alone: bool) -> list[Subpopulation]:
        if self.pause_count >= MAX_PREFIX_PAUSES:
            raise make_error("too-large", f"the enumeration needs over {MAX_PREFIX_PAUSES} steps")
        particle_count = sum(batch.particle_count for batch in self.batches)
        self.combination_count = max(self.combination_count, particle_count)
        return super()._advance_subpopulation(subpopulation, is_alone=False)


class _PrefixPass(ParticleFilter):
    """Runs a `_PrefixPopulation`, with no result."""

    population: _PrefixPopulation

    def _create_population(self) -> Population:
        return _PrefixPopulation(self.step_cache, self.output_buffer, 1)

    def _finish_pass(self) -> None:
        pass


def make_exact_options(options: InferenceOptions) -> InferenceOptions:
    """Return `options` for a pass that starts with one particle and never resamples."""
    return replace(options, particles=1, method=None, samples=None, resample_below=0.0)


def _list_draws(step_cache: StepCache) -> list[SampleEvent]:
    return [draw for cached in step_cache.cached_steps for draw, _ in cached.transition.trace.draws]


def samples_finite_parameter_and_state(step_cache: StepCache) -> bool:
    """Return whether the steps of `step_cache` sample a discrete static variable and a continuous state."""
    provenance, sites = step_cache.provenance, {*draw.sites for draw in _list_draws(step_cache)}
    has_state = bool(sites & provenance.time_varying_sites - provenance.discrete_sites)
    return has_state and bool(sites & provenance.discrete_sites - provenance.time_varying_sites)


def find_enumerable_sites(step_cache: StepCache) -> frozenset[int] | None:
    """Return the sites that the steps of `step_cache` sample, or None unless all may be finite and static."""
    provenance = step_cache.provenance
    draws = _list_draws(step_cache)
    excluded_sites = provenance.time_varying_sites | (provenance.static_sites - provenance.discrete_sites)
    if all(draw.sites and draw.sites.isdisjoint(excluded_sites) for draw in draws):
        return frozenset({*draw.sites for draw in draws})
    return None


def measure_enumeration(
    problem: InferenceProblem, inputs: InputTables, options: InferenceOptions, sites: Set[int]
) -> Enumeration | None:
    """Return the enumeration of those `sites` that are finite and static, by a pass up to the first row.

    Return None if there are none, or if they exceed `MAX_STATIC_COMBINATIONS` or `MAX_PREFIX_PAUSES`.
    """
    problem = Enumeration(frozenset(sites), 0, 0.0).apply_to(problem)
    prefix_pass = _PrefixPass(problem, inputs, replace(make_exact_options(options), progress=None))
    try:
        prefix_pass.run()
    except Error as error:
        if error.diagnostics[0].code != "zero-weight":  # that may be due to another variable's only sample
            return None  # a run without enumeration meets any error of the program itself
    population = prefix_pass.population
    enumerated_sites = frozenset(prefix_pass.execution_record.enumerated_sites)
    enumeration = Enumeration(enumerated_sites, population.combination_count, population.row_work)
    return enumeration if enumerated_sites else None
