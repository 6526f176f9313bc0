"""Implements unary, binary and in-place operators with Python's semantics, and with NumPy's for arrays.

An `operator` is the name of its class in Python's `ast` module, such as "Add" or "USub".
"""

import math
from functools import partial

from planppl.diagnostics import NO_SPAN
from planppl.ir.dataflow import IrNode, absolute, apply_operation, is_literal, not_
from planppl.ir.operations import Opcode
from planppl.symbolic.expressions import Scalar, SymbolicOpcode, build_expression
from planppl.tracer.core.errors import ProgramError
from planppl.tracer.core.signals import CallPrelude
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.traversal import find_lists
from planppl.tracer.core.type_checks import (
    describe_type,
    has_unknown_width,
    is_array,
    is_list,
    is_padded,
    is_sequence,
)
from planppl.tracer.core.values import SCALAR_TYPES, Cell, ListValue, Value, View, get_list, get_rows
from planppl.tracer.core.views import SliceView
from planppl.tracer.history.materialization import get_table_span_index
from planppl.tracer.operations import mutation
from planppl.tracer.operations.arrays import (
    apply_elementwise,
    coerce_array_operand,
    contains_unknown_width,
    format_array_size,
    get_rank,
    multiply_matrices,
)
from planppl.tracer.operations.dates import are_dates, subtract_dates
from planppl.tracer.operations.missing_values import propagate_missing
from planppl.tracer.operations.padded_lists import copy_padded_list
from planppl.tracer.operations.sequences import (
    can_unroll_items,
    check_list_length,
    coerce_to_boolean,
    coerce_to_integer,
    get_items,
    has_known_length,
    make_abstract_vector,
)

# Bits of an integer power. A larger one cannot be converted to a float64.
MAX_POWER_BITS = 1024

_OPERATOR_SYMBOLS = frozendict(Add="+", Sub="-", Mult="*", Div="/", FloorDiv="//", Mod="%", Pow="**")
# The operators that are defined for all operands, and so need no run-time check.
_UNCHECKED_OPCODES = frozendict(Add=Opcode.ADD, Sub=Opcode.SUB, Mult=Opcode.MUL)


def apply_unary_operator(trace: Trace, operator: str, operand: Value) -> Value:
    """Return `operator` applied to `operand`. "UAdd" and "USub" are elementwise on an array."""
    if operator == "Not":
        return build_expression(Opcode.NOT, coerce_to_boolean(trace, operand), span_index=trace.span_index)
    sign = -1 if operator == "USub" else 1

    def apply_sign(element: Value) -> Scalar:
        return build_expression(
            Opcode.MUL, sign, trace.coerce_to_scalar(element), span_index=trace.span_index
        )

    return apply_elementwise(trace, partial(propagate_missing, trace, apply_sign), operand)


def apply_binary_operator(trace: Trace, operator: str, left: Value, right: Value) -> Value:
    """Return `operator` applied to `left` and `right`, which may be scalars, data, arrays or sequences."""
    if operator == "MatMult":
        return multiply_matrices(trace, left, right)
    if is_array(left) or is_array(right):
        operands = coerce_array_operand(trace, left, right), coerce_array_operand(trace, right, left)
        return apply_elementwise(trace, partial(apply_binary_operator, trace, operator), *operands)
    if isinstance(left, SCALAR_TYPES) and isinstance(right, SCALAR_TYPES):
        return _apply_arithmetic(trace, operator, left, right)
    if operator == "Sub" and are_dates(trace, left, right):
        return propagate_missing(trace, partial(subtract_dates, trace), left, right)
    if isinstance(left, (*SCALAR_TYPES, Cell)) and isinstance(right, (*SCALAR_TYPES, Cell)):
        return propagate_missing(trace, partial(_apply_arithmetic, trace, operator), left, right)
    has_lazy_operand = isinstance(left, (Cell, View)) or isinstance(right, (Cell, View))
    is_same_sequence_type = type(left) is type(right) and is_sequence(left) and is_sequence(right)
    if operator == "Add" and (has_lazy_operand or is_same_sequence_type):
        return _concatenate_sequences(trace, left, right)
    if operator == "Mult" and is_sequence(left) != is_sequence(right):
        sequence, count = (left, right) if is_sequence(left) else (right, left)
        return _repeat_sequence(trace, sequence, count)
    message = f"`{_OPERATOR_SYMBOLS[operator]}` cannot take {describe_type(left)} and {describe_type(right)}"
    raise ProgramError(message, "type-error")


def apply_inplace_operator(trace: Trace, operator: str, target: Value, operand: Value) -> Value:
    """Return the result of an augmented assignment to `target`. A list or an array is updated in place."""
    is_data_sequence = isinstance(target, SliceView) or (isinstance(target, Cell) and is_list(operand))
    if operator == "Add" and (
        is_list(target) or is_data_sequence or get_table_span_index(target) is not None
    ):
        return mutation.extend_list(trace, target, operand)
    result = apply_binary_operator(trace, operator, target, operand)
    if is_list(target):
        mutation.prepare_resize(trace, target).items = get_list(result).items
    elif is_array(target):
        _overwrite_array(trace, target, result)
    return target if isinstance(target, ListValue) else result


def concatenate_or_extend(trace: Trace, immediate: None, left: Value, right: Value) -> Value:
    """Return the result of `left = left + right`. A list that has no other reference is extended in place.

    `immediate` is the unused operand that every instruction handler receives.
    """
    if (
        is_list(left)
        and is_list(right)
        and left.copy_span_index == NO_SPAN
        and find_lists(trace.state.iterate_roots()).count(left) == 1
    ):
        return mutation.extend_list(trace, left, right)
    return apply_binary_operator(trace, "Add", left, right)


def _apply_arithmetic(trace: Trace, operator: str, left: Value, right: Value) -> Scalar:
    """Return `operator` applied to the numbers `left` and `right`, and check that they are in its domain."""
    a, b = trace.coerce_to_scalar(left), trace.coerce_to_scalar(right)
    if operator == "Sub" and is_literal(a, 0) and isinstance(b, IrNode):
        # Simplifying to `-b` could give a negative zero, which changes `atan2` from pi to -pi.
        return apply_operation(Opcode.SUB, 0.0, b)
    build = partial(build_expression, span_index=trace.span_index)
    if operator in _UNCHECKED_OPCODES:
        return _convert_large_integer(build(_UNCHECKED_OPCODES[operator], a, b))
    if operator == "Pow":
        return _compute_power(trace, a, b)
    trace.require_condition(build(SymbolicOpcode.TRUTH, b), "division by zero")
    if operator == "Div":
        return build(Opcode.DIV, a, b)
    if operator == "Mod":
        if isinstance(a, IrNode | float):
            is_exact = not_(absolute(a) > 2.0**53)  # a larger float has lost the low bits of an integer
            trace.require_condition(is_exact, "`%` is limited to numbers up to 2 ** 53", code="too-large")
        return build(Opcode.MOD, a, b)
    if isinstance(a, (int, float)) and isinstance(b, (int, float)):
        return a // b
    # As in Python, `a // b` is consistent with `a % b`. The quotient is an integer up to rounding error.
    quotient = build(Opcode.DIV, build(Opcode.SUB, a, build(Opcode.MOD, a, b)), b)
    return build(Opcode.FLOOR, build(Opcode.ADD, quotient, 0.5))


def _compute_power(trace: Trace, base: Scalar, exponent: Scalar) -> Scalar:
    build = partial(build_expression, span_index=trace.span_index)
    if not (isinstance(exponent, (int, float)) and exponent >= 0):
        is_defined = build(Opcode.OR, build(SymbolicOpcode.TRUTH, base), build(Opcode.LE, 0, exponent))
        trace.require_condition(is_defined, "zero cannot be raised to a negative power")
    if not isinstance(exponent, int):
        is_base_non_negative = build(Opcode.LE, 0, base)
        is_exponent_integer = build(Opcode.EQ, build(Opcode.FLOOR, exponent), exponent)
        is_real = build(Opcode.OR, is_base_non_negative, is_exponent_integer)
        trace.require_condition(is_real, "a negative number cannot be raised to a fractional power")
    if not (isinstance(base, int) and isinstance(exponent, int) and exponent >= 0):
        return build(Opcode.POW, base, exponent)
    if abs(base) > 1 and exponent * math.log2(abs(base)) >= MAX_POWER_BITS:
        message = f"an integer power is limited to 2 ** {MAX_POWER_BITS}: write its base as a float"
        raise ProgramError(message, "too-large")
    return _convert_large_integer(base**exponent)


def _convert_large_integer(value: Scalar) -> Scalar:
    """Return `value`, as a float if it is an integer of magnitude 2 ** 63 or more."""
    return float(value) if type(value) is int and abs(value) >= 2**63 else value


def _concatenate_sequences(trace: Trace, left: Value, right: Value) -> Value:
    if is_padded(left) and is_list(right):
        return mutation.extend_list(trace, copy_padded_list(trace, left), right)
    if not (can_unroll_items(trace, left) and can_unroll_items(trace, right)):
        raise CallPrelude("joined", left, right)
    items = get_items(trace, left) + get_items(trace, right)
    check_list_length(len(items))
    return _make_sequence_like(trace, left, items)


def _repeat_sequence(trace: Trace, sequence: Value, multiplier: Value) -> Value:
    count = coerce_to_integer(trace, multiplier, "the length of a list")
    if (summary := trace.host.summarize_repetition(trace, sequence, count)) is not None:
        return summary
    if not isinstance(count, int) or not has_known_length(trace, sequence):
        raise CallPrelude("repeated", sequence, count)
    items = get_items(trace, sequence)
    check_list_length(len(items) * count)
    return _make_sequence_like(trace, sequence, items * count)


def _make_sequence_like(trace: Trace, template: Value, items: list[Value]) -> Value:
    """Return `items` as a string or a tuple if `template` is one, and otherwise as a new list."""
    if isinstance(template, str):
        return "".join(map(str, items))
    if isinstance(template, tuple):
        return tuple(items)
    return trace.allocate_list(items)


def _overwrite_array(trace: Trace, target: ListValue, result: Value) -> None:
    """Copy the elements of the array `result` into `target`, whose rows keep their identity."""
    source = get_list(_match_abstract_size(trace, result, target))
    if get_rank(source) != get_rank(target) or format_array_size(source) != format_array_size(target):
        message = f"an array {format_array_size(target)} cannot hold a result {format_array_size(source)}"
        raise ProgramError(message, "bad-width")
    if get_rank(target) == 2:
        for target_row, source_row in zip(get_rows(target), get_rows(source), strict=True):
            mutation.replace_items(trace, target_row, source_row.items)
    else:
        mutation.replace_items(trace, target, source.items)


def _match_abstract_size(trace: Trace, result: Value, template: Value) -> Value:
    """Return `result` with the size of `template`, if they have one rank and either width is unknown."""
    if get_rank(result) != get_rank(template) or not any(map(contains_unknown_width, (result, template))):
        return result
    template_items = get_list(template).items
    items = (
        make_abstract_vector(trace, result)
        if has_unknown_width(template) and not has_unknown_width(result)
        else get_items(trace, result, len(template_items))
    )
    return trace.allocate_list((_match_abstract_size(trace, item, template_items[0]) for item in items), True)
