"""Relates sample sites to the names that receive their values, beyond the statement `name = sample(...)`.

The analysis is syntactic. It affects only how a plan is reported, and no proof depends on it.
"""

import ast
from collections.abc import Container, Iterator
from typing import NamedTuple

from planppl.bytecode.program import BytecodeProgram
from planppl.frontend import SourceModule, get_node_span

DEFAULT_TARGET_NAME = "sample"  # for a site in a statement that stores no value
_RETURN_KEY = "<return>"  # the name under which a function's return values are indexed


class _Scope(NamedTuple):
    """A function of `module`, or its top level if `function` is None."""

    module: SourceModule
    function: ast.FunctionDef | None


class _AssignedValue(NamedTuple):
    """An `expression`, or its item at `item_index` if the assignment unpacks it."""

    expression: ast.expr
    item_index: int | None


class AssignmentAnalysis:
    """Answers queries about the assignments in the source of `bytecode`."""

    def __init__(self, bytecode: BytecodeProgram) -> None:
        self._bytecode = bytecode
        self._values_by_scope: dict[_Scope, dict[str, list[_AssignedValue]]] = {}

    def find_target_names(self) -> dict[int, str]:
        """Return, by site, the name that its statement assigns to or appends to, if there is one."""
        target_names = {}
        for module in self._bytecode.program.modules:
            for statement in ast.walk(module.tree):
                for target_name, root in _iterate_stores(statement):
                    for node in ast.walk(root):
                        if (site := self._get_site(module, node)) is not None:
                            target_names[site] = target_name
        return target_names

    def find_sites_by_family(self, family_names: Container[str]) -> set[int]:
        """Return the sites whose argument is a call of one of `family_names`."""
        sites = set()
        for module in self._bytecode.program.modules:
            for node in ast.walk(module.tree):
                match node:
                    case ast.Call(_, [ast.Call(ast.Name(name))]) if name in family_names:
                        sites.add(self._get_site(module, node))
        return {site for site in sites if site is not None}

    def find_assigned_sites(self, site_index: int) -> set[int]:
        """Return the sites whose values are assigned to the variable of the named site `site_index`.

        Copies, tuples and function results are followed. Names that are operands or arguments are not.
        """
        site = self._bytecode.sites[site_index]
        module = next(
            module for module in self._bytecode.program.modules if module.source == site.span.source
        )
        scope = _Scope(module, module.functions.get(site.function_name))
        pending = [(scope, value) for value in self._get_values(scope, site.name or "")]
        visited: set[tuple[_Scope, _AssignedValue]] = set()
        assigned_sites = set()
        while pending:
            scope, value = item = pending.pop()
            if item in visited:
                continue
            visited.add(item)
            if (assigned_site := self._get_site(scope.module, value.expression)) is None:
                pending += self._iterate_sources(scope, value)
            else:
                assigned_sites.add(assigned_site)
        return assigned_sites

    def _get_site(self, module: SourceModule, node: ast.AST) -> int | None:
        """Return the site of `node` if it is a call of `sample`."""
        if not isinstance(node, ast.Call):
            return None
        return self._bytecode.site_index_by_span.get(get_node_span(module.source, node))

    def _iterate_sources(
        self, scope: _Scope, value: _AssignedValue
    ) -> Iterator[tuple[_Scope, _AssignedValue]]:
        """Yield the values that `value`, in `scope`, is copied or computed from."""
        expression, item_index = value
        match expression:
            case ast.Name(name):
                yield from ((scope, source) for source in self._get_values(scope, name))
                return
            case ast.IfExp(_, if_true, if_false):
                yield from ((scope, _AssignedValue(arm, item_index)) for arm in (if_true, if_false))
                return
            case ast.Tuple(items) | ast.List(items) if item_index is not None and item_index < len(items):
                yield scope, _AssignedValue(items[item_index], None)
                return
            case ast.Call(ast.Name(name)) if resolved := scope.module.resolve_function(name):
                callee = _Scope(*resolved)
                for returned in self._get_values(callee, _RETURN_KEY):
                    yield callee, _AssignedValue(returned.expression, item_index)
        for operand in ast.iter_child_nodes(expression):
            if isinstance(operand, ast.expr) and not isinstance(operand, ast.Name):
                yield scope, _AssignedValue(operand, None)

    def _get_values(self, scope: _Scope, name: str) -> list[_AssignedValue]:
        """Return the values that `scope` assigns to `name`."""
        if scope not in self._values_by_scope:
            self._values_by_scope[scope] = _index_assignments((scope.function or scope.module.tree).body)
        return self._values_by_scope[scope].get(name, [])


def _index_assignments(body: list[ast.stmt]) -> dict[str, list[_AssignedValue]]:
    """Return, by name, the values that the statements of `body` assign or return."""
    values_by_name: dict[str, list[_AssignedValue]] = {}
    pending = list(body)
    while pending:
        match pending.pop():
            case (
                ast.If(_, block, else_block)
                | ast.While(_, block, else_block)
                | ast.For(_, _, block, else_block)
            ):
                pending += [*block, *else_block]
            case ast.Return(ast.expr() as value):
                values_by_name.setdefault(_RETURN_KEY, []).append(_AssignedValue(value, None))
            case ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                values_by_name.setdefault(name, []).append(_AssignedValue(value, None))
            case ast.AugAssign(ast.Name(name), _, value) if not isinstance(value, ast.Name):
                values_by_name.setdefault(name, []).append(_AssignedValue(value, None))
            case ast.Assign(targets, value):
                for name, item_index in (*_iterate_target_names(target) for target in targets):
                    values_by_name.setdefault(name, []).append(_AssignedValue(value, item_index))
    return values_by_name


def _iterate_target_names(target: ast.expr) -> Iterator[tuple[str, int | None]]:
    """Yield each name that `target` binds directly, with its index if `target` is a tuple."""
    match target:
        case ast.Name(name):
            yield name, None
        case ast.Tuple(items) | ast.List(items):
            yield from ((item.id, index) for index, item in enumerate(items) if isinstance(item, ast.Name))


def _iterate_stores(statement: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    """Yield each name whose value or whose item `statement` sets, with the code that computes that."""
    match statement:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            for target, value in zip(targets, values, strict=True):
                yield from _iterate_stores(ast.Assign([target], value))
        case (
            ast.Assign([target, *_])
            | ast.AnnAssign(target)
            | ast.AugAssign(target)
            | ast.Expr(ast.Call(ast.Attribute(target, "append")))
        ):
            while isinstance(target, ast.Subscript):
                target = target.value
            if isinstance(target, ast.Name):
                yield target.id, statement
