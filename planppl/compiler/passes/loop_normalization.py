"""Rewrites a function's loops to the one form that loop fusion and deferred allocation analyze.

In that form a loop is a `for` statement at the top level. It has a counter, indexes lists by that counter
plus a literal, grows them by `append`, and has its own temporaries. Each rewrite preserves the function's
meaning, by the def-use and induction-variable analyses.
"""

import ast
from collections.abc import Sequence, Set
from copy import deepcopy
from itertools import count
from types import UnionType

from planppl.compiler.analysis.ast_queries import collect_ast_nodes, count_names
from planppl.compiler.analysis.def_use import Definition, DefUse
from planppl.compiler.analysis.dependence import find_unaliased_names, find_written_names
from planppl.compiler.analysis.induction import (
    LinearForms,
    evaluate_item_form,
    evaluate_linear_form,
    find_constants,
    find_entry_forms,
    is_integer_expression,
    propagate_forms,
)
from planppl.compiler.analysis.list_access import is_pure_expression
from planppl.compiler.passes.scopes import FunctionScope
from planppl.compiler.passes.templates import instantiate_template
from planppl.frontend.program import (
    FunctionNode,
    collect_free_names,
    collect_local_names,
    get_signature,
)


def _rename_variables(roots: Sequence[ast.AST], new_names: dict[str, str]) -> None:
    for node in collect_ast_nodes(roots):
        if isinstance(node, ast.Name):
            node.id = new_names.get(node.id, node.id)


def _find_read_names(statements: Sequence[ast.stmt]) -> set[str]:
    """Return the variables whose values `statements` may read."""
    targets = (node.target for node in collect_ast_nodes(statements) if isinstance(node, ast.AugAssign))
    return {*count_names(statements, ast.Load), *count_names(targets)}


def _creates_site(value: ast.expr) -> bool:
    """Return whether a variable that receives `value` may name a random variable."""
    return not count_names([value]).keys().isdisjoint(("sample", "observe"))


def _match_appended_item(definition: Definition) -> ast.expr | None:
    """Return the item by which the statement of `definition` extends its list, if it adds exactly one."""
    match definition.statement, definition.value:
        case ast.Assign([ast.Name()]) | ast.AugAssign(), ast.BinOp(
            ast.Name(name), ast.Add(), ast.List([item])
        ):
            return item if name == definition.name else None
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "extend"), [ast.List([item])])), None:
            return item if name == definition.name else None
    return None


def _expand_increment(statement: ast.stmt, name: str) -> ast.stmt:
    """Return `statement` as a plain assignment, which mutates nothing, if it updates the integer `name`."""
    match statement:
        case ast.AugAssign(ast.Name() as target, operator, increment) if target.id == name:
            value = ast.BinOp(ast.Name(name, ast.Load()), operator, increment)
            return _locate_nodes(ast.Assign([target], value), statement)
    return statement


def _contains_node(roots: Sequence[ast.AST], node_type: type | UnionType) -> bool:
    return any(isinstance(node, node_type) for node in collect_ast_nodes(roots))


def _build_offset(name: str, offset: int) -> ast.expr:
    variable = ast.Name(name, ast.Load())
    operator = ast.Add() if offset > 0 else ast.Sub()
    return ast.BinOp(variable, operator, ast.Constant(abs(offset))) if offset else variable


def _locate_nodes[Node: ast.AST](root: Node, location: ast.AST) -> Node:
    """Return `root`, after giving it and each descendant that has no location that of `location`."""
    return ast.fix_missing_locations(ast.copy_location(root, location))


class LoopNormalizer:
    """Normalizes the body of one function in `scope`, which has no boxed variable."""

    def __init__(self, scope: FunctionScope) -> None:
        self._scope = scope
        self._name_indices = count()
        self._inlined_helpers: set[ast.FunctionDef] = set()

    def normalize_body(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        """Return a normalized copy of `statements`."""
        body: list[ast.stmt] = []
        pending = deepcopy(list(statements))[::-1]
        while pending:
            statement = pending.pop()
            if (expansion := self._expand_statement(statement, body)) is None:
                body.append(statement)
            else:
                pending += reversed(expansion)
        live_names: set[str] = set()
        for index in reversed(range(len(body))):  # so that each loop sees which names later code needs
            loop, preceding = body[index], body[:index]
            if isinstance(loop, ast.For | ast.While):
                loop = self._convert_appends(loop, preceding)
            if isinstance(loop, ast.While):
                loop = self._convert_while_loop(loop, preceding, live_names) or loop
            if isinstance(loop, ast.For):
                self._privatize_temporaries(loop, live_names)
                if _contains_node(loop.body, ast.Subscript):  # the constants cost a pass over `preceding`
                    self._rewrite_indices(loop, find_constants(preceding))
            body[index] = loop
            live_names |= _find_read_names([loop])
        return body

    def _make_name(self, stem: str) -> str:
        """Return a variable name that neither the source nor another call can produce."""
        return f"{stem}@{next(self._name_indices)}"

    # Statements

    def _expand_statement(self, statement: ast.stmt, preceding: Sequence[ast.stmt]) -> list[ast.stmt] | None:
        """Return statements in which the loops and allocations of `statement` are explicit, or else None."""
        match statement:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if (
                len(targets) == len(values)
                and all(isinstance(target, ast.Name) for target in targets)
                and count_names(targets).keys().isdisjoint(count_names(values))
                and not any(map(_creates_site, values))  # which would take the variable's name
            ):
                pairs = zip(targets, values, strict=True)
                return [ast.copy_location(ast.Assign([target], value), statement) for target, value in pairs]
            case ast.Assign([target], ast.BinOp(length, ast.Mult(), ast.List([ast.Constant()]) as items)) if (
                not isinstance(length, ast.List)
            ):
                return [_locate_nodes(ast.Assign([target], ast.BinOp(items, ast.Mult(), length)), statement)]
            case ast.Assign([target], ast.Call(ast.Name("zeros"), [length], [])) if self._scope.is_builtin(
                "zeros"
            ) and is_integer_expression(length, preceding):
                substitutions = {"TARGET": target, "LENGTH": length}
                return instantiate_template("TARGET = array([0.0] * LENGTH)", statement, substitutions)
            case ast.Expr(ast.ListComp(item, [ast.comprehension(target, iterable, [])])):
                _rename_variables(
                    [target, item], {name: self._make_name(name) for name in count_names([target])}
                )
                body: list[ast.stmt] = [ast.copy_location(ast.Expr(item), item)]
                return [ast.copy_location(ast.For(target, iterable, body, []), statement)]
            case ast.For(
                ast.Tuple([ast.Name() as index, item]),
                ast.Call(ast.Name("enumerate"), [items, ast.Constant(int(start))], [])
                | ast.Call(ast.Name("enumerate"), [items], [ast.keyword("start", ast.Constant(int(start)))]),
            ):
                counter = ast.Name(self._make_name(index.id))
                substitutions = {"COUNTER": counter, "ITEM": item, "ITEMS": items, "INDEX": index}
                template = f"for COUNTER, ITEM in enumerate(ITEMS): INDEX = COUNTER + {start}"
                (loop,) = instantiate_template(template, statement.iter, substitutions)
                assert isinstance(loop, ast.For)
                loop.body += statement.body
                return [ast.copy_location(loop, statement)]
            case ast.Expr(ast.Call() as call):
                return self._inline_call(call, None)
            case ast.Assign([ast.Name() as target], ast.Call() as call):
                return self._inline_call(call, target)
        return None

    def _inline_call(self, call: ast.Call, target: ast.Name | None) -> list[ast.stmt] | None:
        """Return the body of the function of `call`, whose result goes to `target`, if it has a loop."""
        helper = self._scope.find_helper(call.func.id) if isinstance(call.func, ast.Name) else None
        if helper is None or helper in self._inlined_helpers:  # a replay tells draws apart by their call
            return None
        parameters, free_names = get_signature(helper).parameter_names, collect_free_names(helper)
        *body, last = deepcopy(helper.body)
        result = last.value if isinstance(last, ast.Return) else None
        body += [] if isinstance(last, ast.Return) else [last]
        if (
            call.keywords
            or len(call.args) != len(parameters)
            or (target and not result)
            or not _contains_node(helper.body, ast.For | ast.While | ast.ListComp)
            or _contains_node(body, ast.Return)
            or _contains_node(helper.body, FunctionNode)
            or not self._scope.local_names.isdisjoint(free_names)
        ):
            return None
        self._inlined_helpers.add(helper)
        new_names = {name: self._make_name(name) for name in {*collect_local_names(helper), *parameters}}
        stored_names, statements = count_names(helper.body, ast.Store), list[ast.stmt]()
        # A name of the caller may replace one of the helper unless a comprehension there would capture it.
        reserved_names = count_names(helper.body).keys() - new_names.keys()
        for name, argument in zip(parameters, call.args, strict=True):
            if (
                isinstance(argument, ast.Name)
                and argument.id not in reserved_names
                and name not in stored_names
            ):
                new_names[name] = argument.id
            else:
                variable = ast.Name(new_names[name], ast.Store())
                statements.append(_locate_nodes(ast.Assign([variable], argument), argument))
        reserved_names.update(new_names.values())
        if (
            target
            and target.id not in reserved_names
            and isinstance(result, ast.Name)
            and result.id in stored_names
            and result.id not in parameters
        ):
            new_names[result.id], result = target.id, None
        _rename_variables([*body, *filter(None, [result])], new_names)
        if result:
            body.append(ast.copy_location(ast.Assign([target], result) if target else ast.Expr(result), last))
        return statements + body

    # Loops

    def _convert_appends[Loop: ast.For | ast.While](self, loop: Loop, preceding: Sequence[ast.stmt]) -> Loop:
        """Return `loop` with `append` for each extension by one item of a list that has no alias."""
        converted, list_names = deepcopy(loop), set()
        for name, definitions in DefUse(converted.body).definitions.items():
            for definition in definitions:
                if not definition.enclosing and (item := _match_appended_item(definition)):
                    substitutions = {"LIST": ast.Name(name), "ITEM": item}
                    index = converted.body.index(statement := definition.statement)
                    converted.body[index : index + 1] = instantiate_template(
                        "LIST.append(ITEM)", statement, substitutions
                    )
                    list_names.add(name)
        header = loop.iter if isinstance(loop, ast.For) else loop.test
        if not list_names or not list_names.isdisjoint(count_names([header])):
            return loop
        unaliased_names = find_unaliased_names([*preceding, converted], self._scope.parameters)
        preceding_definitions = DefUse(preceding).definitions
        is_list = all(
            isinstance(item.value, ast.List | ast.ListComp) or item.is_mutation
            for name in list_names
            for item in preceding_definitions[name]
        )
        return converted if is_list and list_names <= unaliased_names else loop

    def _convert_while_loop(
        self, loop: ast.While, preceding: Sequence[ast.stmt], live_names: Set[str]
    ) -> ast.For | None:
        """Return `loop` as a loop over a range, if it runs while a counter is below an invariant bound."""
        match loop.test:
            case ast.Compare(ast.Name(name), [ast.Lt() | ast.LtE() as operator], [bound]):
                is_inclusive = isinstance(operator, ast.LtE)
            case ast.Compare(bound, [ast.Gt() | ast.GtE() as operator], [ast.Name(name)]):
                is_inclusive = isinstance(operator, ast.GtE)
            case _:
                return None
        form = find_entry_forms(loop, find_constants(preceding)).get(name)
        unaliased_names = find_unaliased_names([*preceding, loop], self._scope.parameters)
        body = [_expand_increment(statement, name) for statement in loop.body]
        written_names = find_written_names(body, unaliased_names, self._scope.compute_effects)
        if form is None or form.step != 1 or name in live_names or written_names is None:
            return None
        # Assigning an item keeps a list's length.
        subscripted_names = {
            name
            for name, definitions in DefUse(loop.body).definitions.items()
            if all(
                item.is_mutation and not _contains_node(item.inputs, ast.Attribute | ast.Slice)
                for item in definitions
            )
        }
        if not (written_names - subscripted_names).isdisjoint(count_names([bound])):
            return None
        if not (is_pure_expression(bound) and is_integer_expression(bound, preceding)):
            return None
        counter = ast.Name(self._make_name(name))
        stop = "BOUND + 1" if is_inclusive else "BOUND"
        template = f"for COUNTER in range({form.initial}, {stop}): NAME = COUNTER"
        substitutions = {"COUNTER": counter, "BOUND": bound, "NAME": ast.Name(name)}
        (converted,) = instantiate_template(template, loop.test, substitutions)
        assert isinstance(converted, ast.For)
        converted.body += body
        return ast.copy_location(converted, loop)

    def _privatize_temporaries(self, loop: ast.For, live_names: Set[str]) -> None:
        """Rename each variable that every iteration of `loop` assigns before any read, unless it is live."""
        private_names, read_names = set(count_names([loop.target], ast.Store)), set[str]()
        for statement in loop.body:
            read_names |= _find_read_names([statement]) - private_names
            if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
                private_names |= {
                    name
                    for name, (definition, *_) in DefUse([statement]).definitions.items()
                    if name not in read_names and not definition.is_mutation
                }
        site_names = {
            name
            for name, definitions in DefUse(loop.body).definitions.items()
            if any(item.value and _creates_site(item.value) for item in definitions)
        }
        new_names = {name: self._make_name(name) for name in sorted(private_names - site_names - live_names)}
        _rename_variables([loop.target, *loop.body], new_names)

    def _rewrite_indices(self, loop: ast.For, constants: LinearForms) -> None:
        """Make `loop` index by a new counter plus a literal, wherever an index grows by 1 per iteration.

        The counter is the index of the first item that the loop assigns, if there is one.
        """
        forms = find_entry_forms(loop, constants)
        offsets: dict[ast.Subscript, int] = {}  # the index in the first iteration
        for statement in propagate_forms(loop.body, forms):
            for node in ast.walk(statement):
                form = evaluate_linear_form(node.slice, forms) if isinstance(node, ast.Subscript) else None
                if isinstance(node, ast.Subscript) and form and form.step == 1:
                    offsets[node] = form.initial
        if not offsets:
            return
        first_item = evaluate_item_form(loop.iter, constants)
        start, template = 0, "for COUNTER, TARGET in enumerate(ITERABLE): pass"
        if first_item and first_item.step == 1:
            stored_indices = (index for node, index in offsets.items() if isinstance(node.ctx, ast.Store))
            start = max(next(stored_indices, 0), 0)
            shift = first_item.initial - start
            template = f"for COUNTER in range({start}, len(ITERABLE) + {start}): TARGET = COUNTER + {shift}"
        counter_name = self._make_name("counter")
        for node, index in offsets.items():
            node.slice = _locate_nodes(_build_offset(counter_name, index - start), node.slice)
        substitutions = {"COUNTER": ast.Name(counter_name), "TARGET": loop.target, "ITERABLE": loop.iter}
        (header,) = instantiate_template(template, loop.iter, substitutions)
        assert isinstance(header, ast.For)
        loop.target, loop.iter, loop.body = header.target, header.iter, [*header.body, *loop.body]
