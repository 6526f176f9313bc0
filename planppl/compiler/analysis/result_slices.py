"""Finds the statements on which only a function's result depends: no distribution, weight or yield.

The analysis is a heuristic. A wrong answer changes when a variable is sampled, and never a distribution.
"""

import ast
from collections.abc import Iterator, Sequence
from functools import lru_cache

from planppl.bytecode.instructions import EFFECT_YIELDS
from planppl.bytecode.program import BytecodeProgram
from planppl.compiler.analysis.ast_queries import count_names
from planppl.compiler.analysis.def_use import (
    DefUse,
    get_control_expression,
    get_own_expressions,
    iterate_statements,
)
from planppl.compiler.analysis.effects import EffectQuery
from planppl.compiler.analysis.reported_expressions import ReportedExpression, collect_expressions
from planppl.diagnostics import Span
from planppl.frontend.program import collect_local_names, get_signature

_INFERENCE_EFFECTS = frozenset({"sample", "observe", "assume", "factor", "infer", "resample", EFFECT_YIELDS})


@lru_cache(maxsize=4)
def find_result_statements(bytecode: BytecodeProgram) -> list[ReportedExpression]:
    """Return the expressions of such statements, in the functions of `bytecode`. It may omit some."""
    return collect_expressions(bytecode, _iterate_result_expressions)


def find_enclosing_statement(
    statements: Sequence[ReportedExpression], span: Span
) -> ReportedExpression | None:
    """Return the one of `statements` that contains `span`, if there is one."""
    return next((statement for statement in statements if statement.contains_span(span)), None)


def _iterate_result_expressions(
    function: ast.FunctionDef, compute_effects: EffectQuery
) -> Iterator[tuple[ast.expr, bool]]:
    """Yield each expression that only the result of `function` needs, and whether it may be returned."""
    def_use = DefUse(function.body)
    statements = list(iterate_statements(function.body))
    is_pure_function = compute_effects(function).isdisjoint(_INFERENCE_EFFECTS)
    own_names = collect_local_names(function).difference(get_signature(function).parameter_names)
    mutations = [*(item for item in items if item.is_mutation) for items in def_use.definitions.values()]
    # The statements that need the values of their expressions, and of the tests that enclose them.
    consumers = {item.statement for item in mutations if item.name not in own_names}
    returns = []
    for statement, enclosing in statements:
        is_in_loop = not all(isinstance(outer, ast.If) for outer in enclosing)
        if isinstance(statement, ast.Return) and not is_in_loop and (is_pure_function or not enclosing):
            returns.append((statement, enclosing))
        elif isinstance(statement, ast.Return | ast.Break | ast.Continue | ast.While | ast.Assert):
            consumers.add(statement)
        if isinstance(statement, ast.FunctionDef) or not all(
            compute_effects(expression).isdisjoint(_INFERENCE_EFFECTS)
            for expression in get_own_expressions(statement)
        ):
            consumers.add(statement)
    # A mutation under a branch needs the value of its test.
    consumers |= {*(outer for outer in item.enclosing if isinstance(outer, ast.If)) for item in mutations}
    consumers |= {*enclosing for statement, enclosing in statements if statement in consumers}

    def find_inputs(statement: ast.stmt) -> list[ast.AST]:
        if isinstance(statement, ast.If | ast.For | ast.While):
            return list(filter(None, [get_control_expression(statement)]))
        return [statement] if isinstance(statement, ast.FunctionDef) else [*get_own_expressions(statement)]

    consumed_names = def_use.find_dependencies(
        count_names([*find_inputs(item) for item in consumers], ast.Load)
    )
    returned_inputs = [*find_inputs(item) for pair in returns for item in (pair[0], *pair[1])]
    returned_names = def_use.find_dependencies(count_names(returned_inputs))
    returning: set[ast.stmt] = {*(statement, *enclosing) for statement, enclosing in returns}
    for name, definitions in def_use.definitions.items():
        writers = {*(item.statement, *item.enclosing) for item in definitions}
        consumers |= writers if name in consumed_names else set()
        returning |= writers if name in returned_names else set()
    for statement, _ in statements:
        if statement not in consumers:
            yield from ((expression, statement in returning) for expression in get_own_expressions(statement))
