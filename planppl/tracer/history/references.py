"""References: variables that stand for the numbers in items on the tape.

A reference lets a step compute with an item without reloading its history. Its node has the family
`TAPED_ITEM`, and the fields of an `ItemReference` as parameters. A reference is valid only in a value that is
reported: `Trace.require_no_references` reloads the tape before one can affect inference.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple, override

from planppl.diagnostics import NO_SPAN
from planppl.ir.dataflow import IrBuilder, IrNode, IrValue
from planppl.ir.operations import Opcode
from planppl.symbolic.expressions import (
    Affine,
    Apply,
    Expression,
    Scalar,
    Table,
    Var,
    build_expression,
    get_number,
    iterate_postorder,
    make_variable_reference,
    slice_table,
)
from planppl.symbolic.graph import SymbolicGraph
from planppl.symbolic.nodes import TAPED_ITEM, Node
from planppl.symbolic.normalization.shape_types import LiteralShape, NodeShape, Slot
from planppl.symbolic.normalization.shapes import StoragePolicy
from planppl.tracer.core.host import RecordEntries
from planppl.tracer.core.shape_conversion import ValueShapeExtractor
from planppl.tracer.core.state import ProgramState
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.value_shapes import ValueShape
from planppl.tracer.core.values import Value

# The keys of two globals that no program can name. The first is the history of the accumulators' values, or
# None once a loop has needed one of those. The second exists if the tape is too long to reload for a result.
ACCUMULATORS_KEY = "accumulators'"
LONG_TAPE_KEY = "long tape'"
FINITE_ACCUMULATORS = "finite accumulators"  # its value if the run could have sampled their variables instead
# Items of a history, up to which it is reloaded. That takes time for each item, but finds every closed form,
# and lets subset simulation estimate rare events.
MAX_RELOADED_ITEMS = 256


class ItemReference(NamedTuple):
    """Identify the scalar `column`, in the order of `flatten_columns`, of item `index` of a history."""

    history_id: int
    column: int
    item_index: int


def create_reference(
    graph: SymbolicGraph, history_id: int, column: int, index: IrValue, domain: tuple[float, ...] = ()
) -> Scalar:
    """Return a reference to `column` of the item at the uniform `index`. `domain` is empty if infinite."""
    node = Node(TAPED_ITEM, history_id, column, index, domain=domain)
    for var, other in graph.nodes.items():
        if other.family_name == TAPED_ITEM and other.params == node.params:
            return make_variable_reference(var)
    return make_variable_reference(graph.add_node(node, frozenset()))


def can_create_references(trace: Trace) -> bool:
    """Return whether the steps of `trace` may leave numbers on the tape, for passes after the run to read."""
    is_supported = trace.host.has_data and not (trace.inlined_depth or trace.bytecode.uses_psdds)
    return is_supported and trace.settings.spills_histories


def may_have_references(state: ProgramState) -> bool:
    """Return whether `state` may have a reference. False is certain, and takes no traversal."""
    return LONG_TAPE_KEY in state.globals or state.globals.get(ACCUMULATORS_KEY) is not None


def make_reference_reader(shape: NodeShape) -> Callable[[RecordEntries], list[int]]:
    """Return a function from a record's entries to the fields of the reference whose node has `shape`."""
    fields: list[tuple[bool, int]] = []  # whether each is in a slot, and its index or else its value
    for parameter in shape.parameters:
        assert isinstance(parameter, Slot | LiteralShape)
        fields.append(
            (True, parameter.slot_index) if isinstance(parameter, Slot) else (False, int(parameter.value))
        )
    return lambda entries: [int(entries[number]) if is_slot else number for is_slot, number in fields]


def read_live_references(trace: Trace) -> dict[Var, ItemReference]:
    """Return the references in the graph of `trace`, for the batch on which it is traced."""
    return {
        var: ItemReference(*(int(evaluate_uniform(trace, get_number(param))) for param in node.params))
        for var, node in trace.graph.nodes.items()
        if node.family_name == TAPED_ITEM
    }


def evaluate_uniform(trace: Trace, number: IrValue) -> float:
    """Return the uniform `number` in the batch on which `trace` is traced, without a guard."""
    return trace.host.decide_value(number, ()) if isinstance(number, IrNode) else number


class _ColumnExtractor(ValueShapeExtractor):
    """Extracts a shape in which each scalar is a slot, and collects those scalars as `columns`."""

    def __init__(self) -> None:
        super().__init__(SymbolicGraph(IrBuilder()))
        self.columns: list[Scalar] = []

    @override
    def extract_scalar(self, scalar: Scalar, store: StoragePolicy) -> Slot:
        self.columns.append(scalar)
        return Slot(len(self.columns) - 1, is_uniform=True, is_boolean=False)

    @override
    def store_keeping_literals(self, value: IrValue) -> Slot:
        return self.extract_scalar(value, self.store_keeping_literals)


def flatten_columns(item: Value) -> tuple[ValueShape, list[Scalar]]:
    """Return the shape of `item` with a slot for each scalar, and those scalars, which are its *columns*."""
    extractor = _ColumnExtractor()
    return extractor.extract_value(item, extractor.store_keeping_literals), extractor.columns


def rewrite_item(item: Value, rewrite_scalar: Callable[[Scalar], Scalar]) -> Value:
    """Return `item` with `rewrite_scalar` applied to each scalar. Its lists are rewritten in place."""
    holder = ProgramState()
    holder.result = item
    holder.rewrite_values(rewrite_scalar)
    return holder.result


def replace_variables(scalar: Scalar, replacements: Mapping[Var, Scalar]) -> Scalar:
    """Return `scalar`, simplified, with each variable of `replacements` replaced by its expression."""
    if not isinstance(scalar, Expression) or replacements.keys().isdisjoint(scalar.variables):
        return scalar
    if isinstance(scalar, Affine):
        terms = (
            build_expression(Opcode.MUL, coefficient, replacements.get(var, Affine(0.0, {var: 1.0})))
            for var, coefficient in scalar.terms.items()
        )
        return build_expression(Opcode.ADD, scalar.constant, fold_balanced(Opcode.ADD, terms))
    if isinstance(scalar, Table):
        return _replace_table_variable(scalar, replacements)
    results: dict[Apply, Scalar] = {}
    for operation in iterate_postorder(scalar, results):
        args = [
            results[arg] if isinstance(arg, Apply) else replace_variables(arg, replacements)
            for arg in operation.args
        ]
        results[operation] = operation.simplify_with_args(args)
    return results[scalar]


def _replace_table_variable(table: Table, replacements: Mapping[Var, Scalar]) -> Scalar:
    """Return a choice among the slices of `table` by the replacement of one of its variables."""
    var = next(var for var in table.variables if var in replacements)
    slices = [replace_variables(part, replacements) for part in slice_table(table, var)]

    def add_case(otherwise: Scalar, case: tuple[float, Scalar]) -> Scalar:
        is_selected = build_expression(Opcode.EQ, replacements[var], float(case[0]))
        return build_expression(Opcode.SELECT, is_selected, case[1], otherwise)

    return reduce(add_case, zip(var.domain[1:], slices[1:], strict=True), slices[0])


def fold_balanced(opcode: Opcode, operands: Iterable[Scalar], span_index: int = NO_SPAN) -> Scalar:
    """Return the non-empty `operands` combined by `opcode` in a balanced tree.

    The depth of the result, and the number of times that a term is copied, are logarithmic.
    """
    level: Sequence[Scalar] = list(operands)
    while len(level) > 1:
        pairs = zip(level[::2], level[1::2], strict=False)
        unpaired = level[-1:] if len(level) % 2 else []
        level = [*(build_expression(opcode, *pair, span_index=span_index) for pair in pairs), *unpaired]
    return level[0]
