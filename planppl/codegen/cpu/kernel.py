"""Emits a compiled step: its own guard, prologue and kernel, which replace those of the vector VM.

`state` points to a `DriverState`, and `step` to a `StepDescriptor`.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import NamedTuple

from planppl.codegen.abi import BLOCK_SIZE, CACHE_LINE_WORDS, KERNEL_PARAMETER_TYPES, VECTOR_WIDTH
from planppl.codegen.linear_ir import LinearInstruction, LinearIr
from planppl.codegen.llvm import instructions
from planppl.codegen.llvm.builder import (
    FLOAT64,
    INT64,
    VOID,
    FunctionBuilder,
    LlvmValue,
    ModuleBuilder,
    StackVariable,
    minimum,
)
from planppl.codegen.llvm.control_flow import emit_for_loop
from planppl.codegen.llvm.instructions import ARITHMETIC_EMITTERS, RANDOM_EMITTERS
from planppl.codegen.scheduling import stages
from planppl.ir.operations import RANDOM_OPCODES, Opcode


class LoadedTable(NamedTuple):
    """Hold the fields of a `TableDescriptor`, loaded once per function."""

    entries: LlvmValue
    length: LlvmValue


def load_tables(linear_ir: LinearIr, step: LlvmValue) -> dict[int, LoadedTable]:
    """Return the tables that `linear_ir` uses, by index."""
    indices = {
        int(immediate)
        for opcode, _, immediate in linear_ir.scalar_instructions + linear_ir.vector_instructions
        if opcode is Opcode.LOAD or opcode is Opcode.CALL
    }
    return {i: LoadedTable(step.tables[i].entries, step.tables[i].length) for i in sorted(indices)}


def _call_routine(table: LoadedTable, arguments: list[LlvmValue]) -> list[LlvmValue]:
    """Call the routine of `table` on a stack copy of `arguments`, and return their new values."""
    width = arguments[0].width
    cells = table.entries.builder.allocate_array(FLOAT64, len(arguments) * width)
    for i, argument in enumerate(arguments):
        cells[i * width] = argument
    instructions.emit_routine_call(table.entries, cells, width, width)
    return [(cells + i * width).load(width) for i in range(len(arguments))]


def _collect_immediates(linear_ir: LinearIr, *opcodes: Opcode) -> list[int]:
    """Return the distinct immediates of the vector instructions with one of `opcodes`, in sorted order."""
    return sorted(
        {int(immediate) for opcode, _, immediate in linear_ir.vector_instructions if opcode in opcodes}
    )


def find_unconditional_draws(linear_ir: LinearIr) -> list[int]:
    """Return the indices of the random vector instructions outside any conditional or loop."""
    vectors = linear_ir.vector_instructions
    return [
        index
        for index in stages.iterate_top_level_indices(vectors)
        if vectors[index].opcode in RANDOM_OPCODES
    ]


class ScalarEmitter:
    """Emit the scalar instructions of `linear_ir`. `read_slot(index)` emits the read of a uniform slot."""

    def __init__(
        self, linear_ir: LinearIr, state: LlvmValue, step: LlvmValue, read_slot: Callable[[int], LlvmValue]
    ) -> None:
        self.linear_ir = linear_ir
        self.state = state
        self.read_slot = read_slot
        self.builder = state.builder
        self.tables = load_tables(linear_ir, step)
        self.values = {
            index: self.builder.make_constant(immediate, FLOAT64)
            for index, (opcode, _, immediate) in enumerate(linear_ir.scalar_instructions)
            if opcode is Opcode.CONSTANT
        }

    def emit_guard(self, failure_label: str) -> None:
        """Emit the guard, which jumps to `failure_label` if the step does not apply."""
        for index in range(self.linear_ir.guard_length):
            opcode, args, _ = self.linear_ir.scalar_instructions[index]
            if opcode is Opcode.GUARD:
                self.builder.branch_unless(self.values[args[0]], failure_label)
            else:
                self.emit_instruction(index)

    def emit_prologue(self) -> None:
        """Emit the instructions after the guard."""
        for index in range(self.linear_ir.guard_length, len(self.linear_ir.scalar_instructions)):
            self.emit_instruction(index)

    def emit_instruction(self, index: int) -> None:
        """Emit instruction `index`, and record its results in `values`."""
        opcode, arg_indices, immediate = self.linear_ir.scalar_instructions[index]
        args = [self.values[arg_index] for arg_index in arg_indices]
        match opcode:
            case Opcode.CONSTANT:
                pass
            case Opcode.SLOT | Opcode.SLOT_VARIABLE:
                self.values[index] = self.read_slot(int(immediate))
            case Opcode.LOAD:
                self.values[index] = instructions.emit_table_load(*self.tables[int(immediate)], args[0])
            case Opcode.RECORD_ADDRESS:
                self.values[index] = instructions.emit_record_address(self.state)
            case Opcode.VARIABLE:
                self.values[index] = args[0].convert_to(FLOAT64)
            case Opcode.CALL:
                results = _call_routine(self.tables[int(immediate)], args)
                self.values.update(zip(arg_indices, results, strict=True))
            case _:
                self.values[index] = ARITHMETIC_EMITTERS[opcode](*args)


class _IfRegion(NamedTuple):
    """Describe an open `IF` region."""

    start_index: int
    entry_label: str  # of the block that branches around it
    end_label: str


def _read_value(value: LlvmValue | StackVariable) -> LlvmValue:
    return value.value if isinstance(value, StackVariable) else value


class ArithmeticEmitter:
    """Emit `vector_instructions`, which make no draw, for `width` particles given their `scalar_values`."""

    def __init__(
        self,
        builder: FunctionBuilder,
        vector_instructions: Sequence[LinearInstruction],
        tables: Mapping[int, LoadedTable],
        scalar_values: Mapping[int, LlvmValue],
        width: int = VECTOR_WIDTH,
    ) -> None:
        self.builder = builder
        self.vector_instructions = vector_instructions
        self.tables = tables
        self.scalar_values = scalar_values
        self.width = width

    def emit_body(
        self,
        first_particle: LlvmValue,
        read_row: Callable[[int], LlvmValue],
        write_row: Callable[[Opcode, int, LlvmValue], None],
        precomputed_draws: Mapping[int, LlvmValue],
    ) -> None:
        """Emit the instructions for the vector of particles from `first_particle`.

        `read_row(row)` and `write_row(opcode, row, value)` access the state. `precomputed_draws` maps the
        index of a random instruction to the address of its values.
        """
        builder = self.builder
        values: dict[int, LlvmValue | StackVariable] = {}
        open_regions: list[_IfRegion] = []
        loop_labels: list[str] = []
        for index, instruction in enumerate(self.vector_instructions):
            opcode, immediate = instruction.opcode, int(instruction.immediate)
            operands = [values[arg_index] for arg_index in instruction.args]
            args = list(map(_read_value, operands))
            match opcode:
                case Opcode.SLOT:
                    values[index] = read_row(immediate)
                case _ if index in precomputed_draws:
                    values[index] = precomputed_draws[index].load(self.width)
                case Opcode.STORE_ROW | Opcode.STORE_EXTRA_ROW:
                    write_row(opcode, immediate, args[0].convert_to(FLOAT64))
                case Opcode.VARIABLE:
                    values[index] = StackVariable(args[0])
                case Opcode.ASSIGN:
                    operands[0].value = args[1]
                case Opcode.CALL:
                    results = _call_routine(self.tables[immediate], args)
                    values.update(zip(instruction.args, results, strict=True))
                case Opcode.LOOP:
                    loop_labels.append(builder.start_block(builder.generate_name()))
                case Opcode.WHILE:
                    builder.branch_unless(~args[0].as_condition().reduce_any(), loop_labels.pop())
                case Opcode.IF:
                    is_needed = args[0].as_condition().reduce_any()
                    open_regions.append(_IfRegion(index, builder.current_label, builder.generate_name()))
                    builder.branch_unless(is_needed, open_regions[-1].end_label, is_unlikely=bool(immediate))
                case Opcode.END_IF:
                    self._close_region(open_regions.pop(), index, values)
                case Opcode.SELECT if index in values:  # emitted with its region
                    pass
                case _:
                    values[index] = self._emit_value(opcode, args, immediate, first_particle)

    def _emit_value(
        self, opcode: Opcode, args: list[LlvmValue], immediate: int, first_particle: LlvmValue
    ) -> LlvmValue:
        match opcode:
            case Opcode.BROADCAST:
                return self.scalar_values[immediate].broadcast(self.width)
            case Opcode.LOAD:
                return instructions.emit_table_load(*self.tables[immediate], args[0])
            case Opcode.PARTICLE_INDEX:
                return instructions.emit_particle_indices(first_particle, self.width)
            case _:
                return ARITHMETIC_EMITTERS[opcode](*args)

    def _find_skipped_arm(self, region: _IfRegion, index: int) -> int | None:
        """Return the operand that instruction `index` selects whenever `region` is skipped, if any."""
        opcode, args, _ = self.vector_instructions[index]
        (condition,) = self.vector_instructions[region.start_index].args
        if opcode is Opcode.SELECT and condition == args[0]:
            return args[2]
        if opcode is Opcode.SELECT and self.vector_instructions[condition] == (Opcode.NOT, args[:1], 0):
            return args[1]
        return None

    def _close_region(
        self, region: _IfRegion, end_index: int, values: dict[int, LlvmValue | StackVariable]
    ) -> None:
        """End `region`, and replace its `values` by phi nodes that are zero if it was skipped.

        A select of the region's result, directly after `end_index`, is skipped with it.
        """
        builder = self.builder
        inner_values = {
            index: (_read_value(value).widen_mask(), "zeroinitializer")
            for index, value in values.items()
            if index > region.start_index
        }
        arm_index = self._find_skipped_arm(region, end_index + 1)
        arm = values[arm_index] if arm_index is not None and arm_index < region.start_index else None
        if isinstance(arm, LlvmValue) and arm.element_type == FLOAT64:
            operands = [_read_value(values[arg]) for arg in self.vector_instructions[end_index + 1].args]
            inner_values[end_index + 1] = ARITHMETIC_EMITTERS[Opcode.SELECT](*operands), arm.name
        last_label = builder.current_label
        builder.start_block(region.end_label)
        for index, (value, skipped_value) in inner_values.items():
            incoming = f"[{value.name}, %{last_label}], [{skipped_value}, %{region.entry_label}]"
            phi = f"phi {value.llvm_type} {incoming}"
            values[index] = builder.emit_instruction(phi, value.element_type, value.width)


class VectorEmitter(ArithmeticEmitter):
    """Emit the vector instructions of `linear_ir`, whose draws and records depend on the driver's `state`."""

    def __init__(
        self,
        linear_ir: LinearIr,
        state: LlvmValue,
        tables: Mapping[int, LoadedTable],
        scalar_values: Mapping[int, LlvmValue],
        width: int = VECTOR_WIDTH,
    ) -> None:
        super().__init__(state.builder, linear_ir.vector_instructions, tables, scalar_values, width)
        self.linear_ir = linear_ir
        self.draw_keys = {
            draw_index: instructions.emit_draw_key(state, draw_index)
            for draw_index in _collect_immediates(linear_ir, *RANDOM_OPCODES)
        }
        self.record_address = instructions.emit_record_address(state)

    def _emit_value(
        self, opcode: Opcode, args: list[LlvmValue], immediate: int, first_particle: LlvmValue
    ) -> LlvmValue:
        match opcode:
            case Opcode.RECORD_ADDRESS:
                particles = instructions.emit_particle_indices(first_particle, self.width)
                return particles * self.linear_ir.record_stride + self.record_address
            case Opcode.RANDOM_UNIFORM | Opcode.RANDOM_NORMAL:
                draw_key = self.draw_keys[immediate]
                if args:
                    draw_key = instructions.emit_iteration_key(draw_key, args[0])
                return RANDOM_EMITTERS[opcode](draw_key, first_particle, self.width)
            case _:
                return super()._emit_value(opcode, args, immediate, first_particle)


def _start_scalar_function(
    module: ModuleBuilder, name: str, linear_ir: LinearIr
) -> tuple[ScalarEmitter, LlvmValue]:
    """Start the function `name(state, step)`, and return its emitter and its parameter `step`."""
    state, step = module.define_function(name, "*DriverState", "*StepDescriptor").parameters
    return ScalarEmitter(linear_ir, state, step, state.uniform_slots.__getitem__), step


def _define_guard(module: ModuleBuilder, linear_ir: LinearIr) -> None:
    scalars, _ = _start_scalar_function(module, "evaluate_guard", linear_ir)
    builder = scalars.builder
    failure_label = builder.generate_name()
    scalars.emit_guard(failure_label)
    builder.emit_return(builder.make_constant(1, INT64))
    builder.start_block(failure_label)
    builder.emit_return(builder.make_constant(0, INT64))


def _define_prologue(module: ModuleBuilder, linear_ir: LinearIr) -> None:
    """Define the prologue, which stores only the scalar values that the driver or the kernel reads."""
    scalars, step = _start_scalar_function(module, "run_prologue", linear_ir)
    scalar_values = step.scalar_values
    scalars.emit_prologue()
    result_indices = {
        linear_ir.log_weight_index,
        linear_ir.row_index,
        linear_ir.expected_log_weight_index,
        *linear_ir.uniform_slots,
        *linear_ir.moments,
        *linear_ir.exports,
        *linear_ir.record,
        *_collect_immediates(linear_ir, Opcode.BROADCAST),
    }
    for index in sorted(result_indices):
        if index >= 0 and linear_ir.scalar_instructions[index].opcode is not Opcode.CONSTANT:
            scalar_values[index] = scalars.values[index]
    scalars.builder.emit_return(scalars.builder.make_constant(1, INT64))


def _choose_stage_width(stage: stages.Stage, width: int) -> int:
    """Return half of `width` for a `stage` of plain arithmetic, whose many live values would be spilled."""
    opcodes = {instruction.opcode for instruction in stage}
    hot_opcodes = [stage[index].opcode for index in stages.iterate_top_level_indices(stage)]
    needs_whole_vectors = not opcodes.isdisjoint((Opcode.CALL, *RANDOM_OPCODES))
    return (
        width if needs_whole_vectors or any(map(stages.is_elementary_function, hot_opcodes)) else width // 2
    )


def _load_broadcast_values(linear_ir: LinearIr, step: LlvmValue) -> dict[int, LlvmValue]:
    """Return the scalar values that the vector instructions use, by index."""
    scalar_values: dict[int, LlvmValue] = {}
    for index in _collect_immediates(linear_ir, Opcode.BROADCAST):
        opcode, _, immediate = linear_ir.scalar_instructions[index]
        is_constant = opcode is Opcode.CONSTANT
        scalar_values[index] = (
            step.builder.make_constant(immediate, FLOAT64) if is_constant else step.scalar_values[index]
        )
    return scalar_values


def _define_kernel(module: ModuleBuilder, linear_ir: LinearIr, should_prefetch: bool, width: int) -> None:
    builder = module.define_function("run_kernel", *KERNEL_PARAMETER_TYPES)
    state, step, rows, extra_rows, start, count, prefetch_rows, prefetch_offset = builder.parameters
    scalar_values = _load_broadcast_values(linear_ir, step)
    vectors = VectorEmitter(linear_ir, state, load_tables(linear_ir, step), scalar_values, width)
    sources = {row: rows[row] for row in _collect_immediates(linear_ir, Opcode.SLOT)}
    targets = {(Opcode.STORE_ROW, row): state.write_buffers[row] for row in linear_ir.written_rows}
    for row in range(linear_ir.extra_row_count):
        targets[Opcode.STORE_EXTRA_ROW, row] = extra_rows + (state.extra_row_stride * row - start)
    prefetched = [prefetch_rows[row] + prefetch_offset for row in sources if should_prefetch]
    draw_indices = find_unconditional_draws(linear_ir)
    has_few_registers = not module.has_avx512
    kernel_stages = stages.split_into_stages(linear_ir.vector_instructions, draw_indices, has_few_registers)
    buffer_indices = stages.assign_buffers(kernel_stages)
    buffers = builder.allocate_array(FLOAT64, BLOCK_SIZE * len(set(buffer_indices.values())))
    temporaries = {row: buffers + index * BLOCK_SIZE for row, index in buffer_indices.items()}

    with emit_for_loop(start + count, BLOCK_SIZE, start) as block_start:
        block_length = minimum(start + count - block_start, BLOCK_SIZE)
        padded_length = block_length + (width - 1) & -width
        for index in draw_indices:
            opcode, _, draw_index = linear_ir.vector_instructions[index]
            fill_draws = state.fill_normals if opcode is Opcode.RANDOM_NORMAL else state.fill_uniforms
            draw_key = vectors.draw_keys[int(draw_index)]
            builder.emit_call(fill_draws, VOID, draw_key, block_start, padded_length, temporaries[~index])
        for row, temporary in temporaries.items():
            sources[row] = targets[Opcode.STORE_ROW, row] = temporary + -block_start
        for stage_index, stage in enumerate(kernel_stages):
            vectors.vector_instructions = stage
            vectors.width = _choose_stage_width(stage, width) if has_few_registers else width
            with emit_for_loop(block_start + block_length, vectors.width, block_start) as i:
                stage_rows = prefetched[stage_index :: len(kernel_stages)]
                for source, offset in product(stage_rows, range(0, vectors.width, CACHE_LINE_WORDS)):
                    instructions.emit_prefetch(source + (i + offset), cache_level=2)
                vectors.emit_body(
                    i,
                    lambda row: (sources[row] + i).load(vectors.width),
                    lambda opcode, row, value: (targets[opcode, row] + i).store(value),
                    {},
                )


def emit_module(module: ModuleBuilder, linear_ir: LinearIr, should_prefetch: bool, width: int) -> None:
    """Define the guard, the prologue and the kernel of `linear_ir`, with up to `width` particles at a time.

    With `should_prefetch`, the kernel also prefetches the rows that its caller will need next.
    """
    _define_guard(module, linear_ir)
    _define_prologue(module, linear_ir)
    _define_kernel(module, linear_ir, should_prefetch, width)
