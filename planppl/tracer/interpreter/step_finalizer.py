"""The end of a step: spill histories to the tape, normalize the state, and extract its shape."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from math import inf

from planppl.bytecode.instructions import Loop
from planppl.ir.dataflow import IrValue, is_uniform
from planppl.symbolic.expressions import Apply, Scalar, Table, Var, collect_operations, collect_variables
from planppl.symbolic.normal_forms import is_masked_select
from planppl.symbolic.normalization.canonical_order import NORMALIZED_GROUP_SIZES, GaussianOrderNormalizer
from planppl.symbolic.normalization.elimination import eliminate_dead_variables, introduce_sum_variables
from planppl.symbolic.psdd_variables import find_pending_vectors
from planppl.symbolic.substitution import Substitution
from planppl.tracer.core.errors import ProgramError, RuntimeCheck
from planppl.tracer.core.shape_conversion import GeneralizationRule
from planppl.tracer.core.state import CallFrame, ProgramState
from planppl.tracer.core.state_shapes import extract_shape
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.transitions import BoundaryKind, Transition
from planppl.tracer.core.traversal import find_expressions, find_lists
from planppl.tracer.core.values import UNSET, ListValue, Value
from planppl.tracer.history import tape_records
from planppl.tracer.interpreter.accumulators import defer_accumulators
from planppl.tracer.interpreter.unbounded_expressions import sample_unbounded_expressions
from planppl.tracer.interpreter.unrolling import MAX_SHORT_LOOP_ITERATIONS, is_statically_short_loop
from planppl.tracer.operations import psdd_variables
from planppl.tracer.operations.predication import is_streaming
from planppl.tracer.operations.sequences import get_length, is_streamed

# Finite variables, or masked selects, in one expression of an unrolled loop or an inlined recursion. Above
# this, the state is normalized within the step. It trades the size of tables against tracing time.
MAX_UNNORMALIZED_CHOICES = 2


def _is_large_choice(value: Value) -> bool:
    return isinstance(value, (Table, Apply)) and (
        sum(bool(var.domain) for var in value.variables) > MAX_UNNORMALIZED_CHOICES
        or sum(map(is_masked_select, collect_operations([value]))) > MAX_UNNORMALIZED_CHOICES
    )


class StepFinalizer:
    """Ends the step that `trace` records. It must be created at the start of that step."""

    def __init__(self, trace: Trace, state: ProgramState) -> None:
        self.trace = trace
        self.state = state
        self.initial_taped_variables = list(trace.graph.taped_variables)
        self.detached_address = state.globals.get(tape_records.DETACHED_ADDRESS_KEY)
        self.order_normalizer = self.create_order_normalizer()
        self.inherited_variables = set(trace.graph.nodes)  # created by earlier steps
        self.last_live_variable_count = 0  # the size of the graph after the last elimination
        self.has_reloaded_histories = False  # whether this step has reloaded the histories from the tape
        self.start_location = (state.frames[-1], state.frames[-1].paths[0].pc) if state.frames else None
        trace.eliminate_dead_variables = self.eliminate_dead_variables

    def finalize_step(
        self,
        boundary_kind: BoundaryKind = "cut",
        loop: Loop | None = None,
        generalized_registers: Mapping[int, bool] | None = None,
        exports: tuple[IrValue, ...] = (),
        split_candidates: Sequence[float] = (),
        recorded_items: tape_records.SpilledItems | None = None,
    ) -> Transition:
        """End the step and return its transition, which carries `exports` and `split_candidates`.

        At the back edge of `loop`, or given `generalized_registers` at a recursive call or return, the
        literals that may change are generalized to slots so that the shape can recur. `recorded_items`
        have been spilled already.
        """
        trace, state = self.trace, self.state
        spilled_items = list(recorded_items or ())
        if loop and not is_statically_short_loop(trace, state.frames[-1], loop):
            spilled_items += defer_accumulators(trace, loop, self.inherited_variables, self._may_spill)
            sample_unbounded_expressions(trace, state, loop, self.inherited_variables)
        self.run_deferred_checks()
        trace.temporary_roots = []
        psdd_variables.flush_pending_weights(trace, state, boundary_kind)
        rule = self._build_generalization_rule(loop, generalized_registers or {})
        spilled_items += self._spill_histories(loop) if loop else []
        self._normalize_state(introduces_sum_variables=bool(loop or generalized_registers))

        # Decisions are replayed by position, and candidates other than a Boolean's refer to this exact state.
        is_split = boundary_kind == "split"
        must_preserve_state = is_split and (bool(trace.decisions) or split_candidates[:1] != (True,))
        if not must_preserve_state and trace.host.widen_state(trace, state):
            self._normalize_state(introduces_sum_variables=True)
        if loop:
            if self.order_normalizer and not trace.graph.has_indexed_mean:
                rule = rule._replace(dense_groups=self.order_normalizer(self._collect_root_variables()))
            rule = rule._replace(new_variables=trace.graph.nodes.keys() - self.inherited_variables)

        if self.detached_address is not None and not self.has_reloaded_histories:
            state.globals[tape_records.DETACHED_ADDRESS_KEY] = self.detached_address  # a result needs it too
        tape_record = self.write_record(spilled_items)
        may_compact = tape_records.DETACHED_ADDRESS_KEY not in state.globals  # which would free those records
        shape, extractor = extract_shape(trace, state, rule, is_split)
        if boundary_kind in ("split", "expand"):
            shape = shape.with_decisions(*trace.decisions)
        return Transition(
            boundary_kind,
            trace,
            target_shape=shape,
            uniform_values=extractor.uniform_values,
            varying_values=extractor.varying_values,
            exports=exports,
            split_candidates=split_candidates,
            tape_record=tape_record,
            tape_address_slot=shape.tape_address_slot if may_compact else None,
            program_counters=tuple(frame.paths[0].pc for frame in state.frames),
            loop_span_index=loop.span_index if loop else None,
            is_single_use=trace.is_single_use,
        )

    def run_deferred_checks(self) -> None:
        """Run the checks that were waiting for samples, including any that they defer in turn."""
        trace = self.trace
        while trace.deferred_checks:
            deferred_checks, trace.deferred_checks = trace.deferred_checks, []
            for run_check in deferred_checks:
                try:
                    run_check()
                except ProgramError as error:
                    check = RuntimeCheck(trace.alive_mask, trace.span_index, error.message, error.code)
                    trace.add_runtime_check(trace.mask, check, False)

    def _list_active_loops(self) -> list[tuple[CallFrame, Loop]]:
        """Return each running loop with its frame, outermost first."""
        return [(frame, loop) for frame in self.state.frames for loop in frame.get_active_loops()]

    def _build_generalization_rule(
        self, loop: Loop | None, generalized_registers: Mapping[int, bool]
    ) -> GeneralizationRule:
        """Return the rule that selects the registers and lists whose literals become slots."""
        long_loop_entry_times = [
            frame.loop_entered_at.get(active_loop, 0)
            for frame, active_loop in self._list_active_loops()
            if not is_statically_short_loop(self.trace, frame, active_loop)
        ]
        long_loop_entered_at = min(long_loop_entry_times, default=inf)
        if loop is None:
            return GeneralizationRule(
                generalized_registers, 0 if generalized_registers else inf, long_loop_entered_at
            )
        frame = self.state.frames[-1]
        literal_registers = (
            loop.target_registers if is_statically_short_loop(self.trace, frame, loop) else set()
        )
        registers = {
            register: register in loop.conditional_registers
            for register in loop.assigned_registers - literal_registers
        }
        return GeneralizationRule(registers, frame.loop_entered_at.get(loop, 0), long_loop_entered_at)

    # Histories

    def _may_spill(self, loop: Loop) -> bool:
        """Return whether `loop` is the outermost long loop, and the tape can take its values."""
        trace, state = self.trace, self.state
        return (
            trace.settings.spills_histories
            and all(len(frame.paths) == 1 for frame in state.frames)
            and (not state.is_divergent or self.can_diverge_with_history())
            and not is_statically_short_loop(trace, state.frames[-1], loop)
            and all(self.has_few_iterations(frame, outer) for frame, outer in self._list_active_loops()[:-1])
        )

    def _spill_histories(self, loop: Loop) -> tape_records.SpilledItems:
        """Remove and return the old items of the histories of `loop`, if it may spill them."""
        trace, state = self.trace, self.state
        if not self._may_spill(loop):
            return []
        reference_counts = Counter(find_lists(state.iterate_roots()))
        growing_lists = self.find_growing_lists(reference_counts, loop)
        return tape_records.spill_to_tape(trace, state, loop, reference_counts, growing_lists)

    def has_few_iterations(self, frame: CallFrame, loop: Loop) -> bool:
        """Return whether `loop` in `frame` is short, as written or on this data."""
        sequence = (
            UNSET if loop.sequence_register is None else frame.paths[0].registers[loop.sequence_register]
        )
        if sequence is UNSET or is_streamed(sequence):
            return is_statically_short_loop(self.trace, frame, loop)
        trip_count = get_length(self.trace, sequence)
        return is_uniform(trip_count) and bool(
            self.trace.specialize_on(trip_count <= MAX_SHORT_LOOP_ITERATIONS)
        )

    def find_growing_lists(self, lists: Iterable[ListValue], loop: Loop) -> dict[ListValue, int]:
        """Return the window of each of `lists` that `loop` uses as a history, judging by this step."""
        is_full_iteration = self.start_location == (self.state.frames[-1], loop.header_pc)
        return tape_records.find_growing_lists(self.trace, lists, is_full_iteration)

    def write_record(self, items: tape_records.SpilledItems) -> tuple[IrValue, ...]:
        """Return this step's tape record, which holds the spilled `items`. It is empty if none is needed."""
        return tape_records.write_record(self.trace, self.state, self.initial_taped_variables, items)

    def can_diverge_with_history(self) -> bool:
        """Return whether particles may diverge while they have histories on the tape.

        If their lineages prove incompatible, the run restarts without a tape, which a stream does not allow.
        """
        return not is_streaming(self.trace)

    def has_history(self) -> bool:
        """Return whether any live list has items on the tape."""
        return any(items.history_range for items in find_lists(self.state.iterate_roots()))

    # Normalization

    def create_order_normalizer(self) -> GaussianOrderNormalizer | None:
        """Return the normalizer of this step's Gaussians, or None if the graph is too small to need one."""
        graph = self.trace.graph
        is_large = len(graph.nodes) >= NORMALIZED_GROUP_SIZES.start and graph.merges_gaussians
        return GaussianOrderNormalizer(graph, self._collect_root_variables()) if is_large else None

    def _collect_root_variables(self) -> list[Var]:
        """Return the variables of the live values, in the order of traversal."""
        return list(collect_variables(find_expressions(self.state.iterate_roots())))

    def eliminate_dead_variables(self) -> None:
        """Marginalize out the dead variables, if the graph has grown since the last elimination."""
        if len(self.trace.graph.nodes) > self.last_live_variable_count:
            self._run_elimination()

    def _run_elimination(self) -> None:
        graph = self.trace.graph
        # Marginalizing a variable out of a reloaded history would make all of its items dependent.
        if graph.nodes and not self.has_reloaded_histories:
            roots = [
                *find_expressions(self.state.iterate_roots()),
                *self.trace.temporary_roots,
                *self.trace.held_roots,
            ]
            live_variables = collect_variables(map(Substitution(graph.sampled_values), roots))
            eliminate_dead_variables(graph, [*live_variables, *find_pending_vectors(graph.nodes)])
        self.last_live_variable_count = len(graph.nodes)

    def _normalize_state(self, introduces_sum_variables: bool) -> None:
        """Substitute the samples, optionally replace sums by variables, and eliminate dead variables."""
        graph, state = self.trace.graph, self.state
        state.rewrite_values(Substitution(graph.sampled_values))
        if introduces_sum_variables:
            replacements = introduce_sum_variables(graph, find_expressions(state.iterate_roots()))

            def replace_sum(scalar: Scalar) -> Scalar:
                return scalar if isinstance(scalar, (int, float)) else replacements.get(scalar, scalar)

            if replacements:
                state.rewrite_values(replace_sum)
        self._run_elimination()

    def normalize_large_choices(self, values: Iterable[Value]) -> None:
        """Normalize the state if any of `values` is a choice among many cases.

        The checker ends a step where a run may unroll, so the run must keep its choices equally small.
        """
        if any(map(_is_large_choice, values)):
            self._normalize_state(introduces_sum_variables=True)
