"""Emits the routines of `linear_gaussian`, which describes their tables and cells."""

from collections.abc import Callable
from functools import partial

from planppl.codegen.abi import VECTOR_WIDTH
from planppl.codegen.llvm.builder import (
    FLOAT64,
    INT64,
    LlvmValue,
    ModuleBuilder,
    StackVariable,
    minimum,
    select,
)
from planppl.codegen.llvm.control_flow import emit_for_loop, emit_if, emit_while_loop
from planppl.routines.table_layouts import (
    GAUSSIAN_HEADER_WORDS,
    SLOPE_CANCELLATION_TOLERANCE,
    SWAP_SCALAR_WRITES,
    SWAP_WORDS,
)


class _Cells:
    """Index the cells of `width` consecutive particles. Cell k starts at `base[k * stride]`."""

    def __init__(self, base: LlvmValue, stride: LlvmValue, width: int) -> None:
        self.base = base
        self.stride = stride
        self.width = width

    def __getitem__(self, index: LlvmValue) -> LlvmValue:
        return (self.base + index * self.stride).load(self.width)

    def __setitem__(self, index: LlvmValue, value: LlvmValue) -> None:
        self.base[index * self.stride] = value


def remove_residue(total: LlvmValue, term: LlvmValue) -> LlvmValue:
    """Return `total`, a sum that contains `term`, or zero if it is only a rounding residue."""
    return select(abs(total) < abs(term) * SLOPE_CANCELLATION_TOLERANCE, 0.0, total)


def compute_swap_factors(
    slope: LlvmValue, parent_variance: LlvmValue, noise_variance: LlvmValue
) -> tuple[LlvmValue, ...]:
    """Return the child's marginal variance, whether it is informative, its precision, gain and shrinkage."""
    marginal_variance = slope * (slope * parent_variance) + noise_variance
    is_informative = (marginal_variance > 0.0) & (slope * parent_variance).ne(0.0)
    precision = select(is_informative, 1.0 / marginal_variance, 0.0)
    gain = slope * parent_variance * precision
    shrinkage = select(is_informative, noise_variance * precision, 1.0)
    return marginal_variance, is_informative, precision, gain, shrinkage


def _emit_swaps(table: LlvmValue, cells: _Cells, is_singular: bool = False) -> None:
    """Emit the equivalent of `SwapRoutine.__call__`. `_emit_reverse_swap` depends on its order of writes."""
    variable_count, row_offsets = table[1], table + GAUSSIAN_HEADER_WORDS
    child_value = cells[variable_count * 2]
    # Among the predecessors at word `scanned_start`, only those in `range(low, high)` have a nonzero slope
    # in `scanned_parent`.
    low, high, scanned_parent, scanned_start = (table.builder.allocate_variable(-1, INT64) for _ in range(4))

    def get_edge_offset(i: LlvmValue, j: LlvmValue) -> LlvmValue:
        return select(i > j, row_offsets[i] + j, row_offsets[j] + i)

    with emit_for_loop(table[2]) as swap_index:
        parent, child, start, length, record_offset = (
            row_offsets[variable_count + swap_index * SWAP_WORDS + word] for word in range(SWAP_WORDS)
        )
        slope = cells[get_edge_offset(parent, child)]
        parent_variance, noise_variance = cells[parent], cells[child]
        factors = compute_swap_factors(slope, parent_variance, noise_variance)
        marginal_variance, is_informative, _, gain, shrinkage = factors
        cells[parent] = parent_variance * shrinkage
        cells[child] = marginal_variance
        cells[get_edge_offset(parent, child)] = gain
        residual = child_value - cells[variable_count + child]
        cells[variable_count + child] += slope * cells[variable_count + parent]
        cells[variable_count + parent] = shrinkage * cells[variable_count + parent] + gain * residual
        cells[record_offset], cells[record_offset + 1] = slope, gain
        with emit_if(is_informative.reduce_any()):
            low.value, high.value, scanned_parent.value = 0, length, -1
        with emit_if(slope.ne(0.0).reduce_any()):
            # A parent without variance is only substituted, and often depends on just one variable.
            is_deterministic = ~is_informative.reduce_any()
            with emit_if(
                is_deterministic & (scanned_parent.value.ne(parent) | scanned_start.value.ne(start))
            ):
                low.value, high.value = length, 0
                scanned_parent.value, scanned_start.value = parent, start
                with emit_for_loop(length) as i:
                    parent_slope = cells[get_edge_offset(parent, table[start + i])]
                    with emit_if(parent_slope.ne(0.0).reduce_any()):
                        low.value, high.value = minimum(low.value, i), i + 1
            with emit_for_loop(high.value, start=low.value) as i:
                parent_edge = get_edge_offset(parent, table[start + i])
                child_edge = get_edge_offset(child, table[start + i])
                parent_slope, child_slope = cells[parent_edge], cells[child_edge]
                new_parent_slope = shrinkage * parent_slope - gain * child_slope
                new_child_slope = child_slope + slope * parent_slope
                if is_singular:
                    new_parent_slope = remove_residue(new_parent_slope, shrinkage * parent_slope)
                    new_child_slope = remove_residue(new_child_slope, child_slope)
                cells[parent_edge], cells[child_edge] = new_parent_slope, new_child_slope


class _LoggedCells(_Cells):
    """Append the index and the old value of each cell that is written to a log, of `length` entries."""

    def __init__(self, base: LlvmValue, stride: LlvmValue, indices: LlvmValue, values: LlvmValue) -> None:
        super().__init__(base, stride, VECTOR_WIDTH)
        self.indices = indices
        self.old_values = _Cells(values, stride.coerce_operand(VECTOR_WIDTH), VECTOR_WIDTH)
        self.length = base.builder.allocate_variable(0, INT64)

    def __setitem__(self, index: LlvmValue, value: LlvmValue) -> None:
        self.indices[self.length.value] = index
        self.old_values[self.length.value] = self[index]
        self.length.value += 1
        super().__setitem__(index, value)


def _emit_reverse_swap(table: LlvmValue, log: _LoggedCells, adjoints: _Cells) -> None:
    """Remove the last swap from `log`, and move `adjoints` from its results to its operands."""
    builder, triangle_offset, value_cell = table.builder, table[GAUSSIAN_HEADER_WORDS], table[1] * 2
    first_edge_entry = StackVariable(log.length.value)
    with emit_while_loop(builder, lambda: log.indices[first_edge_entry.value - 1] >= triangle_offset):
        first_edge_entry.value -= 2
    entries = [first_edge_entry.value - SWAP_SCALAR_WRITES + i for i in range(SWAP_SCALAR_WRITES)]
    parent, child, edge, child_mean, parent_mean, slope_record, gain_record = map(
        log.indices.__getitem__, entries
    )
    parent_variance, noise_variance, slope, child_intercept, parent_intercept = map(
        log.old_values.__getitem__, entries[:5]
    )
    _, _, precision, gain, shrinkage = compute_swap_factors(slope, parent_variance, noise_variance)

    residual = log[value_cell] - (child_intercept + slope * parent_intercept)
    residual_adjoint = adjoints[parent_mean] * gain
    gain_adjoint = StackVariable(adjoints[edge] + adjoints[gain_record] + adjoints[parent_mean] * residual)
    adjoints[value_cell] += residual_adjoint
    adjoints[child_mean] -= residual_adjoint
    adjoints[parent_mean] += adjoints[child_mean] * slope
    slope_adjoint = StackVariable(adjoints[slope_record] + adjoints[child_mean] * parent_intercept)
    shrinkage_adjoint = StackVariable(adjoints[parent] * parent_variance)
    adjoints[slope_record] = adjoints[gain_record] = slope.coerce_operand(0.0)
    with emit_for_loop(log.length.value, 2, first_edge_entry.value) as entry:
        parent_edge, child_edge = log.indices[entry], log.indices[entry + 1]
        parent_slope, child_slope = log.old_values[entry], log.old_values[entry + 1]
        parent_adjoint, child_adjoint = adjoints[parent_edge], adjoints[child_edge]
        shrinkage_adjoint.value += parent_adjoint * parent_slope
        gain_adjoint.value -= parent_adjoint * child_slope
        slope_adjoint.value += child_adjoint * parent_slope
        adjoints[parent_edge] = shrinkage * parent_adjoint + slope * child_adjoint
        adjoints[child_edge] = child_adjoint - gain * parent_adjoint

    covariance = slope * parent_variance
    precision_adjoint = gain_adjoint.value * covariance + shrinkage_adjoint.value * noise_variance
    variance_adjoint = adjoints[child] - precision_adjoint * precision * precision
    covariance_adjoint = gain_adjoint.value * precision + variance_adjoint * slope
    adjoints[edge] = (
        slope_adjoint.value + covariance_adjoint * parent_variance + variance_adjoint * covariance
    )
    adjoints[parent] = adjoints[parent] * shrinkage + covariance_adjoint * slope
    adjoints[child] = variance_adjoint + shrinkage_adjoint.value * precision
    log.length.value = entries[0]


def emit_adjoint_module(module: ModuleBuilder, is_singular: bool) -> None:
    """Define `pull_back_swaps`, the routine of `SwapAdjointRoutine`."""
    builder = module.define_function("pull_back_swaps", "**i64", "*double", INT64, INT64)
    header, cells, stride, count = builder.parameters
    table, log_indices, log_values = header[1], header[2], header[3].convert_to("*double")
    cell_count = header.convert_to("*i64")[4]
    with emit_for_loop(count, VECTOR_WIDTH) as i:
        log = _LoggedCells(cells + i + cell_count * stride, stride, log_indices, log_values)
        _emit_swaps(table, log, is_singular)
        with emit_for_loop(table[2]):
            _emit_reverse_swap(table, log, _Cells(cells + i, stride, VECTOR_WIDTH))


def _emit_moments(table: LlvmValue, cells: _Cells) -> None:
    """Emit the equivalent of `MomentRoutine.__call__`."""
    variable_count, sum_count, row_offsets = table[1], table[2], table + GAUSSIAN_HEADER_WORDS
    means, variances, loadings = (
        sum_count + variable_count * section for section in range(3)
    )  # cell offsets
    zero = table.builder.make_constant(0.0, FLOAT64, cells.width)
    with emit_for_loop(variable_count) as i:
        mean, row_offset = StackVariable(cells[means + i]), row_offsets[i]
        with emit_for_loop(i) as j:
            mean.value += cells[row_offset + j] * cells[means + j]
        cells[means + i] = mean.value

    payload = row_offsets + variable_count  # the offsets of the sums, then their variables
    with emit_for_loop(sum_count) as sum_index:
        with emit_for_loop(variable_count) as i:
            cells[loadings + i] = zero
        with emit_for_loop(payload[sum_index + 1], start=payload[sum_index]) as term:
            cells[loadings + payload[sum_count + 1 + term]] = cells[loadings + variable_count + term]
        variance = StackVariable(zero)
        with emit_for_loop(variable_count) as reverse_index:
            i = variable_count - 1 - reverse_index
            loading, row_offset = cells[loadings + i], row_offsets[i]
            variance.value += loading * loading * cells[variances + i]
            with emit_if(loading.ne(0.0).reduce_any()), emit_for_loop(i) as j:
                cells[loadings + j] += loading * cells[row_offset + j]
        cells[sum_index] = variance.value


def emit_module(module: ModuleBuilder) -> None:
    """Define the routines, each with a scalar and a vector path."""
    emitters: dict[str, Callable[[LlvmValue, _Cells], None]] = {
        "apply_swaps": _emit_swaps,
        "apply_singular_swaps": partial(_emit_swaps, is_singular=True),
        "compute_moments": _emit_moments,
    }
    for name, emit_body in emitters.items():
        table, cells, stride, count = module.define_function(name, "*i64", "*double", INT64, INT64).parameters
        for width, is_selected in (1, count.eq(1)), (VECTOR_WIDTH, count.ne(1)):
            with emit_if(is_selected), emit_for_loop(count, width) as i:
                emit_body(table, _Cells(cells + i, stride, width))
