"""Instruction dispatch, and the handlers of the instructions that need more than their operands.

A handler `_execute_<opcode>` takes the frame, the running path, the instruction and the operands' values. It
advances the program counter, and returns a transition if the step ends. The instructions that only compute a
value are in `value_instructions`.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial

from planppl.bytecode.constants import Builtin
from planppl.bytecode.instructions import BranchKind, CallImmediate, Instruction, Loop, Operand
from planppl.bytecode.opcodes import Opcode
from planppl.diagnostics import NO_SPAN
from planppl.ir.dataflow import IrNode, is_uniform, reduce_max
from planppl.symbolic.expressions import Scalar, get_number
from planppl.symbolic.finite_tables import FINITE_FAMILIES_HINT
from planppl.tracer.core.errors import ProgramError
from planppl.tracer.core.signals import EndStep, MaterializeHistory
from planppl.tracer.core.state import CallFrame, MaskedPath
from planppl.tracer.core.state_shapes import StateShape
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.transitions import Transition
from planppl.tracer.core.traversal import walk_values
from planppl.tracer.core.type_checks import describe_type
from planppl.tracer.core.values import (
    UNSET,
    Cell,
    Function,
    ListValue,
    MaybeAssigned,
    StringChoice,
    Value,
    get_scalar,
)
from planppl.tracer.history.indexed_histories import is_indexed
from planppl.tracer.interpreter.accumulators import (
    CONSUMING_BUILTINS,
    is_updating_accumulator,
    record_consumption,
    require_reportable_references,
)
from planppl.tracer.interpreter.builtin_functions import require_iterable
from planppl.tracer.interpreter.calls import (
    bind_builtin_arguments,
    bind_model_arguments,
    call_builtin,
    pop_call_frame,
    push_call_frame,
)
from planppl.tracer.interpreter.outputs import (
    RESULT_TAG,
    YIELD_TAG,
    build_output,
    is_computing_output,
    materialize_varying_views,
)
from planppl.tracer.interpreter.step_tracer import StepTracer
from planppl.tracer.interpreter.value_instructions import VALUE_INSTRUCTION_HANDLERS
from planppl.tracer.operations import psdd_variables, sequences
from planppl.tracer.operations.predication import can_predicate_recursion
lazy from planppl.tracer.interpreter import nested_inference
lazy from planppl.tracer.operations import string_choices
lazy from planppl.tracer.primitives import imputation, sampling

DIVERGENT_YIELD_MESSAGE = (
    "`yield` is under a condition that differs between particles: yield on every path, outside it"
)

type InstructionHandler = Callable[..., Transition | None]


class Interpreter(StepTracer):
    """Executes the instructions of one step. A subclass may override any handler."""

    def __init__(self, trace: Trace, shape: StateShape | None = None) -> None:
        super().__init__(trace, shape)
        self.executed_spans: set[int] = set()  # the span index of each executed instruction
        self.stops_after_definitions = False  # whether to finish before the model is called
        self._last_return_span_index = NO_SPAN  # the last statement of the function that last returned
        self._handlers = self._get_handlers()

    @classmethod
    @cache
    def _get_handlers(cls) -> Mapping[Opcode, InstructionHandler]:
        """Return the unbound handler of each opcode. Each class has its own table, so overrides apply."""
        return {
            Opcode.LOAD_GLOBAL: cls._execute_load_global,
            Opcode.STORE_GLOBAL: cls._execute_store_global,
            Opcode.UNPACK: cls._execute_unpack,
            Opcode.JUMP: cls._execute_jump,
            Opcode.BRANCH: cls._execute_branch,
            Opcode.GET_ITERABLE: cls._execute_get_iterable,
            Opcode.ENTER_LOOP: cls._execute_enter_loop,
            Opcode.HAS_NEXT: cls._execute_has_next,
            Opcode.GET_ITEM: cls._execute_get_item,
            Opcode.BACK_EDGE: cls._execute_back_edge,
            Opcode.CALL: cls._execute_call,
            Opcode.RETURN: cls._execute_return,
            Opcode.YIELD: cls._execute_yield,
            Opcode.END_DEFINITIONS: cls._execute_end_definitions,
            Opcode.CALL_MODEL: cls._execute_call_model,
            Opcode.FINISH: cls._execute_finish,
        }

    def _execute_instruction(self, frame: CallFrame) -> Transition | None:
        trace = self.trace
        self.instruction_count += 1
        if frame.paths[0].has_particles is not True:
            self.scheduler.drop_path_if_empty(frame.paths[0])
            return None
        if len(frame.paths) > 1 and not self.scheduler.schedule_next_path(frame):
            return None
        path = frame.paths[0]
        instruction = frame.function.instructions[path.pc]
        trace.mask = path.mask = trace.graph.substitute_samples(path.mask)
        if instruction.span_index >= 0:
            trace.span_index = instruction.span_index
        operands = [self._read_operand(frame, path, operand) for operand in instruction.operands]
        trace.temporary_roots = []
        transition = None
        opcode = instruction.opcode
        has_choice = StringChoice in map(type, operands)
        has_choice = has_choice and not string_choices.accepts_string_choices(opcode, operands)
        if compute_value := VALUE_INSTRUCTION_HANDLERS.get(opcode):
            if has_choice:
                handler = partial(compute_value, trace, instruction.immediate)
                value = string_choices.evaluate_for_each_string(trace, opcode, handler, operands)
            elif opcode is Opcode.LOAD_SUBSCRIPT and (
                choice := string_choices.try_index_strings(trace, *operands)
            ):
                value = choice
            else:
                value = compute_value(trace, instruction.immediate, *operands)
            self._complete_instruction(path, instruction, value)
        else:
            if has_choice:
                operands = string_choices.specialize_strings(trace, operands)
            transition = self._handlers[instruction.opcode](self, frame, path, instruction, *operands)
        trace.decisions.clear()
        self.executed_spans.add(instruction.span_index)
        return transition

    def _read_operand(self, frame: CallFrame, path: MaskedPath, operand: Operand) -> Value:
        """Return the value of `operand`. A register must be assigned in every particle of `path`."""
        if not isinstance(operand, int):
            return operand[0]
        value = path.registers[operand]
        if value is UNSET or type(value) is MaybeAssigned:
            is_assigned, value = (False, value) if value is UNSET else value.components
            message = f"`{frame.function.register_names[operand]}` is used before it is assigned"
            self.trace.require_condition(
                self.trace.graph.substitute_samples(is_assigned), message, code="undefined-name"
            )
        return value

    def _complete_instruction(self, path: MaskedPath, instruction: Instruction, value: Value = None) -> None:
        """Write `value` to the target register of `instruction`, if it has one, and advance `path`."""
        if instruction.target_register is not None:
            path.registers[instruction.target_register] = value
        path.pc += 1

    # Variables

    def _execute_load_global(
        self, frame: CallFrame, path: MaskedPath, instruction: Instruction, fallback: Value = UNSET
    ) -> None:
        key: str = instruction.immediate
        value = self.state.globals.get(key, fallback)
        if value is UNSET:
            _, _, name = key.partition(".")
            raise ProgramError(f"`{name}` is used before its definition", "undefined-name")
        self._complete_instruction(path, instruction, value)

    def _execute_store_global(
        self, frame: CallFrame, path: MaskedPath, instruction: Instruction, value: Value
    ) -> None:
        self.state.globals[instruction.immediate] = value
        self._complete_instruction(path, instruction)

    def _execute_unpack(
        self, frame: CallFrame, path: MaskedPath, instruction: Instruction, value: Value
    ) -> None:
        registers: tuple[int, ...] = instruction.immediate
        items = sequences.unpack_sequence(self.trace, value, len(registers))
        for register, item in zip(registers, items, strict=True):
            path.registers[register] = item
        self._complete_instruction(path, instruction)

    # Control flow

    def _execute_jump(self, frame: CallFrame, path: MaskedPath, instruction: Instruction) -> None:
        assert instruction.jump_target is not None
        path.pc = instruction.jump_target

    def _execute_branch(
        self, frame: CallFrame, path: MaskedPath, instruction: Instruction, value: Value
    ) -> None:
        trace = self.trace
        branch_kind: BranchKind = instruction.immediate
        condition = sequences.coerce_to_boolean(trace, value)
        if branch_kind == "while":
            condition = trace.force_value(condition, "a `while` test")
            self.unroller.begin_iteration(frame.get_active_loops()[-1], isinstance(condition, bool))
        elif not (
            trace.can_stay_symbolic(condition)
            or trace.find_references([condition])  # any effect under such a mask reloads the tape
            or is_computing_output(trace)
            or is_updating_accumulator(trace, condition)
        ):
            condition = trace.force_value(condition, "a condition", FINITE_FAMILIES_HINT)
        self._take_branch(frame, instruction, condition, may_run_both_arms=branch_kind == "simple")

    def _take_branch(
        self, frame: CallFrame, instruction: Instruction, condition: Scalar, may_run_both_arms: bool
    ) -> None:
        """Fall through where `condition` holds, and go to the jump target of `instruction` elsewhere.

        The step is specialized on a uniform `condition`, unless it is undecided and `may_run_both_arms`.
        """
        trace, path = self.trace, frame.paths[0]
        assert instruction.jump_target is not None
        if isinstance(condition, IrNode) and condition.is_uniform:
            if condition in trace.specialized_values:
                condition = trace.specialize_on(condition)
            elif not may_run_both_arms:
                if not self.unroller.can_add_decision():
                    raise EndStep
                condition = trace.specialize_on(condition)
        if isinstance(condition, bool):
            path.pc = path.pc + 1 if condition else instruction.jump_target
        else:
            self.scheduler.fork_path(frame, condition, instruction.jump_target)

    # Loops

    def _execute_get_iterable(
        self, frame: CallFrame, path: MaskedPath, instruction: Instruction, value: Value
    ) -> None:
        trace, state = self.trace, self.state
        if sequences.is_streamed(value):
            if state.has_started_stream:
                raise ProgramError(sequences.NOT_STREAMABLE_MESSAGE, "not-streamable")
            state.has_started_stream = True
        elif (
            not isinstance(value, ListValue)
            or value.padding is not None
            or is_indexed(value)
            or sequences.require_all_items(value).prefix_length is not None
        ):
            value = self.unroller.prepare_loop_sequence(instruction.immediate, require_iterable(trace, value))
        self._complete_instruction(path, instruction, value)

    def _execute_enter_loop(self, frame: CallFrame, path: MaskedPath, instruction: Instruction) -> None:
        frame.loop_entered_at[instruction.immediate] = self.trace.advance_clock()
        path.pc += 1

    def _execute_has_next(
        self, frame: CallFrame, path: MaskedPath, instruction: Instruction, sequence: Value, index: Value
    ) -> None:
        loop: Loop = instruction.immediate
        if self.instruction_count == 1 and self.unroller.accumulates_dead_variables(loop):
            raise MaterializeHistory
        has_item = sequences.has_item(self.trace, sequence, get_number(index))
        if self.unroller.record_loop_test(has_item):
            raise EndStep
        self.unroller.begin_iteration(loop, True)
        self._take_branch(frame, instruction, has_item, may_run_both_arms=False)

    def _execute_get_item(
        self, frame: CallFrame, path: MaskedPath, instruction: Instruction, sequence: Value, index: Value
    ) -> None:
        item = sequences.get_item(self.trace, sequence, get_scalar(index))
        self.record_row(item)
        self._complete_instruction(path, instruction, item)

    def record_row(self, item: Value) -> None:
        """Record the data cell of a loop's `item` for error messages, if that loop is the outermost."""
        *callers, frame = self.state.frames
        if len(frame.get_active_loops()) == 1 and not any(caller.get_active_loops() for caller in callers):
            cells = [
                value
                for value in walk_values([item])
                if isinstance(value, Cell) and is_uniform(value.cell_index)
            ]
            self.trace.row_cell_index = cells[-1].cell_index if cells else None

    def _execute_back_edge(
        self, frame: CallFrame, path: MaskedPath, instruction: Instruction
    ) -> Transition | None:
        loop: Loop = instruction.immediate
        if path.mask is not True and not self._has_uniform_trip_count(path, loop):
            self.trace.require_no_references([path.mask])
        path.pc = loop.header_pc
        if path.mask is True and self.state.is_checkpoint_loop(loop) and not self.trace.inlined_depth:
            return self.finalizer.finalize_step("checkpoint", loop)
        if self.unroller.should_unroll_iteration(frame, loop, self.instruction_count):
            self.finalizer.normalize_large_choices(self.unroller.get_values_to_normalize(frame, loop))
            return None
        if path.mask is not True and not self._can_keep_symbolic_mask(path, loop):
            # The loop ends only when no particle is left in it, which the next step tests.
            path.mask = self.trace.force_value(path.mask, "a loop whose length depends on it")
            path.has_particles = reduce_max(path.mask)
        return self.finalizer.finalize_step("cut", loop)

    def _can_keep_symbolic_mask(self, path: MaskedPath, loop: Loop) -> bool:
        """Return whether `loop` runs to its end, under a mask of a PSDD's bits or one with references."""
        trace = self.trace
        is_supported = trace.find_references([path.mask]) or psdd_variables.is_psdd_formula(trace, path.mask)
        return bool(is_supported) and self._has_uniform_trip_count(path, loop)

    def _has_uniform_trip_count(self, path: MaskedPath, loop: Loop) -> bool:
        sequence = None if loop.sequence_register is None else path.registers[loop.sequence_register]
        return (
            sequence is not None
            and not sequences.is_streamed(sequence)
            and is_uniform(sequences.get_length(self.trace, sequence))
        )

    # Functions

    def _execute_call(
        self, frame: CallFrame, path: MaskedPath, instruction: Instruction, callee: Value, *arguments: Value
    ) -> Transition | None:
        call: CallImmediate = instruction.immediate
        if isinstance(callee, Function):
            return self._call_function(callee, arguments, call.keywords)
        if not isinstance(callee, Builtin):
            raise ProgramError(f"{describe_type(callee)} cannot be called", "not-callable")
        if callee.tag == "resample":
            self._complete_instruction(path, instruction)
            return self.finalizer.finalize_step("checkpoint") if path.mask is True else None
        if callee.tag in CONSUMING_BUILTINS:
            record_consumption(self.trace, arguments)
        if callee.tag == "infer":
            trace_step = self._trace_inlined_call
            value = nested_inference.infer_nested(self.trace, arguments, call.keywords, trace_step)
        elif callee.tag == "sample" and len(arguments) == 1:
            value = sampling.sample_distribution(self.trace, arguments[0], call.site_index)
        elif call.site_index is not None and callee.tag == "observe":
            if self.instruction_count > 1 and not self.unroller.can_add_decision():
                raise EndStep
            distribution, observed = bind_builtin_arguments(callee.tag, arguments, call.keywords)
            value = imputation.observe_or_sample(self.trace, distribution, observed, call.site_index)
        else:
            value = call_builtin(self.trace, callee.tag, arguments, call.keywords)
        self._complete_instruction(path, instruction, value)
        return None

    @staticmethod
    def _trace_inlined_call(trace: Trace) -> Transition:
        return Interpreter(trace).trace_step()

    def _call_function(
        self, callee: Function, arguments: Sequence[Value], keywords: Sequence[str]
    ) -> Transition | None:
        """Enter `callee`, and end the step if the call is recursive and is not to be inlined."""
        trace, frames = self.trace, self.state.frames
        is_recursive = any(frame.function.key == callee.tag for frame in frames)
        is_predicated = is_recursive and can_predicate_recursion(trace, callee.tag)
        if is_recursive and not is_predicated:
            trace.require_unmasked()
        push_call_frame(trace, callee, arguments, keywords)
        if not is_recursive:
            return None
        if is_predicated:  # the recursion ends when no particle is left in it, which the next step tests
            frames[-1].paths[0].has_particles = reduce_max(trace.force_mask())
        if (
            is_predicated
            or self.scheduler.has_split
            or not self.unroller.should_inline_recursion(self.instruction_count)
        ):
            parameter_registers = range(len(frames[-1].function.parameters))
            return self.finalizer.finalize_step(
                generalized_registers=dict.fromkeys(parameter_registers, False)
            )
        if trace.branch_guard_count:
            self.finalizer.normalize_large_choices(arguments)
        return None

    def _execute_return(
        self, frame: CallFrame, path: MaskedPath, instruction: Instruction, value: Value
    ) -> Transition | None:
        frames = self.state.frames
        self._last_return_span_index = instruction.span_index
        is_caller_folded = frames[-2].folded_frame_count > 0
        pop_call_frame(self.trace)
        caller_path = frames[-1].paths[0]
        call = frames[-1].function.instructions[caller_path.pc]
        self._complete_instruction(caller_path, call, value)
        self.executed_spans.add(call.span_index)  # an instruction that runs in the prelude completes only now
        if is_caller_folded:
            return self.finalizer.finalize_step(generalized_registers={call.target_register or 0: False})
        return None

    def _execute_yield(
        self, frame: CallFrame, path: MaskedPath, instruction: Instruction, value: Value
    ) -> None:
        record_consumption(self.trace, [value])
        self.record_yield(path.mask, value)
        path.pc += 1

    def record_yield(self, mask: Scalar, value: Value) -> None:
        """Add the output of a `yield` of `value`, which runs under `mask`."""
        if mask is not True:
            raise ProgramError(DIVERGENT_YIELD_MESSAGE, "divergent-yield")
        self.trace.outputs.append(build_output(self.trace, value, YIELD_TAG))

    # The top level

    def _execute_end_definitions(
        self, frame: CallFrame, path: MaskedPath, instruction: Instruction
    ) -> Transition | None:
        path.pc += 1
        return Transition("finished", self.trace) if self.stops_after_definitions else None

    def _execute_call_model(
        self, frame: CallFrame, path: MaskedPath, instruction: Instruction, *arguments: Value
    ) -> None:
        trace = self.trace
        if nested_inference.enter_nested_call(trace):
            return
        bytecode, model_name = trace.bytecode, trace.settings.model_name
        model = self.state.globals.get(bytecode.module_prefixes[bytecode.program.main_module] + model_name)
        if not isinstance(model, Function):
            raise ProgramError(f"the model `{model_name}` is not a function", "bad-infer")
        if instruction.span_index < 0:  # the program has no call of `infer`
            trace.span_index = bytecode.get_function(model.tag).instructions[0].span_index
        push_call_frame(
            trace, model, bind_model_arguments(trace, model, arguments, instruction.immediate), ()
        )

    def _execute_finish(
        self, frame: CallFrame, path: MaskedPath, instruction: Instruction, value: Value
    ) -> Transition:
        trace, state = self.trace, self.state
        require_reportable_references(trace, value)
        state.result = value
        if self._last_return_span_index != NO_SPAN:
            trace.span_index = self._last_return_span_index
        self.finalizer.run_deferred_checks()
        if trace.inlined_depth:
            return Transition("finished", trace)
        trace.eliminate_dead_variables()
        self.record_result()
        state.frames.clear()
        state.globals.clear()
        return self.finalizer.finalize_step("finished")

    def record_result(self) -> None:
        """Add the output of the model's result."""
        self.state.result = materialize_varying_views(self.trace, self.state.result)
        self.trace.outputs.append(build_output(self.trace, self.state.result, RESULT_TAG))
