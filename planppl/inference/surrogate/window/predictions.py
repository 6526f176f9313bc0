"""Predicts the observations of a stage from weighted draws of the state before it.

Those draws rarely come near a surprising reading. So the log-likelihood of a row is the increase of the
evidence, which draws that are guided by that reading estimate.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from planppl.inference.execution.prediction_steps import (
    PriorWeights,
    StepPredictions,
    list_prediction_nodes,
    needs_components,
)
from planppl.inference.execution.weights import compute_ess_from_log_weights
from planppl.inference.reporting.observation_names import NodeArrays, read_array
from planppl.inference.surrogate.model.recording import PARAMETER_TABLE
from planppl.inference.surrogate.model.stages import INPUT_TABLE, Stage
from planppl.inference.surrogate.window.mixtures import DRAW_COUNTS, RowMixture, StateDraws
from planppl.inference.surrogate.window.yields import Correction, YieldReporter
from planppl.ir.dataflow import IrNode, IrValue
from planppl.ir.numpy_evaluator import EvaluationContext, EvaluationSchedule
from planppl.ir.prng import FloatArray, mix_bits
from planppl.ir.rewriting import replace_nodes
from planppl.runtime.particle_batch import compute_relative_weights
from planppl.runtime.scan import read_field

# A row's earlier observations reweight the draws for its later ones. Below this ESS, it gets more draws.
MIN_PREDICTION_ESS = 200
MIN_VARIANCE_ESS = 500  # of the terms of a variance, below which it does too; the sd's error is then 2%
LARGER_DRAW_COUNTS = (8192, 65_536)


class _StageProgram(NamedTuple):
    """Holds the predictions of a stage, and the `schedule` of their nodes."""

    layout: StepPredictions
    schedule: EvaluationSchedule


class _Evaluation(NamedTuple):
    """Holds the `arrays` of a stage's predictions at draws that have `log_weights`."""

    arrays: NodeArrays
    log_weights: FloatArray
    ess: float  # the smallest that any of the predictions has


def make_initial_draws(log_weights: FloatArray) -> StateDraws:
    """Return the state before the first stage, which has no slots."""
    no_fields = np.zeros((0, len(log_weights)))
    return StateDraws(log_weights, no_fields, no_fields)


def _compute_log_mean(log_weights: FloatArray) -> float:
    weights, max_log_weight = compute_relative_weights(log_weights)
    return max_log_weight + float(np.log(weights.mean()))


def _are_draws_enough(layout: StepPredictions, arrays: NodeArrays, is_smallest: bool) -> bool:
    """Return whether a row has no variance that a few draws dominate, and if `is_smallest` has a reading.

    More draws settle the sd of a skewed prediction, and make the bounds of a forecast smooth.
    """
    for prediction in layout.predictions:
        means, variances = (
            read_array(arrays, value) for value in (prediction.fields.mean, prediction.fields.variance)
        )
        moments = variances + np.square(means - means.mean())
        if len(moments) > 1 and moments.sum() ** 2 < MIN_VARIANCE_ESS * (moments @ moments):
            return False
    has_reading = any(read_array(arrays, item.fields.is_present).any() for item in layout.predictions)
    return has_reading or not is_smallest


class PredictionReporter:
    """Appends predictions to the output buffer of `reporter`, and records their ESS in its corrections."""

    def __init__(self, reporter: YieldReporter) -> None:
        self._reporter = reporter
        self._step_cache = reporter.output_buffer.step_cache
        self._programs: dict[Stage, _StageProgram] = {}

    def report_rows(self, previous: RowMixture | None, mixtures: Sequence[RowMixture]) -> None:
        """Report the predictions of the consecutive rows `mixtures`, which follow `previous` if any does."""
        previous_draws = None  # made on demand
        for mixture in mixtures:
            draws = None
            if mixture.stage.predictions:
                draws = mixture.sample_states()
                self.report_row(mixture, _iterate_prior_draws(previous, previous_draws), draws)
            previous, previous_draws = mixture, draws

    def report_row(
        self,
        mixture: RowMixture,
        prior_samples: Iterable[StateDraws],
        draws: StateDraws,
        parameters: Sequence[FloatArray] = (),
    ) -> None:
        """Report the predictions at the row of `mixture`, after which the state has `draws`.

        `prior_samples` are ever larger samples of the state before it. `parameters` has the coordinates of
        the static parameters at each of their draws.
        """
        layout, schedule = self._get_program(mixture.stage, len(parameters))
        for attempt, prior in enumerate(prior_samples):
            arrays, log_weights, ess = self._evaluate_row(mixture, layout, schedule, prior, parameters)
            if ess >= MIN_PREDICTION_ESS and _are_draws_enough(layout, arrays, is_smallest=not attempt):
                break
        if not parameters:  # the ESS of those is monitored by the caller
            self._reporter.corrections.append(Correction(mixture.first_row + mixture.row - 1, ess))
        weights = PriorWeights(*compute_relative_weights(log_weights))
        count = len(log_weights)
        entries = self._reporter.output_buffer.predictions.add_particles(
            layout, arrays, weights, count, count
        )
        observed_entries = [entry for entry in entries if entry.log_likelihood_variance >= 0]
        if observed_entries and not mixture.stage.has_other_weights:
            last = layout.predictions[-1].fields
            increments = read_array(arrays, last.log_prior_weight) + read_array(arrays, last.log_likelihood)
            log_evidence = _compute_log_mean(np.fmax(log_weights + increments, -math.inf))
            if math.isfinite(error := _compute_log_mean(draws.log_weights) - log_evidence):
                worst_entry = max(observed_entries, key=lambda entry: entry.log_likelihood_variance)
                worst_entry.correct_log_likelihood(error, 1.0 / draws.ess)

    def _evaluate_row(
        self,
        mixture: RowMixture,
        layout: StepPredictions,
        schedule: EvaluationSchedule,
        prior: StateDraws,
        parameters: Sequence[FloatArray],
    ) -> _Evaluation:
        inputs, lookup_table = mixture.batch.series.inputs[mixture.row], self._step_cache.runtime.lookup_table
        context = EvaluationContext(
            len(prior.log_weights),
            (),
            [*prior.next_state[: len(mixture.stage.source_kinds)], *parameters],
            lambda name: inputs if name == INPUT_TABLE else lookup_table(name),
            mix_bits(mixture.draw_key + 1),
        )
        values = (np.array(value, float, ndmin=1) for value in schedule.evaluate_outputs(context))
        arrays = dict(zip(layout.nodes, values, strict=True))
        increments = read_array(arrays, layout.predictions[-1].fields.log_prior_weight)
        ess = compute_ess_from_log_weights(np.fmax(prior.log_weights + increments, -math.inf))
        return _Evaluation(arrays, prior.log_weights, ess)

    def _get_program(self, stage: Stage, parameter_count: int) -> _StageProgram:
        """Return the program of `stage`. It reads the parameters from the slots after those of the state."""
        if stage not in self._programs:
            with_components = needs_components(stage.predictions, self._step_cache.keeps_distributions)
            nodes = list_prediction_nodes(stage.predictions, with_components)
            slots: dict[IrNode, IrValue] = {
                read_field(stage.builder, PARAMETER_TABLE, field): stage.builder.read_slot(slot, False)
                for field, slot in enumerate(
                    range(len(stage.source_kinds), len(stage.source_kinds) + parameter_count)
                )
            }
            layout = StepPredictions(stage.predictions, nodes, False, with_components)
            self._programs[stage] = _StageProgram(layout, EvaluationSchedule(replace_nodes(nodes, slots)))
        return self._programs[stage]


def _iterate_prior_draws(previous: RowMixture | None, draws: StateDraws | None) -> Iterable[StateDraws]:
    """Yield ever larger samples of the state after `previous`, starting with `draws` if there are any."""
    if previous is None:
        yield from (make_initial_draws(np.zeros(count)) for count in (DRAW_COUNTS[0], *LARGER_DRAW_COUNTS))
        return
    yield draws or previous.sample_states()
    for count in LARGER_DRAW_COUNTS:
        yield previous.sample_states([count])
