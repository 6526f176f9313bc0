"""Records what a run did: which variables it sampled and why, and which executor ran each loop."""

from collections.abc import Iterator, Set
from operator import methodcaller

from planppl.checker.fixpoint import ForcedSample
from planppl.checker.variables import VariableTable
from planppl.diagnostics import Diagnostic
from planppl.inference.execution.step_cache import CachedStep, StepCache
from planppl.ir.dataflow import sort_topologically
lazy from planppl.checker.messages import build_forced_sample_labels, explain_forced_sample

type StepVisits = tuple[CachedStep, int]  # a step, and how many times it ran

MAX_SHORT_LOOP_ITERATIONS = 3  # a loop with no more iterations ends before a shape can recur

# By execution tier. The placeholder is the step's operation count.
_TIER_DESCRIPTIONS = frozendict(
    compiled="compiled to a vectorised kernel of {:,} operations",
    looped="compiled to {:,} operations for the vector VM",
    arrays="not compiled: NumPy runs its {:,} operations",
)


class ExecutionRecord:
    """The sites that were sampled or marginalized by the steps that `step_cache` ran in its current pass."""

    def __init__(self, variables: VariableTable, step_cache: StepCache) -> None:
        self.variables = variables
        self.step_cache = step_cache
        self.visited_steps: list[StepVisits] = step_cache.get_visited_steps()
        self.sampled_sites: set[int] = set()
        self.enumerated_sites: set[int] = set()  # among `sampled_sites`
        self.marginalized_sites: set[int] = set()
        self.forced_samples: dict[int, ForcedSample] = {}  # the first for each site
        self.has_draws = False
        for cached_step, _ in self.visited_steps:
            trace = cached_step.transition.trace
            self.marginalized_sites |= cached_step.transition.marginalized_sites
            self.enumerated_sites |= trace.enumerated_sites
            self.sampled_sites |= trace.enumerated_sites
            for draw, span_index in trace.draws:
                self.has_draws = True
                self.sampled_sites |= draw.sites
                if draw.refusal:
                    for site in draw.sites:
                        self.forced_samples.setdefault(site, ForcedSample(draw, span_index, trace, False))

    def merge_record(self, other: ExecutionRecord) -> None:
        """Add the sites of `other`, the record of another pass of the same run."""
        self.sampled_sites |= other.sampled_sites
        self.enumerated_sites |= other.enumerated_sites
        self.marginalized_sites |= other.marginalized_sites
        self.forced_samples = other.forced_samples | self.forced_samples
        self.has_draws |= other.has_draws

    @property
    def inferred_plan(self) -> dict[str, str]:
        """The representation that each variable had in the run, by name."""
        return self.variables.classify_variables(self.sampled_sites, self.marginalized_sites)

    def find_violations(self) -> Iterator[Diagnostic]:
        """Yield a warning for each site that the plan marks `symbolic` but that the run had to sample.

        The warnings of nested models come first.
        """
        yield from dict.fromkeys([*step.transition.trace.warnings for step, _ in self.visited_steps])
        bytecode, plan = self.step_cache.bytecode, self.step_cache.settings.plan
        for site, forced_sample in sorted(self.forced_samples.items()):
            if plan.get(site) == "symbolic":
                name = self.variables.get_name(site)
                insert_name = methodcaller("replace", "{name}", name)
                related = build_forced_sample_labels(bytecode, forced_sample, insert_name)
                message = f"`{name}` is marked symbolic, but had to be sampled"
                span = bytecode.sites[site].span
                yield Diagnostic("violation", message, span, "warning", related=related, variable=name)

    def build_explanation(self, automatic_sites: Set[int]) -> list[str]:
        """Return the lines of `--explain`: one for each variable, and then one for each loop.

        `automatic_sites` are the sites that the automatic plan marks `sample`.
        """
        lines = []
        for name, sites in self.variables.sites_by_name.items():
            is_automatic = self.sampled_sites.intersection(sites, automatic_sites)
            if self.enumerated_sites.intersection(sites):
                lines.append(f"`{name}` was enumerated: each of its values was kept")
            elif is_automatic and self.forced_samples.keys().isdisjoint(sites):
                lines.append(
                    f"`{name}` was sampled by the automatic plan, to keep a time-varying state exact"
                )
            else:
                lines.append(self._explain_variable(name))
        return [*lines, *self._explain_loops()]

    def _explain_variable(self, name: str) -> str:
        """Return the line for the variable `name`. A saved state stores this text for a forced sample."""
        sites = self.variables.sites_by_name[name]
        if self.sampled_sites.isdisjoint(sites):
            if sources := self.variables.find_source_names(name, self.sampled_sites):
                return (
                    f"`{name}` was exact only initially: it is assigned the sampled `{'`, `'.join(sources)}`"
                )
            return f"`{name}` stayed exact"
        forced = next((self.forced_samples[site] for site in sites if site in self.forced_samples), None)
        if forced is None or forced.event.refusal is None:
            return f"`{name}` was drawn, as its plan says"
        span, cause = explain_forced_sample(self.variables, name, forced)
        outcome = "sometimes drawn" if not self.marginalized_sites.isdisjoint(sites) else "drawn"
        return f"`{name}` was {outcome}, at {span.location}: {cause}"

    def _explain_loops(self) -> Iterator[str]:
        visits_by_loop: dict[int, list[StepVisits]] = {}
        for cached_step, visit_count in self.visited_steps:
            span_index = cached_step.transition.loop_span_index
            if span_index is not None and span_index >= 0:
                visits_by_loop.setdefault(span_index, []).append((cached_step, visit_count))
        for span_index, step_visits in visits_by_loop.items():
            location = self.step_cache.bytecode.spans[span_index].location
            yield f"the loop at {location} was {self._describe_loop_execution(step_visits)}"

    def _describe_loop_execution(self, step_visits: list[StepVisits]) -> str:
        """Describe how the most frequent of a loop's `step_visits` ran, or why no step ran twice."""
        iteration_count = sum(visit_count for _, visit_count in step_visits)
        if iteration_count == len(step_visits):
            if iteration_count <= MAX_SHORT_LOOP_ITERATIONS:
                cause = "it has too few iterations"
            else:
                cause = "its shape changed in every iteration"
            return f"traced once per iteration, and has no kernel: {cause}"
        step = max(step_visits, key=lambda visits: visits[1])[0].step
        operation_count = len(sort_topologically([step.log_weight, *step.uniform_slots, *step.varying_slots]))
        return _TIER_DESCRIPTIONS[self.step_cache.runtime.get_execution_tier(step)].format(operation_count)
