"""The linker, which collects a Python function and all that it uses into the modules of a program."""

import ast
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from planppl.diagnostics import Diagnostic, Error, Source, Span
from planppl.frontend.loader import load_fragments
from planppl.frontend.parsing.subset_check import find_unsupported_syntax
from planppl.frontend.program import ModuleFragment, Signature
from planppl.frontend.python.bindings import (
    Binding,
    Builtin,
    Definition,
    LibraryFunction,
    Opaque,
    SourceFile,
    UnsupportedValueError,
)
from planppl.frontend.python.references import Reference, resolve_references
from planppl.frontend.python.syntax import LAMBDA_NAME
from planppl.frontend.sources import LOCATED_NODE_TYPES, get_node_span


class LinkedProgram(NamedTuple):
    """The modules of a program, whose last function is its model."""

    fragments: tuple[ModuleFragment, ...]
    definition_keys: frozenset[Hashable]
    # The first use of each name whose value is unknown. The program has arbitrary data in its place.
    unknown_spans: dict[str, Span]


@dataclass(eq=False)
class _Module:
    """A module under construction."""

    file: SourceFile
    body: list[ast.stmt] = field(default_factory=list)
    keys_by_name: dict[str, Hashable] = field(default_factory=dict)  # what each global name denotes
    imports: list[tuple[ast.ImportFrom, _Module]] = field(default_factory=list)
    bound_names: set[str] = field(default_factory=set)


def link_functions(roots: Sequence[Definition], builtins: Mapping[str, Signature | None]) -> LinkedProgram:
    """Return the program of the functions `roots`, which are in one file. Raise `Error` for its errors."""
    return _Linker(builtins, tolerates_unknowns=True).link_program(roots)


def _get_key(binding: Binding) -> Hashable:
    if isinstance(binding, Opaque):
        return Opaque
    return binding.key if isinstance(binding, Definition) else binding


def _locate_tree(root: ast.AST, origin: ast.AST) -> None:
    """Give the position of `origin` to each node under `root` that has none."""
    for node in ast.walk(root):
        if isinstance(node, LOCATED_NODE_TYPES) and not hasattr(node, "lineno"):
            ast.copy_location(node, origin)


class _Linker:
    """Adds each definition to a module of its own file, after those that it uses."""

    def __init__(self, builtins: Mapping[str, Signature | None], tolerates_unknowns: bool) -> None:
        self._builtins = builtins
        self._tolerates_unknowns = tolerates_unknowns
        self._modules: list[_Module] = []
        self._globals_by_key: dict[Hashable, tuple[_Module, str]] = {}
        self._definitions: list[Definition] = []  # keeps each value alive, since its key may hold its `id`
        self._unknown_spans: dict[str, Span] = {}
        self._diagnostics: list[Diagnostic] = []

    def link_program(self, roots: Sequence[Definition]) -> LinkedProgram:
        for root in roots:
            assert root.file
            origin = ast.Name("model", lineno=1, col_offset=0, end_lineno=1, end_col_offset=0)
            try:
                main_module, model_name = self._add_definition(root, root.file, origin)
            except RecursionError:
                message = "the functions and constants of this model are nested too deeply"
                raise Error(Diagnostic("too-deep", message, Span(root.file.source, 0))) from None
        if self._diagnostics:
            raise Error(*dict.fromkeys(self._diagnostics))
        main_module.body.sort(key=lambda node: isinstance(node, ast.FunctionDef) and node.name == model_name)
        modules = self._sort_modules(main_module, {})
        for module in modules:
            for statement, imported in module.imports:
                statement.module = str(modules.index(imported))
        fragments = tuple(ModuleFragment(*module.file, ast.Module(module.body)) for module in modules)
        return LinkedProgram(fragments, frozenset(self._globals_by_key), self._unknown_spans)

    def _sort_modules(self, module: _Module, visited: dict[_Module, None]) -> list[_Module]:
        """Return `module` after those that it imports, except for the `visited` ones."""
        if module in visited:
            return []
        visited[module] = None
        return [*(*self._sort_modules(imported, visited) for _, imported in module.imports), module]

    def _add_definition(
        self, definition: Definition, user_file: SourceFile, use: ast.Name
    ) -> tuple[_Module, str]:
        """Return the module and the name of `definition`, which the name `use` in `user_file` denotes."""
        if definition.key in self._globals_by_key:
            return self._globals_by_key[definition.key]
        self._definitions.append(definition)
        file = definition.file or user_file
        references: dict[str, Reference] = {}
        try:
            node, resolve_name = definition.load()
        except UnsupportedValueError as error:
            self._report_unsupported_value(user_file, use, str(error))
            node, resolve_name = ast.Constant(None), Builtin
            file = user_file
        if isinstance(node, ast.FunctionDef):
            name = use.id.rpartition(".")[2] if node.name == LAMBDA_NAME else node.name
            node.name = name
            statement: ast.stmt = node
        else:
            name = use.id
            statement = ast.Assign([ast.Name(name, ast.Store())], node)
        _locate_tree(statement, node if hasattr(node, "lineno") else use)
        if diagnostics := find_unsupported_syntax(file.source, ast.Module([statement])):
            self._diagnostics += diagnostics
        else:
            references = resolve_references(statement, resolve_name)

        keys_by_name = {other: _get_key(reference.binding) for other, reference in references.items()}
        if keys_by_name.get(name, definition.key) != definition.key:  # as when `f` wraps an earlier `f`
            name = _rename_definition(statement, f"{name}'")
        module = self._select_module(file, keys_by_name | {name: definition.key})
        self._globals_by_key[definition.key] = module, name
        module.bound_names.add(name)
        for reference in references.values():
            self._bind_reference(module, reference)
        module.body.append(statement)
        return module, name

    def _select_module(self, file: SourceFile, keys_by_name: dict[str, Hashable]) -> _Module:
        """Return a module of `file` in which each name can have its key, and reserve those names.

        A file needs several modules if its closures give one name different values. A program tells modules
        apart by their sources, so each further one has one more blank line at its end.
        """
        while module := next((module for module in self._modules if module.file.source == file.source), None):
            if all(module.keys_by_name.get(name, key) == key for name, key in keys_by_name.items()):
                break
            file = file._replace(source=Source(file.source.name, file.source.text + "\n"))
        else:
            self._modules.append(module := _Module(file))
        module.keys_by_name |= keys_by_name
        return module

    def _bind_reference(self, module: _Module, reference: Reference) -> None:
        """Add the statement that binds the name of `reference` in `module`, unless it has one."""
        binding, use = reference
        if use.id in module.bound_names or isinstance(binding, Builtin):
            return
        statement: ast.stmt
        if isinstance(binding, LibraryFunction):
            statement = ast.ImportFrom(binding.module_name, [ast.alias(binding.name, use.id)], level=0)
        elif self._is_unknown(binding):
            span = get_node_span(module.file.source, use)
            self._unknown_spans.setdefault(span.text, span)
            data = ast.Call(ast.Name("read_csv"), [ast.Constant(use.id)])
            statement = ast.Assign([ast.Name(use.id, ast.Store())], data)
        elif isinstance(binding, Opaque):
            self._report_unsupported_value(module.file, use, binding.problem)
            return
        else:
            owner, name = self._add_definition(binding, module.file, use)
            if use.id in module.bound_names:
                return
            statement = ast.ImportFrom("", [ast.alias(name, use.id)], level=1)
            module.imports.append((statement, owner))
        _locate_tree(statement, use)
        module.bound_names.add(use.id)
        module.body.append(statement)

    def _is_unknown(self, binding: Definition | Opaque) -> bool:
        """Return whether only Python could compute `binding`, and arbitrary data is to replace it."""
        if not self._tolerates_unknowns:
            return False
        if isinstance(binding, Opaque):
            return binding.is_unknown
        if not binding.is_assignment:
            return False
        try:
            trial = _Linker(self._builtins, tolerates_unknowns=False).link_program([binding])
            load_fragments(trial.fragments, self._builtins)
        except Error:
            return True
        return False

    def _report_unsupported_value(self, file: SourceFile, use: ast.Name, problem: str) -> None:
        span = get_node_span(file.source, use)
        self._diagnostics.append(Diagnostic("unsupported-value", f"`{span.text}` {problem}", span))


def _rename_definition(statement: ast.stmt, name: str) -> str:
    """Make `statement`, a `def` or an assignment, bind `name`, and return that."""
    match statement:
        case ast.FunctionDef():
            statement.name = name
        case ast.Assign([ast.Name() as target]):
            target.id = name
    return name
