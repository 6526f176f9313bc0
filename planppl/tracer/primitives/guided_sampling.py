"""Traces guided draws, whose values an inference method can supply, and assigns their addresses.

A *guided* draw reads its value from a replay table and weights the particle by the density of that value.
If the table holds NaN, it samples from its distribution instead. Its *address* is its call path and its
iteration. Its *coordinate* is its value on an unconstrained scale: the value itself on a discrete or
unbounded support, a logarithm on a half-line, and a logit on an interval.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from planppl.bytecode.program import BytecodeProgram
from planppl.ir.dataflow import (
    INF,
    IrNode,
    IrValue,
    and_,
    as_boolean,
    as_float,
    div,
    equal,
    exp,
    is_literal,
    log,
    log1p,
    not_,
    or_,
    select,
    sum_terms,
)
from planppl.symbolic.expressions import is_number
from planppl.symbolic.graph import SampleEvent
from planppl.symbolic.nodes import Node
from planppl.symbolic.psdd_variables import find_pending_vectors, take_pending_weight
from planppl.tracer.core.settings import TraceSettings
from planppl.tracer.core.trace import Host, Trace

# The names of the tables that guided draws load. A call path follows each prefix.
REPLAY_VALUES_TABLE = "given"  # coordinates of shape (addresses, chains); NaN requests a fresh sample
CHAIN_COUNT_TABLE = "chains"  # one entry: the number of chains
ROW_TABLE_PREFIX = "rows:"  # by iteration: the row in `REPLAY_VALUES_TABLE`
DRAW_COUNT_TABLE_PREFIX = "turns:"  # by chain: the number of draws made at the call path

# Absolute coordinates, beyond which a float cannot resolve a value near a bound of its support.
_EXPONENT_RANGE_LIMIT = 600.0  # near 0 or infinity: exp(600) is within the range of a float
_PRECISION_LIMIT = 30.0  # near 1: 1 - exp(-30) differs from 1 as a float


class _Tail(NamedTuple):
    """A range of coordinates, `sign * coordinate > threshold`, on which the log density is linear."""

    rate_index: int  # of the parameter that is the rate of exponential decay
    sign: float
    threshold: float


_TAILS_BY_FAMILY: Mapping[str, tuple[_Tail, ...]] = frozendict(
    Gamma=(_Tail(0, -1.0, _EXPONENT_RANGE_LIMIT),),
    InvGamma=(_Tail(0, 1.0, _EXPONENT_RANGE_LIMIT),),
    Beta=(_Tail(0, -1.0, _EXPONENT_RANGE_LIMIT), _Tail(1, 1.0, _PRECISION_LIMIT)),
)


class GuidedSites(NamedTuple):
    """The sites whose draws are guided."""

    sites: frozenset[int] = frozenset()
    includes_time_varying: bool = False  # if false, only draws before the first checkpoint or yield


class RandomChoice(NamedTuple):
    """The record of one guided draw, whose address is `call_path` and `iteration`."""

    call_path: str
    site: int
    is_discrete: bool
    is_unconditional: bool  # every execution makes the draw
    uses_draw_counter: bool  # `iteration` counts the draws at `call_path`, and is not a loop index
    iteration: IrValue
    coordinate: IrValue  # NaN in the particles that do not make the draw
    log_density: IrValue  # of `coordinate`


class ConcreteTrace(Trace):
    """The trace of one step of a run, as opposed to the checker's.

    A variable is *static* if it is created before any conditioning loop or yield, else *time-varying*.
    """

    def __init__(self, bytecode: BytecodeProgram, settings: TraceSettings, host: Host) -> None:
        super().__init__(bytecode, settings, host)
        self.starts_time_varying = False
        self.static_sites: set[int] = set()
        self.time_varying_sites: set[int] = set()
        self.discrete_sites: set[int] = set()
        self.guided_sites = GuidedSites()
        self.chain_index: IrValue = 0.0  # of the chain that each particle belongs to
        self.choices: list[RandomChoice] = []

    @property
    def is_time_varying(self) -> bool:
        """Whether a variable that is created now is time-varying."""
        return (
            self.starts_time_varying
            or bool(self.outputs)
            or any(loop.may_condition for loop in self.state.get_active_loops())
        )

    def register_site(self, site: int, is_discrete: bool) -> bool:
        """Classify a new variable of `site` as static or time-varying, and return whether it is guided."""
        is_time_varying = self.is_time_varying
        if is_time_varying:
            self.time_varying_sites.add(site)
        else:
            self.static_sites.add(site)
        if is_discrete:
            self.discrete_sites.add(site)
        if is_time_varying and not self.guided_sites.includes_time_varying:
            return False
        return site in self.guided_sites.sites

    def sample_guided(self, node: Node, site: int, item_index: int) -> IrValue:
        """Return the replayed value of `node` and weight by its density, or else return a fresh sample.

        `item_index` distinguishes the items of a vector, which share one `site`.
        """
        mask = self.force_mask()
        family = node.family
        call_path = self._format_call_path(node.family_name, item_index)
        iteration, uses_draw_counter = self._compute_iteration(call_path)
        replayed = self._load_replayed_coordinate(call_path, iteration)
        bounds = self._force_finite_bounds(node)
        node = self.graph.substitute_node_samples(node)
        fresh_value = self._sample_without_conditioning(node)

        is_unconditional = mask is True and not self.state.is_divergent
        if node.is_gaussian and not node.parents and is_number(variance := node.params[1]):
            mask = and_(mask, variance > 0.0)  # a Gaussian of variance 0 has no density
            is_unconditional = is_unconditional and mask is not False

        is_replayed = and_(mask, equal(replayed, replayed))
        coordinate = select(is_replayed, replayed, map_to_coordinate(as_float(fresh_value), bounds))
        coordinate, clamped, tail_log_decay = self._extend_tails(node, coordinate, is_replayed)
        value, log_jacobian = map_to_support(clamped, bounds)
        is_in_support = not family.has_boolean_support or or_(equal(value, 0.0), equal(value, 1.0))
        uses_coordinate = is_replayed if clamped is coordinate else or_(is_replayed, tail_log_decay < 0.0)
        if family.has_boolean_support:
            value = as_boolean(value)
        value = select(uses_coordinate, value, fresh_value)

        log_density = self._condition_on_value(node, value, mask) + log_jacobian + tail_log_decay
        self.add_log_weight(is_replayed, select(and_(is_in_support, log_density < INF), log_density, -INF))
        self.graph.on_sample(SampleEvent(frozenset([site]), None), value)
        self.choices.append(
            RandomChoice(
                call_path=call_path,
                site=site,
                is_discrete=family.is_discrete,
                is_unconditional=is_unconditional,
                uses_draw_counter=uses_draw_counter,
                iteration=iteration,
                coordinate=select(mask, coordinate, math.nan),
                log_density=log_density,
            )
        )
        return value

    def sample_guided_simplex(self, concentrations: Sequence[IrValue], site: int) -> list[IrValue]:
        """Return the items of a guided draw from Dirichlet(`concentrations`), as normalized Gamma draws."""
        gammas = [
            self.sample_guided(Node("Gamma", concentration, 1.0), site, index)
            for index, concentration in enumerate(concentrations)
        ]
        total = sum(gammas[1:], gammas[0])
        return [div(gamma, total) for gamma in gammas]

    def _format_call_path(self, family_name: str, item_index: int) -> str:
        call_stack = " ".join(f"{frame.function.key}@{frame.paths[0].pc}" for frame in self.state.frames)
        return f"{call_stack} {family_name} {item_index}"

    def _compute_iteration(self, call_path: str) -> tuple[IrValue, bool]:
        """Return the iteration of the current draw at `call_path`, and whether it is a draw counter.

        It is 0 outside loops, the loop index inside exactly one indexed loop, and otherwise the number of
        earlier draws at `call_path`.
        """
        loops = [(frame, loop) for frame in self.state.frames for loop in frame.get_active_loops()]
        if not loops:
            return 0.0, False
        frame, loop = loops[0]
        if len(loops) == 1 and loop.index_register is not None:
            loop_index = frame.paths[0].registers[loop.index_register]
            if isinstance(loop_index, (IrNode, int, float)):
                return as_float(loop_index), False
        count_before_step = self.builder.load_entry(DRAW_COUNT_TABLE_PREFIX + call_path, self.chain_index)
        coordinates = [choice.coordinate for choice in self.choices if choice.call_path == call_path]
        count_in_step = sum_terms(equal(coordinate, coordinate) for coordinate in coordinates)
        return count_before_step + count_in_step, True

    def _load_replayed_coordinate(self, call_path: str, iteration: IrValue) -> IrValue:
        """Return the coordinate that each particle's chain has at an address, or NaN if it has none."""
        row = self.builder.load_entry(ROW_TABLE_PREFIX + call_path, iteration)
        chain_count = self.builder.load_entry(CHAIN_COUNT_TABLE, 0.0)
        return self.builder.load_entry(REPLAY_VALUES_TABLE, row * chain_count + self.chain_index)

    def _force_finite_bounds(self, node: Node) -> list[IrValue]:
        """Return the finite bounds of the support of a continuous `node`: none, the lower one, or both.

        If only the upper bound is finite, the result has both, and the lower is the literal -inf.
        """
        low, high = node.family.get_support_bounds(*node.params)
        if node.family.is_discrete or (is_literal(low, -INF) and is_literal(high, INF)):
            return []
        return [self.force_value(bound, "a proposal") for bound in (low, high) if not is_literal(bound, INF)]

    def _sample_without_conditioning(self, node: Node) -> IrValue:
        """Return a sample from the marginal of the scalar `node`, and leave the graph unchanged."""
        scratch_graph = self.graph.copy()
        variable = scratch_graph.add_node(node, frozenset())
        value = scratch_graph.sample_ancestrally([variable])[variable]
        assert not isinstance(value, tuple)
        return value

    def _extend_tails(
        self, node: Node, coordinate: IrValue, is_replayed: IrValue
    ) -> tuple[IrValue, IrValue, IrValue]:
        """Extend the distribution of `coordinate` into the tails where a float cannot resolve the value.

        Return the coordinate, its value clamped to the tails' thresholds, and the log density of the first
        relative to the second. A fresh coordinate in a tail is sampled again from that exponential tail.
        `Gamma(0.001, 1)` has half of its mass there.
        """
        clamped: IrValue = coordinate
        log_decay: IrValue = 0.0
        for rate_index, sign, threshold in _TAILS_BY_FAMILY.get(node.family_name, ()):
            rate = node.params[rate_index]
            if is_number(rate) and (isinstance(rate, IrNode) or rate < 1.0):
                is_in_tail = sign * coordinate > threshold
                tail_sample = sign * (threshold - div(log(self.builder.random_uniform()), rate))
                coordinate = select(and_(is_in_tail, not_(is_replayed)), tail_sample, coordinate)
                clamped = select(is_in_tail, sign * threshold, clamped)
                log_decay = select(is_in_tail, rate * (threshold - sign * coordinate), log_decay)
        return coordinate, clamped, log_decay

    def _condition_on_value(self, node: Node, value: IrValue, mask: IrValue) -> IrValue:
        """Condition the graph on `node` having `value` under `mask`, and return the log density.

        An observation may leave part of its log density pending in a PSDD. This density must be complete,
        so the weights that were pending before go to the particle, and the new ones go to the result.
        """
        graph = self.graph
        if node.parents:
            for vector in find_pending_vectors(graph.nodes):
                self.add_log_weight(True, take_pending_weight(graph.nodes, vector))
        log_density = graph.observe_value(node, value, mask)
        pending_vectors = find_pending_vectors(graph.nodes) if node.parents else []
        return log_density + sum_terms(take_pending_weight(graph.nodes, vector) for vector in pending_vectors)


def map_to_coordinate(value: IrValue, bounds: Sequence[IrValue]) -> IrValue:
    """Return the unconstrained coordinate of `value`, in a support with the finite `bounds`."""
    if not bounds:
        return value
    if is_literal(bounds[0], -INF):
        return log(bounds[1] - value)
    return log(value - bounds[0]) - (log(bounds[1] - value) if len(bounds) == 2 else 0.0)


def map_to_support(coordinate: IrValue, bounds: Sequence[IrValue]) -> tuple[IrValue, IrValue]:
    """Return the value at `coordinate` in a support with the finite `bounds`, and the log Jacobian."""
    if not bounds:
        return coordinate, 0.0
    if len(bounds) == 1:
        return bounds[0] + exp(coordinate), coordinate
    if is_literal(bounds[0], -INF):
        return bounds[1] - exp(coordinate), coordinate
    # Measuring from the nearer bound keeps the argument of `exp` <= 0.
    low, high = bounds
    width = high - low
    is_nearer_high = not_(coordinate < 0.0)
    log_odds = select(is_nearer_high, -coordinate, coordinate)
    distance = width * div(exp(log_odds), 1.0 + exp(log_odds))
    value = select(is_nearer_high, high - distance, low + distance)
    return value, log(width) + log_odds - 2.0 * log1p(exp(log_odds))
