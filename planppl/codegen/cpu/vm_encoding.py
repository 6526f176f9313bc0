"""Encodes linear IR as bytecode for the vector VM, so that a new step needs no LLVM compilation.

An instruction is five 32-bit words: its opcode number, its result register and three operands. An unused
register operand is -1. The immediate, if any, takes the last operand.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from planppl.codegen.linear_ir import ARITHMETIC_OPCODES, SLOT_READ_OPCODES, LinearInstruction
from planppl.ir.operations import RANDOM_OPCODES, Opcode

type VmBytecode = NDArray[np.int32]

INSTRUCTION_WORDS = 5
# An opcode's number is its index in one of these tuples.
SCALAR_OPCODES = (
    Opcode.RETURN,
    Opcode.GUARD,
    Opcode.SLOT,
    Opcode.LOAD,
    Opcode.RECORD_ADDRESS,
    Opcode.VARIABLE,
    Opcode.CALL,
    *ARITHMETIC_OPCODES,
)
VECTOR_OPCODES = (
    Opcode.RETURN,
    Opcode.SLOT,
    Opcode.BROADCAST,
    Opcode.STORE_ROW,
    Opcode.STORE_EXTRA_ROW,
    Opcode.VARIABLE,
    Opcode.IF,
    Opcode.WHILE,
    Opcode.LOAD,
    Opcode.RECORD_ADDRESS,
    Opcode.PARTICLE_INDEX,
    *RANDOM_OPCODES,
    Opcode.CALL,
    *ARITHMETIC_OPCODES,
)
_SCALAR_NUMBERS = frozendict({opcode: number for number, opcode in enumerate(SCALAR_OPCODES)})
_VECTOR_NUMBERS = frozendict({opcode: number for number, opcode in enumerate(VECTOR_OPCODES)})
_OPCODES_WITHOUT_RESULT = frozenset(
    {
        Opcode.STORE_ROW,
        Opcode.STORE_EXTRA_ROW,
        Opcode.IF,
        Opcode.END_IF,
        Opcode.LOOP,
        Opcode.WHILE,
        Opcode.ASSIGN,
        Opcode.CALL,
    }
)
_RETURN_WORDS = (0,) * INSTRUCTION_WORDS


def _encode_instruction(number: int, result: int, operands: Sequence[int], immediate: float) -> Sequence[int]:
    first, second = (*operands, -1, -1)[:2]
    return number, result, first, second, operands[2] if len(operands) > 2 else int(immediate)


def encode_scalar_instructions(
    instructions: Sequence[LinearInstruction], guard_length: int
) -> tuple[VmBytecode, VmBytecode]:
    """Return the bytecode of the guard and of the prologue. An instruction's register is its index.

    The prologue is sorted by dependency depth and then by opcode, so that the CPU can predict the dispatch
    and overlap independent instructions.
    """
    words: list[float] = []
    depths: list[int] = []
    # The first three cases are fast paths of the last, since a step can have very many instructions.
    for index, (opcode, args, immediate) in enumerate(instructions):
        if len(args) == 2 and opcode is not Opcode.CALL:
            left, right = args
            words += _SCALAR_NUMBERS[opcode], index, left, right, 0
            depths.append(1 + (depths[left] if depths[left] > depths[right] else depths[right]))
        elif opcode in SLOT_READ_OPCODES:
            words += _SCALAR_NUMBERS[Opcode.SLOT], index, -1, -1, immediate
            depths.append(0)
        elif opcode is Opcode.VARIABLE:
            words += _SCALAR_NUMBERS[opcode], index, args[0], -1, 0
            depths.append(1 + depths[args[0]])
        elif opcode is Opcode.CONSTANT:  # its register is initialized in advance
            words += _RETURN_WORDS
            depths.append(0)
        else:
            operands = args[:1] if opcode is Opcode.CALL else args
            words += _encode_instruction(_SCALAR_NUMBERS[opcode], index, operands, immediate)
            depths.append(1 + max(map(depths.__getitem__, args)) if args else 0)
            if opcode is Opcode.CALL:  # a user of its variables must follow it
                depths[args[0] :] = [depths[-1]] * (len(args) + 1)
    encoded = np.array(words, np.int32).reshape(-1, INSTRUCTION_WORDS)
    guard, prologue = encoded[:guard_length], encoded[guard_length:]
    prologue = prologue[np.lexsort((prologue[:, 0], np.array(depths[guard_length:])))]
    return _finish_bytecode(guard), _finish_bytecode(prologue)


def _finish_bytecode(encoded: VmBytecode) -> VmBytecode:
    """Return the rows of `encoded` as flat bytecode, without the constants and with a final `RETURN`."""
    return np.append(encoded[encoded[:, 0] > 0], np.array(_RETURN_WORDS, np.int32))


def _find_last_uses(instructions: Sequence[LinearInstruction]) -> dict[int, list[int]]:
    """Return the values that die at each index. One that enters a loop lives until the loop's end."""
    last_use = {
        index: index
        for index, instruction in enumerate(instructions)
        if instruction.opcode not in _OPCODES_WITHOUT_RESULT
    }
    loop_start = 0
    loop_inputs: list[int] = []
    for index, (opcode, args, _) in enumerate(instructions):
        for arg in args:
            last_use[arg] = index
            if arg < loop_start:
                loop_inputs.append(arg)
        if opcode is Opcode.LOOP:
            loop_start = index
        elif opcode is Opcode.WHILE:
            last_use.update(dict.fromkeys(loop_inputs, index))
            loop_start, loop_inputs = 0, []
    dying_values: dict[int, list[int]] = {}
    for value, index in last_use.items():
        dying_values.setdefault(index, []).append(value)
    return dying_values


def encode_vector_instructions(instructions: Sequence[LinearInstruction]) -> tuple[list[int], int]:
    """Return the bytecode of a kernel and its register count.

    The immediate of `IF` and `WHILE` is the word offset of the jump target. A variable always takes a new
    register, so the variables of a call are consecutive.
    """
    words: list[int] = []
    last_uses = _find_last_uses(instructions)
    registers: dict[int, int] = {}
    free_registers: list[int] = []
    region_starts: list[int] = []
    register_count = 0
    for index, (opcode, args, immediate) in enumerate(instructions):
        operands = [registers[arg] for arg in (args[:1] if opcode is Opcode.CALL else args)]
        dying_values = last_uses.get(index, ())
        free_registers += [registers[value] for value in dying_values if value != index]
        result = 0
        if opcode not in _OPCODES_WITHOUT_RESULT:
            can_reuse = free_registers and opcode is not Opcode.VARIABLE
            result = registers[index] = free_registers.pop() if can_reuse else register_count
            register_count = max(register_count, result + 1)
            if index in dying_values:
                free_registers.append(result)
        if opcode is Opcode.IF or opcode is Opcode.LOOP:
            region_starts.append(len(words))
        elif opcode is Opcode.WHILE:
            immediate = region_starts.pop()
        elif opcode is Opcode.ASSIGN:
            opcode, result = Opcode.VARIABLE, operands.pop(0)
        if opcode is Opcode.END_IF:
            words[region_starts.pop() + INSTRUCTION_WORDS - 1] = len(words)
        elif opcode is not Opcode.LOOP:
            words += _encode_instruction(_VECTOR_NUMBERS[opcode], result, operands, immediate)
    words += _RETURN_WORDS
    return words, register_count
