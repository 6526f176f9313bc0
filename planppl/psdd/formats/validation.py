"""Validation of a circuit from a file: it must be normalized, deterministic and on one vtree."""

import math
from collections.abc import Generator, Iterator, Sequence
from functools import reduce
from itertools import combinations, product
from operator import and_

from planppl.psdd.circuits.circuit import Circuit, CircuitBuilder, Element
from planppl.psdd.trampoline import run_trampolined

WEIGHT_SUM_TOLERANCE = 1e-3  # the largest accepted |Σθ - 1|, since other tools round their weights
RENORMALIZATION_THRESHOLD = 1e-12  # a smaller |Σθ - 1| is left as it is, so saved weights load unchanged
MAX_DETERMINISM_COMPARISONS = 5_000_000  # pairs of elements; bounds the time to load a file


class InvalidModelError(Exception):
    """A defect in a model file. The parser catches it and adds the location."""


class ValidatingCircuitBuilder:
    """A circuit builder that validates each decision, and infers the vtree as it goes.

    A set of literals is a bit mask indexed by `encode_literal`. A set of variables has both bits of each.
    Vtree node v < `variable_count` is the leaf of variable v, and the next one belongs to the constant true.
    """

    def __init__(self, variable_count: int) -> None:
        self.builder = CircuitBuilder(variable_count)
        self.true_node = self.builder.true_node
        self.false_literal_mask: int = 4**variable_count // 3  # the even bits

        # Indexed by circuit node: its vtree node, and the literals that are false in all of its states.
        self.vtree_nodes = [node // 2 for node in range(self.true_node + 1)]
        self.excluded_literal_masks = [1 << (literal ^ 1) for literal in range(self.true_node)] + [0]

        # Indexed by vtree node: its variables.
        self.scope_masks = [3 << 2 * variable for variable in range(variable_count)] + [0]
        self.vtree_node_by_children: dict[tuple[int, int], int] = {}

        self.overlap_cache: dict[tuple[int, int], bool] = {}
        self.comparison_count = 0

    def add_decision(self, elements: Sequence[Element]) -> int:
        """Validate and normalize a decision with `elements`, add it, and return its index."""
        elements = _normalize_elements(elements)
        self.vtree_nodes.append(self._infer_vtree_node(elements))
        excluded_masks = [
            self.excluded_literal_masks[prime] | self.excluded_literal_masks[sub]
            for prime, sub, _ in elements
        ]
        for first, second in self._iterate_unseparated_pairs(excluded_masks):
            first_prime, first_sub, _ = elements[first]
            second_prime, second_sub, _ = elements[second]
            if self._has_overlap(first_prime, second_prime) and self._has_overlap(first_sub, second_sub):
                raise InvalidModelError(
                    f"the node is not deterministic: a state satisfies elements {first + 1} and {second + 1}"
                )
        self.excluded_literal_masks.append(reduce(and_, excluded_masks))
        return self.builder.add_decision(elements)

    def build_circuit(self, root: int) -> Circuit:
        """Return the circuit under `root`, whose scope must contain every variable."""
        missing_mask = self.false_literal_mask & ~self.scope_masks[self.vtree_nodes[root]]
        if missing_mask:
            raise InvalidModelError(
                f"the root does not cover variable {(missing_mask.bit_length() + 1) // 2}"
            )
        return self.builder.build_circuit(root)

    def _infer_vtree_node(self, elements: Sequence[Element]) -> int:
        """Return the vtree node of a decision with `elements`, creating it if it is new."""
        child_pairs = {(self.vtree_nodes[prime], self.vtree_nodes[sub]) for prime, sub, _ in elements}
        if len(child_pairs) > 1:
            raise InvalidModelError("the node's elements do not partition its variables in the same way")
        left, right = child_pairs.pop()
        true_vtree_node = self.vtree_nodes[self.true_node]
        if right == true_vtree_node and all(prime < self.true_node for prime, _, _ in elements):
            return left  # a Bernoulli node belongs to the leaf of its variable
        if (left, right) not in self.vtree_node_by_children:
            if true_vtree_node in (left, right) or self.scope_masks[left] & self.scope_masks[right]:
                raise InvalidModelError("a prime and its sub must be over different variables")
            self.vtree_node_by_children[left, right] = len(self.scope_masks)
            self.scope_masks.append(self.scope_masks[left] | self.scope_masks[right])
        return self.vtree_node_by_children[left, right]

    def _record_comparisons(self, comparison_count: int) -> None:
        self.comparison_count += comparison_count
        if self.comparison_count > MAX_DETERMINISM_COMPARISONS:
            raise InvalidModelError(
                f"checking determinism exceeds the limit of {MAX_DETERMINISM_COMPARISONS:,} comparisons"
            )

    def _find_conflicts(self, excluded_mask: int) -> int:
        """Return the false literals of the variables that have both values in `excluded_mask`."""
        return excluded_mask & excluded_mask >> 1 & self.false_literal_mask

    def _iterate_unseparated_pairs(self, excluded_masks: list[int]) -> Iterator[tuple[int, int]]:
        """Yield the index pairs of the elements for which no single variable proves disjointness.

        To avoid comparing all pairs, a group is split on a variable that each of its elements fixes.
        """
        groups = [list(range(len(excluded_masks)))]
        while groups:
            group = groups.pop()
            if len(group) > 2:
                fixed_mask, union_mask = self.false_literal_mask, 0
                for index in group:
                    fixed_mask &= excluded_masks[index] | excluded_masks[index] >> 1
                    union_mask |= excluded_masks[index]
                if separator_mask := fixed_mask & self._find_conflicts(union_mask):
                    lowest_bit = separator_mask & -separator_mask
                    for literal_bit in (lowest_bit, lowest_bit << 1):
                        groups.append([index for index in group if excluded_masks[index] & literal_bit])
                    continue
                self._record_comparisons(len(group) ** 2 // 2)
            for first, second in combinations(group, 2):
                if not self._find_conflicts(excluded_masks[first] | excluded_masks[second]):
                    yield first, second

    def _has_overlap(self, first_node: int, second_node: int) -> bool:
        """Return whether some state satisfies both nodes, which must have the same vtree node."""

        def has_common_state(nodes: tuple[int, int]) -> Generator[tuple[int, int], bool, bool]:
            first, second = nodes
            if self._find_conflicts(self.excluded_literal_masks[first] | self.excluded_literal_masks[second]):
                return False
            if first == second or self.vtree_nodes[first] <= self.builder.variable_count:
                return True
            first_elements = self.builder.node_elements[first]
            second_elements = self.builder.node_elements[second]
            self._record_comparisons(len(first_elements) * len(second_elements))
            for (prime, sub, _), (other_prime, other_sub, _) in product(first_elements, second_elements):
                if (yield prime, other_prime) and (yield sub, other_sub):
                    return True
            return False

        return run_trampolined(has_common_state, (first_node, second_node), memo=self.overlap_cache)


def _normalize_elements(elements: Sequence[Element]) -> list[Element]:
    """Return the `elements` of non-zero weight, rescaled to sum to 1. Raise if their sum is far from 1."""
    if not all(log_theta <= WEIGHT_SUM_TOLERANCE for _, _, log_theta in elements):
        raise InvalidModelError("a weight must be the log of a probability")
    total = math.fsum([math.exp(log_theta) for _, _, log_theta in elements])
    if abs(total - 1) > WEIGHT_SUM_TOLERANCE:
        raise InvalidModelError(f"the node's weights sum to {total:.6g}, not 1")
    log_total = math.log(total) if abs(total - 1) > RENORMALIZATION_THRESHOLD else 0.0
    return [
        (prime, sub, log_theta - log_total) for prime, sub, log_theta in elements if log_theta > -math.inf
    ]
