"""Lowers and encodes a step for the native driver. The result is cached, and shared among runtimes."""

import weakref
from collections.abc import Sequence
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planppl.codegen import abi
from planppl.codegen.cpu import vm_encoding
from planppl.codegen.linear_ir import (
    LinearInstruction,
    LinearIr,
    estimate_instruction_cost,
    find_max_slot_index,
)
from planppl.codegen.scheduling.lowering import lower_step
from planppl.ir.dataflow import TAPE_TABLE_NAME, Routine
from planppl.ir.operations import Opcode
from planppl.ir.prng import FloatArray
from planppl.ir.step import Step

MAX_LOOKAHEAD_SCALARS = 10_000  # instructions in a step; each frame of the lookahead copies their values


class EncodedStep(NamedTuple):
    """Hold the read-only data of a step."""

    linear_ir: LinearIr
    tables: list[str | Routine]
    words: NDArray[np.int32]  # the bytecode and the index arrays that `descriptor_template` points to
    initial_scalar_values: FloatArray  # meaningful only at the constants
    register_count: int
    uniform_slot_count: int  # that the step reads or writes
    descriptor_template: abi.StepDescriptor


_encoded_steps: weakref.WeakKeyDictionary[Step, EncodedStep] = weakref.WeakKeyDictionary()


def get_encoded_step(step: Step) -> EncodedStep:
    """Return the encoding of `step`, which is cached for the lifetime of `step`."""
    if step not in _encoded_steps:
        _encoded_steps[step] = _encode_step(step)
    return _encoded_steps[step]


def _estimate_total_cost(instructions: Sequence[LinearInstruction], tables: Sequence[str | Routine]) -> int:
    """Return the cost of `instructions` in additions, including the routines in `tables` that they call."""
    callees = [tables[int(immediate)] for opcode, _, immediate in instructions if opcode is Opcode.CALL]
    routine_cost = sum(int(callee.cost) for callee in callees if not isinstance(callee, str))
    return estimate_instruction_cost(instructions) + routine_cost


def _can_look_ahead(linear_ir: LinearIr, tables: Sequence[str | Routine]) -> bool:
    """Return whether an iteration of `linear_ir` needs nothing from other chunks but their weights."""
    reads_own_records = linear_ir.record and TAPE_TABLE_NAME in tables
    return (
        linear_ir.is_self_loop
        and 0 in linear_ir.written_rows
        and not linear_ir.indexed_write_count
        and len(linear_ir.scalar_instructions) <= MAX_LOOKAHEAD_SCALARS
        and not (linear_ir.reduce_max_count or linear_ir.should_pause or reads_own_records)
    )


def _encode_step(step: Step) -> EncodedStep:
    linear_ir, tables = lower_step(step)
    scalars, vectors = linear_ir.scalar_instructions, linear_ir.vector_instructions
    kernel, register_count = vm_encoding.encode_vector_instructions(vectors)
    guard, prologue = vm_encoding.encode_scalar_instructions(scalars, linear_ir.guard_length)
    arrays = {  # by the field of `StepDescriptor` that points to each
        "guard_bytecode": guard,
        "prologue_bytecode": prologue,
        "kernel_bytecode": np.array(kernel, np.int32),
        "uniform_slots": np.array(linear_ir.uniform_slots, np.int32),
        "moments": np.array(linear_ir.moments, np.int32),
        "exports": np.array(linear_ir.exports, np.int32),
        "record": np.array(linear_ir.record, np.int32),
        "written_rows": np.array(linear_ir.written_rows, np.int32),
    }
    words = np.concatenate(list(arrays.values()))
    addresses = accumulate((array.nbytes for array in arrays.values()), initial=words.ctypes.data)
    descriptor = abi.StepDescriptor(
        **dict(zip(arrays, addresses, strict=False)),
        uniform_cost=_estimate_total_cost(scalars, tables),
        varying_cost=_estimate_total_cost(linear_ir.list_hot_vector_instructions(), tables),
        log_weight_index=linear_ir.log_weight_index,
        uniform_slot_count=linear_ir.uniform_slot_count,
        indexed_write_count=linear_ir.indexed_write_count,
        reduce_max_count=linear_ir.reduce_max_count,
        moment_count=len(linear_ir.moments) // 2,
        has_varying_moments=linear_ir.has_varying_moments,
        export_count=len(linear_ir.exports),
        record_length=len(linear_ir.record),
        record_stride=linear_ir.record_stride,
        extra_row_count=linear_ir.extra_row_count,
        written_row_count=len(linear_ir.written_rows),
        max_row_index=max(linear_ir.varying_slot_count, find_max_slot_index(vectors)),
        writes_log_weights=0 in linear_ir.written_rows,
        varying_slot_count=linear_ir.varying_slot_count,
        draw_count=linear_ir.draw_count,
        is_checkpoint=linear_ir.is_checkpoint,
        should_pause=linear_ir.should_pause,
        scalar_count=len(scalars),
        can_look_ahead=_can_look_ahead(linear_ir, tables),
        row_index=linear_ir.row_index,
        expected_log_weight_index=linear_ir.expected_log_weight_index,
        entropy_power_row=linear_ir.entropy_power_row,
    )
    immediates = np.fromiter(map(attrgetter("immediate"), scalars), float)
    uniform_slot_count = max(linear_ir.uniform_slot_count, 1 + find_max_slot_index(scalars))
    return EncodedStep(linear_ir, tables, words, immediates, register_count, uniform_slot_count, descriptor)
