"""Detection of the pairs of loops that loop fusion interleaves.

The *producer* samples variables into lists, one item per iteration, and never conditions. The *consumer* is a
later loop that conditions on those items, each at a fixed offset from its own iteration index.
"""

import ast
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from planppl.bytecode.instructions import EFFECT_YIELDS
from planppl.compiler.analysis.ast_queries import (
    collect_ast_nodes,
    count_names,
    count_uses_outside_len,
    find_subscripts,
    is_name,
    pair_targets_with_iterables,
)
from planppl.compiler.analysis.dependence import are_loops_independent
from planppl.compiler.analysis.effects import EffectQuery, get_mutated_expression
from planppl.compiler.analysis.list_access import Allocation, is_pure_expression, match_allocation
from planppl.frontend.name_resolution import CONDITIONING_BUILTINS


class ProducerConsumerPair(NamedTuple):
    """Two loops that can be fused. A statement index is an index in the body of their function."""

    producer: ast.For
    list_names: list[str]  # the lists that the producer fills, sorted
    allocations: dict[int, Allocation]  # of those lists, by statement index; empty if the producer appends
    consumer: ast.For
    consumer_index: int  # a statement index
    max_read_offsets: dict[str, int]  # by list, the highest index that the consumer's first iteration reads


def find_induction_variables(loop: ast.For) -> dict[str, int]:
    """Return the initial value of each variable that `loop` increments by 1 per iteration, by name."""
    initial_values = {}
    for target, iterable in pair_targets_with_iterables(loop.target, loop.iter):
        match target, iterable:
            case ast.Name(name), ast.Call(ast.Name("range"), [ast.Constant(int(start)), _], []):
                initial_values[name] = start
            case ast.Name(name), None | ast.Call(ast.Name("range"), [_], []):
                initial_values[name] = 0
    return initial_values


def match_list_suffix(iterable: ast.expr | None) -> tuple[str, int] | None:
    """Return the name and the start index if `iterable` is `name` or `name[start:]`."""
    match iterable:
        case ast.Name(name):
            return name, 0
        case ast.Subscript(ast.Name(name), ast.Slice(ast.Constant(int(start)), None, None)):
            return name, start
    return None


def _evaluate_initial_index(index: ast.expr, initial_values: Mapping[str, int]) -> int | None:
    """Return the first value of `index` if it is a variable of `initial_values` plus or minus a literal."""
    match index:
        case ast.Name(name) if name in initial_values:
            return initial_values[name]
        case ast.BinOp(ast.Name(name), ast.Add(), ast.Constant(int(offset))) if name in initial_values:
            return initial_values[name] + offset
        case ast.BinOp(ast.Name(name), ast.Sub(), ast.Constant(int(offset))) if name in initial_values:
            return initial_values[name] - offset
    return None


def _find_max_read_offset(consumer: ast.For, list_name: str) -> int | None:
    """Return the highest index of `list_name` that the first iteration of `consumer` may read.

    Return None unless every use of the list, other than its length, is a read at a fixed offset >= 0.
    """
    offsets = []
    for _, iterable in pair_targets_with_iterables(consumer.target, consumer.iter):
        match match_list_suffix(iterable):
            case name, start if name == list_name:
                offsets.append(start)
    initial_values = find_induction_variables(consumer)
    for subscript in find_subscripts(consumer.body, list_name):
        offset = _evaluate_initial_index(subscript.slice, initial_values)
        if offset is None or offset < 0 or not isinstance(subscript.ctx, ast.Load):
            return None
        offsets.append(offset)
    if len(offsets) != count_uses_outside_len([consumer])[list_name]:
        return None
    return max(offsets, default=0)


def _match_append(statement: ast.stmt) -> str | None:
    """Return `name` if `statement` is `name.append(...)`."""
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append"))):
            return name
    return None


def _is_filled_in_order(producer: ast.For, list_name: str, *, is_preallocated: bool) -> bool:
    """Return whether `producer` mutates `list_name` only at its induction variable or by one `append`."""
    mutations = [
        node for node in collect_ast_nodes(producer.body) if is_name(get_mutated_expression(node), list_name)
    ]
    if not is_preallocated:
        return len(mutations) == 1 and list_name in map(_match_append, producer.body)
    counter_name = next(iter(find_induction_variables(producer)), "")
    return all(isinstance(node, ast.Subscript) and is_name(node.slice, counter_name) for node in mutations)


def _is_producer(loop: ast.For, compute_effects: EffectQuery) -> bool:
    """Return whether `loop` samples over a pure iterable and never conditions, resamples, yields or jumps."""
    effects = compute_effects(loop)
    return (
        "sample" in effects
        and effects.isdisjoint((*CONDITIONING_BUILTINS, "resample", EFFECT_YIELDS))
        and not any(isinstance(node, ast.Break | ast.Continue | ast.Return) for node in ast.walk(loop))
        and is_pure_expression(loop.iter)
    )


def _find_filled_lists(producer: ast.For) -> set[str]:
    """Return the variables that `producer` mutates by item assignment or by a method call."""
    mutated_expressions = (
        get_mutated_expression(node)
        for node in collect_ast_nodes(producer.body)
        if not isinstance(node, ast.AugAssign)
    )
    return {expression.id for expression in mutated_expressions if isinstance(expression, ast.Name)}


def _find_allocations(preceding: Sequence[ast.stmt], list_names: set[str]) -> dict[int, Allocation]:
    """Return the allocations of `list_names` by index in `preceding`, if each is last assigned by one."""
    allocations = {}
    for index, statement in enumerate(preceding):
        allocation = match_allocation(statement)
        if (
            allocation
            and allocation.name in list_names
            and count_names(preceding[index:], ast.Store)[allocation.name] == 1
        ):
            allocations[index] = allocation
    return allocations if len(allocations) == len(list_names) else {}


def find_producer_consumer_pair(
    producer: ast.For,
    producer_index: int,
    body: Sequence[ast.stmt],
    parameters: Iterable[str],
    compute_effects: EffectQuery,
) -> ProducerConsumerPair | None:
    """Return the pair that `producer` forms with the first later statement that uses its lists, if any.

    `body` and `parameters` are those of the function, and `producer` stands for `body[producer_index]`.
    """
    if not _is_producer(producer, compute_effects):
        return None
    list_names = _find_filled_lists(producer)
    for consumer_index in range(producer_index + 1, len(body)):
        consumer = body[consumer_index]
        if not list_names.isdisjoint(count_uses_outside_len([consumer])):
            break
    else:
        return None
    if not isinstance(consumer, ast.For) or compute_effects(consumer).isdisjoint(CONDITIONING_BUILTINS):
        return None
    has_append = any(map(_match_append, producer.body))
    allocations = {} if has_append else _find_allocations(body[:producer_index], list_names)
    max_read_offsets = {}
    for name in sorted(list_names):
        offset = _find_max_read_offset(consumer, name)
        if offset is None or not _is_filled_in_order(producer, name, is_preallocated=bool(allocations)):
            return None
        max_read_offsets[name] = offset
    if not are_loops_independent(
        producer, list_names, body, producer_index, consumer_index, parameters, compute_effects
    ):
        return None
    return ProducerConsumerPair(
        producer, sorted(list_names), allocations, consumer, consumer_index, max_read_offsets
    )
