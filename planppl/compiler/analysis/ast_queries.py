"""Small queries on the AST that several analyses share."""

import ast
from collections import Counter
from collections.abc import Iterable, Sequence


def collect_ast_nodes(roots: Iterable[ast.AST]) -> list[ast.AST]:
    """Return `roots` and all their descendants."""
    return [*ast.walk(root) for root in roots]


def is_name(node: ast.AST | None, name: str) -> bool:
    """Return whether `node` is the variable `name`."""
    return isinstance(node, ast.Name) and node.id == name


def count_names(roots: Iterable[ast.AST], context: type[ast.expr_context] = ast.expr_context) -> Counter[str]:
    """Return the number of occurrences of each name under `roots`, counting only those in `context`."""
    return Counter(
        node.id
        for node in collect_ast_nodes(roots)
        if isinstance(node, ast.Name) and isinstance(node.ctx, context)
    )


def match_len_argument(node: ast.AST) -> str | None:
    """Return `name` if `node` is `len(name)`."""
    match node:
        case ast.Call(ast.Name("len"), [ast.Name(name)]):
            return name
    return None


def count_uses_outside_len(roots: Sequence[ast.AST]) -> Counter[str]:
    """Return the number of occurrences of each name under `roots`, other than as the argument of `len`."""
    len_arguments = filter(None, map(match_len_argument, collect_ast_nodes(roots)))
    return count_names(roots) - Counter(len_arguments)


def find_subscripts(roots: Iterable[ast.AST], name: str) -> list[ast.Subscript]:
    """Return the nodes `name[...]` under `roots`."""
    return [
        node
        for node in collect_ast_nodes(roots)
        if isinstance(node, ast.Subscript) and is_name(node.value, name)
    ]


def pair_targets_with_iterables(
    target: ast.expr, iterable: ast.expr
) -> list[tuple[ast.expr, ast.expr | None]]:
    """Return each component of a loop's `target` with the component of `iterable` that supplies its values.

    The components are those of nested calls of `zip` and `enumerate`. The counter of `enumerate` has None.
    """
    match target, iterable:
        case ast.Tuple(targets), ast.Call(ast.Name("zip"), iterables, []) if len(targets) == len(iterables):
            return [*pair_targets_with_iterables(*pair) for pair in zip(targets, iterables, strict=True)]
        case ast.Tuple([counter, item_target]), ast.Call(ast.Name("enumerate"), [items], []):
            return [(counter, None), *pair_targets_with_iterables(item_target, items)]
    return [(target, iterable)]
