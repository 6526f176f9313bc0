"""Def-use analysis: the definitions of a block's variables, whatever syntax makes them.

Assignments, augmented and parallel assignments, loop targets and mutations all become a `Definition`, so that
other analyses depend on the flow of values and not on its spelling.
"""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from planppl.compiler.analysis.ast_queries import count_names
from planppl.compiler.analysis.effects import get_mutated_expression


class Definition(NamedTuple):
    """A write to the variable `name`, or a mutation of its value, by `statement`."""

    name: str
    statement: ast.stmt
    # The expression that the variable receives, in terms of the values before the statement. It is None for
    # a mutation, and for an item of a sequence.
    value: ast.expr | None
    inputs: tuple[ast.expr, ...]  # the expressions on which the new value depends
    enclosing: tuple[ast.If | ast.For | ast.While, ...]  # within the block, outermost first
    is_mutation: bool = False


def _iterate_assignments(
    target: ast.expr, value: ast.expr
) -> Iterator[tuple[str, ast.expr | None, ast.expr]]:
    """Yield each variable of `target`, with its part of `value` if that is known, and what it depends on."""
    match target, value:
        case ast.Name(name), _:
            yield name, value, value
        case ast.Tuple(targets) | ast.List(targets), ast.Tuple(values) if len(targets) == len(values):
            for pair in zip(targets, values, strict=True):
                yield from _iterate_assignments(*pair)
        case _:
            yield from ((name, None, value) for name in count_names([target], ast.Store))


def get_own_expressions(statement: ast.stmt) -> list[ast.expr]:
    """Return the expressions of `statement`, apart from those of the statements that it contains."""
    return [child for child in ast.iter_child_nodes(statement) if isinstance(child, ast.expr)]


def get_root_name(expression: ast.expr | None) -> str | None:
    """Return the variable of which `expression` is the value, or an item at any depth."""
    while isinstance(expression, ast.Subscript):
        expression = expression.value
    return expression.id if isinstance(expression, ast.Name) else None


def iterate_statements(
    block: Iterable[ast.stmt], enclosing: tuple[ast.If | ast.For | ast.While, ...] = ()
) -> Iterator[tuple[ast.stmt, tuple[ast.If | ast.For | ast.While, ...]]]:
    """Yield each statement of `block` in preorder, with those that contain it. Skip nested functions."""
    for statement in block:
        yield statement, enclosing
        if isinstance(statement, ast.If | ast.For | ast.While):
            yield from iterate_statements([*statement.body, *statement.orelse], (*enclosing, statement))


class DefUse:
    """Holds the `definitions` in `block` by variable, each in the order of the source."""

    def __init__(self, block: Sequence[ast.stmt]) -> None:
        self.block = block
        self.definitions = defaultdict[str, list[Definition]](list)
        for statement, enclosing in iterate_statements(block):
            assignments: list[tuple[str, ast.expr | None, ast.expr]] = []
            match statement:
                case ast.Assign(targets, value):
                    assignments = [*_iterate_assignments(target, value) for target in targets]
                case ast.AnnAssign(target, _, ast.expr() as value):
                    assignments = list(_iterate_assignments(target, value))
                case ast.AugAssign(ast.Name(name), operator, value):
                    result = ast.BinOp(ast.Name(name, ast.Load()), operator, value)
                    assignments = [(name, result, result)]
                case ast.For(target, iterable):
                    assignments = [(name, None, iterable) for name in count_names([target], ast.Store)]
            for name, new_value, source in assignments:
                self.definitions[name].append(Definition(name, statement, new_value, (source,), enclosing))
            expressions = tuple(get_own_expressions(statement))
            for node in (*ast.walk(expression) for expression in expressions):
                if mutated_name := get_root_name(get_mutated_expression(node)):
                    mutation = Definition(mutated_name, statement, None, expressions, enclosing, True)
                    self.definitions[mutated_name].append(mutation)

    def find_dependencies(self, names: Iterable[str]) -> set[str]:
        """Return `names` and the variables on which they depend, through values or through control flow."""
        pending = list(names)
        dependencies = set(pending)
        while pending:
            for definition in self.definitions.get(pending.pop(), ()):
                controls = map(get_control_expression, definition.enclosing)
                new_names = count_names([*definition.inputs, *filter(None, controls)]).keys() - dependencies
                dependencies |= new_names
                pending += new_names
        return dependencies


def get_control_expression(statement: ast.If | ast.For | ast.While) -> ast.expr | None:
    """Return the test of `statement`. A `for` loop has none, since it needs only its sequence's length."""
    return None if isinstance(statement, ast.For) else statement.test
