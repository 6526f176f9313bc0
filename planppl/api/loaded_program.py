"""A compiled program, and the queries on it that both checking and inference need."""

import ast
from collections.abc import Mapping
from pathlib import Path

from planppl.api.bytecode_cache import load_bytecode
from planppl.checker.variables import VariableTable
from planppl.checker.verdicts import Verdict
from planppl.diagnostics import Source, Span, make_error
from planppl.frontend import Program, get_node_span, load_program
from planppl.frontend.loader import load_fragments
from planppl.frontend.program import ModuleFragment, is_call_to
from planppl.frontend.suggestions import suggest_similar_name
from planppl.symbolic.engines import ENGINES
from planppl.tracer.core.settings import TraceSettings
from planppl.tracer.interpreter.builtin_functions import get_builtin_signatures
lazy from planppl.compiler import compile_program
lazy from planppl.compiler.analysis.row_count import find_row_count_use
lazy from planppl.support.option_validation import make_option_error


class LoadedProgram:
    """A program's modules (`program`) and their `bytecode`. A pickle holds only the modules."""

    def __init__(self, source: Source, directory: Path, library: Mapping[str, str] | None = None) -> None:
        """Load `source`, whose imports are in `directory`.

        `library` replaces the standard library, as text by file name.
        """
        self.program = load_program(source, directory, get_builtin_signatures(), library)
        self.bytecode = load_bytecode(self.program)

    @classmethod
    def from_fragments(
        cls, fragments: tuple[ModuleFragment, ...], library: Mapping[str, str] | None = None
    ) -> LoadedProgram:
        """Load the `fragments` of a model in Python. `library` replaces the standard library."""
        loaded = cls.__new__(cls)
        loaded.__setstate__(load_fragments(fragments, get_builtin_signatures(), library))
        return loaded

    def replace_library(self, library: Mapping[str, str]) -> LoadedProgram:
        """Return this program with `library`, as text by file name, in place of the standard library."""
        if self.program.fragments:
            return LoadedProgram.from_fragments(self.program.fragments, library)
        return LoadedProgram(self.program.main_module.source, self.program.main_module.directory, library)

    def __getstate__(self) -> Program:
        return self.program

    def __setstate__(self, program: Program) -> None:
        self.program = program
        self.bytecode = compile_program(program)

    def create_verdict(self, plan: object, engine: object, model_name: object) -> Verdict:
        """Return the checker's verdict under the user's options, for arbitrary arguments of the model."""
        return Verdict(*self.resolve_settings(plan, engine, model_name), {})

    def resolve_settings(
        self, plan: object, engine: object, model_name: object
    ) -> tuple[VariableTable, TraceSettings]:
        """Validate the user's `plan`, `engine` and `model_name`; return the variables and the settings."""
        if not isinstance(model_name, str | None):
            raise make_option_error("model", "the name of a function", model_name)
        if not isinstance(engine, str) or engine not in ENGINES:
            raise make_option_error("engine", f"one of {', '.join(ENGINES)}", engine)
        if not isinstance(plan, Mapping | None):
            raise make_option_error("plan", 'a dict such as {"x": "symbolic"}', plan)
        resolved_name = self._resolve_model_name(model_name)
        variables = VariableTable(self.bytecode, resolved_name)
        return variables, TraceSettings(resolved_name, variables.resolve_plan(plan), engine)

    def _resolve_model_name(self, requested_name: str | None) -> str:
        """Return the function that `infer` names, else `requested_name`, else the last function."""
        module = self.program.main_module
        if module.infer_call:
            return ast.unparse(module.infer_call.args[0])
        if requested_name is None:
            if not module.functions:
                message = "the program defines no function to use as its model"
                raise make_error("unknown-model", message, Span(module.source, 0))
            return list(module.functions)[-1]
        if requested_name not in module.bindings:
            hint = suggest_similar_name(requested_name, module.functions)
            message = f"the program has no function `{requested_name}`{hint}"
            raise make_error("unknown-model", message, Span(module.source, 0))
        return requested_name

    def reject_row_count_use(self, model_name: object) -> None:
        """Raise `forecast-length` if forecast rows would change what the model infers from the data rows."""
        name = self._resolve_model_name(model_name if isinstance(model_name, str) else None)
        if span := find_row_count_use(self.program, name, self.find_data_call_span()):
            message = (
                "this depends on the number of rows, so forecast rows would change what is inferred from "
                "the data: use a constant or an argument in place of `len`"
            )
            raise make_error("forecast-length", message, span)

    def find_data_call_span(self) -> Span | None:
        """Return the span of the `read_csv` call that a caller's data replaces.

        That is the first in the `infer` call, else the first in the file. Without `infer` there is none.
        """
        module = self.program.main_module
        if not module.infer_call:
            return None
        for root in module.infer_call, module.tree:
            calls = [node for node in ast.walk(root) if is_call_to(node, "read_csv")]
            if calls:
                spans = (get_node_span(module.source, call) for call in calls)
                return min(spans, key=lambda span: (span.line, span.column, span.end_line, span.end_column))
        return None
