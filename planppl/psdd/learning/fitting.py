"""Parameter estimation for a fixed circuit structure.

An element's flow count c is the total weight of the rows that flow through it. With the prior parameter u,
the estimate is θ = (c + smoothing·u) / (Σc + smoothing), so a decision that no row reaches has θ = u.
"""

from collections.abc import Sequence

import numpy as np

from planppl.psdd.circuits.circuit import BitArray, Circuit, FloatArray
from planppl.psdd.circuits.flow_matrix import FlowMatrix
from planppl.psdd.circuits.flows import RowEvaluator, call_circuit_function
from planppl.psdd.learning.fitted_model import FittedCircuit
from planppl.psdd.learning.smoothing_priors import compute_prior_theta
from planppl.psdd.learning.training_set import SMOOTHING_GRID, TrainingSet
from planppl.routines import libraries

BATCH_CELLS = 1 << 23  # rows * variables in a flow matrix that is used only once; bounds memory

# Empirical costs of one fold of an EM iteration, for the search budget.
FLOW_ENTRY_COST_NS = 2  # per stored entry of the flow matrix
ELEMENT_COST_NS = 50  # per element of the circuit


def estimate_log_theta(
    circuit: Circuit, flow_counts: FloatArray, prior_theta: FloatArray, smoothing: float
) -> FloatArray:
    """Return log θ from `flow_counts` and `prior_theta`. All three broadcast to (elements, cases)."""
    theta = np.ascontiguousarray(flow_counts + smoothing * prior_theta)
    if libraries.HAS_NATIVE_BACKEND:
        call_circuit_function(circuit, "normalize_decisions", theta.size // len(theta), theta)
    else:
        first_decision = circuit.true_node + 1
        decision_totals = np.add.reduceat(theta, circuit.offsets[first_decision:-1])
        theta /= decision_totals.repeat(circuit.widths[first_decision:], axis=0)
    np.log(theta, out=theta)
    return theta


def fit_flow_counts(structure: Circuit, flow_counts: FloatArray, pseudo_counts: FloatArray) -> FittedCircuit:
    """Return `structure` with θ from `flow_counts` and `pseudo_counts`, both of shape (elements,)."""
    log_theta = estimate_log_theta(structure, flow_counts, pseudo_counts, 1.0)
    return FittedCircuit(structure.replace_log_theta(log_theta), pseudo_counts)


def compute_flow_counts(circuit: Circuit, rows: BitArray, row_weights: FloatArray) -> FloatArray:
    """Return the flow counts of `rows`, with shape (elements, cases), for `row_weights` of (rows, cases)."""
    flow_counts = np.zeros((circuit.element_count, row_weights.shape[1]))
    batch_size = BATCH_CELLS // circuit.variable_count
    for start in range(0, len(rows), batch_size):
        batch = slice(start, start + batch_size)
        flow_counts += FlowMatrix(circuit, rows[batch]).count_flows(row_weights[batch])
    return flow_counts


def select_smoothing(
    circuit: Circuit,
    training_flow_counts: FloatArray,
    held_out_flow_counts: FloatArray,
    prior_theta: FloatArray,
    candidates: Sequence[float],
) -> tuple[float, float]:
    """Return the best held-out log-likelihood over the smoothing `candidates`, and the one that attains it.

    The flow counts have shape (elements, folds).
    """

    def compute_score(smoothing: float) -> float:
        log_theta = estimate_log_theta(circuit, training_flow_counts, prior_theta, smoothing)
        return float((held_out_flow_counts * log_theta).sum())

    return max((compute_score(smoothing), smoothing) for smoothing in candidates)


class CrossValidatedFit:
    """A `circuit` fitted to all rows, with a `smoothing` that is cross-validated unless it is given."""

    def __init__(self, structure: Circuit, training_set: TrainingSet, smoothing: float | None) -> None:
        self.training_set = training_set
        self.prior_theta = compute_prior_theta(structure)
        held_out_flow_counts = compute_flow_counts(structure, training_set.rows, training_set.held_out_counts)
        total_flow_counts = held_out_flow_counts.sum(axis=1, keepdims=True)
        self.training_flow_counts = total_flow_counts - held_out_flow_counts
        candidates = SMOOTHING_GRID if smoothing is None else [smoothing]
        _, self.smoothing = select_smoothing(
            structure, self.training_flow_counts, held_out_flow_counts, self.prior_theta, candidates
        )
        pseudo_counts = self.smoothing * self.prior_theta[:, 0]
        self.component = fit_flow_counts(structure, total_flow_counts[:, 0], pseudo_counts)
        self.circuit = self.component.circuit

    def compute_held_out_log_likelihoods(self) -> FloatArray:
        """Return a log-likelihood for each non-zero of `held_out_counts`, with θ from the other folds."""
        log_theta = estimate_log_theta(
            self.circuit, self.training_flow_counts, self.prior_theta, self.smoothing
        )
        is_held_out = self.training_set.held_out_counts > 0
        log_likelihoods = np.zeros(is_held_out.shape)
        for fold, row_mask in enumerate(is_held_out.T):
            fold_circuit = self.circuit.replace_log_theta(log_theta[:, fold])
            fold_rows = self.training_set.rows[row_mask]
            log_likelihoods[row_mask, fold] = RowEvaluator(fold_rows).compute_log_likelihoods(fold_circuit)
        return log_likelihoods[is_held_out]


class FixedStructureComponent:
    """A mixture component with a fixed `structure`, which computes the flows of `rows` only once.

    `prior_theta` has shape (elements, folds + 1), and its last column is for the fit to all rows.
    """

    def __init__(self, structure: Circuit, rows: BitArray, prior_theta: FloatArray) -> None:
        self.structure = structure
        self.fold_prior_theta, self.final_prior_theta = prior_theta[:, :-1].copy(), prior_theta[:, -1]
        self.flow_matrix = FlowMatrix(structure, rows)
        self.cost_per_fold = float(  # estimated nanoseconds for one fold of `fit_and_score_folds`
            FLOW_ENTRY_COST_NS * self.flow_matrix.matrix.nnz + ELEMENT_COST_NS * structure.element_count
        )

    def fit_and_score_folds(self, row_weights: FloatArray, smoothing: float) -> FloatArray:
        """Fit to each column of `row_weights`, and return the log-likelihoods. Both are (rows, folds)."""
        flow_counts = self.flow_matrix.count_flows(row_weights)
        log_theta = estimate_log_theta(self.structure, flow_counts, self.fold_prior_theta, smoothing)
        return self.flow_matrix.score_rows(log_theta)

    def fit_circuit(self, rows: BitArray, row_weights: FloatArray, smoothing: float) -> FittedCircuit:
        """Return the structure with its parameters estimated from `rows` with `row_weights`."""
        flow_counts = compute_flow_counts(self.structure, rows, row_weights[:, None])
        return fit_flow_counts(self.structure, flow_counts[:, 0], smoothing * self.final_prior_theta)
