"""Finds the expressions whose values are only yielded or returned, and that have no effect on inference.

A conjunction of comparisons in `assume` counts too, since `assume` decides itself how to sample each.
"""

import ast
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import NamedTuple

from planppl.bytecode.instructions import EFFECT_MUTATES_LIST, EFFECT_YIELDS
from planppl.bytecode.program import BytecodeProgram
from planppl.compiler.analysis.effects import EffectAnalysis, EffectQuery
from planppl.diagnostics import Span
from planppl.frontend import get_node_span

_INFERENCE_EFFECTS = frozenset(
    {"sample", "observe", "assume", "factor", "infer", EFFECT_MUTATES_LIST, EFFECT_YIELDS}
)


class ReportedExpression(NamedTuple):
    """The `span` of an expression whose value reaches only a `yield` or, if `is_returned`, a `return` too."""

    span: Span
    is_returned: bool

    def contains_span(self, inner: Span) -> bool:
        """Return whether `inner` is within this expression."""
        outer = self.span
        return (
            inner.source == outer.source
            and (outer.line, outer.column) <= (inner.line, inner.column)
            and (inner.end_line, inner.end_column) <= (outer.end_line, outer.end_column)
        )


@lru_cache(maxsize=4)
def find_reported_expressions(bytecode: BytecodeProgram) -> list[ReportedExpression]:
    """Return the reported expressions in the functions of `bytecode`. It may omit some."""
    return collect_expressions(bytecode, _iterate_output_expressions)


def collect_expressions(
    bytecode: BytecodeProgram,
    iterate_expressions: Callable[[ast.FunctionDef, EffectQuery], Iterator[tuple[ast.expr, bool]]],
) -> list[ReportedExpression]:
    """Return what `iterate_expressions` yields for each function of `bytecode`."""
    effects = EffectAnalysis(bytecode.program)
    return [
        ReportedExpression(get_node_span(module.source, expression), is_returned)
        for module in bytecode.program.modules
        for function in module.functions.values()
        for expression, is_returned in iterate_expressions(function, partial(effects.compute_effects, module))
    ]


def _iterate_output_expressions(
    function: ast.FunctionDef, compute_effects: EffectQuery
) -> Iterator[tuple[ast.expr, bool]]:
    """Yield the operand of each `yield` and `return`, and each value of a name that only those read.

    Each is free of `_INFERENCE_EFFECTS`, and comes with whether it may be returned.
    """
    pending: list[tuple[ast.expr, bool]] = []
    assumed_conditions: list[ast.expr] = []
    values_by_name: dict[str, list[ast.expr]] = {}
    unreported_reads: dict[str, set[ast.Name]] = {}
    for node in ast.walk(function):
        match node:
            case ast.Return(ast.expr() as value) | ast.Yield(ast.expr() as value):
                pending.append((value, isinstance(node, ast.Return)))
            case ast.Call(ast.Name("assume"), [value]) if _is_conjunction_of_comparisons(value):
                assumed_conditions.append(value)
            case ast.Assign([ast.Name(name)], value):
                values_by_name.setdefault(name, []).append(value)
            case (ast.Name(name, ast.Load()) as read) | ast.AugAssign(ast.Name(name) as read):
                unreported_reads.setdefault(name, set()).add(read)
    yield from (
        (value, False)
        for value in assumed_conditions
        if compute_effects(value).isdisjoint(_INFERENCE_EFFECTS)
    )
    returned_names: set[str] = set()
    while pending:
        expression, is_returned = item = pending.pop()
        if not compute_effects(expression).isdisjoint(_INFERENCE_EFFECTS):
            continue
        yield item
        for node in ast.walk(expression):
            if isinstance(node, ast.Name) and node in (reads := unreported_reads.get(node.id, set())):
                reads.remove(node)
                returned_names.update([node.id] if is_returned else [])
                if not reads:
                    values = values_by_name.get(node.id, [])
                    pending += [(value, node.id in returned_names) for value in values]


def _is_conjunction_of_comparisons(expression: ast.expr) -> bool:
    """Return whether `expression` is a comparison, or an `and` of comparisons, with no other branch."""
    match expression:
        case ast.BoolOp(ast.And(), operands):
            return all(map(_is_conjunction_of_comparisons, operands))
        case ast.Compare():
            return not any(isinstance(node, ast.BoolOp | ast.IfExp) for node in ast.walk(expression))
    return False
