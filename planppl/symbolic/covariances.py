"""Compute the closed-form covariances of output expressions. Nothing here modifies the graph."""

from collections.abc import Sequence
from itertools import combinations

from planppl.ir.dataflow import IrValue, div, select
from planppl.ir.operations import Opcode
from planppl.symbolic.expressions import (
    Affine,
    Apply,
    Scalar,
    SymbolicOpcode,
    Var,
    build_expression,
    collect_variables,
    is_number,
)
from planppl.symbolic.marginals import MarginalSolver
from planppl.symbolic.normal_forms import flatten_to_affine


def compute_covariances(
    solver: MarginalSolver, scalars: Sequence[Scalar]
) -> dict[tuple[int, int], IrValue | None]:
    """Return the covariance in each particle of `scalars[i]` and `scalars[j]`, by (i, j) with i < j.

    It is None where there is no closed form. Pairs that are known to be uncorrelated have no entry.
    """
    symbolic = {index: scalar for index, scalar in enumerate(scalars) if not is_number(scalar)}
    ancestors = {
        index: set(solver.graph.find_ancestors(collect_variables([scalar])))
        for index, scalar in symbolic.items()
    }
    sums = {
        index: affine
        for index, scalar in symbolic.items()
        if isinstance(affine := flatten_to_affine(scalar), Affine)
    }
    noises = {index: _find_gaussian_noises(solver, affine) for index, affine in sums.items()}
    gaussian_sums = {index: item for index, item in sums.items() if solver.means.keys() >= item.terms.keys()}
    rows = solver.compute_joint_moments(list(gaussian_sums.values()))[1] if len(gaussian_sums) > 1 else []
    row_indices = {index: row_index for row_index, index in enumerate(gaussian_sums)}

    def is_mean_independent(index: int, other: int) -> bool:
        """Return whether the mean of `scalars[index]`, given the ancestors of the other, is a number."""
        return bool(own_noises := noises.get(index)) and ancestors[other].isdisjoint(own_noises or ())

    covariances: dict[tuple[int, int], IrValue | None] = {}
    for i, j in combinations(symbolic, 2):
        if ancestors[i].isdisjoint(ancestors[j]) or is_mean_independent(i, j) or is_mean_independent(j, i):
            continue
        if i in row_indices and j in row_indices:
            covariances[i, j] = rows[row_indices[i]][row_indices[j]]
        else:
            covariances[i, j] = _compute_from_moments(solver, scalars[i], scalars[j])
    return covariances


def _find_gaussian_noises(solver: MarginalSolver, affine: Affine) -> set[Var]:
    """Return the variables in whose noises `affine` is linear, or none unless all of them are Gaussians."""
    variables, pending = set[Var](), list(affine.terms)
    while pending:
        if (var := pending.pop()) not in variables:
            variables.add(var)
            node = solver.nodes[var]
            if not (node.is_gaussian and (is_number(mean := node.params[0]) or isinstance(mean, Affine))):
                return set()
            pending += collect_variables([mean])
    return variables


def _compute_from_moments(solver: MarginalSolver, x: Scalar, y: Scalar) -> IrValue | None:
    """Return the covariance of `x` and `y` from their marginal moments and those of their sum, or None."""
    x_moments, y_moments = solver.compute_moments(x), solver.compute_moments(y)
    if x_moments is None or y_moments is None:
        return None
    (x_mean, x_variance), (y_mean, y_variance) = x_moments, y_moments
    x_item, y_item = _match_dirichlet_item(solver, x), _match_dirichlet_item(solver, y)
    if x_item and y_item and x_item[0] is y_item[0]:
        covariance = select(x_mean < 1.0, div(-y_mean * x_variance, 1.0 - x_mean), 0.0)
        return x_variance if x_item == y_item else covariance
    sum_moments = solver.compute_moments(build_expression(Opcode.ADD, x, y))
    return None if sum_moments is None else 0.5 * (sum_moments[1] - x_variance - y_variance)


def _match_dirichlet_item(solver: MarginalSolver, scalar: Scalar) -> tuple[Var, Scalar] | None:
    """Return the variable and the index if `scalar` is an item of a Dirichlet with no parents."""
    if not (isinstance(scalar, Apply) and scalar.opcode == SymbolicOpcode.ITEM):
        return None
    var = next(iter(scalar.variables))
    node = solver.nodes[var]
    return (var, scalar.args[1]) if node.family_name == "Dirichlet" and not node.parents else None
