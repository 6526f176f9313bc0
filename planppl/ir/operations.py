"""The opcodes of the dataflow graph and of the linear IR, and the table of their properties.

Each backend maps `Opcode` to its own implementation. NumPy's is in `numpy_evaluator`, because the checker
imports this module and must not load NumPy.
"""

import math
import operator
from collections.abc import Callable, Mapping
from enum import StrEnum, auto
from typing import NamedTuple, NoReturn


class Opcode(StrEnum):
    """Identify the operation of an `IrNode` or a `LinearInstruction`."""

    # Pure operations on floats and Booleans.
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    MOD = auto()  # has the sign of the divisor, as in Python
    POW = auto()
    NEG = auto()
    ABS = auto()
    MIN = auto()  # MIN and MAX return the second operand if either is NaN
    MAX = auto()
    FLOOR = auto()
    SQRT = auto()
    EXP = auto()
    LOG = auto()
    LOG1P = auto()
    LGAMMA = auto()  # only needed for arguments >= 0
    SIN = auto()
    COS = auto()
    TAN = auto()
    TANH = auto()
    ATAN2 = auto()
    LT = auto()
    LE = auto()
    EQ = auto()
    AND = auto()
    OR = auto()
    NOT = auto()
    SELECT = auto()

    # Created only by the optimizations for native code.
    FMA = auto()  # a * b + c
    BOUNDED_EXP = auto()  # NaN unless the magnitude of the argument is below 512
    BOUNDED_LOG = auto()  # NaN unless the argument is between about 2**-512 and 2**512

    # Inputs, random draws and compound operations. `IrBuilder` documents their operands.
    SLOT = auto()
    LOAD = auto()
    PARTICLE_INDEX = auto()
    RECORD_ADDRESS = auto()
    RANDOM_UNIFORM = auto()
    RANDOM_NORMAL = auto()
    CALL = auto()
    LOOP = auto()

    # Only in the dataflow graph.
    RESULT = auto()  # one result of a CALL or a LOOP
    LOOP_VARIABLE = auto()
    LOOP_ITERATION = auto()
    REDUCE_MAX = auto()
    UNKNOWN = auto()  # a value that the checker does not track; never executed
    BIT = auto()  # an input bit of a PSDD constraint; never executed

    # Only in the linear IR. `LinearInstruction` documents their operands.
    CONSTANT = auto()
    BROADCAST = auto()
    GUARD = auto()
    STORE_ROW = auto()
    STORE_EXTRA_ROW = auto()
    IF = auto()
    END_IF = auto()
    WHILE = auto()
    VARIABLE = auto()
    SLOT_VARIABLE = auto()
    ASSIGN = auto()
    RETURN = auto()  # ends the bytecode of the vector VM

    # The JIT cache key contains the `repr` of each instruction, and that of `Enum` is several times slower.
    __repr__ = str.__repr__


def _reject_folding(*operands: float) -> NoReturn:
    raise TypeError(f"the opcode is not a pure operation and cannot fold the operands {operands}")


class OpcodeInfo(NamedTuple):
    """Hold the properties of one opcode. Costs are per particle, in units of one addition."""

    arity: int = 0  # the operand count of an arithmetic opcode; 0 for any other
    fold_constants: Callable[..., float] = _reject_folding  # evaluates a pure operation on Python numbers
    returns_boolean: bool = False
    is_bit_exact: bool = False  # whether every executor computes the same bits
    # Guides code generation, tiering and threading.
    native_cost: int = 1
    # Counts against the work budget. It sets the particle count of a default run, so it affects results.
    budget_cost: int = 1


def _wrap_ieee(
    function: Callable[..., float], on_domain_error: Callable[..., float] | None = None
) -> Callable[..., float]:
    """Return `function` with IEEE results in place of Python's exceptions.

    An overflow returns infinity. A domain error returns `on_domain_error(*operands)`, or NaN by default.
    """

    def fold_constants(*operands: float) -> float:
        try:
            return function(*operands)
        except OverflowError:
            return math.inf
        except ValueError, ZeroDivisionError:
            return on_domain_error(*operands) if on_domain_error else math.nan

    return fold_constants


def _pow_with_signed_overflow(a: float, b: float) -> float:
    try:
        return math.pow(a, b)
    except OverflowError:
        return -math.inf if a < 0 and b % 2 == 1 else math.inf


_fold_div = _wrap_ieee(operator.truediv, lambda a, b: a * math.copysign(math.inf, b))
_fold_pow = _wrap_ieee(_pow_with_signed_overflow, lambda a, b: math.inf if a == 0 else math.nan)
_fold_log = _wrap_ieee(math.log, lambda a: -math.inf if a == 0 else math.nan)
_fold_log1p = _wrap_ieee(math.log1p, lambda a: -math.inf if a == -1 else math.nan)
_fold_lgamma = _wrap_ieee(math.lgamma, lambda a: math.inf)

OPCODE_TABLE: Mapping[Opcode, OpcodeInfo] = frozendict(
    dict.fromkeys(Opcode, OpcodeInfo())
    | {
        Opcode.ADD: OpcodeInfo(2, operator.add, is_bit_exact=True),
        Opcode.SUB: OpcodeInfo(2, operator.sub, is_bit_exact=True),
        Opcode.MUL: OpcodeInfo(2, operator.mul, is_bit_exact=True),
        Opcode.DIV: OpcodeInfo(2, _fold_div, is_bit_exact=True, native_cost=6, budget_cost=3),
        Opcode.MOD: OpcodeInfo(2, _wrap_ieee(operator.mod), native_cost=6),
        Opcode.POW: OpcodeInfo(2, _fold_pow, native_cost=80, budget_cost=20),
        Opcode.NEG: OpcodeInfo(1, operator.neg, is_bit_exact=True),
        Opcode.ABS: OpcodeInfo(1, abs, is_bit_exact=True),
        Opcode.MIN: OpcodeInfo(2, lambda a, b: a if a < b else b, is_bit_exact=True),
        Opcode.MAX: OpcodeInfo(2, lambda a, b: a if a > b else b, is_bit_exact=True),
        Opcode.FLOOR: OpcodeInfo(1, lambda a: math.floor(a) if abs(a) < 2**53 else a, is_bit_exact=True),
        Opcode.SQRT: OpcodeInfo(1, _wrap_ieee(math.sqrt), native_cost=6, budget_cost=3),
        Opcode.EXP: OpcodeInfo(1, _wrap_ieee(math.exp), native_cost=20, budget_cost=10),
        Opcode.LOG: OpcodeInfo(1, _fold_log, native_cost=20, budget_cost=10),
        Opcode.LOG1P: OpcodeInfo(1, _fold_log1p, native_cost=20, budget_cost=10),
        Opcode.LGAMMA: OpcodeInfo(1, _fold_lgamma, native_cost=80, budget_cost=40),
        Opcode.SIN: OpcodeInfo(1, _wrap_ieee(math.sin), native_cost=40, budget_cost=10),
        Opcode.COS: OpcodeInfo(1, _wrap_ieee(math.cos), native_cost=40, budget_cost=10),
        Opcode.TAN: OpcodeInfo(1, _wrap_ieee(math.tan), native_cost=40, budget_cost=10),
        Opcode.TANH: OpcodeInfo(1, math.tanh, native_cost=20, budget_cost=10),
        Opcode.ATAN2: OpcodeInfo(2, math.atan2, native_cost=40, budget_cost=10),
        Opcode.LT: OpcodeInfo(2, operator.lt, returns_boolean=True, is_bit_exact=True),
        Opcode.LE: OpcodeInfo(2, operator.le, returns_boolean=True, is_bit_exact=True),
        Opcode.EQ: OpcodeInfo(2, operator.eq, returns_boolean=True, is_bit_exact=True),
        Opcode.AND: OpcodeInfo(2, operator.and_, returns_boolean=True, is_bit_exact=True),
        Opcode.OR: OpcodeInfo(2, operator.or_, returns_boolean=True, is_bit_exact=True),
        Opcode.NOT: OpcodeInfo(1, operator.not_, returns_boolean=True, is_bit_exact=True),
        Opcode.SELECT: OpcodeInfo(3, lambda condition, a, b: a if condition else b, is_bit_exact=True),
        Opcode.FMA: OpcodeInfo(3),
        Opcode.BOUNDED_EXP: OpcodeInfo(1, native_cost=20),
        Opcode.BOUNDED_LOG: OpcodeInfo(1, native_cost=20),
        Opcode.SLOT: OpcodeInfo(is_bit_exact=True),
        Opcode.LOAD: OpcodeInfo(is_bit_exact=True, native_cost=12, budget_cost=8),
        Opcode.RECORD_ADDRESS: OpcodeInfo(is_bit_exact=True),
        Opcode.RANDOM_UNIFORM: OpcodeInfo(native_cost=12, budget_cost=8),
        Opcode.RANDOM_NORMAL: OpcodeInfo(native_cost=40, budget_cost=20),
        Opcode.CALL: OpcodeInfo(native_cost=200),  # both costs exclude `Routine.cost`
        Opcode.LOOP: OpcodeInfo(native_cost=200, budget_cost=60),
    }
)

RANDOM_OPCODES = (Opcode.RANDOM_UNIFORM, Opcode.RANDOM_NORMAL)

# The rows of the pure operations, which fold when all operands are literals.
OPERATIONS: Mapping[Opcode, OpcodeInfo] = frozendict(
    {opcode: info for opcode, info in OPCODE_TABLE.items() if info.fold_constants is not _reject_folding}
)


def is_expensive(opcode: Opcode) -> bool:
    """Return whether `opcode` costs more than an addition in native code."""
    return OPCODE_TABLE[opcode].native_cost > 1
