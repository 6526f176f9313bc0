"""Name resolution, and the static checks that rely on it: calls, annotations and misplaced statements."""

import ast
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from planppl.diagnostics import Diagnostic
from planppl.frontend.foreign_names import METHOD_SUGGESTIONS, NAME_SUGGESTIONS
from planppl.frontend.parsing.subset_check import iterate_code_children
from planppl.frontend.program import (
    Comprehension,
    FunctionNode,
    Signature,
    SourceModule,
    collect_bound_names,
    collect_local_names,
    find_comprehension_sample,
    get_comprehension_results,
    get_function_body,
    get_signature,
    is_call_to,
)
from planppl.frontend.sources import find_library_module, get_node_span
from planppl.frontend.suggestions import MODULE_SUGGESTIONS, suggest_similar_name

PLAN_ANNOTATIONS = ("symbolic", "sample")
TYPE_ANNOTATIONS = ("float", "int", "bool", "list", "tuple")
CONDITIONING_BUILTINS = ("observe", "assume", "factor")
EFFECTFUL_BUILTINS = ("sample", "resample", *CONDITIONING_BUILTINS)
METHOD_SIGNATURES = frozendict(
    append=Signature(("item",), 1),
    copy=Signature((), 0),
    extend=Signature(("items",), 1),
    pop=Signature(("index",), 0),
    get=Signature(("key", "default"), 1),
    items=Signature((), 0),
    keys=Signature((), 0),
    values=Signature((), 0),
)
TOP_LEVEL_STATEMENT_TYPES = (
    ast.Assign,
    ast.AnnAssign,
    ast.AugAssign,
    ast.FunctionDef,
    ast.ImportFrom,
    ast.Pass,
)
# The number of diagnostics per module that may suggest a spelling. Each compares a name with all the others,
# so without a limit the time would be quadratic.
MAX_SUGGESTIONS = 50


class _Scope(NamedTuple):
    """The context in which a node occurs. The default is the top level."""

    local_names: frozenset[str] = frozenset()
    is_in_function: bool = False
    is_in_loop: bool = False
    nonlocal_candidates: frozenset[str] = frozenset()  # the enclosing functions' variables, less parameters


def resolve_names(
    module: SourceModule, builtins: Mapping[str, Signature | None], library_prefix: str = ""
) -> list[Diagnostic]:
    """Return the static errors of `module` in source order. In `builtins`, None marks a constant.

    `library_prefix` precedes the name of a standard module in a suggested import.
    """
    resolver = _Resolver(module, builtins, library_prefix)
    resolver.check_module()
    return sorted(
        resolver.diagnostics,
        key=lambda diagnostic: (diagnostic.span.line, diagnostic.span.column) if diagnostic.span else (),
    )


def match_plan_annotation(annotation: ast.expr | None) -> str | None:
    """Return "symbolic" or "sample" if `annotation` is that name."""
    return annotation.id if isinstance(annotation, ast.Name) and annotation.id in PLAN_ANNOTATIONS else None


def _format_argument_count(count: int) -> str:
    return "1 argument" if count == 1 else f"{count} arguments"


class _Resolver:
    """Walks one module and collects its diagnostics."""

    def __init__(
        self, module: SourceModule, builtins: Mapping[str, Signature | None], library_prefix: str
    ) -> None:
        self._library_prefix = library_prefix
        self.diagnostics: list[Diagnostic] = []
        self._module = module
        self._builtins = builtins
        self._defined_names: set[str] = set()  # those that the top-level statements so far have bound

    def check_module(self) -> None:
        """Check each top-level statement in order, and the call of `infer` last, since it runs last."""
        infer_call = self._module.infer_call
        for statement in self._module.tree.body:
            match statement:
                case ast.Expr(value) if value is infer_call or isinstance(value, ast.Constant):
                    continue
            previous_count = len(self.diagnostics)
            self._check_node(statement, _Scope())
            has_errors = len(self.diagnostics) > previous_count
            if not isinstance(statement, TOP_LEVEL_STATEMENT_TYPES) and not has_errors:
                rule = "the top level holds only constants, `def`, imports and `infer`"
                self._report_error("misplaced-statement", f"{rule}: move this into a function", statement)
            self._defined_names |= collect_bound_names(statement)
        if infer_call:
            self._check_infer_call(infer_call)

    def _report_error(self, code: str, message: str, node: ast.AST) -> None:
        self.diagnostics.append(Diagnostic(code, message, get_node_span(self._module.source, node)))

    def _suggest_spelling(
        self, name: str, candidates: Iterable[str], builtin_names: Iterable[str] = ()
    ) -> str:
        if len(self.diagnostics) >= MAX_SUGGESTIONS:
            return ""
        return suggest_similar_name(name, candidates, builtin_names)

    def _is_user_defined(self, name: str, scope: _Scope) -> bool:
        """Return whether the program binds `name` in `scope`. A function also sees the later globals."""
        global_names = self._module.bindings if scope.is_in_function else self._defined_names
        return name in scope.local_names or name in global_names

    def _check_infer_call(self, call: ast.Call) -> None:
        for argument in [*call.args, *call.keywords]:
            self._check_node(argument, _Scope())
        match call.args:
            case [ast.Name(name), *arguments] if name not in self._builtins or name in self._defined_names:
                if resolved := self._module.resolve_function(name):
                    _, definition = resolved
                    # No argument is required here, because `--arg` may supply it.
                    signature = get_signature(definition)._replace(required_count=0)
                    self._check_arguments(name, signature, call, len(arguments))
            case _:
                message = "`infer` takes the model's name, then its arguments: write `infer(model, data)`"
                self._report_error("bad-infer", message, call)

    def _check_node(self, node: ast.AST, scope: _Scope) -> None:
        """Check `node` and its descendants. The cases that return have handled the descendants."""
        match node:
            case ast.Name(ctx=ast.Load()):
                self._check_name(node, scope)
                return
            case ast.Attribute() if module_name := self._match_python_module(node, scope):
                self._report_module_attribute(module_name, node)
                return
            case ast.FunctionDef() | ast.Lambda():
                self._check_function(node, scope)
                return
            case ast.Nonlocal(names) if unbound_names := sorted(set(names) - scope.nonlocal_candidates):
                message = f"`nonlocal {unbound_names[0]}` needs a variable of an enclosing function"
                self._report_error("undefined-name", message, node)
            case ast.ListComp() | ast.GeneratorExp() | ast.DictComp():
                self._check_comprehension(node, scope)
                return
            case ast.Call():
                self._check_call(node, scope)
            case ast.AnnAssign():
                self._check_annotation(node)
            case ast.AugAssign(target=ast.Name() as target):
                self._check_name(target, scope)
            case ast.For() | ast.While():
                scope = scope._replace(is_in_loop=True)
            case ast.Break() | ast.Continue() if not scope.is_in_loop:
                self._report_error("misplaced-statement", f"`{ast.unparse(node)}` is outside a loop", node)
            case ast.Return() | ast.Yield() if not scope.is_in_function:
                keyword = "return" if isinstance(node, ast.Return) else "yield"
                self._report_error("misplaced-statement", f"`{keyword}` is outside a function", node)
        for child in iterate_code_children(node):
            self._check_node(child, scope)

    def _check_function(self, node: FunctionNode, outer_scope: _Scope) -> None:
        parameter_names = set()
        for parameter in node.args.args:
            if parameter.arg in parameter_names:
                message = f"two parameters are named `{parameter.arg}`"
                self._report_error("duplicate-parameter", message, parameter)
            parameter_names.add(parameter.arg)
            self._reject_plan_annotation(parameter.annotation)
        if isinstance(node, ast.FunctionDef):
            self._reject_plan_annotation(node.returns)
        self._check_node(node.args, outer_scope)  # which evaluates the default values
        scope = _Scope(
            outer_scope.local_names | collect_local_names(node),
            is_in_function=True,
            nonlocal_candidates=outer_scope.local_names - parameter_names,
        )
        for statement in get_function_body(node):
            self._check_node(statement, scope)

    def _check_comprehension(self, node: Comprehension, scope: _Scope) -> None:
        for clause in node.generators:
            self._check_node(clause.iter, scope)
            scope = scope._replace(local_names=scope.local_names | collect_bound_names(clause.target))
            for child in [clause.target, *clause.ifs]:
                self._check_node(child, scope)
        for result in get_comprehension_results(node):
            self._check_node(result, scope)

    def _check_name(self, node: ast.Name, scope: _Scope) -> None:
        name = node.id
        if self._is_user_defined(name, scope):
            return
        if name == "infer" and not scope.is_in_function:
            message = "the top level has at most one `infer(...)`, as a statement of its own"
            self._report_error("bad-infer", message, node)
        elif name in EFFECTFUL_BUILTINS and not scope.is_in_function:
            self._report_error("misplaced-statement", f"`{name}` belongs inside the model's function", node)
        elif name not in self._builtins:
            self._report_error("undefined-name", self._describe_undefined_name(name, scope), node)

    def _describe_undefined_name(self, name: str, scope: _Scope) -> str:
        if name in self._module.bindings:
            return f"`{name}` is used before its definition"
        if name in NAME_SUGGESTIONS:
            return f"`{name}` is not defined: {NAME_SUGGESTIONS[name]}"
        if len(self.diagnostics) < MAX_SUGGESTIONS and (module_name := find_library_module(name)):
            return f"`{name}` is not defined: write `from {self._library_prefix}{module_name} import {name}`"
        candidates = [*scope.local_names, *self._module.bindings]
        suggestion = self._suggest_spelling(name, candidates, [*self._builtins, "True", "False", "None"])
        return f"`{name}` is not defined{suggestion}"

    def _match_python_module(self, node: ast.expr, scope: _Scope) -> str | None:
        """Return the name of the Python module that starts the attribute chain `node`, as in `np.exp`."""
        while isinstance(node, ast.Attribute):
            node = node.value
        match node:
            case ast.Name(name) if name in MODULE_SUGGESTIONS and not self._is_user_defined(name, scope):
                return name
        return None

    def _report_module_attribute(self, module_name: str, node: ast.Attribute) -> None:
        if node.attr in ("mean", "variance"):  # the built-ins of these names take a distribution
            suggestion = NAME_SUGGESTIONS["average" if node.attr == "mean" else "var"]
        elif node.attr in self._builtins:
            suggestion = f"write plain `{node.attr}`"
        else:
            suggestion = NAME_SUGGESTIONS.get(node.attr, MODULE_SUGGESTIONS[module_name])
        self._report_error(
            "unsupported-python", f"a program has no module `{module_name}`: {suggestion}", node
        )

    def _check_call(self, node: ast.Call, scope: _Scope) -> None:
        """Check the arguments of `node` against the signature of its callee, if that is known statically."""
        match node.func:
            case ast.Attribute(attr=name) if not self._match_python_module(node.func, scope):
                if name in METHOD_SIGNATURES:
                    self._check_arguments(name, METHOD_SIGNATURES[name], node, len(node.args))
                else:
                    methods = ", ".join(f"`{method_name}`" for method_name in METHOD_SIGNATURES)
                    suggestion = METHOD_SUGGESTIONS.get(name, f"lists and dicts have only {methods}")
                    message = f"there is no method `{name}`: {suggestion}"
                    self._report_error("unknown-method", message, node.func)
            case ast.Name(name) if self._is_user_defined(name, scope):
                if name not in scope.local_names and (resolved := self._module.resolve_function(name)):
                    _, definition = resolved
                    self._check_arguments(name, get_signature(definition), node, len(node.args))
            case ast.Name("infer") if scope.is_in_function:
                self._check_nested_infer_call(node, scope)
            case ast.Name(name) if name in self._builtins and name != "infer":
                if signature := self._builtins[name]:
                    self._check_arguments(name, signature, node, len(node.args))
                else:
                    self._report_error("not-callable", f"`{name}` is a constant: write it without `()`", node)

    def _check_nested_infer_call(self, call: ast.Call, scope: _Scope) -> None:
        """Check the arguments of `call` against the signature of its model, if that is known statically."""
        match call.args:
            case []:
                self._report_error("bad-infer", "`infer` takes a function, then its arguments", call)
            case [ast.Name(name), *arguments] if name not in scope.local_names:
                if resolved := self._module.resolve_function(name):
                    self._check_arguments(name, get_signature(resolved[1]), call, len(arguments))

    def _check_arguments(
        self, name: str, signature: Signature, call: ast.Call, positional_count: int
    ) -> None:
        keywords = [keyword.arg or "" for keyword in call.keywords]
        if mismatch := self._describe_argument_mismatch(signature, positional_count, keywords):
            message = f"`{name}({', '.join(signature.parameter_names)})` {mismatch}"
            self._report_error("wrong-arguments", message, call)

    def _describe_argument_mismatch(
        self, signature: Signature, positional_count: int, keywords: Sequence[str]
    ) -> str | None:
        """Return the first reason why `positional_count` arguments and `keywords` do not fit `signature`."""
        names, required_count, is_variadic, keyword_only_names = signature
        if positional_count > len(names) and not is_variadic:
            return f"takes at most {_format_argument_count(len(names))}, but is given {positional_count}"
        bound_names = set(names[:positional_count])
        for keyword in keywords:
            if keyword not in names + keyword_only_names:
                return f"has no parameter `{keyword}`{self._suggest_spelling(keyword, names)}"
            if keyword in bound_names:
                return f"is given `{keyword}` twice"
            bound_names.add(keyword)
        if missing_names := [f"`{name}`" for name in names[:required_count] if name not in bound_names]:
            return f"is missing {' and '.join(missing_names)}"
        if positional_count + len(keywords) < required_count:
            return f"needs at least {_format_argument_count(required_count)}"
        return None

    def _check_annotation(self, node: ast.AnnAssign) -> None:
        """Check that only a random variable has a plan, and that any other annotation on one is a type."""
        annotation = node.annotation
        is_implicit_variable = is_call_to(node.value, "observe") or find_comprehension_sample(node.value)
        if not (
            is_call_to(node.value, "sample") or (is_implicit_variable and match_plan_annotation(annotation))
        ):
            self._reject_plan_annotation(annotation)
            return
        if match_plan_annotation(annotation):
            if not isinstance(node.target, ast.Name):
                message = "a plan goes on a plain name: sample into one, then store it"
                self._report_error("misplaced-plan", message, annotation)
            return
        base_type = annotation.value if isinstance(annotation, ast.Subscript) else annotation
        if not (isinstance(base_type, ast.Name) and base_type.id in TYPE_ANNOTATIONS):
            text = get_node_span(self._module.source, annotation).text
            suggestion = (
                self._suggest_spelling(text, PLAN_ANNOTATIONS + TYPE_ANNOTATIONS)
                or ": write `symbolic`, `sample` or nothing"
            )
            self._report_error(
                "bad-annotation", f"`{text}` is neither a plan nor a type{suggestion}", annotation
            )

    def _reject_plan_annotation(self, annotation: ast.expr | None) -> None:
        if annotation and (plan := match_plan_annotation(annotation)):
            message = f"only a `sample` can carry a plan, as in `x:{plan} = sample(...)`"
            message += f" or `xs:{plan} = [sample(...) for ...]`"
            self._report_error("misplaced-plan", message, annotation)
