"""The distributions toward which smoothing shrinks a circuit's parameters.

A prior is a product of independent bits with given log-odds, conditioned on the circuit's support. With
log-odds of zero, it is uniform over the support.
"""

import numpy as np
lazy from scipy.optimize import minimize

from planppl.psdd.circuits import queries
from planppl.psdd.circuits.circuit import Circuit, FloatArray
from planppl.psdd.learning.training_set import TrainingSet

# The candidate precisions of a Gaussian prior on each bit's log-odds, in the order in which they are tried.
LOG_ODDS_PRIOR_PRECISIONS = (0.25, 1.0, 4.0, 16.0, 64.0, 256.0)
MIN_PRIOR_THETA = 1e-200  # prevents underflow from removing an element from the support

# The stopping rule of L-BFGS, which trades time against the accuracy of the log-odds.
MAX_OPTIMIZER_ITERATIONS = 100
GRADIENT_TOLERANCE = 0.02  # nats per approximate posterior standard deviation


def compute_prior_theta(circuit: Circuit, log_odds: FloatArray | None = None) -> FloatArray:
    """Return θ of the distribution ∝ exp(Σ `log_odds`ᵢ·xᵢ) over the support of `circuit`.

    `log_odds` has shape (variables, cases) and the result (elements, cases). None is one case of zeros.
    """
    if log_odds is None:
        log_odds = np.zeros((circuit.variable_count, 1))
    unweighted = circuit.replace_log_theta(np.zeros(circuit.element_count))
    log_theta = [
        unweighted.normalize_weights(_to_literal_log_weights(case))[0].log_theta for case in log_odds.T
    ]
    theta: FloatArray = np.exp(log_theta).T
    return np.maximum(theta, MIN_PRIOR_THETA)


def fit_literal_log_odds(uniform_circuit: Circuit, training_set: TrainingSet) -> FloatArray:
    """Return the log-odds of independent bits that best fit `training_set` on the circuit's support.

    The shape is (variables, folds + 1), and the last column is fitted to all rows. The precision of the prior
    increases for as long as the held-out likelihood does.
    """
    row_count = training_set.counts.sum()
    true_counts = training_set.counts @ training_set.rows
    fold_statistics = [
        (counts.sum(), counts @ training_set.rows) for counts in training_set.held_out_counts.T
    ]
    best_score, best_precision = -np.inf, 1.0
    best_fold_log_odds: list[FloatArray] = []
    for precision in LOG_ODDS_PRIOR_PRECISIONS:
        fold_log_odds = []
        score = 0.0
        for held_out_row_count, held_out_true_counts in fold_statistics:
            log_odds = _maximize_posterior(
                uniform_circuit, row_count - held_out_row_count, true_counts - held_out_true_counts, precision
            )
            log_normalizer = uniform_circuit.compute_log_values(_to_literal_log_weights(log_odds))[-1]
            score += held_out_true_counts @ log_odds - held_out_row_count * log_normalizer
            fold_log_odds.append(log_odds)
        if score <= best_score:
            break
        best_score, best_precision, best_fold_log_odds = score, precision, fold_log_odds
    final_log_odds = _maximize_posterior(uniform_circuit, row_count, true_counts, best_precision)
    return np.column_stack([*best_fold_log_odds, final_log_odds])


def _to_literal_log_weights(log_odds: FloatArray) -> FloatArray:
    return np.column_stack([np.zeros(len(log_odds)), log_odds]).ravel()


def _maximize_posterior(
    uniform_circuit: Circuit, row_count: float, true_counts: FloatArray, precision: float
) -> FloatArray:
    """Return the MAP log-odds, given that bit i is true in `true_counts[i]` of `row_count` rows."""
    # The optimizer works in units of approximate posterior standard deviations, as a preconditioner.
    scale = 1 / np.sqrt(precision + true_counts * (row_count - true_counts) / max(row_count, 1.0))
    no_evidence = np.zeros(uniform_circuit.true_node)

    def compute_loss_and_gradient(scaled_log_odds: FloatArray) -> tuple[float, FloatArray]:
        log_odds = scaled_log_odds * scale
        circuit, log_normalizer = uniform_circuit.normalize_weights(_to_literal_log_weights(log_odds))
        marginals = queries.compute_literal_marginals(circuit, no_evidence)[1::2]
        loss = row_count * log_normalizer - true_counts @ log_odds + precision * (log_odds @ log_odds) / 2
        return float(loss), scale * (row_count * marginals - true_counts + precision * log_odds)

    options = {"maxiter": MAX_OPTIMIZER_ITERATIONS, "gtol": GRADIENT_TOLERANCE}
    start = np.zeros_like(scale)
    result = minimize(compute_loss_and_gradient, start, jac=True, method="L-BFGS-B", options=options)
    return np.asarray(scale * result.x)
