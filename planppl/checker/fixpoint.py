"""The fixpoint iteration, which computes the abstract states that a program can reach on any data.

An abstract state is a `StateShape`, and the transfer function traces one step from it. A worklist holds the
states that have not been traced. After the widening delay, the states at a program point are widened and
joined (see `planppl.checker.domain`). Work is counted in units of the time of one bytecode instruction.
"""

from collections import Counter, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from planppl.bytecode.program import BytecodeProgram
from planppl.checker.abstract_host import AbstractHost
from planppl.checker.abstract_interpreter import AbstractInterpreter
from planppl.checker.domain.widening import Widener
from planppl.diagnostics import NO_SPAN
from planppl.ir.dataflow import IrNode
from planppl.support.watchdog import ResourceLimitExceeded, limit_resources
from planppl.symbolic.abstract_values import TopD, TopE, join_tops
from planppl.symbolic.expressions import SampledValue
from planppl.symbolic.graph import SampleEvent
from planppl.symbolic.normalization.shape_types import VariableShape
from planppl.tracer.core.detached_values import (
    NestedResult,
    NestingTooDeep,
    describe_nested_failure,
    limit_nesting_depth,
)
from planppl.tracer.core.errors import AnalysisAborted, RuntimeCheck
from planppl.tracer.core.settings import TraceSettings
from planppl.tracer.core.signals import EndStep, RestartRun
from planppl.tracer.core.state import ProgramState
from planppl.tracer.core.state_shapes import StateShape
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.transitions import BatchShape, Transition
from planppl.tracer.core.value_shapes import ValueShape
from planppl.tracer.interpreter.calls import ModelArguments
from planppl.tracer.interpreter.nested_inference import ZERO_EVIDENCE_MESSAGE, make_nested_settings
lazy from planppl.checker.domain.join import DecomposedState, join_states
lazy from planppl.checker.nested_posteriors import find_possible_posteriors

# Widened states revisit code, so they have a smaller work limit, which grows with the size of the program.
MAX_WIDENED_WORK = 100_000  # work units
WIDENED_WORK_PER_INSTRUCTION = 100  # additional work units
# States at one point that bypass widening, above which their work counts toward that smaller limit.
MAX_SPLITS_PER_POINT = 256
# Paths through one step, from which it ends before a non-Boolean decision, so that they do not multiply.
MAX_PATHS_PER_STEP = 12
# Hoisted cases times variables, which is about a second of tracing when the data select among many unknowns.
MAX_PREFIX_HOIST_WORK = 20_000
# One instruction on large tables or matrices may cost thousands of work units, so these limits apply too.
MAX_PROOF_SECONDS = 30.0  # of CPU time
MIN_ANALYSIS_SECONDS = 5.0  # the same, if the analysis proves no annotation and has counted little work
SECONDS_PER_WORK_UNIT = 1e-4  # about five times the typical cost
MAX_ANALYSIS_BYTES = 600 << 20


class ForcedSample(NamedTuple):
    """A sample that the engine took although the plan did not request it."""

    event: SampleEvent
    span_index: int  # of the instruction that forced it
    trace: Trace
    is_after_widening: bool
    discovery_index: int = 0  # increases in the order of discovery

    @property
    def is_certain(self) -> bool:
        """Whether it is independent of any loss of precision."""
        return not (self.is_after_widening or (self.event.refusal and self.event.refusal.is_imprecise))


class Conflict(NamedTuple):
    """The sites of a variable that a refused swap forced to be sampled, and those of the alternatives."""

    sampled_sites: frozenset[int]
    blocking_sites: frozenset[frozenset[int]]  # for each blocking variable that is not finite


class AnalysisLimits(NamedTuple):
    """The precision and the work limit of one `FixpointAnalysis`."""

    widening_delay: int  # shapes at one program point
    max_work: int  # work units
    stop_at_first_violation: bool
    assumes_forest: bool  # see `AbstractGraph`
    merges_nested_lists: bool = True  # see `Widener`
    distinguishes_sites: bool = True  # among the `symbolic` ones, which is needed to report which fail
    max_checkpoint_count: int | None = None  # on one path; with a limit, the analysis proves nothing


class WorklistItem(NamedTuple):
    """An abstract state whose successors have not been computed."""

    shape: StateShape | None  # None for the initial state
    is_widened: bool = False  # whether it or a predecessor lost precision
    is_joined: bool = False  # whether it or a predecessor is the result of a join
    is_past_widening_delay: bool = False
    program_counters: tuple[int, ...] = ()
    checkpoint_count: int = 0  # on the path that reached it


class FixpointAnalysis(AbstractHost):
    """An over-approximation of every run of a program, which the constructor computes.

    It is also the tracer's host, so the tracer calls it to decide unknown values and to widen states.
    """

    def __init__(
        self,
        bytecode: BytecodeProgram,
        settings: TraceSettings,
        arguments: ModelArguments,
        limits: AnalysisLimits,
        outer: FixpointAnalysis | None = None,
    ) -> None:
        """`outer` is the analysis of the enclosing model, if this one is of a nested `infer`."""
        super().__init__(arguments, limits.assumes_forest)
        self.bytecode = bytecode
        self.settings = settings
        self.limits = limits
        self.symbolic_sites = sorted(
            site for site, annotation in settings.plan.items() if annotation == "symbolic"
        )

        # The results.
        self.sampled_sites: set[int] = set()
        self.has_samples = False
        self.has_costly_steps = False  # whether the cost of its steps aborted the analysis
        self.has_samples_without_site = False  # as a call of `sample` through an alias has none
        self.marginalized_sites: set[int] = set()
        self.forced_samples: dict[int, dict[Hashable, ForcedSample]] = {}  # by site, the first of each cause
        self.site_depths: dict[int, int] = {}  # of the time-varying sites; see `AbstractInterpreter`
        self.conflicts: set[Conflict] = set()  # of the forced samples that are certain
        self.top: TopE | TopD | None = None  # the join of the top elements that have been reached
        self.runtime_checks: dict[int, RuntimeCheck] = {}  # by span, those that fail in all running particles
        self.executed_spans: set[int] = set()  # of the instructions that have run without an error
        self.work_used = 0
        self._at_risk_sites: set[int] = set()  # may be sampled in an execution that samples fewer others
        self._finished_shapes: dict[BatchShape, None] = {}
        self._has_abstract_vector = False  # if so, narrower data may force fewer samples than the analysis

        # Nested models. All the analyses of one program share these.
        self._nested_results: dict[ValueShape, NestedResult] = outer._nested_results if outer else {}
        self._active_nested_calls: list[ValueShape] = outer._active_nested_calls if outer else []

        # The worklist. Exact states go first. A join replaces the pending state that it subsumes.
        self._exact_worklist: deque[WorklistItem] = deque([WorklistItem(None)])
        self._widened_worklist: dict[Hashable, WorklistItem] = {}
        self._visited_shapes: set[StateShape] = set()
        self._joined_states: dict[Hashable, DecomposedState] = {}  # by program point and skeleton
        self._split_counts: Counter[Hashable] = Counter()  # by program counters
        self._widener = Widener(limits.widening_delay, limits.merges_nested_lists)
        self._remaining_widened_work = MAX_WIDENED_WORK + WIDENED_WORK_PER_INSTRUCTION * len(bytecode.spans)

        # The path through the step that is being traced. Decisions beyond the prefix take their first option.
        self._interpreter: AbstractInterpreter
        self._decision_prefix: list[int] = []  # the index of the option for each decision
        self._option_counts: list[int] = []  # for each decision so far

        if outer is None:
            self._iterate_within_resource_limits()
        else:
            self._iterate_to_fixpoint()

    @property
    def is_aborted(self) -> bool:
        """Whether the analysis reached `TopE`, so that it has not covered every execution."""
        return isinstance(self.top, TopE)

    @property
    def always_fails(self) -> bool:
        """Whether every input ends in an error."""
        return bool(self.runtime_checks) and not self._finished_shapes and not self.is_aborted

    @property
    def violations(self) -> dict[int, list[ForcedSample]]:
        """The forced samples of each `symbolic` site that has any."""
        return {
            site: list(self.forced_samples[site].values())
            for site in self.symbolic_sites
            if site in self.forced_samples
        }

    @property
    def unproved_sites(self) -> list[int]:
        """The `symbolic` sites that have no violation, but for which `top` may hide one."""
        match self.top:
            case None:
                return []
            case TopD():
                affected_sites = [site for site in self.symbolic_sites if site in self._at_risk_sites]
            case TopE():
                affected_sites = self.symbolic_sites
        return [site for site in affected_sites if site not in self.forced_samples]

    @property
    def is_plan_proved(self) -> bool:
        """Whether no run samples a `symbolic` variable."""
        return not (self.violations or self.unproved_sites)

    @property
    def is_conclusive(self) -> bool:
        """Whether a longer widening delay would leave the rejection unchanged."""
        has_exact_violation = [
            any(not sample.is_after_widening for sample in samples) for samples in self.violations.values()
        ]
        if self.limits.stop_at_first_violation:
            return any(has_exact_violation)
        return all(has_exact_violation) and not self.unproved_sites

    def decide_value(self, number: IrNode, options: Sequence[float]) -> float:
        """Return the one of `options` that the current path takes for the unknown `number`."""
        interpreter = self._interpreter
        can_end_step = interpreter.instruction_count > 1 and not interpreter.trace.decisions
        if can_end_step and not number.is_boolean and prod(self._option_counts) >= MAX_PATHS_PER_STEP:
            raise EndStep
        depth = len(self._option_counts)
        self._option_counts.append(len(options))
        return options[self._decision_prefix[depth] if depth < len(self._decision_prefix) else 0]

    def widen_state(self, trace: Trace, state: ProgramState) -> bool:
        """Widen `state` in place, and return whether that lost precision."""
        return self._widener.widen_state(trace, state)

    def infer_nested(self, trace: Trace, call: ValueShape) -> NestedResult:
        """Return the possible posteriors of `call`, from an analysis of its model that this one absorbs."""
        if call not in self._nested_results:
            settings = make_nested_settings(self.settings)._replace(nested_call=call)
            limits = self.limits._replace(
                max_work=self.limits.max_work - self.work_used, max_checkpoint_count=None
            )
            try:
                with limit_nesting_depth(self._active_nested_calls, call):
                    nested = FixpointAnalysis(self.bytecode, settings, {}, limits, self)
            except NestingTooDeep:
                raise AnalysisAborted(TopE(trace.span_index)) from None
            except RestartRun as restart:
                changed = restart.settings
                raise RestartRun(changed._replace(engine=self.settings.engine, nested_call=None)) from None
            self._absorb_analysis(nested)
            self._nested_results[call] = nested._build_nested_result()
        return self._nested_results[call]

    def _absorb_analysis(self, nested: FixpointAnalysis) -> None:
        """Add the results of `nested`. Raise `AnalysisAborted` if it has not covered every execution."""
        self.work_used += nested.work_used
        self.sampled_sites |= nested.sampled_sites
        self.marginalized_sites |= nested.marginalized_sites
        self.site_depths |= nested.site_depths
        self.conflicts |= nested.conflicts
        self.executed_spans |= nested.executed_spans
        self._at_risk_sites |= nested._at_risk_sites
        for site, samples in nested.forced_samples.items():
            self.forced_samples.setdefault(site, {}).update(samples)
        if isinstance(nested.top, TopE):
            raise AnalysisAborted(nested.top)
        self.top = join_tops(self.top, nested.top) if nested.top else self.top

    def _build_nested_result(self) -> NestedResult:
        shapes = [shape for shape in self._finished_shapes if isinstance(shape, StateShape)]
        if not shapes:
            span_index, check = min(self.runtime_checks.items(), default=(NO_SPAN, None))
            if check is None:
                return NestedResult((), error_message=ZERO_EVIDENCE_MESSAGE)
            return describe_nested_failure(check.code, check.message, self.bytecode.spans[span_index])
        may_be_estimated = self.has_samples or self._has_abstract_vector
        posteriors = find_possible_posteriors(self._create_trace, shapes, may_be_estimated)
        return NestedResult(posteriors, frozenset(self.sampled_sites) if self.has_samples else None)

    def _has_exceeded_work_limit(self) -> bool:
        return self.work_used > self.limits.max_work or self._remaining_widened_work < 0

    def _should_stop(self) -> bool:
        if self._has_exceeded_work_limit():
            return True
        return self.limits.stop_at_first_violation and not self.is_plan_proved

    def _create_trace(self) -> Trace:
        return Trace(self.bytecode, self.settings, self)

    def _compute_max_seconds(self) -> float:
        """Return the limit on CPU time. It grows with the work, so that a slow machine seldom meets it."""
        if self.symbolic_sites and self.limits.max_checkpoint_count is None:
            return MAX_PROOF_SECONDS
        return min(max(MIN_ANALYSIS_SECONDS, SECONDS_PER_WORK_UNIT * self.work_used), MAX_PROOF_SECONDS)

    def _iterate_within_resource_limits(self) -> None:
        """Iterate, and abort if instructions take far more time or memory than their work units estimate."""
        try:
            with limit_resources(self._compute_max_seconds, MAX_ANALYSIS_BYTES):
                self._iterate_to_fixpoint()
        except ResourceLimitExceeded:
            # The attributes of a trace are cleared once its transition is recorded.
            self.top = join_tops(self.top, TopE(vars(self._interpreter.trace).get("span_index", NO_SPAN)))
            self.work_used = max(self.work_used, self.limits.max_work)
            self.has_costly_steps = True

    def _iterate_to_fixpoint(self) -> None:
        while (self._exact_worklist or self._widened_worklist) and not self._should_stop():
            item = self._pop_item()
            for transition in self._trace_transitions(item):
                for shape in map(self._merge_symbolic_sites, _get_successor_shapes(transition)):
                    if shape not in self._visited_shapes:
                        self._visited_shapes.add(shape)
                        self._schedule_shape(item, shape, transition)

    def _pop_item(self) -> WorklistItem:
        """Remove and return the next item. Widened ones go in program order, so joins see all inputs."""
        if self._exact_worklist:
            return self._exact_worklist.popleft()
        worklist = self._widened_worklist
        return worklist.pop(min(worklist, key=lambda key: worklist[key].program_counters))

    def _merge_symbolic_sites(self, shape: StateShape) -> StateShape:
        """Return `shape` with the first `symbolic` site in place of each, unless they are distinguished."""
        if self.limits.distinguishes_sites:
            return shape
        plan = self.settings.plan
        first_site = self.symbolic_sites[0]
        variables = []
        for sites, domain, is_summary in shape.variables:
            merged_sites = {first_site if plan.get(site) == "symbolic" else site for site in sites}
            variables.append(VariableShape(tuple(sorted(merged_sites)), domain, is_summary))
        return replace(shape, variables=tuple(variables))

    def _schedule_shape(self, predecessor: WorklistItem, shape: StateShape, transition: Transition) -> None:
        """Add `shape`, which `transition` reaches from `predecessor`, to a worklist or to a join."""
        widener = self._widener
        program_counters = transition.program_counters
        is_widened = predecessor.is_widened
        if widener.program_point is None:  # the step ended without a call of `widen_state`
            self._split_counts[program_counters] += 1
            is_past_delay = self._split_counts[program_counters] > MAX_SPLITS_PER_POINT
        else:
            is_widened = is_widened or widener.has_lost_precision
            is_past_delay = widener.is_past_widening_delay
            widener.shape_counts[widener.program_point] += 1
        checkpoint_count = predecessor.checkpoint_count + (transition.boundary_kind == "checkpoint")
        if checkpoint_count == self.limits.max_checkpoint_count:
            return
        item = WorklistItem(
            shape, is_widened, predecessor.is_joined, is_past_delay, program_counters, checkpoint_count
        )
        if is_past_delay and transition.boundary_kind != "split":
            self._join_shape(item, shape)
        elif is_widened:
            self._widened_worklist[shape] = item
        else:
            self._exact_worklist.append(item)

    def _join_shape(self, item: WorklistItem, shape: StateShape) -> None:
        """Join `shape` into the state for its program point and skeleton, and schedule that if it changed."""
        program_point = self._widener.program_point
        new_state = DecomposedState(self._create_trace, shape)
        key = program_point, new_state.skeleton
        old_state = self._joined_states.get(key)
        if old_state is None:
            self._widener.skeleton_counts[program_point] += 1
        else:
            joined_shape = join_states(self._create_trace(), old_state, new_state)
            self._remaining_widened_work -= _estimate_join_work(old_state)
            if joined_shape == old_state.shape:
                return
            new_state = DecomposedState(self._create_trace, joined_shape)
            item = item._replace(shape=joined_shape, is_joined=True)
        self._joined_states[key] = new_state
        self._widened_worklist[key] = item._replace(is_widened=True)

    def _trace_transitions(self, item: WorklistItem) -> Iterator[Transition]:
        """Yield a transition from `item` for each combination of the step's decisions, depth first."""
        pending_prefixes: list[list[int]] = [[]]
        while pending_prefixes and not self._should_stop():
            prefix = pending_prefixes.pop()
            transition = self._trace_path(item, prefix)
            self._record_transition(transition, item)
            for depth in range(len(prefix), len(self._option_counts)):
                padded_prefix = prefix + [0] * (depth - len(prefix))
                pending_prefixes += [
                    [*padded_prefix, index] for index in range(1, self._option_counts[depth])
                ]
            yield transition
            trace = transition.trace
            if self._has_exceeded_work_limit():
                self.top = join_tops(self.top, TopE(trace.span_index))
            if not any(event.refusal for event, _ in trace.draws):
                # No diagnostic needs the trace, so break its reference cycles.
                trace.builder.interned_nodes.clear()
                vars(trace).clear()

    def record_sample(self, trace: Trace, event: SampleEvent, value: SampledValue) -> None:
        """Abort a prefix analysis in which each sample repeats a hoist with many cases on a large graph."""
        is_prefix = self.limits.max_checkpoint_count is not None
        if is_prefix and trace.graph.case_count * len(trace.graph.nodes) > MAX_PREFIX_HOIST_WORK:
            self.has_costly_steps = True
            raise AnalysisAborted(TopE(trace.span_index))

    def _trace_path(self, item: WorklistItem, decision_prefix: list[int]) -> Transition:
        """Return the transition from `item` whose first decisions are `decision_prefix`; add its work."""
        self._decision_prefix = decision_prefix
        self._option_counts = []
        self._widener.program_point = None
        trace = self._create_trace()
        interpreter = self._interpreter = AbstractInterpreter(trace, item.shape, self.limits.max_work)
        try:
            transition = interpreter.trace_step()
        except AnalysisAborted as abort:
            transition = Transition("failed", trace)
            self.top = join_tops(self.top, abort.top)
        work = _estimate_step_work(interpreter, transition)
        self.work_used += work
        if item.is_past_widening_delay or item.is_widened:
            self._remaining_widened_work -= work
        self.executed_spans |= interpreter.executed_spans
        for site, depth in interpreter.site_depths.items():
            self.site_depths[site] = max(depth, self.site_depths.get(site, 0))
        return transition

    def _record_transition(self, transition: Transition, item: WorklistItem) -> None:
        """Add the samples and the errors of `transition`, which starts from `item`, to the results."""
        trace = transition.trace
        self.marginalized_sites |= transition.marginalized_sites
        self._at_risk_sites |= trace.graph.at_risk_sites
        self.has_samples |= bool(trace.draws)
        self.has_samples_without_site |= any(not event.sites for event, _ in trace.draws)
        self._has_abstract_vector |= trace.has_abstract_vector
        may_be_spurious = item.is_joined or (self._has_abstract_vector and bool(self._at_risk_sites))
        for event_index, (event, span_index) in enumerate(trace.draws):
            self.sampled_sites |= event.sites
            if event.refusal is None:
                continue
            if may_be_spurious:
                self.top = join_tops(self.top, TopD(span_index))
            sample = ForcedSample(event, span_index, trace, item.is_widened, self.work_used + event_index)
            cause_key = span_index, event.refusal.span_index, event.refusal.cause
            for site in event.sites:
                self.forced_samples.setdefault(site, {}).setdefault(cause_key, sample)
            if sample.is_certain:
                blocking_sites = (var.sites for var in event.refusal.blocking_variables if not var.domain)
                self.conflicts.add(Conflict(event.sites, frozenset(blocking_sites)))
        if transition.boundary_kind == "finished":
            self._finished_shapes[transition.target_shape] = None
        if item.is_widened and any(check.code == "bad-infer" for check in trace.runtime_checks):
            self.top = join_tops(self.top, TopE(trace.span_index))  # a run may have valid arguments there
        if not item.is_widened:
            for check in trace.runtime_checks:
                if check.span_index != NO_SPAN:
                    self.runtime_checks.setdefault(check.span_index, check)


# The coefficients of these two estimates are empirical running times, in work units.


def _estimate_step_work(interpreter: AbstractInterpreter, transition: Transition) -> int:
    trace = transition.trace
    slot_count = len(transition.uniform_values) + len(transition.varying_values)
    state_size = slot_count + 4 * (len(trace.graph.nodes) + len(interpreter.state.frames))
    ir_node_count = len(trace.builder.interned_nodes)
    return 20 + interpreter.instruction_count + ir_node_count // 4 + state_size + 20 * trace.graph.case_count


def _estimate_join_work(state: DecomposedState) -> int:
    return 40 + 4 * len(state.scalars) + 10 * len(state.nodes)


def _get_successor_shapes(transition: Transition) -> list[StateShape]:
    """Return the abstract states in which `transition` may end: one for each outcome, if it is a split."""
    shape = transition.target_shape
    if not isinstance(shape, StateShape) or transition.boundary_kind == "finished":
        return []
    if transition.boundary_kind == "split":
        return [shape.with_decisions(*shape.decisions, outcome) for outcome in transition.split_candidates]
    return [shape]
