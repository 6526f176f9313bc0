"""LearnSPN (Gens and Domingos, ICML 2013), the baseline of `psdd_learning` that is not a PSDD.

This is the two-way variant of Vergari, Di Mauro and Esposito (2015). Its sum-product network is not
deterministic, and knows no constraint.
"""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse.csgraph import breadth_first_order
from scipy.special import expit, xlogy

type Rows = NDArray[np.int8]
type FloatArray = NDArray[np.float64]
type IndexArray = NDArray[np.intp]

# The grid from which held-out rows select.
G_THRESHOLDS = (5, 10, 15, 20)
MAX_LEAF_ROW_COUNTS = (10, 50, 100, 500)
PSEUDO_COUNTS = (0.1, 0.2, 0.5, 1.0, 2.0)

HELD_OUT_FRACTION = 0.1
MAX_HELD_OUT_ROWS = 1_000  # bounds the time of the grid search
CLUSTERING_ITERATION_COUNT = 15


class SpnNode(NamedTuple):
    """A sum if it has `log_weights`, else a product of `children`, or of Bernoullis if there are none."""

    variables: IndexArray
    row_count: int
    true_counts: FloatArray  # by variable, in the node's rows
    children: tuple[SpnNode, ...] = ()
    log_weights: FloatArray | None = None

    def compute_log_likelihoods(
        self, rows: Rows, max_leaf_rows: int, pseudo_counts: FloatArray
    ) -> FloatArray:
        """Return the log-likelihoods, with shape (pseudo-counts, rows).

        A node with at most `max_leaf_rows` training rows is evaluated as a product of Bernoullis.
        """
        if not self.children or self.row_count <= max_leaf_rows:
            alpha = pseudo_counts[:, None]
            p = (self.true_counts + alpha) / (self.row_count + 2 * alpha)
            return np.log(p / (1 - p)) @ rows[:, self.variables].T + np.log1p(-p).sum(axis=1, keepdims=True)
        left, right = (
            child.compute_log_likelihoods(rows, max_leaf_rows, pseudo_counts) for child in self.children
        )
        if self.log_weights is None:
            return left + right
        return np.logaddexp(left + self.log_weights[0], right + self.log_weights[1])


class Spn(NamedTuple):
    """A network, with the settings of its leaves."""

    root: SpnNode
    max_leaf_rows: int
    pseudo_count: float

    def log_likelihood(self, rows: Rows) -> FloatArray:
        """Return the log-probability of each of `rows`."""
        column_major_rows = np.asfortranarray(rows)
        return self.root.compute_log_likelihoods(
            column_major_rows, self.max_leaf_rows, np.array([self.pseudo_count])
        )[0]


def find_dependent_variables(
    values: FloatArray, g_threshold: float, rng: np.random.Generator
) -> NDArray[np.bool_]:
    """Return a random column's component in the graph of G statistics of at least 2 `g_threshold`."""
    row_count, true_counts = len(values), values.sum(axis=0)
    both_true = values.T @ values
    only_first_true = true_counts[:, None] - both_true
    both_false = row_count - both_true - only_first_true - only_first_true.T
    joint_terms = sum(
        xlogy(counts, counts) for counts in (both_true, only_first_true, only_first_true.T, both_false)
    )
    marginal_terms = xlogy(true_counts, true_counts) + xlogy(row_count - true_counts, row_count - true_counts)
    g_statistics = 2 * (joint_terms - marginal_terms - marginal_terms[:, None] + xlogy(row_count, row_count))
    start = rng.integers(len(true_counts))
    component = breadth_first_order(g_statistics >= 2 * g_threshold, start, return_predecessors=False)
    return np.isin(np.arange(len(true_counts)), component)


def cluster_rows(values: FloatArray, rng: np.random.Generator) -> NDArray[np.bool_]:
    """Return the more probable cluster of each row, after EM on a mixture of two products of Bernoullis."""
    responsibilities = rng.random(len(values))
    for _ in range(CLUSTERING_ITERATION_COUNT):
        weights = np.array([1 - responsibilities, responsibilities])
        totals = weights.sum(axis=1) + 0.2
        p = (weights @ values + 0.1) / totals[:, None]
        log_odds, offsets = np.log(p / (1 - p)), np.log1p(-p).sum(axis=1) + np.log(totals)
        responsibilities = expit(values @ (log_odds[1] - log_odds[0]) + offsets[1] - offsets[0])
    return responsibilities > 0.5


def learn_structure(rows: Rows, g_threshold: float, max_leaf_rows: int, rng: np.random.Generator) -> SpnNode:
    """Return the network for `rows`, by alternately partitioning the variables and clustering the rows."""

    def learn_node(values: FloatArray, variables: IndexArray, is_root: bool = False) -> SpnNode:
        leaf = SpnNode(variables, len(values), values.sum(axis=0))
        if len(variables) == 1 or len(values) <= max_leaf_rows:
            return leaf
        # A constant variable is independent of all others, so they leave together and not one per level.
        is_varying = (leaf.true_counts > 0) & (leaf.true_counts < len(values))
        if not is_varying.any():
            return leaf
        if not is_root:
            in_component = (
                find_dependent_variables(values, g_threshold, rng) if is_varying.all() else is_varying
            )
            if not in_component.all():
                masks = in_component, ~in_component
                return leaf._replace(
                    children=tuple(learn_node(values[:, mask], variables[mask]) for mask in masks)
                )
        in_cluster = cluster_rows(values, rng)
        if in_cluster.all() or not in_cluster.any():
            return leaf
        masks = in_cluster, ~in_cluster
        children = tuple(learn_node(values[mask], variables) for mask in masks)
        return leaf._replace(children=children, log_weights=np.log([mask.mean() for mask in masks]))

    return learn_node(rows.astype(float), np.arange(rows.shape[1]), is_root=True)


def learn_spn(rows: Rows, seed: int = 0) -> Spn:
    """Return the network for all `rows`, with the settings that score best on a held-out tenth of them."""
    rng = np.random.default_rng(seed)
    held_out_count = min(int(len(rows) * HELD_OUT_FRACTION) + 1, MAX_HELD_OUT_ROWS)
    held_out_rows, training_rows = np.split(rng.permutation(rows), [held_out_count])
    held_out_rows = np.asfortranarray(held_out_rows)
    scores = []
    for g_threshold in G_THRESHOLDS:
        root = learn_structure(training_rows, g_threshold, min(MAX_LEAF_ROW_COUNTS), rng)
        for max_leaf_rows in MAX_LEAF_ROW_COUNTS:
            log_likelihoods = root.compute_log_likelihoods(
                held_out_rows, max_leaf_rows, np.array(PSEUDO_COUNTS)
            )
            scores.extend(log_likelihoods.mean(axis=1))
    grid = list(itertools.product(G_THRESHOLDS, MAX_LEAF_ROW_COUNTS, PSEUDO_COUNTS))
    g_threshold, max_leaf_rows, pseudo_count = grid[np.argmax(scores)]
    return Spn(learn_structure(rows, g_threshold, max_leaf_rows, rng), max_leaf_rows, pseudo_count)
