"""The widening operator, which makes the fixpoint iteration terminate.

At each step boundary, `Widener.widen_state` over-approximates the parts of a state that can grow without
bound: the call stack, the lists, and the edges among Gaussians. That can add forced samples, but it cannot
remove one. `join.join_states` bounds the scalars and the rest of the graph.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Iterator

from planppl.bytecode.constants import CompoundValue
from planppl.checker.domain.list_summaries import (
    merge_sibling_lists,
    summarize_list,
    widen_to_abstract_vector,
)
from planppl.checker.domain.stack_folding import fold_recursion
from planppl.ir.dataflow import is_literal
from planppl.symbolic.abstract_values import TopE, UnkD
from planppl.symbolic.expressions import Apply, SymbolicOpcode, collect_variables
from planppl.symbolic.normalization.canonical_order import find_linear_gaussian_groups
from planppl.tracer.core.errors import AnalysisAborted
from planppl.tracer.core.signals import RestartRun
from planppl.tracer.core.state import CallFrame, ProgramState
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.traversal import find_expressions, find_lists
from planppl.tracer.core.type_checks import has_spilled_items, has_unknown_width, is_list
from planppl.tracer.core.values import SUMMARY_LIST, Function, ListValue, Value
from planppl.tracer.interpreter.unrolling import is_statically_short_loop

# These thresholds trade precision for speed.
WIDENING_DELAY = 8  # shapes at one program point before its states are widened and joined
MIN_LENGTHS_TO_SUMMARIZE = 3  # distinct lengths of a list at one program point before it is summarized
MIN_SHAPES_TO_DROP_GAUSSIAN_EDGES = 2  # shapes at one program point
DELAY_PER_RECURSIVE_FRAME = 3  # shapes of the widening delay for each recursive frame that stays unfolded
MAX_GROWING_CLOSURE_DEPTH = 2  # functions in a chain of captures that may still lengthen after the delay

_UNKNOWN_LENGTH = -1  # recorded as the length of a `SUMMARY_LIST`


class Widener:
    """Widens states according to the history of their program points.

    The caller increments `shape_counts` and `skeleton_counts`, since only it knows which shapes are new.
    """

    def __init__(self, widening_delay: int, merges_nested_lists: bool) -> None:
        """If `merges_nested_lists`, nested growing lists become `SUMMARY_LIST`s right after the delay."""
        self.widening_delay = widening_delay
        self.merges_nested_lists = merges_nested_lists
        self.program_point: Hashable = None  # of the last state
        self.has_lost_precision = False  # in the last state
        self.shape_counts: Counter[Hashable] = Counter()  # by program point
        self.skeleton_counts: Counter[Hashable] = Counter()  # by program point; see `DecomposedState`
        self._closure_depths: Counter[Hashable] = Counter()  # the greatest so far, by program point
        self._list_lengths: dict[Hashable, set[int]] = {}  # by program point and access path

    @property
    def is_past_widening_delay(self) -> bool:
        """Whether the program point of the last state has had at least `widening_delay` shapes."""
        return self.shape_counts[self.program_point] >= self.widening_delay

    def widen_state(self, trace: Trace, state: ProgramState) -> bool:
        """Widen `state` and the graph of `trace` in place, and return whether that lost precision."""
        max_recursion_depth = self.widening_delay // DELAY_PER_RECURSIVE_FRAME
        self.has_lost_precision = fold_recursion(trace, state, max_recursion_depth)
        self.program_point = tuple(_get_program_point(trace, frame) for frame in state.frames)
        self._check_closure_depth(trace, state)
        length_counts = dict(self._record_list_lengths(state))
        if self.shape_counts[self.program_point] >= MIN_SHAPES_TO_DROP_GAUSSIAN_EDGES:
            _drop_gaussian_edges(trace)
        for array in [value for value in length_counts if value.is_array]:
            if self._should_summarize(length_counts.pop(array)):
                self.has_lost_precision |= widen_to_abstract_vector(trace, array)
        if self._widen_lists(trace, length_counts):
            _move_dirichlets_to_front(trace, state)
            self.has_lost_precision = True
        return self.has_lost_precision

    def _check_closure_depth(self, trace: Trace, state: ProgramState) -> None:
        """Abort the analysis if closures nest deeper after the delay, since nothing summarizes them."""
        depth = max(map(_measure_closure_depth, state.iterate_roots()))
        if depth > self._closure_depths[self.program_point]:
            if self.is_past_widening_delay and depth > MAX_GROWING_CLOSURE_DEPTH:
                raise AnalysisAborted(TopE(trace.span_index))
            self._closure_depths[self.program_point] = depth

    def _should_summarize(self, length_count: int) -> bool:
        return self.is_past_widening_delay and length_count >= MIN_LENGTHS_TO_SUMMARIZE

    def _widen_lists(self, trace: Trace, length_counts: dict[ListValue, int]) -> bool:
        """Summarize the keys of `length_counts` that keep growing, and return whether there are any."""
        lists_to_merge = self._select_lists_to_merge(length_counts) if self.is_past_widening_delay else []
        growing_lists = [
            value
            for value, length_count in length_counts.items()
            if value.summary_elements or self._should_summarize(length_count)
        ]
        lists_to_summarize = list(dict.fromkeys(growing_lists + lists_to_merge))
        if any(map(has_spilled_items, lists_to_summarize)):
            # No summary element stands for the items on the tape.
            raise RestartRun(trace.settings._replace(spills_histories=False))
        merge_sibling_lists(trace, lists_to_merge, lists_to_summarize)
        for value in lists_to_summarize:
            summarize_list(trace, value, joins_elements=self.is_past_widening_delay)
        return bool(lists_to_summarize)

    def _select_lists_to_merge(self, varying_lists: Collection[ListValue]) -> list[ListValue]:
        """Return the `varying_lists` that must become `SUMMARY_LIST`s.

        Nested lists have too many skeletons unless each stands for all of its siblings.
        """
        if self.skeleton_counts[self.program_point] >= self.widening_delay:
            return list(varying_lists)
        if not self.merges_nested_lists:
            return []
        selected_lists: list[ListValue] = []
        for outer_list in varying_lists:
            reachable_lists = [value for value in find_lists([outer_list]) if value in varying_lists]
            if len(reachable_lists) > 1:
                selected_lists += reachable_lists
        return selected_lists

    def _record_list_lengths(self, state: ProgramState) -> Iterator[tuple[ListValue, int]]:
        """Record the length of each live list, and yield each whose length varies, with its count of lengths.

        Across states, a list is identified by its access path from a global or a register.
        """
        pending: list[tuple[Hashable, Value]] = [*state.globals.items()]
        for depth, frame in enumerate(state.frames):
            for path in frame.paths:
                pending += [((depth, register), value) for register, value in frame.get_live_values(path)]
        visited: set[ListValue] = set()
        while pending:
            access_path, value = pending.pop()
            if isinstance(value, tuple):
                pending += [((access_path, index), item) for index, item in enumerate(value)]
            elif isinstance(value, CompoundValue):
                pending.append((access_path, value.components))
            elif isinstance(value, ListValue) and value not in visited:
                visited.add(value)
                if value.keys is not None:
                    pending.append((access_path, tuple(value.items)))
                    continue
                lengths = self._list_lengths.setdefault((self.program_point, access_path), set())
                lengths.add(_UNKNOWN_LENGTH if value.abstraction_kind == SUMMARY_LIST else len(value.items))
                if value.summary_elements or (len(lengths) > 1 and not _is_fixed_vector(value)):
                    yield value, len(lengths)
                if is_list(value):
                    pending += [
                        ((access_path, None), item) for item in (*value.items, *value.summary_elements)
                    ]


def _measure_closure_depth(value: Value) -> int:
    """Return the length of the longest chain of functions from `value`, each captured by the one before."""
    return (
        1 + max(map(_measure_closure_depth, value.components), default=0)
        if isinstance(value, Function)
        else 0
    )


def _is_fixed_vector(value: ListValue) -> bool:
    """Return whether `value` is an abstract vector or a Dirichlet variable: ordered, never growing."""
    if has_unknown_width(value):
        return True
    return bool(value.items) and all(
        isinstance(item, Apply) and item.opcode == SymbolicOpcode.ITEM and item.args[1] == index
        for index, item in enumerate(value.items)
    )


def _get_program_point(trace: Trace, frame: CallFrame) -> Hashable:
    """Return the function and pc of `frame`, with the index of each short loop, which is thus unrolled."""
    path = frame.paths[0]
    loop_indices = [
        path.registers[loop.index_register or 0]
        for loop in frame.get_active_loops()
        if is_statically_short_loop(trace, frame, loop)
    ]
    return frame.function.key, path.pc, *loop_indices


def _drop_gaussian_edges(trace: Trace) -> None:
    """Put an `UnkD` in place of each node of a linear-Gaussian component, where every swap succeeds."""
    nodes = trace.graph.nodes
    linear_gaussians = {*group for group in find_linear_gaussian_groups(trace.graph)}
    for var in nodes:
        if var in linear_gaussians and not is_literal(nodes[var].params[1], 0):
            nodes[var] = UnkD("Gaussian", trace.make_unknown(False), trace.make_unknown(False))


def _move_dirichlets_to_front(trace: Trace, state: ProgramState) -> None:
    """Order the `symbolic` Dirichlet roots first, by use, so that a join aligns all the items of each."""
    graph = trace.graph
    dirichlet_roots = [
        var
        for var in collect_variables(find_expressions(state.iterate_roots()))
        if graph.is_annotated_symbolic(var)
        and graph.nodes[var].family_name == "Dirichlet"
        and not graph.nodes[var].parents
    ]
    graph.move_to_front(dirichlet_roots)
