"""Buffers the outputs of a run in order, as raw moments, until their summary trees are requested.

Each output has a *tag*: `YIELD_TAG`, `RESULT_TAG`, or the id of the history that it is an item of.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planppl.diagnostics import Diagnostic, InferenceError, Span, make_error
from planppl.inference.execution.step_cache import CachedStep, StepCache
from planppl.inference.reporting.covariance import evaluate_covariance
from planppl.inference.reporting.heavy_tails import make_infinite_moment_warning
from planppl.inference.reporting.marginals import (
    MIN_ESTIMATE_SAMPLES,
    MarginalEvaluator,
    MixtureComponent,
    SubpopulationOutput,
)
from planppl.inference.reporting.probabilities import tabulate_leaves
from planppl.inference.reporting.summaries import Summarizer
from planppl.inference.reporting.trees import SummaryTree
from planppl.inference.reporting.weighted_outputs import WeightedOutput
from planppl.ir.prng import FloatArray, derive_draw_key
from planppl.runtime.particle_batch import ParticleBatch, compute_relative_weights
from planppl.tracer.core.output_layouts import JointLayout
from planppl.tracer.core.output_records import MarginalSubgraph, Output
from planppl.tracer.interpreter.outputs import RESULT_TAG, YIELD_TAG
lazy from planppl.inference.reporting.prediction_buffer import PredictionBuffer
lazy from planppl.inference.reporting.predictions import Predictions

MAX_UNBATCHED_STEPS = 16  # up to this many steps, building trees one by one is faster than using arrays
MOMENTS_PER_BATCH = 2**14  # the moments whose trees are built at once, so that they stay in the CPU caches
MIN_STEPS_PER_BATCH = 256  # amortizes the array calls when each step has very many moments

# A run's samples use draw keys from 0 up, estimates from -1 down, and a caller's draws from here down.
_USER_DRAW_KEY_BASE = -(2**40)
_SINGLE_PARTICLE_WEIGHTS = np.ones(1)


class MomentBlock(NamedTuple):
    """The outputs of consecutive steps that ran without a pause."""

    step_indices: NDArray[np.int64]  # into `StepCache.cached_steps`, in the order of execution
    moments: FloatArray  # of those steps, concatenated


class _TaggedTree(NamedTuple):
    """An output whose tree is already built."""

    tag: int
    tree: SummaryTree


class _OutputTrees(NamedTuple):
    """The trees of one output of one step, for all the executions of that step in a batch."""

    sequence_numbers: NDArray[np.intp]  # of each tree, among all the outputs of the batch
    trees: list[SummaryTree]


def _count_moments(output: Output) -> int:
    """Return how many entries `output` has in a flat array of means and variances."""
    return 2 * len(output.moments or ())


class OutputBuffer:
    """The outputs of one pass of `step_cache` that have not been taken yet."""

    def __init__(self, step_cache: StepCache) -> None:
        self.step_cache = step_cache
        self.has_sampled_estimates = False  # whether any reported number was estimated by sampling
        self.min_estimate_draws = MIN_ESTIMATE_SAMPLES  # of any such estimate
        self.last_yield_outputs: Sequence[SubpopulationOutput] = []  # empty unless the last yield paused
        self.weighted_results: list[WeightedOutput] = []  # the returned value, in each subpopulation
        self.warnings: list[Diagnostic] = []  # `infinite-moment`, for the first output that has one
        self.estimate_seed_counter = 0  # a saved state stores it
        self._user_seed_counter = 0
        self._pending_entries: deque[MomentBlock | _TaggedTree] = deque()
        self._trees_by_tag: dict[int, list[SummaryTree]] = {}  # these precede `_pending_entries`
        self._evaluators: dict[MarginalSubgraph, MarginalEvaluator] = {}
        self._summarizer = self.make_summarizer()

    @cached_property
    def predictions(self) -> PredictionBuffer:
        return PredictionBuffer(self.step_cache)

    def take_predictions(self) -> Predictions:
        """Remove and return the buffered predictions, of which there are none unless the settings ask."""
        return self.predictions.take_predictions() if "predictions" in vars(self) else {}

    def make_summarizer(self, histories: dict[int, list[SummaryTree]] | None = None) -> Summarizer:
        """Return a summarizer for this run's data and quantiles. `histories` has items by history id."""
        cache = self.step_cache
        return Summarizer(
            cache.inputs.cells, cache.options.quantiles, histories or {}, cache.settings.reports_probabilities
        )

    def get_evaluator(self, output: Output) -> MarginalEvaluator:
        """Return the cached evaluator of the marginal subgraph of `output`."""
        subgraph = output.subgraph
        assert subgraph is not None
        if subgraph not in self._evaluators:
            self._evaluators[subgraph] = MarginalEvaluator(subgraph, self.step_cache.runtime.lookup_table)
        return self._evaluators[subgraph]

    def generate_estimate_seed(self) -> int:
        """Return a new seed for estimating a marginal, which does not affect the run's random numbers."""
        self.estimate_seed_counter += 1
        return derive_draw_key(self.step_cache.runtime.seed, -self.estimate_seed_counter)

    def generate_user_seed(self) -> int:
        """Return a new seed for a caller's draws, which affects neither the run nor its estimates."""
        self._user_seed_counter += 1
        return derive_draw_key(self.step_cache.runtime.seed, _USER_DRAW_KEY_BASE - self._user_seed_counter)

    # Collecting outputs

    def collect_outputs(
        self, batch: ParticleBatch, paused_step: CachedStep | None
    ) -> list[SubpopulationOutput]:
        """Buffer the moments that the runtime has accumulated while it advanced `batch`.

        If `paused_step` paused for its outputs, return those instead of buffering them; see `append_output`.
        """
        step_indices, moments = self.step_cache.runtime.take_moments()
        if self.step_cache.records_predictions and len(step_indices):
            step_indices, moments = self.predictions.take_logged_steps(step_indices, moments)
        paused_outputs: list[SubpopulationOutput] = []
        if paused_step and paused_step.pauses_for_output:
            start = len(moments) - 2 * len(paused_step.step.moments)
            paused_outputs = list(self.read_paused_outputs(batch, paused_step, moments[start:]))
            step_indices, moments = step_indices[:-1], moments[:start]
        if len(step_indices):
            self._pending_entries.append(MomentBlock(step_indices, moments))
            self.last_yield_outputs = []
        return paused_outputs

    def read_paused_outputs(
        self, batch: ParticleBatch, paused_step: CachedStep, moments: FloatArray
    ) -> Iterator[SubpopulationOutput]:
        """Yield each output of `paused_step`, with its part of `moments` and of the runtime's exports."""
        log_weights = batch.get_row_views()[0]
        if batch.particle_count == 1:
            weights, max_log_weight, weight_sum = _SINGLE_PARTICLE_WEIGHTS, log_weights.item(), 1.0
        else:
            weights, max_log_weight = compute_relative_weights(log_weights)
            weight_sum = float(weights.sum())
            weights /= weight_sum
        log_total_weight = batch.shared_log_weight + max_log_weight + math.log(weight_sum)

        exports = self.step_cache.runtime.exports[len(paused_step.transition.exports) :]
        for output in paused_step.outputs:
            moment_count, export_count = _count_moments(output), len(output.exports)
            output_moments = None if output.moments is None else moments[:moment_count]
            if paused_step.exports_subgraphs and output.subgraph:
                yield SubpopulationOutput(
                    output, log_total_weight, output_moments, exports[:export_count], weights
                )
            else:
                yield SubpopulationOutput(output, log_total_weight, output_moments, None, None)
            moments, exports = moments[moment_count:], exports[export_count:]

    def append_output(self, subpopulations: Sequence[SubpopulationOutput]) -> None:
        """Buffer one output as the mixture of `subpopulations`, all of which have produced it."""
        output = subpopulations[0].output
        max_log_weight = max(subpopulation.log_total_weight for subpopulation in subpopulations)
        if not math.isfinite(max_log_weight):
            message = "the log-weights have overflowed by this point"
            raise InferenceError(Diagnostic("bad-weight", message, self._get_span(output)))
        weighted_outputs = []
        for subpopulation in subpopulations:
            weight = math.exp(subpopulation.log_total_weight - max_log_weight)
            # Evaluate even at weight zero, because that consumes an estimate seed.
            weighted_output = self._evaluate_output(subpopulation, weight)
            if weight > 0:
                weighted_outputs.append(weighted_output)
        if output.tag == RESULT_TAG:
            self.weighted_results = weighted_outputs
        else:
            tree = self._summarizer.build_trees(weighted_outputs)[0]
            self._pending_entries.append(_TaggedTree(output.tag, tree))
        if output.tag == YIELD_TAG:
            self.last_yield_outputs = list(subpopulations)

    def append_trees(self, tag: int, trees: Iterable[SummaryTree]) -> None:
        """Buffer an output under `tag` for each of `trees`, which another pass has built."""
        self._pending_entries.extend(_TaggedTree(tag, tree) for tree in trees)

    def _get_span(self, output: Output) -> Span:
        return self.step_cache.bytecode.spans[max(output.span_index, 0)]

    def _evaluate_output(self, subpopulation: SubpopulationOutput, weight: float) -> WeightedOutput:
        """Return `subpopulation` with `weight`. Evaluate its subgraph if its moments do not suffice."""
        output, moments = subpopulation.output, subpopulation.moments
        are_moments_enough = (
            moments is not None and math.isfinite(moments.sum()) and not output.needs_subgraph
        )
        if subpopulation.exports is None or (are_moments_enough and not self.step_cache.options.quantiles):
            assert moments is not None
            return WeightedOutput(weight, output.layout, moments[None])
        evaluator = self.get_evaluator(output)
        seed = self.generate_estimate_seed()

        @cache
        def sample_leaves() -> list[MixtureComponent]:
            leaves = evaluator.sample_empirical_components(subpopulation, seed)
            self.has_sampled_estimates = True
            if any(np.isnan(leaf.offset).any() for leaf in leaves):
                message = "a reported value is not a number for some values of its random variables"
                raise make_error("run-time-error", message, self._get_span(output))
            return leaves

        if moments is None:
            samples = [] if all(evaluator.closed_form_moments) else sample_leaves()
            moments = evaluator.compute_moments(subpopulation, samples)
        has_median = evaluator.has_divergent_moment(moments)
        if has_median and not self.warnings:
            self.warnings.append(make_infinite_moment_warning(self._get_span(output)))
        components = []
        if self.step_cache.options.quantiles or has_median:
            components = list(evaluator.compute_components(subpopulation))
            if self.step_cache.options.quantiles and not all(components):
                sample_leaves()  # now, since the exports are valid only until the next step

        def get_components(leaf_index: int, requires_samples: bool) -> list[MixtureComponent]:
            closed_form = components[leaf_index] if components and not requires_samples else None
            return closed_form or [sample_leaves()[leaf_index]]

        tables, covariance = None, None
        if self.step_cache.settings.reports_probabilities:
            tables = tabulate_leaves(evaluator, subpopulation, sample_leaves)
        if isinstance(output.layout, JointLayout) and output.layout.pair_start is None:
            covariance, is_estimate = evaluate_covariance(
                evaluator, subpopulation, output.layout, moments, seed
            )
            self.has_sampled_estimates |= is_estimate
        return WeightedOutput(weight, output.layout, moments[None], get_components, tables, covariance)

    # Building trees

    def take_summaries(self) -> dict[int, list[SummaryTree]]:
        """Remove and return the trees of all the buffered outputs, by tag and in order."""
        while self._pending_entries:
            self._build_next_entry()
        trees_by_tag, self._trees_by_tag = self._trees_by_tag, {}
        return trees_by_tag

    def discard_outputs(self) -> None:
        """Drop the buffered outputs, and any moments that the runtime still holds."""
        self.step_cache.runtime.take_moments()
        self._pending_entries.clear()
        if "predictions" in vars(self):
            self.predictions.discard_predictions()
        self._trees_by_tag = {}

    def count_yields(self) -> int:
        """Return the number of yields that `take_yields` would return."""
        count = len(self._trees_by_tag.get(YIELD_TAG, ()))
        for entry in self._pending_entries:
            if isinstance(entry, _TaggedTree):
                count += entry.tag == YIELD_TAG
                continue
            for step, visit_count in zip(
                self.step_cache.cached_steps, np.bincount(entry.step_indices).tolist(), strict=False
            ):
                count += visit_count * sum(output.tag == YIELD_TAG for output in step.outputs)
        return count

    def take_yields(self, single_batch: bool = False) -> list[SummaryTree]:
        """Remove and return the trees of the buffered yields: all, or with `single_batch` the next batch."""
        while self._pending_entries:
            if single_batch and len(self._trees_by_tag.get(YIELD_TAG, ())) > MAX_UNBATCHED_STEPS:
                break
            self._build_next_entry()
        return self._trees_by_tag.pop(YIELD_TAG, [])

    def _build_next_entry(self) -> None:
        """Build the trees of the first pending entry, or of one batch of it if it is long."""
        entry = self._pending_entries.popleft()
        if isinstance(entry, _TaggedTree):
            self._trees_by_tag.setdefault(entry.tag, []).append(entry.tree)
        elif len(entry.step_indices) <= MAX_UNBATCHED_STEPS:
            self._build_step_by_step(entry)
        else:
            self._build_first_batch(entry)

    def build_step_trees(self, cached_step: CachedStep, moments: list[float]) -> list[SummaryTree]:
        """Return the tree of each output of one execution of `cached_step`, whose `moments` come first."""
        outputs = cached_step.outputs
        if len(outputs) == 1:
            return [self._summarizer.build_tree(outputs[0].layout, moments)]
        trees, start = [], 0
        for output in outputs:
            stop = start + _count_moments(output)
            trees.append(self._summarizer.build_tree(output.layout, moments[start:stop]))
            start = stop
        return trees

    def _build_step_by_step(self, block: MomentBlock) -> None:
        moments = block.moments.tolist()
        for step_index in block.step_indices.tolist():
            cached_step = self.step_cache.cached_steps[step_index]
            for output, tree in zip(
                cached_step.outputs, self.build_step_trees(cached_step, moments), strict=True
            ):
                self._trees_by_tag.setdefault(output.tag, []).append(tree)
            del moments[: 2 * len(cached_step.step.moments)]

    def _build_first_batch(self, block: MomentBlock) -> None:
        """Build the trees of the first steps of `block`, and return the other steps to the queue.

        Each output of each distinct step is built for all its executions at once, and then put in order.
        """
        batch_size = max(
            MOMENTS_PER_BATCH * len(block.step_indices) // len(block.moments), MIN_STEPS_PER_BATCH
        )
        step_indices = block.step_indices[:batch_size]
        distinct_indices = np.flatnonzero(np.bincount(step_indices)).tolist()
        cached_steps = {index: self.step_cache.cached_steps[index] for index in distinct_indices}
        moment_counts, output_counts = np.zeros((2, max(cached_steps) + 1), np.intp)  # by step index
        for index, cached_step in cached_steps.items():
            moment_counts[index] = 2 * len(cached_step.step.moments)
            output_counts[index] = len(cached_step.outputs)
        moment_ends = np.cumsum(moment_counts[step_indices])  # by execution
        output_ends = np.cumsum(output_counts[step_indices])
        if batch_size < len(block.step_indices):
            remainder = MomentBlock(block.step_indices[batch_size:], block.moments[moment_ends[-1] :])
            self._pending_entries.appendleft(remainder)

        outputs_by_tag: dict[int, list[_OutputTrees]] = {}
        for index, cached_step in cached_steps.items():
            executions = np.flatnonzero(step_indices == index)
            moment_starts = moment_ends[executions, None] - moment_counts[index]
            output_starts = output_ends[executions] - output_counts[index]
            for output_index, output in enumerate(cached_step.outputs):
                moments = block.moments[moment_starts + np.arange(_count_moments(output))]
                moment_starts += _count_moments(output)
                trees = self._summarizer.build_trees([WeightedOutput(1.0, output.layout, moments)])
                output_trees = _OutputTrees(output_starts + output_index, trees)
                outputs_by_tag.setdefault(output.tag, []).append(output_trees)
        for tag, outputs in outputs_by_tag.items():
            self._trees_by_tag.setdefault(tag, []).extend(_merge_in_order(outputs))


def _merge_in_order(outputs: Sequence[_OutputTrees]) -> list[SummaryTree]:
    """Return the trees of all `outputs`, sorted by sequence number."""
    if len(outputs) == 1:
        return outputs[0].trees
    trees = [*output.trees for output in outputs]
    order = np.concatenate([output.sequence_numbers for output in outputs]).argsort(kind="stable")
    return [trees[index] for index in order.tolist()]
