"""Implements the mathematical built-ins, which apply elementwise to arrays."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from planppl.distributions import elementary
from planppl.distributions.special_functions import expm1
from planppl.ir.dataflow import (
    IrBuilder,
    IrValue,
    absolute,
    and_,
    as_float,
    is_integer_valued,
    not_,
    sort_topologically,
)
from planppl.ir.operations import OPERATIONS, Opcode
from planppl.symbolic.expressions import (
    MAX_TABLE_ENTRIES,
    Apply,
    Scalar,
    SymbolicOpcode,
    build_expression,
    collect_variables,
    count_table_entries,
    is_number,
    is_tabular,
    map_table_entries,
)
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.values import AbstractVector, Value
from planppl.tracer.operations.arrays import apply_elementwise
from planppl.tracer.operations.missing_values import propagate_missing
from planppl.tracer.operations.sequences import get_items

type BuiltinTable = dict[
    str, tuple[str, Callable[..., Value]]
]  # by name: the parameter list and the function

# Operations in a sum that `remove_angle_wrapping` descends through. The limit bounds its recursion.
MAX_UNWRAPPING_DEPTH = 8


class _Domain(NamedTuple):
    """The valid arguments of a function of one number."""

    contains: Callable[[IrValue], IrValue]
    description: str  # completes "the function needs a number ..."


_UNIT_MAGNITUDE = _Domain(lambda x: absolute(x) <= 1.0, "from -1 to 1")
_DOMAINS = frozendict(
    log=_Domain(lambda x: x > 0.0, "> 0"),
    sqrt=_Domain(lambda x: x >= 0.0, ">= 0"),
    log1p=_Domain(lambda x: x > -1.0, "> -1"),
    asin=_UNIT_MAGNITUDE,
    acos=_UNIT_MAGNITUDE,
    logit=_Domain(lambda x: and_(x > 0.0, x < 1.0), "above 0 and below 1"),
    lgamma=_Domain(lambda x: not_(and_(x <= 0.0, is_integer_valued(x))), "other than 0, -1, -2 and so on"),
)

# An opcode, or a function that builds the result from opcodes.
_UNARY_FUNCTIONS: frozendict[str, Opcode | Callable[[IrValue], IrValue]] = frozendict(
    abs=Opcode.ABS,
    exp=Opcode.EXP,
    log=Opcode.LOG,
    sqrt=Opcode.SQRT,
    sin=Opcode.SIN,
    cos=Opcode.COS,
    tan=Opcode.TAN,
    tanh=Opcode.TANH,
    floor=Opcode.FLOOR,
    log1p=Opcode.LOG1P,
    asin=elementary.asin,
    acos=elementary.acos,
    atan=lambda x: elementary.atan2(x, 1.0),
    radians=lambda x: x * (math.pi / 180.0),
    degrees=lambda x: x * (180.0 / math.pi),
    erf=elementary.erf,
    lgamma=elementary.compute_real_lgamma,
    expm1=expm1,
    sigmoid=elementary.sigmoid,
    logit=elementary.logit,
)


def apply_ir_function(trace: Trace, function: Callable[..., IrValue], *operands: Scalar) -> Scalar:
    """Return `function`, which takes IR values, applied to `operands`. It samples none of their variables.

    The exception is a `function` with a loop, which no symbolic expression can hold.
    """
    tables = [operand for operand in operands if is_tabular(operand)]
    if len(tables) == len(operands) and count_table_entries(collect_variables(tables)) <= MAX_TABLE_ENTRIES:
        return map_table_entries(function, *tables)

    # Trace `function` on placeholders, and then rebuild its operations on the expressions.
    builder = IrBuilder()
    arguments = [
        operand if isinstance(operand, (int, float)) else builder.read_slot(index, is_uniform=False)
        for index, operand in enumerate(operands)
    ]
    result = function(*arguments)
    expressions: dict[IrValue, Scalar] = {}
    for node in sort_topologically([result]):
        if node.opcode is Opcode.SLOT:
            expressions[node] = operands[node.index]
        elif node.opcode in OPERATIONS:
            args = (expressions.get(arg, arg) for arg in node.args)
            expressions[node] = build_expression(node.opcode, *args, span_index=trace.span_index)
        else:
            return function(*(trace.force_value(operand, "a numerical sum") for operand in operands))
    return expressions.get(result, result)


def remove_angle_wrapping(angle: Scalar, depth: int = MAX_UNWRAPPING_DEPTH) -> Scalar:
    """Return a scalar that equals `angle` modulo 2 pi, without the `wrap_angle` of any of its terms."""
    if not isinstance(angle, Apply) or depth == 0:
        return angle
    if angle.opcode == SymbolicOpcode.WRAP_ANGLE:
        return angle.args[0]
    is_negation = angle.opcode == Opcode.MUL and any(arg == -1 for arg in angle.args)
    if not (is_negation or angle.opcode in (Opcode.ADD, Opcode.SUB, Opcode.NEG, Opcode.SELECT)):
        return angle
    return angle.simplify_with_args([remove_angle_wrapping(arg, depth - 1) for arg in angle.args])


def is_wrapped_angle(scalar: Scalar) -> bool:
    """Return whether `scalar` is a result of `wrap_angle`, or selects one."""
    candidates = scalar.args[1:] if isinstance(scalar, Apply) and scalar.opcode == Opcode.SELECT else [scalar]
    return any(
        elementary.is_angle(candidate)
        if is_number(candidate)
        else isinstance(candidate, Apply) and candidate.opcode == SymbolicOpcode.WRAP_ANGLE
        for candidate in candidates
    )


def wrap_scalar(trace: Trace, angle: Value) -> Scalar:
    """Return `angle` wrapped into [-pi, pi)."""
    unwrapped = remove_angle_wrapping(trace.coerce_to_scalar(angle))
    return build_expression(SymbolicOpcode.WRAP_ANGLE, unwrapped, span_index=trace.span_index)


def _call_elementwise(
    name: str, function: Opcode | Callable[..., IrValue], trace: Trace, *arguments: Value
) -> Value:
    """Return `function`, the built-in `name`, of `arguments`, elementwise if any is an array."""

    def apply_to_scalars(*values: Value) -> Scalar:
        operands = [trace.coerce_to_scalar(value) for value in values]
        if domain := _DOMAINS.get(name):
            message = f"`{name}` needs a number {domain.description}, got {{value}}"
            is_in_domain = apply_ir_function(trace, domain.contains, *operands)
            trace.require_condition(is_in_domain, message, message_value=operands[0])
        if not isinstance(function, Opcode):
            return apply_ir_function(trace, lambda *numbers: function(*map(as_float, numbers)), *operands)
        result = build_expression(function, *operands, span_index=trace.span_index)
        if function == Opcode.FLOOR and isinstance(result, float) and is_integer_valued(result):
            return int(result)
        return result

    return apply_elementwise(trace, partial(propagate_missing, trace, apply_to_scalars), *arguments)


def _call_wrap_angle(trace: Trace, angle: Value) -> Value:
    return apply_elementwise(trace, partial(propagate_missing, trace, partial(wrap_scalar, trace)), angle)


def _call_logsumexp(trace: Trace, sequence: Value) -> Scalar:
    items = get_items(trace, sequence)
    terms = list(map(trace.coerce_to_scalar, items))
    if isinstance(items, AbstractVector):  # a literal result would depend on `AbstractVector.WIDTH`
        terms.append(trace.make_unknown())
    return apply_ir_function(trace, elementary.logsumexp, *terms)


BUILTINS: BuiltinTable = {
    **{
        name: ("x", partial(_call_elementwise, name, function)) for name, function in _UNARY_FUNCTIONS.items()
    },
    "atan2": ("y x", partial(_call_elementwise, "atan2", Opcode.ATAN2)),
    "hypot": ("x *", partial(_call_elementwise, "hypot", elementary.hypot)),
    "wrap_angle": ("x", _call_wrap_angle),
    "logsumexp": ("items", _call_logsumexp),
}
