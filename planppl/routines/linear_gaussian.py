"""Routines on a linear Gaussian network, in which each variable depends linearly on the earlier ones.

Variables are identified by index. The last cells are a lower triangle in row-major order, with one slope for
each pair of variables, whichever is the parent. A table has the header of `GAUSSIAN_HEADER_WORDS`, the first
cell of each row of the triangle, and then a payload that depends on the routine.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate, chain, pairwise

import numpy as np

from planppl.codegen.abi import VECTOR_WIDTH
from planppl.ir.dataflow import IrNode, IrValue
from planppl.ir.prng import FloatArray
from planppl.routines.table_layouts import (
    GAUSSIAN_HEADER_WORDS,
    SLOPE_CANCELLATION_TOLERANCE,
    SWAP_SCALAR_WRITES,
)
lazy from planppl.routines import libraries


class _GaussianRoutine:
    """Build the table of a routine on `item_count` swaps or sums, with its triangle at `triangle_offset`."""

    function_name: str  # in `linear_gaussian_native`

    def __init__(
        self, variable_count: int, item_count: int, triangle_offset: int, payload_words: Sequence[int]
    ) -> None:
        self.variable_count = variable_count
        self.item_count = item_count
        self.payload_words = payload_words
        self.row_offsets = [triangle_offset + i * (i - 1) // 2 for i in range(variable_count)]

    @cached_property
    def table(self) -> FloatArray:
        """Return the table's integers, reinterpreted as floats."""
        address = libraries.load_function(libraries.LINEAR_GAUSSIAN, self.function_name)
        words = [address, self.variable_count, self.item_count, *self.row_offsets, *self.payload_words]
        return np.array(words, np.int64).view(float)


class SwapRoutine(_GaussianRoutine):
    """Reverse edges between adjacent variables, with the arithmetic of the Gaussian-Gaussian swap rule.

    Each of `swaps` is (parent, child, start, length), where `predecessors[start : start + length]` are the
    variables before both. The cells are: the variances; the intercepts; a value that every child is assumed
    to have; the slope before and after each swap, or only the last unless `records_slopes`; the triangle.
    If `is_singular`, slopes that cancel up to rounding become zero.
    """

    def __init__(
        self,
        variable_count: int,
        swaps: Sequence[tuple[int, int, int, int]],
        predecessors: Sequence[int],
        records_slopes: bool,
        is_singular: bool,
    ) -> None:
        self.is_singular = is_singular
        self.function_name = "apply_singular_swaps" if is_singular else "apply_swaps"
        self.predecessors = np.array(predecessors)
        record_stride = 2 if records_slopes else 0
        self.record_offsets = 2 * variable_count + 1 + record_stride * np.arange(len(swaps))
        self.swaps = np.column_stack([swaps, self.record_offsets])
        swap_words = self.swaps.copy()
        swap_words[:, 2] += GAUSSIAN_HEADER_WORDS + variable_count + swap_words.size  # from the table's start
        triangle_offset = int(self.record_offsets[-1]) + 2
        super().__init__(variable_count, len(swaps), triangle_offset, [*swap_words.flat, *predecessors])
        self.cost = int(6 * self.swaps[:, 3].sum()) + 20 * len(swaps)

    def pull_back(self, call: IrNode, adjoints: Mapping[int, IrValue]) -> list[IrValue]:
        """Return the adjoint of each argument of `call`, given the nonzero `adjoints` of its results."""
        indices = range(len(call.args))
        arguments = [*(adjoints.get(index, 0.0) for index in indices), *call.args]
        return call.builder.call_routine(SwapAdjointRoutine(self, len(indices)), arguments)(indices)

    def get_edge_offset(self, i: int, j: int) -> int:
        """Return the cell of the slope between the variables `i` and `j`."""
        return self.row_offsets[i] + j if i > j else self.row_offsets[j] + i

    @np.errstate(all="ignore")
    def __call__(self, arguments: FloatArray) -> FloatArray:
        cells = arguments.astype(float)
        edges = np.tril(np.add.outer(self.row_offsets, range(self.variable_count)), -1)
        edges += edges.T
        intercepts, child_value = cells[self.variable_count :], cells[2 * self.variable_count]
        for parent, child, start, length, record_offset in self.swaps.tolist():
            slope, parent_variance, noise_variance = cells[[edges[parent, child], parent, child]]
            marginal_variance = slope * (slope * parent_variance) + noise_variance
            is_informative = (marginal_variance > 0) & (slope * parent_variance != 0)
            precision = np.where(is_informative, 1 / marginal_variance, 0.0)
            gain = slope * parent_variance * precision
            shrinkage = np.where(is_informative, noise_variance * precision, 1.0)
            cells[parent] = parent_variance * shrinkage
            cells[child] = marginal_variance
            cells[edges[parent, child]] = gain
            residual = child_value - intercepts[child]
            intercepts[child] += slope * intercepts[parent]
            intercepts[parent] = shrinkage * intercepts[parent] + gain * residual
            cells[record_offset], cells[record_offset + 1] = slope, gain
            predecessors = self.predecessors[start : start + length]
            parent_edges, child_edges = edges[parent, predecessors], edges[child, predecessors]
            parent_slopes, child_slopes = cells[parent_edges], cells[child_edges]
            cells[parent_edges] = self._add_slopes(shrinkage * parent_slopes, -gain * child_slopes)
            cells[child_edges] = self._add_slopes(child_slopes, slope * parent_slopes)
        return cells

    def _add_slopes(self, first: FloatArray, second: FloatArray) -> FloatArray:
        total: FloatArray = first + second
        if self.is_singular:
            total[abs(total) < SLOPE_CANCELLATION_TOLERANCE * abs(first)] = 0.0
        return total


class SwapAdjointRoutine:
    """Repeat the swaps of `forward` with a log of their writes, and then propagate adjoints back through it.

    The cells are `cell_count` adjoints, and then as many arguments. It serves whole vectors, on one thread.
    """

    def __init__(self, forward: SwapRoutine, cell_count: int) -> None:
        self.forward = forward
        self.cell_count = cell_count
        self.cost = 4 * forward.cost
        log_length = SWAP_SCALAR_WRITES * len(forward.swaps) + 2 * int(forward.swaps[:, 3].sum())
        self._log_indices = np.empty(log_length, np.int64)
        self._log_values = np.empty((log_length, VECTOR_WIDTH))

    @cached_property
    def table(self) -> FloatArray:
        """Return the addresses of the code, of the table of `forward` and of the log, and `cell_count`."""
        address = libraries.load_function(libraries.SWAP_ADJOINT, "pull_back_swaps", self.forward.is_singular)
        arrays = self.forward.table, self._log_indices, self._log_values
        return np.array([address, *(array.ctypes.data for array in arrays), self.cell_count], np.int64).view(
            float
        )

    def __call__(self, arguments: FloatArray) -> FloatArray:
        return libraries.call_native_routine(self.table, arguments, may_run_scalar=False)


class MomentRoutine(_GaussianRoutine):
    """Compute each variable's mean, and the variance of linear combinations of the variables in `sums`.

    The cells are: those variances; the intercepts, which become the means; the conditional variances; one
    scratch cell per variable; the coefficients of the sums; the triangle.
    """

    function_name = "compute_moments"

    def __init__(self, variable_count: int, sums: Sequence[Sequence[int]]) -> None:
        self.sum_variables = sums
        self.sum_offsets = [0, *accumulate(map(len, sums))]
        triangle_offset = len(sums) + 3 * variable_count + self.sum_offsets[-1]
        super().__init__(variable_count, len(sums), triangle_offset, [*self.sum_offsets, *chain(*sums)])
        self.cost = variable_count**2 + sum(max(variables) ** 2 for variables in sums)

    @np.errstate(all="ignore")
    def __call__(self, arguments: FloatArray) -> FloatArray:
        cells = arguments.astype(float)
        boundaries = self.item_count + self.variable_count * np.arange(4)
        sum_variances, means, variances, _, coefficients = np.split(cells, boundaries)
        # The coefficient of each variable's independent noise in each sum, once propagated backward.
        loadings = np.zeros((self.item_count, *means.shape))
        for sum_index, (start, stop) in enumerate(pairwise(self.sum_offsets)):
            loadings[sum_index, self.sum_variables[sum_index]] = coefficients[start:stop]
        for i, offset in enumerate(self.row_offsets):
            terms = cells[offset : offset + i] * means[:i]
            parent_sum = terms.sum(axis=0)
            means[i] += parent_sum
        for i, offset in reversed(list(enumerate(self.row_offsets))):
            increments = loadings[:, i, None] * cells[offset : offset + i]
            loadings[:, :i] += increments
        sum_variances[:] = (loadings * loadings * variances).sum(axis=1)
        return cells
