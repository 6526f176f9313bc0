"""Prepares a run: binds the model's arguments and checks the plan."""

import os
import time
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from planppl.api.display_names import extract_display_names
from planppl.api.loaded_program import LoadedProgram
from planppl.api.output_names import OutputNames, extract_output_names
from planppl.checker.verdicts import SampledSites, Verdict
from planppl.data.cell_kinds import MAX_DATA_NESTING_DEPTH
from planppl.diagnostics import Diagnostic, Span, make_error
from planppl.frontend.suggestions import suggest_similar_name
from planppl.inference.problem import InferenceProblem
from planppl.support.option_validation import make_option_error
from planppl.tracer.core.detached_values import NestedResult
from planppl.tracer.core.value_shapes import ValueShape
from planppl.tracer.interpreter.calls import ModelArguments
lazy from planppl.inference.execution.inputs import InputTables
lazy from planppl.inference.methods.nested import runner as nested_runner
lazy from planppl.inference.options import InferenceOptions

MAX_INTEGER_ARGUMENT_BITS = 1000  # so that the integer converts to a float, which overflows at 1,024 bits
_SCALAR_TYPES = (bool, int, float, str, type(None))


class PreparedRun(NamedTuple):
    """An inference problem whose plan has been checked, with what its posterior needs to report."""

    problem: InferenceProblem
    warnings: list[Diagnostic]
    output_names: OutputNames
    is_exact: bool  # whether no run samples any variable; computed only for a stream
    check_seconds: float
    sampled_sites: SampledSites  # computed only for a stream


def prepare_run(
    loaded: LoadedProgram,
    options: Mapping[str, object],
    has_data: bool,
    is_stream: bool = False,
    automatic_sites: frozenset[int] | None = None,
) -> PreparedRun:
    """Check `loaded` under the explicit `options`; raise `PlanError` if the checker rejects the plan.

    `has_data` is whether the caller supplies the main data. `automatic_sites`, if it is not None,
    replaces the search for the automatic plan.
    """
    start_time = time.perf_counter()
    requested_model = options.get("model")
    variables, settings = loaded.resolve_settings(
        options.get("plan"), options.get("engine", "ssi"), requested_model
    )
    arguments = _bind_arguments(loaded, settings.model_name, options.get("arg", {}), has_data)
    force = options.get("force", False)
    if not isinstance(force, bool | np.bool_):
        raise make_option_error("force", "True or False", force)

    warnings = list(loaded.program.warnings)
    if requested_model not in (None, settings.model_name):
        message = f"`infer` names the model `{settings.model_name}`, so `{requested_model}` was not run"
        warnings.append(Diagnostic("ignored-option", message, severity="warning"))

    is_exact, sampled_sites = False, SampledSites()
    method = options.get("method")
    if method in ("enumerate", "rejection"):  # these keep no variable symbolic, so there is no plan to check
        settings = settings._replace(
            plan={}, engine="none", enumerates_support=method == "enumerate", spills_histories=False
        )
        automatic_sites = frozenset()
    else:
        verdict = Verdict(variables, settings, arguments, automatic_sites)
        if is_stream:  # a stream cannot restart under other settings, so it needs the verified ones
            settings, is_exact = verdict.verified_settings, verdict.is_exact
            sampled_sites = verdict.classify_sampled_sites()
            if not force:
                verdict.require_proved_plan()
        else:
            settings = verdict.resolve_run_settings(bool(force))
        automatic_sites = verdict.automatic_sites

    resolved = loaded.program.main_module.resolve_function(settings.model_name)
    output_names = OutputNames()
    if resolved:
        output_names = extract_output_names(resolved[1], extract_display_names(*resolved))
    problem = InferenceProblem(variables, settings, arguments, automatic_sites, _infer_nested)
    return PreparedRun(
        problem, warnings, output_names, is_exact, time.perf_counter() - start_time, sampled_sites
    )


def _infer_nested(
    problem: InferenceProblem, inputs: InputTables, options: InferenceOptions, call: ValueShape
) -> NestedResult:
    """Forward to `infer_nested_call`, so that only a program that needs the methods for it imports them."""
    return nested_runner.infer_nested_call(problem, inputs, options, call)


def _bind_arguments(loaded: LoadedProgram, model_name: str, arg: object, has_data: bool) -> ModelArguments:
    """Return the model's arguments: those in the option `arg` by name, and the main data at index 0.

    A scalar, tuple or dict is a literal ("value"); anything else, such as a list or an array, is "data".
    """
    if not isinstance(arg, Mapping) or not all(isinstance(name, str) for name in arg):
        raise make_option_error("arg", 'a dict such as {"noise": 0.5}', arg)
    module = loaded.program.main_module
    resolved = module.resolve_function(model_name)
    parameter_names = [parameter.arg for parameter in resolved[1].args.args] if resolved else list(arg)
    for name in arg:
        if name not in parameter_names:
            hint = suggest_similar_name(name, parameter_names)
            raise make_error("bad-option", f"`{model_name}` has no parameter `{name}`{hint}")

    arguments: dict[str | int, tuple[str, object]] = {}
    for name, value in arg.items():
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if isinstance(value, (*_SCALAR_TYPES, tuple, dict)) or getattr(value, "ndim", None) == 0:
            arguments[name] = ("value", _convert_to_literal(name, value))
        else:
            arguments[name] = ("data", value)

    if has_data and loaded.find_data_call_span() is None:
        if resolved and not parameter_names:
            raise make_error("bad-option", f"`{model_name}` takes no data", Span(module.source, 0))
        if resolved and parameter_names[0] in arg:
            message = f"`{parameter_names[0]}` is given twice: as the data, and in `arg`"
            raise make_error("bad-option", message)
        arguments[0] = ("data", None)
    return arguments


def _convert_to_literal(name: str, value: object, depth: int = 0) -> object:
    """Return `value`, the argument `name`, as a value that a literal in the program could express."""
    if hasattr(value, "ndim") and hasattr(value, "tolist"):
        value = value.tolist()
    if depth < MAX_DATA_NESTING_DEPTH and isinstance(value, dict):
        return {str(key): _convert_to_literal(name, item, depth + 1) for key, item in value.items()}
    if depth < MAX_DATA_NESTING_DEPTH and isinstance(value, list | tuple):
        items = [_convert_to_literal(name, item, depth + 1) for item in value]
        return items if isinstance(value, list) else tuple(items)
    is_too_large = isinstance(value, int) and value.bit_length() > MAX_INTEGER_ARGUMENT_BITS
    if is_too_large or not isinstance(value, _SCALAR_TYPES):
        raise make_error(
            "bad-option",
            f"the argument `{name}` must consist of numbers, strings, None, lists, tuples and dicts, "
            f"nested at most {MAX_DATA_NESTING_DEPTH} deep",
        )
    return value
