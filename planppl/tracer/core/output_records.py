"""The records that a step keeps for each `yield` and for the model's result."""

from typing import NamedTuple

from planppl.ir.dataflow import IrBuilder, IrValue
from planppl.symbolic.expressions import Scalar
from planppl.symbolic.graph import SymbolicGraph
from planppl.symbolic.normalization.shape_types import GraphShape, ScalarShape, VariableShape
from planppl.symbolic.normalization.shapes import ShapeInstantiator
from planppl.tracer.core.output_layouts import OutputLayout


class MarginalSubgraph(NamedTuple):
    """Hold the shape of an output's scalars (`leaves`) and of the variables on which they depend.

    The values of its slots are stored separately, in `Output.exports`.
    """

    variables: tuple[VariableShape, ...]
    graph: GraphShape
    leaves: tuple[ScalarShape, ...]
    uniform_count: int  # of slots
    varying_count: int

    def instantiate_graph(self, builder: IrBuilder) -> tuple[SymbolicGraph, list[Scalar]]:
        """Return the graph and the leaves, with each slot read through `builder`."""
        graph = SymbolicGraph(builder)
        instantiator = ShapeInstantiator(builder, self.variables)
        instantiator.instantiate_graph(self.graph, graph)
        return graph, list(map(instantiator.instantiate_scalar, self.leaves))


class Output(NamedTuple):
    """Describe one yielded or returned value."""

    tag: int  # `YIELD_TAG`, `RESULT_TAG` or a history id
    span_index: int
    layout: OutputLayout
    moments: tuple[tuple[IrValue, IrValue], ...] | None  # of each leaf, if all have closed forms
    subgraph: MarginalSubgraph | None  # present if `moments` is None, or if the settings request it
    exports: tuple[IrValue, ...]  # the values of the uniform slots of `subgraph`, then of its varying slots
    # Uniform. Where it holds, a moment may be infinite, and `subgraph` provides the median in its place.
    may_be_infinite: IrValue = False
    has_exp: bool = False  # whether a leaf has the exponential of a symbolic value
    needs_subgraph: bool = False  # for a requested covariance or table of probabilities that `moments` lack
