"""Builds numerical integrals and loops over IR values."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache

from planppl.distributions.samplers import LoopUpdate
from planppl.ir.dataflow import IrNode, IrValue

# Of the Gauss-Legendre rule. It integrates a Gaussian density over 9 standard deviations on each side of its
# mean to 13 digits.
LEGENDRE_NODE_COUNT = 44
NEGLIGIBLE_LOG_DENSITY = 40.0  # nats below the peak of an integrand, beyond which it is left out
_NEWTON_STEP_COUNT = 5  # from Tricomi's approximation of a node, enough for full precision


@cache
def _compute_legendre_rule() -> list[tuple[float, float]]:
    """Return the nodes and weights of the Gauss-Legendre rule on [0, 1]. The checker cannot import NumPy."""
    count = LEGENDRE_NODE_COUNT
    rule = []
    for index in range(count):
        x, slope = math.cos(math.pi * (index + 0.75) / (count + 0.5)), math.nan
        for _ in range(_NEWTON_STEP_COUNT):
            previous, value = 1.0, x
            for degree in range(2, count + 1):
                previous, value = value, ((2 * degree - 1) * x * value - (degree - 1) * previous) / degree
            slope = count * (x * value - previous) / (x * x - 1.0)
            x -= value / slope
        rule.append((0.5 * (1.0 - x), 1.0 / ((1.0 - x * x) * slope * slope)))
    return rule


def iterate_legendre_nodes(start: IrValue, stop: IrValue) -> Iterator[tuple[IrValue, IrValue]]:
    """Yield each node of the Gauss-Legendre rule from `start` to `stop`, with its weight."""
    width = stop - start
    for node, weight in _compute_legendre_rule():
        yield start + width * node, width * weight


def iterate_while(
    operands: Iterable[IrValue], initial_state: Sequence[IrValue], body: Callable[..., LoopUpdate]
) -> Sequence[IrValue]:
    """Return the final state of a do-while loop, as `IrBuilder.build_while_loop` does.

    `operands` has all that `body` reads. If they are literals, the loop runs now.
    """
    for operand in operands:
        if isinstance(operand, IrNode):
            return operand.builder.build_while_loop(initial_state, body)
    state, should_continue = body(*initial_state)
    while should_continue:
        state, should_continue = body(*state)
    return state
