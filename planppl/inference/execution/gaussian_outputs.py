"""Recognizes the outputs whose distribution, and so whose quantiles, follow from their moments."""

from functools import lru_cache

from planppl.ir.dataflow import IrBuilder
from planppl.symbolic.marginals import MarginalSolver
from planppl.tracer.core.output_records import MarginalSubgraph, Output

SUBGRAPH_CACHE_SIZE = 256  # results; the steps of a loop repeat a few subgraphs, and the limit bounds memory


def is_gaussian_output(output: Output) -> bool:
    """Return whether each number of `output` is a constant or one Gaussian, the same in every particle."""
    if output.moments is None or output.subgraph is None:
        return False
    return _is_gaussian_subgraph(output.subgraph)


@lru_cache(SUBGRAPH_CACHE_SIZE)
def _is_gaussian_subgraph(subgraph: MarginalSubgraph) -> bool:
    if subgraph.varying_count:
        return False
    graph, leaves = subgraph.instantiate_graph(IrBuilder())
    return all(
        components and len(components) == 1 and components[0].family_name in (None, "Gaussian")
        for components in map(MarginalSolver(graph, leaves), leaves)
    )
