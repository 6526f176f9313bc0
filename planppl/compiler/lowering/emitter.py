"""The emitter, which appends instructions to one function and tracks its registers, branches and loops."""

import ast
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from planppl.bytecode.constants import UNSET
from planppl.bytecode.instructions import BranchKind, BytecodeFunction, Immediate, Instruction, Loop, Operand
from planppl.bytecode.opcodes import Opcode
from planppl.bytecode.program import BytecodeProgram
from planppl.compiler.analysis.effects import EffectAnalysis
from planppl.compiler.analysis.liveness import compute_liveness, get_written_registers
from planppl.diagnostics import NO_SPAN
from planppl.frontend import SourceModule, get_node_span

_BOX_INDEX: Operand = (-1,)  # of the one item of a box


class OpenLoop(NamedTuple):
    """A loop whose body is being emitted."""

    loop: Loop
    branch_depth: int  # at the loop header
    exit_jumps: list[Instruction]  # to be patched to the instruction after the loop
    continue_jumps: list[Instruction]  # to be patched to the back edge


class BytecodeEmitter:
    """Appends instructions to `function`, whose source is in `module`."""

    def __init__(
        self,
        bytecode: BytecodeProgram,
        effect_analysis: EffectAnalysis,
        module: SourceModule,
        function: BytecodeFunction,
    ) -> None:
        self.bytecode = bytecode
        self.effect_analysis = effect_analysis
        self.module = module
        self.function = function
        # The register of each local variable. Other names are globals or built-ins.
        self.scope = {name: register for register, name in enumerate(function.register_names)}
        self.boxed_names: frozenset[str] = frozenset()  # the local variables whose registers hold boxes
        self.open_loops: list[OpenLoop] = []
        self.branch_depth = 0

    def finalize_function(self) -> None:
        """Compute the liveness of the finished function, and add the function to the program."""
        self.function.liveness_bitsets = compute_liveness(self.function.instructions)
        self.bytecode.functions[self.function.key] = self.function

    def allocate_register(self, name: str = "") -> int:
        """Return a new register for the variable `name`, or for a temporary if `name` is empty."""
        self.function.register_names.append(name)
        return len(self.function.register_names) - 1

    def add_span(self, node: ast.AST | None) -> int:
        """Add the span of `node` to the program and return its index. Prelude code gets `NO_SPAN`."""
        if node is None or self.module not in self.bytecode.module_prefixes:
            return NO_SPAN
        self.bytecode.spans.append(get_node_span(self.module.source, node))
        return len(self.bytecode.spans) - 1

    def get_global_key(self, name: str) -> str:
        """Return the key of the global `name` of the current module."""
        return self.bytecode.module_prefixes[self.module] + name

    def emit_instruction(
        self,
        opcode: Opcode,
        node: ast.AST | None,
        *operands: Operand,
        target_register: int | None = None,
        immediate: Immediate = None,
    ) -> Instruction:
        """Append and return an instruction with the span of `node`. Record its writes in the open loops."""
        instruction = Instruction(opcode, target_register, operands, immediate, self.add_span(node))
        self.function.instructions.append(instruction)
        for open_loop in self.open_loops:
            written_registers = get_written_registers(instruction)
            open_loop.loop.assigned_registers.update(written_registers)
            if self.branch_depth > open_loop.branch_depth:
                open_loop.loop.conditional_registers.update(written_registers)
        return instruction

    def emit_value(
        self, opcode: Opcode, node: ast.AST | None, *operands: Operand, immediate: Immediate = None
    ) -> int:
        """Append an instruction that writes to a new register, and return that register."""
        register = self.allocate_register()
        self.emit_instruction(opcode, node, *operands, target_register=register, immediate=immediate)
        return register

    def emit_move(self, register: int, node: ast.AST, value: Operand) -> None:
        """Append a copy of `value` to `register`."""
        self.emit_instruction(Opcode.MOVE, node, value, target_register=register)

    def is_register_variable(self, name: str) -> bool:
        """Return whether `name` is a local variable whose register holds its value, and not a box."""
        return name in self.scope and name not in self.boxed_names

    def emit_box(self, name: str, node: ast.AST, is_assigned: bool = False) -> None:
        """Append the creation of the box of `name`. If `is_assigned`, it takes the value of the register."""
        register = self.scope[name]
        content: Operand = register if is_assigned else (UNSET,)
        self.emit_instruction(Opcode.BUILD_LIST, node, content, target_register=register)

    def emit_local_load(self, name: str, node: ast.AST) -> int:
        """Return a register with the value of the local variable `name`, which is loaded if it is boxed."""
        if self.is_register_variable(name):
            return self.scope[name]
        register = self.allocate_register(name)  # so that the error for an empty box names the variable
        operands = self.scope[name], _BOX_INDEX
        self.emit_instruction(Opcode.LOAD_SUBSCRIPT, node, *operands, target_register=register)
        return register

    def emit_store(self, name: str, node: ast.AST, value: Operand) -> None:
        """Append an assignment of `value` to the local or global variable `name`."""
        if self.is_register_variable(name):
            self.emit_move(self.scope[name], node, value)
        elif name in self.scope:
            self.emit_instruction(Opcode.STORE_SUBSCRIPT, node, self.scope[name], _BOX_INDEX, value)
        else:
            self.emit_instruction(Opcode.STORE_GLOBAL, node, value, immediate=self.get_global_key(name))

    def patch_jumps(self, *jumps: Instruction) -> None:
        """Make the next instruction to be emitted the target of `jumps`."""
        for jump in jumps:
            jump.jump_target = len(self.function.instructions)

    def begin_then_arm(
        self, node: ast.AST, condition: Operand, branch_kind: BranchKind = "if"
    ) -> Instruction:
        """Begin a conditional on `condition`, and return its branch instruction for `begin_else_arm`."""
        branch = self.emit_instruction(Opcode.BRANCH, node, condition, immediate=branch_kind)
        self.branch_depth += 1
        return branch

    def begin_else_arm(self, node: ast.AST, branch: Instruction) -> Instruction:
        """End the first arm of `branch`, and return the jump over the second for `end_conditional`."""
        jump = self.emit_instruction(Opcode.JUMP, node)
        self.patch_jumps(branch)
        return jump

    def end_conditional(self, node: ast.AST, jump: Instruction) -> None:
        """End the second arm of a conditional, whose first arm ends in `jump`."""
        self.branch_depth -= 1
        self.patch_jumps(jump)
        self.emit_instruction(Opcode.JOIN, node)

    @contextmanager
    def open_loop(self, node: ast.AST, history_windows: Mapping[str, int]) -> Iterator[OpenLoop]:
        """Emit the entry and the back edge of the loop `node` around the body of the `with` statement.

        `history_windows` gives the number of trailing items that the loop reads of each history, by name.
        """
        loop = Loop(self.add_span(node), self.effect_analysis.compute_effects(self.module, node))
        loop.history_windows = {
            self.scope[name]: window
            for name, window in history_windows.items()
            if self.is_register_variable(name)
        }
        self.function.loops.append(loop)
        self.emit_instruction(Opcode.ENTER_LOOP, node, immediate=loop)
        loop.header_pc = len(self.function.instructions)
        open_loop = OpenLoop(loop, self.branch_depth, exit_jumps=[], continue_jumps=[])
        self.open_loops.append(open_loop)
        yield open_loop
        self.open_loops.pop()
        self.patch_jumps(*open_loop.continue_jumps)
        loop.back_edge_pc = len(self.function.instructions)
        back_edge = self.emit_instruction(Opcode.BACK_EDGE, node, immediate=loop)
        back_edge.jump_target = loop.header_pc
        self.patch_jumps(*open_loop.exit_jumps)
