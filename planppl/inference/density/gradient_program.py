"""Evaluates the log density of a recording and its gradient, by a forward and a backward sweep.

The forward sweep stores only what later stages read, and may add up the log density. The backward sweep
recomputes each stage from those cells, and propagates the adjoints, which occupy a second array of cells.
"""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from planppl.codegen.abi import VECTOR_WIDTH
from planppl.inference.density.errors import UnsupportedDensityError
from planppl.inference.density.recording import FIRST_COORDINATE_CELL, LOG_DENSITY_CELL, Recording
from planppl.inference.density.stages import SweepStage, build_stages, build_value_stages
from planppl.ir.dataflow import INF, IrValue, as_float, equal, is_literal, or_, select
from planppl.ir.differentiation import NotDifferentiableError, differentiate_reverse
from planppl.ir.prng import FloatArray
from planppl.runtime.particle_batch import allocate_aligned
from planppl.runtime.sweeps import CellWrite, KernelVisits, Sweep


def _build_forward_kernel(stage: SweepStage, includes_density: bool) -> KernelVisits:
    writes = [CellWrite(output.value, output.cells) for output in stage.outputs]
    if includes_density:
        cells = np.full(len(stage.times), LOG_DENSITY_CELL, np.int32)
        terms = as_float(stage.log_density), select(or_(*stage.faults), -INF, 0.0)
        writes += [CellWrite(term, cells, is_increment=True) for term in terms if not is_literal(term, 0)]
    return KernelVisits(stage.times, stage.constants, stage.inputs, writes)


def _build_backward_kernel(stage: SweepStage, fixed_cells: range, adjoint_offset: int) -> KernelVisits:
    """Return the kernel that propagates the adjoints of `stage`, and then clears those of its outputs."""
    inputs = {node: cells[::-1] for node, cells in stage.inputs.items()}
    active_inputs = {
        node: cells
        for node, cells in inputs.items()
        if not node.is_boolean and (cells.min() < fixed_cells.start or cells.max() >= fixed_cells.stop)
    }
    first_slot = 1 + max((node.index for node in [*inputs, *stage.constants]), default=0)
    cotangents: list[tuple[IrValue, IrValue]] = [(stage.log_density, 1.0)]
    writes = []
    for slot_index, output in enumerate((output for output in stage.outputs if output.is_read), first_slot):
        adjoint = stage.builder.read_slot(slot_index, False)
        inputs[adjoint] = output.cells[::-1] + adjoint_offset
        writes.append(CellWrite(0.0, inputs[adjoint]))
        # A hoisted value may be NaN where only an unselected arm reads it.
        value = select(equal(adjoint, 0.0), 0.0, output.value) if stage.is_hoisted else output.value
        cotangents.append((value, adjoint))
    try:
        gradient = differentiate_reverse(cotangents, list(active_inputs))
    except NotDifferentiableError as error:
        raise UnsupportedDensityError(str(error)) from None
    writes += [
        CellWrite(partial, cells + adjoint_offset, is_increment=True)
        for partial, cells in zip(gradient, active_inputs.values(), strict=True)
        if not is_literal(partial, 0)
    ]
    constants = {node: values[::-1] for node, values in stage.constants.items()}
    return KernelVisits(-stage.times[::-1], constants, inputs, writes)


class ForwardProgram:
    """Owns the forward sweeps and the cells of `recording`. `cells` has the shape (addresses, lanes)."""

    cell_copy_count = 1

    def __init__(
        self, recording: Recording, includes_jacobian: bool, may_compile: bool, read_cells: Iterable[int] = ()
    ) -> None:
        """The sweep of the density also fills `read_cells`."""
        stages, self._cell_count = build_stages(recording, includes_jacobian, read_cells)
        self._recording = recording
        self._stages = stages
        self._may_compile = may_compile
        self._sweeps: list[Sweep] = []
        self._density_sweep = self._create_sweep([_build_forward_kernel(stage, True) for stage in stages])
        self.density_work = self._density_sweep.work  # for one point, in additions
        word_count = self.cell_copy_count * self._cell_count * VECTOR_WIDTH
        self.cells = allocate_aligned(word_count, np.float64).reshape(-1, VECTOR_WIDTH)
        self.cells.fill(0.0)
        self._cell_address = self.cells.ctypes.data
        literals_end = recording.fixed_cells.stop
        self.cells[literals_end - len(recording.literals) : literals_end] = recording.literals[:, None]
        self._coordinates = self.cells[FIRST_COORDINATE_CELL:][: recording.parameter_count]

    def _create_sweep(self, kernels: list[KernelVisits]) -> Sweep:
        self._sweeps.append(Sweep(kernels, self._may_compile))
        return self._sweeps[-1]

    @property
    def compile_seconds(self) -> float:
        """The time that its sweeps have spent on lowering and compiling so far."""
        return sum(sweep.compile_seconds for sweep in self._sweeps)

    @cached_property
    def _state_sweep(self) -> Sweep:
        return self._create_sweep([_build_forward_kernel(stage, False) for stage in self._stages])

    def create_value_sweep(self, read_cells: Iterable[int]) -> Sweep:
        """Return a forward sweep for the stages of `build_value_stages`."""
        stages = build_value_stages(self._recording, read_cells)
        return self._create_sweep([_build_forward_kernel(stage, False) for stage in stages])

    def run_sweep(self, sweep: Sweep, points: FloatArray) -> None:
        """Run the forward `sweep` on the 1 to `VECTOR_WIDTH` columns of `points`."""
        lane_count = points.shape[1]
        self._coordinates[:, :lane_count] = points
        if lane_count < VECTOR_WIDTH:
            self._coordinates[:, lane_count:] = points[:, :1]
        sweep.run(self._cell_address)

    def run_forward(self, points: FloatArray, includes_density: bool) -> FloatArray:
        """Fill the cells for `points`. Return a view of the log densities: 0 unless `includes_density`."""
        log_densities: FloatArray = self.cells[LOG_DENSITY_CELL]
        log_densities.fill(0.0)
        self.run_sweep(self._density_sweep if includes_density else self._state_sweep, points)
        return log_densities[: points.shape[1]]


class GradientProgram(ForwardProgram):
    """Adds the backward sweep, whose adjoints follow the values in `cells`."""

    cell_copy_count = 2

    def __init__(self, recording: Recording, includes_jacobian: bool, may_compile: bool) -> None:
        super().__init__(recording, includes_jacobian, may_compile)
        cell_count = self._cell_count
        self._backward_sweep = self._create_sweep(
            [_build_backward_kernel(stage, recording.fixed_cells, cell_count) for stage in self._stages]
        )
        self.gradient_work = self.density_work + self._backward_sweep.work
        self._gradient = self.cells[cell_count + FIRST_COORDINATE_CELL :][: recording.parameter_count]

    def run_backward(self) -> FloatArray:
        """Return a view of the gradient in every lane, after `run_forward`."""
        self._gradient.fill(0.0)
        self._backward_sweep.run(self._cell_address)
        return self._gradient
