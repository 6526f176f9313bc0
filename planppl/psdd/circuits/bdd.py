"""Binary decision diagrams (BDDs) in a given variable order, and conversion to and from circuits."""

import os
from collections.abc import Iterable, Sequence

import numpy as np
from oxidd.bdd import BDDFunction, BDDManager
from oxidd.util import BooleanOperator

from planppl.psdd.circuits.circuit import Circuit, IndexArray, check_element_limit

# These bound the time and memory of compiling a constraint.
MAX_BDD_NODES = 500_000  # in the resulting BDD
MAX_INTERMEDIATE_BDD_NODES = 2_000_000  # in a manager at any time

_FALSE_CHILD = -1

# Each oxidd manager starts a thread, by default with a 1 GiB stack. Under `ulimit -v`, a few of them would
# abort the process.
os.environ.setdefault("OXIDD_STACK_SIZE", str(16 << 20))


class BddManager:
    """The BDDs of one variable order. With more than `node_capacity` nodes, oxidd raises `DDMemoryError`."""

    def __init__(
        self, variable_order: Sequence[int], node_capacity: int = MAX_INTERMEDIATE_BDD_NODES
    ) -> None:
        self.variable_order = tuple(variable_order)  # the variable at each level, from the root down
        self.node_capacity = node_capacity
        cache_capacity, thread_count = node_capacity // 4, 1
        self.oxidd_manager = BDDManager(node_capacity, cache_capacity, thread_count)
        self.oxidd_manager.add_vars(len(variable_order))
        variable_levels = sorted(range(len(variable_order)), key=self.variable_order.__getitem__)
        self.variable_bdds = [self.oxidd_manager.var(level) for level in variable_levels]
        self.literal_bdds = [*(~bdd, bdd) for bdd in self.variable_bdds]  # indexed by `encode_literal`
        self.true = self.oxidd_manager.true()
        self.false = self.oxidd_manager.false()

    def get_level(self, function: BDDFunction) -> int:
        """Return the level of the root of `function`. A constant is below all variables."""
        level = function.node_level()
        return len(self.variable_order) if level is None else level

    def collect_garbage(self) -> None:
        """Free dead nodes above half the capacity, because oxidd's background collector may run too late."""
        if self.oxidd_manager.approx_num_inner_nodes() > self.node_capacity // 2:
            self.oxidd_manager.gc()

    def build_conjunction(self, functions: Iterable[BDDFunction]) -> BDDFunction:
        """Return the conjunction of `functions`, deepest level first to keep intermediate results small."""
        result = self.true
        for function in sorted(functions, key=self.get_level, reverse=True):
            result &= function
            self.collect_garbage()
        return result

    def build_disjunction(self, functions: Iterable[BDDFunction]) -> BDDFunction:
        """Return the disjunction of `functions`."""
        return ~self.build_conjunction(~function for function in functions)

    def restrict_to_literal(self, function: BDDFunction, literal: int) -> BDDFunction:
        """Return the cofactor of `function` in which `literal` is true."""
        return function.apply_exists(
            BooleanOperator.AND, self.literal_bdds[literal], self.variable_bdds[literal // 2]
        )

    def compute_support(self, circuit: Circuit) -> BDDFunction:
        """Return the BDD of the states that have non-zero probability in `circuit`."""
        supports = [*self.literal_bdds, self.true]
        for elements in circuit.node_elements[circuit.true_node + 1 :]:
            supports.append(
                self.build_disjunction(supports[prime] & supports[sub] for prime, sub, _ in elements)
            )
        return supports[-1]

    def build_uniform_circuit(self, function: BDDFunction) -> Circuit:
        """Return the uniform distribution over the models of `function`, which must be satisfiable.

        The circuit has a decision for each BDD node, and one for each level that the BDD skips.
        """
        variable_count = len(self.variable_order)
        levels = list(zip(self.variable_order, self._expand_levels(function), strict=True))
        nodes_below = np.array([2 * variable_count])  # the constant true is below the last level
        level_arrays = []
        for height, (variable, children) in enumerate(reversed(levels)):
            widths = (children != _FALSE_CHILD).sum(axis=1)
            width_order = widths.argsort(kind="stable")
            owners, is_low = np.nonzero(children[width_order] != _FALSE_CHILD)
            primes = 2 * variable + 1 - is_low
            subs = nodes_below[children[width_order[owners], is_low]]
            level_arrays.append((np.full(len(widths), height), widths[width_order], primes, subs))
            nodes_below = nodes_below.max() + 1 + width_order.argsort()
        heights, widths, primes, subs = map(np.concatenate, zip(*level_arrays, strict=True))
        log_theta = np.zeros(len(primes))
        circuit = Circuit.from_sorted_decisions(variable_count, heights, widths, primes, subs, log_theta)
        return circuit.normalize_weights()[0]

    def _expand_levels(self, root: BDDFunction) -> list[IndexArray]:
        """Return the (high, low) children of the nodes at each level of `root`, when no level is skipped.

        A child is an index into the next level, or `_FALSE_CHILD`.
        """
        functions = [root]
        levels = []
        element_count = 0
        for level in range(len(self.variable_order)):
            next_indices: dict[BDDFunction, int] = {self.false: _FALSE_CHILD}
            children: list[int] = []
            for function in functions:
                cofactors = function.cofactors() if function.node_level() == level else None
                for cofactor in cofactors or (function, function):
                    children.append(next_indices.setdefault(cofactor, len(next_indices) - 1))
            functions = list(next_indices)[1:]
            levels.append(np.reshape(children, (-1, 2)))
            element_count += len(children) - children.count(_FALSE_CHILD)
            check_element_limit(element_count)
        return levels
