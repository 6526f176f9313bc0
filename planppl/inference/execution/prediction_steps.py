"""Adds the predictions of a traced step to the step that the runtime executes.

Predictions that all particles share are logged as moments, so the step stays in native code. Others are
exported at a pause, and mixed under the weights from before the step.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, override

from planppl.ir.dataflow import INF, IrNode, as_float, is_uniform, not_, or_, select
from planppl.ir.prng import FloatArray
from planppl.ir.step import Step
from planppl.runtime.particle_batch import ParticleBatch, compute_relative_weights
from planppl.symbolic.expressions import Scalar
from planppl.tracer.core.prediction_records import Prediction
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.values import Value
from planppl.tracer.interpreter.dispatch import Interpreter


class SilentInterpreter(Interpreter):
    """Reports no yield, and None as the result, so that no history is smoothed."""

    @override
    def record_yield(self, mask: Scalar, value: Value) -> None:
        pass

    @override
    def record_result(self) -> None:
        self.state.result = None
        super().record_result()


class StepPredictions(NamedTuple):
    """Holds the `predictions` of a step, and the `nodes` that end its moments or else its exports."""

    predictions: Sequence[Prediction]
    nodes: Sequence[IrNode]
    is_logged: bool
    with_components: bool  # whether `nodes` include those of the predictions' components


class PriorWeights(NamedTuple):
    """Holds the weights with which particles enter a step: `relative` times exp(`log_scale`)."""

    relative: FloatArray | None  # None if they are all equal
    log_scale: float


def needs_components(predictions: Sequence[Prediction], keeps_distributions: bool) -> bool:
    """Return whether a run needs the components of `predictions`, beside the statistics that they trace."""
    return keeps_distributions or any(prediction.needs_pit for prediction in predictions)


def list_prediction_nodes(predictions: Sequence[Prediction], with_components: bool) -> list[IrNode]:
    """Return the distinct nodes among the values of `predictions`."""
    values = (*prediction.iterate_values(with_components) for prediction in predictions)
    return list(dict.fromkeys(value for value in values if isinstance(value, IrNode)))


def build_variants(
    step: Step, trace: Trace, is_divergent: bool, keeps_distributions: bool, may_skip: bool
) -> list[tuple[Step, StepPredictions | None]]:
    """Return `step` with the predictions of its `trace` and any layout of those, and if `may_skip` without.

    The table `skip` then selects the variant. `is_divergent` is whether other subpopulations may exist.
    `keeps_distributions` is whether the run needs quantiles or whole distributions.
    """
    full_step, layout = _add_predictions(step, trace, is_divergent, keeps_distributions)
    if not may_skip or full_step is step:
        return [(full_step, layout)]
    is_skipped = trace.builder.load_entry("skip", 0.0) > 0.0
    return [
        (replace(full_step, guards=(*step.guards, not_(is_skipped))), layout),
        (replace(step, guards=(*step.guards, is_skipped)), None),
    ]


def _add_predictions(
    step: Step, trace: Trace, is_divergent: bool, keeps_distributions: bool
) -> tuple[Step, StepPredictions | None]:
    recorder = trace.prediction_recorder
    assert recorder is not None
    # A replay gives weight zero to a particle that fails a check, whose numbers are then arbitrary.
    has_failed = or_(*(check.condition for check in trace.runtime_checks if not is_uniform(check.condition)))
    predictions = []
    for prediction in recorder.predictions:
        fields = prediction.fields
        fields = fields._replace(log_prior_weight=select(has_failed, -INF, fields.log_prior_weight))
        predictions.append(prediction._replace(fields=fields))
    with_components = needs_components(predictions, keeps_distributions)
    nodes = list_prediction_nodes(predictions, with_components)
    is_logged = not is_divergent and all(map(is_uniform, nodes))
    layout = StepPredictions(predictions, nodes, is_logged, with_components)
    if predictions and is_logged:
        moments = [(as_float(node), 0.0) for node in nodes] or [(0.0, 0.0)]  # an empty step is not logged
        step = replace(step, moments=(*step.moments, *moments))
    elif predictions:
        step = replace(step, exports=(*step.exports, *map(as_float, nodes)), should_pause=True)
    # `read_prior_weights` holds only until the next step that changes the weights or allows resampling.
    if not is_uniform(step.log_weight) or (step.is_checkpoint and step.varying_slots):
        step = replace(step, should_pause=True)
    return step, layout if predictions else None


def read_prior_weights(batch: ParticleBatch, resample_threshold: float) -> PriorWeights:
    """Return the weights with which `batch` enters its next step, after any resampling that is due."""
    if batch.particle_count == 1:
        return PriorWeights(None, batch.log_evidence)
    weights, max_log_weight = compute_relative_weights(batch.get_row_views()[0])
    log_scale = batch.shared_log_weight + max_log_weight
    if batch.is_resample_due and resample_threshold:
        total = float(weights.sum())
        if total * total < resample_threshold * batch.particle_count * float(weights @ weights):
            return PriorWeights(None, log_scale + math.log(total / batch.particle_count))
    return PriorWeights(weights, log_scale)
