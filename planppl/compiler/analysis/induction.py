"""Induction-variable analysis: the integers in a loop that are linear functions of its iteration number."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from planppl.compiler.analysis.ast_queries import count_names, pair_targets_with_iterables
from planppl.compiler.analysis.def_use import DefUse


class LinearForm(NamedTuple):
    """Represent `initial + step * iteration`, where the iterations count from 0."""

    initial: int
    step: int = 0


type LinearForms = Mapping[str, LinearForm]  # by variable


def evaluate_linear_form(expression: ast.expr | None, forms: LinearForms) -> LinearForm | None:
    """Return the form of `expression`, given the `forms` of variables, or None if it is unknown."""
    match expression:
        case ast.Constant(value) if type(value) is int:
            return LinearForm(value)
        case ast.Name(name):
            return forms.get(name)
        case ast.UnaryOp(ast.USub(), operand):
            return evaluate_linear_form(ast.BinOp(ast.Constant(0), ast.Sub(), operand), forms)
        case ast.BinOp(left, operator, right):
            a, b = evaluate_linear_form(left, forms), evaluate_linear_form(right, forms)
            if a and b and isinstance(operator, ast.Add | ast.Sub):
                sign = 1 if isinstance(operator, ast.Add) else -1
                return LinearForm(a.initial + sign * b.initial, a.step + sign * b.step)
            if a and b and isinstance(operator, ast.Mult) and not (a.step and b.step):
                return LinearForm(a.initial * b.initial, a.initial * b.step + a.step * b.initial)
    return None


def propagate_forms(block: Sequence[ast.stmt], forms: dict[str, LinearForm]) -> Iterator[ast.stmt]:
    """Yield each statement of `block`, while `forms` holds what is true throughout it, and update `forms`."""
    for statement in block:
        definitions = [*items for items in DefUse([statement]).definitions.values()]
        results = {
            item.name: evaluate_linear_form(item.value, forms)
            for item in definitions
            if not (item.enclosing or item.is_mutation)
        }
        for name in count_names([statement], ast.Store):
            forms.pop(name, None)
        yield statement
        forms.update((name, form) for name, form in results.items() if form)


def find_constants(block: Sequence[ast.stmt]) -> dict[str, LinearForm]:
    """Return the variables that are known integers after `block`."""
    forms: dict[str, LinearForm] = {}
    for _ in propagate_forms(block, forms):
        pass
    return forms


def find_entry_forms(loop: ast.For | ast.While, constants: LinearForms) -> dict[str, LinearForm]:
    """Return the forms of variables as the body of `loop` starts, given the `constants` before the loop."""
    written_names = count_names([loop], ast.Store)
    invariants = {name: form for name, form in constants.items() if name not in written_names}
    forms = dict(invariants)
    header_names = count_names([loop.target]) if isinstance(loop, ast.For) else {}
    if not any(isinstance(node, ast.Continue) for node in ast.walk(loop)):
        for name in (constants.keys() & written_names.keys()).difference(header_names):
            # If the old value has the form (0, 1), the new one has the form (increment, 1).
            results = {**invariants, name: LinearForm(0, 1)}
            for _ in propagate_forms(loop.body, results):
                pass
            if (result := results.get(name)) and result.step == 1:
                forms[name] = LinearForm(constants[name].initial, result.initial)
    if isinstance(loop, ast.For):
        for target, iterable in pair_targets_with_iterables(loop.target, loop.iter):
            if isinstance(target, ast.Name) and (form := evaluate_item_form(iterable, constants)):
                forms[target.id] = form
    return forms


def evaluate_item_form(iterable: ast.expr | None, constants: LinearForms) -> LinearForm | None:
    """Return the form of the items of `iterable`, which is None for the counter of `enumerate`."""
    match iterable:
        case None | ast.Call(ast.Name("range"), [_], []):
            return LinearForm(0, 1)
        case ast.Call(ast.Name("range"), [start, _, *steps], []):
            initial = evaluate_linear_form(start, constants)
            step = evaluate_linear_form(steps[0], constants) if steps else LinearForm(1)
            return LinearForm(initial.initial, step.initial) if initial and step else None
    return None


def is_integer_expression(expression: ast.expr | None, preceding: Sequence[ast.stmt]) -> bool:
    """Return whether `expression` is certainly an integer after the statements `preceding`."""
    match expression:
        case ast.Constant(value):
            return type(value) is int
        case ast.Call(ast.Name("len" | "int")):
            return True
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.FloorDiv(), right):
            return is_integer_expression(left, preceding) and is_integer_expression(right, preceding)
        case ast.Name(name):
            definitions = [item for item in DefUse(preceding).definitions[name] if not item.is_mutation]
            if definitions and not (last := definitions[-1]).enclosing:
                return is_integer_expression(last.value, preceding[: preceding.index(last.statement)])
    return False
