"""The encoding of scan programs, which `runtime.scan` writes and the interpreter of `scan_native` reads.

A program starts with a header of one instruction's size: the number of words of its `CONSTANT` instructions,
which come first, and the address of its compiled code, or 0.

An instruction is its index in `SCAN_CASES`, the offset of a register, and three operands. The register is the
target, except that `STORE_ROW` reads it. The operands are:

    arithmetic                      the offsets of registers
    LOAD, BROADCAST, STORE_ROW      the index of a table, and a field
    CONSTANT                        the bits of the value
    RANDOM_NORMAL                   the index of the draw in its row
"""

from enum import Enum, auto

from planppl.ir.operations import OPERATIONS, Opcode

INSTRUCTION_WORDS = 5
TABLE_WORDS = 3  # its address, the stride between its rows, and its lane count
MAX_TABLES = 32
MAX_DRAWS_PER_ROW = 2**10  # the draws of a row and of the next have distinct keys up to this count


class ScanOperation(Enum):
    """The operations that combine two opcodes, and round as those do."""

    ADD_PRODUCT = auto()  # a + b * c
    SUBTRACT_PRODUCT = auto()  # a - b * c


type ScanCase = Opcode | ScanOperation

SCAN_CASES: tuple[ScanCase, ...] = (
    *OPERATIONS,
    *ScanOperation,
    Opcode.LOAD,
    Opcode.BROADCAST,
    Opcode.STORE_ROW,
    Opcode.CONSTANT,
    Opcode.RANDOM_NORMAL,
    Opcode.RETURN,
)
