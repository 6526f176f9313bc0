"""The tracing of a constraint, a function of a list of bits, into the Boolean formula that it computes.

The bits are varying Booleans, so the arms of a branch on them merge. Reading a slot returns the value that
was stored in it, so a formula survives a step boundary.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NoReturn

from planppl.bytecode import opcodes
from planppl.bytecode.instructions import Instruction, Operand
from planppl.bytecode.program import BytecodeProgram
from planppl.diagnostics import Error, make_error
from planppl.ir.dataflow import IrBuilder, IrNode, IrValue, and_, or_
from planppl.ir.operations import Opcode
from planppl.psdd.formula import Formula
from planppl.symbolic.expressions import Var, get_number, select_by_value
from planppl.symbolic.graph import SymbolicGraph
from planppl.tracer.constraints.paths import ConstraintPath, is_satisfiable, iterate_successors, merge_paths
from planppl.tracer.core.errors import ProgramError, RuntimeCheck
from planppl.tracer.core.settings import TraceSettings
from planppl.tracer.core.shape_conversion import ValueInstantiator, ValueShapeExtractor
from planppl.tracer.core.signals import RestartRun
from planppl.tracer.core.state import CallFrame, MaskedPath, ProgramState
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.transitions import Transition
from planppl.tracer.core.traversal import find_expressions, walk_values
from planppl.tracer.core.type_checks import describe_type
from planppl.tracer.core.value_shapes import TapeRecordLayout, ValueShape
from planppl.tracer.core.values import Cell, Function, Value
from planppl.tracer.interpreter.calls import bind_call_arguments
from planppl.tracer.interpreter.concrete_host import ConcreteHost
from planppl.tracer.interpreter.dispatch import Interpreter
from planppl.tracer.operations.sequences import coerce_to_boolean
lazy from planppl.tracer.constraints.psdd_provider import ConcretePsddProvider, get_known_value

# Totals over all paths of one constraint. They bound the time that its tracing takes.
MAX_CONSTRAINT_STEPS = 20_000
MAX_CONSTRAINT_INSTRUCTIONS = 3_000_000  # each step also counts one for each pending path
MAX_CONSTRAINT_SPLITS = 2_000

TOO_MANY_STEPS_MESSAGE = (
    f"a constraint is limited to {MAX_CONSTRAINT_INSTRUCTIONS:,} instructions "
    f"in {MAX_CONSTRAINT_STEPS:,} steps"
)
TOO_MANY_SHAPES_MESSAGE = (
    f"this builds lists of different lengths for different bits, in over {MAX_CONSTRAINT_SPLITS:,} ways: "
    "count with `sum`, or test with `any` and `all`"
)
IMPURE_CONSTRAINT_MESSAGE = "a constraint cannot sample, condition or yield"
INVALID_DEPENDENCY_MESSAGE = (
    "a constraint may depend only on its bits, on constants and on data that they do not index"
)

type TableReader = Callable[[str, float], float]  # returns an entry of a data table, by name and index


def _reject_dependency(number: IrNode) -> NoReturn:
    raise ProgramError(INVALID_DEPENDENCY_MESSAGE, "bad-constraint")


def _is_random(root: Value) -> bool:
    """Return whether `root` contains a symbolic expression, a varying number or a varying cell."""
    if find_expressions([root]):
        return True
    numbers = (value.cell_index if isinstance(value, Cell) else value for value in walk_values([root]))
    return any(isinstance(number, IrNode) and not number.is_uniform for number in numbers)


class _ConstraintBuilder(IrBuilder):
    """Resolves slots to their values on `path`, and loads to the entries of the data.

    Both overrides return `Any` because they may return a literal, where `IrBuilder` declares an `IrNode`.
    """

    def __init__(self, read_table_entry: TableReader) -> None:
        super().__init__()
        self.read_table_entry = read_table_entry
        self.path = ConstraintPath(True, None)
        self.constant_tables: dict[str, tuple[float, ...]] = {}

    def read_slot(self, index: int, is_uniform: bool, is_boolean: bool = False) -> Any:
        """Return the value that the previous step of `path` stored in slot `index`."""
        return (self.path.uniform_values if is_uniform else self.path.varying_values)[index]

    def load_entry(self, table_name: str, index: IrValue) -> Any:
        """Return entry `index` of `table_name`. Only a constant table accepts an `index` that is a node."""
        if table_name in self.constant_tables:
            entries = self.constant_tables[table_name]
            return select_by_value(index, range(len(entries)), entries)
        if isinstance(index, IrNode):
            _reject_dependency(index)
        value = self.read_table_entry(table_name, index)
        return int(value) if value.is_integer() else value


class _ConstraintInterpreter(Interpreter):
    """Traces one step of `path`. It finishes where the constraint returns or the definitions end."""

    def __init__(self, trace: Trace, path: ConstraintPath) -> None:
        super().__init__(trace, path.shape)
        self.stops_after_definitions = True
        self._has_diverged = path.condition is not True

    def _read_operand(self, frame: CallFrame, path: MaskedPath, operand: Operand) -> Value:
        """Return `operand`, as a varying node if it is a literal that only some paths append to a list.

        The node goes in a slot, so lists of the same length have the same shape and their paths can merge.
        """
        value = super()._read_operand(frame, path, operand)
        instruction = frame.function.instructions[path.pc]
        is_append = instruction.opcode is opcodes.Opcode.CALL_METHOD and instruction.immediate == "append"
        if is_append and self._has_diverged and (type(value) is int or type(value) is float):
            builder = self.trace.builder
            serial_number = len(builder.interned_nodes)  # keeps equal literals from sharing a slot
            return builder.intern_node(Opcode.ADD, (float(value), 0.0), serial_number, False, False)
        return value

    def _execute_return(
        self, frame: CallFrame, path: MaskedPath, instruction: Instruction, value: Value
    ) -> Transition | None:
        if len(self.state.frames) > 1:
            return super()._execute_return(frame, path, instruction, value)
        if not isinstance(value, (int, float, IrNode, Cell)):
            raise ProgramError(
                f"a constraint must return a Boolean, got {describe_type(value)}", "type-error"
            )
        self.state.result = coerce_to_boolean(self.trace, value)
        return Transition("finished", self.trace)


class ConstraintEvaluator(ConcreteHost):
    """The host that traces the constraints of `bytecode`. `register_data` is as in `HostProtocol`."""

    def __init__(
        self,
        bytecode: BytecodeProgram,
        read_table_entry: TableReader,
        register_data: Callable[[Hashable, object], int | None],
    ) -> None:
        self.bytecode = bytecode
        self.builder = _ConstraintBuilder(read_table_entry)
        self.settings = TraceSettings("", {}, spills_histories=False)
        self._register_data = register_data
        self._runtime_checks: list[RuntimeCheck] = []  # of all paths, each under its path's condition

    def evaluate_top_level(self) -> ProgramState:
        """Return the state after the program's definitions have run."""
        _, state = self._trace_to_completion(lambda interpreter: None, ())[0]
        return state

    def build_formula(
        self,
        outer_state: ProgramState,
        function: Value,
        bit_count: int,
        get_literal: Callable[[IrNode], float] = _reject_dependency,
    ) -> Formula:
        """Return the formula that `function` computes on `bit_count` bits.

        `function` sees the globals of `outer_state` that are not random. `get_literal` returns the value of
        a uniform number among them.
        """
        if not isinstance(function, Function):
            raise ProgramError(
                f"a constraint must be a function of a list of bits, got {describe_type(function)}",
                "type-error",
            )
        bits = tuple(
            self.builder.intern_node(Opcode.BIT, (), index, False, True) for index in range(bit_count)
        )
        visible_globals = {key: value for key, value in outer_state.globals.items() if not _is_random(value)}
        if _is_random(function):
            raise ProgramError(INVALID_DEPENDENCY_MESSAGE, "bad-constraint")
        # Extracting a shape and instantiating it makes a deep copy, with literals for the uniform numbers.
        extractor = ValueShapeExtractor(SymbolicGraph(self.builder))
        closure_shape = extractor.extract_value(
            (function, *visible_globals.values()), extractor.store_keeping_literals
        )
        literals = [
            get_literal(value) if isinstance(value, IrNode) else value for value in extractor.uniform_values
        ]

        def enter_constraint(interpreter: Interpreter) -> None:
            self.builder.path = ConstraintPath(True, None, literals)
            closure = ValueInstantiator(self.builder, ()).instantiate_value(closure_shape)
            assert isinstance(closure, tuple)
            callee, *global_values = closure
            assert isinstance(callee, Function)
            bytecode_function = self.bytecode.get_function(callee.tag)
            interpreter.state.globals = dict(zip(visible_globals, global_values, strict=True))
            registers = bind_call_arguments(
                bytecode_function, callee, [interpreter.trace.allocate_list(bits)], ()
            )
            interpreter.state.frames[:] = [CallFrame(bytecode_function, [MaskedPath(0, True, registers)])]

        final_states = self._trace_to_completion(enter_constraint, bits)
        return Formula(
            or_(*(and_(condition, get_number(state.result)) for condition, state in final_states)), bits
        )

    def _trace_to_completion(
        self, initialize_state: Callable[[Interpreter], None], bits: tuple[IrNode, ...]
    ) -> list[tuple[IrValue, ProgramState]]:
        """Return the condition and the final state of each path, or raise if any `bits` reach an error."""
        while True:
            self._runtime_checks = []
            try:
                final_states = list(self._explore_paths(initialize_state, bits))
            except RestartRun as restart:
                self.settings = restart.settings
                continue
            for check in self._runtime_checks:
                if is_satisfiable(check.condition, bits):
                    raise self._make_check_error(check)
            return final_states

    def _explore_paths(
        self, initialize_state: Callable[[Interpreter], None], bits: tuple[IrNode, ...]
    ) -> Iterator[tuple[IrValue, ProgramState]]:
        """Yield the condition and the final state of each path. `initialize_state` precedes the first step.

        The path with the lowest program counters runs first, so that paths which reach one shape can merge.
        """
        # By shape and uniform values, the program counters of a path and the path.
        pending: dict[Hashable, tuple[tuple[int, ...], ConstraintPath]] = {
            None: ((), ConstraintPath(True, None))
        }
        step_count = instruction_count = split_count = 0
        while pending:
            _, path = pending.pop(min(pending, key=lambda key: pending[key][0]))
            trace = Trace(self.bytecode, self.settings, self)
            trace.builder = self.builder
            self.builder.path = path
            interpreter = _ConstraintInterpreter(trace, path)
            if path.shape is None:
                initialize_state(interpreter)
            transition = interpreter.trace_step()

            step_count += 1
            instruction_count += interpreter.instruction_count + len(pending)
            if transition.boundary_kind == "split":
                split_count += 1
            if bits and (trace.created_sites or trace.weight_updates or trace.outputs):
                raise ProgramError(IMPURE_CONSTRAINT_MESSAGE, "bad-constraint")
            if step_count > MAX_CONSTRAINT_STEPS or instruction_count > MAX_CONSTRAINT_INSTRUCTIONS:
                raise self._make_error("too-large", TOO_MANY_STEPS_MESSAGE, trace.span_index)
            if split_count > MAX_CONSTRAINT_SPLITS:
                raise self._make_error("too-large", TOO_MANY_SHAPES_MESSAGE, trace.span_index)

            self._runtime_checks += [
                check._replace(condition=and_(path.condition, check.condition))
                for check in trace.runtime_checks
            ]
            if transition.boundary_kind == "finished":
                yield path.condition, interpreter.state
            for successor in iterate_successors(path, transition, bits):
                key = (successor.shape, tuple(successor.uniform_values))
                merged = merge_paths(pending[key][1], successor) if key in pending else successor
                pending[key] = (transition.program_counters, merged)

    def _make_error(self, code: str, message: str, span_index: int) -> Error:
        return make_error(code, message, self.bytecode.spans[max(span_index, 0)])

    def _make_check_error(self, check: RuntimeCheck) -> Error:
        """Return the error of the failed `check`, with the placeholders of its message filled in."""
        value = check.message_value
        value_text = f"{value:g}" if isinstance(value, (int, float)) else "a value that depends on the bits"
        message = check.message.replace("{cell}", "a cell of the data has another type")
        return self._make_error(check.code, message.replace("{value}", value_text), check.span_index)

    # The rest of `HostProtocol`, which documents each method. A constraint has no model and no tape.

    @property
    def psdd_provider(self) -> ConcretePsddProvider:
        return ConcretePsddProvider(trace_constraint)

    def decide_value(self, number: IrNode, options: Sequence[float]) -> float:
        _reject_dependency(number)

    def evaluate_over_range(self, numbers: Sequence[IrValue], count: int) -> list[list[float]]:
        raise ProgramError(INVALID_DEPENDENCY_MESSAGE, "bad-constraint")

    def find_common_values(self, numbers: Sequence[IrValue]) -> None:
        return None

    def get_text(self, text_id: float) -> str:
        raise ProgramError(INVALID_DEPENDENCY_MESSAGE, "bad-constraint")

    def infer_nested(self, trace: Trace, call: ValueShape) -> NoReturn:
        raise ProgramError(IMPURE_CONSTRAINT_MESSAGE, "bad-constraint")

    def is_continuous_site(self, trace: Trace, site: int) -> bool:
        return False

    def register_data(self, key: Hashable, source: object) -> int | None:
        return self._register_data(key, source)

    def intern_constants(self, values: tuple[float, ...]) -> str:
        table_name = f"listed:{len(self.builder.constant_tables)}"
        self.builder.constant_tables[table_name] = values
        return table_name

    def get_argument(self, position: int, name: str, is_required: bool) -> None:
        return None

    def intern_record_layout(self, layout: TapeRecordLayout) -> int:
        return 0

    def read_lineage(self, address: IrValue) -> list[tuple[TapeRecordLayout, Sequence[float]]]:
        return []

    def can_speculate_empty(self, var: Var) -> bool:
        return False


def trace_constraint(trace: Trace, function: Value, bit_count: int) -> Formula:
    """Return the formula that `function` computes on `bit_count` bits, in the state of `trace`."""

    def read_table_entry(table_name: str, index: float) -> float:
        return get_known_value(trace, trace.builder.load_entry(table_name, index))

    evaluator = ConstraintEvaluator(trace.bytecode, read_table_entry, trace.host.register_data)
    return evaluator.build_formula(trace.state, function, bit_count, partial(get_known_value, trace))
