"""Derivatives of the dataflow graph, against finite differences and SciPy."""

import numpy as np
import pytest
from scipy.special import polygamma

from planppl.ir import dataflow
from planppl.ir.dataflow import IrBuilder, apply_operation, select
from planppl.ir.differentiation import NotDifferentiableError, differentiate_forward, differentiate_reverse
from planppl.ir.numpy_evaluator import evaluate_ir_values
from planppl.ir.operations import OPERATIONS, Opcode

POINT_COUNT = 40
STEP = 1e-6
FLOAT_OPCODES = [opcode for opcode, info in OPERATIONS.items() if not info.returns_boolean]
POSITIVE_OPCODES = {Opcode.POW, Opcode.SQRT, Opcode.LOG, Opcode.LOG1P, Opcode.LGAMMA}


def make_inputs(count):
    builder = IrBuilder()
    return [builder.read_slot(index, False) for index in range(count)]


def evaluate_at(values, points):
    return np.array(evaluate_ir_values(values, points.shape[1], varying_slots=points), float)


def compute_gradient_forward(output, inputs):
    return [differentiate_forward([output], {node: 1.0})[0] for node in inputs]


def compute_gradient_reverse(output, inputs):
    return differentiate_reverse([(output, 1.0)], inputs)


def assert_gradient_matches(output, inputs, points, compute_gradient):
    """Compare with central differences, and return the gradient's nodes."""
    gradient = compute_gradient(output, inputs)
    expected = [
        (evaluate_at([output], points + shift) - evaluate_at([output], points - shift))[0] / (2 * STEP)
        for shift in STEP * np.eye(len(inputs))[:, :, None]
    ]
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(evaluate_at(gradient, points), expected, rtol=1e-5, atol=1e-7)
    return gradient


both_modes = pytest.mark.parametrize("compute_gradient", [compute_gradient_forward, compute_gradient_reverse])


@both_modes
@pytest.mark.parametrize("opcode", FLOAT_OPCODES)
def test_first_and_second_derivatives_of_every_operation(opcode, compute_gradient):
    inputs = make_inputs(OPERATIONS[opcode].arity)
    rng = np.random.default_rng(0)
    points = rng.uniform(0.1, 3, (len(inputs), POINT_COUNT))  # near 0, MOD jumps within the step
    if opcode not in POSITIVE_OPCODES:
        points *= rng.choice([-1, 1], points.shape)
    if opcode is Opcode.SELECT:
        output = select(inputs[0] < 0.0, *inputs[1:])
    else:
        output = apply_operation(opcode, *inputs)
    for partial in assert_gradient_matches(output, inputs, points, compute_gradient):
        assert_gradient_matches(partial, inputs, points, compute_gradient)


@both_modes
@pytest.mark.parametrize("seed", range(20))
def test_random_expressions(seed, compute_gradient):
    rng = np.random.default_rng(seed)
    inputs = make_inputs(3)
    nodes = list(inputs)
    constructors = [
        lambda a, b: a * b,
        lambda a, b: a - 0.5 * b,
        lambda a, b: dataflow.div(a, 1.0 + b * b),
        lambda a, b: apply_operation(Opcode.TANH, a),
        lambda a, b: dataflow.log_sum_exp([a, b]),
        lambda a, b: select(a > 0.1, dataflow.log(a) * b, b),
        lambda a, b: select(a < -0.1, dataflow.sqrt(-a), dataflow.maximum(a, b)),
    ]
    for _ in range(15):
        nodes.append(rng.choice(constructors)(*(nodes[i] for i in rng.integers(len(nodes), size=2))))
    points = rng.uniform(-2, 2, (3, POINT_COUNT))
    assert_gradient_matches(dataflow.sum_terms(nodes[-4:]), inputs, points, compute_gradient)


@both_modes
def test_digamma_and_trigamma_have_full_precision(compute_gradient):
    inputs = make_inputs(1)
    points = np.geomspace(1e-8, 1e12, 200)[None]
    (first,) = compute_gradient(dataflow.lgamma(inputs[0]), inputs)
    (second,) = compute_gradient(first, inputs)
    expected = polygamma([[0], [1]], points)
    np.testing.assert_allclose(evaluate_at([first, second], points), expected, rtol=1e-12, atol=1e-13)


@both_modes
def test_underflowed_probability_does_not_give_nan(compute_gradient):
    inputs = a, b = make_inputs(2)
    output = dataflow.log_sum_exp([dataflow.log(dataflow.exp(a)), b])
    assert evaluate_at(compute_gradient(output, inputs), np.array([[-2000.0], [1.0]])).tolist() == [[0], [1]]


@both_modes
def test_curvature_where_the_slope_is_zero(compute_gradient):
    inputs = (x,) = make_inputs(1)
    (slope,) = compute_gradient(dataflow.log1p(x * x), inputs)
    assert evaluate_at(compute_gradient(slope, inputs), np.zeros((1, 1))).item() == 2


@both_modes
def test_an_input_is_independent_of_its_operands(compute_gradient):
    (x,) = make_inputs(1)
    square = x * x
    gradient = compute_gradient(square * x, [square])
    assert evaluate_at(gradient, np.array([[3.0]])).item() == 3


@both_modes
def test_loop_is_rejected(compute_gradient):
    inputs = (x,) = make_inputs(1)
    (result,) = x.builder.build_while_loop([x], lambda value: ([value * 0.5], value > 1.0))
    with pytest.raises(NotDifferentiableError):
        compute_gradient(result, inputs)
