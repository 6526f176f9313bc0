"""Strudel (Dang, Vergari and Van den Broeck, PGM 2020): a circuit's structure, grown by splitting elements.

A split replaces an element by its restrictions to the two values of a variable. It preserves the support, the
vtree and determinism, so a circuit that starts with a constraint keeps it.
"""

import heapq
import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass

import numpy as np

from planppl.psdd.circuits import flows
from planppl.psdd.circuits.circuit import BitArray, Circuit, CircuitBuilder, IndexArray, encode_literal
from planppl.psdd.learning.chow_liu import compute_pair_scores
from planppl.psdd.learning.training_set import TrainingSet
from planppl.psdd.learning.worker_pool import ProgressCallback
from planppl.psdd.trampoline import run_trampolined

# The authors' stopping rule and pseudo-count.
DEFAULT_MAX_SPLITS = 5_000
MAX_DECISIONS = 150_000
MAX_SPLITS_WITHOUT_GAIN = 100
DEFAULT_SMOOTHING = 1.0  # rows

MAX_CREATED_ELEMENTS = 1_000_000  # with those that splits have since replaced; bounds memory

type _ElementCopies = list[tuple[int, int, int]]  # the original, the value of the split's variable, the copy


@dataclass(slots=True, eq=False)
class _Node:
    """A decision, or else a literal or the constant true, which have no elements."""

    index: int  # in the initial circuit, or that of the node that this one is a copy of
    literal_mask: int  # bit `encode_literal` is set for each literal below the node
    initial_elements: list[int]
    elements: list[int]
    parent_count: int = 0  # the elements of the current circuit that have it as a child
    score: float = 0.0  # its term in the held-out log-likelihood


class StrudelGrowth:
    """The history of the splits of `circuit`. The first fold of `training_set` holds out rows.

    Elements are indices into parallel lists. A row flows through at most one element at each vtree node, so a
    table of those elements gives all flows, and a split updates only the rows of the element that it splits.
    """

    def __init__(self, circuit: Circuit, training_set: TrainingSet, smoothing: float | None) -> None:
        self.variable_count = circuit.variable_count
        self.false_literal_mask: int = 4**circuit.variable_count // 3  # the even bits
        self.smoothing = smoothing or DEFAULT_SMOOTHING
        self.rows = training_set.rows
        self.row_weights = np.array([training_set.training_counts[:, 0], training_set.held_out_counts[:, 0]])
        self.vtree_labels = np.append(np.zeros(circuit.true_node + 1, np.intp), circuit.vtree_labels)

        row_counts = flows.count_element_rows(circuit, self.rows)
        row_indices = flows.list_element_rows(circuit, self.rows, row_counts)
        row_elements = np.arange(circuit.element_count, dtype=np.int32).repeat(row_counts)
        self.flow_table = np.full((circuit.true_node, len(self.rows)), -1, np.int32)
        self.flow_table[self.vtree_labels[circuit.element_owners[row_elements]], row_indices] = row_elements
        # Entry 2e + v is nonzero only during a split that copies element e for the value v.
        capacity = 3 * max(MAX_CREATED_ELEMENTS, circuit.element_count) + 1
        self.copy_numbers = np.zeros(2 * capacity, np.int32)

        self.children: list[tuple[_Node, _Node]] = []
        self.owners: list[_Node] = []
        self.training_flows: list[float] = []
        self.held_out_flows: list[float] = []
        self.splits: dict[int, tuple[int, int, int]] = {}  # by element: its split's number, and its halves
        self.decision_count = 0
        nodes = [_Node(literal, 1 << literal, [], []) for literal in range(circuit.true_node)]
        nodes.append(_Node(circuit.true_node, 0, [], []))
        for elements in circuit.node_elements[len(nodes) :]:
            nodes.append(
                self._add_decision(len(nodes), [(nodes[prime], nodes[sub]) for prime, sub, _ in elements])
            )
        self.root = nodes[-1]
        self.training_flows, self.held_out_flows = (
            np.bincount(row_elements, weights[row_indices], circuit.element_count).tolist()
            for weights in self.row_weights
        )
        self.held_out_score = 0.0
        for node in nodes[circuit.true_node + 1 :]:
            self._update_score(node)
        self.candidates = [(-flow, element) for element, flow in enumerate(self.training_flows) if flow]
        heapq.heapify(self.candidates)

    def grow_circuit(self, max_splits: int | None, report_progress: ProgressCallback) -> int:
        """Split until the stopping rule holds, and return the best number of splits on the held-out rows."""
        max_splits = DEFAULT_MAX_SPLITS if max_splits is None else max_splits
        best_score, best_split_count = self.held_out_score, 0
        while (
            len(self.splits) < max_splits
            # The window widens with the circuit, because the held-out likelihood of a large one has plateaus.
            and len(self.splits) - best_split_count < max(MAX_SPLITS_WITHOUT_GAIN, best_split_count // 2)
            and self.decision_count < MAX_DECISIONS
            and len(self.children) < MAX_CREATED_ELEMENTS
            and (element := self._pop_candidate()) is not None
        ):
            self._split_element(element)
            if self.held_out_score > best_score:
                best_score, best_split_count = self.held_out_score, len(self.splits)
            report_progress(max(len(self.splits) / max_splits, len(self.children) / MAX_CREATED_ELEMENTS))
        return best_split_count

    def build_structure(self, split_count: int) -> Circuit:
        """Return the unnormalized circuit after the first `split_count` splits."""
        builder = CircuitBuilder(self.variable_count)

        def iterate_children(node: _Node) -> Iterator[tuple[_Node, _Node]]:
            stack = node.initial_elements[::-1]
            while stack:
                element = stack.pop()
                if element in self.splits and self.splits[element][0] <= split_count:
                    stack += self.splits[element][1:]
                else:
                    yield self.children[element]

        def build_node(node: _Node) -> Generator[_Node, int, int]:
            elements = []
            for prime, sub in iterate_children(node):
                prime_index = (yield prime) if prime.elements else prime.index
                elements.append((prime_index, (yield sub) if sub.elements else sub.index, 0.0))
            is_literal = len(elements) == 1 and elements[0][1] == builder.true_node
            return elements[0][0] if is_literal else builder.add_decision(elements)

        return builder.build_circuit(run_trampolined(build_node, self.root))

    def _add_element(self, owner: _Node, children: tuple[_Node, _Node]) -> int:
        for child in children:
            child.parent_count += 1
            owner.literal_mask |= child.literal_mask
        self.children.append(children)
        self.owners.append(owner)
        self.training_flows.append(0.0)
        self.held_out_flows.append(0.0)
        return len(self.children) - 1

    def _add_decision(self, index: int, element_children: list[tuple[_Node, _Node]]) -> _Node:
        node = _Node(index, 0, [], [])
        node.initial_elements = node.elements = [self._add_element(node, pair) for pair in element_children]
        self.decision_count += 1
        return node

    def _release_element(self, element: int) -> None:
        """Discount the decisions that the current circuit reaches only through `element`."""
        stack = [element]
        while stack:
            for child in self.children[stack.pop()]:
                child.parent_count -= 1
                if child.elements and not child.parent_count:
                    self.decision_count -= 1
                    stack += child.elements

    def _update_score(self, node: _Node) -> None:
        """Recompute the term of `node` in `held_out_score`, with an equal pseudo-count for each element."""
        score = 0.0
        if len(node.elements) > 1:
            pseudo_count = self.smoothing / len(node.elements)
            total = sum([self.training_flows[element] for element in node.elements]) + self.smoothing
            for element in node.elements:
                if flow := self.held_out_flows[element]:
                    score += flow * math.log((self.training_flows[element] + pseudo_count) / total)
        self.held_out_score += score - node.score
        node.score = score

    def _find_open_variables(self, element: int) -> int:
        """Return the mask of the false literals of the variables that have both literals below `element`."""
        prime, sub = self.children[element]
        literal_mask = prime.literal_mask | sub.literal_mask
        return literal_mask & literal_mask >> 1 & self.false_literal_mask

    def _pop_candidate(self) -> int | None:
        """Return the element with an open variable and the most training rows, if any has rows."""
        while self.candidates:
            negated_flow, element = heapq.heappop(self.candidates)
            flow = self.training_flows[element]
            if flow and self._find_open_variables(element):
                if flow == -negated_flow:
                    return element
                heapq.heappush(self.candidates, (-flow, element))  # a flow only ever decreases
        return None

    def _select_variable(self, element: int, row_indices: IndexArray) -> int:
        """Return the open variable with the most mutual information with the others, on `row_indices`."""
        mask_bytes = self._find_open_variables(element).to_bytes(self.variable_count // 4 + 1, "little")
        variables = np.flatnonzero(np.unpackbits(np.frombuffer(mask_bytes, np.uint8), bitorder="little")) // 2
        scores = compute_pair_scores(self.rows[row_indices][:, variables], self.row_weights[0, row_indices])
        return int(variables[(scores.sum(axis=1) - scores.diagonal()).argmax()])

    def _split_element(self, element: int) -> None:
        owner = self.owners[element]
        row_indices = np.flatnonzero(self.flow_table[self.vtree_labels[owner.index]] == element)
        variable = self._select_variable(element, row_indices)
        copies: _ElementCopies = []
        false_half, true_half = (self._restrict_element(element, variable, value, copies) for value in (0, 1))
        owner.elements = [*(other for other in owner.elements if other != element), false_half, true_half]
        self.splits[element] = len(self.splits) + 1, false_half, true_half
        self._release_element(element)
        self._move_flows(copies, row_indices, self.rows[row_indices, variable])

    def _restrict_element(self, element: int, variable: int, value: int, copies: _ElementCopies) -> int:
        """Add a sibling of `element` in which `variable` has `value`, and append each copy to `copies`.

        The prime and the sub are copied, and so is each node below them that allows both values.
        """
        required_bit, excluded_bit = (1 << encode_literal(variable, bit) for bit in (value, 1 - value))

        def copy_decision(node: _Node) -> Generator[_Node, _Node, _Node]:
            originals, element_children = [], []
            for original in node.elements:
                prime, sub = self.children[original]
                literal_mask = prime.literal_mask | sub.literal_mask
                if literal_mask & excluded_bit:
                    if not literal_mask & required_bit:
                        continue
                    if prime.literal_mask & excluded_bit:
                        prime = yield prime
                    else:
                        sub = yield sub
                originals.append(original)
                element_children.append((prime, sub))
            copy = self._add_decision(node.index, element_children)
            copies.extend(
                [(original, value, new) for original, new in zip(originals, copy.elements, strict=True)]
            )
            return copy

        prime, sub = (
            run_trampolined(copy_decision, child) if child.elements else child
            for child in self.children[element]
        )
        half = self._add_element(self.owners[element], (prime, sub))
        copies.append((element, value, half))
        return half

    def _move_flows(self, copies: _ElementCopies, row_indices: IndexArray, values: BitArray) -> None:
        """Move the rows at `row_indices`, whose variable has `values`, from each original to its copy."""
        originals, copy_values, new_elements = np.array(copies).T
        changed_nodes = dict.fromkeys([*(self.owners[old], self.owners[new]) for old, _, new in copies])
        labels = np.unique(self.vtree_labels[[node.index for node in changed_nodes]])
        table_indices = np.ix_(labels, row_indices)
        elements = self.flow_table[table_indices]
        self.copy_numbers[2 * originals + copy_values] = np.arange(1, len(copies) + 1)
        copy_numbers = self.copy_numbers[2 * elements + values]
        self.copy_numbers[2 * originals + copy_values] = 0
        self.flow_table[table_indices] = np.where(copy_numbers, new_elements[copy_numbers - 1], elements)

        for element_flows, weights in zip(
            (self.training_flows, self.held_out_flows), self.row_weights, strict=True
        ):
            entry_weights = np.tile(weights[row_indices], len(labels))
            moved_flows = np.bincount(copy_numbers.ravel(), entry_weights, len(copies) + 1)[1:].tolist()
            for (original, _, copy), flow in zip(copies, moved_flows, strict=True):
                element_flows[original] -= flow
                element_flows[copy] = flow
        for _, _, copy in copies:
            if flow := self.training_flows[copy]:
                heapq.heappush(self.candidates, (-flow, copy))
        for node in changed_nodes:
            self._update_score(node)
