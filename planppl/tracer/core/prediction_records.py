"""The records that a step keeps for each `observe`, if the run reports predictions of the observations."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from planppl.ir.dataflow import IrNode, IrValue
from planppl.symbolic.graph import SymbolicGraph
from planppl.symbolic.hoisting import HoistResult
from planppl.symbolic.marginals import MarginalComponent
from planppl.symbolic.nodes import Node
from planppl.tracer.core.values import Value
lazy from planppl.ir.rewriting import replace_nodes

LOG_STUDENT_T = "LogStudentT"  # the family name of a component whose logarithm is a StudentT


class PredictionFields[T](NamedTuple):
    """Holds the numbers of one prediction in each particle: IR values in a trace, and arrays in a run."""

    is_executed: T
    log_prior_weight: T  # the sum of the step's earlier weight updates
    observed: T  # NaN where the value is missing, or is not a number
    is_present: T
    mean: T  # NaN without a closed form, as are the next two
    variance: T
    pit: T
    log_likelihood: T
    loop_index: T  # uniform: the iteration of the outermost loop, or -1


class Prediction(NamedTuple):
    """Describes the distribution of one observed number, given each particle's earlier observations."""

    span_index: int  # of the call of `observe`
    item_index: int | None  # within an observed vector
    fields: PredictionFields[IrValue]
    cell_indices: tuple[IrValue, ...]  # uniform: the data cells that the value is or is computed from
    is_cell: bool  # whether the value is the first of those cells. Any second one is then the whole vector
    components: tuple[MarginalComponent, ...]  # empty without a closed form

    @property
    def needs_pit(self) -> bool:
        """Whether the run must compute `fields.pit` from `components`."""
        return bool(self.components) and isinstance(pit := self.fields.pit, float) and math.isnan(pit)

    def iterate_values(self, with_components: bool) -> Iterator[IrValue]:
        """Yield the fields and the cell indices, and if `with_components` the numbers of each component."""
        yield from (*self.fields, *self.cell_indices)
        for component in self.components if with_components else ():
            yield from (component.weight, component.offset, component.scale, *component.params)

    def replace_nodes(self, replacements: Mapping[IrNode, IrValue]) -> Prediction:
        """Return this prediction with `replacements` applied to all its values."""
        values = iter(replace_nodes(list(self.iterate_values(with_components=True)), replacements))
        return self._replace(
            fields=PredictionFields(*(next(values) for _ in self.fields)),
            cell_indices=tuple(next(values) for _ in self.cell_indices),
            components=tuple(
                component._replace(
                    weight=next(values),
                    offset=next(values),
                    scale=next(values),
                    params=tuple(next(values) for _ in component.params),
                )
                for component in self.components
            ),
        )


class ObservedItem(NamedTuple):
    """Holds a scalar `value` that an `observe` has read, and its `number` under the mask `is_present`."""

    value: Value
    is_present: IrValue
    number: IrValue


class ObservedNode(NamedTuple):
    """Holds a `node` that an `observe` is about to condition on, with a copy of the `graph` at that point."""

    node: Node
    hoist: HoistResult
    graph: SymbolicGraph
    update_index: int  # the number of weight updates in the trace by then


@dataclass
class ObservationScope:
    """Collects what the handler of one `observe` reads and conditions on."""

    items: list[ObservedItem] = field(default_factory=list)
    nodes: list[ObservedNode] = field(default_factory=list)


@dataclass
class PredictionRecorder:
    """Holds the `predictions` of one trace, in the order of execution."""

    predictions: list[Prediction] = field(default_factory=list)
    scope: ObservationScope | None = None  # of the running `observe`
    has_other_weights: bool = False  # whether a `factor` or an `assume` has run outside any `observe`
