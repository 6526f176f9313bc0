"""Checks soundness on one random program: no run samples a variable that the checker proves symbolic."""

from typing import NamedTuple
from unittest import mock

import planppl
from planppl.inference.execution.inputs import InputTables, MainDataSource
from planppl.inference.methods.nested import extraction, runner
from planppl.inference.options import InferenceOptions
from planppl.inference.problem import InferenceProblem
from planppl.inference.smc.particle_filter import ParticleFilter
from tests.properties.programs import generate_annotated_program, generate_rows

ENGINES = ("ssi", "ssi", "ds", "bp")
ROW_COUNTS = (3, 5, 12)
PARTICLE_COUNT = 8
NESTED_ROW_COUNT = 1000  # of a nested posterior that is a sample; its accuracy does not matter here
INFERENCE_FAILURE_STATUS = 3


class TrialResult(NamedTuple):
    """The checker's verdict on one program, compared with one run of that program."""

    source: str
    engine: str
    has_symbolic_annotation: bool
    is_accepted: bool
    is_unsatisfiable: bool  # The rejection is `unsatisfiable-plan`, not `cannot-prove`.
    is_violated: bool  # The run sampled a variable that is annotated `symbolic`.
    unsound_variables: set[str]  # Proved symbolic by the checker, but sampled by the run.


def run_trial(seed):
    """Check and run the program, engine and data that `seed` selects, and return a `TrialResult`."""
    source = generate_annotated_program(seed)
    engine = ENGINES[seed % len(ENGINES)]
    model = planppl.loads(source)
    verdict = model._loaded.create_verdict(None, engine, None)
    analysis = verdict.analysis
    assert not analysis.always_fails, f"{source}\n{analysis.runtime_checks}"
    annotated_variables = {verdict.variables.get_name(site) for site in analysis.symbolic_sites}
    # If one annotation fails, the results for the other variables hold only after that one is fixed.
    proved_variables = {
        name
        for name, encoding in verdict.get_inferred_plan().items()
        if encoding == "symbolic" and analysis.is_plan_proved
    }
    rows = generate_rows(seed, ROW_COUNTS[seed % len(ROW_COUNTS)])
    sampled_variables = find_sampled_variables(verdict, rows, seed)
    return TrialResult(
        source=source,
        engine=engine,
        has_symbolic_annotation=bool(annotated_variables),
        is_accepted=analysis.is_plan_proved,
        is_unsatisfiable=any(
            violation.is_certain for violations in analysis.violations.values() for violation in violations
        ),
        is_violated=bool(annotated_variables & sampled_variables),
        unsound_variables=proved_variables & sampled_variables,
    )


def find_sampled_variables(verdict, rows, seed):
    """Return the names of the variables that a run on `rows` samples, or an empty set if inference fails.

    The run is that of `Model.run`, but reuses `verdict` instead of running the checker again.
    """
    inputs = InputTables(verdict.variables.bytecode.program, MainDataSource(None, rows))
    problem = InferenceProblem(
        verdict.variables,
        verdict.verified_settings,
        {0: ("data", None)},
        infer_nested=runner.infer_nested_call,
    )
    options = InferenceOptions(particles=PARTICLE_COUNT, seed=seed, executor="arrays")
    try:
        particle_filter = ParticleFilter(problem, inputs, options)
        with (
            mock.patch.object(runner, "MAX_SAMPLE_ROWS", NESTED_ROW_COUNT),
            mock.patch.object(extraction, "MAX_SAMPLE_ROWS", NESTED_ROW_COUNT),
        ):
            particle_filter.run()
    except planppl.Error as error:
        if error.exit_status != INFERENCE_FAILURE_STATUS:
            raise
        return set()
    inferred_plan = particle_filter.execution_record.inferred_plan
    return {name for name, encoding in inferred_plan.items() if encoding != "symbolic"}
