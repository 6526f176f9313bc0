"""Chooses between a function's loops as written and their normal form, and fuses them."""

import ast
from collections.abc import Sequence

from planppl.compiler.analysis.ast_queries import collect_ast_nodes, count_names
from planppl.compiler.analysis.list_access import match_preallocation
from planppl.compiler.passes.loop_fusion import IS_LONG_INTRINSIC, fuse_loops
from planppl.compiler.passes.scopes import FunctionScope
lazy from planppl.compiler.passes.loop_normalization import LoopNormalizer


def optimize_loops(body: list[ast.stmt], scope: FunctionScope) -> list[ast.stmt]:
    """Return `body` with its loops fused, in normal form if more are then fused or preallocate."""
    fused = fuse_loops(body, scope.parameters, scope.compute_effects)
    if not _may_gain_from_normalization(body, scope):
        return fused
    normalized = LoopNormalizer(scope).normalize_body(body)
    fused_normalized = fuse_loops(normalized, scope.parameters, scope.compute_effects)
    is_better = _count_optimizations(normalized, fused_normalized) > _count_optimizations(body, fused)
    return fused_normalized if is_better else fused


def _count_optimizations(body: Sequence[ast.stmt], fused: Sequence[ast.stmt]) -> tuple[int, int]:
    """Return the number of fusions in `fused`, and of preallocations in its original `body`."""
    preallocations = (match_preallocation(item, body[index + 1 :]) for index, item in enumerate(body))
    return count_names(fused)[IS_LONG_INTRINSIC], sum(map(bool, preallocations))


def _may_gain_from_normalization(body: Sequence[ast.stmt], scope: FunctionScope) -> bool:
    """Return whether `body` has a list to fill or two loops, and cannot be suspended in a stream.

    A saved state of version 1 identifies instructions by their order, which normalization would change.
    """
    calls = (node.func for node in collect_ast_nodes(body) if isinstance(node, ast.Call))
    helpers = filter(None, map(scope.find_helper, count_names(calls)))
    loop_count, has_allocation = 0, False
    iterated_names, measured_names = set[str](), set[str]()
    for node in collect_ast_nodes([*body, *helpers]):
        loop_count += isinstance(node, ast.For | ast.While | ast.comprehension)
        match node:
            case ast.For(_, iterable) | ast.comprehension(_, iterable):
                iterated_names.update(count_names([iterable]))
            case ast.Subscript(ast.Name(name)) | ast.Call(ast.Name("len"), [ast.Name(name)]):
                measured_names.add(name)
            case ast.BinOp(ast.List(), ast.Mult()) | ast.BinOp(_, ast.Mult(), ast.List()) | ast.Name("zeros"):
                has_allocation = True
    # A stream is a model's first argument. It has no length and no index, and only one loop can read it.
    name = next(iter(scope.parameters), "")
    is_table = name in measured_names or (name in iterated_names and count_names(body)[name] > 1)
    return is_table and (loop_count > 1 or has_allocation)
