"""Implements comparisons with Python's semantics, and with NumPy's for arrays."""

from collections.abc import Iterable
from functools import partial

from planppl.bytecode.constants import Builtin
from planppl.data.cell_kinds import HAS_BOOLEAN_WORDS, HAS_DATES, TEXT_KIND
from planppl.ir.dataflow import IrNode, IrValue, and_, equal, or_
from planppl.ir.operations import Opcode
from planppl.symbolic.abstract_values import UnkE
from planppl.symbolic.expressions import Scalar, SymbolicOpcode, build_expression
from planppl.tracer.core.dict_keys import has_unknown_keys
from planppl.tracer.core.signals import CallPrelude
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.traversal import find_expressions
from planppl.tracer.core.type_checks import is_dict, is_sequence
from planppl.tracer.core.values import (
    SCALAR_TYPES,
    AbstractVector,
    Cell,
    Function,
    ListValue,
    Value,
    View,
    get_list,
    get_rows,
)
from planppl.tracer.operations.arrays import apply_elementwise, fold_scalars, get_rank
from planppl.tracer.operations.dates import are_dates, compare_dates_equal, subtract_dates
from planppl.tracer.operations.missing_values import get_absence_mask, require_known_cell
from planppl.tracer.operations.sequences import (
    can_unroll_items,
    cell_equals_text,
    get_aligned_items,
    get_items,
    is_missing,
    require_boolean_meaning,
)

# The opcode of each ordering operator, and whether its operands are swapped.
_ORDERINGS = frozendict(
    Lt=(Opcode.LT, False), LtE=(Opcode.LE, False), Gt=(Opcode.LT, True), GtE=(Opcode.LE, True)
)


def compare_values(trace: Trace, operator: str, left: Value, right: Value) -> Value:
    """Return the comparison of `left` with `right` by `operator`, an `ast` class name such as "LtE"."""
    match operator:
        case "Is":  # one operand is always None
            return get_absence_mask(trace, right if left is None else left)
        case "In":
            return _test_membership(trace, left, right)
        case "Eq":
            return apply_elementwise(trace, partial(compare_equal, trace), left, right)
        case "NotEq":
            return apply_elementwise(trace, partial(_compare_unequal, trace), left, right)
    opcode, is_swapped = _ORDERINGS[operator]
    if is_swapped:
        left, right = right, left
    return apply_elementwise(trace, partial(_compare_order, trace, opcode), left, right)


def compare_equal(trace: Trace, left: Value, right: Value) -> Scalar:
    """Return the Boolean scalar `left == right`. Arrays are compared as lists are, not elementwise."""
    if isinstance(left, Cell):
        return _compare_cell(trace, left, right)
    if isinstance(right, Cell):
        return _compare_cell(trace, right, left)
    if isinstance(left, SCALAR_TYPES) and isinstance(right, SCALAR_TYPES):
        return _compare_scalars(trace, Opcode.EQ, left, right)
    if is_dict(left) and is_dict(right):
        return _compare_dicts(trace, left, right)
    if isinstance(left, (tuple, ListValue, View)) and (
        type(left) is type(right) or isinstance(left, View) or isinstance(right, View)
    ):
        return isinstance(right, (tuple, ListValue, View)) and _compare_sequences(trace, left, right)
    if isinstance(left, Function | Builtin) and type(left) is type(right):
        return left.tag == right.tag
    return bool(left == right)


def refine_boolean(value: Value, is_true: bool) -> Value:
    """Return the `value` that short-circuited an `and` or `or`, or `is_true` if it is a Boolean node."""
    return is_true if isinstance(value, IrNode) and value.is_boolean else value


def _compare_unequal(trace: Trace, left: Value, right: Value) -> Scalar:
    return build_expression(Opcode.NOT, compare_equal(trace, left, right), span_index=trace.span_index)


def _compare_scalars(trace: Trace, opcode: Opcode, left: Value, right: Value) -> Scalar:
    return build_expression(
        opcode, trace.coerce_to_scalar(left), trace.coerce_to_scalar(right), span_index=trace.span_index
    )


def _compare_cell(trace: Trace, cell: Cell, other: Value) -> Scalar:
    """Return whether the data `cell` equals `other`. Comparing two data sequences is a run-time error."""
    if other is None:
        return is_missing(cell)
    require_known_cell(trace, cell)
    if isinstance(other, str):
        return or_(cell_equals_text(trace, cell, other), compare_dates_equal(trace, cell, other))
    if isinstance(other, Cell):
        require_known_cell(trace, other)
        message = "{cell}: compare sequences from the data item by item"
        trace.require_condition(or_(cell.kind < 0.0, other.kind < 0.0), message, cell)
        is_same_kind = equal(cell.kind, other.kind)
        if not trace.host.has_data_trait(trace, HAS_BOOLEAN_WORDS | HAS_DATES):
            return and_(is_same_kind, equal(cell.value, other.value))
        is_same_kind = or_(is_same_kind, and_(cell.kind <= TEXT_KIND, other.kind <= TEXT_KIND))
        (is_number, number), (is_other_number, other_number) = map(trace.read_cell_number, (cell, other))
        return or_(
            and_(is_same_kind, equal(cell.value, other.value)),
            and_(is_number, is_other_number, equal(number, other_number)),
            compare_dates_equal(trace, cell, other),
        )
    if isinstance(other, SCALAR_TYPES):
        require_boolean_meaning(trace, cell)
        is_number, number = trace.read_cell_number(cell)
        is_same_number = build_expression(
            Opcode.EQ, number, trace.coerce_to_scalar(other), span_index=trace.span_index
        )
        return build_expression(Opcode.AND, is_number, is_same_number)
    if not is_sequence(other):
        return False
    items = get_items(trace, other)
    conditions: list[Scalar] = [equal(cell.kind, len(items))]
    for index, item in enumerate(items):
        conditions.append(compare_equal(trace, Cell.from_index(trace.builder, cell.value + index), item))
    return _build_conjunction(trace, conditions)


def _compare_dicts(trace: Trace, left: ListValue, right: ListValue) -> Scalar:
    if has_unknown_keys(left) or has_unknown_keys(right):
        operands = map(trace.graph.substitute_samples, find_expressions([left, right]))
        unknown = UnkE.build_expression([*operands, trace.make_unknown(False)], trace.span_index)
        return build_expression(SymbolicOpcode.TRUTH, unknown)
    left_entries = dict(zip(left.keys or (), left.items, strict=True))
    right_entries = dict(zip(right.keys or (), right.items, strict=True))
    if left_entries.keys() != right_entries.keys():
        return False
    return _build_conjunction(
        trace, (compare_equal(trace, item, right_entries[key]) for key, item in left_entries.items())
    )


def _compare_sequences(trace: Trace, left: Value, right: Value) -> Scalar:
    left_items, right_items = get_aligned_items(trace, left, right)
    is_same_length = _compare_lengths(trace, Opcode.EQ, left_items, right_items)
    if is_same_length is False:
        return False
    item_conditions = map(partial(compare_equal, trace), left_items, right_items, strict=False)
    return _build_conjunction(trace, [is_same_length, *item_conditions])


def _compare_order(trace: Trace, opcode: Opcode, left: Value, right: Value) -> Scalar:
    """Return `left < right` or `left <= right`, by `opcode`. Sequences are in lexicographic order."""
    if isinstance(left, str) and isinstance(right, str):
        return left < right if opcode == Opcode.LT else left <= right
    if are_dates(trace, left, right):
        return build_expression(opcode, subtract_dates(trace, left, right), 0.0)
    if not (type(left) is type(right) and isinstance(left, (tuple, ListValue))):
        return _compare_scalars(trace, opcode, left, right)
    left_items, right_items = get_aligned_items(trace, left, right)
    result = _compare_lengths(trace, opcode, left_items, right_items)
    for left_item, right_item in reversed(list(zip(left_items, right_items, strict=False))):
        is_tied = compare_equal(trace, left_item, right_item)
        is_ordered = _compare_order(trace, opcode, left_item, right_item)
        result = build_expression(Opcode.SELECT, is_tied, result, is_ordered, span_index=trace.span_index)
    return result


def _compare_lengths(trace: Trace, opcode: Opcode, left: list[Value], right: list[Value]) -> Scalar:
    return build_expression(opcode, _count_items(trace, left), _count_items(trace, right))


def _count_items(trace: Trace, items: list[Value]) -> IrValue:
    return trace.make_unknown() if isinstance(items, AbstractVector) else len(items)


def _test_membership(trace: Trace, value: Value, container: Value) -> Scalar:
    """Return `value in container`. As in NumPy, the members of a matrix are its elements."""
    if isinstance(value, str) and isinstance(container, str):
        return value in container
    if not can_unroll_items(trace, container):
        raise CallPrelude("contains", container, value)
    if get_rank(container) == 2:
        items = [*row.items for row in get_rows(get_list(container))]
    else:
        items = get_items(trace, container)
    return fold_scalars(trace, Opcode.OR, (compare_equal(trace, value, item) for item in items), False)


def _build_conjunction(trace: Trace, conditions: Iterable[Scalar]) -> Scalar:
    return fold_scalars(trace, Opcode.AND, conditions, True)
