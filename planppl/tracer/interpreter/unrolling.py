"""The policy for unrolling loops and inlining recursion within a step.

The alternative is a step boundary. Its cost is proportional to the size of the state, and it pays off only if
the shape recurs.
"""

from math import inf
from typing import NamedTuple

from planppl.bytecode.instructions import Loop
from planppl.ir.dataflow import IrNode, IrValue, is_uniform
from planppl.symbolic.expressions import collect_variables, get_number, is_number
from planppl.tracer.core.signals import EndStep
from planppl.tracer.core.state import CallFrame, ProgramState
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.traversal import find_expressions
from planppl.tracer.core.type_checks import is_list
from planppl.tracer.core.values import UNSET, Cell, Value, View
from planppl.tracer.core.views import EnumerateView, FixedView, RangeView, ZipView
from planppl.tracer.history.references import LONG_TAPE_KEY
from planppl.tracer.operations.sequences import find_capacity, get_length, is_streamed
from planppl.tracer.primitives.guided_sampling import ConcreteTrace
lazy from planppl.tracer.primitives.large_gaussians import check_matrix_rows

# Decisions in one step. The limit keeps the number of steps from one shape small.
MAX_DECISIONS_PER_STEP = 3
MAX_INLINED_DECISIONS = 8  # the same in an inlined `infer`, which cannot end the step
# Dead variables that cannot be eliminated. Above this, the shape of a loop is not expected to recur.
MAX_DEAD_VARIABLES = 32

# The remaining limits trade the size of a step against the number of step boundaries.
# Iterations of a loop, as written, that keeps a literal counter.
MAX_SHORT_LOOP_ITERATIONS = 64
# Instructions in one step, after which no loop is unrolled and no recursion is inlined.
MAX_UNROLLED_INSTRUCTIONS = 300_000
# Iterations of an unrolled inner loop whose length comes from the data.
MAX_UNROLLED_DATA_ITERATIONS = 256
# The same for a loop over a range that uses no list. It only repeats its body, and each length is a new step.
MAX_UNROLLED_RANGE_ITERATIONS = 16
# The same for a row of what may be a covariance.
MAX_UNROLLED_MATRIX_COLUMNS = 2048
# Instructions in all the rows of such a matrix, above which each row is a step, and is spilled to the tape.
MAX_UNROLLED_MATRIX_INSTRUCTIONS = 60_000
# Iterations of an unrolled loop that samples.
MAX_UNROLLED_SAMPLE_ITERATIONS = 512
# Slots of a padded list over which a loop is unrolled. A masked append in each iteration costs their square.
MAX_UNROLLED_SLOTS = 32


def _find_source_sequences(sequence: Value) -> list[Value]:
    """Return the sequences that a loop over `sequence` reads, through `zip` and `enumerate`."""
    if isinstance(sequence, ZipView):
        return [source for component in sequence.components for source in _find_source_sequences(component)]
    if isinstance(sequence, EnumerateView):
        return _find_source_sequences(sequence.components[0])
    return [sequence]


def _specialize_length(trace: Trace, sequence: Value) -> Value:
    """Return `sequence` with each uniform length as a literal. A list is unchanged, since it may grow."""
    match sequence:
        case ZipView():
            return ZipView(*(_specialize_length(trace, source) for source in sequence.components))
        case EnumerateView(components=(source, start)):
            return EnumerateView(_specialize_length(trace, source), start)
        case Cell() | View():
            length = get_length(trace, sequence)
            if isinstance(length, IrNode) and length.is_uniform:
                return FixedView(trace.specialize_on_integer(length, ()), sequence)
    return sequence


def get_static_trip_count(trace: Trace, frame: CallFrame, loop: Loop) -> int | None:
    """Return the number of iterations of `loop` in `frame`, or None unless literals determine it."""
    if loop.sequence_register is None or loop.index_register is None:
        return None
    registers = frame.paths[0].registers
    if not isinstance(registers[loop.index_register], int):
        return None
    sequence = registers[loop.sequence_register]
    if sequence is UNSET or is_streamed(sequence) or Cell in map(type, _find_source_sequences(sequence)):
        return None
    trip_count = get_length(trace, sequence)
    return None if isinstance(trip_count, IrNode) else int(trip_count)


def is_statically_short_loop(trace: Trace, frame: CallFrame, loop: Loop) -> bool:
    """Return whether `loop` in `frame` has a literal trip count of at most `MAX_SHORT_LOOP_ITERATIONS`."""
    trip_count = get_static_trip_count(trace, frame, loop)
    return trip_count is not None and trip_count <= MAX_SHORT_LOOP_ITERATIONS


def is_long_sequence(trace: Trace, value: Value) -> bool:
    """Return whether `value` is an indexable sequence, with a uniform length that may be large."""
    if not (isinstance(value, (Cell, View, tuple)) or is_list(value)) or is_streamed(value):
        return False
    length = get_length(trace, value)
    return length.is_uniform if isinstance(length, IrNode) else length > MAX_SHORT_LOOP_ITERATIONS


class _IterationStart(NamedTuple):
    """The circumstances of the test that began a loop's current iteration."""

    has_literal_test: bool
    branch_guard_count: int  # before the test


# An iteration that began in an earlier step counts as having made a decision.
_EARLIER_ITERATION_START = _IterationStart(has_literal_test=False, branch_guard_count=-1)


class LoopUnroller:
    """Decides whether the step that `trace` records continues past a back edge, a call or a test."""

    def __init__(self, trace: Trace, state: ProgramState) -> None:
        self.trace = trace
        self.state = state
        self._iteration_starts: dict[Loop, _IterationStart] = {}
        self._back_edge_counts: dict[Loop, int] = {}  # the instruction count at the latest back edge

    def _is_executed_once(self) -> bool:
        """Return whether a run reaches the current instruction only once."""
        return isinstance(self.trace, ConcreteTrace) and not (
            self.state.is_divergent or self.state.get_active_loops()
        )

    def _should_unroll_fully(self, loop: Loop) -> bool:
        """Return whether to run all of `loop` in this step, which is single-use, without checkpoints.

        Such a step may hold entire histories, which make a boundary expensive.
        """
        return self.trace.is_single_use and not loop.may_condition

    def _may_be_matrix_loop(self, loop: Loop) -> bool:
        """Return whether `loop` and those around it only compute, in a run that has an MvGaussian."""
        if "MvGaussian" not in self.trace.bytecode.builtin_names or not isinstance(self.trace, ConcreteTrace):
            return False
        return not any(
            item.may_condition or item.may_sample for item in (loop, *self.state.get_active_loops())
        )

    def can_add_decision(self) -> bool:
        """Return whether the step may be specialized on one more uniform condition."""
        return (
            self.trace.branch_guard_count < MAX_DECISIONS_PER_STEP
            or (self.trace.inlined_depth > 0 and self.trace.branch_guard_count < MAX_INLINED_DECISIONS)
            or self.trace.is_single_use
            or self._is_executed_once()
        )

    def record_loop_test(self, has_item: IrValue) -> bool:
        """Record the loop condition `has_item`, and return whether the step must end before it."""
        return False

    def should_inline_recursion(self, instruction_count: int) -> bool:
        """Return whether the step continues into a recursive call after `instruction_count` instructions."""
        return instruction_count <= MAX_UNROLLED_INSTRUCTIONS and (
            not self.trace.branch_guard_count or self._is_executed_once()
        )

    def prepare_loop_sequence(self, loop: Loop, sequence: Value) -> Value:
        """Return the `sequence` of the starting `loop`, with a literal length if it is to be unrolled."""
        trace = self.trace
        trip_count = get_length(trace, sequence)
        if not (trace.graph.merges_gaussians and isinstance(trip_count, IrNode) and trip_count.is_uniform):
            return sequence
        if trace.has_read_data and trace.specialize_on(trip_count > MAX_SHORT_LOOP_ITERATIONS):
            raise EndStep  # this single-use step would unroll the loop, although its state is small
        is_inner = self.state.get_active_loops() and not self.state.is_checkpoint_loop(loop)
        is_inner = is_inner or trace.inlined_depth > 0
        is_repetition = isinstance(sequence, RangeView) and not loop.uses_lists
        max_trip_count = MAX_UNROLLED_RANGE_ITERATIONS if is_repetition else MAX_UNROLLED_DATA_ITERATIONS
        if is_inner and self._may_be_matrix_loop(loop):
            max_trip_count = MAX_UNROLLED_MATRIX_COLUMNS
        if self._should_unroll_fully(loop) or (
            is_inner and trace.specialize_on(trip_count <= max_trip_count)
        ):
            return _specialize_length(trace, sequence)
        return sequence

    def specialize_active_loops(self) -> None:
        """Specialize the length and the index of each running loop that is to be fully unrolled."""
        for frame in self.state.frames:
            if len(frame.paths) != 1:
                continue
            registers = frame.paths[0].registers
            for loop in frame.get_active_loops():
                if self._should_unroll_fully(loop) and self._can_specialize_loop(registers, loop):
                    assert loop.sequence_register is not None and loop.index_register is not None
                    sequence = registers[loop.sequence_register]
                    index = get_number(registers[loop.index_register])
                    registers[loop.sequence_register] = _specialize_length(self.trace, sequence)
                    registers[loop.index_register] = self.trace.specialize_on_integer(index, ())

    def _can_specialize_loop(self, registers: list[Value], loop: Loop) -> bool:
        """Return whether `loop` has a uniform index and length in `registers`, and Gaussians merge."""
        if (
            loop.sequence_register is None
            or loop.index_register is None
            or not self.trace.graph.merges_gaussians
        ):
            return False
        sequence = registers[loop.sequence_register]
        if sequence is UNSET or is_streamed(sequence):
            return False
        index = registers[loop.index_register]
        return is_number(index) and is_uniform(index) and is_uniform(get_length(self.trace, sequence))

    def accumulates_dead_variables(self, loop: Loop) -> bool:
        """Return whether `loop` only samples and accumulates dead variables, so that no shape recurs."""
        trace, state = self.trace, self.state
        variable_count = len(trace.graph.nodes)
        if variable_count <= MAX_DEAD_VARIABLES:
            return False
        if trace.is_single_use or state.is_divergent or state.has_started_stream:
            return False
        if loop.may_condition or not loop.may_sample or state.get_active_loops() != [loop]:
            return False
        dead_count = variable_count - len(collect_variables(find_expressions(state.iterate_roots())))
        registers = state.frames[-1].paths[0].registers
        return dead_count > MAX_DEAD_VARIABLES and self._can_specialize_loop(registers, loop)

    def begin_iteration(self, loop: Loop, has_literal_test: bool) -> None:
        """Record the test of `loop`. `has_literal_test` matters only for a `while` loop."""
        self._iteration_starts[loop] = _IterationStart(has_literal_test, self.trace.branch_guard_count)

    def _should_spill_matrix_rows(self, frame: CallFrame, loop: Loop, instruction_count: int) -> bool:
        """Return whether `loop`, at its back edge, appends too many rows of a covariance to unroll them."""
        trace, previous_count = self.trace, self._back_edge_counts.get(loop)
        self._back_edge_counts[loop] = instruction_count
        if (
            trace.is_single_use
            or not self._may_be_matrix_loop(loop)
            or len(self.state.get_active_loops()) > 1
        ):
            return False
        check_matrix_rows(trace, frame.paths[0].registers)
        if previous_count is None:
            return False
        trip_count = get_static_trip_count(trace, frame, loop) or 0
        is_long = trip_count * (instruction_count - previous_count) > MAX_UNROLLED_MATRIX_INSTRUCTIONS
        is_spilled = trace.graph.defers_gaussians and trip_count > MAX_SHORT_LOOP_ITERATIONS
        return is_long and is_spilled and bool(loop.history_windows)

    def should_unroll_iteration(self, frame: CallFrame, loop: Loop, instruction_count: int) -> bool:
        """Return whether the step continues into the next iteration of `loop`, after `instruction_count`."""
        start = self._iteration_starts.get(loop, _EARLIER_ITERATION_START)
        has_made_decision = self.trace.branch_guard_count > start.branch_guard_count
        is_within_limit = instruction_count < MAX_UNROLLED_INSTRUCTIONS
        if self._should_spill_matrix_rows(frame, loop, instruction_count):
            return False
        if loop.sequence_register is None:
            has_exited_path = any(path.pc > loop.back_edge_pc for path in frame.paths)
            return (
                start.has_literal_test and not has_made_decision and not has_exited_path and is_within_limit
            )
        trip_count = get_static_trip_count(self.trace, frame, loop)
        if trip_count is None:
            registers = frame.paths[0].registers
            capacity = find_capacity(registers[loop.sequence_register]) or inf
            has_literal_index = (
                loop.index_register is not None and type(registers[loop.index_register]) is int
            )
            return has_literal_index and capacity <= MAX_UNROLLED_SLOTS and is_within_limit
        if self._should_unroll_fully(loop):
            return True
        if self.trace.graph.defers_gaussians and trip_count <= MAX_UNROLLED_MATRIX_COLUMNS:
            is_within_limit |= self._may_be_matrix_loop(loop)  # each boundary would copy the whole matrix
        is_costly = (
            has_made_decision
            or LONG_TAPE_KEY in self.state.globals
            or (loop.may_sample and trip_count > MAX_UNROLLED_SAMPLE_ITERATIONS)
        )
        return (trip_count <= MAX_SHORT_LOOP_ITERATIONS or not is_costly) and is_within_limit

    def get_values_to_normalize(self, frame: CallFrame, loop: Loop) -> list[Value]:
        """Return the values that `loop` assigns, if a run unrolls it where the checker ends a step."""
        registers = frame.paths[0].registers
        sources = (
            ()
            if loop.sequence_register is None
            else _find_source_sequences(registers[loop.sequence_register])
        )
        if any(isinstance(source, FixedView) for source in sources) or self._should_unroll_fully(loop):
            return [registers[register] for register in loop.assigned_registers]
        return []
