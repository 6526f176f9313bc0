"""Maps the coordinate of a parameter to its value, and builds its log prior density.

A parameter with a location-scale prior is *partially non-centred*: its coordinate is standardized by the
product of a Gaussian of that location and scale with a Gaussian *pseudo-likelihood*. With a flat one this is
the non-centred form, and with one that matches the data the coordinate is nearly independent of the prior's
parameters, which removes funnels (Kleppe, 2019).
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from planppl.distributions import FAMILIES
from planppl.distributions.special_functions import build_simplified_log
from planppl.inference.density.parameter_trace import ParameterDraw
from planppl.ir.dataflow import (
    INF,
    IrNode,
    IrValue,
    absolute,
    and_,
    div,
    exp,
    is_literal,
    is_uniform,
    log,
    log_sum_exp,
    maximum,
    select,
    sqrt,
)
from planppl.ir.operations import Opcode
from planppl.tracer.primitives.guided_sampling import map_to_support


class ParameterInputs(NamedTuple):
    """Holds the inputs of one transform. The pseudo-likelihood is `exp(shift * x - precision * x**2 / 2)`."""

    coordinate: IrNode
    precision: IrNode
    shift: IrNode


class Transform(NamedTuple):
    """Holds a parameter as a function of its `ParameterInputs`."""

    value: IrValue
    log_coordinate_density: IrValue
    log_value_density: IrValue
    location_and_scale: tuple[IrValue, ...] = ()  # of the prior, if the pseudo-likelihood is used


def _build_standard_deviation(variance: IrValue) -> IrValue:
    match variance:
        case IrNode(opcode=Opcode.MUL, args=(left, right)) if left is right:
            return absolute(left)
        case IrNode(opcode=Opcode.EXP, args=(log_variance,)):
            return exp(0.5 * log_variance)
    return sqrt(variance)


# By family, a function of its parameters that returns its location, its scale and its standard form.
_STANDARDIZERS: Mapping[str, Callable[..., tuple[IrValue, IrValue, str, tuple[IrValue, ...]]]] = frozendict(
    Gaussian=lambda mean, var: (mean, _build_standard_deviation(var), "Gaussian", (0.0, 1.0)),
    LogNormal=lambda mean, var: (mean, _build_standard_deviation(var), "Gaussian", (0.0, 1.0)),
    StudentT=lambda df, loc, scale: (loc, scale, "StudentT", (df, 0.0, 1.0)),
    Cauchy=lambda loc, scale: (loc, scale, "Cauchy", (0.0, 1.0)),
    Laplace=lambda loc, scale: (loc, scale, "Laplace", (0.0, 1.0)),
)


def _build_location_scale_transform(draw: ParameterDraw, inputs: ParameterInputs) -> Transform:
    assert draw.family is not None
    location, scale, standard_name, standard_params = _STANDARDIZERS[draw.family.name](*draw.params)
    is_hierarchical = not (draw.is_always_noncentered or (is_uniform(location) and is_uniform(scale)))
    standardized: IrValue = inputs.coordinate
    log_jacobian: IrValue = 0.0
    if is_hierarchical:
        shrinkage = div(1.0, 1.0 + inputs.precision * (scale * scale))
        offset = scale * shrinkage * (inputs.shift - inputs.precision * location)
        standardized, log_jacobian = offset + sqrt(shrinkage) * standardized, 0.5 * log(shrinkage)
    log_density = FAMILIES[standard_name].compute_log_density(standardized, *standard_params)
    value = location + scale * standardized
    log_value_density = log_density - select(scale > 0.0, build_simplified_log(scale), 0.0)
    if draw.family.name == "LogNormal":
        value, log_value_density = exp(value), log_value_density - value
    location_and_scale = (location, scale) if is_hierarchical else ()
    return Transform(value, log_density + log_jacobian, log_value_density, location_and_scale)


def _estimate_center_and_width(draw: ParameterDraw) -> tuple[IrValue, IrValue]:
    """Return a typical value of the prior of `draw`, and a typical distance from it or from its bound."""
    if draw.family is None or not all(map(is_uniform, draw.params)):
        return 0.0, 1.0
    if draw.family.name in _STANDARDIZERS and draw.family.has_full_support:
        return _STANDARDIZERS[draw.family.name](*draw.params)[:2]
    mean, variance = draw.family.compute_moments(*draw.params)
    mean = select(absolute(mean) < INF, mean, 0.0)
    width = sqrt(variance) if draw.family.has_full_support else absolute(mean)
    return mean, select(and_(width > 0.0, width < INF), width, 1.0)


def _build_bounded_transform(draw: ParameterDraw, coordinate: IrValue, is_even: bool) -> Transform:
    low, high = 0.0 if is_even else draw.low, draw.high
    center, width = _estimate_center_and_width(draw)
    if not is_literal(low, -INF) and not is_literal(high, INF):
        value, log_jacobian = map_to_support(coordinate, [low, high])
    elif is_literal(low, -INF) and is_literal(high, INF):
        value, log_jacobian = center + width * coordinate, log(width)
    else:
        bound, sign = (low, 1.0) if is_literal(high, INF) else (high, -1.0)
        if is_uniform(bound):
            width = maximum(sign * (center - bound), width)
        log_jacobian = coordinate + log(width)
        value = bound + sign * exp(log_jacobian)
    log_density: IrValue = 0.0
    if draw.family:
        values = [value, -value] if is_even else [value]
        log_density = log_sum_exp(draw.family.compute_log_density(x, *draw.params) for x in values)
    return Transform(value, log_density + log_jacobian, log_density)


def build_transform(draw: ParameterDraw, inputs: ParameterInputs, is_even: bool) -> Transform:
    """Return the transform of `draw`. If `is_even`, its negative values are folded onto the positive ones.

    Where the draw is not made, its coordinate has a standard Gaussian pseudo-prior.
    """
    family = draw.family
    has_own_support = family and family.get_support_bounds(*draw.params) == (draw.low, draw.high)
    if family and family.name in _STANDARDIZERS and has_own_support and not is_even:
        transform = _build_location_scale_transform(draw, inputs)
    else:
        transform = _build_bounded_transform(draw, inputs.coordinate, is_even)
    if draw.mask is True:
        return transform
    pseudo_prior = FAMILIES["Gaussian"].compute_log_density(inputs.coordinate, 0.0, 1.0)
    return transform._replace(
        log_coordinate_density=select(draw.mask, transform.log_coordinate_density, pseudo_prior),
        log_value_density=select(draw.mask, transform.log_value_density, pseudo_prior),
    )
