"""Builds the checker's diagnostics, which explain forced samples in terms of the source code.

The texts of a `Refusal` are templates: `{name}` is the sampled variable, `{part}` is the expression that is
not conjugate, and `{partners}` are the other blocking variables.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from planppl.bytecode.constants import Builtin
from planppl.bytecode.opcodes import Opcode
from planppl.bytecode.program import BytecodeProgram
from planppl.checker.fixpoint import FixpointAnalysis, ForcedSample
from planppl.checker.variables import VariableTable
from planppl.diagnostics import NO_SPAN, Diagnostic, Label, Span
from planppl.ir.dataflow import not_
from planppl.symbolic.finite_tables import LOG_CATEGORICAL
from planppl.symbolic.nodes import MaskCase, Refusal
from planppl.tracer.core.trace import Trace

# These limits keep a diagnostic short enough to read.
MAX_CAUSES_PER_VARIABLE = 3
MAX_QUOTED_CHARACTERS = 60  # longer code is underlined but not quoted

_ANNOTATION_LABEL = "this annotation cannot be guaranteed"


def build_plan_diagnostics(variables: VariableTable, analysis: FixpointAnalysis) -> list[Diagnostic]:
    """Return an error for each `symbolic` site that `analysis` does not prove."""
    diagnostics = [
        _build_violation_diagnostic(variables, site, samples) for site, samples in analysis.violations.items()
    ]
    diagnostics += [_build_unproved_diagnostic(variables, site, analysis) for site in analysis.unproved_sites]
    return diagnostics


def build_failure_diagnostics(analysis: FixpointAnalysis) -> list[Diagnostic]:
    """Return the errors if every input ends in one, and otherwise warnings for code that fails if reached."""
    spans = analysis.bytecode.spans
    checks = sorted(analysis.runtime_checks.items())
    if analysis.always_fails:
        return [Diagnostic(check.code, check.message, spans[span_index]) for span_index, check in checks]
    if analysis.is_aborted:
        return []
    return [
        Diagnostic(
            "fails-if-reached", f"this fails if it is reached: {check.message}", spans[span_index], "warning"
        )
        for span_index, check in checks
        if span_index not in analysis.executed_spans and check.code != "assertion-failed"
    ]


def build_forced_sample_labels(
    bytecode: BytecodeProgram, sample: ForcedSample, insert_name: Callable[[str], str]
) -> tuple[Label, ...]:
    """Return labels for the expressions that are not conjugate, and for the instruction that forces `sample`.

    `insert_name` replaces `{name}` in a template.
    """
    labels: dict[tuple[int, str], Label] = {}
    for refusal, mask_case in _iterate_refusals(sample):
        span_index = sample.span_index if refusal.span_index == NO_SPAN else refusal.span_index
        if refusal.label and span_index != NO_SPAN and len(labels) < MAX_CAUSES_PER_VARIABLE:
            message = _describe_conditions(sample.trace, mask_case) + insert_name(refusal.label)
            labels.setdefault((span_index, refusal.label), Label(bytecode.spans[span_index], message))
    if sample.span_index == NO_SPAN:
        return tuple(labels.values())
    requirement = insert_name("then needs a value for `{name}`" if labels else "needs a value for `{name}`")
    message = f"{_describe_trigger(bytecode, sample)} {requirement}"
    return (*labels.values(), Label(bytecode.spans[sample.span_index], message))


def explain_forced_sample(variables: VariableTable, name: str, sample: ForcedSample) -> tuple[Span, str]:
    """Return the code that forced `sample` of the variable `name`, and a clause that says what it does.

    That is the expression that is not conjugate, else the distribution that has the variable as a parameter.
    """
    bytecode, event, refusal = variables.bytecode, sample.event, sample.event.refusal
    assert refusal is not None
    if refusal.span_index != NO_SPAN:
        span = bytecode.spans[refusal.span_index]
    elif dependent_sites := event.dependent_sites or event.triggering_sites:
        span = bytecode.sites[max(dependent_sites)].span
    else:
        span = bytecode.spans[max(sample.span_index, 0)]
    blocking_sites = {*var.sites for var in refusal.blocking_variables}
    partners = _format_names(map(variables.get_name, sorted(blocking_sites - event.sites)))
    if partners and blocking_sites.isdisjoint(event.sites):
        return span, f"it was the alternative to drawing {partners}, which the plan keeps symbolic"
    replacements = {
        "{name}": name,
        "{family}": "finite" if event.family_name == LOG_CATEGORICAL else event.family_name,
        "{partners}": partners or f"another `{name}`",
        "{part}": _quote_source(bytecode, refusal.span_index) or f"an expression of `{name}`",
    }
    template = refusal.finding or refusal.cause
    return span, re.sub(r"\{\w+\}", lambda match: replacements.get(match[0], match[0]), template)


def _build_violation_diagnostic(
    variables: VariableTable, site: int, samples: Sequence[ForcedSample]
) -> Diagnostic:
    """Return the error for the `symbolic` `site`, whose forced samples are `samples`."""
    bytecode = variables.bytecode
    name = variables.get_name(site)

    def insert_name(template: str) -> str:
        return template.replace("{name}", bytecode.sites[site].name or name)

    certain_samples = [sample for sample in samples if sample.is_certain]
    reported_samples = certain_samples[:MAX_CAUSES_PER_VARIABLE] or samples[:1]
    refusals_by_cause: dict[str, Refusal] = {}
    labels: list[Label] = []
    for sample in reported_samples:
        labels += build_forced_sample_labels(bytecode, sample, insert_name)
        for refusal, _ in _iterate_refusals(sample):
            refusals_by_cause.setdefault(refusal.cause, refusal)
    refusals = list(refusals_by_cause.values())[:MAX_CAUSES_PER_VARIABLE]
    cause = ". Also, ".join(insert_name(_describe_cause(variables, site, refusal)) for refusal in refusals)
    conclusion = "cannot stay symbolic" if certain_samples else "cannot be proved to stay symbolic"
    if not certain_samples:
        cause += ". The checker lost precision before this point, so the plan may still hold"
    return Diagnostic(
        "unsatisfiable-plan" if certain_samples else "cannot-prove",
        f"`{name}` {conclusion}: inference may have to sample it",
        bytecode.sites[site].span,
        label=_ANNOTATION_LABEL,
        related=tuple(dict.fromkeys(labels)),
        cause=cause,
        variable=name,
    )


def _build_unproved_diagnostic(variables: VariableTable, site: int, analysis: FixpointAnalysis) -> Diagnostic:
    """Return the error for the `symbolic` `site`, which is unproved because of `analysis.top`."""
    assert analysis.top is not None
    bytecode = variables.bytecode
    name = variables.get_name(site)
    top_span = bytecode.spans[max(analysis.top.span_index, 0)]
    return Diagnostic(
        "cannot-prove",
        f"`{name}` cannot be proved to stay symbolic: the program has too many distinct states",
        bytecode.sites[site].span,
        label=_ANNOTATION_LABEL,
        related=(Label(top_span, "the checker loses precision here"),),
        cause="the plan may still hold: `run --force` runs it, and reports any violation",
        variable=name,
    )


def _iterate_refusals(sample: ForcedSample) -> Iterator[tuple[Refusal, MaskCase]]:
    """Yield each refusal that led to `sample`, with the mask case in which it occurred."""
    if refusal := sample.event.refusal:
        yield refusal, sample.event.mask_outcomes
        yield from refusal.other_cases


def _describe_cause(variables: VariableTable, site: int, refusal: Refusal) -> str:
    """Return the explanation of `refusal` for `site`, as a template in which only `{name}` remains."""
    if not refusal.detail:
        return refusal.cause
    partner_sites = {*var.sites for var in refusal.blocking_variables} - {site}
    partners = _format_names(map(variables.get_name, sorted(partner_sites))) or "another variable"
    expression = _quote_source(variables.bytecode, refusal.span_index) or "This one"
    detail = refusal.detail.replace("{part}", expression).replace("{partners}", partners)
    return f"{refusal.cause}. {detail}"


def _describe_conditions(trace: Trace, mask_case: MaskCase) -> str:
    """Return a prefix for `mask_case`, such as "when `a < 5`, ", or "" if no condition can be quoted."""
    clauses = []
    for mask, outcome in mask_case:
        # The source may test the mask or its negation.
        for condition, is_true in ((mask, outcome), (not_(mask), not outcome)):
            if source := _quote_source(trace.bytecode, trace.condition_spans.get(condition, NO_SPAN)):
                clauses.append(source if is_true else f"{source} is false")
                break
    return f"when {' and '.join(dict.fromkeys(clauses))}, " if clauses else ""


def _describe_trigger(bytecode: BytecodeProgram, sample: ForcedSample) -> str:
    """Return a noun phrase for the operation that forced `sample`, such as "this condition"."""
    names = [name for site in sorted(sample.event.triggering_sites) if (name := bytecode.sites[site].name)]
    if names:
        return f"sampling {_format_names(names)}"
    instructions = (*function.instructions for function in bytecode.functions.values())
    trigger = next(
        (candidate for candidate in instructions if candidate.span_index == sample.span_index), None
    )
    if trigger is not None:
        match trigger.opcode, trigger.operands:
            case Opcode.CALL, ((Builtin(tag=builtin_name),), *_):
                return "scoring this observation" if builtin_name == "observe" else f"this `{builtin_name}`"
            case Opcode.BRANCH, _:
                return "this condition"
            case Opcode.LOAD_SUBSCRIPT, _:
                return "this index"
    return "this"


def _quote_source(bytecode: BytecodeProgram, span_index: int) -> str | None:
    """Return the source at `span_index` in backticks, or None if it is absent or too long."""
    text = "" if span_index == NO_SPAN else bytecode.spans[span_index].text
    return f"`{text}`" if 0 < len(text) <= MAX_QUOTED_CHARACTERS else None


def _format_names(names: Iterable[str]) -> str:
    return " and ".join(f"`{name}`" for name in dict.fromkeys(names))
