"""Chow-Liu trees: the Bayesian network on the maximum spanning tree of pairwise mutual information."""

from typing import NamedTuple

import numpy as np

from planppl.diagnostics import make_error
from planppl.psdd.circuits.circuit import BitArray, Circuit, FloatArray
from planppl.psdd.learning.network_structure import build_network_structure

MAX_TREE_VARIABLES = 3_000  # time and memory are quadratic in the number of variables
INFORMATION_SMOOTHING = 1.0  # uniform pseudo-rows in the estimate of mutual information
BATCH_CELLS = 1 << 22  # rows * variables per matrix product; bounds the memory of the copy as floats
BATCH_VARIABLE_PAIRS = 1 << 13  # per batch of mutual information; few enough to stay in cache


def check_tree_variable_count(variable_count: int) -> None:
    """Raise a `too-large` error if `variable_count` exceeds `MAX_TREE_VARIABLES`."""
    if variable_count > MAX_TREE_VARIABLES:
        message = f"a Chow-Liu tree is limited to {MAX_TREE_VARIABLES:,} variables, got {variable_count:,}"
        raise make_error("too-large", message)


def compute_pair_scores(rows: BitArray, row_weights: FloatArray) -> FloatArray:
    """Return one increasing affine function of the mutual information of each pair of columns of `rows`."""
    variable_count = rows.shape[1]
    check_tree_variable_count(variable_count)
    cooccurrences = np.zeros((variable_count, variable_count))  # the weight with both variables true
    batch_size = BATCH_CELLS // variable_count
    for start in range(0, len(rows), batch_size):
        batch = slice(start, start + batch_size)
        row_scales = np.sqrt(row_weights[batch, None])
        scaled_rows = rows[batch] * row_scales
        cooccurrences += scaled_rows.T @ scaled_rows
    true_counts = cooccurrences.diagonal()
    false_counts = row_weights.sum() - true_counts

    marginal_counts = np.maximum([false_counts, true_counts], 0.0) + INFORMATION_SMOOTHING / 2
    marginal_terms = (marginal_counts * np.log(marginal_counts)).sum(axis=0)
    scores: FloatArray = -marginal_terms - marginal_terms[:, None]
    batch_size = BATCH_VARIABLE_PAIRS // variable_count
    for start in range(0, variable_count, batch_size):
        batch = slice(start, start + batch_size)
        both_true = cooccurrences[batch]
        only_first_true = true_counts[batch, None] - both_true
        joint_counts = [false_counts - only_first_true, true_counts - both_true, only_first_true, both_true]
        pair_counts = np.maximum(joint_counts, 0.0) + INFORMATION_SMOOTHING / 4
        scores[batch] += (pair_counts * np.log(pair_counts)).sum(axis=0)
    return scores


class ChowLiuTree(NamedTuple):
    """The structure of a tree-shaped Bayesian network over Boolean variables."""

    topological_order: list[int]  # parents first
    parents: list[int]  # by variable; the root is its own parent

    @staticmethod
    def fit_to_rows(rows: BitArray, row_weights: FloatArray) -> ChowLiuTree:
        """Return the best tree for `rows` with `row_weights`, by Prim's algorithm from variable 0."""
        edge_scores = compute_pair_scores(rows, row_weights)
        order = [0]
        parents = np.zeros(len(edge_scores), np.intp)
        best_scores = np.full(len(edge_scores), -np.inf)  # of an edge from the tree to each other variable
        for _ in range(len(edge_scores) - 1):
            newest = order[-1]
            edge_scores[:, newest] = best_scores[newest] = -np.inf
            parents[edge_scores[newest] > best_scores] = newest
            np.maximum(best_scores, edge_scores[newest], out=best_scores)
            order.append(int(best_scores.argmax()))
        return ChowLiuTree(order, parents.tolist())

    def move_root_to_center(self) -> ChowLiuTree:
        """Return the same undirected tree, rooted at the middle of a longest path."""
        deepest_variable = self._move_root(self.topological_order[0]).topological_order[-1]
        tree = self._move_root(deepest_variable)
        path = tree.topological_order[-1:]
        while path[-1] != deepest_variable:
            path.append(tree.parents[path[-1]])
        return self._move_root(path[len(path) // 2])

    def _move_root(self, root: int) -> ChowLiuTree:
        """Return the same undirected tree in breadth-first order from `root`."""
        neighbors: list[list[int]] = [[] for _ in self.parents]
        for variable in self.topological_order[1:]:
            neighbors[variable].append(self.parents[variable])
            neighbors[self.parents[variable]].append(variable)
        order, parents = [root], [root] * len(self.parents)
        for variable in order:
            for neighbor in neighbors[variable]:
                if neighbor != parents[variable]:
                    parents[neighbor] = variable
                    order.append(neighbor)
        return ChowLiuTree(order, parents)

    def build_structure(self) -> Circuit:
        """Return the tree's circuit, in which every element has weight 1."""
        parents = [[] if parent == variable else [parent] for variable, parent in enumerate(self.parents)]
        return build_network_structure(parents, self.topological_order)[0]
