"""Implements `round` with Python's rule: to the nearest value, and an exact tie to the even one."""

import math
from functools import partial

from planppl.ir.dataflow import INF
from planppl.ir.operations import Opcode
from planppl.symbolic.expressions import Scalar, build_expression
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.values import Value
from planppl.tracer.operations.arrays import apply_elementwise
from planppl.tracer.operations.missing_values import propagate_missing
from planppl.tracer.operations.sequences import coerce_to_integer

_SPLIT_FACTOR = 2.0**27 + 1.0  # splits a float64 into two halves of 26 bits (Veltkamp)
_MAX_EXACT_INTEGER = 2.0**53  # from this magnitude, every float64 is an integer


def round_number(trace: Trace, number: Value, ndigits: Value = None) -> Value:
    """Return `round(number, ndigits)`, elementwise if `number` is an array."""
    digit_count = None if ndigits is None else coerce_to_integer(trace, ndigits, "the digits of `round`")
    build = partial(build_expression, span_index=trace.span_index)

    def round_scalar(value: Value) -> Scalar:
        x = trace.coerce_to_scalar(value)
        if digit_count is None:
            trace.require_condition(
                build(Opcode.LT, build(Opcode.ABS, x), INF), "`round` needs a finite number"
            )
            return round(x) if isinstance(x, (int, float)) else _round_to_integer(trace, x, 0.0)
        if isinstance(x, (int, float)) and isinstance(digit_count, int):
            return round(x, digit_count) if math.isfinite(x) else x
        # A negative power of 10 is inexact, so the scale is a ratio of which one side is 1.
        multiplier = build(Opcode.POW, 10.0, build(Opcode.MAX, digit_count, 0))
        divisor = build(
            Opcode.POW, 10.0, build(Opcode.MIN, build(Opcode.MAX, build(Opcode.NEG, digit_count), 0), 308)
        )
        product = build(Opcode.MUL, x, multiplier)
        scaled = build(Opcode.DIV, product, divisor)
        nearest = _round_to_integer(trace, scaled, _compute_product_error(x, multiplier, product))
        rounded = build(Opcode.DIV, build(Opcode.MUL, nearest, divisor), multiplier)
        return build(
            Opcode.SELECT, build(Opcode.LT, build(Opcode.ABS, scaled), _MAX_EXACT_INTEGER), rounded, x
        )

    return apply_elementwise(trace, partial(propagate_missing, trace, round_scalar), number)


def _compute_product_error(x: Scalar, multiplier: Scalar, product: Scalar) -> Scalar:
    """Return `x * multiplier - product` without rounding, for a power of 10 up to 1e11 as `multiplier`."""
    split = build_expression(Opcode.MUL, x, _SPLIT_FACTOR)
    high = build_expression(Opcode.SUB, split, build_expression(Opcode.SUB, split, x))
    low = build_expression(Opcode.SUB, x, high)
    high_error = build_expression(Opcode.SUB, build_expression(Opcode.MUL, high, multiplier), product)
    return build_expression(Opcode.ADD, high_error, build_expression(Opcode.MUL, low, multiplier))


def _round_to_integer(trace: Trace, x: Scalar, error: Scalar) -> Scalar:
    """Return the integer nearest to `x + error`, where `error` is too small to do more than break a tie."""
    build = partial(build_expression, span_index=trace.span_index)
    lower = build(Opcode.FLOOR, x)
    excess = build(Opcode.ADD, build(Opcode.SUB, build(Opcode.SUB, x, lower), 0.5), error)
    is_odd_tie = build(
        Opcode.AND, build(Opcode.EQ, excess, 0.0), build(Opcode.EQ, build(Opcode.MOD, lower, 2.0), 1.0)
    )
    return build(Opcode.ADD, lower, build(Opcode.OR, build(Opcode.LT, 0.0, excess), is_odd_tie))
