"""Implements vectors and matrices with NumPy's semantics: construction, broadcasting, folds and `@`.

An array is a `ListValue` with `is_array`. The items of a matrix are its rows, which are arrays too. The
*width* of an array is its item count, which the checker does not know if the data determines it.
"""

from collections.abc import Callable, Iterable
from functools import partial, reduce

from planppl.data.cell_kinds import HAS_MISSING_CELLS
from planppl.ir.dataflow import is_literal
from planppl.ir.operations import Opcode
from planppl.symbolic.expressions import Scalar, build_expression
from planppl.tracer.core.errors import ProgramError
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.type_checks import describe_type, has_unknown_width, is_array, is_list
from planppl.tracer.core.values import (
    SCALAR_TYPES,
    AbstractVector,
    Cell,
    ListValue,
    Value,
    View,
    get_list,
    make_items_like,
)
from planppl.tracer.history.references import fold_balanced
from planppl.tracer.operations.missing_values import propagate_missing
from planppl.tracer.operations.sequences import get_items, has_known_length

# Operands. A left fold of more continuous expressions builds a deep expression and copies it at each term.
MAX_LINEAR_FOLD_TERMS = 64
# Scalar multiplications in one `@`. Each is traced separately, so this bounds the size of the IR.
MAX_MATMUL_MULTIPLICATIONS = 2_000_000


def convert_to_array(trace: Trace, value: Value, width: int | None = None) -> ListValue:
    """Return a new array with the items of `value`: a matrix if its first item is a sequence, else a vector.

    If the data determines the length of `value`, that length must be `width`, where one is given.
    """
    items = get_items(trace, value, width)
    first_item = items[0] if items else 0
    if not _is_row(trace, first_item):
        return trace.allocate_list(make_items_like(items, map(validate_array_element, items)), True)
    reference_row = next((item for item in items if has_known_length(trace, item)), first_item)
    reference_items = get_items(trace, reference_row)
    column_count = None if isinstance(reference_items, AbstractVector) else len(reference_items)
    rows = [get_items(trace, item, column_count) for item in items]
    is_ragged = len(set(map(len, rows))) > 1
    if is_ragged or any(isinstance(element, (ListValue, tuple)) for row in rows for element in row):
        message = "an array must be a list of numbers, or a list of equal-length rows of numbers"
        raise ProgramError(message, "type-error")
    return trace.allocate_list(make_items_like(items, (trace.allocate_list(row, True) for row in rows)), True)


def _is_row(trace: Trace, item: Value) -> bool:
    """Return whether `item` can be a row of a matrix. A data cell specializes the trace on the result."""
    if isinstance(item, Cell):
        return bool(trace.specialize_on(item.kind >= 0.0))
    return isinstance(item, (ListValue, tuple, View))


def validate_array_element(item: Value) -> Value:
    """Return `item` if it is a scalar, a data cell or None, and raise a type error otherwise."""
    if not isinstance(item, (*SCALAR_TYPES, Cell)) and item is not None:
        raise ProgramError(f"an array element must be a number, got {describe_type(item)}", "type-error")
    return item


def get_rank(value: Value) -> int:
    """Return 2 if `value` is a matrix, 1 if it is a vector, and 0 if it is not an array."""
    if not is_array(value):
        return 0
    return 2 if value.items and is_array(value.items[0]) else 1


def get_known_width(array: ListValue) -> int | None:
    """Return the item count of `array`, or None if the checker does not know it."""
    return None if has_unknown_width(array) else len(array.items)


def contains_unknown_width(value: Value) -> bool:
    """Return whether `value` is an array that has an unknown width, or a row with one."""
    return is_array(value) and (has_unknown_width(value) or any(map(has_unknown_width, value.items)))


def specialize_width(trace: Trace, value: Value, width: int) -> Value:
    """Return `value` with each unknown width, its own or a row's, replaced by `width`."""
    if not contains_unknown_width(value):
        return value
    items = [specialize_width(trace, item, width) for item in get_items(trace, value, width)]
    return trace.allocate_list(items, True)


def format_array_size(array: ListValue) -> str:
    """Return the size of `array` for a message: "2 by 3" for a matrix, "of length 2" for a vector."""
    if get_rank(array) == 2:
        return f"{len(array.items)} by {len(get_list(array.items[0]).items)}"
    return f"of length {len(array.items)}"


def apply_elementwise(trace: Trace, function: Callable[..., Value], *operands: Value) -> Value:
    """Return `function` applied to the corresponding elements of `operands`, with NumPy's broadcasting."""
    rank = max(map(get_rank, operands))
    if rank == 0:
        return function(*operands)
    known_widths = (get_known_width(get_list(operand)) for operand in operands if get_rank(operand) == rank)
    width = next((known for known in known_widths if known not in (None, 1)), None)
    # Each operand's items along the outermost axis. An operand of lower rank is a single item.
    item_lists = [
        get_items(trace, operand, width) if get_rank(operand) == rank else [operand] for operand in operands
    ]
    length = max(map(len, item_lists)) if all(item_lists) else 0
    if any(len(items) not in (1, length) for items in item_lists):
        sizes = " and ".join(format_array_size(operand) for operand in operands if is_array(operand))
        raise ProgramError(f"these arrays cannot be broadcast together: they are {sizes}", "bad-width")
    broadcast_lists = [items * length if len(items) == 1 else items for items in item_lists]
    results = (apply_elementwise(trace, function, *items) for items in zip(*broadcast_lists, strict=True))
    longest_list = max(item_lists, key=len)
    return trace.allocate_list(make_items_like(longest_list, results), True)


def coerce_array_operand(trace: Trace, value: Value, array: Value) -> Value:
    """Return `value` as an operand beside `array`: a sequence becomes an array, and the rest is unchanged."""
    is_data_sequence = isinstance(value, Cell) and trace.specialize_on(value.kind >= 0.0)
    if is_data_sequence or isinstance(value, (tuple, View)) or is_list(value):
        width = get_known_width(get_list(array)) if get_rank(array) == 1 else None
        return convert_to_array(trace, value, width)
    return value


def fold_scalars(
    trace: Trace,
    opcode: Opcode,
    terms: Iterable[Scalar],
    start: Scalar,
) -> Scalar:
    """Return `start` and `terms` combined by `opcode`, left to right unless that builds a deep expression."""
    operands = [start, *terms]
    if len(operands) > MAX_LINEAR_FOLD_TERMS and not all(map(trace.can_stay_symbolic, operands)):
        return fold_balanced(opcode, operands, trace.span_index)
    return reduce(partial(build_expression, opcode, span_index=trace.span_index), operands)


def sum_scalars(trace: Trace, terms: Iterable[Scalar]) -> Scalar:
    """Return the sum of `terms`, which is 0 if there are none."""
    return fold_scalars(trace, Opcode.ADD, terms, 0)


def multiply_matrices(trace: Trace, left: Value, right: Value) -> Value:
    """Return `left @ right`. One operand must be an array, and the other is converted to one."""
    if not is_array(left) and not is_array(right):
        raise ProgramError("`@` needs arrays: write `array([...])`", "type-error")
    left = left if is_array(left) else convert_to_array(trace, left, get_known_width(get_list(right)))
    is_left_matrix = get_rank(left) == 2
    inner_width = get_known_width(get_list(left.items[0]) if is_left_matrix else left)
    right = right if is_array(right) else convert_to_array(trace, right, inner_width)

    # A vector is one row on the left, and one column on the right.
    rows = [
        get_items(trace, row, get_known_width(right)) for row in (left.items if is_left_matrix else [left])
    ]
    right_items = get_items(trace, right, inner_width)
    if len(rows[0]) != len(right_items):
        sizes = f"{format_array_size(left)} and {format_array_size(right)}"
        raise ProgramError(f"the inner dimensions of `@` do not match: the arrays are {sizes}", "bad-width")
    is_right_matrix = bool(right_items) and is_array(right_items[0])
    if is_right_matrix:
        columns = list(zip(*(get_list(row).items for row in right_items), strict=True))
    else:
        columns = [tuple(right_items)]
    if len(rows) * len(columns) * len(right.items) > MAX_MATMUL_MULTIPLICATIONS:
        raise ProgramError(f"`@` is limited to {MAX_MATMUL_MULTIPLICATIONS:,} multiplications", "too-large")

    is_unknown_length = isinstance(right_items, AbstractVector)

    def multiply_vectors(*elements: Value) -> Scalar:
        scalars = list(map(trace.coerce_to_scalar, elements))
        return _compute_dot_product(
            trace, scalars[: len(right_items)], scalars[len(right_items) :], is_unknown_length
        )

    products: list[list[Value]]
    has_cell = any(isinstance(element, Cell) for vector in (*rows, *columns) for element in vector)
    if has_cell and trace.host.has_data_trait(trace, HAS_MISSING_CELLS):
        products = [
            [propagate_missing(trace, multiply_vectors, *row, *column) for column in columns] for row in rows
        ]
    else:
        scalar_rows = [list(map(trace.coerce_to_scalar, row)) for row in rows]
        scalar_columns = [list(map(trace.coerce_to_scalar, column)) for column in columns]
        products = [
            [_compute_dot_product(trace, row, column, is_unknown_length) for column in scalar_columns]
            for row in scalar_rows
        ]
    results = [
        trace.allocate_list(make_items_like(right_items[0], row), True) if is_right_matrix else row[0]
        for row in products
    ]
    return trace.allocate_list(make_items_like(left, results), True) if is_left_matrix else results[0]


def _compute_dot_product(
    trace: Trace, row: list[Scalar], column: list[Scalar], is_unknown_length: bool
) -> Scalar:
    """Return the dot product of `row` and `column`, without the terms that have a literal zero factor."""
    total = sum_scalars(
        trace,
        (
            build_expression(Opcode.MUL, a, b, span_index=trace.span_index)
            for a, b in zip(row, column, strict=True)
            if not (is_literal(a, 0) or is_literal(b, 0))
        ),
    )
    if is_unknown_length and isinstance(total, (int, float)):
        # The literal would depend on `AbstractVector.WIDTH`, and not on the actual length.
        return build_expression(Opcode.MUL, total, trace.make_unknown())
    return total
