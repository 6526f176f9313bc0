"""Builds the mathematical functions that have no opcode from those that do.

Every executor therefore compiles them, and the IR differentiates them.
"""

import math

from planppl.distributions.gaussian_tails import compute_normal_probabilities
from planppl.distributions.special_functions import evaluate_polynomial
from planppl.ir.dataflow import (
    INF,
    IrNode,
    IrValue,
    absolute,
    apply_operation,
    div,
    exp,
    floor,
    is_literal,
    lgamma,
    log,
    log1p,
    log_sum_exp,
    maximum,
    minimum,
    or_,
    select,
    sqrt,
)
from planppl.ir.operations import Opcode

MAX_ANGLE = math.nextafter(math.pi, 0.0)  # a wrapped angle lies in [-pi, pi)

_HYPOT_LIMIT = 2.0**500  # the square of a larger operand, or of one below its reciprocal, may be out of range
_HYPOT_SCALE = 2.0**600  # a power of two, so that scaling is exact
# Of `erf(x) / x` in powers of `x * x`. The error is below 1e-17 up to |x| = 1/2.
_ERF_COEFFICIENTS = tuple(
    2.0 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(13)
)


def sin(x: IrValue) -> IrValue:
    """Return the sine of `x`."""
    return apply_operation(Opcode.SIN, x)


def cos(x: IrValue) -> IrValue:
    """Return the cosine of `x`."""
    return apply_operation(Opcode.COS, x)


def atan2(y: IrValue, x: IrValue) -> IrValue:
    """Return the angle of the point (`x`, `y`)."""
    return apply_operation(Opcode.ATAN2, y, x)


def asin(x: IrValue) -> IrValue:
    """Return the arc sine of `x`."""
    return atan2(x, sqrt((1.0 - x) * (1.0 + x)))


def acos(x: IrValue) -> IrValue:
    """Return the arc cosine of `x`."""
    return atan2(sqrt((1.0 - x) * (1.0 + x)), x)


def hypot(*coordinates: IrValue) -> IrValue:
    """Return the Euclidean norm of `coordinates`, without overflow or underflow in their squares."""
    magnitude = sum(map(absolute, coordinates), 0.0)
    is_large, is_small = magnitude > _HYPOT_LIMIT, magnitude < 1 / _HYPOT_LIMIT
    scale = select(is_large, 1 / _HYPOT_SCALE, select(is_small, _HYPOT_SCALE, 1.0))
    inverse_scale = select(is_large, _HYPOT_SCALE, select(is_small, 1 / _HYPOT_SCALE, 1.0))
    return sqrt(sum(((x * scale) * (x * scale) for x in coordinates), 0.0)) * inverse_scale


def erf(x: IrValue) -> IrValue:
    """Return the error function of `x`, by its Taylor series near zero."""
    lower_tail, upper_tail = compute_normal_probabilities(x * math.sqrt(2.0))
    return select(
        absolute(x) < 0.5, x * evaluate_polynomial(_ERF_COEFFICIENTS, x * x), lower_tail - upper_tail
    )


def compute_real_lgamma(x: IrValue) -> IrValue:
    """Return `log(abs(gamma(x)))`, by the reflection formula where `x` is negative."""
    is_negative = x < 0.0
    value = lgamma(select(is_negative, 1.0 - x, x))
    log_sine = log(absolute(sin(math.pi * (x - floor(x + 0.5)))))
    return select(is_negative, math.log(math.pi) - log_sine - value, value)


def logsumexp(*terms: IrValue) -> IrValue:
    """Return `log(sum(exp(terms)))`, also where a term is infinite."""
    return select(or_(*(term >= INF for term in terms)), INF, log_sum_exp(terms))


def sigmoid(x: IrValue) -> IrValue:
    """Return the logistic function of `x`."""
    return div(1.0, exp(-x) + 1.0)


def match_logit(probability: IrValue) -> IrValue | None:
    """Return `x` if `probability` is the node `sigmoid(x)`, else None."""
    match probability:
        case IrNode(opcode=Opcode.DIV, args=(1.0, IrNode(opcode=Opcode.ADD, args=(IrNode() as odds, 1.0)))):
            return -odds.args[0] if odds.opcode is Opcode.EXP else None
    return None


def logit(probability: IrValue) -> IrValue:
    """Return the log odds of `probability`, to full relative precision near 1/2 too."""
    complement = 1.0 - probability
    near_half = log1p(div(2.0 * probability - 1.0, complement))
    return select(probability < 0.25, log(div(probability, complement)), near_half)


def wrap_angle(x: IrValue) -> IrValue:
    """Return the angle in [-pi, pi) that equals `x` modulo 2 pi. An `x` in that range is unchanged."""
    wrapped = x - math.tau * floor(x * (1 / math.tau) + 0.5)
    return mark_as_angle(maximum(-math.pi, select(absolute(x) < math.pi, x, wrapped)))


def mark_as_angle(angle: IrValue) -> IrValue:
    """Return the wrapped `angle` in the form that `is_angle` recognizes: clamped to `MAX_ANGLE`."""
    return minimum(MAX_ANGLE, angle)


def is_angle(value: IrValue) -> bool:
    """Return whether `value` is a node from `wrap_angle`, or selects one as a conditional assignment does."""
    if isinstance(value, IrNode) and value.opcode is Opcode.SELECT:
        return _is_marked_as_angle(value.args[1]) or _is_marked_as_angle(value.args[2])
    return _is_marked_as_angle(value)


def _is_marked_as_angle(value: IrValue) -> bool:
    return isinstance(value, IrNode) and value.opcode is Opcode.MIN and is_literal(value.args[0], MAX_ANGLE)
