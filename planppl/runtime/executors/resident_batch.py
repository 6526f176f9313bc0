"""A batch of one particle that stays in the driver's memory, so that advancing it is one native call."""

from collections.abc import Callable, Mapping
from ctypes import c_double

from planppl.codegen.abi import DriverStatus
from planppl.ir.prng import FloatArray
from planppl.runtime.context import ExecutionContext
from planppl.runtime.executors.driver_memory import DriverMemory
from planppl.runtime.executors.tiering import NativeStep
from planppl.runtime.particle_batch import ParticleBatch

_PAUSED = int(DriverStatus.PAUSED)
_NO_MATCHING_STEP = int(DriverStatus.NO_MATCHING_STEP)


class ResidentBatch:
    """Advances `batch`, whose attributes are stale until `store_batch`.

    Until then the runtime must advance no other batch, and no table may be reallocated. `steps_by_address`
    has the executor's steps, and `run_driver` is its native entry point.
    """

    def __init__(
        self,
        context: ExecutionContext,
        batch: ParticleBatch,
        memory: DriverMemory,
        steps_by_address: Mapping[int, NativeStep],
        run_driver: Callable[[int], int],
        budget: int,
    ) -> None:
        memory.load_batch(context, batch, is_only_batch=True)
        self._context = context
        self._batch = batch
        self._memory = memory
        self._steps_by_address = steps_by_address
        self._run_driver = run_driver
        self._budget = budget
        self.state = memory.state
        self.state.thread_pool = self.state.is_cancelled = 0
        self._moments = (c_double * self.state.moment_capacity).from_address(self.state.moments)
        self._last_step: NativeStep | None = None
        self.has_stalled = False  # the driver has made a request that only the executor can serve

    def advance_batch(self) -> NativeStep | None:
        """Execute steps until one pauses or none applies. Return the last that was committed, if any."""
        state = self.state
        state.remaining_budget = self._budget
        state.committed_step = state.moment_count = state.moment_step_count = 0
        status = self._run_driver(self._memory.address)
        if status != _PAUSED and status != _NO_MATCHING_STEP:
            self.has_stalled = True
        if address := state.committed_step:
            self._last_step = step = self._steps_by_address[address]
            return step
        return None

    def read_moments(self) -> list[float]:
        """Return the moments of the steps that the latest `advance_batch` has committed."""
        moments: list[float] = self._moments[: self.state.moment_count]
        return moments

    def export_uniform_values(self, step: NativeStep, scalar_values: FloatArray) -> None:
        """Set the exports of the context to those of `step`, from a copy of its `scalar_values`."""
        self._context.exports = [scalar_values[index : index + 1] for index in step.linear_ir.exports]

    def store_batch(self) -> None:
        """Copy the state back to the batch, and discard any moments."""
        self.state.moment_count = self.state.moment_step_count = 0
        if self._last_step:
            self._memory.store_resampling(self._batch)
            self._memory.store_step(self._context, self._batch, self._last_step)
