"""The join of scalars: their common structure if they have one, and otherwise a choice among their classes.

An *expression class* is a set of expressions that no conjugacy rule distinguishes: an `ExpressionKind` and a
set of variables. A *choice* is a chain of selects under unknown masks, so it stands for any of its arms.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from planppl.diagnostics import NO_SPAN
from planppl.ir.dataflow import IrNode, IrValue, is_uniform, not_
from planppl.ir.operations import Opcode
from planppl.symbolic.abstract_values import UnkE
from planppl.symbolic.expressions import (
    Affine,
    Apply,
    Scalar,
    SymbolicOpcode,
    Table,
    Var,
    collect_operations,
    collect_variables,
    count_table_entries,
    is_boolean,
    is_number,
    make_variable_reference,
    match_single_variable,
    sort_variables,
)
from planppl.symbolic.normal_forms import find_first_mask, flatten_to_affine, is_masked_select, match_monomial
from planppl.symbolic.substitution import Substitution
from planppl.tracer.core.trace import Trace

# Operations in an expression, above which the join keeps only its classes. This bounds ascending chains.
MAX_PATTERN_OPERATIONS = 24
# Entries in a joined table, above which it becomes an `UnkE`. It trades precision for speed.
MAX_JOINED_TABLE_ENTRIES = 256
# Masks inside one arm of a choice, above which the arm is not split into cases. Each may double the cases.
MAX_MASKS_PER_ARM = 3

# With variables x and y and numbers a, b and c: "bare_variable" is x, "multiple" is a * x, "inverse" is
# a / x, "affine" is a * x + b * y + c, and "unstructured" is an `UnkE`. The integer k is the item x[k].
type ExpressionKind = (
    Literal["number", "bare_variable", "multiple", "inverse", "affine", "table", "unstructured"] | int
)
type ExpressionClass = tuple[ExpressionKind, frozenset[Var]]

# For each kind, the kinds that are above it in the order when both have the same variables.
_MORE_GENERAL_KINDS: frozendict[ExpressionKind, tuple[ExpressionKind, ...]] = frozendict(
    {"bare_variable": ("multiple", "affine", "table"), "multiple": ("affine",)}
)


class ScalarJoiner:
    """Joins the scalars of two states.

    Equal pairs of numbers join to the same `UnkC`, so an equality that holds in both states is preserved.
    """

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._joined_numbers: dict[tuple[IrValue, IrValue, bool], IrValue] = {}
        self._joined_applications: dict[tuple[Apply, Apply], Scalar | None] = {}

    def join_numbers(self, left: IrValue, right: IrValue) -> IrValue:
        """Return `left` if it is the same literal as `right`, and otherwise an `UnkC`."""
        if not isinstance(left, IrNode) and repr(left) == repr(right):
            return left
        are_boolean = is_boolean(left) and is_boolean(right)
        # A mask and its negation must join to an unknown mask and its negation.
        if are_boolean and (left is False or (isinstance(left, IrNode) and left.opcode == Opcode.NOT)):
            return not_(self.join_numbers(not_(left), not_(right)))
        key = left, right, are_boolean
        if key not in self._joined_numbers:
            are_uniform = is_uniform(left) and is_uniform(right)
            self._joined_numbers[key] = self._make_unknown(are_boolean, are_uniform)
        return self._joined_numbers[key]

    def _make_unknown(self, as_boolean: bool = False, as_uniform: bool = False) -> IrValue:
        unknown = self.trace.make_unknown(as_uniform)
        return unknown > 0.0 if as_boolean else unknown

    def join_structurally(self, left: Scalar, right: Scalar) -> Scalar | None:
        """Return the join of `left` and `right` if they differ only in their numbers, and otherwise None."""
        if is_number(left) and is_number(right):
            return self.join_numbers(left, right)
        if isinstance(left, Affine) and isinstance(right, Affine) and left.terms.keys() == right.terms.keys():
            terms = {
                var: self.join_numbers(coefficient, right.terms[var])
                for var, coefficient in left.terms.items()
            }
            return Affine(self.join_numbers(left.constant, right.constant), terms, left.span_index)
        if isinstance(left, Table) and isinstance(right, Table) and left.variables == right.variables:
            entries = list(map(self.join_numbers, left.entries, right.entries, strict=True))
            return Table(left.variables, entries)
        if not (isinstance(left, Apply) and isinstance(right, Apply)):
            return None
        if (left, right) not in self._joined_applications:
            self._joined_applications[left, right] = self._join_applications(left, right)
        return self._joined_applications[left, right]

    def _join_applications(self, left: Apply, right: Apply) -> Scalar | None:
        if left.opcode != right.opcode or len(left.args) != len(right.args):
            return None
        if left.opcode == SymbolicOpcode.ITEM and left.args[1] != right.args[1]:
            return None
        if len(collect_operations([left])) > MAX_PATTERN_OPERATIONS:
            return None
        args = list(map(self.join_structurally, left.args, right.args, strict=True))
        joined_args = tuple(arg for arg in args if arg is not None)
        return left.with_args(joined_args) if len(joined_args) == len(args) else None

    def join_as_choice(
        self,
        operands: Sequence[Scalar],
        get_representatives: Callable[[frozenset[Var]], frozenset[Var]],
        is_linear_parameter: bool = False,
    ) -> Scalar:
        """Return a choice, under fresh masks, among the maximal expression classes of `operands`.

        `get_representatives` maps variables to those that stand for them in the joined graph. If
        `is_linear_parameter`, the result is a node's mean or table entry, whose linear classes become one.
        """
        classes = {
            (kind, get_representatives(variables))
            for operand in operands
            for kind, variables in _classify_cases(operand)
        }
        are_boolean = all(map(is_boolean, operands))
        span_index = next(
            (operand.span_index for operand in operands if isinstance(operand, (Affine, Apply))), NO_SPAN
        )
        maximal_classes = sorted(_find_maximal_classes(classes, is_linear_parameter), key=_get_sort_key)
        choice, *arms = (
            self._build_most_general(kind, sort_variables(variables), are_boolean, span_index)
            for kind, variables in maximal_classes
        )
        for arm in arms:
            choice = Apply(Opcode.SELECT, (self._make_unknown(as_boolean=True), arm, choice), span_index)
        return choice

    def _build_most_general(
        self, kind: ExpressionKind, variables: list[Var], as_boolean: bool, span_index: int
    ) -> Scalar:
        """Return the most general scalar of `kind` over `variables`."""
        match kind:
            case "number":
                return self._make_unknown(as_boolean)
            case int(item_index):
                return Apply(
                    SymbolicOpcode.ITEM, (make_variable_reference(variables[0]), item_index), span_index
                )
            case "bare_variable":
                return make_variable_reference(variables[0])
            case "inverse":
                numerator = self._make_unknown()
                return Apply(Opcode.DIV, (numerator, make_variable_reference(variables[0])), span_index)
            case "multiple" | "affine":
                terms = {var: self._make_unknown() for var in variables}
                return Affine(self._make_unknown() if kind == "affine" else 0.0, terms, span_index)
            case "table" if (entry_count := count_table_entries(variables)) <= MAX_JOINED_TABLE_ENTRIES:
                return Table(tuple(variables), [self._make_unknown(as_boolean) for _ in range(entry_count)])
        unknown = UnkE(map(make_variable_reference, variables), span_index)
        return Apply(SymbolicOpcode.TRUTH, (unknown,), span_index) if as_boolean else unknown


def _get_sort_key(expression_class: ExpressionClass) -> tuple[str, list[int]]:
    kind, variables = expression_class
    return str(kind), sorted(var.topological_index for var in variables)


def _classify_cases(root: Scalar) -> Iterator[ExpressionClass]:
    """Yield the class of each mask case of `root`."""
    pending = [root]
    visited: set[Apply] = set()
    while pending:
        scalar = pending.pop()
        if not isinstance(scalar, Apply):
            yield _classify_expression(scalar)
        elif scalar not in visited:
            visited.add(scalar)
            if is_masked_select(scalar):
                pending += scalar.args[1:]
                continue
            masks = {inner.args[0] for inner in collect_operations([scalar]) if is_masked_select(inner)}
            if 0 < len(masks) <= MAX_MASKS_PER_ARM and (mask := find_first_mask([scalar])) is not None:
                pending += [Substitution({}, {mask: outcome})(scalar) for outcome in (True, False)]
            else:
                yield _classify_expression(scalar)


def _classify_expression(scalar: Scalar) -> ExpressionClass:
    """Return the least class that contains `scalar`."""
    variables = frozenset(collect_variables([scalar]))
    if is_number(scalar):
        return "number", variables
    if match_single_variable(scalar):
        return "bare_variable", variables
    if isinstance(scalar, Table):
        return "table", variables
    if isinstance(scalar, Apply) and scalar.opcode == SymbolicOpcode.ITEM and isinstance(scalar.args[1], int):
        return scalar.args[1], variables
    monomial = match_monomial(scalar)
    if monomial and (monomial.exponent == -1 or isinstance(scalar, Affine)):
        return "multiple" if monomial.exponent == 1 else "inverse", variables
    return "unstructured" if flatten_to_affine(scalar) is None else "affine", variables


def _find_maximal_classes(classes: set[ExpressionClass], is_linear_parameter: bool) -> set[ExpressionClass]:
    """Merge the `classes` that have a common upper bound, and drop those that another subsumes."""

    def get_merged_kind(kind: ExpressionKind, variables: frozenset[Var]) -> ExpressionKind | None:
        """Return the kind of the single class into which this one is merged, or None if it stays apart."""
        if kind == "unstructured" or (kind in ("affine", "table") and len(variables) > 1):
            return kind
        if is_linear_parameter and kind in ("bare_variable", "multiple", "affine", "table"):
            return "table" if any(var.domain for var in variables) else "affine"
        return None

    merged_classes: dict[ExpressionKind, frozenset[Var]] = {}
    unmerged_classes: list[ExpressionClass] = []
    for kind, variables in classes:
        if merged_kind := get_merged_kind(kind, variables):
            merged_classes[merged_kind] = merged_classes.get(merged_kind, frozenset()) | variables
        else:
            unmerged_classes.append((kind, variables))
    merged_variables = frozenset[Var]().union(*merged_classes.values())

    def is_subsumed(kind: ExpressionKind, variables: frozenset[Var]) -> bool:
        if kind == "number":
            return is_linear_parameter and bool(merged_classes)
        is_linear = kind != "inverse" and not isinstance(kind, int)
        if is_linear and variables <= merged_variables:
            return True
        return any((general_kind, variables) in classes for general_kind in _MORE_GENERAL_KINDS.get(kind, ()))

    maximal_classes = {candidate for candidate in unmerged_classes if not is_subsumed(*candidate)}
    return maximal_classes | set(merged_classes.items())
