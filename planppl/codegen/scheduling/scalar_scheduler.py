"""Schedules the uniform nodes of a step as scalar instructions."""

from collections.abc import Iterable
from functools import cache

from planppl.codegen.linear_ir import LinearInstruction
from planppl.ir.dataflow import IrNode, IrValue, Routine, sort_topologically
from planppl.ir.operations import Opcode

# Creates a `LinearInstruction` without the Python-level constructor, which matters in very long steps.
_new_tuple = tuple.__new__


class ScalarScheduler(dict[IrValue, int]):
    """Map each uniform value to the index of its instruction. A lookup appends any missing instructions."""

    def __init__(self) -> None:
        self.instructions: list[LinearInstruction] = []
        self.table_indices: dict[str | Routine, int] = {}
        self._constant_indices: dict[str, int] = {}  # by `float.hex`

    def intern_table(self, table: str | Routine) -> int:
        """Return the index of `table` among the tables and routines of the step."""
        return self.table_indices.setdefault(table, len(self.table_indices))

    def __missing__(self, value: IrValue) -> int:
        if isinstance(value, IrNode):
            if value.opcode is Opcode.SLOT:
                self[value] = len(self.instructions)
                self.instructions.append(_new_tuple(LinearInstruction, (Opcode.SLOT, (), value.immediate)))
            else:
                self.schedule_values([value])
            return self[value]
        key = float(value).hex()
        if key not in self._constant_indices:
            self._constant_indices[key] = len(self.instructions)
            self.instructions.append(LinearInstruction(Opcode.CONSTANT, (), float(value)))
        if value != 0:  # 0.0 and -0.0 would be one dictionary key
            self[value] = self._constant_indices[key]
        return self._constant_indices[key]

    def schedule_values(self, values: Iterable[IrValue]) -> None:
        """Append instructions for the uniform nodes that `values` depend on. Slots are read on first use."""
        instructions, get_index = self.instructions, self.__getitem__
        for node in sort_topologically(values, excluded=self):
            opcode = node.opcode
            if opcode is Opcode.SLOT or not node.is_uniform:
                continue
            if opcode is Opcode.RESULT:
                self[node] = self[node.args[0]] + node.index
            elif opcode is Opcode.CALL:
                self._schedule_call(node)
            else:
                args = tuple(map(get_index, node.args))
                immediate = self.intern_table(node.table_name) if opcode is Opcode.LOAD else 0
                self[node] = len(instructions)
                instructions.append(_new_tuple(LinearInstruction, (opcode, args, immediate)))

    def _schedule_call(self, call: IrNode) -> None:
        """Append a variable for each argument of `call`, then the call. `call` maps to its first variable."""
        variables = list(map(cache(self._make_variable), call.args))
        self[call] = first_index = len(self.instructions)
        self.instructions += variables
        args = tuple(range(first_index, len(self.instructions)))
        self.instructions.append(LinearInstruction(Opcode.CALL, args, self.intern_table(call.routine)))

    def _make_variable(self, value: IrValue) -> LinearInstruction:
        """Return an instruction that copies `value` to a variable. A slot is read directly into it."""
        if type(value) is IrNode and value.opcode is Opcode.SLOT:
            return _new_tuple(LinearInstruction, (Opcode.SLOT_VARIABLE, (), value.immediate))
        return LinearInstruction(Opcode.VARIABLE, (self[value],))
