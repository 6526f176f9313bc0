"""Implements the built-ins that create and factorize matrices.

A matrix that is factorized needs values, so its variables are sampled. The right side of `solve` is not, and
the solution is affine in it.
"""

from collections.abc import Callable, Sequence
from functools import partial

from planppl.distributions import GAUSSIAN
from planppl.ir.dataflow import (
    INF,
    IrValue,
    absolute,
    and_,
    div,
    is_literal,
    is_uniform,
    mul,
    or_,
    select,
    sqrt,
    sum_terms,
)
from planppl.tracer.core.errors import ProgramError
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.type_checks import is_list
from planppl.tracer.core.values import AbstractVector, ListValue, Value, get_list, get_rows
from planppl.tracer.operations.arrays import (
    contains_unknown_width,
    convert_to_array,
    format_array_size,
    get_known_width,
    get_rank,
    multiply_matrices,
    specialize_width,
)
from planppl.tracer.operations.mathematics import BuiltinTable
from planppl.tracer.operations.sequences import check_list_length, coerce_to_integer, get_items

type Matrix = list[list[IrValue]]

# Rows of a matrix that is factorized. Each operation is traced separately, and their number is cubic in this.
MAX_FACTORIZED_SIZE = 64

# These absorb rounding errors in the factorization of a covariance.
RELATIVE_PIVOT_TOLERANCE = 1e-14  # a pivot up to this fraction of its diagonal entry counts as zero
COVARIANCE_TOLERANCE = 1e-8  # the asymmetry or negative pivot allowed, relative to the diagonal entries
SINGULAR_RESIDUAL_FACTOR = 100  # the residual allowed below a zero pivot, in multiples of that tolerance


def decompose_ldl(
    matrix: Matrix, column_masks: Sequence[IrValue] | None = None
) -> tuple[Matrix, list[IrValue], IrValue]:
    """Return L and D of `matrix` = L D L', and whether `matrix` is symmetric and positive semi-definite.

    Row i of L has the i entries below the diagonal. The column of a zero pivot is zero. So is one
    whose entry in `column_masks` is false, and the later rows are then those of `matrix` without that index.
    """
    lower: Matrix = []
    pivots: list[IrValue] = []
    is_valid: IrValue = True
    for i, row in enumerate(matrix):
        lower.append([])
        for j in range(i):
            residual = row[j] - sum_terms(lower[i][k] * lower[j][k] * pivots[k] for k in range(j))
            if is_literal(residual, 0):
                lower[i].append(0.0)
            else:
                is_used = and_(pivots[j] > 0.0, column_masks is None or column_masks[j])
                lower[i].append(select(is_used, div(residual, pivots[j]), 0.0))
            tolerance = COVARIANCE_TOLERANCE * sqrt(row[i] * matrix[j][j])
            is_symmetric = absolute(row[j] - matrix[j][i]) <= tolerance
            is_solvable = or_(pivots[j] > 0.0, absolute(residual) <= SINGULAR_RESIDUAL_FACTOR * tolerance)
            is_valid = and_(is_valid, is_symmetric, is_solvable)
        pivot = row[i] - sum_terms(lower[i][k] * lower[i][k] * pivots[k] for k in range(i))
        is_valid = and_(is_valid, pivot >= -COVARIANCE_TOLERANCE * row[i])
        pivots.append(select(pivot > RELATIVE_PIVOT_TOLERANCE * row[i], pivot, 0.0))
    return lower, pivots, is_valid


def compute_ldl_log_density(
    observations: Sequence[tuple[IrValue, IrValue]],
    means: Sequence[IrValue],
    lower: Matrix,
    pivots: Sequence[IrValue],
) -> IrValue:
    """Return the log density of `observations` under the Gaussian with `means` and covariance L D L'.

    An observation is a presence mask and a value. `lower` and `pivots` are as from `decompose_ldl`.
    """
    innovations: list[IrValue] = []
    log_density: IrValue = 0.0
    for (is_present, value), mean, lower_row, pivot in zip(observations, means, lower, pivots, strict=True):
        conditional_mean = mean + sum_terms(map(mul, lower_row, innovations, strict=True))
        log_density += select(is_present, GAUSSIAN.compute_log_density(value, conditional_mean, pivot), 0.0)
        innovations.append(select(is_present, value - conditional_mean, 0.0))
    return log_density


def read_size(trace: Trace, size: Value, description: str) -> int | None:
    """Return the integer `size` as a literal, or None in the checker if the data determines it."""
    number = trace.force_value(coerce_to_integer(trace, size), description)
    literal_size = trace.host.specialize_size(trace, number)
    trace.has_abstract_vector |= literal_size is None
    return literal_size


def build_vector(trace: Trace, size: int | None, get_item: Callable[[int], Value]) -> ListValue:
    """Return the array of `get_item` at each index below `size`, which is None if it is unknown."""
    if size is None:
        return trace.allocate_list(AbstractVector(map(get_item, range(AbstractVector.WIDTH))), True)
    check_list_length(size)
    return trace.allocate_list(map(get_item, range(size)), True)


def build_square_matrix(trace: Trace, size: int | None, get_entry: Callable[[int, int], Value]) -> ListValue:
    """Return the matrix of `get_entry(row, column)`, whose `size` is None if it is unknown."""
    check_list_length((size or 0) ** 2)
    return build_vector(trace, size, lambda row: build_vector(trace, size, partial(get_entry, row)))


def _call_eye(trace: Trace, n: Value) -> ListValue:
    size = read_size(trace, n, "the size of `eye`")
    return build_square_matrix(trace, size, lambda row, column: float(row == column))


def _call_zeros(trace: Trace, shape: Value, columns: Value = None) -> ListValue:
    """Return a vector or a matrix of zeros. `shape` is a length, or both lengths if `columns` is None."""
    lengths = get_items(trace, shape) if isinstance(shape, tuple) or is_list(shape) else [shape]
    sizes = [
        read_size(trace, length, "the size of `zeros`")
        for length in [*lengths, columns]
        if length is not None
    ]
    if len(sizes) not in (1, 2) or any(size is not None and size < 0 for size in sizes):
        raise ProgramError("`zeros` needs one or two sizes that are >= 0, as in `zeros((2, 3))`")
    if len(sizes) == 1:
        return build_vector(trace, sizes[0], lambda _: 0.0)
    check_list_length((sizes[0] or 0) * (sizes[1] or 0))
    return build_vector(trace, sizes[0], lambda _: build_vector(trace, sizes[1], lambda _: 0.0))


def _call_diag(trace: Trace, value: Value) -> ListValue:
    """Return the matrix whose diagonal is the vector `value`, or the diagonal of the matrix `value`."""
    array = convert_to_array(trace, value)
    if get_rank(array) == 2:
        diagonal = [row.items[index] for index, row in enumerate(get_rows(array)) if index < len(row.items)]
        return trace.allocate_list(
            AbstractVector(diagonal) if contains_unknown_width(array) else diagonal, True
        )
    size = get_known_width(array)
    return build_square_matrix(trace, size, lambda row, column: array.items[row] if row == column else 0.0)


def read_square_matrix(trace: Trace, value: Value, name: str) -> ListValue:
    """Return `value` as a square matrix for the built-in `name`. Its width is known if either side's is."""
    matrix = convert_to_array(trace, value)
    if get_rank(matrix) == 2 and (width := get_known_width(matrix) or get_known_width(get_rows(matrix)[0])):
        matrix = get_list(specialize_width(trace, matrix, width))
    if get_rank(matrix) != 2 or len(get_rows(matrix)[0].items) != len(matrix.items):
        raise ProgramError(
            f"`{name}` needs a square matrix, got an array {format_array_size(matrix)}", "bad-width"
        )
    if len(matrix.items) > MAX_FACTORIZED_SIZE:
        raise ProgramError(f"`{name}` is limited to a matrix of {MAX_FACTORIZED_SIZE} rows", "too-large")
    return matrix


def _transform_matrix(
    name: str, transform: Callable[[Trace, Matrix], Matrix], trace: Trace, value: Value
) -> ListValue:
    """Return `transform` of the values of the square matrix `value`, for the built-in `name`."""
    matrix = read_square_matrix(trace, value, name)
    rows = [[trace.force_value(entry, f"`{name}`") for entry in row.items] for row in get_rows(matrix)]
    if contains_unknown_width(matrix):  # a literal result would depend on `AbstractVector.WIDTH`
        is_shared = all(is_uniform(entry) for row in rows for entry in row)
        return build_square_matrix(trace, None, lambda *_: trace.make_unknown(is_shared))
    result = transform(trace, rows)
    return build_square_matrix(trace, len(rows), lambda row, column: result[row][column])


def _invert_matrix(trace: Trace, matrix: Matrix) -> Matrix:
    """Return the inverse of `matrix`, by Gauss-Jordan elimination with partial pivoting."""
    size = len(matrix)
    rows = [[*row, *(float(i == j) for j in range(size))] for i, row in enumerate(matrix)]
    for column in range(size):
        for other in range(column + 1, size):
            if is_literal(rows[other][column], 0):
                continue
            is_larger = absolute(rows[other][column]) > absolute(rows[column][column])
            pairs = list(zip(rows[column], rows[other], strict=True))
            rows[column] = [select(is_larger, b, a) for a, b in pairs]
            rows[other] = [select(is_larger, a, b) for a, b in pairs]
        reciprocal = div(1.0, rows[column][column])
        trace.require_condition(absolute(reciprocal) < INF, "the matrix is singular, so it has no inverse")
        pivot_row = [0.0 if j <= column else entry * reciprocal for j, entry in enumerate(rows[column])]
        for index, row in enumerate(rows):
            rows[index] = [
                0.0 if j <= column else row[j] - row[column] * pivot_row[j] for j in range(2 * size)
            ]
        rows[column] = pivot_row
    return [row[size:] for row in rows]


def _compute_cholesky_factor(trace: Trace, matrix: Matrix) -> Matrix:
    """Return the lower triangular L for which `matrix` is L L'. The column of a zero pivot is zero."""
    lower, pivots, is_valid = decompose_ldl(matrix)
    trace.require_condition(is_valid, "`cholesky` needs a symmetric, positive semi-definite matrix")
    roots = list(map(sqrt, pivots))
    padded_rows = ([*row, 1.0, *[0.0] * (len(roots) - len(row) - 1)] for row in lower)
    return [[entry * root for entry, root in zip(row, roots, strict=True)] for row in padded_rows]


def _call_solve(trace: Trace, matrix: Value, right_side: Value) -> Value:
    """Return x, a vector or a matrix like `right_side`, for which `matrix @ x` is `right_side`."""
    return multiply_matrices(trace, _transform_matrix("solve", _invert_matrix, trace, matrix), right_side)


BUILTINS: BuiltinTable = {
    "eye": ("n", _call_eye),
    "zeros": ("shape columns?", _call_zeros),
    "diag": ("items", _call_diag),
    "inv": ("matrix", partial(_transform_matrix, "inv", _invert_matrix)),
    "cholesky": ("matrix", partial(_transform_matrix, "cholesky", _compute_cholesky_factor)),
    "solve": ("matrix right_side", _call_solve),
}
