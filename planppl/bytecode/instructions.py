"""Instructions over registers, and the loops, functions and sample sites that they form."""

import re
from typing import Any, Literal, NamedTuple

from planppl.bytecode.constants import Constant
from planppl.bytecode.opcodes import Opcode
from planppl.diagnostics import Span
from planppl.frontend.name_resolution import CONDITIONING_BUILTINS

MAIN_FUNCTION_KEY = "<main>"  # the key of the function that holds the top-level statements

# An effect is the name of a built-in that some code may call, or one of these.
EFFECT_MUTATES_LIST = "<mutates a list>"
EFFECT_COMPUTES_INDEX = "<computes an index>"
EFFECT_YIELDS = "<yields>"

type Operand = int | tuple[Constant]  # a register, or a constant in a 1-tuple

# Both arms of a "simple" branch are cheap, so both may run even where the condition is uniform.
type BranchKind = Literal["if", "while", "simple"]


class CallImmediate(NamedTuple):
    """The immediate of `Opcode.CALL`."""

    keywords: tuple[str, ...]  # the names of the trailing arguments
    site_index: int | None  # the index in `BytecodeProgram.sites`, for a call that may create a variable


class AccumulateImmediate(NamedTuple):
    """The immediate of `Opcode.ACCUMULATE_TERM`."""

    operator_name: str  # "Add", "Mult", "min" or "max"
    is_in_place: bool  # whether the statement is an augmented assignment


type Immediate = (
    str | bool | tuple[int, ...] | tuple[str, ...] | CallImmediate | AccumulateImmediate | Loop | Constant
)


class Instruction:
    """One operation. `Opcode` documents the operands and the immediate that each opcode takes."""

    __slots__ = ("immediate", "jump_target", "opcode", "operands", "span_index", "target_register")

    def __init__(
        self,
        opcode: Opcode,
        target_register: int | None,
        operands: tuple[Operand, ...],
        immediate: Immediate,
        span_index: int,
    ) -> None:
        self.opcode = opcode
        self.target_register = target_register
        self.operands = operands
        # The opcode determines which member of `Immediate` this is, which the type system cannot express.
        # A reader declares the member that it expects, where the union would need a check in each handler.
        self.immediate: Any = immediate
        self.span_index = span_index  # in `BytecodeProgram.spans`, or `NO_SPAN`
        self.jump_target: int | None = None  # the pc of a successor other than the next instruction


class Loop:
    """A loop, whose instructions run from `header_pc` to `back_edge_pc` inclusive."""

    def __init__(self, span_index: int, effects: frozenset[str]) -> None:
        self.span_index = span_index
        self.may_condition = not effects.isdisjoint(CONDITIONING_BUILTINS)
        self.may_sample = "sample" in effects
        self.uses_lists = not effects.isdisjoint((EFFECT_MUTATES_LIST, EFFECT_COMPUTES_INDEX))
        self.header_pc = 0
        self.back_edge_pc = 0
        # The sequence of a `for` loop and the index of its next item. A `while` loop has neither.
        self.sequence_register: int | None = None
        self.index_register: int | None = None
        self.target_registers: set[int] = set()  # assigned by the header of a `for` loop
        self.assigned_registers: set[int] = set()  # assigned anywhere in the loop
        self.conditional_registers: set[int] = set()  # assigned under a branch in the loop
        # For the register of each history, the number of trailing items that the loop reads.
        self.history_windows: dict[int, int] = {}


class BytecodeFunction:
    """The instructions of one function. Its first registers hold its parameters, then its captures."""

    def __init__(
        self, key: str, name: str, parameters: tuple[str, ...], captured_names: tuple[str, ...] = ()
    ) -> None:
        self.key = key  # in `BytecodeProgram.functions`
        self.name = name  # that of a nested function follows the enclosing function's and a dot
        self.parameters = parameters
        self.captured_names = captured_names
        self.register_names: list[str] = [*parameters, *captured_names]  # a temporary has the name ""
        self.instructions: list[Instruction] = []
        self.loops: list[Loop] = []  # in preorder, so an outer loop precedes those that it contains
        # By pc, a bitset of the registers that are live before the instruction.
        self.liveness_bitsets: list[int] = []
        self._registers_by_bitset: dict[int, list[int]] = {}
        self._enclosing_loops_by_pc: dict[int, list[Loop]] = {}

    def get_enclosing_loops(self, pc: int) -> list[Loop]:
        """Return the loops that contain the instruction at `pc`, outermost first."""
        if pc not in self._enclosing_loops_by_pc:
            self._enclosing_loops_by_pc[pc] = [
                loop for loop in self.loops if loop.header_pc <= pc <= loop.back_edge_pc
            ]
        return self._enclosing_loops_by_pc[pc]

    def get_live_registers(self, pc: int) -> list[int]:
        """Return the registers that are live before the instruction at `pc`, in ascending order."""
        bitset = self.liveness_bitsets[pc]
        if bitset not in self._registers_by_bitset:
            # In a long function most registers are dead, and a text search skips them fastest.
            binary_digits = f"{bitset:b}"[::-1]
            self._registers_by_bitset[bitset] = [digit.start() for digit in re.finditer("1", binary_digits)]
        return self._registers_by_bitset[bitset]


class Site(NamedTuple):
    """A call of `sample` in the source, or a call of `observe` whose result is used."""

    name: str | None  # of the variable that receives the value
    function_name: str
    span: Span  # covers the variable's name and annotation, or the call if there is no variable
    plan: str | None  # the annotation, if it is `symbolic` or `sample`
    is_simple_assignment: bool  # whether the statement is `name = sample(...)`, which can carry a plan
    is_observation: bool = False  # whether the call is of `observe`
