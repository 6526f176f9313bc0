"""The circuit of a Bayesian network in which a variable's parents all belong to its first parent's family.

Such a network is a junction tree. The first parents form a forest, which gives the vtree: a variable is the
left child, and the subtrees of its children are joined in a balanced way on the right.
"""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise

import numpy as np

from planppl.psdd.circuits.circuit import Circuit, CircuitBuilder, IndexArray, encode_literal
from planppl.routines.table_layouts import FAMILY_STATE_COUNT


def build_network_structure(
    parents: Sequence[Sequence[int]], order: Sequence[int]
) -> tuple[Circuit, IndexArray]:
    """Return the unnormalized circuit of the network with `parents`, and each element's parameter index.

    Siblings appear in the vtree as in `order`, which lists all variables. Parameter `FAMILY_STATE_COUNT` * v
    + s belongs to state s of the family of variable v. The index is -1 if an element's θ is always 1.
    """
    children: list[list[int]] = [[] for _ in parents]
    roots = [variable for variable in order if not parents[variable]]
    for variable in order:
        if parents[variable]:
            children[parents[variable][0]].append(variable)
    for root, next_root in pairwise(roots):  # a chain needs fewer products than a tree
        children[root].append(next_root)
    topological_order = roots[:1]
    for variable in topological_order:
        topological_order.extend(children[variable])

    builder = CircuitBuilder(len(parents))
    decisions: dict[int, list[int]] = {}  # by variable, and then by the state of its parents

    @cache
    def add_product(nodes: tuple[int, ...]) -> int:
        if len(nodes) <= 1:
            return nodes[0] if nodes else builder.true_node
        middle = len(nodes) // 2
        return builder.add_decision([(add_product(nodes[:middle]), add_product(nodes[middle:]), -1)])

    for variable in reversed(topological_order):
        family = [variable, *parents[variable]]
        child_nodes = []  # by child, and then by the state of `family`
        for child in children[variable]:
            projection = _project_states(len(family), tuple(map(family.index, parents[child])))
            child_nodes.append([decisions[child][state] for state in projection])
        # The index takes the position of log θ, so that the builder sorts it with the elements.
        elements = [
            (
                encode_literal(variable, state & 1),
                add_product(tuple([nodes[state] for nodes in child_nodes])),
                FAMILY_STATE_COUNT * variable + state,
            )
            for state in range(1 << len(family))
        ]
        decisions[variable] = [builder.add_decision(elements[i : i + 2]) for i in range(0, len(elements), 2)]
    circuit = builder.build_circuit(decisions[roots[0]][0])
    return circuit.replace_log_theta(np.zeros(circuit.element_count)), circuit.log_theta.astype(np.intp)


@cache
def _project_states(bit_count: int, bit_indices: tuple[int, ...]) -> list[int]:
    """Return the integer that the bits at `bit_indices` form in each integer of `bit_count` bits."""
    return [
        sum((state >> bit_index & 1) << index for index, bit_index in enumerate(bit_indices))
        for state in range(1 << bit_count)
    ]
