"""Conversion between a program value and its shape, in which slots replace the numbers."""

from collections.abc import Mapping, Sequence, Set
from math import inf
from typing import NamedTuple

from planppl.bytecode.constants import CompoundValue
from planppl.ir.dataflow import IrBuilder, IrValue, as_boolean, reduce_max
from planppl.symbolic.expressions import SampledValue, Table, Var, is_number
from planppl.symbolic.graph import SymbolicGraph
from planppl.symbolic.normalization.shape_types import (
    AffineShape,
    ApplyShape,
    LiteralShape,
    NegationShape,
    Slot,
    TableShape,
    VariableShape,
)
from planppl.symbolic.normalization.shapes import ShapeExtractor, ShapeInstantiator, StoragePolicy
from planppl.tracer.core.value_shapes import (
    AliasShape,
    BindingShape,
    CellShape,
    CompoundShape,
    ListShape,
    OpaqueShape,
    PaddingShape,
    TupleShape,
    UnsetShape,
    ValueShape,
    VariableReference,
)
from planppl.tracer.core.values import (
    SCALAR_TYPES,
    UNSET,
    Cell,
    ComputedCell,
    ListValue,
    Padding,
    Value,
    make_compound_value,
)


class GeneralizationRule(NamedTuple):
    """Specify which literals are stored in slots, so that the same shape recurs when their values change."""

    # The registers of the running path to generalize, each with whether subpopulations may differ in it.
    registers: Mapping[int, bool] = frozendict()
    # The lists that were modified after this value of `Trace.clock` are generalized.
    lists_modified_after: float = inf
    # Other lists that were modified after this value are marked, so that a later boundary generalizes them.
    mark_dirty_after: float = inf
    # Within each of these groups of Gaussian variables, absent edges are stored in slots too.
    dense_groups: Sequence[Sequence[Var]] = ()
    # A table over one of these variables keeps its literals, so that a variable can replace it later.
    new_variables: Set[Var] = frozenset()


class ValueShapeExtractor(ShapeExtractor):
    """Extract the shapes of values over `graph`, generalized by `rule`, and collect their slots' values."""

    def __init__(
        self, graph: SymbolicGraph, is_divergent: bool = False, rule: GeneralizationRule | None = None
    ) -> None:
        super().__init__(graph, is_divergent)
        self.rule = rule or GeneralizationRule()
        self.list_indices: dict[ListValue, int] = {}
        # The policy for numbers in which subpopulations may differ.
        self.store_mutable: StoragePolicy = self.store_in_varying_slot if is_divergent else self.store_in_slot

    def extract_value(self, value: Value, store: StoragePolicy) -> ValueShape:
        """Return the shape of `value`. `store` stores its numbers, except in lists, which follow `rule`."""
        if (
            isinstance(value, Table)
            and not self.is_divergent
            and not self.rule.new_variables.isdisjoint(value.variables)
        ):
            return self.extract_scalar(value, self.store_keeping_literals)
        if isinstance(value, SCALAR_TYPES):
            return self.extract_scalar(value, store)
        if isinstance(value, tuple):
            return TupleShape(tuple(self.extract_value(item, store) for item in value))
        if isinstance(value, Cell):
            cell_index = store(value.cell_index)
            contents = None if value.is_direct_load else (store(value.kind), store(value.value))
            return CellShape(cell_index, contents, isinstance(value, ComputedCell))
        if isinstance(value, ListValue):
            return self._extract_list(value)
        if isinstance(value, CompoundValue):
            components = tuple(self.extract_value(component, store) for component in value.components)
            return CompoundShape(type(value), value.tag, components)
        return UnsetShape() if value is UNSET else OpaqueShape(value)

    def extract_binding_shape(self, binding: Var | SampledValue) -> BindingShape:
        """Return the shape of `binding`, which is a taped variable or its sampled value."""
        if isinstance(binding, Var):
            return VariableReference(self.variable_indices[binding])
        return self.extract_value(binding, self.store_keeping_literals)

    def _extract_list(self, container: ListValue) -> ListShape | AliasShape:
        """Return the shape of `container` at its first occurrence, and an alias at each later one."""
        if container in self.list_indices:
            return AliasShape(self.list_indices[container])
        self.list_indices[container] = len(self.list_indices)
        is_generalized = container.modified_at > self.rule.lists_modified_after
        store = self.store_mutable if is_generalized else self.store_keeping_literals
        items = tuple(self.extract_value(item, store) for item in container.items)
        summary_elements = tuple(self.extract_value(item, store) for item in container.summary_elements)
        prefix_length, padding = container.prefix_length, None
        if container.padding is not None and prefix_length is not None:
            slots, length_bound = container.padding
            padding = PaddingShape(
                tuple(self.extract_value(slot, self._store_in_own_varying_slot) for slot in slots),
                None if length_bound is None else self.allocate_slot(reduce_max(prefix_length), True),
            )
        return ListShape(
            container.is_array,
            None if container.keys is None else tuple(container.keys),
            not is_generalized and container.modified_at > self.rule.mark_dirty_after,
            container.copy_span_index,
            container.history_range,
            None if prefix_length is None else self.allocate_slot(prefix_length, padding is None),
            items,
            summary_elements,
            container.abstraction_kind,
            padding,
        )

    def _store_in_own_varying_slot(self, value: IrValue) -> Slot:
        return self.allocate_slot(value, uniform=False)


class ValueInstantiator(ShapeInstantiator):
    """Build values from their shapes, with an IR node that reads each slot.

    `existing_variables` maps indices in `variables` to variables that are reused instead of created.
    """

    def __init__(
        self,
        builder: IrBuilder,
        variables: Sequence[VariableShape],
        existing_variables: Mapping[int, Var] | None = None,
    ) -> None:
        super().__init__(builder, variables, existing_variables)
        self.lists: list[ListValue] = []  # indexed by `AliasShape.list_index`

    def instantiate_value(self, shape: ValueShape) -> Value:
        """Return the value that `shape` describes."""
        match shape:
            case Slot() | LiteralShape() | NegationShape() | AffineShape() | TableShape() | ApplyShape():
                return self.instantiate_scalar(shape)
            case UnsetShape():
                return UNSET
            case OpaqueShape():
                return shape.value
            case TupleShape():
                return tuple(map(self.instantiate_value, shape.items))
            case CellShape():
                cell_index = self.instantiate_number(shape.cell_index)
                if shape.contents is None:
                    return Cell.from_index(self.builder, cell_index)
                cell_class = ComputedCell if shape.is_computed else Cell
                return cell_class(cell_index, *map(self.instantiate_number, shape.contents))
            case CompoundShape():
                components = map(self.instantiate_value, shape.components)
                return make_compound_value(shape.value_class, shape.tag, components)
            case AliasShape():
                return self.lists[shape.list_index]
            case ListShape():
                return self._instantiate_list(shape)

    def instantiate_binding(self, shape: BindingShape) -> Var | SampledValue:
        """Return the taped variable or the sampled value that `shape` describes."""
        if isinstance(shape, VariableReference):
            return self.variables[shape.variable_index]
        value = self.instantiate_value(shape)
        if isinstance(value, tuple):
            return tuple(entry for entry in value if is_number(entry))
        assert is_number(value)
        return value

    def _instantiate_list(self, shape: ListShape) -> ListValue:
        """Return the list that `shape` describes, and register it for later aliases."""
        container = ListValue([], 0, shape.is_array, None if shape.keys is None else list(shape.keys))
        self.lists.append(container)
        container.modified_at = int(shape.is_modified)  # a step's clock starts at 1
        container.copy_span_index = shape.copy_span_index
        container.history_range = shape.history
        container.initial_item_count = len(shape.items)
        container.abstraction_kind = shape.abstraction_kind
        container.items = list(map(self.instantiate_value, shape.items))
        container.summary_elements = list(map(self.instantiate_value, shape.summary_elements))
        if shape.prefix_length is not None:
            container.prefix_length = self.instantiate_number(shape.prefix_length)
        if shape.padding is not None:
            slots, length_bound = shape.padding
            container.padding = Padding(
                tuple(map(self.instantiate_value, slots)),
                None if length_bound is None else self.instantiate_number(length_bound),
            )
        return container


class TableValueInstantiator(ValueInstantiator):
    """Build values whose slots are entries of the table `table_name`.

    From `start_offset`, the table holds `uniform_count` uniform slots and then the varying slots.
    """

    def __init__(
        self,
        builder: IrBuilder,
        table_name: str,
        start_offset: IrValue,
        uniform_count: int,
        variables: Sequence[VariableShape] = (),
        existing_variables: Mapping[int, Var] | None = None,
    ) -> None:
        super().__init__(builder, variables, existing_variables)
        self.table_name = table_name
        self.start_offset = start_offset
        self.uniform_count = uniform_count

    def load_slot(self, index: int, is_uniform: bool, is_boolean: bool) -> IrValue:
        """Return a load of the table entry that holds the uniform or varying slot `index`."""
        offset = index if is_uniform else self.uniform_count + index
        entry = self.builder.load_entry(self.table_name, self.start_offset + offset)
        return as_boolean(entry) if is_boolean else entry
