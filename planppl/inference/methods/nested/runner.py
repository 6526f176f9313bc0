"""Infers the posterior of a nested `infer` once for each distinct call."""

from planppl.diagnostics import Error
from planppl.inference.budget.pass_runner import PassRunner
from planppl.inference.execution.inputs import InputTables
from planppl.inference.methods.adaptive.controller import run_adaptive_inference
from planppl.inference.methods.nested.extraction import MAX_SAMPLE_ROWS, extract_posterior
from planppl.inference.options import InferenceOptions
from planppl.inference.problem import InferenceProblem
from planppl.inference.result import InferenceResult
from planppl.tracer.core.detached_values import (
    MAX_NESTED_INFERENCE_DEPTH,
    NestedResult,
    NestingTooDeep,
    describe_nested_failure,
    limit_nesting_depth,
)
from planppl.tracer.core.value_shapes import CellShape, ValueShape, find_shapes
from planppl.tracer.interpreter.nested_inference import ZERO_EVIDENCE_MESSAGE, make_nested_settings

# Distinct calls, beyond which a new one is not expected to recur, so its step is not cached.
MAX_REUSABLE_CALLS = 256
# ESS of a pilot run, as a fraction of its particles, from which a larger filter needs no other strategy.
MIN_FILTER_ESS_FRACTION = 0.05
# Work of that larger filter, in the units of `cost_model`. The default run bounds the work of a slower model.
MAX_FILTER_WORK = 2e9


def infer_nested_call(
    problem: InferenceProblem, inputs: InputTables, options: InferenceOptions, call: ValueShape
) -> NestedResult:
    """Return the result of `call`, which the model of `problem` makes in a run on `inputs`.

    Every pass of that run gets the same result, so that its passes have one target distribution.
    """
    is_cacheable = not (inputs.main_source.is_stream and _refers_to_stream_rows(inputs, call))
    if call in inputs.nested_results:
        return inputs.nested_results[call]
    settings = make_nested_settings(problem.settings)._replace(nested_call=call)
    nested_problem = problem._replace(settings=settings, arguments={}, automatic_sites=frozenset())
    nested_options = InferenceOptions(seed=options.seed, threads=options.threads, executor=options.executor)
    outer_step_caches, inputs.step_caches = inputs.step_caches, {}
    try:
        with limit_nesting_depth(inputs.active_nested_calls, call):
            result = _run_nested_model(PassRunner(nested_problem, inputs, nested_options))
    except NestingTooDeep:
        message = (
            f"`infer` is limited to {MAX_NESTED_INFERENCE_DEPTH} levels: check that this recursion terminates"
        )
        return NestedResult((), error_message=message, error_code="too-deep")
    except Error as error:
        diagnostic = error.diagnostics[0]
        if diagnostic.code == "zero-weight":
            result = NestedResult((), error_message=ZERO_EVIDENCE_MESSAGE)
        else:
            result = describe_nested_failure(diagnostic.code, diagnostic.message, diagnostic.span)
    finally:
        inputs.step_caches = outer_step_caches
    if is_cacheable:
        inputs.nested_results[call] = result
    return result._replace(is_reusable=is_cacheable and len(inputs.nested_results) <= MAX_REUSABLE_CALLS)


def _refers_to_stream_rows(inputs: InputTables, call: ValueShape) -> bool:
    """Return whether `call` holds a cell that is not a root. A stream reuses the indices of those."""
    root_indices = set(inputs.get_table("roots").tolist())
    return any(
        getattr(cell.cell_index, "value", None) not in root_indices for cell in find_shapes(call, CellShape)
    )


def _run_nested_model(runner: PassRunner) -> NestedResult:
    """Return the posterior of the model of `runner`: exact if possible, and otherwise a large sample."""
    result = _run_passes(runner)
    posterior, is_exact = extract_posterior(result)
    record = result.execution_record
    warnings = [*record.find_violations(), *result.warnings]
    return NestedResult((posterior,), None if is_exact else frozenset(record.sampled_sites), tuple(warnings))


def _run_passes(runner: PassRunner) -> InferenceResult:
    if exact_pass := runner.try_exact_pass(may_enumerate=True):
        return runner.build_result(exact_pass)
    pilot = runner.run_pilot(is_adaptive=True)
    pilot_pass = pilot.particle_filter
    if (
        pilot_pass.min_ess >= MIN_FILTER_ESS_FRACTION * pilot_pass.particle_count
        and pilot.work_per_particle * MAX_SAMPLE_ROWS <= MAX_FILTER_WORK
        and pilot.estimate_particle_capacity() >= MAX_SAMPLE_ROWS
    ):
        return runner.build_result(runner.run_filter(MAX_SAMPLE_ROWS), pilot)
    return run_adaptive_inference(runner)
