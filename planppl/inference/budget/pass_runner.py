"""Runs the passes of a method that needs several, and charges their work to a budget."""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from planppl.diagnostics import Diagnostic, Error, InferenceError
from planppl.inference.execution import cost_model
from planppl.inference.execution.inputs import InputTables
from planppl.inference.execution.step_cache import DrawEncountered
from planppl.inference.options import DEFAULT_PARTICLE_COUNT, InferenceOptions
from planppl.inference.problem import InferenceProblem
from planppl.inference.result import InferenceResult, MethodDetails
from planppl.inference.smc.particle_filter import ParticleFilter
lazy from planppl.inference.budget.pilot_run import MAX_PARTICLES, PilotRun
lazy from planppl.inference.smc import enumeration

# Particles up to which a failed pilot run is repeated without resampling, which keeps every tape record.
MAX_UNRESAMPLED_PARTICLES = 100_000
# Factor on the particle count after a pilot run in which every weight became zero.
PILOT_GROWTH_FACTOR = 10
# Fraction of the budget below which progress is not reported between passes, as the run may be about to end.
MIN_REPORTED_PROGRESS = 0.01


class PassRunner:
    """Runs passes over `inputs`, and accumulates their work and compile time."""

    def __init__(self, problem: InferenceProblem, inputs: InputTables, options: InferenceOptions) -> None:
        self.problem = problem
        self.inputs = inputs
        self.options = options
        self.work_limit = cost_model.DEFAULT_WORK_BUDGET
        self.used_work = 0.0
        self.compile_seconds = 0.0
        self.may_need_strata = False  # whether `try_exact_pass` met a finite parameter beside a sampled state
        self._start_time = self._read_clock()

    def _read_clock(self) -> float:
        """Return the time in seconds, on a clock that stops while data is loaded."""
        return time.perf_counter() - self.inputs.load_seconds

    @cached_property
    def rng(self) -> np.random.Generator:
        """Return the generator for the method's own choices. It is lazy because an exact run needs none."""
        return np.random.default_rng(self.options.seed)

    @property
    def remaining_work(self) -> float:
        return max(self.work_limit - self.used_work, 0.0)

    def extend_budget(self) -> None:
        """Raise the work limit to the extended budget, unless it is that high already."""
        self.work_limit = max(self.work_limit, cost_model.EXTENSION_FACTOR * cost_model.DEFAULT_WORK_BUDGET)

    def generate_seed(self) -> int:
        """Return a seed for a pass that must be independent of the others."""
        return int(self.rng.integers(2**62))

    def make_pass_options(
        self, particle_count: int, *, seed: int | None = None, resample_below: float | None = None
    ) -> InferenceOptions:
        """Return options for a `pf` pass with no statistics. The keywords default to the run's options."""
        return replace(
            self.options.with_statistics(None),
            particles=particle_count,
            method="pf",
            samples=None,
            seed=self.options.seed if seed is None else seed,
            resample_below=self.options.resample_below if resample_below is None else resample_below,
            progress=self._report_progress if self.options.progress else None,
        )

    def _report_progress(self, pass_fraction: float) -> None:
        """Report the used fraction of the budget, or `pass_fraction` during the first pass."""
        assert self.options.progress is not None
        self.options.progress(min(self.used_work / self.work_limit, 1.0) or pass_fraction)

    def run_pass[Filter: ParticleFilter](self, particle_filter: Filter) -> Filter:
        """Run and return `particle_filter`. Its work is charged even if it fails."""
        try:
            particle_filter.run()
            _ = particle_filter.execution_record  # caches it before another pass resets the step cache
        finally:
            work_per_particle, fixed_work = particle_filter.work_estimate
            if not particle_filter.is_finished:
                work_per_particle += cost_model.FAULT_DIAGNOSIS_COST
            self.used_work += work_per_particle * particle_filter.particle_count + fixed_work
            self.compile_seconds += particle_filter.compile_seconds
            settings = self.options.with_statistics(None).apply_statistics(
                particle_filter.step_cache.settings
            )
            self.problem = self.problem._replace(settings=settings)
        if self.options.progress and self.used_work > MIN_REPORTED_PROGRESS * self.work_limit:
            self._report_progress(0.0)
        return particle_filter

    def run_filter(
        self, particle_count: int, *, seed: int | None = None, resample_below: float | None = None
    ) -> ParticleFilter:
        """Run and return a plain particle filter, with the options of `make_pass_options`."""
        options = self.make_pass_options(particle_count, seed=seed, resample_below=resample_below)
        return self.run_pass(ParticleFilter(self.problem, self.inputs, options))

    def try_exact_pass(self, may_enumerate: bool = False) -> ParticleFilter | None:
        """Return a finished pass that samples nothing, or None if there is none.

        It has one particle or, if `may_enumerate`, one for each combination of the finite static parameters.
        """
        options, sites = enumeration.make_exact_options(self.options), frozenset[int]()
        exact_pass = ParticleFilter(self.problem, self.inputs, options)
        while not self._try_pass_without_draws(exact_pass):
            self.may_need_strata = enumeration.samples_finite_parameter_and_state(exact_pass.step_cache)
            new_sites = enumeration.find_enumerable_sites(exact_pass.step_cache) if may_enumerate else None
            if not new_sites or new_sites & sites:
                return None
            sites |= new_sites
            support = enumeration.measure_enumeration(self.problem, self.inputs, options, sites)
            if not support or support.sites != sites:
                return None
            if support.combination_count * support.row_work * self.inputs.row_count > self.work_limit:
                return None
            exact_pass = ParticleFilter(support.apply_to(self.problem), self.inputs, options)
        return exact_pass

    def _try_pass_without_draws(self, exact_pass: ParticleFilter) -> bool:
        """Run `exact_pass` until it samples a variable. Return whether it finished instead."""
        problem = self.problem
        exact_pass.step_cache.raises_on_draw = True
        try:
            return not self.run_pass(exact_pass).execution_record.has_draws
        except DrawEncountered:
            return False
        except InferenceError:
            if any(cached.transition.trace.draws for cached in exact_pass.step_cache.cached_steps):
                return False
            raise
        except Error as error:
            if exact_pass.problem is not problem and error.diagnostics[0].code == "too-large":
                return False  # the enumeration does not fit in memory
            raise
        finally:
            if exact_pass.problem is not problem:
                self.problem = problem
            self.used_work = 0.0  # the work of this pass depends on which steps were already cached

    @cached_property
    def pilot(self) -> PilotRun:
        """Return the pilot of the default run. It is lazy because some strategies need none."""
        return self.run_pilot(is_adaptive=True)

    @property
    def finished_pilot(self) -> PilotRun | None:
        """Return `pilot` if it has been run."""
        return self.pilot if "pilot" in vars(self) else None

    def run_pilot(self, is_adaptive: bool = False) -> PilotRun:
        """Return a pilot run, raising the particle count while no particle survives and the budget allows.

        Resampling may keep only static parameter values that a later row rules out, so a count that fails is
        also tried without resampling.
        """
        particle_count = DEFAULT_PARTICLE_COUNT
        while True:
            initial_work = self.used_work
            try:
                return PilotRun(self.run_filter(particle_count), is_adaptive)
            except InferenceError as error:
                if error.diagnostics[0].code != "zero-weight":
                    raise
                next_pass_work = PILOT_GROWTH_FACTOR * (self.used_work - initial_work)
                if particle_count <= MAX_UNRESAMPLED_PARTICLES:
                    with suppress(InferenceError):
                        return PilotRun(self.run_filter(particle_count, resample_below=0.0), is_adaptive)
                particle_count *= PILOT_GROWTH_FACTOR
                if particle_count > MAX_PARTICLES or next_pass_work > self.remaining_work:
                    raise

    def mark_sites_sampled(self, sites: Iterable[int]) -> None:
        """Run later passes as if the plan marked `sites` as `sample`."""
        settings = self.problem.settings
        plan = {**settings.plan, **dict.fromkeys(sorted(sites), "sample")}
        self.problem = self.problem._replace(settings=settings._replace(plan=plan))

    def rerun_with_quantiles(self, output_pass: ParticleFilter) -> ParticleFilter:
        """Return `output_pass` with the requested statistics, for which it may be repeated free of charge.

        The other passes compute no statistics, so that requesting them changes no decision of a method.
        """
        if not self.options.has_statistics:
            return output_pass
        has_only_quantiles = not replace(self.options, quantiles=()).has_statistics
        if has_only_quantiles and output_pass.try_add_quantiles(tuple(self.options.quantiles)):
            return output_pass
        initial_work = self.used_work
        options = output_pass.options.with_statistics(self.options)
        repeated_pass = self.run_pass(output_pass.copy_with_options(options))
        self.used_work = initial_work
        return repeated_pass

    def build_result(
        self,
        output_pass: ParticleFilter,
        pilot: PilotRun | None = None,
        *,
        warnings: Sequence[Diagnostic] | None = None,
        details: MethodDetails = frozendict(),
    ) -> InferenceResult:
        """Return the result of `output_pass`, with the time of all passes and the record of `pilot`.

        `warnings` replace the degeneracy warnings of `output_pass`.
        """
        if pilot and pilot.particle_filter is not output_pass:
            output_pass.execution_record.merge_record(pilot.execution_record)
        return replace(
            InferenceResult.from_filter(output_pass, warnings),
            details=details,
            elapsed_seconds=self._read_clock() - self._start_time,
            compile_seconds=self.compile_seconds,
        )
