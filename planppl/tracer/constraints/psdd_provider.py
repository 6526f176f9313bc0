"""The construction of a run's PSDDs. A cache builds each once, however often the program is traced."""

from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache
from pathlib import Path

import numpy as np

from planppl import psdd
from planppl.data.cell_kinds import MISSING_KIND, NUMBER_KIND
from planppl.data.stream_heap import StreamHeap
from planppl.ir.dataflow import IrNode, IrValue
from planppl.psdd import storage
from planppl.psdd.dimacs import read_circuit_source
from planppl.psdd.formats.bit_table import BitTable, read_bit_table, read_bit_table_from_heap
from planppl.psdd.formula import Formula
from planppl.psdd.tracing.interning import InternedPsdd
from planppl.tracer.core.errors import ProgramError
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.values import Cell, Value, View
from planppl.tracer.core.views import SliceView
from planppl.tracer.operations.sequences import get_item, get_items, get_length

# PSDDs that the process keeps. It trades memory against building or learning a circuit again.
MAX_CACHED_PSDDS = 16


@lru_cache(maxsize=MAX_CACHED_PSDDS)
def _get_cache_entry(key: Hashable) -> list[InternedPsdd]:
    """Return the list that holds the PSDD whose content is `key`. It is empty until that is built."""
    return []


def _get_or_build_psdd(key: Hashable, build_psdd: Callable[[], psdd.Psdd]) -> InternedPsdd:
    entry = _get_cache_entry(key)
    if not entry:
        entry.append(InternedPsdd.from_psdd(build_psdd()))
    return entry[0]


def get_known_value(trace: Trace, number: IrValue) -> float:
    """Return the value of the uniform `number`. Unless it is a literal, the step becomes single-use."""
    if not isinstance(number, IrNode):
        return number
    if not number.is_uniform:
        raise ProgramError("a PSDD cannot be built from random values", "type-error")
    trace.is_single_use = True
    return trace.host.decide_value(number, ())


def _get_known_integer(trace: Trace, number: IrValue) -> int:
    return int(get_known_value(trace, number))


def _resolve_path(trace: Trace, path: str) -> Path:
    """Return `path` relative to the directory of the module that contains the running instruction."""
    source = trace.bytecode.spans[trace.span_index].source
    module = next(module for module in trace.bytecode.program.modules if module.source == source)
    return module.directory / path


def _find_row_cell_indices(trace: Trace, rows: Value) -> range | None:
    """Return the cell index of each of `rows`, or None unless it is data or a slice of data."""
    if isinstance(rows, Cell):
        # The value of a sequence's cell is the index of its first item, and its kind is its length.
        first_index, row_count = (_get_known_integer(trace, number) for number in (rows.value, rows.kind))
        return range(first_index, first_index + row_count)
    if isinstance(rows, SliceView) and isinstance(source := rows.components[3], Cell):
        row_count, start, step = (_get_known_integer(trace, number) for number in rows.components[:3])
        first_index = _get_known_integer(trace, source.value) + start
        return range(first_index, first_index + row_count * step, step)
    return None


def _read_items(trace: Trace, sequence: Value) -> list[Value]:
    """Return the items of `sequence`, without adding a guard on a length that comes from the data."""
    if isinstance(sequence, (Cell, View)):
        length = _get_known_integer(trace, get_length(trace, sequence))
        return [get_item(trace, sequence, index) for index in range(length)]
    return get_items(trace, sequence)


def _read_bit(trace: Trace, item: Value) -> float | str | None:
    """Return the number in `item`, None if it is missing, or a placeholder that `read_bit_table` rejects."""
    if item is None:
        return None
    if isinstance(item, Cell):
        kind = get_known_value(trace, item.kind)
        if kind == NUMBER_KIND:
            return get_known_value(trace, item.value)
        return None if kind == MISSING_KIND else "<not a number>"
    return get_known_value(trace, trace.force_value(item, "a row to learn from"))


class ConcretePsddProvider:
    """The `PsddProvider` of a host that has data. That protocol documents the public methods.

    `trace_constraint` returns the formula of a constraint function. `cells` holds the data, if there is any.
    """

    def __init__(
        self, trace_constraint: Callable[[Trace, Value, int], Formula], cells: StreamHeap | None = None
    ) -> None:
        self._trace_constraint = trace_constraint
        self._cells = cells

    def build_uniform(self, trace: Trace, width: IrValue, constraint: Value) -> InternedPsdd:
        bit_count = _get_known_integer(trace, width)
        constraint_key, resolved_constraint = self._resolve_constraint(trace, constraint, bit_count)
        assert resolved_constraint is not None
        return _get_or_build_psdd(
            (constraint_key, bit_count), lambda: psdd.uniform(resolved_constraint, bit_count)
        )

    def load_file(self, trace: Trace, path: str) -> InternedPsdd:
        source = read_circuit_source(_resolve_path(trace, path))
        return _get_or_build_psdd(source, lambda: storage.parse_psdd(source))

    def learn_from_rows(
        self, trace: Trace, rows: Value, constraint: Value, options: Mapping[str, Value]
    ) -> InternedPsdd:
        table = self._read_rows(trace, rows)
        constraint_key, resolved_constraint = self._resolve_constraint(trace, constraint, table.bits.shape[1])
        table_key = (table.bits.shape, table.bits.tobytes(), table.column_names)
        key = (table_key, constraint_key, tuple(options.items()))
        learn_psdd: Callable[..., psdd.Psdd] = psdd.learn  # which validates `options` at run time
        return _get_or_build_psdd(key, lambda: learn_psdd(table, resolved_constraint, **options))

    def _resolve_constraint(
        self, trace: Trace, constraint: Value, bit_count: int
    ) -> tuple[Hashable, Formula | Path | None]:
        """Return a cache key for the content of `constraint`, and its formula or its file."""
        if constraint is None:
            return None, None
        if isinstance(constraint, str):
            path = _resolve_path(trace, constraint)
            return read_circuit_source(path), path
        formula = self._trace_constraint(trace, constraint, bit_count)
        return formula.structural_key, formula

    def _read_rows(self, trace: Trace, rows: Value) -> BitTable:
        """Return the bits of `rows`, which is a path, data or a sequence of the program's."""
        if isinstance(rows, str):
            return read_bit_table(_resolve_path(trace, rows))
        cell_indices = _find_row_cell_indices(trace, rows)
        if cell_indices is not None and self._cells is not None:
            return read_bit_table_from_heap(self._cells, np.array(cell_indices, np.intp))
        return read_bit_table(
            [[_read_bit(trace, item) for item in _read_items(trace, row)] for row in _read_items(trace, rows)]
        )
