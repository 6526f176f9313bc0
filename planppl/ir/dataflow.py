"""The hash-consed dataflow graph. Arithmetic on its nodes adds nodes, and only literals fold.

Every function here also accepts Python numbers, with IEEE results in place of exceptions. Code that may
receive literals therefore calls `div`, `power` and `not_` rather than `/`, `**` and `~`.
"""

import math
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from functools import reduce
from operator import attrgetter
from typing import NoReturn, Protocol, final

from planppl.ir.operations import OPERATIONS, Opcode
lazy from planppl.ir.prng import FloatArray

type IrValue = IrNode | float
# An operand that is fixed when the node is created: an index, a table name, (loop id, index) or a routine.
type Immediate = int | str | tuple[int, int] | Routine | None

INF = math.inf
TAPE_TABLE_NAME = "tape"  # the table from which a step loads earlier records


class Routine(Hashable, Protocol):
    """Describe a function that is too long to trace. Its results overwrite its first arguments."""

    cost: int  # approximate, in additions

    @property
    def table(self) -> FloatArray:
        """Return the routine's data, whose first word is the address of its native code.

        That code takes `(table, cells, stride, count)`. Argument k of particle i is `cells[k * stride + i]`,
        and `count` is 1 or a multiple of the vector width.
        """

    def __call__(self, arguments: FloatArray, /) -> FloatArray:
        """Evaluate the routine on `arguments`, of shape (argument count, particle count)."""


# `add`, `sub` and `mul` precede `IrNode` so that they can be its methods directly, which saves a call.
def add(a: IrValue, b: IrValue) -> IrValue:
    """Return `a + b`. Operands are put in creation order, so that `b + a` is the same node."""
    if type(a) is not IrNode:
        if type(b) is not IrNode:
            return a + b
        a, b = b, a
    if type(b) is IrNode:
        if b.creation_index < a.creation_index:
            return _apply_binary(Opcode.ADD, b, a)
        return _apply_binary(Opcode.ADD, a, b)
    return as_float(a) if b == 0 else apply_operation(Opcode.ADD, a, b)


def sub(a: IrValue, b: IrValue) -> IrValue:
    """Return `a - b`."""
    if type(b) is not IrNode:
        return add(a, -b)
    if type(a) is IrNode:
        return _apply_binary(Opcode.SUB, a, b)
    return neg(b) if a == 0 else apply_operation(Opcode.SUB, a, b)


def mul(a: IrValue, b: IrValue) -> IrValue:
    """Return `a * b`. A literal zero absorbs any node, so that sparse matrices stay sparse."""
    if type(a) is not IrNode:
        if type(b) is not IrNode:
            return a * b
        a, b = b, a
    if type(b) is IrNode:
        if b.creation_index < a.creation_index:
            return _apply_binary(Opcode.MUL, b, a)
        return _apply_binary(Opcode.MUL, a, b)
    if b == 0:
        return 0.0
    if b == 1:
        return as_float(a)
    return neg(a) if b == -1 else apply_operation(Opcode.MUL, a, b)


@final
class IrNode:
    """Represent one float64 or Boolean per particle, or one for all particles if `is_uniform`.

    A node is created after its `args`, so `creation_index` is a topological order.
    """

    __slots__ = ("args", "builder", "creation_index", "immediate", "is_boolean", "is_uniform", "opcode")

    def __init__(
        self,
        builder: IrBuilder,
        opcode: Opcode,
        args: tuple[IrValue, ...],
        immediate: Immediate,
        is_uniform: bool,
        is_boolean: bool,
    ) -> None:
        self.builder = builder
        self.opcode = opcode
        self.args = args
        self.immediate = immediate
        self.is_uniform = is_uniform
        self.is_boolean = is_boolean
        self.creation_index = len(builder.interned_nodes)

    @property
    def index(self) -> int:
        """Return the integer immediate: the index of a slot, a draw, a result or a loop."""
        assert isinstance(self.immediate, int)
        return self.immediate

    @property
    def loop_variable(self) -> tuple[int, int]:
        """Return the loop id and the variable index of a `LOOP_VARIABLE` node."""
        assert isinstance(self.immediate, tuple)
        return self.immediate

    @property
    def table_name(self) -> str:
        """Return the name of the table that a `LOAD` node reads."""
        assert isinstance(self.immediate, str)
        return self.immediate

    @property
    def routine(self) -> Routine:
        """Return the routine of a `CALL` node."""
        assert callable(self.immediate)
        return self.immediate

    def __bool__(self) -> NoReturn:
        raise TypeError("an IrNode has no truth value; use `select`")

    def __repr__(self) -> str:
        return f"%{self.creation_index}:{self.opcode}"

    __add__ = add
    __radd__ = add
    __sub__ = sub
    __mul__ = mul
    __rmul__ = mul

    def __rsub__(self, other: IrValue) -> IrValue:
        return sub(other, self)

    def __neg__(self) -> IrValue:
        return neg(self)

    def __lt__(self, other: IrValue) -> IrValue:
        return apply_operation(Opcode.LT, self, other)

    def __le__(self, other: IrValue) -> IrValue:
        return apply_operation(Opcode.LE, self, other)

    def __gt__(self, other: IrValue) -> IrValue:
        return apply_operation(Opcode.LT, other, self)

    def __ge__(self, other: IrValue) -> IrValue:
        return apply_operation(Opcode.LE, other, self)


class IrBuilder:
    """Create and own the nodes of one trace, so that equal expressions are one object."""

    def __init__(self) -> None:
        self.interned_nodes: dict[Hashable, IrNode] = {}
        self.draw_count = 0
        self.loop_count = 0
        self.current_loop_id: int | None = None
        self.has_singular_gaussians = False  # whether a noiseless observation has constrained the state

    def intern_node(
        self,
        opcode: Opcode,
        args: tuple[IrValue, ...],
        immediate: Immediate,
        is_uniform: bool,
        is_boolean: bool,
    ) -> IrNode:
        """Return the node with these fields, and create it if it does not exist."""
        key = (opcode, args, immediate, is_uniform, is_boolean)
        node = self.interned_nodes.get(key)
        if node is None:
            node = self.interned_nodes[key] = IrNode(self, opcode, args, immediate, is_uniform, is_boolean)
        return node

    def read_slot(self, index: int, is_uniform: bool, is_boolean: bool = False) -> IrNode:
        """Return input slot `index` of the step. Uniform and varying slots are numbered separately."""
        return self.intern_node(Opcode.SLOT, (), index, is_uniform, is_boolean)

    def load_entry(self, table_name: str, index: IrValue) -> IrNode:
        """Return entry `index` of the float64 table `table_name`; NaN if `index` is NaN or out of range."""
        return self.intern_node(Opcode.LOAD, (as_float(index),), table_name, is_uniform(index), False)

    def get_particle_index(self) -> IrNode:
        """Return the particle's index in its batch."""
        return self.intern_node(Opcode.PARTICLE_INDEX, (), None, False, False)

    def get_record_address(self, is_uniform: bool) -> IrNode:
        """Return the tape address of this step's record, which all particles share if `is_uniform`."""
        return self.intern_node(Opcode.RECORD_ADDRESS, (), None, is_uniform, False)

    def random_uniform(self) -> IrNode:
        """Return a new draw from the open interval (0, 1)."""
        return self._create_draw(Opcode.RANDOM_UNIFORM)

    def random_normal(self) -> IrNode:
        """Return a new draw from the standard normal distribution."""
        return self._create_draw(Opcode.RANDOM_NORMAL)

    def _create_draw(self, opcode: Opcode) -> IrNode:
        """Return a node whose immediate is the next draw index. In a loop, its operand is the iteration."""
        self.draw_count += 1
        args: tuple[IrValue, ...] = ()
        if self.current_loop_id is not None:
            args = (self.intern_node(Opcode.LOOP_ITERATION, (), self.current_loop_id, False, False),)
        return self.intern_node(opcode, args, self.draw_count - 1, False, False)

    def call_routine(
        self, routine: Routine, arguments: Sequence[IrValue]
    ) -> Callable[[Iterable[int]], list[IrValue]]:
        """Add a call of `routine` on `arguments`, and return a function from result indices to results."""
        all_uniform = all(map(is_uniform, arguments))
        call = (self.intern_node(Opcode.CALL, tuple(map(as_float, arguments)), routine, all_uniform, False),)
        return lambda indices: [self.intern_node(Opcode.RESULT, call, i, all_uniform, False) for i in indices]

    def build_while_loop(
        self, initial_state: Sequence[IrValue], body: Callable[..., tuple[Sequence[IrValue], IrValue]]
    ) -> list[IrValue]:
        """Return the final state of a do-while loop over `body(*state) -> (next_state, should_continue)`.

        Each particle iterates independently, with new draws in each iteration. Loops do not nest, and carry
        only floats. The `LOOP` node has the operands `(*initial_state, *next_state, should_continue)`, and
        the loop id as its immediate.
        """
        loop_id = self.current_loop_id = self.loop_count
        self.loop_count += 1
        indices = range(len(initial_state))
        variables = [self.intern_node(Opcode.LOOP_VARIABLE, (), (loop_id, i), False, False) for i in indices]
        next_state, should_continue = body(*variables)
        self.current_loop_id = None
        args = (*map(as_float, (*initial_state, *next_state)), should_continue)
        loop = self.intern_node(Opcode.LOOP, args, loop_id, False, False)
        return [self.intern_node(Opcode.RESULT, (loop,), i, False, False) for i in indices]


def is_uniform(value: IrValue) -> bool:
    """Return whether all particles share `value`, as they do a literal."""
    return not isinstance(value, IrNode) or value.is_uniform


def is_boolean(value: IrValue) -> bool:
    """Return whether `value` is a Boolean node or a `bool`."""
    return value.is_boolean if isinstance(value, IrNode) else isinstance(value, bool)


def is_literal(value: object, literal: float) -> bool:
    """Return whether `value` is a Python number equal to `literal`."""
    return isinstance(value, (int, float)) and value == literal


def is_reduce_max(value: IrValue) -> bool:
    """Return whether `value` is a `REDUCE_MAX` node."""
    return isinstance(value, IrNode) and value.opcode is Opcode.REDUCE_MAX


def as_float(value: IrValue) -> IrValue:
    """Return `value` as a float, with 0 and 1 for a Boolean."""
    if not isinstance(value, IrNode):
        return float(value)
    if not value.is_boolean:
        return value
    return value.builder.intern_node(Opcode.SELECT, (value, 1.0, 0.0), None, value.is_uniform, False)


def as_boolean(value: IrValue) -> IrValue:
    """Return `value` as a Boolean, which is true for a nonzero float."""
    if not isinstance(value, IrNode):
        return bool(value)
    return value if value.is_boolean else not_(equal(value, 0.0))


def apply_operation(opcode: Opcode, *args: IrValue) -> IrValue:
    """Apply the pure operation `opcode` to `args` as floats, with no simplification but constant folding."""
    builder, all_uniform, all_floats = None, True, True
    for arg in args:
        if isinstance(arg, IrNode):
            builder = arg.builder
            all_uniform = all_uniform and arg.is_uniform
            all_floats = all_floats and not arg.is_boolean
        elif type(arg) is not float:
            all_floats = False
    operation = OPERATIONS[opcode]
    if builder is None:
        return operation.fold_constants(*args)
    if not all_floats:
        args = tuple(map(as_float, args))
    return builder.intern_node(opcode, args, None, all_uniform, operation.returns_boolean)


def _apply_binary(opcode: Opcode, a: IrNode, b: IrNode) -> IrValue:
    """Return `apply_operation(opcode, a, b)`, with a fast path for two float nodes."""
    if a.is_boolean or b.is_boolean:
        return apply_operation(opcode, a, b)
    return a.builder.intern_node(opcode, (a, b), None, a.is_uniform and b.is_uniform, False)


def div(a: IrValue, b: IrValue) -> IrValue:
    """Return `a / b`."""
    return as_float(a) if is_literal(b, 1) else apply_operation(Opcode.DIV, a, b)


def neg(a: IrValue) -> IrValue:
    """Return `-a`."""
    return a.args[0] if isinstance(a, IrNode) and a.opcode is Opcode.NEG else apply_operation(Opcode.NEG, a)


def power(a: IrValue, b: IrValue) -> IrValue:
    """Return `a ** b`. A small literal exponent becomes a square root, a product or its reciprocal."""
    if isinstance(a, IrNode) and not isinstance(b, IrNode):
        if b == 0.5:
            return sqrt(a)
        if b in (0, 1, 2, 3, 4):
            product: IrValue = 1.0
            for _ in range(int(b)):
                product = mul(product, a)
            return product
        if b in (-1, -2):
            return div(1.0, power(a, -b))
    return apply_operation(Opcode.POW, a, b)


def equal(a: IrValue, b: IrValue) -> IrValue:
    """Return the Boolean `a == b`. On nodes, Python's `==` tests identity."""
    return apply_operation(Opcode.EQ, a, b)


def not_(condition: IrValue) -> IrValue:
    """Return the negation of the Boolean `condition`."""
    if not isinstance(condition, IrNode):
        return not condition
    if condition.opcode is Opcode.NOT:
        return condition.args[0]
    return condition.builder.intern_node(Opcode.NOT, (condition,), None, condition.is_uniform, True)


def _apply_connective(opcode: Opcode, absorbing_element: bool, a: IrValue, b: IrValue) -> IrValue:
    """Return `a` AND `b` or `a` OR `b`, simplified by the laws of Boolean algebra."""
    if not isinstance(a, IrNode):
        return absorbing_element if bool(a) is absorbing_element else b
    if not isinstance(b, IrNode):
        return absorbing_element if bool(b) is absorbing_element else a
    if a is b:
        return a
    if b.creation_index < a.creation_index:
        a, b = b, a
    if b.opcode is Opcode.NOT and b.args[0] is a:
        return absorbing_element
    if b.opcode is opcode and a in b.args:
        return b
    return a.builder.intern_node(opcode, (a, b), None, a.is_uniform and b.is_uniform, True)


def and_(*conditions: IrValue) -> IrValue:
    """Return the conjunction of the Boolean `conditions`."""
    result: IrValue = True
    for condition in conditions:
        result = _apply_connective(Opcode.AND, False, result, condition)
    return result


def or_(*conditions: IrValue) -> IrValue:
    """Return the disjunction of the Boolean `conditions`."""
    result: IrValue = False
    for condition in conditions:
        result = _apply_connective(Opcode.OR, True, result, condition)
    return result


def _resolve_nested_select(value: IrValue, condition: IrNode, arm_index: int) -> IrValue:
    """Return operand `arm_index` of `value` if it is a select on `condition`, else `value`."""
    if isinstance(value, IrNode) and value.opcode is Opcode.SELECT and value.args[0] is condition:
        return value.args[arm_index]
    return value


def select(condition: IrValue, if_true: IrValue, if_false: IrValue) -> IrValue:
    """Return `if_true` where `condition` holds, else `if_false`. A NaN in the other arm has no effect."""
    if not isinstance(condition, IrNode):
        return if_true if condition else if_false
    if condition.opcode is Opcode.NOT:
        return select(condition.args[0], if_false, if_true)
    if is_boolean(if_true) and is_boolean(if_false):
        if if_true is if_false:
            return if_true
        return or_(and_(condition, if_true), and_(not_(condition), if_false))
    if_true = _resolve_nested_select(as_float(if_true), condition, 1)
    if_false = _resolve_nested_select(as_float(if_false), condition, 2)
    if if_true == if_false:
        return if_true
    all_uniform = condition.is_uniform and is_uniform(if_true) and is_uniform(if_false)
    args = (condition, if_true, if_false)
    return condition.builder.intern_node(Opcode.SELECT, args, None, all_uniform, False)


def reduce_max(value: IrValue) -> IrValue:
    """Return the maximum of `value` over the particles alive after the step. Valid only as a step output."""
    if not isinstance(value, IrNode) or value.is_uniform:
        return value
    return value.builder.intern_node(Opcode.REDUCE_MAX, (as_float(value),), None, True, value.is_boolean)


def _make_unary_function(opcode: Opcode) -> Callable[[IrValue], IrValue]:
    return lambda a: apply_operation(opcode, a)


absolute = _make_unary_function(Opcode.ABS)
floor = _make_unary_function(Opcode.FLOOR)
sqrt = _make_unary_function(Opcode.SQRT)
exp = _make_unary_function(Opcode.EXP)
log = _make_unary_function(Opcode.LOG)
log1p = _make_unary_function(Opcode.LOG1P)
lgamma = _make_unary_function(Opcode.LGAMMA)


def minimum(a: IrValue, b: IrValue) -> IrValue:
    """Return the smaller of `a` and `b`, or `b` if either is NaN."""
    return apply_operation(Opcode.MIN, a, b)


def maximum(a: IrValue, b: IrValue) -> IrValue:
    """Return the larger of `a` and `b`, or `b` if either is NaN."""
    return apply_operation(Opcode.MAX, a, b)


def is_integer_valued(value: IrValue) -> IrValue:
    """Return the Boolean that holds where `value` is a finite integer."""
    return True if is_boolean(value) else and_(equal(floor(value), value), absolute(value) < INF)


def sum_terms(terms: Iterable[IrValue]) -> IrValue:
    """Return the sum of `terms`, added from left to right."""
    zero: IrValue = 0.0
    return reduce(add, terms, zero)


def log_sum_exp(terms: Iterable[IrValue]) -> IrValue:
    """Return log(sum(exp(`terms`))), computed without overflow."""
    possible_terms = [term for term in terms if not is_literal(term, -INF)]
    if len(possible_terms) < 2:
        return possible_terms[0] if possible_terms else -INF
    shift = maximum(reduce(maximum, possible_terms), -1e300)  # finite, since -inf - -inf is NaN
    return shift + log(sum_terms(exp(term - shift) for term in possible_terms))


def sort_topologically(
    roots: Iterable[IrValue], include_uniform: bool = True, excluded: Container[IrValue] = ()
) -> list[IrNode]:
    """Return the nodes of `roots` and all nodes that they depend on, operands first.

    The search neither returns nor passes through `excluded` nodes, or uniform ones unless `include_uniform`.
    """
    visited: set[IrNode] = set()
    frontier = {root for root in roots if type(root) is IrNode}
    while frontier:
        if excluded or not include_uniform:
            frontier = {
                node for node in frontier if node not in excluded and (include_uniform or not node.is_uniform)
            }
        visited |= frontier
        frontier = {
            arg for node in frontier for arg in node.args if type(arg) is IrNode and arg not in visited
        }
    return sorted(visited, key=attrgetter("creation_index"))
