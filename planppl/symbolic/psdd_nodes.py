"""The graph node of a PSDD variable, which is a vector of bits with two log-weights for each.

Observations only add to the log-weights. Their pending contribution to the particle's log-weight is
`log_weight_offset` plus the circuit's log-mass, which one pass computes for any number of observations.
"""

from collections.abc import Iterable, Mapping, Sequence

from planppl.ir import dataflow
from planppl.ir.dataflow import INF, IrBuilder, IrNode, IrValue, as_float, equal, is_literal, maximum, select
from planppl.symbolic.abstract_values import UnkD
from planppl.symbolic.expressions import Scalar, Var, is_number, select_by_value
from planppl.symbolic.nodes import Node
lazy from planppl.psdd.formula import Formula
lazy from planppl.psdd.tracing.circuit_passes import trace_bit_marginals, trace_log_mass, trace_state_sample
lazy from planppl.psdd.tracing.interning import InternedPsdd, intern_psdd

PSDD_FAMILY = "Psdd"
SAMPLED_PSDD_FAMILY = "PsddDrawn"  # each bit has one log-weight of zero and one of -inf
PSDD_FAMILIES = (PSDD_FAMILY, SAMPLED_PSDD_FAMILY)
type LogWeightPair = tuple[IrValue, IrValue]  # of a bit if it is false, and if it is true


class PsddNode(Node):
    """The distribution of a PSDD variable. It has no parents, and it stays in the graph once it is sampled.

    Its `params` are `has_pending_weight` as a float, `log_weight_offset`, and then the `log_weights`.
    """

    __slots__ = ("has_pending_weight", "log_weight_offset", "log_weights", "psdd_json")

    def __init__(
        self,
        family_name: str,
        psdd_json: str,
        has_pending_weight: bool,
        log_weight_offset: IrValue,
        log_weights: tuple[IrValue, ...] = (),
    ) -> None:
        """`psdd_json` is the serialized circuit, or is empty if the node is sampled or not loaded."""
        super().__init__(family_name, float(has_pending_weight), log_weight_offset, *log_weights)
        self.psdd_json = psdd_json
        self.has_pending_weight = has_pending_weight
        self.log_weight_offset = log_weight_offset
        self.log_weights = log_weights  # a `LogWeightPair` for each bit, concatenated

    @property
    def bit_count(self) -> int:
        return len(self.log_weights) // 2

    @property
    def is_sampled(self) -> bool:
        return self.family_name == SAMPLED_PSDD_FAMILY

    @property
    def interned_psdd(self) -> InternedPsdd:
        return intern_psdd(self.psdd_json)

    def with_params(self, params: Iterable[Scalar]) -> PsddNode:
        return make_psdd_node(self.family_name, self.psdd_json, list(params))

    def with_pending_weight(self, has_pending_weight: bool, log_weight_offset: IrValue) -> PsddNode:
        """Return a copy with these values of `has_pending_weight` and `log_weight_offset`."""
        return type(self)(
            self.family_name, self.psdd_json, has_pending_weight, log_weight_offset, self.log_weights
        )

    def compute_log_mass(self) -> IrValue:
        """Return the logarithm of the sum, over all states, of the probability times the bits' weights."""
        if self.is_sampled:
            return dataflow.sum_terms(
                map(maximum, self.log_weights[::2], self.log_weights[1::2], strict=True)
            )
        return trace_log_mass(self.interned_psdd.psdd, self.log_weights)

    def compute_bit_marginals(self) -> list[IrValue]:
        """Return the probability that each bit is true."""
        if self.is_sampled:
            return [as_float(true > -INF) for true in self.log_weights[1::2]]
        return trace_bit_marginals(self.interned_psdd.psdd, self.log_weights)

    def sample_bits(self, builder: IrBuilder) -> list[IrValue]:
        """Return a joint sample of the bits, with random numbers from `builder`."""
        if self.is_sampled:
            return [true > -INF for true in self.log_weights[1::2]]
        return trace_state_sample(self.interned_psdd.psdd, self.log_weights, builder)

    def bind_bits(self, bits: Sequence[IrValue]) -> PsddNode:
        """Return the sampled node whose value is `bits`. It keeps the pending weight."""
        log_weights = tuple(select(bit, *logs) for bit in bits for logs in ((-INF, 0.0), (0.0, -INF)))
        offset = self.log_weight_offset + self.compute_log_mass() if self.has_pending_weight else 0.0
        return PsddNode(SAMPLED_PSDD_FAMILY, "", self.has_pending_weight, offset, log_weights)

    def get_sampled_bit(self, index: IrValue) -> IrValue:
        """Return the bit at `index` of a sampled node."""
        return select_entry(self.log_weights[1::2], index) > -INF

    def add_log_weights(self, index: IrValue, increments: LogWeightPair) -> PsddNode:
        """Return a copy with `increments` added to the log-weights of the bit at `index`."""
        log_weights = list(self.log_weights)
        for bit_index in range(self.bit_count) if isinstance(index, IrNode) else [int(index)]:
            for value in 0, 1:
                log_weights[2 * bit_index + value] += select(equal(index, bit_index), increments[value], 0.0)
        return PsddNode(
            self.family_name,
            self.psdd_json,
            self.has_pending_weight,
            self.log_weight_offset,
            tuple(log_weights),
        )

    def condition_on(self, formula: Formula) -> PsddNode | None:
        """Return the node given that `formula` holds, or None if that is impossible under any weights."""
        conditioned, log_probability = self.interned_psdd.condition_on(formula)
        if conditioned is None:
            return None
        if conditioned is self.interned_psdd:
            return self
        offset = self.log_weight_offset + log_probability
        return PsddNode(PSDD_FAMILY, conditioned.json_text, True, offset, self.log_weights)


class UnloadedPsddNode(PsddNode, UnkD):
    """A PSDD in the checker, with no circuit or log-weights. `log_weight_offset` is any unknown number."""

    __slots__ = ()

    def compute_bit_marginals(self) -> list[IrValue]:
        return [] if self.is_sampled else [self.log_weight_offset]

    def sample_bits(self, builder: IrBuilder) -> list[IrValue]:
        return [builder.random_normal() > 0.0]

    def bind_bits(self, bits: Sequence[IrValue]) -> PsddNode:
        return UnloadedPsddNode(SAMPLED_PSDD_FAMILY, "", False, as_float(bits[0]))

    def get_sampled_bit(self, index: IrValue) -> IrValue:
        return self.log_weight_offset + index > 0.0

    def add_log_weights(self, index: IrValue, increments: LogWeightPair) -> PsddNode:
        return self


def make_psdd_node(family_name: str, psdd_json: str, params: Sequence[Scalar]) -> PsddNode:
    """Return the node whose `params` are these. One without log-weights is the checker's."""
    pending_flag, log_weight_offset, *log_weights = (param for param in params if is_number(param))
    node_class = PsddNode if log_weights else UnloadedPsddNode
    return node_class(
        family_name, psdd_json, not is_literal(pending_flag, 0), log_weight_offset, tuple(log_weights)
    )


def get_psdd_node(nodes: Mapping[Var, Node], vector: Var) -> PsddNode:
    """Return the node in `nodes` of the PSDD variable `vector`."""
    node = nodes[vector]
    assert isinstance(node, PsddNode)
    return node


def select_entry(options: Sequence[IrValue], index: IrValue) -> IrValue:
    """Return the element of `options` at `index`. A single option stands for every index."""
    if isinstance(index, IrNode) or len(options) == 1:
        return select_by_value(index, range(len(options)), options)
    return options[int(index)]
