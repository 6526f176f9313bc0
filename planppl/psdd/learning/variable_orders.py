"""Random variable orders in which a constraint's BDD stays small. They do not depend on the data."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from random import Random

import numpy as np

from planppl.psdd.circuits.circuit import Circuit
from planppl.psdd.constraints.compilation import CompiledConstraint, Constraint

type OrderSampler = Callable[[Random], list[int]]

# A reordered BDD may have the larger of these two sizes. They trade variety of structure against model size.
MAX_BDD_GROWTH_FACTOR = 3  # times the nodes of the original BDD
MIN_BDD_NODE_LIMIT = 4_000  # nodes
MAX_GRID_WIDTHS = 6  # each adds four samplers, which all take time to try
MAX_SAMPLER_FAILURES = 2  # repeated or oversized orders after which a sampler is discarded


def _shuffle_rows_and_columns(grid: list[list[int]], rng: Random) -> list[int]:
    columns = rng.sample(range(len(grid[0])), len(grid[0]))
    return [row[column] for row in rng.sample(grid, len(grid)) for column in columns]


def _shuffle_columns(grid: list[list[int]], rng: Random) -> list[int]:
    """Return `grid` flattened, with its columns shuffled and its rows in the original or reverse order."""
    columns = rng.sample(range(len(grid[0])), len(grid[0]))
    return [row[column] for row in grid[:: rng.choice((1, -1))] for column in columns]


def _build_order_samplers(order: Sequence[int]) -> list[OrderSampler]:
    """Return samplers that reverse `order`, shuffle it, or reshape it to a grid and shuffle that.

    Rows and columns move as units, so a matrix of variables, such as a permutation, keeps its structure.
    """
    variable_count = len(order)
    widths = [width for width in range(2, variable_count) if variable_count % width == 0]
    # Prefer grids that are nearly square, or that have few rows or few columns.
    widths.sort(key=lambda width: min(abs(width * width - variable_count), width, variable_count // width))
    matrices = [np.reshape(order, (-1, width)) for width in widths[:MAX_GRID_WIDTHS]]
    grids = [*(matrix.tolist(), matrix.T.tolist()) for matrix in matrices]
    return [
        lambda rng: list(reversed(order)),
        *(partial(_shuffle_rows_and_columns, grid) for grid in [[list(order)], *grids]),
        *(partial(_shuffle_columns, grid) for grid in grids),
    ]


def generate_reordered_circuits(
    constraint: Constraint, original: CompiledConstraint, rng: Random
) -> Iterator[Circuit]:
    """Yield uniform BDD-shaped circuits for `constraint` in distinct variable orders, `original` first.

    The samplers run round-robin until all have been discarded.
    """
    max_nodes = max(MAX_BDD_GROWTH_FACTOR * original.root.node_count(), MIN_BDD_NODE_LIMIT)
    yield original.manager.build_uniform_circuit(original.root)
    tried_orders = {original.manager.variable_order}
    queue = deque((sampler, 0) for sampler in _build_order_samplers(original.manager.variable_order))
    while queue:
        sample_order, failure_count = queue.popleft()
        order = tuple(sample_order(rng))
        compiled = None if order in tried_orders else constraint.try_compile_in_order(order, max_nodes)
        tried_orders.add(order)
        if compiled is None:
            failure_count += 1
        else:
            yield compiled.manager.build_uniform_circuit(compiled.root)
        if failure_count < MAX_SAMPLER_FAILURES:
            queue.append((sample_order, failure_count))
