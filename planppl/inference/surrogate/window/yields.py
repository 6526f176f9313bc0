"""Checks the surrogates of a window's yields, corrects those that need it, and builds their summary trees."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from planppl.inference.reporting.marginals import SubpopulationOutput, compute_mixture_moments
from planppl.inference.reporting.output_buffer import OutputBuffer
from planppl.inference.reporting.trees import SummaryTree
from planppl.inference.surrogate.fitting.programs import YIELD_TABLE
from planppl.inference.surrogate.model.recording import PARAMETER_TABLE, list_output_values
from planppl.inference.surrogate.model.stages import INPUT_TABLE, Stage
from planppl.inference.surrogate.window.mixtures import DRAW_COUNTS, RowMixture, StateDraws
from planppl.ir.dataflow import IrNode, IrValue
from planppl.ir.numpy_evaluator import EvaluationContext, EvaluationSchedule, broadcast
from planppl.ir.prng import FloatArray, mix_bits
from planppl.ir.rewriting import replace_nodes
from planppl.runtime.particle_batch import compute_relative_weights
from planppl.runtime.scan import read_field

# The weights of a few paths for each yield show whether its surrogate needs correction.
CHECK_DRAW_COUNT = 4
HEAVY_TAILED_CHECK_DRAW_COUNT = 16  # since rare paths have much of the weight
# The rows of a linear model that are checked. Older ones have matched their moments, and add only noise.
LINEAR_CHECKED_ROWS = 12
# Mean squared log weight above which a row is corrected. It bounds the squared error of a mean, in sd.
MAX_LINEAR_MISFIT = 0.06  # higher, since expectation propagation matches moments and a mode does not
MAX_NONLINEAR_MISFIT = 0.03
MIN_RELEVANT_WEIGHT = 0.005  # of a second mode, relative to the first, from which the mixture is sampled


class Correction(NamedTuple):
    """Records that the yields of a row were estimated from weighted draws."""

    row: int  # among all the rows of the window
    ess: float


class YieldReporter:
    """Appends the tree of each yield to `trees`. It uses `output_buffer` for the yields that it samples."""

    def __init__(self, output_buffer: OutputBuffer) -> None:
        self.output_buffer = output_buffer
        self.trees: list[SummaryTree] = []
        self.corrections: list[Correction] = []
        self.last_mixture: RowMixture | None = None  # of the latest yield
        self.last_ess = math.inf  # of that yield: measured if it was corrected, and else predicted
        self._summarizer = output_buffer.make_summarizer()
        self._schedules: dict[tuple[Stage, int], EvaluationSchedule] = {}

    def report_yields(self, mixtures: Sequence[RowMixture], check_key: int) -> None:
        """Check the rows of `mixtures`, which share a batch, and report any yields of theirs."""
        batch = mixtures[0].batch
        catalog, needs_draws = batch.catalog, bool(self.output_buffer.step_cache.options.quantiles)
        is_best = np.zeros(batch.lane_count, bool)
        is_best[[mixture.lanes[0] for mixture in mixtures]] = True
        draw_count = HEAVY_TAILED_CHECK_DRAW_COUNT if catalog.has_heavy_tails else CHECK_DRAW_COUNT
        row_count = LINEAR_CHECKED_ROWS if catalog.is_linear else math.inf
        log_weights = batch.sample_paths(is_best, draw_count, check_key, True, row_count)[0]
        misfits = np.square(log_weights).mean(axis=0).tolist()
        max_misfit = MAX_LINEAR_MISFIT if catalog.is_linear else MAX_NONLINEAR_MISFIT
        for mixture in mixtures:
            stage_index, misfit = batch.series.stage_indices[mixture.row], misfits[mixture.lanes[0]]
            moments = None
            if catalog.has_smooth_yields[stage_index] and misfit <= max_misfit:
                moments = _mix_yield_moments(mixture)
                self.last_ess = DRAW_COUNTS[0] * math.exp(-misfit)
            if moments is None or needs_draws or any(item.needs_subgraph for item in mixture.stage.yields):
                draws = mixture.sample_states()
                if moments is None:
                    self.last_ess = draws.ess
                    self.corrections.append(Correction(mixture.first_row + mixture.row - 1, self.last_ess))
                self.report_draws(mixture, draws, moments)
            else:
                values = moments.tolist()
                for layout, pairs in ((item.layout, item.moments) for item in mixture.stage.yields):
                    self.trees.append(self._summarizer.build_tree(layout, values))
                    del values[: 2 * len(pairs or ())]
            if mixture.stage.yields:
                self.last_mixture = mixture

    def report_draws(self, mixture: RowMixture, draws: StateDraws, moments: FloatArray | None = None) -> None:
        """Report the yields at the row of `mixture`, from its `draws`. Any `moments` replace theirs."""
        for output in self.evaluate_outputs(mixture, draws, moments):
            self.output_buffer.append_output([output])
        self.trees += self.output_buffer.take_yields()

    def evaluate_outputs(
        self, mixture: RowMixture, draws: StateDraws, moments: FloatArray | None = None
    ) -> list[SubpopulationOutput]:
        """Return the yields at the row of `mixture`, from its `draws`. Any `moments` replace theirs."""
        weights, _ = compute_relative_weights(draws.log_weights)
        weights /= weights.sum()
        inputs, lookup_table = (
            mixture.batch.series.inputs[mixture.row],
            self.output_buffer.step_cache.runtime.lookup_table,
        )
        parameter_count = mixture.batch.tables[PARAMETER_TABLE].shape[1]
        outputs = []
        for index, output in enumerate(mixture.stage.yields):
            context = EvaluationContext(
                len(weights),
                (),
                list(draws.variables),
                lambda name: inputs if name == INPUT_TABLE else lookup_table(name),
                mix_bits(mixture.draw_key),
            )
            values = self._get_schedule(mixture.stage, index, parameter_count).evaluate_outputs(context)
            arrays = [broadcast(value, len(weights)).astype(float) for value in values]
            moment_count = 2 * len(output.moments or ())
            output_moments: FloatArray | None = None
            if moments is not None:
                output_moments, moments = moments[:moment_count], moments[moment_count:]
            elif output.moments is not None:
                pairs = zip(arrays[:moment_count:2], arrays[1:moment_count:2], strict=True)
                output_moments = np.array([*compute_mixture_moments(weights, *pair) for pair in pairs])
            exports = arrays[moment_count:] if output.subgraph else None
            outputs.append(SubpopulationOutput(output, 0.0, output_moments, exports, weights))
        return outputs

    def _get_schedule(self, stage: Stage, index: int, parameter_count: int) -> EvaluationSchedule:
        """Return the schedule of the values of yield `index`. Its last slots are noises and parameters."""
        if (stage, index) not in self._schedules:
            parameters = (
                read_field(stage.builder, PARAMETER_TABLE, field) for field in range(parameter_count)
            )
            slots: dict[IrNode, IrValue] = {
                node: stage.builder.read_slot(slot, False)
                for slot, node in enumerate([*stage.noises, *parameters], len(stage.source_kinds))
            }
            values = replace_nodes(list_output_values(stage.yields[index]), slots)
            self._schedules[stage, index] = EvaluationSchedule(values)
        return self._schedules[stage, index]


def _mix_yield_moments(mixture: RowMixture) -> FloatArray | None:
    """Return the means and variances of the yields, interleaved, or None if several modes are relevant."""
    table = mixture.batch.tables[YIELD_TABLE]
    if len(mixture.lanes) == 1:
        return table[mixture.row, :, mixture.lanes[0]]
    weights, _ = compute_relative_weights(mixture.log_masses[mixture.lanes])
    if weights[1] >= MIN_RELEVANT_WEIGHT:
        return None
    moments = table[mixture.row, :, mixture.lanes].T
    pairs = zip(moments[::2], moments[1::2], strict=False)
    return np.array([*compute_mixture_moments(weights, *pair) for pair in pairs])
