"""Pattern matching of expressions against the monomial, affine and quadratic forms.

The matchers are incomplete: None means unproved, not impossible. A *masked select* is a select whose
condition is a mask, and a *case* is an assignment of outcomes to masks that resolves all such selects.
"""

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

from planppl.ir import dataflow
from planppl.ir.dataflow import IrNode, IrValue, is_literal
from planppl.ir.operations import Opcode
from planppl.symbolic.abstract_values import UnkE
from planppl.symbolic.expressions import (
    NUMERIC_OPERATIONS,
    Affine,
    Apply,
    ExpressionOpcode,
    Scalar,
    Table,
    Var,
    add_scaled,
    build_expression,
    collect_operations,
    collect_variables,
    get_affine_parts,
    is_number,
    is_tabular,
    iterate_postorder,
    make_affine,
    map_table_entries,
)

# Variables in a masked select that is carried across iterations. With more, it counts as unbounded.
MAX_CHOICE_VARIABLES = 5
# Operations in an expression that `match_quadratic` expands. The limit bounds its recursion.
MAX_QUADRATIC_OPERATIONS = 32
# Cases. The count of a subexpression saturates here, so that nested products remain small integers.
_SATURATED_CASE_COUNT = 1 << 30

_ADDITIVE_OPCODES = frozenset({Opcode.ADD, Opcode.SUB, Opcode.NEG, Opcode.SELECT})
_MULTIPLICATIVE_OPCODES = frozenset({Opcode.MUL, Opcode.DIV})
_AFFINE_OPCODES = _ADDITIVE_OPCODES | _MULTIPLICATIVE_OPCODES


class Monomial(NamedTuple):
    """Represent `coefficient * variable ** exponent`, for an exponent of 1 or -1, or a plain `coefficient`.

    Its *scale* is the factor `variable ** exponent`.
    """

    coefficient: IrValue
    variable: Var | None = None
    exponent: int = 0

    def has_same_scale(self, other: Monomial) -> bool:
        """Return whether `other` differs from this monomial at most in its coefficient."""
        return self.variable is other.variable and self.exponent == other.exponent

    def build_with_coefficient(self, coefficient: IrValue) -> Scalar:
        """Return the expression for `coefficient` times the scale of this monomial."""
        if self.variable is None or is_literal(coefficient, 0):
            return coefficient
        if self.exponent == 1:
            return Affine(0.0, {self.variable: coefficient})
        return build_expression(Opcode.DIV, coefficient, Affine(0.0, {self.variable: 1.0}))


def match_monomial(scalar: Scalar) -> Monomial | None:
    """Return `scalar` as a monomial, or None."""
    if is_number(scalar):
        return Monomial(scalar)
    if isinstance(scalar, Affine) and len(scalar.terms) == 1 and is_literal(scalar.constant, 0):
        ((var, coefficient),) = scalar.terms.items()
        return Monomial(coefficient, var, 1)
    if not isinstance(scalar, Apply):
        return None
    if scalar.opcode in _MULTIPLICATIVE_OPCODES:
        return _combine_monomials(scalar.opcode, *map(match_monomial, scalar.args))
    if scalar.opcode == Opcode.POW:
        base, exponent = scalar.args
        if is_literal(exponent, 2):
            return _match_square(base)
        if is_literal(exponent, -1):
            return _match_reciprocal(base)
    return None


def _match_square(scalar: Scalar) -> Monomial | None:
    """Return `scalar ** 2` as a monomial, or None. This recovers the variance from an `sd` parameter."""
    if is_number(scalar):
        return Monomial(dataflow.mul(scalar, scalar))
    if not isinstance(scalar, Apply):
        return None
    opcode, args = scalar.opcode, scalar.args
    if opcode in _MULTIPLICATIVE_OPCODES:
        return _combine_monomials(opcode, *map(_match_square, args))
    if opcode == Opcode.SQRT or (opcode == Opcode.POW and is_literal(args[1], 0.5)):
        return match_monomial(args[0])
    if opcode == Opcode.POW and is_literal(args[1], -0.5):
        return _match_reciprocal(args[0])
    return None


def _match_reciprocal(scalar: Scalar) -> Monomial | None:
    return _combine_monomials(Opcode.DIV, Monomial(1.0), match_monomial(scalar))


def _combine_monomials(
    opcode: ExpressionOpcode, left: Monomial | None, right: Monomial | None
) -> Monomial | None:
    """Return `left * right` or `left / right` according to `opcode`, or None if both have a variable."""
    if left is None or right is None or (left.variable and right.variable):
        return None
    var = left.variable or right.variable
    if opcode == Opcode.MUL:
        return Monomial(
            dataflow.mul(left.coefficient, right.coefficient), var, left.exponent + right.exponent
        )
    return Monomial(dataflow.div(left.coefficient, right.coefficient), var, left.exponent - right.exponent)


def is_masked_select(operation: Apply) -> bool:
    """Return whether `operation` is a select whose condition has a value in each particle."""
    return operation.opcode == Opcode.SELECT and isinstance(operation.args[0], IrNode)


def find_first_mask(scalars: Iterable[Scalar]) -> IrNode | None:
    """Return the mask of the outermost, leftmost masked select in `scalars`, or None."""
    for operation in collect_operations(scalars):
        if operation.opcode == Opcode.SELECT and isinstance(mask := operation.args[0], IrNode):
            return mask
    return None


def is_unbounded_choice(scalar: Scalar) -> bool:
    """Return whether masks in `scalar` select one of more than `MAX_CHOICE_VARIABLES` variables.

    Such an expression results from a loop in which each iteration may replace the variable.
    """
    if not (isinstance(scalar, Apply) and is_masked_select(scalar)):
        return False
    if len(scalar.variables) <= MAX_CHOICE_VARIABLES and not any(var.is_summary for var in scalar.variables):
        return False
    arms = (*operation.args[1:] for operation in collect_operations([scalar]) if is_masked_select(operation))
    return all(
        len(collect_variables([arm])) <= 1 or (isinstance(arm, Apply) and is_masked_select(arm))
        for arm in arms
    )


def compute_max_case_count(scalars: Sequence[Scalar]) -> int:
    """Return an upper bound on the number of cases into which masks split `scalars`."""
    case_counts: dict[Apply, int] = {}
    roots = [scalar for scalar in scalars if isinstance(scalar, Apply)]
    for root in roots:
        for operation in iterate_postorder(root, case_counts):
            arg_counts = [case_counts[arg] if isinstance(arg, Apply) else 1 for arg in operation.args]
            case_count = sum(arg_counts[1:]) if is_masked_select(operation) else prod(arg_counts)
            case_counts[operation] = min(case_count, _SATURATED_CASE_COUNT)
    masks = {operation.args[0] for operation in case_counts if is_masked_select(operation)}
    return min(prod(case_counts[root] for root in roots), 1 << len(masks))


def _select_affine(mask: IrValue, if_true: IrValue | Affine, if_false: IrValue | Affine) -> IrValue | Affine:
    """Return the select on `mask` as one affine expression, with a select in each coefficient."""
    true_constant, true_terms = get_affine_parts(if_true)
    false_constant, false_terms = get_affine_parts(if_false)
    terms = {
        var: dataflow.select(mask, true_terms.get(var, 0.0), false_terms.get(var, 0.0))
        for var in true_terms | false_terms
    }
    return make_affine(dataflow.select(mask, true_constant, false_constant), terms)


def flatten_to_affine(scalar: Scalar) -> IrValue | Affine | None:
    """Return `scalar` as one affine expression with its masks moved into the coefficients, or None."""
    if not isinstance(scalar, Apply):
        return None if isinstance(scalar, Table) else scalar
    results: dict[Apply, IrValue | Affine] = {}
    for operation in iterate_postorder(scalar, results):
        args = [
            results[arg] if isinstance(arg, Apply) else arg
            for arg in operation.args
            if not isinstance(arg, Table)
        ]
        has_table_operand = len(args) < len(operation.args)
        if has_table_operand or operation.opcode not in _AFFINE_OPCODES:
            return None
        result: Scalar
        if operation.opcode == Opcode.SELECT and is_number(mask := args[0]):
            result = _select_affine(mask, *args[1:])
        else:
            result = build_expression(operation.opcode, *args)
        if isinstance(result, (Apply, Table)):
            return None
        results[operation] = result
    return results[scalar]


def sum_affine_coefficients(scalar: Scalar) -> IrValue | None:
    """Return the constant plus the coefficients of `flatten_to_affine(scalar)`, in linear time, or None."""
    if not isinstance(scalar, Apply):
        if isinstance(scalar, Affine):
            return scalar.constant + dataflow.sum_terms(scalar.terms.values())
        return None if isinstance(scalar, Table) else scalar
    sums: dict[Apply, IrValue] = {}  # the value of each operation where all its variables are 1
    for operation in iterate_postorder(scalar, sums):
        opcode, args = operation.opcode, operation.args
        if opcode == Opcode.MUL:
            is_affine = any(map(is_number, args))
        elif opcode in (Opcode.DIV, Opcode.SELECT):
            is_affine = is_number(args[opcode == Opcode.DIV])
        else:
            is_affine = opcode in _AFFINE_OPCODES
        operands = [sums[arg] if isinstance(arg, Apply) else sum_affine_coefficients(arg) for arg in args]
        if not is_affine or any(operand is None for operand in operands):
            return None
        sums[operation] = NUMERIC_OPERATIONS[opcode](*operands)
    return sums[scalar]


def merge_parameters(mask: IrValue, if_true: Scalar, if_false: Scalar, is_mean: bool = False) -> Scalar:
    """Return the parameter that is `if_true` under `mask`, else `if_false`, in a normal form that both have.

    The form is a table, an affine expression for a Gaussian's mean (`is_mean`), or else a monomial.
    """
    if is_tabular(if_true) and is_tabular(if_false):
        return map_table_entries(dataflow.select, mask, if_true, if_false)
    selection = build_expression(Opcode.SELECT, mask, if_true, if_false)
    if is_mean:
        affine = flatten_to_affine(selection)
        return selection if affine is None else affine
    left, right = match_monomial(if_true), match_monomial(if_false)
    if left and right and (left.has_same_scale(right) or is_literal(if_true, 0) or is_literal(if_false, 0)):
        scale = left if left.variable else right
        return scale.build_with_coefficient(dataflow.select(mask, left.coefficient, right.coefficient))
    return selection


def find_nonlinear_subexpression(scalar: Scalar) -> Scalar:
    """Return the innermost subexpression that prevents `scalar` from being affine."""
    while isinstance(scalar, Apply):
        nonlinear_args = [arg for arg in scalar.args if flatten_to_affine(arg) is None]
        is_scaling = scalar.opcode in _MULTIPLICATIVE_OPCODES and not all(
            collect_variables([arg]) for arg in scalar.args
        )
        if not nonlinear_args or not (scalar.opcode in _ADDITIVE_OPCODES or is_scaling):
            break
        if isinstance(nonlinear_args[0], Table):
            return UnkE(nonlinear_args[:1], scalar.span_index)  # a table has no span of its own
        scalar = nonlinear_args[0]
    return scalar


class QuadraticForm(NamedTuple):
    """Represent `linear + sum(x * y for x, y in products)`."""

    linear: IrValue | Affine
    products: tuple[tuple[IrValue | Affine, IrValue | Affine], ...] = ()

    def scale_by(self, factor: IrValue) -> QuadraticForm:
        """Return this form multiplied by `factor`."""
        products = tuple((add_scaled(0.0, factor, x), y) for x, y in self.products)
        return QuadraticForm(add_scaled(0.0, factor, self.linear), products)


def match_quadratic(scalar: Scalar) -> QuadraticForm | None:
    """Return `scalar` as a quadratic form, or None."""
    if (affine := flatten_to_affine(scalar)) is not None:
        return QuadraticForm(affine)
    if not isinstance(scalar, Apply) or len(collect_operations([scalar])) > MAX_QUADRATIC_OPERATIONS:
        return None
    opcode, args = scalar.opcode, scalar.args
    if opcode == Opcode.POW and is_literal(args[1], 2):
        opcode, args = Opcode.MUL, (args[0], args[0])
    left, right = match_quadratic(args[0]), match_quadratic(args[-1])
    if left is None or right is None:
        return None
    if opcode in (Opcode.ADD, Opcode.SUB):
        right = right.scale_by(1.0 if opcode == Opcode.ADD else -1.0)
        return QuadraticForm(add_scaled(left.linear, 1.0, right.linear), left.products + right.products)
    if opcode == Opcode.MUL and not left.products:
        if not right.products:
            return QuadraticForm(0.0, ((left.linear, right.linear),))
        left, right = right, left
    if opcode in _MULTIPLICATIVE_OPCODES and not right.products and is_number(right.linear):
        return left.scale_by(right.linear if opcode == Opcode.MUL else dataflow.div(1.0, right.linear))
    return None
