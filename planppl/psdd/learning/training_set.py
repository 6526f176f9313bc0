"""The training data as distinct rows, with their counts in each cross-validation fold."""

import math
from dataclasses import dataclass

import numpy as np

from planppl.psdd.circuits.circuit import BitArray, FloatArray
from planppl.psdd.formats.bit_table import find_unique_rows

FOLD_COUNT = 5  # each fold holds out a fifth of the rows
TARGET_HELD_OUT_ROWS = 3_000  # over the folds of a search; trades time against noise in validation scores
MAX_SEARCH_CELLS = 5_000_000  # rows * variables in the subsample that a search uses; bounds its time
MIN_SEARCH_ROWS = 500  # overrides `MAX_SEARCH_CELLS`
SMOOTHING_GRID = tuple(2.0**exponent for exponent in range(-4, 14))  # candidate pseudo-counts, in rows


@dataclass(frozen=True)
class TrainingSet:
    """Distinct complete rows and their multiplicities. Copies of one row may fall in different folds."""

    rows: BitArray  # (rows, variables)
    counts: FloatArray  # (rows,)
    held_out_counts: FloatArray  # (rows, folds): the number of copies of each row that a fold holds out

    @staticmethod
    def from_bits(bits: BitArray, rng: np.random.Generator) -> TrainingSet:
        """Return the rows of `bits`, assigned at random to `FOLD_COUNT` folds of equal size."""
        rows, row_indices = find_unique_rows(bits)
        fold_indices = rng.permutation(len(bits)) % FOLD_COUNT
        flat_counts = np.bincount(row_indices * FOLD_COUNT + fold_indices, minlength=len(rows) * FOLD_COUNT)
        held_out_counts = flat_counts.reshape(-1, FOLD_COUNT)
        return TrainingSet(rows, held_out_counts.sum(axis=1).astype(float), held_out_counts.astype(float))

    @property
    def variable_count(self) -> int:
        return int(self.rows.shape[1])

    @property
    def training_counts(self) -> FloatArray:
        """Return the number of copies of each row that a fold trains on, with shape (rows, folds)."""
        return self.counts[:, None] - self.held_out_counts

    def reassign_folds(self, rng: np.random.Generator) -> TrainingSet:
        """Return the same rows, in new random folds."""
        return TrainingSet.from_bits(self.rows.repeat(self.counts.astype(int), axis=0), rng)

    def select_fold(self, fold: int) -> TrainingSet:
        """Return the same rows, with `fold` as the only fold."""
        return TrainingSet(self.rows, self.counts, self.held_out_counts[:, [fold]])

    def subsample_for_search(self, rng: np.random.Generator, max_cells: int | None = None) -> TrainingSet:
        """Return distinct rows within `max_cells` and `MAX_SEARCH_CELLS`.

        They have only enough folds to reach `TARGET_HELD_OUT_ROWS`.
        """
        cell_count = min(max_cells or MAX_SEARCH_CELLS, MAX_SEARCH_CELLS)
        max_rows = max(cell_count // self.variable_count, MIN_SEARCH_ROWS)
        subset = self
        if len(self.rows) > max_rows:
            sampled_counts = rng.multivariate_hypergeometric(self.counts.astype(int), max_rows)
            subset = TrainingSet.from_bits(self.rows.repeat(sampled_counts, axis=0), rng)
        fold_count = math.ceil(TARGET_HELD_OUT_ROWS * FOLD_COUNT / subset.counts.sum())
        return TrainingSet(subset.rows, subset.counts, subset.held_out_counts[:, :fold_count])
