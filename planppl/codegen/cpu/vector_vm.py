"""Emits the vector VM: one native interpreter for the bytecode of `vm_encoding`.

A vector register holds a block of `BLOCK_SIZE` particles. `state` points to a `DriverState`, and `step` to a
`StepDescriptor`.
"""

from collections.abc import Callable, Iterator, Sequence

from planppl.codegen.abi import BLOCK_SIZE, KERNEL_PARAMETER_TYPES, VECTOR_WIDTH
from planppl.codegen.cpu.vm_encoding import INSTRUCTION_WORDS, SCALAR_OPCODES, VECTOR_OPCODES
from planppl.codegen.llvm import instructions
from planppl.codegen.llvm.builder import (
    BOOL,
    FLOAT64,
    INT64,
    VOID,
    LlvmValue,
    ModuleBuilder,
    StackVariable,
    minimum,
)
from planppl.codegen.llvm.control_flow import (
    emit_for_loop,
    emit_if,
    emit_switch,
    emit_while_loop,
    native_function,
)
from planppl.codegen.llvm.instructions import ARITHMETIC_EMITTERS
from planppl.ir.operations import OPCODE_TABLE, Opcode

# Consecutive instructions with the same one of these opcodes skip the dispatch.
FAST_DISPATCH_OPCODES = (Opcode.SLOT, Opcode.ADD, Opcode.SUB, Opcode.MUL, Opcode.SELECT)
_FILL_FUNCTIONS = frozendict({Opcode.RANDOM_UNIFORM: "fill_uniforms", Opcode.RANDOM_NORMAL: "fill_normals"})


def emit_dispatch_loop(
    instruction_pointer: StackVariable, opcodes: Sequence[Opcode]
) -> Iterator[tuple[Opcode, list[LlvmValue]]]:
    """Yield each of `opcodes`, with the other four words of the instruction, while its handler is emitted."""
    builder = instruction_pointer.value.builder
    with emit_while_loop(builder):
        for number in emit_switch(instruction_pointer.value[0], len(opcodes)):
            handler_label = builder.start_block(builder.generate_name())
            instruction = instruction_pointer.value
            instruction_pointer.value = instruction + INSTRUCTION_WORDS
            yield opcodes[number], [instruction[i].convert_to(INT64) for i in range(1, INSTRUCTION_WORDS)]
            if opcodes[number] in FAST_DISPATCH_OPCODES:
                builder.branch_unless(instruction_pointer.value[0].ne(number), handler_label)


@native_function(inline=False)
def _interpret_scalars(state: LlvmValue, step: LlvmValue, bytecode: LlvmValue) -> LlvmValue:
    """Run the scalar `bytecode` on `step.scalar_values`. Return 0 if a guard fails, else 1."""
    builder, values = state.builder, step.scalar_values
    for opcode, (result, *operands) in emit_dispatch_loop(StackVariable(bytecode), SCALAR_OPCODES):
        immediate = operands[-1]
        match opcode:
            case Opcode.RETURN:
                builder.emit_return(builder.make_constant(1, INT64))
            case Opcode.GUARD:
                with emit_if(values[operands[0]].eq(0.0)):
                    builder.emit_return(builder.make_constant(0, INT64))
            case Opcode.SLOT:
                values[result] = state.uniform_slots[immediate]
            case Opcode.LOAD:
                table = step.tables[immediate]
                values[result] = instructions.emit_table_load(
                    table.entries, table.length, values[operands[0]]
                )
            case Opcode.RECORD_ADDRESS:
                values[result] = instructions.emit_record_address(state)
            case Opcode.VARIABLE:
                values[result] = values[operands[0]]
            case Opcode.CALL:
                instructions.emit_routine_call(step.tables[immediate].entries, values + operands[0], 1, 1)
            case _:
                args = [values[operand] for operand in operands[: OPCODE_TABLE[opcode].arity]]
                values[result] = ARITHMETIC_EMITTERS[opcode](*args)
    return builder.make_constant(0, INT64)


def _make_vector_emitter(
    opcode: Opcode,
    state: LlvmValue,
    step: LlvmValue,
    rows: LlvmValue,
    start: LlvmValue,
    operands: Sequence[LlvmValue],
    immediate: LlvmValue,
) -> Callable[[LlvmValue], LlvmValue]:
    """Emit the loop invariants of `opcode`, and return a function from a block offset to its result."""
    match opcode:
        case Opcode.VARIABLE | Opcode.STORE_ROW | Opcode.STORE_EXTRA_ROW:
            return lambda i: (operands[0] + i).load(VECTOR_WIDTH)
        case Opcode.SLOT:
            row = rows[immediate] + start
            return lambda i: (row + i).load(VECTOR_WIDTH)
        case Opcode.BROADCAST:
            value = step.scalar_values[immediate].broadcast(VECTOR_WIDTH)
            return lambda i: value
        case Opcode.LOAD:
            entries, length = step.tables[immediate].entries, step.tables[immediate].length
            return lambda i: instructions.emit_table_load(
                entries, length, (operands[0] + i).load(VECTOR_WIDTH)
            )
        case Opcode.PARTICLE_INDEX:
            return lambda i: instructions.emit_particle_indices(start + i)
        case Opcode.RECORD_ADDRESS:
            first_address = instructions.emit_record_address(state)
            stride = step.record_stride.convert_to(FLOAT64)
            return lambda i: instructions.emit_particle_indices(start + i) * stride + first_address
        case _:
            args = operands[: OPCODE_TABLE[opcode].arity]
            return lambda i: ARITHMETIC_EMITTERS[opcode](*[(arg + i).load(VECTOR_WIDTH) for arg in args])


@native_function(inline=False)
def _interpret_block(
    state: LlvmValue,
    step: LlvmValue,
    rows: LlvmValue,
    extra_rows: LlvmValue,
    registers: LlvmValue,
    start: LlvmValue,
    count: LlvmValue,
) -> None:
    """Run the kernel bytecode of `step` on the `count` <= `BLOCK_SIZE` particles from `start`."""
    builder = state.builder
    instruction_pointer = StackVariable(step.kernel_bytecode)
    for opcode, words in emit_dispatch_loop(instruction_pointer, VECTOR_OPCODES):
        result, *operands = (registers + word * BLOCK_SIZE for word in words)
        immediate = words[-1]
        match opcode:
            case Opcode.RETURN:
                builder.emit_return()
            case Opcode.IF | Opcode.WHILE:
                is_any_true = builder.allocate_variable(False, BOOL)
                with emit_for_loop(count, VECTOR_WIDTH) as i:
                    is_any_true.value |= (operands[0] + i).load(VECTOR_WIDTH).convert_to(BOOL).reduce_any()
                with emit_if(~is_any_true.value if opcode is Opcode.IF else is_any_true.value):
                    instruction_pointer.value = step.kernel_bytecode + immediate
            case Opcode.CALL:
                instructions.emit_routine_call(step.tables[immediate].entries, operands[0], BLOCK_SIZE, count)
            case Opcode.RANDOM_UNIFORM | Opcode.RANDOM_NORMAL:
                draw_key = StackVariable(instructions.emit_draw_key(state, immediate))
                with emit_if(words[1] < 2**31):  # the zero-extended iteration operand is not -1
                    draw_key.value = instructions.emit_iteration_key(draw_key.value, operands[0][0])
                builder.emit_call(_FILL_FUNCTIONS[opcode], VOID, draw_key.value, start, count, result)
            case _:
                if opcode is Opcode.STORE_ROW:
                    result = state.write_buffers[immediate] + start
                elif opcode is Opcode.STORE_EXTRA_ROW:
                    result = extra_rows + immediate * state.extra_row_stride
                emit_vector = _make_vector_emitter(opcode, state, step, rows, start, operands, immediate)
                with emit_for_loop(count, VECTOR_WIDTH) as i:
                    result[i] = emit_vector(i)


def emit_vm_functions(module: ModuleBuilder) -> None:
    """Define the `_FILL_FUNCTIONS` and the VM's guard, prologue and kernel, with the signatures in `abi`."""
    uniform_fill, normal_fill = (
        module.define_function(name, INT64, INT64, INT64, "*double") for name in _FILL_FUNCTIONS.values()
    )
    uniform_fill.inline_attribute = normal_fill.inline_attribute = "noinline"
    instructions.emit_uniform_fill(*uniform_fill.parameters)
    normal_fill.emit_call(uniform_fill.name, VOID, *normal_fill.parameters)
    instructions.emit_box_muller_transform(*normal_fill.parameters[2:])

    builder = module.define_function("interpret_guard", "*DriverState", "*StepDescriptor")
    state, step = builder.parameters
    builder.emit_return(_interpret_scalars(state, step, step.guard_bytecode))

    builder = module.define_function("interpret_prologue", "*DriverState", "*StepDescriptor")
    state, step = builder.parameters
    builder.emit_return(_interpret_scalars(state, step, step.prologue_bytecode))

    builder = module.define_function("interpret_kernel", *KERNEL_PARAMETER_TYPES)
    state, step, rows, extra_rows, start, count, *_ = builder.parameters
    registers = extra_rows + step.extra_row_count * state.extra_row_stride
    with emit_for_loop(count, BLOCK_SIZE) as i:
        _interpret_block(
            state, step, rows, extra_rows + i, registers, start + i, minimum(count - i, BLOCK_SIZE)
        )
