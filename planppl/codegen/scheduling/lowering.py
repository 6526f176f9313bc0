"""Lowers a step to linear IR: its guard, its scalar prologue and its vector kernel."""

import math
from collections.abc import Sequence
from itertools import filterfalse

from planppl.codegen.linear_ir import MIN_INDEXED_SLOTS, LinearInstruction, LinearIr
from planppl.codegen.scheduling.scalar_scheduler import ScalarScheduler
from planppl.codegen.scheduling.vector_scheduler import RowWrite, SelectHints, schedule_vector_instructions
from planppl.ir.dataflow import IrNode, IrValue, Routine, as_float, is_uniform, minimum, or_, select
from planppl.ir.fast_weights import FastWeight, build_fast_weight
from planppl.ir.operations import Opcode
from planppl.ir.simplifier import simplify_step
from planppl.ir.step import Step
lazy from planppl.codegen.scheduling.indexed_slots import index_uniform_slots

LOG_WEIGHT_SLOT = -1  # the varying slot that maps to row 0


def _is_varying_slot(value: IrValue, index: int) -> bool:
    return (
        isinstance(value, IrNode)
        and value.opcode is Opcode.SLOT
        and value.immediate == index
        and not value.is_uniform
    )


def _build_weight_writes(
    step: Step, fast_weight: FastWeight | None, reductions: Sequence[IrNode]
) -> tuple[list[RowWrite], SelectHints]:
    """Return the writes of the new log-weight and of the operands of the `REDUCE_MAX` nodes `reductions`.

    A fault sets the log-weight to +inf, and a dead particle has the operand -inf. The second result has the
    hints for the new selects.
    """
    log_weight = as_float(step.log_weight)
    faults = list(filterfalse(is_uniform, step.faults))
    nodes = [value for value in (log_weight, *faults) if isinstance(value, IrNode) and not value.is_uniform]
    nodes += reductions
    if not nodes:
        return [], SelectHints()
    old_log_weight = nodes[0].builder.read_slot(LOG_WEIGHT_SLOT, is_uniform=False)
    new_log_weight: IrValue = old_log_weight
    writes: list[RowWrite] = []
    hints = SelectHints()
    if faults or not is_uniform(log_weight):
        # `minimum` turns NaN into +inf.
        updated = old_log_weight if is_uniform(log_weight) else minimum(old_log_weight + log_weight, math.inf)
        if_alive = select(or_(*faults), math.inf, updated)
        new_log_weight = select(old_log_weight > -math.inf, if_alive, old_log_weight)
        hints = SelectHints(branchless_nodes=(if_alive, new_log_weight))
        if fast_weight:
            new_log_weight = select(
                fast_weight.is_valid, old_log_weight + fast_weight.log_weight, new_log_weight
            )
            hints = hints._replace(fast_path=new_log_weight)
        writes.append(RowWrite(Opcode.STORE_ROW, 0, new_log_weight))
    for row, reduction in enumerate(reductions):
        operand = select(new_log_weight > -math.inf, reduction.args[0], -math.inf)
        writes.append(RowWrite(Opcode.STORE_EXTRA_ROW, row, operand))
    return writes, hints


def lower_step(step: Step) -> tuple[LinearIr, list[str | Routine]]:
    """Return the linear IR of `step`, and the table names and routines that it refers to by index."""
    uniform_slot_count = len(step.uniform_slots)
    indexed_step = index_uniform_slots(step) if uniform_slot_count >= MIN_INDEXED_SLOTS else None
    step = simplify_step(indexed_step or step)
    fast_weight = build_fast_weight(step)
    scalars = ScalarScheduler()
    for guard in step.guards:
        condition = scalars[guard]
        scalars.instructions.append(LinearInstruction(Opcode.GUARD, (condition,)))
    guard_length = len(scalars.instructions)
    scalars.clear()  # the prologue is a separate function, which cannot use the guard's values

    moments = [*pair for pair in step.moments]
    exports = step.exports if step.should_pause else ()
    row, expected_log_weight, entropy_power = step.diagnostics or (0.0, 0.0, 0.0)
    entropy_power = fast_weight.entropy_power if fast_weight else entropy_power
    diagnostics = (row, expected_log_weight, entropy_power) if step.diagnostics else ()
    results = [*step.uniform_slots, *moments, *exports, *step.record, *diagnostics]
    result_nodes = dict.fromkeys(result for result in results if isinstance(result, IrNode))
    reductions = [node for node in result_nodes if node.opcode is Opcode.REDUCE_MAX]
    varying_results = [node for node in result_nodes if not node.is_uniform]
    extra_rows: dict[IrValue, int] = {node: row for row, node in enumerate(reductions + varying_results)}

    weight_writes, hints = _build_weight_writes(step, fast_weight, reductions)
    writes = [
        RowWrite(Opcode.STORE_ROW, 1 + slot, value)
        for slot, value in enumerate(step.varying_slots)
        if not _is_varying_slot(value, slot)
    ]
    writes += weight_writes
    writes += (RowWrite(Opcode.STORE_EXTRA_ROW, extra_rows[node], node) for node in varying_results)

    has_uniform_fault = or_(*filter(is_uniform, step.faults))
    uniform_log_weight = as_float(step.log_weight) if is_uniform(step.log_weight) else 0.0
    shared_log_weight = select(has_uniform_fault, math.nan, uniform_log_weight)
    scalars.schedule_values([shared_log_weight, *(result for result in results if result not in extra_rows)])
    vector_instructions = schedule_vector_instructions(scalars, writes, hints)

    def get_result_indices(values: Sequence[IrValue]) -> tuple[int, ...]:
        return tuple([~extra_rows[value] if value in extra_rows else scalars[value] for value in values])

    linear_ir = LinearIr(
        log_weight_index=scalars[shared_log_weight],
        uniform_slots=get_result_indices(step.uniform_slots),
        moments=get_result_indices(moments),
        exports=get_result_indices(exports),
        record=get_result_indices(step.record),
        row_index=scalars[row] if step.diagnostics else -1,
        expected_log_weight_index=scalars[expected_log_weight] if step.diagnostics else -1,
        entropy_power_row=extra_rows.get(entropy_power, -1),
        scalar_instructions=tuple(scalars.instructions),  # after the lookups above, which may append to it
        guard_length=guard_length,
        vector_instructions=tuple(vector_instructions),
        reduce_max_count=len(reductions),
        extra_row_count=len(extra_rows),
        written_rows=tuple(write.row for write in writes if write.opcode is Opcode.STORE_ROW),
        varying_slot_count=len(step.varying_slots),
        draw_count=step.draw_count + step.is_checkpoint,
        is_checkpoint=step.is_checkpoint,
        should_pause=step.should_pause,
        uniform_slot_count=uniform_slot_count,
        indexed_write_count=len(step.uniform_slots) // 2 if indexed_step else 0,
        is_self_loop=step.source_shape == step.target_shape,
    )
    return linear_ir, list(scalars.table_indices)
