"""Ensembles of separately fitted circuits, weighted by the five methods of Geh and Mauá (UAI 2021).

Likelihoods have shape (circuits, rows). `row_counts` holds the multiplicity of each row.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from planppl.psdd.circuits.circuit import Circuit, FloatArray
from planppl.psdd.circuits.flows import RowEvaluator
from planppl.psdd.learning.fitted_model import FittedCircuit, FittedMixture, FittedModel, check_model_size
from planppl.psdd.learning.fitting import CrossValidatedFit
from planppl.psdd.learning.mixture_search import normalize_log_joint
from planppl.psdd.learning.options import LearningOptions, WeightingMethod
from planppl.psdd.learning.training_set import TrainingSet
from planppl.psdd.learning.worker_pool import WorkerPool

# These trade time against convergence of the weights.
EM_ITERATION_COUNT = 100
BMC_ITERATION_COUNT = 3
BMC_CANDIDATE_COUNT = 3  # ensembles per iteration, each with its own circuits

MIN_COMPONENT_WEIGHT = 1e-12  # an ensemble drops circuits with no more weight than this, as negligible
MIN_EXTRAPOLATED_CIRCUITS = 8  # from this many on, their mean size can show that the ensemble will not fit


class _Member(NamedTuple):
    """A circuit of an ensemble, with its smoothing."""

    component: FittedCircuit
    smoothing: float


def compute_ensemble_weights(
    method: WeightingMethod, log_likelihoods: FloatArray, row_counts: FloatArray
) -> FloatArray:
    """Return each circuit's weight by `method`, other than "bmc". "stacking" needs held-out likelihoods."""
    weights = np.full(len(log_likelihoods), 1 / len(log_likelihoods))
    if method == "likelihood":
        return normalize_log_joint(log_likelihoods @ row_counts)[0]
    if method != "uniform":
        likelihoods, _ = normalize_log_joint(log_likelihoods)
        for _ in range(EM_ITERATION_COUNT):
            weights = weights * (likelihoods @ (row_counts / (weights @ likelihoods))) / row_counts.sum()
    return weights


class EnsembleLearner:
    """A learner of `circuit_count` circuits. Each call of `generate_structures` yields that many new ones."""

    def __init__(
        self,
        generate_structures: Callable[[], Iterable[Circuit]],
        circuit_count: int,
        training_set: TrainingSet,
        options: LearningOptions,
    ) -> None:
        self.generate_structures = generate_structures
        self.circuit_count = circuit_count
        self.training_set = training_set
        self.smoothing = options.smoothing
        self.weighting: WeightingMethod = options.weights or "stacking"

    def learn_model(self, method: str, rng: np.random.Generator, workers: WorkerPool) -> FittedModel:
        """Return the weighted ensemble, which records that `method` generated its structures."""
        if self.weighting == "bmc":
            members, weights = self._combine_candidates(rng, workers)
        else:
            members, log_likelihoods = self._fit_new_structures(workers)
            held_out_counts = self.training_set.held_out_counts
            is_stacking = self.weighting == "stacking"
            row_counts = held_out_counts[held_out_counts > 0] if is_stacking else self.training_set.counts
            weights = compute_ensemble_weights(self.weighting, log_likelihoods, row_counts)
        smoothing = float(np.median([member.smoothing for member in members]))
        learned: dict[str, object] = {"method": method, "smoothing": smoothing}
        if self.circuit_count > 1:
            learned["weights"] = self.weighting
        indices = np.flatnonzero(weights > MIN_COMPONENT_WEIGHT)
        mixtures = [FittedMixture([members[index].component], np.zeros(1)) for index in indices.tolist()]
        return FittedModel(mixtures, np.log(weights[indices] / weights[indices].sum()), learned)

    def _fit_new_structures(self, workers: WorkerPool) -> tuple[Sequence[_Member], FloatArray]:
        """Return new circuits, each fitted to all rows, and the log-likelihoods that weight them."""
        evaluator = RowEvaluator(self.training_set.rows)

        def fit_structure(structure: Circuit) -> tuple[_Member, FloatArray]:
            fit = CrossValidatedFit(structure, self.training_set, self.smoothing)
            member = _Member(fit.component, fit.smoothing)
            if self.weighting == "stacking":
                return member, fit.compute_held_out_log_likelihoods()
            return member, evaluator.compute_log_likelihoods(fit.circuit)

        futures = []
        element_count = 0
        for structure in self.generate_structures():
            futures.append(workers.executor.submit(fit_structure, structure))
            element_count += structure.element_count
            check_model_size(element_count)
            if len(futures) >= MIN_EXTRAPOLATED_CIRCUITS:  # halved, as a margin for the error of the mean
                check_model_size(element_count * self.circuit_count // len(futures) // 2)
            workers.report_progress(sum(future.done() for future in futures) / self.circuit_count)
        members, log_likelihoods = zip(*(future.result() for future in futures), strict=True)
        return members, np.array(log_likelihoods)

    def _combine_candidates(
        self, rng: np.random.Generator, workers: WorkerPool
    ) -> tuple[Sequence[_Member], FloatArray]:
        """Return the `circuit_count` heaviest circuits of a Bayesian model combination, and their weights.

        A candidate is new circuits with Dirichlet-sampled weights, and its posterior is proportional to its
        likelihood. Each iteration adds the weights of its best candidate to the concentration.
        """
        candidate_count = BMC_ITERATION_COUNT * BMC_CANDIDATE_COUNT
        concentration = np.ones(self.circuit_count)
        members: list[_Member] = []
        log_masses = np.zeros(0)
        for iteration in range(BMC_ITERATION_COUNT):
            candidate_weights = rng.dirichlet(concentration, BMC_CANDIDATE_COUNT)
            scores = []
            for index, log_weights in enumerate(np.log(candidate_weights), iteration * BMC_CANDIDATE_COUNT):
                new_members, log_likelihoods = self._fit_new_structures(
                    workers.restrict_progress_range(index / candidate_count, (index + 1) / candidate_count)
                )
                _, mixture_log_likelihoods = normalize_log_joint(log_likelihoods + log_weights[:, None])
                scores.append(mixture_log_likelihoods @ self.training_set.counts)
                members += new_members
                log_masses = np.append(log_masses, scores[-1] + log_weights)
                heaviest = np.argsort(-log_masses, kind="stable")[: self.circuit_count]
                members, log_masses = [members[i] for i in heaviest], log_masses[heaviest]
            concentration = concentration + candidate_weights[np.argmax(scores)]
        return members, normalize_log_joint(log_masses)[0]
