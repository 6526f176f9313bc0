"""The entry point of learning: it validates the rows and the constraint, and selects the method's learner."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from random import Random
from typing import Unpack

import numpy as np

from planppl.diagnostics import make_error
from planppl.psdd.circuits.circuit import MISSING_BIT, BitArray, Circuit
from planppl.psdd.circuits.flows import RowEvaluator
from planppl.psdd.constraints.compilation import Constraint, ConstraintLike, resolve_constraint
from planppl.psdd.formats.bit_table import BitTable, read_bit_table
from planppl.psdd.formula import MAX_VARIABLES
from planppl.psdd.learning.chow_liu import MAX_TREE_VARIABLES
from planppl.psdd.learning.ensembles import EnsembleLearner
from planppl.psdd.learning.fitted_model import FittedModel, check_model_size
from planppl.psdd.learning.network_search import NetworkSearch
from planppl.psdd.learning.options import LearningKeywords, LearningOptions
from planppl.psdd.learning.sample_psdd import EnsembleSampler
from planppl.psdd.learning.structure_search import ResolvedConstraint, StructureSearch
from planppl.psdd.learning.training_set import TrainingSet
from planppl.psdd.learning.worker_pool import ProgressCallback, WorkerPool, open_worker_pool
from planppl.psdd.model import Psdd
lazy from planppl.psdd.learning.missing_bits import learn_with_missing_bits

# These trade learning time and model size against held-out likelihood.
MIXTURE_SIZES = (1, 2, 4, 8, 16, 32)  # the numbers of components that a search compares
DEFAULT_CIRCUIT_COUNTS = frozendict({"sample": 30, "mixture": 8, "auto": 8})  # when there is no search

FITTING_END_PROGRESS = 0.95  # the fraction of the progress bar


def learn(
    rows: object,
    constraint: ConstraintLike | None = None,
    *,
    progress: ProgressCallback | None = None,
    **options: Unpack[LearningKeywords],
) -> Psdd:
    """Return a model learned from `rows`: a path, a list of rows of bits, an array or a data frame.

    A bit may be missing. Only the method "sample" may assign probability to a state that violates
    `constraint`. `progress` receives the completed fraction. `LearningOptions` documents `options`.
    """
    validated_options = LearningOptions.from_keywords(options)
    table = _remove_empty_rows(read_bit_table(rows))
    variable_count = table.bits.shape[1]
    if variable_count > MAX_VARIABLES:
        message = (
            f"a PSDD is limited to {MAX_VARIABLES:,} variables, but the rows have {variable_count:,} columns"
        )
        raise make_error("too-large", message, table.get_span(None))
    if constraint is None:
        source = Constraint(range(variable_count), lambda manager: manager.true)
    else:
        source = resolve_constraint(constraint, variable_count)
    compiled = source.compile_satisfiable_bdd()
    uniform_circuit = compiled.manager.build_uniform_circuit(compiled.root)
    _require_rows_in_support(table, uniform_circuit)

    rng = np.random.default_rng(validated_options.seed)
    resolved_constraint = ResolvedConstraint(source, compiled, uniform_circuit)
    learn_model = partial(_learn_from_complete_rows, resolved_constraint, validated_options, rng)
    with open_worker_pool(validated_options.worker_count, progress or (lambda fraction: None)) as workers:
        fitting_workers = workers.restrict_progress_range(0, FITTING_END_PROGRESS)
        if (table.bits == MISSING_BIT).any():
            model = learn_with_missing_bits(table.bits, uniform_circuit, learn_model, rng, fitting_workers)
        else:
            model = learn_model(table.bits, fitting_workers, True)
        workers.report_progress(1.0)
    return replace(model.build_psdd(), names=table.column_names)


def _remove_empty_rows(table: BitTable) -> BitTable:
    """Return `table` without the rows in which every bit is missing. Raise if no row remains."""
    is_empty = (table.bits == MISSING_BIT).all(axis=1)
    if is_empty.all():
        raise make_error("no-rows", "there are no rows to learn from", table.get_span(None))
    return table._replace(bits=table.bits[~is_empty], source_row_indices=np.flatnonzero(~is_empty))


def _require_rows_in_support(table: BitTable, circuit: Circuit) -> None:
    violating_rows = np.flatnonzero(RowEvaluator(table.bits).compute_log_likelihoods(circuit) == -np.inf)
    if len(violating_rows):
        description = "violates the constraint"
        if (table.bits[violating_rows[0]] == MISSING_BIT).any():
            description += " for all values of its missing bits"
        if len(violating_rows) > 1:
            description += f", as do {len(violating_rows) - 1:,} more"
        raise table.make_row_error("broken-constraint", int(violating_rows[0]), description)


def _learn_from_complete_rows(
    constraint: ResolvedConstraint,
    options: LearningOptions,
    rng: np.random.Generator,
    bits: BitArray,
    workers: WorkerPool,
    is_final: bool,
) -> FittedModel:
    """Return the model of `bits` by the method of `options`. Unless `is_final`, it may be a smaller one."""
    training_set = TrainingSet.from_bits(bits, rng)
    circuit_count = options.circuits or DEFAULT_CIRCUIT_COUNTS.get(options.method, 1)
    if options.method == "sample":
        sampler = EnsembleSampler(constraint.compiled, options, circuit_count, Random(options.seed))
        ensemble_learner = EnsembleLearner(sampler.sample_structures, circuit_count, training_set, options)
        model = ensemble_learner.learn_model("sample", rng, workers)
        return model._replace(
            learned={**model.learned, **sampler.get_settings()},
            has_shared_support=constraint.is_tautology or bool(options.exact),
        )

    uses_trees = options.method == "chow-liu" or (
        constraint.is_tautology and training_set.variable_count <= MAX_TREE_VARIABLES
    )
    check_model_size((options.circuits or 1) * constraint.uniform_circuit.element_count * (1 + uses_trees))
    search = StructureSearch(training_set, constraint, options, rng, workers)
    if options.weights is None and options.method != "bdd":
        if options.method == "strudel":
            return search.find_best_strudel_mixture(circuit_count)
        sizes = [circuit_count] if options.circuits or options.method == "chow-liu" else MIXTURE_SIZES
        if constraint.is_tautology:
            return NetworkSearch(training_set, options, rng, workers).find_best_model(sizes, is_final)
        return search.find_best_mixture(sizes)

    structures: Iterator[Circuit]
    if options.method == "bdd":
        method, structures = "bdd", cycle([constraint.uniform_circuit])
    elif options.method == "strudel":
        method, structures = "strudel", search.generate_strudel_structures()
    elif uses_trees:
        method, structures = "chow-liu", search.generate_tree_structures()
    else:
        method, structures = "mixture", cycle(search.generate_bdd_structures())
    ensemble_learner = EnsembleLearner(
        lambda: islice(structures, circuit_count), circuit_count, training_set, options
    )
    return ensemble_learner.learn_model(method, rng, workers)
