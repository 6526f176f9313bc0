"""Detection of reductions: accumulators that a loop updates in every iteration and otherwise never reads.

A step that unrolls such a loop combines its terms in a balanced tree. The tracer finds other accumulators by
their values. Saved states of version 1 count the instructions of exactly these forms, so they are fixed.
"""

import ast
from typing import NamedTuple

from planppl.compiler.analysis.ast_queries import count_names


class Reduction(NamedTuple):
    """A statement `name += term`, `name = name + term` or `name = max(name, term)`, or with `*` or `min`."""

    accumulator_name: str
    operator_name: str  # "Add", "Mult", "min" or "max"
    term: ast.expr


def _match_update(statement: ast.stmt) -> Reduction | None:
    """Return `statement` as a reduction if it has the form of one."""
    match statement:
        case ast.AugAssign(ast.Name(name), ast.Add() | ast.Mult() as operator, term):
            return Reduction(name, type(operator).__name__, term)
        case ast.Assign(
            [ast.Name(name)], ast.BinOp(ast.Name(left_name), ast.Add() | ast.Mult() as operator, term)
        ) if name == left_name:
            return Reduction(name, type(operator).__name__, term)
        case ast.Assign(
            [ast.Name(name)],
            ast.Call(ast.Name("max" | "min" as function_name), [ast.Name(left_name), term], []),
        ) if name == left_name:
            return Reduction(name, function_name, term)
    return None


def find_reductions(loop: ast.For) -> dict[ast.stmt, Reduction]:
    """Return the reductions among the direct statements of `loop`, except those of a literal term."""
    name_counts = count_names([loop])
    reductions = {}
    for statement in loop.body:
        reduction = _match_update(statement)
        if reduction is None or isinstance(reduction.term, ast.List | ast.Constant):
            continue
        count_in_statement = 1 if isinstance(statement, ast.AugAssign) else 2
        if name_counts[reduction.accumulator_name] == count_in_statement:
            reductions[statement] = reduction
    return reductions
