"""Bindings from the text of Python files, which are never run."""

import ast
import copy
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from importlib.machinery import PathFinder, SourceFileLoader
from importlib.util import decode_source
from pathlib import Path

from planppl.diagnostics import Source, Span, make_error
from planppl.frontend.program import FunctionNode
from planppl.frontend.python.bindings import (
    Binding,
    Builtin,
    Definition,
    LibraryFunction,
    Opaque,
    Resolver,
    SourceFile,
    UnsupportedValueError,
    is_external_module,
    resolve_external_name,
)
from planppl.frontend.python.syntax import convert_function, get_default_expressions, parse_python
from planppl.frontend.sources import find_library_module, normalize_source, read_program_bytes

DECORATOR_NAME = "planppl.model"
_UNKNOWN: Opaque = Opaque("is computed by Python", lambda attribute: _UNKNOWN, is_unknown=True)
_MUTATING_METHODS = frozenset(
    {
        "append",
        "extend",
        "insert",
        "pop",
        "remove",
        "clear",
        "sort",
        "reverse",
        "update",
        "setdefault",
        "fill",
    }
)
_SCOPE_TYPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_COMPREHENSION_TYPES = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def find_models(name: str, content: bytes | str | None = None) -> list[tuple[str, Definition]]:
    """Return each function of the Python file `name` that `planppl.model` decorates, with its qualified name.

    `content` replaces the file's. Raise `Error` if the file mentions planppl and is not valid Python.
    """
    content = read_program_bytes(name) if content is None else content
    if "planppl" not in content if isinstance(content, str) else b"planppl" not in content:
        return []
    return list(_FileSet(Path(name).parent).load_scope(name, content).iterate_models(""))


class _FileSet:
    """The Python files that a file in `directory` imports, each parsed once."""

    def __init__(self, directory: Path) -> None:
        package_root = next(
            (path for path in (directory, *directory.parents) if not (path / "__init__.py").is_file()),
            directory,
        )
        self._search_path = [package_root, directory, Path()]
        self._scopes_by_real_path: dict[str, _Scope] = {}

    def load_scope(self, name: str, content: bytes | str | None = None) -> _Scope:
        """Return the top-level scope of the file `name`, or of `content` in its place."""
        real_path = os.path.realpath(name)
        if real_path not in self._scopes_by_real_path:
            content = read_program_bytes(name) if content is None else content
            try:
                text = content if isinstance(content, str) else decode_source(content)
            except (SyntaxError, UnicodeDecodeError) as error:
                message = f"cannot decode the file: {error}"
                raise make_error("bad-encoding", message, Span(Source(name), 0)) from None
            file = SourceFile(normalize_source(Source(name, text)), Path(name).parent)
            self._scopes_by_real_path[real_path] = _Scope(self, file, parse_python(file.source), None)
        return self._scopes_by_real_path[real_path]

    def resolve_absolute_module(self, module_name: str) -> Binding:
        """Return the binding of the module that `import module_name` imports."""
        if is_external_module(module_name):
            return resolve_external_name(module_name)
        return self.resolve_module(module_name.split("."), self._search_path)

    def resolve_module(self, names: Sequence[str], search_path: Sequence[Path]) -> Binding:
        """Return the binding of the module whose name has the parts `names`, under `search_path`."""
        spec = PathFinder.find_spec(names[0], [str(directory) for directory in search_path])
        if spec is None:
            problem = f"is from the module `{names[0]}`, which is not beside this file or its package"
            return Opaque(problem, lambda attribute: self.resolve_module(names, ()))
        directories = [Path(os.path.relpath(path)) for path in spec.submodule_search_locations or ()]
        if len(names) > 1:
            return self.resolve_module(names[1:], directories)
        path = os.path.relpath(spec.loader.path) if isinstance(spec.loader, SourceFileLoader) else None
        return self.describe_module(path, directories)

    def describe_module(self, path: str | None, directories: Sequence[Path]) -> Opaque:
        """Return the binding of the module whose code is at `path`, and whose submodules in `directories`."""

        def resolve_attribute(name: str) -> Binding:
            binding = self.load_scope(path).resolve_own_name(name) if path else None
            return binding or (self.resolve_module([name], directories) if directories else _UNKNOWN)

        return Opaque("is a module", resolve_attribute)


class _Scope:
    """The names that `node`, a module, a class or a function in `file`, binds. `parent` encloses it."""

    def __init__(self, files: _FileSet, file: SourceFile, node: ast.AST, parent: _Scope | None) -> None:
        self._files = files
        self._file = file
        self._node = node
        self._parent = parent
        self._active_names: set[str] = set()  # those being resolved, which circular imports lead back to

    def _walk_nodes(self) -> Iterator[tuple[ast.AST, ast.AST]]:
        """Yield each node of this scope with its parent, in source order."""
        pending = [(child, self._node) for child in reversed(list(ast.iter_child_nodes(self._node)))]
        while pending:
            node, _ = item = pending.pop()
            yield item
            if not isinstance(node, _SCOPE_TYPES + _COMPREHENSION_TYPES):
                pending += [(child, node) for child in reversed(list(ast.iter_child_nodes(node)))]

    @cached_property
    def _binders_by_name(self) -> dict[str, list[tuple[ast.AST, ast.AST]]]:
        """The nodes that bind each name, with their parents. Those of `import *` are under "*"."""
        binders = defaultdict[str, list[tuple[ast.AST, ast.AST]]](list)
        for node, parent in self._walk_nodes():
            match node:
                case ast.alias(name, alias):
                    binders[alias or name.partition(".")[0]].append((node, parent))
                case (
                    ast.Name(name, ast.Store() | ast.Del())
                    | ast.arg(name)
                    | ast.FunctionDef(name)
                    | ast.AsyncFunctionDef(name)
                    | ast.ClassDef(name)
                ):
                    binders[name].append((node, parent))
        return dict(binders)

    @cached_property
    def _rebound_names(self) -> set[str]:
        """The names that a nested scope may assign."""
        nodes = ast.walk(self._node)
        return {*node.names for node in nodes if isinstance(node, ast.Global | ast.Nonlocal)}

    @cached_property
    def _mutated_names(self) -> set[str]:
        """The names of the containers that a statement in this scope, or in a nested one, may modify."""
        owners: list[ast.expr] = []
        for node in ast.walk(self._node):
            match node:
                case ast.Subscript(owner, _, ast.Store() | ast.Del()):
                    owners.append(owner)
                case ast.Call(ast.Attribute(owner, method_name)) if method_name in _MUTATING_METHODS:
                    owners.append(owner)
        for node, _ in self._walk_nodes():
            match node:  # a call that is made for its effect, as in `np.fill_diagonal(matrix, 1)`
                case ast.Expr(ast.Call(callee, [owner, *_])) if ast.unparse(callee) != "print":
                    owners.append(owner)
        names = set()
        for owner in owners:
            while isinstance(owner, ast.Subscript | ast.Attribute):
                owner = owner.value
            if isinstance(owner, ast.Name):
                names.add(owner.id)
        return names

    def iterate_models(self, prefix: str) -> Iterator[tuple[str, Definition]]:
        """Yield the models of this scope and of those within it, each with its name after `prefix`."""
        for node, _ in self._walk_nodes():
            if isinstance(node, ast.FunctionDef) and any(map(self._is_model_decorator, node.decorator_list)):
                yield prefix + node.name, self._define_function(node)
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                yield from _Scope(self._files, self._file, node, self).iterate_models(f"{prefix}{node.name}.")

    def _is_model_decorator(self, decorator: ast.expr) -> bool:
        binding = self._resolve_chain(decorator)
        return isinstance(binding, Opaque) and binding.name == DECORATOR_NAME

    def _resolve_chain(self, node: ast.expr) -> Binding | None:
        """Return the binding of `node`, if it is a name or a chain of attributes of opaque objects."""
        match node:
            case ast.Name(name):
                return self.resolve_name(name)
            case ast.Attribute(owner, name):
                binding = self._resolve_chain(owner)
                if isinstance(binding, Opaque) and binding.resolve_attribute:
                    return binding.resolve_attribute(name)
        return None

    def resolve_name(self, name: str) -> Binding:
        """Return the binding of `name` for a function that is defined in this scope."""
        binding = None if isinstance(self._node, ast.ClassDef) else self.resolve_own_name(name)
        return binding or (self._parent.resolve_name(name) if self._parent else Builtin(name))

    def resolve_own_name(self, name: str) -> Binding | None:
        """Return the binding that this scope gives to `name`, if it gives one."""
        if name in self._active_names:
            return None
        self._active_names.add(name)
        try:
            if name in self._binders_by_name:
                return self._resolve_binders(name, self._binders_by_name[name])
            return self._resolve_star_imports(name)
        finally:
            self._active_names.remove(name)

    def _resolve_binders(self, name: str, binders: Sequence[tuple[ast.AST, ast.AST]]) -> Binding:
        is_code = all(isinstance(node, ast.alias | ast.FunctionDef) for node, _ in binders)
        if not is_code and (len(binders) > 1 or name in self._rebound_names):
            return _UNKNOWN
        match binders[-1]:
            case ast.FunctionDef() as function, _:
                return self._define_function(function)
            case ast.alias(module_name, alias), ast.Import():
                return self._files.resolve_absolute_module(module_name if alias else name)
            case ast.alias(original_name), ast.ImportFrom() as statement:
                return self._resolve_imported_name(statement, original_name)
            case _, ast.Assign(value=ast.Constant() as value):
                return self._resolve_value(value)
            case _ if name in self._mutated_names:
                return _UNKNOWN
            case _, ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value):
                return self._resolve_value(value)
            case ast.Name() as target, ast.Tuple(targets) as display:
                for node, _ in self._walk_nodes():
                    match node:
                        case ast.Assign([first], ast.Tuple(values)) if first is display:
                            if len(values) == len(targets):
                                return self._resolve_value(values[targets.index(target)])
        return _UNKNOWN

    def _resolve_star_imports(self, name: str) -> Binding | None:
        for _, statement in reversed(self._binders_by_name.get("*", [])):
            assert isinstance(statement, ast.ImportFrom)
            binding = self._resolve_imported_name(statement, name)
            match binding:
                case Definition() | Opaque(name="planppl.model"):
                    return binding
                case LibraryFunction(module_name) if find_library_module(name) == module_name:
                    return binding
        return None

    def _resolve_imported_name(self, statement: ast.ImportFrom, name: str) -> Binding:
        if not statement.level:
            module = self._files.resolve_absolute_module(statement.module or "")
        else:
            directory = self._file.directory.joinpath(*[".."] * (statement.level - 1))
            if statement.module:
                module = self._files.resolve_module(statement.module.split("."), [directory])
            else:
                path = directory / "__init__.py"
                module = self._files.describe_module(str(path) if path.is_file() else None, [directory])
        return (
            module.resolve_attribute(name)
            if isinstance(module, Opaque) and module.resolve_attribute
            else module
        )

    def _resolve_value(self, value: ast.expr) -> Binding:
        """Return the binding of a name to which this scope assigns the expression `value`."""
        if isinstance(value, ast.Lambda):
            return self._define_function(value)
        return self._resolve_chain(value) or Definition(
            value, lambda: (copy.deepcopy(value), self.resolve_name), self._file, is_assignment=True
        )

    def _define_function(self, node: FunctionNode) -> Definition:
        return Definition(node, partial(self._load_function, node), self._file)

    def _load_function(self, node: FunctionNode) -> tuple[ast.FunctionDef, Resolver]:
        """Return a copy of `node`, and the resolver of its free names."""
        if isinstance(node, ast.FunctionDef) and not all(map(self._is_model_decorator, node.decorator_list)):
            raise UnsupportedValueError(
                "has a decorator other than `planppl.model`, which only Python can apply"
            )
        defaults = list(map(self._resolve_value, get_default_expressions(node)))
        return convert_function(node, defaults, self.resolve_name)
