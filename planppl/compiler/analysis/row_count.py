"""Finds where the number of data rows affects what a model infers, which forecast rows would change.

This is a flow-insensitive taint analysis over the names of each function, for each combination of tainted
arguments. A count that only bounds a loop, sizes a list or indexes one is harmless.
"""

import ast
from collections.abc import Iterable, Mapping
from enum import Flag, auto

from planppl.diagnostics import Span
from planppl.frontend import Program, get_node_span
from planppl.frontend.program import SourceModule


class Taint(Flag):
    """How a value depends on the number of data rows."""

    NONE = 0
    ROWS = auto()  # a sequence whose length does
    COUNT = auto()  # that length plus a constant, or a container of such a number
    SCALED = auto()  # any other function of it, or a container of such a number


_NUMBERS = Taint.COUNT | Taint.SCALED
# The built-ins whose result is as long as one of their arguments.
_LENGTH_PRESERVING = ("list", "tuple", "array", "zip", "enumerate", "reversed", "sorted", "map")
_CONDITIONING = ("observe", "factor", "assume")


def find_row_count_use(program: Program, model_name: str, data_call_span: Span | None) -> Span | None:
    """Return the span of a distribution or a weight that depends on the number of rows of the main data.

    That data is the `read_csv` call at `data_call_span`, or else the first argument of `model_name`.
    """
    analysis = _ProgramAnalysis(data_call_span)
    module = program.main_module
    top_level = _ScopeAnalysis(analysis, module, analysis.global_taints)
    top_level.analyze_body([node for node in module.tree.body if not isinstance(node, ast.FunctionDef)])
    if data_call_span is None:
        analysis.analyze_call(module, model_name, [Taint.ROWS], {})
    return analysis.use_span


class _ProgramAnalysis:
    """Memoizes the result of each function, and records the first use of the count."""

    def __init__(self, data_call_span: Span | None) -> None:
        self.data_call_span = data_call_span
        self.global_taints: dict[str, Taint] = {}
        self.use_span: Span | None = None
        self._results: dict[tuple[ast.FunctionDef, frozendict[str, Taint]], Taint] = {}

    def analyze_call(
        self, module: SourceModule, name: str, arguments: Iterable[Taint], keywords: Mapping[str, Taint]
    ) -> Taint | None:
        """Return the taint of a call of the function `name`, or None if `module` has no such function."""
        resolved = module.resolve_function(name)
        if resolved is None:
            return None
        owner, function = resolved
        names = (parameter.arg for parameter in function.args.args)
        parameters = frozendict(dict(zip(names, arguments, strict=False)) | dict(keywords))
        if (function, parameters) not in self._results:
            self._results[function, parameters] = Taint.NONE  # for a recursive call
            local_names = {
                node.id
                for node in ast.walk(function)
                if isinstance(getattr(node, "ctx", None), ast.Store) and isinstance(node, ast.Name)
            }
            local_names.update(parameter.arg for parameter in function.args.args)
            visible = {key: taint for key, taint in self.global_taints.items() if key not in local_names}
            scope = _ScopeAnalysis(self, owner, (visible if owner is module else {}) | dict(parameters))
            scope.analyze_body(function.body)
            self._results[function, parameters] = scope.result
        return self._results[function, parameters]


class _ScopeAnalysis:
    """Propagates taints among the names of one function, which include those of the functions in it."""

    def __init__(self, analysis: _ProgramAnalysis, module: SourceModule, taints: dict[str, Taint]) -> None:
        self._analysis = analysis
        self._module = module
        self._taints = taints
        self._local_functions: dict[str, ast.FunctionDef | ast.Lambda] = {}
        self._loops: list[tuple[ast.For, bool]] = []  # the enclosing ones, and whether each is over the rows
        self._control = Taint.NONE  # of the enclosing conditions
        self._result_name = "return"

    @property
    def result(self) -> Taint:
        return self._taints.get("return", Taint.NONE)

    def analyze_body(self, body: list[ast.stmt]) -> None:
        """Analyze `body` until no taint changes."""
        earlier_taints = None
        while earlier_taints != self._taints:
            earlier_taints = dict(self._taints)
            self._visit_statements(body)

    def _add_taint(self, target: ast.expr, taint: Taint) -> None:
        match target:
            case ast.Name(id=name):
                self._taints[name] = self._taints.get(name, Taint.NONE) | taint | self._control
            case ast.Subscript(value=container):
                self._add_taint(container, taint & _NUMBERS)
            case ast.Tuple(elts=targets) | ast.List(elts=targets):
                for item in targets:
                    self._add_taint(item, taint & _NUMBERS)

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        match target, value:
            case ast.Tuple(elts=targets), ast.Tuple(elts=values) if len(targets) == len(values):
                for pair in zip(targets, values, strict=True):
                    self._assign(*pair)
            case ast.Name(id=name), ast.Lambda():
                self._local_functions[name] = value
                self._add_taint(target, self._evaluate(value))
            case _:
                self._add_taint(target, self._evaluate(value))

    def _visit_statements(self, statements: Iterable[ast.stmt]) -> None:
        for statement in statements:
            match statement:
                case ast.Assign(targets=targets, value=value):
                    for target in targets:
                        self._assign(target, value)
                case ast.AnnAssign(target=target, value=ast.expr() as value):
                    self._assign(target, value)
                case ast.AugAssign(target=target, op=operator, value=value):
                    self._assign(target, ast.BinOp(target, operator, value))
                case ast.Return(value=ast.expr() as value):
                    self._assign(ast.Name(self._result_name), value)
                case ast.Expr(value=value):
                    self._evaluate(value)
                case ast.For(target=target, iter=iterable, body=body):
                    self._loops.append((statement, Taint.ROWS in (taint := self._evaluate(iterable))))
                    self._add_taint(target, taint & _NUMBERS)
                    self._visit_statements(body)
                    self._loops.pop()
                case ast.If(test=test) | ast.While(test=test):
                    outer_control = self._control
                    self._control |= self._evaluate(test) & Taint.SCALED
                    self._visit_statements([*statement.body, *statement.orelse])
                    self._control = outer_control
                case ast.FunctionDef(name=name, body=body):
                    self._local_functions[name] = statement
                    outer_name, self._result_name = self._result_name, name
                    self._visit_statements(body)
                    self._result_name = outer_name

    def _evaluate(self, node: ast.AST) -> Taint:
        """Return the taint of the expression `node`."""
        match node:
            case ast.Name(id=name):
                return self._taints.get(name, Taint.NONE)
            case ast.Call():
                return self._evaluate_call(node)
            case ast.Subscript(value=container, slice=ast.Slice(lower=lower, upper=upper)):
                has_fixed_length = isinstance(upper, ast.Constant) or isinstance(lower, ast.UnaryOp)
                return self._evaluate(container) & (_NUMBERS if has_fixed_length else ~Taint.NONE)
            case ast.Subscript(value=container, slice=index):
                return self._evaluate(container) & _NUMBERS | self._evaluate(index) & Taint.SCALED
            case ast.BinOp(left=ast.List() as items, op=ast.Mult(), right=count):
                return self._evaluate(items) | (Taint.ROWS if self._evaluate(count) else Taint.NONE)
            case ast.BinOp(left=left, op=operator, right=right):
                taint = self._evaluate(left) | self._evaluate(right)
                return taint if isinstance(operator, ast.Add | ast.Sub) else _scale(taint)
            case ast.IfExp(test=test, body=body, orelse=orelse):
                return self._evaluate(test) & Taint.SCALED | self._evaluate(body) | self._evaluate(orelse)
            case ast.Compare():  # a test for the last row is harmless, but one for the middle is not
                return self._evaluate_children(node) & Taint.SCALED
            case ast.ListComp(elt=item, generators=loops) | ast.GeneratorExp(elt=item, generators=loops):
                taint = Taint.NONE
                for loop in loops:
                    source = self._evaluate(loop.iter)
                    self._add_taint(loop.target, source & _NUMBERS)
                    taint |= Taint.NONE if loop.ifs else source & Taint.ROWS
                return taint | self._evaluate(item) & _NUMBERS
        return self._evaluate_children(node) & _NUMBERS

    def _evaluate_children(self, node: ast.AST) -> Taint:
        return _join(map(self._evaluate, ast.iter_child_nodes(node)))

    def _evaluate_call(self, call: ast.Call) -> Taint:
        arguments = list(map(self._evaluate, call.args))
        keywords = {keyword.arg or "": self._evaluate(keyword.value) for keyword in call.keywords}
        joined = _join([*arguments, *keywords.values()])
        if isinstance(call.func, ast.Attribute):  # a method of a list or a dict
            is_per_row = any(
                is_over_rows and _is_statement_of(call, loop) for loop, is_over_rows in self._loops
            )
            self._add_taint(call.func.value, joined & _NUMBERS | (Taint.ROWS if is_per_row else Taint.NONE))
            return self._evaluate(call.func.value) & _NUMBERS
        name = call.func.id if isinstance(call.func, ast.Name) else ""
        if function := self._local_functions.get(name):
            for parameter, taint in zip(function.args.args, arguments, strict=False):
                self._add_taint(ast.Name(parameter.arg), taint)
            return self._evaluate(call.func)
        if name == "infer" and call.args and isinstance(call.args[0], ast.Name):
            name, arguments = call.args[0].id, arguments[1:]
        if (result := self._analysis.analyze_call(self._module, name, arguments, keywords)) is not None:
            return result
        span = get_node_span(self._module.source, call)
        if name == "read_csv":
            return Taint.ROWS if span == self._analysis.data_call_span else Taint.NONE
        if name == "len":
            return Taint.COUNT if Taint.ROWS in joined and not self._is_growing(call.args) else Taint.NONE
        if name in ("range", "zeros"):
            start = arguments[0] & _NUMBERS if len(arguments) > 1 else Taint.NONE
            return start | (Taint.ROWS if joined else Taint.NONE)
        if name[:1].isupper() or name in _CONDITIONING:
            if joined & _NUMBERS or self._control:
                self._analysis.use_span = self._analysis.use_span or span
            return Taint.NONE
        if name in _LENGTH_PRESERVING or name in ("min", "max", "int", "float"):
            return joined if name in _LENGTH_PRESERVING else joined & _NUMBERS
        return _scale(joined) & _NUMBERS

    def _is_growing(self, arguments: list[ast.expr]) -> bool:
        """Return whether an enclosing loop appends to the list in `arguments`."""
        names = {ast.unparse(argument) for argument in arguments}
        return any(
            isinstance(node, ast.Attribute) and node.attr == "append" and ast.unparse(node.value) in names
            for loop, _ in self._loops
            for node in ast.walk(loop)
        )


def _is_statement_of(call: ast.Call, loop: ast.For) -> bool:
    """Return whether `call` runs unconditionally in each iteration of `loop`."""
    return any(isinstance(statement, ast.Expr) and statement.value is call for statement in loop.body)


def _join(taints: Iterable[Taint]) -> Taint:
    result = Taint.NONE
    for taint in taints:
        result |= taint
    return result


def _scale(taint: Taint) -> Taint:
    """Return the taint of a nonlinear function or a multiple of a value with `taint`."""
    return taint | Taint.SCALED if taint & _NUMBERS else taint
