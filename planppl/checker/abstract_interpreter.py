"""The interpreter as the checker runs it: with no tape, no outputs, and no unrolling that depends on data."""

from collections.abc import Iterable

from planppl.bytecode.instructions import Instruction, Loop
from planppl.ir.dataflow import IrNode, IrValue
from planppl.symbolic.abstract_values import TopE
from planppl.symbolic.expressions import Scalar
from planppl.tracer.core.errors import AnalysisAborted
from planppl.tracer.core.output_layouts import OpaqueLayout
from planppl.tracer.core.output_records import Output
from planppl.tracer.core.signals import RestartRun
from planppl.tracer.core.state import CallFrame, MaskedPath
from planppl.tracer.core.state_shapes import StateShape
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.transitions import Transition
from planppl.tracer.core.values import ListValue, Value
from planppl.tracer.history.tape_records import SpilledItems
from planppl.tracer.interpreter.dispatch import Interpreter
from planppl.tracer.interpreter.outputs import YIELD_TAG
from planppl.tracer.interpreter.step_finalizer import StepFinalizer
from planppl.tracer.interpreter.unrolling import (
    MAX_DECISIONS_PER_STEP,
    LoopUnroller,
    is_statically_short_loop,
)
from planppl.tracer.operations.sequences import get_length

# Live variables per new variable that is tolerated before an elimination. It trades precision for speed.
LIVE_VARIABLES_PER_DEFERRED_ELIMINATION = 32


class AbstractLoopUnroller(LoopUnroller):
    """Unrolls only the loops whose lengths the program's literals determine."""

    decided_test_count = 0  # loop conditions in this step whose values were already decided

    def record_loop_test(self, has_item: IrValue) -> bool:
        """Count `has_item` if it is already decided, and return whether the step has too many such tests.

        Without this limit, a step from the end of each loop would pass every later loop over empty data.
        """
        if isinstance(has_item, IrNode) and has_item in self.trace.specialized_values:
            self.decided_test_count += 1
        return self.decided_test_count > MAX_DECISIONS_PER_STEP

    def prepare_loop_sequence(self, loop: Loop, sequence: Value) -> Value:
        """Return `sequence` unchanged, so that its length stays unknown."""
        get_length(self.trace, sequence)  # raises if it is not a sequence
        return sequence

    def accumulates_dead_variables(self, loop: Loop) -> bool:
        return False


class AbstractStepFinalizer(StepFinalizer):
    """Spills only the histories that the bytecode declares, and discards their items."""

    def create_order_normalizer(self) -> None:
        return None

    def has_few_iterations(self, frame: CallFrame, loop: Loop) -> bool:
        return is_statically_short_loop(self.trace, frame, loop)

    def find_growing_lists(self, lists: Iterable[ListValue], loop: Loop) -> dict[ListValue, int]:
        return {}

    def write_record(self, items: SpilledItems) -> tuple[IrValue, ...]:
        return ()

    def eliminate_dead_variables(self) -> None:
        """Eliminate less often in a large graph. A late elimination can only add forced samples."""
        live_count = self.last_live_variable_count
        if len(self.trace.graph.nodes) > live_count + live_count // LIVE_VARIABLES_PER_DEFERRED_ELIMINATION:
            super().eliminate_dead_variables()


class AbstractInterpreter(Interpreter):
    """The transfer function of the analysis, which traces one step from an abstract state."""

    finalizer_class = AbstractStepFinalizer
    unroller_class = AbstractLoopUnroller

    def __init__(self, trace: Trace, shape: StateShape | None, max_instruction_count: int) -> None:
        """Abort the analysis if the step unrolls loops beyond `max_instruction_count`."""
        super().__init__(trace, shape)
        self.max_instruction_count = max_instruction_count
        # By site, the enclosing loops that may condition, plus 1 in a recursive call; 0 is omitted.
        self.site_depths: dict[int, int] = {}

    def _execute_back_edge(
        self, frame: CallFrame, path: MaskedPath, instruction: Instruction
    ) -> Transition | None:
        if self.instruction_count > self.max_instruction_count:
            raise AnalysisAborted(TopE(self.trace.span_index))
        return super()._execute_back_edge(frame, path, instruction)

    def _execute_call(
        self, frame: CallFrame, path: MaskedPath, instruction: Instruction, callee: Value, *arguments: Value
    ) -> Transition | None:
        site = instruction.immediate.site_index
        if site is not None:
            frames = self.state.frames
            is_recursive = len({caller.function.key for caller in frames}) < len(frames)
            if depth := is_recursive + sum(loop.may_condition for loop in self.state.get_active_loops()):
                self.site_depths[site] = max(depth, self.site_depths.get(site, 0))
        return super()._execute_call(frame, path, instruction, callee, *arguments)

    def materialize_histories(self, may_index: bool = False) -> None:
        """Restart the analysis with every history in memory, since the checker has no tape to read."""
        raise RestartRun(self.trace.settings._replace(spills_histories=False))

    def record_row(self, item: Value) -> None:
        """Do nothing, since there is no data to quote."""

    def record_yield(self, mask: Scalar, value: Value) -> None:
        """Add an empty output, which ends the step at the next observation. A widened `mask` may be true."""
        self.trace.outputs.append(Output(YIELD_TAG, self.trace.span_index, OpaqueLayout(None), (), None, ()))

    def record_result(self) -> None:
        """Do nothing, since an output forces no sample."""
