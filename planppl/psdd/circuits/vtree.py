"""Vtrees and their `.vtree` files.

A vtree is a full binary tree with one variable at each leaf. Each decision of a circuit belongs to a vtree
node: its primes are over the variables of the left subtree, and its subs over those of the right.
"""

from collections.abc import Callable, Generator, Hashable
from dataclasses import dataclass
from functools import cached_property
from random import Random

from planppl.psdd.dimacs import FilePath, read_circuit_source, read_node_records
from planppl.psdd.trampoline import run_trampolined
from planppl.support.files import write_atomically

type Scope = tuple[int, ...]  # the variables under a node, from left to right


@dataclass(frozen=True)
class Vtree:
    """A vtree in which node v < `variable_count` is the leaf of variable v, and internal nodes follow.

    The internal nodes are in postorder, so equal trees compare equal and the root is the last node.
    """

    children: tuple[tuple[int, int], ...]  # (left, right) of each internal node

    @property
    def variable_count(self) -> int:
        return len(self.children) + 1

    @property
    def root(self) -> int:
        return 2 * len(self.children)

    def get_children(self, node: int) -> tuple[int, int]:
        """Return the left and right child of the internal node `node`."""
        return self.children[node - self.variable_count]

    @cached_property
    def scopes(self) -> list[Scope]:
        """Return each node's variables, from left to right."""
        scopes: list[Scope] = [(variable,) for variable in range(self.variable_count)]
        for left, right in self.children:
            scopes.append(scopes[left] + scopes[right])
        return scopes

    @property
    def variable_order(self) -> Scope:
        """Return all variables, from left to right."""
        return self.scopes[-1]

    @cached_property
    def inorder_indices(self) -> list[int]:
        """Return each node's index in an inorder traversal, which is its id in files."""
        leaf_indices = {variable: 2 * index for index, variable in enumerate(self.variable_order)}
        internal_indices = [leaf_indices[self.scopes[left][-1]] + 1 for left, _ in self.children]
        return [leaf_indices[variable] for variable in range(self.variable_count)] + internal_indices

    @staticmethod
    def from_splits[SubtreeT: Hashable](
        variable_count: int, root: SubtreeT, split: Callable[[SubtreeT], int | tuple[SubtreeT, SubtreeT]]
    ) -> Vtree:
        """Return the vtree under `root`. `split` maps a leaf to its variable, and other nodes to children."""
        children: list[tuple[int, int]] = []

        def build_node(subtree: SubtreeT) -> Generator[SubtreeT, int, int]:
            content = split(subtree)
            if isinstance(content, int):
                return content
            left = yield content[0]
            right = yield content[1]
            children.append((left, right))
            return variable_count + len(children) - 1

        run_trampolined(build_node, root)
        return Vtree(tuple(children))

    @staticmethod
    def generate_random(variable_count: int, rng: Random, right_probability: float | None = None) -> Vtree:
        """Return a random vtree, by shuffling the variables and splitting them recursively.

        A split point is uniform by default. Otherwise each side gets one variable, and each further variable
        goes to the right with `right_probability`.
        """

        def split_scope(scope: Scope) -> int | tuple[Scope, Scope]:
            if len(scope) == 1:
                return scope[0]
            if right_probability is None:
                left_size = rng.randrange(1, len(scope))
            else:
                left_size = 1 + sum(rng.random() >= right_probability for _ in scope[2:])
            return scope[:left_size], scope[left_size:]

        shuffled_variables = tuple(rng.sample(range(variable_count), variable_count))
        return Vtree.from_splits(variable_count, shuffled_variables, split_scope)

    @staticmethod
    def load(path: FilePath) -> Vtree:
        """Return the vtree in the `.vtree` file at `path`."""
        records = read_node_records(read_circuit_source(path), "vtree")
        nodes_by_id: dict[int, int | tuple[int, int]] = {}  # a variable, or the ids of two children
        parentless_ids: dict[int, None] = {}  # an ordered set
        variables: set[int] = set()
        for record in records:
            node_id = record.parse_new_node_id(nodes_by_id)
            if record.tag == "L":
                record.require_field_count(3, "L id variable")
                variable = record.parse_variable(2)
                if variable in variables:
                    raise record.make_error(f"variable {variable + 1} has two leaves")
                variables.add(variable)
                nodes_by_id[node_id] = variable
            elif record.tag == "I":
                record.require_field_count(4, "I id left right")
                for field_index in (2, 3):
                    record.resolve_child(field_index, nodes_by_id)
                    child_id = record.parse_integer(field_index)
                    if child_id not in parentless_ids:
                        raise record.make_error(f"node {record.fields[field_index]} has two parents")
                    del parentless_ids[child_id]
                nodes_by_id[node_id] = record.parse_integer(2), record.parse_integer(3)
            else:
                raise record.make_error("a line of a vtree starts with L or I")
            parentless_ids[node_id] = None
        root_record = records[-1]
        if len(parentless_ids) > 1:
            raise root_record.make_error(f"node {next(iter(parentless_ids))} is not reachable from the root")
        if missing_variables := set(range(len(variables))) - variables:
            raise root_record.make_error(f"variable {min(missing_variables) + 1} has no leaf")
        return Vtree.from_splits(len(variables), root_record.parse_integer(1), nodes_by_id.__getitem__)

    def save(self, path: FilePath) -> None:
        """Write this vtree to `path` in the `.vtree` format."""
        node_ids = self.inorder_indices
        lines = [f"vtree {len(node_ids)}"]
        lines += [f"L {node_ids[variable]} {variable + 1}" for variable in self.variable_order]
        for node, (left, right) in enumerate(self.children, self.variable_count):
            lines.append(f"I {node_ids[node]} {node_ids[left]} {node_ids[right]}")
        write_atomically(path, "\n".join([*lines, ""]).encode())
