"""The learner for rows without a constraint: an average of mixtures of Bayesian networks.

Held-out rows select the number of components, the smoothing, the number of iterations, whether variables have
parents, and the number of mixtures. The budget counts estimated costs, as that of `mixture_search` does.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from planppl.psdd.circuits.circuit import FloatArray
from planppl.psdd.learning.chow_liu import MAX_TREE_VARIABLES, check_tree_variable_count
from planppl.psdd.learning.fitted_model import FittedMixture, FittedModel
from planppl.psdd.learning.mixture_search import INITIAL_SMOOTHING, MAX_SIZES_WITHOUT_GAIN
from planppl.psdd.learning.network_mixture import MAX_STRUCTURE_ROWS, NetworkMixture, Smoothing, WeightedRows
from planppl.psdd.learning.options import LearningOptions
from planppl.psdd.learning.training_set import SMOOTHING_GRID, TrainingSet
from planppl.psdd.learning.worker_pool import WorkerPool
from planppl.routines.boolean_network import FamilyScore
from planppl.routines.table_layouts import MAX_PARENTS

# These trade learning time and model size against held-out likelihood. A round is consecutive iterations of
# EM, the first of which grows the networks anew. A gain is a fraction of the held-out log-likelihood.
ITERATIONS_PER_ROUND = 3
MAX_ROUNDS = 20
MAX_ROUNDS_WITHOUT_GAIN = 2
MIN_ROUND_GAIN = 2e-4
MIN_SMOOTHING_GAIN = 1e-5
MIN_GROWTH_GAIN = 3e-4  # of a larger model: more components, another mixture, or variables with parents
MAX_INITIAL_MARGINAL_SMOOTHING = 32.0  # rows; more could make the components collapse into one
MAX_MIXTURES = 8
MAX_REJECTED_MIXTURES = 2  # that do not improve the average, after which no more are tried
MAX_AVERAGED_ELEMENTS = 100_000  # in all mixtures, unless there is only one
SUBSAMPLE_REFIT_ROUNDS = 3  # on all rows, if the search used only a subsample
SEARCH_BUDGET_NS = 1.5e10  # above this cost no further EM run starts, and above twice this a run stops

SIZE_SEARCH_END_PROGRESS = 0.5


class _EmRun(NamedTuple):
    """The state of EM on all folds."""

    score: float  # the mean log-likelihood of a held-out row
    log_likelihoods: FloatArray  # of the held-out rows of all folds
    mixtures: Sequence[NetworkMixture]  # one for each fold
    smoothing: Smoothing
    iteration_count: int


def _has_gain(new_score: float, old_score: float, min_gain: float) -> bool:
    return new_score > old_score * (1 - min_gain)


def _build_family_score(row_count: int, is_chow_liu: bool) -> FamilyScore:
    """Return the maximum log-likelihood of a tree, or else the log-evidence under Beta(½, ½) priors."""
    counts = np.arange(row_count + 1.0)
    if is_chow_liu:
        terms = counts * np.log(np.maximum(counts, 1))
        return FamilyScore(terms, terms, np.array([0.0] + [math.inf] * (MAX_PARENTS - 1)))
    value_scores, total_scores = (np.append(0.0, np.log(counts + offset).cumsum()) for offset in (0.5, 1.0))
    return FamilyScore(value_scores, total_scores, np.zeros(MAX_PARENTS))


class NetworkSearch:
    """A search on a subsample of `full_set`. Only the method "auto" allows several parents."""

    def __init__(
        self,
        full_set: TrainingSet,
        options: LearningOptions,
        rng: np.random.Generator,
        workers: WorkerPool,
    ) -> None:
        if options.method == "chow-liu":
            check_tree_variable_count(full_set.variable_count)
        search_set = full_set.subsample_for_search(rng)
        self.options = options
        self.rng = rng
        self.workers = workers
        self.all_rows = WeightedRows(full_set.rows, full_set.counts, workers)
        self.refit_round_count = 1 if len(search_set.rows) == len(full_set.rows) else SUBSAMPLE_REFIT_ROUNDS
        training_counts = search_set.training_counts
        if full_set.counts.sum() == 1:  # a fold needs a training row
            training_counts = search_set.held_out_counts
        folds = np.flatnonzero(search_set.held_out_counts.any(axis=0))
        self.training_folds = [WeightedRows(search_set.rows, training_counts[:, i], workers) for i in folds]
        self.held_out_folds = [
            WeightedRows(search_set.rows, search_set.held_out_counts[:, i], workers) for i in folds
        ]
        self.held_out_counts = np.concatenate([fold.counts for fold in self.held_out_folds])
        row_count = min(int(full_set.counts.sum()), MAX_STRUCTURE_ROWS)
        self.family_score = _build_family_score(row_count, options.method != "auto")

    @property
    def used_cost_ns(self) -> float:
        return sum(fold.used_cost_ns for fold in [*self.training_folds, *self.held_out_folds])

    def find_best_model(self, sizes: Sequence[int], may_average: bool) -> FittedModel:
        """Return mixtures of a size from the ascending `sizes`: one, or several if `may_average`.

        If there is only one size, that is the number of circuits in the model.
        """
        best = self._search_sizes(sizes)
        mixtures, score = [self._refit_on_all_rows(best, 0)], best.score
        if may_average and len(sizes) > 1:
            mixtures, score = self._add_mixtures(mixtures[0], best, sizes[-1])
        has_parents = best.mixtures[0].has_parents
        network_method = "junction-tree" if self.options.method == "auto" else "chow-liu"
        learned = {
            "method": network_method if has_parents or self.options.method == "chow-liu" else "mixture",
            "smoothing": best.smoothing.conditional if has_parents else best.smoothing.marginal,
            "rounds": best.iteration_count,
            "validation": score,
            "mixtures": len(mixtures),
        }
        return FittedModel(mixtures, np.full(len(mixtures), -math.log(len(mixtures))), learned)

    def _add_mixtures(
        self, first: FittedMixture, best: _EmRun, max_size: int
    ) -> tuple[list[FittedMixture], float]:
        """Return `first`, the refit of `best`, and further mixtures that improve the average, and its score.

        Averaging reduces the variance by which a larger mixture loses alone, so a rejection doubles the size.
        """
        mixtures, size, rejected_count = [first], len(first.components), 0
        max_circuit_count = MAX_AVERAGED_ELEMENTS * size // first.build_psdd().elements
        log_likelihood_sums, score = best.log_likelihoods, best.score
        workers = self.workers.restrict_progress_range(SIZE_SEARCH_END_PROGRESS, 1)
        while (
            len(mixtures) < MAX_MIXTURES
            and rejected_count < MAX_REJECTED_MIXTURES
            and size + sum(len(mixture.components) for mixture in mixtures) <= max_circuit_count
            and self.used_cost_ns < SEARCH_BUDGET_NS
        ):
            workers.report_progress(len(mixtures) / MAX_MIXTURES)
            run = self._run_em(size, best.smoothing)
            new_sums = np.logaddexp(log_likelihood_sums, run.log_likelihoods)
            new_score = self._average_rows(new_sums) - math.log(len(mixtures) + 1)
            if _has_gain(new_score, score, MIN_GROWTH_GAIN):
                mixtures.append(self._refit_on_all_rows(run, len(mixtures) % len(run.mixtures)))
                log_likelihood_sums, score = new_sums, new_score
            else:
                size, rejected_count = min(2 * size, max_size), rejected_count + 1
        return mixtures, score

    def _search_sizes(self, sizes: Sequence[int]) -> _EmRun:
        initial_smoothing = self.options.smoothing or INITIAL_SMOOTHING
        best = latest = self._run_em(sizes[0], Smoothing(initial_smoothing, initial_smoothing))
        # The prior of a single component is not that of several, so its strength does not carry over.
        latest = latest._replace(smoothing=latest.smoothing._replace(marginal=initial_smoothing))
        sizes_without_gain = 0
        for index, size in enumerate(sizes[1:], 1):
            self.workers.report_progress(SIZE_SEARCH_END_PROGRESS * sum(sizes[:index]) / sum(sizes))
            if sizes_without_gain == MAX_SIZES_WITHOUT_GAIN or self.used_cost_ns > SEARCH_BUDGET_NS:
                break
            latest = self._run_em(size, latest.smoothing)
            if _has_gain(latest.score, best.score, MIN_GROWTH_GAIN):
                best, sizes_without_gain = latest, 0
            else:
                sizes_without_gain += 1
        return best

    def _run_em(self, size: int, smoothing: Smoothing) -> _EmRun:
        """Return the best round of EM on all folds in lockstep, from random mixtures of `size` components.

        The first iterations have independent variables, because parents would absorb the dependencies by
        which EM finds the clusters.
        """
        if self.options.smoothing is None and size > 1:
            smoothing = smoothing._replace(marginal=min(smoothing.marginal, MAX_INITIAL_MARGINAL_SMOOTHING))
        mixtures: Sequence[NetworkMixture] = [
            fold.initialize_mixture(size, self.rng) for fold in self.training_folds
        ]
        iteration_count = ITERATIONS_PER_ROUND + 1 if size > 1 else 0
        for _ in range(iteration_count):
            mixtures = self._iterate_folds(mixtures, smoothing, None)
        should_grow = self.all_rows.rows.shape[1] <= MAX_TREE_VARIABLES
        best = None
        rounds_without_gain = 0
        for _ in range(MAX_ROUNDS if size > 1 else 1):
            mixtures = self._iterate_folds(mixtures, smoothing, self.family_score if should_grow else None)
            run = self._search_smoothing(self._score_folds(mixtures, smoothing))
            if should_grow and self.options.method == "auto":
                simpler_run = self._score_folds(
                    [mixture.remove_parents() for mixture in mixtures], run.smoothing
                )
                if not _has_gain(run.score, simpler_run.score, MIN_GROWTH_GAIN):
                    run, should_grow = simpler_run, False
            mixtures, smoothing = run.mixtures, run.smoothing
            has_gain = best is None or _has_gain(run.score, best.score, MIN_ROUND_GAIN)
            rounds_without_gain = 0 if has_gain else rounds_without_gain + 1
            if best is None or run.score > best.score:
                best = run._replace(iteration_count=iteration_count + 1)
            is_over_budget = self.used_cost_ns > 2 * SEARCH_BUDGET_NS
            if size == 1 or rounds_without_gain == MAX_ROUNDS_WITHOUT_GAIN or is_over_budget:
                break
            for _ in range(ITERATIONS_PER_ROUND - 1):
                mixtures = self._iterate_folds(mixtures, smoothing, None)
            iteration_count += ITERATIONS_PER_ROUND
        assert best is not None
        return best

    def _iterate_folds(
        self, mixtures: Sequence[NetworkMixture], smoothing: Smoothing, family_score: FamilyScore | None
    ) -> list[NetworkMixture]:
        pairs = zip(self.training_folds, mixtures, strict=True)
        return [fold.run_em_iteration(mixture, smoothing, family_score, self.rng) for fold, mixture in pairs]

    def _average_rows(self, log_likelihoods: FloatArray) -> float:
        return float(np.average(log_likelihoods, weights=self.held_out_counts))

    def _score_folds(self, mixtures: Sequence[NetworkMixture], smoothing: Smoothing) -> _EmRun:
        pairs = zip(self.held_out_folds, mixtures, strict=True)
        log_likelihoods = np.concatenate(
            [fold.compute_log_likelihoods(mixture, smoothing) for fold, mixture in pairs]
        )
        return _EmRun(self._average_rows(log_likelihoods), log_likelihoods, mixtures, smoothing, 0)

    def _search_smoothing(self, best: _EmRun) -> _EmRun:
        """Return `best` after hill climbing on each strength of its smoothing, unless the options fix it."""
        if self.options.smoothing is not None:
            return best
        for factors in (1, 2), (1, 0.5), (2, 1), (0.5, 1):
            while True:
                smoothing = Smoothing(
                    best.smoothing.marginal * factors[0], best.smoothing.conditional * factors[1]
                )
                if not SMOOTHING_GRID[0] <= min(smoothing) <= max(smoothing) <= SMOOTHING_GRID[-1]:
                    break
                run = self._score_folds(best.mixtures, smoothing)
                if not _has_gain(run.score, best.score, MIN_SMOOTHING_GAIN):
                    break
                best = run
        return best

    def _refit_on_all_rows(self, run: _EmRun, fold: int) -> FittedMixture:
        """Return the circuits of the mixture of `fold`, after further iterations on all rows."""
        mixture = run.mixtures[fold]
        family_score = self.family_score if mixture.has_parents or self.options.method == "chow-liu" else None
        for _ in range(self.refit_round_count):
            mixture = self.all_rows.run_em_iteration(mixture, run.smoothing, family_score, self.rng)
            mixture = self.all_rows.run_em_iteration(mixture, run.smoothing, None, self.rng)
        return mixture.build_circuits(run.smoothing)
