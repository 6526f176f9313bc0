"""The product of a literal matrix and a uniform vector, as one call that keeps a step small to compile."""

from collections.abc import Sequence
from functools import cached_property, lru_cache

lazy import numpy as np

from planppl.ir.dataflow import IrNode, IrValue
lazy from planppl.codegen.abi import VECTOR_WIDTH
lazy from planppl.ir.prng import FloatArray
lazy from planppl.routines import libraries

type MatrixRows = tuple[tuple[float, ...], ...]


class _MatrixProductRoutine:
    """Implement `Routine` for the matrix `rows`. `matrix_product_native` describes its table."""

    def __init__(self, rows: MatrixRows) -> None:
        self.rows = rows
        self.cost = len(rows) * len(rows[0]) // 4

    @cached_property
    def table(self) -> FloatArray:
        """Return the address, the dimensions and the entries of the matrix."""
        address = libraries.load_function(libraries.MATRIX_PRODUCT, "multiply_matrix_vector")
        padded = np.pad(self.rows, [(0, -len(self.rows) % VECTOR_WIDTH), (0, 0)])
        column_count = padded.shape[1]
        blocks = padded.reshape(-1, VECTOR_WIDTH, column_count).transpose(0, 2, 1)
        header = np.array([address, len(self.rows), column_count], np.int64)
        return np.concatenate([header.view(float), blocks.ravel()])

    def __call__(self, arguments: FloatArray) -> FloatArray:
        return np.matmul(self.rows, arguments[: len(self.rows[0])])


# Equal matrices share a routine, and therefore a table and their `CALL` nodes.
_intern_routine = lru_cache(maxsize=64)(_MatrixProductRoutine)


def multiply_matrix_vector(rows: MatrixRows, vector: Sequence[IrValue]) -> list[IrValue]:
    """Return `rows @ vector`, for up to `MAX_MATRIX_ROWS` rows and a uniform `vector` that has a node."""
    builder = next(entry.builder for entry in vector if isinstance(entry, IrNode))
    padding = [0.0] * (len(rows) - len(vector))  # each result needs a cell
    get_results = builder.call_routine(_intern_routine(rows), [*vector, *padding])
    return get_results(range(len(rows)))
