"""Small hand-built state machines, and helpers that run them."""

import math
import random

import numpy as np

from planppl.ir import dataflow
from planppl.ir.dataflow import IrBuilder, apply_operation, select
from planppl.ir.operations import Opcode
from planppl.ir.step import Step
from planppl.runtime.particle_batch import ParticleBatch
from planppl.runtime.state_machine import Runtime

EXECUTORS = ("arrays", "looped", "native")
LOG_2PI = math.log(2 * math.pi)
RANDOM_STEP_SLOT_COUNT = 4


def create_run(
    steps,
    particle_count,
    executor="auto",
    tables=None,
    seed=1,
    max_threads=1,
    resample_threshold=0.5,
    uniform_slots=(0,),
    varying_slots=(),
):
    """Return a runtime that has `steps`, and a batch of equally weighted particles in shape 0."""
    runtime = Runtime((tables or {}).__getitem__, seed, max_threads, resample_threshold, executor)
    for step in steps:
        runtime.add_step(step)
    return runtime, ParticleBatch(0, uniform_slots, varying_slots, np.zeros(particle_count))


def run_until_stopped(runtime, batch):
    """Advance `batch` through any number of time slices, and return the event that stopped it."""
    while (event := runtime.advance_batch(batch)).reason == "budget":
        pass
    return event


def flatten_state(runtime, batch):
    """Return everything that a run has computed, as one array."""
    state = batch.uniform_slots, *batch.get_row_views(), [batch.shared_log_weight, batch.draw_counter]
    return np.concatenate(
        [*state, *runtime.take_moments(), runtime.tape.get_contents(), runtime.visit_counts]
    )


def compute_gaussian_log_density(x, mean, variance):
    return -0.5 * (LOG_2PI + dataflow.log(variance) + dataflow.div((x - mean) * (x - mean), variance))


def build_row_step(builder, row_count, uniform_slots=(), **fields):
    """Return a self-loop that runs once per data row, with the row index in uniform slot 0."""
    row = builder.read_slot(0, is_uniform=True)
    uniform_slots = (row + 1, *uniform_slots)
    return Step(
        guards=(row < row_count,),
        uniform_slots=uniform_slots,
        draw_count=builder.draw_count,
        is_checkpoint=True,
        **fields,
    )


def load_observation(builder):
    return builder.load_entry("y", builder.read_slot(0, is_uniform=True))


def build_sampled_walk(row_count, has_history=False, **fields):
    """Return x ~ Gaussian(x, 1) in slot 0, observed with variance 1. `has_history` adds tape slot 1."""
    builder = IrBuilder()
    x = builder.read_slot(0, is_uniform=False) + builder.random_normal()
    varying_slots = (x,)
    if has_history:
        fields |= {"record": (builder.read_slot(1, is_uniform=False), x), "tape_slot": 1}
        varying_slots = (x, builder.get_record_address(is_uniform=False))
    log_weight = compute_gaussian_log_density(load_observation(builder), x, 1.0)
    return build_row_step(builder, row_count, log_weight=log_weight, varying_slots=varying_slots, **fields)


def build_kalman_walk(row_count):
    """Return the same model as a Kalman filter, with its mean and variance in uniform slots 1 and 2."""
    builder = IrBuilder()
    mean, variance = builder.read_slot(1, is_uniform=True), builder.read_slot(2, is_uniform=True) + 1
    y = load_observation(builder)
    gain = dataflow.div(variance, variance + 1)
    log_weight = compute_gaussian_log_density(y, mean, variance + 1)
    return build_row_step(builder, row_count, (mean + gain * (y - mean), gain), log_weight=log_weight)


def simulate_walk_tables(row_count):
    rng = np.random.default_rng(5)
    return {"y": rng.normal(size=row_count).cumsum() + rng.normal(size=row_count)}


def build_random_step(seed, row_count):
    """Return a bounded step that is smooth in its state, with a weight that the simplifier rewrites."""
    rng, builder = random.Random(seed), IrBuilder()
    slots = [builder.read_slot(index, is_uniform=False) for index in range(RANDOM_STEP_SLOT_COUNT)]
    uniform_slot = builder.read_slot(1, is_uniform=True)
    values = [*slots, uniform_slot, apply_operation(Opcode.TANH, load_observation(builder)), 0.7]

    def choose_value():
        return rng.choice(values)

    def build_positive():
        return dataflow.exp(choose_value()) if rng.random() < 0.5 else dataflow.absolute(choose_value()) + 0.5

    def build_condition():
        base = rng.choice(
            [builder.random_uniform() < rng.choice([0.002, 0.5]), load_observation(builder) > 0]
        )
        negation = dataflow.not_(base)
        expensive_test = dataflow.log(builder.random_uniform()) * builder.random_normal() < 0.3
        return rng.choice([base, negation, dataflow.and_(base, expensive_test)])

    def build_rejection_loop():
        scale = choose_value()

        def build_body(_, total):
            z = builder.random_normal()
            return (z, total + z * scale), z > 0.2

        return builder.build_while_loop([0.0, choose_value()], build_body)[1]

    expression_builders = [
        lambda: choose_value() + choose_value(),
        lambda: choose_value() - choose_value() * choose_value(),
        lambda: dataflow.div(choose_value(), build_positive()),
        lambda: dataflow.sqrt(build_positive()) + dataflow.log1p(build_positive()),
        lambda: dataflow.lgamma(build_positive()),
        lambda: dataflow.power(build_positive(), choose_value()),
        lambda: apply_operation(Opcode.ATAN2, choose_value(), build_positive()),
        lambda: dataflow.minimum(choose_value(), dataflow.maximum(choose_value(), -choose_value())),
        lambda: builder.random_normal() * choose_value(),
        lambda: builder.load_entry("y", dataflow.floor(builder.random_uniform() * row_count)),
        lambda: (
            apply_operation(Opcode.MOD, builder.get_particle_index(), 7.0)
            + dataflow.as_float(build_condition())
        ),
        lambda: select(
            build_condition(), dataflow.exp(choose_value() + builder.random_normal() * 0.1), choose_value()
        ),
        lambda: select(
            build_condition(),
            choose_value(),
            select(build_condition(), build_rejection_loop(), dataflow.log(build_positive())),
        ),
    ]
    for _ in range(14):
        bounding_opcode = rng.choice([Opcode.SIN, Opcode.TANH, Opcode.COS])
        values.append(apply_operation(bounding_opcode, rng.choice(expression_builders)() * 0.5))

    def build_density(depth=0):
        if depth < 2 and rng.random() < 0.4:
            return select(
                build_condition(), build_density(depth + 1), rng.choice([0.0, build_density(depth + 1)])
            )
        density = compute_gaussian_log_density(choose_value(), choose_value(), build_positive())
        return density * rng.choice([1, 1, 0.5, -0.25])

    log_weight = dataflow.sum_terms(build_density() for _ in range(rng.randrange(4)))
    if seed % 3 == 0:
        log_weight += select(builder.random_uniform() < 0.05, -math.inf, 0.0)
    outputs = {
        "moments": ((choose_value(), build_positive()), (values[-1], 0.0)),
        "record": (-1.0, choose_value(), values[-2]),
    }
    return build_row_step(
        builder,
        row_count,
        log_weight=log_weight,
        varying_slots=tuple(rng.choice([slot, rng.choice(slots), *values[-4:]]) for slot in slots),
        uniform_slots=(dataflow.reduce_max(values[-1]) if seed % 2 else 0.5 * uniform_slot + values[5],),
        **(outputs if seed % 4 < 2 else {}),
    )


def run_random_step(seed, particle_count, executor, row_count=6, max_threads=1):
    """Run the random step of `seed` over all rows, and return `flatten_state`."""
    slots = np.random.default_rng(seed).uniform(-1, 1, (RANDOM_STEP_SLOT_COUNT, particle_count))
    steps, tables = [build_random_step(seed, row_count)], simulate_walk_tables(row_count)
    runtime, batch = create_run(
        steps, particle_count, executor, tables, seed, max_threads, 0.9, (0, 0.3), slots
    )
    assert run_until_stopped(runtime, batch).reason == "unknown"
    return flatten_state(runtime, batch)
