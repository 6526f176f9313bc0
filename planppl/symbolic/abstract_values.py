"""The abstract values of Cheng et al. (POPL 2025). `planppl.checker.domain` describes their order and join.

They are defined below the checker because the tracer and the conjugacy rules compute with them.
"""

from collections.abc import Iterable, Sequence
from typing import final

from planppl.diagnostics import NO_SPAN
from planppl.ir.dataflow import IrBuilder, IrNode, sum_terms
from planppl.ir.operations import Opcode
from planppl.symbolic.expressions import Apply, Scalar, SymbolicOpcode, is_number
from planppl.symbolic.nodes import Node


@final
class UnkC(int):
    """An unknown constant: a number that depends on no random variable, such as data or a sampled value.

    An instance is the serial number of one such constant. It is the `immediate` of an IR leaf, so that IR
    arithmetic applies to the constant, and equal expressions over it are one node.
    """

    __slots__ = ()

    @staticmethod
    def create_node(builder: IrBuilder, is_uniform: bool) -> IrNode:
        """Return the leaf of a fresh `UnkC` in `builder`. If `is_uniform`, all particles share its value."""
        identity = UnkC(len(builder.interned_nodes))
        return builder.intern_node(Opcode.UNKNOWN, (), identity, is_uniform, False)


@final
class UnkE(Apply):
    """UnkE(S): an unknown expression over at most the set S, `variables`. It matches no conjugacy rule."""

    __slots__ = ()

    def __init__(self, args: Iterable[Scalar], span_index: int = NO_SPAN) -> None:
        """Create UnkE(S), where S is the union of the variables of `args`."""
        super().__init__(SymbolicOpcode.UNKNOWN_FUNCTION, tuple(args), span_index)

    @staticmethod
    def build_expression(args: Sequence[Scalar], span_index: int) -> Scalar:
        """Return an unknown function of `args`. Without variables it is a number, such as their sum."""
        numbers = [arg for arg in args if is_number(arg)]
        return sum_terms(numbers) if len(numbers) == len(args) else UnkE(args, span_index)

    def with_args(self, args: Iterable[Scalar]) -> UnkE:
        return UnkE(args, self.span_index)

    def simplify_with_args(self, args: Sequence[Scalar]) -> Scalar:
        return UnkE.build_expression(args, self.span_index)


class UnkD(Node):
    """UnkD(S) for an empty S: a distribution of which only the family is known, and which has no parents.

    Its parameters are unknown constants. It replaces a node whose swaps are certain to succeed, and it stands
    for a PSDD, whose circuit the checker does not load.
    """

    __slots__ = ()


@final
class TopE:
    """Any expression over any variables. From `span_index` on, the checker knows no value of the program.

    So any variable may be sampled, and any execution may succeed or fail.
    """

    __slots__ = ("span_index",)

    def __init__(self, span_index: int) -> None:
        self.span_index = span_index


@final
class TopD:
    """Any distribution over any variables. From `span_index` on, the graph may not describe every execution.

    It follows a sample that a joined state forced. An execution may keep that variable symbolic, and the
    engines `ds` and `bp` may then sample other parents. The checker still follows the program's values.
    """

    __slots__ = ("span_index",)

    def __init__(self, span_index: int) -> None:
        self.span_index = span_index


def join_tops(old: TopE | TopD | None, new: TopE | TopD) -> TopE | TopD:
    """Return the join of `old` and `new` in the chain None < `TopD` < `TopE`.

    The result has the span of the first `TopD`, or that of the last `TopE`, where the analysis stopped.
    """
    return new if old is None or isinstance(new, TopE) else old
