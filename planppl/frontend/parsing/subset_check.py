"""The subset check: it rejects the Python syntax that planppl lacks, and suggests what to write instead."""

import ast
import sys
from collections.abc import Iterator

from planppl.diagnostics import Diagnostic, Source, Span
from planppl.frontend.sources import get_node_span
from planppl.frontend.suggestions import (
    CONSTRUCT_SUGGESTIONS,
    MODULE_SUGGESTIONS,
    explain_decorator,
    explain_with_statement,
    format_import_suggestion,
)

MAX_AST_DEPTH = 150  # levels of nodes, few enough for later passes to recurse on the tree

_BITWISE_OPERATORS = (ast.BitAnd, ast.BitOr, ast.BitXor, ast.LShift, ast.RShift, ast.Invert)


def find_unsupported_syntax(source: Source, tree: ast.Module) -> list[Diagnostic]:
    """Return a diagnostic for each outermost node of `tree` that is outside the subset, in source order."""
    diagnostics: list[Diagnostic] = []
    pending: list[tuple[ast.AST, ast.AST, int]] = [(statement, tree, 1) for statement in reversed(tree.body)]
    while pending:
        node, parent, depth = pending.pop()
        if depth > MAX_AST_DEPTH and isinstance(node, ast.expr | ast.stmt):
            message = (
                f"code is limited to {MAX_AST_DEPTH} levels of nesting: use a list, a loop or `sum([...])`"
            )
            return [*diagnostics, Diagnostic("too-deep", message, get_node_span(source, node))]
        if reason := _explain_unsupported_node(node, parent):
            span = _truncate_to_first_line(get_node_span(source, node))
            diagnostics.append(Diagnostic("unsupported-python", reason, span))
        else:
            pending += [(child, node, depth + 1) for child in reversed(list(iterate_code_children(node)))]
    return diagnostics


def iterate_code_children(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the children of `node` except for its annotation, which is never evaluated."""
    annotation = getattr(node, "annotation", None) or getattr(node, "returns", None)
    return (child for child in ast.iter_child_nodes(node) if child is not annotation)


def _explain_unsupported_node(node: ast.AST, parent: ast.AST) -> str | None:
    """Return the error message for `node`, a child of `parent`, or None if `node` itself is supported."""
    match node:
        case ast.Constant(value=int() as number) if number > sys.float_info.max:
            return "this number is too large: numbers are 64-bit floats, so write `inf`"
        case ast.Constant(value=value) if not isinstance(value, int | float | str | None):
            return CONSTRUCT_SUGGESTIONS[type(value)]
        case ast.BinOp() | ast.UnaryOp() | ast.AugAssign() if isinstance(node.op, _BITWISE_OPERATORS):
            return "there are no bit operators: write `and`, `or` and `not` for logic, and `**` for a power"
        case ast.Compare() if _has_identity_test_without_none(node):
            return "`is` compares only with `None`: write `==` or `!=`"
        case ast.Attribute(ctx=ast.Store(), attr=name):
            return f'attributes cannot be assigned: keep the value in a dict, as `state["{name}"] = ...`'
        case ast.Yield() if not isinstance(parent, ast.Expr):
            return "`yield` has no result: write `yield e` as a statement of its own"
        case ast.For(orelse=[_, *_]) | ast.While(orelse=[_, *_]):
            return "a loop has no `else`: set a flag before `break`, and test it after the loop"
        case ast.FunctionDef(decorator_list=[decorator, *_]):
            return explain_decorator(decorator)
        case ast.With():
            return explain_with_statement(node)
        case ast.FunctionDef(args=args) | ast.Lambda(args) if (
            args.vararg or args.kwarg or args.kwonlyargs or args.posonlyargs
        ):
            return "parameters cannot use `*`, `**` or `/`: name each one, or take a list"
        case ast.keyword(arg=None):
            return "`**` cannot unpack arguments: pass each one by name"
        case ast.Dict(keys=keys) if None in keys:
            return "`**` cannot unpack a dict: write out each key"
        case ast.DictComp(value=None):
            return "`**` cannot unpack a dict: write `key: value`"
        case ast.Import(names=aliases):
            return format_import_suggestion(aliases[0].name)
        case ast.ImportFrom(module=module_name, level=level) if level or "." in (module_name or ""):
            return format_import_suggestion(module_name or "module")
        case ast.ImportFrom() if not isinstance(parent, ast.Module):
            return "an import belongs at the top level of the file"
        case ast.ImportFrom(module_name, [ast.alias("*")]) if module_name in MODULE_SUGGESTIONS:
            return format_import_suggestion(module_name)
        case ast.alias(name="*"):
            return "`import *` is not supported: list the names, as in `from logic import exactly`"
    return CONSTRUCT_SUGGESTIONS.get(type(node))


def _has_identity_test_without_none(comparison: ast.Compare) -> bool:
    operands = [comparison.left, *comparison.comparators]
    is_none = [isinstance(operand, ast.Constant) and operand.value is None for operand in operands]
    return any(
        isinstance(operator, ast.Is | ast.IsNot) and not (is_none[index] or is_none[index + 1])
        for index, operator in enumerate(comparison.ops)
    )


def _truncate_to_first_line(span: Span) -> Span:
    if span.end_line == span.line:
        return span
    first_line = span.source.text.split("\n")[span.line - 1]
    return span._replace(end_line=span.line, end_column=len(first_line) + 1)
