"""Expectation-maximization (EM) of a mixture's weights and component parameters together.

Held-out rows select the number of components, the smoothing and the number of iterations. The budget counts
estimated costs and not elapsed time, so the result is the same on every machine.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from planppl.psdd.circuits.circuit import FloatArray
from planppl.psdd.circuits.flows import RowEvaluator
from planppl.psdd.learning.fitted_model import FittedCircuit, FittedMixture
from planppl.psdd.learning.fitting import FixedStructureComponent
from planppl.psdd.learning.training_set import SMOOTHING_GRID, TrainingSet
from planppl.psdd.learning.worker_pool import WorkerPool

# These trade learning time against held-out likelihood.
MAX_EM_ITERATIONS = 300
EARLY_STOPPING_WINDOW = 10  # iterations
MIN_EM_GAIN_NATS = 2e-4  # per row; a smaller gain over `EARLY_STOPPING_WINDOW` iterations ends EM
MIN_MIXTURE_GAIN_NATS = 2e-3  # per row; a larger mixture must gain this much to be selected
MAX_SIZES_WITHOUT_GAIN = 2  # consecutive mixture sizes that are not selected, after which the search ends
INITIAL_SMOOTHING = 4.0  # rows; the start of the first search over the smoothing
SEARCH_BUDGET_NS = 4e10  # above this cost no further EM run starts, and above twice this a run stops
REFIT_BUDGET_NS = 1e10  # of the iterations on all rows, after a search on a subsample

# Empirical costs.
RESPONSIBILITY_COST_NS = 15  # of the E-step, per row, component and fold
FLOW_COST_PER_CELL_NS = 20  # of an iteration without stored flows, per row, variable and component


class EmResult(NamedTuple):
    """The best iteration of one EM run."""

    validation_score: float  # the mean log-likelihood of a held-out row
    components: Sequence[FixedStructureComponent]
    smoothing: float
    iteration_count: int
    responsibilities: FloatArray  # (components, rows): the input of that iteration in the first fold


def normalize_log_joint(log_joint: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the softmax and the log-sum-exp of `log_joint` over its first axis."""
    maxima = log_joint.max(axis=0)
    scaled_joint = np.exp(log_joint - maxima)
    totals = scaled_joint.sum(axis=0)
    return scaled_joint / totals, maxima + np.log(totals)


def estimate_log_weights(component_counts: FloatArray) -> FloatArray:
    """Return log mixture weights from `component_counts` on the first axis, with add-one smoothing."""
    return np.asarray(np.log((component_counts + 1) / (component_counts + 1).sum(axis=0)))


class MixtureSearch:
    """A search over EM runs on `training_set` that share one budget."""

    def __init__(self, training_set: TrainingSet, rng: np.random.Generator, workers: WorkerPool) -> None:
        self.training_set = training_set
        self.rng = rng
        self.workers = workers
        self.used_cost_ns = 0.0

    @property
    def is_over_budget(self) -> bool:
        return self.used_cost_ns > SEARCH_BUDGET_NS

    def find_best_mixture(
        self, components: Sequence[FixedStructureComponent], sizes: Sequence[int], smoothing: float | None
    ) -> EmResult:
        """Return the best mixture of a prefix of `components`, with its length from the ascending `sizes`.

        If `smoothing` is None, it is searched for each size.
        """
        candidates = SMOOTHING_GRID[::2] if smoothing is None else [smoothing]
        best = latest = self._search_smoothing(components[: sizes[0]], candidates, INITIAL_SMOOTHING)
        sizes_without_gain = 0
        for index, size in enumerate(sizes[1:], 1):
            self.workers.report_progress(sum(sizes[:index]) / sum(sizes))
            if sizes_without_gain == MAX_SIZES_WITHOUT_GAIN or self.is_over_budget:
                break
            latest = self._search_smoothing(components[:size], candidates, latest.smoothing)
            if latest.validation_score > best.validation_score + MIN_MIXTURE_GAIN_NATS:
                best, sizes_without_gain = latest, 0
            else:
                sizes_without_gain += 1
        return best

    def _search_smoothing(
        self,
        components: Sequence[FixedStructureComponent],
        candidates: Sequence[float],
        initial_smoothing: float,
    ) -> EmResult:
        """Return the best EM run by hill climbing in the sorted `candidates` from `initial_smoothing`."""
        responsibilities = self.rng.dirichlet(np.ones(len(components)), len(self.training_set.rows)).T
        start_index = int(np.abs(np.log(np.array(candidates) / initial_smoothing)).argmin())
        first = best = self._run_em(components, candidates[start_index], responsibilities)
        for direction in (candidates[:start_index][::-1], candidates[start_index + 1 :]):
            for smoothing in direction:
                if self.is_over_budget:
                    break
                result = self._run_em(components, smoothing, responsibilities)
                if result.validation_score <= best.validation_score:
                    break
                best = result
            if best is not first:
                break
        return best

    def _run_em(
        self,
        components: Sequence[FixedStructureComponent],
        smoothing: float,
        initial_responsibilities: FloatArray,
    ) -> EmResult:
        """Run EM on all folds in lockstep, from `initial_responsibilities` of shape (components, rows)."""
        training_counts = self.training_set.training_counts
        held_out_counts = self.training_set.held_out_counts
        row_count, fold_count = held_out_counts.shape
        iteration_cost_ns = fold_count * sum(
            component.cost_per_fold + RESPONSIBILITY_COST_NS * row_count for component in components
        )

        def fit_and_score(row_weights: FloatArray) -> FloatArray:
            def fit_component(index: int) -> FloatArray:
                return components[index].fit_and_score_folds(row_weights[index], smoothing)

            cost_ns = iteration_cost_ns / len(components)
            return np.array(self.workers.map_indices(fit_component, len(components), cost_ns))

        responsibilities = initial_responsibilities[:, :, None]
        best = EmResult(-math.inf, components, smoothing, 0, initial_responsibilities)
        best_scores = [-math.inf] * EARLY_STOPPING_WINDOW
        max_iterations = MAX_EM_ITERATIONS if len(components) > 1 else 1
        for iteration in range(1, max_iterations + 1):
            row_weights = responsibilities * training_counts  # (components, rows, folds)
            log_likelihoods = fit_and_score(row_weights)
            log_weights = estimate_log_weights(row_weights.sum(axis=1, keepdims=True))
            next_responsibilities, mixture_log_likelihoods = normalize_log_joint(
                log_likelihoods + log_weights
            )
            score = float((mixture_log_likelihoods * held_out_counts).sum() / held_out_counts.sum())
            if score > best.validation_score:
                best = EmResult(score, components, smoothing, iteration, responsibilities[:, :, 0])
            responsibilities = next_responsibilities
            best_scores.append(best.validation_score)
            self.used_cost_ns += iteration_cost_ns
            has_converged = best.validation_score < best_scores[-1 - EARLY_STOPPING_WINDOW] + MIN_EM_GAIN_NATS
            if has_converged or self.used_cost_ns > 2 * SEARCH_BUDGET_NS:
                break
        return best

    def refit_on_all_rows(self, result: EmResult, full_set: TrainingSet) -> FittedMixture:
        """Return the mixture of `result`, refitted with the held-out rows included.

        If the search used only a subsample of `full_set`, EM continues on all of it.
        """

        def run_m_step(training_set: TrainingSet, responsibilities: FloatArray) -> FittedMixture:
            def fit_component(task: tuple[FixedStructureComponent, FloatArray]) -> FittedCircuit:
                component, component_row_weights = task
                return component.fit_circuit(training_set.rows, component_row_weights, result.smoothing)

            row_weights = responsibilities * training_set.counts
            components = self.workers.map_items(
                fit_component, zip(result.components, row_weights, strict=True)
            )
            return FittedMixture(components, estimate_log_weights(row_weights.sum(axis=1)))

        mixture = run_m_step(self.training_set, result.responsibilities)
        if len(full_set.rows) == len(self.training_set.rows):
            return mixture
        evaluator = RowEvaluator(full_set.rows)
        iteration_cost_ns = FLOW_COST_PER_CELL_NS * full_set.rows.size * len(mixture.components)
        for _ in range(min(result.iteration_count, math.ceil(REFIT_BUDGET_NS / iteration_cost_ns))):
            circuits = mixture.build_psdd().circuits
            log_likelihoods = np.array(self.workers.map_items(evaluator.compute_log_likelihoods, circuits))
            responsibilities, _ = normalize_log_joint(log_likelihoods + mixture.log_weights[:, None])
            mixture = run_m_step(full_set, responsibilities)
        return mixture
