"""Estimates the probability of an event that plain samples miss, by subset simulation.

A sampler is a function of its random draws, and each draw is a function of one standard normal *noise*. A
*chain* is a particle with a value for every noise. Its *score* rises as the event's comparisons get nearer to
holding. Each level keeps the chains with the highest scores, and moves copies of them by MCMC within that
level. The probability is the product of the kept fractions.

The method is that of Au and Beck (2001), with the adaptive conditional sampling of Papaioannou and others
(2015). It needs no density, so it serves every family.
"""

import math
from collections.abc import Callable, Set
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy from scipy.special import ndtr

from planppl.ir.dataflow import (
    INF,
    IrNode,
    IrValue,
    absolute,
    apply_operation,
    not_,
    select,
    sort_topologically,
)
from planppl.ir.numpy_evaluator import DrawSource, EvaluationSchedule, NodeArray
from planppl.ir.operations import RANDOM_OPCODES, Opcode
from planppl.ir.prng import FloatArray

type IndexArray = NDArray[np.intp]
# Evaluates a schedule in the particles with the given indices, and takes its draws from the source.
type ScheduleEvaluator = Callable[[EvaluationSchedule, IndexArray, DrawSource], list[NodeArray]]

KEPT_FRACTION = 0.1  # of the chains at each level, which is therefore one decade of probability
MOVES_PER_LEVEL = 6
TARGET_ACCEPTANCE_RATE = 0.25  # at 0.4, the steps under a heavy tail shrank until the levels stalled
PARTICLE_MOVE_FRACTION = 0.25  # of the chains in a move, which propose another particle and keep their noise
MAX_STALLED_LEVELS = 2  # in a row, at which every chain has the same score
MAX_EXTRAPOLATED_LEVELS = 15  # over which the gain of a level is assumed at most to double
# The first search only finds how many levels the event needs, which is all that an impossible one costs.
PILOT_CHAIN_COUNT = 200
MAX_CHAIN_COUNT = 16_384  # for a relative error of about 3% times the root of the level count
_UNIFORM_RANGE = (1e-300, 1.0 - 2.0**-53)  # of a uniform draw, which excludes 0 and 1


class SplittingBudget(NamedTuple):
    """Limits the search for one event."""

    max_level_count: int
    max_work: float  # in evaluations of one IR node in one chain


class RareSamples(NamedTuple):
    """The `probability` of an event, and equally weighted `values` of a leaf given that event."""

    probability: float
    values: FloatArray


class _Chains(NamedTuple):
    """The state of each chain, along the last axis."""

    particle_indices: IndexArray
    noises: FloatArray  # (draws, chains)
    scores: FloatArray  # infinite where the event holds
    values: FloatArray  # of the leaf

    def select_chains(self, indices: IndexArray) -> _Chains:
        """Return a copy of the chains at `indices`."""
        particle_indices, noises, scores, values = self
        return _Chains(particle_indices[indices], noises[:, indices], scores[indices], values[indices])


def find_random_nodes(outputs: list[IrValue]) -> set[IrNode]:
    """Return the nodes on which `outputs` depend that themselves depend on a random draw."""
    random_nodes: set[IrNode] = set()
    for node in sort_topologically(outputs):
        if node.opcode in RANDOM_OPCODES or random_nodes.intersection(node.args):
            random_nodes.add(node)
    return random_nodes


def find_gating_events(leaf: IrValue, random_nodes: Set[IrNode]) -> list[IrValue]:
    """Return the events outside of which `leaf` depends on no draw: both outcomes, if it is a condition."""
    node = leaf
    while isinstance(node, IrNode) and node in random_nodes and node.opcode != Opcode.RESULT:
        if node.is_boolean:
            return [node, not_(node)]
        random_args = [arg for arg in node.args if arg in random_nodes]
        if node.opcode == Opcode.SELECT and node.args[0] in random_nodes:
            condition, if_true, if_false = node.args
            events = [(condition, if_false), (not_(condition), if_true)]
            return [event for event, other_arm in events if other_arm not in random_nodes]
        if len(random_args) != 1:
            break
        if node.opcode in (Opcode.MAX, Opcode.MIN):
            bound = next(arg for arg in node.args if arg not in random_nodes)
            return [random_args[0] > bound if node.opcode == Opcode.MAX else random_args[0] < bound]
        node = random_args[0]
    return []


class _CountCondition(NamedTuple):
    """Holds where at least `low` and at most `high` of `conditions` hold."""

    conditions: list[IrValue]
    low: int
    high: int


def _match_count_condition(comparison: IrNode) -> _CountCondition | None:
    """Return `comparison` as a condition on a count, if it compares a sum of conditions with a literal.

    The sum itself would be a margin with no slope. A sample of a Categorical is such a sum.
    """
    pending: list[IrValue] = [arg for arg in comparison.args if isinstance(arg, IrNode)]
    if len(pending) != 1:
        return None
    conditions = []
    while pending:
        term = pending.pop()
        if not isinstance(term, IrNode):
            return None
        if term.opcode == Opcode.ADD:
            pending += term.args
        elif term.opcode == Opcode.SELECT and term.args[1:] == (1.0, 0.0):
            conditions.append(term.args[0])
        else:
            return None
    counts = [
        count
        for count in range(len(conditions) + 1)
        if apply_operation(
            comparison.opcode, *(count if isinstance(arg, IrNode) else arg for arg in comparison.args)
        )
    ]
    return _CountCondition(conditions, counts[0], counts[-1]) if counts else None


class EventFormula:
    """The Boolean `event` as connectives over *margins*, which are positive where a comparison holds."""

    def __init__(self, event: IrValue, leaf: IrValue, random_nodes: Set[IrNode]) -> None:
        self._event = event
        self._leaf = leaf
        self._connectives: list[IrNode] = []  # in topological order
        self._counts: dict[IrNode, _CountCondition] = {}
        self._margins: dict[IrValue, IrValue] = {}  # by atom
        pending, visited = [event], set[IrValue]()
        while pending:
            if (node := pending.pop()) in visited:
                continue
            visited.add(node)
            if not isinstance(node, IrNode) or random_nodes.isdisjoint([node, *node.args]):
                self._margins[node] = select(node, INF, -INF)
            elif node.opcode in (Opcode.AND, Opcode.OR, Opcode.NOT, Opcode.SELECT):
                self._connectives.append(node)
                pending += node.args
            elif count := _match_count_condition(node):
                self._connectives.append(node)
                self._counts[node] = count
                pending += count.conditions
            else:  # a comparison
                difference = node.args[1] - node.args[0]
                self._margins[node] = -absolute(difference) if node.opcode == Opcode.EQ else difference
        self._connectives.sort(key=lambda node: node.creation_index)

    @cached_property
    def schedule(self) -> EvaluationSchedule:
        """The schedule of the event, the leaf and then each margin."""
        return EvaluationSchedule([self._event, self._leaf, *self._margins.values()])

    def combine_margins(self, margins: FloatArray) -> FloatArray:
        """Return the margin of the event, given a row of `margins` for each atom."""
        by_node: dict[IrValue, FloatArray] = dict(zip(self._margins, margins, strict=True))
        for node in self._connectives:
            count = self._counts.get(node)
            first, *others = (by_node[arg] for arg in (count.conditions if count else node.args))
            if count:  # at least k conditions hold where the k-th largest margin is positive
                padding = np.full_like(first, INF)
                descending = np.sort([padding, first, *others, -padding], axis=0)[::-1]
                low_margin, high_margin = descending[count.low], -descending[count.high + 1]
                count_margin = np.minimum(low_margin, high_margin)
                by_node[node] = count_margin
            elif node.opcode == Opcode.NOT:
                by_node[node] = -first
            elif node.opcode == Opcode.AND:
                by_node[node] = np.minimum(first, others[0])
            elif node.opcode == Opcode.OR:
                by_node[node] = np.maximum(first, others[0])
            else:
                if_true: FloatArray = np.minimum(first, others[0])
                if_false: FloatArray = np.minimum(-first, others[1])
                by_node[node] = np.maximum(if_true, if_false)
        return by_node[self._event]


class SubsetSimulation:
    """Searches for the event of `formula`, in the mixture of particles that have `weights`."""

    def __init__(
        self,
        formula: EventFormula,
        evaluate: ScheduleEvaluator,
        weights: FloatArray,
        rng: np.random.Generator,
    ) -> None:
        self._formula = formula
        self._evaluate = evaluate
        self._cumulative_weights: FloatArray = np.cumsum(weights)
        self._rng = rng
        self._noise_rows: dict[tuple[int, int], int] = {}  # by draw index and loop iteration
        self._margin_scales: FloatArray | None = None  # so that comparisons in any units weigh alike
        self._step_scale = 0.6  # times the sd of each noise within the level

    def estimate_event(self, budget: SplittingBudget) -> RareSamples | None:
        """Return the event's probability and samples, or None if it is not found within `budget`."""
        pilot = self._run_levels(PILOT_CHAIN_COUNT, budget.max_level_count)
        if pilot is None:
            return None
        level_count = 1 + math.ceil(math.log(pilot.probability, KEPT_FRACTION))
        chain_work = level_count * MOVES_PER_LEVEL * len(self._formula.schedule.varying_schedule)
        chain_count = int(min(budget.max_work / chain_work, MAX_CHAIN_COUNT))
        if chain_count < 2 * PILOT_CHAIN_COUNT:
            return pilot
        return self._run_levels(chain_count, 2 * level_count) or pilot

    def _run_levels(self, chain_count: int, max_level_count: int) -> RareSamples | None:
        """Return the estimate of `chain_count` chains, or None if none reaches the event."""
        chains = self._score_chains(self._sample_particle_indices(chain_count), np.empty((0, chain_count)))
        probability, stalled_count = 1.0, 0
        self._step_scale = 0.6
        thresholds: list[float] = []
        for remaining_count in range(max_level_count, 0, -1):
            threshold = np.sort(chains.scores)[-int(KEPT_FRACTION * chain_count)]
            if threshold == INF or stalled_count == MAX_STALLED_LEVELS:
                break
            thresholds.append(threshold)
            if _is_out_of_reach(thresholds, remaining_count):
                break
            # Discrete scores tie. If most chains have the threshold, the level is the next higher score.
            is_kept = chains.scores >= threshold
            if 2 * is_kept.sum() > chain_count and (is_above := chains.scores > threshold).any():
                is_kept, threshold = is_above, math.nextafter(threshold, INF)
            kept_indices = np.flatnonzero(is_kept)
            stalled_count = stalled_count + 1 if len(kept_indices) == chain_count else 0
            probability *= len(kept_indices) / chain_count
            chains = chains.select_chains(np.resize(self._rng.permutation(kept_indices), chain_count))
            noise_sds = chains.noises.std(axis=1, keepdims=True)
            for _ in range(MOVES_PER_LEVEL):
                chains = self._move_chains(chains, threshold, noise_sds)
        values = chains.values[chains.scores == INF]
        probability *= len(values) / chain_count
        return RareSamples(probability, values) if probability else None

    def _sample_particle_indices(self, count: int) -> IndexArray:
        levels = self._cumulative_weights[-1] * (1.0 - self._rng.random(count))
        indices: IndexArray = np.searchsorted(self._cumulative_weights, levels)
        return indices

    def _move_chains(self, chains: _Chains, threshold: float, noise_sds: FloatArray) -> _Chains:
        """Return `chains` after one move that preserves their distribution given a score of `threshold`."""
        draw_count, chain_count = chains.noises.shape
        steps = np.ones((draw_count, 1))  # a noise that first appeared at this level has no sd yet
        steps[: len(noise_sds)] = np.minimum(self._step_scale * np.where(noise_sds, noise_sds, 1.0), 1.0)
        noises: FloatArray = self._rng.standard_normal(chains.noises.shape)
        noises *= steps
        noises += np.sqrt(1.0 - steps * steps) * chains.noises
        particle_indices = chains.particle_indices.copy()
        jump_count = int(PARTICLE_MOVE_FRACTION * chain_count) if len(self._cumulative_weights) > 1 else 0
        if jump_count:
            jumps = self._rng.choice(chain_count, jump_count, replace=False)
            particle_indices[jumps] = self._sample_particle_indices(jump_count)
            noises[:, jumps] = chains.noises[:, jumps]

        proposals = self._score_chains(particle_indices, noises)
        is_accepted = proposals.scores >= threshold
        accepted_count = is_accepted.sum() - (is_accepted[jumps].sum() if jump_count else 0)
        rate_excess = accepted_count / (chain_count - jump_count) - TARGET_ACCEPTANCE_RATE
        self._step_scale = min(self._step_scale * math.exp(2.0 * rate_excess), 4.0)
        # A rejected proposal's new noises served no earlier evaluation, so they are redrawn.
        new_noises = self._rng.standard_normal((len(proposals.noises) - draw_count, chain_count))
        chains = chains._replace(noises=np.concatenate([chains.noises, new_noises]))
        for current, proposed in zip(chains, proposals, strict=True):
            np.copyto(current, proposed, where=is_accepted)
        return chains

    def _score_chains(self, particle_indices: IndexArray, noises: FloatArray) -> _Chains:
        """Return the chains with these fields. `noises` gains a fresh row for each draw that it lacks."""
        rows = list(noises)

        def read_draws(draw: IrNode, iteration: int, chains: slice) -> FloatArray:
            row = self._noise_rows.setdefault((draw.index, iteration), len(self._noise_rows))
            while row >= len(rows):
                rows.append(self._rng.standard_normal(len(particle_indices)))
            noise: FloatArray = rows[row][chains]
            return noise if draw.opcode == Opcode.RANDOM_NORMAL else ndtr(noise).clip(*_UNIFORM_RANGE)

        holds, values, *margin_rows = self._evaluate(self._formula.schedule, particle_indices, read_draws)
        margins = np.array(margin_rows)
        if self._margin_scales is None:
            self._margin_scales = np.array([[_estimate_scale(row)] for row in margins])
        scores = self._formula.combine_margins(margins / self._margin_scales)
        scores = np.where(holds, INF, np.where(scores < INF, scores, -INF))  # that is also NaN's score
        noises = noises if len(rows) == len(noises) else np.array(rows)
        return _Chains(particle_indices, noises, scores, values.astype(float))


def _is_out_of_reach(thresholds: list[float], remaining_count: int) -> bool:
    """Return whether `thresholds` rise far too slowly to reach 0 in `remaining_count` more levels.

    Under a heavy tail the gain of each level grows, and cannot be extrapolated.
    """
    if len(thresholds) < 3 or remaining_count > MAX_EXTRAPOLATED_LEVELS:
        return False
    first, second, third = thresholds[-3:]
    return 0 < third - second <= second - first and third + remaining_count * (third - first) < 0


def _estimate_scale(margins: FloatArray) -> float:
    """Return the distance between the outer deciles of the finite `margins`, or 1 if that is 0."""
    ordered = np.sort(margins[np.isfinite(margins)])
    decile_size = len(ordered) // 10
    return float(ordered[-1 - decile_size] - ordered[decile_size]) or 1.0 if len(ordered) else 1.0
