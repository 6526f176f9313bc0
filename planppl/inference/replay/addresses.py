"""The coordinates of guided draws, in matrices with a row for each address and a column for each chain."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planppl.ir.prng import FloatArray
from planppl.tracer.primitives.guided_sampling import RandomChoice

EMPTY_ROWS = np.zeros(0)


def pad_rows(matrix: FloatArray, row_count: int, fill_value: float) -> FloatArray:
    """Return `matrix`, extended with `fill_value` if it has fewer than `row_count` rows."""
    missing_count = row_count - len(matrix)
    if missing_count <= 0:
        return matrix
    return np.concatenate([matrix, np.full((missing_count, *matrix.shape[1:]), fill_value)])


class AddressTable:
    """Assigns a row to each address when it first occurs."""

    def __init__(self) -> None:
        self.choices: list[RandomChoice] = []  # by row, the draw that allocated it
        self.rows_by_path: dict[str, FloatArray] = {}  # by call path, the row of each iteration, or NaN
        self.optional_paths: set[str] = set()  # the call paths that an execution may skip

    def __len__(self) -> int:
        return len(self.choices)

    def get_or_allocate_rows(self, choice: RandomChoice, iterations: NDArray[np.intp]) -> NDArray[np.intp]:
        """Return the row of `choice` at each of `iterations`."""
        known_rows = self.rows_by_path.get(choice.call_path, EMPTY_ROWS)
        rows = self.rows_by_path[choice.call_path] = pad_rows(known_rows, int(iterations.max()) + 1, math.nan)
        if (is_new := np.isnan(rows[iterations])).any():
            new_iterations = np.unique(iterations[is_new])
            rows[new_iterations] = len(self) + np.arange(len(new_iterations))
            self.choices += [choice] * len(new_iterations)
        return rows[iterations].astype(np.intp)

    @property
    def is_discrete(self) -> NDArray[np.bool_]:
        """Return the mask of the rows whose distribution is discrete."""
        return np.array([choice.is_discrete for choice in self.choices], bool)

    @property
    def is_always_present(self) -> NDArray[np.bool_]:
        """Return the mask of the rows that no execution skips."""
        return np.array([choice.call_path not in self.optional_paths for choice in self.choices], bool)


class ChainStates(NamedTuple):
    """Holds one execution per chain. A skipped address has a NaN coordinate and a log-density of zero."""

    coordinates: FloatArray  # (addresses, chains)
    log_densities: FloatArray  # (addresses, chains), of each coordinate under its prior
    log_likelihoods: FloatArray  # (chains,)

    @property
    def chain_count(self) -> int:
        return len(self.log_likelihoods)

    def pad_to_rows(self, row_count: int) -> ChainStates:
        """Return these states with at least `row_count` addresses. The added ones count as skipped."""
        return ChainStates(
            pad_rows(self.coordinates, row_count, math.nan),
            pad_rows(self.log_densities, row_count, 0.0),
            self.log_likelihoods,
        )

    def select_chains(self, selector: slice | NDArray[np.integer | np.bool_]) -> ChainStates:
        """Return the chains that `selector` indexes."""
        return ChainStates(*(array[..., selector] for array in self))

    def select_evenly(self, count: int) -> ChainStates:
        """Return `count` evenly spaced chains, with repetition if there are fewer."""
        return self.select_chains(np.arange(count) * self.chain_count // max(count, 1))

    @staticmethod
    def concatenate_chains(groups: Sequence[ChainStates]) -> ChainStates:
        """Return the chains of all `groups`, in order."""
        row_count = max(len(group.coordinates) for group in groups)
        fields = zip(*(group.pad_to_rows(row_count) for group in groups), strict=True)
        return ChainStates(*(np.concatenate(arrays, axis=-1) for arrays in fields))
