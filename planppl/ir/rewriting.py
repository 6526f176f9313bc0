"""Substitution of values for nodes of the dataflow graph."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from planppl.ir import dataflow
from planppl.ir.dataflow import IrNode, IrValue, apply_operation, sort_topologically
from planppl.ir.operations import OPERATIONS, Opcode

# The constructors that simplify, or whose operands are not all floats.
_CONSTRUCTORS: Mapping[Opcode, Callable[..., IrValue]] = frozendict(
    {
        Opcode.ADD: dataflow.add,
        Opcode.SUB: dataflow.sub,
        Opcode.MUL: dataflow.mul,
        Opcode.DIV: dataflow.div,
        Opcode.NEG: dataflow.neg,
        Opcode.AND: dataflow.and_,
        Opcode.OR: dataflow.or_,
        Opcode.NOT: dataflow.not_,
        Opcode.SELECT: dataflow.select,
    }
)


def _rebuild_node(node: IrNode, args: Sequence[IrValue]) -> IrValue:
    """Return the operation of `node` on the operands `args`, in their builder if any is a node."""
    if constructor := _CONSTRUCTORS.get(node.opcode):
        return constructor(*args)
    if node.opcode in OPERATIONS:
        return apply_operation(node.opcode, *args)
    builder = next((arg.builder for arg in args if isinstance(arg, IrNode)), node.builder)
    return builder.intern_node(node.opcode, tuple(args), node.immediate, node.is_uniform, node.is_boolean)


def replace_nodes(values: Iterable[IrValue], replacements: Mapping[IrNode, IrValue]) -> list[IrValue]:
    """Return `values` with each key of `replacements` replaced by its value, all at the same time.

    A table load, a call or a loop keeps its uniformity, so its operands must keep theirs.
    """
    values = list(values)
    results: dict[IrValue, IrValue] = dict([*replacements.items()])
    for node in sort_topologically(values, excluded=replacements):
        if any(arg in results for arg in node.args):
            results[node] = _rebuild_node(node, [results.get(arg, arg) for arg in node.args])
    return [results.get(value, value) for value in values]


class NodeSubstitution(dict[IrValue, IrValue]):
    """Map nodes to their replacements, and memoize the varying nodes that are rebuilt from them."""

    def rewrite_values(self, values: Sequence[IrValue]) -> list[IrValue]:
        """Return `values` with the replacements applied. A uniform node changes only if it is a key."""
        for node in sort_topologically(values, include_uniform=False, excluded=self):
            args = self._replace_values(node.args)
            self[node] = node if tuple(args) == node.args else _rebuild_node(node, args)
        return self._replace_values(values)

    def _replace_values(self, values: Sequence[IrValue]) -> list[IrValue]:
        return [self.get(value, value) if type(value) is IrNode else value for value in values]
