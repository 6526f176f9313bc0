"""Derives the names that tables and plots show for a model's outputs.

Unlike the source text in `output_names`, which data frames document, these follow calls and assignments.
"""

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import reduce

from planppl.api.output_names import DisplayNames, ValueName
from planppl.frontend import SourceModule
from planppl.frontend.name_resolution import EFFECTFUL_BUILTINS
from planppl.frontend.program import find_reachable_names, walk_scope

MAX_NAME_LENGTH = 30  # characters; a longer expression is named by its position
MAX_FOLLOWED_DEPTH = 6  # nested calls and variables; it bounds the time, which is exponential in the depth
DISCRETE_FAMILIES = ("Bernoulli", "Categorical", "RandInt", "Binomial", "BetaBinomial")
_FIELD_PATTERN = r"\.?(\w+)(?:\[[^\[\]]*\])*"  # a variable, with any subscripts
_UNNAMED = ValueName()
_CONSTANT = ValueName(nested_item=_UNNAMED)  # the name of a literal, which merges with any other


def extract_display_names(module: SourceModule, function: ast.FunctionDef) -> DisplayNames:
    """Return the names of what the model `function`, which is in `module`, returns and yields."""
    reachable = find_reachable_names([(module, function.name)], _iterate_used_names)
    yields = [
        (_FunctionNames(owner, callee), node)
        for owner, name in reachable
        if (callee := owner.functions.get(name))
        for node in ast.walk(callee)
        if isinstance(node, ast.Yield)
    ]
    yield_name = _merge_names(scope.name_expression(node.value) for scope, node in yields)
    initial_count, has_loop_yield = _count_top_level_yields(function)
    return DisplayNames(
        _qualify_repeated_names(_FunctionNames(module, function).name_result()),
        _qualify_repeated_names(yield_name)._replace(initial_count=initial_count),
        has_loop_yield and len(yields) == initial_count + 1,
        any(name in DISCRETE_FAMILIES for _, name in reachable),
    )


def _iterate_used_names(module: SourceModule, name: str) -> Iterator[str]:
    nodes = ast.walk(module.functions[name]) if name in module.functions else ()
    return (node.id for node in nodes if isinstance(node, ast.Name))


def _count_top_level_yields(function: ast.FunctionDef) -> tuple[int, bool]:
    """Return the number of yields before the loop over the data, and whether each iteration has one."""

    def count_yields(statements: Iterable[ast.stmt]) -> int:
        return sum(isinstance(node, ast.Expr) and isinstance(node.value, ast.Yield) for node in statements)

    data_names = [parameter.arg for parameter in function.args.args[:1]]
    for index, statement in enumerate(function.body):
        match statement:
            case ast.For(iter=ast.Name(name) | ast.Call(ast.Name("enumerate"), [ast.Name(name)])) if (
                name in data_names and count_yields(statement.body) == 1
            ):
                may_skip = any(isinstance(node, ast.Continue | ast.Break) for node in ast.walk(statement))
                return count_yields(function.body[:index]), not may_skip
    return 0, False


class _FunctionNames:
    """Names the expressions of `function`, which is in `module`. `callers` are being named too."""

    def __init__(
        self, module: SourceModule, function: ast.FunctionDef, callers: frozenset[object] = frozenset()
    ) -> None:
        self._module = module
        self._function = function
        self._active = {*callers, function}  # the functions and the variables that are being named
        self._values = defaultdict[str, list[ast.expr]](list)  # that are assigned to each variable
        self._items = defaultdict[str, list[ast.expr]](list)  # that are appended or stored in each
        self._store_counts = Counter(parameter.arg for parameter in function.args.args)
        for node in walk_scope(function.body):
            match node:
                case ast.Call(ast.Attribute(ast.Name(name), "append"), [item]) | ast.Assign(
                    [ast.Subscript(ast.Name(name))], item
                ):
                    self._items[name].append(item)
                case ast.AugAssign(ast.Name(name), ast.Add(), ast.List([item])):
                    self._items[name].append(item)
                case ast.Assign([ast.Name(name)], ast.BinOp(ast.Name(old), ast.Add(), ast.List([item]))) if (
                    old == name
                ):
                    self._items[name].append(item)
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(
                    ast.Name(name), _, ast.expr() as value
                ):
                    self._values[name].append(value)
                case ast.Name(name, ast.Store()) | ast.Attribute(ast.Name(name), "pop" | "extend"):
                    self._store_counts[name] += 1

    def name_result(self) -> ValueName:
        """Return the name that all the function's `return` statements agree on."""
        returns = (node for node in walk_scope(self._function.body) if isinstance(node, ast.Return))
        return _merge_names(self.name_expression(node.value) for node in returns)

    def name_expression(self, expression: ast.expr | None) -> ValueName:
        """Return the name of `expression`."""
        match expression:
            case None | ast.Constant():
                return _CONSTANT
            case ast.Tuple(items) | ast.List(items):
                return ValueName(tuple_items=tuple(map(self.name_expression, items)))
            case ast.Dict(keys, values):
                pairs = zip(keys, map(self.name_expression, values), strict=True)
                names = {str(key.value): name for key, name in pairs if isinstance(key, ast.Constant)}
                return ValueName(dict_items=frozendict(names))
            case ast.ListComp(item) | ast.GeneratorExp(item):
                name = _make_relative(self.name_expression(item))
                return ValueName(list_item=name, nested_item=name)
            case ast.Call(ast.Name("array" | "list" | "tuple"), [items]):
                return self.name_expression(items)
            case ast.Name(name):
                return self._name_variable(name)
            case ast.Call(ast.Name(name)) if resolved := self._module.resolve_function(name):
                if resolved[1] in self._active or len(self._active) > MAX_FOLLOWED_DEPTH:
                    return _UNNAMED
                result = _FunctionNames(*resolved, frozenset(self._active)).name_result()
                return result if result.source_text.isidentifier() else result._replace(source_text=name)
        callees = [ast.unparse(node.func) for node in ast.walk(expression) if isinstance(node, ast.Call)]
        is_random = any(name in EFFECTFUL_BUILTINS or name == "infer" for name in callees)
        text = ast.unparse(expression)
        return _UNNAMED if is_random or len(text) > MAX_NAME_LENGTH else ValueName(text)

    def _name_variable(self, variable: str) -> ValueName:
        key = self._function, variable
        if key in self._active or len(self._active) > MAX_FOLLOWED_DEPTH:
            return ValueName(variable)
        self._active.add(key)
        values = self._values[variable]
        name = _UNNAMED
        if items := self._items[variable]:
            match values:
                case [ast.List(initial_items)]:
                    initial_count = len(initial_items)
                case _:
                    initial_count = 0
            if not any(isinstance(value, ast.Dict | ast.DictComp) for value in values):
                item = _merge_names(map(self.name_expression, items))
                name = ValueName("", (), item, frozendict(), _make_relative(item), initial_count)
        elif len(values) == self._store_counts[variable]:  # so that these are all its values
            name = _make_relative(_merge_names(map(self.name_expression, values)))
        self._active.remove(key)
        return name._replace(source_text=variable)


def _merge_names(names: Iterable[ValueName]) -> ValueName:
    """Return what all of `names`, the names of the alternatives for one value, have in common."""
    return reduce(_merge_pair, names, _CONSTANT)


def _merge_pair(first: ValueName, second: ValueName) -> ValueName:
    if first == second or _CONSTANT in (first, second):
        return second if first == _CONSTANT else first
    text = first.source_text if first.source_text == second.source_text else ""
    if len(first.tuple_items) != len(second.tuple_items):
        return ValueName(text)
    return ValueName(text, tuple(map(_merge_pair, first.tuple_items, second.tuple_items, strict=True)))


def _make_relative(name: ValueName) -> ValueName:
    """Return `name` with each item of a tuple named as a field of its parent, or else by its position."""
    matches = [re.fullmatch(_FIELD_PATTERN, item.source_text) for item in name.tuple_items]
    fields = [f".{match[1]}" if match else "" for match in matches]
    counts = Counter(fields)
    items = (
        item._replace(source_text=field if counts[field] == 1 else "")
        for item, field in zip(name.tuple_items, fields, strict=True)
    )
    return name._replace(tuple_items=tuple(items))


def _iterate_absolute_names(name: ValueName) -> Iterator[str]:
    """Yield the names in the tuples under `name` that are shown without their parent's."""
    for item in name.tuple_items:
        yield item.source_text
    for child in filter(None, [*name.tuple_items, *name.dict_items.values(), name.list_item]):
        yield from _iterate_absolute_names(child)


def _qualify_repeated_names(root: ValueName) -> ValueName:
    """Return `root`, in which a history's items are fields of it if one of their names occurs twice."""
    counts = Counter(filter(None, _iterate_absolute_names(root)))

    def qualify_names(name: ValueName) -> ValueName:
        if name.list_item and any(counts[item.source_text] > 1 for item in name.list_item.tuple_items):
            return name._replace(list_item=name.nested_item)
        return name._replace(
            tuple_items=tuple(map(qualify_names, name.tuple_items)),
            dict_items=frozendict({key: qualify_names(item) for key, item in name.dict_items.items()}),
        )

    return qualify_names(root)
