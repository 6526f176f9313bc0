"""Closure conversion: each `lambda` and nested `def` becomes a call of an intrinsic on its free variables.

Later passes therefore see one scope, in which a captured variable escapes like any other argument.

A closure reads the current value of a variable, as in Python. It stores a copy if the variable cannot change
while the closure can be called. Any other captured variable is *boxed*: its register holds a list of one
item, which the closure shares.
"""

import ast
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import NamedTuple, override

from planppl.compiler.analysis.ast_queries import collect_ast_nodes
from planppl.compiler.analysis.effects import CLOSURE_INTRINSIC, HIGHER_ORDER_BUILTINS
from planppl.frontend.program import (
    Comprehension,
    FunctionNode,
    collect_free_names,
    collect_nonlocal_names,
    get_comprehension_results,
)

LAMBDA_NAME = "lambda"


class NestedFunction(NamedTuple):
    """A nested function. Its intrinsic call takes its index, its defaults, and then its `free_names`."""

    definition: ast.FunctionDef
    free_names: tuple[str, ...]


class ConvertedBody(NamedTuple):
    """The `statements` of one scope without their `nested_functions`, and the variables to box."""

    statements: list[ast.stmt]
    nested_functions: Sequence[NestedFunction] = ()
    boxed_names: frozenset[str] = frozenset()


def convert_closures(
    body: list[ast.stmt], parameters: Iterable[str], is_builtin: Callable[[str], bool]
) -> ConvertedBody:
    """Return the conversion of `body`, which is not mutated. `parameters` are assigned before it starts."""
    if not any(isinstance(node, FunctionNode) for node in collect_ast_nodes(body)):
        return ConvertedBody(body)
    module = ast.Module(deepcopy(body))
    analysis = _CaptureAnalysis(parameters, is_builtin)
    analysis.visit(module)
    converter = _Converter()
    converter.visit(module)
    return ConvertedBody(module.body, converter.nested_functions, analysis.boxed_names)


class _CaptureAnalysis(ast.NodeVisitor):
    """Finds the variables to box, by visiting one scope in the order of execution."""

    def __init__(self, parameters: Iterable[str], is_builtin: Callable[[str], bool]) -> None:
        self._is_builtin = is_builtin
        self._assigned_names = set(parameters)  # on every path to the current node
        self._stored_names: list[str] = []  # one for each assignment so far
        self._captured_names: set[str] = set()  # so far, by a closure that may outlive its expression
        self._unstable_names: set[str] = set()  # may be assigned after a closure has captured them
        self._local_names = set(parameters)

    @property
    def boxed_names(self) -> frozenset[str]:
        return frozenset(self._unstable_names & self._local_names)

    @override
    def visit(self, node: ast.AST) -> None:
        match node:
            case ast.Name(name, ast.Store()):
                self._record_store(name)
            case ast.Lambda():
                self._record_closure(node, may_escape=True)
            case ast.FunctionDef():
                self._record_closure(node, may_escape=True)
                self._record_store(node.name)
            case ast.Call(ast.Name(name)) if name in HIGHER_ORDER_BUILTINS and self._is_builtin(name):
                for argument in [*node.args, *(keyword.value for keyword in node.keywords)]:
                    self._visit_transient_argument(argument)
            case ast.Assign(targets, value):
                self._visit_nodes([value, *targets])
            case ast.AnnAssign(target, _, value) | ast.AugAssign(target, _, value):
                self._visit_nodes([value, target] if value else [])
            case ast.If():
                self._visit_conditional(node)
            case ast.For(target, iterable, body):
                self.visit(iterable)
                with self._open_loop():
                    self._visit_nodes([target, *body])
            case ast.While():
                with self._open_loop():
                    self.generic_visit(node)
            case ast.ListComp() | ast.GeneratorExp() | ast.DictComp():
                self._visit_comprehension(node)
            case _:
                self.generic_visit(node)

    def _visit_nodes(self, nodes: Iterable[ast.AST]) -> None:
        for node in nodes:
            self.visit(node)

    def _visit_transient_argument(self, argument: ast.expr) -> None:
        """Visit an `argument` of a built-in, which retains no function after it returns."""
        if isinstance(argument, ast.Lambda):
            creates_closure = any(isinstance(node, ast.Lambda) for node in ast.walk(argument.body))
            self._record_closure(argument, may_escape=creates_closure)
        else:
            self.visit(argument)

    def _visit_conditional(self, node: ast.If) -> None:
        self.visit(node.test)
        assigned_before = set(self._assigned_names)
        self._visit_nodes(node.body)
        assigned_in_body, self._assigned_names = self._assigned_names, assigned_before
        self._visit_nodes(node.orelse)
        self._assigned_names &= assigned_in_body

    def _visit_comprehension(self, node: Comprehension) -> None:
        with self._open_loop():
            for clause in node.generators:
                self._visit_nodes([clause.iter, clause.target, *clause.ifs])
            self._visit_nodes(get_comprehension_results(node))

    @contextmanager
    def _open_loop(self) -> Iterator[None]:
        """Treat the nodes that the `with` block visits as a loop's body, which runs any number of times."""
        assigned_before, store_count = set(self._assigned_names), len(self._stored_names)
        yield
        self._unstable_names |= self._captured_names.intersection(self._stored_names[store_count:])
        self._assigned_names = assigned_before

    def _record_store(self, name: str) -> None:
        if name in self._captured_names:
            self._unstable_names.add(name)
        self._stored_names.append(name)
        self._assigned_names.add(name)
        self._local_names.add(name)

    def _record_closure(self, function: FunctionNode, may_escape: bool) -> None:
        self._visit_nodes(function.args.defaults)
        free_names = collect_free_names(function)
        self._unstable_names |= _find_rebound_names(function, free_names)
        if may_escape:
            self._captured_names |= free_names
            self._unstable_names |= free_names - self._assigned_names


def _find_rebound_names(function: FunctionNode, free_names: Collection[str]) -> set[str]:
    """Return the `free_names` that `function`, or a function within it, declares `nonlocal`."""
    definitions = (node for node in ast.walk(function) if isinstance(node, ast.FunctionDef))
    return {*collect_nonlocal_names(definition) for definition in definitions}.intersection(free_names)


class _Converter(ast.NodeTransformer):
    """Replaces each outermost function by a call of `CLOSURE_INTRINSIC`."""

    def __init__(self) -> None:
        self.nested_functions: list[NestedFunction] = []

    @override
    def visit_Lambda(self, node: ast.Lambda) -> ast.expr:
        body: ast.stmt = ast.copy_location(ast.Return(node.body), node.body)
        return self._build_closure(ast.copy_location(ast.FunctionDef(LAMBDA_NAME, node.args, [body]), node))

    @override
    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.stmt:
        target = ast.copy_location(ast.Name(node.name, ast.Store()), node)
        return ast.copy_location(ast.Assign([target], self._build_closure(node)), node)

    def _build_closure(self, definition: ast.FunctionDef) -> ast.expr:
        defaults = [self.visit(default) for default in definition.args.defaults]
        free_names = tuple(sorted(collect_free_names(definition)))
        index = ast.Constant(len(self.nested_functions))
        self.nested_functions.append(NestedFunction(definition, free_names))
        call = ast.Call(ast.Name(CLOSURE_INTRINSIC), [index, *defaults, *map(ast.Name, free_names)])
        return ast.fix_missing_locations(ast.copy_location(call, definition))
