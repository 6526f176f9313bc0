"""A mixture of Bayesian networks of low treewidth, and one iteration of its structural EM.

`planppl.routines.boolean_network` defines parents, families and states, and has the inner loops.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from planppl.psdd.circuits.circuit import BitArray, FloatArray
from planppl.psdd.learning.fitted_model import FittedCircuit, FittedMixture
from planppl.psdd.learning.mixture_search import (
    RESPONSIBILITY_COST_NS,
    estimate_log_weights,
    normalize_log_joint,
)
from planppl.psdd.learning.network_structure import build_network_structure
from planppl.psdd.learning.worker_pool import WorkerPool
from planppl.routines.boolean_network import FamilyScore, ParentArray, RowBlocks, grow_network
from planppl.routines.table_layouts import FAMILY_STATE_COUNT, MAX_PARENTS

# These trade time against held-out likelihood.
MIN_RESPONSIBILITY = 1e-3  # times that of a row's most probable component; a lower one counts as zero
MAX_STRUCTURE_ROWS = 200_000  # the size of the sample of rows from which the networks are grown

BATCH_CELLS = 1 << 16  # rows * variables that are converted to floats at once; few enough to stay in cache
MIN_BATCH_ROWS = 256  # overrides `BATCH_CELLS`, to bound the memory of the batches' partial sums

# Empirical costs for one component, in nanoseconds.
CELL_COST_NS = 0.8  # of scoring or counting, per row and variable
PRODUCT_CELL_COST_NS = 0.1  # of the same by a matrix product
PARAMETER_COST_NS = 600  # of estimating the parameters, per variable
VARIABLE_PAIR_COST_NS = 25  # of growing a network, per pair of variables
PAIR_ROW_COST_NS = 0.08  # of growing a network, per pair of variables and row


class Smoothing(NamedTuple):
    """The strengths of a hierarchical prior, in rows."""

    marginal: float  # of a variable's frequency in all rows, for its frequency in a component
    conditional: float  # of that frequency in the component, for its frequency given a state of its parents


class NetworkMixture(NamedTuple):
    """The structures and the expected counts of a mixture, from which a `Smoothing` gives the parameters."""

    parents: ParentArray  # (components, variables, `MAX_PARENTS`)
    counts: FloatArray  # (components, variables, the parents' states, 2)

    @staticmethod
    def from_value_counts(value_counts: FloatArray) -> NetworkMixture:
        """Return independent variables with `value_counts`, of shape (components, variables, 2)."""
        component_count, variable_count, _ = value_counts.shape
        counts = np.zeros((component_count, variable_count, FAMILY_STATE_COUNT // 2, 2))
        counts[:, :, 0] = value_counts
        parents = np.full((component_count, variable_count, MAX_PARENTS), variable_count, np.int64)
        return NetworkMixture(parents, counts)

    @property
    def has_parents(self) -> bool:
        return bool((self.parents < self.parents.shape[1]).any())

    def remove_parents(self) -> NetworkMixture:
        """Return the mixture of independent variables that has the same counts."""
        return NetworkMixture.from_value_counts(self.counts.sum(axis=2))

    def estimate_log_weights(self) -> FloatArray:
        """Return the components' log-weights."""
        return estimate_log_weights(self.counts[:, 0].sum(axis=(1, 2)))

    def compute_pseudo_counts(self, smoothing: Smoothing) -> FloatArray:
        """Return the pseudo-count of each value, with shape (components, variables, 1, 2)."""
        value_counts = np.einsum("kvsb->kvb", self.counts)[:, :, None]
        # A single component already has all rows, so its prior is uniform.
        pooled_counts = value_counts.sum(axis=0) * (len(value_counts) > 1)
        marginal_prior = smoothing.marginal * _normalize_pairs(pooled_counts + 0.5)
        conditional_prior = smoothing.conditional * _normalize_pairs(value_counts + marginal_prior)
        is_root = self.parents[:, :, :1, None] == self.parents.shape[1]
        return np.where(is_root, marginal_prior, conditional_prior)

    def estimate_log_conditionals(self, smoothing: Smoothing) -> FloatArray:
        """Return the log-probability of each value given the parents' state, in the shape of `counts`."""
        return np.log(_normalize_pairs(self.counts + self.compute_pseudo_counts(smoothing)))

    def build_circuits(self, smoothing: Smoothing) -> FittedMixture:
        """Return the equivalent mixture of circuits."""
        variable_count = self.parents.shape[1]
        log_conditionals = self.estimate_log_conditionals(smoothing)
        pseudo_counts = np.broadcast_to(self.compute_pseudo_counts(smoothing), self.counts.shape)
        components = []
        for index, padded_parents in enumerate(self.parents.tolist()):
            parents = [[parent for parent in row if parent < variable_count] for row in padded_parents]
            structure, parameter_indices = build_network_structure(parents, range(variable_count))
            circuit = structure.replace_log_theta(np.append(log_conditionals[index], 0.0)[parameter_indices])
            components.append(FittedCircuit(circuit, np.append(pseudo_counts[index], 1.0)[parameter_indices]))
        return FittedMixture(components, self.estimate_log_weights())


def _normalize_pairs(counts: FloatArray) -> FloatArray:
    return counts / (counts[..., :1] + counts[..., 1:])


class WeightedRows:
    """The distinct `rows` whose `counts` are positive, and the operations of EM on them.

    `used_cost_ns` accumulates the estimated cost of those operations.
    """

    def __init__(self, rows: BitArray, counts: FloatArray, workers: WorkerPool) -> None:
        self.rows, self.counts = rows[counts > 0], counts[counts > 0]
        self.blocks = RowBlocks(self.rows)
        self.workers = workers
        self.used_cost_ns = 0.0

    def _map_components[ResultT](
        self, function: Callable[[int], ResultT], component_count: int, cost_ns: float
    ) -> list[ResultT]:
        """Return `function` of each component's index. One call costs about `cost_ns`."""
        self.used_cost_ns += component_count * cost_ns
        return self.workers.map_indices(function, component_count, cost_ns)

    def _map_batches(
        self, function: Callable[[slice, FloatArray], FloatArray], component_count: int
    ) -> list[FloatArray]:
        """Return `function` of the range and the rows of each batch: a product for independent variables."""
        batch_size = max(BATCH_CELLS // self.rows.shape[1], MIN_BATCH_ROWS)
        batches = [slice(start, start + batch_size) for start in range(0, len(self.rows), batch_size)]
        cost_ns = self.rows.size * (CELL_COST_NS + PRODUCT_CELL_COST_NS * component_count)
        self.used_cost_ns += cost_ns

        def multiply_batch(index: int) -> FloatArray:
            return function(batches[index], self.rows[batches[index]].astype(float))

        return self.workers.map_indices(multiply_batch, len(batches), cost_ns / len(batches))

    def initialize_mixture(self, component_count: int, rng: np.random.Generator) -> NetworkMixture:
        """Return independent variables whose frequencies are halfway from the mean row to a random row."""
        probabilities = self.counts / self.counts.sum()
        seed_rows = self.rows[rng.choice(len(self.rows), component_count, p=probabilities)]
        frequencies = (seed_rows + np.einsum("r,rv->v", probabilities, self.rows).clip(0, 1)) / 2
        value_counts = np.stack([1 - frequencies, frequencies], axis=2) * self.counts.sum() / component_count
        return NetworkMixture.from_value_counts(value_counts)

    def compute_log_joint(self, mixture: NetworkMixture, smoothing: Smoothing) -> FloatArray:
        """Return the joint log-probability of each component and row, with shape (components, rows)."""
        log_conditionals = mixture.estimate_log_conditionals(smoothing)
        log_weights = mixture.estimate_log_weights()
        self.used_cost_ns += len(log_weights) * (
            PARAMETER_COST_NS * self.rows.shape[1] + RESPONSIBILITY_COST_NS * len(self.rows)
        )
        if not mixture.has_parents:
            log_false, log_true = log_conditionals[:, :, 0, 0], log_conditionals[:, :, 0, 1]
            log_odds, offsets = log_true - log_false, log_weights + log_false.sum(axis=1)
            products = self._map_batches(lambda batch, rows: log_odds @ rows.T, len(log_weights))
            return np.asarray(np.hstack(products) + offsets[:, None])
        log_joint = np.empty((len(log_weights), len(self.rows)))

        def score_component(index: int) -> None:
            scores = self.blocks.score_rows(mixture.parents[index], log_conditionals[index])
            np.add(scores, log_weights[index], out=log_joint[index])

        self._map_components(score_component, len(log_weights), CELL_COST_NS * self.rows.size)
        return log_joint

    def run_em_iteration(
        self,
        mixture: NetworkMixture,
        smoothing: Smoothing,
        family_score: FamilyScore | None,
        rng: np.random.Generator,
    ) -> NetworkMixture:
        """Return the successor of `mixture`. Its networks are grown anew unless `family_score` is None."""
        responsibilities = self.compute_log_joint(mixture, smoothing)
        responsibilities -= responsibilities.max(axis=0)
        is_significant = responsibilities > np.log(MIN_RESPONSIBILITY)
        responsibilities *= is_significant  # `exp` is slow where it underflows
        np.exp(responsibilities, out=responsibilities)
        responsibilities *= is_significant
        responsibilities /= responsibilities.sum(axis=0)
        if family_score is None and not mixture.has_parents:
            responsibilities *= self.counts
            products = self._map_batches(
                lambda batch, rows: responsibilities[:, batch] @ rows, len(responsibilities)
            )
            true_counts = np.sum(products, axis=0)
            false_counts = np.maximum(responsibilities.sum(axis=1, keepdims=True) - true_counts, 0.0)
            return NetworkMixture.from_value_counts(np.stack([false_counts, true_counts], axis=2))
        parents = mixture.parents
        if family_score is not None:
            parents = self._grow_networks(responsibilities, family_score, rng)

        def count_families(index: int) -> FloatArray:
            return self.blocks.count_families(parents[index], responsibilities[index] * self.counts)

        cost_ns = 3 * CELL_COST_NS * self.rows.size * float(is_significant.mean())
        counts = self._map_components(count_families, len(parents), cost_ns)
        return NetworkMixture(parents, np.reshape(counts, mixture.counts.shape))

    def _grow_networks(
        self, responsibilities: FloatArray, family_score: FamilyScore, rng: np.random.Generator
    ) -> ParentArray:
        """Return each component's parents. Each copy of a row counts in one sampled component, as a bit."""
        component_count, variable_count = len(responsibilities), self.rows.shape[1]
        counts = self.counts.astype(np.intp)
        if counts.sum() > MAX_STRUCTURE_ROWS:
            counts = rng.multivariate_hypergeometric(counts, MAX_STRUCTURE_ROWS)
        row_indices = np.arange(len(counts)).repeat(counts)
        remainders = rng.random(len(row_indices))
        assignments = np.zeros(len(row_indices), np.int16)
        for component_responsibilities in responsibilities[:-1]:
            remainders -= component_responsibilities[row_indices]
            assignments += remainders >= 0
        first_variables = rng.integers(variable_count, size=component_count).tolist()

        def grow_component(index: int) -> ParentArray:
            rows = self.rows[row_indices[assignments == index]]
            return grow_network(rows, family_score, first_variables[index])

        pair_cost_ns = VARIABLE_PAIR_COST_NS + PAIR_ROW_COST_NS * len(row_indices) / component_count
        cost_ns = pair_cost_ns * variable_count**2 / 2
        return np.array(self._map_components(grow_component, component_count, cost_ns))

    def compute_log_likelihoods(self, mixture: NetworkMixture, smoothing: Smoothing) -> FloatArray:
        """Return each row's log-probability in `mixture`."""
        return normalize_log_joint(self.compute_log_joint(mixture, smoothing))[1]
