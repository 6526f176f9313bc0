"""Effect analysis: which built-ins a piece of code may call, and whether it mutates, indexes or yields."""

import ast
from collections.abc import Callable, Iterator
from typing import NamedTuple

from planppl.bytecode.instructions import EFFECT_COMPUTES_INDEX, EFFECT_MUTATES_LIST, EFFECT_YIELDS
from planppl.compiler.analysis.list_access import PRIVATE_NAME_SUFFIX
from planppl.frontend import Program, SourceModule
from planppl.frontend.program import FunctionNode, QualifiedName, find_reachable_names

type EffectQuery = Callable[[ast.AST], frozenset[str]]  # `compute_effects` for a fixed module

CLOSURE_INTRINSIC = "closure" + PRIVATE_NAME_SUFFIX  # a call of this name is `Opcode.MAKE_FUNCTION`
# The built-ins that may call a function argument, and keep no reference to it.
HIGHER_ORDER_BUILTINS = frozenset({"map", "filter", "sorted", "min", "max", "infer"})
_NON_MUTATING_METHODS = ("copy", "get", "items", "keys", "values")
# The built-ins that call no function of the program. Nor do distributions, whose names are capitalized.
_FIRST_ORDER_BUILTINS = frozenset(
    {
        *("sample", "observe", "assume", "factor"),
        *("len", "range", "zip", "enumerate", "array", "eye"),
        *("sum", "min", "max", "abs", "any", "all", "int", "float"),
        *("exp", "log", "sqrt", "sin", "cos", "tan", "atan2", "tanh", "floor"),
        *(CLOSURE_INTRINSIC, "reversed", "round", "list", "tuple", "dict", "unique"),
        *("hypot", "asin", "acos", "atan", "radians", "degrees", "erf", "lgamma", "log1p", "expm1"),
        *("logsumexp", "sigmoid", "logit", "wrap_angle", "zeros", "diag", "solve", "inv", "cholesky"),
        *("mean", "variance", "log_density", "cdf", "predictive"),
    }
)


class _DirectEffects(NamedTuple):
    """The effects of a piece of code, apart from those of the functions that it calls."""

    names: set[str]  # the names that it calls, and its `EFFECT_` markers
    has_indirect_call: bool  # whether it may call a function that it does not name


def get_mutated_expression(node: ast.AST) -> ast.expr | None:
    """Return the expression whose value `node` itself may mutate, if there is one."""
    match node:
        case ast.Subscript(owner, _, ast.Store()) | ast.AugAssign(ast.Name() as owner):
            return owner
        case ast.Call(ast.Attribute(owner, method_name)) if method_name not in _NON_MUTATING_METHODS:
            return owner
    return None


class EffectAnalysis:
    """An interprocedural analysis of `program`. It may report an effect that cannot occur, but omits none."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._function_effects: dict[QualifiedName, _DirectEffects] = {}

    def compute_effects(self, module: SourceModule, node: ast.AST) -> frozenset[str]:
        """Return the built-ins that `node`, in `module`, may call, and the `EFFECT_` markers that apply."""
        names, has_indirect_call = _find_direct_effects(module, node)
        reachable = find_reachable_names([(module, name) for name in names], self._get_called_names)
        if has_indirect_call or any(
            self._function_effects[key].has_indirect_call
            for key in reachable
            if key in self._function_effects
        ):
            reachable |= find_reachable_names(self._find_escaping_names(), self._get_called_names)
        return frozenset(name for owner, name in reachable if name not in owner.bindings)

    def _get_called_names(self, module: SourceModule, name: str) -> set[str]:
        """Return the callees and `EFFECT_` markers of the global `name`, if it is a function of `module`."""
        if name not in module.functions:
            return set()
        if (module, name) not in self._function_effects:
            self._function_effects[module, name] = _find_direct_effects(module, module.functions[name])
        return self._function_effects[module, name].names

    def _find_escaping_names(self) -> list[QualifiedName]:
        """Return the names that the program uses as values, and the direct effects of its nested functions.

        An indirect call may reach any of them.
        """
        escaping_names = []
        for module in self._program.modules:
            nodes = list(ast.walk(module.tree))
            callees = {node.func for node in nodes if isinstance(node, ast.Call)}
            if module.infer_call:
                callees.update(module.infer_call.args[:1])
            escaping_names += [
                (module, node.id) for node in nodes if isinstance(node, ast.Name) and node not in callees
            ]
            for node in nodes:
                if isinstance(node, FunctionNode) and node not in module.tree.body:
                    escaping_names += [(module, name) for name in _find_direct_effects(module, node).names]
        return escaping_names


def _find_direct_effects(module: SourceModule, root: ast.AST) -> _DirectEffects:
    called_names: set[str] = set()
    assigned_names: set[str] = set()
    markers: set[str] = set()
    has_indirect_call = False
    for node in ast.walk(root):
        markers.update(_iterate_effect_markers(node))
        match node:
            case ast.Call(ast.Name(name), _, keywords):
                called_names.add(name)
                has_indirect_call |= name in HIGHER_ORDER_BUILTINS and bool(keywords)
            case ast.Call(callee) if not isinstance(callee, ast.Attribute):
                has_indirect_call = True
            case ast.Name(name, ast.Store()) | ast.arg(name) | ast.FunctionDef(name) if node is not root:
                assigned_names.add(name)
    calls_unresolved_name = any(
        not module.resolve_function(name)
        and (name in module.bindings or not (name in _FIRST_ORDER_BUILTINS or name[0].isupper()))
        for name in called_names
    )
    calls_variable = not called_names.isdisjoint(assigned_names)
    return _DirectEffects(
        called_names | markers, has_indirect_call or calls_variable or calls_unresolved_name
    )


def _iterate_effect_markers(node: ast.AST) -> Iterator[str]:
    if get_mutated_expression(node) or isinstance(node, ast.Nonlocal):
        yield EFFECT_MUTATES_LIST
    if isinstance(node, ast.Subscript) and not isinstance(node.slice, ast.Constant):
        yield EFFECT_COMPUTES_INDEX
    if isinstance(node, ast.Yield):
        yield EFFECT_YIELDS
