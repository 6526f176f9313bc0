"""Builds the logarithms of the regularized incomplete beta and gamma functions, and of their complements.

They come from a fixed quadrature rule. A continued fraction would need a loop, which cannot be uniform,
differentiated, or nested in the loop of a sampler.
"""

import math

from planppl.distributions.family import LogTails
from planppl.distributions.special_functions import (
    compute_log_complement,
    compute_log_dirichlet_kernel,
    compute_poisson_log_pmf,
)
from planppl.ir.dataflow import (
    IrValue,
    absolute,
    apply_operation,
    div,
    exp,
    log,
    log1p,
    minimum,
    select,
    sqrt,
)
from planppl.ir.operations import Opcode

# The trapezoid rule for an integral over s > 0, in the variable u where s = exp(u - exp(-u)).
_STEP_SIZE = 1 / 6
_STEP_INDICES = range(-20, 30)
# A Gamma variable is the limit of a scaled Beta. Its second shape exceeds the other operands by this factor.
_GAMMA_LIMIT_FACTOR = 1e25
_MAX_GAMMA_ARGUMENT = 1e100  # keeps the square of that shape finite


def order_log_tails(is_lower: IrValue, log_tail: IrValue) -> LogTails:
    """Return both log tails, given the lower one where `is_lower` holds and the upper one elsewhere."""
    log_complement = compute_log_complement(log_tail)
    return select(is_lower, log_tail, log_complement), select(is_lower, log_complement, log_tail)


def compute_beta_log_tails(a: IrValue, b: IrValue, x: IrValue, complement: IrValue) -> LogTails:
    """Return the log tails of Beta(`a`, `b`) at `x`. `complement` is `1 - x`, to its own precision."""
    return _integrate_smaller_tail(compute_log_dirichlet_kernel((x, complement), (a, b)), a, b, x, complement)


def compute_gamma_log_tails(shape: IrValue, x: IrValue) -> LogTails:
    """Return the log tails of Gamma(`shape`, 1) at `x`."""
    x = minimum(x, 1e308)
    log_kernel = log(shape) + compute_poisson_log_pmf(shape, x)
    x = minimum(x, _MAX_GAMMA_ARGUMENT)
    second_shape = _GAMMA_LIMIT_FACTOR * (1.0 + shape + x)
    return _integrate_smaller_tail(log_kernel, shape, second_shape, x, second_shape)


def _integrate_smaller_tail(log_kernel: IrValue, a: IrValue, b: IrValue, x: IrValue, y: IrValue) -> LogTails:
    """Return the log tails of Beta(`a`, `b`) at the point whose odds are `x / y`.

    `log_kernel` is the log density of the log odds there. The tail away from the mode is reflected to be the
    lower one. It is `kernel / a` plus the tail of Beta(`a + 1`, `b`), whose integrand decays at least as
    `exp(-s)` at `exp(-s)` times the point.
    """
    is_lower = x * (b + 1.0) < y * (a + 1.0)
    a, b = select(is_lower, a, b), select(is_lower, b, a)
    odds = div(select(is_lower, x, y), select(is_lower, y, x))
    slope = a + 1.0 - (b - 1.0) * odds
    curvature = (b + 1.0) * odds * (1.0 + odds)
    scale = div(1.0, absolute(slope) + sqrt(curvature + 1e-300))
    decay_rate, doubled_odds = (a + 1.0) * scale, 2.0 * odds
    integral: IrValue = 0.0
    for index in _STEP_INDICES:
        u = index * _STEP_SIZE
        node = math.exp(u - math.exp(-u))
        half_tangent = apply_operation(Opcode.TANH, scale * (0.5 * node))  # gives 1 - exp(-s) accurately
        log_growth = (b - 1.0) * log1p(doubled_odds * div(half_tangent, 1.0 + half_tangent))
        integral += _STEP_SIZE * node * (1.0 + math.exp(-u)) * exp(log_growth - decay_rate * node)
    log_tail = log_kernel + log(div(1.0 + (a + b) * (odds * scale) * integral, a))
    return order_log_tails(is_lower, minimum(0.0, log_tail))
