"""Learning from rows with missing bits, which are assumed to be missing at random.

Structures are learned from complete rows, so the algorithm is structural EM with a sampled E-step. A round
completes the rows with a sample from the current model and learns a new model from them. It then runs exact
EM on that model's parameters, in which each missing bit is marginalized out.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from planppl.psdd.circuits.circuit import MISSING_BIT, BitArray, Circuit, FloatArray
from planppl.psdd.circuits.flows import RowEvaluator
from planppl.psdd.formats.bit_table import find_unique_rows
from planppl.psdd.learning.fitted_model import FittedCircuit, FittedMixture, FittedModel
from planppl.psdd.learning.fitting import compute_flow_counts, fit_flow_counts
from planppl.psdd.learning.mixture_search import estimate_log_weights, normalize_log_joint
from planppl.psdd.learning.worker_pool import WorkerPool
from planppl.psdd.model import Psdd
from planppl.psdd.tracing.circuit_passes import CircuitPass
from planppl.routines.table_layouts import CircuitQuery

# It receives complete rows, the workers, and whether the model is the result and not only an imputer.
type CompleteRowLearner = Callable[[BitArray, WorkerPool, bool], FittedModel]

# These trade learning time against likelihood.
ROUND_THRESHOLDS = (0.01, 0.1, 0.4)  # a fraction of missing bits above each adds a round
FLOW_TOLERANCE = 1e-5  # a fraction of the rows; EM ends when no element's flow changes by more
MAX_ITERATIONS = 300
# Fewer, because no held-out rows detect that a mixture starts to overfit. It is divided by the fraction of
# pairs of bits that are observed, since EM converges at about that rate.
MAX_MIXTURE_ITERATIONS = 10
MIN_ITERATIONS = 2  # overrides `EM_BUDGET_NS`
EM_BUDGET_NS = 4e9  # for all mixtures of one round
ELEMENT_ROW_COST_NS = 2  # empirical: of an iteration, per element and incomplete row
FIT_CALL_COST_NS = 3e5  # empirical: of an iteration, per circuit

BATCH_CELLS = 1 << 17  # rows * variables per native call; bounds memory


def learn_with_missing_bits(
    bits: BitArray,
    uniform_circuit: Circuit,
    learn_from_complete_rows: CompleteRowLearner,
    rng: np.random.Generator,
    workers: WorkerPool,
) -> FittedModel:
    """Return a model of `bits`, whose rows must each have a completion in `uniform_circuit`."""
    em = _ParameterEm(bits, workers)
    round_count = 1 + sum(em.missing_fraction > threshold for threshold in ROUND_THRESHOLDS)
    component = FittedCircuit(uniform_circuit, np.exp(uniform_circuit.log_theta) + np.finfo(float).tiny)
    model = em.refine_model(FittedModel([FittedMixture([component], np.zeros(1))], np.zeros(1), {}))
    for index in range(round_count):
        rows = _sample_completions(model.build_psdd(), bits, rng)
        round_workers = workers.restrict_progress_range(index / round_count, (index + 1) / round_count)
        model = em.refine_model(learn_from_complete_rows(rows, round_workers, index == round_count - 1))
    return model._replace(learned={**model.learned, "missing_fraction": em.missing_fraction})


def _iterate_batches(rows: BitArray) -> Iterator[slice]:
    batch_size = max(BATCH_CELLS // rows.shape[1], 64)
    return (slice(start, start + batch_size) for start in range(0, len(rows), batch_size))


def _compute_evidence(rows: BitArray) -> FloatArray:
    """Return the literals' log-weights that each of `rows` implies, with shape (2 * variables, rows)."""
    is_excluded = np.stack([rows.T == 1, rows.T == 0], axis=1).reshape(-1, len(rows))
    return np.where(is_excluded, -np.inf, 0.0)


def _sample_completions(psdd: Psdd, bits: BitArray, rng: np.random.Generator) -> BitArray:
    """Return `bits`, with the missing bits of each row sampled from `psdd` given its other bits."""
    sampling_pass = CircuitPass(psdd, CircuitQuery.SAMPLE)
    is_incomplete = (bits == MISSING_BIT).any(axis=1)
    rows = bits[is_incomplete]
    for batch in _iterate_batches(rows):
        evidence = _compute_evidence(rows[batch])
        random_numbers = 1 - rng.random((sampling_pass.random_number_indices.max() + 1, evidence.shape[1]))
        rows[batch] = sampling_pass(np.vstack([evidence, random_numbers]))[1 : 1 + psdd.variables].T > 0
    completed_bits = bits.copy()
    completed_bits[is_incomplete] = rows
    return completed_bits


class _ParameterEm:
    """Exact EM of the parameters of fixed structures on `bits`."""

    def __init__(self, bits: BitArray, workers: WorkerPool) -> None:
        self.workers = workers
        self.row_count = len(bits)
        self.missing_fraction = float((bits == MISSING_BIT).mean())
        encoded_rows, row_indices = find_unique_rows(
            np.hstack([bits == 1, bits == MISSING_BIT]).view(np.int8)
        )
        is_true, is_missing = np.hsplit(encoded_rows, 2)
        rows, counts = is_true + MISSING_BIT * is_missing, np.bincount(row_indices).astype(float)
        is_complete = ~is_missing.any(axis=1)
        self.complete_rows, self.complete_counts = rows[is_complete], counts[is_complete]
        self.incomplete_rows, self.incomplete_counts = rows[~is_complete], counts[~is_complete]
        self.evaluator = RowEvaluator(self.complete_rows)

    def refine_model(self, model: FittedModel) -> FittedModel:
        """Return `model` after EM on each of its mixtures separately, with their pseudo-counts."""
        psdd = model.build_psdd()
        cost_ns: float = ELEMENT_ROW_COST_NS * psdd.elements * len(self.incomplete_rows)
        cost_ns += len(psdd.circuits) * (FIT_CALL_COST_NS + 10 * self.complete_rows.size)
        max_iterations = max(int(EM_BUDGET_NS / cost_ns), MIN_ITERATIONS)
        return model._replace(mixtures=[self._run_em(mixture, max_iterations) for mixture in model.mixtures])

    def _run_em(self, mixture: FittedMixture, max_iterations: int) -> FittedMixture:
        if len(mixture.components) > 1:
            limit = math.ceil(MAX_MIXTURE_ITERATIONS / (1 - self.missing_fraction) ** 2)
            max_iterations = min(max_iterations, limit)
        offsets = np.cumsum([component.circuit.element_count for component in mixture.components])
        flows = np.full(offsets[-1] + len(offsets), np.inf)
        for _ in range(min(max_iterations, MAX_ITERATIONS)):
            psdd = mixture.build_psdd()
            last_flows, flows = flows, self._count_complete_flows(psdd) + self._count_incomplete_flows(psdd)
            *flow_counts, component_counts = np.split(flows, offsets)
            components = [
                fit_flow_counts(component.circuit, counts, component.pseudo_counts)
                for component, counts in zip(mixture.components, flow_counts, strict=True)
            ]
            mixture = FittedMixture(components, estimate_log_weights(component_counts))
            if np.abs(flows - last_flows).max() < FLOW_TOLERANCE * self.row_count:
                break
        return mixture

    def _count_complete_flows(self, psdd: Psdd) -> FloatArray:
        """Return the complete rows' flows through each element of each circuit, and then each circuit."""
        log_joint = np.array([self.evaluator.compute_log_likelihoods(circuit) for circuit in psdd.circuits])
        responsibilities, _ = normalize_log_joint(log_joint + psdd.log_weights[:, None])
        row_weights = responsibilities * self.complete_counts
        flow_counts = [
            compute_flow_counts(circuit, self.complete_rows, weights[:, None])[:, 0]
            for circuit, weights in zip(psdd.circuits, row_weights, strict=True)
        ]
        return np.concatenate([*flow_counts, row_weights.sum(axis=1)])

    def _count_incomplete_flows(self, psdd: Psdd) -> FloatArray:
        """Return the expected flows of the incomplete rows, in the order of `_count_complete_flows`."""
        flow_pass = CircuitPass(psdd, CircuitQuery.FLOWS)

        def count_batch(batch: slice) -> FloatArray:
            evidence = _compute_evidence(self.incomplete_rows[batch])
            return flow_pass.count_flows(evidence, self.incomplete_counts[batch])

        total_flows = np.zeros(psdd.elements + len(psdd.circuits))
        for flow_counts in self.workers.executor.map(count_batch, _iterate_batches(self.incomplete_rows)):
            total_flows += flow_counts
        return total_flows
