"""Builds statements from source templates, for the passes that rewrite the AST."""

import ast
from collections.abc import Callable, Mapping


def instantiate_template(
    template: str, location: ast.AST, substitutions: Mapping[str, ast.expr]
) -> list[ast.stmt]:
    """Return the statements of `template` at `location`, with `substitutions` for its placeholders."""
    tree = ast.parse(template)
    for node in ast.walk(tree):
        ast.copy_location(node, location)

    def find_substitution(node: ast.AST) -> ast.AST | None:
        if not isinstance(node, ast.Name):
            return None
        substitution = substitutions.get(node.id)
        if isinstance(substitution, ast.Name):  # it takes the placeholder's context, `Load` or `Store`
            has_location = hasattr(substitution, "lineno")
            return ast.copy_location(
                ast.Name(substitution.id, node.ctx), substitution if has_location else location
            )
        return substitution

    replace_descendants(tree, find_substitution)
    return tree.body


def replace_descendants(root: ast.AST, find_replacement: Callable[[ast.AST], ast.AST | None]) -> None:
    """Replace, in place, each outermost descendant of `root` for which `find_replacement` returns a node."""

    class Replacer(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            return find_replacement(node) or self.generic_visit(node)

    Replacer().generic_visit(root)
