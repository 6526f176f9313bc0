"""Condition linear Gaussians on an inequality, by sampling its sum from a truncated distribution."""

from collections.abc import Iterable
from typing import NamedTuple

from planppl.distributions import FAMILIES
from planppl.distributions.gaussian_tails import compute_normal_log_tail, sample_truncated_gaussian
from planppl.distributions.truncated import format_truncated_name
from planppl.ir.dataflow import INF, IrNode, IrValue, absolute, and_, div, select, sqrt
from planppl.symbolic.expressions import Affine, Scalar, add_scaled, is_number
from planppl.symbolic.graph import SymbolicGraph
from planppl.symbolic.hoisting import Hoister, HoistResult, is_linear_gaussian
from planppl.symbolic.inequalities import match_step_function
from planppl.symbolic.nodes import Node
from planppl.symbolic.normal_forms import flatten_to_affine


class _LowerBound(NamedTuple):
    """The inequality `total > bound`. A large `bound` stays out of `total`, whose digits it would absorb."""

    total: Affine
    bound: IrValue

    def is_opposite(self, other: _LowerBound) -> bool:
        """Return whether the total of `other` is known to be the negative of this one."""
        terms, other_terms = self.total.terms, other.total.terms
        return terms.keys() == other_terms.keys() and all(
            -value is other_terms[var] if isinstance(value, IrNode) else -value == other_terms[var]
            for var, value in terms.items()
        )


def truncate_gaussians(
    graph: SymbolicGraph, condition: Scalar, mask: IrValue, later_conditions: Iterable[Scalar] = ()
) -> IrValue | None:
    """Condition `graph` under `mask` on a sample of the sum in `condition`, given that `condition` holds.

    If one of `later_conditions` bounds that sum on the other side, the sample satisfies it too. Return the
    log probability of those bounds, or None if `condition` is not an inequality of linear Gaussians. A
    particle in which the sum is constant is unchanged and has the result 0, so the caller must still test the
    conditions. It must also sample the variables of `condition`, whose values this does not record.
    """
    lower = _match_lower_bound(condition)
    if lower is None:
        return None
    node = Node("Gaussian", lower.total, 0.0)
    is_linear = all(is_linear_gaussian(graph.nodes[var]) for var in graph.find_ancestors(node.parents))
    if not is_linear or graph.can_skip_gaussian_swaps(node):
        return None

    result = Hoister(graph.nodes)(node)
    assert isinstance(result, HoistResult) and result.marginal
    mean, variance = filter(is_number, result.marginal.params)
    sd = sqrt(variance)
    z = div(lower.bound - mean, sd)
    is_truncated = and_(mask, absolute(z) < INF)
    later_bounds = filter(None, map(_match_lower_bound, map(graph.substitute_samples, later_conditions)))
    if opposite := next(filter(lower.is_opposite, later_bounds), None):
        value, log_probability = _sample_interval(graph, mean, variance, lower.bound, -opposite.bound)
        is_truncated = and_(is_truncated, absolute(log_probability) < INF)
    else:
        value = sample_truncated_gaussian(graph.builder, mean, sd, lower.bound)
        log_probability = compute_normal_log_tail(z)
    graph.store_posteriors(result, value, is_truncated)
    return select(is_truncated, log_probability, 0.0)


def _match_lower_bound(condition: Scalar) -> _LowerBound | None:
    """Return `condition` as a lower bound on an affine sum, or None if it is no such inequality."""
    function = match_step_function(condition)
    if function is None or {function.if_true, function.if_false} != {True, False}:
        return None
    difference = flatten_to_affine(function.difference)
    if not isinstance(difference, Affine):
        return None
    sign = -1.0 if function.if_true else 1.0
    total = add_scaled(0.0, sign, Affine(0.0, difference.terms))
    return _LowerBound(total, -sign * difference.constant) if isinstance(total, Affine) else None


def _sample_interval(
    graph: SymbolicGraph, mean: IrValue, variance: IrValue, low: IrValue, high: IrValue
) -> tuple[IrValue, IrValue]:
    """Return a Gaussian's sample between `low` and `high`, and the log probability of that interval."""
    gaussian = FAMILIES["Gaussian"]
    truncated = FAMILIES[format_truncated_name(gaussian, has_low=True, has_high=True)]
    value = truncated.draw_sample(graph.builder, mean, variance, low, high)
    assert is_number(value)
    log_density = truncated.compute_log_density(value, mean, variance, low, high)
    return value, gaussian.compute_log_density(value, mean, variance) - log_density
