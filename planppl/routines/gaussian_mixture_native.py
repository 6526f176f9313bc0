"""Emits the CDF of a Gaussian mixture, which the search for each quantile evaluates many times."""

import math

import numpy as np
from numpy.polynomial import chebyshev

from planppl.codegen.abi import VECTOR_WIDTH
from planppl.codegen.llvm import vector_math
from planppl.codegen.llvm.builder import FLOAT64, INT64, LlvmValue, ModuleBuilder, fma, select
from planppl.codegen.llvm.control_flow import emit_for_loop

# In standard deviations: the scale s of the map t = s / (|z| + s) from a z-score to (0, 1].
TAIL_TRANSFORM_SCALE = 4.0
# Of the polynomial in t that approximates the tail. It trades speed for accuracy.
CHEBYSHEV_DEGREE = 22


def _compute_scaled_tail(z: float) -> float:
    """Return P(Z > `z`) / exp(-`z`**2 / 2) for a standard normal Z."""
    if z < 2:
        return 0.5 * math.erfc(z / math.sqrt(2)) * math.exp(0.5 * z * z)
    denominator = z  # of Laplace's continued fraction
    for k in range(400, 0, -1):
        denominator = z + k / denominator
    return 1 / (denominator * math.sqrt(2 * math.pi))


def _emit_normal_cdf(z: LlvmValue) -> LlvmValue:
    """Return P(Z <= `z`). The tail is exp(-`z`**2 / 2) * t * f(u), where u = 2t - 1 and f is smooth."""
    f = np.vectorize(lambda u: _compute_scaled_tail(TAIL_TRANSFORM_SCALE * (1 - u) / (1 + u)) * 2 / (1 + u))
    coefficients = chebyshev.cheb2poly(chebyshev.chebinterpolate(f, CHEBYSHEV_DEGREE)).tolist()
    t = TAIL_TRANSFORM_SCALE / (abs(z) + TAIL_TRANSFORM_SCALE)
    gaussian = vector_math.exp_nonpositive(-0.5 * z * z)
    tail = gaussian * t * vector_math.evaluate_polynomial(fma(t, 2.0, -1.0), coefficients)
    return select(z < 0.0, tail, 1.0 - tail)


def emit_module(module: ModuleBuilder) -> None:
    """Define `compute_mixture_cdf`, as `libraries.load_mixture_cdf` describes it."""
    builder = module.define_function("compute_mixture_cdf", "*double", INT64, FLOAT64)
    table, component_count, x = builder.parameters
    sums = builder.allocate_variable(0.0, FLOAT64, VECTOR_WIDTH)
    with emit_for_loop(component_count, VECTOR_WIDTH) as i:
        weight, mean, inverse_sd = (
            (table + (component_count * row + i)).load(VECTOR_WIDTH) for row in range(3)
        )
        sums.value = fma(weight, _emit_normal_cdf((x - mean) * inverse_sd), sums.value)
    builder.emit_return(sums.value.reduce_lanes(LlvmValue.__add__))
