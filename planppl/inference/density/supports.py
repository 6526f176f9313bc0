"""Finds the supports of a step's parameters, from linear `assume` conditions and absolute values."""

from collections.abc import Iterable, Iterator, Sequence

from planppl.inference.density.parameter_trace import ParameterDraw
from planppl.ir.dataflow import (
    INF,
    IrNode,
    IrValue,
    div,
    is_literal,
    maximum,
    minimum,
    not_,
    sort_topologically,
)
from planppl.ir.differentiation import differentiate_forward
from planppl.ir.operations import Opcode
from planppl.ir.rewriting import NodeSubstitution

_LINEAR_OPCODES = frozenset({Opcode.ADD, Opcode.SUB, Opcode.NEG, Opcode.MUL, Opcode.DIV})


def _iterate_positive_values(log_weight: IrValue) -> Iterator[IrValue]:
    """Yield values that are positive, or zero, wherever the indicator `log_weight` is not -inf."""
    conditions: list[IrValue] = []
    match log_weight:
        case IrNode(opcode=Opcode.SELECT, args=(condition, if_true, if_false)):
            if is_literal(if_false, -INF):
                conditions.append(condition)
            elif is_literal(if_true, -INF):
                conditions.append(not_(condition))
    while conditions:
        match conditions.pop():
            case IrNode(opcode=Opcode.AND, args=args):
                conditions += reversed(args)
            case IrNode(opcode=Opcode.LT | Opcode.LE, args=(smaller, larger)):
                yield larger - smaller
            case IrNode(
                opcode=Opcode.NOT, args=(IrNode(opcode=Opcode.LT | Opcode.LE, args=(larger, smaller)),)
            ):
                yield larger - smaller
            case IrNode(opcode=Opcode.NOT, args=(IrNode(opcode=Opcode.OR, args=args),)):
                conditions += map(not_, args)


def _find_literal_slope(value: IrValue, parameter: IrNode) -> float:
    """Return the slope of `value` in `parameter` if it is linear with a literal slope, and otherwise 0."""
    dependent_nodes: set[IrValue] = {parameter}
    for node in sort_topologically([value], include_uniform=False):
        if not dependent_nodes.isdisjoint(node.args):
            if node.opcode not in _LINEAR_OPCODES:
                return 0.0
            dependent_nodes.add(node)
    (slope,) = differentiate_forward([value], {parameter: 1.0})
    return 0.0 if isinstance(slope, IrNode) else slope


def apply_assumed_bounds(
    draws: Sequence[ParameterDraw], log_weights: Iterable[IrValue]
) -> list[ParameterDraw]:
    """Return `draws` with the bounds that the indicators among `log_weights` imply.

    A linear inequality bounds the last parameter in it, as a function of the earlier ones.
    """
    draws = list(draws)
    indices = {draw.value: index for index, draw in enumerate(draws)}
    for positive_value in [*_iterate_positive_values(log_weight) for log_weight in log_weights]:
        nodes = sort_topologically([positive_value], include_uniform=False)
        index = max((indices[node] for node in nodes if node in indices), default=None)
        if index is None or (draw := draws[index]).mask is not True:
            continue
        if slope := _find_literal_slope(positive_value, draw.value):
            (intercept,) = NodeSubstitution({draw.value: 0.0}).rewrite_values([positive_value])
            bound = div(intercept, -slope)
            if slope > 0:
                draws[index] = draw._replace(
                    low=bound if is_literal(draw.low, -INF) else maximum(bound, draw.low)
                )
            else:
                draws[index] = draw._replace(
                    high=bound if is_literal(draw.high, INF) else minimum(bound, draw.high)
                )
    return draws


def find_even_parameters(draws: Sequence[ParameterDraw], outputs: Sequence[IrValue]) -> set[IrNode]:
    """Return the unbounded parameters that `outputs` and other priors read only through `abs` or a square."""
    even_parameters = {
        draw.value
        for draw in draws
        if draw.family and is_literal(draw.low, -INF) and is_literal(draw.high, INF)
    }
    roots = [*outputs, *[*(draw.mask, draw.low, draw.high, *draw.params) for draw in draws]]
    read_parameters: set[IrValue] = set()
    even_parameters.difference_update(roots)
    for node in sort_topologically(roots, include_uniform=False) if even_parameters else ():
        if node.opcode is Opcode.ABS or (node.opcode is Opcode.MUL and node.args[0] is node.args[1]):
            read_parameters.add(node.args[0])
        else:
            even_parameters.difference_update(node.args)
    return {parameter for parameter in even_parameters if parameter in read_parameters}
