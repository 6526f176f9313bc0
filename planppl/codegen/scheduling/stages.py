"""Splits the vector instructions of a kernel into *stages*: loops that run one after another over a block.

Each elementary function gets a stage of its own. The CPU overlaps the iterations of such short loops, and
they need fewer registers. A value that a later stage uses goes through a *temporary row* in the cache.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise

from planppl.codegen.linear_ir import ARITHMETIC_OPCODES, LinearInstruction
from planppl.ir.operations import OPCODE_TABLE, Opcode

MIN_FUNCTION_COST = 20  # in additions: that of `exp` and `log`
MAX_BUFFER_COUNT = 24  # more would not fit in the first-level cache, so the kernel stays in one stage

type Stage = list[LinearInstruction]


def iterate_top_level_indices(instructions: Sequence[LinearInstruction]) -> Iterator[int]:
    """Yield the indices of the `instructions` outside any conditional or loop."""
    depth = 0
    for index, (opcode, _, _) in enumerate(instructions):
        if opcode is Opcode.IF or opcode is Opcode.LOOP:
            depth += 1
        elif opcode is Opcode.END_IF or opcode is Opcode.WHILE:
            depth -= 1
        elif not depth:
            yield index


def is_elementary_function(opcode: Opcode) -> bool:
    """Return whether `opcode` is arithmetic that expands to a long chain of instructions."""
    return opcode in ARITHMETIC_OPCODES and OPCODE_TABLE[opcode].native_cost >= MIN_FUNCTION_COST


def _find_stage_starts(instructions: Sequence[LinearInstruction]) -> list[int]:
    starts = {0}
    for index in iterate_top_level_indices(instructions):
        if is_elementary_function(instructions[index].opcode):
            starts |= {index, index + 1}
    return sorted(starts)


class _StageBuilder:
    """Divide `instructions` at the indices `starts`. The draws at `draw_indices` are in temporary rows."""

    def __init__(
        self, instructions: Sequence[LinearInstruction], starts: Sequence[int], draw_indices: Collection[int]
    ) -> None:
        self.instructions = instructions
        self.starts = starts
        self.draw_indices = draw_indices
        self.top_level_indices = set(iterate_top_level_indices(instructions))
        self.last_uses = {arg: index for index, (_, args, _) in enumerate(instructions) for arg in args}
        self.row_writes = {
            row: index for index, (opcode, _, row) in enumerate(instructions) if opcode is Opcode.STORE_ROW
        }

    def _can_repeat(self, index: int) -> bool:
        """Return whether instruction `index` gives the same value at its last use, at no more cost."""
        opcode, _, immediate = self.instructions[index]
        if opcode is Opcode.SLOT:  # the row may be updated in place
            return self.row_writes.get(immediate, math.inf) >= self.last_uses[index]
        return opcode is Opcode.BROADCAST

    def build_stage(self, start: int, stop: int) -> Stage:
        """Return the instructions from `start` to `stop`, with the loads and stores of their temporaries."""
        stage: Stage = []
        new_indices: dict[int, int] = {}
        region_starts: list[int] = []
        late_outputs: list[int] = []

        def append_instruction(index: int, instruction: LinearInstruction) -> None:
            new_indices[index] = len(stage)
            stage.append(instruction)

        def store_temporary(index: int) -> None:
            stage.append(LinearInstruction(Opcode.STORE_ROW, (new_indices[index],), ~index))

        for index in range(start, stop):
            opcode, args, immediate = self.instructions[index]
            if index in self.draw_indices:
                continue
            for arg in args:
                if arg not in new_indices:
                    reader = (
                        self.instructions[arg]
                        if self._can_repeat(arg)
                        else LinearInstruction(Opcode.SLOT, (), ~arg)
                    )
                    append_instruction(arg, reader)
            append_instruction(
                index, LinearInstruction(opcode, tuple(new_indices[arg] for arg in args), immediate)
            )
            if opcode is Opcode.IF:
                region_starts.append(new_indices[index])
            elif opcode is Opcode.END_IF:  # the loads within a region are skipped with it
                region_start = region_starts.pop()
                for loaded in [
                    i
                    for i, new in new_indices.items()
                    if new > region_start and (i < start or i in self.draw_indices)
                ]:
                    del new_indices[loaded]
            if self.last_uses.get(index, 0) >= stop and not self._can_repeat(index):
                if index in self.top_level_indices and opcode is not Opcode.VARIABLE:
                    store_temporary(index)
                else:
                    late_outputs.append(index)
        for index in late_outputs:
            store_temporary(index)
        return stage

    def build_stages(self) -> list[Stage]:
        """Return all the stages."""
        return [self.build_stage(*bounds) for bounds in pairwise([*self.starts, len(self.instructions)])]


def assign_buffers(stages: Sequence[Stage]) -> dict[int, int]:
    """Return a buffer index for each temporary row of `stages`. Rows that are never live together share one.

    Row `~k` holds the value of original instruction k. A row that no stage writes is live from the start.
    """
    first_stages: dict[int, int] = {}
    last_stages: dict[int, int] = {}
    for stage_index, stage in enumerate(stages):
        for opcode, _, row in stage:
            if row < 0 and opcode is Opcode.STORE_ROW:
                first_stages[int(row)] = stage_index
            elif row < 0 and opcode is Opcode.SLOT:
                first_stages.setdefault(int(row), 0)
                last_stages[int(row)] = stage_index
    buffer_indices: dict[int, int] = {}
    busy_until: dict[int, int] = {}  # by buffer index: the last stage that reads it
    for row in sorted(first_stages, key=first_stages.__getitem__):
        free_indices = (index for index, last_stage in busy_until.items() if last_stage < first_stages[row])
        buffer_indices[row] = next(free_indices, len(busy_until))
        busy_until[buffer_indices[row]] = last_stages[row]
    return buffer_indices


def split_into_stages(
    instructions: Sequence[LinearInstruction], draw_indices: Collection[int], isolates_functions: bool
) -> list[Stage]:
    """Return the stages of `instructions`: only one unless `isolates_functions`.

    The draws at `draw_indices` are read from temporary rows, which the caller must fill.
    """
    if isolates_functions:
        stages = _StageBuilder(instructions, _find_stage_starts(instructions), draw_indices).build_stages()
        if len(set(assign_buffers(stages).values())) <= MAX_BUFFER_COUNT:
            return stages
    return _StageBuilder(instructions, [0], draw_indices).build_stages()
