"""One pass of a population over the data: the particle filter, importance sampling and enumeration."""

import math
import time
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from planppl.diagnostics import Diagnostic
from planppl.inference.execution import batch_operations, cost_model, degeneracy, memory
from planppl.inference.execution.inputs import InputTables
from planppl.inference.execution.record import ExecutionRecord
from planppl.inference.execution.step_cache import StepCache
from planppl.inference.options import DEFAULT_PARTICLE_COUNT, InferenceOptions
from planppl.inference.problem import InferenceProblem
from planppl.inference.reporting.output_buffer import OutputBuffer
from planppl.inference.reporting.trees import DrawTree, SummaryTree
from planppl.inference.smc.population import Population
from planppl.inference.smc.smoother import smooth_histories
from planppl.runtime.alarms import update_monitor
from planppl.runtime.particle_batch import compute_relative_weights
from planppl.tracer.core.output_layouts import has_references
from planppl.tracer.core.settings import TraceSettings
from planppl.tracer.core.signals import RestartRun
from planppl.tracer.core.state_shapes import StateShape
from planppl.tracer.history.tape_records import RECORD_HEADER_SIZE
from planppl.tracer.interpreter.outputs import YIELD_TAG
lazy from planppl.inference.reporting import joint_sampling
lazy from planppl.inference.reporting.predictions import Predictions
lazy from planppl.inference.smc.history_functions import HistoryFunctionEvaluator


class WorkEstimate(NamedTuple):
    """Splits the cost of a pass, in the work units of `cost_model`."""

    per_particle: float
    fixed: float  # independent of the particle count


def _build_result_tree(
    output_buffer: OutputBuffer, trees_by_tag: dict[int, list[SummaryTree]]
) -> SummaryTree:
    """Return the summary of the result in `output_buffer`. `trees_by_tag` has the items of its histories."""
    # The smoother outputs the items of each history from last to first.
    histories = {tag: items[::-1] for tag, items in trees_by_tag.items() if tag != YIELD_TAG}
    return output_buffer.make_summarizer(histories).build_trees(output_buffer.weighted_results)[0]


class ParticleFilter:
    """Runs one pass with a fixed particle count. `importance` and `enumerate` disable resampling."""

    def __init__(self, problem: InferenceProblem, inputs: InputTables, options: InferenceOptions) -> None:
        self.problem = problem
        self.inputs = inputs
        self.options = options
        self.particle_count = (
            1 if options.method == "enumerate" else options.particles or DEFAULT_PARTICLE_COUNT
        )
        self.elapsed_seconds = 0.0  # including compilation and excluding data loading
        self._earlier_compile_seconds = 0.0  # that the step cache's timers do not cover
        self._final_static_sites_and_ess: tuple[frozenset[int], float] | None = None
        self._start_pass(problem.settings)

    def copy_with_options(self, options: InferenceOptions) -> ParticleFilter:
        """Return a new pass over the same problem and inputs, with `options`, that has not run."""
        return ParticleFilter(self.problem, self.inputs, options)

    def _start_pass(self, settings: TraceSettings) -> None:
        """Create a population at the start of the program, to be traced under `settings`."""
        start_time, options = time.perf_counter(), self.options
        if options.method in ("importance", "enumerate"):
            options = replace(options, resample_below=0.0)
        settings = options.apply_statistics(settings)
        self.step_cache = self._get_step_cache(self.problem._replace(settings=settings), options)
        self.output_buffer = OutputBuffer(self.step_cache)
        self._tape = self.step_cache.runtime.tape
        memory.require_available_memory(
            self.particle_count, memory.estimate_particle_bytes(self.step_cache.max_varying_slots)
        )
        try:
            self.population = self._create_population()
        except MemoryError:
            raise memory.make_out_of_memory_error(self.particle_count) from None
        if options.progress:
            self.population.progress_callback = self._report_progress
        self.elapsed_seconds += time.perf_counter() - start_time

    def _get_step_cache(self, problem: InferenceProblem, options: InferenceOptions) -> StepCache:
        return StepCache.get_or_create(problem, self.inputs, options)

    def _create_population(self) -> Population:
        population = Population(self.step_cache, self.output_buffer, self.particle_count)
        population.monitor = degeneracy.create_monitor(self.particle_count)
        return population

    def _report_progress(self) -> None:
        """Pass the number of checkpoints so far, as a fraction of the row count, to `options.progress`."""
        visited_steps = self.step_cache.get_visited_steps()
        checkpoint_count = sum(count for cached, count in visited_steps if cached.step.is_checkpoint)
        assert self.options.progress is not None
        self.options.progress(min(checkpoint_count / max(self.inputs.row_count, 1), 1.0))

    @property
    def compile_seconds(self) -> float:
        """Return the time spent on tracing, on code generation and on attempts that were restarted."""
        return (
            self._earlier_compile_seconds
            + self.step_cache.tracing_seconds
            + self.step_cache.runtime.compile_seconds
        )

    @property
    def is_finished(self) -> bool:
        return all(subpopulation.status == "finished" for subpopulation in self.population.subpopulations)

    def run(self) -> None:
        """Advance to the end of the program, or until the stream has no more rows."""
        start_time, initial_load_seconds = time.perf_counter(), self.inputs.load_seconds
        was_finished = self.is_finished
        try:
            self.population.run()
            if self.is_finished and not was_finished:
                self._finish_pass()
        except MemoryError:
            raise memory.make_out_of_memory_error(self.particle_count) from None
        except RestartRun as restart:
            self.elapsed_seconds += time.perf_counter() - start_time
            self._earlier_compile_seconds = self.elapsed_seconds
            self._start_pass(restart.settings)
            self.run()
        else:
            load_seconds = self.inputs.load_seconds - initial_load_seconds
            self.elapsed_seconds += time.perf_counter() - start_time - load_seconds

    def _finish_pass(self) -> None:
        if (monitor := self.population.monitor) and len(self.population.subpopulations) > 1:
            update_monitor(monitor, self.ess, surprise=0.0)
        self._final_static_sites_and_ess = self.population.compute_static_sites_and_ess()
        smooth_histories(self.output_buffer, self.population.batches)
        if any(has_references(result.layout) for result in self.output_buffer.weighted_results):
            [batch] = self.population.batches  # particles that have diverged return no reference
            HistoryFunctionEvaluator(self.problem, self.inputs, self.output_buffer, batch).add_summaries()

    @property
    def has_plain_state(self) -> bool:
        """Return whether the final particles and their tape mean the same to a plain `StepCache`."""
        return type(self) is ParticleFilter

    def try_add_quantiles(self, levels: tuple[float, ...]) -> bool:
        """Summarize the result of this finished pass again, with the quantiles at `levels`.

        Return False, and change nothing, if the whole pass must be repeated for that.
        """
        results = self.output_buffer.weighted_results
        if (
            not self.has_plain_state
            or self.has_yields
            or any(has_references(item.layout) for item in results)
        ):
            return False
        options = replace(self.step_cache.options, quantiles=levels)
        settings = options.apply_statistics(self.step_cache.settings)
        step_cache = StepCache(self.problem._replace(settings=settings), self.inputs, options)
        step_cache.runtime.tape = self._tape
        for layout in self.step_cache.record_layouts:
            step_cache.intern_record_layout(layout)
        batches = list(map(batch_operations.copy_batch, self.population.batches))
        for batch in batches:
            batch.shape_id = step_cache.intern_shape(self.step_cache.shapes[batch.shape_id])
        output_buffer = OutputBuffer(step_cache)
        population = Population(step_cache, output_buffer, 0, batches[0])
        population.recompute_result(batches)
        smooth_histories(output_buffer, population.batches)
        self.result = _build_result_tree(output_buffer, output_buffer.take_summaries())
        self.output_buffer.has_sampled_estimates |= output_buffer.has_sampled_estimates
        self.output_buffer.warnings = output_buffer.warnings
        return True

    @cached_property
    def _summaries_by_tag(self) -> dict[int, list[SummaryTree]]:
        return self.output_buffer.take_summaries()

    @property
    def yields(self) -> list[SummaryTree]:
        """Return the summaries of the yields that have not been taken from the output buffer."""
        return self._summaries_by_tag.get(YIELD_TAG, [])

    @property
    def has_yields(self) -> bool:
        """Return whether the pass has executed a `yield` or a prediction, which see only the earlier rows."""
        steps = [cached for cached, _ in self.execution_record.visited_steps]
        has_predictions = any(cached.predictions for cached in steps)
        return has_predictions or any(
            output.tag == YIELD_TAG for cached in steps for output in cached.outputs
        )

    @cached_property
    def predictions(self) -> Predictions:
        """Return the predictions that have not been taken from the output buffer."""
        return self.output_buffer.take_predictions()

    @cached_property
    def result(self) -> SummaryTree:
        """Return the summary of the model's return value."""
        return _build_result_tree(self.output_buffer, self._summaries_by_tag)

    @cached_property
    def execution_record(self) -> ExecutionRecord:
        return ExecutionRecord(self.problem.variables, self.step_cache)

    @property
    def static_sites_and_ess(self) -> tuple[frozenset[int], float]:
        """Return the sites of the live static parameters, and their ESS with copies counted as one."""
        return self._final_static_sites_and_ess or self.population.compute_static_sites_and_ess()

    @property
    def min_ess(self) -> float:
        """Return the smaller of the ESS of the particles and that of the static parameters."""
        return min(self.ess, self.static_sites_and_ess[1])

    @property
    def alarms(self) -> degeneracy.Alarms | None:
        """Return the rows at which the particles did not represent the posterior, if there are any."""
        monitor = self.population.monitor
        return degeneracy.read_alarms(monitor) if monitor and monitor.alarm_count and self.has_draws else None

    @property
    def has_draws(self) -> bool:
        """Return whether some particle has sampled a variable."""
        return self.execution_record.has_draws

    @property
    def warnings(self) -> list[Diagnostic]:
        """Return the warning `degenerate` if there are alarms, and the warnings `collapsed`."""
        warnings = self.list_collapsed_warnings(f"use more particles, or {degeneracy.FIXED_COUNT_ADVICE}")
        if alarms := self.alarms:
            warnings.append(degeneracy.make_alarm_warning(alarms, degeneracy.FIXED_COUNT_ADVICE))
        return warnings

    def list_collapsed_warnings(self, advice: str) -> list[Diagnostic]:
        """Return the warning `collapsed`, with `advice`, for each variable with too few distinct samples."""
        static_sites, static_ess = self.static_sites_and_ess
        history_sites, history_ess = self._measure_history_degeneracy()
        if history_ess >= degeneracy.MIN_LINEAGE_ESS:
            history_sites = set()
        sites = sorted(static_sites) if static_ess < degeneracy.MIN_RELIABLE_ESS else []
        sites += sorted(history_sites.difference(sites))
        variables = self.problem.variables
        sites_by_name = {variables.get_name(site): site for site in sites}
        return [
            degeneracy.make_degeneracy_warning(
                name, variables.bytecode.sites[site].span, static_ess, site in history_sites, advice
            )
            for name, site in sites_by_name.items()
        ]

    def _measure_history_degeneracy(self) -> tuple[set[int], float]:
        """Return the time-varying sites with samples on the tape, and the ESS of its earliest records."""
        batches, step_cache = self.population.batches, self.step_cache
        sites = step_cache.provenance.time_varying_sites & step_cache.provenance.taped_sites
        shape = step_cache.shapes[batches[0].shape_id]
        address_slot = shape.tape_address_slot if isinstance(shape, StateShape) else None
        has_lineages = (
            sites and len(batches) == 1 and self.is_finished and step_cache.runtime.resample_threshold
        )
        if address_slot is None or not has_lineages:
            return sites, math.inf
        log_weights, *varying_slots = batches[0].get_row_views()
        addresses = varying_slots[address_slot]
        if addresses.min() < 0:
            return sites, math.inf
        uniform_sizes = [RECORD_HEADER_SIZE + layout.uniform_count for layout in step_cache.record_layouts]
        weights = compute_relative_weights(log_weights)[0]
        return sites, degeneracy.compute_lineage_ess(
            self._tape.get_contents(), addresses, weights, uniform_sizes
        )

    @property
    def effective_draws(self) -> float:
        """Return how many independent draws are as accurate as the worst output: infinity if it is exact."""
        if not self.has_draws:
            buffer = self.output_buffer
            return buffer.min_estimate_draws if buffer.has_sampled_estimates else math.inf
        if (alarms := self.alarms) and not alarms.has_low_ess:  # the weights are even, but the state is lost
            return 1.0
        row_ess = monitor.lowest_ess if (monitor := self.population.monitor) else math.inf
        return min(self.min_ess, row_ess, self._measure_history_degeneracy()[1])

    @property
    def work_estimate(self) -> WorkEstimate:
        """Return the work of the pass so far."""
        population, visited_steps = self.population, self.step_cache.get_visited_steps()
        mean_batch_size = population.advanced_particle_count / max(population.pause_count, 1)
        batch_fraction = min(mean_batch_size / self.particle_count, 1.0)
        step_work = batch_fraction * sum(count * cached.work_per_particle for cached, count in visited_steps)
        handling_work = (
            cost_model.PARTICLE_HANDLING_COST * population.handled_particle_count / self.particle_count
        )
        pause_count = max(
            population.pause_count, sum(count for cached, count in visited_steps if cached.step.should_pause)
        )
        single_use_count = sum(cached.transition.is_single_use for cached, _ in visited_steps)
        return WorkEstimate(
            per_particle=step_work + handling_work,
            fixed=cost_model.PAUSE_COST * pause_count + cost_model.TRACE_COST * single_use_count,
        )

    @property
    def log_evidence(self) -> float:
        return self.population.log_evidence

    @property
    def ess(self) -> float:
        return self.population.ess

    @property
    def is_exact(self) -> bool:
        """Return whether neither inference nor any summary used a random sample."""
        return not (self.execution_record.has_draws or self.output_buffer.has_sampled_estimates)

    def sample_result(self, count: int, histories: bool = True) -> DrawTree:
        """Return `count` joint draws of the result. Without `histories`, lists omit their taped items."""
        return joint_sampling.build_draw_tree(self.sample_subpopulations(count, histories), count)

    def sample_subpopulations(self, count: int, histories: bool) -> list[joint_sampling.SubpopulationDraws]:
        """Return the draws of `sample_result`, grouped by the layout of the result."""
        self.step_cache.runtime.tape = self._tape  # a later pass may have reused the step cache
        return joint_sampling.sample_subpopulations(
            self.output_buffer, self.population.batches, count, histories
        )
