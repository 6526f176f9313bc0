"""The loader, which parses a program and the modules that it imports, and resolves their names."""

import ast
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from planppl.diagnostics import Diagnostic, Error, Source, Span, make_error
from planppl.frontend.lints import lint_module
from planppl.frontend.name_resolution import resolve_names
from planppl.frontend.parsing.parser import parse_source
from planppl.frontend.program import LANGUAGE_PACKAGE, ModuleFragment, Program, Signature, SourceModule
from planppl.frontend.sources import get_node_span, get_resource_directory, normalize_source, read_source
from planppl.frontend.suggestions import MODULE_SUGGESTIONS, format_import_suggestion, suggest_similar_name

MAX_IMPORT_DEPTH = 50  # levels of nested imports; the loader recurses on each


def load_program(
    source: Source,
    directory: Path,
    builtins: Mapping[str, Signature | None],
    library: Mapping[str, str] | None = None,
) -> Program:
    """Return the program whose main module is `source`, in `directory`. Raise one `Error` for all its errors.

    `builtins` has the signature of each built-in function, and None for each built-in constant. `library` has
    source texts, by file name, that replace those files of the standard library.
    """
    loader = _Loader(builtins, library or {})
    real_path = os.path.realpath(directory / Path(source.name).name)
    main_module = loader.load_module(normalize_source(source), directory, real_path)
    if loader.diagnostics:
        raise Error(*dict.fromkeys(loader.diagnostics))
    return Program(main_module, list(loader.modules_by_real_path.values()), lint_module(main_module))


def load_fragments(
    fragments: tuple[ModuleFragment, ...],
    builtins: Mapping[str, Signature | None],
    library: Mapping[str, str] | None = None,
) -> Program:
    """Return the program of `fragments`, whose last is the main module. The rest is as in `load_program`."""
    loader = _Loader(builtins, library or {})
    modules = [SourceModule(source, tree, directory) for source, directory, tree in fragments]
    for module in modules:
        loader.link_fragment(module, modules)
    for module in modules:
        loader.diagnostics += resolve_names(module, builtins, f"{LANGUAGE_PACKAGE}.")
    if loader.diagnostics:
        raise Error(*dict.fromkeys(loader.diagnostics))
    all_modules = [*loader.modules_by_real_path.values(), *modules]
    return Program(modules[-1], all_modules, lint_module(modules[-1]), fragments)


class _Loader:
    """Loads each module once, depth first, and collects the diagnostics of all of them."""

    def __init__(self, builtins: Mapping[str, Signature | None], library: Mapping[str, str]) -> None:
        self.modules_by_real_path: dict[str, SourceModule] = {}
        self.diagnostics: list[Diagnostic] = []
        self._builtins = builtins
        self._library = library
        self._import_stack: list[str] = []  # the real paths of the modules that are being loaded

    def load_module(self, source: Source, directory: Path, real_path: str) -> SourceModule:
        """Return the module of `source`, with its imports linked. Raise `Error` if it does not parse."""
        module = SourceModule(source, parse_source(source), directory)
        self._import_stack.append(real_path)
        for statement in module.tree.body:
            if isinstance(statement, ast.ImportFrom):
                try:
                    self._link_imported_names(module, statement, self._import_module(module, statement))
                except Error as error:
                    self.diagnostics += error.diagnostics
        self.diagnostics += resolve_names(module, self._builtins)
        self._import_stack.pop()
        self.modules_by_real_path[real_path] = module
        return module

    def link_fragment(self, module: SourceModule, fragment_modules: Sequence[SourceModule]) -> None:
        """Link the imports of `module`, which is one of `fragment_modules`."""
        for statement in module.tree.body:
            if isinstance(statement, ast.ImportFrom):
                name = statement.module or ""
                if statement.level:
                    imported = fragment_modules[int(name)]
                else:
                    imported = self._load_file(get_resource_directory("stdlib") / f"{name}.ppl")
                self._link_imported_names(module, statement, imported)

    def _import_module(self, importer: SourceModule, statement: ast.ImportFrom) -> SourceModule:
        """Return the module that `statement`, in `importer`, names. Load it if this is its first import."""
        name = statement.module or ""
        span = get_node_span(importer.source, statement)
        path = self._find_module_path(name, importer.directory, span)
        if os.path.realpath(path) in self._import_stack:
            message = f"importing `{name}` leads back to this file: move what they share to a third file"
            raise make_error("import-cycle", message, span)
        if len(self._import_stack) > MAX_IMPORT_DEPTH:
            raise make_error("too-deep", f"imports are limited to {MAX_IMPORT_DEPTH} levels", span)
        return self._load_file(path)

    def _load_file(self, path: Path) -> SourceModule:
        real_path = os.path.realpath(path)
        if real_path in self.modules_by_real_path:
            return self.modules_by_real_path[real_path]
        if path.parent == get_resource_directory("stdlib") and path.name in self._library:
            source = Source(str(path), self._library[path.name])
        else:
            source = read_source(path)
        return self.load_module(source, path.parent, real_path)

    def _find_module_path(self, name: str, directory: Path, span: Span) -> Path:
        """Return the file of the module `name`, in `directory` or else in stdlib. Report errors at `span`."""
        search_path = directory, get_resource_directory("stdlib")
        paths = [path for entry in search_path if os.path.isfile(path := entry / f"{name}.ppl")]
        if paths:
            # A file may import the standard library's module of its own name.
            is_importer = os.path.realpath(paths[0]) == self._import_stack[-1]
            return paths[-1] if is_importer else paths[0]
        if name in MODULE_SUGGESTIONS or name in sys.stdlib_module_names:
            raise make_error("unsupported-python", format_import_suggestion(name), span)
        module_names = (path.stem for entry in search_path for path in entry.glob("*.ppl"))
        suggestion = suggest_similar_name(name, module_names)
        message = f"there is no {name}.ppl beside this file or in stdlib{suggestion}"
        raise make_error("unknown-module", message, span)

    def _link_imported_names(
        self, importer: SourceModule, statement: ast.ImportFrom, imported: SourceModule
    ) -> None:
        for alias in statement.names:
            if alias.name in imported.bindings:
                importer.imports[alias.asname or alias.name] = imported, alias.name
            else:
                suggestion = suggest_similar_name(alias.name, imported.bindings)
                message = f"`{statement.module}` defines no `{alias.name}`{suggestion}"
                span = get_node_span(importer.source, alias)
                self.diagnostics.append(Diagnostic("unknown-import", message, span))
