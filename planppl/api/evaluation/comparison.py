"""Compares models by their evidence on the same observations."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypedDict

import numpy as np

from planppl.api.call_options import CallOptions
from planppl.api.data_source import create_inputs
from planppl.api.evaluation.observations import find_observations
from planppl.api.loaded_program import LoadedProgram
from planppl.api.preparation import PreparedRun, prepare_run
from planppl.api.results.posterior import summarize_warning
from planppl.api.results.types import ResultTree, RunSummary, WarningSummary
from planppl.diagnostics import Diagnostic, make_error
from planppl.inference.execution.inputs import InputTables
from planppl.inference.methods.dispatch import run_inference
from planppl.inference.options import InferenceOptions
from planppl.inference.result import InferenceResult
from planppl.ir.prng import FloatArray, derive_draw_key

REPLICATE_COUNT = 5  # independent runs whose spread gives the error, where no formula does
VALUE_TOLERANCE = 1e-12  # relative; two spellings of one transform may round differently


class ModelEvidence(TypedDict):
    """The log evidence of one model, its Monte Carlo standard error, and its posterior probability."""

    file: str
    log_evidence: float
    error: float
    probability: float


class Comparison:
    """The result of `compare`. It has these attributes:

    models        best first, each a dict of `file`, `log_evidence`, its Monte Carlo standard `error`, and
                  the model's `probability` under equal priors
    seed          the random seed, which reproduces the comparison
    diagnostics   the warnings, each with a `code`, a `message` and a `span`
    """

    def __init__(self, models: list[ModelEvidence], seed: int, diagnostics: Sequence[Diagnostic]) -> None:
        self.models = models
        self.seed = seed
        self.diagnostics = tuple(diagnostics)

    def __repr__(self) -> str:
        return f"<planppl.Comparison models={self.models}>"

    def __getitem__(self, key: str) -> ResultTree:
        """Return the item `key` of `to_dict()`."""
        return self.to_dict()[key]

    @property
    def warnings(self) -> list[WarningSummary]:
        """The `code` and the `message` of each warning."""
        return list(map(summarize_warning, self.diagnostics))

    def to_dict(self) -> RunSummary:
        """Return the object that `planppl compare --format json` prints."""
        return {"models": self.models, "seed": self.seed, "warnings": self.warnings}


class _Candidate(NamedTuple):
    """A model that is ready to run, and the values that it observes."""

    file: str
    prepared: PreparedRun
    inputs: InputTables
    observed_names: list[str]
    observed_values: FloatArray  # sorted, since the order does not change the evidence

    def describe_observations(self) -> str:
        """Return the phrase for the observed values in a message."""
        names = ", ".join(f"`{name}`" for name in self.observed_names[:3]) or "nothing"
        return f"{self.file} observes {len(self.observed_values):,} values of {names}"


def compare_programs(
    programs: Sequence[tuple[str, LoadedProgram]], data: object, call: CallOptions
) -> Comparison:
    """Rank `programs`, each with its name, by their evidence on `data` or else on their own data."""
    inference_options = replace(call.inference_options, progress=None)
    name_counts = Counter(name for name, _ in programs)
    candidates = [
        _prepare_candidate(name if name_counts[name] == 1 else f"{name} [{index}]", loaded, data, call)
        for index, (name, loaded) in enumerate(programs)
    ]
    for candidate in candidates[1:]:
        _require_same_observations(candidates[0], candidate)

    estimates, diagnostics = [], []
    for index, candidate in enumerate(candidates):
        log_evidence, error, warnings = _estimate_evidence(candidate, inference_options)
        estimates.append((log_evidence, error, candidate.file))
        diagnostics += [item._replace(message=f"{candidate.file}: {item.message}") for item in warnings]
        if call.inference_options.progress:
            call.inference_options.progress((index + 1) / len(candidates))
    estimates.sort(key=lambda estimate: -estimate[0])
    log_total = float(np.logaddexp.reduce([log_evidence for log_evidence, _, _ in estimates]))
    ranking = [
        ModelEvidence(file=file, log_evidence=value, error=error, probability=math.exp(value - log_total))
        for value, error, file in estimates
    ]
    return Comparison(ranking, inference_options.seed, diagnostics)


def _prepare_candidate(file: str, loaded: LoadedProgram, data: object, call: CallOptions) -> _Candidate:
    prepared = prepare_run(loaded, call.explicit_options, has_data=data is not None)
    inputs = create_inputs(loaded, data, call)
    observations = find_observations(prepared.problem, inputs, call.inference_options)
    values = np.concatenate([np.zeros(0), *(series.observed for series in observations.values())])
    return _Candidate(file, prepared, inputs, list(observations), np.sort(values[~np.isnan(values)]))


def _require_same_observations(first: _Candidate, second: _Candidate) -> None:
    values, other_values = first.observed_values, second.observed_values
    if len(values) == len(other_values) and np.allclose(values, other_values, VALUE_TOLERANCE, 0.0):
        return
    advice = "observe the same rows in both"
    if len(values) == len(other_values):
        advice = (
            "use the same data, and move any transform into the distribution, as `LogNormal` does for `log`"
        )
    message = (
        f"these models observe different values, so their evidence is not comparable: "
        f"{first.describe_observations()}, and {second.describe_observations()}; {advice}"
    )
    raise make_error("different-observations", message)


def _estimate_evidence(
    candidate: _Candidate, options: InferenceOptions
) -> tuple[float, float, list[Diagnostic]]:
    """Return the log evidence of `candidate`, its standard error, and the warnings of its first run."""
    problem = candidate.prepared.problem
    problem = problem._replace(settings=problem.settings._replace(omits_outputs=True))

    def run_with_seed(seed: int) -> tuple[float, InferenceResult]:
        result = run_inference(problem, candidate.inputs, replace(options, seed=seed))
        if result.log_evidence is None:
            message = (
                f"the run of {candidate.file} gave no reliable estimate of its evidence: try `particles`"
            )
            raise make_error("no-evidence", message)
        return result.log_evidence, result

    log_evidence, result = run_with_seed(options.seed)
    warnings = [*candidate.prepared.warnings, *candidate.inputs.summarize_data().warnings, *result.warnings]
    if not result.execution_record.has_draws:
        return log_evidence, 0.0, warnings
    # The relative variance of a mean of independent weights. Resampling only adds to it.
    variance = max(1.0 / result.ess - 1.0 / result.particle_count, 0.0)
    effort = result.details.get("effort")
    if isinstance(effort, dict) and effort["method"] == "laplace" and not result.warnings:
        return log_evidence, math.sqrt(variance), warnings
    seeds = (derive_draw_key(options.seed, index) for index in range(1, REPLICATE_COUNT))
    estimates = np.array([log_evidence, *(run_with_seed(seed)[0] for seed in seeds)])
    variance = max(variance, float(estimates.var(ddof=1)))
    log_mean = float(np.logaddexp.reduce(estimates)) - math.log(REPLICATE_COUNT)
    return log_mean, math.sqrt(variance / REPLICATE_COUNT), warnings
