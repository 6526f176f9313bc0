"""Lowering of whole functions: the top level of a program, its definitions, and those of the prelude."""

import ast
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import override

from planppl.bytecode.instructions import MAIN_FUNCTION_KEY, BytecodeFunction, Operand
from planppl.bytecode.opcodes import Opcode
from planppl.bytecode.program import BytecodeProgram
from planppl.compiler.analysis.effects import EffectAnalysis
from planppl.compiler.analysis.list_access import ALLOCATION_BUILTINS
from planppl.compiler.lowering.expressions import get_keyword_names
from planppl.compiler.lowering.statements import StatementLowering
from planppl.compiler.passes.closure_conversion import NestedFunction, convert_closures
from planppl.compiler.passes.loop_optimization import optimize_loops
from planppl.compiler.passes.scopes import FunctionScope
from planppl.diagnostics import Source
from planppl.frontend import Program, SourceModule, get_node_span, parse_source
from planppl.frontend.name_resolution import match_plan_annotation
from planppl.frontend.program import (
    collect_bound_names,
    collect_local_names,
    find_comprehension_sample,
    get_signature,
    order_top_level_statements,
    walk_scope,
)


def compile_program(program: Program) -> BytecodeProgram:
    """Return the bytecode of `program`."""
    bytecode = BytecodeProgram(program, lower_prelude_function)
    _lower_top_level(bytecode)
    return bytecode


def _lower_top_level(bytecode: BytecodeProgram) -> None:
    """Add the function that runs every module, imports first, and then calls the model."""
    program = bytecode.program
    function = BytecodeFunction(MAIN_FUNCTION_KEY, MAIN_FUNCTION_KEY, ())
    lowering = _TopLevelLowering(bytecode, EffectAnalysis(program), program.main_module, function)
    for module, statement in order_top_level_statements(program):
        lowering.module = module
        lowering.lower_statement(statement)
    lowering.module = program.main_module
    lowering.lower_model_call(program.main_module.infer_call)
    lowering.finalize_function()


def _lower_function(
    bytecode: BytecodeProgram,
    effect_analysis: EffectAnalysis,
    module: SourceModule,
    definition: ast.FunctionDef,
    key: str,
) -> None:
    """Add `definition`, a top-level function of `module`, to `bytecode` under `key`."""
    function = BytecodeFunction(key, definition.name, get_signature(definition).parameter_names)
    _FunctionLowering.lower_definition(bytecode, effect_analysis, module, function, definition, frozenset())


def lower_prelude_function(bytecode: BytecodeProgram, name: str) -> None:
    """Add the function `name` of the prelude to `bytecode`."""
    prelude = _load_prelude()
    _lower_function(bytecode, EffectAnalysis(bytecode.program), prelude, prelude.functions[name], name)


@cache
def _load_prelude() -> SourceModule:
    path = Path(__file__).with_name("prelude.ppl")
    source = Source(path.name, path.read_text())
    return SourceModule(source, parse_source(source), path.parent)


class _FunctionLowering(StatementLowering):
    """Lowers a function together with those that are nested in it."""

    nested_functions: Sequence[NestedFunction] = ()  # indexed by the first argument of `CLOSURE_INTRINSIC`

    @staticmethod
    def lower_definition(
        bytecode: BytecodeProgram,
        effect_analysis: EffectAnalysis,
        module: SourceModule,
        function: BytecodeFunction,
        definition: ast.FunctionDef,
        captured_boxes: frozenset[str],
    ) -> None:
        """Fill `function` from `definition`. `captured_boxes` are its captured variables that are boxed."""
        input_names = (*function.parameters, *function.captured_names)
        local_names = collect_local_names(definition).union(input_names)

        def is_builtin(name: str) -> bool:
            return name not in local_names and name not in module.bindings

        def find_helper(name: str) -> ast.FunctionDef | None:
            """Return the function `name` of `module` if it has been lowered, and so has named its sites."""
            owner, helper = module.resolve_function(name) or (None, None)
            if owner is not module or helper is None or name in local_names:
                return None
            key = f"{bytecode.module_prefixes.get(module)}{name}:{helper.lineno}"
            return helper if key in bytecode.functions else None

        body, nested_functions, boxed_names = convert_closures(definition.body, input_names, is_builtin)
        boxed_names |= captured_boxes
        # A call may read or write a box, which the dependence analysis of loop fusion does not see.
        if all(map(is_builtin, ALLOCATION_BUILTINS)) and not boxed_names:
            compute_effects = partial(effect_analysis.compute_effects, module)
            scope = FunctionScope(input_names, local_names, is_builtin, find_helper, compute_effects)
            body = optimize_loops(body, scope)
        function.register_names += sorted((local_names | collect_bound_names(*body)).difference(input_names))

        lowering = _FunctionLowering(bytecode, effect_analysis, module, function)
        lowering.nested_functions = nested_functions
        lowering.boxed_names = boxed_names
        lowering._index_planned_comprehensions(definition)
        for name in sorted((boxed_names & local_names) - captured_boxes):
            lowering.emit_box(name, definition, is_assigned=name in input_names)
        lowering.lower_block(body)
        lowering.emit_move(lowering.result_register, definition, (None,))
        lowering.patch_jumps(*lowering.return_jumps)
        lowering.emit_instruction(Opcode.RETURN, definition.body[-1], lowering.result_register)
        lowering.finalize_function()

    def _index_planned_comprehensions(self, definition: ast.FunctionDef) -> None:
        for node in walk_scope(definition.body):
            if (
                isinstance(node, ast.AnnAssign)
                and match_plan_annotation(node.annotation)
                and (call := find_comprehension_sample(node.value))
            ):
                self.planned_comprehensions[get_node_span(self.module.source, call)] = node

    @override
    def lower_closure(self, call: ast.Call) -> int:
        index_node, *arguments = call.args
        index: int = ast.literal_eval(index_node)
        definition, free_names = self.nested_functions[index]
        default_count = len(definition.args.defaults)
        # By its name in the nested function, the name here of each variable. Loop fusion may have renamed it.
        captured_variables = {
            free_name: argument.id
            for free_name, argument in zip(free_names, arguments[default_count:], strict=True)
            if isinstance(argument, ast.Name) and argument.id in self.scope
        }
        name = f"{self.function.name}.{definition.name}"
        key = f"{self.get_global_key(name)}:{definition.lineno}:{definition.col_offset}"
        if key not in self.bytecode.functions:  # loop fusion copies statements
            parameters = get_signature(definition).parameter_names
            function = BytecodeFunction(key, name, parameters, tuple(captured_variables))
            captured_boxes = self.boxed_names.intersection(captured_variables)
            self.lower_definition(
                self.bytecode, self.effect_analysis, self.module, function, definition, captured_boxes
            )
        defaults = self.lower_expressions(arguments[:default_count])
        captures = (self.scope[variable] for variable in captured_variables.values())
        return self.emit_value(Opcode.MAKE_FUNCTION, call, *defaults, *captures, immediate=key)


class _TopLevelLowering(_FunctionLowering):
    """Lowers top-level statements, which include definitions and imports."""

    @override
    def lower_statement(self, node: ast.stmt) -> None:
        match node:
            case ast.FunctionDef():
                self._lower_definition(node)
            case ast.ImportFrom():
                self._lower_import(node)
            case ast.Expr(value) if value is self.module.infer_call:
                pass
            case _:
                super().lower_statement(self._convert_closures(node))

    def _convert_closures(self, node: ast.stmt) -> ast.stmt:
        """Return `node` with its lambdas converted, and make them the current nested functions."""
        (converted,), self.nested_functions, self.boxed_names = convert_closures(
            [node], (), lambda name: name not in self.module.bindings
        )
        return converted

    def _lower_top_level_expression(self, node: ast.expr) -> Operand:
        statement = self._convert_closures(ast.Expr(node))
        assert isinstance(statement, ast.Expr)
        return self.lower_expression(statement.value)

    def lower_model_call(self, infer_call: ast.Call | None) -> None:
        """Lower the call of the model with the arguments of `infer_call`, and the output of its result."""
        self.emit_instruction(Opcode.END_DEFINITIONS, None)
        argument_nodes: list[ast.expr] = []
        keywords: tuple[str, ...] = ()
        if infer_call:
            argument_nodes = [*infer_call.args[1:], *(keyword.value for keyword in infer_call.keywords)]
            keywords = get_keyword_names(infer_call)
        arguments = list(map(self._lower_top_level_expression, argument_nodes))
        result = self.emit_value(Opcode.CALL_MODEL, infer_call, *arguments, immediate=keywords)
        self.emit_instruction(Opcode.FINISH, infer_call, result)

    def _lower_definition(self, node: ast.FunctionDef) -> None:
        key = f"{self.get_global_key(node.name)}:{node.lineno}"  # the line tells redefinitions apart
        _lower_function(self.bytecode, self.effect_analysis, self.module, node, key)
        defaults = list(map(self._lower_top_level_expression, node.args.defaults))
        self.emit_store(
            node.name, node, self.emit_value(Opcode.MAKE_FUNCTION, node, *defaults, immediate=key)
        )

    def _lower_import(self, node: ast.ImportFrom) -> None:
        for alias in node.names:
            local_name = alias.asname or alias.name
            module, name = self.module.imports[local_name]
            key = self.bytecode.module_prefixes[module] + name
            self.emit_store(local_name, node, self.emit_value(Opcode.LOAD_GLOBAL, node, immediate=key))
