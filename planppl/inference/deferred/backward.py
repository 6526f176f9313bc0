"""Builds the operations of the backward pass, from the distributions that the forward pass has stored."""

from itertools import batched

import numpy as np
from numpy.typing import NDArray

from planppl.inference.deferred.system import (
    OPERATION_TYPE,
    GaussianSystem,
    IndexArray,
    Operations,
    TermArray,
)
from planppl.routines.elimination_layout import STORED_HEADER_WORDS, OperationKind

# The terms of a query, beyond the size of the state, above which it is computed by partial sums.
MAX_EXTRA_TERMS = 16
TERMS_PER_PARTIAL_SUM = 8  # more keep more variables live, and fewer define more

type _Table = NDArray[np.void]


def find_group_ends(table: _Table) -> IndexArray:
    """Return the index of the last operation in the group of each operation of `table`."""
    starts_group = table["group_index"] == 0
    last_indices = np.flatnonzero(np.append(starts_group[1:], True))
    group_ends: IndexArray = last_indices[np.cumsum(starts_group) - 1]
    return group_ends


class BackwardBuilder:
    """Collects the operations of the pass over `system`, given each variable's position in the forward pass.

    They run from the last position to the first. At one position, they keep the order of the calls.
    """

    def __init__(self, system: GaussianSystem, positions: IndexArray) -> None:
        self.system = system
        self.variable_count = system.variable_count
        self._positions = positions
        self._tables: list[_Table] = []
        self._operation_positions: list[IndexArray] = []
        self._term_blocks: list[tuple[TermArray, TermArray]] = []
        self._term_count = 0

    def _add_terms(self, variables: TermArray, operands: TermArray) -> int:
        """Append terms, and return the index of the first."""
        self._term_blocks.append((variables, operands))
        self._term_count += len(variables)
        return self._term_count - len(variables)

    def add_definitions(self, variables: IndexArray, sizes: IndexArray, stored_variables: TermArray) -> None:
        """Define `variables` by their stored distributions, which have `sizes` and `stored_variables`."""
        first_operand, offsets = self.system.operand_count, np.cumsum(sizes) - sizes
        operands = np.arange(first_operand, first_operand + len(stored_variables), dtype=np.int32)
        first_term = self._add_terms(stored_variables, operands)
        table = np.zeros(len(variables), OPERATION_TYPE)
        table["kind"], table["target"] = OperationKind.DEFINE, variables
        table["constant"], table["variance"] = first_operand + offsets, first_operand + offsets + 1
        table["first_term"] = first_term + offsets + STORED_HEADER_WORDS
        table["term_count"] = sizes - STORED_HEADER_WORDS
        self._tables.append(table)
        self._operation_positions.append(self._positions[variables])

    def add_queries(self, queries: Operations, state_size: int) -> None:
        """Add each group of `queries` after the definition of the last of its variables."""
        table = queries.table.copy()
        owners, terms = queries.list_terms()
        variables, operands = queries.term_variables[terms], queries.term_operands[terms]
        offsets = np.cumsum(table["term_count"]) - table["term_count"]
        table["first_term"] = self._add_terms(variables, operands) + offsets
        for index in np.flatnonzero(table["term_count"] > state_size + MAX_EXTRA_TERMS):
            span = slice(offsets[index], offsets[index] + table["term_count"][index])
            table["first_term"][index] = self._add_partial_sums(variables[span], operands[span])
            table["term_count"][index] = 1
        group_ends = find_group_ends(table)
        group_positions = np.full(len(table), self.system.variable_count)
        np.minimum.at(group_positions, group_ends[owners], self._positions[variables])
        self._tables.append(table)
        self._operation_positions.append(group_positions[group_ends])

    def _add_partial_sums(self, variables: TermArray, operands: TermArray) -> int:
        """Define a chain of variables that add up some terms. Return the index of a term for the total."""
        zero, one = self.system.find_literal_operand(0.0), self.system.find_literal_operand(1.0)
        order = np.argsort(-self._positions[variables], kind="stable")
        chunks = list(map(list, batched(order.tolist(), TERMS_PER_PARTIAL_SUM, strict=False)))
        table = np.zeros(len(chunks), OPERATION_TYPE)
        table["kind"], table["constant"], table["variance"] = OperationKind.DEFINE, zero, zero
        table["target"] = self.variable_count + np.arange(len(chunks))
        for index, chunk in enumerate(chunks):
            # The term for the previous partial sum precedes those of this one.
            table["first_term"][index] = self._add_terms(variables[chunk], operands[chunk]) - (index > 0)
            table["term_count"][index] = len(chunk) + (index > 0)
            self._add_terms(np.array([self.variable_count], np.int32), np.array([one], np.int32))
            self.variable_count += 1
        self._tables.append(table)
        self._operation_positions.append(self._positions[variables[[chunk[-1] for chunk in chunks]]])
        return self._term_count - 1

    def build_operations(self) -> Operations:
        order = np.argsort(-np.concatenate(self._operation_positions), kind="stable")
        variables, operands = map(np.concatenate, zip(*self._term_blocks, strict=True))
        return Operations(np.concatenate(self._tables)[order], variables, operands)
