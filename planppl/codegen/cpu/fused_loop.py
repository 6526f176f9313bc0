"""Emits a fused loop: a self-loop step repeated in one native loop, with all of its state in registers.

It applies to a batch of one vector, or to a step without a kernel, and computes the same bits as the driver.
On any exceptional condition it exits before committing the step, which the driver then executes again.
"""

import math
from collections.abc import Mapping
from itertools import batched

from planppl.codegen.abi import STRUCT_FIELDS, VECTOR_WIDTH
from planppl.codegen.cpu import moments, resampling, weights
from planppl.codegen.cpu.driver import STEP_OVERHEAD_COST
from planppl.codegen.cpu.kernel import ScalarEmitter, VectorEmitter, find_unconditional_draws, load_tables
from planppl.codegen.linear_ir import ARITHMETIC_OPCODES, LinearInstruction, LinearIr
from planppl.codegen.llvm import instructions
from planppl.codegen.llvm.builder import (
    BOOL,
    FLOAT64,
    INT64,
    LlvmValue,
    ModuleBuilder,
    StackVariable,
    maximum,
)
from planppl.codegen.llvm.control_flow import emit_for_loop, emit_if, emit_while_loop
from planppl.ir.operations import Opcode, is_expensive

# Iterations whose draws are generated together, which takes them off the critical path. A power of two.
DRAW_LOOKAHEAD_ITERATIONS = 16
# In nested selects. It bounds the search for the values that a slot can take.
MAX_SELECT_DEPTH = 4

# The fields of `DriverState` that the loop copies to the stack, where LLVM promotes them to registers.
_INPUT_FIELDS = (
    "particle_count",
    "stream_key",
    "resample_threshold",
    "fraction_bits",
    "tape",
    "max_log_weight",
    "weight_sum",
    "squared_weight_sum",
    "is_approximate",
    "tape_capacity",
    "moments",
    "moment_steps",
    "moment_capacity",
)
_UPDATED_FIELDS = (
    "draw_counter",
    "shared_log_weight",
    "is_resample_due",
    "moment_count",
    "moment_step_count",
)


def _find_instructions_determined_by(linear_ir: LinearIr, slots: set[int]) -> set[int]:
    """Return the constants, and the prologue instructions that depend on nothing else but uniform `slots`."""
    determined: set[int] = set()
    for index, (opcode, args, immediate) in enumerate(linear_ir.scalar_instructions):
        if opcode is Opcode.SLOT:
            is_determined = immediate in slots
        else:
            is_determined = opcode in ARITHMETIC_OPCODES and determined.issuperset(args)
        if opcode is Opcode.CONSTANT or (is_determined and index >= linear_ir.guard_length):
            determined.add(index)
    return determined


def find_data_independent_instructions(linear_ir: LinearIr) -> list[int]:
    """Return the indices of the scalar instructions that no data affect, such as those of a Kalman gain.

    Their inputs often converge, and they need not be recomputed after that. The result is empty unless one
    of them is expensive.
    """
    scalars = linear_ir.scalar_instructions

    def collect_arms(index: int, depth: int = MAX_SELECT_DEPTH) -> list[int]:
        opcode, args, _ = scalars[index]
        if opcode is Opcode.SELECT and depth:
            return collect_arms(args[1], depth - 1) + collect_arms(args[2], depth - 1)
        return [index]

    def can_converge(slot: int) -> bool:
        slot_read = LinearInstruction(Opcode.SLOT, (), slot)
        arms = collect_arms(linear_ir.uniform_slots[slot])
        updates = [scalars[index] for index in arms if scalars[index] != slot_read]
        is_counter = bool(updates) and all(
            opcode is Opcode.ADD and slot_read in (scalars[arg] for arg in args)
            for opcode, args, _ in updates
        )
        return determined.issuperset(arms) and not is_counter

    slots = set(range(len(linear_ir.uniform_slots)))
    while True:
        determined = _find_instructions_determined_by(linear_ir, slots)
        converging_slots = set(filter(can_converge, slots))
        if converging_slots == slots:
            break
        slots = converging_slots
    if not any(is_expensive(scalars[index].opcode) for index in determined):
        return []
    return sorted(index for index in determined if scalars[index].opcode is not Opcode.CONSTANT)


class _MemoizedPrologue:
    """Emit a prologue that recomputes its data-independent values only when their slots change bitwise."""

    def __init__(self, scalars: ScalarEmitter) -> None:
        self.scalars = scalars
        indices = find_data_independent_instructions(scalars.linear_ir)
        for index in indices:
            scalars.emit_instruction(index)
        self.memoized = {index: StackVariable(scalars.values[index]) for index in indices}

    def emit_iteration(self) -> None:
        """Emit the prologue of one iteration."""
        scalars, linear_ir = self.scalars, self.scalars.linear_ir
        has_changed = scalars.builder.make_constant(False, BOOL)
        for index, variable in self.memoized.items():
            opcode, _, slot = linear_ir.scalar_instructions[index]
            if opcode is Opcode.SLOT:
                has_changed |= scalars.read_slot(int(slot)).bitcast().ne(variable.value.bitcast())
        with emit_if(has_changed):
            for index in self.memoized:
                scalars.emit_instruction(index)
            for index, variable in self.memoized.items():
                variable.value = scalars.values[index]
        for index in range(linear_ir.guard_length, len(linear_ir.scalar_instructions)):
            if index in self.memoized:
                scalars.values[index] = self.memoized[index].value
            else:
                scalars.emit_instruction(index)


class _RegisterBatch:
    """Hold the rows of a batch of one vector in variables. `local_state` is the stack copy of `state`."""

    def __init__(self, linear_ir: LinearIr, state: LlvmValue, local_state: LlvmValue) -> None:
        self.linear_ir = linear_ir
        self.state = state
        self.local_state = local_state
        self.builder = builder = state.builder
        self.rows = [
            StackVariable(state.read_buffers[row].load(VECTOR_WIDTH))
            for row in range(1 + linear_ir.varying_slot_count)
        ]
        local_state.weights = builder.allocate_array(FLOAT64, VECTOR_WIDTH)
        self.draw_buffers = {
            index: builder.allocate_array(FLOAT64, DRAW_LOOKAHEAD_ITERATIONS * VECTOR_WIDTH)
            for index in find_unconditional_draws(linear_ir)
        }

    def _refill_draw_buffers(self) -> None:
        builder, linear_ir = self.builder, self.linear_ir
        first_particle = builder.make_constant(0, INT64)
        for index, buffer in self.draw_buffers.items():
            opcode, _, draw_index = linear_ir.vector_instructions[index]
            with emit_for_loop(builder.make_constant(DRAW_LOOKAHEAD_ITERATIONS, INT64)) as i:
                key = instructions.emit_draw_key(self.local_state, i * linear_ir.draw_count + int(draw_index))
                buffer[i * VECTOR_WIDTH] = instructions.RANDOM_EMITTERS[opcode](key, first_particle)

    def resample_if_due(self) -> None:
        """Resample after a checkpoint if the weights are degenerate, which exact sums must confirm."""
        state, log_weights = self.local_state, self.rows[0]
        with emit_if(state.is_resample_due.convert_to(BOOL) & weights.is_degenerate(state)):
            weights.sum_vector_weights(log_weights.value, state, is_approximate=False)
            with emit_if(weights.is_degenerate(state)):
                state.shared_log_weight += weights.compute_log_mean_weight(state)
                ancestors = resampling.select_vector_ancestors(state)
                for row in self.rows[1:]:
                    row.value = instructions.emit_permute(row.value, ancestors)
                log_weights.value = resampling.make_equal_log_weights(
                    state, self.builder.make_constant(0, INT64)
                )
                if 0 not in self.linear_ir.written_rows:
                    weights.sum_vector_weights(log_weights.value, state, is_approximate=True)
        state.is_resample_due = 0

    def run_kernel(
        self, scalars: ScalarEmitter, iteration: LlvmValue, exit_label: str
    ) -> dict[int, LlvmValue]:
        """Update the rows for `iteration`, or jump to `exit_label` on a fault or extinction.

        Return the varying results, by result index.
        """
        state = self.local_state
        buffer_index = iteration & DRAW_LOOKAHEAD_ITERATIONS - 1
        with emit_if(buffer_index.eq(0), is_unlikely=True):
            self._refill_draw_buffers()
        new_rows: dict[int, LlvmValue] = {}
        results: dict[int, LlvmValue] = {}

        def write_row(opcode: Opcode, row: int, value: LlvmValue) -> None:
            if opcode is Opcode.STORE_ROW:
                new_rows[row] = value
            else:
                results[~row] = value

        VectorEmitter(self.linear_ir, state, scalars.tables, scalars.values).emit_body(
            self.builder.make_constant(0, INT64),
            lambda row: self.rows[row].value,
            write_row,
            {index: buffer + buffer_index * VECTOR_WIDTH for index, buffer in self.draw_buffers.items()},
        )
        needs_exact_weights = self.linear_ir.has_varying_moments
        if 0 in new_rows or needs_exact_weights:
            log_weights = new_rows.get(0, self.rows[0].value)
            weights.sum_vector_weights(log_weights, state, is_approximate=not needs_exact_weights)
            self.builder.branch_unless(abs(state.max_log_weight) < math.inf, exit_label)
        for row, value in new_rows.items():
            self.rows[row].value = value
        return results

    def store_rows(self) -> None:
        """Write the rows back to the batch, and invalidate its weight sums."""
        for row, variable in enumerate(self.rows):
            self.state.read_buffers[row].store(variable.value)
        self.state.has_weight_sums = 0


def _append_moments(
    linear_ir: LinearIr, state: LlvmValue, step_index: LlvmValue, results: Mapping[int, LlvmValue]
) -> None:
    """Append the moments of `linear_ir` to those of `state`, given its `results` by result index."""
    builder = state.builder
    values = [results[index] for index in linear_ir.moments]
    if linear_ir.has_varying_moments:
        count = builder.make_constant(VECTOR_WIDTH, INT64)
        center_offset = moments.find_max_weight_offset(state.weights, count)
        particles = moments.WeightedParticles(state.weights, count, state.weight_sum, center_offset)
        means, variances = (builder.allocate_array(FLOAT64, VECTOR_WIDTH) for _ in range(2))
        pairs, values = batched(values, 2, strict=True), []
        for mean, variance in pairs:
            means.store(mean.broadcast(VECTOR_WIDTH))
            variances.store(variance.broadcast(VECTOR_WIDTH))
            values += particles.compute_moments(means.__add__, variances.__add__)
    for offset, value in enumerate(values):
        state.moments[state.moment_count + offset] = value
    state.moment_count += len(values)
    state.moment_steps[state.moment_step_count] = step_index
    state.moment_step_count += 1


def _count_record_words(linear_ir: LinearIr, state: LlvmValue) -> LlvmValue:
    """Return the number of words that one iteration of `linear_ir` appends to the tape."""
    record_count = state.particle_count if linear_ir.record_stride else state.builder.make_constant(1, INT64)
    return record_count * (1 + len(linear_ir.record))


def _append_records(linear_ir: LinearIr, state: LlvmValue, results: Mapping[int, LlvmValue]) -> None:
    """Append the record of `linear_ir` to the tape, once or for each particle, given its `results`."""
    builder, tape = state.builder, state.tape
    columns = {
        index: builder.allocate_array(FLOAT64, VECTOR_WIDTH) for index in linear_ir.record if index < 0
    }
    for index, column in columns.items():
        column.store(results[index])
    records, length = tape.entries + tape.length, tape.length + _count_record_words(linear_ir, state)
    with emit_for_loop(state.particle_count if columns else builder.make_constant(1, INT64)) as particle:
        record = records + particle * linear_ir.record_stride
        record[0] = len(linear_ir.record)
        for offset, index in enumerate(linear_ir.record, 1):
            record[offset] = columns[index][particle] if index < 0 else results[index]
    tape.length = length


def _copy_fields(source: LlvmValue, target: LlvmValue, names: tuple[str, ...]) -> None:
    for name in names:
        value = source.get_field_pointer(name).load()
        target.get_field_pointer(name).store(value)


def emit_module(module: ModuleBuilder, linear_ir: LinearIr) -> None:
    """Define `run_fused_loop(state, step)`, which repeats `linear_ir` while the guard and budget allow."""
    builder = module.define_function("run_fused_loop", "*DriverState", "*StepDescriptor")
    state, step = builder.parameters
    needs_resampling = state.is_resample_due.convert_to(BOOL) & weights.is_degenerate(state)
    with emit_if(state.padded_count.ne(VECTOR_WIDTH) if linear_ir.vector_instructions else needs_resampling):
        builder.emit_return()
    local_state = builder.allocate_array(INT64, len(STRUCT_FIELDS["DriverState"])).convert_to("*DriverState")
    _copy_fields(state, local_state, _INPUT_FIELDS + _UPDATED_FIELDS)
    uniform_slots = [StackVariable(state.uniform_slots[slot]) for slot in range(len(linear_ir.uniform_slots))]
    batch = _RegisterBatch(linear_ir, state, local_state) if linear_ir.vector_instructions else None
    scalars = ScalarEmitter(linear_ir, local_state, step, lambda slot: uniform_slots[slot].value)
    prologue = _MemoizedPrologue(scalars)
    exit_label = builder.generate_name()
    iteration_cost = STEP_OVERHEAD_COST // 8 + step.uniform_cost + 2 * step.varying_cost
    step_index = step.step_index
    iteration_count = builder.allocate_variable(0, INT64)
    max_iterations = maximum(state.remaining_budget, 0) / iteration_cost

    with emit_while_loop(builder, lambda: iteration_count.value < max_iterations):
        if linear_ir.moments:
            moment_words = local_state.moment_count + len(linear_ir.moments)
            builder.branch_unless(moment_words <= local_state.moment_capacity, exit_label)
        if linear_ir.record:
            tape_words = local_state.tape.length + _count_record_words(linear_ir, local_state)
            builder.branch_unless(tape_words <= local_state.tape_capacity, exit_label)
            scalars.tables = load_tables(linear_ir, step)  # the tape is one of them, and it has grown
        scalars.emit_guard(exit_label)
        prologue.emit_iteration()
        shared_log_weight = scalars.values[linear_ir.log_weight_index].convert_to(FLOAT64)
        builder.branch_unless(abs(shared_log_weight) < math.inf, exit_label)
        results = dict(scalars.values)
        if batch:
            batch.resample_if_due()
            results |= batch.run_kernel(scalars, iteration_count.value, exit_label)
        if linear_ir.moments:
            _append_moments(linear_ir, local_state, step_index, results)
        if linear_ir.record:
            _append_records(linear_ir, local_state, results)
        for variable, index in zip(uniform_slots, linear_ir.uniform_slots, strict=True):
            variable.value = scalars.values[index].convert_to(FLOAT64)
        local_state.shared_log_weight += shared_log_weight
        local_state.draw_counter += linear_ir.draw_count
        local_state.is_resample_due = linear_ir.is_checkpoint
        iteration_count.value += 1

    builder.start_block(exit_label)
    step.visit_count += iteration_count.value
    state.remaining_budget -= iteration_count.value * iteration_cost
    _copy_fields(local_state, state, _UPDATED_FIELDS)
    for slot, variable in enumerate(uniform_slots):
        state.uniform_slots[slot] = variable.value
    if batch:
        batch.store_rows()
