"""Keep a masked choice among a few variables from growing deeper with each iteration of a loop.

A *masked choice* is a tree of `select` operations whose conditions are masks. Its leaves are its *arms*. Arms
of the same *form* differ only in their numbers, so they merge into one arm that selects those numbers by
mask.
"""

from collections.abc import Hashable

from planppl.ir.dataflow import IrValue, and_, not_, or_
from planppl.ir.operations import Opcode
from planppl.symbolic.expressions import (
    Apply,
    Scalar,
    build_expression,
    collect_operations,
    collect_sorted_variables,
    is_number,
    iterate_postorder,
    match_single_variable,
)
from planppl.symbolic.normal_forms import is_masked_select, match_monomial, merge_parameters

# These are applied to each arm of a choice, if their other operand is a number.
_DISTRIBUTED_OPCODES = (Opcode.ADD, Opcode.SUB, Opcode.MUL, Opcode.DIV)

type Arm = tuple[IrValue, Scalar]  # the mask of the particles that take the arm, and its value
type ArmsByForm = dict[Hashable, Arm]


def simplify_masked_choice(root: Apply) -> Scalar | None:
    """Return the choice `root` with one arm for each form, or None if that saves no operation."""
    arms = sorted(
        _collect_arms(root),
        key=lambda arm: [var.topological_index for var in collect_sorted_variables([arm[1]])],
    )
    _, choice = arms[0]
    for mask, value in arms[1:]:
        choice = build_expression(Opcode.SELECT, mask, value, choice, span_index=root.span_index)
    return choice if len(collect_operations([choice])) < len(collect_operations([root])) else None


def _collect_arms(root: Apply) -> list[Arm]:
    """Return the arms of `root`, one for each form. Their masks partition the particles."""
    arms_by_operation: dict[Apply, ArmsByForm] = {}

    def get_arms(scalar: Scalar) -> list[Arm]:
        return list(arms_by_operation[scalar].values()) if isinstance(scalar, Apply) else [(True, scalar)]

    for operation in iterate_postorder(root, arms_by_operation):
        arms = arms_by_operation[operation] = {}
        args = operation.args
        symbolic_indices = [index for index, arg in enumerate(args) if not is_number(arg)]
        if is_masked_select(operation) and is_number(condition := args[0]):
            for branch_mask, branch in (condition, args[1]), (not_(condition), args[2]):
                for mask, value in get_arms(branch):
                    _add_arm(arms, and_(branch_mask, mask), value)
        elif operation.opcode in _DISTRIBUTED_OPCODES and len(symbolic_indices) == 1:
            (index,) = symbolic_indices
            for mask, value in get_arms(args[index]):
                _add_arm(arms, mask, operation.simplify_with_args([*args[:index], value, *args[index + 1 :]]))
        else:
            _add_arm(arms, True, operation)
    return get_arms(root)


def _add_arm(arms: ArmsByForm, mask: IrValue, value: Scalar) -> None:
    """Add `value` under `mask` to `arms`, and merge it with any arm of the same form."""
    form = _get_form(value)
    if form in arms:
        existing_mask, existing_value = arms[form]
        if not match_single_variable(value):
            may_be_sum = match_monomial(value) is None
            value = merge_parameters(mask, value, existing_value, may_be_sum)
        mask = or_(mask, existing_mask)
    arms[form] = mask, value


def _get_form(value: Scalar) -> Hashable:
    """Return a key that `value` shares with the values that it can be merged with."""
    if var := match_single_variable(value):
        return var
    if monomial := match_monomial(value):
        return monomial.variable, monomial.exponent
    return value if isinstance(value, Apply) else collect_sorted_variables([value])
