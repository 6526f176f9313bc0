"""Parsing of Python files, and the conversion of their functions to the syntax of the language."""

import ast
import copy
import warnings
from collections.abc import Sequence
from functools import lru_cache

from planppl.diagnostics import Source, Span, make_error
from planppl.frontend.parsing.syntax_errors import convert_columns_to_characters
from planppl.frontend.program import FunctionNode
from planppl.frontend.python.bindings import Binding, Resolver

LAMBDA_NAME = "<lambda>"  # as Python names the code of one


@lru_cache(maxsize=32)
def parse_python(source: Source) -> ast.Module:
    """Return the tree of the Python file `source`, with columns in characters. Callers must not modify it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source.text)
    except SyntaxError as error:
        line, column = error.lineno or 0, max(error.offset or 0, 0)
        raise make_error("syntax-error", error.msg, Span(source, line, column, line, column + 1)) from None
    except RecursionError, MemoryError:
        raise make_error("too-deep", "the code is nested too deeply for Python", Span(source, 0)) from None
    convert_columns_to_characters(tree, source.text)
    return tree


def get_default_expressions(node: FunctionNode) -> list[ast.expr]:
    """Return the defaults of the positional parameters of `node`, and then those of its keywords."""
    return [*node.args.defaults, *filter(None, node.args.kw_defaults)]


def convert_function(
    node: FunctionNode, defaults: Sequence[Binding], resolve_name: Resolver
) -> tuple[ast.FunctionDef, Resolver]:
    """Return a copy of `node` as a plain `def`, and `resolve_name` extended by the names of its defaults.

    Python evaluates a default once, so each becomes a constant of its own, whose binding is in `defaults`.
    """
    definition = _copy_function(node)
    defaults_by_name = {}
    expressions = definition.args.defaults
    for index, (expression, binding) in enumerate(zip(expressions, defaults, strict=False)):
        name = f"<default {index} of {definition.name}>"
        defaults_by_name[name] = binding
        expressions[index] = ast.copy_location(ast.Name(name), expression)
    return definition, lambda name: defaults_by_name.get(name) or resolve_name(name)


def _copy_function(node: FunctionNode) -> ast.FunctionDef:
    """Return a copy of `node` as a `def`, without decorators, type parameters, `/` and a bare `*`."""
    node = copy.deepcopy(node)
    parameters = node.args
    parameters.args = parameters.posonlyargs + parameters.args
    parameters.posonlyargs = []
    has_default = [*map(bool, parameters.defaults), *map(bool, parameters.kw_defaults)]
    if has_default == sorted(has_default):  # otherwise the subset check reports the `*`
        parameters.args += parameters.kwonlyargs
        parameters.defaults += filter(None, parameters.kw_defaults)
        parameters.kwonlyargs, parameters.kw_defaults = [], []
    if isinstance(node, ast.Lambda):
        body: list[ast.stmt] = [ast.copy_location(ast.Return(node.body), node.body)]
        return ast.copy_location(ast.FunctionDef(LAMBDA_NAME, parameters, body), node)
    return ast.copy_location(ast.FunctionDef(node.name, parameters, node.body, returns=node.returns), node)
