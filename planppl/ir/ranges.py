"""Infers the ranges of varying nodes from the assumption that some result is finite.

NaN and infinity propagate through most arithmetic, so one finite result vouches for many operands.
"""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from planppl.ir.dataflow import IrNode, IrValue
from planppl.ir.operations import Opcode


class Range(NamedTuple):
    """Bound a value that is not NaN. Both bounds are inclusive."""

    low: float
    high: float

    @property
    def is_finite(self) -> bool:
        """Return whether the range excludes both infinities."""
        return -math.inf < self.low and self.high < math.inf


type Ranges = dict[IrValue, Range]  # a node without an entry may be NaN

NOT_NAN = Range(-math.inf, math.inf)
FINITE = Range(-sys.float_info.max, sys.float_info.max)
POSITIVE = Range(math.ulp(0.0), sys.float_info.max)

_RING_OPCODES = frozenset({Opcode.ADD, Opcode.SUB, Opcode.MUL, Opcode.NEG, Opcode.FMA})
# The opcodes whose result is NaN if any operand is.
NAN_PROPAGATING_OPCODES = _RING_OPCODES | {Opcode.DIV, Opcode.ABS, Opcode.SQRT, Opcode.EXP, Opcode.LOG}


def narrow_range(ranges: Ranges, value: IrValue, bounds: Range) -> None:
    """Record in `ranges` that `value` is also within `bounds`."""
    if isinstance(value, IrNode):
        low, high = ranges.get(value, NOT_NAN)
        ranges[value] = Range(max(low, bounds.low), min(high, bounds.high))


def _infer_operand_ranges(node: IrNode, result: Range) -> Sequence[Range]:
    """Return a range for each operand of the NaN-propagating `node`, given that of its `result`."""
    if not result.is_finite or node.opcode is Opcode.EXP:
        return [NOT_NAN] * len(node.args)
    match node.opcode:
        case Opcode.DIV:
            return FINITE, NOT_NAN
        case Opcode.SQRT:
            return [Range(0.0, FINITE.high)]
        case Opcode.LOG:
            return [POSITIVE]
        case _:
            return [FINITE] * len(node.args)


def propagate_to_operands(ranges: Ranges, nodes: Sequence[IrNode]) -> None:
    """Add to `ranges` what they imply about the operands of the topologically sorted `nodes`."""
    for node in reversed(nodes):
        if node in ranges and node.opcode in NAN_PROPAGATING_OPCODES:
            for arg, bounds in zip(node.args, _infer_operand_ranges(node, ranges[node]), strict=True):
                narrow_range(ranges, arg, bounds)


def _get_range(ranges: Mapping[IrValue, Range], value: IrValue) -> Range | None:
    if not isinstance(value, IrNode):
        return None if math.isnan(value) else Range(value, value)
    if value.opcode is Opcode.ABS and (operand := ranges.get(value.args[0])):
        return Range(0.0, max(-operand.low, operand.high))
    return ranges.get(value)


def decide_comparisons(ranges: Mapping[IrValue, Range], nodes: Iterable[IrNode]) -> dict[IrValue, IrValue]:
    """Return the Boolean value of each comparison among `nodes` that `ranges` decide."""
    outcomes: dict[IrValue, IrValue] = {}
    for node in nodes:
        if node.opcode not in (Opcode.LT, Opcode.LE, Opcode.EQ):
            continue
        left, right = (_get_range(ranges, arg) for arg in node.args)
        if left is None or right is None:
            continue
        if node.args[0] is node.args[1]:
            outcomes[node] = node.opcode is not Opcode.LT
        elif left.high < right.low or (node.opcode is Opcode.LE and left.high == right.low):
            outcomes[node] = node.opcode is not Opcode.EQ
        elif left.low > right.high or (node.opcode is Opcode.LT and left.low == right.high):
            outcomes[node] = False
    return outcomes
