"""The vector functions and random draws agree with NumPy and SciPy."""

import ctypes
import itertools
import math

import numpy as np
import pytest
from scipy import special, stats

from planppl.codegen.linear_ir import ARITHMETIC_OPCODES
from planppl.codegen.llvm import jit
from planppl.codegen.llvm.builder import FLOAT64, ModuleBuilder
from planppl.codegen.llvm.instructions import ARITHMETIC_EMITTERS
from planppl.codegen.llvm.vector_math import APPROXIMATE_EXP_ERROR, approximate_exp
from planppl.ir import prng
from planppl.ir.dataflow import IrBuilder, apply_operation
from planppl.ir.operations import Opcode
from planppl.ir.step import Step
from tests.runtime.state_machines import create_run

RNG = np.random.default_rng(0)
SAMPLE_SIZE = 20_000
EDGE_CASES = [0.0, -0.0, 1.0, -1.0, 2.0, 0.5, -3.0, 5e-324, 1e-310, 1e308, -1e308]
EDGE_CASES += [709.7, 710.0, -745.0, -746.0, math.inf, -math.inf, math.nan]
FULL_RANGE = np.exp(RNG.uniform(-700, 700, SAMPLE_SIZE)) * RNG.choice([-1, 1], SAMPLE_SIZE)
MODERATE_RANGE = RNG.normal(size=SAMPLE_SIZE) * np.exp(RNG.uniform(-12, 7, SAMPLE_SIZE))
POINTS = np.concatenate(
    [FULL_RANGE, MODERATE_RANGE, 1 + MODERATE_RANGE, np.arange(-50, 50) * math.pi / 2, EDGE_CASES]
)


def evaluate_in_vm(node, particle_count, varying_slots=()):
    step = Step(should_pause=True, exports=(node,))
    runtime, batch = create_run([step], particle_count, "looped", varying_slots=varying_slots)
    runtime.advance_batch(batch)
    return runtime.exports[0]


def apply_in_vm(opcode, *operands):
    builder = IrBuilder()
    slots = [builder.read_slot(index, is_uniform=False) for index in range(len(operands))]
    return evaluate_in_vm(apply_operation(opcode, *slots), len(operands[0]), operands)


def assert_within_ulps(actual, expected, max_ulps):
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])
    errors = abs(actual[is_finite] - expected[is_finite]) / np.spacing(abs(expected[is_finite]))
    assert np.max(errors) <= max_ulps


def test_every_arithmetic_opcode_has_an_emitter():
    assert set(ARITHMETIC_EMITTERS) == set(ARITHMETIC_OPCODES)


@pytest.mark.parametrize(
    ("opcode", "reference", "max_ulps"),
    [
        (Opcode.EXP, np.exp, 2),
        (Opcode.LOG, np.log, 2),
        (Opcode.LOG1P, np.log1p, 3),
        (Opcode.SQRT, np.sqrt, 0),
        (Opcode.SIN, np.sin, 3),
        (Opcode.COS, np.cos, 3),
        (Opcode.TAN, np.tan, 5),
        (Opcode.TANH, np.tanh, 5),
    ],
)
def test_unary_function_matches_numpy(opcode, reference, max_ulps):
    with np.errstate(all="ignore"):
        assert_within_ulps(apply_in_vm(opcode, POINTS), reference(POINTS), max_ulps)


@pytest.mark.parametrize(
    ("opcode", "reference", "max_ulps"),
    [(Opcode.ATAN2, np.arctan2, 4), (Opcode.POW, np.power, 2), (Opcode.MOD, np.mod, 0)],
)
def test_binary_function_matches_numpy(opcode, reference, max_ulps):
    integers = RNG.integers(-30, 30, (2, SAMPLE_SIZE))
    pairs = (
        [POINTS, RNG.permutation(POINTS)],
        RNG.normal(size=(2, SAMPLE_SIZE)),
        integers,
        integers * [[1e13], [1]],
    )
    x, y = np.hstack([*pairs, np.transpose(list(itertools.product(EDGE_CASES, EDGE_CASES)))])
    with np.errstate(all="ignore"):
        assert_within_ulps(apply_in_vm(opcode, x, y), reference(x, y), max_ulps)


@pytest.mark.parametrize(
    ("opcode", "reference", "low", "high"),
    [(Opcode.BOUNDED_EXP, np.exp, -511.9, 511.9), (Opcode.BOUNDED_LOG, np.log, 2.0**-511, 2.0**511)],
)
def test_bounded_function_is_accurate_or_nan(opcode, reference, low, high):
    builder = IrBuilder()
    node = builder.intern_node(opcode, (builder.read_slot(0, is_uniform=False),), None, False, False)
    results = evaluate_in_vm(node, len(POINTS), [POINTS])
    is_defined = ~np.isnan(results)
    assert is_defined[(low <= POINTS) & (high >= POINTS)].all()
    assert_within_ulps(results[is_defined], reference(POINTS[is_defined]), 2)


def test_approximate_exp_is_within_its_stated_error():
    module = ModuleBuilder(has_avx512=False)
    builder = module.define_function("approximate", FLOAT64)
    builder.emit_return(
        approximate_exp(builder.parameters[0].broadcast(8)).extract_lane(0).convert_to(FLOAT64)
    )
    library = jit.JitLibrary(jit.compile_object_code(str(module), jit.get_host_target()), ["approximate"])
    approximate = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(
        library.get_symbol_address("approximate")
    )
    points = np.linspace(-40, 0, 5001)
    np.testing.assert_allclose(list(map(approximate, points)), np.exp(points), rtol=APPROXIMATE_EXP_ERROR)
    assert approximate(math.nan) == approximate(-math.inf) == approximate(-40)


def test_modulo_is_exact_near_multiples_of_divisor():
    divisor = MODERATE_RANGE[MODERATE_RANGE != 0]
    multiple = divisor * np.rint(RNG.normal(size=divisor.size) * 10.0 ** RNG.integers(0, 17, divisor.size))
    for dividend in multiple, np.nextafter(multiple, math.inf), np.nextafter(multiple, -math.inf):
        assert apply_in_vm(Opcode.MOD, dividend, divisor).tobytes() == np.mod(dividend, divisor).tobytes()


def test_lgamma_matches_scipy():
    edge_cases = [0, 1, 2, math.inf, math.nan, -0.5]
    x = np.concatenate([abs(FULL_RANGE), abs(MODERATE_RANGE), RNG.uniform(0, 30, SAMPLE_SIZE), edge_cases])
    np.testing.assert_allclose(apply_in_vm(Opcode.LGAMMA, x), special.gammaln(x), rtol=2e-15, atol=2e-14)


def test_random_draws_match_numpy_generator():
    draw_key, particle_count = prng.derive_draw_key(prng.derive_stream_key(1), 0), 200_001
    uniforms = evaluate_in_vm(IrBuilder().random_uniform(), particle_count)
    normals = evaluate_in_vm(IrBuilder().random_normal(), particle_count)
    np.testing.assert_array_equal(uniforms, prng.generate_uniforms(draw_key, 0, particle_count))
    np.testing.assert_allclose(
        normals, prng.generate_normals(draw_key, 0, particle_count), atol=1e-14, rtol=0
    )
    assert stats.kstest(uniforms, "uniform").pvalue > 1e-3
    assert stats.kstest(normals, "norm").pvalue > 1e-3
