"""Steps: the transitions of the state machine that the runtime executes.

A step is straight-line arithmetic that takes a particle batch from one shape (a layout of slots) to the next.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from planppl.ir.dataflow import IrNode, IrValue
from planppl.ir.operations import Opcode

# "unknown": no step matches the batch. "paused": a step asked to return to the caller. "fault": a runtime
# check failed. "extinct": every weight is zero. "budget": the time slice or the merge interval has ended.
type StopReason = Literal["unknown", "paused", "fault", "extinct", "budget"]

# An executor returns to its caller this often, which bounds the latency of interrupts and progress reports.
TIME_SLICE_SECONDS = 0.2


class WeightDiagnostics(NamedTuple):
    """Hold what the degeneracy alarms need to know about a step's log-weight.

    On data that the particles explain, it has the mean `expected_log_weight - log(entropy_power) / 2`.
    """

    row: IrValue  # uniform: the iteration of the loop over the data, or -1
    expected_log_weight: IrValue  # uniform; -inf if it is unknown
    entropy_power: IrValue  # varying, or else 1


@dataclass(eq=False)
class Step:
    """Describe one transition. Its nodes share one `IrBuilder` and read the slots of `source_shape`.

    A uniform node or a literal is valid wherever a varying node is. A Boolean is stored as 0 or 1.
    """

    source_shape: int = 0
    target_shape: int = 0
    # Uniform Booleans. The step applies if all hold. Steps from one shape are mutually exclusive.
    guards: tuple[IrValue, ...] = ()
    # Booleans. If one holds in a particle that was alive on entry, the step is not committed.
    faults: tuple[IrValue, ...] = ()
    # Added to the log-weight of each live particle, or to the batch's `shared_log_weight` if it is uniform.
    # NaN or +inf counts as a fault.
    log_weight: IrValue = 0.0
    # The slots of `target_shape`. An entry of `uniform_slots` may be a `REDUCE_MAX` node.
    uniform_slots: tuple[IrValue, ...] = ()
    varying_slots: tuple[IrValue, ...] = ()
    # The indices of the varying slots that only symbolic Gaussians refer to. They may round differently.
    gaussian_slots: frozenset[int] = frozenset()
    # The increment of the batch's draw counter. Draw k of the step is keyed by the counter plus k.
    draw_count: int = 0
    # Whether the batch may be resampled after the step.
    is_checkpoint: bool = False
    # The per-particle (mean, variance) of each output, to be mixed under the new weights.
    moments: tuple[tuple[IrValue, IrValue], ...] = ()
    # Values returned to the caller with the new weights, before any resampling. Requires `should_pause`.
    exports: tuple[IrValue, ...] = ()
    # A record for the tape: written once if all of it is uniform, else once per particle. Its first entry
    # is the address of the lineage's previous record, or -1.
    record: tuple[IrValue, ...] = ()
    # The index of the varying slot of `target_shape` that holds a tape address, if any.
    tape_slot: int | None = None
    # Whether control returns to the caller after the step.
    should_pause: bool = False
    # None if the step does not change the particles' relative weights.
    diagnostics: WeightDiagnostics | None = None

    def iterate_remaining_trip_counts(self) -> Iterator[IrValue]:
        """Yield `limit - counter` for each guard `counter < limit` on a slot that a self-loop increments."""
        if self.source_shape != self.target_shape:
            return
        for guard in self.guards:
            if isinstance(guard, IrNode) and guard.opcode is Opcode.LT:
                counter, limit = guard.args
                is_slot = isinstance(counter, IrNode) and counter.opcode is Opcode.SLOT
                if is_slot and counter + 1.0 in self.uniform_slots:
                    yield limit - counter


class StopEvent(NamedTuple):
    """Report why an executor returned, and the step that paused or failed, if any."""

    reason: StopReason
    step: Step | None
