"""Derives names for the components of a model's outputs from its source code."""

import ast
from collections import defaultdict
from typing import NamedTuple

from planppl.frontend.program import walk_scope


class ValueName(NamedTuple):
    """The expression that produces a value, with the names of the value's components."""

    source_text: str = ""  # empty if the value has no name
    tuple_items: tuple[ValueName, ...] = ()  # if the expression is a tuple display
    list_item: ValueName | None = None  # if the expression is a list that the model appends to
    # Only the names for display have the rest. In those, a `source_text` such as ".x" extends its parent's.
    dict_items: frozendict[str, ValueName] = frozendict()  # if the expression is a dict display
    nested_item: ValueName | None = None  # `list_item`, for a list inside a step of a series
    initial_count: int = 0  # of the items of a series that precede the first row


class DisplayNames(NamedTuple):
    """The names that tables and plots show for a model's return value and for its yields."""

    result: ValueName = ValueName()
    yields: ValueName = ValueName()
    has_yield_per_row: bool = False  # whether its last yields are one for each row; False means unproved
    has_discrete_variable: bool = False  # whether the model may sample one of a few integers


class OutputNames(NamedTuple):
    """The names of a model's return value and of its yields."""

    result: ValueName = ValueName()
    yields: ValueName = ValueName()
    display: DisplayNames = DisplayNames()


def extract_output_names(function: ast.FunctionDef, display: DisplayNames) -> OutputNames:
    """Return the names of what `function` returns and yields, beside the names `display`.

    A value has no name if several statements return, yield or append different expressions.
    """
    # A sink is "return", "yield" or the name of a list. Each has its distinct expressions, by source text.
    expressions_by_sink = defaultdict[str, dict[str, ast.expr]](dict)
    for node in walk_scope(function.body):
        match node:
            case ast.Return(value=ast.expr() as value):
                expressions_by_sink["return"][ast.unparse(value)] = value
            case ast.Yield(value=ast.expr() as value):
                expressions_by_sink["yield"][ast.unparse(value)] = value
            case ast.Call(ast.Attribute(ast.Name(id=list_name), attr="append"), [value]):
                expressions_by_sink[list_name][ast.unparse(value)] = value

    def name_sink(sink: str, enclosing_sinks: frozenset[str] = frozenset()) -> ValueName:
        expressions = list(expressions_by_sink.get(sink, {}).values())
        if len(expressions) != 1:
            return ValueName()
        return name_expression(expressions[0], enclosing_sinks | {sink})

    def name_expression(expression: ast.expr, enclosing_sinks: frozenset[str]) -> ValueName:
        text = ast.unparse(expression)
        if isinstance(expression, ast.Tuple):
            return ValueName(text, tuple(name_expression(item, enclosing_sinks) for item in expression.elts))
        if text in expressions_by_sink and text not in enclosing_sinks:  # a list may contain itself
            return ValueName(text, list_item=name_sink(text, enclosing_sinks))
        return ValueName(text)

    return OutputNames(name_sink("return"), name_sink("yield"), display)
