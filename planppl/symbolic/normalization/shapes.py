"""Separate a graph and its expressions into a shape, which is plain data, and the numbers in its slots.

`ShapeExtractor` does this at the end of a step. `ShapeInstantiator` is its inverse: it rebuilds the graph at
the start of a step, with IR nodes that read the slots in place of the numbers.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from planppl.diagnostics import NO_SPAN
from planppl.distributions.elementary import is_angle, mark_as_angle
from planppl.ir import dataflow
from planppl.ir.dataflow import INF, IrBuilder, IrNode, IrValue, not_
from planppl.ir.operations import Opcode
from planppl.symbolic.abstract_values import UnkE
from planppl.symbolic.expressions import (
    Affine,
    Apply,
    Scalar,
    SymbolicOpcode,
    Table,
    Var,
    get_affine_parts,
    is_number,
    iterate_postorder,
    match_single_variable,
)
from planppl.symbolic.graph import SymbolicGraph
from planppl.symbolic.nodes import Node
from planppl.symbolic.normalization.shape_types import (
    AffineShape,
    ApplyShape,
    DelayedSamplingLinks,
    GraphShape,
    LiteralShape,
    NegationShape,
    NodeShape,
    NumberShape,
    OperationShape,
    ScalarShape,
    Slot,
    TableShape,
    VariableShape,
)
from planppl.symbolic.psdd_nodes import PSDD_FAMILIES, PsddNode, make_psdd_node
from planppl.symbolic.substitution import Substitution

# Decides whether a number is stored in the shape, in a uniform slot or in a varying slot.
type StoragePolicy = Callable[[IrValue], NumberShape]

# The opcode and index of each argument that rules match on, so that a literal there must stay a literal.
_STRUCTURAL_ARGUMENTS = frozenset(
    {(SymbolicOpcode.ITEM, 1), (Opcode.BIT, 1), (Opcode.POW, 1), (Opcode.SELECT, 0)}
)


def extract_literal(literal: float) -> LiteralShape:
    """Return the shape of the Boolean, integer or float `literal`."""
    return LiteralShape(literal if isinstance(literal, int) else repr(literal), isinstance(literal, bool))


def _instantiate_domain(domain: Iterable[LiteralShape]) -> tuple[float, ...]:
    return tuple(literal.value for literal in domain)


class ShapeExtractor:
    """Extract the shapes of a graph and its expressions, and collect the values of their slots.

    Each `store_` method is a `StoragePolicy`.
    """

    def __init__(self, graph: SymbolicGraph, is_divergent: bool = False) -> None:
        """`is_divergent` says that the particles have split into subpopulations, which may merge again."""
        self.graph = graph
        self.is_divergent = is_divergent
        self.sample_substitution = Substitution(graph.sampled_values)
        self.uniform_values: list[IrValue] = []  # by slot index
        self.varying_values: list[IrValue] = []  # by slot index
        self.slot_cache: dict[IrNode | str, Slot] = {}  # by IR node, or by the `repr` of a literal
        self.variable_indices = {var: index for index, var in enumerate(graph.nodes)}
        self.operation_indices: dict[Apply, int] = {}

    def allocate_slot(self, value: IrValue, uniform: bool) -> Slot:
        """Store `value` in a new slot, which is uniform if `uniform` is true and otherwise varying."""
        slot_values = self.uniform_values if uniform else self.varying_values
        slot_values.append(value)
        return Slot(len(slot_values) - 1, uniform, dataflow.is_boolean(value), is_angle(value))

    def store_keeping_literals(self, value: IrValue) -> NumberShape:
        """Store `value` in the shape if it is a literal, and otherwise in the slot of its IR node."""
        if not isinstance(value, IrNode):
            return extract_literal(value)
        if value.opcode == Opcode.NOT:
            return NegationShape(self.store_keeping_literals(value.args[0]))
        if self.is_divergent and not value.is_boolean:
            # Do not share the slot: subpopulations can merge only if they share slots in the same pattern.
            return self.allocate_slot(value, value.is_uniform)
        if value not in self.slot_cache:
            self.slot_cache[value] = self.allocate_slot(value, value.is_uniform)
        return self.slot_cache[value]

    def store_in_slot(self, value: IrValue) -> NumberShape:
        """Store `value` in a slot, unless it is a literal Boolean."""
        if isinstance(value, (IrNode, bool)):
            return self.store_keeping_literals(value)
        return self.allocate_slot(value, uniform=True)

    def store_in_varying_slot(self, value: IrValue) -> NumberShape:
        """Store `value` in a varying slot, even if it is uniform."""
        if isinstance(value, IrNode) and not value.is_uniform:
            return self.store_keeping_literals(value)
        return self.allocate_slot(value, uniform=False)

    def store_erased_parameter(self, value: IrValue) -> NumberShape:
        """Store the node parameter `value` in a varying slot of its own, unless it is a literal 0 or -inf."""
        if not isinstance(value, IrNode) and value in (0, -INF):
            return extract_literal(float(value))
        return self.allocate_slot(1.0 * value, uniform=False)

    def store_parameter(self, value: IrValue) -> NumberShape:
        """Store the node parameter `value` in a slot, unless it is a literal 0 or -inf."""
        if self.is_divergent or (not isinstance(value, IrNode) and value in (0, -INF)):
            return self.store_erased_parameter(value)
        if isinstance(value, IrNode):
            return self.store_keeping_literals(value)
        # Equal literals share a slot, so that symmetric variables share their arithmetic.
        key = repr(float(value))
        if key not in self.slot_cache:
            self.slot_cache[key] = self.allocate_slot(float(value), uniform=True)
        return self.slot_cache[key]

    def _store_unless_equal(self, value: IrValue, literal: int, store: StoragePolicy) -> NumberShape:
        """Keep `value` in the shape if it equals `literal`, and otherwise pass it to `store`."""
        if not isinstance(value, IrNode) and value == literal:
            return extract_literal(float(value))
        return store(value)

    def extract_scalar(self, scalar: Scalar, store: StoragePolicy) -> ScalarShape:
        """Return the shape of `scalar` with sampled variables substituted. `store` stores its numbers."""
        scalar = self.sample_substitution(scalar)
        if isinstance(scalar, Affine):
            return self._extract_affine(scalar, store)
        if isinstance(scalar, Table):
            return self._extract_table(scalar, store)
        if isinstance(scalar, Apply):
            return self._extract_operations(scalar, store)
        return store(scalar)

    def _extract_affine(self, affine: Affine, store: StoragePolicy) -> AffineShape:
        terms = sorted((self.variable_indices[var], coefficient) for var, coefficient in affine.terms.items())
        term_shapes = tuple(
            (index, self._store_unless_equal(coefficient, 1, store)) for index, coefficient in terms
        )
        constant_shape = self._store_unless_equal(affine.constant, 0, store)
        span_index = NO_SPAN if match_single_variable(affine) else affine.span_index
        return AffineShape(constant_shape, term_shapes, span_index)

    def _extract_table(self, table: Table, store: StoragePolicy) -> TableShape:
        is_variable = match_single_variable(table) is not None
        entry_shapes = tuple(
            self.store_keeping_literals(entry) if is_variable or isinstance(entry, bool) else store(entry)
            for entry in table.entries
        )
        return TableShape(tuple(self.variable_indices[var] for var in table.variables), entry_shapes)

    def _extract_operations(self, root: Apply, store: StoragePolicy) -> ApplyShape:
        """Return a reference to `root`, with the definitions of its operations that have no index yet."""
        definitions = []
        for operation in iterate_postorder(root, self.operation_indices):
            arguments = tuple(
                self._extract_argument(operation, index, store) for index in range(len(operation.args))
            )
            definitions.append(OperationShape(operation.opcode, arguments, operation.span_index))
            self.operation_indices[operation] = len(self.operation_indices)
        return ApplyShape(tuple(definitions), self.operation_indices[root])

    def _extract_argument(self, operation: Apply, index: int, store: StoragePolicy) -> ScalarShape:
        argument = operation.args[index]
        if isinstance(argument, Apply):
            return ApplyShape((), self.operation_indices[argument])
        is_structural = (operation.opcode, index) in _STRUCTURAL_ARGUMENTS
        return self.extract_scalar(argument, self.store_keeping_literals if is_structural else store)

    def extract_node(self, node: Node, store: StoragePolicy) -> NodeShape:
        """Return the shape of `node`. `store` stores the numbers in its parameters."""
        parameters: list[ScalarShape] = []
        for index, param in enumerate(node.params):
            if index == 0 and node.family_name == "Gamma" and isinstance(param, (int, float)):
                parameters.append(self._store_unless_equal(param, 1, store))  # 1 makes it an Exponential
            else:
                parameters.append(self.extract_scalar(param, store))
        return NodeShape(
            node.family_name,
            tuple(parameters),
            node.span_index,
            tuple(map(extract_literal, node.domain)),
            node.has_positive_variance,
            node.psdd_json if isinstance(node, PsddNode) else "",
        )

    def extract_variables(self) -> tuple[VariableShape, ...]:
        """Return the shape of each variable of the graph, by variable index."""
        return tuple(
            VariableShape(tuple(sorted(var.sites)), tuple(map(extract_literal, var.domain)), var.is_summary)
            for var in self.variable_indices
        )

    def get_variable_indices(self, variables: Iterable[Var]) -> tuple[int, ...]:
        """Return the indices of those of `variables` that are in the graph."""
        return tuple(self.variable_indices[var] for var in variables if var in self.variable_indices)

    def _extract_dense_group(self, group: Sequence[Var]) -> Iterator[tuple[Var, NodeShape]]:
        """Yield each Gaussian of `group` with a shape in which all the earlier ones are its parents.

        Each number has a slot of its own, except for a variance of zero.
        """
        nodes = [self.graph.nodes[var] for var in group]
        means, variances = [], []
        for node in nodes:
            mean, variance = node.params
            assert not isinstance(mean, (Table, Apply)) and is_number(variance)
            means.append(get_affine_parts(mean))
            variances.append(variance)
        covariance_parameters = [*[*terms.values() for _, terms in means], *variances]
        is_covariance_uniform = not self.is_divergent and all(map(dataflow.is_uniform, covariance_parameters))
        is_mean_uniform = is_covariance_uniform and all(
            dataflow.is_uniform(constant) for constant, _ in means
        )

        def store_covariance_parameter(value: IrValue) -> Slot:
            return self.allocate_slot(1.0 * value, is_covariance_uniform)

        for index, (node, (constant, terms)) in enumerate(zip(nodes, means, strict=True)):
            # Allocate the slots in the same order as `extract_node`, so that the two shapes can be equal.
            term_shapes = tuple(
                (self.variable_indices[parent], store_covariance_parameter(terms.get(parent, 0.0)))
                for parent in group[:index]
            )
            constant_shape = self.allocate_slot(1.0 * constant, is_mean_uniform)
            variance_shape = self._store_unless_equal(variances[index], 0, store_covariance_parameter)
            mean_shape = AffineShape(constant_shape, term_shapes, NO_SPAN) if term_shapes else constant_shape
            parameters = (mean_shape, variance_shape)
            yield group[index], NodeShape(node.family_name, parameters, node.span_index, (), False)

    def extract_graph(
        self, dense_groups: Iterable[Sequence[Var]] = (), store: StoragePolicy | None = None
    ) -> GraphShape:
        """Return the shape of the graph, in which each of `dense_groups` has every possible edge.

        `store` stores the parameters of all other nodes, and defaults to `store_parameter`.
        """
        nodes = self.graph.nodes
        links = tuple(
            DelayedSamplingLinks(
                self.get_variable_indices(var.conditional_parents),
                self.get_variable_indices({child: None for child, _ in var.marginalized_children}),
            )
            for var in nodes
        )
        dense_shapes = {
            var: shape for group in dense_groups for var, shape in self._extract_dense_group(group)
        }
        node_shapes = tuple(
            dense_shapes.get(var) or self.extract_node(node, store or self.store_parameter)
            for var, node in nodes.items()
        )
        return GraphShape(node_shapes, links, self.get_variable_indices(self.graph.taped_variables))


class ShapeInstantiator:
    """Rebuild a graph and its expressions from their shapes, with IR nodes that read the slots.

    Instantiate shapes in the order of their extraction, because they refer to earlier operations by index.
    """

    def __init__(
        self,
        builder: IrBuilder,
        variables: Sequence[VariableShape],
        existing_variables: Mapping[int, Var] | None = None,
    ) -> None:
        """Create a variable for each of `variables` whose index is not in `existing_variables`."""
        self.builder = builder
        existing_variables = existing_variables or {}
        self.variables = [
            existing_variables.get(index) or Var(frozenset(sites), _instantiate_domain(domain), is_summary)
            for index, (sites, domain, is_summary) in enumerate(variables)
        ]
        self.operations: list[Apply] = []  # by operation index

    def load_slot(self, index: int, is_uniform: bool, is_boolean: bool) -> IrValue:
        """Return the value of the slot at `index`. A subclass may read it from another source."""
        return self.builder.read_slot(index, is_uniform, is_boolean)

    def instantiate_number(self, shape: NumberShape) -> IrValue:
        """Return the literal or the IR node for `shape`."""
        if isinstance(shape, Slot):
            value = self.load_slot(shape.slot_index, shape.is_uniform, shape.is_boolean)
            return mark_as_angle(value) if shape.is_angle else value
        if isinstance(shape, LiteralShape):
            return shape.value
        return not_(self.instantiate_number(shape.operand))

    def instantiate_scalar(self, shape: ScalarShape) -> Scalar:
        """Return the number or the expression for `shape`."""
        match shape:
            case Slot() | LiteralShape() | NegationShape():
                return self.instantiate_number(shape)
            case AffineShape():
                terms = {
                    self.variables[index]: self.instantiate_number(coefficient)
                    for index, coefficient in shape.terms
                }
                return Affine(self.instantiate_number(shape.constant), terms, shape.span_index)
            case TableShape():
                variables = tuple(self.variables[index] for index in shape.variable_indices)
                return Table(variables, list(map(self.instantiate_number, shape.entries)))
            case ApplyShape():
                for opcode, arguments, span_index in shape.definitions:
                    args = tuple(map(self.instantiate_scalar, arguments))
                    self.operations.append(
                        UnkE(args, span_index)
                        if opcode == SymbolicOpcode.UNKNOWN_FUNCTION
                        else Apply(opcode, args, span_index)
                    )
                return self.operations[shape.operation_index]

    def instantiate_node(self, shape: NodeShape) -> Node:
        """Return the node for `shape`."""
        params = list(map(self.instantiate_scalar, shape.parameters))
        if shape.family in PSDD_FAMILIES:
            return make_psdd_node(shape.family, shape.psdd_json, params)
        return Node(
            shape.family,
            *params,
            span_index=shape.span_index,
            domain=_instantiate_domain(shape.domain),
            has_positive_variance=shape.has_positive_variance,
        )

    def instantiate_graph(self, shape: GraphShape, graph: SymbolicGraph) -> None:
        """Add the nodes and links of `shape` to `graph`, and set its taped variables."""
        for var, node_shape, links in zip(self.variables, shape.nodes, shape.links, strict=True):
            graph.nodes[var] = self.instantiate_node(node_shape)
            var.conditional_parents = tuple(self.variables[index] for index in links.parent_indices)
            var.marginalized_children = tuple((self.variables[index], True) for index in links.child_indices)
        graph.taped_variables = dict.fromkeys(self.variables[index] for index in shape.taped_variable_indices)
