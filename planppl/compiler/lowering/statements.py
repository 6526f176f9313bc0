"""Lowering of the statements that a function body may contain."""

import ast
import math
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from planppl.bytecode.instructions import AccumulateImmediate, BytecodeFunction, Instruction
from planppl.bytecode.opcodes import Opcode
from planppl.bytecode.program import BytecodeProgram
from planppl.compiler.analysis.effects import EffectAnalysis
from planppl.compiler.analysis.list_access import (
    ALLOCATION_BUILTINS,
    Preallocation,
    find_history_windows,
    match_preallocation,
)
from planppl.compiler.analysis.reductions import Reduction, find_reductions
from planppl.compiler.lowering.expressions import DeferredAllocation, ExpressionLowering, get_operator_name
from planppl.frontend import SourceModule


class _OpenReduction(NamedTuple):
    """A reduction, with the register of the list that holds its pending terms."""

    reduction: Reduction
    terms_register: int


class StatementLowering(ExpressionLowering):
    """Lowers statements other than `def`, which closure conversion removes, and `import`."""

    def __init__(
        self,
        bytecode: BytecodeProgram,
        effect_analysis: EffectAnalysis,
        module: SourceModule,
        function: BytecodeFunction,
    ) -> None:
        super().__init__(bytecode, effect_analysis, module, function)
        self.result_register = self.allocate_register()
        self.return_jumps: list[Instruction] = []  # to be patched to the function's `RETURN`
        self._reductions: dict[ast.stmt, _OpenReduction] = {}

    def lower_block(self, statements: Sequence[ast.stmt]) -> None:
        """Lower `statements` in order. Defer the allocation of a local list that a later one fills."""
        for index, statement in enumerate(statements):
            preallocation = match_preallocation(statement, islice(statements, index + 1, None))
            if (
                preallocation
                and self.is_register_variable(preallocation.allocation.name)
                and not any(map(self._is_shadowed, ALLOCATION_BUILTINS))
            ):
                self._lower_preallocation(statement, preallocation)
            else:
                self.lower_statement(statement)

    def lower_statement(self, node: ast.stmt) -> None:
        """Lower `node`. `pass`, `nonlocal` and a bare annotation emit nothing."""
        match node:
            case _ if node in self._reductions:
                self._lower_reduction_update(node)
            case ast.Expr(ast.Yield(value)):
                self.emit_instruction(Opcode.YIELD, node, self.lower_expression(value))
            case ast.Expr(value):
                self.mark_unused(value)
                self.lower_expression(value)
            case ast.Assign(
                [ast.Name(name)], ast.BinOp(ast.Name(left_name), ast.Add(), ast.List() as items)
            ) if name == left_name and self.is_register_variable(name):
                operands = self.scope[name], self.lower_expression(items)
                self.emit_store(name, node, self.emit_value(Opcode.CONCATENATE_OR_EXTEND, node, *operands))
            case ast.Assign(targets, value):
                self._lower_plain_assignment(node, targets, value)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._lower_plain_assignment(node, [target], value)
            case ast.AugAssign():
                self._lower_augmented_assignment(node)
            case ast.If(test, body, orelse):
                branch = self.begin_then_arm(test, self.lower_expression(test))
                self.lower_block(body)
                jump = self.begin_else_arm(test, branch)
                self.lower_block(orelse)
                self.end_conditional(test, jump)
            case ast.For():
                self._lower_for_loop(node)
            case ast.While(test, body):
                with self.open_loop(node, find_history_windows(node)) as open_loop:
                    condition = self.lower_expression(test)
                    branch = self.emit_instruction(Opcode.BRANCH, test, condition, immediate="while")
                    open_loop.exit_jumps.append(branch)
                    self.lower_block(body)
            case ast.Break():
                self.open_loops[-1].exit_jumps.append(self.emit_instruction(Opcode.JUMP, node))
            case ast.Continue():
                self.open_loops[-1].continue_jumps.append(self.emit_instruction(Opcode.JUMP, node))
            case ast.Return(value):
                self.emit_move(self.result_register, node, self.lower_expression(value))
                self.return_jumps.append(self.emit_instruction(Opcode.JUMP, node))
            case ast.Assert(test, message):
                literal = message.value if isinstance(message, ast.Constant) else None
                assert isinstance(literal, int | float | str | None), "the subset check admits nothing else"
                self.emit_instruction(Opcode.ASSERT, node, self.lower_expression(test), immediate=literal)

    def _is_shadowed(self, builtin_name: str) -> bool:
        return builtin_name in self.scope or builtin_name in self.module.bindings

    def _lower_plain_assignment(
        self, node: ast.Assign | ast.AnnAssign, targets: Sequence[ast.expr], value: ast.expr
    ) -> None:
        self.assignments_by_value[value] = node
        result = self.lower_expression(value)
        if len(targets) > 1:
            # Copy it, because an earlier target may overwrite the variable that holds the value.
            result = self.emit_value(Opcode.MOVE, node, result)
        for target in targets:
            self.lower_assignment(target, result)

    def _lower_augmented_assignment(self, node: ast.AugAssign) -> None:
        target, operator_name = node.target, get_operator_name(node.op)
        if isinstance(target, ast.Subscript):
            container, index = self.lower_subscript_operands(target)
            old_item = self.emit_value(Opcode.LOAD_SUBSCRIPT, target, container, index)
            right = self.lower_expression(node.value)
            new_item = self.emit_value(Opcode.INPLACE_OP, node, old_item, right, immediate=operator_name)
            self.emit_instruction(Opcode.STORE_SUBSCRIPT, target, container, index, new_item)
        else:
            operands = self.lower_expressions([target, node.value])
            result = self.emit_value(Opcode.INPLACE_OP, node, *operands, immediate=operator_name)
            self.lower_assignment(target, result)

    def _lower_for_loop(self, node: ast.For) -> None:
        """Lower `node`, with the deferred allocations that it fills and the reductions in its body."""
        filled_lists = {
            name: deferred
            for name, deferred in self.deferred_allocations.items()
            if deferred.preallocation.loop is node
        }
        reductions = {
            statement: _OpenReduction(reduction, self.emit_value(Opcode.BUILD_LIST, node))
            for statement, reduction in find_reductions(node).items()
            if self.is_register_variable(reduction.accumulator_name)
            and not self._is_shadowed(reduction.operator_name)
        }
        self._reductions |= reductions
        iterable = self.lower_expression(node.iter)
        history_windows = find_history_windows(node, filled_lists)
        with self.open_for_loop(node, node.iter, node.target, iterable, history_windows) as open_loop:
            for _, terms_register in reductions.values():
                open_loop.loop.history_windows[terms_register] = 0
            # Grow the lists at the start of the iteration, so that they do not grow under a branch.
            for name, (preallocation, length, fill_value) in filled_lists.items():
                counter = self.emit_local_load(preallocation.counter_name, node)
                self.emit_instruction(Opcode.GROW_LIST, node, self.scope[name], length, fill_value, counter)
            self.lower_block(node.body)
        for deferred in filled_lists.values():
            self._finalize_allocation(node, deferred)
        for statement, ((name, operator_name, _), terms_register) in reductions.items():
            result = self.emit_value(
                Opcode.FINALIZE_REDUCTION,
                statement,
                terms_register,
                self.scope[name],
                immediate=operator_name,
            )
            self.emit_store(name, statement, result)

    def _lower_reduction_update(self, node: ast.stmt) -> None:
        (name, operator_name, term), terms_register = self._reductions[node]
        operands = terms_register, self.scope[name], self.lower_expression(term)
        result = self.emit_value(
            Opcode.ACCUMULATE_TERM,
            node.value if isinstance(node, ast.Assign) else node,
            *operands,
            immediate=AccumulateImmediate(operator_name, is_in_place=isinstance(node, ast.AugAssign)),
        )
        self.emit_store(name, node, result)

    def _lower_preallocation(self, node: ast.stmt, preallocation: Preallocation) -> None:
        """Lower `node` as a runtime choice between itself and an empty list that grows on demand."""
        allocation = preallocation.allocation
        length = self.emit_value(Opcode.MOVE, node, self.lower_expression(allocation.length))
        branch = self.begin_then_arm(node, self.emit_value(Opcode.IS_ALLOCATION_DEFERRED, node, length))
        self.emit_store(allocation.name, node, self.emit_value(Opcode.BUILD_LIST, node))
        jump = self.begin_else_arm(node, branch)
        self.lower_statement(node)
        self.end_conditional(node, jump)
        fill_value = self.lower_expression(allocation.fill_value)
        self.deferred_allocations[allocation.name] = DeferredAllocation(preallocation, length, fill_value)

    def _finalize_allocation(self, node: ast.For, deferred: DeferredAllocation) -> None:
        """After the loop `node`, grow the list of `deferred` to its full length, and apply any `array`."""
        (allocation, _, _), length, fill_value = deferred
        list_register = self.scope[allocation.name]
        self.emit_instruction(Opcode.GROW_LIST, node, list_register, length, fill_value, (math.inf,))
        del self.deferred_allocations[allocation.name]
        if allocation.is_array:
            branch = self.begin_then_arm(node, self.emit_value(Opcode.IS_ALLOCATION_DEFERRED, node, length))
            self.emit_move(list_register, node, self.emit_builtin_call("array", node, list_register))
            self.end_conditional(node, self.begin_else_arm(node, branch))
