"""The flows of fixed rows through a circuit, as a linear map that EM applies in each iteration."""

from functools import lru_cache

import numpy as np
from scipy.sparse import csc_array

from planppl.psdd.circuits import flows
from planppl.psdd.circuits.circuit import BitArray, Circuit, FloatArray
from planppl.routines import libraries


@lru_cache(maxsize=2)
def _get_shared_ones(size: int) -> FloatArray:
    """Return `size` ones. Flow matrices share this data array, which would be two thirds of their memory."""
    return np.ones(size)


class FlowMatrix:
    """The matrix of shape (rows, elements) with a 1 where one of `rows` flows through an element.

    The rows must be complete and in the support of `circuit`. A decision's *default* is the element that the
    most rows flow through. Its column is not stored, because a pass over the circuit derives it from the
    others. A row with few unusual bits therefore has few entries.
    """

    def __init__(self, circuit: Circuit, rows: BitArray) -> None:
        self.circuit = circuit
        row_counts = flows.count_element_rows(circuit, rows)
        self.default_elements = np.zeros(circuit.node_count, np.intp)
        if libraries.HAS_NATIVE_BACKEND:
            decisions = slice(circuit.true_node + 1, circuit.node_count)
            sorted_elements = np.lexsort((-row_counts, circuit.element_owners))
            self.default_elements[decisions] = sorted_elements[circuit.offsets[decisions]]
            row_counts[self.default_elements[decisions]] = 0
        row_indices = flows.list_element_rows(circuit, rows, row_counts)
        offsets = np.append(0, row_counts.cumsum()).astype(np.int32)
        ones = np.ones(len(row_indices), bool)
        self.matrix = csc_array((ones, row_indices, offsets), (len(rows), circuit.element_count))
        self.matrix.data = _get_shared_ones(1 << len(ones).bit_length())[: len(ones)]
        self.transposed_matrix = self.matrix.T
        self.transposed_matrix.data = self.matrix.data

    def count_flows(self, row_weights: FloatArray) -> FloatArray:
        """Return each element's total of `row_weights`, from shape (rows, cases) to (elements, cases)."""
        flow_counts = np.ascontiguousarray(self.transposed_matrix @ row_weights)
        node_flows = np.zeros((self.circuit.node_count, row_weights.shape[1]))
        node_flows[-1] = np.einsum("rc->c", row_weights)
        self._run_default_pass("complete_default_counts", flow_counts, node_flows)
        return flow_counts

    def score_rows(self, log_theta: FloatArray) -> FloatArray:
        """Return each row's total of the finite `log_theta`, which is overwritten.

        The shape changes from (elements, cases) to (rows, cases).
        """
        scores = np.ascontiguousarray(log_theta)
        default_scores = np.zeros((self.circuit.node_count, log_theta.shape[1]))
        self._run_default_pass("subtract_default_scores", scores, default_scores)
        return np.asarray(self.matrix @ scores + default_scores[-1])

    def _run_default_pass(self, symbol: str, element_values: FloatArray, node_values: FloatArray) -> None:
        if libraries.HAS_NATIVE_BACKEND:
            arguments = self.default_elements, node_values.shape[1], element_values, node_values
            flows.call_circuit_function(self.circuit, symbol, *arguments)
