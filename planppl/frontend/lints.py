"""The linter, which warns of valid code that is probably a mistake."""

import ast
from collections.abc import Iterator

from planppl.diagnostics import Diagnostic, Span
from planppl.frontend.name_resolution import CONDITIONING_BUILTINS
from planppl.frontend.parsing.subset_check import iterate_code_children
from planppl.frontend.program import SourceModule, collect_local_names, find_reachable_names, is_call_to
from planppl.frontend.sources import get_node_span, get_resource_directory


def lint_module(module: SourceModule) -> list[Diagnostic]:
    """Return the warnings for `module`, the main module of a program without errors."""
    return [*_check_model_conditions(module), *_check_unused_variables(module)]


def _walk_code(root: ast.AST) -> Iterator[ast.AST]:
    """Yield `root` and its descendants in preorder, except for annotations."""
    pending = [root]
    while pending:
        node = pending.pop()
        yield node
        pending += reversed(list(iterate_code_children(node)))


def _collect_loaded_names(root: ast.AST) -> set[str]:
    return {
        node.id for node in _walk_code(root) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
    }


def _check_unused_variables(module: SourceModule) -> Iterator[Diagnostic]:
    """Yield a warning for each sampled variable that is never read, unless its name starts with `_`."""
    for function in module.functions.values():
        loaded_names = _collect_loaded_names(function)
        for node in _walk_code(function):
            match node:
                case ast.Assign([ast.Name(name) as target]) | ast.AnnAssign(ast.Name(name) as target):
                    is_used = name in loaded_names or name.startswith("_")
                    if is_call_to(node.value, "sample") and not is_used:
                        message = f"the random variable `{name}` is never used"
                        span = get_node_span(module.source, target)
                        yield Diagnostic("unused-variable", message, span, "warning", variable=name)


def _check_model_conditions(module: SourceModule) -> Iterator[Diagnostic]:
    """Yield a warning if the default model of `module` may sample, but can never condition."""
    if module.infer_call:
        model_name = ast.unparse(module.infer_call.args[0])
        root_names = _collect_loaded_names(module.infer_call)
    elif module.functions and module.directory.resolve() != get_resource_directory("stdlib").resolve():
        model_name = list(module.functions)[-1]
        root_names = {model_name}
    else:
        return
    reachable = find_reachable_names([(module, name) for name in root_names], _iterate_global_references)
    builtin_names = {name for owner, name in reachable if name not in owner.bindings}
    model = module.functions.get(model_name)
    if model and "sample" in builtin_names and builtin_names.isdisjoint(CONDITIONING_BUILTINS):
        message = f"`{model_name}` never calls `observe`, `assume` or `factor`, so its result is the prior"
        column = model.col_offset + 1
        span = Span(module.source, model.lineno, column, model.lineno, column + len(f"def {model_name}"))
        yield Diagnostic("never-conditions", message, span, "warning")


def _iterate_global_references(module: SourceModule, name: str) -> Iterator[str]:
    """Yield the non-local names that the bindings of `name` read, as callees or as values."""
    for statement in module.bindings.get(name, ()):
        local_names = collect_local_names(statement) if isinstance(statement, ast.FunctionDef) else set()
        yield from _collect_loaded_names(statement) - local_names
