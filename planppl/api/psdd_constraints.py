"""Converts a function of a program into the constraint formula of a PSDD."""

import math

from planppl.bytecode.program import BytecodeProgram
from planppl.diagnostics import Span, make_error
from planppl.frontend import get_node_span
from planppl.frontend.suggestions import suggest_similar_name
from planppl.inference.execution.inputs import InputTables, MainDataSource
from planppl.psdd.formula import MAX_VARIABLES, Formula
from planppl.support.option_validation import validate_integer
from planppl.tracer.constraints.evaluator import ConstraintEvaluator
from planppl.tracer.core.errors import ProgramError


def build_constraint_formula(bytecode: BytecodeProgram, bit_count: int, function_name: str) -> Formula:
    """Trace the main module's function `function_name` on `bit_count` bits, and return its formula."""
    bit_count = validate_integer("n", bit_count, 1, MAX_VARIABLES)
    module = bytecode.program.main_module
    span = Span(module.source, 0)
    if function_name not in module.bindings:
        hint = suggest_similar_name(function_name, module.functions)
        raise make_error("bad-constraint", f"the program has no function `{function_name}`{hint}", span)
    if function_name in module.functions:
        span = Span(module.source, get_node_span(module.source, module.functions[function_name]).line)
    inputs = InputTables(bytecode.program, MainDataSource(None))

    def read_table_entry(table_name: str, index: float) -> float:
        entries = inputs.get_table(table_name)
        return float(entries[int(index)]) if 0 <= index < len(entries) else math.nan

    evaluator = ConstraintEvaluator(bytecode, read_table_entry, inputs.get_root_index)
    try:
        state = evaluator.evaluate_top_level()
        function = state.globals.get(bytecode.module_prefixes[module] + function_name)
        return evaluator.build_formula(state, function, bit_count)
    except ProgramError as error:
        raise make_error(error.code, error.message, span) from None
