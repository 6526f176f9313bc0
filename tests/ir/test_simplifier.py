"""Simplified steps keep their values where terms overflow, underflow or are negative."""

import math
import random

import numpy as np
import pytest

from planppl.ir.dataflow import (
    IrBuilder,
    absolute,
    add,
    apply_operation,
    div,
    equal,
    exp,
    log,
    maximum,
    minimum,
    mul,
    neg,
    not_,
    select,
    sqrt,
    sub,
)
from planppl.ir.fast_weights import build_fast_weight
from planppl.ir.operations import Opcode
from planppl.ir.simplifier import simplify_step
from planppl.ir.step import Step
from tests.runtime.state_machines import create_run

PARTICLE_COUNT = 512
SLOT_COUNT = 4
EDGE_CASES = [0.0, -2.5, 1e-320, 1e-200, 1e-60, 0.3, 1.0, 7.0, 800.0, -800.0, 1e60, 1e200, math.inf, math.nan]


def build_random_weight(rng, builder):
    """Return a log-weight in the forms that are rewritten, and new slots that share some of its nodes."""
    slots = [builder.read_slot(index, is_uniform=False) for index in range(SLOT_COUNT)]
    uniform_slots = [builder.read_slot(index, is_uniform=True) for index in range(2)]

    def build_condition():
        return rng.choice([*slots, *uniform_slots]) < 0.5

    def build_argument():
        a, b = rng.sample(slots, 2)
        # Bounded, because log(exp(a)) is rewritten to `a` even where `exp` would overflow.
        exponential = exp(apply_operation(Opcode.SIN, a))
        return rng.choice(
            [a, a, a * b, a + b, exponential, select(build_condition(), 2.0, rng.choice(uniform_slots))]
        )

    def build_term(depth):
        if not depth:
            logs = [log(build_argument()), log(build_argument())]
            return rng.choice([*logs, div(-0.5, build_argument()), 0.0, -math.inf])
        a, b = build_term(depth - 1), build_term(depth - 1)
        scaled, without_nan = a * rng.choice([-1, 0.5, -3]), maximum(a, -math.inf)
        return rng.choice([a + b, a + b, a - b, scaled, without_nan, select(build_condition(), a, b)])

    return build_term(3) + build_term(2), (div(1.0, slots[0]), build_argument() >= 0.0, exp(slots[1]) >= 0.0)


@pytest.mark.parametrize("seed", range(40))
def test_simplification_preserves_log_weight_and_slots(seed):
    log_weight, new_slots = build_random_weight(random.Random(seed), IrBuilder())
    rng = np.random.default_rng(seed)
    slots, uniform_slots = rng.choice(EDGE_CASES, (SLOT_COUNT, PARTICLE_COUNT)), rng.choice(EDGE_CASES, 2)
    slots = np.where(rng.random(slots.shape) < 0.5, slots, rng.random(slots.shape))
    inputs = {"uniform_slots": uniform_slots, "varying_slots": slots}
    runtime, batch = create_run([], PARTICLE_COUNT, "arrays", **inputs)
    expected_weights, *expected_slots = runtime.evaluate_per_particle(batch, [log_weight, *new_slots])
    step = Step(target_shape=1, log_weight=log_weight, varying_slots=new_slots)
    runtime, batch = create_run([step], PARTICLE_COUNT, "looped", **inputs)
    # A particle whose original weight is a fault starts dead, and every other must get that weight.
    is_fault = ~(expected_weights < math.inf)
    expected_weights[is_fault] = batch.get_row_views()[0][is_fault] = -math.inf
    if expected_weights.max() == -math.inf:
        assert runtime.advance_batch(batch).reason in ("extinct", "fault")
        return
    assert runtime.advance_batch(batch).reason == "unknown"
    actual_weights, *actual_slots = batch.get_row_views()
    np.testing.assert_array_equal(actual_slots, expected_slots)
    np.testing.assert_allclose(
        actual_weights + batch.shared_log_weight, expected_weights, rtol=1e-9, atol=1e-9
    )


def check_random_fast_path(seed):
    """Return the number of particles in which the fast path is valid, after comparing it there."""
    rng, builder = random.Random(seed), IrBuilder()
    values = [builder.read_slot(index, is_uniform=False) for index in range(SLOT_COUNT)]
    unary_functions = [exp, log, sqrt, neg, absolute, lambda a: maximum(a, -math.inf)]
    binary_functions = [add, sub, mul, div, minimum, lambda a, b: select(a < 0.5, b, -math.inf)]
    for _ in range(7):
        a, b = rng.sample(values[-SLOT_COUNT:], 2)
        values.append(rng.choice([rng.choice(unary_functions)(a), rng.choice(binary_functions)(a, b)]))
    conditions = [
        lambda a: a > 0.0,
        lambda a: a >= 0.0,
        lambda a: absolute(a) < math.inf,
        lambda a: equal(a, a),
    ]
    faults = tuple(not_(rng.choice(conditions)(value)) for value in rng.sample(values, 3))
    step = Step(log_weight=values[-1] - 0.5 * values[-2] + 1.5, faults=faults)
    fast_weight = build_fast_weight(step)
    slots = np.random.default_rng(seed).choice([*EDGE_CASES, *np.linspace(0.1, 3, 14)], (SLOT_COUNT, 4096))
    reader = Step(
        should_pause=True, exports=(fast_weight.is_valid, fast_weight.log_weight, step.log_weight, *faults)
    )
    runtime, batch = create_run([reader], slots.shape[1], "looped", varying_slots=slots)
    runtime.advance_batch(batch)
    actual, expected, *has_faults = (values[runtime.exports[0] > 0] for values in runtime.exports[1:])
    assert not np.any(has_faults)
    np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-12)
    return len(actual)


def test_fast_path_is_invalid_wherever_a_fault_holds_or_the_weight_differs():
    valid_counts = [check_random_fast_path(seed) for seed in range(100)]
    assert np.count_nonzero(valid_counts) > 50  # some random steps fault in every particle


def test_only_gaussian_slots_that_nothing_compares_are_fused():
    builder = IrBuilder()
    a, b, c = (builder.read_slot(index, is_uniform=False) for index in range(3))
    program_value, compared = a * b + c, a * c - b
    values = program_value, compared, compared < 0.0, program_value * b - a * a, c - b * b
    step = Step(target_shape=1, varying_slots=values, gaussian_slots=frozenset({1, 3, 4}))
    opcodes = [value.opcode for value in simplify_step(step).varying_slots]
    assert opcodes == [Opcode.ADD, Opcode.SUB, Opcode.LT, Opcode.FMA, Opcode.FMA]
    slots = np.random.default_rng(0).normal(size=(3, PARTICLE_COUNT))
    runs = [
        create_run([step], PARTICLE_COUNT, executor, varying_slots=slots) for executor in ("arrays", "looped")
    ]
    for runtime, batch in runs:
        runtime.advance_batch(batch)
    expected, actual = (batch.get_row_views()[1:] for _, batch in runs)
    np.testing.assert_array_equal(actual[:3], expected[:3])
    np.testing.assert_allclose(actual[3:], expected[3:], rtol=0, atol=1e-14)
