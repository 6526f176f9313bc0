"""Particle filters over a stream, whose rows arrive incrementally and are discarded once they are read."""

import time
from collections.abc import Iterator, Mapping, Sequence, Set
from functools import cached_property
from typing import NamedTuple

from planppl.data.conversion import DataSequence
from planppl.data.table import Table
from planppl.diagnostics import Diagnostic, make_error
from planppl.inference.execution.degeneracy import Alarms
from planppl.inference.execution.inputs import InputTables
from planppl.inference.execution.record import ExecutionRecord
from planppl.inference.options import InferenceOptions
from planppl.inference.problem import InferenceProblem
from planppl.inference.reporting.trees import SummaryTree
from planppl.inference.smc.particle_filter import ParticleFilter
from planppl.inference.smc.population import PopulationSnapshot
from planppl.ir.prng import FloatArray
from planppl.tracer.core.settings import TraceSettings
from planppl.tracer.core.state_shapes import StateShape


class SavedExecution(NamedTuple):
    """Records what inference did with each variable, by name, before a state was saved."""

    sampled_names: Sequence[str] = ()
    marginalized_names: Sequence[str] = ()
    has_samples: bool = False
    forced_sample_reasons: Mapping[str, str] = frozendict()


class Checkpoint(NamedTuple):
    """Holds the state of an `OnlineFilter` after `row_count` rows."""

    row_count: int
    population: PopulationSnapshot
    tape: FloatArray
    estimate_seed_counter: int


class OnlineFilter(ParticleFilter):
    """Filters the stream with `stream_index` in the cell heap of `inputs`."""

    def __init__(
        self, problem: InferenceProblem, inputs: InputTables, options: InferenceOptions, stream_index: int
    ) -> None:
        self.stream_index = stream_index
        self.is_closed = False  # by the end of the data, or by a failure
        self.restored_record = SavedExecution()
        # From a state that was saved after the model returned.
        self.restored_static_sites_and_ess: tuple[frozenset[int], float] | None = None
        self._has_started = False
        self.built_yield_count = 0
        self._duplicate_yield_count = 0  # upcoming yields that were already built before a restart
        inputs.select_stream(stream_index)
        super().__init__(problem, inputs, options)

    @property
    def row_count(self) -> int:
        """Return the number of rows that the stream has received."""
        return int(self.inputs.cells.get_stream_descriptor(self.stream_index)[1])

    @property
    def static_sites_and_ess(self) -> tuple[frozenset[int], float]:
        return self.restored_static_sites_and_ess or super().static_sites_and_ess

    @property
    def has_draws(self) -> bool:
        return CumulativeExecutionRecord(self).has_draws

    @cached_property
    def execution_record(self) -> ExecutionRecord:
        return CumulativeExecutionRecord(self)

    def _start_pass(self, settings: TraceSettings) -> None:
        if self._has_started and self.inputs.get_table("stream")[0] > 0:
            message = (
                "these rows require restarting the model from the first row, which the stream has "
                "discarded: run it on a file, with no saved state"
            )
            raise make_error("not-streamable", message)
        super()._start_pass(settings)
        self._has_started = True
        self._cache_options = self.step_cache.options
        self._duplicate_yield_count = self.built_yield_count
        self.suspended_record: ExecutionRecord | None = None  # as of the latest `release_step_cache`

    def release_step_cache(self) -> None:
        """Save the visit counts and timers of the shared step cache, before another filter resets them."""
        self.suspended_record = CumulativeExecutionRecord(self)
        self._earlier_compile_seconds = self.compile_seconds

    def acquire_step_cache(self) -> None:
        """Point the shared step cache at this filter's tape and stream."""
        self.step_cache.reset_for_pass(self._cache_options)
        self.step_cache.runtime.tape = self._tape
        self.inputs.select_stream(self.stream_index)

    def require_open(self) -> None:
        """Raise `stream-closed` if the stream has finished or failed."""
        if self.is_closed:
            raise make_error("stream-closed", "this stream has finished, or has failed")

    def push_rows(self, rows: Table | DataSequence, keep_snapshots: bool, may_sample: bool) -> None:
        """Append `rows` to the stream and process them. `may_sample` is false if the plan is exact."""
        self.require_open()
        if self.is_finished:
            return
        may_restart = may_sample and not self.inputs.get_table("stream")[1]
        self.inputs.cells.feed_rows(self.stream_index, rows)
        self.inputs.has_single_pending_row = keep_snapshots
        if isinstance(rows, Table):
            self.inputs.row_count = len(rows)  # for progress reports, and the memory estimate of a history
        if may_restart and self.row_count:
            self._restart_on_first_rows()
        self.process_rows(keep_snapshots)

    def _restart_on_first_rows(self) -> None:
        """Restart the pass if it waits with symbolic variables, so that it samples as a run on a file does.

        Waiting for a row moves distribution parameters to slots, and a slot may get a different sampler from
        a literal.
        """
        shapes = (self.step_cache.shapes[batch.shape_id] for batch in self.population.batches)
        if any(isinstance(shape, StateShape) and shape.variables for shape in shapes):
            self.inputs.has_single_pending_row = False
            self._start_pass(self.step_cache.settings)

    def process_rows(self, keep_snapshots: bool) -> None:
        """Run until the rows are exhausted. With `keep_snapshots`, yields keep their joint distribution."""
        self.inputs.get_table("keep")[0] = keep_snapshots
        self.is_closed = True  # so that any exception leaves the stream closed
        self.run()
        self.is_closed = False

    def finish_stream(self, header: Table | None) -> None:
        """Append the forecast's missing rows, with the columns of `header`, and run to the model's end."""
        self.push_rows(DataSequence([]), keep_snapshots=False, may_sample=False)
        self.inputs.cells.feed_missing_rows(self.stream_index, self.options.forecast, header)
        self.inputs.cells.close_stream(self.stream_index)
        self.process_rows(keep_snapshots=False)
        self.is_closed = True

    def build_new_yields(self) -> list[SummaryTree]:
        """Summarize and return the yields since the previous call."""
        start_time = time.perf_counter()
        yields = self.output_buffer.take_yields()
        self.elapsed_seconds += time.perf_counter() - start_time
        if skipped_count := min(self._duplicate_yield_count, len(yields)):
            yields = yields[skipped_count:]
            self._duplicate_yield_count -= skipped_count
        self.built_yield_count += len(yields)
        return yields

    def discard_yields(self) -> None:
        """Drop the yields since the previous call, without summarizing them."""
        self.output_buffer.discard_outputs()
        self._duplicate_yield_count = 0

    def take_alarms(self) -> Alarms | None:
        """Return and clear the alarms since the previous call."""
        alarms = self.alarms
        if monitor := self.population.monitor:
            monitor.alarm_count = monitor.low_ess_count = 0
        return alarms

    @property
    def is_waiting(self) -> bool:
        """Return whether all the particles wait for a row."""
        return all(subpopulation.status == "waiting" for subpopulation in self.population.subpopulations)

    @property
    def has_history(self) -> bool:
        """Return whether the particles have a list whose earlier items belong on the tape."""
        shapes = (self.step_cache.shapes[batch.shape_id] for batch in self.population.batches)
        return any(isinstance(shape, StateShape) and shape.tape_address is not None for shape in shapes)

    @property
    def tape_word_count(self) -> int:
        return self._tape.used_words

    def create_checkpoint(self) -> Checkpoint:
        """Return a copy of the state, which must be between two rows."""
        tape = self._tape.get_contents().copy()
        return Checkpoint(
            self.row_count, self.population.create_snapshot(), tape, self.output_buffer.estimate_seed_counter
        )

    def restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Return to `checkpoint`, which stays valid, even after an error. The caller rewinds the stream."""
        self.population.restore_snapshot(checkpoint.population)
        self.particle_count = self.population.size
        self._tape.restore_contents(checkpoint.tape)
        self.output_buffer.estimate_seed_counter = checkpoint.estimate_seed_counter
        self.discard_yields()
        self.is_closed = False


class CumulativeExecutionRecord(ExecutionRecord):
    """Merges the record of the active filter with those of its earlier activations and of a saved state."""

    def __init__(self, online_filter: OnlineFilter) -> None:
        super().__init__(online_filter.problem.variables, online_filter.step_cache)
        if earlier_record := online_filter.suspended_record:
            self.merge_record(earlier_record)
            visits = {cached.step: (cached, count) for cached, count in earlier_record.visited_steps}
            for cached, count in self.visited_steps:
                _, earlier_count = visits.get(cached.step, (cached, 0))
                visits[cached.step] = cached, earlier_count + count
            self.visited_steps = list(visits.values())
        restored, sites_by_name = online_filter.restored_record, self.variables.sites_by_name
        self.sampled_sites.update(*(sites_by_name[name] for name in restored.sampled_names))
        self.marginalized_sites.update(*(sites_by_name[name] for name in restored.marginalized_names))
        self.has_draws |= restored.has_samples
        self.restored_explanations = {
            name: reason for name, reason in restored.forced_sample_reasons.items() if sites_by_name[name]
        }

    def find_violations(self) -> Iterator[Diagnostic]:
        """Yield the plan violations in site order, including those from before the state was saved."""
        violations, plan = list(super().find_violations()), self.step_cache.settings.plan
        for name in self.restored_explanations:
            sites = self.variables.sites_by_name[name]
            if plan.get(sites[0]) == "symbolic" and self.forced_samples.keys().isdisjoint(sites):
                message = f"`{name}` is marked symbolic, but had to be sampled before the state was saved"
                span = self.step_cache.bytecode.sites[sites[0]].span
                violations.append(Diagnostic("violation", message, span, "warning", variable=name))
        site_indices = {site.span: index for index, site in enumerate(self.step_cache.bytecode.sites)}
        yield from sorted(violations, key=lambda item: site_indices[item.span] if item.span else 0)

    def _explain_variable(self, name: str) -> str:
        return self.restored_explanations.get(name) or super()._explain_variable(name)

    def export_state(self) -> SavedExecution:
        """Return this record, by variable name, for a saved state."""
        new_reasons = {
            name: self._explain_variable(name) for name in self._list_names(self.forced_samples.keys())
        }
        return SavedExecution(
            sampled_names=self._list_names(self.sampled_sites),
            marginalized_names=self._list_names(self.marginalized_sites),
            has_samples=self.has_draws,
            forced_sample_reasons=self.restored_explanations | new_reasons,
        )

    def _list_names(self, sites: Set[int]) -> list[str]:
        """Return the names of the variables that have a site in `sites`."""
        sites_by_name = self.variables.sites_by_name
        return [name for name in sites_by_name if not sites.isdisjoint(sites_by_name[name])]
