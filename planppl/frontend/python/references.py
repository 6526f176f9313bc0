"""Resolution of the global names and module attributes that a Python function or constant uses."""

import ast
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from planppl.frontend.name_resolution import PLAN_ANNOTATIONS
from planppl.frontend.program import Comprehension, FunctionNode, collect_bound_names, collect_local_names
from planppl.frontend.python.bindings import Binding, Builtin, Opaque, Resolver, define_constant


class Reference(NamedTuple):
    """The `binding` of a global name, and the `node` of its first use."""

    binding: Binding
    node: ast.Name


def resolve_references(root: ast.stmt, resolve_name: Resolver) -> dict[str, Reference]:
    """Return the global names that `root` uses, in source order, and rewrite `root` to use only names.

    An attribute of a module becomes a name with a dot. A built-in gets the name that the language has for it.
    """
    rewriter = _ReferenceRewriter(root, resolve_name)
    rewriter.visit(root)
    return rewriter.references


class _ReferenceRewriter(ast.NodeTransformer):
    def __init__(self, root: ast.stmt, resolve_name: Resolver) -> None:
        self.references: dict[str, Reference] = {}
        self._resolve_name = resolve_name
        self._local_names: frozenset[str] = frozenset()
        self._used_names = {node.id for node in ast.walk(root) if isinstance(node, ast.Name)}
        self._own_names = collect_bound_names(root)

    @contextmanager
    def _enter_scope(self, names: set[str]) -> Iterator[None]:
        outer_names = self._local_names
        self._local_names |= names
        yield
        self._local_names = outer_names

    def _visit_expression(self, node: ast.expr) -> ast.expr:
        result = self.visit(node)
        assert isinstance(result, ast.expr)
        return result

    def _visit_function(self, node: FunctionNode) -> ast.AST:
        node.args.defaults = list(map(self._visit_expression, node.args.defaults))
        with self._enter_scope(collect_local_names(node)):
            if isinstance(node, ast.Lambda):
                node.body = self._visit_expression(node.body)
            else:
                for statement in node.body:
                    self.visit(statement)  # which modifies it in place
        return node

    def _visit_comprehension(self, node: Comprehension) -> ast.AST:
        first_clause = node.generators[0]
        first_iterable = self._visit_expression(
            first_clause.iter
        )  # the only part that the outer scope evaluates
        first_clause.iter = ast.Constant(None)
        with self._enter_scope(collect_bound_names(*(clause.target for clause in node.generators))):
            self.generic_visit(node)
        first_clause.iter = first_iterable
        return node

    def visit(self, node: ast.AST) -> ast.AST:
        match node:
            case ast.FunctionDef() | ast.Lambda():
                return self._visit_function(node)
            case ast.ListComp() | ast.GeneratorExp() | ast.DictComp():
                return self._visit_comprehension(node)
            case ast.AnnAssign(annotation=annotation):
                node.annotation = ast.Constant(None)  # it is never evaluated, so it refers to nothing
                self.generic_visit(node)
                node.annotation = self._rewrite_annotation(annotation)
                return node
            case ast.Name(ctx=ast.Load()) | ast.Attribute() if binding := self._resolve_expression(node):
                return self._add_reference(node, binding)
        return self.generic_visit(node)

    def _resolve_expression(self, node: ast.expr) -> Binding | None:
        """Return the binding of `node` if it is a global name, or a chain of attributes of opaque objects."""
        match node:
            case ast.Name(name) if name not in self._local_names:
                return self._resolve_name(name)
            case ast.Attribute(owner, attribute):
                binding = self._resolve_expression(owner)
                if isinstance(binding, Opaque) and binding.resolve_attribute:
                    return binding.resolve_attribute(attribute)
        return None

    def _add_reference(self, node: ast.expr, binding: Binding) -> ast.Name:
        name = ast.unparse(node)
        if isinstance(binding, Builtin) and binding.name != name:
            if self._is_builtin_hidden(binding):
                builtin_name = binding.name
                binding = define_constant(binding, lambda: ast.Name(builtin_name))
            else:
                name = binding.name
        reference = ast.copy_location(ast.Name(name), node)
        self.references.setdefault(name, Reference(binding, reference))
        return reference

    def _is_builtin_hidden(self, builtin: Builtin) -> bool:
        """Return whether the code uses the name of `builtin` for something else."""
        name = builtin.name
        if name in self._local_names or name in self._own_names:
            return True
        return name in self._used_names and self._resolve_name(name) != builtin

    def _rewrite_annotation(self, annotation: ast.expr) -> ast.expr:
        """Return `annotation`, as a plain name if it denotes a plan through an alias or a module."""
        match annotation, self._resolve_expression(annotation):
            case (_, Builtin(name)) | (ast.Attribute(attr=name), _) if name in PLAN_ANNOTATIONS:
                return ast.copy_location(ast.Name(name), annotation)
        return annotation
