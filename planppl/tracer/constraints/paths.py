"""The paths of a constraint function between its steps.

Where particles would split into subpopulations, each path keeps the condition on the bits that leads to it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from planppl.ir.dataflow import IrNode, IrValue, and_, equal, is_reduce_max, not_, or_, select
from planppl.psdd.constraints.compilation import resolve_constraint
from planppl.psdd.formula import Formula
from planppl.tracer.core.errors import ProgramError
from planppl.tracer.core.state_shapes import StateShape
from planppl.tracer.core.transitions import Transition


class ConstraintPath(NamedTuple):
    """The program state for the assignments of the bits that satisfy `condition`."""

    condition: IrValue
    shape: StateShape | None  # None before the first step
    uniform_values: Sequence[IrValue] = ()
    varying_values: Sequence[IrValue] = ()


def is_satisfiable(condition: IrValue, bits: tuple[IrNode, ...]) -> bool:
    """Return whether some assignment of `bits` satisfies `condition`."""
    if not isinstance(condition, IrNode):
        return bool(condition)
    if not bits:
        return False
    return resolve_constraint(Formula(condition, bits), len(bits)).compile_bdd().root.satisfiable()


def iterate_successors(
    path: ConstraintPath, transition: Transition, bits: tuple[IrNode, ...]
) -> Iterator[ConstraintPath]:
    """Yield the paths that follow `path` through `transition`: one for each outcome if it is a split."""
    shape = transition.target_shape
    if not isinstance(shape, StateShape):
        return
    # Paths need not agree on their slots, so their loop counters can stay literal.
    shape = replace(shape, flags=shape.flags._replace(is_divergent=False))
    # The maximum of a mask over the particles becomes satisfiability over the assignments.
    uniform_values = [
        is_satisfiable(and_(path.condition, value.args[0] > 0.0), bits)
        if isinstance(value, IrNode) and is_reduce_max(value)
        else value
        for value in transition.uniform_values
    ]
    successor = ConstraintPath(path.condition, shape, uniform_values, transition.varying_values)
    if transition.boundary_kind != "split":
        yield successor
        return
    split_value = transition.exports[0]
    is_boolean_split = tuple(map(type, transition.split_candidates)) == (bool, bool)
    is_covered: IrValue = False
    for candidate in transition.split_candidates or range(len(bits) + 1):
        is_covered = or_(is_covered, equal(split_value, candidate))
        condition = and_(path.condition, equal(split_value, candidate))
        if is_boolean_split or is_satisfiable(condition, bits):
            yield successor._replace(
                condition=condition, shape=shape.with_decisions(*shape.decisions, candidate)
            )
    if not is_boolean_split and is_satisfiable(and_(path.condition, not_(is_covered)), bits):
        raise ProgramError(
            "in a constraint, a length or a slice cannot depend on the bits in this way", "bad-constraint"
        )


def merge_paths(first: ConstraintPath, second: ConstraintPath) -> ConstraintPath:
    """Return the union of `first` and `second`, which have the same shape and uniform values."""
    varying_values = list(
        map(partial(select, first.condition), first.varying_values, second.varying_values, strict=True)
    )
    return first._replace(condition=or_(first.condition, second.condition), varying_values=varying_values)
