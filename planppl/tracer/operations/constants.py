"""Reads values that all particles share as Python literals, for operations that the tracer performs."""

from collections.abc import Sequence
from functools import partial
from itertools import repeat

from planppl.data.cell_kinds import DATE_KIND, HAS_DATES, MISSING_KIND, NUMBER_KIND, TEXT_KIND
from planppl.ir.dataflow import IrNode, IrValue, equal, is_uniform, select, sort_topologically
from planppl.ir.operations import RANDOM_OPCODES
from planppl.symbolic.expressions import Expression
from planppl.tracer.core.detached_values import copy_value
from planppl.tracer.core.dict_keys import Key, is_literal_key
from planppl.tracer.core.errors import ProgramError
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.traversal import walk_values
from planppl.tracer.core.type_checks import describe_type, is_list
from planppl.tracer.core.values import SCALAR_TYPES, Cell, ListValue, Value, View
from planppl.tracer.operations.sequences import get_item, get_items, get_length

_NESTED_CELL_MESSAGE = "a key must be a string, a number or a tuple of those, got a sequence from the data"


def is_shared(trace: Trace, root: Value) -> bool:
    """Return whether `root` contains no symbolic variable and no number that may differ between particles."""
    for value in map(trace.graph.substitute_samples, walk_values([root])):
        numbers = (value.kind, value.value) if isinstance(value, Cell) else (value,)
        if isinstance(value, Expression) or any(
            isinstance(number, IrNode) and not number.is_uniform for number in numbers
        ):
            return False
    return True


def share_cells(trace: Trace, root: Value) -> Value:
    """Return `root` with uniform cells if all particles hold the same ones. The step is then single-use.

    Subpopulations store even the data that they share in varying slots.
    """
    cells = [
        value for value in walk_values([root]) if type(value) is Cell and not is_uniform(value.cell_index)
    ]
    indices = [cell.cell_index for cell in cells if cell.is_direct_load]
    is_random = any(node.opcode in RANDOM_OPCODES for node in sort_topologically(indices))
    if not indices or is_random or (literals := trace.host.find_common_values(indices)) is None:
        return root
    trace.is_single_use = True
    literals_by_index = dict(zip(indices, literals, strict=True))

    def share_cell(leaf: Value) -> Value:
        if isinstance(leaf, Cell) and leaf.cell_index in literals_by_index:
            return Cell.from_index(trace.builder, literals_by_index[leaf.cell_index])
        return leaf

    return copy_value(root, share_cell)


def specialize_key(trace: Trace, key: Value) -> Key:
    """Return `key`, whose variables must have been sampled, as a literal. Specialize the step on it."""
    if isinstance(key, tuple):
        return tuple(specialize_key(trace, item) for item in key)
    if isinstance(key, Cell):
        return _decode_cell(trace, trace.specialize_on(key.kind, ()), trace.specialize_on(key.value, ()))
    if isinstance(key, SCALAR_TYPES):
        number = trace.force_value(key, "a dict key")
        return trace.specialize_on(number, (True, False) if _is_boolean_node(number) else ())
    return _require_text(key)


def read_keys(trace: Trace, sequence: Value, is_chronological: bool = False) -> list[Key]:
    """Return the items of the shared `sequence` as literals. Unless they are, the step becomes single-use.

    The host must have data. A date is its text or, if `is_chronological`, its instant.
    """
    if isinstance(sequence, (Cell, View)) and not any(
        isinstance(value, (ListValue, tuple, str)) for value in walk_values([sequence])
    ):
        [[length]] = _evaluate_numbers(trace, [get_length(trace, sequence)], 1)
        return _read_columns(
            trace,
            [get_item(trace, sequence, trace.builder.get_particle_index())],
            int(length),
            is_chronological,
        )[0]
    return [key for (key,) in _read_columns(trace, get_items(trace, sequence), 1, is_chronological)]


def _read_columns(
    trace: Trace, items: Sequence[Value], row_count: int, is_chronological: bool
) -> list[list[Key]]:
    """Return the literal of each of `items`, at each value of the particle index below `row_count`."""
    if is_chronological and not is_literal_key(tuple(items)) and trace.host.has_data_trait(trace, HAS_DATES):
        items = [copy_value(item, partial(_convert_date_to_instant, trace)) for item in items]
    numbers: list[IrValue] = []
    for value in map(trace.graph.substitute_samples, walk_values(items)):
        if isinstance(value, (Cell, IrNode)):
            numbers += (value.kind, value.value) if isinstance(value, Cell) else (value,)
    columns = dict(zip(numbers, _evaluate_numbers(trace, numbers, row_count), strict=True))

    def read_column(item: Value) -> list[Key]:
        item = trace.graph.substitute_samples(item)
        if isinstance(item, Cell):
            return list(map(_decode_cell, repeat(trace), columns[item.kind], columns[item.value]))
        if isinstance(item, IrNode):
            return list(columns[item])
        if item and (isinstance(item, tuple) or is_list(item)):
            return list(zip(*map(read_column, get_items(trace, item)), strict=True))
        return [specialize_key(trace, item)] * row_count

    return list(map(read_column, items))


def _convert_date_to_instant(trace: Trace, leaf: Value) -> Value:
    """Return `leaf`, as a number if it is a date cell. An ambiguous date has no order, so it is missing."""
    if not isinstance(leaf, Cell):
        return leaf
    is_date = equal(leaf.kind, DATE_KIND)
    kind = select(is_date, NUMBER_KIND, select(leaf.kind < DATE_KIND, MISSING_KIND, leaf.kind))
    instant = trace.builder.load_entry("detail", leaf.cell_index)
    return Cell(leaf.cell_index, kind, select(is_date, instant, leaf.value))


def _evaluate_numbers(trace: Trace, numbers: Sequence[IrValue], row_count: int) -> list[list[float]]:
    if all(map(is_literal_key, numbers)):
        return [[number] * row_count for number in numbers if not isinstance(number, IrNode)]
    trace.is_single_use = trace.has_read_data = True
    return trace.host.evaluate_over_range(numbers, row_count)


def _is_boolean_node(number: IrValue) -> bool:
    return isinstance(number, IrNode) and number.is_boolean


def _decode_cell(trace: Trace, kind: float, value: float) -> Key:
    if kind == NUMBER_KIND:
        return value
    if kind <= TEXT_KIND:
        return trace.host.get_text(value)
    if kind == MISSING_KIND:
        return None
    raise ProgramError(_NESTED_CELL_MESSAGE, "type-error")


def _require_text(key: Value) -> str | None:
    if not (key is None or isinstance(key, str)):
        message = f"a key must be a string, a number or a tuple of those, got {describe_type(key)}"
        raise ProgramError(message, "type-error")
    return key
