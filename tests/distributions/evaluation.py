"""Evaluates a family's methods on NumPy arrays, with its parameters as literals or as slots."""

import numpy as np
import pytest

from planppl.ir.dataflow import IrBuilder
from planppl.ir.numpy_evaluator import evaluate_ir_values

SAMPLE_COUNT = 20_000

parametrize_operand_kinds = pytest.mark.parametrize("operand_kind", ["literal", "uniform", "varying"])


def evaluate_outputs(build_outputs, params, operand_kind, particle_count, inputs=()):
    """Return `build_outputs(builder, *inputs, *params)` as float arrays, with `params` of `operand_kind`."""
    builder = IrBuilder()
    operands = [builder.read_slot(index, is_uniform=False) for index in range(len(inputs))]
    for index, param in enumerate(params):
        operands_by_kind = {
            "literal": param,
            "uniform": builder.read_slot(index, is_uniform=True),
            "varying": builder.read_slot(len(inputs) + index, is_uniform=False),
        }
        operands.append(operands_by_kind[operand_kind])
    varying_slots = [*inputs, *(np.full(particle_count, param) for param in params)]
    outputs = evaluate_ir_values(build_outputs(builder, *operands), particle_count, 1, varying_slots, params)
    return [output.astype(float) for output in outputs]


def draw_samples(family, params, operand_kind):
    """Return `SAMPLE_COUNT` samples of `family` with `params`."""

    def build_outputs(builder, *operands):
        return [family.draw_sample(builder, *operands)]

    return evaluate_outputs(build_outputs, params, operand_kind, SAMPLE_COUNT)[0]


def compute_log_densities(family, params, operand_kind, points):
    """Return the log density of `family` with `params` at each of `points`."""

    def build_outputs(_, *operands):
        return [family.compute_log_density(*operands)]

    return evaluate_outputs(build_outputs, params, operand_kind, len(points), [points])[0]
