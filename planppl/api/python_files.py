"""Loads and checks the models of a Python file, without running it."""

from collections.abc import Iterator, Mapping

from planppl.api.exceptions import translate_exceptions
from planppl.api.loaded_program import LoadedProgram
from planppl.checker.verdicts import Report
from planppl.diagnostics import Diagnostic, Error, Source, Span, make_error
from planppl.frontend.python.bindings import Definition
from planppl.frontend.python.linker import link_functions
from planppl.frontend.python.static_files import find_models
from planppl.tracer.interpreter.builtin_functions import get_builtin_signatures


def load_python_file(name: str) -> LoadedProgram:
    """Return the program of the top-level models in the file `name`. The last is its default model."""
    roots = [definition for qualified_name, definition in find_models(name) if "." not in qualified_name]
    if not roots:
        message = "the file has no top-level function with the decorator `@planppl.model`"
        raise make_error("unknown-model", message, Span(Source(name), 0))
    linked = link_functions(roots, get_builtin_signatures())
    if linked.unknown_spans:
        advice = "so call the model's methods from Python"
        raise Error(*_describe_unknowns(linked.unknown_spans, advice, "error"))
    return LoadedProgram.from_fragments(linked.fragments)


@translate_exceptions
def select_models(name: str, content: bytes | None, model_name: str | None) -> list[tuple[str, Definition]]:
    """Return the models to check in the file `name`, or in `content`, each with its qualified name.

    That is `model_name` if it is not None. A model that another calls is checked as a part of that one.
    """
    models = find_models(name, content)
    if model_name is not None and models:
        if not (matches := [model for model in models if model[0] == model_name]):
            raise make_error("unknown-model", f"the file has no model `{model_name}`", Span(Source(name), 0))
        return matches
    used_keys = {}
    for _, definition in models:
        try:
            used_keys[definition.key] = link_functions([definition], get_builtin_signatures()).definition_keys
        except Error:  # which its own check reports
            used_keys[definition.key] = frozenset()
    return [
        (qualified_name, root)
        for qualified_name, root in models
        if not any(
            root.key in keys and caller not in used_keys[root.key] for caller, keys in used_keys.items()
        )
    ]


@translate_exceptions
def check_model(definition: Definition, plan: Mapping[str, str] | None = None, engine: str = "ssi") -> Report:
    """Return the report of `Model.check` for `definition`. A value that Python computes is arbitrary data."""
    linked = link_functions([definition], get_builtin_signatures())
    report = LoadedProgram.from_fragments(linked.fragments).create_verdict(plan, engine, None).build_report()
    if report.satisfiable:
        return report
    advice = "so it was checked as arbitrary data: the model's own `check()` uses its value"
    notes = _describe_unknowns(linked.unknown_spans, advice, "note")
    return report._replace(diagnostics=(*report.diagnostics, *notes))


def _describe_unknowns(spans: Mapping[str, Span], advice: str, severity: str) -> Iterator[Diagnostic]:
    for name, span in spans.items():
        message = f"only running the file gives the value of `{name}`, {advice}"
        yield Diagnostic("unknown-value", message, span, severity)
