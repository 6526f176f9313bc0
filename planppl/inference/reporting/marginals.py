"""Evaluates the marginal distribution of each number in an output, from the output's marginal subgraph.

A *leaf* is one scalar of an output. Its marginal has a closed form, or is estimated from samples of a copy of
the subgraph, which leaves the particles unchanged.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planppl.inference.reporting.heavy_tails import discard_divergent_moments, estimate_tail_index
from planppl.ir.dataflow import IrBuilder, IrValue
from planppl.ir.numpy_evaluator import (
    DrawSource,
    EvaluationContext,
    EvaluationSchedule,
    NodeArray,
    TableLookup,
    broadcast,
)
from planppl.ir.prng import FloatArray, derive_stream_key
from planppl.symbolic.expressions import Scalar, collect_variables, is_number
from planppl.symbolic.graph import SymbolicGraph
from planppl.symbolic.marginals import MarginalSolver
from planppl.symbolic.substitution import Substitution
from planppl.tracer.core.output_records import MarginalSubgraph, Output
from planppl.tracer.interpreter.outputs import RESULT_TAG
lazy from planppl.inference.reporting.rare_events import (
    EventFormula,
    SplittingBudget,
    SubsetSimulation,
    find_gating_events,
    find_random_nodes,
)
lazy from planppl.symbolic.covariances import compute_covariances

# Samples over all particles, for a leaf with no closed form. More lower the Monte Carlo error, and cost time.
MIN_ESTIMATE_SAMPLES = 4000
# Effective samples of an event below which subset simulation estimates it, and the budget of all such events
# in one output. A model returns once, but may yield at every row.
MIN_RESULT_EVENT_SAMPLES = 200
RESULT_SPLITTING_BUDGET = 300, 4e7  # the fields of a `SplittingBudget`
MIN_YIELD_EVENT_SAMPLES = 20
YIELD_SPLITTING_BUDGET = 15, 1e6


class SubpopulationOutput(NamedTuple):
    """What one subpopulation contributes to an output."""

    output: Output
    log_total_weight: float
    moments: FloatArray | None  # (2 * leaves,): the mean and the variance of each leaf
    exports: Sequence[FloatArray] | None  # the slots of the marginal subgraph, if the step exported them
    weights: FloatArray | None  # (particles,), normalized; present whenever `exports` is


class MixtureComponent(NamedTuple):
    """The distribution of `offset + scale * X` in each particle, where X follows `family` with `params`.

    If `family` is None, X is zero. Each array has one entry for each particle, or one for all.
    """

    family: str | None
    weights: FloatArray
    offset: FloatArray
    scale: FloatArray
    params: Sequence[FloatArray]


class _CovariancePlan(NamedTuple):
    """Describes how to compute the covariances of some leaves in each particle."""

    closed_pairs: list[tuple[int, int]]
    schedule: EvaluationSchedule  # of the covariance of each of `closed_pairs`
    sampled_pairs: list[tuple[int, int]]  # that have no closed form


def make_point_masses(values: FloatArray, weights: FloatArray) -> MixtureComponent:
    """Return the component that equals each of `values` with the corresponding one of `weights`."""
    return MixtureComponent(None, weights, values, np.zeros(1), ())


def stratify_samples(subpopulation: SubpopulationOutput) -> tuple[NDArray[np.intp], FloatArray]:
    """Return the particle index and the weight of each of at least `MIN_ESTIMATE_SAMPLES` samples."""
    assert subpopulation.weights is not None
    live_indices = np.flatnonzero(subpopulation.weights)
    samples_per_particle = -(-MIN_ESTIMATE_SAMPLES // len(live_indices))
    particle_indices = np.repeat(live_indices, samples_per_particle)
    return particle_indices, subpopulation.weights[particle_indices] / samples_per_particle


def build_joint_sampler(graph: SymbolicGraph, leaves: Sequence[Scalar]) -> EvaluationSchedule:
    """Return a schedule that samples `leaves` jointly. It samples a copy of `graph`, which is unchanged."""
    substitute_samples = Substitution(graph.copy().sample_ancestrally(collect_variables(leaves)))
    values = [value for value in map(substitute_samples, leaves) if is_number(value)]
    assert len(values) == len(leaves)
    return EvaluationSchedule(values)


def compute_mixture_moments(
    weights: FloatArray, means: FloatArray, variances: FloatArray | float
) -> tuple[float, float]:
    """Return the mean and the variance of a mixture. `weights` need not sum to 1."""
    is_possible = weights > 0
    weights = weights[is_possible] / weights.sum()
    means = means[is_possible].astype(float)
    with np.errstate(all="ignore"):
        center = means[weights.argmax()]  # summing differences from it gives equal `means` exactly
        mean = center + (weights * (means - center)).sum() if np.isfinite(center) else center
        second_moments = np.broadcast_to(variances, is_possible.shape)[is_possible] + (means - mean) ** 2
        return float(mean), float((weights * second_moments).sum())


class MarginalEvaluator:
    """Evaluates the leaves of one marginal subgraph, for any subpopulation that exported its slots."""

    def __init__(self, subgraph: MarginalSubgraph, lookup_table: TableLookup) -> None:
        self._subgraph = subgraph
        self._lookup_table = lookup_table
        self._graph, self._leaves = subgraph.instantiate_graph(IrBuilder())
        self._solver = solver = MarginalSolver(self._graph, self._leaves)
        self._covariance_plans: dict[tuple[int, ...], _CovariancePlan] = {}  # by leaf indices
        # For each leaf, or None where there is no closed form.
        self.closed_form_components = list(map(solver, self._leaves))
        self.closed_form_moments = list(map(solver.compute_moments, self._leaves))

    @cached_property
    def _sample_schedule(self) -> EvaluationSchedule:
        return build_joint_sampler(self._graph, self._leaves)

    @cached_property
    def _gating_events(self) -> list[tuple[int, IrValue, EventFormula]]:
        """Each leaf index with no closed form, an event outside of which it is constant, and its formula."""
        values = list(self._sample_schedule.outputs)
        random_nodes = find_random_nodes(values)
        return [
            (leaf_index, event, EventFormula(event, value, random_nodes))
            for leaf_index, value in enumerate(values)
            if not self.closed_form_components[leaf_index]
            for event in find_gating_events(value, random_nodes)
        ]

    @cached_property
    def _estimate_schedule(self) -> EvaluationSchedule:
        events = [event for _, event, _ in self._gating_events]
        return EvaluationSchedule([*self._sample_schedule.outputs, *events])

    @cached_property
    def _moment_schedule(self) -> EvaluationSchedule:
        return EvaluationSchedule([*moments for moments in self.closed_form_moments if moments])

    @cached_property
    def _component_schedule(self) -> EvaluationSchedule:
        values: list[IrValue] = []
        for components in self.closed_form_components:
            for component in components or ():
                values += component.weight, component.offset, component.scale, *component.params
        return EvaluationSchedule(values)

    def _evaluate_schedule(
        self,
        schedule: EvaluationSchedule,
        subpopulation: SubpopulationOutput,
        particle_indices: NDArray[np.intp] | None = None,
        seed: int = 0,
        draw_source: DrawSource | None = None,
    ) -> list[NodeArray]:
        """Return each output of `schedule` in the particles at `particle_indices`, by default in all."""
        assert subpopulation.exports is not None and subpopulation.weights is not None
        uniform_count = self._subgraph.uniform_count
        uniform_slots = [float(slot[0]) for slot in subpopulation.exports[:uniform_count]]
        varying_slots = subpopulation.exports[uniform_count:]
        particle_count = len(subpopulation.weights)
        if particle_indices is not None:
            varying_slots = [slot[particle_indices] for slot in varying_slots]
            particle_count = len(particle_indices)
        context = EvaluationContext(
            particle_count, uniform_slots, varying_slots, self._lookup_table, derive_stream_key(seed)
        )
        context.draw_source = draw_source
        return [broadcast(value, particle_count) for value in schedule.evaluate_outputs(context)]

    def sample_leaves(
        self, subpopulation: SubpopulationOutput, particle_indices: NDArray[np.intp], seed: int
    ) -> list[NodeArray]:
        """Return an array for each leaf, with one joint sample for each of `particle_indices`."""
        return self._evaluate_schedule(self._sample_schedule, subpopulation, particle_indices, seed)

    def sample_empirical_components(
        self, subpopulation: SubpopulationOutput, seed: int
    ) -> list[MixtureComponent]:
        """Return each leaf as at least `MIN_ESTIMATE_SAMPLES` weighted samples, stratified by particle."""
        particle_indices, weights = stratify_samples(subpopulation)
        arrays = self._evaluate_schedule(self._estimate_schedule, subpopulation, particle_indices, seed)
        components = [
            make_point_masses(array.astype(float), weights) for array in arrays[: len(self._leaves)]
        ]
        if self._gating_events:
            self._refine_rare_events(subpopulation, components, arrays[len(self._leaves) :], seed)
        return components

    def _refine_rare_events(
        self,
        subpopulation: SubpopulationOutput,
        components: list[MixtureComponent],
        event_masks: Sequence[NodeArray],
        seed: int,
    ) -> None:
        """Replace the samples of each gating event that has too few, in its leaf's item of `components`.

        `event_masks` has the samples in which each event holds.
        """
        assert subpopulation.weights is not None
        is_result = subpopulation.output.tag == RESULT_TAG
        min_sample_count = MIN_RESULT_EVENT_SAMPLES if is_result else MIN_YIELD_EVENT_SAMPLES
        weights = components[0].weights
        rare_events = [
            (leaf_index, formula, holds)
            for (leaf_index, _, formula), holds in zip(self._gating_events, event_masks, strict=True)
            if weights[holds].sum() < min(min_sample_count * (weights @ weights), 0.1)
        ]
        if not rare_events:
            return
        max_level_count, max_work = RESULT_SPLITTING_BUDGET if is_result else YIELD_SPLITTING_BUDGET
        budget = SplittingBudget(
            max(max_level_count // len(rare_events), YIELD_SPLITTING_BUDGET[0]),
            max_work / len(rare_events),
        )
        rng = np.random.default_rng(seed)

        def evaluate(
            schedule: EvaluationSchedule, particle_indices: NDArray[np.intp], draw_source: DrawSource
        ) -> list[NodeArray]:
            return self._evaluate_schedule(schedule, subpopulation, particle_indices, draw_source=draw_source)

        for leaf_index, formula, holds in rare_events:
            if rare := SubsetSimulation(formula, evaluate, subpopulation.weights, rng).estimate_event(budget):
                common_weights = weights[~holds] * ((1.0 - rare.probability) / weights[~holds].sum())
                rare_weights = np.full(len(rare.values), rare.probability / len(rare.values))
                components[leaf_index] = make_point_masses(
                    np.concatenate([components[leaf_index].offset[~holds], rare.values]),
                    np.concatenate([common_weights, rare_weights]),
                )

    def compute_moments(
        self, subpopulation: SubpopulationOutput, samples: Sequence[MixtureComponent]
    ) -> FloatArray:
        """Return the mean and the variance of each leaf, flat. A leaf with no closed form uses `samples`."""
        assert subpopulation.weights is not None
        values = iter(self._evaluate_schedule(self._moment_schedule, subpopulation))
        moments: list[float] = []
        for leaf_index, closed_form in enumerate(self.closed_form_moments):
            if closed_form:
                moments += compute_mixture_moments(subpopulation.weights, next(values), next(values))
            else:
                leaf_samples = samples[leaf_index]
                mean, variance = compute_mixture_moments(leaf_samples.weights, leaf_samples.offset, 0.0)
                tail_index = estimate_tail_index(leaf_samples.offset, leaf_samples.weights)
                moments += discard_divergent_moments(mean, variance, tail_index)
        return np.array(moments)

    def compute_particle_means(self, subpopulation: SubpopulationOutput) -> list[NodeArray | None]:
        """Return the mean of each leaf in each particle, or None for a leaf with no closed form."""
        means = iter(self._evaluate_schedule(self._moment_schedule, subpopulation)[::2])
        return [next(means) if closed_form else None for closed_form in self.closed_form_moments]

    def compute_mean_covariances(
        self, subpopulation: SubpopulationOutput, leaf_indices: tuple[int, ...]
    ) -> tuple[FloatArray, list[tuple[int, int]]]:
        """Return the covariances of the leaves at `leaf_indices` in a particle, averaged over the particles.

        The diagonal is zero. Also return the pairs (i, j), with i < j, that have no closed form.
        """
        assert subpopulation.weights is not None
        if leaf_indices not in self._covariance_plans:
            pairs = compute_covariances(self._solver, [self._leaves[index] for index in leaf_indices])
            closed = {pair: value for pair, value in pairs.items() if value is not None}
            self._covariance_plans[leaf_indices] = _CovariancePlan(
                list(closed), EvaluationSchedule(list(closed.values())), sorted(pairs.keys() - closed.keys())
            )
        closed_pairs, schedule, sampled_pairs = self._covariance_plans[leaf_indices]
        matrix = np.zeros((len(leaf_indices), len(leaf_indices)))
        for (i, j), values in zip(
            closed_pairs, self._evaluate_schedule(schedule, subpopulation), strict=True
        ):
            matrix[i, j] = matrix[j, i] = compute_mixture_moments(subpopulation.weights, values, 0.0)[0]
        return matrix, sampled_pairs

    def has_divergent_moment(self, moments: FloatArray) -> bool:
        """Return whether a leaf with a symbolic variable has a variance in `moments` that is not finite."""
        return any(
            not is_number(self._leaves[index]) for index in np.flatnonzero(~np.isfinite(moments[1::2]))
        )

    def compute_components(self, subpopulation: SubpopulationOutput) -> Iterator[list[MixtureComponent]]:
        """Yield the mixture components of each leaf: none if it has no closed form."""
        assert subpopulation.weights is not None
        arrays = self._evaluate_schedule(self._component_schedule, subpopulation)
        values = (array.astype(float, copy=False) for array in arrays)
        for closed_form in self.closed_form_components:
            yield [
                MixtureComponent(
                    component.family_name,
                    weights=subpopulation.weights * next(values),
                    offset=next(values),
                    scale=next(values),
                    params=[next(values) for _ in component.params],
                )
                for component in closed_form or ()
            ]
