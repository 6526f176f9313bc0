"""Schedules the varying nodes of a step as vector instructions.

An expensive arm of a `SELECT` or an `AND` goes in an `IF` region, which a vector skips if no lane needs it.
"""

import math
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from planppl.codegen.linear_ir import LinearInstruction
from planppl.codegen.scheduling.scalar_scheduler import ScalarScheduler
from planppl.ir.dataflow import IrNode, IrValue, sort_topologically
from planppl.ir.numpy_evaluator import MAX_LOOP_ITERATIONS, find_loop_variant_nodes, group_loop_bodies
from planppl.ir.operations import OPCODE_TABLE, OPERATIONS, RANDOM_OPCODES, Opcode

# In additions. A cheaper arm is always computed, since testing its condition has a cost too.
MIN_SKIPPED_ARM_COST = 25
# In nested conditions. It bounds the length of a `PathCondition` and the recursion of the scheduler.
MAX_CONDITION_DEPTH = 8

_CONDITIONAL_OPCODES = (Opcode.SELECT, Opcode.AND)  # operand 0 decides whether the others are needed

# The (condition, required value) pairs, outermost first, outside which a node's value is never used.
type PathCondition = tuple[tuple[IrValue, bool], ...]


class RowWrite(NamedTuple):
    """Describe one output of a kernel."""

    opcode: Opcode  # `STORE_ROW` or `STORE_EXTRA_ROW`
    row: int
    value: IrValue


class SelectHints(NamedTuple):
    """Identify the selects whose conditions are predictable."""

    branchless_nodes: Sequence[IrValue] = ()  # they can seldom skip an arm, so they get no `IF` region
    fast_path: IrValue = 0.0  # its condition nearly always holds, so its other arm gets a cold region


def _schedule_for_register_pressure(nodes: list[IrNode], roots: Iterable[IrValue]) -> list[IrNode]:
    """Return `nodes` with each sole user of a value moved up to its operands, to shorten live ranges."""
    use_counts = Counter(chain(roots, *(node.args for node in nodes)))
    ranks: dict[IrValue, int] = {}
    for node in nodes:
        if node.opcode is Opcode.SLOT:
            continue
        operands = [arg for arg in node.args if arg in ranks]
        frees_register = node.opcode in OPERATIONS and any(use_counts[arg] == 1 for arg in operands)
        ranks[node] = max(map(ranks.__getitem__, operands)) if frees_register else node.creation_index
    return sorted(nodes, key=lambda node: ranks.get(node, -1))


def _compute_path_conditions(
    nodes: Sequence[IrNode], roots: Iterable[IrValue], branchless_nodes: Container[IrValue]
) -> dict[IrValue, PathCondition]:
    """Return the path condition of each of the sorted `nodes`. `branchless_nodes` use all their operands."""
    path_conditions: dict[IrValue, PathCondition] = dict.fromkeys(roots, ())
    for node in reversed(nodes):
        node_path = path_conditions[node]
        is_conditional = (
            node.opcode in _CONDITIONAL_OPCODES
            and node not in branchless_nodes
            and len(node_path) < MAX_CONDITION_DEPTH
        )
        for operand_index, arg in enumerate(node.args):
            if not isinstance(arg, IrNode) or arg.is_uniform:
                continue
            use_path = node_path
            if is_conditional and operand_index:
                branch = (node.args[0], operand_index == 1)
                if branch not in node_path:
                    use_path = (*node_path, branch)
            common_prefix = path_conditions.get(arg, use_path)
            while common_prefix != use_path[: len(common_prefix)]:
                common_prefix = common_prefix[:-1]
            path_conditions[arg] = common_prefix
    return path_conditions


def schedule_vector_instructions(
    scalars: ScalarScheduler, writes: Sequence[RowWrite], hints: SelectHints | None = None
) -> list[LinearInstruction]:
    """Return the vector instructions that perform `writes`, and add the uniform operands to `scalars`."""
    roots = [write.value for write in writes]
    nodes = sort_topologically(roots, include_uniform=False)
    scheduler = _VectorScheduler(scalars, nodes, roots, hints or SelectHints())
    pending_writes: dict[IrValue, list[RowWrite]] = {}
    for write in writes:
        pending_writes.setdefault(write.value, []).append(write)
    for node in _schedule_for_register_pressure(nodes, roots):
        if not scheduler.path_conditions[node] and node not in scheduler.loop_ids:
            scheduler.schedule_node(node)
            for write in pending_writes.pop(node, ()):
                scheduler.schedule_write(write)
    for write in chain(*pending_writes.values()):  # of uniform values
        scheduler.schedule_write(write)
    return scheduler.instructions


class _VectorScheduler:
    """Accumulate the vector instructions for the topologically sorted varying `nodes`."""

    def __init__(
        self,
        scalars: ScalarScheduler,
        nodes: Sequence[IrNode],
        roots: Sequence[IrValue],
        hints: SelectHints,
    ) -> None:
        self.fast_path = hints.fast_path
        self.scalars = scalars
        self.instructions: list[LinearInstruction] = []
        self.node_indices: dict[IrValue, int] = {}
        # The `SLOT` and `BROADCAST` instructions in scope. Each is emitted at its first use.
        self.input_indices: dict[tuple[Opcode, int], int] = {}
        self.input_rows = {node.index + 1 for node in nodes if node.opcode is Opcode.SLOT}
        self.loop_ids = find_loop_variant_nodes(nodes)
        self.loop_bodies = group_loop_bodies(self.loop_ids)
        self.branchless_nodes = {*hints.branchless_nodes, *self.loop_ids}
        self.path_conditions = _compute_path_conditions(nodes, roots, self.branchless_nodes)

    def _emit_instruction(self, opcode: Opcode, *args: int, immediate: int = 0) -> int:
        self.instructions.append(LinearInstruction(opcode, args, immediate))
        return len(self.instructions) - 1

    def _read_input(self, opcode: Opcode, immediate: int) -> int:
        if (opcode, immediate) not in self.input_indices:
            self.input_indices[opcode, immediate] = self._emit_instruction(opcode, immediate=immediate)
        return self.input_indices[opcode, immediate]

    def _get_index(self, value: IrValue) -> int:
        """Return the instruction index of `value`, which is an input or has been scheduled."""
        if not isinstance(value, IrNode) or value.is_uniform:
            return self._read_input(Opcode.BROADCAST, self.scalars[value])
        if value.opcode is Opcode.SLOT:
            return self._read_input(Opcode.SLOT, value.index + 1)
        return self.node_indices[value]

    def schedule_write(self, write: RowWrite) -> None:
        """Append `write`. A row may be updated in place, so any read of it comes first."""
        if write.opcode is Opcode.STORE_ROW and write.row in self.input_rows:
            self._read_input(Opcode.SLOT, write.row)
        self._emit_instruction(write.opcode, self._get_index(write.value), immediate=write.row)

    def schedule_node(self, node: IrNode) -> None:
        """Append the instructions of `node`, whose unconditional operands have been scheduled."""
        opcode = node.opcode
        if opcode is Opcode.SLOT or node in self.node_indices:
            return
        if opcode is Opcode.LOOP:
            self._schedule_loop(node)
        elif opcode is Opcode.CALL:
            arguments = list(map(self._get_index, node.args))
            variables = [self._emit_instruction(Opcode.VARIABLE, argument) for argument in arguments]
            self._emit_instruction(Opcode.CALL, *variables, immediate=self.scalars.intern_table(node.routine))
            self.node_indices[node] = variables[0]
        elif opcode is Opcode.RESULT:
            self.node_indices[node] = self.node_indices[node.args[0]] + node.index
        else:
            if opcode in _CONDITIONAL_OPCODES and node not in self.branchless_nodes:
                for operand_index in range(1, len(node.args)):
                    self._schedule_arm(node, operand_index)
            if opcode is Opcode.LOAD:
                immediate = self.scalars.intern_table(node.table_name)
            else:
                immediate = node.index if opcode in RANDOM_OPCODES else 0
            args = map(self._get_index, node.args)
            self.node_indices[node] = self._emit_instruction(opcode, *args, immediate=immediate)

    def _schedule_arm(self, conditional: IrNode, operand_index: int) -> None:
        """Append the nodes that only operand `operand_index` of `conditional` needs."""
        arm_nodes: set[IrNode] = set()
        stack = [conditional.args[operand_index]]
        while stack:
            node = stack.pop()
            if (
                isinstance(node, IrNode)
                and not node.is_uniform
                and node not in self.node_indices
                and node not in arm_nodes
            ):
                arm_nodes.add(node)
                stack += node.args
        is_cold = conditional is self.fast_path and operand_index == 2
        is_skippable = is_cold or (
            sum(OPCODE_TABLE[node.opcode].native_cost for node in arm_nodes) >= MIN_SKIPPED_ARM_COST
        )
        arm_depth = len(self.path_conditions[conditional]) + 1
        if is_skippable:
            condition = self._get_index(conditional.args[0])
            if operand_index != 1:
                condition = self._emit_instruction(Opcode.NOT, condition)
            self._emit_instruction(Opcode.IF, condition, immediate=int(is_cold))
            outer_inputs = dict(self.input_indices)
        for node in sorted(arm_nodes, key=attrgetter("creation_index")):
            if len(self.path_conditions[node]) <= arm_depth and node not in self.loop_ids:
                self.schedule_node(node)
        if is_skippable:
            self._emit_instruction(Opcode.END_IF)
            self.input_indices = outer_inputs

    def _schedule_loop(self, loop: IrNode) -> None:
        """Append `loop`, with the exit conditions of the NumPy evaluator. It maps to its first variable."""
        emit, get_index = self._emit_instruction, self._get_index
        variable_count = len(loop.args) // 2
        is_alive = emit(Opcode.LT, get_index(-math.inf), self._read_input(Opcode.SLOT, 0))
        initial_state = list(map(get_index, loop.args[:variable_count]))
        zero = get_index(0.0)
        true = emit(Opcode.EQ, zero, zero)
        *state, iteration, is_active = (
            emit(Opcode.VARIABLE, index) for index in (*initial_state, zero, true)
        )
        self.node_indices[loop] = iteration - variable_count

        emit(Opcode.LOOP)
        for node in self.loop_bodies.get(loop.index, ()):
            if node.opcode is Opcode.LOOP_ITERATION:
                self.node_indices[node] = iteration
            elif node.opcode is Opcode.LOOP_VARIABLE:
                self.node_indices[node] = state[node.loop_variable[1]]
            else:
                self.schedule_node(node)
        *body_results, should_continue = map(get_index, loop.args[variable_count:])
        next_state = [emit(Opcode.SELECT, is_active, *pair) for pair in zip(body_results, state, strict=True)]
        next_iteration = emit(Opcode.ADD, iteration, get_index(1.0))
        stays_active = emit(Opcode.LT, next_iteration, get_index(MAX_LOOP_ITERATIONS))
        not_nan_tests = [emit(Opcode.EQ, value, value) for value in next_state]
        for condition in is_active, should_continue, is_alive, *not_nan_tests:
            stays_active = emit(Opcode.AND, stays_active, condition)
        for variable, value in zip(state, next_state, strict=True):
            emit(Opcode.ASSIGN, variable, value)
        emit(Opcode.ASSIGN, iteration, next_iteration)
        emit(Opcode.ASSIGN, is_active, stays_active)
        emit(Opcode.WHILE, stays_active)
