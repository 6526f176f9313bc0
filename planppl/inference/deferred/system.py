"""Assembles the operations that each visit of a recording logs into one system of equations."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planppl.inference.deferred.equations import EquationGraph
from planppl.inference.density.recording import RecordedStep, Recording
from planppl.ir.dataflow import IrValue
from planppl.ir.prng import FloatArray
from planppl.routines.elimination_layout import OPERATION_FIELDS, QUERY_HEADER_WORDS, OperationKind

type IndexArray = NDArray[np.int64]
type TermArray = NDArray[np.int32]  # of variables or operands; the largest arrays have this type

OPERATION_TYPE = np.dtype([(name, np.int64) for name in OPERATION_FIELDS])
OBSERVATION_WORDS = 2  # the results of an observation

_OPERAND_FIELDS = ("constant", "variance", "mask")


class Operations(NamedTuple):
    """Holds a `table` of `OPERATION_TYPE`, and the variable and the operand of each term."""

    table: NDArray[np.void]
    term_variables: TermArray
    term_operands: TermArray

    def list_terms(self) -> tuple[IndexArray, IndexArray]:
        """Return the index in `table`, and the index among the terms, of each term of each operation."""
        counts = self.table["term_count"]
        owners = np.repeat(np.arange(len(counts)), counts)
        shifts = self.table["first_term"] - (np.cumsum(counts) - counts)
        return owners, np.arange(len(owners)) + shifts[owners]

    def list_variables(self) -> TermArray:
        """Return the distinct variables of the terms of all operations."""
        return np.unique(self.term_variables[self.list_terms()[1]])


class Covariance(NamedTuple):
    """Locates a matrix, and the variances and then the coefficients that its factorization gives."""

    entry_operands: TermArray  # of shape (size, size)
    first_operand: int
    answer_rows: list[int]  # of its uses, which each check that it is valid


class GaussianSystem(NamedTuple):
    """Holds every operation of a run, in order.

    The operands are the recording's `cells`, the `literals`, and the factorizations of the `covariances`.
    The results are `answer_count` words for the steps to read, and then those of the observations.
    """

    operations: Operations
    cells: IndexArray
    literals: FloatArray
    covariances: list[Covariance]
    operand_count: int
    variable_count: int
    answer_count: int
    weight_rows: IndexArray  # of the answers, for the log density of every observation or of none

    def find_literal_operand(self, literal: float) -> int:
        """Return the operand that is `literal`. There is always one for 0 and for 1."""
        return len(self.cells) + int(self.literals.searchsorted(literal))


class _StepTemplate:
    """Holds the operations of the visited `step`, with a column of `values` in place of each number."""

    def __init__(self, step: RecordedStep) -> None:
        graph = step.template.trace.graph
        assert isinstance(graph, EquationGraph)
        self.visit_indices = step.visit_indices
        nodes = step.template.trace.list_recorded_nodes()
        self._columns: dict[IrValue, int] = {node: column for column, node in enumerate(nodes)}
        operations = graph.operations
        term_counts = [len(operation.variable_ids) for operation in operations]
        self.table = np.zeros(len(operations), OPERATION_TYPE)
        self.table["term_count"] = term_counts
        self.table["first_term"] = [0, *accumulate(term_counts)][:-1]
        for name in "kind", "group_index":
            self.table[name] = [getattr(operation, name) for operation in operations]
        for name in "target", *_OPERAND_FIELDS:
            self.table[name] = self._find_columns(getattr(operation, name) for operation in operations)
        self.id_columns = self._find_columns(chain.from_iterable(item.variable_ids for item in operations))
        self.coefficient_columns = self._find_columns(
            chain.from_iterable(item.coefficients for item in operations)
        )
        self.covariances = [
            (first_operation, self._find_columns(chain.from_iterable(rows)).reshape(len(rows), -1))
            for first_operation, rows, _ in graph.covariances
        ]
        self.answer_columns = self._find_columns(covariance.answer_row for covariance in graph.covariances)
        literals = np.array(list(self._columns)[len(nodes) :], float)
        self.values = np.hstack([step.recorded_values.T, np.tile(literals, (len(self.visit_indices), 1))])
        self.is_operand = np.zeros(len(self._columns), bool)
        matrices = (columns for _, columns in self.covariances)
        for columns in self.coefficient_columns, *matrices, *(self.table[name] for name in _OPERAND_FIELDS):
            self.is_operand[columns] = True

    def _find_columns(self, values: Iterable[IrValue]) -> IndexArray:
        columns = self._columns
        return np.array([columns.setdefault(value, len(columns)) for value in values], np.int64)


def _number_operands(
    recording: Recording, templates: Sequence[_StepTemplate]
) -> tuple[IndexArray, FloatArray, list[TermArray]]:
    """Return the distinct cells and literals among the operands, and each template's operand indices."""
    references = [template.values[:, template.is_operand] for template in templates]
    distinct = np.unique(np.concatenate([[0.0, 1.0], *(block.ravel() for block in references)]))
    is_cell, cells = recording.resolve_tags(distinct)
    ranks = np.argsort(np.argsort(~is_cell, kind="stable"))
    operands = [np.zeros(template.values.shape, np.int32) for template in templates]
    for template, block, indices in zip(templates, references, operands, strict=True):
        indices[:, template.is_operand] = ranks[distinct.searchsorted(block)]
    return cells[is_cell].astype(np.int64), distinct[~is_cell], operands


def build_system(recording: Recording) -> GaussianSystem:
    """Return the system of `recording`, whose traces must have a `EquationGraph`."""
    templates = list(map(_StepTemplate, recording.steps))
    cells, literals, operands_by_step = _number_operands(recording, templates)
    operation_counts = np.zeros(sum(len(template.visit_indices) for template in templates), np.int64)
    for template in templates:
        operation_counts[template.visit_indices] = len(template.table)
    first_operations = np.cumsum(operation_counts) - operation_counts  # by visit

    table = np.zeros(operation_counts.sum(), OPERATION_TYPE)
    variable_blocks, operand_blocks = [], []
    matrices: list[tuple[int, TermArray, int]] = []
    term_count = 0
    for template, operands in zip(templates, operands_by_step, strict=True):
        visit_count, terms_per_visit = len(template.visit_indices), len(template.id_columns)
        starts = first_operations[template.visit_indices]
        block = np.tile(template.table, (visit_count, 1))
        block["first_term"] += term_count + terms_per_visit * np.arange(visit_count)[:, None]
        block["target"] = template.values[:, template.table["target"]]
        for name in _OPERAND_FIELDS:
            block[name] = operands[:, template.table[name]]
        table[starts[:, None] + np.arange(len(template.table))] = block
        variable_blocks.append(template.values[:, template.id_columns].astype(np.int32).ravel())
        operand_blocks.append(operands[:, template.coefficient_columns].ravel())
        term_count += visit_count * terms_per_visit
        answer_rows = template.values[:, template.answer_columns].astype(np.int64).T.tolist()
        for (first_operation, columns), rows in zip(template.covariances, answer_rows, strict=True):
            matrices += zip((starts + first_operation).tolist(), operands[:, columns], rows, strict=True)
    operations = Operations(table, np.concatenate(variable_blocks), np.concatenate(operand_blocks))

    covariances, operand_count = _link_covariances(operations, matrices, len(cells) + len(literals))
    kinds = table["kind"]
    is_query = np.isin(kinds, (OperationKind.QUERY_FILTERED, OperationKind.QUERY_SMOOTHED))
    observations = np.flatnonzero(kinds == OperationKind.OBSERVE)
    weight_rows = table["target"][observations]
    weight_rows = weight_rows[weight_rows >= 0]
    query_sizes = QUERY_HEADER_WORDS + table["group_index"][is_query]
    answer_count = int(query_sizes.sum()) + len(matrices) + len(weight_rows)
    table["target"][observations] = answer_count + OBSERVATION_WORDS * np.arange(len(observations))
    variable_count = int(np.count_nonzero(kinds == OperationKind.DEFINE))
    system = GaussianSystem(
        operations, cells, literals, covariances, operand_count, variable_count, answer_count, weight_rows
    )
    if any(step.template.record_references for step in recording.steps):
        _add_variance_floors(system, observations)
    return system


def _link_covariances(
    operations: Operations, matrices: Iterable[tuple[int, TermArray, int]], operand_count: int
) -> tuple[list[Covariance], int]:
    """Make the definitions from each index in `matrices` read the factorization of its entries' operands.

    Return the distinct matrices, and `operand_count` with their factorizations added.
    """
    covariances: dict[bytes, Covariance] = {}
    for first_operation, entry_operands, answer_row in matrices:
        size, key = len(entry_operands), entry_operands.tobytes()
        coefficient_count = size * (size - 1) // 2
        if key not in covariances:
            covariances[key] = Covariance(entry_operands, operand_count, [])
            operand_count += size + coefficient_count
        covariances[key].answer_rows.append(answer_row)
        indices = covariances[key].first_operand + np.arange(size + coefficient_count)
        operations.table["variance"][first_operation : first_operation + size] = indices[:size]
        first_term = operations.table["first_term"][first_operation]
        operations.term_operands[first_term : first_term + coefficient_count] = indices[size:]
    return list(covariances.values()), operand_count


def _add_variance_floors(system: GaussianSystem, observations: IndexArray) -> None:
    """Give a floor to the noiseless `observations`, except those of one variable with its own noise."""
    table, term_variables, _ = system.operations
    is_noiseless = table["variance"] == system.find_literal_operand(0.0)
    is_deterministic = np.zeros(system.variable_count, bool)
    is_deterministic[table["target"][is_noiseless & (table["kind"] == OperationKind.DEFINE)]] = True
    indices = observations[is_noiseless[observations] & (table["term_count"][observations] > 0)]
    term_counts: NDArray[np.int64] = table["term_count"][indices]
    first_terms: NDArray[np.int64] = table["first_term"][indices]
    first_variables: NDArray[np.int32] = term_variables[first_terms]
    is_sum = (term_counts > 1) | is_deterministic[first_variables]
    table["kind"][indices[is_sum]] = OperationKind.OBSERVE_WITH_FLOOR
