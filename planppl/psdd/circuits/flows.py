"""Batched evaluation of one circuit on rows of bits: their log-likelihoods and their flows.

Because the circuit is deterministic, a complete row selects one element at each decision that it reaches.
Those elements are the row's flow, and its log-likelihood is the sum of their log θ. Native routines
follow the rows, and NumPy does on a platform with no native back end.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planppl.psdd.circuits.circuit import MISSING_BIT, BitArray, Circuit, FloatArray, IndexArray
from planppl.routines.table_layouts import FLOW_BLOCK_WORDS
lazy from planppl.routines import libraries

BATCH_NODE_VALUES = 1 << 18  # nodes * cases per batch; small enough to stay in cache
# These override `BATCH_NODE_VALUES`. A larger batch takes more memory and fewer NumPy calls per row.
MIN_BATCH_WORDS = 16  # of 64 complete rows each
MAX_BATCH_WORDS = 64
MIN_INCOMPLETE_BATCH_ROWS = 32
UNDERFLOW_THRESHOLD = 1e-280  # intermediate underflow cannot affect a probability above this


class _RowFlows(NamedTuple):
    """The flows of a batch of complete rows, as (row, element) pairs."""

    log_support: FloatArray  # (rows,): 0 for a row in the circuit's support, else -inf
    row_indices: IndexArray  # (pairs,)
    element_indices: IndexArray  # (pairs,)


def _compute_literal_mask(rows: BitArray) -> NDArray[np.bool_]:
    """Return whether each literal is consistent with each of `rows`, with shape (2 * variables, rows)."""
    return np.stack([rows.T != 1, rows.T != 0], axis=1).reshape(-1, len(rows))


def _concatenate_ranges(starts: IndexArray, lengths: IndexArray) -> tuple[IndexArray, IndexArray]:
    """Return the concatenation of the ranges with `starts` and `lengths`, and each entry's range index."""
    range_indices = np.repeat(np.arange(len(starts)), lengths)
    shifts = starts - np.cumsum(lengths) + lengths
    return np.arange(len(range_indices)) + shifts[range_indices], range_indices


def _find_set_bits(words: NDArray[np.uint64]) -> IndexArray:
    return np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little").view(np.bool_))


def _compute_batch_flows(circuit: Circuit, rows: BitArray) -> _RowFlows:
    """Return the flows of the complete `rows`, which are processed as bit sets of 64 rows per word.

    An upward pass finds the rows that satisfy each node. A downward pass visits only words with flow.
    """
    word_count, byte_count = -(-len(rows) // 64), -(-len(rows) // 8)
    literal_bytes = np.zeros((circuit.true_node, 8 * word_count), np.uint8)
    literal_bytes[:, :byte_count] = np.packbits(_compute_literal_mask(rows), axis=1, bitorder="little")
    literal_words = literal_bytes.view(np.uint64)
    satisfied = circuit.evaluate_semiring(literal_words, None, np.bitwise_and, np.bitwise_or).ravel()

    # The frontier is three parallel arrays: a node, a word index, and that word's rows that reach the node.
    nodes = np.full(word_count, circuit.root)
    words = np.arange(word_count)
    flows = satisfied[-word_count:]
    log_support = np.full(len(rows), -np.inf)
    log_support[_find_set_bits(flows)] = 0.0
    row_chunks, element_chunks = [], []
    while len(nodes):
        elements, parents = _concatenate_ranges(circuit.offsets[nodes], circuit.widths[nodes])
        words, primes, subs = words[parents], circuit.primes[elements], circuit.subs[elements]
        flows = flows[parents] & satisfied[primes * word_count + words] & satisfied[subs * word_count + words]
        has_flow = flows != 0

        recorded = np.flatnonzero(has_flow)
        bit_indices = _find_set_bits(flows[recorded])
        entries = recorded[bit_indices >> 6]
        row_chunks.append(64 * words[entries] + (bit_indices & 63))
        element_chunks.append(elements[entries])

        prime_entries = np.flatnonzero(has_flow & (primes > circuit.true_node))
        sub_entries = np.flatnonzero(has_flow & (subs > circuit.true_node))
        next_entries = np.concatenate([prime_entries, sub_entries])
        nodes = np.concatenate([primes[prime_entries], subs[sub_entries]])
        words, flows = words[next_entries], flows[next_entries]
    return _RowFlows(log_support, np.concatenate(row_chunks), np.concatenate(element_chunks))


def _iterate_row_flows(circuit: Circuit, rows: BitArray) -> Iterator[_RowFlows]:
    """Yield the flows through `circuit` of consecutive batches of `rows`, which must have no missing bit."""
    batch_size = 64 * min(max(BATCH_NODE_VALUES // circuit.node_count, MIN_BATCH_WORDS), MAX_BATCH_WORDS)
    for start in range(0, len(rows), batch_size):
        batch = _compute_batch_flows(circuit, rows[start : start + batch_size])
        yield batch._replace(row_indices=batch.row_indices + start)


def call_circuit_function(circuit: Circuit, symbol: str, *arguments: int | NDArray[np.generic]) -> None:
    """Call the routine `symbol` of `circuit_flows_native` on `circuit`, and then `arguments`."""
    structure = circuit.node_count, circuit.true_node, circuit.offsets, circuit.primes, circuit.subs
    libraries.call_function(libraries.CIRCUIT_FLOWS, symbol, *structure, *arguments)


def _pack_literal_blocks(rows: BitArray) -> NDArray[np.uint8]:
    """Return the bit set of the complete `rows` that satisfy each literal, by block and then by literal."""
    block_rows = 64 * FLOW_BLOCK_WORDS
    columns = np.zeros((rows.shape[1] + 1, len(rows) + -len(rows) % block_rows), np.int8)
    columns[:-1, : len(rows)] = rows.T
    columns[-1, : len(rows)] = 1  # the set of all rows
    packed = np.packbits(columns, axis=1, bitorder="little")
    literals = np.stack([packed[-1] & ~packed[:-1], packed[:-1]], axis=1)
    shape = 2 * rows.shape[1], columns.shape[1] // block_rows, block_rows // 8
    return np.ascontiguousarray(literals.reshape(shape).swapaxes(0, 1))


def _follow_rows(
    circuit: Circuit, blocks: NDArray[np.uint8], symbol: str, *arguments: NDArray[np.generic]
) -> None:
    scratch = np.zeros(circuit.node_count * (FLOW_BLOCK_WORDS + 1), np.int64)
    call_circuit_function(circuit, symbol, blocks, len(blocks), scratch, *arguments)


def count_element_rows(circuit: Circuit, rows: BitArray) -> IndexArray:
    """Return the number of the complete `rows` that flow through each element of `circuit`."""
    row_counts = np.zeros(circuit.element_count, np.intp)
    if libraries.HAS_NATIVE_BACKEND:
        _follow_rows(circuit, _pack_literal_blocks(rows), "count_element_rows", row_counts)
    else:
        for batch in _iterate_row_flows(circuit, rows):
            row_counts += np.bincount(batch.element_indices, minlength=len(row_counts))
    return row_counts


def list_element_rows(circuit: Circuit, rows: BitArray, row_counts: IndexArray) -> NDArray[np.int32]:
    """Return the indices of the complete `rows` that flow through each element, concatenated by element.

    `row_counts` is the result of `count_element_rows`, with zero for any element to omit.
    """
    if not libraries.HAS_NATIVE_BACKEND:
        pairs: IndexArray = np.hstack([batch[1:] for batch in _iterate_row_flows(circuit, rows)])
        flow_counts: IndexArray = row_counts.take(pairs[1])
        pairs = pairs.compress(flow_counts > 0, axis=1)
        order: IndexArray = np.lexsort(pairs)
        sorted_indices: IndexArray = pairs[0].take(order)
        return sorted_indices.astype(np.int32)
    cursors = np.where(row_counts > 0, row_counts.cumsum() - row_counts, -1)
    row_indices = np.empty(row_counts.sum(), np.int32)
    _follow_rows(circuit, _pack_literal_blocks(rows), "list_element_rows", cursors, row_indices)
    return row_indices


def _iterate_marginal_log_likelihoods(circuit: Circuit, rows: BitArray) -> Iterator[FloatArray]:
    """Yield the log-likelihoods of batches of `rows`. Only rows that may underflow use the log domain."""
    theta = np.exp(circuit.log_theta)
    batch_size = max(BATCH_NODE_VALUES // circuit.node_count, MIN_INCOMPLETE_BATCH_ROWS)
    for start in range(0, len(rows), batch_size):
        literal_mask = _compute_literal_mask(rows[start : start + batch_size])
        masses = circuit.evaluate_semiring(literal_mask.astype(np.float64), theta, np.multiply, np.add)[-1]
        log_likelihoods = np.log(np.maximum(masses, UNDERFLOW_THRESHOLD))
        may_underflow = masses < UNDERFLOW_THRESHOLD
        if may_underflow.any():
            log_indicators = np.where(literal_mask[:, may_underflow], 0.0, -np.inf)
            log_values = circuit.evaluate_semiring(log_indicators, circuit.log_theta, np.add, np.logaddexp)
            log_likelihoods[may_underflow] = log_values[-1]
        yield log_likelihoods


class RowEvaluator:
    """Rows that are prepared once for their log-likelihoods in many circuits."""

    def __init__(self, rows: BitArray) -> None:
        self.is_complete = (rows != MISSING_BIT).all(axis=1)
        self.complete_rows, self.incomplete_rows = rows[self.is_complete], rows[~self.is_complete]
        self.blocks = _pack_literal_blocks(self.complete_rows)

    def compute_log_likelihoods(self, circuit: Circuit) -> FloatArray:
        """Return each row's log-probability in `circuit`, with missing bits marginalized out."""
        log_likelihoods = np.empty(len(self.is_complete))
        if len(self.incomplete_rows):
            batches = list(_iterate_marginal_log_likelihoods(circuit, self.incomplete_rows))
            log_likelihoods[~self.is_complete] = np.concatenate(batches)
        if len(self.complete_rows):
            log_likelihoods[self.is_complete] = self._evaluate_complete_rows(circuit)
        return log_likelihoods

    def _evaluate_complete_rows(self, circuit: Circuit) -> FloatArray:
        totals = np.zeros(len(self.complete_rows))
        if libraries.HAS_NATIVE_BACKEND:
            log_support = np.full(len(totals), -np.inf)
            _follow_rows(circuit, self.blocks, "sum_row_flows", circuit.log_theta, totals, log_support)
            totals += log_support
            return totals
        log_supports = []
        for log_support, row_indices, element_indices in _iterate_row_flows(circuit, self.complete_rows):
            np.add.at(totals, row_indices, circuit.log_theta[element_indices])
            log_supports.append(log_support)
        totals += np.concatenate(log_supports)
        return totals
