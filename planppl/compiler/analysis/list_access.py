"""Detection of histories and of preallocated lists.

A *history* is a list to which a loop appends and of which it reads only a *window* of trailing items, so the
tracer can spill the older items to the tape. A *preallocation* is a list that is created at its full length
and then filled by a loop. Growing it on demand, called *deferred allocation*, makes it a history too.

These analyses are heuristics: a wrong answer costs time, and never changes a result.
"""

import ast
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from planppl.compiler.analysis.ast_queries import count_names, find_subscripts
from planppl.frontend.program import is_call_to

PRIVATE_NAME_SUFFIX = "'"  # ends each name that a pass introduces, which no name in the source can
PURE_BUILTINS = ("len", "range", "zip", "enumerate", "int", "min", "max")
# Deferred allocation and loop fusion assume that no variable shadows one of these.
ALLOCATION_BUILTINS = frozenset({*PURE_BUILTINS, "array"})

type LoopStatement = ast.For | ast.While


class Allocation(NamedTuple):
    """A statement `name = [fill_value] * length`, or the equivalent comprehension."""

    name: str
    fill_value: ast.expr
    length: ast.expr
    is_array: bool  # whether the list is wrapped in `array(...)`


class Preallocation(NamedTuple):
    """An `allocation` that a later `loop` fills, at indices near its variable `counter_name`."""

    allocation: Allocation
    loop: ast.For
    counter_name: str


def _guess_counter_names(loop: LoopStatement) -> set[str]:
    """Return the variables that are likely to count the iterations of `loop`."""
    match loop:
        case ast.For(ast.Name(name), iterable) if is_call_to(iterable, "range"):
            return {name}
        case ast.For(ast.Tuple([ast.Name(name), _]), iterable) if is_call_to(iterable, "enumerate"):
            return {name}
    return {
        statement.target.id
        for statement in loop.body
        if isinstance(statement, ast.AugAssign) and isinstance(statement.target, ast.Name)
    }


def _estimate_lookback(index: ast.expr, counter_names: set[str]) -> int:
    """Return the number of trailing items of a history that `index` may reach, or 0 if it is unknown."""
    match index:
        case ast.Name(name) | ast.BinOp(ast.Name(name), ast.Add(), ast.Constant(int())) if (
            name in counter_names
        ):
            return 1
        case ast.BinOp(ast.Name(name), ast.Sub(), ast.Constant(int(offset))) if name in counter_names:
            return 1 + offset
        case ast.BinOp(ast.Call(ast.Name("len")), ast.Sub(), ast.Constant(int(offset))):
            return offset
        case ast.UnaryOp(ast.USub(), ast.Constant(int(offset))):
            return offset
        case ast.Slice(ast.UnaryOp(ast.USub(), ast.Constant(int(offset))), None, None):
            return offset
    return 0


def find_history_windows(loop: LoopStatement, preallocated_names: Iterable[str] = ()) -> dict[str, int]:
    """Return the window of each history of `loop`, by name. `preallocated_names` count as appended to."""
    # Each occurrence of a name counts as 1 until a pattern below explains it. A history ends at 0.
    unexplained_counts = count_names([loop])
    private_names = {name for name in unexplained_counts if name.endswith(PRIVATE_NAME_SUFFIX)}
    counter_names = _guess_counter_names(loop) | private_names
    appended_names = set(preallocated_names)
    windows: Counter[str] = Counter()
    for node in ast.walk(loop):
        match node:
            case ast.Call(ast.Attribute(ast.Name(name), "append")) | ast.AugAssign(
                ast.Name(name), ast.Add(), ast.List()
            ):
                unexplained_counts[name] -= 1
                appended_names.add(name)
            case ast.Assign([ast.Name(name)], ast.BinOp(ast.Name(left_name), ast.Add(), ast.List())) if (
                name == left_name
            ):
                unexplained_counts[name] -= 2
                appended_names.add(name)
            case ast.Subscript(ast.Name(name), index) if lookback := _estimate_lookback(index, counter_names):
                unexplained_counts[name] -= 1
                windows[name] = max(windows[name], lookback)
            case (  # these read only the length
                ast.Call(ast.Name("len"), [ast.Name(name)])
                | ast.If(ast.Name(name))
                | ast.IfExp(ast.Name(name))
                | ast.UnaryOp(ast.Not(), ast.Name(name))
            ):
                unexplained_counts[name] -= 1
    return {name: windows[name] for name in sorted(appended_names) if not unexplained_counts[name]}


def _is_literal(expression: ast.expr, *container_types: type[ast.expr]) -> bool:
    """Return whether `expression` consists of constants, negations and displays of `container_types`."""
    allowed_types = (ast.Constant, ast.Load, ast.UnaryOp, ast.USub, *container_types)
    return all(isinstance(node, allowed_types) for node in ast.walk(expression))


def _is_invariant_item(item: ast.expr, counter: ast.expr) -> bool:
    """Return whether `item` is a literal, or a row `[literal] * width`, that does not depend on `counter`."""
    match item:
        case ast.BinOp(ast.List([entry]), ast.Mult(), ast.Constant() | ast.Name() as width):
            return _is_literal(entry, ast.Tuple) and ast.unparse(width) != ast.unparse(counter)
    return _is_literal(item, ast.Tuple, ast.List)


def is_pure_expression(expression: ast.expr) -> bool:
    """Return whether `expression` calls only `PURE_BUILTINS`, so that it may be evaluated twice."""
    calls = (node for node in ast.walk(expression) if isinstance(node, ast.Call))
    return all(isinstance(call.func, ast.Name) and call.func.id in PURE_BUILTINS for call in calls)


def match_allocation(statement: ast.AST) -> Allocation | None:
    """Return `statement` as an allocation if it creates a list of equal literals, with a pure length."""
    match statement:
        case ast.Assign([ast.Name(name)], ast.Call(ast.Name("array"), [items], [])):
            is_array = True
        case ast.Assign([ast.Name(name)], items):
            is_array = False
        case _:
            return None
    match items:
        case ast.BinOp(ast.List([fill_value]), ast.Mult(), length):
            is_invariant = _is_literal(fill_value, ast.Tuple)
        case ast.ListComp(
            fill_value, [ast.comprehension(counter, ast.Call(ast.Name("range"), [length]), [])]
        ):
            is_invariant = _is_invariant_item(fill_value, counter)
        case _:
            return None
    if is_array:
        is_invariant = _is_literal(fill_value)
    if is_invariant and is_pure_expression(length):
        return Allocation(name, fill_value, length, is_array)
    return None


def match_preallocation(statement: ast.stmt, following: Iterable[ast.stmt]) -> Preallocation | None:
    """Return `statement` as a preallocation if it allocates a list that a loop in `following` fills.

    Up to the end of that loop, the list may be used only by index, and control may not leave the block.
    """
    allocation = match_allocation(statement)
    if allocation is None:
        return None
    name = allocation.name
    for successor in following:
        use_count = count_names([successor])[name]
        subscripts = find_subscripts([successor], name)
        if use_count > len(subscripts) or any(isinstance(node.slice, ast.Slice) for node in subscripts):
            return None
        if any(isinstance(node, ast.Break | ast.Return) for node in ast.walk(successor)):
            return None
        if use_count and isinstance(successor, ast.For) and name in find_history_windows(successor, [name]):
            counter_names = _guess_counter_names(successor)
            match successor.target:
                case ast.Name(counter) | ast.Tuple([ast.Name(counter), _]) if counter in counter_names:
                    return Preallocation(allocation, successor, counter)
        if use_count and not isinstance(successor, ast.Assign | ast.AnnAssign):
            return None
        if any(isinstance(node, ast.Continue) for node in ast.walk(successor)):
            return None
    return None
