"""One PSDD circuit as flat arrays in layers, and its builder.

A decision node is a sum of elements. An element is the product of a weight θ and two child nodes, the prime
and the sub, over disjoint sets of variables. A decision is deterministic: a state satisfies at most one of
its elements.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planppl.diagnostics import make_error
from planppl.psdd.circuits.vtree import Vtree

type FloatArray = NDArray[np.float64]
type IndexArray = NDArray[np.intp]
type BitArray = NDArray[np.int8]  # entries are 0, 1 or `MISSING_BIT`
type Element = tuple[int, int, float]  # prime, sub, log θ

MISSING_BIT = -1
MAX_CIRCUIT_ELEMENTS = 2_000_000  # bounds the time and memory of building one circuit


def encode_literal(variable: int, value: int) -> int:
    """Return the node index of the literal "`variable` = `value`", for a zero-based `variable`."""
    return 2 * variable + value


def check_element_limit(element_count: int) -> None:
    """Raise a `too-large` error if `element_count` exceeds `MAX_CIRCUIT_ELEMENTS`."""
    if element_count > MAX_CIRCUIT_ELEMENTS:
        raise make_error("too-large", f"the circuit exceeds the limit of {MAX_CIRCUIT_ELEMENTS:,} elements")


class Layer(NamedTuple):
    """Consecutive decisions of equal height with `width` elements each, evaluated as one array operation."""

    nodes: slice
    elements: slice
    width: int


@dataclass(frozen=True, eq=False)
class Circuit:
    """A circuit whose nodes are the literals, then the constant true, then the decisions, children first.

    The root is the last node. Node i owns the elements from `offsets[i]` up to `offsets[i + 1]`. A Bernoulli
    node is a decision whose primes are the literals of one variable and whose subs are the constant true.
    """

    variable_count: int
    offsets: IndexArray  # (nodes + 1,)
    primes: IndexArray  # (elements,)
    subs: IndexArray  # (elements,)
    log_theta: FloatArray  # (elements,)
    layers: tuple[Layer, ...]

    @staticmethod
    def from_sorted_decisions(
        variable_count: int,
        heights: IndexArray,
        widths: IndexArray,
        primes: IndexArray,
        subs: IndexArray,
        log_theta: FloatArray,
    ) -> Circuit:
        """Return the circuit of decisions that are sorted by `heights` and then by `widths`.

        Those two arrays have one entry per decision, and the other three have one per element.
        """
        first_decision = 2 * variable_count + 1
        offsets = np.concatenate([np.zeros(first_decision + 1, np.intp), np.cumsum(widths)])
        layer_starts = first_decision + 1 + np.flatnonzero(np.diff(heights) | np.diff(widths))
        layers = []
        for start, stop in pairwise([first_decision, *layer_starts.tolist(), first_decision + len(widths)]):
            elements = slice(int(offsets[start]), int(offsets[stop]))
            layers.append(Layer(slice(start, stop), elements, int(widths[start - first_decision])))
        return Circuit(variable_count, offsets, primes, subs, log_theta, tuple(layers))

    @property
    def true_node(self) -> int:
        """Return the index of the constant true, which equals the number of literals."""
        return 2 * self.variable_count

    @property
    def node_count(self) -> int:
        return len(self.offsets) - 1

    @property
    def element_count(self) -> int:
        return len(self.primes)

    @property
    def root(self) -> int:
        return self.node_count - 1

    @cached_property
    def widths(self) -> IndexArray:
        """Return each node's number of elements."""
        return np.diff(self.offsets)

    @cached_property
    def element_owners(self) -> IndexArray:
        """Return the node that owns each element."""
        return np.repeat(np.arange(self.node_count), self.widths)

    @cached_property
    def node_elements(self) -> list[list[Element]]:
        """Return each node's elements as lists, for traversals in Python."""
        elements = list(zip(self.primes.tolist(), self.subs.tolist(), self.log_theta.tolist(), strict=True))
        return [elements[start:stop] for start, stop in pairwise(self.offsets.tolist())]

    @cached_property
    def vtree(self) -> Vtree:
        """Return the vtree, inferred from the first element of each decision."""

        def split_node(node: int) -> int | tuple[int, int]:
            if node < self.true_node:
                return node // 2
            element = int(self.offsets[node])
            prime, sub = int(self.primes[element]), int(self.subs[element])
            return prime // 2 if sub == self.true_node else (prime, sub)

        return Vtree.from_splits(self.variable_count, self.root, split_node)

    @cached_property
    def vtree_labels(self) -> IndexArray:
        """Return a label for the vtree node of each decision, starting with the first decision.

        A leaf's label is its variable. Otherwise it is `variable_count` plus the first variable on its right.
        """
        first_variables = np.arange(self.node_count) // 2
        for nodes, elements, width in self.layers:
            first_variables[nodes] = first_variables[self.primes[elements][::width]]
        first_elements = self.offsets[self.true_node + 1 : -1]
        primes, subs = self.primes[first_elements], self.subs[first_elements]
        is_bernoulli = subs == self.true_node
        return np.where(is_bernoulli, first_variables[primes], self.variable_count + first_variables[subs])

    def evaluate_semiring[ScalarT: np.generic](
        self,
        literal_values: NDArray[ScalarT],
        element_weights: NDArray[ScalarT] | None,
        multiply: np.ufunc,
        add: np.ufunc,
    ) -> NDArray[ScalarT]:
        """Return all node values in the semiring (`add`, `multiply`), with shape (nodes, cases).

        `literal_values` has shape (2 * variables, cases). `element_weights`, if any, has shape (elements,).
        """
        values = np.empty((self.node_count, literal_values.shape[1]), literal_values.dtype)
        values[: self.true_node] = literal_values
        values[self.true_node] = multiply.reduce(literal_values[:0], axis=0)  # the multiplicative identity
        for nodes, elements, width in self.layers:
            terms = values.take(self.primes[elements], axis=0)
            multiply(terms, values.take(self.subs[elements], axis=0), out=terms)
            if element_weights is not None:
                multiply(terms, element_weights[elements, None], out=terms)
            add.reduce(terms.reshape(-1, width, terms.shape[1]), axis=1, out=values[nodes])
        return values

    def compute_log_values(self, literal_log_weights: FloatArray, add: np.ufunc = np.logaddexp) -> FloatArray:
        """Return each node's log-value under `literal_log_weights`. `add=np.maximum` gives max-product."""
        return self.evaluate_semiring(literal_log_weights[:, None], self.log_theta, np.add, add)[:, 0]

    def compute_element_log_probabilities(self, log_values: FloatArray) -> FloatArray:
        """Return the log of each element's fraction of its node's value, from the nodes' `log_values`."""
        terms: FloatArray = self.log_theta + log_values[self.primes] + log_values[self.subs]
        log_totals, is_possible = log_values[self.element_owners], terms > -np.inf
        np.subtract(terms, log_totals, out=terms, where=is_possible)
        return terms

    def compute_node_flows(self, element_probabilities: FloatArray) -> FloatArray:
        """Return the probability of reaching each node, if decisions branch by `element_probabilities`."""
        flows = np.zeros(self.node_count)
        flows[self.root] = 1.0
        for _, elements, _ in reversed(self.layers):
            element_flows = flows[self.element_owners[elements]] * element_probabilities[elements]
            np.add.at(flows, self.primes[elements], element_flows)
            np.add.at(flows, self.subs[elements], element_flows)
        return flows

    def replace_log_theta(self, log_theta: FloatArray) -> Circuit:
        """Return a circuit with the same structure and the parameters `log_theta`."""
        return replace(self, log_theta=log_theta)

    def normalize_weights(self, literal_log_weights: FloatArray | None = None) -> tuple[Circuit, float]:
        """Return this circuit, weighted by `literal_log_weights` and normalized, and the log-normalizer."""
        if literal_log_weights is None:
            literal_log_weights = np.zeros(self.true_node)
        log_values = self.compute_log_values(literal_log_weights)
        log_theta = self.compute_element_log_probabilities(log_values)
        return self.replace_log_theta(log_theta), float(log_values[-1])


class CircuitBuilder:
    """Collects decisions, children first, and sorts them into the layers of a `Circuit`."""

    def __init__(self, variable_count: int) -> None:
        self.variable_count = variable_count
        self.true_node = 2 * variable_count
        self.node_elements: list[Sequence[Element]] = [()] * (self.true_node + 1)
        self.heights = [0] * (self.true_node + 1)
        self.element_count = 0

    def add_decision(self, elements: Iterable[Element]) -> int:
        """Add a decision with those `elements` that have non-zero weight, and return its index."""
        nonzero_elements = [element for element in elements if element[2] > -math.inf]
        self.element_count += len(nonzero_elements)
        check_element_limit(self.element_count)
        heights = self.heights
        heights.append(1 + max([max(heights[prime], heights[sub]) for prime, sub, _ in nonzero_elements]))
        self.node_elements.append(nonzero_elements)
        return len(heights) - 1

    def add_bernoulli(self, variable: int) -> int:
        """Add a Bernoulli node for `variable` in which both values have weight 1, and return its index."""
        return self.add_decision((encode_literal(variable, value), self.true_node, 0.0) for value in (1, 0))

    def build_circuit(self, root: int) -> Circuit:
        """Return the circuit of the nodes reachable from `root`, without normalizing its weights."""
        if root < self.true_node:
            root = self.add_decision([(root, self.true_node, 0.0)])
        reachable = {root}
        for node in range(root, self.true_node, -1):
            if node in reachable:
                for prime, sub, _ in self.node_elements[node]:
                    reachable.add(prime)
                    reachable.add(sub)
        first_decision = self.true_node + 1
        sort_keys = sorted(
            (self.heights[node], len(self.node_elements[node]), node)
            for node in reachable
            if node >= first_decision
        )
        heights, widths, decisions = np.array(sort_keys).T
        new_indices = np.arange(len(self.node_elements))
        new_indices[decisions] = first_decision + np.arange(len(decisions))
        primes, subs, log_theta = np.array([*self.node_elements[node] for node in decisions.tolist()]).T
        primes, subs = new_indices[primes.astype(np.intp)], new_indices[subs.astype(np.intp)]
        return Circuit.from_sorted_decisions(
            self.variable_count, heights, widths, primes, subs, log_theta.copy()
        )
