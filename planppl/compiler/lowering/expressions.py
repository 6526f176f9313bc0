"""Lowering of expressions and assignment targets."""

import ast
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from planppl.bytecode.constants import BUILTIN_CONSTANTS, Builtin
from planppl.bytecode.instructions import (
    MAIN_FUNCTION_KEY,
    BranchKind,
    BytecodeFunction,
    CallImmediate,
    Operand,
    Site,
)
from planppl.bytecode.opcodes import Opcode
from planppl.bytecode.program import BytecodeProgram
from planppl.compiler.analysis.ast_queries import count_names
from planppl.compiler.analysis.effects import CLOSURE_INTRINSIC, EffectAnalysis
from planppl.compiler.analysis.list_access import Preallocation
from planppl.compiler.lowering.emitter import BytecodeEmitter, OpenLoop
from planppl.compiler.passes.loop_fusion import IS_LONG_INTRINSIC
from planppl.diagnostics import Span
from planppl.frontend import SourceModule, get_node_span
from planppl.frontend.name_resolution import match_plan_annotation
from planppl.frontend.program import Comprehension, get_comprehension_results, is_call_to

_IDENTITY_ELEMENTS = frozendict(sum=0, any=False, all=True)
# These comparisons are lowered as the negation of another.
_NEGATED_COMPARISONS = frozendict({"IsNot": "Is", "NotIn": "In"})
_COSTLY_EXPRESSIONS = (ast.Call, ast.ListComp, ast.GeneratorExp, ast.DictComp, ast.List, ast.Dict)


class DeferredAllocation(NamedTuple):
    """A preallocated list that may grow on demand until the end of the loop that fills it."""

    preallocation: Preallocation
    length: Operand
    fill_value: Operand


def get_operator_name(operator: ast.operator | ast.unaryop | ast.cmpop) -> str:
    """Return the immediate that stands for `operator`, such as "Add"."""
    return type(operator).__name__


def get_keyword_names(call: ast.Call) -> tuple[str, ...]:
    """Return the names of the keyword arguments of `call`. All have one, since the subset has no `**`."""
    return tuple(keyword.arg for keyword in call.keywords if keyword.arg)


def _replace_filters(node: ast.expr, identity_element: int) -> ast.expr:
    """Return the comprehension `node` with `identity_element` for each item that its last clause filters out.

    The length of the result then does not depend on a random condition. Other nodes are returned unchanged.
    """
    if not isinstance(node, ast.ListComp | ast.GeneratorExp):
        return node
    *outer_clauses, last_clause = node.generators
    item = node.elt
    for test in reversed(last_clause.ifs):
        fallback = ast.copy_location(ast.Constant(identity_element), test)
        item = ast.copy_location(ast.IfExp(test, item, fallback), test)
    unfiltered_clause = ast.comprehension(last_clause.target, last_clause.iter, [], 0)
    return ast.copy_location(ast.ListComp(item, [*outer_clauses, unfiltered_clause]), node)


def _list_target_names(clauses: Sequence[ast.comprehension]) -> list[str]:
    """Return the sorted names in the targets of `clauses`."""
    return sorted(count_names(clause.target for clause in clauses))


def _classify_branch(*arms: ast.expr) -> BranchKind:
    """Return "simple" if none of `arms` calls a function or allocates, else "if"."""
    is_costly = any(isinstance(node, _COSTLY_EXPRESSIONS) for arm in arms for node in ast.walk(arm))
    return "if" if is_costly else "simple"


class ExpressionLowering(BytecodeEmitter, ABC):
    """Lowers expressions. A method that lowers one returns the operand that holds its value."""

    def __init__(
        self,
        bytecode: BytecodeProgram,
        effect_analysis: EffectAnalysis,
        module: SourceModule,
        function: BytecodeFunction,
    ) -> None:
        super().__init__(bytecode, effect_analysis, module, function)
        self.deferred_allocations: dict[str, DeferredAllocation] = {}  # by the name of the list
        # Each assignment by its right-hand side, from which a call of `sample` gets its name and plan.
        self.assignments_by_value: dict[ast.expr, ast.Assign | ast.AnnAssign] = {}
        # Each assignment of a comprehension that has a plan, by the span of the comprehension's `sample`.
        self.planned_comprehensions: dict[Span, ast.AnnAssign] = {}
        self.unused_expressions: set[ast.expr] = set()  # whose values the program discards

    @abstractmethod
    def lower_closure(self, call: ast.Call) -> int:
        """Lower `call`, a call of `CLOSURE_INTRINSIC`, and the function that it creates."""

    def mark_unused(self, node: ast.expr) -> None:
        """Record that the value of `node` is discarded, with those of the parts that produce it."""
        self.unused_expressions.add(node)
        match node:
            case ast.IfExp(_, body, orelse):
                self.mark_unused(body)
                self.mark_unused(orelse)
            case ast.BoolOp(_, [*_, result]) | ast.ListComp(result) | ast.GeneratorExp(result):
                self.mark_unused(result)

    def lower_expression(self, node: ast.expr | None) -> Operand:
        """Lower `node`. An omitted expression, such as a bound of a slice, has the value None."""
        match node:
            case None:
                return (None,)
            case ast.Constant(int() | float() | str() | None as value):
                return (value,)
            case ast.Name():
                return self._lower_name(node)
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                return (-number,)
            case ast.UnaryOp(operator, argument):
                operand = self.lower_expression(argument)
                return self.emit_value(Opcode.UNARY_OP, node, operand, immediate=get_operator_name(operator))
            case ast.BinOp(left, operator, right):
                operands = self.lower_expressions([left, right])
                return self.emit_value(
                    Opcode.BINARY_OP, node, *operands, immediate=get_operator_name(operator)
                )
            case ast.BoolOp(boolean_operator, values):
                thunks = [partial(self.lower_expression, value) for value in values]
                return self._lower_short_circuit(node, thunks, is_and=isinstance(boolean_operator, ast.And))
            case ast.Compare():
                return self._lower_comparison(node)
            case ast.IfExp():
                return self._lower_conditional_expression(node)
            case ast.Tuple(items):
                return self.emit_value(Opcode.BUILD_TUPLE, node, *self.lower_expressions(items))
            case ast.List(items):
                return self.emit_value(Opcode.BUILD_LIST, node, *self.lower_expressions(items))
            case ast.Dict(keys, values):
                operands = self.lower_expressions([*entry for entry in zip(keys, values, strict=True)])
                return self.emit_value(Opcode.BUILD_DICT, node, *operands)
            case ast.Subscript():
                return self.emit_value(Opcode.LOAD_SUBSCRIPT, node, *self.lower_subscript_operands(node))
            case ast.Slice(lower, upper, step):
                bounds = lower, upper, step
                self._reject_floats(*bounds)
                return self.emit_value(Opcode.BUILD_SLICE, node, *self.lower_expressions(bounds))
            case ast.Attribute(owner, name):
                operand = self.lower_expression(owner)
                return self.emit_value(Opcode.LOAD_ATTRIBUTE, node, operand, immediate=name)
            case ast.Call(_, [sequence]) if is_call_to(node, IS_LONG_INTRINSIC):
                return self.emit_value(Opcode.IS_LONG_SEQUENCE, node, self.lower_expression(sequence))
            case ast.Call() if is_call_to(node, CLOSURE_INTRINSIC):
                return self.lower_closure(node)
            case ast.Call():
                return self._lower_call(node)
        assert isinstance(node, Comprehension), "the subset check admits nothing else"
        outer_scope = self.scope
        result = self.emit_value(Opcode.BUILD_LIST, node)
        self._lower_comprehension(node, node.generators, result)
        self.scope = outer_scope
        if isinstance(node, ast.DictComp):
            return self.emit_builtin_call("dict", node, result)
        return result

    def emit_builtin_call(self, name: str, node: ast.AST, argument: Operand) -> int:
        """Append a call of the built-in `name`, even if a variable shadows it, and return its register."""
        callee = (Builtin(name),)
        return self.emit_value(Opcode.CALL, node, callee, argument, immediate=CallImmediate((), None))

    def lower_expressions(self, nodes: Sequence[ast.expr | None]) -> list[Operand]:
        """Lower `nodes` from left to right."""
        return [self.lower_expression(node) for node in nodes]

    def lower_subscript_operands(self, node: ast.Subscript) -> tuple[Operand, Operand]:
        """Lower the container and the index of `node`.

        An index into a history is converted to count from the end, so that it is equal in every iteration.
        """
        container = self.lower_expression(node.value)
        index = self.lower_expression(node.slice)
        self._reject_floats(node.slice)
        for name, (_, length, fill_value) in self.deferred_allocations.items():
            if container == self.scope[name]:
                index = self.emit_value(
                    Opcode.ENSURE_INDEX_ALLOCATED, node, container, length, fill_value, index
                )
        if any(container in open_loop.loop.history_windows for open_loop in self.open_loops):
            index = self.emit_value(Opcode.TO_NEGATIVE_INDEX, node, container, index)
        return container, index

    def lower_assignment(self, target: ast.expr, value: Operand) -> None:
        """Lower the assignment of `value` to `target`: a name, a subscript, or a sequence of targets."""
        match target:
            case ast.Name(name):
                self.emit_store(name, target, value)
            case ast.Tuple(item_targets) | ast.List(item_targets):
                registers = tuple(self.allocate_register() for _ in item_targets)
                self.emit_instruction(Opcode.UNPACK, target, value, immediate=registers)
                for item_target, register in zip(item_targets, registers, strict=True):
                    self.lower_assignment(item_target, register)
            case ast.Subscript():
                container, index = self.lower_subscript_operands(target)
                self.emit_instruction(Opcode.STORE_SUBSCRIPT, target, container, index, value)

    @contextmanager
    def open_for_loop(
        self,
        node: ast.AST,
        header_node: ast.expr,
        target: ast.expr,
        iterable: Operand,
        history_windows: Mapping[str, int],
    ) -> Iterator[OpenLoop]:
        """Do as `open_loop` does, and also emit a header that assigns each item of `iterable` to `target`.

        The instructions of the header have the span of `header_node`.
        """
        sequence = self.allocate_register()
        get_iterable = self.emit_instruction(
            Opcode.GET_ITERABLE, header_node, iterable, target_register=sequence
        )
        index = self.emit_value(Opcode.MOVE, header_node, (0,))
        with self.open_loop(node, history_windows) as open_loop:
            loop = open_loop.loop
            get_iterable.immediate = loop
            loop.sequence_register = sequence
            loop.index_register = index
            has_next = self.emit_instruction(Opcode.HAS_NEXT, header_node, sequence, index, immediate=loop)
            open_loop.exit_jumps.append(has_next)
            item = self.emit_value(Opcode.GET_ITEM, header_node, sequence, index, immediate=loop)
            self.emit_instruction(
                Opcode.BINARY_OP, header_node, index, (1,), target_register=index, immediate="Add"
            )
            self.lower_assignment(target, item)
            loop.target_registers = set(loop.assigned_registers)
            yield open_loop

    def _reject_floats(self, *nodes: ast.expr | None) -> None:
        """Emit a runtime error for each of `nodes`, which must be integers, that is written as a float.

        Numbers carry no type at run time, so only the source can tell `2.0` or `4 / 2` from `2`.
        """
        for node in nodes:
            match node:
                case ast.Constant(float()) | ast.BinOp(_, ast.Div()):
                    self.emit_instruction(Opcode.REJECT_FLOAT, node)

    def _lower_name(self, node: ast.Name) -> Operand:
        name = node.id
        if name in self.scope:
            return self.emit_local_load(name, node)
        builtin: Operand = (BUILTIN_CONSTANTS[name] if name in BUILTIN_CONSTANTS else Builtin(name),)
        if name not in self.module.bindings:
            return builtin
        # Top-level code may use a built-in before it defines a global of the same name.
        fallback = [builtin] if self.function.key == MAIN_FUNCTION_KEY else []
        return self.emit_value(Opcode.LOAD_GLOBAL, node, *fallback, immediate=self.get_global_key(name))

    def _lower_conditional_expression(self, node: ast.IfExp) -> int:
        result = self.allocate_register()
        condition = self.lower_expression(node.test)
        branch = self.begin_then_arm(node.test, condition, _classify_branch(node.body, node.orelse))
        self.emit_move(result, node.body, self.lower_expression(node.body))
        jump = self.begin_else_arm(node.test, branch)
        self.emit_move(result, node.orelse, self.lower_expression(node.orelse))
        self.end_conditional(node.test, jump)
        return result

    def _lower_short_circuit(
        self, node: ast.expr, thunks: Sequence[Callable[[], Operand]], *, is_and: bool
    ) -> int:
        """Lower a chain of `and` or of `or`. Each of `thunks` lowers one operand when it is called."""
        result = self.emit_value(Opcode.MOVE, node, thunks[0]())
        branch_kind = _classify_branch(node)

        def emit_refinement() -> None:
            self.emit_instruction(
                Opcode.REFINE_BOOLEAN, node, result, target_register=result, immediate=not is_and
            )

        for lower_operand in thunks[1:]:
            branch = self.begin_then_arm(node, result, branch_kind)
            if is_and:
                self.emit_move(result, node, lower_operand())
                jump = self.begin_else_arm(node, branch)
                emit_refinement()
            else:
                emit_refinement()
                jump = self.begin_else_arm(node, branch)
                self.emit_move(result, node, lower_operand())
            self.end_conditional(node, jump)
        return result

    def _lower_comparison(self, node: ast.Compare) -> Operand:
        """Lower `a < b < c` as `a < b and b < c`, with `b` evaluated once."""
        operands = [self.lower_expression(node.left)]

        def lower_pair(operator: ast.cmpop, right: ast.expr) -> Operand:
            operands.append(self.lower_expression(right))
            name = get_operator_name(operator)
            result = self.emit_value(
                Opcode.COMPARE, node, *operands[-2:], immediate=_NEGATED_COMPARISONS.get(name, name)
            )
            if name in _NEGATED_COMPARISONS:
                return self.emit_value(Opcode.UNARY_OP, node, result, immediate="Not")
            return result

        thunks = [
            partial(lower_pair, operator, right)
            for operator, right in zip(node.ops, node.comparators, strict=True)
        ]
        return thunks[0]() if len(thunks) == 1 else self._lower_short_circuit(node, thunks, is_and=True)

    def _lower_call(self, node: ast.Call) -> int:
        argument_nodes = [*node.args, *(keyword.value for keyword in node.keywords)]
        if isinstance(node.func, ast.Attribute):
            operands = self.lower_expressions([node.func.value, *argument_nodes])
            return self.emit_value(Opcode.CALL_METHOD, node, *operands, immediate=node.func.attr)
        callee = self.lower_expression(node.func)
        # A name is lowered to a constant only if no variable shadows the built-in.
        builtin_name = node.func.id if isinstance(node.func, ast.Name) and isinstance(callee, tuple) else ""
        if builtin_name in _IDENTITY_ELEMENTS and len(argument_nodes) == 1:
            argument_nodes = [_replace_filters(argument_nodes[0], _IDENTITY_ELEMENTS[builtin_name])]
        arguments = self.lower_expressions(argument_nodes)
        if builtin_name == "range":
            self._reject_floats(*node.args)
        is_site = builtin_name == "sample" or (
            builtin_name == "observe" and node not in self.unused_expressions
        )
        site_index = self._intern_site(node) if is_site else None
        immediate = CallImmediate(get_keyword_names(node), site_index)
        return self.emit_value(Opcode.CALL, node, callee, *arguments, immediate=immediate)

    def _intern_site(self, call: ast.Call) -> int:
        """Return the index of the site for `call`, a call of `sample` or `observe`. Add it if it is new."""
        call_span = get_node_span(self.module.source, call)
        if call_span not in self.bytecode.site_index_by_span:
            self.bytecode.site_index_by_span[call_span] = len(self.bytecode.sites)
            self.bytecode.sites.append(
                self._make_site(call)._replace(is_observation=is_call_to(call, "observe"))
            )
        return self.bytecode.site_index_by_span[call_span]

    def _make_site(self, call: ast.Call) -> Site:
        source, function_name = self.module.source, self.function.name
        call_span = get_node_span(source, call)
        match self.planned_comprehensions.get(call_span) or self.assignments_by_value.get(call):
            case ast.AnnAssign(ast.Name(name) as target, annotation):
                plan = match_plan_annotation(annotation)
                annotation_span = get_node_span(source, annotation)
                span = get_node_span(source, target)._replace(
                    end_line=annotation_span.end_line, end_column=annotation_span.end_column
                )
                return Site(name, function_name, span, plan, is_simple_assignment=True)
            case ast.Assign([ast.Name(name) as target, *further_targets]):
                span = get_node_span(source, target)
                return Site(name, function_name, span, None, is_simple_assignment=not further_targets)
        return Site(None, function_name, call_span, None, is_simple_assignment=False)

    def _lower_comprehension(
        self, node: Comprehension, clauses: Sequence[ast.comprehension], result: int
    ) -> None:
        """Lower the remaining `clauses` of `node` as nested loops that append to the list in `result`."""
        if not clauses:
            operands = self.lower_expressions(get_comprehension_results(node))
            is_pair = isinstance(node, ast.DictComp)
            item = self.emit_value(Opcode.BUILD_TUPLE, node, *operands) if is_pair else operands[0]
            self.emit_instruction(Opcode.CALL_METHOD, node, result, item, immediate="append")
            return
        clause = clauses[0]
        iterable = self.emit_value(Opcode.MOVE, clause.iter, self.lower_expression(clause.iter))
        self.scope = self.scope | {
            name: self.allocate_register(name)
            for name in _list_target_names([clause])
            if name not in self.boxed_names
        }
        if clause is node.generators[0]:  # each variable has one box, which all iterations share
            for name in filter(self.boxed_names.__contains__, _list_target_names(clauses)):
                self.scope[name] = self.allocate_register(name)
                self.emit_box(name, node)
        with self.open_for_loop(node, clause.target, clause.target, iterable, {}) as open_loop:
            open_loop.loop.history_windows[result] = 0
            for test in clause.ifs:
                branch = self.emit_instruction(
                    Opcode.BRANCH, test, self.lower_expression(test), immediate="if"
                )
                open_loop.continue_jumps.append(branch)
            self._lower_comprehension(node, clauses[1:], result)
