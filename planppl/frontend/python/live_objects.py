"""Bindings from the objects of a running Python process: functions, modules, numbers, lists and arrays."""

import ast
import inspect
import linecache
import math
import os
import sys
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from weakref import WeakKeyDictionary

from planppl.diagnostics import Source
from planppl.frontend.program import LANGUAGE_PACKAGE, FunctionNode
from planppl.frontend.python.bindings import (
    BUILTINS_BY_QUALIFIED_NAME,
    Binding,
    Builtin,
    Definition,
    Opaque,
    Resolver,
    SourceFile,
    UnsupportedValueError,
    is_external_module,
    resolve_external_name,
)
from planppl.frontend.python.syntax import (
    LAMBDA_NAME,
    convert_function,
    get_default_expressions,
    parse_python,
)
from planppl.frontend.sources import normalize_source

MAX_CONSTANT_ITEMS = 100_000  # per value; each item is compiled as a literal, at about 0.1 ms
MAX_CONSTANT_DEPTH = 50  # levels of nested containers, as for data

_USE_ARGUMENT = "pass it to the model as its data, or in `arg`"
_MISSING = object()
# A function keeps the source that was first read for it, so that a later edit of its file changes nothing.
_syntax_by_function = WeakKeyDictionary[FunctionType, tuple[CodeType, SourceFile, FunctionNode]]()


class FunctionWrapper:
    """An object that stands for the Python function `__wrapped__` in the code of a model."""

    __wrapped__: FunctionType


def define_function(function: FunctionType) -> Definition:
    """Return the definition of `function`. Raise `UnsupportedValueError` if its source is unavailable."""
    code = function.__code__
    if function not in _syntax_by_function or _syntax_by_function[function][0] is not code:
        file = _read_source_file(code)
        _syntax_by_function[function] = code, file, _find_function_node(file.source, code)
    _, file, node = _syntax_by_function[function]
    return Definition(function, partial(_load_function, function, node), file)


def _read_source_file(code: CodeType) -> SourceFile:
    """Return the file or the notebook cell that defines `code`."""
    name = code.co_filename
    linecache.checkcache(name)
    try:
        lines, _ = inspect.findsource(code)
    except OSError:
        raise UnsupportedValueError("has no source code: define it in a file or a notebook cell") from None
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    cell_label = shell and shell.compile.format_code_name(name)
    directory = Path(name).parent if os.path.isfile(name) and not cell_label else Path()
    source = Source(" ".join(cell_label) if cell_label else name, "".join(lines))
    return SourceFile(normalize_source(source), directory)


def _find_function_node(source: Source, code: CodeType) -> FunctionNode:
    """Return the `def` or the `lambda` in `source` from which `code` was compiled."""
    parameter_names = code.co_varnames[: code.co_argcount]
    matches = []
    for node in ast.walk(parse_python(source)):
        if isinstance(node, FunctionNode):
            name, first_line = LAMBDA_NAME, node.lineno
            if isinstance(node, ast.FunctionDef):
                name, first_line = (
                    node.name,
                    min([node.lineno, *(item.lineno for item in node.decorator_list)]),
                )
            names = tuple(parameter.arg for parameter in node.args.posonlyargs + node.args.args)
            if (name, first_line, names) == (code.co_name, code.co_firstlineno, parameter_names):
                matches.append(node)
    if len(matches) > 1:
        raise UnsupportedValueError("is one of several lambdas on one line: define it with `def`")
    if not matches:
        raise UnsupportedValueError(f"is no plain `def` in the present text of {source.name}: reload that")
    return matches[0]


def _load_function(function: FunctionType, node: FunctionNode) -> tuple[ast.FunctionDef, Resolver]:
    """Return a copy of `node`, the tree of `function`, with the values that Python gave to its defaults."""
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    if len(values) != len(get_default_expressions(node)):
        raise UnsupportedValueError("has other defaults than its source code: reload its module")
    return convert_function(
        node, [resolve_value("default", value) for value in values], partial(_resolve_global, function)
    )


def _resolve_global(function: FunctionType, name: str) -> Binding:
    """Return the present binding of `name` in the closure or the module of `function`."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if name not in cells:
        value = function.__globals__.get(name, _MISSING)
        return Builtin(name) if value is _MISSING else resolve_value(name, value)
    try:
        return resolve_value(name, cells[name].cell_contents)
    except ValueError:
        return Opaque("has not been assigned yet")


def resolve_value(name: str, value: object) -> Binding:
    """Return the binding of `value`, which the code calls `name`."""
    if isinstance(value, FunctionWrapper):
        value = value.__wrapped__
    if qualified_name := _find_external_name(value):
        return resolve_external_name(qualified_name)
    if isinstance(value, FunctionType):
        try:
            return define_function(value)
        except UnsupportedValueError as error:
            return Opaque(str(error))
    if _is_literal(value):
        return Definition((name, id(value)), partial(_load_constant, name, value))
    problem = (
        f"is a Python `{type(value).__name__}`, and a model uses only functions, numbers, lists and arrays"
    )
    if hasattr(value, "to_numpy"):
        problem += f": {_USE_ARGUMENT}"
    return Opaque(problem, partial(_resolve_attribute, value))


def _resolve_attribute(owner: object, name: str) -> Binding:
    value = getattr(owner, name, _MISSING)
    return Opaque("is not defined") if value is _MISSING else resolve_value(name, value)


def _find_external_name(value: object) -> str | None:
    """Return the qualified name of `value`, if it is a module, a function or a class of a library."""
    if isinstance(value, ModuleType):
        return value.__name__ if is_external_module(value.__name__) else None
    language = sys.modules.get(LANGUAGE_PACKAGE)
    if language and value is language.symbolic:
        return f"{LANGUAGE_PACKAGE}.symbolic"
    if not callable(value):
        return None
    for qualified_name in BUILTINS_BY_QUALIFIED_NAME:
        module_name, _, name = qualified_name.rpartition(".")
        if getattr(sys.modules.get(module_name), name, None) is value:
            return qualified_name
    module_name, name = getattr(value, "__module__", None) or "", getattr(value, "__name__", "")
    return f"{module_name}.{name}" if name and is_external_module(module_name) else None


def _is_numpy_value(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and (type(value) is numpy.ndarray or isinstance(value, numpy.generic))


def _is_literal(value: object) -> bool:
    """Return whether `value` is a number, a string, None or a container. A named tuple is none."""
    is_plain = isinstance(value, int | float | str | None) or type(value) in (list, tuple, dict, range)
    return is_plain or _is_numpy_value(value)


def _load_constant(name: str, value: object) -> tuple[ast.expr, Resolver]:
    builder = _LiteralBuilder(name)
    return builder.build_expression(value), lambda name: builder.bindings.get(name) or Builtin(name)


class _LiteralBuilder:
    """Converts the value of the global `name` to an expression. `bindings` has the functions within it."""

    def __init__(self, name: str) -> None:
        self.bindings: dict[str, Binding] = {}
        self._name = name
        self._item_count = 0

    def build_expression(self, value: object, depth: int = 0) -> ast.expr:
        """Return the expression of `value`, which is inside `depth` containers."""
        self._item_count += 1
        if self._item_count > MAX_CONSTANT_ITEMS or getattr(value, "size", 0) > MAX_CONSTANT_ITEMS:
            raise UnsupportedValueError(f"has more than {MAX_CONSTANT_ITEMS:,} items: {_USE_ARGUMENT}")
        if depth > MAX_CONSTANT_DEPTH:
            raise UnsupportedValueError(f"is nested more than {MAX_CONSTANT_DEPTH} levels deep")
        build_item = partial(self.build_expression, depth=depth + 1)
        match value:
            case _ if _is_numpy_value(value):
                return self._build_numpy_expression(value, depth)
            case float() if math.isnan(value):
                raise UnsupportedValueError(f"contains NaN, which only data can: {_USE_ARGUMENT}")
            case bool() | None:
                return ast.Constant(value)
            case int():
                return ast.Constant(int(value))
            case float():
                return ast.Constant(float(value))
            case str():
                return ast.Constant(str.__str__(value))
            case list() if _is_literal(value):
                return ast.List(list(map(build_item, value)))
            case tuple() if _is_literal(value):
                return ast.Tuple(list(map(build_item, value)))
            case dict() if _is_literal(value):
                return ast.Dict(list(map(build_item, value)), list(map(build_item, value.values())))
            case range(start=start, stop=stop, step=step):
                return ast.Call(ast.Name("range"), list(map(build_item, (start, stop, step))))
        name = f"<item {len(self.bindings)} of {self._name}>"
        binding = self.bindings[name] = resolve_value(name, value)
        if isinstance(binding, Opaque):
            raise UnsupportedValueError(f"has an item that {binding.problem}")
        return ast.Name(name)

    def _build_numpy_expression(self, value: object, depth: int) -> ast.expr:
        """Return an array of the language for a numeric vector or matrix, and otherwise plain values."""
        array = sys.modules["numpy"].asarray(value)
        if array.dtype.kind not in "biufUO":
            raise UnsupportedValueError(f"has the type `{array.dtype}`: {_USE_ARGUMENT}")
        if array.ndim > 2:
            return ast.List([self.build_expression(item, depth + 1) for item in array])
        items = self.build_expression(array.tolist(), depth + 1)
        is_numeric_array = array.ndim > 0 and array.dtype.kind in "biuf"
        return ast.Call(ast.Name("array"), [items]) if is_numeric_array else items
