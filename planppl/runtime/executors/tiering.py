"""Tiered compilation: a step starts in the vector VM, and may get a compiled kernel and then a fused loop."""

import ctypes
from collections.abc import Callable

import numpy as np

from planppl.codegen import abi
from planppl.codegen.cpu import libraries
from planppl.codegen.linear_ir import estimate_instruction_cost
from planppl.codegen.llvm import jit
from planppl.ir.dataflow import Routine
from planppl.ir.operations import Opcode
from planppl.ir.step import Step
from planppl.runtime.executors.step_encoding import get_encoded_step

MAX_COMPILED_OPERATIONS = 2000  # a larger step stays in the VM, which bounds the compile time
# The first few small steps are compiled as soon as they recur. Another step waits until interpreting it has
# cost, or is certain to cost, about as much as compiling it.
MAX_EAGER_STEPS = 6
MAX_EAGER_OPERATIONS = 600
MIN_EAGER_VISITS = 8
MIN_LARGE_BATCH_PARTICLES = 20_000  # at or above this, compiling pays off within fewer visits
MIN_LARGE_BATCH_VISITS = 2  # or none for a self-loop
MIN_PREFETCH_WORDS = 50_000  # written per step; a second-level cache retains fewer until the next step
# In VM registers: the most live values for which AVX-512 has registers at twice the vector width.
MAX_DOUBLE_WIDTH_REGISTERS = 12
MIN_FUSED_LOOP_VISITS = 2048  # it trades the time of a second compilation against the driver's overhead
# Empirical times, in nanoseconds.
COMPILE_BASE_NS = 30e6
COMPILE_NS_PER_OPERATION = 0.3e6
VM_NS_PER_SCALAR = 0.7
VM_NS_PER_LANE = 0.035


class NativeStep:
    """Own the `StepDescriptor` of `step` in one runtime, and the code that it points to.

    `get_table_address` returns the address of the `TableDescriptor` of a table name or a routine.
    """

    def __init__(
        self, step: Step, step_index: int, get_table_address: Callable[[str | Routine], int]
    ) -> None:
        self.step = step
        self.encoded = encoded = get_encoded_step(step)
        self.linear_ir = encoded.linear_ir
        self.scalar_values = encoded.initial_scalar_values.copy()
        self._table_addresses = np.array(list(map(get_table_address, encoded.tables)), np.int64)
        self.descriptor = descriptor = abi.StepDescriptor.from_buffer_copy(encoded.descriptor_template)
        self.address = ctypes.addressof(descriptor)
        descriptor.step_index = step_index
        descriptor.scalar_values = self.scalar_values.ctypes.data
        descriptor.tables = self._table_addresses.ctypes.data
        self.compiled_libraries: list[jit.JitLibrary] = []  # which these references keep loaded
        self.uses_prefetch = False
        self._link_functions(libraries.load_core_library(), libraries.VM_SYMBOLS)

    def _link_functions(self, library: jit.JitLibrary, symbols: libraries.StepSymbols) -> None:
        self.descriptor.guard = library.get_symbol_address(symbols.guard)
        self.descriptor.prologue = library.get_symbol_address(symbols.prologue)
        if self.linear_ir.vector_instructions:
            self.descriptor.kernel = library.get_symbol_address(symbols.kernel)

    def should_compile(self, particle_count: int, compiled_step_count: int, remaining_visits: float) -> bool:
        """Return whether a kernel pays off for `particle_count` particles.

        `compiled_step_count` steps already have one, and this step is known to have `remaining_visits` left.
        """
        linear_ir, visit_count = self.linear_ir, self.descriptor.visit_count
        vectors = linear_ir.list_hot_vector_instructions()
        operation_count = linear_ir.operation_count
        if compiled_step_count < MAX_EAGER_STEPS and operation_count <= MAX_EAGER_OPERATIONS:
            min_visits = MIN_EAGER_VISITS
            if vectors and particle_count >= MIN_LARGE_BATCH_PARTICLES:
                min_visits = 0 if linear_ir.is_self_loop else MIN_LARGE_BATCH_VISITS
            if visit_count >= min_visits:
                return True
        lane_cost = len(vectors) + estimate_instruction_cost(vectors)
        visit_ns = (
            VM_NS_PER_SCALAR * len(linear_ir.scalar_instructions)
            + VM_NS_PER_LANE * lane_cost * particle_count
        )
        compile_ns = COMPILE_BASE_NS + COMPILE_NS_PER_OPERATION * operation_count
        saved_ns = max(visit_count, remaining_visits) * visit_ns
        return operation_count <= MAX_COMPILED_OPERATIONS and saved_ns >= compile_ns

    def should_compile_fused_loop(self, particle_count: int) -> bool:
        """Return whether the step lacks a fused loop that would pay off for `particle_count` particles."""
        return (
            self.descriptor.visit_count >= MIN_FUSED_LOOP_VISITS
            and self.linear_ir.can_use_fused_loop(particle_count)
            and not self.descriptor.fused_loop
        )

    def needs_prefetch(self, particle_count: int) -> bool:
        """Return whether the rows written for `particle_count` particles exceed a core's own caches."""
        return particle_count * len(self.linear_ir.written_rows) >= MIN_PREFETCH_WORDS

    def _choose_vector_width(self, particle_count: int) -> int:
        """Return the kernel's width. Two interleaved vectors hide each other's latency, if both fit."""
        should_interleave = (
            jit.get_host_target().has_avx512
            and self.encoded.register_count <= MAX_DOUBLE_WIDTH_REGISTERS
            and particle_count >= MIN_LARGE_BATCH_PARTICLES
            and all(opcode is not Opcode.LOOP for opcode, _, _ in self.linear_ir.vector_instructions)
        )
        return 2 * abi.VECTOR_WIDTH if should_interleave else abi.VECTOR_WIDTH

    def compile_kernel(self, particle_count: int) -> None:
        """Replace the guard, the prologue and the kernel by code that is tuned for `particle_count`."""
        self.uses_prefetch = self.needs_prefetch(particle_count)
        width = self._choose_vector_width(particle_count)
        library = libraries.KERNEL.load_library(self.linear_ir, self.uses_prefetch, width)
        self.compiled_libraries.append(library)
        self._link_functions(library, libraries.KERNEL_SYMBOLS)

    def compile_fused_loop(self) -> None:
        """Add a fused loop, which the driver calls after each execution of the step."""
        library = libraries.FUSED_LOOP.load_library(self.linear_ir)
        self.compiled_libraries.append(library)
        self.descriptor.fused_loop = library.get_symbol_address("run_fused_loop")
