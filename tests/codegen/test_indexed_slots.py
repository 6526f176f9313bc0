"""Indexed reads and writes of uniform slots compute what their selects compute."""

import math

import numpy as np
import pytest

from planppl.codegen.scheduling.lowering import lower_step
from planppl.ir.dataflow import IrBuilder, equal, select
from tests.runtime.state_machines import build_row_step, create_run, load_observation, run_until_stopped

GROUP_COUNT = 100
INDICES = np.array([5, 99, 0, -3, 100, 7.5, math.nan, math.inf, 5, -0.0, 99, 42, 42, -math.inf])


def build_search_tree(index, leaves, start=0):
    if len(leaves) == 1:
        return leaves[0]
    middle = len(leaves) // 2
    lower, upper = (
        build_search_tree(index, leaves[:middle], start),
        build_search_tree(index, leaves[middle:], start + middle),
    )
    return select(index < start + middle, lower, upper)


def build_group_step(order):
    """Return a step that reads the slot of one group, and writes it. The groups' slots are in `order`."""
    builder = IrBuilder()
    index, total = load_observation(builder), builder.read_slot(1, True)
    slots = [builder.read_slot(2 + offset, True) for offset in range(GROUP_COUNT)]
    value = build_search_tree(index, [slots[offset] for offset in order])
    for group, offset in enumerate(order):
        slots[offset] = select(equal(index, float(group)), value + total, slots[offset])
    return build_row_step(builder, len(INDICES), [total + value, *slots])


@pytest.mark.parametrize("executor", ["looped", "native"])
@pytest.mark.parametrize(
    ("order", "is_indexed"),
    [(range(GROUP_COUNT), True), (range(GROUP_COUNT)[::-1], True), ([1, 0, *range(2, GROUP_COUNT)], False)],
)
def test_indexed_step_matches_numpy_for_any_index(order, is_indexed, executor):
    step, results = build_group_step(order), []
    assert (lower_step(step)[0].operation_count < 60) == is_indexed
    for kind in executor, "arrays":
        runtime, batch = create_run([step], 1, kind, {"y": INDICES}, uniform_slots=range(GROUP_COUNT + 2))
        run_until_stopped(runtime, batch)
        results.append(batch.uniform_slots.tolist())
    assert results[0] == results[1] and results[0][0] == len(INDICES)
