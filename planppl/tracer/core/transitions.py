"""The result of tracing one step: a transition from one shape to the next."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from planppl.ir.dataflow import IrValue
from planppl.tracer.core.state_shapes import StateShape
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.value_shapes import BackwardShape

# The reason why a step ends.
type BoundaryKind = Literal[
    "cut",  # an ordinary step boundary
    "checkpoint",  # a boundary at which the particles may be resampled
    "split",  # the particles are split by the value of `exports[0]`
    "expand",  # each particle is replaced by one for each integer in the range that `exports` bounds
    "finished",  # the model has returned
    "failed",  # an error occurs in every particle
    "waiting",  # the stream has no further row yet
]


class TerminalShape(NamedTuple):
    """The target of a step that leaves no state."""

    discriminator: Literal["terminal"] = "terminal"


class RepeatedResultShape(NamedTuple):
    """A finished state whose result is to be reported again, under new weights."""

    finished_state: StateShape
    discriminator: Literal["repeated result"] = "repeated result"


type TargetShape = StateShape | BackwardShape | TerminalShape
type BatchShape = TargetShape | RepeatedResultShape | None  # None before the program starts


class Transition(NamedTuple):
    """Hold a traced step, its `target_shape`, and the values that it writes to the slots of that shape."""

    boundary_kind: BoundaryKind
    trace: Trace  # has the guards, run-time checks, weight updates, samples and outputs
    target_shape: TargetShape = TerminalShape()
    uniform_values: Sequence[IrValue] = ()
    varying_values: Sequence[IrValue] = ()
    exports: tuple[IrValue, ...] = ()  # further values, which the caller reads after the step
    split_candidates: Sequence[float] = ()  # the outcomes of a split that the checker explores
    tape_record: tuple[IrValue, ...] = ()
    tape_address_slot: int | None = None
    program_counters: tuple[int, ...] = ()  # one per frame; the least advanced subpopulation runs first
    loop_span_index: int | None = None  # of the loop whose iteration the step ends
    is_single_use: bool = False  # the step is valid only for the batch on which it was traced

    @property
    def marginalized_sites(self) -> set[int]:
        """The sites of the variables that this step eliminates, or leaves unsampled at the program's end."""
        graph = self.trace.graph
        remaining_variables = graph.nodes if self.boundary_kind == "finished" else ()
        return graph.marginalized_sites.union(*(variable.sites for variable in remaining_variables))
