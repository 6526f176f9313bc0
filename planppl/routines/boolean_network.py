"""The inner loops of learning a Bayesian network over bits. They release the global interpreter lock.

`parents` has shape (variables, `MAX_PARENTS`), and the number of variables in it denotes no parent. A
variable's *family* is itself and its parents, and bit i of a family's *state* is the value of member i.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planppl.ir.prng import FloatArray
from planppl.routines import libraries
from planppl.routines.table_layouts import (
    FAMILY_STATE_COUNT,
    MAX_PARENTS,
    ROWS_PER_BLOCK,
    list_parent_subsets,
)

type ParentArray = NDArray[np.int64]


class RowBlocks:
    """Complete rows of bits, in blocks of shape (variables + 1, `ROWS_PER_BLOCK`) with one byte per bit."""

    def __init__(self, rows: NDArray[np.int8]) -> None:
        self.row_count, self.variable_count = rows.shape
        # The extra column of zeros is the value of an absent parent.
        padded_rows = np.pad(rows, [(0, -len(rows) % ROWS_PER_BLOCK), (0, 1)])
        blocks = padded_rows.reshape(-1, ROWS_PER_BLOCK, self.variable_count + 1)
        self.blocks = np.ascontiguousarray(blocks.transpose(0, 2, 1))

    def score_rows(self, parents: ParentArray, log_conditionals: FloatArray) -> FloatArray:
        """Return each row's sum over the variables of `log_conditionals`[variable, family state]."""
        if not libraries.HAS_NATIVE_BACKEND:
            return np.asarray(log_conditionals.take(self._compute_table_indices(parents)).sum(axis=1))
        scores = np.empty(len(self.blocks) * ROWS_PER_BLOCK)
        self._run_pass("score_rows", parents, log_conditionals, scores)
        return scores[: self.row_count]

    def count_families(self, parents: ParentArray, row_weights: FloatArray) -> FloatArray:
        """Return the sum of the non-negative `row_weights` by variable and family state."""
        counts = np.zeros((self.variable_count, FAMILY_STATE_COUNT))
        if libraries.HAS_NATIVE_BACKEND:
            padded_weights = np.append(row_weights, np.zeros(-self.row_count % ROWS_PER_BLOCK))
            self._run_pass("count_families", parents, padded_weights, counts)
        else:
            indices = self._compute_table_indices(parents).ravel()
            counts.flat = np.bincount(indices, row_weights.repeat(self.variable_count), counts.size)
        return counts

    def _run_pass(self, symbol: str, parents: ParentArray, source: FloatArray, target: FloatArray) -> None:
        states = np.empty(self.variable_count * ROWS_PER_BLOCK, np.int8)  # scratch memory
        arguments = self.blocks, len(self.blocks), self.variable_count, parents, states, source, target
        libraries.call_function(libraries.BOOLEAN_NETWORK, symbol, *arguments)

    def _compute_table_indices(self, parents: ParentArray) -> NDArray[np.int64]:
        """Return the flat index of [variable, family state] for each row and variable."""
        rows = self.blocks.transpose(0, 2, 1).reshape(-1, self.variable_count + 1)[: self.row_count]
        indices: NDArray[np.int64] = rows[:, :-1] + FAMILY_STATE_COUNT * np.arange(self.variable_count)
        for index in range(MAX_PARENTS):
            indices += rows[:, parents[:, index]] << (index + 1)
        return indices


class FamilyScore(NamedTuple):
    """A decomposable score of a network's structure, as tables that are indexed by a number of rows.

    A state of the parents with t true and f false rows scores `value_scores`[t] + `value_scores`[f] -
    `total_scores`[t + f]. A variable with k parents also pays `penalties`[k - 1].
    """

    value_scores: FloatArray
    total_scores: FloatArray
    penalties: FloatArray  # (`MAX_PARENTS`,)


def grow_network(rows: NDArray[np.int8], score: FamilyScore, first_variable: int) -> ParentArray:
    """Return the parents of a network for `rows` whose treewidth is at most `MAX_PARENTS`.

    As in Prim's algorithm, the variable with the highest gain in `score` is inserted next. Its first parent
    is any inserted variable, and its other parents are among that one's parents.
    """
    row_count, variable_count = rows.shape
    parents = np.full((variable_count, MAX_PARENTS), variable_count, np.int64)
    if not libraries.HAS_NATIVE_BACKEND:
        _grow_network_with_numpy(rows, score, first_variable, parents)
        return parents
    word_count = -(-row_count // 64)
    column_bits = np.zeros((variable_count + 1, 64 * word_count), np.int8)
    column_bits[:-1, :row_count] = rows.T
    column_bits[-1, :row_count] = 1  # the set of all rows
    columns = np.packbits(column_bits, axis=1)
    scratch = np.empty(word_count * FAMILY_STATE_COUNT, np.int64), np.empty(2 * variable_count)
    arguments = columns, word_count, variable_count, first_variable, *score, parents, *scratch
    libraries.call_function(libraries.BOOLEAN_NETWORK, "grow_network", *arguments)
    return parents


def _grow_network_with_numpy(
    rows: NDArray[np.int8], score: FamilyScore, newest: int, parents: ParentArray
) -> None:
    """Store in `parents` the result of `grow_network`, starting from the variable `newest`."""
    variable_count = rows.shape[1]

    def score_parents(members: list[int]) -> FloatArray:
        contexts = rows[:, members] @ 2 ** np.arange(len(members))
        scores = np.zeros(variable_count)
        for context in range(1 << len(members)):
            context_rows = rows[contexts == context]
            total, true_counts = len(context_rows), context_rows.sum(axis=0)
            value_terms = score.value_scores[true_counts] + score.value_scores[total - true_counts]
            scores += value_terms - score.total_scores[total]
        return scores

    base_scores, gains = score_parents([]), np.zeros(variable_count)
    for _ in range(variable_count - 1):
        gains[newest] = -1.0
        family = [newest, *(parent for parent in parents[newest].tolist() if parent < variable_count)]
        for subset in list_parent_subsets(len(family)):
            members = [family[index] for index in subset]
            new_gains = score_parents(members) - base_scores - score.penalties[len(subset) - 1]
            is_better = (gains >= 0) & (new_gains > gains)
            gains[is_better] = new_gains[is_better]
            parents[is_better] = members + [variable_count] * (MAX_PARENTS - len(members))
        newest = int(gains.argmax())
