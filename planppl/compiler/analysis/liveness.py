"""Liveness analysis of bytecode. A register is live if some path may read it before writing it."""

from collections.abc import Iterable, Sequence

from planppl.bytecode.instructions import Instruction
from planppl.bytecode.opcodes import Opcode

_OPCODES_WITHOUT_FALLTHROUGH = frozenset({Opcode.JUMP, Opcode.BACK_EDGE, Opcode.RETURN})


def get_written_registers(instruction: Instruction) -> tuple[int, ...]:
    """Return the registers that `instruction` assigns."""
    if instruction.opcode is Opcode.UNPACK:
        registers: tuple[int, ...] = instruction.immediate
        return registers
    return () if instruction.target_register is None else (instruction.target_register,)


def _make_bitset(registers: Iterable[int]) -> int:
    return sum({1 << register for register in registers})


def compute_liveness(instructions: Sequence[Instruction]) -> list[int]:
    """Return a bitset of the live registers before each of `instructions`, and an empty one for the end."""
    reads = [
        _make_bitset(operand for operand in instruction.operands if isinstance(operand, int))
        for instruction in instructions
    ]
    writes = [_make_bitset(get_written_registers(instruction)) for instruction in instructions]
    live_in = [0] * (len(instructions) + 1)
    has_changed = True
    while has_changed:
        has_changed = False
        for pc in reversed(range(len(instructions))):
            instruction = instructions[pc]
            live_out = 0 if instruction.opcode in _OPCODES_WITHOUT_FALLTHROUGH else live_in[pc + 1]
            if instruction.jump_target is not None:
                live_out |= live_in[instruction.jump_target]
            updated = (live_out & ~writes[pc]) | reads[pc]
            has_changed |= updated != live_in[pc]
            live_in[pc] = updated
    return live_in
