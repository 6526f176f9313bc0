"""The stages of a kernel compute what its instructions do, even when the rows are updated in place."""

import operator
import random

import numpy as np
import pytest

from planppl.codegen.scheduling.lowering import lower_step
from planppl.codegen.scheduling.stages import assign_buffers, split_into_stages
from planppl.ir.dataflow import IrBuilder, apply_operation
from planppl.ir.numpy_evaluator import NUMPY_FUNCTIONS
from planppl.ir.operations import Opcode
from planppl.ir.step import Step

SLOT_COUNT = 4


def run_in_place(stages, rows):
    """Interpret straight-line `stages` on the dict `rows`, with temporary rows in their shared buffers."""
    buffer_indices = assign_buffers(stages)
    for stage in stages:
        values = []
        for opcode, args, row in stage:
            key = ("buffer", buffer_indices[row]) if row < 0 else row
            if opcode is Opcode.STORE_ROW:
                rows[key] = values[args[0]]
            is_access = opcode in (Opcode.SLOT, Opcode.STORE_ROW)
            values.append(rows[key] if is_access else NUMPY_FUNCTIONS[opcode](*(values[arg] for arg in args)))
    return [rows[1 + slot] for slot in range(SLOT_COUNT)]


@pytest.mark.parametrize("seed", range(20))
def test_stages_match_one_loop(seed):
    rng, builder = random.Random(seed), IrBuilder()
    values = [builder.read_slot(index, is_uniform=False) for index in range(SLOT_COUNT)]
    for _ in range(12):
        result = rng.choice([operator.add, operator.mul])(*rng.sample(values, 2))
        values += result, apply_operation(Opcode.SIN, result)
    new_slots = values[-1], *rng.sample(values, SLOT_COUNT - 1)
    instructions = lower_step(Step(varying_slots=new_slots))[0].vector_instructions
    stages = split_into_stages(instructions, (), isolates_functions=True)
    assert len(stages) > 1
    rows = dict(enumerate(np.random.default_rng(seed).normal(size=SLOT_COUNT), 1))
    assert run_in_place(stages, dict(rows)) == run_in_place([instructions], dict(rows))
