"""Lowers and runs sweeps, which `codegen.cpu.sweep` defines. A kernel is compiled once that pays off."""

import ctypes
import math
import time
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planppl.codegen.abi import STRUCT_FIELDS, VECTOR_WIDTH
from planppl.codegen.cpu import libraries
from planppl.codegen.cpu.vm_encoding import encode_vector_instructions
from planppl.codegen.linear_ir import LinearInstruction, SweepKernel
from planppl.codegen.llvm.jit import JitLibrary
from planppl.codegen.scheduling.scalar_scheduler import ScalarScheduler
from planppl.codegen.scheduling.vector_scheduler import RowWrite, schedule_vector_instructions
from planppl.ir.dataflow import IrNode, IrValue
from planppl.ir.operations import OPCODE_TABLE, Opcode
from planppl.ir.prng import FloatArray
from planppl.runtime.executors.tiering import COMPILE_BASE_NS, COMPILE_NS_PER_OPERATION
from planppl.runtime.particle_batch import allocate_aligned

type AddressArray = NDArray[np.int32]

MAX_COMPILED_INSTRUCTIONS = 20_000  # a longer kernel stays in the interpreter, which bounds the compile time
# Empirical: what the interpreter spends on an instruction beyond the compiled code, in nanoseconds.
INTERPRETER_OVERHEAD_NS = 2.0
# The overhead of interpreting a kernel, in nanoseconds, from which the object cache is searched for it.
CACHE_LOOKUP_NS = 3e6
# The assumed probability that an `IF` region runs. Many only check for an error.
REGION_PROBABILITY = 0.25
# A longer kernel has more live values than the first-level cache holds, and is slower by about this factor.
MAX_CACHED_INSTRUCTIONS = 2500
UNCACHED_COST_FACTOR = 3

_SWEEP_TYPE = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)
_FIELD_OFFSETS = frozendict(
    {name: field.word_offset for name, field in STRUCT_FIELDS["SweepSegment"].items()}
)


class CellWrite(NamedTuple):
    """Describe one output of a kernel."""

    value: IrValue
    addresses: AddressArray  # by visit
    is_increment: bool = False


class KernelVisits(NamedTuple):
    """Describe a kernel as a graph over varying slots, with the value of each slot at each visit."""

    times: FloatArray  # by visit, increasing. A sweep orders all visits by time.
    constants: Mapping[IrNode, FloatArray]
    inputs: Mapping[IrNode, AddressArray]
    writes: Sequence[CellWrite]  # a cell that one of them overwrites is read before that


@cache
def _load_interpreter() -> JitLibrary:
    return libraries.SWEEP_VM.load_library()


class _LoweredKernel:
    """Own the code of `visits`, and the arrays that its segments point to."""

    def __init__(self, visits: KernelVisits) -> None:
        self.times = visits.times
        constants = {node.index + 1: values for node, values in visits.constants.items()}
        addresses = {node.index + 1: cells for node, cells in visits.inputs.items()}
        rows_by_array = {id(cells): row for row, cells in addresses.items()}
        first_free_row = 1 + max([0, *constants, *addresses])
        writes = []
        for new_row, (value, cells, is_increment) in enumerate(visits.writes, first_free_row):
            row = rows_by_array.get(id(cells), new_row)
            addresses[row] = cells
            writes.append(RowWrite(Opcode.STORE_EXTRA_ROW if is_increment else Opcode.STORE_ROW, row, value))
        scalars = ScalarScheduler()
        instructions = schedule_vector_instructions(scalars, writes)

        row_opcodes = (Opcode.SLOT, Opcode.STORE_ROW, Opcode.STORE_EXTRA_ROW)
        rows = dict.fromkeys(int(row) for opcode, _, row in instructions if opcode in row_opcodes)
        constant_rows = [row for row in rows if row in constants]
        address_rows = [row for row in rows if row in addresses]
        new_rows = {row: new_row for new_row, row in enumerate(constant_rows + address_rows, 1)}
        instructions = [
            LinearInstruction(opcode, args, new_rows[int(immediate)] if opcode in row_opcodes else immediate)
            for opcode, args, immediate in instructions
        ]
        literals = tuple(instruction.immediate for instruction in scalars.instructions)
        self.code = SweepKernel(tuple(instructions), literals, len(constant_rows), len(address_rows))
        self.constants = np.array([constants[row] for row in constant_rows], float).T.copy()
        self.addresses = np.array([addresses[row] for row in address_rows], np.int32).T.copy()
        self.literals = np.array(literals, float)
        self.routines = [table for table in scalars.table_indices if not isinstance(table, str)]
        self.tables = np.array([routine.table.ctypes.data for routine in self.routines], np.int64)
        words, self.register_count = encode_vector_instructions(instructions)
        self.bytecode = np.array(words, np.int32)
        self.library: JitLibrary | None = None
        self.was_looked_up = False

    @property
    def work(self) -> float:
        """Return the cost of all visits for one lane, in additions."""
        cost, depth = 0.0, 0
        for opcode, _, _ in self.code.instructions:
            depth += (opcode is Opcode.IF) - (opcode is Opcode.END_IF)
            cost += OPCODE_TABLE[opcode].budget_cost * REGION_PROBABILITY**depth
        if len(self.code.instructions) > MAX_CACHED_INSTRUCTIONS:
            cost *= UNCACHED_COST_FACTOR
        return len(self.times) * (cost + sum(routine.cost for routine in self.routines))

    def build_segments(
        self, first_visits: NDArray[np.intp], visit_counts: NDArray[np.intp]
    ) -> NDArray[np.int64]:
        """Return a row of `SweepSegment` words for each of `first_visits`."""
        code = self.code
        fields = {
            "kernel": self.library.get_symbol_address("run_segment")
            if self.library
            else _load_interpreter().get_symbol_address("interpret_segment"),
            "bytecode": self.bytecode.ctypes.data,
            "literals": self.literals.ctypes.data,
            "tables": self.tables.ctypes.data,
            "constant_count": code.constant_count,
            "address_count": code.address_count,
            "constants": self.constants.ctypes.data
            + first_visits * code.constant_count * self.constants.itemsize,
            "addresses": self.addresses.ctypes.data
            + first_visits * code.address_count * self.addresses.itemsize,
            "visit_count": visit_counts,
        }
        return np.column_stack(np.broadcast_arrays(*(fields[name] for name in _FIELD_OFFSETS)))

    def should_compile(self, sweep_count: int) -> bool:
        """Return whether to leave the interpreter after `sweep_count` sweeps."""
        size = len(self.code.instructions)
        overhead_ns = INTERPRETER_OVERHEAD_NS * size * len(self.times) * sweep_count
        if self.library or size > MAX_COMPILED_INSTRUCTIONS or overhead_ns < CACHE_LOOKUP_NS:
            return False
        if not self.was_looked_up:
            self.was_looked_up = True
            if libraries.SWEEP_KERNEL.is_cached(self.code):
                return True
        return overhead_ns > COMPILE_BASE_NS + COMPILE_NS_PER_OPERATION * size


class Sweep:
    """Execute the visits of `kernels` in order of time. They are compiled only if `may_compile`."""

    def __init__(self, kernels: Sequence[KernelVisits], may_compile: bool = True) -> None:
        start_time = time.perf_counter()
        self._kernels = [_LoweredKernel(kernel) for kernel in kernels if kernel.writes]
        self._may_compile = may_compile
        self._sweep_count = 0
        self.select_visits(-math.inf, math.inf)
        register_count = max((kernel.register_count for kernel in self._kernels), default=0)
        self._registers = allocate_aligned(VECTOR_WIDTH * (register_count + 1), np.float64)
        self._registers.fill(0.0)
        self._run_native = _SWEEP_TYPE(_load_interpreter().get_symbol_address("run_sweep"))
        self._register_address = self._registers.ctypes.data
        self.compile_seconds = time.perf_counter() - start_time

    def select_visits(self, start_time: float, stop_time: float) -> None:
        """Make later runs execute only the visits from `start_time` up to `stop_time`, and update `work`."""
        ranges = [slice(*kernel.times.searchsorted([start_time, stop_time])) for kernel in self._kernels]
        times = [kernel.times[visits] for kernel, visits in zip(self._kernels, ranges, strict=True)]
        self.work = sum(  # for one lane, in additions
            kernel.work * (len(selected) / len(kernel.times))
            for kernel, selected in zip(self._kernels, times, strict=True)
            if len(selected)
        )
        order = np.argsort(np.concatenate([[], *times]), kind="stable")
        owners = np.repeat(np.arange(len(times)), list(map(len, times)))[order]
        starts = np.flatnonzero(np.diff(owners, prepend=-1))
        lengths = np.diff(starts, append=len(owners))
        self._segment_owners = owners[starts]
        self._segments = np.empty((len(starts), len(_FIELD_OFFSETS)), np.int64)
        for index, (kernel, visits) in enumerate(zip(self._kernels, ranges, strict=True)):
            counts = lengths[self._segment_owners == index]
            first_visits = visits.start + counts.cumsum() - counts
            self._segments[self._segment_owners == index] = kernel.build_segments(first_visits, counts)
        self._segment_address = self._segments.ctypes.data

    def run(self, cell_address: int) -> None:
        """Execute every visit on the cells that start at the memory address `cell_address`."""
        self._sweep_count += 1
        if self._may_compile and self._sweep_count.bit_count() == 1:
            start_time = time.perf_counter()
            self._compile_hot_kernels()
            self.compile_seconds += time.perf_counter() - start_time
        self._run_native(self._segment_address, len(self._segments), cell_address, self._register_address)

    def _compile_hot_kernels(self) -> None:
        """Compile each kernel for which that would pay off by the next check, at twice the sweep count."""
        for index, kernel in enumerate(self._kernels):
            if kernel.should_compile(2 * self._sweep_count):
                kernel.library = libraries.SWEEP_KERNEL.load_library(kernel.code)
                address = kernel.library.get_symbol_address("run_segment")
                self._segments[self._segment_owners == index, _FIELD_OFFSETS["kernel"]] = address
