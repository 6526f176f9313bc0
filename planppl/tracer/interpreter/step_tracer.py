"""The loop that traces one step, and its response to errors and control signals.

An instruction that cannot proceed raises a `ControlSignal` before it has any effect. The loop then either
changes the state and retries the instruction, or ends the step so that the next step retries it.
"""

from abc import ABC, abstractmethod
from functools import partial

from planppl.bytecode.instructions import MAIN_FUNCTION_KEY
from planppl.bytecode.opcodes import Opcode
from planppl.diagnostics import NO_SPAN
from planppl.ir.dataflow import as_float
from planppl.tracer.core.errors import ProgramError, RuntimeCheck
from planppl.tracer.core.signals import (
    AwaitInput,
    CallPrelude,
    EndStep,
    EnumerateSupport,
    MaterializeHistory,
    RestartRun,
    SplitOnMask,
    SplitOnValue,
    UnpadList,
)
from planppl.tracer.core.state import CallFrame, MaskedPath, ProgramState
from planppl.tracer.core.state_shapes import StateShape, instantiate_shape
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.transitions import Transition
from planppl.tracer.core.traversal import MAX_VALUE_COUNT, ValueLimitExceeded
from planppl.tracer.core.values import UNSET, Function
from planppl.tracer.history import tape_records
from planppl.tracer.history.indexed_histories import index_histories
from planppl.tracer.history.materialization import materialize_tables
from planppl.tracer.history.references import (
    ACCUMULATORS_KEY,
    FINITE_ACCUMULATORS,
    LONG_TAPE_KEY,
    can_create_references,
    may_have_references,
)
from planppl.tracer.interpreter.calls import push_call_frame
from planppl.tracer.interpreter.divergence import DivergenceScheduler
from planppl.tracer.interpreter.step_finalizer import StepFinalizer
from planppl.tracer.interpreter.unrolling import LoopUnroller
from planppl.tracer.operations.padded_lists import unpad_list
from planppl.tracer.operations.predication import is_streaming
from planppl.tracer.primitives import parameters
from planppl.tracer.primitives.psdd_checks import install_psdd_check_refinement
lazy from planppl.symbolic.inequalities import bound_mask

NESTING_LIMIT_MESSAGE = (
    "lists and tuples are limited to about 100 levels of nesting, and cannot contain themselves"
)
VALUE_LIMIT_MESSAGE = f"the live state is limited to {MAX_VALUE_COUNT:,} values"


def _create_initial_state(trace: Trace) -> ProgramState:
    main = trace.bytecode.functions[MAIN_FUNCTION_KEY]
    state = ProgramState()
    path = MaskedPath(0, True, [UNSET] * len(main.register_names))
    state.frames.append(CallFrame(main, [path]))
    if trace.inlined_call is not None or trace.settings.nested_call is not None:
        opcodes = [instruction.opcode for instruction in main.instructions]
        path.pc = opcodes.index(Opcode.CALL_MODEL)
        path.registers = [None] * len(path.registers)  # a nested call replaces the model's arguments
    return state


class StepTracer(ABC):
    """Traces one step into `trace`, from `shape` or, if that is None, from the start of the program."""

    finalizer_class = StepFinalizer
    unroller_class = LoopUnroller

    def __init__(self, trace: Trace, shape: StateShape | None = None) -> None:
        state = _create_initial_state(trace) if shape is None else instantiate_shape(trace, shape)
        self.trace = trace
        self.state = trace.state = state
        self.scheduler = DivergenceScheduler(trace, state)
        self.finalizer = self.finalizer_class(trace, state)
        self.unroller = self.unroller_class(trace, state)
        # Includes the running instruction, retries and merges. It is 1 during the step's first instruction.
        self.instruction_count = 0
        trace.graph.on_parameters_changed = partial(parameters.revalidate_parameters, trace)
        install_psdd_check_refinement(trace)

    @abstractmethod
    def _execute_instruction(self, frame: CallFrame) -> Transition | None:
        """Execute the next instruction of the innermost `frame`, and return a transition if the step ends."""

    def trace_step(self) -> Transition:
        """Trace the step and return its transition. An error of the program becomes a runtime check."""
        trace = self.trace
        trace.span_index = self._find_current_span_index()
        try:
            return self._run_to_boundary()
        except ProgramError as error:  # raised while handling a control signal
            message, code = error.message, error.code
        except ValueLimitExceeded:
            message, code = VALUE_LIMIT_MESSAGE, "too-large"
        except RecursionError:
            message, code = NESTING_LIMIT_MESSAGE, "too-deep"
        trace.runtime_checks.append(RuntimeCheck(True, trace.span_index, message, code))
        return Transition("failed", trace)

    def _find_current_span_index(self) -> int:
        """Return the span of the innermost running instruction that has one. The prelude's have none."""
        for frame in reversed(self.state.frames):
            span_index = frame.get_span_index()
            if span_index >= 0:
                return span_index
        return NO_SPAN

    def _run_to_boundary(self) -> Transition:
        """Execute instructions until the step ends or every path has failed."""
        trace, frames, finalizer = self.trace, self.state.frames, self.finalizer
        while frames:
            # The handlers of the inner `try` may raise what the outer one handles.
            try:
                try:
                    if transition := self._execute_instruction(frames[-1]):
                        return transition
                except SplitOnMask:
                    self.scheduler.split_on_mask()
                except CallPrelude as call:
                    push_call_frame(trace, Function(call.function_name), call.arguments, ())
                except UnpadList as unpad:
                    unpad_list(trace, unpad.container)
                    trace.decisions.clear()
                except MaterializeHistory:
                    if transition := self.materialize_histories(may_index=True):
                        return transition
            except ProgramError as error:
                self._fail_running_path(error)
            except SplitOnValue as split:
                if finalizer.can_diverge_with_history() or not finalizer.has_history():
                    return finalizer.finalize_step(
                        "split", exports=(as_float(split.split_value),), split_candidates=split.candidates
                    )
                # The histories must leave the tape before the split, and can do so only as a step starts.
                if self.instruction_count > 1:
                    return finalizer.finalize_step()
                self.materialize_histories()
            except EnumerateSupport as support:
                return finalizer.finalize_step("expand", exports=(support.low, support.high))
            except EndStep:
                return finalizer.finalize_step()
            except AwaitInput:
                if self.instruction_count == 1:
                    return Transition("waiting", trace)
                return finalizer.finalize_step()
        return Transition("failed", trace)

    def _fail_running_path(self, error: ProgramError) -> None:
        """Record `error` for the particles of the running path, and continue without that path."""
        trace = self.trace
        check = RuntimeCheck(trace.alive_mask, trace.span_index, error.message, error.code)
        trace.add_runtime_check(bound_mask(self.state.frames[-1].paths[0].mask), check)
        self.scheduler.drop_running_path()
        self.scheduler.has_split = True
        trace.decisions.clear()

    def materialize_histories(self, may_index: bool = False) -> Transition | None:
        """Make the histories readable: as tables, else as references if `may_index`, else as reloaded lists.

        Indexing them for references ends the step, whose transition is returned. Raise `RestartRun` if the
        particles have diverged, and `EndStep` unless the step has just started.
        """
        trace, state = self.trace, self.state
        if state.is_divergent:
            raise RestartRun(trace.settings._replace(spills_histories=False))
        if self.instruction_count > 1:
            raise EndStep
        trace.is_single_use = True
        loops = state.get_active_loops()
        if not is_streaming(trace) and materialize_tables(trace, state):
            trace.has_read_data = True
        else:
            is_inferring = any(loop.may_condition or loop.may_sample for loop in loops)
            if (
                may_index
                and can_create_references(trace)
                and not (is_inferring or trace.graph.defers_gaussians)
            ):
                items = index_histories(trace, state, is_streaming(trace))
                if items is not None:
                    return self.finalizer.finalize_step(recorded_items=items)
            if state.globals.get(LONG_TAPE_KEY) == FINITE_ACCUMULATORS:  # their tables would be too large
                raise RestartRun(trace.settings._replace(reloads_histories=True))
            had_references = may_have_references(state)
            tape_records.reload_from_tape(trace, state)
            if had_references and loops:
                state.globals[ACCUMULATORS_KEY] = None
        self.finalizer.initial_taped_variables = []
        self.finalizer.has_reloaded_histories = True
        self.unroller.specialize_active_loops()
        return None
