"""Scalar expressions over random variables.

A `Scalar` is a *number* (an `IrValue`, which may differ among particles but depends on no symbolic variable),
or an `Affine`, a `Table` or an `Apply`. Constructors simplify, so that the swap rules match few forms.
A *mask* is a Boolean `IrNode`: a condition that has a value in each particle.
"""

from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from enum import StrEnum, auto
from functools import partial
from itertools import count
from math import prod
from typing import TypeGuard

from planppl.diagnostics import NO_SPAN
from planppl.distributions.elementary import wrap_angle
from planppl.ir import dataflow
from planppl.ir.dataflow import IrNode, IrValue, is_literal
from planppl.ir.operations import OPERATIONS, Opcode

# Entries of one table. Each is traced separately, so the limit trades exactness against the size of the IR.
MAX_TABLE_ENTRIES = 16_384
# Entries of a table that gains a variable in each iteration, or that an index builds from many variables.
MAX_GROWING_TABLE_ENTRIES = 512

_topological_indices = count()


class SymbolicOpcode(StrEnum):
    """Identify an operation of an `Apply` that the IR does not have."""

    ITEM = auto()  # vector variable, literal index -> that entry
    TRUTH = auto()  # scalar -> whether it is nonzero
    WRAP_ANGLE = auto()  # angle -> the equal angle in [-pi, pi)
    UNKNOWN_FUNCTION = auto()  # that of the checker's `UnkE`; never evaluated


type ExpressionOpcode = Opcode | SymbolicOpcode


class Var:
    """Identify a random variable. Its distribution is a `Node` in the graph."""

    __slots__ = (
        "conditional_parents",
        "domain",
        "is_summary",
        "marginalized_children",
        "sites",
        "topological_index",
    )

    def __init__(
        self, sites: frozenset[int], domain: tuple[float, ...] = (), is_summary: bool = False
    ) -> None:
        self.topological_index = next(_topological_indices)  # greater than that of each parent
        self.sites = sites  # the `sample` calls whose annotations apply to it
        self.domain = domain  # its values if it is finite, else empty
        self.is_summary = is_summary  # in the checker: it represents any number of variables
        # Only delayed sampling maintains these links. Each child has the mask under which its link exists.
        self.conditional_parents: tuple[Var, ...] = ()
        self.marginalized_children: tuple[tuple[Var, IrValue], ...] = ()

    def __repr__(self) -> str:
        return f"v{self.topological_index}"


class Affine:
    """Represent `constant + sum(coefficient * variable)`, with at least one term."""

    __slots__ = ("constant", "span_index", "terms")

    def __init__(self, constant: IrValue, terms: dict[Var, IrValue], span_index: int = NO_SPAN) -> None:
        self.constant = constant
        self.terms = terms
        self.span_index = span_index

    @property
    def variables(self) -> Iterable[Var]:
        return self.terms


class Table:
    """Hold a number for each joint value of the finite `variables`, in row-major order."""

    __slots__ = ("entries", "variables")
    span_index = NO_SPAN

    def __init__(self, variables: tuple[Var, ...], entries: Sequence[IrValue]) -> None:
        self.variables = variables
        self.entries = entries


class Apply:
    """Represent an operation that has no normal form, and is deferred until its variables are sampled."""

    __slots__ = ("args", "is_boolean", "opcode", "span_index", "variables")

    def __init__(self, opcode: ExpressionOpcode, args: tuple[Scalar, ...], span_index: int) -> None:
        self.opcode = opcode
        self.args = args
        self.span_index = span_index
        self.variables = collect_variables(args)
        if opcode == Opcode.SELECT:
            self.is_boolean: bool = is_boolean(args[1]) and is_boolean(args[2])
        else:
            self.is_boolean = opcode in _BOOLEAN_OPCODES

    def with_args(self, args: Iterable[Scalar]) -> Apply:
        """Return the same operation on `args`, unsimplified."""
        return Apply(self.opcode, tuple(args), self.span_index)

    def simplify_with_args(self, args: Sequence[Scalar]) -> Scalar:
        """Return the same operation on `args`, in normal form if it has one."""
        return build_expression(self.opcode, *args, span_index=self.span_index)


Expression = Affine | Table | Apply  # not a `type` statement, so that `isinstance` accepts it
type Scalar = IrValue | Expression
type SampledValue = IrValue | tuple[IrValue, ...]  # a tuple for a vector variable

_BOOLEAN_OPCODES = frozenset(
    [SymbolicOpcode.TRUTH, *(opcode for opcode, info in OPERATIONS.items() if info.returns_boolean)]
)


def is_number(value: object) -> TypeGuard[IrValue]:
    """Return whether `value` is a literal or an IR node."""
    return isinstance(value, (float, IrNode, int))


def get_number(value: object) -> IrValue:
    """Return `value`, which the caller knows to be a literal or an IR node."""
    assert is_number(value)
    return value


def is_tabular(value: object) -> TypeGuard[IrValue | Table]:
    """Return whether `value` is a table or a number, which acts as a table over no variables."""
    return isinstance(value, (float, IrNode, int, Table))


def is_boolean(scalar: Scalar) -> bool:
    """Return whether every value of `scalar` has the Boolean type."""
    if isinstance(scalar, Table):
        return all(map(dataflow.is_boolean, scalar.entries))
    if isinstance(scalar, Apply):
        return scalar.is_boolean
    return not isinstance(scalar, Affine) and dataflow.is_boolean(scalar)


def collect_variables(scalars: Iterable[Scalar]) -> dict[Var, None]:
    """Return the variables of `scalars` as an ordered set, from left to right."""
    variables: dict[Var, None] = {}
    for scalar in scalars:
        if isinstance(scalar, Expression):
            variables.update(dict.fromkeys(scalar.variables))
    return variables


def sort_variables(variables: Iterable[Var]) -> list[Var]:
    """Return `variables` in topological order."""
    return sorted(variables, key=lambda var: var.topological_index)


def collect_sorted_variables(scalars: Iterable[Scalar]) -> tuple[Var, ...]:
    """Return the variables of `scalars` in topological order."""
    return tuple(sort_variables(collect_variables(scalars)))


def make_variable_reference(var: Var) -> Expression:
    """Return the expression whose value is `var`: a table if it is finite, else an affine expression."""
    return Table((var,), var.domain) if var.domain else Affine(0.0, {var: 1.0})


def match_single_variable(scalar: Scalar) -> Var | None:
    """Return the variable to which `scalar` is a plain reference, or None."""
    if isinstance(scalar, Affine) and len(scalar.terms) == 1 and is_literal(scalar.constant, 0):
        ((var, coefficient),) = scalar.terms.items()
        return var if is_literal(coefficient, 1) else None
    if isinstance(scalar, Table) and len(scalar.variables) == 1:
        (var,) = scalar.variables
        return var if tuple(scalar.entries) == var.domain else None
    return None


# Affine expressions.


def make_affine(
    constant: IrValue, terms: Mapping[Var, IrValue], span_index: int = NO_SPAN
) -> IrValue | Affine:
    """Return the sum of `constant` and `terms`, without the terms whose coefficient is a literal 0."""
    nonzero_terms = {
        var: coefficient
        for var, coefficient in terms.items()
        if isinstance(coefficient, IrNode) or coefficient != 0
    }
    return Affine(constant, nonzero_terms, span_index) if nonzero_terms else constant


def get_affine_parts(affine: IrValue | Affine) -> tuple[IrValue, dict[Var, IrValue]]:
    """Return the constant and the terms of `affine`. The caller must not mutate the terms."""
    return (affine.constant, affine.terms) if isinstance(affine, Affine) else (affine, {})


def add_scaled(
    a: IrValue | Affine, scale: IrValue, b: IrValue | Affine, span_index: int = NO_SPAN
) -> IrValue | Affine:
    """Return `a + scale * b`."""
    a_constant, a_terms = get_affine_parts(a)
    b_constant, b_terms = get_affine_parts(b)
    terms = dict(a_terms)
    for var, coefficient in b_terms.items():
        terms[var] = dataflow.add(terms.get(var, 0.0), dataflow.mul(scale, coefficient))
    return make_affine(dataflow.add(a_constant, dataflow.mul(scale, b_constant)), terms, span_index)


# Tables.


def count_table_entries(variables: Iterable[Var]) -> int:
    """Return the number of joint values of the finite `variables`."""
    return prod(len(var.domain) for var in variables)


def may_exceed_growth_limit(variables: Collection[Var]) -> bool:
    """Return whether a table over `variables` may exceed `MAX_GROWING_TABLE_ENTRIES`."""
    has_summary = any(var.is_summary for var in variables)
    return has_summary or count_table_entries(variables) > MAX_GROWING_TABLE_ENTRIES


def broadcast_entries(table: IrValue | Table, variables: tuple[Var, ...]) -> Sequence[IrValue]:
    """Return the row-major entries of `table` over `variables`, a superset of its variables in any order."""
    if not isinstance(table, Table):
        return [table] * count_table_entries(variables)
    if table.variables == variables:
        return table.entries
    strides = {var: count_table_entries(table.variables[i + 1 :]) for i, var in enumerate(table.variables)}
    offsets = [0]
    for var in variables:
        stride = strides.get(var, 0)
        offsets = [offset + index * stride for offset in offsets for index in range(len(var.domain))]
    return [table.entries[offset] for offset in offsets]


def make_table(variables: tuple[Var, ...], entries: Sequence[IrValue]) -> IrValue | Table:
    """Return the table of `entries` over `variables`, or a single entry if all are equal."""
    first = entries[0]
    return first if all(entry == first for entry in entries) else Table(variables, entries)


def map_table_entries(function: Callable[..., IrValue], *tables: IrValue | Table) -> IrValue | Table:
    """Return `function` applied elementwise to `tables`, which are broadcast to all their variables."""
    variables = collect_sorted_variables(tables)
    operands = [broadcast_entries(table, variables) for table in tables]
    return make_table(variables, list(map(function, *operands, strict=True)))


def slice_table(table: IrValue | Table, var: Var) -> list[IrValue | Table]:
    """Return the slice of `table` at each value in the domain of `var`."""
    if not isinstance(table, Table) or var not in table.variables:
        return [table] * len(var.domain)
    remaining = tuple(other for other in table.variables if other is not var)
    entries = broadcast_entries(table, (var, *remaining))
    size = count_table_entries(remaining)
    return [make_table(remaining, entries[start : start + size]) for start in range(0, len(entries), size)]


def stack_tables(var: Var, slices: Sequence[IrValue | Table]) -> IrValue | Table:
    """Return the table that has `slices` along `var`. This is the inverse of `slice_table`."""
    remaining = collect_sorted_variables(slices)
    return make_table((var, *remaining), [*broadcast_entries(table, remaining) for table in slices])


def select_by_value(value: IrValue, domain: Sequence[float], options: Sequence[IrValue]) -> IrValue:
    """Return the element of `options` at the index of `value` in `domain`."""
    if len(options) == 1:
        return options[0]
    if tuple(options) == tuple(domain) and isinstance(options[0], bool) == dataflow.is_boolean(value):
        return value
    if len(domain) == 2 and domain[1] is True:
        return dataflow.select(dataflow.as_boolean(value), options[1], options[0])
    result = options[-1]
    for key, option in zip(domain[-2::-1], options[-2::-1], strict=True):
        result = dataflow.select(dataflow.equal(value, key), option, result)
    return result


def select_table_slice(
    value: IrValue, domain: Sequence[float], slices: Sequence[IrValue | Table]
) -> IrValue | Table:
    """Return the element of `slices` at the index of `value` in `domain`, as one table."""
    return map_table_entries(lambda *options: select_by_value(value, domain, options), *slices)


# The simplifying constructor.

# The function that applies each opcode to numbers.
NUMERIC_OPERATIONS: dict[ExpressionOpcode, Callable[..., IrValue]] = {
    **{opcode: partial(dataflow.apply_operation, opcode) for opcode in OPERATIONS},
    Opcode.ADD: dataflow.add,
    Opcode.SUB: dataflow.sub,
    Opcode.MUL: dataflow.mul,
    Opcode.DIV: dataflow.div,
    Opcode.NEG: dataflow.neg,
    Opcode.POW: dataflow.power,
    Opcode.AND: dataflow.and_,
    Opcode.OR: dataflow.or_,
    Opcode.NOT: dataflow.not_,
    SymbolicOpcode.TRUTH: dataflow.as_boolean,
    SymbolicOpcode.WRAP_ANGLE: wrap_angle,
    Opcode.SELECT: dataflow.select,
}


def build_expression(opcode: ExpressionOpcode, *args: Scalar, span_index: int = NO_SPAN) -> Scalar:
    """Return `opcode` applied to `args`, in normal form if it has one, else as an `Apply`."""
    if all(map(is_number, args)):
        return NUMERIC_OPERATIONS[opcode](*args)
    if opcode == Opcode.SELECT:
        simplified = _simplify_select(args, span_index)
    else:
        simplified = _simplify_arithmetic(opcode, args[0], args[-1], span_index)
    if simplified is not None:
        return simplified
    tables = [arg for arg in args if is_tabular(arg)]
    if len(tables) == len(args) and _can_tabulate(opcode, tables):
        return map_table_entries(NUMERIC_OPERATIONS[opcode], *tables)
    return Apply(opcode, args, span_index)


def _can_tabulate(opcode: ExpressionOpcode, args: Sequence[IrValue | Table]) -> bool:
    if opcode == Opcode.SELECT and isinstance(args[0], IrNode):
        # A mask that selects between different variables must remain a select, so that a hoist splits on it.
        return len({frozenset(arg.variables) for arg in args if isinstance(arg, Table)}) == 1
    return count_table_entries(collect_variables(args)) <= MAX_TABLE_ENTRIES


def _is_provably_equal(a: Scalar, b: Scalar) -> bool:
    if isinstance(a, Affine) and isinstance(b, Affine):
        return a.constant == b.constant and a.terms == b.terms
    return a is b


def _simplify_select(args: Sequence[Scalar], span_index: int) -> Scalar | None:
    """Return a simpler form of the select on `args`, or None if no identity applies."""
    condition, if_true, if_false = args
    if isinstance(condition, IrNode) and condition.opcode == Opcode.NOT:
        return build_expression(Opcode.SELECT, condition.args[0], if_false, if_true, span_index=span_index)
    if isinstance(condition, bool):
        return if_true if condition else if_false
    return if_false if _is_provably_equal(if_true, if_false) else None


def _simplify_arithmetic(opcode: ExpressionOpcode, a: Scalar, b: Scalar, span_index: int) -> Scalar | None:
    """Return `opcode` on `a` and `b` by an identity or in affine form, or None. If unary, `b` is `a`."""
    if opcode in (Opcode.AND, Opcode.OR) and (isinstance(a, bool) or isinstance(b, bool)):
        literal, operand = (a, b) if isinstance(a, bool) else (b, a)
        identity_element = opcode == Opcode.AND
        return operand if literal == identity_element else literal
    if opcode == SymbolicOpcode.TRUTH and is_boolean(a):
        return a
    if opcode == Opcode.MUL and (is_literal(a, 0) or is_literal(b, 0)):
        return 0.0
    is_additive = opcode in (Opcode.ADD, Opcode.SUB)
    if (is_additive and is_literal(b, 0)) or (
        opcode in (Opcode.MUL, Opcode.DIV, Opcode.POW) and is_literal(b, 1)
    ):
        return None if is_boolean(a) else a  # the operation converts a Boolean to a float
    if not isinstance(a, (Affine, IrNode, float, int)) or not isinstance(b, (Affine, IrNode, float, int)):
        return None
    if is_additive:
        return add_scaled(a, 1.0 if opcode == Opcode.ADD else -1.0, b, span_index)
    if opcode == Opcode.NEG:
        return add_scaled(0.0, -1.0, a, span_index)
    if opcode == Opcode.MUL and not isinstance(a, Affine):
        return add_scaled(0.0, a, b, span_index)
    if opcode in (Opcode.MUL, Opcode.DIV) and not isinstance(b, Affine):
        return add_scaled(0.0, b if opcode == Opcode.MUL else dataflow.div(1.0, b), a, span_index)
    return None


# Traversal.


def collect_operations(scalars: Iterable[Scalar]) -> list[Apply]:
    """Return the distinct `Apply` nodes of `scalars` in preorder: outermost and leftmost first."""
    operations: dict[Apply, None] = {}
    stack = list(scalars)[::-1]
    while stack:
        scalar = stack.pop()
        if isinstance(scalar, Apply) and scalar not in operations:
            operations[scalar] = None
            stack.extend(scalar.args[::-1])
    return list(operations)


def iterate_postorder(root: Apply, visited: Container[Apply]) -> Iterator[Apply]:
    """Yield the `Apply` nodes of `root` that are not in `visited`, arguments first, without recursion.

    The caller must add each node to `visited` before it requests the next.
    """
    stack = [root]
    while stack:
        unvisited_args = [arg for arg in stack[-1].args if isinstance(arg, Apply) and arg not in visited]
        if unvisited_args:
            stack += unvisited_args
        elif (operation := stack.pop()) not in visited:
            yield operation
