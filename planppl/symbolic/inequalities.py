"""Matches the functions of one *inequality*, `a < b` or `a <= b`, and computes its probability."""

from typing import NamedTuple

from planppl.distributions import FAMILIES
from planppl.distributions.gaussian_tails import compute_normal_probabilities
from planppl.ir.dataflow import IrValue, apply_operation, div, equal, exp, floor, not_, select, sqrt
from planppl.ir.operations import Opcode
from planppl.symbolic.expressions import (
    Apply,
    Scalar,
    build_expression,
    collect_operations,
    collect_variables,
    is_boolean,
    is_number,
    iterate_postorder,
)


class StepFunction(NamedTuple):
    """Represent `if_true` where the comparison `opcode` holds for `difference` and 0, else `if_false`."""

    opcode: Opcode
    difference: Scalar
    if_true: IrValue
    if_false: IrValue


def match_step_function(scalar: Scalar, allows_equality: bool = False) -> StepFunction | None:
    """Return `scalar` as a step function, or None unless all its variables are in one inequality.

    If `allows_equality`, that may also be `a == b`.
    """
    opcodes = (Opcode.LT, Opcode.LE, Opcode.EQ) if allows_equality else (Opcode.LT, Opcode.LE)
    inequalities = (operation for operation in collect_operations([scalar]) if operation.opcode in opcodes)
    inequality = next(inequalities, None)
    if inequality is None or not isinstance(scalar, Apply):
        return None
    if_true, if_false = (_substitute_outcome(scalar, inequality, outcome) for outcome in (True, False))
    if not (is_number(if_true) and is_number(if_false)):
        return None
    difference = build_expression(Opcode.SUB, *inequality.args)
    return StepFunction(Opcode(inequality.opcode), difference, if_true, if_false)


def compute_step_probabilities(
    opcode: Opcode, offset: IrValue, scale: IrValue, family_name: str | None, params: tuple[IrValue, ...]
) -> tuple[IrValue, IrValue] | None:
    """Return the probabilities that `offset + scale * X` satisfies `opcode` against 0, and that it does not.

    X has the family `family_name` with `params`, or is zero if `family_name` is None. Return None if that
    family has no CDF on the real line.
    """
    if family_name is None:
        holds = apply_operation(opcode, offset, 0.0)
        return holds, not_(holds)
    family = FAMILIES[family_name]
    if not family.has_log_tails or family.is_circular:
        return None
    if family_name == "Gaussian":
        offset, scale = offset + scale * params[0], sqrt(scale * scale * params[1])
    bound = div(-offset, scale)
    is_increasing = scale > 0.0
    is_constant, holds = equal(scale, 0.0), apply_operation(opcode, offset, 0.0)
    if opcode == Opcode.EQ:
        mass = exp(family.compute_log_density(bound, *params)) if family.is_discrete else 0.0
        mass = select(is_constant, holds, mass)
        return mass, 1.0 - mass
    if family_name == "Gaussian":
        below, above = compute_normal_probabilities(bound)
    else:
        if family.is_discrete:  # the tails put the bound itself below
            is_bound_above = is_increasing if opcode == Opcode.LT else not_(is_increasing)
            bound = select(is_bound_above, -floor(-bound) - 1.0, bound)
        below, above = map(exp, family.compute_log_tails(bound, *params))
    return (
        select(is_constant, holds, select(is_increasing, below, above)),
        select(is_constant, not_(holds), select(is_increasing, above, below)),
    )


def split_conjunction(condition: Scalar) -> list[Scalar]:
    """Return conditions whose conjunction is `condition`. A part with only finite variables stays whole."""
    if not isinstance(condition, Apply) or all(var.domain for var in condition.variables):
        return [condition]
    first, *others = condition.args
    # The merged arms of `first and second` are `second if first else first`.
    is_merged_and = condition.opcode == Opcode.SELECT and others[1] is first and is_boolean(others[0])
    if is_merged_and or condition.opcode == Opcode.AND:
        return [*split_conjunction(first), *split_conjunction(others[0])]
    return [condition]


def bound_mask(mask: Scalar, is_upper: bool = True) -> Scalar:
    """Return an upper or a lower bound on `mask` that has no continuous variable.

    The upper bound assumes that each condition on such a variable can take either value.
    """
    if all(var.domain for var in collect_variables([mask])):
        return mask
    if not isinstance(mask, Apply) or mask.opcode not in (Opcode.AND, Opcode.OR, Opcode.NOT):
        return is_upper
    is_upper ^= mask.opcode == Opcode.NOT
    return build_expression(Opcode(mask.opcode), *(bound_mask(arg, is_upper) for arg in mask.args))


def _substitute_outcome(root: Apply, inequality: Apply, outcome: bool) -> Scalar:
    """Return `root` with `outcome` in place of `inequality`."""
    results: dict[Apply, Scalar] = {inequality: outcome}
    for operation in iterate_postorder(root, results):
        args = [results[arg] if isinstance(arg, Apply) else arg for arg in operation.args]
        results[operation] = operation.simplify_with_args(args) if all(map(is_number, args)) else operation
    return results[root]
