"""Inverts the arithmetic between a data cell and an observed value, so that simulation can fill the cell."""

from collections.abc import Callable

from planppl.distributions import elementary
from planppl.distributions.special_functions import expm1
from planppl.ir.dataflow import IrNode, IrValue, div, exp, log, log1p, neg, power, sort_topologically
from planppl.ir.operations import Opcode
from planppl.tracer.core.errors import ProgramError
from planppl.tracer.core.trace import Trace

NOT_INVERTIBLE_MESSAGE = (
    "`simulate` requires each observed value to be a cell of the data, or an invertible function of one"
)

# A simulation of several replicates loads a cell's value from `REPLICATE_TABLE`, at the cell's entry of
# `ADDRESS_TABLE` plus the particle index.
REPLICATE_TABLE = "replicates"
ADDRESS_TABLE = "replicate addresses"

type _Function = Callable[[IrValue], IrValue]

_INVERSE_BY_OPCODE: frozendict[Opcode, _Function] = frozendict(
    {Opcode.NEG: neg, Opcode.LOG: exp, Opcode.EXP: log, Opcode.LOG1P: expm1, Opcode.SQRT: lambda x: x * x}
)
# The built-ins that take several operations, each with its inverse.
_COMPOSITE_INVERSES: tuple[tuple[_Function, _Function], ...] = (
    (elementary.logit, elementary.sigmoid),
    (elementary.sigmoid, elementary.logit),
    (expm1, log1p),
)


def solve_for_cell(trace: Trace, observed: IrValue, target: IrValue) -> tuple[IrValue, IrValue]:
    """Return the index of a cell, and the number in it for which `observed` equals `target`.

    In a difference or a ratio of cells, that is the left one, unless an earlier iteration read it. Raise
    `cannot-simulate` if there is no such cell.
    """
    while isinstance(observed, IrNode):
        if _is_cell_value(observed):
            return _get_cell_index(observed), target
        observed, target = _invert_operation(trace, observed, target)
    raise ProgramError(NOT_INVERTIBLE_MESSAGE, "cannot-simulate")


def _is_cell_value(node: IrNode) -> bool:
    return node.opcode is Opcode.LOAD and node.immediate in ("value", REPLICATE_TABLE)


def _get_cell_index(load: IrNode) -> IrValue:
    """Return the index of the cell whose value is `load`."""
    index = load.args[0]
    if load.immediate == REPLICATE_TABLE and isinstance(index, IrNode):
        return next(arg.args[0] for arg in index.args if isinstance(arg, IrNode) and arg.args)
    return index


def _find_cell_values(value: IrValue) -> list[IrNode]:
    """Return the loads of a cell's value that `value` is computed from, without those of cell indices."""
    loads = [node for node in sort_topologically([value]) if node.opcode is Opcode.LOAD]
    index_nodes = set(sort_topologically([load.args[0] for load in loads]))
    return [load for load in loads if _is_cell_value(load) and load not in index_nodes]


def _invert_operation(trace: Trace, node: IrNode, target: IrValue) -> tuple[IrValue, IrValue]:
    """Return the operand of `node` that leads to the cell, and its value if `node` equals `target`."""
    for candidate in sort_topologically([node])[-2::-1]:
        for function, inverse in _COMPOSITE_INVERSES:
            if not candidate.is_boolean and function(candidate) is node:
                return candidate, inverse(target)
    operands = node.args[1:] if node.opcode is Opcode.SELECT else node.args
    side = _choose_operand(node, operands)
    operand, other = operands[side], operands[-1 - side]
    if node.opcode in (Opcode.SQRT, Opcode.POW, Opcode.EXP):
        message = "`simulate` drew {value}, which this function of the cell cannot equal"
        trace.require_condition(target >= 0.0, message, message_value=target, code="cannot-simulate")
    match node.opcode:
        case Opcode.SELECT if not _find_cell_values(node.args[0]):
            return (
                operand,
                target,
            )  # the condition tests the cell's kind, and the other arm is not for a number
        case Opcode.ADD:
            return operand, target - other
        case Opcode.SUB:
            return operand, other - target if side else target + other
        case Opcode.MUL:
            return operand, div(target, other)
        case Opcode.DIV:
            return operand, div(other, target) if side else target * other
        case Opcode.POW:
            return operand, div(log(target), log(other)) if side else power(target, div(1.0, other))
        case opcode if opcode in _INVERSE_BY_OPCODE:
            return operand, _INVERSE_BY_OPCODE[opcode](target)
    raise ProgramError(NOT_INVERTIBLE_MESSAGE, "cannot-simulate")


def _choose_operand(node: IrNode, operands: tuple[IrValue, ...]) -> int:
    """Return the index of the one of `operands` whose cell to solve for."""
    cell_values = [set(_find_cell_values(operand)) for operand in operands]
    sides = [side for side, loads in enumerate(cell_values) if loads]
    if len(sides) == 2 and cell_values[0].isdisjoint(cell_values[1]):
        new_sides = [side for side in sides if not all(map(_is_from_earlier_step, cell_values[side]))]
        sides = new_sides[:1] if node.opcode in (Opcode.SUB, Opcode.DIV) else new_sides
    if len(sides) != 1:
        raise ProgramError(NOT_INVERTIBLE_MESSAGE, "cannot-simulate")
    return sides[0]


def _is_from_earlier_step(load: IrNode) -> bool:
    index = _get_cell_index(load)
    return isinstance(index, IrNode) and index.opcode is Opcode.SLOT
