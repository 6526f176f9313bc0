"""Adds the moments from which a step's outputs get their covariance and their tables of probabilities."""

from collections.abc import Sequence
from itertools import combinations

from planppl.distributions import FAMILIES
from planppl.distributions.family import Moments
from planppl.ir.dataflow import IrNode, as_float, is_uniform
from planppl.symbolic.covariances import compute_covariances
from planppl.symbolic.expressions import Scalar, Table, is_boolean
from planppl.symbolic.marginals import MarginalSolver
from planppl.tracer.core.errors import ProgramError
from planppl.tracer.core.output_layouts import (
    MAX_OUTCOME_COUNT,
    DictLayout,
    JointLayout,
    ListLayout,
    LiteralLayout,
    NumberLayout,
    OutputLayout,
    get_value_leaf,
    iterate_scalars,
)

MAX_COVARIANCE_SIZE = 500  # numbers in one value; tracing takes at least quadratic time in this
MAX_COMPILED_COVARIANCE_SIZE = 48  # above this, matrix products are faster than one moment for each pair


def add_outcome_indicators(leaves: list[Scalar]) -> NumberLayout:
    """Return the layout of the last of `leaves`. If its few values are known, append their indicators."""
    leaf_index, scalar = len(leaves) - 1, leaves[-1]
    if is_boolean(scalar):
        return NumberLayout(leaf_index, is_indicator=True)
    if not isinstance(scalar, Table):
        return NumberLayout(leaf_index)
    entries = [float(entry) for entry in scalar.entries if not isinstance(entry, IrNode)]
    if len(entries) < len(scalar.entries) or not all(entry.is_integer() for entry in entries):
        return NumberLayout(leaf_index)
    outcomes = tuple(sorted(set(map(int, entries))))
    if len(outcomes) > MAX_OUTCOME_COUNT:
        return NumberLayout(leaf_index)
    leaves += [Table(scalar.variables, [entry == outcome for entry in entries]) for outcome in outcomes]
    return NumberLayout(leaf_index, outcomes=outcomes)


def needs_components_for_probabilities(solver: MarginalSolver, leaves: Sequence[Scalar]) -> bool:
    """Return whether one of `leaves` may have few integer values whose probabilities no moment gives."""
    for leaf in leaves:
        has_indicators = isinstance(leaf, Table) and not any(
            isinstance(item, IrNode) for item in leaf.entries
        )
        if has_indicators or is_boolean(leaf) or not (components := solver(leaf)):
            continue
        names = [component.family_name for component in components]
        is_constant = names == [None] and is_uniform(components[0].offset)
        if not is_constant and all(name is None or FAMILIES[name].is_discrete for name in names):
            return True
    return False


def build_joint_layout(
    solver: MarginalSolver,
    layout: OutputLayout,
    leaves: Sequence[Scalar],
    moments: Sequence[Moments] | None,
    is_yield: bool,
) -> tuple[OutputLayout, list[Moments]]:
    """Return `layout` as a `JointLayout` if it is a container, and the entries to append to `moments`.

    Only a yield gets entries, since it recurs, and only if all its covariances have a closed form.
    """
    if not isinstance(layout, ListLayout | DictLayout):
        return layout, []
    scalars = dict(iterate_scalars(layout))
    if len(scalars) > MAX_COVARIANCE_SIZE:
        message = (
            f"`covariance` is limited to {MAX_COVARIANCE_SIZE} numbers, and this value has {len(scalars):,}"
        )
        raise ProgramError(message, "too-large")
    joint_layout = JointLayout(layout, tuple(scalars), tuple(scalars.values()), None)
    if moments is None or not is_yield or len(scalars) > MAX_COMPILED_COVARIANCE_SIZE:
        return joint_layout, []
    leaf_indices = [
        None if isinstance(scalar, LiteralLayout) else get_value_leaf(scalar) for scalar in scalars.values()
    ]
    values = [0.0 if index is None else leaves[index] for index in leaf_indices]
    covariances = compute_covariances(solver, values)
    means = [0.0 if index is None else as_float(moments[index][0]) for index in leaf_indices]
    means = [0.0 if is_uniform(mean) else mean for mean in means]  # a shift changes no variance
    entries: list[Moments] = [(mean, 0.0) for mean in means]
    for i, j in combinations(range(len(means)), 2):
        if (covariance := covariances.get((i, j), 0.0)) is None:
            return joint_layout, []
        entries.append((means[i] + means[j], 2.0 * covariance))
    return joint_layout._replace(pair_start=len(moments)), entries
