"""Exact queries on one circuit.

`evidence` holds a log-weight for each literal, with shape (2 * variables,). Except in `count_models`, it must
have non-zero mass in the circuit.
"""

import numpy as np

from planppl.psdd.circuits.circuit import BitArray, Circuit, FloatArray

SAMPLE_BATCH_BITS = 1 << 23  # samples * variables per batch; bounds the memory of the frontier


def _compute_element_probabilities(circuit: Circuit, evidence: FloatArray) -> FloatArray:
    """Return each element's probability given its decision and `evidence`."""
    return np.exp(circuit.compute_element_log_probabilities(circuit.compute_log_values(evidence)))


def compute_literal_marginals(circuit: Circuit, evidence: FloatArray) -> FloatArray:
    """Return each literal's probability given `evidence`."""
    return circuit.compute_node_flows(_compute_element_probabilities(circuit, evidence))[: circuit.true_node]


def sample_states(circuit: Circuit, evidence: FloatArray, count: int, rng: np.random.Generator) -> BitArray:
    """Return `count` ancestral samples given `evidence`, with shape (count, variables)."""
    probabilities = _compute_element_probabilities(circuit, evidence)
    # One cumulative sum serves all decisions: each inverts it within its own range of `offsets`.
    nonzero_elements = np.flatnonzero(probabilities)
    cumulative = np.concatenate([[0.0], np.cumsum(probabilities[nonzero_elements])])
    offsets = np.searchsorted(nonzero_elements, circuit.offsets)
    states = np.zeros((count, circuit.variable_count), np.int8)
    batch_size = SAMPLE_BATCH_BITS // circuit.variable_count
    for batch_start in range(0, count, batch_size):
        rows = np.arange(batch_start, min(batch_start + batch_size, count))
        nodes = np.full(len(rows), circuit.root)
        while len(nodes):
            starts, stops = offsets[nodes], offsets[nodes + 1]
            points = cumulative[starts] + rng.random(len(nodes)) * (cumulative[stops] - cumulative[starts])
            indices = np.clip(np.searchsorted(cumulative, points, "right") - 1, starts, stops - 1)
            elements = nonzero_elements[indices]
            nodes = np.concatenate([circuit.primes[elements], circuit.subs[elements]])
            rows = np.tile(rows, 2)
            is_literal, is_decision = nodes < circuit.true_node, nodes > circuit.true_node
            states[rows[is_literal], nodes[is_literal] // 2] = nodes[is_literal] % 2
            nodes, rows = nodes[is_decision], rows[is_decision]
    return states


def find_most_probable_state(circuit: Circuit, evidence: FloatArray) -> BitArray:
    """Return the most probable state given `evidence`, with shape (variables,)."""
    scores = circuit.compute_element_log_probabilities(circuit.compute_log_values(evidence, np.maximum))
    state = np.zeros(circuit.variable_count, np.int8)
    stack = [circuit.root]
    while stack:
        node = stack.pop()
        if node < circuit.true_node:
            state[node // 2] = node % 2
        elif node > circuit.true_node:
            start, stop = circuit.offsets[node : node + 2]
            best_element = stop - 1 - scores[start:stop][::-1].argmax()  # a tie selects false, which is last
            stack += [circuit.primes[best_element], circuit.subs[best_element]]
    return state


def count_models(circuit: Circuit, evidence: FloatArray | None = None) -> int:
    """Return the exact number of states in the support of `circuit` that `evidence` does not exclude."""
    indicators = np.ones(circuit.true_node, int) if evidence is None else (evidence > -np.inf).astype(int)
    literal_counts = indicators.astype(object)[:, None]  # Python integers do not overflow
    return int(circuit.evaluate_semiring(literal_counts, None, np.multiply, np.add)[-1, 0])


def enumerate_models(circuit: Circuit, evidence: FloatArray) -> BitArray:
    """Return the states that `count_models` counts, one per row. The caller must bound their number."""
    is_active = circuit.compute_element_log_probabilities(circuit.compute_log_values(evidence)) > -np.inf
    is_reachable = np.zeros(circuit.node_count, bool)
    is_reachable[circuit.root] = True
    for _, elements, _ in reversed(circuit.layers):
        is_active[elements] &= is_reachable[circuit.element_owners[elements]]
        is_reachable[circuit.primes[elements][is_active[elements]]] = True
        is_reachable[circuit.subs[elements][is_active[elements]]] = True

    # Each node's states, as integers in which bit i is the value of variable i.
    node_states = [
        [(node % 2) << (node // 2)] if node <= circuit.true_node else [] for node in range(circuit.node_count)
    ]
    columns = (
        column[is_active].tolist() for column in (circuit.element_owners, circuit.primes, circuit.subs)
    )
    for node, prime, sub in zip(*columns, strict=True):
        node_states[node] += [left | right for left in node_states[prime] for right in node_states[sub]]
    byte_count = -(-circuit.variable_count // 8)
    packed = b"".join(state.to_bytes(byte_count, "little") for state in node_states[-1])
    packed_rows = np.frombuffer(packed, np.uint8).reshape(-1, byte_count)
    return np.unpackbits(packed_rows, axis=1, count=circuit.variable_count, bitorder="little").view(np.int8)


def compute_entropy(circuit: Circuit) -> float:
    """Return the entropy of `circuit` in nats."""
    theta = np.exp(circuit.log_theta)
    element_flows = circuit.compute_node_flows(theta)[circuit.element_owners] * theta
    return abs(float(element_flows @ circuit.log_theta))
