"""Finds the name and the data row of an observation.

The name is that of the observed column, or else the source text of the argument of `observe`.
"""

import ast
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planppl.bytecode.program import BytecodeProgram
from planppl.frontend import get_node_span
from planppl.inference.execution.inputs import InputTables
from planppl.ir.dataflow import IrNode, IrValue
from planppl.ir.prng import FloatArray
from planppl.tracer.core.prediction_records import Prediction

type NodeArrays = Mapping[IrNode, FloatArray]  # each has one entry, or one for each particle or execution
type ObservationSource = tuple[int, int | None]  # the span index of an `observe`, and any index in its vector


class ObservationKey(NamedTuple):
    """Identifies an observation among the particles that execute it at different points."""

    name: str
    row: int  # from 0, or -1
    cell_index: int  # 0 unless the observed value is a cell


def read_array(arrays: NodeArrays, value: IrValue) -> FloatArray:
    """Return the array of `value` if it is a node, and else an array of the one literal."""
    return arrays[value] if isinstance(value, IrNode) else np.array([value], float)


class ObservationNamer:
    """Names the observations of `bytecode`, whose cells must still be in the heap of `inputs`."""

    def __init__(self, bytecode: BytecodeProgram, inputs: InputTables) -> None:
        self._bytecode = bytecode
        self._inputs = inputs
        self._source_texts: dict[ObservationSource, str] = {}

    def group_by_name(
        self, prediction: Prediction, arrays: NodeArrays, count: int
    ) -> Iterator[tuple[str, NDArray[np.intp] | None]]:
        """Yield each name that `count` executions of `prediction` have, with their indices or None for all.

        An execution under a false mask has no name.
        """
        is_executed = np.broadcast_to(read_array(arrays, prediction.fields.is_executed) != 0, count)
        cell_indices = [
            np.broadcast_to(read_array(arrays, value), count) for value in prediction.cell_indices
        ] * prediction.is_cell
        location_ids = (
            self._inputs.cells.locate_cells(cell_indices[0])[0] if cell_indices else np.zeros(count)
        )
        keys = np.where(is_executed, location_ids, -1.0)
        for key in keys[:1] if keys.min() == keys.max() else np.unique(keys):
            indices = np.flatnonzero(keys == key)
            if key >= 0:
                name = self._get_name(
                    (prediction.span_index, prediction.item_index),
                    [int(array[indices[0]]) for array in cell_indices],
                )
                yield name, None if len(indices) == count else indices

    def find_rows(self, prediction: Prediction, arrays: NodeArrays, count: int) -> NDArray[np.int64]:
        """Return the row of `count` executions: the latest of their cells, or else the loop's iteration."""
        rows = np.full(count, -1, np.int64)
        for value in prediction.cell_indices:
            np.maximum(rows, self._inputs.cells.locate_cells(read_array(arrays, value))[1], out=rows)
        loop_indices = read_array(arrays, prediction.fields.loop_index).astype(np.int64)
        return np.where(rows < 0, loop_indices, rows)

    def identify_prediction(self, prediction: Prediction, arrays: NodeArrays) -> ObservationKey:
        """Return the key of one execution of `prediction`."""
        cell_indices = [int(read_array(arrays, value)[0]) for value in prediction.cell_indices]
        loop_index = int(read_array(arrays, prediction.fields.loop_index)[0])
        source = prediction.span_index, prediction.item_index
        return self.identify_observation(source, cell_indices, prediction.is_cell, loop_index)

    def identify_observation(
        self, source: ObservationSource, cell_indices: list[int], is_cell: bool, loop_index: int
    ) -> ObservationKey:
        """Return the key of one observation of `source`. The other parameters are as in `Prediction`."""
        row = max(map(self._inputs.cells.get_row_index, cell_indices), default=-1)
        name = self._get_name(source, cell_indices if is_cell else [])
        return ObservationKey(name, row if row >= 0 else loop_index, cell_indices[0] if is_cell else 0)

    def _get_name(self, source: ObservationSource, cell_indices: list[int]) -> str:
        """Return the name of `source`, given the indices of its own cell and of its vector's, if any."""
        match list(map(self._inputs.cells.get_column_name, cell_indices)):
            case [column, vector_column] if vector_column and column == vector_column:  # a list in one cell
                return f"{column}[{source[1]}]"
            case [column, *_] if column:
                return column
        if source not in self._source_texts:
            self._source_texts[source] = self._find_source_text(*source)
        return self._source_texts[source]

    def _find_source_text(self, span_index: int, item_index: int | None) -> str:
        """Return the text of the value that the call at `span_index` observes, or of its item."""
        span = self._bytecode.spans[span_index]
        module = next(module for module in self._bytecode.program.modules if module.source == span.source)
        argument = None
        for node in ast.walk(module.tree):
            if isinstance(node, ast.Call) and get_node_span(module.source, node) == span:
                keyword_values = [keyword.value for keyword in node.keywords if keyword.arg == "value"]
                argument = (keyword_values or node.args or [node])[-1]
        text = span.location if argument is None else ast.unparse(argument)
        if item_index is None:
            return text
        if isinstance(argument, ast.List | ast.Tuple) and item_index < len(argument.elts):
            return ast.unparse(argument.elts[item_index])
        return f"{text}[{item_index}]"
