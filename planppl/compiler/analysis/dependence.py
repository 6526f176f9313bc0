"""Dependence analysis: a proof, from variable names alone, that two loops may be interleaved."""

import ast
from collections import Counter
from collections.abc import Iterable, Sequence

from planppl.bytecode.instructions import EFFECT_MUTATES_LIST
from planppl.compiler.analysis.ast_queries import (
    collect_ast_nodes,
    count_names,
    count_uses_outside_len,
    pair_targets_with_iterables,
)
from planppl.compiler.analysis.effects import EffectQuery, get_mutated_expression
from planppl.compiler.analysis.list_access import match_allocation


def find_unaliased_names(statements: Sequence[ast.stmt], parameters: Iterable[str]) -> set[str]:
    """Return the variables that `statements` initialize and whose mutations no other name can observe.

    Those are new lists that never escape, and numbers, which are immutable. `parameters` are never included.
    """
    escape_counts = count_uses_outside_len(statements)
    store_counts = count_names(statements, ast.Store)
    numeric_store_counts: Counter[str] = Counter()
    initialized_names = set()
    for node in collect_ast_nodes(statements):
        match node:
            case ast.Assign() if allocation := match_allocation(node):
                escape_counts[allocation.name] -= 1
                initialized_names.add(allocation.name)
            case ast.Assign(
                [ast.Name(name)], ast.List() | ast.ListComp() | ast.BinOp(ast.List(), ast.Mult())
            ):
                escape_counts[name] -= 1
                initialized_names.add(name)
            case ast.Assign([ast.Name(name)], ast.Constant()):
                numeric_store_counts[name] += 1
                initialized_names.add(name)
            case ast.AugAssign(ast.Name(name)):
                numeric_store_counts[name] += 1
            case ast.Subscript(ast.Name(name)) | ast.Attribute(ast.Name(name)):
                escape_counts[name] -= 1
            case ast.For(target, iterable) | ast.comprehension(target, iterable):
                for _, sequence in pair_targets_with_iterables(target, iterable):
                    if isinstance(sequence, ast.Name):
                        escape_counts[sequence.id] -= 1
    return {
        name
        for name in initialized_names.difference(parameters)
        if not escape_counts[name] or numeric_store_counts[name] == store_counts[name]
    }


def _get_loop_clauses(node: ast.AST) -> Sequence[ast.For | ast.comprehension]:
    """Return the `for` clauses of `node`, outermost first."""
    match node:
        case ast.For():
            return [node]
        case ast.ListComp() | ast.GeneratorExp():
            return node.generators
    return []


def _is_target_renamable(loop: ast.For, following: Iterable[ast.AST]) -> bool:
    """Return whether the target of `loop` is neither assigned in its body nor used in `following`."""
    target_names = set(count_names([loop.target]))
    pending = [(node, target_names) for node in following]
    while pending:
        node, visible_names = pending.pop()
        if isinstance(node, ast.Name) and node.id in visible_names:
            return False
        if clauses := _get_loop_clauses(node):
            # A later loop rebinds its own target, but only after it has evaluated its first iterable.
            if not visible_names.isdisjoint(count_names([clauses[0].iter])):
                return False
            visible_names = visible_names.difference(count_names(clause.target for clause in clauses))
        pending += [(child, visible_names) for child in ast.iter_child_nodes(node)]
    return target_names.isdisjoint(count_names(loop.body, ast.Store))


def find_written_names(
    statements: Sequence[ast.stmt], unaliased_names: set[str], compute_effects: EffectQuery
) -> set[str] | None:
    """Return the variables that `statements` assign or mutate, or None if they may mutate an alias."""
    written_names = set(count_names(statements, ast.Store))
    for node in collect_ast_nodes(statements):
        match node:
            case ast.Call(ast.Name()) if EFFECT_MUTATES_LIST in compute_effects(node):
                return None
            case ast.AugAssign(ast.Subscript()):
                return None  # the item may be a list, which `+=` mutates
        match get_mutated_expression(node):
            case ast.Name(name) if name in unaliased_names:
                written_names.add(name)
            case ast.expr():
                return None
    return written_names


def _find_free_names(loop: ast.For) -> set[str]:
    """Return the names that `loop` uses, other than those that its target binds."""
    body_names = set(count_names(loop.body)).difference(count_names([loop.target]))
    return body_names.union(count_names([loop.iter]))


def are_loops_independent(
    producer: ast.For,
    list_names: set[str],
    body: Sequence[ast.stmt],
    producer_index: int,
    consumer_index: int,
    parameters: Iterable[str],
    compute_effects: EffectQuery,
) -> bool:
    """Return whether two loops depend on each other only through `list_names`. False means unproved.

    `body` and `parameters` are those of the function. `producer`, which fills the lists, stands for
    `body[producer_index]`. The other loop is `body[consumer_index]`, together with the statements in between.
    """
    consumer = body[consumer_index]
    assert isinstance(consumer, ast.For)
    if not _is_target_renamable(producer, body[producer_index + 1 :]):
        return False
    if not _is_target_renamable(consumer, body[consumer_index + 1 :]):
        return False
    intervening = body[producer_index + 1 : consumer_index]
    unaliased_names = find_unaliased_names(body[: consumer_index + 1], parameters)
    producer_writes = find_written_names(producer.body, unaliased_names, compute_effects)
    consumer_writes = find_written_names([*intervening, *consumer.body], unaliased_names, compute_effects)
    if producer_writes is None or consumer_writes is None:
        return False
    consumer_uses = _find_free_names(consumer).union(count_names(intervening))
    return (
        list_names.isdisjoint(count_names(producer.body, ast.Store))
        and list_names.isdisjoint(count_uses_outside_len([producer.iter]))
        and consumer_uses.isdisjoint(producer_writes - list_names)
        and consumer_writes.isdisjoint(_find_free_names(producer))
    )
