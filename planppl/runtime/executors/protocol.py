"""The interface between the state machine and an executor."""

from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from planppl.ir.prng import FloatArray
from planppl.ir.step import Step, StopEvent
from planppl.runtime.context import ExecutionContext
from planppl.runtime.particle_batch import ParticleBatch

# NumPy, the vector VM, or a compiled kernel.
type ExecutionTier = Literal["arrays", "looped", "compiled"]
# The index of each executed step that has moments, and all of their (mean, variance) pairs in one flat array.
type MomentLog = tuple[NDArray[np.int64], FloatArray]


class Executor(Protocol):
    """Execute steps on particle batches."""

    def add_step(self, context: ExecutionContext, step: Step, step_index: int) -> None:
        """Prepare `step`, which `take_moments` identifies by `step_index`."""

    def get_execution_tier(self, step: Step) -> ExecutionTier:
        """Return how `step` is currently executed."""

    def get_visit_count(self, step: Step) -> int:
        """Return how many times `step` has been committed."""

    def compile_self_loops(self, context: ExecutionContext, particle_count: int) -> None:
        """Compile each step that repeats itself for `particle_count` particles, if supported."""

    def take_moments(self) -> MomentLog:
        """Return and clear the moments of the steps executed since the last call."""

    def resample_if_due(self, context: ExecutionContext, batch: ParticleBatch) -> None:
        """Resample `batch` if its last step was a checkpoint and its ESS is below the threshold."""

    def advance_batch(
        self, context: ExecutionContext, batch: ParticleBatch, is_only_batch: bool
    ) -> StopEvent:
        """Execute steps on `batch` until one stops it. Unless `is_only_batch`, pause at each checkpoint."""

    def compact_tape(self, context: ExecutionContext, batch: ParticleBatch, tape_slot: int) -> None:
        """Free the records that no live particle of `batch` reaches from `tape_slot`, if supported."""
