"""Builds the normal CDF and a truncated normal sampler from IR operations, for every executor.

The tail beyond `z` >= 0 is `exp(-z * z / 2)` times a smooth *scaled tail*, which preserves its precision.
"""

from planppl.distributions.samplers import LoopUpdate
from planppl.ir.dataflow import IrBuilder, IrValue, absolute, div, exp, log, log1p, maximum, select, sqrt

# A sample from a tail exceeds its bound by this fraction of the operands, so that rounding cannot undo that.
_MIN_RELATIVE_EXCESS = 2e-15
# In standard deviations: the scale s of the map t = s / (z + s) from a z-score to (0, 1].
_TAIL_TRANSFORM_SCALE = 4.0
# The scaled tail divided by t, in increasing powers of 2t - 1. The polynomial interpolates it at 24 Chebyshev
# nodes, in 90-digit arithmetic. Its relative error is below 2e-16.
_SCALED_TAIL_COEFFICIENTS = (
    0.18882128260393785,
    0.15197416049297302,
    0.09678435018555673,
    0.04663046448991294,
    0.01509914372258702,
    0.0018850472417491558,
    -0.0008699230891126944,
    -0.0004077046156947422,
    3.333605188788428e-05,
    5.777374668713712e-05,
    -4.769171283300536e-07,
    -8.78624703290086e-06,
    1.7864506480482754e-07,
    1.480322355528757e-06,
    -1.5622854202251649e-07,
    -2.560592247141351e-07,
    6.617114031617589e-08,
    3.979109847948726e-08,
    -1.9686736076177096e-08,
    -4.3547812948647285e-09,
    4.012985628570631e-09,
    1.0443709631083569e-10,
    -4.214620484319719e-10,
    3.7341198774887576e-11,
)


def _compute_scaled_tail(z: IrValue) -> IrValue:
    """Return `P(Z > abs(z)) * exp(z * z / 2)` for a standard normal Z."""
    t = div(_TAIL_TRANSFORM_SCALE, absolute(z) + _TAIL_TRANSFORM_SCALE)
    u = 2.0 * t - 1.0
    polynomial: IrValue = 0.0
    for coefficient in reversed(_SCALED_TAIL_COEFFICIENTS):
        polynomial = polynomial * u + coefficient
    return t * polynomial


def compute_normal_probabilities(z: IrValue) -> tuple[IrValue, IrValue]:
    """Return `P(Z < z)` and `P(Z > z)` for a standard normal Z, each to its own relative precision."""
    tail = exp(-0.5 * z * z) * _compute_scaled_tail(z)
    is_negative = z < 0.0
    return select(is_negative, tail, 1.0 - tail), select(is_negative, 1.0 - tail, tail)


def compute_normal_log_tail(z: IrValue) -> IrValue:
    """Return `log(P(Z > z))` for a standard normal Z, without underflow."""
    lower_tail, _ = compute_normal_probabilities(z)
    return select(z < 0.0, log1p(-lower_tail), log(_compute_scaled_tail(z)) - 0.5 * z * z)


def sample_truncated_gaussian(builder: IrBuilder, mean: IrValue, sd: IrValue, bound: IrValue) -> IrValue:
    """Sample Gaussian(`mean`, `sd` ** 2) given that it exceeds `bound`. It terminates for any parameters.

    The proposal is that Gaussian if `bound` is below `mean`. Otherwise it is the exponential of Robert,
    "Simulation of truncated normal variables" (1995). Either is accepted at least half of the time.
    """
    z = div(bound - mean, sd)
    is_in_tail = z >= 0.0
    inverse_rate = div(2.0, z + sqrt(z * z + 4.0))  # it also equals the rate minus `z`

    def propose_candidate(_: IrValue) -> LoopUpdate:
        normal = builder.random_normal()
        excess = -inverse_rate * log(builder.random_uniform())
        log_acceptance = -0.5 * (excess - inverse_rate) * (excess - inverse_rate)
        is_rejected = select(is_in_tail, log(builder.random_uniform()) > log_acceptance, normal < z)
        return (select(is_in_tail, excess, normal),), is_rejected

    (offset,) = builder.build_while_loop((0.0,), propose_candidate)
    margin = _MIN_RELATIVE_EXCESS * (absolute(bound) + absolute(mean))
    return select(is_in_tail, bound + maximum(sd * offset, margin), mean + sd * offset)
