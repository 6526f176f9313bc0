"""Rewrites the logarithm of a sum of exponentials, so that no intermediate value overflows."""

import math

from planppl.ir.dataflow import is_literal
from planppl.ir.operations import Opcode
from planppl.symbolic.expressions import (
    Apply,
    Scalar,
    build_expression,
    collect_operations,
    iterate_postorder,
)

# The operation on logarithms that corresponds to each on positive numbers, apart from a sum.
_LOG_DOMAIN_OPCODES = frozendict(
    {Opcode.MUL: Opcode.ADD, Opcode.DIV: Opcode.SUB, Opcode.MAX: Opcode.MAX, Opcode.MIN: Opcode.MIN}
)


def _add_in_log_domain(first: Scalar, second: Scalar) -> Scalar:
    """Return `log(exp(first) + exp(second))`."""
    larger = build_expression(Opcode.MAX, first, second)
    difference = build_expression(Opcode.SUB, build_expression(Opcode.MIN, first, second), larger)
    correction = build_expression(Opcode.LOG1P, build_expression(Opcode.EXP, difference))
    return build_expression(Opcode.ADD, larger, correction)


def stabilize_logarithms(scalar: Scalar) -> Scalar:
    """Return `scalar`, with each logarithm of positive literals and exponentials computed from exponents."""
    if not isinstance(scalar, Apply) or all(
        item.opcode != Opcode.LOG for item in collect_operations([scalar])
    ):
        return scalar
    rewritten: dict[Apply, Scalar] = {}
    logarithms: dict[Apply, Scalar] = {}  # of the operations that are built from exponentials

    def find_logarithm(operand: Scalar) -> Scalar | None:
        if isinstance(operand, (int, float)):
            return math.log(operand) if operand > 0 else None
        return logarithms.get(operand) if isinstance(operand, Apply) else None

    for operation in iterate_postorder(scalar, rewritten):
        args = [rewritten[arg] if isinstance(arg, Apply) else arg for arg in operation.args]
        is_unchanged = all(new is old for new, old in zip(args, operation.args, strict=True))
        rewritten[operation] = operation if is_unchanged else operation.simplify_with_args(args)
        operands = [log for log in map(find_logarithm, operation.args) if log is not None]
        if operation.opcode == Opcode.ADD and is_literal(args[0], 0) and operands:  # the start of a `sum`
            logarithms[operation] = operands[0]
        elif operation.opcode == Opcode.EXP:
            logarithms[operation] = args[0]
        elif len(operands) < len(args):
            continue
        elif operation.opcode == Opcode.LOG:
            rewritten[operation] = operands[0]
        elif operation.opcode == Opcode.ADD:
            logarithms[operation] = _add_in_log_domain(*operands)
        elif isinstance(operation.opcode, Opcode) and operation.opcode in _LOG_DOMAIN_OPCODES:
            logarithms[operation] = build_expression(_LOG_DOMAIN_OPCODES[operation.opcode], *operands)
    return rewritten[scalar]
