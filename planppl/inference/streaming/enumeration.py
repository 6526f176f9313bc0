"""Enumerates the finite static parameters of a stream that has no particle count; see `smc.enumeration`."""

import ast

from planppl.frontend import Program
from planppl.inference.execution.inputs import InputTables
from planppl.inference.smc.enumeration import MAX_STRATUM_COUNT, make_exact_options, measure_enumeration
from planppl.inference.streaming.series_filter import StreamSettings

MAX_GROUP_COMBINATIONS = 10_000  # for each series of a grouped stream, which may have many


def enumerate_parameters(settings: StreamSettings, is_grouped: bool) -> StreamSettings:
    """Return `settings` with an enumeration or with strata, if all the sampled parameters allow."""
    problem, inputs, options, *_ = settings
    sampled = settings.sampled_sites
    if not sampled.parameters:
        return settings
    scratch_inputs = InputTables(inputs.program, inputs.main_source)
    scratch_inputs.select_stream(0)
    enumeration = measure_enumeration(problem, scratch_inputs, options, sampled.parameters)
    if not enumeration or enumeration.sites != sampled.parameters:
        return settings
    count = enumeration.combination_count
    if not sampled.has_other_draws and not (is_grouped and count > MAX_GROUP_COMBINATIONS):
        options = make_exact_options(options)
        return settings._replace(problem=enumeration.apply_to(problem), options=options, may_sample=False)
    # A stream with subpopulations has no tape.
    if count > MAX_STRATUM_COUNT or _may_have_history(inputs.program):
        return settings
    return settings._replace(problem=enumeration.apply_to(problem, is_stratified=True))


def _may_have_history(program: Program) -> bool:
    """Return whether the main module of `program` appends to a list."""
    nodes = ast.walk(program.main_module.tree)
    return any(isinstance(node, ast.Attribute) and node.attr == "append" for node in nodes)
