"""Scans: straight-line programs that a precompiled interpreter runs over rows, in many independent lanes.

A program reads and writes fields of named *tables*. A table is an array of shape (rows, fields, lanes). One
with a single row is the same at every row, so it carries values from each row to the next. One with fewer
lanes than the scan is repeated across them.
"""

import ctypes
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property

import numpy as np
from numpy.typing import NDArray

from planppl.codegen.abi import VECTOR_WIDTH
from planppl.codegen.llvm.jit import JitLibrary
from planppl.ir.dataflow import IrBuilder, IrNode, IrValue, sort_topologically
from planppl.ir.operations import Opcode
from planppl.ir.prng import FloatArray
from planppl.routines import libraries
from planppl.routines.scan_layout import (
    INSTRUCTION_WORDS,
    SCAN_CASES,
    TABLE_WORDS,
    ScanCase,
    ScanOperation,
)
from planppl.runtime.particle_batch import CACHE_LINE_BYTES, allocate_aligned, get_array_address

type FieldKey = tuple[str, int]  # the name of a table, and the index of a field

# Executions of a program on one vector, whose interpretation takes about as long as its compilation.
MIN_RUNS_TO_COMPILE = 12_000
MIN_RUNS_TO_LOAD = 600  # the same, for loading it from a cache

_CASE_INDICES = frozendict({case: index for index, case in enumerate(SCAN_CASES)})
_SCAN_TYPE = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 12)


def read_field(builder: IrBuilder, table_name: str, field: int, is_uniform: bool = False) -> IrNode:
    """Return `field` of the current row of `table_name`. If `is_uniform`, every lane reads lane 0."""
    return builder.intern_node(Opcode.LOAD, (float(field),), table_name, is_uniform, False)


def _describe_node(node: IrNode, use_counts: Mapping[IrValue, int]) -> tuple[ScanCase, Sequence[IrValue]]:
    """Return the operation that computes `node`, and its operands. A sum absorbs an unshared product."""
    if node.opcode is Opcode.LOAD:
        return (Opcode.BROADCAST if node.is_uniform else Opcode.LOAD), ()
    if node.opcode in (Opcode.ADD, Opcode.SUB):
        is_sum = node.opcode is Opcode.ADD
        for term, product in (node.args, node.args[::-1]) if is_sum else (node.args,):
            if type(product) is IrNode and product.opcode is Opcode.MUL and use_counts[product] == 1:
                operation = ScanOperation.ADD_PRODUCT if is_sum else ScanOperation.SUBTRACT_PRODUCT
                return operation, (term, *product.args)
    return node.opcode, node.args


class ScanProgram:
    """The instructions that write `stores` at one row. All the reads of a row precede its writes."""

    def __init__(self, table_names: Sequence[str], stores: Mapping[FieldKey, IrValue]) -> None:
        nodes = sort_topologically(stores.values())
        use_counts: dict[IrValue, int] = {}
        for operand in [*(arg for node in nodes for arg in node.args), *stores.values()]:
            use_counts[operand] = use_counts.get(operand, 0) + 1
        operations = {node: _describe_node(node, use_counts) for node in nodes}

        # Going backwards, a register is allocated at a value's last use, and freed at its definition.
        table_indices = {name: index for index, name in enumerate(table_names)}
        registers: dict[IrValue, int] = {}
        free_registers: list[int] = []
        self.register_count = 0

        def get_register(value: IrValue) -> int:
            if value not in registers:
                if not free_registers or type(value) is not IrNode:  # a literal is live from the start
                    free_registers.append(self.register_count * VECTOR_WIDTH)
                    self.register_count += 1
                registers[value] = free_registers.pop()
            return registers[value]

        draws = [node for node in nodes if node.opcode is Opcode.RANDOM_NORMAL]
        instructions = [
            (_CASE_INDICES[Opcode.STORE_ROW], get_register(value), table_indices[name], field, 0)
            for (name, field), value in stores.items()
        ]
        for node in reversed(nodes):
            if node not in registers:
                continue
            case, args = operations[node]
            target = registers.pop(node)
            free_registers.append(target)
            operands = [get_register(arg) for arg in args]
            if isinstance(field := node.args and node.args[0], float) and node.opcode is Opcode.LOAD:
                operands = [table_indices[node.table_name], int(field)]
            elif node.opcode is Opcode.RANDOM_NORMAL:
                operands = [draws.index(node)]
            first, second, third, *_ = *operands, 0, 0, 0
            instructions.append((_CASE_INDICES[case], target, first, second, third))
        literal_bits = np.array(list(registers), float).view(np.int64).tolist()
        instructions += [
            (_CASE_INDICES[Opcode.CONSTANT], register, bits, 0, 0)
            for register, bits in zip(registers.values(), literal_bits, strict=True)
        ]
        header = (len(registers) * INSTRUCTION_WORDS, 0, 0, 0, 0)
        self.code = np.array([header, *instructions[::-1], (_CASE_INDICES[Opcode.RETURN], 0, 0, 0, 0)])
        self._library: JitLibrary | None = None

    @cached_property
    def has_cached_code(self) -> bool:
        """Return whether `compile_code` would find the native code in a cache, when first asked."""
        return libraries.SCAN_PROGRAM.is_cached(self.code[1:].tolist())

    def compile_code(self) -> None:
        """Replace the interpretation of the program by native code, which computes the same bits."""
        if not self._library:
            self._library = libraries.SCAN_PROGRAM.load_library(self.code[1:].tolist())
            self.code[0, 1] = self._library.get_symbol_address("run_row")


class ProgramSet:
    """Holds a program for each kind of row. They share registers, so one thread may run them at a time."""

    def __init__(self) -> None:
        self.programs: list[ScanProgram] = []
        self.table_address = self.register_address = 0  # of the programs' addresses, and of their registers
        self._addresses = np.zeros(0, np.int64)
        self._registers = np.zeros(0)
        self._run_counts = np.zeros(0)  # by kind: the executions of its program on one vector, so far
        self._uncounted_run_count = 0

    def count_runs(self, row_kinds: NDArray[np.int64], vector_count: int) -> None:
        """Record a scan of `vector_count` vectors, and compile the programs that have run often enough.

        Only an occasional scan is examined, as a sample of the others.
        """
        self._uncounted_run_count += len(row_kinds) * vector_count
        if self._uncounted_run_count >= MIN_RUNS_TO_LOAD:
            fractions = np.bincount(row_kinds, minlength=len(self.programs)) / len(row_kinds)
            self._run_counts += fractions * self._uncounted_run_count
            self._uncounted_run_count = 0
            for kind in np.flatnonzero(self._run_counts >= MIN_RUNS_TO_LOAD / 2):
                if self._run_counts[kind] >= MIN_RUNS_TO_COMPILE or self.programs[kind].has_cached_code:
                    self.programs[kind].compile_code()

    def add_program(self, program: ScanProgram) -> None:
        """Add `program`, whose kind is the number of programs added before it."""
        self.programs.append(program)
        self._addresses = np.append(self._addresses, get_array_address(program.code))
        self.table_address = get_array_address(self._addresses)
        self._run_counts = np.append(self._run_counts, 0.0)
        if program.register_count * VECTOR_WIDTH > len(self._registers):
            self._registers = allocate_aligned(program.register_count * VECTOR_WIDTH, np.float64)
            self.register_address = get_array_address(self._registers)


@cache
def _load_interpreter() -> Callable[..., None]:
    return _SCAN_TYPE(libraries.load_function(libraries.SCAN, "run_scan"))


type TableShape = tuple[int, int, int]


class Scan:
    """Runs programs over rows whose kinds are `row_kinds`, on tables that have `shapes` and start as zeros.

    `shapes` is in the order of the programs' table names. A lane count is 1 or of whole vectors.
    """

    def __init__(self, shapes: Mapping[str, TableShape], row_kinds: NDArray[np.int64]) -> None:
        self.row_kinds = np.ascontiguousarray(row_kinds, np.int64)
        # Each table starts on a cache line of one buffer.
        sizes = [-(-math.prod(shape) // VECTOR_WIDTH) * VECTOR_WIDTH for shape in shapes.values()]
        buffer = np.zeros(sum(sizes) + VECTOR_WIDTH)
        address = get_array_address(buffer)
        start = -address % CACHE_LINE_BYTES // buffer.itemsize
        self.tables: dict[str, FloatArray] = {}
        descriptors: list[int] = []
        for (name, shape), size in zip(shapes.items(), sizes, strict=True):
            row_count, field_count, lane_count = shape
            offset = start * buffer.itemsize
            self.tables[name] = np.ndarray(shape, float, buffer, offset)
            descriptors += address + offset, field_count * lane_count * (row_count > 1), lane_count
            start += size
        self._descriptors = np.array(descriptors, np.int64)
        self._addresses = get_array_address(self.row_kinds), get_array_address(self._descriptors)

    def replace_table(self, name: str, field_count: int, lane_count: int) -> FloatArray:
        """Replace the table `name` by one row of zeros, and return that row."""
        table = allocate_aligned(field_count * lane_count, np.float64)
        table.fill(0.0)
        self.tables[name] = table.reshape(1, field_count, lane_count)
        start = TABLE_WORDS * list(self.tables).index(name)
        self._descriptors[start : start + TABLE_WORDS] = get_array_address(table), 0, lane_count
        return table.reshape(field_count, lane_count)

    def run_programs(
        self,
        programs: ProgramSet,
        rows: range,
        lane_mask: NDArray[np.bool_],
        draw_key: int = 0,
        shares_draws: bool = False,
    ) -> None:
        """Run `programs` at `rows`, whose step is 1 or -1, in each vector that has a lane in `lane_mask`.

        Random draws depend on `draw_key`, the row and the lane. With `shares_draws`, they depend on the lane
        only through the repetition of the first table that it belongs to.
        """
        programs.count_runs(self.row_kinds, -(-int(np.count_nonzero(lane_mask)) // VECTOR_WIDTH))
        _load_interpreter()(
            programs.table_address,
            *self._addresses,
            programs.register_address,
            len(self.tables),
            rows.start,
            rows.step,
            len(rows),
            get_array_address(lane_mask),
            len(lane_mask),
            draw_key >> 1,
            shares_draws,
        )
