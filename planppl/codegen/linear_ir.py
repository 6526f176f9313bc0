"""The linear IR: a step as lists of instructions, which is the input of the vector VM and of the compiler."""

from collections.abc import Iterable
from operator import attrgetter, countOf
from typing import NamedTuple, Protocol, Self

from planppl.codegen.abi import VECTOR_WIDTH
from planppl.ir.operations import OPCODE_TABLE, Opcode

# In additions per particle: the cost of exponentiating and summing the log-weights after a step.
WEIGHT_SUM_COST = 60

SLOT_TABLE_NAME = "slots"  # the driver's uniform slots, as a table
MIN_INDEXED_SLOTS = 64  # that one index must select among, to replace selects by an indexed access

SLOT_READ_OPCODES = frozenset({Opcode.SLOT, Opcode.SLOT_VARIABLE})
ARITHMETIC_OPCODES = tuple(opcode for opcode, info in OPCODE_TABLE.items() if info.arity)


class LinearInstruction(NamedTuple):
    """Represent one instruction. Its value is named by its index, and `args` are indices in the same list.

    Besides the arithmetic opcodes, there are:

    - `CONSTANT`: the uniform value `immediate`.
    - `SLOT`: uniform slot `immediate`, or row `immediate` in a vector instruction.
    - `LOAD`: entry `args[0]` of table `immediate`. `RECORD_ADDRESS` and `PARTICLE_INDEX` have no operands.
    - `RANDOM_UNIFORM`, `RANDOM_NORMAL`: draw `immediate`, in loop iteration `args[0]` if there is one.
    - `BROADCAST`: the value of scalar instruction `immediate`, in every particle.
    - `GUARD`: the step applies only if `args[0]` holds.
    - `STORE_ROW`, `STORE_EXTRA_ROW`: write `args[0]` to row or extra row `immediate`.
    - `IF` ... `END_IF`: a region that may be skipped if `args[0]` holds in no particle. If
      `immediate` is 1, the region is *cold*: it is nearly always skipped.
    - `LOOP` ... `WHILE`: a region that repeats while `args[0]` of `WHILE` holds in any particle.
    - `VARIABLE`: a mutable copy of `args[0]`. `ASSIGN` sets the variable `args[0]` to `args[1]`.
    - `SLOT_VARIABLE`: a uniform variable, initialized from slot `immediate`.
    - `CALL`: the routine in table `immediate` updates its `args`, which are consecutive variables.
    """

    opcode: Opcode
    args: tuple[int, ...] = ()
    immediate: float = 0


_get_opcode = attrgetter("opcode")


class LinearIr(NamedTuple):
    """Represent a lowered step. The results and the counts are as in `abi.StepDescriptor`."""

    scalar_instructions: tuple[LinearInstruction, ...]
    guard_length: int  # the guard is this many scalar instructions, and the prologue is the rest
    vector_instructions: tuple[LinearInstruction, ...]
    log_weight_index: int
    uniform_slots: tuple[int, ...]
    moments: tuple[int, ...]
    exports: tuple[int, ...]
    record: tuple[int, ...]
    reduce_max_count: int
    extra_row_count: int
    written_rows: tuple[int, ...]
    varying_slot_count: int
    draw_count: int
    is_checkpoint: bool
    should_pause: bool
    is_self_loop: bool
    row_index: int
    expected_log_weight_index: int
    entropy_power_row: int
    uniform_slot_count: int  # of the target shape
    # If it is positive, `uniform_slots` has this many values, and then the index of the slot of each.
    indexed_write_count: int

    @property
    def record_stride(self) -> int:
        """Return the words of tape per particle, or 0 if the record is uniform."""
        return 1 + len(self.record) if min(self.record, default=0) < 0 else 0

    def list_hot_vector_instructions(self) -> list[LinearInstruction]:
        """Return the vector instructions outside the cold regions."""
        hot_instructions, cold_depth = [], 0
        for instruction in self.vector_instructions:
            if instruction.opcode is Opcode.IF and (cold_depth or instruction.immediate):
                cold_depth += 1
            elif not cold_depth:
                hot_instructions.append(instruction)
            elif instruction.opcode is Opcode.END_IF:
                cold_depth -= 1
        return hot_instructions

    @property
    def has_varying_moments(self) -> bool:
        """Return whether the moments must be mixed over the particles."""
        return min(self.moments, default=0) < 0

    @property
    def operation_count(self) -> int:
        """Return the size of the code. An argument of a call counts three times: fill, store and load."""
        scalars = self.scalar_instructions
        argument_count = sum(len(args) for opcode, args, _ in scalars if opcode is Opcode.CALL)
        constant_count = countOf(map(_get_opcode, scalars), Opcode.CONSTANT)
        return len(scalars) - constant_count + 2 * argument_count + len(self.vector_instructions)

    def can_use_fused_loop(self, particle_count: int) -> bool:
        """Return whether the step can repeat with the state of `particle_count` particles in registers."""
        fits_registers = particle_count <= VECTOR_WIDTH or not self.vector_instructions
        return (
            self.is_self_loop
            and fits_registers
            and not (self.reduce_max_count or self.should_pause or self.indexed_write_count)
        )


class SweepKernel(NamedTuple):
    """Represent the vector instructions that a sweep executes at each visit. `cpu.sweep` defines them."""

    instructions: tuple[LinearInstruction, ...]
    literals: tuple[float, ...]
    constant_count: int
    address_count: int


def estimate_instruction_cost(instructions: Iterable[LinearInstruction]) -> int:
    """Return the cost of `instructions` in additions, excluding that of the routines that they call."""
    return sum(map(attrgetter("native_cost"), map(OPCODE_TABLE.__getitem__, map(_get_opcode, instructions))))


class _Integer(Protocol):
    """Describe a Python integer or an emitted one, so that Python and the driver share one formula."""

    def __add__(self, other: int, /) -> Self: ...
    def __mul__(self, other: Self, /) -> Self: ...
    def __rshift__(self, other: int, /) -> Self: ...


def estimate_batch_cost[T: _Integer](cost_per_particle: T, particle_count: T) -> T:
    """Return the cost of a step and its weight sums over a batch. One addition serves eight particles."""
    return (cost_per_particle + WEIGHT_SUM_COST) * (particle_count >> 3)


def find_max_slot_index(instructions: Iterable[LinearInstruction]) -> int:
    """Return the largest index of a slot or row that `instructions` read, or 0 if they read none."""
    return int(max([index for opcode, _, index in instructions if opcode in SLOT_READ_OPCODES], default=0))
