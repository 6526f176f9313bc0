"""Lists the values that a model observes, by a pass with one particle that computes no weight."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import override

from planppl.diagnostics import Error
from planppl.inference.execution.inputs import InputTables
from planppl.inference.execution.step_cache import StepCache
from planppl.inference.options import InferenceOptions
from planppl.inference.problem import InferenceProblem
from planppl.inference.reporting.predictions import Predictions
from planppl.inference.smc.particle_filter import ParticleFilter
from planppl.ir.dataflow import is_uniform
from planppl.ir.step import Step
from planppl.runtime.particle_batch import ParticleBatch
from planppl.tracer.core.state_shapes import StateShape
from planppl.tracer.core.transitions import Transition


class _UnweightedStepCache(StepCache):
    """Drops all that depends on the samples from the predictions, so that native code logs the rest."""

    @override
    def _trace_transition(self, batch: ParticleBatch) -> Transition:
        transition = super()._trace_transition(batch)
        trace = transition.trace
        if transition.boundary_kind != "failed" and (recorder := trace.prediction_recorder):
            trace.weight_updates = []
            trace.runtime_checks = [check for check in trace.runtime_checks if is_uniform(check.condition)]
            recorder.predictions = [
                prediction._replace(
                    fields=prediction.fields._replace(
                        log_prior_weight=0.0,
                        mean=math.nan,
                        variance=math.nan,
                        pit=math.nan,
                        log_likelihood=0.0,
                    ),
                    components=(),
                )
                for prediction in recorder.predictions
            ]
        return transition

    @override
    def _transform_step(self, step: Step, transition: Transition) -> Step:
        """Remove the pause that keeps track of the weights before each prediction."""
        shape = transition.target_shape
        is_plain = isinstance(shape, StateShape) and not (shape.is_divergent or step.exports)
        if is_plain and transition.boundary_kind in ("cut", "checkpoint"):
            return replace(step, should_pause=False)
        return step


class _UnweightedPass(ParticleFilter):
    @override
    def _get_step_cache(self, problem: InferenceProblem, options: InferenceOptions) -> StepCache:
        return _UnweightedStepCache.get_or_create(problem, self.inputs, options)


def list_observed_values(problem: InferenceProblem, inputs: InputTables, seed: int) -> Predictions:
    """Return predictions of `problem` on `inputs` that have only their `rows` and their `observed` values."""
    settings = problem.settings._replace(predictions="summaries", omits_outputs=True)
    with suppress(Error):  # sampling is quick to trace, but a noiseless observation needs a symbolic mean
        return _run_pass(problem._replace(settings=settings._replace(plan={}, engine="none")), inputs, seed)
    return _run_pass(problem._replace(settings=settings), inputs, seed)


def _run_pass(problem: InferenceProblem, inputs: InputTables, seed: int) -> Predictions:
    options = InferenceOptions(particles=1, method="importance", seed=seed, threads=1)
    unweighted_pass = _UnweightedPass(problem, inputs, options)
    unweighted_pass.run()
    return unweighted_pass.predictions
