"""Emits the interpreter of scan programs, and compiled programs. `scan_layout` describes their encoding."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from planppl.codegen.abi import VECTOR_WIDTH, WORD_BYTES
from planppl.codegen.llvm import instructions
from planppl.codegen.llvm.builder import (
    FLOAT64,
    INT64,
    VOID,
    LlvmValue,
    ModuleBuilder,
    Operand,
    StackVariable,
    select,
)
from planppl.codegen.llvm.control_flow import (
    emit_for_loop,
    emit_if,
    emit_switch,
    emit_while_loop,
    native_function,
)
from planppl.ir import prng
from planppl.ir.operations import OPERATIONS, Opcode
from planppl.routines.scan_layout import (
    INSTRUCTION_WORDS,
    MAX_DRAWS_PER_ROW,
    MAX_TABLES,
    SCAN_CASES,
    TABLE_WORDS,
    ScanCase,
    ScanOperation,
)

_TABLE_CASES = (Opcode.LOAD, Opcode.BROADCAST, Opcode.STORE_ROW)


class _RowContext(NamedTuple):
    """Holds the arguments of a program, for one vector at one row."""

    rows: LlvmValue  # the address of the vector in the row of each table
    tables: LlvmValue
    draw_key: LlvmValue
    draw_lane: LlvmValue
    shares_draws: LlvmValue

    def locate_row(self, table: Operand) -> tuple[LlvmValue, LlvmValue]:
        """Return the address of the vector in field 0 of `table`, and the stride between the fields."""
        return self.rows[table], self.tables[table * TABLE_WORDS + 2]


def _emit_case(
    case: ScanCase,
    context: _RowContext,
    words: Sequence[Operand],
    read_register: Callable[[int], LlvmValue],
    locate_row: Callable[[Operand], tuple[LlvmValue, LlvmValue]],
    lane: Operand = 0,
    width: int = VECTOR_WIDTH,
) -> LlvmValue | None:
    """Emit an instruction whose register and operands are `words`, for `width` lanes from `lane`.

    `read_register` takes an index in `words`. Return the value for the instruction's register, if it has one.
    """

    def locate_field() -> LlvmValue:
        row, stride = locate_row(words[1])
        return row + stride * words[2]

    match case:
        case ScanOperation.ADD_PRODUCT:
            return read_register(1) + read_register(2) * read_register(3)
        case ScanOperation.SUBTRACT_PRODUCT:
            return read_register(1) - read_register(2) * read_register(3)
        case Opcode.LOAD:
            return (locate_field() + lane).load(width)
        case Opcode.BROADCAST:
            return locate_field().load().broadcast(width)
        case Opcode.STORE_ROW:
            (locate_field() + lane).store(read_register(0))
            return None
        case Opcode.CONSTANT:
            return context.draw_key.coerce_operand(words[1]).bitcast().broadcast(width)
        case Opcode.RANDOM_NORMAL:
            key = context.draw_key + context.draw_key.coerce_operand(words[1]) * prng.LOOP_ITERATION_STRIDE
            draws = instructions.emit_random_normal(key, context.draw_lane)
            return select(context.shares_draws.ne(0), draws.extract_lane(0), draws)
        case Opcode.RETURN:
            return None
    return instructions.ARITHMETIC_EMITTERS[case](*map(read_register, range(1, 1 + OPERATIONS[case].arity)))


@native_function(inline=True)
def interpret_row(code: LlvmValue, registers: LlvmValue, *arguments: LlvmValue) -> None:
    """Run the instructions from `code`, with the `arguments` of a `_RowContext`."""
    builder, context = code.builder, _RowContext(*arguments)
    cursor = StackVariable(code)
    with emit_while_loop(builder):
        instruction = cursor.value
        cursor.value = instruction + INSTRUCTION_WORDS
        for case_index in emit_switch(instruction[0], len(SCAN_CASES)):
            case, words = (
                SCAN_CASES[case_index],
                [instruction[index] for index in range(1, INSTRUCTION_WORDS)],
            )

            def read_register(index: int, words: Sequence[LlvmValue] = words) -> LlvmValue:
                return (registers + words[index]).load(VECTOR_WIDTH)

            if (result := _emit_case(case, context, words, read_register, context.locate_row)) is not None:
                (registers + words[0]).store(result)
            elif case is Opcode.RETURN:
                builder.emit_return()


def emit_program(module: ModuleBuilder, code: Sequence[Sequence[int]]) -> None:
    """Define `run_row`, which has the effect of interpreting the instructions `code`."""
    builder = module.define_function("run_row", "**double", "*i64", INT64, INT64, INT64)
    context = _RowContext(*builder.parameters)
    # Narrower values take fewer registers. A draw needs a whole vector.
    has_draws = any(SCAN_CASES[case_index] is Opcode.RANDOM_NORMAL for case_index, *_ in code)
    width = VECTOR_WIDTH if has_draws else VECTOR_WIDTH // (2 if module.has_avx512 else 4)
    rows: dict[Operand, tuple[LlvmValue, LlvmValue]] = {
        table: context.locate_row(table) for case, _, table, *_ in code if SCAN_CASES[case] in _TABLE_CASES
    }
    registers: dict[int, LlvmValue] = {}
    with emit_for_loop(builder.make_constant(VECTOR_WIDTH, INT64), width) as lane:
        for case_index, *words in code:

            def read_register(index: int, words: Sequence[int] = words) -> LlvmValue:
                return registers[words[index]]

            result = _emit_case(
                SCAN_CASES[case_index], context, words, read_register, rows.__getitem__, lane, width
            )
            if result is not None:
                registers[words[0]] = result


def emit_module(module: ModuleBuilder) -> None:
    """Define `run_scan`, whose arguments `runtime.scan.Scan.run_programs` supplies."""
    builder = module.define_function(
        "run_scan", "**i64", "*i64", "*i64", "*double", *[INT64] * 4, "*i64", *[INT64] * 3
    )
    programs, kinds, tables, registers, table_count, first_row, row_step, row_count = builder.parameters[:8]
    lane_mask, lane_count, draw_key, shares_draws = builder.parameters[8:]
    rows = builder.allocate_array("*" + FLOAT64, MAX_TABLES)
    with emit_for_loop(lane_count, VECTOR_WIDTH) as lane:
        mask_words = (lane_mask + lane / WORD_BYTES).load(VECTOR_WIDTH // WORD_BYTES)
        with emit_if(mask_words.ne(0).reduce_any()):
            with emit_for_loop(table_count) as index:
                table = tables + index * TABLE_WORDS
                table_lane = lane - lane / table[2] * table[2]
                rows[index] = table.convert_to("**double")[0] + (table_lane + first_row * table[1])
            draw_lane = select(shares_draws.ne(0), lane / tables[2] * VECTOR_WIDTH, lane)
            previous_kind = builder.allocate_variable(-1, INT64)
            with emit_for_loop(row_count) as offset:
                row = first_row + offset * row_step
                kind = kinds[row]
                code = programs[kind]
                start = INSTRUCTION_WORDS + select(kind.eq(previous_kind.value), code[0], 0)
                previous_kind.value = kind
                row_key = draw_key + row * MAX_DRAWS_PER_ROW * prng.LOOP_ITERATION_STRIDE
                context = _RowContext(rows, tables, row_key, draw_lane, shares_draws)
                with emit_if(code[1].eq(0)):
                    interpret_row(code + start, registers, *context)
                with emit_if(code[1].ne(0)):
                    builder.emit_call(code.convert_to("**i64")[1], VOID, *context)
                with emit_for_loop(table_count) as index:
                    rows[index] = rows[index] + tables[index * TABLE_WORDS + 1] * row_step
