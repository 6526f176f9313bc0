"""Binary operations on circuits: conjunction with a BDD, product, and Kullback-Leibler divergence."""

import math
from collections.abc import Generator, Iterator
from typing import NamedTuple

from oxidd.bdd import BDDFunction
from oxidd.util import DDMemoryError

from planppl.diagnostics import make_error
from planppl.psdd.circuits import queries
from planppl.psdd.circuits.bdd import BddManager
from planppl.psdd.circuits.circuit import MAX_CIRCUIT_ELEMENTS, Circuit, CircuitBuilder, Element
from planppl.psdd.trampoline import run_trampolined

type NodePair = tuple[int, int]  # a node of each circuit, at the same vtree node
type PartitionTask = tuple[int, BDDFunction]
type NodesByResidual = dict[BDDFunction, int]


def conjoin_circuit(
    circuit: Circuit, manager: BddManager, formula: BDDFunction, max_elements: int = MAX_CIRCUIT_ELEMENTS
) -> tuple[Circuit, float] | None:
    """Return `circuit` conditioned on `formula` and the formula's log-probability, or None if that is -inf.

    Raise a `too-large` error after visiting `max_elements` elements.
    """
    builder = CircuitBuilder(circuit.variable_count)
    visited_count = 0

    def partition_node(task: PartitionTask) -> Generator[PartitionTask, NodesByResidual, NodesByResidual]:
        """Partition the node's states by their residual: the BDD with the node's variables substituted.

        Return a new node for each satisfiable residual.
        """
        nonlocal visited_count
        node, function = task
        if node <= circuit.true_node:
            residual = function if node == circuit.true_node else manager.restrict_to_literal(function, node)
            return {} if residual == manager.false else {residual: node}
        elements_by_residual: dict[BDDFunction, list[Element]] = {}
        for prime, sub, log_theta in circuit.node_elements[node]:
            prime_partition = yield prime, function
            for prime_residual, new_prime in prime_partition.items():
                sub_partition = yield sub, prime_residual
                visited_count += max(1, len(sub_partition))
                if visited_count > max_elements:
                    message = f"the conjunction exceeds the limit of {max_elements:,} elements"
                    raise make_error("too-large", message)
                for residual, new_sub in sub_partition.items():
                    elements_by_residual.setdefault(residual, []).append((new_prime, new_sub, log_theta))
        return {
            residual: builder.add_decision(elements) for residual, elements in elements_by_residual.items()
        }

    try:
        root = run_trampolined(partition_node, (circuit.root, formula)).get(manager.true)
    except DDMemoryError:
        message = f"the conjunction exceeds the limit of {manager.node_capacity:,} BDD nodes"
        raise make_error("too-large", message) from None
    return None if root is None else builder.build_circuit(root).normalize_weights()


def _require_same_vtree(p: Circuit, q: Circuit) -> None:
    if p.vtree != q.vtree:
        raise make_error("different-vtrees", "the two circuits must have the same vtree")


def _iterate_element_pairs(
    p: Circuit, q: Circuit, nodes: NodePair
) -> Iterator[tuple[NodePair, NodePair, float, float]]:
    """Yield the primes, the subs and both log θ of each pair of elements of `nodes`.

    A literal that is paired with a Bernoulli node is treated as a Bernoulli node with one element.
    """
    p_node, q_node = nodes
    for p_prime, p_sub, p_log_theta in p.node_elements[p_node] or [(p_node, p.true_node, 0.0)]:
        for q_prime, q_sub, q_log_theta in q.node_elements[q_node] or [(q_node, q.true_node, 0.0)]:
            yield (p_prime, q_prime), (p_sub, q_sub), p_log_theta, q_log_theta


def multiply_circuits(p: Circuit, q: Circuit) -> tuple[Circuit, float] | None:
    """Return the normalized product of `p` and `q` and log Σ p(x)·q(x), or None for disjoint supports."""
    _require_same_vtree(p, q)
    builder = CircuitBuilder(p.variable_count)

    def multiply_nodes(nodes: NodePair) -> Generator[NodePair, int | None, int | None]:
        if max(nodes) <= p.true_node:
            return nodes[0] if nodes[0] == nodes[1] else None
        elements = []
        for primes, subs, p_log_theta, q_log_theta in _iterate_element_pairs(p, q, nodes):
            if (prime := (yield primes)) is not None and (sub := (yield subs)) is not None:
                elements.append((prime, sub, p_log_theta + q_log_theta))
        return builder.add_decision(elements) if elements else None

    root = run_trampolined(multiply_nodes, (p.root, q.root))
    return None if root is None else builder.build_circuit(root).normalize_weights()


class _Overlap(NamedTuple):
    """Sums over the intersection of the supports of a node of p and a node of q."""

    state_count: int
    mass: float  # Σ p(x)
    expected_log_probability: float  # Σ p(x)·log q(x)


def compute_kl_divergence(p: Circuit, q: Circuit) -> float:
    """Return KL(`p` ‖ `q`) in nats, which is infinite unless the support of `q` contains that of `p`."""
    _require_same_vtree(p, q)

    def compute_overlap(nodes: NodePair) -> Generator[NodePair, _Overlap, _Overlap]:
        if max(nodes) <= p.true_node:
            return _Overlap(1, 1.0, 0.0) if nodes[0] == nodes[1] else _Overlap(0, 0.0, 0.0)
        state_count, mass, expected_log_probability = 0, 0.0, 0.0
        for primes, subs, p_log_theta, q_log_theta in _iterate_element_pairs(p, q, nodes):
            prime = yield primes
            if prime.state_count:
                sub = yield subs
                theta = math.exp(p_log_theta)
                state_count += prime.state_count * sub.state_count
                mass += theta * prime.mass * sub.mass
                expected_log_probability += theta * (
                    prime.mass * (sub.mass * q_log_theta + sub.expected_log_probability)
                    + prime.expected_log_probability * sub.mass
                )
        return _Overlap(state_count, mass, expected_log_probability)

    overlap = run_trampolined(compute_overlap, (p.root, q.root))
    if overlap.state_count < queries.count_models(p):  # counts are exact, whereas a mass may round to 1
        return math.inf
    return max(0.0, -queries.compute_entropy(p) - overlap.expected_log_probability)
