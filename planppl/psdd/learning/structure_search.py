"""The learners that generate circuit structures, rank them on held-out rows, and mix the best by EM.

A structure is a circuit whose parameters are not yet fitted. Each one here has the constraint as its support.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import cycle, islice
from random import Random
from typing import NamedTuple

import numpy as np

from planppl.diagnostics import Error
from planppl.psdd.circuits import algebra
from planppl.psdd.circuits.circuit import Circuit, FloatArray
from planppl.psdd.constraints.compilation import CompiledConstraint, Constraint
from planppl.psdd.learning import fitting
from planppl.psdd.learning.chow_liu import ChowLiuTree
from planppl.psdd.learning.fitted_model import FittedModel, check_model_size
from planppl.psdd.learning.mixture_search import (
    MAX_SIZES_WITHOUT_GAIN,
    MIN_MIXTURE_GAIN_NATS,
    EmResult,
    MixtureSearch,
)
from planppl.psdd.learning.options import LearningOptions
from planppl.psdd.learning.smoothing_priors import compute_prior_theta, fit_literal_log_odds
from planppl.psdd.learning.strudel import StrudelGrowth
from planppl.psdd.learning.training_set import SMOOTHING_GRID, TrainingSet
from planppl.psdd.learning.variable_orders import generate_reordered_circuits
from planppl.psdd.learning.worker_pool import WorkerPool

# These trade learning time and model size against held-out likelihood.
CANDIDATE_STRUCTURE_COUNT = 48  # structures from which a mixture's components are selected
MAX_CANDIDATE_ELEMENTS = 1_000_000  # in all candidate structures together
CANDIDATE_TREE_COUNT = 8  # Chow-Liu trees among the candidates of the method "auto"
MAX_TREE_GROWTH_FACTOR = 4  # a candidate tree's element limit, as a multiple of the BDD-shaped circuit's size
MIN_TREE_ELEMENT_LIMIT = 30_000  # the lower bound of that limit
MIXTURE_SPLIT_COUNTS = (0, 16, 64, 256, 1024)  # those that MixStrudel compares, below that of one circuit

MAX_STORED_FLOW_CELLS = 80_000_000  # rows * variables * components whose flows a search stores; bounds memory

CANDIDATES_END_PROGRESS = 0.3  # the fraction of the progress bar


class ResolvedConstraint(NamedTuple):
    """A satisfiable constraint in each form that the learners use."""

    source: Constraint
    compiled: CompiledConstraint
    uniform_circuit: Circuit

    @property
    def is_tautology(self) -> bool:
        return self.compiled.root.valid()


class _ScoredStructure(NamedTuple):
    """A candidate structure, with its best held-out log-likelihood as a single circuit."""

    score: float
    structure: Circuit
    prior_theta: FloatArray  # (elements, folds + 1)


class StructureSearch:
    """The structures for `training_set` under `constraint`, and the searches over their mixtures."""

    def __init__(
        self,
        training_set: TrainingSet,
        constraint: ResolvedConstraint,
        options: LearningOptions,
        rng: np.random.Generator,
        workers: WorkerPool,
    ) -> None:
        self.training_set = training_set
        self.constraint = constraint
        self.options = options
        self.rng = rng
        self.candidate_workers = workers.restrict_progress_range(0, CANDIDATES_END_PROGRESS)
        self.search_workers = workers.restrict_progress_range(CANDIDATES_END_PROGRESS, 1)
        uniform_size = constraint.uniform_circuit.element_count
        self.max_candidate_tree_elements = max(MAX_TREE_GROWTH_FACTOR * uniform_size, MIN_TREE_ELEMENT_LIMIT)

    def find_best_mixture(self, sizes: Sequence[int]) -> FittedModel:
        """Return the best mixture of different structures, with its size from the ascending `sizes`."""
        search_set = self.training_set.subsample_for_search(self.rng, MAX_STORED_FLOW_CELLS // sizes[0])
        sizes = [
            size for size in sizes if size == sizes[0] or size * search_set.rows.size <= MAX_STORED_FLOW_CELLS
        ]
        if self.options.method == "chow-liu":
            method, structures = "chow-liu", islice(self.generate_tree_structures(), sizes[-1])
        else:
            method, structures = (
                "mixture",
                islice(self._generate_candidates(search_set), max(CANDIDATE_STRUCTURE_COUNT, sizes[-1])),
            )
        components = self._select_components(structures, search_set, sizes)
        search = MixtureSearch(search_set, self.rng, self.search_workers)
        sizes = [size for size in sizes if size <= len(components)]
        best = search.find_best_mixture(components, sizes, self.options.smoothing)
        return self._build_model(search, best, {"method": method})

    def find_best_strudel_mixture(self, size: int) -> FittedModel:
        """Return the mixture of `size` circuits that share the Strudel structure that suits them best."""
        search_set = self.training_set.subsample_for_search(self.rng).select_fold(0)
        growth, max_split_count = self._grow_strudel(search_set, self.candidate_workers)
        split_counts = [count for count in MIXTURE_SPLIT_COUNTS if size > 1 and count < max_split_count]
        split_counts.append(max_split_count)
        log_odds = fit_literal_log_odds(self.constraint.uniform_circuit, search_set)
        search = MixtureSearch(search_set, self.rng, self.search_workers)
        best, best_index = None, 0
        for index, split_count in enumerate(split_counts):
            if index > best_index + MAX_SIZES_WITHOUT_GAIN or search.is_over_budget:
                break
            structure = growth.build_structure(split_count)
            if best is not None and size * structure.element_count > MAX_CANDIDATE_ELEMENTS:
                break
            check_model_size(size * structure.element_count)
            self.search_workers.report_progress(index / len(split_counts))
            prior_theta = compute_prior_theta(structure, log_odds)
            component = fitting.FixedStructureComponent(structure, search_set.rows, prior_theta)
            result = search.find_best_mixture([component] * size, [size], self.options.smoothing)
            if best is None or result.validation_score > best.validation_score + MIN_MIXTURE_GAIN_NATS:
                best, best_index = result, index
        assert best is not None
        return self._build_model(search, best, {"method": "strudel", "splits": split_counts[best_index]})

    def generate_bdd_structures(self) -> Iterator[Circuit]:
        """Yield circuits with the shape of the constraint's BDD, in distinct variable orders."""
        constraint = self.constraint
        return generate_reordered_circuits(constraint.source, constraint.compiled, Random(self.options.seed))

    def generate_tree_structures(self) -> Iterator[Circuit]:
        """Yield the constrained Chow-Liu tree of the rows, and then those of Bayesian bootstrap samples."""
        row_weights = self.training_set.counts
        while True:
            tree = ChowLiuTree.fit_to_rows(self.training_set.rows, row_weights)
            yield self._constrain_tree(tree, MAX_CANDIDATE_ELEMENTS)
            row_weights = self.rng.gamma(self.training_set.counts)

    def generate_strudel_structures(self) -> Iterator[Circuit]:
        """Yield Strudel structures, each of which holds out another random fifth of the rows."""
        silent_workers = self.candidate_workers.discard_progress()
        while True:
            search_set = self.training_set.reassign_folds(self.rng).subsample_for_search(self.rng)
            growth, split_count = self._grow_strudel(search_set.select_fold(0), silent_workers)
            yield growth.build_structure(split_count)

    def _build_model(
        self, search: MixtureSearch, result: EmResult, learned: dict[str, object]
    ) -> FittedModel:
        learned |= {
            "smoothing": result.smoothing,
            "rounds": result.iteration_count,
            "validation": result.validation_score,
        }
        return FittedModel([search.refit_on_all_rows(result, self.training_set)], np.zeros(1), learned)

    def _generate_candidates(self, search_set: TrainingSet) -> Iterator[Circuit]:
        """Yield the candidate structures of a mixture.

        The method "auto" starts with Chow-Liu trees, until one is too large, because they capture
        dependencies that the constraint does not imply.
        """
        if self.options.method == "auto":
            row_counts = search_set.training_counts[:, 0]
            with suppress(Error):
                for index in range(CANDIDATE_TREE_COUNT):
                    row_weights = self.rng.gamma(row_counts) if index else row_counts
                    tree = ChowLiuTree.fit_to_rows(search_set.rows, row_weights)
                    yield self._constrain_tree(tree, self.max_candidate_tree_elements)
        yield from self.generate_bdd_structures()

    def _constrain_tree(self, tree: ChowLiuTree, max_elements: int) -> Circuit:
        """Return the structure of `tree`, conjoined with the constraint within `max_elements`."""
        conjunction = algebra.conjoin_circuit(tree.build_structure(), *self.constraint.compiled, max_elements)
        assert conjunction is not None  # the tree has full support, and the constraint is satisfiable
        return conjunction[0]

    def _grow_strudel(self, search_set: TrainingSet, workers: WorkerPool) -> tuple[StrudelGrowth, int]:
        """Return the growth from a Chow-Liu tree, and its best number of splits.

        Under a constraint, it starts from the BDD-shaped circuit if the tree is too large or scores lower.
        """
        tree = ChowLiuTree.fit_to_rows(
            search_set.rows, search_set.training_counts[:, 0]
        ).move_root_to_center()
        if self.constraint.is_tautology:
            start = tree.build_structure()
        else:
            starts = [self.constraint.uniform_circuit]
            with suppress(Error):
                starts.insert(0, self._constrain_tree(tree, self.max_candidate_tree_elements))
            start = self._rank_structures(starts, search_set, workers.discard_progress())[0].structure
        growth = StrudelGrowth(start, search_set, self.options.smoothing)
        return growth, growth.grow_circuit(self.options.splits, workers.report_progress)

    def _rank_structures(
        self, structures: Iterable[Circuit], search_set: TrainingSet, workers: WorkerPool
    ) -> list[_ScoredStructure]:
        """Return those of `structures` within `MAX_CANDIDATE_ELEMENTS`, with the best first."""
        log_odds = fit_literal_log_odds(self.constraint.uniform_circuit, search_set)

        def score_structure(structure: Circuit) -> _ScoredStructure:
            prior_theta = compute_prior_theta(structure, log_odds)
            row_weights = np.column_stack([search_set.held_out_counts, search_set.counts])
            flow_counts = fitting.compute_flow_counts(structure, search_set.rows, row_weights)
            held_out_flow_counts = flow_counts[:, :-1]
            training_flow_counts = flow_counts[:, -1:] - held_out_flow_counts
            score, _ = fitting.select_smoothing(
                structure, training_flow_counts, held_out_flow_counts, prior_theta[:, :-1], SMOOTHING_GRID
            )
            return _ScoredStructure(score, structure, prior_theta)

        futures = []
        element_count = 0
        for structure in structures:
            futures.append(workers.executor.submit(score_structure, structure))
            element_count += structure.element_count
            workers.report_progress(
                max(len(futures) / CANDIDATE_STRUCTURE_COUNT, element_count / MAX_CANDIDATE_ELEMENTS)
            )
            if element_count > MAX_CANDIDATE_ELEMENTS:
                break
        return sorted((future.result() for future in futures), key=lambda candidate: -candidate.score)

    def _select_components(
        self, structures: Iterable[Circuit], search_set: TrainingSet, sizes: Sequence[int]
    ) -> list[fitting.FixedStructureComponent]:
        """Return from `sizes[0]` to `sizes[-1]` components, made from the best of `structures`.

        They are smoothed toward independent bits. If there are too few structures, they repeat.
        """
        min_count, max_count = sizes[0], sizes[-1]

        def build_component(candidate: _ScoredStructure) -> fitting.FixedStructureComponent:
            return fitting.FixedStructureComponent(
                candidate.structure, search_set.rows, candidate.prior_theta
            )

        ranking = self._rank_structures(structures, search_set, self.candidate_workers)
        distinct_components = self.candidate_workers.map_items(build_component, ranking[:max_count])
        components = list(islice(cycle(distinct_components), max_count))
        cumulative_sizes = np.cumsum([component.structure.element_count for component in components])
        check_model_size(cumulative_sizes[min_count - 1])
        return [
            component
            for index, component in enumerate(components)
            if index < min_count or cumulative_sizes[index] <= MAX_CANDIDATE_ELEMENTS
        ]
