"""A program: its modules, one per source file, parsed and linked by their imports."""

import ast
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from planppl.diagnostics import Diagnostic, Source
from planppl.frontend.parsing.subset_check import iterate_code_children

LANGUAGE_PACKAGE = "planppl.language"  # has the built-ins and the standard library, for models in Python

type QualifiedName = tuple[SourceModule, str]  # a name in the top-level scope of a module
# These two are not `type` statements, so that `isinstance` accepts them.
FunctionNode = ast.FunctionDef | ast.Lambda
Comprehension = ast.ListComp | ast.GeneratorExp | ast.DictComp


class Signature(NamedTuple):
    """The parameters of a function, against which its calls are checked."""

    parameter_names: tuple[str, ...]  # the positional-or-keyword parameters
    required_count: int  # the number of leading parameters without a default
    is_variadic: bool = False  # whether it accepts any number of further positional arguments
    keyword_only_names: tuple[str, ...] = ()  # optional parameters after those arguments


class ModuleFragment(NamedTuple):
    """The definitions that a model needs from one Python file.

    In `tree`, a relative import names another fragment by its index, and any other the standard library.
    """

    source: Source
    directory: Path
    tree: ast.Module


class SourceModule:
    """One parsed file. Its imports and data files are looked up in `directory`."""

    def __init__(self, source: Source, tree: ast.Module, directory: Path) -> None:
        self.source = source
        self.tree = tree
        self.directory = directory
        self.imports: dict[str, QualifiedName] = {}  # by local name; the loader fills it
        self.functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
        self.infer_call = _find_infer_call(tree)
        self.bindings: dict[str, list[ast.stmt]] = {}  # the top-level statements that bind each name
        for statement in tree.body:
            for name in collect_bound_names(statement):
                self.bindings.setdefault(name, []).append(statement)

    def resolve_function(self, name: str) -> tuple[SourceModule, ast.FunctionDef] | None:
        """Return the module and the definition of the function `name`, if only one statement binds it."""
        if len(self.bindings.get(name, ())) != 1:
            return None
        if name in self.imports:
            module, original_name = self.imports[name]
            return module.resolve_function(original_name)
        return (self, self.functions[name]) if name in self.functions else None


class Program(NamedTuple):
    """A program without errors. `warnings` are those of the linter for `main_module`."""

    main_module: SourceModule
    modules: list[SourceModule]  # each follows those that it imports, so `main_module` is last
    warnings: list[Diagnostic]
    fragments: tuple[ModuleFragment, ...] = ()  # from which it was loaded, if it is written in Python


def order_top_level_statements(program: Program) -> list[tuple[SourceModule, ast.stmt]]:
    """Return the top-level statements of `program` in the order of execution.

    An import of a name that is defined later comes last. Only recursion between Python files has one.
    """
    statements, circular_imports = [], []
    bound_names: set[QualifiedName] = set()
    for module in program.modules:
        for statement in module.tree.body:
            names = collect_bound_names(statement)
            is_import = isinstance(statement, ast.ImportFrom)
            if is_import and not bound_names.issuperset(module.imports[name] for name in names):
                circular_imports.append((module, statement))
            else:
                statements.append((module, statement))
                bound_names.update((module, name) for name in names)
    return statements + circular_imports


def _find_infer_call(tree: ast.Module) -> ast.Call | None:
    """Return the first top-level statement of `tree` that is a call of `infer`."""
    for statement in tree.body:
        match statement:
            case ast.Expr(ast.Call(ast.Name("infer")) as call):
                return call
    return None


def find_reachable_names(
    roots: Iterable[QualifiedName], get_references: Callable[[SourceModule, str], Iterable[str]]
) -> set[QualifiedName]:
    """Return the closure of `roots` under imports and `get_references`, the names that a name uses."""
    pending = list(roots)
    reachable: set[QualifiedName] = set()
    while pending:
        module, name = pending.pop()
        if (module, name) in reachable:
            continue
        reachable.add((module, name))
        if name in module.imports:
            pending.append(module.imports[name])
        pending += [(module, reference) for reference in get_references(module, name)]
    return reachable


def is_call_to(node: ast.AST | None, name: str) -> bool:
    """Return whether `node` is a call `name(...)`."""
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == name


def collect_bound_names(*nodes: ast.AST) -> set[str]:
    """Return the names that `nodes`, which are statements or targets, bind in their own scope."""
    names = set()
    pending = list(nodes)
    while pending:
        match node := pending.pop():
            case ast.Name(id=name, ctx=ast.Store()) | ast.FunctionDef(name=name):
                names.add(name)
            case ast.alias():
                names.add(node.asname or node.name)
            case ast.stmt() | ast.Tuple(ctx=ast.Store()) | ast.List(ctx=ast.Store()):
                pending += ast.iter_child_nodes(node)
    return names


def get_function_body(function: FunctionNode) -> Sequence[ast.AST]:
    """Return the statements of a `def`, or the one expression of a `lambda`."""
    return [function.body] if isinstance(function, ast.Lambda) else function.body


def get_comprehension_results(comprehension: Comprehension) -> list[ast.expr]:
    """Return the expressions that `comprehension` evaluates for each item. The item's value is last."""
    if isinstance(comprehension, ast.DictComp):
        return [result for result in (comprehension.key, comprehension.value) if result]
    return [comprehension.elt]


def find_comprehension_sample(node: ast.AST | None) -> ast.Call | None:
    """Return the call of `sample` that makes each item of `node`, if that is a comprehension.

    The comprehension may be nested in others, and be the argument of `array`.
    """
    match node:
        case ast.Call(ast.Name("array"), [items]):
            return find_comprehension_sample(items)
        case ast.ListComp() | ast.GeneratorExp() | ast.DictComp():
            item = get_comprehension_results(node)[-1]
            is_sample = isinstance(item, ast.Call) and is_call_to(item, "sample")
            return item if isinstance(item, ast.Call) and is_sample else find_comprehension_sample(item)
    return None


def walk_scope(roots: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yield `roots` and their descendants, except for the descendants of a function."""
    pending = list(roots)
    while pending:
        node = pending.pop()
        yield node
        if not isinstance(node, FunctionNode):
            pending += ast.iter_child_nodes(node)


def collect_nonlocal_names(function: FunctionNode) -> set[str]:
    """Return the names that `function` itself declares `nonlocal`."""
    nodes = walk_scope(get_function_body(function))
    return {*node.names for node in nodes if isinstance(node, ast.Nonlocal)}


def collect_local_names(function: FunctionNode) -> set[str]:
    """Return the parameters of `function`, and the names that its body binds unless they are `nonlocal`."""
    bound_names = collect_bound_names(*get_function_body(function)) - collect_nonlocal_names(function)
    return {parameter.arg for parameter in function.args.args} | bound_names


def collect_free_names(function: FunctionNode) -> set[str]:
    """Return the names that the body of `function`, or a function within it, uses from outer scopes."""
    names = {*_collect_referenced_names(node) for node in get_function_body(function)}
    return names - collect_local_names(function)


def _collect_referenced_names(node: ast.AST) -> set[str]:
    """Return the names that `node` reads or assigns in the scope that contains it."""
    names: set[str] = set()
    children: Iterable[ast.AST] = iterate_code_children(node)
    match node:
        case ast.Name(name):
            return {name}
        case ast.FunctionDef() | ast.Lambda():
            names = collect_free_names(node) | collect_bound_names(node)
            children = node.args.defaults
        case ast.ListComp() | ast.GeneratorExp() | ast.DictComp():
            first_iterable = node.generators[0].iter  # the only part that the outer scope evaluates
            inner_nodes = [*get_comprehension_results(node)]
            for clause in node.generators:
                inner_nodes += [*clause.ifs, clause.target, clause.iter]
            inner_nodes.remove(first_iterable)
            names = {*_collect_referenced_names(inner_node) for inner_node in inner_nodes}
            names -= collect_bound_names(*(clause.target for clause in node.generators))
            children = [first_iterable]
    return names.union(*map(_collect_referenced_names, children))


def get_signature(function: FunctionNode) -> Signature:
    """Return the signature of the definition `function`."""
    parameter_names = tuple(parameter.arg for parameter in function.args.args)
    return Signature(parameter_names, len(parameter_names) - len(function.args.defaults))
