"""Detect a sum of Gaussians that is *degenerate*: its variance is zero, up to rounding errors.

A noiseless observation of a sum leaves it with coefficients that cancel only approximately. Its computed
variance is then tiny and positive, and a second such observation would divide by it.
"""

from planppl.ir.dataflow import IrValue, absolute, and_, is_literal, not_, or_, select, sum_terms
from planppl.routines.table_layouts import RELATIVE_VARIANCE_FLOOR
from planppl.symbolic.expressions import Scalar, Var, get_affine_parts
from planppl.symbolic.graph import SymbolicGraph
from planppl.symbolic.normal_forms import Monomial, flatten_to_affine, match_monomial

# A sum of coefficients counts as zero up to this fraction of the sum of their absolute values.
CANCELLATION_TOLERANCE = 1e-12


def is_degenerate_sum(graph: SymbolicGraph, scalar: Scalar) -> IrValue:
    """Return the mask under which `scalar` is degenerate. It is false unless `scalar` is linear-Gaussian."""
    noises = _decompose_sum(graph, scalar)
    if noises is None:
        return False
    return not_(
        or_(*(and_(absolute(weight) > 0.0, variance.coefficient > 0.0) for weight, variance in noises))
    )


def add_variance_floor(graph: SymbolicGraph, mean: Scalar, variance: Scalar) -> Scalar:
    """Return the `variance` of an observation of `mean`, plus `RELATIVE_VARIANCE_FLOOR` of that of `mean`.

    It is unchanged unless all those variances have one scale.
    """
    noises = _decompose_sum(graph, mean) or []
    monomials = [match_monomial(variance), *(noise for _, noise in noises)]
    scales = [monomial for monomial in monomials if not (monomial and is_literal(monomial.coefficient, 0))]
    scale, own_variance = scales[0] if scales else None, monomials[0]
    if not (scale and own_variance and all(other and other.has_same_scale(scale) for other in scales)):
        return variance
    mean_variance = sum_terms(weight * weight * noise.coefficient for weight, noise in noises)
    return scale.build_with_coefficient(own_variance.coefficient + RELATIVE_VARIANCE_FLOOR * mean_variance)


def _decompose_sum(graph: SymbolicGraph, scalar: Scalar) -> list[tuple[IrValue, Monomial]] | None:
    """Return the weight and the variance of each independent noise in `scalar`, if it is linear-Gaussian.

    Back-substitution rewrites the sum in terms of the noises of its ancestors in `graph`.
    """
    affine = flatten_to_affine(scalar)
    if affine is None:
        return None
    contributions: dict[Var, list[IrValue]] = {
        var: [coefficient] for var, coefficient in get_affine_parts(affine)[1].items()
    }
    noises = []
    for var in reversed(graph.find_ancestors(contributions)):
        if var not in contributions:  # it is only in a variance
            continue
        node = graph.nodes[var]
        if not node.is_gaussian:
            return None
        mean, variance = flatten_to_affine(node.params[0]), match_monomial(node.params[1])
        if mean is None or variance is None:
            return None
        coefficient = sum_terms(contributions[var])
        magnitude = sum_terms(map(absolute, contributions[var]))
        weight = select(absolute(coefficient) > CANCELLATION_TOLERANCE * magnitude, coefficient, 0.0)
        noises.append((weight, variance))
        for parent, slope in get_affine_parts(mean)[1].items():
            contributions.setdefault(parent, []).append(weight * slope)
    return noises
