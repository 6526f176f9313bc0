"""Traces `sample` and `observe` of the circular families.

A WrappedGaussian is a Gaussian variable under `wrap_angle`. Its observation samples only the number of whole
turns between the reading and that variable, so a linear Gaussian state stays symbolic across the cut at pi.
"""

import math

from planppl.distributions.gaussian_tails import compute_normal_probabilities
from planppl.ir.dataflow import IrValue, absolute, div, floor, log, sqrt
from planppl.symbolic.expressions import Affine, Scalar, make_variable_reference
from planppl.symbolic.nodes import Node
from planppl.symbolic.normal_forms import flatten_to_affine
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.values import Distribution, Value
from planppl.tracer.operations.arrays import sum_scalars
from planppl.tracer.operations.mathematics import remove_angle_wrapping, wrap_scalar
from planppl.tracer.primitives import conditioning, observed_values, sampling
from planppl.tracer.primitives.predictive import compute_joint_moments


def _make_unwrapped_gaussian(trace: Trace, distribution: Distribution) -> Distribution:
    """Return the Gaussian whose wrapped samples follow the WrappedGaussian `distribution`."""
    mean, variance = map(trace.coerce_to_scalar, distribution.components)
    return Distribution(distribution.tag._replace(family="Gaussian"), remove_angle_wrapping(mean), variance)


def _sample_wrapped_gaussian(trace: Trace, distribution: Distribution, site: int | None) -> Value:
    return wrap_scalar(
        trace, sampling.sample_family(trace, _make_unwrapped_gaussian(trace, distribution), site)
    )


def _sample_von_mises(trace: Trace, distribution: Distribution, site: int | None) -> Value:
    """Sample the deviation from the mean, so that the bounds of its support are the least likely angles."""
    mean, concentration = distribution.components
    deviation = sampling.sample_family(trace, Distribution(distribution.tag, 0.0, concentration), site)
    return wrap_scalar(trace, sum_scalars(trace, map(trace.coerce_to_scalar, (mean, deviation))))


def _is_gaussian_sum(trace: Trace, mean: Scalar) -> bool:
    affine = flatten_to_affine(mean)
    return isinstance(affine, Affine) and all(trace.graph.nodes[var].is_gaussian for var in affine.terms)


def _observe_wrapped_gaussian(trace: Trace, distribution: Distribution, value: Value) -> None:
    """Observe `value` plus a sampled number of turns from the unwrapped Gaussian, if its mean is symbolic.

    That number brings `value` nearest to a sample of the predictive Gaussian, which covers every number. It
    is certain where the prediction is much narrower than a turn.
    """
    gaussian = _make_unwrapped_gaussian(trace, distribution)
    mean, variance = gaussian.get_parameters()
    if not _is_gaussian_sum(trace, mean):
        conditioning.observe_family(trace, Distribution(distribution.tag, mean, variance), value)
        return
    is_present, angle = observed_values.read_observed_number(trace, value)
    noise_variance = trace.force_value(variance, "an observed WrappedGaussian")
    (predicted_angle,), ((state_variance,),) = compute_joint_moments(
        trace, [mean], "an observed WrappedGaussian"
    )
    sd = sqrt(state_variance + noise_variance)
    deviation = trace.graph.add_node(Node("Gaussian", 0.0, state_variance + noise_variance), frozenset())
    proposal = predicted_angle + trace.force_value(make_variable_reference(deviation), "a number of turns")
    unwrapped_angle = angle + math.tau * floor((proposal - angle) * (1 / math.tau) + 0.5)
    with trace.restrict_mask(is_present):
        conditioning.observe_value(trace, gaussian, unwrapped_angle)
        log_probability = _compute_turn_log_probability(unwrapped_angle - predicted_angle, sd)
        trace.add_log_weight(trace.force_mask(), -log_probability, may_vanish=False)


def _compute_turn_log_probability(offset: IrValue, sd: IrValue) -> IrValue:
    """Return the log probability that a zero-mean Gaussian with `sd` is within half a turn of `offset`."""
    near_tail, far_tail = (
        compute_normal_probabilities(div(absolute(offset) + half_turn, sd))[1]
        for half_turn in (-math.pi, math.pi)
    )
    return log(near_tail - far_tail)


SAMPLE_HANDLERS = {"WrappedGaussian": _sample_wrapped_gaussian, "VonMises": _sample_von_mises}
OBSERVE_HANDLERS = {"WrappedGaussian": _observe_wrapped_gaussian}
