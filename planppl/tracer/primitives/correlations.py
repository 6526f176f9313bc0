"""Implements the LKJ distribution over correlation matrices, whose density is a power of the determinant.

A sample is built from independent partial correlations, which are scaled Beta variables. See Lewandowski,
Kurowicka and Joe, "Generating random correlation matrices based on vines and extended onion method" (2009).
"""

import math
from functools import partial
from itertools import batched, count

from planppl.distributions.family import POSITIVE
from planppl.ir.dataflow import INF, IrValue, absolute, and_, div, lgamma, log, select, sqrt, sum_terms
from planppl.ir.operations import Opcode
from planppl.symbolic.expressions import Scalar, build_expression
from planppl.tracer.core.errors import ProgramError
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.values import AbstractVector, Distribution, DistributionTag, Value, get_rows
from planppl.tracer.operations.arrays import contains_unknown_width, sum_scalars
from planppl.tracer.operations.linear_algebra import (
    COVARIANCE_TOLERANCE,
    build_square_matrix,
    decompose_ldl,
    read_size,
    read_square_matrix,
)
from planppl.tracer.operations.mathematics import apply_ir_function
from planppl.tracer.operations.sequences import is_missing
from planppl.tracer.primitives import conditioning, parameters, sampling
from planppl.tracer.primitives.distribution_queries import QueryHandler

MAX_CORRELATION_SIZE = 32  # rows; each product of a sample is traced separately, and their number is cubic


def build_lkj(trace: Trace, n: Value, concentration: Value) -> Distribution:
    """Return the LKJ distribution over `n` by `n` matrices. A `concentration` of 1 makes it uniform."""
    size = read_size(trace, n, "the size of LKJ")
    if size is not None and not 1 <= size <= MAX_CORRELATION_SIZE:
        message = f"the `n` of LKJ must be from 1 to {MAX_CORRELATION_SIZE}, got {size}"
        raise ProgramError(message, "invalid-parameter")
    concentration = trace.coerce_to_scalar(concentration)
    is_valid = apply_ir_function(trace, POSITIVE.contains, concentration)
    message = f"the `concentration` of LKJ must be {POSITIVE.description}"
    trace.require_condition(is_valid, message, code="invalid-parameter")
    return Distribution(DistributionTag("LKJ", trace.span_index), n if size is None else size, concentration)


def _read_parameters(trace: Trace, distribution: Distribution) -> tuple[int | None, Scalar]:
    """Return the size of `distribution`, or None if the checker does not know it, and its concentration."""
    n, concentration = distribution.components
    return read_size(trace, n, "the size of LKJ"), trace.coerce_to_scalar(concentration)


def _sample_lkj(trace: Trace, distribution: Distribution, site: int | None) -> Value:
    size, concentration = _read_parameters(trace, distribution)
    row_count = AbstractVector.WIDTH if size is None else size
    build = partial(build_expression, span_index=trace.span_index)
    item_indices = count()
    lower: list[list[Scalar]] = []  # the Cholesky factor
    for row_index in range(row_count):
        row: list[Scalar] = []
        remainder: Scalar = 1.0  # the norm of the entries that the row still lacks
        for column in range(row_index):
            shape = build(Opcode.ADD, concentration, 0.5 * (row_count - 2 - column))
            beta = parameters.build_distribution(trace, "Beta", shape, shape)
            fraction = trace.coerce_to_scalar(sampling.sample_family(trace, beta, site, next(item_indices)))
            trace.temporary_roots.append(fraction)
            row.append(apply_ir_function(trace, lambda x, norm: (2.0 * x - 1.0) * norm, fraction, remainder))
            remainder = apply_ir_function(
                trace, lambda x, norm: 2.0 * sqrt(x * (1.0 - x)) * norm, fraction, remainder
            )
        lower.append([*row, remainder])
    correlations = {
        (i, j): trace.coerce_to_scalar(
            sum_scalars(trace, map(partial(build, Opcode.MUL), lower[i], lower[j], strict=False))
        )
        for i in range(row_count)
        for j in range(i)
    }
    return build_square_matrix(trace, size, lambda i, j: correlations.get((max(i, j), min(i, j)), 1.0))


def _compute_log_density(size: int, concentration: IrValue, *entries: IrValue) -> IrValue:
    """Return the log density at the `size` by `size` matrix whose `entries` are in row-major order."""
    rows = list(map(list, batched(entries, size, strict=True)))
    _, pivots, is_valid = decompose_ldl(rows)
    has_unit_diagonal = and_(*(absolute(row[i] - 1.0) <= COVARIANCE_TOLERANCE for i, row in enumerate(rows)))
    log_normalizer: IrValue = 0.0
    for pair_count in range(1, size):  # the partial correlations that are conditional on as many variables
        shape = concentration + 0.5 * (pair_count - 1)
        log_normalizer += pair_count * (0.5 * math.log(math.pi) + lgamma(shape) - lgamma(shape + 0.5))
    is_in_support = and_(is_valid, has_unit_diagonal, *(pivot > 0.0 for pivot in pivots))
    return select(is_in_support, (concentration - 1.0) * sum_terms(map(log, pivots)) - log_normalizer, -INF)


def _query_log_density(trace: Trace, distribution: Distribution, point: Value) -> Scalar:
    size, concentration = _read_parameters(trace, distribution)
    matrix = read_square_matrix(trace, point, "LKJ")
    entries = [trace.coerce_to_scalar(entry) for row in get_rows(matrix) for entry in row.items]
    if size is None or contains_unknown_width(matrix):
        entries = [build_expression(Opcode.ADD, entry, trace.make_unknown()) for entry in entries]
    elif size != len(matrix.items):
        raise ProgramError(f"this LKJ needs a matrix of {size} rows, got {len(matrix.items)}", "bad-width")
    return apply_ir_function(trace, partial(_compute_log_density, len(matrix.items)), concentration, *entries)


def _query_mean(trace: Trace, distribution: Distribution) -> Value:
    return build_square_matrix(trace, _read_parameters(trace, distribution)[0], lambda i, j: float(i == j))


def _query_variance(trace: Trace, distribution: Distribution) -> Value:
    """Return the matrix of the variance of each entry."""
    size, concentration = _read_parameters(trace, distribution)
    n = trace.coerce_to_scalar(distribution.components[0])
    variance = apply_ir_function(trace, lambda n, eta: div(1.0, 2.0 * eta + n - 1.0), n, concentration)
    return build_square_matrix(trace, size, lambda i, j: 0.0 if i == j else variance)


def _observe_lkj(trace: Trace, distribution: Distribution, value: Value) -> None:
    if not trace.specialize_on(is_missing(value)):
        conditioning.apply_factor(trace, _query_log_density(trace, distribution, value))


SAMPLE_HANDLERS = {"LKJ": _sample_lkj}
OBSERVE_HANDLERS = {"LKJ": _observe_lkj}
QUERY_HANDLERS: dict[tuple[str, str], QueryHandler] = {
    ("mean", "LKJ"): _query_mean,
    ("variance", "LKJ"): _query_variance,
    ("log_density", "LKJ"): _query_log_density,
}
