"""The state of a running program, apart from its symbolic graph: call frames, globals and the result."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import count

from planppl.bytecode.constants import CompoundValue
from planppl.bytecode.instructions import BytecodeFunction, Loop
from planppl.ir.dataflow import IrValue
from planppl.symbolic.expressions import Scalar
from planppl.tracer.core.traversal import MAX_VALUE_COUNT, ValueLimitExceeded
from planppl.tracer.core.values import SCALAR_TYPES, UNSET, ListValue, Value, make_compound_value


class MaskedPath:
    """Hold the `registers` of the particles under `mask`, which are at the instruction `pc` of a function."""

    __slots__ = ("has_particles", "mask", "pc", "registers")

    def __init__(self, pc: int, mask: Scalar, registers: list[Value]) -> None:
        self.pc = pc
        self.mask = mask
        self.registers = registers
        self.has_particles: IrValue = True  # whether the previous step left any particle on this path


class CallFrame:
    """Hold one call of `function`. `paths[0]` is the path that is running or that made the next call."""

    __slots__ = ("folded_frame_count", "function", "loop_entered_at", "paths")

    def __init__(self, function: BytecodeFunction, paths: list[MaskedPath]) -> None:
        self.function = function
        self.paths = paths
        self.loop_entered_at: dict[Loop, int] = {}  # `Trace.clock`, for each loop entered in this step
        # In the checker, the number of frames, ending with this one, that represent a recursion of any depth.
        self.folded_frame_count = 0

    def get_live_values(self, path: MaskedPath) -> list[tuple[int, Value]]:
        """Return the index and the value of each live register of `path`."""
        return [(index, path.registers[index]) for index in self.function.get_live_registers(path.pc)]

    def make_registers(self, indexed_values: Iterable[tuple[int, Value]]) -> list[Value]:
        """Return registers that hold `indexed_values`, pairs of index and value, and are otherwise unset."""
        registers: list[Value] = [UNSET] * len(self.function.register_names)
        for index, value in indexed_values:
            registers[index] = value
        return registers

    def get_span_index(self) -> int:
        """Return the span index of the instruction of `paths[0]`, which is negative in the prelude."""
        return self.function.instructions[self.paths[0].pc].span_index

    def get_active_loops(self) -> list[Loop]:
        """Return the loops that enclose the instruction of `paths[0]`, outermost first."""
        return self.function.get_enclosing_loops(self.paths[0].pc)


class ProgramState:
    """Hold the program's values at one point of its execution, for all the particles of a batch."""

    def __init__(self) -> None:
        self.frames: list[CallFrame] = []  # outermost first
        self.globals: dict[str, Value] = {}
        self.result: Value = None
        self.is_divergent = False  # the particles have been split into subpopulations
        self.has_started_stream = False  # a loop over the stream has been entered
        self.history_count = 0  # the number of history ids that have been assigned
        self.tape_address: IrValue | None = None  # of the latest tape record

    def get_active_loops(self) -> list[Loop]:
        """Return the active loops of all frames, outermost first."""
        return [loop for frame in self.frames for loop in frame.get_active_loops()]

    def is_checkpoint_loop(self, loop: Loop) -> bool:
        """Return whether `loop` is the outermost active loop that may condition."""
        if not loop.may_condition:
            return False
        return next((outer for outer in self.get_active_loops() if outer.may_condition), loop) is loop

    def iterate_roots(self, include_running: bool = True) -> Iterator[Value]:
        """Yield the globals, the result, and the mask and live registers of each path.

        The first path of each frame is skipped unless `include_running`.
        """
        yield from self.globals.values()
        yield self.result
        for frame in self.frames:
            for path_index, path in enumerate(frame.paths):
                if include_running or path_index > 0:
                    yield path.mask
                    yield from map(path.registers.__getitem__, frame.function.get_live_registers(path.pc))

    def rewrite_values(
        self,
        rewrite_scalar: Callable[[Scalar], Scalar],
        list_replacements: Mapping[ListValue, Value] = frozendict(),
    ) -> None:
        """Apply `rewrite_scalar` to each scalar, substitute `list_replacements`, and unset dead registers.

        Other lists are rewritten in place, which preserves aliasing.
        """
        visited_lists: set[ListValue] = set()
        value_counter = count()

        def rewrite_value(value: Value) -> Value:
            if next(value_counter) > MAX_VALUE_COUNT:
                raise ValueLimitExceeded
            if isinstance(value, SCALAR_TYPES):
                return rewrite_scalar(value)
            if isinstance(value, tuple):
                return tuple(map(rewrite_value, value))
            if isinstance(value, CompoundValue):
                return make_compound_value(type(value), value.tag, map(rewrite_value, value.components))
            if isinstance(value, ListValue):
                if value in list_replacements:
                    return list_replacements[value]
                if value not in visited_lists:
                    visited_lists.add(value)
                    value.items = list(map(rewrite_value, value.items))
                    value.summary_elements = list(map(rewrite_value, value.summary_elements))
            return value

        self.globals = {key: rewrite_value(value) for key, value in self.globals.items()}
        self.result = rewrite_value(self.result)
        for frame in self.frames:
            for path in frame.paths:
                path.mask = rewrite_scalar(path.mask)
                path.registers = frame.make_registers(
                    (index, rewrite_value(value)) for index, value in frame.get_live_values(path)
                )
