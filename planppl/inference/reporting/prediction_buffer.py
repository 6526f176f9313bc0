"""Collects the predictions of a pass, and mixes each over the particles.

Particles may observe one value at different points: in the arms of a branch, or in different subpopulations.
Each of those is a *part* of one prediction, and the parts are mixed by their total weights.
"""

import math
from collections.abc import Hashable, Sequence
lazy from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from planppl.inference.execution.prediction_steps import PriorWeights, StepPredictions, list_prediction_nodes
from planppl.inference.execution.step_cache import StepCache
from planppl.inference.reporting.marginals import MixtureComponent
from planppl.inference.reporting.observation_names import NodeArrays, ObservationNamer, read_array
from planppl.inference.reporting.prediction_parts import (
    MixedEntry,
    PredictionPart,
    mix_parts,
    normalize_weights,
    summarize_part,
)
from planppl.inference.reporting.predictions import (
    FAN_LEVELS,
    Predictions,
    PredictionSeries,
    concatenate_predictions,
)
from planppl.inference.reporting.predictive_mixtures import (
    PredictiveMixture,
    compute_entry_pits,
    compute_entry_quantiles,
    is_discrete_family,
)
from planppl.ir.prng import FloatArray
from planppl.runtime.executors.protocol import MomentLog
from planppl.runtime.particle_batch import ParticleBatch
from planppl.tracer.core.prediction_records import Prediction, PredictionFields

MAX_OPEN_ENTRIES = 1024  # that await further parts; it bounds the memory if some particles never observe
# Particles whose CDFs are evaluated outside the kernel. A sample of this size has an error of at most 0.004.
MAX_MIXTURE_SIZE = 16_384


def _read_components(
    prediction: Prediction, arrays: NodeArrays, weights: FloatArray
) -> list[MixtureComponent]:
    """Return the components of `prediction`, with their weights multiplied by `weights`."""
    return [
        MixtureComponent(
            component.family_name,
            weights * read_array(arrays, component.weight),
            read_array(arrays, component.offset),
            read_array(arrays, component.scale),
            [read_array(arrays, param) for param in component.params],
        )
        for component in prediction.components
    ]


def _is_discrete(prediction: Prediction) -> bool:
    families = [component.family_name for component in prediction.components]
    return bool(families) and all(map(is_discrete_family, families))


class PredictionBuffer:
    """The predictions of one pass of `step_cache` that have not been taken yet."""

    def __init__(self, step_cache: StepCache) -> None:
        self.step_cache = step_cache
        self._has_conditional_entries = False  # which only some of the particles have observed
        self._has_fans = step_cache.settings.predictions == "fans"
        self._levels = FAN_LEVELS if self._has_fans else tuple(step_cache.options.quantiles)
        self._keeps_mixtures = step_cache.settings.predictions == "mixtures"
        self._namer = ObservationNamer(step_cache.bytecode, step_cache.inputs)
        self._blocks: list[Predictions] = []
        self._entries: list[MixedEntry] = []  # these follow `_blocks`
        self._open_entries: dict[Hashable, list[MixedEntry]] = {}

    @property
    def is_additive(self) -> bool:
        """Whether the log evidence consists of the log-likelihoods of the predictions alone."""
        recorders = (cached.transition.trace.prediction_recorder for cached in self.step_cache.cached_steps)
        has_other_weights = any(recorder and recorder.has_other_weights for recorder in recorders)
        return not (has_other_weights or self._has_conditional_entries)

    def append_predictions(self, predictions: Predictions) -> None:
        """Buffer `predictions`, which come from another buffer."""
        self._flush_entries()
        self._blocks.append(predictions)

    def discard_predictions(self) -> None:
        self._blocks, self._entries, self._open_entries = [], [], {}

    def take_predictions(self) -> Predictions:
        """Remove and return the buffered predictions."""
        self._flush_entries()
        blocks, self._blocks = self._blocks, []
        return concatenate_predictions(blocks)

    # Predictions that all particles share

    def take_logged_steps(self, step_indices: NDArray[np.int64], moments: FloatArray) -> MomentLog:
        """Buffer the predictions in the `moments` of the executions `step_indices`.

        Return the log without the executions that have no other output.
        """
        visit_counts = np.bincount(step_indices)
        cached_steps = {index: self.step_cache.cached_steps[index] for index in np.flatnonzero(visit_counts)}
        moment_counts, has_outputs = np.zeros(len(visit_counts), np.intp), np.zeros(len(visit_counts), bool)
        for index, cached in cached_steps.items():
            moment_counts[index], has_outputs[index] = 2 * len(cached.step.moments), bool(cached.outputs)
        moment_counts, has_outputs = moment_counts[step_indices], has_outputs[step_indices]  # by execution
        moment_ends = np.cumsum(moment_counts)
        parts_by_name: dict[str, list[tuple[NDArray[np.intp], PredictionSeries]]] = {}
        for step_index, cached in cached_steps.items():
            layout = cached.predictions
            if not (layout and layout.is_logged):
                continue
            executions = np.flatnonzero(step_indices == step_index)
            starts = moment_ends[executions] - 2 * len(layout.nodes)
            arrays = {node: moments[2 * index :][starts] for index, node in enumerate(layout.nodes)}
            for prediction in layout.predictions:
                for name, indices in self._namer.group_by_name(prediction, arrays, len(executions)):
                    selected = arrays if indices is None else {key: arrays[key][indices] for key in arrays}
                    order = executions if indices is None else executions[indices]
                    series = self._summarize_executions(layout, prediction, selected, len(order))
                    parts_by_name.setdefault(name, []).append((order, series))
        if parts_by_name:
            self._flush_entries()
            names = sorted(parts_by_name, key=lambda name: min(order[0] for order, _ in parts_by_name[name]))
            self._blocks.append({name: _merge_in_order(parts_by_name[name]) for name in names})
        if has_outputs.all():
            return step_indices, moments
        kept_moments = moments[np.repeat(has_outputs, moment_counts)] if has_outputs.any() else moments[:0]
        return step_indices[has_outputs], kept_moments

    @np.errstate(all="ignore")
    def _summarize_executions(
        self, layout: StepPredictions, prediction: Prediction, arrays: NodeArrays, count: int
    ) -> PredictionSeries:
        """Return the series of `count` executions of `prediction`, whose nodes have the values `arrays`."""
        fields = PredictionFields(
            *(np.broadcast_to(read_array(arrays, value), count) for value in prediction.fields)
        )
        components = _read_components(prediction, arrays, np.ones(count)) if layout.with_components else []
        is_missing, sd, pit = fields.is_present == 0, np.sqrt(fields.variance), fields.pit
        if prediction.needs_pit:
            pit = compute_entry_pits(components, fields.observed)
        quantiles = np.full((count, len(self._levels)), math.nan)
        for index, level in enumerate(self._levels if components else ()):
            if [component.family for component in components] == ["Gaussian"]:
                quantiles[:, index] = fields.mean + sd * NormalDist().inv_cdf(level)
            elif not self._has_fans:
                quantiles[:, index] = compute_entry_quantiles(components, level, count)
            elif missing_count := int(is_missing.sum()):
                selected = {node: np.broadcast_to(array, count)[is_missing] for node, array in arrays.items()}
                missing_components = _read_components(prediction, selected, np.ones(missing_count))
                quantiles[is_missing, index] = compute_entry_quantiles(
                    missing_components, level, missing_count
                )
        mixtures: list[PredictiveMixture | None] = [None] * (count * self._keeps_mixtures)
        for index in np.flatnonzero(is_missing).tolist() if mixtures and components else ():
            entry_arrays = {node: array[index : index + 1] for node, array in arrays.items()}
            mixtures[index] = PredictiveMixture(_read_components(prediction, entry_arrays, np.ones(1)))
        observed, pit, log_likelihood = (
            np.where(is_missing, math.nan, array) for array in (fields.observed, pit, fields.log_likelihood)
        )
        return PredictionSeries(
            self._namer.find_rows(prediction, arrays, count),
            observed,
            *_discard_infinite_moments(fields.mean, sd),
            pit,
            log_likelihood,
            np.zeros(count),
            quantiles,
            self._levels,
            _is_discrete(prediction),
            mixtures,
        )

    # Predictions that differ between particles

    def add_paused_step(self, layout: StepPredictions, batch: ParticleBatch, population_size: int) -> None:
        """Buffer the predictions that `batch`, in a population of `population_size`, has just exported."""
        exports = self.step_cache.runtime.exports
        arrays = dict(zip(layout.nodes, exports[len(exports) - len(layout.nodes) :], strict=True))
        weights = self.step_cache.prior_weights
        assert weights is not None
        self.add_particles(layout, arrays, weights, batch.particle_count, population_size, id(batch))

    @np.errstate(all="ignore")
    def add_particles(
        self,
        layout: StepPredictions,
        arrays: NodeArrays,
        weights: PriorWeights,
        batch_size: int,
        population_size: int,
        source_id: int = 0,
    ) -> list[MixedEntry]:
        """Buffer the predictions of one step in `batch_size` particles, and return their entries.

        The particles entered it with `weights`. They belong to the batch `source_id`, and to a population of
        `population_size`. `arrays` has the value of each of the nodes of `layout`.
        """
        relative_weights = np.ones(batch_size) if weights.relative is None else weights.relative
        entries = []
        for prediction in layout.predictions:
            fields = PredictionFields(*(read_array(arrays, value) for value in prediction.fields))
            count = int(np.count_nonzero(fields.is_executed)) * (batch_size // len(fields.is_executed))
            if not count:
                continue
            key, entry = self._find_entry(prediction, arrays, count, population_size, source_id)
            if count == batch_size:
                entry.unmasked_sources.add(source_id)
            entry.missing_count -= count
            entry.is_discrete &= _is_discrete(prediction)
            entries.append(entry)
            log_mass, fractions = normalize_weights(fields, relative_weights)
            if log_mass > -math.inf:
                part = summarize_part(fields, fractions, log_mass + weights.log_scale)
                components = []
                if layout.with_components:
                    sample, fractions = self._thin_particles(arrays, fractions, prediction)
                    components = _read_components(prediction, sample, fractions)
                    if prediction.needs_pit and not math.isnan(part.log_likelihood):
                        pits = compute_entry_pits(components, read_array(sample, prediction.fields.observed))
                        part = part._replace(pit=float(pits.sum()))
                entry.parts.append(part)
                entry.components.append(components)
            if entry.missing_count > 0:
                continue
            self._close_entry(entry)
            self._open_entries[key].remove(entry)
            if not self._open_entries[key]:
                del self._open_entries[key]
        while len(self._open_entries) > MAX_OPEN_ENTRIES:
            self._abandon_entries(next(iter(self._open_entries)))
        return entries

    def _thin_particles(
        self, arrays: NodeArrays, fractions: FloatArray, prediction: Prediction
    ) -> tuple[NodeArrays, FloatArray]:
        """Return the arrays of `prediction` and the `fractions`, of a systematic sample if they are many."""
        settings = self.step_cache.settings
        if len(fractions) <= MAX_MIXTURE_SIZE or settings.enumerates_support or settings.enumerated_sites:
            return arrays, fractions
        cumulative_fractions = np.cumsum(fractions)
        levels = (np.arange(MAX_MIXTURE_SIZE) + 0.5) * (cumulative_fractions[-1] / MAX_MIXTURE_SIZE)
        indices = cumulative_fractions.searchsorted(levels)
        nodes = list_prediction_nodes([prediction], with_components=True)
        sample = {node: arrays[node][indices] if len(arrays[node]) > 1 else arrays[node] for node in nodes}
        return sample, np.full(MAX_MIXTURE_SIZE, 1.0 / MAX_MIXTURE_SIZE)

    def _find_entry(
        self, prediction: Prediction, arrays: NodeArrays, count: int, population_size: int, source_id: int
    ) -> tuple[Hashable, MixedEntry]:
        """Return the key and the open entry to which `count` particles of a batch add `prediction`."""
        key = self._namer.identify_prediction(prediction, arrays)
        candidates = self._open_entries.setdefault(key, [])
        for entry in candidates:
            if count <= entry.missing_count and source_id not in entry.unmasked_sources:
                return key, entry
        candidates.append(entry := MixedEntry(key.name, key.row, population_size))
        self._entries.append(entry)
        return key, entry

    def _abandon_entries(self, key: Hashable) -> None:
        """Close the open entries of `key`, which are then conditional on their `observe` being executed."""
        self._has_conditional_entries = True
        for entry in self._open_entries.pop(key):
            self._close_entry(entry)

    @np.errstate(all="ignore")
    def _close_entry(self, entry: MixedEntry) -> None:
        """Mix the parts of `entry`, and release their particles."""
        if not entry.parts:
            return
        fractions, part = mix_parts(entry.parts)
        quantiles = [math.nan] * len(self._levels)
        keeps_mixture = self._keeps_mixtures and math.isnan(part.log_likelihood)
        needs_quantiles = self._levels and (math.isnan(part.log_likelihood) or not self._has_fans)
        if all(entry.components) and (needs_quantiles or keeps_mixture):
            mixture = PredictiveMixture(
                [
                    component._replace(weights=fraction * component.weights)
                    for fraction, components in zip(fractions, entry.components, strict=True)
                    for component in components
                ]
            )
            if needs_quantiles:
                quantiles = mixture.compute_quantiles(self._levels)
            entry.mixture = mixture if keeps_mixture else None
        entry.total, entry.quantiles = part, quantiles
        entry.parts, entry.components = [], []

    def _flush_entries(self) -> None:
        """Close all the entries, and move them to a block."""
        for key in list(self._open_entries):
            self._abandon_entries(key)
        entries_by_name: dict[str, list[MixedEntry]] = {}
        for entry in self._entries:
            if entry.total:
                entries_by_name.setdefault(entry.name, []).append(entry)
        self._entries = []
        if entries_by_name:
            self._blocks.append({name: self._build_series(items) for name, items in entries_by_name.items()})

    def _build_series(self, entries: Sequence[MixedEntry]) -> PredictionSeries:
        table = np.array([(*(entry.total or ())[1:], *entry.quantiles) for entry in entries])
        observed, mean, variance, pit, log_likelihood, log_likelihood_variance, *_ = table.T
        return PredictionSeries(
            np.array([entry.row for entry in entries], np.int64),
            observed,
            *_discard_infinite_moments(mean, np.sqrt(variance)),
            pit,
            log_likelihood,
            log_likelihood_variance,
            table[:, len(PredictionPart._fields) - 1 :],
            self._levels,
            all(entry.is_discrete for entry in entries),
            [entry.mixture for entry in entries] if self._keeps_mixtures else (),
        )


def _discard_infinite_moments(mean: FloatArray, sd: FloatArray) -> tuple[FloatArray, FloatArray]:
    has_mean = np.isfinite(mean)
    return np.where(has_mean, mean, math.nan), np.where(has_mean & np.isfinite(sd), sd, math.nan)


def _merge_in_order(parts: Sequence[tuple[NDArray[np.intp], PredictionSeries]]) -> PredictionSeries:
    """Return the entries of `parts`, sorted by the index of the execution that each part has for them."""
    series = concatenate_predictions({"": series} for _, series in parts)[""]
    executions = np.concatenate([executions for executions, _ in parts])
    is_sorted = (executions[:-1] <= executions[1:]).all()
    return series if is_sorted else series.select_entries(executions.argsort(kind="stable"))
