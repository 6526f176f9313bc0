"""The transformer from Lark's parse tree to the nodes of Python's `ast` module."""

import ast
import warnings
from collections.abc import Callable, Sequence

from lark import Token, v_args
from lark.tree import Meta
from lark.visitors import Transformer_NonRecursive

from planppl.frontend.parsing.syntax_errors import ParseError, Position
from planppl.frontend.sources import LOCATED_NODE_TYPES

type _Block = list[ast.stmt]
type _Parameter = tuple[ast.arg, ast.expr | None]  # with its default value

_LOAD = ast.Load()
_STORE = ast.Store()
_NAMED_CONSTANTS = frozendict({"True": True, "False": False, "None": None})
_UNARY_OPERATORS = frozendict({"not": ast.Not(), "-": ast.USub(), "+": ast.UAdd()})
_BINARY_OPERATORS = frozendict({
    "+": ast.Add(), "-": ast.Sub(), "*": ast.Mult(), "/": ast.Div(), "//": ast.FloorDiv(), "%": ast.Mod(),
    "**": ast.Pow(), "@": ast.MatMult(), "|": ast.BitOr(),
})  # fmt: skip
_COMPARISON_OPERATORS = frozendict({
    "<": ast.Lt(), "<=": ast.LtE(), ">": ast.Gt(), ">=": ast.GtE(), "==": ast.Eq(), "!=": ast.NotEq(),
    "in": ast.In(), "not in": ast.NotIn(), "is": ast.Is(), "is not": ast.IsNot(),
})  # fmt: skip


def _build_located_node(
    build: Callable[..., object], rule_name: str, children: Sequence[object], meta: Meta
) -> object:
    """Return the result of `build` on `children`, with tokens as strings, located at the extent in `meta`."""
    try:
        node = build(*[child.value if isinstance(child, Token) else child for child in children])
    except ValueError as error:
        start, end = Position(meta.line, meta.column), Position(meta.end_line, meta.end_column)
        raise ParseError(str(error), start, end) from None
    # A node that has a location keeps it, so parentheses are not part of the expression that they enclose.
    if isinstance(node, LOCATED_NODE_TYPES) and not hasattr(node, "lineno"):
        node.lineno = meta.line
        node.col_offset = meta.column - 1
        node.end_lineno = meta.end_line
        node.end_col_offset = meta.end_column - 1
    return node


@v_args(wrapper=_build_located_node)
class AstBuilder(Transformer_NonRecursive[Token, ast.Module]):
    """Builds the AST bottom-up, without recursion.

    By Lark's convention, each method has the name of a grammar rule or alias and receives its children. An
    omitted optional child is None. A method raises `ValueError` for a form that the grammar cannot exclude.
    """

    def __init__(self) -> None:
        super().__init__(visit_tokens=False)

    def inner(self, child: object) -> object:
        return child

    def operator(self, *tokens: str) -> str:
        return " ".join(tokens)

    # Statements

    def module(self, *body: ast.stmt) -> ast.Module:
        return ast.Module(list(body))

    def block(self, *body: ast.stmt) -> _Block:
        return list(body)

    def function(
        self, name: str, parameters: ast.arguments | None, returns: ast.expr | None, body: _Block
    ) -> ast.stmt:
        return ast.FunctionDef(name, parameters or ast.arguments(), body, [], returns)

    def parameters(self, *parameters: _Parameter) -> ast.arguments:
        defaults = [default for _, default in parameters if default]
        required_count = len(parameters) - len(defaults)
        if any(default for _, default in parameters[:required_count]):
            raise ValueError("a parameter without a default follows one with a default")
        return ast.arguments(args=[name for name, _ in parameters], defaults=defaults)

    def parameter(self, name: ast.arg, default: ast.expr | None) -> _Parameter:
        return name, default

    def parameter_name(self, name: str, annotation: ast.expr | None = None) -> ast.arg:
        return ast.arg(name, annotation)

    def if_statement(self, test: ast.expr, body: _Block, else_body: _Block | None) -> ast.stmt:
        return ast.If(test, body, else_body or [])

    def for_statement(self, target: ast.expr, iterable: ast.expr, body: _Block) -> ast.stmt:
        return ast.For(_convert_to_target(target), iterable, body)

    def while_statement(self, test: ast.expr, body: _Block) -> ast.stmt:
        return ast.While(test, body)

    def expression_statement(self, value: ast.expr) -> ast.stmt:
        return ast.Expr(value)

    def assign(self, *expressions: ast.expr) -> ast.stmt:
        *targets, value = expressions
        return ast.Assign([_convert_to_target(target) for target in targets], value)

    def annotated_assign(self, target: ast.expr, annotation: ast.expr, value: ast.expr | None) -> ast.stmt:
        is_simple = isinstance(target, ast.Name)
        return ast.AnnAssign(_convert_to_single_target(target), annotation, value, int(is_simple))

    def augmented_assign(self, target: ast.expr, operator: str, value: ast.expr) -> ast.stmt:
        binary_operator = _BINARY_OPERATORS[operator.removesuffix("=")]
        return ast.AugAssign(_convert_to_single_target(target), binary_operator, value)

    def return_statement(self, value: ast.expr | None) -> ast.stmt:
        return ast.Return(value)

    def assert_statement(self, test: ast.expr, message: ast.expr | None) -> ast.stmt:
        return ast.Assert(test, message)

    def import_statement(self, module_name: str, *aliases: ast.alias) -> ast.stmt:
        # Python sets `is_lazy` to 0. That would change the program fingerprint in saved states.
        return ast.ImportFrom(module_name, list(aliases), level=0)

    def alias(self, name: str, local_name: str | None) -> ast.alias:
        return ast.alias(name, local_name)

    def nonlocal_statement(self, *names: str) -> ast.stmt:
        return ast.Nonlocal(list(names))

    def pass_statement(self) -> ast.stmt:
        return ast.Pass()

    def break_statement(self) -> ast.stmt:
        return ast.Break()

    def continue_statement(self) -> ast.stmt:
        return ast.Continue()

    # Expressions

    def yield_expression(self, value: ast.expr | None) -> ast.expr:
        return ast.Yield(value)

    def conditional(self, then_value: ast.expr, test: ast.expr, else_value: ast.expr) -> ast.expr:
        return ast.IfExp(test, then_value, else_value)

    def lambda_function(self, parameters: ast.arguments | None, body: ast.expr) -> ast.expr:
        return ast.Lambda(parameters or ast.arguments(), body)

    def disjunction(self, *operands: ast.expr) -> ast.expr:
        return ast.BoolOp(ast.Or(), list(operands))

    def conjunction(self, *operands: ast.expr) -> ast.expr:
        return ast.BoolOp(ast.And(), list(operands))

    def comparison(self, left: ast.expr, *operators_and_operands: str | ast.expr) -> ast.expr:
        operators = [_COMPARISON_OPERATORS[item] for item in operators_and_operands if isinstance(item, str)]
        operands = [item for item in operators_and_operands if isinstance(item, ast.expr)]
        return ast.Compare(left, operators, operands)

    def unary(self, operator: str, operand: ast.expr) -> ast.expr:
        return ast.UnaryOp(_UNARY_OPERATORS[operator], operand)

    def binary(self, left: ast.expr, operator: str, right: ast.expr) -> ast.expr:
        return ast.BinOp(left, _BINARY_OPERATORS[operator], right)

    def call(self, callee: ast.expr, *arguments: ast.expr | ast.keyword) -> ast.expr:
        positional = [argument for argument in arguments if isinstance(argument, ast.expr)]
        keywords = [argument for argument in arguments if isinstance(argument, ast.keyword)]
        if list(arguments[: len(positional)]) != positional:
            raise ValueError("a positional argument follows a keyword argument")
        return ast.Call(callee, positional, keywords)

    def keyword(self, name: str, value: ast.expr) -> ast.keyword:
        return ast.keyword(name, value)

    def subscript(self, container: ast.expr, index: ast.expr) -> ast.expr:
        return ast.Subscript(container, index, _LOAD)

    def slice_bounds(self, lower: ast.expr | None, upper: ast.expr | None, step: ast.expr | None) -> ast.expr:
        return ast.Slice(lower, upper, step)

    def attribute(self, owner: ast.expr, name: str) -> ast.expr:
        return ast.Attribute(owner, name, _LOAD)

    def name(self, identifier: str) -> ast.expr:
        return ast.Name(identifier, _LOAD)

    def named_constant(self, text: str) -> ast.expr:
        return ast.Constant(... if text == "..." else _NAMED_CONSTANTS[text])

    def number(self, text: str) -> ast.expr:
        is_float = not text.startswith(("0x", "0X")) and any(character in text for character in ".eE")
        return ast.Constant(float(text) if is_float else int(text, 0))

    def string(self, *literals: str) -> ast.expr:
        # Python warns of unknown escape sequences, which are common in a docstring with LaTeX.
        with warnings.catch_warnings(action="ignore"):
            try:
                return ast.Constant(ast.literal_eval(" ".join(literals)))
            except SyntaxError as error:
                raise ValueError(error.msg) from None

    def tuple_display(self, *items: ast.expr) -> ast.expr:
        return ast.Tuple(list(items), _LOAD)

    def list_display(self, *items: ast.expr) -> ast.expr:
        return ast.List(list(items), _LOAD)

    def dict_display(self, *keys_and_values: ast.expr) -> ast.expr:
        return ast.Dict(list(keys_and_values[::2]), list(keys_and_values[1::2]))

    def list_comprehension(self, item: ast.expr, *clauses: ast.comprehension) -> ast.expr:
        return ast.ListComp(item, list(clauses))

    def dict_comprehension(self, key: ast.expr, value: ast.expr, *clauses: ast.comprehension) -> ast.expr:
        return ast.DictComp(key, value, list(clauses))

    def generator(self, item: ast.expr, *clauses: ast.comprehension) -> ast.expr:
        return ast.GeneratorExp(item, list(clauses))

    def for_clause(self, target: ast.expr, iterable: ast.expr, *tests: ast.expr) -> ast.comprehension:
        return ast.comprehension(_convert_to_target(target), iterable, list(tests), is_async=0)


def _convert_to_single_target(node: ast.expr) -> ast.Name | ast.Subscript | ast.Attribute:
    """Return `node` with the context `Store`. Raise `ValueError` unless it is one assignable location."""
    if not isinstance(node, ast.Name | ast.Subscript | ast.Attribute):
        raise ValueError("the target of this assignment must be a name or a subscript")
    node.ctx = _STORE
    return node


def _convert_to_target(node: ast.expr) -> ast.expr:
    """Do as `_convert_to_single_target` does, but also accept tuples and lists of targets."""
    if not isinstance(node, ast.Tuple | ast.List):
        return _convert_to_single_target(node)
    node.ctx = _STORE
    node.elts = [_convert_to_target(item) for item in node.elts]
    return node
