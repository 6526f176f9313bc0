"""Emits the native code of sweeps: an interpreter for any kernel, and a compiled form with the same bits.

A *sweep* executes a fixed sequence of kernel visits on an array of *cells*, each of which is one vector. Each
*visit* has a row of constants and a row of cell addresses. A kernel is linear IR whose rows are numbered from
1, first through those constants and then through those addresses:

- `SLOT` reads a constant or a cell, and `BROADCAST` reads a literal.
- `STORE_ROW` overwrites a cell, and `STORE_EXTRA_ROW` adds to it.

`segment` points to a `SweepSegment`.
"""

from planppl.codegen.abi import VECTOR_WIDTH
from planppl.codegen.cpu.kernel import ArithmeticEmitter, LoadedTable
from planppl.codegen.cpu.vector_vm import emit_dispatch_loop
from planppl.codegen.cpu.vm_encoding import VECTOR_OPCODES
from planppl.codegen.linear_ir import SweepKernel
from planppl.codegen.llvm.builder import BOOL, FLOAT64, INT64, VOID, LlvmValue, ModuleBuilder, StackVariable
from planppl.codegen.llvm.control_flow import emit_for_loop, emit_if, native_function
from planppl.codegen.llvm.instructions import ARITHMETIC_EMITTERS, emit_routine_call
from planppl.ir.operations import OPCODE_TABLE, Opcode

# A kernel up to this length handles two registers of lanes at once, which hides latency but doubles its code.
MAX_INTERLEAVED_INSTRUCTIONS = 1000

_KERNEL_PARAMETER_TYPES = ("*SweepSegment", "*double", "*double")  # the segment, the cells and the registers


def _locate_cell(cells: LlvmValue, address: LlvmValue) -> LlvmValue:
    return cells + address.convert_to(INT64) * VECTOR_WIDTH


def _write_cell(opcode: Opcode, cell: LlvmValue, value: LlvmValue) -> None:
    cell.store(value if opcode is Opcode.STORE_ROW else cell.load(value.width) + value)


@native_function(inline=False)
def _interpret_visit(segment: LlvmValue, cells: LlvmValue, registers: LlvmValue, visit: LlvmValue) -> None:
    """Run the bytecode of `segment` for its visit of index `visit`."""
    bytecode, literals, constant_count = segment.bytecode, segment.literals, segment.constant_count
    constants = segment.constants + (visit * constant_count - 1)  # both are indexed by row
    addresses = segment.addresses + (visit * segment.address_count - constant_count - 1)
    instruction_pointer = StackVariable(bytecode)
    for opcode, words in emit_dispatch_loop(instruction_pointer, VECTOR_OPCODES):
        result, *operands = (registers + word * VECTOR_WIDTH for word in words)
        immediate = words[-1]
        match opcode:
            case Opcode.RETURN:
                segment.builder.emit_return()
            case Opcode.SLOT:
                with emit_if(immediate <= constant_count):
                    result.store(constants[immediate].broadcast(VECTOR_WIDTH))
                with emit_if(immediate > constant_count):
                    result.store(_locate_cell(cells, addresses[immediate]).load(VECTOR_WIDTH))
            case Opcode.BROADCAST:
                result.store(literals[immediate].broadcast(VECTOR_WIDTH))
            case Opcode.STORE_ROW | Opcode.STORE_EXTRA_ROW:
                _write_cell(opcode, _locate_cell(cells, addresses[immediate]), operands[0].load(VECTOR_WIDTH))
            case Opcode.VARIABLE:
                result.store(operands[0].load(VECTOR_WIDTH))
            case Opcode.IF:
                with emit_if(~operands[0].load(VECTOR_WIDTH).convert_to(BOOL).reduce_any()):
                    instruction_pointer.value = bytecode + immediate
            case Opcode.CALL:
                emit_routine_call(segment.tables[immediate], operands[0], VECTOR_WIDTH, VECTOR_WIDTH)
            case _ if arity := OPCODE_TABLE[opcode].arity:
                args = [operand.load(VECTOR_WIDTH) for operand in operands[:arity]]
                result.store(ARITHMETIC_EMITTERS[opcode](*args))


def emit_interpreter(module: ModuleBuilder) -> None:
    """Define `run_sweep(segments, segment_count, cells, registers)`, and the kernel `interpret_segment`."""
    segment, cells, registers = module.define_function(
        "interpret_segment", *_KERNEL_PARAMETER_TYPES
    ).parameters
    with emit_for_loop(segment.visit_count) as visit:
        _interpret_visit(segment, cells, registers, visit)

    builder = module.define_function("run_sweep", "*SweepSegment", INT64, "*double", "*double")
    segments, segment_count, cells, registers = builder.parameters
    with emit_for_loop(segment_count) as index:
        segment = segments + index
        builder.emit_call(segment.kernel, VOID, segment, cells, registers)


def _choose_width(kernel: SweepKernel, has_avx512: bool) -> int:
    """Return the lanes that compiled code handles at once: one register, or two if `kernel` is short."""
    if any(instruction.opcode is Opcode.CALL for instruction in kernel.instructions):
        return VECTOR_WIDTH
    register_width = 8 if has_avx512 else 4
    return register_width * (2 if len(kernel.instructions) <= MAX_INTERLEAVED_INSTRUCTIONS else 1)


def emit_kernel(module: ModuleBuilder, kernel: SweepKernel) -> None:
    """Define `run_segment`, the compiled form of `kernel`."""
    builder = module.define_function("run_segment", *_KERNEL_PARAMETER_TYPES)
    segment, cells, _ = builder.parameters
    first_constants, first_addresses = segment.constants, segment.addresses
    zero = builder.make_constant(0, INT64)
    tables = {
        int(index): LoadedTable(segment.tables[index], zero)
        for opcode, _, index in kernel.instructions
        if opcode is Opcode.CALL
    }
    literals = {index: builder.make_constant(value, FLOAT64) for index, value in enumerate(kernel.literals)}
    width = _choose_width(kernel, module.has_avx512)
    lane_count = builder.make_constant(VECTOR_WIDTH, INT64)
    with emit_for_loop(segment.visit_count) as visit, emit_for_loop(lane_count, width) as first_lane:
        constants = first_constants + visit * kernel.constant_count
        addresses = first_addresses + visit * kernel.address_count
        lanes = cells + first_lane

        def locate_cell(row: int) -> LlvmValue:
            return _locate_cell(lanes, addresses[row - kernel.constant_count - 1])

        def read_row(row: int) -> LlvmValue:
            if row <= kernel.constant_count:
                return constants[row - 1].broadcast(width)
            return locate_cell(row).load(width)

        ArithmeticEmitter(builder, kernel.instructions, tables, literals, width).emit_body(
            zero, read_row, lambda opcode, row, value: _write_cell(opcode, locate_cell(row), value), {}
        )
