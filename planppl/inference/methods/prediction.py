"""Predicts each observation from the earlier ones, in a run of its own.

The posterior given all the rows does not cover those given the early ones. So this run treats a prediction
as the default run treats a yield, and leaves the method and the result of the main run unchanged.
"""

import math
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from planppl.diagnostics import Diagnostic
from planppl.inference.budget.pass_runner import PassRunner
from planppl.inference.density.errors import UnsupportedDensityError
from planppl.inference.execution.inputs import InputTables
from planppl.inference.methods.adaptive.controller import run_adaptive_inference
from planppl.inference.options import METHODS_WITH_SAMPLES, InferenceOptions
from planppl.inference.problem import InferenceProblem
from planppl.inference.reporting.predictions import Predictions, sum_log_likelihoods
from planppl.inference.result import InferenceResult
from planppl.inference.smc.particle_filter import ParticleFilter
lazy from planppl.inference.density.prefixes import PrefixDensity
lazy from planppl.inference.methods.gradient_prediction import GradientPredictor

# Nats by which a log-likelihood may change so that all add up to the log evidence. A larger change is no
# longer Monte Carlo noise, but a sign that one of the two runs has missed part of the posterior.
MAX_LOG_LIKELIHOOD_ADJUSTMENT = 0.25
MIN_HAMILTONIAN_DIMENSIONS = 12  # with fewer, one importance sample covers the posteriors of all the prefixes
WARNING_PREFIX = "in the predictions, "


class PredictionResult(NamedTuple):
    """Holds `predictions`, and the `warnings` of the run that made them."""

    predictions: Predictions
    warnings: list[Diagnostic]


class _SequentialRun(NamedTuple):
    predictions: Predictions
    warnings: list[Diagnostic]
    is_additive: bool  # whether the log-likelihoods are estimates whose sum estimates the log evidence


def run_predictions(
    problem: InferenceProblem,
    inputs: InputTables,
    options: InferenceOptions,
    log_evidence: float | None = None,
    detail: Literal["summaries", "fans", "mixtures"] = "summaries",
    is_hamiltonian: bool = False,
) -> PredictionResult:
    """Return the predictions of `problem` on `inputs`, with the quantiles of `options`.

    A method that conditions on all the rows at once is replaced by the default run. Any `log_evidence` is
    the main run's, to which the log-likelihoods then add up. `is_hamiltonian` is whether that run used `hmc`.
    """
    problem = problem._replace(settings=problem.settings._replace(predictions=detail, omits_outputs=True))
    options = replace(options.with_statistics(None), quantiles=options.quantiles)
    if options.method in (*METHODS_WITH_SAMPLES, "laplace"):
        options = replace(options, method=None, particles=None, samples=None)
    is_default = options.method is None and options.particles is None
    sequence = _try_hamiltonian_run(problem, inputs, options) if is_default and is_hamiltonian else None
    if sequence is None:
        sequence = _run_filters(problem, inputs, options)
        if is_default and not is_hamiltonian and any(item.code == "unsteady" for item in sequence.warnings):
            alternative = _try_hamiltonian_run(problem, inputs, options)
            sequence = alternative if alternative and not alternative.warnings else sequence
    predictions, warnings, is_additive = sequence
    warnings = [warning._replace(message=WARNING_PREFIX + warning.message) for warning in warnings]
    if log_evidence is None or not is_additive:
        return PredictionResult(predictions, warnings)
    predictions, mismatch_warnings = match_log_evidence(predictions, log_evidence)
    return PredictionResult(predictions, warnings + mismatch_warnings)


def _run_filters(problem: InferenceProblem, inputs: InputTables, options: InferenceOptions) -> _SequentialRun:
    if options.method is None and options.particles is None:
        result = run_adaptive_inference(PassRunner(problem, inputs, options))
    else:
        particle_filter = ParticleFilter(problem, inputs, options)
        particle_filter.run()
        result = InferenceResult.from_filter(particle_filter)
    is_additive = not result.is_exact and result.output_pass.output_buffer.predictions.is_additive
    return _SequentialRun(result.output_pass.predictions, list(result.warnings), is_additive)


def _try_hamiltonian_run(
    problem: InferenceProblem, inputs: InputTables, options: InferenceOptions
) -> _SequentialRun | None:
    """Return the predictions of Hamiltonian chains, or None unless the model has many static parameters."""
    try:
        density = PrefixDensity(problem, inputs, options)
        if density.dimension_count < MIN_HAMILTONIAN_DIMENSIONS or density.has_latent_states:
            return None
        predictor = GradientPredictor(density, np.random.default_rng(options.seed))
        return _SequentialRun(*predictor.run(), predictor.is_additive)
    except UnsupportedDensityError:
        return None


def match_log_evidence(predictions: Predictions, log_evidence: float) -> PredictionResult:
    """Return `predictions` with log-likelihoods that add up to `log_evidence`, or else with a warning.

    The two differ by Monte Carlo error. Least squares gives each entry a weight by its own error's variance.
    """
    difference = log_evidence - sum_log_likelihoods(predictions)
    variances = [series.log_likelihood_variance for series in predictions.values()]
    total_variance = math.fsum(map(np.sum, variances))
    if not total_variance > 0:
        return PredictionResult(predictions, [])
    factor = difference / total_variance
    if not abs(factor) * max(map(np.max, variances)) <= MAX_LOG_LIKELIHOOD_ADJUSTMENT:
        message = (
            f"{WARNING_PREFIX}the sum of the log-likelihoods differs from the log evidence by "
            f"{abs(difference):.2g}, so one has a large Monte Carlo error: compare with another `seed`"
        )
        return PredictionResult(predictions, [Diagnostic("unsteady", message, severity="warning")])
    adjusted = {
        name: series._replace(log_likelihood=series.log_likelihood + factor * series.log_likelihood_variance)
        for name, series in predictions.items()
    }
    return PredictionResult(adjusted, [])
