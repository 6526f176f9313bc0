"""Turns the selects by which a step reads and writes one of many uniform slots into indexed accesses.

A step that updates one of a thousand groups reads it through a tree of selects, and gives each group's slot
a select. With one load and one store instead, its cost does not depend on the number of groups.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from planppl.codegen.linear_ir import MIN_INDEXED_SLOTS, SLOT_TABLE_NAME
from planppl.ir.dataflow import (
    IrNode,
    IrValue,
    and_,
    floor,
    is_integer_valued,
    is_reduce_max,
    maximum,
    minimum,
    select,
)
from planppl.ir.operations import Opcode
from planppl.ir.rewriting import replace_nodes
from planppl.ir.step import Step, WeightDiagnostics


class _Line(NamedTuple):
    """Maps each integer from `low` to `high` to `start + stride * (integer - low)`."""

    low: float
    high: float
    start: float
    stride: float

    def evaluate_at(self, integer: IrValue) -> IrValue:
        return self.start + self.stride * (integer - self.low)


def _fit_line(low: float, numbers: Sequence[float]) -> _Line | None:
    """Return the line through `numbers` at the integers from `low`, if they are evenly spaced integers."""
    strides = {second - first for first, second in pairwise(numbers)}
    if len(numbers) < MIN_INDEXED_SLOTS or len(strides) > 1:
        return None
    is_exact = all(float(number).is_integer() and abs(number) < 2**31 for number in (low, *numbers[:2]))
    return _Line(low, low + len(numbers) - 1, numbers[0], strides.pop()) if is_exact else None


def _get_slot_index(value: IrValue) -> int | None:
    if isinstance(value, IrNode) and value.opcode is Opcode.SLOT and value.is_uniform:
        return value.index
    return None


def _match_comparison(value: IrValue, opcode: Opcode) -> tuple[IrNode, float] | None:
    """Return the node and the literal that the uniform select `value` compares by `opcode`, or None."""
    if not (isinstance(value, IrNode) and value.opcode is Opcode.SELECT and value.is_uniform):
        return None
    condition = value.args[0]
    if not isinstance(condition, IrNode) or condition.opcode is not opcode:
        return None
    index, literal = condition.args
    return (index, literal) if isinstance(index, IrNode) and not isinstance(literal, IrNode) else None


def _build_indexed_read(root: IrNode) -> IrValue | None:
    """Return one load or one product that equals `root`, if that is a search tree over slots or literals."""
    if (root_comparison := _match_comparison(root, Opcode.LT)) is None:
        return None
    index = root_comparison[0]
    thresholds: list[float] = []  # each is between two consecutive `leaves`
    leaves: list[IrValue] = []
    pending: list[tuple[float | None, IrValue]] = [(None, root)]  # each with the threshold on its left
    while pending and len(thresholds) <= len(root.builder.interned_nodes):
        threshold, value = pending.pop()
        if isinstance(value, IrNode) and (pair := _match_comparison(value, Opcode.LT)) and pair[0] is index:
            pending += (pair[1], value.args[2]), (threshold, value.args[1])
        else:
            leaves.append(value)
            thresholds += [] if threshold is None else [threshold]
    if pending or any(second != first + 1 for first, second in pairwise(thresholds)):
        return None
    slots = [slot for slot in map(_get_slot_index, leaves) if slot is not None]
    numbers: list[float] = [*slots] or [leaf for leaf in leaves if not isinstance(leaf, IrNode)]
    if len(numbers) < len(leaves) or (line := _fit_line(thresholds[0] - 1, numbers)) is None:
        return None
    number = line.evaluate_at(minimum(maximum(line.low, floor(index)), line.high))  # NaN selects the last
    return root.builder.load_entry(SLOT_TABLE_NAME, number) if slots else number


def _find_indexed_reads(outputs: Sequence[IrValue]) -> dict[IrNode, IrValue]:
    """Return the replacement of each outermost search tree that `outputs` depend on."""
    replacements: dict[IrNode, IrValue] = {}
    pending, visited = list(outputs), set[IrNode]()
    while pending:
        if isinstance(node := pending.pop(), IrNode) and node not in visited:
            visited.add(node)
            if (read := _build_indexed_read(node)) is None:
                pending += node.args
            else:
                replacements[node] = read
                pending.append(read)
    return replacements


def _iterate_slot_writes(values: Sequence[IrValue]) -> Iterator[tuple[IrValue, IrValue]]:
    """Yield pairs of a value and a slot index, whose stores turn the old slots into `values`."""
    updates: dict[tuple[IrNode, IrValue], dict[float, int]] = {}  # by index and new value: each case's slot
    for slot, value in enumerate(values):
        comparison = _match_comparison(value, Opcode.EQ)
        if isinstance(value, IrNode) and comparison and _get_slot_index(value.args[2]) == slot:
            slots_by_case = updates.setdefault((comparison[0], value.args[1]), {})
            if slots_by_case.setdefault(comparison[1], slot) == slot:
                continue
        if _get_slot_index(value) != slot:
            yield value, float(slot)
    for (index, new_value), slots_by_case in updates.items():
        cases = sorted(slots_by_case)
        is_range = all(second == first + 1 for first, second in pairwise(cases))
        if not (is_range and (line := _fit_line(cases[0], [slots_by_case[case] for case in cases]))):
            yield from ((values[slot], float(slot)) for slot in slots_by_case.values())
            continue
        is_hit = and_(is_integer_valued(index), index >= line.low, index <= line.high)
        old_value = index.builder.read_slot(int(line.start), is_uniform=True)
        yield select(is_hit, new_value, old_value), select(is_hit, line.evaluate_at(index), line.start)


def index_uniform_slots(step: Step) -> Step | None:
    """Return `step` with indexed accesses, or None if no index selects the slots that it writes.

    The `uniform_slots` of the result are the values to store, followed by the index of the slot of each.
    """
    if any(map(is_reduce_max, step.uniform_slots)):
        return None
    writes = list(_iterate_slot_writes(step.uniform_slots))
    has_indexed_write = any(isinstance(slot, IrNode) for _, slot in writes)
    if not has_indexed_write:
        return None
    groups = (
        [*column for column in zip(*writes, strict=True)],
        step.guards,
        step.faults,
        [step.log_weight],
        step.varying_slots,
        [*pair for pair in step.moments],
        step.exports,
        step.record,
        step.diagnostics or (),
    )
    outputs = [*group for group in groups]
    replacements = _find_indexed_reads(outputs)
    # The index of one read may itself contain another.
    replacements = dict(zip(replacements, replace_nodes(replacements.values(), replacements), strict=True))
    new_outputs = iter(replace_nodes(outputs, replacements))
    uniform_slots, guards, faults, [log_weight], varying_slots, moments, exports, record, diagnostics = (
        tuple(next(new_outputs) for _ in group) for group in groups
    )
    return replace(
        step,
        uniform_slots=uniform_slots,
        guards=guards,
        faults=faults,
        log_weight=log_weight,
        varying_slots=varying_slots,
        moments=tuple(zip(moments[::2], moments[1::2], strict=True)),
        exports=exports,
        record=record,
        diagnostics=WeightDiagnostics(*diagnostics) if diagnostics else None,
    )
