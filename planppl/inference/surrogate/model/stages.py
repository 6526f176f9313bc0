"""Turns recorded steps into *stages*: transitions of a state-space model, with their factors."""

from collections.abc import Sequence
from enum import IntEnum
from functools import cached_property

from planppl.inference.surrogate.errors import SurrogateUnsupportedError
from planppl.inference.surrogate.model.factors import Dependence, Factor, find_factors
from planppl.inference.surrogate.model.recording import (
    PARAMETER_TABLE,
    RecordedTransition,
    list_output_values,
    replace_output_nodes,
)
from planppl.ir.dataflow import IrBuilder, IrNode, IrValue, is_boolean, sort_topologically, sum_terms
from planppl.ir.differentiation import differentiate_reverse
from planppl.ir.operations import OPERATIONS, Opcode
from planppl.ir.rewriting import replace_nodes
from planppl.runtime.scan import read_field
from planppl.tracer.core.output_records import Output
from planppl.tracer.core.prediction_records import Prediction

INPUT_TABLE = "inputs"  # the logged uniform values of each row
ANCHOR_TABLE = "anchor"  # the mean of each slot, and then a square root of the latent slots' covariance
# Latent slots plus noises. The size of a stage's programs is quadratic in it.
MAX_STAGE_DIMENSION = 64

type Gradient = dict[int, IrValue]  # the partial derivatives that may be nonzero, by index in `variables`


class ValueKind(IntEnum):
    """Classifies a varying value. The kind of an operation is the largest among its operands."""

    PARAMETER = 0  # a function of the static parameters
    LATENT = 1  # a function of those and of Gaussian noise
    OPAQUE = 2  # anything else, which the smoother does not compute


type SlotKinds = tuple[ValueKind, ...]


def classify_values(values: Sequence[IrValue], slot_kinds: SlotKinds) -> list[ValueKind]:
    """Return the kind of each of `values`, which read varying slots of `slot_kinds`."""
    kinds: dict[IrValue, ValueKind] = {}
    for node in sort_topologically(values, include_uniform=False):
        if node.opcode is Opcode.SLOT:
            kinds[node] = slot_kinds[node.index]
        elif node.opcode in OPERATIONS:
            kinds[node] = max(kinds.get(arg, ValueKind.PARAMETER) for arg in node.args)
        elif node.opcode is Opcode.RANDOM_NORMAL and not node.args:
            kinds[node] = ValueKind.LATENT
        elif node.opcode is Opcode.LOAD and node.table_name == PARAMETER_TABLE:
            kinds[node] = ValueKind.PARAMETER
        else:
            kinds[node] = ValueKind.OPAQUE
    return [kinds.get(value, ValueKind.PARAMETER) for value in values]


def classify_slots(values: Sequence[IrValue], slot_kinds: SlotKinds, min_kind: ValueKind) -> SlotKinds:
    """Return the kinds, at least `min_kind`, of the slots that store `values`. No Boolean is latent."""
    kinds = (max(kind, min_kind) for kind in classify_values(values, slot_kinds))
    return tuple(
        ValueKind.OPAQUE if kind is ValueKind.LATENT and is_boolean(value) else kind
        for kind, value in zip(kinds, values, strict=True)
    )


def list_latent_slots(slot_kinds: SlotKinds) -> list[int]:
    """Return the indices of the latent slots among `slot_kinds`."""
    return [slot for slot, kind in enumerate(slot_kinds) if kind is ValueKind.LATENT]


class Stage:
    """Maps slots of `source_kinds` and standard normal noises to `next_values` and to log weights.

    The values read the varying slots, the noises and the fields of scan tables.
    """

    def __init__(
        self,
        builder: IrBuilder,
        source_kinds: SlotKinds,
        target_kinds: SlotKinds,
        next_values: Sequence[IrValue],
        terms: Sequence[IrValue] = (),
        yields: Sequence[Output] = (),
    ) -> None:
        self.builder = builder
        self.source_kinds, self.target_kinds = source_kinds, target_kinds
        self.source_slots, self.target_slots = map(list_latent_slots, (source_kinds, target_kinds))
        self.next_values = {
            slot: value for slot, value in enumerate(next_values) if target_kinds[slot] < ValueKind.OPAQUE
        }
        self.terms = terms
        self.yields = yields
        self.predictions: Sequence[Prediction] = ()
        self.has_other_weights = False  # whether `terms` include a `factor` or an `assume`
        nodes = sort_topologically([*terms, *self.next_values.values()])
        self.noises = [node for node in nodes if node.opcode is Opcode.RANDOM_NORMAL]
        self.variables = [*(builder.read_slot(slot, False) for slot in self.source_slots), *self.noises]
        if len(self.variables) > MAX_STAGE_DIMENSION:
            raise SurrogateUnsupportedError(f"a step has over {MAX_STAGE_DIMENSION} Gaussian variables")
        roots = [*terms, *self.next_values.values(), *(*list_output_values(output) for output in yields)]
        self.slot_nodes = [node for node in sort_topologically(roots) if node.opcode is Opcode.SLOT]
        dependence = Dependence(roots, self.variables)
        self.constant_term = sum_terms(term for term in terms if term not in dependence.nodes)
        self.factors: list[Factor] = [
            *find_factors(term, dependence) for term in terms if term in dependence.nodes
        ]
        self.dependence = Dependence([*roots, *(factor.predictor for factor in self.factors)], self.variables)

    @property
    def next_latent_values(self) -> list[IrValue]:
        """Return the values of the target's latent slots."""
        return [self.next_values[slot] for slot in self.target_slots]

    @property
    def is_linear(self) -> bool:
        """Return whether the transition and the predictors are all affine."""
        values = [*self.next_latent_values, *(factor.predictor for factor in self.factors)]
        return all(map(self.dependence.is_affine, values))

    def compute_gradient(self, value: IrValue) -> Gradient:
        """Return the derivatives of `value` in `variables`."""
        partials = differentiate_reverse([(value, 1.0)], self.variables)
        return {index: item for index, item in enumerate(partials) if isinstance(item, IrNode) or item}

    @cached_property
    def transition_gradients(self) -> list[Gradient]:
        """Return the gradient of each of `next_latent_values`."""
        return list(map(self.compute_gradient, self.next_latent_values))

    @cached_property
    def predictor_gradients(self) -> list[Gradient]:
        """Return the gradient of each factor's predictor."""
        return [self.compute_gradient(factor.predictor) for factor in self.factors]

    def map_slots(self, state: Sequence[IrValue]) -> dict[IrNode, IrValue]:
        """Return, for each node that reads a slot, that slot's entry of `state`."""
        nodes = *self.slot_nodes, *self.variables[: len(self.source_slots)]
        return {node: state[node.index] > 0.0 if node.is_boolean else state[node.index] for node in nodes}


def read_inputs(recorded: RecordedTransition) -> dict[IrNode, IrNode]:
    """Return, for each input of `recorded`, its field of `INPUT_TABLE`."""
    return {
        node: read_field(node.builder, INPUT_TABLE, field, is_uniform=True)
        for field, node in enumerate(recorded.inputs)
    }


def build_stage(recorded: RecordedTransition, source_kinds: SlotKinds, target_kinds: SlotKinds) -> Stage:
    """Return the stage of the step `recorded`, between slots of `source_kinds` and of `target_kinds`."""
    if ValueKind.OPAQUE in classify_values(recorded.terms, source_kinds):
        raise SurrogateUnsupportedError("a weight depends on a draw that is not Gaussian, or on a lookup")
    fields = {
        node: field > 0.0 if node.is_boolean else field for node, field in read_inputs(recorded).items()
    }
    values = replace_nodes([*recorded.terms, *recorded.transition.varying_values], fields)
    term_count = len(recorded.terms)
    stage = Stage(
        recorded.transition.trace.builder,
        source_kinds,
        target_kinds,
        values[term_count:],
        values[:term_count],
        [replace_output_nodes(output, fields) for output in recorded.yields],
    )
    if recorder := recorded.transition.trace.prediction_recorder:
        stage.predictions = [prediction.replace_nodes(fields) for prediction in recorded.predictions]
        stage.has_other_weights = recorder.has_other_weights
    if any(source_kinds[node.index] is ValueKind.OPAQUE for node in stage.slot_nodes):
        raise SurrogateUnsupportedError("a yield depends on an earlier draw that is not Gaussian")
    return stage


def build_anchor_stage(slot_kinds: SlotKinds) -> Stage:
    """Return the stage that draws slots of `slot_kinds` from the Gaussian in `ANCHOR_TABLE`."""
    builder = IrBuilder()
    values: list[IrValue] = [read_field(builder, ANCHOR_TABLE, slot) for slot in range(len(slot_kinds))]
    latent_slots = list_latent_slots(slot_kinds)
    noises = [builder.random_normal() for _ in latent_slots]
    for row, slot in enumerate(latent_slots):
        first_field = len(slot_kinds) + row * len(noises)
        values[slot] += sum_terms(
            read_field(builder, ANCHOR_TABLE, field) * noise
            for field, noise in enumerate(noises, first_field)
        )
    return Stage(builder, (), slot_kinds, values)
